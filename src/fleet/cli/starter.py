"""`fleet init`: writes a commented config with drafted stages."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date, timedelta
from itertools import batched
from pathlib import Path
from string import Template

from fleet.api import load_settings
from fleet.code.codebase import Codebase
from fleet.code.discovery import Discoveries, Discovery, discover_replacements, discover_structure, extend_codebase
from fleet.code.frames.calls import build_api_rows, list_calls
from fleet.code.uses import Role
from fleet.config.code import list_repository_configs
from fleet.config.file import Config, Settings
from fleet.config.options import DEFAULT_CONFIG_PATH, Options
from fleet.errors import FleetError
from fleet.git.client import Git
from fleet.git.timeline import to_datetime
from fleet.status.draft import DraftStage, DraftStageKind, build_draft_stages
from fleet.utils.formatting import escape_control_characters, format_count
from fleet.utils.reasons import MissingDataError, list_or_empty

_MAX_APIS = 15
_MAX_UNWRAPPED_PATTERNS = 20
_MAX_LINE_WIDTH = 116

# Without a start date, only this much history is read for equivalents, because each commit takes time to scan.
_DEFAULT_HISTORY = timedelta(days=30)


def format_toml_value(value: str | Sequence[str]) -> str:
    """Format `value` as TOML, which accepts JSON strings and string lists once unprintable characters are escaped."""
    encoded = json.dumps(value, ensure_ascii=False)
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in encoded)


def _format_array(lines: Iterable[str]) -> str:
    return "\n".join(["[", *(f"  {line}" for line in lines), "]"])


def _format_size(file_count: int, call_count: int) -> str:
    return f"{format_count(call_count, 'call site')} in {format_count(file_count, 'file')}"


def _format_api_entries(codebase: Codebase) -> str:
    """Format the most-called APIs as commented-out entries, since an empty value would mean "no equivalent"."""
    calls = [call for call in list_or_empty(list_calls, codebase) if call.role is not Role.SUPPORT]
    entries = {}
    for row in build_api_rows(codebase, calls)[:_MAX_APIS]:
        comment = _format_size(row.files, row.calls)
        comment += f"; suggested by commit {row.example_commit:.10}" if row.suggested_equivalent else ""
        entries[f"# {format_toml_value(row.api)} = {format_toml_value(row.suggested_equivalent or '')}"] = comment
    width = max(map(len, entries), default=0)
    return "\n".join(f"{entry:{width}}   # {comment}" for entry, comment in entries.items())


def _format_discovered_key(key: str, given: Sequence[str], discovered: list[Discovery], example: str = "") -> str:
    """Format an array with the evidence for each discovered item as its comment, or a commented-out `example`."""
    if not discovered:
        return f"{key} = {format_toml_value(given)}" if given else f'# {key} = ["{example}"]'
    lines = [f"{format_toml_value(name)}," for name in given]
    lines += [f"{format_toml_value(name)},   # {escape_control_characters(text)}" for name, text, *_ in discovered]
    return f"{key} = {_format_array(lines)}"


def _format_stage_tables(codebase: Codebase) -> str:
    """Format the generated stages as TOML. Return an empty string if no work remains."""
    stages = list_or_empty(build_draft_stages, codebase)
    return "\n\n".join("\n".join(_format_stage_table(stage, _get_latest_commit_date(codebase))) for stage in stages)


def _format_stage_table(stage: DraftStage, day: date) -> Iterator[str]:
    yield f"[[stages]]   # {_format_size(len(stage.files), stage.call_count)}" if stage.files else "[[stages]]"
    yield f"id = {format_toml_value(stage.id)}"
    yield f"title = {format_toml_value(stage.title)}"
    if stage.needs:
        yield f"needs = {format_toml_value(stage.needs)}"
    yield f"planned = {day}"
    checks = []
    for check in stage.checks:
        repo = f", repo = {format_toml_value(check.repo)}" if check.repo else ""
        patterns = f", under = {_format_pattern_array(check.under)}" if check.under else ""
        checks.append(f"{{ unused = {format_toml_value(check.unused)}{repo}{patterns} }}")
    if stage.kind is DraftStageKind.DROP and stage.subjects:
        checks.append(f"{{ dependency_gone = {format_toml_value(stage.subjects)} }}")
    yield f"checks = [{', '.join(checks)}]"


def _format_pattern_array(patterns: Sequence[str]) -> str:
    """Format `patterns` as a TOML array: one per line, or several if there are many."""
    items = [f"{format_toml_value(pattern)}," for pattern in patterns]
    column_count = max(1, _MAX_LINE_WIDTH // max(map(len, items))) if len(items) > _MAX_UNWRAPPED_PATTERNS else 1
    lines = map(" ".join, batched(items, column_count, strict=False))
    return _format_array(lines) if len(items) > 1 else format_toml_value(patterns)


def write_initial_config(options: Options) -> Path:
    path = Path(options.config or DEFAULT_CONFIG_PATH)
    if path.exists():
        raise FleetError(f"{path} already exists, and was left as it is. Give another name with --config.")
    if not options.targets:
        raise FleetError("Say what to move off, as in `fleet init --repo PATH --target ray`.")
    settings = options.apply_to_settings(Settings(Config()))
    config = settings.config
    repos = list_repository_configs(config.code)
    for repo in repos:
        Git(repo.path)  # Raises unless `repo.path` is a repository.
    codebase, found = _discover_migration(settings)
    directory = path.absolute().parent
    paths = {repo.name: format_toml_value(Path(os.path.relpath(repo.path, directory)).as_posix()) for repo in repos}
    entries = (f"{{ name = {format_toml_value(name)}, path = {value} }}," for name, value in paths.items())
    names = {"targets": format_toml_value(config.code.targets), "target": format_toml_value(config.code.targets[0])}
    text = _read_template("starter.toml").substitute(
        name=format_toml_value(settings.title),
        started=f"started = {config.started}" if config.started else "# started = 2026-03-01",
        repositories=f"repos = {_format_array(entries)}" if len(paths) > 1 else f"repo = {paths.popitem()[1]}",
        targets=_format_discovered_key("targets", config.code.targets, found.wrappers),
        replacements=_format_discovered_key("replacements", config.code.replacements, found.replacements, "new_api"),
        support=_format_discovered_key("support", (), found.support, "old_backend/**"),
        apis=_format_api_entries(codebase),
        cloud=_read_template("starter_cloud.toml").template if settings.has_cloud else "",
        stages=_format_stage_tables(codebase) or _read_template("starter_stages.toml").substitute(names).rstrip(),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as stream:
        stream.write(text)
    return path


def _discover_migration(settings: Settings) -> tuple[Codebase, Discoveries]:
    """Return what is discovered, and the codebase of a config that has it."""
    codebase = Codebase(settings)
    try:
        if not settings.config.started:
            started = _get_latest_commit_date(codebase) - _DEFAULT_HISTORY
            codebase = Codebase(replace(settings, config=settings.config.model_copy(update={"started": started})))
        found = discover_structure(codebase)
    except MissingDataError:
        return codebase, Discoveries([], [], [])
    codebase = extend_codebase(codebase, found)
    # These packages use no target, so the stages are the same with or without them.
    return codebase, found._replace(replacements=[*found.replacements, *discover_replacements(codebase)])


def _get_latest_commit_date(codebase: Codebase) -> date:
    return to_datetime(max(code.repository.head.time for code in codebase.repositories)).date()


def regenerate_stages(options: Options) -> str:
    """Generate stages for an existing config, ignoring the stages that it already has."""
    settings = load_settings(options)
    codebase = Codebase(replace(settings, config=settings.config.model_copy(update={"stages": ()})))
    if stages := _format_stage_tables(codebase):
        return stages
    raise FleetError("No remaining file was found, so there are no stages to draft. See `fleet show gaps`.")


def _read_template(name: str) -> Template:
    return Template(Path(__file__).with_name(name).read_text("utf-8"))
