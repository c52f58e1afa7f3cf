"""Search for text in one file that may refer to given files, directories or make targets."""

import posixpath
import re
from collections.abc import Collection, Container, Iterator
from dataclasses import replace
from enum import StrEnum, auto
from operator import itemgetter
from typing import NamedTuple

import stringzilla

from fleet.code.imports import create_import_analysis
from fleet.code.mentions import is_expected_text_file
from fleet.code.references import kinds
from fleet.code.references.kinds import Reference, ReferenceKind, get_stem
from fleet.git.analysis import Analysis, Needle
from fleet.git.source_roots import SourceRoots
from fleet.git.text import TextFile
from fleet.python_source.lexer import find_identifier
from fleet.python_source.sources import is_python_source, resolve_module, validate_source_text
from fleet.utils.file_kinds import TEXT_SUFFIXES, FileKind, classify_path, is_script_path, is_text_path
from fleet.utils.reasons import Severity
from fleet.utils.redaction import extract_redacted_line, redact_text
from fleet.utils.rows import group_by
from fleet.utils.search import contains_text, find_all_offsets, find_matches_with_prefix

_REVERSED_PATH = re.compile(r"[\w./*{}$%@+-]*")
_PATH_CONTINUATION = re.compile(r"[\w-]|\.\w")
_WILDCARD = re.compile(r"[*{$%]")
_DOTTED_NAME = re.compile(r"\w+(?:\.\w+)*")
_TOP_LEVEL_NAMES = [re.compile(rf"{keyword} (\w+)") for keyword in ("import", "from", "-m")]
_MODULE_OPTION = re.compile(r"""-m["',\s]+\Z""")
_INLINE_IMPORT = re.compile(r"(?:from +(?P<origin>[\w.]+) +)?\bimport +(?P<items>[\w.]+(?:, *\w+)*)")
# A build label (`//ops:launch`) or a cloud function's handler (`ops/launch.main`) is a module name with slashes.
_SLASHED_MODULE_PREFIX = re.compile(
    r"""(?:["' ]//[\w/]+:|(?:[hH]andler["']?\s*[:= ]|CMD +\[|%run)\s*["']?[\w./]+/)\Z"""
)
# Other ways to join a directory and a file name: a backslash, pathlib's `/`, `os.path.join` and `cd`.
_ALTERNATIVE_PATH_JOIN = re.compile(
    r"""(?:(?P<windows>[\w.-]+)\\{1,2}|["'](?P<joined>[\w./-]+)["'] ?[/,] ?["']|"""
    r"""\bcd (?P<entered>[\w./-]+) *(?:&&|;) *\w+ )\Z"""
)
_COMPUTED_MEMBER = r"""(?:(?P<dot>\.)|["']?/)(?!\*\*|\S*version)(?:[*$%{][*$%{}\w-]*+(?!/|\.[a-z]{1,4}\b)|["']\s*\+)"""
_PACKAGE_SCAN = re.compile(r"\b(?:iter_modules|walk_packages|scan|autodiscover\w*|attach)\(")
_DYNAMIC_LOAD = re.compile(r"\b(?:__import__|import_\w+|load_source|spec_from_\w+|run_path|(?<!\.)exec)\(")
_LISTING_CALL = re.compile(r"\b(?:listdir|scandir|iterdir|[ri]?glob|walk|copytree|fileset)\(|\bpackage=|__package__")
_OWN_LOCATION = re.compile(
    r"""(?<![\w.'"])(?:__(?:file|path|package)__|(?<!ogger\()__name__(?= *[+,)}]))(?!.*\.parent(?:s|\.parent))"""
)
_RECURSIVE_LISTING = re.compile(r"\b(?:walk_packages|scan|rglob|walk)\(|\*\*/|\b(?:find|COPY) ")
_COMPUTED_COMMAND = re.compile(
    r"""(?m)^[^#\n]*?(?:(?:\b(?:python[\d.]*|bash|sh)|PYTHON[)}]?) +["']?(?:[\w./]*/)?"""
    r"""(?:\$\{\{.*?\}\}|\$\{?(?P<variable>\w+|\*)\}?|\{\})(?:\.\w+)?["']?(?![^\s;])|\bxargs .*\b(?:python|bash)\b)"""
)
# A wildcard with no literal directory: `*.py`, `$ROOT/$JOB.py`, `find .`.
_LOCAL_WILDCARD = re.compile(r"""(?:(?<![^\s"'])(?<!-name ['"])|(?<=[)}"]/)|\s[./]\w*/)[*$][^/\n]*\.py\b|find \. """)
# A regex without a literal prefix is tried at every offset, so these substrings are tested first.
_LOADER_SUBSTRINGS = ("pkgutil", "import_", "load_source", "spec_from_", "run_path", "exec(")
_LISTING_SUBSTRINGS = ("dir(", "glob(", "walk(", "scan(", "copytree(", "autodiscover", "import_")
_DIRECTORY_CONTEXT = re.compile(r"(?i)\bcd |\bfind |dir|path|folder|package|plugin|\*\*/")
_COPY_PREFIX = re.compile(r"""(?:\b(?:COPY|ADD|s?cp|r?sync|ls)(?: +-\S+)* |--source|location|folder)\W{0,4}\Z""")


