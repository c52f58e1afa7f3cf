"""Mentions of the targets, and the unresolved references among them: text that is not a use, but could execute one.

That is the target's whole name as a name or value, an address of the old system, or third-party code that is named
after the target. Comments, prose, lint settings and declarations never execute. Every other mention is `info`.
"""

import re
import sys
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from fleet.code import commands
from fleet.code.commands import split_line_at
from fleet.code.dependencies import find_readable_declarations, mask_descriptions
from fleet.code.imports import list_local_modules
from fleet.code.uses import FileUseFinder, Role
from fleet.config.code import CodeConfig
from fleet.git.analysis import Analysis, FileVersion, Findings, run_analysis
from fleet.git.repository import Repository
from fleet.git.source_roots import SourceRoots, scan_commit_with_roots, scan_history_with_roots
from fleet.git.text import TermMatcher, TextFile, TextMatch, TokenMatcher, decode_text
from fleet.git.timeline import FindingHistory
from fleet.python_source.calls import CallSiteFinder
from fleet.python_source.imports import NameResolver, find_import_at, find_imports, is_within_module
from fleet.python_source.lexer import PythonSource
from fleet.python_source.sources import PythonText, decode_python_source, is_python_path, is_python_source
from fleet.python_source.uses import Use, UseKind
from fleet.utils import file_kinds
from fleet.utils.cache import compute_hash, memoized_property
from fleet.utils.file_kinds import FileKind, classify_path, get_suffix, is_executable_document, is_text_path
from fleet.utils.paths import PathPredicate
from fleet.utils.reasons import Severity
from fleet.utils.redaction import extract_redacted_line
from fleet.utils.search import contains_text, find_matches_with_prefix

LOCK_FILE_KINDS = frozenset({FileKind.LOCK, FileKind.OVERRIDE})

_IMAGE_LINE = re.compile(r"""(?:-\s*)?\w*image["']?\s*[:=]""", re.IGNORECASE)

# The text before a match that makes it part of another name, path or module: `use_ray`, `/tmp/ray`, `cfg.ray`.
_LONGER_NAME_PREFIX = re.compile(r"(?:(?<!\\)\w|[\w/][.-]|\bfrom +[\w.]+ +import +[\w, ]*)\Z")
_LONGER_NAME_SUFFIX = re.compile(r"[\w-]|\.(?:io|org|com|md|rst|html|txt|log)\b")
_METHOD_CALL = re.compile(r"(?:\.|::)\w+\(")
# The text before a directory name or a positional argument, as in `chown ray /tmp/ray`.
_POSITIONAL_PREFIX = re.compile(r"(?:(?<![\w%-])(?!(?:import|from|--[\w-]+|-m) )[\w-]+ +|/)\Z")
_SCRIPT_ARGUMENT_PREFIX = re.compile(r"\w\.(?:py|sh) (?:[\w=-]+ )*\Z")
_SETTING_SUFFIX = re.compile(r"(?i)(?:[_-][a-z]+){0,2}[_-](?:address|addr|host|ip|ur[il]|endpoint)\b|[\w.-]*:\d{4,5}\b")
_EMPTY_VALUE = re.compile(r"""[\w-]*["']?\]?(?:=\s|[ \t]*[:?]?[:=][ \t]*(?:""|''|None\b|null\b|$))""")
_SELECTION = re.compile(
    r"""(?i)\b(?:\w*use_@["']?\s*(?::\s*bool\s*)?[:=]\s*true|kind: *@\w+)|^\s*"?\$\{?@\w*\}?"? +[a-z]"""
)
_CALL_SUFFIX = re.compile(r"\w*\(")
_IDENTIFIER_SUFFIX = re.compile(r"\w+")
_CONSTANT_ASSIGNMENT = re.compile(r"""\w*\s*(?::[^=\n]+)?=\s*(?:f?["']|True\b)""")
_BUNDLED_COMMAND = re.compile(r"""(?<![\w.-])\w+(?: +|", *")(?:run|deploy|start|train|evaluate)\b""")
_BUNDLED_PROGRAMS = {"ray": ("serve", "rllib")}
_COMPUTED_IMPORT = re.compile(r"""(?:import_module|__import__)\(\s*f?((?:["'][\w.]*(?:["'][\s+]*|\{))+)""")
_DYNAMIC_IMPORT_CALLS = ("import_module(", "__import__(")
_NON_ASCII_IMPORTS = [re.compile(keyword + rb" +[\w.]*+[\x80-\xff]") for keyword in (b"import", b"from")]
# These are also in the standard library, so a name such as `MockPatch` does not imply the backport.
_BACKPORTS = frozenset({"mock", "futures"})
# A short target is also a prefix of unrelated words (`raytracer`, `sixty`), so only an acronym may follow it.
_MIN_PREFIX_TARGET_LENGTH = 5
_ACRONYM = re.compile(r"[b-df-hj-np-tv-xz]{2,}")

