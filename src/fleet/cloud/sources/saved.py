"""Streaming readers for saved JSON, JSON Lines, YAML and CSV files, and their conversion to one snapshot."""

import csv
import io
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from stat import S_ISREG
from typing import IO, Any, NamedTuple

from fleet.cloud import assets
from fleet.cloud.assets import INSTANCE, NODE, QUEUED_RESOURCE, Asset, filter_by_asset_type, parse_timestamp
from fleet.cloud.snapshots import Coverage, ListedZone, Snapshot, build_snapshot
from fleet.cloud.sources import records
from fleet.cloud.sources.records import MALFORMED_RECORD_ERRORS, NODE_STATES, CsvRow, convert_record, parse_page
from fleet.cloud.store import CloudStorage
from fleet.config.values import BucketAddress, Location
from fleet.errors import FleetError, UnreadableFileError
from fleet.utils.formatting import format_list, track_progress
from fleet.utils.yaml_limits import load_yaml_documents

MAX_FILE_BYTES = 16 << 30
MAX_RECORD_CHARACTERS = 64 << 20
_FORMAT_DETECTION_BYTES = 1 << 16
_MAX_CHARACTER_BYTES = 4
_JSON_CHUNK_SIZE = 1 << 20
_NON_WHITESPACE = re.compile(r"[^\s\ufeff]")  # Concatenated files have a byte-order mark at each boundary.
# For a number, keyword or escape split by the buffer's end, the decoder reports the token's start offset.
_MAX_TOKEN_LENGTH = 20

_NAME_HEADER_PATTERN = re.compile(r"""(?im)^(?:[^\n:]*?(?P<before>[,;\t]))? *"?name"? *(?P<after>[,;\t]|\r?$)""")
_HEADER_SEARCH_LENGTH = 2000
_MAX_HEADER_COLUMNS = 50
_MAX_COMPARED_ROWS = 1000
_KNOWN_CELL_VALUES = (*NODE_STATES.values(), "RUNNING", "SUSPENDED", NODE, INSTANCE)
_PATH_OR_PUNCTUATION = re.compile(r".*\.|[\W_]")  # `Asset type`, `asset_type` and `resource.assetType` are one field.
_METADATA_FIELDS = ("name", "assetType", "selfLink", "location", "project", "ancestors", "updateTime")
_CONTENT_FIELDS = ("state", "status", "labels", "acceleratorType", "machineType", "createTime")
_FIELD_BY_HEADER = {field.lower(): field for field in (*_METADATA_FIELDS, *_CONTENT_FIELDS)}
MAX_READ_TIME_SKEW = timedelta(hours=1)
ALL_ZONES = "all"

_ZONAL_ASSET_TYPES = {NODE, QUEUED_RESOURCE}


class RecordPosition(NamedTuple):
    number: int
    is_yaml: bool = False

    def __str__(self) -> str:
        return f"{'YAML document' if self.is_yaml else 'line'} {self.number}"


type RawRecord = tuple[RecordPosition, Any]  # A position and its parsed value, which is not yet validated.


