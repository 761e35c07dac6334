"""execbroker decides what an agent may execute. `api.py` lists its public names."""

from importlib import import_module
from typing import TYPE_CHECKING

from .version import __version__ as __version__

if TYPE_CHECKING:
    from .api import *  # noqa: F403
else:  # The API is imported on first use, so that the command line loads only what it needs.

    def __getattr__(name: str) -> object:
        # `from execbroker import starter` asks here too, before it imports that submodule.
        if name[:1].isupper() or name in ("find_bash", "__all__"):
            api = vars(import_module(".api", __name__))
            public = {key: value for key, value in api.items() if not key.startswith("_")}
            globals().update(public, __all__=sorted([*public, "__version__"]))
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
