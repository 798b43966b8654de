"""This module stores attachments, and data that is too big for one message, in a JetStream object store."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import hashlib
import json
import math
import time
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, NamedTuple

from handfast.bus.connection import Connection
from handfast.bus.gauge import RoomForSteps
from handfast.bus.refusals import NotPermitted, Refused, store_full
from handfast.bus.stream import Stream
from handfast.contracts.exceptions import BusError, InvalidEvent, StoreFull
from handfast.core.facts import is_run_token

# This is small enough that a full pull of such messages stays well below what the server will queue for one client.
_LARGEST_BODY = 128 * 1024
_ROLLUP = "Nats-Rollup: sub\r\n"
_EXPIRING = "Nats-TTL: 1s\r\n"
_BESIDE_A_CHUNK = 400
_BESIDE_AN_OBJECT = 4096
"""A chunk's subject and headers take less room than the first, and an object's metadata less than the second."""
_RESERVE_LASTS = 2
_BETWEEN_TRIES_TO_WITHDRAW = 0.05
_WRITING, _PRUNING, _ERASING = "being written", "being pruned", "being erased"
"""An object that `put_once` stores has one of these as its description while its chunks are not all there."""


MakeRoom = Callable[[int], Awaitable[None]]
BEFORE_A_FETCH: ContextVar[weakref.ref[MakeRoom] | None] = ContextVar("before_a_fetch", default=None)
"""An attempt sets this to a function that waits until the replica has room for so many bytes.

The reference is weak because timers and tasks copy the context, and would keep the attempt's data in memory."""


class StoredObject(NamedTuple):
    """This holds an object's metadata, with the time and the sequence at which that was stored."""

    at: float
    seq: int
    info: dict[str, Any]

    @property
    def is_whole(self) -> bool:
        return not self.info.get("deleted") and "digest" in self.info

    @property
    def is_being_erased(self) -> bool:
        return self.info.get("description") == _ERASING