class ReferenceSyntax(StrEnum):
    """The syntax in which a name is written. `WORD` and the members after it never resolve exactly."""

    MODULE = auto()
    """Imported, or run with `-m`."""
    DOTTED = auto()
    PATH = auto()
    DIRECTORY = auto()
    MAKE = auto()
    STEM = auto()
    """A file name without `.py`, in documentation."""
    WORD = auto()
    """A file name without `.py`, as a whole string or value."""
    PACKAGE = auto()
    """A package name followed by a computed component."""
    LISTING = auto()
    """A directory whose files are enumerated. `.` is the directory of the referring file."""
    TREE = auto()
    """A directory whose files are enumerated recursively."""


class ReferenceCandidate(NamedTuple):
    """An unresolved reference. It depends only on the file's content, so it can be cached by blob."""

    line: int
    syntax: ReferenceSyntax
    name: str
    text: str
    kind: ReferenceKind
    severity: Severity = Severity.BLOCKER
    is_commented_out: bool = False
    directory: str = ""
    """The explicit working directory of a make call."""

    @property
    def is_module_name(self) -> bool:
        return self.syntax in (ReferenceSyntax.MODULE, ReferenceSyntax.DOTTED)

    def to_reference(self, path: str, refers_to: str, deletion_index: int = 0) -> Reference:
        reference = Reference(path, self.line, refers_to, self.kind, self.severity, self.text)
        return reference._replace(deletion_index=deletion_index, is_commented_out=self.is_commented_out)


class _Match(NamedTuple):
    offset: int
    syntax: ReferenceSyntax
    name: str
    is_called: bool = False
    """Whether the syntax implies that the name is executed."""
    directory: str = ""


