"""What is decided about one request to an opened host."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from ..model import Approval
from ..policy.hosts.judge import HostVerdict
from ..traffic import HostRequest
from .connections import Offer, refusal_notice


class RequestRuling(Struct, frozen=True):
    """A verdict that may take effect, since its record is written. It allows or denies."""

    request: HostRequest
    verdict: HostVerdict
    seq: int | None
    approval: Approval | None = None
    offer: Offer | None = None

    @property
    def allowed(self) -> bool:
        return self.verdict.action == "allow"

    @property
    def target(self) -> str:
        """`METHOD URL` as the log has it, or the repository of a push."""
        from ..traffic_text import as_logged, push_of

        shown = as_logged(self.request)
        return push.repository if (push := push_of(shown)) else f"{shown.method} {shown.url}"

    @property
    def reason(self) -> str:
        from ..traffic_text import masked_reason

        return masked_reason(self.verdict.reason, self.request)

    @property
    def remedy(self) -> str:
        """The rule that would allow it, unless that would spell out a secret."""
        from ..traffic_text import as_logged

        remedy = self.verdict.remedy or ""
        return remedy if as_logged(self.request).path == self.request.path else ""

    @property
    def notice(self) -> str:
        """For a refusal, one line with the request, the cause, the rule and the remedy."""
        from ..traffic_text import as_logged, headline

        if self.allowed:
            return ""
        reason, rule = self.reason, self.verdict.rule
        if rule and rule not in reason:
            reason = f"{reason or 'the policy does not allow it'} (rule {rule})"
        verdict = replace(self.verdict, reason=reason, remedy=self.remedy)
        act = headline(as_logged(self.request))
        return refusal_notice(self.request.connection, act, verdict, self.offer)
