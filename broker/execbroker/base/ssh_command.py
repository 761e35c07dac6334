"""Reading an ssh command line: whether it is git's, and what its options can do. No I/O.

Options are listed by what they may do with the user's key. One that is in no list here could load
or run code of the caller's choosing, as -F, -I, ProxyCommand and PKCS11Provider do.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from .text import quote

RECEIVE_PACK = "git-receive-pack"
LFS_AUTHENTICATE = "git-lfs-authenticate"
LFS_TRANSFER = "git-lfs-transfer"

# The user's own ProxyCommand may put a host or a user's name into a shell command.
_USER = r"\w[\w.+@-]*"
_HOST = r"(?:\w(?:[\w.-]*\w)?|[0-9A-Fa-f]*:[0-9A-Fa-f:.]+)"
_JUMP = rf"(?:ssh://)?(?:{_USER}@)?(?:{_HOST}|\[{_HOST}\])(?::\d+)?"
_DESTINATION = rf"(?:{_USER}@)?{_HOST}|ssh://{_JUMP}/?"
_WORDS = r"[\w@+^,.*-]+"
_ANY = r"[^\n]+"


def _each(names: str, value: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), value)


# Each table maps a letter, or the keyword of an `-o` in lower case, to the values that it may have.
# git passes these. Go adds the last two, which only make ssh do less.
_GITS_OWN = {
    **_each("-4 -6", ""),
    "-p": r"\d{1,5}",
    "sendenv": "GIT_PROTOCOL",
    "batchmode": "yes",
    "controlmaster": "no",
}
# These say how to log in. The connection still carries one command and nothing else.
_LOGIN = {
    **_each("-a -C -k -n -q -T -v -x", ""),
    **_each("-l user", _USER),
    **_each("-J proxyjump", rf"{_JUMP}(?:,{_JUMP})*"),
    **_each("-i identityfile certificatefile", _ANY),
    **_each("-F userknownhostsfile globalknownhostsfile", "none|/dev/null"),
    **_each("proxycommand remotecommand controlpath identityagent -e escapechar", "none"),
    **_each("permitlocalcommand forwardagent forwardx11 requesttty", "no"),
    **_each(
        """-c -m addressfamily batchmode challengeresponseauthentication checkhostip ciphers
        clearallforwardings compression connectionattempts connecttimeout exitonforwardfailure
        gssapiauthentication hashknownhosts hostkeyalgorithms identitiesonly ipqos
        kbdinteractiveauthentication kexalgorithms loglevel macs numberofpasswordprompts
        passwordauthentication port preferredauthentications pubkeyacceptedalgorithms
        pubkeyacceptedkeytypes pubkeyauthentication serveralivecountmax serveraliveinterval
        stricthostkeychecking tcpkeepalive updatehostkeys verifyhostkeydns visualhostkey""",
        _WORDS,
    ),
    "hostname": _HOST,
}
# With these the connection carries more than its command shows, or ssh writes a file.
_OPEN_ENDED = {
    **_each("-A -f -g -G -K -M -N -s -t -V -X -Y -y", ""),
    **_each(
        """-b -B -D -e -E -L -O -Q -R -S -w -W addkeystoagent bindaddress bindinterface
        controlmaster controlpath controlpersist dynamicforward escapechar forkafterauthentication
        gatewayports globalknownhostsfile gssapidelegatecredentials localforward remoteforward
        requesttty sendenv sessiontype setenv stdinnull streamlocalbindunlink userknownhostsfile""",
        _ANY,
    ),
    **_each("forwardagent forwardx11 forwardx11trusted", "yes"),
    "hostkeyalias": _HOST,
}
_TAKES_A_VALUE = "bceilmopBDEFIJLOPQRSwW"

_SERVICE = (
    r"git[- ](?P<git>upload-pack|upload-archive|receive-pack) (?P<q>'?)(?P<path>[^']+)(?P=q)"
    r"|git-(?P<lfs>lfs-authenticate|lfs-transfer) (?P<r>'?)(?P<of>[^']+)(?P=r)"
    r" (?P<operation>upload|download)"
)
# No part of a path can be taken for an option, or for `..`, even by a server that splits at spaces.
_PART = r"(?!\.+(?:/|$))(?!-)(?:[\w.~+@=,:-]|(?: |%20)(?!-))+"
_REPOSITORY = rf"/?{_PART}(?:/{_PART})*/?"
_NEEDS_READING = r"receive-pack|git-shell|lfs-(?:authenticate|transfer)"


class Option(NamedTuple):
    name: str
    """Such as `-p`. For an `-o` it is the keyword, in lower case."""
    value: str = ""

    @property
    def words(self) -> tuple[str, ...]:
        if not self.name.startswith("-"):
            return ("-o", f"{self.name}={self.value}")
        return (self.name, self.value) if self.value else (self.name,)

    def is_in(self, *tables: dict[str, str]) -> bool:
        allowed = (table[self.name] for table in tables if self.name in table)
        return any(re.fullmatch(each, self.value, re.ASCII) for each in allowed)


class GitService(NamedTuple):
    """What git or Git LFS asks a server to run."""

    name: str
    repository: str
    operation: str = ""
    """For Git LFS, `upload` or `download`."""

    @property
    def command(self) -> str:
        """As its client spells it. The repository holds no character that a quote lets through."""
        if not self.operation:
            return f"{self.name} '{self.repository}'"
        return f"{self.name} {quote(self.repository)} {self.operation}"


class SshCommand(NamedTuple):
    options: tuple[Option, ...]
    destination: str
    """It is empty if there is none."""
    remote: str
    """The command for the server, as ssh joins it."""

    @classmethod
    def read(cls, arguments: Sequence[str]) -> SshCommand:
        """ssh takes options before its destination and after it, until a `--` or the command."""
        words, options, destination = list(reversed(arguments)), [], None
        while words:
            word = words.pop()
            if word == "--":
                destination = words.pop() if destination is None and words else destination
                break
            if len(word) > 1 and word.startswith("-"):
                options += _options(word, words)
            elif destination is None:
                destination = word
            else:
                words.append(word)
                break
        return cls(tuple(options), destination or "", " ".join(reversed(words)))

    def has(self, *names: str) -> bool:
        return any(option.name in names for option in self.options)

    @property
    def service(self) -> GitService | None:
        if not (found := re.fullmatch(_SERVICE, self.remote)):
            return None
        path = found["path"] or found["of"]
        is_split = " " in path and not (found["q"] or found["r"])
        if is_split or len(path) > 1024 or not re.fullmatch(_REPOSITORY, path):
            return None
        return GitService(f"git-{found['git'] or found['lfs']}", path, found["operation"] or "")

    @property
    def login_options(self) -> tuple[Option, ...]:
        return tuple(option for option in self.options if option.is_in(_GITS_OWN, _LOGIN))

    @property
    def only_logs_in(self) -> bool:
        """Whether the connection carries the remote command and nothing else."""
        return self.login_options == self.options

    @property
    def is_gits_own(self) -> bool:
        """Whether this is a call that git or Git LFS makes when nothing tells it otherwise."""
        if (service := self.service) is None or not self._has_plain_destination:
            return False
        # That one is never started, so its options do not matter.
        return service.name == LFS_TRANSFER or all(each.is_in(_GITS_OWN) for each in self.options)

    @property
    def is_probe(self) -> bool:
        """Whether git could be asking if its ssh command is OpenSSH. It reads only the status."""
        return self.has("-G") and not self.remote

    @property
    def objection(self) -> str | None:
        """Why this may not have the user's key, even if a person agrees."""
        for option in self.options:
            if not option.is_in(_GITS_OWN, _LOGIN, _OPEN_ENDED):
                shown = " ".join(option.words)[:80]
                return f"{quote(shown)} is not known to be safe with your key: use ~/.ssh/config"
        if self.destination and not self._has_plain_destination:
            return f"{quote(self.destination[:80])} is not a plain [USER@]HOST"
        if self.service is not None and not self.only_logs_in:
            return "git's traffic cannot be read with these options: put them in ~/.ssh/config"
        if self.service is None and re.search(
            _NEEDS_READING, re.sub(r"""['"\\]""", "", self.remote)
        ):
            return "its command for the server is not in git's own form, so no refs could be read"
        return None

    @property
    def _has_plain_destination(self) -> bool:
        is_short = len(self.destination) <= 512
        return is_short and re.fullmatch(_DESTINATION, self.destination, re.ASCII) is not None


def _options(word: str, following: list[str]) -> list[Option]:
    """The options in one word. A value in the next word is taken off the end of `following`."""
    found = []
    for end, letter in enumerate(word[1:], 2):
        if letter not in _TAKES_A_VALUE:
            found.append(Option(f"-{letter}"))
            continue
        value = word[end:] or (following.pop() if following else "")
        setting = re.fullmatch(r"([A-Za-z0-9]+)(?: *= *| +)(.+)", value) if letter == "o" else None
        found.append(
            Option(setting[1].lower(), setting[2]) if setting else Option(f"-{letter}", value)
        )
        break
    return found
