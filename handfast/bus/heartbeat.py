"""A service's heartbeat: it has the process's keeper announce the service's replicas and renew its leases."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import IO, Any

from handfast.bus.leases import LeaseTable
from handfast.bus.presence import NEW_PROCESS, Replica
from handfast.contracts.exceptions import BusError
from handfast.settings import Settings

logger = logging.getLogger("handfast")

# The keeper must outlive a signal to the whole service, which then drains. It needs no aiohttp, which nats-py would
# import for WebSockets, and which takes a third of its time to start.
_PROGRAM = """\
import json, signal, sys
for name in ("SIGINT", "SIGTERM", "SIGHUP"):
    signal.signal(getattr(signal, name), signal.SIG_IGN)
sys.path[:], sys.modules["aiohttp"] = json.loads(sys.argv[3]), None
from handfast.bus.keeper import main
main(int(sys.argv[1]), int(sys.argv[2]))
"""
_SHORTEST_LIFE = 1.0
_TIME_TO_STOP = 5.0
_BETWEEN_LOOKS = 0.1


class Heartbeat:
    def __init__(self, settings: Settings) -> None:
        self.process = NEW_PROCESS + uuid.uuid4().hex[:16]
        self.pull_loops = 0
        self.replicas: list[Replica] = []
        self.started: Future[None] = Future()
        self.ended: Future[str | None] = Future()
        """Its result says what went wrong, unless the heartbeat was stopped."""
        self._settings = settings

    def prepare(self) -> None:
        """Start the keeper unless it runs, so that it is ready by the time that the service has connected."""
        self._keeper = _Keeper.of_this_process()
        self.release = self._keeper.table.remove

    async def start(self) -> None:
        self._announce(self.replicas)
        await asyncio.shield(asyncio.wrap_future(self.started))

    async def stop(self, is_at_work: Callable[[], bool]) -> None:
        """Stop announcing the replicas. The process goes on answering pings for as long as it `is_at_work`.

        Other replicas keep away from the step of a thread that runs on only while they get those answers. Nothing here
        waits for such a thread, since it may never return.
        """
        if is_at_work() and not self.ended.done():
            self._announce([])
            threading.Thread(target=self._stop_after, args=[is_at_work], name="heartbeat", daemon=True).start()
            return
        self._keeper.let_go(self)
        await asyncio.wait([asyncio.shield(asyncio.wrap_future(self.ended))], timeout=_TIME_TO_STOP)

    def _stop_after(self, is_at_work: Callable[[], bool]) -> None:
        while is_at_work():
            time.sleep(_BETWEEN_LOOKS)
        self._keeper.let_go(self)

    def _announce(self, replicas: list[Replica]) -> None:
        self._keeper.keep(self, {"settings": self._settings.with_secrets(), "replicas": replicas})

    def hold(self, reply: str) -> int:
        """Have the lease of a delivery renewed, until `release` is given what this returns."""
        return self._keeper.table.add(f"{self.process} {reply}\n".encode())

    def hear(self, message: dict[str, Any]) -> None:
        problem = message.get("problem")
        if not self.started.done():
            if "ended" in message:
                self.started.set_exception(BusError(problem or "the service was stopped"))
            else:
                self.started.set_result(None)
        if "ended" in message and not self.ended.done():
            self.ended.set_result(problem)


class _Keeper:
    """This is the parent's end of the keeper. A thread reads what it says, and starts it again if it is killed."""

    _current: _Keeper | None = None
    _lock = threading.RLock()

    @classmethod
    def of_this_process(cls) -> _Keeper:
        with cls._lock:
            if cls._current is None or cls._current._pid != os.getpid():
                cls._current = cls()
            if cls._current._child is None:
                cls._current._spawn()
            return cls._current

    def __init__(self) -> None:
        self.table, self._pid = LeaseTable(), os.getpid()
        self._child: subprocess.Popen[bytes] | None = None
        self._services: dict[str, tuple[Heartbeat, dict[str, Any] | None]] = {}

    def keep(self, heartbeat: Heartbeat, order: dict[str, Any]) -> None:
        with self._lock:
            if self._child is None:
                self._spawn()
            self._services[heartbeat.process] = heartbeat, order
            self._tell({"service": heartbeat.process, **order})

    def let_go(self, heartbeat: Heartbeat) -> None:
        with self._lock:
            if heartbeat.process in self._services:
                self._services[heartbeat.process] = heartbeat, None
                self._tell({"service": heartbeat.process})
            elif not heartbeat.ended.done():
                heartbeat.ended.set_result(None)

    def _tell(self, order: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # The keeper has died, and the next one is told.
            if self._child and self._child.stdin:
                self._child.stdin.write(json.dumps(order).encode() + b"\n")
                self._child.stdin.flush()

    def _spawn(self) -> None:
        descriptor, path = self.table.descriptor, json.dumps([os.path.abspath(one) for one in sys.path])
        try:
            self._child = child = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(self._pid), str(descriptor), path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[descriptor],
                start_new_session=True,
            )
        except OSError as error:
            raise BusError(f"cannot start {sys.executable!r} as the process that renews leases: {error}") from None
        threading.Thread(target=self._follow, args=[child, child.stdout], name="keeper", daemon=True).start()

    def _follow(self, child: subprocess.Popen[bytes], output: IO[bytes]) -> None:
        began, has_worked = time.monotonic(), False
        for line in output:
            with contextlib.suppress(ValueError, TypeError):  # A `sitecustomize` module may print anything.
                self._hear(json.loads(line))
                has_worked = True
        problem = f"the process that renews leases has ended with status {child.wait()}"
        time.sleep(max(began + _SHORTEST_LIFE - time.monotonic(), 0) if has_worked else 0)
        with self._lock:
            self._child = None
            for service, (heartbeat, order) in list(self._services.items()):
                try:
                    if order is None or not (has_worked or child.returncode < 0):
                        raise BusError(problem)
                    logger.warning("%s, and is started again", problem)
                    self.keep(heartbeat, order)
                except BusError as error:
                    self._hear({"service": service, "ended": True, "problem": order and str(error)})

    def _hear(self, message: dict[str, Any]) -> None:
        if "log" in message:
            logger.log(message["level"], "%s", message["log"])
        elif kept := self._services.get(message["service"]):
            if "ended" in message:
                del self._services[message["service"]]
            kept[0].hear(message)
