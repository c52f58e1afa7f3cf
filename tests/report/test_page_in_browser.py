"""The demo's page in real Chromium."""

import csv
import io
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import fleet
from fleet.charts.style import truncate_label
from fleet.frames import format_csv
from tests.support.browser import (
    BrowserTab,
    download_csv,
    find_accessibility_violations,
    find_table,
    get_point_coordinates,
    navigate_to,
    wait_for_render,
)
from tests.support.commands import run_fleet

VIEWS = ["review", "fleet", "code", "stages", "people", "clean-up", "method"]
DETAILS = ["owner/rl-maintainer", "stage/3f", "api/ray.remote", "cluster/marin-big-run"]
FILES = "Remaining files, in order of work"


@pytest.fixture(scope="module")
def migration():
    return fleet.load(demo=True)


@pytest.fixture(scope="module")
def dark_mobile_tab(browser):
    return BrowserTab(browser, width=390, color_scheme="dark")


@pytest.fixture(scope="module")
def scriptless_tab(browser):
    return BrowserTab(browser, java_script_enabled=False)


def locate_heading(page):
    return page.locator(".current > h2")


@pytest.mark.parametrize("tab_fixture", ["tab", "scriptless_tab"])
def test_first_screen_shows_verdict_three_charts_and_three_actions(request, demo_report, migration, tab_fixture):
    workload = (migration.files["role"] == "workload").sum()
    with request.getfixturevalue(tab_fixture).open_page(demo_report) as page:
        review = page.locator("#review")
        page.set_viewport_size({"width": 1366, "height": 650})
        assert review.locator(".answer b").all_inner_texts() == [
            "The code is not finished.",
            "Ray cannot be switched off yet:",
        ]
        assert review.locator(".value").all_inner_texts() == [str(workload), "4 of 27"]
        assert sum(map(int, review.locator("[data-figure=files] .bars b").all_inner_texts())) == workload
        assert review.locator(".units b").all_inner_texts()[:4] == ["16.5%", "79.9%", "49.8%", "48.7%"]
        assert review.locator(".to-do .who").all_inner_texts() == list(migration.actions["owner"][:3])
        for element in (review.locator(".to-do"), review.locator(".share .columns").first):
            assert element.bounding_box()["y"] + element.bounding_box()["height"] <= 650
        for unit in ("chips", "nodes"):
            review.locator(".units label", has_text=unit).click()
            expect(review.locator(".share .columns:visible")).to_have_accessible_name(f"Share of {unit}, day by day")
        page.set_viewport_size({"width": 1280, "height": 800})
        assert review.bounding_box()["height"] <= 3 * 800 - 100
    assert demo_report.stat().st_size < 6_000_000


@pytest.mark.parametrize(("tab_fixture", "width", "scheme"), [("tab", 1280, "light"), ("dark_mobile_tab", 390, "dark")])
def test_every_view_fits_viewport_renders_charts_and_passes_axe(request, demo_report, tab_fixture, width, scheme):
    with request.getfixturevalue(tab_fixture).open_page(demo_report) as page:
        is_dark = page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 21, 26)"
        assert is_dark == (scheme == "dark")
        for fragment in VIEWS + DETAILS:
            navigate_to(page, fragment)
            assert page.evaluate("document.documentElement.scrollWidth") == width, fragment
            for chart in page.locator(".current .chart").all():
                assert chart.evaluate("chart => chart._fullLayout._size.w") > 150, fragment
            tables = page.locator(".current .dt-layout-table")
            assert not tables.evaluate_all("all => all.some(box => box.scrollWidth > box.clientWidth)"), fragment
            assert find_accessibility_violations(page) == [], fragment


def test_stage_graph_scrolls_on_mobile_and_labels_stages_by_title(dark_mobile_tab, demo_report, migration):
    with dark_mobile_tab.open_page(demo_report, "stages") as page:
        graph = page.locator("#stages .chart").first
        labels = set(graph.locator(".textpoint").all_text_contents())
        assert "Docs sweep" in labels
        assert labels <= {truncate_label(title, 24) for title in migration.stages["title"]}
        graph.press("ArrowRight")
        page.wait_for_function("graph => graph.scrollLeft > 0", arg=graph.element_handle())


@pytest.mark.parametrize("tab_fixture", ["tab", "scriptless_tab"])
def test_more_link_navigates_to_its_view(request, demo_report, tab_fixture):
    with request.getfixturevalue(tab_fixture).open_page(demo_report) as page:
        page.locator(".to-do h3 a").click()
        expect(page.locator("#people").get_by_text("Every action, most urgent first").first).to_be_in_viewport()


