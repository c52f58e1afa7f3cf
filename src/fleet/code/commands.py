"""Classification of text as a command, a comment or prose, and detection of commands that execute a target."""

import re
from collections.abc import Iterator, Sequence

from fleet.git.text import decode_text
from fleet.python_source.lexer import PythonSource, find_identifier
from fleet.python_source.scopes import Context, ContextFinder
from fleet.python_source.sources import decode_python_source, is_python_source
from fleet.python_source.uses import Use, UseKind
from fleet.utils.file_kinds import FileKind, classify_path, find_cluster_documents, get_suffix, is_script_path
from fleet.utils.redaction import redact_text
from fleet.utils.search import contains_text, find_matches_with_prefix

_MAX_COMMAND_LENGTH = 2000
_CONTEXT_LENGTH = 300
_SHELL_COMMENT = re.compile(r"""(?:[^"'#\n]|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|["']|(?<=\S)#)*+#""")
_LINE_COMMENT = re.compile(r"""(?i)\s*(?:--\s|;|::|@?rem\s|<!--|"\s*#)|(?:.*\s)?//(?![\w/]+:)""")
# Directives for the kernel, a batch scheduler, a preprocessor or a notebook, which are not comments.
_DIRECTIVE = re.compile(r"\s*#(?:!|\$ |[A-Z]{2,} +-| MAGIC [%!]|(?:include|import|define|load|require)\b|\[)")
_COMMAND_SEPARATOR = re.compile(r"&&|\|\||[;|`]|\$\(|\s&\s|\\n")
_RUN_KEYS = r"run|script|commands?(?:_pre|_post)?|cmds?|entry_?point|entry|shell|exec(?:start|stop)?\w*"
_RUN_KEY_NAME = re.compile(rf"[\w.-]*(?:{_RUN_KEYS})|setup|bash|args", re.IGNORECASE)
_CONFIG_KEY = re.compile(r"""(?P<indent>[ \t]*(?:-[ \t]+)*)["']?(?P<key>[\w.-]+)["']?(?:[ \t]*:(?!\S)|[ \t]+=)""")
_COMMAND_PREFIX = re.compile(
    r"""(?:@\w+ly\s|[\s@+\-({\[!"']|(?:[\d*/,-]+\s+){5}|(?:RUN|CMD|ENTRYPOINT|if|then|elif|else|do|while|until)\s)*+"""
)
_ENVIRONMENT_ASSIGNMENTS = re.compile(r"""(?:\w+=(?:"[^"]*"|'[^']*'|[^\s"']*)[\s\\]+)*+""")
_DIRECTORY_PREFIX = re.compile(r"""(?:[^\s"']*/)?\Z""")
_WRAPPER_COMMAND = re.compile(
    r"(?:sudo|exec|nohup|time|timeout|env|nice|xargs|eval|watch|retry|ssh|srun|mpirun|pdsh|(?:ba|z)?sh|uvx|"
    r"(?:uv|poetry|pipenv|pdm|hatch|pixi|conda|mamba|micromamba|pipx|docker|podman|singularity|apptainer|kubectl)"
    r"\s+(?:run|exec))\s"
)
_EXPECTS_ARGUMENT = re.compile(r"(?s)(?:\s--?(?!l?c\s)\w[\w-]*\s+|\b(?:install|add|echo|grep|pkill|cd)\s.*|\S)\Z")
_INSTALL_COMMAND = re.compile(
    r"\b(?:pip[\dx.]*|uv|poetry|pdm|pixi|pipenv|conda|mamba|micromamba|apt|apt-get|apk|dnf|yum|brew|npm|yarn)"
    r"""(?:\s+(?:tool|env|-\S+))*\s+(?:install|uninstall|add|remove|download|sync|create)\b(?:(?!["']:).)*\Z|"""
    r"""--(?:with|extra|group)[ =]["']?\Z"""
)

