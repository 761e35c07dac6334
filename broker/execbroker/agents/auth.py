"""The ways to log in that the user has chosen, such as a cloud provider, and what they need.

Only the broker's variables and the user's own settings choose, and nothing in the workspace.
"""

from __future__ import annotations

import os
import re
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

import anyio
from msgspec.structs import replace

from ..base import content
from ..base.expansion import expand
from ..base.paths import touches
from ..base.threads import off_loop
from ..errors import BrokerError
from ..sandbox import scrub
from . import documents
from .copies import Copy, read
from .profile import AgentProfile, Auth

_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,49}")
_OFF = ("", "0", "false", "no", "off")
_RENEW_SECONDS = 1


class Chosen:
    def __init__(
        self, profile: AgentProfile, copies: Sequence[Copy], store: str, writable: Sequence[str]
    ) -> None:
        """`store` lasts for the session, and no sandbox sees it. Commands can write `writable`."""
        self._writable = writable
        settings = list(_settings(copies)) if profile.auth else []
        from_settings = {
            key[-1]: text
            for copy, key, text in settings
            if documents.is_among(key, copy.file.variables)
        }
        self._variables = {**os.environ, **from_settings}
        self._chosen = [auth for auth in profile.auth if self._is_chosen(auth, settings)]
        self.args = [word for auth in self._chosen for word in auth.args]
        self.notices = [auth.notice for auth in self._chosen if auth.notice]
        self.profile = _with_own_variables(profile)
        """The profile, with the hosts, secrets and keys of what is chosen."""
        for auth in self._chosen:
            self.profile = _widened(self.profile, auth, self._labels(auth))
        self.lent: dict[str, str] = {}
        """For each file of credentials, the copy that the agent reads in its place."""
        for path, data in self._credentials().items():
            fd, self.lent[path] = tempfile.mkstemp(dir=store)
            with open(fd, "wb") as file:
                file.write(data)
        named = {os.path.expanduser(text) for text in from_settings.values()}
        self.unhidden = [os.path.realpath(path) for path in self.lent if path in named]
        """Those that only the agent's settings name, so that no sandbox would hide them."""

    def _is_chosen(self, auth: Auth, settings: Iterable[tuple[Copy, documents.Key, str]]) -> bool:
        def holds(condition: str) -> bool:
            if "/" in condition:
                return os.path.exists(expand(condition))
            return self._variables.get(condition, "").lower() not in _OFF

        is_set = any(_chooses(auth, key, text) for _, key, text in settings)
        return (is_set or any(map(holds, auth.when))) and not any(map(holds, auth.unless))

    def _labels(self, auth: Auth) -> list[str]:
        labels = [self._variables[name] for name in _fitting(self._variables, auth.labels)]
        if auth.aws:
            from .aws import AwsProfile

            labels += AwsProfile(self._variables, self._writable).regions
        return list(filter(_LABEL.fullmatch, dict.fromkeys([*labels, *auth.default_labels])))

    def _credentials(self) -> dict[str, bytes]:
        found, whole = {}, [path for auth in self._chosen for path in auth.read]
        if any(auth.aws for auth in self._chosen):
            from .aws import AwsProfile

            aws = AwsProfile(self._variables, self._writable)
            found, whole = aws.parts, [*whole, *aws.tokens]
        for path in (expand(each, self._variables) for each in whole):
            with suppress(OSError):
                found[path] = self._read(path)
        return {path: data for path, data in found.items() if data and os.path.isabs(path)}

    def _read(self, path: str) -> bytes:
        """A link that a command can make would lead to any of the user's files."""
        if not touches(path, self._writable):
            return read(path) or b""
        found = content.read(path)
        return found.data if found.kind == stat.S_IFREG else b""

    async def renew(self) -> None:
        """A provider's own tool replaces its short-lived credentials while the agent runs."""
        while self.lent:
            await anyio.sleep(_RENEW_SECONDS)
            await off_loop(self._renew)

    def _renew(self) -> None:
        try:
            credentials = self._credentials()
        except BrokerError:  # The agent keeps what it has.
            return
        for path, data in credentials.items():
            with suppress(OSError):
                if path in self.lent and read(self.lent[path]) != data:
                    with open(self.lent[path], "r+b") as file:  # It is mounted, so it must stay.
                        file.write(data)
                        file.truncate()


def _chooses(auth: Auth, key: documents.Key, value: object) -> bool:
    return any(fnmatchcase(str(value), glob) for glob in auth.when_set.get(".".join(key), ()))


def opens_more(auths: Iterable[Auth], key: documents.Key, value: object) -> bool:
    """Whether this setting would give the agent a provider's hosts or credentials."""
    giving = (x for x in auths if x.hosts or x.secrets or x.keys or x.read or x.aws or x.args)
    return any(_chooses(auth, key, value) for auth in giving)


def _settings(copies: Sequence[Copy]) -> Iterator[tuple[Copy, documents.Key, str]]:
    for copy in copies:
        if copy.original and not (copy.file.login or copy.file.quiet):
            with suppress(ValueError):
                for key, value in documents.leaves(documents.parse(copy.path, copy.original)):
                    yield copy, key, str(value)


def _fitting(variables: Mapping[str, str], globs: Sequence[str]) -> list[str]:
    return [name for name in variables if any(fnmatchcase(name, glob) for glob in globs)]


def _with_own_variables(profile: AgentProfile) -> AgentProfile:
    """A variable of the agent's that looks secret, such as a limit on tokens, goes to it alone."""
    own = {name: os.environ[name] for name in _fitting(os.environ, profile.variables)}
    kept = scrub(own, allowlist=False, passthrough=())
    withheld = (name for name in own if kept.get(name) != own[name] and name not in profile.secrets)
    return replace(profile, secrets=(*profile.secrets, *withheld))


def _widened(profile: AgentProfile, auth: Auth, labels: Sequence[str]) -> AgentProfile:
    def filled(hosts: Sequence[str]) -> tuple[str, ...]:
        named = (host.replace("{label}", label.lower()) for host in hosts for label in labels)
        return tuple(dict.fromkeys([*(host for host in hosts if "{label}" not in host), *named]))

    keys = {name: replace(key, hosts=filled(key.hosts)) for name, key in auth.keys.items()}
    return replace(
        profile,
        hosts=(*profile.hosts, *filled(auth.hosts)),
        secrets=(*profile.secrets, *auth.secrets, *keys),
        keys=profile.keys | keys,
    )
