"""Benchmark Chromium's time to render the report's first screen against a page of three plotly charts."""

import shutil

import plotly.graph_objects as go
import plotly.io
from playwright.sync_api import sync_playwright

from benchmarks.timing import FLEET_COMMAND, print_limit_check, run_command

FILES = 2000
# Resolves to performance.now() in the animation frame after three elements match `selector`.
_RENDER_TIME_SCRIPT = """selector => new Promise((resolve) => {
    const poll = () => requestAnimationFrame(
        document.querySelectorAll(selector).length >= 3 ? () => setTimeout(() => resolve(performance.now())) : poll);
    poll();
})"""


def compare_first_screen(temp_directory):
    repository = temp_directory / "remaining"
    for number in range(FILES):
        path = repository / f"app/p{number % 40}/m{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"import ray\n\nray.get(ray.put({number}))\n")
    git = "git", "-c", "user.name=writer", "-c", "user.email=writer@example.invalid"
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Start"]):
        run_command(*git, *command, cwd=repository)
    run_command(
        *FLEET_COMMAND,
        "report",
        "--repo",
        repository,
        "--target",
        "ray",
        "--out",
        temp_directory / "page",
        cwd=temp_directory,
    )
    [report] = (temp_directory / "page").glob("weekly-*.html")

    charts = [go.Figure(go.Bar(x=[1, 2, 3], y=[number, 2, 1]), {"height": 250}) for number in range(3)]
    parts = [plotly.io.to_html(chart, include_plotlyjs=chart is charts[0], full_html=False) for chart in charts]
    plain = temp_directory / "plain.html"
    plain.write_text(f"<!doctype html><meta charset=utf-8>{''.join(parts)}", encoding="utf-8")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        rounds = [
            (_time_render(browser, report, ".card .picture"), _time_render(browser, plain, ".barlayer .trace"))
            for _ in range(5)
        ]
    report_ms, baseline = map(min, zip(*rounds, strict=True))
    label = f"The first screen for {FILES:,} files ({report_ms:.0f} ms, against {baseline:.0f} ms)"
    print_limit_check(label, report_ms / baseline, 1.5, "times")


def _time_render(browser, path, selector):
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.goto(path.as_uri(), wait_until="commit")
    elapsed_ms = page.evaluate(_RENDER_TIME_SCRIPT, selector)
    page.close()
    return elapsed_ms
