"""The worker is one replica of one agent. It takes facts from the agent's consumers, and gives each to the runner."""

from __future__ import annotations

import asyncio
import functools
from typing import Any

from handfast.agents.agent import Agent
from handfast.bus.consumer import Consumer, Purpose, consumers_of
from handfast.bus.heartbeat import Heartbeat
from handfast.bus.pull import LET_GO, Delivery, Handler, Later, Puller, Shortcut, Slots
from handfast.contracts.errors import Failure
from handfast.contracts.events import Event
from handfast.core.bodies import Order
from handfast.core.entries import Call, Closed, Fact, Outcome, Prompt, Request, Wait
from handfast.core.step import Step, draft_due
from handfast.core.transition import KeepWaiting, timer_action
from handfast.engine.admission import Denied
from handfast.engine.attempts import Attempts
from handfast.engine.calls import may_have_open_calls, stop_open_calls
from handfast.engine.effects import StepHost
from handfast.engine.invoke import invoke
from handfast.engine.journal import Overtaken, Result, index_malformed, read_journal
from handfast.engine.runner import Attempted, Runner
from handfast.engine.slots import Slot
from handfast.engine.stops import stop_step

_REST_WHILE_RETIRED = 2.0
_LONGEST_REST = 1.0
_LONGEST_DELAY_FOR_MAIL = 30.0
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
        return self.agent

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
        return await self.attempts_of(agent).make(step, functools.partial(self._call_handler, agent), again=again)

    async def _call_handler(self, agent: Agent[..., Any], step: Step, slot: Slot) -> Result | Failure:
        await self.attempts_of(agent).refuse_a_runaway(step.cause)
        arguments = await self.arguments(agent, step)
        return await invoke(agent, arguments, StepHost(self.bus, self.runner.reader, self.runner.clients, step, slot))

    async def arguments(self, agent: Agent[..., Any], step: Step) -> dict[str, Any]:
        """Return the handler's inputs. Raises an AgentError if there are none to give."""
        first = agent.signature.inputs[0]
        return {first.name: await self.read(step, step.cause, first.model)}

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
        elif again and step.stopped and not await self.runner.stops.is_cancelled(step.run):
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
        if isinstance(action, KeepWaiting):
            return None if action.until is None else Later(action.until - self.log.now())
        standing, _ = await self.log.append(draft_due(wait), wait.seq)
        await index_malformed(self.bus.table, [standing])
        return None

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
        self._revision = -1
        # Timers and answers have slots of their own, so that they do not wait behind long handlers.
        handling, waking = Slots(self.agent.concurrency), Slots(_WAKES_AT_ONCE)
        self._slots: dict[Purpose, Slots] = {
            "input": Slots(_WAKES_AT_ONCE) if self.contract.join else handling,
            "calls": handling,
            "mail": handling,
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
            "soon": self._on_mail_or_timer,
            "parked": self._on_mail_or_timer,
            **decider.handlers(self),
        }

    async def follow_registry(self) -> None:
        """Start whichever pull loops the registry now calls for."""
        await self.decider.tidy_up()
        catalog = self._registry.catalog
        # Two engines must not share a flow or a join, so this one waits until the last replica of format 1 has gone.
        must_wait = (self.contract.flow or self.contract.join) and not catalog.reads_format_2(self.log_name)
        if self._revision == catalog.revision or must_wait:
            return
        revision = catalog.revision
        for consumer in consumers_of(self._log, self.log_name, self.contract, catalog):
            if consumer.name not in self._pullers and (self.may_take_requests or consumer.purpose != "calls"):
                start, purpose = functools.partial(self._start_of, consumer), consumer.purpose
                handler, shortcut = self._handlers[purpose], self.decider.shortcuts().get(purpose)
                puller = Puller(
                    consumer, start, self._slots[purpose], self._heartbeat, self.decider.bus.stalls, handler, shortcut
                )
                await puller.start()
                self._pullers[consumer.name] = puller
        self._revision = revision

    async def _start_of(self, consumer: Consumer) -> int | None:
        """Return where a consumer that does not exist is to begin, or None if retiring the agent has removed it."""
        known, event_type = (await self._registry.refresh()).agents[self.log_name], self.contract.input.name
        if known.is_released:
            return None
        if consumer.purpose == "watch" and self.contract.join:  # Every trigger before this one is closed.
            progress = await Consumer(self._log, self.log_name, "deadline", event_type).progress()
            return progress.done_through + 1 if progress else known.subscribed_since(event_type)
        return known.subscribed_since(event_type) if consumer.purpose in ("input", "deadline") else known.first_seq

    async def drain(self, timeout: float) -> None:
        self.is_draining = True
        await asyncio.gather(*(puller.stop() for puller in self._pullers.values()))
        await self.decider.stop_waiting()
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
            await self.stop_if_cancelled(step)
            await self._stop_if_overlooked(step)
        if not isinstance(denied := await self._respond(step, None, delivery), Denied):
            return denied
        # A step that has to wait goes back to the head of the queue, and the rest of the queue stays behind it.
        return Later(denied.wait) if denied.is_alone else Later(0, rest=min(denied.wait, _LONGEST_REST))

    async def on_mail(self, delivery: Delivery) -> Later | None:
        prompt = delivery.fact
        if not isinstance(prompt.entry, Prompt) or (cause := await self._log.cause_of(prompt)) is None:
            return None
        step = Step(self.log_name, cause, prompt.address.step, [prompt])
        opens_the_journal = isinstance(prompt.entry, Closed | Call) and prompt.address.position == 0
        if not (opens_the_journal and self.is_first_sight(step, delivery)):
            await read_journal(self._log, step)
            await self._stop_if_overlooked(step)
        if not isinstance(denied := await self._respond(step, prompt, delivery), Denied):
            return denied
        # The longer a prompt has waited, the less often it is looked at.
        waited = self._log.now() - prompt.at
        return Later(min(denied.wait, max(_LONGEST_REST, waited / 4), _LONGEST_DELAY_FOR_MAIL))

    async def _on_mail_or_timer(self, delivery: Delivery) -> Later | None:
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
        if is_backfill and not step.journal and await self._log.is_cancelled(step.run):
            await stop_step(self.decider.bus, step, Order(by=step.agent, reason="the run was cancelled"))

    async def _stop_if_overlooked(self, step: Step) -> None:
        """A client of release 0.2.0 cancels a run without listing it, or stopping the steps that requests began."""
        if isinstance(step.cause.entry, Request) and not step.end and await self._log.is_cancelled(step.run):
            await stop_step(self.decider.bus, step, Order(by=step.agent, reason="the run was cancelled"))
