"""This module keeps slow and silent clients from using up the gateway's connections.

A connection is **stalled** while only its client can move it on: between requests, partway through one, or with a
response that the client does not read. A stalled connection times out, and it is the first to be closed when file
descriptors run short. uvicorn by itself times out only a connection that is silent after a response.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import sys
from collections import OrderedDict
from typing import Any

import h11
from cachetools import TTLCache
from uvicorn.protocols.http.h11_impl import H11Protocol

from handfast.gateway import problems

logger = logging.getLogger("handfast.gateway")

HEADER_SECONDS = 10
"""A client has this long to send a request's headers."""
BODY_SECONDS = 15
"""A client may fall this far behind the slowest rate as it sends a body."""
SLOWEST_RATE = 1024
"""This is in bytes a second."""
READ_SECONDS = 60
"""A client may take no more of a response for this long. The kernel's buffers hide small reads, so it is generous."""

_TICK = 1.0
_MOST_CONNECTIONS = 10_000
_SPARE_DESCRIPTORS = 128
_SHARE_AT_WORK = 0.9


class _OnceAMinute(logging.Filter):
    """This filter drops repeats of a warning, since any client can cause one with each connection."""

    def __init__(self) -> None:
        super().__init__()
        self._said: TTLCache[str, bool] = TTLCache(maxsize=100, ttl=60)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        if (text := str(record.msg)) in self._said:
            return False
        self._said[text] = True
        return True


logger.addFilter(_OnceAMinute())
logging.getLogger("uvicorn.error").addFilter(_OnceAMinute())


def most_connections() -> int:
    """Return how many connections leave the process enough descriptors for NATS, files and the identity provider."""
    if sys.platform == "win32":
        return _MOST_CONNECTIONS
    import resource

    if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) == resource.RLIM_INFINITY:
        return _MOST_CONNECTIONS
    return min(_MOST_CONNECTIONS, max(limit - _SPARE_DESCRIPTORS, limit // 2))


class Connections:
    """This class knows one gateway's open connections, and makes room for each new one."""

    def __init__(self) -> None:
        self._at_work = set["Connection"]()
        self._stalled = OrderedDict["Connection", None]()
        """The one that has been stalled for longest comes first."""

    def is_busy(self) -> bool:
        """Return whether further work must be refused, so that probes and refusals still find a connection."""
        return len(self._at_work) > most_connections() * _SHARE_AT_WORK

    def admit(self, connection: Connection) -> None:
        self._stalled[connection] = None
        limit = most_connections()
        while self._stalled and len(self._at_work) + len(self._stalled) > limit:
            logger.warning("the gateway is at its limit of %d connections, and closes stalled ones first", limit)
            self._stalled.popitem(last=False)[0].transport.abort()

    def note(self, connection: Connection, *, is_stalled: bool, has_moved: bool) -> None:
        if connection not in self._stalled and connection not in self._at_work:
            return
        if not is_stalled:
            self._stalled.pop(connection, None)
            self._at_work.add(connection)
            return
        self._at_work.discard(connection)
        self._stalled[connection] = None
        if has_moved:
            self._stalled.move_to_end(connection)

    def forget(self, connection: Connection) -> None:
        self._at_work.discard(connection)
        self._stalled.pop(connection, None)


class Connection(H11Protocol):
    """This is uvicorn's HTTP/1.1 protocol, with a limit on how long a client may stall it.

    Time is counted in ticks of the event loop, so a client is not blamed for a time when the gateway was held up.
    """

    def __init__(self, connections: Connections, **options: Any) -> None:
        super().__init__(**options)
        self._all = connections
        self._seconds_left: float = HEADER_SECONDS
        self._unsent = self._seconds_unread = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(_TICK, self._tick)
        self._all.admit(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._all.forget(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        request, was_in_a_body = self.cycle, self.conn.their_state is h11.SEND_BODY
        super().data_received(data)
        if is_new := self.cycle is not request:
            self._seconds_left = BODY_SECONDS
        elif was_in_a_body:
            self._seconds_left = min(BODY_SECONDS, self._seconds_left + len(data) / SLOWEST_RATE)
        self._note(has_moved=is_new or was_in_a_body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._seconds_left = HEADER_SECONDS
        self._note(has_moved=True)

    def _awaits_a_request(self) -> bool:
        if self.conn.their_state is h11.IDLE:
            return True
        is_held_up_by_us = self.flow.read_paused or self.conn.they_are_waiting_for_100_continue
        return self.conn.their_state is h11.SEND_BODY and not is_held_up_by_us

    def _note(self, *, has_moved: bool) -> None:
        is_stalled = self._awaits_a_request() or self.transport.get_write_buffer_size() > 0
        self._all.note(self, is_stalled=is_stalled, has_moved=has_moved)

    def _tick(self) -> None:
        self._timer = self.loop.call_later(_TICK, self._tick)
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        self._note(has_moved=self._unsent < before)
        self._seconds_unread = self._seconds_unread + 1 if self._unsent and self._unsent >= before else 0
        if not self._unsent:
            self._seconds_left = self._seconds_left - 1 if self._awaits_a_request() else BODY_SECONDS
        if self._seconds_left <= 0 or self._seconds_unread >= READ_SECONDS:
            self._time_out()

    def _time_out(self) -> None:
        has_begun = self.conn.their_state is h11.SEND_BODY or self.conn.trailing_data[0]
        if has_begun and not self._unsent and self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            refusal = problems.problem(408, "the request came too slowly, or was cut short. Send it again.")
            head = h11.Response(status_code=408, headers=[*refusal.raw_headers, (b"connection", b"close")])
            with contextlib.suppress(h11.LocalProtocolError):
                for event in (head, h11.Data(data=bytes(refusal.body)), h11.EndOfMessage()):
                    self.transport.write(self.conn.send(event))
        self.transport.abort()
