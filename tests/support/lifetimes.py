"""Synthetic machine lifetimes, and the samples that observe them."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from tests.support import samples


class Lifetime(NamedTuple):
    record: dict
    start: datetime
    end: datetime
    """Exclusive."""


def build_april_time(day, hour=0, minute=0):
    return datetime(2026, 4, day, tzinfo=UTC) + timedelta(hours=hour, minutes=minute)


def list_sample_times(minutes, start, end):
    return [start + timedelta(minutes=offset) for offset in range(0, (end - start) // timedelta(minutes=1), minutes)]


def store_lifetime_samples(lifetimes, times, scope="projects/lab"):
    """Writes one file per day to data/snapshots under the working directory."""
    samples.store_samples(
        times, lambda time: [lifetime.record for lifetime in lifetimes if lifetime.start <= time < lifetime.end], scope
    )
