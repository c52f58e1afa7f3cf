"""Synthetic audit log entries in Google's JSON representation, and Cloud Logging's ListLogEntries on loopback."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path

import grpc
from google.cloud.audit import audit_log_pb2  # noqa: F401  Registers the payload's type.
from google.cloud.logging_v2.types import ListLogEntriesRequest, ListLogEntriesResponse

from fleet.cloud.events import LogCoverage, store_log
from fleet.cloud.sources.log_entries import convert_entry
from fleet.cloud.store import open_store
from tests.support.cloud import ZONE

RAY_NODE = "ray-alpha-worker-1a2b3c4d-tpu"
STOCKOUT = {"code": 8, "message": f'There is no more capacity in the zone "{ZONE}"'}


def build_operation(method, time, name=RAY_NODE, *, status=None, request=None, project="lab", seconds=0):
    """Returns the first and the last entry of a Cloud TPU operation that takes `seconds`."""
    collection = "queuedResources" if "Queued" in method else "nodes"
    payload = {
        "@type": "type.googleapis.com/google.cloud.audit.AuditLog",
        "methodName": method if "." in method else f"google.cloud.tpu.v2alpha1.Tpu.{method}",
        "resourceName": f"projects/{project}/locations/{ZONE}/{collection}/{name}",
        "authenticationInfo": {"principalEmail": "ada@example.com"},
    }
    return [
        {
            "insertId": f"{flag}-{method}-{name}",
            "logName": f"projects/{project}/logs/cloudaudit.googleapis.com%2Factivity",
            "timestamp": (time + timedelta(seconds=delay)).isoformat(),
            "operation": {"id": f"{method}-{name}-{time}", "producer": "tpu.googleapis.com", flag: True},
            "protoPayload": payload | fields,
        }
        for flag, delay, fields in (
            ("first", 0, {"request": request or {}}),
            ("last", seconds, {"status": status or {}}),
        )
    ]


def build_job(start, end, name=RAY_NODE, labels=None, **fields):
    """Returns the entries of a v4-8 node's create and, unless `end` is None, its delete."""
    request = {"node": {"accelerator_type": "v4-8", "labels": labels or {}, "metadata": {"ssh-keys": "a-secret"}}}
    create = build_operation("CreateNode", start, name, request=request, **fields)
    return [*create, *(build_operation("DeleteNode", end, name, **fields) if end else ())]


def store_records(since, until, records, project="lab"):
    store = open_store(Path("data/snapshots").absolute())
    store_log(store, LogCoverage((project,), since, until), filter(None, map(convert_entry, records)))


class LoggingServer:
    """Serves an empty page before each page of entries, and applies only the filter's timestamps."""

    def __init__(self):
        self.entries = {}
        self.requests = []
        self.fault = lambda request: None
        """May return a status code and a message."""
        self.edit_page = lambda page: None
        method = grpc.unary_unary_rpc_method_handler(
            self._list_entries, ListLogEntriesRequest.deserialize, ListLogEntriesResponse.serialize
        )
        handler = grpc.method_handlers_generic_handler("google.logging.v2.LoggingServiceV2", {"ListLogEntries": method})
        self._server = grpc.server(ThreadPoolExecutor(2), [handler])
        self.host = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()

    def list_windows(self):
        return [parse_window(request) for request in self.requests if not request.page_token]

    def _list_entries(self, request, context):
        self.requests.append(request)
        if fault := self.fault(request):
            context.abort(*fault)
        since, until = parse_window(request)
        entries = self.entries.get(request.resource_names[0], [])
        entries = [entry for entry in entries if since <= datetime.fromisoformat(entry["timestamp"]) <= until]
        offset = int(request.page_token or 0)
        page_entries = entries[offset - 1 : offset + 1] if offset % 2 else []
        token = str(offset + 1) if offset < len(entries) else ""
        page = ListLogEntriesResponse.from_json(json.dumps({"entries": page_entries, "nextPageToken": token}))
        self.edit_page(ListLogEntriesResponse.pb(page))
        return page


def parse_window(request):
    return tuple(map(datetime.fromisoformat, re.findall(r'timestamp[<>]="([^"]+)"', request.filter)))
