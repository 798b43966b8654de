"""This module holds what the declarations of events, errors, agents and policies share.

It checks names and durations, finds the line of the user's code to report a mistake at, and defines `Declared`.
"""

from __future__ import annotations

import math
import re
import sys
from dataclasses import dataclass
from datetime import timedelta
from types import FrameType
from typing import Any

from pydantic import BaseModel

from handfast.contracts.exceptions import DeclarationError

Duration = timedelta | float

AGENT_NAME = r"[A-Za-z][A-Za-z0-9_-]{0,63}"
EVENT_NAME = r"[A-Za-z][A-Za-z0-9_-]*(\.[A-Za-z0-9_-]+)*"
LONGEST_EVENT_NAME = 128
LONGEST_DURATION = timedelta(days=3650)

_MACHINERY = re.compile(
    r"(handfast\.(contracts|core|resources|llm|agents|engine|flows|coordinator|ops|testing|a2a|faststream)"
    r"|pydantic|abc|typing)(\.|$)"
)


@dataclass(frozen=True)
class Site:
    """A site is the line of the user's code that is making a declaration. Errors in the declaration point to it."""

    frame: FrameType
    line: int

    @classmethod
    def here(cls) -> Site:
        frame = sys._getframe(1)
        while frame.f_back and _MACHINERY.match(frame.f_globals.get("__name__", "")):
            frame = frame.f_back
        return cls(frame, frame.f_lineno)

    def __str__(self) -> str:
        return f"{self.frame.f_code.co_filename}:{self.line}"

    def mistake(self, message: str) -> DeclarationError:
        return DeclarationError(message, str(self))


def is_agent_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(AGENT_NAME, name) is not None


def is_event_name(name: object) -> bool:
    return isinstance(name, str) and len(name) <= LONGEST_EVENT_NAME and re.fullmatch(EVENT_NAME, name) is not None


def whole_number(value: object, option: str) -> int:
    """Check an option that counts something."""
    if type(value) is not int or value < 1:
        raise Site.here().mistake(f"{option}={value!r} must be a whole number, 1 or more.")
    return value


def as_seconds(value: Duration) -> float:
    return value.total_seconds() if isinstance(value, timedelta) else value


def seconds(value: Duration, option: str, *, zero: bool = False) -> float:
    """Check an option that is a duration."""
    amount = as_seconds(value)
    if isinstance(amount, bool) or not isinstance(amount, int | float) or math.isnan(amount):
        raise Site.here().mistake(f"{option}={value!r} is not a duration. Give seconds or a timedelta.")
    if amount < 0 or (amount == 0 and not zero) or amount > LONGEST_DURATION.total_seconds():
        least = "zero or more" if zero else "more than zero"
        raise Site.here().mistake(f"{option}={value!r} must be {least}, and ten years at most.")
    return float(amount)


def spoken(duration: float) -> str:
    """Format a number of seconds for people to read, such as 12 ms, 3.5 s or 4 h."""
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if duration >= size:
            return f"{round(duration / size, 1):g} {unit}"
    return f"{max(duration, 0) * 1000:.0f} ms"


class Declared(BaseModel, frozen=True):
    """This is the base class of policies and event changes, whose constructors check the user's arguments.

    Pydantic validation bypasses the constructor, so a value that is read from the registry skips those checks.
    """

    def _set(self, **fields: Any) -> None:
        BaseModel.__init__(self, **fields)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        cls.__pydantic_custom_init__ = False
        return handler(source)
