"""Whether each cluster, and the whole cloud side, can be shut down."""

from collections.abc import Iterator
from datetime import date, datetime
from typing import NamedTuple

from fleet.cloud.assets import INSTANCE
from fleet.cloud.coverage import CoverageSource, IdlePeriod, ProjectNotRead
from fleet.cloud.machines import KIND_NOUNS, TYPE_NOUNS, MachineKind
from fleet.clusters import capacity
from fleet.clusters.old_clusters import CandidateMachine, MachineGroup, OldCluster, get_old_clusters
from fleet.clusters.parsers import GCP, Cluster, ClusterTemplate, Dialect
from fleet.code.codebase import File
from fleet.config.cloud import UNATTRIBUTED
from fleet.context import MigrationContext
from fleet.git.timeline import ShallowClone
from fleet.utils.cache import memoize
from fleet.utils.formatting import format_count, format_list
from fleet.utils.reasons import Answer, Evaluation, Reason, list_or_empty

_MAX_UNCERTAINTIES = 3
_PROVIDER_LABELS = {"aws": "on AWS", "azure": "on Azure", "local": "on premises", "kuberay": "under KubeRay"}


class ObservedMachines(NamedTuple):
    """The running machines or, if there are none, the most recently observed machines."""

    names: tuple[str, ...]
    kinds: frozenset[MachineKind]
    last_seen: datetime | None  # None if they are still running.
    has_failed: bool = False  # True if `last_seen` is the time of a failed create or start.

    def format_summary(self, adjective: str = "") -> str:
        """Return a clause such as "2 Ray nodes are running"."""
        noun = KIND_NOUNS[next(iter(self.kinds))] if len(self.kinds) == 1 else "machine"
        subject = format_count(len(self.names), f"{adjective} {noun}".lstrip())
        if self.last_seen:
            return f"{subject} {'failed to start' if self.has_failed else 'last ran'} on {self.last_seen:%Y-%m-%d}"
        state = "waiting" if self.kinds == {MachineKind.REQUEST} else "running"
        return f"{subject} {'is' if len(self.names) == 1 else 'are'} {state}"


class ClusterFileUnreadable(Reason):
    path: str
    message = "the cluster file {path} cannot be read: fix it, or exclude it"


class MinimumSizeUnknown(Reason):
    message = "no cluster file gives its minimum nodes: match its file in cloud.old.files, or delete its head"


class HeadRunsWorkload(Reason):
    message = "its file starts no workers, so any job runs on its head and cannot be observed: stop the head when idle"


class MinimumSizeAboveZero(Reason):
    nodes: int
    message = "its file sets a minimum of {nodes:node}"


class ClusterMachinesRan(Reason):
    machines: ObservedMachines

    def __str__(self) -> str:
        return self.machines.format_summary()


class UnassignedMachinesRan(Reason):
    scheduler: str
    machines: ObservedMachines

    def __str__(self) -> str:
        return f"{self.machines.format_summary(self.scheduler)} without a cluster label"


class UnattributedMachinesRan(Reason):
    scheduler: str
    machines: ObservedMachines

    def __str__(self) -> str:
        return f"{self.format_short()}: describe {format_list(self.machines.names, 1)} in cloud.known"

    def format_short(self) -> str:
        return f"{self.machines.format_summary('unidentified')} and could belong to {self.scheduler}"


class ClustersActive(Reason):
    names: tuple[str, ...]
    total_count: int

    def __str__(self) -> str:
        total = format_count(self.total_count, "cluster")
        return f"{len(self.names)} of {total} cannot be switched off yet: {format_list(self.names)}"

    def format_short(self) -> str:
        if len(self.names) == 1:
            return f"the cluster {self.names[0]} is not idle yet"
        return f"{len(self.names)} of {self.total_count} clusters are not idle yet"


class ClustersUndetermined(capacity.NameListReason):
    message = "{names} could not be confirmed idle"

    def format_short(self) -> str:
        return f"{_format_clusters(self.names)} could not be confirmed idle"


class ClustersUnobservable(capacity.NameListReason):
    message = "no snapshot can show {names}. When one is off, " + capacity.CONFIRMATION_HINT

    def format_short(self) -> str:
        return f"no snapshot can show whether {_format_clusters(self.names)} stopped"


class TemplatesUnobservable(Reason):
    paths: tuple[str, ...]
    message = "no snapshot can show the clusters that are made from {paths:1}: when they are off, "
    message += f"{capacity.CONFIRMATION_HINT}, under the file's path"


class ProviderUnobservable(Reason):
    provider: str | None

    def __str__(self) -> str:
        if self.provider is None:
            return "its file does not say where it runs: give `provider.type`"
        where = _PROVIDER_LABELS.get(self.provider, f"on `{self.provider}`")
        return f"it runs {where}, which no snapshot covers: when it is off, {capacity.CONFIRMATION_HINT}"


