"""Charts of the remaining code by API, area, owner and tier, and its burn-down."""

import re
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from pathlib import PurePosixPath

import pandas as pd
import plotly.graph_objects as go

from fleet.charts import style
from fleet.charts.style import NEUTRAL_COLOUR, ROLE_COLOURS, ROLE_LABELS, STATUS_COLOURS, build_empty_figure
from fleet.code.frames.calls import Equivalence
from fleet.frames import list_records
from fleet.utils.formatting import format_count, format_list
from fleet.utils.rows import group_by
from fleet.web import RouteKind, build_file_route, build_route

_EQUIVALENCE_LABELS = {
    Equivalence.NONE: "no equivalent",
    Equivalence.NOT_FILLED_IN: "equivalent not recorded",
    Equivalence.EQUIVALENT: "has an equivalent",
}
_MAX_API_LABEL_LENGTH = 36

# Above this count, tiles are too small to read and slow to render.
_MAX_TREEMAP_TILES = 400
# Up to 11 characters that end a word, or one longer word: plotly hides a label that overflows its tile.
_TILE_LINE_PATTERN = re.compile(r".{1,11}(?:(?<=[_-])|$)|[^_-]+[_-]*")
_AREA_COLOUR = "#e7e9ee"
_DARK_TEXT_COLOUR = "#1b222b"

_MAX_AREA_ROWS = 11
_TIER_COLOURS = (NEUTRAL_COLOUR, "#44aa99", "#882255", "#88ccee", ROLE_COLOURS["test"])

_MIN_MARKER_SIZE, _MAX_MARKER_SIZE = 4, 11


def apis(frame: pd.DataFrame, max_rows: int = 12) -> go.Figure:
    """Plot the call sites of the `max_rows` most used APIs, coloured by equivalence."""
    in_use = frame[frame["calls"] > 0].sort_values(["calls", "api"], ascending=[False, True])
    if in_use.empty:
        return build_empty_figure(frame, "No call site remains")
    top_rows = list_records(in_use.head(max_rows))
    series = {
        label: {row["api"]: row["calls"] for row in top_rows if row["mapping"] == mapping}
        for mapping, label in _EQUIVALENCE_LABELS.items()
    }
    colours = STATUS_COLOURS["regressed"], NEUTRAL_COLOUR, STATUS_COLOURS["done"]
    title, names = _format_apis_title(in_use), [row["api"] for row in top_rows]
    notes = [_format_api_annotation(row["calls"], row["equivalent"]) for row in top_rows]
    routes = [build_route(RouteKind.API, name) for name in names]
    return style.build_stacked_bar_figure(title, series, colours, names, "call sites", notes, routes)


def _format_api_annotation(calls: int, equivalent: str | None) -> str:
    if equivalent:
        return f"{calls:,} → {style.truncate_label(equivalent, _MAX_API_LABEL_LENGTH)}"
    return f"{calls:,}" if equivalent is None else f"{calls:,}, no equivalent"


def _format_apis_title(in_use: pd.DataFrame) -> str:
    total = format_count(int(in_use["calls"].sum()), "call site")
    unmapped = in_use[in_use["mapping"] == Equivalence.NONE]
    if not unmapped.empty:
        return f"No equivalent for {format_count(len(unmapped), 'API')}: {unmapped['calls'].sum():,} of the {total}"
    first = in_use.iloc[0]
    return f"{style.truncate_label(first['api'], _MAX_API_LABEL_LENGTH)} has {first['calls']:,} of the {total}"


