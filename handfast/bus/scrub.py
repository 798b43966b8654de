"""This module gets data out of the server's files, where removing a message would leave its bytes.

The server keeps data in five places, and each needs something else:

- A block of messages. Deleting a message by its sequence overwrites it there.
- A block of the table, which also has the rows that were replaced. It goes once none of its rows is live.
- A stream's index of subjects, which hold the ids of runs. A purge from the first sequence removes that file.
- A batch that was staged and never stored whole. The server drops those when the stream stops taking batches.
- On a cluster, a stream's Raft log. It drops its old blocks once enough entries have followed them.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import json
import logging
import math
import os
import secrets
import time
from collections.abc import Collection, Iterable
from typing import Any

from handfast.bus import copies
from handfast.bus.blobs import StoredObject
from handfast.bus.client import Bus
from handfast.bus.connection import Refused
from handfast.bus.gauge import Limit
from handfast.bus.stream import Message, Stream
from handfast.bus.table import Table
from handfast.bus.versions import QUICK_BATCHES
from handfast.bus.wire import header
from handfast.contracts.exceptions import Refusal, StoreFull

logger = logging.getLogger("handfast")

# These are constants of nats-server.
_LARGEST_BLOCK = 8 * 2**20
_RAFT_BLOCK, _RAFT_COMPACTED_AFTER = 4 * 2**20, 8 * 2**20
_RAFT_RETRIES_AFTER = 15
"""A leader that could not compact its Raft log, because a node was catching up, tries again after so many seconds."""
_INDEX_WRITTEN_WITHIN = 150
_LARGEST_INDEX = 1_000_000
"""With more subjects or more gaps than this, the server no longer writes a stream's index by itself."""
_NO_SUCH_SEQUENCE, _NOT_DELETED, _WRONG_LAST_SEQUENCE = 10043, 10057, 10071

_TIME_TO_WRITE_A_FILE = 2
_LARGEST_RAFT_PADDING, _SMALLEST_PADDING = 512 * 1024, 256
_PADDING = "_scrub"


async def refuse_unless_erasable(bus: Bus) -> None:
    """Raise Refusal if what is removed now might stay in a file."""
    if (await bus.log.stream.info())["config"].get("deny_delete"):
        raise Refusal(
            "an older release created the log, and the server lets nobody delete from it. "
            "Stop the services, and run `handfast admin upgrade`."
        )
    for stream in _streams_with_data(bus):
        offline = [node["name"] for node in copies.followers(await stream.info()) if node.get("offline")]
        _refuse_for(offline or await copies.nodes_that_stay_behind(stream), stream)


def _refuse_for(nodes: list[str], stream: Stream) -> None:
    if nodes:
        raise Refusal(
            f"the copy of {stream.name} on {', '.join(nodes)} is offline or stays behind, so it would keep the data "
            "on its disk. Bring the node back or replace it, and try again once `handfast doctor` finds no problem."
        )


def _streams_with_data(bus: Bus) -> dict[Stream, str]:
    """Return the streams that hold the data of runs, each with a subject of its own that nothing reads."""
    return {
        bus.log.stream: bus.log.stream.spare_subject,
        bus.table.stream: f"{bus.settings.namespace}.table.{_PADDING}",
        bus.blobs.stream: bus.blobs.stream.spare_subject,
    }


# Overwriting.


async def overwrite(stream: Stream, seqs: Iterable[int]) -> None:
    """Overwrite and remove messages, in order. Those that are gone already are passed over.

    The server writes a whole block again for each, so they go one at a time and other writes come between them.
    A node that misses too much catches up without overwriting anything, so this waits for any that falls behind.
    """
    is_replicated = copies.is_replicated(await stream.info())
    for seq in seqs:
        if is_replicated:
            _refuse_for(await copies.nodes_that_stay_behind(stream), stream)
        await delete(stream, seq, overwriting=True)


async def delete(stream: Stream, seq: int, *, overwriting: bool) -> None:
    """Remove one message, unless it is gone already."""
    try:
        await stream.connection.api(f"STREAM.MSG.DELETE.{stream.name}", {"seq": seq, "no_erase": not overwriting})
    except Refused as error:
        # The server has one code for a message that is missing and for one that it will not delete.
        if error.code != _NO_SUCH_SEQUENCE and (error.code != _NOT_DELETED or await stream.get(seq=seq)):
            raise


