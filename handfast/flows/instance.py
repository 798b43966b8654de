"""One flow's step in one run, as a replica holds it between wakes: the journal's end, and the state that it folds to.

Any replica may be woken for any reply. So this is only a cache. Each move is stored on condition that the journal
still ends where the cache thinks, and a replica that is behind reads the records that it lacks and moves again.
"""

from __future__ import annotations

import asyncio
import dataclasses
import math
from collections.abc import Awaitable, Callable
from typing import Any

from handfast.bus.log import Log
from handfast.contracts.blobs import may_refer
from handfast.contracts.errors import FlowError, InvalidInput
from handfast.contracts.exceptions import InvalidEvent, TooLarge
from handfast.contracts.references import with_blobs_of
from handfast.core.bodies import Order
from handfast.core.encoding import draft, label_of
from handfast.core.entries import DEADLINE, Fact, Failed, Memo, Output, Progress, Request, Stopped, Wait
from handfast.core.facts import (
    CALL,
    KEYED,
    NOTE,
    STOP,
    Address,
    addressed,
    beside,
    call_identity,
    digest,
    matching,
    step_token,
)
from handfast.core.step import Step, kind_of_wait
from handfast.engine.calls import callers_of, draft_requests, request_address
from handfast.engine.journal import Result, append, read_journal
from handfast.engine.runner import Runner
from handfast.engine.stops import stop_step, stop_with_its_calls
from handfast.flows.advance import Move, Start, input_of, started_at
from handfast.flows.nodes.wait import WaitNode
from handfast.flows.records import as_attribute, has_record, read_record, read_replies, read_variables
from handfast.flows.scope import Scope
from handfast.flows.state import Began, Ended, FlowState, OpenCall, Record, TakenOver, apply
from handfast.flows.versions import Version
from handfast.telemetry import metrics

_ANSWERING = "answering"
_FEWEST_MOVES_BETWEEN_CHECKPOINTS = 16
_COST_OF_A_READ = 2000
"""In bytes. A checkpoint is written once reading the moves since the last one costs more than reading that did."""


