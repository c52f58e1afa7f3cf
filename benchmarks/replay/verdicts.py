"""Compare the verdict and the remaining files with the files that use the target."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date

from benchmarks.replay.cases import Case, Checkpoint
from benchmarks.replay.product import read_rows
from benchmarks.replay.scores import Ratio, Score, score_assertion, score_sets
from benchmarks.replay.truth import find_using_files

CODE_COLUMNS = ("code_answer", "code_done_at", "code_done_in")


@dataclass(frozen=True, kw_only=True)
class ExpectedVerdict(Checkpoint):
    answer: str
    reason_contains: str = ""


@dataclass(frozen=True, kw_only=True)
class ExpectedCompletion(Checkpoint):
    earliest: date
    latest: date


def check_verdicts(case: Case) -> Iterator[Score]:
    """Score the answer and the `files` frame. An `unknown` answer lowers recall but not precision."""
    for expected in case.parse_entries("verdicts", ExpectedVerdict):
        using_files = find_using_files(case, expected.rev)
        if expected.answer != ("no" if using_files else "yes"):
            raise ValueError(f"answer {expected.answer!r} at {expected.rev} contradicts {len(using_files)} using files")
        verdict = read_rows(case, expected, "verdict")[0]
        answer, reasons = verdict["answer"], str(verdict["reasons"])
        is_correct = answer == expected.answer and expected.reason_contains in reasons
        description = f"{expected.answer} {expected.reason_contains}".strip()
        yield Score(
            "verdicts",
            expected.label,
            Ratio(int(is_correct), int(answer != "unknown")),
            Ratio(int(is_correct), 1),
            [] if is_correct else [f"{answer}, expected {description}: {reasons}"],
        )
        reported_files = {row["path"] for row in read_rows(case, expected, "files")}
        if reported_files or using_files:
            yield score_sets("remaining files", expected.label, reported_files, using_files)


def check_code_completion(case: Case) -> Iterator[Score]:
    """Expect `code_done_at` from `earliest` to `latest` inclusive. A warning may make `code_answer` unknown."""
    for expected in case.parse_entries("code_completion", ExpectedCompletion):
        verdict = read_rows(case, expected, "verdict")[0]
        if missing_columns := [column for column in CODE_COLUMNS if column not in verdict]:
            passed, message = False, f"missing columns in verdict: {', '.join(missing_columns)}"
        else:
            answer, done_at, done_in = (verdict[column] for column in CODE_COLUMNS)
            passed = answer != "no" and done_at is not None and expected.earliest <= done_at.date() <= expected.latest
            message = f"{answer} at {done_at} in {done_in}, expected from {expected.earliest} to {expected.latest}"
        yield score_assertion("code completion", expected.label, passed, message)
