"""Compare stages with the commits that finished them."""

from collections.abc import Iterator

from benchmarks.replay.cases import Case, Checkpoint
from benchmarks.replay.product import read_rows
from benchmarks.replay.scores import Ratio, Score

# Checks whose evidence is a cloud snapshot or a sign-off, which git cannot supply.
EXTERNAL_CHECKS = ("resources_gone", "share_below", "sign_off")


def check_stage_commits(case: Case) -> Iterator[Score]:
    """Precision is over the stages reported as done, and recall is over `case.stages`."""
    for checkpoint in case.parse_entries("stage_commits", Checkpoint):
        rows = {row["id"]: row for row in read_rows(case, checkpoint, "stages")}
        done_commits = {stage: row["done_in"] or "" for stage, row in rows.items() if row["status"] == "done"}
        correct = {stage for stage, commit in case.stages.items() if done_commits.get(stage, "").startswith(commit)}
        disagreements = []
        for stage in sorted((case.stages.keys() | done_commits.keys()) - correct):
            row = rows.get(stage, {"status": "missing", "evidence": None})
            actual = f"done in {done_commits[stage][:10]}" if stage in done_commits else row["status"]
            expected = f"done in {case.stages[stage]}" if stage in case.stages else "not done"
            disagreements.append(f"{stage}: {actual}, expected {expected}: {row['evidence']}")
        precision, recall = Ratio(len(correct), len(done_commits)), Ratio(len(correct), len(case.stages))
        yield Score("stage commits", checkpoint.label, precision, recall, disagreements)


def check_stage_statuses(case: Case) -> Iterator[Score]:
    """Expect each of `case.stages` to be done, and no other stage to be regressed or unknown because of the code."""
    for checkpoint in case.parse_entries("stage_statuses", Checkpoint):
        code_checks = [
            row for row in read_rows(case, checkpoint, "checks") if not row["check"].startswith(EXTERNAL_CHECKS)
        ]
        code_stages = {row["stage"] for row in code_checks}
        undecided_stages = {row["stage"] for row in code_checks if row["passed"] is None}
        disagreements, external_stages, stage_count = [], [], 0
        for row in read_rows(case, checkpoint, "stages"):
            stage, status = row["id"], row["status"]
            if stage not in code_stages:
                external_stages.append(f"{stage} ({status})")
                continue
            stage_count += 1
            is_unknown_in_code = status == "unknown" and stage in undecided_stages
            if status == "regressed" or is_unknown_in_code or (stage in case.stages and status != "done"):
                disagreements.append(f"{stage}: {status}: {row['evidence']}")
        yield Score(
            "stage statuses",
            checkpoint.label,
            recall=Ratio(stage_count - len(disagreements), stage_count),
            disagreements=disagreements,
            notes=[f"not scored, since git has no evidence: {', '.join(external_stages)}"] if external_stages else [],
        )
