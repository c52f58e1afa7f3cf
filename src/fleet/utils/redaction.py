"""Redaction of credentials in text quoted from repositories and subprocesses."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

REDACTED = "***"

# Characters scanned on each side of a match. Some of the patterns would take minutes on a minified file.
_MAX_CONTEXT_LENGTH = 1000

type _Span = tuple[int, int]

_SECRET_NAME = re.compile(
    r"pass(?:word|wd|phrase|code)|secret|credential|(?:api|access|private|auth|master)key|masterauth|token(?!s|i[sz])|"
    r"(?<![a-z])(?:pass|pwd?|psk|pin|pat|otp|keys?|creds?|sig|signature|salt|cookie|session|auth|authorization|"
    r"bearer|jwt|dsn|login|webhook)(?![a-z])|[a-z](?:pass|pwd)(?![a-z])"
)
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")

# A name and its separator: `a=`, `"a": `, `a["b"] = `, `a: str = `, `<a>`, `--a `, `"A", `, `a("`, `ENV A `.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]++)(?:
        \\?["']?\]?(?::\ \w+(?=\ =))?\s*(?P<sign>[:?+]?=+>?|:-|:(?!//))\s*
        | \\?["'],\s*(?=[bfr]?\\?["'])
        | \((?=[bfr]?\\?["'])
        | >(?=[^<]{1,200}</)
        | (?P<space>\s+)(?!--)
    )""",
    re.VERBOSE,
)
_QUOTED_VALUE = re.compile(
    r"""[bfr]?(?P<quote>\\?"(?:"")?|'(?:'')?)(?P<value>(?:\\.|[^\\]|\\$)*?)(?:(?P=quote)(?![\w"'])|$)"""
)
# In a shell, `NAME= command` assigns an empty value.
_EMPTY_VARIABLE = re.compile(r"[A-Z][A-Z\d_]*= +")
_UNQUOTED_WORD = re.compile(r"\S*")
# An unquoted password in YAML or INI may contain spaces. It ends at an option, comment, key or pull request number.
_UNQUOTED_PHRASE = re.compile(r""".*?(?= --[a-z]| # |, ["']?\w+["']?[:=]| \([#!]\d+\)$|$)""")
_SHELL_ASSIGNMENT = re.compile(r"(?:[A-Z][A-Z\d_]*|--[\w-]+)=")
# A value that only says where the secret is: a variable, a template expression, a home file or a redirection.
_SECRET_REFERENCE = re.compile(r"\$[A-Z_]+|\$\{[A-Z_]+\}|\$\{\{ [\w.]+ \}\}|~/[\w./-]+|\}\}|>")
_STORED_SECRET_NAME = re.compile(rf"[A-Z]+(?:_[A-Z]+)+|{_SECRET_REFERENCE.pattern}")
_SPACE_SEPARATED_NAME = re.compile(
    r"-.*|[A-Z\d_]+|.*_.*|(?i:bearer|pass(word|wd|phrase)|requirepass|masterauth|X-[\w-]+)"
)
# Names whose value may be a password even if it is a dictionary word: variables, and options such as mysql's `-p`.
_OPAQUE_NAME = re.compile(r"[A-Z][A-Z\d_]+|-[akpPuUw]|--(?:proxy-)?user")
_SAFE_VALUE = re.compile(
    r"""(?i:true|false|none|null|auto|yes|no|on|off|local|debug|info|warning|error)
    | [\d.]{0,5} | v?\d+(?:\.\d+)+[a-z\d.+*,<=-]*     # a small number, or a version
    | -\w | [\[{(]+ | \$(?:[{(].*|\w+)                  # an option, a bracket, or a variable
    | [\w.-]+:\d{1,5} | \w+://.* | (?:\w+:)?[\w.+-]+@[\w-]+(?:\.[a-z]+)+  # an address
    | [\w~.${}-]*(?:/[\w.*${}-]+)+/?                    # a path
    | (?:[\[(]["'])?[a-z_][\w-]*(?:\.[A-Za-z_]\w*)+(?::\w+)?  # a dotted name, a file, or an entry point
    | [\w.]+\(.*                                        # a call
    | v\d[a-z]*-\d+ | (?:[a-z]+-)*(?:us|eu|europe|asia)-[a-z]+\d(?:-[a-z]+)*  # an accelerator, or a zone
    """,
    re.VERBOSE,
)
_QUANTITY_SUFFIX = re.compile(
    r"(?i)id|len|length|size|count|num|limit|ttl|timeout|budget|index|dim|port|memory|gpus?|cpus?|enabled|required|rate"
)
_QUANTITY = re.compile(r"""(?:\d{1,5}|(?i:true|false|none|null))(?=[,;)\]}"']*(?:\s|$))""")
# Names of non-secret attributes, as in `zone: us-east1-d`. A random-looking value is still redacted.
_SAFE_NAME_SUFFIX = re.compile(
    r"(?i)(?:(?:^|[_.-])(?:d?type|zone|region|version|backend|mode|level|device|model|dir|arch|cluster|address|host|"
    r"name|namespace|image|spec|environment|command|cmd)|path)\Z"
)
# These describe a secret without containing it, as in `AUTH_MODE=token`.
_SECRET_ATTRIBUTE_SUFFIX = re.compile(r"(?i)[_.-](?:mode|path|file|dir)\Z")
_PUNCTUATION = "\\\"'`.,;)]}"

