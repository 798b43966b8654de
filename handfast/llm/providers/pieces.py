"""This module puts the streamed pieces of tool calls together, for servers whose indexes do not tell calls apart.

Where the pieces could be one call or two equal ones, they are taken for one, since a model can ask for a call again
and nobody can take one back.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from handfast.llm.wire import Message

_MOST_COMPARED = 64


def joined(pieces: list[str]) -> str:
    return "".join(pieces).encode(errors="replace").decode()


@dataclass
class _Call:
    index: int | None
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    others: dict[str, Any] = field(default_factory=dict)
    """These are the provider's own fields, such as a signature."""
    was_named_again: bool = False
    """The latest piece had this call's name and no arguments, so it may have begun the next call."""

    @property
    def value(self) -> Any:
        """These are the arguments if they are a whole JSON object, and otherwise None."""
        if not next((piece.rstrip() for piece in reversed(self.arguments) if piece.strip()), "").endswith("}"):
            return None
        try:
            return json.loads("".join(self.arguments), parse_float=str)
        except (ValueError, RecursionError):
            return None

    def is_followed_by(self, call_id: str, name: str, arguments: str) -> bool:
        """Return whether a piece with this call's index begins another call. Some servers repeat the id and name."""
        if name and self.name and (name != self.name or (call_id and self.id and call_id != self.id)):
            return True
        return bool(name or self.was_named_again) and arguments.lstrip().startswith("{") and self.value is not None

    def is_restated_by(self, later: _Call) -> bool:
        """Return whether a later call is this one again, as when a stream ends with the whole of each call."""
        if (self.index, self.id, self.name) != (later.index, later.id, later.name):
            return False
        if self.id:
            return self.value in ({}, later.value)
        return self.value == later.value and len(self.arguments) > len(later.arguments) == 1


class ToolCallPieces:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self._by_id: dict[tuple[int | None, str], _Call] = {}

    def add(self, piece: dict[str, Any], *, is_whole: bool) -> int:
        """Add a piece, and return its size. With `is_whole`, it is a call of its own."""
        function, index, call_id = piece.get("function") or {}, piece.get("index"), piece.get("id") or ""
        name, arguments = function.get("name") or "", function.get("arguments") or ""
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
        call = self._by_id.get((index, call_id)) or self._by_index.get(index)
        if call is None or is_whole or call.is_followed_by(call_id, name, arguments):
            if call and not name:
                call_id, name = call.id, call.name
            self._calls.append(call := _Call(len(self._calls) if is_whole else index))
        elif arguments.lstrip().startswith("{") and call.value == {}:  # The call began with a placeholder.
            call.arguments.clear()
        self._by_index[index] = self._by_index[None] = call
        if call_id:
            self._by_id[index, call_id] = call
        call.was_named_again = bool(name and call.name and not arguments)
        call.id, call.name = call.id or call_id, call.name or name
        call.arguments.append(arguments)
        call.others |= {key: piece[key] for key in piece.keys() - {"index", "id", "type", "function"} if piece[key]}
        return len(arguments) + 100 * (len(call.arguments) == 1)

    def whole(self) -> list[Message]:
        """Return the calls as Chat Completions has them, each with an index and an id of its own."""
        calls: list[_Call] = []
        for call in self._calls:
            if first := next((one for one in calls[-_MOST_COMPARED:] if one.is_restated_by(call)), None):
                first.arguments, first.others = call.arguments, first.others | call.others
            else:
                calls.append(call)
        messages, taken = [], set[str]()
        for index, call in enumerate(calls):
            call_id = call.id if call.id and call.id not in taken else f"{call.id or 'call'}_{index}"
            taken.add(call_id)
            function = {"name": call.name or "unnamed", "arguments": joined(call.arguments)}
            messages.append(call.others | {"index": index, "id": call_id, "type": "function", "function": function})
        return messages
