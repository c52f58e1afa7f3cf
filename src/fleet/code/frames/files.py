"""Remaining files, with their tiers, owners, areas and dependents."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import StrEnum
from pathlib import PurePosixPath
from typing import Annotated

from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase, File, FileMixin
from fleet.code.frames.calls import summarize_calls
from fleet.code.owners.ranking import OwnerSource
from fleet.code.uses import Role
from fleet.config.code import DecisionKind, find_equivalent
from fleet.errors import FleetError
from fleet.python_source.scopes import Context
from fleet.python_source.sources import is_python_path
from fleet.python_source.uses import Use, UseKind
from fleet.utils.cache import memoize
from fleet.utils.formatting import format_suggestion
from fleet.utils.reasons import Reason
from fleet.utils.rows import Joined, Row, group_by

_MIN_SHARED_DEPENDENTS = 10
_API_USE_KINDS = (UseKind.IMPORT, UseKind.ATTRIBUTE, UseKind.PATTERN, UseKind.COMMAND, UseKind.FORWARDED)


class Tier(StrEnum):
    ORPHAN = "orphan"
    SWAP = "swap"
    SHARED = "shared"
    LEAF = "leaf"


def _is_lazy_package_init(path: str, uses: list[Use]) -> bool:
    """Whether `path` is an `__init__.py` with only deferred uses, which importing its package does not execute."""
    is_deferred = all(use.context is not Context.MODULE for use in uses if use.kind is not UseKind.PATTERN)
    return path.rpartition("/")[2] == "__init__.py" and is_deferred


def _find_tier(codebase: Codebase, file: File) -> Tier:
    # Only Python files can be orphans, because callers are not searched for in other languages.
    if is_python_path(file.path) and not codebase.import_graph.get_importers(file):
        deletions = codebase.by_repo[file.repo].deletions
        if file.path not in deletions.entry_points and not deletions.is_referenced(file.path):
            return Tier.ORPHAN
    if _has_direct_replacements(codebase, file):
        return Tier.SWAP
    return Tier.SHARED if _is_shared_dependency(codebase, file) else Tier.LEAF


def _has_direct_replacements(codebase: Codebase, file: File) -> bool:
    uses = codebase.get_uses(file)
    if all(use.context is Context.TYPE_ONLY for use in uses):
        return True
    # Patched names, banned words and bare imports are not call sites, but also need an equivalent.
    apis = summarize_calls(codebase, [file]).apis
    names = [*apis, *(use.name for use in uses if not apis or use.kind not in _API_USE_KINDS)]
    return all(find_equivalent(codebase.config.code.equivalents, name) for name in names)


def _is_shared_dependency(codebase: Codebase, file: File) -> bool:
    """Test dependents are ignored. Otherwise every tested file would be shared."""
    if _is_lazy_package_init(file.path, codebase.get_uses(file)):
        return False
    importers = codebase.import_graph.find_dependents(file)
    dependents = [other for other in importers if codebase.get_role(other) is not Role.TEST]
    return len(dependents) >= _MIN_SHARED_DEPENDENTS or any(codebase.get_uses(other) for other in dependents)


class UseRow(Row):
    """A reference to a target, a command that runs it, or a match of a pattern."""

    path: Annotated[str, "The file."]
    line: Annotated[int, "Its line."]
    target: Annotated[str, "The target, the banned word, or the pattern's name."]
    kind: Annotated[UseKind, "How it is used."]
    context: Annotated[Context, "When it is evaluated."]
    name: Annotated[str, "The full name that is used."]
    repo: Annotated[str, "The repository."]


class FileRow(Row, FileMixin):
    """A file with a use: files to port first, and within a role, the most imported first."""

    path: Annotated[str, "The file."]
    area: Annotated[str, "Its area in `code.areas`, or its first two directories."]
    role: Annotated[Role, "`workload` is a file to port, and `support` is a file to delete."]
    owner: Annotated[str, "The first person to ask."]
    codeowners: Annotated[str | None, "Its owners in CODEOWNERS."]
    targets: Annotated[tuple[str, ...], "The targets that it uses."]
    kinds: Annotated[tuple[UseKind, ...], "The kinds of its uses."]
    uses: Annotated[int, "How many uses it has."]
    line: Annotated[int, "The line of its first use."]
    holds_up: Annotated[int, "How many files import it, directly or indirectly."]
    importers: Annotated[int, "How many import it directly."]
    repo: Annotated[str, "The repository."]
    calls: Annotated[int, "Its call sites."]
    apis: Annotated[tuple[str, ...], "The APIs that they use, most used first."]
    decision: Annotated[DecisionKind | None, "What `code.decisions` says about it."]
    link: Annotated[str | None, "Where that was discussed."]
    tier: Annotated[Tier | None, "The kind of port; null unless its role is `workload`."]


class OwnershipRow(Row):
    """A remaining file and a person to ask."""

    path: Annotated[str, "The file."]
    owner: Annotated[str, "The person."]
    rank: Annotated[int, "From 1 to 3."]
    source: Annotated[OwnerSource, "The source of the ranking."]
    evidence: Annotated[Reason, "Why this person, or why nobody can be named."]
    commit: Annotated[str | None, "Their highest-weighted commit to it."]
    repo: Annotated[str, "The repository."]


class OwnerRow(Row):
    """An owner, most files to port first. Each file counts once, so the rows add up."""

    owner: Annotated[str, "The person."]
    files: Annotated[int, "Their remaining files."]
    workload: Annotated[int, "Those to port."]
    support: Annotated[int, "Those to delete."]
    test: Annotated[int, "Those that are tests."]
    repo: Annotated[tuple[str, ...], "The repositories that they are in."]
    calls: Annotated[int, "The call sites in their files."]
    apis: Annotated[tuple[str, ...], "The APIs that those use, most used first."]


class DependentRow(Row):
    """A file with no use of its own that reaches a remaining file through imports, by its shortest chain."""

    path: Annotated[str, "The file."]
    reaches: Annotated[str, "The nearest remaining file."]
    depth: Annotated[int, "How many imports away that is."]
    chain: Annotated[tuple[str, ...], "Each file on the way.", Joined(" -> ")]
    repo: Annotated[str, "The repository."]
    reaches_repo: Annotated[str, "The repository of the file that it reaches."]


def list_uses(codebase: Codebase) -> list[UseRow]:
    return [
        UseRow(repo=code.name, path=path, line=line, target=target, kind=kind, context=context, name=name)
        for code in codebase.repositories
        for path, uses in sorted(code.uses.by_path.items())
        for line, target, kind, context, name in uses
    ]


@memoize
def list_files(codebase: Codebase) -> list[FileRow]:
    def get_sort_key(row: FileRow) -> tuple[int, tuple[int, int], str]:
        is_lazy = _is_lazy_package_init(row.path, codebase.get_uses(row.file))
        # Files in an import cycle have the same dependents, so the direct importer count breaks the tie.
        return list(Role).index(row.role), (0, 0) if is_lazy else (-row.holds_up, -row.importers), row.path

    return sorted((row for code in codebase.repositories for row in _build_file_rows(code, codebase)), key=get_sort_key)


@memoize
def list_ownership(codebase: Codebase) -> list[OwnershipRow]:
    return codebase.collect_items(
        lambda code: (
            OwnershipRow(repo=code.name, path=path, owner=name, rank=rank, source=source, evidence=reason, commit=sha)
            for path, owners in sorted(code.owners.items())
            for rank, (name, source, reason, sha) in enumerate(owners, 1)
        )
    )


def list_owners(codebase: Codebase) -> list[OwnerRow]:
    primary_owners = {File(row.repo, row.path): row.owner for row in list_ownership(codebase) if row.rank == 1}
    return aggregate_owners(codebase, primary_owners)


def aggregate_owners(codebase: Codebase, owners: dict[File, str]) -> list[OwnerRow]:
    rows = []
    for owner, files in group_by(owners, owners.__getitem__).items():
        roles, size = Counter(map(codebase.get_role, files)), summarize_calls(codebase, files)
        row = OwnerRow(
            owner=owner,
            files=len(files),
            workload=roles[Role.WORKLOAD],
            support=roles[Role.SUPPORT],
            test=roles[Role.TEST],
            repo=tuple(dict.fromkeys(file.repo for file in files)),
            calls=size.calls,
            apis=size.apis,
        )
        rows.append(row)
    return sorted(rows, key=lambda row: (-row.workload, -row.files, row.owner))


def list_dependents(codebase: Codebase) -> list[DependentRow]:
    return build_dependent_rows(codebase, codebase.list_remaining_files())


def build_dependent_rows(codebase: Codebase, files: Iterable[File]) -> list[DependentRow]:
    rows = []
    for chain in codebase.import_graph.find_chains(files):
        (repo, path), end = chain[0], chain[-1]
        paths, depth = tuple(file.path for file in chain), len(chain) - 1
        row = DependentRow(repo=repo, path=path, reaches=end.path, depth=depth, chain=paths, reaches_repo=end.repo)
        rows.append(row)
    return rows


def count_roles(codebase: Codebase) -> Counter[Role]:
    """Count the remaining files per role, without computing owners."""
    return Counter(map(codebase.get_role, codebase.list_remaining_files()))


def _build_file_rows(code: RepositoryAnalysis, codebase: Codebase) -> Iterator[FileRow]:
    graph = codebase.import_graph
    for path, uses in code.uses.by_path.items():
        file, decision = File(code.name, path), code.decisions.get_decision(path)
        size = summarize_calls(codebase, [file])
        yield FileRow(
            repo=code.name,
            path=path,
            area=code.classifier.get_area(path),
            role=code.classifier.get_role(path),
            owner=code.owners[path][0].name,
            codeowners=code.codeowners.get_owners(path),
            targets=tuple(sorted({use.target for use in uses})),
            kinds=tuple(sorted({use.kind for use in uses})),
            uses=len(uses),
            line=uses[0].line,
            holds_up=len(graph.find_dependents(file)),
            importers=graph.count_importers(file),
            calls=size.calls,
            apis=size.apis,
            decision=decision.decision if decision else None,
            link=decision.link if decision else None,
            tier=_find_tier(codebase, file) if codebase.get_role(file) is Role.WORKLOAD else None,
        )


def list_path_dependents(codebase: Codebase, path_argument: str, repo: str | None = None) -> list[DependentRow]:
    """List the importers nearest first. Unlike the `dependents` frame, this includes every transitive importer."""
    if not (files := [file for file in find_files(codebase, path_argument, repo) if is_python_path(file.path)]):
        raise FleetError(f"`{path_argument}` is not Python, and imports are followed only in Python. See `references`.")
    return build_dependent_rows(codebase, files)


def find_files(codebase: Codebase, path_argument: str, repo: str | None = None) -> list[File]:
    """Raise FleetError if `path_argument` matches no file or directory, rather than return an empty result."""
    if not (repositories := [code for code in codebase.repositories if repo in (None, code.name)]):
        names = [code.name for code in codebase.repositories]
        raise FleetError(f"No repository called `{repo}` was read. {format_suggestion(str(repo), names)}")
    query = posixpath.normpath(path_argument).strip("/")
    files = [File(code.name, path) for code in repositories for path in code.repository.tree]
    if matching_files := [file for file in files if f"{file.path}/".startswith(f"{query}/")]:
        return matching_files
    directories = {str(directory) for file in files for directory in PurePosixPath(file.path).parents[:-1]}
    paths = sorted(directories | {file.path for file in files})
    suggestion = format_suggestion(query, [path for path in paths if path.endswith(f"/{query}")] or paths)
    raise FleetError(f"There is no file or directory `{path_argument}` at the reported commit. {suggestion}")


class AreaRow(Row):
    """An area that has remaining files, most files to port first. Each file counts once, so the rows add up."""

    area: Annotated[str, "The area."]
    files: Annotated[int, "Its remaining files."]
    workload: Annotated[int, "Those to port, except tests."]
    calls: Annotated[int, "Their call sites."]
    apis: Annotated[tuple[str, ...], "The APIs that they use, most used first."]
    owners: Annotated[tuple[str, ...], "Their owners, whoever has most first."]
    repo: Annotated[tuple[str, ...], "The repositories that they are in."]


def list_areas(codebase: Codebase) -> list[AreaRow]:
    return aggregate_areas(codebase, list_files(codebase))


def aggregate_areas(codebase: Codebase, remaining: list[FileRow]) -> list[AreaRow]:
    rows = []
    for area, files in group_by(remaining, lambda row: row.area).items():
        calls, apis = summarize_calls(codebase, [row.file for row in files])
        workload = sum(row.role is Role.WORKLOAD for row in files)
        owners = tuple(owner for owner, _ in Counter(row.owner for row in files).most_common())
        repos = tuple(dict.fromkeys(row.repo for row in files))
        row = AreaRow(area=area, files=len(files), workload=workload, calls=calls, apis=apis, owners=owners, repo=repos)
        rows.append(row)
    return sorted(rows, key=lambda row: (-row.workload, -row.calls, row.area))


class AliasRow(Row):
    """A name on commits that is taken for another person's, through `.mailmap` or a shared address."""

    owner: Annotated[str, "The person, as every frame names them."]
    alias: Annotated[str, "The other name."]


def list_aliases(codebase: Codebase) -> list[AliasRow]:
    aliases = codebase.get_identity_resolver().aliases
    return [AliasRow(owner=person, alias=alias) for person in sorted(aliases) for alias in sorted(aliases[person])]
