"""Cluster results when repositories, confirmations or listings have partial coverage."""

from pathlib import Path

import fleet
from fleet.cloud.capture import import_saved_listing
from fleet.config.file import Config
from tests.support.cloud import IRIS_LABELS, ZONE, build_node, save_listing
from tests.support.clusters import build_launcher_config
from tests.support.commands import map_columns
from tests.support.completed_migration import DAILY_SAMPLING_CONFIG, TODAY, commit_ported_project, store_daily_snapshots
from tests.support.samples import build_march_time


def get_answers(migration):
    return map_columns(migration.verdict, "subject", "answer")


def test_missing_repository_makes_cluster_verdict_unknown(repo):
    commit_ported_project(repo)
    store_daily_snapshots()
    for paths, expected in [("{ path = 'repo' }", "yes"), ("{ path = 'repo' }, { path = 'not-cloned' }", "unknown")]:
        Path("fleet.toml").write_text(f"{DAILY_SAMPLING_CONFIG}code = {{ targets = 'ray', repos = [{paths}] }}")
        assert get_answers(fleet.load(as_of=TODAY))["alpha"] == expected


def test_manual_confirmation_does_not_cover_cluster_added_later(repo):
    commit_ported_project(repo).commit({"far.yaml": build_launcher_config("far", "type: aws")}, on="2026-03-10")
    store_daily_snapshots()
    confirmation = DAILY_SAMPLING_CONFIG + "cloud.switched_off = [{{ cluster = 'far', by = 'the operator', on = {} }}]"
    assert get_answers(repo.load_migration(confirmation.format("2026-03-09"), as_of=TODAY))["far"] == "unknown"
    assert get_answers(repo.load_migration(confirmation.format("2026-03-10"), as_of=TODAY))["far"] == "yes"
    assert get_answers(repo.load_migration(confirmation.format(TODAY), as_of=TODAY))["far"] == "yes"


def test_single_zone_listing_covers_only_pools_in_that_zone(repo):
    commit_ported_project(repo)
    import_saved_listing(
        Config(), [save_listing([build_node("i", IRIS_LABELS)])], build_march_time(20, 12), complete=True, zones=[ZONE]
    )
    pools = repo.load_migration(as_of=TODAY).pools
    assert map_columns(pools.dropna(subset="observed"), "cluster", "observed") == {"alpha": 0}
