"""A file's owners, from its edit history and from CODEOWNERS."""

import hashlib
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum
from functools import cache
from textwrap import shorten
from typing import NamedTuple

# The library's own `CodeOwners` obeys lines that GitHub skips, and parses a space in a path as a slash.
from codeowners import path_to_regex

from fleet.code.owners.contributors import AuthorIndex, CommitGraph
from fleet.code.owners.file_history import FileEdit, has_reached_limits, read_file_histories
from fleet.git.analysis import Analysis, run_analysis
from fleet.git.process import PARTIAL_CLONE_HINT
from fleet.git.repository import Repository
from fleet.git.timeline import ShallowClone, to_datetime
from fleet.utils.formatting import format_count
from fleet.utils.paths import compile_path_filter, match_any_path
from fleet.utils.reasons import Reason

_COSMETIC_WORDS = (
    r"\b(re-?format\w*|formatt(er|ing)|(run|apply|ran) (black|ruff|yapf|format)|ruff|isort|pyupgrade|pre-?commit|"
    r"lint\w*|pep-?8|flake8|licen[cs]e|copyright|spdx|typos?|whitespace)\b"
)
_REMOVAL_VERBS = r"\b((remov|drop|delet|migrat|replac|retir|deprecat|swap|switch|mov)\w*|port(s|ed|ing)?)\b"
# The bytes that a mechanical edit may add, per removed mention or when its commit subject matches.
_MAX_ADDED_BYTES = 150
# The additional growth allowed when the subject matches, as a fraction of the file size.
_MAX_GROWTH_RATIO = 1 / 50
_HASH_COMMENT = re.compile(rb"#[^\n]*")
# Matches only at the start of a line, because URLs and globs in strings contain the same characters.
_SLASH_COMMENT = re.compile(rb"(?ms)^[ \t]*(?://[^\n]*|/\*.*?(?:\*/|\Z))")
_SLASH_COMMENT_SUFFIX = re.compile(
    r"\.(c|cc|cpp|cs|cu|dart|go|groovy|h|hpp|java|[cm]?[jt]sx?|kts?|php|proto|rs|scala|swift)$"
)
_FORMATTING_BYTES = b" \t\r\n\f\\\"'(),;"

MAX_OWNERS = 3
NO_OWNER = "(unknown)"

_SECONDS_PER_DAY = 86_400
_EDIT_HALF_LIFE = 120 * _SECONDS_PER_DAY
_ACTIVITY_HALF_LIFE = 30 * _SECONDS_PER_DAY
_MIN_ACTIVITY = 0.02
_COAUTHOR_WEIGHT = 0.5
_MAX_RECENT_EDITS_CLASSIFIED = 30
_MAX_TOP_EDITS_CLASSIFIED = 2

type _EditsByAuthor = dict[str, list[FileEdit]]
"""The top authors in rank order, each with their edits by descending weight."""

_GITHUB_CODEOWNERS, _GITLAB_CODEOWNERS = ".github/CODEOWNERS", ".gitlab/CODEOWNERS"
_CODEOWNERS_PATHS = (_GITHUB_CODEOWNERS, "CODEOWNERS", "docs/CODEOWNERS", _GITLAB_CODEOWNERS)
_RULE_LINE = re.compile(r"\s*(?P<pattern>(?!#)(?:\\.|[^\s\\])+)(?P<owners>[^#]*)")
# For example `^[Models][2] @ml`: an optional section with two approvals and default owners.
_SECTION_HEADER = re.compile(r"\s*\^?\[(?P<name>[^\]]+)\](?:\[\d+\])?(?=\s|$)(?P<owners>[^#]*)")
_GITHUB_UNSUPPORTED_SYNTAX = re.compile(r"^!|^\\#|(?<!\\)\[.*\]")


class RenamesNotInClone(Reason):
    message = f"The clone is partial, so renames cannot be followed. {PARTIAL_CLONE_HINT}"


class AssignedInConfig(Reason):
    message = "named in code.owners"


class NoHumanCommit(Reason):
    message = "no commit by a person touches this file"


class AuthorsInactive(Reason):
    message = "the repository's most active contributor, since no author of this file has committed for a year"


