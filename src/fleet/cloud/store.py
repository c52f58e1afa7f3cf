"""Snapshot stores in a local directory or a Cloud Storage bucket."""

import gzip
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, Literal, NamedTuple

import pyarrow as pa
from pyarrow import fs

from fleet.config.values import BucketAddress, Location
from fleet.errors import LOGIN_HINT, FleetError
from fleet.utils.cache import compute_hash, get_cache_path
from fleet.utils.files import write_file_atomically
from fleet.utils.formatting import track_progress

STORAGE_EMULATOR_VARIABLE = "FLEET_STORAGE_EMULATOR_HOST"

_RETRY_TIMEOUT = timedelta(seconds=70)
_EMULATOR_TIMEOUT = timedelta(seconds=1)
_MAX_BUFFER_BYTES = 64 << 20
_MAX_DOWNLOAD_WORKERS = 16


class StoreEntry(NamedTuple):
    name: str  # The `/`-separated path within the store.
    cache_key: str  # A cache key that changes whenever the file's content may have changed.


type SnapshotStore = LocalStore | BucketStore
"""Both have the same methods. Every failure raises `FleetError`, so an unlistable store never appears empty."""


@dataclass(frozen=True)
class LocalStore:
    root: Path

    def list_entries(self, suffix: str) -> list[StoreEntry]:
        """List the files ending in `suffix`, recursively and sorted. Hidden files are temporary, and are skipped."""
        if self.root.is_file():
            hint = "--data-dir is the directory of snapshots; --inventory reads one listing."
            raise FleetError(f"{self.root} is a file. {hint}")
        files = sorted(file for file in self.root.rglob(f"*{suffix}") if not file.name.startswith("."))
        return [StoreEntry(file.relative_to(self.root).as_posix(), _get_file_cache_key(file)) for file in files]

    def read_bytes(self, name: str) -> bytes:
        with _translate_read_errors(self.root / name):
            return (self.root / name).read_bytes()

    def write_if_absent(self, name: str, data: bytes) -> bool:
        """Write `data` atomically. Return False without writing if `name` already contains `data`."""
        file = self.root / name
        # Names are content hashes, so a file with different bytes is corrupt and is overwritten.
        if file.is_file() and self.read_bytes(name) == data:
            return False
        write_file_atomically(file, data)
        return True


def _get_file_cache_key(file: Path) -> str:
    with _translate_read_errors(file):
        status = file.stat()
    return f"{file.name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@contextmanager
def _translate_read_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FleetError(f"Cannot read the snapshot {file}: {error.strerror}.") from error


class StoredObject(NamedTuple):
    address: BucketAddress
    size: int
    mtime_ns: int


class CloudStorage:
    def __init__(self) -> None:
        options: dict[str, Any] = {"retry_time_limit": _RETRY_TIMEOUT}
        if host := os.environ.get(STORAGE_EMULATOR_VARIABLE):
            options.update(anonymous=True, scheme="http", endpoint_override=host, retry_time_limit=_EMULATOR_TIMEOUT)
        self._filesystem = fs.GcsFileSystem(**options)

    def list_objects(self, prefix: BucketAddress) -> list[StoredObject]:
        """List the objects under `prefix`. A missing prefix gives an empty list; a missing bucket raises."""
        with _translate_storage_errors("list", prefix):
            try:
                infos = self._filesystem.get_file_info(fs.FileSelector(prefix.path, recursive=True))
            except PermissionError:
                # After an empty listing pyarrow reads the bucket's metadata, which objectViewer does not allow.
                selector = fs.FileSelector(prefix.path, allow_not_found=True, recursive=True)
                infos = self._filesystem.get_file_info(selector)
            except OSError as error:
                # A missing prefix and a failed connection are both OSError without errno, so only the text differs.
                if error.errno or "google::cloud::Status" in str(error):
                    raise
                return []
        return sorted(_convert_file_info(info) for info in infos if info.is_file)

    def find_object(self, address: BucketAddress) -> StoredObject | None:
        with _translate_storage_errors("read", address):
            info = self._filesystem.get_file_info(address.path)
        return _convert_file_info(info) if info.is_file else None

    def download_object(self, stored: StoredObject) -> bytes:
        with self.open_object(stored) as stream:
            return stream.read()

    @contextmanager
    def open_object(self, stored: StoredObject) -> Iterator[IO[bytes]]:
        """Download `stored` to a seekable temporary file. pyarrow reports a short download as the end of the file."""
        with SpooledTemporaryFile(_MAX_BUFFER_BYTES) as file:
            with _translate_storage_errors("read", stored.address):
                shutil.copyfileobj(self._filesystem.open_input_stream(stored.address.path, compression=None), file)
                if file.tell() != stored.size:
                    raise OSError(f"{file.tell():,} of {stored.size:,} bytes arrived")
            file.seek(0)
            yield file

    def upload_object(self, address: BucketAddress, data: bytes) -> None:
        """Write `data` to `address`. The object becomes visible only when the upload stream is closed."""

        def write_object() -> None:
            with self._filesystem.open_output_stream(address.path, compression=None) as stream:
                stream.write(data)

        # KeyboardInterrupt is raised only in the main thread, where it could close the stream as an empty object.
        with _translate_storage_errors("write", address), ThreadPoolExecutor(1) as thread:
            thread.submit(write_object).result()


