"""Remaining references to deleted files, within and across repositories."""

import posixpath
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from fleet.code.history import UsageHistory
from fleet.code.imports import ModuleIndex
from fleet.code.references.finder import ReferenceCandidate, ReferenceScanner, ReferenceSyntax
from fleet.code.references.kinds import Reference, ReferenceKind, list_ancestors, list_make_directories, parse_makefile
from fleet.code.references.resolver import ReferenceResolver, read_symlinks
from fleet.code.uses import FileUseFinder
from fleet.git.analysis import Analysis
from fleet.git.client import SUBMODULE, SYMLINK
from fleet.git.repository import Repository
from fleet.git.text import decode_text
from fleet.python_source.sources import resolve_module
from fleet.utils.cache import memoized_property
from fleet.utils.file_kinds import FileKind, classify_path
from fleet.utils.paths import collect_parent_directories, compile_path_filter, list_parent_directories, list_prefixes
from fleet.utils.rows import group_by


class DeletedMakeTargets:
    """The deleted make targets that had a use, or were deleted in one of `deletion_indices`."""

    def __init__(self, repository: Repository, deletion_indices: Collection[int]) -> None:
        self._deletion_indices: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self._current_targets: dict[tuple[str, str], bool] = {}
        finder = FileUseFinder.from_config(repository.code)

        def find_targets(path: str, data: bytes) -> list[tuple[str, bool]]:
            rules = parse_makefile(decode_text(data))
            return [(name, bool(finder.find_uses(path, rule.encode()))) for name, rule in rules]

        analysis = Analysis("make", finder, lambda path: classify_path(path) is FileKind.MAKE, find_targets, tuple)
        for commit_index, state in repository.scan_history(analysis).iter_states():
            before, self._current_targets = self._current_targets, _index_make_targets(state.by_path)
            for (name, directory), has_use in before.items():
                if has_use or commit_index in deletion_indices:
                    self._deletion_indices[name][directory] = commit_index
            for name, directory in self._current_targets:
                self._deletion_indices[name].pop(directory, None)

    def list_subjects(self) -> dict[str, int]:
        """Map each `make NAME` to the index of the last commit that deleted the target from any Makefile."""
        return {f"make {name}": max(indices.values()) for name, indices in self._deletion_indices.items() if indices}

    def find_deletion_index(self, name: str, caller: str, directory: str) -> int | None:
        """Return the index of the commit that deleted the target `name` from the Makefile that `caller` invokes."""
        deleted_from = self._deletion_indices[name]
        defined_in = {parent for target, parent in self._current_targets if target == name}
        known = defined_in | deleted_from.keys()
        # If no directory in the search path has the target, the working directory is unknown, so consider all.
        directories = known.intersection(list_make_directories(caller, directory)) or known
        return None if directories & defined_in else max(deleted_from[parent] for parent in directories)


def _index_make_targets(by_file: dict[str, list[tuple[str, bool]]]) -> dict[tuple[str, str], bool]:
    """Map (name, directory) to `has_use`. A `.mk` file is attributed to the nearest Makefile."""
    with_makefile = {posixpath.dirname(path) for path in by_file if not path.endswith(".mk")}
    indexed: dict[tuple[str, str], bool] = {}
    for path, targets in by_file.items():
        directory = next((parent for parent in list_ancestors(path) if parent in with_makefile), "")
        for name, has_use in targets:
            indexed[name, directory] = has_use or indexed.get((name, directory), False)
    return indexed


class DeletionRecord(NamedTuple):
    """The index of the commit that removed a path, and the current path if it was moved."""

    commit_index: int
    moved_to: str | None = None