class CommitHistory(Reason):
    """A person's commits to a file. `sha`, `authored` and `subject` describe the highest-weighted commit."""

    commit_count: int
    since: int | None
    """The timestamp of the oldest counted commit, or None if the file's whole history was read."""
    is_mechanical: bool
    sha: str
    authored: int
    subject: str
    last_active: int

    def __str__(self) -> str:
        commits = format_count(self.commit_count, "sweep or clean-up commit" if self.is_mechanical else "commit")
        if self.since:
            commits += f" since {to_datetime(self.since):%Y-%m-%d}"
        subject = shorten(self.subject, 80, placeholder="…")
        commit = f"{self.sha[:8]} on {to_datetime(self.authored):%Y-%m-%d} “{subject}”"
        return f"{commits}, chiefly {commit}; last active {to_datetime(self.last_active):%Y-%m-%d}"


class _Fingerprint(NamedTuple):
    """A summary of one file version, ignoring formatting and comments."""

    digest: str
    size: int
    mention_count: int
    """The number of target names and pattern matches."""


class MechanicalEditClassifier:
    def __init__(self, repository: Repository) -> None:
        self._git = repository.git
        ignore_revs = self._git.read_text(repository.tree.get(".git-blame-ignore-revs"))
        self._ignored = tuple(re.findall(r"(?m)^\s*([0-9a-f]{7,64})\b", ignore_revs.lower()))
        # Without targets, the pattern `(?!)` matches nothing.
        names = "|".join(re.escape(target.rpartition(".")[2]) for target in repository.code.targets) or "(?!)"
        self._subject = re.compile(rf"(?i){_COSMETIC_WORDS}|{_REMOVAL_VERBS}.*\b({names})\b|\b({names}) removal")
        self._mention = re.compile(rf"(?:{names})\b".encode())
        self._patterns = repository.code.patterns
        cache_key = names, self._patterns
        self._analysis = Analysis("outlines", cache_key, match_any_path, self._compute_fingerprint, _Fingerprint)
        self._by_content: dict[FileEdit, bool] = {}

    def is_mechanical(self, edit: FileEdit) -> bool:
        """Classify `edit` by its commit, or by content if `classify_edits` read it. File creation is not mechanical."""
        return edit.is_bulk_edit or edit.commit.sha.startswith(self._ignored) or self._by_content.get(edit, False)

    def has_mechanical_subject(self, edit: FileEdit) -> bool:
        return bool(self._subject.search(edit.commit.subject))

    def classify_edits(self, edits: Iterable[FileEdit]) -> set[FileEdit]:
        """Compare the old and new blobs of `edits` (too slow for every edit) and return the newly mechanical ones."""
        unread = {edit for edit in edits if edit.old and edit not in self._by_content and not self.is_mechanical(edit)}
        versions = [(edit.path, blob) for edit in unread for blob in (edit.old, edit.new) if blob]
        results = run_analysis(self._git, self._analysis, versions)
        fingerprints = {version: found[0] for version, found in results.items() if found and isinstance(found, list)}
        for edit in unread:
            old, new = fingerprints.get((edit.path, edit.old or "")), fingerprints.get((edit.path, edit.new))
            if old is None or new is None:
                self._by_content[edit] = False
                continue
            growth, mentions_removed = new.size - old.size, old.mention_count - new.mention_count
            is_clean_up = mentions_removed > 0 and growth <= _MAX_ADDED_BYTES * mentions_removed
            is_minor = self.has_mechanical_subject(edit) and growth <= _MAX_ADDED_BYTES + old.size * _MAX_GROWTH_RATIO
            self._by_content[edit] = old.digest == new.digest or is_clean_up or is_minor
        return {edit for edit in unread if self._by_content[edit]}

    def _compute_fingerprint(self, path: str, data: bytes) -> list[_Fingerprint]:
        code = (_SLASH_COMMENT if _SLASH_COMMENT_SUFFIX.search(path) else _HASH_COMMENT).sub(b"", data)
        starts = [match.start() for match in self._mention.finditer(code)]
        mention_count = sum(not code[start - 1 : start].isalnum() for start in starts)
        for number, pattern in enumerate(self._patterns, 1):
            if pattern.matches_path(path):
                mention_count += len(pattern.find_spans(code.decode(errors="replace"), path, number))
        normalized = code.translate(None, _FORMATTING_BYTES)
        return [_Fingerprint(hashlib.sha256(normalized).hexdigest()[:16], len(normalized), mention_count)]


class OwnerSource(StrEnum):
    CONFIG = "config"
    HISTORY = "history"
    UNKNOWN = "unknown"


