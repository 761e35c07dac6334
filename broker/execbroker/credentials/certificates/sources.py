"""Where a sandbox's own authorities come from: the machine's files, or those of an image."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib.util import find_spec
from zlib import crc32

from ...base.paths import within_any
from ...sandbox import Backend, Profile
from ...sandbox.table import PRIVATE, Access
from . import java, roots


class Machine:
    """The files of a sandbox that has the machine's programs."""

    def __init__(self, profile: Profile) -> None:
        self._table = profile.paths

    def real(self, path: str) -> str:
        return os.path.realpath(path)

    def read(self, path: str) -> bytes:
        """Nothing, if it is closed to the sandbox, which may have chosen the path."""
        status = self._table.lookup(real := self.real(path))
        return b"" if status.access in (Access.HIDDEN, Access.PRIVATE) else roots.read(real)

    def version(self, path: str) -> object:
        """A value that changes whenever the file does, or None if there is no file."""
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return None
        return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns

    def can_cover(self, real: str) -> bool:
        """Whether a copy may take its place. A file that a sandbox can change must stay itself."""
        status = self._table.lookup(real)
        is_fixed = status.access is Access.READ and not (status.source or status.opened_by)
        return is_fixed and os.path.isfile(real)

    def bundles(self) -> list[str]:
        return list(dict.fromkeys(map(self.real, filter(os.path.isfile, roots.SYSTEM_BUNDLES))))

    def java_stores(self, variables: Mapping[str, str]) -> tuple[list[str], list[str]]:
        """Those in use, and all others."""
        return java.stores_in_use(variables), java.installed_stores(variables)

    def has_systems_git(self, variables: Mapping[str, str]) -> bool:
        """Any other git, such as conda's, has a bundle of its own."""
        folders = variables.get("PATH", "").split(":")
        found = next(filter(os.path.isfile, (f"{folder}/git" for folder in folders)), "")
        return not found or self.real(found) in ("/usr/bin/git", "/bin/git")


class Image(Machine):
    """The files of a container, which has the machine's only in a few folders."""

    def __init__(self, profile: Profile, backend: Backend) -> None:
        from ...sandbox.backends.container import shared

        super().__init__(profile)
        self._shared = shared(profile.paths)
        own = backend.environment({})
        home = own.get("JAVA_HOME", "")
        self._in_use = [f"{home}/{store}" for store in java.STORES_OF_A_JDK if home]
        named = [own[name] for name in roots.FILE_VARIABLES if name in own]
        paths = [*roots.SYSTEM_BUNDLES, *named, *self._in_use, *java.SYSTEM_STORES]
        paths += (f"{jdks}/*/{each}" for jdks in java.SYSTEM_JDKS for each in java.STORES_OF_A_JDK)
        found = backend.image_files([*paths, *java.named_in(java.options_in(own))[0]])
        self._real = {path: real for path, (real, _) in found.items()}
        self._texts = dict(found.values())

    def real(self, path: str) -> str:
        return self._real.get(path) or (path if path in self._texts else super().real(path))

    def read(self, path: str) -> bytes:
        real = self.real(path)
        return super().read(real) if within_any(real, self._shared) else self._texts.get(real, b"")

    def version(self, path: str) -> object:
        text = self._texts.get(self.real(path))
        return super().version(path) if text is None else (len(text), crc32(text))

    def can_cover(self, real: str) -> bool:
        return real in self._texts and not within_any(real, (*self._shared, *PRIVATE))

    def bundles(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(self._real.get, roots.SYSTEM_BUNDLES))))

    def java_stores(self, variables: Mapping[str, str]) -> tuple[list[str], list[str]]:
        stores = [path for path in self._real if path.endswith("cacerts")]
        return [path for path in stores if path in self._in_use], stores

    def has_systems_git(self, variables: Mapping[str, str]) -> bool:
        return variables.get("PATH", "").startswith("/usr/")


def public_roots() -> bytes:
    """For a sandbox with no bundle, whose tools lose their built-in roots to our variables."""
    paths = list(roots.SYSTEM_BUNDLES)
    for package, name in (("certifi", "cacert.pem"), ("pip", "_vendor/certifi/cacert.pem")):
        if (spec := find_spec(package)) and spec.origin:
            paths.append(f"{os.path.dirname(spec.origin)}/{name}")
    return next(filter(None, map(roots.read, paths)), b"")
