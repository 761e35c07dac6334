"""Where the real value of a credential comes from."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import anyio

from ..base import locations
from ..base.paths import touches
from ..base.text import quote
from ..base.threads import off_loop
from ..errors import BrokerError
from ..sandbox.session_writable import SessionWritable
from ..secrets import known
from ..secrets.tokens import MAX_BYTES, as_token
from ..traffic import Credential
from .login import Fetch, Secret

COMMAND_SECONDS = 60

_CLOCK_TICK_NS = 50_000_000  # Two changes to a file within this time may get the same stamp.


def checked(text: str, what: str, user: str | None = None) -> Secret:
    """`text` as a value that a header can hold. `what` is the subject of the error's message."""
    known.add(value := as_token(text, what))
    if user and not user.isprintable():
        raise BrokerError("its user name has a character that no header can hold")
    return Secret(value, user)


class Value:
    """A value that is known from the start. The subclasses fetch theirs."""

    def __init__(self, text: str | None, what: str, user: str | None = None) -> None:
        self.latest: Secret | None = None
        """The last value that was seen, even if it has expired since."""
        self.problem = f"{what} is not set"
        """Why there is no value, unless it `exists`."""
        if text is not None:
            try:
                self.latest, self.problem = checked(text, what, user), ""
            except BrokerError as error:
                self.problem = str(error)

    @property
    def exists(self) -> bool:
        """Whether there is a value, or may be one later."""
        return self.latest is not None

    async def get(self) -> Secret:
        if self.latest is None:
            raise BrokerError(self.problem)
        return self.latest

    def forget(self) -> None:
        """A server has refused the value."""


class Fetched(Value):
    """A value that is fetched at its first use, and again once a server has refused it."""

    exists = True

    def __init__(self, fetch: Callable[[], Awaitable[Secret]]) -> None:
        self.latest, self.problem = None, ""
        self._fetch = fetch
        self._is_fresh = False
        self._turn = anyio.Lock(fast_acquire=True)
        self._failure: BrokerError | None = None

    async def get(self) -> Secret:
        before = self._failure
        async with self._turn:
            if self._failure is not before:  # Those who waited for a fetch share its failure.
                raise BrokerError(str(self._failure))
            if self.latest is None or not self._is_fresh:
                try:
                    self.latest, self._is_fresh = await self._fetch(), True
                except BrokerError as error:
                    self._failure = error
                    raise
            return self.latest

    def forget(self) -> None:
        self._is_fresh = False


class InFile(Value):
    """The text of a file, as it is at each use."""

    exists = True

    def __init__(self, path: str, writable: SessionWritable, shows: Callable[[str], bool]) -> None:
        self.latest, self.problem = None, ""
        self._path, self._writable, self._shows = path, writable, shows
        self._what = f"its file {quote(path)}"
        self._seen: object = None
        with suppress(BrokerError):  # Each use says what is wrong.
            self._read()
        self._seen = None  # The profile may not exist yet, so the first use checks again.

    async def get(self) -> Secret:
        if self.latest is not None and self._seen is not None and self._seen == self._stamp():
            return self.latest
        return await off_loop(self._read)

    def _stamp(self) -> object:
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        if abs(time.time_ns() - status.st_ctime_ns) < _CLOCK_TICK_NS:
            return None
        return status.st_dev, status.st_ino, status.st_ctime_ns, self._writable.version

    def _read(self) -> Secret:
        stamp = self._stamp()
        if touches(self._path, _folders(self._writable)):
            raise BrokerError(
                f"the sandbox could change or re-point {self._what}: keep it outside the workspace"
                " and what rules grant"
            )
        try:
            with open(self._path, "rb", opener=_without_waiting) as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise BrokerError(f"{self._what} is not a regular file")
                data = file.read(2 * MAX_BYTES + 4)
        except OSError as error:
            raise BrokerError(f"{self._what} cannot be read: {error.strerror}") from None
        encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8"
        try:
            self.latest = secret = checked(data.decode(encoding), self._what)
        except UnicodeDecodeError:
            raise BrokerError(f"{self._what} is not text") from None
        # A mount can hide the file, but not a new version that is renamed into its place.
        if self._shows(os.path.dirname(real := os.path.realpath(self._path))):
            raise BrokerError(
                f"the sandbox can read the folder of {self._what}: move the file to a closed"
                " folder, or list its folder in paths.hide"
            )
        if self._shows(real):
            raise BrokerError(
                f"the sandbox can read {self._what}: take it out of paths.read and --read if it is"
                " there, and start a new session"
            )
        self._seen = stamp
        return secret


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)


def _folders(writable: SessionWritable) -> tuple[str, ...]:
    return (*writable.folders, os.path.realpath(locations.cache_dir()))


def file_of(credential: Credential) -> str | None:
    return credential.file and os.path.abspath(os.path.expanduser(credential.file))


def declared(
    credential: Credential,
    env: Mapping[str, str],
    writable: SessionWritable,
    shows: Callable[[str], bool],
) -> Value:
    """`env` is the broker's variables, and `shows` says whether the sandbox can read a path."""
    if credential.value is not None:
        return Value(credential.value, "its value")
    if path := file_of(credential):
        return InFile(path, writable, shows)
    if credential.command:
        return Fetched(partial(_run, credential.command, env, writable))
    return Value(env.get(credential.name), "execbroker's own variable of that name")


def of_login(given: str | Secret | Fetch) -> Value:
    if isinstance(given, str):
        return Value(given, "its value")
    if isinstance(given, Secret):
        return Value(given.value, "its value", given.user)

    async def fetch() -> Secret:
        secret = await given()
        return checked(secret.value, "its value", secret.user)

    return Fetched(fetch)


async def _run(command: Sequence[str], env: Mapping[str, str], writable: SessionWritable) -> Secret:
    from ..base.outside import MAX_OUTPUT, output_of

    argv, env = await off_loop(out_of_reach, command, env, _folders(writable))
    what = f"its command {quote(command[0])}"
    try:
        with anyio.fail_after(COMMAND_SECONDS):
            # The sandbox may read the broker's stderr, and a program may print its token there.
            status, output = await output_of(argv, env, quiet=True)
    except TimeoutError:
        raise BrokerError(f"{what} did not end within {COMMAND_SECONDS} seconds") from None
    except OSError as error:
        raise BrokerError(f"{what} cannot be started: {error.strerror}") from None
    if len(output) > MAX_OUTPUT:
        raise BrokerError(f"{what} printed more than {MAX_OUTPUT >> 10} KiB")
    if status:
        status = status if status > 0 else 128 - status
        raise BrokerError(f"{what} ended with status {status}: run it yourself to see why")
    return checked(output.decode(errors="surrogateescape"), f"the output of {what}")


def out_of_reach(
    command: Sequence[str], env: Mapping[str, str], folders: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """The arguments and variables for a command, with nothing that a sandbox could have chosen."""
    import shutil

    from ..base.outside import paths_in, search_path, variables
    from ..base.programs import read_shebang

    search = search_path(folders)
    name, *arguments = (os.path.expanduser(w) if w.startswith("~/") else w for w in command)
    name = os.path.join("/", name) if "/" in name else name
    if (program := shutil.which(name, path=search)) is None:
        raise BrokerError(
            f"its command {quote(name)} is no executable file, or is in a folder of PATH that the"
            " sandbox can write"
        )
    for word in (program, *read_shebang(program), *arguments):
        for path in paths_in(word):
            if touches(path, folders):
                raise BrokerError(
                    f"the sandbox could change {quote(path)}, which its command uses: keep that"
                    " outside the workspace and what rules grant"
                )
    return [program, *arguments], variables(env, folders)
