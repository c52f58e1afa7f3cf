"""Compare the gate with an independent count of call sites, over consecutive first-parent commits."""

import ast
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from pathspec import GitIgnoreSpec

from benchmarks.replay.cases import Case
from benchmarks.replay.clone import Clone
from benchmarks.replay.product import open_config as open_config
from benchmarks.replay.scores import Ratio, Score
from fleet.api import load_settings
from fleet.checks.gate import GateResult, run_gate
from fleet.config.options import Options


@dataclass(frozen=True)
class CommitRange:
    """The `count` first-parent commits that end at `rev`."""

    rev: str
    count: int = 200


def check_ratchet(case: Case) -> Iterator[Score]:
    """Precision is over the commits that fail the gate, and recall is over those that add a use or a call site."""
    with open_config(case) as config, TemporaryDirectory(prefix="fleet-replay-") as directory:
        clone = Clone(Path(directory, case.clone.path.name))
        case.clone.run_git("clone", "--quiet", "--shared", "--no-checkout", ".", str(clone.path))
        settings = load_settings(Options(config=config, repo=clone.path))
        code = settings.config.code
        ignored = [GitIgnoreSpec.from_lines(patterns) for patterns in (code.support, code.exclude)]
        for entry in case.parse_entries("ratchet", CommitRange):
            precision, recall, disagreements = Ratio(), Ratio(), []
            for commit in case.clone.run_git("rev-list", "--first-parent", f"-{entry.count}", entry.rev).split():
                # The gate runs in this process, on the index, so that no file is checked out.
                clone.run_git("update-ref", "HEAD", f"{commit}^")
                clone.run_git("read-tree", commit)
                result = run_gate(settings, "HEAD", staged=True)
                additions = _list_additions(clone, commit, code.targets, ignored)
                failed, is_expected = not result.is_passing, bool(additions)
                precision += Ratio(int(failed and is_expected), int(failed))
                recall += Ratio(int(failed and is_expected), int(is_expected))
                if failed and not is_expected:
                    disagreements.append(f"{commit[:10]} fails, with no counted addition: {_describe_failure(result)}")
                elif is_expected and not failed:
                    disagreements.append(f"{commit[:10]} passes, but {additions[0]}")
            yield Score("ratchet", f"{entry.count} commits to {entry.rev}", precision, recall, disagreements)


def _describe_failure(result: GateResult) -> str:
    findings = [f"{path}:{use.line} {use.kind} {use.name}" for path, use in result.new_uses]
    findings += [f"{path}:{call.line} {call.kind} {call.api}" for path, call in result.new_calls]
    findings += [f"{path}: warning {found[0].text}" for path, found in result.unresolved_mentions.items()]
    findings += [f"{path}: {cause}" for path, cause in result.unreadable.items()]
    findings += [f"stage {entry.stage.id}: {entry.path} {entry.reason}" for entry in result.regressions]
    return f"{findings[0]} ({len(findings)} in all)"


def _list_additions(clone: Clone, commit: str, targets: tuple[str, ...], ignored: list[GitIgnoreSpec]) -> list[str]:
    """Describe each rise in a target's call sites, and each new importer that uses an API that no other file lost."""
    fields = iter(clone.run_git("diff", "--name-status", "-z", "-M", f"{commit}^", commit, "--", "*.py").split("\0"))
    files = []
    for status in filter(None, fields):
        old_path = next(fields)
        new_path = next(fields) if status.startswith("R") else old_path
        versions = ((f"{commit}^", old_path), (commit, new_path))
        sources = [
            "" if any(spec.match_file(path) for spec in ignored) else clone.read_file(rev, path)
            for rev, path in versions
        ]
        files.append((new_path, *sources))
    additions = []
    for target in targets:
        counts = [(path, _count_apis(old, target), _count_apis(new, target)) for path, old, new in files]
        lost_apis = {api for _, old, new in counts for api in (old or Counter()) - (new or Counter())}
        delta = sum((new or Counter()).total() - (old or Counter()).total() for _, old, new in counts)
        if delta > 0:
            additions.append(f"call sites of {target} rise by {delta}")
        for path, old, new in counts:
            if old is None and new is not None and not (new and lost_apis.issuperset(new)):
                additions.append(f"{path} now imports {target}")
    return additions


def _count_apis(source: str, target: str) -> Counter[str] | None:
    """Count the references to each dotted name within `target`. Return None if `source` does not import it."""
    if target.rpartition(".")[2] not in source:
        return None
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        nodes = list(ast.walk(ast.parse(source)))
    imported, bindings = [], {}
    for node in nodes:
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
            for alias in node.names:
                package = alias.name.partition(".")[0]
                bindings[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported += [f"{node.module}.{alias.name}" for alias in node.names]
            bindings |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    inner_nodes = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    names = []
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute) and node not in inner_nodes:
            attributes = []
            while isinstance(node, ast.Attribute):
                attributes.insert(0, node.attr)
                node = node.value
            if isinstance(node, ast.Name) and node.id in bindings:
                names.append(".".join([bindings[node.id], *attributes]))
    apis = Counter(name for name in names if f"{name}.".startswith(f"{target}."))
    return apis if apis or any(f"{name}.".startswith(f"{target}.") for name in imported) else None