class JsonStream:
    """Streams top-level values and top-level array items, which covers arrays, API pages and JSON Lines."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._decode = json.JSONDecoder().raw_decode
        self._buffer, self._position, self._line = "", 0, 1

    def read_records(self) -> Iterator[RawRecord]:
        while character := self._peek_character():
            if character == "[":
                yield from self._read_array()
            else:
                yield self._read_value()

    def _read_array(self) -> Iterator[RawRecord]:
        self._position += 1
        while self._peek_character() != "]":
            yield self._read_value()
            separator = self._peek_character()
            if separator == ",":
                self._position += 1
            elif separator != "]":
                raise UnreadableFileError(f"line {self._line}: the JSON is cut off, or lacks a comma")
        self._position += 1

    def _read_value(self) -> RawRecord:
        while True:
            try:
                value, end = self._decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                self._handle_decode_error(error)
            except RecursionError as error:
                raise UnreadableFileError(f"line {self._line}: nested deeper than the limit") from error
            else:
                position = RecordPosition(self._line)
                self._advance_position(end)
                return position, value

    def _handle_decode_error(self, error: json.JSONDecodeError) -> None:
        """Extend the buffer if `error` may be due to an incomplete value; otherwise raise."""
        line = self._line + self._buffer.count("\n", self._position, error.pos)
        if len(self._buffer) - self._position > MAX_RECORD_CHARACTERS:
            limit = MAX_RECORD_CHARACTERS >> 20
            raise UnreadableFileError(f"line {line}: one record is past the limit of {limit} MiB") from error
        # JSONDecodeError has no error code, so `msg` is the only way to identify an unterminated string.
        if error.pos <= len(self._buffer) - _MAX_TOKEN_LENGTH and not error.msg.startswith("Unterminated string"):
            raise UnreadableFileError(f"line {line}: not valid JSON ({error.msg})") from error
        if not self._fill_buffer():
            raise UnreadableFileError(f"line {line}: the JSON is cut off, or ends wrongly") from error

    def _peek_character(self) -> str:
        """Skip whitespace and return the next character without consuming it, or an empty string at end of file."""
        while not (match := _NON_WHITESPACE.search(self._buffer, self._position)):
            self._advance_position(len(self._buffer))
            if not self._fill_buffer():
                return ""
        self._advance_position(match.start())
        return match[0]

    def _advance_position(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _fill_buffer(self) -> bool:
        unread = self._buffer[self._position :]
        # Doubling the buffer keeps decoding time linear in the record's length.
        chunk = self._stream.read(max(_JSON_CHUNK_SIZE, len(unread)))
        self._buffer, self._position = unread + chunk, 0
        return bool(chunk)


def read_csv(stream: IO[str], delimiter: str) -> Iterator[RawRecord]:
    last_line = ""
    lines = (last_line := line for line in stream)
    rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    fields: list[str | None] = []
    last_cells: deque[str] = deque(maxlen=_MAX_COMPARED_ROWS)
    try:
        for row in rows:
            cells, position = [cell.strip() for cell in row], RecordPosition(rows.line_num)
            is_unterminated = not last_line.endswith(("\n", "\r", '"'))
            # Any row can be a header, because concatenated listings each have their own.
            headers = (_PATH_OR_PUNCTUATION.sub("", cell.lower()) for cell in cells[:_MAX_HEADER_COLUMNS])
            header_fields = list(map(_FIELD_BY_HEADER.get, headers))
            if "name" in header_fields:
                if is_unterminated:
                    raise UnreadableFileError(f"{position}: the file ends in its headings, so it may be cut off")
                fields = header_fields
            elif fields and any(cells):
                csv_row = _build_csv_row(fields, cells, position)
                if is_unterminated:
                    # The last cell is complete if it is a known or earlier value, and not a prefix of another.
                    matches = {value for value in (*last_cells, *_KNOWN_CELL_VALUES) if value.startswith(cells[-1])}
                    csv_row.may_be_truncated = matches != {cells[-1]}
                last_cells.append(cells[-1])
                yield position, csv_row
    except csv.Error as error:
        raise UnreadableFileError(f"line {rows.line_num}: not valid CSV ({error})") from error


def _build_csv_row(fields: list[str | None], cells: list[str], position: RecordPosition) -> CsvRow:
    if len(cells) < len(fields) or any(cells[len(fields) :]):
        counts = f"{len(cells)} fields under {len(fields)} headings"
        raise UnreadableFileError(f"{position}: {counts}, so the row is cut off or badly quoted")
    # Of duplicate headers the first takes precedence: `name` precedes `resource.data.name`.
    return CsvRow({field: cells[fields.index(field)] for field in fields if field})


class SavedFile(NamedTuple):
    location: Location
    size: int
    open_stream: Callable[[], AbstractContextManager[IO[bytes]]]

    def __str__(self) -> str:
        return str(self.location)


def list_saved_files(location: Location) -> list[SavedFile]:
    """List the file at `location`, or all non-hidden files under it, such as an export's shards."""
    if isinstance(location, BucketAddress):
        files = _list_bucket_files(location)
    elif location.is_dir():
        paths = (path for path in sorted(location.rglob("*")) if path.is_file())
        visible = (path for path in paths if not any(part[0] == "." for part in path.relative_to(location).parts))
        files = list(map(_stat_saved_file, visible))
    else:
        files = [_stat_saved_file(location)]
    if not files:
        raise FleetError(f"The directory {location} holds no files.")
    return files


def _list_bucket_files(address: BucketAddress) -> list[SavedFile]:
    storage = CloudStorage()
    if single := address.key and storage.find_object(address):
        objects = [single]
    else:
        objects = [stored for stored in storage.list_objects(address) if not stored.address.name.startswith(".")]
    return [SavedFile(stored.address, stored.size, partial(storage.open_object, stored)) for stored in objects]


def _stat_saved_file(file: Path) -> SavedFile:
    with translate_file_errors(file):
        status = file.stat()
    if not S_ISREG(status.st_mode):
        raise FleetError(f"{file}: not a plain file: save the listing first.")
    return SavedFile(file, status.st_size, lambda: file.open("rb"))


