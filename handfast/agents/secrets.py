"""Keeps credentials out of what is stored or logged. Every team can read the log."""

from __future__ import annotations

import os
import re
from typing import Any

_SECRET_NAME = re.compile(r"(^|_)(KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|WEBHOOK|DSN)(_URL)?$", re.I)
_SHORTEST_SECRET = 8
_LOOKS_SECRET = re.compile(r"(?<=://)[^/\s:@]{1,200}:[^/\s@]{1,200}(?=@)|(?<=Bearer )[\w.~+/=-]{8,}|\bsk-[\w*-]{12,}")
_MASK = "[secret]"


def redact(text: str) -> str:
    """Masks the values of environment variables named like credentials, and text that has the shape of one."""
    values = [value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, _MASK) if len(value) >= _SHORTEST_SECRET else text
    return _LOOKS_SECRET.sub(_MASK, text)


def redact_all(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: redact_all(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_all(item) for item in value]
    return redact(value) if isinstance(value, str) else value
