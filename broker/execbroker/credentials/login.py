"""What the search for the user's own logins hands to the keyring. No I/O."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping

from msgspec import Struct

from ..traffic import Credential, Remote


class Secret(Struct, frozen=True):
    """A credential's real value."""

    value: str
    user: str | None = None
    """If the value goes as the password of Basic, this takes the place of the client's user."""

    def __repr__(self) -> str:
        return "Secret()"


Fetch = Callable[[], Awaitable[Secret]]


class Login(Struct, frozen=True, kw_only=True):
    """One of the user's own logins, and the placeholder that the sandbox has for it.

    Logins may share a placeholder. Of those that fit a request, the longest `prefix` wins.
    """

    credential: Credential
    """Its name, hosts, header, source and `ask`. Its value, file and command are not used.
    A host with no port stands for every port."""
    placeholder: str
    """From `Placeholders.of`."""
    value: str | Secret | Fetch
    """A function is awaited at the first use, and again after a 401. It must limit its own time,
    and raises `BrokerError` with a message for the user if there is no value."""
    tool: str = ""
    """As `login()` names it. The login is not swapped once a reload has removed that rule."""
    variables: tuple[str, ...] = ()
    """The variables in which the sandbox gets the placeholder."""
    prefix: str = "/"
    """It is sent only to this path and those below it."""
    archives: str = ""
    """It also goes with the download of a file that has this ending, anywhere on its host."""
    plain_http: bool = False
    """Whether the user's own setting names the host with `http://`."""
    in_path: bool = False
    """Whether it is part of the URL's path, and of no header. Then `prefix` holds the placeholder,
    which is swapped only there."""

    def __repr__(self) -> str:
        return f"Login({self.credential!r})"


class Found(Struct, frozen=True, kw_only=True):
    """The result of a search for logins."""

    logins: tuple[Login, ...] = ()
    remotes: tuple[Remote, ...] = ()
    variables: Mapping[str, str] = {}
    """Further variables for each sandbox whose connections go through the broker."""
    authorities: tuple[tuple[str, str], ...] = ()
    """Each is a host, and a file of further CAs that the user's own settings trust for it."""
    copies: Mapping[str, Callable[[str | None], str | None]] = {}
    """The real path of each settings file that may hold a login. Its function takes the file's
    text, or None for the last that it saw, and gives the sandbox's copy if that has a placeholder.
    """
