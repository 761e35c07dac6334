"""The sandbox: a profile says what commands may touch, and a backend makes it a launch."""

from .backend import Backend, Launch, Upkeep
from .choose import choose_backend
from .default import default_profile
from .grants import granted_reach, widen
from .profile import Profile
from .reach import Reach
from .scratch import Scratch
from .variables import scrub
from .workspace import Workspace, find_workspace

__all__ = [
    "Backend",
    "Launch",
    "Profile",
    "Reach",
    "Scratch",
    "Upkeep",
    "Workspace",
    "choose_backend",
    "default_profile",
    "find_workspace",
    "granted_reach",
    "scrub",
    "widen",
]
