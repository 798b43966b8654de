"""The pull loop: asks for as many facts as there are free slots, and starts each as it arrives."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import NamedTuple

from handfast.bus.connection import ACK, Listener
from handfast.bus.consumer import Consumer
from handfast.bus.heartbeat import Heartbeat
from handfast.bus.stalls import Stalls
from handfast.bus.wire import Received, from_block
from handfast.contracts.exceptions import BusError, HandfastError
from handfast.core.encoding import stored
from handfast.core.entries import Fact
from handfast.core.facts import Address

logger = logging.getLogger("handfast")

MOST_ASIDE = 2000
LARGEST_PULL = 128
_IN_A_ROW_WHEN_ALONE = 16
_PAUSE_AFTER_TROUBLE = 0.25
_PAUSE_WHILE_RETIRED = 2.0
_IDLE_PULLS_A_SECOND = 200
_LONGEST_DELAY = 86_400
"""A longer delay could overflow the server's nanoseconds. A timer that comes back early is only handed back again."""
_PULL_EXPIRED = "408"
_BATCH_TOO_LARGE = re.compile(r"NATS/1\.0 409 Exceeded MaxRequestBatch of ([1-9]\d*)")
_REFUSALS_WORTH_A_WARNING = 20


class Delivery(NamedTuple):
    fact: Fact
    again: bool
    """The server has delivered it before."""
    old: bool
    """It was stored before this loop last connected, so it may have been handled whatever the server says."""
    alone: bool
    """No other replica has taken anything from this consumer lately."""


class Arrival(NamedTuple):
    """A message that a consumer has just delivered, and that has not been decoded."""

    address: Address
    seq: int
    at: float
    alone: bool
    message: Received

    def fact(self) -> Fact:
        return stored(self.address, from_block(self.message.headers), self.message.data, self.seq, self.at)


class Later(NamedTuple):
    """A handler's answer if the fact is to be delivered again. With None instead, it is acknowledged."""

    delay: float
    rest: float = 0
    """How long to take nothing else from this consumer."""


_AT_ONCE = Later(0)
LET_GO = Later(-1)
"""Say nothing to the server: another replica holds the fact now, and an answer from here would be taken for its."""

Handler = Callable[[Delivery], Awaitable[Later | None]]
Shortcut = Callable[[Arrival], bool]
"""Sees a fact's first delivery before the handler does. If it returns True, the fact is acknowledged at once, and costs
no task, slot or lease."""


@dataclass(eq=False)
class Slots:
    """Bounds how many facts one or more pull loops ask for."""

    limit: int
    crowded: int = 0
    """So many of those that stand aside wait for memory. New work would only wait behind them."""
    busy: set[asyncio.Task[None]] = field(default_factory=set)
    aside: set[asyncio.Task[None]] = field(default_factory=set)
    """They hold their facts, and no slot, while they wait for others."""
    finishing: set[asyncio.Task[None]] = field(default_factory=set)
    """They have done their work, and wait only for the server to store it."""
    freed: asyncio.Event = field(default_factory=asyncio.Event)
    on_freed: Callable[[], None] | None = None

    @property
    def are_crowded(self) -> bool:
        return len(self.aside) >= MOST_ASIDE or self.crowded >= self.limit

    def release(self, task: asyncio.Task[None]) -> None:
        self.busy.discard(task)
        self.aside.discard(task)
        self.finishing.discard(task)
        self.freed.set()
        if self.on_freed:
            self.on_freed()

    async def finish(self, timeout: float) -> None:
        """Let the work in hand finish. What takes longer is stopped, and goes back to the server."""
        if in_hand := self.busy | self.aside | self.finishing:
            await asyncio.wait(in_hand, timeout=timeout)
        if unfinished := self.busy | self.aside | self.finishing:
            for task in unfinished:
                task.cancel()
            await asyncio.wait(unfinished, timeout=2)


_SLOTS: ContextVar[Slots] = ContextVar("slots")


def make_way() -> None:
    """Let the next fact be pulled while the server stores the current task's result, so that neither end is idle.

    With a limit of one, the next fact still waits until that result is stored.
    """
    slots, task = _SLOTS.get(), asyncio.current_task()
    if task in slots.busy and len(slots.finishing) < slots.limit - 1:
        slots.release(task)
        slots.finishing.add(task)


