"""Runs the `fleet` CLI, in this process or in a subprocess."""

import io
import json
import os
import signal
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

lazy from fleet.cli.commands import main
lazy from tests.support.in_process_kernel import patch_kernel

ROOT = Path(__file__).parents[2]
FLEET_EXECUTABLE = str(Path(sys.executable).with_name("fleet"))


def run_fleet(*arguments, status=0, cwd=None, **variables):
    """Calls the CLI's entry point in this process, asserts the exit `status`, and returns a `CompletedProcess`."""
    command = ["fleet", *map(str, arguments)]
    stdout, stderr, exit_status = io.StringIO(), io.StringIO(), 0
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.enter_context(patch.object(sys, "argv", command))
        stack.enter_context(patch.dict(os.environ, {name: str(value) for name, value in variables.items()}))
        if arguments[:1] == ("report",):
            stack.enter_context(patch_kernel())
        # Progress bars are shown if ipykernel is imported, which an earlier test may have done.
        if ipykernel := sys.modules.pop("ipykernel", None):
            stack.callback(sys.modules.update, ipykernel=ipykernel)
        stack.enter_context(chdir(cwd or Path.cwd()))
        stack.enter_context(redirect_stdout(stdout))
        stack.enter_context(redirect_stderr(stderr))
        caught_warnings = stack.enter_context(warnings.catch_warnings(record=True, action="default"))
        for category in (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning):
            warnings.simplefilter("ignore", category)
        try:
            main()
        except SystemExit as system_exit:
            exit_status = system_exit.code or 0
    # pytest intercepts warnings, which a real process would print to stderr.
    stderr.writelines(f"{warning.category.__name__}: {warning.message}\n" for warning in caught_warnings)
    return _assert_status(
        subprocess.CompletedProcess(command, exit_status, stdout.getvalue(), stderr.getvalue()), status
    )


def run_fleet_subprocess(*arguments, status=0, cwd=None, **variables):
    """Like `run_fleet`, for tests of process-level behaviour: imports, `TZ`, stream encodings or the kernel."""
    command = [FLEET_EXECUTABLE, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, encoding="utf-8")
    return _assert_status(result, status)


def _assert_status(result, expected_status):
    assert result.returncode == expected_status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


def show_frame(frame, *arguments, **keywords):
    return json.loads(run_fleet("show", frame, "--format", "json", *arguments, **keywords).stdout)


def map_columns(frame, key, value):
    return dict(zip(frame[key], frame[value], strict=True))


def build_notebook(*cells):
    cell_models = [
        {"cell_type": "code", "id": f"c{index}", "metadata": {}, "outputs": [], "execution_count": None}
        | {"source": cell.splitlines(keepends=True)}
        for index, cell in enumerate(cells)
    ]
    return json.dumps({"cells": cell_models, "metadata": {}, "nbformat": 4, "nbformat_minor": 5}, indent=1)


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within {timeout_seconds} seconds"
        time.sleep(0.05)
    return result
