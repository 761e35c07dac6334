"""Hiding the tools' credentials, and showing their settings without the tokens."""

from __future__ import annotations

import os
from contextlib import suppress

from msgspec.structs import replace

from ...base import atomic, locations
from ...base.paths import homes, touches
from ..entries import Effect, Entry, Origin
from ..profile import Profile
from ..table import PRIVATE
from .record import Places
from .redaction import holds_more, redacted
from .tools import tools


def credential_entries(writable: tuple[str, ...]) -> list[Entry]:
    """An entry for each credential that this user could read, and each file with a token in it."""
    entries: dict[str, Entry] = {}
    places = Places(homes())
    for tool in tools():
        for path in map(os.path.realpath, places.existing(tool, tool.credentials)):
            if os.access(path, os.R_OK):
                entries.setdefault(path, Entry(path, Effect.HIDE, Origin.CREDENTIAL, why=tool.name))
        for settings in tool.settings:
            for path in map(os.path.realpath, places.of_settings(tool, settings)):
                is_usable = os.path.isfile(path) and not touches(path, writable)
                text = redacted(path, settings.clean) if is_usable else None
                if text is not None and (path in entries or holds_more(path, text)):
                    entry = Entry(path, Effect.HIDE, Origin.CREDENTIAL, why=tool.name)
                    entries[path] = replace(entry, text=text, clean=settings.clean)
    # A variable such as GNUPGHOME may name one of these, which must not be hidden whole.
    ordinary = {"/", *PRIVATE, *homes()}
    return [entry for path, entry in entries.items() if path not in ordinary]


def holds_no_secret(entry: Entry) -> bool:
    """Whether this is a settings file that is copied only because its folder is closed."""
    if entry.effect is not Effect.HIDE or entry.clean is None:
        return False
    text = redacted(entry.path, entry.clean)
    return entry.masked if text is None else not holds_more(entry.path, text)


def copy_settings(profile: Profile) -> Profile:
    """Lead the tools to copies of their settings, where the files themselves are denied."""
    plain = {entry for entry in profile.paths.entries if holds_no_secret(entry)}
    shown = (Entry(each.path, Effect.SHOW, Origin.TOOL, why=each.why) for each in plain)
    profile = profile.changed(shown, drop=plain.__contains__)
    copies, env = {}, dict(profile.env)
    store = f"{os.path.realpath(locations.cache_dir())}/settings"
    for path, text in profile.paths.texts.items():
        with suppress(OSError):
            os.makedirs(folder := f"{store}/{locations.path_key(path, 16)}", 0o700, exist_ok=True)
            atomic.write(copy := f"{folder}/{os.path.basename(path)}", text)
            copies[path] = copy
    for tool in tools():
        for settings in (each for each in tool.settings if each.variable):
            name = settings.variable
            name = name.upper() if name.upper() in os.environ else name
            usual = map(tool.in_use, settings.places.split())
            for path in [os.path.expanduser(os.environ[name])] if name in os.environ else usual:
                if (real := os.path.realpath(path)) in copies:
                    env[name] = copies[real]
    shown = (Entry(copy, Effect.SHOW, Origin.TOOL) for copy in copies.values())
    return replace(profile.changed(shown), copies=copies, env=env)
