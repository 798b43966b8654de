"""This module changes how many copies a mesh's streams have, and how large they may grow."""

from __future__ import annotations

import contextlib
from typing import Any

from handfast.bus.account import Account, read_account
from handfast.bus.client import Bus
from handfast.bus.creation import SMALLEST_STREAM, share_of
from handfast.bus.refusals import NoRoomForStream
from handfast.bus.stream import Stream
from handfast.contracts.exceptions import BusError, Refusal, StoreFull

NO_LIMIT = -1

Infos = dict[Stream, dict[str, Any]]


async def update_streams(bus: Bus, replicas: int | None, size: int | None) -> list[dict[str, Any]]:
    """Bring every stream up to date, and return what the server says of each.

    `size` is for the log, and again for large events. None keeps what a stream has. Raises Refusal.
    """
    before = {stream: await stream.info() for stream in bus.streams}
    sizes = {}
    if size is not None:
        account = await read_account(bus.connection, replicas or before[bus.log.stream]["config"]["num_replicas"])
        sizes = _plan(bus, before, size, account)

    def growth(stream: Stream) -> int:
        return sizes[stream] - int(before[stream]["config"]["max_bytes"]) if stream in sizes else 0

    after: Infos = {}
    try:
        for stream in sorted(before, key=growth):  # Those that shrink make room for those that grow.
            after[stream] = await stream.update(replicas, sizes.get(stream))
    except BusError as error:
        for stream in reversed(after):
            with contextlib.suppress(BusError):
                await stream.update(before[stream]["config"]["num_replicas"], before[stream]["config"]["max_bytes"])
        if not isinstance(error, NoRoomForStream | StoreFull):
            raise
        raise Refusal(
            "the server or the NATS account lacks the room. It sets aside --max-size twice for each copy, for the log "
            "and for large events. Give a smaller size, or raise its max_file_store. The limits are as they were."
        ) from None
    return [after[stream] for stream in before]


def _plan(bus: Bus, before: Infos, size: int, account: Account) -> dict[Stream, int]:
    sizes = dict.fromkeys([bus.log.stream, bus.blobs.stream], size)
    if size == NO_LIMIT:
        if account.requires_sizes:
            raise Refusal("the NATS account requires a size for every stream, so --max-size cannot be none.")
        return sizes
    if account.largest_stream and size > account.largest_stream:
        raise Refusal(f"the NATS account lets a stream have {account.largest_stream:,} bytes. Give that or less.")
    for stream in sizes:
        if size < (used := before[stream]["state"]["bytes"]):
            raise Refusal(f"{stream.name} holds {used:,} bytes, and a lower limit would drop some. Prune it first.")
    return sizes | (_small_streams(bus, before, size, account) if account.requires_sizes else {})


def _small_streams(bus: Bus, before: Infos, size: int, account: Account) -> dict[Stream, int]:
    """Size the other streams in proportion to the log, as far as the account has room left."""
    small = [stream for stream in bus.lasting_streams if stream not in (bus.log.stream, bus.blobs.stream)]
    wanted = {stream: size * share_of(stream.name) / share_of(bus.log.stream.name) for stream in small}
    scale = 1.0
    if account.unreserved is not None:
        ours = sum(max(before[stream]["config"]["max_bytes"], 0) for stream in bus.lasting_streams)
        scale = min((account.unreserved + ours - 2 * size) / sum(wanted.values()), 1)
    # A limit below what a stream holds would drop its oldest messages, and it may grow before the change is made.
    least = {stream: max(2 * before[stream]["state"]["bytes"], SMALLEST_STREAM) for stream in small}
    sizes = {stream: max(int(wanted[stream] * scale), least[stream]) for stream in small}
    return {stream: min(one, account.largest_stream or one) for stream, one in sizes.items()}
