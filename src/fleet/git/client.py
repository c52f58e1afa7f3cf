"""Repository queries through plumbing commands, whose output does not depend on the user's git config."""

import os
import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import reduce
from itertools import batched, chain
from operator import or_
from pathlib import Path
from typing import IO, NamedTuple

from fleet.errors import FleetError, UnreadableFileError
from fleet.git.process import PARTIAL_CLONE_HINT, run_git, stream_git
from fleet.utils.cache import DiskCache, compute_hash, memoized_property
from fleet.utils.formatting import track_progress
from fleet.utils.redaction import redact_text

MAX_FILE_BYTES = 32 << 20
TOO_LARGE_MESSAGE = f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB"
_MISSING_BLOB_MESSAGE = "its text is not in this clone"
# Mode prefixes of the tree entry types.
REGULAR_FILE, SYMLINK, SUBMODULE = "100", "120", "160"
SHALLOW_CLONE_MESSAGE = "The clone is shallow, and lacks history. Run `git fetch --unshallow` (CI: `fetch-depth: 0`)."

# Many analyses read the files of a listed commit, so those blobs stay in memory up to this total.
_MAX_RETAINED_BYTES = 128 << 20
_MAX_DIFF_PROCESSES = min(4, os.cpu_count() or 1)
_DIFF_BATCH_SIZE = 200
_HASH_PATTERN = re.compile("[0-9a-f]+")
_COMMIT_FORMAT = "%H %P%n%ct %at%n%an <%ae>%n%(trailers:key=co-authored-by,valueonly,unfold,separator=%x1f)%n"


class MissingBlobError(UnreadableFileError):
    """A blob is not in the clone."""


class _BlobTooLargeError(UnreadableFileError):
    """A blob exceeds `MAX_FILE_BYTES`."""


class Commit(NamedTuple):
    sha: str
    parents: tuple[str, ...]
    time: int
    author_time: int
    author: str
    coauthors: tuple[str, ...]
    subject: str


class Change(NamedTuple):
    """A changed path. `old` and `new` are blob hashes, or None for an absent path, a symlink or a submodule."""

    path: str
    old: str | None
    new: str | None


type _Diff = list[tuple[str, Change]]
"""Each change with its old path, which differs from `Change.path` only in a rename."""


def format_commit_pair(commit: str, parent: str) -> str:
    """Format `commit` and `parent` as an input line for `Git.diff_commits`."""
    return f"{commit} {parent}"


@dataclass
class _ObjectCache:
    disk: dict[str, DiskCache] = field(default_factory=dict)
    trees: dict[str, dict[str, dict[str, str]]] = field(default_factory=dict)
    tree_blobs: set[str] = field(default_factory=set)
    blobs: dict[str, bytes] = field(default_factory=dict)
    blob_bytes: int = 0


