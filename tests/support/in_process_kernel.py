"""A papermill engine that runs cells in this process, which saves a kernel's startup and imports for each report."""

import atexit
import builtins
import os
from contextlib import contextmanager
from unittest.mock import patch

from IPython.core.display_functions import display
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from jupyter_client.manager import AsyncKernelManager
from nbformat.v4 import new_output
from papermill.engines import Engine, papermill_engines
from traitlets.config import Config

_SHELL_CONFIG = Config(HistoryManager={"enabled": False})


@contextmanager
def patch_kernel():
    """Replaces the kernel process. Cells see the environment with which the kernel would have been started."""
    kernel_environment = {}

    async def record_environment(_manager, env, **_):
        kernel_environment.update(env)

    class InProcessEngine(Engine):
        @classmethod
        def execute_managed_notebook(cls, nb_man, kernel_name, **_):
            with patch.dict(os.environ, kernel_environment), _open_shell() as shell:
                for cell in nb_man.nb.cells:
                    if cell.cell_type == "code" and not _execute_cell(shell, cell):
                        break

    with (
        patch.object(AsyncKernelManager, "start_kernel", record_environment),
        patch.dict(papermill_engines._engines, {None: InProcessEngine}),
    ):
        yield


@contextmanager
def _open_shell():
    original_builtins = set(vars(builtins))
    shell = InteractiveShell.instance(config=_SHELL_CONFIG)

    def display_result(value):
        """The default hook prints only the plain-text form of a cell's last expression."""
        if value is not None and not shell.displayhook.quiet():
            display(value)

    shell.display_trap.hook = display_result
    try:
        yield shell
    finally:
        atexit.unregister(shell.atexit_operations)
        shell.restore_sys_module_state()
        InteractiveShell.clear_instance()
        for name in vars(builtins).keys() - original_builtins:
            delattr(builtins, name)


def _execute_cell(shell, cell):
    """Stores the cell's outputs, and returns whether it succeeded."""
    with capture_output() as captured:
        result = shell.run_cell(cell.source, store_history=True)
    cell.execution_count = result.execution_count
    streams = {"stdout": captured.stdout, "stderr": captured.stderr}
    cell.outputs = [new_output("stream", name=name, text=text) for name, text in streams.items() if text]
    cell.outputs += [new_output("display_data", output.data, metadata=output.metadata) for output in captured.outputs]
    if error := result.error_before_exec or result.error_in_exec:
        cell.outputs.append(new_output("error", ename=type(error).__name__, evalue=str(error), traceback=[]))
    return result.success
