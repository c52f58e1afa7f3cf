"""Declarations of a package, and libraries that may execute a target."""

import posixpath
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import StrEnum, auto
from itertools import product
from operator import itemgetter
from typing import NamedTuple

from packaging.utils import canonicalize_name

from fleet.code.commands import is_in_comment, is_in_magic_comment, is_in_shell_comment
from fleet.code.dependencies import CONDA_EXTRA, find_declarations, mask_descriptions, parse_lock_file
from fleet.code.imports import RepositoryImports
from fleet.code.mentions import LOCK_FILE_KINDS, Mention, is_expected_text_file
from fleet.code.uses import FileUseFinder, create_use_analysis
from fleet.git.analysis import Analysis, Findings
from fleet.git.repository import Repository
from fleet.git.source_roots import get_source_layout
from fleet.git.text import TermMatcher, TextFile, decode_text, get_last_word
from fleet.python_source.imports import is_within_module
from fleet.python_source.lexer import PythonSource
from fleet.python_source.sources import resolve_module
from fleet.python_source.uses import Use
from fleet.utils.cache import compute_hash
from fleet.utils.file_kinds import TEXT_SUFFIXES, FileKind, classify_path, get_suffix, is_changelog, is_text_path
from fleet.utils.redaction import extract_redacted_line, redact_text
from fleet.utils.rows import group_by
from fleet.utils.search import find_matches_with_prefix

# Linux distributions add a language prefix (`python3-six`), and Bazel an index prefix (`@pypi_six`).
# Any other prefix denotes a different package.
_PACKAGE_NAME_START = r"(?:(?<![\w-])(?:py(?:thon)?\d*-)?|(?<=\W-)|(?<=@pip_)|(?<=@pypi_))"
_PACKAGE_NAME_END = rf"(?:{CONDA_EXTRA})?(?![\w]|-[a-z_])"
_SUBMODULE_SUFFIX = re.compile(r"\.(?!git\b|tar\b|zip\b|whl\b)[A-Za-z_]")
_SUBPATH_SUFFIX = re.compile(r"/[\w*.]")
_URL_PREFIX = re.compile(r"(://|git@)\S*\Z")
# `unittest.mock` is another module, but `python3Packages.mock` is Nix's name for the package.
_PARENT_MODULE_PREFIX = re.compile(r"(?i)(?<!\w)(?!ps\.|\w*(?:pkg|package|py|dep))\w+\.\Z")
_PYTEST_SELECTOR = re.compile(r"""pytest\b.* -[mk] +(?:"[^"]*|'[^']*)?\Z""")
_TOKEN_NUMBER = re.compile(r'": ?\d{3,}[,}]')
_PACKAGING_KEYWORD = re.compile(r"(?i)instal|\bpip|conda|require(?!d)|\bdep(s\b|end)|packages|extras|--with")
_VERSION_SPECIFIER = re.compile(r"\[[\w, -]+\]|\s*[<>=~!]=\s*\d|\s*@\s*\w+[:+]")
_WORD_BEFORE = re.compile(r"[A-Za-z,] \Z")
_WORD_AFTER = re.compile(r"(?:'s|,)? [A-Za-z]")
_LOCK_ARGUMENT = re.compile(r"""(?:(?<![\w-])-r|--requirement|pip[- ]sync)[ ="',]*([\w./${}-]+\.(?:lock|txt|in))\b""")
_TOOL_MANAGED_LOCK = re.compile(r"(^|/)(uv|poetry|pdm|pixi|Pipfile|Cargo|yarn)\.lock$")
_CONTEXT_LINE_COUNT = 3

_PACKAGE_LIST_SUFFIXES = (
    *(".toml", ".cfg", ".ini", ".txt", ".in", ".pip", ".yaml", ".yml", ".lock", "Pipfile", "setup.py", "noxfile.py"),
    *(".sh", ".bash", ".sbatch", ".slurm", ".mk", "akefile", "justfile", "Jenkinsfile"),
)
_INLINE_EXTRAS = re.compile(r"(?<![\w.${-])(?P<package>[A-Za-z][\w.-]*+)\[(?P<extras>[\w, -]+)\]")
# Poetry and Pipenv: `name = { extras = [...] }`, or the same as a table.
_TABLE_EXTRAS = re.compile(
    r"^(?:\[[\w.-]+\.)?(?P<package>[\w-]++)(?:\]| *= *\{)[^\[{}]*?\bextras *= *\[(?P<extras>[^\]]*)\]", re.MULTILINE
)
_CONDA_VARIANT = re.compile(r"^ *- (?:[\w-]+::)?(?P<package>[\w-]+)-(?P<extras>\w+) *(?:[<>=].*)?$", re.MULTILINE)
_LISTED_PACKAGE = re.compile(r"""(?:^|,)\s*["']([A-Za-z][\w.-]*)""", re.MULTILINE)
_DISTRIBUTION_AFFIX = re.compile(r"^(?:python-|apache-|py-?)|-(?:python|py|core|sdk)$")


