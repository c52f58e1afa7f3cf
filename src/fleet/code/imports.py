"""Resolution of imports to files."""

import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from fleet.code.history import find_module_exports
from fleet.config.code import CodeConfig
from fleet.git.analysis import Analysis
from fleet.git.repository import Repository
from fleet.git.source_roots import SourceRoots, get_source_roots
from fleet.python_source import sources
from fleet.python_source.imports import is_within_module
from fleet.python_source.sources import MODULE_SUFFIXES, decode_python_source, is_python_path, resolve_module
from fleet.python_source.uses import Exports, ImportedName, find_imported_names
from fleet.utils.cache import memoize
from fleet.utils.paths import list_parent_directories, list_prefixes


class ModuleIndex:
    """A file under a detected source root is also indexed by its top-level name: either may be on `sys.path`."""

    def __init__(self, paths: Iterable[str], code: CodeConfig, roots: SourceRoots) -> None:
        self._paths = {path for path in paths if path.endswith(MODULE_SUFFIXES)}
        self._files: defaultdict[str, list[str]] = defaultdict(list)
        self._files_by_rooted_name: defaultdict[str, list[str]] = defaultdict(list)
        for path in sorted(self._paths):
            default_name, rooted_name = resolve_module(path, code.source_roots).name, resolve_module(path, roots).name
            self._files[default_name].append(path)
            if rooted_name != default_name and rooted_name.partition(".")[0] not in sys.stdlib_module_names:
                self._files_by_rooted_name[rooted_name].append(path)
        names = (*self._files, *self._files_by_rooted_name)
        self._packages = {prefix for name in names for prefix in list_prefixes(name)}
        self._components = {part for path in self._paths for part in re.split(r"[/.]", path)} | self._packages
        self._resolve_cached = cache(self._search_module_files)
        self._list_import_path = cache(self._find_import_path)
        self._external_packages = {target.partition(".")[0] for target in code.targets} | sys.stdlib_module_names

    def has_module(self, name: str) -> bool:
        """Whether `name` is a module or a package, with or without an `__init__.py`."""
        return name in self._packages

    def is_namespace_package(self, name: str) -> bool:
        return name in self._packages and name not in self._files and name not in self._files_by_rooted_name

    def is_external_module(self, name: str) -> bool:
        return name.partition(".")[0] in self._external_packages

    def resolve_import(self, name: str, importer: str) -> list[str]:
        """Return the files that importing `name` executes, outermost package first."""
        if name.partition(".")[0] not in self._components:
            return []
        return self._resolve_cached(name, self._list_import_path(importer))

    def resolve_external_import(self, name: str) -> list[str]:
        """Return the files that importing `name` executes from another repository, without script directories."""
        by_name = (self._files, self._files_by_rooted_name)
        return [path for prefix in list_prefixes(name) for files in by_name for path in files.get(prefix, ())]

    def _search_module_files(self, name: str, import_path: tuple[str, ...]) -> list[str]:
        files = [path for prefix in list_prefixes(name) for path in self._files.get(prefix, ())]
        local_files = [] if self.is_external_module(name) else self._find_local_files(name, import_path)
        # Many subprojects have a `utils` module. The importer's own takes precedence.
        is_module = not all(path.endswith("/__init__.py") for path in local_files)
        unmatched = [] if is_module else list_prefixes(name)[len(local_files) :]
        root_files = [path for prefix in unmatched for path in self._files_by_rooted_name.get(prefix, ())]
        return list(dict.fromkeys([*files, *local_files, *root_files]))

    def _find_import_path(self, importer: str) -> tuple[str, ...]:
        """Python adds a script's directory to `sys.path`, and pytest adds a test's first non-package ancestor."""
        parent_directories = reversed(list_parent_directories(importer))
        return (*(directory for directory in parent_directories if f"{directory}__init__.py" not in self._paths), "")

    def _find_local_files(self, name: str, import_path: tuple[str, ...]) -> list[str]:
        modules = list_prefixes(name.replace(".", "/"), "/")
        files = [module + suffix for module in modules for suffix in ("/__init__.py", ".py", ".pyx")]
        for directory in import_path:
            if matches := [directory + file for file in files if directory + file in self._paths]:
                return matches
        return []


class ResolvedImport(NamedTuple):
    path: str
    line: int
    name: str
    files: list[str]
    """The files in this repository that the import executes."""

    @property
    def may_be_external(self) -> bool:
        """Whether another repository may define `name`. A package can span several, so `__init__.py` is not proof."""
        if self.name.partition(".")[0] in sys.stdlib_module_names:
            return False
        return all(path.endswith("__init__.py") for path in self.files) and len(self.files) <= self.name.count(".")


class RepositoryImports:
    def __init__(self, repository: Repository) -> None:
        self._replacement_prefixes = tuple(f"{module}." for module in repository.code.replacements)
        self.index = get_module_index(repository)
        # The index also resolves names without their detected root, so those roots stay out of the cache key.
        self.findings = repository.scan_commit(create_import_analysis(repository.code.source_roots))

    def resolve_imports(self) -> Iterator[ResolvedImport]:
        for path, imports in self.findings.by_path.items():
            first_lines = {name: line for line, name in sorted(imports, reverse=True)}
            for name, line in first_lines.items():
                yield ResolvedImport(path, line, name, self.index.resolve_import(name, path))

    def is_replacement(self, name: str) -> bool:
        return f"{name}.".startswith(self._replacement_prefixes)


@memoize
def get_module_index(repository: Repository) -> ModuleIndex:
    return ModuleIndex(repository.tree, repository.code, get_source_roots(repository))


@memoize
def list_local_modules(repository: Repository) -> list[str]:
    """List the repository's top-level packages and modules."""
    roots, paths = get_source_roots(repository), (path for path in repository.tree if path.endswith(".py"))
    return sorted({resolve_module(path, roots).name.partition(".")[0] for path in paths})


def is_in_replacement(repository: Repository, path: str) -> bool:
    name = resolve_module(path, get_source_roots(repository)).name
    return any(is_within_module(name, module) for module in repository.code.replacements)


def create_import_analysis(roots: SourceRoots) -> Analysis[ImportedName]:
    def analyze_file(path: str, data: bytes) -> list[ImportedName]:
        if not sources.is_python_source(path, data):
            return []
        sources.validate_source_text(path, data)
        return find_imported_names(path, decode_python_source(path, data), roots)

    return Analysis("imports", roots, sources.may_be_python_source, analyze_file, ImportedName, is_python_path)


def find_imported_exports(repository: Repository, paths: Collection[str]) -> Exports:
    """Return the exports that `paths` may use. Only the modules that they import are read."""
    index, analysis = get_module_index(repository), create_import_analysis(repository.code.source_roots)
    modules, pending = set[str](), set(paths)
    while pending:
        imports = repository.scan_commit(analysis.restrict_paths(pending)).by_path
        # Beyond `paths`, only a package's `__init__.py` is followed, since it usually gathers its modules' names.
        followed = ((path, entry.name) for path, entries in imports.items() for entry in entries)
        imported = {file for path, name in followed for file in index.resolve_import(name, path)[-1:]} - modules
        modules |= imported
        pending = {path for path in imported if path.endswith("__init__.py")}
    return find_module_exports(repository, modules)
