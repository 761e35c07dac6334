"""An agent's profile: the file that says what the agent gets, and where it keeps its state."""

from __future__ import annotations

import json
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from ..base import locations, textfile
from ..base.hostnames import canonical
from ..base.text import printable, quote
from ..errors import BrokerError, SettingsError
from ..policy.given_credentials import as_declared
from ..policy.hosts.rules import canonical_entry
from ..traffic import Credential

SHIPPED = Path(__file__).resolve().parent / "profiles"

_MAX_BYTES = 64 << 10
_PLACE = re.compile(r"\$\{(\w+):-([^}]+)\}", re.ASCII)

_Text = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00]*\Z")]
_Variable = Annotated[str, msgspec.Meta(pattern=r"\A\w+\Z")]
_Header = Annotated[str, msgspec.Meta(pattern=r"\A([A-Za-z0-9_-]+|\*)\Z")]
_Name = Annotated[str, msgspec.Meta(pattern=r"\A(?!\.\.?\Z)[^/\x00]+\Z")]
_Entry = Annotated[str, msgspec.Meta(pattern=r"\A(?!\.\.?/?\Z)[^/\x00]+/?\Z")]
_Below = Annotated[str, msgspec.Meta(pattern=r"\A[\w-][\w.-]*/[\w-][\w.-]*\Z")]


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class File(_Table, frozen=True):
    """A file of which the agent gets a copy. Its keys are dotted, and each part may be a glob."""

    source: _Text = ""
    login: bool = False
    save: tuple[str, ...] = ()
    quiet: bool = False
    endpoints: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    keys: dict[str, tuple[_Header, ...]] = {}
    key_ending: Annotated[int, msgspec.Meta(ge=8)] | None = None


class ApiKey(_Table, frozen=True):
    """Where the agent sends one of its `secrets`, besides the user's own endpoints."""

    hosts: tuple[str, ...] = ()
    headers: tuple[_Header, ...] = ("Authorization",)


class Folder(_Table, frozen=True):
    """One of the agent's state folders. What no field names is read-only."""

    path: _Text
    write: tuple[_Entry, ...] = ()
    protect: tuple[_Below, ...] = ()
    private: tuple[_Name, ...] = ()
    fresh: tuple[_Name, ...] = ()
    quiet: tuple[_Name, ...] = ()
    databases: tuple[_Name, ...] = ()
    files: dict[_Name, File] = {}


class Turns(_Table, frozen=True):
    """How the agent is made to run a hook at each prompt, and what the hook's input holds."""

    args: tuple[_Text, ...] = ()
    env: dict[_Variable, _Text | dict[str, Any]] = {}
    files: dict[_Text, str | dict[str, Any]] = {}
    fillers: dict[_Text, str] = {}
    no_fillers: tuple[_Text, ...] = ()
    digest: str = ""
    unless: tuple[str, ...] = ()
    prompt: str = "prompt"
    ids: tuple[str, ...] = ()
    skip: dict[str, str] = {}


class AgentProfile(_Table, frozen=True):
    """docs/reference/agent-profiles.md describes the fields."""

    program: _Text
    args: tuple[_Text, ...] = ()
    env: dict[_Variable, _Text] = {}
    notice: str = ""
    relaunch: tuple[_Text, ...] = ()
    interpreter_options: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    never_ask: tuple[str, ...] = ()
    git_caches: tuple[_Text, ...] = ()
    endpoints: tuple[_Variable, ...] = ()
    secrets: tuple[_Variable, ...] = ()
    keys: dict[_Variable, ApiKey] = {}
    real_keys: tuple[_Variable, ...] = ()
    folder: tuple[Folder, ...] = ()
    turns: Turns = msgspec.field(default_factory=Turns)


def user_folder() -> Path:
    return locations.config_dir() / "agents"


def names() -> list[str]:
    folders = (SHIPPED, user_folder())
    return sorted({path.stem for folder in folders for path in folder.glob("*.toml")})


def load(name: str) -> tuple[AgentProfile, list[str]]:
    """The profile and its files. Each key in the user's file replaces the shipped one."""
    if name not in names():
        raise SettingsError(
            f"there is no profile for {quote(name)}: choose from {printable(', '.join(names()))},"
            f" or write one in {quote(str(user_folder()))}"
        )
    paths = [f"{folder}/{name}.toml" for folder in (SHIPPED, user_folder())]
    paths = list(filter(os.path.lexists, paths))
    keys: dict[str, Any] = {"program": name}
    for path in paths:
        text = textfile.read(path, kind="profile", limit=_MAX_BYTES, error=SettingsError)
        try:
            own, before = tomllib.loads(text.removeprefix("\ufeff")), keys.get("hosts", ())
            keys |= own
            profile = msgspec.convert(keys, AgentProfile)
            if "keys" in own:
                profile = replace(profile, secrets=(*profile.secrets, *profile.keys))
            else:
                profile = _with_keys_moved(profile, before)
            _check(profile)
        except (ValueError, msgspec.ValidationError) as error:
            raise SettingsError(textfile.cite(path, str(error))) from None
    return profile, paths


def _with_keys_moved(profile: AgentProfile, shipped: Sequence[str]) -> AgentProfile:
    """A user who replaces `hosts` may have moved the model, so the shipped keys follow."""
    added = [host for host in profile.hosts if host not in shipped and "/" not in host]
    keys = {
        name: replace(key, hosts=(*(host for host in key.hosts if host in profile.hosts), *added))
        for name, key in profile.keys.items()
    }
    return replace(profile, keys=keys)


def _check(profile: AgentProfile) -> None:
    for host in profile.hosts:
        canonical_entry(host)
    for name, key in profile.keys.items():
        for header in key.headers:
            try:  # A key with no hosts of its own goes to the user's endpoints.
                as_declared(Credential(name, key.hosts or ["endpoint.example"], header))
            except BrokerError as error:
                raise ValueError(str(error)) from None
    for host in profile.never_ask:
        canonical(host)
    try:
        json.dumps([profile.turns.env, profile.turns.files])
    except TypeError:
        raise ValueError("turns holds a date or a time, which JSON does not have") from None
    for folder in profile.folder:
        for path in (folder.path, *(file.source for file in folder.files.values() if file.source)):
            if not os.path.isabs(expand(path)):
                raise ValueError(f"{path!r} must be absolute, or start with ~/")
        for name, file in folder.files.items():
            if file.save and not name.endswith(".json"):
                raise ValueError(f"only keys of a .json file can be saved, and not of {name!r}")
        for path in folder.protect:
            if f"{path.partition('/')[0]}/" not in folder.write:
                raise ValueError(f"protect names {path!r}, which is not in a folder of write")


def expand(text: str) -> str:
    """Fill in `${NAME:-default}`, where the variable holds an absolute path, and a leading `~`."""

    def place(match: re.Match[str]) -> str:
        return value if os.path.isabs(value := os.environ.get(match[1], "")) else match[2]

    return os.path.expanduser(_PLACE.sub(place, text))
