"""This module finds out whether the server syncs each write to its disk before it acknowledges it.

A server does not tell its clients. Each node's JetStream report does, which is had from a monitoring port that the user
names, or from the system account if that exports it. A stream's configuration can also turn syncing off.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
from typing import Any, NamedTuple

from handfast.bus.connection import Connection
from handfast.bus.wire import Received
from handfast.contracts.exceptions import BusError

logger = logging.getLogger("handfast")

SYNCING_SERVER = "handfast-syncs"
"""An embedded server that syncs every write has this name, which every client sees."""
SYNC_FIX = "set `jetstream { sync_interval: always }` on every node, and restart each"
REPORTS = "$SYS.REQ.SERVER.PING.JSZ"
_TO_ACCEPT = "To accept that, set HANDFAST_FSYNC=optional."
_MONITOR_TIMEOUT = 3.0
_REPORT_TIMEOUT = 1.0

_warned_of: set[str] = set()
"""A process says only once of each server that it cannot tell."""


class Node(NamedTuple):
    name: str
    report: dict[str, Any]
    """This is what the node serves at /jsz. It is empty if `problem` says why there is none."""
    problem: str = ""

    @property
    def syncs(self) -> bool:
        return bool(self.report["config"].get("sync_always"))


def why_not_synced(config: dict[str, Any]) -> str | None:
    """Return what a stream's own configuration does to keep its writes from the disk, if anything."""
    if config["storage"] != "file":
        return "is kept in memory"
    return "has persist_mode async" if config.get("persist_mode") == "async" else None


def check_stream(connection: Connection, config: dict[str, Any]) -> None:
    if (why := why_not_synced(config)) and connection.settings.fsync != "optional":
        raise BusError(
            f"the stream {config['name']} {why}, so an acknowledged event can be lost. NATS cannot change that in "
            f"place, so take a backup with `handfast admin backup`, and restore it to a fresh server. {_TO_ACCEPT}"
        )


async def check_server(connection: Connection) -> None:
    """Raise BusError if a node is seen not to sync, and warn if that cannot be seen of every node."""
    settings = connection.settings
    if settings.fsync == "optional" or is_known_to_sync(connection):
        return
    nodes = await read_nodes(connection, settings.monitors)
    if careless := [node.name for node in nodes if node.report and not node.syncs]:
        raise BusError(
            f"nats-server does not sync its writes on {', '.join(careless)}, so an acknowledged event is lost if the "
            f"power fails. To mend it, {SYNC_FIX}. {_TO_ACCEPT}"
        )
    if settings.fsync == "required" and not are_all_seen(nodes) and settings.address not in _warned_of:
        _warned_of.add(settings.address)
        logger.warning(
            "cannot see whether NATS at %s syncs its writes%s. Unless every node has `sync_interval: always`, an "
            "acknowledged event is lost if the power fails. Name each node's monitoring port in HANDFAST_MONITOR, or "
            "set HANDFAST_FSYNC=assumed if you know that they sync.",
            settings.address,
            "".join(f" ({node.name} {node.problem})" for node in nodes if node.problem),
        )


def is_known_to_sync(connection: Connection) -> bool:
    return connection.server.get("server_name") == SYNCING_SERVER and not connection.is_clustered


def are_all_seen(nodes: list[Node]) -> bool:
    reports = [node.report for node in nodes if node.report]
    return bool(reports) and len({report["server_id"] for report in reports}) >= max(map(_cluster_size, reports))


async def read_nodes(connection: Connection, monitors: list[str], timeout: float = _MONITOR_TIMEOUT) -> list[Node]:
    """Ask the monitoring ports, or the system account if none is named."""
    if not monitors:
        return await _from_the_system_account(connection)
    return list(await asyncio.gather(*(_from_a_monitor(connection, url, timeout) for url in monitors)))


async def _from_a_monitor(connection: Connection, url: str, timeout: float) -> Node:
    import httpx  # This is slow to import, and most processes name no monitoring port.

    name = url.rpartition("@")[2]  # What comes before may be a password.
    try:
        async with asyncio.timeout(timeout), httpx.AsyncClient() as client:
            report = (await client.get(f"{'' if '://' in url else 'http://'}{url.rstrip('/')}/jsz")).json()
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ValueError):
        report = None
    if not _is_a_report(report):
        return Node(name, {}, "does not answer as a monitoring port of JetStream")
    return Node(name, report) if _is_ours(connection, report) else Node(name, {}, "belongs to another server")


async def _from_the_system_account(connection: Connection) -> list[Node]:
    nodes: dict[str, Node] = {}
    are_in = asyncio.Event()

    def take(data: bytes) -> None:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            answer = json.loads(data)
            if _is_a_report(report := answer["data"]) and _is_ours(connection, report):
                nodes[report["server_id"]] = Node(answer["server"]["name"], report)
        if are_all_seen(list(nodes.values())):
            are_in.set()

    def heard(message: Received) -> None:
        take(message.data)

    try:  # A plain request fails at once where the reports are not to be had, but it brings only the first.
        take(await connection.request(REPORTS, timeout=_REPORT_TIMEOUT))
    except BusError:
        return []
    if not are_in.is_set():
        inbox = connection.listen(connection.new_inbox(), heard)
        try:
            connection.client.post(REPORTS, inbox.subject, "", b"")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(are_in.wait(), _REPORT_TIMEOUT)
        finally:
            inbox.stop()
    return sorted(nodes.values(), key=lambda node: node.name)


def _is_a_report(report: Any) -> bool:
    if not isinstance(report, dict) or report.get("disabled"):
        return False
    return "server_id" in report and isinstance(report.get("config"), dict)


def _is_ours(connection: Connection, report: dict[str, Any]) -> bool:
    """A client of a leaf node or of a cluster has its streams on other nodes than the one that it talks to."""
    server = connection.server
    if report["server_id"] == server["server_id"] or not server.get("jetstream"):
        return True
    return connection.is_clustered and report.get("meta_cluster", {}).get("name") == server["cluster"]


def _cluster_size(report: dict[str, Any]) -> int:
    return int(report.get("meta_cluster", {}).get("cluster_size", 1))
