"""This module defines a service's metrics. Their attributes come from contracts, so their cardinality is bounded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from handfast.telemetry.providers import provider

_SECONDS = [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800]
_TOKENS = [4**power for power in range(13)]


class Instruments:
    """This class holds the process's OpenTelemetry instruments. `start` creates it if metrics are on."""

    def __init__(self, meter: Any) -> None:
        self.backlogs: dict[str, int] = {}
        self.breakers: dict[str, int] = {}
        self._steps = meter.create_counter("handfast.steps", "{step}", "Steps that ended")
        self._edges = meter.create_counter("handfast.flow.edges", "{edge}", "Edges that flows took")
        self._attempts = meter.create_histogram(
            "handfast.attempt.duration", "s", "Calls of handlers", explicit_bucket_boundaries_advisory=_SECONDS
        )
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage", "{token}", "Tokens of a request", explicit_bucket_boundaries_advisory=_TOKENS
        )
        meter.create_observable_gauge("handfast.backlog", [_by_agent(self.backlogs)], "{step}", "Queued or running")
        meter.create_observable_gauge("handfast.breaker.open", [_by_agent(self.breakers)], "", "1 while it is open")

    def attempt(self, agent: str, seconds: float, code: str | None) -> None:
        self._attempts.record(seconds, _ended(agent, code))

    def step(self, agent: str, code: str | None) -> None:
        self._steps.add(1, _ended(agent, code))

    def edge(self, flow: str, source: str, target: str) -> None:
        self._edges.add(1, {"gen_ai.agent.name": flow, "handfast.edge.from": source, "handfast.edge.to": target})

    def tokens(self, agent: str, request: dict[str, str], **counts: int | None) -> None:
        for kind, count in counts.items():
            if count is not None:
                self._tokens.record(count, {**request, "gen_ai.agent.name": agent, "gen_ai.token.type": kind})


instruments: Instruments | None = None
"""This is None while metrics are off."""


def start(service: str) -> None:
    global instruments
    if instruments is None and (meters := provider("metrics", service)):
        instruments = Instruments(meters.get_meter("handfast"))


def _ended(agent: str, code: str | None) -> dict[str, str]:
    return {"gen_ai.agent.name": agent} | ({"error.type": code} if code else {})


def _by_agent(values: dict[str, int]) -> Callable[[Any], list[Any]]:
    from opentelemetry.metrics import Observation

    return lambda _: [Observation(value, {"gen_ai.agent.name": agent}) for agent, value in values.copy().items()]
