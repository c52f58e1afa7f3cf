"""The reference type and its kinds, and the syntax of make targets."""

import posixpath
import re
from collections.abc import Collection, Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from fleet.code.commands import is_in_comment
from fleet.git.text import TextFile
from fleet.utils import file_kinds
from fleet.utils.file_kinds import EXECUTABLE_KINDS, SCRIPT_KINDS, FileKind, classify_path, is_changelog
from fleet.utils.paths import list_prefixes
from fleet.utils.reasons import Severity

_NOTEBOOK_COMMAND = re.compile(r'\s*(?:"|# MAGIC)\s*[!%]')
_MESSAGE_PREFIX = re.compile(
    r"(?:\b(?:raise +[\w.]+|print|warn|exit|fail|skip|(?i:_?log(?:ger|ging)?)\.\w+)\((?:[^()]|\([^()]*\)|_\()*"
    r"|\b(?:help|message|msg|reason) ?=[^\n]*|\bassert\b[^\n]*,\s*f?[\"'][^\n]*|\b(?:echo|printf)\b[^\n;&|(`]*)\Z"
)
_COMMAND_SUBSTITUTION_PREFIX = re.compile(r"\$\([^()]*\)\Z")
_PUNCTUATION = re.compile(r"""["'`,:\[\](){}$\\]|(?<!\S)[fr](?=["'])| = """)
_EXCLUDE_OPTION = re.compile(r"""--(?:ignore|exclude|deselect|omit|skip)[\w-]*[=\s"',]*\Z""")
_COMMAND_OPTIONS = re.compile(r"(?<!\S)(?:--[\w-]+ +(?!-)\S+|-\S*)")
_RUNNER_COMMAND = re.compile(
    r"(?i)(?:^|[/._-])(?:i?python[\d.]*|(?:ba|z)?sh|source|exec(?:ute|utable)?|\w*run|pytest|sbatch|submit|launch"
    r"|cmd|command|entry(?:_?point)?|script|popen|system|call|check_output|deepspeed)(?:_bin)?$"
)
_COMMAND_START = re.compile(r"""(?:\A|(?<!\S\|)\n|[;&]|\s\|)[\s@"']*(?:\w+=\S*\s+)*\Z""")

_MAKE_RULE = re.compile(r"(?m)^(?P<targets>[\w./ -]+?)[ \t]*::?(?![:=])(?P<needs>[^\n]*)(?:\n(?:\t[^\n]*|(?=\n\t)))*")
_MAKE_CALL = re.compile(r"(?:make(?<!\wmake)|\$[({]MAKE[)}])((?:[ \t]+[\w./=$-]+)+)")
_MAKE_OPTION = re.compile(r"\s-[Cf]\s+\S+|\s-\S+(?:\s+\d+\b)?|\s\S*=\S*")
_DOCS_COMMAND_PREFIX = re.compile(r"(?m)(^[ \t$]*|`)\Z")
_DIRECTORY_OPTION = re.compile(r"\s(?:-C\s*|--directory[= ])(\S+)|\s-f\s*(\S+)/")
_CHANGE_DIRECTORY = re.compile(r"""\b(?:cd|pushd|working[-_]directory:|WORKDIR) +["']?([^\s"';&)]+)""")
_DEFAULT_WORKING_DIRECTORY = re.compile(r"""defaults:\s+run:\s+(?:shell:.*\s+)?working-directory: +["']?([^\s"']+)""")
_WORKFLOW_STEP_START = re.compile(r"\n[ \t]*(?:- |\n)")


class ReferenceKind(StrEnum):
    """The kinds of reference, in descending order of severity."""

    IMPORTS = "imports"
    RUNS = "runs"
    NAMES = "names"
    MAY_NEED = "may need"
    DOCUMENTS = "documents"


class Reference(NamedTuple):
    """A line of the file `path` that refers to `refers_to`: a file, a directory or a make target."""

    path: str
    line: int
    refers_to: str
    kind: ReferenceKind
    severity: Severity
    text: str
    repo: str = ""
    """The repository of `path`. Empty means the repository under analysis."""
    refers_to_repo: str = ""
    """The repository of `refers_to`. Empty means the repository under analysis."""
    deletion_index: int = 0
    """For a dangling reference, the index of the commit that deleted `refers_to`, in that repository's timeline."""
    is_commented_out: bool = False

    def to_columns(self) -> dict[str, Any]:
        """Return the values of the columns that every frame of references has."""
        names = ("path", "line", "refers_to", "severity", "text", "repo", "refers_to_repo")
        return {"how": self.kind} | {name: getattr(self, name) for name in names}

    @property
    def sort_key(self) -> tuple[int, int, str, int]:
        return list(Severity).index(self.severity), list(ReferenceKind).index(self.kind), self.path, self.line


