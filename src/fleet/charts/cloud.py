"""Charts of share, clusters, pools and their utilization."""

from collections import Counter, defaultdict
from itertools import compress
from typing import Any, Literal, get_args

import pandas as pd
import plotly.graph_objects as go

from fleet.charts import style
from fleet.charts.style import NEUTRAL_COLOUR, NEW_COLOUR, OLD_COLOUR, Measure, build_empty_figure
from fleet.cloud.machines import get_denominator_label
from fleet.config.cloud import UNATTRIBUTED, CloudConfig
from fleet.errors import FleetError
from fleet.frames import list_records
from fleet.utils.formatting import format_count, format_percent, format_suggestion
from fleet.web import RouteKind, build_route

type ShareUnit = Literal["nodes", "chips"]

_COLOURS = OLD_COLOUR, NEUTRAL_COLOUR, NEW_COLOUR
_LIMIT_MEASURES = (
    Measure("floor", "min", style.STATUS_COLOURS["ready"], "circle"),
    Measure("cap", "max", symbol="line-ns", extends_axis=False),
)
GroupColumn = Literal["cluster", "pool", "zone", "generation"]

_NO_READY_MACHINES_MESSAGE = "No sample shows a ready machine"
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_WEEK = pd.Timedelta(days=7)
_UNKNOWN_ACCELERATOR_LABEL = "(no accelerator known)"
_MAX_CLUSTER_ROWS = 20


def share(share: pd.DataFrame, capacity: pd.DataFrame | None = None, unit: ShareUnit = "nodes") -> go.Figure:
    """Plot one bar per day from its last snapshot; days without one are blank. `capacity` adds limit change markers."""
    column = f"{unit.removesuffix('s')}_share"
    if share[column].isna().all():
        return build_empty_figure(share, f"No snapshot shows ready {unit} of known size")
    # Stack unattributed directly above the old scheduler: their sum is the upper bound of its share.
    levels = (~share["is_old"]).astype(int) * 2 - (share["scheduler"] == UNATTRIBUTED)
    rows = share.assign(amount=share[column], upper_bound=share[f"{column}_max"], is_estimate=share["estimate"])
    daily, traces = select_daily_shares(rows.assign(level=levels)).sort_values(["level", "day"]), []
    for name, days in daily.groupby("scheduler", sort=False):
        tooltips = [_format_daily_tooltip(row, unit) for row in list_records(days)]
        traces.append(style.build_daily_trace(str(name), days, _COLOURS[days["level"].iloc[0]], tooltips))
    old_days = list_records(daily[daily["level"] == daily["level"].min()])
    first, last = old_days[0], old_days[-1]
    if capacity is not None:
        traces += _build_capacity_traces(capacity, last["scheduler"], first["day"])
    unsized_count = int(share[share["time"] == last["time"]]["unsized"].sum()) if unit == "chips" else 0
    xaxis = style.build_date_axis(first["day"], last["day"]) | {"hoverformat": "%Y-%m-%d"}
    yaxis = {"tickformat": ".0%", "range": [0, 1.07], "tickvals": [0, 0.25, 0.5, 0.75, 1]}
    title = _format_share_title(first, last, unit, unsized_count)
    return style.build_figure(title, traces, xaxis=xaxis, yaxis=yaxis, hovermode="x unified")


def select_daily_shares(share: pd.DataFrame) -> pd.DataFrame:
    """Select the rows of each day's last snapshot, oldest first, and add the column `day`."""
    rows = share.assign(day=share["time"].dt.floor("D")).sort_values("time")
    return rows.drop_duplicates(["day", "scheduler"], keep="last")


