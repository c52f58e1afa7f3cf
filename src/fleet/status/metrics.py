"""Headline metrics, each with its denominator and its value one review period earlier."""

from collections import Counter
from contextlib import suppress
from enum import StrEnum
from typing import Annotated, NamedTuple

from fleet.checks.stages import StageStatus, evaluate_stages, list_stages
from fleet.cloud.analysis import InventoryAnalysis, list_shares
from fleet.cloud.machines import SHARE_NODE_LABELS
from fleet.clusters.observed import compare_shares, require_teardown_statuses
from fleet.code.codebase import Codebase
from fleet.code.frames.calls import Equivalence, get_call_count, list_apis, list_call_history, list_calls
from fleet.code.frames.files import count_roles
from fleet.code.frames.history import find_commit_row
from fleet.code.uses import Role
from fleet.config.cloud import ShareOf
from fleet.context import Builder, MigrationContext
from fleet.utils.cache import memoize
from fleet.utils.formatting import Trend, compute_trend, format_count, format_list, format_percent
from fleet.utils.reasons import MissingDataError, Reason
from fleet.utils.rows import Joined, Row

DETAIL_SEPARATOR = " · "


class NoTeardownResourcesObserved(Reason):
    message = "No snapshot shows a cloud resource to delete."


class NoReadyMachines(Reason):
    share_of: ShareOf

    def __str__(self) -> str:
        return f"No {SHARE_NODE_LABELS[self.share_of]} are ready, so there is no share."


class NoStageHasEvidence(Reason):
    stage_count: int
    message = "Evidence is missing for {stage_count:stage}."


class MetricKind(StrEnum):
    SHARE = "share"
    FILES = "files"
    CALLS = "calls"
    STAGES = "stages"
    LEFTOVERS = "leftovers"


class FigureRow(Row):
    """A headline figure, with its denominator and its value one review period earlier."""

    figure: Annotated[MetricKind, "Which figure."]
    label: Annotated[str, "Its heading."]
    value: Annotated[float | None, "Its value now."] = None
    of: Annotated[int | None, "Its denominator."] = None
    before: Annotated[float | None, "Its value one review period earlier."] = None
    text: Annotated[str, "Its value in words."]
    detail: Annotated[tuple[str, ...], "What it is made of, or why it is unknown.", Joined(DETAIL_SEPARATOR)]


class _Metric(NamedTuple):
    value: float | None
    denominator: int | None
    previous_value: float | None
    text: str
    details: list[str]


@memoize
def list_figures(context: MigrationContext) -> list[FigureRow]:
    share_label = f"{context.config.cloud.old.name}'s share of {SHARE_NODE_LABELS[context.cloud.share_of]}"
    metrics: list[tuple[MetricKind, str, Builder[_Metric]]] = [
        (MetricKind.SHARE, share_label, _compute_share_metric),
        (MetricKind.FILES, "Files to port", _compute_file_metric),
        (MetricKind.CALLS, "Call sites remaining", _compute_call_metric),
        (MetricKind.STAGES, "Stages done", _compute_stage_metric),
        (MetricKind.LEFTOVERS, "Cloud resources to delete", _compute_teardown_metric),
    ]
    disabled = () if context.cloud.is_enabled else (MetricKind.SHARE, MetricKind.LEFTOVERS)
    return [_build_row(context, kind, label, builder) for kind, label, builder in metrics if kind not in disabled]


def _build_row(context: MigrationContext, kind: MetricKind, label: str, builder: Builder[_Metric]) -> FigureRow:
    try:
        value, total, before, text, details = context.run_builder(builder)
    except MissingDataError as error:
        return FigureRow(figure=kind, label=label, text="unknown", detail=(str(error.reason),))
    return FigureRow(figure=kind, label=label, value=value, of=total, before=before, text=text, detail=tuple(details))


def _compute_share_metric(cloud: InventoryAnalysis) -> _Metric:
    before, old = compare_shares(cloud)
    if old.node_share is None:
        raise MissingDataError(NoReadyMachines(old.share_of))
    schedulers = [row for row in list_shares(cloud) if row.time == old.time]
    total = sum(row.nodes for row in schedulers)
    ready, by_name = f"{old.nodes:,} of {total:,} ready nodes", old.nodes - old.by_label
    details = [f"{ready}, {by_name:,} of them identified by name and not by label" if by_name else ready]
    if old.node_share_max is not None and old.node_share_max > old.node_share:
        details.append(f"{format_percent(old.node_share_max)} if the unattributed nodes are {old.scheduler}'s too")
    if unsized_count := sum(row.unsized for row in schedulers):
        details.append(f"chips leave out {format_count(unsized_count, 'node')} of unknown size")
    if not old.complete:
        details.append("from a listing that may be partial")
    previous_share = before.node_share if before else None
    return _Metric(old.node_share, total, previous_share, format_percent(old.node_share), details)