class Git:
    def __init__(
        self, path: Path, object_directory: Path | None = None, terms: Iterable[str] = (), parent: Git | None = None
    ) -> None:
        """`object_directory` adds the objects of a `TemporaryCommit`, and `terms` are indexed for `Analysis.terms`.

        `parent`, an earlier instance for `path`, shares its caches, which depend only on object hashes.
        """
        if not path.is_dir():
            raise FleetError(f"There is no repository at {path}. Clone it there, or correct --repo or code.repo.")
        self.path, self.indexed_terms = path, tuple(sorted(set(terms) - {""}))
        self._objects: _ObjectCache = parent._objects if parent else _ObjectCache()
        self._variables = {"GIT_OBJECT_DIRECTORY": str(object_directory)} if object_directory else {}
        # Process startup dominates a cached run, so the same command also resolves HEAD.
        arguments = ("--is-shallow-repository", "--absolute-git-dir", "--show-cdup", "--verify", "-q", "HEAD^{commit}")
        lines = os.fsdecode(run_git(path, "rev-parse", *arguments, allowed_exit_codes=(0, 1))).splitlines()
        self.head = lines.pop() if _HASH_PATTERN.fullmatch(lines[-1]) else None
        """The hash of HEAD when the repository was opened."""
        # In a bare repository, --show-cdup prints no line.
        shallow, git_dir, *cdup_lines = lines
        if any(line.startswith("../") for line in cdup_lines):
            root = (path / cdup_lines[0]).resolve()
            raise FleetError(f"{path} is a folder inside the git repository {root}. Give the repository's root.")
        self.git_dir = Path(git_dir)
        self.is_shallow = shallow == "true"
        self.has_working_tree = cdup_lines == [""]

    def run_command(self, *arguments: str, stdin_lines: Iterable[str] = ()) -> str:
        with self._stream_command(*arguments, stdin_lines=stdin_lines) as output:
            return output.read().decode(errors="backslashreplace")

    def open_cache(self, namespace: str, cache_key: object = None) -> DiskCache:
        """Return the `DiskCache` for results that depend only on object hashes."""
        name = f"{namespace}-{compute_hash(cache_key)}"
        if name not in self._objects.disk:
            self._objects.disk[name] = DiskCache(name, self.git_dir)
        self._objects.disk[name].load_entries()
        return self._objects.disk[name]

    def resolve_revision(self, rev: str) -> str | None:
        if rev.startswith("-") or re.search(r"[\n\0]", rev):
            raise FleetError(f"`{rev}` is not a revision: it begins with a dash or has several lines.")
        sha = self.run_command("cat-file", "--batch-check=%(objectname)", stdin_lines=[rev + "^{commit}"]).strip()
        return sha if _HASH_PATTERN.fullmatch(sha) else None

    def iter_commits(
        self, *arguments: str, paths: Iterable[str] = (), stdin_lines: Iterable[str] = (), include_subjects: bool = True
    ) -> Generator[Commit]:
        """Stream commits from `git rev-list`. Closing the generator kills git. Subjects are slow to redact."""
        fields = f"{_COMMIT_FORMAT}{'%s' if include_subjects else ''}%x00"
        command = ("rev-list", "--no-commit-header", "--encoding=UTF-8", f"--format={fields}", *arguments)
        pathspecs = [f":(literal){path}" for path in paths]
        with self._stream_command(*command, "--", *pathspecs, stdin_lines=stdin_lines) as output:
            remainder = b""
            while chunk := output.read(1 << 12):
                *records, remainder = (remainder + chunk).split(b"\0\n")
                yield from map(_parse_commit, records)

    def list_files(self, commit: str, modes: tuple[str, ...] = (REGULAR_FILE,)) -> dict[str, str]:
        """Map each path in `commit`, a hash, to its blob, for the tree entries whose mode is in `modes`."""
        if commit not in self._objects.trees:
            by_mode: dict[str, dict[str, str]] = {REGULAR_FILE: {}, SYMLINK: {}, SUBMODULE: {}}
            for entry in self.run_command("ls-tree", "-rz", "--full-tree", commit).split("\0")[:-1]:
                # A header is "MODE TYPE HASH".
                header, _, path = entry.partition("\t")
                by_mode[header[:3]][path] = header.rpartition(" ")[2]
            self._objects.trees[commit] = by_mode
            self._objects.tree_blobs.update(by_mode[REGULAR_FILE].values())
        return reduce(or_, (self._objects.trees[commit][mode] for mode in modes))

    def diff_commits(self, pairs: Sequence[str], paths: Iterable[str] = ()) -> list[list[Change]]:
        """Return the changes for each "COMMIT PARENT" or "COMMIT" in `pairs`. A lone merge gives a combined diff."""
        diffs = self._diff_in_parallel(pairs, "--raw", "--no-renames", "--", *(f":(literal){path}" for path in paths))
        return [[change for _, change in diff] for diff in diffs]

    def detect_renames(self, pairs: Sequence[str], pathspecs: Sequence[str]) -> list[dict[str, str]]:
        """Map old paths to new paths for each "COMMIT PARENT" in `pairs`, using git's rename detection."""
        diffs = self._diff_in_parallel(pairs, "--raw", "-M", "-l0", "--diff-filter=R", "--", *pathspecs)
        return [{old_path: change.path for old_path, change in diff} for diff in diffs]

    def read_blobs(self, blobs: Iterable[str]) -> Iterator[tuple[str, bytes | UnreadableFileError]]:
        """Yield the content of `blobs` as a stream, so that git decompresses one while the caller processes another."""
        pending: deque[str] = deque()
        for blob in dict.fromkeys(blobs):
            if blob in self._objects.blobs:
                yield blob, self._objects.blobs[blob]
            else:
                pending.append(blob)
        if pending and (local := self._local_objects) is not None:
            yield from ((blob, MissingBlobError(_MISSING_BLOB_MESSAGE)) for blob in pending if blob not in local)
            pending = deque(blob for blob in pending if blob in local)
        while pending:
            try:
                yield from self._stream_blobs(pending)
                return
            except _BlobTooLargeError as error:
                # Restarting git is faster than reading the rest of the oversized blob.
                yield pending.popleft(), error

    def read_text(self, blob: str | None) -> str:
        """Decode a small `blob`, such as a config file. Return an empty string if `blob` is None."""
        for _, data in list(self.read_blobs([blob] if blob else [])):
            if isinstance(data, UnreadableFileError):
                raise FleetError(f"Cannot read blob {blob} in {self.path}: {data}. {PARTIAL_CLONE_HINT}")
            return data.decode("utf-8-sig", errors="replace")
        return ""

    def find_missing_blobs(self, blobs: Iterable[str]) -> set[str]:
        if self._local_objects is not None:
            return set(blobs) - self._local_objects
        lines = self.run_command("cat-file", "--batch-check=%(objectname)", "--buffer", stdin_lines=blobs).splitlines()
        return {line.split()[0] for line in lines if line.endswith("missing")}

    def apply_mailmap(self, contacts: Iterable[str], commit: str) -> dict[str, str]:
        """Map each "Name <email>" in `contacts` through the .mailmap at `commit`."""
        unique = list(dict.fromkeys(contacts))
        command = ("-c", f"mailmap.blob={commit}:.mailmap", "check-mailmap", "--stdin")
        return dict(zip(unique, self.run_command(*command, stdin_lines=unique).split("\n"), strict=False))

    @memoized_property
    def common_dir(self) -> Path:
        """The directory of objects and refs that all worktrees of the repository share."""
        link = self.git_dir / "commondir"
        return (self.git_dir / os.fsdecode(link.read_bytes().strip())).resolve() if link.exists() else self.git_dir

    @memoized_property
    def cache_key(self) -> Path:
        """The cache source for results that depend on ancestry, which grafts alter without changing commit hashes."""
        file = self.common_dir / "info" / "grafts"
        grafts = [self.run_command("for-each-ref", "refs/replace/"), file.read_bytes() if file.exists() else b""]
        return self.git_dir / compute_hash(grafts) if any(grafts) else self.git_dir

    @memoized_property
    def config(self) -> dict[str, str]:
        entries = (entry.partition("\n") for entry in self.run_command("config", "--list", "-z").split("\0"))
        return {key: value for key, _, value in entries}

    @property
    def is_partial(self) -> bool:
        return any(key.endswith((".promisor", ".partialclone")) for key in self.config)

    @memoized_property
    def _local_objects(self) -> set[str] | None:
        # In a partial clone, git exits at the first missing object, because lazy fetching is disabled.
        command = ("cat-file", "--batch-all-objects", "--unordered", "--batch-check=%(objectname)")
        return set(self.run_command(*command).split()) if self.is_partial else None

    def _stream_blobs(self, pending: deque[str]) -> Iterator[tuple[str, bytes | UnreadableFileError]]:
        """Pop and yield the `pending` blobs from one git process, which `_BlobTooLargeError` kills."""
        with self._stream_command("cat-file", "--batch=%(objectsize)", "--buffer", stdin_lines=pending) as output:
            while pending and (header := output.readline()):
                if header.endswith(b"missing\n"):
                    yield pending.popleft(), MissingBlobError(_MISSING_BLOB_MESSAGE)
                elif int(header) > MAX_FILE_BYTES:
                    raise _BlobTooLargeError(TOO_LARGE_MESSAGE)
                else:
                    data = output.read(int(header))
                    # Without the trailing newline, `data` is truncated.
                    if output.read(1):
                        if pending[0] in self._objects.tree_blobs and self._objects.blob_bytes < _MAX_RETAINED_BYTES:
                            self._objects.blobs[pending[0]] = data
                            self._objects.blob_bytes += len(data)
                        yield pending.popleft(), data

    def _diff_in_parallel(self, pairs: Sequence[str], *options: str) -> list[_Diff]:
        """Diff `pairs` in parallel git processes. Batches are contiguous, because adjacent commits share trees."""
        command = ("diff-tree", "--stdin", "--always", "--root", "-c", "-r", "-z", *options)

        def diff_batch(batch: Sequence[str]) -> list[_Diff]:
            diffs = _parse_diffs(self.run_command(*command, stdin_lines=batch))
            if len(diffs) != len(batch):
                raise FleetError(f"git compared {len(diffs)} of {len(batch)} commits in {self.path}. Try `git fsck`.")
            return diffs

        with ThreadPoolExecutor(_MAX_DIFF_PROCESSES) as threads:
            diffs = chain.from_iterable(threads.map(diff_batch, batched(pairs, _DIFF_BATCH_SIZE, strict=False)))
            return list(track_progress(diffs, "Reading commits", len(pairs)))

    def _stream_command(self, *arguments: str, stdin_lines: Iterable[str] = ()) -> AbstractContextManager[IO[bytes]]:
        """Run git in `git_dir`, so that uncommitted files cannot affect the result."""
        lines = "".join(f"{line}\n" for line in stdin_lines).encode(errors="surrogateescape")
        return stream_git(self.git_dir, "--git-dir=.", *arguments, stdin_data=lines, variables=self._variables)


