"""Parsers for dependency declarations and lock files."""

import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from fleet.errors import UnreadableFileError
from fleet.python_source.lexer import PythonSource
from fleet.python_source.sources import is_python_path
from fleet.utils.file_kinds import FileKind, classify_path
from fleet.utils.redaction import redact_parser_error

_TOML_MANIFEST_PATH = re.compile(r"(^|/)((pyproject|uv|pixi|hatch)\.toml|Pipfile)$")
_REQUIREMENTS_PATH = re.compile(r"(^|/)([^/]*requirements[^/]*|requirements[^/]*/[^/]+)\.(txt|in)$")
_INI_MANIFEST_PATH = re.compile(r"(^|/)(setup\.cfg|tox\.ini)$")
_CONDA_MANIFEST_PATH = re.compile(r"(^|/)[^/]*(environment|conda|env)[^/]*\.ya?ml$")
_SETUP_SCRIPT_PATH = re.compile(r"(^|/)setup\.py$")
_MAX_REQUIREMENT_LINES = 1000

_METADATA_KEYS = ("keywords", "classifiers", "long_description", "description", "summary", "title")
_METADATA_KEY_PATTERN = rf"""["']?(?:{"|".join(_METADATA_KEYS)})["']?[ \t]*[:=][ \t]*"""
_DELIMITED_VALUE = r"""\[[^\]]*\]|\([^)]*\)|"{3}[\s\S]*?"{3}|"[^"\n]*"|'[^'\n]*'"""
_METADATA_FIELD = re.compile(
    rf"(?m)(?<![\w-]){_METADATA_KEY_PATTERN}(?:{_DELIMITED_VALUE})"
    rf"""|^(?P<indent>[ \t]*){_METADATA_KEY_PATTERN}(?![ \t\[("']).*(?:\n(?P=indent)[ \t].*)*"""
)
_PYTHON_STRING = re.compile(r"""(?P<quote>["'])(?P<string>.+?)(?P=quote)""")
_REQUIREMENT_LINE_SUFFIX = re.compile(r"(^|\s)#.*|\s--hash.*|\\$")
_EGG_FRAGMENT = re.compile(r"#egg=([^&\s]+)")
_ARCHIVE_NAME = re.compile(r"(?:^|/)([A-Za-z][\w.-]*?)-\d[^/\s]*\.(?:whl|tar\.gz|zip)\b")
_GIT_URL = re.compile(r"\bgit\+\S+?/([\w-]+)(?:\.git)?(?:[@#][^\s]*)?$")
_LOCAL_PATH = re.compile(r"^(-e\s+)?\.[\w./-]*(?=\[)")
_INI_OPTION = re.compile(r"([\w.,!{}-]+)\s*[=:](?!=)\s*(.*)")
_CONDA_ITEM = re.compile(r"""-\s*["']?(?:[\w-]+::)?([\w.-]+(?:\[[^\]]*\])?)""")
CONDA_EXTRA = r"-(?:core|base|default|all|air|data|train|tune|serve|client)"
"""Conda has no extras, and ships `ray[default]` as `ray-default`."""
_INSTALL_COMMAND = re.compile(
    r"\b(?:(?:pip[\d.x]*|conda|(?:micro)?mamba) +install|(?:uv|poetry|pdm|pixi) +add) (?P<words>(?:\\\n|[^\n;&|#])*)"
)
_OPTION_WITH_VALUE = re.compile(r"(?<!\S)(?:-[rcnfipt]|--(?:name|channel|target|prefix|group|python))\s+\S+")
_SCRIPT_HEADER = re.compile(r"(?m)^# /// script\n((?:#.*\n)+?)# ///$")

_TOML_TOKEN = re.compile(
    r"""(?m)#[^\n]*|^[ \t]*\[+(?P<table>[\w.\-"' ]+)\]+[ \t]*(?=#|$)|^[ \t]*(?P<key>[\w.-]+|"[^"\n]+")[ \t]*=|"""
    r"""(?P<quote>"{3}|'{3}|"|')(?P<string>(?:\\.|[\s\S])*?)(?P=quote)"""
)
_OVERRIDE_KEY = re.compile(r"(override|constraint)-dependencies|dependency-metadata")
_DEPENDENCY_KEY = re.compile(r"dependencies|dependency-groups|build-system\.requires|poetry\.extras|^(dev-)?packages\.")
_PACKAGE_NAME_KEY = re.compile(
    r"""(?:dependencies|dependency-groups|poetry\.extras|^(?:dev-)?packages)\.(?P<name>"[^"]+"|'[^']+'|[\w-]+)"""
)

