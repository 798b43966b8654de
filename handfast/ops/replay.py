"""Runs new code on an agent's stored inputs. It writes nothing, and reaches nothing that has an effect."""

from __future__ import annotations

import itertools
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from typing import Any, Literal, NoReturn

from pydantic import BaseModel

from handfast.agents.agent import Agent
from handfast.bus.client import Bus
from handfast.contracts.errors import AgentError, DeadlineExceeded, Failure, InputFailed
from handfast.contracts.events import EventType, type_of
from handfast.contracts.exceptions import UsageError, field_path
from handfast.contracts.policies import Escalate
from handfast.contracts.resources import ResourceSpec
from handfast.contracts.schema.json_schema import in_one_order
from handfast.coordinator.views.models import parsed
from handfast.coordinator.views.steps import gathered_by
from handfast.core.bodies import WaitDetail
from handfast.core.effects import Claim, Effect, EffectNote
from handfast.core.entries import Fact, Memo, Outcome, Output, Wait
from handfast.core.facts import call_step_id, matching
from handfast.core.run import RunTree
from handfast.core.step import Step
from handfast.engine.effects import StepHost
from handfast.engine.invoke import invoke
from handfast.engine.journal import Result, emitted_with
from handfast.engine.slots import Slot
from handfast.flows.advance import Advance, Ending
from handfast.flows.records import read_ending, read_variables, result_of
from handfast.flows.state import Began, FlowState, OpenCall
from handfast.flows.versions import Version
from handfast.llm.clients import Clients
from handfast.llm.conversation import ANY_MODEL
from handfast.llm.host import Answered
from handfast.llm.thread import Exchange, HeldThread
from handfast.registry.conversions import Conversions
from handfast.registry.gate.proposal import Proposal
from handfast.registry.reader import Reader
from handfast.registry.store import Registry
from handfast.resources.shared import ResourceSource
from handfast.settings import Settings

