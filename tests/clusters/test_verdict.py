from datetime import date

import pytest

import fleet
from fleet.cloud.assets import INSTANCE
from fleet.cloud.coverage import CoverageSource, IntervalNotCovered
from fleet.cloud.inventory import IncompleteSnapshot, NoSnapshot, ScopeNotCovered, StaleSnapshot, UndatedListing
from fleet.clusters.old_clusters import NoClusterFileForScheduler
from fleet.clusters.verdict import (
    AllClustersIdle,
    ClusterFileUnreadable,
    ClusterMachinesRan,
    ClustersActive,
    ClustersUndetermined,
    MinimumSizeAboveZero,
    MinimumSizeUnknown,
    StopNotObserved,
    UnassignedMachinesRan,
    UnattributedMachinesRan,
)
from fleet.code.codebase import NoRepository
from fleet.code.frames.verdict import TargetNeverUsed, UnreadableSource, WorkloadRemains
from fleet.config.file import get_day_end
from fleet.status.verdict import NoBlockers
from tests.support.cloud import (
    IRIS_LABELS,
    build_instance,
    build_node,
    build_ray_config,
    build_ray_labels,
    save_listing,
    store_listing,
)
from tests.support.commands import map_columns
from tests.support.completed_migration import OTHER_ZONE, TODAY, store_sampled_days
from tests.support.rows import get_rows
from tests.support.samples import build_march_time
from tests.support.verdicts import (
    IDLE_CLUSTER_VERDICT,
    IDLE_HEAD_VERDICT,
    IDLE_WINDOW,
    build_observation,
    get_answers,
    get_verdicts,
)


def list_answers(repo, config="", day=TODAY):
    return list(get_answers(repo, config, day).values())


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({}, "yes yes yes"),
        ({12: [build_node("r", build_ray_labels())]}, "yes yes yes"),
        (
            {
                day: [build_node("r", build_ray_labels(), "PREEMPTED"), build_instance("a-web-server")]
                for day in range(10, 21)
            },
            "yes yes yes",
        ),
        ({20: [build_node("r", build_ray_labels(), "PREEMPTED")]}, "no no yes"),
        ({13: [build_node("r", build_ray_labels())]}, "no no yes"),
        ({20: [build_node("r", build_ray_labels(), "CREATING")]}, "no no yes"),
        ({20: [build_instance("ray-alpha-worker-1-compute", build_ray_labels())]}, "no no yes"),
        ({18: [build_node("ray-worker-manual-1")]}, "no no yes"),
        ({18: [build_node("mystery", zone=OTHER_ZONE)]}, "unknown yes unknown"),
        ({18: [build_node("mystery", zone="asia-east1-c")]}, "unknown yes yes"),
        ({20: [build_node("r", build_ray_labels("unfiled"))]}, "no yes yes no"),
        ({20: [build_instance("ray-unfiled-head-1-compute")]}, "unknown yes yes unknown"),
    ],
)
def test_cluster_verdict_requires_idle_week_for_all_candidate_machines(ported_repo, extra, expected):
    store_sampled_days(extra=extra)
    assert list_answers(ported_repo) == expected.split()


def test_known_rules_override_attribution(ported_repo):
    store_sampled_days(extra={20: [build_node("ci-1"), build_node("ray-worker-manual-1")]})
    known = "[[cloud.known]]\nnames='ci-*'\nunrelated='CI'\n[[cloud.known]]\nnames='*-manual-*'\ncluster='beta'"
    assert list_answers(ported_repo, known) == ["no", "yes", "no"]


