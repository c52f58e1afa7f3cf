"""Charts of stage progress and dependencies."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import pandas as pd
import plotly.graph_objects as go

from fleet.charts import style
from fleet.charts.style import STATUS_COLOURS, Trace, build_empty_figure, build_trace, escape_label, format_plot_time
from fleet.frames import read_typed_records
from fleet.utils.formatting import format_count, format_percent
from fleet.utils.rows import group_by
from fleet.web import RouteKind, build_route

type DependencyGraph = Mapping[str, Sequence[str]]
"""The dependency ids of each stage id, in topological order."""
type _Node = str | tuple[str, str, int]
"""A stage id, or the two ends of an edge and a column that it crosses."""
type _Layout = dict[_Node, tuple[int, float]]
"""The column and height of each node."""
type _Point = tuple[float | str, float]

_WAITING_STATUSES = ("blocked", "parked")
_ACTIONABLE_STATUSES = ("regressed", "in_progress", "ready")


class _StageRecord(NamedTuple):
    id: str
    title: str
    status: str
    progress: float | None
    need_ids: list[str]
    done_at: pd.Timestamp | None
    due: pd.Timestamp | None

    @property
    def row_label(self) -> str:
        return f"{self.title} ({self.id})"


def sort_stages_by_status(stages: pd.DataFrame) -> pd.DataFrame:
    """Sort `stages` in `STATUS_COLOURS` order, and then by the index, which is the dependency order."""
    order = list(STATUS_COLOURS).index
    return stages.sort_index().sort_values("status", key=lambda status: status.map(order), kind="stable")


def stages(stages: pd.DataFrame) -> go.Figure:
    """Plot each stage's progress and its number of passed checks."""
    if stages.empty:
        return build_empty_figure(stages, "There are no stages")
    rows = sort_stages_by_status(stages)
    statuses = rows["status"].map(_format_status)
    counts = Counter(statuses)
    done = f"{counts.pop('done', 0)} of {format_count(len(rows), 'stage')} done"
    title = ", ".join([done, *(f"{count} {status}" for status, count in counts.items())])
    rows["label"], rows["percent"] = rows["title"] + " (" + rows["id"] + ")", rows["progress"] * 100
    rows["note"] = statuses + ", " + rows["passed"].astype(str) + "/" + rows["checks"].astype(str)
    rows["route"] = [build_route(RouteKind.STAGE, name) for name in rows["id"]]
    measure = style.Measure("percent", "% done", [STATUS_COLOURS[status] for status in rows["status"]])
    figure = style.build_measure_figure(title, rows, "% done (checks passed at right)", [measure], len(rows))
    return figure.update_layout(meta={"half": False})


def stage_timeline(stages: pd.DataFrame, now: datetime, start: datetime | None = None) -> go.Figure:
    """Plot each stage from the completion of its last dependency, or from `start`, to its own completion or `now`.

    A blocked or parked stage has no interval, and is omitted unless it has a due date.
    """
    rows = read_typed_records(_StageRecord, sort_stages_by_status(stages))
    rows = [stage for stage in rows if stage.due or stage.status not in _WAITING_STATUSES]
    if not rows:
        return build_empty_figure(stages, "No stage has finished, or can start")
    done_times = {stage.id: stage.done_at for stage in rows if stage.done_at}
    start = min([start or now - timedelta(days=7), *done_times.values()])
    rows.sort(key=lambda stage: (stage.status != "done", stage.done_at or start))
    indices = {stage.id: index for index, stage in enumerate(rows)}
    traces = []
    for group in _group_by_status(rows):
        intervals = {indices[stage.id]: _compute_interval(stage, done_times, start, now) for stage in group}
        ends = [(format_plot_time(end), index) for index, (_, end) in intervals.items()]
        # A one-sided error bar draws the interval before each marker.
        lengths = [(end - first) / timedelta(milliseconds=1) for first, end in intervals.values()]
        bars = {"array": [0] * len(group), "arrayminus": lengths, "width": 0, "thickness": 4}
        traces.append(_build_status_trace(group, ends, size=11) | {"error_x": bars})
    due_dates = {indices[stage.id]: stage.due for stage in rows if stage.due}
    if events := [(due, index, f"due {due:%Y-%m-%d}") for index, due in due_dates.items()]:
        traces.append(style.build_event_trace("due", events))
    axis = style.build_date_axis(min([start, *due_dates.values()]), max([now, *due_dates.values()]))
    axis["title"] = {"text": "from when it could start, to when it finished or today"}
    notes = [(axis["range"][-1], _format_stage_annotation(stage)) for stage in rows]
    title, names = _format_timeline_title(rows, now), [stage.row_label for stage in rows]
    return style.build_row_figure(title, names, traces, notes, xaxis=axis, meta={"half": False})


