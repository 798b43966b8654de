"""The log: every run's facts, in one stream that never drops a message. Facts are decoded here, as they leave it."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache
from pydantic import BaseModel, ValidationError

from handfast.bus.attachments import Attachments, Upload
from handfast.bus.blobs import Blobs
from handfast.bus.connection import Connection, Listener
from handfast.bus.gauge import RoomForSteps
from handfast.bus.recent import RecentFacts
from handfast.bus.scan import Scanner
from handfast.bus.stalls import Stalls
from handfast.bus.stream import Message, Stream, Write, timestamp
from handfast.bus.wire import Received, escape, from_block, header, to_block
from handfast.contracts.blobs import JsonWithBlobs, may_refer
from handfast.contracts.errors import Failure, ForeignMessage, InvalidInput
from handfast.contracts.exceptions import BusUnavailable, InvalidEvent, NotFound, StoreFull, TooLarge
from handfast.core import labels
from handfast.core.bodies import Closing
from handfast.core.catalog import Catalog
from handfast.core.encoding import stored
from handfast.core.entries import Decided, Fact, Stopped
from handfast.core.facts import ROOT, STOP, Address, matching
from handfast.core.run import RunTree
from handfast.core.summary import stored_size
from handfast.settings import MEGABYTE
from handfast.telemetry import traces

M = TypeVar("M", bound=BaseModel)

MOST_CONSUMERS = 200_000
"""An agent has four or five consumers, and a join a few more. The server's own default is 1,000 for a stream."""
_LONGEST_ATTRIBUTE = 4096
_READS_AT_ONCE = 64
_CACHE_BYTES = 24 * MEGABYTE
_CACHE_SECONDS = 60


class Snapshot(NamedTuple):
    facts: list[Fact]
    """The facts in the order in which they were stored."""
    now: float
    """The server's time when it listed them."""


class Notification(NamedTuple):
    """The server's announcement that it has stored a fact."""

    address: Address
    headers: str
    data: bytes | None = None
    """A log that release 0.2.0 created announces no bodies, until it is upgraded."""

    @property
    def seq(self) -> int:
        return int(header(self.headers, "Nats-Sequence") or 0)

    def fact(self) -> Fact:
        at = timestamp(header(self.headers, "Nats-Time-Stamp") or "")
        return stored(self.address, from_block(self.headers), self.data, self.seq, at)


class Written(NamedTuple):
    fact: Fact
    """The fact that stands in the log."""
    ours: bool


