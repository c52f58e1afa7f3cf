"""Colours, labels and layout shared by all charts, and building blocks for charts with one row for each name."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from html import escape
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go

from fleet.config.cloud import UNATTRIBUTED, CloudConfig
from fleet.frames import format_empty_message, list_records
from fleet.utils.formatting import format_count

type Trace = dict[str, Any]

# From the Okabe-Ito palette, which is colour-blind safe.
OLD_COLOUR, NEW_COLOUR, NEUTRAL_COLOUR = "#d55e00", "#0072b2", "#9aa3ad"
GRID_COLOUR = "rgba(128,138,150,0.22)"
TEXT_COLOUR = "#737d8a"
TRANSPARENT = "rgba(0,0,0,0)"
STATUS_COLOURS = {
    "regressed": "#b2182b",
    "in_progress": "#56b4e9",
    "ready": "#e69f00",
    "blocked": NEUTRAL_COLOUR,
    "unknown": "#c9ced4",
    "parked": "#cc79a7",
    "done": "#009e73",
}
ROLE_COLOURS = {"workload": "#6f5fd6", "support": "#b0a7e8", "test": "#c9ced4"}
ROLE_LABELS = {"workload": "to port", "support": "to delete", "test": "test"}
TIER_LABELS = {
    "orphan": "no caller found",
    "swap": "only names change",
    "shared": "imported by others",
    "leaf": "needs a rewrite",
}
AREA_COLOURS = ("#5e4fc2", "#44aa99", "#ddaa33", "#cc6677", "#88ccee", "#882255", "#999933", "#b0a7e8")

MILLISECONDS_PER_DAY = 86_400_000
MAX_CHART_ROWS = 14
PORTS_TESTS_ATTRIBUTE = "ports_tests"
"""The key in a frame's `attrs` that is set if tests count as files to port."""

_FONT_FAMILY = "Inter, -apple-system, Segoe UI, Roboto, Arial, sans-serif"
_MINUTES_PER_DAY = 1440
_ROW_HEIGHT = 24


def merge_tests_to_port(frame: pd.DataFrame) -> pd.DataFrame:
    """Give tests the role `workload` if they count as files to port, so that charts agree with the headline."""
    if not frame.attrs.get(PORTS_TESTS_ATTRIBUTE):
        return frame
    if "role" in frame:
        return frame.assign(role=frame["role"].mask(frame["role"] == "test", "workload"))
    return frame.assign(workload=frame["workload"] + frame["test"], test=0) if "test" in frame else frame


def escape_label(text: object) -> str:
    """Escape `text`: plotly parses labels as HTML, and JupyterLab treats `$` as a math delimiter."""
    return escape(str(text), quote=False).replace("$", "&#36;")


def join_label_lines(lines: Iterable[str]) -> str:
    return "<br>".join(map(escape_label, lines))


def truncate_label(text: str, length: int = 60) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def format_plot_time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"


def build_figure(title: str, traces: Sequence[Trace], height: int = 300, **layout: Any) -> go.Figure:
    axis = {"gridcolor": GRID_COLOUR, "zeroline": False, "automargin": True, "fixedrange": True, "ticklabelstandoff": 4}
    title_position = {"x": 0, "xref": "container", "y": 1, "yanchor": "top", "pad": {"t": 12, "l": 8}}
    base = {
        "template": {"layout": {name: {"title": {"font": {"size": 12}}} for name in ("xaxis", "yaxis")}},
        "title": {"text": escape_label(title), **title_position},
        "font": {"family": _FONT_FAMILY, "size": 12, "color": TEXT_COLOUR},
        "paper_bgcolor": TRANSPARENT,
        "plot_bgcolor": TRANSPARENT,
        "height": height + 40,
        "margin": {"l": 8, "r": 16, "t": 72, "b": 28},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "showlegend": True,
        "barmode": "stack",
        # With a drag mode, plotly consumes a swipe, and the page does not scroll.
        "dragmode": False,
        # Remove the upload button, because charts contain the names of people and machines.
        "modebar": {"remove": ["sendChartToCloud"]},
        # `half` allows the page to render the chart at half width.
        "meta": {"half": True},
    }
    axes = {name: axis | layout.pop(name, {}) for name in ("xaxis", "yaxis")}
    return go.Figure({"data": list(traces), "layout": base | axes | layout})


