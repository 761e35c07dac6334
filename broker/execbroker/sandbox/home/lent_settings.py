"""Leading tools to copies of their settings by variables, for a backend that can only deny."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from msgspec.structs import replace

from ...base import atomic, locations
from ..entries import Effect, Entry, Origin
from ..profile import Profile
from .catalogue import GIT_CONFIGS
from .credentials import holds_no_secret
from .record import Tool
from .redaction import gitconfig
from .tools import tools


def copy_settings(profile: Profile) -> Profile:
    """A file with no secret is shown as it is, and each of the others gets a copy."""
    entries = profile.paths.select(Effect.HIDE)
    plain = {entry for entry in entries if holds_no_secret(entry)}
    texts = {each.path: each.text for each in entries if each.text is not None}
    gits = {each.path for each in entries if each.clean is gitconfig and each.path in texts}
    copied = texts.keys() - {each.path for each in plain}
    # Git gives up at an include that it cannot read, so each of its files must name the copies.
    copied |= gits if gits & copied else set()
    copies: dict[str, str] = {}
    for path in copied:
        text = _with_copied_includes(path, texts[path], gits) if path in gits else texts[path]
        copies |= _written(path, text)
    env = profile.env | _variables(copies)
    shown = [Entry(each.path, Effect.SHOW, Origin.TOOL, why=each.why) for each in plain]
    shown += (Entry(copy, Effect.SHOW, Origin.TOOL) for copy in {*copies.values()})
    if gits & copied and "GIT_CONFIG_GLOBAL" not in os.environ:
        users = (os.path.realpath(Tool("git").in_use(place)) for place in GIT_CONFIGS.split())
        both = "".join(f"[include]\n{_include(copies[p])}\n" for p in users if p in copies)
        for copy in _written(os.path.expanduser("~/gitconfigs"), os.fsencode(both)).values():
            env["GIT_CONFIG_GLOBAL"] = copy
            shown.append(Entry(copy, Effect.SHOW, Origin.TOOL))
    return replace(profile.changed(shown, drop=plain.__contains__), copies=copies, env=env)


def _copy_of(path: str) -> str:
    store = f"{os.path.realpath(locations.cache_dir())}/settings"
    return f"{store}/{locations.path_key(path, 16)}/{os.path.basename(path)}"


def _written(path: str, text: bytes) -> dict[str, str]:
    with suppress(OSError):
        os.makedirs(os.path.dirname(copy := _copy_of(path)), 0o700, exist_ok=True)
        atomic.write(copy, text)
        return {path: copy}
    return {}


def _include(path: str) -> str:
    return 'path = "' + path.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _with_copied_includes(path: str, text: bytes, gits: set[str]) -> bytes:
    def include(found: re.Match[str]) -> str:
        named = os.path.expanduser(found[1].strip().strip('"'))
        # Git counts from where it found the file, which may be a link in the home folder.
        for folder in (os.path.dirname(path), *_git_folders()):
            if (real := os.path.realpath(os.path.join(folder, named))) in gits:
                return _include(_copy_of(real))
        return found[0]

    return os.fsencode(re.sub(r"(?im)\bpath[ \t]*=([^#;\n]*)", include, os.fsdecode(text)))


def _git_folders() -> list[str]:
    return [os.path.dirname(Tool("git").in_use(place)) for place in GIT_CONFIGS.split()]


def _variables(copies: dict[str, str]) -> dict[str, str]:
    env = {}
    for tool in tools():
        for settings in (each for each in tool.settings if each.variable):
            name = settings.variable
            name = name.upper() if name.upper() in os.environ else name
            usual = map(tool.in_use, settings.places.split())
            for path in [os.path.expanduser(os.environ[name])] if name in os.environ else usual:
                if (real := os.path.realpath(path)) in copies:
                    env[name] = copies[real]
    return env
