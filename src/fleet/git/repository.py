"""A repository at the reported commit, which runs analyses on one commit or on all of them."""

from collections.abc import Iterable, Set
from datetime import date, timedelta
from itertools import chain, filterfalse, groupby
from operator import itemgetter

from fleet.config.code import CodeConfig
from fleet.config.file import get_day_end
from fleet.git.analysis import NO_CHANGE, AbsentBlobText, Analysis, AnalysisResults, FileVersion, Findings, run_analysis
from fleet.git.client import SUBMODULE, Commit, Git, format_commit_pair
from fleet.git.process import PARTIAL_CLONE_HINT
from fleet.git.renames import find_renames
from fleet.git.timeline import FindingHistory, Timeline, to_datetime
from fleet.utils.cache import memoized_property
from fleet.utils.paths import compile_path_filter
from fleet.utils.reasons import MissingDataError, Reason


class VersionNotInClone(Reason):
    path: str
    message = "The clone is partial, and lacks a version of {path}. " + PARTIAL_CLONE_HINT
    is_sentence = True


class Repository:
    def __init__(self, git: Git, code: CodeConfig, head: Commit, started: date | None = None) -> None:
        self.git, self.code, self.head = git, code, head
        self.default_start = to_datetime(head.time).date() - timedelta(days=365)
        self.started = started or self.default_start
        self.is_excluded = compile_path_filter(code.exclude)

    @memoized_property
    def tree(self) -> dict[str, str]:
        """The blob of every file by path, including excluded files."""
        return self.git.list_files(self.head.sha)

    @memoized_property
    def submodules(self) -> tuple[str, ...]:
        """The paths of the submodules that are not excluded. Their content is in another repository and is unknown."""
        paths = self.git.list_files(self.head.sha, (SUBMODULE,))
        return tuple(path for path in paths if not self.is_excluded(f"{path}/") and not self.is_excluded(f"{path}/*"))

    @memoized_property
    def timeline(self) -> Timeline:
        return Timeline(self.git, self.head, get_day_end(self.started))

    @property
    def is_history_truncated(self) -> bool:
        """Whether the clone is shallow and lacks the commits at the start date."""
        return self.git.is_shallow and self.timeline.starts_at_first_commit

    @property
    def starts_at_root_commit(self) -> bool:
        """Whether the timeline starts at the root commit. If not, its initial state dates from an unknown time."""
        return self.timeline.starts_at_first_commit and not self.git.is_shallow

    def scan_commit[Found](self, analysis: Analysis[Found]) -> Findings[Found]:
        """Run `analysis` on the reported commit."""
        versions = [(path, self.tree[path]) for path in self._select_paths(analysis, self.tree.keys())]
        return self._collect_findings(analysis, self.head.sha, versions, self._run_analysis(analysis, versions))

    def scan_history[Found](self, analysis: Analysis[Found], start_index: int = 0) -> FindingHistory[Found]:
        """Run `analysis` on each timeline commit from `start_index`. The final state equals that of `scan_commit`."""
        timeline, first_commit = self.timeline, self.timeline.commits[start_index].sha
        selected, first_tree = self._select_paths(analysis, timeline.paths.keys()), self.git.list_files(first_commit)
        initial = [(path, first_tree[path]) for path in selected if path in first_tree]
        # Newest first within each path, the order in which git unpacks deltas fastest.
        entries = (entry for path in selected for entry in reversed(timeline.paths[path]))
        versions = [(path, new) for index, (path, _, new) in entries if new and index > start_index]
        results = self._run_analysis(analysis, versions + initial)
        updates: list[Findings[Found]] = [NO_CHANGE] * len(timeline.commits)
        updates[start_index] = self._collect_findings(analysis, first_commit, initial, results)
        # Most files have no finding in any version, so their changes need no replay.
        matched = {path for (path, _), result in results.items() if result}
        changes = [entry for path in sorted(matched) for entry in timeline.paths[path] if entry[0] > start_index]
        state: Findings[Found] = Findings()
        state.apply_update(updates[start_index])
        for index, group in groupby(sorted(changes, key=itemgetter(0)), itemgetter(0)):
            updates[index] = Findings()
            for _, (path, old, new) in group:
                result = results[path, new] if new else []
                if isinstance(result, str):
                    # An unreadable file keeps its previous findings.
                    origin = None if old else timeline.find_previous_path(index, path)
                    updates[index].record_change(state, path, state.by_path.get(origin or path, []), result)
                else:
                    updates[index].record_change(state, path, result, "")
            state.apply_update(updates[index])
        return FindingHistory(updates)

    def is_path_selected[Found](self, analysis: Analysis[Found], path: str) -> bool:
        is_listed = analysis.paths is None or path in analysis.paths
        return is_listed and analysis.path_filter(path) and not self.is_excluded(path)

    def _select_paths[Found](self, analysis: Analysis[Found], paths: Set[str]) -> list[str]:
        candidates = paths if analysis.paths is None else paths & analysis.paths
        return sorted(filterfalse(self.is_excluded, filter(analysis.path_filter, candidates)))

    def _run_analysis[Found](self, analysis: Analysis[Found], versions: list[FileVersion]) -> AnalysisResults[Found]:
        results = run_analysis(self.git, analysis, versions)
        for (path, _), result in results.items():
            if isinstance(result, AbsentBlobText) and path.endswith(".py") and self.git.is_partial:
                raise MissingDataError(VersionNotInClone(path))
        return results

    def _collect_findings[Found](
        self, analysis: Analysis[Found], commit: str, versions: Iterable[FileVersion], results: AnalysisResults[Found]
    ) -> Findings[Found]:
        """Group `results` by path. An unreadable file uses its last readable version, so counts do not decrease."""
        findings: Findings[Found] = Findings()
        for path, blob in versions:
            if isinstance(result := results[path, blob], str):
                findings.read_errors[path] = result
            elif result:
                findings.by_path[path] = result
        if findings.read_errors:
            previous = self._list_previous_versions(commit, list(findings.read_errors))
            results = run_analysis(self.git, analysis, chain.from_iterable(previous.values()))
            for path, newest_first in previous.items():
                previous_results = (results[version] for version in newest_first)
                if found := next((result for result in previous_results if isinstance(result, list)), None):
                    findings.by_path[path] = found
        return findings

    def _list_previous_versions(self, commit: str, paths: list[str]) -> dict[str, list[FileVersion]]:
        """Return the versions of each path before `commit`, newest first, following renames to its creation."""
        commits = [entry for entry in self.git.iter_commits("--first-parent", commit, paths=paths) if entry.parents]
        pairs = [format_commit_pair(revision.sha, revision.parents[0]) for revision in commits]
        pending_paths = set(paths)
        versions: dict[str, list[FileVersion]] = {path: [] for path in paths}
        for revision, pair, changes in zip(commits, pairs, self.git.diff_commits(pairs), strict=True):
            blobs_before = {path: old for path, old, _ in changes if old}
            for path in pending_paths.intersection(blobs_before):
                versions[path].append((path, blobs_before[path]))
            if added := pending_paths.intersection(path for path, old, _ in changes if not old):
                pending_paths -= added
                for origin, path in find_renames(self.git, {pair: changes})[pair].items():
                    if path in added:
                        versions[path].append((origin, blobs_before[origin]))
                        versions[path] += self._list_previous_versions(revision.parents[0], [origin])[origin]
        return versions
