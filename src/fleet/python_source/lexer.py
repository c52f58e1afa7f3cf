"""Separation of code from strings and comments, and splitting into statements."""

import re
from bisect import bisect_right, insort
from collections.abc import Callable, Iterator
from functools import lru_cache
from sys import maxsize
from typing import NamedTuple

from fleet.errors import UnreadableFileError
from fleet.utils.cache import memoized_property
from fleet.utils.search import contains_text, find_matches_with_prefix, find_text

type Span = tuple[int, int]

_TRIPLE_QUOTES = ('"""', "'''")
_QUOTES = (*_TRIPLE_QUOTES, '"', "'")
_F_STRING_PREFIX = re.compile(r"(?<=\b[ft])|(?P<raw>(?<=\b[ft]r)|(?<=\br[ft]))", re.IGNORECASE)
_F_STRING_TOKEN = re.compile(r"""\\N\{[\w -]*\}|\\[^{}]|[{}"'\n]""")
_RAW_F_STRING_TOKEN = re.compile(r"""\\[^{}]|[{}"'\n]""")
_CODE_TOKEN = re.compile(r"""["'#()\[\]{}:,]""")
_DEF_LINE = re.compile(r"(?<!\\)\n[ \t]*def ")
_MAX_LOOKAHEAD = 30_000
_MAX_NESTING = 150
_MAX_CALL_LENGTH = 600
BLOCK_HEADER = re.compile(r"(?:async\s+)?(def|class|try|except|finally|if|elif|else|with|for|while)\b")
_BRACKET_TRANSLATION = str.maketrans("[]{}", "()()")
_BRACKET_OR_COLON = re.compile(r"[()]|:(?!=)")


def _build_body_pattern(quote: str, stop: str = "") -> str:
    """Return a regex for the body of a string delimited by `quote` that does not contain `stop`."""
    token = quote[0]
    escape = rf"\\[^{stop}]" if stop else r"\\[\s\S]"
    if len(quote) == 3:
        plain = rf"[^{token}\\{stop}]*+"
        return rf"{plain}(?:(?:{escape}|{token}(?!{token}{token})){plain})*"
    plain = rf"[^{token}\\\n{stop}]*+"
    return rf"{plain}(?:{escape}{plain})*"


def _build_simple_string_pattern(quote: str) -> str:
    not_triple = "" if len(quote) == 3 else f"(?!{quote}{quote})"
    return quote + not_triple + _build_body_pattern(quote, stop="{") + quote


_STRING_BODIES = {quote: re.compile(_build_body_pattern(quote)) for quote in _QUOTES}
# A string without braces ends at the same offset for any prefix. Other strings may be f-strings, which nest.
_SIMPLE_STRING = "|".join(map(_build_simple_string_pattern, _QUOTES))
_PLAIN_CODE = re.compile(rf"""(?:[^"'#]++|#[^\n]*+\n|{_SIMPLE_STRING}){{0,2000}}""")
_LITERAL = re.compile(rf"""#[^\n]*|{_SIMPLE_STRING}|"|'""")


