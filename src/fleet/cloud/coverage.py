"""The coverage table: the intervals in which each source covers each project, zone and machine type."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from datetime import date, datetime, timedelta
from enum import StrEnum
from functools import cache
from itertools import accumulate
from math import ceil
from typing import NamedTuple

import numpy as np

from fleet.cloud.analysis import InventoryAnalysis
from fleet.cloud.assets import IndexArray
from fleet.cloud.inventory import format_project_suffix
from fleet.cloud.machines import MACHINE_ASSET_TYPES, TYPE_NOUNS
from fleet.cloud.samples import SampleScope
from fleet.cloud.snapshots import SECONDS_PER_DAY, Interval, from_unix_time, merge_intervals, to_unix_time
from fleet.cloud.summaries import BooleanMask, SnapshotSummary, TimestampArray
from fleet.config.file import get_day_start
from fleet.utils.cache import memoize
from fleet.utils.reasons import Reason
from fleet.utils.rows import group_by

MINUTES_PER_DAY = 1440
MAX_PRECISE_INTERVAL_MINUTES = 60
"""The longest sampling interval, in minutes, for which utilization is not labelled an estimate."""

# With fewer samples per day, the interval cannot be distinguished from a gap, unless they come from a backfill.
_MIN_SAMPLES_FOR_INTERVAL = 6
_JITTER_FACTOR = 1.5  # Tolerance for the start-time jitter of scheduled runs, as a multiple of the sampling interval.


class CoverageSource(StrEnum):
    INVENTORY = "inventory"
    AUDIT_LOG = "audit log"


class CoverageGap(Reason):
    """Missing evidence that could hide a machine of the old system in `project`."""

    project: str

    def __str__(self) -> str:
        return f"{self.format_short()}: run `fleet snapshot --backfill`"

    def format_short(self) -> str:
        return self.message.format(project=self.project or "the project")


class ProjectNotRead(CoverageGap):
    message = "no snapshot covers the project {project}"

    def __str__(self) -> str:
        return f"{super().__str__()}, with projects/{self.project} in cloud.scopes"


class NotListed(CoverageGap):
    asset_type: str
    zone: str | None  # None if `asset_type` was not listed in any zone, or if all zones are required.

    def format_short(self) -> str:
        machines = f"{TYPE_NOUNS[self.asset_type]} in {self.zone or 'every zone'}"
        return f"no snapshot{format_project_suffix(self.project)} lists all {machines}"


class SamplesTruncated(CoverageGap):
    message = "the latest samples of {project} have records that Google truncated"


class AuditLogUnreadable(CoverageGap):
    error: str
    message = "the audit log of {project} could not be read"

    def __str__(self) -> str:
        return self.error


class IntervalNotCovered(CoverageGap):
    """The latest interval of the idle period that `source` does not cover."""

    source: CoverageSource
    start: datetime
    end: datetime

    def __str__(self) -> str:
        alternative = ", or set cloud.read_every to accept samples" if self.source is CoverageSource.AUDIT_LOG else ""
        return super().__str__() + alternative

    def format_short(self) -> str:
        evidence = "audit log" if self.source is CoverageSource.AUDIT_LOG else "complete sample"
        span = f"between {self.start:%m-%d %H:%M} and {self.end:%m-%d %H:%M} UTC"
        return f"no {evidence}{format_project_suffix(self.project)} is stored {span}"


class DayCoverage(NamedTuple):
    """The minutes of one day that `source` covers in one scope."""

    source: CoverageSource
    mask: BooleanMask
    covered_minutes: int
    interval_minutes: int = 1
    file_offsets: Mapping[SnapshotSummary, int] = {}
    """Each file's offset in the day's concatenated samples. `sample_indices` has the sample of each minute."""
    sample_indices: IndexArray = np.empty(0, np.intp)


class IdlePeriod(NamedTuple):
    """The last `cloud.quiet_days` of one scope. It ends with the evidence, because a report always runs later."""

    source: CoverageSource
    start: datetime
    end: datetime
    sample_times: list[datetime]  # The complete samples from `start` onward. Empty if the scope has no recent listing.
    gap: Reason | None  # None only if `source` covers the whole period.


class CoverageTable:
    def __init__(self, cloud: InventoryAnalysis) -> None:
        self._inventory, self._samples, self._log = cloud.inventory, cloud.samples, cloud.audit_log
        self._max_gap = cloud.config.max_sample_gap
        self._idle_duration = timedelta(days=cloud.config.quiet_days)
        self._stale_time = cloud.now - self._inventory.max_snapshot_age
        self.earliest_relevant_time = self._stale_time - self._idle_duration - self._max_gap
        """Samples before this time cannot affect any idle period."""
        self.projects = sorted(self._inventory.listed_projects | self._log.windows.keys())
        self.get_idle_period = cache(self._build_idle_period)
        # Most scopes of a project have the same sample times.
        convert_times = cache(lambda timestamps: list(map(from_unix_time, timestamps)))
        self.list_sample_times = cache(lambda *query: convert_times(cloud.samples.list_sample_times(*query)))
        self.get_day_coverage = cache(self._select_day_coverage)
        self._get_files_by_day = cache(self._group_files_by_day)
        self._get_sampled_minutes = cache(self._find_sampled_minutes)

    def get_sample_coverage(self, day: date, scope: SampleScope) -> DayCoverage | None:
        files = self._get_files_by_day(scope).get(day)
        return self._get_sampled_minutes(day, tuple(files)) if files else None

    def _select_day_coverage(self, day: date, scope: SampleScope) -> DayCoverage | None:
        """Prefer the samples, unless they are over an hour apart and the log covers as many minutes."""
        samples = self.get_sample_coverage(day, scope)
        if samples and samples.interval_minutes <= MAX_PRECISE_INTERVAL_MINUTES:
            return samples
        minutes, mask = list_minute_times(day), np.zeros(MINUTES_PER_DAY, bool)
        for start, end in self._log.windows.get(scope.project, []):
            mask |= (start.timestamp() <= minutes) & (minutes < end.timestamp())
        log = DayCoverage(CoverageSource.AUDIT_LOG, mask, int(mask.sum()))
        return log if log.covered_minutes >= (samples.covered_minutes if samples else 1) else samples

    def _group_files_by_day(self, scope: SampleScope) -> dict[date, list[SnapshotSummary]]:
        files = self._samples.list_complete_files(scope, from_unix_time(0))
        return group_by(files, lambda file: file.coverage.time.date())

    def _find_sampled_minutes(self, day: date, files: tuple[SnapshotSummary, ...]) -> DayCoverage:
        """A sample applies until the next one, except across a gap."""
        times = [file.coverage.sample_times for file in files]
        # Concurrent runs can store the same sample twice.
        starts, unique_indices = np.unique(np.concatenate(times) % SECONDS_PER_DAY // 60, return_index=True)
        gaps, longest_series = np.diff(starts, append=MINUTES_PER_DAY), max(times, key=len)
        if len(starts) >= _MIN_SAMPLES_FOR_INTERVAL:
            # Interleaved schedules shorten the median, so any gap that the verdict accepts is an interval too.
            accepted = gaps[:-1][gaps[:-1] <= min(self._max_gap / timedelta(minutes=1), MAX_PRECISE_INTERVAL_MINUTES)]
            interval = int(max(np.median(gaps[:-1]), accepted.max(initial=0)))
        elif len(longest_series) > 1:
            interval = ceil(np.diff(longest_series).min() / 60)
        else:
            interval = int(max(starts[0] + gaps[0], gaps.max()))
        ends = starts + np.where(gaps <= interval * _JITTER_FACTOR, gaps, interval)
        minutes = np.arange(MINUTES_PER_DAY)
        latest = np.maximum(np.searchsorted(starts, minutes, side="right") - 1, 0)
        mask = (minutes >= (0 if starts[0] < interval else starts[0])) & (minutes < ends[latest])
        mask &= list_minute_times(day) < self._inventory.now.timestamp()
        offsets = dict(zip(files, accumulate(map(len, times), initial=0), strict=False))
        return DayCoverage(CoverageSource.INVENTORY, mask, int(mask.sum()), interval, offsets, unique_indices[latest])

    def list_idle_periods(self, asset_types: Iterable[str]) -> list[IdlePeriod]:
        """Return the idle period of each of `asset_types` in all zones of every project in scope."""
        scopes = (SampleScope(project, asset_type, None) for asset_type in asset_types for project in self.projects)
        return list(map(self.get_idle_period, scopes))

    def _build_idle_period(self, scope: SampleScope) -> IdlePeriod:
        now, times = self._inventory.now, self.list_sample_times(scope, self.earliest_relevant_time)
        if not times or times[-1] < self._stale_time:
            gap = self._explain_no_samples(scope)
            return IdlePeriod(CoverageSource.INVENTORY, now - self._idle_duration, now, [], gap)
        period = self._evaluate_log(scope, times)
        return self._evaluate_samples(scope, times) if period.gap and self._inventory.cloud.accepts_samples else period

    def _evaluate_log(self, scope: SampleScope, times: list[datetime]) -> IdlePeriod:
        source, windows = CoverageSource.AUDIT_LOG, self._log.windows.get(scope.project, [])
        intervals = [window for window in windows if window.end >= self.earliest_relevant_time]
        is_recent = bool(intervals) and intervals[-1].end >= self._stale_time
        end = intervals[-1].end if is_recent else times[-1]
        # A machine that started before the period appears only in a sample, so the period must contain one.
        start = min(end - self._idle_duration, times[-1])
        gap = _find_gap(scope, source, intervals, start, end if is_recent else self._inventory.now)
        if error := self._log.errors.get(scope.project):
            gap = AuditLogUnreadable(scope.project, error)
        return IdlePeriod(source, start, end, times[bisect_left(times, start) :], gap)

    def _evaluate_samples(self, scope: SampleScope, times: list[datetime]) -> IdlePeriod:
        source = CoverageSource.INVENTORY
        intervals = merge_intervals((Interval(time, time) for time in times), self._max_gap)
        # A single snapshot that was taken hours after the day's backfill creates no gap.
        recent_runs = (item for item in intervals if item.start < item.end >= self._inventory.now - timedelta(days=1))
        end = max((item.end for item in recent_runs), default=times[-1])
        start = end - self._idle_duration
        # The period begins at a sample, which may be up to one interval after `start`.
        tolerated_start = start + min(self._inventory.cloud.sample_interval, timedelta(hours=1))
        samples = times[max(0, bisect_right(times, tolerated_start) - 1) : bisect_right(times, end)]
        gap = _find_gap(scope, source, intervals, tolerated_start, end)
        return IdlePeriod(source, start if gap else min(start, samples[0]), end, samples, gap)

    def _explain_no_samples(self, scope: SampleScope) -> Reason:
        inventory = self._inventory
        project, asset_type, zone = scope
        if not any(project in inventory.get_replay(other).latest_by_project for other in MACHINE_ASSET_TYPES):
            return ProjectNotRead(project)
        latest = inventory.find_latest_snapshot(*scope)
        if latest is None:
            is_listed_elsewhere = project in inventory.get_replay(asset_type).latest_by_project
            return NotListed(project, asset_type, zone if is_listed_elsewhere else None)
        return next(inventory.list_snapshot_uncertainties(latest, project, asset_type), SamplesTruncated(project))


def _find_gap(
    scope: SampleScope, source: CoverageSource, intervals: list[Interval], start: datetime, end: datetime
) -> Reason | None:
    """Return the latest part of `start` to `end` that `intervals` do not cover, or None."""
    gap_end = next((item.start for item in intervals if item.start <= end <= item.end), end)
    if gap_end <= start:
        return None
    gap_start = max((item.end for item in intervals if item.end < gap_end), default=start)
    return IntervalNotCovered(scope.project, source, gap_start, gap_end)


def list_minute_times(day: date) -> TimestampArray:
    return to_unix_time(get_day_start(day)) + 60 * np.arange(MINUTES_PER_DAY)


@memoize
def get_coverage(cloud: InventoryAnalysis) -> CoverageTable:
    return CoverageTable(cloud)


def find_coverage_gaps(cloud: InventoryAnalysis) -> list[Reason]:
    """Return the gaps in the idle period of every project in scope, except those in `inventory.uncertainties`."""
    periods = get_coverage(cloud).list_idle_periods(cloud.inventory.share_asset_types)
    return list(dict.fromkeys(period.gap for period in periods if isinstance(period.gap, CoverageGap)))
