"""Remaining files and call sites, at the reported commit and at each earlier one."""

import posixpath
import sys
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from fleet.code import uses
from fleet.code.commands import find_commands
from fleet.code.uses import FileClassifier, FileUseFinder, Role, create_target_analysis, create_use_analysis
from fleet.config.code import CodeConfig
from fleet.git import source_roots
from fleet.git.analysis import Analysis, FileVersion, Findings, run_analysis
from fleet.git.repository import Repository
from fleet.git.source_roots import SourceRoots, get_source_roots, scan_commit_with_roots, scan_history_with_roots
from fleet.git.text import decode_text
from fleet.git.timeline import FindingHistory
from fleet.python_source.calls import CallKind, CallSiteFinder
from fleet.python_source.imports import is_within_module
from fleet.python_source.lexer import PythonSource, Span
from fleet.python_source.sources import decode_python_source, is_python_path, may_be_python_source, resolve_module
from fleet.python_source.uses import NO_EXPORTS, Export, Exports, Use, find_exports, resolve_export_chains
from fleet.utils.cache import compute_hash, memoize, memoized_property
from fleet.utils.file_kinds import is_test_path
from fleet.utils.paths import collect_parent_directories
from fleet.utils.redaction import extract_redacted_line

type AnalysisFactory[Found] = Callable[[FileUseFinder], Analysis[Found]]


def _select_roots(repository: Repository, paths: Collection[str]) -> SourceRoots:
    """Return the source roots that name the modules `paths`. Any other root would only invalidate the cache."""
    directories, configured = collect_parent_directories(paths), repository.code.source_roots
    return tuple(root for root in get_source_roots(repository) if root in configured or f"{root}/" in directories)


def _create_export_analysis(repository: Repository, names: Iterable[str], roots: SourceRoots) -> Analysis[Export]:
    code, sorted_names = repository.code, sorted(names)

    def accepts_path(path: str) -> bool:
        """Importing a replacement is correct, and importing a target is already a use. Tests have no importers."""
        module = resolve_module(path, roots).name
        is_exempt = any(is_within_module(module, name) for name in (*code.targets, *code.replacements))
        return path.endswith(".py") and not is_exempt and not posixpath.basename(path).startswith("test_")

    def analyze_file(path: str, data: bytes) -> list[Export]:
        return sorted(set(find_exports(path, data, sorted_names, roots)))

    return Analysis(f"exports-{compute_hash(sorted_names, roots)}", roots, accepts_path, analyze_file, Export)


def _resolve_exports(repository: Repository, by_path: dict[str, list[Export]]) -> set[Export]:
    """A module is also importable without its detected source root and, outside a package, by its file name."""
    exports = set()
    for path, entries in by_path.items():
        directory, stem = posixpath.split(path.removesuffix(".py"))
        exports.update(entries)
        module = resolve_module(path, repository.code.source_roots).name
        exports.update(export._replace(name=f"{module}.{export.name.rpartition('.')[2]}") for export in entries)
        if directory and f"{directory}/__init__.py" not in repository.tree and stem not in sys.stdlib_module_names:
            for export in entries:
                exports.add(export._replace(name=".".join(export.name.split(".")[-2:]), directory=f"{directory}/"))
    return resolve_export_chains(exports, repository.code.targets)


def find_module_exports(repository: Repository, paths: Collection[str]) -> Exports:
    """Return the exports of the modules in `paths` at the reported commit, following chains only within `paths`."""
    roots, exports, previous = get_source_roots(repository), set[Export](), None
    while exports != previous:
        names = {*repository.code.targets, *(export.name for export in exports)}
        analysis = _create_export_analysis(repository, names, roots).restrict_paths(paths)
        exports, previous = _resolve_exports(repository, repository.scan_commit(analysis).by_path), exports
    return Exports(tuple(sorted(exports)), roots)


