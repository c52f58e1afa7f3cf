"""Conversion between typed rows, pandas frames, CSV and JSON."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import EnumType
from functools import partial
from inspect import get_annotations
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

lazy import pandas as pd

from fleet.errors import FleetError
from fleet.utils.formatting import format_suggestion
from fleet.utils.reasons import Reason
from fleet.utils.rows import Columns, Joined, Row, Unjoined

# The non-nullable dtype of each Python type, and the nullable variant of each dtype that needs one.
_DTYPES = frozendict({int: "int64", float: "float64", bool: "bool", datetime: "datetime64[us, UTC]"})
_NULLABLE_DTYPES = frozendict({"int64": "Int64", "bool": "boolean"})
_TEXT_DTYPE, _LIST_DTYPE = "str", "object"
_MISSING_REASON_ATTRIBUTE, _PARTIAL_ATTRIBUTE = "unknown", "partial"

_TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
_FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")
_OWNER_HANDLES_PATTERN = re.compile(r"@[\w./-]+(?:,? [\w.-]*@[\w./-]+)*")


@dataclass(frozen=True)
class Column:
    name: str
    dtype: str
    help: str
    separator: str = ", "
    values: tuple[str, ...] = ()
    """The allowed values of an enum column."""

    @property
    def description(self) -> str:
        choices = ", ".join(f"`{value}`" for value in self.values)
        return f"{self.help} One of {choices}." if choices else self.help

    def build_series(self, rows: Sequence[Row] | Columns[Any]) -> pd.Series[Any]:
        if isinstance(rows, Columns):
            return pd.Series(rows.arrays[self.name].to_pandas(), dtype=self.dtype)
        values = [getattr(row, self.name) for row in rows]
        if self.dtype == _TEXT_DTYPE:
            values = [None if value is None else self._format_value(value) for value in values]
        elif self.dtype == _LIST_DTYPE:
            values = [list(value) for value in values]
        return pd.Series(values, dtype=self.dtype)

    def _format_value(self, value: str | Reason | tuple[str | Reason, ...]) -> str:
        return self.separator.join(map(str, value)) if isinstance(value, tuple) else str(value)


def list_columns(row_type: type[Row]) -> list[Column]:
    hints: dict[str, object] = get_annotations(row_type)
    return [_build_column(name, *get_args(hint)) for name, hint in hints.items() if get_origin(hint) is Annotated]


def build_frame(row_type: type[Row], rows: Sequence[Row] | Columns[Any]) -> pd.DataFrame:
    return pd.DataFrame({column.name: column.build_series(rows) for column in list_columns(row_type)})


def build_unknown_frame(row_type: type[Row], reason: Reason) -> pd.DataFrame:
    """Build an empty frame with `reason` in its `attrs`, because charts and tables receive only the frame."""
    frame = build_frame(row_type, [])
    frame.attrs[_MISSING_REASON_ATTRIBUTE] = str(reason)
    return frame


def get_missing_data_reason(frame: pd.DataFrame) -> str | None:
    """Return the reason why `frame` or its source frame has no data, or None if empty means zero rows."""
    return frame.attrs.get(_MISSING_REASON_ATTRIBUTE)


def mark_frame_partial(frame: pd.DataFrame) -> pd.DataFrame:
    """Flag `frame` as possibly missing rows. Derived frames inherit the flag through `attrs`."""
    frame.attrs[_PARTIAL_ATTRIBUTE] = True
    return frame


def is_partial_frame(frame: pd.DataFrame) -> bool:
    return bool(frame.attrs.get(_PARTIAL_ATTRIBUTE))


def format_empty_message(frame: pd.DataFrame, message: str) -> str:
    """Return the missing-data reason of `frame`, or else `message`, with a caveat if `frame` is partial."""
    if message and is_partial_frame(frame):
        message = f"{message.removesuffix('.')}, as far as the inputs show. They have gaps."
    return get_missing_data_reason(frame) or message


def _build_column(name: str, hint: Any, help_text: str, *markers: object) -> Column:
    if Unjoined in markers:
        return Column(name, _LIST_DTYPE, help_text)
    types = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    dtype = _DTYPES.get(types[0], _TEXT_DTYPE)
    separator = next((marker.separator for marker in markers if isinstance(marker, Joined)), ", ")
    values = tuple(map(str, types[0])) if isinstance(types[0], EnumType) else ()
    dtype = _NULLABLE_DTYPES.get(dtype, dtype) if NoneType in types else dtype
    return Column(name, dtype, help_text, separator, values)


def list_records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows of `frame` as dictionaries, with every missing value as None."""
    columns = [column.to_numpy(dtype=object, na_value=None).tolist() for _, column in frame.items()]  # type: ignore[call-overload]
    names = list(map(str, frame.columns))
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def serialize_json_rows(frame: pd.DataFrame) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = json.loads(json.dumps(list_records(frame), default=format_iso_time))
    return rows


def format_iso_time(time: pd.Timestamp) -> str:
    return time.strftime(_TIME_FORMAT)


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula. Owner handles are exempt."""
    return f"'{text}" if _FORMULA_PATTERN.match(text) and not _OWNER_HANDLES_PATTERN.fullmatch(text) else text


def format_csv(frame: pd.DataFrame) -> str:
    """Serialize `frame` as CSV, with formulas escaped and lists encoded as JSON."""
    escaped = frame.copy()
    for name in map(str, frame.select_dtypes("str").columns):
        escaped[name] = frame[name].map(escape_formula, na_action="ignore")
    for name in frame.columns[frame.dtypes == "object"]:
        escaped[name] = frame[name].map(partial(json.dumps, ensure_ascii=False))
    return escaped.to_csv(index=False, lineterminator="\n", date_format=_TIME_FORMAT)


def read_typed_records[Record: NamedTuple](record_type: type[Record], frame: pd.DataFrame) -> list[Record]:
    """Convert each row of `frame` to `record_type`, matching fields to columns by name and ignoring other columns."""
    return [record_type._make(row.values()) for row in list_records(frame[list(record_type._fields)])]


def compute_grouped_share(nodes: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    choices = [name for name in nodes.columns if name != "chips"]
    for name in columns:
        if name not in choices:
            raise FleetError(f"Share cannot be split by `{name}`. {format_suggestion(str(name), choices)}")
    keys = [name for name in dict.fromkeys(columns) if name != "scheduler"]
    ready = nodes[nodes["ready"]].groupby([*keys, "scheduler"], dropna=False)
    table = ready.agg(nodes=("name", "size")).assign(chips=ready["chips"].sum(min_count=1))
    totals = table.groupby(level=keys, dropna=False).transform("sum") if keys else table.sum()
    shares = (table / totals).astype(float)
    table = table.assign(node_share=shares["nodes"], chip_share=shares["chips"]).reset_index()
    table.attrs = nodes.attrs
    return table
