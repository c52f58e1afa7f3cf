"""Extract the files that an action cites, independently of its kind and wording."""

import re
from dataclasses import dataclass

from benchmarks.replay.clone import Clone
from benchmarks.replay.product import Row

LOCATION = re.compile(r"(?P<path>[\w.@+/-]*[\w/])(?::(?P<line>\d+))?")
QUOTED_SOURCE = re.compile("“[^”]*”")


@dataclass(frozen=True)
class Citations:
    """`files` maps existing paths to a cited line number, with the action's own `path` first.

    `deletions` maps deleted paths to the commits that deleted them.
    """

    files: dict[str, int | None]
    deletions: dict[str, str]


def extract_citations(clone: Clone, rev: str, action: Row) -> Citations:
    """Collect paths from the action's `path`, `subject` and `evidence`, except from quoted source lines."""
    existing_files = clone.list_files(rev)
    locations = [(action["path"], action["line"])] if action["path"] else []
    for match in LOCATION.finditer(QUOTED_SOURCE.sub("", f"{action['subject']} {action['evidence']}")):
        locations.append((match["path"], int(match["line"]) if match["line"] else None))

    files: dict[str, int | None] = {}
    deletions: dict[str, str] = {}
    for path, line_number in locations:
        if path in existing_files:
            files[path] = files.get(path) or line_number
        elif path.endswith("/"):
            if not any(existing.startswith(path) for existing in existing_files):
                deletions |= _find_directory_deletions(clone, rev, path)
        elif path in clone.find_deletions(rev) and ("/" in path or "." in path or path == action["subject"]):
            deletions[path] = clone.find_deletions(rev)[path]
    return Citations(files, deletions)


def _find_directory_deletions(clone: Clone, rev: str, directory: str) -> dict[str, str]:
    """Return the files of `directory` that were deleted by the commit that removed the last of them."""
    deletions = {path: commit for path, commit in clone.find_deletions(rev).items() if path.startswith(directory)}
    last_commit = next(iter(deletions.values()), None)
    return {path: commit for path, commit in deletions.items() if commit == last_commit}
