"""A question to people, in the inbox. Its output is the form that one of them fills in."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from handfast.contracts.errors import ANSWER_NEEDED, Failure, RemoteFailure
from handfast.contracts.policies import Escalate, Rung
from handfast.contracts.schema.json_schema import Schema
from handfast.flows.nodes.base import Node, NodeContext, Part, TypeChecker
from handfast.flows.templates import fill, render


class ApprovalParams(Part, frozen=True):
    to: str = Field(pattern=r"^[^\x00-\x1f]{1,200}$")
    question: str = "Please decide."
    show: dict[str, Any] = {}
    form: dict[str, Any] = {"properties": {"approved": {"type": "boolean"}}, "required": ["approved"]}
    """The JSON Schema of an object."""


class Approval(Node, frozen=True):
    type: Literal["approval"]
    params: ApprovalParams
    waits_long = True

    def templates(self) -> dict[str, Any]:
        return {"question": self.params.question, "show": self.params.show}

    def typed(self, typing: TypeChecker) -> Schema:
        return typing.declared(self.params.form, ("params", "form"))

    def ladders(self) -> dict[str, tuple[Rung, ...]]:
        """If nobody answers within the node's timeout, the rungs given for ANSWER_NEEDED follow."""
        given = super().ladders()
        return given | {ANSWER_NEEDED: (Escalate(self.params.to, within=self.timeout), *given.get(ANSWER_NEEDED, ()))}

    async def perform(self, given: NodeContext) -> Any:
        question, detail = fill(self.params.question, given.lookup), render(self.params.show, given.lookup)
        raise RemoteFailure(Failure(code=ANSWER_NEEDED, reason=question, detail=detail, quotes_exception=False))
