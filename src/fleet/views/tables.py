"""Frames as interactive tables with a static HTML fallback, and the links and badges in their cells."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache, partial
from textwrap import shorten
from typing import Any, Literal, NamedTuple

import pandas as pd
from markupsafe import Markup, escape

from fleet.charts.style import PORTS_TESTS_ATTRIBUTE, ROLE_LABELS, TIER_LABELS
from fleet.checks.stages import StageStatus
from fleet.code.uses import Role
from fleet.config.file import Config
from fleet.frames import escape_formula, format_empty_message, format_iso_time, list_records
from fleet.git.links import ForgeUrls
from fleet.migration import Migration
from fleet.status.actions.kinds import ActionKind
from fleet.utils.formatting import format_count, format_list, format_percent
from fleet.views.blocks import Html, render_note
from fleet.web import RouteKind, build_file_route, build_route
from fleet.web.assets import compress_json, render_inline_code, render_template

_LONG_WORD_PATTERN = re.compile(r"(?P<tag><[^>]*>)|[^\s<]{20,}")
# Break after `/`, `.` or `_`, but not at the dot before a file extension.
_WORD_BREAK_PATTERN = re.compile(r"/(?=[^/])|\.(?=\w{5})|(?<=\w{16})_(?=\w{8})")

type TableRow = Mapping[str, Any]
"""A row of any DataFrame, including a user-defined one."""

COMMIT_COLUMNS = {"commit", "done_in", "deleted_in", "example_commit"}
ROW_DEPENDENT_COLUMNS = {"path", "line", "pr", "evidence", "how", "action", *COMMIT_COLUMNS}
"""The columns whose rendering depends on other values in the row."""
NULL_IS_UNKNOWN = {"chips", "observed", "cap", "floor", "running", "could_be", "heads", "safe", "passed", "chip_share"}

_COMMIT_ID_PATTERN = re.compile("[0-9a-f]{40,64}")
_URL_PATTERN = re.compile("https?://")
_FRACTION_COLUMN_PATTERN = re.compile(r"(\w+_)?share(_max)?|progress")
_COMPLETION_VALUES = ("yes", "already off", "ported", "deleted", "stage_done", "leftover_removed", "calls_removed")
_VALUE_COLOURS = {
    **{str(value): str(value) for value in (*StageStatus, *Role)},
    **dict.fromkeys(_COMPLETION_VALUES, "done"),
    **dict.fromkeys(["no", "added", "stage_regressed", "runs", "imports", "calls_added"], "regressed"),
    **dict.fromkeys(["unsettled", "warning"], "ready"),
    "blocker": "regressed",
}
_VALUE_LABELS = ROLE_LABELS | {"unsettled": "unresolved reference left", "leftover_removed": "resource deleted"}
_MAX_CELL_LENGTH = 600
MAX_TABLE_ROWS = 100_000
_MAX_UNWRAPPED_LENGTH = 30
_COLUMN_HEADINGS = {
    "pr": "PR",
    "api": "API",
    "apis": "APIs",
    "calls": "Call sites",
    "codeowners": "CODEOWNERS",
    "time": "Date",
    "answer": "Can it be switched off?",
    "floor": "Min nodes",
    "cap": "Max nodes",
    "holds_up": "Imported by",
    "held_by": "Blocked by",
    "goes_with": "Delete with",
    "loose": "Unresolved",
    "tier": "Kind of work",
    "workload": "To port",
    "support": "To delete",
    "before": "A period ago",
    "at_start": "At the start",
    "repo": "Repository",
    "done_at": "Finished",
    "done_in": "Finished by",
}
_COLUMN_TERMS = {"floor": "min", "cap": "max"}
type ColumnNames = Sequence[str] | str | None
type CellValue = str | int | float | None


def render_link(content: str, *, route: str | None = None, url: str | None = None) -> Markup:
    if not (route or url):
        return escape(content)
    route_attribute = f' data-to="{escape(route)}"' if route else ""
    href_attribute = f' href="{escape(url)}"' if url else ""
    return Markup(f"<a{route_attribute}{href_attribute}>{escape(content)}</a>")


def render_route_link(kind: RouteKind, name: str | None) -> Markup:
    return render_link(name, route=build_route(kind, name)) if name else Markup()


def render_stage_links(config: Config, ids: Sequence[str], max_count: int | None = None) -> Markup:
    # Without the word `stage`, a numeric id reads as a count.
    titles = {stage.id: render_inline_code(f"{stage.title} (stage {stage.id})") for stage in config.stages}
    links = [render_link(titles.get(name, name), route=build_route(RouteKind.STAGE, name)) for name in ids]
    return Markup(format_list(links, max_count or len(links), separator="; "))


def render_commit_link(links: ForgeUrls | None, sha: str, text: str | None = None) -> Markup:
    url = links.get_commit_url(sha) if links else None
    return render_link(render_inline_code(text or f"`{sha[:8]}`"), route=build_route(RouteKind.COMMIT, sha), url=url)


def render_pull_request_link(links: ForgeUrls | None, number: int) -> Markup:
    prefix = "!" if links and links.is_gitlab else "#"
    return render_link(f"{prefix}{number}", url=links.get_pull_request_url(number) if links else None)


def render_code(text: str) -> Markup:
    return Markup(f"<code>{escape(text)}</code>")


# Cached because tables repeat each path in many rows.
@lru_cache(maxsize=1 << 12)
def render_path(path: str) -> Markup:
    """Render `path` as code, with a line break opportunity after each slash."""
    return Markup(f"<code>{'/<wbr>'.join(map(escape, path.split('/')))}</code>")


def insert_word_breaks(html: str) -> str:
    """Insert `<wbr>` between the segments of long paths and dotted names in `html`, outside tags."""
    return _LONG_WORD_PATTERN.sub(lambda match: match["tag"] or _WORD_BREAK_PATTERN.sub(r"\g<0><wbr>", match[0]), html)


def render_badge(text: str, tone: str) -> Markup:
    return Markup(f'<span class="pill" style="--tone:var(--{escape(tone)})">{escape(text)}</span>')


class RenderedCell(NamedTuple):
    """A pre-rendered cell: `html` is displayed, and `text` is used for sorting and CSV export."""

    text: str
    html: Markup


class Cell(NamedTuple):
    column: str
    value: Any
    row: TableRow
    links: ForgeUrls | None
    config: Config


def format_cell(cell: Cell) -> Markup:
    match cell.value:
        case None:
            return Markup('<span class="faint">unknown</span>' if cell.column in NULL_IS_UNKNOWN else "")
        case RenderedCell(html=html):
            return html
        case bool():
            text, tone = ("yes", "done") if cell.value else ("no", "neutral")
            return render_badge(text, tone) if cell.column in ("safe", "passed") else escape(text)
        case datetime():
            return Markup(f'<time title="{cell.value:%H:%M %Z}">{cell.value:%Y-%m-%d}</time>')
        case int() | float():
            return _format_number_cell(cell)
        case str() if len(cell.value) > _MAX_CELL_LENGTH:
            parts = render_inline_code(shorten(cell.value, _MAX_CELL_LENGTH // 4)), _format_text_cell(cell)
            return Markup("<details><summary>{}</summary>{}</details>").format(*parts)
        case str() if cell.value:
            return _format_text_cell(cell)
    return escape(str(cell.value))


def _format_number_cell(cell: Cell) -> Markup:
    if cell.column == "pr":
        return render_pull_request_link(cell.links, int(cell.value))
    if cell.column == "line":
        return render_link(f"{cell.value:.0f}", url=_get_source_url(cell))
    if _FRACTION_COLUMN_PATTERN.fullmatch(cell.column) and 0 <= cell.value <= 1:
        return escape(format_percent(cell.value))
    if abs(cell.value) < 1:
        return Markup(f"{cell.value:.2g}")
    return Markup(f"{cell.value:,.{0 if cell.value % 1 == 0 else 1}f}")


def _format_text_cell(cell: Cell) -> Markup:
    column, text, row, links, config = cell
    match column:
        case "path":
            route = build_file_route(row.get("repo"), text)
            return render_link(render_path(text), route=route, url=_get_source_url(cell))
        case "evidence":
            commit = row.get("commit")
            url = links.get_commit_url(commit) if links and isinstance(commit, str) else _get_source_url(cell)
            return render_link(render_inline_code(text), url=url)
        case "link" if _URL_PATTERN.match(text):
            return render_link(text.partition("//")[2], url=text)
        case "action" if text in ActionKind:
            return render_badge(ActionKind[text.upper()].label, get_value_colour(row.get("severity", "")))
        case "scheduler":
            return render_badge(text, {config.cloud.old.name: "old", config.cloud.new.name: "new"}.get(text, "neutral"))
        case "stage":
            return render_stage_links(config, [text])
        case "cluster":
            return render_route_link(RouteKind.CLUSTER, text)
        case "api":
            return render_link(render_code(text), route=build_route(RouteKind.API, text))
        case "tier":
            return escape(TIER_LABELS.get(text, text))
        case "owner" | "author" | "deleted_by":
            return render_route_link(RouteKind.OWNER, text)
        # `done_in` can also name a snapshot or a sign-off.
        case _ if column in COMMIT_COLUMNS and _COMMIT_ID_PATTERN.fullmatch(text):
            return render_commit_link(links, text)
        case "status" | "answer" | "change" | "role" | "severity" | "how" if column != "how" or "refers_to" in row:
            return render_badge(_VALUE_LABELS.get(text) or text.replace("_", " "), get_value_colour(text))
        case "refers_to" | "reaches" | "moved_to":
            return render_path(text)
        case "text" | "check" | "equivalent" | "suggested_equivalent":
            return render_code(text)
    return render_inline_code(text)


def get_value_colour(value: str) -> str:
    return _VALUE_COLOURS.get(value, "neutral")


def _get_source_url(cell: Cell) -> str | None:
    path, line = cell.row.get("path"), cell.row.get("line")
    if cell.links and isinstance(path, str):
        return cell.links.get_file_url(path, line if isinstance(line, int) else None)
    return None


@dataclass(frozen=True)
class TableColumn:
    label: str
    heading: str
    style: Literal["n", "short", "long"]
    """The CSS class: `n` is right-aligned, and only `long` wraps."""
    is_facet: bool
    values: list[CellValue]
    cells: list[str]


def list_table_columns(m: Migration, frame: pd.DataFrame, columns: ColumnNames, facets: str = "") -> list[TableColumn]:
    """Render `columns`, omitting empty ones not in `NULL_IS_UNKNOWN`, and `repo` if there is only one repository."""
    frame = frame.head(MAX_TABLE_ROWS)
    rows = list_records(frame)
    names = list(dict.fromkeys(columns.split() if isinstance(columns, str) else columns or frame.columns))
    nonempty = [name for name in names if name in NULL_IS_UNKNOWN or any(_has_value(row[name]) for row in rows)]
    names = [name for name in nonempty if name != "repo" or m.has_several_repositories] or names
    return [_build_column(m, frame[name], rows, name in facets.split()) for name in names]


def serialize_table(title: str, columns: list[TableColumn]) -> dict[str, object]:
    return {"title": title, "columns": list(map(vars, columns))}


def _has_value(value: object) -> bool:
    text = value.text if isinstance(value, RenderedCell) else value
    return text is not None and (not isinstance(text, str) or bool(text))


def _build_column(m: Migration, series: pd.Series[Any], rows: Sequence[TableRow], is_facet: bool) -> TableColumn:
    name = str(series.name)
    values = [_serialize_value(row[name]) for row in rows]
    label = " ".join(_COLUMN_TERMS.get(word, word) for word in name.split("_"))
    heading = _COLUMN_HEADINGS.get(name) or label[:1].upper() + label[1:]
    if name == "workload" and series.attrs.get(PORTS_TESTS_ATTRIBUTE):
        heading += ", except tests"
    style, html = _get_column_style(series, values), _render_cells(m, rows, name)
    # Paths already contain <wbr> elements.
    if style == "long" and name != "path":
        html = list(map(cache(insert_word_breaks), html))
    return TableColumn(name, heading, style, is_facet, values, html)


def _render_cells(m: Migration, rows: Sequence[TableRow], name: str) -> list[str]:
    config = m.settings.config
    if name in ROW_DEPENDENT_COLUMNS:
        find_links = cache(m.find_links)
        # `deleted_in` is a commit in the repository of the referenced file, which can differ from `repo`.
        repo_key = "refers_to_repo" if name == "deleted_in" else "repo"
        return [format_cell(Cell(name, row[name], row, find_links(row.get(repo_key)), config)) for row in rows]
    # Most columns have few distinct values. The key includes the type because True == 1.
    keys = [(type(row[name]), str(row[name])) for row in rows]
    distinct_rows = dict(zip(keys, rows, strict=True))
    html = {key: format_cell(Cell(name, row[name], row, None, config)) for key, row in distinct_rows.items()}
    return [html[key] for key in keys]


def _serialize_value(value: object) -> CellValue:
    """Serialize `value` as `fleet show --format csv` does."""
    match value:
        case str(text) | RenderedCell(text=text):
            return escape_formula(text)
        case bool():
            return str(value)
        case None | int():
            return value
        case float() if math.isfinite(value):
            return value
        case datetime():
            return format_iso_time(pd.Timestamp(value))
        case list():
            return json.dumps(value, ensure_ascii=False, default=str)
    return escape_formula(str(value))


def _get_column_style(column: pd.Series[Any], values: list[CellValue]) -> Literal["n", "short", "long"]:
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
        return "n"
    is_long = any(isinstance(value, str) and len(value) > _MAX_UNWRAPPED_LENGTH for value in values)
    return "long" if is_long and column.name not in COMMIT_COLUMNS else "short"


def table(
    m: Migration,
    frame: pd.DataFrame | pd.Series[Any],
    title: str,
    columns: ColumnNames = None,
    *,
    empty: str | None = "",
    folded: bool = False,
    facets: str = "",
) -> Html | None:
    """Render `frame` as a table, with a filter menu for each column in `facets`.

    An empty frame renders its missing-data reason, or else the `empty` text. With `empty=None` it has no text.
    """
    flat = _normalize_frame(frame)
    if flat.empty:
        empty_message = f"{title}: none." if empty == "" else empty
        text = format_empty_message(flat, empty_message or "")
        return render_note(text) if text else None
    data = serialize_table(title, list_table_columns(m, flat, columns, facets))
    counts = {"total": len(flat), "size": format_count(len(flat), "row"), "limit": MAX_TABLE_ROWS}
    body = render_template("table.html", table=data, payload=compress_json(data), folded=folded, **counts)
    return Html(body, has_table=True)


render_nonempty_table = partial(table, empty=None)


def _normalize_frame(data: pd.DataFrame | pd.Series[Any]) -> pd.DataFrame:
    """Convert `data` to a DataFrame with unique string column names, moving a label index into columns."""
    frame = data.to_frame("value" if data.name is None else data.name) if isinstance(data, pd.Series) else data
    has_label_index = any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index)
    if has_label_index:
        frame = frame.reset_index(allow_duplicates=True)
    names: list[str] = []
    for label in frame.columns:
        name = " ".join(map(str, label)).strip() if isinstance(label, tuple) else str(label)
        while name in names:
            name += "_"
        names.append(name)
    return frame.set_axis(names, axis="columns")
