"""The one event that handfast itself produces."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from handfast.contracts.events import Event

ESCALATED = "handfast.escalated"


class Escalated(Event, name=ESCALATED, version=1):
    """A step is waiting for a person. Subscribe to it like any event, to tell them."""

    id: str
    """What `handfast decide` takes."""
    run_id: str
    agent: str
    to: str
    code: str
    reason: str
    detail: dict[str, Any]
    expires: datetime | None
