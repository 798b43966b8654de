"""Works out which queue of an agent's line a step joins, and for which tenant."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from handfast.agents.agent import Agent
from handfast.contracts import jsontext
from handfast.contracts.contract import Contract
from handfast.contracts.errors import AgentError, InvalidInput
from handfast.contracts.events import Event, EventType
from handfast.contracts.exceptions import BusError
from handfast.contracts.line_fields import as_far_as_valid, key_of
from handfast.core.entries import Fact, Request
from handfast.core.facts import digest
from handfast.core.line import Line, keeps_its_key
from handfast.core.step import Step
from handfast.engine.journal import step_begun_by
from handfast.engine.runner import Runner
from handfast.telemetry.secrets import redact


def refuse_without_a_key(event: Event, contract: Contract) -> None:
    """Raise InvalidInput if a step has no place in the order, because the property that gives its value fails."""
    for option, path in (("ordered_by", contract.ordered_by), ("fair_by", contract.fair_by)):
        try:
            if path:
                key_of(event, path)
        except Exception as error:
            problem = InvalidInput(redact(f"{option}={path!r} has no value for this event: it raised {error!r}"))
            problem.__quotes_exception__ = True
            raise problem from None


class LineKeys:
    def __init__(self, runner: Runner, agent: Agent[..., Any], values_in: Callable[[Fact], Awaitable[Any]]) -> None:
        """`values_in` reads an input as the handler would get it, so that converters and validators count."""
        self._runner, self._model, self._values_in = runner, agent.signature.inputs[0].model, values_in
        self._contract = contract = agent.served_contract
        self._paths = contract.ordered_by, contract.fair_by
        self.digest = digest(contract.ordered_by or "", contract.fair_by or "", contract.input.digest)
        """Two replicas with the same digest give a step the same key."""

    async def of(self, step: Step, line: Line) -> tuple[Hashable | None, str]:
        """Return a step's key and tenant."""
        keyed = await self._input_with_the_key(step) if self._contract.has_a_line else None
        if keyed is None or keyed.event_type != self._contract.input.name:
            return None, ""
        try:
            values = await self._values_in(keyed)
            key, tenant = (key_of(values, path) if path else None for path in self._paths)
        except BusError:
            raise
        except Exception:  # The step will fail, and then has to hold up the value that its JSON names.
            key, tenant = await self._in_the_json(keyed)
        request = step.cause.entry
        is_nested = isinstance(request, Request) and step.agent in request.callers.split(",")
        if is_nested or step.is_undoing or step.kind == "fallback":
            return await self._within_its_holder(key, step, line), tenant or ""
        return key, tenant or ""

    async def _input_with_the_key(self, step: Step) -> Fact | None:
        """A flow's node runs while the flow holds its key. The node's undo needs that key if the flow has let go."""
        if not (step.call and step.call.flow):
            return step.cause
        undo = step.undo_request
        return await self._runner.log.by_seq(undo.flow_input_seq) if undo and undo.flow_input_seq else None

    async def _in_the_json(self, cause: Fact) -> list[str | None]:
        keys: list[str | None] = [None, None]
        with contextlib.suppress(ValueError):
            data = await self._runner.log.data(cause)
            with contextlib.suppress(AgentError):
                sent = EventType(cause.event_type, cause.event_version)
                data = await self._runner.reader.as_json(data, sent, self._contract.input)
            values = jsontext.loads(data)
            for position, path in enumerate(self._paths):
                with contextlib.suppress(Exception):  # A user's validator or property may raise anything.
                    whole = values if self._contract.flow else as_far_as_valid(self._model, values)
                    keys[position] = key_of(whole, path) if path else None
        return keys

    async def _within_its_holder(self, key: Hashable | None, step: Step, line: Line) -> Hashable | None:
        """A step that the holder of its key waits for would wait for ever, so such steps have a queue of their own."""
        log, first = self._runner.log, line.first.get(key)
        holder = await step_begun_by(log, step.agent, await log.by_seq(first.seq)) if first else None
        if not (first and holder) or holder.run != step.run or holder.id == step.id:
            return key
        tree = await log.tree(step.run, self._runner.registry.catalog)
        if (whole := tree.find(step.agent, holder.id)) is None:
            return key
        awaits_undos = step.is_undoing and whole.cancellation and keeps_its_key(whole, tree)
        if awaits_undos or any(other.id == step.id for other in whole.descendants):
            return await self._within_its_holder((key, first.seq), step, line)
        return key