_ABSENT = object()
_OPERATIONS = [
    *("getattribute", "setattr", "call", "await", "enter", "exit", "aenter", "aexit", "iter", "aiter", "next", "anext"),
    *("len", "contains", "getitem", "setitem", "delitem", "hash", "eq", "lt", "le", "gt", "ge", "neg", "fspath"),
    *("bool", "int", "float", "index", "bytes", "str", "repr", "format"),
    *(side + name for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "or", "and") for side in ("", "r")),
]
"""Python looks these special methods up on an object's class, so each must be there to refuse."""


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
    """A replay opens no resource, since a handler could write through it, unless it is given `resources`."""

    def __init__(
        self, bus: Bus, registry: Registry, agent: Agent[..., Any], resources: ResourceSource | None = None
    ) -> None:
        self._resources = resources
        self._bus, self._log, self._catalog, self._agent = bus, bus.log, registry.catalog, agent
        self._log_name = registry.catalog.log_name_for(agent.contract)
        after = Proposal(registry.catalog.snapshot(), [agent.contract]).after
        self._reader = Reader(bus.log, registry, Conversions(after))

    async def latest(self, limit: int) -> AsyncGenerator[Replayed]:
        """The newest steps that have ended, newest first."""
        if limit < 1:
            raise UsageError(f"the limit is {limit}, and must be 1 or more.")
        seen = set[str]()
        async with aclosing(self._log.walk_back(matching(agent=self._log_name))) as facts:
            async for fact in facts:
                if fact.address.is_outcome and (run := fact.address.run) not in seen:
                    seen.add(run)
                    tree = await self._log.tree(run, self._catalog)
                    for step in self.steps_in(tree)[::-1][:limit]:
                        yield await self.step(tree, step)
                        limit -= 1
                    if not limit:
                        return

    def steps_in(self, tree: RunTree) -> list[Step]:
        own = (step for step in tree.all_steps if step.agent == self._log_name and step.outcome)
        # A join whose inputs never came had none to give its handler.
        ran = (step for step in own if step.code not in (InputFailed.__error_code__, DeadlineExceeded.__error_code__))
        steps = [
            step for step in ran if not (step.call and (step.call.flow or step.call.approval or step.undo_request))
        ]
        # Of the steps that answered one call, only the last counts, as only a redriven step's last generation does.
        return list({step.identity: step for step in sorted(steps, key=lambda step: step.last_seq)}.values())

    async def step(self, tree: RunTree, step: Step) -> Replayed:
        assert step.outcome
        host = _Recorded(self._bus, self._reader, step, tree, self._resources)
        run_id = await self._log.run_id(step.cause)
        if self._resources:  # One that cannot be opened ends the replay, and is not taken for a step that differs.
            await self._resources.values_of(self._agent.signature.resources)
        try:
            if self._agent.contract.flow:
                ending = await self._flow(step, host)
            else:
                ending = await invoke(self._agent, await self._arguments(tree, step), host)
        except AgentError as error:
            ending = Failure.of(error)
        replayed = Replayed(run_id=run_id, step=step.id, verdict="refused", refused=host.refused)
        if not host.refused:  # Even if the handler caught that, its result would not be the real one.
            replayed.answered_by = step.outcome.output.answered_by or None
            replayed.reason = ending.reason if isinstance(ending, Failure) else None
            replayed.differences = list(differences(await self._stored(step), self._comparable(ending)))
            replayed.verdict = "differs" if replayed.differences else "same"
        return replayed

    async def _flow(self, step: Step, host: _Recorded) -> Result | Failure:
        """Advance the new flow from its start, and answer each of its calls from the record."""
        version = Version(self._agent.contract)
        variables, state = await read_variables(self._reader, version, step.cause), FlowState(step.identity)
        pending: list[tuple[Fact, OpenCall]] = []
        endings: list[tuple[OpenCall, Ending]] = []
        while True:
            advance = Advance(version.graph, state, variables, lambda _: "")
            if not state.version:
                advance.change(Began(version.contract.digest, step.cause.at))
            move = advance.move(endings)
            if (state := move.state).failure:
                return state.failure
            if move.is_finished:
                return result_of(version, move.output)
            for call, data in move.starts:
                called = host.last_call(call.identity)
                if not (called and await self._log.data(called.cause) == data):
                    host.refuse(f"the node {call.node} with this input")
                if called.outcome:
                    pending.append((called.outcome, call))
            endings = []
            if not move.has_more:
                if not pending:
                    host.refuse(f"an answer to the node {next(iter(state.calls.values())).node}")
                pending.sort(key=lambda one: one[0].seq)
                outcome, call = pending.pop(0)
                endings.append((call, await read_ending(self._reader, version, call.node, outcome)))

    async def _arguments(self, tree: RunTree, step: Step) -> dict[str, Any]:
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
        attempts = (
            fact for fact in reversed(step.journal) if isinstance(fact.entry, Wait | Outcome) and fact.entry.attempt
        )
        last = next(attempts, step.journal[-1])
        if isinstance(last.entry, Wait):
            return self._comparable((await self._log.body(last, WaitDetail)).failure)
        if not isinstance(last.entry, Output):
            return self._comparable(await self._log.failure(last))
        output = self._event(last.event_type, await self._log.data(last)) if last.event_type else None
        emitted = await emitted_with(self._log, last) if last.entry.emit_count else []
        return {"output": output, "emitted": [self._event(name, data) for name, _, data in emitted]}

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

    default_model: str | None = ANY_MODEL

    async def facts_of(self, model: str) -> NoReturn:
        raise NotRecorded("a request to a model")

    async def complete(self, *_: object) -> NoReturn:
        raise NotRecorded("a request to a model")

    async def close(self) -> None: ...


