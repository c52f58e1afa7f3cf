"""The two states that the gate compares, their analyses, and detection of misspelled targets."""

import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date, timedelta
from enum import StrEnum, auto
from functools import cache
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

lazy import regex

from fleet.code.analysis import RepositoryAnalysis
from fleet.code.imports import find_imported_exports
from fleet.code.uses import FileUseFinder, Role, create_target_analysis, find_previously_used_names
from fleet.config.code import CodeConfig, RepositoryConfig, list_repository_configs
from fleet.config.file import Settings
from fleet.errors import FleetError, UnreadableFileError
from fleet.git.analysis import Analysis, Findings, analyse_file
from fleet.git.client import SHALLOW_CLONE_MESSAGE, Git, format_commit_pair
from fleet.git.process import run_git
from fleet.git.renames import Moves, find_moves
from fleet.git.source_roots import get_source_layout
from fleet.git.temporary_commit import TEMPORARY_COMMIT_DATE, TemporaryCommit
from fleet.utils.cache import compute_hash, memoized_property
from fleet.utils.file_kinds import is_text_path
from fleet.utils.reasons import MissingDataError

_IMPORT_STATEMENT = re.compile(r'^[ \t"]*(?:from +([\w.]+) +c?import +(\([^)]*|.*)|c?import +(.*))', re.MULTILINE)
_IMPORTED_NAME = re.compile(r"(?:^|[,(])\s*([\w.]+)")
_SOURCE_GLOBS = ("*.py", "*.pyi", "*.pyx", "*.ipynb")
# Shorter names are often one edit from another package's name: `six` and `sip`, `ray` and `rax`.
_MIN_TYPO_NAME_LENGTH = 5
_DEFAULT_BRANCHES = ("origin/main", "origin/master", "main", "master")


def _find_checkout(code: CodeConfig) -> RepositoryConfig:
    """Return the repository that contains the working directory, or else the only configured one."""
    if not (members := list_repository_configs(code)):
        raise FleetError("There is nothing to check for: give --target NAME, or code.targets.")
    directory = Path.cwd().resolve()
    root = next((ancestor for ancestor in (directory, *directory.parents) if (ancestor / ".git").exists()), None)
    if root and (member := _match_repository(root, members)):
        return member._replace(path=root)
    if len(members) == 1:
        return members[0]
    names = ", ".join(member.name for member in members)
    raise FleetError(f"`fleet check` judges one repository. Run it inside one of {names}, or give that with --repo.")


def _match_repository(root: Path, members: list[RepositoryConfig]) -> RepositoryConfig | None:
    """Match `root` by path, then by shared git directory (a linked worktree), then by name (a CI checkout)."""
    if same_path := [member for member in members if member.path.resolve() == root]:
        return same_path[0]
    for member in members:
        with suppress(FleetError):
            if Git(member.path).common_dir.samefile(Git(root).common_dir):
                return member
    if len(members) == 1 and members[0].path.exists():
        return None
    return next((member for member in members if root.name in (member.name, member.path.name)), None)


class ComparedState(StrEnum):
    """The state that the gate evaluates."""

    STAGED = auto()
    WORKING_TREE = auto()
    LAST_COMMIT = auto()


class BaseKind(StrEnum):
    HEAD = auto()
    MERGE_BASE = auto()
    PARENT = auto()
    EMPTY = auto()


class ComparisonBase(NamedTuple):
    sha: str
    kind: BaseKind
    branch: str | None = None
    """The branch with which the merge base was computed."""


class Comparison(NamedTuple):
    subject: ComparedState
    base: ComparisonBase
    temporary_commit: str
    """A temporary commit that contains the evaluated state and has `base` as its only parent."""


