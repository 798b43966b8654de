"""This module stores the bytes of each run's Blobs, in the run's folder of the object store and under their SHA-256."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import re

from handfast.bus.blobs import Blobs
from handfast.bus.connection import Connection
from handfast.contracts.blobs import SHA256, JsonWithBlobs, Source, check_size, may_refer
from handfast.contracts.exceptions import InvalidEvent, NotFound, TooLarge, UsageError
from handfast.contracts.references import Reference, references_in, refusal
from handfast.core.facts import is_run_token

_AT_ONCE = 8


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

    async def keep(self, run_token: str, *documents: bytes, begins_the_run: bool = False) -> None:
        """Make sure that a run has the bytes of every reference in some JSON, before a fact stores that JSON.

        Raises InvalidEvent, which names the field, if an attachment is too large or its bytes are not to be had.
        """
        wanted: dict[tuple[str, int], list[tuple[Reference, bytes]]] = {}
        for data in documents:
            for reference in references_in(data):
                wanted.setdefault((reference.blob.sha256, reference.blob.size), []).append((reference, data))
        groups, missing = list(wanted.values()), []
        for start in range(0, len(groups), _AT_ONCE):
            some = groups[start : start + _AT_ONCE]
            found = await asyncio.gather(*(self._has(run_token, uses[0][0], begins_the_run) for uses in some))
            missing += [uses for uses, is_there in zip(some, found, strict=True) if not is_there]
        for start in range(0, len(missing), _AT_ONCE):
            await asyncio.gather(*(self._copy(run_token, uses) for uses in missing[start : start + _AT_ONCE]))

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

    async def _copy(self, run_token: str, uses: list[tuple[Reference, bytes]]) -> None:
        """Store an attachment from the first document that has its bytes."""
        path, blob = uses[0][0]
        for _, data in uses:
            try:
                content = await data.source(blob.sha256) if isinstance(data, JsonWithBlobs) else None
            except NotFound:
                continue
            if content is not None and len(content) == blob.size:
                return await self._blobs.put_once(_name(run_token, blob.sha256), content, blob.sha256)
        raise refusal(
            path,
            f"refers to the attachment {blob.name!r}, whose bytes this run does not have. A reference holds only in "
            "its own run, and until that is pruned, so send the file itself",
        )


def _name(run_token: str, sha256: str) -> str:
    if not is_run_token(run_token):
        raise UsageError(f"{run_token!r:.80} is not a run's token.")
    return f"{run_token}/sha256-{sha256}"
