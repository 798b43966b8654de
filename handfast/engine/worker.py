"""The worker is one replica of one agent. It takes facts from the agent's consumers, and gives each to the runner."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import math
from typing import Any

from handfast.agents.agent import Agent
from handfast.bus.connection import NotPermitted
from handfast.bus.consumer import Consumer, Purpose
from handfast.bus.heartbeat import Heartbeat
from handfast.bus.pull import LET_GO, Delivery, Handler, Later, Puller, Shortcut, Slots
from handfast.contracts.codec import codec_of
from handfast.contracts.errors import CannotUndo, Failure, InvalidInput
from handfast.contracts.events import Event, type_of
from handfast.core.bodies import Order
from handfast.core.entries import Call, Closed, Dispatched, Fact, InLine, Outcome, Prompt, Request, Wait
from handfast.core.facts import NOTE
from handfast.core.run import RunTree
from handfast.core.step import Step, draft_dispatch, draft_due, opens_a_step
from handfast.core.transition import KeepWaiting, reminders_due, timer_action
from handfast.core.undo import Undoing
from handfast.engine.admission import Denied
from handfast.engine.announcements import announce
from handfast.engine.attempts import Attempts
from handfast.engine.calls import may_have_open_calls, stop_open_calls
from handfast.engine.dispatcher import Served, stand_for_election
from handfast.engine.effects import StepHost, kept_input
from handfast.engine.invoke import invoke
from handfast.engine.journal import Overtaken, Result, append, checkpoint_of, index_malformed, read_journal
from handfast.engine.line_keys import refuse_without_a_key
from handfast.engine.runner import Attempted, Runner
from handfast.engine.slots import Slot
from handfast.engine.stop_requests import is_a_wake_up
from handfast.engine.stops import stop_after_a_wake_up, stop_if_asked, stop_step
from handfast.engine.undos import RUNS_AT_ONCE, Undos
from handfast.engine.watches import SharedWatch, split_consumers, watched_label

_REST_WHILE_RETIRED = 2.0
_LONGEST_REST = 1.0
_LONGEST_DELAY_FOR_MAIL = 30.0
_UNTIL_A_CHECKPOINT = 0.25
_CHORES_AT_ONCE = 64
_WAKES_AT_ONCE = 1024
_DEADLINES_AT_ONCE = 16
"""A busy join's young triggers fill these slots. So it pulls the others late, when most need no timer any more."""


