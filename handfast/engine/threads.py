"""Gives a conversation its turn in a thread, and reads and adds its exchanges. `core.threads` has the rules."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Self

from handfast.bus.client import Bus
from handfast.bus.log import Notification
from handfast.bus.table import Shared, Table
from handfast.contracts.declarations import spoken
from handfast.contracts.errors import LlmBadRequest, LlmLimit
from handfast.contracts.exceptions import BusError
from handfast.core.catalog import Catalog
from handfast.core.effects import Effect
from handfast.core.entries import EXCHANGE, QUEUED, Fact, Memo, Started
from handfast.core.facts import Address, digest, matching, parse_token
from handfast.core.step import Step
from handfast.core.threads import Author, Link, Place, Thread
from handfast.engine.slots import Slot
from handfast.llm.thread import Exchange, Forgotten

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 2.0
_LONGEST_LAG = 15.0

Store = Callable[[str, bytes, Memo], Awaitable[Fact]]
"""Stores a memo of the step under a key, unless one is stored, and returns the one that stands."""


def thread_at(table: Table, key: str) -> Shared[Thread]:
    return Shared(table, key, Thread)


class ThreadTurn:
    """One conversation's turn in a thread."""

    def __init__(self, bus: Bus, step: Step, key: str, author: Author, conversation: Effect, store: Store) -> None:
        self._bus, self._log, self._step, self._key, self._store = bus, bus.log, step, key, store
        self._row, self._state = thread_at(bus.table, key), Thread()
        self._was_read: list[Exchange] = []
        self._is_nested = bool(conversation.scope)
        self._place = Place(
            conversation=digest(conversation.id),
            identity=step.identity,
            author=author,
            run=step.run,
            agent=step.agent,
            token=step.token,
            since=max(step.last_seq, step.cause.seq),
        )

    @contextlib.asynccontextmanager
    async def taken(
        self, slot: Slot, catalog: Catalog, within: float, is_interrupted: Callable[[], bool]
    ) -> AsyncIterator[Self]:
        """Wait for the turn. An attempt that is interrupted keeps its place, for the one that takes the step up."""
        try:
            if await self._position():
                is_nested = await self._works_for_a_tool(catalog) or self._is_nested
                await self._store(f"\0queued {self._key}", json.dumps(self._key).encode(), Memo(topic=QUEUED))
                async with slot.away():
                    await self._wait(within if is_nested else None)
            yield self
        finally:
            self._was_read = []
            if not is_interrupted():
                with contextlib.suppress(BusError):  # The next in line finds out when the step has ended.
                    await asyncio.shield(self._row.change(lambda old: old.left_by(self._place)))

    async def _position(self) -> int:
        _, self._state = await self._row.change(lambda old: old.joined_by(self._place))
        return self._state.position_of(self._place) or 0

    async def _wait(self, limit: float | None) -> None:
        """Conversations whose tools ask in each other's threads would wait for ever, so those waits have a limit."""
        try:
            async with asyncio.timeout(limit):
                while position := await self._position():
                    await self._follow(self._state.line[position - 1], position)
        except TimeoutError:
            raise LlmLimit(
                f"a conversation inside a tool has waited {spoken(limit or 0)} for its thread, which may be waiting "
                "for this one. Give it another thread=, or increase within= in ctx.llm.ask"
            ) from None

    async def _follow(self, before: Place, position: int) -> None:
        """Wait until the one before in the line has left it. Its step stores a fact just before it does."""
        woken, longest = asyncio.Event(), _LONGEST_PAUSE * (1 + position / 10)
        own = (parse_token(before.token)[0], before.identity)
        pause = _SHORTEST_PAUSE if position < 3 else _LONGEST_PAUSE

        def hear(notification: Notification) -> None:
            if notification.address.step.startswith(own) and notification.address.verb != QUEUED:
                woken.set()

        listener = self._log.watch(matching(before.run, agent=before.agent), hear)
        try:
            while before in (await self._row.read()).line:
                if await self._has_gone(before):
                    await self._row.change(lambda old: old.left_by(before))
                    return
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(woken.wait(), pause)
                pause = _SHORTEST_PAUSE if woken.is_set() else min(pause * 4, longest)
                woken.clear()
        finally:
            listener.stop()

    async def _has_gone(self, place: Place) -> bool:
        journal = (await self._log.read(Address(place.run, "*", place.agent, place.token, "*"))).facts
        if place.is_given_up(journal):
            return True
        if (latest := await self._unless_pruned(lambda: self._log.at(place.run, place.since), place.since)) is None:
            return True
        goes_on = latest.is_undoing or (isinstance(latest.entry, Started) and latest.entry.may_finish)
        return not goes_on and await self._log.is_cancelled(place.run)

    async def _unless_pruned(self, read: Callable[[], Awaitable[Fact | None]], seq: int) -> Fact | None:
        """Read a fact that was stored. A node that is behind the others lacks it too, so that one is waited for.

        The wait has a limit, since a backup under load may hold a row that is newer than its log.
        """
        if fact := await read():
            return fact
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_LAG):
                while (await self._log.stream.bounds())[1] < seq:
                    await asyncio.sleep(_LONGEST_LAG / 100)
        return await read()

    async def _works_for_a_tool(self, catalog: Catalog) -> bool:
        """Return whether a tool has called this step. Raises LlmBadRequest if the tool is the thread's holder's."""
        if self._step.is_owed:
            return False
        holder, tree = self._state.line[0], await self._log.tree(self._step.run, catalog)
        tools = [step for step in tree.calls.values() if step.call and step.call.scope]
        callers = {
            tool.call.caller
            for tool in tools
            if tool.call and any(one.id == self._step.id for one in (tool, *tool.descendants))
        }
        if holder.run == self._step.run and parse_token(holder.token)[0] in callers:
            raise LlmBadRequest(
                f"the conversation of {catalog.name_of(holder.agent)} has this thread, and waits for this agent "
                "as a tool. Give this agent another thread=, or none"
            )
        return bool(callers)

    async def read(self) -> list[Exchange]:
        links = self._state.seen_by(self._place.author)
        found = await asyncio.gather(*map(self._exchange, links))
        if pruned := {link.seq for link, exchange in zip(links, found, strict=True) if exchange is None}:
            _, self._state = await self._row.change(lambda old: old.without(pruned))
        self._was_read = list(filter(None, found))
        return self._was_read

    async def refuse_if_forgotten(self) -> None:
        """Raise Forgotten if an exchange that this conversation has read has since left the log."""
        if not all(await asyncio.gather(*(self._log.at(one.run, one.seq) for one in self._was_read))):
            self._was_read = []
            raise Forgotten

    async def _exchange(self, link: Link) -> Exchange | None:
        fact = await self._unless_pruned(lambda: self._log.get(link.address, link.seq), link.seq)
        return Exchange(link.seq, link.address.run, json.loads(await self._log.data(fact))) if fact else None

    async def add(self, key: str, messages: bytes, *, in_place_of: Sequence[Exchange] = ()) -> None:
        self._log.check_size(len(messages))
        fact = await self._store(f"{key} exchange", messages, Memo(topic=EXCHANGE, thread=self._key))
        link = Link(address=fact.address, seq=fact.seq, author=None if in_place_of else self._place.author)

        def added(old: Thread) -> Thread:
            if in_place_of:
                return old.with_summary(link, {exchange.seq for exchange in in_place_of})
            return old.with_exchange(link).left_by(self._place)

        _, self._state = await self._row.change(added)

    async def attach(self, data: bytes) -> None:
        await self._bus.attachments.put(self._step.run, data)

    async def attachment(self, run: str, sha256: str) -> bytes:
        return await self._bus.attachments.get(run, sha256)