_CREDENTIAL_SYNTAX = re.compile(
    r"""://(?P<user>[^\s"']{1,500})@(?<!\.git@)
    | (?<![\w.:/-])(?!serviceAccount:|group:|mailto:)[\w.-]++:(?!//)(?P<password>[^\s"']{1,500})@(?=[\w(\[])
    | (?<=[?&])[\w.-]++=(?!(?:true|false|\d{1,4})(?![^\s&"']))(?P<query>[^\s&"']+)
    | (?<!\S)-[apP](?P<attached>[^\s=]{4,})
    | (?:echo|printf)\ (?P<piped>[^|>]{1,500}?)\ ?[|>](?=.{0,200}(?:login|pass|sudo|token|auth|secret|base64))
    | (?i:password\ (?:to|is|was|for\ \S+(?:\ is|:))|user\ \S+\ pass
        | (?:password|token|secret|key)\b[\w\ ]{0,30}\ is:)\ (?P<told>\S+)
    | (?i:identified\ (?:with\ \w+\ )?by\ )(?P<given>\S+)
    | :/[^\s"']{0,200}?[/.](?i:(?:incoming-?|web-?)*hooks?(?:b2)?)(?:\.[\w.-]+)?/(?P<hook>[^\s"')]+)
    | (?i:login|auth\w{0,20})\((?P<arguments>[^)]+)
    """,
    re.VERBOSE,
)
# Commands and calls with a positional password. Its index varies, so all arguments are redacted.
_POSITIONAL_CREDENTIAL = re.compile(
    r"""\b(?:(?:ht|ch|smb|mosquitto_|openssl\ )passwd|wpa_passphrase|sqlplus|net\ user?|ConvertTo-SecureString
        | rabbitmqctl\ \w+_(?:user|password)|redis-cli\b.{0,200}\ auth|ssh-keygen\b.{0,200}\ -N|mc\ alias\ set
        | gh\ secret\ set|create\ secret\ generic|poetry\ config\ (?:http-basic|pypi-token)\S*
        )\ (?P<command>(?:"[^"]*"|'[^']*'|[^;&|])+)
    | \b(?:wandb|vault|comet|swanlab)\ login\ (?:--\S+\ )*(?P<key>[^\s;&|-]+)(?=\s*(?:$|[;&|\#]|--))
    | (?:\bsudo\ -S|-stdin)\b.{0,200}<<<\ ?(?P<fed>.+)
    | \bldap\w+\ .{0,200}-w(?P<bind>\S+)
    | (?<!\S)-[uU][\w.-]+:(?P<after_user>\S+)
    | ^[\w.*-]+:(?:\d{4,5}|\*):[\w*-]+:[\w*-]+:(?P<pgpass>\S+)$
    | (?:[cC]onnect(?:ion)?|FTP|FTP_TLS|create_\w*user)\([^,()]*,\s*["'][^"']*["'],\s*["'](?P<third>[^"']+)
    """,
    re.VERBOSE,
)
_PASSWORD_KEYWORD = re.compile(r"(?i)pass(?:word|wd|phrase)|credentials\(")
_STRING = re.compile(r"""(?<!\w)[bfr]?(?P<quote>\\?["'])(?P<value>[^"'\\]*)(?P=quote)""")
# The hash in a link to a commit is public.
_WORD = re.compile(r"(?<![A-Za-z\d])(?<!/blob/)(?<!/commit/)[A-Za-z\d]{6,}")
_TOKEN = re.compile(r"[\w+/=~-]{6,}")
_TOKEN_PREFIX = re.compile(r".*=|.*/[a-z_-]{3,}/")
_WORD_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_RANDOM_SEQUENCE = re.compile(r"[b-df-hj-np-tv-xz]{7}|[a-z]{25}|[A-Z]{17}|\d{9}|[A-Z]{9}\d|\d[A-Z]{9}")
_LONG_WORD_LENGTH = 12
_MIN_MEAN_PART_LENGTH = 3
_SENTENCE = re.compile(r"[\w.'-]+ [\w`]")
_MIXED_CHARACTER_VALUE = re.compile(
    r"(?=[^/]*[A-Za-z]\d|[^/]*\d[A-Za-z]|.*[A-Za-z\d][!#%^&*@][A-Za-z\d]|[\w-]*-\d{3})[^/]{6,}"
)
# A name whose value is on the next line: `a:`, `a: |`, `a = (`, `--a \`, or Kubernetes' `name: A`.
_NAME_BEFORE_LINE_BREAK = re.compile(
    r"""^\W*+(?P<key>[\w.-]++)["']?:\s*[|>]?[+-]?\s*$
    | (?<![\w.-])(?P<variable>[\w.-]++)\s*=\s*(?:[(\\]|"{3})?\s*$
    | (?<![\w-])(?P<option>--[\w-]++)["',\s\\]*$
    | name["']?:\s*["']?(?P<entry>[A-Z_]+)["',\s]*$
    """,
    re.VERBOSE,
)
# A nested entry of a section such as `auth:`.
_USER_ENTRY = re.compile(r"\s*\w*user(?:name)?: \S+")
_QUOTED_TEXT = re.compile(r"""(?<!\w)(["'`])(?:(?!\1).){2,}(?:\1|$)""")


