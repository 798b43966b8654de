"""This module defines the exceptions that handfast raises to callers. Each message names the cause and any fix."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError, field_validator

MOST_PROBLEMS_SHOWN = 20
MOST_PROBLEMS_KEPT = 100
LARGE_DOCUMENT = 8 * 1024
"""A document of more bytes than this is not searched for all its problems, but only for the first few."""

_LONGEST_KEY = 200
_LONGEST_MESSAGE = 2000

_PYDANTIC_KINDS = {
    "missing": "missing",
    "attachment": "attachment",
    "extra_forbidden": "unknown",
    "int_from_float": "type",
    "string_pattern_mismatch": "pattern",
    "too_short": "too_few_items",
    "too_long": "too_many_items",
    **dict.fromkeys(("string_too_short", "string_too_long"), "length"),
    **dict.fromkeys(("enum", "literal_error"), "choice"),
    **dict.fromkeys(("greater_than", "greater_than_equal", "less_than", "less_than_equal"), "range"),
}


class FieldProblem(BaseModel, frozen=True):
    """A field problem says what is wrong with one field. Programs read `path` and `kind`, and people read `message`."""

    path: tuple[str | int, ...]
    """These keys and indexes lead to the field. The path is empty if the whole value is wrong."""
    kind: str
    """This word is stable between releases. docs/gateway.md lists the kinds."""
    message: str
    expected: str | int | None = None
    """This is the type, format, pattern or number of items that a JSON Schema asks for, if the kind has one."""

    @field_validator("path")
    @classmethod
    def _with_short_keys(cls, path: tuple[str | int, ...]) -> tuple[str | int, ...]:
        return tuple(cut(part, _LONGEST_KEY) if isinstance(part, str) else part for part in path)

    @field_validator("message")
    @classmethod
    def _short(cls, message: str) -> str:
        return cut(message, _LONGEST_MESSAGE)

    def __str__(self) -> str:
        return f"{field_path(self.path)}: {self.message}"

    @classmethod
    def from_pydantic(cls, error: Mapping[str, Any]) -> FieldProblem:
        """Convert one item of `ValidationError.errors()`."""
        name = error["type"]
        kind = "type" if name.endswith(("_type", "_parsing")) else _PYDANTIC_KINDS.get(name, "invalid")
        return cls(path=error["loc"], kind=kind, message=error["msg"])


def cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


class HandfastError(Exception):
    """The base of every error that handfast raises to a caller."""


class DeclarationError(HandfastError, TypeError):
    """An event, error, agent or join is declared in a way that cannot work."""

    def __init__(self, problem: str, site: str | None = None) -> None:
        super().__init__(f"{site}: {problem}" if site else problem)
        self.problem = problem
        """This is the message without the file and line that it begins with."""


class UsageError(HandfastError, ValueError):
    """An argument or a setting is wrong."""


class InvalidEvent(UsageError):
    """An event's data does not fit its type, or is over the size limit."""

    def __init__(
        self, message: str | None, problems: Iterable[FieldProblem] = (), *, quotes_exception: bool = False
    ) -> None:
        super().__init__(message)
        self.problems = list(problems)
        """This lists the bad fields, if they are known."""
        self.quotes_exception = quotes_exception
        """This is true if the message quotes an exception that a validator raised by accident."""


class TooLarge(InvalidEvent):
    """An event is over the size limit."""


class NotFound(HandfastError, LookupError):
    """No run, agent or event type goes by that name."""


class BusError(HandfastError):
    """The NATS server cannot be used as it is."""


class BusUnavailable(BusError):
    """The NATS server did not answer. What was asked of it may or may not have happened."""


class StoreFull(BusError):
    """The server has no room for another message."""


class StoreReplaced(BusError):
    """The streams that this process was using have been deleted, so its cached state is no longer valid."""


class Refusal(HandfastError):
    """The request was understood, but handfast refuses to carry it out."""


class RunConflict(Refusal):
    """A run id or key was used before, for a different event."""


class AlreadyAnswered(Refusal):
    """An escalation was answered by somebody else, has expired, or belongs to a step that was stopped."""


class ContractRefused(Refusal):
    """The registry will not take a contract."""


class RunFailed(Refusal):
    """The run can no longer produce the awaited result. `code` says why, and `agent` names the failed agent, if any."""

    def __init__(
        self,
        run_id: str,
        code: str,
        reason: str,
        agent: str | None = None,
        detail: dict[str, Any] | None = None,
        *,
        quotes_exception: bool = False,
    ) -> None:
        super().__init__(run_id, code, reason, agent, detail)
        self.run_id = run_id
        """This names the run."""
        self.code = code
        """This is the failed step's error code, or else CANCELLED, NO_RESULT or UNHANDLED."""
        self.reason = reason
        """This explains the failure to a person."""
        self.agent = agent
        """This names the agent that failed, if one did."""
        self.detail = detail or {}
        """This holds the fields of the error that was raised."""
        self.quotes_exception = quotes_exception
        """This is true if the reason may quote an unexpected exception, which the gateway hides from publishers."""

    def __str__(self) -> str:
        where = f" in {self.agent}" if self.agent else ""
        return f"run {self.run_id!r} failed{where} with {self.code}: {self.reason}"


def missing_extra(feature: str, extra: str) -> str:
    return f"{feature} needs an extra. Install it with: pip install 'handfast[{extra}]'"


def suggestion(wanted: str, known: Iterable[str]) -> str:
    """Return a "Did you mean" sentence with the closest known name, or an empty string if none is close."""
    nearest = difflib.get_close_matches(wanted[:200], list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def field_path(parts: Iterable[str | int]) -> str:
    return ".".join(map(str, parts)) or "(the whole value)"


def listed(problems: Sequence[str | FieldProblem], separator: str = "; ") -> str:
    hidden = len(problems) - MOST_PROBLEMS_SHOWN
    shown = [str(problem) for problem in problems[:MOST_PROBLEMS_SHOWN]]
    more = "many" if len(problems) >= MOST_PROBLEMS_KEPT else hidden
    return separator.join(shown + ([f"and {more} more"] if hidden > 0 else []))


def field_problems(error: ValidationError) -> list[FieldProblem]:
    """Return a problem for each of the first fields that Pydantic refused."""
    found = error.errors(include_url=False, include_input=False, include_context=False)
    return [FieldProblem.from_pydantic(one) for one in found[:MOST_PROBLEMS_KEPT]]


def explain(error: ValidationError) -> str:
    """Name each bad field. The values are left out, since they may be secret."""
    return listed(field_problems(error))
