"""This module defines `Schedule`, which says when an agent runs by itself, and `Tick`, the event that it then gets."""

from __future__ import annotations

from datetime import datetime
from typing import Literal

from handfast.contracts.declarations import Declared
from handfast.contracts.events import Event

Overlap = Literal["skip", "queue", "allow"]


class Schedule(Declared, frozen=True):
    """Run an agent at the times that a cron expression names."""

    cron: str
    timezone: str
    overlap: Overlap = "skip"

    def __init__(self, cron: str, *, timezone: str, overlap: Overlap = "skip") -> None:
        self._set(cron=cron, timezone=timezone, overlap=overlap)


class Tick(Event, name="handfast.tick", version=1):
    """A schedule has reached one of its times."""

    tick: datetime
