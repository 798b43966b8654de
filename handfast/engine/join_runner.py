"""A join's turns. They are an agent's, except that the inputs are the ones that the matcher chose."""

from __future__ import annotations

from typing import Any

from handfast.contracts.errors import Failure, InvalidInput
from handfast.core.facts import OUT, Address, Fact
from handfast.core.join import Closing
from handfast.core.journal import CLOSED, GATHER, Turn
from handfast.engine.admission import Denied
from handfast.engine.outcomes import body
from handfast.engine.runner import Runner
from handfast.telemetry import traces


class JoinRunner(Runner):
    async def attempt(self, turn: Turn, again: bool) -> Fact | Denied:
        assert self.contract.join
        try:
            closing = await self._closing(turn)
        except InvalidInput as error:
            return await self.failed(turn, Failure.of(error))
        now = self.log.stream.now()
        fresh = closing and turn.prompt and turn.prompt.address.verb == CLOSED
        if closing and closing.needs != self.contract.join.needs and (fresh or not closing.failure):
            return turn.wait(
                GATHER, None, closing.due, now
            )  # Chosen for another contract: choose again, by the same time.
        if closing and not closing.failure:
            return await super().attempt(turn, again)
        if closing and closing.failure and fresh:
            return await self.failed(turn, closing.failure, attempted=True)
        # A retry after the inputs failed, or a redrive: gather afresh, with a new deadline.
        return turn.wait(GATHER, None, now + self.contract.join.deadline, now)

    async def _closing(self, turn: Turn) -> Closing | None:
        closed = next((fact for fact in reversed(turn.journal) if fact.address.verb == CLOSED), None)
        return await body(self.log, closed, Closing) if closed else None

    async def arguments(self, turn: Turn) -> dict[str, Any]:
        closing, arguments = await self._closing(turn), await super().arguments(turn)
        assert closing
        assert self.contract.join
        for parameter, wanted in zip(self.agent.signature.inputs[1:], self.contract.join.inputs, strict=True):
            name, events = wanted.event.name, []
            for agent, step, seq in closing.inputs.get(name, []):
                if not (fact := await self.log.get(Address(turn.run, OUT, agent, step, name), seq)):
                    raise InvalidInput(f"{name} from {agent} is not in the log")
                traces.link(fact.attributes)
                events.append(await self.reader.event(fact, parameter.model))
            arguments[parameter.name] = events if parameter.need == "list" else next(iter(events), None)
        return arguments
