"""When to leave a cluster's node for another. No I/O.

A node that has lost the others still answers pings, and for a while reads too. Only a write needs them.
"""

from __future__ import annotations

# During an election no node answers, so the next ones are tried quickly. In the end it is patient again, or an
# overloaded cluster would never get an answer through.
_PATIENCE = (3.0, *[1.0] * 12, 10.0)


class Reach:
    def __init__(self) -> None:
        self._since: float | None = None
        self._moves, self._write_failed = 0, False

    def answered(self, *, is_write: bool) -> None:
        if is_write or not self._write_failed:
            self._since, self._moves, self._write_failed = None, 0, False

    def failed(self, asked_at: float, now: float, *, is_write: bool) -> bool:
        """Whether to move now."""
        self._since, self._write_failed = self._since or asked_at, self._write_failed or is_write
        if now - self._since < _PATIENCE[min(self._moves, len(_PATIENCE) - 1)]:
            return False
        self._since, self._moves = now, self._moves + 1
        return True
