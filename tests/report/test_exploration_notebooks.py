"""The exploration notebooks distinguish an empty result from invalid parameters and missing data."""

import re
from datetime import UTC, datetime

import pytest
from markupsafe import Markup

import fleet
from fleet import charts, views
from fleet.errors import FleetError
from tests.support.cloud import (
    IRIS_LABELS,
    ZONE,
    build_node,
    build_ray_config,
    build_ray_labels,
    save_listing,
    store_listing,
)
from tests.support.commands import run_fleet
from tests.support.notebooks import run_shipped_notebook
from tests.support.repos import Repo

OTHER_ZONE = "us-central1-a"


@pytest.fixture
def run_notebook(repo):
    """Five files import lib/core.py. Each uses the target directly, or imports another file that does."""
    importers = {f"jobs/job{number}.py": "import lib.core\nimport six\n" for number in range(5)}
    repo.commit(
        {"lib/__init__.py": "", "lib/core.py": "import six\nsix.u('a')\n", "old.py": "import six\n"} | importers
    )
    repo.commit({"old.py": None, "plain.py": "", "run.sh": "python plain.py\n"}, on="2026-03-05")
    repo.commit({"jobs/job0.py": "import lib.core\nimport jobs.job1\n"}, on="2026-03-20")
    config = repo.write_config("started = 2026-03-10", 'targets = "six"')
    return lambda name="explore_code", **parameters: run_shipped_notebook(
        name, config=config, as_of="2026-03-21", **parameters
    )


@pytest.mark.parametrize("path", ["lib/core.py", "./lib/core.py", "lib", "lib/", "jobs/../lib"])
def test_path_parameter_is_normalized_and_lists_all_dependents(run_notebook, path):
    outputs = run_notebook(path=path)
    assert outputs.get_table("Uses in")["path"] == ["lib/core.py"]
    assert outputs.get_table("Call sites in")["api"] == ["six.u"]
    assert sorted(outputs.get_table("Files that reach")["path"]) == [f"jobs/job{number}.py" for number in range(5)]


@pytest.mark.parametrize(
    ("parameter", "advice"),
    [
        ({"path": "core.py"}, "Did you mean `lib/core.py`?"),
        ({"path": "jbos"}, "Did you mean `jobs`?"),
        ({"path": "old.py"}, "no file or directory `old.py` at the reported commit"),
        ({"owner": "writre"}, "Did you mean `writer`?"),
        ({"start": "2026-03-22"}, "Choose a day before 2026-03-21"),
        ({"start": "last week"}, "start: `last week` is not a date"),
    ],
)
def test_unmatched_parameter_is_rejected(run_notebook, parameter, advice):
    with pytest.raises(FleetError, match=re.escape(advice)):
        run_notebook(**parameter)


def test_unevaluated_file_is_not_reported_as_unreferenced(run_notebook):
    text = run_notebook(path="plain.py").text
    assert "Uses in plain.py: none." in text
    assert "Only files that remain, or that the plan deletes, are judged." in text
    assert "References to those" not in text
    assert "run.sh is not Python" in run_notebook(path="run.sh").text


@pytest.mark.parametrize(("start", "added"), [("2026-03-03", 0), ("2025-01-01", 7)])
def test_start_before_history_range_is_supported(run_notebook, start, added):
    transitions = run_notebook(start=start).get_table(f"Files that came or went after {start}")
    assert transitions["kind"] == ["added"] * added + ["deleted", "ported"]
    assert transitions["path"][added:] == ["old.py", "jobs/job0.py"]


def test_period_without_changes_is_limited_to_fetched_commits(run_notebook):
    assert (
        "No commit that has been fetched added or cleared a file after 2026-03-20"
        in run_notebook(start="2026-03-20").text
    )


@pytest.mark.parametrize("name", ["explore_code", "explore_fleet"])
def test_code_only_outputs_contain_no_cloud_terms(run_notebook, name):
    assert not re.findall(r"(?i)\bray\b|\biris\b|\btpu|snapshot|cluster", run_notebook(name).text)


def test_same_path_in_two_repositories_is_distinguished(repo, tmp_path):
    other = Repo(tmp_path / "other")
    repo.commit({"util.py": "import six\n"})
    other.commit({"util.py": "import six\n", "user.py": "import util\n"})
    outputs = run_shipped_notebook(
        "explore_code", repo=[repo.path, other.path], targets="six", as_of="2026-03-09", path="util.py"
    )
    assert outputs.get_table("Uses in")["repo"] == ["repo", "other"]
    dependents = outputs.get_table("Files that reach")
    assert (dependents["repo"], dependents["path"]) == (["other"], ["user.py"])


def test_missing_snapshot_is_reported_once(repo):
    repo.commit({"a.py": "import ray", "infra/alpha.yaml": build_ray_config()})
    outputs = run_shipped_notebook("explore_fleet", config=repo.write_config(), as_of=repo.day)
    assert outputs.text.count("no cloud snapshot") == 1
    assert not re.search("(?i)none", outputs.text)
    assert outputs.get_table("Pools that may run")["pool"]


