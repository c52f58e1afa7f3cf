"""The root config model, its parser, and the resolved settings of one run."""

import json
import tomllib
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator
lazy from pydantic_core import ErrorDetails

from fleet.config.cloud import CloudConfig
from fleet.config.code import CodeConfig, list_repository_configs
from fleet.config.stages import CHECK_KINDS, CLOUD_CHECKS, Check, FileCheck, ResourcesGone, Stage, Unused, sort_stages
from fleet.config.values import BucketAddress, ConfigKeyError, ConfigLocation, ConfigModel, Day, Link, Location, Text
from fleet.errors import FleetError
from fleet.utils.cache import memoized_property
from fleet.utils.formatting import format_suggestion

MAX_CONFIG_BYTES = 1 << 20

_EXPECTED_TYPE_DESCRIPTIONS = {
    "string_type": "text in quotes",
    "path_type": "a path in quotes",
    "tuple_type": "a list; tables in a list are headed [[like.this]]",
    "model_type": "a table",
    "dict_type": "a table",
}


class Config(ConfigModel):
    name: Text | None = None
    started: Day | None = None
    due: Day | None = None
    data_dir: ConfigLocation = Field(default=Path("data/snapshots"), validate_default=True)
    report_url: Link | None = None
    """The URL of the directory where reports are published. The status links to its report there."""
    code: CodeConfig = Field(default_factory=CodeConfig)
    cloud: CloudConfig = Field(default_factory=CloudConfig)
    stages: tuple[Stage, ...] = ()

    def list_named_owners(self) -> list[str]:
        names = [*(entry.owner for entry in self.code.decisions), *(stage.owner for stage in self.stages)]
        return [*self.code.owners, *filter(None, names)]

    @field_validator("stages")
    @classmethod
    def _validate_and_sort_stages(cls, stages: tuple[Stage, ...], info: ValidationInfo) -> tuple[Stage, ...]:
        """Validate repository and target names before sorting, because errors cite indices in file order."""
        if not (code := info.data.get("code")):
            return sort_stages(stages)
        repos = [member.name for member in list_repository_configs(code)]
        for number, stage in enumerate(stages, 1):
            checks = {f"stages[{number}].checks[{index}]": check for index, check in enumerate(stage.checks, 1)}
            for key, table in ({f"stages[{number}]": stage} | checks).items():
                if isinstance(table, Stage | FileCheck) and table.repo and table.repo not in repos:
                    problem = f"`{table.repo}` is no repository in [[code.repos]]."
                    raise ConfigKeyError(f"`{key}.repo`: {problem} {format_suggestion(table.repo, repos)}")
                for name in table.unused if isinstance(table, Unused) else ():
                    code.validate_search_name(name, f"{key}.unused")
        return sort_stages(stages)

    @model_validator(mode="after")
    def _validate_waivers_and_groups(self) -> Self:
        for number, waiver in enumerate(self.code.waivers, 1):
            for name in waiver.targets:
                self.code.validate_search_name(name, f"code.waivers[{number}].targets")
        groups = [leftover.group for leftover in self.cloud.leftovers]
        for stage in self.stages:
            for check in stage.checks:
                if isinstance(check, ResourcesGone) and (name := check.resources_gone) not in groups:
                    problem = f"stage `{stage.id}` names `{name}`, which is no group in cloud.leftovers."
                    raise ValueError(f"{problem} {format_suggestion(name, groups)}")
        return self