def code_map(files: pd.DataFrame) -> go.Figure:
    if files.empty:
        return build_empty_figure(files, "No file remains")
    files = style.merge_tests_to_port(files).sort_values(["repo", "path"])
    is_shared = files.groupby("area")["repo"].transform("nunique") > 1
    files["area"] = files["area"].mask(is_shared, files["area"] + " in " + files["repo"])
    # A file with only an import still needs work.
    files["weight"] = files["calls"].clip(lower=1)
    # A treemap has no legend entries, so an empty bar trace adds each role to the legend.
    legend = [
        style.build_trace("bar", [None], [None], name=ROLE_LABELS[role], marker={"color": colour})
        for role, colour in ROLE_COLOURS.items()
        if (files["role"] == role).any()
    ]
    to_port = files[files["role"] == "workload"]
    candidates, verb = (files, "left") if to_port.empty else (to_port, "to port")
    top_area = candidates.groupby("area")["weight"].sum().idxmax()
    counts = _format_file_counts(candidates[candidates["area"] == top_area])
    title = f"{top_area} has most {verb}: {counts}. Each tile is a file, sized by its call sites"
    traces, hidden = [_build_treemap_trace(files), *legend], {"visible": False}
    layout = {"margin": {"l": 0, "r": 0, "t": 72, "b": 0}, "uniformtext": {"minsize": 9, "mode": "hide"}}
    return style.build_figure(title, traces, 380, xaxis=hidden, yaxis=hidden, meta={"half": False}, **layout)


def _format_file_counts(files: pd.DataFrame) -> str:
    return f"{format_count(len(files), 'file')} with {format_count(files['calls'].sum(), 'call site')}"


def _list_tiles(files: pd.DataFrame) -> Iterator[tuple[str, str, list[str], int, str, str, str | None]]:
    """Yield the id, parent, label lines, size, colour, tooltip and route of each tile."""
    for name, rows in files.groupby("area"):
        yield f"area {name}", "", [str(name)], 0, _AREA_COLOUR, f"{name}: {_format_file_counts(rows)}", None
    ranked = files.sort_values("weight", ascending=False, kind="stable")
    for file in list_records(ranked[:_MAX_TREEMAP_TILES]):
        path, role, route = file["path"], file["role"], build_file_route(file["repo"], file["path"])
        tooltip = f"{path}: {ROLE_LABELS[role]}, {format_count(file['calls'], 'call site')}, {file['owner']}"
        lines = _TILE_LINE_PATTERN.findall(PurePosixPath(path).name)
        yield route, f"area {file['area']}", lines, file["weight"], ROLE_COLOURS[role], tooltip, route
    for (area, role), rows in ranked[_MAX_TREEMAP_TILES:].groupby(["area", "role"]):
        label, size = format_count(len(rows), "smaller file"), int(rows["weight"].sum())
        yield f"{role} in {area}", f"area {area}", [label], size, ROLE_COLOURS[str(role)], label, None


def _build_treemap_trace(files: pd.DataFrame) -> style.Trace:
    ids, parents, lines, sizes, colours, tooltips, routes = zip(*_list_tiles(files), strict=True)
    text_colours = ["#fff" if colour == ROLE_COLOURS["workload"] else _DARK_TEXT_COLOUR for colour in colours]
    padding = {"t": 20, "l": 2, "r": 2, "b": 2}
    return style.build_tooltips(tooltips) | {
        "type": "treemap",
        "ids": ids,
        "parents": parents,
        "labels": list(map(style.join_label_lines, lines)),
        "values": sizes,
        "marker": {"colors": colours, "line": {"width": 1, "color": _AREA_COLOUR}, "pad": padding},
        "textfont": {"size": 12, "color": text_colours},
        "tiling": {"pad": 0},
        "root": {"color": style.TRANSPARENT},
        "pathbar": {"visible": False},
        "meta": {"leads_to": routes},
    }


def owners(frame: pd.DataFrame, by: str = "owner", max_rows: int = 15) -> go.Figure:
    """Plot `m.files` by area for each `by` value (`owner`, `codeowners` or `repo`), or `m.owners` by role."""
    if frame.empty:
        return build_empty_figure(frame, "No file remains")
    frame = style.merge_tests_to_port(frame)
    if "path" in frame:
        workload = frame[frame["role"] == "workload"]
        files, unit = (frame, "to delete or update") if workload.empty else (workload, "to port")
        keys, colours = files[by].fillna("(none)"), [*style.AREA_COLOURS, NEUTRAL_COLOUR]
        areas, labels = _merge_small_areas(files, len(style.AREA_COLOURS))
        series = {label: Counter(keys[areas == label]) for label in labels}
    else:
        unit, colours = "left", list(ROLE_COLOURS.values())
        series = {label: Counter(frame.set_index("owner")[role].to_dict()) for role, label in ROLE_LABELS.items()}
    totals = sum(series.values(), Counter[str]())
    names = sorted(totals, key=lambda name: (-totals[name], name))
    title = f"{names[0]} has {totals[names[0]]:,} of the {format_count(totals.total(), 'file')} {unit}"
    if len(overflow := names[max_rows:]) > 1:
        others = f"({len(overflow)} others)"
        names = [*names[:max_rows], others]
        for counts in series.values():
            counts[others] += sum(counts[name] for name in overflow)
    routes = [build_route(RouteKind.OWNER, name) for name in names] if by == "owner" else []
    return style.build_stacked_bar_figure(title, series, colours, names, f"files {unit}", routes=routes)


