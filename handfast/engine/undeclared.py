"""This module watches over the calls and reads that a handler makes and its contract does not declare.

Each is registered on first use, so that the gate protects it from then on. The gate has not seen it before that, so it
is also checked when it happens.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from handfast.agents.agent import Agent
from handfast.contracts.call_models import CallModels
from handfast.contracts.contract import CallSpec, Contract, EventSpec
from handfast.contracts.converters import spec_for_reading
from handfast.contracts.errors import CallFailed
from handfast.contracts.events import Event, type_of
from handfast.core.catalog import Registered
from handfast.core.entries import Fact
from handfast.core.step import Step
from handfast.core.uses import Use
from handfast.registry.reader import Reader


class Undeclared:
    def __init__(self, reader: Reader, agent: Agent[..., Any], step: Step, *, registers: bool) -> None:
        self._reader, self._catalog, self._agent, self._step = reader, reader.registry.catalog, agent, step
        self._registers = registers

    @property
    def _user(self) -> Registered:
        return self._catalog.agents[self._step.agent]

    async def _register(self, key: Hashable, make: Callable[[], Use]) -> None:
        if self._registers:
            uses, digest = self._reader.registry.uses, self._agent.served_contract.digest
            uses.note((digest, key), make, digest)
            await uses.settle()

    async def before_a_read(self, model: type[Event]) -> None:
        if model not in self._agent.models:
            await self._register(
                model, lambda: Use(kind="reads", user=self._step.agent, reads=(spec_for_reading(model),))
            )

    async def check_read(self, fact: Fact, model: type[Event]) -> None:
        """Raises InvalidInput."""
        if model not in self._agent.models:
            await self._reader.refuse_a_lossy_read(fact, model, self._user)
        elif self._step.generation or (
            fact is not self._step.cause and fact.seq <= self._user.model_since(type_of(model).name)
        ):
            await self._reader.refuse_a_lossy_old_event(fact, model, self._user)

    def declared_call(self, callee: Registered) -> CallModels | None:
        return next((call for call in self._agent.call_models if self._catalog.find(call.agent) is callee), None)

    async def before_a_call(self, callee: Registered, models: CallModels, *, is_untyped: bool) -> None:
        """Raises CallFailed."""
        declared = self.declared_call(callee)
        is_a_node = self._step.call and self._step.call.flow
        if is_a_node or (declared and declared.sends is models.sends and set(models.answers) <= set(declared.answers)):
            return

        def use() -> Use:
            call = models.spec()
            return Use(
                kind="calls",
                user=self._step.agent,
                callee=callee.log_name,
                sends=call.sends,
                reads=tuple(spec.as_plain_reader() for spec in callee.contract.outputs) if is_untyped else call.reads,
                may_return_none=call.may_return_none,
                is_untyped=is_untyped,
            )

        await self._register((models, is_untyped and callee.contract.digest), use)
        if problem := await self._reader.why_a_request_loses(models.sends, callee, self._user):
            raise CallFailed(problem, agent=models.agent, with_code="INVALID_INPUT")
        if is_untyped and (problem := self._reader.why_plain_json_misleads(callee, self._user)):
            raise CallFailed(problem, agent=models.agent, with_code="INVALID_INPUT")

    async def check_answer(self, outcome: Fact, model: type[Event]) -> None:
        """Raises InvalidInput. The gate has compared a declared model with the called agent's current contract only."""
        if (
            callee := self._catalog.agents.get(outcome.address.agent)
        ) and outcome.output.contract == callee.contract.digest:
            declared = self.declared_call(callee)
            if declared and model in declared.answers:
                return
        if not (self._step.call and self._step.call.flow):
            await self._reader.refuse_a_lossy_read(outcome, model, self._user)

    async def before_a_tool(self, callee: Registered, given: Contract | None) -> CallSpec:
        """Return a tool's models. Like a flow, a tool keeps the event versions that it was first used with.

        A model prompt may speak of their units, and a stored conversation holds arguments that a person has approved.
        """
        if declared := self.declared_call(callee):
            return declared.spec()
        stored = sorted(await self._reader.registry.uses.stored(self._step.agent), key=lambda one: one.first)
        first = next((one.use for one in stored if one.use.is_a_tool and one.use.callee == callee.log_name), None)
        then = callee.contract_at(self._step.cause.seq)
        contract = given or _latest_with(callee, first.models if first else (then.input, *then.outputs))

        def use() -> Use:
            sends, reads = contract.input.as_writer(), tuple(spec.as_plain_reader() for spec in contract.outputs)
            return Use(
                kind="calls", user=self._step.agent, callee=callee.log_name, sends=sends, reads=reads, is_a_tool=True
            )

        await self._register(contract.digest, use)
        return CallSpec(agent=callee.log_name, sends=contract.input, reads=contract.outputs)


def _latest_with(callee: Registered, specs: Sequence[EventSpec]) -> Contract:
    """Return an agent's latest contract that has these event versions, or else its current one."""
    wanted = [spec.type for spec in specs]
    contracts = (one for one, _, _ in reversed(callee.deploys) if one.input.name == callee.contract.input.name)
    return next(
        (one for one in contracts if [spec.type for spec in (one.input, *one.outputs)] == wanted), callee.contract
    )
