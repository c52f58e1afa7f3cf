"""A yes needs the audit log, or explicitly accepted samples, for every project in scope."""

import random
from datetime import timedelta

import pytest

from fleet.checks.cloud_checks import LimitTotal
from fleet.cloud.assets import INSTANCE, NODE
from fleet.cloud.capture import import_saved_listing
from fleet.cloud.coverage import AuditLogUnreadable, CoverageSource, IntervalNotCovered, NotListed
from fleet.cloud.sources.log_entries import LogEntry, Operation
from fleet.clusters.capacity import LimitKind
from fleet.clusters.verdict import ClustersUnobservable, ReadyForShutdown, StopNotObserved
from fleet.config.file import Config
from fleet.git.timeline import ShallowClone
from tests.support.cloud import (
    IRIS_LABELS,
    ZONE,
    build_node,
    build_ray_config,
    build_ray_labels,
    merge_resource_data,
    save_listing,
    store_listing,
)
from tests.support.clusters import build_launcher_config
from tests.support.completed_migration import (
    DAILY_SAMPLING_CONFIG,
    TODAY,
    store_audit_log,
    store_daily_snapshots,
    store_sampled_days,
)
from tests.support.rows import get_rows
from tests.support.samples import build_march_time, list_sample_times_inclusive, store_samples
from tests.support.verdicts import get_answers, get_verdicts, list_action_reasons, list_gap_reasons

WORKER = "ray-alpha-worker-1a2b3c4d-tpu"
HEAD = "ray-alpha-head-1a2b3c4d-compute"
TWO_PROJECTS = ("lab", "second")
SCOPES_CONFIG = "cloud.scopes = ['lab', 'second']\n"
SECOND_PROJECT = {"project": "second", "number": "222"}


def build_entry(day, operation, name=WORKER, minute=0, project="lab", asset_type=NODE, **fields):
    return LogEntry(build_march_time(day, 9, minute), asset_type, project, ZONE, name, operation, **fields)


def build_job(name=WORKER, **fields):
    return [build_entry(17, Operation.CREATE, name, **fields), build_entry(17, Operation.DELETE, name, 40, **fields)]


def test_idle_fleet_needs_one_listing_and_the_audit_log(ported_repo):
    store_listing(TODAY, [build_node("i", IRIS_LABELS)])
    assert set(get_answers(ported_repo).values()) == {"unknown"}
    store_audit_log()
    assert set(get_answers(ported_repo).values()) == {"yes"}


def test_samples_replace_the_audit_log_only_if_config_sets_interval(ported_repo):
    store_listing(TODAY, [build_node("i", IRIS_LABELS)])
    store_samples(list_sample_times_inclusive(5, build_march_time(13, 12), build_march_time(20, 12)), lambda _: [])
    answer, gap = get_verdicts(ported_repo)["alpha"]
    assert (answer, type(gap), gap.source) == ("unknown", IntervalNotCovered, CoverageSource.AUDIT_LOG)
    assert list_gap_reasons(ported_repo.load_migration(as_of=TODAY), "coverage") == [gap]
    answer, reason = get_verdicts(ported_repo, "cloud.read_every = 5")["alpha"]
    assert (answer, type(reason.idle_window.sample_count)) == ("yes", int)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([], "yes"),
        (build_job(), "no"),
        (build_job("ray-other-worker-1-tpu", project="second"), "no"),
        ([build_entry(17, Operation.CREATE, error="stockout")], "no"),
        ([build_entry(17, Operation.DELETE)], "no"),
        (build_job(HEAD, asset_type=INSTANCE), "no"),
        (build_job("unlabelled"), "unknown"),
        (build_job("web-server", asset_type=INSTANCE), "yes"),
        (build_job("main-tpu-v4-8-us-central2-b-20260317-0900-2fe5e706"), "yes"),
        ([build_entry(17, Operation.DELETE, HEAD, asset_type=INSTANCE)], "yes"),
        ([build_entry(17, Operation.DELETE, error="not found")], "yes"),
        (
            [build_entry(11, Operation.CREATE), build_entry(12, Operation.PREEMPT), build_entry(17, Operation.DELETE)],
            "yes",
        ),
    ],
)
def test_logged_operation_that_no_snapshot_shows(ported_repo, entries, expected):
    store_daily_snapshots([build_node("j", IRIS_LABELS, **SECOND_PROJECT)])
    store_audit_log(entries, projects=TWO_PROJECTS)
    assert get_answers(ported_repo, SCOPES_CONFIG)["Ray"] == expected


def test_failed_create_is_reported_as_failed(ported_repo):
    store_daily_snapshots()
    store_audit_log([build_entry(17, Operation.CREATE, error="quota")])
    _, reason = get_verdicts(ported_repo, DAILY_SAMPLING_CONFIG)["alpha"]
    assert (reason.machines.names, reason.machines.has_failed) == ((WORKER,), True)


