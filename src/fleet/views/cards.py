"""The three cards on the report's first screen."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import islice
from math import ceil
from operator import itemgetter
from typing import NamedTuple

import pandas as pd
from markupsafe import Markup

from fleet.charts.cloud import format_weekly_share, scale_daily_usage, select_daily_shares
from fleet.charts.style import ROLE_LABELS, STATUS_COLOURS
from fleet.checks.stages import StageRow, StageStatus
from fleet.clusters.rows import ClusterRow
from fleet.code.frames.calls import ApiCommitRow, ApiRow
from fleet.code.frames.files import FileRow
from fleet.code.frames.history import CommitRow, TransitionRow
from fleet.code.mentions import get_roles_to_port
from fleet.code.uses import Role
from fleet.config.cloud import UNATTRIBUTED, CloudConfig
from fleet.frames import list_records
from fleet.migration import Migration
from fleet.status.metrics import DETAIL_SEPARATOR, FigureRow, MetricKind, format_trend
from fleet.utilization.usage import UsageRow
from fleet.utils.formatting import Trend, format_count, format_percent
from fleet.utils.rows import group_by
from fleet.views.blocks import Html, render_block
from fleet.views.caveats import get_history_end_time, is_code_stale, list_files_to_port
from fleet.web import RouteKind, build_route
from fleet.web.assets import Bar, StackedColumn, render_bar_chart, render_column_chart, render_template

_MAX_CHART_COLUMNS = 90
_MAX_CHART_BARS = 7
_MAX_API_CHART_COLUMNS = 30
_MAX_CARDS = 3


class ShareUnit(NamedTuple):
    name: str
    daily: pd.DataFrame
    """The columns `day`, `scheduler`, `amount` and `is_estimate`."""
    shares: dict[str, str]
    """The latest share of the old and the new scheduler."""
    counts: dict[str, int]
    period: str = ""


def list_share_units(m: Migration) -> Iterator[ShareUnit]:
    """Yield the share of nodes, chips and chip-hours, omitting each that is unknown."""
    cloud, daily = m.settings.config.cloud, select_daily_shares(m.frame("share"))
    names = (cloud.old.name, cloud.new.name)
    latest = {row["scheduler"]: row for row in list_records(daily)}
    for unit, column in (("nodes", "node_share"), ("chips", "chip_share")):
        if latest and all(latest[name][column] is not None for name in names):
            shares = {name: format_percent(latest[name][column]) for name in names}
            rows = daily.assign(amount=daily[unit], is_estimate=daily["estimate"])
            yield ShareUnit(unit, rows, shares, {name: latest[name][unit] for name in names})
    if not (chip_hours := m.frame("chip_hours")).empty:
        rows, unit = scale_daily_usage(chip_hours)
        yield ShareUnit(unit, rows, {name: format_weekly_share(rows, name) for name in names}, {}, " in 7 days")


def _render_share_chart(unit: ShareUnit, cloud: CloudConfig) -> Markup:
    """Render one column per bucket from its last day. Old plus unattributed is the old share's upper bound."""
    tones = {cloud.old.name: "old", UNATTRIBUTED: "neutral", cloud.new.name: "new"}
    days = list_records(unit.daily.pivot_table("amount", "day", "scheduler", "sum", fill_value=0).reset_index())
    estimated_days, columns = set(unit.daily["day"][unit.daily["is_estimate"]]), []
    for bucket, rows in _group_by_time_bucket(days, itemgetter("day"), days[-1]["day"]).items():
        amounts = {name: rows[-1].get(name) or 0 for name in tones} if rows else {}
        shares = {name: amount / sum(amounts.values()) for name, amount in amounts.items() if amount}
        parts = (f"{name} {amounts[name]:,.0f} ({format_percent(share)})" for name, share in shares.items())
        tooltip = f"{rows[-1]['day']:%Y-%m-%d}, {unit.name}\n{' · '.join(parts)}" if rows else f"{bucket}: no data"
        segments = [(tones[name], share) for name, share in shares.items()]
        columns.append(StackedColumn(segments, tooltip, is_estimate=bool(rows) and rows[-1]["day"] in estimated_days))
    title = f"Share of {unit.name}, day by day"
    return render_column_chart(columns, title, days[0]["day"].date(), days[-1]["day"].date(), legend=tones)


def render_api_burndown(history: Sequence[ApiCommitRow], now: datetime) -> Markup:
    columns, count = [], 0
    for bucket, commits in _group_by_time_bucket(history, lambda row: row.date, now, _MAX_API_CHART_COLUMNS).items():
        count = commits[-1].calls if commits else count
        columns.append(StackedColumn([("calls", count)], f"{bucket}: {format_count(count, 'call site')}"))
    return render_column_chart(columns, "Call sites over time", history[0].date.date(), now.date(), legend={})


