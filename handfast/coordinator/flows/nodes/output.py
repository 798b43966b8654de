"""The flow's result."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from handfast.contracts.schemas import Schema
from handfast.coordinator.flows.nodes.transform import Computed

if TYPE_CHECKING:
    from handfast.coordinator.flows.typing import Typing


class Output(Computed, frozen=True):
    type: Literal["output"]

    def typed(self, typing: Typing) -> Schema:
        return typing.returns(self.params.value)
