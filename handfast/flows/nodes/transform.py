"""A value made from others."""

from __future__ import annotations

from typing import Any, Literal

from handfast.contracts.schema.json_schema import Schema
from handfast.flows.nodes.base import Node, Part, TypeChecker
from handfast.flows.templates import Lookup, render


class ValueParams(Part, frozen=True):
    value: Any


class Computed(Node, frozen=True):
    params: ValueParams
    is_step = False

    def templates(self) -> dict[str, Any]:
        return {"value": self.params.value}

    def typed(self, typing: TypeChecker) -> Schema:
        return typing.of(self.params.value)

    def evaluate(self, lookup: Lookup) -> Any:
        return render(self.params.value, lookup)


class Transform(Computed, frozen=True):
    type: Literal["transform"]
