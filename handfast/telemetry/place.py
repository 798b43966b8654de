"""This module tracks which step the current task or thread is running, for logs and metrics."""

from __future__ import annotations

from contextvars import ContextVar
from typing import NamedTuple

from handfast.telemetry import traces


class Place(NamedTuple):
    run_id: str
    agent: str
    step_id: str
    trace_id: str | None


PLACE: ContextVar[Place | None] = ContextVar("place", default=None)


def log_fields() -> dict[str, str]:
    """Return those of `run_id`, `agent`, `step_id`, `trace_id` and `span_id` that are known, for a log line."""
    place = PLACE.get()
    fields = {name: value for name, value in place._asdict().items() if value is not None} if place else {}
    return fields | dict(zip(("trace_id", "span_id"), traces.current_ids() or (), strict=False))
