"""`fleet report`: writes the week's files, and replaces only a report of the same migration."""

import json
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from fleet.api import load_settings
from fleet.config.code import list_repository_configs
from fleet.config.file import Config, Settings
from fleet.config.options import Options, parse_option
from fleet.config.values import parse_path
from fleet.errors import FleetError
from fleet.git.client import Git
from fleet.report.execute import ExecutionResult, execute_notebook
from fleet.report.page import list_outputs, render_index, render_page
from fleet.utils.files import find_bundled_resource, open_file_transaction, write_file_atomically
from fleet.utils.formatting import make_slug
from fleet.web import SUMMARY
lazy from fleet.context import MigrationContext
lazy from fleet.migration import Migration
lazy from fleet.status.assignments import find_assignee
lazy from fleet.views.owner_filter import build_report_identity

type _Files = dict[str, bytes]
"""File contents, keyed by extension."""

METADATA_KEY = "fleet"

_WEEKLY_NOTEBOOK_NAME = "weekly_status"
_INDEX_FILE_NAME = "index.html"
_USER_NOTEBOOK_DIRECTORY = Path("notebooks")


class _SummaryInput(BaseModel):
    source: str
    name: str


class _SummaryVerdict(BaseModel):
    subject: str


class ReportIdentity(BaseModel):
    """The identifying fields of a report summary. Earlier versions wrote no `targets`, `scopes` or `remotes`."""

    title: str
    date: str
    synthetic: bool
    owner: str | None = None
    targets: list[str] = []
    scopes: list[str] = []
    remotes: list[str] = []
    inputs: list[_SummaryInput] | None = None
    verdict: list[_SummaryVerdict] | None = None

    @classmethod
    def from_report_files(cls, directory: Path, name: str) -> Self | None:
        """Read the identity of the report `name` from its JSON summary or notebook metadata. Return None if absent."""
        with suppress(FileNotFoundError, ValidationError):
            return cls.model_validate_json((directory / f"{name}.json").read_bytes())
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            return cls.model_validate(json.loads((directory / f"{name}.ipynb").read_bytes())["metadata"][METADATA_KEY])
        return None

    @property
    def commits(self) -> set[str]:
        return {row.name for row in self.inputs or () if row.source == "repository"}


def find_identity_conflict(old: ReportIdentity, new: ReportIdentity, settings: Settings) -> str | None:
    """Describe `old` if it is a different report from `new`. Return None if `new` may overwrite it."""
    if old.synthetic != new.synthetic:
        return "the demo's report" if old.synthetic else "a real report, and this is the demo"
    if (old.owner or "").casefold() != (new.owner or "").casefold():
        return f"the report for {old.owner or 'the whole team'}"
    if old.verdict and not new.verdict:
        return "another notebook's report"
    if old.synthetic:
        return None
    if not _is_same_migration(old, new):
        return f"a report on another migration ({old.title})"
    if not (_has_same_remotes(old, new) or _has_commits(settings, old.commits - new.commits, new)):
        return "a report on another repository, or on a commit that this clone lacks"
    return None


def _is_same_migration(old: ReportIdentity, new: ReportIdentity) -> bool:
    """Compare by overlap, because a config may gain a target or scope, or be renamed, between runs on one day."""
    if old.scopes and new.scopes and set(old.scopes).isdisjoint(new.scopes):
        return False
    if old.targets and new.targets:
        return not set(old.targets).isdisjoint(new.targets)
    has_same_subject = bool(old.verdict and new.verdict and old.verdict[0] == new.verdict[0])
    return has_same_subject or old.title == new.title


def _has_same_remotes(old: ReportIdentity, new: ReportIdentity) -> bool:
    """Compare remotes, for a clone that lacks the old commit because it is shallow or history was rewritten."""
    return len(old.remotes) >= max(1, len(old.commits)) and set(old.remotes) <= set(new.remotes)


def _has_commits(settings: Settings, commits: set[str], new: ReportIdentity) -> bool:
    """Return whether the reported repositories contain all `commits`, regardless of their checkout paths."""
    if not commits:
        return True
    clones = [Git(member.path) for member in list_repository_configs(settings.config.code) if member.path.exists()]
    # A notebook's saved parameters may specify a different repository from the options.
    reported = [git for git in clones if any(map(git.resolve_revision, new.commits))]
    return all(any(git.resolve_revision(commit) for git in reported) for commit in commits)


