"""The contract of an agent in another language: a JSON document, which the gate checks like any other."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator

from handfast.agents.agent import Agent
from handfast.contracts.contract import Contract, ErrorSpec, EventSpec
from handfast.contracts.declarations import AGENT_NAME, EVENT_NAME, LONGEST_EVENT_NAME
from handfast.contracts.exceptions import InvalidEvent, UsageError, explain
from handfast.contracts.schema import documents
from handfast.contracts.schema.json_schema import Schema
from handfast.flows.shapes import plain_spec
from handfast.flows.versions import agent_for, no_handler

SUFFIX = ".contract.json"

_LARGEST = 1024 * 1024


class _Event(BaseModel, extra="forbid"):
    type: str = Field(pattern=f"^{EVENT_NAME}$", max_length=LONGEST_EVENT_NAME)
    version: int = Field(ge=1, strict=True)
    json_schema: Schema = Field(alias="schema")

    @field_validator("json_schema")
    @classmethod
    def _is_of_an_object(cls, schema: Schema) -> Schema:
        if schema.get("type") != "object":
            raise ValueError('it must have "type": "object"')
        try:
            documents.checker(schema)
        except ValueError as error:
            raise ValueError(f"it is not a JSON Schema: {str(error).partition(chr(10))[0]}") from None
        return schema

    def spec(self) -> EventSpec:
        return plain_spec(self.type, self.json_schema, self.version)


class _Document(BaseModel, extra="forbid"):
    format: Literal[1]
    name: str = Field(pattern=f"^{AGENT_NAME}$")
    owner: str = Field(pattern=r"^[^\x00-\x1f]{1,200}$")
    description: str = ""
    input: _Event
    outputs: list[_Event] = []
    may_return_none: bool = False
    errors: list[Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_.-]{0,63}$")]] = []
    subscribe: bool = True
    expose: bool = False


def foreign_agent(data: bytes, source: str) -> Agent[..., Any]:
    try:
        given = _Document.model_validate(documents.parse(documents.as_utf8(data, "it")))
    except (ValidationError, InvalidEvent) as error:
        problem = explain(error) if isinstance(error, ValidationError) else error
        raise UsageError(f"{source} is not a contract: {problem}") from None
    contract = Contract(
        **given.model_dump(include={"name", "owner", "description"}),
        input=given.input.spec(),
        outputs=tuple(output.spec() for output in given.outputs),
        may_return_none=given.may_return_none or not given.outputs,
        errors=tuple(ErrorSpec(code=code) for code in sorted(set(given.errors))),
        subscribes=given.subscribe,
        exposed=given.expose,
        retries_by_default=False,
    )

    made = agent_for(contract, no_handler, 1)
    made.site, made.runs_elsewhere = f"{source}:1", True
    return made


def load_foreign(path: Path) -> Agent[..., Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > _LARGEST:
        raise UsageError(f"{path} is over the limit of {_LARGEST:,} bytes for a contract.")
    return foreign_agent(data, str(path))
