"""The keeper is a child process that tells the server that its parent is alive, and at work on what it holds.

A thread could not do that while a handler holds the GIL. The keeper speaks only while its parent exists and is not
stopped, so a killed or frozen process still loses its steps. One keeper serves all the services in a process.
`handfast.bus.heartbeat` starts it, and the two exchange lines of JSON over its standard input and output.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import sys
from typing import Any

import psutil

from handfast.bus.connection import Connection
from handfast.bus.leases import read_rows
from handfast.bus.presence import Presence, Replica
from handfast.contracts.exceptions import BusError
from handfast.settings import Settings

_ANNOUNCEMENTS_A_SECOND = 500
_LONGEST_SILENCE = 4.0
_BETWEEN_LOOKS = 0.05
_LONGEST_ORDER = 2**26


class Parent:
    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)

    async def running(self) -> None:
        """Wait while the parent is stopped, and end this process if the parent is gone."""
        while True:
            try:
                status = self._process.status() if os.getppid() == self._process.pid else None
            except psutil.NoSuchProcess:
                status = None
            if status in (None, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
                os._exit(0)
            if status not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                return
            await asyncio.sleep(_BETWEEN_LOOKS)


class KeptService:
    """This class announces one service's replicas and renews its leases, on a connection of its own."""

    def __init__(self, order: dict[str, Any], parent: Parent, table: int) -> None:
        self._order, self._parent, self._table, self._id = order, parent, table, order["service"]
        self.replicas = [Replica(*replica) for replica in order["replicas"]]

    async def run(self) -> None:
        """Tell the parent once the replicas are announced, and once this has ended."""
        problem = None
        try:
            self._connection = connection = Connection(Settings.model_validate(self._order["settings"]))
            self._presence, self._interval = Presence(connection), min(1.0, connection.settings.ack_wait / 5)
            async with contextlib.AsyncExitStack() as cleanup:
                cleanup.push_async_callback(connection.close)
                await connection.retry(connection.open)
                self._presence.answer_pings(self._id, self._parent.running)
                await asyncio.gather(
                    self._announce(), self._renew(), self._presence.keep_checking_the_node(self.replicas)
                )
        except Exception as error:
            problem = str(error) or repr(error)
        finally:
            _say({"service": self._id, "ended": True, "problem": problem})

    async def _announce(self) -> None:
        connection, epoch, is_first = self._connection, None, True
        while True:
            await self._parent.running()
            with contextlib.suppress(BusError):
                if epoch != connection.epoch:
                    await self._presence.stream.ensure()  # It is kept in memory, so a restart of the server removes it.
                    epoch = connection.epoch
                for replica in self.replicas:
                    await self._presence.announce(replica)
            if is_first:
                await connection.flush()
                _say({"service": self._id})
                is_first = False
            pause = max(self._interval, len(self.replicas) / _ANNOUNCEMENTS_A_SECOND)
            await asyncio.sleep(min(pause, _LONGEST_SILENCE))

    async def _renew(self) -> None:
        """Look twice in each interval, and renew a lease at every second look once it has been seen before."""
        prefix, looks = f"{self._id} ".encode(), dict[bytes, int]()
        while True:
            await self._parent.running()
            looks = {row: looks.get(row, 0) + 1 for row in read_rows(self._table) if row.startswith(prefix)}
            for row, count in looks.items():
                if count % 2 == 0 and self._connection.client.is_connected:
                    await self._connection.send(row.removeprefix(prefix).decode(), b"+WPI")
            await asyncio.sleep(self._interval / 2)


class _ToTheParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say({"level": record.levelno, "log": record.getMessage()})


def _say(message: dict[str, Any]) -> None:
    try:
        print(json.dumps(message), flush=True)
    except OSError:
        os._exit(0)


async def _obey(parent: Parent, table: int) -> None:
    orders, kept = asyncio.StreamReader(_LONGEST_ORDER), dict[str, tuple[KeptService, asyncio.Task[None]]]()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
    async for line in orders:
        name = (order := json.loads(line))["service"]
        if "settings" not in order:
            if name not in kept or not kept.pop(name)[1].cancel():
                _say({"service": name, "ended": True, "problem": None})
        elif name in kept:
            kept[name][0].replicas[:] = (Replica(*replica) for replica in order["replicas"])
        else:
            service = KeptService(order, parent, table)
            kept[name] = service, asyncio.create_task(service.run())
            await asyncio.sleep(0)  # A task that is cancelled before it has begun would not say that it has ended.
    os._exit(0)


def main(parent: int, table: int) -> None:
    logging.getLogger("handfast").addHandler(_ToTheParent())
    with contextlib.suppress(psutil.NoSuchProcess):  # The parent may have ended while this process was starting.
        asyncio.run(_obey(Parent(parent), table))
