"""Call sites: references to a target's members, other than imports."""

import re
from bisect import insort
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from fleet.python_source.imports import IDENTIFIER_PATTERN, find_import_at, find_imports, is_within_module
from fleet.python_source.lexer import PythonSource, find_identifier
from fleet.python_source.scopes import NameOccurrence, NameRole, NameScope, StatementIndex
from fleet.utils.search import match_line_prefix

_TRIVIA = r"(?:[\s\\]|#[^\n]*+)*+"
_ATTRIBUTES = re.compile(rf"(?:{_TRIVIA}\.{_TRIVIA}(?!\d){IDENTIFIER_PATTERN})*")
_CHAIN_TRIVIA = re.compile(r"#[^\n]*|[\s\\]")
_TRAILING_DOT = re.compile(rf"\.{_TRIVIA}\Z")
_F_STRING_KEYWORD = re.compile(r"\s*=(?!=|\s*[}!:])")
_ASSIGNMENT_PREFIX = re.compile(rf"[ \t]*({IDENTIFIER_PATTERN})[ \t]*=[ \t]*")
_CALL_ASSIGNMENT_PREFIX = re.compile(rf"{_ASSIGNMENT_PREFIX.pattern}[\w.]*")
_LINE_END = re.compile(r"[ \t]*(?:[#\n]|\Z)")
_LOADERS = ("import_module", "__import__", "importorskip", "try_import")
# A call of a function that returns a module, and the attribute accesses that follow it.
_ACCESSOR_CALL = re.compile(r"""\w+\(\s*(?:["'](?P<module>[\w.]+)["']\s*(?:,[^()]*)?)?\)(?P<attributes>(?:\.\w+)*)""")
_TRAILING_ATTRIBUTES = r"(?P<attributes>(?:\.\w+)*)"
_SELF_ASSIGNMENT_PREFIX = re.compile(r"[ \t]*(self\.\w+) = [\w.]*")
_MAX_ALIAS_LOOKBEHIND = 200

type _Alias = tuple[str, int, str]
"""A local name, the position of its binding, and the qualified name that it imports."""


class CallKind(StrEnum):
    CALL = "call"
    DECORATOR = "decorator"
    BASE = "base"
    ANNOTATION = "annotation"
    REFERENCE = "reference"
    COMMAND = "command"
    PATTERN = "pattern"


class CallSite(NamedTuple):
    start: int
    end: int
    api: str
    target: str


class _AttributeChain(NamedTuple):
    """A name load and the attribute accesses that follow it."""

    start: int
    end: int
    attributes: str


class _NameBinding(NamedTuple):
    position: int
    role: NameRole
    qualified_name: str | None = None
    """The qualified name that is bound, if it is a target or an ancestor or member of one."""
    is_import: bool = False


