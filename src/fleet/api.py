"""`fleet.load`, and the resolution of options to the settings that every command uses."""

from collections.abc import Iterable
from datetime import date

from fleet.config.file import Config, Settings, read_config
from fleet.config.options import KernelOptions, Options, PathLike
from fleet.errors import FleetError
lazy from fleet.demo import load_demo_settings
lazy from fleet.views.dashboard import Dashboard


def load(
    config: PathLike | None = None,
    *,
    as_of: str | date | None = None,
    repo: PathLike | Iterable[PathLike] | None = None,
    targets: str | Iterable[str] | None = None,
    inventory: PathLike | Iterable[PathLike] | None = None,
    rev: str | None = None,
    since: str | date | None = None,
    demo: bool | None = None,
    data_dir: PathLike | None = None,
    period: int | None = None,
    replacements: str | Iterable[str] | None = None,
) -> Dashboard:
    """Opens a migration, with the command line's options. Only a `gs://` address contacts Google.

    >>> m = fleet.load("fleet.toml", as_of="2026-04-10")
    >>> m.owners
    """
    options = Options(**locals())
    if kernel_options := KernelOptions.from_environment():
        options = kernel_options.apply_defaults(options)
    return create_dashboard(options)


def create_dashboard(options: Options, *, warn: bool = True) -> Dashboard:
    dashboard = Dashboard(load_settings(options, needs_target=False), warn=warn)
    if kernel_options := KernelOptions.from_environment():
        kernel_options.record_loaded_options(options)
    return dashboard


def load_settings(options: Options, *, needs_source: bool = True, needs_target: bool = True) -> Settings:
    """Return the demo's or the config file's settings, with `options` applied."""
    return options.apply_to_settings(_load_base_settings(options, needs_source), needs_target=needs_target)


def _load_base_settings(options: Options, needs_source: bool) -> Settings:
    if options.demo not in (None, True, False):
        raise FleetError(f"demo is True or False, not {options.demo!r}.")
    if options.demo:
        if options.config or options.repo or options.data_dir or options.inventory:
            raise FleetError("--demo brings its own data: leave out --config, --repo, --inventory and --data-dir.")
        return load_demo_settings()
    if options.config_file:
        return Settings(read_config(options.config_file))
    if needs_source and not (options.repo or options.targets or options.inventory or options.data_dir):
        raise FleetError(
            "There is no fleet.toml here. Write one with `fleet init --repo PATH --target NAME`, "
            "or give --config, --repo with --target, --inventory, --data-dir or --demo."
        )
    return Settings(Config(), has_config_file=False)
