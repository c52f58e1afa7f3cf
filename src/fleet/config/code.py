"""The `[code]` table and its subtables, and the resulting config of each repository."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import date
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator
lazy import regex

from fleet.config import values
from fleet.config.values import ConfigKeyError, ConfigModel, Day, Days, Link, NotEmpty, Patterns, Text, Texts
from fleet.errors import FleetError
from fleet.utils.formatting import format_suggestion
from fleet.utils.paths import compile_scope_filter, list_prefixes

_REGEX_BASE_TIMEOUT_SECONDS = 2
_REGEX_CHARACTERS_PER_SECOND = 1_000_000

_get_cached_scope_filter = cache(compile_scope_filter)

Forge = Literal["github", "gitlab"]


@cache
def _compile_regex(expression: str) -> regex.Pattern[str]:
    """Compile with the `regex` package, which supports a timeout, unlike `re`."""
    try:
        return regex.compile(expression, regex.MULTILINE)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"`{expression}` is not a regular expression: {error}") from None


def _validate_regex(expression: str) -> str:
    if _compile_regex(expression).search(""):
        raise ValueError(f"`{expression}` matches empty text, so it would count every file")
    return expression


class UsePattern(ConfigModel):
    name: Text
    regex: Annotated[str, StringConstraints(min_length=1), AfterValidator(_validate_regex)]
    paths: Patterns = ()
    optional: Annotated[bool, Field(strict=True)] = False
    """Whether the pattern may have no match in any commit. Otherwise that is reported as a config error."""

    def matches_path(self, path: str) -> bool:
        return _get_cached_scope_filter(self.paths)(path)

    def find_spans(self, text: str, path: str, number: int) -> list[tuple[int, int]]:
        """Return the match spans in `text`. Errors cite `path` and `number`, the 1-based config index."""
        timeout_seconds = _REGEX_BASE_TIMEOUT_SECONDS + len(text) // _REGEX_CHARACTERS_PER_SECOND
        try:
            return [match.span() for match in _compile_regex(self.regex).finditer(text, timeout=timeout_seconds)]
        except TimeoutError, MemoryError:
            raise FleetError(
                f"`code.patterns[{number}].regex` (`{self.name}`) was stopped after {timeout_seconds} s on {path}: it "
                "backtracks too much. Take out any repeat within a repeat, such as `(a+)+`, or narrow its `paths`."
            ) from None


def _validate_pattern_names(patterns: tuple[UsePattern, ...]) -> tuple[UsePattern, ...]:
    if duplicates := [name for name, count in Counter(pattern.name for pattern in patterns).items() if count > 1]:
        raise ValueError(f"two patterns are named `{duplicates[0]}`: rename one, or join their expressions with `|`")
    return patterns


class DecisionKind(StrEnum):
    PORT = "port"
    DELETE = "delete"
    ASKED = "asked"
    UNRELATED = "unrelated"


class Decision(ConfigModel):
    paths: Annotated[Patterns, NotEmpty]
    decision: DecisionKind
    repo: Text | None = None
    owner: Text | None = None
    note: Text | None = None
    on: Day | None = None
    link: Link | None = None

    def is_effective_on(self, day: date | None) -> bool:
        return not (self.on and day) or self.on <= day


def _flatten_dotted_keys(table: Any) -> Any:
    """Flatten nested tables, because TOML parses the unquoted key in `ray.get = "x"` as a nested table."""
    if not isinstance(table, dict):
        return table
    pairs = []
    for key, value in table.items():
        if isinstance(value, dict):
            pairs += [(f"{key}.{rest}", inner) for rest, inner in _flatten_dotted_keys(value).items()]
        else:
            pairs.append((key, value))
    flattened = dict(pairs)
    for key, value in pairs:
        if flattened[key] != value:
            raise ValueError(f"`{key}` is given twice")
    return flattened


Equivalent = Annotated[str, StringConstraints(strip_whitespace=True)]
Equivalents = Annotated[dict[Text, Equivalent], BeforeValidator(_flatten_dotted_keys)]


def find_equivalent(equivalents: dict[str, str], api: str) -> str | None:
    """Return the entry for `api` or its longest dotted prefix. An empty string means that it has no equivalent."""
    return next((equivalents[name] for name in reversed(list_prefixes(api)) if name in equivalents), None)


def _validate_web_url(url: str) -> str:
    if not re.fullmatch(r"[\w:/.~%-]+", url):
        example = "https://example.org/team/project"
        raise ValueError(f"give the project's page alone, such as {example}, with no user or query")
    return url


WebUrl = Annotated[Link, AfterValidator(_validate_web_url)]


class Waiver(ConfigModel):
    paths: Annotated[Patterns, NotEmpty]
    targets: Texts = ()
    reason: Text


class RepositoryEntry(ConfigModel):
    name: Text | None = None
    path: values.ConfigDirectory
    branch: Text | None = None
    web_url: WebUrl | None = None
    forge: Forge | None = None
    exclude: Patterns = ()
    support: Patterns = ()
    source_roots: Texts = ()

    @property
    def label(self) -> str:
        """`name`, defaulting to the directory name."""
        directory = self.path.resolve()
        return self.name or directory.name.removesuffix(".git") or directory.parent.name


class CodeConfig(ConfigModel):
    repo: values.ConfigDirectory | None = None
    repos: tuple[RepositoryEntry, ...] = ()
    stale_after: Days = 30
    branch: Text | None = None
    web_url: WebUrl | None = None
    forge: Forge | None = None
    targets: values.DottedNames = ()
    words: values.Words = ()
    patterns: Annotated[tuple[UsePattern, ...], AfterValidator(_validate_pattern_names)] = ()
    terms: Texts = ()
    replacements: values.DottedNames = ()
    equivalents: Equivalents = Field(default_factory=dict)
    source_roots: Texts = ()
    exclude: Patterns = ()
    support: Patterns = ()
    tests: Patterns = ()
    areas: dict[str, Patterns] = Field(default_factory=dict)
    owners: dict[str, Patterns] = Field(default_factory=dict)
    bots: Texts = ()
    waivers: tuple[Waiver, ...] = ()
    decisions: tuple[Decision, ...] = ()

    def validate_has_target(self) -> None:
        if (self.repo or self.repos) and not (self.targets or self.patterns):
            raise FleetError("A repository needs something to look for: give --target NAME, or code.targets.")

    @property
    def search_names(self) -> tuple[str, ...]:
        """The names to search for: `targets`, `words` and the names of `patterns`."""
        return tuple(dict.fromkeys([*self.targets, *self.words, *(pattern.name for pattern in self.patterns)]))

    def validate_search_name(self, name: str, key: str) -> None:
        """Raise unless `name` is a configured search name or a dotted Python name. `key` is its config key."""
        if name not in self.search_names and not all(part.isidentifier() for part in name.removesuffix("=").split(".")):
            suggestion = format_suggestion(name, [pattern.name for pattern in self.patterns]) if self.patterns else ""
            problem = f"`{name}` is not a dotted Python name such as ray or fray.v1, nor the name of a pattern."
            raise ConfigKeyError(f"`{key}`: {problem} {suggestion}".strip())

    @model_validator(mode="after")
    def _validate_unique_repositories(self) -> Self:
        if self.repo and self.repos:
            raise ValueError("give `repo` for one repository, or [[code.repos]] for several, and not both")
        if self.web_url and self.repos:
            raise ValueError("each of [[code.repos]] takes its own `web_url`")
        for number, repo in enumerate(self.repos, 1):
            key = f"code.repos[{number}]"
            for earlier in self.repos[: number - 1]:
                if repo.path.resolve() == earlier.path.resolve():
                    raise ConfigKeyError(f"`{key}.path` repeats {earlier.path}, which would count twice")
                if repo.label == earlier.label:
                    raise ConfigKeyError(f"`{key}.name` repeats `{repo.label}`: give each its own `name`")
        return self


class RepositoryConfig(NamedTuple):
    name: str
    path: Path
    code: CodeConfig
    """The `[code]` table with `repo` set and the per-repository keys merged in."""
    key: str | None
    """The config key of `path` in `code.repos`, for error messages."""


def list_repository_configs(code: CodeConfig) -> list[RepositoryConfig]:
    configs = []
    for number, repo in enumerate([RepositoryEntry(path=code.repo)] if code.repo else code.repos, 1):
        overrides = {
            "repo": repo.path,
            "repos": (),
            "branch": repo.branch or code.branch,
            "web_url": repo.web_url or code.web_url,
            "forge": repo.forge or code.forge,
            "exclude": code.exclude + repo.exclude,
            "support": code.support + repo.support,
            "source_roots": code.source_roots + repo.source_roots,
            "decisions": tuple(decision for decision in code.decisions if decision.repo in (None, repo.label)),
        }
        key = None if code.repo else f"code.repos[{number}].path"
        configs.append(RepositoryConfig(repo.label, repo.path, code.model_copy(update=overrides), key))
    return configs


def override_repositories(code: CodeConfig, paths: Sequence[Path]) -> CodeConfig:
    """Replace the repositories of `code` with `paths`. A repository in `code.repos` keeps its name and keys."""
    unique_paths = list({path.resolve(): path for path in paths}.values())
    if len(unique_paths) == 1 and not code.repos:
        return code.model_copy(update={"repo": unique_paths[0]})
    repos = []
    for path in unique_paths:
        # Match an entry by path, falling back to the directory name, as for a CI checkout.
        matches = [repo for repo in code.repos if repo.path.resolve() == path.resolve()]
        matches += [repo for repo in code.repos if repo.label == RepositoryEntry(path=path).label]
        repos.append(matches[0].model_copy(update={"path": path}) if matches else RepositoryEntry(path=path))
    label_counts = Counter(repo.label for repo in repos)
    for index, repo in enumerate(repos):
        if label_counts[repo.label] > 1:
            directory = repo.path.resolve()
            repos[index] = repo.model_copy(update={"name": f"{directory.parent.name}/{directory.name}"})
    return code.model_copy(update={"repo": None, "repos": tuple(repos)})
