"""Score the actions against the edits that the team made afterwards."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from textwrap import shorten

from benchmarks.replay.cases import Case, Checkpoint
from benchmarks.replay.citations import extract_citations
from benchmarks.replay.judge import judge_action
from benchmarks.replay.product import Row, read_rows
from benchmarks.replay.scores import Ratio, Score, score_assertion
from benchmarks.replay.truth import find_cleaned_files, find_labelled_files, find_using_files


@dataclass(frozen=True, kw_only=True)
class ExpectedActions(Checkpoint):
    """`cleaned_by` is the last commit whose edits count for recall; by default, the case's `final_commit`."""

    max_count: int | None = None
    cleaned_by: str | None = None


def check_actions(case: Case) -> Iterator[Score]:
    """Precision is the share of useful actions. Recall is over the files that needed an edit.

    For "actions", a file is found if an action cites it, or if it is in `files` and so in the list of files to port.
    For "listed files" it may also be in `residue`, because a grouped action cites only some of its files.
    """
    for expected in case.parse_entries("actions", ExpectedActions):
        actions = read_rows(case, expected, "actions")
        expected_files = (
            find_cleaned_files(case, expected.rev, expected.cleaned_by or case.final_commit)
            | find_labelled_files(case, expected.rev)
            | find_using_files(case, expected.rev)
        )
        cited_files = {path for action in actions for path in extract_citations(case.clone, expected.rev, action).files}
        cited_files |= {row["path"] for row in read_rows(case, expected, "files")}
        yield _score_actions(case, expected, actions, Ratio(len(cited_files & expected_files), len(expected_files)))

        unlisted_files = expected_files - cited_files - {row["path"] for row in read_rows(case, expected, "residue")}
        if expected_files:
            yield Score(
                "listed files",
                expected.label,
                recall=Ratio(len(expected_files - unlisted_files), len(expected_files)),
                disagreements=[f"missing: {path}" for path in sorted(unlisted_files)],
                details=[f"in no action: {path}" for path in sorted(expected_files - cited_files - unlisted_files)],
            )
        if expected.max_count is not None:
            message = f"{len(actions)} actions, expected at most {expected.max_count}"
            yield score_assertion("action count", expected.label, len(actions) <= expected.max_count, message)


def _score_actions(case: Case, checkpoint: Checkpoint, actions: list[Row], recall: Ratio) -> Score:
    counts: Counter[str] = Counter()
    disagreements: list[str] = []
    details: list[str] = []
    for action in actions:
        label, reason = judge_action(case, checkpoint.rev, action)
        counts[label] += 1
        description = shorten(f"{action['kind']} [{action['subject']}] {action['evidence']}", 240, placeholder=" ...")
        (details if label == "useful" else disagreements).append(f"{label} ({reason}): {description}")
    summary = (
        f"{len(actions)} actions: {counts['useful']} useful, {counts['unrelated']} unrelated, {counts['false']} false"
    )
    precision = Ratio(counts["useful"], len(actions))
    return Score("actions", checkpoint.label, precision, recall, sorted(disagreements), [summary], details)
