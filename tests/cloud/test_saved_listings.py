import csv
import io
import json
import random
from pathlib import Path

import pandas as pd
import pytest
import yaml

import fleet
from fleet.cloud.capture import capture_live
from fleet.cloud.sources import saved
from fleet.cloud.sources.saved import MAX_FILE_BYTES, list_saved_files, read_records
from tests.support.cloud import IRIS_LABELS, build_firewall, build_instance, build_node, build_ray_labels, save_listing
from tests.support.commands import run_fleet, run_fleet_subprocess, show_frame


def to_search_result(record):
    data = record["resource"]["data"]
    base_fields = {key: record[key] for key in ("name", "assetType")} | {"project": record["ancestors"][0]}
    return (
        base_fields
        | {key: data[key] for key in ("state", "labels") if key in data}
        | {"versionedResources": [{"resource": data}]}
    )


def to_export_row(record, dump=lambda data: data):
    resource = {"data": dump(record["resource"]["data"])}
    return {
        "name": record["name"],
        "asset_type": record["assetType"],
        "ancestors": record["ancestors"],
        "resource": resource,
    }


def format_csv(records, delimiter=","):
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=delimiter, lineterminator="\n")
    writer.writerow(["name", "asset_type", "state", "labels", "accelerator_type"])
    for record in records:
        data = record["resource"]["data"]
        labels = ";".join(f"{key}={value}" for key, value in data.get("labels", {}).items())
        writer.writerow([record["name"], record["assetType"], data.get("state"), labels, data.get("acceleratorType")])
    return stream.getvalue()


def format_tpu_list(records):
    nodes = [record for record in records if "/nodes/" in record["name"]]
    return json.dumps([record["resource"]["data"] | {"name": record["name"].partition(".com/")[2]} for record in nodes])


FORMATTERS = {
    "list": lambda records: json.dumps(records, indent=2),
    "list yaml": lambda records: yaml.safe_dump_all(records, explicit_start=True),
    "list page": lambda records: json.dumps({"assets": records}),
    "search": lambda records: json.dumps(list(map(to_search_result, records))),
    "search yaml": lambda records: yaml.safe_dump_all(map(to_search_result, records)).replace("'true'", "true"),
    "search page": lambda records: json.dumps({"results": list(map(to_search_result, records))}),
    "csv": format_csv,
    "spreadsheet csv": lambda records: (
        "Inventory\n\n" + format_csv(records, ";").replace("name;", "Name;", 1) + ";;;;\n"
    ),
    "export": lambda records: "".join(json.dumps(to_export_row(record)) + "\n" for record in records),
    "bigquery": lambda records: json.dumps([to_export_row(record, json.dumps) for record in records]),
    "appended arrays": lambda records: json.dumps(records[:3]) + "\n[]\n" + json.dumps(records[2:]),
    "tpu-vm list": format_tpu_list,
}


def generate_assets(rng):
    labels = [build_ray_labels(), build_ray_labels("beta"), IRIS_LABELS, None]
    nodes = [
        build_node(
            f"n{number}", rng.choice(labels), rng.choice(["READY", "READY", "PREEMPTED"]), f"v5p-{8 << number % 3}"
        )
        for number in range(rng.randint(4, 12))
    ]
    return [*nodes, build_node("i", IRIS_LABELS), build_node("u"), build_instance("vm"), build_firewall("rule")]


@pytest.mark.parametrize("format_name", FORMATTERS)
def test_every_saved_format_gives_same_frames_as_live_inventory(format_name, asset_server, monkeypatch):
    monkeypatch.setattr(saved, "_JSON_CHUNK_SIZE", 97)
    asset_server.assets["projects/lab"] = records = generate_assets(random.Random(format_name))
    list(capture_live(fleet.load(data_dir="live").settings.config, ["projects/lab"]))
    live = fleet.load(data_dir="live")
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
        Path("any name").write_bytes(FORMATTERS[format_name](records).replace("\n", newline).encode(encoding))
        imported = fleet.load(inventory="any name")
        pd.testing.assert_frame_equal(imported.nodes.drop(columns="seen"), live.nodes.drop(columns="seen"))
        pd.testing.assert_frame_equal(
            *(migration.share.drop(columns=["time", "complete"]) for migration in (imported, live))
        )
    assert live.share[["node_share", "chip_share"]].sum().tolist() == pytest.approx([1, 1])


def test_shard_directory_is_one_snapshot(tmp_path):
    for number, record in enumerate([build_node("a", build_ray_labels()), build_node("b", IRIS_LABELS)]):
        shard = tmp_path / "export/tpu.googleapis.com/Node" / str(number)
        shard.parent.mkdir(parents=True, exist_ok=True)
        shard.write_text(FORMATTERS["export"]([record]))
    (shard.parent / "2").touch()
    assert list(fleet.load(inventory="export").share["nodes"]) == [1, 1, 0]


