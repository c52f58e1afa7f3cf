"""The statement, function and evaluation context that enclose an offset, and the role of the name at it."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import cache
from itertools import takewhile

from fleet.errors import UnreadableFileError
from fleet.python_source.lexer import BLOCK_HEADER, PythonSource, Statement, find_block_colon, split_statements
from fleet.utils.cache import memoized_property

_IMPORT_ERROR_TYPES = r"\b(?:ImportError|ModuleNotFoundError|Exception|BaseException)\b"
_GUARDING_HANDLER = re.compile(rf"except(?:\s*:|[^:]*{_IMPORT_ERROR_TYPES})")
_GUARDING_WITH = re.compile(rf"\bsuppress\s*\([^)]*{_IMPORT_ERROR_TYPES}")
_TYPE_CHECKING_ALIAS = re.compile(r"TYPE_CHECKING[\s\\]+as[\s\\]+(\w+)")
_TYPE_CHECKING_ALIAS_PREFILTER = re.compile(r"TYPE_CHECKING[\s\\]*(?:#|as\b)")
_DEF_LINE = re.compile(r"\n(?<!\\\n)[ \t]*(?:async +)?def ")
_NESTING_TOKEN = re.compile(r"[(),]|->|[-+*/%&|^@<>=!:]*=|:|\b(?:lambda|for|in|as)\b")
_AUGMENTED_ASSIGNMENT = re.compile(r"\s*(?:[-+*/%&|^@]|\*\*|//|<<|>>)=")
_EQUALS = re.compile(r"\s*=(?!=)")
_DEFINITION_KEYWORD = re.compile(r"\b(?:def|class)\s+\Z")
_DECLARATION = re.compile(r"(global|nonlocal|del)\b")
_CASE_CLAUSE = re.compile(r"case\b(?!\s*[:=.])")
_OPERAND_END = re.compile(r"(?:[)~]|\b(?!(?:for|as|del)\b)\w+)\s*\Z")
_MAX_TOKEN_LOOKBEHIND = 200

NameScope = range
"""The offsets at which a binding is visible."""


class Context(StrEnum):
    MODULE = "module"
    LAZY = "lazy"
    GUARDED = "guarded"
    TYPE_ONLY = "type_only"


class ContextFinder:
    """Finds when the code at an offset is evaluated."""

    def __init__(self, source: PythonSource) -> None:
        self._source, self._statements = source, StatementIndex(source)
        self._catches_import_errors = cache(self._has_import_guard)
        self._is_for_type_checkers = cache(self._has_type_checking_guard)

    def get_context(self, position: int, *, starts_statement: bool) -> Context:
        text = self._source.text
        starts_line = position == 0 or text[position - 1] == "\n"
        if starts_statement and starts_line and not text.endswith("\\\n", 0, position):
            return Context.MODULE
        headers = list(self._statements.iter_enclosing_headers(position))
        if any(map(self._is_for_type_checkers, headers)):
            return Context.TYPE_ONLY
        statement = self._statements.get_statement_at(position)
        if "lambda" in statement.text and NameOccurrence(statement, position, position).is_in_lambda_body:
            return Context.LAZY
        # A `try` around a `def` does not guard the function's execution.
        for header in headers:
            if header.keyword == "def":
                return Context.LAZY
            if self._catches_import_errors(header):
                return Context.GUARDED
        return Context.MODULE

    @memoized_property
    def _flag_pattern(self) -> str:
        """A regex that matches `TYPE_CHECKING` and its aliases."""
        may_have_alias = _TYPE_CHECKING_ALIAS_PREFILTER.search(self._source.text)
        aliases = _TYPE_CHECKING_ALIAS.findall(self._source.masked_text) if may_have_alias else []
        return rf"(\w+\.)*({'|'.join(['TYPE_CHECKING', *aliases])})"

    def _has_import_guard(self, header: Statement) -> bool:
        if header.keyword == "try":
            siblings = (other for other in self._statements.iter_following(header) if other.indent <= header.indent)
            handlers = takewhile(lambda other: (other.keyword, other.indent) == ("except", header.indent), siblings)
            return any(_GUARDING_HANDLER.match(handler.text) for handler in handlers)
        return header.keyword == "with" and bool(_GUARDING_WITH.search(header.text))

    def _has_type_checking_guard(self, header: Statement) -> bool:
        requires_flag = rf"(?!.* or )(.* and )?{self._flag_pattern}( and .*)?"
        if header.keyword in ("if", "elif") and re.fullmatch(requires_flag, _get_condition(header)):
            return True
        preceding = self._statements.iter_preceding(header.start - 1) if header.keyword in ("elif", "else") else ()
        previous = next((other for other in preceding if other.indent <= header.indent), None)
        return previous is not None and bool(re.fullmatch(f"not {self._flag_pattern}", _get_condition(previous)))


def _get_condition(header: Statement) -> str:
    """Return the condition of `header`, without its keyword and brackets."""
    return " ".join(re.sub(r"[()]", " ", header.text[: find_block_colon(header.text)]).split()[1:])


class StatementIndex:
    """Parses statements lazily, in chunks split at `def` lines, which always start a statement."""

    def __init__(self, source: PythonSource) -> None:
        self._source = source
        self._get_chunk = cache(self._parse_chunk)
        self.get_body_scope = cache(self._find_body_scope)
        self._parents: dict[int, Statement] = {}
        self.module_scope = NameScope(0, len(source.text))

    def get_statement_at(self, position: int) -> Statement:
        return next(self.iter_preceding(position))

    def is_in_class_body(self, position: int) -> bool:
        keywords = (header.keyword for header in self.iter_enclosing_headers(position))
        return next((keyword for keyword in keywords if keyword in ("def", "class")), None) == "class"

    def get_scope_at(self, position: int) -> NameScope:
        """Return the body of the innermost function that contains `position`, else the module scope."""
        header = next((header for header in self.iter_enclosing_headers(position) if header.keyword == "def"), None)
        return self.get_body_scope(header) if header else self.module_scope

    def _find_body_scope(self, header: Statement) -> NameScope:
        ends = (other.start for other in self.iter_following(header) if other.indent <= header.indent)
        return NameScope(_find_body_start(header), next(ends, self.module_scope.stop))

    def iter_enclosing_headers(self, position: int) -> Iterator[Statement]:
        """Yield the headers of the blocks whose bodies contain `position`, innermost first."""
        statement: Statement | None = self.get_statement_at(position)
        while statement:
            # In `if x: import y`, the header is part of the same statement.
            if statement.keyword and _find_body_start(statement) <= position:
                yield statement
            statement = self._get_parent(statement)

    def _get_parent(self, statement: Statement) -> Statement | None:
        """Consecutive statements of one block share the result, so that a long block is walked only once."""
        for other in self.iter_preceding(statement.start) if statement.indent else ():
            if other.indent < statement.indent:
                return self._parents.setdefault(statement.start, other)
            if other.indent == statement.indent and other.start in self._parents:
                return self._parents.setdefault(statement.start, self._parents[other.start])
        return None

    def iter_preceding(self, position: int) -> Iterator[Statement]:
        """Yield the statements that start at or before `position`, nearest first."""
        for chunk in map(self._get_chunk, reversed(range(bisect_right(self._chunk_starts, position)))):
            statement_count = bisect_right(chunk, position, key=lambda statement: statement.start)
            yield from (chunk[index] for index in reversed(range(statement_count)))

    def iter_following(self, first: Statement) -> Iterator[Statement]:
        for index in range(bisect_right(self._chunk_starts, first.start) - 1, len(self._chunk_starts)):
            yield from (statement for statement in self._get_chunk(index) if statement.start > first.start)

    def _parse_chunk(self, index: int) -> list[Statement]:
        start, end, *_ = [*self._chunk_starts[index : index + 2], self.module_scope.stop]
        statements = split_statements(PythonSource(self._source.text[start:end]))
        return [statement._replace(start=start + statement.start) for statement in statements]

    @memoized_property
    def _chunk_starts(self) -> list[int]:
        starts = [0]
        # An unterminated string extends to the end of the file.
        with suppress(UnreadableFileError):
            for match in _DEF_LINE.finditer(self._source.text):
                if self._source.is_code(match.end()):
                    starts.append(match.start() + 1)
        return starts


def _find_body_start(header: Statement) -> int:
    colon = find_block_colon(header.text)
    return header.end if colon is None else header.start + colon


class NameRole(Enum):
    READ = auto()
    LABEL = auto()
    """The name of a keyword argument."""
    ASSIGNED = auto()
    """Bound in the enclosing function, class or module."""
    PARAMETER = auto()
    INLINE = auto()
    """A lambda parameter or a comprehension variable."""
    DECLARED = auto()
    """Declared `global` or `nonlocal`."""


@dataclass
class _NestingLevel:
    """The parser state inside one pair of brackets or one lambda."""

    start: int
    is_lambda: bool = False
    is_call_or_subscript: bool = False
    """Whether the brackets belong to a call or subscript, rather than a tuple or list."""
    last_token: str = ""
    """The last `:`, `=`, `->` or `as` in the current item."""
    is_in_loop_target: bool = False
    is_in_body: bool = False


class NameOccurrence:
    """A dotted name between the file offsets `start` and `end`."""

    def __init__(self, statement: Statement, start: int, end: int) -> None:
        self._offset, self._clause = _find_clause(statement, start)
        self._start, self._end = start - self._offset, end - self._offset
        self.before, self.after = self._clause[: self._start], self._clause[self._end :]
        header = BLOCK_HEADER.match(self._clause)
        self._keyword = header[1] if header else None

    @property
    def is_in_f_string(self) -> bool:
        """Strings are masked in `Statement.text`, so no other syntax is available inside an f-string."""
        return self._clause[self._start] == "~"

    @property
    def role(self) -> NameRole:
        """The syntactic role of an undotted name. A dotted name is always a load."""
        levels, innermost = self._levels, self._levels[-1]
        if _DEFINITION_KEYWORD.search(self.before[-_MAX_TOKEN_LOOKBEHIND:]) or self.after.lstrip().startswith(":="):
            return NameRole.ASSIGNED
        if innermost.is_lambda and not (innermost.is_in_body or innermost.last_token):
            return NameRole.INLINE
        if self._keyword == "def" and len(levels) == 2 and not (levels[0].last_token or innermost.last_token):
            return NameRole.PARAMETER
        if innermost.is_call_or_subscript and not innermost.last_token and _EQUALS.match(self.after):
            return NameRole.LABEL
        if self.after.lstrip().startswith("("):
            return NameRole.READ
        for level in reversed(levels):
            if level.is_in_loop_target:
                return NameRole.ASSIGNED if level is levels[0] else NameRole.INLINE
            if level.last_token == "as":
                return NameRole.ASSIGNED
            if level.is_call_or_subscript or level.is_lambda:
                return NameRole.READ
        if declaration := _DECLARATION.match(self._clause):
            return NameRole.ASSIGNED if declaration[1] == "del" else NameRole.DECLARED
        if self._keyword or levels[0].last_token == ":":
            return NameRole.READ
        if not self.before and (_AUGMENTED_ASSIGNMENT.match(self.after) or self.after.lstrip().startswith(":")):
            return NameRole.ASSIGNED
        later = (index for index, stack in _iter_nesting_levels(self._clause) if len(stack) == 1 and index >= self._end)
        return NameRole.ASSIGNED if any(_EQUALS.match(self._clause, index) for index in later) else NameRole.READ

    @property
    def inline_scope(self) -> NameScope:
        """The scope of the lambda or comprehension that binds the name."""
        depth = max(depth for depth, level in enumerate(self._levels) if level.is_lambda or level.is_in_loop_target)
        level = self._levels[depth]
        start = level.start
        for index, levels in _iter_nesting_levels(self._clause):
            if index > self._start and (len(levels) <= depth or levels[depth].start != level.start):
                return NameScope(self._offset + start, self._offset + index)
            if index > self._start and level.is_lambda and not levels[depth].is_in_body:
                # A default value is evaluated outside the lambda.
                start = index
        return NameScope(self._offset + start, self._offset + len(self._clause))

    @property
    def is_in_lambda_body(self) -> bool:
        return any(level.is_in_body for level in self._levels)

    @property
    def is_base_class(self) -> bool:
        return self._keyword == "class" and len(self._levels) == 2 and self.before.rstrip().endswith(("(", ","))

    @property
    def is_in_annotation(self) -> bool:
        tokens = [level.last_token for level in self._levels]
        if self._keyword == "def":
            return tokens[0] == "->" or (tokens[1:2] == [":"] and not self._levels[1].is_lambda)
        return tokens[0] == ":"

    @memoized_property
    def _levels(self) -> list[_NestingLevel]:
        """The open nesting levels at the name, outermost first."""
        states = list(_iter_nesting_levels(self.before))
        return states[-1][1] if states else [_NestingLevel(0)]


def _find_clause(statement: Statement, position: int) -> tuple[int, str]:
    """Return the file offset and text of the block header or simple statement that contains `position`."""
    text, index, min_index = statement.text, position - statement.start, 0
    if (statement.keyword or _CASE_CLAUSE.match(text)) and (colon := find_block_colon(text)) is not None:
        if index < colon:
            return statement.start, text[:colon]
        min_index = colon + 1
    start = max(min_index, text.rfind(";", 0, index) + 1)
    clause = text[start:].partition(";")[0]
    indent_width = len(clause) - len(clause.lstrip())
    return statement.start + start + indent_width, clause[indent_width:]


def _iter_nesting_levels(text: str) -> Iterator[tuple[int, list[_NestingLevel]]]:
    """Yield each token's index in `text` and the open levels after it. The list is mutated in place."""
    levels = [_NestingLevel(0)]
    for match in _NESTING_TOKEN.finditer(text):
        token, index = match[0], match.start()
        while token in (",", ")", "for", ":") and levels[-1].is_in_body:
            levels.pop()
        if token == "(":
            is_applied = bool(_OPERAND_END.search(text, max(0, index - _MAX_TOKEN_LOOKBEHIND), index))
            levels.append(_NestingLevel(index, is_call_or_subscript=is_applied))
        elif token == "lambda":
            levels.append(_NestingLevel(index, is_lambda=True))
        elif token == ")" and len(levels) > 1:
            levels.pop()
        elif token in ("for", "in"):
            levels[-1].is_in_loop_target = token == "for"
        elif token == ":" and levels[-1].is_lambda:
            levels[-1].is_in_body = True
        elif token in (",", ":", "=", "->", "as"):
            levels[-1].last_token = "" if token == "," else token
        yield index, levels
