"""A file's uses of the targets, and its exports: re-exports, aliases, and functions that return a target."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import product
from typing import NamedTuple

from fleet.errors import UnreadableFileError
from fleet.python_source import sources
from fleet.python_source.imports import IMPORT_FUNCTIONS, NameResolver, find_import_at, find_imports, is_within_module
from fleet.python_source.lexer import PythonSource, find_identifier
from fleet.python_source.scopes import Context, ContextFinder
from fleet.python_source.sources import ModuleName, PythonText, decode_python_source, resolve_module
from fleet.utils.cache import memoized_property
from fleet.utils.rows import group_by
from fleet.utils.search import contains_text, find_all_offsets, find_line_span, find_matches_with_prefix

_KEYWORD_ARGUMENT = re.compile(r"\s*=(?!=)")
# The characters that can precede a component of a dotted name in a string.
_COMPONENT_DELIMITERS = ("'", '"', ".", ":")
_ARGUMENT_START = re.compile(r"[(,](?:\s|#[^\n]*\n)*\Z")
type _Reference = tuple[int, str, UseKind, str]
"""A position, the target, the kind of use and the referenced name."""

# A whole line that returns or assigns a dotted name, the result of `get_ray()`, or an imported module.
_FORWARDING_LINE = re.compile(
    r"[ \t]*(?:return +|(?P<alias>\w+)(?::[^=]+)? *= *)"
    r"""(?:[\w.]*import_module\(["'](?P<module>[\w.]+)["']\)|(?P<name>[\w.]+)(?P<call>\(\))?)"""
    r"(?P<attributes>(?:\.\w+)*) *(?:#.*)?"
)
_TOP_LEVEL_HEADERS = ("\ndef ", "\nasync def ", "\nclass ", "\nif ", "\ntry:", "\nwith ")
_DEFINITION = re.compile(r"\s*(?:async )?(def|class) +(\w+)")


class UseKind(StrEnum):
    IMPORT = "import"
    DYNAMIC = "dynamic"
    ATTRIBUTE = "attribute"
    MEMBER = "member"
    WORD = "word"
    COMMAND = "command"
    PATTERN = "pattern"
    FORWARDED = "forwarded"
    """Through another module that re-exports the target, or a function that returns it."""


class Use(NamedTuple):
    line: int
    target: str
    kind: UseKind
    context: Context
    name: str

    @property
    def verb(self) -> str:
        return {UseKind.IMPORT: "imports", UseKind.DYNAMIC: "imports", UseKind.COMMAND: "runs"}.get(self.kind, "uses")


class ImportedName(NamedTuple):
    line: int
    name: str


@dataclass(frozen=True)
class UseFinder:
    targets: tuple[str, ...]
    words: tuple[str, ...] = ()
    roots: tuple[str, ...] = ()

    def find_uses(self, path: str, data: bytes) -> list[Use]:
        """Return one `Use` per line, target and kind."""
        module, memberships, search_names = self._prefilter_file(path, data)
        if not search_names:
            return []
        members = (Use(1, target, UseKind.MEMBER, Context.MODULE, module.name) for target in memberships)
        uses = {(use.line, use.target, use.kind): use for use in members}
        try:
            python = decode_python_source(path, data)
            source = PythonSource(python.text)
            contexts = ContextFinder(source)
            for position, target, kind, name in self._find_references(source, module, search_names):
                line = python.get_file_line(source.get_line_number(position))
                if (line, target, kind) not in uses:
                    context = contexts.get_context(position, starts_statement=kind is UseKind.IMPORT)
                    context = Context.TYPE_ONLY if path.endswith(".pyi") else context
                    uses[line, target, kind] = Use(line, target, kind, context, name)
        except UnreadableFileError:
            # Ignore a syntax error once every name is found, consistent with the early exit in `find_targets`.
            if not {target for _, target, _ in uses}.issuperset(search_names):
                raise
        return sorted(uses.values())

    def find_targets(self, path: str, data: bytes) -> list[str]:
        """Return the targets that `find_uses` would report, stopping as soon as all candidates are found."""
        module, memberships, search_names = self._prefilter_file(path, data)
        found = set(memberships)
        if not found.issuperset(search_names):
            source = PythonSource(decode_python_source(path, data).text)
            for _, target, _, _ in self._find_references(source, module, search_names):
                found.add(target)
                if found.issuperset(search_names):
                    break
        return sorted(found)

    def passes_prefilter(self, path: str, data: bytes) -> bool:
        """Prefilter that rejects most files without lexing them."""
        return bool(self._prefilter_file(path, data)[-1])

    def _prefilter_file(self, path: str, data: bytes) -> tuple[ModuleName, list[str], list[str]]:
        """Return the file's module, the targets that contain it, and the targets and words that may occur in it."""
        module = resolve_module(path, self.roots)
        if not sources.is_python_source(path, data):
            return module, [], []
        sources.validate_source_text(path, data)
        memberships = [target for target in self.targets if is_within_module(module.name, target)]
        names = (*self.targets, *self.words)
        return module, memberships, [name for name in names if name in memberships or _may_contain_name(data, name)]

    def _find_references(self, source: PythonSource, module: ModuleName, names: list[str]) -> Iterator[_Reference]:
        targets = [name for name in names if name in self.targets]
        last_components = [get_last_component(target) for target in targets]
        imports = []
        for statement in find_imports(source, module.relative_import_base, last_components):
            imports.append(statement)
            if any(map(statement.contains_text, last_components)):
                for (imported, _, _), target in product(statement.bindings, targets):
                    if is_within_module(imported, target) and source.is_code(statement.keyword_offset):
                        yield statement.start, target, UseKind.IMPORT, imported.removesuffix(".*")
        resolver = NameResolver(source, module.relative_import_base, imports)
        for name in names:
            for position in find_identifier(source.text, get_last_component(name)):
                if name in targets:
                    yield from _find_dynamic_references(source, resolver, name, position)
                    if _is_attribute_use(source, resolver, name, position) and not find_import_at(imports, position):
                        yield position, name, UseKind.ATTRIBUTE, name
                elif _is_banned_word(source, resolver, name, position):
                    yield position, name, UseKind.WORD, name


def find_imported_names(path: str, python: PythonText, roots: tuple[str, ...]) -> list[ImportedName]:
    """Return every name that the file imports, statically or dynamically."""
    source = PythonSource(python.text)
    package = resolve_module(path, roots)._replace(is_under_source_root=True).relative_import_base
    imports = [statement for statement in find_imports(source, package, []) if source.is_code(statement.keyword_offset)]
    bindings = [(statement.start, binding) for statement in imports for binding in statement.bindings]
    found = [(offset, binding.imported) for offset, binding in bindings]
    aliases = {local for _, (imported, local, _) in bindings if get_last_component(imported) in IMPORT_FUNCTIONS}
    names = NameResolver(source, package, imports)
    for importer in sorted(IMPORT_FUNCTIONS | aliases):
        for position in find_identifier(source.text, importer):
            bracket_offset = position + len(importer)
            if source.text.startswith("(", bracket_offset):
                found += [(position, name) for name in names.find_call_imports(bracket_offset)]
    lines = ((source.get_line_number(offset), name) for offset, name in found)
    return [ImportedName(python.get_file_line(line), name.removesuffix(".*")) for line, name in lines]


def _find_dynamic_references(source: PythonSource, names: NameResolver, target: str, offset: int) -> list[_Reference]:
    """Return the references to `target` in a string argument of an import or patch call."""
    if source.text[offset - 1 : offset] not in _COMPONENT_DELIMITERS:
        return []
    imported = (name for name in names.find_enclosing_call_imports(offset) if is_within_module(name, target))
    return [(offset, target, UseKind.DYNAMIC, name) for name in imported if not source.is_code(offset)]


def _is_attribute_use(source: PythonSource, names: NameResolver, target: str, offset: int) -> bool:
    """Whether an attribute access reaches `target` from its parent. `ray.get` after `import ray` does not count."""
    if "." not in target:
        return False
    chain, is_rooted = names.read_dotted_name(offset + len(get_last_component(target)))
    enters_target = is_rooted and any(name == target != prefix for name, prefix in names.resolve_name(chain))
    return enters_target and source.is_code(offset)


def _is_banned_word(source: PythonSource, names: NameResolver, word: str, start: int) -> bool:
    end = start + len(get_last_component(word))
    if not word.endswith("="):
        chain, _ = names.read_dotted_name(end)
        return (chain == word or chain.endswith(f".{word}")) and source.is_code(start)
    is_labelled = _KEYWORD_ARGUMENT.match(source.text, end)
    if not (is_labelled and _ARGUMENT_START.search(source.text, max(0, start - 300), start) and source.is_code(start)):
        return False
    # Require an open bracket, to exclude tuple assignments such as `origin, ray = f()`.
    return source.masked_text.count("(", 0, start) > source.masked_text.count(")", 0, start)


def get_last_component(name: str) -> str:
    return name.removesuffix("=").rpartition(".")[2]


def _may_contain_name(data: bytes, name: str) -> bool:
    word = get_last_component(name)
    if not word.isascii():
        return True
    needle = word.encode()
    if not contains_text(data, needle):
        return False
    # In JSON, `\n` may come right before a name.
    whole_word = re.compile(needle + rb"\b(?:(?<!\w" + needle + rb")|(?<=\\[nt]" + needle + rb"))")
    return any(find_matches_with_prefix(data, needle, whole_word))


class Export(NamedTuple):
    name: str
    """The dotted name that importers use. It ends in `()` for a function that returns `source`."""
    source: str
    """The dotted name that it stands for, in a target or in another export."""
    is_incidental: bool
    """Whether it is only an import that the module needs for itself."""
    directory: str = ""
    """The directory whose files can import `name`, if that is relative to a directory of scripts."""


@dataclass(frozen=True)
class Exports:
    """Exports whose `source` is resolved to a name in a target."""

    entries: tuple[Export, ...] = ()
    roots: tuple[str, ...] = ()

    def select_candidates(self, path: str, data: bytes) -> dict[str, str]:
        """Map each export that the file may use to its source. This is a prefilter on the raw bytes."""
        candidates: dict[str, str] = {}
        for member, entries in self._by_member.items():
            for name, source, _, directory in entries if contains_text(data, member.encode()) else ():
                module = f".{name}".split(".")[-2]
                spellings = [f"{module}.{member}", f"{module} import", f"{module} as "]
                spellings += [". import"] if module in path else []
                if path.startswith(directory) and any(contains_text(data, text.encode()) for text in spellings):
                    candidates[name.removesuffix("()")] = source
        return candidates

    @memoized_property
    def _by_member(self) -> dict[str, list[Export]]:
        return group_by(self.entries, lambda export: export.name.removesuffix("()").rpartition(".")[2])

    def find_used_names(self, path: str, data: bytes) -> list[str]:
        """Return the name of each export that the file uses, without `()`."""
        names = tuple(self.select_candidates(path, data))
        return UseFinder(names, roots=self.roots).find_targets(path, data) if names else []

    def find_uses(self, path: str, data: bytes) -> list[Use]:
        """Find the uses of exports. Each has the export as its `name`, and the source as its `target`."""
        sources = self.select_candidates(path, data)
        uses = UseFinder(tuple(sources), roots=self.roots).find_uses(path, data) if sources else []
        return [Use(use.line, sources[use.target], UseKind.FORWARDED, use.context, use.target) for use in uses]


NO_EXPORTS = Exports()


def resolve_export_chains(exports: Iterable[Export], targets: Collection[str]) -> set[Export]:
    """Follow chains of `exports`, and drop those that do not end in one of `targets`."""
    pending, resolved = set(exports), set[Export]()
    prefixes = {target: target for target in targets}
    while found := {
        export: export._replace(source=api + export.source.removeprefix(prefix))
        for export in pending
        for prefix, api in sorted(prefixes.items())
        if is_within_module(export.source, prefix)
    }:
        pending -= found.keys()
        resolved.update(found.values())
        prefixes = {export.name: export.source for export in sorted(found.values())}
    return resolved


def find_exports(path: str, data: bytes, names: Collection[str], roots: tuple[str, ...]) -> Iterator[Export]:
    """Yield the top-level names of the module at `path` that stand for one of `names`, or a member of one.

    A name that ends in `()` is a function that returns a target. Any other call is a wrapper, and passes nothing on.
    """
    source, module = PythonSource(decode_python_source(path, data).text), resolve_module(path, roots)
    text, packages = source.text, {name.partition(".")[0] for name in names}
    importable = [name.removesuffix("()") for name in names]
    # Each binding is the offset, the local name and the qualified name.
    bindings = [
        (statement.start, local, qualified)
        for statement in find_imports(source, module.relative_import_base, [])
        if any(map(statement.contains_text, packages))
        for _, local, qualified in statement.bindings
        if any(is_within_module(qualified, name) or is_within_module(name, qualified) for name in importable)
    ]
    import_count = len(bindings)
    pending = [(local, qualified) for _, local, qualified in bindings if local != "*"] + [("import_module", "")]
    searched = set()
    while pending:
        local, qualified = pending.pop()
        for offset, alias, value in () if local in searched else _find_forwarding_lines(source, local, qualified):
            bindings.append((offset, alias, value))
            pending += [(alias, value)] if alias else []
        searched.add(local)
    for index, (offset, local, qualified) in enumerate(bindings):
        call = "()" if f"{qualified}()" in names else ""
        members = ((qualified + call).removeprefix(name) for name in names if is_within_module(qualified + call, name))
        if all("(" in member for member in members) or local == "*" or not source.is_code(offset):
            continue
        header_offset = max(0, *(text.rfind(header, 0, offset) for header in _TOP_LEVEL_HEADERS))
        is_indented = text[find_line_span(text, offset)[0]] in " \t"
        definition = _DEFINITION.match(text, header_offset) if is_indented else None
        if local and not definition:
            contexts = (text[max(0, start - 1) : start + len(local) + 1] for start in find_identifier(text, local))
            reads = (span.startswith(("@", "(")) or span.endswith((".", "(", "[", ")", ":")) for span in contexts)
            is_incidental = index < import_count and not path.endswith("__init__.py") and any(reads)
            yield Export(f"{module.name}.{local}{call}", qualified + call, is_incidental)
        elif not (local or call) and definition and definition[1] == "def":
            yield Export(f"{module.name}.{definition[2]}()", qualified, is_incidental=False)


def _find_forwarding_lines(source: PythonSource, local: str, qualified: str) -> Iterator[tuple[int, str, str]]:
    """Yield the offset, alias and qualified value of each line that passes `local` on. A return has no alias."""
    # A substring search is much faster than testing each occurrence of `local`.
    prefixes = ("return ", "= ", "=") if qualified else ("",)
    offsets = (start + len(prefix) for prefix in prefixes for start in find_all_offsets(source.text, prefix + local))
    for offset in offsets:
        if line := _FORWARDING_LINE.fullmatch(source.text, *find_line_span(source.text, offset)):
            if line["module"]:
                yield offset, line["alias"] or "", line["module"] + line["attributes"]
            elif qualified and is_within_module(line["name"], local):
                value = qualified + line["name"].removeprefix(local) + (line["call"] or "") + line["attributes"]
                yield offset, line["alias"] or "", value
