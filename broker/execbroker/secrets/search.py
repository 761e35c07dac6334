"""Finding secrets in text. No I/O.

The sandbox chooses most of the text, and could try to hide a command by making it look like a
secret. So a find covers only part of one word. It never covers white space, a quote, a shell
operator, a path, a host or an option. Quotes are not trusted to pair up, since any argument may be
a script in any language. Text that is `trusted` is the user's own, and there a find covers the
whole value.

A NUL in the text parts two arguments. The search takes linear time: no run of text is read again
for each marker inside it.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator

from . import options
from .names import STEMS, is_secret_name, names_a_secret, names_an_identifier
from .shapes import LONG_WORD, is_like_a_password, is_random, token_in

Span = tuple[int, int]

_NEAR = 256  # The most characters that are read again for one marker.

ENDS_WORD = r"""\s'"`;&|<>()\\\x00-\x1f\x7f"""

# The patterns are compiled on first use, since most sessions need few of them.
_WHOLE_WORD = rf"[^{ENDS_WORD}]*+"
_SCRIPT_WORD = rf"[^{ENDS_WORD}${{}},]*+"
_NAMED = (
    r"(?a)(?<![\w.-])(?=([\w.-]++)"
    r"""(=(?![=~>])|\\?["']?(?::[ \t]{0,8}|[ \t]{1,8}=[ \t]{1,8})|>|[ \t]{1,8}|\0)(\\?["'])?"""
    r"((?i:bearer|basic|token|negotiate)(?:[ \t]{1,8}|%20))?)"
)
# Programs call many things a key or a cookie, so in lower case only these endings are sure.
_SURE_NAME = (
    r"(?:token|secret|password|passwd|passphrase|authorization|pwd|_auth"
    r"|(?:api|access|secret|private|auth|account|encryption|master)[_-]?key"
    r"|(?:^|[_.-]|ssh|store|key|smtp)pass)\Z"
)
_SWITCH = r"--?(?:no|ask|with|without|use|show|skip|prompt|reset)-"
_SETS = r"(?:\bset|setenv|config)(?:[ \t\0]+-[\w-]+)*[ \t\0]+(?:\S*:)?\Z"
_ORDINARY = r"[-/~$@=*]|\.\.?/|(?:id|type|src|source)=|%s\Z|\d+:\d+\Z"
_URL = r"""://([^\s\0/?#'"]*+)([^\s\0'"`;|<>()\\]*+)"""
# A proxy's address, or a database's in Go, with no scheme. An image's digest looks much the same.
_BARE_LOGIN = (
    rf"""(?<![^\s\0='"])[\w.-]++:([^{ENDS_WORD}/@:$={{]++)@(?!sha\d)(?:[\w.-]++:\d|tcp\()"""
)
_COOKIES = r"""(?ai)(?:cookie["']?:[ \t]*|(?:--cookie|(?<![^\s\0])-b)[ \t\0=])\\?["']?(?=\w)"""
_KEY_BLOCK = r"PRIVATE KEY(?: BLOCK)?-----((?:(?:[\s-]|\\n)++(?=[a-z0-9+/]*+[A-Z])[\w+/=]{4,}+)++)"


def _has_any(lower: str, hints: tuple[str, ...]) -> bool:
    for hint in hints:  # noqa: SIM110 - any() is slower, and every exec comes here
        if hint in lower:
            return True
    return False


def has_stem(lower: str) -> bool:
    """A quick test, which text in lower case passes if it may hold a secret name."""
    return _has_any(lower, STEMS) or "pat=" in lower or "_pat " in lower


