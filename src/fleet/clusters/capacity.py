"""Configured capacity from the cluster files of all repositories, at each commit."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from enum import StrEnum
from itertools import product
from typing import Annotated, NamedTuple

from fleet.clusters.parsers import Cluster, ClusterTemplate, Dialect, Pool, create_cluster_analysis, sum_maximums
from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase, File, MainlineCommit, TimelinePoint, get_mainline_commit, merge_mainlines
from fleet.config.cloud import YAML_FILE_PATTERNS, CloudConfig
from fleet.context import MigrationContext
from fleet.git.analysis import Findings, run_analysis
from fleet.git.client import format_commit_pair
from fleet.utils.cache import DiskCache, memoize
from fleet.utils.paths import compile_path_filter
from fleet.utils.reasons import MissingDataError, Reason
from fleet.utils.rows import Row, group_by

CONFIRMATION_HINT = "record that in cloud.switched_off"
_EXAMPLE_DIRECTORY = re.compile(r"(?i)(^|/)(docs?|examples?|testdata)/")
# Captures the directory. One named `test` that holds no test source is a deployment environment.
_TEST_SOURCE = re.compile(r"((?:.*?/)??tests?/)(.*/)?(test_[^/]*\.py|conftest\.py|[^/]*[._]test\.(?!ya?ml|json)\w+)")

# The scheduler, name, provider and project. Equal names on different providers or projects are different clusters.
type _ClusterKey = tuple[str, str, str | None, str | None]
type _Parsed = Cluster | ClusterTemplate


class LimitKind(StrEnum):
    FLOORS = "minimum nodes"
    CAPS = "maximum nodes"


class NodeLimits(NamedTuple):
    """Minimum and maximum node counts. None means unknown, or unlimited for `cap`."""

    floor: int | None
    cap: int | None
    max_chips: int | None = None


class LimitsChanged(Reason):
    before: NodeLimits
    after: NodeLimits

    def __str__(self) -> str:
        before, after = self.before, self.after
        limits: dict[str, tuple[int | None, int | None]] = {LimitKind.FLOORS: (before.floor, after.floor)}
        # Slices of several sizes that share a quota have no meaningful total.
        if before.max_chips != after.max_chips and None not in (before.max_chips, after.max_chips):
            limits["maximum TPU chips"] = before.max_chips, after.max_chips
        elif not after.max_chips:
            limits[LimitKind.CAPS] = before.cap, after.cap
        texts = {name: tuple("unknown" if size is None else f"{size:,}" for size in limits[name]) for name in limits}
        moves = [f"{name} {old} → {new}" for name, (old, new) in texts.items() if old != new]
        return ", ".join(moves) or "pools changed, with the same totals"


class NameListReason(Reason):
    names: tuple[str, ...]


class ClustersReadyForShutdown(NameListReason):
    message = "no worker ran in {names} during the idle period. The `teardown` column of `clusters` has the commands"


class ManualConfirmationRequired(NameListReason):
    message = "no snapshot can show {names}: check that each is off, and " + CONFIRMATION_HINT


class ShutDownClusters(NameListReason):
    message = "no machine is left of {names}, so only the cluster files remain"


class IdleClusters(NameListReason):
    message = "no worker is running in {names}"


class NoClusterFiles(Reason):
    old: str
    new: str
    message = (
        "The repository has no cluster files of {old} or {new}. If it should, check cloud.old.files and "
        "cloud.new.files; if they were deleted, set an earlier `started`. If they are kept elsewhere, add that "
        "repository, or name the clusters in cloud.switched_off once they are off."
    )
    short_message = "no cluster file shows what is configured"


class ConfiguredCluster(NamedTuple):
    scheduler: str
    file: File
    cluster: Cluster

    @property
    def key(self) -> _ClusterKey:
        return self.scheduler, self.cluster.name, self.cluster.provider, self.cluster.project


class SkippedClusterFile(NamedTuple):
    """A file in a cluster file format that is excluded from the totals."""

    scheduler: str
    file: File
    template: ClusterTemplate | None  # None for a file in a docs, examples or tests directory.


class UnreadableClusterFile(NamedTuple):
    scheduler: str
    file: File
    cause: str


class ClusterFilesState(NamedTuple):
    time: datetime
    commit: MainlineCommit
    clusters: list[ConfiguredCluster]  # For an unreadable file, the clusters of its last readable version.
    unreadable: list[UnreadableClusterFile]
    skipped: list[SkippedClusterFile]

    @property
    def moment(self) -> TimelinePoint:
        return TimelinePoint(self.time, self.commit)

    def list_clusters(self, scheduler: str) -> list[Cluster]:
        return [found.cluster for found in self.clusters if found.scheduler == scheduler]

    def list_unreadable_files(self, scheduler: str) -> list[File]:
        return [unread.file for unread in self.unreadable if unread.scheduler == scheduler]

    def list_pools(self, scheduler: str) -> set[tuple[str, Pool]]:
        return {(cluster.name, pool) for cluster in self.list_clusters(scheduler) for pool in cluster.pools}


class ClusterFileScanner:
    def __init__(self, cloud: CloudConfig, code: RepositoryAnalysis) -> None:
        self._code, schedulers = code, (cloud.old, cloud.new)
        self._path_filters = {scheduler.name: compile_path_filter(scheduler.files) for scheduler in schedulers}
        explicit = {item.name: [file for file in item.files if file not in YAML_FILE_PATTERNS] for item in schedulers}
        self._explicit_path_filters = {name: compile_path_filter(files) for name, files in explicit.items()}
        self._analysis = create_cluster_analysis(lambda path: any(test(path) for test in self._path_filters.values()))
        test_sources = (_TEST_SOURCE.fullmatch(path) for path in code.repository.timeline.paths if "test" in path)
        self._test_directories = tuple({match[1] for match in test_sources if match})

    def iter_states(self) -> Iterator[ClusterFilesState]:
        """Yield the state at the initial commit, and after each commit that changes the cluster files."""
        for index, findings in self._code.repository.scan_history(self._analysis).iter_states():
            yield self._build_state(index, findings)

    def list_clusters_deleted_before_start(self) -> list[ConfiguredCluster]:
        """Return the last version of each cluster file that was deleted before the timeline starts."""
        repository = self._code.repository
        git, start = repository.git, repository.timeline.commits[0].sha
        cache = DiskCache("deleted-files", git.cache_key, start)
        if start not in cache:
            commits = git.iter_commits("--first-parent", start, include_subjects=False)
            pairs = [format_commit_pair(item.sha, item.parents[0]) for item in commits if item.parents]
            diffs = git.diff_commits(pairs)
            cache[start] = {path: old for diff in reversed(diffs) for path, old, new in diff if old and not new}
            cache.save_entries()
        versions = [item for item in cache[start].items() if repository.is_path_selected(self._analysis, item[0])]
        results = run_analysis(git, self._analysis, versions)
        findings = Findings({path: found for (path, _), found in results.items() if not isinstance(found, str)})
        return self._build_state(0, findings).clusters

    def _build_state(self, index: int, findings: Findings[_Parsed]) -> ClusterFilesState:
        code = self._code
        state = ClusterFilesState(code.repository.timeline.times[index], get_mainline_commit(code, index), [], [], [])
        for path, found in sorted(findings.by_path.items()):
            file = File(code.name, path)
            for item in found:
                scheduler = self._find_scheduler(path, item.dialect)
                if scheduler is None:
                    continue
                if self._is_example_file(path, scheduler):
                    state.skipped.append(SkippedClusterFile(scheduler, file, None))
                elif isinstance(item, ClusterTemplate):
                    state.skipped.append(SkippedClusterFile(scheduler, file, item))
                else:
                    state.clusters.append(ConfiguredCluster(scheduler, file, item))
        for path, cause in sorted(findings.read_errors.items()):
            for scheduler in self._list_possible_schedulers(path, findings.by_path.get(path, [])):
                state.unreadable.append(UnreadableClusterFile(scheduler, File(code.name, path), cause))
        return state

    def _is_example_file(self, path: str, scheduler: str) -> bool:
        is_example = bool(_EXAMPLE_DIRECTORY.search(path)) or path.startswith(self._test_directories)
        return is_example and not self._explicit_path_filters[scheduler](path)

    def _find_scheduler(self, path: str, dialect: Dialect) -> str | None:
        """Return the scheduler whose patterns match `path`, considering only one named after `dialect` if it exists."""
        same_name = [name for name in self._path_filters if name.casefold() == dialect.scheduler]
        return next((name for name in same_name or self._path_filters if self._path_filters[name](path)), None)

    def _list_possible_schedulers(self, path: str, last_readable: list[_Parsed]) -> list[str]:
        """Return the schedulers that an unreadable file may belong to: every match, if it was never readable."""
        known = {self._find_scheduler(path, item.dialect) for item in last_readable}
        names = [name for name, matches in self._path_filters.items() if matches(path) and (name in known or not known)]
        return [name for name in names if not self._is_example_file(path, name)]


class CapacityRow(Row):
    """A scheduler's totals, in machines, at the start and at each commit that changed them."""

    commit: Annotated[str, "The commit's hash."]
    date: Annotated[datetime, "Its date."]
    scheduler: Annotated[str, "The old scheduler or the new one."]
    floor: Annotated[int | None, "Its total minimum nodes; null while a file is unreadable."]
    cap: Annotated[int | None, "Its total maximum nodes; also null if a pool has no maximum, or shares a quota pool."]
    cap_chips: Annotated[int | None, "Iris's maximum TPU chips, counting each quota pool once per zone."]


