"""A handler's waits for another agent or a person. Each is a step of its own, so it outlives the handler's process."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from handfast.bus.client import Bus
from handfast.contracts.declarations import spoken
from handfast.contracts.errors import CallFailed, Failure
from handfast.contracts.events import EventType
from handfast.contracts.policies import Escalate
from handfast.core.facts import (
    ANSWER,
    ASK,
    FAILED,
    NONE,
    REPLY,
    STOP,
    TO,
    Address,
    Fact,
    StepToken,
    digest,
    draft,
    matching,
)
from handfast.core.journal import CALL, Call, Order, Turn
from handfast.engine.outcomes import failure_of
from handfast.engine.seat import Seat
from handfast.engine.stopping import stop_step
from handfast.llm.host import Answered

_LONGEST_QUIET = 20.0


class Terms(NamedTuple):
    """How a flow calls its nodes."""

    attributes: Mapping[str, str] = {}
    stands: Callable[[str], bool] = lambda _: False
    """Whether a failure with this code holds for later attempts too."""
    on_waiting: Callable[[str], None] = lambda _: None
    """Is given the id of a step that was found not to have ended."""


class Caller:
    def __init__(self, bus: Bus, turn: Turn, seat: Seat, attempt_id: str, terms: Terms | None = None) -> None:
        self._terms = terms or Terms()
        self._bus, self._log, self._turn, self._seat, self._attempt_id = bus, bus.log, turn, seat, attempt_id

    async def call(self, key: str, agent: str, sent: Answered, within: float | None) -> Answered | None:
        turn, identity = self._turn, digest(self._turn.identity, "call", key)
        address = Address(turn.run, ASK, turn.agent, f"{identity}-i", sent.type.name)
        attributes = turn.cause.heritage() | {"dataversion": str(sent.type.version)}
        ask = (await self._log.append(draft(address, sent.data, attributes))).fact
        for number in itertools.count():
            theirs = Turn(agent, ask, digest(identity, str(number)))
            end = await self._end_of(theirs, TO, Call(), within, identity=identity, **self._terms.attributes)
            if end.address.kind == REPLY and end.address.label != FAILED and not end.is_foreign:
                break
            # A call that failed for an earlier attempt is made afresh. After a crash, it has still failed.
            stands = end.address.kind == REPLY and self._terms.stands(end.attributes.get("code", ""))
            if stands or theirs.journal[0].attributes.get("attemptid") == self._attempt_id:
                raise await self._failed(agent, end, within)
        if end.address.label == NONE:
            return None
        return Answered(EventType(end.address.label, end.number("dataversion")), await self._log.data(end))

    async def approve(self, key: str, rung: Escalate, asked: Failure) -> str | None:
        turn = self._turn
        own = Turn(turn.agent, turn.cause, digest(turn.identity, "approve", key))
        end = await self._end_of(own, ANSWER, Call(approval=rung, asked=asked), None, approval="1")
        if end.address.kind == STOP and not end.is_foreign:
            raise asyncio.CancelledError
        return (await failure_of(self._log, end)).reason if end.address.label == FAILED or end.is_foreign else None

    async def _end_of(self, theirs: Turn, kind: str, call: Call, within: float | None, **attributes: str) -> Fact:
        attributes |= {"caller": StepToken.parse(self._turn.step).id, "attemptid": self._attempt_id}
        pattern, news = matching(theirs.run, agent=theirs.agent, step=theirs.step), asyncio.Event()
        listener = await self._log.watch(
            pattern, lambda notice: news.set() if notice.address.kind in (REPLY, STOP) else None
        )
        self._bus.connection.on_reconnect.append(news.set)
        try:
            began = (await self._log.append(theirs.entry(kind, CALL, call, **attributes))).fact
            self._turn.awaited.append(theirs)
            async with self._seat.away():
                while True:
                    news.clear()
                    theirs.journal = (await self._log.read(pattern, [began, *theirs.journal])).facts
                    if theirs.journal[-1].ends_its_journal:
                        self._turn.awaited.remove(theirs)
                        return theirs.journal[-1]
                    self._terms.on_waiting(theirs.step)
                    left = _LONGEST_QUIET if within is None else began.at + within - self._log.stream.now()
                    if left <= 0:
                        await stop_step(self._bus, theirs, Order(by=self._turn.agent, reason="the time limit passed"))
                        continue
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(min(left, _LONGEST_QUIET)):
                            await news.wait()
        finally:
            self._bus.connection.on_reconnect.remove(news.set)
            await listener.stop()

    async def _failed(self, agent: str, end: Fact, within: float | None) -> CallFailed:
        if end.address.kind == STOP and not end.is_foreign:
            reason = f"{agent} did not answer within {spoken(within)}" if within else f"the call of {agent} was stopped"
            return CallFailed(reason, agent=agent, with_code="TIMEOUT" if within else "CANCELLED")
        return (await failure_of(self._log, end)).as_call_failed(agent)
