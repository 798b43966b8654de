"""A test whose answer has a name, for edges to refer to. With `error`, a false answer fails the node."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from handfast.contracts.errors import Failure, FlowError, RemoteFailure
from handfast.contracts.schema.json_schema import Schema
from handfast.flows.nodes.base import Node, Part, TypeChecker
from handfast.flows.templates import Lookup


class ConditionParams(Part, frozen=True):
    expression: str
    error: str | None = Field(default=None, pattern=r"^[A-Za-z][A-Za-z0-9_]{0,63}$")
    """The code to fail with if the expression is false."""


class Condition(Node, frozen=True):
    type: Literal["condition"]
    params: ConditionParams
    is_step = False

    def templates(self) -> dict[str, Any]:
        return {"expression": f"{{{{{self.params.expression} }}}}"}

    def typed(self, typing: TypeChecker) -> Schema:
        typing.test(self.params.expression, ("params", "expression"))
        return {"type": "boolean"}

    def evaluate(self, lookup: Lookup) -> bool:
        if not (answer := holds(self.params.expression, lookup)) and self.params.error:
            raise RemoteFailure(
                Failure(code=self.params.error, reason=f"{self.params.expression} is false", quotes_exception=False)
            )
        return answer


def holds(expression: str, lookup: Lookup) -> bool:
    if not isinstance(answer := lookup(expression.strip()), bool):
        raise FlowError(f"{expression} is neither true nor false")
    return answer
