"""Keeping secrets out of the log. No I/O.

The sandbox chooses the text, and could try to hide a command by making it look like a secret. So a
mask covers only part of one word. It never covers white space, a quote, a shell operator, a path, a
URL or an option. Quotes are not trusted to pair up, since any argument may be a script in any
language.

Masking takes linear time: each pattern starts at a fixed marker, and no run of text is rescanned
for each marker inside it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache

MASK = "***"

# Every pattern below needs one of these, in lower case. Most commands have none.
_HINTS = (
    *("token", "secret", "pass", "key", "_pwd", "authorization", "://", "curl"),
    *("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "_pat_", "glpat-", "xox", "sk-", "k_live_"),
    *("k_test_", "akia", "asia", "aiza", "npm_", "hf_", "pypi-", "eyj"),
)
_ENDS_WORD = r"""\s'"`;&|<>()\\\x00-\x1f\x7f"""


class _Patterns:
    """The patterns are compiled on first use, since most sessions never need them."""

    def __init__(self) -> None:
        self.marker = re.compile(
            r"(?ai)(token|secret|pass(?:word|wd|phrase)?|key|_pwd|authorization)"
            r"""(=|\\?["']?:[ \t]{0,8}|[ \t]{1,8})(?:\\?["'])?"""
            r"(?:(?:bearer|basic|token|negotiate)[ \t]{1,8})?"
        )
        self.name = re.compile(r"[A-Za-z0-9_-]*")
        self.secret_name = re.compile(
            r"(?:token|secret|password|passwd|passphrase|authorization|mysql_pwd"
            r"|(?:api|access|secret|private|auth|account|signing|encryption|master)[_-]?key"
            r"|(?:^|[_-]|ssh)pass)\Z"
        )
        self.switch = re.compile(r"--?(?:no|ask|with|without|use|show|skip|prompt|reset)-")
        self.script_word = re.compile(rf"[^{_ENDS_WORD}${{}},]*")
        self.whole_word = re.compile(rf"[^{_ENDS_WORD}]*")
        self.ordinary = re.compile(
            r"(?i)[-/~$@=]|\.\.?/|(?:id|type|src|source)=|(?:true|false|yes|no|none|null|\d)\Z"
        )
        self.aws_secret = re.compile(r"(?=.*[A-Z])(?=.*\d)[A-Za-z0-9/+]{40}")
        self.url = re.compile(rf"(://[^{_ENDS_WORD}/?#:{{}}]*:)(?!\$)[^{_ENDS_WORD}/?#{{}}]+(?=@)")
        self.curl_user = re.compile(
            rf"""((?<!\S)(?:-u[ \t]?|--(?:proxy-)?user[ \t=])["']?[\w.@+-]*:)"""
            rf"[^{_ENDS_WORD}${{}}/]+"
        )
        self.shape = re.compile(
            r"(?a)(?<![\w-])(?:(gh[pousr]_|npm_|hf_)[A-Za-z0-9]{30,}"
            r"|(github_pat_|glpat-|[sr]k_(?:live|test)_|AIza|pypi-(?=AgE))[\w-]{20,}"
            r"|(xox[abeprs]-)\d[\w-]{10,}"
            r"|(sk-)(?=[\w-]{0,48}[A-Z])[\w-]{32,}"
            r"|(AKIA|ASIA)[A-Z0-9]{16}\b"
            r"|(eyJ)[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,})"
        )


_patterns = cache(_Patterns)


def _hinted(text: str) -> bool:
    lower = text.lower()
    for hint in _HINTS:  # noqa: SIM110 - any() is slower, and every exec comes here
        if hint in lower:
            return True
    return False


def _is_secret_name(name: str) -> bool:
    patterns = _patterns()
    name = name[-64:].lower()
    return bool(patterns.secret_name.search(name)) and not patterns.switch.match(name)


def _is_secret_value(text: str, start: int, end: int) -> bool:
    patterns = _patterns()
    value = text[start:end]
    if len(value) == 40 and patterns.aws_secret.fullmatch(value):  # it may start with a slash
        return True
    call = text.startswith("(", end) and not value.endswith("$")
    return bool(value) and not (call or "://" in value or patterns.ordinary.match(value))


def _mask_named(text: str) -> str:
    """Mask what follows `NAME=`, `--name `, `Header-Name: ` and `"name": `."""
    patterns = _patterns()
    pieces: list[str] = []
    copied = scanned = 0
    for marker in patterns.marker.finditer(text):
        start, name_end, separator = marker.end(), marker.end(1), marker[2]
        if start < scanned:
            continue
        backwards = patterns.name.match(text[max(0, name_end - 64) : name_end][::-1])
        name = backwards[0][::-1] if backwards else ""
        if separator.isspace():
            marked = name.startswith("-")
        elif separator.startswith(":"):  # a header, and not prose such as "bad token: foo"
            marked = "-" in name or name.lower() == "authorization"
        else:
            marked = True
        if not (marked and _is_secret_name(name)):
            continue
        # Where the argument itself starts with the name, no shell is going to expand the value.
        whole = name_end == len(name) and start == name_end + 1 and separator == "="
        scanned = _value_end(text, start, whole=whole)
        if _is_secret_value(text, start, scanned):
            pieces += text[copied:start], MASK
            copied = scanned
    return "".join(pieces) + text[copied:]


def _value_end(text: str, start: int, *, whole: bool) -> int:
    patterns = _patterns()
    word = patterns.whole_word.match(text, start) if whole else None
    if word is None or word.end() < len(text) or "${" in word[0] or "$IFS" in word[0]:
        word = patterns.script_word.match(text, start)
    return word.end() if word else start


def mask_text(text: str) -> str:
    """A script, an argument or a reason, with its secrets masked."""
    if not _hinted(text):
        return text
    patterns = _patterns()
    text = _mask_named(patterns.url.sub(_mask_url, text))
    if "curl" in text:
        text = "".join(map(_mask_curl, re.split(r"([;&|\n])", text)))
    return patterns.shape.sub(lambda match: match[match.lastindex or 0] + MASK, text)


def _mask_url(match: re.Match[str]) -> str:
    password = match[0][len(match[1]) :]
    # Only a script has text before its URL, and there a variable could split the word.
    in_script = not match.string[: min(match.start(), 32)].replace("+", "").isalnum()
    if "$" in password and (in_script or match.start() > 32 or "$IFS" in password):
        return match[1] + MASK + password[password.index("$") :]
    return match[1] + MASK


def _mask_curl(command: str) -> str:
    before, curl, after = command.partition("curl ")
    return before + curl + _patterns().curl_user.sub(rf"\1{MASK}", after)


def _mask_argument(program: str, previous: str, argument: str) -> str:
    if program == "curl" or program.endswith("/curl"):
        lead = "-u " if previous in ("-u", "--user", "--proxy-user") else ""
        argument = _patterns().curl_user.sub(rf"\1{MASK}", lead + argument)[len(lead) :]
    if previous.startswith("-") and _patterns().name.fullmatch(previous):  # noqa: SIM102
        if _is_secret_name(previous):
            end = _value_end(argument, 0, whole=True)
            if _is_secret_value(argument, 0, end):
                return MASK + mask_text(argument[end:])
    return mask_text(argument)


def mask_arguments(argv: Sequence[str]) -> tuple[list[str], list[int]]:
    """The arguments with their secrets masked, and the indexes of those that changed."""
    result = list(argv)
    if not _hinted(" ".join(argv)):
        return result, []
    for index in range(1, len(argv)):
        result[index] = _mask_argument(argv[0], argv[index - 1], argv[index])
    return result, [index for index, word in enumerate(result) if word != argv[index]]
