"""This module defines `StandIn`, which plays another team's agent in a test context and in a test mesh."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, get_type_hints

from handfast.contracts.events import Event, why_not_an_event
from handfast.contracts.exceptions import UsageError
from handfast.contracts.signature import union_members

Answer = Event | Exception | type[Exception] | Callable[..., Any] | None


@dataclass
class StandIn:
    """A stand-in plays another team's agent in a test. `Sandbox.stand_in` returns one, and `context` takes them."""

    answer: Answer
    """This is an event or None to return, an error to raise, or a function of the input. A test may change it."""
    calls: list[Any] = field(default_factory=list)
    """These are the events that it was given, oldest first."""

    async def _respond(self, event: Event) -> Any:
        self.calls.append(event)
        answer: Any = self.answer
        if callable(answer) and not isinstance(answer, type):
            answer = answer(event)
            answer = await answer if inspect.isawaitable(answer) else answer
        if error_type_of(answer):
            raise answer.with_traceback(None) if isinstance(answer, Exception) else answer
        return answer


def error_type_of(answer: object) -> type[Exception] | None:
    kind = answer if isinstance(answer, type) else type(answer)
    return kind if issubclass(kind, Exception) else None


def check_answer(name: str, answer: object) -> None:
    is_a_function = callable(answer) and not isinstance(answer, type)
    if not (answer is None or isinstance(answer, Event) or error_type_of(answer) or is_a_function):
        raise UsageError(
            f"{answer!r:.100} cannot be the answer of {name}. Give an event, None, an error, or a function."
        )


def input_of(answer: Answer) -> type[Event] | None:
    """Return the event type that a function is annotated to take, if the answer is such a function."""
    first = next((hint for name, hint in _hints(answer).items() if name != "return"), None)
    return None if why_not_an_event(first) else first


def output_of(answer: Answer) -> Any:
    """Return the output type that an answer implies, or None if it implies none."""
    if answer is None or isinstance(answer, Event):
        return type(answer)
    hint = _hints(answer).get("return")
    is_usable = all(one is types.NoneType or not why_not_an_event(one) for one in union_members(hint))
    return hint if is_usable else None


def _hints(answer: Answer) -> dict[str, Any]:
    if inspect.isfunction(answer) or inspect.ismethod(answer):
        with contextlib.suppress(NameError):
            return get_type_hints(answer)
    return {}
