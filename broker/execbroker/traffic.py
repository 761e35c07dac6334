"""What leaves for an opened host: requests, pushes and the credentials that they spend. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from .base.hostnames import join_port
from .model import Connection

Scheme = Literal["https", "http", "ssh"]
USUAL_PORTS = {"https": 443, "http": 80, "ssh": 22}


class Credential(Struct, frozen=True):
    """A secret that stays in the broker, while the sandbox holds a placeholder for it.

    Its value is `value`, the text of `file`, or what `command` prints. With none of them, it is the
    broker's own variable called `name`.
    """

    name: str
    hosts: Sequence[str]
    """Each is HOST[:PORT], where HOST may start with `*.`. After `http://`, it is sent over plain
    HTTP too."""
    header: str = "Authorization"
    value: str | None = None
    file: str | None = None
    command: Sequence[str] | None = None
    ask: bool = False
    """Whether a use asks, unless a rule with `methods` or a `git_push` rule allows the request."""
    source: str | None = None
    """The rule that declares it, as `file:line`."""

    def __repr__(self) -> str:
        return f"Credential({self.name!r}, hosts={list(self.hosts)!r})"


class ForgeLogin(Credential, frozen=True):
    """The user's login for git or gh. No `registry()` spends it, even on the forge's own host."""


class RefUpdate(Struct, frozen=True):
    """What a push does to one ref. A forced update looks like any other."""

    name: str
    """In full, such as `refs/heads/main`."""
    change: Literal["create", "update", "delete"]
    old: str
    new: str


class Push(Struct, frozen=True):
    repository: str
    """As `repository_name` gives it, such as `forge.example/acme/app`."""
    refs: tuple[RefUpdate, ...]
    options: tuple[str, ...] = ()
    """The values of `git push -o`. A forge may act on them, as by merging a branch."""


class Remote(Struct, frozen=True):
    """A remote that the workspace's repository had when the session began."""

    scheme: Scheme
    host: str
    port: int
    path: str
    """With a leading slash, such as `/acme/app.git`."""


class HostRequest(Struct, frozen=True, kw_only=True):
    """One HTTP request to an opened host, or one step of git's exchange over SSH."""

    connection: Connection
    scheme: Scheme
    method: str
    """Over SSH it is `git-upload-pack`, `git-upload-archive` or `git-receive-pack`."""
    path: str
    """As the client sent it, without the query. Over SSH it is the repository's path."""
    query: str = ""
    reads: bool
    """Whether it changes nothing. A git fetch reads though it is a POST, and a WebSocket does not
    though it is a GET. The steps of a push that come before its refs count as reads."""
    credentials: tuple[str, ...] = ()
    """The names of those that it would spend."""
    push: Push | None = None
    """Set only for the step that names refs."""

    @property
    def url(self) -> str:
        """Its query may hold a secret, so mask it before it is shown or kept."""
        host, port = self.connection.host, self.connection.port
        authority = join_port(host, port).removesuffix(f":{USUAL_PORTS[self.scheme]}")
        query = self.query and f"?{self.query}"
        return f"{self.scheme}://{authority}/{self.path.removeprefix('/')}{query}"


def repository_name(host: str, path: str) -> str:
    """One name for a repository over HTTPS and SSH, with no port, user or `.git`."""
    return f"{host}/{path.strip('/').removesuffix('.git')}"