class ExportHistory:
    """The exports that some file uses at each commit index, and the files that use them."""

    def __init__(self, repository: Repository, direct: FindingHistory[str], diffs: list[list[FileVersion]]) -> None:
        """`direct` has the direct uses, at the same commits as `diffs`. The blob of a deleted file is empty."""
        self._repository, self._diffs = repository, diffs
        self.callers: set[str] = set()
        self._used_names: set[str] = set()
        self._direct_versions: set[FileVersion] = set()
        current = Findings[str]()
        for diff, update in zip(diffs, direct.updates, strict=True):
            current.apply_update(update)
            self._direct_versions.update(version for version in diff if version[0] in current.by_path)
        paths = {path for path, _ in self._direct_versions}
        names, searched, caller_count = set(repository.code.targets), set[Export](), -1
        # A caller may pass an export on, so repeat until no new caller is found.
        while len(self.callers) > caller_count:
            caller_count, roots = len(self.callers), _select_roots(repository, paths | self.callers)
            states = self._scan_exports(names, paths | self.callers, roots)
            # Nearly every repository has incidental exports, so only direct ones at the last commit are searched for.
            incidental = {export for export in states[-1] if export.is_incidental and not caller_count}
            deliberate = {export for state in set(states) for export in state if not export.is_incidental} - searched
            self._find_callers(incidental, roots, repository.tree.items())
            self._find_callers(deliberate, roots, self._list_coexisting_versions(deliberate, states))
            searched |= incidental | deliberate
            names.update(export.name for export in searched if self._is_used(export))
        # Omitting unused exports keeps cache keys stable.
        used = {state: Exports(tuple(sorted(filter(self._is_used, state))), roots) for state in set(states)}
        self.by_commit = [used[state] if used[state].entries else NO_EXPORTS for state in states]

    def _is_used(self, export: Export) -> bool:
        return export.name.removesuffix("()") in self._used_names

    def _scan_exports(self, names: Collection[str], paths: set[str], roots: SourceRoots) -> list[frozenset[Export]]:
        repository, analysis = self._repository, _create_export_analysis(self._repository, names, roots)
        selected = {path for path in paths if repository.is_path_selected(analysis, path)}
        diffs = [[version for version in diff if version[0] in selected] for diff in self._diffs]
        versions = [version for diff in diffs for version in diff if version[1]]
        # Only a caller can pass on another export, so the results for other files are reused in each round.
        direct = _create_export_analysis(repository, repository.code.targets, roots)
        results = run_analysis(repository.git, direct, filter(self._direct_versions.__contains__, versions))
        results |= run_analysis(repository.git, analysis, (entry for entry in versions if entry[0] in self.callers))
        by_path: dict[str, list[Export]] = {}
        states = [frozenset[Export]()]
        for diff in diffs:
            # An unreadable version keeps the exports of the previous one.
            found = ((path, results.get((path, blob), [])) for path, blob in diff)
            changed = {path: new for path, new in found if isinstance(new, list) and new != by_path.get(path, [])}
            by_path |= changed
            states.append(frozenset(_resolve_exports(repository, by_path)) if changed else states[-1])
        return states[1:]

    def _find_callers(self, entries: set[Export], roots: SourceRoots, versions: Iterable[FileVersion]) -> None:
        exports = Exports(tuple(sorted(entries)), roots)
        namespace = f"callers-{compute_hash(exports)}"
        analysis = Analysis(namespace, exports, may_be_python_source, exports.find_used_names, str, is_python_path)
        selected = (version for version in versions if self._repository.is_path_selected(analysis, version[0]))
        for (path, _), names in run_analysis(self._repository.git, analysis, selected if entries else ()).items():
            if names and isinstance(names, list):
                self.callers.add(path)
                self._used_names.update(names)

    def _list_coexisting_versions(self, exports: set[Export], states: list[frozenset[Export]]) -> Iterator[FileVersion]:
        """Yield the file versions of the commits that have any of `exports`."""
        pending: dict[str, str] = {}
        for diff, state in zip(self._diffs, states, strict=True):
            pending.update(diff)
            if not exports.isdisjoint(state):
                yield from (version for version in pending.items() if version[1])
                pending.clear()