def share_by(table: pd.DataFrame, unit: ShareUnit = "nodes", old: str = "Ray") -> go.Figure:
    """Plot `table`, the result of `Migration.share_by` for one column."""
    if table[unit].isna().all():
        return build_empty_figure(table, "No node is ready" if table.empty else "No ready node is of known size")
    column = str(table.columns[0])
    series: defaultdict[str, Counter[str]] = defaultdict(Counter, {old: Counter(), UNATTRIBUTED: Counter()})
    for row in list_records(table.sort_values("scheduler")):
        series[row["scheduler"]][row[column] or "(unknown)"] += row[unit] or 0
    names = sorted(set().union(*series.values()), key=lambda name: (-series[old][name], name))
    if column == "scheduler":
        title = f"{old} has {series[old].total():,} of the {table[unit].sum():,} ready {unit}"
    elif series[old].total():
        title = f"{old} has most {unit} in {names[0]}"
    else:
        title = f"{old} has no ready {unit} in any {column}"
    return style.build_stacked_bar_figure(title, series, _COLOURS, names, f"ready {unit}")


def _format_optional_count(number: int | None) -> str:
    return "?" if number is None else f"{number:,}"


def _format_daily_tooltip(row: dict[str, Any], unit: ShareUnit) -> str:
    share_text = "an unknown share" if row["amount"] is None else format_percent(row["amount"])
    suffix = ", estimated" if row["is_estimate"] else ""
    return f"{row['scheduler']}: {_format_optional_count(row[unit])} {unit}, {share_text}{suffix}"


def _format_share_title(first: dict[str, Any], last: dict[str, Any], unit: ShareUnit, unsized_count: int) -> str:
    """Format the latest share, followed by its caveat if there is one, and otherwise by the initial share."""
    share_text = "an unknown share" if last["amount"] is None else format_percent(last["amount"])
    title = f"{last['scheduler']} has {share_text} of {get_denominator_label(last['share_of'], unit)}"
    if last["amount"] is not None and (last["upper_bound"] or 0) > last["amount"]:
        title += f", at most {format_percent(last['upper_bound'])}"
    if not last["complete"]:
        return f"{title}, in a listing that may be partial"
    if unsized_count:
        return f"{title}, leaving out {format_count(unsized_count, 'machine')} of unknown size"
    if first is not last and first["amount"] is not None:
        return f"{title}; it had {format_percent(first['amount'])} on {first['day']:%Y-%m-%d}"
    return title


def _build_capacity_traces(capacity: pd.DataFrame, old: str, since: pd.Timestamp) -> list[style.Trace]:
    # The first row holds the initial limits, not a change.
    changes = list_records(capacity[capacity["scheduler"] == old].sort_index().sort_values("date", kind="stable"))[1:]
    by_day = {row["date"].floor("D"): row for row in changes if row["date"] >= since}
    events = []
    for day, row in by_day.items():
        floor, cap = _format_optional_count(row["floor"]), _format_optional_count(row["cap"])
        events.append((day, 1.04, f"{day:%Y-%m-%d}: {old}'s pools have min {floor} and max {cap} nodes"))
    name = "pool size limits changed"
    return [style.build_event_trace(name, events, symbol="triangle-down", size=10)] if events else []


def clusters(nodes: pd.DataFrame, old: str = "Ray") -> go.Figure:
    """Plot the ready nodes of scheduler `old` by cluster."""
    running = list_records(nodes[(nodes["scheduler"] == old) & nodes["ready"]])
    if not running:
        return build_empty_figure(nodes, f"No ready node is attributed to {old}")
    series: defaultdict[str, Counter[str]] = defaultdict(Counter, {"by label": Counter(), "by name": Counter()})
    chip_counts: defaultdict[str, list[int | None]] = defaultdict(list)
    for node in running:
        name = node["cluster"] or f"(no cluster, {node['zone']})"
        series[f"by {node['matched_by']}"][name] += 1
        chip_counts[name].append(node["chips"])
    names = sorted(chip_counts, key=lambda name: (-len(chip_counts[name]), name))
    notes = [f"{len(chip_counts[name])} ({_format_chip_count(chip_counts[name])})" for name in names]
    routes = [build_route(RouteKind.CLUSTER, name) for name in names]
    clusters = [node["cluster"] for node in running if node["cluster"]]
    title = f"{format_count(len(running), 'node')} still on {old}, in {format_count(len(set(clusters)), 'cluster')}"
    title += f"; no cluster is known for {len(running) - len(clusters):,}" if len(clusters) < len(running) else ""
    return style.build_stacked_bar_figure(title, series, (OLD_COLOUR, "#eeae7c"), names, "ready nodes", notes, routes)