@pytest.mark.parametrize(
    ("name", "zone", "expected"), [("runner", ZONE, "yes"), ("runner", "us-east5-a", "yes"), ("other", ZONE, "unknown")]
)
def test_label_rule_explains_failed_create_of_an_observed_name(ported_repo, name, zone, expected):
    store_daily_snapshots(on_day=lambda day: [build_node("runner", {"team": "ci"})] if day == 17 else [])
    failed = build_entry(17, Operation.CREATE, name, error="stockout")._replace(location=zone)
    store_audit_log([failed, build_entry(17, Operation.CREATE, "runner", 5)])
    config = "[[cloud.known]]\nlabels = 'team=ci'\nunrelated = 'CI'"
    assert get_answers(ported_repo, config)["Ray"] == expected


def test_earlier_launch_without_an_end_needs_a_sample_before_the_idle_period(ported_repo):
    store_listing(TODAY, [build_node("i", IRIS_LABELS)])
    store_audit_log([build_entry(3, Operation.CREATE)], since=1)
    assert get_verdicts(ported_repo)["alpha"] == ("unknown", StopNotObserved(WORKER, NODE, build_march_time(3, 9)))
    store_listing("2026-03-12", [build_node("i", IRIS_LABELS)])
    assert get_answers(ported_repo)["alpha"] == "yes"


def test_denied_log_of_any_project_gives_unknown_and_one_action(ported_repo):
    store_daily_snapshots([build_node("j", IRIS_LABELS, **SECOND_PROJECT)])
    store_audit_log()
    store_audit_log(projects=("second",), error="Grant roles/logging.viewer.")
    reason = AuditLogUnreadable("second", "Grant roles/logging.viewer.")
    assert get_verdicts(ported_repo, SCOPES_CONFIG)["Ray"] == ("unknown", reason)
    assert list_action_reasons(ported_repo.load_migration(SCOPES_CONFIG, as_of=TODAY), "evidence") == [reason]


@pytest.mark.parametrize("seed", range(4))
def test_yes_if_and_only_if_log_covers_idle_period(ported_repo, seed):
    rng = random.Random(seed)
    store_daily_snapshots()
    missing_days = set(range(10, 20))
    for day in rng.sample(sorted(missing_days), 10):
        store_audit_log(since=day, until=day + 1)
        missing_days.remove(day)
        last_end = max(set(range(10, 20)) - missing_days) + 1
        is_covered = last_end >= 19 and missing_days.isdisjoint(range(last_end - 7, last_end))
        assert get_answers(ported_repo)["Ray"] == ("yes" if is_covered else "unknown")


def test_project_without_cluster_file_needs_its_own_samples(repo):
    repo.commit({"a.yaml": build_launcher_config(), "job.py": "import ray"})
    repo.commit({"job.py": ""})
    store_daily_snapshots([build_node("j", IRIS_LABELS, **SECOND_PROJECT)])
    times = list_sample_times_inclusive(60, build_march_time(13, 12), build_march_time(20, 12))
    store_samples(times, lambda _: [])
    config = SCOPES_CONFIG + "cloud.read_every = 60"
    verdicts = get_verdicts(repo, config)
    assert (verdicts["alpha"][0], verdicts["Ray"][0], verdicts["Ray"][1].project) == ("yes", "unknown", "second")
    node = build_node("r", build_ray_labels("other"), **SECOND_PROJECT)
    store_samples(times, lambda time: [node] if 13 <= time.hour < 17 else [], scope="projects/second")
    assert get_answers(repo, config)["Ray"] == "no"


def test_listing_of_one_zone_does_not_clear_the_system(repo):
    repo.commit({"a.yaml": build_launcher_config(), "job.py": "import ray"})
    repo.commit({"job.py": ""})
    listing = save_listing([build_node("i", IRIS_LABELS)])
    for day in range(13, 21):
        import_saved_listing(Config(), [listing], build_march_time(day, 12), complete=True, zones=[ZONE])
    verdicts = get_verdicts(repo, DAILY_SAMPLING_CONFIG)
    assert (verdicts["alpha"][0], verdicts["Ray"]) == ("yes", ("unknown", NotListed("lab", NODE, None)))


def test_hourly_listings_may_be_seconds_late(ported_repo):
    rng, listing = random.Random(0), save_listing([build_node("i", IRIS_LABELS)])
    for time in list_sample_times_inclusive(60, build_march_time(19, 10), build_march_time(20, 12)):
        late_time = time + timedelta(seconds=rng.randrange(6))
        import_saved_listing(Config(), [listing], late_time, complete=True, zones=["all"])
    assert get_answers(ported_repo, "cloud = { read_every = 60, quiet_days = 1 }")["Ray"] == "yes"


@pytest.mark.parametrize(("is_recreated", "expected"), [(True, "no"), (False, "yes")])
def test_preempted_node_is_dated_by_its_creation_time(ported_repo, is_recreated, expected):
    def list_nodes(day):
        node = build_node("r", build_ray_labels(), "PREEMPTED")
        return [merge_resource_data(node, createTime=f"2026-03-{day if is_recreated else 10}T03:00:00Z")]

    store_daily_snapshots(on_day=list_nodes)
    assert get_answers(ported_repo, DAILY_SAMPLING_CONFIG)["alpha"] == expected