_NON_EXECUTING_PREFIX = re.compile(
    r"""(?i)(?:\b\w*(?:image|container)(?:_?name)?["']?\s*[:?]?[:=]\s*|^\s*FROM\s.*|--from=|\bdocker\s+(?:pull|push|tag)\s.*|"""
    r"""\bhttps?://[^\s"']*/|\bunset\s|\bpytest\b.* -[mk] .*|(?:chown|user|owner)\W+|"""
    r"""Warning:|\b(?:e?grep|rg|fleet)\s(?:[^&|;']|'[^']*'?)*+)["']?[\w./:@${}-]*\Z"""
)
# The code before a string that is only compared, matched, or used to filter warnings or logs.
_NON_EXECUTING_ARGUMENT = re.compile(
    r"(?:\b(?:re\.\w+|startswith|endswith|filterwarnings|getLogger|pop)\([^()]*|[=!]=\s*|__all__\s*\+?=[^=\])]*)\Z"
)
_COMPARISON = re.compile(r" *(?:[=!]=|(?:not )?in\b)")
_BLOCK_COMMENT = re.compile(r"(?<![\w\"'*/.])/\*[^\0]*?\*/|<!--[^\0]*?-->|(?<!\$)\{#[^\0]*?#\}")
_ADJACENT_STRINGS = re.compile(r"(?:[\s\\]*[rbfRBF]?~+)+")


class Mention(NamedTuple):
    line: int
    kind: FileKind
    term: str
    text: str


def list_mention_terms(code: CodeConfig) -> list[str]:
    as_paths = [target.replace(".", "/") for target in code.targets if "." in target]
    return [*code.targets, *as_paths, *code.terms]


def create_mention_analysis(terms: Iterable[str]) -> Analysis[Mention]:
    """Report one mention per line and term. A mention in Python code has the kind `python`."""
    term_list = list(terms)
    matcher = TermMatcher(term_list)

    def analyze_file(path: str, data: bytes) -> list[Mention]:
        if not matcher.list_candidates(data):
            return []
        file = TextFile(path, data)
        matches = sorted(matcher.find_terms(file.text))
        declared = _find_declaration_lines(file, matcher) if matches else {}
        mentions: dict[tuple[int, str], Mention] = {}
        for offset, term in matches:
            line, text = file.get_line_number(offset), extract_redacted_line(file.text, offset)
            kind = declared.get(line) or file.get_kind_at(offset)
            if kind in (FileKind.CONFIG, FileKind.CI) and _IMAGE_LINE.match(text):
                kind = FileKind.IMAGE
            # Keep the first mention on a line, but prefer one in a string or comment to one in code.
            if (line, term) not in mentions or mentions[line, term].kind is FileKind.PYTHON:
                mentions[line, term] = Mention(line, kind, term, text)
        return list(mentions.values())

    namespace, lowered = f"mentions-{compute_hash(term_list)}", tuple(map(str.lower, term_list))
    return Analysis(namespace, term_list, is_text_path, analyze_file, Mention, is_expected_text_file, lowered)


def is_expected_text_file(path: str) -> bool:
    """Whether an unreadable `path` is more likely to be source, a script or documentation than data."""
    is_build_file = classify_path(path) in (FileKind.CI, FileKind.MAKE, FileKind.IMAGE)
    return is_python_path(path) or is_build_file or path.endswith((".sh", ".md", ".rst", ".toml", ".yaml", ".yml"))