def create_declaration_analysis(packages: Iterable[str], installed: Collection[str] = ()) -> Analysis[Mention]:
    """Find declarations of `packages` (kind `dependency`) and unresolved mentions of their names (any other kind).

    `installed` lists the lock and override files to scan too, because an install command reads them.
    """
    names: dict[str, str] = {canonicalize_name(package): package for package in packages}
    first_words = TermMatcher(name.partition("-")[0] for name in names)

    def analyze_file(path: str, data: bytes) -> list[Mention]:
        if not first_words.list_candidates(data):
            return []
        file = TextFile(path, data)
        return sorted(mention for name, package in names.items() for mention in _find_mentions(file, name, package))

    def accepts_path(path: str) -> bool:
        return _may_declare_packages(path) or path in installed

    def requires_text(path: str) -> bool:
        return is_expected_text_file(path) or bool(re.search(r"requirements|\.(cfg|ini|ya?ml)$|Pipfile", path))

    namespace, terms = f"declarations-{compute_hash(names)}", tuple(map(get_last_word, names))
    return Analysis(namespace, names, accepts_path, analyze_file, Mention, requires_text, terms)


def list_installed_locks(repository: Repository) -> set[str]:
    """List the lock and override files that are installed with `-r`. `-c` only constrains versions."""
    if not (locks := [path for path in repository.tree if _is_lock_file(path) and not _TOOL_MANAGED_LOCK.search(path)]):
        return set()
    analysis = Analysis("installs-from", None, _may_declare_packages, _find_lock_names, str, is_expected_text_file)
    names = {name for file_names in repository.scan_commit(analysis).by_path.values() for name in file_names}
    return {path for path in locks if posixpath.basename(path) in names}


def _find_lock_names(_path: str, data: bytes) -> list[str]:
    text = decode_text(data)
    matches = (match for word in ("-r", "--r", "pip") for match in find_matches_with_prefix(text, word, _LOCK_ARGUMENT))
    paths = (match[1] for match in matches if not is_in_shell_comment(text, match.start()))
    return [posixpath.basename(path) for path in paths if _is_lock_file(path)]


def _is_lock_file(path: str) -> bool:
    return classify_path(path) in LOCK_FILE_KINDS


def _may_declare_packages(path: str) -> bool:
    is_prose = classify_path(path) is FileKind.DOCS and get_suffix(path) != ".txt"
    return is_text_path(path) and not is_prose and not _is_lock_file(path)


def _find_mentions(file: TextFile, name: str, package: str) -> Iterator[Mention]:
    name_pattern = "[-_.]+".join(map(re.escape, name.split("-")))
    # The regular expressions are slow, so search only the lines that contain the name.
    spans = file.find_lines_containing(name.partition("-")[0])
    if not any(re.search(name_pattern, file.text[start:end], re.IGNORECASE) for start, end in spans):
        return
    declared = {entry.line: entry for entry in find_declarations(file.path, file.text) if name in entry.names}
    for line, declaration in declared.items():
        # An override file is scanned only if it is in `installed`.
        if not declaration.is_override or classify_path(file.path) is FileKind.OVERRIDE:
            text = redact_text(file.text.split("\n", line)[line - 1]).strip()[:200]
            yield Mention(line, FileKind.DEPENDENCY, package, text)
    reported_lines = set(declared)
    whole_name = re.compile(f"{_PACKAGE_NAME_START}{name_pattern}{_PACKAGE_NAME_END}", re.IGNORECASE)
    mentions = (match for span in spans for match in whole_name.finditer(file.text, *span))
    unresolved = [match for match in mentions if not _is_exempt_package_mention(file, match)]
    masked_text = mask_descriptions(file.text) if unresolved else ""
    for match in unresolved:
        line, offset = file.get_line_number(match.start()), match.start()
        if line not in reported_lines and masked_text.startswith(match[0], offset):
            reported_lines.add(line)
            yield Mention(line, file.get_kind_at(offset), package, extract_redacted_line(file.text, offset))


