"""Settings files that may also hold a token. The sandbox gets the settings without the token."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Callable
from typing import Any

from ..secret_variables import is_secret_name, is_secret_value

Format = Callable[[str], str]

_MAX_BYTES = 1 << 20
_LOGIN = r"(?<=://)[^\s/:]*:[^\s/]*@|(?:(?<=http://)|(?<=https://))[^\s/]+@"
_ENTRY = r"""\s*("[^"]*"|'[^']*'|(?://[^=\s]*|[^=:\s]+)(?::[^=\s]*(?=\s*=))?)\s*[=:]?\s*(.*)"""
# These say how or where to log in, and give nothing away.
_HARMLESS = (
    r"(?i)always-auth|npmAlwaysAuth|auth-type|keyring-provider|(global-)?credential-providers?"
)
# Builds make up their own properties, so a name says little. These values are never a secret.
_PLAIN = r"(?i)|true|false|[\d.]{1,5}|(?:https?\\?://|file:)\S*|(?:/[\w.-]+)+/?"
_GRADLE = r"(?:org\.gradle|systemProp\.(?:https?\.|socks|jav)|android\.|kotlin\.).*"


def _is_secret(key: str, value: str = "") -> bool:
    # In an npmrc, the key of a login starts with the registry's address.
    name = key.strip("\"'").rpartition(":")[2]
    return (is_secret_name(name) and not re.fullmatch(_HARMLESS, name)) or is_secret_value(value)


def _is_doubtful(key: str, value: str) -> bool:
    return not (re.fullmatch(_GRADLE, key) or re.fullmatch(_PLAIN, value.strip()))


def properties(text: str) -> str:
    return lines(text, _is_doubtful)


def lines(text: str, doubt: Callable[[str, str], bool] | None = None) -> str:
    """For formats with an entry on each line: ini, Java properties and plain YAML."""
    kept: list[str] = []
    dropped_at, continued = None, False
    for line in re.split(r"\r\n?|\n", text):
        indent = len(line) - len(line.lstrip())
        if dropped_at is None or not (continued or indent > dropped_at or not line.strip()):
            dropped_at = None
            if line.lstrip().startswith(("#", ";", "!")):  # An old token is often commented out.
                continue
            line = re.sub(_LOGIN, "", line)
            entry = re.fullmatch(_ENTRY, line)
            # A line may hold further entries, in YAML's braces or a JVM's arguments.
            inner = re.findall(r"""(?:[{,]\s*["']?|-D)([\w.-]+)["']?\s*[:=]""", line)
            if entry and (
                any(_is_secret(key, line) for key in (entry[1], *inner))
                or (doubt and not continued and doubt(entry[1], entry[2] if "=" in line else line))
            ):
                dropped_at = indent
            else:
                kept.append(line)
        continued = line.endswith("\\")
    return "\n".join(kept).rstrip("\n") + "\n" if any(kept) else ""


def _pruned(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {key: _pruned(each) for key, each in value.items()}
        # A table may have any name, such as that of a registry.
        return {
            key: each
            for key, each in kept.items()
            if isinstance(each, dict) or not _is_secret(key, str(each))
        }
    if isinstance(value, list):
        return list(map(_pruned, value))
    return re.sub(_LOGIN, "", value) if isinstance(value, str) else value


def docker(text: str) -> str:
    # A credential helper would only fail in the sandbox, and a plugin's keys can be anything.
    logins = ("auths", "credsStore", "credHelpers", "HttpHeaders", "plugins")
    document = {key: value for key, value in dict(json.loads(text)).items() if key not in logins}
    return json.dumps(_pruned(document), indent=2) + "\n"


def toml(text: str) -> str:
    import tomllib

    document = tomllib.loads(text)
    if (kept := _pruned(document)) == document:
        return re.sub(r"(?m)^[ \t]*#.*\n?", "", text)
    import tomli_w

    return tomli_w.dumps(kept)


def xml(text: str) -> str:
    from xml.etree import ElementTree

    root = ElementTree.fromstring(text.encode(errors="surrogateescape"))
    for parent in list(root.iter()):
        if parent.tag.startswith("{"):
            parent.tag = parent.tag.partition("}")[2]
        parent.text = parent.text and re.sub(_LOGIN, "", parent.text)
        parent.attrib = {k: re.sub(_LOGIN, "", v) for k, v in parent.items() if k[0] != "{"}
    for parent in list(root.iter()):
        for child in list(parent):
            # NuGet has <add key="…" value="…"/> where Maven has <key>value</key>.
            name = child.get("key", "") if parent.tag == "config" else child.tag
            value = child.get("value") or child.text or ""
            doubtful = parent.tag == "properties" and _is_doubtful(name, value)
            if child.tag in ("servers", "apikeys") or doubtful or _is_secret(name, value):
                parent.remove(child)
    return ElementTree.tostring(root).decode() + "\n"


def redacted(path: str, clean: Format) -> bytes | None:
    """The file's text without its secrets, or None if it cannot be parsed."""
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            return clean(file.read(_MAX_BYTES)).encode(errors="surrogateescape")
    except (OSError, ValueError, TypeError, SyntaxError, RecursionError):
        return None


def holds_more(path: str, text: bytes) -> bool:
    """Whether the file has more in it than its redacted `text`, apart from comments and spaces."""
    try:
        with open(path, "rb") as file:
            whole = file.read(_MAX_BYTES).removeprefix(codecs.BOM_UTF8)
            return re.sub(rb"(?m)^[ \t]*[#;!].*", b"", whole).split() != text.split()
    except OSError:
        return True


def shell(text: str) -> str:
    """For the start-up files of shells. The result has the same line numbers."""

    def assignment(match: re.Match[str]) -> str:
        name, value = match[1], match[3]
        if not ((name.isupper() and is_secret_name(name)) or is_secret_value(value)):
            return match[0]
        return f"_withheld{match.start()}{match[2]}''"

    word = r"""((?:'[^'\n]*'|"[^"\n]*"|[^\s'"`;&|<>()\\])+)(?=[\s;]|\Z)"""
    text = re.sub(rf"(?<!\S)(\w+)(=){word}", assignment, text)
    return re.sub(_LOGIN, "", text)


def gitconfig(text: str) -> str:
    """For git's config."""
    secret = r"(?i)\s*(?:[#;]|(?:\w*(?:token|password|smtppass)|extraheader)\s*=)"
    rows = re.sub(_LOGIN, "", text).split("\n")
    return "\n".join(row for row in rows if not (re.match(secret, row) or is_secret_value(row)))
