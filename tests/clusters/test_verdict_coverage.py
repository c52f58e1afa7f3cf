"""A cluster's verdict is `yes` only if samples cover its projects, zones, machine types and idle period."""

import random
from datetime import UTC, date, datetime, timedelta

import pytest

import fleet
from fleet.cloud.assets import INSTANCE, NODE, QUEUED_RESOURCE
from fleet.cloud.capture import capture_live, import_saved_listing
from fleet.cloud.coverage import CoverageSource, IntervalNotCovered, NotListed, ProjectNotRead
from fleet.cloud.inventory import InUseOutsideScopes, ScopeNotCovered
from fleet.cloud.machines import MachineKind
from fleet.clusters.capacity import ManualConfirmationRequired, ShutDownClusters
from fleet.clusters.observed import ProjectsExcluded
from fleet.clusters.verdict import (
    ClusterMachinesRan,
    ClustersUnobservable,
    IdleWindow,
    MinimumSizeAboveZero,
    ProviderUnobservable,
    ReadyForShutdown,
    ShutdownConfirmed,
    UnassignedMachinesRan,
    UnattributedMachinesRan,
)
from fleet.config.file import Config
from fleet.status.verdict import format_verdict
from tests.support.cloud import (
    IRIS_LABELS,
    ZONE,
    build_asset,
    build_instance,
    build_node,
    build_ray_config,
    build_ray_labels,
    save_listing,
    store_listing,
)
from tests.support.clusters import build_kuberay_manifest, build_launcher_config
from tests.support.commands import map_columns
from tests.support.completed_migration import (
    DAILY_SAMPLING_CONFIG,
    OTHER_ZONE,
    TODAY,
    store_daily_snapshots,
    store_sampled_days,
)
from tests.support.rows import get_rows
from tests.support.samples import build_march_time, list_sample_times_inclusive, store_samples
from tests.support.verdicts import (
    IDLE_CLUSTER_VERDICT,
    build_observation,
    get_answers,
    get_verdicts,
    list_action_reasons,
    list_gap_reasons,
)

CONFIRMATION = "[[cloud.switched_off]]\ncluster = '{}'\nby = 'the operator'\non = {}\n"
DELETION_STAGE = "[[stages]]\nid = 1\ntitle = 'Delete'\nchecks = [{ paths_gone = '*.yaml' }]\n"


def build_queued_resource(name, state):
    data = {"state": {"state": state}, "tpu": {"nodeSpec": [{"node": {"acceleratorType": "v4-2048"}}]}}
    return build_asset(QUEUED_RESOURCE, f"locations/{ZONE}/queuedResources/{name}", data)


def test_periodic_node_between_snapshots_blocks_cluster(ported_repo):
    store_sampled_days(between=lambda time: [build_node("r", build_ray_labels())] if 15 <= time.hour < 23 else [])
    verdicts = get_verdicts(ported_repo)
    assert verdicts["alpha"] == (
        "no",
        ClusterMachinesRan(build_observation("r", last_seen=build_march_time(19, 22, 55))),
    )
    assert verdicts["beta"] == IDLE_CLUSTER_VERDICT


def test_daily_samples_give_yes_only_with_matching_interval_config(ported_repo):
    store_daily_snapshots()
    config = "cloud.read_every = 5"
    gap = IntervalNotCovered("lab", CoverageSource.INVENTORY, build_march_time(19, 12), build_march_time(20, 12))
    assert get_verdicts(ported_repo, config)["alpha"] == ("unknown", gap)
    assert list_action_reasons(ported_repo.load_migration(config, as_of=TODAY), "evidence") == [gap]
    idle_window = IdleWindow(8, build_march_time(13, 12), build_march_time(20, 12), (QUEUED_RESOURCE,))
    assert get_verdicts(ported_repo, DAILY_SAMPLING_CONFIG)["alpha"] == ("yes", ReadyForShutdown(idle_window))


def test_isolated_snapshot_after_backfill_preserves_yes(ported_repo):
    store_sampled_days()
    store_listing(TODAY, [build_node("i", IRIS_LABELS)], hour=18)
    assert get_answers(ported_repo)["Ray"] == "yes"
    store_listing(TODAY, [build_node("r", build_ray_labels())], hour=19)
    assert get_answers(ported_repo)["alpha"] == "no"