def _format_chip_count(chip_counts: list[int | None]) -> str:
    known_chips = sum(size or 0 for size in chip_counts)
    if not known_chips:
        return "size unknown"
    return f"≥ {known_chips:,} chips" if None in chip_counts else f"{known_chips:,} chips"


def leftovers(leftovers: pd.DataFrame) -> go.Figure:
    """Plot the present and deleted teardown resources by group."""
    if leftovers.empty:
        return build_empty_figure(leftovers, "No snapshot shows a cloud resource to delete")
    leftovers = leftovers.sort_values(["apart", "group"])
    names = [f"{row['group']} (not in the total)" if row["apart"] else row["group"] for row in list_records(leftovers)]
    totals, present = Counter(names), Counter(compress(names, leftovers["present"]))
    series, colours = {"deleted": totals - present, "present": present}, (style.STATUS_COLOURS["done"], OLD_COLOUR)
    notes = [f"{total - present[name]} of {total} deleted" for name, total in totals.items()]
    counted = leftovers[~leftovers["apart"]]
    title = f"{(~counted['present']).sum():,} of {format_count(len(counted), 'cloud resource')} deleted"
    return style.build_stacked_bar_figure(title, series, colours, list(totals), "resources", notes)


def capacity(pools: pd.DataFrame, old: str = "Ray", max_rows: int = 16) -> go.Figure:
    """Plot observed nodes against the limits, for pools of scheduler `old` with ready nodes or a nonzero minimum."""
    old_pools = pools[pools["scheduler"] == old].fillna({"over_cap": False})
    rows = old_pools[(old_pools[["floor", "observed"]].fillna(0) > 0).any(axis="columns")]
    if rows.empty:
        suffix = ", or a ready node" if old_pools["observed"].notna().all() else ""
        message = f"None of {old}'s pools has a minimum above zero{suffix}"
        return build_empty_figure(pools, message if len(old_pools) else f"No cluster file defines a pool of {old}")
    rows = rows.sort_values(["cluster", "pool"]).sort_values(["over_cap", "observed", "floor"], ascending=False)
    title = f"{old}'s pools have a minimum of {format_count(rows['floor'].sum(), 'node')}"
    if over_count := rows["over_cap"].sum():
        title += f"; {format_count(over_count, 'pool')} over the maximum"
    rows["label"], rows["note"] = style.format_pool_labels(rows), list(map(_format_capacity_note, list_records(rows)))
    rows["route"] = [build_route(RouteKind.CLUSTER, name) for name in rows["cluster"]]
    measures = [Measure("observed", "running", OLD_COLOUR), *_LIMIT_MEASURES]
    return style.build_measure_figure(title, rows, "nodes (at right: running, of the maximum)", measures, max_rows)


def _format_capacity_note(pool: dict[str, Any]) -> str:
    utilization = f"{_format_optional_count(pool['observed'])} of {_format_optional_count(pool['cap'])}"
    return f"{utilization}, over" if pool["over_cap"] else utilization


def pool_use(pool_use: pd.DataFrame, cloud: CloudConfig) -> go.Figure:
    """Plot peak and typical size against the limits, for the old scheduler's pools used in the last four weeks."""
    old = cloud.old.name
    old_pools = pool_use[pool_use["scheduler"] == old]
    rows = old_pools[old_pools["peak"].fillna(0) > 0]
    rows = rows.sort_values(["peak", "cluster", "pool"], ascending=[False, True, True])
    if rows.empty:
        return build_empty_figure(pool_use, f"No sample of the last four weeks shows a pool of {old}'s in use")
    used, at_cap = f"{len(rows):,} of {format_count(len(old_pools), 'pool')}", (rows["hours_at_cap"] > 0).sum()
    title = f"{old} used {used} in four weeks; {at_cap:,} reached the maximum"
    rows["label"], rows["note"] = style.format_pool_labels(rows), list(map(_format_peak_note, list_records(rows)))
    measures = [Measure("peak", "peak", "#f0b48a"), Measure("typical", "typical", OLD_COLOUR), *_LIMIT_MEASURES]
    return style.build_measure_figure(title, rows, "machines", measures)


