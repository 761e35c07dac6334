"""Keeping secrets out of the sandbox's environment."""

# ruff: noqa: SIM905 (the tables read best as plain words)

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from ..secrets.index_urls import names_an_index, without_path_tokens
from ..secrets.search import holds_a_secret, is_secret

# Whole names only: a prefix such as PYTHON or LC_ would let PYTHON_API_KEY through.
_OPERATIONAL = frozenset(
    """
    PATH HOME USER LOGNAME SHELL PWD HOSTNAME TZ TZDIR TMPDIR TMP TEMP CI SOURCE_DATE_EPOCH
    LANG LANGUAGE LC_ALL LC_ADDRESS LC_COLLATE LC_CTYPE LC_IDENTIFICATION LC_MEASUREMENT
    LC_MESSAGES LC_MONETARY LC_NAME LC_NUMERIC LC_PAPER LC_TELEPHONE LC_TIME LOCALE_ARCHIVE
    TERM TERMINFO TERMINFO_DIRS COLORTERM COLUMNS LINES NO_COLOR FORCE_COLOR CLICOLOR
    EDITOR VISUAL PAGER MANPATH
    XDG_CACHE_HOME XDG_CONFIG_HOME XDG_CONFIG_DIRS XDG_DATA_HOME XDG_DATA_DIRS XDG_STATE_HOME
    SSL_CERT_FILE SSL_CERT_DIR CURL_CA_BUNDLE REQUESTS_CA_BUNDLE NODE_EXTRA_CA_CERTS
    GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL
    CC CXX LD_LIBRARY_PATH PKG_CONFIG_PATH
    VIRTUAL_ENV CONDA_PREFIX CONDA_DEFAULT_ENV PYENV_ROOT PYENV_VERSION PYTHONPATH PYTHONHOME
    PYTHONUNBUFFERED PYTHONDONTWRITEBYTECODE PYTHONIOENCODING PYTHONUTF8
    NODE_ENV NODE_PATH NVM_DIR CARGO_HOME RUSTUP_HOME RUSTUP_TOOLCHAIN
    GOPATH GOROOT GOCACHE GOMODCACHE JAVA_HOME GEM_HOME GEM_PATH
    """.split()
)


def _mend_git_config(kept: dict[str, str], env: Mapping[str, str]) -> None:
    """git will not start if one of the pairs that GIT_CONFIG_COUNT counts has lost its value."""
    if "GIT_CONFIG_COUNT" in kept:
        for name in env.keys() - kept.keys():
            if re.fullmatch(r"GIT_CONFIG_VALUE_\d+", name):
                kept[name] = ""
            elif re.fullmatch(r"GIT_CONFIG_KEY_\d+", name):
                kept[name] = "execbroker.dropped"


def _has_an_odd_login(value: str) -> bool:
    if not (("@" in value and ":" in value) or ("://" in value and "=" in value)):
        return False
    from ..secrets import addresses

    return addresses.has_an_odd_login(value)


def _harmless_part(name: str, value: str) -> str | None:
    # A socket is no secret, but it is hidden, and ssh would complain of it.
    if name == "SSH_AUTH_SOCK":
        return None
    secret = holds_a_secret(value) if name in _OPERATIONAL else is_secret(name, value)
    if not (secret or _has_an_odd_login(value)):
        return without_path_tokens(value) if names_an_index(name) else value
    if "://" not in value and "@" not in value and "=" not in value.rstrip("="):
        return None
    from ..secrets import addresses  # Most sessions have no such variable.

    rest = addresses.without_passwords(value)
    if rest and is_secret(name, rest) and not addresses.names_a_database(name, rest):
        return None
    return rest or None


def scrub(env: Mapping[str, str], *, allowlist: bool, passthrough: Sequence[str]) -> dict[str, str]:
    """`env` less what looks secret, or with `allowlist` less all but the operational names.

    An address only loses its password. What matches a name or glob in `passthrough` stays whole,
    whatever it looks like.
    """
    kept = {}
    for name, value in env.items():
        if any(fnmatchcase(name, pattern) for pattern in passthrough):
            kept[name] = value
        elif allowlist and name not in _OPERATIONAL:
            continue
        elif (part := _harmless_part(name, value)) is not None:
            kept[name] = part
    _mend_git_config(kept, env)
    return kept
