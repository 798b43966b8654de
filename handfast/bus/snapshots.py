"""This module saves and restores a stream with JetStream's snapshots, which keep each message's sequence and time."""

from __future__ import annotations

import asyncio
import json
from typing import IO, Any

import tenacity

from handfast.bus.connection import Connection
from handfast.bus.creation import create_again
from handfast.bus.refusals import NoResponders
from handfast.bus.wire import Received
from handfast.contracts.exceptions import BusError

_CHUNK = 128 * 1024
_LONGEST_SILENCE = 60
_LONGEST_RESTORE = 3600
_NEW_FORMAT = b"NATSARC1"
_ROOM_FOR_FRAMING = 64


def is_in_the_new_format(file: IO[bytes]) -> bool:
    """Return whether a snapshot is one that only nats-server 2.15 and later restore.

    Such a snapshot begins with a mark. It is compressed with S2, which leaves the first bytes as they are.
    """
    return _NEW_FORMAT in file.read(_ROOM_FOR_FRAMING)


async def save(connection: Connection, stream: str, file: IO[bytes], *, with_consumers: bool = False) -> dict[str, Any]:
    """Write a stream to a file, and return its `config` and `state`."""
    chunks: asyncio.Queue[Received] = asyncio.Queue()
    inbox, epoch = connection.listen(connection.new_inbox(), chunks.put_nowait), connection.epoch
    try:
        request = {
            "deliver_subject": inbox.subject,
            "no_consumers": not with_consumers,
            "chunk_size": _CHUNK,
            "jsck": True,
        }
        info = await connection.ask_once(
            f"$JS.API.STREAM.SNAPSHOT.{stream}", json.dumps(request).encode(), _LONGEST_RESTORE
        )
        while (chunk := await asyncio.wait_for(chunks.get(), _LONGEST_SILENCE)).data:
            file.write(chunk.data)
            if chunk.reply:
                await connection.send(chunk.reply)
    except TimeoutError:
        raise BusError(f"the server stopped sending {stream}. Try again.") from None
    finally:
        inbox.stop()
    if chunk.status not in ("", "204") or epoch != connection.epoch:
        raise BusError(f"the snapshot of {stream} was cut short. Try again.")
    return {"config": info["config"], "state": info["state"]}


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(NoResponders),
    wait=tenacity.wait_fixed(0.1),
    stop=tenacity.stop_after_delay(10),
    reraise=True,
)
async def _send(connection: Connection, subject: str, chunk: bytes) -> bytes:
    """In a cluster, this node may not yet have heard that another listens for the chunks."""
    return await connection.request(subject, chunk, timeout=_LONGEST_SILENCE)


async def restore(connection: Connection, info: dict[str, Any], file: IO[bytes]) -> None:
    """Create a stream from a snapshot, with the `config` in `info`, which need not be the one that it had."""
    subject = (await create_again(connection, f"STREAM.RESTORE.{info['config']['name']}", info))["deliver_subject"]
    while chunk := file.read(min(_CHUNK, connection.client.max_payload)):
        if trouble := await _send(connection, subject, chunk):
            raise BusError(f"the server refused a part of the backup: {trouble.decode(errors='replace')}")
    await connection.ask_once(subject, b"", _LONGEST_RESTORE)