class AgentDecider:
    """The decider of a plain agent: an attempt calls the handler. Joins and flows build on this."""

    def __init__(self, runner: Runner, agent: Agent[..., Any]) -> None:
        self.runner, self.agent, self.contract = runner, agent, agent.contract
        self.bus, self.log, self.registry = runner.bus, runner.log, runner.registry
        self.log_name = self.registry.catalog.log_name_for(self.contract)
        self._attempts: dict[Agent[..., Any], Attempts] = {}

    async def agent_for(self, step: Step) -> Agent[..., Any]:
        return (self.agent.undo or self._without_an_undo) if step.undo_request else self.agent

    @functools.cached_property
    def _without_an_undo(self) -> Agent[..., Any]:
        """This stands for an undo that the agent had when its step ran. All that it does is to ask a person."""
        twin = copy.copy(self.agent)
        twin.give_contract(self.contract.of_its_undo())
        return twin

    def attempts_of(self, agent: Agent[..., Any]) -> Attempts:
        if agent not in self._attempts:
            runner = self.runner
            self._attempts[agent] = Attempts(
                agent, self.log_name, self.bus, runner.stops, runner.isolation, runner.overruns
            )
        return self._attempts[agent]

    @property
    def attempts_under_way(self) -> int:
        return sum(attempts.under_way for attempts in self._attempts.values())

    async def attempt(self, agent: Agent[..., Any], step: Step, again: bool) -> Attempted:
        if step.undo_request and agent.handler is self.agent.handler and not (self.agent.undo or self.contract.flow):
            if (await self.registry.refresh()).agents[self.log_name].contract.has_undo:
                return Denied(_LONGEST_REST, is_alone=True)  # A newer replica will take it.
            return Failure.of(
                CannotUndo(f"{agent.name} no longer has an undo. Do it by hand, and give the result null.")
            )
        return await self.attempts_of(agent).make(step, functools.partial(self._call_handler, agent), again=again)

    async def _call_handler(self, agent: Agent[..., Any], step: Step, slot: Slot) -> Result | Failure:
        if (undo := step.undo_request) and undo.obstacle:
            raise CannotUndo(undo.obstacle)
        await self.attempts_of(agent).refuse_a_runaway(step.cause)
        arguments, first = await self.arguments(agent, step), agent.signature.inputs[0].name
        host = StepHost(self.bus, self.runner.reader, self.runner.clients, step, slot)
        if agent.undo and codec_of(type(arguments[first])).has_generated_defaults:
            arguments[first] = await host.keep_input(arguments[first], agent.served_contract.input)
        if agent.served_contract.has_a_line:
            refuse_without_a_key(arguments[first], agent.served_contract)
        ending = await invoke(agent, arguments, host)
        return ending.prefixed("in the undo: ") if undo and isinstance(ending, Failure) else ending

    async def arguments(self, agent: Agent[..., Any], step: Step) -> dict[str, Any]:
        """Return the handler's inputs. Raises an AgentError if there are none to give."""
        first, undo = agent.signature.inputs[0], step.undo_request
        arguments: dict[str, Any] = {first.name: await self.read(step, step.cause, first.model)}
        if undo and agent.signature.result:
            arguments[agent.signature.result] = await self._result_at(step, undo.result_seq)
        return arguments

    async def _result_at(self, undo: Step, seq: int) -> Event | None:
        signature, result = self.agent.signature, await self.log.by_seq(seq)
        if result is None or result.address.run != undo.run:
            raise InvalidInput("the result of the step is not in the log")
        model = next((model for model in signature.outputs if type_of(model).name == result.event_type), None)
        if model is None and (result.event_type or not signature.may_return_none):
            raise InvalidInput(f"the step returned {result.event_type or None}, which the undo does not take")
        return await self.runner.reader.event(result, model) if model else None

    async def undo_input(self, tree: RunTree, undoing: Undoing, request: Request) -> bytes:
        """Return the data that an undo is given. If its type is not that of the step's input, set it in `request`."""
        step, end = undoing.step, undoing.step.outcome
        ran = end and self.registry.catalog.agents[self.log_name].history.get(end.output.contract)
        if ran and (kept := kept_input(step, ran.input)):
            request.version = ran.input.version
            return await self.log.data(kept)
        return await self.log.data(step.cause)

    async def values_in(self, cause: Fact) -> Any:
        """Return an input in the form in which `ordered_by` and `fair_by` name its fields."""
        return await self.runner.reader.event(cause, self.agent.signature.inputs[0].model)

    async def read(self, step: Step, fact: Fact, model: type[Event]) -> Event:
        """A redrive or a backfill reaches events that the gate did not take into account, since no step was open."""
        event, known = await self.runner.reader.event(fact, model), self.registry.catalog.agents[self.log_name]
        if step.generation or step.cause.seq < known.first_seq:
            await self.runner.reader.refuse_a_lossy_old_event(fact, model, known)
        return event

    async def follow_up(self, step: Step, response: Fact, again: bool) -> None:
        entry = response.entry
        if isinstance(entry, Outcome) or (isinstance(entry, Wait) and entry.hands_over):
            if again or may_have_open_calls(step):
                await stop_open_calls(self.bus, step, response)
        elif again and step.stopped and not await self.runner.stops.is_cancelled(step):
            await stop_open_calls(self.bus, step, response)  # The handler may have made a call as it was stopped.

    async def on_prompt(self, step: Step, prompt: Fact | None, delivery: Delivery) -> Denied | None:
        """Have the runner respond to a prompt, or to the step's input. Raises Overtaken if another replica has it."""
        try:
            return await self.runner.respond(self, step, prompt, again=delivery.again)
        except Overtaken:
            await read_journal(self.log, step)
            if step.response_to(prompt) is None:
                raise
            return await self.runner.respond(self, step, prompt, again=delivery.again)

    async def on_timer(self, delivery: Delivery) -> Later | None:
        """A wait is its own timer: the server holds it back until it is due."""
        wait = delivery.fact
        action = timer_action(wait, self.log.now())
        if not isinstance(action, KeepWaiting):  # Only the server's clock may end a wait.
            action = timer_action(wait, await self.log.stream.checked_now())
        if isinstance(action, KeepWaiting) and isinstance(wait.entry, Wait) and wait.entry.remind:
            return await self._remind(wait, wait.entry, action.until)
        if isinstance(action, KeepWaiting):
            return None if action.until is None else Later(action.until - self.log.now())
        standing, _ = await self.log.append(draft_due(wait), wait.seq)
        await index_malformed(self.bus.table, [standing])
        return None

    async def _remind(self, wait: Fact, entry: Wait, until: float | None) -> Later | None:
        """Announce a case again. Of the reminders that fell due while the agent was down, only the last is made."""
        if (cause := await self.log.cause_of(wait)) is None:
            return None
        await read_journal(self.log, step := Step(self.log_name, cause, wait.address.step))
        if step.last_seq > wait.seq or (not step.is_undoing and await self.log.is_cancelled(step.run)):
            return None
        assert entry.remind
        now, first = await self.log.stream.checked_now(), step.first_wait_of(entry)
        if number := reminders_due(first, now):
            await announce(self.bus, self.registry.catalog, step, wait, number)
        return Later(min(first.at + (number + 1) * entry.remind, until or math.inf) - now)

    def handlers(self, worker: Worker) -> dict[Purpose, Handler]:
        """Return the handlers of the consumers that only this kind of decider has, or treats in its own way."""
        return {}

    def shortcuts(self) -> dict[Purpose, Shortcut]:
        return {}

    async def tidy_up(self) -> None:
        """Let go of what is no longer needed. The worker calls this every few seconds."""

    async def stop_waiting(self) -> None:
        """Hand over the steps that this replica holds only in the hope that they can soon go on."""


