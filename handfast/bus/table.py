"""A key-value table, which holds the indexes and the state that replicas share, such as that of a breaker."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from pydantic import BaseModel, ValidationError

from handfast.bus.connection import Connection, NotPermitted
from handfast.bus.stream import Message, Stream
from handfast.contracts.exceptions import Refusal, StoreFull

S = TypeVar("S", bound=BaseModel)
_LARGEST_VALUE = 500_000
_MOVED = "moved"
_NO_POSITION = 1
"""A listing cannot go on from a place that it reached while rows were moving, and this one is always refused."""


class Row(NamedTuple):
    key: str
    value: bytes
    revision: int


class Table:
    """Keys are subject tokens joined by dots, and patterns may have wildcards."""

    def __init__(self, connection: Connection) -> None:
        namespace = connection.settings.namespace
        self._connection, self._prefix = connection, f"{namespace}.table."
        self.changing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        """A process changes a row one change at a time, since each that loses a race must read the row again."""
        self.stream = Stream(
            connection,
            f"{namespace}_table",
            subjects=[f"{self._prefix}>"],
            max_msgs_per_subject=1,
            allow_msg_ttl=True,
            allow_direct=True,
        )

    def subject(self, key: str) -> str:
        return self._prefix + key

    @property
    def largest_value(self) -> int:
        return min(_LARGEST_VALUE, self._connection.client.max_payload // 2)

    async def upgrade(self) -> list[str]:
        """Give a table that an older release created today's settings, and say what has changed."""
        if self.stream.stored_config["allow_direct"]:
            return []
        await self.stream.change(allow_direct=True)
        return ["The table can now be read in batches, which a search does."]

    async def get(self, key: str) -> Row:
        """A row that is not there has an empty value."""
        message = await self.stream.get(last_by_subj=self._prefix + key)
        return self._row(message) if message else Row(key, b"", 0)

    async def put(self, key: str, value: bytes, *, kept_for: int | None = None) -> None:
        """With `kept_for`, the server drops the row after so many seconds."""
        headers = f"Nats-TTL: {kept_for}s\r\n" if kept_for else ""
        self.stream.note_shown((await self._connection.jetstream(self._prefix + key, value, headers))["seq"])

    async def replace(self, row: Row, value: bytes) -> Row | None:
        """None if the row has changed since it was read. An empty value removes the row."""
        subject, headers = self._prefix + row.key, "" if value else "Nats-TTL: 1s\r\n"
        revision = await self.stream.write(subject, value, headers, guard=subject, after=row.revision)
        return None if revision is None else Row(row.key, value, revision)

    async def remove(self, key: str) -> None:
        """Write an empty value that soon expires, which needs no more permission than writing the row did."""
        # Readers check each row against the log, and will try to remove it again.
        with contextlib.suppress(StoreFull, NotPermitted):
            await self.put(key, b"", kept_for=1)

    async def count(self, pattern: str) -> int:
        """The count may include rows that were removed a moment ago."""
        return (await self.stream.count(self._prefix + pattern)).subjects

    async def keys(self, pattern: str) -> tuple[list[str], int]:
        """Return the keys that match, and a revision after which `rows` has any that are missing from them."""
        _, revision = await self.stream.bounds()
        listing = await self.stream.list(self._prefix + pattern)
        return [subject.removeprefix(self._prefix) for subject in listing.subjects], revision

    async def rows(self, pattern: str, *, past: int | None = None) -> AsyncGenerator[Row]:
        """Yield rows, oldest first. `past` is the revision at which an earlier listing ended."""
        async for message in self.stream.walk(self._prefix + pattern, (past or 0) + 1):
            if message.data:
                yield self._row(message)

    async def newest_first(self, pattern: str, past: int | None = None) -> AsyncGenerator[tuple[Row, int]]:
        """Yield each row at least once, with the position from which a listing may go on. Raises Refusal."""
        first, last = await self.stream.bounds()
        is_moving = await self.check_position(past) > first
        async for message in self.stream.walk_back(self._prefix + pattern, past or last + 1):
            if message.data:
                yield self._row(message), _NO_POSITION if is_moving else message.seq
        if await self.check_position(past) > first:  # Some rows may have moved away before the walk reached them.
            async for row in self.rows(pattern, past=last):
                yield row, _NO_POSITION

    async def announce_a_move(self, through: int) -> None:
        """Say that every row up to this revision is about to get a new one."""
        await self.put(_MOVED, b"%d" % through)

    async def check_position(self, position: int | None) -> int:
        """Raise Refusal if rows have moved since a listing ended there. Return the revision up to which they have."""
        moved = int((await self.get(_MOVED)).value or 0)
        if position and position <= moved:
            raise Refusal("an erasure has reordered this list since the last page. Start from the first page.")
        return moved

    def _row(self, message: Message) -> Row:
        return Row(message.subject.removeprefix(self._prefix), message.data, message.seq)


class Shared(Generic[S]):
    """One row of the table as a Pydantic model, which replicas change by compare-and-set."""

    def __init__(self, table: Table, key: str, model: type[S]) -> None:
        self._table, self._key, self._model = table, key, model
        self._changing = table.changing.setdefault(key, asyncio.Lock())

    async def read(self) -> S:
        return self._parse((await self._table.get(self._key)).value)

    async def change(self, step: Callable[[S], S]) -> tuple[S, S]:
        """The state before and after."""
        if (state := await self.read()) == step(state):
            return state, state
        async with self._changing:
            while True:
                row = await self._table.get(self._key)
                new = step(old := self._parse(row.value))
                if new == old or await self._table.replace(row, new.model_dump_json().encode()):
                    return old, new

    def _parse(self, value: bytes) -> S:
        try:
            return self._model.model_validate_json(value)
        except ValidationError:
            return self._model()
