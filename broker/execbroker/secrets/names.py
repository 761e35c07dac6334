"""Which names say that their value is a secret."""

# ruff: noqa: SIM905 (the tables read best as plain words)

from __future__ import annotations

import re
from functools import lru_cache

from .shapes import is_like_a_password, is_path

# No ordinary word ends in these, so whatever is run together with them counts: PGPASSWORD.
_ENDINGS = tuple(
    """TOKEN SECRET PASSWORD PASSWD PASSPHRASE PASSCODE CREDENTIAL WEBHOOK AUTH DSN JWT
    AUTHORIZATION COOKIE BEARER MNEMONIC CONNECTIONSTRING CONNSTR""".split()
)
# These do end ordinary words (MONKEY, BYPASS, OLDPWD), so they count alone or after an owner.
_SHORT = tuple("KEY PASS PWD PW PAT PSK CRED OTP TOTP SALT".split())
_OWNERS = tuple(
    """API APP ACCESS ACCOUNT ADMIN AUTH AWS CLIENT DB DEPLOY ENC ENCRYPTION FTP GPG HOST LDAP
    LICENSE LICENCE MAIL MASTER MYSQL PASS PG PRIV PRIVATE PROXY REDIS ROOT SECRET SESSION SIGN
    SIGNING SMTP SQL SSH SSL STORE TLS USER VNC""".split()
)
# What may follow in the same word: SECRETKEY, TOKENFILE, WEBHOOKURL.
_TAILS = ("", *"KEY ID FILE PATH URL URI VALUE DATA JSON HASH BASE HEADER STRING".split())
# A name that ends in one of these says something about a secret, and holds none: AUTH_MODE.
_SETTINGS = frozenset(
    """ENABLED DISABLED REQUIRED MODE TYPE METHOD PROVIDER BACKEND SCHEME STRATEGY STORE HELPER
    COMMAND CMD ALGORITHM FORMAT NAME DOMAIN PORT REGION REALM ISSUER AUDIENCE SCOPE FILE PATH DIR
    TTL TIMEOUT EXPIRY LIFETIME LIMIT LENGTH SIZE COUNT BUDGET ROUND VERSION POLICY PROMPT STDIN
    BINDING""".split()
)
# Who logs in, and where, is public: AUTH_URL. But WEBHOOK_URL and PASSWORD_USER are secrets.
_PARTIES = ("URL", "URI", "ENDPOINT", "HOST", "USER", "USERNAME", "EMAIL")
_LOGINS = ("AUTH", "AUTHORIZATION", "TOKEN", "JWT", "VAULT")
_AMOUNTS = frozenset("MAX MIN NUM TOKENS".split())
_BOOLEANS = frozenset(("", *"0 1 true false yes no on off none null".split()))
_PUBLIC = frozenset("PUBLIC PUBLISHABLE PUB SORT CACHE PARTITION".split())  # Before KEY.
# Random-looking values that are ids or digests.
_IDENTIFIERS = frozenset("ID IDS SHA HASH DIGEST CHECKSUM INTEGRITY FINGERPRINT CERT".split())

# Secrets by name alone, and names that only look like one. Each vendor has its own name for the
# header that holds its key, so all of OpenTelemetry's headers count.
_SECRET_NAME = r"(?:.*_)?CONN(?:ECTION_STRING|_STR)(?:_.*)?|BW_SESSION|OP_SESSION(?:_.*)?"
_SECRET_NAME += r"|OTEL_EXPORTER_\w*HEADERS"
_HARMLESS = r"PWD|GIT_CONFIG_KEY_\d+"

STEMS = tuple(
    """token secret pass key pw cred auth dsn jwt cookie bearer webhook mnemonic conn psk otp salt
    _session otel_""".split()
)
"""In lower case, each secret name holds one of these, or the word `pat`."""


def _words(name: str) -> list[str]:
    return [word.upper() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _is_secret_word(word: str) -> bool:
    """`word` is in upper case."""
    for tail in filter(word.endswith, _TAILS):
        stem = word.removesuffix(tail).removesuffix("S" * (not word.endswith(f"SS{tail}")))
        owners = (stem.removesuffix(short) for short in _SHORT if stem.endswith(short))
        if stem.endswith(_ENDINGS) or any(not each or each.endswith(_OWNERS) for each in owners):
            return True
    return "PASSWORD" in word or "PASSWD" in word


@lru_cache(1024)
def is_secret_name(name: str) -> bool:
    lower = name.lower()
    if not any(stem in lower for stem in (*STEMS, "pat")) or re.fullmatch(_HARMLESS, name):
        return False
    # Both as written and split at its humps: "apiKeyProd" needs the one, "PassWord" the other.
    words = _words(name)
    if any(map(_is_secret_word, {*words, *re.findall("[A-Z]+", name.upper())})):
        return True
    suspect = "conn" in lower or "session" in lower or "otel" in lower
    return suspect and re.fullmatch(_SECRET_NAME, "_".join(words)) is not None


def names_a_secret(name: str, value: str) -> bool:
    """Whether the name is a secret's, and the value is no switch, amount, path or setting."""
    if not is_secret_name(name) or value.lower() in _BOOLEANS:
        return False
    if len(value) < 4 and not re.search(r"[\w|>]", value):  # YAML's `>` announces a long value.
        return False
    *before, last = _words(name)
    if is_path(value) and not last.endswith(("PASSWORD", "PASS", "SECRET")):
        return False
    if last == "KEY" and before and before[-1] in _PUBLIC:
        return False
    if not _AMOUNTS.isdisjoint([*before, last]) and re.fullmatch(r"-?[\d_.]{1,9}[kKM]?", value):
        return False
    if last in _PARTIES:
        is_setting = any(word.endswith(_LOGINS) for word in before)
    else:
        is_setting = not _SETTINGS.isdisjoint((last, last.removesuffix("S")))
    return not is_setting or (is_like_a_password(value) and re.search(r"\d", value) is not None)


def names_an_identifier(name: str) -> bool:
    """Whether a random-looking value under this name is meant to be seen."""
    words = _words(name)
    return not (_IDENTIFIERS.isdisjoint(words[-1:]) and _PUBLIC.isdisjoint(words))
