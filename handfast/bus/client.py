"""Everything that a process reaches through its one connection."""

from __future__ import annotations

import functools

from handfast.bus.blobs import Blobs
from handfast.bus.connection import Connection
from handfast.bus.follow import Replies, SharedTrees
from handfast.bus.ledger import Ledger
from handfast.bus.log import Log
from handfast.bus.presence import Presence
from handfast.bus.stalls import Stalls
from handfast.bus.table import Table
from handfast.settings import Settings


class Bus:
    def __init__(self, settings: Settings, *, patient: bool = False) -> None:
        self.settings = settings
        self.connection = Connection(settings, patient=patient)
        self.blobs = blobs = Blobs(self.connection)
        self.stalls = Stalls(settings.ack_wait)
        self.log = Log(self.connection, blobs, self.stalls)
        self.attachments = self.log.attachments
        self.ledger = Ledger(self.connection, blobs)
        blobs.stream.witness = self.ledger.stream.witness = self.log.stream
        self.replies_to = functools.cache(functools.partial(Replies, self.log))
        self.trees = SharedTrees(self.log)
        self.presence = Presence(self.connection)
        self.table = Table(self.connection)
        self.lasting_streams = [self.log.stream, self.ledger.stream, self.table.stream, blobs.stream]
        self.streams = [*self.lasting_streams, self.presence.stream]

    async def open(self) -> None:
        """Connect, and create the streams if the server is empty."""
        try:
            await self.connection.open()
            await self.ledger.stream.ensure()
            for stream in (self.log.stream, self.blobs.stream):
                await stream.ensure(sized_beside=self.ledger.stream)
            for stream in (self.table.stream, self.presence.stream):
                await stream.ensure()
            self.log.hear_of_pruning()
        except BaseException:
            await self.close()
            raise

    async def upgrade(self, *, keep_limit: bool = False) -> list[str]:
        """Give the streams of an older release today's settings, and return a sentence for each change."""
        return await self.log.upgrade(keep_limit=keep_limit) + await self.table.upgrade() + await self.blobs.upgrade()

    async def delete_streams(self) -> None:
        """Remove the whole mesh. Only for the throw-away ones of tests."""
        for stream in self.streams:
            await stream.delete()

    async def close(self) -> None:
        await self.connection.close()
