"""Verify that BigQuery import rows and memory scale with the machine count, not with the synthetic table's size."""

import json
import os

from benchmarks import generated
from benchmarks.timing import FLEET_COMMAND, measure_min_time, measure_peak_megabytes, print_limit_check
from fleet.cloud.assets import NODE
from tests.support.bigquery import TABLE, BigQueryServer

SIZES = ((500_000, 50_000), (5_000_000, 50_000))
"""(asset count, machine count): the same machines in tables that differ in size by a factor of 10."""


def measure_import(temp_directory):
    (temp_directory / "bigquery.toml").write_text("cloud = { scopes = 'projects/1', bigquery_limit_gib = 1e6 }")
    for assets, machines in SIZES:
        server = BigQueryServer()
        server.page_size = 10_000
        _insert_assets(server, assets, machines)
        os.environ["FLEET_BIGQUERY_EMULATOR_HOST"] = server.host
        options = (
            "--config",
            temp_directory / "bigquery.toml",
            "--data-dir",
            temp_directory / f"imported-{assets}-{machines}",
        )
        time, memory = measure_min_time(
            lambda o=options: measure_peak_megabytes(*FLEET_COMMAND, "snapshot", "--bigquery", TABLE, *o), 1
        )
        server.stop()
        rows = sum(map(len, server.sent))
        # Two extra rows: the export time, and the confirmation that the scope was exported.
        assert rows == machines + 2
        print_limit_check(
            f"{machines:,} machines among {assets:,} assets: {rows:,} rows fetched in {time:.0f} s", memory, 1024, "MB"
        )


def _insert_assets(server, assets, machines):
    content = json.dumps(generated.make_node(0)["resource"]["data"])
    server.database.execute(
        """
        INSERT INTO assets
        SELECT
            IF(i < $machines, '//tpu.googleapis.com/projects/1/locations/us-central2-b/nodes/n',
                '//compute.googleapis.com/projects/1/zones/us-central2-b/disks/d') || i,
            IF(i < $machines, $node, 'compute.googleapis.com/Disk'),
            {data: $content, location: NULL}, ['projects/1'], NULL, [], $time, $time
        FROM range($assets) AS numbers(i)
        """,
        {"assets": assets, "machines": machines, "node": NODE, "content": content, "time": generated.END},
    )
