"""Checks on snapshots and cluster files."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from fleet.checks.evaluation import CheckResult, CheckSample
from fleet.cloud.coverage import get_coverage
from fleet.cloud.machines import KINDS_BY_SHARE_METRIC, get_denominator_label
from fleet.clusters.capacity import LimitKind, require_capacity_history, sum_max_nodes, sum_min_nodes
from fleet.clusters.observed import list_old_shares
from fleet.clusters.verdict import evaluate_cloud
from fleet.code.codebase import ObservationEvent, TimelinePoint
from fleet.config.cloud import ShareOf
from fleet.config.stages import CapAtMost, Check, FloorAtMost, ResourcesGone, ShareBelow
from fleet.context import MigrationContext
from fleet.utilization.coverage import compute_last_day_share
from fleet.utils.formatting import format_list, format_percent
from fleet.utils.paths import match_name
from fleet.utils.reasons import Answer, MissingDataError, Reason, list_or_empty


class GroupNeverSeen(Reason):
    group: str
    message = "No snapshot has shown anything in the group `{group}`. Check its patterns."


class TypeNotCoveredIn(Reason):
    asset_type: str
    scopes: tuple[str, ...]
    message = "No complete snapshot covers {asset_type} in {scopes}."


class ResourcesRemaining(Reason):
    present: tuple[tuple[str, str], ...]  # The name and location of each remaining resource. May be empty.
    checked: datetime

    def __str__(self) -> str:
        checked = f"as of {self.checked:%Y-%m-%d}"
        names = sorted(f"{name[:60]} in {location}" for name, location in self.present)
        finding = f"no snapshot confirms the deletion of {format_list(names, 1)}" if names else "all were deleted"
        return f"{finding}, {checked}"


class LimitsUnreadable(Reason):
    path: str
    message = "{path} could not be read"


class LimitsUnspecified(Reason):
    scheduler: str
    limit: LimitKind
    message = "No cluster file gives {scheduler}'s {limit}."


class LimitTotal(Reason):
    scheduler: str
    limit: LimitKind
    machines: int
    paths: tuple[str, ...] = ()  # The files that contribute to the total, largest first.

    def __str__(self) -> str:
        files = f", in {format_list(self.paths, 2)}" if self.paths else ""
        return f"{self.scheduler}'s {self.limit} add up to {self.machines:,}{files}"


class ShareUnknown(Reason):
    message = "the share is unknown, because no machine is ready or some are of unknown size"


class ShareAtMost(Reason):
    scheduler: str
    share: float
    unit: str
    share_of: ShareOf

    def __str__(self) -> str:
        whole = get_denominator_label(self.share_of, self.unit)
        return f"{self.scheduler} has at most {format_percent(self.share)} of {whole}"


class LastDayShare(ShareAtMost):
    def __str__(self) -> str:
        share = f"{format_percent(self.share)} of {get_denominator_label(self.share_of, self.unit)}"
        return f"between snapshots, {self.scheduler} had {share} over the last 24 hours of samples"


def evaluate_resources_gone(check: ResourcesGone, context: MigrationContext) -> CheckResult:
    teardown, inventory = context.cloud.teardown_statuses[check.resources_gone], context.cloud.inventory
    asset_type = teardown.group.type
    inventory.require_replay(asset_type)
    if not teardown.rows:
        raise MissingDataError(GroupNeverSeen(check.resources_gone))
    present = tuple((row.name, row.location) for row in teardown.rows if row.present)
    if not present and (uncovered := inventory.list_uncovered_scopes(asset_type)):
        raise MissingDataError(TypeNotCoveredIn(asset_type, tuple(uncovered)))
    samples = []
    for count in teardown.counts:
        moment = TimelinePoint(count.snapshot.coverage.time, ObservationEvent(count.snapshot.name))
        samples.append(CheckSample(moment, count.present_count if count.total_count else None))
    return CheckResult(ResourcesRemaining(present, samples[-1].moment.time), samples, len(teardown.rows))


def evaluate_share_below(check: ShareBelow, context: MigrationContext) -> CheckResult:
    """Compare the upper bound, which attributes every unattributed node to the old system, with `share_below`.

    A snapshot may be taken between jobs, so the check must also pass over the last day of high-frequency samples.
    """
    shares, inventory = list_old_shares(context.cloud), context.cloud.inventory
    samples, bound = [], None
    for row in shares:
        upper_bound = row.node_share_max if check.of == "nodes" else row.chip_share_max
        bound = upper_bound if row.complete else None
        remaining = None if bound is None else int(bound >= check.share_below)
        samples.append(CheckSample(TimelinePoint(row.time, ObservationEvent(row.snapshot)), remaining))
    uncertainties = [*inventory.uncertainties]
    if samples[-1].remaining_count == 0:
        uncertainties += list_or_empty(_list_listing_gaps, context)
    old, now = shares[-1].scheduler, TimelinePoint(context.now)
    if uncertainties:
        return CheckResult(uncertainties[0], [*samples, CheckSample(now, None)])
    if bound is None:
        # The share of zero nodes is undefined, so the check passes only if the cloud verdict is yes.
        if shares[-1].complete and evaluate_cloud(context).evaluation.answer is Answer.YES:
            return CheckResult(ShareAtMost(old, 0, check.of, inventory.share_of), [*samples, CheckSample(now, 0)])
        return CheckResult(ShareUnknown(), [*samples, CheckSample(now, None)])
    if bound < check.share_below:
        last_day_share = compute_last_day_share(context.cloud, in_chips=check.of == "chips")
        if last_day_share is not None and last_day_share >= check.share_below:
            reason = LastDayShare(old, last_day_share, check.of, inventory.share_of)
            return CheckResult(reason, [*samples, CheckSample(now, 1)])
    return CheckResult(ShareAtMost(old, bound, check.of, inventory.share_of), samples)


def _list_listing_gaps(context: MigrationContext) -> list[Reason]:
    """Report each project with no recent listing of a type that counts in the share and the old system can start."""
    inventory = context.cloud.inventory
    clusters = require_capacity_history(context).latest.list_clusters(context.config.cloud.old.name)
    startable = {kind for cluster in clusters for kind in cluster.worker_kinds}
    needed = {kind.asset_type for kind in startable.intersection(KINDS_BY_SHARE_METRIC[inventory.share_of])}
    periods = get_coverage(context.cloud).list_idle_periods(sorted(needed))
    return [period.gap for period in periods if period.gap and not period.sample_times]


def evaluate_node_limits(check: FloorAtMost | CapAtMost, context: MigrationContext) -> CheckResult:
    capacity, old = require_capacity_history(context), context.config.cloud.old.name
    limit = LimitKind.FLOORS if isinstance(check, FloorAtMost) else LimitKind.CAPS
    maximum = check.floor_at_most if isinstance(check, FloorAtMost) else check.cap_at_most
    sum_limits = sum_min_nodes if limit is LimitKind.FLOORS else sum_max_nodes
    samples, total, has_existed = [], None, False
    for state in capacity.states:
        clusters = [found for found in state.list_clusters(old) if not match_name(check.except_clusters, found.name)]
        has_existed = has_existed or bool(clusters)
        total = sum_limits(clusters) if has_existed and not state.list_unreadable_files(old) else None
        samples.append(CheckSample(state.moment, None if total is None else max(0, total - maximum)))
    max_excess = max(sample.remaining_count or 0 for sample in samples)
    if total is not None:
        counted = (item for item in capacity.latest.clusters if item.scheduler == old and item.cluster in clusters)
        sizes = sorted((-size, item.file.path) for item in counted if (size := sum_limits([item.cluster])))
        return CheckResult(LimitTotal(old, limit, total, tuple(path for _, path in sizes)), samples, max_excess)
    unreadable = capacity.latest.list_unreadable_files(old)
    reason = LimitsUnreadable(unreadable[0].path) if unreadable else LimitsUnspecified(old, limit)
    return CheckResult(reason, samples, max_excess)


CLOUD_EVALUATORS: dict[type[Check], Callable[[Any, MigrationContext], CheckResult]] = {
    ResourcesGone: evaluate_resources_gone,
    FloorAtMost: evaluate_node_limits,
    CapAtMost: evaluate_node_limits,
    ShareBelow: evaluate_share_below,
}
