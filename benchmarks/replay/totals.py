"""Check that headline figures agree with their breakdowns and with history."""

from collections.abc import Iterator

from benchmarks.replay.cases import Case, Checkpoint
from benchmarks.replay.product import read_rows
from benchmarks.replay.scores import Score, score_assertion
from benchmarks.replay.truth import find_using_files, is_test


def check_totals(case: Case) -> Iterator[Score]:
    """Expect the call sites of `owners` and `areas` to add up to the headline, and their files to `files`."""
    for checkpoint in case.parse_entries("totals", Checkpoint):
        figures = {row["figure"]: row["value"] for row in read_rows(case, checkpoint, "figures")}
        expected_totals = {"calls": figures["calls"], "files": len(read_rows(case, checkpoint, "files"))}
        for frame_name in ("owners", "areas"):
            for column, expected in expected_totals.items():
                total = sum(row[column] for row in read_rows(case, checkpoint, frame_name))
                label = f"{checkpoint.label} {frame_name}.{column}"
                yield score_assertion("totals", label, total == expected, f"the sum is {total}, expected {expected}")


def check_unchanged_workload(case: Case) -> Iterator[Score]:
    """Expect `history` to show no progress in a commit that only hides imports behind one of `case.wrappers`."""
    for checkpoint in case.parse_entries("unchanged_workload", Checkpoint):
        expected = [
            sum(not is_test(case, path) for path in find_using_files(case, rev))
            for rev in (f"{checkpoint.rev}^", checkpoint.rev)
        ]
        actual = [row["workload"] for row in read_rows(case, checkpoint, "history")[-2:]]
        message = f"workload files before and after are {actual}, expected {expected}"
        yield score_assertion("unchanged workload", checkpoint.label, actual == expected, message)
