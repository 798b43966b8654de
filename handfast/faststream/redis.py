"""This module reads and makes a bridge's Redis consumer group, over the connection of FastStream's broker."""

from __future__ import annotations

import asyncio
import hashlib
from typing import Any

from redis.exceptions import ResponseError

from handfast.faststream.checkpoint import Checkpoint, Reading, override

_PROVISIONAL = "handfast-provisional"
"""A group is provisional while it has a consumer of this name."""
_GROUP_IS_GONE = ("NOGROUP", "UNBLOCKED", "no such key")
_PAUSE_WITHOUT_A_GROUP = 0.1
_LAST_IN_A_MILLISECOND = 2**64 - 1


class RedisGroup:
    def __init__(self, subscriber: Any) -> None:
        self._subscriber, self._group = subscriber, subscriber.stream_sub.group

    @property
    def name(self) -> str:
        return f"the Redis group {self._group} of {self._stream}"

    @property
    def _stream(self) -> str:
        return str(self._subscriber.stream_sub.name)  # A router adds its prefix only when it is included.

    @property
    def _client(self) -> Any:
        return self._subscriber._client

    async def read(self) -> Reading | None:
        together = self._client.pipeline(transaction=True).xinfo_stream(self._stream).xinfo_groups(self._stream)
        together.xpending(self._stream, self._group).xinfo_consumers(self._stream, self._group)
        if not (answers := await _execute(together, unless=_GROUP_IS_GONE)):
            return None
        stream, groups, pending, consumers = answers
        [group] = (one for one in groups if one["name"] == self._group.encode())
        floor = _before(pending["min"].decode()) if pending["pending"] else group["last-delivered-id"].decode()
        is_provisional = any(one["name"] == _PROVISIONAL.encode() for one in consumers)
        return Reading(Checkpoint(floor=floor, origin=_origin(stream)), is_provisional)

    async def create(self) -> None:
        together = self._client.pipeline(transaction=True).xgroup_create(self._stream, self._group, "$", mkstream=True)
        await _execute(together.xgroup_createconsumer(self._stream, self._group, _PROVISIONAL), unless=("BUSYGROUP",))

    async def confirm(self) -> None:
        await self._client.xgroup_delconsumer(self._stream, self._group, _PROVISIONAL)

    async def resume(self, checkpoint: Checkpoint) -> None:
        found = await _execute(self._client.pipeline().xinfo_stream(self._stream), unless=_GROUP_IS_GONE)
        start = _start_after(checkpoint, found[0]) if found else "0-0"
        together = self._client.pipeline(transaction=True)
        together.xgroup_create(self._stream, self._group, start, mkstream=True)
        together.xgroup_setid(self._stream, self._group, start)
        await _execute(together.xgroup_delconsumer(self._stream, self._group, _PROVISIONAL), unless=("BUSYGROUP",))


def outlive_the_group(subscriber: Any) -> None:
    """Have a subscriber wait for its group to be made again. FastStream would end the application."""
    get_messages = subscriber._get_msgs

    async def patiently(_: Any, *arguments: Any) -> None:
        try:
            await get_messages(*arguments)
        except ResponseError as error:
            if not any(sign in str(error) for sign in _GROUP_IS_GONE):
                raise
            await asyncio.sleep(_PAUSE_WITHOUT_A_GROUP)

    override(subscriber, _get_msgs=patiently)


async def _execute(pipeline: Any, *, unless: tuple[str, ...]) -> list[Any] | None:
    """Return the answers, or None if a command failed with one of the errors in `unless`."""
    answers: list[Any] = await pipeline.execute(raise_on_error=False)
    errors = [answer for answer in answers if isinstance(answer, Exception)]
    for error in errors:
        if not any(sign in str(error) for sign in unless):
            raise error
    return None if errors else answers


def _origin(stream: dict[str, Any]) -> str:
    """Return the id and a digest of the first entry, since a Redis stream has no identity of its own."""
    if not stream["length"]:
        return ""
    first, fields = stream["first-entry"]
    return f"{first.decode()} {hashlib.sha256(repr(sorted(fields.items())).encode()).hexdigest()[:24]}"


def _start_after(checkpoint: Checkpoint, stream: dict[str, Any]) -> str:
    """A producer may choose the ids, so a stream that was made anew can hold entries below the floor."""
    last, origin = stream["last-generated-id"].decode(), _origin(stream)
    if origin == checkpoint.origin:
        return min(checkpoint.floor, last, key=_numbers) if origin else "0-0"
    was_trimmed = (
        bool(origin and checkpoint.origin)
        and _numbers(origin) > _numbers(checkpoint.origin)
        and _numbers(last) >= _numbers(checkpoint.floor)
        and stream.get("entries-added") != stream["length"]
    )
    return checkpoint.floor if was_trimmed else "0-0"


def _numbers(text: str) -> tuple[int, int]:
    """Parse the entry id that a text begins with."""
    time, sequence = text.split()[0].split("-")
    return int(time), int(sequence)


def _before(entry_id: str) -> str:
    time, sequence = _numbers(entry_id)
    return f"{time}-{sequence - 1}" if sequence else f"{time - 1}-{_LAST_IN_A_MILLISECOND}"