def read_config(path: Path) -> Config:
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise FleetError(f"{path}: larger than the limit of {MAX_CONFIG_BYTES >> 20} MiB for a config.")
        table = tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise FleetError(f"Cannot read the config {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise FleetError(f"{path}: byte {error.start} is not UTF-8. Save the file as UTF-8.") from error
    except ValueError as error:
        raise FleetError(f"{path}: not valid TOML: {error}.") from error
    except RecursionError as error:
        raise FleetError(f"{path}: nested deeper than the limit of a few hundred levels.") from error
    try:
        return Config.model_validate(table, context={"directory": path.absolute().parent})
    except ValidationError as error:
        # Report an unknown key first, because a misspelled key also causes a "missing" error.
        details = min(error.errors(), key=lambda candidate: candidate["type"] != "extra_forbidden")
        raise FleetError(f"{path}: {_format_validation_error(details)}") from None


def list_config_keys(table: type[ConfigModel] = Config, prefix: str = "") -> list[str]:
    """Return every valid key of `table` in dotted form."""
    keys = []
    for name, field in table.model_fields.items():
        keys.append(prefix + name)
        for inner in _list_nested_models(field.annotation):
            keys += list_config_keys(inner, f"{prefix}{name}.")
    return list(dict.fromkeys(keys))


def _list_nested_models(annotation: Any) -> list[type[ConfigModel]]:
    if isinstance(annotation, type) and issubclass(annotation, ConfigModel):
        return [annotation]
    return [table for argument in get_args(annotation) for table in _list_nested_models(argument)]


def _format_validation_error(details: ErrorDetails) -> str:
    key_path, check = details["loc"], None
    match key_path:
        # The union tag that pydantic adds to the location of a check is not a config key.
        case ("stages", stage, "checks", number, str(kind), *rest) if kind in CHECK_KINDS:
            key_path, check = ("stages", stage, "checks", number, *rest), CHECK_KINDS[kind]
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in key_path).lstrip(".")
    if details["type"] == "extra_forbidden":
        return f"unknown key `{key}`. {_suggest_config_key(key_path, check)}"
    if details["type"] == "missing":
        return f"`{key}` is missing."
    if details["type"] == "value_error":
        reason = str(details["ctx"]["error"])
    elif details["type"] in ("too_short", "string_too_short"):
        reason = "it is empty"
    else:
        expected = _EXPECTED_TYPE_DESCRIPTIONS.get(details["type"], details["msg"].removeprefix("Input should be "))
        reason = f"found {details['input']!r:.60}, expected {expected}"
    sentence = reason if reason.endswith((".", "?")) else f"{reason}."
    has_key = isinstance(details.get("ctx", {}).get("error"), ConfigKeyError)
    return f"`{key}`: {sentence}" if key and not has_key else sentence


def _suggest_config_key(key_path: tuple[int | str, ...], check: type[Check] | None) -> str:
    unknown_key = str(key_path[-1])
    table = ".".join(part for part in key_path[:-1] if isinstance(part, str))
    keys = [key.rpartition(".") for key in list_config_keys()]
    sibling_keys = [name for parent, _, name in keys if parent == table]
    parent_tables = [parent for parent, _, name in keys if name == unknown_key and parent != table]
    if "" in parent_tables:
        return f"`{unknown_key}` belongs at the top, above the first [table]."
    if len(parent_tables) == 1:
        return f"`{unknown_key}` belongs under [{parent_tables[0]}]."
    return format_suggestion(unknown_key, check.model_fields if check else sibling_keys)


@dataclass(frozen=True)
class Settings:
    config: Config
    inventories: tuple[Location, ...] = ()
    as_of: date | None = None
    rev: str | None = None
    period: int = 7
    synthetic: str | None = None
    """The notice to display when the input data is synthetic."""
    temporary_object_directory: Path | None = None
    """For `fleet check`: the git object directory that contains `rev`, a temporary commit of uncommitted changes."""
    has_config_file: bool = True
    """False if the options alone define the migration."""
    source_arguments: tuple[str, ...] = ()
    """The command-line arguments that select this migration, without this machine's directories."""

    @memoized_property
    def has_cloud(self) -> bool:
        """Whether the migration includes cloud resources, as opposed to code only."""
        cloud = self.config.cloud
        if "enabled" in cloud.model_fields_set:
            return cloud.enabled
        has_check = any(isinstance(check, CLOUD_CHECKS) for stage in self.config.stages for check in stage.checks)
        if cloud.model_fields_set or self.inventories or has_check or self._is_scheduler_migration:
            return True
        data_dir = self.config.data_dir
        # A regular file at `data_dir` is a config error, which the snapshot store reports.
        return isinstance(data_dir, BucketAddress) or data_dir.is_file() or any(data_dir.rglob("*.parquet"))

    @property
    def is_service_migration(self) -> bool:
        """Whether the old system is a running service, as opposed to only a package."""
        return self._is_scheduler_migration or self.has_cloud

    @property
    def old_system_name(self) -> str:
        """The old system's name: the old scheduler's, unless the targets refer to something else."""
        cloud = self.config.cloud
        in_cloud = self.has_cloud and bool(cloud.scopes or self.inventories or "old" in cloud.model_fields_set)
        if in_cloud or self._is_scheduler_migration:
            return cloud.old.name
        code = self.config.code
        return ", ".join(code.targets or (pattern.name for pattern in code.patterns))

    @property
    def title(self) -> str:
        return self.config.name or f"Moving off {self.old_system_name}"

    @property
    def _is_scheduler_migration(self) -> bool:
        code = self.config.code
        return not (code.targets or code.patterns) or self.config.cloud.old.name.casefold() in code.targets


def get_day_end(day: date) -> datetime:
    return datetime.combine(day, time.max, UTC)


def get_day_start(day: date) -> datetime:
    return datetime.combine(day, time.min, UTC)
