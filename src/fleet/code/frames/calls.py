"""Call sites and APIs, now and at each commit."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from enum import StrEnum
from typing import Annotated, NamedTuple

from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase, File, FileMixin, merge_mainlines
from fleet.code.equivalents import ApiEdit, find_precedents
from fleet.code.uses import Role
from fleet.config.code import find_equivalent
from fleet.python_source.calls import CallKind
from fleet.utils.cache import memoize
from fleet.utils.formatting import format_count
from fleet.utils.reasons import MissingDataError, Reason, list_or_empty
from fleet.utils.rows import Row, group_by


class CallCommitRow(Row):
    """The start, or a first-parent commit that changed the number of call sites."""

    commit: Annotated[str, "Its hash."]
    date: Annotated[datetime, "Its date."]
    calls: Annotated[int, "The call sites that remained after it, in all the repositories."]
    change: Annotated[int | None, "How many it added, less those that it removed; null at the start."]
    subject: Annotated[str, "Its subject line."]
    repo: Annotated[str, "The repository."]


class CallCountChanged(Reason):
    before: int
    after: int

    def __str__(self) -> str:
        direction = "removed" if self.after < self.before else "added"
        calls = format_count(abs(self.after - self.before), "call site")
        return f"{calls} {direction}, from {self.before:,} to {self.after:,}"


@memoize
def _list_api_totals(codebase: Codebase) -> list[tuple[CallCommitRow, Counter[str]]]:
    """Return the start and each commit that changed an API's count, with the call sites per API after it."""
    changes = dict(codebase.collect_items(lambda code: [(code.name, code.call_history.api_changes)]))
    totals = Counter[str]()
    entries: list[tuple[CallCommitRow, Counter[str]]] = []
    for code, index, is_complete in merge_mainlines(codebase):
        for delta in changes[code.name][index].values():
            totals += delta
        if is_complete and (not entries or totals != entries[-1][1]):
            timeline, repo, calls = code.repository.timeline, code.name, totals.total()
            sha, subject, time = timeline.commits[index].sha, timeline.commits[index].subject, timeline.times[index]
            change = calls - entries[-1][0].calls if entries else None
            row = CallCommitRow(commit=sha, date=time, calls=calls, change=change, subject=subject, repo=repo)
            entries.append((row, totals.copy()))
    return entries


def list_call_history(codebase: Codebase) -> list[CallCommitRow]:
    return [row for row, _ in _list_api_totals(codebase) if row.change != 0]


def get_call_count(codebase: Codebase, time: datetime) -> int | None:
    """Return the call site count at `time`, or None if `time` precedes the history."""
    return next((row.calls for row in reversed(list_call_history(codebase)) if row.date <= time), None)


class ApiCommitRow(Row):
    """The start, or a first-parent commit that changed an API's call site count."""

    api: str
    date: datetime
    commit: str
    calls: int


@memoize
def list_api_history(codebase: Codebase) -> list[ApiCommitRow]:
    """Return rows in commit order. Every API has one at the start, with zero calls if it was first used later."""
    entries = _list_api_totals(codebase)
    rows, latest = [], dict.fromkeys(sorted({api for _, totals in entries for api in totals}), -1)
    for row, totals in entries:
        changed = {api: totals[api] for api in latest if totals[api] != latest[api]}
        rows += [ApiCommitRow(api=api, date=row.date, commit=row.commit, calls=calls) for api, calls in changed.items()]
        latest |= changed
    return rows


class CallRow(Row, FileMixin):
    """A call site: a reference to a target's member, other than an import."""

    path: Annotated[str, "The file."]
    line: Annotated[int, "Its line."]
    api: Annotated[str, "The full name that it uses, up to the first call; or the command, or the pattern's name."]
    how: Annotated[CallKind, "How it uses that."]
    target: Annotated[str, "The target, or the pattern's name."]
    role: Annotated[Role, "The file's role."]
    repo: Annotated[str, "The repository."]
    text: Annotated[str, "The source line, with secrets redacted."]


