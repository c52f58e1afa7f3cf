"""Remaining files over time, and the rate of progress."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import replace
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Annotated, Any

from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase, FileMixin, merge_mainlines
from fleet.code.frames.calls import get_call_count
from fleet.code.history import ADDITION_KINDS, TransitionKind
from fleet.code.uses import Role
from fleet.config.file import get_day_end
from fleet.git.timeline import ShallowClone, to_datetime
from fleet.utils.cache import memoize
from fleet.utils.formatting import format_count
from fleet.utils.reasons import MissingDataError
from fleet.utils.rows import Row, group_by

_WEEK = timedelta(days=7)
_PACE_WINDOW = 4 * _WEEK
_MIN_WEEKLY_RATE = 0.5
_TRANSITION_KIND_HELP = "`excluded` left the scan, `unsettled` kept an unresolved reference, and `moved` was merged."
_SUMMED_COLUMNS = ("files", "workload", "support", "test", "unread")


class CommitRow(Row):
    """A first-parent commit, with the files that remained after it in all the repositories."""

    commit: Annotated[str, "Its hash."]
    date: Annotated[datetime, "The committer's, unless that is out of order."]
    files: Annotated[int, "Files with a use."]
    added: Annotated[int, "Files that it made remaining."]
    removed: Annotated[int, "Files that it ported, deleted or moved out of the scan."]
    workload: Annotated[int, "Remaining files to port."]
    support: Annotated[int, "Remaining files that are the old system's own."]
    test: Annotated[int, "Remaining tests."]
    unread: Annotated[int, "Source files that could not be read."]
    subject: Annotated[str, "Its subject line."]
    repo: Annotated[str, "The repository."]


class AreaHistoryRow(Row):
    """An area's remaining files, at the start and at each commit that changed any area's."""

    commit: Annotated[str, "The commit's hash."]
    date: Annotated[datetime, "Its date."]
    area: Annotated[str, "The area."]
    files: Annotated[int, "Its files with a use."]
    repo: Annotated[str, "The repository."]


class TransitionRow(Row, FileMixin):
    """A file that was added, ported or deleted since the start. A rename is none of these."""

    date: Annotated[datetime, "The commit's date."]
    kind: Annotated[TransitionKind, _TRANSITION_KIND_HELP]
    path: Annotated[str, "The file."]
    role: Annotated[Role, "Its role."]
    commit: Annotated[str, "The first-parent commit."]
    pr: Annotated[int | None, "Its pull request."]
    author: Annotated[str, "Its author."]
    title: Annotated[str, "Its subject line."]
    repo: Annotated[str, "The repository."]

    @property
    def is_completion(self) -> bool:
        return self.kind in (TransitionKind.PORTED, TransitionKind.DELETED)


@memoize
def list_history(codebase: Codebase) -> list[CommitRow]:
    rows_by_repo = group_by(codebase.collect_items(_build_commit_rows), lambda row: row.repo)
    latest: dict[str, CommitRow] = {}
    rows = []
    for entry in merge_mainlines(codebase):
        latest[entry.code.name] = rows_by_repo[entry.code.name][entry.commit_index]
        if entry.is_complete:
            totals: dict[str, Any] = {key: sum(getattr(row, key) for row in latest.values()) for key in _SUMMED_COLUMNS}
            rows.append(replace(latest[entry.code.name], **totals))
    return rows


def list_area_history(codebase: Codebase) -> list[AreaHistoryRow]:
    return sorted(codebase.collect_items(_build_area_history_rows), key=lambda row: row.date)


def list_transitions(codebase: Codebase) -> list[TransitionRow]:
    if not (rows := sorted(codebase.collect_items(_build_transition_rows), key=lambda row: row.date)):
        require_complete_history(codebase)
    return rows


def find_commit_row(codebase: Codebase, time: datetime) -> CommitRow | None:
    return next((row for row in reversed(list_history(codebase)) if row.date <= time), None)


def require_complete_history(codebase: Codebase) -> None:
    """Raise if a shallow clone truncates the history, because an empty result would then be inconclusive."""
    if codebase.by_repo and any(code.repository.is_history_truncated for code in codebase.repositories):
        raise MissingDataError(ShallowClone())


def _build_commit_rows(code: RepositoryAnalysis) -> Iterator[CommitRow]:
    history, transitions = code.history, code.transition_history.transitions
    added = Counter(transition.commit_index for transition in transitions if transition.kind in ADDITION_KINDS)
    removed = Counter(transition.commit_index for transition in transitions if transition.kind not in ADDITION_KINDS)
    unread_after = {index: len(state.read_errors) for index, state in history.target_history.iter_states()}
    unread = 0
    for commit_index, commit in enumerate(history.timeline.commits):
        roles = history.role_counts[commit_index]
        unread = unread_after.get(commit_index, unread)
        yield CommitRow(
            repo=code.name,
            commit=commit.sha,
            date=to_datetime(commit.time),
            files=roles.total(),
            added=added[commit_index],
            removed=removed[commit_index],
            workload=roles[Role.WORKLOAD],
            support=roles[Role.SUPPORT],
            test=roles[Role.TEST],
            unread=unread,
            subject=commit.subject,
        )


def _build_area_history_rows(code: RepositoryAnalysis) -> Iterator[AreaHistoryRow]:
    deltas, get_area = code.history.path_deltas, code.classifier.get_area
    areas = Counter({get_area(path): 0 for delta in deltas.values() for path in sorted(delta.added_paths)})
    for commit_index in sorted({0, *deltas}):
        if delta := deltas.get(commit_index):
            areas.update(map(get_area, delta.added_paths))
            areas.subtract(map(get_area, delta.removed_paths))
        commit = code.history.timeline.commits[commit_index]
        time = to_datetime(commit.time)
        for area, files in areas.items():
            yield AreaHistoryRow(repo=code.name, commit=commit.sha, date=time, area=area, files=files)


def _build_transition_rows(code: RepositoryAnalysis) -> Iterator[TransitionRow]:
    for transition in code.transition_history.transitions:
        commit = code.history.timeline.commits[transition.commit_index]
        attribution = code.attributions.get_attribution(transition.commit_index)
        yield TransitionRow(
            repo=code.name,
            date=to_datetime(commit.time),
            kind=transition.kind,
            path=transition.path,
            role=transition.role,
            commit=commit.sha,
            pr=attribution.pr,
            author=attribution.author,
            title=commit.subject,
        )


class PaceMetric(StrEnum):
    WORKLOAD = "workload"
    FILES = "files"
    CALLS = "calls"


class PaceRow(Row):
    """Files to port, all files or call sites: the net number cleared each week lately, and what `due` needs."""

    measure: Annotated[PaceMetric, "What is counted."]
    remaining: Annotated[int, "How many are left."]
    recent_per_week: Annotated[float | None, "The net fall each week, over up to 28 days."]
    needed_per_week: Annotated[float | None, "What finishing by `due` needs; null once it has passed."]
    since: Annotated[datetime, "The start of the recent period."]
    due: Annotated[datetime | None, "The end of the config's `due`."]


def list_pace(codebase: Codebase) -> list[PaceRow]:
    """No completion date is extrapolated, because real migrations do not progress linearly."""
    history = list_history(codebase)
    latest = _get_pace_counts(codebase, history[-1])
    since = max(codebase.now - _PACE_WINDOW, codebase.repositories[0].repository.timeline.start, history[0].date)
    baseline_commit = find_commit_row(codebase, since)
    baseline = _get_pace_counts(codebase, baseline_commit) if baseline_commit else None
    weeks_measured = (codebase.now - since) / _WEEK
    due = get_day_end(codebase.config.due) if codebase.config.due else None
    weeks_left = (due - codebase.now) / _WEEK if due else 0
    return [
        PaceRow(
            measure=measure,
            remaining=count,
            recent_per_week=(baseline[measure] - count) / weeks_measured if baseline and weeks_measured > 0 else None,
            needed_per_week=count / weeks_left if weeks_left > 0 else None,
            since=since,
            due=due,
        )
        for measure, count in latest.items()
    ]


def _get_pace_counts(codebase: Codebase, commit: CommitRow) -> dict[PaceMetric, int]:
    calls = get_call_count(codebase, commit.date)
    assert calls is not None, "the file history and the call history start at the same commit"
    to_port = sum(getattr(commit, role) for role in codebase.roles_to_port)
    return {PaceMetric.WORKLOAD: to_port, PaceMetric.FILES: commit.files, PaceMetric.CALLS: calls}


_RATE_SUBJECTS = {PaceMetric.WORKLOAD: "files to port", PaceMetric.CALLS: "call sites"}
_RATE_UNIT_NOUNS = {PaceMetric.WORKLOAD: "file", PaceMetric.CALLS: "call site"}


def format_progress_rate(paces: Sequence[PaceRow]) -> str | None:
    """Format the rate in workload files and call sites, and the rate that the due date requires, if any."""
    if not (unfinished := [pace for pace in paces if pace.measure in _RATE_UNIT_NOUNS and pace.remaining]):
        return None
    rates = {_RATE_SUBJECTS[pace.measure]: pace.recent_per_week for pace in unfinished}
    clauses = [f"{noun} have {_format_decrease(rate)}" for noun, rate in rates.items() if rate is not None]
    recent = f"Since {unfinished[0].since:%Y-%m-%d}, {', and '.join(clauses)}, on average." if clauses else None
    return " ".join(filter(None, [recent, format_required_rate(unfinished[0])])) or None


def _format_decrease(rate: float) -> str:
    return f"{'fallen' if rate > 0 else 'risen'} by {_format_weekly_rate(abs(rate))}" if rate else "not fallen"


def format_required_rate(pace: PaceRow) -> str | None:
    if not pace.due:
        return None
    if pace.needed_per_week is None:
        return f"The due date, {pace.due:%Y-%m-%d}, has passed."
    remaining = format_count(pace.remaining, _RATE_UNIT_NOUNS[pace.measure])
    if pace.needed_per_week > pace.remaining:
        return f"{remaining} must go by {pace.due:%Y-%m-%d}, which is less than a week away."
    return f"Clearing {remaining} by {pace.due:%Y-%m-%d} needs {_format_weekly_rate(pace.needed_per_week)}."


def _format_weekly_rate(rate: float) -> str:
    return f"one every {round(1 / rate):,} weeks" if rate < _MIN_WEEKLY_RATE else f"{rate:,.1f} a week"
