"""This module defines `Snapshot`, the compatibility gate's baseline and the file that `handfast export` writes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Literal, Self

import pydantic_core
from pydantic import BaseModel

from handfast.contracts.contract import Contract, EventSpec

FORMAT = 1


class Party(BaseModel, frozen=True):
    """A party is an agent or a publisher that reads or writes an event type, with the schema that it uses."""

    name: str
    owner: str | None
    """This is the party's team. It is None for a publisher, or if the team is not known."""
    spec: EventSpec
    role: Literal["writes", "reads"] = "writes"
    since: datetime | None = None

    def __str__(self) -> str:
        return f"{self.name} (team {self.owner})" if self.owner else self.name


def writers_in(contract: Contract) -> Iterator[Party]:
    """Return a party for each event that the agent writes for others to read.

    The return value of an agent that does not subscribe reaches only its caller, so it is left out.
    """
    specs = contract.writes if contract.subscribes else contract.emits
    return (Party(name=contract.name, owner=contract.owner, spec=spec) for spec in specs)


def readers_in(contract: Contract) -> Iterator[Party]:
    return (Party(name=contract.name, owner=contract.owner, spec=spec, role="reads") for spec in contract.reads)


def parties_in(contracts: Iterable[Contract]) -> list[Party]:
    return [party for contract in contracts for party in (*writers_in(contract), *readers_in(contract))]


class Snapshot(BaseModel, frozen=True):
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
        agents = {contract.name: contract for contract in (*self.agents, *newer.agents)}
        return Snapshot(
            whole_mesh=self.whole_mesh or newer.whole_mesh,
            agents=tuple(agents.values()),
            publishers=self.publishers + newer.publishers,
            history=self.history + newer.history,
            sources=self.sources | newer.sources,
        )
