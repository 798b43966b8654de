"""The registry's records, as they are stored. The registry is nothing but these, in order."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from handfast.contracts.contract import Contract, EventSpec

FORMAT = 1


class _Record(BaseModel, frozen=True):
    format: int = FORMAT
    at: int
    """The log's last sequence when the record was made. It takes effect from the next."""


class Deployed(_Record, frozen=True):
    """This is now the agent's current contract."""

    kind: Literal["deployed"] = "deployed"
    contract: Contract
    backfill: bool = False

    @property
    def key(self) -> str:
        return f"agent.{self.contract.name}"


class Retirement(_Record, frozen=True):
    kind: Literal["retired"] = "retired"
    agent: str

    @property
    def key(self) -> str:
        return f"agent.{self.agent}"


class Published(_Record, frozen=True):
    """A program that is not an agent publishes this model."""

    kind: Literal["published"] = "published"
    event: EventSpec

    @property
    def key(self) -> str:
        return f"publisher.{self.event.name}"


Record = Deployed | Retirement | Published
RECORD: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="kind")])
