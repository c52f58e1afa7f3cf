"""What deleting a set of files would break, in every repository."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from difflib import get_close_matches
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Annotated

from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase
from fleet.code.references import deletions
from fleet.code.references.kinds import Reference, ReferenceKind
from fleet.code.references.resolver import ReferenceIndex
from fleet.config.options import PathLike
from fleet.errors import FleetError
from fleet.utils.file_kinds import is_changelog
from fleet.utils.paths import collect_parent_directories
from fleet.utils.reasons import Severity
from fleet.utils.rows import Row, group_by

SEVERITY_HELP = "`blocker` imports or runs it, `warning` may load it, and `info` is a doc or setting to edit."


class ImpactRow(Row):
    """A line that deleting the files would break or leave stale."""

    path: Annotated[str, "The referring file."]
    line: Annotated[int | None, "Its line. Null if the row is about the whole file."]
    refers_to: Annotated[str | None, "The deleted file, or the directory of several. Null if `path` could not be read."]
    severity: Annotated[Severity, SEVERITY_HELP]
    text: Annotated[str, "The line's text, or the cause."]
    repo: Annotated[str, "The repository of `path`."]
    how: Annotated[ReferenceKind, "How the line refers to the file."]
    refers_to_repo: Annotated[str, "The repository of `refers_to`."]


def search_repositories(
    codebase: Codebase, origin: RepositoryAnalysis, local: ReferenceIndex
) -> tuple[list[Reference], dict[tuple[str, str], str]]:
    """Extend `local` to the other repositories. Return the references, and the read errors by (repo, path)."""
    references: list[Reference] = []
    errors: dict[tuple[str, str], str] = {}
    for code in codebase.repositories:
        index = local if code is origin else ReferenceIndex(code.repository, local.references, origin.repository)
        found = chain.from_iterable(index.references.values())
        references += (reference._replace(repo=code.name, refers_to_repo=origin.name) for reference in found)
        errors |= {(code.name, path): message for path, message in index.unreadable.items()}
    # A line that runs a module also runs its packages. The module comes first.
    references.sort(key=lambda entry: (entry.sort_key, entry.refers_to.endswith("__init__.py"), entry.refers_to))
    return references, errors


def list_impact(codebase: Codebase, paths: PathLike | Iterable[PathLike]) -> list[ImpactRow]:
    """Return what refers to `paths`, files or directories that are deleted together, in descending severity."""
    if not (names := [paths] if isinstance(paths, str | os.PathLike) else list(paths)):
        raise FleetError("Give at least one file or directory to delete.")
    deleted = {file for name in names for file in _expand_path(codebase, os.fspath(name))}
    references = [_create_warning(omitted.name, ".", str(omitted)) for omitted in codebase.omitted_repositories]
    for code in codebase.repositories:
        references += (_create_warning(code.name, path, "unread submodule") for path in code.repository.submodules)
        if subjects := {path for repo, path in deleted if repo == code.name}:
            found, errors = search_repositories(codebase, code, ReferenceIndex(code.repository, subjects))
            found += (_create_warning(*file, f"cannot be read: {message}") for file, message in errors.items())
            references += (entry for entry in found if (entry.repo, entry.path) not in deleted)
            references += _find_implicit_loads(code, subjects)
    by_line = group_by(sorted(references, key=attrgetter("sort_key")), attrgetter("repo", "path", "line"))
    return [row for group in by_line.values() if not is_changelog(group[0].path) for row in _build_rows(group)]


def _build_rows(same_line: list[Reference]) -> list[ImpactRow]:
    """Return a row for each import. A line that names a directory or a glob is one row, with their directory."""
    first, paths = same_line[0], [entry.refers_to for entry in same_line if not entry.refers_to.endswith("__init__.py")]
    if len(paths) > 1:
        first = first._replace(refers_to=f"{posixpath.commonpath(paths) or '.'}/")
    selected = same_line if first.kind is ReferenceKind.IMPORTS else [first]
    rows = (ImpactRow(**entry.to_columns()) for entry in selected)
    return [replace(row, line=row.line or None, refers_to=row.refers_to or None) for row in rows]


def _create_warning(repo: str, path: str, cause: str) -> Reference:
    return Reference(path, 0, "", ReferenceKind.MAY_NEED, Severity.WARNING, cause, repo)


def _find_implicit_loads(code: RepositoryAnalysis, subjects: set[str]) -> Iterator[Reference]:
    entry_points = deletions.find_entry_points(code.repository, subjects)
    for path in subjects:
        dependents = sorted(set(deletions.list_implicit_dependents(code.repository, path)) - subjects)
        kind = entry_points.get(path)
        causes = [deletions.EntryPoint(kind)] if kind is deletions.EntryPointKind.FOUND_BY_NAME else []
        if cause := next(chain(map(deletions.RequiredByDescendant, dependents), causes), None):
            yield _create_warning(code.name, path, str(cause))._replace(refers_to=path, refers_to_repo=code.name)


def _expand_path(codebase: Codebase, name: str) -> list[tuple[str, str]]:
    """Return the (repo, path) of each file at or below `name`, relative to the working directory or a repository."""
    repositories, location = codebase.repositories, Path(name).parent.resolve() / Path(name).name
    roots = {code: code.git.path.resolve() for code in repositories}
    on_disk = {code: os.path.relpath(location, root) for code, root in roots.items()}
    in_repository = {code: name.removeprefix(f"{code.name}:") for code in repositories}
    for prefixes in (on_disk, in_repository) if name else ():
        files = []
        for code, prefix in zip(prefixes, map(posixpath.normpath, prefixes.values()), strict=True):
            tree = code.repository.tree
            files += [(code.name, path) for path in tree if prefix == "." or f"{path}/".startswith(f"{prefix}/")]
        if len(repos := sorted({repo for repo, _ in files})) > 1:
            raise FleetError(f"`{name}` is in {' and '.join(repos)}. Name one, as in `{repos[0]}:{name}`.")
        if files:
            return files
    known = {path for code in repositories for path in code.repository.tree}
    known |= collect_parent_directories(known)
    same_suffix = sorted(path for path in known if f"/{path}".rstrip("/").endswith(f"/{name.rstrip('/')}"))
    suggestions = same_suffix or get_close_matches(name, known, n=1)
    hint = f"Did you mean `{suggestions[0]}`?" if suggestions else "Check the spelling, and --rev."
    raise FleetError(f"No tracked file matches `{name}` at {repositories[0].repository.head.sha[:10]}. {hint}")
