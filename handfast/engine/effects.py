"""What a handler's `Context` works through: reads of its run, and the effects that are stored so as to happen once."""

from __future__ import annotations

import asyncio
import functools
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from types import MappingProxyType
from typing import Any

from handfast.agents.agent import Agent
from handfast.agents.context import Context
from handfast.agents.results import LOST, refused
from handfast.bus.client import Bus
from handfast.bus.log import Log
from handfast.contracts import jsontext
from handfast.contracts.blobs import JsonWithBlobs, Source, may_refer
from handfast.contracts.call_models import CallModels
from handfast.contracts.contract import CallSpec, Contract, EventSpec
from handfast.contracts.errors import ApprovalRequired, CallFailed, Failure, InvalidInput, InvalidOutput
from handfast.contracts.events import E, decode, encode, type_of
from handfast.contracts.exceptions import InvalidEvent, listed
from handfast.contracts.policies import Escalate
from handfast.contracts.references import with_blobs_of
from handfast.core.bodies import Order, Ruling, to_bytes
from handfast.core.catalog import Registered
from handfast.core.effects import ANY_SCOPE, ENDED_SCOPE, Claim, Effect, EffectNote
from handfast.core.encoding import draft, label_of
from handfast.core.entries import EFFECT, INPUT, TOOL, Fact, Memo, Redriven
from handfast.core.facts import KEYED, NOTE, OUT, Address, beside, digest, matching, parse_token
from handfast.core.step import Step
from handfast.core.threads import Author, thread_key
from handfast.engine.calls import Caller, calls_made
from handfast.engine.slots import Slot
from handfast.engine.stops import is_stopped
from handfast.engine.threads import ThreadTurn
from handfast.engine.undeclared import Undeclared
from handfast.llm.budget import Booking, booking
from handfast.llm.clients import Clients
from handfast.llm.host import Answered
from handfast.llm.thread import HeldThread
from handfast.llm.tokens import PromptSize
from handfast.registry.reader import Reader

_EFFECTS, _INPUT = "\0effects", "\0input"