class Instance:
    def __init__(self, runner: Runner, step: Step, version_of: Callable[[str], Awaitable[Version]]) -> None:
        self._bus, self._log, self._reader, self._version_of = runner.bus, runner.log, runner.reader, version_of
        self.step = step
        self.state: FlowState | None = None
        """None until the flow's first move is stored."""
        self.version: Version | None = None
        self.predecessor: Instance | None = None
        """If the flow was called before and this step has no records yet, the step to go on from."""
        self.record_seq = 0
        self.weight = 0
        """About how many bytes the state holds."""
        self.data_size = len(step.cause.data or b"")
        """How many bytes the input holds, together with the large replies that moves have fetched."""
        self._variables: dict[str, Any] | None = None
        self._moves_since_checkpoint = self._checkpoint_size = 0
        self._calls_stopped_at = 0
        """The record whose open calls this replica has stopped."""

    async def variables(self) -> dict[str, Any]:
        if self._variables is None:
            assert self.version
            self._variables = await read_variables(self._reader, self.version, self.step.cause)
        return self._variables

    @property
    def began(self) -> float:
        return self.state.began if self.state else math.inf

    @property
    def deadline(self) -> float:
        return self.began + ((self.version and self.version.document.timeout) or math.inf)

    @property
    def is_running(self) -> bool:
        """Whether the flow has begun, and has neither ended nor failed."""
        return self.state is not None and not (self.state.failure or self.step.end)

    def awaits(self, reply: Fact | None) -> bool:
        call = self.state.calls.get(reply.address.step) if self.state and reply else None
        return reply is not None and call is not None and reply.address.agent == (call.agent or self.step.agent)

    # Reading.

    async def refresh(self) -> None:
        """Catch up with the log."""
        log, step = self._log, self.step
        generation, last = await _last_of_the_latest_generation(log, step)
        if last is None or last.seq == step.last_seq == self.record_seq:
            return None
        self.step = step = Step(step.agent, step.cause, step_token(step.id, generation))
        if has_record(last):
            newest = await read_record(log, last)
            for fact in (*await asyncio.gather(*(log.at(step.run, seq) for seq in newest[0].others)), last):
                if fact:
                    step.add(fact)
            step.leave_out_notes(last.address.position + 1)
            return await self._fold(last)
        await read_journal(log, step)
        found = await self._last_record()
        step.leave_out_notes(step.length)
        return await self._fold(found) if found else None

    async def _last_record(self) -> Fact | None:
        step = self.step
        for generation in range(step.generation, -1, -1):
            pattern = step.pattern._replace(step=step_token(step.id, generation))
            journal = step.journal if generation == step.generation else (await self._log.read(pattern)).facts
            if found := next(filter(has_record, reversed(journal)), None):
                return found
        return None

    async def _fold(self, newest: Fact) -> None:
        """Read back from a record as far as the cached state or a checkpoint, and apply what is new."""
        records: list[tuple[Fact, Record, int]] = []
        fact: Fact | None = newest
        while fact and fact.seq != self.record_seq:
            record, size = await read_record(self._log, fact)
            records.insert(0, (fact, record, size))
            if record.checkpoint or not record.previous:
                break
            if (fact := await self._log.at(self.step.run, record.previous)) is None:
                raise InvalidInput("a record of the flow's progress is not in the log")
        if not records:
            return
        first = records[0][1]
        state = first.checkpoint or (
            self.state.copy() if self.state and first.previous else FlowState(self.step.identity)
        )
        changes = [change for _, record, _ in records if not record.checkpoint for change in record.changes]
        version = await self._version_of(
            state.version or next(one.version for one in changes if isinstance(one, Began))
        )
        replies = await read_replies(self._reader, version, self.step.run, changes)
        for fact, record, size in records:
            for change in () if record.checkpoint else record.changes:
                apply(version.graph, state, change, replies)
            self._take_note(state, fact, record, size)
        if version is not self.version:
            self.version, self._variables = version, None

    def _take_note(self, state: FlowState, fact: Fact, record: Record, size: int) -> None:
        if isinstance(fact.entry, Request) and (call := state.calls.get(fact.entry.step)):
            state.calls[call.step] = call.stored_at(fact.seq)
        self.state, self.record_seq, self.predecessor = state, fact.seq, None
        if record.checkpoint:
            self._moves_since_checkpoint, self._checkpoint_size, self.weight = 0, size, size
        else:
            self._moves_since_checkpoint += 1
            self.weight += size + _COST_OF_A_READ * (1 + sum(getattr(one, "reply", 0) > 0 for one in record.changes))

    # Writing.

    async def store(self, move: Move, result: Result | None = None, *, checkpoint: bool = False) -> Result | None:
        """Store a move and start its calls. Raises Overtaken.

        A small record needs no fact of its own. It is carried by the first request, or by the result that is returned.
        """
        step, log = self.step, self._log
        record = Record(move.changes, self.record_seq, self._prompts_and_waits())
        data = self._encode(record)
        is_due = self._moves_since_checkpoint >= _FEWEST_MOVES_BETWEEN_CHECKPOINTS
        if not result and (checkpoint or (is_due and self.weight >= 2 * self._checkpoint_size)):
            record.checkpoint = move.state
            data = record.to_bytes()
        fits = len(data) * 4 // 3 < log.longest_attribute
        if result and fits:
            self._count_edges(move)
            return result._replace(entry=Output(record=as_attribute(data)))
        requests = [await self._request(move.state, start) for start in move.starts]
        if requests and fits:
            request, given = requests.pop(0)
            request.record = as_attribute(data)
            fact = step.draft(addressed(CALL, request.callee), request, given)
        else:
            fact = step.draft(NOTE, Progress(), data)
        self._take_note(move.state, await append(self._bus, step, fact), record, len(data))
        step.leave_out_notes(step.length)
        self._count_edges(move)
        if requests:
            await log.append_all(draft_requests(step, requests))
        if any(isinstance(change, Began) for change in move.changes):
            await self._set_deadline()
        return result

    async def take_over(self, earlier: Instance) -> None:
        """Go on from where an earlier call of the flow ended, as a redrive does. Raises Overtaken."""
        if not earlier.step.end:
            order = Order(by=self.step.agent, reason="the flow was called again")
            await stop_with_its_calls(self._bus, [earlier.step], order)
            await earlier.refresh()
        await earlier.stop_calls()  # Their replies would wake the earlier step.
        assert earlier.state
        assert self.version
        state, change = earlier.state.copy(), TakenOver(earlier.step.id)
        apply(self.version.graph, state, change, {})
        record = Record([change], earlier.record_seq, self._prompts_and_waits())
        fact = await append(self._bus, self.step, self.step.draft(NOTE, Progress(), record.to_bytes()))
        self._take_note(state, fact, record, earlier.weight)

    def _prompts_and_waits(self) -> list[int]:
        return [fact.seq for fact in self.step.journal if not fact.entry.is_note]

    def _encode(self, record: Record) -> bytes:
        try:
            self._log.check_size(len(data := record.to_bytes()))
        except ValueError as error:
            why = "is over HANDFAST_MAX_EVENT_BYTES" if isinstance(error, TooLarge) else "cannot be written as JSON"
            raise FlowError(f"what the flow computed {why}") from None
        return data

    def _count_edges(self, move: Move) -> None:
        if metrics.instruments and self.version:
            graph = self.version.graph
            for ended in (change for change in move.changes if isinstance(change, Ended)):
                for number, taken in zip(graph.leaving[ended.node], ended.taken, strict=True):
                    if taken:
                        metrics.instruments.edge(self.version.contract.name, ended.node, graph.edges[number].to)

    async def _request(self, state: FlowState, start: Start) -> tuple[Request, bytes]:
        assert self.version
        step, version, (call, data) = self.step, self.version, start
        if data is None:
            data = await self._input_of(state, call)
        sent = version.node_contract(call.node).input
        try:
            self._log.check_size(len(data))
            if call.agent and may_refer(data):
                schemas = self._reader.registry.catalog.lineages[sent.name].schemas_of(sent.version)
                await self._log.attachments.keep(step.run, with_blobs_of(data, *schemas))
        except InvalidEvent as error:
            raise FlowError(f"in the node {call.node}: {error}") from None
        request = Request(
            callee=call.agent or step.agent,
            step=call.step,
            type=sent.name,
            version=sent.version,
            identity=call.identity,
            number=call.number,
            caller=step.id,
            callers=callers_of(step),
            node=call.node,
        )
        if call.agent:  # The agent gets the idempotency key that a `ctx.call` from the node's own step would give it.
            request.identity = call_identity(call.identity, f"{digest('', call.agent, data.decode())}.1")
            request.series = call.identity if call.number else ""
        else:
            request.flow = version.contract.digest
        if isinstance(node := version.graph.nodes[call.node], WaitNode):
            request.since, request.after_seq = (
                started_at(version.graph, state, call.node),
                state.awaited.get(call.node, 0),
            )
            # A redrive gives a wait for an event its time limit afresh, and leaves a sleep to end when it would have.
            before = None if node.params.event else await self._log.at(step.run, call.input_seq)
            if before and isinstance(before.entry, Request):
                request.since = before.entry.since
        return request, data

    async def _input_of(self, state: FlowState, call: OpenCall) -> bytes:
        """Return the input that a call was stored with. Only a call that was never stored has its input worked out."""
        assert self.version
        if stored := await self._log.at(self.step.run, call.input_seq):
            return await self._log.data(stored)
        graph = self.version.graph
        return input_of(graph.body_of(call.node), Scope(graph, state, await self.variables(), call.node, call.index))

    async def _set_deadline(self) -> None:
        if (deadline := self.deadline) == math.inf:
            return
        step, wait = self.step, Wait(reason=DEADLINE, due=deadline, for_step=self.step.id)
        token = beside(step.id, KEYED, digest(DEADLINE, f"{deadline:.3f}"))
        address = Address(step.run, kind_of_wait(wait, self._log.now()), step.agent, token, label_of(wait, 0))
        await self._log.append(draft(address, wait, b"null", step.cause.child_attributes(locating=True)))

    # Its calls.

    async def find(self, call: OpenCall) -> Step | None:
        """Return the step that a call began, or None if the call has not been stored."""
        log, agent = self._log, call.agent or self.step.agent
        journal = (await log.read(matching(self.step.run, agent=agent, step=call.step))).facts
        cause = await log.cause_of(journal[0]) if journal else None
        if cause is None and (stored := await log.at(self.step.run, call.input_seq)):
            cause = stored if isinstance(stored.entry, Request) and stored.entry.step == call.step else None
        if cause is None and (place := (await log.read(request_address(self.step, agent, call.step).journal)).facts):
            if not isinstance(place[0].entry, Request):  # The call was stopped before it was stored.
                stop = dataclasses.replace(place[0], address=place[0].address._replace(step=call.step))
                return Step(agent, self.step.cause, call.step, [stop])
            cause = place[0]
        return Step(agent, cause, call.step, journal) if cause else None

    async def find_all(self) -> list[tuple[OpenCall, Step | None]]:
        calls = list(self.state.calls.values()) if self.state else []
        return list(zip(calls, await asyncio.gather(*map(self.find, calls)), strict=True))

    async def complete_last_move(self) -> list[Fact]:
        """Store the calls that a replica died before storing, and return the outcomes that the open calls have."""
        assert self.state
        found = await self.find_all()
        requests = [await self._request(self.state, Start(call, None)) for call, called in found if called is None]
        await self._log.append_all(draft_requests(self.step, requests))
        await self._set_deadline()
        return [called.outcome for _, called in found if called and called.outcome]

    async def stop_calls(self) -> None:
        if not (self.version and self.state and self.state.calls) or self._calls_stopped_at == self.record_seq:
            return
        step, order = self.step, Order(by=self.step.agent, reason="the flow has failed or ended")
        waits: list[Step] = []
        others: list[Step] = []
        for call, called in await self.find_all():
            if called is None:  # Take the request's place, in case another replica is about to store it.
                place = request_address(step, call.agent or step.agent, call.step)
                place = place._replace(kind=STOP, label=label_of(Stopped(), 0))
                await self._log.append(draft(place, Stopped(), b"null", step.cause.child_attributes()))
                called = await self.find(call)
            # One that is stopped counts, since a replica may have died before it stopped that one's own calls.
            if called and not called.outcome:
                (waits if self.version.graph.body_of(call.node).waits_long else others).append(called)
        await asyncio.gather(*(stop_step(self._bus, called, order) for called in waits))
        await stop_with_its_calls(self._bus, others, order)
        self._calls_stopped_at = self.record_seq


async def earlier_steps(log: Log, step: Step) -> list[str]:
    """Return the ids of the steps that answered the same call before this one, and list this one for the next."""
    token, memo = beside(step.identity, KEYED, digest(_ANSWERING)), Memo(topic=_ANSWERING, for_step=step.id)
    earlier: list[str] = []
    position = after = 0
    while True:
        address = Address(step.run, NOTE, step.agent, token, label_of(memo, position))
        standing, _ = await log.append(draft(address, memo, b"null", step.cause.child_attributes()), after)
        if isinstance(standing.entry, Memo):
            if standing.entry.for_step == step.id:
                return earlier
            earlier.append(standing.entry.for_step)
        position, after = position + 1, standing.seq


async def _last_of_the_latest_generation(log: Log, step: Step) -> tuple[int, Fact | None]:
    generation = step.generation
    last = await log.last(step.pattern)
    while last and (isinstance(last.entry, Failed) or last.is_malformed):
        if not (later := await log.last(step.pattern._replace(step=step_token(step.id, generation + 1)))):
            break
        generation, last = generation + 1, later
    return generation, last
