"""The Fleet, Code, Stages, People, Clean-up and Method views."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import chain

import pandas as pd
from markupsafe import Markup

from fleet import charts
from fleet.charts.plan import sort_stages_by_status
from fleet.checks.stages import StageRow
from fleet.code.codebase import Codebase
from fleet.code.frames.calls import Equivalence
from fleet.code.frames.cleanup import MentionRow, list_cleanup_groups
from fleet.frames import build_frame, format_empty_message, list_records
from fleet.migration import Migration
from fleet.status.actions.kinds import ActionKind as Kind
from fleet.status.actions.kinds import ActionRow
from fleet.status.gaps import GapRow
from fleet.status.verdict import VerdictReasons, VerdictRow, format_verdict
from fleet.utilization.usage import ActivityRow
from fleet.utils.formatting import format_count, format_list, format_period, format_sentence
from fleet.views.blocks import Blocks, Html, render_block, render_note
from fleet.views.cards import list_share_units, render_share_card
from fleet.views.caveats import format_inputs, get_history_end_time, list_files_to_port
from fleet.views.owner_filter import find_owner, narrow
from fleet.views.tables import MAX_TABLE_ROWS, RenderedCell, render_badge, render_link, render_stage_links
from fleet.views.tables import render_nonempty_table as table
from fleet.web import RouteKind, build_file_route, build_route
from fleet.web.assets import render_inline_code

POOL_UTILIZATION_COLUMNS = "pool floor cap typical peak cap_at_peak hours_at_cap hours_at_floor suggested_cap estimate"
FILE_COLUMNS = "path repo role tier owner calls holds_up decision link"
POOL_COLUMNS = "cluster pool scheduler zone accelerator floor cap observed"


def get_action_route(action: ActionRow) -> str:
    match action.kind:
        case _ if action.stage_title:
            return build_route(RouteKind.STAGE, action.subject)
        case Kind.NO_CLUSTER_FILE | Kind.OVER_CAP | Kind.UNCAPPED | Kind.SWITCH_OFF | Kind.FLOOR:
            return "fleet"
        case Kind.UNSEEN_CLUSTER | Kind.IDLE_CLUSTER | Kind.DISPUTED | Kind.UNATTRIBUTED | Kind.IDLE_NODES:
            return "fleet"
        case Kind.EVIDENCE | Kind.WRAPPERS | Kind.LOOSE_END:
            # The table of actions has the config keys and commands.
            return "people"
        case Kind.CLEAN_UP:
            return "clean-up"
        case Kind.PORT | Kind.REACHES_SUPPORT if action.owner:
            return build_route(RouteKind.OWNER, action.owner)
    return build_file_route(action.repo, action.path) if action.path else "clean-up"


def _render_owner_note(m: Migration, owner: str | None, team_content: str) -> Html | None:
    return render_note(f"{team_content} for the whole team, not only {find_owner(m, owner)}.") if owner else None


def _format_owner_suffix(m: Migration, owner: str | None) -> str:
    return f", for {m.get_assignee_view(owner).assignee.name}" if owner else ""


def clean_up(m: Migration, owner: str | None = None) -> Blocks:
    if not m.why_unknown("residue"):
        yield from _render_code_cleanup(m, owner)
    if not (leftovers := m.frame("leftovers")).empty:
        yield _render_owner_note(m, owner, "Cloud resources are")
        yield charts.leftovers(leftovers)
        columns = "name group region location present gone_at"
        yield table(m, leftovers, "Cloud resources to delete", columns, folded=True, facets="group region present")
        yield _render_teardown_commands(leftovers, "group")


def _render_teardown_commands(frame: pd.DataFrame, key: str) -> Html | None:
    groups = frame.dropna(subset="teardown").groupby(key, sort=False)["teardown"]
    scripts = {name: "\n".join(commands) for name, commands in groups}
    return render_block("commands.html", scripts=scripts) if scripts else None


def _list_cleanup_mentions(codebase: Codebase) -> list[MentionRow]:
    return [row for group in list_cleanup_groups(codebase) for row in group.rows]


def _render_code_cleanup(m: Migration, owner: str | None) -> Blocks:
    dangling, deletions, mentions = (narrow(m, name, owner) for name in ("dangling", "deletions", "residue"))
    suffix = _format_owner_suffix(m, owner)
    if not owner:
        frame = build_frame(MentionRow, m.compute_rows(_list_cleanup_mentions))
        is_folded = bool(list_files_to_port(m))
        yield table(m, frame, "Clean-up, by kind", "kind path repo line text", folded=is_folded, facets="kind repo")
    columns = "path repo line severity how refers_to moved_to deleted_in deleted_by"
    yield table(m, dangling, f"Broken references{suffix}", columns)
    columns = "path repo line kind text"
    yield table(m, mentions[mentions["loose"]], f"Unresolved references{suffix}", columns, facets="kind repo")
    is_safe = deletions["safe"].fillna(False)
    yield table(m, deletions[is_safe], f"Safe to delete now{suffix}", "path repo goes_with edit_with stage")
    yield table(m, deletions[~is_safe], f"Not safe to delete yet{suffix}", "path repo held_by stage", folded=True)
    title, empty = f"Other mentions{suffix}", f"There are no other mentions{suffix}."
    yield table(m, mentions[~mentions["loose"]], title, columns, empty=empty, folded=True, facets="kind repo")


def fleet(m: Migration, owner: str | None = None) -> Blocks:
    """Yield the Fleet view. It is empty if the cloud analysis is disabled or has no data; `method` reports why."""
    has_nodes, has_pools = not m.why_unknown("nodes"), not m.why_unknown("pools")
    if not m.settings.has_cloud or not (has_nodes or has_pools):
        return
    cloud, has_usage = m.settings.config.cloud, not m.frame("chip_hours").empty
    yield _render_owner_note(m, owner, "This view is")
    if has_nodes:
        yield render_share_card(m)
        yield table(m, _build_share_frame(m), "Share, day by day", folded=True, facets="scheduler")
        yield charts.clusters(m.frame("nodes"), cloud.old.name)
    if has_pools:
        yield charts.capacity(m.frame("pools"), cloud.old.name)
    clusters, columns = build_cluster_frame(m), "cluster answer reasons last_ran last_launched_by heads floor cap"
    yield from render_cluster_table(m, clusters, "Can each cluster be switched off?", columns)
    yield _render_teardown_commands(clusters, "cluster")
    if has_usage:
        yield from _render_utilization(m)
    if has_pools:
        yield from _render_pool_limits(m)
    if has_nodes:
        columns = "name scheduler cluster pool zone state accelerator chips known_as"
        title, nodes = f"The {m.counted} in the latest snapshot", m.frame("nodes")
        nodes = nodes.rename(columns={"unrelated": "known_as"})
        yield table(m, nodes, title, columns, folded=True, facets="scheduler zone state")


def _build_share_frame(m: Migration) -> pd.DataFrame:
    """Join the data of the share card's charts, newest day first."""
    columns: dict[str, object] = {}
    for unit in list_share_units(m):
        amounts = unit.daily.groupby(["day", "scheduler"])["amount"].sum(min_count=1)
        share_name = unit.name.removesuffix("s").replace("-", "_") + "_share"
        columns |= {unit.name: amounts, share_name: amounts / amounts.groupby("day").transform("sum")}
        columns[f"{unit.name} estimated"] = unit.daily.groupby(["day", "scheduler"])["is_estimate"].any()
    return pd.DataFrame(columns).sort_index(ascending=False)