def redact_text(text: str) -> str:
    """Redact one line of untrusted text, such as a commit subject. Truncate only after redacting."""
    line = text[: 2 * _MAX_CONTEXT_LENGTH]
    return _mask_spans(line, _find_secret_spans(line), 0, _MAX_CONTEXT_LENGTH)


def extract_redacted_line(text: str, offset: int = 0, context_length: int = 200) -> str:
    """Return the redacted line of `text` around `offset`. Secrets are detected before the line is truncated."""
    start = text.rfind("\n", 0, offset) + 1
    window_start = max(start, offset - _MAX_CONTEXT_LENGTH)
    line = text[window_start : offset + _MAX_CONTEXT_LENGTH].partition("\n")[0]
    line_above = text[max(0, start - context_length) : max(0, start - 1)].rpartition("\n")[2]
    pending_name = _NAME_BEFORE_LINE_BREAK.search(line_above)
    if pending_name and is_secret_name(pending_name[pending_name.lastgroup or 0]) and not _USER_ENTRY.fullmatch(line):
        return REDACTED
    column = offset - window_start
    # A value that equals the search term reveals nothing.
    spans = _find_secret_spans(line)
    secrets = [(left, right) for left, right in spans if not (left == column > 0 and _is_plain_word(line[left:right]))]
    left, right = column - context_length // 2, column + context_length
    # Truncate at a space, if the context has one.
    left = max(left, line.find(" ", left, column)) if left > 0 else 0
    right = space if right < len(line) and (space := line.rfind(" ", column, right)) > 0 else right
    prefix, suffix = ("…" if omitted.strip() else "" for omitted in (line[:left], line[right:]))
    return prefix + _mask_spans(line, secrets, left, right).strip() + suffix


def redact_parser_error(error: object) -> str:
    """Redact a parser error, including every quoted value, since those have no name to classify them by."""
    return redact_text(_QUOTED_TEXT.sub(REDACTED, str(error).partition("\n")[0]))


def _mask_spans(line: str, secrets: list[_Span], start: int, end: int) -> str:
    pieces = []
    for span_start, span_end in secrets:
        if span_end > start and span_start < end:
            pieces += [line[start:span_start], REDACTED]
            start = span_end
    return "".join(pieces) + line[start:end]


# Cached, because the versions of a file share most of their lines.
@lru_cache(maxsize=512)
@lru_cache(maxsize=1 << 14)
def _find_secret_spans(line: str) -> list[_Span]:
    """Return the sorted, non-overlapping spans of possible secrets in `line`."""
    matches = chain(_CREDENTIAL_SYNTAX.finditer(line), _POSITIONAL_CREDENTIAL.finditer(line))
    spans = [match.span(match.lastgroup or 0) for match in matches]
    spans += chain(_find_assigned_value_spans(line), _find_password_literal_spans(line), _find_random_token_spans(line))
    is_hidden = bytearray(len(line))
    for start, end in spans:
        is_hidden[start:end] = b"*" * (end - start)
    return [run.span() for run in re.finditer(rb"\*+", is_hidden)]


