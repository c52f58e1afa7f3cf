"""All of a migration's repositories, with locations, times and imports across them."""

from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from fleet.code.analysis import IdentityMerger, RepositoryAnalysis, collect_concurrently
from fleet.code.imports import ResolvedImport, is_in_replacement
from fleet.code.mentions import get_roles_to_port
from fleet.code.owners.contributors import CommitAttribution, IdentityResolver
from fleet.code.references.dangling import CrossRepositoryAnalyzer
from fleet.code.uses import Role
from fleet.config.code import RepositoryConfig, list_repository_configs
from fleet.config.file import Settings, get_day_end
from fleet.errors import FleetError
from fleet.git.timeline import RepositoryExcluded, to_datetime
from fleet.python_source.uses import Use
from fleet.utils.cache import memoize, memoized_property
from fleet.utils.reasons import MissingDataError, Reason


class NoRepository(Reason):
    message = "No repository was given. Add --repo PATH and --target NAME, or [code] to the config."
    short_message = "no repository shows what code is left"


class NotCloned(Reason):
    path: Path
    key: str | None
    message = "There is nothing at {path}. Clone it there, or correct `{key}`."
    is_sentence = True


class File(NamedTuple):
    repo: str
    path: str


class SourceLocation(NamedTuple):
    file: File
    line: int | None = None


class FileMixin:
    """For a row that has the columns `repo` and `path`, and perhaps `line`."""

    repo: str
    path: str
    line: int | None = None

    @property
    def file(self) -> File:
        return File(self.repo, self.path)

    @property
    def location(self) -> SourceLocation:
        return SourceLocation(self.file, self.line)


class MainlineCommit(Reason):
    """A first-parent commit."""

    repo: str
    commit_index: int
    """The index into the repository's timeline, which orders commits with equal timestamps."""
    sha: str
    message = "{sha}"


class ObservationEvent(Reason):
    snapshot: str
    message = "{snapshot}"


class SignOffEvent(Reason):
    approver: str
    message = "sign-off by {approver}"


@dataclass(frozen=True)
class TimelinePoint:
    time: datetime
    event: MainlineCommit | ObservationEvent | SignOffEvent | None = None

    @property
    def commit(self) -> MainlineCommit | None:
        return self.event if isinstance(self.event, MainlineCommit) else None

    @property
    def sort_key(self) -> tuple[datetime, bool, str, int]:
        """At equal times, commits sort last, and other events by `repr`."""
        if commit := self.commit:
            return self.time, True, commit.repo, commit.commit_index
        return self.time, False, repr(self.event), 0


def get_mainline_commit(code: RepositoryAnalysis, commit_index: int) -> MainlineCommit:
    return MainlineCommit(code.name, commit_index, code.repository.timeline.commits[commit_index].sha)


def get_timeline_point(code: RepositoryAnalysis, commit_index: int) -> TimelinePoint:
    return TimelinePoint(code.repository.timeline.times[commit_index], get_mainline_commit(code, commit_index))


class Codebase:
    """The repositories of a migration at the reported time."""

    def __init__(
        self, settings: Settings, parent: Codebase | None = None, revisions: Mapping[str, str] = frozendict()
    ) -> None:
        """`parent` shares what it has read from git. `revisions` overrides the reported commit, by repository."""
        self._clients = {name: code.git for name, code in parent.by_repo.items()} if parent else {}
        self.settings, self.config, self._revisions = settings, settings.config, revisions
        self._merger = IdentityMerger()
        self._members = list_repository_configs(self.config.code)
        # If no clone exists, open every member so that the first one raises the error.
        members = [member for member in self._members if member.path.exists()] or self._members
        self.by_repo: dict[str, RepositoryAnalysis] = {entry.name: self._open_repository(entry) for entry in members}
        self.now = self._find_reported_time()
        self.period_start = self.now - timedelta(days=settings.period)

    @property
    def has_several_repositories(self) -> bool:
        return len(self._members) > 1

    @property
    def roles_to_port(self) -> tuple[Role, ...]:
        return get_roles_to_port(has_cloud=self.settings.has_cloud)

    @memoized_property
    def omitted_repositories(self) -> list[RepositoryExcluded]:
        """The repositories that cannot be read. If there are any, every total is only a lower bound."""
        errors = {name: code.find_error() for name, code in self.by_repo.items()}
        reasons = {member.name: errors.get(member.name, NotCloned(member.path, member.key)) for member in self._members}
        return [RepositoryExcluded(name, reason) for name, reason in reasons.items() if reason]

    @property
    def repositories(self) -> list[RepositoryAnalysis]:
        """The readable repositories. Raises if there are none, so that it is not mistaken for zero files."""
        missing = {omitted.name for omitted in self.omitted_repositories}
        if readable := [code for code in self.by_repo.values() if code.name not in missing]:
            return readable
        raise MissingDataError(self.omitted_repositories[0].reason if self.omitted_repositories else NoRepository())

    @memoized_property
    def import_graph(self) -> ImportGraph:
        return ImportGraph(self.repositories)

    @memoized_property
    def cross_repository_analyzers(self) -> dict[str, CrossRepositoryAnalyzer]:
        """An analyzer for each importing repository, by name. Empty for a single repository."""
        analyzers = {code.name: code.dangling_references for code in self.repositories if len(self.repositories) > 1}
        return {name: CrossRepositoryAnalyzer(name, local.repository, analyzers) for name, local in analyzers.items()}

    def list_remaining_files(self) -> list[File]:
        return self.collect_items(lambda code: (File(code.name, path) for path in code.uses.by_path))

    def collect_items[Item](self, list_items: Callable[[RepositoryAnalysis], Iterable[Item]]) -> list[Item]:
        """Concatenate `list_items` over the repositories in config order, with one thread each."""
        return collect_concurrently(list_items, self.repositories)

    def get_identity_resolver(self) -> IdentityResolver:
        self.repositories  # noqa: B018  Raises if no repository is readable.
        return self._merger.get_identity_resolver()

    def get_role(self, file: File) -> Role:
        return self.by_repo[file.repo].classifier.get_role(file.path)

    def must_port(self, file: File) -> bool:
        return self.get_role(file) in self.roles_to_port

    def get_area(self, file: File) -> str:
        return self.by_repo[file.repo].classifier.get_area(file.path)

    def get_uses(self, file: File) -> list[Use]:
        return self.by_repo[file.repo].uses.by_path.get(file.path, [])

    def get_attribution(self, commit: MainlineCommit) -> CommitAttribution:
        return self.by_repo[commit.repo].attributions.get_attribution(commit.commit_index)

    def _open_repository(self, member: RepositoryConfig) -> RepositoryAnalysis:
        settings = replace(self.settings, rev=self._revisions.get(member.name, self.settings.rev))
        try:
            return RepositoryAnalysis(member, settings, self._merger, self._clients.get(member.name))
        except FleetError as error:
            if member.key:
                raise FleetError(f"`{member.key}`: {error}") from error
            raise

    def _find_reported_time(self) -> datetime:
        if self.settings.as_of:
            return get_day_end(self.settings.as_of)
        if self.settings.rev:
            if not self.by_repo:
                raise FleetError("--rev names a commit, so it needs a repository. Add --repo PATH and --target NAME.")
            return get_day_end(to_datetime(max(code.repository.head.time for code in self.by_repo.values())).date())
        return datetime.now(UTC)


