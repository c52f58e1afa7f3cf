"""Execution of git subprocesses with network access disabled."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import IO, TypedDict, Unpack
lazy import fcntl

from fleet.errors import FleetError

PARTIAL_CLONE_HINT = "Clone again without --filter."

_GIT_CONFIG_OVERRIDES = (
    "core.fsmonitor=false",
    "core.useReplaceRefs=true",
    "protocol.allow=never",
    f"mailmap.file={os.devnull}",
    "trailer.separators=:",
)
_GIT_ENVIRONMENT = {"GIT_NO_LAZY_FETCH": "1", "GIT_FLUSH": "0", "LC_ALL": "C"}
# Inside a hook, these variables would redirect git to the hook's repository.
_REPOSITORY_VARIABLE_PATTERN = re.compile(
    r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|PREFIX|OBJECT_DIRECTORY|NAMESPACE|\w+_PATHSPECS"
    r"|GRAFT_FILE|NO_REPLACE_OBJECTS|REPLACE_REF_BASE)"
)
_BUFFER_BYTES = 1 << 16
_PIPE_BYTES = 1 << 20


class _GitOptions(TypedDict, total=False):
    stdin_data: bytes
    allowed_exit_codes: Sequence[int]
    variables: Mapping[str, str]
    """Additional environment variables."""


def run_git(directory: Path, *arguments: str, **options: Unpack[_GitOptions]) -> bytes:
    with stream_git(directory, *arguments, **options) as output:
        return output.read()


@contextmanager
def stream_git(directory: Path, *arguments: str, **options: Unpack[_GitOptions]) -> Iterator[IO[bytes]]:
    """Yield git's stdout. A failure raises when the block exits, so that partial output is never accepted."""
    process = _start_git(directory, arguments, options.get("variables", {}))
    assert process.stdin and process.stdout and process.stderr
    with process, ThreadPoolExecutor(2) as threads:
        try:
            threads.submit(_write_stdin, process.stdin, options.get("stdin_data", b""))
            stderr = threads.submit(process.stderr.read)
            # The default 64 KiB pipe buffer makes git and Python block on each other. Only Linux can enlarge it.
            with suppress(ImportError, AttributeError, OSError):
                fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            yield process.stdout
            exit_code = process.wait()
        finally:
            process.kill()
    if exit_code not in options.get("allowed_exit_codes", (0,)):
        raise _build_git_error(directory, exit_code, stderr.result())


def _start_git(directory: Path, arguments: Sequence[str], variables: Mapping[str, str]) -> Popen[bytes]:
    command = ["git", "--no-optional-locks", *format_config_options(_GIT_CONFIG_OVERRIDES), *arguments]
    inherited = {name: value for name, value in os.environ.items() if not _REPOSITORY_VARIABLE_PATTERN.fullmatch(name)}
    environment = {**inherited, **_GIT_ENVIRONMENT, **variables}
    try:
        return Popen(command, _BUFFER_BYTES, cwd=directory, env=environment, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    except FileNotFoundError as error:
        raise FleetError("git is not on PATH. Install git 2.33 or later.") from error


def _write_stdin(stdin: IO[bytes], data: bytes) -> None:
    with suppress(BrokenPipeError), stdin:
        stdin.write(data)


def format_config_options(settings: Sequence[str]) -> list[str]:
    return [argument for setting in settings for argument in ("-c", setting)]


def _build_git_error(directory: Path, exit_code: int, stderr: bytes) -> FleetError:
    lines = stderr.decode(errors="backslashreplace").splitlines()
    fatal = [line for line in lines if line.startswith("fatal")]
    reason = (fatal or lines or [f"status {exit_code}"])[0]
    message = f"git failed in {directory}: {reason.removeprefix('fatal: ').rstrip('.')}."
    with _start_git(directory, ("config", "--get-regexp", r"\.(promisor|partialclone)$"), {}) as process:
        process.communicate()
    is_partial_clone = process.returncode == 0
    return FleetError(f"{message} {PARTIAL_CLONE_HINT}" if is_partial_clone else message)
