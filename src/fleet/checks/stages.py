"""Each stage's progress, status and files."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from enum import StrEnum
from itertools import groupby
from typing import Annotated, NamedTuple

from fleet.checks.cloud_checks import CLOUD_EVALUATORS
from fleet.checks.code_checks import evaluate_file_check
from fleet.checks.evaluation import CheckResult, CheckSample
from fleet.code.codebase import Codebase, File, FileMixin, SignOffEvent, SourceLocation, TimelinePoint
from fleet.code.frames.calls import summarize_calls
from fleet.config.file import get_day_end, get_day_start
from fleet.config.stages import Check, FileCheck, NothingDangling, SignOff, Stage
from fleet.context import MigrationContext
from fleet.utils.cache import memoize, memoized_property
from fleet.utils.formatting import track_progress
from fleet.utils.reasons import MissingDataError, Reason
from fleet.utils.rows import Row, Unjoined

# The precision of the time of a snapshot or sign-off event.
_TIMING_TOLERANCE = timedelta(days=1)


class NoStages(Reason):
    message = "The config has no stages. Add [[stages]] with checks, as `fleet init` shows."


class CheckDefinition(Reason):
    check: Check

    def __str__(self) -> str:
        values, kind = self.check.model_dump(exclude_defaults=True), self.check.get_kind()
        options = {key: ", ".join(value) if isinstance(value, tuple) else value for key, value in values.items()}
        subject = options.pop(kind)
        prefix = kind if subject is True else f"{kind}: {subject}"
        return " ".join([prefix, *(f"({key} {value})" for key, value in options.items())])


class AwaitingSignOff(Reason):
    by: str | None

    def __str__(self) -> str:
        return f"waiting for {self.by or 'someone'} to sign off"


class SignedOff(Reason):
    by: str
    on: date
    message = "signed off by {by} on {on}"


def _evaluate_sign_off(check: SignOff, context: MigrationContext) -> CheckResult:
    pending_sample = CheckSample(TimelinePoint(datetime.min.replace(tzinfo=UTC)), 1)
    if not (check.on and check.by) or check.on > context.now.date():
        return CheckResult(AwaitingSignOff(check.by), [pending_sample], total=1)
    signed = TimelinePoint(get_day_start(check.on), SignOffEvent(check.by))
    return CheckResult(SignedOff(check.by, check.on), [pending_sample, CheckSample(signed, 0)], total=1)


def evaluate_check(check: Check, context: MigrationContext, since: datetime | None = None) -> CheckResult:
    try:
        if isinstance(check, FileCheck):
            return evaluate_file_check(context.codebase, check=check, since=since)
        if isinstance(check, SignOff):
            return _evaluate_sign_off(check, context)
        return CLOUD_EVALUATORS[type(check)](check, context)
    except MissingDataError as error:
        return CheckResult(error.reason)


class StageState(NamedTuple):
    moment: TimelinePoint
    passes: bool | None


@dataclass
class StageProgress:
    stage: Stage
    results: list[CheckResult]

    @memoized_property
    def states(self) -> list[StageState]:
        """Whether all checks passed, at each moment that has a sample."""
        samples = [(sample, index) for index, result in enumerate(self.results) for sample in result.samples]
        samples.sort(key=lambda pair: pair[0].moment.sort_key)
        remaining_by_check: list[int | None] = [None] * len(self.results)
        states = []
        for moment, simultaneous in groupby(samples, key=lambda pair: pair[0].moment):
            for sample, index in simultaneous:
                remaining_by_check[index] = sample.remaining_count
            is_unknown = None in remaining_by_check and not any(remaining_by_check)
            states.append(StageState(moment, None if is_unknown else not any(remaining_by_check)))
        return states

    @memoized_property
    def transitions(self) -> list[StageState]:
        """The states at which the stage changed between passing and failing. Unknown states are skipped."""
        changes, passed = [], False
        for state in self.states:
            if state.passes is not None and state.passes != passed:
                changes.append(state)
                passed = state.passes
            # A failure on or before `stage.planned` is planned work, not a regression.
            if changes and not passed and self.stage.planned and changes[-1].moment.time.date() <= self.stage.planned:
                changes.clear()
        return changes

    @property
    def is_done(self) -> bool:
        return all(result.passed for result in self.results)

    def find_result(self, *, passed: bool | None) -> CheckResult | None:
        return next((result for result in self.results if result.passed is passed), None)

    @property
    def remaining_files(self) -> set[File]:
        """The files that currently violate a check."""
        return {file for result in self.results for file, is_open in result.files.items() if is_open}

    def was_done_at(self, time: datetime) -> bool:
        earlier = [state for state in self.states if state.moment.time <= time]
        return bool(earlier and earlier[-1].passes)

    def was_failing_at(self, moment: TimelinePoint) -> bool:
        earlier = [state for state in self.states if state.moment.sort_key <= moment.sort_key]
        if not earlier or earlier[-1].passes is not False:
            return False
        later = self.states[len(earlier) :]
        if not (later and later[0].passes) or (moment.commit and later[0].moment.commit):
            return True
        return later[0].moment.time - moment.time >= _TIMING_TOLERANCE


@memoize
def evaluate_stages(context: MigrationContext) -> dict[str, StageProgress]:
    if not (stages := context.config.stages):
        raise MissingDataError(NoStages())
    return {stage.id: _evaluate_stage(stage, context) for stage in track_progress(stages, "Checking stages")}


def _evaluate_stage(stage: Stage, context: MigrationContext) -> StageProgress:
    """`nothing_dangling` reads every file, and its history matters only from when the other checks first passed."""
    other_checks = (check for check in stage.checks if not isinstance(check, NothingDangling))
    results = {check: evaluate_check(check, context) for check in other_checks}
    passing_times = (state.moment.time for state in StageProgress(stage, list(results.values())).states if state.passes)
    since = next(passing_times, datetime.max.replace(tzinfo=UTC)) if results else None
    return StageProgress(stage, [results.get(check) or evaluate_check(check, context, since) for check in stage.checks])


class StageStatus(StrEnum):
    REGRESSED = "regressed"
    IN_PROGRESS = "in_progress"
    READY = "ready"
    BLOCKED = "blocked"
    PARKED = "parked"
    UNKNOWN = "unknown"
    DONE = "done"


class StageRow(Row):
    """A stage, after those that it needs."""

    id: Annotated[str, "Its id."]
    title: Annotated[str, "Its title."]
    status: Annotated[StageStatus, "Its status."]
    done_at: Annotated[datetime | None, "When it finished; null if that was before the start."]
    done_in: Annotated[Reason | None, "The commit, snapshot or sign-off that finished it."]
    passed: Annotated[int, "How many of its checks pass."]
    checks: Annotated[int, "How many it has."]
    progress: Annotated[float | None, "From 0 to 1: how much of what its checks name has gone."]
    needs: Annotated[tuple[str, ...], "The stages that should finish first."]
    waiting_for: Annotated[tuple[str, ...], "Those of them that are still open."]
    finished_before: Annotated[tuple[str, ...], "Those that were still open when it finished."]
    evidence: Annotated[Reason | None, "That of its first check that fails or is unknown; if done, of its largest."]
    parked: Annotated[str | None, "Why the config parks it."]
    owner: Annotated[str | None, "Its owner in the config."]
    regressed_by: Annotated[str | None, "The author of the commit in which it regressed."]
    need_ids: Annotated[tuple[str, ...], "`needs` as a list, since an id may hold a comma.", Unjoined]
    repo: Annotated[str | None, "The repository of the commit that finished it, or of its first failing file."]
    link: Annotated[str | None, "Its link in the config."]
    due: Annotated[datetime | None, "The end of its `due` in the config."]
    overdue: Annotated[bool, "Whether that has passed, and it is not done."]
    calls: Annotated[int | None, "The call sites in the files that it still waits for; null with no repository."]
    apis: Annotated[tuple[str, ...], "The APIs that those use, most used first."]
    location: SourceLocation | None
    """Where its first failing check fails, or else is in doubt."""

    @property
    def is_blocked(self) -> bool:
        return bool(self.parked or self.waiting_for)


class CheckRow(Row):
    """One check of a stage. `passed` is null where its evidence is missing."""

    stage: Annotated[str, "The stage's id."]
    check: Annotated[CheckDefinition, "The check, much as the config has it."]
    passed: Annotated[bool | None, "Whether it passes."]
    evidence: Annotated[Reason, "What it found, or why it cannot tell."]
    gone: Annotated[int | None, "How many files, resources or nodes were removed."]
    total: Annotated[int | None, "Out of how many."]
    path: Annotated[str | None, "The first file that fails, or else is unresolved."]
    line: Annotated[int | None, "Its line."]
    repo: Annotated[str | None, "That file's repository."]


@memoize
def list_stages(context: MigrationContext) -> list[StageRow]:
    return [_build_stage_row(progress, context) for progress in evaluate_stages(context).values()]


def list_checks(context: MigrationContext) -> list[CheckRow]:
    return [
        CheckRow(
            stage=progress.stage.id,
            check=CheckDefinition(check),
            passed=result.passed,
            evidence=result.evidence,
            gone=result.removed_count,
            total=None if result.passed is None else result.total,
            path=result.location.file.path if result.location else None,
            line=result.location.line if result.location else None,
            repo=result.location.file.repo if result.location else None,
        )
        for progress in evaluate_stages(context).values()
        for check, result in zip(progress.stage.checks, progress.results, strict=True)
    ]


def _build_stage_row(progress: StageProgress, context: MigrationContext) -> StageRow:
    stage, results, by_id = progress.stage, progress.results, evaluate_stages(context)
    open_dependencies = tuple(need_id for need_id in stage.needs if not by_id[need_id].is_done)
    status = _get_stage_status(progress, is_blocked=bool(open_dependencies))
    completion = _find_completion_moment(progress, context.codebase)
    blocking = progress.find_result(passed=False) or progress.find_result(passed=None)
    location = blocking.location if blocking else None
    due = get_day_end(stage.due) if stage.due else None
    size = None
    with suppress(MissingDataError):
        size = summarize_calls(context.codebase, progress.remaining_files)
    is_measured = any(result.passed is not None for result in results)
    regression = progress.transitions[-1].moment.commit if status is StageStatus.REGRESSED else None
    repo = location.file.repo if location else None
    return StageRow(
        id=stage.id,
        title=stage.title,
        status=status,
        done_at=completion.time if completion else None,
        done_in=completion.event if completion else None,
        passed=sum(1 for result in results if result.passed),
        checks=len(results),
        progress=sum(result.fraction_done for result in results) / len(results) if is_measured else None,
        needs=stage.needs,
        waiting_for=() if progress.is_done else open_dependencies,
        finished_before=tuple(need for need in stage.needs if completion and by_id[need].was_failing_at(completion)),
        evidence=(blocking or max(results, key=lambda result: result.total or 0)).evidence,
        parked=stage.parked,
        owner=stage.owner,
        regressed_by=context.codebase.get_attribution(regression).author if regression else None,
        need_ids=stage.needs,
        repo=completion.commit.repo if completion and completion.commit else repo,
        link=stage.link,
        due=due,
        overdue=bool(due and due < context.now and not progress.is_done),
        calls=size.calls if size else None,
        apis=size.apis if size else (),
        location=location,
    )


def _get_stage_status(progress: StageProgress, *, is_blocked: bool) -> StageStatus:
    if progress.is_done:
        return StageStatus.DONE
    is_failing = progress.find_result(passed=False) is not None
    if is_failing and progress.transitions:
        return StageStatus.REGRESSED
    if progress.stage.parked:
        return StageStatus.PARKED
    if is_blocked:
        return StageStatus.BLOCKED
    if not is_failing:
        return StageStatus.UNKNOWN
    return StageStatus.IN_PROGRESS if any(result.removed_count for result in progress.results) else StageStatus.READY


def _find_completion_moment(progress: StageProgress, codebase: Codebase) -> TimelinePoint | None:
    if not progress.is_done:
        return None
    moment = progress.transitions[-1].moment
    commit = moment.commit
    # A state that is already present at the first commit of the range has an unknown start time.
    if commit and commit.commit_index == 0 and not codebase.by_repo[commit.repo].repository.starts_at_root_commit:
        return None
    return moment


class StageFileRow(Row, FileMixin):
    """A stage and a file that has failed one of its checks; or, with no stage, a remaining file that none waits for."""

    stage: Annotated[str | None, "The stage's id."]
    path: Annotated[str, "The file, by its latest path."]
    remaining: Annotated[bool, "Whether it still keeps the stage from finishing. Always true where there is no stage."]
    repo: Annotated[str, "Its repository."]


@memoize
def list_stage_files(context: MigrationContext) -> list[StageFileRow]:
    used = context.codebase.collect_items(lambda code: [File(code.name, path) for path in sorted(code.uses.by_path)])
    rows = []
    for stage, progress in evaluate_stages(context).items() if context.config.stages else ():
        remaining = progress.remaining_files
        for file in sorted({file for result in progress.results for file in result.files}):
            rows.append(StageFileRow(stage=stage, path=file.path, remaining=file in remaining, repo=file.repo))
    staged_files = {row.file for row in rows if row.remaining}
    uncovered = [file for file in used if file not in staged_files]
    return rows + [StageFileRow(stage=None, path=file.path, remaining=True, repo=file.repo) for file in uncovered]
