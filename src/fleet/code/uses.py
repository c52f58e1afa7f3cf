"""Uses of every kind, and the role and area of each remaining file."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache, partial
from itertools import pairwise

from fleet.code.commands import find_commands, may_contain_commands
from fleet.config.code import CodeConfig, UsePattern
from fleet.errors import UnreadableFileError
from fleet.git.analysis import Analysis, Findings, run_analysis
from fleet.git.client import format_commit_pair
from fleet.git.repository import Repository
from fleet.git.source_roots import SourceRoots, get_source_layout, list_roots_by_commit
from fleet.git.text import decode_text, get_last_word
from fleet.python_source import sources
from fleet.python_source.imports import is_within_module
from fleet.python_source.lexer import PythonSource
from fleet.python_source.scopes import Context
from fleet.python_source.sources import decode_python_source, is_python_path, is_python_source, resolve_module
from fleet.python_source.uses import NO_EXPORTS, Exports, Use, UseFinder, UseKind
from fleet.utils.cache import DiskCache, compute_hash
from fleet.utils.file_kinds import is_in_test_directory, is_test_path, is_text_path
from fleet.utils.paths import compile_path_filter

_TEST_DEFINITION = re.compile(
    rb"(?m)^[ \t]*(?:async +)?def +test\w*\(|^class +(?:Test\w*|\w+\([^)]*Test\w*\))|"
    rb"^(?:import|from) +(?:pytest|unittest|absl\.testing)\b"
)
_SCRIPT_ENTRY_POINT = re.compile(rb"\A#!|^if\b.*__main__|^(?:[\w, ]+= *)?[\w.]+\(", re.MULTILINE)

_MAX_FULL_SCAN_COMMITS = 500
_COMMIT_SAMPLE_COUNT = 32


@dataclass(frozen=True)
class FileUseFinder:
    python: UseFinder
    patterns: tuple[tuple[int, UsePattern], ...] = ()
    """Each pattern with its 1-based index in the config."""
    exports: Exports = NO_EXPORTS

    @classmethod
    def from_config(
        cls,
        code: CodeConfig,
        names: Iterable[str] | None = None,
        roots: SourceRoots | None = None,
        exports: Exports = NO_EXPORTS,
    ) -> FileUseFinder:
        """`names` are pattern names, banned words or dotted names. The default is every name in `code`."""
        selected = tuple(code.search_names if names is None else names)
        patterns = tuple((index, pattern) for index, pattern in enumerate(code.patterns, 1) if pattern.name in selected)
        words = tuple(name for name in selected if name in code.words and name not in code.targets)
        non_targets = {*words, *(pattern.name for _, pattern in patterns)}
        targets = tuple(dict.fromkeys(name for name in selected if name in code.targets or name not in non_targets))
        return cls(UseFinder(targets, words, code.source_roots if roots is None else roots), patterns, exports)

    def create_analysis[Found](
        self, name: str, find: Callable[[str, bytes], list[Found]], found_type: type[Found]
    ) -> Analysis[Found]:
        """`find` may depend only on this finder."""
        names = () if self.patterns or self.exports.entries else (*self.python.targets, *self.python.words)
        namespace, terms = f"{name}-{compute_hash(self)}", tuple(map(get_last_word, names))
        return Analysis(namespace, self, self.accepts_path, find, found_type, self.requires_text, terms)

    def accepts_path(self, path: str) -> bool:
        has_names = bool(self.python.targets or self.python.words)
        is_searched = has_names and (sources.may_be_python_source(path) or may_contain_commands(path))
        return is_searched or bool(self._get_patterns(path))

    def requires_text(self, path: str) -> bool:
        """Whether an unreadable `path` could hide a use. Any other unreadable file is assumed to be data."""
        is_named = any(pattern.paths for _, pattern in self._get_patterns(path))
        return is_python_path(path) or path.endswith(".sh") or is_named

    def find_uses(self, path: str, data: bytes) -> list[Use]:
        """Return one use per line, target and kind."""
        in_python = [*self._find_forwarded_uses(path, data), *self.python.find_uses(path, data)]
        uses = {(use.line, use.target, use.kind): use for use in in_python}
        for target in self.python.targets:
            try:
                for use in find_commands(path, data, (target,)):
                    uses.setdefault((use.line, target, use.kind), use)
            except UnreadableFileError:
                # As in `find_targets`, a parse error is raised only if it could hide a target.
                if not any(found == target for _, found, _ in uses):
                    raise
        for line, name, _, _ in self.match_patterns(path, data):
            uses[line, name, UseKind.PATTERN] = Use(line, name, UseKind.PATTERN, Context.MODULE, name)
        return sorted(uses.values())

    def find_targets(self, path: str, data: bytes) -> list[str]:
        """Return the targets of `find_uses`, stopping at the first use of each."""
        may_use = not is_python_source(path, data) or self.python.passes_prefilter(path, data)
        if not (may_use or self._get_patterns(path) or self.exports.select_candidates(path, data)):
            return []
        found = set(self.python.find_targets(path, data))
        found.update(use.target for use in self._find_forwarded_uses(path, data))
        unseen = [target for target in self.python.targets if target not in found]
        found.update(target for target in unseen if any(find_commands(path, data, (target,))))
        return sorted(found.union(name for _, name, _, _ in self.match_patterns(path, data)))

    def match_patterns(self, path: str, data: bytes) -> Iterator[tuple[int, str, int, int]]:
        """Yield (line, name, start, end). Offsets are into the decoded text, for a notebook only its cell sources."""
        if not (patterns := self._get_patterns(path)):
            return
        if self.requires_text(path):
            sources.validate_not_lfs_pointer(data)
        # Notebook outputs are excluded.
        notebook = decode_python_source(path, data) if path.endswith(".ipynb") else None
        for text in [notebook.text, notebook.non_python] if notebook else [decode_text(data)]:
            lines = PythonSource(text)
            for index, pattern in patterns:
                for start, end in pattern.find_spans(text, path, index):
                    line = lines.get_line_number(start)
                    yield notebook.get_file_line(line) if notebook else line, pattern.name, start, end

    def _find_forwarded_uses(self, path: str, data: bytes) -> Iterator[Use]:
        for use in self.exports.find_uses(path, data):
            yield from (use._replace(target=name) for name in self.python.targets if is_within_module(use.target, name))

    def _get_patterns(self, path: str) -> list[tuple[int, UsePattern]]:
        return [entry for entry in self.patterns if is_text_path(path) and entry[1].matches_path(path)]


class Role(StrEnum):
    WORKLOAD = "workload"
    SUPPORT = "support"
    TEST = "test"


class FileClassifier:
    def __init__(self, code: CodeConfig, roots: SourceRoots, script_paths: Collection[str]) -> None:
        """`script_paths` are named like tests but are standalone scripts."""
        self._code, self._roots, self._script_paths = code, roots, script_paths
        self._is_support = compile_path_filter(code.support)
        self._is_test = compile_path_filter(code.tests)
        self._areas = {area: compile_path_filter(patterns) for area, patterns in code.areas.items()}
        self.get_role = cache(self._compute_role)

    def _compute_role(self, path: str) -> Role:
        module = resolve_module(path, self._roots).name
        if self._is_support(path) or any(is_within_module(module, target) for target in self._code.targets):
            return Role.SUPPORT
        is_named_as_test = is_test_path(path) and path not in self._script_paths
        return Role.TEST if is_named_as_test or self._is_test(path) else Role.WORKLOAD

    def get_area(self, path: str) -> str:
        """Return the first matching configured area, or else the first two directories other than `src` and `lib`."""
        if (area := next((name for name, matches in self._areas.items() if matches(path)), None)) is not None:
            return area
        directories = dict.fromkeys(directory for directory in path.split("/")[:-1] if directory not in ("src", "lib"))
        return "/".join(list(directories)[:2]) or "(top level)"


def create_file_classifier(repository: Repository) -> FileClassifier:
    roots = get_source_layout(repository).get_roots_for(repository.code.targets)
    return FileClassifier(repository.code, roots, repository.scan_commit(_SCRIPT_ANALYSIS).by_path.keys())


def list_classifiers_by_commit(repository: Repository) -> list[FileClassifier]:
    """Return a classifier per commit index. Commits with equal inputs share one instance."""
    scripts: Findings[bool] = Findings()
    create_classifier = cache(partial(FileClassifier, repository.code))
    roots_by_commit = list_roots_by_commit(repository, repository.code.targets)
    classifiers = []
    for roots, update in zip(roots_by_commit, repository.scan_history(_SCRIPT_ANALYSIS).updates, strict=True):
        scripts.apply_update(update)
        classifiers.append(create_classifier(roots, frozenset(scripts.by_path)))
    return classifiers


def create_use_analysis(finder: FileUseFinder) -> Analysis[Use]:
    return finder.create_analysis("uses", finder.find_uses, Use)


def create_target_analysis(finder: FileUseFinder) -> Analysis[str]:
    return finder.create_analysis("targets", finder.find_targets, str)


def select_files_without_tests(repository: Repository, paths: Collection[str]) -> list[str]:
    def analyze_file(_path: str, data: bytes) -> list[bool]:
        return [] if _TEST_DEFINITION.search(data) else [True]

    return list(repository.scan_commit(Analysis("without-tests", None, paths.__contains__, analyze_file, bool)).by_path)


def select_standalone_scripts(repository: Repository, paths: Collection[str]) -> list[str]:
    """Return the `paths` that have an entry point and contain no test."""
    return list(repository.scan_commit(replace(_SCRIPT_ANALYSIS, path_filter=paths.__contains__)).by_path)


def has_only_test_filename(path: str) -> bool:
    return is_test_path(path) and not is_in_test_directory(path) and not path.endswith("conftest.py")


def _detect_standalone_script(_path: str, data: bytes) -> list[bool]:
    return [True] if _SCRIPT_ENTRY_POINT.search(data) and not _TEST_DEFINITION.search(data) else []


_SCRIPT_ANALYSIS = Analysis("jobs", None, has_only_test_filename, _detect_standalone_script, bool)


def find_previously_used_names(repository: Repository, names: Collection[str]) -> set[str]:
    """Return the `names` used before the start date. A long history is sampled, because a full scan takes minutes."""
    if not names or repository.timeline.starts_at_first_commit:
        return set()
    git, initial_commit = repository.git, repository.timeline.commits[0].sha
    roots = get_source_layout(repository).get_roots_for(names)
    finder = FileUseFinder.from_config(repository.code, sorted(names), roots)
    cache = DiskCache(f"earlier-{compute_hash(finder)}", git.cache_key, (finder, repository.code.exclude))
    if initial_commit in cache and not git.is_shallow:
        return set(cache[initial_commit])
    analysis = create_target_analysis(finder)
    commits = git.run_command("rev-list", "--first-parent", initial_commit).split()
    is_short = len(commits) <= _MAX_FULL_SCAN_COMMITS
    sampled = commits if is_short else [*commits[: -1 : len(commits) // _COMMIT_SAMPLE_COUNT], commits[-1]]
    pairs = [format_commit_pair(later, earlier) for later, earlier in pairwise(sampled)]
    used_names: set[str] = set()
    for batch in [pairs] if is_short else [[pair] for pair in pairs]:
        changes = (change for diff in git.diff_commits(batch) for change in diff)
        versions = [(path, old) for path, old, _ in changes if old and repository.is_path_selected(analysis, path)]
        results = run_analysis(git, analysis, versions).values()
        used_names.update(name for result in results if isinstance(result, list) for name in result)
        if used_names.issuperset(names):
            break
    cache[initial_commit] = sorted(used_names)
    if not git.is_shallow and not git.is_partial:
        cache.save_entries()
    return used_names