_PACKAGE_NAME = re.compile(r"[A-Za-z\d][\w.-]*")
_TOML_ENTRY = re.compile(r"^\[\[packages?\]\]", re.MULTILINE)
_DOWNLOAD_ENTRY = re.compile(r"\n    \{ ?(?:url|file) = .*\},(?=\n)")
_YAML_ENTRY = re.compile(r"^- (?:name|pypi|conda|kind):.*(?:\n .*)*", re.MULTILINE)
_YAML_NAME = re.compile(r"^[- ] name: (\S+)|^- conda: \S*/(\S+?)-\d", re.MULTILINE)
_YAML_DEPENDENCIES = re.compile(r"^  (?:dependencies|depends|requires_dist):((?:\n  [- ] .*)+)", re.MULTILINE)
_PINNED_REQUIREMENT = re.compile(rf"^(?P<name>{_PACKAGE_NAME.pattern}).*(?:\n[ \t].*)*", re.MULTILINE)
# The project itself appears as `-r requirements.in` or `name (pyproject.toml)`, which this does not match.
_VIA_COMMENT = re.compile(rf"#(?: via|  ) ({_PACKAGE_NAME.pattern}(?:, {_PACKAGE_NAME.pattern})*)$", re.MULTILINE)
_FIRST_PARTY_SOURCES = frozenset({"editable", "virtual"})


class Declaration(NamedTuple):
    line: int
    names: list[str]
    """The package name and its extras, or an extra or group name: `a[ray]` installs Ray too."""
    is_override: bool = False


def find_declarations(path: str, text: str) -> list[Declaration]:
    if (kind := classify_path(path)) is FileKind.LOCK:
        return []
    if _TOML_MANIFEST_PATH.search(path):
        return list(_parse_toml_declarations(text))
    if path.endswith(".py") and not _SETUP_SCRIPT_PATH.search(path) and "# /// script" not in text:
        return []
    text = mask_descriptions(text)
    declarations: list[Declaration] = []
    if header := _SCRIPT_HEADER.search(text):
        # PEP 723 inline script metadata is TOML in a comment.
        lines_above = "\n" * text.count("\n", 0, header.start(1))
        declarations += _parse_toml_declarations(lines_above + re.sub(r"(?m)^# ?", "", header[1]))
    if parse_line := _select_line_parser(path, text):
        for line_number, line in enumerate(text.split("\n"), 1):
            if names := [name for requirement in parse_line(line) for name in _extract_package_names(requirement)]:
                declarations.append(Declaration(line_number, names, kind is FileKind.OVERRIDE))
    # In documentation and Python strings, an install command is usually only an instruction to the user.
    if path.endswith(".ipynb") or not (kind is FileKind.DOCS or is_python_path(path)):
        declarations += _parse_install_commands(text)
    return declarations


def find_readable_declarations(path: str, text: str) -> list[Declaration]:
    """Return no declarations for an unparsable file, which `dependency_gone` reports as unread."""
    with suppress(UnreadableFileError):
        return find_declarations(path, text)
    return []


@lru_cache(maxsize=1)
def mask_descriptions(text: str) -> str:
    """Replace descriptive metadata, such as keywords, with spaces so that offsets are preserved."""
    return _METADATA_FIELD.sub(_mask_match, text) if any(word in text for word in _METADATA_KEYS) else text


def _mask_match(match: re.Match[str]) -> str:
    return re.sub(r".", " ", match[0])


def _select_line_parser(path: str, text: str) -> Callable[[str], list[str]] | None:
    """Return a function that extracts candidate requirements from a line of `path`, or None."""
    if _SETUP_SCRIPT_PATH.search(path):
        return lambda line: [match["string"] for match in _PYTHON_STRING.finditer(line.partition("#")[0])]
    if _INI_MANIFEST_PATH.search(path):
        return _parse_option_line
    if _CONDA_MANIFEST_PATH.search(path) and re.search(r"(?m)^dependencies:", text):
        return _parse_conda_line
    if _REQUIREMENTS_PATH.search(path) or (path.endswith((".txt", ".in", ".pip")) and _is_requirements_file(text)):
        return _parse_requirements_line
    return None


def _is_requirements_file(text: str) -> bool:
    """`-r` accepts any file name. A file with `_MAX_REQUIREMENT_LINES` or more lines is assumed to be a word list."""
    lines = [line for raw in text.split("\n") if (line := _REQUIREMENT_LINE_SUFFIX.sub("", raw).strip())]
    requirement_lines = (line for line in lines if not line.startswith(("-", ".")) and "://" not in line)
    return len(lines) < _MAX_REQUIREMENT_LINES and all(map(_extract_package_names, requirement_lines))


def _parse_requirements_line(line: str) -> list[str]:
    # `-e .[ray]` parses as a requirement only with a placeholder package name.
    return [_LOCAL_PATH.sub("local", _REQUIREMENT_LINE_SUFFIX.sub("", line).strip())]


def _parse_option_line(line: str) -> list[str]:
    """An option's value may contain requirements, and its key may be the name of an extra."""
    [requirement] = _parse_requirements_line(line)
    option = _INI_OPTION.fullmatch(requirement)
    return [requirement, option[1], *option[2].split(";")] if option else [requirement]


def _parse_conda_line(line: str) -> list[str]:
    line = _REQUIREMENT_LINE_SUFFIX.sub("", line).strip()
    item = _CONDA_ITEM.match(line)
    return [line, item[1], _strip_conda_extra(item[1])] if item else []


