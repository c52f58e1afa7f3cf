"""Listings and cluster files that omit information must not produce a false `yes` or a passing check."""

import hashlib
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

import fleet
from fleet.checks.cloud_checks import LastDayShare
from fleet.cli.snapshot import format_capture_result
from fleet.cloud.assets import INSTANCE, NODE
from fleet.cloud.capture import capture_live, import_saved_listing
from fleet.config.file import Config
from tests.support.cloud import (
    FIREWALL,
    IRIS_LABELS,
    ZONE,
    build_firewall,
    build_instance,
    build_node,
    build_ray_labels,
    merge_resource_data,
    save_listing,
    store_listing,
)
from tests.support.clusters import build_launcher_config
from tests.support.completed_migration import (
    DAILY_SAMPLING_CONFIG,
    OTHER_ZONE,
    TODAY,
    commit_ported_project,
    store_daily_snapshots,
    store_sampled_days,
)
from tests.support.rows import get_rows
from tests.support.samples import build_march_time, list_sample_times_inclusive, store_samples
from tests.support.verdicts import get_answers, list_gap_reasons

pytestmark = pytest.mark.filterwarnings("ignore::fleet.UnknownWarning")

CONFIRMATION = "[[cloud.switched_off]]\ncluster = '{}'\nby = 'the operator'\non = 2026-03-19\n"
SHARE_STAGE = "[[stages]]\nid = 1\ntitle = 'Move'\nchecks = [{ share_below = 0.05 }]\n"
HEAD = build_instance("ray-alpha-head-1-compute")


def commit_completed_migration(repo, files):
    repo.commit(files | {"job.py": "import ray"})
    repo.commit({"job.py": ""})


def get_daily_answers(repo, config=""):
    return get_answers(repo, DAILY_SAMPLING_CONFIG + config)


@pytest.mark.parametrize(("last_start", "answer"), [(lambda day: day, "no"), (lambda day: 10, "yes")])
def test_stopped_vm_is_dated_by_its_last_stop_timestamp(repo, last_start, answer):
    commit_completed_migration(repo, {"a.yaml": build_launcher_config(machine="machineType: a2-highgpu-1g")})
    worker = merge_resource_data(build_instance("w", build_ray_labels(), "a2-highgpu-1g"), status="TERMINATED")
    store_daily_snapshots(
        on_day=lambda day: [
            merge_resource_data(worker, lastStopTimestamp=f"2026-03-{last_start(day)}T01:00:00.000-07:00")
        ]
    )
    assert get_daily_answers(repo)["alpha"] == answer


def test_unattributed_vm_without_machine_type_may_have_gpus(repo):
    commit_completed_migration(repo, {"a.yaml": build_launcher_config(machine="machineType: a2-highgpu-1g")})
    store_daily_snapshots([merge_resource_data(build_instance("box"), machineType=None)])
    assert get_daily_answers(repo)["alpha"] == "unknown"
    assert get_daily_answers(repo, "cloud.known = [{ names = 'box', unrelated = 'a bastion' }]")["alpha"] == "yes"


T4 = "machineType: n1-standard-8, guestAccelerators: [{acceleratorType: nvidia-tesla-t4, acceleratorCount: 1}]"


def store_daily_csv(*vms):
    """Each of `vms` is a tuple `(name, labels, machine_type)`."""
    link = f"https://www.googleapis.com/compute/v1/projects/lab/zones/{ZONE}/instances"
    rows = [f"{name},{link}/{name},RUNNING,{labels},{machine}\n" for name, labels, machine in vms]
    Path("vms.csv").write_text("".join(["name,selfLink,status,labels,machineType\n", *rows]))
    for day in range(13, 21):
        import_saved_listing(Config(), [Path("vms.csv").absolute()], build_march_time(day, 12), complete=True)


