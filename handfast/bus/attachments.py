"""This module stores the bytes of each run's Blobs, in the run's folder of the object store and under their SHA-256."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import re
import time

from handfast.bus.blobs import Blobs, StoredObject
from handfast.bus.connection import Connection
from handfast.contracts.blobs import SHA256, Blob, JsonWithBlobs, Source, check_size, may_refer
from handfast.contracts.exceptions import InvalidEvent, NotFound, TooLarge, UsageError
from handfast.contracts.references import Reference, references_in, refusal
from handfast.core.facts import is_run_token

_AT_ONCE = 8
ABANDONED_AFTER = 60.0
"""Pruning removes the attachments of a run with no fact, once nothing has been added to them for so many seconds."""
_PREFIX = "sha256-"


class Attachments:
    """Every method takes a run's token, and reaches only that run's folder."""

    def __init__(self, connection: Connection, blobs: Blobs) -> None:
        self._connection, self._blobs = connection, blobs

    async def put(self, run_token: str, data: bytes) -> str:
        """Store bytes unless the run has them, and return their SHA-256 in hex. Raises TooLarge."""
        check_size("attachment", len(data), self._connection.settings.max_event_bytes)
        sha256 = hashlib.sha256(data).hexdigest()
        await self._blobs.put_once(_name(run_token, sha256), data, sha256)
        return sha256

    async def get(self, run_token: str, sha256: str) -> bytes:
        """Raises NotFound if the run has no such attachment."""
        if re.fullmatch(SHA256, sha256):
            with contextlib.suppress(InvalidEvent):
                return await self._blobs.get(_name(run_token, sha256), sha256)
        raise NotFound(f"the run has no attachment with the SHA-256 {sha256!r:.80}. It may have been pruned.")

    async def has(self, run_token: str, blob: Blob) -> bool:
        return await self._blobs.size_of(_name(run_token, blob.sha256)) == blob.size

    async def withdraw(self, objects: list[StoredObject]) -> None:
        await self._blobs.withdraw(objects)

    def source(self, run_token: str) -> Source:
        """Return where a run's Blobs read from."""
        return functools.partial(self._get_from_any_loop, run_token)

    async def _get_from_any_loop(self, run_token: str, sha256: str) -> bytes:
        """A thread may read a Blob with `asyncio.run`, and the connection belongs to another loop."""
        if (loop := self._connection.loop) is None:
            raise UsageError("an attachment is fetched when it is read, so read it before its Mesh is closed.")
        if loop is asyncio.get_running_loop():
            return await self.get(run_token, sha256)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.get(run_token, sha256), loop))

    def of_run(self, run_token: str, data: bytes) -> bytes:
        """Return JSON from a run, such that the Blobs which are read from it can reach that run and no other."""
        return JsonWithBlobs.of(data, self.source(run_token)) if may_refer(data) else data

    async def keep(self, run_token: str, *documents: bytes, upload: Upload | None = None) -> None:
        """Make sure that a run has the bytes of every Blob in some JSON, before a fact stores that JSON.

        Raises InvalidEvent, which names the field, if an attachment is too large or its bytes are not to be had.
        """
        wanted: dict[tuple[str, int], list[tuple[Reference, JsonWithBlobs]]] = {}
        for data in documents:
            if isinstance(data, JsonWithBlobs) and data.blobs:
                for reference in (one for one in references_in(data) if one.blob in data.blobs):
                    wanted.setdefault((reference.blob.sha256, reference.blob.size), []).append((reference, data))
        groups, missing = list(wanted.values()), []
        for start in range(0, len(groups), _AT_ONCE):
            some = groups[start : start + _AT_ONCE]
            found = await asyncio.gather(*(self._has(run_token, uses[0][0], upload is not None) for uses in some))
            missing += [uses for uses, is_there in zip(some, found, strict=True) if not is_there]
        for start in range(0, len(missing), _AT_ONCE):
            copies = (self._copy(run_token, uses) for uses in missing[start : start + _AT_ONCE])
            endings = await asyncio.gather(*copies, return_exceptions=True)  # None may go on after a failure.
            if upload:
                upload.made += [one for one in endings if isinstance(one, StoredObject)]
            if errors := [one for one in endings if isinstance(one, BaseException)]:
                raise errors[0]

    async def _has(self, run_token: str, reference: Reference, begins_the_run: bool) -> bool:
        path, blob = reference
        # Until a run has its first fact, pruning takes its old objects for leftovers.
        size = await self._blobs.size_of(_name(run_token, blob.sha256), renew=begins_the_run)
        if size not in (None, blob.size):
            raise refusal(path, f"says that its attachment has {blob.size:,} bytes, and it has {size:,}")
        if size is None:
            try:
                check_size(blob.name, blob.size, self._connection.settings.max_event_bytes)
            except TooLarge as error:
                raise refusal(path, str(error), TooLarge) from None
        return size is not None

    async def _copy(self, run_token: str, uses: list[tuple[Reference, JsonWithBlobs]]) -> StoredObject | None:
        """Store an attachment from the first document that has its bytes."""
        path, blob = uses[0][0]
        for _, data in uses:
            try:
                content = await data.source(blob.sha256)
            except NotFound:
                continue
            if len(content) == blob.size:
                return await self._blobs.put_once(_name(run_token, blob.sha256), content, blob.sha256)
        raise refusal(
            path,
            f"refers to the attachment {blob.name!r}, whose bytes this run does not have. A reference holds only in "
            "its own run, and until that is pruned, so send the file itself",
        )


class Upload:
    """These are the attachments of the event that begins a run. Until that is stored, no fact protects them."""

    def __init__(self, attachments: Attachments, run_token: str, data: bytes) -> None:
        self._attachments, self._run_token, self._data = attachments, run_token, data
        self.made: list[StoredObject] = []
        self._confirmed_at = time.time()

    async def store(self) -> None:
        await self._attachments.keep(self._run_token, self._data, upload=self)
        await self.confirm()

    async def confirm(self) -> None:
        """If this process stood still for so long that a prune may have taken it for dead, store what is missing."""
        if (now := time.time()) - self._confirmed_at > ABANDONED_AFTER / 2:
            self._confirmed_at = now
            await self._attachments.keep(self._run_token, self._data, upload=self)

    async def withdraw(self) -> None:
        """Remove what this upload has stored, except what another has come to rely on since."""
        await self._attachments.withdraw(self.made)


def is_an_attachment(name: str) -> bool:
    return name.partition("/")[2].startswith(_PREFIX)


def names_in(run_token: str, data: bytes) -> list[str]:
    """Return the names under which a run would keep the attachments that some JSON seems to refer to."""
    return [f"{run_token}/{_PREFIX}{blob.sha256}" for _, blob in references_in(data)] if may_refer(data) else []


def _name(run_token: str, sha256: str) -> str:
    if not is_run_token(run_token):
        raise UsageError(f"{run_token!r:.80} is not a run's token.")
    return f"{run_token}/{_PREFIX}{sha256}"
