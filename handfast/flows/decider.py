"""A flow's decider. An attempt at a flow's step is one move, and each reply to one of its calls wakes it for the next.

An agent node is a plain call. Any other node that has effects or waits, and an agent node that has a ladder, a
timeout or an undo, is called as a step of the flow's own agent, and then runs like any handler.
"""

from __future__ import annotations

import asyncio
import functools
import math
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from handfast.agents.agent import Agent
from handfast.bus.consumer import Purpose
from handfast.bus.pull import Delivery, Handler, Later
from handfast.contracts.blobs import may_refer
from handfast.contracts.errors import AgentError, Failure, Timeout, WorkerCrashed
from handfast.contracts.expressions import typing_for
from handfast.contracts.references import with_blobs_of
from handfast.contracts.schema import navigation
from handfast.core.entries import DEADLINE, EVENT, UNDO, Due, Fact, Outcome, Output, Redriven, Request, Started, Wait
from handfast.core.facts import matching
from handfast.core.run import RunTree
from handfast.core.step import Step
from handfast.core.transition import leads_to_undo
from handfast.core.undo import Undoing
from handfast.engine.admission import Denied
from handfast.engine.journal import Overtaken, Result, keep_attachments
from handfast.engine.runner import Attempted, Runner
from handfast.engine.slots import Slot
from handfast.engine.stop_requests import end_if_given_up
from handfast.engine.worker import AgentDecider, Worker
from handfast.flows import upgrade, waits
from handfast.flows.advance import Advance, Ending, Move, can_move, only_awaits_one_loop
from handfast.flows.data import value_of
from handfast.flows.instance import Instance, earlier_steps
from handfast.flows.nodes.agent import AgentNode
from handfast.flows.nodes.wait import WaitNode
from handfast.flows.records import read_ending, result_of
from handfast.flows.state import Began, FlowState, OpenCall
from handfast.flows.undo import UndoInputs
from handfast.flows.versions import Version, version_of
from handfast.settings import MEGABYTE

_CACHE_BYTES = 64 * MEGABYTE
_LINGER = 0.05
"""How long the replies to the last items of a loop are gathered, so that they share one move."""
_BETWEEN_LOOKS = 0.1


@dataclass(eq=False)
class _Wake:
    """One reason to look at a flow's step."""

    reply: Fact | None = None
    again: bool = False
    """The server has delivered it before, so this move may be what killed a replica."""
    may_be_half_done: bool = False
    """A replica may have stored a move for it, and died before it had started the move's calls."""
    is_news: bool = False
    """The journal may have grown since this replica saw it."""
    skipped_to: float = math.inf
    """A test has skipped to the flow's deadline at this time."""
    may_linger: bool = False
    is_done: bool = False

    @classmethod
    def of(cls, delivery: Delivery, reply: Fact | None = None) -> _Wake:
        return cls(reply, delivery.again, delivery.again or delivery.old, may_linger=delivery.alone)


@dataclass
class _Mailbox:
    """The wakes that wait for one flow's step. One task at a time takes all of them, and makes one move for the lot."""

    instance: Instance
    wakes: list[_Wake] = field(default_factory=list)
    taken: list[_Wake] = field(default_factory=list)
    replies: list[Fact] = field(default_factory=list)
    """The outcomes that the next move takes in."""
    move_is_over: asyncio.Event | None = None
    """It exists while a task is making a move."""
    is_full: asyncio.Event | None = None


def _stops_the_branches(fact: Fact) -> bool:
    """Return whether a fact is a rung of the flow's ladder. Only a second try after a crash leaves the calls open."""
    if not isinstance(wait := fact.entry, Wait) or wait.reason == UNDO:
        return False
    return wait.hands_over or wait.code not in ("", WorkerCrashed.__error_code__)