_STOP_WORDS = (
    "the|an|is|are|was|were|be|been|not|no|of|to|that|this|these|will|would|should|must|can|cannot|could|when|which|"
    "has|have|does|by|it|its|using|for|with|without|and|or|on|in|if|but|you|your|we|please|only|via|requires|failed"
)
_PROSE_WORD = r"[A-Za-z][a-z']*[,.:]?"
# Three consecutive plain words, at least one of which is a stop word.
_SENTENCE = re.compile(
    rf"(?<![^\s\"'(])(?:{_PROSE_WORD} {_PROSE_WORD} (?i:{_STOP_WORDS})|{_PROSE_WORD} (?i:{_STOP_WORDS}) {_PROSE_WORD}|"
    rf"(?i:{_STOP_WORDS}) {_PROSE_WORD} {_PROSE_WORD})(?![^\s\"'.!?)])"
)
_CODE_PUNCTUATION = re.compile(r"[=(){};$|&<>\[\]]")
_CODE_SYNTAX = re.compile(r"\S+ (?:[a-z][\w-]* ){0,2}(?:--?[a-z]|--\s|\S+\.(?:py|ya?ml|sh)\b)|[\w.]+\(\S|\S+ import ")
_BEFORE_CODE = re.compile(r"(?:(?:^|[\"';:]|\\n)\s*import|&&|\|\||\$\(|\s-m|\s--[\w-]+=?)\s*\Z")
_PROPER_NAME = re.compile(r"[A-Z][a-z]+(?:'s)?(?![\w(=/-]|\.\w)")
_PLAIN_WORD = re.compile(r"[A-Za-z]+(?![\w(-]|\.\w)")
# `ray submit job to cluster` may be a command; `ray is not installed` is not.
_TEXT_START = re.compile(r"""(?:^|["':;|])[\s-]*\Z""")
_WORD_THEN_VERB = re.compile(rf"[a-z]+ (?!(?:{_STOP_WORDS})\b)[a-z]")
_SCRIPT_COMMAND = re.compile(r"""[\s"'-]*(?:\w+: +)?(?:\S*python[\d.]*|bash|sh|ssh|sudo|uv|docker|kubectl|\./\S+) """)
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|(?<![a-z]{2})'(?:[^'\\]|\\.)*+'""")
_OPTION_OR_ASSIGNMENT = re.compile(r"\s*(?:--[\w-]+(?:[= ]\S+)?|(?:export )?[\w.]+=[^=\s]\S*)\s*")
_LONG_WORD_SEQUENCE = re.compile(rf"(?<!\S)(?:{_PROSE_WORD} ){{9}}")
_SHELL_SYNTAX = re.compile(r"\n|\\n|&&|[;|`$]|\s--?[a-z]|\bimport ")

_CONFIG_SUFFIXES = frozenset({".yaml", ".yml", ".toml", ".ini", ".cfg"})
_ARGUMENT_SEPARATOR = r"""(?:[ \t]+(?:\\\n[ \t]*)?|["'],\s*f?["'])"""
_COMMAND_ARGUMENT = re.compile(
    rf"""{_ARGUMENT_SEPARATOR}(?:(?P<subcommand>[a-z][\w-]*)(?![\w:=(.])|--?[a-z]|"?\$|\{{)|["'],\s*[*\w]"""
)
_MODULE_INVOCATION = re.compile(
    rf"""(?:python|pypy|executable|coverage|torchrun|uv run|\$).*[\s"']-m{_ARGUMENT_SEPARATOR}\Z""", re.I | re.S
)
_MODULE_OPTION = re.compile(rb"-m\b")
# This only checks the installation, so the line is removed with the package and there is nothing to port.
VERSION_QUERY = re.compile(rf"{_ARGUMENT_SEPARATOR}--(?:version|help)\b")
_DOTTED_MODULE_NAME = re.compile(r"[\w.]+")
_PROCESS_RUNNER = re.compile(
    r"(?:(?:subprocess\.\w+|\b(?:system|p?open|Popen|check_call|check_output|getoutput|run|call|execvp?|shlex\.split|"
    r"create_subprocess_\w+|\w*(?:cmd|command|shell)\w*))\(\s*(?:args\s*=\s*)?|(?i:cmd|command|argv)\w*(?::[^=\n]+)?"
    r"""\s*=\s*)(?:[\[(]\s*)?[rfbRFB]{0,2}\Z"""
)
_COMMENTED_MAGIC = re.compile(r"\s*# (?:MAGIC |![\w./]|%%?[a-z]+ )")
_COMMENTED_CELL_MAGIC = "# MAGIC %"


def is_in_shell_comment(text: str, offset: int) -> bool:
    """Whether `offset` follows an unquoted `#` on its line."""
    return bool(_SHELL_COMMENT.match(text, _find_line_start(text, offset), offset))


def is_in_comment(text: str, offset: int) -> bool:
    """Whether `offset` is in a line comment of the shell or of another language."""
    before, _ = split_line_at(text, offset)
    return bool(_LINE_COMMENT.match(before)) or (is_in_shell_comment(text, offset) and not _DIRECTIVE.match(before))


def get_command_prefix(text: str, offset: int) -> str:
    """Return the text of the simple command up to `offset`, with line continuations joined."""
    start = _find_line_start(text, offset)
    while text.endswith("\\\n", 0, start) and offset - start < _MAX_COMMAND_LENGTH:
        start = _find_line_start(text, start - 1)
    return _COMMAND_SEPARATOR.split(text[start:offset].replace("\\\n", " "))[-1]