def _merge_small_areas(files: pd.DataFrame, max_count: int) -> tuple[pd.Series[str], list[str]]:
    """Return each file's area, merging all but the `max_count` largest, and the distinct areas, largest first."""
    largest = [area for area, _ in Counter(sorted(files["area"])).most_common(max_count)]
    areas = files["area"].where(files["area"].isin(largest), "other areas")
    return areas, list(dict.fromkeys([*largest, *areas]))


def tiers(files: pd.DataFrame) -> go.Figure:
    """Plot the files to port by tier for the largest areas."""
    to_port = files[style.merge_tests_to_port(files)["role"] == "workload"]
    if to_port.empty:
        return build_empty_figure(files, "No file remains to port")
    areas, names = _merge_small_areas(to_port, _MAX_AREA_ROWS)
    series = {label: Counter(areas[to_port["tier"] == tier]) for tier, label in style.TIER_LABELS.items()}
    series["tests"] = Counter(areas[to_port["role"] == "test"])
    title = "Files to port: " + ", ".join(f"{label} ({sizes.total():,})" for label, sizes in series.items() if sizes)
    return style.build_stacked_bar_figure(title, series, _TIER_COLOURS, names, "files to port")


def mentions(residue: pd.DataFrame) -> go.Figure:
    """Plot the number of lines in `residue` for each mention kind."""
    if residue.empty:
        return build_empty_figure(residue, "There are no other mentions")
    lines, unresolved = Counter(residue["kind"]), Counter(residue[residue["loose"]]["kind"])
    files = len(residue.drop_duplicates(["repo", "path"]))
    title = f"{format_count(len(residue), 'mention')} in {format_count(files, 'file')}"
    names = sorted(lines, key=lambda kind: (-lines[kind], kind))
    if unresolved:
        title += f", including {format_count(unresolved.total(), 'unresolved reference')}"
    series = {"unresolved references": unresolved, "other mentions": lines - unresolved}
    return style.build_stacked_bar_figure(title, series, [STATUS_COLOURS["ready"], NEUTRAL_COLOUR], names, "lines")


def burndown(
    history: pd.DataFrame,
    stages: pd.DataFrame | None = None,
    movements: pd.DataFrame | None = None,
    until: datetime | None = None,
) -> go.Figure:
    """Plot `m.history` or `m.call_history`. `stages` adds completion markers, and `movements` adds commit authors."""
    if history.empty:
        return build_empty_figure(history, "There is no history to show")
    unit, layers = ("file", ROLE_COLOURS) if "files" in history else ("call site", {"calls": "#44aa99"})
    history = history.assign(total=history["files" if "files" in history else "calls"])
    # The index orders commits that have the same timestamp.
    history = style.merge_tests_to_port(history).sort_index().sort_values("date", kind="stable")
    has_changed = history[list(layers)].diff().ne(0).any(axis="columns")
    commits = history[has_changed | (history.index == history.index[-1])]
    start, last = commits["date"].iloc[0], commits["date"].iloc[-1]
    # Repeat the last row, so that the last value has a width.
    end = max(last, until) if until else last + (last - start) / 25
    points = commits if start == end else pd.concat([commits, commits.tail(1).assign(date=end)])
    peak = max(1, int(points["total"].max()))
    traces = [_build_layer_trace(layer, colour, points) for layer, colour in layers.items()]
    authors = {} if movements is None else dict(zip(movements["commit"], movements["author"], strict=True))
    traces.append(_build_commit_trace(commits, unit, authors))
    completed = [] if stages is None else list_records(stages[stages["done_at"] >= start].sort_values("id"))
    by_day = group_by(completed, lambda stage: stage["done_at"].floor("D") + pd.Timedelta(hours=12))
    if events := [(day, peak * 1.08, format_list(row["title"] for row in rows)) for day, rows in by_day.items()]:
        traces.append(style.build_event_trace("stages finished", events, color=STATUS_COLOURS["done"]))
    title, xaxis = _format_burndown_title(commits, unit), style.build_date_axis(start, max([end, *by_day]))
    yaxis = {"range": [0, peak * 1.15], "title": {"text": f"{unit}s"}} | style.build_integer_ticks(peak)
    # hoverdistance=-1 shows the tooltip of the nearest commit at any pointer distance.
    return style.build_figure(title, traces, 320, xaxis=xaxis, yaxis=yaxis, hovermode="closest", hoverdistance=-1)