def _parse_install_commands(text: str) -> Iterator[Declaration]:
    for command in _INSTALL_COMMAND.finditer(text):
        if "#" in text[text.rfind("\n", 0, command.start()) + 1 : command.start()]:
            continue
        arguments = _OPTION_WITH_VALUE.sub(_mask_match, command["words"])
        first_line = text.count("\n", 0, command.start()) + 1
        for line_number, line in enumerate(arguments.split("\n"), first_line):
            words = re.findall(r"""[^\s"'\\]+""", line.replace("\\n", " "))
            if names := [name for word in words for name in _extract_package_names(_LOCAL_PATH.sub("local", word))]:
                yield Declaration(line_number, names)


def _parse_toml_declarations(text: str) -> Iterator[Declaration]:
    """tomllib validates `text` but reports no line numbers, so a tokenizer locates the strings."""
    try:
        tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UnreadableFileError(f"not valid TOML: {redact_parser_error(error)}") from error
    table = key = ""
    line, offset = 1, 0
    for token in _TOML_TOKEN.finditer(text):
        line += text.count("\n", offset, token.start())
        offset = token.start()
        requirement = token["string"]
        if token["table"] is not None:
            table, key = token["table"].strip(), ""
            requirement = _parse_package_key(table)
        elif token["key"]:
            key = token["key"]
            # In a table named after a package, the keys are attributes of that dependency.
            requirement = None if _parse_package_key(table) else _parse_package_key(f"{table}.{key}")
        key_path = f"{table}.{key}"
        is_override = bool(_OVERRIDE_KEY.search(key_path))
        lists_requirements = is_override or _DEPENDENCY_KEY.search(key_path)
        if requirement and lists_requirements and (names := _extract_package_names(requirement)):
            yield Declaration(line, names, is_override)


def _parse_package_key(key_path: str) -> str | None:
    return match["name"].strip("\"'") if (match := _PACKAGE_NAME_KEY.search(key_path)) else None


@lru_cache(maxsize=1 << 14)
def _extract_package_names(text: str) -> list[str]:
    """Return the requirement's name and extras, and any package name in its URL or archive file name."""
    if url_match := _EGG_FRAGMENT.search(text) or _ARCHIVE_NAME.search(text) or _GIT_URL.search(text):
        return list(dict.fromkeys(_parse_requirement(text) + _parse_requirement(url_match[1])))
    return _parse_requirement(text)


def _parse_requirement(text: str) -> list[str]:
    try:
        requirement = Requirement(text.replace('\\"', '"').strip())
    except InvalidRequirement:
        return []
    return [canonicalize_name(name) for name in (requirement.name, *sorted(requirement.extras))]


def parse_lock_file(text: str) -> Iterator[tuple[int, str, str]]:
    """Yield (line, package, dependency) from a uv, Poetry, PDM, pixi or conda lock file, or compiled requirements."""
    lines = PythonSource(text)
    is_toml = _TOML_ENTRY.search(text) and "\nname" in text
    entries = _parse_toml_lock(text) if is_toml else (*_parse_yaml_lock(text), *_parse_compiled_requirements(text))
    for offset, package, dependency in entries:
        yield lines.get_line_number(offset), canonicalize_name(package), canonicalize_name(dependency)


def _parse_toml_lock(text: str) -> Iterator[tuple[int, str, str]]:
    try:
        # Download addresses are most of a lock file, and tomllib is slow.
        lock = tomllib.loads(_DOWNLOAD_ENTRY.sub("", text))
        packages = lock.get("package") or lock["packages"]
        for header, package in zip(_TOML_ENTRY.finditer(text), packages, strict=True):
            if not _FIRST_PARTY_SOURCES.isdisjoint(package.get("source", ())):
                continue
            # A lock file lists only the optional dependencies that were requested.
            for entry in chain(package.get("dependencies", ()), *package.get("optional-dependencies", {}).values()):
                if dependency := _PACKAGE_NAME.search(entry if isinstance(entry, str) else entry["name"]):
                    yield header.end() + 1, package["name"], dependency[0]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UnreadableFileError(f"not a valid lock file: {redact_parser_error(error)}") from error


def _parse_yaml_lock(text: str) -> Iterator[tuple[int, str, str]]:
    for entry in _YAML_ENTRY.finditer(text):
        name, dependency_block = _YAML_NAME.search(entry[0]), _YAML_DEPENDENCIES.search(entry[0])
        for line in dependency_block[1].split("\n") if dependency_block else ():
            if name and "extra ==" not in line and (dependency := _PACKAGE_NAME.search(line)):
                yield entry.start(), _strip_conda_extra(name[1] or name[2]), _strip_conda_extra(dependency[0])


def _strip_conda_extra(conda_name: str) -> str:
    return re.sub(f"{CONDA_EXTRA}$", "", conda_name)


def _parse_compiled_requirements(text: str) -> Iterator[tuple[int, str, str]]:
    for pin in _PINNED_REQUIREMENT.finditer(text) if "# via" in text else ():
        for via in _VIA_COMMENT.finditer(text, *pin.span()):
            yield from ((via.start(), package, pin["name"]) for package in via[1].split(", "))
