"""Reads what the log holds of a flow's run: the records of its moves, and the replies that they point to."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Iterable
from typing import Any

from handfast.bus.log import Log
from handfast.contracts import jsontext
from handfast.contracts.contract import EventSpec
from handfast.contracts.errors import AgentError, Failure, InvalidInput, InvalidOutput, carry_over
from handfast.contracts.events import EventType, decode, encode, type_of
from handfast.contracts.exceptions import InvalidEvent
from handfast.core.entries import Fact, Outcome, Output, Progress, Request
from handfast.engine.effects import run_details
from handfast.engine.journal import Result
from handfast.flows.advance import Ending
from handfast.flows.data import value_of
from handfast.flows.state import Change, Ended, ItemEnded, Record
from handfast.flows.versions import Version
from handfast.registry.reader import Reader


def has_record(fact: Fact) -> bool:
    return isinstance(fact.entry, Progress) or (isinstance(fact.entry, Request | Output) and bool(fact.entry.record))


def as_attribute(record: bytes) -> str:
    return base64.b64encode(record).decode()


async def read_record(log: Log, fact: Fact) -> tuple[Record, int]:
    """Return a fact's record and its size. Raises InvalidInput."""
    try:
        entry = fact.entry
        data = base64.b64decode(entry.record) if isinstance(entry, Request | Output) else await log.data(fact)
        return Record.parse(data), len(data)
    except ValueError:
        raise InvalidInput(f"the fact {fact.address.label} of {fact.address.agent} cannot be read") from None


async def read_variables(reader: Reader, version: Version, cause: Fact) -> dict[str, Any]:
    """Return `input` and `metadata`. Raises an AgentError."""
    given = await _value(reader, version, cause, version.contract.input)
    return {"input": given, "metadata": dict((await run_details(reader.log, cause))[1])}


async def read_ending(reader: Reader, version: Version, node: str, outcome: Fact) -> Ending:
    """Return how a call ended, from the outcome of the step that was called."""
    entry, catalog = outcome.entry, reader.registry.catalog
    is_own = outcome.address.agent == catalog.log_name_for(version.contract)
    at = entry.as_of if isinstance(entry, Outcome) and entry.as_of and is_own else outcome.at
    try:
        if isinstance(entry, Output):
            output, event_type, _, reply, *_ = await _success(reader, version, node, outcome)
            return Ending(output, event_type, None, reply, at, entry.awaited_seq)
        failure = await reader.log.failure(outcome)
    except AgentError as error:
        failure = Failure.of(error)
    # A step that the flow runs itself has already named the agent that it called.
    return Ending(failure=failure if is_own else failure.prefixed(f"{catalog.author_of(outcome)}: "), at=at)


async def _success(reader: Reader, version: Version, node: str, reply: Fact) -> Ending:
    contract = version.node_contract(node)
    spec = next((spec for spec in contract.outputs if spec.name == reply.event_type), None)
    if spec is None:
        if reply.event_type or not contract.may_return_none:
            raise InvalidOutput(f"it returned {reply.event_type or None}, which the flow does not expect")
        return Ending()
    # A conversion may change with the registry, so a converted value is stored with the move.
    is_as_stored = reply.event_version == spec.version
    return Ending(await _value(reader, version, reply, spec), spec.name, reply=reply.seq if is_as_stored else 0)


async def _value(reader: Reader, version: Version, fact: Fact, spec: EventSpec) -> Any:
    model = version.model_of(spec)
    if fact.address.is_outcome and not fact.is_event:  # The reply is the flow's own, or was checked when it was sent.
        try:
            data = await reader.log.data(fact)
        except InvalidEvent as error:
            raise InvalidInput(f"the answer {spec.name} cannot be read: {error}") from None
        sent = EventType(spec.name, fact.event_version)
        event = await reader.convert(data, sent, model, f"the answer {spec.name}")
    else:
        event = await reader.event(fact, model)
    # The flow may have been checked before the type had a model, and its schema ends where a model refers to itself.
    return await reader.with_types(value_of(event), fact, spec.type) if spec.has_unknown_parts else value_of(event)


async def read_replies(reader: Reader, version: Version, run: str, changes: Iterable[Change]) -> dict[int, Any]:
    """Return the outputs that these changes point to, by sequence."""

    async def read(node: str, seq: int) -> tuple[int, Any]:
        if (reply := await reader.log.at(run, seq)) is None:
            raise InvalidInput(f"the answer to the node {node} is not in the log")
        return seq, (await _success(reader, version, node, reply)).output

    wanted = [(one.node, one.reply) for one in changes if isinstance(one, Ended | ItemEnded) and one.reply]
    replies: dict[int, Any] = {}
    for start in range(0, len(wanted), 64):
        replies.update(await asyncio.gather(*(read(*one) for one in wanted[start : start + 64])))
    return replies


def result_of(version: Version, output: Any) -> Result:
    """Check the value of an output node against the flow's contract. Raises InvalidOutput."""
    model = version.model_of(version.contract.outputs[0])
    try:
        data = encode(decode(model, jsontext.dumps(output)))
    except ValueError as error:
        raise carry_over(error, InvalidOutput(f"the flow's output is {error}")) from None
    return Result((type_of(model), data), [])
