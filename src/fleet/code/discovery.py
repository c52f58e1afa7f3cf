"""Discovery of the wrappers, support code and replacements around the targets."""

import ast
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import PurePosixPath
from typing import NamedTuple

from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase, File, SourceLocation
from fleet.code.equivalents import list_api_edits
from fleet.code.imports import create_import_analysis
from fleet.code.sharing import shared
from fleet.code.uses import Role
from fleet.git.analysis import Analysis
from fleet.git.repository import Repository
from fleet.git.source_roots import get_source_roots
from fleet.python_source.calls import CallKind
from fleet.python_source.imports import is_within_module, resolve_relative_name
from fleet.python_source.sources import is_python_path, resolve_module
from fleet.utils.cache import memoize
from fleet.utils.formatting import format_count
from fleet.utils.paths import escape_path, list_parent_directories, list_prefixes
from fleet.utils.reasons import list_or_empty
from fleet.utils.rows import group_by

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z\d]+")
_DECORATOR_NAME = re.compile(rb"@(?:\w+\.)*(\w+)")
_PRIVATE_NAME = re.compile(r"\._(?!_main__)\w*$")
_MAX_WRAPPER_DEPTH = 3
_MIN_BACKEND_SHARE = 1 / 3
# The minimum number of backend modules, and of importers, of a package that is a layer over a target.
_MIN_LAYER_FILES = 3
_ADOPTION_WINDOW = timedelta(days=30)


class Discovery(NamedTuple):
    """A value for `targets`, `support` or `replacements`."""

    name: str
    evidence: str
    location: SourceLocation | None = None
    users: frozenset[File] = frozenset()
    """For a wrapper, the files that use it, other than support code."""


class Discoveries(NamedTuple):
    wrappers: list[Discovery]
    support: list[Discovery]
    replacements: list[Discovery]


class Definition(NamedTuple):
    """A top-level function, class or variable. All names are qualified."""

    name: str
    line: int
    is_variable: bool
    reads: list[str]
    forwards: list[str]
    """The callables whose result it returns or holds, or to which it passes a function."""
    decorators: list[str]


def extend_codebase(codebase: Codebase, found: Discoveries) -> Codebase:
    """Return the codebase of a config that also has `found`."""
    code, keys = codebase.config.code, ("targets", "support", "replacements")
    names = ([entry.name for entry in entries] for entries in found)
    update = {key: (*getattr(code, key), *added) for key, added in zip(keys, names, strict=True)}
    config = codebase.config.model_copy(update={"code": code.model_copy(update=update)})
    return Codebase(replace(codebase.settings, config=config), codebase) if any(found) else codebase


def list_suspected_wrappers(codebase: Codebase) -> list[Discovery]:
    """Return the wrappers that are not targets, most used first. A config file's targets are taken as complete."""
    return [] if codebase.settings.has_config_file else discover_structure(codebase).wrappers


@memoize
@shared
def discover_structure(codebase: Codebase) -> Discoveries:
    found = Discoveries([], [], [])
    for code in codebase.repositories:
        _discover_packages(codebase, code, found)
    _discover_definitions(codebase, found)
    found.wrappers.sort(key=lambda wrapper: (-len(wrapper.users), wrapper.name))
    extended = extend_codebase(codebase, found)
    # Support code blocks no verdict, so a guess must not leave nothing to port, as in a plugin named after its target.
    files = set(codebase.list_remaining_files()).union(*(wrapper.users for wrapper in found.wrappers))
    return found if any(extended.get_role(file) is Role.WORKLOAD for file in files) else Discoveries([], [], [])


def discover_replacements(codebase: Codebase) -> Iterator[Discovery]:
    """Yield the packages that replaced call sites in several files, and that use no target."""
    edits = list_or_empty(lambda base: base.collect_items(list_api_edits), codebase)
    using = (_get_module(codebase.by_repo[repo], path) for repo, path in codebase.list_remaining_files())
    excluded = {"", *(name.partition(".")[0] for name in using), *sys.stdlib_module_names}
    qualified = (edit for edit in edits if "." in edit.name)
    for package, group in group_by(qualified, lambda edit: edit.name.partition(".")[0]).items():
        api, commit, file_count = group[0].api, group[0].commit, len({edit.path for edit in group})
        if file_count > 1 and package not in {*excluded, *codebase.config.code.replacements}:
            yield Discovery(package, f"replaced {api} and others in {file_count} files, as in {commit:.10}")


