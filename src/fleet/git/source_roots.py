"""Detection of each commit's source roots, and analyses that depend on them."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from fleet.config.code import CodeConfig
from fleet.git.analysis import NO_CHANGE, Analysis, Findings
from fleet.git.repository import Repository
from fleet.git.timeline import FindingHistory
from fleet.python_source.sources import MODULE_SUFFIXES, find_root_depth, resolve_module
from fleet.utils.cache import DiskCache, memoize
from fleet.utils.file_kinds import is_test_path

type SourceRoots = tuple[str, ...]

_PROJECT_FILES = frozenset({"pyproject.toml", "setup.py", "setup.cfg", "pytest.ini"})
_CONVENTIONAL_ROOTS = frozenset({"python", "py", "lib", "libs", "backend", "server", "source", "packages"})
_ROOT = r"""["'][^"'\n]*["']|[\w./-]+"""
_ROOT_DECLARATION = re.compile(
    rf"""\b(?:where|from|python[-_]source|pythonpath|package[-_]dir|module-root|sources)\s*=\s*(\[[^\]]*\]|{_ROOT})|"""
    rf"""(?:""|''|^[ \t]+|package_dir[ \t]*=)[ \t]*[:=][ \t]*({_ROOT})|\bfind_\w*packages\(\s*({_ROOT})""",
    re.MULTILINE,
)


def is_project_file(path: str) -> bool:
    return path.rpartition("/")[2] in _PROJECT_FILES


def find_declared_roots(path: str, data: bytes) -> list[str]:
    """Return the directory of `path` and each root that it declares. A root without modules has no effect."""
    directory = posixpath.dirname(path)
    values = " ".join("".join(groups) for groups in _ROOT_DECLARATION.findall(data.decode(errors="replace")))
    declared = {posixpath.normpath(posixpath.join(directory, name)) for name in re.findall(r"[\w./-]+", values)}
    return sorted({directory, *declared} - {"", "."})


class SourceLayout:
    """An index of packages and modules that is updated file by file, so that it can be reused across commits."""

    def __init__(self, code: CodeConfig, paths: Iterable[str]) -> None:
        self._code = code
        self._packages: Counter[str] = Counter()
        # File counts by directory or module name, then by parent directory.
        self._directories: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._modules: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.roots_by_project_file: dict[str, list[str]] = {}
        for path in paths:
            self.update_file_count(path, 1)

    def update_file_count(self, path: str, delta: int) -> None:
        """Register `path` as added (`delta` is 1) or removed (`delta` is -1)."""
        if not path.endswith(MODULE_SUFFIXES):
            return
        directory, _, file = path.rpartition("/")
        stem = file.rpartition(".")[0]
        self._modules[stem][directory] += delta
        if stem == "__init__":
            self._packages[directory] += delta
        while directory:
            directory, _, name = directory.rpartition("/")
            self._directories[name][directory] += delta

    def get_roots_for(self, names: Iterable[str]) -> SourceRoots:
        """Return the configured roots plus the detected roots that affect the dotted `names`. These rarely change."""
        names = list(names)
        top_names = {name.partition(".")[0] for name in names}
        found = {root for name in names for root in self._find_module_roots(name, top_names)}
        prefixes = tuple(f"{root}/" for root in found)
        nested = {directory for directory in self._list_src_directories() if directory.startswith(prefixes)}
        return (*self._code.source_roots, *sorted(found | nested))

    def find_all_roots(self) -> SourceRoots:
        """Return every source root. Targets and replacements get the same module names as with `get_roots_for`."""
        names = [*self._code.targets, *self._code.replacements]
        top_names = {name.partition(".")[0] for name in names}
        package_parents = {posixpath.dirname(package) for package in +self._packages}
        candidates = package_parents | self._declared_roots | (_CONVENTIONAL_ROOTS & self._directories.keys())
        parents = {parent for top_name in top_names for parent in self._list_parent_directories(top_name)}
        found = {directory for directory in candidates - parents if self._is_root_candidate(directory, top_names)}
        return tuple(dict.fromkeys([*self.get_roots_for(names), *sorted(found | self._list_src_directories())]))

    @property
    def _declared_roots(self) -> set[str]:
        return {root for roots in self.roots_by_project_file.values() for root in roots}

    def _list_parent_directories(self, top_name: str) -> set[str]:
        return {*+self._directories[top_name], *+self._modules[top_name]}

    def _list_src_directories(self) -> set[str]:
        """Return the `src` directories that `resolve_module` treats as roots unless an ancestor is configured."""
        directories = {posixpath.join(parent, "src") for parent in +self._directories["src"]}
        return {directory for directory in directories if not self._is_under_configured_root(directory)}

    def _find_module_roots(self, name: str, top_names: set[str]) -> Iterator[str]:
        top_name, dot, _ = name.partition(".")
        for parent in self._list_parent_directories(top_name):
            directory = posixpath.join(parent, top_name)
            is_package = self._packages[directory] > 0
            if resolve_module(f"{directory}.py", self._code.source_roots).name == top_name:
                # An installed package shadows a same-named directory without `__init__.py`, whose files are scripts.
                if not dot and not is_package and self._directories[top_name][parent] > 0:
                    yield directory
            elif self._is_root_candidate(parent, top_names) and self._is_defined_in(name, parent, is_package):
                yield parent

    def _is_defined_in(self, name: str, parent: str, is_package: bool) -> bool:
        """Whether `name` is defined in `parent`. Strict, or an unrelated `jobs/ray/` would be exempt from porting."""
        is_declared = parent in self._declared_roots
        is_conventional = posixpath.basename(parent) in _CONVENTIONAL_ROOTS
        if "." in name:
            return is_declared or is_conventional or (is_package and not is_test_path(f"{parent}/"))
        if is_package:
            return is_declared or is_conventional
        return is_declared and self._directories[name][parent] <= 0

    def _is_root_candidate(self, directory: str, top_names: set[str]) -> bool:
        parts = directory.split("/")
        if not directory or "src" in parts or self._is_under_configured_root(directory):
            return False
        # With the target `backend.legacy`, `backend/` is a package even if it has no `__init__.py`.
        if parts[0] in top_names and self._directories[parts[0]][directory] <= 0:
            return False
        return not any(self._packages["/".join(parts[:depth])] > 0 for depth in range(1, len(parts) + 1))

    def _is_under_configured_root(self, directory: str) -> bool:
        return find_root_depth(tuple(directory.split("/")), self._code.source_roots) is not None


_DECLARED_ROOTS_ANALYSIS = Analysis("declared-roots", None, is_project_file, find_declared_roots, str, lambda _: False)


@memoize
def get_source_layout(repository: Repository) -> SourceLayout:
    return _build_current_layout(repository, repository.tree)


@memoize
def get_source_roots(repository: Repository) -> SourceRoots:
    """Return the configured and detected source roots at the reported commit."""
    return get_source_layout(repository).find_all_roots()


def get_source_roots_with_paths(repository: Repository, paths: Collection[str]) -> SourceRoots:
    """Return the source roots as if `paths` still existed: deleting its last package can remove a root."""
    if deleted := [path for path in paths if path not in repository.tree]:
        return _build_current_layout(repository, [*repository.tree, *deleted]).find_all_roots()
    return get_source_roots(repository)


def scan_commit_with_roots[Found](
    repository: Repository, names: Collection[str], create_analysis: Callable[[SourceRoots], Analysis[Found]]
) -> Findings[Found]:
    """Run an analysis that uses module names only to compare them with `names`."""
    return repository.scan_commit(create_analysis(get_source_layout(repository).get_roots_for(names)))


def scan_history_with_roots[Found](
    repository: Repository, names: Collection[str], create_analysis: Callable[[SourceRoots], Analysis[Found]]
) -> FindingHistory[Found]:
    """Return the result of `scan_commit_with_roots` for every timeline commit."""
    roots_by_commit = list_roots_by_commit(repository, names)
    latest = roots_by_commit[-1]
    history = repository.scan_history(create_analysis(latest))
    for roots in dict.fromkeys(roots_by_commit):
        if roots != latest:
            renamed = _select_renamed_modules(repository.timeline.paths, roots, latest)
            earlier = repository.scan_history(create_analysis(roots).restrict_paths(renamed))
            history = overlay_history(history, earlier, [other == roots for other in roots_by_commit], renamed)
    return history


def list_roots_by_commit(repository: Repository, names: Collection[str]) -> list[SourceRoots]:
    """Return the source roots that affect `names` at each timeline commit."""
    timeline, code = repository.timeline, repository.code
    if {name.partition(".")[0] for name in names}.isdisjoint(_list_path_components(repository)):
        return [code.source_roots] * len(timeline.commits)
    cache_key = (sorted(names), code.source_roots, code.exclude)
    # Blobs that a partial clone fetches later can declare more roots.
    stored = {} if repository.git.is_partial else repository.git.open_cache("roots", cache_key)
    if uncached := [index for index, commit in enumerate(timeline.commits) if commit.sha not in stored]:
        layout = SourceLayout(code, repository.git.list_files(timeline.commits[uncached[0]].sha))
        declared: Findings[str] = Findings(layout.roots_by_project_file)
        updates, roots = repository.scan_history(_DECLARED_ROOTS_ANALYSIS, uncached[0]).updates, None
        for index in range(uncached[0], uncached[-1] + 1):
            declared.apply_update(updates[index])
            changes = timeline.additions_and_deletions[index] if index > uncached[0] else []
            for path, _, new in changes:
                layout.update_file_count(path, 1 if new else -1)
            if roots is None or changes or updates[index].by_path:
                roots = layout.get_roots_for(names)
            stored.setdefault(timeline.commits[index].sha, roots)
        if isinstance(stored, DiskCache):
            stored.save_entries()
    return [tuple(stored[commit.sha]) for commit in timeline.commits]


def _build_current_layout(repository: Repository, paths: Iterable[str]) -> SourceLayout:
    layout = SourceLayout(repository.code, paths)
    layout.roots_by_project_file = repository.scan_commit(_DECLARED_ROOTS_ANALYSIS).by_path
    return layout


@memoize
def _list_path_components(repository: Repository) -> set[str]:
    """Return every directory and module name that occurs in a module path of the timeline."""
    modules = (path for path in repository.timeline.paths if path.endswith(MODULE_SUFFIXES))
    return {part for path in modules for part in path.rpartition(".")[0].split("/")}


def _select_renamed_modules(paths: Iterable[str], roots: SourceRoots, other_roots: SourceRoots) -> set[str]:
    prefixes = tuple(f"{root}/" for root in set(roots) ^ set(other_roots))
    below = (path for path in paths if path.startswith(prefixes))
    return {path for path in below if resolve_module(path, roots) != resolve_module(path, other_roots)}


def overlay_history[Found](
    base: FindingHistory[Found], other: FindingHistory[Found], mask: list[bool], paths: Collection[str]
) -> FindingHistory[Found]:
    """Return `base`, overridden by `other` for `paths` at the commits in `mask`."""
    base_state, other_state, merged = Findings[Found](), Findings[Found](), Findings[Found]()
    updates = []
    for index, pair in enumerate(zip(base.updates, other.updates, strict=True)):
        base_state.apply_update(pair[0])
        other_state.apply_update(pair[1])
        is_switch = mask[index] != (index > 0 and mask[index - 1])
        if not is_switch and pair[0] is pair[1] is NO_CHANGE:
            updates.append(NO_CHANGE)
            continue
        changed = (base_state, other_state, merged) if is_switch else pair
        update: Findings[Found] = Findings()
        for path in sorted({path for findings in changed for path in (*findings.by_path, *findings.read_errors)}):
            state = other_state if mask[index] and path in paths else base_state
            update.record_change(merged, path, state.by_path.get(path, []), state.read_errors.get(path, ""))
        merged.apply_update(update)
        updates.append(update)
    return FindingHistory(updates)