def _parse_commit(record: bytes) -> Commit:
    hashes, times, author, trailers, subject = record.decode(errors="replace").split("\n", 4)
    sha, *parents = hashes.split()
    time, _, authored = times.partition(" ")
    coauthors = tuple(trailers.split("\x1f")) if trailers else ()
    subject = subject and redact_text(subject)
    return Commit(sha, tuple(parents), int(time or 0), int(authored or 0), author, coauthors, subject)


def _parse_diffs(output: str) -> list[_Diff]:
    """Parse `git diff-tree -z` output: a commit hash, then ":MODES BLOBS STATUS" and one or two paths per file."""
    diffs: list[_Diff] = []
    fields = iter(output.split("\0")[:-1])
    for header in fields:
        if not header.startswith(":"):
            diffs.append([])
            continue
        # There is one mode and one blob per parent, followed by those of the commit itself.
        *columns, status = header.lstrip(":").split(" ")
        modes, blobs = batched(columns, len(columns) // 2, strict=True)
        origin = next(fields)
        path = next(fields) if status.startswith("R") else origin
        old = blobs[0] if modes[0].startswith(REGULAR_FILE) and "A" not in status else None
        new = blobs[-1] if modes[-1].startswith(REGULAR_FILE) else None
        if old != new or path != origin:
            diffs[-1].append((origin, Change(path, old, new)))
    return diffs