def test_tab_traverses_every_view_and_enter_sorts_table(tab, demo_report):
    with tab.open_page(demo_report) as page:
        for fragment in VIEWS:
            page.locator(f".views a[href='#{fragment}']").press("Enter")
            wait_for_render(page)
            page.evaluate("""() => {
                window.reached = [];
                document.onkeyup = () => reached.push(document.activeElement);
                document.querySelector('main').append(Object.assign(document.createElement('button'), {id: 'end'}));
            }""")
            tab_stops = page.locator(".current :is(a[href], button, input, select, summary, [tabindex='0']):visible")
            for _ in range(tab_stops.count() + 1):
                page.keyboard.press("Tab")
            assert page.evaluate("reached.some(element => element.id === 'end')"), fragment
            links = "[...document.querySelectorAll('.current a[href]')].filter(link => link.checkVisibility())"
            assert page.evaluate(f"{links}.every(link => reached.includes(link))"), fragment
            page.evaluate("document.getElementById('end').remove()")
        navigate_to(page, "code")
        find_table(page, FILES).locator("th", has_text="Path").get_by_role("button").press("Enter")
        expect(find_table(page, FILES).locator("th", has_text="Path")).to_have_attribute("aria-sort", "ascending")
        find_table(page, FILES).locator("fleet-table").evaluate("table => void table.api.order([]).draw()")


def test_share_tooltips_show_date_and_node_counts(tab, demo_report, migration):
    nodes = migration.share.pivot_table("nodes", migration.share["time"].dt.strftime("%Y-%m-%d"), "scheduler", "last")
    with tab.open_page(demo_report) as page:
        columns = page.locator("#review .columns").first.locator("span")
        tooltips = columns.evaluate_all("all => all.map(column => column.dataset.tip)")
    counts = re.findall(r"([\d-]+), nodes\nRay (\d+) .* Iris (\d+) ", "\n".join(tooltips))
    assert counts == [(day, f"{row['Ray']:.0f}", f"{row['Iris']:.0f}") for day, row in nodes.iterrows()]


def test_swipe_on_chart_scrolls_page(browser, demo_report):
    with BrowserTab(browser, width=390, has_touch=True, is_mobile=True).open_page(demo_report, "code") as page:
        chart = page.locator("#code figure", has_text="files left").locator(".nsewdrag")
        chart.scroll_into_view_if_needed()
        box, offset = chart.bounding_box(), page.evaluate("scrollY")
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] - 10
        session = page.context.new_cdp_session(page)
        session.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [{"x": x, "y": y}]})
        for distance in range(20, 160, 20):
            session.send(
                "Input.dispatchTouchEvent", {"type": "touchMove", "touchPoints": [{"x": x, "y": y - distance}]}
            )
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_function("offset => scrollY > offset + 50", arg=offset)


def test_short_hash_and_api_name_open_their_pages(tab, demo_report, migration):
    movement, api = migration.movements.iloc[-1], migration.apis.iloc[0]
    with tab.open_page(demo_report, f"commit/{movement['commit'][:8]}") as page:
        expect(locate_heading(page)).to_have_text(f"commit {movement['title']}")
        navigate_to(page, f"api/{api['api']}")
        expect(locate_heading(page)).to_have_text(f"API {api['api']}")
        expect(page.locator("#detail .columns")).to_be_visible()
        assert len(download_csv(page, find_table(page, "Call sites"))) == api["calls"]


def test_burndown_point_shows_and_links_to_its_commit(tab, demo_report, migration):
    largest_decrease = migration.history.loc[migration.history["removed"].idxmax()]
    with tab.open_page(demo_report, "code") as page:
        chart = page.locator("#code figure", has_text="files left").locator(".chart")
        link_targets = chart.evaluate("chart => chart.data.find(trace => trace.name === 'a commit').meta.leads_to")
        point = get_point_coordinates(chart, "a commit", link_targets.index(f"commit/{largest_decrease['commit']}"))
        page.mouse.move(*point)
        expect(chart.locator(".hovertext")).to_contain_text(
            f"-{largest_decrease['removed']}, leaving {largest_decrease['files']} files"
        )
        expect(chart.locator(".hovertext")).to_contain_text(
            f"{largest_decrease['subject']}{largest_decrease['commit'][:8]}, rl-maintainer"
        )
        page.mouse.click(*point)
        expect(locate_heading(page)).to_contain_text(largest_decrease["subject"])
        expect(find_table(page, "Files").locator("tbody tr")).to_have_count(int(largest_decrease["removed"]))


def test_owner_checklist_is_copied_as_markdown(tab, demo_report, migration):
    with tab.open_page(demo_report, "owner/rl-maintainer") as page:
        page.get_by_role("button", name="Copy as Markdown").click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        copied = page.evaluate("navigator.clipboard.readText()")
    listed_paths = re.findall(r"(?m)^- \[ \] `(.*?)`", copied)
    assert listed_paths == list(migration.files.query("owner == 'rl-maintainer'")["path"])


def test_csv_download_contains_every_row(tab, demo_report, migration):
    with tab.open_page(demo_report, "code") as page:
        downloaded = download_csv(page, find_table(page, FILES))
    assert len(downloaded[0]) >= 5
    assert downloaded == list(csv.DictReader(io.StringIO(format_csv(migration.files[list(downloaded[0])]))))


