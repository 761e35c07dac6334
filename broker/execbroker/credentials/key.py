"""One credential as the keyring holds it: its placeholder, its value, and where it may go."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from ..base.hostnames import split_port
from ..base.text import printable
from ..base.urlpaths import readings
from ..errors import BrokerError
from ..model import Grant
from ..policy.hosts.rules import LOCALHOST, is_loopback, pattern
from ..setup import Setup
from ..traffic import Credential, HostRequest
from . import values
from .login import Login, Secret
from .values import Value


class Key:
    """The fields that it shares with `Login` mean the same. With `holder`, only a command that has
    that grant gets the placeholder, and can spend it."""

    def __init__(
        self,
        credential: Credential,
        placeholder: str,
        value: Value,
        *,
        variables: tuple[str, ...] = (),
        holder: Grant | None = None,
        prefix: str = "/",
        archives: str = "",
        plain_http: bool = False,
        in_path: bool = False,
    ) -> None:
        self.credential, self.name, self.value = credential, credential.name, value
        self.placeholder = placeholder
        self.variables, self.holder = variables, holder
        self.prefix, self.in_path, self._archives = prefix, in_path, archives
        self.header = b"" if in_path else credential.header.lower().encode()
        self._hosts = [_parsed(text, plain_http) for text in credential.hosts]

    async def secret(self) -> Secret:
        try:
            return await self.value.get()
        except BrokerError as error:
            raise BrokerError(self.unusable(str(error))) from None

    def unusable(self, problem: str) -> str:
        source = f" ({self.credential.source})" if self.credential.source else ""
        return printable(f"the credential {self.name}{source} cannot be used: {problem}")

    def is_for(self, host: str) -> bool:
        return any(_matches(name, host) for name, _, _ in self._hosts)

    def obstacle(self, request: HostRequest) -> str | None:
        """Why it may not go with this request, or None if it may."""
        plain = list(self._plain_at(request.connection.host, request.connection.port))
        if not plain:
            return f"it is only for {', '.join(self.credential.hosts)}"
        if request.scheme != "https" and not (any(plain) or is_loopback(request.connection.host)):
            return "it is never sent over plain HTTP, unless its host is named with http://"
        if not self._covers(request):
            return f"it is only for the paths below {self.prefix}"
        return None

    def _plain_at(self, host: str, port: int) -> Iterator[bool]:
        """For each entry that names this host and port, whether it allows plain HTTP."""
        for name, own, plain in self._hosts:
            if _matches(name, host) and own in (None, port):
                yield plain

    def _covers(self, request: HostRequest) -> bool:
        """Every server's reading of the path must be below the prefix, or be an archive."""
        if self.prefix == "/":
            return True
        path = request.path
        if self.in_path and not _is_below(path, self.prefix):
            return False
        try:
            prefixes, paths = readings(self.prefix), readings(path)
        except ValueError:
            return False
        if self._archives and request.reads and all(p.endswith(self._archives) for p in paths):
            return True
        return all(any(_is_below(each, prefix) for prefix in prefixes) for each in paths)


def of_login(login: Login) -> Key:
    return Key(
        login.credential,
        login.placeholder,
        values.of_login(login.value),
        variables=login.variables,
        prefix=login.prefix,
        archives=login.archives,
        plain_http=login.plain_http,
        in_path=login.in_path,
    )


def of_agent(credential: Credential, placeholder: str, setup: Setup, env: Mapping[str, str]) -> Key:
    """The agent's commands have it too only if the user has passed its variable through."""
    assert setup.agent is not None
    name, passthrough = credential.name, setup.settings.env.passthrough
    is_shared = any(fnmatchcase(name, each) for each in passthrough)
    in_variable = env.get(name, "").strip() == credential.value  # or else in a settings file
    return Key(
        credential,
        placeholder,
        Value(credential.value, "its value"),
        variables=(name,) if in_variable else (),
        holder=None if is_shared else setup.agent.grant,
    )


def _parsed(text: str, plain_http: bool) -> tuple[str, int | None, bool]:
    host, port = split_port(text.removeprefix("http://"))
    return pattern(host), port, plain_http or text.startswith("http://")


def _matches(name: str, host: str) -> bool:
    if name.startswith("*."):
        return host.endswith(name[1:])
    return name == host or (name in LOCALHOST and host in LOCALHOST)


def _is_below(path: str, prefix: str) -> bool:
    return f"{path}/".startswith(prefix.rstrip("/") + "/")