def test_live_backfill_gives_yes_for_completed_migration(repo, asset_server):
    today = datetime.now(UTC).date()
    repo.commit({"a.yaml": build_launcher_config(), "job.py": "import ray"}, on=str(today - timedelta(days=20)))
    repo.commit({"a.yaml": None, "job.py": ""})
    asset_server.assets["projects/lab"] = [build_node("i", IRIS_LABELS)]
    config = "cloud = { scopes = 'lab', quiet_days = 1, read_every = 60 }"
    list(capture_live(repo.load_migration(config, as_of=None).settings.config, backfill=True))
    assert get_answers(repo, config, day=None) == {"Ray": "yes", "alpha": "yes"}


@pytest.mark.parametrize(
    ("provider", "reason"),
    [
        ("type: gcp, project_id: elsewhere", ProjectNotRead("elsewhere")),
        ("type: aws", ProviderUnobservable("aws")),
        ("type: some-other-cloud", ProviderUnobservable("some-other-cloud")),
    ],
)
def test_unobservable_cluster_requires_confirmation_after_file_deletion(ported_repo, provider, reason):
    store_daily_snapshots()
    ported_repo.commit({"far.yaml": build_launcher_config("far", provider)})
    migration = ported_repo.load_migration(DAILY_SAMPLING_CONFIG, as_of=TODAY)
    assert map_columns(migration.verdict, "subject", "answer") == {
        "Ray": "unknown",
        "alpha": "yes",
        "beta": "yes",
        "far": "unknown",
    }
    assert get_verdicts(ported_repo, DAILY_SAMPLING_CONFIG)["far"] == ("unknown", reason)
    assert map_columns(migration.clusters, "cluster", "condition")["far"] == "cannot be seen"
    assert migration.clusters.set_index("cluster")["running"].isna().to_dict() == {
        "alpha": False,
        "beta": False,
        "far": True,
    }
    assert list_action_reasons(migration, "unseen_cluster") == [ManualConfirmationRequired(("far",))]
    ported_repo.commit({"far.yaml": None})
    assert get_answers(ported_repo, DAILY_SAMPLING_CONFIG)["Ray"] == "unknown"
    assert (
        get_answers(ported_repo, DAILY_SAMPLING_CONFIG + CONFIRMATION.format("far", "2026-03-21"))["Ray"] == "unknown"
    )
    assert get_answers(ported_repo, DAILY_SAMPLING_CONFIG + CONFIRMATION.format("far", "2026-03-19"))["Ray"] == "yes"
    verdicts = get_verdicts(ported_repo, DAILY_SAMPLING_CONFIG + CONFIRMATION.format("far", "2026-03-19"))
    assert verdicts["far"] == ("yes", ShutdownConfirmed("the operator", date(2026, 3, 19)))


def test_confirmation_overrides_no_blocker_and_expires_when_minimum_rises(ported_repo):
    store_daily_snapshots([build_node("r", build_ray_labels())])
    confirmations = "".join(CONFIRMATION.format(name, "2026-03-03") for name in ("alpha", "beta", "kube"))
    ported_repo.commit({"k.yaml": build_kuberay_manifest(group="minReplicas: 4")})
    assert get_answers(ported_repo, confirmations) == {"Ray": "no", "alpha": "no", "beta": "unknown", "kube": "no"}
    ported_repo.commit({"k.yaml": build_kuberay_manifest()})
    assert get_answers(ported_repo, confirmations)["kube"] == "unknown"
    assert get_answers(ported_repo, CONFIRMATION.format("kube", "2026-03-05"))["kube"] == "yes"


def test_non_gcp_migration_gives_yes_without_snapshots(repo):
    repo.commit({"k.yaml": build_kuberay_manifest(), "job.py": "import ray"})
    repo.commit({"k.yaml": None, "job.py": ""})
    assert get_verdicts(repo)["Ray"] == ("unknown", ClustersUnobservable(("kube",)))
    assert get_answers(repo) == {"Ray": "unknown", "kube": "unknown"}
    assert get_answers(repo, CONFIRMATION.format("kube", "2026-03-03")) == {"Ray": "yes", "kube": "yes"}