class DanglingAnalyzer:
    def __init__(self, repository: Repository, history: UsageHistory, is_planned: Callable[[str], bool]) -> None:
        self.repository, self._history, self._is_planned = repository, history, is_planned
        self._find_subject_cached = cache(self._find_deleted_subject)

    @memoized_property
    def deletion_indices(self) -> dict[str, int]:
        """The index of the deleting commit for each file, directory and make target that was not restored."""
        files, tree = self.deleted_files, self.repository.tree
        existing = self._directories | {f"{path}/" for path in tree}
        members = defaultdict(list)
        for path in self._deletions:
            for directory in set(list_parent_directories(path)) - existing:
                members[directory].append(path)
        # A directory is the migration's if most of its files were. Its last file's deletion deletes it.
        directories = {
            directory: max(map(self._deletions.__getitem__, paths))
            for directory, paths in members.items()
            if sum(path in files for path in paths) > sum(not path.endswith("/__init__.py") for path in paths) / 2
        }
        return files | directories | self._make_targets.list_subjects()

    @memoized_property
    def analysis(self) -> Analysis[ReferenceCandidate]:
        return self.resolver.create_analysis("dangling")

    @memoized_property
    def symlinks(self) -> dict[str, list[ReferenceCandidate]]:
        """The symlinks to a deleted file or directory. Repository scans skip symlinks."""
        candidates = {}
        for path, [candidate] in read_symlinks(self.repository).items():
            target = posixpath.normpath(posixpath.join(posixpath.dirname(path), candidate.name))
            is_deleted = target in self.deletion_indices or f"{target}/" in self.deletion_indices
            if is_deleted and not self.repository.is_excluded(path):
                candidates[path] = [candidate, candidate._replace(syntax=ReferenceSyntax.DIRECTORY, name=f"{target}/")]
        return candidates

    def resolve_references(self, path: str, candidates: list[ReferenceCandidate]) -> list[Reference]:
        """Resolve the `candidates` in `path` to one dangling reference per line and deleted subject."""
        return _deduplicate(filter(None, (self._resolve_candidate(path, candidate) for candidate in candidates)))

    def get_deletion_record(self, reference: Reference) -> DeletionRecord:
        subject = reference.refers_to
        if subject.endswith("/"):
            return DeletionRecord(reference.deletion_index, self._find_moved_directory(subject))
        is_file = subject in self.deleted_files
        return self._follow_renames(subject) if is_file else DeletionRecord(reference.deletion_index)

    def is_local_reference(self, path: str, candidate: ReferenceCandidate) -> bool:
        """Whether `candidate` resolves to an existing or deleted file of this repository."""
        files = self.resolver.resolve_candidate(path, candidate)
        return any(file in self.deletion_indices or not file.endswith("__init__.py") for file in files)

    @memoized_property
    def _directories(self) -> set[str]:
        return collect_parent_directories(self.repository.tree)

    @memoized_property
    def resolver(self) -> ReferenceResolver:
        return ReferenceResolver(self.deletion_indices, self.repository, include_ambiguous=False)

    @memoized_property
    def current_modules(self) -> ModuleIndex:
        sources = (path for path in self.repository.tree if not path.endswith(".pyi"))
        return ModuleIndex(sources, self.repository.code, self.resolver.roots)

    @memoized_property
    def _make_targets(self) -> DeletedMakeTargets:
        return DeletedMakeTargets(self.repository, set(self.deleted_files.values()))

    def _follow_renames(self, path: str) -> DeletionRecord:
        """Follow `path` through successive renames. A file that is renamed and then deleted counts as deleted."""
        first_index = commit_index = self._deletions[path]
        while new_path := self._history.timeline.find_renames({commit_index: [path]}).get((commit_index, path)):
            if self._deletions.get(new_path, 0) <= commit_index:
                return DeletionRecord(first_index, new_path)
            path, commit_index = new_path, self._deletions[new_path]
        return DeletionRecord(commit_index)

    def _find_moved_directory(self, directory: str) -> str | None:
        """Return the directory to which most files in `directory` moved with their relative paths unchanged."""
        paths = [path for path in self.deleted_files if path.startswith(directory)]
        counts: Counter[str] = Counter()
        for path in paths:
            new_path, relative_path = self._follow_renames(path).moved_to, path.removeprefix(directory)
            if new_path and new_path.endswith(f"/{relative_path}"):
                counts[new_path.removesuffix(relative_path)] += 1
        return next((destination for destination, files in counts.items() if files > len(paths) / 2), None)

    def _resolve_candidate(self, path: str, candidate: ReferenceCandidate) -> Reference | None:
        if candidate.syntax is ReferenceSyntax.MAKE:
            target = candidate.name.removeprefix("make ")
            commit_index = self._make_targets.find_deletion_index(target, path, candidate.directory)
            return None if commit_index is None else candidate.to_reference(path, candidate.name, commit_index)
        subject = self._find_subject_cached(path, candidate._replace(line=0))
        return candidate.to_reference(path, subject, self.deletion_indices[subject]) if subject else None

    def _find_deleted_subject(self, path: str, candidate: ReferenceCandidate) -> str | None:
        resolved = self.resolver.resolve_candidate(path, candidate)
        if candidate.syntax is ReferenceSyntax.DOTTED:
            # Only an import shows that a name came from the `__init__.py` of a package that still exists.
            resolved = [file for file in resolved if file.removesuffix("__init__.py") not in self._directories]
        if candidate.is_module_name:
            return self.find_missing_file(resolved, candidate.name)
        # A path or glob dangles only if all of its matches are deleted.
        return min(resolved) if resolved and all(name in self.deletion_indices for name in resolved) else None

    def find_missing_file(self, files: list[str], imported: str) -> str | None:
        """Return the innermost missing one of the `files` that importing `imported` executes."""
        deleted = (file for file in reversed(files) if file in self.deletion_indices)
        return next((file for file in deleted if not self._is_still_importable(file, imported)), None)

    def _is_still_importable(self, deleted: str, imported: str) -> bool:
        """Whether the module still exists as a package, in another source root, or in its parent's `__init__.py`."""
        module = self.get_imported_name(deleted, imported)
        if self.current_modules.is_namespace_package(module):
            # Without `__init__.py` the directory is a namespace package, which exposes only its submodules.
            return self.current_modules.has_module(".".join(imported.split(".")[: module.count(".") + 2]))
        is_module = self.current_modules.has_module(module)
        return is_module or (imported == module and self._is_defined_by_parent(deleted, module))

    def get_imported_name(self, deleted: str, imported: str) -> str:
        """Return the module name of the file `deleted` that is a prefix of `imported`. A file can have several."""
        index = self.resolver.index
        names = (name for name in list_prefixes(imported) if deleted in index.resolve_external_import(name))
        return next(names, resolve_module(deleted, self.resolver.roots).name)

    def _is_defined_by_parent(self, deleted: str, module: str) -> bool:
        directory, _, stem = deleted.removesuffix("/__init__.py").removesuffix(".py").rpartition("/")
        parent = self.repository.git.read_text(self.repository.tree.get(f"{directory}/__init__.py"))
        name, package = re.escape(stem), re.escape(module.rpartition(".")[0])
        defined = rf"(def|class) \b{name}\b|{name} *[=:]"
        imported_from_elsewhere = rf"from (?!\.\s|{package}\s|\S*\b{name}\b)\S+ import (\([^)]*|.*)\b{name}\b"
        return bool(re.search(rf"(?m)^({defined}|{imported_from_elsewhere})", parent))

    @memoized_property
    def deleted_files(self) -> dict[str, int]:
        """The deleted files that had a use until then, were support or are in the plan, with their commit indices."""
        deltas, is_support = self._history.path_deltas, compile_path_filter(self.repository.code.support)
        has_uses = sum(len(added) - len(removed) for added, removed in deltas.values()) > 0
        # After the last use is gone, deleting a file that matches `code.support` is an unrelated refactor.
        last_index = sys.maxsize if has_uses else max(deltas, default=0)

        def is_related(path: str, index: int) -> bool:
            had_use = index in deltas and path in deltas[index].removed_paths
            return had_use or (index <= last_index and is_support(path)) or self._is_planned(path)

        return {path: index for path, index in self._deletions.items() if is_related(path, index)}

    @memoized_property
    def _deletions(self) -> dict[str, int]:
        """The last deletion of each path that was neither restored nor replaced by a symlink or submodule."""
        tree, deletions = self.repository.tree, {}
        links = self.repository.git.list_files(self.repository.head.sha, (SYMLINK, SUBMODULE)).keys()
        for commit_index, changes in enumerate(self._history.timeline.diffs):
            for path, old, new in changes:
                if old and not new and path not in tree and links.isdisjoint(list_prefixes(path, "/")):
                    deletions[path] = commit_index
        return deletions


