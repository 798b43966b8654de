"""What a `Context` reads, keeps and calls through: one run, as seen from one attempt at one step."""

from __future__ import annotations

import asyncio
import json
from contextlib import AbstractAsyncContextManager
from types import MappingProxyType
from typing import Any

from handfast.agents.agent import Agent
from handfast.agents.context import LOST, Context
from handfast.bus.client import Bus
from handfast.contracts.contract import Contract
from handfast.contracts.errors import ApprovalRequired, Failure, InvalidInput
from handfast.contracts.events import E, type_of
from handfast.contracts.exceptions import InvalidEvent
from handfast.contracts.policies import Escalate
from handfast.core.facts import NOTE, OUT, TO, Address, Fact, StepToken, digest, draft, matching
from handfast.core.journal import NODES, Turn, attempts_made
from handfast.engine.calling import Caller, Terms
from handfast.engine.seat import Seat
from handfast.engine.stopping import is_stopped
from handfast.llm.budget import Booking, booking
from handfast.llm.clients import Clients
from handfast.llm.host import Answered
from handfast.registry.reader import Reader


class StepHost:
    def __init__(self, bus: Bus, reader: Reader, clients: Clients, turn: Turn, seat: Seat) -> None:
        self.clients, self._attempt = clients, attempts_made(turn.journal) + 1
        self.fresh = turn.fresh
        self._bus, self._log, self._reader, self._turn, self._seat = bus, bus.log, reader, turn, seat

    @property
    def attempt_id(self) -> str:
        return f"{self._turn.step}.{self._attempt - 1}"

    async def context(self, agent: Agent[..., Any]) -> Context:
        cause = self._turn.cause
        try:
            run_id = await self._log.run_id(cause)
            metadata = MappingProxyType(
                json.loads(text) if (text := await self._log.attribute(cause, "metadata")) else {}
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidInput(f"the run's id or metadata cannot be read: {error}") from None
        return Context(
            run_id=run_id,
            attempt=self._attempt,
            idempotency_key=digest(self._bus.settings.namespace, self._turn.identity),
            metadata=metadata,
            _host=self,
            _may_emit=agent.emits,
            _in_a_thread=not agent.is_async,
            _loop=asyncio.get_running_loop(),
        )

    async def nearest(self, model: type[E]) -> E | None:
        name, cause = type_of(model).name, self._turn.cause
        if cause.address.label == name:
            return await self._reader.event(cause, model)
        ancestors = await self._events(name, cause.lineage[name]) if name in cause.lineage else []
        facts = ancestors or await self._events(name, "*")
        return await self._reader.event(facts[-1], model) if facts else None

    async def every(self, model: type[E]) -> list[E]:
        return [await self._reader.event(fact, model) for fact in await self._events(type_of(model).name, "*")]

    async def _events(self, name: str, step: str) -> list[Fact]:
        facts, _ = await self._log.read(matching(self._turn.run, OUT, step=step, label=name))
        return [fact for fact in facts if not fact.is_foreign]

    async def convert(self, answered: Answered, model: type[E]) -> E:
        return await self._reader.convert(answered.data, answered.type, model, f"the answer {answered.type.name}")

    def lock(self, key: str) -> asyncio.Lock:
        """Shared by the step's attempts in this process: a thread that timed out may still be at it."""
        return self._reader.once_locks.setdefault(self._memo(key, "*"), asyncio.Lock())

    async def recall(self, key: str) -> bytes | None:
        found = (await self._log.read(self._memo(key, "*"))).facts
        return await self._log.data(found[0]) if found else None

    async def keep(self, key: str, value: bytes, verb: str = "once", **attributes: str) -> bytes:
        try:
            self._log.check_size(len(value))
        except InvalidEvent:
            value = LOST
        attributes |= self._turn.cause.heritage() | {"forstep": StepToken.parse(self._turn.step).id}
        return await self._log.data(
            (await self._log.append(draft(self._memo(key, f"_{verb}"), value, attributes))).fact
        )

    def _memo(self, key: str, label: str) -> Address:
        """Outside the journal, and the same in every generation of the step."""
        return Address(self._turn.run, NOTE, self._turn.agent, f"{self._turn.identity}-o{digest(key)}", label)

    async def contract_of(self, agent: str) -> Contract | None:
        registry = self._reader.registry
        return (await registry.current()).current().get(agent) or (await registry.refresh()).current().get(agent)

    async def call(
        self, key: str, agent: str, sent: Answered, within: float | None, terms: Terms | None = None
    ) -> Answered | None:
        self._log.check_size(len(sent.data))
        return await Caller(self._bus, self._turn, self._seat, self.attempt_id, terms).call(key, agent, sent, within)

    async def approve(self, key: str, rung: Escalate, tool: str, arguments: dict[str, Any]) -> str | None:
        asked = Failure.of(ApprovalRequired(f"{self._turn.agent} wants to call a tool", tool=tool, arguments=arguments))
        return await Caller(self._bus, self._turn, self._seat, self.attempt_id).approve(key, rung, asked)

    def booking(
        self, key: str, prompt: int, answer: int | None, seconds: float
    ) -> AbstractAsyncContextManager[Booking]:
        cause = self._turn.cause
        limit = cause.number("tokenbudget") if "tokenbudget" in cause.attributes else None
        return booking(self._bus, self._turn.run, limit, digest(self._turn.identity, key), prompt, answer, seconds)

    async def is_stopped(self) -> bool:
        return await is_stopped(self._bus, self._turn)

    async def stream(self, text: str) -> None:
        await self._log.stream_text(self._turn.run, self._turn.agent, StepToken.parse(self._turn.step).id, text)

    def now(self) -> float:
        return self._log.stream.now()

    @property
    def began(self) -> float:
        """When the step was given its input, or its last redrive or retry."""
        journal = self._turn.journal
        starts = [
            after for before, after in zip([None, *journal], journal, strict=False) if _starts_anew(before, after)
        ]
        return (starts[-1] if starts else self._turn.cause).at

    def time_at_work(self) -> float:
        return self._seat.clock()


def _starts_anew(before: Fact | None, fact: Fact) -> bool:
    return fact.address.kind == TO and not (before and before.address.verb == NODES)
