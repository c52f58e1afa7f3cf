"""The report's URL fragments and MIME types. This package holds the browser assets, and does not import pandas."""

from enum import StrEnum

PLOTLY = "application/vnd.plotly.v1+json"
SUMMARY = "application/vnd.fleet.summary+json"
DETAILS = "application/vnd.fleet.details+json"
WARNING = "application/vnd.fleet.warning+json"
BLOCKS = "application/vnd.fleet.blocks+json"
"""The metadata key of fleet's own HTML outputs. The HTML ends with `assets_length` characters of style and script."""

ANSWER_TONES = {"yes": "done", "no": "regressed", "unknown": "ready"}


class RouteKind(StrEnum):
    OWNER = "owner"
    STAGE = "stage"
    FILE = "file"
    CLUSTER = "cluster"
    COMMIT = "commit"
    API = "api"


def build_route(kind: RouteKind | str, name: str) -> str:
    return f"{kind}/{name}"


def build_file_route(repo: str | None, path: str) -> str:
    """Build a file's route. It includes `repo`, so that adding a repository does not change it."""
    return build_route(RouteKind.FILE, f"{repo}/{path}")