class CrossRepositoryAnalyzer:
    """Finds dangling references into other repositories. Module names are global; a path needs further evidence."""

    def __init__(self, name: str, repository: Repository, analyzers: Mapping[str, DanglingAnalyzer]) -> None:
        self._repository, self._local, self._all = repository, analyzers[name], analyzers.values()
        self._others = {other: analyzer for other, analyzer in analyzers.items() if other != name}

    @memoized_property
    def analysis(self) -> Analysis[ReferenceCandidate]:
        files = {path for other in self._others.values() for path in other.deleted_files}
        roots = tuple(root for other in self._others.values() for root in other.resolver.roots)
        scanner = ReferenceScanner(files, roots, (), include_ambiguous=False)
        return scanner.create_analysis("crossing", self._repository.code.source_roots)

    def resolve_references(self, path: str, candidates: list[ReferenceCandidate]) -> list[Reference]:
        """Resolve `candidates` to one reference per line and deleted file."""
        return _deduplicate(
            candidate.to_reference(path, file, other.deleted_files[file])._replace(refers_to_repo=repo)
            for candidate in candidates
            if not self._local.is_local_reference(path, candidate)
            for repo, other in self._others.items()
            if (file := self._find_deleted_file(candidate, repo, other))
        )

    def _find_deleted_file(self, candidate: ReferenceCandidate, repo: str, other: DanglingAnalyzer) -> str | None:
        name = candidate.name
        if candidate.is_module_name and name.partition(".")[0] not in sys.stdlib_module_names:
            if not (file := other.find_missing_file(other.resolver.index.resolve_external_import(name), name)):
                return None
            # A module that moved to another repository under the same name is still importable.
            module = other.get_imported_name(file, name)
            has_moved = any(peer.current_modules.has_module(module) for peer in self._all if peer is not other)
            return file if not has_moved and (candidate.syntax is ReferenceSyntax.MODULE or "." in module) else None
        for file in (file for file in other.deleted_files if "/" in name and f"/{name}".endswith(f"/{file}")):
            is_run = candidate.kind is ReferenceKind.RUNS and "/" in file and not name.startswith("//")
            is_missing = is_run and not any(file in analyzer.repository.tree for analyzer in self._all)
            if is_missing or f"/{name}".endswith(f"/{repo}/{file}"):
                return file
        return None


def _deduplicate(references: Iterable[Reference]) -> list[Reference]:
    """Keep the most severe reference to each subject on each line."""
    groups = group_by(references, attrgetter("line", "refers_to_repo", "refers_to"))
    return [min(groups[key], key=attrgetter("sort_key")) for key in sorted(groups)]
