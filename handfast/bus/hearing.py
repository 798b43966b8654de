"""Notices of one run's facts, kept until somebody wants them."""

from __future__ import annotations

from collections.abc import Callable

from handfast.bus.connection import Listener
from handfast.bus.log import Log, Notice
from handfast.core.facts import Fact, matching


class Hearing:
    """One that begins before its run is published spares reading the run to see what it has missed."""

    def __init__(self, log: Log) -> None:
        self._log, self._epoch = log, log.stream.connection.epoch
        self._kept: list[Notice] = []
        self._callback: Callable[[Notice], None] = self._kept.append
        self._listener: Listener | None = None

    async def start(self, run: str) -> Hearing:
        self._listener = await self._log.watch(matching(run), lambda notice: self._callback(notice))
        return self

    def has_all_since(self, root: Fact) -> bool:
        heard_root = bool(self._kept) and self._kept[0].address == root.address
        return heard_root and self._epoch == self._log.stream.connection.epoch

    def pass_to(self, callback: Callable[[Notice], None]) -> None:
        self._callback = callback
        for notice in self._kept:
            callback(notice)

    async def stop(self) -> None:
        if self._listener:
            await self._listener.stop()
