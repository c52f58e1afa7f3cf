"""Per-file analyses, cached by blob and path."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import EnumType
from functools import cache
from inspect import get_annotations
from operator import call
from typing import Any, NamedTuple, cast

from fleet.errors import UnreadableFileError
from fleet.git.client import Git, MissingBlobError
from fleet.git.term_index import TermFilter
from fleet.python_source.sources import LFS_POINTER, LFS_POINTER_MESSAGE, is_python_path
from fleet.utils.cache import compute_hash
from fleet.utils.formatting import track_progress
from fleet.utils.search import contains_text, lowercase_bytes

_FLEET_CONFIG = re.compile(
    rb"^\[code\][^\0]*?^[ \t]*(?:targets|repo|support)[ \t]*=|^code(?:\.targets|[ \t]*=[ \t]*\{.*\btargets)[ \t]*=|"
    rb"^\[\[(?:code\.(?:patterns|repos|decisions|waivers)|cloud\.leftovers|stages\.checks)\]\]|"
    rb"^\[\[stages\]\][^\0]*?^[ \t]*checks[ \t]*=",
    re.MULTILINE,
)
_REPORT_NAME = re.compile(r"-\d{4}-\d\d-\d\d[^/]*$")
_PAGE_POLICY = b"content=\"default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'"
_MARKDOWN_HEADING = re.compile(rb"## .*: \d{4}-\d\d-\d\d")
_INVENTORY = re.compile(rb'"asset_?[tT]ype":\s*"[\w.-]+\.googleapis\.com/')
_LOAD_CALL = re.compile(rb"\b(?:fleet|notebook)\.load\(")
_NOTEBOOK_IMPORT = re.compile(rb'(?:"|\\n)[ \t]*(?:from +(\w+)[\w.]* +import\b|import +(\w+))')
_NOTEBOOK_COMMAND = re.compile(rb'^\s*"\s*(?:![a-z]|%%(?:ba)?sh)', re.MULTILINE)
_EXPLORATION_PACKAGES = {"fleet", "pandas", "numpy", "plotly", "matplotlib", "IPython", "ipywidgets", "itables"}
_HEADER_BYTES = 4000

type FileVersion = tuple[str, str]
"""A `(path, blob)` pair."""
type AnalysisResults[Found] = dict[FileVersion, list[Found] | str]
"""The findings, or the read error message, of each file version."""


def is_fleet_artifact(path: str, data: bytes) -> bool:
    match path.rpartition(".")[2]:
        case "toml":
            return path.rpartition("/")[2] == "fleet.toml" or bool(_FLEET_CONFIG.search(data))
        case "html":
            return _PAGE_POLICY in data[:_HEADER_BYTES]
        case "md":
            return bool(_MARKDOWN_HEADING.match(data) and (_REPORT_NAME.search(path) or b"| Now | Change |" in data))
        case "json" | "jsonl" | "ndjson":
            head = data[:_HEADER_BYTES]
            return (b'"period_days":' in head and b'"synthetic":' in head) or bool(_INVENTORY.search(head))
        case "ipynb" if b"fleet" in data and _LOAD_CALL.search(data):
            return b"application/vnd.fleet.summary+json" in data or _is_exploration_notebook(data)
    return False


def _is_exploration_notebook(data: bytes) -> bool:
    """A notebook that also imports other libraries or runs shell commands counts as user code."""
    imported = {b"".join(groups).decode() for groups in _NOTEBOOK_IMPORT.findall(data)} - sys.stdlib_module_names
    return "fleet" in imported and imported <= _EXPLORATION_PACKAGES and not _NOTEBOOK_COMMAND.search(data)


class AbsentBlobText(str):
    """The read error of a blob that is not in the clone. It is never cached: a later fetch may download the blob."""


class Needle(NamedTuple):
    """A search string that affects a file's findings only if its content or path contains `text`."""

    category: str
    text: str


@dataclass(frozen=True)
class Analysis[Found]:
    """A cacheable per-file analysis. `find` may depend only on its arguments, `cache_key` and `needles`."""

    namespace: str
    cache_key: object
    path_filter: Callable[[str], bool]
    find: Callable[[str, bytes], list[Found]]
    found_type: Callable[..., Found]
    requires_text: Callable[[str], bool] = lambda _: True
    """If false for a path, an unavailable blob is assumed to be a large binary file and is not reported."""
    terms: tuple[str, ...] = ()
    """If there are any, a file has findings only if one starts a word of its content or occurs in its path."""
    needles: frozenset[Needle] = frozenset()
    """A new `cache_key` invalidates every file; a changed needle invalidates only the files that contain it."""
    prefilter: Analysis[Any] | None = None
    """An analysis with a more stable key. A file in which it finds nothing has no findings."""
    paths: frozenset[str] | None = None

    def restrict_paths(self, paths: Iterable[str]) -> Analysis[Found]:
        return replace(self, paths=frozenset(paths) if self.paths is None else self.paths.intersection(paths))

    def deserialize_result(self, cached: list[Any] | str) -> list[Found] | str:
        """Restore the findings from JSON. An error message is returned as it is."""
        has_findings = cached and isinstance(cached, list)
        return list(map(create_deserializer(self.found_type), cached)) if has_findings else cached