@pytest.mark.parametrize(
    ("machine", "answer"), [("n1-standard-8", "unknown"), ("custom-4-15360", "unknown"), ("n2-standard-8", "yes")]
)
def test_csv_cannot_rule_out_gpus_on_unattributed_n1_vm(repo, machine, answer):
    commit_completed_migration(repo, {"a.yaml": build_launcher_config(machine=T4)})
    store_daily_csv(("box", "", machine))
    assert get_daily_answers(repo)["alpha"] == answer
    assert get_daily_answers(repo, "cloud.known = [{ names = 'box', unrelated = 'a bastion' }]")["alpha"] == "yes"


@pytest.mark.parametrize(("as_format_1", "answer"), [(False, "yes"), (True, "unknown")])
def test_full_record_rules_out_gpus_on_n1_vm_but_format_1_does_not(repo, as_format_1, answer):
    commit_completed_migration(repo, {"a.yaml": build_launcher_config(machine=T4)})
    store_daily_snapshots(
        [merge_resource_data(build_instance("box", machine="n1-standard-8"), scheduling={"preemptible": False})]
    )
    for path in Path("data/snapshots").iterdir() if as_format_1 else ():
        table = pq.read_table(path)
        header = json.dumps(json.loads(table.schema.metadata[b"fleet"]) | {"version": 1})
        metadata = {"fleet": header, "fleet_sha256": hashlib.sha256(header.encode()).hexdigest()}
        pq.write_table(table.select(range(11)).replace_schema_metadata(metadata), path)
    assert get_daily_answers(repo)["alpha"] == answer


@pytest.mark.parametrize(("head", "answer"), [(T4, "no"), ("machineType: n1-standard-8", "yes")])
def test_cluster_file_determines_gpus_of_n1_head_in_csv(repo, head, answer):
    commit_completed_migration(
        repo, {"a.yaml": build_launcher_config(machine=T4).replace("machineType: n2-standard-8", head)}
    )
    store_daily_csv(("ray-alpha-head-1-compute", "ray-cluster-name=alpha", "n1-standard-8"))
    assert get_daily_answers(repo)["alpha"] == answer


@pytest.mark.parametrize("labels", ["", "ray-cluster-name=alpha"])
@pytest.mark.parametrize(("machine", "passed"), [("n1-standard-8", [None]), ("n2-standard-8", [True])])
def test_gpu_share_check_is_unknown_while_a_vm_may_have_gpus(repo, labels, machine, passed):
    commit_completed_migration(repo, {"a.yaml": build_launcher_config(machine=T4)})
    store_daily_csv(("new", "iris-main-managed=true", "a2-highgpu-1g"), ("box", labels, machine))
    checks = repo.load_migration(DAILY_SAMPLING_CONFIG + SHARE_STAGE, as_of=TODAY).checks
    assert checks["passed"].to_numpy(object, na_value=None).tolist() == passed


@pytest.mark.parametrize(("status", "answer"), [("RUNNING", "unknown"), ("TERMINATED", "yes")])
def test_running_head_of_workerless_cluster_gives_unknown(repo, status, answer):
    commit_completed_migration(repo, {"a.yaml": build_launcher_config().replace("max_workers: 100", "max_workers: 0")})
    store_daily_snapshots([merge_resource_data(HEAD, status=status)])
    assert get_daily_answers(repo)["alpha"] == answer


def test_cluster_drained_to_its_head_gives_yes(repo):
    commit_completed_migration(repo, {"a.yaml": build_launcher_config()})
    repo.commit({"a.yaml": build_launcher_config().replace("max_workers: 100", "max_workers: 0")})
    store_daily_snapshots([HEAD])
    assert get_daily_answers(repo)["alpha"] == "yes"


@pytest.mark.parametrize(
    ("provider", "answer"),
    [
        ("type: aws", "unknown"),
        ("type: '{{CLOUD}}'", "unknown"),
        ("type: gcp, project_id: elsewhere", "unknown"),
        ("type: gcp, project_id: lab", "yes"),
        ("type: gcp, project_id: '{{PROJECT}}'", "yes"),
    ],
)
def test_template_for_unobserved_location_requires_confirmation(repo, provider, answer):
    commit_completed_migration(
        repo,
        {"a.yaml": build_launcher_config(), "b.yaml": build_launcher_config("'{{NAME}}'", provider, min_workers=3)},
    )
    store_daily_snapshots()
    assert get_daily_answers(repo)["Ray"] == answer
    assert get_daily_answers(repo, CONFIRMATION.format("b.yaml"))["Ray"] == "yes"


