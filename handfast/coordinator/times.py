"""Reads the times and ages that people type, at the command line or in a URL."""

from __future__ import annotations

import re
import time
from datetime import datetime

from handfast.contracts.exceptions import UsageError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def age(text: str) -> float | None:
    """Return the seconds in a text such as 90m or 30d."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdw])", text.strip())
    return float(found[1]) * _SECONDS[found[2]] if found else None


def time_from(text: str, option: str) -> float:
    """Return the POSIX time that a time or an age stands for. Raises UsageError, which names the option."""
    if (ago := age(text)) is not None:
        return time.time() - ago
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError, OSError):
        raise UsageError(f"{option} takes a time such as 2030-01-31T09:00Z, or an age such as 24h or 7d.") from None