@contextmanager
def translate_file_errors(file: SavedFile | Path, position: RecordPosition | None = None) -> Iterator[None]:
    """Raise `FleetError` with the names of `file` and `position`. The format readers include their own positions."""
    try:
        yield
    except OSError as error:
        raise FleetError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeError as error:
        raise FleetError(f"{file} is not UTF-8 or UTF-16 text.") from error
    except (UnreadableFileError, *MALFORMED_RECORD_ERRORS) as error:
        is_described = isinstance(error, UnreadableFileError)
        problem = error if is_described else f"a field is missing or malformed ({error!s:.100})"
        raise FleetError(f"{file}: {position}: {problem}." if position else f"{file}: {problem}.") from error


def read_records(file: SavedFile, *, require_final_newline: bool = False) -> Iterator[RawRecord]:
    if file.size > MAX_FILE_BYTES:
        raise UnreadableFileError(f"larger than the limit of {MAX_FILE_BYTES >> 30} GiB: export fewer asset types")
    with file.open_stream() as binary:
        head = binary.read(_FORMAT_DETECTION_BYTES)
        binary.seek(0)
        encoding = json.detect_encoding(head)
        prefix = head.decode(encoding, errors="ignore").lstrip()
        text = io.TextIOWrapper(binary, encoding, newline="")
        if not prefix or prefix.startswith(("[", "{")):
            yield from JsonStream(text).read_records()
        elif header := _NAME_HEADER_PATTERN.search(prefix[:_HEADER_SEARCH_LENGTH]):
            # The delimiter is the character next to the `name` header.
            yield from read_csv(text, header["before"] or header["after"].strip("\r") or ",")
        else:
            if require_final_newline:
                _validate_final_newline(binary, file.size)
            for number, document in enumerate(load_yaml_documents(binary), 1):
                values = document if isinstance(document, list) else [document]
                yield from ((RecordPosition(number, is_yaml=True), value) for value in values if value is not None)


def _validate_final_newline(binary: IO[bytes], size: int) -> None:
    """Raise if the final newline is missing: YAML has no closing delimiter or field count to detect truncation."""
    binary.seek(max(0, size - _MAX_CHARACTER_BYTES))
    suffix = binary.read()
    binary.seek(0)
    # In UTF-16LE, a NUL byte follows the newline byte.
    if not suffix.rstrip(b"\0 ").endswith(b"\n"):
        raise UnreadableFileError("its last line has no newline, so the file may be cut off")


