"""The logins that the user's own agent profiles name. The catalogue has the shipped ones."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from ...base import locations, textfile
from ...base.expansion import expand
from ...errors import SettingsError

_MAX_BYTES = 64 << 10


def agent_logins() -> Iterator[tuple[str, str]]:
    """The real path of each that exists, with its agent's name."""
    folder, names = f"{locations.config_dir()}/agents", []
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        names = sorted(name for name in os.listdir(folder) if name.endswith(".toml"))
    for name in (name for name in names if os.path.exists(f"{folder}/{name}")):
        for place in _places(f"{folder}/{name}"):
            # The agent may be started with other variables than this session.
            for path in {expand(place), expand(place, {})}:
                if os.path.isabs(path) and os.path.isfile(path):
                    yield os.path.realpath(path), name.removesuffix(".toml")


def _places(profile: str) -> list[str]:
    import tomllib

    text = textfile.read(profile, kind="profile", limit=_MAX_BYTES, error=SettingsError)
    try:
        return [
            str(file.get("source") or f"{folder['path']}/{name}")
            for folder in tomllib.loads(text.removeprefix("\ufeff")).get("folder", ())
            for name, file in folder.get("files", {}).items()
            if file.get("login")
        ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = error if isinstance(error, ValueError) else "a [[folder]] is malformed"
        message = f"{cause}, so its logins cannot be hidden"
        raise SettingsError(textfile.cite(profile, message)) from None
