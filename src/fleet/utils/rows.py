"""Typed rows, which define each frame's columns, dtypes and help text."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, dataclass_transform


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Row:
    """Base class of frame rows. Each subclass is a frozen dataclass whose docstring describes one row.

    A field annotated with help text, as in `path: Annotated[str, "The file."]`, is a column. Other fields are internal.
    """

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


@dataclass(frozen=True)
class Columns[R: Row]:
    """Column arrays for a row type, used where creating one object per row is too slow."""

    arrays: Mapping[str, Any]


@dataclass(frozen=True)
class Joined:
    """Annotation for a column whose items are joined with `separator` instead of a comma."""

    separator: str


class Unjoined:
    """Annotation for a column whose items remain a list."""


def group_by[Item, Key: Hashable](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