@pytest.mark.parametrize(
    ("path", "text", "answer"),
    [
        (
            "b.json",
            json.dumps(yaml.safe_load(build_launcher_config("beta", "type: aws", min_workers=3)), indent=2),
            "no",
        ),
        ("b.json", json.dumps(yaml.safe_load(build_launcher_config("beta", "type: aws"))), "unknown"),
        ("b.yaml.j2", build_launcher_config("{{ name }}", "type: aws", min_workers=3), "unknown"),
        ("schema.json", json.dumps({"properties": {"cluster_name": {}, "available_node_types": {}}}), "yes"),
    ],
)
def test_cluster_file_is_detected_as_json_or_jinja_template(repo, path, text, answer):
    commit_completed_migration(repo, {"a.yaml": build_launcher_config(), path: text})
    store_daily_snapshots()
    assert get_daily_answers(repo)["Ray"] == answer


def test_changing_project_id_does_not_clear_previous_project(repo):
    commit_completed_migration(
        repo, {"a.yaml": build_launcher_config(provider="type: gcp, project_id: prod", min_workers=2)}
    )
    repo.commit({"a.yaml": build_launcher_config()})
    store_daily_snapshots()
    assert get_daily_answers(repo)["alpha"] == "unknown"
    assert get_daily_answers(repo, CONFIRMATION.format("alpha"))["alpha"] == "yes"


@pytest.mark.parametrize(("last_day", "passed"), [(19, False), (18, True)])
def test_share_check_includes_samples_between_snapshots(repo, last_day, passed):
    commit_ported_project(repo)
    store_sampled_days(
        range(17, 21),
        between=lambda time: [build_node("w", build_ray_labels())] * (15 <= time.hour < 23 and time.day <= last_day),
    )
    [check] = get_rows(repo.load_migration(SHARE_STAGE, as_of=TODAY), "checks")
    assert check.passed == passed
    assert isinstance(check.evidence, LastDayShare) != passed
    assert check.evidence.share == pytest.approx(0 if passed else 0.25, abs=0.0005)


@pytest.mark.parametrize(("first_day", "status"), [(13, "done"), (19, "unknown")])
def test_share_check_passes_for_empty_inventory_after_idle_period(repo, first_day, status):
    commit_completed_migration(repo, {"a.yaml": build_launcher_config()})
    for day in range(first_day, 21):
        store_listing(f"2026-03-{day}", [], scopes=["projects/lab"])
    assert list(repo.load_migration(DAILY_SAMPLING_CONFIG + SHARE_STAGE, as_of=TODAY).stages["status"]) == [status]


def test_resource_with_truncated_labels_remains_present(repo):
    commit_completed_migration(repo, {})
    rule = merge_resource_data(build_firewall("f"), labels={"old": "yes"})
    store_listing("2026-03-19", [rule])
    store_listing("2026-03-20", [build_firewall("f") | {"assetExceptions": [{"exceptionType": "TRUNCATION"}]}])
    migration = repo.load_migration(
        f"cloud.leftovers = [{{ group = 'rules', type = '{FIREWALL}', labels = 'old' }}]", as_of=TODAY
    )
    assert list(migration.leftovers["present"]) == [True]


@pytest.mark.parametrize("record", [build_node("cut"), build_instance("cut")])
@pytest.mark.parametrize("content", [{}, {"name": "cut"}])
def test_live_record_without_content_is_a_gap(asset_server, record, content):
    asset_server.assets["projects/lab"] = [build_node("i", IRIS_LABELS), record | {"resource": {"data": content}}]
    [stored] = capture_live(Config(), ["projects/lab"])
    assert stored.snapshot.coverage.truncated == ((record["assetType"], "lab", ZONE),)
    [gap] = list_gap_reasons(fleet.load(data_dir="data/snapshots"), "truncated")
    assert gap.asset_type == record["assetType"]