def _find_declaration_lines(file: TextFile, matcher: TermMatcher) -> dict[int, FileKind]:
    declarations = find_readable_declarations(file.path, file.text)
    # A line may install one package and then run another.
    matching = [entry for entry in declarations if any(matcher.find_terms(" ".join(entry.names)))]
    return {entry.line: FileKind.OVERRIDE if entry.is_override else FileKind.DEPENDENCY for entry in matching}


class UnresolvedMention(NamedTuple):
    line: int
    target: str
    kind: FileKind
    text: str


def get_severity(finding: Use | UnresolvedMention | Mention, role: Role, *, has_cloud: bool = True) -> Severity:
    """Return the severity of `finding` in a file with `role`.

    A finding in a support file counts through the files that import or run it, because the file is to be deleted.
    """
    if isinstance(finding, Use):
        return Severity.BLOCKER if role in get_roles_to_port(has_cloud=has_cloud) else Severity.INFO
    return Severity.WARNING if isinstance(finding, UnresolvedMention) and role is Role.WORKLOAD else Severity.INFO


def get_roles_to_port(*, has_cloud: bool) -> tuple[Role, ...]:
    """A test does not need a cluster, but it does need the package."""
    return (Role.WORKLOAD,) if has_cloud else (Role.WORKLOAD, Role.TEST)


@dataclass(frozen=True)
class MentionScanner:
    """Finds unresolved mentions of any names, at any commit. Pattern names and banned words are ignored."""

    repository: Repository
    is_unrelated: PathPredicate

    def scan_commit(self, names: Collection[str]) -> Findings[UnresolvedMention]:
        return scan_commit_with_roots(self.repository, names, partial(self.create_analysis, names))

    def scan_history(self, names: Collection[str], paths: Collection[str]) -> FindingHistory[UnresolvedMention]:
        create = partial(self.create_analysis, names)
        return scan_history_with_roots(self.repository, names, lambda roots: create(roots).restrict_paths(paths))

    def select_unresolved_versions(
        self, names: Collection[str], roots: SourceRoots, versions: Iterable[FileVersion]
    ) -> set[FileVersion]:
        """Return the `versions` that are unreadable or have an unresolved mention."""
        analysis = self.create_analysis(names, roots)
        selected = [version for version in versions if analysis.path_filter(version[0])]
        return {version for version, found in run_analysis(self.repository.git, analysis, selected).items() if found}

    def create_analysis(self, names: Collection[str], roots: SourceRoots) -> Analysis[UnresolvedMention]:
        code = self.repository.code
        targets = FileUseFinder.from_config(code, names).python.targets
        finder = FileUseFinder.from_config(code, [*code.search_names, *names], roots)
        create = partial(create_unresolved_mention_analysis, targets, finder, lambda path: not self.is_unrelated(path))
        # The repository's top-level modules change most weeks, and can only rule mentions out.
        analysis = create(replacements=(*code.replacements, *list_local_modules(self.repository)))
        return replace(analysis, prefilter=create(replacements=code.replacements))


def create_unresolved_mention_analysis(
    targets: tuple[str, ...], finder: FileUseFinder, path_filter: PathPredicate, *, replacements: tuple[str, ...] = ()
) -> Analysis[UnresolvedMention]:
    """Report one mention per line and target, except for targets that the file uses and lines with any use.

    Names imported from the top-level packages of `replacements` are not third-party, whatever their spelling.
    """
    local_modules = sorted({name.partition(".")[0] for name in replacements})
    last_components = TermMatcher(target.rpartition(".")[2] for target in targets)

    def accepts_path(path: str) -> bool:
        return bool(targets) and path_filter(path) and is_text_path(path) and file_kinds.may_be_executable(path)

    def analyze_file(path: str, data: bytes) -> list[UnresolvedMention]:
        found, has_indirect_name = last_components.list_candidates(data), _may_name_indirectly(path, data, targets)
        candidates = [target for target in targets if has_indirect_name or target.rpartition(".")[2] in found]
        if not candidates or not file_kinds.is_executable_file(path, data):
            return []
        used = finder.find_targets(path, data)
        unused = TokenMatcher([target for target in candidates if target not in used])
        mentions = set(_find_unresolved_mentions(path, data, unused, local_modules)) if unused.targets else set()
        uses = finder.find_uses(path, data) if mentions and used else []
        use_lines = {use.line for use in uses if use.kind is not UseKind.MEMBER}
        return sorted(mention for mention in mentions if mention.line not in use_lines)

    key = targets, finder, local_modules
    return Analysis("unresolved", key, accepts_path, analyze_file, UnresolvedMention, is_expected_text_file)