class Blobs:
    """This class reads and writes the namespace's object store. A message refers to a large body by its name."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._bucket = connection, f"{connection.settings.namespace}_blobs"
        self.stream = Stream(
            connection,
            f"OBJ_{self._bucket}",
            subjects=[f"$O.{self._bucket}.C.>", f"$O.{self._bucket}.M.>"],
            spare_subject=f"$O.{self._bucket}.C._scrub",
            allow_rollup_hdrs=True,
            allow_msg_ttl=True,
        )
        self._reserved_at = -math.inf
        self.own_room: RoomForSteps | None = None
        self.room_in_the_log: RoomForSteps | None = None
        """A step's objects wait for room as its facts do, and for the same room if the two streams share a limit."""

    @property
    def largest_body(self) -> int:
        """Return the size of the largest body that is sent in one message.

        Half the server's limit is left for headers, because nats-py does not count them and the server disconnects a
        client that exceeds the limit.
        """
        return min(_LARGEST_BODY, self._connection.client.max_payload // 2)

    async def upgrade(self) -> list[str]:
        """Give an object store that an older release created today's settings, and say what has changed."""
        if self._can_expire:
            return []
        await self.stream.change(allow_msg_ttl=True)
        return ["A team's large event that does not fit now leaves nothing in the object store."]

    @property
    def _can_expire(self) -> bool:
        return bool(self.stream.stored_config.get("allow_msg_ttl"))

    async def put(self, folder: str, data: bytes, *, is_urgent: bool = False) -> str:
        """Store data under a new name, and return that. Raises StoreFull, having removed what it had stored.

        Urgent data may use the end of a limit, which steps leave free.
        """
        name = f"{folder}/{uuid.uuid4().hex}"
        await self.put_once(name, data, hashlib.sha256(data).hexdigest(), is_urgent=is_urgent)
        return name

    async def put_once(self, name: str, data: bytes, sha256: str, *, is_urgent: bool = False) -> StoredObject | None:
        """Store data under a name that only this data can have. Writers that race or crash leave one copy.

        The metadata is written first, marked as deleted, so that every writer adds to the same chunks and pruning
        finds what a crash has left. Each write is on condition that nothing else was written meanwhile.

        Return the object, unless another writer has completed it. If the store is full, the chunks are removed.
        """
        room = self.room_in_the_log
        if not (room and room.limit.is_shared and self.stream.stored_config["max_bytes"] <= 0):
            room = self.own_room
        if is_urgent or not (room and self._connection.patient):
            return await self._put_once(name, data, sha256)
        await room.take(size := self._stored_size(len(data)))
        try:
            return await self._put_once(name, data, sha256)
        finally:
            room.release(size)

    def _stored_size(self, size: int) -> int:
        return size + -(-size // self.largest_body) * _BESIDE_A_CHUNK + _BESIDE_AN_OBJECT

    async def _put_once(self, name: str, data: bytes, sha256: str) -> StoredObject | None:
        begun, has_chunks = None, False
        try:
            while True:
                found = await self._find(name)
                is_ours = found and begun and _is_begun(found) and found.info["nuid"] == begun.info["nuid"]
                if begun and (not found or found.info.get("nuid") != begun.info["nuid"]):
                    await self._try_to_drop_chunks(begun.info)
                if found and (found.is_whole or (is_ours and has_chunks)):
                    if whole := await self._complete(found, data, sha256):
                        return None if found.is_whole else whole
                elif not (found and _is_begun(found)) and not await self._wait_for_room(name, found, len(data)):
                    continue
                elif again := await self._begin(name, found, may_join=not is_ours):
                    begun = again
                    has_chunks = await self._write_chunks(begun.info, data)
        except StoreFull:
            await self.withdraw([begun] if begun else [])
            raise

    async def _wait_for_room(self, name: str, found: StoredObject | None, size: int) -> bool:
        """Raise StoreFull if an object would pass the stream's limit. A service waits instead, having taken no room.

        Return False if the room that is lacking may be this object's own, since another writer has begun it.
        """
        needed = self._stored_size(size)

        async def look() -> bool:
            info = await self.stream.info()
            self.stream.stored_config = info["config"]
            limit, used = info["config"]["max_bytes"], info["state"]["bytes"]
            if limit <= 0 or used + needed <= limit:
                return True
            if await self._find(name) != found:
                return False
            room = max(limit - used, 0)
            raise store_full(f"{size:,} bytes do not fit in {self.stream.name}, which has {room:,} of {limit:,} left")

        try:
            return await look()
        except StoreFull:
            return await self._connection.retry(look)

    async def _keep_a_reserve(self) -> None:
        """Hold a little room that frees itself, while an upload may run into a limit that cannot be seen.

        A server that is past its own limit takes no write at all. A user who may not purge removes chunks by writing,
        so without the reserve, one large event could fill the server until an administrator pruned it.
        """
        connection, now = self._connection, time.monotonic()
        if now - self._reserved_at < _RESERVE_LASTS / 2 or self.stream.stored_config["max_bytes"] > 0:
            return
        if self._can_expire and connection.server.get("auth_required") and not connection.patient:
            headers = f"{_ROLLUP}Nats-TTL: {_RESERVE_LASTS}s\r\n"
            await connection.jetstream(f"$O.{self._bucket}.C._reserve", bytes(self.largest_body * 5 // 4), headers)
            self._reserved_at = now

    async def _begin(self, name: str, found: StoredObject | None, *, may_join: bool) -> StoredObject | None:
        """Join the writers of an object, or begin it anew. Return None if its metadata has changed meanwhile."""
        if found and may_join and _is_begun(found) and _chunk_size(found.info) <= self.largest_body:
            info = found.info
        else:
            info = {"name": name, "bucket": self._bucket, "nuid": uuid.uuid4().hex, "size": 0, "chunks": 0}
            info |= {"options": {"max_chunk_size": self.largest_body}, "deleted": True, "description": _WRITING}
        if not (seq := await self._describe(info, found.seq if found else 0)):
            return None
        if found and found.info and found.info is not info and not found.is_being_erased:  # Those get overwritten.
            await self._try_to_drop_chunks(found.info)
        return StoredObject(self.stream.now(), seq, info)

    async def _complete(self, found: StoredObject, data: bytes, sha256: str) -> StoredObject | None:
        count = -(-len(data) // _chunk_size(found.info))
        info = found.info | {"size": len(data), "chunks": count, "digest": _digest(bytes.fromhex(sha256))}
        seq = await self._describe(info := info | {"deleted": False, "description": ""}, found.seq)
        return StoredObject(self.stream.now(), seq, info) if seq else None

    async def _write_chunks(self, info: dict[str, Any], data: bytes) -> bool:
        """Add the chunks that an object lacks. Return False if those that it has are not of this data."""
        subject, size, last = self._chunks(info), _chunk_size(info), 0
        for start in range(0, len(data), size):
            chunk = data[start : start + size]
            if len(data) > size:
                await self._keep_a_reserve()
            if (seq := await self.stream.write(subject, chunk, "", guard=subject, after=last)) is None:
                standing = await self.stream.get(next_by_subj=subject, seq=last + 1)
                if standing is None or standing.data != chunk:
                    return False
                seq = standing.seq
            last = seq
        return True

    async def _describe(self, info: dict[str, Any], after: int, headers: str = "") -> int | None:
        """Add a version of an object's metadata, if the last is still at `after`, and return the new sequence.

        The earlier versions stay until the object is pruned. They name its run, and erasing could not overwrite them
        on the disk once they had been rolled up.
        """
        headers += _ROLLUP if info.get("description") == _PRUNING else ""
        subject, data = self._meta(info["name"]), json.dumps(info | {"mtime": datetime.now(UTC).isoformat()})
        return await self.stream.write(subject, data.encode(), headers, guard=subject, after=after)

    async def size_of(self, name: str, *, renew: bool = False) -> int | None:
        """Return the size of a whole object, or None. With `renew`, a prune that has begun will not remove it."""
        while (found := await self._find(name)) and found.is_whole:
            if not renew or await self._describe(found.info, found.seq):
                return int(found.info["size"])
        return None

    async def _find(self, name: str) -> StoredObject | None:
        message = await self.stream.get(last_by_subj=self._meta(name))
        return message and StoredObject(message.at, message.seq, _parse(message.data))

    async def get(self, name: str, sha256: str | None = None) -> bytes:
        """Read chunk by chunk from the leader. nats-py's get takes quadratic time, and can hang after a reconnect."""
        if (found := await self._find(name)) and found.is_whole:
            with contextlib.suppress(Refused):
                if (reference := BEFORE_A_FETCH.get()) and (make_room := reference()):
                    await make_room(found.info["size"])
                chunks = self.stream.walk(self._chunks(found.info), end=found.seq)
                data = b"".join([chunk.data async for chunk in chunks])
                digest = hashlib.sha256(data).digest()
                if found.info["digest"] == _digest(digest) and sha256 in (None, digest.hex()):
                    return data
        raise InvalidEvent(f"its data, {name} in the object store {self._bucket}, is missing or damaged")

    async def discard(self, name: str) -> None:
        """Remove a blob that no fact refers to. If that fails, it only takes up room."""
        with contextlib.suppress(BusError):
            await self.withdraw(filter(None, [await self._find(name)]))

    async def names_by_run(self) -> dict[str, list[str]]:
        """Return the names of each run's objects. This reads no message, so it is quick in a large store."""
        found: dict[str, list[str]] = {}
        for subject in (await self.stream.list(f"$O.{self._bucket}.M.*")).subjects:
            with contextlib.suppress(ValueError):
                name = base64.urlsafe_b64decode(subject.rpartition(".")[2]).decode()
                if is_run_token(run := name.partition("/")[0]):
                    found.setdefault(run, []).append(name)
        return found

    async def chunk_subjects(self) -> set[str]:
        return set((await self.stream.list(f"$O.{self._bucket}.C.*")).subjects)

    def chunk_subject(self, stored: StoredObject) -> str:
        return self._chunks(stored.info)

    def metadata_subject(self, stored: StoredObject) -> str:
        return self._meta(stored.info["name"])

    async def last_written(self, names: Iterable[str]) -> list[StoredObject]:
        """Return objects, each with the time at which its metadata or a chunk of it was last written."""
        objects = []
        for name in names:
            if (found := await self._find(name)) and found.info.get("name") == name:
                chunk = await self.stream.get(last_by_subj=self._chunks(found.info)) if _is_begun(found) else None
                objects.append(found._replace(at=max(found.at, chunk.at)) if chunk else found)
        return objects

    async def purge(self, objects: Iterable[StoredObject]) -> None:
        """Remove objects, except any that was stored again since it was listed, as for a new run with an old id.

        Each is marked first, so that no writer takes it for whole while its chunks go, or after a crash between.
        """
        for _, seq, info in objects:
            try:
                marked = await self._describe(info | {"deleted": True, "description": _PRUNING}, seq)
            except StoreFull:  # With no room for the mark, removing the metadata keeps writers away instead.
                await self.stream.purge(filter=self._meta(info["name"]), seq=seq + 1)
                if not (found := await self._find(info["name"])) or found.info.get("nuid") != info["nuid"]:
                    await self._drop_chunks(info)
                continue
            if marked:
                await self._drop_chunks(info)
                await self.stream.purge(filter=self._meta(info["name"]), seq=marked + 1)

    async def mark_for_erasing(self, stored: StoredObject) -> int | None:
        """Keep writers from using an object, and return the mark's sequence. Return None if one has used it since."""
        return await self._describe(stored.info | {"deleted": True, "description": _ERASING}, stored.seq)

    async def withdraw(self, objects: Iterable[StoredObject]) -> None:
        """Remove what a failed upload has stored, with no more permission than it took. Pruning removes any rest."""
        for stored in objects:
            with contextlib.suppress(BusError):
                try:
                    await self.purge([stored])
                except NotPermitted:
                    await self._withdraw_by_writing(stored)

    async def _withdraw_by_writing(self, stored: StoredObject) -> None:
        """Replace an object's chunks, and then its metadata, with a message that expires."""
        gone = stored.info | {"deleted": True, "description": _PRUNING}
        while True:
            try:
                found = await self._find(stored.info["name"])
                if not found or found.info.get("nuid") != stored.info["nuid"]:
                    return
                is_marked = found.info.get("description") == _PRUNING
                if marked := found.seq if is_marked else await self._describe(gone, stored.seq):
                    await self._empty_chunks(gone)
                    if self._can_expire:
                        await self._describe(gone, marked, _EXPIRING)
                return
            except StoreFull:
                if time.monotonic() > self._reserved_at + 2 * _RESERVE_LASTS:
                    raise
                await asyncio.sleep(_BETWEEN_TRIES_TO_WITHDRAW)

    async def _drop_chunks(self, info: dict[str, Any]) -> None:
        await self.stream.purge(filter=self._chunks(info))

    async def _empty_chunks(self, info: dict[str, Any]) -> None:
        """Only an administrator may purge. A writer may replace its chunks with an empty one."""
        subject, headers = self._chunks(info), _ROLLUP + (_EXPIRING if self._can_expire else "")
        while (last := await self.stream.get(last_by_subj=subject)) and last.data:
            await self.stream.write(subject, b"", headers, guard=subject, after=last.seq)

    async def _try_to_drop_chunks(self, info: dict[str, Any]) -> None:
        """Remove chunks that no metadata names any longer, and that pruning therefore would not find."""
        with contextlib.suppress(BusError):
            try:
                await self._drop_chunks(info)
            except NotPermitted:
                await self._empty_chunks(info)

    def _meta(self, name: str) -> str:
        return f"$O.{self._bucket}.M.{base64.urlsafe_b64encode(name[:200].encode(errors='replace')).decode()}"

    def _chunks(self, info: dict[str, Any]) -> str:
        return f"$O.{self._bucket}.C.{info['nuid']}"


def _is_begun(stored: StoredObject) -> bool:
    return stored.info.get("description") == _WRITING


def _parse(metadata: bytes) -> dict[str, Any]:
    """Return an object's metadata, or nothing if that is not as an object store writes it."""
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
        info: dict[str, Any] = json.loads(metadata)
        if isinstance(info["name"], str) and info["nuid"].isalnum() and type(info["size"]) is int:
            return info
    return {}


def _chunk_size(info: dict[str, Any]) -> int:
    size = options.get("max_chunk_size") if isinstance(options := info.get("options"), dict) else None
    return size if type(size) is int and size > 0 else _LARGEST_BODY


def _digest(sha256: bytes) -> str:
    return f"SHA-256={base64.urlsafe_b64encode(sha256).decode()}"
