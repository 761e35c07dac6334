"""Keeping secrets out of the sandbox's environment."""

# ruff: noqa: SIM905 (the tables read best as plain words)

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

# Words that no ordinary word ends in, so whatever is run together with them counts: PGPASSWORD.
_ENDINGS = """TOKEN SECRET PASSWORD PASSWD PASSPHRASE PASSCODE CREDENTIAL WEBHOOK AUTH DSN JWT
    AUTHORIZATION COOKIE BEARER MNEMONIC CONNECTIONSTRING CONNSTR"""
# These do end ordinary words (MONKEY, BYPASS, OLDPWD), so they count alone or after an owner.
_SHORT = "KEY PASS PWD PW PAT PSK CRED OTP TOTP SALT"
_OWNERS = """API APP ACCESS ACCOUNT ADMIN AUTH AWS CLIENT DB DEPLOY ENC ENCRYPTION FTP GPG HOST LDAP
    LICENSE LICENCE MAIL MASTER MYSQL PASS PG PRIV PRIVATE PROXY REDIS ROOT SECRET SESSION SIGN
    SIGNING SMTP SQL SSH SSL STORE TLS USER VNC"""
# What may follow in the same word: SECRETKEY, TOKENFILE, WEBHOOKURL.
_TAILS = "KEY ID FILE PATH URL URI VALUE DATA JSON HASH BASE HEADER STRING"


def _any(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


_SECRET_WORD = (
    rf"(?:.*{_any(_ENDINGS)}|(?:.*{_any(_OWNERS)})?{_any(_SHORT)})S?{_any(_TAILS)}?"
    r"|.*(?:PASSWORD|PASSWD).*"
)
# Each secret word holds one of these. Looking first often saves compiling that long pattern.
_STEMS = f"{_ENDINGS} {_SHORT}".split()
# Secrets by name alone, and names that only look like one.
_SECRET_NAME = (
    r"(?:.*_)?(?:CONNECTION_STRING|CONN_STR)(?:_.*)?|BW_SESSION|OP_SESSION(?:_.*)?"
    r"|OTEL_EXPORTER_\w*HEADERS"  # each vendor has its own name for the header with the key
)
_HARMLESS = r"PWD|GIT_CONFIG_KEY_\d+|PYTHON_KEYRING_BACKEND"
_SECRET_VALUE = (
    r"(?i)://[^\s/:]*:[^\s/]+@"  # a URL with a password
    r"|https?://[\w-]{20,}@"  # or with a token for its user
    r"|(?:^|[?&;\s])(?:password|pwd|(?:access_|auth_|private_)?token|api_?key|secret)=[^\s&;]"
    # An HTTP header that carries a credential, as `Name: value`, `Name=value` or JSON.
    r"|(?:authorization|api[-_]?key|(?:auth|access|private|security|vault)-token|\bcookie)"
    r"""["']? *(?:=|: |:["']|%3[ad]) *["']?[^\s"',;]"""
    r"|authorization:(?:basic|bearer|token) "
    r"|\bbearer(?: |%20)[\w.~+/-]{16}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY"
)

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


def is_secret_value(value: str) -> bool:
    return re.search(_SECRET_VALUE, value) is not None


def is_secret_name(name: str) -> bool:
    if re.fullmatch(_HARMLESS, name):
        return False
    # Both as written and split at its humps: "apiKeyProd" needs the one, "PassWord" the other.
    humps = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name)
    words = re.findall("[A-Z]+", f"{name} {humps}".upper())
    suspects = {word for stem in _STEMS for word in words if stem in word}
    return bool(re.fullmatch(_SECRET_NAME, humps.upper())) or any(
        re.fullmatch(_SECRET_WORD, word) for word in suspects
    )


def _mend_git_config(kept: dict[str, str], env: Mapping[str, str]) -> None:
    """git will not start if one of the pairs that GIT_CONFIG_COUNT counts has lost its value."""
    if "GIT_CONFIG_COUNT" in kept:
        for name in env.keys() - kept.keys():
            if re.fullmatch(r"GIT_CONFIG_VALUE_\d+", name):
                kept[name] = ""
            elif re.fullmatch(r"GIT_CONFIG_KEY_\d+", name):
                kept[name] = "execbroker.dropped"


def scrub(env: Mapping[str, str], *, allowlist: bool, passthrough: Sequence[str]) -> dict[str, str]:
    """`env` less what looks secret, or with `allowlist` less all but the operational names.

    What matches a name or glob in `passthrough` stays, whatever it looks like.
    """

    def stays(name: str, value: str) -> bool:
        if any(fnmatchcase(name, pattern) for pattern in passthrough):
            return True
        by_name = name in _OPERATIONAL or not (allowlist or is_secret_name(name))
        return by_name and not is_secret_value(value)

    kept = {name: value for name, value in env.items() if stays(name, value)}
    _mend_git_config(kept, env)
    return kept
