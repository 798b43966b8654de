"""What the registry's records add up to: who owes a step for which event, and what can lead to what. No I/O.

An agent's facts, consumers and idempotency keys are under its log name, which is the name that it was first
registered with. Renaming the agent or handing it over gives that same agent a new contract, so its old and new replicas
share one queue. The engine speaks in log names, and people, contracts and the gate in names.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.events import EventType
from handfast.contracts.exceptions import NotFound, suggestion
from handfast.contracts.schedule import Schedule
from handfast.core.entries import Fact, Outcome
from handfast.core.lineage import Lineage, Lineages
from handfast.core.records import Deployed, Published, Record, Retirement
from handfast.core.snapshot import Party, Snapshot, parties_in, readers_in

NEXT = 2**63
"""As a log sequence: whatever event comes next."""


class Subscription(NamedTuple):
    """An agent owes a step for each event of this type from log sequence `since` up to and including `until`."""

    type: str
    since: int
    until: int | None = None


class Deploy(NamedTuple):
    contract: Contract
    at: int
    """The contract became current after this log sequence."""
    revision: int


@dataclass(eq=False)
class Registered:
    log_name: str
    contract: Contract
    """The current one."""
    first_seq: int
    """No fact before this log sequence is addressed to it."""
    history: dict[str, Contract] = field(default_factory=dict)
    """Every contract that it has had, by digest, oldest first."""
    subscriptions: list[Subscription] = field(default_factory=list)
    retired: bool = False
    retired_in: int = 0
    """If it is retired, this is the revision of the catalog that retired it."""
    is_released: bool = False
    """It is retired, and has no consumers."""
    released_subscriptions: int = 0
    """How many of its subscriptions had ended, with nothing owed, when its consumers were last removed."""
    format_2_since: int | None = None
    """The log sequence from which all its replicas read format 2. With None, a replica may speak only format 1."""
    deploys: list[Deploy] = field(default_factory=list)
    """This has each time that a contract has become current. A name that is used afresh starts a new list."""
    schedule_since: int = 0
    """The revision of the catalog that last began, ended or changed the times of its schedule. With 0, none has."""
    ever_external: frozenset[str] = frozenset()
    """The types that any of its contracts has expected from a publisher."""

    @property
    def schedule(self) -> Schedule | None:
        return None if self.retired else self.contract.any_schedule

    def external_since(self, seq: int) -> frozenset[str]:
        """Return the types that a join has expected from a publisher at any time since a fact was stored.

        So a deploy that adds one applies to the triggers that are waiting, and one that removes it does not fail them.
        """
        if not self.ever_external:
            return self.ever_external
        contracts = [self.contract_at(seq), *(one.contract for one in self.deploys if one.at >= seq)]
        return frozenset(name for contract in contracts if contract.join for name in contract.join.external)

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

    def resumes_from(self, contract: Contract) -> int | None:
        """If a contract takes over this retired agent, return the sequence from which it owes the missed steps."""
        old = self.contract
        is_a_successor = old.name in contract.formerly and (old.name, old.owner) != (contract.name, contract.owner)
        if not (self.retired and is_a_successor and old.subscribes and old.input.name == contract.input.name):
            return None
        return (self.subscriptions_to(old.input.name)[-1].until or 0) + 1

    def is_a_return_of(self, contract: Contract) -> bool:
        """Return whether a contract is one of the agent's earlier ones, as in a rollback or an old replica's restart.

        So is one with a name that the agent has only taken over, on a mesh that never ran the former agent.
        """
        if any(one.contract.digest == contract.digest for one in self.deploys):
            return True
        is_unseen = contract.name in self.contract.formerly and all(
            one.contract.name != contract.name for one in self.deploys
        )
        return is_unseen and contract.input.name == self.contract.input.name

    def model_since(self, event_type: str) -> int:
        """Return the log sequence after which the agent has read a type with the model that it has now."""

        def models(contract: Contract) -> set[str]:
            return {spec.digest for spec in contract.reads if spec.name == event_type}

        same = itertools.takewhile(
            lambda deploy: models(deploy.contract) == models(self.contract), reversed(self.deploys)
        )
        return min(deploy.at for deploy in same)

    def contract_at(self, seq: int) -> Contract:
        """Return the contract that was current when a fact was stored, or else the first."""
        return next((one for one in reversed(self.deploys) if one.at < seq), self.deploys[0]).contract

    def contract_known_to(self, other: Registered) -> Contract:
        """Return the contract that was current when another agent's current one came, or else the first."""
        since = next(one.revision for one in other.deploys if one.contract.digest == other.contract.digest)
        return next((one for one in reversed(self.deploys) if one.revision <= since), self.deploys[0]).contract

    def end_subscriptions(self, until: int, keep: str | None = None) -> None:
        self.subscriptions = [
            old._replace(until=until) if old.until is None and old.type != keep else old for old in self.subscriptions
        ]


