"""Writes a step's outcome, and relays the events that ride in it."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass, field

from handfast.agents.invoke import Result
from handfast.bus.facts import FAILED, NONE, OUT, Address, Fact, draft, step_id
from handfast.bus.log import Log
from handfast.contracts.errors import Failure, InvalidOutput
from handfast.contracts.exceptions import InvalidEvent


@dataclass
class Turn:
    """One go at a step: from the fact that prompts it to the fact that it adds to the step's journal."""

    agent: str
    cause: Fact
    step: str
    after: int = 0
    """The sequence of the journal's last fact."""
    began: float = field(default_factory=time.monotonic)

    @classmethod
    def first(cls, agent: str, cause: Fact) -> Turn:
        return cls(agent, cause, step_id(cause.address.step, agent))

    @property
    def run(self) -> str:
        return self.cause.address.run

    def draft(self, kind: str, label: str, data: bytes, **attributes: str) -> Fact:
        if kind != OUT:  # Whoever takes the next turn needs to find the cause.
            attributes |= {"causationagent": self.cause.address.agent, "causationseq": str(self.cause.seq)}
        return draft(Address(self.run, kind, self.agent, self.step, label), data, self.cause.heritage() | attributes)


async def conclude(log: Log, turn: Turn, ending: Result | Failure, **attributes: str) -> Fact:
    """Store an outcome, and return the fact that stands: another replica's, if that came first."""
    attributes["durationms"] = str(round((time.monotonic() - turn.began) * 1000))
    if isinstance(ending, Result):
        try:
            for _, data in filter(None, [ending.output, *ending.emitted]):
                log.check_size(len(data))
        except InvalidEvent as error:
            ending = Failure.of(InvalidOutput(str(error)))
    if isinstance(ending, Failure):
        label, data = FAILED, ending.model_dump_json().encode()
        attributes["code"] = ending.code
    else:
        label, data = NONE, b"null"
        if ending.output:
            (label, version), data = ending.output
            attributes["dataversion"] = str(version)
        if ending.emitted:
            emits = json.dumps([[*sent, body.decode()] for sent, body in ending.emitted], ensure_ascii=False)
            attributes |= await log.stash(turn.run, "emits", emits)
            attributes["emitcount"] = str(len(ending.emitted))
    return (await log.append(turn.draft(OUT, label, data, **attributes), turn.after)).fact


async def relay(log: Log, cause: Fact, outcome: Fact) -> None:
    """Store each event that rides in an outcome. Doing so twice changes nothing."""
    if not outcome.number("emitcount"):
        return
    drafts = [
        draft(
            outcome.address._replace(step=f"{outcome.address.step}-e{index}", label=name),
            data.encode(),
            cause.heritage() | {"dataversion": str(version)},
        )
        for index, (name, version, data) in enumerate(json.loads(await log.attribute(outcome, "emits") or "[]"))
    ]
    for fact in drafts:  # One by one, so that they are stored in the order in which they were emitted.
        await log.append(fact)


async def failure_of(log: Log, outcome: Fact) -> Failure:
    try:
        return Failure.model_validate_json(await log.data(outcome))
    except ValueError:
        return Failure.of(InvalidOutput("the stored failure cannot be read"))
