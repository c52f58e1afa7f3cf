"""File locks, atomic writes of one file or of several, and lookup of packaged data files."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
lazy import fcntl

from fleet.errors import FleetError


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive flock on `directory`. This is a no-op on Windows, which cannot lock directories."""
    if os.name != "posix":
        yield
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        # Some network file systems do not support flock.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def write_file_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Write through a temporary file and a rename, so that readers never see a partial file. `durable` adds fsync."""
    temporary_path = path.with_name(f".{path.name}.{token_hex(4)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as stream:
                stream.write(data)
                if durable:
                    stream.flush()
                    os.fsync(stream.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise FleetError(f"Cannot write {path}: {error.strerror}.") from error


def find_bundled_resource(name: str) -> Path:
    """Return the path of the bundled resource `name`: inside the package in a wheel, next to `src/` in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).exists() else package.parents[1] / name


class FileTransaction:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._staging = directory / ".replacing"
        self._new, self._old = self._staging / "new", self._staging / "old"
        # The journal lists the new files, and exists only while the transaction is uncommitted.
        self._journal = self._staging / "journal.json"

    def write_files(self, files: Mapping[str, bytes], outdated: Sequence[str] = ()) -> None:
        """Move `files` into the directory. `outdated` files are backed up too, and the caller rewrites them."""
        for name in (*files, *outdated):
            if (self._directory / name).is_dir():
                raise FleetError(f"Cannot write {self._directory / name}: it is a folder.")
        for name, content in files.items():
            write_file_atomically(self._new / name, content)
        self._old.mkdir()
        write_file_atomically(self._journal, json.dumps(list(files)).encode())
        for name in (*outdated, *files):
            with suppress(FileNotFoundError):
                (self._directory / name).replace(self._old / name)
        for name in files:
            (self._new / name).replace(self._directory / name)

    def commit(self) -> None:
        self._journal.unlink(missing_ok=True)

    def rollback(self) -> None:
        """Restore the old files unless committed, and delete the staging directory. Safe to interrupt and repeat."""
        if self._journal.exists():
            for name in json.loads(self._journal.read_bytes()):
                was_moved = not (self._new / name).exists()
                if was_moved and (self._directory / name).exists():
                    (self._directory / name).replace(self._new / name)
            for path in list(self._old.iterdir()):
                path.replace(self._directory / path.name)
            self._journal.unlink()
        shutil.rmtree(self._staging, ignore_errors=True)


@contextmanager
def open_file_transaction(directory: Path) -> Iterator[FileTransaction]:
    """Lock `directory` and yield a transaction, which is committed unless the block raises."""
    transaction = FileTransaction(directory)
    directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(directory):
        transaction.rollback()
        try:
            yield transaction
            transaction.commit()
        finally:
            transaction.rollback()
