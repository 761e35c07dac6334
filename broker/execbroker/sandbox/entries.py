"""The rows of the table of paths: what each one does to its path, and who asked for it."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, IntEnum, auto

from msgspec import Struct


class Effect(Enum):
    WRITE = auto()
    SHOW = auto()  # It can be read even inside a hidden or private folder.
    SOCKET = auto()  # It is shown, and accepts connections from the sandbox.
    CLOSE = auto()  # Nothing in it is open, unless a nearer entry says so.
    HIDE = auto()  # It is closed, and only an entry that names a path in it opens that.
    PRIVATE = auto()  # The sandbox has something else in its place, which it can write.
    OVERLAY = auto()  # The sandbox reads the machine's files, and its changes go elsewhere.
    # The last three protect a path, and never uncover one.
    PROTECT = auto()  # It gets a read-only mount, and the folders above it cannot be renamed.
    GUARD = auto()  # It has no mount, but the keeper stops each change to it.
    RESTORE = auto()  # It cannot be mounted, so it is put back when the sandbox ends.

    __hash__ = object.__hash__  # Enum's own is slow, and each start needs thousands.


class Origin(IntEnum):
    """Where several entries close one path, the one that comes first here is the reason."""

    EXECBROKER = auto()  # its installation, rules, settings, logs and state
    PROJECT_RULES = auto()
    ADMINISTRATOR = auto()
    SETTINGS = auto()  # `[paths]`, flags and the application's arguments
    AGENT = auto()  # an agent's profile
    CREDENTIAL = auto()
    GRANT = auto()
    SESSION = auto()  # the workspace, TMPDIR and the cache
    TEMPORARY = auto()  # /tmp and /var/tmp
    OVERLAY = auto()
    SYSTEM = auto()
    TOOL = auto()  # a toolchain, a tool's settings, or a folder on PATH
    GIT = auto()  # config and hooks
    PROJECT = auto()  # the settings of agents and editors

    @property
    def grant_lifts(self) -> bool:
        """Whether a grant that names the path opens it."""
        return self > Origin.ADMINISTRATOR

    @property
    def is_incidental(self) -> bool:
        """Whether it shows paths that nobody has named, which must not uncover a hidden one."""
        return self in (Origin.TEMPORARY, Origin.OVERLAY, Origin.SYSTEM, Origin.TOOL)


class Entry(Struct, frozen=True, gc=False):
    """It holds for `path`, which is absolute and real, and for all below that."""

    path: str
    effect: Effect
    origin: Origin
    source: str = ""
    """What is mounted in the place of `path`. For RESTORE, it is the link's text, if any."""
    text: bytes | None = None
    """What a hidden file appears to hold, or what a stub holds. A stub with none is a folder."""
    clean: Callable[[str], str] | None = None
    """For a hidden settings file, what takes the secrets out of it, and so gives `text` anew."""
    why: str = ""
    """What `doctor` gives as the reason for an open path, such as "pyenv" or "on PATH"."""
    stub: bool = False
    """Whether a missing path is created, so that it can be mounted."""
    loose: bool = False
    """Whether the folders above it can be renamed, as a pin would hinder ordinary work."""
    masked: bool = False
    """Whether a hidden path needs no mount, since the sandbox would not find it anyway."""

    @property
    def answer_lifts(self) -> bool:
        """Whether the broker changes the path for a sandbox once a person has said yes."""
        # Git takes its config and hooks from wherever `commondir` points.
        is_fixed = self.effect is Effect.RESTORE or (self.stub and is_commondir(self.path))
        return self.origin in (Origin.GIT, Origin.PROJECT) and not is_fixed


def is_commondir(path: str) -> bool:
    return path.endswith("/commondir")


def firmest(*entries: Entry | None) -> Entry | None:
    """The entry that is hardest to lift. Of equals, it is the first."""
    found = None
    for entry in filter(None, entries):
        if not found or (entry.answer_lifts, entry.origin) < (found.answer_lifts, found.origin):
            found = entry
    return found