def build_cluster_frame(m: Migration) -> pd.DataFrame:
    """Join cluster verdicts with `clusters`, sorted by answer and descending running count, deleted clusters last."""
    verdicts = m.frame("verdict").iloc[1:].rename(columns={"subject": "cluster"})
    rows, old = verdicts.merge(m.frame("clusters"), on="cluster"), m.settings.config.cloud.old.name
    rows["answer"] = rows["answer"].mask(rows["is_gone"], "already off")
    # A head that is still running keeps its limits after its file is deleted.
    rows.loc[~(rows["has_file"].fillna(False) | rows["is_gone"]), ["floor", "cap"]] = None
    last_ran = {row.cluster: row.last_ran for row in m.get_rows(ActivityRow) if row.scheduler == old}
    events = m.frame("events")
    launches = events[(events["scheduler"] == old) & events["operation"].isin(["create", "start"])]
    launchers = {
        row["cluster"]: f"{row['principal'] or 'unknown'}, on {row['time']:%Y-%m-%d}"
        for row in list_records(launches.drop_duplicates("cluster", keep="last"))
    }
    rows = rows.assign(last_ran=rows["cluster"].map(last_ran), last_launched_by=rows["cluster"].map(launchers))
    return rows.sort_values(["is_gone", "answer", "running"], ascending=[True, True, False])


