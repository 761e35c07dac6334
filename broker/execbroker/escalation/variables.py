"""The environment that a command gets in each place."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property

from msgspec.structs import replace

from ..decision.describe import CanWrite
from ..keeper.places import Place, Places
from ..keeper.tree import Tree
from ..model import Grant, Verdict
from ..sandbox import environment, scrub, withheld
from ..sandbox.system_files import CERTIFICATES
from ..secrets.known import is_distinctive, parts_of
from ..setup import Setup


def _secrets(env: Mapping[str, str], grant: Grant) -> dict[str, str]:
    return {k: v for k, v in env.items() if any(fnmatchcase(k, name) for name in grant.secrets)}


def _sockets(env: Mapping[str, str], grant: Grant) -> dict[str, str]:
    """The variables that name granted sockets, which is how a client finds them."""
    return {
        k: v for k, v in env.items() if f"${k}" in grant.sockets or f"${{{k}}}" in grant.sockets
    }


class Variables:
    def __init__(self, setup: Setup, places: Places) -> None:
        self._setup = setup
        self._places = places
        self._paths: dict[tuple[CanWrite, int], str] = {}
        self.told = False
        """Whether the user needs no more word of what is withheld."""
        self.own = {k: v for k, v in os.environ.items() if k not in environment.OVERLAY}

    def _scrub(self, env: Mapping[str, str], allowlist: bool) -> dict[str, str]:
        passthrough, agent = self._setup.settings.env.passthrough, self._setup.agent
        kept = scrub(env, allowlist=allowlist, passthrough=passthrough)
        for name in agent.grant.secrets if agent else ():
            if not any(fnmatchcase(name, pattern) for pattern in passthrough):
                kept.pop(name, None)
        return kept

    @cached_property
    def _scrubbed(self) -> dict[str, str]:
        return self._scrub(self.own, self._setup.surface != "cli" or self._setup.isolated)

    @property
    def sandbox(self) -> dict[str, str]:
        return self._places.environment(self._scrubbed)

    def tell_withheld(self, notify: Callable[[str], None]) -> None:
        """Call this before a command starts. A test that skips for want of a variable passes."""
        if not self.told:
            self.told = True
            self.name_withheld(self.own, self._scrubbed, notify)

    def name_withheld(
        self, env: Mapping[str, str], kept: Mapping[str, str], notify: Callable[[str], None]
    ) -> None:
        """Tell the user what scrubbing took from `env`. A placeholder is no loss."""
        if self._setup.isolated:  # It gets only the allowlist, and its workspace is often new.
            return
        agent = self._setup.agent
        served = {*self._places.keyring.variables(None), *(agent.grant.secrets if agent else ())}
        env = {name: value for name, value in env.items() if name not in served}
        for line in withheld.notices(env, kept, self._setup.workspace.root):
            notify(line)

    @cached_property
    def _shortened(self) -> dict[str, str]:
        """The variables that a sandbox gets without their secret part, as it gets them."""
        return {k: v for k, v in self._scrubbed.items() if v != self.own[k]}

    @cached_property
    def allowlisted(self) -> Variables:
        """The variables as they would be on a surface that passes only the allowlist."""
        strict = Variables(replace(self._setup, surface="gateway"), self._places)
        strict.own = self.own
        return strict

    def safe_path(self, can_write: CanWrite) -> str:
        """The broker's PATH, without the folders that a sandbox could fill."""
        key = can_write, self._places.writable.version
        if key not in self._paths:
            self._paths[key] = environment.safe_path(self.own.get("PATH", ""), can_write)
        return self._paths[key]

    def granted(self, grant: Grant, place: Place | None) -> dict[str, str]:
        env = self._places.environment(self._scrubbed, place)
        secrets, keyring = _secrets(self.own, grant), self._places.keyring
        if keyring.is_brokered(grant):
            secrets = {k: v for k, v in secrets.items() if not keyring.is_declared(k, grant)}
        return env | secrets | _sockets(self.own, grant)

    def escalated(
        self, caller: Mapping[str, str], verdict: Verdict, tree: Tree, place: Place | None
    ) -> dict[str, str]:
        """Before the command has a `place`, its caches and certificates are the session's."""
        if verdict.grant is None:
            env = self.own | {"TMPDIR": self._places.tmpdir}
        else:
            env = self.granted(verdict.grant, place)
        given = environment.from_caller(caller, verdict.env)
        # A caller that hands on what it was given does not mean to take the password away.
        given = {k: v for k, v in given.items() if self._shortened.get(k) != v}
        keyring = self._places.keyring
        if verdict.grant is None or not keyring.is_brokered(verdict.grant):
            # Nothing would swap a placeholder there, so a server would get it as it is.
            given = {k: v for k, v in given.items() if not keyring.has_placeholder(v)}
            given = self._places.certificates.removed(given)
        if "PATH" in given:
            given["PATH"] = environment.safe_path(given["PATH"], tree.can_write)
        if verdict.grant is None or self._places.image is None:  # A container keeps its PATH.
            env["PATH"] = self.safe_path(tree.can_write)
        env |= given
        if tree.rooted:  # Otherwise we do not know which variables the caller began with.
            # The caller may unset what it may set. Without PATH, some programs search the folder.
            began = {**self.sandbox, **tree.env} if tree.place.where == "sandbox" else tree.env
            for name in environment.from_caller(began, verdict.env).keys() - {*caller, "PATH"}:
                env.pop(name, None)
        return env

    def returned(
        self, caller: Mapping[str, str], began: Mapping[str, str], held: Grant | None
    ) -> dict[str, str]:
        """For a child that goes back into the sandbox from a command that `began` with more.

        What that command set for it, such as GIT_DIR or npm's PATH, is kept unless it looks secret
        or has in it a value that the sandbox was denied.
        """
        usual, profile = self.sandbox, self._places.profile
        denied = {k: v for k, v in self.own.items() if k not in usual}
        telling = denied.keys() - self._scrub(denied, allowlist=False).keys()
        telling |= _secrets(denied, held).keys() if held else set()
        values = [denied[name] for name in telling if len(denied[name]) >= 8]
        for name in self._shortened:
            values += filter(is_distinctive, parts_of(self.own[name]))
        changed = {k: v for k, v in caller.items() if began.get(k) != v}
        changed |= environment.from_caller(caller, ())
        changed = {k: v for k, v in changed.items() if k not in denied}
        if self._places.image and held is None:
            changed.pop("PATH", None)  # It lists the machine's folders, not the image's.
        kept = {k: usual[k] for k in caller if k in usual}
        keyring = self._places.keyring
        if held is None or not keyring.is_brokered(held):  # It had no placeholder to hand down.
            kept |= keyring.variables(None)
            kept |= {k: v for k, v in usual.items() if CERTIFICATES in v}
        changed = keyring.concealed(changed)
        placeholders = keyring.variables(None).values()
        passed = self._scrub(changed, allowlist=False)
        passed |= {name: value for name, value in changed.items() if value in placeholders}
        return (
            kept
            | {k: v for k, v in passed.items() if not any(secret in v for secret in values)}
            | {name: usual[name] for name in profile.env | profile.cache_env}
        )