def _discover_packages(codebase: Codebase, code: RepositoryAnalysis, found: Discoveries) -> None:
    """Add the imported directories and files that are named after a target, and the packages that layer over them."""
    replacements = code.config.replacements
    modules = {path: _get_module(code, path) for path in code.repository.tree if path.endswith(".py")}
    modules = {path: name for path, name in modules.items() if code.classifier.get_role(path) is Role.WORKLOAD}
    units = _find_backends(code, modules)
    backends = {path for path in modules if path.startswith(tuple(units))}
    adopters = _find_importers(code.repository, replacements) if units else set()

    def find_users(name: str, repository: Repository = code.repository) -> frozenset[File]:
        paths = _find_importers(repository, [name]) - backends
        outside = (path for path in paths if not is_within_module(_get_module(code, path), name))
        return frozenset(File(code.name, path) for path in outside if code.classifier.get_role(path) is Role.WORKLOAD)

    def list_members(package: str) -> set[str]:
        return {path for path, module in modules.items() if is_within_module(module, package)}

    def is_layer(package: str) -> bool:
        count = len((members := list_members(package)) & backends)
        return count >= _MIN_BACKEND_SHARE * len(members) and min(count, len(find_users(package))) >= _MIN_LAYER_FILES

    def find_objection(package: str) -> str:
        """Return the evidence that `package` is the new API, although it has a backend for the old system."""
        if replacements:
            adopting = sorted(list_members(package) & adopters - backends)
            return f"{adopting[0]} imports the replacement" if adopting else ""
        before, after = len(find_users(package, _open_earlier_commit(code))), len(find_users(package))
        return f"its importers rose from {before} to {after}" if before < after else ""

    names = {unit: _get_module(code, f"{unit}__init__.py" if unit.endswith("/") else unit) for unit in units}
    adopted = {unit for unit, paths in units.items() if 2 * len(adopters.intersection(paths)) >= len(paths)}
    names = {unit: name for unit, name in names.items() if not (unit in adopted and find_users(name))}
    layers: dict[str, str] = {}
    for unit, name in names.items():
        if "." in (package := name.rpartition(".")[0]) and is_layer(package) and (objection := find_objection(package)):
            layers[package] = f"keeps {code.uses.by_path[units[unit][0]][0].target} in {name}, and {objection}"
    wrappers: dict[str, Discovery] = {}
    others = code.uses.by_path.keys() & modules.keys()
    for unit, name in names.items():
        paths, use = units[unit], code.uses.by_path[units[unit][0]][0]
        evidence = f"named after {use.target}, and uses it"
        for package in reversed(list_prefixes(name)[:-1]):
            has_replacement = any(is_within_module(other, package) for other in (*replacements, *layers))
            if has_replacement or not is_layer(package) or find_objection(package):
                break
            name, members = package, list_members(package)
            evidence = f"{len(members & backends)} of its {len(members)} modules are a backend for {use.target}"
        # Support code blocks no verdict, so a name alone is too little: its importers must block in its place.
        if (users := find_users(name)) and all(map(str.isidentifier, name.split("."))):
            pattern = escape_path(unit) + ("**" if unit.endswith("/") else "")
            found.support.append(Discovery(pattern, f"named after {use.target}, and uses it"))
            others -= set(paths)
            evidence += f"; imported by {format_count(len(users), 'file')}"
            wrappers[name] = Discovery(name, evidence, SourceLocation(File(code.name, paths[0]), use.line), users)
    found.wrappers.extend(wrappers[name] for name in wrappers if not _is_within_any(name, wrappers.keys() - {name}))
    found.replacements.extend(Discovery(*entry) for entry in layers.items())
    for path in sorted(others):
        # The detected roots treat a namespace package as a directory of scripts, so the default name is tried too.
        default_name = resolve_module(path, code.config.source_roots).name
        if any(_is_within_any(name, (*replacements, *layers)) for name in (modules[path], default_name)):
            found.support.append(Discovery(escape_path(path), "in the replacement: remove its use of the target"))
        elif set(code.config.targets) & set(default_name.split(".")):
            commands = [call.api for call in code.calls.by_path.get(path, ()) if call.kind is CallKind.COMMAND]
            if commands:
                found.support.append(Discovery(escape_path(path), f"named after its target, and runs `{commands[0]}`"))


def _find_backends(code: RepositoryAnalysis, modules: dict[str, str]) -> dict[str, list[str]]:
    """Map each directory or file that is named after a target to its `modules` that use one."""
    targets = code.config.targets
    using = [path for path in code.uses.by_path if path in modules]
    units = group_by(using, lambda path: _find_named_ancestor(path, targets))
    units.pop("", None)
    definitions = scan_definitions(code, {path for path in modules if path.startswith(tuple(units))})
    # A program, or a file whose functions the target or a wrapper decorates, is a job to port, whatever its name.
    sources = {*targets, *(modules[path] for path in using)}
    jobs = []
    for path, entries in definitions.items():
        if any(_is_job(entry, entries, sources - {modules[path]}) for entry in entries):
            jobs.append(path)
    units = {unit: paths for unit, paths in units.items() if 2 * sum(job.startswith(unit) for job in jobs) < len(paths)}
    replacements = code.config.replacements
    return {unit: paths for unit, paths in units.items() if not _is_within_any(modules[paths[0]], replacements)}


