"""One JetStream stream, read from its leader: a replica's answer can be stale."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import json
import math
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from datetime import datetime
from typing import Any, NamedTuple

from handfast.bus import durability
from handfast.bus.account import keep_consumers_within
from handfast.bus.connection import REQUEST_TIMEOUT, Connection
from handfast.bus.creation import TOO_MANY_CONSUMERS, WAIT_FOR_THE_UPGRADE, create_stream
from handfast.bus.freshness import Freshness
from handfast.bus.refusals import NoRoomForStream, Refused, TooFewNodes
from handfast.bus.versions import QUICK_BATCHES, Version, check_version
from handfast.contracts.exceptions import BusError, BusUnavailable, StoreReplaced

FORMAT = "1"
"""The format of the streams themselves. Each fact and each record also names its own."""
BEING_REBUILT = "none (`handfast admin upgrade` is rebuilding it, and must be run again if it was interrupted)"
"""This stands in for the log's format meanwhile. Release 0.2.0 prints it when it refuses to start."""
_NO_MESSAGE = 10037
_INVALID_CONFIG = 10052
NO_STREAM = 10059
_WRONG_LAST_SEQUENCE = 10071
_EXPECTED = "Nats-Expected-Last-Subject-Sequence"
_MOST_IN_A_WINDOW = 128
_PAST_EVERY_SUBJECT = 2**31 - 1
_NEVER = 10**17
_LONGEST_PURGE = 600
_CLOCK_TRUSTED_FOR = 1.0
_BATCH_LENGTHS, _LARGEST_BATCH = range(12, 1001), 4 * 2**20
"""A single server stages a batch in files, which costs as much as a dozen writes. By default it takes 1,000 in one."""
_KEEPING = {"max_age": 0, "max_msgs_per_subject": -1, "discard": "new"}


Write = tuple[str, bytes, str, str]
"""A message's subject, data and headers, and a guard that no stored message may match."""


class Message(NamedTuple):
    subject: str
    headers: str
    data: bytes
    seq: int
    at: float


class Listing(NamedTuple):
    subjects: list[str]
    last_seq: int
    now: float
    """The server's time when it answered."""


class Count(NamedTuple):
    subjects: int
    last_seq: int
    now: float


def has_been_used(state: dict[str, Any]) -> bool:
    """Return whether a stream has ever held a message. A new one may have passed over sequence 1."""
    return bool(state["messages"] or state["last_seq"] > 1)


