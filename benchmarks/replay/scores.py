"""Precision and recall, and their Markdown output."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self


@dataclass(frozen=True)
class Ratio:
    numerator: int = 0
    denominator: int = 0

    def __add__(self, other: Self) -> Ratio:
        return Ratio(self.numerator + other.numerator, self.denominator + other.denominator)

    def __str__(self) -> str:
        if not self.denominator:
            return "-"
        return f"{self.numerator * 100 // self.denominator}% ({self.numerator}/{self.denominator})"


@dataclass(frozen=True)
class Score:
    """One metric at one checkpoint. `notes` are always printed, and `details` only with --verbose."""

    metric: str
    label: str = ""
    precision: Ratio = field(default_factory=Ratio)
    recall: Ratio = field(default_factory=Ratio)
    disagreements: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)


def score_assertion(metric: str, label: str, passed: bool, message: str) -> Score:
    """Score one expected property as a recall of 1/1 or 0/1. `message` is the disagreement if it did not hold."""
    return Score(metric, label, recall=Ratio(int(passed), 1), disagreements=[] if passed else [message])


def score_sets(metric: str, label: str, actual: set[str], expected: frozenset[str]) -> Score:
    correct_count = len(actual & expected)
    disagreements = [f"unexpected: {item}" for item in sorted(actual - expected)]
    disagreements += [f"missing: {item}" for item in sorted(expected - actual)]
    return Score(metric, label, Ratio(correct_count, len(actual)), Ratio(correct_count, len(expected)), disagreements)


def sum_by_metric(scores: Iterable[Score]) -> list[Score]:
    totals: dict[str, Score] = {}
    for score in scores:
        total = totals.get(score.metric, Score(score.metric))
        totals[score.metric] = Score(score.metric, "", total.precision + score.precision, total.recall + score.recall)
    return list(totals.values())


def print_scores(title: str, scores: list[Score], *, verbose: bool = False) -> None:
    """Print a table of `scores`, with a sum for each metric that has several, and then their disagreements."""
    print(f"## {title}\n\n| Metric | At | Precision | Recall |\n|---|---|---|---|")
    for total in sum_by_metric(scores):
        rows = [score for score in scores if score.metric == total.metric]
        for row in [*rows, total] if len(rows) > 1 else rows:
            print(f"| {row.metric} | {row.label or 'all'} | {row.precision} | {row.recall} |")
    for score in scores:
        lines = [*(f"({note})" for note in score.notes), *score.disagreements, *(score.details if verbose else ())]
        if lines:
            print(f"\n{score.metric}, {score.label or 'all'}:", *(f"- {line}" for line in lines), sep="\n")
    print(flush=True)