def _discover_definitions(codebase: Codebase, found: Discoveries) -> None:
    """Add the functions, classes and objects that expose a target to other files."""
    candidates: dict[str, Discovery] = {}
    definitions: dict[File, list[Definition]] = {}
    extended = extend_codebase(codebase, found)
    for _ in range(_MAX_WRAPPER_DEPTH):
        candidate_count = len(candidates)
        for code in extended.repositories:
            paths = {path for path in code.uses.by_path if code.classifier.get_role(path) is Role.WORKLOAD}
            for path, entries in scan_definitions(code, paths).items():
                definitions[file := File(code.name, path)] = entries
                for entry in entries:
                    if evidence := _explain_wrapper(code, entry, entries, codebase.config.code.targets):
                        location = SourceLocation(file, entry.line)
                        candidates.setdefault(entry.name, Discovery(entry.name, evidence, location))
        if len(candidates) == candidate_count:
            break
        extended = extend_codebase(codebase, found._replace(wrappers=[*found.wrappers, *candidates.values()]))
    callers = [file for file in extended.list_remaining_files() if extended.get_role(file) is not Role.SUPPORT]
    for file, entries in definitions.items():
        has_wrapper = False
        for wrapper in (candidates[entry.name] for entry in entries if entry.name in candidates):
            users = {other for other in callers if any(use.target == wrapper.name for use in extended.get_uses(other))}
            if users := users - {file}:
                has_wrapper = True
                evidence = f"{wrapper.evidence}; used by {format_count(len(users), 'file')}"
                found.wrappers.append(wrapper._replace(evidence=evidence, users=frozenset(users)))
        public = [entry.name for entry in entries if not (entry.is_variable or _PRIVATE_NAME.search(entry.name))]
        # A function that is a wrapper by its name alone may be ported in place, so its file remains to port.
        has_namesake = any(_is_named_after(name.rpartition(".")[2], codebase.config.code.targets) for name in public)
        if has_wrapper and not has_namesake and candidates.keys() >= set(public):
            found.support.append(Discovery(escape_path(file.path), "defines nothing but wrappers"))


def _explain_wrapper(
    code: RepositoryAnalysis, entry: Definition, siblings: list[Definition], named_after: Collection[str]
) -> str:
    """Return the evidence that `entry` is a wrapper, or an empty string."""
    targets, short_name = code.config.targets, entry.name.rpartition(".")[2]
    reads = sorted(_expand_names(entry.reads, siblings))
    api = next((name for name in reads if _is_within_any(name, targets)), None)
    if not api or any(_is_within_any(name, code.config.replacements) for name in reads):
        return ""
    if _is_within_any(entry.name, targets) or not all(map(str.isidentifier, entry.name.split("."))):
        return ""
    namesake = next((name for name in named_after if _is_named_after(short_name, [name])), None)
    if namesake and not _is_job(entry, siblings, targets):
        return f"named after {namesake}, and uses {'it' if api == namesake else api}"
    if entry.is_variable:
        # Only a constructor's result: a function of the target may return plain data.
        constructors = (name for name in entry.forwards if name.rpartition(".")[2][:1].isupper())
        return next((f"an instance of {name}" for name in constructors if _is_within_any(name, targets)), "")
    forwards = any(_is_within_any(name, targets) for name in _expand_names(entry.forwards, siblings, "forwards"))
    return f"a decorator that applies {api}" if forwards and short_name in _list_decorator_names(code) else ""


def _is_job(entry: Definition, siblings: list[Definition], targets: Collection[str]) -> bool:
    decorators = _expand_names(entry.decorators, siblings, "forwards")
    return entry.name.endswith(".__main__") or any(_is_within_any(name, targets) for name in decorators)


def _expand_names(names: Iterable[str], definitions: list[Definition], field: str = "reads") -> set[str]:
    """Return `names`, and all that they reach through `field` of `definitions`."""
    expanded, pending = set(names), {entry.name: getattr(entry, field) for entry in definitions}
    while reached := pending.keys() & {prefix for name in expanded for prefix in list_prefixes(name)}:
        expanded.update(*map(pending.pop, reached))
    return expanded


def scan_definitions(code: RepositoryAnalysis, paths: Collection[str]) -> dict[str, list[Definition]]:
    """Parse `paths` at the reported commit. A file that this Python cannot parse has no definitions."""
    roots = get_source_roots(code.repository)

    def analyze_file(path: str, data: bytes) -> list[Definition]:
        try:
            with warnings.catch_warnings(action="ignore"):
                return list(_find_definitions(ast.parse(data), *resolve_module(path, roots)[:2]))
        except SyntaxError, ValueError, RecursionError, MemoryError:
            return []

    analysis = Analysis("definitions", roots, lambda path: path.endswith(".py"), analyze_file, Definition)
    return code.repository.scan_commit(analysis.restrict_paths(paths)).by_path


