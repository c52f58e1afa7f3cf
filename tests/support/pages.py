"""Reads a report's files as searchable text."""

import base64
import gzip
import re

_GZIP_BASE64 = re.compile(r"H4sI[A-Za-z0-9+/]{20,}=*")
_MIN_LIBRARY_LENGTH = 200_000


def read_report_files(directory):
    """Maps each file name to its text, with gzip payloads decompressed and bundled libraries removed."""
    return {path.name: _GZIP_BASE64.sub(_decompress_match, path.read_text("utf-8")) for path in directory.iterdir()}


def _decompress_match(match):
    text = gzip.decompress(base64.b64decode(match[0])).decode()
    return "" if len(text) > _MIN_LIBRARY_LENGTH else text