class ShiftRow(Row):
    """An accelerator: the change in each scheduler's minimum nodes since the start."""

    accelerator: Annotated[str, "Its type and size, or for a pool that names none, its kind of machine."]
    given_up: Annotated[int, "The fall in the old scheduler's minimum nodes."]
    taken: Annotated[int, "The rise in the new scheduler's."]
    old_floor: Annotated[int, "The old scheduler's minimum nodes now."]
    new_floor: Annotated[int, "The new scheduler's minimum nodes now."]


class CapacityHistory:
    def __init__(self, codebase: Codebase) -> None:
        self.states: list[ClusterFilesState] = []
        """The combined states of all repositories, from the first commit at which every repository has a state."""
        self.last_versions: dict[tuple[_ClusterKey, File], ConfiguredCluster] = {}
        """The last version of each cluster file, including deleted files."""
        self.last_edits: dict[File, MainlineCommit] = {}
        self.last_increase_times: dict[tuple[str, str], datetime] = {}
        """When each cluster was added or its minimum size last increased, by scheduler and cluster name."""
        self.scanners = [ClusterFileScanner(codebase.config.cloud, code) for code in codebase.repositories]
        changes = {state.commit: state for scanner in self.scanners for state in scanner.iter_states()}
        by_repo: dict[str, ClusterFilesState] = {}
        for code, commit_index, is_complete in merge_mainlines(codebase):
            state = changes.get(get_mainline_commit(code, commit_index))
            if state is None:
                continue
            if code.name in by_repo:
                self._record_changes(by_repo[code.name], state)
            by_repo[code.name] = state
            self.last_versions |= {(configured.key, configured.file): configured for configured in state.clusters}
            if is_complete:
                self.states.append(combined := ClusterFilesState(state.time, state.commit, [], [], []))
                for name in sorted(by_repo):
                    combined.clusters.extend(by_repo[name].clusters)
                    combined.unreadable.extend(by_repo[name].unreadable)
                    combined.skipped.extend(by_repo[name].skipped)
        self.latest = self.states[-1]

    def get_totals(self, state: ClusterFilesState, scheduler: str) -> NodeLimits:
        if state.list_unreadable_files(scheduler):
            return NodeLimits(None, None)
        clusters = state.list_clusters(scheduler)
        # Sizes that share a quota are alternatives, so their maximums have no meaningful sum.
        max_nodes = None if any(cluster.has_shared_quota for cluster in clusters) else sum_max_nodes(clusters)
        return NodeLimits(sum_min_nodes(clusters), max_nodes, sum_maximums(item.max_chips for item in clusters))

    def list_versions_since(self, time: datetime) -> list[ConfiguredCluster]:
        """Return each version in effect since `time`, plus the last version of each file deleted before it."""
        start_index = max((index for index, state in enumerate(self.states) if state.time <= time), default=0)
        recent = (configured for state in self.states[start_index:] for configured in state.clusters)
        versions = [*self.last_versions.values(), *recent]
        # Deduplicate by identity: an unchanged file has the same `Cluster` object in every state.
        return list({id(configured.cluster): configured for configured in versions}.values())

    def _record_changes(self, before: ClusterFilesState, after: ClusterFilesState) -> None:
        earlier, later = (group_by(state.clusters, lambda part: part.key) for state in (before, after))
        for key, parts in later.items():
            earlier_parts = earlier.get(key, [])
            self.last_edits |= {part.file: after.commit for part in parts if part not in earlier_parts}
            min_nodes = sum_min_nodes(part.cluster for part in parts)
            if not earlier_parts or min_nodes > sum_min_nodes(part.cluster for part in earlier_parts):
                self.last_increase_times[parts[0].scheduler, parts[0].cluster.name] = after.time
            files, earlier_files = {part.file for part in parts}, {part.file for part in earlier_parts}
            for old_path in earlier_files - files if files - earlier_files else ():  # The file was moved.
                del self.last_versions[key, old_path]
        self.last_edits |= {part.file: after.commit for part in before.clusters if part.key not in later}


