"""Label an action as useful, unrelated or false, by rules over git history.

Only a few kinds have rules of their own. Any other kind, including a new one, is judged by the files that it cites.
"""

import re
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from benchmarks.replay.cases import Case
from benchmarks.replay.citations import Citations, extract_citations
from benchmarks.replay.product import Row
from benchmarks.replay.truth import (
    find_cleaned_files,
    find_labelled_files,
    find_using_files,
    is_migration_deletion,
    is_test,
    matches_any,
)

DELETION_KINDS = ("delete", "safe_to_delete")


class Judgement(NamedTuple):
    label: Literal["useful", "unrelated", "false"]
    reason: str


def judge_action(case: Case, rev: str, action: Row) -> Judgement:
    """Apply the first rule that fits `action`, which fleet reported at `rev`."""
    citations = extract_citations(case.clone, rev, action)
    if action["subject"] in case.stages:
        return _judge_stage_action(case, rev, action)
    if action["kind"] == "port_or_delete" and any(is_test(case, path) for path in citations.files):
        return Judgement("false", "asks whether to port or delete a test")
    if action["kind"] in DELETION_KINDS and citations.files:
        return _judge_deletion(case, citations)
    if citations.deletions and citations.files:
        judgement = _judge_stale_reference(case, rev, citations)
        # A grouped action can cite a deleted path incidentally, beside lines that name a target.
        if judgement.label == "useful" or not _cites_target_line(case, rev, citations):
            return judgement
    if citations.files:
        return _judge_files(case, rev, citations)
    if case.missing_evidence and re.search(case.missing_evidence, f"{action['subject']} {action['evidence']}"):
        return Judgement("useful", "asks for evidence that is missing")
    return Judgement("unrelated", "cites no existing file, finished stage or missing evidence")


def _judge_stage_action(case: Case, rev: str, action: Row) -> Judgement:
    commit = case.stages[action["subject"]]
    if not case.clone.is_ancestor(commit, rev):
        if action["kind"] == "regressed":
            return Judgement("false", "the stage had not finished yet")
        return Judgement("useful", f"the team finished the stage in {commit}")
    if action["kind"] == "out_of_order":
        needs = case.stages.keys() & set(re.findall(r"[\w-]+", action["evidence"]))
        if not needs or not all(case.clone.is_ancestor(case.stages[need], commit) for need in needs):
            return Judgement("unrelated", "the order is in the past and needs no edit")
    return Judgement("false", f"the stage finished in {commit}")


def _judge_deletion(case: Case, citations: Citations) -> Judgement:
    for path in citations.files:
        if path in case.clone.list_files(case.final_commit) and not matches_any(path, case.remaining_paths):
            return Judgement("false", f"the team kept {path}")
    return Judgement("useful", "the team deleted these files, or they are labelled as remaining")


def _judge_stale_reference(case: Case, rev: str, citations: Citations) -> Judgement:
    deleted_paths = [path for path, commit in citations.deletions.items() if is_migration_deletion(case, path, commit)]
    if not deleted_paths:
        return Judgement("unrelated", "the migration did not delete that path")
    path, line_number = next(iter(citations.files.items()))
    if matches_any(path, case.remaining_paths) or _is_line_removed(case, rev, path, line_number, case.final_commit):
        return Judgement("useful", "the team removed the reference, or its file is labelled as remaining")
    return Judgement("unrelated", "the team kept the reference")


def _judge_files(case: Case, rev: str, citations: Citations) -> Judgement:
    """A grouped action is useful if at least half of its files that name a target are."""
    useful_files = (
        find_cleaned_files(case, rev, case.final_commit) | find_labelled_files(case, rev) | find_using_files(case, rev)
    )
    naming_files = useful_files | case.clone.find_matching_lines(rev, case.target_pattern).keys()
    relevant_files = [path for path in citations.files if path in naming_files]
    path, line_number = next(iter(citations.files.items()))
    if path not in naming_files:
        # The file is involved only indirectly, so the action must cite the link to the target.
        if any(_is_line_removed_by(case, rev, path, line_number, commit) for commit in case.stages.values()):
            return Judgement("useful", "a commit that finished a stage removed the line")
        text = case.clone.read_line(rev, path, line_number) if line_number else ""
        relevant_files = [other for other in relevant_files if citations.files[other] or _names_file(text, other)]
        if not relevant_files:
            return Judgement("false", f"{path} names neither a target nor a cited file that does")
    useful_count = len(useful_files.intersection(relevant_files))
    reason = (
        f"{useful_count} of {len(relevant_files)} files have a use, were cleaned later or are labelled as remaining"
    )
    return Judgement("useful" if 2 * useful_count >= len(relevant_files) else "unrelated", reason)


def _cites_target_line(case: Case, rev: str, citations: Citations) -> bool:
    """Return whether a cited line other than the first names a target, outside the cited deleted paths."""
    deleted_paths = "|".join(map(re.escape, citations.deletions))
    return any(
        re.search(case.target_pattern, re.sub(deleted_paths, "", case.clone.read_line(rev, path, line_number)))
        for path, line_number in list(citations.files.items())[1:]
        if line_number
    )


def _is_line_removed(case: Case, rev: str, path: str, line_number: int | None, later_rev: str) -> bool:
    if line_number is None:
        return path not in case.clone.list_files(later_rev)
    return case.clone.read_line(rev, path, line_number) not in case.clone.read_file(later_rev, path)


def _is_line_removed_by(case: Case, rev: str, path: str, line_number: int | None, commit: str) -> bool:
    return (
        not case.clone.is_ancestor(commit, rev)
        and _is_line_removed(case, rev, path, line_number, commit)
        and not _is_line_removed(case, rev, path, line_number, f"{commit}^")
    )


def _names_file(text: str, path: str) -> bool:
    """Return whether `text` has the last two components of `path`, as a path or as a module name."""
    parts = [part for part in PurePosixPath(path).with_suffix("").parts if part != "__init__"][-2:]
    return re.search(r"(/|\.| import )".join(map(re.escape, parts)), text) is not None
