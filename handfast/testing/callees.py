"""This module answers the calls of a test context. It plays the registry and the called agents, and nothing else.

The real `Context.call` still checks the event, finds an earlier attempt's call, and reads the answer.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from handfast.agents.agent import Agent
from handfast.agents.context import checked, own_type
from handfast.contracts.call_models import CallModels
from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.declarations import is_agent_name, spoken
from handfast.contracts.errors import AgentError, CallFailed, Failure, InvalidInput, carry_over
from handfast.contracts.events import E, Event, decode
from handfast.contracts.exceptions import InvalidEvent, UsageError, suggestion
from handfast.core.catalog import Registered
from handfast.core.lineage import Lineages
from handfast.core.snapshot import Party
from handfast.engine.invoke import checked_output, unhandled
from handfast.llm.host import Answered
from handfast.registry.conversions import Conversions
from handfast.testing.refusals import Refusals
from handfast.testing.stand_ins import Answer, StandIn, check_answer, input_of, output_of

CallAnswers = Mapping[Any, Answer | StandIn]
"""Each key is an agent, or its name."""

RunAgent = Callable[[Agent[..., Any], Event], Awaitable[Any]]


class _Unknown(Event, name="handfast.testing.unknown"):
    """This is the input of a callee until the test shows what it takes."""


class Callee:
    """A callee is one entry of `calls=`, with what the test has shown of its contract."""

    def __init__(self, name: str, answer: Answer | StandIn | Agent[..., Any], agent: Agent[..., Any] | None) -> None:
        self.name, self.stand_in = name, answer if isinstance(answer, StandIn) else StandIn(answer)
        check_answer(name, self.stand_in.answer)
        self.agent = answer if isinstance(answer, Agent) else agent
        """This is the real agent, if the test or the handler has it."""
        self.sent: list[type[Event]] = []
        """These are the models that it has been called with, the latest last."""

    @property
    def _own_model(self) -> type[Event] | None:
        return self.agent.signature.inputs[0].model if self.agent else input_of(self.stand_in.answer)

    def registered(self, declared: CallModels | None) -> Registered:
        if self.agent:
            return Registered(self.name, self.agent.contract, 0)
        last: type[Event] = self.sent[-1] if self.sent else _Unknown
        takes = self._own_model or (declared.sends if declared else last)
        answers = CallModels.of(self.name, takes, output_of(self.stand_in.answer)).answers
        outputs = tuple(map(EventSpec.of, answers))
        contract = Contract(name=self.name, owner="stand-in", input=EventSpec.of(takes), outputs=outputs)
        return Registered(self.name, contract, 0)

    def learn(self, spec: EventSpec) -> bool:
        """Note the model of a tool's input, of which a tool has only the schema. Return whether there is one."""
        models = (model for model in _events_below(Event) if model.__event__ == spec.type and model is not _Unknown)
        model = next((model for model in models if EventSpec.of(model).accepts == spec.accepts), None)
        self.sent += [model] if model else []
        return model is not None

    async def answer(self, sent: Answered, run: RunAgent, refusals: Refusals) -> tuple[Answered, type[Event]] | None:
        """Return the answer, and the model that wrote it. Raises CallFailed."""
        writer = next(model for model in reversed(self.sent) if model.__event__ == sent.type)
        try:
            with refusals.passing_on_assertions():
                returned = await self._returned(read_as(self._own_model or writer, sent, writer), run)
            if self.agent:
                output = checked_output(self.agent.signature, returned)
            else:
                output = None if returned is None else checked(returned, own_type(returned), "returned", "a stand-in")
        except CallFailed as error:
            if error.agent == self.name:  # The test has written down the very error that the handler is to get.
                raise
            raise Failure.of(error).as_call_failed(self.name) from error
        except Exception as error:
            if refusals.has_raised(error):
                raise
            failure = Failure.of(error) if isinstance(error, AgentError) else unhandled(error)
            raise failure.as_call_failed(self.name) from error
        return output and (Answered(*output), type(returned))

    def _returned(self, event: Event, run: RunAgent) -> Awaitable[Any]:
        if isinstance(real := self.stand_in.answer, Agent):
            return StandIn(lambda given: run(real, given), self.stand_in.calls)._respond(event)
        return self.stand_in._respond(event)


class Callees:
    """These are the agents that a test answers for."""

    def __init__(self, given: CallAnswers | None, refusals: Refusals) -> None:
        self._refusals = refusals
        self.by_name: dict[str, Callee] = {}
        for key, answer in (given or {}).items():
            name, agent = (key.name, key) if isinstance(key, Agent) else (key, None)
            if not is_agent_name(name):
                raise UsageError(
                    f'calls= has the key {key!r:.100}. Write an agent or its name, like calls={{"tax": ...}}.'
                )
            self.by_name[name] = Callee(name, answer, agent)

    def __getitem__(self, name: str) -> Callee:
        if name not in self.by_name:
            self._refusals.refuse(
                f"the handler called the agent {name!r:.100}, which the test does not answer."
                f"{suggestion(name, self.by_name)} Pass calls={{{name!r:.100}: answer}} to context(), where the answer "
                "is an event, None, an error, or a function of the input."
            )
        return self.by_name[name]

    async def answer(
        self, name: str, sent: Answered, within: float | None, run: RunAgent
    ) -> tuple[Answered, type[Event]] | None:
        try:
            async with asyncio.timeout(within):
                return await self[name].answer(sent, run, self._refusals)
        except TimeoutError:
            reason = f"{name} did not answer within {spoken(within or 0)}"
            raise CallFailed(reason, agent=name, with_code="TIMEOUT") from None


def read_as(model: type[E], sent: Answered, writer: type[Event]) -> E:
    """Read an event as a reader on a mesh does, in the reader's own version. Raises InvalidInput or NoConverter."""
    if sent.type != model.__event__:
        return conversions_between(EventSpec.of(writer), EventSpec.of(model)).read(
            sent.data, sent.type.version, model, sent.type.name
        )
    try:
        return decode(model, sent.data)
    except InvalidEvent as error:
        raise carry_over(error, InvalidInput(f"{sent.type.name} is {error}")) from None


def conversions_between(written: EventSpec, read: EventSpec) -> Conversions:
    writer, reader = (
        Party(name="writer", owner="writer", spec=written),
        Party(name="reader", owner="reader", spec=read, role="reads"),
    )
    return Conversions(Lineages([], [writer, reader]))


def _events_below(base: type[Event]) -> Iterator[type[Event]]:
    for model in reversed(base.__subclasses__()):
        yield model
        yield from _events_below(model)
