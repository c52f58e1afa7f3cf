import csv
import io
import os
import pty
import subprocess
import sys
import termios

import pandas as pd
import pytest

import fleet
from fleet.migration import Frame
from tests.support.commands import run_fleet, show_frame


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show files", "There is no fleet.toml here"),
        ("show file --demo", "Did you mean `files`?"),
        ("show files --repo .", "needs something to look for"),
        ("show files --demo --as-of 10/04/2026", "--as-of: `10/04/2026` is not a date"),
        ("show files --demo --period 0", "--period"),
        ("show files --demo --repo .", "--demo brings its own data"),
        ("show files --config none.toml", "Cannot read the config"),
        ("show nodes --data-dir none", "There is no cloud snapshot"),
        ("check --target ray --rev x", "reads the working tree"),
        ("show files --target ray --repo ~nobody-at-all/x", "no repository at"),
        ("snapshot", "There is nothing to read"),
        ("snapshot --demo", "store nothing"),
        ("snapshot --scope a/b/c", "is not a scope"),
        ("snapshot --from x --at noon", "is not a time"),
        ("report --demo --notebook none.ipynb", "Cannot read the notebook"),
    ],
)
def test_invalid_input_exits_2_with_one_line(arguments, message):
    result = run_fleet(*arguments.split(), status=2)
    assert message in result.stderr
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)


def test_json_output_has_iso_timestamps_and_nulls():
    stages = {stage["id"]: stage for stage in show_frame("stages", "--demo")}
    assert (stages["capacity"]["done_at"], stages["3f"]["done_at"]) == ("2026-04-10T13:00:00Z", None)


def test_user_text_is_escaped_in_csv_and_terminal(repo):
    repo.commit({"=cmd().py": "import ray"}, "[red]\x1b[2J", author="@SUM(1)")
    repo.write_config()
    [row] = csv.DictReader(io.StringIO(run_fleet("show", "files", "--format", "csv").stdout))
    assert (row["path"], row["owner"]) == ("'=cmd().py", "'@SUM(1)")
    result = run_fleet("show", "history")
    assert "[red]\\x1b[2J" in result.stdout
    assert result.stderr == ""


def test_empty_frames_keep_columns_and_dtypes(tmp_path):
    full, empty = fleet.load(demo=True), fleet.load(data_dir=tmp_path)
    for name, frame in Frame.REGISTRY.items():
        assert name in dir(full)
        assert frame.__doc__
        pd.testing.assert_series_equal(getattr(full, name).dtypes, getattr(empty, name).dtypes)
    assert empty.files.empty
    assert str(full.history["date"].dt.tz) == "UTC"


def test_mutating_frame_does_not_affect_migration():
    migration = fleet.load(demo=True)
    files = migration.files
    files.loc[:, "role"] = "test"
    assert "workload" in set(migration.files["role"])


def test_frames_do_not_import_google_client_and_gate_does_not_import_pandas():
    code = "import sys, fleet.cli.commands, fleet.config.options, fleet.checks.gate; print('pandas' in sys.modules); "
    code += "fleet.load(demo=True).actions; print('google.auth' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split() == ["False"] * 2


def test_progress_bar_is_shown_only_in_terminal():
    # The fake clock advances one second per call, which exceeds the bar's initial delay.
    code = "import itertools, tqdm.std; tqdm.std.time = itertools.count().__next__; "
    code += "from fleet.utils.formatting import track_progress; list(track_progress(range(5), 'Working'))"
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run([sys.executable, "-c", code], stderr=terminal, check=True)
    os.close(terminal)
    with os.fdopen(reader, "rb", buffering=0) as screen:
        assert b"Working" in screen.read(4096)
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b""