def _find_definitions(tree: ast.Module, module: str, package: str) -> Iterator[Definition]:
    nodes: dict[str, ast.stmt] = {}
    for statement in tree.body:
        match statement:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                nodes[name] = statement
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                nodes[name] = statement
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
                nodes["__main__"] = statement
    bindings = {name: f"{module}.{name}" for name in nodes}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = {alias: alias.name if alias.asname else alias.name.partition(".")[0] for alias in node.names}
            bindings |= {alias.asname or name: name for alias, name in names.items()}
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_relative_name("." * node.level + (node.module or ""), package)
            bindings |= {alias.asname or alias.name: f"{origin}.{alias.name}" for alias in node.names}

    def resolve_name(node: ast.AST | None) -> str:
        """Return the qualified name of `node`, up to its first call."""
        match node:
            case ast.Name(id=name):
                return bindings.get(name, "")
            case ast.Call(func=value) | ast.Attribute(value=ast.Call() as value):
                return resolve_name(value)
            case ast.Attribute(value=value, attr=attribute) if owner := resolve_name(value):
                return f"{owner}.{attribute}"
        return ""

    def resolve_names(nodes: Iterable[ast.AST | None]) -> list[str]:
        # `six.wraps` and its like copy a function's metadata, and do not hand the function over.
        return sorted(name for name in set(map(resolve_name, nodes)) if name and not name.endswith(".wraps"))

    for name, statement in nodes.items():
        inner, is_variable = list(ast.walk(statement)), isinstance(statement, ast.Assign | ast.AnnAssign)
        functions = [node for node in inner if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
        callables = {function.name for function in functions}
        callables |= {function.args.args[0].arg for function in functions if function.args.args}
        results = [node.value for node in getattr(statement, "body", ()) if isinstance(node, ast.Return)]
        results += [getattr(statement, "value", None)]
        calls = (node for node in inner if isinstance(node, ast.Call))
        first_names = ((call, getattr(call.args[0], "id", None) if call.args else None) for call in calls)
        forwards = [call.func for call, first_name in first_names if call in results or first_name in callables]
        forwards += [decorator for node in inner[1:] for decorator in getattr(node, "decorator_list", ())]
        decorators = resolve_names(getattr(statement, "decorator_list", ()))
        reads = resolve_names(inner)
        yield Definition(f"{module}.{name}", statement.lineno, is_variable, reads, resolve_names(forwards), decorators)


@memoize
def _list_decorator_names(code: RepositoryAnalysis) -> set[str]:
    def analyze_file(_path: str, data: bytes) -> list[str]:
        return sorted({name.decode() for name in _DECORATOR_NAME.findall(data)})

    findings = code.repository.scan_commit(Analysis("decorators", None, is_python_path, analyze_file, str))
    return {name for names in findings.by_path.values() for name in names}


@memoize
def _open_earlier_commit(code: RepositoryAnalysis) -> Repository:
    timeline = code.repository.timeline
    index = timeline.find_index_before(timeline.times[-1] - _ADOPTION_WINDOW)
    return Repository(code.git, code.config, timeline.commits[index])


@memoize
def _index_importers(repository: Repository) -> dict[str, set[str]]:
    """Map each imported name, and each of its prefixes, to the paths that import it."""
    index: dict[str, set[str]] = {}
    for path, imports in repository.scan_commit(create_import_analysis(get_source_roots(repository))).by_path.items():
        for prefix in {prefix for entry in imports for prefix in list_prefixes(entry.name)}:
            index.setdefault(prefix, set()).add(path)
    return index


def _find_importers(repository: Repository, names: Iterable[str]) -> set[str]:
    return {path for name in names for path in _index_importers(repository).get(name, ())}


def _find_named_ancestor(path: str, targets: Collection[str]) -> str:
    """Return the outermost directory or file of `path` that is named after a target, or an empty string."""
    ancestors = (*list_parent_directories(path), path)
    return next((ancestor for ancestor in ancestors if _is_named_after(PurePosixPath(ancestor).name, targets)), "")


def _is_named_after(name: str, targets: Collection[str]) -> bool:
    words, *phrases = (f" {' '.join(_WORD.findall(text)).lower()} " for text in (name, *targets))
    return any(phrase in words for phrase in phrases)


def _get_module(code: RepositoryAnalysis, path: str) -> str:
    return resolve_module(path, get_source_roots(code.repository)).name


def _is_within_any(name: str, modules: Iterable[str]) -> bool:
    return any(is_within_module(name, module) for module in modules)