def find(text: str, *, trusted: bool = False) -> list[Span]:
    """The places of the secrets, in no order. They may overlap."""
    spans: list[Span] = []
    lower = text.lower()
    if len(text) >= 15:
        spans += _tokens(text)
    if "://" in text:
        spans += _in_urls(text, trusted)
    if "@" in text:
        spans += (login.span(1) for login in re.finditer(_BARE_LOGIN, text))
    if stem := has_stem(lower):
        spans += _named(text, trusted)
    if "cookie" in lower or "curl" in lower:
        spans += _cookies(text)
    if "PRIVATE KEY" in text:
        for block in re.finditer(_KEY_BLOCK, text):
            lines = re.compile(r"\\n|([\w+/=]+)").finditer(text, *block.span(1))
            spans += (line.span() for line in lines if line[1])
    if ("-" in text or stem) and (stem or _has_any(lower, options.HINTS)):
        for start in options.password_starts(text):
            span = _value(
                text, _end(r"""\\?["']""", text, start), trusted, whole=_is_argument(text, start)
            )
            spans += [span] if span else []
    return spans


def holds_a_secret(value: str) -> bool:
    """Whether the user's own text has a secret in it, whatever its name."""
    return "PRIVATE KEY-----" in value or bool(find(value, trusted=True))


def is_secret(name: str, value: str) -> bool:
    """Whether a variable or a setting is secret, by its name or by its value."""
    if names_a_secret(name, value):
        return True
    if name.endswith("COLORS"):  # LS_COLORS has entries such as `*passwd=0;38`.
        return False
    unnamed = len(value) >= 28 and is_random(value) and not names_an_identifier(name)
    return (unnamed and not value.startswith(("/", "sha"))) or holds_a_secret(value)


def _tokens(text: str) -> Iterator[Span]:
    for word in re.finditer(LONG_WORD, text):
        option = 2 * word[0].startswith("-")  # It may be joined to a short option.
        if span := token_in(word[0][option:]):
            yield word.start() + option + span[0], word.start() + option + span[1]


def _in_urls(text: str, trusted: bool) -> Iterator[Span]:
    login = r"[^\s\0/]*" if trusted else rf"[^{ENDS_WORD}/?#{{}}]*"
    for url in re.finditer(f"://({login})@", text):
        user, colon, password = url[1].partition(":")
        start, end = url.span(1)
        if password and not password.startswith(("$", "%s")):
            # In a script a variable could split the word, so it stays in sight.
            before = text[max(0, url.start() - 32) : url.start()].rpartition("\0")[2]
            in_script = len(before) == 32 or not before.replace("+", "").isalnum()
            if "$" in password and not trusted and (in_script or "$IFS" in password):
                end -= len(password) - password.index("$")
            yield start + len(user + colon), end
        if re.fullmatch(r"[\w-]{20,}", user) and not token_in(user):
            yield start, start + len(user)
    for url in re.finditer(_URL, text):
        for part in re.compile(r"[\w-]{20,}+").finditer(text, *url.span(2)):
            last = part.end() == url.end() and text[part.start() - 1] == "/"
            if not token_in(part[0]) and (
                (len(part[0]) >= 24 and is_random(part[0]))
                or (last and re.fullmatch("[0-9a-f]{32}", part[0]))
                or (url[1] == "hooks.slack.com" and last)
                or text.endswith("/t/", 0, part.start())  # This is how conda takes a token.
            ):
                yield part.span()


def _is_argument(text: str, start: int) -> bool:
    """Whether `start` is in the first word of an argument, where no shell expands anything."""
    before = text[max(0, start - 128) : start]
    return re.fullmatch(r"[\w.:=@-]*", before.rpartition("\0")[2]) is not None and "\0" in before


