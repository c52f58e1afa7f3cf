import random
import re
import shlex
import subprocess
import sys
from functools import cache
from html import escape
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import fleet
from fleet.status.actions.kinds import ActionRow, format_instruction
from fleet.status.changes import ChangeRow, group_progress_changes
from fleet.views.markdown import escape_markdown, format_markdown_code, format_markdown_list, render_markdown

render = MarkdownIt().enable(["table", "strikethrough"]).render

# Approximates the layout of a GitHub comment on a laptop screen.
COMMENT_STYLES = """<style>
body { width: 780px; margin: 0; font: 14px/1.5 Arial, sans-serif; }
h2 { font-size: 21px; line-height: 1.25; padding-bottom: 7px; }
h2, p, ul, table { margin: 0 0 16px; }
li + li { margin-top: 4px; }
code { font: 12px monospace; padding: 2px 5px; }
table { border-collapse: collapse; }
th, td { border: 1px solid; padding: 6px 13px; }
</style>"""


@cache
def render_demo_markdown(day):
    return render_markdown(fleet.load(demo=True, as_of=f"2026-{day}"))


@pytest.mark.parametrize("day", ["03-26", "04-10", "04-23"])
def test_busy_week_fits_one_screen(browser, day):
    page = browser.new_page()
    page.set_content(f"<!doctype html>{COMMENT_STYLES}{render(render_demo_markdown(day))}")
    assert page.get_by_text("Done this week").first.is_visible()
    assert page.locator("body").bounding_box()["height"] <= 800
    page.close()


def test_status_says_what_went_what_stays_and_what_is_next():
    text = render_demo_markdown("04-10")
    sections = ["Done this week", "Regressions", "What stays", "Next"]
    assert re.findall(r"(?m)^\*\*([^*]+)\*\*.*\n- ", text) == sections
    assert "49.8% of chips (Iris 48.7%)" in text
    assert "Clearing 20 files by 2026-05-01 needs 6.7 a week." in text
    assert "`tests/datakit/test_normalize.py` now imports `fray.v1`" in text
    assert len(text) < 4_000
    next_items = text.partition("**Next**")[2].splitlines()[1:4]
    for item, action in zip(next_items, fleet.load(demo=True).get_rows(ActionRow)[:3], strict=True):
        assert item.startswith(f"- {escape_markdown(format_instruction(action, 'Ray'))}")


def test_status_names_an_api_without_equivalent_only_if_a_file_to_port_uses_it(repo):
    code = 'targets = "ray", support = "old/**", equivalents = { "ray.remote" = "", "ray.get" = "" }'
    repo.commit({"job.py": "import ray\nray.get(1)", "old/backend.py": "import ray\nray.remote(2)"})
    assert "- No equivalent API yet for `ray.get`\n" in render_markdown(repo.load_migration(code=code))


def test_new_scheduler_limits_are_not_progress():
    rows = fleet.load(demo=True, as_of="2026-03-26").get_rows(ChangeRow)
    assert {(row.subject, row.is_progress) for row in rows if row.kind == "capacity"} == {
        ("Ray", True),
        ("Iris", False),
    }


def test_largest_change_precedes_finished_stages(repo):
    stage = "stages = [{ id = 'a', title = 'A', checks = [{ paths_gone = 'a.py' }] }]"
    repo.commit({"a.py": "import six", "b.py": "import six\n" + "six.u(1)\n" * 9}, on="2026-01-01")
    repo.commit({"b.py": ""}, "Large", on="2026-03-01")
    repo.commit({"a.py": None}, "Small")
    groups = group_progress_changes(repo.load_migration(stage, 'targets = "six"').get_rows(ChangeRow))
    assert [group[0].title for group in groups] == ["Large", "Small"]


def test_regression_names_its_fix(repo):
    repo.commit({"a.py": "import six"}, on="2026-01-01")
    repo.commit({"b.py": "import six", "c.py": "import six"}, "Add (#1)", on="2026-03-01")
    repo.commit({"b.py": ""}, "Fix (#2)")
    rows = repo.load_migration(code='targets = "six"').get_rows(ChangeRow)
    assert {row.subject: row.fixed_by and row.fixed_by.pr for row in rows if row.kind == "added"} == {
        "b.py": 2,
        "c.py": None,
    }
    repo.commit({"c.py": ""}, "Fix (#3)")
    assert f"Fixed on {repo.day} in PR 3" in render_markdown(repo.load_migration(code='targets = "six"'))


def test_pull_request_is_one_line_and_fewer_call_sites_count_as_progress(repo):
    files = {"a.py": "import six\n" + "six.u(1)\n" * 5, "b.py": "import six", "c.py": "import six"}
    repo.commit(files, on="2026-01-01")
    repo.commit({"a.py": "import six\nsix.u(1)\n", "b.py": "", "c.py": ""}, "Drop ``u`` for @all (#7)", on="2026-03-01")
    code = 'targets = "six", web_url = "https://github.com/o/r"'
    text = render_markdown(repo.load_migration('report_url = "https://example.invalid/r"', code))
    assert "This week: files to port fell from 3 to 1; call sites fell from 5 to 1." in text
    done = "Drop `u` for @\u200ball (writer): 2 files ported; 4 call sites removed from `a.py`"
    assert f"- [PR 7](https://github.com/o/r/pull/7) {done}" in text.splitlines()
    assert "(https://example.invalid/r/weekly-2026-03-01.html)" in text
    assert not re.search(r"(?i)\bray\b|iris|tpu|cloud|cluster|snapshot|switch|capacity|pool", text)


