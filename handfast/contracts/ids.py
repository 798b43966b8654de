"""This module states how long an id that a client chooses may be, such as a run's id or the key of a later event."""

from __future__ import annotations

from handfast.contracts.exceptions import InvalidEvent

LONGEST_ID = 1024


def too_long(what: str, value: str) -> InvalidEvent:
    return InvalidEvent(
        f"{what} {value[:40]!r}… has {len(value):,} characters, and the limit is {LONGEST_ID:,}. "
        "Use a shorter one, such as its SHA-256."
    )