def test_records_by_project_id_and_number_are_merged():
    by_number = build_node("a", build_ray_labels(), size=None, project="111")
    Path("tpus").write_text(format_tpu_list([build_node("a", build_ray_labels(), size="v4-32")]))
    assert list(fleet.load(inventory=[save_listing([by_number]), "tpus"]).nodes["chips"]) == [16]


TWO_NODES = [build_node("a", build_ray_labels()), build_node("b", IRIS_LABELS)]
YAML_BOMB = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FORMATTERS["list"](TWO_NODES)[:-150], r"line \d\d: the JSON is cut off"),
        (FORMATTERS["list"](TWO_NODES)[:-1], r"line \d\d: the JSON is cut off"),
        (FORMATTERS["export"](TWO_NODES)[:-30], "line 2: the JSON is cut off"),
        (FORMATTERS["csv"](TWO_NODES).rpartition(",READY")[0], "line 3: 2 fields under 5 headings"),
        (FORMATTERS["search yaml"](TWO_NODES).rpartition("\nstate")[0], "YAML document 2: a TPU node has no state"),
        (
            json.dumps([{key: TWO_NODES[0][key] for key in ("name", "assetType", "ancestors")}]),
            "--content-type=resource",
        ),
        (json.dumps([{key: TWO_NODES[0][key] for key in ("name", "assetType")}]), "--content-type=resource"),
        (f"name,state\n{TWO_NODES[0]['name']},READY\n", "no `labels` column"),
        ('{"error": {"code": 403}}', "line 1: not a Cloud Asset Inventory record"),
        ("Listed 0 items.", "not a Cloud Asset Inventory record"),
        (f"name,state,labels\n{TWO_NODES[0]['name']},READY,ray\n", "key=value"),
        ("", "is empty"),
        (json.dumps([TWO_NODES[0] | {"resource": 7}]), "missing or malformed"),
        ("[" * 100_000, "nested deeper"),
        ("a: " + "[" * 100_000, "nest"),
        ("a: " + "[" * 200 + "]" * 200, "nested deeper"),
        (YAML_BOMB, "aliases"),
    ],
    ids=lambda value: value[:25],
)
def test_invalid_file_is_rejected_with_name_and_location(text, message):
    Path("bad.txt").write_text(text)
    with pytest.raises(fleet.FleetError, match=rf"bad\.txt.*{message}"):
        fleet.load(inventory="bad.txt").frame("nodes")


def test_json_error_line_is_independent_of_chunk_size(monkeypatch):
    rng = random.Random(3)
    lines = FORMATTERS["list"](generate_assets(rng)).splitlines()
    for number in rng.sample(range(1, len(lines)), 40):
        monkeypatch.setattr(saved, "_JSON_CHUNK_SIZE", rng.randint(1, 500))
        Path("bad").write_text("\n".join([*lines[:number], "?" + lines[number], *lines[number + 1 :]]))
        with pytest.raises(fleet.FleetError, match=f"^line {number + 1}: "):
            list(read_records(*list_saved_files(Path("bad"))))


def test_snapshot_time_comes_from_option_or_file():
    assert "--at" in run_fleet("snapshot", "--from", save_listing(TWO_NODES), status=2).stderr
    run_fleet("snapshot", "--from", save_listing(TWO_NODES), "--at", "2026-04-01T09:00+02:00")
    run_fleet_subprocess("snapshot", "--from", save_listing(TWO_NODES), "--at", "2026-04-02 09:00", TZ="Asia/Tokyo")
    run_fleet("snapshot", "--from", save_listing({"readTime": "2026-04-03T01:02:03.123456789Z", "assets": TWO_NODES}))
    times = [row["time"] for row in show_frame("share", "--data-dir", "data/snapshots")[::3]]
    assert times == ["2026-04-01T07:00:00Z", "2026-04-02T09:00:00Z", "2026-04-03T01:02:03Z"]


def test_partial_listing_is_rejected_with_complete_option():
    def get_error_output(path):
        return run_fleet("snapshot", "--from", path, "--at", "2026-04-01", "--complete", status=2).stderr

    assert "has a next page" in get_error_output(save_listing({"assets": TWO_NODES, "nextPageToken": "x"}))
    Path("cut.csv").write_text(format_csv(TWO_NODES)[:-2])
    assert "may be cut off" in get_error_output("cut.csv")
    assert "--covers" in get_error_output(save_listing([]))
    assert not Path("data").exists()


def test_oversized_file_is_rejected_before_reading():
    with Path("huge").open("wb") as sparse:
        sparse.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(fleet.FleetError, match="limit of 16 GiB"):
        fleet.load(inventory="huge").frame("nodes")
