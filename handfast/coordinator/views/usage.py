"""What steps have used of models, and what their conversations did."""

from __future__ import annotations

from collections.abc import Iterable

from handfast.bus.log import Log
from handfast.coordinator.views.models import Usage
from handfast.core.facts import Fact
from handfast.engine.outcomes import body
from handfast.llm.history import TOOL, TURN, ToolCall


def usage_of(notes: Iterable[Fact]) -> Usage | None:
    turns = [note for note in notes if note.address.verb == TURN]
    priced = [turn.number("nanocost") for turn in turns if "nanocost" in turn.attributes]
    usage = Usage(
        requests=len(turns),
        input_tokens=sum(turn.number("inputtokens") for turn in turns),
        output_tokens=sum(turn.number("outputtokens") for turn in turns),
        cost=sum(priced) / 1e9 if priced else None,
        unpriced_requests=len(turns) - len(priced),
    )
    return usage if turns else None


async def tool_calls(log: Log, notes: Iterable[Fact]) -> list[ToolCall]:
    return [await body(log, note, ToolCall) for note in notes if note.address.verb == TOOL]
