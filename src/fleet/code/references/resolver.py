"""Resolution of reference candidates to files."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from fnmatch import filter as filter_by_glob
from functools import cache
from operator import attrgetter, itemgetter

from fleet.code.imports import ModuleIndex
from fleet.code.references.finder import ReferenceCandidate, ReferenceScanner, ReferenceSyntax
from fleet.code.references.kinds import Reference, ReferenceKind, get_stem, list_ancestors
from fleet.git.analysis import Analysis
from fleet.git.client import SYMLINK
from fleet.git.repository import Repository
from fleet.git.source_roots import SourceRoots, get_source_roots, get_source_roots_with_paths
from fleet.python_source.sources import is_python_path
from fleet.utils.file_kinds import FileKind, classify_path, is_test_path
from fleet.utils.paths import collect_parent_directories, list_parent_directories, list_prefixes
from fleet.utils.reasons import Severity
from fleet.utils.redaction import redact_text
from fleet.utils.rows import group_by

_PLACEHOLDER = re.compile(r"\$?\{[^}]*\}|\$\w+|%s")
_DISTINCTIVE_FILE_NAME = re.compile(r"[a-z][_-]\w|Dockerfile\.")
_PINNED_URL = re.compile(r"//(?!.*/(main|master|HEAD)/)")


class ReferenceResolver:
    """Resolves names as if every one of `subjects` existed. `extra_roots` are those of the subjects' repository."""

    def __init__(
        self,
        subjects: Collection[str],
        repository: Repository,
        extra_roots: SourceRoots = (),
        *,
        include_ambiguous: bool = True,
        other_subjects: Collection[str] = (),
    ) -> None:
        """`other_subjects` are scanned for but never resolved, which keeps the cache key stable."""
        modules = [path for path in subjects if path.endswith(".py")]
        self.roots = (*get_source_roots_with_paths(repository, modules), *extra_roots)
        self._import_roots = repository.code.source_roots
        scanned, tree = {*subjects, *other_subjects}, {*repository.tree, *subjects}
        self._scanner = ReferenceScanner(scanned, self.roots, tree, include_ambiguous=include_ambiguous)
        self._files = self._scanner.files.intersection(subjects)
        self._all_paths = {*self._files, *repository.tree}
        self.index = ModuleIndex(self._all_paths, repository.code, self.roots)
        self._by_name = defaultdict(list, group_by(sorted(self._all_paths), posixpath.basename))
        self._directory_names = {directory for path in repository.tree for directory in path.split("/")[:-1]}
        self._glob = cache(self._match_glob)
        self._paths_by_suffix = cache(self._group_by_suffix)

    def create_analysis(self, namespace: str) -> Analysis[ReferenceCandidate]:
        return self._scanner.create_analysis(namespace, self._import_roots)

    def resolve_candidate(self, path: str, candidate: ReferenceCandidate) -> list[str]:
        """Return every path to which `candidate` in the file `path` refers, including those that are not subjects."""
        if candidate.is_module_name:
            return self.index.resolve_import(candidate.name, path)
        # `*/__init__.py` selects every file of that name, and refers to none in particular.
        if candidate.syntax is ReferenceSyntax.PATH and posixpath.dirname(candidate.name) not in ("*", "**"):
            return self._resolve_path(path, _PLACEHOLDER.sub("*", candidate.name))
        if candidate.syntax is ReferenceSyntax.STEM:
            return self._resolve_stem(candidate.name)
        return [candidate.name] if candidate.syntax in (ReferenceSyntax.DIRECTORY, ReferenceSyntax.MAKE) else []

    def resolve_ambiguous_candidate(self, path: str, candidate: ReferenceCandidate) -> list[str]:
        """Return every path that `candidate` may load, for use when `resolve_candidate` returns none."""
        name, files = candidate.name, self._files
        match candidate.syntax:
            case ReferenceSyntax.PATH if "*" in posixpath.basename(pattern := _PLACEHOLDER.sub("*", name)):
                # Match suffixes of `pattern`, because the tree may be copied: `/app/ops/*.py` after `COPY . /app`.
                parts = pattern.split("/")
                tails = ("/".join(parts[start:]) for start in range(1, len(parts) - 1) if "*" not in parts[start])
                return next(filter(None, (self._resolve_path(path, tail) for tail in tails)), [])
            case ReferenceSyntax.PATH if candidate.kind is ReferenceKind.RUNS and not _PINNED_URL.match(name):
                same_name_paths = self._by_name[posixpath.basename(name)]
                return [file for file in same_name_paths if "/" not in name or name.endswith(f"/{file}")]
            case ReferenceSyntax.MODULE | ReferenceSyntax.DOTTED if not self.index.is_external_module(name):
                # `sys.path` or `cd` can make a module importable from any directory that is not a package.
                stems = list_prefixes(name.replace(".", "/"), "/")
                tails = (f"/{stem}{suffix}" for stem in stems for suffix in (".py", "/__init__.py"))
                roots = ((file, file.removesuffix(tail)) for tail in tails for file in files if file.endswith(tail))
                return [file for file, root in roots if not self._is_in_package(f"{root}/")]
            case ReferenceSyntax.WORD if name.startswith(".") or path.endswith("/__init__.py"):
                sibling = posixpath.join(posixpath.dirname(path), name.lstrip("."))
                return [f"{sibling}.py", f"{sibling}/__init__.py"]
            case ReferenceSyntax.WORD:
                return self._resolve_stem(name)
            case ReferenceSyntax.PACKAGE | ReferenceSyntax.LISTING | ReferenceSyntax.TREE:
                return self._list_members(path, candidate)
        return []

    def _list_members(self, source: str, candidate: ReferenceCandidate) -> list[str]:
        """Return the subjects in the package or directory `candidate`, which is relative to an ancestor of `source`."""
        name, files, ancestors = candidate.name, self._files, list_ancestors(source)
        parts = [] if candidate.syntax is ReferenceSyntax.PACKAGE else name.split("/")
        # An absolute path, or one that starts with a variable, has an unknown prefix.
        tails = ["/".join(parts[start:]) for start in range(len(parts) if name.startswith(("/", "$")) else bool(parts))]
        directories = {posixpath.normpath(posixpath.join(base, tail)) for base in ancestors for tail in tails}
        if name == "." and is_python_path(source):
            directories = {ancestors[0] or "."}
        elif "/" not in name and (is_python_path(source) or not parts):
            imported = {file: self.index.resolve_import(f"{name}.{get_stem(file)}", source) for file in files}
            modules = (file for file in files if imported[file][-1:] == [file])
            directories.update(posixpath.dirname(file.removesuffix("/__init__.py")) for file in modules)
        depth = None if candidate.syntax is ReferenceSyntax.TREE else 1
        parents = {file: list_ancestors(file.removesuffix("/__init__.py"))[:depth] for file in files}
        members = [file for file in files if directories.intersection(parent or "." for parent in parents[file])]
        return [file for file in members if file.endswith(".py") or name != "."]

    def _is_in_package(self, directory: str) -> bool:
        return any(f"{parent}__init__.py" in self._all_paths for parent in list_parent_directories(directory))

    def _resolve_stem(self, stem: str) -> list[str]:
        """Return the module named `stem`, if that is a compound word that names nothing else in the repository."""
        paths = self._by_name[f"{stem}.py"]
        return paths if len(paths) == 1 and "_" in stem.strip("_") and stem not in self._directory_names else []

    def _resolve_path(self, source: str, name: str) -> list[str]:
        directory, base = posixpath.split(name)
        if _PINNED_URL.match(name):
            return []
        if "*" in base:
            pattern = posixpath.join(directory.lstrip("./*"), base)
            # Generic globs such as `*.py` and `src/**/*.py` select all sources, and are not references.
            if "**" in name or not re.search(r"(\w{3}|\w/).*\*", pattern):
                return []
            if "/" in pattern or classify_path(source) is not FileKind.CONFIG:
                return self._glob(pattern)
            # A setting such as `test_*.py` only configures test discovery. Other globs apply below the config file.
            parent = posixpath.join(posixpath.dirname(source), "")
            return [] if is_test_path(pattern) else [path for path in self._glob(pattern) if path.startswith(parent)]
        relative = name.lstrip("*/")
        paths = map(posixpath.normpath, (posixpath.join(posixpath.dirname(source), relative), relative))
        return next(([path] for path in paths if path in self._all_paths), None) or self._resolve_by_suffix(name)

    def _resolve_by_suffix(self, name: str) -> list[str]:
        same_name_paths = self._by_name[posixpath.basename(name)]
        # `name` may be a full path prefixed by a variable or URL.
        if contained_paths := [path for path in same_name_paths if "/" in path and name.endswith(f"/{path}")]:
            return [max(contained_paths, key=len)]
        # Otherwise it may be relative to a subproject. A name without a directory must be unambiguous.
        suffix_matches = [path for path in same_name_paths if path.endswith("/" + name.lstrip("./*"))]
        is_unambiguous = len(suffix_matches) == 1 and _DISTINCTIVE_FILE_NAME.search(name)
        return suffix_matches if "/" in name or is_unambiguous else []

    def _match_glob(self, pattern: str) -> list[str]:
        tails = self._paths_by_suffix(pattern.count("/") + 1)
        return [path for tail in filter_by_glob(tails, pattern) for path in tails[tail]]

    def _group_by_suffix(self, depth: int) -> dict[str, list[str]]:
        return group_by(self._all_paths, lambda path: "/".join(path.split("/")[-depth:]))


