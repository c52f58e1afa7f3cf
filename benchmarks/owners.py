"""Measure how often the top-ranked owner is a file's next editor, against two baseline predictors.

python -m benchmarks.owners PATH=TARGET...
"""

import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

from fleet.code.history import scan_uses
from fleet.code.owners.contributors import AuthorIndex, CommitGraph, IdentityResolver, read_contributors
from fleet.code.owners.file_history import read_file_histories
from fleet.code.owners.ranking import find_owners
from fleet.config.code import CodeConfig
from fleet.git.client import Git
from fleet.git.repository import Repository
from fleet.git.timeline import find_commit, to_datetime

DAY = 86_400
HORIZON = 90 * DAY
MAX_FILES_PER_COMMIT = 10
DATES = 24
SPACING = 30 * DAY


def list_cases(git, target):
    """Yield (repository, ancestry, authors, next editor of each remaining file) for each past date, oldest first."""
    code, tip = CodeConfig(targets=[target]), find_commit(git, None)
    contributors = read_contributors(CommitGraph(Repository(git, code, tip)), bots=())
    # Names change over time, so authors are compared by their latest identity.
    people = IdentityResolver(contributors)
    latest = AuthorIndex(contributors, people)
    first = min(time for signature in contributors for time in signature.authored)
    dates = (tip.time - HORIZON - index * SPACING for index in reversed(range(DATES)))
    for date in (date for date in dates if date >= first + HORIZON):
        past_repository = Repository(git, code, find_commit(git, None, to_datetime(date)))
        remaining = scan_uses(past_repository).by_path
        later = [
            c
            for c in git.iter_commits("--no-merges", f"{past_repository.head.sha}..{tip.sha}")
            if date < c.time <= date + HORIZON
        ]
        later.sort(key=lambda commit: commit.time)
        editors = {}
        for commit, changes in zip(later, git.diff_commits([commit.sha for commit in later]), strict=True):
            python = [change for change in changes if change.path.endswith(".py")]
            new = [change for change in python if change.path in remaining and change.path not in editors]
            if (
                new
                and len(python) <= MAX_FILES_PER_COMMIT
                and latest.get_authors(commit)
                and not _is_removal_only(git, python, target)
            ):
                editors |= {change.path: latest.get_authors(commit)[0] for change in new if change.new}
        ancestry = CommitGraph(past_repository)
        authors = AuthorIndex(_keep_latest_identities(read_contributors(ancestry, bots=()), contributors), people)
        yield past_repository, ancestry, authors, editors


def _keep_latest_identities(past_contributors, current_contributors):
    """Replace each past identity with its current one, because .mailmap may have changed."""
    identities = {signature.raw_contact: signature.identity for signature in current_contributors}
    return [
        old._replace(identity=identities[old.raw_contact]) for old in past_contributors if old.raw_contact in identities
    ]


def _is_removal_only(git, changes, target):
    """Return whether `changes` remove mentions of `target`, add none, and make no file longer."""
    texts = dict(git.read_blobs(blob for change in changes for blob in (change.old, change.new) if blob))
    mention = re.compile(rf"\b{target}\b".encode())
    removes = False
    for change in changes:
        old, new = (texts.get(blob, b"").splitlines() for blob in (change.old, change.new))
        before, after = Counter(old), Counter(new)
        if len(new) > len(old) or any(map(mention.search, after - before)):
            return False
        removes = removes or any(map(mention.search, before - after))
    return removes


def _index_log(git):
    """Index all commits by changed path. The baselines use the full log, while fleet reads a bounded history."""
    commits = list(git.iter_commits("--no-merges", git.head, include_subjects=False))
    log = defaultdict(list)
    for commit, changes in zip(commits, git.diff_commits([commit.sha for commit in commits]), strict=True):
        for change in changes:
            log[change.path].append(commit)
    return log


def _list_committers(log, ancestry, paths, authors):
    """Return each path's committers, newest first, including edits made before the renames that fleet detected."""
    reachable = set(ancestry.git.run_command("rev-list", ancestry.head).split())
    committers = {}
    for path, edits in read_file_histories(ancestry, paths).items():
        commits = {commit.sha: commit for commit in log[path] if commit.sha in reachable}
        commits |= {edit.commit.sha: edit.commit for edit in edits}
        newest_first = sorted(commits.values(), key=lambda commit: -commit.time)
        committers[path] = [names[0] for commit in newest_first if (names := authors.get_authors(commit))]
    return committers


def score_predictions(path, target):
    hits = Counter()
    git = Git(path)
    log = _index_log(git)
    for past_repository, ancestry, authors, editors in list_cases(git, target):
        owners = find_owners(past_repository, ancestry, authors, editors)
        committers = _list_committers(log, ancestry, editors, authors)
        for file, editor in editors.items():
            hits["cases"] += 1
            hits["fleet"] += owners[file][0].name == editor
            hits["last committer"] += committers[file][:1] == [editor]
            hits["most commits"] += [name for name, _ in Counter(committers[file]).most_common(1)] == [editor]
    return hits


def print_scores(name, hits):
    rates = ", ".join(f"{predictor} {hits[predictor] / max(1, hits['cases']):.1%}" for predictor in list(hits)[1:])
    ratio = hits["fleet"] / max(1, hits["last committer"], hits["most commits"])
    print(f"{name}: {hits['cases']} cases; {rates}; {ratio:.2f}x the better guess")


if __name__ == "__main__":
    pooled = Counter()
    for argument in sys.argv[1:]:
        path, _, target = argument.rpartition("=")
        print_scores(path, repository_hits := score_predictions(Path(path), target))
        pooled.update(repository_hits)
    print_scores("pooled", pooled)
