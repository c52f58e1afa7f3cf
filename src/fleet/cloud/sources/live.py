"""The Cloud Asset Inventory client, with rate limiting and retries."""

import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import grpc
from google.api_core import exceptions
from google.api_core.retry import Retry, if_exception_type
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError
from google.cloud.asset_v1 import AssetServiceClient, ContentType, ListAssetsRequest
from google.protobuf.json_format import MessageToDict

from fleet.cloud.assets import INSTANCE, NODE, QUEUED_RESOURCE, Asset, build_asset_table
from fleet.cloud.snapshots import Coverage, Snapshot, build_snapshot
from fleet.cloud.sources.records import CONTENT_KEYS, MALFORMED_RECORD_ERRORS, add_content
from fleet.errors import LOGIN_HINT, FleetError, UnreadableFileError

ASSET_EMULATOR_VARIABLE = "FLEET_ASSET_EMULATOR_HOST"

_MAX_CALLS_PER_MINUTE = 90  # The quota is 100 calls per minute, and resets within a minute.
_RETRY_TIMEOUT_SECONDS = 70
_CLOCK_MARGIN = timedelta(seconds=30)  # Google rejects a future read time, and the local clock may be ahead.
_is_retryable = if_exception_type(exceptions.TooManyRequests, exceptions.ServiceUnavailable, exceptions.GatewayTimeout)
ACCESS_ERRORS = (exceptions.Unauthorized, exceptions.Forbidden, exceptions.NotFound, GoogleAuthError)
_PAGE_TIMEOUT_SECONDS = 60  # The default per-page timeout of Google's client.
# A complete record has at least one key of each tuple. A node's state is omitted while it is unspecified.
_REQUIRED_CONTENT_KEYS: dict[str, list[tuple[str, ...]]] = {
    NODE: [("state", "acceleratorType", "acceleratorConfig")],
    INSTANCE: [("status",), ("machineType",)],
    QUEUED_RESOURCE: [("state",)],
}


class ScopeAccessError(FleetError):
    """A permanent failure to list a scope with these credentials, independent of the read time."""


def get_latest_read_time() -> datetime:
    return (datetime.now(UTC) - _CLOCK_MARGIN).replace(microsecond=0)


def create_client(client_type: Any, emulator_variable: str, quota_project: str | None) -> Any:
    """Create a gRPC client for the host in `emulator_variable`, or else for Google with the default credentials."""
    if host := os.environ.get(emulator_variable):
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        transport_type = client_type.get_transport_class("grpc")
        return client_type(transport=transport_type(channel=grpc.insecure_channel(host, options)))
    try:
        return client_type(client_options={"quota_project_id": quota_project})
    except DefaultCredentialsError as error:
        raise FleetError(f"No Google credentials were found. {LOGIN_HINT}") from error


class Pager:
    """Calls a client's list `method` for each page, with retries and at most `max_calls` per minute."""

    def __init__(self, method: Any, emulator_variable: str, max_calls: int) -> None:
        self._method, self._max_calls = method, max_calls
        # The times of the latest calls. It stays empty for an emulator, which has no quota.
        self._call_times = deque[float](maxlen=0 if os.environ.get(emulator_variable) else max_calls)
        self._retry = Retry(_is_retryable, initial=0.5, maximum=16, timeout=_RETRY_TIMEOUT_SECONDS)

    def list_pages(self, request: Any) -> Iterator[Any]:
        """Yield each page as a raw protobuf message. An empty page can have a next page."""
        while True:
            yield (page := self._retry(self._fetch_page)(request))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def _fetch_page(self, request: Any) -> Any:
        # Rate-limit inside the retry loop, because retries also count against the quota.
        if len(self._call_times) == self._max_calls:
            time.sleep(max(0, self._call_times[0] + 60 - time.monotonic()))
        self._call_times.append(time.monotonic())
        try:
            page = next(iter(self._method(request, retry=None, timeout=_PAGE_TIMEOUT_SECONDS).pages))
        except exceptions.ServiceUnavailable as error:
            # gRPC reports a failed credential refresh as UNAVAILABLE, distinguished only by text. It is not retryable.
            if "metadata from plugin" in str(error):
                raise exceptions.Unauthenticated(error.message) from error
            raise
        return type(page).pb(page)


