"""Call site counts by file, API and commit."""

import pandas as pd
import pytest

import fleet
from fleet.code.frames.calls import CallCountChanged
from fleet.frames import list_records
from tests.support.commands import build_notebook
from tests.support.repos import Repo, generate_source
from tests.support.rows import get_rows


def build_source(get_count, put_count=0, seed="a"):
    return "import ray\n" + "ray.get(1)\n" * get_count + "ray.put(1)\n" * put_count + generate_source(seed, 60)


def select_record_values(frame, *columns):
    return [tuple(row[column] for column in columns) for row in list_records(frame)]


def test_call_counts_aggregate_by_file_owner_and_area(repo):
    repo.commit({"train/big.py": build_source(2, 22), "train/small.py": build_source(1)}, author="dev-a")
    repo.commit(
        {"serve/app.py": "from ray import serve as s\n@s.deployment\nclass A: ...", "b.py": "import ray"},
        author="dev-b",
    )
    migration = repo.load_migration()
    assert select_record_values(migration.calls, "path", "line", "api", "how")[0] == (
        "serve/app.py",
        2,
        "ray.serve.deployment",
        "decorator",
    )
    assert sorted(select_record_values(migration.files, "path", "calls", "apis")) == [
        ("b.py", 0, ""),
        ("serve/app.py", 1, "ray.serve.deployment"),
        ("train/big.py", 24, "ray.put, ray.get"),
        ("train/small.py", 1, "ray.get"),
    ]
    assert select_record_values(migration.owners, "owner", "calls", "apis") == [
        ("dev-a", 25, "ray.put, ray.get"),
        ("dev-b", 1, "ray.serve.deployment"),
    ]
    assert select_record_values(migration.areas, "area", "files", "calls", "apis", "owners")[0] == (
        "train",
        2,
        25,
        "ray.put, ray.get",
        "dev-a",
    )


def test_removing_calls_from_remaining_file_counts_as_progress(repo):
    start = repo.commit({"a.py": build_source(45, 2)}, on="2026-03-01")
    repo.commit({"a.py": "# Moved down.\n" + build_source(45, 2)}, on="2026-03-10")
    reducing_commit = repo.commit({"a.py": build_source(5, 2)}, "Batch the gets (#7)", on="2026-03-28")
    migration = repo.load_migration(as_of="2026-03-29", since="2026-03-01")
    assert select_record_values(migration.call_history, "commit", "calls", "change") == [
        (start, 47, None),
        (reducing_commit, 7, -40),
    ]
    assert select_record_values(migration.changes, "kind", "subject", "calls", "pr") == [
        ("calls_removed", "a.py", -40, 7)
    ]
    assert [row.detail for row in get_rows(migration, "changes")] == [CallCountChanged(47, 7)]
    assert select_record_values(migration.pace, "measure", "remaining", "recent_per_week")[1:] == [
        ("files", 1, 0),
        ("calls", 7, 10),
    ]
    assert ("calls", 7, 47, 47) in select_record_values(migration.figures, "figure", "value", "of", "before")
    assert select_record_values(migration.apis, "api", "calls", "files", "before", "at_start") == [
        ("ray.get", 5, 1, 45, 45),
        ("ray.put", 2, 1, 2, 2),
    ]


def test_call_changes_sum_to_total_and_ignore_renames(repo):
    repo.commit({name: build_source(3, seed=name[0]) for name in ("a.py", "b.py", "c.py", "d.py")}, on="2026-03-01")
    repo.commit({"a.py": None, "moved.py": build_source(3)}, on="2026-03-20")
    repo.commit({"b.py": None, "edited.py": build_source(2, seed="b")})
    repo.commit({"c.py": generate_source("c", 60), "d.py": build_source(4, seed="d")})
    migration = repo.load_migration()
    assert select_record_values(migration.changes, "kind", "subject", "calls") == [
        ("calls_removed", "edited.py", -1),
        ("ported", "c.py", -3),
        ("calls_added", "d.py", 1),
    ]
    assert migration.call_history["calls"].tolist() == [12, 11, 9]


