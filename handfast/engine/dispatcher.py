"""The dispatcher is the elected replica that keeps the line of an agent with `ordered_by` or `fair_by`.

It reads what begins the agent's steps in the log's order. When a step's turn has come, it stores `Dispatched`, and
any replica runs the step. If it has a free slot and still holds the input's delivery, it runs the step under that
delivery instead, which costs no fact. The line is checkpointed in a row of the table, and any other input is
acknowledged only once a checkpoint lists it.

Nothing depends on there being only one dispatcher. Two would dispatch the same steps, the log takes each of those facts
once, an input is delivered to one of them, and only one can store a checkpoint.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import math
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, NoReturn

from handfast.agents.agent import Agent
from handfast.bus.connection import ACK
from handfast.bus.consumer import Consumer
from handfast.bus.feed import Delivered, Feed
from handfast.bus.heartbeat import Heartbeat
from handfast.bus.log import Notification
from handfast.bus.pull import Puller, Slots
from handfast.bus.table import Row
from handfast.contracts.exceptions import HandfastError
from handfast.core.entries import Fact, Request
from handfast.core.facts import ROOT, STOP, TO, matching
from handfast.core.line import Checkpoint, Line, Place, lined_since
from handfast.core.step import Step, draft_dispatch, opens_a_step
from handfast.engine.admission import pace_of
from handfast.engine.holders import Holders, wait_at_most
from handfast.engine.journal import line_key, step_begun_by
from handfast.engine.line_keys import LineKeys
from handfast.engine.runner import Runner

logger = logging.getLogger("handfast")

_BETWEEN_PINGS = 0.25
_BETWEEN_CHECKPOINTS = 0.1
_BETWEEN_IDLE_READS = 2.0
_LONGEST_WAIT_FOR_ROOM = 0.1
_SMALLEST_WINDOW_WITHOUT_FAIRNESS = 32
_PART_OF_A_LEASE = 0.2
"""For so much of `ack_wait`, a delivery may wait for its turn without a lease."""
_READS_AT_ONCE = 64
_FACTS_KEPT = 4096
_MOST_PLACES = 1_000_000
_BYTES_OF_A_PLACE = 20
"""A checkpoint has to fit in one message, and a place never adds more than this to it."""
_TIME_TO_HAND_OVER = 2.0


class Served(NamedTuple):
    """What a dispatcher needs of the replica that it runs in."""

    runner: Runner
    heartbeat: Heartbeat
    agent: str
    declared: Agent[..., Any]
    slots: Slots
    inputs: dict[Consumer, Puller]
    """The consumers of the events and of the requests that begin its steps, each with what handles its deliveries."""
    start_of: Callable[[Consumer], Awaitable[int | None]]
    values_in: Callable[[Fact], Awaitable[Any]]
    """Reads an input as the replica's handler would get it. Raises an AgentError."""


class _Deposed(Exception):
    """Another replica has stored a checkpoint."""


async def stand_for_election(served: Served) -> NoReturn:
    """Keep the agent's line whenever no other replica does, until cancelled.

    If the agent no longer has a line, a replica of its current contract dispatches what is left in it.
    """
    bus, registry = served.runner.bus, served.runner.registry
    while True:
        try:
            row = await bus.table.get(line_key(served.agent))
            checkpoint, known = Checkpoint.parse(row.value), registry.catalog.agents[served.agent]
            is_left_over = not known.contract.has_a_line and (checkpoint.queues or checkpoint.others)
            if known.is_released or not (served.declared.served_contract.has_a_line or is_left_over):
                await asyncio.sleep(_BETWEEN_IDLE_READS)
            elif checkpoint.dispatcher and await bus.presence.answers(checkpoint.dispatcher):
                while True:
                    await asyncio.sleep(_BETWEEN_PINGS)
                    if not await bus.presence.answers(checkpoint.dispatcher):
                        break
            else:
                await _Dispatcher(served, row, checkpoint).run()
        except* _Deposed:
            pass
        except* Exception as errors:
            error = errors.exceptions[0]
            unforeseen = None if isinstance(error, HandfastError) else error
            logger.error("%s cannot keep its line: %s", served.declared.name, error, exc_info=unforeseen)
            await asyncio.sleep(_BETWEEN_IDLE_READS)


