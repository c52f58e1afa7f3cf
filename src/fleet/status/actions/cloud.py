"""Actions derived from cluster files and snapshots."""

from collections.abc import Callable, Iterator
from datetime import timedelta

from fleet.cloud.analysis import list_nodes
from fleet.cloud.coverage import CoverageGap
from fleet.cloud.machines import IDLE_STATES, MachineKind
from fleet.clusters import capacity
from fleet.clusters.capacity import NameListReason, require_capacity_history
from fleet.clusters.observed import list_pools
from fleet.clusters.rows import ClusterCondition, ClusterRow, list_clusters
from fleet.clusters.verdict import evaluate_cloud, evaluate_clusters
from fleet.code.codebase import File, SourceLocation
from fleet.context import MigrationContext
from fleet.status.actions.kinds import ActionKind, ActionRow, create_action
from fleet.utils.formatting import format_count, format_list
from fleet.utils.reasons import Answer, Reason, list_or_empty
from fleet.utils.rows import group_by

_RECENT_ACTIVITY_WINDOW = timedelta(days=1)
_REASON_BY_ACTION_KIND: dict[ActionKind, Callable[[tuple[str, ...]], Reason]] = {
    ActionKind.UNSEEN_CLUSTER: capacity.ManualConfirmationRequired,
    ActionKind.SWITCH_OFF: capacity.ClustersReadyForShutdown,
    ActionKind.CLUSTER_GONE: capacity.ShutDownClusters,
    ActionKind.IDLE_CLUSTER: capacity.IdleClusters,
}


class PoolOverMaximum(Reason):
    pool: str
    running: int
    cap: int
    message = "the pool {pool} has a maximum of {cap} nodes and runs {running}"


class ClusterOverMaximum(Reason):
    running: int
    cap: int
    message = "the cluster has a maximum of {cap} nodes and runs {running}"


class UnboundedDuplicatePools(NameListReason):
    message = "no maximum is set for {names}, although another pool of the same accelerator has one"


class RunningWithoutConfig(Reason):
    running: int
    deleted_file: str | None

    def __str__(self) -> str:
        machines = format_count(self.running, "node") if self.running else "a head node"
        cause = f"{self.deleted_file} was deleted" if self.deleted_file else "no cluster file describes it"
        return f"the cluster still has {machines}, but {cause}"


class NonzeroMinimumSize(Reason):
    machines: int
    message = "the minimum nodes in the cluster files add up to {machines:,}"


class ConflictingAttribution(NameListReason):
    message = "both schedulers claim {names}"


class LabelsRequired(NameListReason):
    message = "neither scheduler claims {names}: add labels, or a rule in cloud.known"


class StoppedNodes(NameListReason):
    message = "the latest snapshot lists {names} as stopped or preempted"


class ClusterFindings(NameListReason):
    message = "{names}"


def _list_pool_actions(context: MigrationContext) -> Iterator[ActionRow]:
    if pools := [pool for pool in list_pools(context) if pool.uncapped_twin]:
        names = tuple(dict.fromkeys(pool.cluster for pool in pools))
        subject = format_list(names, 2)
        uncapped = UnboundedDuplicatePools(tuple(dict.fromkeys(pool.pool for pool in pools)))
        yield _create_editor_action(context, ActionKind.UNCAPPED, subject, uncapped, pools[0].file)


def _list_cluster_file_actions(context: MigrationContext) -> Iterator[ActionRow]:
    findings: list[tuple[ActionKind, str, Reason, File | None]] = []
    for pool in list_or_empty(list_pools, context):
        if pool.over_cap and pool.observed and pool.cap is not None:
            excess = PoolOverMaximum(pool.pool, pool.observed - (pool.by_hand or 0), pool.cap)
            findings.append((ActionKind.OVER_CAP, pool.cluster, excess, pool.file))
    reported_clusters = {cluster for _, cluster, _, _ in findings}
    for row in list_clusters(context):
        if row.has_file and row.cap is not None and row.under_cap > row.cap and row.cluster not in reported_clusters:
            findings.append((ActionKind.OVER_CAP, row.cluster, ClusterOverMaximum(row.under_cap, row.cap), row.file))
        if row.has_file is False and (row.running or row.heads):
            missing_file = RunningWithoutConfig(row.running or 0, row.path)
            findings.append((ActionKind.NO_CLUSTER_FILE, row.cluster, missing_file, row.file))
    for kind, group in group_by(findings, lambda finding: finding[0]).items():
        _, names, causes, files = zip(*group, strict=True)
        summary = ClusterFindings(tuple(map("{} ({})".format, names, causes, strict=True)))
        subject, reason = format_list(names, 2), summary if len(group) > 1 else causes[0]
        yield _create_editor_action(context, kind, subject, reason, files[0])
    if clusters := sorted((row for row in list_clusters(context) if row.floor), key=lambda row: -(row.floor or 0)):
        subject = format_list([row.cluster for row in clusters], 2)
        minimum = NonzeroMinimumSize(sum(row.floor or 0 for row in clusters))
        yield _create_editor_action(context, ActionKind.FLOOR, subject, minimum, clusters[0].file)


