"""The formats of a few tools' own files. Those that many tools share are in redaction.py."""

from __future__ import annotations

import json
import re
from typing import Any

from ...secrets.index_urls import without_path_tokens
from .redaction import lines, toml, xml

_CURL_OPTIONS = """cacert capath compressed connect-timeout fail http1.1 insecure ipv4 ipv6 location
    max-time no-progress-meter noproxy progress-bar proxy retry show-error silent user-agent
    4 6 f k L s S"""
# Bundler names a login after its host, so that only its other settings can be told by name.
_BUNDLER = """MIRROR BUILD PATH BIN JOBS RETRY TIMEOUT WITH WITHOUT FROZEN DEPLOYMENT SSL GEM CACHE
    GLOBAL FORCE IGNORE AUTO DISABLE SILENCE"""


def nothing(text: str) -> str:
    """For a file of logins whose tool gives up if it cannot read it."""
    return ""


def no_keys(text: str) -> str:
    """The same, where the file must be JSON."""
    return "{}\n"


def pip_conf(text: str) -> str:
    return lines(without_path_tokens(text))


def uv_toml(text: str) -> str:
    return toml(without_path_tokens(text))


def _is_kept(line: str) -> bool:
    return lines(line).strip() == line.strip()


def script(text: str) -> str:
    """For an editor's settings, which are a program. A line with a secret is left empty."""

    def is_plain(line: str) -> bool:
        pairs = re.findall(r"""([\w.-]+)["'\]]*\s*=\s*(["'][^"'\s<]{12,}["'])""", line)
        return all(_is_kept(f"{name}={value}") for name, value in pairs)

    return "\n".join(line if is_plain(line) else "" for line in text.split("\n"))


def curlrc(text: str) -> str:
    """Too many of curl's options can carry a login, so only the ordinary ones are kept."""
    known = _CURL_OPTIONS.split()
    rows = (row for row in text.splitlines() if re.split(r"[\s=:]", row.lstrip(" \t-"))[0] in known)
    return lines("\n".join(rows))


def bundler(text: str) -> str:
    kept = tuple(f"BUNDLE_{name}{end}" for name in _BUNDLER.split() for end in "_:")
    rows = (row for row in text.splitlines() if row.startswith(("---", *kept)))
    # A host's name may begin like a setting. Its value is then a login, and no plain word or path.
    plain = r"""---|\S+: ["']?(?:[\w-]{0,12}|(?:/|--|vendor/|https?://).*)["']?"""
    return lines("\n".join(row for row in rows if re.fullmatch(plain, row)))


def maven(text: str) -> str:
    """For the settings that come with Maven, which are seldom more than comments."""
    used = "".join(part.rpartition("-->")[2] for part in text.split("<!--"))
    return (
        xml(text)
        if any(sign in used for sign in ("<server>", "<proxy>", "<profile>", "@"))
        else text
    )


def json_text(text: str) -> str:
    def pruned(value: Any, key: str = "") -> Any:
        if isinstance(value, list):
            return [pruned(each, key) for each in value]
        if not isinstance(value, dict):
            return value if not isinstance(value, str) or _is_kept(f"{key}={value}") else ""
        if key.lower().endswith("dependencies"):  # Their names are packages, such as jsonwebtoken.
            return {name: pruned(each, "version") for name, each in value.items()}
        is_logins = key in ("github-oauth", "gitlab-oauth", "gitlab-token", "http-basic", "bearer")
        return {} if is_logins else {name: pruned(each, name) for name, each in value.items()}

    document = json.loads(text)
    return text if (kept := pruned(document)) == document else json.dumps(kept, indent=2) + "\n"
