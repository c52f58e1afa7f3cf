"""Notebook execution in a kernel of the current interpreter."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
lazy import papermill
lazy from nbclient.exceptions import DeadKernelError

from fleet.code.sharing import SHARED_DIRECTORY_VARIABLE
from fleet.config.options import KernelOptions, Options
from fleet.errors import FleetError
from fleet.utils.files import write_file_atomically
from fleet.utils.formatting import format_suggestion


class _CurrentInterpreterSpecManager(KernelSpecManager):
    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        # -P and ignore_cwd prevent imports from the working directory, which may be the scanned repository.
        program = (sys.executable, "-P", "-m", "ipykernel_launcher")
        options = ("-f", "{connection_file}", "--InteractiveShellApp.ignore_cwd=True")
        return KernelSpec(argv=[*program, *options], language="python")


@contextmanager
def start_kernel(directory: Path, environment: dict[str, str]) -> Iterator[AsyncKernelManager]:
    """Start a kernel whose connection file and IPython profile are in temporary `directory`."""
    spec_manager = _CurrentInterpreterSpecManager()
    connection_file = str(directory / "kernel.json")
    # Use a Unix socket, which only this user can access, if its path is within the length limit.
    has_unix_socket = os.name == "posix" and len(str(directory)) < 80
    transport = {"transport": "ipc", "ip": str(directory / "k")} if has_unix_socket else {}
    manager = AsyncKernelManager(kernel_spec_manager=spec_manager, connection_file=connection_file, **transport)
    variables = {"IPYTHONDIR": str(directory), "PLOTLY_RENDERER": "plotly_mimetype"}
    run_sync(manager.start_kernel)(
        extra_arguments=["--HistoryManager.enabled=False", "--IPKernelApp.extra_extensions=fleet.report.launcher"],
        env=environment | variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        yield manager
    finally:
        if manager.has_kernel:
            # This kills the kernel's process group, including git.
            run_sync(manager.shutdown_kernel)(now=True)


@contextmanager
def _start_worker(environment: dict[str, str]) -> Iterator[None]:
    """Its errors are ignored, because the kernel computes whatever the worker has not."""
    command, null = (sys.executable, "-P", "-m", "fleet.report.worker"), subprocess.DEVNULL
    with subprocess.Popen(command, stdin=null, stdout=null, stderr=null, env=environment) as process:
        try:
            yield
        finally:
            process.kill()


class ExecutionResult(NamedTuple):
    notebook: bytes
    loaded_options: list[Options]
    """The options of each `fleet.load` or `notebook.load` call in the notebook."""


def execute_notebook(
    notebook: Path, options: Options, parameters: dict[str, str], failure_path: Path, *, has_worker: bool
) -> ExecutionResult:
    """Execute `notebook` with papermill. If a cell fails, save the notebook with its error to `failure_path`."""
    try:
        source = notebook.read_bytes()
    except OSError as error:
        raise FleetError(f"Cannot read the notebook {notebook}: {error.strerror}.") from error
    # Precedence: --parameter, then command-line options, then the notebook's saved values.
    override_names = tuple(name for name in options.resolve_paths().to_dict() if name not in parameters)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="fleet-")))
        kernel_options = KernelOptions(options, override_names, loaded_options_path=directory / "loaded.jsonl")
        environment = os.environ | kernel_options.to_environment()
        if has_worker:
            environment[SHARED_DIRECTORY_VARIABLE] = str(directory)
            stack.enter_context(_start_worker(environment))
        kernel = stack.enter_context(start_kernel(directory, environment))
        # jsonschema imports this optional format checker, which takes a second and which no notebook schema uses.
        sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
        logging.getLogger("papermill").setLevel(logging.CRITICAL)
        # Papermill treats braces in a path as a template, so it receives temporary paths without braces.
        input_path, output_path = directory / "given.ipynb", directory / "executed.ipynb"
        write_file_atomically(input_path, _prepare_notebook(notebook, source), durable=False)
        if parameters:
            declared = papermill.inspect_notebook(input_path)
            if unknown := [name for name in parameters if name not in declared]:
                suggestion = format_suggestion(unknown[0], declared)
                raise FleetError(f"{notebook.name} has no parameter `{unknown[0]}`. {suggestion}")
        progress = {"leave": False, "desc": notebook.stem} if sys.stderr.isatty() else False
        settings = {"progress_bar": progress, "request_save_on_cell_execute": False, "start_timeout": 600}
        try:
            papermill.execute_notebook(input_path, output_path, parameters, km=kernel, **settings)
        except papermill.PapermillExecutionError as error:
            write_file_atomically(failure_path, output_path.read_bytes())
            raise FleetError(f"{_format_execution_error(error)}\nThe failed notebook is {failure_path}.") from error
        except OSError as error:
            raise FleetError(f"Cannot write the executed notebook in {directory.parent}: {error.strerror}.") from error
        except (DeadKernelError, RuntimeError) as error:
            message = f"The kernel that ran {notebook.name} died, perhaps for lack of memory: {error}."
            raise FleetError(message) from error
        return ExecutionResult(output_path.read_bytes(), kernel_options.read_loaded_options())


def _format_execution_error(error: papermill.PapermillExecutionError) -> str:
    is_fleet_error = error.ename == FleetError.__name__
    cause = str(error.evalue) if is_fleet_error else f"Cell {error.exec_count} raised {error.ename}: {error.evalue}"
    return cause.splitlines()[0][:500]


def _prepare_notebook(path: Path, source: bytes) -> bytes:
    try:
        notebook = json.loads(source)
        has_required_keys = all(cell.keys() >= {"cell_type", "source", "metadata"} for cell in notebook["cells"])
        if not has_required_keys or notebook["nbformat"] != 4:
            raise ValueError("it is not in version 4 of the format")
        notebook["metadata"]["kernelspec"] = {"name": "python3", "language": "python", "display_name": "Python 3"}
    except (AttributeError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise FleetError(f"{path} is not a notebook: {error}.") from error
    return json.dumps(notebook).encode()