class ReferenceScanner:
    """Scans a file for `subjects`: paths, directories (`dir/`) and make targets (`make NAME`)."""

    def __init__(
        self, subjects: Collection[str], roots: SourceRoots, tree: Container[str], *, include_ambiguous: bool
    ) -> None:
        """`tree` has the files around `subjects`. `include_ambiguous` adds computed names and directory listings."""
        self._make_targets = {name.removeprefix("make ") for name in subjects if name.startswith("make ")}
        self._directories = {name for name in subjects if name.endswith("/")}
        self.files = {name for name in subjects if not (name.endswith("/") or name.startswith("make "))}
        self._by_name = group_by(sorted(self.files), posixpath.basename)
        self._paths_with_spaces = [name for name in (*sorted(self.files), *self._by_name) if " " in name]
        self._suffixes = {posixpath.splitext(name)[1] or name for name in self._by_name}
        modules = {path: resolve_module(path, roots).name for path in self.files if path.endswith(".py")}
        # The unqualified name of each module's package. It is empty at the top level.
        self._packages = {path: name.rpartition(".")[0].rpartition(".")[2] for path, name in modules.items()}
        self._by_stem = group_by(self._packages, get_stem)
        # A module in a package cannot be imported by its stem alone.
        directories = {path: posixpath.dirname(path.removesuffix("/__init__.py")) for path in modules}
        self._unpackaged = {get_stem(path) for path in modules if f"{directories[path]}/__init__.py" not in tree}
        listed = [path.removesuffix("/__init__.py").split("/")[:-1] for path in self.files if include_ambiguous]
        self._parents = {parts[-1] for parts in listed if parts}
        self._ancestors = {part for parts in listed for part in parts}
        self._include_ambiguous = include_ambiguous

    def create_analysis(self, namespace: str, import_roots: SourceRoots) -> Analysis[ReferenceCandidate]:
        """A new subject invalidates only the cached files that contain its name. `import_roots` rarely change."""
        needles = {Needle(f"{path} {self._packages.get(path)}", get_stem(path)) for path in self.files}
        needles |= {Needle(directory, directory.removesuffix("/")) for directory in self._directories}
        groups = {"make": self._make_targets, "suffix": self._suffixes, "parent": self._parents, "": self._ancestors}
        groups["unpackaged"] = self._unpackaged
        groups["package"] = {name for name in self._by_name if name.startswith("__")}
        needles |= {Needle(category, text) for category, texts in groups.items() for text in texts}
        find_imports = create_import_analysis(import_roots).find

        def is_selected(path: str) -> bool:
            is_generated = classify_path(path) is FileKind.LOCK or path.endswith("ignore")
            return bool(needles) and is_text_path(path) and not is_generated

        def analyze_file(path: str, data: bytes) -> list[ReferenceCandidate]:
            if is_python_source(path, data):
                validate_source_text(path, data)
            file = TextFile(path, data)
            present = _select_present(self._by_stem, f"{path}\n{file.text}")
            stems = self._select_importable_stems(file, present)
            imports = find_imports(path, data) if stems else []
            candidates = [_build_import(file, *entry) for entry in imports if stems.intersection(entry.name.split("."))]
            import_lines = {candidate.line for candidate in candidates}
            for match in sorted(self._find_matches(file, present, stems)):
                # In Python code outside strings and comments, only imports and package scans are references.
                is_code = not match.is_called and file.get_kind_at(match.offset) is FileKind.PYTHON
                if not is_code and file.get_line_number(match.offset) not in import_lines:
                    candidates.append(self._build_candidate(file, match))
            return candidates

        key = import_roots, self._include_ambiguous
        analysis = Analysis(namespace, key, is_selected, analyze_file, ReferenceCandidate, is_expected_text_file)
        return replace(analysis, needles=frozenset(needles))

    def _select_importable_stems(self, file: TextFile, present: list[str]) -> set[str]:
        """A prefilter: the `present` stems that `file` names by a top-level or qualified name, or is next to."""
        text, importable = file.text, set[str]()
        unpackaged = self._unpackaged.intersection(present)
        top_level = {name for pattern in _TOP_LEVEL_NAMES if unpackaged for name in pattern.findall(text)} & unpackaged
        pairs = {(self._packages[path], stem) for stem in present for path in self._by_stem[stem]}
        for package, members in group_by(pairs, itemgetter(0)).items():
            is_local = not package or package in file.path.split("/")
            # The member is None where the package itself is imported or quoted.
            pattern = re.compile(rf"""{re.escape(package)}(?:[.:/](?=(\w+))|[\s\\]+c?import\b|["'])""")
            named = {None} if is_local else {match[1] for match in find_matches_with_prefix(text, package, pattern)}
            importable.update(stem for _, stem in members if None in named or stem in named or stem in top_level)
        return importable

    def _find_matches(self, file: TextFile, present: list[str], stems: set[str]) -> Iterator[_Match]:
        """`present` has the module stems that occur in `file`, and `stems` those that it can import."""
        text = file.text
        yield from self._find_paths(file)
        for directory in self._directories:
            for offset in find_all_offsets(text, directory.removesuffix("/")):
                is_whole = re.match(r"/?(?:\.?(?![\w./*{$%-]))", text[offset + len(directory) - 1 :][:3])
                has_slash = "/" in text[offset : offset + len(directory)]
                if is_whole and has_slash and re.fullmatch(r"|\./|[.${].*/|/(?<=[)}]/)", _read_path(text, offset)):
                    yield _Match(offset, ReferenceSyntax.DIRECTORY, directory)
        for stem in present:
            # A common word such as `config` is a reference only where it is qualified.
            if stem in stems or ("_" in stem and not stem.startswith("test_")):
                yield from _find_modules(file, stem, include_ambiguous=self._include_ambiguous)
        make_targets = _select_present(self._make_targets, text)
        for offset, target, directory in kinds.find_make_calls(file.path, text, make_targets):
            yield _Match(offset, ReferenceSyntax.MAKE, f"make {target}", is_called=True, directory=directory)
        for match in _INLINE_IMPORT.finditer(text) if stems and not (file.is_python or file.is_notebook) else ():
            for item in map(str.strip, match["items"].split(",")):
                name = f"{match['origin']}.{item}" if match["origin"] else item
                if stems.intersection(name.split(".")):
                    yield _Match(match.start(), ReferenceSyntax.MODULE, name, is_called=True)
        if self._include_ambiguous and (file.is_python or classify_path(file.path) is not FileKind.DOCS):
            yield from self._find_listings(file)

    def _find_paths(self, file: TextFile) -> Iterator[_Match]:
        # Windows paths are case-insensitive.
        text = file.text.lower() if file.path.endswith((".bat", ".ps1")) and file.text.isascii() else file.text
        for suffix in self._suffixes:
            for end in (offset + len(suffix) for offset in find_all_offsets(text, suffix)):
                if _PATH_CONTINUATION.match(text, end):
                    continue
                # A space is part of a path only if a subject's path contains it.
                spaced_paths = (path for path in self._paths_with_spaces if text.endswith(path, 0, end))
                path = next(spaced_paths, None) or _read_path(text, end)
                start, name = end - len(path), path.rpartition("/")[2]
                if path in self._by_name and (join := _ALTERNATIVE_PATH_JOIN.search(text, max(0, start - 200), start)):
                    joined = f"{posixpath.normpath(join[join.lastgroup or 0])}/{name}"
                    path = joined if any(f"/{other}".endswith(f"/{joined}") for other in self._by_name[name]) else name
                is_wildcard = _WILDCARD.search(name) and file.get_kind_at(end - 1) is not FileKind.PYTHON
                if name in self._by_name or is_wildcard:
                    # A script name that Python code computes is assumed to be executed.
                    yield _Match(start, ReferenceSyntax.PATH, path, file.is_python and suffix == ".py" and "{" in name)

    def _find_listings(self, file: TextFile) -> Iterator[_Match]:
        """Find the directories whose files `file` enumerates, copies, mounts, or loads by a computed name."""
        text, is_loader = file.text, _is_loader(file)
        for parent in _select_present(self._parents, text):
            for match in find_matches_with_prefix(text, parent, re.compile(re.escape(parent) + _COMPUTED_MEMBER)):
                name = _read_path(text, match.start() + len(parent))
                yield _Match(match.start(), ReferenceSyntax.PACKAGE if match["dot"] else ReferenceSyntax.LISTING, name)
        if is_loader and (own := (_OWN_LOCATION if file.is_python else _LOCAL_WILDCARD).search(text)):
            is_recursive = _RECURSIVE_LISTING.search(text) if file.is_python else own[0].startswith("find")
            yield _Match(own.start(), ReferenceSyntax.TREE if is_recursive else ReferenceSyntax.LISTING, ".", True)
        if file.is_python and not is_loader and not any(contains_text(text, word) for word in _LISTING_SUBSTRINGS):
            return
        for directory in _select_present(self._ancestors, text):
            for end in (offset + len(directory) for offset in find_identifier(text, directory)):
                if re.match(r"-|\.[^\W_]|/[\w$%{]|/\*\.", text[end : end + 3]):
                    continue
                start = end - len(name := _read_path(text, end))
                before, after = text[max(0, start - 80) : start].rpartition("\n")[2], text[end : end + 20]
                is_scanned = bool(_PACKAGE_SCAN.search(before) or after.startswith(".__path__"))
                line = before + name + after.partition("\n")[0]
                is_listed = _LISTING_CALL.search(line) or (".join(" in before and _DYNAMIC_LOAD.search(before))
                is_copied = _COPY_PREFIX.search(before) or re.match(r":/\w", after)
                if is_scanned or is_listed or is_copied or (is_loader and _DIRECTORY_CONTEXT.search(line)):
                    is_recursive = _RECURSIVE_LISTING.search(line) if is_loader or file.is_python else None
                    syntax = ReferenceSyntax.TREE if is_recursive else ReferenceSyntax.LISTING
                    yield _Match(start, syntax, name, is_called=is_scanned)

    def _build_candidate(self, file: TextFile, match: _Match) -> ReferenceCandidate:
        line, text = file.get_line_number(match.offset), extract_redacted_line(file.text, match.offset)
        name = match.name
        if name not in text and match.syntax not in (ReferenceSyntax.MAKE, ReferenceSyntax.DIRECTORY):
            # Results are cached on disk, so replace each redacted word, unless it is in the path of a subject.
            paths = " ".join(path for path in self.files if get_stem(path) in name) + " __main__"
            known = {*re.findall(r"\w+", f"{text} {paths}"), *self._ancestors}
            name = re.sub(r"\w+", lambda word: word[0] if word[0] in known else "_", name)
        classification = kinds.classify_reference(file, match.offset, is_called=match.is_called)
        return ReferenceCandidate(line, match.syntax, name, text, *classification, match.directory)