def _compute_interval(
    stage: _StageRecord, done_times: dict[str, pd.Timestamp], start: datetime, now: datetime
) -> tuple[datetime, datetime]:
    """Return the start and end of `stage`. They are equal if the stage is blocked, parked, or done before `start`."""
    if stage.status in _WAITING_STATUSES:
        return now, now
    end = (stage.done_at or start) if stage.status == "done" else now
    ready_at = max([start, *(done_times[dependency] for dependency in stage.need_ids if dependency in done_times)])
    return min(ready_at, end), end


def _format_stage_annotation(stage: _StageRecord) -> str:
    if stage.done_at:
        return f"done {stage.done_at:%b} {stage.done_at.day}"
    if stage.status == "in_progress" and stage.progress:
        return f"{format_percent(stage.progress)} done"
    return _format_status(stage.status)


def _format_timeline_title(rows: list[_StageRecord], now: datetime) -> str:
    open_stages = format_count(sum(stage.status in _ACTIONABLE_STATUSES for stage in rows), "stage")
    done_times = [stage.done_at for stage in rows if stage.done_at]
    if not done_times:
        return f"No stage has finished since the start; {open_stages} can be worked on"
    days = (now.date() - max(done_times).date()).days
    ago = f"{format_count(days, 'day')} ago" if days else "today"
    return f"The latest stage finished {ago}; {open_stages} can be worked on"


def stage_graph(stages: pd.DataFrame) -> go.Figure:
    """Plot the dependency graph, with each stage right of its dependencies. Isolated stages are omitted."""
    rows = read_typed_records(_StageRecord, stages.sort_index())
    # A filtered frame can reference dependencies that are not among its rows.
    graph = _build_subgraph(rows)
    referenced = set[str]().union(*graph.values())
    linked = [stage for stage in rows if graph[stage.id] or stage.id in referenced]
    if not linked:
        return build_empty_figure(stages, "No stage waits for another")
    graph = _build_subgraph(linked)
    paths = list(_list_edge_paths(graph, columns := _assign_columns(graph)))
    points = _compute_layout(paths, columns)
    heights = [height for _, height in points.values()]
    top, bottom, last_column = min(heights), max(heights), max(columns.values())
    open_paths = _find_longest_paths(_build_subgraph([stage for stage in linked if stage.status != "done"]))
    titles = {stage.id: stage.title for stage in linked}
    title = "No stage is waiting any more"
    if len(chain := max(open_paths.values(), key=len, default=[])) > 1:
        title = f"{len(chain)} open stages must finish in order, from “{titles[chain[0]]}” to “{titles[chain[-1]]}”"
    curves = " ".join(_format_curve(points[start], points[end]) for path in paths for start, end in pairwise(path))
    return style.build_figure(
        title,
        [_build_node_trace(group, points) for group in _group_by_status(linked)],
        90 + int(40 * (bottom - top + 1)),
        xaxis={"visible": False, "range": [-0.5, last_column + 0.5]},
        yaxis={"visible": False, "range": [bottom + 0.4, top - 0.8]},
        shapes=[{"type": "path", "path": curves, "layer": "below", "line": {"color": "#aab2bb", "width": 1}}],
        meta={"half": False, "columns": last_column + 1},
    )