@memoize
def build_capacity_history(context: MigrationContext) -> CapacityHistory:
    context.cloud.require_enabled()
    return CapacityHistory(context.codebase)


def require_capacity_history(context: MigrationContext) -> CapacityHistory:
    """Raise `MissingDataError` if no cluster file ever existed, which is distinct from a minimum size of zero."""
    capacity, cloud = build_capacity_history(context), context.config.cloud
    if not capacity.last_versions and not capacity.latest.unreadable:
        raise MissingDataError(NoClusterFiles(cloud.old.name, cloud.new.name))
    return capacity


def list_capacity(context: MigrationContext) -> list[CapacityRow]:
    capacity, cloud = require_capacity_history(context), context.config.cloud
    with_files = {configured.scheduler for configured in capacity.last_versions.values()}
    schedulers = [name for name in (cloud.old.name, cloud.new.name) if name in with_files]
    before: dict[str, NodeLimits] = {}
    rows = []
    for state, name in product(capacity.states, schedulers):
        floor, cap, chips = totals = capacity.get_totals(state, name)
        if before.get(name) != totals:
            before[name], sha, time = totals, state.commit.sha, state.time
            rows.append(CapacityRow(commit=sha, date=time, scheduler=name, floor=floor, cap=cap, cap_chips=chips))
    return rows


