"""Extraction of the stored fields from records in the schemas of gcloud, the API, exports and BigQuery."""

import json
import re
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from fleet.cloud.assets import INSTANCE, NODE, QUEUED_RESOURCE, Asset, parse_timestamp
from fleet.cloud.machines import format_topology_name
from fleet.errors import UnreadableFileError
from fleet.utils.redaction import REDACTED, is_secret_name

_EPOCH = datetime.fromtimestamp(0, UTC)
_RECORD_LIST_KEYS = ("assets", "results", "nodes")
_PAGE_KEYS = {*_RECORD_LIST_KEYS, "readTime", "read_time", "nextPageToken", "next_page_token", "unreachable"}

CONTENT_KEYS = (
    "state", "status", "labels", "createTime", "creationTimestamp",
    "acceleratorType", "acceleratorConfig", "schedulingConfig", "queuedResource",
    "machineType", "guestAccelerators", "scheduling", "reservationAffinity", "lastStartTimestamp", "lastStopTimestamp",
    "tpu", "spot", "bestEffort", "guaranteed", "provisioningModel",
)  # fmt: skip
"""The only content keys that `add_content` reads, so a source may omit all others."""

NODE_STATES = {
    0: "STATE_UNSPECIFIED", 1: "CREATING", 2: "READY", 3: "RESTARTING", 4: "REIMAGING", 5: "DELETING", 6: "REPAIRING",
    8: "STOPPED", 9: "STOPPING", 10: "STARTING", 11: "PREEMPTED", 12: "TERMINATED", 13: "HIDING", 14: "HIDDEN",
    15: "UNHIDING", 16: "UNKNOWN",
}  # fmt: skip

MALFORMED_RECORD_ERRORS = (AttributeError, KeyError, TypeError, ValueError, RecursionError)
"""The exceptions that parsing raises when a record's field has an unexpected type or structure."""

type ResourceContent = dict[str, Any]  # A resource's content in Google's JSON representation.

_FULL_RESOURCE_NAME = re.compile(r"//([^/]+)/(?:.*/)?(\w+)/[^/]+$")
_PROJECT_AND_LOCATION = re.compile(r"//[^/]+/projects/([^/]+)(?:/(?:locations|zones|regions)/([^/]+))?")
TPU_API_NAME = re.compile(r"projects/[^/]+/locations/[^/]+/(nodes|queuedResources)/[^/]+$")
_COMPUTE_LINK = re.compile(r"^https://[^/]+/compute/\w+/(projects/[^/]+/.+)$")
_FULL_NAME_HINT = "Use --format=json, or with gcloud's csv format, use `name` (`selfLink` for `gcloud compute`)"

_is_secret_label = lru_cache(1 << 10)(is_secret_name)


class CsvRow(dict[str, str]):
    """Cells by field name. A missing key means a missing column, unlike JSON, which omits empty values."""

    may_be_truncated = False
    """True if the file ends in this row without a newline, and the last cell is not known to be complete."""


def parse_page(value: dict[str, Any]) -> list[Any] | None:
    """Return the records of an API response page, or None if `value` is a single record."""
    lists = [value[key] for key in _RECORD_LIST_KEYS if key in value]
    # Google omits empty lists, so an empty page is identified by having only page keys.
    if "name" in value or not (lists or value.keys() <= _PAGE_KEYS):
        return None
    records = list(lists[0]) if lists else []
    if not any("window" in record for record in records):
        return records
    # A history response: keep the latest version of each asset, unless it is deleted.
    ordered = sorted(records, key=lambda entry: parse_timestamp(entry["window"].get("startTime")) or _EPOCH)
    latest = {entry["asset"]["name"]: entry for entry in ordered}
    return [entry["asset"] for entry in latest.values() if not entry.get("deleted")]


def add_content(asset: Asset, content: ResourceContent) -> Asset:
    """Complete `asset`, which has only Asset Inventory metadata, from its name and `content`."""
    match = _PROJECT_AND_LOCATION.match(asset.name)
    project, location = match.groups() if match else ("", None)
    location = location or asset.location or "global"
    state, labels = _parse_state(content, asset.type), _parse_labels(content.get("labels"))
    created = try_parse_timestamp(_get_field(content, "createTime", "create_time") or content.get("creationTimestamp"))
    asset = asset._replace(project=project, location=location, state=state, labels=labels, created=created)
    if asset.type == NODE:
        accelerator, provisioning = _parse_accelerator(content), _parse_node_provisioning(content)
        request = _get_last_segment(_get_field(content, "queuedResource", "queued_resource"))
        return asset._replace(accelerator=accelerator, provisioning=provisioning, request=request)
    if asset.type == INSTANCE:
        return _add_instance_fields(asset, content)
    return _add_request_fields(asset, content) if asset.type == QUEUED_RESOURCE else asset


def _get_field(record: ResourceContent, camel_case_key: str, snake_case_key: str) -> Any:
    return record[camel_case_key] if camel_case_key in record else record.get(snake_case_key)


