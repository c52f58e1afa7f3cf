"""How earlier commits replaced each API: the name that took its place, and an example hunk."""

import builtins
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import accumulate, batched
from typing import NamedTuple

from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase
from fleet.errors import UnreadableFileError
from fleet.git.client import Change
from fleet.git.source_roots import SourceRoots, get_source_roots
from fleet.python_source.imports import NameResolver, find_import_at, find_imports, is_within_module
from fleet.python_source.lexer import PythonSource, find_identifier
from fleet.python_source.sources import decode_python_source, is_python_path, resolve_module
from fleet.utils.cache import memoize
from fleet.utils.file_kinds import is_test_path
from fleet.utils.redaction import extract_redacted_line
from fleet.utils.rows import group_by

_TOKEN = re.compile(r"\w[\w.]*|\S")
_MIN_LINE_SIMILARITY = 0.5
_MAX_CANDIDATE_LINES = 60
_MAX_LINE_LENGTH = 400
_HUNK_RADIUS = 3
_CONCLUSIVE_CALL_COUNT = 3
_MAX_REMAINING_PER_EDIT = 10


class ApiEdit(NamedTuple):
    """The call sites of `api` that one commit replaced with `name` in one file. `name` is empty if there is none."""

    api: str
    name: str
    call_count: int
    hunk: str
    repo: str = ""
    commit: str = ""
    path: str = ""


type ApiPrecedent = tuple[str | None, ApiEdit]
"""The suggested equivalent, if any, and the example."""


@memoize
def find_precedents(codebase: Codebase) -> dict[str, ApiPrecedent]:
    """Return a precedent for each API that a commit since the start removed from a file that it kept."""
    by_api = group_by(codebase.collect_items(list_api_edits), lambda edit: edit.api)
    call_lists = codebase.collect_items(lambda code: code.calls.by_path.values())
    remaining = Counter(call.api for calls in call_lists for call in calls)
    return {api: _select_precedent(edits, remaining[api]) for api, edits in by_api.items()}


