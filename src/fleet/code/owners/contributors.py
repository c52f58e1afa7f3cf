"""Commit identities, their resolution to people, and attribution of mainline commits."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from fleet.git.client import Change, Commit, Git
from fleet.git.repository import Repository
from fleet.utils.cache import DiskCache, memoized_property
from fleet.utils.paths import match_name
from fleet.utils.rows import group_by

_CONTACT = re.compile(r"[^<>\n]*<[^<>\n]*>")
_BOT_NAME = re.compile(
    r"\[bot\]|(^|[ _-])(bot|robot)$| agent$|(merge|build|release)bot$|\bnightshift\b|"
    r"^(claude (code|opus|sonnet|haiku)\b.*|copybara.*|(github )?copilot|(openai )?codex|"
    r"cursor|devin ai|dependabot|renovate|github[ -]actions?|jenkins|zuul|openhands|gemini(-code-assist)?)$"
)
_BOT_ADDRESS = re.compile(
    r"\[bot\]@|^((noreply|claude|codex)@(anthropic|openai)\.com|cursoragent@cursor\.com|actions?@github\.com)$|"
    r"\+copilot@users\.noreply\.github\.com$|@aider\.chat$"
)
# A tool that commits on a person's behalf appends this to their name.
_AGENT_SUFFIX = re.compile(r"(?<=\S) \((agent|aider|ai)\)$", re.IGNORECASE)
_GITHUB_DOMAIN = "@users.noreply.github.com"
_GITHUB_USER_ID = re.compile(rf"^\d+\+(?=.*{_GITHUB_DOMAIN}$)")
_MAX_INACTIVE_SECONDS = 365 * 86_400

_SHARED_ADDRESS = re.compile(
    r"[^@]*$|(no-?reply|do-?not-?reply|none|nobody|unknown|root|ubuntu|ec2-user|admin|user|you|your[._]?email|git)@"
)
_GENERIC_NAMES = {"", "root", "ubuntu", "admin", "user", "unknown", "your name", "ec2-user", "ec2 default user"}

# A squash commit's subject may cite an issue first, so the last number is the pull request.
_PULL_REQUEST = re.compile(r"^Merge pull request #(\d{1,9})\b|.*\([#!](\d{1,9})\)")


class CommitRange:
    """The commits in the git range `after..tip`, without their subjects."""

    def __init__(self, git: Git, tip: str, after: str | None) -> None:
        commits = git.iter_commits("--topo-order", f"{after}..{tip}" if after else tip, include_subjects=False)
        self.commits = {commit.sha: commit for commit in commits}
        self.mainline: list[Commit] = []
        """The first-parent chain, newest first."""
        self.base: str | None = tip
        """The first ancestor on that chain outside the range, or None if the range includes the root commit."""
        while self.base in self.commits:
            commit = self.commits[self.base]
            self.mainline.append(commit)
            self.base = commit.parents[0] if commit.parents else None

    @memoized_property
    def branches(self) -> list[list[Commit]]:
        """For each of `mainline`: the commit, then the commits that it merged, children before parents."""
        # A commit was merged by the oldest mainline commit that reaches it.
        indices = {commit.sha: index for index, commit in enumerate(self.mainline)}
        for commit in self.commits.values():
            indices |= {parent: max(indices.get(parent, 0), indices[commit.sha]) for parent in commit.parents}
        by_index = group_by(self.commits.values(), lambda commit: indices[commit.sha])
        return [by_index[index] for index in range(len(self.mainline))]


class CommitGraph:
    def __init__(self, repository: Repository) -> None:
        self._repository, self.git, self.head = repository, repository.git, repository.head.sha
        self._ranges: dict[tuple[str, str | None], CommitRange] = {}
        self._diffs: dict[str, list[Change]] = {}

    def get_range(self, tip: str, after: str | None = None) -> CommitRange:
        if (tip, after) not in self._ranges:
            self._ranges[tip, after] = CommitRange(self.git, tip, after)
        return self._ranges[tip, after]

    def read_diffs(self, pairs: Iterable[str]) -> dict[str, list[Change]]:
        """A memoized `Git.diff_commits`, since a report asks for owners several times."""
        requested = list(pairs)
        if unread := [pair for pair in requested if pair not in self._diffs]:
            self._diffs.update(zip(unread, self.git.diff_commits(unread), strict=True))
        return {pair: self._diffs[pair] for pair in requested}

    @contextmanager
    def open_checkpoint(self, namespace: str) -> Iterator[tuple[dict[str, Any], CommitRange]]:
        """Yield the state saved at a first-parent ancestor of the head, to update in place, and the commits since."""
        # A shallow clone's oldest commits appear to have no parents until a later fetch.
        open_cache = partial(DiskCache, source=self.git.cache_key, cache_key=self.git.is_shallow)
        heads = open_cache(namespace)
        last = next((commit.sha for commit in reversed(self._repository.timeline.commits) if commit.sha in heads), None)
        saved = open_cache(f"{namespace}-{last}")
        state, new_range = dict(saved), self.get_range(self.head, last if saved else None)
        yield state, new_range
        if (new_range.commits or state.keys() - saved.keys()) and not self.git.is_shallow:
            open_cache(f"{namespace}-{self.head}").replace_entries(state)
            heads[self.head] = True
            heads.save_entries()


class NormalizedIdentity(NamedTuple):
    name: str
    address: str


class GitIdentity(NamedTuple):
    """One raw "Name <address>" string from commits, with its commit times."""

    raw_contact: str
    name: str
    """The name after applying .mailmap, which also applies to `identity`."""
    identity: NormalizedIdentity
    authored: list[int]
    """The timestamps of the commits that it authored."""
    coauthored: list[int]


def read_contributors(ancestry: CommitGraph, bots: Sequence[str]) -> list[GitIdentity]:
    # `times` has the authored and the co-authored commit timestamps, by contact.
    with ancestry.open_checkpoint("roster") as (times, new_range):
        for commit in new_range.commits.values():
            times.setdefault(commit.author, ([], []))[0].append(commit.author_time)
            for contact in set(commit.coauthors) - {commit.author}:
                times.setdefault(contact, ([], []))[1].append(commit.author_time)
    mapped = ancestry.git.apply_mailmap(sorted(filter(_CONTACT.fullmatch, times)), ancestry.head)
    identities = {raw: _normalize_contact(contact) for raw, contact in mapped.items()}
    humans = {raw: identity for raw, identity in identities.items() if not _is_bot(identity, bots)}
    return [GitIdentity(raw, parse_contact_name(mapped[raw]), humans[raw], *times[raw]) for raw in humans]


def parse_contact_name(contact: str) -> str:
    name, _, address = contact.rpartition("<")
    return _AGENT_SUFFIX.sub("", name.strip()) or address.removesuffix(">") or "(no name)"


def _normalize_contact(contact: str) -> NormalizedIdentity:
    name, _, address = unicodedata.normalize("NFC", contact).casefold().rpartition("<")
    return NormalizedIdentity(_AGENT_SUFFIX.sub("", name.strip()), _GITHUB_USER_ID.sub("", address.strip("> ")))


def _is_bot(identity: NormalizedIdentity, bots: Sequence[str]) -> bool:
    is_configured = any(match_name(bots, text, ignore_case=True) for text in identity)
    return is_configured or bool(_BOT_NAME.search(identity.name) or _BOT_ADDRESS.search(identity.address))


class IdentityResolver:
    """Merges identities by name. A name is an alias of another if most of its commits use that name's address."""

    def __init__(self, contributors: Sequence[GitIdentity]) -> None:
        self._addresses_by_name: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._names_by_address: defaultdict[str, Counter[str]] = defaultdict(Counter)
        # Sorted, so that tie-breaking does not depend on commit order.
        for entry in sorted(contributors, key=lambda entry: entry.identity):
            name, address = entry.identity
            commit_count = len(entry.authored) + len(entry.coauthored)
            # Generic names and shared addresses do not link identities.
            if name not in _GENERIC_NAMES:
                self._addresses_by_name[name][address] += commit_count
                if not _SHARED_ADDRESS.match(address):
                    self._names_by_address[address][name] += commit_count
        self._names: dict[NormalizedIdentity, str] = {}
        self.aliases: dict[str, set[str]] = {}
        """For each person, the other commit names that resolve to them."""
        for group in group_by(contributors, lambda entry: self._find_person_key(entry.identity)).values():
            person = _select_display_name(group)
            self._names |= {entry.identity: person for entry in group}
            self.aliases[person] = {parse_contact_name(entry.raw_contact) for entry in group} - {person}

    def resolve_name(self, contributor: GitIdentity) -> str:
        return self._names[contributor.identity]

    def _find_person_key(self, identity: NormalizedIdentity) -> str:
        """Return a key that is equal for all identities of one person."""
        name, address = identity
        if name in _GENERIC_NAMES:
            if not (primary_user := self._find_primary_user(address)):
                return name if _SHARED_ADDRESS.match(address) and name else f"<{address}>"
            name = primary_user
        visited = []
        while name not in visited:
            visited.append(name)
            name = self._find_canonical_name(name)
        return min(visited[visited.index(name) :])

    def _find_canonical_name(self, name: str) -> str:
        if (person := self._find_primary_user(name + _GITHUB_DOMAIN)) and person != name:
            return person
        addresses = self._addresses_by_name[name]
        [(address, commit_count)] = addresses.most_common(1)
        is_majority = commit_count > addresses.total() / 2
        return (self._find_primary_user(address) if is_majority else None) or name

    def _find_primary_user(self, address: str) -> str | None:
        """Return the most frequent name for `address`, ignoring a single commit by a name with other addresses."""
        # A GitHub handle comes after any other name that uses its address.
        counts = self._names_by_address[address].most_common()
        counts.sort(key=lambda entry: entry[0] + _GITHUB_DOMAIN == address)
        minimum = 1 if address.endswith(_GITHUB_DOMAIN) else 2
        names = (name for name, count in counts if count >= minimum or len(self._addresses_by_name[name]) == 1)
        return next(names, None)


