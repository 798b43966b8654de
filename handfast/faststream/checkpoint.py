"""A bridge keeps a checkpoint in the mesh, and makes its consumer again from there if the broker loses it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from pydantic import BaseModel, ValidationError

from handfast.bus.connection import NotPermitted
from handfast.bus.table import Row, Table
from handfast.coordinator.mesh import Mesh
from handfast.core.facts import digest

logger = logging.getLogger("handfast")

_BETWEEN_CHECKS = 1.0
_WAIT_FOR_THE_MESH = 3.0
"""The application's start and its stop each wait no longer than this for the mesh."""


class Checkpoint(BaseModel, frozen=True):
    floor: str
    """The broker has had an acknowledgement for every message up to and including this position."""
    origin: str
    """This changes when the same position may mean another message."""
    at: datetime | None = None
    """This is the broker's time when it reported the floor."""

    def repeats(self, other: Checkpoint | None) -> bool:
        return other is not None and (self.floor, self.origin) == (other.floor, other.origin)


class Reading(NamedTuple):
    checkpoint: Checkpoint | None
    """This is None while the broker cannot tell the floor."""
    is_provisional: bool


class Consumer(Protocol):
    """This is a bridge's durable position in a broker, such as a JetStream consumer or a Redis group.

    A consumer is provisional until it has been compared with the checkpoint. The broker stores that mark, so every
    replica sees it, also after a restart.
    """

    @property
    def name(self) -> str:
        """Return a name that is the same in every replica. The checkpoint's key is made from it."""

    async def read(self) -> Reading | None:
        """Return None if the consumer does not exist."""

    async def create(self) -> None:
        """Make a provisional consumer that begins where a new bridge does, unless the consumer exists."""

    async def confirm(self) -> None:
        """Remove the mark from a provisional consumer."""

    async def resume(self, checkpoint: Checkpoint) -> None:
        """Replace a missing or provisional consumer with one that begins after the checkpoint."""


class Keeper:
    """A keeper copies one consumer's floor to the mesh, and starts its subscribers once the consumer is in place."""

    def __init__(self, consumer: Consumer, connected: Callable[[], Awaitable[Mesh]]) -> None:
        self._consumer, self._connected = consumer, connected
        self._checkpoint: Checkpoint | None = None
        self._at_start: Checkpoint | None = None
        """This is where the consumer stood if the mesh was down at the start. The mesh's checkpoint outranks it."""
        self._revision = 0
        self._may_store, self._is_in_place, self._is_in_trouble = True, False, False
        self._waiting: list[Callable[[], Awaitable[None]]] = []
        self._watching: asyncio.Task[None] | None = None

    def attach(self, subscribers: list[Any]) -> None:
        """Start and stop with the subscribers. FastStream has no hook for that, so their methods are replaced."""
        for subscriber in subscribers:
            self._attach(subscriber)

    def _attach(self, subscriber: Any) -> None:
        start, stop = subscriber.start, subscriber.stop

        async def starting(_: Any) -> None:
            await self._start(start)

        async def stopping(_: Any) -> None:
            was_watching = await self._stop_watching()
            await stop()
            if was_watching and self._is_in_place:
                await self._check_briefly()

        override(subscriber, start=starting, stop=stopping)

    async def _start(self, start_subscriber: Callable[[], Awaitable[None]]) -> None:
        if not self._watching:
            self._is_in_place = False
            await self._check_briefly()
            if not self._is_in_place:
                await self._hold_messages()
            self._watching = asyncio.create_task(self._watch())
        if self._is_in_place:
            await start_subscriber()
        else:
            self._waiting.append(start_subscriber)

    async def _hold_messages(self) -> None:
        """Only the mesh knows whether this bridge has run before. Until it answers, a provisional consumer waits."""
        if not await self._consumer.read():
            await self._consumer.create()
        reading = await self._consumer.read()
        self._at_start = reading.checkpoint if reading else None

    async def _stop_watching(self) -> bool:
        watching, self._watching, self._waiting = self._watching, None, []
        if watching:
            watching.cancel()
            await asyncio.wait([watching], timeout=_WAIT_FOR_THE_MESH)
        return watching is not None

    async def _watch(self) -> None:
        # A client library may swallow the cancellation, so the loop also asks whether it is still wanted.
        while self._watching is asyncio.current_task():
            await asyncio.sleep(_BETWEEN_CHECKS)
            try:
                await self._check()
            except Exception as error:
                self._report(error)

    async def _check_briefly(self) -> None:
        try:
            async with asyncio.timeout(_WAIT_FOR_THE_MESH):
                await self._check()
        except Exception as error:
            self._report(error)

    async def _check(self) -> None:
        mesh = await self._connected()
        # The row is read before the broker is, so a slow replica cannot store a floor over a newer one.
        row = await self._load(mesh)
        reading = await self._put_in_place()
        self._is_in_place = True
        while self._waiting:
            await self._waiting[0]()
            del self._waiting[:1]
        if reading.checkpoint:
            self._checkpoint = reading.checkpoint
            await self._store(mesh.bus.table, row, reading.checkpoint)
        self._is_in_trouble = False

    async def _load(self, mesh: Mesh) -> Row:
        row = await mesh.bus.table.get(f"bridge.{mesh.settings.publisher}.{digest(self._consumer.name)}")
        if row.revision != self._revision:
            self._revision, self._checkpoint = row.revision, _parse(row) or self._checkpoint
        return row

    async def _put_in_place(self) -> Reading:
        reading = await self._consumer.read()
        if reading and not reading.is_provisional:
            return reading
        if checkpoint := self._checkpoint or (None if reading else self._at_start):
            await self._consumer.resume(checkpoint)
            logger.warning("the broker lost %s, so the bridge has made it again at its checkpoint", self._consumer.name)
        else:
            if not reading:
                await self._consumer.create()
            await self._consumer.confirm()
        if not (reading := await self._consumer.read()) or reading.is_provisional:
            raise RuntimeError("another replica is making it at the same time")
        return reading

    async def _store(self, table: Table, row: Row, checkpoint: Checkpoint) -> None:
        if not self._may_store or checkpoint.repeats(_parse(row)):
            return
        try:
            await table.replace(row, checkpoint.model_dump_json().encode())
        except NotPermitted:
            self._may_store = False
            logger.warning(
                "this NATS user may not store the checkpoint of %s. The bridge goes on, but it would skip messages if "
                "the broker lost that while the bridge is down. Generate the user's permissions again with "
                "`handfast admin permissions`, and restart the bridge.",
                self._consumer.name,
            )

    def _report(self, error: Exception) -> None:
        if not self._is_in_trouble:
            reason = str(error) or "there was no answer in time"
            logger.error("the bridge cannot check %s, and will try again: %s", self._consumer.name, reason)
        self._is_in_trouble = True


def override(instance: Any, **methods: Any) -> None:
    """Give one object other methods, even if its class has slots."""
    instance.__class__ = type(type(instance).__name__, (type(instance),), {"__slots__": (), **methods})


def _parse(row: Row) -> Checkpoint | None:
    with contextlib.suppress(ValidationError):
        return Checkpoint.model_validate_json(row.value)
    return None
