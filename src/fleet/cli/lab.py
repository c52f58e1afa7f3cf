"""`fleet lab`: starts JupyterLab in the current interpreter with the command's options."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from fleet.api import load_settings
from fleet.cli.terminal import print_stderr
from fleet.config.options import KernelOptions, Options
from fleet.utils.cache import compute_hash, get_cache_path
from fleet.utils.files import find_bundled_resource, write_file_atomically

_CLOUD_NOTEBOOK_NAME = "explore_fleet.ipynb"


def launch_jupyterlab(options: Options, directory: Path, jupyter_arguments: Sequence[str]) -> NoReturn:
    settings = load_settings(options)
    config = settings.config
    if not options.demo:
        # Make default paths explicit, because the kernels' working directory is the notebook directory.
        options = replace(options, data_dir=config.data_dir, repo=options.repo or config.code.repo)
    kernel_options = KernelOptions(options, working_directory=Path.cwd())
    _copy_notebooks(directory, has_cloud=settings.has_cloud)
    jupyter_directory = get_cache_path(f"jupyter-{compute_hash(sys.executable)}")
    command = [sys.executable, "-P", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel = {"argv": command, "display_name": "Python 3 (fleet)", "language": "python"}
    write_file_atomically(jupyter_directory / "kernels/python3/kernel.json", json.dumps(kernel).encode())
    # The user's own `python3` kernel may be in an environment without fleet. JUPYTER_PATH takes precedence over it.
    search_path = filter(None, [str(jupyter_directory), os.environ.get("JUPYTER_PATH")])
    environment = os.environ | kernel_options.to_environment() | {"JUPYTER_PATH": os.pathsep.join(search_path)}
    # JupyterLab refuses an option that is given twice, so the user's replaces the default.
    given = {argument.partition("=")[0] for argument in jupyter_arguments}
    defaults = {
        ("--ip", "--ServerApp.ip"): "127.0.0.1",
        ("--ServerApp.root_dir", "--notebook-dir"): directory,
        ("--LabApp.default_url",): "/lab/tree/weekly_status.ipynb",
    }
    server = [f"{names[0]}={value}" for names, value in defaults.items() if given.isdisjoint(names)]
    # After exec, JupyterLab handles SIGINT and the kernels' lifetime.
    os.execve(sys.executable, [sys.executable, "-P", "-m", "jupyterlab", *server, *jupyter_arguments], environment)


def _copy_notebooks(directory: Path, *, has_cloud: bool) -> None:
    """Copy the bundled notebooks that `directory` lacks. Existing files are never overwritten."""
    for bundled_path in sorted(find_bundled_resource("notebooks").glob("*.ipynb")):
        if bundled_path.name == _CLOUD_NOTEBOOK_NAME and not has_cloud:
            continue
        user_path = directory / bundled_path.name
        if not user_path.exists():
            write_file_atomically(user_path, bundled_path.read_bytes())
        elif _is_older_edition(user_path, bundled_path):
            fix = "To get the new one, rename yours, run `fleet lab` again, and copy your own cells across."
            print_stderr(f"Note: {user_path} is from an older fleet, and was left as it is. {fix}")


def _is_older_edition(user_path: Path, bundled_path: Path) -> bool:
    """Compare the `fleet_edition` metadata, which survives edits. The first release had none, so it defaults to 1."""
    try:
        user, bundled = (json.loads(path.read_bytes())["metadata"] for path in (user_path, bundled_path))
        return int(user.get("fleet_edition", 1)) < int(bundled.get("fleet_edition", 1))
    except OSError, ValueError, LookupError, TypeError, AttributeError:
        # JupyterLab reports an invalid notebook itself.
        return False
