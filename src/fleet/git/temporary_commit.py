"""A commit of the index or work tree, written to a temporary object directory."""

import os
import shutil
import stat
from datetime import date
from pathlib import Path

from fleet.errors import FleetError
from fleet.git.client import MAX_FILE_BYTES, TOO_LARGE_MESSAGE, Git
from fleet.git.process import format_config_options, run_git
from fleet.utils.file_kinds import is_text_path

_SETTINGS = ("core.splitIndex=false", "core.looseCompression=0", "core.safecrlf=false", f"core.hooksPath={os.devnull}")
_IDENTITY_VARIABLES = {f"GIT_{role}_{part}": "fleet" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
# Later than any real commit, so that a history range can start just before a temporary commit.
TEMPORARY_COMMIT_DATE = date(2099, 1, 1)
_DATE_VARIABLES = {f"GIT_{role}_DATE": f"{TEMPORARY_COMMIT_DATE}T12:00:00Z" for role in ("AUTHOR", "COMMITTER")}
_EMPTY_COMMIT_DATE_VARIABLES = dict.fromkeys(_DATE_VARIABLES, "2000-01-01T12:00:00Z")


class TemporaryCommit:
    """Builds a commit in a temporary object directory, starting from a copy of the index."""

    def __init__(self, git: Git, temporary_directory: Path) -> None:
        self._git = git
        self.object_directory = temporary_directory / "objects"
        self.read_errors: dict[str, str] = {}
        """The error message for each changed file that could not be read from the working tree."""
        (self.object_directory / "info").mkdir(parents=True)
        (self.object_directory / "info" / "alternates").write_bytes(os.fsencode(git.common_dir / "objects"))
        index = temporary_directory / "index"
        # `git commit -a` and `git commit FILE` pass hooks a temporary index in GIT_INDEX_FILE.
        hook_index = os.environ.get("GIT_INDEX_FILE")
        staged = Path(hook_index).absolute() if hook_index and git.path.samefile(Path.cwd()) else git.git_dir / "index"
        if staged.exists():
            # copy2 preserves the index mtime, which git compares with file mtimes to detect racily clean entries.
            shutil.copy2(staged, index)
        self._variables = {"GIT_OBJECT_DIRECTORY": str(self.object_directory), "GIT_INDEX_FILE": str(index)}
        self._settings = list(_SETTINGS)

    def stage_tracked_files(self) -> None:
        """Stage the working tree state of every tracked file."""
        # Disable filter drivers, which run arbitrary programs. The Git LFS filter would write to the repository.
        for driver in {key.rpartition(".")[0] for key in self._git.config if key.startswith("filter.")}:
            self._settings += [f"{driver}.clean=", f"{driver}.process=", f"{driver}.required=false"]
        fields = self._list_output_fields("diff-files", "--name-status", "--no-renames", "--ignore-submodules")
        statuses = dict(zip(fields[1::2], fields[::2], strict=True))
        self._update_index("--force-remove", [path for path, status in statuses.items() if status == "D"])
        self._stage_paths([path for path, status in statuses.items() if status != "D"])

    def stage_untracked_files(self) -> None:
        """Stage the text files that are neither tracked nor ignored, skipping nested repositories."""
        paths = self._list_output_fields("ls-files", "--others", "--exclude-standard")
        self._stage_paths([path for path in paths if is_text_path(path) and not path.endswith("/")])

    def write_tree(self) -> str:
        try:
            return self._run_git("write-tree", "--missing-ok").strip()
        except FleetError:
            if conflicts := self._list_output_fields("ls-files", "--unmerged"):
                path = conflicts[0].partition("\t")[2]
                raise FleetError(f"{path} has a conflict. Settle it, and stage it with `git add`.") from None
            raise

    def create_empty_commit(self) -> str:
        """Create a commit with an empty tree, as the comparison base for a root commit."""
        return self.create_commit(self._run_git("mktree").strip(), dates=_EMPTY_COMMIT_DATE_VARIABLES)

    def create_commit(self, tree: str, *parents: str, dates: dict[str, str] = _DATE_VARIABLES) -> str:
        command = ("commit-tree", "--no-gpg-sign", "-m", "Draft", tree, *(f"-p{parent}" for parent in parents))
        variables = self._variables | _IDENTITY_VARIABLES | dates
        return run_git(self._git.path, *command, variables=variables).decode().strip()

    def _stage_paths(self, paths: list[str]) -> None:
        self.read_errors |= {path: cause for path in paths if (cause := _get_read_error(self._git.path / path))}
        self._update_index("--remove", [path for path in paths if path not in self.read_errors])

    def _update_index(self, removal: str, paths: list[str]) -> None:
        if paths:
            stdin_data = b"".join(os.fsencode(path) + b"\0" for path in paths)
            self._run_git("update-index", "--add", "--replace", removal, "-z", "--stdin", stdin_data=stdin_data)

    def _list_output_fields(self, command: str, *arguments: str) -> list[str]:
        return self._run_git(command, "-z", *arguments).split("\0")[:-1]

    def _run_git(self, *arguments: str, stdin_data: bytes = b"") -> str:
        command = (*format_config_options(self._settings), *arguments)
        return os.fsdecode(run_git(self._git.path, *command, stdin_data=stdin_data, variables=self._variables))


def _get_read_error(file: Path) -> str | None:
    try:
        status = file.lstat()
        if stat.S_ISREG(status.st_mode):
            file.open("rb").close()
    except FileNotFoundError:
        return None
    except OSError as error:
        return error.strerror
    return TOO_LARGE_MESSAGE if status.st_size > MAX_FILE_BYTES else None
