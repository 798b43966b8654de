"""A durable consumer of the log: one agent's place in one kind of fact."""

from __future__ import annotations

from typing import Any, NamedTuple

from handfast.bus.connection import Refused
from handfast.bus.log import Log
from handfast.core.facts import Address, label_token

_NO_CONSUMER = 10014


class Progress(NamedTuple):
    backlog: int
    """How many facts are not yet acknowledged."""
    done_through: int
    """The log sequence up to which every fact is acknowledged."""


class Consumer:
    def __init__(self, log: Log, agent: str, purpose: str, pattern: Address, *more: Address, window: int = -1) -> None:
        """`window` is how many facts may be unacknowledged at once; -1 is no limit."""
        self.log, self.patterns, self._window = log, [pattern, *more], window
        self.name = f"{agent}~{purpose}" + ("" if pattern.label == "*" else f"~{label_token(pattern.label)}")
        self.path = f"{log.stream.name}.{self.name}"

    def config(self, start: int) -> dict[str, Any]:
        return {
            "durable_name": self.name,
            "filter_subjects": [pattern.subject(self.log.prefix) for pattern in self.patterns],
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": max(start, 1),
            "ack_policy": "explicit",
            "ack_wait": int(self.log.stream.connection.settings.ack_wait * 1e9),
            "max_ack_pending": self._window,
            "max_deliver": -1,  # Past any limit, the server would drop the fact with only an advisory.
            "max_waiting": 4096,
        }

    async def ensure(self, start: int) -> None:
        """Create the consumer at sequence `start`, unless it exists."""
        connection, info = self.log.stream.connection, await self._info()
        config = self.config(info["config"]["opt_start_seq"] if info else start)
        if info and info["config"]["ack_wait"] == config["ack_wait"]:
            return
        try:
            await connection.api(
                f"CONSUMER.CREATE.{self.path}", {"stream_name": self.log.stream.name, "config": config}
            )
        except Refused:
            if info or not await self._info():  # Otherwise another replica created it first, at another start.
                raise

    async def progress(self) -> Progress | None:
        info = await self._info()
        if info is None:
            return None
        done_through = max(info["ack_floor"]["stream_seq"], info["config"]["opt_start_seq"] - 1)
        return Progress(info["num_pending"] + info["num_ack_pending"], done_through)

    async def _info(self) -> dict[str, Any] | None:
        try:
            return await self.log.stream.connection.api(f"CONSUMER.INFO.{self.path}")
        except Refused as error:
            if error.code == _NO_CONSUMER:
                return None
            raise