def render_cluster_table(m: Migration, clusters: pd.DataFrame, title: str, columns: str) -> Blocks:
    """Render rows of `build_cluster_frame`. A reason that all the remaining clusters share is a note above them."""
    names = set(clusters["cluster"][~clusters["is_gone"]])
    reasons = {row.subject: row.reasons.reasons for row in m.get_rows(VerdictRow)[1:] if row.subject in names}
    counts = Counter(chain.from_iterable(reasons.values()))
    if shared := tuple(reason for reason, count in counts.items() if count == len(names) > 1):
        scope = "that are not already off" if clusters["is_gone"].any() else "below"
        yield render_note(f"For all {len(names):,} clusters {scope}: {VerdictReasons(shared)}.")
        specific = {name: tuple(reason for reason in reasons[name] if reason not in shared) for name in names}
        texts = clusters["cluster"].map({name: str(VerdictReasons(specific[name])) for name in names})
        clusters = clusters.assign(reasons=texts.fillna(clusters["reasons"]))
    yield table(m, clusters, title, columns, facets="answer")


def _render_utilization(m: Migration) -> Blocks:
    cloud, chip_hours, events = m.settings.config.cloud, m.frame("chip_hours"), m.frame("events")
    yield Html('<h3 class="part">How it is used</h3>')
    # Ordered so that side-by-side charts have similar heights.
    yield charts.chip_hours_over_time(chip_hours, cloud)
    yield charts.week_hours(m.frame("week_hours"), cloud)
    for by in ("cluster", "generation"):
        yield charts.chip_hours_by(chip_hours, cloud, by)
    yield charts.lifetimes(m.frame("lifetimes"), cloud)
    yield charts.preemptions(m.frame("preemptions"))
    failures = events.query("operation == 'create' and outcome == 'failed'")
    failures = failures[failures["time"] > m.now - timedelta(days=m.settings.period)]
    counts = failures.value_counts(["scheduler", "zone", "error"], dropna=False)
    title = f"Failed creates {format_period(m.settings.period)}"
    yield render_note(f"{title}: unknown. {reason}") if (reason := m.why_unknown("events")) else table(m, counts, title)
    pools = m.frame("pool_use").query("scheduler == @cloud.old.name")
    title = f"{cloud.old.name}'s pools: today's limits, and use in the last four weeks"
    yield table(m, pools, title, f"cluster {POOL_UTILIZATION_COLUMNS}", facets="cluster")
    columns = "date commit cluster pool floor_before floor_after cap_before cap_after mean_before mean_after estimate"
    title = "Nodes before and after each change of pool limits"
    yield table(m, m.frame("limit_changes"), title, columns, folded=True, facets="cluster")


