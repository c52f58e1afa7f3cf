"""The `Migration` class, which declares every frame and computes each on first access."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import date, datetime
from enum import StrEnum
from inspect import get_annotations, unwrap
from typing import Any, ClassVar, Self, cast, get_args, overload

import pandas as pd

from fleet import frames
from fleet.checks.stages import list_checks, list_stage_files, list_stages
from fleet.cloud.analysis import list_nodes, list_shares
from fleet.cloud.machines import SHARE_NODE_LABELS
from fleet.clusters.capacity import list_capacity, list_capacity_shifts
from fleet.clusters.observed import list_pools, list_teardown_resources
from fleet.clusters.rows import require_clusters
from fleet.code.frames import files as file_rows
from fleet.code.frames.calls import list_apis, list_call_history, list_calls
from fleet.code.frames.cleanup import list_mentions
from fleet.code.frames.history import list_area_history, list_history, list_pace, list_transitions
from fleet.code.frames.impact import ImpactRow, list_impact
from fleet.config.code import list_repository_configs, override_repositories
from fleet.config.file import Settings
from fleet.config.options import PathLike, parse_option
from fleet.config.values import parse_date
from fleet.context import Builder, MigrationContext
from fleet.errors import FleetError, UnknownWarning
from fleet.git.links import ForgeUrls
from fleet.status import gaps as gap_rows
from fleet.status.actions import list_actions
from fleet.status.assignments import AssigneeView, find_assignee
from fleet.status.changes import list_changes
from fleet.status.deletions import list_dangling_references, list_deletions, list_references
from fleet.status.gaps import GapFinder, find_late_start, find_shallow_clones, find_use_scan_gaps
from fleet.status.metrics import list_figures
from fleet.status.verdict import list_verdicts
from fleet.utilization.coverage import find_truncated_types
from fleet.utilization.lifetimes import find_log_gaps, list_events, list_lifetimes, list_machines, list_preemptions
from fleet.utilization.limits import list_limit_changes, list_pool_utilization
from fleet.utilization.usage import list_activity, list_chip_hours, list_usage, list_week_hours
from fleet.utils.formatting import format_suggestion
from fleet.utils.reasons import MissingDataError, Reason, list_or_empty
from fleet.utils.rows import Columns, Row, group_by


class Topic(StrEnum):
    CODE = "Code"
    CLOUD = "Cloud"
    PLAN = "Plan"


class Frame(property):
    """A descriptor for a pandas DataFrame that is computed on first access."""

    # Subclassing property makes IPython show this docstring for `m.owners?` and Shift+Tab, not the DataFrame's.

    REGISTRY: ClassVar[dict[str, Frame]] = {}

    def __init__(self, topic: Topic, builder: Builder[Sequence[Row] | Columns[Any]], *gap_finders: GapFinder) -> None:
        """`builder`'s return annotation gives the row type. `gap_finders` return the input gaps of this frame."""
        self.topic, self.builder = topic, builder
        self.gap_finders = gap_finders if topic is Topic.CLOUD else (gap_rows.find_omitted_repositories, *gap_finders)
        self.row_type: type[Row] = get_args(get_annotations(unwrap(builder))["return"])[0]
        self.description = str(self.row_type.__doc__)
        column_help = [f"{column.name}: {column.description}" for column in self.columns]
        self.__doc__ = "\n".join([self.description, "", *column_help])

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.REGISTRY[name] = self

    @classmethod
    def get_by_name(cls, name: str) -> Frame:
        if name not in cls.REGISTRY:
            raise FleetError(f"There is no frame `{name}`. {format_suggestion(name, cls.REGISTRY)}")
        return cls.REGISTRY[name]

    @classmethod
    def group_by_topic(cls) -> dict[Topic, list[Frame]]:
        return group_by(cls.REGISTRY.values(), lambda frame: frame.topic)

    @property
    def columns(self) -> list[frames.Column]:
        return frames.list_columns(self.row_type)

    def build_dataframe(self, context: MigrationContext) -> pd.DataFrame:
        try:
            rows = context.run_builder(self.builder)
        except MissingDataError as error:
            return frames.build_unknown_frame(self.row_type, error.reason)
        return self.build_from_rows(rows, context)

    def build_from_rows(self, rows: Sequence[Row] | Columns[Any], context: MigrationContext) -> pd.DataFrame:
        frame = frames.build_frame(self.row_type, rows)
        return frames.mark_frame_partial(frame) if self.list_gaps(context) else frame

    def list_gaps(self, context: MigrationContext) -> list[Reason]:
        return [gap for gap_finder in self.gap_finders for gap in list_or_empty(context.run_builder, gap_finder)]

    @overload  # type: ignore[override]
    def __get__(self, migration: None, owner: type) -> Self: ...
    @overload
    def __get__(self, migration: Migration, owner: type) -> pd.DataFrame: ...
    def __get__(self, migration: Migration | None, owner: type) -> Self | pd.DataFrame:
        return self if migration is None else migration.read_frame(self.name)