class PythonSource:
    def __init__(self, text: str) -> None:
        self.text = text
        # Sorted offsets outside every literal, from which lexing can resume.
        self._code_offsets = [0]
        # The text spans of the last lexed literal. An f-string has several, separated by replacement fields.
        self._last_literal: list[Span] = [(-1, -1)]
        self._last_line = (0, 1)

    def is_code(self, position: int) -> bool:
        """Whether `position` is outside strings and comments. The fields of an f-string are code."""
        if self._advance_to_position(position, self._read_literal) == position:
            return True
        segment_count = bisect_right(self._last_literal, (position, maxsize))
        _, segment_end = self._last_literal[segment_count - 1]
        return segment_end <= position

    def find_literal_at(self, position: int) -> Span | None:
        """Return the element of `literals` that contains `position`, without computing the whole list."""
        start = self._advance_to_position(position, self._read_literal_or_remainder)
        if start < position:
            return start, self._last_literal[-1][1]
        if self.text.startswith(("#", *_QUOTES), position):
            return position, self._read_literal_or_remainder(position)[-1][1]
        return None

    def get_line_number(self, position: int) -> int:
        last_position, line = self._last_line if self._last_line[0] <= position else (0, 1)
        self._last_line = (position, line + self.text.count("\n", last_position, position))
        return self._last_line[1]

    def split_arguments(self, bracket_offset: int) -> Iterator[Span]:
        """Yield the spans of the leading arguments of the call that opens at `bracket_offset`."""
        start = bracket_offset + 1
        for position, token in self._iter_top_level_delimiters(start, [], end=start + _MAX_CALL_LENGTH):
            if token != ":":
                yield start, position
                start = position + 1
                if token != ",":
                    return

    @memoized_property
    def literals(self) -> list[Span]:
        """The span of each string and comment. An unterminated string extends to the end of the text."""
        spans, offset = [], 0
        while match := _LITERAL.search(self.text, offset):
            start, offset = match.span()
            # `_LITERAL` matches only the opening quote of a string that may be an f-string or is unterminated.
            if offset - start == 1:
                offset = self._read_literal_or_remainder(start)[-1][1]
            spans.append((start, offset))
        return spans

    @memoized_property
    def masked_text(self) -> str:
        """The text with strings and comments masked, so that every remaining bracket and keyword is code."""
        text, segments, offset = self.text, [], 0
        for start, end in self.literals:
            filler = " " if text[start] == "#" else "~"
            segments += [text[offset:start], filler * (end - start)]
            offset = end
        return "".join([*segments, text[offset:]])

    def _advance_to_position(self, position: int, read_literal: Callable[[int], list[Span]]) -> int:
        """Return the start of the literal that contains `position` and store it in `_last_literal`; else `position`."""
        offset = self._code_offsets[bisect_right(self._code_offsets, position) - 1]
        while offset < position:
            if offset != self._last_literal[0][0]:
                skipped = self._skip_plain_code(offset, position)
                if skipped > offset:
                    offset = skipped
                    continue
                self._last_literal = read_literal(offset)
            if self._last_literal[-1][1] > position:
                break
            offset = self._last_literal[-1][1]
        insort(self._code_offsets, offset)
        return offset

    def _read_literal_or_remainder(self, start: int) -> list[Span]:
        try:
            return self._read_literal(start)
        except UnreadableFileError:
            return [(start, len(self.text))]

    def _skip_plain_code(self, offset: int, position: int) -> int:
        """Advance from `offset` toward `position`, stopping at a triple-quoted string or a possible f-string."""
        if self.text.startswith(_TRIPLE_QUOTES, offset):
            return offset
        # Lookahead for the next triple quote is bounded to avoid quadratic time.
        limit = min(position, offset + _MAX_LOOKAHEAD)
        for quote in _TRIPLE_QUOTES:
            match = find_text(self.text, quote, offset, limit + 2)
            limit = limit if match < 0 else match
        # Skip to the last `def` line before `limit`: only a triple-quoted string can contain one.
        keyword = self.text.rfind("def ", offset, limit)
        newline = self.text.rfind("\n", offset, max(keyword, offset))
        start = newline if newline >= 0 and _DEF_LINE.match(self.text, newline) else offset
        return _get_match_end(_PLAIN_CODE.match(self.text, start, limit))

    def _read_literal(self, start: int, nesting: int = 0) -> list[Span]:
        text = self.text
        if text[start] == "#":
            end = text.find("\n", start)
            return [(start, len(text) if end < 0 else end)]
        quote = text[start] * 3 if text.startswith(text[start] * 3, start) else text[start]
        if formatted := _F_STRING_PREFIX.match(text, start):
            boundaries = [start]
            pattern = _F_STRING_TOKEN if formatted["raw"] is None else _RAW_F_STRING_TOKEN
            end = self._read_f_string(start + len(quote), quote, pattern, boundaries, nesting)
            return list(zip(boundaries[::2], [*boundaries[1::2], end], strict=True))
        end = _get_match_end(_STRING_BODIES[quote].match(text, start + len(quote)))
        if text.startswith(quote, end):
            return [(start, end + len(quote))]
        if len(quote) == 3:
            raise UnreadableFileError(f"the string that opens on line {self.get_line_number(start)} never closes")
        # An unterminated single-quoted string ends at the end of its line.
        return [(start, end)]

    def _read_f_string(
        self, offset: int, terminator: str, pattern: re.Pattern[str], boundaries: list[int], nesting: int
    ) -> int:
        """Lex f-string text or a format spec up to `terminator`, appending the code offsets to `boundaries`."""
        text, start = self.text, offset
        while nesting < _MAX_NESTING and (match := pattern.search(text, offset)):
            offset = match.end()
            if text.startswith(terminator, match.start()):
                return match.start() + len(terminator)
            if match[0] == "\n" and terminator in ('"', "'"):
                return match.start()
            if match[0] == "{":
                is_escaped = terminator != "}" and text.startswith("{", offset)
                offset = offset + 1 if is_escaped else self._read_field(offset, pattern, boundaries, nesting + 1)
        raise UnreadableFileError(f"the f-string that opens on line {self.get_line_number(start)} never closes")

    def _read_field(self, offset: int, pattern: re.Pattern[str], boundaries: list[int], nesting: int) -> int:
        """Lex the replacement field that starts at `offset`, after its opening brace, and return its end offset."""
        boundaries.append(offset)
        for position, token in self._iter_top_level_delimiters(offset, boundaries, nesting):
            if token != ",":
                boundaries.append(position)
                end = position + 1
                return self._read_f_string(end, "}", pattern, boundaries, nesting) if token == ":" else end
        return len(self.text)

    def _iter_top_level_delimiters(
        self, offset: int, boundaries: list[int], nesting: int = 0, end: int = maxsize
    ) -> Iterator[tuple[int, str]]:
        """Yield commas, colons and closing brackets at depth 0, appending skipped literals to `boundaries`."""
        depth = 0
        while match := _CODE_TOKEN.search(self.text, offset, end):
            token, offset = match[0], match.end()
            if token in "\"'#":
                boundaries += [boundary for span in self._read_literal(match.start(), nesting) for boundary in span]
                offset = boundaries[-1]
            elif token in "([{":
                depth += 1
            elif depth == 0:
                yield match.start(), token
            elif token in ")]}":
                depth -= 1