@memoize
def _scan_direct_history(repository: Repository) -> FindingHistory[str]:
    code = repository.code
    repository.tree  # noqa: B018  The blobs of a listed commit stay in memory for the next scan.
    return scan_history_with_roots(repository, code.search_names, partial(_create_direct_analysis, code))


def _create_direct_analysis(code: CodeConfig, roots: SourceRoots) -> Analysis[str]:
    return create_target_analysis(FileUseFinder.from_config(code, roots=roots))


@memoize
def _get_export_history(repository: Repository) -> ExportHistory:
    diffs = [[(path, new or "") for path, _, new in diff] for diff in repository.timeline.diffs]
    return ExportHistory(repository, _scan_direct_history(repository), diffs)


@memoize
def _find_remaining_paths(repository: Repository) -> tuple[set[str], Exports]:
    """Return the paths that may use a target at the reported commit, and the exports that they use."""
    code = repository.code
    direct = scan_commit_with_roots(repository, code.search_names, partial(_create_direct_analysis, code))
    known = ExportHistory(repository, FindingHistory([direct]), [list(repository.tree.items())])
    return {*direct.by_path, *direct.read_errors, *known.callers}, known.by_commit[0]


def scan_remaining_files[Found](repository: Repository, create_analysis: AnalysisFactory[Found]) -> Findings[Found]:
    """Analyse the files that use a target at the reported commit, directly or through an export."""
    code, (paths, exports) = repository.code, _find_remaining_paths(repository)

    def create_restricted(roots: SourceRoots) -> Analysis[Found]:
        finder = FileUseFinder.from_config(code, roots=roots, exports=exports)
        return create_analysis(finder).restrict_paths(paths)

    return scan_commit_with_roots(repository, code.search_names, create_restricted)


@memoize
def scan_uses(repository: Repository) -> Findings[Use]:
    return scan_remaining_files(repository, create_use_analysis)


def scan_history_with_exports[Found](
    repository: Repository,
    names: Collection[str],
    create_analysis: AnalysisFactory[Found],
    direct: FindingHistory[Found] | None = None,
) -> FindingHistory[Found]:
    """Run an analysis at every commit, with that commit's exports. `direct` is its result without any."""
    known = _get_export_history(repository)

    def scan(exports: Exports) -> FindingHistory[Found]:
        def create_restricted(roots: SourceRoots) -> Analysis[Found]:
            analysis = create_analysis(FileUseFinder.from_config(repository.code, names, roots, exports))
            return analysis.restrict_paths(known.callers) if exports.entries else analysis

        return scan_history_with_roots(repository, names, create_restricted)

    history = direct or scan(NO_EXPORTS)
    for exports in dict.fromkeys(known.by_commit):
        if any(is_within_module(entry.source, name) for entry in exports.entries for name in names):
            mask = [other == exports for other in known.by_commit]
            history = source_roots.overlay_history(history, scan(exports), mask, known.callers)
    return history


def scan_target_history(repository: Repository, names: Collection[str]) -> FindingHistory[str]:
    """Return which of `names` each file uses, at every commit."""
    direct = _scan_direct_history(repository) if names == repository.code.search_names else None
    return scan_history_with_exports(repository, names, create_target_analysis, direct)


class TransitionKind(StrEnum):
    ADDED = "added"
    PORTED = "ported"
    DELETED = "deleted"
    EXCLUDED = "excluded"
    """The file moved to a path that is not scanned."""
    UNSETTLED = "unsettled"
    """The last use was removed, but an unresolved mention remains."""
    MOVED = "moved"
    """The file was merged into another remaining file, so the count fell without a port."""
    SPLIT = "split"
    """The file was split from a remaining file, so the count rose without a new use."""


