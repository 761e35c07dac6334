"""Settings, as `config.toml` gives them.

To add a key, give `Settings` or one of its tables a field. Checking, error lines and the
`[surface.*]` overrides all follow from the fields' types.
"""

# Annotations are not postponed here: checking a file needs them, and parsing them again is slow.

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from .base import locations, textfile
from .base.hostnames import as_address, canonical, port_list
from .errors import SettingsError
from .model import Surface

GateName = Literal["auto", "trace", "shell"]
SandboxName = Literal["auto", "bwrap", "landlock", "container", "none"]
_Pattern = Annotated[str, msgspec.Meta(pattern=r"\A[^\s=$,\x00]+\Z")]

GATES: tuple[str, ...] = get_args(GateName)
FIRST_CHOICE = {"gate": "trace", "sandbox": "bwrap"}
"""What "auto" means."""
SANDBOXES: tuple[str, ...] = get_args(SandboxName)
SURFACES: tuple[str, ...] = get_args(Surface)

_MAX_BYTES = 64 << 10


def _must_be(description: str, pattern: str | None = None, **bounds: Any) -> msgspec.Meta:
    """What a value has to be. The description completes the error "KEY must be ..."."""
    whole = pattern and rf"\A(?:{pattern})\Z"
    return msgspec.Meta(description=description, pattern=whole, **bounds)


_HOST = r"(?:[A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])"
_PORT = r"(?:[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_SIZE = r"(?=[0-9.]*[1-9])([0-9]{1,6}(?:\.[0-9]{1,6})?) ?([MGTmgt])(?:i?[Bb])?"

_Switch = Annotated[bool, _must_be("true or false, with no quotes")]
_File = Annotated[str, _must_be("a file's path, starting with / or ~/", r"|~?/[^\x00]*[^/\x00]")]
_Collector = Annotated[
    str,
    _must_be(
        '"/path/to/socket", "tls://host:port", "tcp://host:port" or "udp://host:port"',
        rf"|/[^\x00]{{1,106}}|(?:tcp|tls|udp)://{_HOST}:{_PORT}",
    ),
]
_Proxy = Annotated[
    str,
    _must_be(
        'a proxy, such as "http://proxy.corp.example:3128"',
        rf"|(?:https?|socks5h?)://(?:[^\s/@]+@)?{_HOST}(?::{_PORT})?/?",
    ),
]
_Notifier = Annotated[str, _must_be('a program, as a string, or "" for none', r"[^\x00]*")]
_Folder = Annotated[str, msgspec.Meta(pattern=r"\A(?:(?!\.\.?(?:/|\Z))[^/*?\x00]+(?:/|\Z))+\Z")]
_Paths = Annotated[
    tuple[Annotated[str, msgspec.Meta(pattern=r"\A[^\x00]+\Z")], ...],
    _must_be('a list of paths, such as ["../shared", "~/data"]'),
]


class _Table(msgspec.Struct, frozen=True, kw_only=True):
    pass


class EnvSettings(_Table, frozen=True, kw_only=True):
    passthrough: Annotated[
        tuple[_Pattern, ...], _must_be('a list of names or globs, such as ["NPM_TOKEN", "MYAPP_*"]')
    ] = ()


class ApprovalSettings(_Table, frozen=True, kw_only=True):
    mode: Literal["ask", "off"] = "ask"
    timeout: Annotated[float, _must_be("a number of seconds above 0", gt=0)] = 300
    approve_with: Annotated[str, _must_be("a program, as a string", r"[^\x00]*")] = ""
    review_files: _Switch = False
    """Whether an approver that is no person may answer for changes to protected files."""
    notify: _Notifier | None = None
    """None means notify-send if there is a desktop, and "" means no notification."""


class AuditSettings(_Table, frozen=True, kw_only=True):
    syslog: _Collector = ""
    ocsf_syslog: _Collector = ""
    ocsf_file: _File = ""
    tls_ca: _File = ""
    tls_cert: _File = ""
    tls_key: _File = ""
    keep_days: Annotated[float, _must_be("a number of days, or 0 for no limit", ge=0)] = 0
    keep_megabytes: Annotated[float, _must_be("a number of megabytes, or 0 for no limit", ge=0)] = 0


