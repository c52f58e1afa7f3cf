"""Identification of Python source files, their module names and their code."""

import json
import re
from functools import cache, lru_cache
from importlib.util import decode_source
from typing import Any, NamedTuple

from fleet.errors import UnreadableFileError
from fleet.python_source.imports import ROOT_PACKAGE
from fleet.utils.file_kinds import BINARY_SUFFIXES, TEXT_SUFFIXES, get_suffix
from fleet.utils.paths import match_name

_CYTHON_SUFFIXES = (".pyx", ".pxd", ".pxi")
MODULE_SUFFIXES = (".py", ".pyi", ".pyw", *_CYTHON_SUFFIXES)
SOURCE_SUFFIXES = (*MODULE_SUFFIXES, ".ipynb")
LFS_POINTER = b"version https://git-lfs"
LFS_POINTER_MESSAGE = "a Git LFS pointer: its text is not in the repository"

_SHEBANG = re.compile(rb"(?:\xef\xbb\xbf)?#![^\n]*\b(?:i?python|pypy|uv run)")
_CELL_MAGIC = re.compile(r"\s*%%(\w+)")
_PYTHON_MAGICS = {"time", "timeit", "capture", "prun", "debug", "python", "python3"}
_SHELL_MAGICS = {"bash", "sh", "script", "sx", "system"}
_PROSE_MAGICS = {"markdown", "html", "latex", "svg"}
_SHELL_LINE = re.compile(r"\s*(?:[\w, ]+=\s*)?(?:!!?(?!=)|%(?:sx|system)\s)(.*)")
_CIMPORT = re.compile(r"\bcimport\b")
_TIMED_LINE = re.compile(r"^(\s*)%(?:time|timeit|prun)\s+(?:-\w+\s*\d*\s+)*")
_MAGIC_LINE = re.compile(r"^(\s*)(?:[\w, ]+=\s*)?(?:%%?[a-z]+(?:[\s_]|$)|!(?!=)|\?).*")


class ModuleName(NamedTuple):
    name: str
    package: str
    is_under_source_root: bool

    @property
    def relative_import_base(self) -> str:
        """The base package for relative imports. It includes a source root, as `src/` may be imported as a package."""
        return f"{ROOT_PACKAGE}.{self.package}".rstrip(".") if self.is_under_source_root else self.package


class PythonText(NamedTuple):
    text: str
    file_lines: list[int] | None = None
    """For a notebook, the file line number of each line of `text`."""
    shell: str = ""
    """A notebook's shell commands, line-aligned with `text`."""
    non_python: str = ""
    """All of a notebook's non-Python code, including `shell`."""

    def get_file_line(self, line: int) -> int:
        return self.file_lines[line - 1] if self.file_lines else line


class _NotebookLine(NamedTuple):
    python: str = ""
    shell: str = ""
    non_python: str = ""


def is_python_path(path: str) -> bool:
    return path.endswith(SOURCE_SUFFIXES)


def may_be_python_source(path: str) -> bool:
    """Whether `path` may be Python source. A file with an unknown suffix may have a Python shebang."""
    suffix = get_suffix(path)
    return suffix not in TEXT_SUFFIXES and suffix not in BINARY_SUFFIXES


def is_python_source(path: str, data: bytes) -> bool:
    return path.endswith(SOURCE_SUFFIXES) or (may_be_python_source(path) and bool(_SHEBANG.match(data)))


@lru_cache(maxsize=1 << 16)
def resolve_module(path: str, roots: tuple[str, ...] = ()) -> ModuleName:
    """Name the module relative to the deepest of `roots`, else the nearest `src/`, else the repository root."""
    *directories, file = path.split("/")
    root_depth = find_root_depth(tuple(directories), roots)
    if root_depth is None:
        root_depth = max((depth for depth, directory in enumerate(directories, 1) if directory == "src"), default=0)
    # A non-module file gets a name that cannot be imported.
    stem = file.rpartition(".")[0] if file.endswith(MODULE_SUFFIXES) else f"<{file}>"
    *package, name = [part.replace(".", "-") for part in [*directories[root_depth:], stem]]
    parts = package if name == "__init__" else [*package, name]
    return ModuleName(".".join(parts), ".".join(package), is_under_source_root=root_depth > 0)


def validate_not_lfs_pointer(data: bytes) -> None:
    if data.startswith(LFS_POINTER):
        raise UnreadableFileError(LFS_POINTER_MESSAGE)


