"""The durable consumers that the replicas of one agent share.

No filter ever changes, because a consumer whose filter is widened skips what it has passed.
"""

from __future__ import annotations

from handfast.bus.consumer import Consumer
from handfast.bus.log import Log
from handfast.core.facts import ANSWER, OUT, PARKED, TO, WAIT, matching

TIMERS_HELD = 256


def input_consumer(log: Log, agent: str, event_type: str) -> Consumer:
    """The events that start a step."""
    return Consumer(log, agent, "input", matching(kind=OUT, label=event_type))


def mail_consumer(log: Log, agent: str) -> Consumer:
    """The facts that call for the handler to run: a retry that is due, a join's inputs, a call, a redrive."""
    return Consumer(log, agent, "mail", matching(kind=TO, agent=agent))


def soon_consumer(log: Log, agent: str) -> Consumer:
    """Short waits, as timers, and the answers that need no handler."""
    return Consumer(log, agent, "soon", matching(kind=WAIT, agent=agent), matching(kind=ANSWER, agent=agent))


def parked_consumer(log: Log, agent: str) -> Consumer:
    """Long waits, as timers."""
    return Consumer(log, agent, "parked", matching(kind=PARKED, agent=agent))


def watch_consumer(log: Log, join: str, label: str) -> Consumer:
    """One kind of outcome that can settle a join's input."""
    return Consumer(log, join, "watch", matching(kind=OUT, label=label))


def deadline_consumer(log: Log, join: str, trigger: str) -> Consumer:
    """A join's triggers again, as timers. They fall due in order, so only the oldest need to be held."""
    return Consumer(log, join, "deadline", matching(kind=OUT, label=trigger), window=TIMERS_HELD)
