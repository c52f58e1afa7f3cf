"""Import statements, and resolution of dotted names within one file."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from fleet.errors import UnreadableFileError
from fleet.python_source.lexer import PythonSource, find_identifier
from fleet.utils.cache import memoized_property
from fleet.utils.search import find_matches_with_prefix

ROOT_PACKAGE = "<root>"
# ASCII characters that are invalid in identifiers. The positive class takes milliseconds to compile per pattern.
_NON_IDENTIFIER_ASCII = r"\x00-/:-@\[-^`{-\x7f"
IDENTIFIER_PATTERN = rf"[^{_NON_IDENTIFIER_ASCII}]++"
# Whitespace within one logical line.
_SPACE = r"(?:[ \t\f]|\\\n)"
_DOTTED_NAME = rf"{IDENTIFIER_PATTERN}(?:{_SPACE}*\.{_SPACE}*{IDENTIFIER_PATTERN})*"
_ALIASED_NAME = rf"{_DOTTED_NAME}(?:{_SPACE}+as{_SPACE}+{IDENTIFIER_PATTERN})?"
_BRACKETED_NAMES = rf"\((?:{IDENTIFIER_PATTERN}|[\s,\\]++|#[^\n]*+)*\)"
_NAME_LIST = rf"{_ALIASED_NAME}(?:{_SPACE}*,{_SPACE}*{_ALIASED_NAME})*"
_IMPORT_CLAUSE = re.compile(rf"import{_SPACE}*(\*|{_BRACKETED_NAMES}|{_NAME_LIST}){_SPACE}*(?=[\n;#]|\Z)")
_FROM_CLAUSE = re.compile(rf"\bfrom\b(?>(?P<dots>(?:\.|{_SPACE})*))(?P<module>{_DOTTED_NAME})?{_SPACE}*\Z")
_IMPORT_TRIVIA = re.compile(r"#[^\n]*|[()\\]")
_WHITESPACE = re.compile(r"[\s\\]")
_AS_KEYWORD = re.compile(r"\sas\s")

IMPORT_FUNCTIONS = {"import_module", "__import__", "importorskip", "try_import", "run_module", "resolve_name"}
_PATCHERS = {"patch", "patch.dict", "patch.multiple", "setattr", "delattr", "MonkeyPatch", "MockPatch", "stub_out"}
_NAME_FUNCTIONS = IMPORT_FUNCTIONS | _PATCHERS
_ATTRIBUTE_FUNCTIONS = {"getattr", "setattr", "delattr", "patch.object"}
_HTTP_CLIENTS = re.compile(r"(?:client|session|requests|httpx|app|router|api)\.patch$")

_REVERSED_CHAIN = re.compile(r"\w+(?:[\s\\]*\.[\s\\]*\w+)*(?P<unrooted>[\s\\]*\.)?")
_ALIAS_ASSIGNMENT = re.compile(
    r"(?<!\S)(?P<name>\w++)[ \t]*+=[ \t]*+"
    r"""(?:(?P<chain>[\w.]++)|[\w.]*import_module\(["'](?P<module>[\w.]+)["']\))[ \t]*+(?:#.*)?$""",
    re.M,
)
_ARGUMENT = re.compile(r"(?:[\s(]++|#[^\n]*+)*(?:(?P<keyword>\w+)\s*=\s*)?(?P<value>.*)", re.S)
_STRING_LITERAL = re.compile(r"""\s*[rufRUF]{0,2}("{3}|'{3}|"|')(.*?)\1""", re.S)
_DOTTED_TEXT = re.compile(r"[\w.:]*(?:\Z|(?<=\.)(?=[{%]))")
_NAME_KEYWORDS = (None, "name", "target", "modname", "mod_name", "in_dict")
_MAX_NAME_LOOKBEHIND = 300
_MAX_ARGUMENTS = 4
# The limit per name bounds the search through chained aliases.
_MAX_ASSIGNMENTS = 4


class ImportBinding(NamedTuple):
    """`import a.b` imports `a.b`, and binds the name `a` to `a`."""

    imported: str
    local_name: str
    bound_to: str


@dataclass
class ImportStatement:
    start: int
    end: int
    keyword_offset: int
    """The offset of `import`. Callers must check it with `PythonSource.is_code`, which is too slow to call eagerly."""
    from_module: str
    """The source text of the module after `from`."""
    names: str
    package: str

    @property
    def is_relative(self) -> bool:
        return _WHITESPACE.sub("", self.from_module).startswith(".")

    def contains_text(self, word: str) -> bool:
        """Substring prefilter for `word`, which avoids parsing most statements."""
        return word in self.from_module or word in self.names or word in self.package

    @memoized_property
    def bindings(self) -> list[ImportBinding]:
        module = resolve_relative_name(_WHITESPACE.sub("", self.from_module), self.package)
        return [] if module is None else _parse_bindings(module, self.names)


@lru_cache(maxsize=1 << 16)
def _parse_bindings(module: str, names: str) -> list[ImportBinding]:
    bindings = []
    for item in _IMPORT_TRIVIA.sub(" ", names).split(","):
        name, *aliases = ("".join(part.split()) for part in _AS_KEYWORD.split(item))
        imported, top_name = f"{module}.{name}" if module else name, name.partition(".")[0]
        if name and aliases and aliases[0]:
            bindings.append(ImportBinding(imported, aliases[0], imported))
        elif name:
            bindings.append(ImportBinding(imported, top_name, imported if module else top_name))
    return bindings


def find_imports(source: PythonSource, package: str, needles: list[str]) -> Iterator[ImportStatement]:
    """Yield candidate imports. Raise `UnreadableFileError` for a malformed one that contains any of `needles`."""
    text = source.text
    # A statement cannot start before the previous `import` keyword. This bound avoids rescanning long lines.
    min_offset = 0
    for keyword in find_identifier(text, "import"):
        start = max(min_offset, text.rfind("\n", min_offset, keyword) + 1)
        while start > min_offset and text[start - 2 : start] == "\\\n":
            start = max(min_offset, text.rfind("\n", min_offset, start - 1) + 1)
        min_offset = keyword
        origin = _FROM_CLAUSE.search(text, start, keyword)
        # A comment may end in "from x \".
        if origin and "\n" in origin[0] and not source.is_code(origin.start()):
            origin = None
        if names := _IMPORT_CLAUSE.match(text, keyword):
            start = origin.start() if origin else keyword
            module_text = origin["dots"] + (origin["module"] or "") if origin else ""
            yield ImportStatement(start, names.end(), keyword, module_text, names[1], package)
            continue
        line = text[start:keyword] + text[keyword : keyword + 200].partition("\n")[0]
        if any(needle in line for needle in needles) and source.is_code(keyword):
            raise UnreadableFileError(f"the import on line {source.get_line_number(keyword)} is not valid Python")


def find_import_at(imports: list[ImportStatement], offset: int) -> ImportStatement | None:
    index = bisect_right(imports, offset, key=lambda statement: statement.start)
    return imports[index - 1] if index and offset < imports[index - 1].end else None


def resolve_relative_name(name: str, package: str) -> str | None:
    """Resolve the leading dots of `name` against `package`. Return None if they exceed its depth."""
    rest, parts = name.lstrip("."), package.split(".") if package else []
    if not (level := len(name) - len(rest)):
        return name
    if level > len(parts):
        return None
    # One dot is `package` itself; each additional dot is one parent level.
    return ".".join(part for part in [*parts[: len(parts) - level + 1], rest] if part not in ("", ROOT_PACKAGE))


def is_within_module(name: str, ancestor: str) -> bool:
    return name == ancestor or name.startswith(f"{ancestor}.")


class NameResolver:
    """Resolves aliases without scoping: a name that is bound twice in the file resolves to both values."""

    def __init__(self, source: PythonSource, package: str, imports: list[ImportStatement]) -> None:
        self._source, self._package, self._imports = source, package, imports
        self._assignments: dict[str, list[re.Match[str]]] = {}

    def read_dotted_name(self, end: int) -> tuple[str, bool]:
        """Return the dotted name before `end`, and whether it starts with a plain name, unlike `a.b` in `f().a.b`."""
        # Regexes cannot match backwards, so match against the reversed text.
        reversed_text = self._source.text[max(0, end - _MAX_NAME_LOOKBEHIND) : end][::-1]
        match = _REVERSED_CHAIN.match(reversed_text.lstrip())
        return (_WHITESPACE.sub("", match[0][::-1]).lstrip("."), not match["unrooted"]) if match else ("", False)

    def resolve_name(self, chain: str, depth: int = 4) -> Iterator[tuple[str, str]]:
        """Yield each qualified name of `chain`, with its prefix that comes from an import or assignment."""
        root, dot, rest = chain.partition(".")
        for name in self._resolve_imports(root):
            yield name + dot + rest, name
        for star in self._resolve_imports("*"):
            module = star.removesuffix(".*")
            yield f"{module}.{chain}", module
        for name in self._resolve_assignments(root, depth) if root and depth else ():
            yield name + dot + rest, name

    def find_enclosing_call_imports(self, position: int) -> Iterator[str]:
        """Yield the names imported or patched by a call that has the string at `position` as an argument."""
        text, bracket_offset = self._source.text, position
        # A bracket may belong to an earlier argument, as in `__import__("a", globals(), locals(), ["b"])`.
        for _ in range(3):
            bracket_offset = text.rfind("(", max(0, position - _MAX_NAME_LOOKBEHIND), bracket_offset)
            if bracket_offset < 0:
                return
            yield from self.find_call_imports(bracket_offset, position)

    def find_call_imports(self, bracket_offset: int, contained_offset: int | None = None) -> Iterator[str]:
        """Yield the names imported or patched by the call that opens at `bracket_offset`."""
        chain, _ = self.read_dotted_name(bracket_offset)
        root, dot, rest = chain.partition(".")
        callee_names = [chain, *(name + dot + rest for name, _ in self._bindings.get(root, ()))]
        # The one- and two-part suffixes, such as `patch` and `mock.patch`.
        callee = {".".join(name.split(".")[-length:]) for name in callee_names for length in (1, 2)}
        if not callee & (_NAME_FUNCTIONS | _ATTRIBUTE_FUNCTIONS) or _HTTP_CLIENTS.search(chain):
            return
        arguments = self._read_arguments(bracket_offset, contained_offset)
        name = _parse_name_prefix(next((value for keyword, value in arguments if keyword in _NAME_KEYWORDS), ""))
        values = [value for _, value in arguments]
        if name and callee & _NAME_FUNCTIONS:
            # A relative `name` resolves against the next argument, else the file's package.
            given_package = _parse_name_prefix(values[1]) if len(values) > 1 else None
            if absolute := resolve_relative_name(name, given_package or self._package):
                yield absolute.rstrip(".")
                from_list = re.findall(r"""["'](\w+)["']""", " ".join(values[1:])) if "__import__" in callee else []
                yield from (f"{absolute}.{item}" for item in from_list)
        elif callee & _ATTRIBUTE_FUNCTIONS and len(values) > 1 and (attribute := _parse_name_prefix(values[1])):
            yield from (f"{owner}.{attribute}" for owner, _ in self.resolve_name(values[0]))

    def _read_arguments(self, bracket_offset: int, contained_offset: int | None) -> list[tuple[str | None, str]]:
        """Return the leading `(keyword, value)` pairs; none outside code, or if they end before `contained_offset`."""
        if not self._source.is_code(bracket_offset):
            return []
        spans = list(islice(self._source.split_arguments(bracket_offset), _MAX_ARGUMENTS))
        if not spans or (contained_offset is not None and contained_offset > spans[-1][1]):
            return []
        matches = (_ARGUMENT.match(self._source.text, start, end) for start, end in spans)
        return [(match["keyword"], match["value"].strip()) for match in matches if match]

    def _resolve_assignments(self, local_name: str, depth: int) -> Iterator[str]:
        if local_name not in self._assignments:
            matches = find_matches_with_prefix(self._source.text, local_name, _ALIAS_ASSIGNMENT)
            assignments = (match for match in matches if match["name"] == local_name and _is_at_line_start(match))
            self._assignments[local_name] = list(islice(assignments, _MAX_ASSIGNMENTS))
        for match in self._assignments[local_name]:
            if self._source.is_code(match.start("name")):
                resolved = (name for name, _ in self.resolve_name(match["chain"], depth - 1))
                yield from [match["module"]] if match["module"] else resolved

    def _resolve_imports(self, local_name: str) -> Iterator[str]:
        return (name for name, keyword in self._bindings.get(local_name, ()) if self._source.is_code(keyword))

    @memoized_property
    def _bindings(self) -> dict[str, list[tuple[str, int]]]:
        bindings: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)
        for statement in self._imports:
            for binding in statement.bindings:
                bindings[binding.local_name].append((binding.bound_to, statement.keyword_offset))
        return bindings


def _is_at_line_start(match: re.Match[str]) -> bool:
    before = match.string[max(0, match.start() - _MAX_NAME_LOOKBEHIND) : match.start()]
    return not before.rpartition("\n")[2].strip(" \t")


def _parse_name_prefix(argument: str) -> str | None:
    """Return the constant dotted prefix of a string `argument`, such as "ray." for f"ray.{part}"."""
    content, offset = "", 0
    while match := _STRING_LITERAL.match(argument, offset):
        content, offset = content + match[2], match.end()
    name = _DOTTED_TEXT.match(content)
    is_concatenated = argument[offset:].lstrip().startswith("+")
    if not name or (is_concatenated and "." not in name[0]):
        return None
    return name[0].replace(":", ".") or None
