"""Lazily computed results for one repository at the reported commit."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import cache
from threading import Lock

from fleet.code.history import Call, CallHistory, FileTransition, TransitionKind, UsageHistory, scan_calls, scan_uses
from fleet.code.imports import RepositoryImports
from fleet.code.mentions import Mention, MentionScanner, UnresolvedMention, create_mention_analysis, list_mention_terms
from fleet.code.owners import contributors
from fleet.code.owners.contributors import AuthorIndex, CommitAttributor, CommitGraph, GitIdentity, IdentityResolver
from fleet.code.owners.ranking import CodeOwners, Owner, OwnerSource, find_owners
from fleet.code.references.dangling import DanglingAnalyzer
from fleet.code.references.deletions import DeletionAnalyzer
from fleet.code.uses import FileClassifier, FileUseFinder, Role, create_file_classifier
from fleet.config.code import Decision, DecisionKind, RepositoryConfig
from fleet.config.file import Config, Settings, get_day_end
from fleet.config.stages import FileCheck, PathsGone, TextGone
from fleet.git.analysis import FileVersion, Findings
from fleet.git.client import Git
from fleet.git.links import ForgeUrls, find_forge_urls
from fleet.git.renames import Move, MoveKind
from fleet.git.repository import Repository
from fleet.git.source_roots import SourceRoots, is_project_file, list_roots_by_commit
from fleet.git.text import get_last_word
from fleet.git.timeline import find_commit
from fleet.python_source.sources import is_python_path
from fleet.python_source.uses import Use
from fleet.utils.cache import memoized_property
from fleet.utils.file_kinds import FileKind, classify_path, is_text_path, may_be_executable
from fleet.utils.paths import PathPredicate, compile_path_filter
from fleet.utils.reasons import MissingDataError, Reason, list_or_empty

MAX_REPOSITORY_WORKERS = 4


class ListedInDecision(Reason):
    message = "named in code.decisions"


class TransitionHistory:
    def __init__(self, repository: Repository, history: UsageHistory, scanner: MentionScanner) -> None:
        self._repository, self._scanner = repository, scanner
        self._history, self._diffs = history, repository.timeline.diffs
        self._finder = FileUseFinder.from_config(repository.code)

    @memoized_property
    def transitions(self) -> list[FileTransition]:
        deltas, timeline = self._history.path_deltas, self._repository.timeline
        moves = timeline.find_moves({index: removed for index, (_, removed) in deltas.items() if removed})
        remaining: set[str] = set()
        transitions: list[FileTransition] = []
        for commit_index, (added, removed) in deltas.items():
            remaining |= added
            remaining -= removed
            moves_by_path = {path: moves[commit_index, path] for path in sorted(removed)}
            transitions += self._classify_transitions(commit_index, added, moves_by_path, remaining)
        unsettled = self._select_unresolved([entry for entry in transitions if entry.kind is TransitionKind.PORTED])
        return [entry._replace(kind=TransitionKind.UNSETTLED) if entry in unsettled else entry for entry in transitions]

    @memoized_property
    def deferred_ports(self) -> list[FileTransition]:
        """The commits that removed an `UNSETTLED` file's last unresolved mention. They change no file count."""
        unsettled = (entry for entry in self.transitions if entry.kind is TransitionKind.UNSETTLED)
        if not (pending := {entry.moved_to or entry.path: entry for entry in unsettled}):
            return []
        ports, deltas = [], self._history.path_deltas
        history = self._scanner.scan_history(self._repository.code.targets, pending)
        for index, update in enumerate(history.updates):
            for path in sorted(path for path, findings in update.by_path.items() if not findings and path in pending):
                has_use_again = index in deltas and path in deltas[index].added_paths
                if index > pending[path].commit_index and not has_use_again and path not in self._list_deletions(index):
                    ports.append(FileTransition(index, path, TransitionKind.PORTED, pending.pop(path).role))
        return ports

    def _list_deletions(self, commit_index: int) -> set[str]:
        return {change.path for change in self._diffs[commit_index] if not change.new}

    def _classify_transitions(
        self, commit_index: int, added: set[str], removed: dict[str, list[Move]], remaining: set[str]
    ) -> list[FileTransition]:
        """`removed` maps each path to the moves of its code. A move to one of `added` is a rename."""
        unmatched = set(added)
        deleted_paths = self._list_deletions(commit_index) if removed else set()
        removals = []
        for path, moves in removed.items():
            if successor := next((move.destination for move in moves if move.destination in unmatched), None):
                unmatched.remove(successor)
                continue
            role = self._history.classifiers[commit_index - 1].get_role(path)
            new_path = next((move.destination for move in moves if move.kind is not MoveKind.PART), None)
            if destination := next((move.destination for move in moves if move.destination in remaining), None):
                removals.append(FileTransition(commit_index, path, TransitionKind.MOVED, role, destination))
            elif path in deleted_paths and not new_path:
                removals.append(FileTransition(commit_index, path, TransitionKind.DELETED, role))
            else:
                is_scanned = is_python_path if is_python_path(path) else self._finder.accepts_path
                is_ported = is_scanned(new_path or path) and not self._repository.is_excluded(new_path or path)
                kind = TransitionKind.PORTED if is_ported else TransitionKind.EXCLUDED
                removals.append(FileTransition(commit_index, path, kind, role, new_path))
        if commit_index == 0 and not self._repository.starts_at_root_commit:
            return removals
        destinations = {move.destination for moves in removed.values() for move in moves}
        classifier, additions = self._history.classifiers[commit_index], []
        for path in sorted(unmatched):
            kind = TransitionKind.SPLIT if path in destinations else TransitionKind.ADDED
            additions.append(FileTransition(commit_index, path, kind, classifier.get_role(path)))
        return additions + removals

    def _select_unresolved(self, ports: list[FileTransition]) -> set[FileTransition]:
        """Return the `ports` whose file has an unresolved mention immediately after the commit."""
        targets = self._repository.code.targets
        roots_by_commit = list_roots_by_commit(self._repository, targets)
        versions: defaultdict[SourceRoots, dict[FileTransition, FileVersion]] = defaultdict(dict)
        for port in ports:
            path = port.moved_to or port.path
            # Also search earlier commits: a source root change can remove a file's uses without editing it.
            newest_first = (change for index in range(port.commit_index, -1, -1) for change in self._diffs[index])
            if blob := next((change.new for change in newest_first if change.path == path), None):
                versions[roots_by_commit[port.commit_index]][port] = (path, blob)
        unresolved = set()
        for roots, by_port in versions.items():
            matches = self._scanner.select_unresolved_versions(targets, roots, by_port.values())
            unresolved |= {port for port, version in by_port.items() if version in matches}
        return unresolved


