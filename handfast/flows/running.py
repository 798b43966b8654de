"""A flow's turns, and its nodes'. Both are an agent's, with two more kinds of wait."""

from __future__ import annotations

import json
import math
from typing import Any

from handfast.agents.agent import Agent
from handfast.agents.context import Context
from handfast.bus.client import Bus
from handfast.bus.log import Log
from handfast.contracts.contract import Contract
from handfast.contracts.errors import AgentError, Failure, Timeout
from handfast.contracts.events import Event, encode, type_of
from handfast.core.facts import NOTE, OUT, PARKED, REPLY, STOP, TO, Address, Fact, StepToken, draft, matching
from handfast.core.journal import CALL, DUE, EVENT, NODES, RESUME, SLEEP, Order, Suspended, Turn, answer
from handfast.engine.admission import Denied
from handfast.engine.invoke import Result
from handfast.engine.runner import Runner
from handfast.engine.stopping import stop_step
from handfast.flows.nodes.wait import WaitNode
from handfast.flows.versions import VALUES, Version, agent_for, lookup_in, model_of
from handfast.flows.walking import Walk
from handfast.llm.clients import Clients
from handfast.registry.store import Registry


def flow_agent(contract: Contract) -> Agent[..., Any]:
    version = Version(contract)

    async def walk(event: Event, ctx: Context) -> Event:
        return await Walk(version, event, ctx).run()

    return agent_for(contract, walk, version.document.concurrency)


class FlowRunner(Runner):
    """Hands each turn to a runner for its own version and node. Any replica can run any version in the registry."""

    def __init__(self, agent: Agent[..., Any], bus: Bus, registry: Registry, clients: Clients) -> None:
        super().__init__(agent, bus, registry, clients)
        self._clients = clients
        self._versions: dict[str, Version] = {}
        self._runners: dict[tuple[str, str], Runner] = {}

    @property
    def at_work(self) -> int:
        return sum(runner.at_work for runner in self._runners.values())

    async def take(self, turn: Turn, *, again: bool) -> Denied | None:
        node = turn.call.attributes.get("node", "") if turn.call else ""
        digest = turn.call.attributes["flow"] if turn.call and node else await self._pinned(turn)
        if (digest, node) not in self._runners:
            contract = (await self.registry.refresh()).agents[self.agent.name].history[digest]
            version = self._versions.setdefault(digest, self._versions.get(digest) or Version(contract))
            agent = version.node_agent(node) if node else flow_agent(contract)
            runner = (NodeRunner if node else WalkRunner)(agent, self.bus, self.registry, self._clients, self.stops)
            runner.version, runner.node = version, node
            self._runners.setdefault((digest, node), runner)
        return await self._runners[digest, node].take(turn, again=again)

    async def _pinned(self, turn: Turn) -> str:
        """A run keeps the version that it began with."""
        current = (await self.registry.current()).agents[self.agent.name].contract
        chosen = current if current.flow and current.input.name == turn.cause.address.label else self.contract
        address = Address(turn.run, NOTE, turn.agent, f"{turn.identity}-oversion", "_version")
        attributes = turn.cause.heritage() | {"flow": chosen.digest, "forstep": StepToken.parse(turn.step).id}
        return (await self.log.append(draft(address, b"null", attributes))).fact.attributes["flow"]


class _VersionRunner(Runner):
    version: Version
    node: str

    async def resume(self, wait: Fact) -> None:
        await self.log.append(answer(wait, TO, RESUME), wait.seq)


class WalkRunner(_VersionRunner):
    async def attempt(self, turn: Turn, again: bool) -> Fact | Denied:
        wait = turn.answered
        if not (wait and wait.address.verb == NODES and turn.prompt and turn.prompt.address.verb == DUE):
            try:
                return await super().attempt(turn, again)
            except Suspended as pause:
                due = {"due": f"{pause.deadline:.3f}"} if pause.deadline < math.inf else {}
                return turn.draft(PARKED, f"_{NODES}-{len(turn.journal)}", json.dumps(pause.steps).encode(), **due)
        for step in json.loads(await self.log.data(wait)):
            for call in (await self.log.read(matching(turn.run, agent=turn.agent, step=step))).facts[:1]:
                await stop_with_its_calls(self.bus, call, Order(by=turn.agent, reason="the flow ran out of time"))
        return await self.failed(turn, Failure.of(Timeout("the flow ran past its timeout")), attempted=True)

    async def follow_up(self, turn: Turn, taken: Fact) -> None:
        await super().follow_up(turn, taken)
        if taken.address.kind in (OUT, REPLY):
            for theirs in turn.awaited:
                await stop_with_its_calls(
                    self.bus, theirs.journal[0], Order(by=turn.agent, reason="the flow has ended")
                )
        if taken.address.verb == NODES:  # A node that ended before this wait was stored could not answer it.
            for step in json.loads(await self.log.data(taken)):
                journal = await self.log.addresses(matching(turn.run, agent=turn.agent, step=step))
                if any(address.kind in (REPLY, STOP) for address in journal):
                    return await self.resume(taken)
        return None


