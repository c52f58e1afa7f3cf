"""Typed verdicts, action reasons and gap reasons of the synthetic migration in `finished`."""

from fleet.cloud.assets import QUEUED_RESOURCE
from fleet.cloud.machines import MachineKind
from fleet.clusters.verdict import IdleWindow, ObservedMachines, ReadyForShutdown
from tests.support.completed_migration import TODAY
from tests.support.rows import get_rows
from tests.support.samples import build_march_time

IDLE_WINDOW = IdleWindow(None, build_march_time(13, 12), build_march_time(20, 12), (QUEUED_RESOURCE,))
IDLE_HEAD_VERDICT = ("yes", ReadyForShutdown(IDLE_WINDOW, has_running_head=True))
IDLE_CLUSTER_VERDICT = ("yes", ReadyForShutdown(IDLE_WINDOW))


def get_verdicts(repo, config="", day=TODAY, **options):
    """Maps each subject to the tuple `(answer, *reasons)`."""
    rows = get_rows(repo.load_migration(config, as_of=day, **options), "verdict")
    return {row.subject: (row.answer, *row.reasons.reasons) for row in rows}


def get_answers(repo, config="", day=TODAY, **options):
    return {subject: verdict[0] for subject, verdict in get_verdicts(repo, config, day, **options).items()}


def list_action_reasons(migration, kind):
    return [row.evidence for row in get_rows(migration, "actions") if row.kind == kind]


def list_gap_reasons(migration, kind):
    return [row.reason for row in get_rows(migration, "gaps") if row.kind == kind]


def build_observation(*names, kind=MachineKind.TPU_SLICE, last_seen=None):
    """`last_seen` is None for machines that are still running."""
    return ObservedMachines(names, frozenset({kind}), last_seen)
