"""What handfast raises to its callers. Every message names the cause and, where there is one, the fix."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

MOST_PROBLEMS_SHOWN = 20


class HandfastError(Exception):
    """The base of every error that handfast raises to a caller."""


class DeclarationError(HandfastError, TypeError):
    """An event, error, agent or join is declared in a way that cannot work."""


class UsageError(HandfastError, ValueError):
    """An argument or a setting is wrong."""


class InvalidEvent(UsageError):
    """An event's data does not fit its type, or is over the size limit."""

    def __init__(self, message: str | None, problems: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.problems = list(problems)
        """Where they are known: a line for each bad field, as `path: what is wrong`."""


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
    """The streams that this process was using have been deleted, and what it remembers of them is wrong."""


class Refusal(HandfastError):
    """The request was understood, and the answer is no."""


class RunConflict(Refusal):
    """A run id or key was used before, for a different event."""


class AlreadyAnswered(Refusal):
    """An escalation was answered by somebody else, has expired, or belongs to a step that was stopped."""


class ContractRefused(Refusal):
    """The registry will not take a contract."""


class RunFailed(Refusal):
    """The awaited result can no longer come. `code` says why, and `agent` whose step it was, if any."""

    def __init__(
        self, run_id: str, code: str, reason: str, agent: str | None = None, detail: dict[str, Any] | None = None
    ) -> None:
        super().__init__(run_id, code, reason, agent, detail)
        self.run_id, self.code, self.reason, self.agent, self.detail = run_id, code, reason, agent, detail or {}

    def __str__(self) -> str:
        where = f" in {self.agent}" if self.agent else ""
        return f"run {self.run_id!r} failed{where} with {self.code}: {self.reason}"


def missing_extra(feature: str, extra: str) -> str:
    return f"{feature} needs an extra. Install it with: pip install 'handfast[{extra}]'"


def suggestion(wanted: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing."""
    nearest = difflib.get_close_matches(wanted[:200], list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def field_path(parts: Iterable[str | int]) -> str:
    return ".".join(map(str, parts)) or "(the whole value)"


def listed(problems: list[str], separator: str = "; ") -> str:
    hidden = len(problems) - MOST_PROBLEMS_SHOWN
    return separator.join(problems[:MOST_PROBLEMS_SHOWN] + ([f"and {hidden} more"] if hidden > 0 else []))


def explain(error: ValidationError) -> str:
    """Name each bad field. The values are left out, since they may be secret."""
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    return listed([f"{field_path(problem['loc'])}: {problem['msg']}" for problem in problems])