@pytest.mark.parametrize("has_ancestors", [True, False])
def test_nodes_with_one_name_in_two_projects_stay_distinct(ported_repo, has_ancestors):
    nodes = [build_node("tpu-1", IRIS_LABELS, project="222", number="222"), build_node("tpu-1", build_ray_labels())]
    store_listing(TODAY, nodes if has_ancestors else [node | {"ancestors": []} for node in nodes])
    rows = get_rows(ported_repo.load_migration(as_of=TODAY), "nodes")
    assert {(row.project, row.scheduler) for row in rows} == {("222", "Iris"), ("lab", "Ray")}


@pytest.mark.parametrize(("first", "second", "expected"), [("READY", "STOPPED", 0), ("STOPPED", "READY", 1)])
def test_later_listing_with_the_same_time_wins(ported_repo, first, second, expected):
    for state in (first, second):
        store_listing(TODAY, [build_node("r", build_ray_labels(), state)])
    assert get_rows(ported_repo.load_migration(as_of=TODAY), "clusters")[0].running == expected


def test_share_check_counts_every_project(ported_repo):
    ray_node = build_node("r", build_ray_labels())
    store_daily_snapshots([ray_node, *(build_node(f"j{index}", IRIS_LABELS, **SECOND_PROJECT) for index in range(98))])
    times = list_sample_times_inclusive(5, build_march_time(19, 0), build_march_time(20, 12))
    store_samples(times, lambda _: [ray_node])
    stage = "[[stages]]\nid = 1\ntitle = 'Shift'\nchecks = [{ share_below = 0.02 }]"
    assert list(ported_repo.load_migration(SCOPES_CONFIG + stage, as_of=TODAY).checks["passed"]) == [True]


def test_running_head_overrides_a_shutdown_confirmation(ported_repo):
    store_sampled_days()
    config = "[[cloud.switched_off]]\ncluster = 'alpha'\nby = 'the operator'\non = 2026-03-15"
    _, reason = get_verdicts(ported_repo, config)["alpha"]
    assert (type(reason), reason.has_running_head) == (ReadyForShutdown, True)
    assert get_verdicts(ported_repo, config)["Ray"][1].cloud.confirmed_clusters == ()


def test_skypilot_node_is_not_attributed_to_ray(ported_repo):
    store_daily_snapshots([build_node("sky", build_ray_labels() | {"skypilot-cluster-name": "sky"})])
    migration = ported_repo.load_migration(DAILY_SAMPLING_CONFIG, as_of=TODAY)
    [node] = [row for row in get_rows(migration, "nodes") if row.name == "sky"]
    assert (node.scheduler, node.unrelated) == ("Unattributed", "skypilot-cluster-name")
    assert set(migration.verdict["answer"]) == {"yes"}


def test_cluster_file_deleted_before_the_start_needs_confirmation(ported_repo):
    store_sampled_days()
    ported_repo.commit(
        {"aws.yaml": build_launcher_config("far", "type: aws"), "old.yaml": build_launcher_config("near")}
    )
    ported_repo.commit({"aws.yaml": None, "old.yaml": None})
    ported_repo.commit({"job.py": "import ray"}, on="2026-03-09")
    ported_repo.commit({"job.py": ""})
    assert get_verdicts(ported_repo, since="2026-03-08")["Ray"] == ("unknown", ClustersUnobservable(("far",)))
    config = "[[cloud.switched_off]]\ncluster = 'far'\nby = 'the operator'\non = 2026-03-15"
    assert get_answers(ported_repo, config, since="2026-03-08")["Ray"] == "yes"
    ported_repo.path = ported_repo.clone("shallow", "--depth=2")
    assert get_verdicts(ported_repo)["Ray"] == ("unknown", ShallowClone())


@pytest.mark.parametrize(("other_file", "expected"), [("README.md", 4), ("test_aws.py", 0), ("e2e/up_test.go", 0)])
def test_directory_named_test_is_skipped_only_if_it_holds_tests(ported_repo, other_file, expected):
    ported_repo.commit({"clusters/test/aws.yaml": build_ray_config("far", 4), f"clusters/test/{other_file}": ""})
    stage = "[[stages]]\nid = 1\ntitle = 'Drain'\nchecks = [{ floor_at_most = 0 }]"
    [check] = get_rows(ported_repo.load_migration(stage), "checks")
    paths = ("clusters/test/aws.yaml",) if expected else ()
    assert (check.passed, check.evidence) == (not expected, LimitTotal("Ray", LimitKind.FLOORS, expected, paths))


def test_lagging_record_of_the_new_scheduler_does_not_override_a_create_of_the_old(ported_repo):
    store_daily_snapshots(on_day=lambda day: [build_node("reused", IRIS_LABELS)] if day <= 17 else [])
    create = build_entry(17, Operation.CREATE, "reused", labels=list(build_ray_labels().items()))
    store_audit_log([create, build_entry(17, Operation.DELETE, "reused", 40)])
    assert get_answers(ported_repo)["alpha"] == "no"
