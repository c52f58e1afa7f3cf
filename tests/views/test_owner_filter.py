import json
import re
from pathlib import Path

import pytest

import fleet
from fleet.migration import Frame
from fleet.views.markdown import render_markdown
from fleet.views.owner_filter import FILTERABLE_FRAMES, build_summary, find_owner, narrow
from tests.support.commands import run_fleet
from tests.support.repos import Repo

RAY = "import ray\n"
CONFIG = """
started = 2026-03-01
cloud.enabled = false
stages = [{ id = "core", title = "Port the core", checks = [{ unused = "ray", under = "/core/**" }] }]
[code]
targets = ["ray"]
repos = [{ path = "api", web_url = "https://github.com/o/api" }, { path = "jobs" }]
equivalents = { "ray.get" = "iris.wait", "ray.remote" = "" }
areas = { Core = ["core/**"], Finished = ["old/**"], writer = ["misc/**"] }
decisions = [{ paths = "core/run.py", repo = "api", decision = "asked", link = "https://example.invalid/a_(b)" }]
"""


@pytest.fixture
def migration(tmp_path):
    api, jobs = Repo(tmp_path / "api"), Repo(tmp_path / "jobs")
    api.commit({"CODEOWNERS": "/core/ @org/core\n/docs/ @org/docs\n", "main.py": "import core.run"}, author="founder")
    api.commit({"core/run.py": RAY + "ray.get(1)\nray.remote(f)\nray.get(2)\nray.nodes()\n"}, author="writer")
    api.commit({"misc/tool.py": RAY + "import core.run\nray.get(3)\n", "old/job.py": RAY}, author="helper")
    api.commit({"old/job.py": "pass"}, author="finisher")
    jobs.commit({"core/run.py": RAY + "ray.put(1)\n"}, author="helper")
    Path("fleet.toml").write_text(CONFIG)
    return fleet.load(as_of="2026-03-06")


def list_owner_files(migration, name, owner):
    return sorted({*map(tuple, narrow(migration, name, owner)[["repo", "path"]].values)})


@pytest.mark.parametrize("name", ["files", "uses", "calls", "ownership", "deletions", "stage_files"])
def test_owner_filter_identifies_files_by_repository_and_path(migration, name):
    assert list_owner_files(migration, name, "WRITER") == [("api", "core/run.py")]
    assert (
        list_owner_files(migration, name, "@org/core")
        == list_owner_files(migration, name, "org/core")
        == [("api", "core/run.py")]
    )
    assert list_owner_files(migration, name, "core") == [("api", "core/run.py"), ("jobs", "core/run.py")]
    assert list_owner_files(migration, name, "area:writer") == [("api", "misc/tool.py")]
    assert list_owner_files(migration, name, "@org/docs") == []


def test_aggregates_count_only_owner_files(migration):
    assert narrow(migration, "owners", "Core")[["owner", "files", "calls"]].values.tolist() == [
        ["helper", 1, 1],
        ["writer", 1, 4],
    ]
    assert narrow(migration, "areas", "helper")[["area", "calls"]].values.tolist() == [["Core", 1], ["writer", 1]]
    summary = build_summary(migration, "helper")
    assert [(row["api"], row["calls"], row["before"]) for row in summary["apis"]] == [
        ("ray.get", 1, None),
        ("ray.put", 1, None),
    ]
    assert [row["area"] for row in summary["areas"]] == ["Core", "writer"]
    actions = narrow(migration, "actions", "area:writer")
    assert set(zip(actions["owner"], actions["path"], strict=True)) == {("helper", "misc/tool.py")}
    assert list(narrow(migration, "dependents", "writer")["path"]) == ["main.py", "misc/tool.py"]


def test_every_frame_is_filterable_or_raises(migration):
    for name in Frame.REGISTRY:
        if name in FILTERABLE_FRAMES:
            assert narrow(migration, name, "@org/docs").empty
            assert list(narrow(migration, name, "writer").columns) == list(migration.frame(name).columns)
        else:
            with pytest.raises(fleet.FleetError, match=f"`{name}` cannot be narrowed.*files"):
                narrow(migration, name, "writer")


def test_checklist_contains_only_owner_tasks(migration):
    text = render_markdown(migration, "writer")
    assert "writer has 1 file left (1 to port), with 4 call sites." in text
    assert re.search(
        r"- \[ \] \[`core/run.py` in api\]\(https://github.com/o/api/blob/\w+/core/run.py#L1\): imported by others",
        text,
    )
    for line in (
        "decision: [asked whether to port or delete](https://example.invalid/a_%28b%29)",
        "  - `ray.get`, lines 2, 4 → `iris.wait`",
        "  - `ray.remote`, line 3: **no equivalent**, so it needs a design",
        "  - `ray.nodes`, line 5",
        "  - import of `ray`, line 1",
        "  - Blocks “Port the core” (core)",
        "  - Imported by 2 files, which `fleet show dependents --of core/run.py` lists",
    ):
        assert line + "\n" in text
    assert not re.search("helper|misc/tool|ray.put", text)


def test_checklist_for_owner_without_files_reports_cleared_files(migration):
    assert "finisher has no file left, and has cleared 1 file, most recently on 2026-03-05." in render_markdown(
        migration, "finisher"
    )
    assert "The area Finished has no file left, and has cleared 1 file" in render_markdown(migration, "finished")
    assert "\nfounder has no file left.\n" in render_markdown(migration, "founder")
    assert [find_owner(migration, name) for name in ("Writer", "AREA:writer")] == ["writer", "area:writer"]


def test_long_checklist_is_split_to_fit_comment_limit(repo):
    paths = {f"{'deep/' * 70}job_{number}.py" for number in range(300)}
    repo.commit({}, on="2026-01-01")
    repo.commit(dict.fromkeys(paths, RAY))
    repo.commit({}, on="2026-03-01")
    text = render_markdown(repo.load_migration(), "writer")
    assert set(re.findall(r"(?m)^- \[ \] `(.*?)`", text)) == paths
    parts = text.split("\n---\n")
    assert len(parts) > 1
    assert all(len(part.encode()) < 65_536 for part in parts)


def test_api_filter_and_checklist_cover_only_that_api(migration):
    assert set(narrow(migration, "calls", "api:ray.get")["api"]) == {"ray.get"}
    assert list_owner_files(migration, "files", "api:ray.get") == [("api", "core/run.py"), ("api", "misc/tool.py")]
    text = render_markdown(migration, "api:ray.get")
    assert re.findall(r"Line (\d+): `(.*)`", text) == [("2", "ray.get(1)"), ("4", "ray.get(2)"), ("3", "ray.get(3)")]
    assert "`iris.wait`" in text
    assert "fleet show calls --api ray.get" in text.splitlines()[-1]


def test_api_and_owner_checklists_show_the_same_example(repo):
    repo.commit(dict.fromkeys(["a.py", "b.py"], "import six\n\nvalue = six.u(1)\n"))
    repo.commit({"a.py": "import modern\n\nvalue = modern.text(1)\n"})
    migration = repo.load_migration(code='targets = "six"')
    for assignee in ("writer", "api:six.u"):
        assert "-value = six.u(1)\n+value = modern.text(1)" in render_markdown(migration, assignee)


@pytest.mark.usefixtures("migration")
def test_owner_option_filters_and_rejects_typo_before_notebook_runs():
    result = run_fleet("show", "files", "--owner", "@org/core", "--format", "json")
    assert [row["path"] for row in json.loads(result.stdout)] == ["core/run.py"]
    assert "Did you mean `finisher`?" in run_fleet("report", "--owner", "finsher", status=2).stderr
    assert not Path("reports").exists()