def _render_pool_limits(m: Migration) -> Blocks:
    cloud = m.settings.config.cloud
    pools = m.frame("pools").sort_values(["observed", "floor"], ascending=False)
    yield table(m, pools, "Every pool", POOL_COLUMNS, folded=True, facets="scheduler cluster")
    names = {"given_up": f"{cloud.old.name} gave up", "taken": f"{cloud.new.name} took"}
    names |= {"old_floor": f"{cloud.old.name} now", "new_floor": f"{cloud.new.name} now"}
    yield table(m, m.frame("shifts").rename(columns=names), "Minimum nodes moved since the start", folded=True)


def code(m: Migration, owner: str | None = None) -> Blocks:
    if m.why_unknown("files"):
        return
    files, suffix = narrow(m, "files", owner), _format_owner_suffix(m, owner)
    empty_message = format_empty_message(files, f"No file is left{suffix}.")
    yield render_note(empty_message) if files.empty else charts.code_map(files)
    yield _render_owner_note(m, owner, "The two charts over time are")
    for name in ("history", "call_history"):
        yield charts.burndown(m.frame(name), m.frame("stages"), m.frame("movements"), until=get_history_end_time(m))
    if files["tier"].notna().any():
        yield charts.tiers(files)
    if m.has_several_repositories and not files.empty:
        yield charts.owners(files, by="repo")
    columns = f"{FILE_COLUMNS} codeowners"
    yield table(m, files, f"Remaining files, in order of work{suffix}", columns, facets="repo role tier owner")
    columns = "api calls files before at_start equivalent suggested_equivalent repo"
    yield table(m, build_api_frame(narrow(m, "apis", owner)), f"APIs{suffix}", columns)
    changes = rename_kind_column(narrow(m, "changes", owner))
    columns = "change subject detail repo time commit pr author"
    yield table(m, changes, f"Every change in the period{suffix}", columns, facets="change")
    columns = "path repo line api how text"
    yield table(m, narrow(m, "calls", owner), f"Every call site{suffix}", columns, folded=True, facets="how")
    movements = rename_kind_column(narrow(m, "movements", owner)).iloc[::-1]
    title, columns = f"Files added, ported or deleted since the start{suffix}", "date change path repo commit pr author"
    yield table(m, movements, title, columns, folded=True, facets="change repo")
    columns = "path repo line name kind context"
    yield table(m, narrow(m, "uses", owner), f"Every import and other use{suffix}", columns, folded=True, facets="kind")


def build_api_frame(apis: pd.DataFrame) -> pd.DataFrame:
    """Render APIs with no equivalent as a badge, to distinguish them from APIs that are not mapped yet."""
    badge = RenderedCell("none", render_badge("none: needs a design", "regressed"))
    cells = (badge if row["mapping"] == Equivalence.NONE else row["equivalent"] for row in list_records(apis))
    return apis.assign(equivalent=build_cell_series(cells))


def rename_kind_column(changes: pd.DataFrame) -> pd.DataFrame:
    return changes.rename(columns={"kind": "change"})


def method(m: Migration) -> Blocks:
    verdict = format_verdict(m.get_rows(VerdictRow))
    sections: dict[str, Sequence[str | None]] = {
        "Made-up data": [m.settings.synthetic],
        "The verdict": [f"{verdict.headline} {' '.join(verdict.sentences)}"],
        "Inputs": list(map(format_sentence, format_inputs(m))),
        "Gaps": _format_gaps(m) or ["The inputs have no known gaps."],
        "Not set up": [m.why_unknown("stages")],
    }
    yield render_block("sources.html", sections={name: lines for name, lines in sections.items() if any(lines)})
    if not m.why_unknown("unread"):
        yield table(m, m.frame("unread"), "Files that could not be read")
    yield render_block("method.html", settings=m.settings, limit=MAX_TABLE_ROWS)


def _format_gaps(m: Migration) -> list[str]:
    gaps = [format_sentence(str(gap.reason)) for gap in m.get_rows(GapRow)]
    days = m.frame("share")["time"].dt.floor("D")
    if days.empty:
        return gaps
    missing = pd.date_range(days.min(), days.max()).difference(pd.DatetimeIndex(days))
    if len(missing):
        count, dates = format_count(len(missing), "day"), format_list((f"{day:%Y-%m-%d}" for day in missing), 5)
        gaps.append(f"The charts of share are blank on {count} without a snapshot: {dates}.")
    return gaps


