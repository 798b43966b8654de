"""This module creates a stream, and fits its configuration to whatever the server or the account refuses."""

from __future__ import annotations

import logging
from typing import Any

import tenacity

from handfast.bus.account import Account, keep_consumers_within, probe_a_clusters_room, read_account
from handfast.bus.connection import Connection
from handfast.bus.refusals import NoRoomForStream, NotPermitted, Refused
from handfast.contracts.exceptions import BusError

logger = logging.getLogger("handfast")

TOO_MANY_CONSUMERS = 10026
_TOO_MANY_STREAMS = 10027
_NAME_IN_USE = 10058
_SUBJECTS_IN_USE = 10065
_NOT_A_CLUSTER = 10074
_SIZE_REQUIRED = 10113
_NO_SUCH_TIER = 10120
_SIZE_TOO_LARGE = 10122

WAIT_FOR_THE_UPGRADE = "Wait for `handfast admin upgrade` to end, or run it again if it was interrupted."

_SHARES = {"log": 0.2, "blobs": 0.2, "table": 0.1, "registry": 0.02}
"""Where it needs sizes, a mesh takes about half of the room, and leaves the rest to the user's other streams."""
_ASSUMED_ROOM = 2**30
"""This stands in where the account has no limit, and the server's is not known."""
_PRESENCE_BYTES = 8 * 2**20
_SMALLEST_IN_MEMORY = 2**20
SMALLEST_STREAM = 2**16
_SHRINKING = 8
_ROOM_IS_REPORTED_WITHIN = 15


def share_of(stream: str) -> float:
    """Return the part of the room that a stream gets where it needs a size."""
    return _SHARES[stream.rpartition("_")[2]]


async def create_stream(connection: Connection, config: dict[str, Any], beside: dict[str, Any] | None = None) -> None:
    """Create a stream unless another process does so first. Raises BusError, which says what to change.

    `beside` is the configuration of a stream that exists. With it, the new one gets a size on a cluster.
    """
    name, chosen = config["name"], connection.settings.replicas
    creation = _Creation(connection, config | {"num_replicas": chosen or 3})
    try:
        if beside and connection.is_clustered:
            await creation.take_a_share_of_the_cluster(beside)
        while True:
            try:
                await connection.api(f"STREAM.CREATE.{name}", creation.config)
                break
            except Refused as error:
                if error.code == _NAME_IN_USE:
                    return
                if not await creation.adapt_to(error):
                    raise BusError(f"cannot create {name}. {error}. {creation.fix_for(error)}".strip()) from None
    except NotPermitted:
        raise NotPermitted(
            f"the stream {name} does not exist, and this NATS user has no permission to create it. "
            "Have an administrator run `handfast admin streams`, or check HANDFAST_NAMESPACE. "
            "If the log is being rebuilt, `handfast admin upgrade` must end first."
        ) from None
    if connection.is_clustered and not chosen and creation.config["num_replicas"] == 1 and not creation.is_presence:
        logger.warning("%s has only one copy, because the NATS account allows no stream with three", name)


async def create_again(connection: Connection, operation: str, request: dict[str, Any]) -> dict[str, Any]:
    """Create or restore a stream that was just deleted. A cluster hears a little later that its room is free."""
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(NoRoomForStream),
        wait=tenacity.wait_fixed(0.25),
        stop=tenacity.stop_after_delay(_ROOM_IS_REPORTED_WITHIN if connection.is_clustered else 0),
        reraise=True,
    )
    return await retrying(connection.api, operation, request)


class _Creation:
    def __init__(self, connection: Connection, config: dict[str, Any]) -> None:
        self._connection, self.config = connection, config
        self.is_presence = config["storage"] == "memory"
        """A team's user may have to create this stream, so nothing about it depends on reading the account."""
        if self.is_presence and connection.is_clustered:  # Without a size, a cluster puts it on nodes with no memory.
            self.config["max_bytes"] = _PRESENCE_BYTES
        self._wanted = dict(self.config)

    async def take_a_share_of_the_cluster(self, beside: dict[str, Any]) -> None:
        """Set a size, since a node that reaches its own limit stops answering. A hosted account has its own shares."""
        account = await read_account(self._connection, beside["num_replicas"])
        if account.requires_sizes and account.max_bytes:
            return
        if room := await probe_a_clusters_room(self._connection, beside):
            room = max(room - max(account.stored - account.reserved, 0), 1)  # A stream with no size sets nothing aside.
        self.config["max_bytes"] = self._wanted["max_bytes"] = self._first_size(account, room)

    async def adapt_to(self, error: Refused) -> bool:
        """Change the configuration, and return False if nothing is left to try."""
        if error.code in (_NOT_A_CLUSTER, _NO_SUCH_TIER):
            return self._keep_one_copy()
        if error.code == TOO_MANY_CONSUMERS:
            return await keep_consumers_within(self._connection, self.config)
        if error.code == _SIZE_REQUIRED and "max_bytes" not in self.config:
            if self.is_presence:
                self.config["max_bytes"] = _PRESENCE_BYTES
            else:
                account = await read_account(self._connection, self.config["num_replicas"])
                self.config["max_bytes"] = self._first_size(account, account.max_bytes)
            return True
        if error.code == _SIZE_TOO_LARGE or isinstance(error, NoRoomForStream):
            return self._shrink() or self._move_to_disk() or (await self._has_no_tier() and self._keep_one_copy())
        return False

    def fix_for(self, error: Refused) -> str:
        if error.code == _SUBJECTS_IN_USE:
            return f"Either the log is being rebuilt, or HANDFAST_NAMESPACE is taken. {WAIT_FOR_THE_UPGRADE}"
        if error.code == _TOO_MANY_STREAMS:
            return "A mesh needs five streams. Remove others, or raise the NATS account's max_streams."
        if error.code in (_NOT_A_CLUSTER, _NO_SUCH_TIER):
            return f"Set HANDFAST_REPLICAS to a number of copies that it allows, and not {self.config['num_replicas']}."
        if error.code == _SIZE_TOO_LARGE or isinstance(error, NoRoomForStream):
            return "Make other streams smaller, or give the NATS account or the server's max_file_store more room."
        return ""

    def _first_size(self, account: Account, room: int | None) -> int:
        sizes = [int(share_of(self.config["name"]) * (room or _ASSUMED_ROOM))]
        if account.unreserved is not None:
            sizes.append(account.unreserved // 2)
        if account.largest_stream:
            sizes.append(account.largest_stream)
        return max(min(sizes), SMALLEST_STREAM)

    def _shrink(self) -> bool:
        smallest = _SMALLEST_IN_MEMORY if self.config["storage"] == "memory" else SMALLEST_STREAM
        if self.config.get("max_bytes", 0) <= smallest:
            return False
        self.config["max_bytes"] = max(self.config["max_bytes"] // _SHRINKING, smallest)
        return True

    def _move_to_disk(self) -> bool:
        if self.config["storage"] != "memory":
            return False
        self.config["storage"] = "file"
        self.config.pop("max_bytes", None)
        return True

    async def _has_no_tier(self) -> bool:
        """A plan may list a tier for three copies and give it no room."""
        return self.is_presence or (await read_account(self._connection, self.config["num_replicas"])).max_bytes == 0

    def _keep_one_copy(self) -> bool:
        if self._connection.settings.replicas or self.config["num_replicas"] == 1:
            return False
        self.config = self._wanted | {"num_replicas": 1}
        return True
