"""Stale inputs and other caveats that are displayed with results."""

from collections.abc import Iterable
from datetime import datetime

from fleet.checks.stages import StageRow, StageStatus
from fleet.code.frames.files import FileRow
from fleet.code.mentions import get_roles_to_port
from fleet.migration import Migration
from fleet.status.actions.kinds import ActionKind, ActionRow
from fleet.status.gaps import EVIDENCE_GAP_KINDS, GapKind, GapRow, InputRow, format_input_age
from fleet.status.verdict import VerdictRow
from fleet.utils.formatting import format_count, format_sentence
from fleet.utils.reasons import Answer
from fleet.utils.rows import group_by
from fleet.views.blocks import Block, Blocks, Html, flatten_blocks, render_note
from fleet.web.assets import render_template


def format_inputs(m: Migration) -> list[str]:
    return list(map(format_input_age, m.get_rows(InputRow)))


def is_code_stale(m: Migration) -> bool:
    commits = [row for row in m.get_rows(InputRow) if row.repo]
    return bool(commits) and all(row.stale for row in commits)


def get_history_end_time(m: Migration) -> datetime:
    if not is_code_stale(m):
        return m.now
    return max(row.time for row in m.get_rows(InputRow) if row.repo and row.time)


def list_warnings(m: Migration) -> list[str]:
    verdict = m.get_rows(VerdictRow)[0]
    gaps = [gap.reason for gap in m.get_rows(GapRow) if gap.kind in (*EVIDENCE_GAP_KINDS, GapKind.LATE_START)]
    warnings = [reason.format_short() for reason in gaps if reason not in verdict.reasons.reasons]
    warnings += [format_input_age(row) for row in m.get_rows(InputRow) if row.stale and not row.repo]
    if is_overdue(m) and verdict.answer is not Answer.YES:
        open_count = sum(stage.status is not StageStatus.DONE for stage in m.get_rows(StageRow))
        suffix = f", with {format_count(open_count, 'stage')} still open" if open_count else ""
        warnings.append(f"The due date, {m.settings.config.due}, has passed{suffix}")
    return list(map(format_sentence, warnings))


def format_code_answer(verdict: VerdictRow) -> tuple[str, str] | None:
    """Return the headline and the detail of the code's own answer, or None if the verdict's headline suffices."""
    if verdict.code_done_at:
        return "The code is finished:", f"nothing has been left to port since {verdict.code_done_at:%Y-%m-%d}"
    if verdict.is_code_alone or verdict.code_answer is Answer.UNKNOWN:
        return None
    return f"The code is {'finished' if verdict.code_answer is Answer.YES else 'not finished'}.", ""


def list_files_to_port(m: Migration) -> list[FileRow]:
    return [row for row in m.get_rows(FileRow) if row.role in get_roles_to_port(has_cloud=m.settings.has_cloud)]


def split_cleanup_actions(m: Migration, owner: str | None = None) -> tuple[list[ActionRow], list[ActionRow]]:
    """Return the other actions, and the one action for each kind of clean-up that finished code has."""
    actions = m.get_assignee_view(owner).list_actions() if owner else m.get_rows(ActionRow)
    by_is_cleanup = group_by(actions, lambda action: action.kind is ActionKind.CLEAN_UP)
    return by_is_cleanup.get(False, []), by_is_cleanup.get(True, [])


def is_overdue(m: Migration) -> bool:
    due = m.settings.config.due
    return due is not None and due < m.now.date()


class Introduction:
    def __init__(self, m: Migration, frames: Iterable[str]) -> None:
        """`frames` names the frames whose caveats are displayed."""
        self._m = m
        self._gaps = list(dict.fromkeys(caveat for name in frames for caveat in m.list_caveats(name)))

    def render_html(self) -> Html:
        notice = self._m.settings.synthetic
        body = render_template("introduction.html", synthetic=notice, gaps=self._gaps, inputs=format_inputs(self._m))
        return Html(body, has_synthetic_notice=bool(notice))

    def replace_duplicate_caveats(self, blocks: Iterable[Block | Iterable[Block]]) -> Blocks:
        """Yield `blocks`, replacing each note that duplicates one of the caveats with a short cross-reference."""
        duplicates = set(map(render_note, self._gaps))
        for block in flatten_blocks(blocks):
            is_duplicate = isinstance(block, Html) and block in duplicates
            yield render_note("Unknown, for the reason given at the top.") if is_duplicate else block
