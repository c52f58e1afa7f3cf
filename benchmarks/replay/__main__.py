import argparse
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import fleet
from benchmarks.replay.actions import check_actions
from benchmarks.replay.cases import Case, read_cases
from benchmarks.replay.drafts import check_drafts
from benchmarks.replay.gate import check_gate
from benchmarks.replay.owners import check_owners
from benchmarks.replay.ratchet import check_ratchet
from benchmarks.replay.scores import Score, print_scores, sum_by_metric
from benchmarks.replay.stages import check_stage_commits, check_stage_statuses
from benchmarks.replay.totals import check_totals, check_unchanged_workload
from benchmarks.replay.verdicts import check_code_completion, check_verdicts

# Maps a key of a case in cases.toml to the function that scores its entries.
CHECKS: dict[str, Callable[[Case], Iterable[Score]]] = {
    "stage_commits": check_stage_commits,
    "stage_statuses": check_stage_statuses,
    "code_completion": check_code_completion,
    "verdicts": check_verdicts,
    "actions": check_actions,
    "unchanged_workload": check_unchanged_workload,
    "totals": check_totals,
    "owners": check_owners,
    "gate": check_gate,
    "drafts": check_drafts,
    "ratchet": check_ratchet,
}


def select_cases(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[Case]:
    cases = {case.name: case for case in read_cases(arguments.clones_directory.resolve())}
    for case in cases.values():
        if unknown_keys := case.entries.keys() - CHECKS.keys():
            parser.error(f"case {case.name} has unknown keys: {', '.join(sorted(unknown_keys))}")
    for name in arguments.cases:
        if name not in cases:
            parser.error(f"unknown case {name}; choose from {', '.join(cases)}")
        if cases[name].held_out and not arguments.held_out:
            parser.error(f"case {name} is held out and requires --held-out")
    return [cases[name] for name in arguments.cases] or [
        case for case in cases.values() if case.held_out == arguments.held_out
    ]


def main() -> int:
    """Run the selected cases. Return 1 if a check raised an exception; disagreements do not affect the exit code."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.replay", description="Scores fleet against the git history of real migrations."
    )
    parser.add_argument("clones_directory", type=Path, help="contains full clones, each named as in its URL")
    parser.add_argument("cases", nargs="*", metavar="case", help="by default, every case that is not held out")
    parser.add_argument("--held-out", action="store_true", help="run the held-out cases; do not tune rules on them")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS, help="run only these checks")
    parser.add_argument("--verbose", action="store_true", help="also list the actions that were judged useful")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", fleet.UnknownWarning)

    all_scores: list[Score] = []
    exit_code = 0
    for case in select_cases(parser, arguments):
        if not case.clone.path.is_dir():
            print(f"## {case.name}\n\nSkipped: clone {case.url} to {case.clone.path}\n")
            continue
        scores: list[Score] = []
        for key in arguments.only:
            try:
                scores.extend(CHECKS[key](case) if key in case.entries else ())
            except Exception:
                traceback.print_exc()
                scores.append(Score(key, disagreements=["The check raised an exception; see stderr"]))
                exit_code = 1
        if scores:
            print_scores(case.name, scores, verbose=arguments.verbose)
        all_scores += scores
    print_scores("Total", sum_by_metric(all_scores))
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
