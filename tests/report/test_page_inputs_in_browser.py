"""The report in Chromium, with remotes, markup in names, large tables and a live inventory."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import download_csv, find_table, navigate_to, wait_for_render
from tests.support.cloud import IRIS_LABELS, build_node, build_ray_labels, store_listing
from tests.support.commands import build_notebook, run_fleet

MARKUP_TEXT = "<img src=x onerror=alert(1)> $A and $B"
FILES = "Remaining files, in order of work"


def render_report(repo, *arguments):
    run_fleet("report", "--as-of", repo.day, *arguments)
    [page] = Path("reports").glob(f"*-{repo.day}*.html")
    return page


def get_navigation_url(page, link):
    """Returns the URL to which clicking `link` would navigate, and cancels the navigation."""
    return link.evaluate("""link => new Promise((found) => {
        const stop = (event) => (event.preventDefault(), found(event.destination.url));
        navigation.addEventListener('navigate', stop, {once: true});
        link.click();
    })""")


@pytest.mark.parametrize(
    ("remote", "site", "request_page"),
    [
        ("https://user:hunter2@github.com/org/project.git", "https://github.com/org/project", "pull"),
        ("git@gitlab.com:org/group/project.git", "https://gitlab.com/org/group/project/-", "merge_requests"),
    ],
)
def test_repository_only_page_is_complete_and_links_to_forge(tab, repo, remote, site, request_page):
    repo.commit({"app/a b.py": "\nimport six\nsix.moves.range(1)", "app/old.py": "import six"})
    head = repo.commit({"app/old.py": ""}, "Port the old one (#5)", author="porter")
    repo.run_git("remote", "add", "origin", remote)
    repo.write_config(code='targets = "six"')
    with tab.open_page(render_report(repo)) as page:
        assert page.locator(".views a").all_inner_texts() == ["Review", "Code", "People", "Clean-up", "Method"]
        assert page.locator("#review .card .picture").count() == 3
        assert not re.search(r"(?i)\bray\b|tpu|snapshot|cluster|switch", page.locator("main").text_content())
        assert get_navigation_url(page, page.locator(".landed .why a")) == f"{site}/{request_page}/5"
        page.locator(".landed").get_by_role("link", name="Port the old one").click()
        assert get_navigation_url(page, page.get_by_role("link", name="Open the")) == f"{site}/commit/{head}"
        navigate_to(page, "code")
        find_table(page, FILES).get_by_role("link", name="a b.py").click()
        assert get_navigation_url(page, page.get_by_role("link", name="Open the")) == f"{site}/blob/{head}/app/a%20b.py"
        wait_for_render(page)
        assert (
            get_navigation_url(page, find_table(page, "Uses").get_by_role("link").first)
            == f"{site}/blob/{head}/app/a%20b.py#L2"
        )
    assert not any("hunter2" in path.read_text("utf-8") for path in Path("reports").iterdir())


def test_user_text_is_escaped_in_every_view(tab, repo):
    markup_path = f'{MARKUP_TEXT}/</script>#%41".py'
    repo.commit({"=1+1.py": "import ray", ".github/CODEOWNERS": "* @org/team @lead"})
    head = repo.commit({markup_path: "import ray"}, f"{MARKUP_TEXT} (#5)", author='"><b&amp; $x$')
    repo.write_config(
        f"name='{MARKUP_TEXT}'\n[[stages]]\nid='{MARKUP_TEXT}'\ntitle='{MARKUP_TEXT}'\nchecks=[{{unused='ray'}}]"
    )
    store_listing(str(repo.day), [build_node("a", build_ray_labels("<b>bold</b>")), build_node("b", IRIS_LABELS)])
    with tab.open_page(render_report(repo)) as page:
        assert page.locator("h1").inner_text().startswith(MARKUP_TEXT)
        for view in ("fleet", "code", "stages", "people", "clean-up", "method", "review"):
            navigate_to(page, view)
        assert "<b>bold</b>" in page.locator(".ytick text").all_text_contents()
        fragments = set(page.locator("a[data-to*='/'][href^='#']").evaluate_all("all => all.map(link => link.hash)"))
        headings = []
        for fragment in fragments:
            navigate_to(page, fragment)
            headings.append(page.locator(".current > h2").text_content())
            assert page.locator("main img, main table b, #detail script").count() == 0
        assert {f"file {markup_path}", f"stage {MARKUP_TEXT} ({MARKUP_TEXT})", f"commit {MARKUP_TEXT} (#5)"} <= set(
            headings
        )
        assert f"#commit/{head}" in fragments
        navigate_to(page, "code")
        rows = download_csv(page, find_table(page, FILES))
        assert {row["path"]: row["codeowners"] for row in rows} == dict.fromkeys(
            ["'=1+1.py", markup_path], "@org/team @lead"
        )
    with tab.open_page(Path("reports/index.html")) as page:
        assert page.locator("h1").inner_text().startswith(MARKUP_TEXT)


def test_table_and_csv_hold_50000_rows_and_long_cell(tab):
    cell = "import fleet, pandas as pd\nframe = pd.DataFrame({'n': range(50_000), 'words': 'a, \"b\"'})\n"
    cell += "frame.loc[49_999, 'words'] = 'long ' * 2000 + 'end'\nfleet.views.table(fleet.load(), frame, 'Many')"
    Path("many.ipynb").write_text(build_notebook(cell))
    run_fleet("report", "--demo", "--notebook", "many.ipynb")
    with tab.open_page(Path("reports/many-2026-04-10.html")) as page:
        table = page.locator(".table")
        rows = download_csv(page, table)
        assert [row["n"] for row in rows] == list(map(str, range(50_000)))
        assert (rows[0]["words"], rows[-1]["words"]) == ('a, "b"', "long " * 2000 + "end")
        table.get_by_role("searchbox").fill("end")
        expect(table.locator("tbody td").last).to_contain_text(rows[-1]["words"])


def test_page_renders_live_inventory(tab, asset_server):
    asset_server.assets["projects/lab"] = [
        build_node("a", build_ray_labels()),
        build_node("b", IRIS_LABELS),
        build_node("c", IRIS_LABELS),
        build_node("d", IRIS_LABELS),
    ]
    run_fleet("snapshot", "--scope", "lab")
    run_fleet("report", "--data-dir", "data")
    with tab.open_page(next(Path("reports").glob("weekly-*.html"))) as page:
        expect(page.locator("#review .units label").first).to_contain_text("Ray 25.0% (1) Iris 75.0% (3)")
        page.locator("#review .bars").get_by_role("link", name="alpha").click()
        expect(find_table(page, "Machines in").locator("tbody td:first-child")).to_have_text(["a"])
