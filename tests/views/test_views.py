"""The text of the views, and tables of arbitrary frames."""

import gzip
import json
import re
from base64 import b64decode

import pandas as pd
import pytest
from markupsafe import Markup

import fleet
from fleet import charts, views
from fleet.charts import style
from fleet.frames import escape_formula
from fleet.utils.formatting import compute_trend
from fleet.views import tables
from fleet.views.details import serialize_detail_pages
from fleet.views.tabs import build_cluster_frame
from fleet.web.assets import read_block_styles
from tests.support.cloud import build_node, build_ray_config, build_ray_labels, store_listing
from tests.support.completed_migration import TODAY, commit_ported_project, store_sampled_days
from tests.support.repos import Repo
from tests.support.rows import get_rows
from tests.support.stages import build_stage_toml


@pytest.fixture(scope="module")
def demo():
    return fleet.load(demo=True)


def extract_text(blocks):
    """Returns the text of `blocks`, including chart titles."""
    rendered = [block for block in blocks if block is not None]
    texts = (block.body if isinstance(block, views.Html) else block.layout.title.text for block in rendered)
    return Markup(" ".join(texts)).striptags()


def unpack_json(packed):
    return json.loads(gzip.decompress(b64decode(packed)))


def parse_table(table):
    """Each column's cells, as text."""
    packed = re.search('data-sheet="(.*?)"', table.body)[1]
    columns = unpack_json(packed)["columns"]
    return {column["label"]: [Markup(cell).striptags() for cell in column["cells"]] for column in columns}


def test_table_supports_grouped_frames_and_series(demo):
    frame = pd.DataFrame({"zone": ["a", "a", "b"], "size": [1, 2, 4]})
    grouped = views.table(demo, frame.groupby("zone").agg({"size": ["sum", "max"]}), "Grouped")
    assert parse_table(grouped) == {"zone": ["a", "b"], "size sum": ["3", "4"], "size max": ["2", "4"]}
    value_counts = views.table(demo, frame["zone"].value_counts(), "Counted")
    assert parse_table(value_counts) == {"zone": ["a", "b"], "count": ["2", "1"]}
    assert "<style>" in value_counts._repr_html_()


def test_small_fraction_is_not_rounded_to_zero(demo):
    frame = pd.DataFrame({"node_share_max": [0.035], "ratio": [0.035], "chips": [None]})
    assert parse_table(views.table(demo, frame, "T")) == {
        "node_share_max": ["3.5%"],
        "ratio": ["0.035"],
        "chips": ["unknown"],
    }


def test_table_contains_every_row_of_any_frame(demo):
    for name in ("files", "share", "stages", "changes", "actions", "deletions", "clusters", "figures", "pace"):
        frame = demo.frame(name)
        assert {len(cells) for cells in parse_table(views.table(demo, frame, name)).values()} == {len(frame)}