def _convert_file_info(info: Any) -> StoredObject:
    bucket, _, key = info.path.partition("/")
    return StoredObject(BucketAddress(bucket, key), info.size, info.mtime_ns or 0)


@contextmanager
def _translate_storage_errors(verb: Literal["list", "read", "write"], address: BucketAddress) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        role = "roles/storage.objectCreator" if verb == "write" else "roles/storage.objectViewer"
        message, bucket = str(error), address.bucket
        if isinstance(error, FileNotFoundError):
            cause = f"it was not found. Check that the bucket {bucket} exists, and that you have {role} on it."
        # pyarrow raises PermissionError for both HTTP 401 and 403, and has no error type for missing credentials.
        elif isinstance(error, PermissionError) and "UNAUTHENTICATED" not in message:
            cause = f"permission denied. Grant {role} on the bucket {bucket}."
        elif isinstance(error, PermissionError) or re.search("credentials|access token", message.lower()):
            cause = f"Google's credentials are missing, or were refused. {LOGIN_HINT} The account needs {role}."
        else:
            cause = f"the connection failed ({message.splitlines()[0][:200]}). Try again; it needs {role}."
        raise FleetError(f"Cannot {verb} {address}: {cause}") from error


class BucketStore:
    def __init__(self, root: BucketAddress) -> None:
        self.root = root
        self._storage = CloudStorage()
        self._objects_by_name: dict[str, StoredObject] = {}
        self._has_prefetched = False

    def list_entries(self, suffix: str) -> list[StoreEntry]:
        for stored in self._storage.list_objects(self.root):
            name = stored.address.key.removeprefix(self.root.key).lstrip("/")
            if name.endswith(suffix) and not stored.address.name.startswith("."):
                self._objects_by_name[name] = stored
                _get_cache_path(stored)  # Marks the cached copy as used.
        objects = [(name, stored) for name, stored in self._objects_by_name.items() if name.endswith(suffix)]
        return [StoreEntry(name, f"{stored.address.name} {stored.size} {stored.mtime_ns}") for name, stored in objects]

    def read_bytes(self, name: str) -> bytes:
        stored = self._objects_by_name.get(name) or self._storage.find_object(self.root / name)
        if not stored:
            raise FleetError(f"Cannot read {self.root / name}: it is not in the bucket.")
        if not _get_cache_path(stored).exists() and not self._has_prefetched:
            # Download all uncached objects concurrently: downloads are I/O-bound, and all are about to be read.
            self._has_prefetched = True
            new = [other for other in self._objects_by_name.values() if not _get_cache_path(other).exists()]
            with ThreadPoolExecutor(_MAX_DOWNLOAD_WORKERS) as threads:
                for _ in track_progress(threads.map(self._download_to_cache, new), "Downloading snapshots", len(new)):
                    pass
        # A corrupt cached copy fails gzip's checksum and is downloaded again.
        with suppress(OSError, EOFError, zlib.error):
            if len(data := gzip.decompress(_get_cache_path(stored).read_bytes())) == stored.size:
                return data
        return self._download_to_cache(stored)

    def write_if_absent(self, name: str, data: bytes) -> bool:
        if self._is_already_stored(name, data):
            return False
        try:
            self._storage.upload_object(self.root / name, data)
        except FleetError:
            # A concurrent writer may have stored the same bytes, and the objectCreator role cannot overwrite objects.
            with suppress(FleetError):
                if self._is_already_stored(name, data):
                    return False
            raise
        return True

    def _is_already_stored(self, name: str, data: bytes) -> bool:
        stored = self._storage.find_object(self.root / name)
        if stored and self._storage.download_object(stored) != data:
            hint = "Delete it, and run this again."
            raise FleetError(f"{stored.address} is damaged, and a snapshot is never replaced. {hint}")
        return stored is not None

    def _download_to_cache(self, stored: StoredObject) -> bytes:
        data = self._storage.download_object(stored)
        with suppress(FleetError):
            write_file_atomically(_get_cache_path(stored), gzip.compress(data, compresslevel=1), durable=False)
        return data


def _get_cache_path(stored: StoredObject) -> Path:
    return get_cache_path(f"bucket-{stored.address.bucket}", f"{compute_hash(stored)}.gz")


def open_store(data_dir: Location) -> SnapshotStore:
    return BucketStore(data_dir) if isinstance(data_dir, BucketAddress) else LocalStore(data_dir)
