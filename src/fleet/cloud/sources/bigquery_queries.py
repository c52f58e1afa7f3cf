"""SQL for export tables. Only the validated table name is interpolated; values are parameters."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from fleet.cloud.assets import PROJECT
from fleet.cloud.sources.records import CONTENT_KEYS
from fleet.errors import FleetError

EXPORT_HINT = (
    "Export to one table with `gcloud asset export --content-type=resource --bigquery-table=TABLE "
    "--partition-key=read-time`, and without --per-asset-type."
)

# Accepts domain-scoped projects such as example.com:lab. Rejects any character that could end a quoted identifier.
_TABLE_NAME_PATTERN = re.compile(r"((?:[a-z0-9.-]+:)?[a-z][a-z0-9-]*)[.:](\w{1,1024})\.([\w-]{1,1024})", re.ASCII)
_REQUIRED_COLUMNS = ("name", "asset_type", "ancestors", "resource.data")

type QueryValue = datetime | Sequence[datetime] | Sequence[str]

# A queued resource embeds full node specs, including metadata, so their keys are filtered too.
_NODE_SPEC_KEYS = ("nodeId", "multisliceParams", "multiNodeParams")
_REQUESTED_NODE_KEYS = ("labels", "acceleratorType", "acceleratorConfig", "schedulingConfig")


class TableName(NamedTuple):
    project: str
    dataset: str
    table: str

    def __str__(self) -> str:
        return f"{self.project}.{self.dataset}.{self.table}"


class ExportTable(NamedTuple):
    name: TableName
    columns: Mapping[str, str]  # The type of each column. Nested fields have dotted names.
    partition_column: str | None
    location: str | None

    @property
    def has_read_times(self) -> bool:
        return self.columns.get("readTime") == "TIMESTAMP"

    @property
    def pruning_column(self) -> str:
        """The column to filter on for partition pruning."""
        return "requestTime" if self.partition_column == "requestTime" else "readTime"

    def validate_schema(self) -> None:
        if "assetType" in self.columns or self.columns.get("resource.data") == "RECORD":
            raise FleetError(f"{self.name} holds one asset type, and that form is not read. {EXPORT_HINT}")
        for column in _REQUIRED_COLUMNS:
            if self.columns.get(column) != "STRING":
                raise FleetError(f"{self.name} has no text column `{column}`, so it is no export. {EXPORT_HINT}")


def parse_table_name(text: str) -> TableName:
    """Parse PROJECT.DATASET.TABLE, also in the console's forms: in backticks, or with a colon after the project."""
    if not (match := _TABLE_NAME_PATTERN.fullmatch(text.strip().strip("`"))):
        raise ValueError(f"`{text}` is not a table such as PROJECT.DATASET.TABLE")
    return TableName(*match.groups())


class Query(NamedTuple):
    sql: str
    parameters: Mapping[str, QueryValue]


class Export(NamedTuple):
    """One export, with the range of the partitioning column that contains its rows."""

    read_time: datetime
    partition_start: datetime
    partition_end: datetime


def build_exports_query(table: ExportTable, since: datetime) -> Query:
    """Query only the time columns. `requestTime` never precedes `readTime`, so `since` can filter both."""
    requested = "requestTime" if "requestTime" in table.columns else "readTime"
    sql = f"""
        SELECT readTime AS read_time, MIN({table.pruning_column}) AS earliest, MAX({table.pruning_column}) AS latest,
            MAX({requested}) AS requested
        FROM `{table.name}`
        WHERE {table.pruning_column} >= @since AND readTime >= @since
        GROUP BY readTime
        ORDER BY read_time
    """
    return Query(sql, {"since": since})


