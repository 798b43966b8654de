"""The registry's records, as they are stored. The registry is nothing but these, in order."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from handfast.contracts.contract import Contract, EventSpec

FORMAT = 1


class _Record(BaseModel, frozen=True):
    format: int = FORMAT
    at: int
    """The log's last sequence when the record was made. It takes effect from the next."""
    time: datetime | None = None


class Deployed(_Record, frozen=True):
    """These are now their agents' current contracts. They passed the gate together, so they are stored together."""

    kind: Literal["deployed"] = "deployed"
    contracts: tuple[Contract, ...]
    service: tuple[str, ...] = ()
    """The names of all the agents in the service, also the unchanged ones."""
    backfill: bool = False
    reads_format_2: tuple[str, ...] = ()
    """The agents among these whose every replica reads facts of format 2. Release 0.2.0 ignores this field."""

    @property
    def key(self) -> str:
        return f"agent.{self.contracts[0].name}"


class Retirement(_Record, frozen=True):
    kind: Literal["retired"] = "retired"
    agent: str
    """An agent's name, or a publisher's."""
    released: bool = False
    """The agent owes nothing more, and its consumers are being removed."""

    @property
    def key(self) -> str:
        return f"agent.{self.agent}"


class Published(_Record, frozen=True):
    """A program that is not an agent now publishes this model of an event type."""

    kind: Literal["published"] = "published"
    publisher: str
    event: EventSpec

    @property
    def key(self) -> str:
        return f"publisher.{self.publisher}"


Record = Deployed | Retirement | Published
RECORD: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="kind")])
