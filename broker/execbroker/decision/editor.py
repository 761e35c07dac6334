"""What is decided about a connection to an editor, through which a client can run code."""

from __future__ import annotations

from ..base.hostnames import EDITOR
from ..model import Connection, Grant
from ..policy.hosts.judge import HostVerdict
from ..setup import AgentSetup
from .connections import host_refusal

_WHY = "this is your editor (/ide), through which the agent could run code outside the sandbox"
ASK = HostVerdict(action="ask", rule=EDITOR, reason=_WHY)


def for_editor(
    agent: AgentSetup | None, connection: Connection, grant: Grant | None, verdict: HostVerdict
) -> HostVerdict:
    """Unless a rule settles it, the agent asks for that port and its commands are denied."""
    if agent is None or connection.host != "localhost" or not agent.is_editor(connection.port):
        return verdict
    is_unsaid = verdict.decided_by == "default" and verdict.layer in (None, "user")
    if verdict.action != "ask" and not (is_unsaid and verdict.rule is None):
        return verdict
    if grant is not agent.grant:
        return host_refusal("this is the editor's port, which only the agent itself may reach")
    return ASK
