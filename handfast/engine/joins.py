"""A join's decider. It gives the join's deliveries to the matcher, keeps its deadlines, and runs its handler."""

from __future__ import annotations

import asyncio
import functools
from typing import Any

from handfast.agents.agent import Agent
from handfast.bus.consumer import Consumer, Purpose
from handfast.bus.pull import Arrival, Delivery, Handler, Later, Shortcut
from handfast.contracts.errors import AgentError, EffectMismatch, Failure, InvalidInput, NoConverter, carry_over
from handfast.core.bodies import Closing, Order
from handfast.core.entries import GATHER, Chosen, Closed, Fact, Redriven, Wait
from handfast.core.facts import LATER, NOTE, OUT, Address, matching
from handfast.core.join import can_run_with, choice_with_effects, draft_closed, due, has_refused_an_input, is_reserved
from handfast.core.step import Step, latest_choice
from handfast.engine.admission import Denied
from handfast.engine.journal import append, index_malformed, read_journal
from handfast.engine.matcher import Matcher
from handfast.engine.runner import Attempted, Runner
from handfast.engine.worker import AgentDecider, Worker
from handfast.telemetry import traces

_LONGEST_SLEEP = 30.0
_YOUNG = 1.0
_LONGEST_UNRECORDED_CHOICE = 0.2
_MOST_TRIGGERS_IN_HAND = 500
"""Beyond this many, a trigger is released at once. So those that wait never keep later ones from being pulled."""
_ADVICE = "If the event is still not valid when you redrive the run, the join passes over it."


