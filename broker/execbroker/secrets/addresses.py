"""A service's address, less its password.

A program that finds no DATABASE_URL skips its tests or turns to another database. One that finds
the address without the password either works as before or fails to log in. Only the forms below
are taken apart, and only the parts that are known to be harmless stay.
"""

from __future__ import annotations

import re
from urllib.parse import unquote

from .index_urls import without_path_tokens
from .known import is_distinctive
from .names import is_secret_name
from .search import holds_a_secret

# These have accounts. Elsewhere the user's name may be the secret, as in https://KEY:x@host.
_DATABASE = r"""(?xi)(jdbc:|r2dbc:)?
    (postgres(ql)?|postgis|pgsql|mysql2?|mariadb|mssql|sqlserver|oracle|cockroach(db)?|clickhouse
    |mongodb|rediss?|valkeys?|amqps?|neo4j|bolt|cassandra|ecto|sqlite3?)(\+\w+)?"""
_HOST = r"(?:[\w.%-]*+|\[[\w:.%]++\])(?::\d{1,5})?"
_URL = (
    r"(?P<scheme>(?:jdbc:|r2dbc:)?[A-Za-z][\w+.-]*)://(?:(?P<login>[^\s/]*)@)?"
    rf"(?P<place>{_HOST}(?:,{_HOST})*(?:/[\w.~%+/-]*)?)(?:(?P<mark>[?;])(?P<options>[^@\s]*))?"
)
_GO_MYSQL = (
    r"(?P<login>[\w.-]+(?::\S*)?)@"
    r"(?P<place>(?:tcp|unix)\([\w.:/\[\]-]+\)/[\w-]*)(?:(?P<mark>\?)(?P<options>[^@\s]*))?"
)
_NEXT_URL = r"([\s,]+)(?=[A-Za-z][\w+.-]*://)"
# `holds_a_secret` passes over these logins, since in a command line they could be paths or code.
_ODD_LOGIN = r"""(?x)
    ://[^\s/:@\[]*(?:%3[Aa]|:(?!\d{1,5}(?![^/?\s,;])|(?:\$\{?[A-Z_]+\}?|%s)?@))
        (?:(?!://).)*@  # The password has a `/` or a space, or starts with `$`.
    |(?<!http)(?<!https)://[^\s/:@]*:\d+/[^\s?@]+@[\w.-]+[:/]  # Its start looks like a port.
    |https?://[^\s/:@]+:@  # The name is a key, and the password is empty.
    |\b(?:rediss?|valkeys?)://[^\s/:@]+@  # redis-cli takes a lone name for the password.
    |://[^\s?;]*+\S*?[?&;](?i:password|pwd|sig|\w*%[67][\w%]*)=[^&;\s$]
    |\A[\w.-]+:(?!//)\S+@(?:tcp\(|unix\(|/)  # Go's MySQL driver
    |\Ajdbc:oracle:\w+:[^@/]+/[^@]+@"""

# Keys are compared in lower case, with letters alone.
_PLACES = r"host(addr)?|server|datasource|dbname|database(name)?|initialcatalog"
_PASSWORDS = r"(ssl|truststore|keystore)?password|passwd|pass|pwd"
_OPTIONS = rf"""(?x){_PLACES}|port|user(name|id)?|uid|driver|(current)?schema|searchpath|options
    |(unix)?socket|ssl(mode|rootcert|cert|accept)?|tls(cafile)?|encrypt|channelbinding|gssencmode
    |app(lication)?name|targetsession(attrs)?|targetservertype|charset|(character|client)?encoding
    |collation|(server)?timezone|loc|\w*timeout|replicaset|auth(source|mechanism)|w|readpreference"""
_SWITCH = r"(?i)true|false|yes|no|on|off|\d{1,5}"
# A password may be quoted, and then holds anything. With a stray quote, nothing matches.
_VALUE = r"""'(?:[^'\\]|\\.|'')*+'|"(?:[^"]|"")*+"|\{(?:[^}]|\}\})*+\}"""


class _Unsure(Exception):
    """Some part of the text could be a secret, or a piece of one."""


def has_an_odd_login(value: str) -> bool:
    return re.search(_ODD_LOGIN, value) is not None


def without_passwords(value: str) -> str | None:
    """None unless the value is an address, or a list of URLs, of which no secret would be left."""
    removed: list[str] = []
    try:
        parts = re.split(_NEXT_URL, value)
        parts[::2] = [_address(each, removed) for each in parts[::2]]
    except _Unsure:
        return None
    rest = "".join(parts)
    repeated = any(is_distinctive(each) and unquote(each) in unquote(rest) for each in removed)
    return None if repeated or holds_a_secret(rest) or has_an_odd_login(rest) else rest


def names_a_database(name: str, address: str) -> bool:
    """Whether the name, such as PG_DSN, is only a secret's because of the password in the value."""
    rest = re.sub(r"(?i)dsn|conn(ection)?_?str(ings?)?", "", name)
    url = re.match(_URL, address)
    return not is_secret_name(rest) and (not url or bool(re.fullmatch(_DATABASE, url["scheme"])))


def _address(text: str, removed: list[str]) -> str:
    if found := re.fullmatch(_URL, text):
        start, has_accounts = f"{found['scheme']}://", re.fullmatch(_DATABASE, found["scheme"])
    elif found := re.fullmatch(_GO_MYSQL, text):
        start, has_accounts = "", found
    elif re.search(rf"(?i)(?:^|[;\s])(?:{_PLACES}|data source)=", text):
        return _pairs(text, ";" if re.search(r";(?![^']*'(?:\s|$))", text) else " ", removed)
    else:
        raise _Unsure
    user, colon, password = (found["login"] or "").partition(":")
    if user and start.startswith(("redis", "valkey")):
        user, password = (user + colon, password) if colon else ("", user)
    removed.append(password if password or has_accounts else user)
    if has_accounts:
        start += f"{user}@" * bool(user) + found["place"]
    else:
        start = without_path_tokens(start + found["place"])
    options = _pairs(found["options"] or "", ";" if found["mark"] == ";" else "&", removed)
    return start + (found["mark"] + options if options else "")


def _pairs(text: str, separator: str, removed: list[str]) -> str:
    """For libpq's `a=b c=d`, ODBC's `a=b;c=d` and a URL's `a=b&c=d`."""
    key = r"\w+" if separator == " " else r"[\w. -]+"
    pair = re.compile(rf"""\s*({key})=({_VALUE}|[^{separator}'"{{\\\n]*)(?:{separator}|\Z)""")
    kept, at = [], 0
    while at < len(text):
        if not (found := pair.match(text, at)):
            raise _Unsure
        at, name = found.end(), re.sub("[^a-z]", "", found[1].lower())
        if re.fullmatch(_PASSWORDS, name):
            removed.append(found[2].strip("'\"{}"))
        elif re.search(rf"(?i)(?:{_PASSWORDS})\s*=", found[2]):
            raise _Unsure
        elif re.fullmatch(_OPTIONS, name) or re.fullmatch(_SWITCH, found[2]):
            kept.append(f"{found[1]}={found[2]}")
        else:
            raise _Unsure
    return separator.join(kept)
