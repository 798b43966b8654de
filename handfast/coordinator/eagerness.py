"""Listens to a run from before it is published, for as long as a program keeps asking for its runs' results."""

from __future__ import annotations

import asyncio

from handfast.bus.hearing import Hearing
from handfast.bus.log import Log

_KEPT_SECONDS = 1.0


class Eagerness:
    def __init__(self, log: Log) -> None:
        self._log, self._is_worth_it = log, False
        self._unclaimed: dict[str, tuple[Hearing, asyncio.TimerHandle]] = {}
        self._stopping: set[asyncio.Task[None]] = set()

    async def before_publishing(self, run: str) -> None:
        if self._is_worth_it and run not in self._unclaimed:
            hearing = Hearing(self._log)
            self._unclaimed[run] = hearing, asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._drop, run)
            await hearing.start(run)

    async def hearing(self, run: str) -> Hearing:
        """The caller stops it."""
        self._is_worth_it = True
        if run not in self._unclaimed:
            return await Hearing(self._log).start(run)
        hearing, timer = self._unclaimed.pop(run)
        timer.cancel()
        return hearing

    def _drop(self, run: str) -> None:
        self._is_worth_it = False
        self._stopping.add(task := asyncio.create_task(self._unclaimed.pop(run)[0].stop()))
        task.add_done_callback(self._stopping.discard)
