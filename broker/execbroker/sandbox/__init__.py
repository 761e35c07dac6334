"""The sandbox: a profile says what commands may touch, and a backend makes it a launch."""

from .backend import Backend, Launch, Upkeep
from .backends.choose import choose_backend
from .build import default_profile
from .grants import granted_writable, widen
from .profile import Profile
from .scratch import Scratch
from .secret_variables import scrub
from .workspace import Workspace, find_workspace
from .writable import Writable

__all__ = [
    "Backend",
    "Launch",
    "Profile",
    "Scratch",
    "Upkeep",
    "Workspace",
    "Writable",
    "choose_backend",
    "default_profile",
    "find_workspace",
    "granted_writable",
    "scrub",
    "widen",
]
