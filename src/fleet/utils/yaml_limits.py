"""YAML loading with limits on nesting depth and alias expansion."""

from collections.abc import Iterator
from typing import IO, Any

import yaml

from fleet.errors import UnreadableFileError
from fleet.utils.redaction import redact_parser_error

MAX_YAML_DEPTH = 100
MAX_YAML_VALUES = 1_000_000


def load_yaml_documents(source: bytes | IO[bytes]) -> Iterator[Any]:
    try:
        _validate_yaml_limits(source)
        if not isinstance(source, bytes):
            source.seek(0)
        yield from yaml.load_all(source, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UnreadableFileError(f"line {line}: not valid YAML ({redact_parser_error(error.problem)})") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UnreadableFileError(f"not valid YAML ({redact_parser_error(error)})") from error


def _validate_yaml_limits(source: bytes | IO[bytes]) -> None:
    # The C loader has no recursion limit, and merge keys copy the contents of their aliases.
    value_count = 0
    open_nodes: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(source, yaml.CSafeLoader):
        if isinstance(event, yaml.ScalarEvent):
            value_count += 1
            continue
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, value_count))
            value_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_at_start = open_nodes.pop()
            sizes[anchor] = value_count - count_at_start
        elif isinstance(event, yaml.AliasEvent):
            value_count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.DocumentStartEvent):
            value_count = 0
        if len(open_nodes) > MAX_YAML_DEPTH:
            raise UnreadableFileError(f"nested deeper than the limit of {MAX_YAML_DEPTH} levels")
        if value_count > MAX_YAML_VALUES:
            limit = f"{MAX_YAML_VALUES:,} values"
            raise UnreadableFileError(f"a document is past the limit of {limit}, counting YAML aliases")