def _get_display_roles(m: Migration) -> dict[Role, Role]:
    """Map each role that counts as a file to port to `WORKLOAD`, so that the charts agree with the headline."""
    to_port = get_roles_to_port(has_cloud=m.settings.has_cloud)
    return dict.fromkeys(to_port, Role.WORKLOAD) | {role: role for role in Role if role not in to_port}


def _render_burndown_chart(m: Migration, history: Sequence[CommitRow]) -> Markup:
    """Render remaining files over time. Each column links to the commit with the largest net change in its bucket."""
    authors = {movement.commit: movement.author for movement in m.get_rows(TransitionRow)}
    columns, latest, now, tones = [], history[0], get_history_end_time(m), _get_display_roles(m)
    for bucket, commits in _group_by_time_bucket(history, lambda row: row.date, now).items():
        latest = commits[-1] if commits else latest
        segments = [(tone, getattr(latest, role)) for role, tone in tones.items()]
        tooltip = f"{bucket}: {format_count(latest.files, 'file')} left"
        route = None
        if candidates := [commit for commit in commits if commit.commit in authors]:
            commit = max(candidates, key=lambda commit: abs(commit.added - commit.removed))
            author = authors[commit.commit]
            tooltip += f"\n{commit.added - commit.removed:+,} on {commit.date:%Y-%m-%d}: {commit.subject} ({author})"
            route = build_route(RouteKind.COMMIT, commit.commit)
        columns.append(StackedColumn(segments, tooltip, route))
    legend = {ROLE_LABELS[tone]: tone for role, tone in tones.items() if any(getattr(row, role) for row in history)}
    title = f"Remaining files over time, from {history[0].files:,} to {history[-1].files:,}"
    return render_column_chart(columns, title, history[0].date.date(), now.date(), legend)


def render_utilization_chart(usage: Sequence[UsageRow], now: datetime) -> Markup:
    """Render one cluster's machine-hours. A day without rows may be unsampled, so it is not labelled idle."""
    columns = []
    for bucket, rows in _group_by_time_bucket(usage, lambda row: row.day, now).items():
        hours = sum(row.node_hours for row in rows)
        qualifier = "about " if any(row.estimate for row in rows) else ""
        summary = f"{qualifier}{hours:,.0f} machine-hours" if rows else "nothing was seen"
        columns.append(StackedColumn([("old", hours)], f"{bucket}: {summary}"))
    start = min(row.day for row in usage).date()
    return render_column_chart(columns, "Machine-hours, day by day", start, now.date(), {"machine-hours": "old"})


def render_ranking_chart(sizes: Mapping[str, int], tone: str, kind: RouteKind | None = None) -> Markup:
    """Render a bar for each of the largest `sizes`, and one row for the sum of the others."""
    ranked = Counter(sizes).most_common()
    top_entries = ranked if len(ranked) <= _MAX_CHART_BARS else ranked[: _MAX_CHART_BARS - 1]
    bars = [Bar(name, size, tone, build_route(kind, name) if kind else None) for name, size in top_entries]
    if overflow := ranked[len(top_entries) :]:
        # No bar for the sum, because it would dominate the scale.
        bars.append(Bar(f"{len(overflow):,} others", sum(size for _, size in overflow), None))
    return render_bar_chart(bars)