class MainlineEntry(NamedTuple):
    code: RepositoryAnalysis
    commit_index: int
    """The index into that repository's timeline."""
    is_complete: bool
    """Whether every repository's state is known at this entry. Totals at earlier entries would be too low."""


@memoize
def merge_mainlines(codebase: Codebase) -> list[MainlineEntry]:
    repositories = codebase.repositories
    commits = [(code, index) for code in repositories for index in range(len(code.repository.timeline.times))]
    # A repository is empty before its root commit. Otherwise its state is unknown until its timeline starts.
    pending_names = {code.name for code in repositories if not code.repository.starts_at_root_commit}
    entries = []
    # The sort is stable, so commits with equal times stay in repository and commit order.
    for code, commit_index in sorted(commits, key=lambda commit: commit[0].repository.timeline.times[commit[1]]):
        pending_names.discard(code.name)
        entries.append(MainlineEntry(code, commit_index, is_complete=not pending_names))
    return entries


class ImportGraph:
    """Import chains stop at `code.replacements`: importing the new API is correct even if it uses a target."""

    def __init__(self, repositories: Sequence[RepositoryAnalysis]) -> None:
        self._by_name = {code.name: code for code in repositories}
        # `_import_lines` has every edge with its line number. `_importers` has only the edges that chains follow.
        self._import_lines: defaultdict[File, dict[File, int]] = defaultdict(dict)
        self._importers: defaultdict[File, set[File]] = defaultdict(set)
        for code in repositories:
            for resolved in code.imports.resolve_imports():
                importer, is_replacement = File(code.name, resolved.path), code.imports.is_replacement(resolved.name)
                for file in self._list_imported_files(resolved, code):
                    lines = self._import_lines[file]
                    lines[importer] = min(resolved.line, lines.get(importer, resolved.line))
                    if not is_replacement:
                        self._importers[file].add(importer)
        for file in filter(self.is_in_replacement, list(self._importers)):
            del self._importers[file]

    def get_importers(self, file: File) -> dict[File, int]:
        """Map each direct importer of `file` to its import line, including imports of a replacement."""
        return {importer: line for importer, line in self._import_lines.get(file, {}).items() if importer != file}

    def is_in_replacement(self, file: File) -> bool:
        return is_in_replacement(self._by_name[file.repo].repository, file.path)

    def find_chains(self, remaining: Iterable[File], excluded_files: Container[File] = ()) -> Iterator[list[File]]:
        """Yield the shortest import chain from each transitive importer to a file in `remaining`."""
        chains = {file: [file] for file in sorted(remaining)}
        pending = deque(chains)
        while pending:
            file = pending.popleft()
            for importer in sorted(self._importers.get(file, ())):
                if importer not in chains and importer not in excluded_files:
                    chains[importer] = [importer, *chains[file]]
                    pending.append(importer)
                    yield chains[importer]

    def count_importers(self, file: File) -> int:
        return len(self._importers.get(file, set()) - {file})

    def find_dependents(self, file: File) -> set[File]:
        visited = {file}
        pending = [file]
        while pending:
            unvisited = self._importers.get(pending.pop(), set()) - visited
            visited |= unvisited
            pending += unvisited
        return visited - {file}

    def _list_imported_files(self, resolved: ResolvedImport, code: RepositoryAnalysis) -> Iterator[File]:
        yield from (File(code.name, path) for path in resolved.files)
        if len(self._by_name) == 1 or not resolved.may_be_external:
            return
        for other in self._by_name.values():
            paths = [] if other is code else other.imports.index.resolve_external_import(resolved.name)
            # Two repositories may both have a `tests` package. The other one counts only if its match is longer.
            if paths and (not resolved.files or len(paths) > len(resolved.files)):
                yield from (File(other.name, path) for path in paths)
