"""Changes within the reporting period."""

from fleet.clusters.capacity import LimitsChanged
from fleet.status.changes import ChangeRow
from tests.support.cloud import (
    FIREWALL,
    IRIS_LABELS,
    build_firewall,
    build_node,
    build_ray_config,
    build_ray_labels,
    store_listing,
)
from tests.support.commands import map_columns
from tests.support.repos import generate_source
from tests.support.rows import get_rows

RAY = "import ray\n"
FIREWALL_CONFIG = f'[[cloud.leftovers]]\ngroup = "rules"\ntype = "{FIREWALL}"\nnames = "ray-*"\n'


def test_period_lists_additions_and_removals_separately(repo):
    repo.commit({"a.py": RAY, "b.py": RAY, "c.yaml": build_ray_config(min_workers=2)}, on="2026-02-01")
    repo.commit({"b.py": ""}, on="2026-03-03")
    repo.commit({"a.py": "", "new.py": RAY, "c.yaml": build_ray_config()}, on="2026-03-04")
    store_listing(
        "2026-03-03", [build_firewall("ray-1"), build_node("r", build_ray_labels()), build_node("i", IRIS_LABELS)]
    )
    store_listing("2026-03-10", [build_firewall("other"), build_node("i", IRIS_LABELS)])
    migration = repo.load_migration("due = 2026-03-24\n" + FIREWALL_CONFIG, as_of="2026-03-10")
    kinds = {"added": "new.py", "ported": "a.py", "capacity": "Ray", "share": "Ray", "leftover_removed": "ray-1"}
    assert map_columns(migration.changes, "kind", "subject") == kinds
    assert len(migration.changes) == 5
    assert map_columns(migration.figures, "figure", "before")["files"] == 1
    assert migration.pace.iloc[0][["recent_per_week", "needed_per_week"]].tolist() == [0.25, 0.5]
    assert "b.py" in set(repo.load_migration(as_of="2026-03-10", period=8).changes["subject"])


def test_minimum_moved_between_clusters_is_change(repo):
    repo.commit({"a.yaml": build_ray_config(min_workers=2), "b.yaml": build_ray_config("beta")})
    repo.commit({"a.yaml": build_ray_config(), "b.yaml": build_ray_config("beta", min_workers=2)})
    [change] = get_rows(repo.load_migration(), "changes")
    assert (type(change.detail), change.detail.before) == (LimitsChanged, change.detail.after)


def test_new_use_is_not_progress(repo):
    repo.commit({"a.py": RAY + generate_source("a")}, on="2026-02-01")
    repo.commit({"a.py": generate_source("a")}, on="2026-03-05")
    repo.commit({"b.py": RAY + generate_source("b")})
    assert not any(row.is_progress for row in repo.load_migration().get_rows(ChangeRow) if row.kind == "added")
