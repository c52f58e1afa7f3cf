"""Synthetic inventory records, and Cloud Asset Inventory's ListAssets on loopback."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import grpc
from google.cloud.asset_v1 import ListAssetsRequest, ListAssetsResponse

from fleet.cloud.assets import INSTANCE, NODE
from fleet.cloud.capture import import_saved_listing
from fleet.config.file import Config

ZONE = "us-central2-b"
FIREWALL = "compute.googleapis.com/Firewall"
IRIS_LABELS = {"iris-main-managed": "true", "iris-main-scale-group": f"tpu_v4_8-{ZONE}"}


def build_ray_labels(cluster="alpha", pool="tpu_worker"):
    return {"ray-cluster-name": cluster, "ray-node-type": "worker", "ray-user-node-type": pool}


def build_asset(kind, path, data, project="lab", number="111"):
    name = f"//{kind.partition('/')[0]}/projects/{project}/{path}"
    return {
        "name": name,
        "assetType": kind,
        "ancestors": [f"projects/{number}", "folders/9"],
        "resource": {"data": data},
    }


def build_node(name, labels=None, state="READY", size="v4-8", zone=ZONE, **project_fields):
    data = {"state": state, "acceleratorType": size, "labels": labels, "ipAddress": "10.9.8.7"}
    return build_asset(
        NODE, f"locations/{zone}/nodes/{name}", {key: value for key, value in data.items() if value}, **project_fields
    )


def build_instance(name, labels=None, machine="n2-standard-8", **project_fields):
    data = {"status": "RUNNING", "labels": labels or {}, "machineType": f"zones/{ZONE}/machineTypes/{machine}"}
    return build_asset(
        INSTANCE, f"zones/{ZONE}/instances/{name}", data | {"metadata": {"ssh-keys": "a-secret"}}, **project_fields
    )


def build_firewall(name, **project_fields):
    return build_asset(FIREWALL, f"global/firewalls/{name}", {"direction": "INGRESS"}, **project_fields)


def merge_resource_data(record, **data):
    """Returns a copy of `record` with `data` merged into `resource.data`."""
    return record | {"resource": {"data": record["resource"]["data"] | data}}


def save_listing(assets, name="listing.json"):
    Path(name).write_text(json.dumps(assets))
    return Path(name).absolute()


def store_listing(day, assets, complete=True, covers=(NODE, INSTANCE), scopes=(), hour=12):
    """Stores a snapshot in data/snapshots under the working directory, and returns its path."""
    timestamp = datetime.fromisoformat(day).replace(hour=hour, tzinfo=UTC)
    return import_saved_listing(
        Config(), [save_listing(assets)], timestamp, scopes, covers, complete=complete, zones=["all"]
    ).path


def build_ray_config(name="alpha", min_workers=0, max_workers=4, zone=ZONE, extra_yaml=""):
    return f"""
cluster_name: {name}
max_workers: 100
provider: {{type: gcp, availability_zone: {zone}}}
head_node_type: head
available_node_types:
  head: {{node_config: {{machineType: n2-standard-8}}}}
  tpu_worker: {{min_workers: {min_workers}, max_workers: {max_workers}, node_config: {{acceleratorType: v4-8}}}}
{extra_yaml}"""


class AssetServer:
    def __init__(self):
        self.assets = {}
        """Maps each scope to a list of records, or to a function of the request's `read_time`."""
        self.requests = []
        self.seconds_allowed = []
        self.fault = lambda request: None
        """May return a status code and a message."""
        self.page_size = 2
        method = grpc.unary_unary_rpc_method_handler(
            self._list_assets, ListAssetsRequest.deserialize, ListAssetsResponse.serialize
        )
        service = grpc.method_handlers_generic_handler("google.cloud.asset.v1.AssetService", {"ListAssets": method})
        self._server = grpc.server(ThreadPoolExecutor(2), [service])
        self.host = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()

    def _list_assets(self, request, context):
        self.requests.append(request)
        self.seconds_allowed.append(context.time_remaining())
        if fault := self.fault(request):
            context.abort(*fault)
        assets = self.assets.get(request.parent, ())
        if callable(assets):
            assets = assets(request.read_time)
        matching_assets = [record for record in assets if record["assetType"] in request.asset_types]
        start = int(request.page_token or 0)
        end = start + self.page_size
        page = {"assets": matching_assets[start:end], "nextPageToken": str(end) if end < len(matching_assets) else ""}
        return ListAssetsResponse.from_json(json.dumps(page | {"readTime": request.read_time.isoformat()}))
