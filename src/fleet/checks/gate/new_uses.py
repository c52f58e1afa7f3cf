"""Direct uses, indirect uses and unresolved mentions that a change adds."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from operator import attrgetter
from typing import NamedTuple

from fleet.checks.gate.change_set import ChangeSet
from fleet.code.analysis import RepositoryAnalysis
from fleet.code.history import Call, CallFinder
from fleet.code.imports import create_import_analysis, get_module_index, is_in_replacement, list_local_modules
from fleet.code.libraries import create_library_use_analysis, index_libraries, scan_extras
from fleet.code.mentions import UnresolvedMention, create_unresolved_mention_analysis, get_severity
from fleet.code.references.kinds import ReferenceKind, get_stem
from fleet.code.references.resolver import ReferenceResolver
from fleet.code.uses import Role, create_target_analysis, create_use_analysis
from fleet.config.code import Waiver
from fleet.git.analysis import Analysis
from fleet.git.client import SUBMODULE
from fleet.git.source_roots import get_source_roots
from fleet.python_source.imports import is_within_module
from fleet.python_source.scopes import Context
from fleet.python_source.uses import ImportedName, Use, UseKind
from fleet.utils.file_kinds import may_be_executable
from fleet.utils.paths import compile_path_filter, match_any_path
from fleet.utils.reasons import Severity


class WaiverIndex:
    def __init__(self, waivers: tuple[Waiver, ...]) -> None:
        self._matches = {waiver: compile_path_filter(waiver.paths) for waiver in waivers}

    def matches_path(self, path: str) -> bool:
        return any(matches(path) for matches in self._matches.values())

    def find_waivers(self, path: str, subject: str | None) -> list[Waiver]:
        """Return the waivers for `subject` in `path`. A waiver with no `targets` applies to every subject."""
        return [waiver for waiver, matches in self._matches.items() if matches(path) and _is_waived(waiver, subject)]


def _is_waived(waiver: Waiver, subject: str | None) -> bool:
    return not waiver.targets or any(subject and is_within_module(subject, target) for target in waiver.targets)


class NewUse(NamedTuple):
    path: str
    use: Use


class FileCall(NamedTuple):
    path: str
    call: Call


def find_direct_uses(
    change_set: ChangeSet, current: dict[str, list[Use]], waivers: WaiverIndex
) -> tuple[list[NewUse], list[FileCall]]:
    """Apply the ratchet: a target's call sites may not rise, and a file's first use must come from another file."""
    old_calls = _scan_calls(change_set, change_set.base_targets, waivers, at_base=True)
    new_calls = _scan_calls(change_set, current, waivers, at_base=False)
    removed_apis = _count_apis(old_calls) - _count_apis(new_calls)

    def is_moved(path: str, target: str) -> bool:
        apis = {call.api for site_path, call in new_calls if (site_path, call.target) == (path, target)}
        lost_apis = {api for source, api in removed_apis if change_set.keeps_exemptions(source, path)}
        return bool(apis) and apis <= lost_apis

    uses = [NewUse(path, use) for path in sorted(current) for use in current[path]]
    uses = [new for new in uses if new.use.target not in change_set.base_targets.get(new.path, ())]
    uses = [new for new in uses if _is_counted(change_set.after, new.path, new.use.target, waivers)]
    moved_targets = _find_moved_targets(change_set, current) if uses else {}
    uses = [new for new in uses if new.use.target not in moved_targets.get(new.path, ())]
    uses = [new for new in uses if not is_moved(new.path, new.use.target)]

    rising_targets = Counter(site.call.target for site in new_calls) - Counter(site.call.target for site in old_calls)
    first_uses = {(path, use.target) for path, use in uses}
    calls = [site for site in new_calls if (site.path, site.call.target) in first_uses]
    pairing_keys = ("path", "call.api", "call.text"), ("call.api", "call.text"), ("path", "call.api")
    _, added = _remove_pairs(old_calls, new_calls, *pairing_keys)
    calls += [site for site in added if site.call.target in rising_targets]
    return uses, sorted(set(calls))


def _scan_calls(change_set: ChangeSet, paths: Container[str], waivers: WaiverIndex, *, at_base: bool) -> list[FileCall]:
    """Return the call sites in `paths` that the ratchet counts, either before or after the change."""
    code = change_set.before if at_base else change_set.after
    scan_changed = change_set.scan_old_versions if at_base else change_set.scan_new_versions
    finder = CallFinder(change_set.get_use_finder(code))
    by_path = scan_changed(Analysis("calls", finder, paths.__contains__, finder.find_calls, Call)).by_path
    sites = (FileCall(path, call) for path, calls in by_path.items() for call in calls)
    return [site for site in sites if _is_counted(code, site.path, site.call.target, waivers)]


def _is_counted(code: RepositoryAnalysis, path: str, target: str, waivers: WaiverIndex) -> bool:
    return code.classifier.get_role(path) is not Role.SUPPORT and not waivers.find_waivers(path, target)


def _count_apis(sites: list[FileCall]) -> Counter[tuple[str, str]]:
    return Counter((site.path, site.call.api) for site in sites)


def _remove_pairs[Item](before: list[Item], after: list[Item], *keys: tuple[str, ...]) -> tuple[list[Item], list[Item]]:
    """Pair the items that have equal values for each tuple of attribute names in turn. Return the unpaired ones."""
    for names in keys:
        get_key = attrgetter(*names)
        before, after = _subtract_items(before, after, get_key), _subtract_items(after, before, get_key)
    return before, after


def _subtract_items[Item](items: list[Item], others: list[Item], get_key: Callable[[Item], object]) -> list[Item]:
    """Return `items` without the first one that has the key of each of `others`."""
    counts, remaining = Counter(map(get_key, others)), []
    for item in items:
        counts[get_key(item)] -= 1
        if counts[get_key(item)] < 0:
            remaining.append(item)
    return remaining


def find_unreadable_paths(change_set: ChangeSet, read_errors: dict[str, str], waivers: WaiverIndex) -> dict[str, str]:
    """Return an error message for each new submodule and unreadable file. An unchanged object id counts as moved."""
    old_blobs = {change.old for change in change_set.changes if change.old}
    moved = {change.path for change in change_set.changes if change.new in old_blobs}
    errors = {path: error for path, error in read_errors.items() if not (path in moved or waivers.matches_path(path))}
    if submodules := [path for path in change_set.after.repository.submodules if not waivers.matches_path(path)]:
        before = change_set.after.git.list_files(change_set.comparison.base.sha, (SUBMODULE,))
        after = change_set.after.git.list_files(change_set.comparison.temporary_commit, (SUBMODULE,))
        new = [path for path in submodules if path not in before and after[path] not in before.values()]
        errors |= dict.fromkeys(new, "it is a new submodule, whose files are not read; add it to code.exclude")
    return errors


def find_unused_waivers(change_set: ChangeSet, waivers: WaiverIndex) -> list[Waiver]:
    code = change_set.after
    if not code.config.waivers:
        return []
    paths = filter(waivers.matches_path, code.repository.tree)
    analysis = create_use_analysis(change_set.get_use_finder(code)).restrict_paths(paths)
    waived = [(path, use) for path, uses in code.repository.scan_commit(analysis).by_path.items() for use in uses]
    needed = {waiver for path, use in waived for waiver in waivers.find_waivers(path, use.target)}
    return [waiver for waiver in code.config.waivers if waiver not in needed]


def _find_moved_targets(change_set: ChangeSet, current: dict[str, list[Use]]) -> dict[str, set[str]]:
    """Return, by destination file, the targets whose uses were moved there and removed from the source file."""
    previous, moved_targets = change_set.base_targets, defaultdict(set)
    for source, moves in change_set.find_moves(previous).items():
        uses = current.get(source, [])
        # A shim inside a target package is a member of it regardless of content.
        memberships = {use.target for use in uses if use.kind is UseKind.MEMBER}
        kept = {use.target for use in uses} - memberships
        for move in moves:
            moved_targets[move.destination].update(set(previous[source]) - kept)
    return moved_targets


class _DependencySite(NamedTuple):
    """A line of a workload file that imports or runs another file."""

    path: str
    line: int
    kind: UseKind
    name: str


def find_indirect_uses(change_set: ChangeSet, direct_uses: dict[str, list[Use]], waivers: WaiverIndex) -> list[NewUse]:
    """Return the indirect uses in changed files that had none at the base and are not in `direct_uses`."""
    code = change_set.after
    changed = (path for path, _, new in change_set.changes if new and path not in direct_uses)
    workload = (path for path in changed if may_be_executable(path) and code.classifier.get_role(path) is Role.WORKLOAD)
    jobs = {path for path in workload if not is_in_replacement(code.repository, path)}
    current = _IndirectUseFinder(change_set, jobs, at_base=False).find_uses() if jobs else set()
    if not current:
        return []
    base_finder = _IndirectUseFinder(change_set, {path for path, old, _ in change_set.changes if old}, at_base=True)
    previous = {path for path, _ in base_finder.find_uses()}.union(change_set.base_targets)
    moves = change_set.find_moves(previous)
    exempt = previous.union(move.destination for old in moves for move in moves[old])
    uses = (new for new in sorted(current) if new.path not in exempt)
    return [new for new in uses if not waivers.find_waivers(new.path, new.use.target)]


class _IndirectUseFinder:
    """Finds the indirect uses in `paths`, either before or after the change."""

    def __init__(self, change_set: ChangeSet, paths: set[str], *, at_base: bool) -> None:
        self._change_set, self._paths = change_set, paths
        self._code = change_set.before if at_base else change_set.after
        self._scan_changed = change_set.scan_old_versions if at_base else change_set.scan_new_versions
        self._repository = self._code.repository
        self._import_analysis = create_import_analysis(get_source_roots(self._repository))
        self._imports = self._scan_paths(self._import_analysis)

    def find_uses(self) -> set[NewUse]:
        return {*self._find_support_uses(), *self._find_library_uses()}

    def _scan_paths[Found](self, analysis: Analysis[Found]) -> dict[str, list[Found]]:
        return self._scan_changed(analysis.restrict_paths(self._paths)).by_path

    def _find_support_uses(self) -> Iterator[NewUse]:
        """Follow imports transitively through support and test files."""
        reached: set[tuple[str, _DependencySite]] = set()
        pending: set[tuple[str, _DependencySite]] = set()
        for path, names in self._imports.items():
            for imported in names:
                site = _DependencySite(path, imported.line, UseKind.IMPORT, imported.name)
                pending.update((file, site) for file in self._resolve_files(path, [imported]))
        pending.update(self._list_commands())
        while new := {(file, site) for file, site in pending - reached if self._is_support_or_test(file)}:
            reached |= new
            analysis = self._import_analysis.restrict_paths({file for file, _ in new})
            imports = self._repository.scan_commit(analysis).by_path
            imported_files = {file: self._resolve_files(file, imports.get(file, [])) for file, _ in new}
            pending = {(found, site) for file, site in new for found in imported_files[file]}
        if files := {file for file, _ in reached}:
            targets = create_target_analysis(self._change_set.get_use_finder(self._code))
            used = self._repository.scan_commit(targets.restrict_paths(files)).by_path
            for file, (path, line, kind, name) in reached:
                for target in used.get(file, ()):
                    yield NewUse(path, Use(line, target, kind, Context.MODULE, name))

    def _resolve_files(self, path: str, imports: list[ImportedName]) -> set[str]:
        names = (found.name for found in imports)
        return {file for name in names for file in get_module_index(self._repository).resolve_import(name, path)}

    def _list_commands(self) -> Iterator[tuple[str, _DependencySite]]:
        """Yield the commands that run a support file. Only files whose stem is in a changed blob are searched for."""
        if not self._code.config.support:
            return
        text = b"".join(self._change_set.read_blob(blob) for _, *blobs in self._change_set.changes for blob in blobs)
        support = filter(compile_path_filter(self._code.config.support), self._repository.tree)
        if not (mentioned := {path for path in support if get_stem(path).encode() in text}):
            return
        resolver = ReferenceResolver(mentioned, self._repository)
        for path, candidates in self._scan_paths(resolver.create_analysis("runs-of-support")).items():
            for candidate in candidates:
                if candidate.kind is ReferenceKind.RUNS:
                    for file in mentioned.intersection(resolver.resolve_candidate(path, candidate)):
                        yield file, _DependencySite(path, candidate.line, UseKind.COMMAND, file)

    def _is_support_or_test(self, path: str) -> bool:
        is_workload = self._code.classifier.get_role(path) is Role.WORKLOAD
        return not (is_workload or is_in_replacement(self._repository, path))

    def _find_library_uses(self) -> Iterator[NewUse]:
        """Yield uses of libraries installed with a target's extra. Weaker evidence affects only the verdict."""
        libraries = index_libraries(self._repository, scan_extras(self._repository).by_path)
        found = self._scan_paths(create_library_use_analysis(self._repository, libraries)) if libraries else {}
        for path, uses in found.items():
            if not self._code.decisions.is_marked_unrelated(path):
                yield from (NewUse(path, use._replace(target=libraries[use.target].requirement.target)) for use in uses)