def _select_precedent(edits: list[ApiEdit], remaining_count: int) -> ApiPrecedent:
    """Suggest a name only if it replaced most of the call sites in `edits`."""
    votes = Counter(edit.name for edit in edits for _ in range(edit.call_count))
    # One or two edits among many remaining call sites are more likely unrelated changes than a port.
    min_count = max(votes.total() // 2 + 1, min(_CONCLUSIVE_CALL_COUNT, remaining_count / _MAX_REMAINING_PER_EDIT))
    name = next((name for name, count in votes.items() if name and count >= min_count), None)
    examples = [edit for edit in edits if edit.name == name] or [edit for edit in edits if edit.name] or edits
    commit = Counter(edit.commit for edit in reversed(examples) for _ in range(edit.call_count)).most_common(1)[0][0]
    return name, min((edit for edit in examples if edit.commit == commit), key=lambda edit: len(edit.hunk))


def list_api_edits(code: RepositoryAnalysis) -> list[ApiEdit]:
    """Results are cached by blob pair, so a weekly run compares only the files of that week's commits."""
    timeline, roots, targets = code.repository.timeline, get_source_roots(code.repository), code.config.targets
    removals: dict[str, tuple[int, Change, list[str]]] = {}
    for index, deltas in enumerate(code.call_history.api_changes):
        for change in timeline.diffs[index] if deltas else ():
            if change.old and change.new and change.path in deltas and is_python_path(change.path):
                # An API that the commit adds to another file was moved, not replaced.
                apis = sorted(api for api in -deltas[change.path] if sum(delta[api] for delta in deltas.values()) < 0)
                removals |= {f"{change} {apis}": (index, change, apis)} if apis else {}
    with (cache := code.git.open_cache("equivalents", targets)):
        for keys in batched((key for key in removals if key not in cache), 200, strict=False):
            blobs = dict(code.git.read_blobs(blob for key in keys for blob in removals[key][1][1:] if blob))
            for key in keys:
                _, (path, old, new), apis = removals[key]
                before, after = blobs[old or ""], blobs[new or ""]
                if isinstance(before, bytes) and isinstance(after, bytes):
                    cache[key] = []
                    with suppress(UnreadableFileError):
                        diff = _FileDiff(_Version(path, before, roots), _Version(path, after, roots), targets)
                        cache[key] = [edit for api in apis for edit in diff.find_edits(api)]
    return [
        ApiEdit._make([*fields[:4], code.name, timeline.commits[index].sha, change.path])
        for key, (index, change, _) in removals.items()
        for fields in cache.get(key, ())
    ]


class _Version:
    """One version of a Python file. Line indices are 0-based."""

    def __init__(self, path: str, data: bytes, roots: SourceRoots) -> None:
        self.source, self._module = PythonSource(decode_python_source(path, data).text), resolve_module(path, roots)
        self.lines, self.is_test = self.source.text.split("\n"), is_test_path(path)
        self._offsets = list(accumulate((len(line) + 1 for line in self.lines), initial=0))
        self._imports = list(find_imports(self.source, self._module.relative_import_base, []))
        self._resolver = NameResolver(self.source, self._module.relative_import_base, self._imports)
        self.import_lines = {
            binding.local_name: self.source.get_line_number(statement.start) - 1
            for statement in self._imports
            for binding in statement.bindings
        }

    def split_tokens(self, line_index: int) -> list[str]:
        return _TOKEN.findall(self.lines[line_index][:_MAX_LINE_LENGTH])

    def find_references(self, api: str) -> Iterator[tuple[int, int]]:
        """Yield the line index and token index of each reference to `api` outside imports."""
        aliases = {name for name in self.import_lines if is_within_module(api, self.resolve_name(name) or name)}
        names = {*aliases, api.partition(".")[0]}
        offsets = sorted(offset for name in names for offset in find_identifier(self.source.text, name))
        reads = filter(self.source.is_code, (offset for offset in offsets if not find_import_at(self._imports, offset)))
        for line_index in dict.fromkeys(self.source.get_line_number(offset) - 1 for offset in reads):
            tokens = enumerate(self.split_tokens(line_index))
            yield from ((line_index, index) for index, token in tokens if api in (token, self.resolve_name(token)))

    def resolve_name(self, token: str) -> str:
        """Return the qualified name of `token`, `.method` for a variable's attribute, or an empty string."""
        root, dot, _ = token.partition(".")
        if not root.isidentifier():
            return ""
        if root in self.import_lines:
            return next((name for name, _ in self._resolver.resolve_name(token, depth=0)), "")
        if f"\ndef {root}(" in self.source.text or f"\nclass {root}" in self.source.text:
            return f"{self._module.name}.{token}"
        if root in vars(builtins):
            return token
        return f".{token.rpartition('.')[2]}" if dot else ""

    def format_lines(self, marker: str, indices: Iterable[int]) -> Iterator[str]:
        """Yield the redacted lines at `indices`, omitting blank ones."""
        for index in indices:
            if 0 <= index < len(self.lines) and (line := self.lines[index][:_MAX_LINE_LENGTH]).strip():
                indent = line.removesuffix(line.lstrip())
                yield marker + indent + extract_redacted_line(self.source.text, self._offsets[index])


class _FileDiff:
    def __init__(self, before: _Version, after: _Version, targets: Collection[str]) -> None:
        self._before, self._after, self._targets = before, after, targets
        opcodes = SequenceMatcher(None, before.lines, after.lines).get_opcodes()
        self._blocks = [(tag == "equal", range(*span[:2]), range(*span[2:])) for tag, *span in opcodes]

    def find_edits(self, api: str) -> Iterator[ApiEdit]:
        sites = []
        for old_line, token_index in self._before.find_references(api):
            new_line, new_token = self._align_token(old_line, token_index)
            tokens = self._before.split_tokens(old_line)
            # Another name from the old line did not replace the API: only the call around it was removed.
            is_argument = new_token != tokens[token_index] and new_token in tokens
            name = "" if is_argument else self._after.resolve_name(new_token)
            # In a test, a name that is not called is a mock's target or an expected value, and shows no port.
            is_operand = self._before.is_test and tokens[token_index + 1 : token_index + 2] != ["("]
            is_renamed = name.rpartition(".")[2] != api.rpartition(".")[2]
            if not (is_operand and is_renamed) and not any(is_within_module(name, target) for target in self._targets):
                sites.append((name, old_line, tokens[token_index], new_line, new_token))
        for name, group in group_by(sites, lambda site: site[0]).items():
            site = min(group, key=lambda site: len(self._get_block(site[1])[1]))
            if hunk := "\n".join(self._format_hunk(*site[1:])):
                yield ApiEdit(api, name, len(group), hunk)

    def _get_block(self, old_line: int) -> tuple[bool, range, range]:
        return next(block for block in self._blocks if old_line in block[1])

    def _align_token(self, old_line: int, token_index: int) -> tuple[int, str]:
        """Return the most similar new line, and its name at the position of `token_index`, if any."""
        is_equal, old_lines, new_lines = self._get_block(old_line)
        tokens = self._before.split_tokens(old_line)
        expected_line = new_lines.start + (old_line - old_lines.start) * len(new_lines) // len(old_lines)
        if is_equal:
            return expected_line, tokens[token_index]
        nearest = sorted(new_lines, key=lambda line: abs(line - expected_line))[:_MAX_CANDIDATE_LINES]
        matchers = {line: SequenceMatcher(None, tokens, self._after.split_tokens(line)) for line in nearest}
        line = max(matchers, key=lambda line: matchers[line].ratio(), default=None)
        if line is None or matchers[line].ratio() < _MIN_LINE_SIMILARITY:
            return expected_line, ""
        opcodes = matchers[line].get_opcodes()
        start, end, new_start, new_end = next(span for _, *span in opcodes if span[0] <= token_index < span[1])
        new_tokens = self._after.split_tokens(line)[new_start:new_end]
        if len(new_tokens) == end - start:
            return line, new_tokens[token_index - start]
        return line, new_tokens[0] if new_tokens and token_index == start else ""

    def _format_hunk(self, old_line: int, old_token: str, new_line: int, new_token: str) -> Iterator[str]:
        """Yield the changes to the imports of the two tokens, then the lines around the call site."""
        is_equal, old_lines, new_lines = self._get_block(old_line)
        imports: list[str] = []
        sides = ("-", self._before, self._after, old_token), ("+", self._after, self._before, new_token)
        for marker, version, other, token in sides:
            index = version.import_lines.get(token.partition(".")[0])
            if index is not None and version.lines[index] not in other.lines:
                imports += version.format_lines(marker, [index])
        if is_equal and not imports:
            return
        yield from imports
        yield f"@@ -{old_line + 1} +{new_line + 1} @@"
        if is_equal:
            yield from self._before.format_lines(" ", [old_line])
            return
        old_window = _clip_range(old_lines, old_line)
        yield from self._before.format_lines(" ", [old_lines.start - 1] if old_window == old_lines else [])
        yield from self._before.format_lines("-", old_window)
        yield from self._after.format_lines("+", _clip_range(new_lines, new_line))
        yield from self._before.format_lines(" ", [old_lines.stop] if old_window == old_lines else [])


def _clip_range(lines: range, center: int) -> range:
    return range(max(lines.start, center - _HUNK_RADIUS), min(lines.stop, center + _HUNK_RADIUS + 1))
