"""Accelerator names and sizes, and one attributed record type for TPU nodes, VMs and queued resources."""

import re
from collections.abc import Iterable, Iterator
from enum import StrEnum
from functools import cache, lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleet.cloud import assets
from fleet.cloud.assets import INSTANCE, NODE, QUEUED_RESOURCE, Asset, IndexArray
from fleet.config.cloud import UNATTRIBUTED, CloudConfig, ResourceSelector, SchedulerConfig, ShareOf
from fleet.utils.paths import compile_wildcard, match_name

_CORES_PER_CHIP = {"v2": 2, "v3": 2, "v4": 2, "v5litepod": 1, "v5p": 2, "v6e": 1, "tpu7x": 2}
_TPU_FAMILY_ALIASES = {"v5e": "v5litepod", "v5lite_pod": "v5litepod", "v7x": "tpu7x"}

_TPU_MACHINE_TYPE_PATTERN = re.compile(r"(?P<series>ct\d\w*|tpu\d\w*)-\w+-(?P<chips>\d{1,4})t(-\w+)*")
_TPU_BY_SERIES = {
    "ct3": "v3", "ct3p": "v3", "ct4p": "v4", "ct5l": "v5litepod", "ct5lp": "v5litepod", "ct5p": "v5p", "ct6e": "v6e",
}  # fmt: skip

# Every machine of Compute Engine's A and G series has GPUs built in.
_GPU_MACHINE_TYPE_PATTERN = re.compile(
    r"(?P<series>[ag]\d+x?)-(?P<shape>[a-z]+)-(?P<size>\d{1,4})(?P<counts_gpus>g)?(-\w+)*"
)
_GPU_BY_SHAPE = {"a2-ultragpu": "a100-80gb", "a3-ultragpu": "h200", "a4x-maxgpu": "gb300"}
_GPU_BY_SERIES = {"a2": "a100", "a3": "h100", "a4": "b200", "a4x": "gb200", "g2": "l4", "g4": "rtx-pro-6000"}
_GPU_COUNT_BY_CPU_COUNT = {
    "g2": {4: 1, 8: 1, 12: 1, 16: 1, 32: 1, 24: 2, 48: 4, 96: 8},
    "g4": {48: 1, 96: 2, 192: 4, 384: 8},
}
_GPU_MODEL_ALIASES = {"h100-80gb": "h100", "h100-mega-80gb": "h100", "h200-141gb": "h200"}
MACHINE_ASSET_TYPES = (NODE, INSTANCE, QUEUED_RESOURCE)

IDLE_STATES = frozenset({"STOPPED", "PREEMPTED", "TERMINATED", "SUSPENDED", "HIDDEN"})
# An ACTIVE request has a node, which is counted instead.
_NON_PENDING_REQUEST_STATES = frozenset({"ACTIVE", "SUSPENDING", "SUSPENDED", "FAILED", "DELETING"})

# These columns, the names and the labels are the only inputs to `Machine.from_asset`.
_MACHINE_COLUMNS = (
    "type", "project", "location", "state", "accelerator", "machine_type", "gpu", "gpu_count", "provisioning",
    "requested_slices",
)  # fmt: skip

TYPE_NOUNS = {NODE: "TPU nodes", INSTANCE: "Compute instances", QUEUED_RESOURCE: "queued resources"}
SHARE_NODE_LABELS = {ShareOf.TPU: "TPU nodes", ShareOf.GPU: "GPU VMs", ShareOf.ALL: "machines"}
"""The label of the share's denominator, for headings."""
_SHARE_CHIP_LABELS = {ShareOf.TPU: "TPU chips", ShareOf.GPU: "GPUs", ShareOf.ALL: "chips"}


class Accelerator(NamedTuple):
    is_tpu: bool
    name: str
    chip_count: int | None


def find_accelerator(machine_type: str | None, gpu_type: str | None, gpu_count: int | None) -> Accelerator | None:
    """Return the attached GPUs, or else those built into `machine_type`. A record can list the same GPUs both ways."""
    if gpu_type and gpu_count != 0:
        return Accelerator(False, format_gpu_name(gpu_type, gpu_count), gpu_count)
    return _find_builtin_accelerator((machine_type or "").rpartition("/")[2].lower())


