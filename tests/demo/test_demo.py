from pathlib import Path

import pytest

import fleet
from fleet.code.references.deletions import ReferencedBy
from tests.support.commands import ROOT, map_columns
from tests.support.rows import get_rows

PUBLISHED_WORKLOAD_FILES = {
    "cache_dataset", "levanter_lm_eval_evaluator", "lm_evaluation_harness_evaluator", "log_probs", "save_logprobs",
    "visualize", "autoscaler", "classifier", "inference", "rl_experiment_utils", "evaluate_environment", "vllm_server",
}  # fmt: skip


def load_demo(day):
    return fleet.load(demo=True, as_of=f"2026-{day}")


@pytest.mark.parametrize(("day", "remaining_count"), [("04-07", 12), ("04-10", 7), ("04-16", 3), ("04-20", 0)])
def test_workload_file_counts_match_published_history(day, remaining_count):
    assert (
        len(
            PUBLISHED_WORKLOAD_FILES
            & {Path(path).stem for path in load_demo(day).files.query("role == 'workload'")["path"]}
        )
        == remaining_count
    )


def test_default_date_matches_published_node_counts():
    migration = fleet.load(demo=True)
    ready = migration.nodes.query("state == 'READY'").fillna({"matched_by": ""})
    counts = {("Iris", "label"): 271, ("Ray", "label"): 39, ("Ray", "name"): 17, ("Unattributed", ""): 12}
    assert ready.groupby(["scheduler", "matched_by"]).size().to_dict() == counts
    assert "ynthetic" in migration.settings.synthetic
    assert map_columns(migration.clusters, "cluster", "condition")["marin-big-run"] == "running"


def test_minimum_nodes_fall_from_61_to_27_to_0():
    changes = load_demo("04-10").capacity.query("scheduler == 'Ray'").drop_duplicates("floor")
    assert [(f"{row.date:%m-%d}", row.floor) for row in changes.itertuples()][1:] == [("03-26", 27), ("04-10", 0)]
    assert changes["floor"].iloc[0] == load_demo("04-10").shifts["given_up"].sum() == 61


def test_only_big_run_is_blocked_on_day_before_teardown():
    answers = map_columns(load_demo("04-22").verdict, "subject", "answer")
    assert {subject for subject, answer in answers.items() if answer != "yes"} == {"Ray", "marin-big-run"}
    assert (len(answers), answers["marin-big-run"]) == (17, "no")


def test_teardown_removes_43_of_212_resources():
    migration = load_demo("04-23")
    assert migration.leftovers.groupby(["group", "present"]).size().to_dict() == {
        ("head VMs", False): 9,
        ("firewall rules", False): 34,
        ("secrets", True): 6,
        ("image digests", True): 163,
        ("big-run's head", True): 1,
    }
    assert map_columns(migration.figures, "figure", "detail")["leftovers"].startswith("43 of 212 deleted")


def test_stages_finish_in_published_order_and_remainder_is_parked():
    stages = load_demo("05-04").stages.set_index("id")
    order = ["5", "4", "3h", "6", "7-heads", "3f", "3g", "3i"]
    assert list(stages.loc[order, "done_at"].dropna().sort_values().index) == order
    open_stages = {"big-run": "parked", "7-secrets": "parked", "7-images": "parked", "close": "blocked"}
    assert stages.query("status != 'done'")["status"].to_dict() == open_stages


def test_scripted_mistakes_are_detected():
    blockers = {row.path: row.held_by for row in get_rows(load_demo("04-10"), "deletions")}
    references = [
        reason for reason in blockers["lib/marin/src/marin/run/ray_run.py"] if isinstance(reason, ReferencedBy)
    ]
    assert ("lib/zephyr/src/zephyr/cli.py", 2, "runs") in [
        (reason.path, reason.line, reason.how) for reason in references
    ]
    assert (
        blockers["lib/levanter/src/levanter/infra/ray_tpu.py"] == blockers["lib/levanter/infra/launch_on_ray.py"] == ()
    )
    assert "make cluster_docker" in set(load_demo("04-22").dangling["refers_to"])
    assert map_columns(load_demo("04-23").actions, "kind", "subject")["no_cluster_file"] == "marin-big-run"


def test_marin_profile_matches_ray_uses_and_no_similar_names(repo):
    matching_files = {
        "lib/marin/src/marin/cluster/__init__.py": "from .config import RayClusterConfig",
        "experiments/a.py": "TrainerConfig(ray=None)",
        "experiments/b.py": "config.trainer.ray",
        "experiments/c.py": "from fray.v1.cluster.device_flops import flops",
        "tests/d.py": "mock.patch('ray.is_initialized')",
    }
    mention_files = {
        "e.py": "env = 'FRAY_CLUSTER_SPEC=ray'",
        "infra/marin-x.yaml": "available_node_types: {}",
        "Makefile": "cluster_docker:",
    }
    unrelated_files = {
        "f.py": "import fray, fray.v2, fray.cluster\nfrom levanter import trainer\nIrisClient.remote(Array)",
        "g.py": "from marin.cluster.gcp import find_tpu_by_ip\nlogging.getLogger('ray')",
        ".agents/projects/log.py": "import ray",
    }
    repo.commit(matching_files | mention_files | unrelated_files)
    migration = fleet.load(ROOT / "data/marin.toml", repo=repo.path)
    assert set(migration.files["path"]) == set(matching_files)
    assert set(migration.residue["path"]) == {*mention_files, "g.py"}


def test_corrupt_or_unwritable_cache_gives_same_demo(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_CACHE_DIR", str(tmp_path / "cache"))
    share = load_demo("04-10").share
    next(tmp_path.rglob("20260410*.parquet")).unlink()
    assert load_demo("04-10").share.equals(share)
    Path("file").touch()
    monkeypatch.setenv("FLEET_CACHE_DIR", str(tmp_path / "file/cache"))
    assert load_demo("04-10").share.equals(share)