class DecisionResolver:
    """If several decisions match a file, the last one in the config takes precedence."""

    def __init__(self, repository: Repository, as_of: date | None = None) -> None:
        self._repository = repository
        self._active_decisions = [decision for decision in repository.code.decisions if decision.is_effective_on(as_of)]
        self._get_matcher = cache(self._build_path_matcher)

    def get_decision(self, path: str) -> Decision | None:
        """`path` may be from any commit, before or after a rename."""
        return next((entry for entry in reversed(self._active_decisions) if self._get_matcher(entry)(path)), None)

    def get_choice(self, path: str) -> DecisionKind | None:
        return decision.decision if (decision := self.get_decision(path)) else None

    def is_marked_unrelated(self, path: str) -> bool:
        return self.get_choice(path) is DecisionKind.UNRELATED

    def has_matching_file(self, decision: Decision, pattern: str) -> bool:
        """Whether `pattern` matches an existing file, even one for which a later decision takes precedence."""
        narrowed, tree = decision.model_copy(update={"paths": (pattern,)}), self._repository.tree
        return any(map(compile_path_filter([pattern]), tree)) or any(self._get_matcher(narrowed)(path) for path in tree)

    def _build_path_matcher(self, decision: Decision) -> PathPredicate:
        """Match `decision.paths`, following only renames made on or after `decision.on`."""
        timeline, matches = self._repository.timeline, compile_path_filter(decision.paths)
        moved_paths: set[str] = set()

        def matches_path(path: str) -> bool:
            return matches(path) or path in moved_paths

        for commit_index, changes in enumerate(timeline.diffs):
            deleted_paths = [change.path for change in changes if not change.new and matches_path(change.path)]
            if deleted_paths and timeline.times[commit_index].date() >= (decision.on or date.min):
                # A merge into an existing file does not transfer the decision.
                added = {change.path for change in changes if not change.old}
                moved_paths.update(added.intersection(timeline.find_renames({commit_index: deleted_paths}).values()))
        return matches_path