def _add_instance_fields(asset: Asset, content: ResourceContent) -> Asset:
    gpus = content.get("guestAccelerators") or []
    return asset._replace(
        machine_type=_get_last_segment(content.get("machineType")),
        gpu=_get_last_segment(gpus[0].get("acceleratorType")) if gpus else None,
        gpu_count=sum(_parse_count(gpu.get("acceleratorCount", 0)) for gpu in gpus) or None,
        provisioning=_parse_instance_provisioning(content),
        started=try_parse_timestamp(content.get("lastStartTimestamp")),
        stopped=try_parse_timestamp(content.get("lastStopTimestamp")),
    )


def _add_request_fields(asset: Asset, content: ResourceContent) -> Asset:
    """Take labels and size from the requested nodes, because a queued resource has none of its own."""
    specs = _get_field(content.get("tpu") or {}, "nodeSpec", "node_spec")
    if not specs:
        return asset
    node = specs[0].get("node") or {}
    return asset._replace(
        labels=asset.labels or _parse_labels(node.get("labels")),
        accelerator=_parse_accelerator(node),
        provisioning=_parse_request_provisioning(content) or _parse_node_provisioning(node),
        requested_name=_get_field(specs[0], "nodeId", "node_id") or _get_multislice(specs[0]).get("nodeIdPrefix"),
        requested_slices=sum(_parse_count(_get_multislice(spec).get("nodeCount", 1)) for spec in specs),
    )


def _get_multislice(spec: ResourceContent) -> ResourceContent:
    return spec.get("multisliceParams") or spec.get("multiNodeParams") or {}


def _parse_accelerator(content: ResourceContent) -> str | None:
    accelerator = _get_field(content, "acceleratorType", "accelerator_type")
    accelerator_config = _get_field(content, "acceleratorConfig", "accelerator_config")
    if accelerator_config and not accelerator:
        accelerator = format_topology_name(str(accelerator_config.get("type")), str(accelerator_config.get("topology")))
    name = str(accelerator).strip().lower() if accelerator else None
    if name and name.endswith("-"):
        raise UnreadableFileError(f"the accelerator `{name:.40}` has no size, so the file may be cut off")
    return name


def _parse_node_provisioning(content: ResourceContent) -> str | None:
    if (scheduling := _get_field(content, "schedulingConfig", "scheduling_config")) is None:
        return None
    # Google omits fields that are false.
    return next((key.upper() for key in ("spot", "preemptible", "reserved") if scheduling.get(key)), "STANDARD")


def _parse_instance_provisioning(content: ResourceContent) -> str | None:
    if (scheduling := content.get("scheduling")) is None:
        return None
    model = str(scheduling.get("provisioningModel") or "STANDARD")
    if model != "STANDARD":
        return model
    if scheduling.get("preemptible"):
        return "PREEMPTIBLE"
    affinity = content.get("reservationAffinity") or {}
    return "RESERVED" if affinity.get("consumeReservationType") == "SPECIFIC_RESERVATION" else model


def _parse_request_provisioning(content: ResourceContent) -> str | None:
    """Test each option for presence rather than truthiness, because its value is often an empty object."""
    if content.get("spot") is not None:
        return "SPOT"
    if content.get("bestEffort") is not None:
        return "PREEMPTIBLE"
    if (content.get("guaranteed") or {}).get("reserved"):
        return "RESERVED"
    model = content.get("provisioningModel")
    return str(model) if model else None


def _parse_count(value: Any) -> int:
    """Parse an integer count. The live client returns all numbers as floats."""
    if not re.fullmatch(r"[0-9]{1,6}(\.0)?", str(value)):
        raise UnreadableFileError(f"`{value!s:.40}` is not a number of GPUs or slices")
    return int(float(value))


def _get_last_segment(resource_path: str | None) -> str | None:
    return resource_path.rpartition("/")[2] if resource_path else None


def _parse_state(content: ResourceContent, asset_type: str) -> str | None:
    state = content.get("state") or content.get("status")
    if asset_type == NODE:
        return _parse_node_state(state)
    if asset_type == QUEUED_RESOURCE and isinstance(state, dict):
        state = state.get("state")
    return state.strip().upper() if state and isinstance(state, str) else None


def _parse_node_state(state: Any) -> str | None:
    """Parse a state name or enum number. Unknown names are accepted, unless they are a prefix of a known name."""
    if not state and not isinstance(state, int):
        return None
    name = NODE_STATES.get(state, "") if isinstance(state, int) else str(state).strip().upper()
    if name in NODE_STATES.values():
        return name
    if not re.fullmatch(r"[A-Z_]+", name):
        raise UnreadableFileError(f"`{state!s:.40}` is not a TPU node's state")
    if any(known.startswith(name) for known in NODE_STATES.values()):
        raise UnreadableFileError(f"the state `{name}` is cut off")
    return name