def format_accelerator_name(family: str, size: object) -> str:
    return f"{_normalize_tpu_family(family)}-{size}"


def format_tpu_name(family: str, chips: int) -> str:
    return format_accelerator_name(family, chips * _CORES_PER_CHIP.get(_normalize_tpu_family(family), 1))


def format_gpu_name(gpu_type: str, count: int | None) -> str:
    """Format `.../acceleratorTypes/nvidia-tesla-t4` with `count` 4 as `t4-4`."""
    model = gpu_type.rpartition("/")[2].lower().removeprefix("nvidia-").removeprefix("tesla-")
    return f"{_GPU_MODEL_ALIASES.get(model, model)}-{count or '?'}"


def format_topology_name(family: str, topology: str) -> str | None:
    """Format `family` V5P with `topology` 2x2x1 as `v5p-8`. Return None if either is invalid."""
    family = _normalize_tpu_family(family)
    if family not in _CORES_PER_CHIP or not re.fullmatch(r"\d{1,4}(x\d{1,4}){0,3}", topology):
        return None
    return format_tpu_name(family, prod(map(int, topology.split("x"))))


@cache
def count_chips(accelerator: str | None) -> int | None:
    """Return the chip count of a TPU slice type such as `v4-8`, or None if the type is unrecognized."""
    family, _, size = (accelerator or "").rpartition("-")
    cores_per_chip = _CORES_PER_CHIP.get(_normalize_tpu_family(family))
    if not cores_per_chip or not re.fullmatch(r"[0-9]{1,6}", size):
        return None
    return int(size) // cores_per_chip or None


def get_generation(accelerator: str | None) -> str | None:
    """Return the TPU generation or GPU model of `accelerator`."""
    family = (accelerator or "").lower().rpartition("-")[0]
    return family.replace("v5litepod", "v5e") or None


@cache
def _find_builtin_accelerator(machine_type: str) -> Accelerator | None:
    if tpu := _TPU_MACHINE_TYPE_PATTERN.fullmatch(machine_type):
        family, chips = _TPU_BY_SERIES.get(tpu["series"], tpu["series"]), int(tpu["chips"])
        return Accelerator(True, format_tpu_name(family, chips), chips)
    if gpu := _GPU_MACHINE_TYPE_PATTERN.fullmatch(machine_type):
        series, size = gpu["series"], int(gpu["size"])
        model = _GPU_BY_SHAPE.get(f"{series}-{gpu['shape']}") or _GPU_BY_SERIES.get(series, series)
        count = size if gpu["counts_gpus"] else _GPU_COUNT_BY_CPU_COUNT.get(series, {}).get(size)
        return Accelerator(False, format_gpu_name(model, count), count)
    return None


def _normalize_tpu_family(family: str) -> str:
    """Return the TPU API's name for `family`."""
    return _TPU_FAMILY_ALIASES.get(family.lower(), family.lower())


class MatchedBy(StrEnum):
    LABEL = "label"
    NAME = "name"


class Attribution(NamedTuple):
    scheduler: str
    matched_by: MatchedBy | None = None
    cluster: str | None = None
    pool: str | None = None
    is_disputed: bool = False  # True if both schedulers match the machine.
    unrelated: str | None = None  # The `cloud.known` description of an unattributed machine.
    is_manual: bool = False  # True if the machine was created manually, so pool maximums do not apply.


def attribute_asset(asset: Asset, cloud: CloudConfig) -> Attribution:
    attribution = _match_schedulers(asset, cloud)
    if attribution.cluster or attribution.scheduler == cloud.new.name:
        return attribution
    # A `cluster` rule assigns an old cluster. An `unrelated` rule needs an unattributed asset.
    _, accelerator, _ = _get_asset_hardware(asset, is_head=False)
    for rule in cloud.known:
        if rule.accelerators and not (accelerator and match_name(rule.accelerators, accelerator)):
            continue
        if rule.cluster and matches_selector(rule, asset):
            matched_by = attribution.matched_by or (MatchedBy.LABEL if rule.labels else MatchedBy.NAME)
            pool = attribution.pool or rule.pool
            return Attribution(cloud.old.name, matched_by, rule.cluster, pool, attribution.is_disputed)
        if attribution.scheduler == UNATTRIBUTED and matches_selector(rule, asset):
            return attribution._replace(unrelated=rule.unrelated)
    return attribution


