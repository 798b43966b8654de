"""Runs new code on an agent's stored inputs. It writes nothing, and reaches nothing that has an effect."""

from __future__ import annotations

import itertools
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any, Literal, NoReturn

from pydantic import BaseModel

from handfast.agents.agent import Agent
from handfast.bus.client import Bus
from handfast.contracts.errors import AgentError, Failure
from handfast.contracts.events import EventType, type_of
from handfast.contracts.exceptions import UsageError, field_path
from handfast.contracts.policies import Escalate
from handfast.contracts.schema.json_schema import in_one_order
from handfast.coordinator.views.models import parsed
from handfast.coordinator.views.parts import gathered_by, kind_of, outputs_of
from handfast.core.facts import FAILED, NONE, OUT, REPLY, Fact, digest, matching
from handfast.core.journal import Turn, Wait, attempts_made, is_wait
from handfast.core.run import Step, Tree
from handfast.engine.calling import Terms
from handfast.engine.invoke import Result, invoke
from handfast.engine.outcomes import body, failure_of
from handfast.engine.seat import Seat
from handfast.engine.step_host import StepHost
from handfast.llm.clients import Clients
from handfast.llm.host import Answered
from handfast.registry.conversions import Conversions
from handfast.registry.gate.proposal import Proposal
from handfast.registry.reader import Reader
from handfast.registry.store import Registry
from handfast.settings import Settings

_ABSENT = object()


class Difference(BaseModel):
    path: str
    before: Any
    after: Any
    change: Literal["added", "removed", "changed"]


class Replayed(BaseModel):
    run_id: str
    step: str
    verdict: Literal["same", "differs", "refused"]
    refused: str | None = None
    """What the new code asked for that the record does not hold."""
    answered_by: str | None = None
    """The fallback or person whose answer the step had adopted. It is the handler's own error that is compared."""
    reason: str | None = None
    """Why the new code fails, if it does."""
    differences: list[Difference] = []


class NotRecorded(AgentError, code="NOT_RECORDED"): ...


class Replay:
    def __init__(self, bus: Bus, registry: Registry, agent: Agent[..., Any]) -> None:
        self._bus, self._log, self._catalog, self._agent = bus, bus.log, registry.catalog, agent
        after = Proposal(registry.catalog.snapshot(), [agent.contract]).after
        self._reader = Reader(bus.log, registry, Conversions(after))

    async def latest(self, limit: int) -> AsyncGenerator[Replayed]:
        """The newest steps that have ended, newest first."""
        if limit < 1:
            raise UsageError(f"the limit is {limit}, and must be 1 or more.")
        seen = set[str]()
        async with aclosing(self._log.walk_back(matching(agent=self._agent.name))) as facts:
            async for fact in facts:
                if fact.address.kind in (OUT, REPLY) and (run := fact.address.run) not in seen:
                    seen.add(run)
                    tree = Tree((await self._log.read(matching(run))).facts, self._catalog)
                    for step in self.steps_in(tree)[::-1][:limit]:
                        yield await self.step(tree, step)
                        limit -= 1
                    if not limit:
                        return

    def steps_in(self, tree: Tree) -> list[Step]:
        own = (step for step in (*tree.steps, *tree.calls.values()) if step.agent == self._agent.name and step.outcome)
        # A join whose inputs never came had none to give its handler.
        ran = (step for step in own if step.code not in ("INPUT_FAILED", "DEADLINE_EXCEEDED"))
        return [step for step in ran if kind_of(step) not in ("node", "approval")]

    async def step(self, tree: Tree, step: Step) -> Replayed:
        assert step.outcome
        turn, run_id = step.turn(), await self._log.run_id(step.cause)
        host = _Recorded(self._bus, self._reader, turn, tree)
        try:
            ending = await invoke(self._agent, await self._arguments(tree, step), await host.context(self._agent))
        except AgentError as error:
            ending = Failure.of(error)
        replayed = Replayed(run_id=run_id, step=step.id, verdict="refused", refused=host.refused)
        if not host.refused:  # Even if the handler caught that, its result would not be the real one.
            replayed.answered_by = step.outcome.attributes.get("answeredby")
            replayed.reason = ending.reason if isinstance(ending, Failure) else None
            replayed.differences = list(differences(await self._stored(step), self._comparable(ending)))
            replayed.verdict = "differs" if replayed.differences else "same"
        return replayed

    async def _arguments(self, tree: Tree, step: Step) -> dict[str, Any]:
        trigger, *others = self._agent.signature.inputs
        arguments: dict[str, Any] = {trigger.name: await self._reader.event(step.cause, trigger.model)}
        gathered = await gathered_by(self._log, tree, step.journal)
        for wanted in others:
            facts = [fact for fact in gathered if fact.address.label == type_of(wanted.model).name]
            events = [await self._reader.event(fact, wanted.model) for fact in facts]
            if not events and wanted.need == "required":
                raise NotRecorded(f"the join had not gathered a {type_of(wanted.model).name}")
            arguments[wanted.name] = events if wanted.need == "list" else next(iter(events), None)
        return arguments

    async def _stored(self, step: Step) -> dict[str, Any]:
        """What the handler last did, which a fallback's or a person's answer is not."""
        last = next((fact for fact in reversed(step.journal) if "attempt" in fact.attributes), step.journal[-1])
        if "code" in last.attributes:
            failure = (await body(self._log, last, Wait)).failure if is_wait(last) else None
            return self._comparable(failure or await failure_of(self._log, last))
        events = [
            self._event(fact.address.label, await self._log.data(fact))
            for fact in outputs_of(step.journal, step.emitted)
        ]
        return {"output": None if last.address.label == NONE else events.pop(0), "emitted": events}

    def _comparable(self, ending: Result | Failure) -> dict[str, Any]:
        if isinstance(ending, Failure):
            # The reason is not compared, since it may hold a line's number. A flow raises no exception of its own.
            exception = None if self._agent.contract.flow else ending.known_exception_type
            kind = {"exception": exception} if exception else {}
            return {"error": ending.code, **kind, **({"detail": ending.detail} if ending.detail else {}), "emitted": []}
        sent = [one and self._event(one[0].name, one[1]) for one in (ending.output, *ending.emitted)]
        return {"output": sent[0], "emitted": sent[1:]}

    def _event(self, name: str, data: bytes) -> dict[str, Any]:
        schema = next((spec.emits for spec in self._agent.contract.writes if spec.name == name), {})
        return {"type": name, "data": in_one_order(parsed(data), schema, schema)}


