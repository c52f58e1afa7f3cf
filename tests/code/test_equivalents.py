"""Equivalents and examples that are learned from earlier commits."""

import pytest

from fleet.code import equivalents
from fleet.code.codebase import Codebase
from fleet.code.frames.calls import list_api_history, list_apis

REMAINING = {"other.py": "import old\nold.sleep(2)  # Wait.\n"}


def load_codebase(repo):
    return Codebase(repo.load_migration(code='targets = "old"').settings)


def get_api_row(repo):
    return next(row for row in list_apis(load_codebase(repo)) if row.api == "old.sleep")


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("import old\nold.sleep(1)\n", "import time\ntime.sleep(1)\n", "time.sleep"),
        ("from old import sleep\nsleep(1)\n", "from new.clock import sleep\nsleep(1)\n", "new.clock.sleep"),
        ("import old as o\nx = o.sleep(timer)\n", "x = timer.wait()\n", ".wait"),
        ("from old import sleep as range\nrange(1)\n", "range(1)\n", "range"),
        ("import old\nold.sleep(1)\nprint(2)\n", "print(2)\n", None),
        ("import old\nx = old.sleep(str(name))\n", "x = str(name)\n", None),
    ],
)
def test_suggestion_is_the_name_that_replaced_the_api(repo, before, after, expected):
    repo.commit(REMAINING | {"job.py": before})
    commit = repo.commit({"job.py": after})
    row = get_api_row(repo)
    assert (row.suggested_equivalent, row.example_commit, row.equivalent) == (expected, commit, None)


def test_suggestion_follows_the_majority(repo):
    repo.commit(REMAINING | dict.fromkeys(["a.py", "b.py", "c.py"], "import old\nold.sleep(1)\n"))
    commit = repo.commit(dict.fromkeys(["a.py", "b.py"], "import time\ntime.sleep(1)\n"))
    repo.commit({"c.py": "import trio\ntrio.sleep(1)\n"})
    row = get_api_row(repo)
    assert (row.suggested_equivalent, row.example_commit) == ("time.sleep", commit)


def test_single_edit_among_many_call_sites_is_no_suggestion(repo):
    repo.commit({"a.py": "import old\nold.sleep(1)\n", "b.py": "import old\n" + "old.sleep(2)\n" * 20})
    repo.commit({"a.py": "print(1)\n"})
    assert get_api_row(repo).suggested_equivalent is None


def test_changed_assertion_is_no_suggestion(repo):
    repo.commit(REMAINING | {"test_a.py": "import old\nassert isinstance(value, old.sleep)\n"})
    repo.commit({"test_a.py": "assert isinstance(value, str)\n"})
    assert get_api_row(repo).suggested_equivalent is None


def test_deleted_or_moved_call_site_is_no_example(repo):
    repo.commit(REMAINING | {"a.py": "import old\nold.sleep(1)\n", "b.py": "import old\nold.sleep(3)\n"})
    repo.commit({"a.py": None})
    repo.commit({"b.py": "import c\nc.pause(3)\n", "c.py": "import old\ndef pause(n):\n    old.sleep(n)\n"})
    assert get_api_row(repo).example_commit is None


def test_hunk_and_call_text_are_redacted(repo):
    line = '    {}.sleep(1, password="hunter2hunter2")\n'
    repo.commit(dict.fromkeys(["a.py", "b.py"], "import old\ndef run():\n" + line.format("old")))
    repo.commit({"a.py": "import time\ndef run():\n" + line.format("time")})
    hunk = get_api_row(repo).example.hunk
    assert [line.partition("(")[0] for line in hunk.splitlines()] == [
        *("-import old", "+import time", "@@ -3 +3 @@"),
        *(" def run", "-    old.sleep", "+    time.sleep"),
    ]
    [text] = repo.load_migration(code='targets = "old"').calls["text"]
    assert text.startswith("old.sleep(1, password=")
    assert "hunter2" not in hunk + text


def test_later_run_compares_only_new_commits(repo, monkeypatch):
    repo.commit(REMAINING | {"a.py": "import old\nold.sleep(1)\n"})
    repo.commit({"a.py": "import time\ntime.sleep(1)\n"})
    get_api_row(repo)
    repo.commit({"other.py": "import time\ntime.sleep(2)\n"})
    decoded_paths, decode = set(), equivalents.decode_python_source
    monkeypatch.setattr(
        equivalents, "decode_python_source", lambda path, data: decoded_paths.add(path) or decode(path, data)
    )
    assert get_api_row(repo).suggested_equivalent == "time.sleep"
    assert decoded_paths == {"other.py"}


def test_api_history_has_the_start_and_each_change(repo):
    repo.commit(REMAINING)
    repo.commit({"notes.txt": "Unrelated."})
    repo.commit({"other.py": "import old\nold.spawn(2)\n"})
    assert [(row.api, row.calls) for row in list_api_history(load_codebase(repo))] == [
        *(("old.sleep", 1), ("old.spawn", 0)),
        *(("old.sleep", 0), ("old.spawn", 1)),
    ]
