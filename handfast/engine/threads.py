"""Gives a conversation its turn in a thread, and reads and adds its exchanges. `core.threads` has the rules."""

from __future__ import annotations

import asyncio
import contextlib
import json
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Self

from pydantic import ValidationError

from handfast.bus.client import Bus
from handfast.bus.table import Shared, Table
from handfast.contracts.errors import LlmBadRequest
from handfast.contracts.exceptions import BusError, StoreFull
from handfast.core.catalog import Catalog
from handfast.core.entries import EXCHANGE, QUEUED, Fact, Memo
from handfast.core.facts import Address, matching, parse_token
from handfast.core.step import Step
from handfast.core.threads import THREADS, Author, Link, Place, Thread
from handfast.engine.slots import Slot
from handfast.llm.thread import Exchange

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 2.0

Store = Callable[[str, bytes, Memo], Awaitable[Fact]]
"""Stores a memo of the step under a key, unless one is stored, and returns the one that stands."""


def thread_at(table: Table, key: str) -> Shared[Thread]:
    return Shared(table, key, Thread)


async def forget_threads_before(table: Table, seq: int) -> None:
    """Remove the rows of the threads whose facts have all been pruned."""
    async for row in table.rows(f"{THREADS}.*.*"):
        with contextlib.suppress(ValidationError, StoreFull):
            if Thread.model_validate_json(row.value).last_seq < seq:
                await table.replace(row, b"")


class ThreadTurn:
    """One conversation's turn in a thread."""

    def __init__(self, bus: Bus, step: Step, key: str, author: Author, store: Store) -> None:
        self._bus, self._log, self._step, self._key, self._store = bus, bus.log, step, key, store
        self._row, self._state = thread_at(bus.table, key), Thread()
        self._place = Place(
            id=uuid.uuid4().hex[:12],
            author=author,
            run=step.run,
            agent=step.agent,
            token=step.token,
            since=max(step.last_seq, step.cause.seq),
        )

    @contextlib.asynccontextmanager
    async def taken(self, slot: Slot, catalog: Catalog, is_interrupted: Callable[[], bool]) -> AsyncIterator[Self]:
        """Wait for the turn. An attempt that is interrupted keeps its place, for the one that takes the step up."""
        try:
            if await self._position():
                await self._refuse_to_wait_for_a_caller(catalog)
                await self._store(f"\0queued {self._key}", json.dumps(self._key).encode(), Memo(topic=QUEUED))
                async with slot.away():
                    await self._wait()
            yield self
        finally:
            if not is_interrupted():
                with contextlib.suppress(BusError):  # The next in line finds out when the step has ended.
                    await asyncio.shield(self._row.change(lambda old: old.left_by(self._place)))

    async def _position(self) -> int:
        _, self._state = await self._row.change(lambda old: old.joined_by(self._place))
        return self._state.position_of(self._place) or 0

    async def _wait(self) -> None:
        while position := await self._position():
            await self._follow(self._state.line[position - 1])

    async def _follow(self, before: Place) -> None:
        """Wait until the one before in the line has left it. Its step stores a fact just before it does."""
        woken, pause = asyncio.Event(), _SHORTEST_PAUSE
        listener = self._log.watch(matching(before.run, agent=before.agent), lambda _: woken.set())
        try:
            while before in (await self._row.read()).line:
                if await self._has_gone(before):
                    await self._row.change(lambda old: old.left_by(before))
                    return
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(woken.wait(), pause)
                pause = _SHORTEST_PAUSE if woken.is_set() else min(pause * 4, _LONGEST_PAUSE)
                woken.clear()
        finally:
            listener.stop()

    async def _has_gone(self, place: Place) -> bool:
        journal = (await self._log.read(Address(place.run, "*", place.agent, place.token, "*"))).facts
        if place.is_given_up(journal) or await self._log.is_cancelled(place.run):
            return True
        return await self._log.at(place.run, place.since) is None  # Its run has been pruned.

    async def _refuse_to_wait_for_a_caller(self, catalog: Catalog) -> None:
        """A conversation that has called this step as a tool waits for it, so neither could ever go on."""
        holder = self._state.line[0]
        if holder.run != self._step.run or self._step.is_owed:
            return
        tree = await self._log.tree(holder.run, catalog)
        for step in (step for step in tree.all_steps if step.id == parse_token(holder.token)[0]):
            tools = [child for child in step.children if child.call and child.call.scope]
            if any(one.id == self._step.id for tool in tools for one in (tool, *tool.descendants)):
                raise LlmBadRequest(
                    f"the conversation of {catalog.name_of(holder.agent)} has this thread, and waits for this agent "
                    "as a tool. Give this agent another thread=, or none"
                )

    async def read(self) -> list[Exchange]:
        links = self._state.seen_by(self._place.author)
        found = await asyncio.gather(*map(self._exchange, links))
        if pruned := {link.seq for link, exchange in zip(links, found, strict=True) if exchange is None}:
            _, self._state = await self._row.change(lambda old: old.without(pruned))
        return list(filter(None, found))

    async def _exchange(self, link: Link) -> Exchange | None:
        fact = await self._log.at(link.run, link.seq)
        return Exchange(link.seq, link.run, json.loads(await self._log.data(fact))) if fact else None

    async def add(self, key: str, messages: bytes, *, in_place_of: Sequence[Exchange] = ()) -> None:
        self._log.check_size(len(messages))
        fact = await self._store(f"{key} exchange", messages, Memo(topic=EXCHANGE))
        link = Link(run=self._step.run, seq=fact.seq, author=None if in_place_of else self._place.author)

        def added(old: Thread) -> Thread:
            if in_place_of:
                return old.with_summary(link, {exchange.seq for exchange in in_place_of})
            return old.with_exchange(link).left_by(self._place)

        _, self._state = await self._row.change(added)

    async def attach(self, data: bytes) -> None:
        await self._bus.attachments.put(self._step.run, data)

    async def attachment(self, run: str, sha256: str) -> bytes:
        return await self._bus.attachments.get(run, sha256)
