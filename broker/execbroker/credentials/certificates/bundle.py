"""Having a session's sandboxes trust the broker's authority, besides all that they trusted.

A file of authorities that the sandbox cannot change is covered by a copy with ours added. Variables
reach the tools that bring their own roots. Each variable outranks a tool's settings and some of its
flags, so only the few that are always needed are always set.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping
from functools import partial

from ...base import derived
from ...errors import SandboxError
from ...sandbox.system_files import CERTIFICATES
from . import java, roots, store, upstream
from .settings import ToolSettings
from .sources import Machine, public_roots

_ALWAYS = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "DENO_CERT")
_ADDING = ("NODE_EXTRA_CA_CERTS", "DENO_CERT")
"""These add to a tool's roots, and are parsed at its every start, so their file is kept short."""
_FALLBACKS = {"REQUESTS_CA_BUNDLE": "CURL_CA_BUNDLE", "DENO_CERT": "NODE_EXTRA_CA_CERTS"}
"""What a tool obeyed while the first variable was not set."""


class Bundle:
    """Fills `folder`, which sandboxes have at `CERTIFICATES`.

    `variables` are those of the sandbox. Without `may_cover`, as for a sandbox that is running
    already, variables do all the work.
    """

    def __init__(
        self,
        folder: str,
        files: Machine,
        settings: ToolSettings,
        variables: Mapping[str, str],
        may_cover: bool,
    ) -> None:
        self._folder, self._files, self._may_cover = folder, files, may_cover
        self._ours = store.authority().certificate
        self._names: dict[bytes, str] = {}
        self._values: dict[object, str] = {}
        self.covers: dict[str, str] = {}
        """Each file to cover, with the machine's path of its copy."""
        users = list(settings.named(settings.users))
        safe = upstream.out_of_reach(each.source for each in users)
        upstream.trust(each.path for each in users if each.is_general and each.source in safe)
        bundles = files.bundles()
        self._common = self._gather(bundles)
        self._needed = set(_ALWAYS)
        if not [real for real in bundles if self._cover(real, self._common)]:
            self._needed |= {"CURL_CA_BUNDLE", "GIT_SSL_CAINFO"}
        elif not files.has_systems_git(variables):
            self._needed.add("GIT_SSL_CAINFO")
        # A shell's start-up file may set a variable again.
        for path in {variables.get(name, "") for name in roots.FILE_VARIABLES}:
            self._add_ours(path)
        self._from_settings: dict[str, list[str]] = {}
        for each in (*users, *settings.named(settings.projects)):
            if not (each in users and self._add_ours(each.path)):
                self._needed.update(each.variables)
            for name in each.variables:
                self._from_settings.setdefault(name, []).append(each.path)
        self._inline = settings.inline()
        self._needed.update(["npm_config_cafile"] if self._inline else [])
        self._java_option = self._reach_java(settings, variables)

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """`variables`, with those that lead tools to the broker's authority."""
        env = dict(variables)
        for name in roots.FILE_VARIABLES:
            value = variables.get(name) or variables.get(_FALLBACKS.get(name, ""), "")
            # Some of them can also hold a word, such as "false".
            version = self._files.version(value) if value else None
            if version or name in _ALWAYS or (name in self._needed and not value):
                if (key := (name, value, version)) not in self._values:
                    self._values[key] = self._file_for(name, value if version else "")
                env[name] = self._values[key]
        for name in java.LAUNCHER_VARIABLES if self._java_option else ():
            env[name] = f"{variables.get(name, '')} {self._java_option}".lstrip()
        return env

    def removed(self, variables: Mapping[str, str]) -> dict[str, str]:
        """`variables`, less what `environment` has added."""
        env = {k: v for k, v in variables.items() if not v.startswith(f"{CERTIFICATES}/")}
        for name in java.LAUNCHER_VARIABLES:
            if self._java_option and self._java_option in env.get(name, ""):
                env[name] = env[name].replace(self._java_option, "").strip()
        return env

    def _gather(self, bundles: list[str]) -> bytes:
        """The system's roots, the company's and ours."""
        system = b"\n".join(dict.fromkeys(map(self._files.read, bundles))) or public_roots()
        known = {*bundles, os.path.realpath(roots.SYSTEM_FOLDER)}
        named = [path for path in upstream.named() if os.path.realpath(path) not in known]
        files = [file for path in named for file in roots.files_at(path)]
        if company := roots.certificates(map(roots.read, upstream.out_of_reach(files))):
            return _joined(system, company, self._ours)
        return b"%s\n%s" % (system, self._ours)

    def _file_for(self, name: str, value: str) -> str:
        paths = [*filter(None, [value]), *self._from_settings.get(name, ())]
        files = [self._files.real(file) for path in paths for file in roots.files_at(path)]
        is_whole = [file for file in files if self.covers.get(file) == self._path(self._common)]
        if name in _ADDING and not is_whole:
            texts = map(self._read_for_user, files)
            return self._inside(_joined(b"", roots.certificates(texts), self._ours))
        own = roots.certificates(self._files.read(file) for file in files if file not in is_whole)
        own += self._inline if name == "npm_config_cafile" else []
        return self._inside(_joined(self._common, own, b"") if own else self._common)

    def _read_for_user(self, real: str) -> bytes:
        """The sandbox may lack a file that the user names, as a container does."""
        is_users = real in map(os.path.realpath, upstream.out_of_reach(upstream.named()))
        return self._files.read(real) or (roots.read(real) if is_users else b"")

    def _add_ours(self, path: str) -> bool:
        """Cover a file of authorities, if that can be done."""
        if not os.path.isabs(path):
            return False
        if (real := self._files.real(path)) in self.covers:
            return True
        text = self._files.read(real)
        return b"CERTIFICATE-----" in text and self._cover(real, b"%s\n%s" % (text, self._ours))

    def _cover(self, real: str, text: bytes) -> bool:
        if text and self._may_cover and self._files.can_cover(real):
            self.covers[real] = self._path(text)
        return real in self.covers

    def _reach_java(self, settings: ToolSettings, variables: Mapping[str, str]) -> str:
        """Cover every store. Returns an option for Maven and Gradle, if that is not enough."""
        texts = (*settings.users.values(), *settings.projects.values())
        options = [os.fsdecode(text) for text in texts if b"trustStore" in text]
        named, passwords = java.named_in([*options, *java.options_in(variables)])
        named = [settings.path(path) for path in reversed(named)]
        in_use, installed = self._files.java_stores(variables)
        stores: dict[str, bytes] = {}
        for real in map(self._files.real, dict.fromkeys((*named, *in_use, *installed))):
            if real not in stores and (version := self._files.version(real)):
                key = ("java", real, version, passwords, self._ours)
                stores[real] = self._extended(key, real, passwords)
                self._cover(real, stores[real])
        wanted = [real for real in map(self._files.real, (*named, *in_use)) if real in stores]
        if not stores:  # Any JDK that is used will have been installed in the sandbox.
            key_of_new = ("java", self._name(self._common))
            text = derived.cached(key_of_new, partial(_new_store, self._common))
        elif (first := (wanted or list(stores))[0]) in self.covers or not (text := stores[first]):
            return ""
        return java.STORE_OPTION + self._inside(text)

    def _extended(self, key: object, real: str, passwords: list[str]) -> bytes:
        if not (text := self._files.read(real)):
            return b""
        return derived.cached(key, partial(java.extended, text, passwords, [self._ours]))

    def _inside(self, text: bytes) -> str:
        return f"{CERTIFICATES}/{self._name(text)}"

    def _path(self, text: bytes) -> str:
        return f"{self._folder}/{self._name(text)}"

    def _name(self, text: bytes) -> str:
        """Store `text`. The name is the same in each session, as build caches depend on it."""
        if text not in self._names:
            kind = "pem" if text.endswith(b"-----\n") else "jks"
            name = f"{hashlib.sha256(text).hexdigest()[:12]}.{kind}"
            try:
                with open(f"{self._folder}/{name}", "wb") as file:
                    file.write(text)
            except OSError as error:
                cause = f"cannot write the sandbox's certificates: {error.strerror}"
                raise SandboxError(cause) from None
            self._names[text] = name
        return self._names[text]


def _joined(base: bytes, added: Iterable[bytes], last: bytes) -> bytes:
    known = set(roots.certificates([base]))
    new = [each for each in added if each not in known and roots.is_whole(each)]
    return b"\n".join([base, *new, last]).strip() + b"\n" if new or last else base


def _new_store(bundle: bytes) -> bytes:
    plain = (each for each in roots.certificates([bundle]) if b"TRUSTED" not in each[:20])
    return java.new_store(list(filter(roots.is_whole, plain)))
