"""Headers on the wire: CloudEvents attributes in NATS's binary mode.

nats-py handles each header's characters in Python, which was a quarter of all the time that a run took. So headers
pass through it here as one block of text, and messages go straight to their callbacks.

This is the only module that uses private names of nats-py. pyproject.toml pins its minor version for that reason,
and tests/bus/test_nats_private_names.py fails when one of the names changes.
"""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from nats.aio.client import Client
from nats.aio.subscription import Subscription
from nats.aio.transport import TcpTransport
from nats.errors import BadSubjectError, MaxPayloadError
from nats.protocol.command import hpub_cmd, pub_cmd

logger = logging.getLogger("handfast")

_DELIVERIES_IN_A_TURN = 4
"""After this many, the event loop takes a turn. So the server stores the first results while the rest are computed."""
_LONGEST_DELAY = 0.01
_WHITESPACE = re.compile(r"\s")
_ATTRIBUTE = re.compile(r"\n[cC][eE]-([^:\r]+):[ \t]*([^\r]*)")
_NEEDS_ESCAPE = re.compile(r"[^!#$&-~]")
_UNESCAPED = "".join(chr(code) for code in range(128) if not _NEEDS_ESCAPE.match(chr(code)))


class Received(NamedTuple):
    subject: str
    reply: str
    data: bytes
    headers: str

    @property
    def status(self) -> str:
        """Such as "503", if the server itself sent this."""
        return self.headers[9:12] if self.headers.startswith("NATS/1.0 ") else ""


class WireClient(Client):
    def __init__(self) -> None:
        super().__init__()
        self._callbacks: dict[int, Callable[[Received], None]] = {}
        self._deliveries = 0
        self._is_sending_now = self._is_sending_soon = False

    async def listen(self, subject: str, queue: str, callback: Callable[[Received], None]) -> Subscription:
        """The callback is called as each message is read, with no queue and no task between."""
        self._callbacks[expected := self._sid + 1] = callback
        subscription = await self.subscribe(subject, queue)
        assert subscription._id == expected
        return subscription

    @staticmethod
    def forget(subscription: Subscription) -> None:
        """Drop a subscription's callback from the client that made it, which may have been replaced since."""
        if isinstance(client := subscription._conn, WireClient):
            client._callbacks.pop(subscription._id, None)

    @property
    def server_info(self) -> dict[str, Any]:
        """Return what the server said about itself when this client connected."""
        return self._server_info

    async def close_silently(self) -> None:
        """Close the client without calling its callbacks for a disconnection and for a close."""
        self._closed_cb = self._disconnected_cb = None
        await self.close()

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if (callback := self._callbacks.get(sid)) is None:
            return await super()._process_msg(sid, subject, reply, data, headers)
        try:
            block = headers.decode(errors="replace") if headers else ""
            callback(Received(subject.decode(errors="replace"), reply.decode(errors="replace"), data, block))
        except Exception:  # It would end the connection's only reader.
            logger.exception("cannot take a message on %r", subject)
        if reply:
            self._deliveries += 1
            if not self._deliveries % _DELIVERIES_IN_A_TURN:
                await asyncio.sleep(0)
        return None

    def post(self, subject: str, reply: str, block: str, data: bytes) -> None:
        """Publish with a block of header lines. It never waits, so the caller must bound how much it sends at once."""
        self._queue(subject, reply, block, data)
        if not self._is_sending_now:
            self._is_sending_now = True
            asyncio.get_running_loop().call_soon(self._send_queued)

    def post_soon(self, subject: str, data: bytes) -> None:
        """Publish together with whatever is sent next, or else in a moment. That saves both ends a system call."""
        self._queue(subject, "", "", data)
        if not self._is_sending_soon:
            self._is_sending_soon = True
            asyncio.get_running_loop().call_later(_LONGEST_DELAY, self._send_delayed)

    def _send_delayed(self) -> None:
        self._is_sending_soon = False
        self._send_queued()

    def _queue(self, subject: str, reply: str, block: str, data: bytes) -> None:
        if not subject or _WHITESPACE.search(subject):
            raise BadSubjectError
        if len(data) > self.max_payload:
            raise MaxPayloadError
        if block:
            command = hpub_cmd(subject, reply, f"NATS/1.0\r\n{block}\r\n".encode(), data)
        else:
            command = pub_cmd(subject, reply, data)
        self._pending.append(command)
        self._pending_data_size += len(command)

    def _send_queued(self) -> None:
        """A socket takes the commands at once. A WebSocket, or a link that is down, needs nats-py's own task."""
        self._is_sending_now = False
        if not self._pending:
            return
        if isinstance(self._transport, TcpTransport) and self.is_connected:
            commands, self._pending, self._pending_data_size = self._pending, [], 0
            try:
                self._transport.writelines(commands)  # type: ignore[no-untyped-call]
            except (OSError, RuntimeError) as error:  # The reader finds the link closed, and requests are sent again.
                logger.debug("NATS: %r", error)
        elif self._flush_queue is not None and self._flush_queue.empty():
            self._flush_queue.put_nowait(asyncio.Future())


def header(block: str, name: str) -> str | None:
    _, found, rest = f"\n{block}".partition(f"\n{name}:")
    return rest.partition("\r")[0].strip() if found else None


def escape(value: str) -> str:
    return quote(value, _UNESCAPED, errors="surrogatepass")


def to_block(attributes: dict[str, str]) -> str:
    if _NEEDS_ESCAPE.search("".join(attributes.values())):
        attributes = {name: escape(value) for name, value in attributes.items()}
    return "ce-" + "\r\nce-".join(map(": ".join, attributes.items())) + "\r\n" if attributes else ""


def from_block(block: str) -> dict[str, str]:
    attributes = dict(_ATTRIBUTE.findall("\n" + block))
    if "%" in block or not "".join(attributes).islower():
        return {name.lower(): _unescape(value) for name, value in attributes.items()}
    return attributes


def _unescape(value: str) -> str:
    try:
        return unquote(value, errors="surrogatepass")
    except UnicodeDecodeError:  # Not ours; a foreign message must still be readable enough to be refused.
        return value