def _find_unresolved_mentions(
    path: str, data: bytes, matcher: TokenMatcher, local_modules: Collection[str]
) -> Iterator[UnresolvedMention]:
    """Yield the first mention of each target on each line."""
    if is_python_source(path, data):
        source = decode_python_source(path, data)
        in_python = list(PythonReferenceFinder(path, source.text, matcher, local_modules).find_references())
    else:
        source, in_python = PythonText("", non_python=decode_text(data)), []
    in_text = [(match, classify_path(path)) for match in find_text_references(path, source.non_python, matcher)]
    for text, matches in ((source.text, in_python), (source.non_python, in_text)):
        get_line_number = PythonSource(text).get_line_number
        first = {(get_line_number(match.start), match.target): (match, kind) for match, kind in sorted(matches)[::-1]}
        for (line, target), (match, kind) in first.items():
            file_kind = FileKind.NOTEBOOK if source.file_lines else kind
            quote = extract_redacted_line(text, match.start)
            yield UnresolvedMention(source.get_file_line(line), target, file_kind, quote)


def _may_name_indirectly(path: str, data: bytes, targets: Collection[str]) -> bool:
    """Whether `data` may reference one of `targets` without containing its name."""
    programs = (name for target in targets if not path.endswith(".py") for name in _BUNDLED_PROGRAMS.get(target, ()))
    has_text = any(contains_text(data, text.encode()) for text in (*_DYNAMIC_IMPORT_CALLS, *programs))
    return has_text or (not data.isascii() and any(pattern.search(data) for pattern in _NON_ASCII_IMPORTS))


def _is_whole_name(text: str, match: TextMatch) -> bool:
    """Whether `match` is the target's whole name, as a module, a value, a key or a command."""
    before, after = split_line_at(text, match.start)
    name, rest = after[: match.end - match.start], after[match.end - match.start :]
    if _LONGER_NAME_PREFIX.search(before) or _LONGER_NAME_SUFFIX.match(rest) or commands.VERSION_QUERY.match(rest):
        return False
    if not name.endswith(match.target.rpartition(".")[2]) or "-" in name:
        # Another spelling is a proper noun, unless it has a member, as in Java's `Ray.init()`.
        return bool(_METHOD_CALL.match(rest))
    is_positional = _POSITIONAL_PREFIX.search(before) and not _SCRIPT_ARGUMENT_PREFIX.search(before)
    is_argument = is_positional and "." not in match.target and not re.match(r"\.\w", rest)
    return not is_argument or bool(re.match(r" +[a-z-]", rest) and commands.is_command_name(text, match.start))


def _is_setting(text: str, match: TextMatch) -> bool:
    """Whether `match` is a non-empty address of the old system, or a flag, kind or variable that selects it."""
    before, _ = split_line_at(text, match.start)
    _, rest = split_line_at(text, match.end)
    is_address = _SETTING_SUFFIX.match(rest) and not _EMPTY_VALUE.match(rest)
    return bool(is_address or _SELECTION.search(f"{before}@{rest}"))


def find_text_references(path: str, text: str, matcher: TokenMatcher) -> Iterator[TextMatch]:
    """Find the unresolved references in a file that is not Python."""
    matches = [
        match
        for match in matcher.find_matches(text)
        if _is_whole_name(text, match) or _is_setting(text, match) or _CALL_SUFFIX.match(text, match.end)
    ]
    matches += _find_bundled_commands(text, matcher.targets)
    if not matches:
        return
    spans = [range(*comment.span()) for comment in _BLOCK_COMMENT.finditer(text)]
    spans += [*file_kinds.find_lint_settings(path, text), *file_kinds.find_cluster_documents(path, text)]
    is_document = classify_path(path) is FileKind.DOCS and not is_executable_document(text[:1000].encode())
    for match in _exclude_package_metadata(path, text, matches):
        before, _ = split_line_at(text, match.start)
        is_removed = get_suffix(path) in (".patch", ".diff") and before.startswith("-")
        is_comment = commands.is_in_comment(text, match.start)
        is_prose = is_document and not commands.has_command_syntax(text, match.start)
        is_skipped = is_removed or is_comment or is_prose or any(match.start in span for span in spans)
        if not is_skipped and _may_execute(text, match.start):
            yield match