ADDITION_KINDS = (TransitionKind.ADDED, TransitionKind.SPLIT)


class FileTransition(NamedTuple):
    commit_index: int
    path: str
    kind: TransitionKind
    role: Role
    moved_to: str | None = None


class PathDelta(NamedTuple):
    """The paths that gained their first use or lost their last use in one commit, before rename detection."""

    added_paths: set[str]
    removed_paths: set[str]


class UsageHistory:
    def __init__(self, repository: Repository) -> None:
        self._repository, self.timeline = repository, repository.timeline
        self.target_history = scan_target_history(repository, repository.code.search_names)

    @memoized_property
    def used_targets(self) -> set[str]:
        updates = self.target_history.updates
        return {target for update in updates for targets in update.by_path.values() for target in targets}

    @memoized_property
    def path_deltas(self) -> dict[int, PathDelta]:
        remaining: set[str] = set()
        deltas = {}
        for commit_index, update in enumerate(self.target_history.updates):
            added = {path for path, found in update.by_path.items() if found} - remaining
            removed = {path for path, found in update.by_path.items() if not found}
            remaining |= added
            remaining -= removed
            if added or removed:
                deltas[commit_index] = PathDelta(added, removed)
        return deltas

    @memoized_property
    def used_paths(self) -> list[str]:
        """The paths that have a use at any commit."""
        return sorted({path for added, _ in self.path_deltas.values() for path in added})

    @memoized_property
    def role_counts(self) -> list[Counter[Role]]:
        """The number of remaining files per role, by commit index."""
        remaining: set[str] = set()
        counts: list[Counter[Role]] = []
        for commit_index, roles in enumerate(self.classifiers):
            added, removed = self.path_deltas.get(commit_index, PathDelta(set(), set()))
            remaining |= added
            remaining -= removed
            if commit_index and roles is self.classifiers[commit_index - 1]:
                counts.append(counts[-1] + Counter(map(roles.get_role, added)) - Counter(map(roles.get_role, removed)))
            else:
                counts.append(Counter(map(roles.get_role, remaining)))
        return counts

    @memoized_property
    def classifiers(self) -> list[FileClassifier]:
        return uses.list_classifiers_by_commit(self._repository)


class Call(NamedTuple):
    line: int
    api: str
    kind: CallKind
    target: str
    text: str = ""
    """The source line, with secrets redacted."""


