"""Parsers for config values: dates, scopes, names, paths and bucket addresses."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationInfo
from pydantic.functional_validators import AfterValidator, BeforeValidator, PlainValidator

from fleet.utils.paths import compile_path_filter

NotEmpty = Field(min_length=1)

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Days = Annotated[float, Field(gt=0, le=3660, strict=True)]

# Path() collapses `//` to `/`, so a single slash after `gs:` is accepted too.
_BUCKET_ADDRESS_PATTERN = re.compile(r"gs:(?:/+|$)(?P<bucket>[^/]*)/*(?P<key>.*?)/*", re.IGNORECASE | re.DOTALL)
_BUCKET_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]")


class ConfigKeyError(ValueError):
    """A validation error whose message already starts with the full config key."""


class ConfigModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def parse_date(value: object) -> date:
    if isinstance(value, datetime):
        return value.date()
    if isinstance(value, date):
        return value
    # Accept only year-first dates, because 01/02/2026 is ambiguous.
    if match := re.fullmatch(r"\s*((?:19|2\d)\d\d)[-/.](\d\d?)[-/.](\d\d?)\s*", str(value)):
        with suppress(ValueError):
            return date(*map(int, match.groups()))
    raise ValueError(f"`{value}` is not a date such as 2026-04-10")


def parse_scope(value: str) -> str:
    scope = value.strip().strip("/").lower().replace("organisations/", "organizations/")
    scope = scope if "/" in scope else f"projects/{scope}"
    if not re.fullmatch(r"projects/[a-z0-9][a-z0-9.:-]*|(folders|organizations)/\d+", scope):
        raise ValueError(f"`{value}` is not a scope: use projects/ID, folders/NUMBER or organizations/NUMBER")
    return scope


def parse_asset_type(value: str) -> str:
    if not re.fullmatch(r"[a-z0-9.-]+\.[a-z]+/[A-Z]\w*", value):
        raise ValueError(f"`{value}` is not an asset type such as compute.googleapis.com/Instance")
    return value


def parse_dotted_name(value: str) -> str:
    if not all(part.isidentifier() for part in value.split(".")):
        raise ValueError(f"`{value}` is not a dotted Python name such as ray or fray.v1")
    return value


def _validate_word(value: str) -> str:
    parse_dotted_name(value.removesuffix("="))
    return value


def _validate_path_pattern(value: str) -> str:
    if re.search(r"\\[\w.]|\\\*\*|^\.\./", value):
        raise ValueError(f"`{value}` can match nothing: write paths from the repository's root, with forward slashes")
    compile_path_filter([value])
    return value


def _validate_url(value: str) -> str:
    """Accept only http and https URLs, because pages render `value` as a hyperlink."""
    if not re.fullmatch(r"https?://[^\s/]\S*", value, re.IGNORECASE) or not value.isprintable():
        raise ValueError(f"{value!r:.60} is not a web address: start it with https:// or http://")
    return value


def parse_path(path: Path) -> Path:
    """Expand `~` in `path`, and reject URLs."""
    # Path() collapses `://` to `:/`. A single letter before the colon is a Windows drive.
    if address := re.match(r"([A-Za-z][\w+.-]+):(?:[/\\]|$)", str(path)):
        raise ValueError(f"{address[1]}:// addresses are not supported here. Give a path on this machine")
    return path.expanduser() if path.parts[:1] == ("~",) else path


def _get_directory(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("directory", "."))


OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Day = Annotated[date, BeforeValidator(parse_date)]
ConfigDirectory = Annotated[Path, AfterValidator(lambda path, info: _get_directory(info) / parse_path(path))]
Identifier = Annotated[Text, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
Link = Annotated[Text, AfterValidator(_validate_url)]
AssetType = Annotated[Text, AfterValidator(parse_asset_type)]

Texts = Annotated[tuple[Text, ...], OneOrMore]
Identifiers = Annotated[tuple[Identifier, ...], OneOrMore]
DottedNames = Annotated[tuple[Annotated[Text, AfterValidator(parse_dotted_name)], ...], OneOrMore]
Words = Annotated[tuple[Annotated[Text, AfterValidator(_validate_word)], ...], OneOrMore]
Patterns = Annotated[tuple[Annotated[Text, AfterValidator(_validate_path_pattern)], ...], OneOrMore]
Scopes = Annotated[tuple[Annotated[Identifier, AfterValidator(parse_scope)], ...], OneOrMore]


@dataclass(frozen=True, order=True)
class BucketAddress:
    bucket: str
    key: str
    """An object name or prefix, without leading or trailing slashes. It may be empty."""

    def __str__(self) -> str:
        return f"gs://{self.path}"

    def __truediv__(self, name: str) -> BucketAddress:
        return BucketAddress(self.bucket, f"{self.key}/{name}".lstrip("/"))

    @property
    def path(self) -> str:
        """The address in pyarrow's `bucket/key` form."""
        return f"{self.bucket}/{self.key}".rstrip("/")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


Location = Path | BucketAddress


def parse_location(value: object, base_directory: Path) -> Location:
    """Parse a `gs://` address or a path relative to `base_directory`. Other URL schemes raise ValueError."""
    if not isinstance(value, str | os.PathLike | BucketAddress):
        raise ValueError(f"found {value!r:.60}, expected a path in quotes")
    if not (match := _BUCKET_ADDRESS_PATTERN.fullmatch(str(value).strip())):
        return base_directory / parse_path(Path(str(value)))
    url = match[0]
    if not _BUCKET_NAME_PATTERN.fullmatch(match["bucket"]):
        raise ValueError(f"`{url}` has no valid bucket name: write gs://BUCKET/PREFIX, with the bucket in lower case")
    parts = [part for part in match["key"].split("/") if part]
    if {".", ".."} & set(parts) or "*" in match["key"]:
        raise ValueError(f"`{url}`: a bucket has no `.`, `..` or wildcards. Give the prefix, and all below it is read")
    return BucketAddress(match["bucket"], "/".join(parts))


ConfigLocation = Annotated[Location, PlainValidator(lambda value, info: parse_location(value, _get_directory(info)))]