def test_review_prints_on_two_pages_and_tables_print_all_rows(tab, demo_report, migration):
    with tab.open_page(demo_report) as page:
        for paper in ("A4", "Letter"):
            assert 1 <= len(re.findall(rb"/Type\s*/Page\b", page.pdf(format=paper))) <= 2
        navigate_to(page, "code")
        table = find_table(page, FILES)
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        page.emulate_media(media="print")
        assert table.locator("tbody tr:visible").count() == len(migration.files)
        collapsed_summary = page.locator("#code details:not([open]) summary").first
        assert "not printed" in collapsed_summary.evaluate("summary => getComputedStyle(summary, '::after').content")
        page.emulate_media(media="null")
        page.evaluate("dispatchEvent(new Event('afterprint'))")
        assert table.locator("tbody tr").count() == 15


def test_detail_links_navigate_and_support_browser_history(tab, demo_report, migration):
    with tab.open_page(demo_report) as page:
        page.locator("#review .bars").get_by_text("rl-maintainer").click()
        expect(locate_heading(page)).to_have_text("owner rl-maintainer")
        path = migration.files.query("owner == 'rl-maintainer'")["path"].iloc[0]
        find_table(page, "Their files").get_by_role("link", name=path.rpartition("/")[2]).click()
        expect(locate_heading(page)).to_have_text(f"file {path}")
        copied_fragment = page.url.partition("#")[2]
        page.go_back()
        expect(locate_heading(page)).to_have_text("owner rl-maintainer")
        page.go_back()
        page.locator("#review").get_by_text("Delete the launcher (stage 3h)").first.click()
        expect(locate_heading(page)).to_have_text("stage Delete the launcher (3h)")
        navigate_to(page, "fleet")
        find_table(page, "Can each cluster").get_by_role("link", name="marin-big-run").click()
        expect(locate_heading(page)).to_have_text("cluster marin-big-run")
        navigate_to(page, "owner/nobody")
        expect(locate_heading(page)).to_have_text("This report has nothing at owner/nobody")
    with tab.open_page(demo_report, copied_fragment, shared=False) as page:
        assert locate_heading(page).text_content() == f"file {path}"


def test_table_sorts_filters_and_restores_filter_on_back(tab, demo_report, migration):
    with tab.open_page(demo_report, "code", shared=False) as page:
        table = find_table(page, FILES)
        paths = table.locator("tbody td:first-child")
        by_path = table.locator("th", has_text="Path")
        by_path.click()
        expect(paths.first).not_to_have_text(migration.files["path"][0])
        for order in ("descending", None):
            by_path.click()
            page.wait_for_function("([th, order]) => th.ariaSort === order", arg=[by_path.element_handle(), order])
        expect(paths).to_have_text(list(migration.files["path"][:15]))
        table.get_by_role("searchbox").fill("no such thing")
        expect(paths).to_have_text(["No row matches."])
        table.get_by_role("searchbox").fill("harness-maintainer")
        expect(table.locator(".dt-info")).to_have_text(f"Rows 1 to 2 of 2 that match, out of {len(migration.files)}")
        paths.first.get_by_role("link").click()
        expect(table).to_have_count(0)
        page.go_back()
        expect(table.get_by_role("searchbox")).to_have_value("harness-maintainer")
        assert [row["owner"] for row in download_csv(page, table)] == ["harness-maintainer"] * 2
        table.get_by_role("searchbox").fill("")
        table.get_by_label("Filter by role").select_option("to port")
        expect(table.locator(".dt-info")).to_contain_text(
            f"of {(migration.files['role'] == 'workload').sum()} that match"
        )


def test_weekly_reports_link_to_each_other_and_index_lists_them(browser, demo_report, migration):
    shutil.copytree(demo_report.parent, "reports")
    run_fleet("report", "--demo", "--as-of", "2026-04-17")
    run_fleet("report", "--demo", "--owner", "rl-maintainer")
    with BrowserTab(browser, width=390).open_page(Path("reports", demo_report.name), "stages") as page:
        page.get_by_label("The week after").click()
        expect(page.locator("h1")).to_contain_text("2026-04-17")
        expect(page.locator("#stages.current")).to_be_visible()
        page.get_by_label("The week before").click()
        expect(page.locator("h1")).to_contain_text("2026-04-10")
        page.get_by_label("The week before").click()
        expect(page.get_by_role("status")).to_have_text("This directory has no report from before 2026-04-10.")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        workload_count = fleet.load(demo=True, as_of="2026-04-17").history["workload"].iloc[-1]
        expect(page.locator("tbody tr").first).to_contain_text(
            f"{workload_count} ▼ {migration.history['workload'].iloc[-1] - workload_count}"
        )
        assert find_accessibility_violations(page) == []
        page.get_by_role("link", name="rl-maintainer").click()
        expect(page.locator("h1")).to_contain_text("for rl-maintainer")