class IdleWindow(Reason):
    """The evidence that no machine ran from `first` to `last`."""

    sample_count: int | None  # None if the evidence is the audit log.
    first: datetime
    last: datetime
    unlisted_types: tuple[str, ...]  # The machine asset types that the samples omit and that no cluster file can start.

    def __str__(self) -> str:
        finding = f"none of its machines from {self.first:%m-%d} to {self.last:%m-%d %H:%M} UTC"
        if self.unlisted_types:
            finding += f" (no snapshot lists {' or '.join(TYPE_NOUNS[kind] for kind in self.unlisted_types)})"
        if self.sample_count is None:
            return f"the audit log and the inventory show {finding}"
        return f"{format_count(self.sample_count, 'sample')} show {finding}; without the audit log, jobs can be missed"


class ReadyForShutdown(Reason):
    idle_window: IdleWindow | None
    has_running_head: bool = False

    def __str__(self) -> str:
        summary = _append_idle_window("minimum nodes are zero", self.idle_window)
        return f"{summary}; its head is still running" if self.has_running_head else summary


class AlreadyShutDown(Reason):
    idle_window: IdleWindow | None

    def __str__(self) -> str:
        return _append_idle_window("it is shut down: it has no head", self.idle_window)


class ShutdownConfirmed(Reason):
    by: str
    on: date
    message = "it is shut down, as confirmed by {by} on {on}"


class AllClustersIdle(Reason):
    idle_window: IdleWindow | None
    confirmed_clusters: tuple[str, ...]

    def __str__(self) -> str:
        summary, names = _append_idle_window("minimum nodes are zero", self.idle_window), self.confirmed_clusters
        return f"{summary}; shutdown confirmed manually: {format_list(names)}" if names else summary


class StopNotObserved(Reason):
    name: str
    asset_type: str
    last_ran: datetime

    def __str__(self) -> str:
        hint = f"backfill snapshots that list {TYPE_NOUNS[self.asset_type]}"
        return f"{self.name} ran on {self.last_ran:%Y-%m-%d}, and nothing shows when it stopped: {hint}"


class ClusterRunning(Reason):
    name: str
    message = "the cluster {name} is still running"


class ClusterNotVerifiedIdle(Reason):
    name: str
    message = "the cluster {name} is not confirmed idle"


class ShutdownEvaluation(NamedTuple):
    evaluation: Evaluation
    justification: Reason  # The justification to report if the answer is yes.
    is_shut_down: bool = False
    is_unobservable: bool = False  # Whether no snapshot can determine the answer.


@memoize
def evaluate_clusters(context: MigrationContext) -> dict[str, ShutdownEvaluation]:
    clusters = sorted(get_old_clusters(context).by_name.items())
    return {name: _evaluate_cluster(cluster, context) for name, cluster in clusters}


@memoize
def evaluate_cloud(context: MigrationContext) -> ShutdownEvaluation:
    clusters, evaluations = get_old_clusters(context), evaluate_clusters(context)
    combined = Evaluation()
    if busy := tuple(name for name, result in evaluations.items() if result.evaluation.answer is Answer.NO):
        combined.blockers.append(ClustersActive(busy, len(evaluations)))
    combined += _evaluate_candidates(clusters.unassigned)
    gaps = list(dict.fromkeys(_list_system_gaps(context)))
    combined.uncertainties += gaps[:_MAX_UNCERTAINTIES]
    explained = {*gaps, *context.codebase.omitted_repositories}
    combined.uncertainties += _list_undetermined_clusters(evaluations, explained)
    combined.uncertainties += list_or_empty(_list_file_uncertainties, context)
    if clusters.no_files_reason and not clusters.shutdown_confirmations:
        combined.uncertainties.append(clusters.no_files_reason)
    # This reads the whole earlier history, so it runs only when it can change the answer.
    if combined.answer is Answer.YES:
        combined.uncertainties += list_or_empty(_list_earlier_history_uncertainties, context)
    unconfirmed = [cluster for cluster in clusters.by_name.values() if not cluster.shutdown_confirmation]
    idle_window = _summarize_evidence(unconfirmed, clusters.idle_periods)
    return ShutdownEvaluation(combined, AllClustersIdle(idle_window, tuple(sorted(clusters.shutdown_confirmations))))