async def overwrite_objects(bus: Bus, run_tokens: Collection[str], through: int) -> int:
    """Overwrite the messages of some runs' objects up to a sequence of the object store, and count the objects.

    An object's metadata goes after its chunks, so a second call finds whatever an interrupted one has left.
    """
    subjects, runs = (await bus.blobs.stream.list(f"{_objects(bus)}.M.*")).subjects, set(run_tokens)
    return sum([await _overwrite_an_object(bus, one, through) for one in subjects if _run_of(one) in runs])


async def overwrite_abandoned(bus: Bus, stored: StoredObject) -> bool:
    """Overwrite an object that no fact refers to. Return False if an upload has taken it up again since it was read."""
    if (mark := await bus.blobs.mark_for_erasing(stored)) is None:
        return False
    stream, chunks = bus.blobs.stream, bus.blobs.chunk_subject(stored)
    while seqs := [chunk.seq async for chunk in stream.walk(chunks)]:  # A writer that wakes up may add some.
        await overwrite(stream, seqs)
    return await _overwrite_an_object(bus, bus.blobs.metadata_subject(stored), mark)


async def _overwrite_an_object(bus: Bus, metadata_subject: str, through: int) -> bool:
    stream = bus.blobs.stream
    versions = [message async for message in stream.walk(metadata_subject)]
    chunks = [f"{_objects(bus)}.C.{nuid}" for nuid in set(filter(None, map(_nuid_in, versions)))]
    seqs = [chunk.seq for pattern in chunks async for chunk in stream.walk(pattern, end=through)]
    seqs += [version.seq for version in versions if version.seq <= through]
    await overwrite(stream, seqs)
    return bool(seqs)


def _objects(bus: Bus) -> str:
    return f"$O.{bus.settings.namespace}_blobs"


def _run_of(metadata_subject: str) -> str | None:
    with contextlib.suppress(ValueError):
        return base64.urlsafe_b64decode(metadata_subject.rpartition(".")[2]).decode().partition("/")[0]
    return None