def _compute_file_metric(codebase: Codebase) -> _Metric:
    roles, earlier = count_roles(codebase), None
    with suppress(MissingDataError):
        earlier = find_commit_row(codebase, codebase.period_start)
    to_port, tests = sum(roles[role] for role in codebase.roles_to_port), format_count(roles[Role.TEST], "test")
    to_delete = format_count(roles[Role.SUPPORT], "file") + " to delete"
    has_tests = Role.TEST in codebase.roles_to_port
    others = f"including {tests}; plus {to_delete}" if has_tests else f"plus {to_delete} and {tests}"
    details = [others if roles else f"no file uses {codebase.settings.old_system_name}"]
    if unreadable_count := sum(len(code.uses.read_errors) for code in codebase.repositories):
        details.append(f"{unreadable_count:,} could not be read")
    if omitted := [repository.name for repository in codebase.omitted_repositories]:
        details.append(f"{format_list(omitted)} not counted")
    text = _format_total(to_port, is_lower_bound=bool(unreadable_count or omitted))
    before = sum(getattr(earlier, role) for role in codebase.roles_to_port) if earlier else None
    return _Metric(to_port, roles.total(), before, text, details)


def _compute_call_metric(codebase: Codebase) -> _Metric:
    calls = list_calls(codebase)
    try:
        peak_count = max(row.calls for row in list_call_history(codebase))
        before = get_call_count(codebase, codebase.period_start)
    except MissingDataError:
        peak_count, before = len(calls), None
    apis = Counter(api.mapping for api in list_apis(codebase) if api.calls)
    details = [f"of {peak_count:,} at the peak"] if peak_count > len(calls) else []
    if calls:
        workload_count = sum(call.role in codebase.roles_to_port for call in calls)
        details += [f"{workload_count:,} in files to port", format_count(apis.total(), "API")]
    if unmatched_count := apis[Equivalence.NONE]:
        details.append(f"{unmatched_count:,} with no equivalent")
    is_partial = bool(codebase.omitted_repositories) or any(code.calls.read_errors for code in codebase.repositories)
    return _Metric(len(calls), peak_count, before, _format_total(len(calls), is_lower_bound=is_partial), details)


def _compute_stage_metric(context: MigrationContext) -> _Metric:
    statuses = Counter(stage.status for stage in list_stages(context))
    done, total = statuses[StageStatus.DONE], statuses.total()
    if statuses.keys() == {StageStatus.UNKNOWN}:
        raise MissingDataError(NoStageHasEvidence(total))
    start, progresses = context.period_start, evaluate_stages(context).values()
    moments = (state.moment for progress in progresses for state in progress.states)
    has_baseline = any(moment.event and moment.time <= start for moment in moments)
    done_before = [progress for progress in progresses if progress.was_done_at(start)]
    open_statuses = [status for status in StageStatus if status is not StageStatus.DONE and statuses[status]]
    details = [f"{statuses[status]} {status.replace('_', ' ')}" for status in open_statuses]
    return _Metric(done, total, len(done_before) if has_baseline else None, f"{done} of {total}", details)


def _compute_teardown_metric(cloud: InventoryAnalysis) -> _Metric:
    teardowns = require_teardown_statuses(cloud)
    counted = [teardown for teardown in teardowns if not teardown.group.apart]
    current = [count for teardown in counted if (count := teardown.get_count_at(cloud.now))]
    earlier = [count for teardown in counted if (count := teardown.get_count_at(cloud.period_start))]
    present, total = sum(count.present_count for count in current), sum(count.total_count for count in current)
    if not total:
        raise MissingDataError(NoTeardownResourcesObserved())
    details, is_lower_bound = [f"{total - present:,} of {total:,} deleted"], False
    for teardown in teardowns:
        if not teardown.counts or cloud.inventory.list_uncovered_scopes(teardown.group.type):
            details.append(f"{teardown.group.group} not fully listed")
            is_lower_bound |= not teardown.group.apart
        elif teardown.group.apart and teardown.counts[-1].present_count:
            details.append(f"not counting {teardown.group.group}")
    before = sum(count.present_count for count in earlier) if len(earlier) == len(current) else None
    return _Metric(present, total, before, _format_total(present, is_lower_bound=is_lower_bound), details)


def _format_total(total: int, *, is_lower_bound: bool) -> str:
    return f"≥ {total:,}" if is_lower_bound else f"{total:,}"


def format_trend(row: FigureRow, days: int) -> Trend:
    period = "a week" if days == 7 else format_count(days, "day")
    if row.value is None:
        return Trend("", "flat")
    if row.before is None:
        return Trend(f"unknown {period} ago", "flat")
    is_share = row.figure is MetricKind.SHARE
    trend = compute_trend(row.before, row.value, is_share=is_share, should_rise=row.figure is MetricKind.STAGES)
    if trend.direction == "flat":
        return trend._replace(text=f"{trend.text} in {period}")
    before = format_percent(row.before) if is_share else f"{row.before:,.0f}"
    return trend._replace(text=f"{trend.text} in {period}, from {before}")