class SavedListing:
    def __init__(self, locations: Sequence[Location], *, complete: bool = False) -> None:
        self._complete = complete
        self._read_times: dict[datetime, SavedFile] = {}
        self._file_with_next_page: SavedFile | None = None
        self._has_last_page = False
        self._zones_by_type: defaultdict[str, set[str]] = defaultdict(set)
        """Per asset type, the zones that were listed individually."""
        self._all_zone_types: set[str] = set()
        self.truncated_file: Location | None = None
        """A file whose last field may be truncated, which makes the listing incomplete."""

        files = [file for location in locations for file in list_saved_files(location)]
        self._file_count = len(files)
        self._empty_files: list[SavedFile] = []
        """Files with no records and no read time, whose source command is therefore unknown."""
        listed = (asset for file in files for asset in self._read_file(file))
        try:
            self.assets = assets.build_asset_table(track_progress(listed, "Reading assets"))
        except UnicodeEncodeError as error:
            raise FleetError(f"{format_list(map(str, files))}: {error.object!r:.80} is not valid text.") from error

        if not self.assets.num_rows and not any(file.size for file in files):
            hint = "With --format=json, nothing is `[]`."
            raise FleetError(f"{files[0]} is empty, as a failed command leaves it. {hint}")
        if complete and self._file_with_next_page and not self._has_last_page:
            raise FleetError(f"{self._file_with_next_page} has a next page, so it is not complete. Give every page.")

    @property
    def read_time(self) -> datetime | None:
        """The earliest `readTime` in the files, or None. Resource update times are not read times."""
        if not self._read_times:
            return None
        first, last = min(self._read_times), max(self._read_times)
        if last - first > MAX_READ_TIME_SKEW:
            earliest, latest = (f"{time:%Y-%m-%d %H:%M} ({self._read_times[time]})" for time in (first, last))
            raise FleetError(f"These were read at {earliest} and at {latest}. Store each reading as its own snapshot.")
        return first

    def build_snapshot(
        self, time: datetime, scopes: Iterable[str] = (), covers: Iterable[str] = (), zones: Collection[str] = ()
    ) -> Snapshot:
        if self._all_zone_types and not (self._zones_by_type or self._empty_files):  # Only Asset Inventory records.
            covers = assets.list_exported_types(covers, time)
        types = tuple(sorted({*self.assets["type"].unique().to_pylist(), *covers}))
        zonal_types = _ZONAL_ASSET_TYPES.intersection(types) - self._all_zone_types
        is_inventory_listing = self._file_count == 1 and not _ZONAL_ASSET_TYPES.issuperset(types)
        # `[]` can mean one empty zone (`tpu-vm list`) or an empty project.
        is_ambiguous = self._empty_files and zonal_types and not self._zones_by_type and not is_inventory_listing
        if self._complete and not zones and is_ambiguous:
            raise FleetError(
                f"{self._empty_files[0]} lists nothing, so it does not show where it looked. For a `tpu-vm list`, "
                f"name its zone with --zone. If every zone was listed, as `gcloud asset` does, add --zone {ALL_ZONES}."
            )
        listed = tuple(ListedZone(name, zone) for name in types for zone in self._get_listed_zones(name, zones))
        is_complete = self._complete and not self.truncated_file
        return build_snapshot(Coverage(time, tuple(sorted(scopes)), types, is_complete, listed), self.assets)

    def _get_listed_zones(self, asset_type: str, named_zones: Collection[str]) -> list[str]:
        """Return the zones in which `asset_type` was listed. An empty list means all zones."""
        if ALL_ZONES in named_zones:
            return []
        if named_zones:
            rows = filter_by_asset_type(self.assets, [asset_type])
            return sorted({*named_zones, *rows["location"].unique().to_pylist()})
        if asset_type in self._all_zone_types:
            return []
        if zones := self._zones_by_type[asset_type]:
            if self._complete:
                self._validate_same_zones(asset_type)
            return sorted(zones)
        # A type without records is assumed to be listed in the same zones as the other types of its service.
        service = asset_type.partition("/")[0]
        related = (zones for name, zones in self._zones_by_type.items() if name.startswith(service))
        return sorted(set[str]().union(*related))

    def _validate_same_zones(self, asset_type: str) -> None:
        """Raise if projects have different zones, because a snapshot's zone coverage applies to all its projects."""
        rows = filter_by_asset_type(self.assets, [asset_type])
        project_zones = set(zip(rows["project"].to_pylist(), rows["location"].to_pylist(), strict=True))
        if len(project_zones) < len(rows["project"].unique()) * len(rows["location"].unique()):
            raise FleetError(
                "These lists show different zones of different projects. Store each project's on its own; "
                "or, if the same zones were listed in each, name them with --zone."
            )

    def _read_file(self, file: SavedFile) -> Iterator[Asset]:
        position = stateless_position = None
        has_records = has_node_state = False
        with translate_file_errors(file):
            for position, value in read_records(file, require_final_newline=self._complete):
                if self._complete and isinstance(value, CsvRow) and value.may_be_truncated:
                    self.truncated_file = file.location
                with translate_file_errors(file, position):
                    for record in self._extract_records(value, file):
                        has_records = True
                        asset = convert_record(record)
                        if records.TPU_API_NAME.match(record["name"]):  # The TPU API lists one zone per call.
                            self._zones_by_type[asset.type].add(asset.location)
                        else:
                            self._all_zone_types.add(asset.type)
                        if asset.type == NODE and not asset.truncated:
                            has_node_state |= bool(asset.state)
                            stateless_position = stateless_position if asset.state else position
                        yield asset
        if file.size and not has_records and file not in self._read_times.values():
            self._empty_files.append(file)
        # A missing state means STATE_UNSPECIFIED, unless all nodes lack one or the node ends a YAML file.
        ends_yaml_file = stateless_position == position and position and position.is_yaml
        if stateless_position and (ends_yaml_file or not has_node_state):
            raise FleetError(
                f"{file}: {stateless_position}: a TPU node has no state. The file is cut off, or lacks resource "
                "content: add --content-type=resource, or keep `state` and `labels` in --read-mask and --format."
            )

    def _extract_records(self, value: Any, file: SavedFile) -> list[Any]:
        """Return the records of an API page, or `[value]` if it is a single record."""
        if not isinstance(value, dict):
            return [value]
        if time := parse_timestamp(value.get("readTime") or value.get("read_time")):
            self._read_times[time] = file
        if (items := parse_page(value)) is None:
            return [value]
        if self._complete and value.get("unreachable"):
            raise UnreadableFileError(f"it is not complete: {value['unreachable']!s:.100} could not be reached")
        if value.get("nextPageToken") or value.get("next_page_token"):
            self._file_with_next_page = file
        else:
            self._has_last_page = True
        return items
