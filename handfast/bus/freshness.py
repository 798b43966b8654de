"""This module decides whether the node that answers for a stream is behind what this process knows. It does no I/O.

A leader that is cut off from the other nodes goes on answering reads for some seconds. A process that fails over to it
would take a fact that it has just been told of for a missing one.
"""

from __future__ import annotations

import logging

logger = logging.getLogger("handfast")

LONGEST_LAG = 60.0
"""A leader that is cut off steps down long before this. A stream that is still behind has lost messages."""


class Freshness:
    def __init__(self, stream: str) -> None:
        self.newest = 0
        """The highest sequence that this process knows to have been stored."""
        self.checked_in = 0
        """The connection's epoch in which the node that answers was last seen to have that sequence."""
        self._stream = stream
        self._behind_since: float | None = None

    def note_stored(self, seq: int) -> None:
        self.newest = max(self.newest, seq)

    def is_behind(self, last_seq: int, known: int, now: float) -> bool:
        """Judge a node by its last sequence. `known` is what `newest` was when the node was asked."""
        if last_seq < min(known, self.newest):
            self._behind_since = now if self._behind_since is None else self._behind_since
            if now - self._behind_since < LONGEST_LAG:
                return True
            logger.warning("the stream %s has lost messages: it had %d, and ends at %d.", self._stream, known, last_seq)
            self.newest = last_seq
        self._behind_since = None
        self.note_stored(last_seq)
        return False
