"""A session's credentials: the placeholders that its sandboxes hold, and the real values.

Most sessions have none, so what works with them is imported on first use.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import quote

from msgspec.structs import replace

from ..base.text import printable
from ..model import Grant
from ..sandbox import Profile
from ..sandbox.entries import Effect, Entry, Origin
from ..sandbox.session_writable import SessionWritable
from ..sandbox.table import Access, PathTable
from ..secrets import known
from ..setup import Setup
from ..traffic import Credential, HostRequest, Remote
from .remotes import users_remotes

if TYPE_CHECKING:
    from .headers import Headers
    from .key import Key
    from .login import Found, Login
    from .placeholders import Placeholders
    from .swap import Swap

_SHORTEST_UNIQUE = 16
_MOST_GIVEN = 64


class Keyring:
    """Call `discover` before the session's profile is built, and `follow_rules` after a reload."""

    def __init__(self, setup: Setup, writable: SessionWritable) -> None:
        self._setup, self._policy, self._writable = setup, setup.policy, writable
        self._env = dict(os.environ)
        self.found: Found | None = None
        """The user's own logins, once `discover` has looked for them."""
        self.paths: PathTable | None = None
        """The table of the session's sandbox, once there is one."""
        self._is_ready = False
        self._following = threading.Lock()  # A reload may come while `discover` runs in its thread.
        self._declared: list[Key] = []
        self._logins: list[tuple[str, Key]] = []
        self._given: list[Key] = []
        self._agents: list[Key] = []
        self._keys: tuple[Key, ...] = ()
        """Those in force. Of two that have the same variable, the first has it."""
        self._ever: list[Key] = []
        """Those that a reload has removed are here too, since their values are still secret."""
        self._told: set[str] = set()

    @cached_property
    def placeholders(self) -> Placeholders:
        from .placeholders import Placeholders

        return Placeholders()

    @cached_property
    def _swap(self) -> Swap:
        from .swap import Swap

        return Swap()

    def discover(self, session: ExitStack | None = None) -> None:
        """Find the session's credentials, and tell the policy of them. This may block.

        `session` must close after the last sandbox has ended. Without it, none may start.
        """
        setup = self._setup
        if self._is_ready:
            return
        with ExitStack() as now:
            remotes = users_remotes(setup.workspace, session or now) if setup.confines else []
        if self._policy.logins and not setup.isolated and not setup.backend.no_network:
            from .logins import Logins, surroundings

            around = surroundings(setup, self._env, self.placeholders, self._writable, remotes)
            self._take(Logins(around, self._policy.logins, self._take).found)
        if setup.agent and setup.agent.keys:
            from .key import of_agent

            self._agents = [of_agent(*each, setup, self._env) for each in setup.agent.keys]
        self._is_ready = True
        self.follow_rules()

    def _take(self, found: Found) -> None:
        """Take on the result of the first search, or of one after a settings file has changed."""
        self.found, self._logins = found, []
        if found.logins:
            from .key import of_login

            self._logins = [(each.tool, of_login(each)) for each in found.logins]
        self.follow_rules()

    def follow_rules(self) -> None:
        """Take on the credentials that are in force now. A name keeps its placeholder."""
        with self._following:
            if self._is_ready:
                self._follow_rules()

    def _follow_rules(self) -> None:
        own = self._setup.credentials
        if own and self._setup.administrator.tightens:  # A reload has made it so.
            own = ()
        names = {each.name for each in own}
        wanted = [
            *own,
            *(each for each in self._policy.credentials if each.name not in names),
        ]
        self._declared = [self._key_for(credential) for credential in wanted]
        logins = [key for tool, key in self._logins if not tool or tool in self._policy.logins]
        logins += self._given
        self._keys = (*self._agents, *self._declared, *logins)
        self._ever += [key for key in self._keys if key not in self._ever]
        if self._ever or self.found:
            found = [*own, *(key.credential for key in (*self._agents, *logins))]
            self._policy.add_found(found, self.found.remotes if self.found else ())
        if self._declared and (cause := self._setup.backend.no_network):
            listed = ", ".join(dict.fromkeys(key.name for key in self._declared))
            notice = f"commands do not get {listed}: a credential needs bubblewrap or a container"
            self._tell(self._setup.notify, f"{notice}, and {cause}")

    def add_logins(self, logins: Sequence[Login]) -> None:
        """Take on short-lived logins that a server has just given. The oldest are dropped."""
        from .key import of_login

        self._given = [*self._given, *map(of_login, logins)][-_MOST_GIVEN:]
        self.follow_rules()

    def add_remote(self, remote: Remote) -> None:
        """Take on the real name of a remote that was found under an alias of ssh's."""
        if self.found and remote not in self.found.remotes:
            self.found = replace(self.found, remotes=(*self.found.remotes, remote))
            self.follow_rules()

    def _key_for(self, credential: Credential) -> Key:
        from . import key, values

        for each in self._declared:
            if each.credential == credential:
                return each
        value = values.declared(credential, self._env, self._writable, self._shows)
        text = value.latest.value if value.latest else None
        placeholder = self.placeholders.of(credential.name, text)
        return key.Key(credential, placeholder, value, variables=(credential.name,))

    def _shows(self, path: str) -> bool:
        seen = (Access.READ, Access.WRITE, Access.OVERLAID)
        return self.paths is not None and self.paths.latest.lookup(path).access in seen

    def hide_files(self, profile: Profile) -> Profile:
        """The profile, in which no file that holds a credential's value can be read."""
        if not self._declared:
            return profile
        from .values import file_of

        files = filter(None, (file_of(key.credential) for key in self._declared))
        paths = {os.path.realpath(path) for path in files if os.path.isfile(path)}
        hidden = [Entry(path, Effect.HIDE, Origin.CREDENTIAL, why="a credential") for path in paths]
        # A copy of a settings file would show a token that its format does not know of.
        return profile.changed(hidden, drop=lambda each: each.path in paths and bool(each.clean))

    def show_placeholders(self, profile: Profile) -> Profile:
        """The profile, in which the copies of settings files have the logins' placeholders."""
        if self.found is None:
            return profile
        from ..sandbox.home.placeholders import with_placeholders

        files = (key.credential.file for key in self._declared if key.credential.file)
        hidden = {os.path.realpath(os.path.expanduser(file)) for file in files}
        copies = {path: fill for path, fill in self.found.copies.items() if path not in hidden}
        return with_placeholders(profile, copies)

    def _tell(self, notify: Callable[[str], None], notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            notify(printable(notice))

    def tell_missing(self, notify: Callable[[str], None]) -> None:
        """A command has failed. Name each credential that has no value, once."""
        for key in self._declared:
            if not key.value.exists:
                self._tell(notify, key.unusable(key.value.problem))

    # What a command finds in its variables

    def is_brokered(self, grant: Grant | None) -> bool:
        """Whether a sandbox with this grant connects through the broker, and so can be swapped."""
        return not (self._setup.backend.no_network or (grant and grant.network))

    def variables(self, grant: Grant | None) -> dict[str, str]:
        """The variables that hold placeholders in a sandbox with this grant."""
        if not self.is_brokered(grant):
            return {}
        given = dict(self.found.variables) if self.found else {}
        for key in reversed(self._keys):
            if key.value.exists and key.holder in (None, grant):
                given |= dict.fromkeys(key.variables, key.placeholder)
        return given

    def environment(self, env: dict[str, str], grant: Grant | None) -> dict[str, str]:
        """`env` for a sandbox with this grant: with its placeholders, and with no real value."""
        if not self._ever and not self.found:
            return env
        names = {name for key in self._ever for name in key.variables}
        env = self.concealed({name: env[name] for name in env if name not in names}, grant)
        return env | self.variables(grant)

    def concealed(self, env: Mapping[str, str], grant: Grant | None = None) -> dict[str, str]:
        """`env` with a placeholder for each real value in it. Where a sandbox with this grant could
        not spend the placeholder, the whole variable is left out."""
        env = dict(env)
        for key, real in self._real_values():
            for name, value in list(env.items()):
                if not isinstance(value, str) or real not in value:
                    continue
                is_own = name in key.variables and value.strip() == real
                env[name] = key.placeholder if is_own else _replaced(value, real, key.placeholder)
                can_spend = self.is_brokered(grant) and key.holder in (None, grant)
                if env[name] != value and not can_spend:
                    del env[name]
        return env

    def _real_values(self) -> Iterator[tuple[Key, str]]:
        # One value may be part of another. Of equals, one that any command can spend comes first.
        pairs = [(key, key.value.latest.value) for key in self._ever if key.value.latest]
        for key, real in sorted(pairs, key=lambda pair: (-len(pair[1]), bool(pair[0].holder))):
            yield from ((key, each) for each in dict.fromkeys((real, quote(real, ""))))

    async def real_variables(self, grant: Grant | None) -> dict[str, str]:
        """The real values that a grant's `secrets` name, if nothing would swap a placeholder for
        its command. Raises `BrokerError` if one cannot be had."""
        if grant is None or self.is_brokered(grant):
            return {}
        named = (k for k in self._declared if any(fnmatchcase(k.name, s) for s in grant.secrets))
        return {key.name: (await key.secret()).value for key in named if key.value.exists}

    def has_placeholder(self, text: str) -> bool:
        return any(key.placeholder in text for key in self._ever)

    def is_declared(self, name: str, grant: Grant) -> bool:
        """Whether a rule, the application or an agent has a credential in this variable."""
        keys = (*self._agents, *self._declared)
        return any(name in key.variables and key.holder in (None, grant) for key in keys)

    # What happens to a request

    def spent_by(
        self, request: HostRequest, headers: Headers, grant: Grant | None
    ) -> tuple[str, ...]:
        """The names of the credentials that `swap` would put in this request."""
        return self._swap.spent_by(self._keys, request, headers, grant) if self._keys else ()

    def could_spend(self, request: HostRequest, grant: Grant | None) -> tuple[str, ...]:
        """The names of the credentials that a client could send with this request."""
        keys = (key for key in self._keys if key.holder in (None, grant))
        return tuple(dict.fromkeys(key.name for key in keys if key.obstacle(request) is None))

    async def swap(
        self, request: HostRequest, headers: Headers, target: bytes
    ) -> tuple[Headers, bytes]:
        """The headers and target to send, with the values of `request.credentials` and no others.

        Raises `BrokerError` with a message for the user if a value cannot be had.
        """
        if not request.credentials:
            return headers, target
        return await self._swap.swap(self._keys, request, headers, target)

    def revealed(self, host: str) -> Mapping[bytes, bytes]:
        """Each real value that has gone to this host, in each form, with text of the same length
        to take its place in responses. Any thread may call it."""
        return self._swap.revealed.get(host, {}) if "_swap" in vars(self) else {}

    def unauthorized(self, request: HostRequest, headers: Headers) -> str | None:
        """The server has answered 401 to the client's own `headers`. A value that was fetched will
        be fetched again. Returns a line for the user, if there is something to explain."""
        return self._swap.unauthorized(self._keys, request, headers) if self._keys else None

    def authorities(self, host: str) -> tuple[str, ...]:
        """The files of further CAs that the user's own settings trust for this host."""
        pairs = self.found.authorities if self.found else ()
        return tuple(file for each, file in pairs if each == host)


def _replaced(text: str, real: str, placeholder: str) -> str:
    """A short value may be part of a path or a name by chance, so it must stand alone."""
    if not known.is_distinctive(real):
        return text
    if len(real) >= _SHORTEST_UNIQUE:
        return text.replace(real, placeholder)
    return re.sub(rf"(?<![\w/.-]){re.escape(real)}(?![\w/.-])", placeholder, text)
