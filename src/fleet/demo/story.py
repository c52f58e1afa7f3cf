"""The schema of `story.yaml`, and generation of the demo's git repository from it."""

import fnmatch
import re
from datetime import UTC, date, datetime
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from fleet.git.process import run_git
from fleet.utils.cache import compute_hash

ScenarioPoolKey = int | Literal["worker"]
"""A slice size, or "worker" for the cluster's default pool."""

_UNLIMITED_WORKERS = 1024
_MAX_WORKERS_BY_SIZE = {8: 4, 64: 2, float("inf"): 1}


class _ScenarioModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class RayCluster(NamedTuple):
    zone: str
    worker_accelerator: str
    sizes: list[int]
    first_floors: dict[ScenarioPoolKey, int]


class ScenarioLimits(_ScenarioModel):
    floors: float
    """The multiplier applied to each pool's initial minimum size."""
    capped: Literal["warm", "all"] | None = None
    """Which pools have a maximum size: `warm`, those with an initial minimum; `all`, all except big-run's."""


class ScenarioCommit(_ScenarioModel):
    at: datetime
    by: str
    title: str
    clusters: ScenarioLimits | None = None
    write: dict[str, str] = {}
    touch: list[str] = []
    swap: dict[str, dict[str, str]] = {}
    drop: dict[str, list[str]] = {}
    move: dict[str, str] = {}
    delete: list[str] = []


class RayNodes(NamedTuple):
    cluster: str
    pool: ScenarioPoolKey
    counts: list[int]
    state: str = "READY"


class IrisNodes(NamedTuple):
    pool: str
    zone: str
    accelerator: str
    counts: list[int]


class OtherNodes(NamedTuple):
    name: str
    zone: str
    accelerator: str
    labels: dict[str, str]
    counts: list[int]


class CloudScenario(_ScenarioModel):
    project: str
    project_number: str
    first_day: date
    last_day: date
    missed_days: list[date]
    first_day_of_reads: date
    """The first day with five-minute samples. Earlier days have only the daily snapshot."""
    hour: int
    days: list[date]
    """The dates that correspond to the entries of each pool's `counts`."""
    ray: list[RayNodes]
    iris: list[IrisNodes]
    other: list[OtherNodes]
    teardown: date
    heads: list[str]
    lasting_heads: list[str]
    firewall_rules: int
    secrets: list[str]
    digests: dict[str, int]


class Scenario(_ScenarioModel):
    opens: date
    notice: str
    folders: dict[str, str]
    clusters: dict[str, RayCluster]
    cluster_file_names: dict[str, str]
    commits: list[ScenarioCommit]
    cloud: CloudScenario


def describe_ray_pool(cluster: RayCluster, key: ScenarioPoolKey) -> tuple[str, str]:
    """Return the pool's name and accelerator type."""
    if key == "worker":
        return "tpu_worker", cluster.worker_accelerator
    family = cluster.worker_accelerator.rpartition("-")[0]
    return f"tpu_slice_{family.replace('v5litepod', 'v5e')}_{key}", f"{family}-{key}"


def _render_cluster_file(name: str, cluster: RayCluster, limits: ScenarioLimits) -> str:
    lines = [
        f"cluster_name: marin-{name}",
        f"max_workers: {_UNLIMITED_WORKERS}",
        f"provider: {{type: gcp, availability_zone: {cluster.zone}}}",
        "docker: {image: marin_cluster, container_name: ray_docker}",
        "head_node_type: head_default",
        "available_node_types:",
        "  head_default: {max_workers: 0, node_config: {machineType: n2-standard-8}}",
    ]
    keys: list[ScenarioPoolKey] = ["worker", *cluster.sizes]
    for key in keys:
        pool_name, accelerator = describe_ray_pool(cluster, key)
        min_workers = int(cluster.first_floors.get(key, 0) * limits.floors)
        is_capped_as_warm = limits.capped == "warm" and key in cluster.first_floors
        is_capped_with_all = limits.capped == "all" and name != "big-run"
        size = int(accelerator.rpartition("-")[2])
        limit = next(workers for max_size, workers in _MAX_WORKERS_BY_SIZE.items() if size <= max_size)
        max_workers = limit if is_capped_as_warm or is_capped_with_all else _UNLIMITED_WORKERS
        machine = f"node_config: {{acceleratorType: {accelerator}}}"
        lines.append(f"  {pool_name}: {{min_workers: {min_workers}, max_workers: {max_workers}, {machine}}}")
    return "\n".join(lines) + "\n"


