"""The Hermes plugin. Hermes finds it through the entry point group `hermes_agent.plugins`.

If `register` or a middleware raises, Hermes runs the tool with no sandbox. So neither does: a
failure becomes the tool's result. The same goes for a failed import of this module, so it imports
nothing at its top that needs another package.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ...errors import BrokerError

__all__ = ["register"]

_TOOLS = ("terminal", "execute_code", "read_file", "write_file", "patch", "search_files")
_log = logging.getLogger(__name__)


def register(ctx: Any) -> None:
    """Called by Hermes when the plugin is enabled."""
    try:
        from . import chats, host, redirect

        host.check()
        redirect.separate_chats()
        if host.has_backend_api():
            from .provider import Provider

            ctx.register_terminal_environment_provider(Provider())
        else:
            redirect.install()
        ctx.register_hook("on_session_finalize", chats.finalize)
        ctx.register_hook("pre_llm_call", chats.prompted)
        ctx.register_middleware("tool_execution", _around_tool)
    except Exception as error:
        _log.error("execbroker cannot start, and blocks Hermes' shell tools: %s", error)
        message = _refusal(error)
        # Block the tools in two ways, since the failure may be that Hermes lacks one of them.
        for method, name, callback in (
            ("register_middleware", "tool_execution", _refuse_tool),
            ("register_hook", "pre_tool_call", _veto_tool),
        ):
            try:
                getattr(ctx, method)(name, partial(callback, message))
            except Exception:
                _log.exception("execbroker cannot block tools through %s", name)


def _around_tool(
    tool_name: str,
    args: Any,
    next_call: Callable[[Any], Any],
    session_id: str = "",
    turn_id: str = "",
    **_: Any,
) -> Any:
    with ExitStack() as stack:
        try:
            from . import chats

            if tool_name in _TOOLS and (chat := chats.current(start=True)):
                stack.enter_context(chat.call(session_id, turn_id))
        except Exception as error:
            return json.dumps({"error": _refusal(error)})
        return next_call(args)


def _refuse_tool(
    message: str, /, tool_name: str, args: Any, next_call: Callable[[Any], Any], **_: Any
) -> Any:
    return json.dumps({"error": message}) if tool_name in _TOOLS else next_call(args)


def _veto_tool(message: str, /, tool_name: str, **_: Any) -> dict[str, str] | None:
    return {"action": "block", "message": message} if tool_name in _TOOLS else None


def _refusal(error: Exception) -> str:
    cause = str(error) if isinstance(error, BrokerError) else f"{type(error).__name__}: {error}"
    return f"execbroker blocked this tool, and nothing ran: {cause}"
