"""Whether the code still depends on the targets."""

from bisect import bisect_left
from dataclasses import field
from datetime import date, datetime
from itertools import accumulate
from typing import NamedTuple

from fleet.code.analysis import RepositoryAnalysis
from fleet.code.codebase import Codebase, MainlineCommit, get_mainline_commit, merge_mainlines
from fleet.code.frames import indirect_uses
from fleet.code.frames.indirect_uses import JobsNamedAsTests, UnresolvedMentionsRemain, WorkloadDependsOnSupport
from fleet.code.uses import Role, find_previously_used_names
from fleet.utils.cache import DiskCache, compute_hash, memoize
from fleet.utils.formatting import format_count
from fleet.utils.reasons import Evaluation, MissingDataError, Reason


class WorkloadRemains(Reason):
    files: int
    tests: int = 0
    """How many of `files` are tests."""
    first_use: str = field(default="", compare=False)

    def __str__(self) -> str:
        noun = "test file" if self.tests == self.files else "file"
        text = f"{format_count(self.files, noun)} still to port"
        if self.files == 1 and self.first_use:
            return f"{text} ({self.first_use})"
        return f"{text}, including {format_count(self.tests, 'test file')}" if 0 < self.tests < self.files else text


class UnreadableSource(Reason):
    paths: tuple[str, ...]
    message = "{paths:source file} could not be read: {paths}"


class TargetNeverUsed(Reason):
    target: str
    since: date
    message = "nothing has used `{target}` since {since}: check its spelling, or give an earlier start"


class SubmodulesSkipped(Reason):
    paths: tuple[str, ...]
    is_sentence = True
    short_message = "Submodules are not scanned: {paths}."
    message = short_message + " Add each to code.exclude, and to code.repos if it is part of the migration."


class CodeCompletion(NamedTuple):
    """The commit since which the code has had no blocker."""

    time: datetime
    commit: MainlineCommit
    pr: int | None


class CodeStatus(NamedTuple):
    evaluation: Evaluation
    done: CodeCompletion | None
    """None if there is a blocker, or if the history does not show the last one being removed."""


@memoize
def get_code_status(codebase: Codebase) -> CodeStatus:
    evaluation = evaluate_code(codebase)
    try:
        is_done = not (evaluation.blockers or codebase.omitted_repositories or list_unused_targets(codebase))
        return CodeStatus(evaluation, _find_completion(codebase) if is_done else None)
    except MissingDataError:
        return CodeStatus(evaluation, None)


def _find_completion(codebase: Codebase) -> CodeCompletion | None:
    entries = merge_mainlines(codebase)
    revisions = list(accumulate(({entry.code.name: entry} for entry in entries), lambda old, new: old | new))
    start = end = 0
    for index, revision in enumerate(revisions):
        counts = [latest.code.history.role_counts[latest.commit_index] for latest in revision.values()]
        start = index + 1 if any(count[role] for count in counts for role in codebase.roles_to_port) else start
        end = index + 1 if any(counts) else end

    config_key = codebase.config.code, codebase.roles_to_port
    sampled = DiskCache("unblocked", [code.git.git_dir for code in codebase.repositories], config_key)

    def is_unblocked(index: int) -> bool:
        shas = {name: get_mainline_commit(code, commit).sha for name, (code, commit, _) in revisions[index].items()}
        if (key := compute_hash(shas)) not in sampled:
            sampled[key] = not indirect_uses.has_certain_dependency(Codebase(codebase.settings, codebase, shas))
        return bool(sampled[key])

    # Until `end`, a file may still import or run a support file. That has no history, so commits are sampled.
    end = min(end, len(entries) - 1)
    if start < end and not is_unblocked(start):
        start = bisect_left(range(end), True, lo=start + 1, key=is_unblocked)
    # Blobs that a partial clone fetches later can change the result.
    if not any(code.git.is_partial for code in codebase.repositories):
        sampled.save_entries()
    if not 0 < start < len(entries):
        return None
    code, commit_index, _ = entries[start]
    commit, timeline = get_mainline_commit(code, commit_index), code.repository.timeline
    pr = codebase.get_attribution(commit).pr
    return CodeCompletion(timeline.times[commit_index], commit, pr)


