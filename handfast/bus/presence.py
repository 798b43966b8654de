"""Which replicas are alive. Each announces itself every second, and answers a ping, so that a death shows at once."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from handfast.bus.connection import Connection, Listener, Refused
from handfast.bus.stream import NO_STREAM, Stream
from handfast.bus.wire import header
from handfast.contracts.exceptions import BusUnavailable

NEW_PROCESS = "v2-"
"""The id of a process that reads facts of format 2 begins with this."""
_REMEMBERED_NANOSECONDS = 10 * 10**9
_PING_TIMEOUT = 2.0
_BETWEEN_CHECKS = 0.5


class Replica(NamedTuple):
    agent: str
    contract: str
    """The digest of the contract that it runs."""
    process: str

    @property
    def reads_format_2(self) -> bool:
        return self.process.startswith(NEW_PROCESS)


class Presence:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._namespace = connection, connection.settings.namespace
        self.stream = Stream(
            connection,
            f"{self._namespace}_presence",
            subjects=[f"{self._namespace}.alive.>"],
            storage="memory",
            discard="old",
            max_msgs_per_subject=1,
            max_age=_REMEMBERED_NANOSECONDS,
        )

    def answer_pings(self, process: str, until_running: Callable[[], Awaitable[None]]) -> Listener:
        async def pong(*_: object) -> bytes:
            await until_running()
            return b""

        return self._connection.answer(f"{self._namespace}.ping.{process}", pong)

    async def announce(self, replica: Replica) -> None:
        await self._connection.send(".".join([self._namespace, "alive", *replica]))

    async def keep_checking_the_node(self, replicas: Sequence[Replica]) -> None:
        """On a cluster, until cancelled. An idle replica on a node that is cut off would otherwise never notice."""
        while self._connection.is_clustered and replicas:
            await self._connection.check_node(".".join([self._namespace, "alive", *replicas[0]]))
            await asyncio.sleep(_BETWEEN_CHECKS)

    async def alive(self, agent: str = "*", *, only: Callable[[Replica], bool] = bool) -> list[Replica]:
        try:
            listing = await self.stream.list(f"{self._namespace}.alive.{agent}.*.*")
        except Refused as error:
            if error.code == NO_STREAM:  # The server has restarted, and no replica is back yet.
                return []
            raise
        announced = list(filter(only, (Replica(*subject.split(".")[2:]) for subject in listing.subjects)))
        processes = list({replica.process for replica in announced})
        answers = dict(zip(processes, await asyncio.gather(*map(self.answers, processes)), strict=True))
        return [replica for replica in announced if answers[replica.process]]

    async def lock(self, name: str) -> tuple[range, int]:
        """Return the runs' sequences that a lock covers, which end at 0 if it is free, and its revision."""
        try:
            message = await self.stream.get(last_by_subj=self._subject_of_lock(name))
        except Refused as error:
            if error.code == NO_STREAM:
                return range(0), 0
            raise
        if message is None:
            return range(0), 0
        start, stop = header(message.headers, "From") or "", message.data.decode(errors="replace")
        return range(*(int(text) if text.isdecimal() else 0 for text in (start, stop))), message.seq

    async def set_lock(self, name: str, runs: range, revision: int) -> int | None:
        """Return the new revision, or None if that one no longer stands. The lock is forgotten as a replica is."""
        subject, start = self._subject_of_lock(name), f"From: {runs.start}\r\n"
        return await self.stream.write(subject, b"%d" % runs.stop, start, guard=subject, after=revision)

    def _subject_of_lock(self, name: str) -> str:
        return f"{self._namespace}.alive._{name}"

    async def answers(self, process: str) -> bool:
        try:
            await self._connection.request(f"{self._namespace}.ping.{process}", timeout=_PING_TIMEOUT)
        except BusUnavailable:
            return False
        return True
