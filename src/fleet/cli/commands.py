"""Command definitions. Imports are lazy, so a command loads only the libraries that it uses."""

import gc
import inspect
import io
import os
import signal
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fleet.cli.terminal import OutputFormat, print_frame, print_frame_list, print_stderr, print_table
from fleet.errors import FleetError
from fleet.utils import GC_THRESHOLD
lazy from fleet.api import load_settings
lazy from fleet.checks.gate import run_gate
lazy from fleet.cli.gate import print_gate_result
lazy from fleet.cli.impact import run_impact
lazy from fleet.cli.lab import launch_jupyterlab
lazy from fleet.cli.snapshot import SnapshotOptions, capture_snapshots, format_capture_result
lazy from fleet.cli.starter import regenerate_stages, write_initial_config
lazy from fleet.config.options import Options
lazy from fleet.migration import Frame, Migration
lazy from fleet.report.publish import publish_report
lazy from fleet.views.owner_filter import narrow

# Typer evaluates each command's annotations. The alias defers importing `Options`, and pydantic, past `--help`.
type _LazyOptions = Options

_OWNER_HELP = "Only the part of one person, CODEOWNERS team or area."
_API_HELP = "Only the files that call one API, such as ray.remote."
_AUDIT_LOG_HELP = "Saved `gcloud logging read` output, from --since to --at. Repeatable."
_ZONE_HELP = "A listed zone, or `all`. Repeatable."
_SCOPE_HELP = "projects/ID, folders/N or organizations/N. Repeatable."
_FROM_HELP = "A listing, directory or gs:// prefix. Repeatable."
_DATA_DIR_HELP = "Snapshots: a directory, or gs://BUCKET/PREFIX. By default data/snapshots."
_FormatOption = Annotated[OutputFormat, Option("--format", case_sensitive=False, help="The output format.")]

