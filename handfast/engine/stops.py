"""Stopping steps, and how a replica learns that a step is stopped or that a run is cancelled."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Collection
from typing import NamedTuple

from handfast.bus.client import Bus
from handfast.bus.connection import NotPermitted
from handfast.bus.log import Notification
from handfast.contracts.exceptions import BusError
from handfast.core.bodies import Order, to_bytes
from handfast.core.catalog import Catalog
from handfast.core.encoding import draft, label_of
from handfast.core.entries import Fact, Stopped, Wait
from handfast.core.facts import KEYED, ROOT, STOP, Address, beside, fallback_step_id, matching
from handfast.core.step import Step
from handfast.engine.journal import cancelled_key, read_journal, remove_from_the_inbox
from handfast.engine.stop_requests import Refusals, ask_to_stop, order_of, step_woken_by, stop_request, store_stop, wake

_STOPS_REMEMBERED = 50_000
_CANCELLATIONS_TRUSTED_FOR = 0.5
TIME_TO_FINISH = 10.0
"""How long an async handler that has an undo and no timeout may go on after its run is cancelled."""
_INTERRUPTION = beside("", KEYED, "interrupted")


async def stop_step(bus: Bus, step: Step, order: Order) -> bool:
    """End a step's journal with a stop, and take back what it asked of a person or a fallback.

    Returns False if the step had an outcome already. Unless the caller stops the run's other steps too, it wants
    `stop_with_its_calls`. In a cancelled run, an attempt whose result an undo needs is left to finish. If this NATS
    user may not write to the journal, the step's own agent is asked to.
    """
    while not step.end:
        if step.is_finishing and await bus.log.is_cancelled(step.run):
            await read_journal(bus.log, step)
            if step.is_finishing:
                return True
            continue
        try:
            step.add(await store_stop(bus, step.draft(STOP, Stopped(), order), step.last_seq))
        except NotPermitted:
            if not step.is_undoing and await bus.log.is_cancelled(step.run):
                await wake(bus.log, step)
                return True
            if step.is_owed:
                raise
            await ask_to_stop(bus, step, order)
    if step.outcome:
        return False
    if wait := step.answered_by(step.end):
        await withdraw(bus, step, wait, order)
    return True


async def stop_if_asked(bus: Bus, step: Step) -> None:
    """Stop one of this service's steps, whose journal has been read, if one of its callers has asked for that."""
    if request := await stop_request(bus.log, step):
        await stop_step(bus, step, await order_of(bus.log, request))


async def stop_after_a_wake_up(bus: Bus, wake_up: Fact) -> None:
    """Stop the step that a wake-up points to, if its run is cancelled or one of its callers has asked for that."""
    if (step := await step_woken_by(bus.log, wake_up)) is None:
        return
    if not step.is_undoing and (cancellation := await bus.log.cancellation(step.run)):
        await stop_step(bus, step, await order_of(bus.log, cancellation))
        return
    await stop_if_asked(bus, step)
    if step.end and step.stopped:  # The caller may have gone on before the step made its last call.
        await stop_with_its_calls(bus, [step], Order(by=step.agent, reason="the step that asked was stopped"))


async def stop_with_its_calls(bus: Bus, steps: list[Step], order: Order) -> None:
    """Stop steps of one run, and then every step that was taken for one of them."""
    were_open = await asyncio.gather(*(stop_step(bus, step, order) for step in steps))
    if stopped := [step for step, was_open in zip(steps, were_open, strict=True) if was_open]:
        await _stop_descendants(bus, stopped, order)


async def _stop_descendants(bus: Bus, steps: list[Step], order: Order) -> None:
    """A descendant can make a call until it has been stopped, so this goes on until a read finds none open."""
    done = set[str]()
    while True:
        tree = await bus.trees.of(steps[0].run)
        found = (tree.calls.get(step.id) or tree.step(step.cause.event_id, step.agent) for step in steps)
        stopped = (known for known, step in zip(found, steps, strict=True) if known and known.id == step.id)
        below = {other for step in stopped for other in step.descendants if not (other.end or other.token in done)}
        if not below:
            return
        done.update(step.token for step in below)
        await asyncio.gather(*(stop_step(bus, step, order) for step in below))


async def interrupt(bus: Bus, step: Step, order: Order) -> None:
    """Stop the handler and the calls of a step whose journal was ended from outside with a failure.

    Replicas listen only for stops, so one is stored beside the journal.
    """
    address = Address(step.run, STOP, step.agent, step.token + _INTERRUPTION, label_of(Stopped(), 0))
    await bus.log.append(draft(address, Stopped(), to_bytes(order), step.cause.child_attributes()))
    await _stop_descendants(bus, [step], order)


async def withdraw(bus: Bus, step: Step, wait: Fact, order: Order) -> None:
    """Take back what a wait asked of a person or a fallback."""
    assert isinstance(wait.entry, Wait)
    await remove_from_the_inbox(bus.table, wait)
    if wait.entry.fallback:
        await stop_step(bus, Step(wait.entry.fallback, step.cause, fallback_step_id(wait.address)), order)


class RunCancelled(Exception):
    """The step's run has been cancelled, so its handler must not start."""


class _Running(NamedTuple):
    step: Step
    time_to_finish: float
    """How long the attempt may go on after its run is cancelled."""


