"""The matcher finds each trigger's inputs among its run's events, and closes the join once they are settled.

A new trigger is reserved for the replica that holds its delivery, as any step's input is. That replica waits a moment
for the inputs, and if they come it needs no fact to keep the others from running the handler. Otherwise it stores a
note that releases the trigger. From then on any replica may close the join, and the one whose `Closed` is stored wins.

An event that a publisher adds to the run follows from no trigger in particular. So it, and whatever follows from it,
wakes all the triggers of its run.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from handfast.bus.client import Bus
from handfast.bus.follow import LiveView
from handfast.bus.log import Log, Notification
from handfast.bus.pull import Arrival, Delivery
from handfast.bus.shared_read import SharedRead
from handfast.contracts.contract import Contract
from handfast.core.bodies import Closing
from handfast.core.entries import Fact
from handfast.core.facts import LATER, matching
from handfast.core.join import (
    Obstacle,
    decide,
    draft_closed,
    draft_release,
    due,
    gather,
    is_final,
    is_reserved,
    obstacles,
)
from handfast.core.step import Step
from handfast.engine.journal import index_malformed
from handfast.registry.store import Registry

_LINGER = 0.2
"""A lone replica is delivered every input itself. So it asks the log only once a run has been quiet for this long."""
_LONGEST_LINGER = 5.0
_LONGEST_RESERVATION = 2.0
_SMALL_RUN = 32
"""A run with fewer facts is cheap to list again, so it is forgotten once it is closed."""
_FACTS_KEPT = 20_000
_KEPT_SECONDS = 600
_CLOSINGS_KEPT = 10_000


@dataclass(slots=True)
class _Reservation:
    """A trigger whose delivery this replica holds while it waits for the inputs."""

    missing: set[str]
    """The types of the required inputs that have not been seen. Until they have, an input need not be looked at."""
    until: float
    news: asyncio.Event = field(default_factory=asyncio.Event)


class _Run(LiveView):
    """What this replica knows of one run."""

    def __init__(self, log: Log, token: str, on_heard: Callable[[_Run, Fact], object]) -> None:
        super().__init__(log, matching(token))
        self._on_heard = on_heard
        self.reservations: dict[str, _Reservation] = {}
        self.obstacles: dict[str, list[Obstacle]] = {}
        """For each trigger that is open, why."""
        self.unconfirmed: set[str] = set()
        """The triggers that were woken, and have since been looked at only in a view that may lack facts."""
        self.confirm_all = False
        self.is_held = False
        """A delivery is being kept unacknowledged until those are confirmed. It stands in for all the others."""
        self.confirmed = asyncio.Event()
        self.closing: set[str] = set()
        self.woken_at = 0.0
        self._syncing = SharedRead()

    async def sync(self) -> None:
        """A run may have thousands of triggers, so those that ask at the same time share one sync."""
        await self._syncing.run(super().sync, self._prepare_to_sync)

    async def _prepare_to_sync(self) -> None:
        if len(self) >= _SMALL_RUN:
            self.listen()
        await self.pace()

    def hear(self, notification: Notification) -> None:
        if self.reservations and notification.address not in self:
            self._on_heard(self, notification.fact())
        else:
            super().hear(notification)

    def settle(self, trigger: str) -> None:
        self.obstacles.pop(trigger, None)
        self.unconfirmed.discard(trigger)
        if not self.unconfirmed:
            self.confirmed.set()


class _Closed(set[int]):
    """The sequences of the triggers that this replica has closed, and whose timers it has not seen since."""

    def take(self, seq: int) -> bool:
        """Return whether a trigger is among them, and forget it."""
        is_closed = seq in self
        self.discard(seq)
        return is_closed


class Matcher:
    def __init__(self, bus: Bus, registry: Registry, log_name: str, contract: Contract) -> None:
        assert contract.join
        self._bus, self._log, self._registry = bus, bus.log, registry
        self._name, self._spec, self._trigger = log_name, contract.join, contract.input.name
        self._required = {
            wanted.event.name for wanted in self._spec.inputs if wanted.need == "required" or wanted.quorum
        }
        self._runs: dict[str, _Run] = {}
        self.closed = _Closed()
        self._in_doubt_through = 0
        """A trigger up to this sequence may have an outcome that went to another replica, or that was not kept."""
        self._given_outcome_at = -math.inf
        self._log.on_pruning.append(self._forget_all)

    @property
    def _external(self) -> frozenset[str]:
        return self._registry.catalog.agents[self._name].ever_external

    def is_late(self, fact: Fact) -> bool:
        """Return whether a fact may be an input that is, or follows from, an event that a publisher has added."""
        external, label = self._external, fact.address.label
        if not external or label not in self._spec.types:
            return False
        return fact.address.agent == LATER or any(map(fact.ancestor, external))

    # Reserved triggers.

    async def await_inputs(
        self, delivery: Delivery, *, is_new: bool, may_wait: bool, may_run: Callable[[], bool]
    ) -> Closing | None:
        """Return a trigger's inputs if they come soon and the handler `may_run`. Otherwise close or release it.

        With `is_new`, nothing can have been stored for the trigger's step.
        """
        fact, trigger = delivery.fact, delivery.fact.event_id
        run = self._run(fact.address.run)
        self._take_in(run, fact)
        run.settle(trigger)
        patience = min(_LONGEST_RESERVATION, fact.at + self._spec.deadline - self._log.now()) if may_wait else 0
        missing = self._required - run.labels() if len(run) < _SMALL_RUN else set()
        run.reservations[trigger] = reservation = _Reservation(missing, run.woken_at + patience)
        must_ask = bool(self._external) or not (is_new and (delivery.alone or self._is_given_everything(fact)))
        try:
            found = await self._await_closing(run, fact, reservation, must_ask=must_ask)
        finally:
            del run.reservations[trigger]
            if self._runs.get(fact.address.run) is not run:
                run.close()
        if found and self._needs_no_fact(found[1]) and may_run():
            run.settle(trigger)
            self._forget_if_idle(run)
            return found[1]
        if found:
            await self._close(run, *found)
            await self.wake(delivery, None)
        else:
            await self.release(Step(self._name, fact))
        return None

    def _needs_no_fact(self, closing: Closing) -> bool:
        """Return whether a choice fits in a header, and would be made the same way after a crash."""
        return is_final(self._spec, closing) and len(closing.as_attribute()) <= self._log.longest_attribute

    async def _await_closing(
        self, run: _Run, trigger: Fact, reservation: _Reservation, *, must_ask: bool
    ) -> tuple[Step, Closing] | None:
        """Return None if the reservation runs out first, or if the trigger turns out to be reserved no longer."""
        loop, is_listening = asyncio.get_running_loop(), False
        while True:
            reservation.news.clear()
            if must_ask:
                if not is_listening and time.monotonic() < reservation.until:
                    is_listening = True
                    run.listen()
                await self._sync(run)
                reservation.missing = set()
            if not reservation.missing:
                step = run.tree(self._registry.catalog).step(trigger.event_id, self._name)
                if step is None or step.cancellation or not is_reserved(step, self._registry.catalog):
                    return None
                closing, is_sure = self._examine(run, step, is_whole=must_ask)
                while closing and not is_sure:
                    await self._sync(run)
                    closing, is_sure = self._examine(run, step := self._step(run, step), is_whole=True)
                if closing:
                    return (step, closing) if is_reserved(step, self._registry.catalog) else None
            if (now := time.monotonic()) >= reservation.until:
                return None
            wake_at = reservation.until if is_listening else min(self._ask_at(run, trigger), reservation.until)
            timer = loop.call_later(wake_at - now, reservation.news.set)
            await reservation.news.wait()
            timer.cancel()
            must_ask = not is_listening and time.monotonic() + 0.002 >= self._ask_at(run, trigger)

    def _is_given_everything(self, trigger: Fact) -> bool:
        """Return whether outcomes keep coming, and there is no sign that one of this trigger's has gone elsewhere."""
        return trigger.seq > self._in_doubt_through and time.monotonic() < self._given_outcome_at + _LINGER

    def _ask_at(self, run: _Run, trigger: Fact) -> float:
        """Return when the holder of a trigger is to ask the log for inputs that it has not been given."""
        return max(run.woken_at, self._given_outcome_at if trigger.seq > self._in_doubt_through else 0) + _LINGER

    def _step(self, run: _Run, step: Step) -> Step:
        """Return a step as the run's current tree has it. A change of the registry replaces the tree."""
        return run.tree(self._registry.catalog).step(step.cause.event_id, self._name) or step

    def _tell_the_holder(self, run: _Run, fact: Fact, trigger: str | None) -> bool:
        if not (trigger and (reservation := run.reservations.get(trigger))):
            return False
        if fact.address.label in self._spec.types:
            reservation.missing.discard(fact.address.label)
        else:
            reservation.missing.clear()
        if not reservation.missing:
            reservation.news.set()
        return True

    def _tell_every_holder(self, run: _Run, fact: Fact) -> None:
        for trigger in run.reservations:
            self._tell_the_holder(run, fact, trigger)

    def _on_heard(self, run: _Run, fact: Fact) -> None:
        self._take_in(run, fact)
        if self.is_late(fact):
            self._tell_every_holder(run, fact)
        self._tell_the_holder(run, fact, fact.ancestor(self._trigger))

    def give_to_the_holder(self, outcome: Arrival) -> bool:
        """Take in an outcome if its trigger is reserved here. The trigger's own delivery then stands in for it."""
        if (run := self._runs.get(outcome.address.run)) is None or not run.reservations:
            return False
        fact = run.get(outcome.address) or outcome.fact()
        if (
            fact.is_malformed
            or self.is_late(fact)
            or not self._tell_the_holder(run, fact, fact.ancestor(self._trigger))
        ):
            return False
        if not outcome.alone:
            self._in_doubt_through = max(self._in_doubt_through, outcome.seq)
        run.woken_at = self._given_outcome_at = time.monotonic()
        self._take_in(run, fact)
        return True

    async def release(self, step: Step) -> None:
        """Let any replica close a trigger. The others have left it alone until now, so look at it once more."""
        run = self._run(step.run)
        run.add(step.cause)
        known = self._step(run, step)
        if not known.cancellation and is_reserved(known, self._registry.catalog):
            run.add((await self._log.append(draft_release(step))).fact)
        await self.confirm(step)

    def stop_waiting(self) -> None:
        """Have every trigger that is reserved here released at once."""
        for run in self._runs.values():
            for reservation in run.reservations.values():
                reservation.until = 0
                reservation.news.set()

    @property
    def is_waiting(self) -> bool:
        return any(run.reservations for run in self._runs.values())

    # Triggers that any replica may close.

    async def wake(self, delivery: Delivery, trigger: str | None, *, confirm: bool = True) -> None:
        """Look at a trigger with the facts that this replica has, and unless that closes it, with those in the log."""
        fact = delivery.fact
        run = self._run(fact.address.run)
        self._take_in(run, fact)
        self._in_doubt_through = max(self._in_doubt_through, fact.seq)
        # A delivery that comes again may have stood in for others, which were acknowledged.
        run.confirm_all = run.confirm_all or delivery.again
        if self.is_late(fact):
            run.confirm_all = True
            self._tell_every_holder(run, fact)
        elif trigger and not self._tell_the_holder(run, fact, trigger):
            if confirm or self._external:  # A late event may have been looked at before this trigger was stored.
                run.unconfirmed.add(trigger)
            await self._look(run, trigger, is_whole=False)
        if not run.is_held and (run.unconfirmed or run.confirm_all):
            await self._hold(run, linger=delivery.alone and not run.confirm_all)
        self._forget_if_idle(run)

    async def confirm(self, step: Step) -> None:
        """Close a trigger if the log allows that now."""
        run = self._run(step.run)
        run.add(step.cause)
        await self._confirm(run, {step.cause.event_id})
        if not run.is_held and run.unconfirmed:
            await self._hold(run, linger=False)

    async def _hold(self, run: _Run, *, linger: bool) -> None:
        run.is_held = True
        try:
            while run.unconfirmed or run.confirm_all:
                give_up_at = time.monotonic() + _LONGEST_LINGER
                while (
                    linger
                    and run.unconfirmed
                    and (left := min(run.woken_at + _LINGER, give_up_at) - time.monotonic()) > 0
                ):
                    run.confirmed.clear()
                    timer = asyncio.get_running_loop().call_later(left, run.confirmed.set)
                    await run.confirmed.wait()
                    timer.cancel()
                if run.unconfirmed or run.confirm_all:
                    triggers, run.unconfirmed = run.unconfirmed, set()
                    everything, run.confirm_all = run.confirm_all, False
                    await self._confirm(run, None if everything else triggers)
        finally:
            run.is_held = False

    async def _confirm(self, run: _Run, triggers: set[str] | None) -> None:
        """Look at triggers, or at all of them, with every fact that the log has."""
        await self._sync(run)
        if triggers is None:
            events = run.tree(self._registry.catalog).events
            triggers = {event_id for event_id, event in events.items() if event.address.label == self._trigger}
        await asyncio.gather(*(self._look(run, trigger, is_whole=True) for trigger in triggers))

    async def _sync(self, run: _Run) -> None:
        """That nothing more can come must not rest on a stale catalog."""
        await asyncio.gather(run.sync(), self._registry.refresh())

    async def _look(self, run: _Run, trigger: str, *, is_whole: bool) -> None:
        """Close a trigger if it can be."""
        catalog = self._registry.catalog
        if (step := run.tree(catalog).step(trigger, self._name)) is None or trigger in run.closing:
            return
        if not step.gathering or step.cancellation or is_reserved(step, catalog):
            # In a view that lacks facts it may have been released by now, or be gathering afresh.
            if is_whole or (step.outcome and not step.failed):
                run.settle(trigger)
            return
        closing, is_sure = self._examine(run, step, is_whole=is_whole)
        if closing:
            await (self._close(run, step, closing) if is_sure else self._confirm(run, {trigger}))

    # Deciding.

    def _examine(self, run: _Run, step: Step, *, is_whole: bool) -> tuple[Closing | None, bool]:
        """Return how a trigger closes, and whether that is sure. A fact that the view lacks shows as an open step."""
        tree, trigger = run.tree(self._registry.catalog), step.cause.event_id
        known = run.obstacles.get(trigger)
        if not is_whole and known and all(obstacle.stands(tree) for obstacle in known):
            return None, False
        gathered = gather(self._spec, step, tree)
        is_overdue = is_whole and run.now >= due(self._spec, step)
        if closing := decide(self._spec, gathered, overdue=is_overdue, name_of=tree.catalog.name_of):
            run.obstacles.pop(trigger, None)
            latest = max((fact.seq for one in gathered for fact in one.chosen[-1:]), default=0)
            return closing, (is_whole and latest <= run.whole_through) or all(one.certain for one in gathered)
        run.obstacles[trigger] = obstacles(gathered, tree)
        return None, False

    async def _close(self, run: _Run, step: Step, closing: Closing) -> None:
        run.closing.add(trigger := step.cause.event_id)
        try:
            standing, ours = await self._log.append(draft_closed(self._spec, step, closing), step.last_seq)
        finally:
            run.closing.discard(trigger)
        run.add(standing)
        if ours:
            self.closed.add(step.cause.seq)
            run.settle(trigger)
        else:  # The view was behind, and the join may be gathering afresh.
            await index_malformed(self._bus.table, [standing])
            run.unconfirmed.add(trigger)

    # The views.

    def _run(self, token: str) -> _Run:
        if (run := self._runs.get(token)) is None:
            run = self._runs[token] = _Run(self._log, token, self._on_heard)
        run.woken_at = time.monotonic()
        return run

    def _take_in(self, run: _Run, fact: Fact) -> None:
        if fact.address.label == self._trigger or fact.address.label in self._spec.types:
            self._log.remember(fact)
        run.add(fact)

    def _forget_if_idle(self, run: _Run) -> None:
        if not (run.reservations or run.is_held or run.obstacles or run.closing) and len(run) < _SMALL_RUN:
            self._forget(run)

    def _forget(self, run: _Run) -> None:
        if self._runs.get(token := run.pattern.run) is run:
            del self._runs[token]
            run.close()

    def _forget_all(self) -> None:
        self.stop_waiting()
        for run in list(self._runs.values()):
            self._forget(run)

    def tidy_up(self) -> None:
        """Keep the views of the runs that were woken last. The largest does not count, so it cannot push itself out."""
        runs, now = sorted(self._runs.values(), key=lambda run: -run.woken_at), time.monotonic()
        room = _FACTS_KEPT + max(map(len, runs), default=0)
        for run in runs:
            room -= len(run)
            if not (run.is_held or run.reservations) and (room < 0 or now - run.woken_at > _KEPT_SECONDS):
                self._forget(run)
        if len(self.closed) > _CLOSINGS_KEPT:  # Other replicas were given the timers of the older ones.
            self.closed.difference_update(sorted(self.closed)[:-_CLOSINGS_KEPT])