@cache
def create_deserializer(found_type: Any) -> Callable[[Any], Any]:
    """JSON stores a `NamedTuple` as a list, and its enum fields as strings."""
    field_types = get_annotations(found_type).values() if hasattr(found_type, "_make") else ()
    converters = [kind if isinstance(kind, EnumType) else lambda value: value for kind in field_types]
    if any(isinstance(kind, EnumType) for kind in field_types):
        return lambda fields: found_type._make(map(call, converters, fields, strict=True))
    return cast(Callable[[Any], Any], getattr(found_type, "_make", found_type))


@dataclass
class Findings[Found]:
    """The non-empty findings and the read error messages, each keyed by path."""

    by_path: dict[str, list[Found]] = field(default_factory=dict)
    read_errors: dict[str, str] = field(default_factory=dict)

    def apply_update(self, update: Findings[Found]) -> None:
        """Merge `update` in place. An empty list or message removes the entry for its path."""
        if update is NO_CHANGE:
            return
        self.by_path |= update.by_path
        self.read_errors |= update.read_errors
        for entries, changes in ((self.by_path, update.by_path), (self.read_errors, update.read_errors)):
            for path in (path for path, value in changes.items() if not value):
                del entries[path]

    def record_change(self, before: Findings[Found], path: str, found: list[Found], read_error: str) -> None:
        """Add to this update whichever of `found` and `read_error` differs from the entry for `path` in `before`."""
        if found != before.by_path.get(path, []):
            self.by_path[path] = found
        if read_error != before.read_errors.get(path, ""):
            self.read_errors[path] = read_error


NO_CHANGE: Findings[Any] = Findings()
"""The update of most commits. It is shared, so that a history costs only as much as its changes. Never mutate it."""


def run_analysis[Found](git: Git, analysis: Analysis[Found], versions: Iterable[FileVersion]) -> AnalysisResults[Found]:
    """A version that a prefilter or the term index rules out is omitted, and looking it up gives no findings."""
    if analysis.prefilter:
        versions = [version for version, found in run_analysis(git, analysis.prefilter, versions).items() if found]
    term_filter = TermFilter(git, analysis.terms) if set() < set(analysis.terms) <= set(git.indexed_terms) else None
    results: AnalysisResults[Found] = defaultdict(list)
    uncached: defaultdict[str, list[str]] = defaultdict(list)
    with git.open_cache(analysis.namespace, (analysis.cache_key, sorted(analysis.needles))) as cache:
        for path, blob in versions:
            if (cached := cache.get(f"{blob} {path}")) is not None:
                results[path, blob] = analysis.deserialize_result(cached)
            elif not term_filter or term_filter.may_match(path, blob):
                uncached[blob].append(path)
        previous, changed = _open_previous_cache(git, analysis) if uncached else ({}, [])
        for path, blob, data in _read_versions(git, uncached, term_filter):
            key = f"{blob} {path}"
            if key in previous and isinstance(data, bytes) and not _contains_any(data + path.encode(), changed):
                results[path, blob] = analysis.deserialize_result(previous[key])
            else:
                results[path, blob] = analyse_file(analysis, path, data)
            if not isinstance(data, MissingBlobError):
                cache[key] = results[path, blob]
    return results


def _read_versions(
    git: Git, paths_by_blob: Mapping[str, list[str]], term_filter: TermFilter | None
) -> Iterator[tuple[str, str, bytes | UnreadableFileError]]:
    """Yield the path, blob and content of each version that passes `term_filter`, and index the new blobs."""
    for blob, data in track_progress(git.read_blobs(paths_by_blob), "Reading files", len(paths_by_blob)):
        if term_filter and isinstance(data, bytes):
            term_filter.add_blob(blob, data)
        for path in dict.fromkeys(paths_by_blob[blob]):
            if not term_filter or term_filter.may_match(path, blob):
                yield path, blob, data
    if term_filter:
        term_filter.masks.save_entries()


def _contains_any(data: bytes, texts: list[str]) -> bool:
    lowered = lowercase_bytes(data)
    return b"\0" in data[:4] or any(not text.isascii() or contains_text(lowered, text.encode()) for text in texts)


def analyse_file[Found](analysis: Analysis[Found], path: str, data: bytes | UnreadableFileError) -> list[Found] | str:
    """Return the findings for `data`, or the error message if it is unreadable."""
    if isinstance(data, UnreadableFileError):
        message = AbsentBlobText(data) if isinstance(data, MissingBlobError) else str(data)
        return message if analysis.requires_text(path) else []
    if data.startswith(LFS_POINTER) and not is_python_path(path):
        return LFS_POINTER_MESSAGE if analysis.requires_text(path) else []
    try:
        return [] if is_fleet_artifact(path, data) else analysis.find(path, data)
    except UnreadableFileError as error:
        return str(error)


def _open_previous_cache[Found](git: Git, analysis: Analysis[Found]) -> tuple[Mapping[str, Any], list[str]]:
    """Return the results of the run with the most similar needles, and the text of the needles that differ."""
    if not analysis.needles:
        return {}, []
    with git.open_cache(f"{analysis.namespace}-needles", analysis.cache_key) as runs:
        runs.setdefault(compute_hash(sorted(analysis.needles)), list(analysis.needles))
    previous_needles = (set(map(Needle._make, run)) for run in reversed(runs.values()))
    others = (needles for needles in previous_needles if needles != analysis.needles)
    closest = min(others, key=lambda needles: len(needles ^ analysis.needles), default=set())
    changed = sorted({needle.text.lower() for needle in closest ^ analysis.needles})
    return git.open_cache(analysis.namespace, (analysis.cache_key, sorted(closest))), changed