def build_assets_query(
    table: ExportTable, exports: Sequence[Export], types: Sequence[str], scopes: Sequence[str]
) -> Query:
    """Query the assets of `types` in `exports`, ordered by read time, or in the whole table if `exports` is empty.

    The result also has a nameless row for each of `scopes` that has any asset, as proof that it was exported.
    """
    values: dict[str, QueryValue] = {"types": types}
    time_filter, read_time = "TRUE", "CAST(NULL AS TIMESTAMP)"
    if exports:
        time_filter = f"{table.pruning_column} BETWEEN @earliest AND @latest AND readTime IN UNNEST(@read_times)"
        read_time = "readTime"
        values["earliest"] = min(export.partition_start for export in exports)
        values["latest"] = max(export.partition_end for export in exports)
        values["read_times"] = [export.read_time for export in exports]
    # Older export tables lack these columns, or define them with other types.
    location = "resource.location" if table.columns.get("resource.location") == "STRING" else "CAST(NULL AS STRING)"
    updated = "update_time" if table.columns.get("update_time") == "TIMESTAMP" else "CAST(NULL AS TIMESTAMP)"
    truncated = "IFNULL(ARRAY_LENGTH(asset_exceptions), 0) > 0" if "asset_exceptions" in table.columns else "FALSE"
    exported = f"""
        SELECT {read_time} AS read_time, name, asset_type, ancestors, ancestors[SAFE_OFFSET(0)] AS project,
            resource.data AS data, {location} AS location, {updated} AS update_time, {truncated} AS truncated
        FROM `{table.name}`
        WHERE {time_filter}
    """
    assets_sql = f"""
        SELECT read_time, CAST(NULL AS STRING) AS scope, name, asset_type,
            ARRAY_TO_STRING(ancestors, ',') AS ancestors, location, update_time, truncated,
            IF(data IS NULL, NULL, {_build_content_sql()}) AS content
        FROM exported
        WHERE asset_type IN UNNEST(@types)
    """
    if not scopes:
        return Query(f"WITH exported AS ({exported}) {assets_sql} ORDER BY read_time", values)
    # Ancestors have project numbers. The ID appears only in some resource names and in the Project record.
    members = f"""
        SELECT DISTINCT read_time, project, scope
        FROM exported CROSS JOIN UNNEST(@scopes) AS scope
        WHERE scope IN UNNEST(ancestors)
            OR scope = REGEXP_EXTRACT(name, '^//[^/]+/(projects/[^/]+)')
            OR (asset_type = '{PROJECT}' AND scope = CONCAT('projects/', JSON_VALUE(data, '$.projectId')))
    """
    sql = f"""
        WITH exported AS ({exported}), members AS ({members})
        {assets_sql} AND (project IS NULL OR project IN (SELECT project FROM members))
        UNION ALL
        SELECT DISTINCT read_time, scope, CAST(NULL AS STRING), CAST(NULL AS STRING), CAST(NULL AS STRING),
            CAST(NULL AS STRING), CAST(NULL AS TIMESTAMP), FALSE, CAST(NULL AS STRING)
        FROM members
        ORDER BY read_time
    """
    return Query(sql, values | {"scopes": scopes})


def _build_content_sql() -> str:
    """Return SQL for a resource's content as JSON text, restricted to the keys that a snapshot uses."""
    node = _build_json_object_sql({key: f"JSON_QUERY(spec, '$.node.{key}')" for key in _REQUESTED_NODE_KEYS})
    spec = _build_json_object_sql({key: f"JSON_QUERY(spec, '$.{key}')" for key in _NODE_SPEC_KEYS} | {"node": node})
    specs = "UNNEST(JSON_QUERY_ARRAY(data, '$.tpu.nodeSpec'))"
    specs_sql = f"SELECT {spec} FROM {specs} AS spec WITH OFFSET AS place ORDER BY place"
    request = _build_json_object_sql({"nodeSpec": f"CONCAT('[', ARRAY_TO_STRING(ARRAY({specs_sql}), ','), ']')"})
    return _build_json_object_sql({key: f"JSON_QUERY(data, '$.{key}')" for key in CONTENT_KEYS} | {"tpu": request})


def _build_json_object_sql(expressions: Mapping[str, str]) -> str:
    """Return SQL for a JSON object. `expressions` maps each key to SQL for its value's JSON text."""
    pairs = [f"""'"{key}":', IFNULL({expression}, 'null')""" for key, expression in expressions.items()]
    return "CONCAT('{', " + ", ',', ".join(pairs) + ", '}')"
