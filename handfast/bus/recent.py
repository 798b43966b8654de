"""The facts that a process has lately read. A fact never changes, so it can be cached. That one is missing never is."""

from __future__ import annotations

import time

from handfast.core.entries import Fact
from handfast.core.facts import Address

_FACT_OVERHEAD = 3000


class RecentFacts:
    """Holds two generations, and drops the older whole. A cache that evicts one at a time cost a tenth of a join."""

    def __init__(self, size: int, seconds: float) -> None:
        self._size, self._seconds = size // 2, seconds / 2
        self.clear()

    def clear(self) -> None:
        self._old: dict[Address, Fact] = {}
        self._new: dict[Address, Fact] = {}
        self._room, self._turns_at = self._size, time.monotonic() + self._seconds

    def add(self, fact: Fact) -> None:
        if self._room < 0 or time.monotonic() > self._turns_at:
            self._turn()
        self._room -= _FACT_OVERHEAD + len(fact.data or b"")
        self._new[fact.address] = fact

    def get(self, address: Address) -> Fact | None:
        if time.monotonic() > self._turns_at:
            self._turn()
        return self._new.get(address) or self._old.get(address)

    def _turn(self) -> None:
        kept, kept_until = self._new, self._turns_at + self._seconds
        self.clear()
        if time.monotonic() < kept_until:
            self._old, self._turns_at = kept, min(self._turns_at, kept_until)
