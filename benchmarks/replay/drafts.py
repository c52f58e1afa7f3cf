"""Run `fleet init` at an early commit, and compare its unedited config with what the team then did."""

import math
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import fleet
from benchmarks.replay.cases import Case, Checkpoint
from benchmarks.replay.product import read_rows
from benchmarks.replay.scores import Ratio, Score, score_sets
from benchmarks.replay.truth import find_using_files, has_use


@dataclass(frozen=True, kw_only=True)
class Draft(Checkpoint):
    """`targets` are what a new user would give. By default they are the case's."""

    since: date | None = None
    targets: list[str] = field(default_factory=list)
    replacements: list[str] = field(default_factory=list)


class Port(NamedTuple):
    """The first commit after which a file has no use. `position` orders commits."""

    position: int
    commit: str


def check_drafts(case: Case) -> Iterator[Score]:
    for draft in case.parse_entries("drafts", Draft):
        with TemporaryDirectory(prefix="fleet-replay-") as directory:
            config = Path(directory, "fleet.toml")
            _run_init(case, draft, config)
            migration = fleet.load(config, rev=draft.rev, as_of=draft.as_of)
            code = tomllib.loads(config.read_text())["code"]
        ports = _find_ports(case, draft.rev)
        yield _score_files(case, draft, migration, code)
        yield _score_order(case, draft, migration, ports)
        yield _score_suggestions(case, draft, migration, ports)


def _run_init(case: Case, draft: Draft, config: Path) -> None:
    arguments = [f"--config={config}", f"--repo={case.clone.path}", f"--rev={draft.rev}"]
    arguments += [f"--target={name}" for name in draft.targets or case.targets]
    arguments += [f"--replacement={name}" for name in draft.replacements]
    arguments += [f"--since={draft.since}"] if draft.since else []
    subprocess.run([sys.executable, "-m", "fleet", "init", *arguments], stdout=subprocess.DEVNULL, check=True)


def _find_ports(case: Case, rev: str) -> dict[str, Port]:
    """Find when each file that has a use at `rev` lost it. A file that kept it until `final_commit` is absent."""
    names = "|".join(name.rpartition(".")[2] for name in [*case.targets, *case.wrappers])
    options = ("--first-parent", "--reverse", "--no-renames", "--name-only", "--format=%x00%H", f"-G{names}")
    log = case.clone.run_git("log", *options, f"{rev}..{case.final_commit}", "--", *find_using_files(case, rev))
    ports: dict[str, Port] = {}
    for position, record in enumerate(log.split("\0")[1:]):
        commit, *paths = filter(None, record.split("\n"))
        ports |= {
            path: Port(position, commit) for path in paths if path not in ports and not has_use(case, commit, path)
        }
    return ports


def _score_files(case: Case, draft: Draft, migration: Any, code: dict[str, Any]) -> Score:
    """Expect the profile's Python files to port. Without a profile, expect every Python file with a use."""
    files = migration.files.query("role == 'workload'" if case.config else "role != 'support'")
    if case.config:
        expected = frozenset(row["path"] for row in read_rows(case, draft, "files") if row["role"] == "workload")
    else:
        expected = find_using_files(case, draft.rev)
    actual = {path for path in files["path"] if path.endswith(".py")}
    score = score_sets("drafted files", draft.label, actual, frozenset(p for p in expected if p.endswith(".py")))
    score.notes.extend(
        f"{key}: {', '.join(code[key])}" for key in ("targets", "replacements", "support") if key in code
    )
    return score


def _score_order(case: Case, draft: Draft, migration: Any, ports: dict[str, Port]) -> Score:
    """Precision is over the `needs` that the team respected, and recall is over the file pairs in the drafted order.

    A stage finishes with its last file. Swaps finish before their files do, and are not scored.
    """
    stages = [row for row in migration.stages.to_dict("records") if not row["id"].startswith(("swap-", "drop"))]
    paths = migration.stage_files.query("remaining").groupby("stage")["path"].agg(set)
    using = find_using_files(case, draft.rev)
    positions = {
        stage["id"]: [
            ports[path].position if path in ports else math.inf for path in paths.get(stage["id"], set()) & using
        ]
        for stage in stages
    }
    pairs = [(a, b) for first, second in combinations(positions.values(), 2) for a in first for b in second if a != b]
    needs = [(stage["id"], need) for stage in stages for need in (stage["needs"] or "").split(", ")]
    needs = [(stage, need) for stage, need in needs if positions[stage] and positions.get(need)]
    broken = [
        f"{stage} finished before {need}" for stage, need in needs if max(positions[stage]) < max(positions[need])
    ]
    precision, recall = Ratio(len(needs) - len(broken), len(needs)), Ratio(sum(a < b for a, b in pairs), len(pairs))
    return Score("drafted order", draft.label, precision, recall, broken, notes=[", ".join(migration.stages["id"])])


def _score_suggestions(case: Case, draft: Draft, migration: Any, ports: dict[str, Port]) -> Score:
    """Precision is over the APIs with a suggestion, and recall is over all APIs whose files were later ported.

    A suggestion is right if most of those files have its package and its last component just after their port. This is
    a text search, so it overrates a common name.
    """
    ported = {path: case.clone.read_file(port.commit, path) for path, port in ports.items()}
    paths_by_api = migration.calls.groupby("api")["path"].agg(set)
    suggestions = migration.apis.set_index("api")["suggested_equivalent"].dropna()
    api_count, correct, wrong = 0, list[str](), list[str]()
    for api, paths in paths_by_api.items():
        texts = [ported[path] for path in paths if ported.get(path)]
        api_count += bool(texts)
        if texts and (name := suggestions.get(api)):
            parts = name.lstrip(".").split(".")
            count = sum({parts[0], parts[-1]} <= set(re.findall(r"\w+", text)) for text in texts)
            (correct if 2 * count > len(texts) else wrong).append(f"{api} -> {name}: in {count} of {len(texts)} files")
    precision, recall = Ratio(len(correct), len(correct) + len(wrong)), Ratio(len(correct), api_count)
    return Score("suggested equivalents", draft.label, precision, recall, wrong, details=correct)