@dataclass(frozen=True)
class CallFinder:
    use_finder: FileUseFinder

    def find_calls(self, path: str, data: bytes) -> list[Call]:
        text, calls = decode_text(data), self._list_calls(path, data, classify=True)
        offsets = dict(enumerate(accumulate((len(line) + 1 for line in text.split("\n")), initial=0), 1))
        return [call._replace(text=extract_redacted_line(text, offsets.get(call.line, len(text)))) for call in calls]

    def find_apis(self, path: str, data: bytes) -> list[str]:
        """Return the API of each call site, sorted so that line order is irrelevant."""
        has_use = self.use_finder.find_targets(path, data)
        return sorted(call.api for call in self._list_calls(path, data, classify=False)) if has_use else []

    def _list_calls(self, path: str, data: bytes, *, classify: bool) -> list[Call]:
        """If `classify` is false, every Python call has the kind `call`, which halves the time."""
        by_span = dict(self._find_python_calls(path, data, classify=classify))
        calls = [*by_span.values(), *self._find_non_python_calls(path, data, list(by_span))]
        return sorted(calls, key=lambda call: call.line)

    def _find_python_calls(self, path: str, data: bytes, *, classify: bool) -> Iterator[tuple[Span, Call]]:
        finder, exports = self.use_finder.python, self.use_finder.exports
        used_names = exports.find_used_names(path, data)
        if not (used_names or finder.passes_prefilter(path, data)):
            return
        sources = {entry.name: entry.source for entry in exports.entries if entry.name.removesuffix("()") in used_names}
        if not is_test_path(path):
            own_exports = find_exports(path, data, finder.targets, finder.roots)
            sources |= {entry.name: entry.source for entry in own_exports if entry.name.endswith("()")}
        python = decode_python_source(path, data)
        source = PythonSource(python.text)
        package = resolve_module(path, exports.roots if used_names else finder.roots).relative_import_base
        site_finder = CallSiteFinder(source, package, finder.targets, sources)
        for site in site_finder.find_sites():
            line = python.get_file_line(source.get_line_number(site.start))
            kind = site_finder.classify_site(site) if classify else CallKind.CALL
            yield (site.start, site.end), Call(line, site.api, kind, site.target)

    def _find_non_python_calls(self, path: str, data: bytes, spans: list[Span]) -> Iterator[Call]:
        """Yield commands, and pattern matches that overlap no counted call (`.remote(` overlaps `ray.remote(`)."""
        command_lines = set()
        for command in find_commands(path, data, self.use_finder.python.targets):
            command_lines.add(command.line)
            yield Call(command.line, command.name, CallKind.COMMAND, command.target)
        for line, name, start, end in self.use_finder.match_patterns(path, data):
            index = bisect_left(spans, (start, end))
            overlaps = any(left < end and start < right for left, right in spans[max(0, index - 1) : index + 1])
            if line not in command_lines and not overlaps:
                spans.insert(index, (start, end))
                yield Call(line, name, CallKind.PATTERN, name)


def scan_calls(repository: Repository) -> Findings[Call]:
    """Only remaining files have call sites, so totals by owner and by area equal the overall total."""
    uses = scan_uses(repository)

    def create_analysis(finder: FileUseFinder) -> Analysis[Call]:
        analysis = finder.create_analysis("calls", CallFinder(finder).find_calls, Call)
        return analysis.restrict_paths(uses.by_path)

    calls = scan_remaining_files(repository, create_analysis)
    return Findings(calls.by_path, calls.read_errors | uses.read_errors)


class CallCountChange(NamedTuple):
    """A file's call site count before and after a commit."""

    before: int
    after: int

    @property
    def delta(self) -> int:
        return self.after - self.before


class CallHistory:
    def __init__(self, repository: Repository, paths: Collection[str]) -> None:
        """Scan every commit for the API of each call site in `paths`, the files that have ever had a use."""

        def create_analysis(finder: FileUseFinder) -> Analysis[str]:
            return finder.create_analysis("apis", CallFinder(finder).find_apis, str).restrict_paths(paths)

        self._timeline = repository.timeline
        self.api_changes: list[dict[str, Counter[str]]] = []
        """The signed change in each file's call sites per API, by commit index."""
        self._count_changes = []
        state: defaultdict[str, list[str]] = defaultdict(list)
        for update in scan_history_with_exports(repository, repository.code.search_names, create_analysis).updates:
            changed = update.by_path.items()
            self._count_changes.append({path: CallCountChange(len(state[path]), len(apis)) for path, apis in changed})
            self.api_changes.append({path: Counter(apis) for path, apis in changed})
            for path, delta in self.api_changes[-1].items():
                delta.subtract(state[path])
            state |= update.by_path

    def get_count_changes(self, commit_index: int) -> dict[str, CallCountChange]:
        """Return the changed counts at `commit_index` by path. A renamed file is compared with its old path."""
        deltas = dict(self._count_changes[commit_index])
        emptied_paths = [path for path, delta in deltas.items() if not delta.after]
        for (_, old), new in self._timeline.find_renames({commit_index: emptied_paths}).items():
            if new in deltas:
                deltas[new] = CallCountChange(deltas[new].before + deltas.pop(old).before, deltas[new].after)
        return {path: delta for path, delta in deltas.items() if delta.delta}
