"""A BigQuery REST emulator on loopback. sqlglot translates each query, and DuckDB executes it."""

import json
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import duckdb
import sqlglot
from sqlglot import exp

TABLE = "audit.inventory.assets"
BYTES_PER_ROW = 1 << 20

_TYPES = {"VARCHAR": "STRING", "TIMESTAMP WITH TIME ZONE": "TIMESTAMP", "BOOLEAN": "BOOLEAN", "BIGINT": "INTEGER"}
_COLUMNS = """
    name VARCHAR, asset_type VARCHAR, resource STRUCT(data VARCHAR, location VARCHAR), ancestors VARCHAR[],
    update_time TIMESTAMPTZ, asset_exceptions STRUCT(exception_type VARCHAR)[], readTime TIMESTAMPTZ,
    requestTime TIMESTAMPTZ
"""


class BigQueryServer:
    def __init__(self):
        self.database = duckdb.connect(config={"autoinstall_known_extensions": False})
        self.database.execute(f"SET GLOBAL TimeZone = 'UTC'; CREATE TABLE assets ({_COLUMNS})")
        self.partitioned_by = "readTime"
        self.page_size = 3
        self.queries = []
        """The configuration of each job, dry runs included."""
        self.sent = []
        """Each page of rows that was returned."""
        self.fault = lambda path: None
        """May return `(status, reason, message)`, or "drop" to close the connection."""
        self._jobs = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"owner": self}))
        self.host = f"127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def append_export(self, assets, read_time, requested=None):
        """Appends `assets`, given in the ListAssets format, as the rows of an export."""
        for asset in assets:
            content = asset.get("resource", {}).get("data")
            resource = {"data": content and json.dumps(content), "location": None}
            exceptions = [{"exception_type": "TRUNCATION"} for _ in asset.get("assetExceptions", ())]
            row = asset["name"], asset["assetType"], resource, asset["ancestors"], None, exceptions
            self.database.execute(
                "INSERT INTO assets VALUES (?, ?, ?, ?, ?, ?, ?, ?)", [*row, read_time, requested or read_time]
            )

    def get_response(self, path, parameters, body):
        *_, collection, name = path.split("/")
        if name == "jobs":
            return self._start_job(body)
        if collection == "tables":
            return self._describe_table() if name == "assets" else None
        return self._jobs[name]["job"] if collection == "jobs" else self._get_page(name, parameters)

    def _describe_table(self):
        relation = self.database.cursor().table("assets")
        reference = dict(zip(("projectId", "datasetId", "tableId"), TABLE.split("."), strict=True))
        partitioning = (
            {"timePartitioning": {"type": "DAY", "field": self.partitioned_by}} if self.partitioned_by else {}
        )
        return {"tableReference": reference, "location": "EU", "schema": _build_schema(relation)} | partitioning

    def _start_job(self, job):
        configuration = job["configuration"]
        self.queries.append(configuration)
        values = {
            parameter["name"]: _read_parameter(parameter) for parameter in configuration["query"]["queryParameters"]
        }
        tree = sqlglot.parse_one(configuration["query"]["query"], "bigquery")
        for table in tree.find_all(exp.Table):
            if table.db:
                table.replace(exp.to_table(table.name))
        cursor = self.database.cursor()
        job["status"] = {"state": "DONE"}
        job["statistics"] = {"query": {"totalBytesProcessed": str(self._count_rows_read(values) * BYTES_PER_ROW)}}
        if not configuration.get("dryRun"):
            result = cursor.sql(tree.sql("duckdb"), params=values)
            self._jobs[job["jobReference"]["jobId"]] = {
                "job": job,
                "schema": _build_schema(result),
                "rows": result.to_arrow_table(),
            }
        return job

    def _count_rows_read(self, values):
        """Partitions are billed in full. The cost of the timestamp query is negligible."""
        if "since" in values:
            return 0
        cursor = self.database.cursor()
        if not self.partitioned_by:
            return cursor.execute("SELECT count(*) FROM assets").fetchone()[0]
        days = values["earliest"].date(), values["latest"].date()
        sql = f"SELECT count(*) FROM assets WHERE CAST({self.partitioned_by} AS DATE) BETWEEN ? AND ?"
        return cursor.execute(sql, days).fetchone()[0]

    def _get_page(self, name, parameters):
        job_result = self._jobs[name]
        start = int(parameters.get("pageToken", 0))
        size = min(int(parameters.get("maxResults", self.page_size)), self.page_size)
        rows = job_result["rows"].slice(start, size).to_pylist()
        self.sent.append(rows)
        page = {"jobReference": job_result["job"]["jobReference"], "jobComplete": True, "schema": job_result["schema"]}
        page["totalRows"] = str(job_result["rows"].num_rows)
        if size:
            page["rows"] = [{"f": [{"v": _encode_value(value)} for value in row.values()]} for row in rows]
        if size and start + size < job_result["rows"].num_rows:
            page["pageToken"] = str(start + size)
        return page


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        fault = self.owner.fault(self.path)
        if fault == "drop":
            self.close_connection = True
            return
        response = None if fault else self.owner.get_response(url.path, dict(parse_qsl(url.query)), body)
        status, reason, message = fault or ((200, "", "") if response else (404, "notFound", "Not found"))
        error = {"error": {"code": status, "message": message, "errors": [{"reason": reason, "message": message}]}}
        data = json.dumps(response or error).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def _build_schema(relation):
    return {"fields": [_build_field(*column) for column in zip(relation.columns, relation.types, strict=True)]}


def _build_field(name, kind):
    if kind.id == "list":
        return _build_field(name, kind.child) | {"mode": "REPEATED"}
    if kind.id == "struct":
        return {"name": name, "type": "RECORD", "fields": [_build_field(*child) for child in kind.children]}
    return {"name": name, "type": _TYPES[str(kind)]}


def _read_parameter(parameter):
    kind, value = parameter["parameterType"], parameter["parameterValue"]
    if kind["type"] == "ARRAY":
        return [_read_value(kind["arrayType"]["type"], item["value"]) for item in value["arrayValues"]]
    return _read_value(kind["type"], value["value"])


def _read_value(kind, text):
    return datetime.fromisoformat(text) if kind == "TIMESTAMP" else text


def _encode_value(value):
    if isinstance(value, datetime):
        return str(round((value - datetime.fromtimestamp(0, UTC)).total_seconds() * 1e6))
    return json.dumps(value) if isinstance(value, bool) else value