def matches_selector(selector: ResourceSelector, asset: Asset) -> bool:
    names = _list_asset_names(asset)
    return (
        (not selector.names or any(match_name(selector.names, name) for name in names))
        and (not selector.zones or bool(match_name(selector.zones, asset.location)))
        and (not selector.labels or any(_match_labels(selector.labels, asset.labels)))
        and not any(match_name(selector.except_names, name) for name in names)
    )


def _list_asset_names(asset: Asset) -> tuple[str, ...]:
    name = asset.short_name
    if asset.requested_name:
        return name, asset.requested_name
    # Image names include a digest, which patterns omit.
    return (name, name.partition("@")[0]) if "@" in name else (name,)


def _match_schedulers(asset: Asset, cloud: CloudConfig) -> Attribution:
    """Return the first match, by label and then by name. A later match for its scheduler may supply the cluster."""
    # The old scheduler precedes the new, so a conflict never permits a shutdown.
    schedulers = [item for item in (cloud.old, cloud.new) if not any(_match_labels(item.except_labels, asset.labels))]
    candidates = [match for scheduler in schedulers if (match := _attribute_by_label(asset, scheduler))]
    for scheduler, name in product(schedulers, _list_asset_names(asset)):
        if name_match := match_name((*scheduler.names, *scheduler.heads), name):
            candidates.append(Attribution(scheduler.name, MatchedBy.NAME, name_match.groupdict().get("cluster")))
    if not candidates:
        other_tools = (key for key, value in asset.labels if _match_label(cloud.old.except_labels, key, value))
        return Attribution(UNATTRIBUTED, unrelated=next(other_tools, None))
    same_scheduler = [attribution for attribution in candidates if attribution.scheduler == candidates[0].scheduler]
    cluster = next((attribution.cluster for attribution in same_scheduler if attribution.cluster), None)
    return candidates[0]._replace(cluster=cluster, is_disputed=len(same_scheduler) < len(candidates))


def _attribute_by_label(asset: Asset, scheduler: SchedulerConfig) -> Attribution | None:
    matches = sorted(_match_labels(scheduler.labels, asset.labels))
    if not matches:
        return None
    cluster = next((cluster for _, cluster in matches if cluster), None)
    pool = next((value for key, value in asset.labels if _match_label(scheduler.pool_labels, key, "")), None)
    is_manual = any(_match_labels(scheduler.manual_labels, asset.labels))
    return Attribution(scheduler.name, MatchedBy.LABEL, cluster, pool, is_manual=is_manual)


def _match_labels(patterns: tuple[str, ...], labels: Iterable[tuple[str, str]]) -> Iterator[tuple[int, str]]:
    return filter(None, (_match_label(patterns, key, value) for key, value in labels))


@lru_cache(1 << 16)
def _match_label(patterns: tuple[str, ...], key: str, value: str) -> tuple[int, str] | None:
    """Return the index of the first matching `key` or `key=value` pattern, and the cluster that it captures or ""."""
    for index, pattern in enumerate(patterns):
        key_pattern, has_value, value_pattern = pattern.partition("=")
        key_match = compile_wildcard(key_pattern).fullmatch(key)
        value_match = compile_wildcard(value_pattern if has_value else "*").fullmatch(value)
        if key_match and value_match:
            return index, (key_match.groupdict() | value_match.groupdict()).get("cluster", "")
    return None