def find_unresolved_mentions(change_set: ChangeSet, waivers: WaiverIndex) -> dict[str, list[UnresolvedMention]]:
    """Return the warnings that the change adds. An edited or moved line is not new, nor is what replaces a use."""
    code = change_set.after
    current = change_set.scan_new_versions(_create_mention_analysis(change_set, code)).by_path
    if not current:
        return {}
    previous = change_set.scan_old_versions(_create_mention_analysis(change_set, change_set.before)).by_path
    used_targets = defaultdict(set, {path: set(targets) for path, targets in change_set.base_targets.items()})
    destinations: dict[str, str] = {}
    for source, moves in change_set.find_moves({*previous, *used_targets}).items():
        for move in moves:
            used_targets[move.destination] |= used_targets[source]
            destinations.setdefault(source, move.destination)

    def list_warnings(side: RepositoryAnalysis, by_path: dict[str, list[UnresolvedMention]]) -> list[_MentionLine]:
        lines = [_MentionLine(path, mention) for path in sorted(by_path) for mention in by_path[path]]
        severities = ((line, get_severity(line.mention, side.classifier.get_role(line.path))) for line in lines)
        return [line for line, severity in severities if severity is Severity.WARNING]

    before, after = list_warnings(change_set.before, previous), list_warnings(code, current)
    pairing_keys = ("path", "mention.text"), ("mention.text",), ("path", "mention.target")
    before, after = _remove_pairs(before, after, *pairing_keys)
    before = [line._replace(path=destinations.get(line.path, line.path)) for line in before]
    new = defaultdict(list)
    for path, mention in _remove_pairs(before, after, ("path", "mention.target"))[1]:
        if mention.target in used_targets[path] or waivers.find_waivers(path, mention.target):
            continue
        # Decisions follow renames, which only the full history shows.
        is_unrelated = code.decisions.is_marked_unrelated(path)
        if not (is_unrelated or change_set.with_history.decisions.is_marked_unrelated(path)):
            new[path].append(mention)
    return dict(new)


class _MentionLine(NamedTuple):
    path: str
    mention: UnresolvedMention


def _create_mention_analysis(change_set: ChangeSet, code: RepositoryAnalysis) -> Analysis[UnresolvedMention]:
    finder = change_set.get_use_finder(code)
    local_names = (*code.config.replacements, *list_local_modules(code.repository))
    return create_unresolved_mention_analysis(code.config.targets, finder, match_any_path, replacements=local_names)
