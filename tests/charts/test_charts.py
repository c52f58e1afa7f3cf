import re
from collections import defaultdict

import pandas as pd
import pytest

import fleet
from fleet import charts

SOURCES = {
    "share": "share",
    "clusters": "nodes",
    "capacity": "pools",
    "leftovers": "leftovers",
    "burndown": "history",
    "owners": "files",
    "stages": "stages",
    "stage_graph": "stages",
}
# (chart name, row count, expected title, whether the figure has traces)
TITLE_CASES = [
    ("share", 0, "No snapshot shows ready nodes of known size", False),
    ("share", 1, "Ray has 66.4% of TPU nodes, at most 69.0%", True),
    ("share", 3, "Ray has 66.4% of TPU nodes, at most 69.0%", True),
    ("share", None, "Ray has 16.5% of TPU nodes, at most 18.3%; it had 66.4% on 2026-03-01", True),
    ("clusters", 0, "No ready node is attributed to Ray", False),
    ("clusters", 1, "1 node still on Ray, in 1 cluster", True),
    ("clusters", 3, "1 node still on Ray, in 1 cluster", True),
    ("clusters", None, "56 nodes still on Ray, in 9 clusters; no cluster is known for 16", True),
    ("capacity", 0, "No cluster file defines a pool of Ray", False),
    ("capacity", 1, "None of Ray's pools has a minimum above zero, or a ready node", False),
    ("capacity", 3, "None of Ray's pools has a minimum above zero, or a ready node", False),
    ("capacity", None, "Ray's pools have a minimum of 0 nodes; 2 pools over the maximum", True),
    ("leftovers", 0, "No snapshot shows a cloud resource to delete", False),
    ("leftovers", 1, "0 of 1 cloud resource deleted", True),
    ("leftovers", 3, "0 of 3 cloud resources deleted", True),
    ("leftovers", None, "0 of 212 cloud resources deleted", True),
    ("burndown", 0, "There is no history to show", False),
    ("burndown", 1, "91 files left (31 to port)", True),
    ("burndown", 3, "91 files left (31 to port); there were 91 (31 to port) on 2026-02-16", True),
    ("burndown", None, "79 files left (20 to port); there were 91 (31 to port) on 2026-02-16", True),
    ("owners", 0, "No file remains", False),
    ("owners", 1, "levanter-maintainer has 1 of the 1 file to port", True),
    ("owners", 3, "levanter-maintainer has 2 of the 3 files to port", True),
    ("owners", None, "eval-maintainer has 6 of the 20 files to port", True),
    ("stages", 0, "There are no stages", False),
    ("stages", 1, "1 of 1 stage done", True),
    ("stages", 3, "3 of 3 stages done", True),
    ("stages", None, "4 of 27 stages done, 3 in progress, 8 ready, 9 blocked, 3 parked", True),
    ("stage_graph", 0, "No stage waits for another", False),
    ("stage_graph", 1, "No stage waits for another", False),
    ("stage_graph", 3, "No stage waits for another", False),
    (
        "stage_graph",
        None,
        "8 open stages must finish in order, from “Delete Marin's Ray glue” to “Close the migration”",
        True,
    ),
]


@pytest.fixture(scope="module")
def migration():
    return fleet.load(demo=True)


@pytest.mark.parametrize(("name", "row_count", "title", "has_traces"), TITLE_CASES)
def test_chart_title_states_result_for_any_row_count(migration, name, row_count, title, has_traces):
    figure = getattr(charts, name)(migration.frame(SOURCES[name])[:row_count])
    assert figure.layout.title.text == title
    assert bool(figure.data) == has_traces


def test_share_chart_has_three_bands_and_omits_days_without_snapshot(migration):
    figure = charts.share(migration.share, migration.capacity)
    assert [trace.name for trace in figure.data] == ["Ray", "Unattributed", "Iris", "pool size limits changed"]
    assert figure.layout.title.text.startswith("Ray has 16.5% of TPU nodes, at most 18.3%")
    assert figure.data[0].x[12:14] == ("2026-03-13", "2026-03-17")


@pytest.mark.parametrize("seed", range(2))
def test_charts_do_not_depend_on_row_order(migration, seed):
    cloud = migration.settings.config.cloud
    sources = SOURCES | {"apis": "apis", "code_map": "files", "tiers": "files", "mentions": "residue"}
    calls = [(getattr(charts, name), frame, ()) for name, frame in sources.items()]
    calls += [(getattr(charts, name), name, (cloud,)) for name in ("pool_use", "lifetimes", "week_hours")]
    for chart, name, arguments in calls:
        frame = migration.frame(name)
        assert chart(frame.sample(frac=1, random_state=seed), *arguments) == chart(frame, *arguments), chart.__name__


def test_stage_graph_edges_pass_through_no_other_stage(migration):
    graph = {"a": [], "b": ["a"], "c": ["b"], "d": ["c"], "x": ["a"], "y": ["x", "d"]}
    stages = migration.stages.head(len(graph)).assign(id=list(graph), need_ids=list(graph.values()))
    figure = charts.stage_graph(stages)
    curves = re.findall(r"M(\S+),\S+ C\S+ \S+ (\S+),(\S+)", figure.layout.shapes[0].path)
    assert {float(end) - float(start) for start, end, _ in curves} == {1}
    heights = defaultdict(set)
    for _, column, height in curves:
        heights[int(column)].add(float(height))
    # Columns 1 to 3 each hold one node of the long chain, and the stage x or its edge.
    assert [len(heights[column]) for column in (1, 2, 3)] == [2, 2, 2]


def test_excess_owners_are_aggregated_in_last_bar():
    owners = pd.DataFrame({"owner": [f"owner-{n}" for n in range(60)], "workload": 2, "support": 1, "test": 0})
    figure = charts.owners(owners)
    assert figure.layout.yaxis.ticktext[-1] == "(45 others)"
    assert sum(sum(trace.x) for trace in figure.data if trace.type == "bar") == 180


def test_owners_can_be_grouped_by_codeowners(migration):
    assert charts.owners(migration.files.assign(codeowners="@team"), by="codeowners").layout.yaxis.ticktext == (
        "@team",
    )


def test_usage_chart_uses_machine_hours_without_accelerators(migration):
    usage = migration.chip_hours
    usage.loc[usage["day"] > "2026-04-01", "chip_hours"] = 0
    title = charts.chip_hours_over_time(usage, migration.settings.config.cloud).layout.title.text
    last_week = usage[usage["day"] > "2026-04-03"]
    daily = last_week["node_hours"] * 24 / last_week["hours_covered"]
    assert f"{daily[last_week['scheduler'] == 'Ray'].sum() / daily.sum():.1%} of machine-hours in the week" in title