def test_kuberay_minimum_blocks_and_helm_template_is_unknown(ported_repo):
    store_daily_snapshots()
    ported_repo.commit({"k8s/ray.yaml": build_kuberay_manifest(group="minReplicas: 4")})
    assert get_verdicts(ported_repo, DAILY_SAMPLING_CONFIG)["kube"][:2] == ("no", MinimumSizeAboveZero(4))
    assert get_answers(ported_repo, DAILY_SAMPLING_CONFIG)["Ray"] == "no"
    ported_repo.commit({"k8s/ray.yaml": None, "chart/ray.yaml": build_kuberay_manifest("'{{ .Release.Name }}'")})
    config = DAILY_SAMPLING_CONFIG + CONFIRMATION.format("kube", TODAY)
    assert get_answers(ported_repo, config)["Ray"] == "unknown"
    assert get_answers(ported_repo, config + CONFIRMATION.format("chart/ray.yaml", TODAY))["Ray"] == "yes"


def test_tpu_listing_does_not_clear_gpu_cluster(ported_repo):
    store_daily_snapshots(covers=[NODE])
    ported_repo.commit({"g.yaml": build_launcher_config("gpus", machine="machineType: a3-highgpu-8g")})
    verdicts = get_verdicts(ported_repo, DAILY_SAMPLING_CONFIG)
    assert verdicts["gpus"][:2] == ("unknown", NotListed("lab", INSTANCE, None))
    assert INSTANCE in verdicts["alpha"][1].idle_window.unlisted_types
    assert (
        ported_repo.load_migration(DAILY_SAMPLING_CONFIG, as_of=TODAY)
        .clusters.set_index("cluster")["running"]
        .isna()["gpus"]
    )


@pytest.mark.parametrize(
    ("machine", "expected_answer", "reason_type", "kind"),
    [
        (
            build_instance("stray", machine="ct6e-standard-4t-tpu"),
            "unknown",
            UnattributedMachinesRan,
            MachineKind.TPU_VM,
        ),
        (build_instance("stray", machine="a3-highgpu-8g"), "unknown", UnattributedMachinesRan, MachineKind.GPU_VM),
        (build_queued_resource("stray", "ACCEPTED"), "unknown", UnattributedMachinesRan, MachineKind.REQUEST),
        (
            build_queued_resource("ray-worker-manual-1", "WAITING_FOR_RESOURCES"),
            "no",
            UnassignedMachinesRan,
            MachineKind.REQUEST,
        ),
        (
            build_instance("ray-alpha-head-1-compute", machine="a3-highgpu-8g"),
            "no",
            ClusterMachinesRan,
            MachineKind.GPU_VM,
        ),
        (build_queued_resource("ray-worker-manual-1", "FAILED"), "yes", ReadyForShutdown, None),
        (build_instance("a-web-server"), "yes", ReadyForShutdown, None),
    ],
)
def test_machine_counts_against_every_candidate_cluster(ported_repo, machine, expected_answer, reason_type, kind):
    store_daily_snapshots([machine])
    verdicts = get_verdicts(ported_repo, DAILY_SAMPLING_CONFIG)
    answer, reason, *_ = verdicts["alpha"]
    assert (answer, type(reason)) == (expected_answer, reason_type)
    if kind:
        assert reason.machines == build_observation(machine["name"].rpartition("/")[2], kind=kind)
    assert verdicts["beta"][0] == "yes"


def test_zonal_listing_covers_only_its_zone(ported_repo):
    store_listing("2026-03-01", [build_node("r", build_ray_labels("beta"), zone=OTHER_ZONE)], covers=[NODE])
    listing = save_listing(
        [{"name": f"projects/lab/locations/{ZONE}/nodes/i", "state": "READY", "labels": IRIS_LABELS}], "zone.json"
    )
    for day in range(13, 21):
        import_saved_listing(Config(), [listing], build_march_time(day, 12), complete=True)
    migration = ported_repo.load_migration(DAILY_SAMPLING_CONFIG, as_of=TODAY)
    assert map_columns(migration.verdict, "subject", "answer") == {"Ray": "unknown", "alpha": "yes", "beta": "unknown"}
    assert set(migration.nodes["name"]) == {"r", "i"}
    assert (migration.share["nodes"].tolist()[-3:], migration.share["complete"].iloc[-1]) == ([1, 1, 0], False)


