"""How a step is stopped by a team whose permissions keep it out of that step's journal.

A permission can name an agent, but not the steps that a team has called. So the caller stores a stop request under its
own name, which the subject vouches for, and wakes the step's agent. That agent stores the stop itself, if the request
comes from one of the step's callers or the run is cancelled.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from weakref import WeakKeyDictionary

from cachetools import TTLCache
from pydantic import BaseModel, NonNegativeInt

from handfast.bus.client import Bus
from handfast.bus.connection import NotPermitted
from handfast.bus.follow import LiveView
from handfast.bus.log import Log
from handfast.contracts.errors import InvalidInput
from handfast.core.bodies import Order, to_bytes
from handfast.core.catalog import Catalog
from handfast.core.encoding import draft, label_of
from handfast.core.entries import FORMAT, Fact, Request, Resumed, Stopped
from handfast.core.facts import ANSWER, ASK, KEYED, ROOT, STOP, Address, beside, digest, matching, parse_token
from handfast.core.step import Step
from handfast.engine.journal import read_journal

logger = logging.getLogger("handfast")

WAKE_LABEL = label_of(Resumed())
_REQUEST = "stop"
_REFUSALS_KEPT, _REFUSALS_KEPT_FOR = 10_000, 600


class _WakeUp(BaseModel):
    """The body of a wake-up."""

    cause_seq: NonNegativeInt


class Refusals:
    """The agents whose steps one client may not stop. The server logs each refusal, so it seldom tries again."""

    def __init__(self) -> None:
        self.catalog = Catalog()
        """A service sets this, so that it can tell which of those agents will not carry out a request either."""
        self._reasons: TTLCache[str, str] = TTLCache(_REFUSALS_KEPT, _REFUSALS_KEPT_FOR)

    @staticmethod
    def of(bus: Bus) -> Refusals:
        return _refusals.get(bus) or _refusals.setdefault(bus, Refusals())

    def check(self, agent: str) -> None:
        if reason := self._reasons.get(agent):
            raise NotPermitted(reason)

    def add(self, agent: str, error: NotPermitted) -> None:
        known = self.catalog.agents.get(agent)
        if known and not known.reads_format_2 and agent not in self._reasons:
            logger.warning(
                "this NATS user may not stop the steps of %s, which reads no stop requests, so they will go on. "
                "If a handler calls it, name it in `calls=`. Then run `handfast admin permissions` again.",
                known.contract.name,
            )
        self._reasons[agent] = str(error)


_refusals: WeakKeyDictionary[Bus, Refusals] = WeakKeyDictionary()


async def store_stop(bus: Bus, stop: Fact, after: int = 0) -> Fact:
    """Append the draft of a stop, and return the fact that stands. Raises NotPermitted for another team's agent."""
    refusals = Refusals.of(bus)
    refusals.check(stop.address.agent)
    try:
        return (await bus.log.append(stop, after)).fact
    except NotPermitted as error:
        refusals.add(stop.address.agent, error)
        raise


async def ask_to_stop(bus: Bus, step: Step, order: Order) -> None:
    """Ask a step's agent to stop it for `order.by`, which is one of its callers, and wait until the step has ended.

    If the agent is down, the step ends only for the caller. The agent finds the request before it goes on.
    """
    log = bus.log
    address = Address(step.run, STOP, order.by, _token_of_a_request(step), label_of(Stopped(), 0))
    request, _ = await log.append(draft(address, Stopped(), to_bytes(order), step.cause.child_attributes()))
    with LiveView(log, step.pattern) as view:
        await read_journal(log, step)
        if step.call and not step.end:  # A fallback that is called only now looks for the request by itself.
            await wake(log, step, order.by)
            await _await_the_end(bus, step, view)
    if not step.end:
        _end_for_the_caller(step, request)


