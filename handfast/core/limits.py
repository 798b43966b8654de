"""This module holds the state of an agent's circuit breaker and of its rate limit.

The methods are pure functions of a state and the time. `handfast.engine.admission` stores the states, which all of the
agent's replicas share.
"""

from __future__ import annotations

from pydantic import BaseModel

from handfast.contracts.policies import Breaker, RateLimit


class Circuit(BaseModel, frozen=True):
    """A circuit is the state of one agent's circuit breaker: closed, open, or running a trial attempt."""

    format: int = 1
    failures: int = 0
    """This counts consecutive failures."""
    code: str | None = None
    """This is the error code of the latest failure."""
    open_until: float | None = None
    """The next trial may begin at this time. It is None while the breaker is closed."""
    trial: str | None = None
    """This is the step that is running as the trial, if any."""
    reset: float = 0
    """This is the `Breaker.reset` that `open_until` was computed with."""

    def under(self, breaker: Breaker) -> Circuit:
        """Return the state adjusted to `breaker`, so that deploying a shorter `reset` shortens the current wait too."""
        if self.open_until is None or self.trial or breaker.reset >= self.reset:
            return self
        return self.model_copy(
            update={"open_until": self.open_until - self.reset + breaker.reset, "reset": breaker.reset}
        )

    def admits(self, step: str, now: float) -> bool:
        """Return whether the step may run. The trial step is admitted again, because its replica may have died."""
        return self.open_until is None or now >= self.open_until or self.trial == step

    def entered(self, step: str, now: float, longest_trial: float) -> Circuit:
        if self.open_until is None:
            return self
        return self.model_copy(update={"trial": step, "open_until": now + longest_trial})

    def left(self, breaker: Breaker, now: float, code: str | None, *, was_trial: bool) -> Circuit:
        """Return the state after an attempt. `code` is None unless the attempt failed with an error that counts."""
        if self.open_until is not None and not was_trial:
            return self  # The attempt began before the breaker opened, so its outcome is out of date.
        if code is None:
            return Circuit()
        trips = self.open_until is not None or self.failures + 1 >= breaker.failures
        until = now + breaker.reset if trips else None
        return Circuit(failures=self.failures + 1, code=code, open_until=until, reset=breaker.reset)

    def due_for_a_trial(self, now: float) -> Circuit:
        return self.model_copy(update={"open_until": now}) if self.open_until and not self.trial else self

    def withdrawn(self, step: str, now: float) -> Circuit:
        """Return the state after an attempt that did not show whether the handler works. Another trial may begin."""
        return self.model_copy(update={"trial": None, "open_until": now}) if self.trial == step else self


class Pace(BaseModel, frozen=True):
    """A pace is the state of one agent's rate limit. Each attempt books one interval, which moves `booked_until` on."""

    format: int = 1
    booked_until: float = 0.0
    interval: float = 0.0
    """This is the time between attempts under the limit that applied at the latest booking."""
    ahead: float = 0.0
    """This is how far in the future `booked_until` was at the latest booking."""

    def wait(self, limit: RateLimit, now: float) -> float:
        return max(self._until(limit) - (limit.burst - 1) * limit.per / limit.calls - now, 0)

    def booked(self, limit: RateLimit, now: float) -> Pace:
        until = max(self._until(limit), now) + limit.per / limit.calls
        return Pace(booked_until=until, interval=limit.per / limit.calls, ahead=until - now)

    def _until(self, limit: RateLimit) -> float:
        """Return `booked_until`, brought forward in proportion if a deploy has raised the limit since the booking."""
        interval = limit.per / limit.calls
        return (
            self.booked_until - self.ahead * (1 - interval / self.interval)
            if interval < self.interval
            else self.booked_until
        )