def list_capacity_shifts(context: MigrationContext) -> list[ShiftRow]:
    capacity, cloud = require_capacity_history(context), context.config.cloud
    states = capacity.states[0], capacity.latest
    old_before, old_now = (_sum_min_nodes_by_accelerator(state.list_clusters(cloud.old.name)) for state in states)
    new_before, new_now = (_sum_min_nodes_by_accelerator(state.list_clusters(cloud.new.name)) for state in states)
    rows = []
    for name in sorted(old_before + old_now + new_before + new_now):
        old, new = old_now[name], new_now[name]
        given_up, taken = old_before[name] - old, new - new_before[name]
        rows.append(ShiftRow(accelerator=name, given_up=given_up, taken=taken, old_floor=old, new_floor=new))
    return rows


def sum_min_nodes(clusters: Iterable[Cluster]) -> int:
    return sum(cluster.min_nodes for cluster in clusters)


def sum_max_nodes(clusters: Iterable[Cluster]) -> int | None:
    return sum_maximums(cluster.max_nodes for cluster in clusters)


def _sum_min_nodes_by_accelerator(clusters: Iterable[Cluster]) -> Counter[str]:
    min_nodes: Counter[str] = Counter()
    for pool in (pool for cluster in clusters for pool in cluster.pools):
        min_nodes[pool.accelerator or pool.kind.value] += pool.min_nodes
    return min_nodes
