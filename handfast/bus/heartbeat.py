"""A thread that tells the server that this process is alive and still at work on what it holds.

It has a connection of its own, so that a handler that blocks the event loop does not lose its message.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
import time
import uuid
from concurrent.futures import Future
from dataclasses import dataclass

from handfast.bus.connection import Connection
from handfast.bus.presence import NEW_PROCESS, Presence, Replica
from handfast.contracts.exceptions import BusError
from handfast.settings import Settings

logger = logging.getLogger("handfast")

_ANNOUNCEMENTS_A_SECOND = 500
_LONGEST_SILENCE = 4.0


@dataclass(eq=False)
class Hold:
    """A delivered message that is not yet acknowledged."""

    reply: str
    patience: float | None
    """How long the event loop may stay blocked before the message is left to another replica."""
    since: float


class Heartbeat:
    def __init__(self, settings: Settings) -> None:
        self.process = NEW_PROCESS + uuid.uuid4().hex[:16]
        self.pull_loops = 0
        self.holds: set[Hold] = set()
        self.replicas: list[Replica] = []
        self._settings = settings
        self._interval = min(1.0, settings.ack_wait / 5)
        self._loop_ran, self._stall_ended = time.monotonic(), 0.0
        self._started: Future[None] = Future()
        self._stopped: Future[None] = Future()
        self._stop: Future[None] = Future()

    async def start(self) -> None:
        watched = asyncio.get_running_loop()
        thread = threading.Thread(target=lambda: asyncio.run(self._run(watched)), name="heartbeat", daemon=True)
        thread.start()
        await asyncio.shield(asyncio.wrap_future(self._started))

    async def stop(self) -> None:
        self._stop.set_result(None)
        await asyncio.wrap_future(self._stopped)

    async def _run(self, watched: asyncio.AbstractEventLoop) -> None:
        connection = Connection(self._settings)
        beating = asyncio.create_task(self._beat(connection, watched))
        try:
            await asyncio.wrap_future(self._stop)
            beating.cancel()
            await connection.close()
        finally:
            self._stopped.set_result(None)

    async def _beat(self, connection: Connection, watched: asyncio.AbstractEventLoop) -> None:
        presence = Presence(connection)
        try:
            await connection.retry(connection.open)
            presence.answer_pings(self.process)
        except Exception as error:
            self._started.set_exception(error)
            return
        await asyncio.gather(
            self._keep_announcing(connection, presence),
            self._keep_renewing(connection, watched),
            presence.keep_checking_the_node(self.replicas),
        )

    async def _keep_announcing(self, connection: Connection, presence: Presence) -> None:
        epoch = None
        while True:
            with contextlib.suppress(BusError):
                if epoch != connection.epoch:
                    await presence.stream.ensure()  # It is kept in memory, so a restart of the server removes it.
                    epoch = connection.epoch
                for replica in self.replicas:
                    await presence.announce(replica)
            if not self._started.done():
                self._started.set_result(None)
            await asyncio.sleep(
                min(max(self._interval, len(self.replicas) / _ANNOUNCEMENTS_A_SECOND), _LONGEST_SILENCE)
            )

    async def _keep_renewing(self, connection: Connection, watched: asyncio.AbstractEventLoop) -> None:
        while True:
            if connection.client.is_connected:
                await self._renew(connection)
            with contextlib.suppress(RuntimeError):  # The watched loop has closed.
                watched.call_soon_threadsafe(self._note_that_loop_ran)
            await asyncio.sleep(self._interval)

    async def _renew(self, connection: Connection) -> None:
        now = time.monotonic()
        blocked = now - self._loop_ran
        if 0 <= blocked - self._settings.ack_wait < self._interval:
            logger.warning("an async handler is blocking the event loop. Make it a plain def, or await what it calls.")
        for hold in self.holds.copy():
            given_up = hold.patience is not None and blocked > hold.patience + self._settings.ack_wait
            if now - hold.since > self._interval / 2 and not given_up:
                await connection.send(hold.reply, b"+WPI")

    def stalled_since(self, moment: float) -> bool:
        """Return whether the event loop has stood still for half a lease, as in a frozen process, since that moment."""
        return self._stall_ended > moment or time.monotonic() - self._loop_ran > self._settings.ack_wait / 2

    def _note_that_loop_ran(self) -> None:
        now = time.monotonic()
        if self.stalled_since(now):
            self._stall_ended = now
        self._loop_ran = now