def is_package_manager_argument(text: str, offset: int) -> bool:
    """Whether the word at `offset` is an argument of a package manager."""
    return bool(_INSTALL_COMMAND.search(get_command_prefix(text, offset)))


def is_command_name(text: str, offset: int) -> bool:
    """Whether the word at `offset` is parsed by the shell as a command name."""
    before = get_command_prefix(text, offset)
    if key := _CONFIG_KEY.match(before):
        if not _RUN_KEY_NAME.fullmatch(key["key"]):
            return False
        before = before[key.end() :]
    for prefix_pattern in (_COMMAND_PREFIX, _ENVIRONMENT_ASSIGNMENTS, _DIRECTORY_PREFIX):
        before = prefix_pattern.sub("", before, count=1)
    return not before or (bool(_WRAPPER_COMMAND.match(before)) and not _EXPECTS_ARGUMENT.search(before.rstrip("\"'")))


def _find_config_key(text: str, offset: int) -> str:
    """Return the config key for `offset`: on the same line, or on the nearest less indented line above."""
    line_prefix = text[_find_line_start(text, offset) : offset]
    if key := _CONFIG_KEY.match(line_prefix):
        return key["key"]
    depth = len(line_prefix) - len(line_prefix.lstrip(" \t-"))
    for line in reversed(text[max(0, offset - 10 * _MAX_COMMAND_LENGTH) : offset].split("\n")[:-1]):
        if (key := _CONFIG_KEY.match(line)) and len(key["indent"]) < depth:
            return key["key"]
    return ""


def _find_line_start(text: str, offset: int) -> int:
    min_offset = max(0, offset - _MAX_COMMAND_LENGTH)
    return max(min_offset, text.rfind("\n", min_offset, offset) + 1)


def is_prose_message(string: str) -> bool:
    """Whether `string` is a long single-line sentence without shell syntax. It may quote code."""
    return bool(_LONG_WORD_SEQUENCE.search(string) and _SENTENCE.search(string)) and not _SHELL_SYNTAX.search(string)


def split_line_at(text: str, offset: int) -> tuple[str, str]:
    """Return the text of the line before `offset`, and from `offset` onward."""
    before, after = text[max(0, offset - _CONTEXT_LENGTH) : offset], text[offset : offset + _CONTEXT_LENGTH]
    return before.rpartition("\n")[2], after.partition("\n")[0]


def has_command_syntax(text: str, offset: int) -> bool:
    """Whether the word at `offset` is in an option or assignment, or is followed by command arguments."""
    before, after = split_line_at(text, offset)
    is_setting = _OPTION_OR_ASSIGNMENT.fullmatch(before + after)
    return bool(is_setting or (after[0].islower() and _CODE_SYNTAX.match(after) and not _SENTENCE.search(before)))


def is_in_prose(text: str, offset: int) -> bool:
    """Classify the quoted string at `offset`, or else its whole line if that has no code syntax."""
    before, after = split_line_at(text, offset)
    if _BEFORE_CODE.search(before) or _CODE_SYNTAX.match(after):
        return False
    if _TEXT_START.search(before) and _WORD_THEN_VERB.match(after):
        return False
    line, column = before + after, len(before)
    quoted = next((match[0] for match in _QUOTED.finditer(line) if match.start() < column < match.end()), None)
    if quoted is None and (_CODE_PUNCTUATION.search(line) or not _PLAIN_WORD.match(after)):
        return False
    words = quoted or line.partition(" #")[0]
    if _SCRIPT_COMMAND.match(words):
        return False
    is_proper_name = _PROPER_NAME.match(after) and not re.search(r"[\w./-]\Z", before)
    if is_proper_name and re.search(r"[A-Za-z] [A-Za-z{%$(]", words) and (quoted or len(words.split()) > 2):
        return True
    return bool(_SENTENCE.search(words))


def may_contain_commands(path: str) -> bool:
    """Whether `path` is a script or config file. Python source is tested separately."""
    return is_script_path(path) or (classify_path(path) is FileKind.CONFIG and get_suffix(path) in _CONFIG_SUFFIXES)


def find_commands(path: str, data: bytes, targets: tuple[str, ...]) -> Iterator[Use]:
    if not (candidates := [target for target in targets if _may_invoke_target(target, data)]):
        return
    if is_python_source(path, data):
        python = decode_python_source(path, data)
        commands = (*_find_python_commands(python.text, candidates), *_find_shell_commands(python.shell, candidates))
        yield from (command._replace(line=python.get_file_line(command.line)) for command in commands)
    elif may_contain_commands(path):
        text, is_config = decode_text(data), get_suffix(path) in _CONFIG_SUFFIXES
        yield from _find_shell_commands(text, candidates, find_cluster_documents(path, text), is_config=is_config)