class NetworkSettings(_Table, frozen=True, kw_only=True):
    expose: Annotated[
        tuple[int | str, ...],
        _must_be('a list of ports and ranges, such as ["3000-3010", 8080]'),
    ] = ()
    """The loaders turn each range into its ports."""
    resolve: Annotated[
        dict[str, str],
        _must_be('names and addresses, both in quotes: { "api.corp.example" = "127.0.0.1" }'),
    ] = {}
    proxy: _Proxy | None = None
    """None leaves it to the broker's HTTPS_PROXY, and "" means no proxy."""
    codex_rules: _Switch = False


class PathSettings(_Table, frozen=True, kw_only=True):
    read: _Paths = ()
    write: _Paths = ()
    protect: _Paths = ()
    hide: _Paths = ()
    devices: Annotated[
        tuple[Annotated[str, msgspec.Meta(pattern=r"\A/dev/[^\x00/*][^\x00]*\Z")], ...],
        _must_be('a list of devices in /dev, such as ["/dev/nvidia*"]'),
    ] = ()


class UndoSettings(_Table, frozen=True, kw_only=True):
    enabled: _Switch = True
    skip: Annotated[
        tuple[_Folder, ...],
        _must_be('a list of plain folder names, such as ["node_modules", "a/out"]'),
    ] = ("node_modules",)
    keep_megabytes: Annotated[float, _must_be("a number of megabytes above 0", gt=0, le=1e9)] = 1000
    keep_days: Annotated[float, _must_be("a number of days above 0", gt=0, le=1e6)] = 14


class TmpSettings(_Table, frozen=True, kw_only=True):
    keep_megabytes: Annotated[float, _must_be("a number of megabytes, or 0", ge=0, le=1e9)] = 200
    keep_days: Annotated[float, _must_be("a number of days, or 0", ge=0, le=1e6)] = 7


class LimitSettings(_Table, frozen=True, kw_only=True):
    memory: Annotated[
        str, _must_be('a size in quotes, such as "512M" or "4G", or "" for no limit', f"|{_SIZE}")
    ] = ""
    processes: Annotated[
        int, _must_be("a whole number up to 1000000, or 0 for no limit", ge=0, le=10**6)
    ] = 0

    @property
    def any(self) -> bool:
        return bool(self.memory or self.processes)

    @property
    def memory_bytes(self) -> int:
        if not self.memory:
            return 0
        if not (size := re.fullmatch(_SIZE, self.memory)):
            raise SettingsError(f'limits.memory must be a size such as "4G", not {self.memory!r}')
        return int(float(size[1]) * (1 << 20 + 10 * "MGT".index(size[2].upper())))

    @property
    def process_ceiling(self) -> int:
        """Where the kernel refuses to fork. The keeper must be able to see the limit passed."""
        return self.processes and self.processes * 5 // 4 + 64