@pytest.mark.parametrize("unreadable_content", ["import ray\nx = '''\nray.get(1)", b"\xff\xfei\0m\0"])
def test_unreadable_file_does_not_reduce_call_count(repo, unreadable_content):
    repo.commit({"a.py": build_source(3)})
    repo.commit({"a.py": unreadable_content})
    migration = repo.load_migration()
    with pytest.warns(fleet.UnknownWarning, match="a.py"):
        assert len(migration.calls) == 3
    assert migration.frame("call_history")["calls"].tolist() == [3]
    assert migration.frame("unread")["path"].tolist() == ["a.py"]
    assert ("calls", "≥ 3") in select_record_values(migration.frame("figures"), "figure", "text")


def test_call_history_merges_repositories_chronologically(repo, tmp_path):
    other = Repo(tmp_path / "other")
    repo.commit({"a.py": build_source(5)}, on="2026-03-01")
    other.commit({"a.py": build_source(1, 2)}, on="2026-03-02")
    other.commit({"a.py": build_source(1)}, on="2026-03-10")
    repo.commit({"a.py": build_source(2)}, on="2026-03-20")
    migration = fleet.load(repo=[repo.path, other.path], targets="ray", since="2026-03-03", as_of="2026-03-21")
    assert select_record_values(migration.call_history, "repo", "calls") == [("other", 8), ("other", 6), ("repo", 3)]
    assert select_record_values(migration.apis, "api", "calls", "files", "before", "at_start", "repo") == [
        ("ray.get", 3, 2, 6, 6, "repo, other"),
        ("ray.put", 0, 0, 0, 2, ""),
    ]


def test_call_count_before_first_commit_is_null(repo):
    repo.commit({"a.py": build_source(1)})
    assert select_record_values(repo.load_migration().apis, "before", "at_start") == [(None, 1)]


def test_empty_equivalent_differs_from_unset_equivalent(repo):
    text = "import ray\nray.get()\nray.get()\nray.put()\nray.wait()\nray.util.queue.Queue()\nray.util.queue.Full\n"
    repo.commit({"a.py": text})
    table = '{ ray.get = "new.get", "ray.put" = "", "ray.util.queue" = "new.queue", "ray.util.queue.Full" = " " }'
    migration = repo.load_migration(code=f'targets = "ray", equivalents = {table}')
    assert select_record_values(migration.apis, "api", "equivalent", "mapping") == [
        ("ray.get", "new.get", "equivalent"),
        ("ray.put", "", "none"),
        ("ray.util.queue.Full", "", "none"),
        ("ray.util.queue.Queue", "new.queue", "equivalent"),
        ("ray.wait", None, "not_filled_in"),
    ]
    assert pd.isna(migration.apis["equivalent"].iloc[-1])
    assert fleet.charts.apis(migration.apis).layout.title.text == "No equivalent for 2 APIs: 2 of the 6 call sites"
    assert migration.figures.set_index("figure")["detail"]["calls"].endswith("5 APIs · 2 with no equivalent")


@pytest.mark.parametrize(
    ("table", "message"),
    [('{ "ray.get" = 1 }', "code.equivalents.ray.get"), ('{ "ray.get" = "a", ray.get = "b" }', "given twice")],
)
def test_invalid_equivalent_error_names_config_key(repo, table, message):
    with pytest.raises(fleet.FleetError, match=message):
        repo.load_migration(code=f'targets = "ray", equivalents = {table}')


def test_commands_and_pattern_matches_count_once_as_call_sites(repo):
    job = "import ray\n@ray.remote(n=1)\ndef f(): ...\nray.get([f.remote(1), f.remote(2)])\nray.remote(g).remote()\n"
    repo.commit({"job.py": job, "up.sh": "ray job submit -- python job.py\n", "main.go": "a.remote(1); b.remote(2)\n"})
    repo.commit({"main.go": "a.remote(1)\n"})
    patterns = {"actor calls": r"\.remote\(", "again": r"remote\(", "submit": "job submit"}
    tables = ", ".join(f"{{ name = '{name}', regex = '{regex}' }}" for name, regex in patterns.items())
    migration = repo.load_migration(code=f'targets = "ray", patterns = [{tables}]')
    assert select_record_values(migration.calls, "path", "line", "api", "how") == [
        ("job.py", 2, "ray.remote", "decorator"),
        ("job.py", 4, "ray.get", "call"),
        ("job.py", 4, "actor calls", "pattern"),
        ("job.py", 4, "actor calls", "pattern"),
        ("job.py", 5, "ray.remote", "call"),
        ("job.py", 5, "actor calls", "pattern"),
        ("main.go", 1, "actor calls", "pattern"),
        ("up.sh", 1, "ray job", "command"),
    ]
    assert migration.call_history["calls"].tolist() == [9, 8]


