"""Ctrl-V of an image, for an agent that cannot reach the desktop.

The key itself is what reads the clipboard, so nothing in a sandbox can. The image goes into a
folder that only the agent has, and the agent gets its path as a paste, as if the file had been
dropped on the terminal. If the clipboard has no image, the agent gets the key.
"""

from __future__ import annotations

import glob
import os
import re
import subprocess
import tempfile
from collections.abc import Awaitable
from contextlib import suppress

import anyio

from ..approval.own_terminal import ring
from ..base.threads import off_loop
from ..errors import BrokerError
from ..runtime.owner import Owner
from ..sandbox.user_programs import find_user_program

# A terminal sends it plainly, or by xterm's modifyOtherKeys, or by kitty's protocol with any locks.
_KEY = re.compile(rb"\x16|\x1b\[27;5;118~|\x1b\[118(?::\d*)*;(?:5|69|133|197)(?::1)?u")
_BEGIN, _END = b"\x1b[200~", b"\x1b[201~"
_READERS = {
    "WAYLAND_DISPLAY": ("wl-paste", "--no-newline", "--type"),
    "DISPLAY": ("xclip", "-selection", "clipboard", "-o", "-t"),
}
# Some programs give their text whatever type is asked for, so the content must prove the type.
_SIGNATURES = {"png": b"\x89PNG\r\n\x1a\n", "jpeg": b"\xff\xd8\xff"}
_VARIABLES = (*_READERS, "HOME", "PATH", "XAUTHORITY", "XDG_RUNTIME_DIR")
_PATIENCE = 5.0  # seconds


def has_clipboard() -> bool:
    """Whether there is a desktop, and a terminal at which Ctrl-V could be typed."""
    return os.isatty(0) and any(map(os.environ.get, _READERS))


class Clipboard:
    """`folder` is for the images, and `root` leads into the agent's sandbox."""

    def __init__(self, owner: Owner, folder: str, root: str | None, by_name: bool) -> None:
        self._by_name = by_name
        self._owner, self._folder, self._root = owner, folder, root

    def paste(self, keys: bytes) -> Awaitable[bytes] | None:
        """If Ctrl-V is among these keys, what the agent gets for them."""
        found = None if _BEGIN in keys else _KEY.search(keys)
        return self._paste(found) if found and not self._command_has_keys() else None

    def _command_has_keys(self) -> bool:
        """In a text editor that the agent has started, the key means something else."""
        for process in glob.glob(f"{self._root}/proc/[0-9]*") if self._root else ():
            with suppress(OSError):
                is_command = os.readlink(f"{process}/exe").endswith("/execve-wrapper")
                if is_command and os.readlink(f"{process}/fd/0").startswith("/dev/pts/"):
                    return True
        return False

    async def _paste(self, key: re.Match[bytes]) -> bytes:
        keys = key.string
        try:
            with anyio.fail_after(_PATIENCE):
                path = await self._save()
        except (BrokerError, OSError) as error:
            ring()
            cause = str(error) or "it gave no answer"
            self._owner.setup.notify(f"Ctrl-V could not read the clipboard: {cause}")
            return keys
        pasted = _BEGIN + os.fsencode(path) + _END if path else key[0]
        return keys[: key.start()] + pasted + keys[key.end() :]

    async def _save(self) -> str | None:
        """What names a new file with the clipboard's image, if it has one."""
        writable = self._owner.writable.folders
        missing = []
        for name, *options in (each for at, each in _READERS.items() if os.environ.get(at)):
            try:
                program, safe = await off_loop(find_user_program, name, writable)
            except BrokerError:
                missing.append(name)
                continue
            env = {variable: safe[variable] for variable in _VARIABLES if variable in safe}
            for kind, signature in _SIGNATURES.items():
                image = await _output_of([program, *options, f"image/{kind}"], env)
                if image.startswith(signature):
                    fd, path = tempfile.mkstemp(f".{kind}", "image-", self._folder)
                    with open(fd, "wb") as file:
                        file.write(image)
                    return f"@{os.path.basename(path)} " if self._by_name else path
            return None
        if missing:
            raise BrokerError(f"install {' or '.join(missing)} where the sandbox cannot write")
        return None


async def _output_of(argv: list[str], env: dict[str, str]) -> bytes:
    nowhere = subprocess.DEVNULL
    done = await anyio.run_process(
        argv, stdin=nowhere, stderr=nowhere, check=False, cwd="/", env=env, start_new_session=True
    )
    return b"" if done.returncode else done.stdout