@pytest.mark.parametrize(
    ("keywords", "config", "day", "reason_type", "fields"),
    [
        ({"days": ()}, "", TODAY, NoSnapshot, {}),
        ({"days": [20]}, "", TODAY, IntervalNotCovered, {"start": build_march_time(13, 12)}),
        (
            {"days": [10, 11, 19, 20]},
            "",
            TODAY,
            IntervalNotCovered,
            {"project": "lab", "end": build_march_time(19, 12)},
        ),
        ({"complete": False}, "", TODAY, IncompleteSnapshot, {}),
        ({}, "", "2026-03-23", StaleSnapshot, {}),
        ({}, "cloud.scopes = ['lab', 'second']", TODAY, ScopeNotCovered, {"scope": "projects/second"}),
    ],
)
def test_missing_or_stale_snapshots_give_unknown(ported_repo, keywords, config, day, reason_type, fields):
    store_sampled_days(**keywords)
    verdicts = get_verdicts(ported_repo, config, day)
    assert {verdict[0] for verdict in verdicts.values()} == {"unknown"}
    assert any(isinstance(reason, reason_type) and vars(reason).items() >= fields.items() for reason in verdicts["Ray"])


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"job.py": "import ray"}, "no yes yes"),
        ({"a.yaml": build_ray_config(min_workers=1)}, "no no yes"),
        ({"job.py": "import ray".encode("utf-16")}, "unknown yes yes"),
        ({"a.yaml": build_ray_config() + "  ]"}, "unknown unknown yes"),
        ({"a.yaml": build_ray_config() + "setup: docker inspect -f '{{json .State}}'\n<<<<<<<"}, "unknown unknown yes"),
        ({"a.yaml": build_ray_config().partition("available")[0]}, "unknown unknown yes"),
    ],
)
def test_repository_contents_affect_verdict(ported_repo, files, expected):
    store_sampled_days()
    ported_repo.commit(files)
    assert list_answers(ported_repo) == expected.split()


def test_missing_repository_or_misspelt_target_gives_unknown(ported_repo):
    store_sampled_days()
    assert set(fleet.load(data_dir="data", as_of=TODAY).verdict["answer"]) == {"unknown"}
    verdict = get_verdicts(ported_repo, targets="Ray")["Ray"]
    assert [reason.target for reason in verdict if isinstance(reason, TargetNeverUsed)] == ["Ray"]


def test_code_only_migration_is_evaluated_on_code(repo):
    repo.commit({"a.py": "import six"})
    repo.commit({"a.py": ""})
    assert map_columns(repo.load_migration("cloud.enabled = false", targets="six").verdict, "subject", "answer") == {
        "six": "yes"
    }


def test_missing_cluster_file_does_not_imply_zero_minimum(ported_repo):
    for day in range(10, 21):
        store_listing(f"2026-03-{day}", [build_node("i", IRIS_LABELS)])
    ported_repo.commit({"iris.yaml": "scale_groups: {}"})
    assert list_answers(ported_repo, "cloud.old.files = '*.yml'") == ["unknown"]


def test_idle_period_starts_at_first_idle_snapshot(ported_repo):
    store_sampled_days([12, *range(14, 22)], {12: [build_node("r", build_ray_labels())]})
    config = "cloud.read_every = 2880"
    assert (list_answers(ported_repo, config)[1], list_answers(ported_repo, config, day="2026-03-21")[1]) == (
        "no",
        "yes",
    )


def test_misspelt_cluster_in_known_rule_blocks_its_zone(ported_repo):
    store_sampled_days(extra={20: [build_node("ray-worker-manual-1")]})
    assert list_answers(ported_repo, "[[cloud.known]]\nnames='*-manual-*'\ncluster='alfa'") == ["no", "no", "no", "yes"]


def test_every_scope_needs_a_recent_snapshot(ported_repo):
    for day in range(10, 21):
        store_listing(
            f"2026-03-{day}", [build_node("i", IRIS_LABELS, project="222", number="222")], scopes=["projects/222"]
        )
    assert list_answers(ported_repo, "cloud = {scopes = ['222'], read_every = 1440}")[0] == "yes"
    assert list_answers(ported_repo, "cloud = {scopes = ['222', 'prod'], read_every = 1440}")[0] == "unknown"
    store_listing("2026-03-03", [], scopes=["folders/7"])
    verdict = get_verdicts(ported_repo, "cloud.scopes = 'folders/7'")["Ray"]
    assert "folders/7" in [reason.project for reason in verdict if isinstance(reason, StaleSnapshot)]