class Equivalence(StrEnum):
    EQUIVALENT = "equivalent"
    NONE = "none"
    NOT_FILLED_IN = "not_filled_in"


_EQUIVALENCE_BY_VALUE = {None: Equivalence.NOT_FILLED_IN, "": Equivalence.NONE}


class ApiRow(Row):
    """An API of a target, most used first. One that was removed since the start is listed with zero calls."""

    api: Annotated[str, "Its name."]
    calls: Annotated[int, "Its call sites."]
    files: Annotated[int, "The files that they are in."]
    before: Annotated[int | None, "Its call sites one review period earlier; null before the start date."]
    at_start: Annotated[int | None, "Its call sites at the start."]
    equivalent: Annotated[str | None, "Its replacement in `code.equivalents`. Empty if none; null if not filled in."]
    mapping: Annotated[Equivalence, "`none` is design work, and `not_filled_in` is a question that is still open."]
    repo: Annotated[tuple[str, ...], "The repositories that use it."]
    suggested_equivalent: Annotated[str | None, "A suggestion: the name that replaced most of its ported call sites."]
    example_commit: Annotated[str | None, "The commit that best shows it being replaced; null if none has."]
    example: ApiEdit | None


class CallSummary(NamedTuple):
    """The call site count and APIs of a set of files."""

    calls: int
    apis: tuple[str, ...]
    """Sorted by descending call site count."""


@memoize
def list_calls(codebase: Codebase) -> list[CallRow]:
    def build_rows(code: RepositoryAnalysis) -> Iterator[CallRow]:
        for path, calls in sorted(code.calls.by_path.items()):
            role, repo = code.classifier.get_role(path), code.name
            for line, api, how, target, text in calls:
                yield CallRow(path=path, line=line, api=api, how=how, target=target, role=role, repo=repo, text=text)

    return codebase.collect_items(build_rows)


@memoize
def list_apis(codebase: Codebase) -> list[ApiRow]:
    entries = list_or_empty(_list_api_totals, codebase)
    before = next((totals for row, totals in reversed(entries) if row.date <= codebase.period_start), None)
    # An API that was added and removed since the start is included, so that a checklist's command can prove it gone.
    at_start = {api: entries[0][1][api] for _, totals in entries for api in totals} if entries else None
    return build_api_rows(codebase, list_calls(codebase), before, None if at_start is None else Counter(at_start))


def build_api_rows(
    codebase: Codebase, sites: list[CallRow], before: Counter[str] | None = None, at_start: Counter[str] | None = None
) -> list[ApiRow]:
    by_api = group_by(sites, lambda call: call.api)
    try:
        precedents = find_precedents(codebase)
    except MissingDataError:
        precedents = {}
    rows = []
    for api in {*by_api, *(before or ()), *(at_start or ())}:
        calls, equivalent = by_api.get(api, []), find_equivalent(codebase.config.code.equivalents, api)
        suggestion, example = precedents.get(api) or (None, None)
        row = ApiRow(
            api=api,
            calls=len(calls),
            files=len({call.file for call in calls}),
            before=None if before is None else before[api],
            at_start=None if at_start is None else at_start[api],
            equivalent=equivalent,
            mapping=_EQUIVALENCE_BY_VALUE.get(equivalent, Equivalence.EQUIVALENT),
            repo=tuple(dict.fromkeys(call.repo for call in calls)),
            suggested_equivalent=suggestion,
            example_commit=example.commit if example else None,
            example=example,
        )
        rows.append(row)
    return sorted(rows, key=lambda row: (-row.calls, -(row.at_start or 0), row.api))


def summarize_calls(codebase: Codebase, files: Iterable[File]) -> CallSummary:
    by_file = _group_calls_by_file(codebase)
    apis = Counter(call.api for file in files for call in by_file.get(file, ()))
    return CallSummary(apis.total(), tuple(sorted(apis, key=lambda api: (-apis[api], api))))


@memoize
def _group_calls_by_file(codebase: Codebase) -> dict[File, list[CallRow]]:
    return group_by(list_calls(codebase), lambda call: call.file)
