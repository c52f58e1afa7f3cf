"""Read-only git queries. Ground truth is built on these and shares no code with fleet."""

import subprocess
from collections import defaultdict
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Clone(NamedTuple):
    path: Path

    def run_git(self, *arguments: str, exit_codes: tuple[int, ...] = (0,)) -> str:
        result = subprocess.run(["git", "-C", self.path, *arguments], capture_output=True, check=False)
        if result.returncode not in exit_codes:
            raise RuntimeError(f"git {' '.join(arguments)} failed in {self.path}: {result.stderr.decode()}")
        return result.stdout.decode(errors="replace")

    def get_commit_time(self, rev: str) -> datetime:
        return datetime.fromtimestamp(int(self.run_git("log", "-1", "--format=%ct", rev)), UTC)

    def is_ancestor(self, ancestor: str, rev: str) -> bool:
        """Return whether `ancestor` is reachable from `rev`, which includes `rev` itself."""
        return not self.run_git("rev-list", "-1", ancestor, f"^{rev}")

    def list_files(self, rev: str) -> frozenset[str]:
        return _list_files(self, rev)

    def read_file(self, rev: str, path: str) -> str:
        """Return the text of `path` at `rev`, or an empty string if the path or its blob is missing."""
        return self.run_git("cat-file", "blob", f"{rev}:{path}", exit_codes=(0, 128))

    def read_line(self, rev: str, path: str, line_number: int) -> str:
        return "".join(self.read_file(rev, path).split("\n")[line_number - 1 : line_number]).strip()

    def find_matching_lines(self, rev: str, pattern: str) -> dict[str, list[str]]:
        """Return the stripped lines that match the PCRE `pattern` at `rev`, by path. Binary files are skipped."""
        return _find_matching_lines(self, rev, pattern)

    def find_deletions(self, rev: str) -> dict[str, str]:
        """Map each path that is absent at `rev` to the latest first-parent commit that deleted or renamed it."""
        return _find_deletions(self, rev)


@cache
def _list_files(clone: Clone, rev: str) -> frozenset[str]:
    return frozenset(clone.run_git("ls-tree", "-r", "-z", "--name-only", rev).split("\0")[:-1])


@cache
def _find_matching_lines(clone: Clone, rev: str, pattern: str) -> dict[str, list[str]]:
    lines = defaultdict(list)
    for record in clone.run_git("grep", "-I", "-z", "-P", "-e", pattern, rev, exit_codes=(0, 1)).split("\n")[:-1]:
        name, _, text = record.partition("\0")
        lines[name.removeprefix(f"{rev}:")].append(text.strip())
    return dict(lines)


@cache
def _find_deletions(clone: Clone, rev: str) -> dict[str, str]:
    options = ("--first-parent", "--no-renames", "--diff-filter=D", "--name-only", "--format=%x00%H")
    deletions: dict[str, str] = {}
    for record in clone.run_git("-c", "core.quotePath=false", "log", *options, rev).split("\0")[1:]:
        commit, *paths = filter(None, record.split("\n"))
        for path in set(paths) - clone.list_files(rev):
            deletions.setdefault(path, commit)
    return deletions