def _compare_states(git: Git, draft: TemporaryCommit, ref: str | None, branch: str | None, staged: bool) -> Comparison:
    """Choose the two states to compare. `ref` is the `--base` option, and `branch` is `code.branch`."""
    if not staged:
        draft.stage_tracked_files()
    tree = tracked = draft.write_tree()
    head_tree = git.run_command("rev-parse", f"{git.head}^{{tree}}").strip() if git.head else None
    is_edited = bool(draft.read_errors) or tracked != head_tree
    if not staged:
        draft.stage_untracked_files()
        tree = draft.write_tree()
    subject = ComparedState.STAGED if staged else ComparedState.WORKING_TREE

    if not git.head:
        base = ComparisonBase(draft.create_empty_commit(), BaseKind.EMPTY)
    elif staged and is_edited and not ref and not git.resolve_revision("MERGE_HEAD"):
        base = ComparisonBase(git.head, BaseKind.HEAD)
    else:
        base = _find_merge_base(git, ref, branch)
    # An untracked file, such as CI output, must not prevent the pushed commit from being checked.
    has_new_files = tree != tracked
    if base.sha == git.head and not is_edited:
        parent = git.resolve_revision(f"{base.sha}^")
        if not parent and git.is_shallow and not (has_new_files and ref == "HEAD"):
            message = "There is nothing to compare: HEAD is the base, and has no parent."
            raise FleetError(f"{message} {SHALLOW_CLONE_MESSAGE}")
        if parent and not (has_new_files and ref == "HEAD"):
            base = ComparisonBase(parent, BaseKind.PARENT)
        elif not has_new_files:
            base = ComparisonBase(draft.create_empty_commit(), BaseKind.EMPTY)
    if base.kind is not BaseKind.MERGE_BASE and not (is_edited or has_new_files):
        subject = ComparedState.LAST_COMMIT
    return Comparison(subject, base, draft.create_commit(tree, base.sha))


def _find_merge_base(git: Git, ref: str | None, branch: str | None) -> ComparisonBase:
    names = [ref] if ref else [f"origin/{branch}", branch] if branch else _list_default_branches(git)
    for name in names:
        if tip := git.resolve_revision(name):
            break
    else:
        missing = f"no commit `{ref or branch}`" if ref or branch else "no default branch"
        raise FleetError(f"{git.path} has {missing}. Fetch it, or give another with --base.")
    # During a merge, the working tree contains the changes of both parents.
    heads = filter(None, (git.head, git.resolve_revision("MERGE_HEAD")))
    if base := run_git(git.path, "merge-base", tip, *heads, allowed_exit_codes=(0, 1)).strip():
        return ComparisonBase(base.decode(), BaseKind.MERGE_BASE, name)
    message = f"HEAD shares no history with {name}."
    raise FleetError(f"{message} {SHALLOW_CLONE_MESSAGE}" if git.is_shallow else message)


def _list_default_branches(git: Git) -> list[str]:
    """Return branch names by priority. `origin/HEAD` is last if it is only the branch that is being checked."""
    if not (default := _read_symbolic_ref(git, "refs/remotes/origin/HEAD")):
        return list(_DEFAULT_BRANCHES)
    current = _read_symbolic_ref(git, "HEAD")
    is_current_branch = default == f"origin/{current}" if current else git.resolve_revision(default) == git.head
    if is_current_branch and default not in _DEFAULT_BRANCHES:
        return [*_DEFAULT_BRANCHES, default]
    return [default, *_DEFAULT_BRANCHES]


def _read_symbolic_ref(git: Git, name: str) -> str:
    output = run_git(git.path, "symbolic-ref", "--quiet", "--short", name, allowed_exit_codes=(0, 1))
    return output.decode(errors="replace").strip()


