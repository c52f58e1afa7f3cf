"""The reasons that a file cannot be deleted, and files that are loaded without a reference."""

import re
from collections.abc import Collection
from enum import StrEnum

from fleet.code.references.resolver import ReferenceIndex
from fleet.code.uses import FileClassifier, Role
from fleet.git.analysis import Analysis
from fleet.git.repository import Repository
from fleet.python_source.sources import is_python_path, is_python_source
from fleet.utils.cache import memoized_property
from fleet.utils.reasons import Reason

_AUTO_DISCOVERED_PATH = re.compile(
    r"(?:^|/)(?:setup|conf|tasks|[aw]sgi|\w+customize|admin|models|apps|env|(?:nox|fab|locust|conan)file)\.py$|"
    r"(?:^|/)(?:\w*migrations?|versions|dags|management/commands|templatetags|pages|\w*plugins)/.*\.py$"
)
# An import statement cannot name such a file, so it is run directly or loaded from a directory listing.
_UNIMPORTABLE_PATH = re.compile(r"(?:^|/)(?:\d[^/]*|[^/]*\.[^/]*)\.py$")
_AUTO_DISCOVERED_CONTENT = re.compile(rb"^down_revision\b|^class (?:Migration|Command)\(|\bDAG\(|^@dag\b", re.MULTILINE)
_MAIN_GUARD = re.compile(rb"""^if[ (]+(__name__\s*==\s*["']__main__|["']__main__["']\s*==\s*__name__)""", re.MULTILINE)


class EntryPointKind(StrEnum):
    TEST = "a test"
    FOUND_BY_NAME = "a file that a framework loads by convention"
    NOTEBOOK = "a notebook"
    SHEBANG = "a script with a shebang"
    MAIN_GUARD = "a script with a __main__ guard"


class OutOfScope(Reason):
    message = "nothing names it, but the plan does not say to delete it"


class ReferencedBy(Reason):
    path: str
    line: int
    how: str
    repo: str | None = None
    """Set only if the line is in another repository."""

    def __str__(self) -> str:
        elsewhere = f" in {self.repo}" if self.repo else ""
        return f"{self.path}:{self.line}{elsewhere} {self.how} it"


class RequiredByDescendant(Reason):
    path: str
    message = "it is loaded implicitly for {path}, which remains"


class MayBeReferencedByUnreadable(Reason):
    paths: tuple[str, ...]
    message = "{paths} could not be read, and may refer to it"


class EntryPoint(Reason):
    kind: EntryPointKind
    message = "it is an entry point: {kind}"


class DeletionAnalyzer:
    def __init__(
        self, repository: Repository, roles: FileClassifier, candidates: Collection[str], related: Collection[str]
    ) -> None:
        """`related` has the other files whose references the same scan should find."""
        self._repository, self._roles = repository, roles
        self.candidates, self.scanned_paths = set(candidates), {*candidates, *related}

    @memoized_property
    def entry_points(self) -> dict[str, EntryPointKind]:
        """The candidates that can run without being referenced."""
        tests = {path for path in self.candidates if self._roles.get_role(path) is Role.TEST}
        return find_entry_points(self._repository, self.candidates - tests) | dict.fromkeys(tests, EntryPointKind.TEST)

    @memoized_property
    def index(self) -> ReferenceIndex:
        return ReferenceIndex(self._repository, self.candidates, superset=self.scanned_paths)

    def is_referenced(self, path: str) -> bool:
        """Whether `path` has a reference in this repository, or is loaded implicitly for another file."""
        return bool(self.index.references[path] or list_implicit_dependents(self._repository, path))


def list_implicit_dependents(repository: Repository, path: str) -> list[str]:
    """Return the modules for which Python or pytest loads `path`, if it is an `__init__.py` or a `conftest.py`."""
    if (name := path.rpartition("/")[2]) not in ("__init__.py", "conftest.py"):
        return []
    below = (file for file in repository.tree if file.startswith(path.removesuffix(name)))
    return [file for file in below if file.endswith(".py") and file != path]


def find_entry_points(repository: Repository, paths: Collection[str]) -> dict[str, EntryPointKind]:
    analysis = Analysis("entry-points", None, paths.__contains__, _find_entry_point, EntryPointKind)
    return {path: kinds[0] for path, kinds in repository.scan_commit(analysis).by_path.items()}


def _find_entry_point(path: str, data: bytes) -> list[EntryPointKind]:
    is_loaded = _UNIMPORTABLE_PATH.search(path) and not _MAIN_GUARD.search(data)
    if is_loaded or _AUTO_DISCOVERED_PATH.search(path) or _AUTO_DISCOVERED_CONTENT.search(data):
        return [EntryPointKind.FOUND_BY_NAME]
    if path.endswith(".ipynb"):
        return [EntryPointKind.NOTEBOOK]
    if data.removeprefix(b"\xef\xbb\xbf").startswith(b"#!") and is_python_source(path, data):
        return [EntryPointKind.SHEBANG]
    is_main = is_python_path(path) and (path.rpartition("/")[2] == "__main__.py" or _MAIN_GUARD.search(data))
    return [EntryPointKind.MAIN_GUARD] if is_main else []