class _NoThread:
    """Stands in for a thread, whose earlier messages only a model would need."""

    async def read(self) -> list[Exchange]:
        return []

    async def add(self, key: str, messages: bytes, *, in_place_of: Sequence[Exchange] = ()) -> None: ...

    async def attach(self, data: bytes) -> None: ...

    async def attachment(self, run: str, sha256: str) -> NoReturn:
        raise NotRecorded("a file of a thread")


class _Unopened:
    """This source gives objects that refuse any use. A handler that uses them only inside `ctx.once` is replayed."""

    def __init__(self, host: _Recorded) -> None:
        self._host = host

    async def values_of(self, parameters: Mapping[str, ResourceSpec]) -> dict[str, Any]:
        return {name: self._in_place_of(spec) for name, spec in parameters.items()}

    def _in_place_of(self, spec: ResourceSpec) -> object:
        def refuse(*_: object, **__: object) -> NoReturn:
            self._host.refuse(f"a use of the resource {spec.name}. Only one inside ctx.once or a tool is recorded")

        return type("Unopened", (), {f"__{name}__": refuse for name in _OPERATIONS})()


class _Offline(Clients):
    def __init__(self, settings: Settings, host: _Recorded, resources: ResourceSource | None) -> None:
        super().__init__(settings, _NoModel(), resources or _Unopened(host))
        self._host = host

    @property
    def http(self) -> NoReturn:
        self._host.refuse("a request with ctx.http. Only one inside ctx.once is recorded")


class _Recorded(StepHost):
    """The run as it was when the step ended."""

    _registers_uses = False

    def __init__(self, bus: Bus, reader: Reader, step: Step, tree: RunTree, resources: ResourceSource | None) -> None:
        super().__init__(bus, reader, _Offline(bus.settings, self, resources), step, Slot(None, []))
        self._tree, self._attempt = tree, max(step.attempts, 1)
        self.refused: str | None = None

    def refuse(self, what: str) -> NoReturn:
        self.refused = self.refused or what
        raise NotRecorded(what)

    async def _events(self, name: str, step: str) -> list[Fact]:
        return [fact for fact in await super()._events(name, step) if fact.seq < self._step.last_seq]

    async def recall(self, key: str) -> bytes:
        if (stored := await super().recall(key)) is None:
            self.refuse("a request to a model, or a tool call" if "\0ask " in key else f"ctx.once({key!r:.100})")
        return stored

    async def keep(self, key: str, value: bytes, memo: Memo | None = None) -> bytes:
        return value

    def last_call(self, identity: str) -> Step | None:
        """Return the step that answered a call the last time that it was made."""
        steps = (self._tree.calls.get(call_step_id(identity, number)) for number in itertools.count())
        return next(reversed(list(itertools.takewhile(bool, steps))), None)

    async def add_effect_note(self, note: EffectNote) -> None:
        return None

    def held_up(self, claim: Claim) -> NoReturn:
        self.refuse(f"{claim.what} with other content than the recorded one")

    async def call(self, claim: Claim, agent: str, sent: Answered, within: float | None) -> Answered | None:
        called = self.last_call(claim.effect.id)
        if not (called and called.agent == agent and (end := called.outcome)):
            self.refuse(f"a call of {agent} with this event")
        if called.failed:
            raise (await self._log.failure(end)).as_call_failed(agent)
        return (
            Answered(EventType(end.event_type, end.event_version), await self._log.data(end), end)
            if end.event_type
            else None
        )

    async def approve(self, key: str, rung: Escalate, tool: str, arguments: dict[str, Any]) -> NoReturn:
        self.refuse(f"an approval of {tool}")

    async def may_ask_again(self, key: str, change: str) -> NoReturn:
        self.refuse(change)

    def thread(
        self, name: str, conversation: Effect, within: float, is_stopped: Callable[[], bool]
    ) -> AbstractAsyncContextManager[HeldThread]:
        return nullcontext(_NoThread())

    async def stream(self, text: str) -> None: ...