class ChangeSet:
    def __init__(
        self, settings: Settings, member: RepositoryConfig, draft: TemporaryCommit, comparison: Comparison
    ) -> None:
        self.config, self.member, self.comparison = settings.config, member, comparison
        self._settings, self._temporary_commit = settings, draft
        self._results: dict[tuple[str, str, str], list[Any] | str] = {}
        self.after = RepositoryAnalysis(member, self.build_settings(comparison.temporary_commit))
        """The repository after the change, with a history of only the base and the change."""
        self.get_use_finder = cache(self._create_use_finder)
        self._pair = format_commit_pair(comparison.temporary_commit, comparison.base.sha)
        [self.changes] = self.after.git.diff_commits([self._pair])

    @memoized_property
    def before(self) -> RepositoryAnalysis:
        return RepositoryAnalysis(self.member, self.build_settings(self.comparison.base.sha), git=self.after.git)

    @memoized_property
    def with_history(self) -> RepositoryAnalysis:
        """Like `after`, but with the full history that a report of the base would have."""
        started = self.config.started or self.before.repository.default_start
        settings = self.build_settings(self.comparison.temporary_commit, started)
        return RepositoryAnalysis(self.member, settings, git=self.after.git)

    @memoized_property
    def other_repositories(self) -> list[RepositoryAnalysis]:
        """The other configured repositories that are readable. In CI there are often none."""
        others = []
        for member in list_repository_configs(self.config.code):
            if member.name != self.member.name:
                with suppress(FleetError, MissingDataError):
                    code = RepositoryAnalysis(member, self._settings)
                    if not code.repository.is_history_truncated:
                        others.append(code)
        return others

    def build_settings(self, commit: str, started: date = TEMPORARY_COMMIT_DATE - timedelta(days=1)) -> Settings:
        """Return settings for only this repository, at `commit`."""
        code = self.member.code.model_copy(update={"repo": self.member.path})
        config = self.config.model_copy(update={"code": code, "started": started})
        directory = self._temporary_commit.object_directory
        return replace(self._settings, config=config, rev=commit, as_of=None, temporary_object_directory=directory)

    def scan_new_versions[Found](self, analysis: Analysis[Found]) -> Findings[Found]:
        """Run `analysis` on the new version of each changed file."""
        findings = self._scan_blobs(analysis, {path: new for path, _, new in self.changes if new})
        for path, error in self._temporary_commit.read_errors.items():
            if self.after.repository.is_path_selected(analysis, path) and analysis.requires_text(path):
                findings.read_errors[path] = error
        return findings

    def scan_old_versions[Found](self, analysis: Analysis[Found]) -> Findings[Found]:
        return self._scan_blobs(analysis, {path: old for path, old, _ in self.changes if old})

    @memoized_property
    def base_targets(self) -> dict[str, list[str]]:
        """The targets that each changed file used at the base."""
        return self.scan_old_versions(create_target_analysis(self.get_use_finder(self.before))).by_path

    def _create_use_finder(self, code: RepositoryAnalysis) -> FileUseFinder:
        """`code` is `before` or `after`. The finder knows the exports of only the modules that changed files import."""
        roots = get_source_layout(code.repository).get_roots_for(code.config.search_names)
        exports = find_imported_exports(code.repository, [change.path for change in self.changes])
        return FileUseFinder.from_config(code.config, roots=roots, exports=exports)

    def find_moves(self, paths: Collection[str]) -> Moves:
        """Return the destinations of code moved out of `paths`. Moved code keeps its exemptions."""
        moves = find_moves(self.after.git, {self._pair: self.changes}, {self._pair: paths})[self._pair]
        return {old: [move for move in moves[old] if self.keeps_exemptions(old, move.destination)] for old in moves}

    def keeps_exemptions(self, old: str, new: str) -> bool:
        """False if a move turns a test, which does not affect the verdict, into a workload file."""
        was_test = self.before.classifier.get_role(old) is Role.TEST
        return not (was_test and self.after.classifier.get_role(new) is Role.WORKLOAD)

    def read_blob(self, blob: str | None) -> bytes:
        """Return the content of `blob`, or empty bytes if it is missing or was not read."""
        data = self._blob_contents.get(blob or "")
        return data if isinstance(data, bytes) else b""

    def _scan_blobs[Found](self, analysis: Analysis[Found], blobs: dict[str, str]) -> Findings[Found]:
        """Analyse `blobs` in memory, which for a small change is faster than opening each analysis's disk cache."""
        findings: Findings[Found] = Findings()
        analysis_hash = compute_hash(analysis.namespace, analysis.cache_key, analysis.needles)
        for path, blob in blobs.items():
            if blob in self._blob_contents and self.after.repository.is_path_selected(analysis, path):
                # Several stages often run the same analysis with different path filters.
                key = analysis_hash, path, blob
                if key not in self._results:
                    self._results[key] = analyse_file(analysis, path, self._blob_contents[blob])
                if isinstance(result := self._results[key], str):
                    findings.read_errors[path] = result
                elif result:
                    findings.by_path[path] = result
        return findings

    @memoized_property
    def _blob_contents(self) -> dict[str, bytes | UnreadableFileError]:
        is_excluded = self.after.repository.is_excluded
        scanned = [change for change in self.changes if is_text_path(change.path) and not is_excluded(change.path)]
        return dict(self.after.git.read_blobs(blob for _, *blobs in scanned for blob in blobs if blob))