def _find_bundled_commands(text: str, targets: Collection[str]) -> Iterator[TextMatch]:
    """Find invocations of the programs that are installed with a target and always run it."""
    for target in targets:
        for program in _BUNDLED_PROGRAMS.get(target, ()):
            found = find_matches_with_prefix(text, program, _BUNDLED_COMMAND)
            yield from (TextMatch(*run.span(), target) for run in found if commands.is_command_name(text, run.start()))


def _may_execute(text: str, offset: int) -> bool:
    before, _ = split_line_at(text, offset)
    is_inert = _NON_EXECUTING_PREFIX.search(before) or commands.is_package_manager_argument(text, offset)
    return not (is_inert or commands.is_in_prose(text, offset))


def _exclude_package_metadata(path: str, text: str, matches: list[TextMatch]) -> Iterator[TextMatch]:
    """Drop the `matches` in descriptions and declarations. An install command's line may also run something."""
    lines, masked_text = PythonSource(text), mask_descriptions(text)
    declared = {declaration.line for declaration in find_readable_declarations(path, text)}
    for match in matches:
        is_declared = lines.get_line_number(match.start) in declared and not _CALL_SUFFIX.match(text, match.end)
        follows_install = re.search(r"\b(?:install|add) ", split_line_at(text, match.start)[0])
        is_described = masked_text[match.start] == " " and not _is_setting(text, match)
        if not is_described and (follows_install or not is_declared):
            yield match