def classify_reference(file: TextFile, offset: int, *, is_called: bool) -> tuple[ReferenceKind, Severity, bool]:
    """Return the kind and severity of the name at `offset`, and whether it is commented out.

    `is_called` means that the name's syntax runs it, as in `pkg.mod:main`.
    """
    prefix = _COMMAND_SUBSTITUTION_PREFIX.sub("", file.text[max(0, offset - 300) : offset])
    kind, line_prefix = file.get_kind_at(offset), prefix.rpartition("\n")[2]
    is_command_cell = kind in (FileKind.NOTEBOOK, FileKind.COMMENT) and _NOTEBOOK_COMMAND.match(line_prefix)
    can_run = kind in EXECUTABLE_KINDS or kind is FileKind.PYTHON or is_command_cell
    # `#` starts no comment in a string literal, or in documentation, where it is a heading.
    has_comments = kind not in (FileKind.STRING, FileKind.PYTHON, FileKind.DOCS) or "<!--" in line_prefix
    is_commented_out = has_comments and is_in_comment(file.text, offset)
    if not can_run or is_commented_out or is_changelog(file.path):
        return ReferenceKind.DOCUMENTS, Severity.INFO, is_commented_out
    lint_settings = file_kinds.find_lint_settings(file.path, file.text) if kind is FileKind.CONFIG else []
    is_inert = not file_kinds.may_be_executable(file.path) or any(offset in span for span in lint_settings)
    if is_inert or _MESSAGE_PREFIX.search(prefix) or _EXCLUDE_OPTION.search(prefix):
        return ReferenceKind.NAMES, Severity.INFO, False
    *_, last_word = ["", *_COMMAND_OPTIONS.sub("", _PUNCTUATION.sub(" ", prefix)).split()]
    starts_command = kind in SCRIPT_KINDS and _COMMAND_START.search(prefix.replace("\\\n", " "))
    if is_called or starts_command or _RUNNER_COMMAND.search(last_word):
        return ReferenceKind.RUNS, Severity.BLOCKER, False
    return ReferenceKind.NAMES, Severity.WARNING, False


def get_stem(path: str) -> str:
    """Return the basename of `path` without its suffix. For a package, return the directory name."""
    directory, name = posixpath.split(posixpath.splitext(path)[0])
    return posixpath.basename(directory) or name if name in ("__init__", "__main__") else name


def parse_makefile(text: str) -> Iterator[tuple[str, str]]:
    """Yield each target with the text of its rule. Special targets such as `.PHONY` are skipped."""
    for rule in _MAKE_RULE.finditer(text):
        yield from ((target, rule[0]) for target in rule["targets"].split() if not target.startswith("."))


def find_make_calls(path: str, text: str, targets: Collection[str]) -> Iterator[tuple[int, str, str]]:
    """Yield the offset, target and explicit working directory of each call of, or prerequisite on, one of `targets`."""
    kind = classify_path(path)
    for call in _MAKE_CALL.finditer(text) if targets else ():
        words = [word.rstrip(".") for word in _MAKE_OPTION.sub("", call[1]).split()]
        # In prose such as "make sure that the build passes", only the first word is treated as a target.
        if kind is FileKind.DOCS and not _DOCS_COMMAND_PREFIX.search(text, max(0, call.start() - 20), call.start()):
            words = words[:1]
        yield from ((call.start(), word, _find_directory(kind, call)) for word in words if word in targets)
    if kind is FileKind.MAKE:
        for rule in _MAKE_RULE.finditer(text):
            yield from ((rule.start(), name, "") for name in rule["needs"].partition("#")[0].split() if name in targets)


def list_ancestors(path: str) -> list[str]:
    """Return the ancestor directories of `path`, nearest first. The root is the empty string."""
    return [*reversed(list_prefixes(path, "/")[:-1]), ""]


def list_make_directories(caller: str, directory: str) -> list[str]:
    """Resolve `directory` against each ancestor of `caller`, or only against its parent if it is a Makefile."""
    ancestors = list_ancestors(caller)
    if classify_path(caller) is FileKind.MAKE and not caller.endswith(".mk"):
        ancestors = ancestors[:1]
    directories = [posixpath.normpath(posixpath.join(ancestor, directory)) for ancestor in ancestors]
    return ["" if path == "." else path for path in directories]


def _find_directory(kind: FileKind, call: re.Match[str]) -> str:
    """Return the working directory of the make `call` as written, or an empty string."""
    if option := _DIRECTORY_OPTION.search(call[1]):
        return option[1] or option[2]
    before, after = call.string[: call.start()], call.string[call.start() :]
    if kind is FileKind.MAKE:
        # Each recipe line runs in a separate shell.
        scope = before.replace("\\\n", " ").rpartition("\n")[2]
    elif kind in (FileKind.SHELL, FileKind.IMAGE):
        scope = before
    else:
        rest_of_step = _WORKFLOW_STEP_START.split(after, maxsplit=1)[0]
        settings = re.findall(r"\sworking[-_]directory:.*", rest_of_step)
        scope = _WORKFLOW_STEP_START.split(before)[-1] + " ".join(settings)
    directories: list[str] = _CHANGE_DIRECTORY.findall(scope) or _DEFAULT_WORKING_DIRECTORY.findall(before)
    return directories[-1] if directories else ""
