"""Substring search with StringZilla, which is about ten times as fast as `str.find`, and line lookup."""

import re
from collections.abc import Iterator
from functools import lru_cache
from sys import maxsize
from typing import cast

import stringzilla

# One failed `match` call costs as much as a regex scan of this many characters.
_MISS_COST_CHARACTERS = 500
_INITIAL_MISS_ALLOWANCE = 5
_LOWERCASE_TABLE = bytes(range(256)).lower()


def find_text[AnyStr: (bytes, str)](text: AnyStr, needle: AnyStr, start: int = 0, end: int = maxsize) -> int:
    """Equivalent to `text.find`, for a non-empty `needle` and non-negative bounds."""
    # StringZilla returns byte offsets, which equal character offsets only in ASCII.
    if isinstance(text, str) and not (text.isascii() and needle.isascii()):
        if "?" in needle or not needle.isascii():
            return text.find(needle, start, end)
        text = _replace_non_ascii(text)
    return cast(int, stringzilla.find(text, needle, start, end))


@lru_cache(maxsize=4)
def _replace_non_ascii(text: str) -> str:
    return text.encode("ascii", errors="replace").decode()


def lowercase_bytes(data: bytes) -> bytes:
    return cast(bytes, stringzilla.translate(data, _LOWERCASE_TABLE))


def contains_text[AnyStr: (bytes, str)](text: AnyStr, needle: AnyStr) -> bool:
    return find_text(text, needle) >= 0


def find_all_offsets[AnyStr: (bytes, str)](text: AnyStr, needle: AnyStr) -> Iterator[int]:
    """Yield the offset of each occurrence of `needle`, including overlapping ones."""
    offset = find_text(text, needle)
    while offset >= 0:
        yield offset
        offset = find_text(text, needle, offset + 1)


def find_matches_with_prefix[AnyStr: (bytes, str)](
    text: AnyStr, prefix: AnyStr, pattern: re.Pattern[AnyStr]
) -> Iterator[re.Match[AnyStr]]:
    """Yield the matches of `pattern.finditer(text)` that start with `prefix`."""
    offset, miss_count = find_text(text, prefix), 0
    while offset >= 0:
        if match := pattern.match(text, offset):
            yield match
            offset = find_text(text, prefix, match.end())
        elif (miss_count := miss_count + 1) < _INITIAL_MISS_ALLOWANCE + offset / _MISS_COST_CHARACTERS:
            offset = find_text(text, prefix, offset + 1)
        else:
            # Fall back to one regex scan when `prefix` is frequent, such as `ray` in a file about arrays.
            yield from (match for match in pattern.finditer(text, offset) if text.startswith(prefix, match.start()))
            return


def find_line_span(text: str, offset: int) -> tuple[int, int]:
    end = text.find("\n", offset)
    return text.rfind("\n", 0, offset) + 1, len(text) if end < 0 else end


def match_line_prefix(pattern: re.Pattern[str], text: str, offset: int) -> re.Match[str] | None:
    """Match `pattern` against all of `text` between the start of the line and `offset`."""
    return pattern.fullmatch(text, text.rfind("\n", 0, offset) + 1, offset)
