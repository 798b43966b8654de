"""This module decides whether the node that answers for a stream is behind what this process knows. It does no I/O.

In a cluster, even a stream's leader can lack a message that a process has been given. A consumer on another node may
deliver it before the leader has written it, and a leader that is cut off goes on answering reads for some seconds.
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
        self._stream = stream
        self._shown = self._epoch = 0
        """The highest sequence that the leader has shown to have, and the connection's epoch in which it did."""
        self._behind_since: float | None = None

    def note_heard(self, seq: int) -> None:
        """Note a sequence from a delivery or a notification, which the leader need not have yet."""
        self.newest = max(self.newest, seq)

    def note_shown(self, seq: int, epoch: int) -> None:
        """Note a sequence from the leader's own answer."""
        self._shown, self._epoch = max(self._shown_in(epoch), seq), epoch
        self.note_heard(seq)

    def has_shown(self, known: int, epoch: int) -> bool:
        """Return whether the leader has shown to have a sequence that `newest` once was."""
        return self._shown_in(epoch) >= min(known, self.newest)

    def _shown_in(self, epoch: int) -> int:
        return self._shown if epoch == self._epoch else 0

    def is_behind(self, last_seq: int, known: int, now: float) -> bool:
        """Judge a node by its last sequence. `known` is what `newest` was when the node was asked."""
        if last_seq < min(known, self.newest):
            self._shown = min(self._shown, last_seq)
            self._behind_since = now if self._behind_since is None else self._behind_since
            if now - self._behind_since < LONGEST_LAG:
                return True
            logger.warning("the stream %s has lost messages: it had %d, and ends at %d.", self._stream, known, last_seq)
            self.newest = last_seq
        self._behind_since = None
        return False
