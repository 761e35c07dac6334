"""An agent's profile: the file that says what the agent gets, and where it keeps its state."""

from __future__ import annotations

import json
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from ..base import locations, textfile
from ..base.expansion import expand as expand
from ..base.hostnames import canonical
from ..base.text import printable, quote
from ..errors import BrokerError, SettingsError
from ..policy.given_credentials import as_declared
from ..policy.hosts.rules import canonical_entry
from ..traffic import Credential
from .history_profile import Database, Layout

SHIPPED = Path(__file__).resolve().parent / "profiles"

_MAX_BYTES = 64 << 10

_Text = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00]*\Z")]
_Place = Annotated[str, msgspec.Meta(pattern=r"\A[~/$][^\x00]*/[^/\x00]+/[^/\x00]+\Z")]
_Variable = Annotated[str, msgspec.Meta(pattern=r"\A\w+\Z")]
_Header = Annotated[str, msgspec.Meta(pattern=r"\A([A-Za-z0-9_-]+|\*)\Z")]
_Name = Annotated[str, msgspec.Meta(pattern=r"\A(?!\.\.?\Z)[^/\x00]+\Z")]
_Entry = Annotated[str, msgspec.Meta(pattern=r"\A(?!\.\.?/?\Z)[^/\x00]+/?\Z")]
_Below = Annotated[str, msgspec.Meta(pattern=r"\A[\w-][\w.-]*/[\w-][\w.-]*\Z")]


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Servers(_Table, frozen=True):
    """Where a file lists MCP servers, and what the fields of an entry are called."""

    at: tuple[str, ...]
    env: str = "env"
    urls: tuple[str, ...] = ("url",)
    headers: str = "headers"
    named_headers: str = ""
    bearer: str = ""


class File(_Table, frozen=True):
    """A file of which the agent gets a copy. Its keys are dotted, and each part may be a glob."""

    source: _Text = ""
    login: bool = False
    save: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    trust: tuple[str, ...] = ()
    ask: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    quiet: bool = False
    endpoints: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()
    servers: Servers | None = None
    variables: tuple[str, ...] = ()
    keys: dict[str, tuple[_Header, ...]] = {}
    key_ending: Annotated[int, msgspec.Meta(ge=8)] | None = None
    refresh_hosts: tuple[str, ...] = ()
    lock: _Name | None = None
    save_if: dict[str, tuple[str, ...]] = {}
    opaque: bool = False


class ApiKey(_Table, frozen=True):
    """Where the agent sends one of its `secrets`, besides the user's own endpoints."""

    hosts: tuple[str, ...] = ()
    headers: tuple[_Header, ...] = ("Authorization",)


class Auth(_Table, frozen=True):
    """What the agent needs for one way to log in, such as a cloud provider."""

    when: tuple[_Text, ...] = ()
    when_set: dict[str, tuple[str, ...]] = {}
    unless: tuple[_Text, ...] = ()
    args: tuple[_Text, ...] = ()
    notice: str = ""
    hosts: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    default_labels: tuple[str, ...] = ()
    secrets: tuple[_Variable, ...] = ()
    keys: dict[_Variable, ApiKey] = {}
    read: tuple[_Text, ...] = ()
    aws: bool = False


class Folder(_Table, frozen=True):
    """One of the agent's state folders. What no field names is read-only."""

    path: _Text
    write: tuple[_Entry, ...] = ()
    history: dict[_Entry, Layout] = {}
    database: Database | None = None
    protect: tuple[_Below, ...] = ()
    private: tuple[_Name, ...] = ()
    downloads: dict[_Name, Literal["read", "write"]] = {}
    env: dict[_Variable, _Text] = {}
    fresh: tuple[_Name, ...] = ()
    quiet: tuple[_Text, ...] = ()
    ask: tuple[_Name, ...] = ()
    ask_new: tuple[_Name, ...] = ()
    databases: tuple[_Name, ...] = ()
    files: dict[_Name, File] = {}


class Flag(_Table, frozen=True):
    """One of the agent's options that bears on its sandbox."""

    names: Annotated[tuple[_Text, ...], msgspec.Meta(min_length=1)]
    takes: Literal["nothing", "one", "many", "list"] = "one"
    value: str = "*"
    refuse: str = ""
    becomes: tuple[_Text, ...] | None = None
    sets: dict[_Name, dict[str, Any]] = {}
    cancels: str = ""
    opens: bool = False
    detaches: bool = False
    merge: dict[str, Any] = {}
    file: _Name | None = None
    like: str = ""

    def __post_init__(self) -> None:
        if self.takes == "nothing" and (self.merge or self.file):
            raise ValueError("merge and file need a flag that takes a value")


class Turns(_Table, frozen=True):
    """How the agent is made to run execbroker's hooks, and what their input holds."""

    args: tuple[_Text, ...] = ()
    env: dict[_Variable, _Text | dict[str, Any]] = {}
    files: dict[_Text, str | dict[str, Any]] = {}
    fillers: dict[_Text, str] = {}
    no_fillers: tuple[_Text, ...] = ()
    digest: str = ""
    digests: dict[str, str] = {}
    unless: tuple[str, ...] = ()
    prompt: str = "prompt"
    ids: tuple[str, ...] = ()
    skip: dict[str, str] = {}
    intro_once: str = ""
    command_tools: tuple[str, ...] = ()
    write_tools: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    patch: str = ""
    errors: tuple[str, ...] = ()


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
    never_writes: tuple[_Text, ...] = ()
    git_caches: tuple[_Text, ...] = ()
    endpoints: tuple[_Variable, ...] = ()
    secrets: tuple[_Variable, ...] = ()
    keys: dict[_Variable, ApiKey] = {}
    real_keys: tuple[_Variable, ...] = ()
    variables: tuple[str, ...] = ()
    login_ports: tuple[Annotated[int, msgspec.Meta(ge=1024, le=65535)], ...] = ()
    acp: tuple[_Text, ...] = ()
    pasted: dict[_Text, dict[str, Any]] = {}
    editors: tuple[_Place, ...] = ()
    auth: tuple[Auth, ...] = ()
    folder: tuple[Folder, ...] = ()
    flag: tuple[Flag, ...] = ()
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
    for auth in profile.auth:
        for host in (*auth.hosts, *(host for key in auth.keys.values() for host in key.hosts)):
            canonical_entry(host.replace("{label}", "label"))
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
    try:
        json.dumps([(flag.merge, flag.sets) for flag in profile.flag])
    except TypeError:
        raise ValueError("a flag holds a date or a time, which JSON does not have") from None
    for folder in profile.folder:
        for path in (folder.path, *(file.source for file in folder.files.values() if file.source)):
            if not os.path.isabs(expand(path)):
                raise ValueError(f"{path!r} must be absolute, or start with ~/")
        for name, file in folder.files.items():
            kinds = (".json",) if file.login else (".json", ".jsonc", ".toml")
            if file.save and not name.endswith(kinds):
                raise ValueError(
                    f"only keys of a {' or '.join(kinds)} file can be saved, and not of {name!r}"
                )
        for path in folder.protect:
            if f"{path.partition('/')[0]}/" not in (*folder.write, *folder.history):
                raise ValueError(f"protect names {path!r}, which is not in a folder of write")