def test_project_number_matches_scope_only_after_id_is_associated(ported_repo):
    by_number = {"project": "222", "number": "222"}
    for day in range(13, 21):
        store_listing(f"2026-03-{day}", [build_node("i", IRIS_LABELS, **by_number)])
    config = DAILY_SAMPLING_CONFIG + "cloud.scopes = 'prod'"
    assert get_verdicts(ported_repo, config)["Ray"] == ("unknown", ScopeNotCovered("projects/prod"))
    assert list(ported_repo.load_migration(config, as_of=TODAY).nodes["project"]) == ["222"]
    store_listing(
        TODAY, [build_node("i", IRIS_LABELS, **by_number), build_instance("vm", project="prod", number="222")], hour=13
    )
    assert get_answers(ported_repo, config)["Ray"] == "yes"


@pytest.mark.parametrize("other_assets", [[], [build_node("i", IRIS_LABELS)]], ids=["alone", "in a wider listing"])
def test_snapshot_outside_scopes_is_excluded_and_reported(ported_repo, other_assets):
    store_daily_snapshots()
    trial_run = [build_node("r", build_ray_labels("trial"), project="sandbox", number="9"), *other_assets]
    store_listing("2026-03-14", trial_run, hour=3)
    config = DAILY_SAMPLING_CONFIG + "cloud.scopes = 'lab'"
    migration = ported_repo.load_migration(config, as_of=TODAY)
    assert (set(migration.verdict["answer"]), list(migration.nodes["name"])) == ({"yes"}, ["i"])
    assert list_gap_reasons(migration, "outside_scopes") == [ProjectsExcluded(("sandbox",))]
    store_listing(TODAY, trial_run, hour=3)
    assert get_verdicts(ported_repo, config)["Ray"] == ("unknown", InUseOutsideScopes("sandbox", "Ray"))


def test_examples_and_templates_are_skipped_unless_configured(repo):
    example_files = {
        "docs/a.yaml": build_ray_config(min_workers=4),
        "examples/b.yaml": build_ray_config("demo", min_workers=4),
    }
    test_files = {
        "lib/tests/test_c.py": "",
        "tests/conftest.py": "",
        "lib/tests/c.yaml": build_ray_config(min_workers=5),
        "tests/bad.yaml": build_ray_config(min_workers="many"),
    }
    repo.commit(
        {"a.yaml": build_ray_config(min_workers=4), "t.yaml": build_ray_config(min_workers='{{env["N"]}}')}
        | example_files
        | test_files
    )
    migration = repo.load_migration()
    assert (list(migration.capacity["floor"]), list(migration.clusters["cluster"]), len(migration.unread)) == (
        [4],
        ["alpha"],
        0,
    )
    skipped_paths = {path for gap in list_gap_reasons(migration, "skipped") for path in gap.paths}
    assert skipped_paths >= {*example_files, "lib/tests/c.yaml", "t.yaml"}
    assert list(repo.load_migration("cloud.old.files = ['*.yaml', 'examples/b.yaml']").capacity["floor"]) == [8]


def test_unparsable_new_file_does_not_affect_other_clusters(ported_repo):
    store_daily_snapshots()
    ported_repo.commit({"new.yaml": build_ray_config("new", min_workers="many")})
    assert get_answers(ported_repo, DAILY_SAMPLING_CONFIG) == {"Ray": "unknown", "alpha": "yes", "beta": "yes"}


def test_cluster_file_deletion_is_blocked_until_verdict_is_yes(repo):
    files = {"a.yaml": build_ray_config(), "again.yaml": build_ray_config(), "tests/a.yaml": build_ray_config()}
    repo.commit(files | {"b.yaml": build_ray_config("beta", min_workers=4, zone=OTHER_ZONE), "tests/test_a.py": ""})

    def list_blocked_paths():
        deletions = repo.load_migration(DAILY_SAMPLING_CONFIG + DELETION_STAGE, as_of=TODAY).deletions
        return set(deletions[deletions["held_by"] != ""]["path"])

    assert list_blocked_paths() == {"a.yaml", "again.yaml", "b.yaml"}
    store_daily_snapshots()
    assert list_blocked_paths() == {"b.yaml"}
    store_listing(TODAY, [build_node("r", build_ray_labels())], hour=13)
    assert list_blocked_paths() == {"a.yaml", "again.yaml", "b.yaml"}