class IdentityMerger:
    """Merges contributor identities across repositories. Append to `repositories` before the first query."""

    def __init__(self) -> None:
        self.repositories: list[RepositoryAnalysis] = []
        self._lock = Lock()

    def get_identity_resolver(self) -> IdentityResolver:
        """Thread-safe: the resolver is built once."""
        with self._lock:
            return self._identity_resolver

    @memoized_property
    def _identity_resolver(self) -> IdentityResolver:
        readable = [code for code in self.repositories if not code.find_error()]
        return IdentityResolver(collect_concurrently(lambda code: code.contributors, readable))


def collect_concurrently[Key, Item](list_items: Callable[[Key], Iterable[Item]], keys: Sequence[Key]) -> list[Item]:
    """Concatenate `list_items` over `keys` in order. Threads overlap the git subprocesses."""
    if len(keys) == 1:
        return list(list_items(keys[0]))
    with ThreadPoolExecutor(MAX_REPOSITORY_WORKERS) as executor:
        return [item for items in executor.map(lambda key: list(list_items(key)), keys) for item in items]


def _list_index_terms(config: Config) -> Iterator[str]:
    """Yield the `Analysis.terms` of the analyses that read every file of the history."""
    yield from map(get_last_word, (*config.code.targets, *config.code.words))
    for check in (check for stage in config.stages for check in stage.checks if isinstance(check, FileCheck)):
        yield from map(str.lower if isinstance(check, TextGone) else get_last_word, check.search_terms)