def _value(text: str, start: int, trusted: bool, *, whole: bool = False) -> Span | None:
    """The place of the value that starts here, unless it is code, a path or an option."""
    quote = text[start - 1] if text.endswith(("'", '"'), 0, start) else ""
    end = _end(_SCRIPT_WORD, text, start)
    if whole or trusted or quote == "'":  # Then `$`, braces and commas may be part of the value.
        further = _end(_WHOLE_WORD, text, end, end + _NEAR if trusted else len(text))
        literal = trusted or text[further : further + 1] in ((quote,) if quote else ("", "\0"))
        if literal and not re.search(r"\$(?:\{|IFS)", text[end : further + 1]):
            end = further
    value = text[start:end]
    call = text.startswith("(", end) and not (quote or value.endswith("$"))
    if not value or call or "://" in value or value.endswith("["):
        return None
    if re.match(_ORDINARY, value) and not (value[0] == "/" and is_random(value)):
        before = text[max(0, start - 3) : start].removesuffix(quote)
        assigned = (trusted or before[-2:-1].isupper()) and before.endswith("=")
        if not (assigned and re.match(r"[-@](?!-)|\$\w*+[!#%^*+]", value)):
            return None
    if trusted and quote:
        closing = _end(rf"(?:(?!\$[({{])[^\n`\\{quote}])*+", text, end, end + _NEAR)
        end = closing if text.startswith(quote, closing) else end
    return start, end


def _end(pattern: str, text: str, start: int, limit: int = sys.maxsize) -> int:
    found = re.compile(pattern).match(text, start, limit)
    return found.end() if found else start


def _sureness(name: str, marker: re.Match[str], before: str) -> bool | None:
    """True if the marker is sure to give the name a value, False if it may, and else None."""
    separator, lower = marker[2], name.lower()
    upper = name.rpartition(".")[2].isupper()
    sure = upper or re.search(_SURE_NAME, lower) is not None
    if separator == "=":
        return sure
    if separator == ">":
        return sure if before.endswith("<") else None
    if separator.isspace() or separator == "\0":
        if lower == "bearer":
            return False
        option = name.startswith("-") and not re.match(_SWITCH, name)
        sets = ("set" in before or "config" in before) and re.search(_SETS, before)
        return sure if option or sets else None
    if "cookie" in lower or (before.endswith(("/", "$", "${")) and not name.startswith("env.")):
        return None
    # A header or a literal is sure. Prose, as in "bad token: foo", and code are not.
    header = "-" in name or lower == "authorization"
    return sure and bool(
        marker[3] or marker[4] or header or (upper and "_" in name and "=" not in separator)
    )


def _named(text: str, trusted: bool) -> Iterator[Span]:
    """What follows `NAME=`, `--name `, `Header-Name: `, `"name": `, `<name>` and `set name `."""
    scanned = 0
    for marker in re.finditer(_NAMED, text):
        name, start = marker[1][-64:], max(marker.end(2), marker.end(3), marker.end(4))
        if name == "PWD" and text.endswith(";", 0, marker.start()):  # as ODBC has it
            name = "pwd"
        if start < scanned or not is_secret_name(name):
            continue
        before = text[max(0, marker.start() - 48) : marker.start()]
        if (sure := _sureness(name, marker, before)) is None:
            continue
        whole = not (marker[3] or marker[4]) and (not before or _is_argument(text, start))
        if span := _value(text, start, trusted, whole=whole):
            value = text[start : span[1]]
            passed_on = value.rpartition(".")[2] == name  # as in `token=args.token`
            if (sure or is_like_a_password(value)) and not passed_on:  # noqa: SIM102
                if names_a_secret(name, value):
                    scanned = span[1]
                    yield span
                    continue
        # A harmless value may hold a further name, so its end is read again.
        scanned = _end(_SCRIPT_WORD, text, start) - _NEAR


def _cookies(text: str) -> Iterator[Span]:
    pair = re.compile(rf"([\w.-]++=)?((?:(?!\$\{{|\$IFS)[^{ENDS_WORD}])*+)(; ?(?=[\w.-]++=))?")
    at = 0
    while header := re.compile(_COOKIES).search(text, at):
        at, more = header.end(), True
        while more and (found := pair.match(text, at)):
            # With no `=`, curl's option names a file.
            if (found[1] or ":" in header[0]) and found[2] and not re.match(_ORDINARY, found[2]):
                yield found.span(2)
            at, more = found.end(), bool(found[3])