def test_notebook_call_sites_use_file_line_numbers(repo):
    notebook = build_notebook("import ray as r", "%time r.init()\n!ray status")
    repo.commit({"a.ipynb": notebook})
    lines = notebook.split("\n")
    found = {
        api: lines[line - 1].strip() for line, api in select_record_values(repo.load_migration().calls, "line", "api")
    }
    assert found == {"ray.init": '"%time r.init()\\n",', "ray status": '"!ray status"'}


def test_relative_import_calls_resolve_from_source_root(repo):
    repo.commit({"python/acme/__init__.py": "", "python/acme/b.py": "from .legacy import run\nrun()\n"})
    migration = repo.load_migration(code='targets = "acme.legacy"')
    assert select_record_values(migration.calls, "path", "api") == [("python/acme/b.py", "acme.legacy.run")]
    assert migration.call_history["calls"].tolist() == [1]


def build_getter(target):
    return f"def get_{target}():\n    import {target}\n    return {target}\n"


def test_call_history_matches_scan_at_each_commit(repo):
    fetched = "from app import utils\nray = utils.get_ray()\nray.get(1)\nray.put(2)\n"
    geometry = "def get_ray(): ...\nray = get_ray()\nray.origin\n"
    repo.commit({"job.py": "import ray\nray.init()\n", "shapes.py": geometry, "app/utils.py": build_getter("ray")})
    repo.commit({"fetched.py": fetched})
    repo.commit({"fetched.py": None})
    history = repo.load_migration().call_history
    assert list(history["calls"]) == [2, 4, 2]
    assert [len(repo.load_migration(rev=commit).calls) for commit in history["commit"]] == [2, 4, 2]


def test_calls_through_getter_alias_do_not_count_as_progress(repo):
    calls = "eventlet.spawn(f)\neventlet.sleep(0)\n"
    code = 'targets = "eventlet"'
    repo.commit({"host.py": f"import eventlet\n{calls}", "utils.py": build_getter("eventlet")})
    repo.commit({"host.py": f"import utils\neventlet = utils.get_eventlet()\n{calls}"})
    migration = repo.load_migration(code=code)
    assert (list(migration.call_history["calls"]), list(migration.calls["api"])) == (
        [3],
        ["eventlet.spawn", "eventlet.sleep", "eventlet"],
    )


def test_calls_on_getter_result_are_counted(repo):
    repo.commit({"utils.py": build_getter("ray")})
    source = "import utils; utils.get_ray().init()\nself.ray = utils.get_ray()\nself.ray.get(x)\n# get_ray().put()\n"
    repo.commit({"a.py": source})
    assert select_record_values(repo.load_migration().calls.query("path == 'a.py'"), "line", "api", "how") == [
        (1, "ray.init", "call"),
        (3, "ray.get", "call"),
    ]


@pytest.mark.parametrize(
    ("text", "apis"),
    [
        ("utils.get_eventlet().tpool.execute(f)", ["eventlet.tpool.execute"]),
        ("ev = utils.get_eventlet()\nev.sleep()", ["eventlet.sleep"]),
        ("tpool = utils.get_eventlet().tpool\ntpool.execute(f)", ["eventlet.tpool", "eventlet.tpool.execute"]),
        ("thread = get_eventlet().spawn(f)\nthread.wait()", ["eventlet.spawn"]),
        ("self._ev = utils.get_eventlet()\nself._ev.sleep()\nself._events.pop()", ["eventlet.sleep"]),
        ("import_module('eventlet').sleep()\n__import__('eventlet').spawn(f)", ["eventlet.sleep", "eventlet.spawn"]),
        ("utils.is_eventlet().real", []),
    ],
)
def test_calls_on_dynamically_loaded_module_are_counted(repo, text, apis):
    imports = "import utils\nfrom utils import get_eventlet\n"
    repo.commit({"a.py": f"{imports}{text}\n", "utils.py": build_getter("eventlet")})
    migration = repo.load_migration(code='targets = "eventlet"')
    assert list(migration.calls.query("path == 'a.py'")["api"]) == apis
    assert migration.call_history["calls"].sum() == len(migration.calls)
