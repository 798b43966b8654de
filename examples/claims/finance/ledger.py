"""The finance team's ledger is only ever added to. An entry changes what is reserved or paid for one claim."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from threading import Lock
from typing import Annotated

from handfast import Resource

SCHEMA = "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, at REAL, claim TEXT, reserved INT, paid INT)"


class Ledger:
    """The handlers' threads take turns at one connection. All amounts are in cents."""

    def __init__(self, path: str) -> None:
        self._sql, self._lock = sqlite3.connect(path, check_same_thread=False), Lock()
        self._sql.execute(SCHEMA)

    def book(self, key: str, claim: str, *, reserved: int = 0, paid: int = 0) -> None:
        """Add an entry, unless an earlier attempt has added one under this key."""
        with self._lock, self._sql:
            entry = (key, time.time(), claim, reserved, paid)
            self._sql.execute("INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, ?)", entry)

    def reserved_for(self, claim: str) -> int:
        with self._lock:
            return self._sql.execute("SELECT sum(reserved) FROM entries WHERE claim = ?", [claim]).fetchone()[0] or 0

    def totals(self, until: datetime) -> tuple[int, int]:
        """Return what was reserved at that time, and what had been paid."""
        with self._lock:
            query = "SELECT sum(reserved), sum(paid) FROM entries WHERE at <= ?"
            reserved, paid = self._sql.execute(query, [until.timestamp()]).fetchone()
        return reserved or 0, paid or 0

    def close(self) -> None:
        self._sql.close()


def open_ledger() -> Iterator[Ledger]:
    with closing(Ledger("ledger.db")) as ledger:
        yield ledger


Books = Annotated[Ledger, Resource(open_ledger)]