class Worker:
    def __init__(self, decider: AgentDecider, heartbeat: Heartbeat) -> None:
        self.decider, self.agent, self.contract = decider, decider.agent, decider.contract
        self.log_name = decider.log_name
        self.may_take_requests = True
        """False if the NATS user's permissions do not cover the consumer for requests."""
        self.is_draining = False
        self._log, self._registry, self._stops = decider.log, decider.registry, decider.runner.stops
        self._heartbeat = heartbeat
        self._pullers: dict[str, Puller] = {}
        self._shared_watch = SharedWatch(self._log, self.log_name)
        self._watched_without_permission: set[str] = set()
        self._revision = -1
        self._election: asyncio.Task[None] | None = None
        self._undos = Undos(self._log, self._registry, self.log_name, decider.undo_input)
        # Timers and answers have slots of their own, so that they do not wait behind long handlers.
        handling, waking = Slots(self.agent.concurrency), Slots(_WAKES_AT_ONCE)
        self._slots: dict[Purpose, Slots] = {
            "input": Slots(_WAKES_AT_ONCE) if self.contract.join else handling,
            "calls": handling,
            "mail": handling,
            "dispatches": handling,
            "cancelled": Slots(RUNS_AT_ONCE),
            "soon": Slots(_CHORES_AT_ONCE),
            "parked": Slots(_CHORES_AT_ONCE),
            "replies": waking,
            "watch": waking,
            "deadline": Slots(_DEADLINES_AT_ONCE),
        }
        self._handlers: dict[Purpose, Handler] = {
            "input": self._on_input,
            "calls": self._on_request,
            "mail": self.on_mail,
            "dispatches": self._on_dispatch,
            "cancelled": self._undos.on_cancellation,
            "soon": self._on_mail_or_timer,
            "parked": self._on_mail_or_timer,
            **decider.handlers(self),
        }

    async def follow_registry(self) -> None:
        """Start whichever pull loops the registry now calls for."""
        await self.decider.tidy_up()
        await self._start_pullers()
        if (shared := self._shared_watch).name in self._pullers:
            await shared.widen(functools.partial(self._start_of, shared))
        elif shared.labels:
            await self._start_puller(shared)

    async def _start_pullers(self) -> None:
        catalog = self._registry.catalog
        # Two engines must not share a flow or a join, so this one waits until the last replica of format 1 has gone.
        must_wait = (self.contract.flow or self.contract.join) and not catalog.reads_format_2(self.log_name)
        if self._revision == catalog.revision or must_wait:
            return
        revision = catalog.revision
        consumers, other_types = split_consumers(self._log, self.log_name, self.contract, catalog)
        self._shared_watch.add(other_types)
        consumers = [one for one in consumers if self.may_take_requests or one.purpose != "calls"]
        # If the agent has a line, only its dispatcher takes what begins a step.
        of_the_line = [one for one in consumers if self.contract.has_a_line and one.purpose in ("input", "calls")]
        for consumer in consumers:
            if consumer.name not in self._pullers and consumer not in of_the_line:
                await (self._watch if consumer.purpose == "watch" else self._start_puller)(consumer)
        if not self._election and any(consumer.purpose == "dispatches" for consumer in consumers):
            for consumer in of_the_line:
                await consumer.ensure(functools.partial(self._start_of, consumer))
            served = Served(
                self.decider.runner,
                self._heartbeat,
                self.log_name,
                self.agent,
                self._slots["dispatches"],
                {consumer: self._puller_for(consumer) for consumer in of_the_line},
                self._start_of,
                self.decider.values_in,
            )
            self._election = asyncio.create_task(stand_for_election(served))
        self._revision = revision

    async def _start_puller(self, consumer: Consumer) -> None:
        await (puller := self._puller_for(consumer)).start()
        self._pullers[consumer.name] = puller

    async def _watch(self, consumer: Consumer) -> None:
        """A type that the contract has gained since the team's permissions were generated shares a consumer."""
        if (label := watched_label(consumer)) not in self._watched_without_permission:
            try:
                await self._start_puller(consumer)
            except NotPermitted:
                self._watched_without_permission.add(label)
                self._shared_watch.add([label])

    def _puller_for(self, consumer: Consumer) -> Puller:
        start, purpose = functools.partial(self._start_of, consumer), consumer.purpose
        handler, shortcut = self._handlers[purpose], self.decider.shortcuts().get(purpose)
        return Puller(
            consumer, start, self._slots[purpose], self._heartbeat, self.decider.bus.stalls, handler, shortcut
        )

    async def _start_of(self, consumer: Consumer) -> int | None:
        """Return where a consumer that does not exist is to begin, or None if retiring the agent has removed it."""
        known, event_type = (await self._registry.refresh()).agents[self.log_name], self.contract.input.name
        if known.is_released:
            return None
        if consumer.purpose == "watch" and self.contract.join:  # Every trigger before this one is closed.
            progress = await Consumer(self._log, self.log_name, "deadline", event_type).progress()
            return progress.done_through + 1 if progress else known.subscribed_since(event_type)
        if consumer.purpose == "cancelled":
            return max(next((one.at + 1 for one in known.deploys if one.contract.has_undo), 0), known.first_seq)
        return known.subscribed_since(event_type) if consumer.purpose in ("input", "deadline") else known.first_seq

    async def drain(self, timeout: float) -> None:
        self.is_draining = True
        if self._election:
            self._election.cancel()
            await asyncio.wait([self._election])
        await asyncio.gather(*(puller.stop() for puller in self._pullers.values()))
        await self._undos.stop_waiting()
        await self.decider.stop_waiting()
        await self.finish(timeout)

    async def finish(self, timeout: float) -> None:
        """Let the work in hand finish, and hand back what takes longer."""
        await asyncio.gather(*(slots.finish(timeout) for slots in set(self._slots.values())))

    async def _on_input(self, delivery: Delivery) -> Later | None:
        if not await self.owes(delivery.fact):
            return self.pass_over(delivery.fact)
        return await self.begin(Step(self.log_name, delivery.fact), delivery)

    async def _on_request(self, delivery: Delivery) -> Later | None:
        if not isinstance(delivery.fact.entry, Request):
            return None
        return await self.begin(Step(self.log_name, delivery.fact), delivery)

    async def begin(self, step: Step, delivery: Delivery) -> Later | None:
        """Respond to the delivery of a step's input."""
        if self.is_first_sight(step, delivery):
            step.is_fresh = not (isinstance(step.cause.entry, Request) and step.cause.entry.number)
        else:
            await read_journal(self._log, step)
            if step.dispatch:  # A dispatcher died before it had acknowledged the input.
                return None
            await self.stop_if_cancelled(step)
            await self._stop_if_overlooked(step)
        return await self._respond_in_turn(step, None, delivery)

    async def _on_dispatch(self, delivery: Delivery) -> Later | None:
        dispatch = delivery.fact
        if not isinstance(dispatch.entry, Dispatched) or (cause := await self._log.cause_of(dispatch)) is None:
            return None
        step = Step(self.log_name, cause, dispatch.address.step, [dispatch])
        if not step.journal:  # It is beside the journal of a step that has begun.
            delivery = delivery._replace(again=True)
        if dispatch.entry.is_first and self.is_first_sight(step, delivery):
            step.is_fresh = not (self.contract.flow or (isinstance(cause.entry, Request) and cause.entry.number))
        else:
            await read_journal(self._log, step)
            await self._stop_if_overlooked(step)
        await self.stop_if_cancelled(step)
        return await self._respond_in_turn(step, step.journal[0] if dispatch.address.position else None, delivery)

    async def _respond_in_turn(self, step: Step, prompt: Fact | None, delivery: Delivery) -> Later | None:
        if not isinstance(denied := await self._respond(step, prompt, delivery), Denied):
            return denied
        # A step that has to wait goes back to the head of the queue, and the rest of the queue stays behind it.
        return Later(denied.wait) if denied.is_alone else Later(0, rest=min(denied.wait, _LONGEST_REST))

    async def on_mail(self, delivery: Delivery) -> Later | None:
        prompt = delivery.fact
        if isinstance(prompt.entry, Dispatched):
            return await self._on_dispatch(delivery)
        if not isinstance(prompt.entry, Prompt) or (cause := await self._log.cause_of(prompt)) is None:
            return None
        step = Step(self.log_name, cause, prompt.address.step, [prompt])
        opens_the_journal = isinstance(prompt.entry, Closed | Call) and prompt.address.position == 0
        if not (opens_the_journal and self.is_first_sight(step, delivery)):
            await read_journal(self._log, step)
            await self._stop_if_overlooked(step)
        elif step.kind == "fallback":  # Its caller may have given up on it before the call was stored.
            await stop_if_asked(self.decider.bus, step)
        if opens_a_step(prompt):
            is_new = self.contract.has_a_line and len(step.journal) == 1
            if is_new or any(isinstance(fact.entry, InLine) for fact in step.journal):
                return await self._leave_to_the_line(step, prompt)
        if not isinstance(denied := await self._respond(step, prompt, delivery), Denied):
            return denied
        # The longer a prompt has waited, the less often it is looked at.
        waited = self._log.now() - prompt.at
        return Later(min(denied.wait, max(_LONGEST_REST, waited / 4), _LONGEST_DELAY_FOR_MAIL))

    async def _leave_to_the_line(self, step: Step, prompt: Fact) -> Later | None:
        """Like an input, a prompt that begins a step is acknowledged only once the line's checkpoint lists it."""
        bus = self.decider.bus
        with contextlib.suppress(Overtaken):
            if len(step.journal) == 1:
                await append(bus, step, step.draft(NOTE, InLine()))
            elif step.dispatch or step.end or (await checkpoint_of(bus.table, self.log_name)).through >= prompt.seq:
                return None
            elif not self._registry.catalog.agents[self.log_name].contract.has_a_line:
                await append(bus, step, draft_dispatch(step))
        return Later(min(max((self._log.now() - prompt.at) / 4, _UNTIL_A_CHECKPOINT), _LONGEST_DELAY_FOR_MAIL))

    async def _on_mail_or_timer(self, delivery: Delivery) -> Later | None:
        if is_a_wake_up(delivery.fact):
            await stop_after_a_wake_up(self.decider.bus, delivery.fact)
            return None
        is_timer = isinstance(delivery.fact.entry, Wait)
        return await (self.decider.on_timer if is_timer else self._handlers["mail"])(delivery)

    def is_first_sight(self, step: Step, delivery: Delivery) -> bool:
        """Return whether the step's journal can have nothing but what was delivered, so that it need not be read."""
        return not (delivery.again or delivery.old or self._stops.may_be_stopped(step))

    async def _respond(self, step: Step, prompt: Fact | None, delivery: Delivery) -> Denied | Later | None:
        try:
            return await self.decider.on_prompt(step, prompt, delivery)
        except Overtaken:
            return LET_GO

    async def owes(self, event: Fact) -> bool:
        name, event_type = self.log_name, event.address.label
        if self._registry.catalog.agents[name].owes(event_type, event.seq):
            return True
        return (await self._registry.refresh()).agents[name].owes(event_type, event.seq)

    def pass_over(self, event: Fact) -> Later | None:
        """Acknowledge an event that is not owed, unless the agent is retired: a deploy may yet claim the event."""
        last = self._registry.catalog.agents[self.log_name].subscriptions_to(event.address.label)[-1]
        return None if event.seq < last.since else Later(0, rest=_REST_WHILE_RETIRED)

    async def stop_if_cancelled(self, step: Step) -> None:
        """A backfill reaches runs that were cancelled long ago, which the index may not list."""
        is_backfill = self._registry.catalog.agents[step.agent].subscribed_since(step.cause.event_type) == 1
        is_new = len(step.journal) <= bool(step.dispatch) and not step.is_undoing
        if is_backfill and is_new and await self._log.is_cancelled(step.run):
            await stop_step(self.decider.bus, step, Order(by=step.agent, reason="the run was cancelled"))

    async def _stop_if_overlooked(self, step: Step) -> None:
        """Stop a step whose caller gave up on it while the agent was down, or whose cancellation left no stop.

        A client of release 0.2.0 cancels a run without listing it, or stopping the steps that requests began.
        """
        await stop_if_asked(self.decider.bus, step)
        may_be_stopped = isinstance(step.cause.entry, Request) and not (step.end or step.is_undoing)
        if may_be_stopped and await self._log.is_cancelled(step.run):
            await stop_step(self.decider.bus, step, Order(by=step.agent, reason="the run was cancelled"))