def _find_assigned_value_spans(line: str) -> Iterator[_Span]:
    """Yield the spans of assigned values in `line`, except where both the name and the value format are safe."""
    redacted_end = 0
    for setting in _ASSIGNMENT.finditer(line):
        name, start = setting["name"], setting.end()
        if start < redacted_end or (setting["space"] and not _SPACE_SEPARATED_NAME.fullmatch(name)):
            continue
        if is_secret_name(name) or (name.lower() == "value" and is_secret_name(line[: setting.start()])):
            is_phrase = setting["sign"] and not _SHELL_ASSIGNMENT.fullmatch(setting[0])
            span = _find_value_span(line, start, _UNQUOTED_PHRASE if is_phrase else _UNQUOTED_WORD)
            reference_pattern = _STORED_SECRET_NAME if name == "--secret" else _SECRET_REFERENCE
            is_reference = reference_pattern.fullmatch(line[slice(*span)])
            if is_reference or _SECRET_ATTRIBUTE_SUFFIX.search(name) or _is_quantity(name, line, start):
                continue
        elif _EMPTY_VARIABLE.fullmatch(setting[0]) or (setting["sign"] == ":" and _SENTENCE.match(line, start)):
            continue
        elif setting["sign"] or (name.startswith("-") and not line.endswith("mkdir ", 0, setting.start())):
            span = _find_value_span(line, start, _UNQUOTED_WORD)
            if _is_safe_value(name, line[slice(*span)]):
                continue
        else:
            continue
        redacted_end = span[1]
        yield span


def _find_password_literal_spans(line: str) -> Iterator[_Span]:
    """Yield the spans of single-word string literals if `line` mentions a password, since any may be its value."""
    for string in _STRING.finditer(line) if _PASSWORD_KEYWORD.search(line) else ():
        value = string["value"]
        if not (" " in value or value.startswith("-") or is_secret_name(value) or _SAFE_VALUE.fullmatch(value)):
            yield string.span("value")


def _find_value_span(line: str, start: int, unquoted: re.Pattern[str]) -> _Span:
    if quoted := _QUOTED_VALUE.match(line, start):
        return quoted.span("value")
    match = unquoted.match(line, start)
    return match.span() if match else (start, len(line))


def _is_quantity(name: str, line: str, start: int) -> bool:
    """Return whether `name` ends in a unit and its value is a short number or boolean, as in `max_token_len=1024`."""
    last_word = re.split(r"[_.-]", _CAMEL_CASE_BOUNDARY.sub("_", name))[-1]
    return bool(_QUANTITY_SUFFIX.fullmatch(last_word) and _QUANTITY.match(line, start))


def _is_safe_value(name: str, value: str) -> bool:
    value = value.rstrip(_PUNCTUATION)
    if _SAFE_VALUE.fullmatch(value) or _SAFE_NAME_SUFFIX.search(name):
        return True
    # The words of a multi-word value are checked individually by `_find_random_token_spans`.
    return not _OPAQUE_NAME.fullmatch(name) and (" " in value or not _MIXED_CHARACTER_VALUE.fullmatch(value))


def _find_random_token_spans(line: str) -> Iterator[_Span]:
    """Yield the spans of random-looking tokens. The test is stricter if `line` contains a secret name."""
    has_secret_name = is_secret_name(line)
    for token in _TOKEN.finditer(line):
        words = _WORD.finditer(line, *token.span())
        if random_words := [word for word in words if not _is_natural_word(word[0], strict=has_secret_name)]:
            # A token may contain separators, so all of it is redacted except a leading name or directory prefix.
            prefix = _TOKEN_PREFIX.match(line, token.start(), random_words[0].start())
            yield prefix.end() if prefix else token.start(), token.end()


def _is_plain_word(text: str) -> bool:
    return text.isalpha() and text.islower() and len(text) < _LONG_WORD_LENGTH


def _is_natural_word(word: str, *, strict: bool) -> bool:
    """Return whether `word` resembles `RayPPOTrainer` or `bfloat16`. Random text has short parts and few vowels."""
    parts = _WORD_PART.findall(word)
    has_extra_numbers = sum(map(str.isdigit, parts)) > (0 if strict else 1)
    if has_extra_numbers or len(word) < len(parts) * _MIN_MEAN_PART_LENGTH or _RANDOM_SEQUENCE.search(word):
        return False
    if len(word) < _LONG_WORD_LENGTH:
        return True
    letters = Counter(word.lower())
    vowels, rare = (sum(letters[letter] for letter in kind) for kind in ("aeiouy", "jqxz"))
    return vowels >= len(word) / 4 and rare <= len(word) / 10


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(_CAMEL_CASE_BOUNDARY.sub("_", name).lower()))