@contextmanager
def open_change_set(settings: Settings, ref: str | None, *, staged: bool) -> Iterator[ChangeSet]:
    member = _find_checkout(settings.config.code)
    git = Git(member.path)
    if not git.has_working_tree:
        raise FleetError(f"{member.path} has no working tree to check. Run this in a checkout.")
    with TemporaryDirectory(prefix="fleet-") as temporary_directory:
        draft = TemporaryCommit(git, Path(temporary_directory))
        yield ChangeSet(settings, member, draft, _compare_states(git, draft, ref, member.code.branch, staged))


def list_unimported_targets(change_set: ChangeSet, used: Collection[str]) -> list[str]:
    """Return the targets that no file imports. Raise `FleetError` if one is probably misspelled."""
    targets = change_set.member.code.targets
    unconfirmed = [name for name in targets if name not in used]
    imported = _grep_imported_names(change_set) if unconfirmed else set()
    unimported = []
    for target in unconfirmed:
        depth = target.count(".") + 1
        names = {".".join(name.split(".")[:depth]) for name in imported}
        if target in names:
            continue
        unimported.append(target)
        similar = sorted(name for name in names.difference(targets) if _is_probable_typo(target, name))
        if similar and not _has_historical_use(change_set, target):
            message = f"No use of the target `{target}` was found, now or earlier."
            message += f" Did you mean `{similar[0]}`, which is imported?"
            raise FleetError(f"{message} {SHALLOW_CLONE_MESSAGE}" if change_set.after.git.is_shallow else message)
    return unimported


def _grep_imported_names(change_set: ChangeSet) -> set[str]:
    """Grep the working tree, which is much faster than reading blobs and accurate enough for a spelling check."""
    options = ("-h", "-I", "--no-color", "--no-line-number", "--no-column", "--no-recurse-submodules")
    search = ("grep", *options, "-F", "import ", "--", *_SOURCE_GLOBS)
    lines = set(run_git(change_set.member.path, *search, allowed_exit_codes=(0, 1)).splitlines())
    texts = [*lines, *(change_set.read_blob(change.new) for change in change_set.changes)]
    return {name for text in texts for name in _parse_imported_names(text.decode(errors="replace"))}


def _parse_imported_names(text: str) -> Iterator[str]:
    for package, members, modules in _IMPORT_STATEMENT.findall(text):
        yield package
        for name in _IMPORTED_NAME.findall(members or modules):
            yield f"{package}.{name}" if package else name


def _is_probable_typo(target: str, name: str) -> bool:
    left, right = (text.casefold().replace("_", "") for text in (target, name))
    if left == right or left.removeprefix("py") == right:
        return True
    if left[:1] != right[:1] or name in sys.stdlib_module_names:
        return False
    # Different digits denote a version, as in `urllib2` and `fray.v1`, and not a typo.
    if re.findall(r"\d+", left) != re.findall(r"\d+", right):
        return False
    # Ignore repeated and transposed letters.
    if sorted(letter for letter, _ in groupby(left)) == sorted(letter for letter, _ in groupby(right)):
        return True
    return len(right) >= _MIN_TYPO_NAME_LENGTH and bool(regex.fullmatch(f"(?:{regex.escape(left)}){{e<=1}}", right))


def _has_historical_use(change_set: ChangeSet, target: str) -> bool:
    try:
        code = change_set.with_history
        return target in code.history.used_targets or target in find_previously_used_names(code.repository, [target])
    except MissingDataError:
        return target in change_set.after.history.used_targets
