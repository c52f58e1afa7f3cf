"""Classification of files by path."""

import re
from enum import StrEnum
from functools import cache, lru_cache

BINARY_SUFFIXES = frozenset(
    """.png .jpg .jpeg .gif .webp .ico .bmp .tif .tiff .pdf .psd .mp3 .mp4 .wav .flac .ogg .mov .webm .woff .woff2 .ttf
    .otf .eot .zip .gz .tgz .bz2 .xz .zst .7z .tar .whl .jar .so .dylib .dll .exe .a .o .pyc .wasm .npy .npz .pkl .pt
    .ckpt .safetensors .onnx .h5 .parquet .arrow .db .sqlite .mo .odg .docx .xlsx .pptx .svg .map""".split()  # noqa: SIM905
)
_DOCS_SUFFIXES = frozenset({".md", ".mdx", ".rst", ".txt", ".adoc", ".inc", ".html", ".tex", ".po", ".pot"})
# A `.pth` file contains either model weights or lines that Python executes at startup.
_CONFIG_SUFFIXES = frozenset(".yaml .yml .toml .json .ini .cfg .conf .env .xml .tf .j2 .tpl .pth".split())  # noqa: SIM905
_SHELL_SUFFIXES = frozenset({".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".ps1", ".bat"})
_OTHER_TEXT_SUFFIXES = frozenset(
    ".c .h .cc .cpp .hpp .cu .rs .go .java .js .jsx .ts .tsx .vue .css .proto .sql .csv .tsv .jsonl .lock .log".split()  # noqa: SIM905
)
TEXT_SUFFIXES = _DOCS_SUFFIXES | _CONFIG_SUFFIXES | _SHELL_SUFFIXES | _OTHER_TEXT_SUFFIXES
_TEST_PATH = re.compile(r"(^|/)(tests?/|test_[^/]*\.py$|[^/]*_test\.py$|conftest\.py$)")
_FIXTURE_PATH = re.compile(r"(^|/)(tests?/(.*/)?(fixtures?|data)|test_?data)/")
_DOCUMENT_NAME = re.compile(
    r"(README|LICEN[CS]E|COPY|NOTICE|AUTHORS|CONTRIBUT|MAINTAINERS|(CODE)?OWNERS|CHANGE|HISTORY|NEWS|RELEASE.?NOTES|"
    r"TODO|THANKS|CREDITS|HACKING|PATENTS|CITATION|PKG-INFO|METADATA)[A-Z0-9_-]*(\.txt)?$|(?i:readme|license|changelog|changes)(\.txt)?$"
)
_DATA_SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson", ".log", ".bib", ".cff", ".markdown", ".rest", ".org", ".sum"}
_REPOSITORY_METADATA = re.compile(
    r"/(\.\w*ignore|\.mailmap|\.git[\w-]+|MANIFEST\.in|CODEOWNERS|(mkdocs|dependabot)\.ya?ml|renovate\.json5?)$|"
    r"ISSUE_TEMPLATE/"
)
_TOKENIZER_FILE = re.compile(r"/(vocab|tokenizer)\.json$")
_NOTEBOOK_HEADER = re.compile(rb"---\r?\n(?:.*\n){0,30}?(?:jupytext|kernelspec|jupyter):")
_CHANGELOG = re.compile(
    r"(?i)(^|/)((change-?log|changes|history|news|release[-_]?notes)(\.(md|rst|txt|adoc))?$"
    r"|(release[-_]?notes|changelogs?(\.d)?|newsfragments|\.changeset)/)"
)
_DOCS_DIRECTORY = re.compile(r"(^|/)(docs?|documentation)/")
_LINTER = r"(?:flake8|ruff|mypy|pylint|pyright|pyrefly|isort|black|coverage|codespell|bandit|importlinter|pydocstyle)"
_LINT_FILE = re.compile(rf"(?:^|/)\.?(?:{_LINTER}(?:rc|config)?|[\w.-]*baseline(?=\.json$))(?:\.(?!py$|sh$)\w+)?$")
_LINT_SECTION = re.compile(
    rf"^\[+(?:tool[.:])?{_LINTER}\b.*(?:\n(?!\[).*)*|^( *)- id:.*(?:\n\1 .*)*?\n\1 +language: *pygrep\b.*(?:\n\1 .*)*",
    re.MULTILINE,
)
_YAML_DOCUMENT = re.compile(r"^---.*$|\Z", re.MULTILINE)
_CLUSTER_KEY = re.compile(
    r"""^["']?(cluster_name|provider|available_node_types)["']?[ \t]*:|^(kind):[ \t]*["']?RayCluster\b""", re.MULTILINE
)


class FileKind(StrEnum):
    """The kind of file, or region of a file, that contains some text."""

    # Whole files, classified by path.
    LOCK = "lock"
    OVERRIDE = "override"
    CI = "ci"
    IMAGE = "image"
    DOCS = "docs"
    MAKE = "make"
    CONFIG = "config"
    SHELL = "shell"
    CODE = "code"
    NOTEBOOK = "notebook"
    # Regions of a Python file. A docstring counts as a comment.
    PYTHON = "python"
    STRING = "string"
    COMMENT = "comment"
    # A line that declares a package.
    DEPENDENCY = "dependency"


SCRIPT_KINDS = frozenset({FileKind.CI, FileKind.MAKE, FileKind.SHELL, FileKind.IMAGE})
EXECUTABLE_KINDS = SCRIPT_KINDS | {FileKind.CONFIG, FileKind.STRING, FileKind.CODE}

# Matched against "/" + path: the regex engine searches for a literal slash, but tries `(^|/)` at every offset.
_PATH_PATTERNS_BY_KIND = {
    FileKind.LOCK: re.compile(r"\.lock$|/(pylock\.[^/]*toml|conda-lock\.ya?ml|package-lock\.json|pnpm-lock\.yaml)$"),
    FileKind.OVERRIDE: re.compile(r"(constraints|overrides)[^/]*\.(txt|in)$"),
    FileKind.CI: re.compile(
        r"/(\.github/(workflows|actions)/|\.(circleci|buildkite|ci|zuul\.d)/|Jenkinsfile$|"
        r"(\.gitlab-ci|\.zuul|\.travis|azure-pipelines|cloudbuild|\.pre-commit-config)\.ya?ml$)"
    ),
    FileKind.IMAGE: re.compile(
        r"(?i)[/.](docker|container)file([._-][^/]*)?(?<!\.md)$|/(docker-)?compose[^/]*\.ya?ml$"
    ),
    FileKind.DOCS: re.compile(r"(?i)/(release-?notes|changelog\.d|newsfragments)/"),
    FileKind.MAKE: re.compile(r"/(GNUm|[Mm])akefile$|\.mk$"),
}


@cache
def get_suffix(path: str) -> str:
    _, dot, suffix = path.rpartition("/")[2].lstrip(".").rpartition(".")
    return f".{suffix.lower()}" if dot else ""


def is_text_path(path: str) -> bool:
    return get_suffix(path) not in BINARY_SUFFIXES


def is_in_test_directory(path: str) -> bool:
    return not {"test", "tests"}.isdisjoint(path.split("/")[:-1])


def is_fixture_path(path: str) -> bool:
    """Whether `path` is test data, such as the manifest of a sample project."""
    return bool(_FIXTURE_PATH.search(path))


def is_test_path(path: str) -> bool:
    return bool(_TEST_PATH.search(path))


def is_changelog(path: str) -> bool:
    """Whether `path` is a changelog, where references to deleted code are valid."""
    return bool(_CHANGELOG.search(path))


@cache
def classify_path(path: str) -> FileKind:
    """Return the kind of a file that is not Python source."""
    for kind, pattern in _PATH_PATTERNS_BY_KIND.items():
        if pattern.search(f"/{path}"):
            return kind
    suffix, name = get_suffix(path), path.rpartition("/")[2]
    if name == "CMakeLists.txt":
        return FileKind.CODE
    if suffix in _DOCS_SUFFIXES or (not suffix and _DOCUMENT_NAME.match(name)):
        return FileKind.DOCS
    if suffix in _CONFIG_SUFFIXES or name.startswith("."):
        return FileKind.CONFIG
    return FileKind.SHELL if suffix in _SHELL_SUFFIXES or not suffix else FileKind.CODE


@cache
def may_be_executable(path: str) -> bool:
    """Whether the file may be executed, judging by `path` only. Unknown kinds are assumed executable."""
    kind, suffix = classify_path(path), get_suffix(path)
    if kind in (FileKind.LOCK, FileKind.OVERRIDE) or suffix in _DATA_SUFFIXES:
        return False
    if _REPOSITORY_METADATA.search(f"/{path}") or _TOKENIZER_FILE.search(f"/{path}"):
        return False
    if kind is FileKind.DOCS:
        return suffix in ("", ".md", ".txt", ".inc", ".py", *_SHELL_SUFFIXES)
    # Only a top-level `docs` counts: a nested one is as likely to be a service name.
    return not (kind is FileKind.CONFIG and _DOCS_DIRECTORY.match(path))


def is_script_path(path: str) -> bool:
    return classify_path(path) in SCRIPT_KINDS


def is_executable_document(data: bytes) -> bool:
    """Whether `data` has a shebang or the header of a Markdown notebook."""
    return data.startswith(b"#!") or bool(_NOTEBOOK_HEADER.match(data))


def is_executable_file(path: str, data: bytes) -> bool:
    """Refine `may_be_executable` for documents: true for scripts, and for `.txt` files that are not documentation."""
    suffix, name = get_suffix(path), path.rpartition("/")[2]
    if classify_path(path) is not FileKind.DOCS or is_executable_document(data) or suffix in (".py", *_SHELL_SUFFIXES):
        return True
    return suffix == ".txt" and not (_DOCUMENT_NAME.match(name) or _DOCS_DIRECTORY.search(path))


@lru_cache(maxsize=1)
def find_lint_settings(path: str, text: str) -> list[range]:
    """Return the offset ranges of lint rules and baselines, which name code without running it."""
    if _LINT_FILE.search(path):
        return [range(len(text))]
    return [range(*section.span()) for section in _LINT_SECTION.finditer(text)]


def find_cluster_documents(path: str, text: str) -> list[range]:
    """Return the offset ranges of the YAML documents that define a cluster. Others in the file may define jobs."""
    is_yaml = re.search(r"\.ya?ml(\.\w+)?$", path)
    if not (is_yaml and any(word in text for word in ("cluster_name", "available_node_types", "RayCluster"))):
        return []
    documents, start = [], 0
    for end in _YAML_DOCUMENT.finditer(text):
        keys = {match[1] or match[2] for match in _CLUSTER_KEY.finditer(text, start, end.start())}
        if keys & {"kind", "available_node_types"} or keys >= {"cluster_name", "provider"}:
            documents.append(range(start, end.start()))
        start = end.end()
    return documents
