"""This module defines the append-only list of records that the registry is stored in."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from handfast.bus.blobs import Blobs
from handfast.bus.connection import Connection, Listener
from handfast.bus.stream import Stream
from handfast.bus.wire import header
from handfast.contracts.exceptions import InvalidEvent

_READS_AT_ONCE = 32
_BLOB = "Handfast-Blob"
BLOB_FOLDER = "_registry."
"""No run can have this name, so pruning leaves these blobs alone."""


class Entry(NamedTuple):
    revision: int
    key: str
    data: bytes


class Ledger:
    """A ledger is a stream whose appends are conditional, so every writer has seen every earlier record."""

    def __init__(self, connection: Connection, blobs: Blobs) -> None:
        namespace = connection.settings.namespace
        self._connection, self._blobs = connection, blobs
        self._prefix, self._echo = f"{namespace}.registry", f"{namespace}.registered"
        self.stream = Stream(
            connection,
            f"{namespace}_registry",
            subjects=[f"{self._prefix}.>"],
            deny_delete=True,
            deny_purge=True,
            republish={"src": f"{self._prefix}.>", "dest": f"{self._echo}.>", "headers_only": True},
        )

    def subject(self, key: str) -> str:
        return f"{self._prefix}.{key}"

    async def append(self, key: str, record: bytes, after: int) -> bool:
        """Append a record if `after` is still the last revision, and return whether it was appended."""
        headers = ""
        if len(record) > self._blobs.largest_body:
            headers, record = f"{_BLOB}: {await self._blobs.put(BLOB_FOLDER, record, is_urgent=True)}\r\n", b""
        seq = await self.stream.write(self.subject(key), record, headers, guard=f"{self._prefix}.>", after=after)
        return seq is not None

    async def since(self, revision: int) -> list[Entry]:
        """Return every record after `revision`."""
        _, last = await self.stream.bounds()
        records: list[Entry] = []
        for start in range(revision + 1, last + 1, _READS_AT_ONCE):
            records += await asyncio.gather(*map(self._record, range(start, min(start + _READS_AT_ONCE, last + 1))))
        return records

    def watch(self, callback: Callable[[], None]) -> Listener:
        return self._connection.listen(f"{self._echo}.>", lambda _: callback())

    async def _record(self, revision: int) -> Entry:
        if (message := await self.stream.get(seq=revision)) is None:
            return Entry(revision, "", b"")
        key = message.subject.removeprefix(f"{self._prefix}.")
        try:
            blob = header(message.headers, _BLOB)
            return Entry(revision, key, await self._blobs.get(blob) if blob else message.data)
        except InvalidEvent:
            return Entry(revision, key, b"")
