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

    def admits(self, step: str, now: float) -> bool:
        """The trial's own step is let in again, since its replica may have died."""
        return self.open_until is None or now >= self.open_until or self.trial == step

    def entered(self, step: str, now: float, longest_trial: float) -> Circuit:
        if self.open_until is None:
            return self
        return self.model_copy(update={"trial": step, "open_until": now + longest_trial})

    def left(self, breaker: Breaker, step: str, now: float, code: str | None) -> Circuit:
        """After an attempt. `code` is None unless it failed in a way that counts."""
        if self.open_until is not None and self.trial != step:
            return self  # It began before the breaker opened, and says nothing about now.
        if code is None:
            return Circuit()
        trips = self.open_until is not None or self.failures + 1 >= breaker.failures
        return Circuit(failures=self.failures + 1, code=code, open_until=now + breaker.reset if trips else None)

    def withdrawn(self, step: str, now: float) -> Circuit:
        """After an attempt that showed nothing either way."""
        return self.model_copy(update={"trial": None, "open_until": now}) if self.trial == step else self


class Pace(BaseModel, frozen=True):
    format: int = 1
    booked_until: float = 0.0

    def wait(self, limit: RateLimit, now: float) -> float:
        return max(self.booked_until - (limit.burst - 1) * limit.per / limit.calls - now, 0)

    def booked(self, limit: RateLimit, now: float) -> Pace:
        return Pace(booked_until=max(self.booked_until, now) + limit.per / limit.calls)