def _build_commit_trace(commits: pd.DataFrame, unit: str, authors: dict[str, str]) -> style.Trace:
    """Build one marker per commit, centred on its change in count and sized by that change."""
    deltas = commits.assign(delta=commits["total"].diff().fillna(0).astype(int))
    is_first, has_moved_files = deltas.index == deltas.index[0], deltas["commit"].isin(authors)
    rows = list_records(deltas[(deltas["delta"] != 0) | is_first | has_moved_files])
    largest = max(abs(row["delta"]) for row in rows) or 1
    tooltips = []
    for row in rows:
        prefix = f"{row['delta']:+,}, leaving " if row["delta"] else ""
        summary = f"{row['date']:%Y-%m-%d}: {prefix}{format_count(row['total'], unit)}"
        attribution = ", ".join(filter(None, [row["commit"][:8], authors.get(row["commit"])]))
        tooltips.append(style.join_label_lines([summary, style.truncate_label(row["subject"], 80), attribution]))
    x = [style.format_plot_time(row["date"]) for row in rows]
    y = [row["total"] - row["delta"] / 2 for row in rows]
    sizes = [_MIN_MARKER_SIZE + (_MAX_MARKER_SIZE - _MIN_MARKER_SIZE) * abs(row["delta"]) / largest for row in rows]
    marker = {"size": sizes, "color": style.TEXT_COLOUR, "opacity": 1, "line": {"width": 0}}
    routes = [build_route(RouteKind.COMMIT, row["commit"]) for row in rows]
    trace = style.build_trace("scatter", x, y, mode="markers", name="a commit", marker=marker)
    return trace | {"hoverinfo": "text", "hovertext": tooltips, "meta": {"leads_to": routes}}


def _format_burndown_title(commits: pd.DataFrame, unit: str) -> str:
    first, last = commits.iloc[0], commits.iloc[-1]
    before, after = (f" ({row['workload']:,} to port)" if "files" in row else "" for row in (first, last))
    remaining = last["total"]
    summary = f"{format_count(remaining, unit)} left{after}" if remaining else f"No {unit} remains"
    if len(commits) == 1:
        return summary
    return f"{summary}; there were {first['total']:,}{before} on {first['date']:%Y-%m-%d}"


def _build_layer_trace(layer: str, colour: str, points: pd.DataFrame) -> style.Trace:
    dates, counts = list(points["date"]), points[layer].tolist()
    name = ROLE_LABELS.get(layer, layer)
    trace = style.build_trace("scatter", map(style.format_plot_time, dates), counts, name=name, hoverinfo="skip")
    trace["showlegend"] = layer in ROLE_COLOURS and any(counts)
    if dates[0] == dates[-1]:
        return trace | {"type": "bar", "marker": {"color": colour}, "width": style.MILLISECONDS_PER_DAY / 2}
    line = {"shape": "hv", "width": 0, "color": colour}
    return trace | {"mode": "lines", "stackgroup": "files", "line": line, "fillcolor": colour}
