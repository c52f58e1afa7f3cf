"""Files without a use that may reach a target through a library, a support file or an unresolved mention."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from fleet.code import libraries
from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase, File, SourceLocation
from fleet.code.frames.calls import summarize_calls
from fleet.code.imports import is_in_replacement
from fleet.code.libraries import Library, LibraryRequirement, RequirementSource, scan_locks
from fleet.code.mentions import get_severity
from fleet.code.references.kinds import Reference, ReferenceKind
from fleet.code.references.resolver import ReferenceIndex
from fleet.code.sharing import shared
from fleet.code.uses import Role, has_only_test_filename, select_files_without_tests, select_standalone_scripts
from fleet.git.analysis import Findings
from fleet.python_source.sources import is_python_path
from fleet.utils.cache import memoize
from fleet.utils.file_kinds import FileKind, is_script_path, may_be_executable
from fleet.utils.formatting import format_count, format_list
from fleet.utils.paths import compile_path_filter
from fleet.utils.reasons import Reason, Severity
from fleet.utils.rows import group_by

_TEST_RUNNER = re.compile(r"\b(?:py\.?test|unittest|nosetests|stestr|bats)\b")

_REQUIREMENT_TEMPLATES = {
    RequirementSource.EXTRA: "declares it with the `{}` extra",
    RequirementSource.LOCK: "says that it requires {}",
    RequirementSource.MODULE: "imports a module of it that is named after {}",
}
_MAX_QUOTED_LINES = 3


class LibraryUse(NamedTuple):
    location: SourceLocation
    library: Library


class LibraryMayRunTarget(Reason):
    library: Library
    locations: tuple[SourceLocation, ...]
    """The first use in each file to port."""
    short_message = "the library {library.module} may run {library.requirement.target}"
    instruction = "Check whether the library {evidence.library.module} runs {system}"

    def __str__(self) -> str:
        module, requirement, source_path = self.library
        target, locations = requirement.target, format_list(f"{file.path}:{line}" for file, line in self.locations)
        evidence = f"{source_path}:{requirement.line} {_REQUIREMENT_TEMPLATES[requirement.source].format(target)}"
        return f"the library {module}, referenced at {locations}, may run {target}: {evidence}"


@memoize
@shared
def list_library_uses(codebase: Codebase) -> list[LibraryUse]:
    """List the first use of each library in each file."""
    return codebase.collect_items(lambda code: _find_library_uses(codebase, code))


def list_library_uncertainties(codebase: Codebase) -> list[LibraryMayRunTarget]:
    uses = (use for use in list_library_uses(codebase) if codebase.get_role(use.location.file) is Role.WORKLOAD)
    groups = group_by(uses, lambda use: (use.location.file.repo, use.library)).values()
    return [LibraryMayRunTarget(group[0].library, tuple(use.location for use in group)) for group in groups]


def scan_relevant_locks(codebase: Codebase, code: RepositoryAnalysis) -> Findings[LibraryRequirement]:
    """Lock files matter only if a service is shut down. Otherwise a library installs the target and still works."""
    return scan_locks(code.repository) if codebase.settings.is_service_migration else Findings()


def _find_library_uses(codebase: Codebase, code: RepositoryAnalysis) -> Iterator[LibraryUse]:
    """Unresolved mentions of a library count as uses."""
    if not (by_module := _find_libraries(codebase, code)):
        return
    uses = code.repository.scan_commit(libraries.create_library_use_analysis(code.repository, by_module)).by_path
    mentions = code.mention_scanner.scan_commit(sorted(by_module)).by_path
    for path in sorted({*uses, *mentions}):
        if code.decisions.is_marked_unrelated(path) or is_in_replacement(code.repository, path):
            continue
        lines = [(use.target, use.line) for use in uses.get(path, ())]
        lines += [(mention.target, mention.line) for mention in mentions.get(path, ())]
        for module, line in dict(sorted(lines, reverse=True)).items():
            yield LibraryUse(SourceLocation(File(code.name, path), line), by_module[module])


def _find_libraries(codebase: Codebase, code: RepositoryAnalysis) -> dict[str, Library]:
    """Map each module to its library, excluding the modules that another repository of the migration provides."""
    repository, is_service = code.repository, codebase.settings.is_service_migration
    mentions = ((path, mention) for path, found in code.mentions.by_path.items() for mention in found)
    declaring = {path for path, mention in mentions if mention.kind is FileKind.DEPENDENCY}
    extras = libraries.scan_extras(repository, declaring).by_path
    locks = scan_relevant_locks(codebase, code).by_path
    submodules = libraries.find_target_submodules(repository, code.imports) if is_service else {}
    by_module = libraries.index_libraries(repository, extras, locks, submodules)
    others = [other for other in codebase.repositories if other is not code]
    local = {name for name in by_module if any(other.imports.index.resolve_external_import(name) for other in others)}
    return {name: library for name, library in by_module.items() if name not in local}


def _list_support_references(codebase: Codebase, *, include_ambiguous: bool = True) -> list[Reference]:
    """Return non-import references to all support files, since one without a use may depend on one with a use."""
    support = [File(code.name, path) for code in codebase.repositories for path in code.list_programs(Role.SUPPORT)]
    references = []
    for code in codebase.repositories:
        # A path that exists in this repository takes precedence over the same path in another.
        repos = {path: repo for repo, path in support if repo == code.name or path not in code.repository.tree}
        for entry in _find_executable_references(code, repos, include_ambiguous=include_ambiguous):
            is_run = entry.kind is ReferenceKind.RUNS and repos[entry.refers_to] == code.name
            if is_run or not code.decisions.is_marked_unrelated(entry.path):
                kind = ReferenceKind.RUNS if is_run else ReferenceKind.NAMES
                references.append(entry._replace(kind=kind, repo=code.name, refers_to_repo=repos[entry.refers_to]))
    return references


def _find_test_program_runs(code: RepositoryAnalysis, files: list[File]) -> Iterator[Reference]:
    """Yield the commands that run one of `files`, which may be a workload, or a test script that may run one."""
    if programs := {file.path for file in files if file.repo == code.name}:
        tests = set(code.list_programs(Role.TEST))
        programs.update(select_standalone_scripts(code.repository, set(filter(is_python_path, tests))))
        programs.update(filter(is_script_path, tests))
    for entry in _find_executable_references(code, programs, include_ambiguous=False):
        is_run = entry.kind is ReferenceKind.RUNS and not _TEST_RUNNER.search(entry.text)
        if is_run and not code.decisions.is_marked_unrelated(entry.path):
            yield entry._replace(repo=code.name, refers_to_repo=code.name)


def _find_executable_references(
    code: RepositoryAnalysis, paths: Collection[str], *, include_ambiguous: bool
) -> list[Reference]:
    """Return the references to `paths` that may execute, except for imports."""
    if not paths:
        return []
    superset = code.deletions.scanned_paths if include_ambiguous else ()
    index = ReferenceIndex(code.repository, paths, superset=superset, include_ambiguous=include_ambiguous)
    groups = index.references.values()
    references = (entry for group in groups for entry in group if entry.severity is not Severity.INFO)
    return [entry for entry in references if entry.kind is not ReferenceKind.IMPORTS and may_be_executable(entry.path)]


class UnresolvedLine(NamedTuple):
    file: File
    line: int
    text: str


class TransitiveDependency(NamedTuple):
    """A line of a workload file that depends, directly or transitively, on a support or test file."""

    location: SourceLocation
    dependency: File
    role: Role
    is_certain: bool
    """False if the dependency has only an unresolved mention, or if an edge on the path is only a textual match."""
    kind: ReferenceKind


class UnresolvedMentionsRemain(Reason):
    lines: tuple[UnresolvedLine, ...]
    system: str
    short_message = "{lines:unresolved reference} may still run {system}"

    def __str__(self) -> str:
        quoted = self.lines[:_MAX_QUOTED_LINES]
        shown = [f"{file.path}:{line} “{text}”" for file, line, text in quoted]
        if more := self.lines[_MAX_QUOTED_LINES:]:
            shown.append(f"and {len(more):,} more")
        return f"{self.format_short()}: {', '.join(shown)}"


class WorkloadDependsOnSupport(Reason):
    dependencies: tuple[TransitiveDependency, ...]
    system: str

    def __str__(self) -> str:
        (file, line), dependency, _, is_certain, kind = self.dependencies[0]
        target = dependency.path if dependency.repo == file.repo else f"{dependency.path} in {dependency.repo}"
        effect = "uses" if is_certain else "may run"
        text = f"{file.path}:{line} {kind} {target}, directly or indirectly, which {effect} {self.system}"
        other_count = len(self.dependencies) - 1
        return f"{text} (and {format_count(other_count, 'more file')})" if other_count else text


class JobsNamedAsTests(Reason):
    files: tuple[File, ...]
    system: str

    def __str__(self) -> str:
        count, paths = format_count(len(self.files), "file"), format_list(file.path for file in self.files)
        return f"{count} with a test's name but no tests may run {self.system}: {paths}"


@memoize
def list_unresolved_lines(codebase: Codebase) -> list[UnresolvedLine]:
    """List the lines with a `warning`."""
    lines = [
        UnresolvedLine(File(code.name, path), found.line, found.text)
        for code in codebase.repositories
        for path, mentions in sorted(code.unresolved_mentions.by_path.items())
        for found in mentions
        if get_severity(found, code.classifier.get_role(path)) is Severity.WARNING
    ]
    return list({(line.file, line.line): line for line in lines}.values())


def has_certain_dependency(codebase: Codebase) -> bool:
    """Whether there is a `blocker` dependency, without the scans that only warnings need."""
    if any(_find_certain_dependencies(codebase, [])):
        return True
    has_support = any(codebase.get_role(file) is Role.SUPPORT for file in codebase.list_remaining_files())
    references = _list_support_references(codebase, include_ambiguous=False) if has_support else []
    return any(_find_certain_dependencies(codebase, references))


def _find_certain_dependencies(codebase: Codebase, references: list[Reference]) -> Iterator[TransitiveDependency]:
    remaining = set(codebase.list_remaining_files())
    to_port = set(filter(codebase.must_port, remaining))
    runs = [entry for entry in references if entry.kind is ReferenceKind.RUNS]
    return _find_dependencies(codebase, remaining - to_port, to_port, runs, is_certain=True)


@memoize
@shared
def list_transitive_dependencies(codebase: Codebase) -> list[TransitiveDependency]:
    """Return certain dependencies first. Paths through a workload file with a use are omitted: porting removes them."""
    to_port, sinks = _partition_files(codebase)
    has_support = any(codebase.get_role(file) is Role.SUPPORT for file in sinks)
    references = _list_support_references(codebase) if has_support else []
    certain, programs = list(_find_certain_dependencies(codebase, references)), _list_test_programs(codebase)
    references += codebase.collect_items(lambda code: _find_test_program_runs(code, programs))
    excluded = to_port | {dependency.location.file for dependency in certain}
    return [*certain, *_find_dependencies(codebase, sinks, excluded, references, is_certain=False)]


def list_unreferenced_test_programs(codebase: Codebase) -> list[File]:
    """Return the files classified as tests only by name: with no test, no test directory and no importer."""
    test_named = [file for file in _list_test_programs(codebase) if has_only_test_filename(file.path)]
    reached = {dependency.dependency for dependency in list_transitive_dependencies(codebase)}
    files = [file for file in test_named if file not in reached and not codebase.import_graph.get_importers(file)]
    # A file that imports a target but has no call site cannot start a job.
    return [file for file in files if not codebase.get_uses(file) or summarize_calls(codebase, [file]).calls]


@memoize
def _partition_files(codebase: Codebase) -> tuple[set[File], set[File]]:
    """Return the files to port, and the support and test files with a use, an unresolved mention or a library use."""
    remaining = set(codebase.list_remaining_files())
    mentioning = {File(code.name, path) for code in codebase.repositories for path in code.unresolved_mentions.by_path}
    mentioning.update(use.location.file for use in list_library_uses(codebase))
    to_port = set(filter(codebase.must_port, remaining))
    return to_port, {file for file in mentioning | remaining if codebase.get_role(file) is not Role.WORKLOAD} - to_port


@memoize
def _list_test_programs(codebase: Codebase) -> list[File]:
    """Return the test files that contain no test, do not match `code.tests`, and may depend on the old system."""
    to_port, sinks = _partition_files(codebase)
    importers = [chain[0] for chain in codebase.import_graph.find_chains(sinks, to_port)] if sinks else []

    def select_programs(code: RepositoryAnalysis) -> list[File]:
        is_declared = compile_path_filter(code.config.tests)
        paths = (path for repo, path in (*sinks, *importers) if repo == code.name and not is_declared(path))
        tests = {path for path in paths if code.classifier.get_role(path) is Role.TEST}
        return [File(code.name, path) for path in select_files_without_tests(code.repository, tests)] if tests else []

    return codebase.collect_items(select_programs)


def _find_dependencies(
    codebase: Codebase, sinks: set[File], excluded: set[File], references: list[Reference], *, is_certain: bool
) -> Iterator[TransitiveDependency]:
    """Traverse imports and `references` alternately, backwards from `sinks`, until no new file is found."""
    if not sinks:
        return
    graph = codebase.import_graph
    sink_by_file = {sink: sink for sink in sinks}
    edges: list[tuple[SourceLocation, ReferenceKind]] = []
    frontier = set(sinks)
    while frontier:
        for file, *chain in graph.find_chains(frontier, excluded | sink_by_file.keys()):
            sink_by_file[file] = sink_by_file[chain[-1]]
            edges.append((SourceLocation(file, graph.get_importers(chain[0])[file]), ReferenceKind.IMPORTS))
        frontier = set()
        for reference in sorted(references):
            source, target = File(reference.repo, reference.path), File(reference.refers_to_repo, reference.refers_to)
            is_new = source not in sink_by_file and source not in excluded
            if is_new and target in sink_by_file and not graph.is_in_replacement(target):
                sink_by_file[source] = sink_by_file[target]
                edges.append((SourceLocation(source, reference.line), reference.kind))
                frontier.add(source)
    for location, kind in edges:
        role = codebase.get_role(location.file)
        is_counted = role is Role.WORKLOAD or (is_certain and role in codebase.roles_to_port)
        if is_counted and not graph.is_in_replacement(location.file):
            sink = sink_by_file[location.file]
            yield TransitiveDependency(location, sink, codebase.get_role(sink), is_certain, kind)


def get_primary_owners(codebase: Codebase, files: Iterable[File]) -> dict[File, str]:
    """Return the top-ranked owner of each of `files`, including those with no remaining use."""
    owners: dict[File, str] = {}
    for repo, in_repo in group_by(dict.fromkeys(files), lambda file: file.repo).items():
        found = codebase.by_repo[repo].rank_owners([file.path for file in in_repo])
        owners |= {file: found[file.path][0].name for file in in_repo}
    return owners
