"""What is decided about one request to an opened host."""

from __future__ import annotations

from msgspec import Struct

from ..model import Approval
from ..policy.hosts.judge import HostVerdict
from ..traffic import HostRequest


class RequestRuling(Struct, frozen=True):
    """A verdict that may take effect, since its record is written. It allows or denies."""

    request: HostRequest
    verdict: HostVerdict
    seq: int | None
    approval: Approval | None = None

    @property
    def allowed(self) -> bool:
        return self.verdict.action == "allow"

    @property
    def notice(self) -> str:
        """For a refusal, one line with the request, the cause and the rule."""
        return "" if self.allowed else self.verdict.reason
