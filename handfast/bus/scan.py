"""Reads a long stretch of a stream in order, many times faster than a request for each message.

Any node that has a copy may send a batch. A copy can be behind, but it never has a gap, so only the leader is believed
that nothing more follows. The leader also serves a team's user, which may not ask for batches, and an older stream.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
import time
from collections.abc import AsyncGenerator

from handfast.bus.connection import REQUEST_TIMEOUT
from handfast.bus.refusals import NoResponders, NotPermitted
from handfast.bus.stream import Message, Stream, timestamp
from handfast.bus.wire import Received
from handfast.contracts.exceptions import BusUnavailable

_IN_A_BATCH, _BYTES_IN_A_BATCH, _READS_AT_ONCE = 256, 2 * 1024 * 1024, 128
_CHEAP_TO_COUNT = 50_000
_SECONDS_WITHOUT_BATCHES = 600
_PLACE = re.compile(r"Nats-Subject: (\S+)\r\nNats-Sequence: (\d+)\r\nNats-Time-Stamp: (\S+)\r\n")


class Scanner:
    """Without a `pattern`, this reads every message."""

    def __init__(self, stream: Stream, pattern: str | None = None) -> None:
        self._stream, self._connection, self._pattern = stream, stream.connection, pattern
        self._subject = f"$JS.API.DIRECT.GET.{stream.name}"
        self._has_batches, self._try_again_at = False, 0.0

    async def batches(self, start: int, end: int | None = None) -> AsyncGenerator[list[Message]]:
        """Yield the messages from sequence `start` up to and including `end`, or until there are no more."""
        while end is None or start <= end:
            most = _IN_A_BATCH if end is None else min(_IN_A_BATCH, end - start + 1)
            batch = await self._from_any_copy(start, most) if await self._is_a_batch_cheap(start) else []
            if not (batch := batch or await self._from_the_leader(start, most)):
                return
            start = batch[-1].seq + 1
            yield batch if end is None or start <= end else [one for one in batch if one.seq <= end]

    async def _is_a_batch_cheap(self, start: int) -> bool:
        """For each batch the server counts what follows, and writers wait meanwhile.

        From an old sequence in a stream that has gaps, it goes through every subject, a second's work in a large log.
        """
        if self._pattern:
            return True
        state = (await self._stream.info())["state"]
        has_gaps = state["messages"] <= state["last_seq"] - state["first_seq"]
        return not has_gaps or min(state["messages"], state["last_seq"] - start) <= _CHEAP_TO_COUNT

    async def _from_the_leader(self, start: int, most: int) -> list[Message]:
        if (first := await self._stream.get(next_by_subj=self._pattern or ">", seq=start)) is None:
            return []
        if self._pattern:
            return [first]
        # A sequence that is not stored yet could be by the time that a later one is read.
        last = min(first.seq + min(most, _READS_AT_ONCE) - 1, (await self._stream.bounds())[1])
        others = await asyncio.gather(*(self._stream.get(seq=seq) for seq in range(first.seq + 1, last + 1)))
        return [first, *filter(None, others)]

    async def _from_any_copy(self, start: int, most: int) -> list[Message]:
        if not (self._has_batches or await self._offers_batches()):
            return []
        connection, batch, is_over = self._connection, list[Message](), asyncio.Event()
        epoch = connection.epoch

        def receive(message: Received) -> None:
            place = _PLACE.match(message.headers, max(message.headers.rfind("Nats-Subject: "), 0))
            if place is None or epoch != connection.epoch:
                self._has_batches = message.status in ("204", "404")
                is_over.set()
            elif not is_over.is_set():
                batch.append(Message(place[1], message.headers, message.data, int(place[2]), timestamp(place[3])))

        request = {"seq": start, "batch": most, "max_bytes": _BYTES_IN_A_BATCH, "next_by_subj": self._pattern or ""}
        inbox = connection.listen(connection.new_inbox(), receive)
        try:
            connection.client.post(self._subject, inbox.subject, "", json.dumps(request).encode())
            async with asyncio.timeout(REQUEST_TIMEOUT):
                await is_over.wait()
        except TimeoutError:
            self._has_batches = False
        finally:
            inbox.stop()
        return batch

    async def _offers_batches(self) -> bool:
        if time.monotonic() >= self._try_again_at:
            with contextlib.suppress(BusUnavailable):
                try:
                    await self._connection.request(self._subject, b'{"seq": 1000000000000000000}')
                    self._has_batches = True
                except (NoResponders, NotPermitted):
                    self._try_again_at = time.monotonic() + _SECONDS_WITHOUT_BATCHES
        return self._has_batches