def _format_peak_note(pool: dict[str, Any]) -> str:
    peak = f"peak {pool['peak']:,}" + ("" if pool["cap"] is None else f", max now {pool['cap']:,}")
    return f"{peak}, {pool['hours_at_cap']:,.0f} h at max" if pool["hours_at_cap"] else peak


def limit_changes(limit_changes: pd.DataFrame, cloud: CloudConfig) -> go.Figure:
    """Plot the latest day of limit changes that has samples before and after. Filter the frame for another day."""
    if limit_changes.empty:
        return build_empty_figure(limit_changes, "No pool's size limits have changed")
    measured = limit_changes.dropna(subset=["mean_before", "mean_after"])
    used = measured[(measured["mean_before"] > 0) | (measured["mean_after"] > 0)]
    if used.empty:
        message = "No pool in use has a day of samples before and after a change of its minimum or maximum"
        return build_empty_figure(limit_changes, message)
    day = used["date"].max().date()
    rows = used[used["date"].dt.date == day].assign(change=used["mean_after"] - used["mean_before"])
    rows = rows.sort_values(["change", "date", "scheduler", "cluster", "pool"])
    # The title describes the scheduler of the pool with the largest decrease.
    scheduler = rows["scheduler"].iloc[0]
    before, after = rows[rows["scheduler"] == scheduler][["mean_before", "mean_after"]].sum()
    title = f"{scheduler}'s pools that changed on {day} went from {before:,.1f} machines to {after:,.1f}"
    rows = rows.sort_values("change", key=abs, ascending=False, kind="stable")
    rows["label"] = rows["scheduler"] + ": " + style.format_pool_labels(rows)
    rows["note"] = list(map(_format_limit_change_note, list_records(rows)))
    colours = [style.get_scheduler_colours(cloud).get(name, NEUTRAL_COLOUR) for name in rows["scheduler"]]
    measures = [Measure("mean_after", "after", colours), Measure("mean_before", "before", symbol="line-ns")]
    return style.build_measure_figure(title, rows, "mean machines", measures)


def _format_limit_change_note(row: dict[str, Any]) -> str:
    limits = {"min": (row["floor_before"], row["floor_after"]), "max": (row["cap_before"], row["cap_after"])}
    changed = [(name, *map(_format_optional_count, pair)) for name, pair in limits.items() if pair[0] != pair[1]]
    return ", ".join(f"{name} {before} → {after}" for name, before, after in changed)


