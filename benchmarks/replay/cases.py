"""Read cases.toml."""

import re
import tomllib
from dataclasses import dataclass, field, fields
from datetime import date
from pathlib import Path
from typing import Any

from benchmarks.replay.clone import Clone


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A revision to evaluate, and optionally the date to report. Each check subclasses it with its expected values."""

    rev: str
    as_of: date | None = None

    @property
    def label(self) -> str:
        return str(self.as_of or self.rev)


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """One migration. The header of cases.toml describes the fields; `entries` holds the keys that checks read."""

    name: str
    clone: Clone
    entries: dict[str, Any]
    url: str
    targets: list[str]
    final_commit: str
    held_out: bool = False
    config: str | None = None
    tests: list[str] = field(default_factory=list)
    wrappers: list[str] = field(default_factory=list)
    pattern: str | None = None
    stages: dict[str, str] = field(default_factory=dict)
    remaining_paths: list[str] = field(default_factory=list)
    ignored_paths: list[str] = field(default_factory=list)
    missing_evidence: str | None = None

    @property
    def target_pattern(self) -> str:
        """The regular expression for a line that names a target, valid in both Python and PCRE."""
        return self.pattern or rf"\b({'|'.join(map(re.escape, self.targets))})\b"

    def parse_entries[Entry](self, key: str, entry_type: type[Entry]) -> list[Entry]:
        return [entry_type(**entry) for entry in self.entries[key]]


def read_cases(clones_directory: Path) -> list[Case]:
    field_names = {case_field.name for case_field in fields(Case)}
    tables = tomllib.loads(Path(__file__).with_name("cases.toml").read_text())
    return [
        Case(
            name=name,
            clone=Clone(clones_directory / table["url"].rpartition("/")[2]),
            entries={key: value for key, value in table.items() if key not in field_names},
            **{key: value for key, value in table.items() if key in field_names},
        )
        for name, table in tables.items()
    ]
