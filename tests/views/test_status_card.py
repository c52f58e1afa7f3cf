"""The status card's verdict and metric trends."""

import re

import pytest

from fleet import views
from tests.support.cloud import build_node, build_ray_config, build_ray_labels
from tests.support.completed_migration import IDLE_WINDOW_MESSAGE, TODAY, store_sampled_days

STAGE = "[[stages]]\nid = 'a'\ntitle = 'Port'\nchecks = [{ unused = 'ray', under = 'late.py' }]"


def render_card(repo, config="", **options):
    return views.render_status_card(repo.load_migration(config, as_of=TODAY, **options)).body


def parse_verdict(repo):
    card = render_card(repo)
    return re.findall('<p class="answer">(.*?)</p>', card)[-1:] + re.findall("<li>(.*?)</li>", card)


def parse_change(repo, figure, config="", **options):
    """Returns the trend's CSS class and its text."""
    pattern = rf'(?s)data-figure="{figure}".*?<p class="change (\w+)">(.*?)</p>'
    return re.search(pattern, render_card(repo, config, **options)).groups()


def test_yes_verdict_shows_idle_window(ported_repo):
    store_sampled_days()
    assert parse_verdict(ported_repo) == [
        "Ray can be switched off.",
        f"No file is left to port, {IDLE_WINDOW_MESSAGE}.",
    ]


def test_no_verdict_lists_only_removable_clusters_as_removable(ported_repo):
    store_sampled_days()
    ported_repo.commit({"a.yaml": build_ray_config(min_workers=1)})
    assert parse_verdict(ported_repo) == [
        "Ray cannot be switched off yet.",
        "1 of 2 clusters cannot be switched off yet: alpha.",
        "1 cluster can be shut down now: beta.",
    ]


def test_unknown_verdict_lists_no_removable_cluster(ported_repo):
    store_sampled_days([20])
    headline, reason = parse_verdict(ported_repo)
    assert headline == "It is not known whether Ray can be switched off."
    assert reason.startswith("No audit log of lab is stored")


def test_fewer_files_and_more_completed_stages_are_improvements(ported_repo):
    ported_repo.commit({"late.py": "import ray"})
    ported_repo.commit({"late.py": ""}, on="2026-03-18")
    assert parse_change(ported_repo, "files") == ("better", "▼ 1 in a week, from 1")
    assert parse_change(ported_repo, "stages", STAGE) == ("better", "▲ 1 in a week, from 0")


def test_tests_count_as_files_to_port_only_without_cloud(ported_repo):
    ported_repo.commit({"tests/test_a.py": "import ray"})
    for config, roles in (("", ["workload"]), ("cloud.enabled = false", ["workload", "test"])):
        migration = ported_repo.load_migration(config)
        assert migration.figures.set_index("figure")["value"]["files"] == migration.files["role"].isin(roles).sum()


def test_more_files_and_fewer_completed_stages_are_regressions(ported_repo):
    ported_repo.commit({"late.py": "import ray"})
    ported_repo.commit({"late.py": ""})
    ported_repo.commit({"late.py": "import ray"}, on="2026-03-18")
    assert parse_change(ported_repo, "files") == ("worse", "▲ 1 in a week, from 0")
    assert parse_change(ported_repo, "stages", STAGE) == ("worse", "▼ 1 in a week, from 1")


@pytest.mark.parametrize(
    ("day_on_ray", "change"),
    [(13, ("better", "▼ 50.0 points in a week, from 50.0%")), (20, ("worse", "▲ 50.0 points in a week, from 0%"))],
)
def test_lower_share_is_an_improvement(ported_repo, day_on_ray, change):
    store_sampled_days([13, 20], {day_on_ray: [build_node("r", build_ray_labels())]})
    assert parse_change(ported_repo, "share") == change


def test_unchanged_metric_is_flat_and_names_period(ported_repo):
    assert parse_change(ported_repo, "files", period=3) == ("flat", "no change in 3 days")


def test_unknown_previous_value_is_not_reported_as_unchanged(ported_repo):
    store_sampled_days([20])
    assert parse_change(ported_repo, "share") == ("flat", "unknown a week ago")
