"""Frames filtered by owner, and the report's JSON summary."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from fleet.code.codebase import File
from fleet.config.code import list_repository_configs
from fleet.errors import FleetError
from fleet.frames import build_frame, serialize_json_rows
from fleet.migration import Frame, Migration
from fleet.status.assignments import AssigneeKind, AssigneeView
from fleet.utils.rows import Row

_ASSIGNEE_ROW_BUILDERS: dict[str, Callable[[AssigneeView], Sequence[Row]]] = {
    "files": lambda assignee_view: assignee_view.files,
    "owners": AssigneeView.list_owners,
    "areas": AssigneeView.list_areas,
    "apis": AssigneeView.list_apis,
    "dependents": AssigneeView.list_dependents,
    "movements": AssigneeView.list_transitions,
    "dangling": AssigneeView.list_dangling_references,
    "stages": AssigneeView.list_stages,
    "changes": AssigneeView.list_changes,
    "actions": AssigneeView.list_actions,
}
_PER_FILE_FRAMES = ("uses", "calls", "ownership", "deletions", "residue", "unread", "stage_files")
_FILE_KEY_COLUMNS = dict.fromkeys(_PER_FILE_FRAMES, ("repo", "path")) | {"references": ("refers_to_repo", "refers_to")}
FILTERABLE_FRAMES = sorted([*_ASSIGNEE_ROW_BUILDERS, *_FILE_KEY_COLUMNS, "checks"])

_UNFILTERED_FRAMES = ("verdict", "figures", "gaps", "stages", "pace")
_OWNER_FILTERED_FRAMES = ("owners", "files", "changes", "actions", "apis", "areas")


def find_owner(m: Migration, query: str | None) -> str | None:
    """Return the canonical name of the owner that matches `query`, or None if `query` is empty."""
    return m.get_assignee_view(query).name if query else None


def narrow(m: Migration, name: str, owner: str | None) -> pd.DataFrame:
    """Return frame `name` filtered to `owner` (a person, team, area or API). Totals count only their files."""
    if not owner:
        return m.frame(name)
    if name in Frame.REGISTRY and name not in FILTERABLE_FRAMES:
        raise FleetError(f"`{name}` cannot be narrowed to one owner. These frames can: {', '.join(FILTERABLE_FRAMES)}.")
    assignee_view, frame = m.get_assignee_view(owner), m.frame(name)
    if m.why_unknown(name):
        return frame
    if assignee_view.assignee.kind is AssigneeKind.API and "api" in frame:
        return frame[frame["api"] == assignee_view.assignee.name]
    if name in _ASSIGNEE_ROW_BUILDERS:
        filtered = build_frame(Frame.get_by_name(name).row_type, _ASSIGNEE_ROW_BUILDERS[name](assignee_view))
        filtered.attrs = frame.attrs
        return filtered
    if name == "checks":
        return frame[frame["stage"].isin([stage.id for stage in assignee_view.list_stages()])]
    repo, path = _FILE_KEY_COLUMNS[name]
    return frame.loc[[assignee_view.contains_file(file) for file in map(File, frame[repo], frame[path], strict=True)]]


def list_zones(m: Migration) -> list[str]:
    """Return the sorted zones that have a node, recorded usage, or a configured pool."""
    return sorted({zone for name in ("nodes", "chip_hours", "pools") for zone in m.frame(name)["zone"].dropna()})


def build_summary(m: Migration, owner: str | None = None) -> dict[str, Any]:
    share = m.frame("share")
    frames = {name: m.frame(name) for name in _UNFILTERED_FRAMES}
    frames |= {name: narrow(m, name, owner) for name in _OWNER_FILTERED_FRAMES}
    frames["share"] = share[share["time"] == share["time"].max()]
    # A frame with no data source is null, not an empty list.
    rows = {name: None if m.why_unknown(name) else serialize_json_rows(frame) for name, frame in frames.items()}
    return build_report_identity(m) | {"period_days": m.settings.period, "owner": find_owner(m, owner)} | rows


def build_report_identity(m: Migration) -> dict[str, Any]:
    """Return the fields that distinguish this report from another with the same date."""
    config = m.settings.config
    links = (m.find_links(repository.name) for repository in list_repository_configs(config.code))
    return {
        "title": m.settings.title,
        "date": f"{m.now:%Y-%m-%d}",
        "synthetic": bool(m.settings.synthetic),
        "targets": list(config.code.search_names),
        "scopes": list(config.cloud.scopes),
        "remotes": [link.project_url for link in links if link],
        "inputs": serialize_json_rows(m.frame("inputs")),
    }
