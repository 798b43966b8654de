"""One attempt at a step: a slot, the breaker and the rate limit, the inputs, and then the handler."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakKeyDictionary

from cachetools import TTLCache

from handfast.agents.agent import Agent
from handfast.bus.client import Bus
from handfast.contracts.errors import AgentError, Failure, HopLimit, WorkerCrashed
from handfast.contracts.exceptions import BusError
from handfast.core.facts import ASK, NOTE, Fact
from handfast.core.journal import RELEASED, STARTED, Turn
from handfast.engine.admission import Admission, Denied
from handfast.engine.invoke import Result, invoke
from handfast.engine.outcomes import within_limit, write
from handfast.engine.seat import Seat
from handfast.engine.step_host import StepHost
from handfast.engine.stopping import Stops
from handfast.llm.clients import Clients
from handfast.registry.reader import Reader
from handfast.telemetry import metrics

_CRASHES_BEFORE_RUNNING_APART = 2
_TIME_TO_LET_GO = 0.8
_HOPS_OF_A_NODES_CALL = 6
"""A flow passes an event on to its agent with its type unchanged, which is not yet a loop."""

# One for each service, not each agent: a crash takes all the agents in its process with it.
_SUSPECTS: WeakKeyDictionary[Bus, asyncio.Lock] = WeakKeyDictionary()

Arguments = Callable[[Turn], Awaitable[dict[str, Any]]]


class Overtaken(Exception):
    """Another replica has added to the step's journal."""


class Attempts:
    def __init__(
        self, agent: Agent[..., Any], bus: Bus, reader: Reader, stops: Stops, clients: Clients, arguments: Arguments
    ) -> None:
        self._agent, self._bus, self._reader, self._stops, self._arguments = agent, bus, reader, stops, arguments
        self._clients, self._seats = clients, set[Seat]()
        self._admission = Admission(agent.contract, bus)
        self._slots = asyncio.Semaphore(agent.concurrency)
        self._suspects = _SUSPECTS.setdefault(bus, asyncio.Lock())
        self._run_sizes: TTLCache[str, asyncio.Task[int]] = TTLCache(1000, 0.2)
        self._counts_every_crash = any(error.code == WorkerCrashed.__error_code__ for error in agent.contract.errors)

    async def make(self, turn: Turn, *, again: bool) -> Result | Failure | Denied:
        """`again`: the prompt was delivered before, so this step may be what killed its last replica."""
        crashes = sum(fact.attributes.get("code") == WorkerCrashed.__error_code__ for fact in turn.journal)
        # Steps that only shared a process with a fatal one are cleared by not running beside it again.
        seat = Seat([self._suspects, self._slots] if crashes >= _CRASHES_BEFORE_RUNNING_APART else [self._slots])
        # A flow only waits for its nodes, so it is never what killed a replica.
        noted = not self._agent.contract.flow and (again or crashes > 0 or self._counts_every_crash)
        self._seats.add(seat)
        try:
            with self._stops.running(turn):
                async with seat:
                    return await self._seated(turn, seat, noted=noted)
        finally:
            self._seats.discard(seat)

    @property
    def at_work(self) -> int:
        return sum(not seat.is_away for seat in self._seats)

    async def _seated(self, turn: Turn, seat: Seat, *, noted: bool) -> Result | Failure | Denied:
        if denied := await self._admission.enter(turn.step):
            return denied
        try:
            return await self._admitted(turn, seat, noted=noted)
        except asyncio.CancelledError:
            await self._let_go(turn)
            raise

    async def _admitted(self, turn: Turn, seat: Seat, *, noted: bool) -> Result | Failure:
        # A note that no later fact follows is the evidence of a crash. It costs a write, so most steps have none.
        if noted and not (await write(self._bus, turn, turn.entry(NOTE, STARTED, nonce=uuid.uuid4().hex))).ours:
            raise Overtaken
        connection = self._bus.connection
        epoch, began = connection.epoch, seat.clock()
        try:
            await self._refuse_a_runaway(turn.cause)
            arguments = await self._arguments(turn)
            host = StepHost(self._bus, self._reader, self._clients, turn, seat)
            ending = await invoke(self._agent, arguments, await host.context(self._agent))
        except AgentError as error:
            ending = Failure.of(error)
        if isinstance(ending, Result):
            ending = within_limit(self._bus.log, ending)
        code = ending.code if isinstance(ending, Failure) else None
        if metrics.instruments and not (turn.call and "node" in turn.call.attributes):
            metrics.instruments.attempt(turn.agent, seat.clock() - began, code)
        if code and (epoch != connection.epoch or not connection.client.is_connected):
            await self._admission.withdraw(turn.step)  # The outage may be to blame.
        else:
            await self._admission.leave(turn.step, code)
        return ending

    async def _let_go(self, turn: Turn) -> None:
        """The service is stopping or the step was cancelled, and neither is the agent's fault."""
        with contextlib.suppress(TimeoutError, BusError):
            async with asyncio.timeout(_TIME_TO_LET_GO):
                if turn.journal and turn.journal[-1].address.verb == STARTED:
                    await write(self._bus, turn, turn.entry(NOTE, RELEASED))
                await self._admission.withdraw(turn.step)

    async def _refuse_a_runaway(self, cause: Fact) -> None:
        hops, settings, run = cause.number("hops"), self._bus.settings, cause.address.run
        advice = "Look for agents that trigger each other, or raise"
        if hops >= settings.max_hops:
            raise HopLimit(f"{hops} steps in a row led to this one. {advice} HANDFAST_MAX_HOPS.")
        # A loop that branches doubles with each hop, and would fill the store long before the hop limit.
        if cause.address.label in cause.lineage and not (cause.address.kind == ASK and hops < _HOPS_OF_A_NODES_CALL):
            if (counting := self._run_sizes.get(run)) is None:
                counting = self._run_sizes[run] = asyncio.create_task(self._bus.log.count(run))
            if (size := await asyncio.shield(counting)) > settings.max_loop_facts:
                raise HopLimit(f"this run loops, and has {size:,} facts. {advice} HANDFAST_MAX_LOOP_FACTS.")
