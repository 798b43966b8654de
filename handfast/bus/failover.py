"""When to leave a cluster's node for another. No I/O.

A node that has lost the others still answers pings, and for a while reads too. Only a write needs them.
So reads and writes are watched apart, and one kind that works does not vouch for the other.
"""

from __future__ import annotations

# During an election no node answers, so the next ones are tried quickly. In the end it is patient again, or an
# overloaded cluster would never get an answer through.
_PATIENCE = (3.0, *[1.0] * 12, 10.0)


class Failover:
    def __init__(self) -> None:
        self._since: dict[bool, float] = {}
        """By whether it is of writes: since when none has been answered on this node."""
        self._moves = {False: 0, True: 0}

    def answered(self, *, is_write: bool) -> None:
        self._since.pop(is_write, None)
        self._moves[is_write] = 0

    def failed(self, asked_at: float, now: float, *, is_write: bool) -> bool:
        """Whether to move now."""
        if now - self._since.setdefault(is_write, asked_at) < _PATIENCE[min(self._moves[is_write], len(_PATIENCE) - 1)]:
            return False
        for kind in self._since:
            self._since[kind] = now
            self._moves[kind] += 1
        return True
