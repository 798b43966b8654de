"""Runs a flow's wait nodes. Each is a step that waits for a time or for an event, and holds no memory meanwhile.

A wait counts from when the nodes before it had ended, and only an event that was stored by its limit counts. So the
result is the same however long the flow's service was down.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from cachetools import LRUCache

from handfast.bus.log import Log
from handfast.contracts.errors import AgentError, Failure, Timeout
from handfast.contracts.events import encode, type_of
from handfast.core.entries import EVENT, SLEEP, Fact, Output, Resumed, Wait
from handfast.core.facts import OUT, PARKED, REPLY, TO, matching
from handfast.core.step import Step, draft_answer
from handfast.core.transition import KeepWaiting, next_action
from handfast.engine.journal import Result, read_journal
from handfast.flows.nodes.wait import WaitNode
from handfast.flows.versions import VALUES, Version, lookup_in
from handfast.registry.reader import Reader

_MANY_WAITS = 16
_RUNS_REMEMBERED = 1000


async def attempt(reader: Reader, version: Version, step: Step) -> Result | Failure | Fact:
    assert step.call
    node = version.graph.nodes[step.call.node]
    assert isinstance(node, WaitNode)
    try:
        return await (_await_event if node.params.event else _sleep)(reader, version, step, node)
    except AgentError as error:
        return Failure.of(error)


def _own_wait(step: Step) -> Wait | None:
    """Return the node's own wait if that is what the step was last in, and not a wait of its ladder."""
    wait = step.answered_by(step.prompt)
    return wait.entry if wait and isinstance(wait.entry, Wait) and wait.entry.reason in (SLEEP, EVENT) else None


def _first_began(step: Step) -> float:
    assert step.call
    assert step.call_fact
    return step.call.since or step.call_fact.at


def _began(step: Step) -> float:
    """A retry waits afresh."""
    return step.prompt.at if step.prompt and step.answered_by(step.prompt) else _first_began(step)


async def _sleep(reader: Reader, version: Version, step: Step, node: WaitNode) -> Result | Fact:
    if (wait := _own_wait(step)) is None:
        lookup = lookup_in(await reader.event(step.cause, version.model_of(VALUES)))
        due, limit = node.due(lookup, _first_began(step)), _began(step) + (node.timeout or math.inf)
        wait, now = (
            Wait(reason=SLEEP, due=min(due, limit), times_out=due > limit),
            await reader.log.stream.checked_now(),
        )
        if min(due, limit) > now:
            return step.draft_wait(wait, now)
    step.decided_at = min(max(wait.due or 0, _first_began(step)), reader.log.now())
    if wait.times_out:
        raise Timeout("the wait is longer than its timeout")
    return Result((version.node_contract(node.id).outputs[0].type, b"{}"), [])


async def _await_event(reader: Reader, version: Version, step: Step, node: WaitNode) -> Result | Failure | Fact:
    log, event_type, wait = reader.log, node.params.event_type, _own_wait(step)
    limit = wait.due if wait else _began(step) + node.timeout if node.timeout else None
    now = await log.stream.checked_now()
    if (fact := await _awaited_event(log, step, event_type)) and (limit is None or fact.at <= limit):
        model = version.model_of(version.node_contract(node.id).outputs[0])
        step.decided_at = max(fact.at, _first_began(step))
        return Result((type_of(model), encode(await reader.event(fact, model))), [], Output(awaited_seq=fact.seq))
    is_due = wait is not None and step.prompt is not None and not isinstance(step.prompt.entry, Resumed)
    if limit is not None and (is_due or limit <= now):
        step.decided_at = min(limit, now)
        raise Timeout(f"no {event_type} came in time")
    return step.draft(PARKED, Wait(reason=EVENT, due=limit, event=event_type))


async def _awaited_event(log: Log, step: Step, event_type: str) -> Fact | None:
    """Return the first event of the type that this node has not taken in an earlier visit, even if it came early."""
    assert step.call
    pattern, after = matching(step.run, OUT, label=event_type), step.call.after_seq
    if not after:
        events = [event for event in (await log.read(pattern)).facts if not event.is_malformed]
        return next(iter(events[max(step.call.visit - 1, 0) :]), None)
    while (event := await log.next(pattern, after)) and event.is_malformed:
        after = event.seq
    return event


async def has_come(log: Log, step: Step, by: float = math.inf) -> bool:
    """Return whether a step waits for an event that is in the log."""
    if not (step.wait and isinstance(wait := step.wait.entry, Wait) and wait.reason == EVENT):
        return False
    return (event := await _awaited_event(log, step, wait.event)) is not None and event.at <= by


async def resume_if_it_has_come(log: Log, step: Step) -> None:
    if step.wait and await has_come(log, step):
        await log.append(draft_answer(step.wait, TO, Resumed()), step.wait.seq)


@dataclass
class _Parked:
    """The waits for events that one flow has in one run."""

    waits: dict[int, Fact]
    """Those that were not known to be answered, by sequence."""
    through: int
    """The log sequence up to which no such wait is missing."""


class EventWaits:
    """Finds the nodes of one flow that wait for an event.

    Listing a run's waits is quickest while they are few. If there are many, as in a long cycle, the open ones are
    remembered, so that each event costs only a read of the waits that are new.
    """

    def __init__(self, log: Log, flow: str) -> None:
        self._log, self._flow = log, flow
        self._runs: LRUCache[str, _Parked] = LRUCache(_RUNS_REMEMBERED)
        log.on_pruning.append(self._runs.clear)

    async def resume_for(self, event: Fact) -> None:
        parked = await self._parked(event)
        for wait in list(parked.waits.values()):
            assert isinstance(wait.entry, Wait)
            if wait.entry.event == event.address.label and (cause := await self._log.cause_of(wait)):
                await read_journal(self._log, step := Step(self._flow, cause, wait.address.step))
                if step.last_seq > wait.seq:
                    parked.waits.pop(wait.seq, None)
                await resume_if_it_has_come(self._log, step)

    async def _parked(self, event: Fact) -> _Parked:
        log, run = self._log, event.address.run
        pattern = matching(run, PARKED, self._flow)
        if parked := self._runs.get(run):
            async for fact in log.walk(pattern, parked.through + 1):
                parked.waits |= _waits_for_events([fact])
                parked.through = max(parked.through, fact.seq)
            parked.through = max(parked.through, event.seq)
            return parked
        listed = [address for address in await log.addresses(pattern) if address.verb == EVENT]
        ended = {address.step for address in await log.addresses(matching(run, REPLY, self._flow))} if listed else ()
        parked = _Parked(_waits_for_events([await log.get(one) for one in listed if one.step not in ended]), event.seq)
        if len(listed) >= _MANY_WAITS:
            self._runs[run] = parked
        return parked


def _waits_for_events(facts: Iterable[Fact | None]) -> dict[int, Fact]:
    return {fact.seq: fact for fact in facts if fact and isinstance(fact.entry, Wait) and fact.entry.reason == EVENT}


async def is_about_to_end(log: Log, version: Version, step: Step, deadline: float) -> bool:
    """Return whether an open wait or approval has what it needed by a deadline, and has only to take note of that."""
    assert step.call
    action = next_action(step, version.node_contract(step.call.node), deadline)
    return not isinstance(action, KeepWaiting) or await has_come(log, step, deadline)