def write_repository(story: Scenario, directory: Path) -> None:
    directory.mkdir(parents=True)
    run_git(directory, "init", "--bare", "--template=", "--initial-branch=main")
    files: dict[str, str] = {}
    commands: list[str] = []
    for commit in story.commits:
        _apply_commit(story, commit, files)
        seconds = int(commit.at.replace(tzinfo=UTC).timestamp())
        committer = f"committer {commit.by} <{commit.by}@example.invalid> {seconds} +0000\n"
        commands += ["commit refs/heads/main\n", committer, _format_data_command(commit.title), "deleteall\n"]
        commands += [f"M 644 inline {path}\n{_format_data_command(text)}" for path, text in files.items()]
    run_git(directory, "--git-dir=.", "fast-import", "--quiet", stdin_data="".join(commands).encode())


def _apply_commit(story: Scenario, commit: ScenarioCommit, files: dict[str, str]) -> None:
    """Apply `commit` in place to `files`, which maps each path to its content."""

    def match_paths(*patterns: str) -> list[str]:
        globs = (glob for pattern in patterns for glob in _expand_pattern(story, pattern))
        return [path for glob in globs for path in fnmatch.filter(files, glob)]

    if commit.clusters:
        for name, cluster in story.clusters.items():
            path = f"infra/marin-{story.cluster_file_names.get(name, name)}.yaml"
            files[path] = _render_cluster_file(name, cluster, commit.clusters)
    for pattern, text in commit.write.items():
        for path in _expand_pattern(story, pattern):
            files[path] = text.rstrip("\n") + "\n"
            if path.endswith(".py"):
                files[path] = f'"""A synthetic stand-in."""\n{files[path]}{_generate_unique_lines(path, "", 6)}'
    for path in match_paths(*commit.touch):
        files[path] += _generate_unique_lines(path, commit.title, 1)
    for pattern, replacements in commit.swap.items():
        for path, (old, new) in product(match_paths(pattern), replacements.items()):
            files[path] = files[path].replace(old, new)
    for pattern, texts in commit.drop.items():
        for path in match_paths(pattern):
            lines = files[path].splitlines(keepends=True)
            files[path] = "".join(line for line in lines if not any(text in line for text in texts))
    for old, new in commit.move.items():
        [old_prefix], [new_prefix] = _expand_pattern(story, old), _expand_pattern(story, new)
        files |= {new_prefix + path.removeprefix(old_prefix): files.pop(path) for path in match_paths(f"{old_prefix}*")}
    for path in set(match_paths(*commit.delete)):
        del files[path]


def _expand_pattern(story: Scenario, pattern: str) -> list[str]:
    """Expand a leading directory alias, and then the `{a,b}` alternatives."""
    first, slash, rest = pattern.partition("/")
    pattern = story.folders.get(first, first) + slash + rest
    braces = re.search(r"\{(.*?)\}", pattern)
    return [pattern.replace(braces[0], choice, 1) for choice in braces[1].split(",")] if braces else [pattern]


def _generate_unique_lines(path: str, seed: str, lines: int) -> str:
    """Generate lines unique to `path`, so that git's rename detection pairs a moved file only with itself."""
    return "".join(f"step_{compute_hash(path, seed, line)} = {line}\n" for line in range(lines))


def _format_data_command(text: str) -> str:
    return f"data {len(text.encode())}\n{text}\n"
