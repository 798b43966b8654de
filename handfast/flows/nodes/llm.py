"""A request to a model. Its output is `{"text": ...}`, or an object with the given schema."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from handfast.contracts import jsontext
from handfast.contracts.blobs import Blob
from handfast.contracts.errors import FlowError
from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.schema.navigation import kinds
from handfast.flows.nodes.base import Node, NodeContext, Part, TypeChecker
from handfast.flows.templates import fill, render, whole
from handfast.llm.ask import AskOptions
from handfast.llm.prompts import with_files

_NO_FILES = "files takes a reference to a Blob, or to a list of them"


class LlmParams(Part, frozen=True):
    prompt: str
    system: str = ""
    files: str | list[str] = []
    """One or more references to a Blob or to a list of them, which the model is given with the prompt."""
    thread: str | None = None
    """The model is sent what the team has asked under this name before, in any run, and its answers."""
    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    output: dict[str, Any] | None = None
    """The JSON Schema of an object."""


class LlmNode(Node, frozen=True):
    type: Literal["llm"]
    params: LlmParams

    def templates(self) -> dict[str, Any]:
        params = self.params
        return {"prompt": params.prompt, "system": params.system, "files": params.files, "thread": params.thread}

    @property
    def _files(self) -> list[str]:
        return [files] if isinstance(files := self.params.files, str) else files

    def typed(self, typing: TypeChecker) -> Schema:
        for reference in self._files:
            if not whole(reference) or kinds(typing.of(reference)) - {"object", "array", "null"}:
                typing.problem(f"{_NO_FILES}, such as '{{{{ input.document }}}}'", ("params", "files"))
        text = {"properties": {"text": {"type": "string"}}, "required": ["text"]}
        return typing.declared(self.params.output or text, ("params", "output"))

    async def perform(self, given: NodeContext) -> Any:
        params = self.params
        options = AskOptions(system=fill(params.system, given.lookup), model=params.model or "")
        if params.max_tokens:
            options["max_tokens"] = params.max_tokens
        if params.thread is not None:
            options["thread"] = fill(params.thread, given.lookup)
        files = [blob for value in render(self._files, given.lookup) for blob in _blobs_in(value)]
        prompt, ask = with_files(fill(params.prompt, given.lookup), files), given.context.llm.ask
        if params.output:
            return await ask(prompt, output=given.returns, **options)
        return given.output(text=await ask(prompt, **options))


def _blobs_in(value: Any) -> list[Blob]:
    try:
        found = TypeAdapter(list[Blob | None]).validate_json(
            jsontext.dumps(value if isinstance(value, list) else [value])
        )
    except ValidationError:
        raise FlowError(_NO_FILES) from None
    return [blob for blob in found if blob]
