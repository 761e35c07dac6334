"""A session for each of Hermes' chats, and a drop-in shell for each tool call."""

from __future__ import annotations

import atexit
import logging
import os
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from ... import EscalateServer, Policy, Settings
from ...base.paths import within
from ...model import Surface
from . import asking, folders, host
from .staging import Staging

_MOST_PROMPTS = 256
_SLOWEST_START = 60.0  # seconds
_log = logging.getLogger(__name__)


class Call(NamedTuple):
    chat: Chat
    shell: str
    staging: Staging


active: ContextVar[Call | None] = ContextVar("execbroker.hermes.call", default=None)


class Chat:
    def __init__(self, surface: Surface, key: str, workspace: str | None) -> None:
        settings = Settings.load_user()
        has_program = settings.for_surface(surface).approvals.approve_with
        self.task_id = f"execbroker-{uuid.uuid4().hex}"
        self.session_ids: set[str] = set()
        with ExitStack() as stack:
            # Not $TMPDIR: each sandbox has a /tmp of its own, so no other chat sees this folder.
            staged = tempfile.TemporaryDirectory(prefix="execbroker-hermes-", dir="/tmp")
            self._staged = stack.enter_context(staged)
            server = EscalateServer(
                Policy.load_user(),
                approver=None if has_program or surface == "cron" else asking.ChatApprover(key),
                heartbeat=asking.heartbeat,
                workspace=workspace,
                sockets=[self._staged],
                settings=settings,
                surface=surface,
                watch_rules=True,
                on_notice=lambda text: _log.warning("execbroker: %s", text),
            )
            setup, root = server._setup, str(server.workspace)
            # By default, only a stranger's chat is isolated.
            isolate = setup.isolates() and bool(setup.settings.isolate or not host.is_own_window())
            folder = None
            if isolate and surface == "gateway":
                folder = folders.folder_of(key, root)
            session = server.start_blocking_session(workspace=folder, isolate=isolate)
            self._session = stack.enter_context(session)
            self.start: str | None = None
            """Where commands start, if they cannot in Hermes' `terminal.cwd`."""
            if folder and folder != root:
                _log.warning("execbroker: the workspace is another chat's: %r has %s", key, folder)
                self._start_in(folder, stack)
            elif surface != "cron" and not self._can_enter(host.local_folder(), root):
                self._start_in(root, stack)
            self.tmpdir = str(self._session.tmpdir)
            # For what Hermes runs between tool calls, such as storing a long result.
            self.shell = self._open_shell(stack)
            stack.callback(host.find("tools.terminal_tool", "cleanup_vm"), self.task_id)
            self.close = stack.pop_all().close

    def _can_enter(self, folder: str, workspace: str) -> bool:
        is_inside = within(os.path.realpath(folder), workspace)
        return is_inside or self._session.exec(":", cwd=folder).exit_code == 0

    def _start_in(self, folder: str, stack: ExitStack) -> None:
        # Hermes' function for this would ask for the current chat, which is still being made.
        overrides = host.find("tools.terminal_tool", "_task_env_overrides")
        overrides[self.task_id], self.start = {"cwd": folder}, folder
        stack.callback(overrides.pop, self.task_id, None)

    def _open_shell(self, stack: ExitStack) -> str:
        shell = self._session.open_shell(passthrough=["HERMES_RPC_SOCKET", "HERMES_RPC_TOKEN"])
        stack.callback(shell.close)
        return str(shell.path)

    def background_shell(self) -> str:
        """A shell that outlasts the tool call, which may return before its process has started."""
        with ExitStack() as stack:
            shell = self._open_shell(stack)
            closing = threading.Timer(_SLOWEST_START, stack.pop_all().close)
        closing.daemon = True
        closing.start()
        return shell

    @contextmanager
    def call(self, session_id: str, turn_id: str) -> Iterator[None]:
        """Wrap one tool call. Commands that it starts keep its context, even after it returns."""
        host.local_folder()
        self.session_ids.add(session_id)
        with _lock:  # A turn's calls may run side by side, and none may start before it begins.
            if (prompt := _prompts.pop(turn_id, None)) is not None:
                self._session.begin_turn(prompt, ids={"turn_id": turn_id})
        with ExitStack() as stack:
            token = asking.callbacks.set(asking.Callbacks.of_this_thread())
            stack.callback(asking.callbacks.reset, token)
            call = Call(self, self._open_shell(stack), Staging(self._staged, stack))
            stack.callback(active.reset, active.set(call))
            yield


_chats: dict[tuple[Surface, str], Chat] = {}
_prompts: dict[str, str] = {}  # These are the turns that have called no tool yet, by their ids.
_lock = threading.Lock()


def current(*, start: bool) -> Chat | None:
    """The current chat, which `start` creates if necessary.

    With `start`, None means that the plugin is not enabled for this surface.
    """
    if call := active.get():
        return call.chat
    surface, options = host.surface(), host.options()
    if not host.covers(surface):
        return None
    # Cron jobs have no chat, so those with one folder share a session.
    key = host.local_folder() if surface == "cron" else host.session_key()
    with _lock:
        if start and (surface, key) not in _chats:
            folder = host.local_folder()
            # None stands for the repository around the current folder.
            default = None if folder == os.getcwd() else folder
            workspace = os.path.expanduser(options.workspace) or default
            _chats[surface, key] = Chat(surface, key, workspace)
            # The latest runs first, and a chat must close before a finalizer ends its session.
            atexit.unregister(close_all)
            atexit.register(close_all)
        return _chats.get((surface, key))


def prompted(turn_id: str = "", user_message: object = "", platform: str = "", **_: Any) -> None:
    """Hermes is about to answer a prompt. The chat may have no session yet."""
    if turn_id and platform != "subagent":
        with _lock:
            _prompts[turn_id] = user_message if isinstance(user_message, str) else ""
            if len(_prompts) > _MOST_PROMPTS:
                del _prompts[next(iter(_prompts))]


def finalize(session_id: str | None = None, **_: Any) -> None:
    """Hermes has ended a conversation."""
    with _lock:
        over = [key for key, chat in _chats.items() if session_id in chat.session_ids - {""}]
    _close([key for key in over if key[0] != "cron"])


def close_all() -> None:
    _close(list(_chats))


def _close(keys: list[tuple[Surface, str]]) -> None:
    with ExitStack() as stack, _lock:
        for key in keys:
            if chat := _chats.pop(key, None):
                stack.callback(chat.close)