def _build_subgraph(rows: list[_StageRecord]) -> DependencyGraph:
    ids = {stage.id for stage in rows}
    graph = {stage.id: [dependency for dependency in stage.need_ids if dependency in ids] for stage in rows}
    return {stage: graph[stage] for stage in TopologicalSorter(graph).static_order()}


def _find_longest_paths(graph: DependencyGraph) -> dict[str, list[str]]:
    """Return the longest path that ends at each stage."""
    paths: dict[str, list[str]] = {}
    for stage, dependencies in graph.items():
        prefix = max((paths[dependency] for dependency in dependencies), key=len, default=[])
        paths[stage] = [*prefix, stage]
    return paths


def _assign_columns(graph: DependencyGraph) -> dict[str, int]:
    """Put each stage in the column before its first dependent, to shorten its edges."""
    columns = {stage: len(path) - 1 for stage, path in _find_longest_paths(graph).items()}
    for stage in reversed(list(graph)):
        if dependent_columns := [columns[other] for other in graph if stage in graph[other]]:
            columns[stage] = min(dependent_columns) - 1
    return columns


def _list_edge_paths(graph: DependencyGraph, columns: dict[str, int]) -> Iterator[list[_Node]]:
    """Yield each edge of the transitive reduction, with a node in each column that it crosses, so it avoids stages."""
    for end, dependencies in graph.items():
        indirect, frontier = set[str](), set(dependencies)
        while frontier := {dependency for other in frontier for dependency in graph[other]} - indirect:
            indirect |= frontier
        for start in (dependency for dependency in dependencies if dependency not in indirect):
            yield [start, *((start, end, column) for column in range(columns[start] + 1, columns[end])), end]


def _compute_layout(paths: list[list[_Node]], columns: dict[str, int]) -> _Layout:
    """Assign heights from right to left, so that each node is aligned with its successors."""
    edges = [edge for path in paths for edge in pairwise(path)]
    nodes = dict.fromkeys(node for path in paths for node in path)
    by_column = group_by(nodes, lambda node: columns[node] if isinstance(node, str) else node[-1])
    points: _Layout = {}
    for column in sorted(by_column, reverse=True):
        ends = {node: [points[end][1] for start, end in edges if start == node] for node in by_column[column]}
        heights = {node: fmean(end_heights or [0]) for node, end_heights in ends.items()}
        top = fmean(heights.values()) - (len(heights) - 1) / 2
        points |= {node: (column, top + index) for index, node in enumerate(sorted(heights, key=heights.__getitem__))}
    return points


def _format_curve(start: tuple[int, float], end: tuple[int, float]) -> str:
    (x0, y0), (x1, y1) = start, end
    return f"M{x0},{y0} C{x0 + 0.5},{y0} {x0 + 0.5},{y1} {x1},{y1}"


def _build_node_trace(group: list[_StageRecord], points: _Layout) -> Trace:
    return _build_status_trace(group, [points[stage.id] for stage in group], size=14) | {
        "mode": "markers+text",
        "text": [escape_label(style.truncate_label(stage.title, 16)) for stage in group],
        # Longer labels for the HTML page, where the graph can scroll.
        "customdata": [escape_label(style.truncate_label(stage.title, 24)) for stage in group],
        "textposition": "top center",
    }


def _group_by_status(rows: list[_StageRecord]) -> list[list[_StageRecord]]:
    return [group for status in STATUS_COLOURS if (group := [stage for stage in rows if stage.status == status])]


def _build_status_trace(group: list[_StageRecord], points: Sequence[_Point], size: int) -> Trace:
    """Build a marker at one of `points` for each stage in `group`. All those stages have the same status."""
    x, y = zip(*points, strict=True)
    name, marker = _format_status(group[0].status), {"color": STATUS_COLOURS[group[0].status], "size": size}
    meta = {"leads_to": [build_route(RouteKind.STAGE, stage.id) for stage in group]}
    trace = build_trace("scatter", x, y, name=name, mode="markers", marker=marker, meta=meta, cliponaxis=False)
    return trace | style.build_tooltips(f"{stage.row_label} ({name})" for stage in group)


def _format_status(status: str) -> str:
    return status.replace("_", " ")
