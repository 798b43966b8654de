"""The flow's result."""

from __future__ import annotations

from typing import Literal

from handfast.contracts.schema.json_schema import Schema
from handfast.flows.nodes.base import TypeChecker
from handfast.flows.nodes.transform import Computed


class Output(Computed, frozen=True):
    type: Literal["output"]

    def typed(self, typing: TypeChecker) -> Schema:
        return typing.returns(self.params.value)