def _may_invoke_target(target: str, data: bytes) -> bool:
    """A byte-level prefilter that avoids decoding most files that only import `target`."""
    if not contains_text(data, target.encode()):
        return False
    name = re.escape(target.encode())
    as_program = rb"(?<!\w%b)(?<!import %b)(?<!from %b)(?:[ \t]+[-a-z$\"{\\]|\\?[\"'],)" % (name, name, name)
    as_module = rb"(?<=-m %b)" % name
    # Such strings are common in tests as patch targets, so they count only after `-m`.
    as_string = rb"(?<=[\"']%b)(?=[\w.]*\\?[\"'])(?P<string>)" % name
    as_any = re.compile(rb"%b(?:%b|%b|%b)" % (name, as_program, as_module, as_string))
    return any(
        match["string"] is None or _MODULE_OPTION.search(data, max(0, match.start() - _CONTEXT_LENGTH), match.start())
        for match in find_matches_with_prefix(data, target.encode(), as_any)
    )


def _find_shell_commands(
    text: str, targets: list[str], clusters: Sequence[range] = (), *, is_config: bool = False
) -> Iterator[Use]:
    lines = PythonSource(text)
    for target in targets:
        for offset in find_identifier(text, target):
            name = _parse_invocation(text, offset, target, is_config=is_config)
            if name and not is_in_shell_comment(text, offset) and not any(offset in cluster for cluster in clusters):
                yield Use(lines.get_line_number(offset), target, UseKind.COMMAND, Context.MODULE, name)


def _parse_invocation(text: str, offset: int, target: str, *, is_config: bool = False) -> str | None:
    """Return the command or module run at `offset`. If `is_config`, a command must be under a key such as `run`."""
    is_module = _MODULE_INVOCATION.search(get_command_prefix(text, offset)[-_CONTEXT_LENGTH:])
    if is_module and (module := _parse_module_name(text, offset)):
        return module
    argument = _COMMAND_ARGUMENT.match(text, offset + len(target))
    if "." in target or not argument or not is_command_name(text, offset) or is_in_prose(text, offset):
        return None
    is_setting = is_config and not _RUN_KEY_NAME.fullmatch(_find_config_key(text, offset))
    if is_setting or VERSION_QUERY.match(text, offset + len(target)):
        return None
    return f"{target} {redact_text(argument['subcommand'])}" if argument["subcommand"] else target


def _find_python_commands(text: str, targets: list[str]) -> Iterator[Use]:
    """Find `targets` in string literals that are passed to a process runner or assigned to a command variable."""
    source = PythonSource(text)
    contexts = ContextFinder(source)
    for target in targets:
        for offset in find_identifier(text, target):
            # A prefilter that avoids lexing. A leading `#` is a comment in both Python and embedded shell scripts.
            before = text[max(0, offset - _CONTEXT_LENGTH) : offset]
            is_comment_line = before.rpartition("\n")[2].lstrip().startswith("# ") and "\n" in before
            if is_comment_line or not ("-m" in before or _COMMAND_ARGUMENT.match(text, offset + len(target))):
                continue
            literal = source.find_literal_at(offset)
            if literal and text[literal[0]] != "#" and (name := _parse_literal(text, literal[0], offset, target)):
                context = contexts.get_context(literal[0], starts_statement=False)
                yield Use(source.get_line_number(offset), target, UseKind.COMMAND, context, name)


def _parse_literal(text: str, string_start: int, offset: int, target: str) -> str | None:
    if offset == string_start + 1 and _MODULE_INVOCATION.search(text, max(0, offset - _CONTEXT_LENGTH), offset):
        return _parse_module_name(text, offset)
    if not _PROCESS_RUNNER.search(text[max(0, string_start - _CONTEXT_LENGTH) : string_start]):
        return None
    # The slice extends past the literal, because the arguments may be the next list items.
    return _parse_invocation(text[string_start : offset + _CONTEXT_LENGTH], offset - string_start, target)


def _parse_module_name(text: str, offset: int) -> str | None:
    return module[0].rstrip(".") if (module := _DOTTED_MODULE_NAME.match(text, offset)) else None


def is_in_magic_comment(text: str, offset: int) -> bool:
    before, after = split_line_at(text, offset)
    if not _COMMENTED_MAGIC.match(before + after):
        return False
    cell = text.rfind(_COMMENTED_CELL_MAGIC, 0, offset)
    return cell < 0 or not text.startswith("md", cell + len(_COMMENTED_CELL_MAGIC))