def _select_present(names: Collection[str], text: str) -> list[str]:
    # Searching bytes is much faster than searching text that is not ASCII.
    data = text.encode(errors="replace") if names else b""
    return [name for name in names if stringzilla.contains(data, name.encode(errors="replace"))]


def _read_path(text: str, end: int) -> str:
    """Return the path, glob or dotted name in `text` that ends at the offset `end`."""
    match = _REVERSED_PATH.match(text[max(0, end - 300) : end][::-1])
    return match[0][::-1] if match else ""


def _is_loader(file: TextFile) -> bool:
    """Whether `file` runs or exports files that it does not name."""
    text = file.text
    if not file.is_python:
        # A variable that is set to a literal file name refers to that file alone.
        commands = _COMPUTED_COMMAND.finditer(text) if is_script_path(file.path) else ()
        assignments = (rf"(?m)\b{re.escape(command['variable'] or '$')} *:?= *\S*\w\.\w+\W?$" for command in commands)
        return any(not re.search(pattern, text) for pattern in assignments) or 'glob(["*.py"' in text
    if file.path.endswith("__init__.py"):
        return any(pattern.search(text) for pattern in (_PACKAGE_SCAN, _DYNAMIC_LOAD, _LISTING_CALL))
    may_load = any(contains_text(text, word) for word in _LOADER_SUBSTRINGS)
    return may_load and ("pkgutil" in text or bool(_DYNAMIC_LOAD.search(text) and _LISTING_CALL.search(text)))


