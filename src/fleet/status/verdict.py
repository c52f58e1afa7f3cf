"""Whether the old system can be shut down. Missing data never gives a yes."""

from collections.abc import Sequence
from copy import replace
from datetime import datetime
from typing import Annotated, NamedTuple

from fleet.clusters.verdict import evaluate_cloud, evaluate_clusters
from fleet.code.frames.verdict import get_code_status
from fleet.context import MigrationContext
from fleet.utils.cache import memoize
from fleet.utils.formatting import format_count, format_list, format_sentence
from fleet.utils.reasons import Answer, Evaluation, Reason
from fleet.utils.rows import Row

_MAX_HEADLINE_REASON_LENGTH = 130
_VERDICT_HEADLINES = {
    Answer.YES: "{} can be switched off.",
    Answer.NO: "{} cannot be switched off yet.",
    Answer.UNKNOWN: "It is not known whether {} can be switched off.",
}
_CODE_ONLY_HEADLINES = {
    Answer.YES: "The code is clear of {}.",
    Answer.NO: "The code is not clear of {} yet.",
    Answer.UNKNOWN: "It is not known whether the code is clear of {}.",
}


class NoBlockers(Reason):
    cloud: Reason | None

    def __str__(self) -> str:
        return f"no file is left to port, {self.cloud}" if self.cloud else "no file is left to port"


class VerdictReasons(Reason):
    """All reasons for an answer, blockers first."""

    reasons: tuple[Reason, ...]

    def __str__(self) -> str:
        return "; ".join(str(reason).rstrip(".") for reason in self.reasons)


class VerdictRow(Row):
    """Whether the old system as a whole (the first row), or one part of it, can be removed."""

    subject: Annotated[str, "The system, or a cluster."]
    answer: Annotated[Answer, "A blocker gives `no`, even where other evidence is missing."]
    reasons: Annotated[VerdictReasons, "The blockers, then the warnings; or the evidence for a yes."]
    is_gone: Annotated[bool, "The cluster is already off, so nothing is left to switch off."]
    code_answer: Annotated[Answer | None, "The answer for the code alone; null for a cluster."] = None
    code_done_at: Annotated[datetime | None, "Since when the code has had no blocker."] = None
    code_done_in: Annotated[str | None, "The commit that removed the last blocker."] = None
    code_done_pr: int | None = None
    code_done_repo: str | None = None
    case: Evaluation
    is_code_alone: bool = False
    """True if cloud analysis is disabled, so that the verdict covers only the code."""


@memoize
def list_verdicts(context: MigrationContext) -> list[VerdictRow]:
    code, done = get_code_status(context.codebase)
    cloud = evaluate_cloud(context) if context.cloud.is_enabled else None
    evaluation = code + cloud.evaluation if cloud else code
    success_reason = NoBlockers(cloud.justification if cloud else None)
    row = _build_verdict_row(context.settings.old_system_name, evaluation, success_reason)
    row = replace(row, code_answer=code.answer, is_code_alone=not cloud)
    if done:
        row = replace(row, code_done_at=done.time, code_done_in=done.commit.sha, code_done_repo=done.commit.repo)
        row = replace(row, code_done_pr=done.pr)
    rows = [row]
    for name, cluster in evaluate_clusters(context).items() if cloud else ():
        rows.append(_build_verdict_row(name, cluster.evaluation, cluster.justification, is_gone=cluster.is_shut_down))
    return rows


def _build_verdict_row(subject: str, case: Evaluation, success_reason: Reason, *, is_gone: bool = False) -> VerdictRow:
    reasons = tuple(dict.fromkeys([*case.blockers, *case.uncertainties])) or (success_reason,)
    return VerdictRow(subject=subject, answer=case.answer, reasons=VerdictReasons(reasons), is_gone=is_gone, case=case)


class VerdictText(NamedTuple):
    headline: str
    sentences: list[str]


class VerdictSummary(NamedTuple):
    headline: str
    main_reasons: str
    """The remainder of the sentence that `headline` starts."""
    other_reasons: str


def list_removable_clusters(verdicts: Sequence[VerdictRow]) -> list[str]:
    return [row.subject for row in verdicts[1:] if row.answer is Answer.YES and not row.is_gone]


def format_verdict(verdicts: Sequence[VerdictRow]) -> VerdictText:
    overall = verdicts[0]
    sentences = [format_sentence(str(reason)) for reason in overall.reasons.reasons]
    if (removable := list_removable_clusters(verdicts)) and overall.answer is not Answer.YES:
        sentences.append(f"{format_count(len(removable), 'cluster')} can be shut down now: {format_list(removable)}.")
    if gone := [cluster.subject for cluster in verdicts[1:] if cluster.is_gone]:
        sentences.append(f"{format_count(len(gone), 'cluster is', 'clusters are')} already off: {format_list(gone)}.")
    headlines = _CODE_ONLY_HEADLINES if overall.is_code_alone else _VERDICT_HEADLINES
    return VerdictText(headlines[overall.answer].format(overall.subject), sentences)


def format_verdict_summary(verdicts: Sequence[VerdictRow]) -> VerdictSummary:
    """Append up to two reasons to the headline, within `_MAX_HEADLINE_REASON_LENGTH` characters."""
    overall = verdicts[0]
    headline, reasons = format_verdict(verdicts).headline, overall.reasons.reasons
    clauses = [reason.format_short().rstrip(".") for reason in reasons]
    # Only blockers, and not uncertainties, justify the answer no.
    max_clauses = min(2, len(overall.case.blockers)) if overall.answer is Answer.NO else 2
    leading: list[str] = []
    for reason, clause in zip(reasons[:max_clauses], clauses, strict=False):
        if reason.is_sentence or sum(map(len, [*leading, clause])) > _MAX_HEADLINE_REASON_LENGTH:
            break
        leading.append(clause)
    others = " ".join(map(format_sentence, clauses[len(leading) :]))
    if not leading:
        return VerdictSummary(headline, "", others)
    return VerdictSummary(f"{headline.rstrip('.')}:", f"{', and '.join(leading)}.", others)
