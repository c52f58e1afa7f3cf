"""In-memory memoization and the disk cache. A missing or corrupt entry is recomputed, so it never changes a result."""

import gzip
import hashlib
import json
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache, update_wrapper
from itertools import islice
from pathlib import Path
from typing import Any, Self, cast

import platformdirs

from fleet.errors import FleetError
from fleet.utils.files import write_file_atomically
from fleet.utils.reasons import MissingDataError

# Long enough for a monthly report.
_FILE_TTL = timedelta(days=60)
# Each fleet version generates its own demo directory.
_DEMO_TTL = timedelta(days=7)

_DEMO_DIRECTORY_NAME = re.compile(r"demo-[0-9a-f]{16}|\.demo-\w{8}")
_CACHE_DIRECTORY_NAME = re.compile(r"[0-9a-f]{16}|bucket-.+")
_CACHE_FILE_NAME = re.compile(r"\.?(?:[\w-]+\.json|[0-9a-f]{16})\.gz(?:\.[0-9a-f]{8}\.tmp)?")

# Entries have no individual expiry, so each cache file is reset after this interval to drop unused entries.
_CACHE_TTL = timedelta(days=180)


def prune_cache(cache_directory: Path) -> None:
    """Delete expired entries. OSError is ignored, since the cache may be read-only or pruned concurrently."""
    for directory in cache_directory.glob("*/"):
        with suppress(OSError):
            if directory.is_symlink():
                continue
            if _DEMO_DIRECTORY_NAME.fullmatch(directory.name) and _is_older_than(directory, _DEMO_TTL):
                shutil.rmtree(directory)
            elif _CACHE_DIRECTORY_NAME.fullmatch(directory.name):
                files = [file for file in directory.iterdir() if _CACHE_FILE_NAME.fullmatch(file.name)]
                expired = [file for file in files if _is_older_than(file, _FILE_TTL)]
                for file in expired:
                    file.unlink(missing_ok=True)
                if expired:
                    directory.rmdir()  # Raises OSError unless it is empty.


def _is_older_than(path: Path, max_age: timedelta) -> bool:
    return time.time() - path.lstat().st_mtime > max_age.total_seconds()


_prune_cache_once = cache(prune_cache)


class DiskCache(dict[str, Any]):
    """A JSON dictionary on disk for one `namespace` and `source`, invalidated when `cache_key` or the code changes."""

    def __init__(self, namespace: str, source: object, cache_key: object = None) -> None:
        super().__init__()
        self._path = get_cache_path(compute_hash(str(source)), f"{namespace}.json.gz")
        self._version_hash = compute_hash(get_code_version(), cache_key)
        self._created_at = time.time()
        self._saved_count = self._file_size = 0
        _prune_cache_once(get_cache_directory())
        self.load_entries()

    def load_entries(self) -> None:
        """Read the file if another process has changed it, unless there are unsaved entries."""
        expiry_cutoff = time.time() - _CACHE_TTL.total_seconds()
        # The gzip checksum turns any corruption, including a partial append, into a cache miss.
        with suppress(OSError, EOFError, ValueError, zlib.error):
            if len(self) > self._saved_count or self._path.stat().st_size == self._file_size:
                return
            self._file_size = len(data := self._path.read_bytes())
            for version_hash, created_at, entries in map(json.loads, gzip.decompress(data).splitlines()):
                if version_hash == self._version_hash and created_at > expiry_cutoff:
                    self.update(entries)
                    self._created_at, self._saved_count = created_at, len(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.save_entries()

    def save_entries(self) -> None:
        """Append only the unsaved entries, so that the cost is proportional to their size."""
        if len(self) > self._saved_count:
            new_entries = dict(islice(self.items(), self._saved_count, None))
            record = json.dumps([self._version_hash, self._created_at, new_entries]) + "\n"
            data = gzip.compress(record.encode(), compresslevel=1)
            with suppress(FleetError, OSError):
                if self._saved_count:
                    with self._path.open("ab", buffering=0) as stream:
                        self._file_size += stream.write(data)
                else:
                    write_file_atomically(self._path, data, durable=False)
                    self._file_size = len(data)
            self._saved_count = len(self)

    def replace_entries(self, entries: dict[str, Any]) -> None:
        self.clear()
        self.update(entries)
        self._saved_count, self._created_at = 0, time.time()
        self.save_entries()


def get_cache_path(*parts: str) -> Path:
    """Return the path of a cached file or directory, and update its mtime so that it is not pruned."""
    path = get_cache_directory().joinpath(*parts)
    with suppress(OSError):
        os.utime(path)
    return path


def get_cache_directory() -> Path:
    return Path(os.environ.get("FLEET_CACHE_DIR") or platformdirs.user_cache_dir("fleet")).expanduser().absolute()


def compute_hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode(errors="backslashreplace")).hexdigest()[:16]


@cache
def get_code_version() -> str:
    """Return a hash of the package source and Python version, which replaces a manual cache version number."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return compute_hash(sys.version, [zlib.crc32(path.read_bytes()) for path in sources])


class memoize[Owner, Result]:
    """Stores the result or the `MissingDataError` of a one-argument function on that argument."""

    def __init__(self, compute: Callable[[Owner], Result]) -> None:
        self._compute = compute
        self._key = f"{compute.__module__}.{compute.__qualname__}"
        update_wrapper(self, compute)

    def __call__(self, owner: Owner) -> Result:
        attributes = vars(owner)
        if self._key in attributes:
            return cast(Result, attributes[self._key])
        error_key = f"{self._key}.error"
        if error_key in attributes:
            raise MissingDataError(attributes[error_key])
        try:
            result = attributes[self._key] = self._compute(owner)
        except MissingDataError as error:
            attributes[error_key] = error.reason
            raise
        return result


class memoized_property[Result](memoize[Any, Result]):
    """`memoize` as a property. The stored result shadows the descriptor, so later reads are plain attribute reads."""

    def __set_name__(self, owner_type: type, name: str) -> None:
        self._key = name

    def __get__(self, owner: object, owner_type: type | None = None) -> Result:
        return cast(Result, self) if owner is None else self(owner)
