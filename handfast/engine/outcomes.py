"""Drafts a step's outcome, writes to its journal, and relays the events that ride in an outcome."""

from __future__ import annotations

import json
import time
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from handfast.bus.client import Bus
from handfast.bus.log import Log, Written
from handfast.contracts.errors import Failure, ForeignMessage, InvalidInput, InvalidOutput
from handfast.contracts.exceptions import InvalidEvent
from handfast.core.facts import FAILED, NONE, OUT, REPLY, Fact, draft
from handfast.core.journal import ESCALATION, Turn
from handfast.engine import index
from handfast.engine.invoke import Result

M = TypeVar("M", bound=BaseModel)


async def outcome(log: Log, turn: Turn, ending: Result | Failure, **attributes: str) -> Fact:
    """A draft. A fallback's is a reply, which only the agent that called sees."""
    attributes["durationms"] = str(round((time.monotonic() - turn.began) * 1000))
    if isinstance(ending, Failure):
        label, data = FAILED, ending.model_dump_json(exclude_none=True).encode()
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
    return turn.draft(REPLY if turn.replies else OUT, label, data, **attributes)


def within_limit(log: Log, result: Result) -> Result | Failure:
    try:
        for _, data in filter(None, [result.output, *result.emitted]):
            log.check_size(len(data))
    except InvalidEvent as error:
        return Failure.of(InvalidOutput(str(error)))
    return result


async def write(bus: Bus, turn: Turn, fact: Fact) -> Written:
    """Add a draft to the journal, unless another replica has added something first."""
    address = fact.address
    if address.verb == ESCALATION or (address.label == FAILED and turn.is_owed):
        await index.add(bus.table, fact)
    written = await bus.log.append(fact, turn.after)
    turn.journal.append(written.fact)
    return written


async def relay(log: Log, cause: Fact, outcome: Fact) -> None:
    """Store each event that rides in an outcome, in order. Doing so twice changes nothing."""
    if not outcome.number("emitcount"):
        return
    for position, (name, version, data) in enumerate(json.loads(await log.attribute(outcome, "emits") or "[]")):
        address = outcome.address._replace(kind=OUT, step=f"{outcome.address.step}-e{position}", label=name)
        attributes = {"dataversion": str(version), "contract": outcome.attributes.get("contract", "")}
        await log.append(draft(address, data.encode(), cause.heritage() | attributes))


async def body(log: Log, fact: Fact, model: type[M]) -> M:
    """The data of one of handfast's own facts. Raises InvalidInput."""
    try:
        return model.model_validate_json(await log.data(fact))
    except (ValidationError, InvalidEvent):
        raise InvalidInput(f"the fact {fact.address.label} of {fact.address.agent} cannot be read") from None


async def failure_of(log: Log, outcome: Fact) -> Failure:
    if outcome.is_foreign:
        return Failure.of(ForeignMessage())
    try:
        return await body(log, outcome, Failure)
    except InvalidInput as error:
        return Failure.of(error)
