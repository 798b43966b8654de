"""What is known of a mesh at one time: the gate's baseline, and the file that `handfast export` writes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Literal, Self

import pydantic_core
from pydantic import BaseModel

from handfast.contracts.contract import Contract, EventSpec

FORMAT = 1


class Party(BaseModel, frozen=True):
    """Somebody who reads or writes one model of an event."""

    name: str
    owner: str | None
    """None for a publisher, or for whoever is not known."""
    spec: EventSpec
    role: Literal["writes", "reads"] = "writes"
    since: datetime | None = None

    def __str__(self) -> str:
        return f"{self.name} (team {self.owner})" if self.owner else self.name


def writers_in(contract: Contract) -> Iterator[Party]:
    """What an agent that does not subscribe returns reaches only whoever called it."""
    specs = contract.writes if contract.subscribes else contract.emits
    return (Party(name=contract.name, owner=contract.owner, spec=spec) for spec in specs)


def readers_in(contract: Contract) -> Iterator[Party]:
    return (Party(name=contract.name, owner=contract.owner, spec=spec, role="reads") for spec in contract.reads)


def parties_in(contracts: Iterable[Contract]) -> list[Party]:
    return [party for contract in contracts for party in (*writers_in(contract), *readers_in(contract))]


class Snapshot(BaseModel, frozen=True):
    format: int = FORMAT
    whole_mesh: bool = False
    """It came from a registry. Otherwise there may be readers and writers that it does not show."""
    agents: tuple[Contract, ...] = ()
    publishers: tuple[Party, ...] = ()
    history: tuple[Party, ...] = ()
    """Every model that was ever registered, oldest first. Stored events outlive their writers."""
    sources: dict[str, str] = {}
    """For each agent, a name for the file or service that it shares with others."""

    @classmethod
    def of(cls, sources: dict[str, list[Contract]]) -> Self:
        agents = tuple(contract for contracts in sources.values() for contract in contracts)
        return cls(agents=agents, sources={one.name: source for source, ones in sources.items() for one in ones})

    def text(self) -> str:
        """The same mesh always gives the same text, so that a committed snapshot's diff shows what changed."""
        rest = self.model_dump(mode="json", exclude_defaults=True)
        stored = {"format": self.format, "whole_mesh": self.whole_mesh, "agents": []} | rest
        return pydantic_core.to_json(stored, indent=1).decode() + "\n"

    def overlaid(self, newer: Snapshot) -> Snapshot:
        """Both together. Where they have the same agent, `newer` stands."""
        agents = {contract.name: contract for contract in (*self.agents, *newer.agents)}
        return Snapshot(
            whole_mesh=self.whole_mesh or newer.whole_mesh,
            agents=tuple(agents.values()),
            publishers=self.publishers + newer.publishers,
            history=self.history + newer.history,
            sources=self.sources | newer.sources,
        )