class FlowDecider(AgentDecider):
    """Any replica runs any version of the flow that is in the registry."""

    def __init__(self, runner: Runner, agent: Agent[..., Any]) -> None:
        super().__init__(runner, agent)
        self._mailboxes: LRUCache[tuple[str, str], _Mailbox] = LRUCache(
            _CACHE_BYTES,
            getsizeof=lambda box: min(box.instance.weight + box.instance.data_size + 8000, _CACHE_BYTES // 2),
        )
        self._serving: dict[Step, _Mailbox] = {}
        self._versions: dict[str, Version] = {}
        self._undo_inputs = UndoInputs(runner.reader)
        self._event_waits = waits.EventWaits(self.log, self.log_name)
        self.log.on_pruning.append(self._mailboxes.clear)

    def handlers(self, worker: Worker) -> dict[Purpose, Handler]:
        return {"replies": self._on_reply, "watch": self._on_event, "mail": functools.partial(self._on_mail, worker)}

    async def _version(self, digest: str) -> Version:
        if digest not in self._versions:
            if digest not in self.registry.catalog.agents[self.log_name].history:
                await self.registry.refresh()
            self._versions[digest] = version_of(self.registry.catalog.agents[self.log_name].history[digest])
        return self._versions[digest]

    # What the runner asks of a decider.

    async def agent_for(self, step: Step) -> Agent[..., Any]:
        if (call := step.call) and call.flow:
            return (await self._version(call.flow)).node_agent(call.node)
        instance = self._serving[step].instance
        if instance.version is None:  # A run keeps the version that is current when it begins.
            instance.predecessor = earlier = await self._predecessor(step) if step.identity != step.id else None
            pinned = earlier.state.version if earlier and earlier.state else None
            if not (pinned or step.is_fresh):
                pinned = await upgrade.pinned_version(self.log, step)
            current = (await self.registry.current()).agents[self.log_name].contract
            fits = current.flow and current.input.name == step.cause.event_type
            instance.version = await self._version(pinned or (current if fits else self.contract).digest)
        return instance.version.agent

    async def _predecessor(self, step: Step) -> Instance | None:
        """Return the latest step that made a move for the same call. A call that failed is made again as a new step."""
        for step_id in reversed(await earlier_steps(self.log, step)):
            if earlier := await self._instance(step.run, step_id):
                await earlier.refresh()
                if earlier.state:
                    return earlier
        return None

    async def attempt(self, agent: Agent[..., Any], step: Step, again: bool) -> Attempted:
        if not ((call := step.call) and call.flow):
            ending = await self.attempts_of(agent).make(step, self._advance, again=again, is_move=True)
            # Its other branches stop before its ladder does anything in their place. A cancellation stops them itself.
            if isinstance(ending, Failure) and not leads_to_undo(agent.contract, ending, step):
                await self._serving[step].instance.stop_calls()
            return ending
        version = await self._version(call.flow)
        if isinstance(version.graph.body_of(call.node), WaitNode):
            return await waits.attempt(self.runner.reader, version, step)
        return await super().attempt(agent, step, again)

    async def follow_up(self, step: Step, response: Fact, again: bool) -> None:
        if step.call and step.call.flow:
            await super().follow_up(step, response, again)
            await waits.resume_if_it_has_come(self.log, step)
        elif (step.end and not response.output.record) or (step.wait and _stops_the_branches(response)):
            # An outcome that carries the last move leaves no call open. A rung may follow a crash, not a failure.
            await self._serving[step].instance.stop_calls()

    async def undo_input(self, tree: RunTree, undoing: Undoing, request: Request) -> bytes:
        assert undoing.step.call
        return await self._undo_inputs.of(await self._version(undoing.step.call.flow), tree, undoing, request)

    async def values_in(self, cause: Fact) -> Any:
        """A field that the JSON leaves out has the default that the registered models give it."""
        values, (name, version) = value_of(await super().values_in(cause)), self.contract.input.type
        first = (self.contract.ordered_by or "").partition(".")[0]
        schemas = (
            ()
            if first in values
            else [self.contract.input.accepts, *self.registry.catalog.lineages[name].schemas_of(version)]
        )
        for node in (navigation.field_of(navigation.inlined(schema), first) or {} for schema in schemas):
            if "default" in node:
                return {first: typing_for(node)(node["default"])}
        return values

    # Deliveries.

    async def on_prompt(self, step: Step, prompt: Fact | None, delivery: Delivery) -> Denied | None:
        if (call := step.call) and call.flow:
            denied = await super().on_prompt(step, prompt, delivery)
            if (
                step.outcome and call.caller
            ):  # The node's own delivery is not acknowledged until the flow has taken its outcome in.
                await self._wake(step.run, call.caller, _Wake.of(delivery, step.outcome))
            return denied
        box = None if step.is_fresh else self._mailboxes.get((step.run, step.id))
        if box is None:
            box = self._mailboxes[step.run, step.id] = _Mailbox(Instance(self.runner, step, self._version))
        wake = _Wake.of(delivery)
        wake.is_news = not step.is_fresh
        await self._serve(box, wake)
        return None

    async def _on_reply(self, delivery: Delivery) -> None:
        reply = delivery.fact
        if isinstance(reply.entry, Outcome) and reply.entry.for_step:
            await self._wake(reply.address.run, reply.entry.for_step, _Wake.of(delivery, reply))

    async def _on_event(self, delivery: Delivery) -> None:
        await self._event_waits.resume_for(delivery.fact)

    async def _on_mail(self, worker: Worker, delivery: Delivery) -> Later | None:
        fact = delivery.fact
        if not (isinstance(fact.entry, Due) and fact.entry.for_step):
            return await worker.on_mail(delivery)
        instance = await self._wake(fact.address.run, fact.entry.for_step, _Wake(is_news=True, skipped_to=fact.at))
        return Later(_BETWEEN_LOOKS) if instance and instance.is_running and instance.began < fact.at else None

    async def on_timer(self, delivery: Delivery) -> Later | None:
        fact = delivery.fact
        wait = fact.entry
        assert isinstance(wait, Wait)
        if wait.reason == EVENT and wait.due is None:  # It stays on its consumer, where `retire` and `doctor` find it.
            last = await self.log.last(fact.address.journal) if delivery.again else fact
            return Later(max(self.log.now() - fact.at, 1) * 4) if last and last.seq == fact.seq else None
        if wait.reason != DEADLINE or wait.due is None:
            return await super().on_timer(delivery)
        if delivery.again or wait.due <= self.log.now():
            await self.log.stream.checked_now()
            instance = await self._wake(fact.address.run, wait.for_step, _Wake(is_news=True))
            if not (instance and instance.is_running and instance.deadline < wait.due + 0.001):
                return None
        # The timer comes back ever less often, so that it is let go soon after a quick flow has ended.
        now = self.log.now()
        return Later(max(min(wait.due - now, max(now - fact.at, 1) * 4), _BETWEEN_LOOKS))

    # Waking a step.

    async def _wake(self, run: str, step_id: str, wake: _Wake) -> Instance | None:
        if (box := self._mailboxes.get((run, step_id))) is None:
            if (instance := await self._instance(run, step_id)) is None:
                return None
            box = self._mailboxes.setdefault((run, step_id), _Mailbox(instance))
        await self._serve(box, wake)
        return box.instance

    async def _instance(self, run: str, step_id: str) -> Instance | None:
        pattern = matching(run, agent=self.log_name, step=step_id)
        last = await self.log.last(pattern)
        if last and not last.cause_seq:  # An outcome does not say where its cause is, but the facts before it do.
            if isinstance(last.entry, Output):
                return None
            last = next((fact for fact in (await self.log.read(pattern)).facts if fact.cause_seq), None)
        cause = await self.log.cause_of(last) if last else await upgrade.cause_of(self.log, pattern)
        return Instance(self.runner, Step(self.log_name, cause, step_id), self._version) if cause else None

    async def _serve(self, box: _Mailbox, wake: _Wake) -> None:
        box.wakes.append(wake)
        if box.is_full and box.instance.state and len(box.wakes) >= len(box.instance.state.calls):
            box.is_full.set()
        try:
            while not wake.is_done:
                await (box.move_is_over.wait() if box.move_is_over else self._serve_all(box, wake))
        finally:
            if not wake.is_done:
                box.wakes.remove(wake)

    async def _serve_all(self, box: _Mailbox, first: _Wake) -> None:
        box.move_is_over = is_over = asyncio.Event()
        try:
            await self._gather_wakes(box, first)
            box.taken = list(box.wakes)
            await self._respond(box)
            for wake in box.taken:
                wake.is_done = True
            box.wakes = [wake for wake in box.wakes if not wake.is_done]
            self._keep(box)
        finally:
            box.move_is_over, box.taken, box.replies = None, [], []
            is_over.set()

    async def _gather_wakes(self, box: _Mailbox, first: _Wake) -> None:
        if not (state := box.instance.state) or len(state.calls) <= len(box.wakes):
            return
        if first.may_linger and only_awaits_one_loop(state):
            box.is_full = asyncio.Event()
            timer = asyncio.get_running_loop().call_later(_LINGER, box.is_full.set)
            try:
                await box.is_full.wait()
            finally:
                timer.cancel()
                box.is_full = None
        else:  # The replies that were read from the socket with this one are about to arrive.
            await asyncio.sleep(0)

    def _keep(self, box: _Mailbox) -> None:
        step = box.instance.step
        if step.outcome and not step.failed:
            self._mailboxes.pop((step.run, step.id), None)
        else:  # Storing it again weighs it again.
            self._mailboxes[step.run, step.id] = box

    async def _respond(self, box: _Mailbox) -> None:
        instance, again = box.instance, False
        is_behind = not (instance.is_running or (instance.step.is_fresh and not instance.step.journal))
        for wake in box.taken:
            again = again or wake.again
            if wake.is_news or wake.may_be_half_done or (wake.reply and not instance.awaits(wake.reply)):
                is_behind = True
        while True:
            if is_behind:
                await instance.refresh()
            step, prompt, is_behind = instance.step, instance.step.prompt, True
            if await upgrade.resume_if_parked(self.log, step):
                continue
            if self._is_being_moved(step):
                await asyncio.sleep(_BETWEEN_LOOKS)
                continue
            was_taken = any(wake.may_be_half_done and not instance.awaits(wake.reply) for wake in box.taken)
            if step.response_to(prompt):
                if not (was_taken or again or step.journal[-1].is_malformed):
                    return
            else:
                box.replies = [wake.reply for wake in box.taken if wake.reply]
                if was_taken and instance.is_running:
                    box.replies += await instance.complete_last_move()
                if not self._has_work(box):
                    return
            self._serving[step] = box
            try:
                await self.runner.respond(self, step, prompt, again=again)
                return
            except Overtaken:
                continue
            finally:
                del self._serving[step]

    def _is_being_moved(self, step: Step) -> bool:
        """Return whether another replica has just begun an attempt. After a crash, more time than this has passed."""
        last = step.journal[-1] if step.journal else None
        half_a_lease = self.bus.settings.ack_wait / 2
        return bool(last and isinstance(last.entry, Started) and 0 <= self.log.now() - last.at < half_a_lease)

    def _has_work(self, box: _Mailbox) -> bool:
        instance = box.instance
        if not (instance.state and instance.version) or instance.step.last_seq != instance.record_seq:
            return True
        state = instance.state
        if state.failure or state.is_taken_over or not state.calls or can_move(instance.version.graph, state):
            return True
        return any(map(instance.awaits, box.replies)) or self._is_overdue(box, instance.deadline)

    def _is_overdue(self, box: _Mailbox, deadline: float) -> bool:
        return deadline <= self.log.now() or any(box.instance.began < wake.skipped_to < math.inf for wake in box.taken)

    # Moving.

    async def _advance(self, step: Step, slot: Slot) -> Result | Failure | None:
        box = self._serving[step]
        instance, variables = box.instance, await box.instance.variables()
        assert instance.version
        version, callee_of = instance.version, functools.partial(self._callee_of, instance.version)
        if instance.state is None:
            await self.attempts_of(version.agent).refuse_a_runaway(step.cause)
            if instance.predecessor:
                await instance.take_over(instance.predecessor)
            elif not step.is_fresh and (adopted := await upgrade.adopt(self.runner.reader, version, step, variables)):
                await instance.store(adopted, checkpoint=True)
                box.replies += await instance.complete_last_move()
        advance = Advance(version.graph, instance.state or FlowState(step.identity), variables, callee_of)
        prompt = step.prompt if step.prompt and step.prompt.seq > instance.record_seq else None
        if advance.state.failure and not prompt:  # The replica that stored the failure died before it could go on.
            return advance.state.failure
        if prompt or instance.state is None or instance.state.is_taken_over:
            box.replies += await self._begin(instance, advance, prompt)
        move = await self._move(box, advance)
        while move.has_more:
            await instance.store(move)
            if await self.runner.stops.is_cancelled(step):
                return None
            advance = Advance(version.graph, move.state, variables, callee_of)
            move = advance.move(is_overdue=instance.deadline <= self.log.now())
        instance.data_size += slot.bytes_in_hand
        return await self._conclude(instance, advance, move)

    async def _begin(self, instance: Instance, advance: Advance, prompt: Fact | None) -> list[Fact]:
        """Begin a flow, or go on after a prompt. Returns the outcomes that were stored while it took no replies."""
        assert instance.version
        state, graph = instance.state, advance.graph
        was_stopped = (prompt and isinstance(prompt.entry, Redriven)) or any(
            map(_stops_the_branches, instance.step.journal)
        )
        if state and not (state.failure or state.is_taken_over or was_stopped):
            return await instance.complete_last_move()  # It is a retry after a crash, which changes nothing.
        step = instance.step  # The time that it has spent in its line does not count against its timeout.
        began = self.log.now() if instance.version.contract.ordered_by and not state else (step.prompt or step.cause).at
        advance.change(Began(instance.version.contract.digest, began))
        outcomes = []
        found = await instance.find_all()
        await asyncio.gather(*(end_if_given_up(self.log, called) for call, called in found if called and call.agent))
        for call, called in found:
            if called is None:
                advance.start_again(call)
            elif called.stopped or (called.code and not graph.handles(call.node, called.code)):
                advance.call_again(call, called.cause.seq if called.call else call.input_seq)
            elif called.outcome:
                outcomes.append(called.outcome)
        for node, loop in state.loops.items() if state else ():
            if loop.failures and not graph.handles(node, loop.failures[min(loop.failures)].code):
                for index in loop.failures:
                    if (failed := loop.failed_calls.get(index)) and (called := await instance.find(failed)):
                        advance.call_again(failed, called.cause.seq)
                    else:
                        advance.retry_item(node, index)
        return outcomes

    async def _move(self, box: _Mailbox, advance: Advance) -> Move:
        """Take in the replies that were stored by the flow's deadline, and compute what follows."""
        instance, version, state = box.instance, box.instance.version, advance.state
        assert version
        deadline, is_pending = state.began + (version.document.timeout or math.inf), False
        if is_overdue := self._is_overdue(box, deadline):
            deadline = min(deadline, *(wake.skipped_to for wake in box.taken))
            for call, called in await instance.find_all():
                if called and called.outcome:
                    box.replies.append(called.outcome)
                elif called and not called.end and version.graph.body_of(call.node).waits_long:
                    is_pending = is_pending or await waits.is_about_to_end(self.log, version, called, deadline)
        endings: list[tuple[OpenCall, Ending]] = []
        for reply in sorted(box.replies, key=lambda reply: reply.seq):
            if instance.awaits(reply) and reply.address.step in state.calls:
                call = state.calls[reply.address.step]
                ending = await read_ending(self.runner.reader, version, call.node, reply)
                if ending.at <= deadline:
                    endings.append((call, ending))
        move = advance.move(endings, is_overdue=is_overdue)
        if is_overdue and state.calls and not (move.starts or is_pending or state.failure):
            return advance.abort(Failure.of(Timeout("the flow ran past its timeout")))
        return move

    async def _conclude(self, instance: Instance, advance: Advance, move: Move) -> Result | Failure | None:
        assert instance.version
        result = None
        if move.is_finished:
            try:
                result = result_of(instance.version, move.output)
                await self._keep_attachments(instance.step, result)
            except AgentError as error:
                result, move = None, advance.abort(Failure.of(error))
        if move.changes:
            result = await instance.store(move, result)
        return move.state.failure or result

    async def _keep_attachments(self, step: Step, result: Result) -> None:
        """A flow's own schema is only what it happens to send, so the registered ones say where its Blobs are."""
        if result.output and may_refer(data := result.output[1]):
            name, version = result.output[0]
            typed = with_blobs_of(data, *self.registry.catalog.lineages[name].schemas_of(version))
            await keep_attachments(self.runner.reader.log, step, [typed])

    def _callee_of(self, version: Version, name: str) -> str:
        node, catalog = version.graph.body_of(name), self.registry.catalog
        if not isinstance(node, AgentNode) or node.errors or node.timeout or node.undone_by():
            return ""
        contract, callee = catalog.contract(node.params.agent), catalog.log_name(node.params.agent)
        fits = contract and not contract.join and contract.input.name == version.node_contract(name).input.name
        return callee if fits and callee != self.log_name and catalog.reads_format_2(callee) else ""
