"""`Dashboard.explore()`, and interactive use of frames in a kernel."""

from datetime import date

import pandas as pd
import pytest

import fleet
from fleet.migration import Frame
from fleet.views.dashboard import list_questions
from tests.support.cloud import IRIS_LABELS, ZONE, build_node, build_ray_labels, store_listing
from tests.support.notebooks import CellOutputs, open_kernel
from tests.support.repos import Repo


def parse_outputs(explorer):
    return CellOutputs([output["data"] for output in explorer.output.outputs])


def list_controls(explorer):
    return [getattr(control, "description", "") or "tabs" for control in explorer.children[0].children[:-1]]


def test_single_repository_has_date_and_owner_controls_and_keeps_selection(repo):
    repo.commit({"a.py": "import six\nsix.u('')\n"}, author="first")
    repo.commit({"b.py": "import six\nsix.b('')\n"}, author="second")
    explorer = repo.load_migration(code='targets = "six"').explore()
    assert list_controls(explorer) == ["Date", "Owner"]
    explorer.menus["owner"].value = "second"
    assert parse_outputs(explorer).get_table("Files left for second")["path"] == ["b.py"]
    assert "six.b has 1 of the 1 call site" in parse_outputs(explorer).charts
    explorer.date.value = date(2026, 3, 2)
    assert "Files left for second: none." in parse_outputs(explorer).text
    explorer.date.value = date(2020, 1, 1)
    assert "none" not in parse_outputs(explorer).text
    assert explorer.m.why_unknown("files").replace("`", "") in parse_outputs(explorer).text
    explorer.date.value = None
    assert parse_outputs(explorer).text == "Choose a date."


def test_repository_filter_applies_to_files_and_burndown(repo, tmp_path):
    other = Repo(tmp_path / "other")
    repo.commit({"a.py": "import six\n", "b.py": "import six\n"})
    other.commit({"a.py": "import six\n"})
    explorer = fleet.load(repo=[repo.path, other.path], targets="six", as_of=repo.day).explore()
    assert list_controls(explorer) == ["Date", "Repository", "Owner"]
    assert "3 files left" in parse_outputs(explorer).text
    explorer.menus["repo"].value = "other"
    assert parse_outputs(explorer).get_table("Files left in other")["path"] == ["a.py"]
    assert "1 file left" in parse_outputs(explorer).text


def test_snapshots_only_has_date_and_zone_controls():
    store_listing(
        "2026-03-01",
        [
            build_node("a", build_ray_labels()),
            build_node("b", build_ray_labels("beta"), zone="us-east1-d"),
            build_node("c", IRIS_LABELS),
        ],
    )
    explorer = fleet.load(data_dir="data/snapshots", as_of="2026-03-01").explore()
    assert list_controls(explorer) == ["Date", "Zone"]
    explorer.menus["zone"].value = ZONE
    outputs = parse_outputs(explorer)
    assert outputs.get_table(f"The TPU nodes in {ZONE}")["name"] == ["a", "c"]
    assert outputs.get_table("Can each cluster")["cluster"] == ["alpha"]
    assert f"{ZONE}: Ray has 1 of the 2 ready nodes" in outputs.charts
    assert f"{ZONE}: 1 node still on Ray, in 1 cluster" in outputs.charts


def test_help_answers_ten_questions_with_expressions_that_run(repo):
    repo.commit({"a.py": "import six"})
    code_only = repo.load_migration(code='targets = "six"')
    for migration in (fleet.load(demo=True), code_only):
        migration.warn = False
        questions = list_questions(migration)
        assert len(questions) == 10
        assert all(isinstance(eval(code, {"m": migration}), pd.DataFrame | pd.Series) for code in questions.values())
    assert not any("cluster" in question for question in list_questions(code_only))
    assert "  clusters: " not in repr(code_only.help())


def test_help_lists_every_frame_and_column():
    migration = fleet.load(demo=True)
    for name, frame in Frame.REGISTRY.items():
        assert f"  {name}: {frame.description}" in repr(migration.help())
        assert all(
            f"  {column}: " in repr(migration.help(name))
            for column in (frame_column.name for frame_column in frame.columns)
        )
    with pytest.raises(fleet.FleetError, match="Did you mean `owners`"):
        migration.help("owner")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with open_kernel(tmp_path_factory.mktemp("kernel")) as started_kernel:
        started_kernel.run_cell("import fleet\nm = fleet.load(demo=True)")
        yield started_kernel


def test_kernel_widgets_respond_to_comm_messages(kernel):
    opened = [message["content"] for message in kernel.run_cell("m.explore()") if message["msg_type"] == "comm_open"]
    states = {content["comm_id"]: content["data"]["state"] for content in opened}
    [picker] = [widget for widget, state in states.items() if state.get("description") == "Date"]
    [tabs] = [widget for widget, state in states.items() if state["_model_name"] == "ToggleButtonsModel"]

    def update_widget(widget, **state):
        updates = [
            message["content"].get("data", {}).get("state", {}) for message in kernel.update_widget(widget, **state)
        ]
        [outputs] = [update["outputs"] for update in updates if "outputs" in update]
        return CellOutputs([output["data"] for output in outputs])

    assert "Ray has 16.5% of TPU nodes" in update_widget(tabs, index=1).text
    outputs = update_widget(picker, value={"year": 2026, "month": 3, "date": 7})  # JavaScript months are zero-based.
    assert outputs.get_table("The TPU nodes")["name"] == list(fleet.load(demo=True, as_of="2026-04-07").nodes["name"])


def test_kernel_inspection_shows_frame_docstring(kernel):
    help_text = kernel.client.inspect("m.owners", reply=True, timeout=60)["content"]["data"]["text/plain"]
    assert "workload: Those to port." in help_text
    assert "Two-dimensional" not in help_text


def test_kernel_can_plot_frame_with_pandas(kernel):
    outputs = [message["content"].get("data", {}) for message in kernel.run_cell("m.owners.plot.bar();")]
    assert any("image/png" in data for data in outputs)


def test_kernel_warns_once_per_cell_without_path(kernel):
    kernel.run_cell("empty = fleet.load(data_dir='none')")
    for _ in range(2):
        messages = kernel.run_cell("empty.nodes, empty.share, empty.usage;")
        [line] = "".join(message["content"].get("text", "") for message in messages).splitlines()
        assert line.startswith("<fleet>:1: UnknownWarning: nodes: There is no cloud snapshot")


def test_kernel_ignores_cell_starting_with_papermill_comment(kernel):
    kernel.run_cell("# Parameters\nasof = 3\nthreshold = 'x'")
    kernel.run_cell("demo = True\nas_of = None\nfrom fleet import notebook")
    for _ in range(2):
        kernel.run_cell("assert notebook.load(globals()).now.day == 10")