class Catalog:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.agents: dict[str, Registered] = {}
        """Every agent that was ever registered, by log name."""
        self._log_names: dict[str, str] = {}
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
        self._first_affected: list[int] = []
        self.retirements = 0
        """Counts the retirements, after each of which a process stores its uses again."""
        self.revision = 0
        """Goes up with each record, so that whoever has derived something from the catalog can tell."""
        for record in records:
            self.apply(record)

    def apply(self, record: Record) -> None:
        self.revision += 1
        self._reach.clear()
        self._certain.clear()
        bisect.insort(self._changes, record.at)
        self._first_affected.append(NEXT if isinstance(record, Published) else record.at + 1)
        vars(self).pop("lineages", None)
        match record:
            case Deployed():
                self._sources |= dict.fromkeys(record.service, "+".join(sorted(record.service))[:200])
                for log_name, contract in record.by_log_name().items():
                    self._deploy(log_name, contract, record)
                for contract in record.by_log_name().values():
                    self._remember(self._with_their_meanings(contract), record)
            case Retirement():
                self.retirements += 1
                self._end_writing(record.agent, record.at)
                self.publishers = {key: party for key, party in self.publishers.items() if key[0] != record.agent}
                if agent := self.agents.get(record.agent):
                    if agent.schedule:
                        agent.schedule_since = self.revision
                    agent.retired, agent.retired_in = True, agent.retired_in or self.revision
                    agent.end_subscriptions(record.at)
                    if record.released:
                        agent.is_released, agent.first_seq = True, record.at + 1
                        agent.released_subscriptions = len(agent.subscriptions)
            case Published():
                party = Party(name=record.publisher, owner=None, spec=record.event, program=record.program)
                if (replaced := self.publishers.get((party.name, party.spec.name))) and not record.program:
                    self._written_until[party.name, replaced.spec.digest] = record.at
                self.publishers[party.name, party.spec.name] = party
                self._remember([party], record)

    def _remember(self, parties: Iterable[Party], record: Record) -> None:
        for party in parties if record.time else ():  # A record with no time is the gate's, which needs no history.
            self._written_until.pop((party.name, party.spec.digest), None)
            self.history.setdefault(party.key, party.model_copy(update={"since": record.time}))

    def _end_writing(self, name: str, at: int) -> None:
        for (publisher, _), party in self.publishers.items():
            if publisher == name:
                self._written_until[name, party.spec.digest] = at
        if agent := self.agents.get(name):
            self._written_until |= {(agent.contract.name, spec.digest): at for spec in agent.contract.writes}

    def _rename(self, agent: Registered, contract: Contract) -> None:
        """An agent keeps the names that it has had, so that their callers reach it, until it begins afresh."""
        if agent.retired and agent.contract.name not in contract.formerly:
            agent.deploys = []
            self._log_names = {name: known for name, known in self._log_names.items() if known != agent.log_name}
        self._log_names |= dict.fromkeys((agent.log_name, *contract.names), agent.log_name)
        if (old := agent.contract.name) != contract.name:
            parties = (party.renamed({old: contract.name}) for party in self.history.values())
            self.history = {party.key: party for party in parties}
            self._written_until |= {
                (contract.name, digest): at for (name, digest), at in self._written_until.items() if name == old
            }

    def _deploy(self, log_name: str, contract: Contract, record: Deployed) -> None:
        event_type = contract.input.name
        self._end_writing(log_name, record.at)
        agent = self.agents.setdefault(log_name, Registered(log_name, contract, record.at + 1))
        resumes_from = agent.resumes_from(contract)
        old, new = agent.schedule if agent.history else None, contract.any_schedule
        if not (new.has_the_times_of(old) if new else old is None):
            agent.schedule_since = self.revision
        if contract.join:
            agent.ever_external |= contract.join.external
        self._rename(agent, contract)
        returned = (Party(name=contract.name, owner=contract.owner, spec=spec) for spec in contract.writes)
        converted = (
            party.model_copy(update={"spec": spec}) for party in readers_in(contract) for spec in party.spec.converts
        )
        self._remember([*returned, *converted, *readers_in(contract)], record)
        agent.deploys.append(Deploy(contract, record.at, self.revision))
        agent.contract, agent.retired, agent.retired_in, agent.is_released = contract, False, 0, False
        if log_name not in record.reads_format_2:
            agent.format_2_since = None
        elif agent.format_2_since is None:
            agent.format_2_since = record.at + 1 if agent.history else 0
        agent.history.setdefault(contract.digest, contract)
        # An older replica may still be running, so a step can produce what any of the agent's contracts could.
        self._produces[log_name, event_type] |= {spec.name for spec in contract.writes}
        self._writes[log_name] |= {spec.name for spec in contract.writes}
        agent.end_subscriptions(record.at, keep=event_type if contract.subscribes else None)
        earlier = agent.subscriptions_to(event_type)
        if contract.subscribes and all(subscription.until is not None for subscription in earlier):
            since = resumes_from or (1 if record.backfill and not earlier else record.at + 1)
            agent.subscriptions.append(Subscription(event_type, since))
            self._first_affected[-1] = min(self._first_affected[-1], since)
            self._subscribers[event_type][log_name] = agent

    def _with_their_meanings(self, contract: Contract) -> list[Party]:
        """Return an agent's requests and a flow's output, with the changes that are registered for them by now.

        They need declare none themselves, and what they store must go on meaning what it did when they were deployed.
        """
        parties, specs = [], [call.sends for _, call in contract.calls_by_node()]
        for spec in (spec for spec in (*specs, *(contract.writes if contract.flow else ())) if spec.version > 1):
            lineage = Lineage([party for party in self.history.values() if party.spec.name == spec.name], ())
            meant = spec.but(changes=lineage.hops_up_to(spec.version) | spec.changes)
            parties.append(Party(name=contract.name, owner=contract.owner, spec=meant, role="reads", is_a_request=True))
        return parties

    # Names.

    def find(self, name: str) -> Registered | None:
        """Return the agent that has this name, or had it."""
        return self.agents.get(self._log_names.get(name, ""))

    def agent(self, name: str) -> Registered:
        """Do as `find` does, and raise NotFound with the nearest name if there is none."""
        if (agent := self.find(name)) is None:
            hint = suggestion(name, self._log_names) or " `handfast agents` lists them."
            raise NotFound(f"no agent is registered as {name!r:.200}.{hint}")
        return agent

    def contract(self, name: str) -> Contract | None:
        """Return an agent's current contract, unless it is unknown or retired."""
        return agent.contract if (agent := self.find(name)) and not agent.retired else None

    def log_name(self, name: str) -> str:
        return self._log_names.get(name, name)

    def name_of(self, log_name: str, digest: str = "") -> str:
        """Return the name that an agent had in the contract with this digest, or else the one that it has now."""
        return agent.history.get(digest, agent.contract).name if (agent := self.agents.get(log_name)) else log_name

    def names_of(self, agent: Registered) -> list[str]:
        return [name for name, log_name in self._log_names.items() if log_name == agent.log_name]

    def author_of(self, fact: Fact) -> str:
        """Return the name of the agent in whose journal a fact is. An outcome says what its name was at the time."""
        return self.name_of(fact.address.agent, fact.entry.contract if isinstance(fact.entry, Outcome) else "")

    def continued_by(self, contract: Contract) -> Registered | None:
        """Return the registered agent that a contract would become the current one of.

        Of several that are retired, the one that was retired last has done the work since the others.
        """
        named = list(filter(None, map(self.find, contract.names)))
        return max(named, key=lambda agent: (not agent.retired, agent.retired_in), default=None)

    def is_current(self, contract: Contract) -> bool:
        return (current := self.contract(contract.name)) is not None and current.digest == contract.digest

    def log_name_for(self, contract: Contract) -> str:
        return agent.log_name if (agent := self.continued_by(contract)) else contract.name

    # Who does what. Agents are given by their log names.

    def reads_format_2(self, name: str) -> bool:
        return name in self.agents and self.agents[name].reads_format_2

    def first_affected_since(self, revision: int) -> int:
        """Return the first log sequence whose steps the records after this revision may have changed."""
        return min(self._first_affected[revision:], default=NEXT)

    def owing(self, event_type: str, seq: int) -> list[str]:
        """The agents that owe a step for the event of this type at this log sequence."""
        return [name for name, agent in self._subscribers.get(event_type, {}).items() if agent.owes(event_type, seq)]

    def subscribed(self, event_type: str) -> list[str]:
        """The agents that will owe a step for the next event of this type."""
        return self.owing(event_type, NEXT)

    def external(self, join: str, since: int) -> frozenset[str]:
        """The types that a join expects from a publisher, for a trigger that has been waiting since a log sequence."""
        return agent.external_since(since) if (agent := self.agents.get(join)) else frozenset()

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
        """Return the contracts of the agents that are not retired, by name."""
        return {agent.contract.name: agent.contract for agent in self.agents.values() if not agent.retired}

    def readers(self, event_type: str) -> list[tuple[Contract, EventSpec]]:
        contracts = self.current().values()
        return [(contract, spec) for contract in contracts for spec in contract.reads if spec.name == event_type]

    @cached_property
    def lineages(self) -> Lineages:
        return Lineages(self.history.values(), [*self.publishers.values(), *parties_in(self.current().values())])

    def snapshot(self) -> Snapshot:
        """Return what the records say of the mesh. `Registry.snapshot` adds the uses that no record has."""
        current = self.current()
        latest = {(party.name, party.spec.type): party for party in self.history.values() if party.role == "reads"}
        return Snapshot(
            whole_mesh=True,
            agents=tuple(current[name] for name in sorted(current)),
            publishers=tuple(self.publishers[key] for key in sorted(self.publishers)),
            history=tuple(party for party in self.history.values() if _matters(party, latest)),
            sources={name: self._sources.get(self.log_name(name), name) for name in sorted(current)},
            former_names={
                name: one.name for name in sorted(self._log_names) if (one := self.contract(name)) and one.name != name
            },
        )

    def writer_of(self, fact: Fact) -> Party | None:
        """The model that an event was written with. JSON from outside has none."""
        author, output = self.agents.get(fact.address.agent), fact.output
        if author and (contract := author.history.get(output.contract)):
            specs = (spec for spec in contract.writes if spec.name == output.type)
            return next((Party(name=author.contract.name, owner=contract.owner, spec=spec) for spec in specs), None)
        publisher, _, digest = output.publisher.partition("/")
        return self.history.get((publisher, "writes", digest))

    def writers_since(self, event_type: str, seq: int) -> list[Party]:
        writers = (party for party in self.lineages[event_type].history if party.role == "writes")
        return [party for party in writers if self._written_until.get((party.name, party.spec.digest), NEXT) >= seq]


def _matters(party: Party, latest: dict[tuple[str, EventType], Party]) -> bool:
    """Of a reader's past models, the gate needs those that declare changes, and a flow the last of each version."""
    return party.stores_events or bool(party.spec.changes) or latest[party.name, party.spec.type] is party


def _closure(start: set[str], edges: dict[str, set[str]]) -> set[str]:
    found, todo = set(start), list(start)
    while todo:
        new = edges.get(todo.pop(), set()) - found
        found |= new
        todo += new
    return found
