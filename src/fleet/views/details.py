"""The detail pages of owners, stages, files, APIs, clusters and commits."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd
from markupsafe import Markup

from fleet.code.frames.calls import ApiRow, list_api_history
from fleet.code.references.deletions import ReferencedBy
from fleet.frames import build_frame, list_records
from fleet.migration import Migration
from fleet.status.changes import ChangeRow, list_call_changes
from fleet.status.deletions import DeletionRow
from fleet.utilization.usage import UsageRow
from fleet.utils.rows import group_by
from fleet.views import tabs
from fleet.views.cards import render_api_burndown, render_utilization_chart
from fleet.views.caveats import get_history_end_time
from fleet.views.markdown import render_checklist
from fleet.views.tables import MAX_TABLE_ROWS, RenderedCell, list_table_columns, render_link, serialize_table
from fleet.web import RouteKind, build_file_route, build_route
from fleet.web.assets import compress_json, render_inline_code


class _Table(NamedTuple):
    title: str
    frame: pd.DataFrame
    columns: str
    key: str | None = None
    """The column that maps a row to its page, if it is not the default column for the route kind."""
    repo_key: str = "repo"


class _Pages(NamedTuple):
    kind: RouteKind
    rows: pd.DataFrame
    """One row per page."""
    columns: str
    titles: Iterable[str]
    tables: list[_Table]


def serialize_detail_pages(m: Migration) -> dict[str, object]:
    builders = [_build_owner_pages, _build_file_pages, _build_stage_pages, _build_commit_pages, _build_api_pages]
    builders += [_build_cluster_pages] if m.settings.has_cloud else []
    routes, kinds = list[str](), {}
    for kind, rows, columns, titles, tables in (build_pages(m) for build_pages in builders):
        if not rows.empty:
            facts = _Table("", rows, columns)
            routes += _list_row_routes(kind, facts)
            sheets = [_serialize_table(m, kind, table) for table in tables if not table.frame.empty]
            content = {"titles": list(map(render_inline_code, titles)), "facts": _serialize_table(m, kind, facts)}
            kinds[kind] = compress_json(content | {"tables": sheets})
    return {"addresses": compress_json(routes), "kinds": kinds}


def _serialize_table(m: Migration, kind: RouteKind, table: _Table) -> dict[str, object]:
    suffix = f" (among the first {MAX_TABLE_ROWS:,} rows of all)" if len(table.frame) > MAX_TABLE_ROWS else ""
    sheet = serialize_table(table.title + suffix, list_table_columns(m, table.frame, table.columns))
    return {"sheet": sheet, "keys": _list_row_routes(kind, table)}


def _list_row_routes(kind: RouteKind, table: _Table) -> list[str]:
    frame = table.frame.head(MAX_TABLE_ROWS)
    if kind is RouteKind.FILE:
        repos, paths = frame[table.repo_key].tolist(), frame[table.key or "path"].tolist()
        return list(map(build_file_route, repos, paths, strict=True))
    return [build_route(kind, name) for name in frame[table.key or kind].tolist()]


def _build_owner_pages(m: Migration) -> _Pages:
    actions, movements = tabs.build_action_frame(m), tabs.rename_kind_column(m.frame("movements")).iloc[::-1]
    names = pd.concat([m.frame("ownership")["owner"], actions["owner"], movements["author"]]).dropna().drop_duplicates()
    rows = names.to_frame("owner").merge(m.frame("owners"), how="left", on="owner")
    busy_owners = {*m.frame("owners")["owner"], *actions["owner"].dropna()}
    buttons = {owner: _render_checklist_button(m, owner) for owner in busy_owners}
    rows["checklist"] = tabs.build_cell_series(map(buttons.get, rows["owner"]))
    if not m.why_unknown("owners"):
        rows["files"] = rows["files"].fillna(0)
    tables = [
        _Table("To do", actions, "action subject evidence"),
        _Table("Their files, in order of work", m.frame("files"), "path repo role tier calls holds_up apis decision"),
        _Table("Other files that they know", m.frame("ownership").query("rank > 1"), "path repo evidence"),
        _Table("Files that they added, ported or deleted", movements, "date change path repo commit pr", "author"),
    ]
    return _Pages(RouteKind.OWNER, rows, "files workload support test calls apis repo checklist", rows["owner"], tables)


def _render_checklist_button(m: Migration, owner: str) -> RenderedCell:
    button = Markup('<button data-copy="{}" aria-live="polite">Copy as Markdown</button>')
    return RenderedCell("checklist", button.format(render_checklist(m, m.get_assignee_view(owner))))


def _build_snippet_series(texts: Iterable[str | None]) -> pd.Series[str]:
    snippet = Markup('<pre class="snippet">{}</pre>')
    return tabs.build_cell_series(RenderedCell(text, snippet.format(text)) if text else None for text in texts)


def _build_api_pages(m: Migration) -> _Pages:
    rows, apis, end = tabs.build_api_frame(m.frame("apis")), m.get_rows(ApiRow), get_history_end_time(m)
    histories = group_by(m.compute_rows(list_api_history), lambda row: row.api)
    charts = {api: RenderedCell("chart", render_api_burndown(history, end)) for api, history in histories.items()}
    buttons = {row.api: _render_checklist_button(m, f"api:{row.api}") for row in apis if row.calls}
    rows = rows.assign(
        repo=pd.Series([row.example.repo if row.example else None for row in apis], dtype="str"),
        example=_build_snippet_series(row.example.hunk if row.example else None for row in apis),
        burn_down=tabs.build_cell_series(charts.get(row.api) for row in apis),
        checklist=tabs.build_cell_series(buttons.get(row.api) for row in apis),
    )
    columns = "calls files at_start equivalent suggested_equivalent burn_down example_commit example checklist"
    calls = m.frame("calls").sort_values("role", key=lambda roles: roles == "support", kind="stable")
    tables = [_Table("Call sites", calls, "path repo line role text")]
    return _Pages(RouteKind.API, rows, columns, rows["api"], tables)


def _build_file_pages(m: Migration) -> _Pages:
    key = ["repo", "path"]
    files, deletions, dangling, residue = map(m.frame, ("files", "deletions", "dangling", "residue"))
    paths = pd.concat([frame[key] for frame in (files, deletions, dangling, residue.query("loose"))]).drop_duplicates()
    deletions = deletions[[*key, "safe", "goes_with", "edit_with", "stage"]].rename(columns={"safe": "safe_to_delete"})
    deletions["held_by"] = pd.Series(list(map(_format_deletion_blockers, m.get_rows(DeletionRow))), dtype="str")
    rows = paths.merge(files, how="left", on=key).merge(deletions, how="left", on=key)
    rows["source"] = tabs.build_cell_series(_render_file_link(m, **row) for row in list_records(rows[key]))
    references = m.frame("references")
    tables = [
        _Table("Uses", m.frame("uses"), "line name kind context"),
        _Table("Call sites", m.frame("calls"), "line api how text"),
        _Table("Broken references", dangling, "line severity how refers_to moved_to text deleted_in deleted_by"),
        _Table("Stages that it blocks", m.frame("stage_files").query("remaining").dropna(subset="stage"), "stage"),
        _Table("Whom to ask, and why", m.frame("ownership"), "owner rank evidence"),
        _Table("Impact of deleting it", references, "severity path repo line how text", "refers_to", "refers_to_repo"),
        _Table("Other mentions", residue.merge(paths, on=key), "line kind loose text"),
    ]
    columns = "source repo role tier area owner codeowners apis holds_up decision link safe_to_delete held_by"
    return _Pages(RouteKind.FILE, rows, f"{columns} goes_with edit_with stage", rows["path"], tables)


def _format_deletion_blockers(row: DeletionRow) -> str:
    """Format `row.held_by`, replacing textual references with a pointer to the table that links to them."""
    others = [str(reason) for reason in row.held_by if not isinstance(reason, ReferencedBy)]
    return "; ".join(["The references under Impact, below", *others] if len(others) < len(row.held_by) else others)


def _build_stage_pages(m: Migration) -> _Pages:
    rows, covered = tabs.build_stage_frame(m), m.frame("stage_files").dropna(subset="stage")
    deleted = m.frame("deletions")[["repo", "path", "stage"]].dropna()
    targets = deleted.rename(columns={"repo": "refers_to_repo", "path": "refers_to"})
    # A file that the same stage deletes cannot break.
    impact = m.frame("references").merge(targets).merge(deleted, how="left", indicator=True)
    impact = impact[impact["_merge"] == "left_only"]
    remaining_files = covered[covered["remaining"]].merge(m.frame("files"), how="left", on=["repo", "path"])
    tables = [
        _Table("Checks", m.frame("checks"), "check passed gone total evidence"),
        _Table("Files left", remaining_files, "path repo role owner calls"),
        _Table("Files finished", covered[~covered["remaining"]], "path repo"),
        _Table("Files that it deletes", m.frame("deletions"), "path repo safe"),
        _Table("Impact of deleting them", impact, "severity path repo line refers_to text"),
    ]
    columns = "status progress evidence owner due link calls apis blocked_by blocks done_at done_in"
    return _Pages(RouteKind.STAGE, rows, columns, rows["title"] + " (" + rows["id"] + ")", tables)


def _build_commit_pages(m: Migration) -> _Pages:
    movements, changes = (tabs.rename_kind_column(m.frame(name)) for name in ("movements", "changes"))
    call_changes = tabs.rename_kind_column(build_frame(ChangeRow, m.compute_rows(list_call_changes)))
    changes = pd.concat([changes, call_changes]).drop_duplicates(["commit", "change", "subject"])
    fields = ["commit", "repo", "title", "author", "pr"]
    commits = pd.concat([movements[fields], changes[fields]]).dropna(subset="commit")
    call_commits = m.frame("call_history").dropna(subset="change").rename(columns={"subject": "title"})
    rows = pd.concat([commits, call_commits[["commit", "repo", "title"]]]).drop_duplicates("commit")
    calls = call_commits[["commit", "change"]].rename(columns={"change": "change_in_call_sites"})
    for counts in (m.frame("history")[["commit", "date", "added", "removed", "files"]], calls):
        rows = rows.merge(counts.drop_duplicates("commit"), how="left", on="commit")
    rows = rows.rename(columns={"added": "files_added", "removed": "files_cleared", "files": "files_left"})
    links = (_render_commit_link(m, row["repo"], row["commit"]) for row in list_records(rows))
    rows["diff"] = tabs.build_cell_series(links)
    others = changes[~changes["change"].isin(movements["change"])]
    tables = [_Table("Files", movements, "path change role"), _Table("Other effects", others, "change subject detail")]
    columns = "diff pr repo author date files_cleared files_added files_left change_in_call_sites"
    return _Pages(RouteKind.COMMIT, rows, columns, rows["title"], tables)


def _build_cluster_pages(m: Migration) -> _Pages:
    old, rows = m.settings.config.cloud.old.name, tabs.build_cluster_frame(m).reset_index(drop=True)
    rows["teardown"] = _build_snippet_series(row["teardown"] for row in list_records(rows))
    usage = group_by([row for row in m.get_rows(UsageRow) if row.scheduler == old], lambda row: row.cluster)
    charts = (render_utilization_chart(usage[name], m.now) if name in usage else None for name in rows["cluster"])
    rows["daily_use"] = tabs.build_cell_series(RenderedCell("use", chart) if chart else None for chart in charts)
    tables = [
        _Table("Pools now", m.frame("pools"), "pool zone accelerator floor cap observed"),
        _Table("Use in the last four weeks", m.frame("pool_use"), tabs.POOL_UTILIZATION_COLUMNS),
        _Table("Machines in the latest snapshot", m.frame("nodes"), "name pool zone state accelerator chips"),
    ]
    columns = "answer reasons condition provider project zone running heads floor cap path"
    columns += " last_ran last_launched_by daily_use teardown"
    return _Pages(RouteKind.CLUSTER, rows, columns, rows["cluster"], tables)


def _render_file_link(m: Migration, repo: str, path: str) -> RenderedCell | None:
    links = m.find_links(repo)
    url = links.get_file_url(path) if links else None
    return RenderedCell(path, render_link("Open the source", url=url)) if url else None


def _render_commit_link(m: Migration, repo: str | None, sha: str) -> RenderedCell:
    links = m.find_links(repo)
    label = f"Open the diff of {sha[:8]}" if links else sha
    return RenderedCell(sha, render_link(label, url=links.get_commit_url(sha) if links else None))