class Settings(_Table, frozen=True, kw_only=True):
    """`Settings()` is the defaults. The loaders raise `SettingsError`."""

    gate: GateName = "auto"
    sandbox: SandboxName = "auto"
    # It becomes an argument of the engine, so it must not look like an option.
    image: Annotated[
        str, _must_be('the name of an image, such as "python:3.12"', r"|[A-Za-z0-9\[][!-~]*")
    ] = ""
    lifetime: Annotated[
        float, _must_be("a number of seconds up to 1e9, or 0 for no limit", ge=0, le=1e9)
    ] = 0
    engine: Literal["auto", "docker", "podman"] = "auto"
    isolate: bool | None = None
    """None means on the gateway surface, wherever the backend can."""
    user_rules: Literal["full", "tighten"] = "full"
    """Only the administrator's file may set this."""
    env: EnvSettings = EnvSettings()
    approvals: ApprovalSettings = ApprovalSettings()
    audit: AuditSettings = AuditSettings()
    paths: PathSettings = PathSettings()
    undo: UndoSettings = UndoSettings()
    tmp: TmpSettings = TmpSettings()
    limits: LimitSettings = LimitSettings()
    network: NetworkSettings = msgspec.field(default_factory=NetworkSettings)

    # A field that starts with an underscore is not a key of the file.
    _surfaces: Mapping[str, Mapping[str, Any]] = {}
    _files: tuple[str, ...] = ()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Settings":
        """The settings in this file."""
        path = os.fspath(path)
        text = textfile.read(path, kind="settings", limit=_MAX_BYTES, error=SettingsError)
        settings = cls.parse(text, path)
        # os.path.abspath would drop "link/..", and so could name another file than the one read.
        return msgspec.structs.replace(settings, _files=(str(Path(path).absolute()),))

    @classmethod
    def load_user(cls) -> "Settings":
        """The settings of `config.toml` in the user's config folder, if it is there."""
        path = locations.config_dir() / "config.toml"
        try:
            path.lstat()
        except FileNotFoundError:
            return cls()
        except OSError:
            pass  # `load` names the cause: an unreadable file must not pass for the defaults
        return cls.load(path)

    @classmethod
    def parse(cls, text: str, name: str = "<settings>") -> "Settings":
        """The settings in `text`. Errors cite it as `name`."""
        text = textfile.plain(text)
        document = _toml(text, name)
        try:
            surfaces = _surfaces(document.pop("surface", {}))
            return _overlay(cls(_surfaces=surfaces), _checked(cls, document, ()))
        except _Mistake as mistake:
            keys, problem = mistake.args
            raise SettingsError(textfile.cite(name, problem, _line_of(keys, text), text)) from None

    @property
    def files(self) -> tuple[str, ...]:
        """The absolute paths of the files loaded."""
        return self._files

    def for_surface(self, name: str) -> "Settings":
        """These settings with `[surface.NAME]` laid over them, key by key."""
        if name not in SURFACES:
            raise SettingsError(_unknown("surface", name, SURFACES))
        return _overlay(self, {**self._surfaces.get(name, {}), "_surfaces": {}})


def given_keys(path: str, surface: str) -> dict[str, Any]:
    """Only what this file itself sets for a surface, by keys such as `approvals.mode`."""
    text = textfile.read(path, kind="settings", limit=_MAX_BYTES, error=SettingsError)
    values = flattened(Settings.parse(text, path).for_surface(surface))
    document = _toml(textfile.plain(text), path)
    tables = (document, document.get("surface", {}).get(surface, {}))

    def is_given(key: str) -> bool:
        first, _, second = key.partition(".")
        return any(first in table and (not second or second in table[first]) for table in tables)

    return {key: value for key, value in values.items() if is_given(key)}


def flattened(table: _Table, prefix: str = "") -> dict[str, Any]:
    """Every setting by its dotted key."""
    found: dict[str, Any] = {}
    for name in table.__struct_fields__:
        if isinstance(value := getattr(table, name), _Table):
            found |= flattened(value, f"{prefix}{name}.")
        elif not name.startswith("_"):
            found[prefix + name] = value
    return found


