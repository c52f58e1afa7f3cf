"""Terminal output: results on stdout, messages on stderr, and control characters escaped."""

import json
import os
import re
import sys
from enum import StrEnum

lazy import pandas as pd
lazy from wcwidth import wcswidth

from fleet.utils.formatting import escape_control_characters
lazy from fleet.frames import format_csv, serialize_json_rows
lazy from fleet.migration import Frame

# CI runners interpret these as commands: `::` at the start of a line, and `##[` or `##vso[` anywhere in it.
_LINE_COMMAND = re.compile(r"(?m)^(\s*)::")
_INLINE_COMMAND = re.compile(r"##(?=\w*\[)")
_MAX_PADDED_WIDTH = 90


class OutputFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


def print_stdout(message: object) -> None:
    print(_escape_line_commands(_sanitize_text(message)))


def print_stderr(message: object) -> None:
    print(_escape_line_commands(_sanitize_text(message)), file=sys.stderr)


def print_frame(frame: pd.DataFrame, output_format: OutputFormat) -> None:
    if output_format is OutputFormat.JSON:
        print(_INLINE_COMMAND.sub(r"#\\u0023", json.dumps(serialize_json_rows(frame), indent=1)))
    elif output_format is OutputFormat.CSV:
        text = format_csv(frame)
        print(_escape_line_commands(_sanitize_text(text) if sys.stdout.isatty() else text), end="")
    else:
        rows = [[_format_cell(value) for value in row.values()] for row in serialize_json_rows(frame)]
        print_table([list(map(str, frame.columns)), *rows])


def print_table(rows: list[list[str]]) -> None:
    """Print one untruncated line per row, so that `grep` and `less -S` work on the output."""
    widths = [min(_MAX_PADDED_WIDTH, max(map(wcswidth, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        padded = (cell + " " * (width - wcswidth(cell)) for cell, width in zip(row, widths, strict=True))
        print(_escape_line_commands("  ".join(padded).rstrip()))


def print_finding(path: str, line: int, message: str) -> None:
    print(_escape_line_commands(_format_cell(f"{path}:{line}: {message}")))
    if os.environ.get("GITHUB_ACTIONS") == "true":
        print(f"::error file={_escape_annotation(path, ':,')},line={line}::{_escape_annotation(message)}")


def _format_cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float) and value % 1:
        return f"{value:.4g}"
    return _sanitize_text(value).replace("\n", "\\n").replace("\t", " ")


def _sanitize_text(value: object) -> str:
    return _INLINE_COMMAND.sub("# #", escape_control_characters(str(value)))


def _escape_line_commands(lines: str) -> str:
    """Prefix `./` to lines that start with `::`. They almost always start with a path, whose meaning is unchanged."""
    return _LINE_COMMAND.sub(r"\1./::", lines)


def _escape_annotation(text: str, extra_characters: str = "") -> str:
    return re.sub(f"[%\x00-\x1f{extra_characters}]", lambda match: f"%{ord(match[0]):02X}", text)


def print_frame_list() -> None:
    for topic, frames in Frame.group_by_topic().items():
        print(f"{topic}:")
        print_table([[f"  {frame.name}", frame.description] for frame in frames])
        print()
    print("`fleet show FRAME` prints one, and `fleet show FRAME --columns` says what its columns mean.")
