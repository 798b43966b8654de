"""Reads and writes a step's journal, and keeps the index of escalations and failures in step with it.

A row of the index is written before its fact, so it is never missing. The fact may then lose its race, or be answered,
so whoever reads a row checks it against the log.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from handfast.bus.client import Bus
from handfast.bus.connection import NotPermitted
from handfast.bus.log import Log
from handfast.bus.table import Row, Table
from handfast.contracts.blobs import JsonWithBlobs
from handfast.contracts.errors import Failure, ForeignMessage, InvalidOutput, carry_over
from handfast.contracts.events import EventType
from handfast.contracts.exceptions import InvalidEvent, StoreFull
from handfast.core.encoding import draft
from handfast.core.entries import ESCALATION, Fact, Failed, Outcome, Output, Request, Wait
from handfast.core.facts import EMITTED, OUT, Address, beside, run_token, step_token
from handfast.core.line import Checkpoint
from handfast.core.step import Step

INBOX, FAILURES, CANCELLED = "inbox", "failed", "cancelled"
"""The sections of the index."""
_EMITS_AT_ONCE = 128
_ROW = b'{"format":1}'


class Result(NamedTuple):
    """What a step succeeded with."""

    output: tuple[EventType, bytes] | None
    emitted: list[tuple[EventType, bytes]]
    entry: Output | None = None
    """Further fields of the outcome."""


class Overtaken(Exception):
    """Another replica has added to the step's journal."""


async def step_begun_by(log: Log, agent: str, fact: Fact | None) -> Step | None:
    """Return an agent's step that an event, a request or the first prompt of a journal begins."""
    if fact is None:
        return None
    if fact.is_event or isinstance(fact.entry, Request):
        return Step(agent, fact)
    return Step(agent, cause, fact.address.step, [fact]) if (cause := await log.cause_of(fact)) else None


async def read_journal(log: Log, step: Step) -> None:
    for fact in (await log.read(step.pattern, step.journal)).facts:
        step.add(fact)
    step.notes_left_out = 0


async def read_latest_generation(log: Log, step: Step) -> None:
    """Read a step's journal, and those that redrives have begun since."""
    await read_journal(log, step)
    while (
        step.failed
        and (later := await log.read(step.pattern._replace(step=step_token(step.id, step.generation + 1)))).facts
    ):
        for fact in later.facts:
            step.add(fact)
        if later.facts[0] is not step.journal[0]:  # It is a stray message, and no redrive.
            return


async def append(bus: Bus, step: Step, fact: Fact) -> Fact:
    """Add a draft to a step's journal. Raises Overtaken if another replica has added something first."""
    entry = fact.entry
    if (isinstance(entry, Wait) and entry.reason == ESCALATION) or (isinstance(entry, Failed) and step.is_owed):
        await add_row(bus.table, fact)
    standing, ours = await bus.log.append(fact, step.last_seq)
    step.add(standing)
    if not ours:
        raise Overtaken
    return standing


def with_blobs(ending: Result | Failure) -> list[bytes]:
    """Return the JSON of those parts of an attempt's ending that refer to attachments."""
    if isinstance(ending, Failure):
        return ending.detail_with_blobs
    return [sent[1] for sent in (ending.output, *ending.emitted) if sent and type(sent[1]) is JsonWithBlobs]


async def keep_attachments(log: Log, step: Step, documents: list[bytes]) -> None:
    """Store the attachments of what a step is about to end with. Raises InvalidOutput."""
    try:
        await log.attachments.keep(step.run, *documents)
    except InvalidEvent as error:
        raise carry_over(error, InvalidOutput(f"an attachment cannot be sent. {error}")) from None


