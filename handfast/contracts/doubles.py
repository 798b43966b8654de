"""JSON that has passed through protobuf, as A2A's data parts have, where every number is a double."""

from __future__ import annotations

import sys
from typing import Any

from handfast.contracts.exceptions import InvalidEvent

_DEEPEST = 25


def with_integers(value: Any) -> Any:
    """Whole numbers as integers again. One that may have lost digits is refused, not taken for its neighbour."""
    if isinstance(value, dict):
        return {key: with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_integers(item) for item in value]
    if not (isinstance(value, float) and value.is_integer() and abs(value) <= 2**64):
        return value
    if abs(value) >= 2**53:
        raise InvalidEvent(f"{value:.0f} may have lost digits in a data part. Send the JSON as a text part instead.")
    return int(value)


def fits_protobuf(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return depth < _DEEPEST and all(fits_protobuf(item, depth + 1) for item in items)
    return not isinstance(value, int | float) or abs(value) <= sys.float_info.max
