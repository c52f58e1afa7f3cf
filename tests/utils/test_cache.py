"""Disk cache expiry and pruning."""

import os
import time
from pathlib import Path

import pytest

from fleet.utils.cache import DiskCache, prune_cache

HASH = "0123456789abcdef"
SECONDS_PER_DAY = 86_400


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def create_aged_file(path, age_days):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    for entry in (path, path.parent):
        os.utime(entry, (time.time() - age_days * SECONDS_PER_DAY,) * 2)


def write_cache_entries(namespace, **entries):
    disk_cache = DiskCache(namespace, "repository")
    disk_cache.update(entries)
    disk_cache.save_entries()


@pytest.mark.parametrize(
    ("name", "age_days", "is_retained"),
    [
        (f"{HASH}/steps.json.gz", 59, True),
        (f"{HASH}/steps.json.gz", 61, False),
        (f"{HASH}/.steps.json.gz.0a1b2c3d.tmp", 61, False),
        (f"bucket-fleet.example/{HASH}.gz", 61, False),
        (f"demo-{HASH}/checksum", 6, True),
        (f"demo-{HASH}/checksum", 8, False),
        (".demo-k3_9xq1z/checksum", 8, False),
        (f"{HASH}/notes.txt", 900, True),
        ("demo-slides/talk.json.gz", 900, True),
        ("bucket-list/places.gz", 900, True),
    ],
)
def test_pruning_removes_only_expired_cache_files(cache_directory, name, age_days, is_retained):
    create_aged_file(cache_directory / name, age_days)
    DiskCache("steps", "another repository")
    assert (cache_directory / name).exists() == (cache_directory / name).parent.exists() == is_retained


def test_pruning_does_not_follow_symlinks(cache_directory):
    create_aged_file(Path("elsewhere/steps.json.gz"), 900)
    cache_directory.mkdir()
    (cache_directory / HASH).symlink_to(Path("elsewhere").absolute())
    prune_cache(cache_directory)
    assert Path("elsewhere/steps.json.gz").exists()


def test_read_resets_cache_file_ttl(cache_directory):
    write_cache_entries("read", a=1)
    write_cache_entries("unread", a=1)
    for file in cache_directory.rglob("*.gz"):
        create_aged_file(file, 61)
    assert DiskCache("read", "repository") == {"a": 1}
    prune_cache(cache_directory)
    assert [file.name for file in cache_directory.rglob("*.gz")] == ["read.json.gz"]


def test_cache_tolerates_concurrent_file_removal(cache_directory):
    write_cache_entries("steps", a=1)
    disk_cache = DiskCache("steps", "repository")
    [file] = cache_directory.rglob("*.gz")
    create_aged_file(file, 61)
    prune_cache(cache_directory)
    disk_cache["b"] = 2
    disk_cache.save_entries()
    assert disk_cache == {"a": 1, "b": 2}
    assert DiskCache("steps", "repository").items() <= disk_cache.items()


def test_cache_size_is_bounded_under_weekly_updates(cache_directory, monkeypatch):
    start = time.time()
    sizes = []
    for week in range(60):
        monkeypatch.setattr(time, "time", lambda week=week: start + week * 7 * SECONDS_PER_DAY)
        write_cache_entries("uses", **{f"version {week}": []})
        sizes.append(len(DiskCache("uses", "repository")))
    assert sizes == [*range(1, 27), *range(1, 27), *range(1, 9)]


def test_reload_adds_entries_of_another_process():
    write_cache_entries("steps", first=1)
    disk_cache = DiskCache("steps", "repository")
    write_cache_entries("steps", second=2)
    disk_cache.load_entries()
    assert disk_cache == {"first": 1, "second": 2}
