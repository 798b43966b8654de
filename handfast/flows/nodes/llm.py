"""A request to a model. Its output is `{"text": ...}`, or an object with the given schema."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from handfast.contracts.references import references_among
from handfast.contracts.schema.json_schema import Schema
from handfast.flows.nodes.base import Node, NodeContext, Part, TypeChecker
from handfast.flows.nodes.http_content import holds_a_blob
from handfast.flows.templates import expressions, fill, whole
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
            if not (whole(reference) and holds_a_blob(typing.of(reference))):
                typing.problem(f"{_NO_FILES}, such as '{{{{ input.document }}}}'", ("params", "files"))
        text = {"properties": {"text": {"type": "string"}}, "required": ["text"]}
        return typing.declared(self.params.output or text, ("params", "output"))

    async def perform(self, given: NodeContext) -> Any:
        params = self.params
        options = AskOptions(system=fill(params.system, given.lookup), model=params.model or "")
        if params.max_tokens:
            options["max_tokens"] = params.max_tokens
        # An event that lacks a part of the name has no thread, since all such events would otherwise share one.
        if params.thread and all(given.lookup(part) not in (None, "") for part, _ in expressions(params.thread)):
            options["thread"] = fill(params.thread, given.lookup)
        # A file that the prompt refers to is sent too, or the model would answer about one that it has never seen.
        named = [one for one, _ in expressions(params.prompt) if holds_a_blob(given.schema_of(one))]
        values = [given.lookup(one) for one in (*named, *(one for one, _ in expressions(self._files)))]
        files = [reference.blob for reference in references_among(values)]
        prompt, ask = with_files(fill(params.prompt, given.lookup), files), given.context.llm.ask
        if params.output:
            return await ask(prompt, output=given.returns, **options)
        return given.output(text=await ask(prompt, **options))
