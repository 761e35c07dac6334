"""What the plugin reads from Hermes: its functions, its settings, and the current chat."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any

import msgspec

from ...errors import BrokerError, SettingsError
from ...model import Surface

# Most of these are private to Hermes, so all are checked before any is used.
_NEEDED = {
    "agent.redact": "redact_sensitive_text",
    "gateway.session_context": "get_session_env",
    "hermes_cli.config": "load_config",
    "tools.approval": "_await_gateway_decision _gateway_notify_cbs _is_interactive_cli "
    "_get_approval_timeout get_current_session_key has_blocking_approval prompt_dangerous_approval",
    "tools.code_execution_tool": "_is_usable_python _resolve_child_python tempfile",
    "tools.environments.base": "_get_activity_callback",
    "tools.environments.local": "_find_bash LocalEnvironment",
    "tools.file_operations": "ShellFileOperations",
    "tools.interrupt": "set_interrupt",
    "tools.process_registry": "_find_shell",
    "tools.terminal_tool": "_get_approval_callback _get_env_config _resolve_container_task_id "
    "_transform_sudo_command cleanup_vm",
}


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`plugins.entries.execbroker` in Hermes' config.yaml."""

    surfaces: tuple[Surface, ...] = ("cli", "gateway", "cron")
    workspace: str = ""


def module(name: str) -> Any:
    return import_module(name)


def check() -> None:
    for path, names in _NEEDED.items():
        for name in names.split():
            if not hasattr(module(path), name):
                raise BrokerError(f"this Hermes has no {path}.{name}: use hermes-agent 0.19")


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
    # Cron jobs run in the gateway's process, and the first one leaves HERMES_CRON_SESSION set for
    # good. So look first for the signs of a chat, which are kept per context.
    platform = module("gateway.session_context").get_session_env("HERMES_SESSION_PLATFORM")
    if platform or session_key() in module("tools.approval")._gateway_notify_cbs:
        return "gateway"
    if _enabled("HERMES_CRON_SESSION"):
        return "cron"
    return "gateway" if _enabled("HERMES_GATEWAY_SESSION") else "cli"


def _enabled(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")


def local_folder() -> str:
    """Where Hermes starts commands. A backend that runs them elsewhere is refused."""
    config = module("tools.terminal_tool")._get_env_config()
    if (backend := config["env_type"]) != "local":
        raise BrokerError(f"the {backend!r} backend is beyond it: set terminal.backend: local")
    return os.path.abspath(config["cwd"])