def find_identifier(text: str, word: str) -> Iterator[int]:
    """Yield each offset where `word` occurs as a whole identifier."""
    if contains_text(text, word):
        for match in find_matches_with_prefix(text, word, _compile_identifier_pattern(word)):
            start, end = match.span()
            if text.isascii() or not (_is_word_char(text[start - 1 : start]) or _is_word_char(text[end : end + 1])):
                yield start


@lru_cache(maxsize=1 << 12)
def _compile_identifier_pattern(word: str) -> re.Pattern[str]:
    """Compile `word` with ASCII word boundaries. The literal is first, which enables the engine's prefix search."""
    literal = re.escape(word)
    return re.compile(rf"{literal}(?<!\w{literal})(?!\w)", re.ASCII)


def _is_word_char(character: str) -> bool:
    return bool(character) and f"a{character}".isidentifier()


def _get_match_end(match: re.Match[str] | None) -> int:
    assert match, "these patterns match the empty string"
    return match.end()


class Statement(NamedTuple):
    start: int
    indent: int
    text: str
    """The source with strings and comments masked, and all brackets replaced by parentheses."""

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def keyword(self) -> str | None:
        """The keyword of a compound statement, or None."""
        return match[1] if (match := BLOCK_HEADER.match(self.text)) else None


def split_statements(source: PythonSource) -> list[Statement]:
    code = source.masked_text.translate(_BRACKET_TRANSLATION).replace("\\\n", "  ")
    statements: list[Statement] = []
    for start, logical_line in _split_logical_lines(code):
        if text := logical_line.lstrip():
            indentation = logical_line[: -len(text)]
            indent = len(indentation.rpartition("\f")[2].expandtabs())
            statements.append(Statement(start + len(indentation), indent, text))
    return statements


def find_block_colon(text: str) -> int | None:
    depth = 0
    for match in _BRACKET_OR_COLON.finditer(text):
        if match[0] == "(":
            depth += 1
        elif match[0] == ")":
            depth -= 1
        elif depth == 0:
            return match.start()
    return None


def _split_logical_lines(code: str) -> Iterator[tuple[int, str]]:
    """Yield `(offset, text)` for each logical line, joining physical lines while a bracket is open."""
    start = end = depth = 0
    for line in code.split("\n"):
        end += len(line) + 1
        depth += line.count("(") - line.count(")")
        if depth <= 0:
            yield start, code[start:end]
            start, depth = end, 0
    # An unclosed bracket extends to the end of the text.
    yield start, code[start:end]
