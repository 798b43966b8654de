"""This module keeps credentials out of what is stored or logged, because every team can read the mesh's log."""

from __future__ import annotations

import logging
import os
import re
import traceback
from typing import Any

MASK = "[secret]"
_SECRET_NAME = re.compile(r"(^|_)(KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|WEBHOOK|DSN)(_URL)?$", re.I)
_SHORTEST_SECRET = 8
_WORD_OR_NUMBER = re.compile(r"[a-z_]+|\d+")
_LOOKS_SECRET = re.compile(
    r"""(?<=://)[^/\s:@"',\\]{1,200}:[^/\s@"\\]{1,200}(?=@)|(?<=Bearer )[\w.~+/=-]{8,}|\bsk-[\w*-]{12,}"""
)


def known_credentials() -> list[str]:
    values = (os.environ[name].strip() for name in os.environ if _SECRET_NAME.search(name))
    return sorted((value for value in values if len(value) >= _SHORTEST_SECRET), key=len, reverse=True)


def mask(text: str, values: list[str]) -> str:
    for value in values:
        text = text.replace(value, MASK)
    return text


class Concealer:
    """A concealer masks known credentials in data that is acted on, either whole or as a stream of pieces.

    Unlike `redact`, it does not mask text that only looks like a credential, because a wrong guess would corrupt a
    result.
    """

    def __init__(self, known: list[str]) -> None:
        self._values = [value for value in known if not _WORD_OR_NUMBER.fullmatch(value)]
        self.held = ""
        """This is the end of the stream so far, which is held back while it may be the start of a credential."""

    def whole(self, text: str) -> str:
        return mask(text, self._values)

    def piece(self, text: str) -> str:
        text = self.whole(self.held + text)
        starts = (
            start
            for value in self._values
            for start in range(max(len(text) - len(value), 0), len(text))
            if text[start] == value[0] and value.startswith(text[start:])
        )
        start = min(starts, default=len(text))
        self.held = text[start:]
        return text[:start]


def redact(text: str) -> str:
    """Mask known credentials, and any text that looks like a credential. Use this for errors and logs."""
    return _LOOKS_SECRET.sub(MASK, mask(text, known_credentials()))


def redact_record(record: logging.LogRecord) -> bool:
    """Redact a log record. This is a filter for a logger, so it applies whichever handlers the user has set up."""
    if (masked := redact(message := record.getMessage())) != message:
        record.msg, record.args = masked, ()
    if record.exc_info:
        trace = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
        if (masked := redact(trace)) != trace:
            record.exc_info, record.exc_text = None, masked
    return True


def redact_all(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: redact_all(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_all(item) for item in value]
    return redact(value) if isinstance(value, str) else value