class Log:
    def __init__(self, connection: Connection, blobs: Blobs, stalls: Stalls) -> None:
        namespace = connection.settings.namespace
        self.connection, self._blobs = connection, blobs
        self.attachments = Attachments(connection, blobs)
        self.prefix, self._echo = f"{namespace}.run", f"{namespace}.stored"
        self._text = f"{namespace}.text"
        self._republish = {"src": f"{self.prefix}.>", "dest": f"{self._echo}.>"}
        self.stream = Stream(
            connection,
            f"{namespace}_log",
            subjects=[f"{self.prefix}.>"],
            spare_subject=f"{self.prefix}._scrub",
            max_consumers=MOST_CONSUMERS,
            republish=self._republish,
            allow_direct=True,
            allow_atomic=True,
        )
        self._scanner = Scanner(self.stream)
        self.now = self.stream.now
        self._seen = RecentFacts(_CACHE_BYTES, _CACHE_SECONDS)
        self._stashed: LRUCache[str, str] = LRUCache(_CACHE_BYTES // 4, getsizeof=len)
        """What this process has lately put in the object store, which it usually needs again at once."""
        self.on_pruning: list[Callable[[], None]] = [self._seen.clear]
        """Whoever caches facts must forget them when runs are pruned, since a new run may take an old one's id."""
        self._removed_through = 0
        """A fact up to this sequence that this process holds may since have been removed."""
        self._stalls, self._awake_since = stalls, time.monotonic()
        self._room = RoomForSteps(self.stream, blobs.stream)
        blobs.room_in_the_log, blobs.own_room = self._room, RoomForSteps(blobs.stream, self.stream)
        self.limit, self.limit_of_objects = self._room.limit, blobs.own_room.limit

    def hear_of_pruning(self) -> None:
        def heard(message: Received) -> None:
            self._forget(int(message.data) if message.data.isdigit() else self.stream.freshness.newest)

        self.connection.listen(f"{self._echo}._pruned", heard)
        self.connection.on_reconnect.append(lambda: self._forget(self.stream.freshness.newest))

    def _forget(self, through: int) -> None:
        self._removed_through = max(self._removed_through, through)
        for callback in self.on_pruning:
            callback()

    async def announce_removal(self, through: int) -> None:
        """Tell every process that facts up to this sequence are about to be removed or, with 0, that some have been."""
        self._forget(through)
        await self.connection.send(f"{self._echo}._pruned", b"%d" % through)
        await self.connection.flush()

    async def upgrade(self, *, keep_limit: bool = False) -> list[str]:
        """Give a log that an older release created today's settings, and return a sentence for each that has changed.

        Such a log has no limit of consumers of its own, so the server's default applies. The limit is raised as far
        as the account allows, unless `keep_limit` is set and an operator has chosen one.
        """
        before, changes = self.stream.stored_config, dict[str, Any]()
        if before["max_consumers"] < MOST_CONSUMERS and not (keep_limit and before["max_consumers"] > 0):
            changes["max_consumers"] = MOST_CONSUMERS
        if before.get("republish") != self._republish:
            changes["republish"] = self._republish
        changes |= {name: True for name in ("allow_direct", "allow_atomic") if not before.get(name)}
        after = (await self.stream.change(**changes))["config"] if changes else before
        said = {
            "max_consumers": f"The log now has room for {after['max_consumers']:,} consumers.",
            "republish": "The log now announces each fact with its data, which saves a read for each result.",
            "allow_direct": "The log can now be read in batches, which the index of runs does.",
            "allow_atomic": "The log can now be written in batches, which speeds up loops and emitted events.",
        }
        return [said[name] for name in changes if after.get(name) != before.get(name)]

    def check_size(self, size: int) -> None:
        limit = self.connection.settings.max_event_bytes
        if size > limit:
            raise TooLarge(
                f"the event is over the limit of {limit:,} bytes. "
                "Send a reference to the data instead, or raise HANDFAST_MAX_EVENT_BYTES."
            )

    # Writing.

    async def append(self, fact: Fact, after: int = 0, *, upload: Upload | None = None) -> Written:
        """Add a draft to its journal, if that still ends at sequence `after`. With 0, the journal must be empty.

        `upload` has the attachments of a run's first event, which are confirmed once its large data is stored.
        """
        size = await self._admit([fact])
        try:
            return await self._append(fact, after, upload)
        finally:
            self._room.release(size)

    async def _admit(self, facts: Sequence[Fact]) -> int:
        """Wait until drafts may be written, and return the room that is set aside for them."""
        size = sum(self._room_for(fact) for fact in facts)
        await self._room.take(size)
        try:
            await self._refuse_if_removed(facts)
        except BaseException:
            self._room.release(size)
            raise
        return size

    async def _refuse_if_removed(self, facts: Sequence[Fact]) -> None:
        if self._stalls.any_since(self._awake_since):  # A frozen process may have missed the announcement.
            self._awake_since = time.monotonic()
            self._removed_through = max(self._removed_through, self.stream.freshness.newest)
        for run, seq in {(one.address.run, one.follows) for one in facts if 0 < one.follows <= self._removed_through}:
            if not await self.at(run, seq):
                raise NotFound(f"run {run} has been pruned or erased.")

    def _room_for(self, fact: Fact) -> int:
        if fact.address.agent == ROOT or isinstance(fact.entry, Stopped | Decided) or fact.is_undoing:
            return 0
        data = 0 if self._is_too_large(fact) else len(fact.data or b"")
        return stored_size(data + sum(map(len, fact.attributes.values())))

    @contextlib.asynccontextmanager
    async def _admitted(self, facts: Sequence[Fact]) -> AsyncIterator[list[Write]]:
        size = await self._admit(facts)
        try:
            yield list(map(self._message, facts))
        finally:
            self._room.release(size)

    async def _append(self, fact: Fact, after: int, upload: Upload | None = None) -> Written:
        address, moved = fact.address, None
        # A run has one root, whether it was published or began with a call.
        journal = matching(address.run, agent=ROOT) if address.is_root else address.journal
        if self._is_too_large(fact):
            if standing := await self._first_after(journal, after):
                return Written(standing, False)
            if may_refer(fact.data or b""):
                fact.attributes["hasattachments"] = "true"
            is_urgent = not self._room_for(fact)
            fact.attributes["dataref"] = await self._blobs.put(address.run, fact.data or b"", is_urgent=is_urgent)
            moved, fact.data = fact.data, b""
        elif type(fact.data) is JsonWithBlobs:  # A fact is cached, and must not keep its attachments in memory.
            fact.data = bytes(fact.data)
        traces.stamp(address.run, fact.attributes)
        try:
            if upload:
                await upload.confirm()
            seq = await self.stream.write(
                address.subject(self.prefix),
                fact.data or b"",
                to_block(fact.attributes),
                guard=journal.subject(self.prefix),
                after=after,
            )
        except StoreFull:
            # An earlier try may have been stored, and only its acknowledgement lost.
            if moved and not (
                (found := await self._first_after(journal, after)) and found.attributes == fact.attributes
            ):
                fact.data = moved
                await self._blobs.discard(fact.attributes.pop("dataref"))
            raise
        if seq is not None:
            fact.seq, fact.at = seq, self.now()
            return Written(fact, True)
        if (standing := await self._first_after(journal, after)) is None:
            # A malformed message was written over one of the journal's facts, and is hidden behind that fact.
            if (last := await self.last(journal)) is None:
                raise NotFound(f"run {address.run} has been pruned or erased.")
            return await self._append(fact, last.seq) if last.is_malformed else Written(last, False)
        # The fact is ours if an earlier try was stored and only its acknowledgement was lost.
        # A loser's blob stays with the run, since erasing could not overwrite one that had been removed.
        return Written(standing, standing.attributes == fact.attributes)

    async def append_all(self, facts: Sequence[Fact]) -> None:
        """Store drafts that each begin a journal, unless they are stored. This is much quicker than one at a time."""
        async with self._admitted([fact for fact in facts if not self._is_too_large(fact)]) as messages:
            await asyncio.gather(self.stream.write_all(messages), *map(self.append, filter(self._is_too_large, facts)))

    async def try_to_begin(self, facts: Sequence[Fact]) -> Sequence[bool]:
        """Send small drafts that each begin a journal, once and in order. Return which are known to be stored."""
        try:
            await self._refuse_if_removed(facts)
        except NotFound:
            return [False] * len(facts)
        return await self.stream.try_all(list(map(self._message, facts)))

    async def append_in_order(self, facts: Iterable[Fact]) -> None:
        """Do as `append_all` does, and keep the order."""
        for is_too_large, group in itertools.groupby(facts, self._is_too_large):
            if is_too_large:
                for fact in group:
                    await self.append(fact)
            else:
                async with self._admitted(list(group)) as messages:
                    await self.stream.write_in_order(messages)

    def _message(self, fact: Fact) -> Write:
        address = fact.address
        traces.stamp(address.run, fact.attributes)
        guard = address.journal.subject(self.prefix)
        return address.subject(self.prefix), fact.data or b"", to_block(fact.attributes), guard

    def _is_too_large(self, fact: Fact) -> bool:
        return len(fact.data or b"") > self._blobs.largest_body

    async def _first_after(self, journal: Address, seq: int) -> Fact | None:
        # Searching from a sequence is quick if that is recent, and listing is quick if the journal is short.
        if seq and (found := await self.next(journal, seq)) and not found.is_malformed:
            return found
        return next((fact for fact in (await self.read(journal)).facts if fact.seq > seq), None)

    async def stash(self, run: str, name: str, value: str) -> dict[str, str]:
        """Return the attribute that carries a value of any length. A long one goes through the object store."""
        if self.fits_in_a_header(value):
            return {name: value}
        reference = await self._blobs.put(run, value.encode(errors="surrogatepass"))
        if len(value) <= self._stashed.maxsize:
            self._stashed[reference] = value
        return {f"{name}ref": reference}

    def fits_in_a_header(self, value: str) -> bool:
        return len(value) <= self.longest_attribute and len(escape(value)) <= self.longest_attribute

    @property
    def longest_attribute(self) -> int:
        return min(_LONGEST_ATTRIBUTE, self._blobs.largest_body // 8)

    # Reading facts.

    async def read(self, pattern: Address, known: Iterable[Fact] = ()) -> Snapshot:
        """Return all the facts of one run that match. Those that are `known` are not fetched again."""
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

    async def tree(self, run: str, catalog: Catalog) -> RunTree:
        """Read all of a run's facts, and return the steps that they make up."""
        return RunTree((await self.read(matching(run))).facts, catalog)

    async def addresses(self, pattern: Address) -> list[Address]:
        listing = await self.stream.list(pattern.subject(self.prefix))
        return list(filter(None, map(Address.parse, listing.subjects)))

    async def count(self, run: str) -> int:
        return (await self.stream.count(matching(run).subject(self.prefix))).subjects

    async def get(self, address: Address, seq: int = 0) -> Fact | None:
        """Return the fact at an address. Knowing its sequence makes that quicker."""
        if (fact := self._seen.get(address)) and seq in (0, fact.seq):
            return fact
        fact = await (self._fetch(seq=seq) if seq else self.last(address))
        if fact and fact.is_malformed and not seq:  # It had no guard, so it may cover a fact. The first one stands.
            fact = await self.next(address, 0)
        return self.remember(fact) if fact and fact.address == address else None

    async def at(self, run: str, seq: int) -> Fact | None:
        """Return the fact at a sequence, if it is this run's."""
        fact = await self._fetch(seq=seq) if seq else None
        return fact if fact and fact.address.run == run else None

    async def by_seq(self, seq: int) -> Fact | None:
        """Return a fact that is known to have been stored, or None if it has been pruned."""

        async def from_a_current_node() -> Fact | None:
            if (await self.stream.bounds())[1] < seq:
                raise BusUnavailable("the node that answers is behind the others")
            return await self._fetch(seq=seq)

        return await self._fetch(seq=seq) or await self.connection.retry(from_a_current_node)

    async def last(self, pattern: Address) -> Fact | None:
        return await self._fetch(last_by_subj=pattern.subject(self.prefix))

    async def next(self, pattern: Address, after: int) -> Fact | None:
        return await self._fetch(next_by_subj=pattern.subject(self.prefix), seq=after + 1)

    async def cause_of(self, fact: Fact) -> Fact | None:
        """Return the event or the request that a fact's step answers."""
        if not (seq := fact.cause_seq):
            return None
        address = fact.cause_address
        cause = await (self.get(address, seq) if address else self.at(fact.address.run, seq))
        return cause if cause and cause.event_id == fact.cause_id else None

    async def walk(self, pattern: Address, start: int = 1, end: int | None = None) -> AsyncGenerator[Fact]:
        async for message in self.stream.walk(pattern.subject(self.prefix), start, end):
            if fact := _decode(message):
                yield fact

    async def scan(self, start: int, end: int) -> AsyncGenerator[list[Fact]]:
        """Yield every fact from sequence `start` up to and including `end`, some hundreds at a time."""
        async for messages in self._scanner.batches(start, end):
            yield list(filter(None, map(_decode, messages)))

    async def runs_in(self, start: int, end: int) -> AsyncGenerator[tuple[int, str]]:
        """Yield the sequence and the run's token of each of those facts. This is much quicker than `scan`."""
        async for messages in self._scanner.batches(start, end):
            for message in messages:
                if len(tokens := message.subject.split(".")) == 2 + len(Address._fields):
                    yield message.seq, tokens[2]

    async def walk_back(self, pattern: Address, before: int | None = None) -> AsyncGenerator[Fact]:
        async for message in self.stream.walk_back(pattern.subject(self.prefix), before):
            if fact := _decode(message):
                yield fact

    async def is_cancelled(self, run: str) -> bool:
        return await self.cancellation(run) is not None

    async def cancellation(self, run: str) -> Fact | None:
        facts, _ = await self.read(matching(run, STOP, ROOT))
        return next((fact for fact in facts if isinstance(fact.entry, Stopped)), None)

    def remember(self, fact: Fact) -> Fact:
        if fact.data is not None and len(fact.data) <= self._blobs.largest_body and not fact.is_malformed:
            self._seen.add(fact)
        return fact

    async def _fetch(self, **request: str | int) -> Fact | None:
        return _decode(message) if (message := await self.stream.get(**request)) else None

    # Reading what a fact holds.

    async def data(self, fact: Fact) -> bytes:
        """Return a fact's whole data, whose Blobs read from the fact's run. Raises InvalidEvent if it is missing."""
        if fact.is_large:
            return self.attachments.of_run(fact.address.run, await self._blob(fact, "dataref"))
        whole = fact if fact.data is not None else await self.get(fact.address, fact.seq) or await self.by_seq(fact.seq)
        if whole is None or whole.data is None or whole.address != fact.address:
            raise InvalidEvent("it is not in the log")
        return self.attachments.of_run(fact.address.run, whole.data)

    async def body(self, fact: Fact, model: type[M]) -> M:
        """Return the data of one of handfast's own facts. Raises InvalidInput."""
        try:
            return model.model_validate_json(await self.data(fact))
        except (ValidationError, InvalidEvent):
            raise InvalidInput(f"the fact {fact.address.label} of {fact.address.agent} cannot be read") from None

    async def closing(self, fact: Fact) -> Closing:
        """Return the choice of inputs that a join's fact holds. Raises InvalidInput."""
        if not fact.choice:
            return await self.body(fact, Closing)
        try:
            return Closing.from_attribute(fact.choice)
        except ValueError:
            raise InvalidInput(f"the inputs that {fact.address.agent} chose cannot be read") from None

    async def failure(self, outcome: Fact) -> Failure:
        """Return why a step failed."""
        if outcome.is_malformed:
            return Failure.of(ForeignMessage())
        try:
            return await self.body(outcome, Failure)
        except InvalidInput as error:
            return Failure.of(error)

    async def _unstash(self, fact: Fact, name: str) -> str | None:
        if (reference := fact.attributes.get(f"{name}ref")) is not None:
            if reference.startswith(f"{fact.address.run}/") and reference in self._stashed:
                return self._stashed[reference]
            return (await self._blob(fact, f"{name}ref")).decode(errors="surrogatepass")
        return fact.attributes.get(name)

    async def run_id(self, fact: Fact) -> str:
        run_id = await self._unstash(fact, "correlationid")
        return fact.address.run if run_id is None else run_id

    async def metadata(self, fact: Fact) -> str:
        """Return the run's metadata as JSON."""
        return await self._unstash(fact, "metadata") or "{}"

    async def labels(self, root: Fact) -> dict[str, str]:
        return labels.from_text(await self._unstash(root, "labels"))

    async def emits(self, outcome: Fact) -> str:
        """Return the events that are stored with an outcome, as JSON."""
        return await self._unstash(outcome, "emits") or "[]"

    async def _blob(self, fact: Fact, attribute: str) -> bytes:
        name = fact.attributes[attribute]
        if not name.startswith(f"{fact.address.run}/"):
            raise InvalidEvent("it refers to data outside its own run")
        return await self._blobs.get(name)

    # Listening.

    def watch(self, pattern: Address, callback: Callable[[Notification], None]) -> Listener:
        """Hear of facts once they are stored. A notification can be missed, so read the log as well."""

        def heard(message: Received) -> None:
            if address := Address.parse(message.subject):
                notification = Notification(address, message.headers, message.data or None)
                self.stream.freshness.note_heard(notification.seq)
                callback(notification)

        return self.connection.listen(pattern.subject(self._echo), heard)

    async def stream_text(self, run: str, agent: str, step: str, text: str) -> None:
        """Pass on what a language model is saying to whoever is watching. It is not stored."""
        for start in range(0, len(text), piece := self._blobs.largest_body // 4):
            data = text[start : start + piece].encode(errors="replace")
            await self.connection.send(f"{self._text}.{run}.{agent}.{step}", data)

    def watch_text(self, run: str, callback: Callable[[str, str, str], None]) -> Listener:
        """The callback gets the agent, its step, and the text."""

        def heard(message: Received) -> None:
            *_, agent, step = message.subject.split(".")
            callback(agent, step, message.data.decode(errors="replace"))

        return self.connection.listen(f"{self._text}.{run}.*.*", heard)


def _decode(message: Message) -> Fact | None:
    address = Address.parse(message.subject)
    return address and stored(address, from_block(message.headers), message.data, message.seq, message.at)
