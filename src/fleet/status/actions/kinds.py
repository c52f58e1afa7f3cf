"""The action row, its kinds and their labels."""

from copy import replace
from enum import StrEnum, auto
from typing import Annotated, Self

from fleet.code.codebase import File, SourceLocation
from fleet.utils.reasons import Reason, Severity
from fleet.utils.rows import Row

_BLOCKER, _WARNING, _INFO = Severity


class ActionKind(StrEnum):
    """Declared in descending order of urgency, each with its default severity, label and instruction template."""

    severity: Severity
    label: str
    instruction: str

    WRAPPERS = auto(), _BLOCKER, "Suspected wrappers", "Add your own wrappers to the targets: {}"
    REGRESSED = auto(), _BLOCKER, "Regressed", "Fix the regression of {}"
    BROKEN_REFERENCE = auto(), _BLOCKER, "Broken reference", "Fix the references to {}"
    NO_CLUSTER_FILE = auto(), _BLOCKER, "Running with no file", "Restore the file of {}, or shut it down"
    OVER_CAP = auto(), _BLOCKER, "Over its maximum", "Remove the nodes above the configured maximum in {}"
    NEW_USE = auto(), _BLOCKER, "New use", "Remove the new use of {system} from {}"
    OVERDUE = auto(), _BLOCKER, "Overdue", "Finish {}, which is overdue"
    PORT = auto(), _BLOCKER, "To port", "Port {}"
    FLOOR = auto(), _BLOCKER, "Minimum above zero", "Lower the minimum nodes of {}"
    REACHES_SUPPORT = auto(), _BLOCKER, "Indirect use", "Remove the indirect use from {}"
    DELETE = auto(), _BLOCKER, "To delete", "Delete {}, as was decided"
    STAGE_READY = auto(), _BLOCKER, "Stage can start", "Start {}"
    EVIDENCE = auto(), _WARNING, "Evidence missing", "Fill a gap in the {} evidence"
    DISPUTED = auto(), _WARNING, "Claimed twice", "Resolve which scheduler owns {}"
    OUT_OF_ORDER = auto(), _WARNING, "Out of order", "Check {}, which finished early"
    UNCAPPED = auto(), _WARNING, "No maximum", "Set a maximum on the other pools of {}"
    UNATTRIBUTED = auto(), _WARNING, "Unattributed", "Find the owners of {}"
    UNSEEN_CLUSTER = auto(), _WARNING, "Not in the inventory", "Check by hand on {} that no snapshot can show"
    LOOSE_END = auto(), _WARNING, "Unresolved reference", "Resolve the references in {}"
    UNKNOWN_CHECK = auto(), _WARNING, "Check lacks evidence", "Get evidence for {}"
    SWITCH_OFF = auto(), _INFO, "Can be switched off", "Switch off {}"
    PORT_OR_DELETE = auto(), _INFO, "Port or delete?", "Decide whether to port or delete {}"
    SAFE_TO_DELETE = auto(), _INFO, "Safe to delete", "Delete {}"
    DECLARATION = auto(), _INFO, "Declared dependency", "Remove the declaration in {}"
    CLEAN_UP = auto(), _INFO, "Clean-up", "{}: remove what is left of {system}"
    STALE_DOCS = auto(), _INFO, "Stale docs", "Update the docs and settings that name {}"
    STALE_DECISION = auto(), _INFO, "Decision to revisit", "Revisit the decision about {}"
    CLUSTER_GONE = auto(), _INFO, "Cluster has gone", "Delete the files of {}, now gone"
    IDLE_CLUSTER = auto(), _INFO, "Idle cluster", "Watch {} with no work"
    IDLE_NODES = auto(), _INFO, "Idle nodes", "Remove {} that have stopped"

    def __new__(cls, value: str, severity: Severity, label: str, instruction: str) -> Self:
        member = str.__new__(cls, value)
        member._value_, member.severity, member.label, member.instruction = value, severity, label, instruction
        return member


class ActionRow(Row):
    """Something that needs a person, most urgent first."""

    kind: Annotated[ActionKind, "What kind of thing, in order of urgency."]
    subject: Annotated[str, "What it is about."]
    owner: Annotated[str | None, "Who can act on it."]
    evidence: Annotated[Reason, "Why it is raised."]
    path: Annotated[str | None, "The file to open first."] = None
    line: Annotated[int | None, "Its line."] = None
    repo: Annotated[str | None, "That file's repository."] = None
    severity: Annotated[Severity, "`blocker` is a resolved fact, `warning` is unresolved, and `info` is clean-up."]
    stage_title: str | None = None
    """Set if `subject` is a stage's id."""

    @property
    def file(self) -> File | None:
        return File(self.repo, self.path) if self.repo and self.path else None


def create_action(
    kind: ActionKind,
    subject: str,
    reason: Reason,
    owner: str | None = None,
    location: SourceLocation | None = None,
    *,
    severity: Severity | None = None,
) -> ActionRow:
    """`severity` is that of the finding. It defaults to that of `kind`."""
    row = ActionRow(kind=kind, subject=subject, owner=owner, evidence=reason, severity=severity or kind.severity)
    return replace(row, repo=location.file.repo, path=location.file.path, line=location.line) if location else row


def format_instruction(action: ActionRow, system: str) -> str:
    subject = f"“{action.stage_title}” ({action.subject})" if action.stage_title else action.subject
    return (action.evidence.instruction or action.kind.instruction).format(subject, system=system, **vars(action))