@contextlib.contextmanager
def stepping_aside(task: asyncio.Task[None] | None) -> Iterator[None]:
    """Let the pull loop that started a task take other work in its place."""
    slots = _SLOTS.get()
    assert task
    slots.release(task)
    slots.aside.add(task)
    try:
        yield
    finally:
        if task in slots.aside:
            slots.aside.remove(task)
            slots.busy.add(task)


@contextlib.contextmanager
def holding_back() -> Iterator[None]:
    """Count the current task among those that wait for memory, so that other replicas get the new work."""
    slots = _SLOTS.get()
    slots.crowded += 1
    try:
        yield
    finally:
        slots.crowded -= 1
        slots.freed.set()


def occupy(task: asyncio.Task[None]) -> None:
    """Have a task take up a slot of the current pull loop until it ends."""
    slots = _SLOTS.get()
    slots.busy.add(task)
    task.add_done_callback(slots.release)


@dataclass(slots=True)
class _Hold:
    """A delivered message that is not yet acknowledged."""

    reply: str
    lease: int


class Puller:
    """Pulls from one consumer. `start` is as for `Consumer.ensure`."""

    def __init__(
        self,
        consumer: Consumer,
        start: Callable[[], Awaitable[int | None]],
        slots: Slots,
        heartbeat: Heartbeat,
        stalls: Stalls,
        handler: Handler,
        shortcut: Shortcut | None = None,
    ) -> None:
        self._consumer, self._start, self._slots, self._heartbeat = consumer, start, slots, heartbeat
        self._stalls, self._handler, self._shortcut = stalls, handler, shortcut
        self._connection = consumer.log.stream.connection
        self._held: dict[int, _Hold] = {}
        self._credit = self._refusals = 0
        self._largest_batch = LARGEST_PULL
        self._spent = asyncio.Event()
        self._pulled_at = self._silent_at = 0.0
        self._rest_until = 0.0
        self._old_through = 0
        self._last_number = self._in_a_row = 0
        self._must_attach = True
        self._inbox: Listener | None = None
        self._task: asyncio.Task[None] | None = None
        self._stopping = False
        self._loop, self._context = asyncio.get_running_loop(), copy_context()
        self._context.run(_SLOTS.set, slots)

    async def start(self) -> None:
        await self._attach()
        self._heartbeat.pull_loops += 1
        self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        """Ask for no more. The work in hand goes on."""
        self._stopping = True
        if self._task:
            self._heartbeat.pull_loops -= 1
            self._task.cancel()
        if self._inbox:
            await self._inbox.drain()

    async def _run(self) -> None:
        # Only new work is held back for the ones that stand aside: they may be waiting for what the other loops bring.
        new_work = self._consumer.purpose in ("input", "dispatches")
        while not self._stopping:
            try:
                if self._must_attach:
                    await asyncio.sleep(_PAUSE_AFTER_TROUBLE)
                    await self._attach()
                if (rest := self._rest_until - time.monotonic()) > 0:
                    await asyncio.sleep(rest)
                while len(self._slots.busy) >= self._slots.limit or (new_work and self._slots.are_crowded):
                    self._slots.freed.clear()
                    await self._slots.freed.wait()
                if not self._must_attach:
                    await self._pull(min(self._slots.limit - len(self._slots.busy), self._largest_batch))
            except BusError as error:
                logger.error("%s cannot take work: %s", self._consumer.name, error)
                await asyncio.sleep(self._connection.settings.ack_wait)

    async def _attach(self) -> None:
        """Start from a new inbox, so that nothing that answers an abandoned pull is taken for fresh."""
        if self._inbox:
            self._inbox.stop()
        if not await self._consumer.ensure(self._start):
            self._rest_until = time.monotonic() + _PAUSE_WHILE_RETIRED
            return
        self._largest_batch = min(self._consumer.largest_batch or LARGEST_PULL, LARGEST_PULL)
        _, self._old_through = await self._consumer.log.stream.bounds()
        self._inbox = self._connection.listen(self._connection.new_inbox(), self._arrived)
        self._inbox.on_reconnect = self._start_over
        self._must_attach = False

    async def _pull(self, batch: int) -> None:
        assert self._inbox
        ack_wait = self._connection.settings.ack_wait
        # A pull that is lost shows only when it fails to expire, so pulls are short unless there are very many.
        expires = max(min(2.0, ack_wait * 0.3), self._heartbeat.pull_loops / _IDLE_PULLS_A_SECOND)
        expires = min(expires, self._consumer.longest_pull or expires)
        self._credit, self._pulled_at = batch, time.monotonic()
        self._silent_at = self._pulled_at + expires + ack_wait * 0.4
        self._spent.clear()
        request = b'{"batch":%d,"expires":%d}' % (batch, expires * 1e9)
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._consumer.path}"
        self._connection.client.post(subject, self._inbox.subject, "", request)
        silence = self._loop.call_later(self._silent_at - self._pulled_at, self._start_over)
        try:
            await self._spent.wait()
        finally:
            silence.cancel()

    def _start_over(self) -> None:
        self._must_attach = True
        self._spent.set()

    def _arrived(self, message: Received) -> None:
        if not message.reply:
            self._ended(message)
            return
        now, self._refusals = time.monotonic(), 0
        is_old = now - self._pulled_at > self._connection.settings.ack_wait * 0.7
        if now > self._silent_at or (is_old and self._stalls.any_since(self._pulled_at)):
            # This process was frozen or blocked, and the server may since have given the fact to another replica.
            self._start_over()
            return
        self._credit -= 1
        if self._credit <= 0:
            self._spent.set()
        tokens = message.reply.split(".")
        deliveries, seq, number, nanoseconds = map(int, tokens[4:8] if len(tokens) == 9 else tokens[6:10])
        self._in_a_row = self._in_a_row + 1 if number == self._last_number + 1 else 0
        self._last_number = number
        self._consumer.log.stream.freshness.note_heard(seq)
        address = Address.parse(message.subject)
        assert address, "the consumer's filter has the shape of an address"
        is_alone = self._in_a_row >= _IN_A_ROW_WHEN_ALONE
        self.deliver(Arrival(address, seq, nanoseconds / 1e9, is_alone, message), deliveries, seq <= self._old_through)

    def _ended(self, message: Received) -> None:
        """Take in the status with which the server has ended a pull."""
        self._spent.set()
        if message.status == _PULL_EXPIRED:
            self._refusals = 0
        elif (limit := _BATCH_TOO_LARGE.match(message.headers)) and int(limit[1]) < self._largest_batch:
            self._largest_batch = int(limit[1])
        else:
            self._must_attach = True  # That also reads the consumer's limits again.
            self._refusals += 1
            if self._refusals % _REFUSALS_WORTH_A_WARNING == 0:
                said = message.headers.partition("\r")[0].removeprefix("NATS/1.0 ")
                logger.warning(
                    "%s cannot take work, because the server refuses its pulls: %s", self._consumer.name, said
                )

    def holds(self, seq: int) -> bool:
        return seq in self._held

    def deliver(self, arrival: Arrival, deliveries: int, is_old: bool) -> None:
        """Give a delivery to the handler, under a lease. It may be one that another loop has pulled."""
        seq, message = arrival.seq, arrival.message
        if hold := self._held.get(seq):
            self._heartbeat.release(hold.lease)
            hold.reply, hold.lease = message.reply, self._heartbeat.hold(message.reply)
            return
        if self._shortcut and deliveries == 1 and not self._stopping and self._shortcut(arrival):
            self._connection.acknowledge(message.reply, ACK)
            return
        hold = self._held[seq] = _Hold(message.reply, self._heartbeat.hold(message.reply))
        delivery = Delivery(arrival.fact(), deliveries > 1, is_old, arrival.alone)
        self._slots.busy.add(self._loop.create_task(self._handle(delivery, hold), context=self._context.copy()))

    async def _handle(self, delivery: Delivery, hold: _Hold) -> None:
        later: Later | None = _AT_ONCE
        task = asyncio.current_task()
        assert task
        try:
            if not self._stopping:
                later = await self._handler(delivery)
        except Exception as error:
            later = Later(self._connection.settings.ack_wait)
            where = (self._consumer.name, delivery.fact.address.run, error)
            logger.error("%s will try run %s again: %s", *where, exc_info=not isinstance(error, HandfastError))
        finally:
            self._heartbeat.release(hold.lease)
            del self._held[delivery.fact.seq]
            self._slots.release(task)
            if later and later.rest:
                self._rest_until = time.monotonic() + later.rest
            if later is not LET_GO:
                self._connection.acknowledge(hold.reply, ACK if later is None else _nak(later.delay))


def _nak(delay: float) -> bytes:
    return b'-NAK {"delay":%d}' % (min(delay, _LONGEST_DELAY) * 1e9) if delay > 0 else b"-NAK"