def _is_exempt_package_mention(file: TextFile, match: re.Match[str]) -> bool:
    before = file.text[max(0, match.start() - 200) : match.start()].rpartition("\n")[2]
    after = file.text[match.end() : match.end() + 200].partition("\n")[0]
    kind = file.get_kind_at(match.start())
    is_comment = kind is FileKind.COMMENT or is_in_comment(file.text, match.start())
    if kind is FileKind.PYTHON or (is_comment and not is_in_magic_comment(file.text, match.start())):
        return True
    is_path_or_module = _SUBMODULE_SUFFIX.match(after) or _SUBPATH_SUFFIX.match(after)
    if is_path_or_module and not _URL_PREFIX.search(before):
        return True
    if _VERSION_SPECIFIER.match(after):
        return False
    if _PARENT_MODULE_PREFIX.search(before) or _PYTEST_SELECTOR.search(before) or _TOKEN_NUMBER.match(after):
        return True
    is_in_sentence = _WORD_BEFORE.search(before) or _WORD_AFTER.match(after)
    line_end = file.text.find("\n", match.start())
    preceding_text = file.text if line_end < 0 else file.text[:line_end]
    context = preceding_text.rsplit("\n", _CONTEXT_LINE_COUNT)[-_CONTEXT_LINE_COUNT:]
    # An unknown file type may be a build tool's configuration.
    is_known_language = classify_path(file.path) is FileKind.CODE and get_suffix(file.path) in TEXT_SUFFIXES
    if file.is_python or file.is_notebook or is_known_language:
        # A package list may span several lines. For prose, only the current line is searched.
        return not _PACKAGING_KEYWORD.search(context[-1] if is_in_sentence else "\n".join(context))
    is_prose = is_in_sentence and (kind is FileKind.DOCS or match[0].istitle())
    return bool(is_prose) and not _PACKAGING_KEYWORD.search(context[-1])


class RequirementSource(StrEnum):
    """The source of a library's requirement on a target."""

    EXTRA = auto()
    """The library is declared with, or under, an extra named after the target."""
    LOCK = auto()
    MODULE = auto()
    """The library, or an imported submodule of it, is named after the target."""


class LibraryRequirement(NamedTuple):
    line: int
    library: str
    target: str
    source: RequirementSource


type _RequirementsByPath = dict[str, list[LibraryRequirement]]
type _RequirementParser = Callable[[str, str], Iterable[LibraryRequirement]]


class Library(NamedTuple):
    module: str
    requirement: LibraryRequirement
    source_path: str
    """The path of the file that declares the requirement."""


def scan_extras(repository: Repository, sources: Collection[str] = ()) -> Findings[LibraryRequirement]:
    """`sources` are the scripts and notebooks to scan too, because they declare packages inline."""
    return _scan_requirements(repository, "extras", _find_extras, sources)


def scan_locks(repository: Repository) -> Findings[LibraryRequirement]:
    return _scan_requirements(repository, "locked", _find_locked_requirements)


def find_target_submodules(repository: Repository, imports: RepositoryImports) -> _RequirementsByPath:
    """Find third-party modules named after a target, as in `from horovod import ray` or `import rayflow`."""
    requirements: _RequirementsByPath = {}
    for path, names in imports.findings.by_path.items():
        for (line, name), target in product(names, repository.code.targets):
            is_named = name.endswith(f".{target}") or name.startswith(target)
            if is_named and "." not in target and not imports.index.resolve_import(name, path):
                requirement = LibraryRequirement(line, name.partition(".")[0], target, RequirementSource.MODULE)
                requirements.setdefault(path, []).append(requirement)
    return requirements


def index_libraries(repository: Repository, *sources: _RequirementsByPath) -> dict[str, Library]:
    """Index the libraries by each candidate module name. First-party packages are excluded."""
    requirements = [(path, entry) for source in sources for path in sorted(source) for entry in source[path]]
    if not requirements:
        return {}
    candidates = [Library(name, entry, path) for path, entry in requirements for name in _infer_modules(entry.library)]
    roots = get_source_layout(repository).get_roots_for([library.module for library in candidates])
    inits = (path for path in repository.tree if path.endswith("/__init__.py") and not repository.is_excluded(path))
    packages = {resolve_module(path, roots).name for path in inits}
    known_modules = {*packages, *repository.code.targets, *repository.code.replacements, *sys.stdlib_module_names}
    libraries: dict[str, Library] = {}
    for library in candidates:
        if not any(is_within_module(library.module, name) for name in known_modules):
            libraries.setdefault(library.module, library)
    return libraries


