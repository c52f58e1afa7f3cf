"""Precedence of CLI options and notebook parameters."""

import json
import warnings
from datetime import date
from pathlib import Path

import pytest

import fleet
from fleet import notebook
from fleet.config.options import KernelOptions, Options
from tests.support.commands import build_notebook, run_fleet


@pytest.fixture
def lab_environment(monkeypatch):
    for name, value in KernelOptions(Options(demo=True, as_of="2026-04-07", period=3)).to_environment().items():
        monkeypatch.setenv(name, value)


def test_notebook_values_override_lab_options(lab_environment):
    for migration in (fleet.load(as_of="2026-04-01"), notebook.load({"as_of": "2026-04-01", "period": None})):
        assert (migration.settings.as_of, migration.settings.period) == (date(2026, 4, 1), 3)
        assert migration.settings.synthetic


def test_explicit_source_inherits_no_options(lab_environment):
    settings = fleet.load(data_dir="elsewhere").settings
    assert (settings.as_of, settings.period, settings.synthetic) == (None, 7, None)


def test_report_options_override_saved_notebook_values():
    saved = "as_of = '2026-04-01'\nperiod = 3\nsince = None"
    print_statement = "print('got', s.as_of, s.period, s.config.started, fleet.load(as_of='2026-04-02').settings.as_of)"
    user_notebook = json.loads(
        build_notebook(saved, f"import fleet\ns = fleet.notebook.load(globals()).settings\n{print_statement}")
    )
    user_notebook["cells"][0]["metadata"]["tags"] = ["parameters"]
    Path("mine.ipynb").write_text(json.dumps(user_notebook))
    options = "--demo --as-of 2026-04-07 --since 2026-03-01 --parameter since=2026-03-02"
    run_fleet("report", "--notebook", "mine.ipynb", *options.split())
    assert "got 2026-04-07 3 2026-03-02 2026-04-02" in Path("reports/mine-2026-04-07.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("misspelt_name", "suggestion"), [("asof", "as_of"), ("AS_OF", "as_of"), ("target", "targets"), ("zoen", "zone")]
)
def test_misspelt_parameter_is_rejected(misspelt_name, suggestion):
    with pytest.raises(fleet.FleetError, match=f"no parameter `{misspelt_name}`. Did you mean `{suggestion}`"):
        notebook.load({"demo": True, "as_of": None, "zone": None, "_hidden": object(), misspelt_name: "x"})


def test_other_notebook_variables_are_not_treated_as_misspellings():
    parameters = {"demo": True, "zone": None, "owner": "a", "owners": "b", "limit": 3}
    assert notebook.load(parameters | {"notebook": notebook, "zones": ["set", "later"]}).settings.synthetic


def test_warn_false_affects_only_that_migration():
    filters = list(warnings.filters)
    silent_migration = notebook.load({"data_dir": "none"}, warn=False)
    assert warnings.filters == filters
    with warnings.catch_warnings(action="error"):
        assert silent_migration.nodes.empty
        assert silent_migration.at("2026-04-01").nodes.empty
    with pytest.warns(fleet.UnknownWarning, match="no cloud snapshot"):
        assert notebook.load({"data_dir": "none"}).nodes.empty