def test_backfill_without_repository_samples_entire_scope(asset_server):
    asset_server.assets["folders/9"] = [build_node("w", build_ray_labels(), project="seen")]
    config = Config.model_validate({"cloud": {"scopes": "folders/9", "read_every": 720, "quiet_days": 1}})
    coverages = [stored.snapshot.coverage for stored in capture_live(config, backfill=True)]
    assert {coverage.scopes for coverage in coverages if coverage.series} == {("folders/9",)}


def test_empty_listing_requires_explicit_zones():
    store_listing(
        "2026-03-19", [build_node("near", build_ray_labels()), build_node("far", build_ray_labels(), zone=OTHER_ZONE)]
    )

    def store_empty(hour, zones, other_listings=()):
        import_saved_listing(
            Config(),
            [save_listing([]), *other_listings],
            build_march_time(20, hour),
            ["projects/lab"],
            [NODE],
            complete=True,
            zones=zones,
        )
        return list(fleet.load(data_dir="data/snapshots", as_of=TODAY).nodes["name"])

    for other_listings in ([], [save_listing([build_instance("web")], "instances.json")]):
        with pytest.raises(fleet.FleetError, match="--zone all"):
            store_empty(1, [], other_listings)
    assert store_empty(2, [ZONE]) == ["far"]
    assert store_empty(3, ["all"]) == []


def store_csv(text):
    Path("a.csv").write_text(text)
    return import_saved_listing(Config(), [Path("a.csv").absolute()], build_march_time(20), complete=True)


@pytest.mark.parametrize("last_column", ["state", "labels", "acceleratorType"])
def test_csv_truncated_within_row_is_never_complete(last_column):
    cells = {"state": "READY", "labels": "ray-cluster-name=alpha;ray-node-type=worker", "acceleratorType": "v4-128"}
    columns = sorted(cells, key=last_column.__eq__)
    rows = [",".join([build_node(name)["name"], *map(cells.get, columns)]) for name in "ab"]
    text = "\n".join([",".join(["name", *columns]), *rows])
    assert store_csv(text).snapshot.coverage.complete
    for truncated_length in range(1, len(cells[last_column]) + 1):
        try:
            stored = store_csv(text[:-truncated_length])
        except fleet.FleetError:
            continue
        assert not stored.snapshot.coverage.complete
        assert "may be cut off in its last field" in format_capture_result(stored)


def test_terminated_spot_vm_counts_as_preempted():
    spot = merge_resource_data(
        build_instance("w", build_ray_labels(), "a2-highgpu-1g"), scheduling={"provisioningModel": "SPOT"}
    )
    stopped = merge_resource_data(spot, status="TERMINATED")
    store_samples(
        list_sample_times_inclusive(60, build_march_time(19), build_march_time(19, 23)),
        lambda time: [spot if time.hour < 9 else stopped],
        types=[INSTANCE],
    )
    assert list(fleet.load(data_dir="data/snapshots", as_of=TODAY).preemptions["preempted"]) == [1]


def test_first_samples_of_backfill_are_not_extrapolated_to_full_day():
    store_samples(
        list_sample_times_inclusive(5, build_march_time(19), build_march_time(19, 0, 10)),
        lambda time: [build_node("w", build_ray_labels())],
    )
    [row] = fleet.load(data_dir="data/snapshots", as_of=TODAY).usage.itertuples()
    assert (row.chip_hours, row.hours_covered, row.step_minutes) == (1, 0.25, 5)


def test_usage_keeps_gpu_and_tpu_hours_separate():
    store_listing(
        "2026-03-19", [build_node("t", build_ray_labels()), build_instance("g", build_ray_labels(), "a3-highgpu-8g")]
    )
    usage = fleet.load(data_dir="data/snapshots", as_of=TODAY).usage
    assert usage[["chip_hours", "other_chip_hours"]].sum().tolist() == [4 * 24, 8 * 24]