def _nuid_in(metadata: Message) -> str | None:
    """Return the last token of the subject of an object's chunks. Any team can write metadata, so it is checked."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        if isinstance(nuid := json.loads(metadata.data)["nuid"], str) and nuid.isalnum():
            return nuid
    return None


# Scrubbing.


async def scrub(bus: Bus) -> None:
    """Clear every node's files of the messages that were overwritten, and of every earlier version of a table row.

    Each live row gets a new revision. The mesh may go on working, and this is safe to interrupt and to repeat.
    """
    began, streams = time.monotonic(), _streams_with_data(bus)
    await _drop_staged_batches(bus.log.stream)
    await _move_rows_to_new_blocks(bus.table, streams[bus.table.stream], bus.blobs.largest_body)
    with_an_old_index = [stream for stream in streams if not await _remove_index(stream, streams[stream])]
    if replicated := [stream for stream in streams if copies.is_replicated(await stream.info())]:
        await _compact_raft_logs({stream: streams[stream] for stream in replicated})
        began = time.monotonic()  # Only now is every node known to have overwritten its messages.
    if any([_awaits_a_new_index(await stream.info()) for stream in with_an_old_index]):
        logger.warning("the data is overwritten. The server drops the runs' ids from its index within three minutes.")
        await asyncio.sleep(began + _INDEX_WRITTEN_WITHIN + _TIME_TO_WRITE_A_FILE - time.monotonic())


async def _drop_staged_batches(log: Stream) -> None:
    """Only a stream with one copy stages batches on the disk. Whoever loses one here writes its facts singly."""
    if log.server_version >= QUICK_BATCHES and not copies.is_replicated(await log.info()):
        await log.change(allow_atomic=False)
        await log.change(allow_atomic=True)


async def _move_rows_to_new_blocks(table: Table, padding: str, largest_body: int) -> None:
    """Nothing is purged here. The server removes a block by itself when its last row has moved."""
    stream = table.stream
    end = await _fill_a_block(stream, padding, largest_body)
    await delete(stream, end, overwriting=False)
    await table.announce_a_move(end)
    while (await stream.bounds())[0] < end:
        async for row in stream.walk(">", end=end):
            await _write_again(stream, row)


async def _fill_a_block(table: Stream, subject: str, size: int) -> int:
    """Write one row again and again, which takes the room of only one. Return a sequence in a later block."""
    free, written, seq = (await Limit(table).fill()).free_below(1), 0, 0
    size = int(max(min(size, free / 4), _SMALLEST_PADDING))  # Most of the room is left to the mesh.
    while written <= _LARGEST_BLOCK + size:
        try:
            seq = (await table.connection.jetstream(subject, os.urandom(size), "Nats-TTL: 60s\r\n"))["seq"]
            written += size
        except StoreFull:
            if (size := size // 2) < _SMALLEST_PADDING:
                raise
    table.note_shown(seq)
    return seq


async def _write_again(table: Stream, row: Message) -> None:
    """Give a row a new revision, unless it has one by now. A row that was removed or has expired is dropped."""
    seconds_left = math.inf
    if kept_for := header(row.headers, "Nats-TTL"):
        seconds_left = row.at + int(kept_for.removesuffix("s")) - table.now()
    if not row.data or seconds_left <= 0:
        await delete(table, row.seq, overwriting=False)
        return
    # A full stream takes a row that is no larger than the one that it replaces, so the guard is short and never grows.
    headers = f"Nats-Expected-Last-Subject-Sequence: {row.seq:018}\r\n"
    if kept_for:
        headers += f"Nats-TTL: {math.ceil(seconds_left)}s\r\n"
    try:
        table.note_shown((await table.connection.jetstream(row.subject, row.data, headers))["seq"])
    except Refused as error:
        if error.code != _WRONG_LAST_SEQUENCE:
            raise


async def _remove_index(stream: Stream, subject: str) -> bool:
    """Purge what lies before the first message, which is nothing. Return False if the server would ignore that."""
    while True:
        first, last = await stream.bounds()
        if first <= 1:
            break
        if first > last:  # The server would remove the files of an empty stream only in the background.
            await stream.connection.jetstream(subject, b"")
            continue
        await stream.connection.api(f"STREAM.PURGE.{stream.name}", {"seq": first})
        if (await stream.bounds())[0] == first:  # The server also ignores a purge that the first message has passed.
            break
    await stream.connection.api(f"STREAM.PURGE.{stream.name}", {"filter": subject})
    return first != 1


def _awaits_a_new_index(info: dict[str, Any]) -> bool:
    """Return whether a stream that begins at sequence 1 has an index that the server is yet to write again."""
    state = info["state"]
    if not (gaps := state["last_seq"] - state["messages"]):  # Nothing was ever removed from it.
        return False
    if max(state.get("num_subjects", 0), gaps) > _LARGEST_INDEX:
        logger.warning(
            "the data is overwritten, but the server's index of %s may hold the ids of the runs until each node has "
            "been restarted. That is so for a stream of this size until its very first message is pruned.",
            info["config"]["name"],
        )
        return False
    return True


async def _compact_raft_logs(streams: dict[Stream, str]) -> None:
    for stream in streams:
        _refuse_for(await copies.nodes_that_stay_behind(stream), stream)
    retried_at = time.monotonic() + _RAFT_RETRIES_AFTER
    for stream, subject in streams.items():
        await _pad_raft_log(stream)
        await copies.until_every_copy_has(stream, await _mark_the_end(stream, subject))
    # A node compacts in the background, and does not tell when it has.
    await asyncio.sleep(max(retried_at - time.monotonic(), 0) + _TIME_TO_WRITE_A_FILE)


async def _pad_raft_log(stream: Stream) -> None:
    """Purge long subjects that no message has. Each request is an entry of the Raft log, and needs no room to store.

    The first block of padding ends the one that has the data. A compaction must then follow, and one block is spare.
    """
    size = min(_LARGEST_RAFT_PADDING, stream.connection.client.max_payload // 2)
    for _ in range(0, _RAFT_BLOCK + _RAFT_COMPACTED_AFTER + _RAFT_BLOCK, size):
        subject = f"{_PADDING}.{secrets.token_hex(size // 2)}"
        await stream.connection.api(f"STREAM.PURGE.{stream.name}", {"filter": subject})


async def _mark_the_end(stream: Stream, subject: str) -> int:
    """Use up a sequence, which a node reaches only after it has carried out every earlier request."""
    seq: int = (await stream.connection.jetstream(subject, b""))["seq"]
    await stream.connection.api(f"STREAM.PURGE.{stream.name}", {"filter": subject})
    return seq
