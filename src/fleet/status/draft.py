"""A first plan, drafted from the repositories."""

import builtins
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase, File
from fleet.code.discovery import scan_definitions
from fleet.code.frames.calls import CallRow, list_apis, list_calls, summarize_calls
from fleet.code.libraries import create_declaration_analysis
from fleet.code.uses import Role
from fleet.config.code import find_equivalent
from fleet.config.stages import Unused
from fleet.git.source_roots import get_source_roots
from fleet.python_source.calls import CallKind
from fleet.python_source.imports import is_within_module
from fleet.python_source.sources import resolve_module
from fleet.python_source.uses import UseKind, get_last_component
from fleet.utils.file_kinds import FileKind
from fleet.utils.formatting import format_list, make_slug
from fleet.utils.paths import build_covering_patterns
from fleet.utils.rows import group_by

_MAX_SWAP_STAGES = 4
_MAX_AREA_STAGES = 7
# APIs that set up the whole process, such as `eventlet.monkey_patch` and `ray.init`.
_MONKEY_PATCH_API = re.compile(r"monkey[._]?patch(?!ed)")
_SETUP_API = re.compile(r"\.(?:init|initialize|install|setup)$")


class DraftStageKind(StrEnum):
    """The purpose of a drafted stage, in merge order. The value is the prefix of the stage id."""

    SWAP = "swap"
    PORT = "port"
    TESTS = "tests"
    SUPPORT = "support"
    WRAPPER = "delete"
    STARTUP = "startup"
    DROP = "drop"


_STAGE_TITLES = {
    DraftStageKind.SWAP: "Replace {}",
    DraftStageKind.PORT: "Port {}",
    DraftStageKind.TESTS: "Port the tests",
    DraftStageKind.SUPPORT: "Delete the code that only runs {}",
    DraftStageKind.WRAPPER: "Delete {}",
    DraftStageKind.STARTUP: "Remove the start-up code",
    DraftStageKind.DROP: "Drop the dependency",
}


class DraftStage(NamedTuple):
    kind: DraftStageKind
    checks: tuple[Unused, ...]
    files: tuple[File, ...] = ()
    call_count: int = 0
    subjects: tuple[str, ...] = ()
    """The APIs, areas, wrappers or system that the stage is about. For the last stage, the dependencies to remove."""
    id: str = ""
    needs: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        if self.kind is DraftStageKind.DROP and not self.subjects:
            return "Make sure that no use is left"
        return _STAGE_TITLES[self.kind].format(format_list(self.subjects, 2))


def build_draft_stages(codebase: Codebase) -> list[DraftStage]:
    """Assign each remaining file to one stage, besides the swaps. A stage kind with no files produces no stage."""
    remaining = sorted(codebase.list_remaining_files())
    wrappers = {file: names for file in remaining if (names := _list_defined_targets(codebase, file))}
    by_kind = group_by(remaining, lambda file: _get_stage_kind(codebase, file, wrappers))
    swaps = _find_swaps(codebase, {*by_kind.get(DraftStageKind.PORT, ()), *by_kind.get(DraftStageKind.TESTS, ())})
    drafts = []
    for calls in swaps:
        files, apis = sorted(_collect_files(calls)), tuple(dict.fromkeys(call.api for call in calls))
        checks = tuple(check.model_copy(update={"unused": apis}) for check in _build_checks(codebase, files))
        drafts.append(DraftStage(DraftStageKind.SWAP, checks, tuple(files), len(calls), apis))
    swapped = {call for calls in swaps for call in calls}
    finished = _collect_files(swapped) - _collect_files(set(list_calls(codebase)) - swapped)
    for kind in DraftStageKind:
        files = [file for file in by_kind.get(kind, ()) if file not in finished]
        for subjects, group in _group_files(codebase, kind, files, wrappers).items():
            checks = tuple(_build_checks(codebase, group))
            drafts.append(DraftStage(kind, checks, tuple(group), summarize_calls(codebase, group).calls, subjects))
    packages = tuple(dict.fromkeys(codebase.collect_items(_list_declared_targets)))
    if remaining or packages:
        # This check has no path filter, so it also covers files that start using a target later.
        checks = (Unused.model_construct(unused=_list_used_names(codebase, remaining)),) if remaining else ()
        drafts.append(DraftStage(DraftStageKind.DROP, checks, subjects=packages))
    stages: list[DraftStage] = []
    while drafts:
        # A wrapper is deleted after the stages that use it. In a cycle, the first stage goes first.
        free = (draft for draft in drafts[:-1] if not any(_uses_wrapper(other, draft) for other in drafts[:-1]))
        draft = next(free, drafts[0])
        drafts.remove(draft)
        needs = _find_prerequisites(draft, stages)
        stages.append(draft._replace(id=_generate_stage_id(draft, stages), needs=needs))
    return stages


