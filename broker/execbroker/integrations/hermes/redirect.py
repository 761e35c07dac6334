"""Pointing Hermes' local backend at the broker, in 0.19, which has no API for a backend."""

from __future__ import annotations

import tempfile
import uuid
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from . import chats, host


@cache  # Hermes registers its plugins again when it reloads them
def separate_chats() -> None:
    """The provider needs this too, since its API does not say which chat a command is from."""
    _wrap(host.module("tools.terminal_tool"), "_resolve_container_task_id", _task_id)


@cache
def install() -> None:
    local, code = host.module("tools.environments.local"), host.module("tools.code_execution_tool")
    _wrap(local, "_find_bash", _shell)
    _wrap(host.module("tools.process_registry"), "_find_shell", _background_shell)
    _wrap(code, "_resolve_child_python", _python)
    _wrap(code, "_resolve_child_cwd", _cwd)
    _wrap(local.LocalEnvironment, "get_temp_dir", _temp_dir)
    code.tempfile = _Tempfile()
    # Hermes would run the project's Python outside the sandbox, though the sandbox can replace it.
    _bypass(code, "_is_usable_python", lambda *_: True)
    # Hermes would write the user's password to the stdin of any command that mentions sudo.
    _bypass(
        host.module("tools.terminal_tool"), "_transform_sudo_command", lambda text: (text, None)
    )
    # A language server runs outside the sandbox and loads the project's build scripts and plug-ins.
    files = host.module("tools.file_operations").ShellFileOperations
    _bypass(files, "_lsp_local_only", lambda _: False)


def _bypass(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Call `replacement` instead of `owner.name` on the surfaces where the plugin is enabled."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **options: Any) -> Any:
        return (replacement if chats.current(start=True) else original)(*args, **options)

    setattr(owner, name, wrapped)


def _wrap(owner: Any, name: str, replacement: Callable[..., str]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **options: Any) -> str:
        return replacement(lambda: original(*args, **options))

    setattr(owner, name, wrapped)


def _shell(original: Callable[[], str]) -> str:
    if call := chats.active.get():
        return call.shell
    return chat.shell if (chat := chats.current(start=True)) else original()


def _background_shell(original: Callable[[], str]) -> str:
    call = chats.active.get()
    return call.chat.background_shell() if call else _shell(original)


def _python(original: Callable[[], str]) -> str:
    if call := chats.active.get():
        return call.staging.launcher(call.shell, original())
    if chats.current(start=True):
        raise RuntimeError("execbroker blocked a script that did not come through a tool call")
    return original()


def _cwd(original: Callable[[], str]) -> str:
    """Hermes heeds a chat's own folder only for a script whose call names a task."""
    folder, call = original(), chats.active.get()
    return (call.chat.start or folder) if call and folder == host.local_folder() else folder


def _temp_dir(original: Callable[[], str]) -> str:
    return chat.tmpdir if (chat := chats.current(start=True)) else original()


def _task_id(original: Callable[[], str]) -> str:
    """Give each chat its own environment.

    Hermes would share one among all chats, and every command sources that environment's snapshot.
    """
    if chat := chats.current(start=False):
        return chat.task_id
    if not host.has_backend_api():
        return original()
    # The provider ties an environment to its chat, so one that has no session yet must not share.
    chat_name = f"{host.surface()} {host.session_key()}"
    return f"execbroker-{uuid.uuid5(uuid.NAMESPACE_OID, chat_name).hex}"


class _Tempfile:
    def __getattr__(self, name: str) -> Any:
        call = chats.active.get()
        return getattr(call.staging if call and hasattr(call.staging, name) else tempfile, name)
