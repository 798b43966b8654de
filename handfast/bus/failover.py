"""This module decides when a connection should fail over to another node of the cluster. It does no I/O.

A node that is cut off from the others still answers pings, and for a while it answers reads too. Only a write needs the
other nodes. So reads and writes are tracked separately, and a success of one kind does not reset the other.
"""

from __future__ import annotations

# These are the seconds to wait before each successive failover. During an election no node answers, so the next nodes
# are tried quickly. The last wait is long again, or an overloaded cluster would never have time to answer.
_PATIENCE = (3.0, *[1.0] * 12, 10.0)


class Failover:
    """This class tracks how long one connection's reads and writes have gone unanswered."""

    def __init__(self) -> None:
        self._since: dict[bool, float] = {}
        """For writes (True) and reads (False), this is the time since which this node has answered none."""
        self._moves = {False: 0, True: 0}

    def answered(self, *, is_write: bool) -> None:
        self._since.pop(is_write, None)
        self._moves[is_write] = 0

    def failed(self, asked_at: float, now: float, *, is_write: bool) -> bool:
        """Record an unanswered request, and return whether to fail over now."""
        if now - self._since.setdefault(is_write, asked_at) < _PATIENCE[min(self._moves[is_write], len(_PATIENCE) - 1)]:
            return False
        for kind in self._since:
            self._since[kind] = now
            self._moves[kind] += 1
        return True