def build_empty_figure(frame: pd.DataFrame, message: str) -> go.Figure:
    """Build a figure without traces, titled with the missing-data reason of `frame`, or else with `message`."""
    hidden = {"visible": False}
    return build_figure(format_empty_message(frame, message), [], 30, xaxis=hidden, yaxis=hidden, meta={"empty": True})


def build_integer_ticks(max_value: float) -> dict[str, Any]:
    return {"tickformat": ",d"} | ({"dtick": 1} if max_value < 6 else {})


def build_date_axis(first: datetime, last: datetime) -> dict[str, Any]:
    """Build a date axis that spans at least 7 days, so that a single point does not fill the chart."""
    span = pd.Timedelta(last - first)
    margin = max((pd.Timedelta(days=7) - span) / 2, pd.Timedelta(days=0.7), span / 100)
    tickformat = "%b %-d" if span.days < 300 else "%b %Y"
    limits = [format_plot_time(first - margin), format_plot_time(last + margin)]
    return {"type": "date", "range": limits, "tickformat": tickformat, "showgrid": False, "nticks": 7, "tickangle": 0}


def get_scheduler_colours(cloud: CloudConfig) -> dict[str, str]:
    """Return the colours in stacking order. Unattributed follows the old scheduler, to which it may belong."""
    return {cloud.old.name: OLD_COLOUR, UNATTRIBUTED: NEUTRAL_COLOUR, cloud.new.name: NEW_COLOUR}


def format_pool_labels(pools: pd.DataFrame) -> pd.Series[str]:
    short_names = pools["pool"].str.removeprefix("tpu_").str.removeprefix("slice_")
    return pools["cluster"].fillna("(no cluster)") + " " + short_names.fillna("(no pool)")


def build_axis_title(unit: str, rows: pd.DataFrame, omitted_count: int = 0) -> dict[str, Any]:
    """Build an axis title from `unit`, the sampling interval of `rows` if it has one, and `omitted_count`."""
    interval = _format_sampling_interval(rows) if "step_minutes" in rows else ""
    parts = [unit, interval, f"{omitted_count:,} more not shown" if omitted_count > 0 else ""]
    return {"title": {"text": " · ".join(filter(None, parts))}}


def _format_sampling_interval(rows: pd.DataFrame) -> str:
    intervals = rows["step_minutes"].dropna()
    if intervals.empty:
        return "no complete sample"
    shortest, longest = _format_minutes(intervals.min()), _format_minutes(intervals.max())
    interval = shortest if shortest == longest else f"{shortest} to {longest}"
    is_estimate = "estimate" in rows and rows["estimate"].any()
    return f"an estimate: samples {interval} apart" if is_estimate else f"samples {interval} apart"


def _format_minutes(minutes: int) -> str:
    if minutes > _MINUTES_PER_DAY * 0.9:
        return format_count(round(minutes / _MINUTES_PER_DAY), "day")
    return format_count(int(minutes), "minute") if minutes < 120 else format_count(round(minutes / 60), "hour")


def build_row_figure(
    title: str, names: Sequence[str], traces: Sequence[Trace], notes: Sequence[tuple[float, str]], **layout: Any
) -> go.Figure:
    """Build a figure with one row per name and `notes` as (x, text). Integer y values keep equal labels distinct."""
    ticks = {"tickvals": list(range(len(names))), "ticktext": [escape_label(truncate_label(name)) for name in names]}
    yaxis = ticks | {"range": [len(names) - 0.4, -0.6], "showgrid": False}
    layout["xaxis"] |= {"showgrid": False, "showline": True, "linecolor": GRID_COLOUR}
    top = 72 if layout.get("showlegend", True) else 44
    margin = {"l": 8, "r": 14 + int(6.6 * max(len(note) for _, note in notes)), "t": top, "b": 28}
    height = top + 24 + _ROW_HEIGHT * max(len(names), 2)
    texts = [f"  {escape_label(note)}" for _, note in notes]
    labels = build_trace("scatter", [x for x, _ in notes], range(len(notes)), mode="text", text=texts)
    labels |= {"textposition": "middle right", "hoverinfo": "skip", "showlegend": False, "cliponaxis": False}
    return build_figure(title, [*traces, labels], height, yaxis=yaxis, bargap=0.3, margin=margin, **layout)


class Measure(NamedTuple):
    """A numeric column, drawn as markers if it has a `symbol`, and otherwise as bars."""

    column: str
    label: str
    colour: str | list[str] = TEXT_COLOUR
    symbol: str | None = None
    extends_axis: bool = True


