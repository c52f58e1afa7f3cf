import pytest

import fleet
from fleet.code.codebase import NoRepository
from fleet.migration import Frame
from fleet.utils.cache import memoize
from fleet.utils.reasons import MissingDataError, Reason


def test_every_reason_has_a_message():
    unformatted_types = [
        kind
        for kind in Reason.__subclasses__()
        if not kind.__subclasses__() and kind.__str__ is Reason.__str__ and not hasattr(kind, "message")
    ]
    assert unformatted_types == []


def test_columns_dtypes_and_help_are_derived_from_row_type():
    columns = {column.name: column for column in Frame.REGISTRY["checks"].columns}
    dtypes = fleet.load(data_dir="none").frame("checks").dtypes.astype(str)
    assert dtypes[["check", "passed", "gone"]].tolist() == ["str", "boolean", "Int64"]
    assert columns["passed"].description == "Whether it passes."
    assert Frame.REGISTRY["verdict"].columns[1].description.endswith("One of `yes`, `no`, `unknown`.")


def test_missing_data_error_is_memoized_per_instance():
    class Source:
        attempts = 0

    @memoize
    def load_missing_data(source):
        source.attempts += 1
        raise MissingDataError(NoRepository())

    first, second = Source(), Source()
    for source in (first, first, second):
        with pytest.raises(MissingDataError) as raised:
            load_missing_data(source)
        assert raised.value.reason == NoRepository()
    assert (first.attempts, second.attempts) == (1, 1)


def test_stage_graph_keeps_edge_for_id_with_comma(repo):
    repo.commit({"a.py": "import ray"})
    stage = "[[stages]]\nid = '{}'\ntitle = 'T'\nneeds = {}\nchecks = [{{ unused = 'ray' }}]\n"
    migration = repo.load_migration(stage.format("port, then test", []) + stage.format("drop", ["port, then test"]))
    assert (
        fleet.charts.stage_graph(migration.stages).layout.title.text
        == "2 open stages must finish in order, from “T” to “T”"
    )