def scale_daily_usage(chip_hours: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Add `amount` and `is_estimate`, and return the unit. A partly sampled day is scaled to 24 hours."""
    column, unit = _select_unit(chip_hours)
    amounts = chip_hours[column] * 24 / chip_hours["hours_covered"]
    return chip_hours.assign(amount=amounts, is_estimate=chip_hours["estimate"] | ~chip_hours["complete"]), unit


def format_weekly_share(rows: pd.DataFrame, scheduler: str) -> str:
    """Format the share of `scheduler` in the last seven days of `rows`, a result of `scale_daily_usage`."""
    week = rows[rows["day"] > rows["day"].max() - _WEEK]
    share = format_percent(week["amount"][week["scheduler"] == scheduler].sum() / week["amount"].sum())
    return f"about {share}" if week["is_estimate"].any() else share


def chip_hours_over_time(chip_hours: pd.DataFrame, cloud: CloudConfig) -> go.Figure:
    """Plot daily chip-hours by scheduler."""
    if chip_hours.empty:
        return build_empty_figure(chip_hours, _NO_READY_MACHINES_MESSAGE)
    rows, unit = scale_daily_usage(chip_hours)
    daily = rows.groupby(["scheduler", "day"], as_index=False)["amount"].sum()
    daily["is_estimate"], traces = daily["day"].isin(rows["day"][rows["is_estimate"]]), []
    for name, colour in style.get_scheduler_colours(cloud).items():
        if not (days := daily[daily["scheduler"] == name]).empty:
            tooltips = (f"{name}: {amount:,.0f} {unit}" for amount in days["amount"])
            traces.append(style.build_daily_trace(name, days, colour, tooltips))
    note, last_day = "hatched days are estimates" if rows["is_estimate"].any() else "", rows["day"].max()
    xaxis = style.build_date_axis(rows["day"].min(), last_day) | style.build_axis_title(note, rows)
    xaxis["hoverformat"] = "%Y-%m-%d"
    yaxis = {"title": {"text": f"{unit} a day"}, "rangemode": "tozero"}
    old, new = (f"{name} used {format_weekly_share(rows, name)}" for name in (cloud.old.name, cloud.new.name))
    title = f"{old} of {unit} in the week to {last_day:%Y-%m-%d}, and {new}"
    return style.build_figure(title, traces, xaxis=xaxis, yaxis=yaxis, hovermode="x unified")


def _select_unit(rows: pd.DataFrame) -> tuple[str, str]:
    """Return the column and label of chip-hours, or of machine-hours if a day has no chips or a size is unknown."""
    has_chips = rows.groupby("day")["chip_hours"].any().all() and not rows["unsized_hours"].any()
    return ("chip_hours", "chip-hours") if has_chips else ("node_hours", "machine-hours")


def chip_hours_by(chip_hours: pd.DataFrame, cloud: CloudConfig, by: GroupColumn = "cluster") -> go.Figure:
    """Plot the chip-hours of the last four sampled weeks, grouped by column `by`."""
    if by not in get_args(GroupColumn):
        raise FleetError(f"Chip-hours cannot be split by `{by}`. {format_suggestion(by, get_args(GroupColumn))}")
    if chip_hours.empty:
        return build_empty_figure(chip_hours, _NO_READY_MACHINES_MESSAGE)
    rows = chip_hours[chip_hours["day"] > chip_hours["day"].max() - 4 * _WEEK]
    column, unit = _select_unit(rows)
    if by == "pool":
        rows["pool"] = style.format_pool_labels(rows)
    old, colours = cloud.old.name, style.get_scheduler_colours(cloud)
    totals = rows.fillna({by: f"(no {by})"}).pivot_table(column, by, "scheduler", "sum", fill_value=0)
    totals = totals.reindex(columns=list(colours), fill_value=0)
    totals = totals.assign(total=totals.sum(axis="columns")).sort_values("total", ascending=False)
    since = f"since {rows['day'].min():%Y-%m-%d}"
    if totals[old].any():
        title = f"{old} used most {unit} in {totals[old].idxmax()}, {since}"
    else:
        title = f"No sample shows {old} using {unit} in any {by} {since}"
    names = list(totals.index[: style.MAX_CHART_ROWS])
    series = {name: {group: round(totals[name][group]) for group in names} for name in colours}
    chart = style.build_stacked_bar_figure(title, series, colours.values(), names, unit)
    axis_title = style.build_axis_title(unit, rows, len(totals) - len(names))
    return chart.update_layout(xaxis=axis_title | {"tickformat": "~s"})


def week_hours(week_hours: pd.DataFrame, cloud: CloudConfig) -> go.Figure:
    """Plot the old scheduler's mean ready machines per hour of the week. Hours without samples are blank."""
    hours = sorted(list_records(week_hours), key=lambda row: (_WEEKDAYS.index(row["weekday"][:3]), row["hour"]))
    means, old = [hour["mean_nodes"] for hour in hours], cloud.old.name
    sample_count, active_count = len(means) - means.count(None), sum(map(bool, means))
    if not active_count:
        message = f"{old} ran nothing in the {sample_count} hours of the week that were sampled"
        return build_empty_figure(week_hours, message)
    busiest = max(hours, key=lambda hour: hour["mean_nodes"] or 0)
    x, y = [hour["hour"] for hour in hours], [hour["weekday"][:3] for hour in hours]
    trace = style.build_trace("heatmap", x, y, z=means, xgap=2, ygap=2, zmin=0, zmax=busiest["mean_nodes"]) | {
        "hoverongaps": False,
        "colorscale": [[0, style.GRID_COLOUR], [1e-6, "#fbe3d0"], [1, OLD_COLOUR]],
        "colorbar": {"thickness": 10, "outlinewidth": 0, "title": {"text": "machines", "side": "right"}},
        "hovertemplate": "%{y} %{x}:00 UTC: %{z:.1f} machines<extra></extra>",
    }
    peak = f"{busiest['weekday']} at {busiest['hour']}:00"
    title = f"{old} ran in {active_count} of the {sample_count} sampled hours of the week; most on {peak}"
    xaxis = {"showgrid": False, "dtick": 3} | style.build_axis_title("hour, UTC", week_hours)
    yaxis = {"showgrid": False, "autorange": "reversed"}
    return style.build_figure(title, [trace], xaxis=xaxis, yaxis=yaxis, showlegend=False)


def last_activity(activity: pd.DataFrame, cloud: CloudConfig) -> go.Figure:
    """Plot the days since each of the old scheduler's clusters was last observed running a worker."""
    old, idle_days = cloud.old.name, cloud.quiet_days
    rows = activity[activity["scheduler"] == old].sort_values(["days_ago", "cluster"])
    if rows["days_ago"].isna().all():
        return build_empty_figure(activity, f"No sample shows a worker in any of {old}'s clusters")
    named = rows.dropna(subset="cluster")
    recent = f"{(named['days_ago'] < idle_days).sum()} of {old}'s {format_count(len(named), 'cluster')}"
    title = f"{recent} ran a worker in the last {idle_days:g} days"
    absences = (rows["hours_covered"] > 0).map({True: "never seen running", False: "not sampled"})
    rows["label"] = rows["cluster"].fillna("(no cluster)")
    rows["note"] = rows["last_ran"].dt.strftime("%Y-%m-%d %H:%M").fillna(absences)
    ages = Measure("days_ago", "days ago", OLD_COLOUR, "circle")
    measures = [ages, Measure("idle_days", "idle period", symbol="line-ns")]
    rows["idle_days"] = idle_days
    return style.build_measure_figure(title, rows, "days since it last ran", measures, _MAX_CLUSTER_ROWS)


def lifetimes(lifetimes: pd.DataFrame, cloud: CloudConfig) -> go.Figure:
    """Plot the lifetimes of machines created and deleted in the last four weeks, for the most common accelerators."""
    rows = lifetimes.dropna(subset=["median_hours"])
    rows = rows.sort_values(["machines", "scheduler", "accelerator"], ascending=[False, True, True])
    if rows.empty:
        return build_empty_figure(lifetimes, "No machine was both created and deleted in the last four weeks")
    rows["label"] = rows["scheduler"] + " " + rows["accelerator"].fillna(_UNKNOWN_ACCELERATOR_LABEL)
    rows["note"] = [format_count(count, "machine") for count in rows["machines"]]
    label, hours = rows[["label", "median_hours"]].iloc[0]
    duration = f"{hours:.1f} hours" if hours < 48 else f"{hours / 24:.1f} days"
    colours = [style.get_scheduler_colours(cloud).get(name, NEUTRAL_COLOUR) for name in rows["scheduler"]]
    measures = [Measure("median_hours", "median", colours), Measure("p90_hours", "90th percentile", symbol="line-ns")]
    return style.build_measure_figure(f"{label} machines have a median lifetime of {duration}", rows, "hours", measures)


def preemptions(preemptions: pd.DataFrame) -> go.Figure:
    """Plot the preemptions of the last four weeks by zone and accelerator, across all schedulers."""
    rows = preemptions[preemptions["preempted"] > 0]
    rows = rows.sort_values(["preempted", "zone", "accelerator"], ascending=[False, True, True])
    if rows.empty:
        return build_empty_figure(preemptions, "No sample of the last four weeks shows a preempted machine")
    rows["label"] = rows["zone"].fillna("(no zone)") + " " + rows["accelerator"].fillna(_UNKNOWN_ACCELERATOR_LABEL)
    rows["note"] = [f"{row['preempted']:,} of {row['machines']:,}" for row in list_records(rows)]
    total = format_count(rows["preempted"].sum(), "preemption")
    title = f"At least {total} in four weeks; most in {rows['label'].iloc[0]}"
    measure = Measure("preempted", "preempted", style.STATUS_COLOURS["parked"])
    return style.build_measure_figure(title, rows, "preemptions", [measure])
