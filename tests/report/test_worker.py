"""The results that a report's worker shares equal those of a single process."""

import os
import subprocess
import sys

from fleet.code.sharing import SHARED_DIRECTORY_VARIABLE
from fleet.config.options import KernelOptions, Options

PLAN = """
[[stages]]
id = "port"
title = "Port"
checks = [{ unused = "ray", under = "jobs/**" }, { paths_gone = "tools/**" }]
"""
CODE = 'targets = "ray", support = "tools/**"'
FRAMES = ("checks", "dangling", "references", "actions")


def read_frames(migration):
    return {name: migration.frame(name).to_csv() for name in FRAMES}


def test_kernel_reads_worker_results_only_for_the_same_commit(repo, tmp_path, monkeypatch):
    uses = dict.fromkeys(["jobs/a.py", "tools/up.py", "tools/down.py"], "import ray\n")
    repo.commit(uses | {"run.sh": "python tools/up.py\npython tools/down.py\n"})
    repo.commit({"tools/down.py": None})
    expected = read_frames(repo.load_migration(PLAN, CODE))

    (directory := tmp_path / "shared").mkdir()
    monkeypatch.setenv(SHARED_DIRECTORY_VARIABLE, str(directory))
    options = KernelOptions(Options(config=repo.write_config(PLAN, CODE), as_of=repo.day)).to_environment()
    subprocess.run([sys.executable, "-m", "fleet.report.worker"], env=os.environ | options, check=True)
    from_worker = set(directory.glob("*/*"))
    assert from_worker
    assert read_frames(repo.load_migration(PLAN, CODE)) == expected
    assert set(directory.glob("*/*")) == from_worker

    repo.commit({"jobs/a.py": None})
    assert list(repo.load_migration(PLAN, CODE).checks["passed"]) == [True, False]
