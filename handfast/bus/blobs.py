"""This module stores data that is too big for one message in a JetStream object store."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from typing import NamedTuple

import nats.errors
import nats.js.errors
from nats.js.api import ObjectMeta, ObjectMetaOptions
from nats.js.object_store import ObjectStore

from handfast.bus.connection import Connection, Refused, classify
from handfast.bus.stream import Stream
from handfast.contracts.exceptions import BusUnavailable, InvalidEvent
from handfast.core.facts import is_run_token

# This is small enough that a full pull of such messages stays well below what the server will queue for one client.
_LARGEST_BODY = 128 * 1024


MakeRoom = Callable[[int], Awaitable[None]]
BEFORE_A_FETCH: ContextVar[weakref.ref[MakeRoom] | None] = ContextVar("before_a_fetch", default=None)
"""An attempt sets this to a function that waits until the replica has room for so many bytes.

The reference is weak because timers and tasks copy the context, and would keep the attempt's data in memory."""


class Blob(NamedTuple):
    """A blob records when an object was stored, and the subjects of its metadata and of its chunks."""

    at: float
    meta: str
    chunks: str


class Blobs:
    """This class reads and writes the namespace's object store. A message refers to a large body by its name."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._bucket = connection, f"{connection.settings.namespace}_blobs"
        self.stream = Stream(
            connection,
            f"OBJ_{self._bucket}",
            subjects=[f"$O.{self._bucket}.C.>", f"$O.{self._bucket}.M.>"],
            allow_rollup_hdrs=True,
        )

    @property
    def largest_body(self) -> int:
        """Return the size of the largest body that is sent in one message.

        Half the server's limit is left for headers, because nats-py does not count them and the server disconnects a
        client that exceeds the limit.
        """
        return min(_LARGEST_BODY, self._connection.client.max_payload // 2)

    async def put(self, folder: str, data: bytes) -> str:
        async def attempt() -> str:
            # Use a new name for each attempt, because two puts of one name leak chunks.
            name = f"{folder}/{uuid.uuid4().hex}"
            meta = ObjectMeta(name=name, options=ObjectMetaOptions(max_chunk_size=self.largest_body))
            try:
                await self._store().put(name, data, meta)
            except nats.js.errors.APIError as error:
                raise classify(error.err_code or 0, error.code or 503, error.description or "") from None
            except nats.errors.Error as error:
                raise BusUnavailable(str(error)) from None
            return name

        return await self._connection.retry(attempt)

    async def get(self, name: str) -> bytes:
        """Read chunk by chunk from the leader. nats-py's get takes quadratic time, and can hang after a reconnect."""
        meta = f"$O.{self._bucket}.M.{base64.urlsafe_b64encode(name[:200].encode(errors='replace')).decode()}"
        if found := await self.stream.get(last_by_subj=meta):
            with contextlib.suppress(ValueError, TypeError, KeyError, Refused):  # handfast did not write this object.
                info = json.loads(found.data)
                if (reference := BEFORE_A_FETCH.get()) and (make_room := reference()):
                    await make_room(int(info["size"]))
                chunks = self.stream.walk(f"$O.{self._bucket}.C.{info['nuid']}", end=found.seq)
                data = b"".join([chunk.data async for chunk in chunks])
                if info["digest"] == f"SHA-256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode()}":
                    return data
        raise InvalidEvent(f"its data, {name} in the object store {self._bucket}, is missing or damaged")

    async def discard(self, name: str) -> None:
        """Remove a blob that no fact refers to. If that fails, it only takes up room."""
        with contextlib.suppress(nats.errors.Error):
            await self._store().delete(name)

    async def older_than(self, time: float) -> dict[str, list[Blob]]:
        """Return the blobs that were stored before `time`, grouped by run. Blobs that belong to no run are left out."""
        found: dict[str, list[Blob]] = {}
        async for meta in self.stream.walk(f"$O.{self._bucket}.M.*", end=await self.stream.first_since(time) - 1):
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):  # handfast did not write it.
                info = json.loads(meta.data)
                if is_run_token(run := info["name"].partition("/")[0]) and info["nuid"].isalnum():
                    found.setdefault(run, []).append(Blob(meta.at, meta.subject, f"$O.{self._bucket}.C.{info['nuid']}"))
        return found

    async def purge(self, blobs: Iterable[Blob]) -> None:
        for blob in blobs:
            await self.stream.purge(filter=blob.chunks)
            await self.stream.purge(filter=blob.meta)

    def _store(self) -> ObjectStore:
        return ObjectStore(self._bucket, self.stream.name, self._connection.client.jetstream())
