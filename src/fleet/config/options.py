"""Options shared by commands, notebooks and `fleet.load`, and their transfer to a kernel."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, Self

from fleet.config.code import CodeConfig, override_repositories
from fleet.config.file import Settings
from fleet.config.values import Location, parse_date, parse_dotted_name, parse_location, parse_path
from fleet.errors import FleetError

PathLike = str | os.PathLike[str]

DEFAULT_CONFIG_PATH = Path("fleet.toml")
_MAX_PERIOD_DAYS = 3660

_OPTIONS_VARIABLE = "FLEET_OPTIONS"
_PATH_OPTION_NAMES = ("config", "repo", "inventory", "data_dir")


@dataclass(frozen=True)
class Options:
    config: PathLike | None = None
    demo: bool | None = None
    repo: PathLike | Iterable[PathLike] | None = None
    targets: str | Iterable[str] | None = None
    inventory: PathLike | Iterable[PathLike | Location] | None = None
    data_dir: PathLike | Location | None = None
    as_of: str | date | None = None
    rev: str | None = None
    since: str | date | None = None
    period: int | None = None
    replacements: str | Iterable[str] | None = None

    @property
    def config_file(self) -> Path | None:
        if self.demo or not (self.config or DEFAULT_CONFIG_PATH.exists()):
            return None
        return _parse_absolute_paths("--config", [self.config or DEFAULT_CONFIG_PATH])[0]

    def to_dict(self) -> dict[str, Any]:
        """Return the options that are set, as keyword arguments."""
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}

    def resolve_paths(self) -> Self:
        """Return a copy with absolute paths, and with empty values replaced by None."""
        values: dict[str, Any] = vars(self) | {
            "config": self.config_file,
            "repo": _parse_absolute_paths("--repo", self.repo),
            "data_dir": self.data_dir and parse_location_option("--data-dir", self.data_dir),
            "inventory": self._parse_inventories(),
            "targets": _to_list(self.targets),
            "replacements": _to_list(self.replacements),
        }
        return replace(self, **{name: value or None for name, value in values.items()})

    def apply_to_settings(self, settings: Settings, *, needs_target: bool = True) -> Settings:
        # Notebook parameters can have any type.
        if self.rev is not None and not isinstance(self.rev, str):
            problem = f"rev arrived as the number {self.rev}, which may have lost digits."
            raise FleetError(f"{problem} With papermill, use `-r rev VALUE`.")
        if self.period is not None and (type(self.period) is not int or not 1 <= self.period <= _MAX_PERIOD_DAYS):
            raise FleetError(f"--period: `{self.period}` is not a whole number of days from 1 to {_MAX_PERIOD_DAYS}.")
        code = self._override_code(settings.config.code)
        if needs_target:
            code.validate_has_target()
        overrides = {
            "code": code,
            "data_dir": parse_location_option("--data-dir", self.data_dir or settings.config.data_dir),
            "started": parse_option("--since", parse_date, self.since) if self.since else settings.config.started,
        }
        arguments = ["--demo"] if self.demo else []
        if self.config_file and self.config_file.name != DEFAULT_CONFIG_PATH.name:
            arguments += ["--config", self.config_file.name]
        for option, names in (("--target", self.targets), ("--replacement", self.replacements)):
            arguments += [argument for name in _parse_dotted_names(option, names) for argument in (option, name)]
        # With `rev`, the default date is that of the commit.
        default_date = None if self.rev else settings.as_of
        return replace(
            settings,
            config=settings.config.model_copy(update=overrides),
            inventories=self._parse_inventories(),
            as_of=parse_option("--as-of", parse_date, self.as_of) if self.as_of else default_date,
            rev=self.rev or None,
            period=self.period or settings.period,
            source_arguments=tuple(arguments),
        )

    def _override_code(self, code: CodeConfig) -> CodeConfig:
        targets = tuple(dict.fromkeys(_parse_dotted_names("--target", self.targets) or code.targets))
        replacements = _parse_dotted_names("--replacement", self.replacements) or code.replacements
        code = code.model_copy(update={"targets": targets, "replacements": replacements})
        if paths := _parse_absolute_paths("--repo", self.repo):
            code = override_repositories(code, paths)
        if (targets or code.patterns) and not (code.repo or code.repos):
            return code.model_copy(update={"repo": self.config_file.parent if self.config_file else Path.cwd()})
        return code

    def _parse_inventories(self) -> tuple[Location, ...]:
        return tuple(parse_location_option("--inventory", value) for value in _to_list(self.inventory) if value)


def parse_location_option(option: str, value: object) -> Location:
    return parse_option(option, lambda location: parse_location(location, Path.cwd()), value)


def parse_option[Parsed](option: str, parse: Callable[[Any], Parsed], value: object) -> Parsed:
    try:
        return parse(value)
    except ValueError as error:
        raise FleetError(f"{option}: {error}.") from None


def _to_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | os.PathLike) else list(value or ())


def _parse_dotted_names(option: str, names: str | Iterable[str] | None) -> tuple[str, ...]:
    return tuple(parse_option(option, parse_dotted_name, name.strip()) for name in _to_list(names))


def _parse_absolute_paths(option: str, paths: PathLike | Iterable[PathLike] | None) -> tuple[Path, ...]:
    return tuple(parse_option(option, parse_path, Path(str(path))).absolute() for path in _to_list(paths) if path)


@dataclass(frozen=True)
class KernelOptions:
    options: Options
    override_names: tuple[str, ...] = ()
    """The names of the options that override the values in a notebook's `parameters` cell."""
    working_directory: Path | None = None
    """The command's working directory, if it differs from the kernel's."""
    loaded_options_path: Path | None = None
    """The file to which the kernel appends the options it loads, since a notebook may set its own date or repo."""

    @classmethod
    def from_environment(cls) -> Self | None:
        """Parse FLEET_OPTIONS. Return None unless a fleet command started this process."""
        if _OPTIONS_VARIABLE not in os.environ:
            return None
        values = json.loads(os.environ[_OPTIONS_VARIABLE])
        override_names = tuple(values.pop("overrides", ()))
        directory, loaded_path = (values.pop(name, None) for name in ("directory", "loaded"))
        return cls(Options(**values), override_names, directory and Path(directory), loaded_path and Path(loaded_path))

    def to_environment(self) -> dict[str, str]:
        values = self.options.resolve_paths().to_dict()
        values.update(overrides=self.override_names, directory=self.working_directory, loaded=self.loaded_options_path)
        return {_OPTIONS_VARIABLE: json.dumps(values, default=str)}

    def apply_defaults(self, requested: Options) -> Options:
        """Fill unset options in `requested`, unless it specifies its own data source or disables the demo."""
        values = requested.to_dict()
        paths = {name: self._resolve_path(values[name]) for name in _PATH_OPTION_NAMES if name in values}
        requested = replace(requested, **paths)
        if paths or "demo" in values or (requested.demo is False and self.options.demo):
            return requested
        return replace(self.options, **requested.to_dict())

    def apply_overrides(self, saved: Options) -> Options:
        return replace(saved, **{name: getattr(self.options, name) for name in self.override_names})

    def record_loaded_options(self, loaded: Options) -> None:
        if self.loaded_options_path:
            with self.loaded_options_path.open("a", encoding="utf-8") as stream:
                print(json.dumps(loaded.resolve_paths().to_dict(), default=str), file=stream)

    def read_loaded_options(self) -> list[Options]:
        if not (self.loaded_options_path and self.loaded_options_path.exists()):
            return []
        lines = dict.fromkeys(self.loaded_options_path.read_text("utf-8").splitlines())
        return [Options(**json.loads(line)) for line in lines]

    def _resolve_path(self, value: object) -> Any:
        """Resolve paths that the kernel's working directory lacks against the command's. Keep any other value."""
        if isinstance(value, list | tuple):
            return list(map(self._resolve_path, value))
        if not (self.working_directory and value and isinstance(value, str | os.PathLike)) or Path(str(value)).exists():
            return value
        resolved = self.working_directory / str(value)
        return resolved if resolved.exists() else value
