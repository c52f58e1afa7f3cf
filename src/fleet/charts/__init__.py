"""Each chart takes frames and returns a plotly Figure whose title states its finding."""

from fleet.charts.cloud import (
    capacity,
    chip_hours_by,
    chip_hours_over_time,
    clusters,
    last_activity,
    leftovers,
    lifetimes,
    limit_changes,
    pool_use,
    preemptions,
    share,
    share_by,
    week_hours,
)
from fleet.charts.code import apis, burndown, code_map, mentions, owners, tiers
from fleet.charts.plan import stage_graph, stage_timeline, stages