class Owner(NamedTuple):
    name: str
    source: OwnerSource
    evidence: Reason
    commit: str | None = None


def find_owners(
    repository: Repository, ancestry: CommitGraph, authors: AuthorIndex, paths: Iterable[str]
) -> dict[str, list[Owner]]:
    """Return at least one `Owner` per path. If none is found, a placeholder gives the reason."""
    assigned = {name: compile_path_filter(patterns) for name, patterns in repository.code.owners.items()}
    owners = {
        path: [Owner(name, OwnerSource.CONFIG, AssignedInConfig()) for name in assigned if assigned[name](path)]
        for path in paths
    }
    git, unassigned = repository.git, [path for path in owners if not owners[path]]
    filters = (value for key, value in git.config.items() if key.endswith(".partialclonefilter"))
    partial_reason = RenamesNotInClone() if any("limit" not in value for value in filters) else None
    reason = ShallowClone() if git.is_shallow else partial_reason
    if unassigned and not reason:
        owners |= _OwnerRanker(repository, authors).rank_owners(read_file_histories(ancestry, unassigned))
    unknown = Owner(NO_OWNER, OwnerSource.UNKNOWN, reason or NoHumanCommit())
    return {path: found[:MAX_OWNERS] or [unknown] for path, found in owners.items()}


class _OwnerRanker:
    def __init__(self, repository: Repository, authors: AuthorIndex) -> None:
        self._now, self._authors = repository.head.time, authors
        self._mechanical = MechanicalEditClassifier(repository)
        self._get_activity_weight = cache(self._compute_activity_weight)
        self._active_people = authors.select_active_people(self._now)

    def rank_owners(self, edits: dict[str, list[FileEdit]]) -> dict[str, list[Owner]]:
        recent = (edit for found in edits.values() for edit in found[:_MAX_RECENT_EDITS_CLASSIFIED])
        self._mechanical.classify_edits(filter(self._mechanical.has_mechanical_subject, recent))
        top_authors, pending_paths = dict[str, _EditsByAuthor](), set(edits)
        # Classify each top author's highest-weighted edits, and rerank a path if any of them is mechanical.
        while pending_paths:
            top_authors |= {path: self._find_top_authors(edits[path]) for path in pending_paths}
            rankings = ((path, ranked) for path in pending_paths for ranked in top_authors[path].values())
            top_edits = [(path, edit) for path, ranked in rankings for edit in ranked[:_MAX_TOP_EDITS_CLASSIFIED]]
            newly_mechanical = self._mechanical.classify_edits(edit for _, edit in top_edits)
            pending_paths = {path for path, edit in top_edits if edit in newly_mechanical}
        return {path: self._build_owners(top_authors[path], edits[path]) for path in edits}

    def _find_top_authors(self, edits: list[FileEdit]) -> _EditsByAuthor:
        """Rank the authors of `edits`. Mechanical edits count only if no active person made any other."""
        substantial = self._compute_edit_weights(edit for edit in edits if not self._mechanical.is_mechanical(edit))
        weights = substantial if self._active_people & substantial.keys() else self._compute_edit_weights(edits)
        if self._active_people.isdisjoint(weights):
            weights = substantial or weights
        scores = {person: sum(edit_weights.values()) for person, edit_weights in weights.items()}
        names = sorted(scores, key=lambda person: (person not in self._active_people, -scores[person], person))
        return {name: sorted(weights[name], key=weights[name].__getitem__, reverse=True) for name in names[:MAX_OWNERS]}

    def _compute_edit_weights(self, edits: Iterable[FileEdit]) -> dict[str, dict[FileEdit, float]]:
        """Return the weight of each edit, by person."""
        weights: defaultdict[str, dict[FileEdit, float]] = defaultdict(dict)
        for edit in edits:
            weight = self._compute_decay(edit.commit.author_time, _EDIT_HALF_LIFE) / math.sqrt(edit.changed_file_count)
            people = self._authors.get_authors(edit.commit)
            for person in people:
                # Cap at the author's activity, so that an edit always weighs less for a co-author.
                activity_weight = min(self._get_activity_weight(person), self._get_activity_weight(people[0]))
                weights[person][edit] = weight * activity_weight * (1 if person == people[0] else _COAUTHOR_WEIGHT)
        return weights

    def _compute_activity_weight(self, person: str) -> float:
        times = self._authors.list_commit_times(person)
        return math.sqrt(_MIN_ACTIVITY + math.fsum(self._compute_decay(time, _ACTIVITY_HALF_LIFE) for time in times))

    def _build_owners(self, authors: _EditsByAuthor, history: list[FileEdit]) -> list[Owner]:
        since = min(edit.commit.author_time for edit in history) if has_reached_limits(history) else None
        owners = []
        if authors and self._active_people.isdisjoint(authors):
            most_active = max(sorted(self._active_people), key=self._get_activity_weight)
            owners.append(Owner(most_active, OwnerSource.HISTORY, AuthorsInactive()))
        for person, edits in authors.items():
            commit, is_mechanical = edits[0].commit, self._mechanical.is_mechanical(edits[0])
            last_active = max(self._authors.list_commit_times(person))
            details = commit.sha, commit.author_time, commit.subject
            evidence = CommitHistory(len(edits), since, is_mechanical, *details, last_active)
            owners.append(Owner(person, OwnerSource.HISTORY, evidence, commit.sha))
        return owners

    def _compute_decay(self, time: int, half_life: int) -> float:
        return float(0.5 ** (max(0, self._now - time) / half_life))


