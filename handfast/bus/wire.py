"""Headers on the wire: CloudEvents attributes in NATS's binary mode.

nats-py handles each header's characters in Python, which was a quarter of all the time that a run took. So headers
pass through it here as one block of text.
"""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import quote, unquote

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.protocol.command import hpub_cmd

_BLOCK = ""
_ATTRIBUTE = re.compile(r"^[cC][eE]-([^:\r\n]+):[ \t]*([^\r\n]*)", re.MULTILINE)
_NEEDS_ESCAPE = re.compile(r"[^!#$&-~]")
_UNESCAPED = "".join(chr(code) for code in range(128) if not _NEEDS_ESCAPE.match(chr(code)))


class WireClient(Client):
    @staticmethod
    def _parse_header_lines(raw: bytes) -> dict[str, str]:
        return {_BLOCK: raw.decode(errors="replace")}

    async def _send_publish(
        self, subject: str, reply: str, payload: bytes, payload_size: int, headers: dict[str, Any] | None
    ) -> None:
        if not headers or _BLOCK not in headers:
            return await super()._send_publish(subject, reply, payload, payload_size, headers)
        await self._send_command(hpub_cmd(subject, reply, f"NATS/1.0\r\n{headers[_BLOCK]}\r\n".encode(), payload))
        if self._flush_queue is not None and self._flush_queue.empty():
            await self._flush_pending()
        return None


def outgoing(block: str) -> dict[str, str] | None:
    """A block of header lines, as `WireClient.publish` takes it."""
    return {_BLOCK: block} if block else None


def block_of(message: Msg) -> str:
    return message.headers.get(_BLOCK, "") if message.headers else ""


def header(block: str, name: str) -> str | None:
    found = re.search(rf"^{name}: ?([^\r\n]*)", block, re.MULTILINE)
    return found[1] if found else None


def escape(value: str) -> str:
    return quote(value, _UNESCAPED, errors="surrogatepass")


def to_block(attributes: dict[str, str]) -> str:
    if _NEEDS_ESCAPE.search("".join(attributes.values())):
        attributes = {name: escape(value) for name, value in attributes.items()}
    return "".join([f"ce-{name}: {value}\r\n" for name, value in attributes.items()])


def from_block(block: str) -> dict[str, str]:
    attributes = dict(_ATTRIBUTE.findall(block))
    if "%" in block or not "".join(attributes).islower():
        return {name.lower(): _unescape(value) for name, value in attributes.items()}
    return attributes


def _unescape(value: str) -> str:
    try:
        return unquote(value, errors="surrogatepass")
    except UnicodeDecodeError:  # Not ours; a foreign message must still be readable enough to be refused.
        return value