def differences(before: Any, after: Any, path: tuple[str | int, ...] = ()) -> Iterator[Difference]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from differences(before.get(key, _ABSENT), after.get(key, _ABSENT), (*path, key))
    elif isinstance(before, list) and isinstance(after, list):
        for index, pair in enumerate(itertools.zip_longest(before, after, fillvalue=_ABSENT)):
            yield from differences(*pair, (*path, index))
    elif before != after or isinstance(before, bool) != isinstance(after, bool):
        yield Difference(
            path=field_path(path),
            before=None if before is _ABSENT else before,
            after=None if after is _ABSENT else after,
            change="added" if before is _ABSENT else "removed" if after is _ABSENT else "changed",
        )


class _NoModel:
    """Needs no key, since a turn that is not in the record is refused before any request."""

    default_model: str | None = "recorded"

    async def complete(self, *_: object) -> NoReturn:
        raise NotRecorded("a request to a model")

    async def close(self) -> None: ...


class _Offline(Clients):
    def __init__(self, settings: Settings, host: _Recorded) -> None:
        super().__init__(settings, _NoModel())
        self._host = host

    @property
    def http(self) -> NoReturn:
        self._host.refuse("a request with ctx.http. Only one inside ctx.once is recorded")


class _Recorded(StepHost):
    """The run as it was when the step ended."""

    def __init__(self, bus: Bus, reader: Reader, turn: Turn, tree: Tree) -> None:
        super().__init__(bus, reader, _Offline(bus.settings, self), turn, Seat([]))
        self._tree, self._attempt = tree, max(attempts_made(turn.journal), 1)
        self.refused: str | None = None

    def refuse(self, what: str) -> NoReturn:
        self.refused = self.refused or what
        raise NotRecorded(what)

    async def _events(self, name: str, step: str) -> list[Fact]:
        return [fact for fact in await super()._events(name, step) if fact.seq < self._turn.after]

    async def recall(self, key: str) -> bytes:
        if (stored := await super().recall(key)) is None:
            self.refuse("a request to a model, or a tool call" if "\0ask " in key else f"ctx.once({key!r:.100})")
        return stored

    async def keep(self, key: str, value: bytes, verb: str = "once", **attributes: str) -> bytes:
        return value

    async def call(
        self, key: str, agent: str, sent: Answered, within: float | None, terms: Terms | None = None
    ) -> Answered | None:
        asked = f"{digest(self._turn.identity, 'call', key)}-i"
        calls = [call for call in self._tree.calls.values() if (call.cause.address.step, call.agent) == (asked, agent)]
        # A call's key comes from its event, and a node's only from its name.
        if not (calls and (end := calls[-1].outcome)) or (terms and await self._log.data(calls[-1].cause) != sent.data):
            node = terms and terms.attributes.get("node")
            self.refuse(f"the node {node} with this input" if node else f"a call of {agent} with this event")
        if end.address.label == FAILED:
            raise (await failure_of(self._log, end)).as_call_failed(agent)
        if end.address.label == NONE:
            return None
        return Answered(EventType(end.address.label, end.number("dataversion")), await self._log.data(end))

    async def approve(self, key: str, rung: Escalate, tool: str, arguments: dict[str, Any]) -> NoReturn:
        self.refuse(f"an approval of {tool}")

    async def stream(self, text: str) -> None: ...

    def now(self) -> float:
        return self.began
