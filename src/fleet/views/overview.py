"""The Review view: verdict, cards, next actions and the period's changes."""

from collections.abc import Iterator
from typing import NamedTuple

from markupsafe import Markup, escape

from fleet.checks.stages import StageRow, StageStatus
from fleet.code.frames.history import PaceRow, format_progress_rate
from fleet.migration import Migration
from fleet.status import changes
from fleet.status.actions.kinds import ActionRow, format_instruction
from fleet.status.changes import STAGE_VERBS, ChangeGroup, ChangeRow
from fleet.status.verdict import VerdictRow, format_verdict, format_verdict_summary, list_removable_clusters
from fleet.utils.formatting import format_count, format_list, format_period, format_sentence
from fleet.utils.rows import group_by
from fleet.views import caveats, tables
from fleet.views.blocks import Blocks, Html, render_block, render_note
from fleet.views.cards import render_cards, render_metric_cards
from fleet.views.owner_filter import find_owner
from fleet.views.tables import render_link, render_route_link
from fleet.views.tabs import get_action_route
from fleet.web import ANSWER_TONES, RouteKind
from fleet.web.assets import render_inline_code, render_template

_MAX_LISTED_ACTIONS = 3
_MAX_LISTED_CHANGE_SETS = 6
_MAX_LISTED_REGRESSIONS = 3
_MAX_LISTED_BLOCKED_STAGES = 6
_MAX_LISTED_INPUTS = 5
_MAX_LISTED_CLUSTERS = 5
_MAX_STAGE_LINKS = 3
_NO_OWNER_HTML = Markup('<span class="faint">needs an owner</span>')


class _ListItem(NamedTuple):
    tone: str
    title: Markup
    detail: Markup
    owner: Markup


def masthead(m: Migration, owner: str | None = None) -> Html:
    return render_block("masthead.html", settings=m.settings, now=m.now, owner=find_owner(m, owner))


def review(m: Migration, owner: str | None = None) -> Blocks:
    owner_name = find_owner(m, owner)
    yield _render_verdict(m)
    yield from _render_action_lists(m, owner_name)
    yield render_cards(m, owner_name)
    yield from _render_change_lists(m, owner_name)
    by_status = group_by(m.get_rows(StageRow), lambda stage: stage.status)
    # Parked stages come first, because they require a decision.
    if waiting := by_status.get(StageStatus.PARKED, []) + by_status.get(StageStatus.BLOCKED, []):
        items = [_build_blocked_stage_item(m, stage) for stage in waiting[:_MAX_LISTED_BLOCKED_STAGES]]
        title = "Parked or blocked stages" + (", for the whole team" if owner else "")
        yield _render_item_list("half", title, items, len(waiting), "stages")
    # Omit the pace for a stale clone, which has no recent commits, and when the verdict has an overdue warning.
    pace = None if caveats.is_code_stale(m) or caveats.is_overdue(m) else format_progress_rate(m.get_rows(PaceRow))
    inputs = format_list(caveats.format_inputs(m), _MAX_LISTED_INPUTS, separator=" · ")
    yield from map(render_note, filter(None, [pace, inputs]))


def _render_verdict(m: Migration) -> Html:
    verdicts = m.get_rows(VerdictRow)
    overall, summary = verdicts[0], format_verdict_summary(verdicts)
    answers = [(summary.headline, render_inline_code(summary.main_reasons))]
    if code_answer := caveats.format_code_answer(overall):
        headline, detail = code_answer
        if overall.code_done_in:
            label = f"PR {overall.code_done_pr}" if overall.code_done_pr else None
            link = tables.render_commit_link(m.find_links(overall.code_done_repo), overall.code_done_in, label)
            detail = Markup("{} ({}).").format(detail, link)
        answers.insert(0, (headline, escape(detail)))
    clusters = Markup()
    if names := list_removable_clusters(verdicts):
        links = format_list((render_route_link(RouteKind.CLUSTER, name) for name in names), _MAX_LISTED_CLUSTERS)
        clusters = Markup(f"{format_count(len(names), 'cluster')} can be switched off now: {links}.")
    notes = {"other_reasons": summary.other_reasons, "warnings": caveats.list_warnings(m), "clusters": clusters}
    return render_block("verdict.html", answers=answers, tone=ANSWER_TONES[overall.answer], **notes)


def render_status_card(m: Migration) -> Html:
    """Render the verdict, and the metrics without their slow charts."""
    verdicts = m.get_rows(VerdictRow)
    verdict, code_answer = format_verdict(verdicts), " ".join(caveats.format_code_answer(verdicts[0]) or ()).strip()
    summary = {"verdict": verdict, "tone": ANSWER_TONES[verdicts[0].answer], "warnings": caveats.list_warnings(m)}
    details = {"code_answer": code_answer, "figures": render_metric_cards(m), "inputs": caveats.format_inputs(m)}
    card = render_template("status.html", settings=m.settings, **summary, **details)
    return Html(masthead(m).body + card, has_synthetic_notice=bool(m.settings.synthetic))