def _parse_labels(labels: Any) -> list[tuple[str, str]]:
    if isinstance(labels, str):
        labels = json.loads(labels) if labels.startswith("{") else _split_labels(labels)
    elif isinstance(labels, list):
        labels = {row["key"]: row["value"] for row in labels}
    pairs = sorted((str(key), _format_label_value(value)) for key, value in (labels or {}).items())
    flags = ("", "true", "false")  # A flag such as `iris-auth-managed=true` is no secret, and attribution needs it.
    return [(key, REDACTED if value not in flags and _is_secret_label(key) else value) for key, value in pairs]


def _split_labels(text: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in re.split("[;,]", text) if pair.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise UnreadableFileError(f"the labels `{text:.40}` are not written as key=value;key=value")
    return {key.strip(): value.strip() for key, _, value in pairs}


def _format_label_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict | list):
        raise UnreadableFileError("a label's value is not text")
    # YAML parses an unquoted `true` as a boolean.
    return "" if value is None else str(value).lower()


def try_parse_timestamp(value: Any) -> datetime | None:
    try:
        return parse_timestamp(value)
    except ValueError:
        # A spreadsheet may have reformatted the timestamp, and no metric depends on it.
        return None


def convert_record(record: Any) -> Asset:
    name = _parse_full_name(record)
    asset_type = (_get_field(record, "assetType", "asset_type") or _infer_asset_type(name)).strip()
    resource = _parse_json_object(record.get("resource"))
    content = _merge_content(record, resource)
    is_truncated = bool(_get_field(record, "assetExceptions", "asset_exceptions"))
    if not is_truncated:
        _validate_content(record, resource, asset_type)
    ancestors, location = _parse_ancestors(record), str(resource.get("location") or record.get("location") or "")
    updated = try_parse_timestamp(_get_field(record, "updateTime", "update_time"))
    asset = Asset(name, asset_type, ancestors=ancestors, location=location, updated=updated, truncated=is_truncated)
    return add_content(asset, content)


def _parse_full_name(record: Any) -> str:
    if not isinstance(record, dict) or not isinstance(name := record.get("name"), str):
        raise UnreadableFileError("not a Cloud Asset Inventory record or a TPU node")
    if TPU_API_NAME.match(name):
        return f"//tpu.googleapis.com/{name}"
    # Compute Engine lists have a short `name`, and give the project and zone only in `selfLink`.
    if match := _COMPUTE_LINK.search(str(record.get("selfLink") or name)):
        return f"//compute.googleapis.com/{match[1]}"
    if not name.startswith("//"):
        raise UnreadableFileError(f"`{name[:80]}` is not a full resource name. {_FULL_NAME_HINT}")
    return name


def _merge_content(record: dict[str, Any], resource: dict[str, Any]) -> dict[str, Any]:
    """Merge content from `resource.data` (list results), `versionedResources` (search results) and top-level keys."""
    versions = _get_field(record, "versionedResources", "versioned_resources") or [{}]
    attributes = _get_field(record, "additionalAttributes", "additional_attributes") or {}
    search_fields = {"machineType": attributes.get("machineType")}
    return search_fields | record | _parse_json_object(resource.get("data") or versions[-1].get("resource"))


def _validate_content(record: dict[str, Any], resource: dict[str, Any], asset_type: str) -> None:
    if not isinstance(record, CsvRow):
        if "ancestors" in record and not resource.get("data"):
            hint = "add --content-type=resource"
            raise UnreadableFileError(f"listed without resource content, so it has no states or labels: {hint}")
        return
    # Without these columns, a GPU worker would be classified as an unattributed CPU-only VM.
    instance_columns = "name,selfLink,status,labels,machineType" if "selfLink" in record else ""
    columns = {NODE: "name,assetType,state,labels", INSTANCE: instance_columns}.get(asset_type, "")
    if missing := [column for column in columns.split(",")[2:] if column not in record]:
        raise UnreadableFileError(f"there is no `{missing[0]}` column: use --format='csv({columns})'")


def _parse_ancestors(record: dict[str, Any]) -> str:
    # Search results split the ancestors across three fields.
    if not (ancestors := record.get("ancestors")):
        ancestors = [record.get("project"), *record.get("folders", ()), record.get("organization")]
    return ancestors.replace(";", ",") if isinstance(ancestors, str) else ",".join(filter(None, ancestors))


def _parse_json_object(value: Any) -> dict[str, Any]:
    # BigQuery stores `data` as JSON text.
    return dict(json.loads(value) if value and isinstance(value, str) else value or {})


def _infer_asset_type(name: str) -> str:
    """Infer the asset type from the collection in `name`: `.../dockerImages/x` is a DockerImage."""
    if not (match := _FULL_RESOURCE_NAME.match(name)):
        raise UnreadableFileError(f"`{name[:80]}` has no asset type")
    service, collection = match.groups()
    singular = re.sub(r"(?<=ss)es$|s$", "", re.sub(r"ies$", "y", collection))
    return f"{service}/{singular[0].upper()}{singular[1:]}"
