"""The Cloud Logging client for the Admin Activity and System Event audit logs."""

import os
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from google.api_core import exceptions
from google.auth.exceptions import GoogleAuthError
from google.cloud.audit.audit_log_pb2 import AuditLog  # type: ignore[import-untyped]
from google.cloud.logging_v2.services.logging_service_v2 import LoggingServiceV2Client
from google.cloud.logging_v2.types import ListLogEntriesRequest
from google.logging.type.log_severity_pb2 import LogSeverity  # type: ignore[import-untyped]
from google.protobuf.json_format import MessageToDict

from fleet.cloud.sources.live import ACCESS_ERRORS, ASSET_EMULATOR_VARIABLE, Pager, create_client
from fleet.cloud.sources.log_entries import OPERATIONS_BY_METHOD, LogEntry, convert_entry
from fleet.errors import FleetError, UnreadableFileError

LOGGING_EMULATOR_VARIABLE = "FLEET_LOGGING_EMULATOR_HOST"

_MAX_CALLS_PER_MINUTE = 55  # The quota is 60 calls per minute.
_LOG_FILTER = 'log_id("cloudaudit.googleapis.com/activity") OR log_id("cloudaudit.googleapis.com/system_event")'
_METHOD_FILTER = " OR ".join(f'"{method}"' for method in OPERATIONS_BY_METHOD)


class LogReadError(FleetError):
    def __init__(self, project: str, error: Exception) -> None:
        cause = error.cause if isinstance(error, exceptions.RetryError) else error
        detail = str(getattr(cause, "message", cause)).partition("\n")[0].rstrip(".")
        fix = "Run the backfill again; it needs roles/logging.viewer."
        if isinstance(cause, ACCESS_ERRORS):
            fix = f"Grant roles/logging.viewer on projects/{project}."
        super().__init__(f"The audit log of {project} could not be read ({detail:.200}). {fix}")


def is_log_enabled() -> bool:
    """Return False if only the inventory is emulated, so that a test setup never reads a real project's log."""
    return bool(os.environ.get(LOGGING_EMULATOR_VARIABLE) or not os.environ.get(ASSET_EMULATOR_VARIABLE))


class AuditLogClient:
    def __init__(self, quota_project: str | None = None) -> None:
        client = create_client(LoggingServiceV2Client, LOGGING_EMULATOR_VARIABLE, quota_project)
        self._pager = Pager(client.list_log_entries, LOGGING_EMULATOR_VARIABLE, _MAX_CALLS_PER_MINUTE)

    def list_entries(self, project: str, since: datetime, until: datetime) -> Iterator[LogEntry]:
        """Yield the machine lifecycle entries of `project` from `since` to `until`, or raise `LogReadError`."""
        window = f'timestamp>="{since:%FT%TZ}" AND timestamp<="{until:%FT%TZ}"'
        query = f"({_LOG_FILTER}) AND protoPayload.methodName:({_METHOD_FILTER}) AND {window}"
        request = ListLogEntriesRequest(resource_names=[f"projects/{project}"], filter=query, page_size=1000)
        try:
            for page in self._pager.list_pages(request):
                for entry in filter(None, map(_convert_message, page.entries)):
                    if since <= entry.time <= until:
                        # `project` may be a number, and the entries must have the same name as their window.
                        yield entry._replace(project=project)
        except (exceptions.GoogleAPIError, GoogleAuthError, UnreadableFileError) as error:
            raise LogReadError(project, error) from error


def _convert_message(message: Any) -> LogEntry | None:
    """Convert only the needed fields, because `MessageToDict` raises on an unregistered type in `status.details`."""
    audit = AuditLog()
    message.proto_payload.Unpack(audit)
    payload = {
        "methodName": audit.method_name,
        "resourceName": audit.resource_name,
        "status": {"code": audit.status.code, "message": audit.status.message},
        "authenticationInfo": {"principalEmail": audit.authentication_info.principal_email or None},
        "request": MessageToDict(audit.request),
    }
    record = {"protoPayload": payload, "insertId": message.insert_id, "timestamp": message.timestamp.ToDatetime(UTC)}
    severity = "ERROR" if message.severity >= LogSeverity.ERROR else None
    return convert_entry(record | {"severity": severity, "operation": MessageToDict(message.operation)})