def _group_by_time_bucket[Item](
    items: Sequence[Item], get_time: Callable[[Item], datetime], end: datetime, max_count: int = _MAX_CHART_COLUMNS
) -> dict[str, list[Item]]:
    """Group `items` into equal buckets of whole days, keyed by their dates. The last ends on the date of `end`."""
    last_day = end.date()
    days = max(0, (last_day - min(map(get_time, items)).date()).days) + 1
    bucket_days = ceil(days / max_count)
    by_age = group_by(items, lambda item: max(0, (last_day - get_time(item).date()).days) // bucket_days)
    buckets = {}
    for age in reversed(range(ceil(days / bucket_days))):
        last = last_day - timedelta(days=age * bucket_days)
        label = f"{last - timedelta(days=bucket_days - 1)} to {last}" if bucket_days > 1 else str(last)
        buckets[label] = by_age.get(age, [])
    return buckets


class _Card(NamedTuple):
    name: str
    label: str
    value: str
    view: str
    """The id of the view that the card links to."""
    chart: str = ""
    detail: str = ""
    trend: Trend | None = None


def render_cards(m: Migration, owner: str | None = None) -> Html:
    return render_block("cards.html", cards=list(islice(filter(None, _list_cards(m, owner)), _MAX_CARDS)))


def _list_cards(m: Migration, owner: str | None) -> Iterator[_Card | None]:
    """Yield the cards in order of priority. Each is computed only when it is requested."""
    metrics = {row.figure: row for row in m.get_rows(FigureRow) if row.value is not None}
    files = metrics.get(MetricKind.FILES)
    if share := metrics.get(MetricKind.SHARE):
        yield _build_share_card(m, share)
    elif burndown := _build_burndown_card(m, files):
        yield burndown
        files = None
    yield _build_single_owner_card(m, owner) if owner else _build_owners_card(m, files)
    if stages := metrics.get(MetricKind.STAGES):
        yield _build_stages_card(m, stages)
    if (calls := metrics.get(MetricKind.CALLS)) and calls.value:
        by_api = {row.api: row.calls for row in m.get_rows(ApiRow) if row.calls}
        yield _build_metric_card(m, calls, "code", render_ranking_chart(by_api, "calls", RouteKind.API))
    if running := {row.cluster: row.running for row in m.get_rows(ClusterRow) if row.running}:
        chart, detail = render_ranking_chart(running, "old", RouteKind.CLUSTER), "Running machines in each"
        yield _Card("clusters", "Clusters that still run", f"{len(running):,}", "fleet", chart, detail)
    if by_author := Counter(row.author for row in m.get_rows(TransitionRow) if row.is_completion):
        chart = render_ranking_chart(by_author, "done", RouteKind.OWNER)
        total, detail = f"{by_author.total():,}", f"by author, since {m.get_rows(CommitRow)[0].date:%Y-%m-%d}"
        yield _Card("cleared", "Files ported or deleted", total, "code", chart, detail)


def render_metric_cards(m: Migration) -> Html:
    """Render a card for every metric, without the charts, which are slow to compute."""
    return render_block("cards.html", cards=[_build_metric_card(m, row, "review") for row in m.get_rows(FigureRow)])


def _build_metric_card(m: Migration, row: FigureRow, view: str, chart: str = "") -> _Card:
    is_stale = row.figure in (MetricKind.FILES, MetricKind.CALLS) and is_code_stale(m)
    trend = None if is_stale else format_trend(row, m.settings.period)
    return _Card(row.figure, row.label, row.text, view, chart, DETAIL_SEPARATOR.join(row.detail), trend)


def _build_share_card(m: Migration, metric: FigureRow) -> _Card:
    cloud, units = m.settings.config.cloud, list(list_share_units(m))
    charts = [_render_share_chart(unit, cloud) for unit in units]
    switch = Markup(render_template("share.html", units=units, charts=charts))
    detail = f"{metric.label}: {DETAIL_SEPARATOR.join([format_trend(metric, m.settings.period).text, *metric.detail])}"
    return _Card(metric.figure, f"{cloud.old.name} against {cloud.new.name}", "", "fleet", switch, detail)


def render_share_card(m: Migration) -> Html | None:
    metrics = [row for row in m.get_rows(FigureRow) if row.figure is MetricKind.SHARE and row.value is not None]
    return render_block("cards.html", cards=[_build_share_card(m, metrics[0])]) if metrics else None


def _build_burndown_card(m: Migration, metric: FigureRow | None) -> _Card | None:
    history = m.get_rows(CommitRow)
    return _build_metric_card(m, metric, "code", _render_burndown_chart(m, history)) if metric and history else None


def _build_owners_card(m: Migration, metric: FigureRow | None) -> _Card | None:
    """Rank the owners of the workload files, or of all files if there is no workload file."""
    files = m.get_rows(FileRow)
    if not files:
        return _build_burndown_card(m, metric)
    workload = list_files_to_port(m)
    unit, tone = ("files to port", Role.WORKLOAD) if workload else ("files to delete and tests", Role.SUPPORT)
    by_owner = Counter(file.owner for file in workload or files)
    chart = render_ranking_chart(by_owner, tone, RouteKind.OWNER)
    if metric:
        caption = Markup('<p class="faint">Owners of the {}</p>').format(unit)
        return _build_metric_card(m, metric, "people", chart if workload else caption + chart)
    return _Card("owners", f"Owners of the {unit}", f"{len(by_owner):,}", "people", chart)


def _build_single_owner_card(m: Migration, owner: str) -> _Card | None:
    if m.why_unknown("files"):
        return None
    all_files, owner_files = m.get_rows(FileRow), m.get_assignee_view(owner).files
    chart = render_ranking_chart(Counter(file.area for file in owner_files), Role.WORKLOAD)
    roles = Counter(map(_get_display_roles(m).get, (file.role for file in owner_files)))
    parts = [f"{roles[role]:,} {ROLE_LABELS[role]}" for role in Role if roles[role]] or [f"{owner} has no file left"]
    detail = DETAIL_SEPARATOR.join([*parts, f"the whole team has {len(all_files):,}"])
    return _Card("owners", f"Files left for {owner}, by area", f"{len(owner_files):,}", "code", chart, detail)


def _build_stages_card(m: Migration, metric: FigureRow) -> _Card:
    counts = Counter(str(stage.status) for stage in m.get_rows(StageRow))
    statuses = [status for status in dict.fromkeys([StageStatus.DONE, *STATUS_COLOURS]) if counts[status]]
    bars = [Bar(name.replace("_", " "), counts[name], name) for name in statuses]
    # The bars already show the information in `detail`.
    return _build_metric_card(m, metric, "stages", render_bar_chart(bars))._replace(detail="")
