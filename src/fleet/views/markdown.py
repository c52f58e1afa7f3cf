"""The weekly status and the checklists as Markdown. Text from repositories is always escaped."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from textwrap import indent
from urllib.parse import quote, urljoin

from fleet.charts.style import ROLE_LABELS, TIER_LABELS
from fleet.checks.stages import StageRow, StageStatus
from fleet.code.codebase import File
from fleet.code.frames.calls import ApiRow, CallRow, Equivalence
from fleet.code.frames.files import FileRow
from fleet.code.frames.history import PaceRow, format_required_rate
from fleet.code.uses import Role
from fleet.migration import Migration
from fleet.status import assignments, changes
from fleet.status.actions.kinds import ActionKind, ActionRow, format_instruction
from fleet.status.assignments import AssigneeKind, AssigneeView, RequiredEdit, Task
from fleet.status.changes import ChangeGroup, ChangeRow
from fleet.status.gaps import InputRow
from fleet.status.metrics import FigureRow, MetricKind
from fleet.status.verdict import VerdictRow, format_verdict_summary, list_removable_clusters
from fleet.utils import formatting
from fleet.utils.rows import group_by
from fleet.views import caveats
from fleet.views.cards import list_share_units

_MAX_ITEMS = 3
_MAX_REGRESSIONS = 2
_MAX_EXAMPLES = _MAX_CLUSTERS = 5
_MAX_PROOF_PATHS = 50
_DOTTED_NAME_PATTERN = re.compile(r"[\w.]+")
# GitHub rejects a comment of more than 65,536 characters.
_MAX_COMMENT_BYTES = 60_000

_MAX_TEXT_LENGTH = 1_000
_CODE_SPAN_PATTERN = re.compile(r"(?<!`)(?:`([^`\s][^`]*)`|``([^`\s][^`]*)``)(?!`)")
# An underscore inside a word is not markup. List and heading markers are markup only at the start of the text.
_MARKUP_PATTERN = re.compile(r"[\\*\[\]<>|~$&]|(?<![^\W_])_|_(?![^\W_])|^[-+#](?=[-+#]*(?: |$))")
_LIST_NUMBER_PATTERN = re.compile(r"^\d+(?=[.)](?: |$))")
_AUTOLINK_PATTERN = re.compile(r"([@#]|!(?=\d)|(?i:gh-|www)|:(?=//))(?=\S)")


def render_markdown(m: Migration, owner: str | None = None) -> str:
    """Render the checklist of `owner`, or else the status: what went, what stays and why, and what comes next."""
    if owner:
        return render_checklist(m, m.get_assignee_view(owner))
    rows = m.get_rows(ChangeRow)
    done = [_render_change_set(m, group) for group in changes.group_progress_changes(rows)]
    regressions = [_render_change_set(m, group) for group in changes.group_regressions(rows)]
    actions, cleanup = ([_render_action(m, action) for action in group] for group in caveats.split_cleanup_actions(m))
    remaining = list(_list_remaining_work(m))
    blocks = [
        render_heading(m),
        *_render_summary(m),
        _render_section(f"Done {formatting.format_period(m.settings.period)}", done, _MAX_ITEMS),
        _render_section("Regressions", regressions, _MAX_REGRESSIONS),
        _render_section("What stays", remaining, len(remaining)),
        _render_section("Next", actions, _MAX_ITEMS),
        _render_section("Clean-up", cleanup, len(cleanup)),
        _render_footer(m),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _render_action(m: Migration, action: ActionRow, *, include_owner: bool = True, is_brief: bool = True) -> str:
    """With `is_brief`, the evidence is omitted unless the instruction names no file."""
    links, owner = m.find_links(action.repo), action.owner or "needs an owner"
    url = links.get_file_url(action.path, action.line) if links and action.path else None
    notes = [action.repo if m.has_several_repositories else None, owner if include_owner else None]
    text = format_link(escape_markdown(format_instruction(action, m.settings.old_system_name)), url)
    text += f" ({', '.join(map(escape_markdown, filter(None, notes)))})" if any(notes) else ""
    if is_brief and action.kind not in (ActionKind.PORT, ActionKind.CLEAN_UP):
        return text
    evidence = action.evidence.format_short() if is_brief else str(action.evidence)
    return f"{text}. {escape_markdown(formatting.format_sentence(evidence))}"


def _render_section(title: str, lines: list[str], max_count: int) -> str:
    suffix = f" ({max_count} of {len(lines):,})" if len(lines) > max_count else ""
    return f"**{title}**{suffix}\n{format_markdown_list(lines[:max_count])}" if lines else ""


def _render_summary(m: Migration) -> Iterator[str]:
    verdicts = m.get_rows(VerdictRow)
    overall, (headline, *reasons) = verdicts[0], format_verdict_summary(verdicts)
    sentences = [f"**{escape_markdown(headline)}**", *map(escape_markdown, filter(None, reasons))]
    if code_answer := caveats.format_code_answer(overall):
        opening = f"**{code_answer[0]}**"
        if overall.code_done_in:
            link = format_commit_link(m, overall.code_done_repo, overall.code_done_in, overall.code_done_pr)
            opening += f" {escape_markdown(code_answer[1])} ({link})."
        sentences.insert(0, opening)
    if names := list_removable_clusters(verdicts):
        clusters = escape_markdown(formatting.format_list(names, _MAX_CLUSTERS))
        sentences.append(f"{formatting.format_count(len(names), 'cluster')} can be switched off now: {clusters}.")
    yield " ".join(sentences)
    paces = [row for row in m.get_rows(PaceRow)[:1] if row.remaining and row.needed_per_week]
    points = [*_format_metric_changes(m), *filter(None, map(format_required_rate, paces))]
    old, new = m.settings.config.cloud.old.name, m.settings.config.cloud.new.name
    units = list_share_units(m)
    if shares := [f"{unit.shares[old]} of {unit.name}{unit.period} ({new} {unit.shares[new]})" for unit in units]:
        points.append(f"{old} has {', '.join(shares)}")
    yield " ".join(escape_markdown(formatting.format_sentence(point)) for point in points)
    if warnings := caveats.list_warnings(m):
        yield f"> {escape_markdown(formatting.format_list(warnings, separator=' '))}"


def _format_metric_changes(m: Migration) -> Iterator[str]:
    period, clauses = formatting.format_period(m.settings.period), []
    rows = m.get_rows(FigureRow)
    compared = [(row, row.before, row.value) for row in rows if row.before is not None and row.value is not None]
    for row, before, after in compared:
        if before != after:
            label = row.label if row.figure is MetricKind.SHARE else row.label.lower().removesuffix(" remaining")
            earlier = formatting.format_percent(before) if row.figure is MetricKind.SHARE else f"{before:,.0f}"
            clauses.append(f"{label} {'fell' if after < before else 'rose'} from {earlier} to {row.text}")
    if clauses:
        yield f"{period}: {'; '.join(clauses)}"
    # A stale or missing input cannot establish that nothing changed.
    elif compared and not m.list_caveats("history") and not any(row.stale for row in m.get_rows(InputRow)):
        yield f"The totals did not change {period}"


def _render_change_set(m: Migration, change_set: ChangeGroup) -> str:
    groups = group_by(change_set, lambda change: change.kind).values()
    last, effects = change_set[-1], escape_markdown("; ".join(map(changes.format_change_summary, groups)))
    if fix := changes.get_fix(change_set):
        link = f" in {format_commit_link(m, fix.repo, fix.commit, fix.pr)}" if fix.commit else ""
        effects += f". Fixed on {fix.time:%Y-%m-%d}{link}"
    if not last.commit:
        return f"Outside the code: {effects}"
    title = changes.format_change_title(last)
    link, authors = format_commit_link(m, last.repo, last.commit, last.pr), ", ".join(changes.list_authors(change_set))
    return f"{link} {escape_markdown(title)} ({escape_markdown(authors)}): {effects}"


def _list_remaining_work(m: Migration) -> Iterator[str]:
    """List the files to port by area, the other files, the APIs that need a design, and the parked stages."""
    files = caveats.list_files_to_port(m)
    areas = sorted(group_by(files, lambda file: file.area).items(), key=lambda area: -len(area[1]))[:_MAX_ITEMS]
    owners = {area: [name for name, _ in Counter(row.owner for row in rows).most_common()] for area, rows in areas}
    counts = [f"{len(rows):,} in {area} ({formatting.format_list(owners[area], 1)})" for area, rows in areas]
    if other_count := len(files) - sum(len(rows) for _, rows in areas):
        counts.append(f"{other_count:,} elsewhere")
    sentences = [f"Files to port: {', '.join(counts)}"] if counts else []
    others = Counter(file.role for file in m.get_rows(FileRow)) - Counter(file.role for file in files)
    labels = {Role.SUPPORT: "Files to delete", Role.TEST: "Tests to update"}
    sentences += [f"{label}: {others[role]:,}" for role, label in labels.items() if others[role]]
    if sentences:
        yield escape_markdown(". ".join(sentences))
    needed = {api for file in files for api in file.apis}
    if unmapped := [row.api for row in m.get_rows(ApiRow) if row.api in needed and row.mapping is Equivalence.NONE]:
        yield f"No equivalent API yet for {formatting.format_list(map(format_markdown_code, unmapped), 1)}"
    parked = [stage for stage in m.get_rows(StageRow) if stage.status is StageStatus.PARKED]
    items = [f"{format_link(escape_markdown(row.title), row.link)} ({escape_markdown(row.parked)})" for row in parked]
    if items:
        yield f"Parked: {formatting.format_list(items, 2, separator='; ')}"


def _render_footer(m: Migration) -> str:
    name, base_url = f"weekly-{m.now:%Y-%m-%d}.html", m.settings.config.report_url
    report = format_link(format_markdown_code(name), urljoin(f"{base_url.rstrip('/')}/", name) if base_url else None)
    inputs = formatting.format_list(map(escape_markdown, caveats.format_inputs(m)), _MAX_ITEMS, separator=" · ")
    sources = f"{inputs} {render_synthetic_notice(m)}"
    return f"Full report: {report}\n\n<details><summary>Sources</summary>\n\n{sources}\n\n</details>"


def render_checklist(m: Migration, view: AssigneeView) -> str:
    kind, name = view.assignee
    blocks = list(filter(None, [render_heading(m, view.name), render_synthetic_notice(m)]))
    if reason := m.why_unknown("files"):
        blocks.append(escape_markdown(f"It is not known which files are left. {reason}"))
    else:
        blocks += [f"> {escape_markdown(caveat)}" for caveat in m.list_caveats("files")]
    blocks += _render_api_work(m, name) if kind is AssigneeKind.API else _render_owner_work(m, view)
    if sources := caveats.format_inputs(m):
        blocks.append(f"<sub>{' · '.join(map(escape_markdown, sources))}</sub>")
    if view.files:
        blocks.append(_render_proof_command(m, view))
    return "\n\n".join(_insert_comment_breaks(blocks)) + "\n"


def _insert_comment_breaks(blocks: Iterable[str]) -> Iterator[str]:
    part_number, size = 1, 0
    for block in blocks:
        length = len(f"{block}\n\n".encode())
        if size and size + length > _MAX_COMMENT_BYTES:
            part_number, size = part_number + 1, 0
            yield f"---\n\n**Part {part_number}.** Post from here on as another comment."
        size += length
        yield block


def _render_proof_command(m: Migration, view: AssigneeView) -> str:
    (kind, name), arguments = view.assignee, m.settings.source_arguments
    # The demo's HEAD is the end of its migration, where every checklist is already done.
    revision = ["--as-of", f"{m.now:%Y-%m-%d}"] if "--demo" in arguments else ["--rev", "HEAD"]
    options = shlex.join([*arguments, *revision, "--format", "json"])
    query = shlex.join(["calls", "--api", name] if kind is AssigneeKind.API else ["files", "--owner", view.name])
    command = f"fleet show {query} {options} | grep -Fx '[]'"
    # Whoever rewrites a file becomes its owner, so a person's list can become empty while its uses remain.
    if kind is AssigneeKind.PERSON and len(view.files) <= _MAX_PROOF_PATHS:
        patterns = " ".join(f"-e {shlex.quote(json.dumps(row.path))}" for row in view.files)
        command = f"""files=$(fleet show files {options}) && ! printf %s "$files" | grep -F {patterns}"""
    return f"Commit the change. It is done when this command exits with 0: {format_markdown_code(command)}"


def _render_api_work(m: Migration, name: str) -> Iterator[str]:
    api = next(row for row in m.get_rows(ApiRow) if row.api == name)
    counts = f"{formatting.format_count(api.calls, 'call site')} in {formatting.format_count(api.files, 'file')}"
    equivalent = _format_equivalent(api.equivalent, api.suggested_equivalent)
    yield f"Replace {format_markdown_code(name)}{equivalent}. It has {counts}."
    yield from _render_example(m, api)
    for file, calls in group_by((row for row in m.get_rows(CallRow) if row.api == name), lambda row: row.file).items():
        note = " (delete this file; do not port it)" if calls[0].role is Role.SUPPORT else ""
        lines = dict.fromkeys(f"  - Line {call.line}: {format_markdown_code(call.text)}" for call in calls)
        yield "\n".join([f"- [ ] {format_file_link(m, file, calls[0].line)}{note}", *lines])


def _render_owner_work(m: Migration, view: AssigneeView) -> Iterator[str]:
    if not m.why_unknown("files"):
        yield escape_markdown(view.format_summary())
    is_group, apis = view.assignee.kind is not AssigneeKind.PERSON, {row.api: row for row in m.get_rows(ApiRow)}
    yield from (_render_task(m, task, apis, include_owner=is_group) for task in view.list_tasks())
    if actions := [action for action in view.list_actions() if action.kind is not ActionKind.PORT]:
        yield "#### Also to do"
        yield from (f"- [ ] {_render_action(m, action, include_owner=is_group, is_brief=False)}" for action in actions)
    for api in [apis[row.api] for row in view.list_apis() if apis[row.api].example][:_MAX_EXAMPLES]:
        yield from _render_example(m, api)


def _render_example(m: Migration, api: ApiRow) -> Iterator[str]:
    if example := api.example:
        link = format_commit_link(m, example.repo, example.commit)
        yield f"How {link} replaced {format_markdown_code(api.api)} in {format_markdown_code(example.path)}:"
        # The fence must be longer than any run of backticks in the hunk.
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", example.hunk))])
        yield f"{fence}diff\n{formatting.escape_control_characters(example.hunk)}\n{fence}"


def _render_task(m: Migration, task: Task, apis: dict[str, ApiRow], *, include_owner: bool) -> str:
    row = task.row
    attributes = [TIER_LABELS[row.tier] if row.tier else ROLE_LABELS[row.role]]
    if row.calls:
        attributes.append(formatting.format_count(row.calls, "call site"))
    if include_owner:
        attributes.append(f"ask {escape_markdown(row.owner)}")
    if row.decision:
        attributes.append(f"decision: {format_link(assignments.DECISION_LABELS[row.decision], row.link)}")
    details = [_render_edit(edit, apis.get(edit.name)) for edit in task.edits]
    if titles := [f"“{stage.title}” ({stage.id})" for stage in m.settings.config.stages if stage.id in task.stages]:
        details.append(escape_markdown(f"Blocks {', '.join(titles)}"))
    if row.holds_up:
        command = format_markdown_code(f"fleet show dependents --of {shlex.quote(row.path)}")
        details.append(f"Imported by {formatting.format_count(row.holds_up, 'file')}, which {command} lists")
    link = format_file_link(m, row.file, row.line)
    return f"- [ ] {link}: {' · '.join(attributes)}\n{indent(format_markdown_list(details), '  ')}"


def _render_edit(edit: RequiredEdit, api: ApiRow | None) -> str:
    name = f"import of {format_markdown_code(edit.name)}" if edit.is_import else format_markdown_code(edit.name)
    lines = f"{'line' if len(edit.lines) == 1 else 'lines'} {', '.join(map(str, edit.lines))}"
    return f"{name}, {lines}{_format_equivalent(edit.equivalent, api.suggested_equivalent if api else None)}"


def _format_equivalent(equivalent: str | None, suggestion: str | None) -> str:
    if equivalent is None:
        return f" (history suggests {format_markdown_code(suggestion)})" if suggestion else ""
    if not equivalent:
        return ": **no equivalent**, so it needs a design"
    formatter = format_markdown_code if _DOTTED_NAME_PATTERN.fullmatch(equivalent) else escape_markdown
    return f" → {formatter(equivalent)}"


def escape_markdown(value: object) -> str:
    """Escape `value` as one line of Markdown, preserving backtick code spans (common in commit subjects)."""
    text = _normalize_whitespace(str(value))
    if len(text) > _MAX_TEXT_LENGTH:
        text = text[:_MAX_TEXT_LENGTH] + "…"
    fragments, end = [], 0
    for span in _CODE_SPAN_PATTERN.finditer(text):
        fragments += [_escape_markdown(text[end : span.start()]), format_markdown_code(span[1] or span[2])]
        end = span.end()
    return "".join([*fragments, _escape_markdown(text[end:])])


def format_markdown_code(value: str) -> str:
    text = _normalize_whitespace(value) or " "
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def format_link(markdown: str, url: str | None) -> str:
    return f"[{markdown}]({quote(url, safe='/:?#=&%+@,;')})" if url else markdown


def format_markdown_list(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _escape_markdown(text: str) -> str:
    """Escape Markdown syntax. A zero-width space after `@` or `#` prevents GitHub mentions and issue references."""
    escaped = _LIST_NUMBER_PATTERN.sub(r"\g<0>\\", _MARKUP_PATTERN.sub(r"\\\g<0>", text))
    return _AUTOLINK_PATTERN.sub("\\1\u200b", escaped).replace("`", "&grave;")


def _normalize_whitespace(text: str) -> str:
    return formatting.escape_control_characters(" ".join(text.split()))


def render_heading(m: Migration, owner: str | None = None) -> str:
    heading = f"## {escape_markdown(m.settings.title)}: {m.now:%Y-%m-%d}"
    heading += f", for {escape_markdown(owner.removeprefix('api:'))}" if owner else ""
    return f"{heading} · Synthetic demo" if m.settings.synthetic else heading


def render_synthetic_notice(m: Migration) -> str:
    """Render the notice that names the synthetic inputs, or "" if there are none."""
    return f"<sub>{escape_markdown(m.settings.synthetic)}</sub>" if m.settings.synthetic else ""


def format_file_link(m: Migration, file: File, line: int | None) -> str:
    links, suffix = m.find_links(file.repo), f" in {escape_markdown(file.repo)}" if m.has_several_repositories else ""
    return format_link(format_markdown_code(file.path) + suffix, links.get_file_url(file.path, line) if links else None)


def format_commit_link(m: Migration, repo: str | None, commit: str, pr: int | None = None) -> str:
    links = m.find_links(repo)
    prefix = f"{escape_markdown(repo)} " if m.has_several_repositories else ""
    if pr:
        label = "MR" if links and links.is_gitlab else "PR"
        return format_link(f"{prefix}{label} {pr}", links.get_pull_request_url(pr) if links else None)
    return format_link(prefix + format_markdown_code(commit[:8]), links.get_commit_url(commit) if links else None)