def _select_display_name(contributors: list[GitIdentity]) -> str:
    """Return the most recent author name, preferring non-generic names and names on at least two commits."""

    def get_priority(name: str) -> tuple[bool, int, int, str]:
        authored = [time for entry in by_name[name] for time in entry.authored]
        is_personal = by_name[name][0].identity.name not in _GENERIC_NAMES
        return is_personal, min(len(authored), 2), max(authored, default=0), name

    by_name = group_by(contributors, key=lambda entry: entry.name)
    return max(by_name, key=get_priority)


class AuthorIndex:
    def __init__(self, contributors: Sequence[GitIdentity], people: IdentityResolver) -> None:
        self._names = {entry.raw_contact: people.resolve_name(entry) for entry in contributors}
        self._contributors = group_by(contributors, key=people.resolve_name)

    def get_authors(self, commit: Commit) -> list[str]:
        """Return the people who wrote `commit`, its author first."""
        contacts = (commit.author, *commit.coauthors)
        return list(dict.fromkeys(self._names[contact] for contact in contacts if contact in self._names))

    def list_commit_times(self, person: str) -> list[int]:
        return [time for entry in self._contributors[person] for time in entry.authored + entry.coauthored]

    def select_active_people(self, now: int) -> set[str]:
        """Return those who committed in the year before `now`, or everyone if nobody did.

        A co-author line can outlive its subject in a revived patch, so it counts only for one who authored nothing.
        """

        def is_active(person: str) -> bool:
            authored = [time for entry in self._contributors[person] for time in entry.authored]
            return now - max(authored or self.list_commit_times(person)) <= _MAX_INACTIVE_SECONDS

        return set(filter(is_active, self._contributors)) or set(self._contributors)


class CommitAttribution(NamedTuple):
    author: str
    pr: int | None


class CommitAttributor:
    """Attributes a merge commit to the last human author on the merged branch, not to the user who merged it."""

    def __init__(self, repository: Repository, authors: AuthorIndex) -> None:
        self._git, self._commits, self._authors = repository.git, repository.timeline.commits, authors

    @memoized_property
    def _by_sha(self) -> dict[str, Commit]:
        return CommitRange(self._git, self._commits[-1].sha, next(iter(self._commits[0].parents), None)).commits

    def get_attribution(self, commit_index: int) -> CommitAttribution:
        commit = authored = self._commits[commit_index]
        if len(commit.parents) > 1 and commit.parents[1] in self._by_sha:
            authored = self._by_sha[commit.parents[1]]
            while authored.parents and not self._authors.get_authors(authored):
                if (parent := authored.parents[0]) == commit.parents[0] or parent not in self._by_sha:
                    break
                authored = self._by_sha[parent]
        author = next(iter(self._authors.get_authors(authored)), parse_contact_name(authored.author))
        match = _PULL_REQUEST.match(commit.subject)
        return CommitAttribution(author, int(match[1] or match[2]) if match else None)