def _list_idle_cluster_actions(context: MigrationContext) -> Iterator[ActionRow]:
    for kind, rows in group_by(list_clusters(context), lambda row: _select_action_kind(row, context)).items():
        if kind:
            subject = format_count(len(rows), "cluster")
            reason = _REASON_BY_ACTION_KIND[kind](tuple(row.cluster for row in rows))
            yield create_action(kind, subject, reason, _find_last_editor(context, rows[0].file))


def _select_action_kind(row: ClusterRow, context: MigrationContext) -> ActionKind | None:
    answer = evaluate_clusters(context)[row.cluster].evaluation.answer
    if row.condition is ClusterCondition.GONE:
        return ActionKind.CLUSTER_GONE if row.has_file else None
    if row.condition is ClusterCondition.UNSEEN:
        return ActionKind.UNSEEN_CLUSTER if answer is Answer.UNKNOWN else None
    is_empty = row.condition is ClusterCondition.NOTHING_RUNNING and row.has_file
    ran_recently = row.last_ran and context.now - row.last_ran < _RECENT_ACTIVITY_WINDOW
    if ran_recently or not (is_empty or row.condition is ClusterCondition.HEAD_ONLY):
        return None
    return ActionKind.SWITCH_OFF if answer is Answer.YES else ActionKind.IDLE_CLUSTER


def _list_sampling_actions(context: MigrationContext) -> list[ActionRow]:
    """Request evidence only where an answer is `UNKNOWN`, with one action per reason type."""
    evaluations = (result.evaluation for result in (evaluate_cloud(context), *evaluate_clusters(context).values()))
    undecided = (result for result in evaluations if result.answer is Answer.UNKNOWN)
    gaps = [reason for result in undecided for reason in result.uncertainties if isinstance(reason, CoverageGap)]
    return [create_action(ActionKind.EVIDENCE, "cloud", group[0]) for group in group_by(gaps, type).values()]


def _list_node_actions(context: MigrationContext) -> Iterator[ActionRow]:
    present = sorted(context.cloud.current_machines, key=lambda entry: (-(entry.machine.chips or 0), entry.name))
    workers = [entry for entry in present if entry.machine.kind is not MachineKind.HEAD]
    if names := tuple(entry.name for entry in workers if entry.machine.attribution.is_disputed):
        subject = format_count(len(names), "node")
        yield create_action(ActionKind.DISPUTED, subject, ConflictingAttribution(names))
    if names := tuple(entry.name for entry in workers if entry.machine.is_unclassified and entry.machine.is_ready):
        yield create_action(ActionKind.UNATTRIBUTED, format_count(len(names), "node"), LabelsRequired(names))
    if names := tuple(node.name for node in list_nodes(context.cloud) if node.state in IDLE_STATES):
        yield create_action(ActionKind.IDLE_NODES, format_count(len(names), "node"), StoppedNodes(names))


def _create_editor_action(
    context: MigrationContext, kind: ActionKind, subject: str, reason: Reason, file: File | None
) -> ActionRow:
    location = SourceLocation(file) if file and kind is not ActionKind.NO_CLUSTER_FILE else None
    return create_action(kind, subject, reason, _find_last_editor(context, file), location)


def _find_last_editor(context: MigrationContext, file: File | None) -> str | None:
    commit = require_capacity_history(context).last_edits.get(file) if file else None
    return context.codebase.get_attribution(commit).author if commit else None


CLOUD_ACTION_BUILDERS = (
    _list_pool_actions,
    _list_cluster_file_actions,
    _list_idle_cluster_actions,
    _list_sampling_actions,
    _list_node_actions,
)