def test_stale_clone_is_not_reported_as_unchanged_and_finished_code_comes_first(repo):
    repo.commit({"a.py": "import six"}, on="2026-01-01")
    stale = render_markdown(repo.load_migration(code='targets = "six"', as_of="2026-06-01"))
    assert "did not change" not in stale
    assert "151 days" in stale
    repo.commit({"a.py": "pass"}, "Port (#9)", on="2026-03-01")
    opening = render_markdown(repo.load_migration(code='targets = "six"')).splitlines()[2]
    assert opening.startswith("**The code is finished:** nothing has been left to port since 2026-03-01 (PR 9).")


@pytest.mark.parametrize("seed", range(3))
def test_arbitrary_text_is_escaped_in_lists_and_code_spans(seed):
    rng = random.Random(seed)
    pieces = [*"ab1 .)-+#_*~|\\[]<>&!:@", "<b>", "&amp;", "](x)", "__", "---"]
    for _ in range(300):
        text = " ".join("".join(rng.choices(pieces, k=rng.randint(1, 8))).split()) or "a"
        visible_text = escape(text, quote=False)
        assert (
            render(format_markdown_list([escape_markdown(text)])).replace("\u200b", "")
            == f"<ul>\n<li>{visible_text}</li>\n</ul>\n"
        )
        assert render(format_markdown_code(text)).endswith("</code></p>\n")


def test_only_paired_backticks_become_code_spans():
    markdown = escape_markdown("Use `<b>` or ``@a``, not ``` or `")
    assert render(markdown) == "<p>Use <code>&lt;b&gt;</code> or <code>@a</code>, not ``` or `</p>\n"


def test_cleanup_is_listed_only_after_the_code_is_finished(repo):
    repo.commit({"a.py": "import ray", "docs/guide.md": "Call `ray.init()` first.\n"}, author="author")
    assert "**Clean-up**" not in render_markdown(repo.load_migration())
    repo.commit({"a.py": ""})
    migration = repo.load_migration()
    [action] = [row for row in migration.get_rows(ActionRow) if row.kind == "clean_up"]
    assert action.path == "docs/guide.md"
    other_sections, _, cleanup = render_markdown(migration).partition("**Clean-up**\n")
    assert re.fullmatch(
        r"- Docs: .* \(author\)\. 1 line in 1 file, starting with `docs/guide.md`\.", cleanup.splitlines()[0]
    )
    assert "Docs:" not in other_sections
    [panel] = [block.body for block in fleet.views.review(migration) if "Docs:" in block.body]
    assert "<h3>Clean-up</h3>" in panel
    assert "docs/guide.md" in panel


@pytest.mark.parametrize(("config", "expected_count"), [("", 2), ("cloud.enabled = false", 3)])
def test_files_to_port_has_one_value_in_status_and_charts(repo, config, expected_count):
    repo.commit(dict.fromkeys(["app/a.py", "app/b.py", "app/tests/test_a.py"], "import ray\nray.init()\n"))
    migration = repo.load_migration(config)
    counts = re.findall(r"(\d+) in ", re.search("Files to port: .*", render_markdown(migration))[0])
    assert sum(map(int, counts)) == expected_count
    assert f"({expected_count} to port)" in fleet.charts.burndown(migration.history).layout.title.text
    assert f"of the {expected_count} files to port" in fleet.charts.owners(migration.files).layout.title.text
    assert (
        sum(": to port," in text for text in fleet.charts.code_map(migration.files).data[0].hovertext) == expected_count
    )
    for figure in (fleet.charts.tiers(migration.files), fleet.charts.owners(migration.owners)):
        bars = [trace for trace in figure.data if trace.type == "bar" and trace.name != "test"]
        assert sum(sum(trace.x) for trace in bars) == expected_count


def run_proof_command(migration, owner):
    command = re.search(r"exits with 0: `(.*)`", render_markdown(migration, owner))[1]
    function = f'fleet() {{ {shlex.quote(str(Path(sys.executable).with_name("fleet")))} "$@"; }}; '
    return subprocess.run(["sh", "-c", function + command], capture_output=True, text=True, check=False)


def test_demo_proof_command_fails_while_files_are_open():
    result = run_proof_command(fleet.load(demo=True), "rl-maintainer")
    assert result.returncode == 1
    assert "weight_transfer/jax.py" in result.stdout


def test_proof_command_passes_only_when_the_use_is_gone_whoever_owns_the_file(repo):
    repo.commit({"a.py": "import six"}, author="first")
    migration = repo.load_migration(code='targets = "six"')
    repo.commit({"a.py": "import six.moves\nsix.u(1)\n"}, author="second")
    assert run_proof_command(migration, "first").returncode == 1
    repo.commit({"a.py": ""}, author="second")
    assert run_proof_command(migration, "first").returncode == 0
