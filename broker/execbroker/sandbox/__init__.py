"""The sandbox: a profile says what commands may touch, and a backend makes it a launch."""

from .backend import Backend as Backend
from .backend import Launch as Launch
from .backend import Upkeep as Upkeep
from .backends.choose import choose_backend as choose_backend
from .build import default_profile as default_profile
from .grants import widen as widen
from .profile import Profile as Profile
from .scratch import Scratch as Scratch
from .secret_variables import scrub as scrub
from .workspace import Workspace as Workspace
from .workspace import find_workspace as find_workspace
from .writable import Writable as Writable