def timestamp(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def _guarded(guard: str, after: int) -> str:
    return f"{_EXPECTED}: {after}\r\n{_EXPECTED}-Subject: {guard}\r\n"


def _each_guarded(messages: Sequence[Write]) -> list[tuple[str, bytes, str]]:
    return [(subject, data, headers + _guarded(guard, 0)) for subject, data, headers, guard in messages]


class Stream:
    def __init__(self, connection: Connection, name: str, *, spare_subject: str = "", **config: Any) -> None:
        self.connection, self.name = connection, name
        self.spare_subject = spare_subject
        """A stream that holds the data of runs has one subject that nothing reads."""
        self._config = {"name": name, "storage": "file", "discard": "new", **config}
        self.stored_config: dict[str, Any] = {}
        """The configuration that the server had when this process connected, or last changed it."""
        self._identity: str | None = None
        self._clock_offset = time.time() - time.monotonic()
        self._clock_checked_at = -math.inf
        self.freshness = Freshness(name)
        self.witness: Stream | None = None
        """The messages of that stream refer to this one's. So a node that is behind in it is not read here either."""

    async def ensure(self, *, sized_beside: Stream | None = None) -> None:
        """Create the stream unless it exists. An existing one keeps the limits that its operator gave it.

        With `sized_beside`, a new stream on a cluster gets a size. The cluster's room is measured through that stream.
        Raises BusError if the stream must last, and is seen not to be synced to the disk.
        """
        is_lasting = self._config["storage"] == "file"
        if is_lasting and not self.connection.has_checked_syncing:
            await durability.check_server(self.connection)
            self.connection.has_checked_syncing = True
        try:
            info = await self.connection.api(f"STREAM.INFO.{self.name}")
        except Refused as error:
            if error.code != NO_STREAM:
                raise
            metadata = {"format": FORMAT, **({"identity": uuid.uuid4().hex} if is_lasting else {})}
            beside = sized_beside.stored_config if sized_beside else None
            await create_stream(self.connection, self._config | {"metadata": metadata}, beside)
            info = await self.connection.retry(self._info_once_created)
            await self.pass_over_sequence_1()
        self._clock_offset, self.stored_config = timestamp(info["ts"]) - time.monotonic(), info["config"]
        metadata = info["config"].get("metadata", {})
        found, self._identity = metadata.get("format"), metadata.get("identity")
        if found == BEING_REBUILT:
            raise BusError(f"the stream {self.name} is being rebuilt. {WAIT_FOR_THE_UPGRADE}")
        if found != FORMAT:
            raise BusError(
                f"the stream {self.name} is in format {found}, and this release reads format {FORMAT}. "
                "Upgrade handfast, or set HANDFAST_NAMESPACE to use streams of your own."
            )
        check_version(self.server_version, self.connection.settings.address)
        if is_lasting:
            durability.check_stream(self.connection, info["config"])

    async def _info_once_created(self) -> dict[str, Any]:
        """On a cluster, another process takes the name a moment before its stream exists."""
        try:
            return await self.connection.api(f"STREAM.INFO.{self.name}")
        except Refused as error:
            if error.code == NO_STREAM:
                raise BusUnavailable(f"{self.name} is being created") from None
            raise

    async def pass_over_sequence_1(self) -> None:
        """While a stream has a message at sequence 1, erasing must wait minutes for the server to rewrite its index."""
        if self.spare_subject:
            with contextlib.suppress(BusError):
                await self.connection.jetstream(self.spare_subject, b"", "Nats-Expected-Last-Sequence: 0\r\n")
                await self.connection.api(f"STREAM.PURGE.{self.name}", {"filter": self.spare_subject})

    @property
    def server_version(self) -> Version:
        """Return the version of the node that led this stream at `ensure`, which need not be the connection's."""
        said = self.stored_config.get("metadata", {}).get("_nats.ver")
        return Version.parse(said) if said else self.connection.version

    async def update(self, replicas: int | None, max_bytes: int | None) -> dict[str, Any]:
        """Also puts back the policy that nothing is dropped. Returns what `info` does."""
        config = _KEEPING | self._config
        del config["storage"]  # It cannot be changed, and an account without memory has it all on disk.
        config |= {name: value for name, value in (("num_replicas", replicas), ("max_bytes", max_bytes)) if value}
        return await self.change(**config)

    async def change(self, **settings: Any) -> dict[str, Any]:
        before = (await self.info())["config"]
        config = before | settings
        if config.get("persist_mode") == "async":  # The server takes no batches for such a stream.
            config.pop("allow_atomic", None)
        subject = f"$JS.API.STREAM.UPDATE.{self.name}"

        async def once() -> dict[str, Any]:
            try:
                return await self.connection.ask_once(subject, json.dumps(config).encode(), REQUEST_TIMEOUT)
            except (Refused, TooFewNodes) as error:  # The cluster is up, so no more nodes are waited for.
                if isinstance(error, NoRoomForStream):
                    raise
                is_over = isinstance(error, Refused) and error.code == TOO_MANY_CONSUMERS
                if is_over and await keep_consumers_within(self.connection, config):
                    return await once()
                is_invalid = isinstance(error, Refused) and error.code == _INVALID_CONFIG
                if is_invalid and config["max_consumers"] != before["max_consumers"]:
                    config["max_consumers"] = before["max_consumers"]  # No server before 2.12.5 can change it.
                    return await once()
                raise BusError(f"cannot change {self.name}: {error}") from None

        info = await self.connection.retry(once)
        self.stored_config = info["config"]
        return info

    def drops_messages(self, config: dict[str, Any]) -> bool:
        """Whether the server's configuration of this stream has a limit that `update` would remove."""
        return any(config[name] != self._config.get(name, safe) for name, safe in _KEEPING.items())

    async def delete(self) -> None:
        await self.connection.api(f"STREAM.DELETE.{self.name}")
        self.freshness = Freshness(self.name)

    async def purge(self, **which: str | int) -> None:
        """Remove the messages before a `seq`, or those that match a `filter`."""
        assert all(which.values()), "without either, the server would remove everything"
        await self.connection.ask_once(f"$JS.API.STREAM.PURGE.{self.name}", json.dumps(which).encode(), _LONGEST_PURGE)

    async def consumers(self) -> Sequence[dict[str, Any]]:
        found: Sequence[dict[str, Any]] = []
        while True:
            page = await self.connection.api(f"CONSUMER.LIST.{self.name}", {"offset": len(found)})
            found = [*found, *(page["consumers"] or ())]
            if not page["consumers"] or len(found) >= page["total"]:
                return found

    async def check_permission(self, subject: str) -> None:
        """Raises NotPermitted if this user may not write there. Its guard can never hold, so it stores nothing."""
        await self.write(subject, b"", "", guard=subject, after=_NEVER)

    async def write(self, subject: str, data: bytes, headers: str, *, guard: str, after: int) -> int | None:
        """Store a message if the last one matching `guard` is `after` (0: if there is none). None if another stands.

        No Nats-Msg-Id: a cluster without quorum has called a message a duplicate that it never stored.
        """
        try:
            seq: int = (await self.connection.jetstream(subject, data, headers + _guarded(guard, after)))["seq"]
        except Refused as error:
            if error.code == _WRONG_LAST_SEQUENCE:
                return None
            raise
        self.note_shown(seq)
        return seq

    async def try_all(self, messages: Sequence[Write]) -> Sequence[bool]:
        """Send each message once, and return which are known to be stored."""
        seqs = await self.connection.try_writes(_each_guarded(messages))
        self.note_shown(max(seqs, default=0))
        return [seq > 0 for seq in seqs]

    async def write_all(self, messages: Sequence[Write]) -> None:
        """Store messages in any order, each unless its guard matches one."""
        if await self._try_as_a_batch(messages):
            return
        stored = await self.try_all(messages)
        in_doubt = (message for message, is_stored in zip(messages, stored, strict=True) if not is_stored)
        await asyncio.gather(*(self.write(*message[:3], guard=message[3], after=0) for message in in_doubt))

    async def write_in_order(self, messages: Sequence[Write]) -> None:
        """Store messages in order, each unless its guard matches one.

        A server that is busy or nearly full may drop one message and store the next. So unless they go as a batch, each
        waits for the one before it.
        """
        if await self._try_as_a_batch(messages):
            return
        for subject, data, headers, guard in messages:
            await self.write(subject, data, headers, guard=guard, after=0)

    async def _try_as_a_batch(self, messages: Sequence[Write]) -> bool:
        """Store messages with one sync, if that is possible and quicker. Return whether they are known to be stored."""
        is_worth_it = len(messages) in _BATCH_LENGTHS and sum(len(one[1]) for one in messages) <= _LARGEST_BATCH
        if not (is_worth_it and self.stored_config.get("allow_atomic") and self.server_version >= QUICK_BATCHES):
            return False
        self.note_shown(seq := await self.connection.try_batch(_each_guarded(messages)))
        return seq > 0

    async def get(self, **request: str | int) -> Message | None:
        """One message, by `seq`, `last_by_subj`, or `next_by_subj` from `seq` on."""
        if not self._may_be_behind:
            return await self._get(request)
        known = [(stream.freshness, stream.freshness.newest) for stream in (self, self.witness) if stream]
        is_right_if_found = "last_by_subj" not in request
        while True:
            epoch = self.connection.epoch
            is_current = all(freshness.has_shown(seq, epoch) for freshness, seq in known)
            if is_current or is_right_if_found:
                message = await self._get(request)
                if (message and is_right_if_found) or (is_current and epoch == self.connection.epoch):
                    self.note_shown(message.seq if message else 0)
                    return message
            await self.info()

    def note_shown(self, seq: int) -> None:
        """Note a sequence that the leader has just answered with."""
        self.freshness.note_shown(seq, self.connection.epoch)

    @property
    def _may_be_behind(self) -> bool:
        """The stream of live replicas is left out, since in memory its sequences begin again after a restart."""
        return self.connection.is_clustered and self._config["storage"] == "file"

    async def _get(self, request: dict[str, str | int]) -> Message | None:
        try:
            found = (await self.connection.api(f"STREAM.MSG.GET.{self.name}", request))["message"]
        except Refused as error:
            if error.code == _NO_MESSAGE:
                return None
            raise
        headers = base64.b64decode(found.get("hdrs", "")).decode(errors="replace")
        data = base64.b64decode(found.get("data", ""))
        return Message(found["subject"], headers, data, found["seq"], timestamp(found["time"]))

    async def walk(self, pattern: str, start: int = 1, end: int | None = None) -> AsyncGenerator[Message]:
        """The messages that match, in order, from sequence `start` up to and including `end`."""
        while end is None or start <= end:
            message = await self.get(next_by_subj=pattern, seq=start)
            if message is None or (end is not None and message.seq > end):
                return
            yield message
            start = message.seq + 1

    async def walk_back(self, pattern: str, before: int | None = None) -> AsyncGenerator[Message]:
        """The messages that match, newest first, window by window: a stream can only be walked forwards."""
        first, last = await self.bounds()
        end, width = last if before is None else before - 1, _MOST_IN_A_WINDOW
        while end >= max(first, 1):
            start, found = max(end - width + 1, first, 1), []
            async with aclosing(self.walk(pattern, start, end)) as window:
                async for message in window:
                    found.append(message)
                    if len(found) > _MOST_IN_A_WINDOW:
                        width //= 2
                        break
                else:
                    for message in reversed(found):
                        yield message
                    end, width = start - 1, width * 2 if len(found) < _MOST_IN_A_WINDOW // 2 else width

    async def first_since(self, time: float) -> int:
        """The sequence of the first message stored at or after a time, or else of the next to be stored."""
        low, last = await self.bounds()
        low, high = max(low, 1), last + 1
        while low < high:
            middle = (low + high) // 2
            message = await self.get(next_by_subj=">", seq=middle)
            low, high = (message.seq + 1, high) if message and message.at < time else (low, middle)
        return low

    async def list(self, pattern: str) -> Listing:
        """The subjects that match and hold a message. Quick at any age, unlike a get with a wildcard."""
        subjects: dict[str, int] = {}
        while True:
            info = await self.info({"subjects_filter": pattern, "offset": len(subjects)})
            page = info["state"].get("subjects", {})
            subjects |= page
            if not page or len(subjects) >= info["total"]:
                return Listing([*subjects], info["state"]["last_seq"], timestamp(info["ts"]))

    async def count(self, pattern: str) -> Count:
        info = await self.info({"subjects_filter": pattern, "offset": _PAST_EVERY_SUBJECT})
        return Count(info["total"], info["state"]["last_seq"], timestamp(info["ts"]))

    async def bounds(self) -> tuple[int, int]:
        """The first and the last sequence."""
        state = (await self.info())["state"]
        return state["first_seq"], state["last_seq"]

    def now(self) -> float:
        """Return the server's time. Time limits use only that clock, so a step of this machine's changes none."""
        return time.monotonic() + self._clock_offset

    async def checked_now(self) -> float:
        """Return the server's time, and ask the server unless it has just said. Its own clock may have stepped."""
        if time.monotonic() - self._clock_checked_at > _CLOCK_TRUSTED_FOR:
            await self.info()
        return self.now()

    async def info(self, request: dict[str, Any] | None = None) -> dict[str, Any]:
        """Wait for a node that has every message that this process has heard of, here and in the witness."""
        witness = self.witness if self._may_be_behind else None
        while True:
            epoch = self.connection.epoch
            if witness and not witness.freshness.has_shown(witness.freshness.newest, epoch):
                await witness.info()
            info = await self._info(request)
            if not witness or epoch == self.connection.epoch:
                return info

    async def _info(self, request: dict[str, Any] | None) -> dict[str, Any]:
        asked, known = time.monotonic(), self.freshness.newest

        def check(info: dict[str, Any]) -> None:
            if self._identity and info["config"].get("metadata", {}).get("identity") != self._identity:
                raise StoreReplaced(f"the stream {self.name} was deleted and made anew. Restart this process.")
            if self._may_be_behind and self.freshness.is_behind(info["state"]["last_seq"], known, time.monotonic()):
                raise BusUnavailable("the node that answers is behind the others")
            self.note_shown(info["state"]["last_seq"])

        try:
            info = await self.connection.api(f"STREAM.INFO.{self.name}", request, check)
        except Refused as error:
            if error.code == NO_STREAM and self._identity:
                raise BusError(f"the stream {self.name} is gone. If it was deleted, restart this process.") from None
            raise
        # The server read its clock at some time between the question and the answer.
        server = timestamp(info["ts"])
        self._clock_offset = min(max(self._clock_offset, server - time.monotonic()), server - asked)
        self._clock_checked_at = asked
        return info
