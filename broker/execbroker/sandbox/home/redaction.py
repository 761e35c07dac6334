"""Settings files that may also hold a token. The sandbox gets the settings without the token."""

from __future__ import annotations

import codecs
import json
import re
import stat
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ...base import content
from ...secrets import known
from ...secrets.files import entries, is_plain_comment
from ...secrets.names import is_secret_name
from ...secrets.search import find, holds_a_secret, is_secret
from ...secrets.shapes import is_like_a_password
from .git_secrets import gitconfig as gitconfig
from .shell_secrets import shell as shell

Format = Callable[[str], str]

_MAX_BYTES = 4 << 20
_LOGIN = (
    r"(?<=://)[^\s/:]*:[^\s/]*@|(?:(?<=http://)|(?<=https://))[^\s/]+@"
    # People paste a password with a slash as it is. What is not a port must be one.
    r"""|(?<=://)[^\s/:@\[]+:(?!\d*/|\$)[^\s@'",]*@"""
)
# An address that ends its line or its string. The group is its scheme and host.
_ADDRESS = r"""(https?://[\w.-]+(?::\d+)?)[/?][^\s"'@\\]*(?=["']?\s*\Z)"""
_ENTRY = r"""\s*("[^"]*"|'[^']*'|(?://[^=\s]*|[^=:\s]+)(?::[^=\s]*(?=\s*=))?)\s*[=:]?\s*(.*)"""
_BEFORE_COMMENT = r"""(?:"[^"]*+"|'[^']*+'|\\.|[^#;])*+"""
# A string in any of its four forms, which stays, or else a comment.
_TOML = r"""(?s)("{3}(?:[^\\]|\\.)*?"{3,5}|'{3}.*?'{3,5}|"(?:[^"\\]|\\.)*+"|'[^']*+')|#[^\r\n]*"""
# Builds make up their own properties, so a name says little. These values are never a secret.
_PLAIN = r"(?i)|true|false|[\d.]{1,5}|(?:https?\\?://|file:)\S*|(?:/[\w.-]+)+/?"
_GRADLE = r"(?:org\.gradle|systemProp\.(?:https?\.|socks|jav)|android\.|kotlin\.).*"


def _is_secret(key: str, value: str) -> bool:
    # In an npmrc, the key of a login starts with the registry's address.
    name = key.strip("\"'").rpartition(":")[2]
    # With no value here, it may follow on the next lines.
    return is_secret(name, value.strip("\"' \t") or "x")


def _is_doubtful(key: str, value: str) -> bool:
    return not (re.fullmatch(_GRADLE, key) or re.fullmatch(_PLAIN, value.strip()))


def _without_login(text: str) -> str:
    return re.sub(_LOGIN, "", text) if "@" in text else text


def _with_plain_address(text: str) -> str:
    """An address with a token keeps its host, as a tool that lost it would use the public one."""

    def plain(address: re.Match[str]) -> str:
        return f"{address[1]}/hidden/" if is_secret("url", address[0]) else address[0]

    return re.sub(_ADDRESS, plain, text) if "://" in text else text


def _without_doubtful_comment(line: str) -> str:
    """Formats differ on where a comment can start, so one that is plain stays."""
    before = re.match(_BEFORE_COMMENT, line) if "#" in line or ";" in line else None
    if before is None or is_plain_comment(comment := line[before.end() :]):
        return line
    # With no space before it, it may be part of the value, such as the fragment of a URL.
    apart = before[0][-1:].isspace() or " " in comment or is_secret_name(comment[:64])
    return before[0].rstrip() if apart or "=" not in comment else line


def properties(text: str) -> str:
    return lines(re.sub(r"(?m)(?<!\\\n)^[ \t]*!.*", "#", text), _is_doubtful)


def lines(text: str, doubt: Callable[[str, str], bool] | None = None) -> str:
    """For formats with an entry on each line: ini, Java properties and plain YAML."""
    kept: list[str] = []
    dropped_at, continued = None, False
    for line in re.split(r"\r\n?|\n", text):
        indent = len(line) - len(line.lstrip())
        if dropped_at is None or not (continued or indent > dropped_at or not line.strip()):
            dropped_at = None
            if line.lstrip().startswith(("#", ";")):  # An old token is often commented out.
                continue
            shown = _with_plain_address(_without_doubtful_comment(_without_login(line)))
            entry = re.fullmatch(_ENTRY, shown)
            # A line may hold further entries, in YAML's braces or a JVM's arguments.
            inner = re.findall(r"""(?:[{,]\s*["']?|-D)([\w.-]+)["']?\s*[:=]([^,}]*)""", shown)
            if entry and (
                holds_a_secret(shown)
                or any(_is_secret(*each) for each in (entry.groups(), *inner))
                or (doubt and not continued and doubt(entry[1], entry[2] if "=" in line else line))
            ):
                dropped_at = indent
            else:
                kept.append(shown)
        continued = line.endswith("\\")
    return "\n".join(kept).rstrip("\n") + "\n" if any(kept) else ""


