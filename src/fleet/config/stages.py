"""The `[[stages]]` tables. A check's kind is the first key that its class declares."""

from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal, Self, Union

from pydantic import Discriminator, Field, StrictBool, Tag, ValidationInfo
from pydantic.functional_validators import AfterValidator, BeforeValidator, field_validator, model_validator

from fleet.config.values import ConfigModel, Day, Identifier, Identifiers, Link, NotEmpty, Patterns, Text, Texts
from fleet.utils.formatting import format_suggestion

SliceCount = Annotated[int, Field(ge=0, strict=True)]

ANY_DELETION = "a deletion"


def _validate_first_pattern(patterns: tuple[str, ...]) -> tuple[str, ...]:
    if patterns[0].startswith("!"):
        raise ValueError(f"`{patterns[0]}` has nothing to take back: first give a pattern for what must go")
    return patterns


class Check(ConfigModel):
    @classmethod
    def get_kind(cls) -> str:
        return next(key for key in cls.model_fields if key not in FileCheck.model_fields)


class FileCheck(Check):
    repo: Text | None = None
    follow_moves: StrictBool = True

    @property
    def search_terms(self) -> tuple[str, ...]:
        """The names or strings that the check searches for."""
        return tuple(getattr(self, self.get_kind()))

    @property
    def path_patterns(self) -> tuple[str, ...]:
        """The path patterns that limit the check's scope."""
        return tuple(getattr(self, "under", ()))

    def applies_to_repository(self, repo: str) -> bool:
        return self.repo in (None, repo)


class PathsGone(FileCheck):
    paths_gone: Annotated[Patterns, NotEmpty, AfterValidator(_validate_first_pattern)]

    @property
    def search_terms(self) -> tuple[str, ...]:
        return ()

    @property
    def path_patterns(self) -> tuple[str, ...]:
        return self.paths_gone


class Unused(FileCheck):
    unused: Annotated[Texts, NotEmpty]
    under: Patterns = ()


class TextGone(FileCheck):
    text_gone: Annotated[Texts, NotEmpty]
    under: Patterns = ()


class DependencyGone(FileCheck):
    dependency_gone: Annotated[Texts, NotEmpty]
    under: Patterns = ()


class NothingDangling(FileCheck):
    nothing_dangling: Literal[True]
    under: Patterns = ()

    @property
    def search_terms(self) -> tuple[str, ...]:
        return (ANY_DELETION,)


class ResourcesGone(Check):
    resources_gone: Text


class FloorAtMost(Check):
    floor_at_most: SliceCount
    except_clusters: Texts = ()


class CapAtMost(Check):
    cap_at_most: SliceCount
    except_clusters: Texts = ()


class ShareBelow(Check):
    share_below: Annotated[float, Field(gt=0, le=1, strict=True)]
    of: Literal["nodes", "chips"] = "nodes"


class SignOff(Check):
    sign_off: Text
    by: Text | None = None
    on: Day | None = None

    @model_validator(mode="after")
    def _validate_signer(self) -> Self:
        if self.on and not self.by:
            raise ValueError("a dated sign-off needs `by`, the person who gave it")
        return self


_CHECK_TYPES = (*FileCheck.__subclasses__(), *Check.__subclasses__())
CHECK_KINDS: dict[str, type[Check]] = {kind.get_kind(): kind for kind in _CHECK_TYPES if kind is not FileCheck}
CLOUD_CHECKS = (CapAtMost, FloorAtMost, ResourcesGone, ShareBelow)


def _validate_single_kind(check: Any) -> Any:
    if not isinstance(check, dict) or not check:
        raise ValueError('a check is a table such as { paths_gone = ["old/**"] }')
    kinds = [key for key in check if key in CHECK_KINDS]
    if not kinds:
        unknown_key = next((key for key in check if key not in ("under", *FileCheck.model_fields)), "under")
        raise ValueError(f"`{unknown_key}` is not a kind of check. {format_suggestion(unknown_key, CHECK_KINDS)}")
    if len(kinds) > 1:
        raise ValueError(f"`{kinds[0]}` and `{kinds[1]}` are two checks: give each its own table")
    return check


_TAGGED_CHECK_UNION: Any = Union[tuple(Annotated[kind, Tag(key)] for key, kind in CHECK_KINDS.items())]  # noqa: UP007
_KIND_DISCRIMINATOR = Discriminator(lambda check: next(str(key) for key in dict(check) if key in CHECK_KINDS))
AnyCheck = Annotated[_TAGGED_CHECK_UNION, _KIND_DISCRIMINATOR, BeforeValidator(_validate_single_kind)]


class Stage(ConfigModel):
    id: Identifier
    title: Text
    needs: Identifiers = ()
    owner: Text | None = None
    parked: Text | None = None
    repo: Text | None = None
    link: Link | None = None
    due: Day | None = None
    planned: Day | None = None
    checks: Annotated[tuple[AnyCheck, ...], NotEmpty]

    @field_validator("checks")
    @classmethod
    def _propagate_repo(cls, checks: tuple[Check, ...], info: ValidationInfo) -> tuple[Check, ...]:
        update = {"repo": info.data.get("repo")}
        inheriting = [check for check in checks if isinstance(check, FileCheck) and not check.repo]
        return tuple(check.model_copy(update=update) if check in inheriting else check for check in checks)


def sort_stages(stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
    """Sort `stages` topologically by `needs`, breaking ties by config order."""
    by_id: dict[str, Stage] = {}
    for stage in stages:
        if stage.id in by_id:
            raise ValueError(f"`{by_id[stage.id].title}` and `{stage.title}` have the same id, `{stage.id}`")
        by_id[stage.id] = stage
    for stage in stages:
        if need := next((need for need in stage.needs if need not in by_id), None):
            raise ValueError(f"stage `{stage.id}` needs `{need}`, which is no stage. {format_suggestion(need, by_id)}")
    try:
        TopologicalSorter({stage.id: stage.needs for stage in stages}).prepare()
    except CycleError as error:
        raise ValueError(f"these stages need each other in a cycle: {' -> '.join(error.args[1])}") from error
    ordered: list[Stage] = []
    while by_id:
        ready_id = next(stage.id for stage in by_id.values() if by_id.keys().isdisjoint(stage.needs))
        ordered.append(by_id.pop(ready_id))
    return tuple(ordered)