def test_instance_without_observed_stop_gives_unknown(ported_repo):
    store_listing("2026-03-05", [build_instance("worker", build_ray_labels(), "ct5p-hightpu-4t")])
    for day in range(10, 21):
        store_listing(f"2026-03-{day}", [build_node("i", IRIS_LABELS)], covers=())
    assert list_answers(ported_repo, "cloud.read_every = 1440")[:2] == ["unknown", "unknown"]


def test_yes_verdict_reports_idle_window(ported_repo):
    store_sampled_days()
    assert get_verdicts(ported_repo) == {
        "Ray": ("yes", NoBlockers(AllClustersIdle(IDLE_WINDOW, ()))),
        "alpha": IDLE_HEAD_VERDICT,
        "beta": IDLE_CLUSTER_VERDICT,
    }


def test_workload_file_blocks_verdict(ported_repo):
    store_sampled_days()
    ported_repo.commit({"one.py": "import ray", "two.py": "import ray"})
    assert get_verdicts(ported_repo)["Ray"] == ("no", WorkloadRemains(2))


def test_nonzero_minimum_blocks_cluster_and_system(ported_repo):
    store_sampled_days()
    ported_repo.commit({"a.yaml": build_ray_config(min_workers=2)})
    assert get_verdicts(ported_repo) == {
        "Ray": ("no", ClustersActive(("alpha",), 2)),
        "alpha": ("no", MinimumSizeAboveZero(2)),
        "beta": IDLE_CLUSTER_VERDICT,
    }


@pytest.mark.parametrize(("tpu_minimum", "total_minimum"), [(0, 3), (2, 5)])
def test_nonzero_minimum_of_cpu_pool_blocks_cluster(ported_repo, tpu_minimum, total_minimum):
    store_sampled_days()
    cpus = "  cpu_worker: {min_workers: 3, node_config: {machineType: n2-standard-8}}"
    ported_repo.commit({"a.yaml": build_ray_config(min_workers=tpu_minimum, extra_yaml=cpus)})
    assert get_verdicts(ported_repo)["alpha"] == ("no", MinimumSizeAboveZero(total_minimum))


def test_running_node_blocks_cluster(ported_repo):
    store_sampled_days(extra={20: [build_node("r1", build_ray_labels()), build_node("r2", build_ray_labels())]})
    assert get_verdicts(ported_repo)["alpha"] == ("no", ClusterMachinesRan(build_observation("r1", "r2")))


def test_node_within_idle_period_blocks_cluster(ported_repo):
    store_sampled_days(
        extra={
            15: [build_node("r1", build_ray_labels()), build_node("r2", build_ray_labels())],
            17: [build_node("r1", build_ray_labels())],
        }
    )
    observation = build_observation("r1", last_seen=build_march_time(17, 12))
    assert get_verdicts(ported_repo)["alpha"] == ("no", ClusterMachinesRan(observation))


def test_unassigned_old_scheduler_node_blocks_its_zone(ported_repo):
    store_sampled_days(extra={20: [build_node("ray-worker-manual-1")]})
    reason = UnassignedMachinesRan("Ray", build_observation("ray-worker-manual-1"))
    assert get_verdicts(ported_repo) == {
        "Ray": ("no", ClustersActive(("alpha",), 2), reason),
        "alpha": ("no", reason),
        "beta": IDLE_CLUSTER_VERDICT,
    }


def test_disputed_node_blocks_cluster(ported_repo):
    # Labels take precedence over names, so this node is attributed to Iris.
    store_sampled_days(extra={20: [build_node("ray-alpha-worker-1-tpu", IRIS_LABELS)]})
    assert map_columns(ported_repo.load_migration(as_of=TODAY).nodes.query("disputed"), "name", "scheduler") == {
        "ray-alpha-worker-1-tpu": "Iris"
    }
    observation = build_observation("ray-alpha-worker-1-tpu")
    assert get_verdicts(ported_repo)["alpha"] == ("no", UnassignedMachinesRan("Ray", observation))