class Migration:
    """A migration at one moment. Each frame is a pandas DataFrame, computed when it is first asked for."""

    uses = Frame(Topic.CODE, file_rows.list_uses, find_use_scan_gaps)
    files = Frame(Topic.CODE, file_rows.list_files, find_shallow_clones, find_use_scan_gaps)
    calls = Frame(Topic.CODE, list_calls, gap_rows.find_call_scan_gaps)
    apis = Frame(Topic.CODE, list_apis, find_shallow_clones, gap_rows.find_call_scan_gaps)
    ownership = Frame(Topic.CODE, file_rows.list_ownership, find_shallow_clones)
    owners = Frame(Topic.CODE, file_rows.list_owners, find_shallow_clones, find_use_scan_gaps)
    aliases = Frame(Topic.CODE, file_rows.list_aliases, find_shallow_clones)
    areas = Frame(Topic.CODE, file_rows.list_areas, find_shallow_clones, find_use_scan_gaps)
    history = Frame(Topic.CODE, list_history, find_shallow_clones)
    call_history = Frame(Topic.CODE, list_call_history, find_shallow_clones)
    area_history = Frame(Topic.CODE, list_area_history, find_shallow_clones)
    movements = Frame(Topic.CODE, list_transitions, find_shallow_clones)
    dependents = Frame(Topic.CODE, file_rows.list_dependents, find_use_scan_gaps)
    deletions = Frame(Topic.CODE, list_deletions, find_use_scan_gaps)
    references = Frame(Topic.CODE, list_references, find_use_scan_gaps)
    residue = Frame(Topic.CODE, list_mentions, gap_rows.find_mention_scan_gaps)
    dangling = Frame(Topic.CODE, list_dangling_references, find_shallow_clones)
    unread = Frame(Topic.CODE, gap_rows.list_unreadable_files)

    nodes = Frame(Topic.CLOUD, list_nodes, gap_rows.find_snapshot_uncertainties)
    share = Frame(Topic.CLOUD, list_shares, gap_rows.find_snapshot_uncertainties)
    pools = Frame(Topic.CLOUD, list_pools, gap_rows.find_cluster_file_gaps)
    capacity = Frame(Topic.CLOUD, list_capacity, find_shallow_clones)
    shifts = Frame(Topic.CLOUD, list_capacity_shifts, find_shallow_clones)
    clusters = Frame(Topic.CLOUD, require_clusters, gap_rows.find_cluster_file_gaps)
    leftovers = Frame(Topic.CLOUD, list_teardown_resources)
    machines = Frame(Topic.CLOUD, list_machines, find_truncated_types)
    events = Frame(Topic.CLOUD, list_events, find_log_gaps)
    usage = Frame(Topic.CLOUD, list_usage, find_truncated_types)
    chip_hours = Frame(Topic.CLOUD, list_chip_hours, find_truncated_types)
    pool_use = Frame(Topic.CLOUD, list_pool_utilization, find_truncated_types)
    limit_changes = Frame(Topic.CLOUD, list_limit_changes, find_shallow_clones)
    activity = Frame(Topic.CLOUD, list_activity, find_truncated_types)
    week_hours = Frame(Topic.CLOUD, list_week_hours)
    lifetimes = Frame(Topic.CLOUD, list_lifetimes)
    preemptions = Frame(Topic.CLOUD, list_preemptions)

    stages = Frame(Topic.PLAN, list_stages, find_shallow_clones)
    stage_files = Frame(Topic.PLAN, list_stage_files, find_shallow_clones, find_use_scan_gaps)
    checks = Frame(Topic.PLAN, list_checks)
    changes = Frame(Topic.PLAN, list_changes, find_shallow_clones, find_late_start)
    actions = Frame(Topic.PLAN, list_actions)
    verdict = Frame(Topic.PLAN, list_verdicts)
    figures = Frame(Topic.PLAN, list_figures)
    pace = Frame(Topic.PLAN, list_pace, find_shallow_clones)
    inputs = Frame(Topic.PLAN, gap_rows.list_inputs)
    gaps = Frame(Topic.PLAN, gap_rows.list_gaps)

    def __init__(self, settings: Settings, *, warn: bool = True, parent: MigrationContext | None = None) -> None:
        """Pass `warn=False` if the caller displays each frame's caveats itself."""
        self.settings, self.warn = settings, warn
        self._context = MigrationContext(settings, parent)
        self._frames: dict[str, pd.DataFrame] = {}

    @property
    def now(self) -> datetime:
        """The time that the report describes."""
        return self._context.now

    @property
    def has_several_repositories(self) -> bool:
        return self._context.codebase.has_several_repositories

    def find_links(self, repo: str | None = None) -> ForgeUrls | None:
        """Return the URL builder for `repo` if it is on GitHub or GitLab. With one repository, `repo` is optional."""
        if repo is None and self._context.codebase.has_several_repositories:
            return None
        repositories = list_or_empty(lambda codebase: codebase.repositories, self._context.codebase)
        return next((code.links for code in repositories if repo in (None, code.name)), None)

    @property
    def counted(self) -> str:
        """The label of the machines that `share` counts: TPU nodes, GPU VMs or machines."""
        return SHARE_NODE_LABELS[self._context.cloud.share_of]

    def at(self, day: str | date) -> Self:
        """Return this migration as of the end of `day`."""
        return self._derive(replace(self.settings, as_of=parse_option("day", parse_date, day)))

    def within(self, repo: str) -> Self:
        """Return this migration restricted to `repo`, ignoring imports and author identities in other repositories."""
        config = self.settings.config
        paths = {member.name: member.path for member in list_repository_configs(config.code)}
        if repo not in paths:
            raise FleetError(f"There is no repository `{repo}`. {format_suggestion(repo, paths)}")
        single_config = config.model_copy(update={"code": override_repositories(config.code, [paths[repo]])})
        return self._derive(replace(self.settings, config=single_config))

    def since(self, day: str | date) -> Self:
        """Return this migration with its history starting on `day`."""
        config = self.settings.config.model_copy(update={"started": parse_option("day", parse_date, day)})
        return self._derive(replace(self.settings, config=config))

    def _derive(self, settings: Settings) -> Self:
        return type(self)(settings, warn=self.warn, parent=self._context)

    def frame(self, name: str) -> pd.DataFrame:
        """Return frame `name` without emitting warnings. It is empty if `why_unknown(name)` is not None."""
        if name not in self._frames:
            self._frames[name] = Frame.get_by_name(name).build_dataframe(self._context)
        # Return a copy, so that the caller cannot mutate the cached frame.
        return self._frames[name].copy(deep=False)

    def read_frame(self, name: str) -> pd.DataFrame:
        """Return frame `name`, and emit an `UnknownWarning` for each caveat if `warn` is set."""
        for caveat in self.list_caveats(name) if self.warn else ():
            self._emit_warning(name, caveat)
        return self.frame(name)

    def _emit_warning(self, name: str, caveat: str) -> None:
        warnings.warn(f"{name}: {caveat}", UnknownWarning, stacklevel=4)

    def get_rows[R: Row](self, row_type: type[R]) -> list[R]:
        """Return the typed rows of the frame declared with `row_type`, or [] if its data is missing.

        A columnar frame (`machines`) has no row objects, and raises `TypeError`.
        """
        [frame] = (frame for frame in Frame.REGISTRY.values() if frame.row_type is row_type)
        return self.compute_rows(cast(Builder[list[R]], frame.builder))

    def compute_rows[R: Row](self, builder: Builder[list[R]]) -> list[R]:
        """Return the rows of a `builder` that has no frame, or [] if its data is missing."""
        return list_or_empty(self._context.run_builder, builder)

    def why_unknown(self, name: str) -> str | None:
        """Return the reason why frame `name` has no data source, or None if an empty frame means zero rows."""
        return frames.get_missing_data_reason(self.frame(name))

    def list_caveats(self, name: str) -> list[str]:
        """Return the messages about missing or partial inputs of frame `name`."""
        if reason := self.why_unknown(name):
            return [reason]
        return list(map(str, Frame.get_by_name(name).list_gaps(self._context)))

    def paths_under(self, path: str) -> list[str]:
        """Return the normalized path of file `path`, or of each file in directory `path`; [] with no repository."""
        files = list_or_empty(lambda codebase: file_rows.find_files(codebase, path), self._context.codebase)
        return list(dict.fromkeys(file.path for file in files))

    def dependents_of(self, path: str, repo: str | None = None) -> pd.DataFrame:
        """Return the files that transitively import file or directory `path`, with the columns of `dependents`."""
        dependents = self.read_frame("dependents")
        if frames.get_missing_data_reason(dependents):
            return dependents
        rows = file_rows.list_path_dependents(self._context.codebase, path, repo)
        return Migration.dependents.build_from_rows(rows, self._context)

    def find_impact(self, paths: PathLike | Iterable[PathLike]) -> pd.DataFrame:
        """Return the lines that deleting the files or directories `paths` together would break or leave stale."""
        return frames.build_frame(ImpactRow, list_impact(self._context.codebase, paths))

    def get_assignee_view(self, owner: str) -> AssigneeView:
        """Return the typed rows assigned to `owner`: a person, a CODEOWNERS team or an area."""
        return AssigneeView(self._context, find_assignee(self._context, str(owner)))

    def share_by(self, *columns: str) -> pd.DataFrame:
        """Return ready nodes and chips by scheduler, grouped by `columns` (`zone`, `generation`, `cluster`, `pool`)."""
        return frames.compute_grouped_share(self.frame("nodes"), columns)
