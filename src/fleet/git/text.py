"""Decoded file text, with the syntactic context of each offset and token search."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fleet.python_source.lexer import PythonSource, Span
from fleet.python_source.sources import is_python_source
from fleet.utils.file_kinds import FileKind, classify_path
from fleet.utils.search import find_all_offsets, find_matches_with_prefix, find_text, lowercase_bytes

_DOCSTRING_START = re.compile(r"""[ \t]*[ru]?(\"{3}|'{3})""", re.IGNORECASE)
_NAME_SEPARATOR = r"(?:[./:_-]|::|[ \t]+import[ \t(]+(?:\w+,\s*)*)"
_WORD_SEPARATOR = re.compile(r"[._-]")
_INSIDE_WORD = re.compile(rb"(?<=[A-Za-z])(?<!\\[nt])[a-z]")
# 43 characters is the length of a Base64-encoded SHA-256 digest.
_BASE64_CANDIDATE = re.compile(r"[A-Za-z0-9+/]{43,}")
_NOTEBOOK_SOURCE = re.compile(r'"(?:source|input)":\s*(?:\[(?:\s|,|"(?:[^"\\]++|\\.)*")*\]|"(?:[^"\\]++|\\.)*")')


class TextFile:
    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self.is_notebook = path.endswith(".ipynb")
        self.is_python = is_python_source(path, data) and not self.is_notebook
        text = decode_text(data)
        self.text = _extract_cell_sources(text) if self.is_notebook else text
        self._source = PythonSource(self.text)
        self.get_line_number = self._source.get_line_number

    def find_lines_containing(self, word: str) -> list[Span]:
        """Return the lines with a word that starts with `word`, ignoring case. A notebook's `\\n` may precede it."""
        lowered, name = _lowercase_text(self.text), re.escape(word.lower())
        ends = (match.end() for match in re.finditer(rf"{name}(?:(?<![^\W_]{name})|(?<=\\n{name})).*", lowered))
        return [(lowered.rfind("\n", 0, end) + 1, end) for end in ends]

    def get_kind_at(self, position: int) -> FileKind:
        """Return `python`, `string` or `comment` (including docstrings) in Python source, else the file's kind."""
        if not self.is_python:
            return FileKind.NOTEBOOK if self.is_notebook else classify_path(self.path)
        if not (literal := self._source.find_literal_at(position)):
            return FileKind.PYTHON
        start, _ = literal
        line_start = self.text.rfind("\n", 0, start) + 1
        is_docstring = _DOCSTRING_START.fullmatch(self.text, line_start, start + 3)
        return FileKind.COMMENT if is_docstring or self.text[start] == "#" else FileKind.STRING


class TermMatcher:
    """Matches tokens case-insensitively: `ray` matches `ray_run`, `RAY_ADDRESS` and `RayConfig`, but not `array`."""

    def __init__(self, terms: Iterable[str]) -> None:
        self._terms = {term: term.lower().encode() for term in terms}

    def list_candidates(self, data: bytes) -> list[str]:
        """A prefilter: the terms that start a word. It cannot reject a non-ASCII term, or UTF-16 or UTF-32 `data`."""
        lowered, is_wide = lowercase_bytes(data), b"\0" in data[:4]
        return [term for term, needle in self._terms.items() if is_wide or _starts_word(data, lowered, needle)]

    def find_terms(self, text: str) -> Iterator[tuple[int, str]]:
        lowered = _lowercase_text(text)
        for term in self._terms:
            for offset in find_all_offsets(lowered, term.lower()):
                if _is_token(text, offset, offset + len(term.lower())):
                    yield offset, term


class TextMatch(NamedTuple):
    start: int
    end: int
    target: str


class TokenMatcher:
    """Matches dotted names as tokens with any separator: `a.b`, `a/b`, `a:b`, `A_B`, `from a import b`."""

    def __init__(self, targets: Iterable[str]) -> None:
        self.targets = list(targets)

    def find_matches(self, text: str) -> Iterator[TextMatch]:
        lowered = _lowercase_text(text)
        for target in self.targets:
            parts = target.lower().split(".")
            pattern = re.compile(_NAME_SEPARATOR.join(map(re.escape, parts)))
            for match in find_matches_with_prefix(lowered, parts[0], pattern):
                if _is_token(text, *match.span()):
                    yield TextMatch(*match.span(), target)


def get_last_word(name: str) -> str:
    """Return the word that every spelling of the dotted or hyphenated `name` contains."""
    return _WORD_SEPARATOR.split(name.strip("_=").lower())[-1]


def _starts_word(data: bytes, lowered: bytes, needle: bytes) -> bool:
    offset = find_text(lowered, needle)
    while offset >= 0 and _INSIDE_WORD.match(data, offset):
        offset = find_text(lowered, needle, offset + 1)
    return offset >= 0 or not needle.isascii()


def decode_text(data: bytes) -> str:
    """Decode `data` and normalize newlines. Return an empty string for a binary file."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    if text.startswith("#!"):
        # A self-extracting installer is a script followed by an archive.
        text = text.partition("\0")[0]
    if "\0" in text[:8000]:
        return ""
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _lowercase_text(text: str) -> str:
    # U+0130 is the only character whose lowercase form has a different length.
    return text.replace("\u0130", "I").lower()


def _is_token(text: str, start: int, end: int) -> bool:
    if not (_is_token_boundary(text, start) and _is_token_boundary(text, end)):
        return False
    return not any(map(_is_base64, _BASE64_CANDIDATE.findall(text[max(0, start - 60) : end + 60])))


def _is_base64(text: str) -> bool:
    """Whether `text` looks like Base64, which contains short words by chance."""
    is_mixed_case = sum(map(str.isupper, text)) > len(text) / 4 and any(map(str.islower, text))
    return is_mixed_case and any(map(str.isdigit, text))


def _is_token_boundary(text: str, offset: int) -> bool:
    before, after = text[max(0, offset - 1) : offset], text[offset : offset + 1]
    if not (before.isalnum() and after.isalnum()):
        return True
    follows_escape = text.endswith(("\\n", "\\t"), 0, offset)
    starts_camel_word = before.islower() and after.isupper()
    follows_acronym = before.isupper() and after.isupper() and text[offset + 1 : offset + 2].islower()
    return follows_escape or starts_camel_word or follows_acronym


def _extract_cell_sources(text: str) -> str:
    """Remove everything but cell sources, preserving line numbers: Base64 images in outputs cause false matches."""
    segments, offset = [], 0
    for match in _NOTEBOOK_SOURCE.finditer(text):
        segments += ["\n" * text.count("\n", offset, match.start()), match[0]]
        offset = match.end()
    return "".join(segments)
