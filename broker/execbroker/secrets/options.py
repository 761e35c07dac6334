"""The short options with which programs take a password, as in `mysql -pX`."""

from __future__ import annotations

import re
from collections.abc import Iterator

# Each pattern is tried at the start of each argument, and ends where the password starts. A space
# in it stands for the gap between two arguments.
_LOGIN = r"""["']?[\w.@+\\-]*:"""
_OPTIONS = {
    "mysql mysqldump mysqladmin mysqlimport mysqlcheck mysqlshow mysqlsh mariadb mariadb-dump"
    " mariadb-admin 7z 7za 7zz rar unrar": "-p",
    "sshpass mongo mongosh mongodump mongorestore mongoexport mongoimport cqlsh login": "-p ?",
    "zip unzip sqlcmd bcp ipmitool mosquitto_pub mosquitto_sub": "-P ?",
    "ssh-keygen": "-[NP] ?",
    "redis-cli valkey-cli": "-a ",
    "ldapsearch ldapadd ldapmodify ldapdelete ldapwhoami ldappasswd": "-w ?",
    "smbclient rpcclient": r"""(?:-U ?|--user(?: |=))["']?[\w./\\-]*%""",
    "openssl": r"""-[kK] |["']?pass:""",
    "curl": rf"(?:-[a-zA-Z]{{0,4}}[uU] ?|--(?:proxy-)?user(?: |=)){_LOGIN}|--oauth2-bearer ",
    "http https xh": rf"(?:-a ?|--auth(?: |=)){_LOGIN}",
    "secret": "-b |--(?:body|value)(?: |=)",
}
_BY_PROGRAM = {name: option for names, option in _OPTIONS.items() for name in names.split()}
_GAP = r"(?:[ \t\0]|\\\n)++"
_SCRIPT_WORD = r"""(?:'[^'\0]*+'|"[^"\0]*+"|\\.|[^\s\0;&|'"`()\\])++"""

HINTS = (
    *("sql", "maria", "mongo", "7z", "rar", "zip", "bcp", "ipmi", "mosq", "-cli", "ldap"),
    *("client", "openssl", "curl", "http", "xh", "login"),
)
"""Each program's name holds one of these, or a stem of a secret name."""


def password_starts(text: str) -> Iterator[int]:
    """Where each such password starts, or its quote. A NUL in `text` parts two arguments."""
    words = re.finditer(r"(?<![\w.-])[\w-]++(?=[ \t\0])", text)
    programs = [word for word in words if word[0] in _BY_PROGRAM]
    # An argument may be a program's name too. Stopping at the fourth such keeps the time linear.
    limits = [*(program.start() for program in programs[4:]), *[len(text)] * 4]
    for program, limit in zip(programs, limits, strict=False):
        option = re.compile(_BY_PROGRAM[program[0]].replace(" ", f"(?:{_GAP})"))
        at, previous = program.end(), ""
        argument = re.compile(r"\0([^\0]*+)" if text[at] == "\0" else f"{_GAP}({_SCRIPT_WORD})")
        while word := argument.match(text, at, limit):
            if found := option.match(text, word.start(1)):
                yield found.end()
            # What follows the options of sshpass belongs to ssh, where -p gives the port.
            if program[0] == "sshpass" and (found or (word[1][:1] != "-" and previous != "-P")):
                break
            at, previous = word.end(), word[1]
