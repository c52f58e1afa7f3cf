"""The output of `fleet check`."""

from fleet.checks.gate import GateResult
from fleet.checks.gate.change_set import BaseKind, ComparedState
from fleet.cli.terminal import print_finding, print_stderr
from fleet.config.code import find_equivalent
from fleet.utils.formatting import format_count

_SUBJECT_LABELS = {
    ComparedState.STAGED: "what is staged",
    ComparedState.WORKING_TREE: "the working tree",
    ComparedState.LAST_COMMIT: "the last commit",
}


def print_gate_result(outcome: GateResult) -> None:
    call_lines = {(path, call.line, call.target) for path, call in outcome.new_calls}
    uses = [(path, use) for path, use in outcome.new_uses if (path, use.line, use.target) not in call_lines]
    findings = [(path, use.line, f"now {use.verb}", use.name) for path, use in uses]
    findings += [(path, call.line, "new call site of", call.api) for path, call in outcome.new_calls]
    for path, line, prefix, name in sorted(findings):
        equivalent = find_equivalent(outcome.equivalents, name)
        hint = f"; use `{equivalent}` instead" if equivalent else ", which has no equivalent yet"
        print_finding(path, line, f"{prefix} `{name}`{'' if equivalent is None else hint}")
    for path, mentions in outcome.unresolved_mentions.items():
        for mention in mentions:
            print_finding(path, mention.line, f"new unresolved reference to `{mention.target}`: {mention.text}")
    for path, cause in outcome.unreadable.items():
        print_finding(path, 1, f"cannot be checked: {cause}")
    for regression in outcome.regressions:
        stage, kind = regression.stage, regression.check.get_kind()
        message = f"{regression.reason}, so {kind} regresses in the stage “{stage.title}” ({stage.id})"
        print_finding(regression.path, regression.line or 1, message)
    for waiver in outcome.unused_waivers:
        print_stderr(f"The waiver for {', '.join(waiver.paths)} ({waiver.reason}) matches nothing. Remove it.")
    for target in outcome.unimported_targets:
        print_stderr(f"No import statement in {outcome.repo} names `{target}`.")
    for name in outcome.unreadable_repos:
        print_stderr(f"The repository {name} cannot be read here, so references to and from it were not checked.")
    subject, (sha, against, branch), _ = outcome.comparison
    is_last_commit = subject is ComparedState.LAST_COMMIT
    bases = {
        BaseKind.HEAD: f"HEAD ({sha[:8]})",
        BaseKind.MERGE_BASE: f"its merge base with {branch} ({sha[:8]})",
        BaseKind.PARENT: f"its parent ({sha[:8]})" if is_last_commit else f"the last commit's parent ({sha[:8]})",
        BaseKind.EMPTY: "an empty repository, since this is the first commit",
    }
    changed_files = format_count(outcome.changed_file_count, "changed file")
    print_stderr(f"Compared {_SUBJECT_LABELS[subject]} with {bases[against]}, in {outcome.repo}: {changed_files}.")
    failure_hint = "Fix these, or add a waiver with its reason to code.waivers."
    print_stderr("No new uses or call sites, and no stage regressed." if outcome.is_passing else failure_hint)
    if outcome.unresolved_mentions:
        print_stderr("If an unresolved reference is to something else, add an `unrelated` decision for its file.")