class AssetInventoryClient:
    def __init__(self, quota_project: str | None = None) -> None:
        client = create_client(AssetServiceClient, ASSET_EMULATOR_VARIABLE, quota_project)
        self._pager = Pager(client.list_assets, ASSET_EMULATOR_VARIABLE, _MAX_CALLS_PER_MINUTE)

    def fetch_snapshot(
        self, scopes: Sequence[str], types: Sequence[str], read_time: datetime | None = None
    ) -> Snapshot:
        """List all `scopes` at one `read_time`. Any failure raises, so the snapshot is never partial."""
        requested_time = read_time or get_latest_read_time()
        response_times: list[datetime] = []

        def iter_assets() -> Iterator[Asset]:
            for scope in scopes:
                for page in self._list_pages(scope, types, requested_time):
                    response_times.append(_get_response_time(page, requested_time))
                    yield from map(_convert_asset, page.assets)

        table = build_asset_table(iter_assets())
        coverage = Coverage(min(response_times), tuple(sorted(scopes)), tuple(sorted(types)), complete=True)
        return build_snapshot(coverage, table)

    def list_assets_at(self, scope: str, types: Sequence[str], read_time: datetime) -> Iterator[Asset]:
        """Yield the assets at `read_time`. A response for another time raises, since it would mask a sampling gap."""
        for page in self._list_pages(scope, types, read_time):
            response_time = _get_response_time(page, read_time)
            if abs(response_time - read_time) > _CLOCK_MARGIN:
                answer = f"answered for {response_time:%F %H:%M}"
                raise FleetError(f"Google was asked about {read_time:%Y-%m-%d %H:%M}, and {answer}.")
            yield from map(_convert_asset, page.assets)

    def _list_pages(self, scope: str, types: Sequence[str], read_time: datetime) -> Iterator[Any]:
        request = ListAssetsRequest(
            parent=scope, read_time=read_time, asset_types=types, content_type=ContentType.RESOURCE, page_size=1000
        )
        try:
            yield from self._pager.list_pages(request)
        except (exceptions.GoogleAPIError, GoogleAuthError) as error:
            error_type = ScopeAccessError if isinstance(error, ACCESS_ERRORS) else FleetError
            raise error_type(_format_asset_api_error(error, scope)) from error


def _get_response_time(page: Any, requested_time: datetime) -> datetime:
    response_time: datetime = page.read_time.ToDatetime(UTC)
    return response_time if page.HasField("read_time") else requested_time


def _convert_asset(message: Any) -> Asset:
    """Convert a raw protobuf `message`, which is about nine times faster to read than the client's wrapper."""
    data = message.resource.data.fields
    required = _REQUIRED_CONTENT_KEYS.get(message.asset_type, ())
    asset = Asset(
        name=message.name,
        type=message.asset_type,
        ancestors=",".join(message.ancestors),
        location=message.resource.location,
        updated=message.update_time.ToDatetime(UTC) if message.update_time.seconds else None,
        # The client has no `assetExceptions` field, so `truncated` is True or unknown, never False.
        truncated=not data or any(all(key not in data for key in keys) for keys in required) or None,
    )
    try:
        # Most values are strings, which need no conversion.
        content = {key: data[key].string_value or MessageToDict(data[key]) for key in data if key in CONTENT_KEYS}
        return add_content(asset, content)
    except (UnreadableFileError, *MALFORMED_RECORD_ERRORS) as error:
        raise FleetError(f"Google listed {message.name} in a form that fleet cannot read ({error!s:.100}).") from error


def _format_asset_api_error(error: Exception, scope: str) -> str:
    if isinstance(error, exceptions.RetryError):
        is_quota = isinstance(error.cause, exceptions.TooManyRequests)
        cause = "its quota stayed exhausted (429)" if is_quota else f"it stayed unavailable ({error.cause!s:.200})"
        return f"Cloud Asset Inventory did not finish listing {scope}: {cause}. Try again later."
    message = str(getattr(error, "message", error)).partition("\n")[0].rstrip(".")
    if isinstance(error, exceptions.Unauthorized | GoogleAuthError):
        return f"Google did not accept the credentials. {LOGIN_HINT}"
    if isinstance(error, exceptions.Forbidden):
        # A missing quota project also has the reason SERVICE_DISABLED, so only the message distinguishes it.
        if "quota project" in message.lower():
            command = "gcloud auth application-default set-quota-project PROJECT"
            return f"These credentials have no quota project. Set cloud.quota_project, or run `{command}`."
        if error.reason == "SERVICE_DISABLED" or "disabled" in message.lower() or "not been used" in message:
            return "The Cloud Asset API is disabled. Run `gcloud services enable cloudasset.googleapis.com`."
        roles = "roles/cloudasset.viewer on it and roles/serviceusage.serviceUsageConsumer on the quota project"
        return f"Permission denied on {scope}. Check its name, and grant {roles}."
    if isinstance(error, exceptions.BadRequest | exceptions.NotFound):
        return f"Google refused to list {scope}: {message}. Check the scope, and the types in cloud.leftovers."
    return f"Cloud Asset Inventory failed on {scope}: {message}. Try again later."
