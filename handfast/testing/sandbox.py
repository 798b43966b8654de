"""A throw-away mesh on a real server."""

from __future__ import annotations

import contextlib
import inspect
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from handfast.agents.agent import Agent, agent
from handfast.contracts.declarations import Duration, seconds
from handfast.contracts.errors import BUILT_IN, AgentError
from handfast.contracts.events import Event
from handfast.contracts.exceptions import UsageError
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.service import Service
from handfast.flows.builder import Flow
from handfast.settings import Settings
from handfast.testing.clock import Clock
from handfast.testing.fakes import Script


@dataclass
class StandIn:
    answer: Event | AgentError | Callable[[Any], Any] | None
    """What it does next. A test may change it."""
    calls: list[Any] = field(default_factory=list)
    """The events that it was given."""


class Sandbox(Mesh):
    """A `Mesh` in a new namespace, with these agents served in this process. It ignores the environment's settings."""

    def __init__(
        self, *agents: Agent[..., Any] | Flow, url: str, script: Script | None = None, **settings: Any
    ) -> None:
        chosen = {"url": url, "namespace": f"test-{uuid.uuid4().hex[:12]}", "drain_timeout": 0, **settings}
        super().__init__(settings=Settings.model_validate(chosen))
        self.script = script or Script()
        """What models reply. A test mesh never reaches a real one."""
        self._services: list[Service] = []
        self._agents, self._clock = agents, Clock(self, self._services)
        self._cleanup = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        try:
            await self.serve(*self._agents)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()
        await self.bus.delete_streams()
        await super().__aexit__()

    async def serve(self, *agents: Agent[..., Any] | Flow) -> None:
        self._services.append(await self._cleanup.enter_async_context(self._service(agents)))

    def _service(self, agents: Sequence[Agent[..., Any] | Flow]) -> Service:
        """A test adds its agents one by one, so one that is like another is not taken for its replacement."""
        accept = {f"replaces:{one.name}": "the test serves both" for one in agents}
        return Service(*agents, accept=accept, provider=self.script, settings=self.settings)

    async def absent(self, *agents: Agent[..., Any] | Flow) -> None:
        """Register agents that have no replica running, like a team that is down."""
        async with self._service(agents):
            pass

    async def stand_in(
        self,
        name: str,
        takes: type[Event],
        answer: Event | AgentError | Callable[[Any], Any] | None,
        *,
        returns: Any = None,
        raises: Iterable[type[AgentError]] = (),
        subscribe: bool = True,
    ) -> StandIn:
        """Play another team's agent, which returns an event or None, raises an error, or calls a function.

        `returns` is its output type, and may be left out if the answer is an event. `raises` are the errors that
        it may raise later.
        """
        if returns is None and not isinstance(answer, Event):
            raise UsageError(f"say which event type {name} can return, with returns=.")
        double = StandIn(answer)

        async def handler(event: Event) -> Any:
            double.calls.append(event)
            if isinstance(double.answer, AgentError):
                raise double.answer
            result = double.answer(event) if callable(double.answer) else double.answer
            return await result if inspect.isawaitable(result) else result

        handler.__annotations__ = {"event": takes, "return": (returns or type(answer)) | None}
        given = [*raises, *([type(answer)] if isinstance(answer, AgentError) else [])]
        errors = {error for error in given if error.__error_code__ not in BUILT_IN}
        await self.serve(agent(owner="stand-in", name=name, errors=errors, subscribe=subscribe)(handler))
        return double

    async def settle(self) -> None:
        """Wait until every step is over, or waits for time, a person, or an agent that is not running."""
        await self._clock.settle()

    async def skip(self, duration: Duration) -> None:
        """Let this much time pass at once: retries, time limits, deadlines and breakers fall due in their order."""
        await self._clock.skip(seconds(duration, "duration", zero=True))