def with_keys(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """These settings with values that have been checked, each under its dotted key."""
    for key, value in values.items():
        first, _, second = key.partition(".")
        settings = _overlay(settings, {first: {second: value} if second else value})
    return settings


_T = TypeVar("_T", bound=_Table)
_Keys = tuple[str, ...]


class _Mistake(Exception):
    """The keys that lead to a bad entry, and what is wrong with it."""


def _overlay(table: _T, values: Mapping[str, Any]) -> _T:
    changes = {
        key: _overlay(old, value) if isinstance(old := getattr(table, key), _Table) else value
        for key, value in values.items()
    }
    return msgspec.structs.replace(table, **changes)


def _surfaces(given: object) -> dict[str, dict[str, Any]]:
    if not isinstance(given, dict):
        problem = "surface must be a table, such as [surface.gateway]; --surface chooses one"
        raise _Mistake(("surface",), problem)
    for name in given:
        if name not in SURFACES:
            raise _Mistake(("surface", name), _unknown("surface", name, SURFACES))
    return {name: _checked(Settings, values, ("surface", name)) for name, values in given.items()}


def _checked(kind: Any, value: object, keys: _Keys) -> Any:
    """`value` as `kind`. A table stays a dict, so that it holds only the keys that were given."""
    dotted = ".".join(keys)
    if isinstance(kind, type) and issubclass(kind, _Table):
        if not isinstance(value, dict):
            raise _Mistake(keys, f"{dotted} must be a table: put its keys under [{dotted}]")
        fields = msgspec.structs.fields(kind) if value else ()
        kinds = {field.name: field.type for field in fields if not field.name.startswith("_")}
        for key in value:
            if key not in kinds:
                raise _Mistake((*keys, key), _unknown_key(key, keys, kinds))
        return {key: _checked(kinds[key], each, (*keys, key)) for key, each in value.items()}
    try:
        converted = msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        if get_origin(kind) is Literal:
            raise _Mistake(keys, _unknown(keys[-1], value, get_args(kind))) from None
        if get_origin(kind) is Union:  # TOML has no null, so only the other type was on offer.
            kind = get_args(kind)[0]
        wanted = next((meta.description for meta in getattr(kind, "__metadata__", ())), None)
        problem = f"{dotted} must be {wanted}" if wanted else f"{dotted}: {error}"
        raise _Mistake(keys, problem) from None
    if keys[-2:] == ("network", "expose"):
        try:
            return port_list(converted)
        except ValueError as error:
            raise _Mistake(keys, f"{dotted}: {error}") from None
    return _pins(converted, keys) if keys[-2:] == ("network", "resolve") else converted


def _pins(given: Mapping[str, str], keys: _Keys) -> dict[str, str]:
    """`network.resolve`, with each name and address in its canonical form."""
    pins: dict[str, str] = {}
    for key, value in given.items():
        try:
            name, address = canonical(key), canonical(value)
            if as_address(name) or not as_address(address):
                raise ValueError(f"it takes a name and then an address, not {key!r} and {value!r}")
            if pins.setdefault(name, address) != address:
                raise ValueError(f"it gives {name!r} two addresses")
        except ValueError as error:
            raise _Mistake((*keys, key), f"{'.'.join(keys)}: {error}") from None
    return pins


def _unknown(what: str, given: object, names: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(str(given).lower(), names, n=1)
    guess = f" (did you mean {close[0]!r}?)" if close else ""
    return f"unknown {what} {given!r}{guess}: choose from {', '.join(names)}"


def _unknown_key(key: str, keys: _Keys, kinds: Mapping[str, Any]) -> str:
    for dotted in flattened(Settings()):
        if key in (names := dotted.split(".")):
            surface = keys[:2] if keys[:1] == ("surface",) else ()
            home = ".".join((*surface, *names[: names.index(key)]))
            place = f"under [{home}]" if home else "above the first [table]"
            return f"unknown key {'.'.join((*keys, key))!r}: {key} belongs {place}"
    return _unknown("key", key, [*kinds] if keys else [*kinds, "surface"])


def _toml(text: str, name: str) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(text)
    except RecursionError:
        raise SettingsError(textfile.cite(name, "brackets are nested too deeply")) from None
    except ValueError as error:
        problem, _, place = str(error).partition(" (at ")
        found = re.match(r"line (\d+)", place)
        line = int(found[1]) if found else text.rstrip().count("\n") + 1
        if problem.startswith("Cannot"):
            hint = "give each key and table once"
        else:
            hint = 'write key = "value", with straight quotes, and close each bracket'
        problem = f"this is not TOML ({problem}); {hint}"
        raise SettingsError(textfile.cite(name, problem, line, text)) from None


def _line_of(keys: _Keys, text: str) -> int | None:
    """Where an entry starts. tomllib keeps no positions, so each statement is parsed alone."""
    import tomllib

    lines = text.split("\n")
    header, start = "", 0
    for end, line in enumerate(lines):
        if end > start and not re.search(r"""[]}]|'''|\"\"\"""", line):
            continue  # this cannot be the end of a value that spans lines
        is_header = lines[start].lstrip().startswith("[")
        try:
            found: Any = tomllib.loads(
                "\n".join(["" if is_header else header, *lines[start : end + 1]])
            )
        except tomllib.TOMLDecodeError:
            continue
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        if found is not None:
            return start + 1
        header, start = line if is_header else header, end + 1
    return None