def _pruned(value: Any, named: bool = True) -> Any:
    """Without `named`, the keys are the user's own words, as those of Cargo's aliases are."""
    if isinstance(value, dict):
        kept = {key: _pruned(each, key != "alias") for key, each in value.items()}
        # A table may have any name, such as that of a registry.
        return {
            key: each
            for key, each in kept.items()
            if isinstance(each, dict) or not _is_secret(key * named, str(each))
        }
    if isinstance(value, list):
        return list(map(_pruned, value))
    return _with_plain_address(_without_login(value)) if isinstance(value, str) else value


def docker(text: str) -> str:
    # A credential helper would only fail in the sandbox, and a plugin's keys can be anything.
    logins = ("auths", "credsStore", "credHelpers", "HttpHeaders", "plugins")
    document = {key: value for key, value in dict(json.loads(text)).items() if key not in logins}
    return json.dumps(_pruned(document), indent=2) + "\n"


def toml(text: str) -> str:
    import tomllib

    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError:  # The tool may know a later version of the language.
        return lines(text)
    if (kept := _pruned(document)) == document:
        return re.sub(_TOML, r"\1", text)
    import tomli_w

    return tomli_w.dumps(kept)


def xml(text: str) -> str:
    from xml.etree import ElementTree

    root = ElementTree.fromstring(text.encode(errors="surrogateescape"))
    for parent in list(root.iter()):
        if parent.tag.startswith("{"):
            parent.tag = parent.tag.partition("}")[2]
        parent.text = parent.text and _without_login(parent.text)
        parent.attrib = {k: _without_login(v) for k, v in parent.items() if k[0] != "{"}
    for parent in list(root.iter()):
        for child in list(parent):
            # NuGet has <add key="…" value="…"/> where Maven has <key>value</key>.
            name = child.get("key", "") if parent.tag == "config" else child.tag
            value = child.get("value") or child.text or ""
            doubtful = parent.tag == "properties" and _is_doubtful(name, value)
            if child.tag in ("servers", "apikeys") or doubtful or _is_secret(name, value.strip()):
                parent.remove(child)
    return ElementTree.tostring(root).decode() + "\n"


def _read(path: str) -> str:
    """It follows no link, which a sandbox that can write the folder may have put there just now."""
    found = content.read(path, _MAX_BYTES)
    if found.kind != stat.S_IFREG:
        raise ValueError("it is no regular file")
    return found.data.removeprefix(codecs.BOM_UTF8).decode(errors="surrogateescape")


def redacted(path: str, clean: Format) -> bytes | None:
    """The file's text without its secrets, or None if it cannot be parsed.

    What is taken out is masked from now on, in the log and elsewhere.
    """
    try:
        kept = clean(text := _read(path))
    except (OSError, ValueError, TypeError, SyntaxError, RecursionError):
        return None
    if kept != text:
        known.add(*_taken_out(text, kept))
    return kept.encode(errors="surrogateescape")


@lru_cache(maxsize=64)
def _taken_out(text: str, kept: str) -> tuple[str, ...]:
    """The secrets in the lines that `kept` lacks. One start asks about each file several times."""
    same = {*kept.splitlines()}
    gone = "\n".join(line for line in text.splitlines() if line not in same)
    found = [gone[start:end] for start, end in find(gone, trusted=True)]
    found += (value for _, value, _ in entries(gone) if is_like_a_password(value))
    return tuple(value for value in found if value not in kept)


def holds_more(path: str, text: bytes) -> bool:
    """Whether the file has more in it than its redacted `text`, but for plain comments."""

    def words(whole: str) -> list[str]:
        comment = r"(?m)(?<!\S)[#;!].*"
        return re.sub(comment, lambda m: "" if is_plain_comment(m[0]) else m[0], whole).split()

    try:
        whole, kept = _read(path), text.decode(errors="surrogateescape")
    except (OSError, ValueError):
        return True
    return whole != kept and words(whole) != words(kept)