def test_unattributed_node_makes_its_zone_unknown(ported_repo):
    store_sampled_days(extra={18: [build_node("mystery", zone=OTHER_ZONE)]})
    reason = UnattributedMachinesRan("Ray", build_observation("mystery", last_seen=build_march_time(18, 12)))
    assert get_verdicts(ported_repo) == {
        "Ray": ("unknown", reason, ClustersUndetermined(("beta",))),
        "alpha": IDLE_HEAD_VERDICT,
        "beta": ("unknown", reason),
    }


def test_unreadable_source_file_gives_unknown(ported_repo):
    store_sampled_days()
    ported_repo.commit({"job.py": "import ray".encode("utf-16")})
    assert get_verdicts(ported_repo)["Ray"] == ("unknown", UnreadableSource(("job.py",)))


def test_unused_target_gives_unknown(ported_repo):
    store_sampled_days()
    verdicts = get_verdicts(ported_repo, targets=["ray", "rey"], since="2026-03-02")
    assert verdicts["Ray"] == ("unknown", TargetNeverUsed("rey", date(2026, 3, 2)))


def test_unreadable_cluster_file_affects_only_its_cluster(ported_repo):
    store_sampled_days()
    ported_repo.commit({"a.yaml": build_ray_config() + "  ]"})
    reason = ClusterFileUnreadable("a.yaml")
    assert get_verdicts(ported_repo) == {
        "Ray": ("unknown", ClustersUndetermined(("alpha",)), reason),
        "alpha": ("unknown", reason),
        "beta": IDLE_CLUSTER_VERDICT,
    }


def test_repository_without_cluster_files_gives_unknown(ported_repo):
    store_sampled_days()
    ported_repo.commit({"iris.yaml": "scale_groups: {}"})
    assert get_verdicts(ported_repo, "cloud.old.files = '*.yml'")["alpha"] == (
        "unknown",
        NoClusterFileForScheduler("Ray"),
    )


def test_cluster_without_file_gives_unknown(ported_repo):
    store_sampled_days(extra={20: [build_instance("ray-unfiled-head-1-compute")]})
    verdicts = get_verdicts(ported_repo)
    assert verdicts["unfiled"][:2] == ("unknown", MinimumSizeUnknown())
    assert verdicts["Ray"] == ("unknown", ClustersUndetermined(("unfiled",)))


def test_instance_running_when_last_listed_gives_unknown(ported_repo):
    store_listing("2026-03-05", [build_instance("worker", build_ray_labels())])
    for day in range(10, 21):
        store_listing(f"2026-03-{day}", [build_node("i", IRIS_LABELS)], covers=())
    reason = StopNotObserved("worker", INSTANCE, build_march_time(5, 12))
    assert get_verdicts(ported_repo, "cloud.read_every = 1440")["alpha"] == ("unknown", reason)


def test_undated_listing_gives_unknown(ported_repo):
    listing = save_listing([build_node("i", IRIS_LABELS)])
    assert get_verdicts(ported_repo, day=None, inventory=listing)["Ray"] == ("unknown", UndatedListing("listing.json"))


def test_missing_repository_gives_unknown():
    store_sampled_days()
    system_row = get_rows(fleet.load(data_dir="data/snapshots", as_of=TODAY), "verdict")[0]
    assert (system_row.subject, system_row.answer) == ("Ray", "unknown")
    assert NoRepository() in system_row.reasons.reasons


def test_blocker_takes_precedence_and_is_listed_before_uncertainty(ported_repo):
    store_sampled_days([20])
    ported_repo.commit({"job.py": "import ray"})
    assert get_verdicts(ported_repo)["Ray"] == (
        "no",
        WorkloadRemains(1),
        IntervalNotCovered("lab", CoverageSource.AUDIT_LOG, build_march_time(13, 12), get_day_end(date(2026, 3, 20))),
    )