async def stop_with_its_calls(bus: Bus, call: Fact, order: Order) -> None:
    if call.address.verb == CALL and (cause := await bus.log.cause_of(call)):
        await stop_step(bus, Turn(call.address.agent, cause, call.address.step), order)
        for other in (await bus.log.read(matching(call.address.run, TO, label=f"_{CALL}-0"))).facts:
            if other.attributes.get("caller") == call.address.step:
                await stop_with_its_calls(bus, other, order)


class NodeRunner(_VersionRunner):
    async def attempt(self, turn: Turn, again: bool) -> Fact | Denied:
        node = self.version.step_of(self.node)
        if not isinstance(node, WaitNode):
            return await super().attempt(turn, again)
        try:
            return await (self._await_event(turn, node) if node.params.event else self._sleep(turn, node))
        except AgentError as error:
            return await self.failed(turn, Failure.of(error), attempted=True)

    async def _sleep(self, turn: Turn, node: WaitNode) -> Fact:
        lookup, now = lookup_in(await self.reader.event(turn.cause, model_of(VALUES))), self.log.stream.now()
        if turn.answered and turn.answered.address.verb == SLEEP:
            if "timesout" in turn.answered.attributes:
                raise Timeout("the wait is longer than its timeout")
            return await self._finish(turn, Result((self.contract.outputs[0].type, b"{}"), []))
        if (due := node.due(lookup, turn.journal[0].at)) > now + (node.timeout or math.inf):
            return turn.wait(SLEEP, None, now + (node.timeout or 0), now, timesout="1")
        return turn.wait(SLEEP, None, due, now)

    async def _await_event(self, turn: Turn, node: WaitNode) -> Fact:
        if fact := await _awaited_event(self.log, turn.journal[0], node.params.event or ""):
            event = await self.reader.event(fact, model := model_of(self.contract.outputs[0]))
            return await self._finish(turn, Result((type_of(model), encode(event)), []))
        if turn.answered and turn.answered.address.verb == EVENT:
            raise Timeout(f"no {node.params.event} came in time")
        now, visit = self.log.stream.now(), turn.journal[0].attributes["visit"]
        due = now + node.timeout if node.timeout else None
        return turn.wait(EVENT, None, due, -math.inf, event=node.params.event or "", visit=visit)

    async def follow_up(self, turn: Turn, taken: Fact) -> None:
        await super().follow_up(turn, taken)
        if taken.address.verb == EVENT and await _awaited_event(self.log, taken, taken.attributes["event"]):
            await self.resume(taken)
        if taken.address.kind == REPLY and turn.call:
            parked = await self.log.addresses(matching(turn.run, PARKED, turn.agent))
            mine = [
                one
                for one in parked
                if one.verb == NODES and StepToken.parse(one.step).id == turn.call.attributes["caller"]
            ]
            latest = max(mine, key=lambda one: (StepToken.parse(one.step).generation, one.position), default=None)
            if latest and (wait := await self.log.get(latest)):
                await self.resume(wait)


async def _awaited_event(log: Log, fact: Fact, event_type: str) -> Fact | None:
    """A node's first visit takes the run's first event of the type, even one that came early, and so on."""
    events = (await log.read(matching(fact.address.run, OUT, label=event_type))).facts
    events = [event for event in events if not event.is_foreign]
    return next(iter(events[fact.number("visit") - 1 :]), None)


async def wake_for(log: Log, agent: str, event: Fact) -> None:
    """Resume the nodes that were waiting for an event."""
    for address in await log.addresses(matching(event.address.run, PARKED, agent)):
        wait = await log.get(address) if address.verb == EVENT else None
        if (
            wait
            and wait.attributes.get("event") == event.address.label
            and await _awaited_event(log, wait, event.address.label)
        ):
            await log.append(answer(wait, TO, RESUME), wait.seq)