def test_clusters_are_unknown_without_inputs():
    assert "no cloud snapshot" in fleet.load(data_dir="none").why_unknown("clusters")
    assert "none" not in run_shipped_notebook("explore_fleet", data_dir="none").text


def test_live_inventory_is_filtered_by_zone_or_region(asset_server):
    asset_server.assets["projects/lab"] = [
        build_node("a", build_ray_labels()),
        build_node("b", build_ray_labels("beta"), zone=OTHER_ZONE),
        build_node("c", IRIS_LABELS),
    ]
    run_fleet("snapshot", "--scope", "projects/lab")
    for zone, names in [("us-central1", ["b"]), (ZONE.upper(), ["a", "c"])]:
        outputs = run_shipped_notebook("explore_fleet", data_dir="data/snapshots", zone=zone)
        assert outputs.get_table("The TPU nodes in")["name"] == names
    assert "Unattributed TPU nodes: none." in outputs.text
    assert f"The first is of {datetime.now(UTC):%Y-%m-%d}" in outputs.text
    assert sorted(outputs.get_table("Ray's clusters")["cluster"]) == ["alpha", "beta"]
    with pytest.raises(FleetError, match=f"Did you mean `{OTHER_ZONE}`"):
        run_shipped_notebook("explore_fleet", data_dir="data/snapshots", zone="us-central1-x")
    for name in ("explore_fleet", "explore_code"):
        run_fleet("report", "--notebook", name, "--data-dir", "data/snapshots")


def test_comparison_is_labelled_with_snapshot_dates():
    store_listing("2026-03-01", [build_node("a", build_ray_labels()), build_node("b", build_ray_labels("beta"))])
    store_listing("2026-03-09", [build_node("a", build_ray_labels()), build_node("c", build_ray_labels())])
    outputs = run_shipped_notebook("explore_fleet", data_dir="data/snapshots", as_of="2026-03-10", start="2026-03-04")
    expected = {"scheduler": ["Ray", "Ray"], "cluster": ["alpha", "beta"], "2026-03-01": [1, 1], "2026-03-09": [2, 0]}
    assert outputs.get_table("Ready TPU nodes") == expected
    outputs = run_shipped_notebook("explore_fleet", data_dir="data/snapshots", as_of="2026-03-10", start="2026-03-09")
    assert "No snapshot has been taken since 2026-03-09" in outputs.text


def test_partial_listing_gives_unknown_instead_of_zero():
    store_listing("2026-03-01", [build_node("a", build_ray_labels()), build_node("i", IRIS_LABELS)], complete=False)
    store_listing(
        "2026-03-09",
        [build_node("a", build_ray_labels()), build_node("b", build_ray_labels("beta")), build_node("i", IRIS_LABELS)],
    )
    outputs = run_shipped_notebook("explore_fleet", data_dir="data/snapshots", as_of="2026-03-09", start="2026-03-01")
    counts = outputs.get_table("Ready TPU nodes in each snapshot (a blank is unknown)")
    assert dict(zip(counts["cluster"], counts["2026-03-01"], strict=True))["beta"] is None
    migration = fleet.load(inventory=save_listing([build_node("i", IRIS_LABELS)]), data_dir="none")
    assert (
        "T: none, as far as the inputs show"
        in views.table(migration, migration.nodes.query("scheduler == 'Ray'"), "T").body
    )
    assert "as far as the inputs show" in charts.clusters(migration.nodes).layout.title.text


def test_demo_has_data_for_every_section():
    migration = fleet.load(demo=True)
    code, cloud = run_shipped_notebook("explore_code", demo=True), run_shipped_notebook("explore_fleet", demo=True)
    assert "Unknown, for" not in code.text + cloud.text
    assert (len(code.charts), len(cloud.charts)) == (6, 11)
    assert not migration.residue["loose"].any()
    assert "Unresolved references: none." in code.text
    assert sum(cloud.get_table("Ready TPU nodes")["2026-04-10"]) == 339


def test_share_by_accepts_scheduler_and_rejects_misspelt_column():
    migration = fleet.load(
        inventory=save_listing(
            [
                build_node("a", build_ray_labels()),
                build_node("b", IRIS_LABELS),
                build_node("c", IRIS_LABELS),
                build_node("d", IRIS_LABELS),
            ]
        )
    )
    for table in (migration.share_by("scheduler"), migration.share_by()):
        assert dict(zip(table["scheduler"], table["node_share"], strict=True)) == {"Iris": 0.75, "Ray": 0.25}
    assert charts.share_by(migration.share_by("scheduler")).layout.title.text == "Ray has 1 of the 4 ready nodes"
    assert migration.share_by("zone", "scheduler").equals(migration.share_by("zone"))
    with pytest.raises(FleetError, match="Did you mean `zone`"):
        migration.share_by("zones")


def test_truncated_list_names_section_with_remaining_items():
    html = "".join(block.body for block in views.review(fleet.load(demo=True)) if isinstance(block, views.Html))
    assert re.search(r"and \d+ more under People", Markup(html).striptags())