class StepHost:
    """The `Host` of one attempt at one step."""

    _last_effect_note: Fact | None = None
    _registers_uses = True
    _thread_turns: tuple[ThreadTurn, ...] = ()

    def __init__(self, bus: Bus, reader: Reader, clients: Clients, step: Step, slot: Slot) -> None:
        self.clients, self.fresh = clients, step.is_fresh
        self._bus, self._log, self._reader, self._step, self._slot = bus, bus.log, reader, step, slot
        self._attempt, self.stalls = step.attempts + 1, bus.stalls

    def note_effects(self, are_left: bool) -> None:
        """Have the step's next fact say whether this attempt has left effects, which an undo needs to know."""
        self._step.left_effects = are_left

    @property
    def is_over(self) -> bool:
        return self._slot.is_over

    @property
    def may_be_undone(self) -> bool:
        return self._step.is_finishing

    @property
    def identity(self) -> str:
        return self._step.identity

    @property
    def attempt_id(self) -> str:
        return f"{self._step.token}.{self._attempt - 1 - self._step.crashes_retried}"

    @property
    def short_run_id(self) -> str:
        return self._step.cause.short_run_id

    @property
    def attachments(self) -> Source:
        return self._bus.attachments.source(self._step.run)

    @property
    def team(self) -> str:
        known = self._reader.registry.catalog.agents.get(self._step.agent)
        return known.contract.owner if known else ""

    @property
    def has_a_budget(self) -> bool:
        return self._step.cause.token_budget is not None

    async def context(self, agent: Agent[..., Any]) -> Context:
        run_id, metadata = await run_details(self._log, self._step.cause)
        self._undeclared = Undeclared(self._reader, agent, self._step, registers=self._registers_uses)
        return Context(
            run_id=run_id,
            attempt=self._attempt,
            idempotency_key=digest(self._bus.settings.namespace, self._step.identity),
            metadata=metadata,
            _host=self,
            _may_emit=agent.emits,
            _in_a_thread=not agent.is_async,
            _loop=asyncio.get_running_loop(),
        )

    async def nearest(self, model: type[E]) -> E | None:
        name, cause = type_of(model).name, self._step.cause
        await self._undeclared.before_a_read(model)
        if cause.event_type == name:
            return await self._read(cause, model)
        ancestors = await self._events(name, ancestor) if (ancestor := cause.ancestor(name)) else []
        facts = ancestors or await self._events(name, "*")
        return await self._read(facts[-1], model) if facts else None

    async def every(self, model: type[E]) -> list[E]:
        name = type_of(model).name
        await self._undeclared.before_a_read(model)
        return [await self._read(fact, model) for fact in await self._events(name, "*")]

    async def _read(self, fact: Fact, model: type[E]) -> E:
        event = await self._reader.event(fact, model)
        await self._undeclared.check_read(fact, model)
        return event

    async def _events(self, name: str, step: str) -> list[Fact]:
        facts, _ = await self._log.read(matching(self._step.run, OUT, step=step, label=name))
        return [fact for fact in facts if not fact.is_malformed]

    async def convert(self, answered: Answered, model: type[E]) -> E:
        event = await self._reader.convert(answered.data, answered.type, model, f"the answer {answered.type.name}")
        if answered.outcome:
            await self._undeclared.check_answer(answered.outcome, model)
        return event

    async def as_json(self, answered: Answered, call: CallSpec) -> bytes:
        wanted = next((spec for spec in call.reads if spec.name == answered.type.name), None)
        return await self._reader.as_json(answered.data, answered.type, wanted) if wanted else answered.data

    @asynccontextmanager
    async def lock(self, key: str) -> AsyncIterator[None]:
        """The step's attempts in this process share the lock, since an earlier one's task may still be at work.

        That task may be waiting for a call that needs this attempt's slot. It may also hang, so the timeout goes on.
        """
        lock = self._reader.once_locks.setdefault(self._memo(key, "*"), asyncio.Lock())
        async with AsyncExitStack() as held:
            async with self._slot.away(stops_the_clock=False) if lock.locked() else nullcontext():
                await held.enter_async_context(lock)
            yield

    async def has(self, key: str) -> bool:
        return bool(await self._log.addresses(self._memo(key, "*")))

    async def recall(self, key: str) -> bytes | None:
        found = (await self._log.read(self._memo(key, "*"))).facts
        return await self._log.data(found[0]) if found else None

    async def keep(self, key: str, value: bytes, memo: Memo | None = None) -> bytes:
        try:
            self._log.check_size(len(value))
        except InvalidEvent:
            value = LOST
        if isinstance(value, JsonWithBlobs):
            try:
                await self._bus.attachments.keep(self._step.run, value)
            except InvalidEvent as error:
                problems = [one.model_copy(update={"path": _within_a_result(one.path)}) for one in error.problems]
                why = f"cannot be kept. {listed(problems)}."
                await self._store(key, refused(why), memo or Memo())  # The function has run, and must not run again.
                raise InvalidOutput(f"the result for the key {key!r:.100} {why}") from None
        return await self._log.data(await self._store(key, value, memo or Memo()))

    async def keep_input(self, event: E, spec: EventSpec) -> E:
        """Return the input as the step's first attempt had it, so that its undo gets the same generated defaults."""
        try:
            data = encode(event)
        except InvalidEvent:  # Its validators change it each time that it is read.
            return event
        return decode(type(event), await self.keep(_INPUT + spec.digest, data, Memo(topic=INPUT)))

    async def _store(self, key: str, value: bytes, memo: Memo) -> Fact:
        for turn in self._thread_turns if memo.summarises_a_thread else ():
            await turn.refuse_if_forgotten()
        memo.for_step = self._step.id
        fact = draft(self._memo(key, label_of(memo)), memo, value, self._step.cause.child_attributes())
        return (await self._log.append(fact)).fact

    def _memo(self, key: str, label: str) -> Address:
        """Return an address beside the journal, which is the same in every generation of the step."""
        step = self._step
        return Address(step.run, NOTE, step.agent, beside(step.identity, KEYED, digest(key)), label)

    async def callee(self, name: str) -> Registered | None:
        registry = self._reader.registry
        is_there = (await registry.current()).contract(name) or (await registry.refresh()).contract(name)
        return registry.catalog.find(name) if is_there else None

    def declared_call(self, callee: Registered) -> CallModels | None:
        return self._undeclared.declared_call(callee)

    async def prepare_call(self, callee: Registered, models: CallModels, *, is_untyped: bool) -> None:
        await self._undeclared.before_a_call(callee, models, is_untyped=is_untyped)

    async def prepare_tool(self, callee: Registered, given: Contract | None) -> CallSpec:
        return await self._undeclared.before_a_tool(callee, given)

    async def call(self, claim: Claim, agent: str, sent: Answered, within: float | None) -> Answered | None:
        self._log.check_size(len(sent.data))
        if may_refer(sent.data):
            schemas = self._reader.registry.catalog.lineages[sent.type.name].schemas_of(sent.type.version)
            try:
                await self._bus.attachments.keep(self._step.run, with_blobs_of(sent.data, *schemas))
            except InvalidEvent as error:
                name = self._reader.registry.catalog.name_of(agent)
                raise CallFailed(str(error), agent=name, with_code="INVALID_INPUT") from None
        return await self._caller().call(claim, agent, sent, within)

    @functools.cached_property
    def _inputs(self) -> dict[str, Fact]:
        return {}

    async def earlier_calls(self, agent: str) -> list[Effect]:
        calls = await calls_made(self._log, self._step, agent)
        self._inputs.update((call.identity, given) for call, given in reversed(calls))
        effects = [Effect(agent, call.content, call.key, call.scope, call.identity) for call, _ in calls]
        if all(effect.content or effect.scope for effect in effects):
            return effects
        last_result = await self._last_result()
        return [
            one
            if one.content or one.scope
            else one._replace(scope=ENDED_SCOPE if given.seq < last_result else ANY_SCOPE)
            for one, (_, given) in zip(effects, calls, strict=True)
        ]

    async def _last_result(self) -> int:
        """Return the sequence at which the step last stored the result of `ctx.once` or of a tool."""
        step = self._step
        notes = (await self._log.read(matching(step.run, NOTE, step.agent))).facts
        own = (note for note in notes if note.address.step.startswith(beside(step.identity, KEYED, "")))
        return max((note.seq for note in own if note.address.verb in (Memo().topic, TOOL)), default=0)

    async def input_of(self, call: Effect) -> bytes:
        return await self._log.data(self._inputs[call.id])

    async def effect_notes(self) -> list[tuple[EffectNote, int]]:
        facts = (await self._log.read(self._memo(_EFFECTS, "*")._replace(kind="*"))).facts
        return [await self._take_in(fact) for fact in facts]

    async def add_effect_note(self, note: EffectNote) -> tuple[EffectNote, int] | None:
        memo, last = Memo(topic=EFFECT, for_step=self._step.id), self._last_effect_note
        address = self._memo(_EFFECTS, label_of(memo, last.address.position + 1 if last else 0))
        fact = draft(address, memo, to_bytes(note), self._step.cause.child_attributes())
        standing, ours = await self._log.append(fact, last.seq if last else 0)
        self._last_effect_note = standing
        return None if ours else await self._take_in(standing)

    async def _take_in(self, note: Fact) -> tuple[EffectNote, int]:
        self._last_effect_note = note
        return EffectNote() if note.is_malformed else await self._log.body(note, EffectNote), note.seq

    async def ruling(self) -> tuple[Ruling | None, int]:
        """A person's ruling holds for the step that they redrive, and for the steps that are taken for it."""
        tree = await self._log.tree(self._step.run, self._reader.registry.catalog)
        own = tree.outermost(self._step.id)
        for fact in reversed(tree.facts):
            is_ours = isinstance(fact.entry, Redriven) and parse_token(fact.address.step)[0] == own
            if is_ours and (ruling := (await self._log.body(fact, Order)).effects):
                return ruling, fact.seq
        return None, 0

    def held_up(self, claim: Claim) -> AbstractAsyncContextManager[None]:
        return self._slot.away()

    async def approve(self, key: str, rung: Escalate, tool: str, arguments: dict[str, Any]) -> str | None:
        name = self._reader.registry.catalog.name_of(self._step.agent)
        asked = Failure.of(ApprovalRequired(f"{name} wants to call a tool", tool=tool, arguments=arguments))
        return await self._caller().approve(key, rung, asked)

    def _caller(self) -> Caller:
        return Caller(self._bus, self._reader.registry.catalog, self._step, self._slot, self.attempt_id)

    def booking(
        self, key: str, prompt: Callable[[], PromptSize], answer: int | None, seconds: float
    ) -> AbstractAsyncContextManager[Booking]:
        step = self._step
        return booking(
            self._bus, step.run, step.cause.token_budget, digest(step.identity, key), prompt, answer, seconds
        )

    async def may_ask_again(self, key: str, change: str) -> bool:
        tree = await self._log.tree(self._step.run, self._reader.registry.catalog)
        return any(tree.may_ask_again(self._step, turn) for turn in (await self._log.read(self._memo(key, "*"))).facts)

    @functools.cached_property
    def _nonce(self) -> str:
        """Unlike `attempt_id`, this differs after a crash too."""
        return uuid.uuid4().hex[:12]

    def thread(
        self, name: str, conversation: Effect, within: float, is_stopped: Callable[[], bool]
    ) -> AbstractAsyncContextManager[HeldThread]:
        author = Author(step=digest(self.identity, conversation.scope), attempt=self._nonce)
        turn = ThreadTurn(self._bus, self._step, thread_key(self.team, name), author, conversation, self._store)
        self._thread_turns = (*self._thread_turns, turn)
        return turn.taken(self._slot, self._reader.registry.catalog, within, is_stopped)

    async def is_stopped(self) -> bool:
        return await is_stopped(self._bus, self._step)

    async def stream(self, text: str) -> None:
        await self._log.stream_text(self._step.run, self._step.agent, self._step.id, text)

    def time_at_work(self) -> float:
        return self._slot.clock()


def kept_input(step: Step, spec: EventSpec) -> Fact | None:
    """Return the fact that `keep_input` has stored for a step of a `RunTree`."""
    token = beside(step.identity, KEYED, digest(_INPUT + spec.digest))
    return next((memo for memo in step.memos if memo.address.step == token), None)


def _within_a_result(path: tuple[str | int, ...]) -> tuple[str | int, ...]:
    """Leave out the wrapping in which `ctx.once` stores its result."""
    return path[2:] if path[:2] == ("value", 0) else path


async def run_details(log: Log, fact: Fact) -> tuple[str, MappingProxyType[str, Any]]:
    """Return the id and the metadata of a fact's run. Raises InvalidInput."""
    try:
        text = await log.metadata(fact)
        return await log.run_id(fact), MappingProxyType({} if text == "{}" else jsontext.loads(text.encode()))
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidInput(f"the run's id or metadata cannot be read: {error}") from None
