"""Formatting of counts, lists, percentages, sentences and trends, and progress bars."""

import io
import re
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Literal, NamedTuple, cast

lazy from IPython.display import DisplayHandle, display
lazy from tqdm import tqdm

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def format_count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def format_list(names: Iterable[str], max_items: int = 3, *, separator: str = ", ") -> str:
    unique_names = list(dict.fromkeys(names))
    shown = separator.join(unique_names[:max_items])
    return f"{shown} and {len(unique_names) - max_items:,} more" if len(unique_names) > max_items else shown


def format_period(days: int) -> str:
    return "this week" if days == 7 else f"in {format_count(days, 'day')}"


def make_slug(text: str) -> str:
    """Convert `text` to a slug for a file name or URL fragment."""
    return re.sub(r"\W+", "-", text.lower()).strip("-")


def escape_control_characters(text: str) -> str:
    """Escape terminal control characters and bidirectional overrides in `text`."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage that is 0% or 100% only for exactly 0 or 1."""
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    if fraction < 0.001:
        return "<0.1%"
    return ">99.9%" if fraction > 0.999 else f"{fraction:.1%}"


def format_bytes(size: int) -> str:
    return f"{size / (1 << 30):,.1f} GiB" if size >= 1 << 30 else f"{size / (1 << 20):,.0f} MiB"


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    by_casefold = {choice.casefold(): choice for choice in choices}
    if nearest := get_close_matches(value.casefold(), by_casefold, n=1, cutoff=0.5):
        return f"Did you mean `{by_casefold[nearest[0]]}`?"
    return f"Choose from: {format_list(by_casefold.values(), 30)}." if by_casefold else "There is none to choose from."


class Trend(NamedTuple):
    text: str
    direction: Literal["better", "worse", "flat"]


def compute_trend(before: float, now: float, *, is_share: bool, should_rise: bool) -> Trend:
    if now == before:
        return Trend("no change", "flat")
    size = _format_percentage_points(before, now) if is_share else f"{abs(now - before):,.0f}"
    has_risen = now > before
    return Trend(f"{'▲' if has_risen else '▼'} {size}", "better" if has_risen == should_rise else "worse")


def _format_percentage_points(before: float, now: float) -> str:
    """Subtract the rounded percentages, so that the difference is consistent with the displayed values."""
    points = abs(round(now * 100, 1) - round(before * 100, 1))
    return f"{points:.1f} points" if points and format_percent(before) != format_percent(now) else "under 0.1 points"


def format_sentence(text: str) -> str:
    """Capitalize `text` and end it with a period. A leading path or identifier keeps its case."""
    starts_with_word = text.partition(" ")[0].isalpha()
    return (text[0].upper() + text[1:] if starts_with_word else text).rstrip(".") + "."


def track_progress[Item](items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
    is_kernel = "ipykernel" in sys.modules
    if not (is_kernel or sys.stderr.isatty()):
        return items
    stream = _NotebookLine() if is_kernel else sys.stderr
    # Nested bars share one line, because a notebook cannot move the cursor.
    bar = tqdm(items, desc=label, total=total, unit="", delay=1, leave=False, file=stream, position=0)
    return cast(Iterable[Item], bar)


class _NotebookLine(io.StringIO):
    """A cell output that each write replaces. On stderr, a finished progress bar would leave an empty red block."""

    _handle: DisplayHandle | None = None

    def write(self, text: str) -> int:
        bundle = {"text/plain": text.strip()} if text.strip() else {}
        if self._handle:
            self._handle.update(bundle, raw=True)
        elif bundle:
            self._handle = display(bundle, raw=True, display_id=True)
        return len(text)
