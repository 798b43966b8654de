"""This module waits for the nodes of a cluster that hold copies of a stream. On one server there is nothing to do."""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from typing import Any

from handfast.bus.refusals import Refused
from handfast.bus.stream import Stream
from handfast.contracts.exceptions import Refusal

_BETWEEN_LOOKS = 0.05
# Under load a healthy node is always a few entries behind.
_MOST_LAG, _LONGEST_SILENCE_NANOSECONDS = 100, 250_000_000
_PROBE_KEPT_NANOSECONDS = 10 * 10**9
_LONGEST_CATCHING_UP = 600


def is_replicated(info: dict[str, Any]) -> bool:
    return bool(info["config"]["num_replicas"] > 1)


def followers(info: dict[str, Any]) -> list[dict[str, Any]]:
    return list(info.get("cluster", {}).get("replicas") or ())


def _keeps_up(node: dict[str, Any]) -> bool:
    is_close = 0 < node.get("lag", 0) <= _MOST_LAG and 0 < node.get("active", 0) <= _LONGEST_SILENCE_NANOSECONDS
    return not node.get("offline") and (node["current"] or is_close)


async def nodes_that_stay_behind(stream: Stream) -> list[str]:
    """Wait until every copy keeps up with the leader. Return the nodes that do not within `bus_timeout`."""
    give_up = time.monotonic() + stream.connection.settings.bus_timeout
    while True:
        behind = [node["name"] for node in followers(await stream.info()) if not _keeps_up(node)]
        if not behind or time.monotonic() > give_up:
            return behind
        await asyncio.sleep(_BETWEEN_LOOKS)


async def until_every_copy_has(stream: Stream, seq: int) -> None:
    """Wait until each node has carried out everything up to the write of a message.

    The leader knows only what a node has received. But a consumer with one replica is placed on a random node, and
    begins at the end of that node's own copy.
    """
    done, give_up = set[str](), time.monotonic() + _LONGEST_CATCHING_UP
    while True:
        info = await stream.info()
        if not (waiting := {info["cluster"]["leader"], *(node["name"] for node in followers(info))} - done):
            return
        if behind := sorted(waiting) if time.monotonic() > give_up else await nodes_that_stay_behind(stream):
            raise Refusal(f"the copy of {stream.name} on {', '.join(behind)} stays behind. Mend that, and try again.")
        node, last_seq = await _look_at_any_copy(stream)
        if last_seq >= seq:
            done.add(node)
        else:
            await asyncio.sleep(_BETWEEN_LOOKS)


async def _look_at_any_copy(stream: Stream) -> tuple[str, int]:
    name = f"_probe-{uuid.uuid4().hex}"
    config = {
        "name": name,
        "deliver_policy": "new",
        "ack_policy": "explicit",
        "num_replicas": 1,
        "mem_storage": True,
        "inactive_threshold": _PROBE_KEPT_NANOSECONDS,
    }
    request = {"stream_name": stream.name, "config": config}
    probe = await stream.connection.api(f"CONSUMER.CREATE.{stream.name}.{name}", request)
    with contextlib.suppress(Refused):  # It may be gone already.
        await stream.connection.api(f"CONSUMER.DELETE.{stream.name}.{name}")
    return probe["cluster"]["leader"], probe["delivered"]["stream_seq"]
