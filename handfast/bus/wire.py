"""Headers on the wire: CloudEvents attributes in NATS's binary mode.

nats-py handles each header's characters in Python, and gives each subscription a queue, which would take a large part
of a step's time. So headers pass through it here as one block of text, and messages go straight to their callbacks.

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
from nats.errors import BadSubjectError, MaxPayloadError, ProtocolError
from nats.protocol.command import hpub_cmd, pub_cmd, sub_cmd, unsub_cmd
from nats.protocol.parser import Parser

logger = logging.getLogger("handfast")

_DELIVERIES_IN_A_TURN = 16
"""After this many, the event loop takes a turn. So the server stores the first results while the rest are computed."""
_LONGEST_DELAY = 0.05
_ATTRIBUTE = re.compile(r"\n[cC][eE]-([^:\r]++):[ \t]*+([^\r]*+)")
_UNESCAPED = bytes(code for code in range(ord("!"), ord("~") + 1) if code not in b'"%')


class Received(NamedTuple):
    subject: str
    reply: str
    data: bytes
    headers: str

    @property
    def status(self) -> str:
        """Such as "503", if the server itself sent this."""
        return self.headers[9:12] if self.headers.startswith("NATS/1.0 ") else ""


class _Framer(Parser):
    """Splits what the server sends, and gives nats-py's own parser all but the messages that have a callback here."""

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self.callbacks: dict[str, Callable[[Received], None]] = {}
        self._deliveries = 0

    async def parse(self, data: bytes = b"") -> None:
        self.buf += data
        while (start := (buffer := self.buf).find(b"\r\n") + 2) > 1:
            words = buffer[: start - 2].decode(errors="replace").split(" ")
            callback, end = None, start
            if (has_headers := words[0] == "HMSG") or words[0] == "MSG":
                try:
                    callback, end = self.callbacks.get(words[2]), start + int(words[-1]) + 2
                    middle = start + int(words[-2]) if has_headers else start
                except (IndexError, ValueError):
                    raise ProtocolError from None
            if end > len(buffer):
                return
            if callback is None:
                command = bytes(buffer[:end])
                del buffer[:end]
                await Parser(self.nc).parse(command)
                continue
            reply, headers = words[3] if len(words) > 4 + has_headers else "", buffer[start:middle]
            message = Received(words[1], reply, bytes(buffer[middle : end - 2]), headers.decode(errors="replace"))
            del buffer[:end]
            try:
                callback(message)
            except Exception:  # It would end the connection's only reader.
                logger.exception("cannot take a message on %r", message.subject)
            if reply:
                self._deliveries += 1
                if not self._deliveries % _DELIVERIES_IN_A_TURN:
                    await asyncio.sleep(0)


class WireClient(Client):
    def __init__(self) -> None:
        super().__init__()
        self._ps = self._framer = _Framer(self)
        self._is_sending_now = self._is_sending_soon = False

    def listen(self, subject: str, queue: str, callback: Callable[[Received], None]) -> int:
        """Subscribe, and return the subscription's id. The callback is called as each message is read."""
        _check(subject)
        self._sid = sid = self._sid + 1
        self._subs[sid] = Subscription(self, sid, subject, queue)  # nats-py subscribes again after a reconnection.
        self._framer.callbacks[str(sid)] = callback
        self._send(sub_cmd(subject, queue, sid))
        return sid

    def stop_listening(self, sid: int) -> None:
        if self._subs.pop(sid, None):
            self._send_soon(unsub_cmd(sid, 0))
        self._framer.callbacks.pop(str(sid), None)

    async def drain_one(self, sid: int) -> None:
        """Unsubscribe, and wait until every message that the server had already sent has reached the callback."""
        if self._subs.pop(sid, None):
            self._send(unsub_cmd(sid, 0))
            self._send_queued()
            await self.flush(1)

    @property
    def server_info(self) -> dict[str, Any]:
        """Return what the server said about itself when this client connected."""
        return self._server_info

    async def close_silently(self) -> None:
        """Close the client without calling its callbacks for a disconnection and for a close."""
        self._closed_cb = self._disconnected_cb = None
        await self.close()

    async def _attempt_reconnect(self) -> None:
        """nats-py would first wait for the old server to take what is unsent, and up to 30 s for it to end TLS."""
        if isinstance(self._transport, TcpTransport) and (socket := self._transport._bare_io_writer):
            socket.transport.abort()
        await super()._attempt_reconnect()

    def post(self, subject: str, reply: str, block: str, data: bytes) -> None:
        """Publish with a block of header lines. It never waits, so the caller must bound how much it sends at once."""
        _check(subject)
        if len(data) > self.max_payload:
            raise MaxPayloadError
        if block:
            self._send(hpub_cmd(subject, reply, f"NATS/1.0\r\n{block}\r\n".encode(), data))
        else:
            self._send(pub_cmd(subject, reply, data))

    def post_soon(self, subject: str, data: bytes) -> None:
        """Publish to a subject that the server has given, with no hurry."""
        self._send_soon(pub_cmd(subject, "", data))

    def _send(self, command: bytes) -> None:
        self._pending.append(command)
        self._pending_data_size += len(command)
        if not self._is_sending_now:
            self._is_sending_now = True
            asyncio.get_running_loop().call_soon(self._send_queued)

    def _send_soon(self, command: bytes) -> None:
        """Send together with whatever is sent next, or else in a moment. That saves both ends a system call."""
        self._pending.append(command)
        self._pending_data_size += len(command)
        if not self._is_sending_soon:
            self._is_sending_soon = True
            asyncio.get_running_loop().call_later(_LONGEST_DELAY, self._send_delayed)

    def _send_delayed(self) -> None:
        self._is_sending_soon = False
        self._send_queued()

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


def _check(subject: str) -> None:
    if not subject or " " in subject or "\t" in subject or "\r" in subject or "\n" in subject:
        raise BadSubjectError


def header(block: str, name: str) -> str | None:
    _, found, rest = f"\n{block}".partition(f"\n{name}:")
    return rest.partition("\r")[0].strip() if found else None


def _needs_escape(text: str) -> bool:
    return not text.isascii() or bool(text.encode().translate(None, _UNESCAPED))


def escape(value: str) -> str:
    return quote(value, _UNESCAPED.decode(), errors="surrogatepass") if _needs_escape(value) else value


def to_block(attributes: dict[str, str]) -> str:
    if _needs_escape("".join(attributes.values())):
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
