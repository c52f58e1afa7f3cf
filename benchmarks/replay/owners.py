"""Check that actions are assigned to active contributors."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from benchmarks.replay.cases import Case, Checkpoint
from benchmarks.replay.product import read_rows
from benchmarks.replay.scores import Ratio, Score

MAX_INACTIVITY = timedelta(days=365)


def check_owners(case: Case) -> Iterator[Score]:
    """Precision is the share of action owners who authored a commit within MAX_INACTIVITY of the checkpoint."""
    for checkpoint in case.parse_entries("owners", Checkpoint):
        last_commit_times = _find_last_commit_times(case, checkpoint.rev)
        cutoff = case.clone.get_commit_time(checkpoint.rev) - MAX_INACTIVITY
        owners = sorted({row["owner"] for row in read_rows(case, checkpoint, "actions") if row["owner"]})
        disagreements = []
        for owner in owners:
            if owner not in last_commit_times:
                disagreements.append(f"{owner} authored no commit")
            elif last_commit_times[owner] < cutoff:
                disagreements.append(f"{owner} last committed on {last_commit_times[owner].date()}")
        precision = Ratio(len(owners) - len(disagreements), len(owners))
        yield Score("active owners", checkpoint.label, precision, disagreements=disagreements)


def _find_last_commit_times(case: Case, rev: str) -> dict[str, datetime]:
    """Map each author name, before and after .mailmap, to the latest commit under any of that name's addresses."""
    log = case.clone.run_git("log", "--format=%ct%x00%aE%x00%an%x00%aN", rev)
    records = [line.split("\0") for line in log.split("\n")[:-1]]
    by_address: dict[str, int] = {}
    for timestamp, address, *_ in records:
        by_address[address] = max(by_address.get(address, 0), int(timestamp))
    by_name: dict[str, int] = {}
    for _, address, *names in records:
        for name in names:
            by_name[name] = max(by_name.get(name, 0), by_address[address])
    return {name: datetime.fromtimestamp(timestamp, UTC) for name, timestamp in by_name.items()}