class ReferenceIndex:
    """The references to each of `subjects`: the most severe one per line."""

    def __init__(
        self,
        repository: Repository,
        subjects: Collection[str],
        origin: Repository | None = None,
        superset: Collection[str] = (),
        *,
        include_ambiguous: bool = True,
    ) -> None:
        """`origin` is the repository of `subjects`, if that is not `repository`. Local files then take precedence.

        Indexes with the same `superset` of their subjects share one scan.
        """
        self._tree, self._is_external = repository.tree, origin is not None
        self._subjects = set(subjects) - repository.tree.keys() if origin else set(subjects)
        self._emptied = set() if origin else _find_emptied_directories(repository, subjects)
        self._resolver = ReferenceResolver(
            self._subjects | self._emptied,
            repository,
            get_source_roots(origin) if origin else (),
            include_ambiguous=include_ambiguous and not origin,
            other_subjects={*superset, *_find_emptied_directories(repository, superset)},
        )
        findings = repository.scan_commit(self._resolver.create_analysis("references"))
        by_path = findings.by_path | read_symlinks(repository)
        found = [entry for path in by_path for candidate in by_path[path] for entry in self._resolve(path, candidate)]
        self.unreadable = findings.read_errors
        self.references: dict[str, list[Reference]] = {subject: [] for subject in subjects}
        for group in group_by(sorted(found, key=attrgetter("sort_key")), itemgetter(0, 1, 2)).values():
            self.references[group[0].refers_to].append(group[0])

    def _resolve(self, path: str, candidate: ReferenceCandidate) -> list[Reference]:
        files = self._resolver.resolve_candidate(path, candidate)
        if candidate.is_module_name:
            files = [file for file in files if not file.endswith(".pyi")] or files
        is_exact = bool(files) and candidate.syntax is not ReferenceSyntax.DIRECTORY
        if self._is_external:
            is_local = any(file in self._tree and not file.endswith("__init__.py") for file in files)
            files, is_exact = [] if is_local else files, candidate.is_module_name or "/" in candidate.name
        elif candidate.syntax is ReferenceSyntax.DIRECTORY:
            files = [subject for subject in self._subjects if subject.startswith(candidate.name)]
            files = files if candidate.name in self._emptied else []
        elif not files and candidate.severity is not Severity.INFO:
            files = self._resolver.resolve_ambiguous_candidate(path, candidate)
        if candidate.is_module_name:
            # A dotted name needs only its innermost module: without `__init__.py`, a parent is a namespace package.
            files = [file for file in files if file == files[-1] or not file.endswith("__init__.py")]
        if not is_exact and candidate.severity is not Severity.INFO:
            candidate = candidate._replace(kind=ReferenceKind.MAY_NEED, severity=Severity.WARNING)
        return [candidate.to_reference(path, subject) for subject in self._subjects.intersection(files) - {path}]


def _find_emptied_directories(repository: Repository, paths: Collection[str]) -> set[str]:
    return collect_parent_directories(paths) - collect_parent_directories(repository.tree.keys() - paths)


def read_symlinks(repository: Repository) -> dict[str, list[ReferenceCandidate]]:
    links = repository.git.list_files(repository.head.sha, (SYMLINK,))
    blobs = repository.git.read_blobs(links.values())
    targets = {blob: os.fsdecode(data) for blob, data in blobs if isinstance(data, bytes)}
    return {
        path: [ReferenceCandidate(1, ReferenceSyntax.PATH, target, redact_text(target), ReferenceKind.RUNS)]
        for path, blob in links.items()
        if (target := targets.get(blob)) is not None
    }