def people(m: Migration, owner: str | None = None) -> Blocks:
    suffix, columns = _format_owner_suffix(m, owner), "action subject evidence owner severity"
    title, empty = f"Every action, most urgent first{suffix}", f"The inputs show nothing to do{suffix}."
    yield table(m, build_action_frame(m, owner), title, columns, empty=empty, facets="action owner severity")
    if not (files := narrow(m, "files", owner)).empty:
        yield charts.owners(files)
        yield table(m, narrow(m, "owners", owner), f"Owners{suffix}", "owner files workload support test calls repo")
        yield table(m, m.frame("aliases"), "Names that belong to one person, for the whole team", folded=True)


def build_action_frame(m: Migration, owner: str | None = None) -> pd.DataFrame:
    """Return the `actions` frame with each subject rendered as a link."""
    rows = m.get_assignee_view(owner).list_actions() if owner else m.get_rows(ActionRow)
    subjects = [(action.stage_title or action.subject, get_action_route(action)) for action in rows]
    cells = (RenderedCell(subject, render_link(render_inline_code(subject), route=to)) for subject, to in subjects)
    return narrow(m, "actions", owner).rename(columns={"kind": "action"}).assign(subject=build_cell_series(cells))


def stages(m: Migration, owner: str | None = None) -> Blocks:
    if m.why_unknown("stages"):
        return
    yield _render_owner_note(m, owner, "This view is")
    history = m.frame("history")
    start = None if history.empty else history["date"].iloc[0]
    yield charts.stage_graph(m.frame("stages"))
    yield charts.stage_timeline(m.frame("stages"), m.now, start)
    columns = "stage status checks calls evidence blocked_by owner due done_at"
    yield table(m, sort_stages_by_status(build_stage_frame(m)), "Every stage", columns, facets="status")
    files = m.frame("stage_files")
    yield table(m, files[files["stage"].isna()], "Remaining files that no stage covers", "path repo")
    yield table(m, m.frame("checks"), "Every check", "stage check passed gone total evidence", folded=True)


def build_stage_frame(m: Migration) -> pd.DataFrame:
    """Return the `stages` frame with links to related stages, and the source location of each failure."""
    frame, rows = m.frame("stages"), m.get_rows(StageRow)
    dependents = [[other.id for other in rows if row.id in other.waiting_for] for row in rows]
    return frame.assign(
        stage=frame["id"],
        checks=[f"{row.passed} of {row.checks} pass" for row in rows],
        evidence=frame["evidence"].where(frame["status"] != "parked", "Parked: " + frame["parked"]),
        due=build_cell_series(map(_render_due_date, rows)),
        calls=frame["calls"].where(frame["calls"] > 0),
        blocked_by=build_cell_series(_render_stage_cell(m, row.waiting_for) for row in rows),
        blocks=build_cell_series(_render_stage_cell(m, ids) for ids in dependents),
        repo=pd.Series([row.location.file.repo if row.location else None for row in rows], dtype="str"),
        path=pd.Series([row.location.file.path if row.location else None for row in rows], dtype="str"),
        line=pd.array([row.location.line if row.location else None for row in rows], dtype="Int64"),
    )


def _render_due_date(stage: StageRow) -> RenderedCell | None:
    if not stage.due:
        return None
    day = f"{stage.due:%Y-%m-%d}"
    return RenderedCell(day, render_badge(f"{day}, overdue", "regressed") if stage.overdue else Markup(day))


def _render_stage_cell(m: Migration, ids: Sequence[str]) -> RenderedCell:
    return RenderedCell(", ".join(ids), render_stage_links(m.settings.config, ids))


def build_cell_series(cells: Iterable[RenderedCell | None]) -> pd.Series[str]:
    return pd.Series(list(cells), dtype=object)
