"""The CI gate, which fails a change that adds a use or a call site, or regresses a stage."""

from collections.abc import Iterator
from dataclasses import dataclass

from fleet.checks.gate import new_uses
from fleet.checks.gate.change_set import ChangeSet, Comparison, list_unimported_targets, open_change_set
from fleet.checks.gate.new_uses import FileCall, NewUse, WaiverIndex
from fleet.checks.gate.regressions import CheckRegression, find_check_regressions
from fleet.code.mentions import UnresolvedMention
from fleet.code.uses import create_use_analysis
from fleet.config.code import Waiver, list_repository_configs
from fleet.config.file import Settings
from fleet.config.stages import CapAtMost, FileCheck, FloorAtMost, NothingDangling
lazy from fleet.checks.stages import evaluate_check
lazy from fleet.context import MigrationContext


@dataclass(frozen=True)
class GateResult:
    repo: str
    comparison: Comparison
    changed_file_count: int
    new_uses: list[NewUse]
    new_calls: list[FileCall]
    equivalents: dict[str, str]
    unreadable: dict[str, str]
    """The error message for each unreadable changed file."""
    regressions: list[CheckRegression]
    unused_waivers: list[Waiver]
    unimported_targets: list[str]
    unresolved_mentions: dict[str, list[UnresolvedMention]]
    """The new unresolved mentions, by path."""
    unreadable_repos: list[str]
    """The other repositories that a `nothing_dangling` check could not read."""

    @property
    def is_passing(self) -> bool:
        return not any((self.new_uses, self.new_calls, self.unresolved_mentions, self.unreadable, self.regressions))


def run_gate(settings: Settings, base: str | None = None, *, staged: bool = False) -> GateResult:
    with open_change_set(settings, base, staged=staged) as change_set:
        waivers = WaiverIndex(change_set.member.code.waivers)
        uses = change_set.scan_new_versions(create_use_analysis(change_set.get_use_finder(change_set.after)))
        used_targets = {use.target for found in uses.by_path.values() for use in found}
        unimported = list_unimported_targets(change_set, used_targets)
        direct_uses, new_calls = new_uses.find_direct_uses(change_set, uses.by_path, waivers)
        indirect_uses = new_uses.find_indirect_uses(change_set, uses.by_path, waivers)
        return GateResult(
            repo=change_set.member.name,
            comparison=change_set.comparison,
            changed_file_count=len(change_set.changes),
            new_uses=direct_uses + indirect_uses,
            new_calls=new_calls,
            equivalents=change_set.member.code.equivalents,
            unreadable=new_uses.find_unreadable_paths(change_set, uses.read_errors, waivers),
            regressions=list(_find_regressions(change_set, waivers)),
            unused_waivers=new_uses.find_unused_waivers(change_set, waivers),
            unimported_targets=unimported,
            unresolved_mentions=new_uses.find_unresolved_mentions(change_set, waivers),
            unreadable_repos=_list_unreadable_repos(change_set),
        )


def _list_unreadable_repos(change_set: ChangeSet) -> list[str]:
    if not any(isinstance(check, NothingDangling) for stage in change_set.config.stages for check in stage.checks):
        return []
    read = {change_set.member.name, *(code.name for code in change_set.other_repositories)}
    return [member.name for member in list_repository_configs(change_set.config.code) if member.name not in read]


def _find_regressions(change_set: ChangeSet, waivers: WaiverIndex) -> Iterator[CheckRegression]:
    checks = [(stage, check) for stage in change_set.config.stages for check in stage.checks]
    for stage, check in checks:
        if isinstance(check, FileCheck):
            yield from find_check_regressions(change_set, stage, check, waivers)
    # `floor_at_most` and `cap_at_most` are the only non-file checks that a commit affects.
    limits = [(stage, check) for stage, check in checks if isinstance(check, FloorAtMost | CapAtMost)]
    edited = [path for path, _, new in change_set.changes if new and path.endswith((".yaml", ".yml", ".json"))]
    edited = [path for path in edited if not waivers.find_waivers(path, None)]
    if not (limits and edited):
        return
    context = MigrationContext(change_set.build_settings(change_set.comparison.temporary_commit))
    for stage, check in limits:
        result = evaluate_check(check, context)
        at_base = result.samples[0].remaining_count if result.samples else None
        if (at_base == 0 and not result.passed) or (at_base is None and result.remaining_count):
            yield CheckRegression(stage, check, edited[0], None, result.evidence)