class _CodeOwnersRule(NamedTuple):
    paths: re.Pattern[str]
    owners: list[str]
    excludes: bool = False
    """Whether the rule excludes the paths from its section, regardless of other rules."""


class CodeOwners:
    def __init__(self, repository: Repository, *, is_on_gitlab: bool) -> None:
        path = next((path for path in _CODEOWNERS_PATHS if path in repository.tree), "")
        lines = unicodedata.normalize("NFC", repository.git.read_text(repository.tree.get(path))).splitlines()
        has_sections = path != _GITHUB_CODEOWNERS and any(map(_SECTION_HEADER.match, lines))
        is_gitlab = is_on_gitlab or has_sections or path == _GITLAB_CODEOWNERS
        github_rules = filter(None, map(_parse_github_rule, lines))
        self._sections = _parse_gitlab_sections(lines) if is_gitlab else [list(github_rules)]

    def list_all_owners(self) -> list[str]:
        """Return every team and person in the file."""
        return list(dict.fromkeys(owner for rules in self._sections for rule in rules for owner in rule.owners))

    def get_owners(self, path: str) -> str | None:
        path = unicodedata.normalize("NFC", path)
        owners = []
        for rules in self._sections:
            matching = [rule for rule in rules if rule.paths.search(path)]
            if matching and not any(rule.excludes for rule in matching):
                owners += matching[-1].owners
        return " ".join(dict.fromkeys(owners)) or None


def _parse_github_rule(line: str) -> _CodeOwnersRule | None:
    """Parse `line`. Return None if GitHub would skip it as invalid."""
    match = _RULE_LINE.match(line)
    if not match or _GITHUB_UNSUPPORTED_SYNTAX.search(match["pattern"]):
        return None
    owners = match["owners"].split()
    return _compile_owners_rule(match["pattern"], owners) if owners == _parse_owner_names(match["owners"]) else None


def _parse_gitlab_sections(lines: list[str]) -> list[list[_CodeOwnersRule]]:
    """Return the rules of each section. Sections whose names are equal ignoring case are merged."""
    sections = defaultdict(list)
    name, defaults = "", list[str]()
    for line in lines:
        if heading := _SECTION_HEADER.match(line):
            name, defaults = heading["name"].casefold(), _parse_owner_names(heading["owners"])
        elif match := _RULE_LINE.match(line):
            pattern = match["pattern"].removeprefix("!")
            # On GitLab, a pattern matches at any depth unless it starts at the root, even if it contains a slash.
            anchored_pattern = pattern if pattern.startswith(("/", "./")) else f"**/{pattern}"
            if rule := _compile_owners_rule(anchored_pattern, _parse_owner_names(match["owners"]) or defaults):
                sections[name].append(rule._replace(excludes=pattern != match["pattern"]))
    return list(sections.values())


def _parse_owner_names(text: str) -> list[str]:
    return [word for word in text.split() if "@" in word]


def _compile_owners_rule(pattern: str, owners: list[str]) -> _CodeOwnersRule | None:
    try:
        return _CodeOwnersRule(path_to_regex(re.sub(r"^\./", "/", pattern)), owners)
    except ValueError, re.error:
        return None