def build_measure_figure(
    title: str, rows: pd.DataFrame, unit: str, measures: Sequence[Measure], max_rows: int = MAX_CHART_ROWS
) -> go.Figure:
    """Plot the first `max_rows` of `rows`, which also have the columns `label`, `note` and optionally `route`."""
    plotted = list_records(rows.head(max_rows))
    axis_max = max(row[measure.column] or 1 for row in plotted for measure in measures if measure.extends_axis) * 1.05
    traces = []
    for column, label, colour, symbol, _ in measures:
        x = [row[column] if (row[column] or 0) <= axis_max else None for row in plotted]
        trace = _build_bar_trace(label, x, colour, [row.get("route") for row in plotted])
        if symbol:
            marker = {"symbol": symbol, "size": 10, "color": colour, "line": {"width": 2, "color": colour}}
            trace |= {"type": "scatter", "mode": "markers", "marker": marker, "cliponaxis": False}
        traces.append(trace | {"hovertemplate": "%{x:,.4~r}"})
    xaxis = build_integer_ticks(axis_max) | build_axis_title(unit, rows, len(rows) - max_rows)
    xaxis["range"] = [-axis_max / 40, axis_max]
    names, notes = [row["label"] for row in plotted], [(axis_max, row["note"]) for row in plotted]
    return build_row_figure(title, names, traces, notes, xaxis=xaxis, barmode="overlay", showlegend=len(traces) > 1)


def build_stacked_bar_figure(
    title: str,
    series: Mapping[str, Mapping[str, int]],
    colours: Iterable[str],
    names: Sequence[str],
    unit: str,
    notes: Sequence[str] | None = None,
    routes: Sequence[str] = (),
) -> go.Figure:
    """Build one stacked bar per name, annotated with `notes` (default: its total) and linked to `routes`."""
    traces = []
    for (label, values), colour in zip(series.items(), colours, strict=False):
        tooltips = [f"{name}: {values.get(name, 0):,} {unit}, {label}" for name in names]
        bars = _build_bar_trace(label, [values.get(name, 0) for name in names], colour, routes)
        traces.append(bars | build_tooltips(tooltips) | {"showlegend": len(series) > 1 and any(values.values())})
    totals = [sum(values.get(name, 0) for values in series.values()) for name in names]
    notes = notes or [f"{total:,}" for total in totals]
    xaxis = {"range": [0, max(*totals, 1)], "title": {"text": unit}} | build_integer_ticks(max(totals))
    return build_row_figure(title, names, traces, list(zip(totals, notes, strict=True)), xaxis=xaxis)


def build_trace(kind: str, x: Iterable[object], y: Iterable[object], **properties: Any) -> Trace:
    return {"type": kind, "x": list(x), "y": list(y), **properties}


def build_tooltips(tooltips: Iterable[str]) -> Trace:
    return {"hoverinfo": "text", "hovertext": list(map(escape_label, tooltips))}


def _build_bar_trace(name: str, x: Sequence[object], colour: str | list[str], routes: Sequence[str | None]) -> Trace:
    bars = build_trace("bar", x, range(len(x)), orientation="h", name=escape_label(name), marker={"color": colour})
    return bars | {"meta": {"leads_to": [*routes]}}


def build_daily_trace(name: str, days: pd.DataFrame, colour: str, tooltips: Iterable[str]) -> Trace:
    """Build one bar for each of `days`, which has the columns `day`, `amount` and `is_estimate`."""
    shapes = ["/" if is_estimate else "" for is_estimate in days["is_estimate"]]
    marker = {"color": colour, "line": {"width": 0}, "pattern": {"shape": shapes, "fillmode": "overlay", "size": 5}}
    x, y = days["day"].dt.strftime("%Y-%m-%d"), [row["amount"] for row in list_records(days)]
    trace = build_trace("bar", x, y, name=escape_label(name), marker=marker, width=MILLISECONDS_PER_DAY * 0.86)
    return trace | build_tooltips(tooltips)


def build_event_trace(name: str, events: Sequence[tuple[datetime, float, str]], **marker: object) -> Trace:
    """Build one marker for each (time, height, tooltip) in `events`. `marker` overrides the default diamond."""
    times, heights, tooltips = zip(*events, strict=True)
    marker = {"symbol": "diamond", "size": 9, "color": TEXT_COLOUR, **marker}
    trace = build_trace("scatter", map(format_plot_time, times), heights, mode="markers", name=name, marker=marker)
    return trace | build_tooltips(tooltips)
