"""How long a server has asked us to wait."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

_LONGEST = 86_400


def retry_after(headers: Mapping[str, str]) -> float | None:
    readings = [
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    ]
    for reading in readings:
        with contextlib.suppress(KeyError, ValueError):
            return min(max(0.0, reading()), _LONGEST)  # type: ignore[no-untyped-call]
    return None