async def draft_outcome(log: Log, step: Step, ending: Result | Failure, fields: Outcome) -> Fact:
    """Return a draft of a step's outcome, with the fields that both kinds of outcome have taken from `fields`."""
    entry = Failed(code=ending.code) if isinstance(ending, Failure) else ending.entry or Output()
    entry.contract, entry.attempt, entry.duration_ms = fields.contract, fields.attempt, fields.duration_ms
    entry.answered_by, entry.as_of = fields.answered_by, fields.as_of
    if isinstance(ending, Failure):
        return step.draft_outcome(entry, ending.model_dump_json(exclude_none=True).encode())
    assert isinstance(entry, Output)
    (entry.type, entry.version), data = ending.output or (("", 0), b"null")
    entry.emit_count = len(ending.emitted)
    fact = step.draft_outcome(entry, data)
    if ending.emitted:
        emits = json.dumps([[*sent, body.decode()] for sent, body in ending.emitted], ensure_ascii=False)
        fact.attributes |= await log.stash(step.run, "emits", emits)
    return fact


async def relay(
    log: Log, step: Step, outcome: Fact, is_cancelled: Callable[[Step], Awaitable[bool]] | None = None
) -> None:
    """Store each event that a step emitted as a fact of its own, in order. Doing so twice changes nothing."""
    if not outcome.output.emit_count:
        return
    inherited, contract = step.cause.child_attributes(), outcome.output.contract
    emitted = await emitted_with(log, outcome)
    for start in range(0, len(emitted), _EMITS_AT_ONCE):
        if is_cancelled and await is_cancelled(step):
            return
        await log.append_in_order(
            draft(
                emitted_address(outcome, position, name),
                Output(type=name, version=version, contract=contract),
                data,
                inherited,
            )
            for position, (name, version, data) in enumerate(emitted[start : start + _EMITS_AT_ONCE], start)
        )


async def emitted_with(log: Log, outcome: Fact) -> list[tuple[str, int, bytes]]:
    """Return the type, version and data of each event that an outcome emits, whether or not it was relayed."""
    try:
        return [(name, version, data.encode()) for name, version, data in json.loads(await log.emits(outcome))]
    except (ValueError, TypeError, AttributeError):
        raise InvalidEvent("the events that its outcome holds cannot be read. Cancel the run") from None


def emitted_address(outcome: Fact, position: int, label: str) -> Address:
    run, _, agent, step, _ = outcome.address
    return Address(run, OUT, agent, beside(step, EMITTED, position), label)


def row_pattern(section: str, *, topic: str | None = None, run: str | None = None, agent: str | None = None) -> str:
    """`topic` is the group of an escalation, or the code of a failure."""
    topic, run, agent = ("*" if text is None else run_token(text) for text in (topic, run, agent))
    return f"{section}.{topic}.{run}.*.{agent}.*.*"


def row_key(fact: Fact) -> str:
    if isinstance(entry := fact.entry, Wait):
        return fact.address.subject(f"{INBOX}.{run_token(entry.group)}")
    code = entry.code if isinstance(entry, Failed) else ForeignMessage.__error_code__
    return fact.address.subject(f"{FAILURES}.{run_token(code)}")


def row_address(row: Row) -> Address:
    return Address(*row.key.split(".")[2:])


async def add_row(table: Table, fact: Fact) -> None:
    await table.put(row_key(fact), _ROW)


async def remove_from_the_inbox(table: Table, wait: Fact) -> None:
    if isinstance(wait.entry, Wait) and wait.entry.reason == ESCALATION:
        await table.remove(row_key(wait))


async def add_cancelled_row(table: Table, run: str) -> None:
    await table.put(cancelled_key(run), _ROW)


def cancelled_key(run: str) -> str:
    return f"{CANCELLED}.{run}"


def line_key(agent: str) -> str:
    return f"line.{agent}"


async def checkpoint_of(table: Table, agent: str) -> Checkpoint:
    """Return an agent's line as its dispatcher last stored it."""
    return Checkpoint.parse((await table.get(line_key(agent))).value)


async def index_malformed(table: Table, facts: Iterable[Fact]) -> None:
    """A malformed message has no row until somebody who may write one finds it in a journal."""
    with contextlib.suppress(StoreFull, NotPermitted):
        await asyncio.gather(*(add_row(table, fact) for fact in facts if fact.is_malformed))
