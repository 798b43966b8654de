"""The flow's result."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from handfast.contracts.schema.json_schema import Schema
from handfast.flows.nodes.transform import Computed

if TYPE_CHECKING:
    from handfast.flows.check.types import Typing


class Output(Computed, frozen=True):
    type: Literal["output"]

    def typed(self, typing: Typing) -> Schema:
        return typing.returns(self.params.value)
