"""This module keeps credentials out of what is stored or logged, because every team can read the mesh's log.

Business data is masked only where it holds a known credential: one that was declared, or that handfast itself uses.
Errors and logs are also masked by guesswork, from the names of environment variables and from what text looks like.
"""

from __future__ import annotations

import logging
import os
import re
import traceback
from collections.abc import Callable, Mapping
from typing import Any

MASK = "[secret]"
_OWN_VARIABLES = (
    "OPENAI_API_KEY",
    "ANTHROPIC_API_KEY",
    "GOOGLE_API_KEY",
    "GEMINI_API_KEY",
    "HANDFAST_NATS_PASSWORD",
    "HANDFAST_NATS_TOKEN",
    "HANDFAST_TOKEN",
    "HANDFAST_OIDC_CLIENT_SECRET",
)
_SECRET_NAME = re.compile(r"(^|_)(KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|WEBHOOK|DSN)(_URL)?$", re.I)
_ANY_KIND_OF_KEY = re.compile(r"(?<!API)(?<!SECRET)(?<!ACCESS)(?<!PRIVATE)_KEY$", re.I)
_SHORTEST_SECRET, _SHORTEST_KEY = 8, 16
_PLACEHOLDER = re.compile(r"[a-z_]+|\d+|not-needed|lm-studio")
_LOOKS_SECRET = re.compile(
    r"""(?<=://)[^/\s:@"',\\]{1,200}:[^/\s@"\\]{1,200}(?=@)|(?<=Bearer )[\w.~+/=-]{8,}|\bsk-[\w*-]{12,}"""
)
_declared: set[str] = set()
_own_variables = set(_OWN_VARIABLES)


def declare(credential: str) -> None:
    """Have a credential masked wherever this process would store it. A short one would match ordinary text."""
    if len(credential) >= _SHORTEST_SECRET:
        _declared.add(credential)


def declare_variable(name: str) -> None:
    """Have the value of an environment variable masked, unless it is a placeholder for a server that needs no key."""
    _own_variables.add(name)


def declare_given(given: Mapping[str, str]) -> None:
    """Declare the credentials among the headers or the variables that handfast is given to sign in to a server with."""
    for name, value in given.items():
        name = name.replace("-", "_")
        if name.lower() == "authorization" or (_SECRET_NAME.search(name) and not _ANY_KIND_OF_KEY.search(name)):
            declare(value.strip().rpartition(" ")[2])


def known_credentials() -> list[str]:
    """Return the credentials that were declared and those that handfast uses, longest first."""
    names = os.environ.get("HANDFAST_SECRETS", "").replace(",", " ").split()
    own = (
        value for name in tuple(_own_variables) if not _PLACEHOLDER.fullmatch(value := os.environ.get(name, "").strip())
    )
    listed = (os.environ.get(name, "").strip() for name in names)
    return _longest_first([*(value for value in own if len(value) >= _SHORTEST_SECRET), *listed, *_declared])


def _likely_credentials(*, any_key: bool) -> list[str]:
    """Return the known credentials, and the values of the variables that are named like one.

    A name such as SORT_KEY does not say that it is a credential, so without `any_key` its value must be long.
    """
    values = []
    for name in filter(_SECRET_NAME.search, os.environ):
        shortest = _SHORTEST_SECRET if any_key or not _ANY_KIND_OF_KEY.search(name) else _SHORTEST_KEY
        if len(value := os.environ[name].strip()) >= shortest:
            values.append(value)
    return _longest_first([*values, *known_credentials()])


def _longest_first(values: list[str]) -> list[str]:
    return sorted(set(filter(None, values)), key=len, reverse=True)


def mask(text: str, values: list[str]) -> str:
    for value in values:
        text = text.replace(value, MASK)
    return text


class Concealer:
    """A concealer masks known credentials in data that is acted on, either whole or as a stream of pieces.

    Unlike `redact`, it does not mask text that only looks like a credential, because a wrong guess would corrupt a
    result.
    """

    def __init__(self) -> None:
        self._values = known_credentials()
        self.held = ""
        """This is the end of the stream so far, which is held back while it may be the start of a credential."""

    def whole(self, text: str) -> str:
        return mask(text, self._values)

    def data(self, value: Any) -> Any:
        """Mask the texts in any JSON value."""
        return _in_texts(value, self.whole)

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
    """Mask whatever may be a credential. Use this for errors and logs."""
    return _LOOKS_SECRET.sub(MASK, mask(text, _likely_credentials(any_key=True)))


def redact_record(record: logging.LogRecord) -> bool:
    """Redact a log record. This is a filter for a logger, so it applies whichever handlers the user has set up."""
    if (masked := redact(message := record.getMessage())) != message:
        record.msg, record.args = masked, ()
    if record.exc_info:
        trace = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
        if (masked := redact(trace)) != trace:
            record.exc_info, record.exc_text = None, masked
    return True


def redact_detail(detail: Any) -> Any:
    """Redact an error's detail. Ladders and callers decide by it, so a value such as that of SORT_KEY stays."""
    values = _likely_credentials(any_key=False)
    return _in_texts(detail, lambda text: _LOOKS_SECRET.sub(MASK, mask(text, values)))


def conceal(data: Any) -> Any:
    """Mask the known credentials in business data, which may be any JSON value."""
    return Concealer().data(data)


def _in_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _in_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_in_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
