"""This module defines `Snapshot`, the compatibility gate's baseline and the file that `handfast export` writes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import cached_property
from typing import Literal, Self

import pydantic_core
from pydantic import BaseModel

from handfast.contracts.contract import Contract, EventSpec, Stored
from handfast.core.uses import Use

FORMAT = 1


class Party(BaseModel, frozen=True):
    """A party is an agent or a publisher that reads or writes an event type, with the schema that it uses."""

    name: str
    owner: str | None
    """This is the party's team. It is None for a publisher, or if the team is not known."""
    spec: EventSpec
    role: Literal["writes", "reads"] = "writes"
    since: datetime | None = None
    program: str = ""
    """This tells apart the clients that share the default name."""
    use: str = ""
    """If no contract declares the party, this is the id of its use."""
    is_a_request: bool = False
    """The party stores events of this model, though no subscriber may meet them."""
    has_runs: bool = False
    """The party is a flow version that is no longer current, and matters for the sake of its runs."""

    def __str__(self) -> str:
        return f"{self.name} (team {self.owner})" if self.owner else self.name

    @property
    def key(self) -> tuple[str, str, str]:
        """Two parties with the same key are the same declaration."""
        return self.name, "requests" if self.is_a_request else self.role, self.spec.digest

    @property
    def stores_events(self) -> bool:
        return self.role == "writes" or self.is_a_request

    def renamed(self, names: Mapping[str, str]) -> Party:
        """A client may have the same name as an agent, and keeps it."""
        return self.model_copy(update={"name": names[self.name]}) if self.owner and self.name in names else self


def writers_in(contract: Contract) -> Iterator[Party]:
    """Return a party for each event that the agent writes for others to read.

    The return value of an agent that is only called reaches only its caller, so it is left out.
    """
    specs = contract.writes if contract.publishes_outputs else contract.emits
    return (Party(name=contract.name, owner=contract.owner, spec=spec) for spec in specs)


def readers_in(contract: Contract) -> Iterator[Party]:
    return (Party(name=contract.name, owner=contract.owner, spec=spec, role="reads") for spec in contract.reads)


def callers_in(contract: Contract) -> Iterator[Party]:
    """Return a party for each model of the agent's calls. Only the called agent meets them, so none is a writer."""
    for _, call in contract.calls_by_node():
        yield Party(name=contract.name, owner=contract.owner, spec=call.sends, role="reads", is_a_request=True)
        yield from (Party(name=contract.name, owner=contract.owner, spec=spec, role="reads") for spec in call.reads)


def declarations_in(contract: Contract) -> list[Party]:
    """Return a party for every model in a contract, also for an answer that only callers see."""
    written = (Party(name=contract.name, owner=contract.owner, spec=spec) for spec in contract.writes)
    return [*written, *readers_in(contract), *callers_in(contract)]


def party_of(use: Use, spec: EventSpec, role: Literal["writes", "reads"], agent: Contract | None) -> Party:
    """`agent` is the user's contract, unless the user is a client."""
    name, owner = (agent.name, agent.owner) if agent else (use.user, None)
    return Party(name=name, owner=owner, spec=spec, role=role, program=use.program, use=use.id)


def parties_in(contracts: Iterable[Contract]) -> list[Party]:
    return [party for contract in contracts for party in (*writers_in(contract), *readers_in(contract))]


class Snapshot(Stored, frozen=True):
    """A snapshot holds the contracts that are known of a mesh at one time."""

    format: int = FORMAT
    whole_mesh: bool = False
    """This is true if the snapshot came from a registry. Otherwise it may omit some readers and writers."""
    agents: tuple[Contract, ...] = ()
    publishers: tuple[Party, ...] = ()
    history: tuple[Party, ...] = ()
    """This holds every event schema that was ever registered, oldest first, because events outlive their writers."""
    sources: dict[str, str] = {}
    """This maps each agent to a name for the file or service that it belongs to."""
    former_names: dict[str, str] = {}
    """This maps each name that an agent has had, or has taken over, to the name that it has now."""
    uses: tuple[Use, ...] = ()
    flows_with_runs: tuple[Contract, ...] = ()
    """These flow versions are not current, and have runs that are open or can be redriven."""

    @classmethod
    def of(cls, sources: dict[str, list[Contract]]) -> Self:
        agents = tuple(contract for contracts in sources.values() for contract in contracts)
        return cls(agents=agents, sources={one.name: source for source, ones in sources.items() for one in ones})

    def text(self) -> str:
        """Return JSON that is always the same for the same mesh, so that a committed snapshot has a useful diff."""
        rest = self.model_dump(mode="json", exclude_defaults=True)
        stored = {"format": self.format, "whole_mesh": self.whole_mesh, "agents": []} | rest
        return pydantic_core.to_json(stored, indent=1).decode() + "\n"

    def overlaid(self, newer: Snapshot) -> Snapshot:
        """Return the two snapshots merged. Where both have the same agent, the contract in `newer` wins."""
        older = self.renamed(self.renames_by(newer.agents))
        agents = {contract.name: contract for contract in (*older.agents, *newer.agents)}
        return Snapshot(
            whole_mesh=self.whole_mesh or newer.whole_mesh,
            agents=tuple(agents.values()),
            publishers=self.publishers + newer.publishers,
            history=older.history + newer.history,
            sources=older.sources | newer.sources,
            former_names=older.former_names | newer.former_names,
            uses=self.uses + newer.uses,
            flows_with_runs=self.flows_with_runs + newer.flows_with_runs,
        )

    @cached_property
    def by_any_name(self) -> dict[str, Contract]:
        current = {contract.name: contract for contract in self.agents}
        former = {old: one.name for one in self.agents for old in one.formerly} | self.former_names
        return {old: current[name] for old, name in former.items() if name in current} | current

    def agent(self, name: str) -> Contract | None:
        """Return the contract of the agent that has this name, or had it."""
        return self.by_any_name.get(name)

    def taken_over_by(self, contract: Contract) -> list[Contract]:
        """Return the agents that a contract names as its own earlier selves. A deploy can take over only one."""
        return list({one.name: one for name in contract.names if (one := self.agent(name))}.values())

    def renames_by(self, contracts: Iterable[Contract]) -> dict[str, str]:
        """Return the new name of each agent that these contracts would rename."""
        return {old.name: one.name for one in contracts for old in self.taken_over_by(one)[:1] if old.name != one.name}

    def renamed(self, names: Mapping[str, str]) -> Snapshot:
        """Return the snapshot as it would be if these agents had always had their new names."""
        if not names:
            return self

        def named(one: Contract) -> Contract:
            return one.but(name=names[one.name]) if one.name in names else one

        former = {old: names.get(one.name, one.name) for old, one in self.by_any_name.items()}
        return self.but(
            agents=tuple(map(named, self.agents)),
            history=tuple(party.renamed(names) for party in self.history),
            sources={names.get(name, name): source for name, source in self.sources.items()},
            former_names={old: name for old, name in former.items() if old != name},
            flows_with_runs=tuple(map(named, self.flows_with_runs)),
        )