def test_torn_down_cluster_is_reported_as_gone(ported_repo):
    store_sampled_days()
    store_listing(TODAY, [build_node("i", IRIS_LABELS)], hour=13)
    store_samples(
        list_sample_times_inclusive(5, build_march_time(20, 12), build_march_time(20, 13)),
        lambda _: [build_node("i", IRIS_LABELS)],
    )
    ported_repo.commit({"job.py": "import ray"})
    migration = ported_repo.load_migration(as_of=TODAY)
    assert map_columns(migration.clusters, "cluster", "condition") == {"alpha": "gone", "beta": "nothing running"}
    assert format_verdict(get_rows(migration, "verdict")).sentences[1:] == [
        "1 cluster can be shut down now: beta.",
        "1 cluster is already off: alpha.",
    ]
    assert list_action_reasons(migration, "cluster_gone") == [ShutDownClusters(("alpha",))]
    ported_repo.commit({"job.py": "", "a.yaml": None, "b.yaml": None})
    migration = ported_repo.load_migration(as_of=TODAY)
    assert (list(migration.verdict["answer"]), list(migration.verdict["is_gone"])) == (["yes"] * 3, [False, True, True])
    assert not {"switch_off", "idle_cluster", "cluster_gone"} & set(migration.actions["kind"])


def test_demo_reports_torn_down_clusters_as_gone():
    migration = fleet.load(demo=True, as_of="2026-04-24")
    conditions = migration.clusters.set_index("cluster")["condition"]
    # The manual workers that remain in big-run's zone could belong to any cluster there.
    assert (conditions["marin-big-run"], set(conditions[migration.clusters["zone"].to_numpy() != ZONE])) == (
        "running",
        {"gone"},
    )
    assert all(row.is_gone for row in get_rows(migration, "verdict") if row.answer == "yes")


@pytest.mark.parametrize("seed", range(6))
def test_verdict_is_sound_and_complete_for_random_sample_coverage(repo, tmp_path, seed):
    rng = random.Random(seed)
    repo.commit(
        {
            "a.yaml": build_launcher_config(),
            "g.yaml": build_launcher_config("gpus", machine="machineType: g2-standard-4"),
        }
    )
    outcomes = set()
    for trial_run in range(8):
        interval = rng.choice([5, 20, 60])
        last = build_march_time(20, 12) + timedelta(minutes=interval * rng.randrange(10))
        times = list_sample_times_inclusive(interval, last - timedelta(hours=30), last)
        created = last - timedelta(minutes=rng.uniform(0, 28 * 60))
        deleted = created + timedelta(minutes=interval * rng.choice([0, 0.3, 1.01, 3]))
        # Drop the samples within the machine's lifetime, or one at random, or none.
        lifetime_samples = [time for time in times[:-3] if created <= time <= deleted]
        dropped_samples = set(rng.choice([lifetime_samples, rng.sample(times[:-3], 1), [], []]))
        types = rng.choice([(NODE, INSTANCE), (NODE, INSTANCE), (NODE,), (INSTANCE,)])
        machines = {
            "alpha": build_node("r", build_ray_labels()),
            "gpus": build_instance("r", build_ray_labels("gpus"), "g2-standard-4"),
        }
        owner = rng.choice(list(machines))

        def list_records(time, created=created, deleted=deleted, machine=machines[owner], types=types):
            return [machine] if created < time < deleted and machine["assetType"] in types else []

        directory = tmp_path / f"trial{trial_run}"
        store_samples(set(times) - dropped_samples, list_records, types=types, directory=directory / "snapshots")
        listing = save_listing(list_records(last))
        store_config = Config(data_dir=directory / "snapshots")
        import_saved_listing(store_config, [listing], last, ["projects/lab"], types, complete=True, zones=["all"])
        config = f"cloud = {{ quiet_days = 1, read_every = {interval} }}"
        answers = map_columns(
            repo.load_migration(config, as_of=TODAY, data_dir=directory / "snapshots").verdict, "subject", "answer"
        )

        start = last - timedelta(days=1)
        if min(deleted, last) - max(created, start) > timedelta(minutes=interval):
            assert answers[owner] != "yes"
        for name, machine in machines.items():
            is_covered = machine["assetType"] in types and all(time < start for time in dropped_samples)
            is_idle = name != owner or deleted == created or deleted < start
            if is_covered and is_idle:
                assert answers[name] == "yes"
            if machine["assetType"] not in types:
                assert answers[name] == "unknown"
        outcomes.update(answers[name] for name in machines)
    assert {"yes", "unknown"} <= outcomes