class PythonReferenceFinder:
    """Finds the unresolved references in Python. A name that the repository defines is never one."""

    def __init__(self, path: str, text: str, matcher: TokenMatcher, local_modules: Collection[str]) -> None:
        """`local_modules` are the top-level modules of the repository and of the replacements."""
        self._path, self._text, self._source, self._matcher = path, text, PythonSource(text), matcher
        self._known_modules = {*path.split("/"), *local_modules, *sys.stdlib_module_names}
        self._package = package = path.rpartition("/")[0].replace("/", ".")
        statements = find_imports(self._source, package, [])
        self._imports = [entry for entry in statements if not self._source.find_literal_at(entry.keyword_offset)]
        self._names = NameResolver(self._source, package, self._imports)
        self._scopes = CallSiteFinder(self._source, package, ())

    @memoized_property
    def _masked_names(self) -> NameResolver:
        return NameResolver(PythonSource(self._source.masked_text), self._package, [])

    def find_references(self) -> Iterator[tuple[TextMatch, FileKind]]:
        in_strings = []
        for match in self._matcher.find_matches(self._text):
            if not self._is_code(match.start):
                in_strings += [match] if self._is_string_reference(match) else []
            elif not find_import_at(self._imports, match.start) and self._is_code_reference(match):
                yield match, FileKind.PYTHON
        for match in _exclude_package_metadata(self._path, self._text, in_strings) if in_strings else ():
            yield match, FileKind.STRING
        for target in self._matcher.targets:
            yield from ((TextMatch(start, start, target), FileKind.PYTHON) for start in self._find_imports(target))

    def _is_code(self, offset: int) -> bool:
        """The fields of an f-string are code."""
        literal = self._source.find_literal_at(offset)
        return not literal or ("{" in self._text[literal[0] : offset] and self._source.is_code(offset))

    def _is_code_reference(self, match: TextMatch) -> bool:
        text, call = self._text, _CALL_SUFFIX.match(self._text, match.end)
        is_setting = _is_setting(text, match)
        if is_setting and _CONSTANT_ASSIGNMENT.match(text, match.end):
            return True
        if not (is_setting or _is_whole_name(text, match) or (call and match.target not in _BACKPORTS)):
            return False
        identifier = _IDENTIFIER_SUFFIX.match(text, match.end)
        # Comments are masked, because a sentence's full stop would extend the dotted name.
        reader = self._names if self._source.find_literal_at(match.start) else self._masked_names
        chain, is_rooted = reader.read_dotted_name(identifier.end() if identifier else match.end)
        is_called = bool(call or _METHOD_CALL.match(text, match.end))
        # A name that is assigned from a getter, as in `ray = backend()`, has the getter's origin.
        getter = re.search(rf"(?m)^[ \t]*{re.escape(chain)} = ([\w.]+)\(\)", text) if is_called else None
        return is_rooted and self._is_external_name(getter[1] if getter else chain, is_called=is_called)

    def _is_external_name(self, chain: str, *, is_called: bool) -> bool:
        """Whether `chain` is undefined in the file, or is called and comes from a third-party module."""
        origins = (name.partition(".")[0] for name, _ in self._names.resolve_name(chain, depth=0))
        is_third_party = not self._known_modules.issuperset(origins)
        return (is_called and is_third_party) or self._scopes.is_unbound(chain.partition(".")[0])

    def _is_string_reference(self, match: TextMatch) -> bool:
        text, masked_text = self._text, self._source.masked_text
        if not (_is_whole_name(text, match) or _is_setting(text, match)):
            return False
        start, end = self._source.find_literal_at(match.start) or (0, 0)
        if text[start] == "#":
            return commands.is_in_magic_comment(text, match.start) and _may_execute(text, match.start)
        code_before = masked_text[:start].rstrip("rubfRUBF")
        # A string that is a whole statement is a docstring.
        is_line = not (code_before.rpartition("\n")[2] + split_line_at(masked_text, end)[1]).strip()
        is_docstring = is_line and sum(map(code_before.count, "([{")) <= sum(map(code_before.count, ")]}"))
        adjacent = _ADJACENT_STRINGS.match(masked_text, len(code_before.rstrip("~ \n")))
        joined = re.sub(r"""["']\s+f?["']""", "", text[slice(*adjacent.span())].strip()) if adjacent else ""
        is_message = commands.is_prose_message(joined)
        is_operand = _NON_EXECUTING_ARGUMENT.search(code_before[-400:]) or _COMPARISON.match(masked_text, end)
        if is_docstring or is_message or is_operand:
            return False
        literal, offset = text[start:end], match.start - start
        return _may_execute(literal, offset) and not commands.is_in_shell_comment(literal, offset)

    def _find_imports(self, target: str) -> Iterator[int]:
        """Yield the offsets of the imports that may load `target`, or a third-party library that is named after it."""
        for importer in _DYNAMIC_IMPORT_CALLS:
            for call in find_matches_with_prefix(self._text, importer, _COMPUTED_IMPORT):
                name, is_prefix = re.sub(r"[^\w.]", "", call[1]), call[1].rstrip().endswith(("+", "{"))
                # Only the last component may be computed: `f"app.{name}"` could equal any name below `app`.
                is_parent = "." in name and target.startswith(name) and "." not in target[len(name) :]
                if (is_parent if is_prefix else is_within_module(name, target)) and self._is_code(call.start()):
                    yield call.start()
        package, dot, rest = target.partition(".")
        # An alias that abbreviates the package, as in `tf.contrib`, may be imported from any module.
        has_member = dot and dot + rest in self._text
        for access in re.finditer(rf"\b(\w{{2,}})\.{re.escape(rest)}\b", self._text) if has_member else ():
            is_alias = access[1] not in (package, *sys.stdlib_module_names) and re.match(".*".join(access[1]), package)
            if is_alias and self._is_code(access.start()):
                yield access.start()
        for statement in self._imports:
            # Python normalizes identifiers with NFKC.
            names = [unicodedata.normalize("NFKC", binding.imported) for binding in statement.bindings]
            if statement.is_relative:
                # The path may contain a dotted target, under an undetected source root.
                is_match = "." in target and any(f".{target}." in f".{name}." for name in names)
            else:
                is_match = any(is_within_module(name, target) or self._is_named_library(name, target) for name in names)
            if is_match:
                yield statement.start

    def _is_named_library(self, name: str, target: str) -> bool:
        """Whether the imported `name` is in a third-party module such as `xgboost_ray`, `raydp` or `torchvision`."""
        library, modules = name.partition(".")[0], name.rpartition(".")[0] or name
        if library in self._known_modules or target in _BACKPORTS:
            return False
        is_extension = len(target) >= _MIN_PREFIX_TARGET_LENGTH or _ACRONYM.fullmatch(library, len(target))
        return target in re.split(r"[._]", modules) or bool(library.startswith(target) and is_extension)
