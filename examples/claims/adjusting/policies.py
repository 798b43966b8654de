"""The adjusting team's database holds the policies, and what each claim has drawn from their limits."""

import sqlite3
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from queue import Queue
from typing import Annotated

from handfast import Resource

SCHEMA = """
CREATE TABLE IF NOT EXISTS policies (policy TEXT PRIMARY KEY, deductible_cents INTEGER, limit_cents INTEGER);
CREATE TABLE IF NOT EXISTS draws (claim TEXT PRIMARY KEY, policy TEXT, cents INTEGER);
INSERT OR IGNORE INTO policies VALUES ('home-1', 15000, 1000000), ('home-2', 15000, 1000000);
"""


class Pool:
    """A pool lends each of its connections to one handler at a time."""

    def __init__(self, path: str, size: int) -> None:
        self._all = [sqlite3.connect(path, check_same_thread=False) for _ in range(size)]
        self._all[0].executescript(SCHEMA)
        self._free = Queue[sqlite3.Connection]()
        for connection in self._all:
            self._free.put(connection)

    @contextmanager
    def transaction(self) -> Generator[sqlite3.Connection]:
        connection = self._free.get()
        try:
            with connection:
                yield connection
        finally:
            self._free.put(connection)

    def close(self) -> None:
        for connection in self._all:
            connection.close()


def open_pool() -> Iterator[Pool]:
    with closing(Pool("policies.db", size=4)) as pool:
        yield pool


Db = Annotated[Pool, Resource(open_pool)]