def _list_defined_targets(codebase: Codebase, file: File) -> tuple[str, ...]:
    """Return the targets that contain the module of `file`, or that it defines."""
    module = resolve_module(file.path, get_source_roots(codebase.by_repo[file.repo].repository)).name
    targets = codebase.config.code.targets
    return tuple(name for name in targets if is_within_module(module, name) or name.rpartition(".")[0] == module)


def _get_stage_kind(codebase: Codebase, file: File, wrappers: Collection[File]) -> DraftStageKind:
    if file in wrappers:
        return DraftStageKind.WRAPPER
    if (role := codebase.get_role(file)) is not Role.WORKLOAD:
        return DraftStageKind.TESTS if role is Role.TEST else DraftStageKind.SUPPORT
    apis = summarize_calls(codebase, [file]).apis
    # A file that initializes the target and then uses it is an ordinary job.
    is_startup = any(map(_MONKEY_PATCH_API.search, apis)) or (bool(apis) and all(map(_SETUP_API.search, apis)))
    return DraftStageKind.STARTUP if is_startup else DraftStageKind.PORT


def _find_swaps(codebase: Codebase, files: set[File]) -> list[list[CallRow]]:
    """Group the call sites in `files` of each API that several files use and that has a likely equivalent."""
    code, namesakes = codebase.config.code, _list_alternative_names(codebase, files)
    suggested = {row.api for row in list_apis(codebase) if row.suggested_equivalent}

    def has_equivalent(call: CallRow) -> bool:
        if call.how in (CallKind.COMMAND, CallKind.PATTERN) or call.api in code.targets:
            return False
        if (equivalent := find_equivalent(code.equivalents, call.api)) is not None:
            return bool(equivalent)
        return call.api in suggested or get_last_component(call.api) in namesakes

    # A check on one API cannot see a call through a function that returns the target.
    direct = {file for file in files if all(use.kind is not UseKind.FORWARDED for use in codebase.get_uses(file))}
    calls = (call for call in list_calls(codebase) if call.file in direct and has_equivalent(call))
    groups = group_by(calls, lambda call: get_last_component(call.api)).values()
    swaps: list[list[CallRow]] = []
    for group in sorted(groups, key=lambda group: -len(_collect_files(group))):
        if len(group_files := _collect_files(group)) > 1:
            # APIs that are used only together are replaced in one change.
            if covering := next((swap for swap in swaps if group_files <= _collect_files(swap)), None):
                covering += group
            else:
                swaps.append(group)
    return swaps[:_MAX_SWAP_STAGES]


def _collect_files(calls: Iterable[CallRow]) -> set[File]:
    return {call.file for call in calls}


def _list_alternative_names(codebase: Codebase, files: set[File]) -> set[str]:
    """Return the builtins, and the members of the standard library and the replacements that the code already uses."""
    names = set(vars(builtins))
    for code in codebase.repositories:
        definitions = scan_definitions(code, {file.path for file in files if file.repo == code.name})
        reads = {name for entries in definitions.values() for entry in entries for name in entry.reads}
        names.update(get_last_component(name) for name in reads if name.rpartition(".")[0] in sys.stdlib_module_names)
        imported = {entry.name for entries in code.imports.findings.by_path.values() for entry in entries}
        # A method, such as `Client.remote`, is no alternative to a function of the same name.
        members = {name for name in reads if name.rpartition(".")[0].islower()}
        names.update(map(get_last_component, filter(code.imports.is_replacement, imported | members)))
    return names


