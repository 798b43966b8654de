"""The dispatcher is the elected replica that keeps the line of an agent with `ordered_by` or `fair_by`.

It reads what begins the agent's steps in the log's order, and stores `Dispatched` for each step whose turn has come.
Any replica then runs that step. The line is checkpointed in a row of the table, and an input is acknowledged only once
a checkpoint lists it. Nothing depends on there being only one dispatcher: two would dispatch the same steps, the log
takes each of those facts once, and only one of them can store a checkpoint.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, NamedTuple, NoReturn

from cachetools import FIFOCache

from handfast.bus.connection import ACK
from handfast.bus.consumer import Consumer
from handfast.bus.feed import Feed
from handfast.bus.heartbeat import Heartbeat
from handfast.bus.log import Notification
from handfast.bus.table import Row, Table
from handfast.contracts import jsontext
from handfast.contracts.contract import Contract
from handfast.contracts.errors import AgentError
from handfast.contracts.exceptions import HandfastError, InvalidEvent
from handfast.contracts.line_fields import key_of
from handfast.core.entries import Fact, Request
from handfast.core.facts import ROOT, STOP, TO, digest, matching
from handfast.core.line import Checkpoint, Line, Place
from handfast.core.step import Step, draft_dispatch, opens_a_step
from handfast.engine.admission import pace_of
from handfast.engine.holders import Holders, step_begun_by
from handfast.engine.runner import Runner

logger = logging.getLogger("handfast")

_BETWEEN_PINGS = 0.25
_BETWEEN_CHECKPOINTS = 0.1
_BETWEEN_IDLE_READS = 2.0
_LONGEST_WAIT_FOR_ROOM = 0.1
_WINDOW_WITHOUT_FAIRNESS = 256
_READS_AT_ONCE = 64
_FACTS_KEPT = 8 * 1024 * 1024
_BYTES_OF_A_PLACE = 4
"""A checkpoint needs less than this for each place, and has to fit in one message."""
_TIME_TO_HAND_OVER = 2.0


def line_key(agent: str) -> str:
    return f"line.{agent}"


async def checkpoint_of(table: Table, agent: str) -> Checkpoint:
    return Checkpoint.parse((await table.get(line_key(agent))).value)


class Served(NamedTuple):
    """What a dispatcher needs of the replica that it runs in."""

    runner: Runner
    heartbeat: Heartbeat
    agent: str
    contract: Contract
    concurrency: int
    consumers: list[Consumer]
    """The consumers of the events and the requests that begin its steps."""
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
            if known.is_released or not (served.contract.has_a_line or is_left_over):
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
            logger.error("%s cannot keep its line: %s", served.contract.name, error, exc_info=unforeseen)
            await asyncio.sleep(_BETWEEN_IDLE_READS)


class _Dispatcher:
    def __init__(self, served: Served, row: Row, checkpoint: Checkpoint) -> None:
        self._served, self._contract, self._agent = served, served.contract, served.agent
        self._runner, self._bus, self._log = served.runner, served.runner.bus, served.runner.log
        self._row, self._found = row, checkpoint
        self._token = f"line-{uuid.uuid4().hex[:16]}"
        self._keyed_by = digest(
            self._contract.ordered_by or "", self._contract.fair_by or "", self._contract.input.digest
        )
        self._line, self._feed = Line(), Feed(self._log, checkpoint.through)
        self._holders = Holders(self._runner, self._agent, self._leave)
        self._facts: FIFOCache[int, Fact] = FIFOCache(_FACTS_KEPT, getsizeof=lambda _: 2000)
        self._to_acknowledge: list[str] = []
        self._has_changed, self._may_dispatch = asyncio.Event(), asyncio.Event()
        self._most_places = self._bus.connection.client.max_payload // _BYTES_OF_A_PLACE

    async def run(self) -> None:
        """Raises _Deposed."""
        async with contextlib.AsyncExitStack() as cleanup:
            # The event loop answers, and not the keeper, so that a replica whose loop is blocked is replaced.
            cleanup.callback(self._bus.presence.answer_pings(self._token, lambda: asyncio.sleep(0)).stop)
            await self._store(self._found.model_copy(update={"dispatcher": self._token}))
            await self._load()
            cleanup.push_async_callback(self._hand_over)
            cleanup.callback(self._holders.close)
            own = self._log.watch(matching(agent=self._agent), self._hear)
            own.on_reconnect = self._holders.look_at_all
            cleanup.callback(own.stop)
            cleanup.callback(self._log.watch(matching(kind=STOP, agent=ROOT), self._holders.hear).stop)
            async with asyncio.TaskGroup() as tasks:
                if self._contract.has_a_line:
                    await self._open_the_feed()
                    tasks.create_task(self._keep_reading())
                tasks.create_task(self._keep_dispatching())
                tasks.create_task(self._holders.keep_looking())
                tasks.create_task(self._keep_checkpoints())

    def _hear(self, notification: Notification) -> None:
        if notification.address.kind == TO:
            self._feed.expect(notification.seq)
        self._holders.hear(notification)
        if self._line.has_one_ready:  # The fact may show that a slot has become free.
            self._may_dispatch.set()

    # Joining the line.

    async def _load(self) -> None:
        """The places of a group have one key, so only one of their inputs has to be read."""
        found, unclaimed = self._found, set(self._found.unclaimed)
        is_alike = found.keyed_by == self._keyed_by
        groups = sorted(found.groups() if is_alike else ([seq] for group in found.groups() for seq in group))
        for start in range(0, len(groups), _READS_AT_ONCE):
            batch = groups[start : start + _READS_AT_ONCE]
            for group, first in zip(batch, await asyncio.gather(*map(self._first_of, batch)), strict=True):
                if first:
                    key, tenant = await self._keys_of(first)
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
        progress = await mail.progress()
        self._feed.follow(mail.patterns[0], progress.done_through if progress else 0)
        for consumer in served.consumers:
            start = functools.partial(served.start_of, consumer)
            await self._feed.pull(consumer, start, served.heartbeat, self._bus.stalls)

    async def _keep_reading(self) -> NoReturn:
        feed = self._feed
        while True:
            feed.expect((await self._log.stream.bounds())[1])
            with contextlib.suppress(TimeoutError):
                while True:
                    feed.has_news.clear()
                    while feed.late:
                        await self._take_in(feed.late.pop())
                    if not feed.is_behind:
                        await asyncio.wait_for(feed.has_news.wait(), _BETWEEN_IDLE_READS)
                    elif not await self._read():
                        await asyncio.sleep(_BETWEEN_IDLE_READS / 4)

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
        place = self._line.places.get(fact.seq)
        if place is None and (owes := await self._owes(fact)) is not False:
            if owes is None:
                return False
            if step := await step_begun_by(self._log, self._agent, fact):
                self._line.join(place := Place(fact.seq, *await self._keys_of(step), is_claimed=False))
                self._facts[fact.seq] = self._log.remember(fact).without_body()
        if reply := self._feed.replies.pop(fact.seq, None):
            self._to_acknowledge.append(reply)
            if place and not place.is_claimed:
                place.is_claimed = True
                self._holders.look_at(place)
        if place or reply:
            self._note_a_change()
        return True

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

    async def _keys_of(self, step: Step) -> tuple[Hashable | None, str]:
        paths = self._contract.ordered_by, self._contract.fair_by
        if not any(paths) or step.cause.event_type != self._contract.input.name or (step.call and step.call.flow):
            return None, ""
        try:
            values = await self._served.values_in(step.cause)
            key, tenant = (key_of(values, path) if path else None for path in paths)
        except Exception:  # The step will fail, and must then hold up the right value if its JSON names one.
            key, tenant = await self._keys_in_the_json(step.cause, paths)
        return await self._within_its_holder(key, step), tenant or ""

    async def _keys_in_the_json(self, cause: Fact, paths: tuple[str | None, ...]) -> list[str | None]:
        with contextlib.suppress(AgentError, InvalidEvent, ValueError, AttributeError, TypeError):
            values = jsontext.loads(await self._log.data(cause))
            keys = [key_of(values, path) if path else None for path in paths]
            return [None if key == key_of(None, "") else key for key in keys]
        return [None, None]

    async def _within_its_holder(self, key: Hashable | None, step: Step) -> Hashable | None:
        """A step that the holder of its key waits for would wait for ever, so such steps have a queue of their own."""
        request = step.cause.entry
        is_nested = isinstance(request, Request) and self._agent in request.callers.split(",")
        if not (is_nested or step.is_undoing or step.kind == "fallback"):
            return key
        if (first := self._line.first.get(key)) is None or (holder := await self._step_at(first.seq)) is None:
            return key
        if holder.run != step.run or holder.id == step.id:
            return key
        tree = await self._log.tree(step.run, self._runner.registry.catalog)
        whole = tree.find(self._agent, holder.id)
        is_awaited = whole and (whole.cancellation or any(other.id == step.id for other in whole.descendants))
        return await self._within_its_holder((key, first.seq), step) if is_awaited else key

    async def _step_at(self, seq: int) -> Step | None:
        fact = self._facts.get(seq) or await self._log.by_seq(seq)
        return await step_begun_by(self._log, self._agent, fact)

    # Leaving it.

    async def _keep_dispatching(self) -> NoReturn:
        room = 0
        while True:
            self._may_dispatch.clear()
            if not self._line.has_one_ready:
                await self._may_dispatch.wait()
            elif room > 0 or (room := await self._room()) > 0:
                taken = [
                    self._line.take() for _ in itertools.takewhile(lambda _: self._line.has_one_ready, range(room))
                ]
                room -= len(taken)
                await self._dispatch(taken)
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._may_dispatch.wait(), _LONGEST_WAIT_FOR_ROOM)

    async def _room(self) -> int:
        """Return how many steps may be dispatched. They then wait first come, first served, so fairness wants few."""
        window = self._served.concurrency if self._contract.fair_by else _WINDOW_WITHOUT_FAIRNESS
        if (limit := self._contract.rate_limit) and self._contract.fair_by:
            if (await pace_of(self._bus.table, self._agent).read()).wait(
                limit, self._log.now()
            ) > _LONGEST_WAIT_FOR_ROOM:
                return 0
            window = min(window, 1 + int(limit.calls / limit.per * _LONGEST_WAIT_FOR_ROOM))
        progress = await Consumer(self._log, self._agent, "dispatches").progress()
        return window - (progress.undelivered if progress else 0)

    async def _dispatch(self, places: list[Place]) -> None:
        missing = [place.seq for place in places if place.seq not in self._facts]
        fetched = dict(zip(missing, await asyncio.gather(*map(self._log.by_seq, missing)), strict=True))
        facts = [self._facts.pop(place.seq, None) or fetched.get(place.seq) for place in places]
        drafts: dict[Place, Fact] = {}
        for place, fact in zip(places, facts, strict=True):
            fact = fact or await self._log.by_seq(place.seq)
            if (step := await step_begun_by(self._log, self._agent, fact)) is None:
                self._leave(place)
                continue
            self._holders.add(place, step)
            if place.is_claimed and not step.journal:
                drafts[place] = draft_dispatch(step)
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
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_changed.wait(), _BETWEEN_IDLE_READS)
            if not self._has_changed.is_set():
                if (await self._bus.table.get(self._row.key)).revision != self._row.revision:
                    raise _Deposed
                continue
            cost = await self._checkpoint(self._token)
            if not (self._contract.has_a_line or self._line.places or self._has_changed.is_set()):
                raise _Deposed
            await asyncio.sleep(max(_BETWEEN_CHECKPOINTS, cost * 20))

    async def _checkpoint(self, dispatcher: str) -> float:
        began, listed = time.monotonic(), len(self._to_acknowledge)
        self._has_changed.clear()
        head = Checkpoint(dispatcher=dispatcher, through=self._feed.through, keyed_by=self._keyed_by)
        checkpoint = head.of(self._line, len(self._holders))
        cost = time.monotonic() - began
        await self._store(checkpoint)
        for reply in self._to_acknowledge[:listed]:
            self._bus.connection.acknowledge(reply, ACK)
        del self._to_acknowledge[:listed]
        return cost

    async def _store(self, checkpoint: Checkpoint) -> None:
        table, value = self._bus.table, checkpoint.to_bytes()
        if (row := await table.replace(self._row, value)) is None:
            # The write may have been stored, with only its acknowledgement lost.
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
        for reply in (*self._to_acknowledge, *self._feed.replies.values()):
            self._bus.connection.acknowledge(reply, b"-NAK")
