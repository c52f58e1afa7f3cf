"""Atomic replacement of multiple output files."""

import os
import signal
from itertools import count
from pathlib import Path

import pytest

from fleet.errors import FleetError
from fleet.utils.files import open_file_transaction

OUTPUT_DIRECTORY = Path("out")
OLD_FILES = {"a.html": b"old", "a.json": b"old"}
NEW_FILES = {"a.html": b"new", "a.json": b"new", "a.md": b"new"}


def read_output_files():
    return {path.name: path.read_bytes() for path in OUTPUT_DIRECTORY.iterdir() if path.is_file()}


def replace_files(files):
    with open_file_transaction(OUTPUT_DIRECTORY) as transaction:
        transaction.write_files(files)


def interrupt_rename(patch, rename_index, interrupt):
    calls, rename = count(), os.replace
    patch.setattr(os, "replace", lambda *paths: interrupt() if next(calls) == rename_index else rename(*paths))


def raise_disk_full():
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize("rename_index", range(10))
def test_failure_at_any_rename_rolls_back(rename_index, monkeypatch):
    replace_files(OLD_FILES)
    interrupt_rename(monkeypatch, rename_index, raise_disk_full)
    with pytest.raises((OSError, FleetError), match="No space left"):
        replace_files(NEW_FILES)
    assert read_output_files() == OLD_FILES
    assert sorted(path.name for path in OUTPUT_DIRECTORY.iterdir()) == sorted(OLD_FILES)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("rename_index", range(10))
def test_kill_at_any_rename_is_rolled_back_by_next_transaction(rename_index, monkeypatch):
    replace_files(OLD_FILES)
    child = os.fork()
    if not child:
        try:
            interrupt_rename(monkeypatch, rename_index, lambda: os.kill(os.getpid(), signal.SIGKILL))
            replace_files(NEW_FILES)
        finally:
            os._exit(0)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
    assert len(set(read_output_files().values())) <= 1
    with open_file_transaction(OUTPUT_DIRECTORY):
        assert read_output_files() == OLD_FILES
    replace_files(NEW_FILES)
    assert read_output_files() == NEW_FILES


def test_directory_at_destination_aborts_transaction():
    replace_files(OLD_FILES)
    (OUTPUT_DIRECTORY / "a.md/mine").mkdir(parents=True)
    with pytest.raises(FleetError, match="it is a folder"):
        replace_files(NEW_FILES)
    assert read_output_files() == OLD_FILES
    assert (OUTPUT_DIRECTORY / "a.md/mine").is_dir()
