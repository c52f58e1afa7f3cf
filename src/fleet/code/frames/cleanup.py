"""Mentions that are not uses, and the clean-up list that groups them by kind."""

import re
from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated

from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase, File, FileMixin, SourceLocation
from fleet.code.libraries import create_declaration_analysis, list_installed_locks
from fleet.code.mentions import LOCK_FILE_KINDS, Mention, UnresolvedMention, get_severity
from fleet.python_source.uses import UseKind
from fleet.utils.cache import memoize
from fleet.utils.file_kinds import FileKind, is_changelog, is_fixture_path, is_in_test_directory, may_be_executable
from fleet.utils.formatting import format_count, format_list
from fleet.utils.reasons import Reason, Severity
from fleet.utils.rows import Row, group_by


class MentionRow(Row, FileMixin):
    """A mention that is not a use: in other files, in Python's strings and comments, or an unresolved reference."""

    path: Annotated[str, "The file."]
    line: Annotated[int, "Its line."]
    kind: Annotated[FileKind, "The kind of file or text that contains it."]
    term: Annotated[str, "The target or term."]
    text: Annotated[str, "The line's text."]
    apart: Annotated[bool, "It is in a lock file or an override, which checks ignore."]
    repo: Annotated[str, "The repository."]
    loose: Annotated[bool, "It is an unresolved reference: it could run the target, so the verdict cannot be yes."]
    severity: Annotated[Severity, "`warning` for an unresolved reference, and otherwise `info`."]


@memoize
def list_mentions(codebase: Codebase) -> list[MentionRow]:
    return codebase.collect_items(_build_mention_rows)


def _build_mention_rows(code: RepositoryAnalysis) -> Iterator[MentionRow]:
    """Yield one row per line, except for lines that are already reported as uses."""
    for path in sorted({*code.mentions.by_path, *code.unresolved_mentions.by_path}):
        use_lines = {use.line for use in code.uses.by_path.get(path, ()) if use.kind is not UseKind.MEMBER}
        in_text = [mention for mention in code.mentions.by_path.get(path, ()) if mention.kind is not FileKind.PYTHON]
        by_line: dict[int, Mention | UnresolvedMention] = {}
        for mention in (*code.unresolved_mentions.by_path.get(path, ()), *in_text):
            if isinstance(mention, UnresolvedMention) or mention.line not in use_lines:
                by_line.setdefault(mention.line, mention)
        yield from (_build_mention_row(code, path, by_line[line]) for line in sorted(by_line))


def _build_mention_row(code: RepositoryAnalysis, path: str, mention: Mention | UnresolvedMention) -> MentionRow:
    severity = get_severity(mention, code.classifier.get_role(path))
    return MentionRow(
        repo=code.name,
        path=path,
        line=mention.line,
        kind=mention.kind,
        term=mention.term if isinstance(mention, Mention) else mention.target,
        text=mention.text,
        apart=mention.kind in LOCK_FILE_KINDS,
        loose=severity is Severity.WARNING,
        severity=severity,
    )


@memoize
def list_declarations(codebase: Codebase) -> list[MentionRow]:
    """List the lines that declare a target's package. `pytest-mock` does not declare `mock`."""

    def build_rows(code: RepositoryAnalysis) -> Iterator[MentionRow]:
        packages = [target for target in code.config.targets if "." not in target]
        analysis = create_declaration_analysis(packages, list_installed_locks(code.repository))
        # The mention scan has already read every file, and a declaration is one of its matches.
        paths = {path for path in code.mentions.by_path if not is_fixture_path(path)}
        findings = code.repository.scan_commit(analysis.restrict_paths(paths))
        for path, mentions in sorted(findings.by_path.items()):
            declarations = (mention for mention in mentions if mention.kind is FileKind.DEPENDENCY)
            yield from (_build_mention_row(code, path, mention) for mention in declarations)

    return codebase.collect_items(build_rows)


class CleanupKind(StrEnum):
    DECLARATIONS = "declarations"
    INFRASTRUCTURE = "infrastructure"
    CI = "ci"
    DOCS = "docs"

    @property
    def label(self) -> str:
        return {self.CI: "CI and images", self.DECLARATIONS: "Dependency lists"}.get(self, self.capitalize())


_CLEANUP_KINDS = {
    FileKind.OVERRIDE: CleanupKind.DECLARATIONS,
    **dict.fromkeys((FileKind.CONFIG, FileKind.SHELL), CleanupKind.INFRASTRUCTURE),
    **dict.fromkeys((FileKind.CI, FileKind.IMAGE, FileKind.MAKE), CleanupKind.CI),
    **dict.fromkeys((FileKind.DOCS, FileKind.COMMENT), CleanupKind.DOCS),
}


class CleanupGroup(Reason):
    kind: CleanupKind
    rows: tuple[MentionRow, ...]

    @property
    def files(self) -> list[File]:
        """Sorted by descending mention count."""
        return [file for file, _ in Counter(row.file for row in self.rows).most_common()]

    @property
    def location(self) -> SourceLocation:
        first_file = self.files[0]
        return next(row.location for row in self.rows if row.file == first_file)

    def __str__(self) -> str:
        terms = format_list(f"`{term}`" for term in dict.fromkeys(row.term for row in self.rows))
        return f"{terms} on {self._format_counts()}: {format_list(file.path for file in self.files)}"

    def format_short(self) -> str:
        return f"{self._format_counts()}, starting with `{self.files[0].path}`"

    def _format_counts(self) -> str:
        return f"{format_count(len(self.rows), 'line')} in {format_count(len(self.files), 'file')}"


def list_cleanup_groups(codebase: Codebase) -> list[CleanupGroup]:
    """Group the `info` mentions that a team edits after the port. Changelogs, locks and data files are omitted."""
    declared = {row.location: row for row in list_declarations(codebase)}
    is_service = codebase.settings.is_service_migration
    mentions = (row for row in list_mentions(codebase) if is_service or not _is_plain_word(row))
    rows_by_kind = group_by((row for row in mentions if row.location not in declared), _classify_cleanup)
    rows_by_kind[CleanupKind.DECLARATIONS] = [*declared.values(), *rows_by_kind.get(CleanupKind.DECLARATIONS, ())]
    return [CleanupGroup(kind, tuple(rows)) for kind in CleanupKind if (rows := rows_by_kind.get(kind))]


def _is_plain_word(row: MentionRow) -> bool:
    """A library's name may be an English word, as in "six weeks". In documentation, only code syntax identifies it."""
    name = re.escape(row.term)
    is_code = re.search(rf"(?:[`/]|\b(?:import|from|install) ){name}\b|\b{name}(?:`|\.\w)", row.text)
    return row.kind is FileKind.COMMENT or (row.kind is FileKind.DOCS and not is_code)


def _classify_cleanup(row: MentionRow) -> CleanupKind | None:
    is_data = row.kind is FileKind.CONFIG and (row.path.endswith(".json") or not may_be_executable(row.path))
    is_fixture = is_fixture_path(row.path) or (row.kind is FileKind.DOCS and is_in_test_directory(row.path))
    return None if row.loose or is_data or is_fixture or is_changelog(row.path) else _CLEANUP_KINDS.get(row.kind)
