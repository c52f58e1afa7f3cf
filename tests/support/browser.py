"""Playwright helpers for report pages."""

import csv
import io
from contextlib import contextmanager

from axe_playwright_python.sync_playwright import Axe

# The router sets history.state after rendering a view, and assigns link hrefs after loading its route list.
_IS_ROUTED = (
    "!document.querySelector('.tabbed') || (history.state && document.querySelector('[data-to][href^=\\'#\\']'))"
)
_IS_RENDERED = """[...document.querySelectorAll('.chart, fleet-table')].every(
    (element) => !element.checkVisibility() || element.api || element.querySelector('.main-svg'))"""
# axe indexes the entire document on each run, so detaching the skipped elements is 4 times faster than `exclude`.
_RUN_AXE = """async () => {
    const selector = '.tabbed .view:not(.current), .chart svg.main-svg, tbody tr:nth-child(n + 4)';
    const skipped = [...document.querySelectorAll(selector)]
        .filter((element) => !element.parentElement.closest(selector))
        .map((element) => [element, new Comment()]);
    for (const [element, placeholder] of skipped) element.replaceWith(placeholder);
    const {violations} = await axe.run(
        {include: ['header', 'main:not(.tabbed), .current'], exclude: ['.chart svg']}, {resultTypes: ['violations']});
    for (const [element, placeholder] of skipped) placeholder.replaceWith(element);
    return violations;
}"""


class BrowserTab:
    """A tab that the tests of one module share, because a new context and a page load each cost seconds of CPU."""

    def __init__(self, browser, width=1280, **context_options):
        self._page = page = browser.new_page(viewport={"width": width, "height": 800}, **context_options)
        self._has_scripts = context_options.get("java_script_enabled", True)
        self._reusable_url = None
        self._errors = errors = []
        page.on("request", lambda request: request.url.startswith(("file:", "blob:")) or errors.append(request.url))
        page.on("console", lambda message: message.type != "error" or errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog.dismiss()))

    @contextmanager
    def open_page(self, path, fragment="", *, shared=True):
        """Yields the page at `path` and `fragment`. Fails on any network request, console error or dialog.

        If `shared` is true, the document of the last passing block is reused, and the block must restore any state
        that it changes. Otherwise, the document is loaded for this block only.
        """
        page, url = self._page, path.absolute().as_uri()
        can_reuse = shared and self._has_scripts and url == self._reusable_url
        self._reusable_url = None
        self._errors.clear()
        if can_reuse:
            navigate_to(page, fragment)
            page.evaluate("scrollTo(0, 0)")
        else:
            # A URL that differs only in its fragment would not load the document again.
            page.goto("about:blank")
            page.goto(url + (f"#{fragment}" if fragment else ""))
            if self._has_scripts:
                wait_for_render(page)
        yield page
        assert self._errors == []
        if shared and page.url.partition("#")[0] == url:
            self._reusable_url = url


def wait_for_render(page):
    page.wait_for_function(_IS_ROUTED)
    page.wait_for_function(_IS_RENDERED)


def navigate_to(page, fragment):
    page.evaluate("address => { location.hash = address }", fragment)
    wait_for_render(page)


def find_table(page, title):
    return page.locator(".current .table", has=page.locator("h3, summary", has_text=title))


def download_csv(page, table):
    with page.expect_download() as download_info:
        table.get_by_role("button", name="CSV").click()
    return list(csv.DictReader(io.StringIO(download_info.value.path().read_text("utf-8-sig"), newline="")))


def find_accessibility_violations(page):
    """Runs axe-core on the visible view. Only the first three rows of each table are checked, for speed."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(Axe().axe_script)
    violations = page.evaluate(_RUN_AXE)
    return [
        (violation["id"], violation["nodes"][0]["html"])
        for violation in violations
        if violation["impact"] in ("serious", "critical")
    ]


def get_point_coordinates(chart, trace, point):
    """Returns the viewport coordinates of a marker, or of the centre of a bar."""
    chart.scroll_into_view_if_needed()
    return chart.evaluate(
        """(chart, [name, point]) => {
            const { xaxis, yaxis } = chart._fullLayout;
            const { x, y, b } = chart.calcdata[chart.data.findIndex((trace) => trace.name === name)][point];
            const box = chart.getBoundingClientRect();
            return [box.x + xaxis._offset + xaxis.c2p(x), box.y + yaxis._offset + yaxis.c2p((y + (b ?? y)) / 2)];
        }""",
        [trace, point],
    )
