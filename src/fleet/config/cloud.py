"""The `[cloud]` table. The scheduler rules default to Ray and Iris."""

from datetime import timedelta
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from fleet.config.values import AssetType, ConfigModel, Day, Days, Identifiers, NotEmpty, Patterns, Scopes, Text, Texts

UNATTRIBUTED = "Unattributed"
_TEMPLATE_SUFFIXES = (".j2", ".jinja", ".jinja2", ".tpl", ".tmpl", ".tftpl", ".template")
# JSON is a subset of YAML, and the cluster launchers parse it as YAML.
YAML_FILE_PATTERNS = ("*.yaml", "*.yml", "*.json", *(f"*.y*ml{suffix}" for suffix in _TEMPLATE_SUFFIXES))

_DEFAULT_SCHEDULERS: dict[str, dict[str, Any]] = {
    "old": {
        "name": "Ray",
        "labels": ["ray-cluster-name={cluster}", "ray-node-type", "ray-node-name", "ray-user-node-type"],
        "names": ["ray-{cluster}-worker-*-tpu", "ray-{cluster}-worker-*-compute", "ray-worker-*", "ray-*-worker-*"],
        "pool_labels": ["ray-user-node-type"],
        "heads": ["ray-{cluster}-head-*"],
        # SkyPilot sets Ray's labels on its own machines.
        "except_labels": ["skypilot-cluster-name"],
    },
    "new": {
        "name": "Iris",
        # Early Iris versions had no `iris-` prefix. Their `-managed` label is omitted, because CI runners also have it.
        "labels": ["iris-{cluster}-managed=true", "iris-{cluster}-scale-group", "{cluster}-scale-group"],
        # A failed create leaves only a name, which ends in the date, the time and a random suffix.
        "names": ["{cluster}-tpu*-20??????-????-????????", "*-20??????-????-????????"],
        "pool_labels": ["*-scale-group"],
        "heads": ["iris-controller-{cluster}"],
        "manual_labels": ["iris-*-manual=true"],
    },
}


class ShareOf(StrEnum):
    """The machine kinds that the share metric counts."""

    TPU = "tpu"
    GPU = "gpu"
    ALL = "all"


class SchedulerConfig(ConfigModel):
    name: Text
    labels: Texts = ()
    names: Texts = ()
    pool_labels: Texts = ()
    heads: Texts = ()
    manual_labels: Texts = ()
    except_labels: Texts = ()
    """A machine with one of these labels belongs to another tool, even if it matches `labels` or `names`."""
    files: Patterns = YAML_FILE_PATTERNS


class ResourceSelector(ConfigModel):
    names: Texts = ()
    labels: Texts = ()
    zones: Texts = ()
    except_names: Texts = ()

    @model_validator(mode="after")
    def _validate_not_empty(self) -> Self:
        if not (self.names or self.labels or self.zones):
            raise ValueError('give `names`, `labels` or `zones`; names = "*" selects everything')
        return self


class KnownNodesConfig(ResourceSelector):
    accelerators: Texts = ()
    """Wildcards for the accelerator name, such as `v4-2048`. A machine of unknown size matches none."""
    cluster: Text | None = None
    pool: Text | None = None
    unrelated: Text | None = None

    @model_validator(mode="after")
    def _validate_cluster_or_unrelated(self) -> Self:
        if (self.cluster is None) == (self.unrelated is None):
            raise ValueError("give either `cluster` (of the old system) or `unrelated` (what these nodes are)")
        return self


class TeardownGroupConfig(ResourceSelector):
    group: Text
    type: AssetType
    apart: bool = False


class ShutdownConfirmation(ConfigModel):
    """Manual confirmation that the clusters in `cluster` were shut down by the date `on`."""

    cluster: Annotated[Identifiers, NotEmpty]
    by: Text
    on: Day


class CloudConfig(ConfigModel):
    enabled: bool = True
    scopes: Scopes = ()
    quota_project: Text | None = None
    bigquery_limit_gib: Annotated[float, Field(gt=0, le=1e9, strict=True)] = 100
    quiet_days: Days = 7
    stale_after: Days = 2
    read_every: Annotated[int, Field(ge=1, le=7 * 1440, strict=True)] = 5
    """The backfill sampling interval in minutes, and the maximum gap between samples that prove idleness."""
    share_of: ShareOf | None = None
    old: SchedulerConfig = Field(default={}, validate_default=True)
    new: SchedulerConfig = Field(default={}, validate_default=True)
    known: tuple[KnownNodesConfig, ...] = ()
    switched_off: tuple[ShutdownConfirmation, ...] = ()
    leftovers: tuple[TeardownGroupConfig, ...] = ()

    @property
    def scheduler_names(self) -> list[str]:
        return [self.old.name, self.new.name, UNATTRIBUTED]

    @property
    def sample_interval(self) -> timedelta:
        return timedelta(minutes=self.read_every)

    @property
    def max_sample_gap(self) -> timedelta:
        """The sampling interval, plus a tolerance for scheduled samples that start late."""
        return self.sample_interval + min(self.sample_interval / 10, timedelta(hours=1))

    @property
    def accepts_samples(self) -> bool:
        """Whether inventory samples may replace the audit log as proof of idleness."""
        return "read_every" in self.model_fields_set

    @field_validator("share_of", mode="before")
    @classmethod
    def _normalize_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("old", "new", mode="before")
    @classmethod
    def _apply_scheduler_defaults(cls, table: Any, info: ValidationInfo) -> Any:
        if not isinstance(table, dict):
            return table
        name = table.get("name", _DEFAULT_SCHEDULERS[str(info.field_name)]["name"])
        # Defaults are selected by `name`, so that Iris can be the old scheduler and Slurm inherits none.
        by_name = {defaults["name"].casefold(): defaults for defaults in _DEFAULT_SCHEDULERS.values()}
        return by_name.get(str(name).casefold(), {}) | table

    @model_validator(mode="after")
    def _validate_unique_names(self) -> Self:
        if len(set(self.scheduler_names)) < 3:
            raise ValueError(f"`old` and `new` need different names, and neither can be {UNATTRIBUTED}")
        groups = [leftover.group for leftover in self.leftovers]
        if duplicates := [group for group in groups if groups.count(group) > 1]:
            raise ValueError(f"the leftover group `{duplicates[0]}` is named twice")
        return self
