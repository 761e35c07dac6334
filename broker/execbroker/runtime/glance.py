"""What a session tells `execbroker status` about itself."""

from __future__ import annotations

from .owner import Owner


async def handle(owner: Owner) -> dict[str, object]:
    return {}
