import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml
from google.cloud.audit.audit_log_pb2 import AuditLog
from grpc import StatusCode

import fleet
from fleet.cloud.analysis import InventoryAnalysis
from fleet.cloud.assets import INSTANCE
from fleet.cloud.snapshots import list_snapshots
from fleet.cloud.sources import live
from fleet.cloud.sources.log_entries import Operation, convert_entry
from fleet.cloud.store import open_store
from tests.support.audit_logs import RAY_NODE, STOCKOUT, LoggingServer, build_job, build_operation
from tests.support.cloud import IRIS_LABELS, ZONE, build_asset, build_node, build_ray_config, build_ray_labels
from tests.support.commands import map_columns, run_fleet
from tests.support.samples import build_march_time

pytestmark = pytest.mark.filterwarnings("ignore::fleet.UnknownWarning")

NOW = datetime.now(UTC).replace(microsecond=0)
YESTERDAY = NOW - timedelta(days=1)
JOB_DURATION = timedelta(minutes=40)
MARCH_JOB = build_job(build_march_time(2, 10), build_march_time(2, 11))
MARCH_WINDOW = ("--since", "2026-03-01", "--at", "2026-03-05")


@pytest.fixture
def logging_server(asset_server, monkeypatch):
    server = LoggingServer()
    monkeypatch.setenv("FLEET_LOGGING_EMULATOR_HOST", server.host)
    asset_server.assets["projects/lab"] = [build_node("b", IRIS_LABELS)]
    write_config(40)
    yield server
    server.stop()


def write_config(age_days, scopes="'lab'"):
    started = (NOW - timedelta(days=age_days)).date()
    Path("fleet.toml").write_text(
        f"started = {started}\n[cloud]\nscopes = [{scopes}]\nquiet_days = 2\nread_every = 720"
    )


def run_backfill():
    return run_fleet("snapshot", "--backfill")


def load_log():
    return InventoryAnalysis(fleet.load().settings, datetime.now(UTC)).audit_log


def import_log(text, *arguments, status=0):
    Path("fleet.toml").write_text("[cloud]\nquiet_days = 7")
    Path("log.json").write_text(text)
    return run_fleet("snapshot", "--audit-log", "log.json", *arguments, status=status)


def test_backfill_pairs_entries_across_pages_and_drops_duplicates_and_other_methods(logging_server):
    job = build_job(YESTERDAY, YESTERDAY + JOB_DURATION, seconds=30)
    failed = build_operation("CreateNode", YESTERDAY + 2 * JOB_DURATION, "ray-beta-worker-1-tpu", status=STOCKOUT)
    logging_server.entries["projects/lab"] = [*job, *job, *build_operation("GetNode", YESTERDAY), *failed]
    run_backfill()
    assert fleet.load().events[["operation", "outcome", "cluster", "principal"]].values.tolist() == [
        ["create", "succeeded", "alpha", "ada@example.com"],
        ["delete", "succeeded", "alpha", "ada@example.com"],
        ["create", "failed", "beta", "ada@example.com"],
    ]
    assert list(fleet.load().events["error"].dropna()) == ["stockout"]
    stored = repr([pq.read_table(path).to_pylist() for path in Path("data/snapshots/events").iterdir()])
    assert RAY_NODE in stored
    assert "a-secret" not in stored
    assert STOCKOUT["message"] not in stored


@pytest.mark.parametrize(("age_days", "expected_days"), [(0, 5), (40, 40), (900, 400)])
def test_first_backfill_reads_from_migration_start_and_next_only_overlaps(logging_server, age_days, expected_days):
    write_config(age_days)
    run_backfill()
    [window] = load_log().windows["lab"]
    assert (window.end - window.start).days == expected_days
    logging_server.requests.clear()
    run_backfill()
    assert [since for since, _ in logging_server.list_windows()] == [window.end - timedelta(hours=1)]


@pytest.mark.parametrize(
    ("code", "advice"),
    [(StatusCode.PERMISSION_DENIED, "Grant"), (StatusCode.RESOURCE_EXHAUSTED, "again"), (StatusCode.INTERNAL, "again")],
)
def test_failure_on_later_page_covers_nothing_and_keeps_inventory(logging_server, monkeypatch, code, advice):
    monkeypatch.setattr(live, "_RETRY_TIMEOUT_SECONDS", 0)
    logging_server.entries["projects/lab"] = build_job(YESTERDAY, None)
    logging_server.fault = lambda request: (code, "no") if request.page_token else None
    assert "roles/logging.viewer" in run_backfill().stderr
    assert load_log().windows == {}
    assert advice in load_log().errors["lab"]
    assert list(fleet.load().nodes["name"]) == ["b"]
    logging_server.fault = lambda request: None
    run_backfill()
    assert (list(load_log().windows), load_log().errors) == (["lab"], {})


def test_exhausted_quota_is_retried(logging_server):
    logging_server.fault = lambda _: (StatusCode.RESOURCE_EXHAUSTED, "no") if len(logging_server.requests) < 2 else None
    run_backfill()
    assert (list(load_log().windows), load_log().errors) == (["lab"], {})


def test_unregistered_status_details_are_ignored(logging_server):
    def add_details(page):
        for entry in page.entries:
            entry.proto_payload.Unpack(audit := AuditLog())
            audit.status.details.add(type_url="type.googleapis.com/unknown.Type")
            entry.proto_payload.Pack(audit)

    logging_server.entries["projects/lab"] = build_operation("CreateNode", YESTERDAY, status=STOCKOUT)
    logging_server.edit_page = add_details
    run_backfill()
    assert list(fleet.load().events["error"]) == ["stockout"]


