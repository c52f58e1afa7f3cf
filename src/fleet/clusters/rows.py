"""The `clusters` frame: one row for each cluster of the old system."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from fleet.cloud.assets import INSTANCE
from fleet.cloud.machines import Machine, MachineKind
from fleet.clusters import capacity
from fleet.clusters.old_clusters import OldCluster, get_old_clusters, list_shutdown_commands
from fleet.clusters.verdict import ShutdownEvaluation, evaluate_clusters
from fleet.code.codebase import File
from fleet.context import MigrationContext
from fleet.utils.cache import memoize
from fleet.utils.reasons import Answer
from fleet.utils.rows import Row


class ClusterCondition(StrEnum):
    RUNNING = "running"
    HEAD_ONLY = "head only"
    NOTHING_RUNNING = "nothing running"
    UNCLEAR = "unclear"
    UNSEEN = "cannot be seen"
    GONE = "gone"


class ClusterRow(Row):
    """One of the old system's clusters, from its file or from what runs."""

    cluster: Annotated[str, "Its name."]
    zone: Annotated[tuple[str, ...] | None, "Its zones."]
    condition: Annotated[ClusterCondition, "What the latest snapshot shows of it."]
    running: Annotated[int | None, "Its own machines that run, and its requests that wait."]
    could_be: Annotated[int | None, "Machines that run in its zones and name no cluster."]
    heads: Annotated[int | None, "Its head VMs; null where instances are not listed."]
    floor: Annotated[int | None, "Its minimum nodes; null while its file is unreadable."]
    cap: Annotated[int | None, "Its maximum nodes."]
    path: Annotated[str | None, "Its cluster file, now or when it last had one."]
    has_file: Annotated[bool | None, "That file still exists."]
    provider: Annotated[tuple[str, ...] | None, "Where its file says that it runs, such as `gcp` or `kuberay`."]
    project: Annotated[tuple[str, ...] | None, "The project that its file names, or else where it has been seen."]
    repo: Annotated[str | None, "Its file's repository."]
    teardown: Annotated[str | None, "The commands that shut it down, in order, to review; null unless it can go."]
    file: File | None
    under_cap: int  # The number of running machines that count towards `cap`.
    last_ran: datetime | None  # The last time that a machine ran in the idle period.


@memoize
def list_clusters(context: MigrationContext) -> list[ClusterRow]:
    return [_build_cluster_row(name, evaluation, context) for name, evaluation in evaluate_clusters(context).items()]


def require_clusters(context: MigrationContext) -> list[ClusterRow]:
    """Return the cluster rows. Raise if there are no cluster files and no snapshots, as no rows then proves nothing."""
    rows = list_clusters(context)
    if not rows and get_old_clusters(context).no_files_reason:
        context.cloud.require_samples()
    return rows


def _build_cluster_row(name: str, evaluation: ShutdownEvaluation, context: MigrationContext) -> ClusterRow:
    index = get_old_clusters(context)
    cluster = index.by_name[name]
    running, possible = cluster.attributed.running_count, cluster.unassigned.running_count
    file, candidates = next(iter(cluster.files), None), cluster.attributed.candidates
    limits_are_known = bool(file) and not cluster.unreadable_files
    heads_are_listed = bool(cluster.idle_periods) and INSTANCE not in cluster.unlisted_types
    projects = {version.project for version in cluster.versions if version.project} or cluster.observed_projects
    can_go = evaluation.evaluation.answer is Answer.YES and not evaluation.is_shut_down
    commands = list_shutdown_commands(cluster, context) if can_go else []
    return ClusterRow(
        cluster=cluster.name,
        zone=tuple(sorted(cluster.zones)) or None,
        condition=_get_cluster_condition(cluster, evaluation),
        running=running if running or cluster.is_listed else None,
        could_be=possible if possible or cluster.is_listed else None,
        heads=len(cluster.heads) if cluster.heads or heads_are_listed else None,
        floor=capacity.sum_min_nodes(cluster.configured) if limits_are_known else None,
        cap=capacity.sum_max_nodes(cluster.configured) if limits_are_known else None,
        path=file.path if file else None,
        has_file=bool(cluster.configured) if file or index.no_files_reason is None else None,
        provider=tuple(sorted({version.provider for version in cluster.versions if version.provider})) or None,
        project=tuple(sorted(filter(None, projects))) or None,
        repo=file.repo if file else None,
        teardown="\n".join(commands) or None,
        file=file,
        under_cap=sum(candidate.is_current and _counts_towards_maximum(candidate.machine) for candidate in candidates),
        last_ran=max((candidate.last_ran for candidate in candidates), default=None),
    )


def _counts_towards_maximum(machine: Machine) -> bool:
    return not (machine.is_head or machine.attribution.is_manual or machine.kind is MachineKind.REQUEST)


def _get_cluster_condition(cluster: OldCluster, evaluation: ShutdownEvaluation) -> ClusterCondition:
    if cluster.attributed.running_count:
        return ClusterCondition.RUNNING
    if evaluation.is_shut_down:
        return ClusterCondition.GONE
    if evaluation.is_unobservable or cluster.other_providers:
        return ClusterCondition.UNSEEN
    if cluster.unassigned.running_count or not cluster.is_listed:
        return ClusterCondition.UNCLEAR
    return ClusterCondition.HEAD_ONLY if cluster.heads else ClusterCondition.NOTHING_RUNNING
