"""Reasons as data, the exception for missing data, and three-valued evaluations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from string import Formatter
from typing import Any, ClassVar, dataclass_transform

from fleet.utils.formatting import format_count, format_list


class _MessageFormatter(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec[:1].isalpha():
            return format_count(value if isinstance(value, int) else len(value), format_spec)
        if isinstance(value, tuple):
            return format_list(value, int(format_spec)) if format_spec else format_list(value)
        return format(value, format_spec)


@dataclass_transform(frozen_default=True)
class Reason:
    """A structured explanation of a result. Each subclass is a frozen dataclass.

    Set `message` to a `str.format` template over the fields, or override `__str__` if the message needs logic.
    A tuple is formatted as a list, of at most two items in `{paths:2}`. `{paths:file}` or `{count:file}` is "2 files".
    """

    message: ClassVar[str]
    short_message: ClassVar[str] = ""
    instruction: ClassVar[str] = ""
    """Overrides the instruction template of an action that has this reason."""
    is_sentence: ClassVar[bool] = False
    """Whether the short message is a whole sentence, which cannot be joined to another as a clause."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    def __str__(self) -> str:
        return _MessageFormatter().format(self.message, **vars(self))

    def format_short(self) -> str:
        """Return the message for the Review, which omits names and commands."""
        return _MessageFormatter().format(self.short_message, **vars(self)) or str(self)


class MissingDataError(Exception):
    """The data for a result is missing. Callers display `reason` instead of the result, and never zero."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


class MultipleReasons(Reason):
    reasons: tuple[Reason, ...]

    def __str__(self) -> str:
        return " ".join(map(str, self.reasons))


def list_or_empty[Source, Item](list_items: Callable[[Source], Sequence[Item]], source: Source) -> list[Item]:
    """Return `list_items(source)`, or [] if data is missing. Use only where an empty list is not read as a result."""
    try:
        return list(list_items(source))
    except MissingDataError:
        return []


class Severity(StrEnum):
    """The strength of a finding's evidence. Members are in descending order."""

    BLOCKER = "blocker"
    """A resolved fact: a use, an import or command that reaches one, or a machine that ran. The answer is `no`."""
    WARNING = "warning"
    """An unresolved reference that could execute the target, or missing evidence. The answer is `unknown`."""
    INFO = "info"
    """Any other matching text. It changes no verdict, stage or gate."""


class Answer(StrEnum):
    YES = "yes"
    NO = "no"
    UNKNOWN = "unknown"


@dataclass
class Evaluation:
    """Any blocker gives `NO`, even if there are also uncertainties."""

    blockers: list[Reason] = field(default_factory=list)
    uncertainties: list[Reason] = field(default_factory=list)

    @property
    def answer(self) -> Answer:
        if self.blockers:
            return Answer.NO
        return Answer.UNKNOWN if self.uncertainties else Answer.YES

    def __add__(self, other: Evaluation) -> Evaluation:
        return Evaluation([*self.blockers, *other.blockers], [*self.uncertainties, *other.uncertainties])