def evaluate_code(codebase: Codebase) -> Evaluation:
    evaluation = Evaluation()
    try:
        if files := list(filter(codebase.must_port, codebase.list_remaining_files())):
            test_count = sum(codebase.get_role(file) is Role.TEST for file in files)
            first_use = f"{files[0].path}:{codebase.get_uses(files[0])[0].line}"
            evaluation.blockers.append(WorkloadRemains(len(files), test_count, first_use))
        if unread := tuple(path for code in codebase.repositories for path in code.uses.read_errors):
            evaluation.uncertainties.append(UnreadableSource(unread))
        evaluation.uncertainties += [*codebase.omitted_repositories, *list_skipped_submodules(codebase)]
        # With files to port, the answer is already `NO`. Indirect uses are then reported only as actions.
        if not files:
            evaluation += _evaluate_indirect_uses(codebase)
            evaluation.uncertainties += list_unused_targets(codebase)
    except MissingDataError as error:
        evaluation.uncertainties.append(error.reason)
    return evaluation


@memoize
def list_unused_targets(codebase: Codebase) -> list[TargetNeverUsed]:
    """List the targets and required patterns that never matched, which may be misspelled."""
    config = codebase.config.code
    unseen = [*config.targets, *(pattern.name for pattern in config.patterns if not pattern.optional)]
    seen = {target for code in codebase.repositories for target in code.history.used_targets}
    for code in codebase.repositories:
        seen |= find_previously_used_names(code.repository, set(unseen) - seen)
    since = min(code.repository.started for code in codebase.repositories)
    return [TargetNeverUsed(target, since) for target in unseen if target not in seen]


def list_skipped_submodules(codebase: Codebase) -> list[SubmodulesSkipped]:
    paths = tuple(path for code in codebase.repositories for path in code.repository.submodules)
    return [SubmodulesSkipped(paths)] if paths else []


def _evaluate_indirect_uses(codebase: Codebase) -> Evaluation:
    evaluation, system = Evaluation(), codebase.settings.old_system_name
    dependencies = indirect_uses.list_transitive_dependencies(codebase)
    if certain := tuple(dependency for dependency in dependencies if dependency.is_certain):
        evaluation.blockers.append(WorkloadDependsOnSupport(certain, system))
    if possible := tuple(dependency for dependency in dependencies if not dependency.is_certain):
        evaluation.uncertainties.append(WorkloadDependsOnSupport(possible, system))
    if mentions := indirect_uses.list_unresolved_lines(codebase):
        evaluation.uncertainties.append(UnresolvedMentionsRemain(tuple(mentions), system))
    if scripts := indirect_uses.list_unreferenced_test_programs(codebase):
        evaluation.uncertainties.append(JobsNamedAsTests(tuple(scripts), system))
    evaluation.uncertainties += indirect_uses.list_library_uncertainties(codebase)
    if unread := tuple(codebase.collect_items(lambda code: _list_scan_failures(codebase, code))):
        evaluation.uncertainties.append(UnreadableSource(unread))
    return evaluation


def _list_scan_failures(codebase: Codebase, code: RepositoryAnalysis) -> list[str]:
    """List the workload files that only the indirect-use scans failed to read. Imports matter while uses remain."""
    paths = {*code.unresolved_mentions.read_errors, *(code.imports.findings.read_errors if code.uses.by_path else ())}
    paths -= code.uses.read_errors.keys()
    workload = sorted(path for path in paths if code.classifier.get_role(path) is Role.WORKLOAD)
    return [*workload, *indirect_uses.scan_relevant_locks(codebase, code).read_errors]