class RepositoryAnalysis:
    def __init__(
        self, member: RepositoryConfig, settings: Settings, merger: IdentityMerger | None = None, git: Git | None = None
    ) -> None:
        """Share `merger` between repositories, and the caches of `git` between commits of one repository."""
        self.name, self.config, self._settings = member.name, member.code, settings
        self.git = Git(member.path, settings.temporary_object_directory, _list_index_terms(settings.config), git)
        self._revision, self._merger = settings.rev or member.code.branch, merger or IdentityMerger()
        self._merger.repositories.append(self)
        self._deleting_stages = [
            (stage.id, compile_path_filter(check.paths_gone))
            for stage in settings.config.stages
            for check in stage.checks
            if isinstance(check, PathsGone) and check.applies_to_repository(self.name) and check.follow_moves
        ]

    @memoized_property
    def repository(self) -> Repository:
        as_of = self._settings.as_of
        head = find_commit(self.git, self._revision, get_day_end(as_of) if as_of else None)
        return Repository(self.git, self.config, head, self._settings.config.started)

    def find_error(self) -> Reason | None:
        """Return the reason that the reported commit cannot be resolved, if any."""
        try:
            self.repository  # noqa: B018
        except MissingDataError as error:
            return error.reason
        return None

    @property
    def is_at_branch_tip(self) -> bool:
        """Whether the reported commit is the tip of its branch in the clone."""
        return self.repository.head.sha == find_commit(self.git, self._revision).sha

    @property
    def uses(self) -> Findings[Use]:
        return scan_uses(self.repository)

    @memoized_property
    def history(self) -> UsageHistory:
        return UsageHistory(self.repository)

    @memoized_property
    def transition_history(self) -> TransitionHistory:
        return TransitionHistory(self.repository, self.history, self.mention_scanner)

    @memoized_property
    def classifier(self) -> FileClassifier:
        return create_file_classifier(self.repository)

    @property
    def mention_scanner(self) -> MentionScanner:
        return MentionScanner(self.repository, self.decisions.is_marked_unrelated)

    @memoized_property
    def unresolved_mentions(self) -> Findings[UnresolvedMention]:
        """The unresolved mentions of the targets at the reported commit."""
        findings = self.mention_scanner.scan_commit(self.config.targets)
        # The scan does not follow exports, which may have resolved a mention to a use.
        for path, uses in self.uses.by_path.items():
            used = {use.target for use in uses}
            unresolved = [entry for entry in findings.by_path.get(path, ()) if entry.target not in used]
            findings.apply_update(Findings({path: unresolved}))
        return findings

    @memoized_property
    def calls(self) -> Findings[Call]:
        return scan_calls(self.repository)

    @memoized_property
    def call_history(self) -> CallHistory:
        return CallHistory(self.repository, set(self.history.used_paths))

    @memoized_property
    def decisions(self) -> DecisionResolver:
        return DecisionResolver(self.repository, self._settings.as_of)

    @memoized_property
    def ancestry(self) -> CommitGraph:
        return CommitGraph(self.repository)

    @memoized_property
    def contributors(self) -> list[GitIdentity]:
        return contributors.read_contributors(self.ancestry, self.config.bots)

    @memoized_property
    def authors(self) -> AuthorIndex:
        return AuthorIndex(self.contributors, self._merger.get_identity_resolver())

    @memoized_property
    def owners(self) -> dict[str, list[Owner]]:
        return self.rank_owners(self.uses.by_path)

    def rank_owners(self, paths: Collection[str]) -> dict[str, list[Owner]]:
        """Rank the owners of each of `paths`, which need not use a target."""
        return find_owners(self.repository, self.ancestry, self.authors, paths) | {
            path: [Owner(decision.owner, OwnerSource.CONFIG, ListedInDecision())]
            for path in paths
            if (decision := self.decisions.get_decision(path)) and decision.owner
        }

    @memoized_property
    def codeowners(self) -> CodeOwners:
        return CodeOwners(self.repository, is_on_gitlab=bool(self.links and self.links.is_gitlab))

    @memoized_property
    def imports(self) -> RepositoryImports:
        return RepositoryImports(self.repository)

    @memoized_property
    def mentions(self) -> Findings[Mention]:
        return self.repository.scan_commit(create_mention_analysis(list_mention_terms(self.config)))

    @memoized_property
    def deletions(self) -> DeletionAnalyzer:
        planned = [path for path in self.repository.tree if self._is_deletion_planned(path)]
        candidates = [*self.uses.by_path, *planned]
        # The files that once had a use only keep the cache valid, so a partial clone does without them.
        former = list_or_empty(lambda code: code.history.used_paths, self) if candidates else []
        support = self.list_programs(Role.SUPPORT) if candidates else []
        return DeletionAnalyzer(self.repository, self.classifier, candidates, former + support)

    @memoized_property
    def dangling_references(self) -> DanglingAnalyzer:
        return DanglingAnalyzer(self.repository, self.history, self._is_deletion_planned)

    @memoized_property
    def attributions(self) -> CommitAttributor:
        return CommitAttributor(self.repository, self.authors)

    @memoized_property
    def links(self) -> ForgeUrls | None:
        return find_forge_urls(self.repository)

    def list_programs(self, role: Role) -> list[str]:
        """Return the files with `role` that can be executed. A manifest is only installed."""
        paths = (path for path in self.repository.tree if self.classifier.get_role(path) is role)
        executable = (path for path in paths if is_text_path(path) and may_be_executable(path))
        programs = (path for path in executable if classify_path(path) is not FileKind.DOCS)
        return [path for path in programs if not (is_project_file(path) or self.repository.is_excluded(path))]

    def list_deleting_stages(self, path: str) -> list[str]:
        return [stage for stage, matches in self._deleting_stages if matches(path)]

    def _is_deletion_planned(self, path: str) -> bool:
        return bool(self.list_deleting_stages(path)) or self.decisions.get_choice(path) is DecisionKind.DELETE
