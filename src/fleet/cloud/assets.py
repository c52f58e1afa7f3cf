"""The stored fields of a resource, and grouping of duplicate rows. Metadata and secret values are never stored."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import batched, chain, repeat
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

NODE = "tpu.googleapis.com/Node"
INSTANCE = "compute.googleapis.com/Instance"
QUEUED_RESOURCE = "tpu.googleapis.com/QueuedResource"
PROJECT = "cloudresourcemanager.googleapis.com/Project"
FIRST_QUEUED_RESOURCE_TIME = datetime(2026, 9, 17, tzinfo=UTC)
"""The approximate time at which Cloud Asset Inventory began to list queued resources."""

_ROW_BATCH_SIZE = 10_000
_TIMESTAMP_FIELDS = ("created", "updated", "started", "stopped")

_LABEL_SEPARATOR = "\0"  # Google Cloud labels cannot contain NUL.

type IndexArray = NDArray[np.intp]


class Asset(NamedTuple):
    """The fields are the columns of the stored format, in order."""

    name: str
    type: str
    project: str = ""  # The project ID or number, as it appears in `name`.
    ancestors: str = ""  # The project number, folders and organization, comma-separated.
    location: str = ""
    state: str | None = None
    labels: Sequence[tuple[str, str]] = ()
    accelerator: str | None = None
    machine_type: str | None = None
    created: datetime | None = None
    updated: datetime | None = None
    # Format 1 lacks the following fields, so they are None (unknown) in its snapshots.
    gpu: str | None = None
    """The attached GPU type, such as `nvidia-l4`. Built-in GPUs may appear only in `machine_type`."""
    gpu_count: int | None = None
    provisioning: str | None = None
    """`STANDARD`, `PREEMPTIBLE`, `SPOT`, `RESERVED`, or another API value such as `FLEX_START`."""
    request: str | None = None  # The queued resource that created a TPU node.
    requested_name: str | None = None  # The name of a queued resource's first node.
    requested_slices: int | None = None
    started: datetime | None = None  # The last start time of an instance.
    stopped: datetime | None = None
    truncated: bool | None = None  # True if Google truncated the record, so any other field may be missing.

    @property
    def short_name(self) -> str:
        # A Docker image name can contain slashes.
        image = self.name.partition("/dockerImages/")[2]
        return unquote(image or self.name.rpartition("/")[2])

    @property
    def parent_path(self) -> str:
        """The path segments between `//service/projects/ID` and the last segment of `name`."""
        return "/".join(self.name.split("/")[5:-1])


_COLUMN_TYPES = dict.fromkeys(_TIMESTAMP_FIELDS, pa.timestamp("us", "UTC"))
_COLUMN_TYPES |= dict.fromkeys(("gpu_count", "requested_slices"), pa.int32())
_COLUMN_TYPES |= {"labels": pa.map_(pa.string(), pa.string()), "truncated": pa.bool_()}
ASSET_SCHEMA = pa.schema({field: _COLUMN_TYPES.get(field, pa.string()) for field in Asset._fields})


def parse_timestamp(value: object) -> datetime | None:
    """Parse `value` as an ISO 8601 timestamp, assuming UTC if it has no offset."""
    if not value:
        return None
    time = value if isinstance(value, datetime) else datetime.fromisoformat(str(value).strip().removesuffix(" UTC"))
    if not 1970 <= time.year < 9999:
        raise ValueError(f"{value} is out of range")
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def build_table(rows: Iterable[tuple[object, ...]], schema: pa.Schema) -> pa.Table:
    """Convert `rows` in batches, so that only one batch of Python objects is in memory."""
    columns = (list(zip(*batch, strict=True)) for batch in batched(rows, _ROW_BATCH_SIZE, strict=False))
    return pa.Table.from_batches([pa.record_batch(batch, schema=schema) for batch in columns], schema)


def build_asset_table(assets: Iterable[Asset]) -> pa.Table:
    """Build a table with one row per resource, dropping duplicates from overlapping files or scopes."""
    return build_table(_deduplicate_assets(assets), ASSET_SCHEMA)


def list_assets(table: pa.Table) -> list[Asset]:
    """Convert `table` to assets with None timestamps: no aggregation uses them, and converting them is slow."""
    columns = [repeat(None) if field in _TIMESTAMP_FIELDS else table[field].to_pylist() for field in Asset._fields]
    return list(map(Asset, *columns, strict=False))


def filter_by_asset_type(assets: pa.Table, types: Sequence[str]) -> pa.Table:
    is_selected = pc.is_in(assets["type"], pa.array(types, pa.string()))
    return assets if pc.all(is_selected).as_py() else assets.filter(is_selected)


def _deduplicate_assets(assets: Iterable[Asset]) -> Iterator[Asset]:
    """Yield TPU nodes last, because duplicates are merged. For other assets, only a hash is kept in memory."""
    seen: set[int] = set()
    nodes: defaultdict[str, list[Asset]] = defaultdict(list)
    for asset in assets:
        if asset.type == NODE:
            # Nodes are keyed by their name within the project.
            _add_or_merge_node(nodes[asset.name.rpartition("/locations/")[2]], asset)
        elif (key := hash((asset.type, asset.name))) not in seen:
            seen.add(key)
            yield asset
    yield from chain.from_iterable(nodes.values())


def _add_or_merge_node(same_name_nodes: list[Asset], node: Asset) -> None:
    for index, other in enumerate(same_name_nodes):
        # The TPU API identifies a node's project by ID, and Asset Inventory by number.
        is_id_and_number = other.project.isdigit() != node.project.isdigit()
        if other.project == node.project or (is_id_and_number and not _are_distinct_nodes(node, other)):
            # The newer record takes precedence, and the older supplies missing fields.
            is_newer = other.updated and node.updated and node.updated > other.updated
            pairs = zip(node, other, strict=True) if is_newer else zip(other, node, strict=True)
            same_name_nodes[index] = Asset._make(value or fallback for value, fallback in pairs)
            return
    same_name_nodes.append(node)


def _are_distinct_nodes(first: Asset, second: Asset) -> bool:
    """Return whether the project numbers, creation times or label keys of two records conflict."""
    numbers = {node.ancestors.partition(",")[0].removeprefix("projects/") or node.project for node in (first, second)}
    times = {node.created.replace(microsecond=0) for node in (first, second) if node.created}
    are_labels_disjoint = bool(first.labels and second.labels) and not dict(first.labels).keys() & dict(second.labels)
    return sum(map(str.isdigit, numbers)) > 1 or len(times) > 1 or are_labels_disjoint


def list_exported_types(declared_types: Iterable[str], read_time: datetime) -> set[str]:
    return {name for name in declared_types if name != QUEUED_RESOURCE or read_time >= FIRST_QUEUED_RESOURCE_TIME}


def group_equal_rows(columns: Sequence[pa.Array | IndexArray]) -> tuple[IndexArray, IndexArray]:
    """Group the rows that are equal in all `columns`. Return each group's first row, and each row's group index."""
    keys = {str(index): column for index, column in enumerate(columns)}
    table = pa.table(keys | {"row": np.arange(len(columns[0]))})
    rows_by_group = table.group_by(list(keys), use_threads=False).aggregate([("row", "list")])["row_list"]
    group_indices = np.empty(table.num_rows, np.intp)
    group_indices[pc.list_flatten(rows_by_group).to_numpy()] = pc.list_parent_indices(rows_by_group).to_numpy()
    return pc.list_element(rows_by_group, 0).to_numpy(), group_indices


def join_labels(assets: pa.Table, key_filter: Callable[[str], bool]) -> pa.Array:
    """Return one string per row, joining the labels whose keys pass `key_filter`."""
    labels = assets["labels"].combine_chunks()
    selected_keys = pa.array(filter(key_filter, labels.keys.unique().to_pylist()), pa.string())
    pairs = pc.binary_join_element_wise(labels.keys, labels.items, _LABEL_SEPARATOR)
    selected_pairs = pc.if_else(pc.is_in(labels.keys, selected_keys), pairs, "")
    return pc.binary_join(pa.ListArray.from_arrays(labels.offsets, selected_pairs), _LABEL_SEPARATOR)