def test_table_over_row_limit_reports_omitted_rows(demo, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_ROWS", 3)
    table = views.table(demo, pd.DataFrame({"n": range(5)}), "Five")
    assert parse_table(table) == {"n": ["0", "1", "2"]}
    assert "the last 2 are not here or in its CSV" in extract_text([table])


@pytest.mark.parametrize(
    ("text", "is_escaped"),
    [("@org/team @lead", False), ("@a dev@example.invalid", False), ("@SUM(1)", True), ("@a |cmd", True), ("=1", True)],
)
def test_formula_escaping_skips_user_handles(text, is_escaped):
    assert escape_formula(text) == (f"'{text}" if is_escaped else text)


@pytest.mark.parametrize(
    ("before", "now", "text"), [(0.00866, 0.00843, "▼ 0.1 points"), (0.00842, 0.00841, "▼ under 0.1 points")]
)
def test_share_delta_is_consistent_with_rounded_shares(before, now, text):
    assert compute_trend(before, now, is_share=True, should_rise=False).text == text


def test_stylesheet_and_charts_use_same_colors():
    colors = (
        style.STATUS_COLOURS
        | style.ROLE_COLOURS
        | {"old": style.OLD_COLOUR, "new": style.NEW_COLOUR, "neutral": style.NEUTRAL_COLOUR}
    )
    assert colors.items() <= dict(re.findall(r"--(\w+): (#\w+);", read_block_styles())).items()


def test_demo_views_report_missing_days(demo):
    assert "3 days without a snapshot: 2026-03-14, 2026-03-15, 2026-03-16" in extract_text(views.method(demo))


def test_review_names_stages_by_title_and_lists_removable_clusters(demo):
    text = extract_text(views.review(demo))
    assert "Blocked by Delete the launcher (stage 3h)" in text
    removable = demo.verdict[1:].query("answer == 'yes' and not is_gone")["subject"]
    assert f"{len(removable)} clusters can be switched off now: {', '.join(removable)}." in text


def test_final_demo_review_shows_overdue_date_and_no_removable_clusters(demo):
    text = extract_text(views.review(demo.at("2026-05-04")))
    assert text.count("The due date, 2026-05-01, has passed, with 4 stages still open.") == 1
    assert "can be switched off now" not in text


def test_owner_without_files_gets_specific_message(demo):
    assert "migration-lead has no file left" in extract_text(views.review(demo, "migration-lead"))
    text = extract_text(views.code(demo, "migration-lead"))
    assert "No file is left, for migration-lead." in text
    assert "No file remains" not in text


def test_stale_clone_prompts_fetch_and_omits_pace(repo):
    repo.commit({"a.py": "import six"})
    repo.commit({"b.py": "import six"})
    text = extract_text(views.review(repo.load_migration("due = 2027-01-01", 'targets = "six"', as_of="2026-07-16")))
    assert "The code is as it was 135 days ago." in text
    assert "Fetch the newest commits" in text
    assert not re.search("not fallen|no change", text)


def test_slow_pace_is_shown_in_weeks_per_file(repo):
    repo.commit({"a.py": "import six", "b.py": "import six"})
    migration = repo.load_migration("due = 2027-03-01", 'targets = "six"')
    assert "Clearing 2 files by 2027-03-01 needs one every 26 weeks." in extract_text(views.review(migration))


def test_burndown_has_tooltips_only_on_commits_and_ends_at_report_time(demo):
    figure = charts.burndown(demo.history, until=demo.now)
    [commit_trace] = [trace for trace in figure.data if trace.hoverinfo != "skip"]
    assert {tooltip[:10] for tooltip in commit_trace.hovertext} <= set(demo.history["date"].dt.strftime("%Y-%m-%d"))
    assert figure.data[0].x[-1] == "2026-04-10 23:59:59"


def test_code_map_has_one_tile_per_file_sized_by_call_sites(demo):
    tiles = charts.code_map(demo.files).data[0]
    sizes = {name.split("/", 2)[2]: size for name, size in zip(tiles.ids, tiles.values, strict=True) if size}
    assert sizes == dict(zip(demo.files["path"], demo.files["calls"].clip(lower=1), strict=True))


def test_repository_name_is_shown_only_with_multiple_repositories(repo, tmp_path):
    other = Repo(tmp_path / "other")
    for repository in (repo, other):
        repository.commit({"app/a.py": "import six"})
    single_repository = repo.load_migration(code='targets = "six"')
    assert "repo" not in parse_table(views.table(single_repository, single_repository.files, "Files"))
    both = fleet.load(repo=[repo.path, other.path], targets="six", as_of=repo.day)
    assert sorted(parse_table(views.table(both, both.files, "Files"))["repo"]) == ["other", "repo"]
    assert "other has 1 of the 2 files to port" in extract_text(views.code(both))
    assert {"app in other", "app in repo"} <= set(charts.code_map(both.files).data[0].labels)


def test_sole_blocking_cluster_is_named(repo):
    commit_ported_project(repo)
    store_sampled_days()
    store_listing(f"{TODAY}T18:00", [build_node("a", build_ray_labels("alpha"))])
    text = extract_text(views.review(repo.load_migration(as_of=TODAY)))
    assert "cannot be switched off yet: the cluster alpha is not idle yet." in text


@pytest.mark.parametrize("cluster_count", [1, 3])
def test_reason_that_all_clusters_share_is_shown_once(repo, cluster_count):
    repo.commit({f"c{index}.yaml": build_ray_config(f"c{index}", min_workers=index) for index in range(cluster_count)})
    migration = repo.load_migration()
    text = extract_text(views.fleet(migration))
    assert text.count("There is no cloud snapshot") == 1
    assert ("For all 3 clusters below" in text) == (cluster_count == 3)
    for verdict in get_rows(migration, "verdict")[1:]:
        assert all(str(blocker) in text for blocker in verdict.case.blockers)


def test_review_shows_one_line_per_pull_request(repo):
    repo.commit({"a.py": "import six", "b.py": "import six"}, on="2026-01-01")
    repo.commit({"a.py": ""}, "Port a (#7)", author="first", on="2026-03-01")
    repo.commit({"b.py": ""}, "Port b (#7)", author="second")
    text = extract_text(views.review(repo.load_migration(code='targets = "six"')))
    assert "Done this week Port b (#7) first, second 2 files ported" in text


def test_file_page_shows_blockers_beside_references(repo):
    repo.commit({"old.py": "import ray", "job.py": "import old"})
    migration = repo.load_migration(build_stage_toml("drop", "paths_gone = 'old.py'", extra_toml="parked = 'legal'"))
    columns = unpack_json(serialize_detail_pages(migration)["kinds"]["file"])["facts"]["sheet"]["columns"]
    held_by = next(column["values"] for column in columns if column["label"] == "held_by")
    assert re.fullmatch("The references under Impact, below; .* is parked: legal", held_by[0])


def read_detail_rows(migration, kind, title):
    """Returns the route and the values of each row of the table `title` on the pages of `kind`."""
    tables = unpack_json(serialize_detail_pages(migration)["kinds"][kind])["tables"]
    [table] = [table for table in tables if table["sheet"]["title"] == title]
    return list(zip(table["keys"], *(column["values"] for column in table["sheet"]["columns"]), strict=True))


def test_stage_page_lists_only_references_from_files_that_stay(repo):
    repo.commit({"old/a.py": "import ray", "old/b.py": "import old.a", "job.py": "import old.a"})
    migration = repo.load_migration(build_stage_toml("drop", "paths_gone = 'old/**'"))
    rows = read_detail_rows(migration, "stage", "Impact of deleting them")
    assert {row[:3] for row in rows} == {("stage/drop", "blocker", "job.py")}


def test_old_commit_that_changed_only_call_sites_lists_its_files(repo):
    repo.commit({"a.py": "import six\nsix.u(1)\nsix.u(2)\n"}, on="2026-01-01")
    repo.commit({"a.py": "import six\nsix.u(1)\n"})
    repo.commit({}, on="2026-03-01")
    migration = repo.load_migration(code='targets = "six"')
    route = f"commit/{migration.call_history['commit'].iloc[-1]}"
    assert (route, "calls_removed", "a.py") in [
        row[:3] for row in read_detail_rows(migration, "commit", "Other effects")
    ]


def test_long_cell_is_collapsed(demo):
    assert "<details><summary>word word" in views.table(demo, pd.DataFrame({"detail": ["word " * 9_000]}), "T").body


def test_pattern_based_migration_has_glossary_entry(repo):
    repo.commit({"a.go": "ioutil.ReadAll(r)"})
    migration = repo.load_migration(code="patterns = [{ name = 'ioutil', regex = 'ioutil[.]' }]")
    text = extract_text(views.method(migration))
    assert "Files left Files that use ioutil." in text
    assert "exists only to run ioutil." in text


def test_long_table_text_wraps_only_at_separators(demo):
    frame = pd.DataFrame({"reason": ["lib/marin/trainer.py:4 uses `levanter.distributed.RayConfig` a/b <b>"]})
    rendered = (
        "lib/<wbr>marin/<wbr>trainer.py:4 uses <code>levanter.<wbr>distributed.<wbr>RayConfig</code> a/b &lt;b&gt;"
    )
    assert f"<td class=long>{rendered}</td>" in views.table(demo, frame, "T").body


def test_deleted_cluster_files_without_a_snapshot_give_no_zero_limits(repo):
    repo.commit({"job.py": "import ray", "a.yaml": build_ray_config("alpha"), "b.yaml": build_ray_config("beta")})
    repo.commit({"a.yaml": None})
    clusters = build_cluster_frame(repo.load_migration()).set_index("cluster")
    assert clusters["cap"].isna().to_dict() == clusters["floor"].isna().to_dict() == {"alpha": True, "beta": False}
