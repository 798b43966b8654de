"""The circuit breaker and the rate limit, as pure functions from a state and the time to the next state."""

from __future__ import annotations

from pydantic import BaseModel

from handfast.contracts.policies import Breaker, RateLimit


class Circuit(BaseModel, frozen=True):
    format: int = 1
    failures: int = 0
    """In a row."""
    code: str | None = None
    """Of the latest failure."""
    open_until: float | None = None
    """When the next trial may begin. None while the breaker is closed."""
    trial: str | None = None
    """The step that is being tried."""
    reset: float = 0
    """The pause that `open_until` was worked out with."""

    def under(self, breaker: Breaker) -> Circuit:
        """A deploy that shortens the pause shortens the present one too."""
        if self.open_until is None or self.trial or breaker.reset >= self.reset:
            return self
        return self.model_copy(
            update={"open_until": self.open_until - self.reset + breaker.reset, "reset": breaker.reset}
        )

    def admits(self, step: str, now: float) -> bool:
        """The trial's own step is let in again, since its replica may have died."""
        return self.open_until is None or now >= self.open_until or self.trial == step

    def entered(self, step: str, now: float, longest_trial: float) -> Circuit:
        if self.open_until is None:
            return self
        return self.model_copy(update={"trial": step, "open_until": now + longest_trial})

    def left(self, breaker: Breaker, now: float, code: str | None, *, was_trial: bool) -> Circuit:
        """After an attempt. `code` is None unless it failed in a way that counts."""
        if self.open_until is not None and not was_trial:
            return self  # It began before the breaker opened, and says nothing about now.
        if code is None:
            return Circuit()
        trips = self.open_until is not None or self.failures + 1 >= breaker.failures
        until = now + breaker.reset if trips else None
        return Circuit(failures=self.failures + 1, code=code, open_until=until, reset=breaker.reset)

    def due_for_a_trial(self, now: float) -> Circuit:
        return self.model_copy(update={"open_until": now}) if self.open_until and not self.trial else self

    def withdrawn(self, step: str, now: float) -> Circuit:
        """After an attempt that showed nothing either way."""
        return self.model_copy(update={"trial": None, "open_until": now}) if self.trial == step else self


class Pace(BaseModel, frozen=True):
    format: int = 1
    booked_until: float = 0.0
    interval: float = 0.0
    """Of the limit that the booking was made under."""
    ahead: float = 0.0
    """How far ahead it reached when it was made."""

    def wait(self, limit: RateLimit, now: float) -> float:
        return max(self._until(limit) - (limit.burst - 1) * limit.per / limit.calls - now, 0)

    def booked(self, limit: RateLimit, now: float) -> Pace:
        until = max(self._until(limit), now) + limit.per / limit.calls
        return Pace(booked_until=until, interval=limit.per / limit.calls, ahead=until - now)

    def _until(self, limit: RateLimit) -> float:
        """A deploy that raises the limit shortens what is booked to match."""
        interval = limit.per / limit.calls
        return (
            self.booked_until - self.ahead * (1 - interval / self.interval)
            if interval < self.interval
            else self.booked_until
        )