def _evaluate_cluster(cluster: OldCluster, context: MigrationContext) -> ShutdownEvaluation:
    evaluation = Evaluation()
    if min_nodes := capacity.sum_min_nodes(cluster.configured):
        evaluation.blockers.append(MinimumSizeAboveZero(min_nodes))
    if active := [candidate for candidate in cluster.attributed.candidates if not candidate.is_stale]:
        evaluation.blockers.append(ClusterMachinesRan(_summarize_machines(active)))
    evaluation += _evaluate_candidates(cluster.unassigned)
    evaluation.uncertainties += _list_cluster_gaps(cluster)
    evaluation.uncertainties += [ClusterFileUnreadable(file.path) for file in cluster.unreadable_files]
    # Another file of the same cluster, with its own minimum sizes, could be in an omitted repository.
    evaluation.uncertainties += context.codebase.omitted_repositories
    if cluster.files and cluster.has_running_head and not cluster.has_had_workers:
        evaluation.uncertainties.append(HeadRunsWorkload())
    if not (confirmation := cluster.shutdown_confirmation):
        evaluation.uncertainties += _list_stale_uncertainties(cluster.attributed)
        evaluation.uncertainties += [ProviderUnobservable(provider) for provider in cluster.other_providers]
        if not cluster.files:
            evaluation.uncertainties.append(get_old_clusters(context).no_files_reason or MinimumSizeUnknown())
    is_unobservable = any(isinstance(item, ProviderUnobservable | ProjectNotRead) for item in evaluation.uncertainties)
    # An idle cluster that has a file, and whose head node was never observed, could still start.
    was_seen_to_stop = INSTANCE not in cluster.unlisted_types and (cluster.has_had_head or not cluster.configured)
    is_gone = evaluation.answer is Answer.YES and not cluster.heads and (bool(confirmation) or was_seen_to_stop)
    idle_window = _summarize_evidence([cluster], [])
    justification: Reason = ReadyForShutdown(idle_window, cluster.has_running_head)
    if is_gone and confirmation:
        justification = ShutdownConfirmed(confirmation.by, confirmation.on)
    elif is_gone:
        justification = AlreadyShutDown(idle_window)
    return ShutdownEvaluation(evaluation, justification, is_gone, is_unobservable)


def _list_cluster_gaps(cluster: OldCluster) -> list[Reason]:
    """A manual confirmation overrides only the gaps of scopes without samples."""
    if cluster.shutdown_confirmation:
        return [period.gap for period in cluster.idle_periods if period.gap and period.sample_times]
    gaps = [period.gap for period in cluster.idle_periods if period.gap]
    return list(dict.fromkeys(cluster.inventory_uncertainties or gaps))[:_MAX_UNCERTAINTIES]


def _list_system_gaps(context: MigrationContext) -> Iterator[Reason]:
    index, cloud = get_old_clusters(context), context.cloud
    clusters = index.by_name.values()
    needs_snapshots = any(cluster.may_be_on_gcp and not cluster.shutdown_confirmation for cluster in clusters)
    if cloud.config.scopes or needs_snapshots or not clusters:
        yield from index.inventory_uncertainties or (period.gap for period in index.idle_periods if period.gap)
    for cluster in clusters:
        yield from _list_cluster_gaps(cluster)
    yield from list_or_empty(lambda cloud: cloud.inventory.excluded_project_warnings, cloud)


def _list_undetermined_clusters(evaluations: dict[str, ShutdownEvaluation], explained: set[Reason]) -> Iterator[Reason]:
    """Yield reasons that list the clusters whose answer is unknown for a cause outside `explained`."""
    undecided = {name: result for name, result in evaluations.items() if result.evaluation.answer is Answer.UNKNOWN}
    if unobservable := tuple(name for name, result in undecided.items() if result.is_unobservable):
        yield ClustersUnobservable(unobservable)
    unclear = [name for name, result in undecided.items() if not explained.issuperset(result.evaluation.uncertainties)]
    if others := tuple(name for name in unclear if name not in unobservable):
        yield ClustersUndetermined(others)


def _list_file_uncertainties(context: MigrationContext) -> list[Reason]:
    """Report files that may define a cluster without a row: unreadable files and unobservable templates."""
    latest, old = capacity.build_capacity_history(context).latest, context.config.cloud.old.name
    templates = [(skip.file.path, skip.template) for skip in latest.skipped if skip.scheduler == old and skip.template]
    paths = [path for path, item in templates if item.dialect is not Dialect.IRIS and not _is_covered(item, context)]
    unconfirmed = [path for path in paths if path not in get_old_clusters(context).shutdown_confirmations]
    uncertainties: list[Reason] = [ClusterFileUnreadable(file.path) for file in latest.list_unreadable_files(old)[:1]]
    return [*uncertainties, TemplatesUnobservable(tuple(dict.fromkeys(unconfirmed)))] if unconfirmed else uncertainties