class MachineKind(StrEnum):
    TPU_SLICE = "tpu_slice"
    TPU_VM = "tpu_vm"
    GPU_VM = "gpu_vm"
    VM = "vm"
    HEAD = "head"
    """A scheduler's head VM without accelerators. A head with accelerators runs jobs, so it is TPU_VM or GPU_VM."""
    REQUEST = "request"  # A queued resource for a TPU slice.

    @classmethod
    def from_accelerator(cls, accelerator: Accelerator | None, *, is_head: bool) -> MachineKind:
        if accelerator:
            return cls.TPU_VM if accelerator.is_tpu else cls.GPU_VM
        return cls.HEAD if is_head else cls.VM

    @property
    def asset_type(self) -> str:
        return NODE if self is MachineKind.TPU_SLICE else QUEUED_RESOURCE if self is MachineKind.REQUEST else INSTANCE

    @property
    def has_accelerator(self) -> bool:
        return self not in (MachineKind.VM, MachineKind.HEAD)


KIND_NOUNS = {
    MachineKind.TPU_SLICE: "node",
    MachineKind.TPU_VM: "TPU VM",
    MachineKind.GPU_VM: "GPU VM",
    MachineKind.VM: "VM",
    MachineKind.HEAD: "head",
    MachineKind.REQUEST: "request",
}
KINDS_BY_SHARE_METRIC = {
    ShareOf.TPU: (MachineKind.TPU_SLICE, MachineKind.TPU_VM),
    ShareOf.GPU: (MachineKind.GPU_VM,),
    ShareOf.ALL: (MachineKind.TPU_SLICE, MachineKind.TPU_VM, MachineKind.GPU_VM, MachineKind.VM),
}


class Provisioning(StrEnum):
    ON_DEMAND = "on_demand"
    PREEMPTIBLE = "preemptible"
    RESERVED = "reserved"


_PROVISIONING_BY_API_VALUE: dict[str | None, Provisioning] = {
    **dict.fromkeys(("STANDARD", "FLEX_START"), Provisioning.ON_DEMAND),
    **dict.fromkeys(("PREEMPTIBLE", "SPOT"), Provisioning.PREEMPTIBLE),
    **dict.fromkeys(("RESERVED", "RESERVATION_BOUND"), Provisioning.RESERVED),
}


class Machine(NamedTuple):
    """A machine's attributes without its name, so that equivalent machines compare equal and can be counted."""

    kind: MachineKind
    project: str  # The project ID or number, as it appears in the asset.
    zone: str
    state: str | None
    accelerator: str | None
    chips: int | None  # None if the chip count is unknown.
    provisioning: Provisioning | None
    is_head: bool
    attribution: Attribution

    @classmethod
    def from_asset(cls, asset: Asset, cloud: CloudConfig) -> Machine:
        is_head = bool(match_name((*cloud.old.heads, *cloud.new.heads), asset.short_name))
        kind, accelerator, chips = _get_asset_hardware(asset, is_head=is_head)
        provisioning = _PROVISIONING_BY_API_VALUE.get(asset.provisioning)
        project, zone, attribution = asset.project, asset.location, attribute_asset(asset, cloud)
        return cls(kind, project, zone, asset.state, accelerator, chips, provisioning, is_head, attribution)

    @classmethod
    def from_json(cls, row: list[Any]) -> Machine:
        stored = cls._make(row)
        scheduler, matched_by, *other_fields = row[-1]
        attribution = Attribution(scheduler, MatchedBy(matched_by) if matched_by else None, *other_fields)
        provisioning = Provisioning(stored.provisioning) if stored.provisioning else None
        return stored._replace(kind=MachineKind(stored.kind), provisioning=provisioning, attribution=attribution)

    @property
    def is_tracked(self) -> bool:
        """False for unattributed VMs without accelerators, and for requests that are no longer pending."""
        if self.kind is MachineKind.REQUEST:
            return self.is_running
        return self.kind.has_accelerator or self.attribution.scheduler != UNATTRIBUTED

    @property
    def is_ready(self) -> bool:
        return self.state in ("READY", "RUNNING")

    @property
    def is_running(self) -> bool:
        """True unless the state is known to be inactive. A CREATING node indicates demand, like a READY one."""
        if self.kind is MachineKind.REQUEST:
            return self.state not in _NON_PENDING_REQUEST_STATES
        return self.state not in IDLE_STATES and self.state != "DELETING"

    @property
    def may_have_gpus(self) -> bool:
        """True if the VM is classified as CPU-only just because its record omits attached GPUs."""
        return not self.kind.has_accelerator and self.chips is None

    @property
    def is_unclassified(self) -> bool:
        return self.attribution.scheduler == UNATTRIBUTED and not self.attribution.unrelated

    def is_included_in_share(self, share_of: ShareOf) -> bool:
        """Return whether the share metric `share_of` includes this machine when it is ready."""
        return self.is_tracked and self.kind in KINDS_BY_SHARE_METRIC[share_of]