def test_folder_scope_reads_log_of_project_without_machines(logging_server, asset_server):
    write_config(3, "'folders/9'")
    project = build_asset("cloudresourcemanager.googleapis.com/Project", "", {}, project="222", number="222")
    asset_server.assets["folders/9"] = [build_node("b", IRIS_LABELS), project]
    run_backfill()
    assert set(load_log().windows) == {"lab", "222"}


def test_no_log_is_read_with_only_asset_emulator(logging_server, monkeypatch):
    monkeypatch.delenv("FLEET_LOGGING_EMULATOR_HOST")
    run_backfill()
    assert load_log().files == []


@pytest.mark.parametrize(
    ("project", "entries", "expected"),
    [
        ("lab", [], "yes"),
        ("other", build_job(YESTERDAY, YESTERDAY + JOB_DURATION, project="other"), "no"),
        ("lab", build_operation("CreateNode", YESTERDAY, status=STOCKOUT), "no"),
        ("other", None, "unknown"),
    ],
    ids=["idle", "short job", "failed create", "denied"],
)
def test_default_verdict_rests_on_log(logging_server, asset_server, repo, project, entries, expected):
    repo.commit({"alpha.yaml": build_ray_config(), "app.py": "import ray"})
    repo.commit({"app.py": ""})
    code = f"code = {{repo = '{repo.path}', targets = 'ray'}}\n[cloud]\nscopes = ['lab', 'other']\nquiet_days = 2\n"
    Path("fleet.toml").write_text(f"started = {YESTERDAY.date()}\n{code}read_every = 720")
    logging_server.entries[f"projects/{project}"] = entries or []
    denied = [f"projects/{project}"] if entries is None else []
    logging_server.fault = lambda request: request.resource_names[0] in denied and (StatusCode.PERMISSION_DENIED, "no")
    run_backfill()
    # The long sampling interval only shortens the backfill.
    Path("fleet.toml").write_text(code)
    assert next(iter(map_columns(fleet.load().verdict, "subject", "answer").values())) == expected


@pytest.mark.parametrize(
    "text",
    [json.dumps(MARCH_JOB[::-1]), "\n".join(map(json.dumps, MARCH_JOB)), yaml.safe_dump_all(MARCH_JOB)],
    ids=["newest first", "JSON Lines", "YAML"],
)
def test_saved_log_is_stored_once_and_is_not_a_snapshot(text):
    import_log(text, *MARCH_WINDOW)
    assert import_log(text, *MARCH_WINDOW).stderr.startswith("Already had 4 ")
    assert load_log().windows == {"lab": [(build_march_time(1), build_march_time(5))]}
    assert list(fleet.load().events["time"]) == [build_march_time(2, 10), build_march_time(2, 11)]
    assert list_snapshots(open_store(Path("data/snapshots"))) == []


@pytest.mark.parametrize(
    ("text", "arguments", "expected"),
    [
        (json.dumps(MARCH_JOB), (), "--since"),
        (json.dumps(MARCH_JOB), ("--since", "2026-03-06", "--at", "2026-03-05"), "earlier than --at"),
        (json.dumps(MARCH_JOB), (*MARCH_WINDOW, "--scope", "projects/other"), "entries of lab"),
        (json.dumps(MARCH_JOB), (*MARCH_WINDOW, "--scope", "folders/9"), "--scope projects/ID"),
        (json.dumps(MARCH_JOB)[:-40], MARCH_WINDOW, "cut off"),
        (json.dumps([build_node("a")]), MARCH_WINDOW, "not an audit log entry"),
        ("[]", MARCH_WINDOW, "--scope projects/ID"),
        ("", MARCH_WINDOW, "empty"),
    ],
    ids=["no window", "reversed window", "other project", "folder", "truncated", "inventory", "no project", "no bytes"],
)
def test_ambiguous_saved_log_is_rejected(text, arguments, expected):
    assert expected in import_log(text, *arguments, status=2).stderr
    assert not Path("data").exists()


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("beta.compute.instances.insert", Operation.CREATE),
        ("v1.compute.instances.resume", Operation.START),
        ("compute.instances.guestTerminate", Operation.STOP),
        ("compute.instances.preempted", Operation.PREEMPT),
    ],
)
def test_compute_entry_with_status_message_is_not_a_failure(method, expected):
    request = {"machineType": "zones/z/machineTypes/a2-highgpu-1g", "labels": [{"key": "team", "value": "vision"}]}
    payload = {"methodName": method, "resourceName": f"projects/111/zones/{ZONE}/instances/vm", "request": request}
    entry = convert_entry(MARCH_JOB[0] | {"protoPayload": payload | {"status": {"message": "Done."}}})
    assert entry[1:7] == (INSTANCE, "lab", ZONE, "vm", expected, None)
    assert list(entry.labels) == ([("team", "vision")] if expected is Operation.CREATE else [])


def test_failed_bulk_insert_is_attributed_by_its_request():
    request = {"namePattern": "gpu-##", "instanceProperties": {"labels": build_ray_labels()}}
    payload = {"methodName": "v1.compute.instances.bulkInsert", "resourceName": f"projects/lab/zones/{ZONE}/instances"}
    payload |= {"request": request, "status": {"code": 8, "message": "QUOTA_EXCEEDED"}}
    import_log(json.dumps([MARCH_JOB[0] | {"protoPayload": payload}]), *MARCH_WINDOW)
    assert fleet.load().events[["name", "cluster", "error"]].values.tolist() == [["gpu-##", "alpha", "quota"]]
