"""Run fleet on a case, through its documented Python API and command line only."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import fleet
from benchmarks.replay.cases import Case, Checkpoint
from benchmarks.replay.clone import Clone

PROJECT_DIRECTORY = Path(__file__).parents[2]

type Row = dict[str, Any]


def read_rows(case: Case, checkpoint: Checkpoint, frame_name: str) -> list[Row]:
    """Return the rows of a frame at `checkpoint`, with None for nulls."""
    frame = _load_migration(case, checkpoint.rev, checkpoint.as_of).frame(frame_name)
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def run_gate(case: Case, rev: str) -> subprocess.CompletedProcess[str]:
    """Run `fleet check --staged` in a temporary clone whose HEAD is the parent of `rev` and whose index is `rev`.

    No files are checked out, so a clone that lacks large blobs is sufficient.
    """
    commit = case.clone.run_git("rev-parse", rev).strip()
    with open_config(case) as config, TemporaryDirectory(prefix="fleet-replay-") as directory:
        clone = Clone(Path(directory, case.clone.path.name))
        case.clone.run_git("clone", "--quiet", "--shared", "--no-checkout", ".", str(clone.path))
        clone.run_git("update-ref", "HEAD", f"{commit}^")
        clone.run_git("read-tree", commit)
        command = [sys.executable, "-m", "fleet", "check", "--staged", "--config", config, "--repo", clone.path]
        return subprocess.run(command, capture_output=True, text=True, check=False)


@lru_cache(maxsize=4)
def _load_migration(case: Case, rev: str, as_of: date | None) -> Any:
    with open_config(case) as config:
        return fleet.load(config, repo=case.clone.path, rev=rev, as_of=as_of)


@contextmanager
def open_config(case: Case) -> Iterator[Path]:
    """Yield the path of `case.config`, or of a temporary config that has only the case's targets and tests."""
    if case.config:
        yield PROJECT_DIRECTORY / case.config
        return
    with TemporaryDirectory(prefix="fleet-replay-") as directory:
        config = Path(directory, "fleet.toml")
        config.write_text(f"[code]\ntargets = {json.dumps(case.targets)}\ntests = {json.dumps(case.tests)}\n")
        yield config