class MachineCount(NamedTuple):
    machine: Machine
    machine_count: int


def get_denominator_label(share_of: ShareOf, unit: str) -> str:
    """Return the label of the share's denominator. `unit` is `nodes` or `chips`."""
    return SHARE_NODE_LABELS[share_of] if unit == "nodes" else _SHARE_CHIP_LABELS[share_of]


def _get_asset_hardware(asset: Asset, *, is_head: bool) -> tuple[MachineKind, str | None, int | None]:
    slice_chips = count_chips(asset.accelerator)
    if asset.type == NODE:
        return MachineKind.TPU_SLICE, asset.accelerator, slice_chips
    if asset.type == QUEUED_RESOURCE:
        return MachineKind.REQUEST, asset.accelerator, slice_chips and slice_chips * (asset.requested_slices or 1)
    accelerator = find_accelerator(asset.machine_type, asset.gpu, asset.gpu_count)
    kind = MachineKind.from_accelerator(accelerator, is_head=is_head)
    if accelerator:
        return kind, accelerator.name, accelerator.chip_count
    # CSV, search results and format 1 omit `provisioning` and attached GPUs, which only N1 and its custom types allow.
    may_have_gpus = asset.provisioning is None and (asset.machine_type or "").lower().startswith(("n1-", "custom-"))
    return kind, None, None if may_have_gpus or not asset.machine_type else 0


class MachineEncoder:
    """Converts rows to machines. Rows with equal columns and pattern matches are attributed only once."""

    def __init__(self, cloud: CloudConfig) -> None:
        self._cloud = cloud
        # These must include every pattern that `Machine.from_asset` matches against names and labels.
        self._name_patterns = [pattern for rule in cloud.known for pattern in (*rule.names, *rule.except_names)]
        label_patterns = [pattern for rule in cloud.known for pattern in rule.labels]
        for scheduler in (cloud.old, cloud.new):
            self._name_patterns += (*scheduler.names, *scheduler.heads)
            label_patterns += (*scheduler.labels, *scheduler.pool_labels, *scheduler.manual_labels)
            label_patterns += scheduler.except_labels
        self._key_patterns = [pattern.partition("=")[0] for pattern in label_patterns]
        self._codes: dict[Machine, int] = {}
        self.machines: list[Machine] = []  # The distinct machines encoded so far, indexed by code.

    def encode_rows(self, rows: pa.Table, short_names: pa.Array) -> IndexArray:
        """Return the machine code of each of `rows`, and add new machines to `machines` in place."""
        columns = [rows[column] for column in _MACHINE_COLUMNS]
        labels = assets.join_labels(rows, lambda key: bool(match_name(self._key_patterns, key)))
        names = (short_names, rows["requested_name"])
        matches = [_match_name_column(column, pattern) for column in names for pattern in self._name_patterns]
        first_rows, group_indices = assets.group_equal_rows([*columns, labels, *matches])
        machines = (Machine.from_asset(asset, self._cloud) for asset in assets.list_assets(rows.take(first_rows)))
        codes = np.fromiter((self._codes.setdefault(machine, len(self._codes)) for machine in machines), np.intp)
        self.machines[:] = self._codes
        return codes[group_indices]


def _match_name_column(names: pa.Array, wildcard: str) -> pa.Array:
    """Return whether each name matches `wildcard`, or the captured cluster if `wildcard` has a cluster placeholder."""
    regex = compile_wildcard(wildcard)
    matches = pc.match_substring_regex(names, f"^{regex.pattern}$")
    if not regex.groups:
        return matches
    # Capturing is ten times slower than matching, even for names that do not match.
    return pc.struct_field(pc.extract_regex(pc.if_else(matches, names, None), f"^{regex.pattern}$"), "cluster")
