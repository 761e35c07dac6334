"""The rows that every table starts from: all is closed, except the system's own folders."""

from __future__ import annotations

import os

from ..base.paths import homes, links_to, within_any
from .entries import Effect, Entry, Origin
from .table import PRIVATE

# NixOS and Guix keep the system's programs under /run.
_PROGRAMS = """
    /usr /usr/local /bin /sbin /lib /lib32 /lib64 /libx32 /etc /sys /nix/store /gnu/store
    /run/current-system /run/opengl-driver /var/lib/ca-certificates /var/lib/alternatives"""
# An isolated session does without these, since some are places where people put workspaces.
_MORE_PROGRAMS = "/opt /nix /snap /var/guix /var/cache/fontconfig /var/cache/man /var/lib/apt/lists"
# Most of /var/lib is the data of services. These are what package managers have installed.
_INSTALLED = """
    dpkg rpm pacman flatpak gems ghc texmf tex-common sgml-base xml-core aspell locales
    extrausers"""
# Some system accounts have one of these as their home.
_NOT_HOMES = ("/", "/usr/bin", "/usr/sbin", *_PROGRAMS.split(), *PRIVATE)


def system_folders(isolated: bool) -> tuple[list[str], dict[str, str]]:
    """Their real paths, and the links on the way to them with their texts."""
    named = _PROGRAMS.split()
    if not isolated:
        named += [*_MORE_PROGRAMS.split(), *(f"/var/lib/{name}" for name in _INSTALLED.split())]
    present = list(filter(os.path.isdir, named))
    links = {link: text for path in present for link, text in links_to(path).items()}
    return list(dict.fromkeys(map(os.path.realpath, present))), links


def base_entries(folders: list[str], read: tuple[str, ...]) -> list[Entry]:
    """`folders` are the system's, and `read` has what the user opens besides."""
    entries = [Entry(path, Effect.PRIVATE, Origin.SYSTEM) for path in PRIVATE]
    entries += (Entry(path, Effect.SHOW, Origin.SYSTEM, why="the system") for path in folders)
    entries += (Entry(path, Effect.SHOW, Origin.SETTINGS, why="--read") for path in read)
    # A home folder may lie in /opt or /tmp. The machine's services listen in the others.
    closed = [home for home in homes() if home not in _NOT_HOMES and not within_any(home, read)]
    runtime = filter(os.path.isabs, ("/run", "/var/run", os.environ.get("XDG_RUNTIME_DIR", "")))
    closed += (path for path in map(os.path.realpath, runtime) if path not in (*PRIVATE, *homes()))
    closed = [path for path in ("/", *closed) if os.path.isdir(path)]
    return entries + [Entry(path, Effect.CLOSE, Origin.SYSTEM) for path in closed]