async def _await_the_end(bus: Bus, step: Step, view: LiveView) -> None:
    """A replica that stays silent for a whole lease would lose the step too, so the wait ends then."""
    replicas = await bus.presence.alive(step.agent, only=lambda replica: replica.reads_format_2)
    give_up_at = time.monotonic() + (bus.settings.ack_wait if replicas else 0)
    while True:
        await view.refresh()
        for fact in view.facts:
            step.add(fact)
        if step.end or (left := give_up_at - time.monotonic()) <= 0:
            return
        await view.wait(left)


async def wake(log: Log, step: Step, asker: str = ROOT) -> None:
    """Have a step's agent look whether the step is to stop. The wake-up proves nothing, so any team may store one."""
    address = Address(step.run, ANSWER, step.agent, beside(step.token, KEYED, digest(_REQUEST, asker)), WAKE_LABEL)
    # Release 0.2.0 runs the handler for any prompt whose attributes lead to a cause, so only the body does.
    attributes = step.cause.child_attributes(locating=True) | {"causationseq": "0"}
    fact = draft(address, Resumed(), to_bytes(_WakeUp(cause_seq=step.cause.seq)), attributes)
    fact.attributes["format"] = str(FORMAT)
    await log.append(fact)


def is_a_wake_up(fact: Fact) -> bool:
    return type(fact.entry) is Resumed and parse_token(fact.address.step)[2] == KEYED


async def step_woken_by(log: Log, wake_up: Fact) -> Step | None:
    """Return the step that a wake-up points to, with its journal."""
    with contextlib.suppress(InvalidInput):
        if cause := await log.at(wake_up.address.run, (await log.body(wake_up, _WakeUp)).cause_seq):
            await read_journal(log, step := Step(wake_up.address.agent, cause, wake_up.address.step))
            return step
    return None


async def stop_request(log: Log, step: Step) -> Fact | None:
    """Return a request to stop an open step, if one of the step's callers has stored one."""
    if step.end or not (callers := _callers(step)):
        return None
    for address in await log.addresses(matching(step.run, STOP, step=_token_of_a_request(step))):
        if address.agent in callers and (fact := await log.get(address)) and not fact.is_malformed:
            return fact
    return None


async def is_given_up(log: Log, wait: Fact) -> bool:
    """Return whether a caller has given up on the step that is in this wait, though its agent may not know yet."""
    requests = matching(wait.address.run, STOP, step=beside(wait.address.step, KEYED, _REQUEST))
    if not await log.addresses(requests) or (cause := await log.cause_of(wait)) is None:
        return False
    await read_journal(log, step := Step(wait.address.agent, cause, wait.address.step))
    return await stop_request(log, step) is not None


async def order_of(log: Log, stop: Fact) -> Order:
    """Return who has cancelled a run or asked for a stop, and why. Who has asked comes from the subject."""
    try:
        order = await log.body(stop, Order)
    except InvalidInput:
        return Order(by=stop.address.agent)
    return order if stop.address.agent == ROOT else Order(by=stop.address.agent, reason=order.reason)


async def end_if_given_up(log: Log, step: Step) -> None:
    """Take a step for stopped if its agent has yet to carry out a request. No reply will come from such a step."""
    if request := await stop_request(log, step):
        _end_for_the_caller(step, request)


def _end_for_the_caller(step: Step, request: Fact) -> None:
    address = request.address._replace(agent=step.agent, step=step.token)
    step.add(dataclasses.replace(request, address=address, seq=max(request.seq, step.last_seq + 1)))


def _callers(step: Step) -> set[str]:
    """Return the agents whose calls and fallbacks have led to a step. One of the run's own steps has none."""
    request = step.cause.entry
    call = request if isinstance(request, Request) and request.step == step.id else step.call
    if call is None or step.is_owed:
        return set()
    wrote_the_input = [step.cause.address.agent] if step.cause.address.kind == ASK else []
    return {*call.callers.split(","), *wrote_the_input}


def _token_of_a_request(step: Step) -> str:
    return beside(step.token, KEYED, _REQUEST)
