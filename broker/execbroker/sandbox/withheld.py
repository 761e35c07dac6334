"""Telling the user, once for each workspace, which variables a sandbox lacks or gets in part."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping

from ..base import locations
from ..base.text import printable
from .environment import is_routine

# The broker uses these for the sandbox. Passing one in would only give its password or key away.
_BROKERS = r"(?i:(\w+_)?proxy)|SSH_AUTH_SOCK"
_MOST_NAMED = 200


def is_worth_naming(name: str) -> bool:
    return not (re.fullmatch(_BROKERS, name) or is_routine(name))


def notices(env: Mapping[str, str], kept: Mapping[str, str], workspace: str) -> Iterator[str]:
    """One line about what is new in this workspace, if anything is. `kept` is `env`, scrubbed."""
    changed = sorted(name for name in env if kept.get(name) != env[name] and is_worth_naming(name))
    new = [name for name in changed if _is_new(name, workspace)][:_MOST_NAMED]
    if not new:
        return
    cut, dropped = [name for name in new if name in kept], [n for n in new if n not in kept]
    facts = [f"get {', '.join(cut)} without the secret part"] if cut else []
    facts += [f"do not get {', '.join(dropped)}"] if dropped else []
    yield printable(
        f"sandboxed commands {', and '.join(facts)}. If they need all of a variable, name it as in"
        f" passthrough = {json.dumps((cut or dropped)[:1])} under [env] in config.toml."
    )


def _is_new(name: str, workspace: str) -> bool:
    folder = locations.state_dir() / "told"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / locations.path_key(f"{workspace}\0{name}", 24)).touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError:
        pass  # It is better to say it again than never.
    return True
