"""`execbroker mcp`: an MCP server on stdin and stdout."""

from __future__ import annotations

import argparse

import anyio

from ..approval.inbox import Inbox
from ..errors import BrokerError
from ..server import EscalateServer
from ..setup import settings_in_force
from .options import (
    add_approval_options,
    add_server_options,
    choose_approver,
    load_policy,
    load_settings,
    server_options,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_options(parser)
    add_approval_options(parser)


def main(args: argparse.Namespace) -> int:
    try:
        from ..integrations.mcp.questions import Elicitor
        from ..integrations.mcp.server import serve
    except ImportError as error:
        raise BrokerError(
            f"this needs version 2 of the MCP SDK: pip install 'PATH_TO_CLONE[mcp]' ({error})"
        ) from None
    policy, settings = load_policy(args), load_settings(args)
    approver = choose_approver(args, policy, settings)
    elicitor = Elicitor(approver) if isinstance(approver, Inbox) else None
    server = EscalateServer(policy, **server_options(args, settings, elicitor or approver))
    timeout = args.approval_timeout or settings_in_force(settings, args.surface).approvals.timeout
    anyio.run(serve, server, elicitor, timeout)
    return 0