app = typer.Typer(
    help="Can the old system be switched off, and if not, what is in the way? Try `fleet report --demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _build_option(name: str, value_type: Any, flag: str, metavar: str | None, help_text: str) -> inspect.Parameter:
    """Build the Typer parameter for the field `name` of `Options`."""
    annotation: Any = Annotated[(value_type | None, Option(flag, metavar=metavar, help=help_text, show_default=False))]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_SHARED_OPTIONS = (
    _build_option("config", Path, "--config", "FILE", "The config. By default ./fleet.toml, if there is one."),
    _build_option("demo", bool, "--demo", None, "Use the synthetic demo."),
    _build_option("repo", list[Path], "--repo", "PATH", "A git repository to read. Repeatable."),
    _build_option("targets", list[str], "--target", "NAME", "A dotted name to move off. Repeatable."),
    _build_option("replacements", list[str], "--replacement", "NAME", "A dotted name to move to. Repeatable."),
    _build_option("inventory", list[str], "--inventory", "FILE", "A saved listing, read and not stored. Repeatable."),
    _build_option("data_dir", str, "--data-dir", "DIR", _DATA_DIR_HELP),
    _build_option("as_of", str, "--as-of", "DATE", "Report the end of this day, in UTC."),
    _build_option("rev", str, "--rev", "REV", "Report this commit or branch."),
    _build_option("since", str, "--since", "DATE", "Open the history on this day, in place of `started`."),
    _build_option("period", int, "--period", "DAYS", "The review period. By default 7."),
)


def add_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Expose the shared options to Typer, and pass them to `command` as its first argument, an `Options`."""

    @wraps(command)
    def run_command(**values: Any) -> None:
        options = Options(**{option.name: values.pop(option.name) for option in _SHARED_OPTIONS})
        command(options, **values)

    _, *command_parameters = inspect.signature(command).parameters.values()
    parameters = [*command_parameters, *_SHARED_OPTIONS]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


@app.command("init")
@add_shared_options
def run_init_command(
    options: _LazyOptions,
    stages: Annotated[bool, Option("--stages", help="Only print stages, drafted anew from your config.")] = False,
) -> None:
    """Write a commented fleet.toml, with a first plan drafted from the code. It never overwrites one.

    Example: fleet init --repo ../marin --target ray --replacement iris
    """
    print(regenerate_stages(options) if stages else write_initial_config(options))


@app.command("snapshot")
@add_shared_options
def run_snapshot_command(
    options: _LazyOptions,
    scope: Annotated[list[str] | None, Option("--scope", metavar="SCOPE", help=_SCOPE_HELP)] = None,
    backfill: Annotated[bool, Option("--backfill", help="Read the missing days, and the audit log.")] = False,
    files: Annotated[list[str] | None, Option("--from", metavar="FILE", help=_FROM_HELP)] = None,
    bigquery: Annotated[str | None, Option(metavar="PROJECT.DATASET.TABLE", help="Store its new exports.")] = None,
    at: Annotated[str | None, Option(metavar="TIME", help="When the files were read; UTC unless it says.")] = None,
    covers: Annotated[list[str] | None, Option(metavar="TYPE", help="A type that was listed, even if empty.")] = None,
    zone: Annotated[list[str] | None, Option("--zone", metavar="ZONE", help=_ZONE_HELP)] = None,
    complete: Annotated[bool, Option("--complete", help="The files were not filtered: absent means gone.")] = False,
    audit_log: Annotated[list[str] | None, Option(metavar="FILE", help=_AUDIT_LOG_HELP)] = None,
) -> None:
    """Store the cloud's state: live, from saved files, or from exports in BigQuery.

    Example: fleet snapshot --scope projects/my-project --backfill
    """
    scope, files, covers, zone, audit_log = (values or [] for values in (scope, files, covers, zone, audit_log))
    request = SnapshotOptions(scope, files, bigquery, at, covers, zone, backfill, complete, audit_log)
    for stored in capture_snapshots(options, request):
        print_stderr(format_capture_result(stored))
        print(stored.path)


@app.command("show")
@add_shared_options
def run_show_command(
    options: _LazyOptions,
    frame: Annotated[str | None, Argument(metavar="FRAME", help="Without one, the frames are listed by topic.")] = None,
    output_format: _FormatOption = OutputFormat.TABLE,
    columns: Annotated[bool, Option("--columns", help="Say what the frame's columns mean.")] = False,
    of: Annotated[str | None, Option(metavar="PATH", help="For `dependents`: all that reach this file.")] = None,
    owner: Annotated[str | None, Option(metavar="NAME", help=_OWNER_HELP)] = None,
    api: Annotated[str | None, Option(metavar="NAME", help=_API_HELP)] = None,
) -> None:
    """Print a frame.

    Example: fleet show owners --demo --format csv
    """
    owner = _select_assignee(owner, api)
    if of is not None and frame != "dependents":
        raise FleetError("--of goes with one frame, as in `fleet show dependents --of PATH`.")
    if owner is not None and (frame is None or of is not None or not owner.strip()):
        raise FleetError("--owner and --api take a name and a frame, but not --of: `fleet show files --owner NAME`.")
    if frame is None:
        print_frame_list()
        return
    if columns:
        definition = Frame.get_by_name(frame)
        print(definition.description, end="\n\n")
        print_table([[column.name, column.description] for column in definition.columns])
        return
    m = Migration(load_settings(options), warn=False)
    if owner:
        rows = narrow(m, frame, owner)
    elif of is not None:
        rows = m.dependents_of(of)
    else:
        rows = m.frame(frame)
    if reason := m.why_unknown(frame):
        raise FleetError(reason)
    for message in filter(None, [m.settings.synthetic, *m.list_caveats(frame)]):
        print_stderr(f"Note: {message}")
    if owner and rows.empty:
        print_stderr(f"Note: nothing in `{frame}` belongs to {m.get_assignee_view(owner).name}.")
    print_frame(rows, output_format)


@app.command("report")
@add_shared_options
def run_report_command(
    options: _LazyOptions,
    out: Annotated[Path, Option(metavar="DIR", help="Where the report goes.")] = Path("reports"),
    owner: Annotated[str | None, Option(metavar="NAME", help=_OWNER_HELP)] = None,
    api: Annotated[str | None, Option(metavar="NAME", help=_API_HELP)] = None,
    notebook: Annotated[Path | None, Option(metavar="FILE", help="Render this notebook instead.")] = None,
    parameter: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="For that notebook. Repeatable.")] = None,
) -> None:
    """Run the weekly notebook, and write it as HTML, Markdown and JSON.

    Example: fleet report --demo --as-of 2026-04-22
    """
    pairs = (pair.partition("=") for pair in parameter or ())
    parameters = {name: value for name, _, value in pairs}
    if owner := _select_assignee(owner, api):
        parameters["owner"] = owner
    print(*publish_report(options, out, notebook, parameters), sep="\n")


@app.command("check")
@add_shared_options
def run_check_command(
    options: _LazyOptions,
    base: Annotated[str | None, Option(metavar="REF", help="By default code.branch, or the default branch.")] = None,
    staged: Annotated[bool, Option("--staged", help="Judge what is staged, as a hook should.")] = False,
) -> None:
    """Fail if a change adds a use or a call site of a target, or regresses a stage.

    Example: fleet check --base origin/main
    """
    if options.rev or options.as_of:
        raise FleetError("`fleet check` reads the working tree, so --rev and --as-of do not apply. See --base.")
    outcome = run_gate(load_settings(options), base, staged=staged)
    print_gate_result(outcome)
    raise typer.Exit(0 if outcome.is_passing else 1)


@app.command("impact")
@add_shared_options
def run_impact_command(
    options: _LazyOptions,
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Tracked files or directories, deleted together.")],
    output_format: _FormatOption = OutputFormat.TABLE,
) -> None:
    """Say what deleting files would break. Exit 1 if something imports or runs one. It needs no config.

    Example: fleet impact scripts/ray lib/launch.py
    """
    raise typer.Exit(1 if run_impact(options, paths, output_format) else 0)


@app.command("lab")
@add_shared_options
def run_lab_command(
    options: _LazyOptions,
    arguments: Annotated[list[str] | None, Argument(metavar="ARGUMENT...", help="For JupyterLab, after `--`.")] = None,
    notebooks: Annotated[Path, Option(metavar="DIR", help="Missing notebooks are copied here.")] = Path("notebooks"),
) -> None:
    """Open JupyterLab on the notebooks.

    Example: fleet lab --demo -- --port 8899
    """
    launch_jupyterlab(options, notebooks.absolute(), arguments or [])


def _select_assignee(owner: str | None, api: str | None) -> str | None:
    """Return the value of the notebooks' `owner` parameter, in which an API has the prefix `api:`."""
    if owner is not None and api is not None:
        raise FleetError("Give --owner or --api, not both.")
    return owner if api is None else f"api:{api}"


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    # SystemExit runs the cleanup handlers that stop git and the kernel. The default SIGTERM action does not.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(prog_name="fleet")
    except FleetError as error:
        print_stderr(f"fleet: {error}")
        sys.exit(2)
    except OSError as error:
        path_suffix = f": {os.fsdecode(error.filename)}" if error.filename else ""
        print_stderr(f"fleet: {error.strerror or error}{path_suffix}.")
        sys.exit(2)
