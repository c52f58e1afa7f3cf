"""The stored fields of Cloud Audit Logs entries, and saved logs. Requests and status messages are never stored."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from enum import StrEnum
from hashlib import blake2b
from typing import Any, NamedTuple

from fleet.cloud.assets import INSTANCE, NODE, QUEUED_RESOURCE, Asset, parse_timestamp
from fleet.cloud.sources.records import MALFORMED_RECORD_ERRORS, add_content
from fleet.cloud.sources.saved import SavedFile, read_records, translate_file_errors
from fleet.errors import UnreadableFileError


class Operation(StrEnum):
    CREATE = "create"
    START = "start"
    STOP = "stop"
    DELETE = "delete"
    PREEMPT = "preempt"


OPERATIONS_BY_METHOD = {
    method: operation
    for operation, tpu_methods, compute_methods in (
        (Operation.CREATE, ("Tpu.CreateNode", "Tpu.CreateQueuedResource"), ("insert", "bulkInsert")),
        (Operation.START, ("Tpu.StartNode", "nodes.restart"), ("start", "startWithEncryptionKey", "resume")),
        (Operation.STOP, ("Tpu.StopNode",), ("stop", "suspend", "guestTerminate")),
        (Operation.DELETE, ("Tpu.DeleteNode", "Tpu.DeleteQueuedResource"), ("delete",)),
        (Operation.PREEMPT, ("nodes.terminate",), ("preempted",)),
    )
    for method in (*tpu_methods, *(f"instances.{name}" for name in compute_methods))
}
"""Keyed by the last two segments of `methodName`, which omit the API version."""

# The name is missing where one request creates several machines, or fails before the name is validated.
_RESOURCE_NAME = re.compile(r"projects/([^/]+)/(?:locations|zones|regions)/([^/]+)(?:/\w+(?:/([^/]+))?)?$")
_ERROR_CODES = {
    3: "invalid request",
    5: "not found",
    6: "already exists",
    7: "permission denied",
    8: "resource exhausted",
}
# Stockouts and quota failures share the status code 8, so only the message distinguishes them.
_ERROR_PATTERNS = {"stockout": "(?i)capacity|RESOURCE_POOL_EXHAUSTED|stockout", "quota": "(?i)quota"}


class LogEntry(NamedTuple):
    """The fields are the columns of the stored format. Those from `labels` on have the same meaning as in `Asset`."""

    time: datetime
    type: str
    project: str
    location: str
    name: str  # The last segment of the resource name, or "" if the entry names no single resource.
    operation: Operation
    error: str | None = None
    principal: str | None = None
    operation_id: int | None = None  # A hash that is equal for all entries of one operation. None for a lone entry.
    is_last: bool = True
    labels: Sequence[tuple[str, str]] = ()
    accelerator: str | None = None
    machine_type: str | None = None
    gpu: str | None = None
    gpu_count: int | None = None
    provisioning: str | None = None
    requested_name: str | None = None
    requested_slices: int | None = None


REQUEST_FIELDS = LogEntry._fields[LogEntry._fields.index("labels") :]


def convert_entry(record: Any) -> LogEntry | None:
    """Convert a `LogEntry` in Google's JSON representation. Return None if it is not a machine's lifecycle event."""
    payload = record.get("protoPayload") or {}
    method = str(payload.get("methodName"))
    operation = OPERATIONS_BY_METHOD.get(".".join(method.split(".")[-2:]))
    if not operation or not ("tpu." in method or "compute.instances." in method):
        return None
    asset_type = INSTANCE if "compute." in method else QUEUED_RESOURCE if "QueuedResource" in method else NODE
    if not (match := _RESOURCE_NAME.search(payload["resourceName"])):
        raise UnreadableFileError(f"`{payload['resourceName']:.100}` is not the name of a TPU node or a VM")
    if not (time := parse_timestamp(record["timestamp"])):
        raise UnreadableFileError("the entry has no timestamp")
    # `logName` always has the project ID, whereas `resourceName` can have the number.
    project = str(record.get("logName", "")).partition("/logs/")[0].removeprefix("projects/") or match[1]
    location, name, flags = match[2], match[3] or "", record.get("operation") or {}
    error = _parse_error(payload.get("status") or {}, record.get("severity"))
    error = None if operation is Operation.PREEMPT else error
    key = flags.get("id") or (record.get("insertId"), time)
    digest = blake2b(repr((key, location, name, operation.value)).encode(), digest_size=7).digest()
    principal = (payload.get("authenticationInfo") or {}).get("principalEmail")
    is_last = bool(error or flags.get("last") or not flags.get("id") or operation is Operation.PREEMPT)
    entry = LogEntry(time, asset_type, project, location, name, operation, error, principal, int.from_bytes(digest))
    request = _parse_request(payload.get("request"), asset_type) if operation is Operation.CREATE else {}
    return entry._replace(is_last=is_last, **request)


def _parse_error(status: dict[str, Any], severity: str | None) -> str | None:
    if not (code := int(status.get("code") or 0)):
        return "error" if severity == "ERROR" else None
    matches = (label for label, pattern in _ERROR_PATTERNS.items() if re.search(pattern, str(status.get("message"))))
    return next(matches, None) or _ERROR_CODES.get(code, f"status {code}")


def _parse_request(request: Any, asset_type: str) -> dict[str, Any]:
    """Return the `REQUEST_FIELDS` of a create request. Its form is undocumented, so a malformed one is ignored."""
    with suppress(UnreadableFileError, *MALFORMED_RECORD_ERRORS):
        keys = ("node", "queuedResource", "queued_resource", "instanceProperties")
        asset = add_content(Asset("", asset_type), next(filter(None, map(request.get, keys)), request))
        names = (*map(request.get, ("nodeId", "node_id", "namePattern")), *request.get("perInstanceProperties", ()))
        asset = asset._replace(requested_name=asset.requested_name or next(map(str, filter(None, names)), None))
        return {field: getattr(asset, field) for field in REQUEST_FIELDS}
    return {}


def read_saved_log(file: SavedFile) -> Iterator[LogEntry]:
    """Yield the entries in the output of `gcloud logging read`, as JSON or YAML, or in a Cloud Storage sink's file."""
    with translate_file_errors(file):
        if not file.size:
            raise UnreadableFileError("it is empty, as a failed command leaves it. With --format=json, nothing is `[]`")
        for position, record in read_records(file, require_final_newline=True):
            with translate_file_errors(file, position):
                if not isinstance(record, dict) or "methodName" not in (record.get("protoPayload") or ()):
                    problem = "not an audit log entry, since it has no protoPayload.methodName"
                    raise UnreadableFileError(f"{problem}. Give the output of `gcloud logging read --format=json`")
                if entry := convert_entry(record):
                    yield entry