class _Dispatcher:
    def __init__(self, served: Served, row: Row, checkpoint: Checkpoint) -> None:
        self._served, self._contract, self._agent = served, served.declared.served_contract, served.agent
        self._runner, self._bus, self._log = served.runner, served.runner.bus, served.runner.log
        self._row, self._found = row, checkpoint
        self._token = f"line-{uuid.uuid4().hex[:16]}"
        self._keys = LineKeys(self._runner, served.declared, served.values_in)
        self._line, self._feed = Line(), Feed(self._log, checkpoint.through)
        self._since = since = lined_since(self._runner.registry.catalog.agents[self._agent])
        self._starts = dict(checkpoint.starts) if checkpoint.since == since else {}
        self._holders = Holders(self._runner, self._agent, self._leave)
        self._steps: dict[Place, Step] = {}
        """The steps of some places that have not been taken, which then need not be read again."""
        self._in_hand: dict[Place, Delivered] = {}
        """The places that may yet run under their input's delivery, oldest first."""
        self._to_acknowledge: list[str] = []
        self._here = {consumer.purpose == "input": puller for consumer, puller in served.inputs.items()}
        is_limited = self._contract.fair_by or self._contract.breaker or self._contract.rate_limit
        self._time_in_hand = 0 if is_limited else self._bus.settings.ack_wait * _PART_OF_A_LEASE
        self._pinged_at = -math.inf
        self._has_changed, self._may_dispatch = asyncio.Event(), asyncio.Event()
        self._has_dispatched = asyncio.Event()
        self._most_places = 0

    async def run(self) -> None:
        """Raises _Deposed."""
        async with contextlib.AsyncExitStack() as cleanup:
            # The event loop answers, and not the keeper, so that a replica whose loop is blocked is replaced.
            cleanup.callback(self._bus.presence.answer_pings(self._token, self._note_a_ping).stop)
            await self._store(self._found.model_copy(update={"dispatcher": self._token}))
            await self._load()
            self._note_the_room(len(self._line.places))
            cleanup.push_async_callback(self._hand_over)
            cleanup.callback(self._holders.close)
            own = self._log.watch(matching(agent=self._agent), self._hear)
            own.on_reconnect, self._served.slots.on_freed = self._holders.look_at_all, self._may_dispatch.set
            cleanup.callback(own.stop)
            cleanup.callback(self._log.watch(matching(kind=STOP, agent=ROOT), self._holders.hear).stop)
            async with asyncio.TaskGroup() as tasks:
                if self._contract.has_a_line:
                    await self._open_the_feed()
                    tasks.create_task(self._keep_reading())
                tasks.create_task(self._keep_dispatching())
                tasks.create_task(self._holders.keep_looking())
                tasks.create_task(self._keep_checkpoints())

    async def _note_a_ping(self) -> None:
        self._pinged_at = time.monotonic()

    @property
    def _is_alone(self) -> bool:
        """Whether no other replica is there to take steps. Each of them pings the dispatcher."""
        return time.monotonic() - self._pinged_at > _BETWEEN_PINGS * 4

    def _hear(self, notification: Notification) -> None:
        if notification.address.kind == TO:
            self._feed.expect(notification.seq)
        self._holders.hear(notification)
        if self._line.has_one_ready:  # The fact may show that another replica has a free slot.
            self._may_dispatch.set()

    # Joining the line.

    async def _load(self) -> None:
        """The places of a group have one key, so only one of their inputs has to be read."""
        found, unclaimed = self._found, set(self._found.unclaimed)
        is_alike = found.keyed_by == self._keys.digest
        groups = sorted(found.groups() if is_alike else ([seq] for group in found.groups() for seq in group))
        for start in range(0, len(groups), _READS_AT_ONCE):
            batch = groups[start : start + _READS_AT_ONCE]
            for group, first in zip(batch, await asyncio.gather(*map(self._first_of, batch)), strict=True):
                if first:
                    key, tenant = await self._keys.of(first, self._line)
                    for seq in group:
                        self._line.join(Place(seq, key, tenant, seq not in unclaimed))
        self._note_a_change()

    async def _first_of(self, group: list[int]) -> Step | None:
        for seq in group:
            if step := await self._step_at(seq):
                return step
        return None

    async def _open_the_feed(self) -> None:
        served, mail = self._served, Consumer(self._log, self._agent, "mail")
        for consumer in (mail, *served.inputs):
            start = functools.partial(served.start_of, consumer)
            if consumer.name not in self._starts and await consumer.ensure(start):
                self._starts[consumer.name] = progress.done_through if (progress := await consumer.progress()) else 0
        await self._checkpoint(self._token)
        self._feed.follow(mail.patterns[0], self._starts.get(mail.name, 0))
        for consumer in served.inputs:
            start, after = functools.partial(served.start_of, consumer), self._starts.get(consumer.name, 0)
            await self._feed.pull(consumer, after, start, served.heartbeat, self._bus.stalls)

    async def _keep_reading(self) -> NoReturn:
        feed = self._feed
        feed.expect((await self._log.stream.bounds())[1])
        while True:
            feed.has_news.clear()
            self._has_dispatched.clear()
            while feed.late:
                await self._take_in(feed.late.popleft())
            if not feed.is_behind:
                if not await wait_at_most(feed.has_news, _BETWEEN_IDLE_READS):
                    feed.expect((await self._log.stream.bounds())[1])
            elif self._has_enough_in_hand():
                await wait_at_most(self._has_dispatched, _BETWEEN_CHECKPOINTS)
            elif not await self._read():
                await asyncio.sleep(_BETWEEN_IDLE_READS / 4)

    def _has_enough_in_hand(self) -> bool:
        """Reading further would only make deliveries wait until they are too old to run under."""
        line = self._line
        return line.ready_count > 2 * self._served.slots.limit and line.next in self._in_hand

    async def _read(self) -> bool:
        """Return False if reading has to pause."""
        facts, horizon = await self._feed.read()
        for fact in facts:
            if len(self._line.places) >= self._most_places or not await self._take_in(fact):
                return False
            self._feed.advance(fact.seq)
        self._feed.advance(horizon)
        await asyncio.sleep(0)
        return True

    async def _take_in(self, fact: Fact) -> bool:
        """Give a fact's step its place. Returns False for an event that a retired agent may yet come to owe."""
        place, here = self._line.places.get(fact.seq), self._here.get(fact.is_event)
        if place is None and (owes := await self._owes(fact)) is not False:
            if owes is None:
                return False
            if step := await step_begun_by(self._log, self._agent, fact):
                place = await self._place_for(step, fact)
        if delivered := self._feed.deliveries.pop(fact.seq, None):
            if here and here.holds(fact.seq):  # Its step is running here, and its lease was renewed too late.
                here.deliver(delivered.arrival, delivered.deliveries, delivered.is_old)
            else:
                self._receive(place, delivered)
        if place or delivered:
            self._note_a_change()
        return True

    async def _place_for(self, step: Step, opening: Fact) -> Place:
        """A subscriber's failed step usually still holds its key, and then its redrive needs no second place."""
        key, tenant = await self._keys.of(step, self._line)
        if step.generation and step.cause.is_event and (first := self._line.first.get(key)):
            holder = await self._step_at(first.seq)
            if holder and (holder.run, holder.id) == (step.run, step.id) and self._line.first.get(key) is first:
                if self._holders.forget(first):  # A look that began before the redrive must not make it leave.
                    self._holders.add(first, step)
                    self._holders.look_at(first)
                return first
        self._line.join(place := Place(opening.seq, key, tenant, is_claimed=False))
        if len(self._steps) < _FACTS_KEPT and len(opening.data or b"") < _FACTS_KEPT:
            self._steps[place] = step
        return place

    def _receive(self, place: Place | None, delivered: Delivered) -> None:
        if place is None or place.is_claimed:
            self._to_acknowledge.append(delivered.arrival.message.reply)
            return
        place.is_new, self._in_hand[place] = delivered.deliveries == 1 and not delivered.is_old, delivered
        place.was_redelivered = delivered.deliveries > 1
        if place.was_redelivered or not self._is_fresh(delivered):
            self._claim(place)
        if self._holders.forget(place):  # Its turn came before its delivery did.
            self._line.put_back(place)

    def _is_fresh(self, delivered: Delivered) -> bool:
        return time.monotonic() - delivered.at < self._time_in_hand

    def _claim(self, place: Place) -> None:
        if delivered := self._in_hand.pop(place, None):
            self._to_acknowledge.append(delivered.arrival.message.reply)
            place.is_claimed = True

    async def _owes(self, fact: Fact) -> bool | None:
        if not fact.is_event:
            return isinstance(fact.entry, Request) or opens_a_step(fact)
        registry, event_type = self._runner.registry, fact.address.label
        if registry.catalog.agents[self._agent].owes(event_type, fact.seq):
            return True
        known = (await registry.refresh()).agents[self._agent]
        if known.owes(event_type, fact.seq):
            return True
        return None if known.retired and fact.seq >= known.subscriptions_to(event_type)[-1].since else False

    async def _step_at(self, seq: int) -> Step | None:
        return await step_begun_by(self._log, self._agent, await self._log.by_seq(seq))

    # Leaving it.

    async def _keep_dispatching(self) -> NoReturn:
        line, room = self._line, 0
        while True:
            self._may_dispatch.clear()
            while line.has_one_ready and self._may_run_here(line.next):
                self._run_here(line.take())
            self._has_dispatched.set()
            if not line.has_one_ready:
                await self._may_dispatch.wait()
            elif self._needs_a_fact(line.next) and (room > 0 or (room := await self._room()) > 0):
                taken: list[Place] = []
                while len(taken) < room and line.has_one_ready and self._needs_a_fact(line.next):
                    self._claim(line.next)
                    taken.append(line.take())
                room -= len(taken)
                await self._dispatch(taken)
            else:
                await wait_at_most(self._may_dispatch, _LONGEST_WAIT_FOR_ROOM)

    def _may_run_here(self, place: Place) -> bool:
        slots, delivered = self._served.slots, self._in_hand.get(place)
        has_a_slot = len(slots.busy) < slots.limit and not slots.are_crowded
        return has_a_slot and delivered is not None and self._is_fresh(delivered)

    def _needs_a_fact(self, place: Place) -> bool:
        """Return whether a place is to be dispatched now, and is not to wait for a slot here."""
        if self._may_run_here(place):
            return False
        delivered = self._in_hand.get(place)
        return delivered is None or not (self._is_alone and self._is_fresh(delivered) and place.key is not None)

    def _run_here(self, place: Place) -> None:
        arrival, deliveries, is_old, _ = self._in_hand.pop(place)
        step = self._steps.pop(place, None) or Step(self._agent, arrival.fact())
        self._here[step.cause.is_event].deliver(arrival, deliveries, is_old)
        self._holders.add(place, step)
        if place.key is None:
            self._holders.remove(place)
        self._has_changed.set()

    async def _room(self) -> int:
        """Return how many steps may be dispatched. They then wait first come, first served, so fairness wants few."""
        window, limit = self._served.slots.limit, self._contract.rate_limit
        if not self._contract.fair_by:
            window = max(window, _SMALLEST_WINDOW_WITHOUT_FAIRNESS)
        elif limit:
            pace = await pace_of(self._bus.table, self._agent).read()
            if pace.wait(limit, self._log.now()) > _LONGEST_WAIT_FOR_ROOM:
                return 0
            window = min(window, 1 + int(limit.calls / limit.per * _LONGEST_WAIT_FOR_ROOM))
        progress = await Consumer(self._log, self._agent, "dispatches").progress()
        return window - (progress.undelivered if progress else 0)

    async def _dispatch(self, places: list[Place]) -> None:
        missing = [place for place in places if place not in self._steps]
        fetched = dict(zip(missing, await asyncio.gather(*(self._step_at(one.seq) for one in missing)), strict=True))
        drafts: dict[Place, Fact] = {}
        for place in places:
            self._claim(place)  # Its delivery may have come meanwhile.
            if (step := self._steps.pop(place, None) or fetched[place]) is None:  # Its run has been pruned.
                self._leave(place)
                continue
            self._holders.add(place, step)
            if place.is_claimed and not step.journal:
                self._log.remember(step.cause)
                drafts[place] = draft_dispatch(step, is_first=place.is_new)
            else:
                self._holders.look_at(place)
        for place, is_stored in zip(drafts, await self._log.try_to_begin(list(drafts.values())), strict=True):
            if not is_stored:
                self._holders.look_at(place)
            elif place.key is None:
                self._holders.remove(place)
        self._has_changed.set()

    def _leave(self, place: Place) -> None:
        self._line.leave(place)
        self._note_a_change()

    # Checkpoints.

    def _note_a_change(self) -> None:
        self._has_changed.set()
        self._may_dispatch.set()

    async def _keep_checkpoints(self) -> NoReturn:
        """A long line is stored less often, so that this takes a twentieth of the time at most."""
        while True:
            if not (self._in_hand or await wait_at_most(self._has_changed, _BETWEEN_IDLE_READS)):
                row = await self._bus.table.get(self._row.key)
                if row.value != self._row.value:  # Erasing gives every row a new revision, and changes no value.
                    raise _Deposed
                self._row = row
                continue
            cost = await self._checkpoint(self._token)
            if not (self._contract.has_a_line or self._line.places or self._has_changed.is_set()):
                raise _Deposed
            await asyncio.sleep(max(_BETWEEN_CHECKPOINTS, cost * 20))

    async def _checkpoint(self, dispatcher: str) -> float:
        for place in [place for place, one in self._in_hand.items() if not (dispatcher and self._is_fresh(one))]:
            self._claim(place)
        began, listed = time.monotonic(), len(self._to_acknowledge)
        self._has_changed.clear()
        head = Checkpoint(
            dispatcher=dispatcher,
            through=self._feed.through,
            keyed_by=self._keys.digest,
            since=self._since,
            starts=self._starts,
        )
        checkpoint = head.of(self._line, len(self._holders))
        cost = time.monotonic() - began
        places = len(self._line.places)
        await self._store(checkpoint)
        self._note_the_room(places)
        for reply in self._to_acknowledge[:listed]:
            self._bus.connection.acknowledge(reply, ACK)
        del self._to_acknowledge[:listed]
        return cost

    def _note_the_room(self, places: int) -> None:
        """The row that has just been stored lists so many places."""
        spare = self._bus.connection.client.max_payload * 9 // 10 - len(self._row.value)
        self._most_places = min(places + spare // _BYTES_OF_A_PLACE, _MOST_PLACES)

    async def _store(self, checkpoint: Checkpoint) -> None:
        table, value = self._bus.table, checkpoint.to_bytes()
        if (row := await table.replace(self._row, value)) is None:
            # The write may have been stored, with only its acknowledgement lost. Or erasing has moved the row.
            row = await table.get(self._row.key)
            if Checkpoint.parse(row.value).dispatcher != self._token:
                raise _Deposed
            self._row = row
            if row.value != value:
                await self._store(checkpoint)
        else:
            self._row = row

    async def _hand_over(self) -> None:
        """Leave everything so that the next dispatcher has to wait for no delivery."""
        with contextlib.suppress(HandfastError, TimeoutError, _Deposed):
            async with asyncio.timeout(_TIME_TO_HAND_OVER):
                await self._feed.stop()
                await self._checkpoint("")
        unanswered = (*self._in_hand.values(), *self._feed.deliveries.values())
        for reply in (*self._to_acknowledge, *(delivered.arrival.message.reply for delivered in unanswered)):
            self._bus.connection.acknowledge(reply, b"-NAK")