class Stops:
    """What one service knows of stopped steps and cancelled runs. It spares a read of the log before each handler."""

    def __init__(self, bus: Bus, catalog: Catalog) -> None:
        self._bus = bus
        Refusals.of(bus).catalog = catalog
        self._agents: Collection[str] = ()
        self._stopped: dict[str, int] = {}
        """The sequence of each stop. One from before a step's cause was for a run that has since been pruned."""
        self._forgotten_through = 0
        self._running: dict[asyncio.Task[object], _Running] = {}
        self._checks: set[asyncio.Task[None]] = set()
        self._listed: set[str] = set()
        """The runs that the index lists as cancelled. Only the log can confirm that."""
        self._confirmed: set[str] = set()
        self._listed_through: int | None = None
        self._trust_until = 0.0
        self._reading = asyncio.Lock()

    def listen(self, agents: Collection[str]) -> None:
        """`agents` are those that this service runs."""
        self._agents = agents
        self._bus.log.watch(matching(kind=STOP), self._hear)
        self._bus.connection.on_reconnect.append(self._check_all)
        self._bus.log.on_pruning.append(self._confirmed.clear)

    async def is_cancelled(self, step: Step) -> bool:
        """Return whether a cancellation applies to a step. The answer is at most half a second old."""
        if time.monotonic() > self._trust_until:
            await self._read_the_index()
        if (run := step.run) not in self._listed or step.is_undoing:
            return False
        if run not in self._confirmed and await self._bus.log.is_cancelled(run):
            self._confirmed.add(run)
        return run in self._confirmed

    async def _read_the_index(self) -> None:
        async with self._reading:
            table, began = self._bus.table, time.monotonic()
            if began <= self._trust_until:
                return
            if self._listed_through is not None:
                async for row in table.rows(cancelled_key("*"), past=self._listed_through):
                    self._listed.add(row.key.rpartition(".")[2])
                    self._listed_through = row.revision
            else:
                keys, self._listed_through = await table.keys(cancelled_key("*"))
                self._listed.update(key.rpartition(".")[2] for key in keys)
            self._trust_until = began + _CANCELLATIONS_TRUSTED_FOR

    def may_be_stopped(self, step: Step) -> bool:
        return self._stopped.get(step.token, 0) > step.cause.seq or step.cause.seq <= self._forgotten_through

    def watch(self, task: asyncio.Task[object] | None, step: Step, time_to_finish: float) -> None:
        """Cancel a task if its step is stopped before `unwatch`."""
        assert task
        if self._stopped.get(step.token, 0) > step.cause.seq:
            raise asyncio.CancelledError
        self._running[task] = _Running(step, time_to_finish)

    def unwatch(self, task: asyncio.Task[object] | None) -> None:
        assert task
        del self._running[task]

    def _hear(self, notification: Notification) -> None:
        if len(self._stopped) >= _STOPS_REMEMBERED:
            self._stopped, self._forgotten_through = {}, notification.seq
        if (fact := notification.fact()).is_malformed:  # The step's own write will find it.
            return
        address, token = fact.address, fact.address.step.removesuffix(_INTERRUPTION)
        if address.agent == ROOT:
            if address.run not in self._listed:
                self._checks.add(check := asyncio.create_task(self._complete_cancellation(address.run)))
                check.add_done_callback(self._checks.discard)
            self._listed.add(address.run)
        else:
            self._stopped[token] = fact.seq
        for task, (step, _) in self._running.items():
            if step.run == address.run and address.agent == ROOT:
                self._give_time_to_finish(task)
            elif step.run == address.run and step.token == token:
                task.cancel()

    def _give_time_to_finish(self, task: asyncio.Task[object]) -> None:
        step, seconds = self._running[task]
        if step.is_undoing or seconds == math.inf:
            return
        if seconds:
            asyncio.get_running_loop().call_later(seconds, self._end_time_to_finish, task)
        else:
            task.cancel()

    def _end_time_to_finish(self, task: asyncio.Task[object]) -> None:
        """An attempt that waits for a call is not to blame for the delay, and that call has a limit of its own."""
        if task in self._running and self._running[task].step.open_calls:
            self._give_time_to_finish(task)
        elif task in self._running:
            task.cancel()

    async def _complete_cancellation(self, run: str) -> None:
        """A client of release 0.2.0 adds no row to the index, and does not see the steps that requests began."""
        with contextlib.suppress(BusError):
            if (await self._bus.table.get(cancelled_key(run))).revision:
                return
            tree = await self._bus.log.tree(run, Catalog())
            for step in tree.calls.values():
                if step.agent in self._agents and not (step.end or step.is_undoing):
                    await stop_step(self._bus, step, Order(by=step.agent, reason="the run was cancelled"))

    def _check_all(self) -> None:
        for task, (step, _) in self._running.items():
            self._checks.add(check := asyncio.create_task(self._check(task, step)))
            check.add_done_callback(self._checks.discard)

    async def _check(self, task: asyncio.Task[object], step: Step) -> None:
        with contextlib.suppress(BusError):
            if await is_stopped(self._bus, step) and task in self._running:
                task.cancel()
            elif step.is_finishing and await self._bus.log.is_cancelled(step.run) and task in self._running:
                self._give_time_to_finish(task)


async def is_stopped(bus: Bus, step: Step) -> bool:
    """Ask the log whether a step has been stopped, by itself or by the cancellation of its run."""
    if await bus.log.addresses(step.pattern._replace(kind=STOP)):
        return True
    return not (step.is_undoing or step.is_finishing) and await bus.log.is_cancelled(step.run)
