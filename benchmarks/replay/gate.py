"""Run the gate on commits that are known to be regressions or not."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.replay.cases import Case
from benchmarks.replay.product import run_gate
from benchmarks.replay.scores import Ratio, Score


@dataclass(frozen=True)
class GateCommit:
    rev: str
    is_regression: bool


def check_gate(case: Case) -> Iterator[Score]:
    """Precision is over the commits that fail the gate, and recall is over the regressions."""
    precision, recall, disagreements = Ratio(), Ratio(), []
    for commit in case.parse_entries("gate", GateCommit):
        result = run_gate(case, commit.rev)
        if result.returncode not in (0, 1) or "Traceback (most recent call last)" in result.stderr:
            raise RuntimeError(f"fleet check exited with {result.returncode} on {commit.rev}: {result.stderr}")
        failed = result.returncode == 1
        precision += Ratio(int(failed and commit.is_regression), int(failed))
        recall += Ratio(int(failed and commit.is_regression), int(commit.is_regression))
        if failed and not commit.is_regression:
            disagreements.append(f"{commit.rev} fails, expected to pass: {result.stdout.partition('\n')[0]}")
        elif commit.is_regression and not failed:
            disagreements.append(f"{commit.rev} passes, expected to fail")
    yield Score("gate", "", precision, recall, disagreements)
