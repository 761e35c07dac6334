"""What is decided about one connection."""

from __future__ import annotations

import os

from msgspec import Struct
from msgspec.structs import replace

from ..approval.outcome import CARRY_ON, Outcome
from ..base.hostnames import join_port
from ..base.text import ask_to_run, printable
from ..model import Approval, Connection
from ..policy.called_as import is_own_interpreter
from ..policy.hosts.judge import HostVerdict

_LONGEST_REASON = 2000


class Offer(Struct, frozen=True, kw_only=True):
    """What would lift a refusal: a command while the session lives, or a flag for the next one."""

    command: str = ""
    flag: str = ""


class ConnectRuling(Struct, frozen=True):
    """A verdict that may take effect, since its record is written. It allows or denies."""

    connection: Connection
    verdict: HostVerdict
    seq: int | None
    began: float
    approval: Approval | None = None
    offer: Offer | None = None

    @property
    def allowed(self) -> bool:
        return self.verdict.action == "allow"

    @property
    def target(self) -> str:
        return join_port(self.connection.host, self.connection.port)

    @property
    def notice(self) -> str:
        """For a refusal, one line with the program, the host, and the rule that would allow it."""
        if self.allowed:
            return ""
        return refusal_notice(
            self.connection, f"connect to {self.target}", self.verdict, self.offer
        )


def refusal_notice(
    connection: Connection, act: str, verdict: HostVerdict, offer: Offer | None
) -> str:
    """One line that says who may not do `act`, why, and what would allow it."""
    request = connection.request
    if request is not None and is_own_interpreter(request):
        request = request.parent
    program = os.path.basename(request.path) if request else "a program"
    reason = verdict.reason[:_LONGEST_REASON] or "the policy does not allow it"
    rule = f"this rule would allow it: {verdict.remedy}" if verdict.remedy else ""
    remedies = [rule]
    if offer and offer.command:
        reason, *advice = reason.partition(CARRY_ON)  # The offer goes before any other command.
        remedies = [f"to allow it now, {ask_to_run(offer.command)}{''.join(advice)}", rule]
    elif offer:
        remedies = [f"{offer.flag} or {rule}" if rule else f"{offer.flag} would allow it"]
    remedy = "".join(f"; {each}" for each in remedies if each)
    return printable(f"{program} may not {act}: {reason}{remedy}")


def host_refusal(reason: str) -> HostVerdict:
    """The verdict on a connection that the broker could not judge or record."""
    return HostVerdict(action="deny", reason=reason, decided_by="broker")


def answered(verdict: HostVerdict, outcome: Outcome | None) -> HostVerdict:
    """The verdict that takes effect, given the outcome of the question if there was one."""
    if outcome is None:
        return verdict
    verdict = replace(verdict, decided_by=outcome.decided_by)
    if outcome.allowed:
        return replace(verdict, action="allow")
    return replace(verdict, action="deny", reason=outcome.refusal(verdict.reason))
