"""What the registry's records add up to: who owes a step for which event, and what can lead to what. No I/O."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.exceptions import NotFound, suggestion
from handfast.core.entries import Fact
from handfast.core.lineage import Lineages
from handfast.core.records import Deployed, Published, Record, Retirement
from handfast.core.snapshot import Party, Snapshot, parties_in, readers_in

NEXT = 2**63
"""As a log sequence: whatever event comes next."""


class Subscription(NamedTuple):
    """An agent owes a step for each event of this type from log sequence `since` up to and including `until`."""

    type: str
    since: int
    until: int | None = None


@dataclass
class Registered:
    contract: Contract
    """The current one."""
    first_seq: int
    """No fact before this log sequence is addressed to it."""
    history: dict[str, Contract] = field(default_factory=dict)
    """Every contract that it has had, by digest, oldest first."""
    subscriptions: list[Subscription] = field(default_factory=list)
    retired: bool = False
    is_released: bool = False
    """It is retired, and has no consumers."""
    released_subscriptions: int = 0
    """How many of its subscriptions had ended, with nothing owed, when its consumers were last removed."""
    format_2_since: int | None = None
    """The log sequence from which all its replicas read format 2. With None, a replica may speak only format 1."""

    @property
    def reads_format_2(self) -> bool:
        return self.format_2_since is not None

    def subscribed_since(self, event_type: str) -> int | None:
        """Return where the first subscription to a type begins, among those for which a step may still be owed."""
        return next(
            (one.since for one in self.subscriptions[self.released_subscriptions :] if one.type == event_type), None
        )

    def subscriptions_to(self, event_type: str) -> list[Subscription]:
        return [subscription for subscription in self.subscriptions if subscription.type == event_type]

    def owes(self, event_type: str, seq: int) -> bool:
        for known_type, since, until in self.subscriptions:
            if known_type == event_type and since <= seq and (until is None or seq <= until):
                return True
        return False

    def end_subscriptions(self, until: int, keep: str | None = None) -> None:
        self.subscriptions = [
            old._replace(until=until) if old.until is None and old.type != keep else old for old in self.subscriptions
        ]


class Catalog:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.agents: dict[str, Registered] = {}
        self.publishers: dict[tuple[str, str], Party] = {}
        """What is published from outside any agent, by publisher and event type."""
        self.history: dict[tuple[str, str, str], Party] = {}
        """Every model that was ever registered, oldest first, by name, role and digest."""
        self._written_until: dict[tuple[str, str], int] = {}
        self._sources: dict[str, str] = {}
        self._subscribers: defaultdict[str, dict[str, Registered]] = defaultdict(dict)
        self._produces: defaultdict[tuple[str, str], frozenset[str]] = defaultdict(frozenset)
        self._writes: defaultdict[str, frozenset[str]] = defaultdict(frozenset)
        self._reach: dict[tuple[frozenset[str], str | None, int], frozenset[str]] = {}
        self._certain: dict[tuple[str, str], bool] = {}
        self._changes: list[int] = []
        self.revision = 0
        """Goes up with each record, so that whoever has derived something from the catalog can tell."""
        for record in records:
            self.apply(record)

    def apply(self, record: Record) -> None:
        self.revision += 1
        self._reach.clear()
        self._certain.clear()
        bisect.insort(self._changes, record.at)
        vars(self).pop("lineages", None)
        match record:
            case Deployed():
                self._sources |= dict.fromkeys(record.service, "+".join(sorted(record.service))[:200])
                for contract in record.contracts:
                    self._deploy(contract, record)
            case Retirement():
                self._end_writing(record.agent, record.at)
                self.publishers = {key: party for key, party in self.publishers.items() if key[0] != record.agent}
                if agent := self.agents.get(record.agent):
                    agent.retired = True
                    agent.end_subscriptions(record.at)
                    if record.released:
                        agent.is_released, agent.first_seq = True, record.at + 1
                        agent.released_subscriptions = len(agent.subscriptions)
            case Published():
                party = Party(name=record.publisher, owner=None, spec=record.event)
                if replaced := self.publishers.get((party.name, party.spec.name)):
                    self._written_until[party.name, replaced.spec.digest] = record.at
                self.publishers[party.name, party.spec.name] = party
                self._remember([party], record)

    def _remember(self, parties: Iterable[Party], record: Record) -> None:
        for party in parties if record.time else ():  # A record with no time is the gate's, which needs no history.
            self._written_until.pop((party.name, party.spec.digest), None)
            self.history.setdefault(
                (party.name, party.role, party.spec.digest), party.model_copy(update={"since": record.time})
            )

    def _end_writing(self, name: str, at: int) -> None:
        specs = [party.spec for (publisher, _), party in self.publishers.items() if publisher == name]
        for spec in (*specs, *(self.agents[name].contract.writes if name in self.agents else ())):
            self._written_until[name, spec.digest] = at

    def _deploy(self, contract: Contract, record: Deployed) -> None:
        event_type = contract.input.name
        self._end_writing(contract.name, record.at)
        returned = (Party(name=contract.name, owner=contract.owner, spec=spec) for spec in contract.writes)
        converted = (
            party.model_copy(update={"spec": spec}) for party in readers_in(contract) for spec in party.spec.converts
        )
        self._remember([*returned, *converted, *readers_in(contract)], record)
        agent = self.agents.setdefault(contract.name, Registered(contract, record.at + 1))
        agent.contract, agent.retired, agent.is_released = contract, False, False
        if contract.name not in record.reads_format_2:
            agent.format_2_since = None
        elif agent.format_2_since is None:
            agent.format_2_since = record.at + 1 if agent.history else 0
        agent.history.setdefault(contract.digest, contract)
        # An older replica may still be running, so a step can produce what any of the agent's contracts could.
        self._produces[contract.name, event_type] |= {spec.name for spec in contract.writes}
        self._writes[contract.name] |= {spec.name for spec in contract.writes}
        agent.end_subscriptions(record.at, keep=event_type if contract.subscribes else None)
        earlier = agent.subscriptions_to(event_type)
        if contract.subscribes and all(subscription.until is not None for subscription in earlier):
            agent.subscriptions.append(
                Subscription(event_type, 1 if record.backfill and not earlier else record.at + 1)
            )
            self._subscribers[event_type][contract.name] = agent

    def agent(self, name: str) -> Registered:
        if name not in self.agents:
            hint = suggestion(name, self.agents) or " `handfast agents` lists them."
            raise NotFound(f"no agent is registered as {name!r}.{hint}")
        return self.agents[name]

    def contract(self, name: str) -> Contract | None:
        """Return an agent's current contract, unless it is unknown or retired."""
        return agent.contract if (agent := self.agents.get(name)) and not agent.retired else None

    def reads_format_2(self, name: str) -> bool:
        return name in self.agents and self.agents[name].reads_format_2

    def owing(self, event_type: str, seq: int) -> list[str]:
        """The agents that owe a step for the event of this type at this log sequence."""
        return [name for name, agent in self._subscribers.get(event_type, {}).items() if agent.owes(event_type, seq)]

    def subscribed(self, event_type: str) -> list[str]:
        """The agents that will owe a step for the next event of this type."""
        return self.owing(event_type, NEXT)

    def produces(self, agent: str, input_type: str) -> frozenset[str]:
        return self._produces.get((agent, input_type), frozenset())

    def writes(self, agent: str) -> frozenset[str]:
        """The types that the agent may produce, from any input."""
        return self._writes.get(agent, frozenset())

    def reach(self, types: frozenset[str], barrier: str | None = None, at: int = NEXT) -> frozenset[str]:
        """These types and all that can follow from them, without going through events of the type `barrier`.

        `at` is the log sequence whose subscriptions count.
        """
        key = (types, barrier, bisect.bisect_left(self._changes, at))
        if key not in self._reach:
            found = {name for name in types if name != barrier}
            todo = list(found)
            while todo:
                cause = todo.pop()
                for agent in self.owing(cause, at):
                    new = self.produces(agent, cause) - found - {barrier}
                    found |= new
                    todo += new
            self._reach[key] = frozenset(found)
        return self._reach[key]

    def comes_unless_a_step_fails(self, wanted: str, first: str) -> bool:
        """Return whether every success of a step that can lead from one type to another keeps the way open."""
        if (wanted, first) not in self._certain:
            steps = [(agent, cause) for cause in self.reach(frozenset([first])) for agent in self.subscribed(cause)]
            self._certain[wanted, first] = all(
                not any(contract.may_return_none for contract in self.agents[agent].history.values())
                and all(wanted in self.reach(frozenset([name])) for name in self.produces(agent, cause))
                for agent, cause in steps
                if wanted in self.reach(self.produces(agent, cause))
            )
        return self._certain[wanted, first]

    def on_the_way(self, trigger: str, inputs: frozenset[str]) -> frozenset[str]:
        """The types that any step between a trigger and these inputs may produce, as far back as the registry goes."""
        causes_of, effects_of = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        for (_, cause), effects in self._produces.items():
            effects_of[cause] |= effects
            for effect in effects - {trigger}:
                causes_of[effect].add(cause)
        after, before = _closure({trigger}, effects_of), _closure(set(inputs), causes_of)
        steps = (effects for (_, cause), effects in self._produces.items() if cause in after)
        return frozenset(name for effects in steps if effects & before - {trigger} for name in effects)

    def current(self) -> dict[str, Contract]:
        return {name: agent.contract for name, agent in self.agents.items() if not agent.retired}

    def readers(self, event_type: str) -> list[tuple[Contract, EventSpec]]:
        contracts = self.current().values()
        return [(contract, spec) for contract in contracts for spec in contract.reads if spec.name == event_type]

    @cached_property
    def lineages(self) -> Lineages:
        return Lineages(self.history.values(), [*self.publishers.values(), *parties_in(self.current().values())])

    def snapshot(self) -> Snapshot:
        current = self.current()
        return Snapshot(
            whole_mesh=True,
            agents=tuple(current[name] for name in sorted(current)),
            publishers=tuple(self.publishers[key] for key in sorted(self.publishers)),
            history=tuple(party for party in self.history.values() if party.role == "writes" or party.spec.changes),
            sources={name: self._sources.get(name, name) for name in sorted(current)},
        )

    def writer_of(self, fact: Fact) -> Party | None:
        """The model that an event was written with. JSON from outside has none."""
        author, output = self.agents.get(fact.address.agent), fact.output
        if author and (contract := author.history.get(output.contract)):
            specs = (spec for spec in contract.writes if spec.name == output.type)
            return next((Party(name=contract.name, owner=contract.owner, spec=spec) for spec in specs), None)
        publisher, _, digest = output.publisher.partition("/")
        return self.history.get((publisher, "writes", digest))

    def writers_since(self, event_type: str, seq: int) -> list[Party]:
        writers = (party for party in self.lineages[event_type].history if party.role == "writes")
        return [party for party in writers if self._written_until.get((party.name, party.spec.digest), NEXT) >= seq]


def _closure(start: set[str], edges: dict[str, set[str]]) -> set[str]:
    found, todo = set(start), list(start)
    while todo:
        new = edges.get(todo.pop(), set()) - found
        found |= new
        todo += new
    return found
