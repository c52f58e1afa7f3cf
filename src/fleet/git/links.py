"""URLs of files, commits and pull requests, from the config or the remote."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

from fleet.git.repository import Repository

# Everything up to the last @ is a user name or token, and is discarded.
_REMOTE_URL_PATTERN = re.compile(
    r"(?:(?P<scheme>\w+)://)?(?:.*@)?(?P<host>\w[\w.-]+)(?P<port>:\d+(?=/))?(?(scheme)/|:/?)"
    r"(?P<project>[\w.-]+(?:/[\w.-]+?)+)(?:\.git)?/?(?:[?#].*)?"
)
_FORGE_HOST_PATTERN = re.compile(r"github|gitlab|\.ghe\.com$")
# SSH host names and aliases of the public forges, such as ssh.github.com and github.com-work.
_PUBLIC_FORGE_ALIAS_PATTERN = re.compile(
    r"(?:[\w-]+\.)?(?P<site>github|gitlab)\.com(?:[-_.][\w-]+)?|(?P<short>github|gitlab)(?:-[\w-]+)?"
)
# An SSH alias can be any word, so other hosts are accepted only if they are fully qualified domain names.
_SELF_HOSTED_PATTERN = re.compile(r"(?:ssh\.)?(?P<site>[a-z\d-]+(?:\.[a-z\d-]+)+\.[a-z]+)")


@dataclass(frozen=True)
class ForgeUrls:
    project_url: str
    head: str
    is_gitlab: bool
    tree: Container[str] = field(compare=False, repr=False)

    def get_file_url(self, path: str, line: int | None = None) -> str | None:
        """Return None if `path` does not exist at the reported commit."""
        if path not in self.tree:
            return None
        url = f"{self._base_url}/blob/{self.head}/{quote(path)}"
        query = "?plain=1" if path.endswith((".md", ".rst", ".ipynb")) else ""
        return f"{url}{query}#L{line}" if line else url

    def get_commit_url(self, sha: str) -> str:
        return f"{self._base_url}/commit/{sha}"

    def get_pull_request_url(self, number: int) -> str:
        return f"{self._base_url}/{'merge_requests' if self.is_gitlab else 'pull'}/{number}"

    @property
    def _base_url(self) -> str:
        return f"{self.project_url}/-" if self.is_gitlab else self.project_url


def find_forge_urls(repository: Repository) -> ForgeUrls | None:
    code = repository.code
    project = code.web_url.rstrip("/").removesuffix(".git") if code.web_url else _infer_project_url(repository)
    if not project:
        return None
    is_gitlab = code.forge == "gitlab" if code.forge else "gitlab" in urlsplit(project).netloc
    return ForgeUrls(project, repository.head.sha, is_gitlab, repository.tree)


def find_remote_host(repository: Repository) -> str | None:
    """Return the host name of the remote, or None if there is no network remote."""
    return match["host"] if (match := _parse_remote_url(repository)) else None


def _infer_project_url(repository: Repository) -> str | None:
    match = _parse_remote_url(repository)
    if not match or not (repository.code.forge or _FORGE_HOST_PATTERN.search(match["host"].lower())):
        return None
    host = match["host"].lower()
    if match["scheme"] in ("http", "https"):
        return f"{match['scheme']}://{host}{match['port'] or ''}/{match['project']}"
    if public := _PUBLIC_FORGE_ALIAS_PATTERN.fullmatch(host):
        return f"https://{public['site'] or public['short']}.com/{match['project']}"
    private = _SELF_HOSTED_PATTERN.fullmatch(host)
    return f"https://{private['site']}/{match['project']}" if private else None


def _parse_remote_url(repository: Repository) -> re.Match[str] | None:
    config = repository.git.config
    remotes = {key: url for key, url in config.items() if re.fullmatch(r"remote\..+\.url", key)}
    remote = remotes.get("remote.origin.url") or next(iter(remotes.values()), "")
    match = _REMOTE_URL_PATTERN.fullmatch(remote)
    # `insteadOf` is not applied to a full URL, because its replacement is usually a mirror.
    if match and "." in match["host"]:
        return match
    for key, shorthand in config.items():
        if (rewrite := re.fullmatch(r"url\.(.+)\.insteadof", key)) and remote.startswith(shorthand):
            return _REMOTE_URL_PATTERN.fullmatch(rewrite[1] + remote.removeprefix(shorthand))
    return match