def validate_source_text(path: str, data: bytes) -> None:
    """Raise `UnreadableFileError` if `data` is an LFS pointer, binary or truncated, so a search could miss names."""
    validate_not_lfs_pointer(data)
    if b"\0" in data[:8000]:
        raise UnreadableFileError("binary or UTF-16, which Python cannot run: save it as UTF-8")
    if path.endswith(".ipynb") and data.strip() and not data[-100:].rstrip().endswith(b"}"):
        raise UnreadableFileError("not a valid notebook: it is cut off, or is not JSON")


def decode_python_source(path: str, data: bytes) -> PythonText:
    is_notebook = path.endswith(".ipynb")
    try:
        if is_notebook and data.strip():
            return _parse_notebook(data)
        text = decode_source(data)
        return PythonText(_CIMPORT.sub("import ", text) if path.endswith(_CYTHON_SUFFIXES) else text)
    except (SyntaxError, LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
        kind = "a valid notebook" if is_notebook else "text in its declared encoding, or in UTF-8"
        raise UnreadableFileError(f"not {kind}: {error}") from error


@lru_cache(maxsize=1 << 12)
def find_root_depth(directories: tuple[str, ...], roots: tuple[str, ...]) -> int | None:
    """Return the depth of the deepest of `roots` that is a prefix of `directories`, or None."""
    if not roots:
        return None
    plain, patterns = _parse_root_patterns(roots)
    for depth in range(len(directories), -1, -1):
        prefix = directories[:depth]
        candidates = (zip(pattern, prefix, strict=True) for pattern in patterns if len(pattern) == depth)
        if prefix in plain or any(all(match_name([glob], name) for glob, name in pairs) for pairs in candidates):
            return depth
    return None


@cache
def _parse_root_patterns(roots: tuple[str, ...]) -> tuple[set[tuple[str, ...]], list[tuple[str, ...]]]:
    """Split `roots` into components. Return all of them as a set, and those with wildcards as a list."""
    split = {tuple(part for part in root.split("/") if part not in ("", ".")) for root in roots}
    return split, [parts for parts in split if any("*" in part for part in parts)]


def _parse_notebook(data: bytes) -> PythonText:
    notebook = json.loads(data)
    language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
    cells = notebook["worksheets"][0]["cells"] if "worksheets" in notebook else notebook["cells"]
    lines: list[_NotebookLine] = []
    file_lines: list[int] = []
    # `json.loads` reports no offsets, so search `data` for each line, starting after the previous match.
    offset, file_line = 0, 1
    for cell in cells:
        key = "input" if "input" in cell else "source"
        cell_lines = re.split(r"\r?\n", "".join(cell.get(key, "")))
        search_from = max(offset, data.find(f'"{key}":'.encode(), offset + 1))
        for line, code in zip(cell_lines, _classify_cell_lines(cell, cell_lines, language.lower()), strict=True):
            # JSON encoders escape non-ASCII and HTML characters differently, so search for the prefix before them.
            prefix = re.split(r"[^ -~]|[<>&/]", line, maxsplit=1)[0]
            encoded_prefix = json.dumps(prefix)[1:-1].encode()
            found = max(offset, data.find(encoded_prefix, search_from))
            file_line += data.count(b"\n", offset, found)
            offset, search_from = found, found + len(prefix)
            lines.append(code)
            file_lines.append(file_line)
    python, shell, other = ("\n".join(line[part] for line in lines) for part in range(len(_NotebookLine._fields)))
    return PythonText(python, file_lines, shell, other)


def _classify_cell_lines(cell: dict[str, Any], lines: list[str], language: str) -> list[_NotebookLine]:
    magic = found[1] if (found := _CELL_MAGIC.match("\n".join(lines))) else None
    if cell["cell_type"] != "code" or magic in _PROSE_MAGICS:
        return [_NotebookLine()] * len(lines)
    if magic in _SHELL_MAGICS or language in _SHELL_MAGICS:
        return [_NotebookLine(shell=line, non_python=line) for line in lines]
    if "python" not in language or (magic and magic not in _PYTHON_MAGICS):
        return [_NotebookLine(non_python=line) for line in lines]
    classified = []
    for line in (_TIMED_LINE.sub(r"\1", line) for line in lines):
        shell = command[1] if (match := _MAGIC_LINE.match(line)) and (command := _SHELL_LINE.match(line)) else ""
        classified.append(_NotebookLine(f"{match[1]}pass", shell, line) if match else _NotebookLine(python=line))
    return classified
