"""This module reads the limits that a NATS account, or the server itself, puts on the streams."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from handfast.bus.connection import REQUEST_TIMEOUT, Connection
from handfast.bus.refusals import NoRoomForStream, Refused, TooFewNodes

_SMALLEST_LIMIT, _LARGEST_LIMIT, _PRECISION = 1024, 2**60, 1.02
_FAR_OFF, _MOST_GROWTH = 2**30, 16
"""A limit does not matter yet if it is above this size, and would hold what is stored after that had grown so much."""


class Account(NamedTuple):
    """These are the account's limits for streams with some number of copies. None means that there is no limit.

    Each size is in bytes of one copy, so it can be compared with a stream's own `bytes` and `max_bytes`.
    """

    stored: int = 0
    reserved: int = 0
    """The account's streams have set aside so much with their `max_bytes`."""
    max_bytes: int | None = None
    largest_stream: int | None = None
    requires_sizes: bool = False
    streams: int = 0
    max_streams: int | None = None
    max_consumers: int | None = None
    """This limit is for each stream."""

    @property
    def unreserved(self) -> int | None:
        return None if self.max_bytes is None else max(self.max_bytes - self.reserved, 0)


async def read_account(connection: Connection, replicas: int) -> Account:
    """Raises NotPermitted for a user who may not ask."""
    info = await connection.api("INFO")
    # An account has one set of limits, against which every copy counts, or else a tier for each number of copies.
    if "tiers" not in info:
        return _account(info, replicas, copies_counted=replicas)
    if tier := info["tiers"].get(f"R{replicas}"):
        return _account(tier, replicas, copies_counted=1)
    return Account(max_bytes=0)


def _account(usage: dict[str, Any], replicas: int, copies_counted: int) -> Account:
    limits = usage["limits"]

    def limit(name: str) -> int | None:
        return limits[name] if limits[name] > 0 else None

    return Account(
        stored=usage["storage"] // replicas,
        reserved=usage["reserved_storage"],
        max_bytes=limits["max_storage"] // copies_counted if limits["max_storage"] >= 0 else None,
        largest_stream=limit("storage_max_stream_bytes"),
        requires_sizes=limits["max_bytes_required"],
        streams=usage["streams"],
        max_streams=limit("max_streams"),
        max_consumers=limit("max_consumers"),
    )


async def probe_the_servers_limit(connection: Connection, account: Account) -> float:
    """Return about how many bytes a single server has for an account that has no limit of its own.

    A server tells no client its limit. But it checks a new stream's size before the rest of its configuration, so a
    request that can never succeed shows whether a size would fit. A cluster checks in the other order. For a cluster,
    and for a limit that is too high to matter yet, this returns infinity.
    """
    name = f"{connection.settings.namespace}_presence"  # Every user may ask to create this stream.
    invalid = {"name": name, "storage": "file", "duplicate_window": -1}

    async def fits(size: int) -> bool:
        try:
            await connection.api(f"STREAM.CREATE.{name}", invalid | {"max_bytes": size})
        except Refused as error:
            return not isinstance(error, NoRoomForStream)
        return True

    high = max(_FAR_OFF, account.stored * _MOST_GROWTH)
    if account.max_bytes is not None or connection.is_clustered or await fits(high):
        return math.inf
    return await _largest_size(fits, high) + account.reserved


async def probe_a_clusters_room(connection: Connection, existing: dict[str, Any]) -> int | None:
    """Return about how many bytes the node that leads a cluster can still set aside, or None if it does not tell.

    That node checks the size in a change to an existing stream before it looks for nodes to hold the stream. So a
    request to move one to nodes that do not exist shows whether a size would fit, and changes nothing.
    """
    subject = f"$JS.API.STREAM.UPDATE.{existing['name']}"
    nowhere = existing | {"placement": {"tags": ["handfast-no-such-node"]}}

    async def once(size: int) -> bool:
        request = nowhere | {"max_bytes": max(existing["max_bytes"], 0) + size}
        try:
            await connection.ask_once(subject, json.dumps(request).encode(), REQUEST_TIMEOUT)
        except (Refused, TooFewNodes) as error:
            return not isinstance(error, NoRoomForStream)
        return True

    async def fits(size: int) -> bool:
        return await connection.retry(functools.partial(once, size))

    return None if await fits(_LARGEST_LIMIT) else await _largest_size(fits, _LARGEST_LIMIT)


async def _largest_size(fits: Callable[[int], Awaitable[bool]], high: int) -> int:
    low = _SMALLEST_LIMIT
    while high > low * _PRECISION:
        middle = math.isqrt(low * high)
        low, high = (middle, high) if await fits(middle) else (low, middle)
    return low


async def keep_consumers_within(connection: Connection, config: dict[str, Any]) -> bool:
    """Lower a stream configuration's limit of consumers to the account's, and return whether it was higher."""
    limit = (await read_account(connection, config["num_replicas"])).max_consumers
    if limit is None or 0 < config.get("max_consumers", 0) <= limit:
        return False
    config["max_consumers"] = limit
    return True
