"""The registry's records, as they are stored. The registry is nothing but these, in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal, Self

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
    """Each has its agent's log name, so that a release which knows nothing of renaming sees one agent."""
    names: dict[str, str] = {}
    """For each log name that is not its agent's name, the name."""
    service: tuple[str, ...] = ()
    """The log names of all the agents in the service, also the unchanged ones."""
    backfill: bool = False
    reads_format_2: tuple[str, ...] = ()
    """The agents among these whose every replica reads facts of format 2. Release 0.2.0 ignores this field."""

    @classmethod
    def of(cls, contracts: Sequence[Contract], log_names: Mapping[str, str], **fields: Any) -> Self:
        names = {log_names[one.name]: one.name for one in contracts if log_names[one.name] != one.name}
        stored = (one if log_names[one.name] == one.name else one.but(name=log_names[one.name]) for one in contracts)
        return cls(contracts=tuple(stored), names=names, **fields)

    def by_log_name(self) -> dict[str, Contract]:
        """Return the contracts as they were declared."""
        return {
            one.name: one.but(name=self.names[one.name]) if one.name in self.names else one for one in self.contracts
        }

    @property
    def key(self) -> str:
        return f"agent.{self.contracts[0].name}"


class Retirement(_Record, frozen=True):
    kind: Literal["retired"] = "retired"
    agent: str
    """An agent's log name, or a client's name."""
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
    program: str = ""
    """This is set if the publisher has the default name. Its model then counts for as long as its `Use` does."""

    @property
    def key(self) -> str:
        return f"publisher.{self.publisher}"


Record = Deployed | Retirement | Published
RECORD: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="kind")])