def _render_action_lists(m: Migration, owner: str | None) -> Blocks:
    actions, cleanup = caveats.split_cleanup_actions(m, owner)
    items = [_build_action_item(m, action) for action in actions[:_MAX_LISTED_ACTIONS]]
    empty = f"There is no action for {owner}." if owner else "The inputs show nothing to do."
    if actions or not cleanup:
        yield _render_item_list("to-do", "Do next", items, len(actions), "people", empty)
    if cleanup:
        items = [_build_action_item(m, action) for action in cleanup]
        yield _render_item_list("to-do", "Clean-up", items, len(items), "clean-up")


def _render_change_lists(m: Migration, owner: str | None) -> Blocks:
    rows = m.get_assignee_view(owner).list_changes() if owner else m.get_rows(ChangeRow)
    merged = changes.group_progress_changes(rows)
    if merged or not caveats.is_code_stale(m):
        items = [_build_change_set_item(m, group, "done") for group in merged[:_MAX_LISTED_CHANGE_SETS]]
        owner_clause = f" by {owner}, or to their files," if owner else ""
        empty = m.why_unknown("changes") or f"No change{owner_clause} affected the migration."
        yield _render_item_list("landed", f"Done {format_period(m.settings.period)}", items, len(merged), "code", empty)
    if regressions := changes.group_regressions(rows):
        items = [_build_change_set_item(m, group, "regressed") for group in regressions[:_MAX_LISTED_REGRESSIONS]]
        yield _render_item_list("setbacks", "Regressions", items, len(regressions), "code")


def _render_item_list(kind: str, title: str, items: list[_ListItem], total: int, view: str, empty: str = "") -> Html:
    omitted = total - len(items)
    return render_block("list.html", kind=kind, title=title, items=items, omitted_count=omitted, view=view, empty=empty)


def _build_action_item(m: Migration, action: ActionRow) -> _ListItem:
    links = m.find_links(action.repo)
    url = links.get_file_url(action.path, action.line) if links and action.path else None
    instruction = render_inline_code(format_instruction(action, m.settings.old_system_name))
    title = render_link(Markup(tables.insert_word_breaks(instruction)), route=get_action_route(action), url=url)
    owner_link = render_route_link(RouteKind.OWNER, action.owner) or _NO_OWNER_HTML
    detail = render_inline_code(format_sentence(action.evidence.format_short()))
    if m.has_several_repositories and action.repo:
        detail = Markup("{} · {}").format(action.repo, detail)
    return _ListItem(tables.get_value_colour(action.severity), title, detail, owner_link)


def _build_change_set_item(m: Migration, change_set: ChangeGroup, tone: str) -> _ListItem:
    last, effects = change_set[-1], Markup(" · ").join(_render_change_effects(m, change_set))
    tone = "neutral" if changes.get_fix(change_set) else tone
    if not last.commit:
        return _ListItem(tone, Markup("In the cloud, or by sign-off"), effects, Markup())
    links = m.find_links(last.repo)
    # Without links, the title keeps the only mention of the pull request's number.
    title = tables.render_commit_link(links, last.commit, changes.format_change_title(last) if links else last.title)
    if last.pr and links:
        effects = Markup("{} · {}").format(tables.render_pull_request_link(links, last.pr), effects)
    if m.has_several_repositories:
        effects = Markup("{} · {}").format(last.repo, effects)
    authors = Markup(", ").join(render_route_link(RouteKind.OWNER, name) for name in changes.list_authors(change_set))
    return _ListItem(tone, title, effects, authors)


def _render_change_effects(m: Migration, change_set: ChangeGroup) -> Iterator[str]:
    for kind, group in group_by(change_set, lambda change: change.kind).items():
        if kind in STAGE_VERBS:
            links = tables.render_stage_links(m.settings.config, [row.subject for row in group], _MAX_STAGE_LINKS)
            yield Markup("{} {}").format(STAGE_VERBS[kind], links)
        else:
            yield render_inline_code(changes.format_change_summary(group))
    if fix := changes.get_fix(change_set):
        link = tables.render_commit_link(m.find_links(fix.repo), fix.commit, fix.title) if fix.commit else None
        yield Markup("fixed on {}{}").format(fix.time.date(), Markup(" by {}").format(link) if link else "")


def _build_blocked_stage_item(m: Migration, stage: StageRow) -> _ListItem:
    config = m.settings.config
    if stage.status is StageStatus.PARKED:
        detail = render_inline_code(f"Parked: {stage.parked}")
    else:
        detail = "Blocked by " + tables.render_stage_links(config, stage.waiting_for, _MAX_STAGE_LINKS)
    title = tables.render_stage_links(config, [stage.id])
    return _ListItem(stage.status, title, detail, render_route_link(RouteKind.OWNER, stage.owner))
