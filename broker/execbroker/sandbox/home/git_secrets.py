"""Taking the secrets out of git's config, so that the rest means what it did."""

from __future__ import annotations

import re

from ...secrets.files import is_plain_comment
from ...secrets.search import holds_a_secret, is_secret

_QUOTED = r'"(?:[^"\\\n]|\\\r?\n|\\.)*+"'
_PART = (
    rf"[ \t]*+(?:(?P<header>\[(?P<section>[\w-]*+)(?:[^\]\"\n]|{_QUOTED})*+\])|(?P<comment>[#;].*)"
    rf"|(?P<key>[A-Za-z][\w-]*+)[ \t]*+=?(?P<value>(?:[^\n#;\"\\]|\\\r?\n|\\.|{_QUOTED})*+)|.+)"
)
_LOGIN = r"(?<=://)[^\s/]*@"
# These name a key or a mechanism, or are the user's own words for commands.
_HARMLESS = ("user.signingkey", "sendemail.smtpauth", "alias.", "pager.", "color.")


def _without_login(text: str) -> str:
    """A user's name alone stays."""
    return re.sub(_LOGIN, lambda login: "" if holds_a_secret(f"://{login[0]}") else login[0], text)


def _entry(section: str, part: re.Match[str]) -> str:
    key = part["key"].lower()
    value = re.sub(r'\\\r?\n|(?<!\\)"', "", part["value"]).strip()
    harmless = f"{section}.{key}".startswith(_HARMLESS)
    if not harmless and is_secret(part["key"], _without_login(value)):
        return ""
    if key == "extraheader" and not is_plain_comment(value):
        return ""
    # An inline helper may print the password in any way, unless it takes it from elsewhere.
    if key == "helper" and "password=" in value and not re.search(r"password=\\?\"?[$`]", value):
        return ""
    if not holds_a_secret(value):
        return part[0]
    # Without its login, the address that is to be replaced would match more than it did.
    still = key.endswith("insteadof") or holds_a_secret(_without_login(value))
    return "" if still or "\\\n" in part[0] else _without_login(part[0])


def gitconfig(text: str) -> str:
    section, dropped = "", False

    def kept(part: re.Match[str]) -> str:
        nonlocal section, dropped
        if part["header"]:
            section = part["section"].lower()
            header = _without_login(part[0]) if section == "url" else part[0]
            dropped = holds_a_secret(header)
            return "" if dropped else header
        if dropped or part["comment"]:
            return ""
        if part["key"]:
            return _entry(section, part)
        # git will refuse this line, as it does outside the sandbox.
        return part[0] if is_plain_comment(part[0]) else "?"

    return re.sub(_PART, kept, text)