def create_library_use_analysis(repository: Repository, modules: Iterable[str]) -> Analysis[Use]:
    return create_use_analysis(FileUseFinder.from_config(repository.code, sorted(modules)))


def _infer_modules(package: str) -> list[str]:
    names = (package, _DISTRIBUTION_AFFIX.sub("", package))
    modules = (name.replace("-", separator) for name in names for separator in "_.")
    return [module for module in dict.fromkeys(modules) if all(map(str.isidentifier, module.split(".")))]


def _scan_requirements(
    repository: Repository, name: str, parse: _RequirementParser, sources: Collection[str] = ()
) -> Findings[LibraryRequirement]:
    """Dotted targets are skipped: requiring a package does not imply using a given submodule."""
    targets = [target for target in repository.code.targets if "." not in target]
    terms = {target: TermMatcher([target, canonicalize_name(target)]) for target in targets}

    def analyze_file(path: str, data: bytes) -> list[LibraryRequirement]:
        candidates = [target for target in targets if terms[target].list_candidates(data)]
        text = TextFile(path, data).text if candidates else ""
        # Inline script metadata is in a comment.
        text = re.sub(r"(?m)^# ", "", text) if "# /// script" in text else text
        mentioned = (target for target in candidates if any(terms[target].find_terms(text)))
        requirements = (entry for target in mentioned for entry in parse(text, target))
        return [entry for entry in requirements if redact_text(entry.library) == entry.library]

    def accepts_path(path: str) -> bool:
        """Uses only substring tests, because the gate calls this for every path."""
        is_listed = path in sources or path.endswith(_PACKAGE_LIST_SUFFIXES)
        return bool(targets) and (is_listed or "ockerfile" in path or "ontainerfile" in path) and not is_changelog(path)

    analysis = Analysis(name, targets, accepts_path, analyze_file, LibraryRequirement, lambda _: False)
    return repository.scan_commit(analysis)


def _find_extras(text: str, target: str) -> Iterator[LibraryRequirement]:
    patterns = [_INLINE_EXTRAS, _TABLE_EXTRAS] if "extras" in text else [_INLINE_EXTRAS]
    # The `[[package]]` entries of a lock file also list extras that were not requested.
    declared = text.partition("[[package]]")[0]
    yield from _match_extras(declared, target, patterns, RequirementSource.EXTRA)
    if "[project.optional-dependencies]" not in declared:
        return
    # If the project's extra named `target` does not list `target`, its packages must require it.
    for group in re.finditer(rf"(?ms)^{re.escape(target)} *= *\[(.*?)\] *$", declared):
        packages = [canonicalize_name(name) for name in _LISTED_PACKAGE.findall(group[1])]
        if canonicalize_name(target) not in packages and "[" not in group[1]:
            line = PythonSource(declared).get_line_number(group.start())
            yield from (LibraryRequirement(line, name, target, RequirementSource.EXTRA) for name in packages)


def _match_extras(
    text: str, target: str, patterns: list[re.Pattern[str]], source: RequirementSource
) -> Iterator[LibraryRequirement]:
    lines, matcher = PythonSource(text), TermMatcher([canonicalize_name(target)])
    for match in (match for pattern in patterns for match in pattern.finditer(text)):
        if any(matcher.find_terms(match["extras"].replace("_", "-"))) and not is_in_shell_comment(text, match.start()):
            library = canonicalize_name(match["package"])
            yield LibraryRequirement(lines.get_line_number(match.start()), library, target, source)


def _find_locked_requirements(text: str, target: str) -> Iterator[LibraryRequirement]:
    """Find the packages that require `target` transitively. Conda names `modin[ray]` `modin-ray`."""
    if re.search(r"(?m)^dependencies:", text):
        yield from _match_extras(text, target, [_CONDA_VARIANT], RequirementSource.LOCK)
    dependents = group_by(parse_lock_file(text), itemgetter(2))
    pending: list[str] = [canonicalize_name(target)]
    while pending:
        for line, package, _ in dependents.pop(pending.pop(), ()):
            pending.append(package)
            yield LibraryRequirement(line, package, target, RequirementSource.LOCK)