def publish_report(
    options: Options, output_directory: Path, notebook: Path | None, parameters: dict[str, str]
) -> list[Path]:
    """Run `notebook` and write its report. A failed run, or a report with another identity, overwrites nothing."""
    # Validate the options before starting a kernel. The kernel builds the demo.
    output_directory = parse_option("--out", parse_path, output_directory)
    settings = Settings(Config()) if options.demo else load_settings(options, needs_source=notebook is None)
    notebook = _find_notebook(notebook or Path(_WEEKLY_NOTEBOOK_NAME))
    # Validate `owner` early only here: other notebooks and parameters may select a different migration or date.
    if parameters.keys() == {"owner"} and notebook.parent == find_bundled_resource("notebooks"):
        find_assignee(MigrationContext(load_settings(options)), parameters["owner"])
    stem = "weekly" if notebook.stem == _WEEKLY_NOTEBOOK_NAME else notebook.stem
    failure_path = output_directory / f"{stem}-failed.ipynb"
    has_worker = stem == "weekly" and bool(list_repository_configs(settings.config.code))
    executed = execute_notebook(notebook, options, parameters, failure_path, has_worker=has_worker)
    identity, contents = _render_report(executed, options, parameters.get("owner"))
    name = f"{stem}-{identity.date}" + (f"-{make_slug(identity.owner)}" if identity.owner else "")
    files = {f"{name}.{extension}": content for extension, content in contents.items()}
    with open_file_transaction(output_directory) as transaction:
        existing = ReportIdentity.from_report_files(output_directory, name)
        if existing and (other := find_identity_conflict(existing, identity, settings)):
            conflict = f"{output_directory / name}.* is {other}, and was left as it is."
            raise FleetError(f"{conflict} Give another folder with --out, or delete those files.")
        transaction.write_files(files, outdated=[_INDEX_FILE_NAME])
        write_file_atomically(output_directory / _INDEX_FILE_NAME, render_index(output_directory).encode())
    failure_path.unlink(missing_ok=True)
    return [output_directory / file for file in reversed(files)]


def _find_notebook(path: Path) -> Path:
    """Resolve `path`: a bare name prefers the bundled notebook, and a file name prefers the user's copy."""
    if path.is_file() or path.parent not in (Path(), _USER_NOTEBOOK_DIRECTORY):
        return path
    name = f"{path.name.removesuffix('.ipynb')}.ipynb"
    copies = [path.parent / name, _USER_NOTEBOOK_DIRECTORY / name]
    bundled_path = find_bundled_resource("notebooks") / name
    candidates = [bundled_path, *copies] if path == Path(path.stem) else [*copies, bundled_path]
    return next(filter(Path.is_file, candidates), path)


def _render_report(executed: ExecutionResult, options: Options, owner: str | None) -> tuple[ReportIdentity, _Files]:
    """Render the report files. Markdown and JSON are included only if the notebook attached a summary."""
    notebook = json.loads(executed.notebook)
    files, notice = {}, None
    if attached := list_outputs(notebook, SUMMARY):
        summary = attached[-1]["json"]
        identity = ReportIdentity.model_validate(summary)
        files["md"] = attached[-1]["markdown"].encode()
        files["json"] = json.dumps(summary, indent=1).encode()
    else:
        loaded = [load_settings(entry, needs_source=False) for entry in executed.loaded_options or [options]]
        candidates = [build_report_identity(Migration(settings)) | {"owner": owner} for settings in loaded]
        # A notebook that loads several dates is named after the latest.
        identity = max(map(ReportIdentity.model_validate, candidates), key=attrgetter("date"))
        notice = next((settings.synthetic for settings in loaded if settings.synthetic), None)
    notebook["metadata"][METADATA_KEY] = identity.model_dump()
    page = render_page(notebook, f"{identity.title}, {identity.date}", notice)
    return identity, {"ipynb": json.dumps(notebook, indent=1).encode(), **files, "html": page.encode()}
