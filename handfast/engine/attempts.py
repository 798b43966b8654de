"""One attempt at a step: it takes a slot, passes the breaker and the rate limit, and then does the step's work."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import uuid
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from cachetools import TTLCache

from handfast.agents.agent import Agent
from handfast.bus.blobs import BEFORE_A_FETCH
from handfast.bus.client import Bus
from handfast.contracts.contract import DEFAULT_CRASH_TRIES
from handfast.contracts.errors import AgentError, Failure, HopLimit, InvalidOutput, WorkerCrashed
from handfast.contracts.exceptions import BusError, InvalidEvent
from handfast.core.entries import Fact, Released, Started
from handfast.core.facts import NOTE
from handfast.core.step import Step
from handfast.engine.admission import Admission, Denied
from handfast.engine.journal import Overtaken, Result, append, keep_attachments, with_blobs
from handfast.engine.memory import BytesInHand
from handfast.engine.overruns import Overruns
from handfast.engine.slots import Isolation, Limit, Slot
from handfast.engine.stops import TIME_TO_FINISH, RunCancelled, Stops
from handfast.telemetry import metrics
from handfast.threads import UNFINISHED

Work = Callable[[Step, Slot], Awaitable[Result | Failure | None]]
"""Runs a handler, or advances a flow. A flow returns None while it waits for its calls."""

_CRASHES_OF_A_SUSPECT = 2
_TIME_TO_LET_GO = 0.8
_WHILE_A_THREAD_RUNS = 1.0


class Attempts:
    """The attempts of one agent in one replica."""

    def __init__(
        self, agent: Agent[..., Any], log_name: str, bus: Bus, stops: Stops, isolation: Isolation, overruns: Overruns
    ) -> None:
        self._agent, self._bus, self._stops, self._isolation = agent, bus, stops, isolation
        self._overruns, self._memory = overruns, BytesInHand(bus.settings.max_bytes_in_hand)
        contract = agent.contract
        self._admission = Admission(contract, log_name, bus) if contract.breaker or contract.rate_limit else None
        self._most, self._concurrency = agent.concurrency, asyncio.Semaphore(agent.concurrency)
        self._slots: set[Slot] = set()
        self._run_sizes: TTLCache[str, asyncio.Task[int]] = TTLCache(1000, 0.2)
        self._counts_every_crash = any(error.code == WorkerCrashed.__error_code__ for error in contract.errors)
        self._has_undo = contract.has_undo
        # A thread cannot be cancelled, and a timeout is a limit already.
        self._time_to_finish = TIME_TO_FINISH if agent.is_async and not agent.timeout else math.inf

    @property
    def under_way(self) -> int:
        return sum(not slot.is_away for slot in self._slots)

    def would_start_at_once(self, attempts: int) -> bool:
        """Return whether so many more attempts could start without waiting for anything."""
        if self._admission or self._isolation.shared.locked():
            return False
        return len(self._slots) + attempts <= self._most or self.under_way + attempts <= self._most

    def notes_its_start(self, step: Step, again: bool) -> bool:
        """A note that no fact follows is the evidence of a crash. It costs a write, so most attempts have none."""
        return self._may_finish(step) or self._may_have_crashed(step, again)

    def _may_have_crashed(self, step: Step, again: bool) -> bool:
        return again or self._counts_every_crash or bool(step.journal and step.crashes)

    def _may_finish(self, step: Step) -> bool:
        """Return whether an undo needs the result of an attempt, so that a cancellation must not cut it off."""
        return (self._has_undo or (step.call is not None and step.call.may_finish)) and not step.is_undoing

    async def make(
        self, step: Step, work: Work, *, again: bool, is_move: bool = False
    ) -> Result | Failure | Denied | None:
        """With `again`, the prompt was delivered before, so this step may be what killed the last replica.

        A flow's move only computes and writes, so it does not count against the agent's concurrency.
        """
        if not (is_move or step.is_fresh) and await self._overruns.holds_up(step):
            return Denied(_WHILE_A_THREAD_RUNS, is_alone=True)
        crashes = step.crashes if step.journal else 0
        may_finish = not is_move and self._may_finish(step)
        self._stops.watch(task := asyncio.current_task(), step, self._time_to_finish if may_finish else 0)
        own: list[Limit] = [] if is_move else [self._concurrency]
        is_suspect = crashes >= _CRASHES_OF_A_SUSPECT
        limits = self._limits_of_a_suspect(crashes, own) if is_suspect else [*own, self._isolation.shared]
        self._slots.add(slot := Slot(task, limits))
        UNFINISHED.set(slot.unfinished)
        make_room = functools.partial(self._memory.make_room, step, slot)
        BEFORE_A_FETCH.set(weakref.ref(make_room))
        try:
            await slot.take()
            if self._admission and (denied := await self._admission.enter(step.token)):
                return denied
            try:
                if may_finish or self._may_have_crashed(step, again):
                    await append(
                        self._bus, step, step.draft(NOTE, Started(nonce=uuid.uuid4().hex, may_finish=may_finish))
                    )
                ending = await self._run(step, work, slot)
                if slot.unfinished:
                    await self._overruns.take_over(self._agent, step, slot, self._concurrency)
            except (asyncio.CancelledError, RunCancelled):
                await self._let_go(step, slot)
                raise
            return ending
        finally:
            slot.close()
            if slot.bytes_in_hand:
                self._memory.give_back(step, slot)
            self._slots.discard(slot)
            self._stops.unwatch(task)

    def _limits_of_a_suspect(self, crashes: int, own: list[Limit]) -> list[Limit]:
        isolation, is_last_try = self._isolation, crashes >= DEFAULT_CRASH_TRIES - 1
        return [isolation.suspects, *own, isolation.exclusive if is_last_try else isolation.shared]

    async def _run(self, step: Step, work: Work, slot: Slot) -> Result | Failure | None:
        # Whoever undoes the run waits only for the attempts that it sees, so such a one asks the log itself.
        if await (self._bus.log.is_cancelled(step.run) if step.is_finishing else self._stops.is_cancelled(step)):
            await self._release(step, is_unused=True)
            raise RunCancelled
        connection = self._bus.connection
        epoch, began = connection.epoch, slot.clock()
        try:
            ending = await work(step, slot)
            if isinstance(ending, Result):
                self._check_sizes(ending)
            if ending and (documents := with_blobs(ending)):
                await keep_attachments(self._bus.log, step, documents)
        except AgentError as error:
            ending = Failure.of(error)
        if ending is None:
            await self._release(step)
            return None
        code = ending.code if isinstance(ending, Failure) else None
        if metrics.instruments and not (step.call and step.call.flow):
            metrics.instruments.attempt(self._agent.name, slot.clock() - began, code)
        if self._admission and code and (epoch != connection.epoch or not connection.client.is_connected):
            await self._admission.withdraw(step.token)  # The outage may be to blame.
        elif self._admission:
            await self._admission.leave(step.token, code)
        return ending

    def _check_sizes(self, result: Result) -> None:
        try:
            for _, data in filter(None, [result.output, *result.emitted]):
                self._bus.log.check_size(len(data))
        except InvalidEvent as error:
            raise InvalidOutput(str(error)) from None

    async def _release(self, step: Step, *, is_unused: bool = False) -> None:
        if step.journal and isinstance(step.journal[-1].entry, Started):
            await append(self._bus, step, step.draft(NOTE, Released(is_unused=is_unused)))

    async def _let_go(self, step: Step, slot: Slot) -> None:
        """The service is stopping or the step was stopped, and neither is the agent's fault."""
        if slot.unfinished:  # However slow the server is, no other replica may get the step before this is noted.
            await self._overruns.take_over(self._agent, step, slot, self._concurrency)
        with contextlib.suppress(TimeoutError, BusError):
            async with asyncio.timeout(_TIME_TO_LET_GO):
                with contextlib.suppress(Overtaken):
                    await self._release(step)
                if self._admission:
                    await self._admission.withdraw(step.token)

    async def refuse_a_runaway(self, cause: Fact) -> None:
        """Raises HopLimit if agents keep triggering or calling each other."""
        hops, settings, run = cause.hops, self._bus.settings, cause.address.run
        advice = "Look for agents that trigger each other, or raise"
        if hops >= settings.max_hops:
            raise HopLimit(f"{hops} steps in a row led to this one. {advice} HANDFAST_MAX_HOPS.")
        # A loop that branches doubles with each hop, and would fill the store long before the hop limit.
        if cause.repeats_an_ancestor:
            if (counting := self._run_sizes.get(run)) is None:
                counting = self._run_sizes[run] = asyncio.create_task(self._bus.log.count(run))
            if (size := await asyncio.shield(counting)) > settings.max_loop_facts:
                raise HopLimit(f"this run loops, and has {size:,} facts. {advice} HANDFAST_MAX_LOOP_FACTS.")
