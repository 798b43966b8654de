"""This module defines an agent's policies, each of which is stored as plain data in the agent's contract.

`Retry`, `Fallback`, `Escalate` and `Undo` say what to do about an error. The list of them for one error code is a
ladder, and each item is a rung. `Breaker` and `RateLimit` limit when the handler is called.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from handfast.contracts import expressions
from handfast.contracts.declarations import Declared, Duration, Site, is_agent_name, seconds, whole_number
from handfast.contracts.errors import AgentError, code_of


class Retry(Declared, frozen=True):
    """Try again, `attempts` times in all.

    The first wait is `delay`, and each is `backoff` times the last, up to `max_delay`. Each is up to `jitter` longer,
    as a fraction, so that steps that failed together do not come back together.
    """

    rung: Literal["retry"]
    attempts: int
    delay: float
    backoff: float
    max_delay: float
    jitter: float
    when: str | None = None

    def __init__(
        self,
        attempts: int = 3,
        *,
        delay: Duration = 1,
        backoff: float = 2,
        max_delay: Duration | None = None,
        jitter: float = 0.25,
        when: str | None = None,
    ) -> None:
        first = seconds(delay, "delay", zero=True)
        longest = max(300, first * 2) if max_delay is None else seconds(max_delay, "max_delay", zero=True)
        if longest < first:
            raise Site.here().mistake("max_delay= is less than delay=. Increase max_delay=, or leave it out.")
        self._set(
            rung="retry",
            attempts=whole_number(attempts, "attempts"),
            delay=first,
            backoff=_between(backoff, "backoff", 1, 100),
            max_delay=longest,
            jitter=_between(jitter, "jitter", 0, 1),
            when=_condition(when),
        )


class Fallback(Declared, frozen=True):
    """Give the step's input to another agent, and adopt its answer if that comes `within` the limit."""

    rung: Literal["fallback"]
    agent: str
    within: float
    when: str | None = None

    def __init__(self, agent: str, *, within: Duration = 300, when: str | None = None) -> None:
        if not is_agent_name(agent):
            raise Site.here().mistake(f'Fallback takes the name of an agent, like Fallback("basic"), not {agent!r}.')
        self._set(rung="fallback", agent=agent, within=seconds(within, "within"), when=_condition(when))


class Escalate(Declared, frozen=True):
    """Ask the people of the group `to`. With `within`, the next rung applies if nobody has answered by then.

    With `remind`, the case is announced again at that interval for as long as it waits.
    """

    rung: Literal["escalate"]
    to: str
    within: float | None = None
    remind: float | None = None
    when: str | None = None

    def __init__(
        self, to: str, *, within: Duration | None = None, remind: Duration | None = None, when: str | None = None
    ) -> None:
        if not isinstance(to, str) or not to.strip() or not to.isprintable() or len(to) > 200:
            raise Site.here().mistake(f'to={to!r} must name a group of people, like to="legal".')
        limit = None if within is None else seconds(within, "within")
        every = None if remind is None else seconds(remind, "remind")
        if limit and every and every >= limit:
            raise Site.here().mistake(
                "the case would expire before its first reminder. Make remind= less than within=."
            )
        self._set(rung="escalate", to=to, within=limit, remind=every, when=_condition(when))


class Undo(Declared, frozen=True):
    """Cancel the run, so that each of its steps that has succeeded and has an `undo=` is undone, newest first."""

    rung: Literal["undo"]
    when: str | None = None

    def __init__(self, *, when: str | None = None) -> None:
        self._set(rung="undo", when=_condition(when))


WaitingRung = Annotated[Retry | Fallback | Escalate, Field(discriminator="rung")]
Rung = WaitingRung | Undo


class Breaker(Declared, frozen=True):
    """Stop calling the handler after `failures` consecutive failures, counted over all replicas.

    After `reset`, the circuit breaker allows one trial attempt, and closes if that succeeds. `on` lists the errors that
    count. By default those are the handler's faults, and its errors that have a Retry.
    """

    failures: int
    reset: float
    on: tuple[str, ...] | None = None

    def __init__(
        self, failures: int = 5, *, reset: Duration = 600, on: Iterable[type[AgentError]] | None = None
    ) -> None:
        codes = None if on is None else [code_of(error, "on=") for error in ([on] if isinstance(on, type) else on)]
        self._set(failures=whole_number(failures, "failures"), reset=seconds(reset, "reset"), on=codes)


class RateLimit(Declared, frozen=True):
    """Start at most `calls` attempts `per` period over all replicas, evenly spaced. Up to `burst` may start at once."""

    calls: int
    per: float
    burst: int

    def __init__(self, calls: int, *, per: Duration = 1, burst: int = 1) -> None:
        self._set(calls=whole_number(calls, "calls"), per=seconds(per, "per"), burst=whole_number(burst, "burst"))


def _between(value: float, option: str, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise Site.here().mistake(f"{option}={value!r} must be a number from {least} to {most}.")
    return value


def _condition(when: str | None) -> str | None:
    if when is None:
        return None
    example = 'Write CEL over the error\'s detail, like when="score > 0.9".'
    if not isinstance(when, str):
        raise Site.here().mistake(f"when= is stored in the contract, so it is text. {example}")
    try:
        expressions.variables_of(when)
    except expressions.ExpressionError as error:
        raise Site.here().mistake(f"when= cannot be read ({error}). {example}") from None
    return when
