"""The BigQuery client. Each error names its cause and the required role."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud import bigquery
from google.cloud.bigquery import ArrayQueryParameter, ScalarQueryParameter

from fleet.cloud.sources.bigquery_queries import EXPORT_HINT, ExportTable, Query, QueryValue, TableName
from fleet.errors import LOGIN_HINT, FleetError

BIGQUERY_EMULATOR_VARIABLE = "FLEET_BIGQUERY_EMULATOR_HOST"

_RETRY_TIMEOUT_SECONDS = 120
_EMULATOR_TIMEOUT_SECONDS = 2
_REQUEST_TIMEOUT_SECONDS = 120
_QUERY_PAGE_SIZE = 10_000


class BigQueryClient:
    """Queries one table, billed to `billing_project` or else to the table's project."""

    def __init__(self, name: TableName, billing_project: str | None) -> None:
        self._name, self._project = name, billing_project or name.project
        host = os.environ.get(BIGQUERY_EMULATOR_VARIABLE)
        self._retry = bigquery.DEFAULT_RETRY.with_timeout(_EMULATOR_TIMEOUT_SECONDS if host else _RETRY_TIMEOUT_SECONDS)
        with self._translate_errors():
            credentials = AnonymousCredentials() if host else None
            options = {"api_endpoint": f"http://{host}"} if host else None
            self._client = bigquery.Client(self._project, credentials, client_options=options)
            reference = bigquery.DatasetReference(name.project, name.dataset).table(name.table)
            table = self._client.get_table(reference, retry=self._retry, timeout=_REQUEST_TIMEOUT_SECONDS)
        partitioned_by = table.time_partitioning.field if table.time_partitioning else None
        self.table = ExportTable(name, dict(_list_columns(table.schema)), partitioned_by, table.location)

    def estimate_bytes(self, query: Query) -> int:
        with self._translate_errors():
            estimate = self._start_job(query, dry_run=True, use_query_cache=False).total_bytes_processed
        if estimate is None:
            raise FleetError(f"BigQuery did not say what a query of {self._name} would cost, so none was run.")
        return int(estimate)

    def run_query(self, query: Query, max_bytes: int) -> Iterator[Any]:
        """Yield the rows of `query`, page by page. BigQuery rejects a query that would bill more than `max_bytes`."""
        with self._translate_errors():
            job = self._start_job(query, maximum_bytes_billed=max_bytes)
            rows = job.result(page_size=_QUERY_PAGE_SIZE, retry=self._retry, job_retry=None)
            yield from rows
        if rows.num_results != rows.total_rows:
            row_counts = f"{rows.num_results:,} of {rows.total_rows} rows"
            raise FleetError(f"BigQuery sent {row_counts} of {self._name}. Try again.")

    def _start_job(self, query: Query, **options: Any) -> Any:
        parameters = [_build_query_parameter(name, value) for name, value in query.parameters.items()]
        config, location = bigquery.QueryJobConfig(query_parameters=parameters, **options), self.table.location
        # Failed jobs are not retried, because the approved estimate counts each query once.
        limits: dict[str, Any] = {"retry": self._retry, "job_retry": None, "timeout": _REQUEST_TIMEOUT_SECONDS}
        return self._client.query(query.sql, config, location=location, **limits)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        # The client uses `requests`, whose exceptions all subclass OSError.
        except (exceptions.GoogleAPIError, GoogleAuthError, OSError) as error:
            raise FleetError(self._format_error(error)) from error

    def _format_error(self, error: Exception) -> str:
        if isinstance(error, exceptions.RetryError | TransportError | OSError):
            cause = getattr(error, "cause", error)
            return f"BigQuery could not be reached, or stayed unavailable ({cause!s:.200}). Try again later."
        if isinstance(error, exceptions.Unauthorized | GoogleAuthError):
            return f"Google's credentials are missing, or were refused. {LOGIN_HINT}"
        if isinstance(error, exceptions.NotFound):
            return f"BigQuery has no table {self._name}. Check its name. {EXPORT_HINT}"
        detail: dict[str, str] = next(iter(getattr(error, "errors", ())), {})
        message = str(detail.get("message") or error).partition("\n")[0].rstrip(".")[:300]
        if detail.get("reason") == "accessDenied":
            roles = f"roles/bigquery.dataViewer on {self._name}, and roles/bigquery.jobUser"
            return f"BigQuery refused: {message}. Grant {roles} on the project {self._project}."
        return f"BigQuery failed on {self._name}: {message}."


def _list_columns(fields: Iterable[bigquery.SchemaField], prefix: str = "") -> Iterator[tuple[str, str]]:
    for field in fields:
        yield prefix + field.name, field.field_type
        yield from _list_columns(field.fields, f"{prefix}{field.name}.")


def _build_query_parameter(name: str, value: QueryValue) -> ScalarQueryParameter | ArrayQueryParameter:
    if isinstance(value, datetime):
        return ScalarQueryParameter(name, "TIMESTAMP", value)
    return ArrayQueryParameter(name, "TIMESTAMP" if isinstance(value[0], datetime) else "STRING", list(value))