class CallSiteFinder:
    """Finds one file's call sites, resolving each name in the innermost scope that binds it."""

    def __init__(
        self, source: PythonSource, package: str, targets: Sequence[str], exports: Mapping[str, str] = frozendict()
    ) -> None:
        """`exports` maps other dotted names to the APIs that they stand for. A function's name ends in `()`."""
        self._source, self._text, self._targets = source, source.text, targets
        self._exports = exports
        self._searched_names = [*targets, *(name for name in exports if not name.endswith("()"))]
        self._statements = StatementIndex(source)
        self._imports = list(find_imports(source, package, [target.rpartition(".")[2] for target in targets]))
        self._names: dict[str, tuple[list[_AttributeChain], list[_NameBinding]]] = {}

    def find_sites(self) -> list[CallSite]:
        calls = list(self._find_accessor_calls())
        aliases = list(self._find_imported_aliases())
        # A call can bind an alias too, as in `eventlet = utils.get_eventlet()`.
        for name, call in calls:
            assigned = match_line_prefix(_CALL_ASSIGNMENT_PREFIX, self._text, call.start())
            if assigned and _LINE_END.match(self._text, call.end()):
                aliases.append((assigned[1], assigned.start(1), name + call["attributes"]))
        for name, position, qualified_name in dict.fromkeys(aliases):
            self._add_binding(name, _NameBinding(position, NameRole.ASSIGNED, qualified_name, is_import=True))
        reads = list(self._find_accessor_reads(calls))
        pending = list(self._names)
        while pending:
            for chain, full_name in list(self._resolve_reads(pending.pop())):
                reads.append((chain, full_name))
                if alias := self._bind_assigned_alias(chain, full_name):
                    pending.append(alias)
        sites = {}
        for chain, name in reads:
            export = next((export for export in self._exports if is_within_module(name, export)), "")
            api = self._exports.get(export, "") + name.removeprefix(export)
            if target := next((target for target in self._targets if is_within_module(api, target)), None):
                sites[chain.start] = CallSite(chain.start, chain.end, api, target)
        return sorted(sites.values())

    def is_unbound(self, name: str) -> bool:
        """Whether the file reads `name` and no statement in it binds `name`."""
        reads, bindings = self._get_occurrences(name) if name else ([], [])
        return bool(reads) and not bindings

    def classify_site(self, site: CallSite) -> CallKind:
        occurrence = self._create_occurrence(site.start, site.end)
        if occurrence.is_in_f_string:
            return CallKind.CALL if self._text.startswith("(", site.end) else CallKind.REFERENCE
        if occurrence.before.strip() == "@":
            return CallKind.DECORATOR
        # `Statement.text` normalizes brackets, so only the source distinguishes a subscript from a call.
        whitespace_length = len(occurrence.after) - len(occurrence.after.lstrip())
        if occurrence.after.strip() and self._text.startswith("(", site.end + whitespace_length):
            return CallKind.CALL
        if occurrence.is_base_class:
            return CallKind.BASE
        return CallKind.ANNOTATION if occurrence.is_in_annotation else CallKind.REFERENCE

    def _overlaps_target(self, name: str) -> bool:
        return any(is_within_module(name, target) or is_within_module(target, name) for target in self._searched_names)

    def _find_imported_aliases(self) -> Iterator[_Alias]:
        parts = {part for target in self._searched_names for part in target.split(".")}
        for statement in self._imports:
            for _, local_name, bound_to in statement.bindings if any(map(statement.contains_text, parts)) else ():
                pairs = [(local_name, bound_to)]
                if local_name == "*":
                    # Only a target or its ancestor is inferred.
                    module = bound_to.removesuffix("*")
                    members = (name.removeprefix(module) for name in self._searched_names if name.startswith(module))
                    pairs = [(name, module + name) for name in (member.partition(".")[0] for member in members)]
                for name, qualified_name in pairs:
                    if self._overlaps_target(qualified_name) and self._source.is_code(statement.keyword_offset):
                        yield name, statement.start, qualified_name

    def _find_accessor_calls(self) -> Iterator[tuple[str, re.Match[str]]]:
        """Yield each call such as `get_ray()` or `import_module("ray")`, after the name that it returns."""
        functions = {name[:-2].rpartition(".")[2]: api for name, api in self._exports.items() if name.endswith("()")}
        for function in (*_LOADERS, *functions):
            for offset in find_identifier(self._text, function):
                call = _ACCESSOR_CALL.match(self._text, offset)
                name = call and (functions.get(function) or call["module"])
                if call and name and self._overlaps_target(name) and self._source.is_code(offset):
                    yield name, call

    def _find_accessor_reads(self, calls: list[tuple[str, re.Match[str]]]) -> Iterator[tuple[_AttributeChain, str]]:
        """Yield reads such as `get_eventlet().sleep`, or `self.eventlet.sleep` if such a call set the attribute."""
        for name, call in calls:
            assigned = not call["attributes"] and match_line_prefix(_SELF_ASSIGNMENT_PREFIX, self._text, call.start())
            for read in re.finditer(re.escape(assigned[1]) + _TRAILING_ATTRIBUTES, self._text) if assigned else [call]:
                if read["attributes"] and self._source.is_code(read.start()):
                    yield _AttributeChain(*read.span(), read["attributes"]), name + read["attributes"]

    def _bind_assigned_alias(self, chain: _AttributeChain, full_name: str) -> str | None:
        """Bind and return the alias that `name = chain` creates, unless its scope has another binding of `name`."""
        line = self._text[max(0, chain.start - _MAX_ALIAS_LOOKBEHIND) : chain.start].rpartition("\n")[2]
        assigned = _ASSIGNMENT_PREFIX.fullmatch(line)
        if not (assigned and _LINE_END.match(self._text, chain.end) and self._overlaps_target(full_name)):
            return None
        name, offset = assigned[1], chain.start - len(line) + assigned.start(1)
        if self._statements.get_statement_at(offset).start != offset or self._statements.is_in_class_body(offset):
            return None
        scope_bindings = self._group_bindings(name).get(self._statements.get_scope_at(offset))
        if scope_bindings != [_NameBinding(offset, NameRole.ASSIGNED)]:
            return None
        self._add_binding(name, _NameBinding(offset, NameRole.ASSIGNED, full_name))
        return name

    def _add_binding(self, name: str, binding: _NameBinding) -> None:
        """Insert `binding` for `name`, replacing an unresolved binding at the same position."""
        _, bindings = self._get_occurrences(name)
        bindings[:] = [other for other in bindings if other.position != binding.position or other.qualified_name]
        insort(bindings, binding, key=lambda other: other.position)

    def _resolve_reads(self, name: str) -> Iterator[tuple[_AttributeChain, str]]:
        reads, bindings = self._names[name]
        if len({binding.qualified_name for binding in bindings}) == 1 and bindings[0].is_import:
            # Fast path: every binding has the same qualified name, so scopes need not be computed.
            yield from ((chain, f"{bindings[0].qualified_name}{chain.attributes}") for chain in reads)
            return
        by_scope = {scope: _get_first_qualified_name(bound) for scope, bound in self._group_bindings(name).items()}
        innermost_first = sorted(by_scope, key=len)
        # If no enclosing scope binds the name, fall back to its first import anywhere in the file.
        imported = _get_first_qualified_name([binding for binding in bindings if binding.is_import])
        for chain in reads:
            in_scope = (by_scope[scope] for scope in innermost_first if chain.start in scope)
            if qualified_name := next(in_scope, imported):
                yield chain, qualified_name + chain.attributes

    def _group_bindings(self, name: str) -> dict[NameScope, list[_NameBinding]]:
        _, bindings = self._get_occurrences(name)
        index = self._statements
        declaring = {index.get_scope_at(binding.position) for binding in bindings if binding.role is NameRole.DECLARED}
        scopes: defaultdict[NameScope, list[_NameBinding]] = defaultdict(list)
        for binding in bindings:
            offset = binding.position
            if binding.role is NameRole.PARAMETER:
                scopes[index.get_body_scope(index.get_statement_at(offset))].append(binding)
            elif binding.role is NameRole.INLINE:
                scopes[self._create_occurrence(offset, offset + len(name)).inline_scope].append(binding)
            # A class attribute does not shadow names in methods.
            elif binding.role is NameRole.ASSIGNED and (binding.qualified_name or not index.is_in_class_body(offset)):
                scope = index.get_scope_at(offset)
                scopes[index.module_scope if scope in declaring else scope].append(binding)
        return scopes

    def _get_occurrences(self, name: str) -> tuple[list[_AttributeChain], list[_NameBinding]]:
        """Return the reads and the bindings of `name`."""
        if name in self._names:
            return self._names[name]
        reads, bindings = self._names[name] = [], []
        for offset in find_identifier(self._text, name):
            if self._text[offset - 1 : offset] == "." or not self._source.is_code(offset) or self._is_attribute(offset):
                continue
            if (statement := find_import_at(self._imports, offset)) and self._source.is_code(statement.keyword_offset):
                binding = _NameBinding(statement.start, NameRole.ASSIGNED)
                if binding not in bindings and any(bound.local_name == name for bound in statement.bindings):
                    bindings.append(binding)
                continue
            attributes = _ATTRIBUTES.match(self._text, offset + len(name))
            assert attributes, "the pattern matches the empty string"
            role = NameRole.READ if attributes[0] else self._get_name_role(offset, offset + len(name))
            if role is NameRole.READ:
                reads.append(_AttributeChain(offset, attributes.end(), _CHAIN_TRIVIA.sub("", attributes[0])))
            elif role is not NameRole.LABEL:
                bindings.append(_NameBinding(offset, role))
        return reads, bindings

    def _get_name_role(self, start: int, end: int) -> NameRole:
        if self._text.startswith(("'", '"'), end):
            # The name is a string prefix, such as `r` or `f`.
            return NameRole.LABEL
        occurrence = self._create_occurrence(start, end)
        if occurrence.is_in_f_string:
            is_label = _F_STRING_KEYWORD.match(self._text, end) or self._text[start - 1] == "!"
            return NameRole.LABEL if is_label else NameRole.READ
        return occurrence.role

    def _is_attribute(self, offset: int) -> bool:
        if not _TRAILING_DOT.search(self._text, max(0, offset - _MAX_ALIAS_LOOKBEHIND), offset):
            return False
        statement = self._statements.get_statement_at(offset)
        return statement.text[: offset - statement.start].rstrip().endswith(".")

    def _create_occurrence(self, start: int, end: int) -> NameOccurrence:
        return NameOccurrence(self._statements.get_statement_at(start), start, end)


def _get_first_qualified_name(bindings: list[_NameBinding]) -> str | None:
    """Return the first resolved name, so that `except ImportError: ray = None` does not hide the import."""
    return next((binding.qualified_name for binding in bindings if binding.qualified_name), None)