def _group_files(
    codebase: Codebase, kind: DraftStageKind, files: list[File], wrappers: dict[File, tuple[str, ...]]
) -> dict[tuple[str, ...], list[File]]:
    """Return the files of each stage of `kind`, by subjects. The smallest areas share a stage."""
    if kind is DraftStageKind.SUPPORT:
        return {(codebase.settings.old_system_name,): files} if files else {}
    if kind is not DraftStageKind.PORT:
        return group_by(files, lambda file: wrappers.get(file, ()))
    by_area = group_by(files, codebase.get_area)
    ranked = sorted(by_area, key=lambda area: -summarize_calls(codebase, by_area[area]).calls)
    groups = [*((area,) for area in ranked[: _MAX_AREA_STAGES - 1]), tuple(ranked[_MAX_AREA_STAGES - 1 :])]
    return {areas: [file for area in areas for file in by_area[area]] for areas in groups if areas}


def _generate_stage_id(stage: DraftStage, earlier_stages: list[DraftStage]) -> str:
    match stage.kind, stage.subjects:
        case DraftStageKind.PORT, [area, *others]:
            name = f"port-{'elsewhere' if others else make_slug(area)}"
        case DraftStageKind.SWAP | DraftStageKind.WRAPPER, [subject, *_]:
            name = f"{stage.kind}-{make_slug(get_last_component(subject))}"
        case _:
            name = stage.kind.value
    # A slug never contains `--`, so the numbered id is unique.
    return f"{name}--{len(earlier_stages)}" if any(other.id == name for other in earlier_stages) else name


def _uses_wrapper(user: DraftStage, stage: DraftStage) -> bool:
    """Whether `user` removes a use of a wrapper that `stage` deletes."""
    if stage.kind is not DraftStageKind.WRAPPER or user == stage:
        return False
    names = (name for check in user.checks for name in check.unused)
    return any(is_within_module(name, wrapper) for name in names for wrapper in stage.subjects)


def _find_prerequisites(stage: DraftStage, earlier_stages: list[DraftStage]) -> tuple[str, ...]:
    """Return the ids of the stages without which `stage` cannot finish, omitting those that another implies."""
    needs = [other for other in earlier_stages if stage.kind is DraftStageKind.DROP or _uses_wrapper(other, stage)]
    if stage.kind in (DraftStageKind.SUPPORT, DraftStageKind.STARTUP):
        # Code that runs the old system must stay while any job does.
        needs = [other for other in earlier_stages if other.kind in (DraftStageKind.SWAP, DraftStageKind.PORT)]
    implied = {stage_id for other in needs for stage_id in other.needs}
    return tuple(other.id for other in needs if other.id not in implied)


def _build_checks(codebase: Codebase, files: list[File]) -> Iterator[Unused]:
    for repo, group in group_by(files, lambda file: file.repo).items():
        patterns = build_covering_patterns([file.path for file in group], all_paths=codebase.by_repo[repo].uses.by_path)
        names, repo_name = _list_used_names(codebase, group), repo if codebase.has_several_repositories else None
        yield Unused.model_construct(unused=names, under=tuple(patterns), repo=repo_name)


def _list_used_names(codebase: Codebase, files: Iterable[File]) -> tuple[str, ...]:
    """List only the names that `files` use: a check on a name that was never used cannot pass."""
    used = {use.target for file in files for use in codebase.get_uses(file)}
    return tuple(name for name in codebase.config.code.search_names if name in used)


def _list_declared_targets(code: RepositoryAnalysis) -> list[str]:
    """Dotted targets are skipped, because the rest of their package may still be needed."""
    packages = [target for target in code.config.targets if "." not in target]
    by_path = code.repository.scan_commit(create_declaration_analysis(packages)).by_path
    declared = {mention.term for path in by_path for mention in by_path[path] if mention.kind is FileKind.DEPENDENCY}
    return [package for package in packages if package in declared]
