"""The fact log: every run's facts, in one stream that never drops a message."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import NamedTuple

from cachetools import TTLCache

from handfast.bus.blobs import Blobs
from handfast.bus.connection import Connection, Listener
from handfast.bus.stream import Message, Stream
from handfast.bus.wire import Received, escape, from_block, header, to_block
from handfast.contracts.exceptions import InvalidEvent, NotFound, TooLarge
from handfast.core.facts import ASK, OUT, ROOT, STOP, Address, Fact, matching
from handfast.settings import MEGABYTE
from handfast.telemetry import traces

_LONGEST_ATTRIBUTE = 4096
_READS_AT_ONCE = 32
_CACHE_BYTES = 24 * MEGABYTE
_CACHE_SECONDS = 60
_FACT_OVERHEAD = 3000


class Snapshot(NamedTuple):
    facts: list[Fact]
    """In the order in which they were stored."""
    now: float
    """The server's time when the snapshot was whole."""


class Notice(NamedTuple):
    address: Address
    headers: str

    @property
    def seq(self) -> int:
        return int(header(self.headers, "Nats-Sequence") or 0)


class Written(NamedTuple):
    fact: Fact
    """What stands in the log."""
    ours: bool


class Log:
    def __init__(self, connection: Connection, blobs: Blobs) -> None:
        namespace = connection.settings.namespace
        self._connection, self._blobs = connection, blobs
        self.prefix, self._echo = f"{namespace}.run", f"{namespace}.stored"
        self._text = f"{namespace}.text"
        self.stream = Stream(
            connection,
            f"{namespace}_log",
            subjects=[f"{self.prefix}.>"],
            deny_delete=True,
            republish={"src": f"{self.prefix}.>", "dest": f"{self._echo}.>", "headers_only": True},
        )
        # Facts never change, so one that was seen can be kept. That one is missing is never kept.
        self._seen: TTLCache[Address, Fact] = TTLCache(
            _CACHE_BYTES, _CACHE_SECONDS, getsizeof=lambda fact: _FACT_OVERHEAD + len(fact.data or b"")
        )
        self.on_pruning: list[Callable[[], None]] = [self._seen.clear]
        """Whoever keeps facts must forget them then, since a new run may take a pruned one's addresses."""

    async def hear_of_pruning(self) -> None:
        def forget(*_: object) -> None:
            for callback in self.on_pruning:
                callback()

        await self._connection.listen(f"{self._echo}._pruned", forget)
        self._connection.on_reconnect.append(forget)

    async def purge(self, **which: str | int) -> None:
        await self.stream.purge(**which)
        self._seen.clear()
        await self._connection.send(f"{self._echo}._pruned")

    def check_size(self, size: int) -> None:
        limit = self._connection.settings.max_event_bytes
        if size > limit:
            raise TooLarge(
                f"the event is over the limit of {limit:,} bytes. "
                "Send a reference to the data instead, or raise HANDFAST_MAX_EVENT_BYTES."
            )

    async def append(self, fact: Fact, after: int = 0) -> Written:
        """Add a draft to its step's journal, if that still ends at sequence `after` (0: if it is empty)."""
        address = fact.address
        if len(fact.data or b"") > self._blobs.largest_body:
            fact.attributes["dataref"] = await self._blobs.put(address.run, fact.data or b"")
            fact.data = b""
        traces.stamp(address.run, fact.attributes)
        # A run has one root, whether it was published or began with a call.
        journal = matching(address.run, agent=address.agent, step="*" if address.is_root else address.step)
        seq = await self.stream.write(
            address.subject(self.prefix),
            fact.data or b"",
            to_block(fact.attributes),
            guard=journal.subject(self.prefix),
            after=after,
        )
        if seq is not None:
            fact.seq, fact.at = seq, self.stream.now()
            return Written(fact, True)
        later = [found for found in (await self.read(journal)).facts if found.seq > after]
        if not later:  # A foreign message was written over one of its facts, and hides behind that one.
            message = await self.stream.get(last_by_subj=journal.subject(self.prefix))
            if message is None:
                raise NotFound(f"run {address.run} has been pruned.")
            if (last := self._decode(message)) and not last.is_foreign:
                return Written(last, False)
            return await self.append(fact, message.seq)
        standing = later[0]
        # It is ours if an earlier try was stored and only its answer was lost.
        ours = standing.attributes == fact.attributes
        if not ours and "dataref" in fact.attributes:
            await self._blobs.discard(fact.attributes["dataref"])
        return Written(standing, ours)

    async def read(self, pattern: Address, known: Iterable[Fact] = ()) -> Snapshot:
        """All the facts of one run that match. Those that are `known` are not fetched again."""
        listing = await self.stream.list(pattern.subject(self.prefix))
        have = {fact.address: fact for fact in known}
        facts, missing = [], []
        for address in filter(None, map(Address.parse, listing.subjects)):
            if fact := have.get(address) or self._seen.get(address):
                facts.append(fact)
            else:
                missing.append(address)
        for start in range(0, len(missing), _READS_AT_ONCE):
            facts += filter(None, await asyncio.gather(*map(self.get, missing[start : start + _READS_AT_ONCE])))
        return Snapshot(sorted(facts, key=lambda fact: fact.seq), listing.now)

    async def addresses(self, pattern: Address) -> list[Address]:
        listing = await self.stream.list(pattern.subject(self.prefix))
        return list(filter(None, map(Address.parse, listing.subjects)))

    async def get(self, address: Address, seq: int = 0) -> Fact | None:
        """The fact at an address. Knowing its sequence makes that quicker."""
        if fact := self._seen.get(address):
            return fact
        message = await (
            self.stream.get(seq=seq) if seq else self.stream.get(last_by_subj=address.subject(self.prefix))
        )
        fact = self._decode(message) if message else None
        if fact and fact.is_foreign and not seq:  # It was written with no guard, perhaps over a fact. The first stands.
            message = await self.stream.get(next_by_subj=address.subject(self.prefix), seq=1)
            fact = self._decode(message) if message else None
        return self.remember(fact) if fact and fact.address == address else None

    async def at(self, run: str, seq: int) -> Fact | None:
        """The fact at a sequence, if it is this run's."""
        message = await self.stream.get(seq=seq) if seq else None
        fact = self._decode(message) if message else None
        return fact if fact and fact.address.run == run else None

    async def cause_of(self, fact: Fact) -> Fact | None:
        """The event that a fact's step answers."""
        kind = ASK if (fact.cause or "").endswith("-i") else OUT
        agent, seq = fact.attributes.get("causationagent", ""), fact.number("causationseq")
        return (
            await self.get(Address(fact.address.run, kind, agent, fact.cause or "", fact.cause_type), seq)
            if seq
            else None
        )

    async def walk(self, pattern: Address, start: int = 1, end: int | None = None) -> AsyncGenerator[Fact]:
        async for message in self.stream.walk(pattern.subject(self.prefix), start, end):
            if fact := self._decode(message):
                yield fact

    async def walk_back(self, pattern: Address, before: int | None = None) -> AsyncGenerator[Fact]:
        async for message in self.stream.walk_back(pattern.subject(self.prefix), before):
            if fact := self._decode(message):
                yield fact

    async def is_cancelled(self, run: str) -> bool:
        return any(not fact.is_foreign for fact in (await self.read(matching(run, STOP, ROOT))).facts)

    async def count(self, run: str) -> int:
        return await self.stream.count(matching(run).subject(self.prefix))

    def remember(self, fact: Fact) -> Fact:
        if len(fact.data or b"") <= self._blobs.largest_body and not fact.is_foreign:
            self._seen[fact.address] = fact
        return fact

    async def data(self, fact: Fact) -> bytes:
        if "dataref" in fact.attributes:
            return await self._blob(fact, "dataref")
        whole = fact if fact.data is not None else await self.at(fact.address.run, fact.seq)
        if whole is None or whole.data is None or whole.address != fact.address:
            raise InvalidEvent("it is not in the log")
        return whole.data

    async def attribute(self, fact: Fact, name: str) -> str | None:
        """An attribute that was stored through `stash`."""
        if f"{name}ref" in fact.attributes:
            return (await self._blob(fact, f"{name}ref")).decode(errors="surrogatepass")
        return fact.attributes.get(name)

    async def stash(self, run: str, name: str, value: str) -> dict[str, str]:
        """The attribute that carries a value of any length: a long one goes through the object store."""
        longest = min(_LONGEST_ATTRIBUTE, self._blobs.largest_body // 8)
        if len(value) <= longest and len(escape(value)) <= longest:
            return {name: value}
        return {f"{name}ref": await self._blobs.put(run, value.encode(errors="surrogatepass"))}

    async def run_id(self, fact: Fact) -> str:
        run_id = await self.attribute(fact, "correlationid")
        return fact.address.run if run_id is None else run_id

    async def watch(self, pattern: Address, callback: Callable[[Notice], None]) -> Listener:
        """Hear of facts once they are stored. Some may be missed, so read the log as well."""

        def heard(message: Received) -> None:
            if address := Address.parse(message.subject):
                callback(Notice(address, message.headers))

        return await self._connection.listen(pattern.subject(self._echo), heard)

    async def stream_text(self, run: str, agent: str, step: str, text: str) -> None:
        """Pass on what a model is saying to whoever is watching. It is not stored."""
        for start in range(0, len(text), piece := self._blobs.largest_body // 4):
            data = text[start : start + piece].encode(errors="replace")
            await self._connection.send(f"{self._text}.{run}.{agent}.{step}", data)

    async def watch_text(self, run: str, callback: Callable[[str, str, str], None]) -> Listener:
        """The callback gets the agent, its step, and the text."""

        def heard(message: Received) -> None:
            *_, agent, step = message.subject.split(".")
            callback(agent, step, message.data.decode(errors="replace"))

        return await self._connection.listen(f"{self._text}.{run}.*.*", heard)

    async def _blob(self, fact: Fact, attribute: str) -> bytes:
        name = fact.attributes[attribute]
        if not name.startswith(f"{fact.address.run}/"):
            raise InvalidEvent("it refers to data outside its own run")
        return await self._blobs.get(name)

    @staticmethod
    def _decode(message: Message) -> Fact | None:
        address = Address.parse(message.subject)
        return address and Fact(address, from_block(message.headers), message.data, message.seq, message.at)
