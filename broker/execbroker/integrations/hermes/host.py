"""What the plugin reads from Hermes: its functions, its settings, and the current chat."""

from __future__ import annotations

import os
from contextlib import suppress
from importlib import import_module
from typing import Any

import msgspec

from ...errors import BrokerError, SettingsError
from ...model import Surface

BACKEND = "execbroker"

# Most of these are private to Hermes, so all are checked before any is used.
_NEEDED = {
    "agent.redact": "redact_sensitive_text",
    "gateway.session_context": "get_session_env",
    "hermes_cli.config": "load_config",
    "tools.approval": "_await_gateway_decision _gateway_notify_cbs _is_interactive_cli "
    "_get_approval_timeout get_current_session_key has_blocking_approval prompt_dangerous_approval",
    "tools.environments.base": "_get_activity_callback",
    "tools.interrupt": "set_interrupt",
    "tools.terminal_tool": "_get_approval_callback _get_env_config _resolve_container_task_id "
    "cleanup_vm",
}
# What `redirect.install` replaces, in a Hermes that has no API for a backend.
_REDIRECTED = {
    "tools.code_execution_tool": "_is_usable_python _resolve_child_cwd _resolve_child_python "
    "tempfile",
    "tools.environments.local": "_find_bash LocalEnvironment",
    "tools.file_operations": "ShellFileOperations",
    "tools.process_registry": "_find_shell",
    "tools.terminal_tool": "_transform_sudo_command",
}
# Where releases after 0.19 have put a function.
_MOVED = {
    "_get_activity_callback": ("tools.environments.base", "get_activity_callback"),
    "_get_approval_timeout": ("tools.approval_context", "_get_approval_timeout"),
    "cleanup_vm": ("tools.terminal_tool_lifecycle", "cleanup_vm"),
}


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`plugins.entries.execbroker` in Hermes' config.yaml."""

    surfaces: tuple[Surface, ...] = ("cli", "gateway", "cron")
    workspace: str = ""


def module(name: str) -> Any:
    return import_module(name)


def find(path: str, name: str) -> Any:
    """What 0.19 has under this name, wherever this Hermes keeps it."""
    for place, called in ((path, name), _MOVED.get(name, (path, name))):
        with suppress(AttributeError, ModuleNotFoundError):
            return getattr(module(place), called)
    raise BrokerError(f"this Hermes has no {path}.{name}: upgrade execbroker, or use Hermes 0.19")


def has_backend_api() -> bool:
    return hasattr(
        module("hermes_cli.plugins").PluginContext, "register_terminal_environment_provider"
    )


def check() -> None:
    for path, names in (*_NEEDED.items(), *(() if has_backend_api() else _REDIRECTED.items())):
        for name in names.split():
            find(path, name)


def options() -> Options:
    found = module("hermes_cli.config").load_config()
    for key in ("plugins", "entries", "execbroker"):
        found = found.get(key) or {}
    try:
        return msgspec.convert(found, Options)
    except msgspec.ValidationError as error:
        raise SettingsError(f"plugins.entries.execbroker in config.yaml: {error}") from None


def session_key() -> str:
    return str(module("tools.approval").get_current_session_key())


def surface() -> Surface:
    variable = module("gateway.session_context").get_session_env
    # Cron jobs run in the gateway's process. Later releases mark one in its own context, but in
    # 0.19 the first leaves the variable set for good, so there the signs of a chat come first.
    is_cron = _enabled(variable("HERMES_CRON_SESSION"))
    if is_cron and not _enabled(os.environ.get("HERMES_CRON_SESSION")):
        return "cron"
    chats = module("tools.approval")._gateway_notify_cbs
    if variable("HERMES_SESSION_PLATFORM") or session_key() in chats:
        return "gateway"
    if is_cron:
        return "cron"
    return "gateway" if _enabled(os.environ.get("HERMES_GATEWAY_SESSION")) else "cli"


def is_own_window() -> bool:
    """Whether this is the TUI or the desktop app, in which the user is the only sender."""
    variable = module("gateway.session_context").get_session_env
    is_ui = _enabled(os.environ.get("HERMES_GATEWAY_SESSION"))
    return is_ui and not variable("HERMES_SESSION_PLATFORM")


def _enabled(value: str | None) -> bool:
    return (value or "").strip().lower() in ("1", "true", "yes", "on")


def _terminal() -> Any:
    return module("tools.terminal_tool")._get_env_config()


def covers(surface: Surface) -> bool:
    """A backend serves every surface, so only the redirection can leave one out."""
    return surface in options().surfaces or _terminal()["env_type"] == BACKEND


def local_folder() -> str:
    """Where Hermes starts commands. A backend that would not reach the broker is refused."""
    config, wanted = _terminal(), BACKEND if has_backend_api() else "local"
    if (backend := config["env_type"]) != wanted:
        raise BrokerError(
            f"with this Hermes, the {backend!r} backend is beyond it: "
            f"set terminal.backend to {wanted} in Hermes' config.yaml"
        )
    return os.path.abspath(config["cwd"])
