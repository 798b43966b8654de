"""This module defines `Sandbox`, a throw-away mesh on a real server."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self

import httpx

from handfast.agents.agent import Agent, agent
from handfast.contracts.declarations import Duration, seconds
from handfast.contracts.errors import BUILT_IN, AgentError
from handfast.contracts.events import Event
from handfast.contracts.exceptions import UsageError
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.service import Service, resources_of
from handfast.flows.builder import Flow
from handfast.resources.shared import Replacements, read_replacements
from handfast.settings import Settings
from handfast.testing.clock import Clock
from handfast.testing.http import AnsweringTransport, HttpAnswers
from handfast.testing.refusals import Refusals
from handfast.testing.script import Script
from handfast.testing.stand_ins import Answer, StandIn, check_answer, error_type_of, output_of

_IMPLIED: Any = object()


class SandboxFactory(Protocol):
    """This is the type of the pytest fixture `handfast_mesh`."""

    def __call__(
        self,
        *agents: Agent[..., Any] | Flow,
        script: Script | None = None,
        resources: Replacements | None = None,
        http: HttpAnswers | None = None,
        **settings: Any,
    ) -> Sandbox:
        """Return a test mesh for these agents, to be entered with `async with`. `Sandbox` describes the arguments."""
        ...


class Sandbox(Mesh):
    """A sandbox is a `Mesh` in a new namespace, with agents served in this process. `handfast_mesh` makes one.

    Args:
        agents: The agents, joins and flows to serve.
        url: The address of the NATS server. The fixture supplies it.
        script: The replies of the language model. A test mesh never reaches a real one.
        resources: Replacements for resources, as `Service` takes them. Any other resource is really opened.
        http: What answers `ctx.http` and a flow's requests, as `context` takes it. By default they are really sent.
        settings: Settings such as `max_hops=`. Those of the environment are ignored.
    """

    def __init__(
        self,
        *agents: Agent[..., Any] | Flow,
        url: str,
        script: Script | None = None,
        resources: Replacements | None = None,
        http: HttpAnswers | None = None,
        **settings: Any,
    ) -> None:
        chosen = {"url": url, "namespace": f"test-{uuid.uuid4().hex[:12]}", "drain_timeout": 0, **settings}
        super().__init__(settings=Settings.model_validate(chosen))
        self.script = script or Script()
        """This has the language model's replies, and the requests that it has been sent."""
        read_replacements(resources)
        self._resources, self._refusals = resources, Refusals()
        self._transport = None if http is None else AnsweringTransport(http, self._refusals)
        self._services: list[Service] = []
        self._agents, self._clock = agents, Clock(self, self._services)
        self._cleanup = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        self._cleanup.enter_context(self._refusals.guarding())
        try:
            await self.serve(*self._agents)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._cleanup.aclose()
        finally:
            await self.bus.delete_streams()
            await super().__aexit__()

    @property
    def requests(self) -> list[httpx.Request]:
        """Return the requests that `http=` has answered, oldest first."""
        return self._transport.requests if self._transport else []

    async def serve(self, *agents: Agent[..., Any] | Flow) -> None:
        """Serve more agents, or more replicas of those that are served. Each call starts a service of its own."""
        self._services.append(await self._cleanup.enter_async_context(self._service(agents, self._resources)))

    def _service(self, agents: Sequence[Agent[..., Any] | Flow], resources: Replacements | None) -> Service:
        """A test adds its agents one by one, so one that is like another is not taken for its replacement."""
        accept = {f"replaces:{one.name}": "the test serves both" for one in agents}
        return Service(
            *agents,
            accept=accept,
            resources=resources,
            provider=self.script,
            transport=self._transport,
            settings=self.settings,
        )

    async def absent(self, *agents: Agent[..., Any] | Flow) -> None:
        """Register agents that have no replica running, like a team that is down. Their resources are not opened."""
        specs = resources_of(one for one in agents if isinstance(one, Agent))
        async with self._service(agents, {spec.resource: None for spec in specs}):
            pass

    async def stand_in(
        self,
        name: str,
        takes: type[Event],
        answer: Answer,
        *,
        returns: Any = _IMPLIED,
        raises: Iterable[type[AgentError]] = (),
        subscribe: bool = True,
    ) -> StandIn:
        """Serve an agent that plays another team's, and return the `StandIn` that records what it is given.

        Args:
            name: The name of the agent that it plays.
            takes: The type of its input.
            answer: An event or None to return, an error to raise, or a function of the input.
            returns: Its exact output type: an event type, None, or a union of those. By default this is the type of
                the answer, or the return annotation of the function.
            raises: The errors that its contract declares, besides the one that is given as the answer.
            subscribe: With False, only a call, a fallback or a flow reaches it.
        """
        check_answer(name, answer)
        if returns is _IMPLIED and (returns := output_of(answer)) is None:
            raise UsageError(
                f"say which event type {name} can return, with returns=. If it has none, write returns=None."
            )
        double = StandIn(answer)

        async def handler(event: Event) -> Any:
            with self._refusals.passing_on_assertions():
                return await double._respond(event)

        handler.__annotations__ = {"event": takes, "return": returns}
        given = (error for error in (*raises, error_type_of(answer)) if error and issubclass(error, AgentError))
        errors = {error for error in given if error.__error_code__ not in BUILT_IN}
        await self.serve(agent(owner="stand-in", name=name, errors=errors, subscribe=subscribe)(handler))
        return double

    async def settle(self) -> None:
        """Wait until every step is over, or waits for time, a person, or an agent that is not running."""
        await self._clock.settle()

    async def skip(self, duration: Duration) -> None:
        """Let this much time pass at once: retries, time limits, deadlines and breakers fall due in their order."""
        await self._clock.skip(seconds(duration, "duration", zero=True))