def _list_earlier_history_uncertainties(context: MigrationContext) -> list[Reason]:
    """Report the unobservable clusters whose files were deleted before the start date."""
    if any(code.git.is_shallow for code in context.codebase.repositories):
        return [ShallowClone()]
    old, known_names = context.config.cloud.old.name, get_old_clusters(context).by_name
    scanners = capacity.build_capacity_history(context).scanners
    deleted = (item for scanner in scanners for item in scanner.list_clusters_deleted_before_start())
    clusters = (item.cluster for item in deleted if item.scheduler == old and item.cluster.name not in known_names)
    names = tuple(dict.fromkeys(cluster.name for cluster in clusters if not _is_covered(cluster, context)))
    return [ClustersUnobservable(names)] if names else []


def _is_covered(definition: Cluster | ClusterTemplate, context: MigrationContext) -> bool:
    """Whether the verdict already requires evidence for the project in which `definition` starts machines."""
    if definition.provider != GCP or definition.project is None:
        return definition.provider == GCP
    unconfirmed = (item for item in get_old_clusters(context).by_name.values() if not item.shutdown_confirmation)
    if any(version.project == definition.project for cluster in unconfirmed for version in cluster.versions):
        return True
    inventory = context.cloud.inventory
    project = inventory.projects.resolve_name(definition.project)
    return project in inventory.listed_projects | inventory.configured_scopes


@memoize
def _evaluate_candidates(group: MachineGroup) -> Evaluation:
    evaluation = Evaluation()
    active = [candidate for candidate in group.candidates if not candidate.is_stale]
    if attributed := [candidate for candidate in active if candidate.machine.attribution.scheduler != UNATTRIBUTED]:
        evaluation.blockers.append(UnassignedMachinesRan(group.scheduler, _summarize_machines(attributed)))
    if unattributed := [candidate for candidate in active if candidate.machine.attribution.scheduler == UNATTRIBUTED]:
        evaluation.uncertainties.append(UnattributedMachinesRan(group.scheduler, _summarize_machines(unattributed)))
    evaluation.uncertainties += _list_stale_uncertainties(group)
    return evaluation


def _list_stale_uncertainties(group: MachineGroup) -> list[Reason]:
    stale = next((candidate for candidate in group.candidates if candidate.is_stale), None)
    return [StopNotObserved(stale.name, stale.machine.kind.asset_type, stale.last_ran)] if stale else []


def _summarize_machines(candidates: list[CandidateMachine]) -> ObservedMachines:
    current = [candidate for candidate in candidates if candidate.is_current]
    last_seen = None if current else max(candidate.last_ran for candidate in candidates)
    latest = current or [candidate for candidate in candidates if candidate.last_ran == last_seen]
    names = tuple(sorted(candidate.name for candidate in latest))
    kinds = frozenset(candidate.machine.kind for candidate in latest)
    return ObservedMachines(names, kinds, last_seen, all(candidate.has_failed for candidate in latest))


def _summarize_evidence(clusters: list[OldCluster], other_periods: list[IdlePeriod]) -> IdleWindow | None:
    """Summarize the weakest evidence: the fewest samples, or else the audit log that ends first."""
    periods = [*other_periods, *(period for cluster in clusters for period in cluster.idle_periods)]
    periods = [period for period in periods if not period.gap]
    unlisted = tuple(sorted({asset_type for cluster in clusters for asset_type in cluster.unlisted_types}))
    if sampled := [period.sample_times for period in periods if period.source is CoverageSource.INVENTORY]:
        samples = min(sampled, key=len)
        return IdleWindow(len(samples), samples[0], samples[-1], unlisted)
    logged = min(periods, key=lambda period: period.end, default=None)
    return IdleWindow(None, logged.start, logged.end, unlisted) if logged else None


def list_files_in_use(context: MigrationContext) -> dict[File, Reason]:
    """Return the files of clusters that have a head node or may not be shut down yet: `ray down` needs them."""
    if not context.cloud.is_enabled:
        return {}
    unread = capacity.build_capacity_history(context).latest.list_unreadable_files(context.config.cloud.old.name)
    in_use: dict[File, Reason] = {file: ClusterFileUnreadable(file.path) for file in unread}
    for name, evaluation in evaluate_clusters(context).items():
        cluster = get_old_clusters(context).by_name[name]
        if cluster.heads or cluster.attributed.running_count:
            in_use |= dict.fromkeys(cluster.files, ClusterRunning(name))
        elif evaluation.evaluation.answer is not Answer.YES:
            in_use |= dict.fromkeys(cluster.files, ClusterNotVerifiedIdle(name))
    return in_use


def _format_clusters(names: tuple[str, ...]) -> str:
    return f"the cluster {names[0]}" if len(names) == 1 else format_count(len(names), "cluster")


def _append_idle_window(finding: str, window: IdleWindow | None) -> str:
    return f"{finding}, and {window}" if window else finding