def _build_import(file: TextFile, line: int, name: str) -> ReferenceCandidate:
    text = redact_text("".join(file.text.split("\n", line)[line - 1 : line])).strip()[:200]
    return ReferenceCandidate(line, ReferenceSyntax.MODULE, name, text, ReferenceKind.IMPORTS)


def _find_modules(file: TextFile, stem: str, *, include_ambiguous: bool) -> Iterator[_Match]:
    """Find the dotted names that have the component `stem`, and the whole strings and values that equal it."""
    text = file.text
    for offset in find_identifier(text, stem):
        prefix, tail = re.split(r"[^\w.]", _read_path(text, offset))[-1], _DOTTED_NAME.match(text, offset)
        start, end, kind = offset - len(prefix), tail.end() if tail else offset + len(stem), file.get_kind_at(offset)
        name, before, after = text[start:end], text[max(0, start - 100) : start], text[end : end + 2]
        has_attribute, has_function = end > offset + len(stem), bool(re.match(r":\w", after))
        is_code = kind is FileKind.PYTHON or (file.is_python and before.endswith("{"))
        if is_code or name.removeprefix(stem) in {".py", *TEXT_SUFFIXES} or after[:1] in ("-", "/"):
            continue
        if before.endswith(("/", ":")) and _SLASHED_MODULE_PREFIX.search(before):
            package = _read_path(before, len(before) - 1).strip("./").replace("/", ".")
            yield _Match(offset, ReferenceSyntax.DOTTED, f"{package}.{name}", is_called=has_attribute)
        elif _MODULE_OPTION.search(before[-20:]):
            yield _Match(start, ReferenceSyntax.MODULE, f"{name}.__main__", is_called=True)
        elif before.endswith(("/", "-")):
            continue
        elif not name.startswith(".") and ("." in name or has_function):
            yield _Match(start, ReferenceSyntax.DOTTED, name, has_function or (has_attribute and bool(prefix)))
        elif not after.startswith("(") and (not file.is_python or (before[-1:] in "'\"" and after[:1] == before[-1:])):
            # Only a compound word or a sibling's name can be resolved.
            is_docs, is_sibling = kind is FileKind.DOCS, name.startswith(".") or file.path.endswith("/__init__.py")
            if ("_" in name or is_sibling) and (is_docs or include_ambiguous):
                yield _Match(start, ReferenceSyntax.STEM if is_docs else ReferenceSyntax.WORD, name)
