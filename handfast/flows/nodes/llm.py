"""A request to a model. Its output is `{"text": ...}`, or an object with the given schema."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from handfast.contracts.schema.json_schema import Schema
from handfast.flows.nodes.base import Node, NodeContext, Part, TypeChecker
from handfast.flows.templates import fill
from handfast.llm.ask import AskOptions


class LlmParams(Part, frozen=True):
    prompt: str
    system: str = ""
    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    output: dict[str, Any] | None = None
    """The JSON Schema of an object."""


class LlmNode(Node, frozen=True):
    type: Literal["llm"]
    params: LlmParams

    def templates(self) -> dict[str, Any]:
        return {"prompt": self.params.prompt, "system": self.params.system}

    def typed(self, typing: TypeChecker) -> Schema:
        text = {"properties": {"text": {"type": "string"}}, "required": ["text"]}
        return typing.declared(self.params.output or text, ("params", "output"))

    async def perform(self, given: NodeContext) -> Any:
        params = self.params
        options = AskOptions(system=fill(params.system, given.lookup), model=params.model or "")
        if params.max_tokens:
            options["max_tokens"] = params.max_tokens
        prompt, ask = fill(params.prompt, given.lookup), given.context.llm.ask
        if params.output:
            return await ask(prompt, output=given.returns, **options)
        return given.output(text=await ask(prompt, **options))