class JoinDecider(AgentDecider):
    def __init__(self, runner: Runner, agent: Agent[..., Any]) -> None:
        super().__init__(runner, agent)
        assert self.contract.join
        self._spec, self._trigger = self.contract.join, self.contract.input.name
        self._matcher = Matcher(self.bus, self.registry, self.log_name, self.contract)
        self._triggers_in_hand = 0
        self._about_to_run: set[Step] = set()

    def handlers(self, worker: Worker) -> dict[Purpose, Handler]:
        return {
            "input": functools.partial(self._on_trigger, worker),
            "deadline": functools.partial(self._on_deadline, worker),
            "watch": self._on_outcome,
        }

    def shortcuts(self) -> dict[Purpose, Shortcut]:
        return {"watch": self._matcher.give_to_the_holder, "deadline": self._is_closed}

    async def tidy_up(self) -> None:
        self._matcher.tidy_up()

    async def stop_waiting(self) -> None:
        while self._matcher.is_waiting:
            self._matcher.stop_waiting()
            await asyncio.sleep(0.002)

    # Running the handler.

    async def attempt(self, agent: Agent[..., Any], step: Step, again: bool) -> Attempted:
        if step.undo_request:
            return await super().attempt(agent, step, again)
        if step.choice and not step.journal:
            return await self._attempt_before_any_fact(agent, step, again)
        closing = await self.log.closing(step.closing) if step.closing else None
        is_new = step.closing is step.prompt
        if closing and closing.needs != self._spec.needs and (is_new or not closing.failure):
            # The inputs were chosen for another contract, so a replica of that one is given a turn first. Otherwise
            # two replicas can take turns in choosing for each other. Then they are chosen again, by the same deadline.
            if not again:
                return Denied(0)
            return await self._choose_again(step, closing.due or due(self._spec, step))
        since = [fact for fact in step.journal if fact.seq >= choice.seq] if (choice := step.closing) else []
        if closing and not closing.failure and not await self._has_chosen_a_refused_event(step.run, since, closing):
            step.choice = closing
            return await super().attempt(agent, step, again)
        if closing and is_new:
            return closing.failure
        # After a redrive, or a retry for want of valid inputs, the join has a new deadline.
        return await self._choose_again(step, self.log.now() + self._spec.deadline)

    async def _choose_again(self, step: Step, deadline: float) -> Attempted:
        """Gather afresh, unless the handler has made effects for the inputs that it had."""
        tree = await self.log.tree(step.run, self.registry.catalog)
        whole = tree.step(step.cause.event_id, step.agent)
        kept = await self.log.closing(fact) if whole and (fact := choice_with_effects(whole)) else None
        if whole and kept and not kept.failure:
            if kept.needs == self._spec.needs:
                return draft_closed(self._spec, step, kept)
            is_redriven = isinstance(whole.journal[0].entry, Redriven)
            ruling = (await self.log.body(whole.journal[0], Order)).effects if is_redriven else None
            if ruling == "same" and can_run_with(self._spec, kept):
                return draft_closed(self._spec, step, kept)
            if ruling != "new":
                keep = "`--effects same` to keep those inputs, or " if can_run_with(self._spec, kept) else ""
                reason = (
                    "the join has made effects for the inputs that it chose, and its contract now asks for other "
                    f"inputs. Redrive it with {keep}`--effects new` to choose the inputs afresh."
                )
                return Failure.of(EffectMismatch(reason))
        afresh = Wait(reason=GATHER, due=deadline)
        if whole and self.registry.catalog.agents[self.log_name].ever_external:
            await self._learn_from_earlier_choices(afresh, whole)
        return step.draft_wait(afresh, self.log.now())

    async def _learn_from_earlier_choices(self, afresh: Wait, join: Step) -> None:
        facts = [fact for journal in join.journals.values() for fact in journal]
        closings = [await self.log.closing(fact) for fact in facts if latest_choice([fact])]
        afresh.refused = ",".join(map(str, await self._refused(join.run, facts)))
        deadlines = (one.due for one in closings if one.needs == self._spec.needs and not one.failure)
        afresh.has_waited = any(0 < deadline <= self.log.now() for deadline in deadlines)

    async def _has_chosen_a_refused_event(self, run: str, facts: list[Fact], closing: Closing) -> bool:
        refused = set(await self._refused(run, facts))
        return any(seq in refused for chosen in closing.inputs.values() for _, _, seq in chosen)

    async def _refused(self, run: str, facts: list[Fact]) -> list[int]:
        """If these facts show that an input could not be read, return all the late events that cannot be read now.

        A publisher cannot take such an event back, so it would keep the join from ever taking a better one.
        """
        if not has_refused_an_input(facts):
            return []
        refused = []
        for parameter, wanted in zip(self.agent.signature.inputs[1:], self._spec.inputs, strict=True):
            for fact in (await self.log.read(matching(run, OUT, LATER, label=wanted.event.name))).facts:
                try:
                    await self.runner.reader.event(fact, parameter.model)
                except AgentError:
                    refused.append(fact.seq)
        return sorted(refused)

    async def _attempt_before_any_fact(self, agent: Agent[..., Any], step: Step, again: bool) -> Attempted:
        """The step's first fact records the choice of inputs. If the handler is not quick, that is a note."""
        if self.attempts_of(self.agent).notes_its_start(step, again):
            return await super().attempt(agent, step, again)
        loop, noting = asyncio.get_running_loop(), list[asyncio.Task[None]]()
        timer = loop.call_later(_LONGEST_UNRECORDED_CHOICE, lambda: noting.append(loop.create_task(self._note(step))))
        try:
            ending = await super().attempt(agent, step, again)
        except BaseException:
            for task in noting:
                if not task.cancel():
                    task.exception()  # Taking it keeps it out of the service's log.
            raise
        finally:
            timer.cancel()
        for task in noting:
            await task
        return ending

    async def _note(self, step: Step) -> None:
        await append(self.bus, step, step.draft(NOTE, Chosen()))
        self._matcher.closed.add(step.cause.seq)

    async def arguments(self, agent: Agent[..., Any], step: Step) -> dict[str, Any]:
        self._about_to_run.discard(step)  # Only now does the step surely hold a slot, by which it is counted.
        arguments = await super().arguments(agent, step)
        if step.undo_request:
            return arguments
        assert step.choice
        for parameter, wanted in zip(agent.signature.inputs[1:], self._spec.inputs, strict=True):
            name, events = wanted.event.name, []
            for author, event_id, seq in step.choice.inputs.get(name, []):
                if not (fact := await self.log.get(Address(step.run, OUT, author, event_id, name), seq)):
                    raise InvalidInput(f"{name} from {author} is not in the log")
                traces.link(fact.attributes)
                try:
                    events.append(await self.read(step, fact, parameter.model))
                except (InvalidInput, NoConverter) as error:
                    if author != LATER:
                        raise
                    raise carry_over(error, type(error)(f"{error}\n{_ADVICE}")) from None
            arguments[parameter.name] = events if parameter.need == "list" else next(iter(events), None)
        return arguments

    # Deliveries.

    async def _on_trigger(self, worker: Worker, delivery: Delivery) -> Later | None:
        trigger = delivery.fact
        if earlier := trigger.ancestor(self._trigger):  # In a loop, it also ends a branch of the trigger before.
            await self._matcher.wake(delivery, earlier)
        if not await worker.owes(trigger):
            return worker.pass_over(trigger)
        step = Step(self.log_name, trigger)
        if not (is_new := worker.is_first_sight(step, delivery)):
            await read_journal(self.log, step)
            await worker.stop_if_cancelled(step)
        if step.journal and not isinstance(step.journal[0].entry, Closed):
            # A replica began the step with this delivery, perhaps when the agent was not yet a join.
            return await worker.begin(step, delivery)
        if not is_reserved(step, self.registry.catalog):
            # An input that came before the trigger has been looked at together with the log, and a later one will be.
            await self._matcher.wake(delivery, trigger.address.step, confirm=False)
            return None
        self._triggers_in_hand += 1
        try:
            may_wait = self._triggers_in_hand <= _MOST_TRIGGERS_IN_HAND and not worker.is_draining
            choice = await self._matcher.await_inputs(
                delivery, is_new=is_new, may_wait=may_wait, may_run=functools.partial(self._may_run, worker)
            )
            if choice is None:
                return None
            step.choice = choice
            self._about_to_run.add(step)
            later = await worker.begin(step, delivery)
        finally:
            self._triggers_in_hand -= 1
            self._about_to_run.discard(step)
        if step.journal:
            self._matcher.closed.add(trigger.seq)
        return later

    def _may_run(self, worker: Worker) -> bool:
        """Return whether the handler can start at once. If not, `Closed` queues the step for any replica.

        The last slot is left to that queue, so that a step never overtakes those that wait in it.
        """
        if worker.is_draining or self._triggers_in_hand > _MOST_TRIGGERS_IN_HAND:
            return False
        return self.attempts_of(self.agent).would_start_at_once(len(self._about_to_run) + 2)

    async def _on_outcome(self, delivery: Delivery) -> None:
        fact = delivery.fact
        if fact.is_malformed:  # It has no lineage, yet it may end a step.
            await self._matcher.wake(delivery._replace(again=True), None)
        elif (trigger := fact.ancestor(self._trigger)) or self._matcher.is_late(fact):
            await self._matcher.wake(delivery, trigger)

    # Deadlines.

    def _is_closed(self, trigger: Arrival) -> bool:
        return self._matcher.closed.take(trigger.seq)

    async def _on_deadline(self, worker: Worker, delivery: Delivery) -> Later | None:
        trigger, closed = delivery.fact, self._matcher.closed
        if not await worker.owes(trigger):
            return worker.pass_over(trigger)
        deadline, now = trigger.at + self._spec.deadline, self.log.now()
        is_young = now < min(deadline, trigger.at + _YOUNG)
        if is_young and trigger.seq not in closed:  # Most joins close at once, and then need no timer.
            await asyncio.sleep(min(deadline - now, _YOUNG / 2))
        if closed.take(trigger.seq):
            return None
        if is_young:
            return Later(min(max(deadline - self.log.now(), 0), _LONGEST_SLEEP))
        return await self._keep_deadline(Step(self.log_name, trigger), deadline, look=delivery.again)

    async def on_timer(self, delivery: Delivery) -> Later | None:
        wait = delivery.fact
        if not isinstance(wait.entry, Wait) or wait.entry.reason != GATHER:
            return await super().on_timer(delivery)
        if (trigger := await self.log.cause_of(wait)) is None:
            return None
        step = Step(self.log_name, trigger, wait.address.step)
        return await self._keep_deadline(step, wait.entry.due or 0, look=True, since=wait.seq)

    async def _keep_deadline(self, step: Step, deadline: float, *, look: bool, since: int = 0) -> Later | None:
        """Hold a timer until the step's journal has a fact after `since`."""
        await read_journal(self.log, step)
        if step.last_seq <= since and (look or deadline <= self.log.now()):
            await (self._matcher.release if await self._is_held_by_nobody(step) else self._matcher.confirm)(step)
            await read_journal(self.log, step)
        await index_malformed(self.bus.table, step.journal[-1:])
        if step.last_seq > since:
            return None
        # Waking early lets a deploy shorten the deadline, and notices an input that a retirement has settled.
        return Later(min(max(abs(deadline - self.log.now()), 0.02), _LONGEST_SLEEP))

    async def _is_held_by_nobody(self, step: Step) -> bool:
        """A replica of release 0.2.0 acknowledges a trigger without releasing it."""
        if not is_reserved(step, self.registry.catalog):
            return False
        progress = await Consumer(self.log, self.log_name, "input", step.cause.event_type).progress()
        return progress is not None and step.cause.seq <= progress.done_through
