"""This module defines a conversation's stored records, and the list of messages that the language model is sent.

When the messages outgrow the context budget, `History` chooses which of them to summarise. Nothing here does I/O.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from handfast.llm.prompts import INSTRUCTING
from handfast.llm.tokens import media_in, size, without_media
from handfast.llm.wire import Completion, Message

BYTES_IN_A_TOKEN = 3
"""This is a cautious average, which tends to overestimate the number of tokens."""
_INSTRUCTION = (
    "Summarise this part of a conversation briefly. Keep every fact, number, name, tool result and open task."
)


class ModelTurn(Completion):
    """A model turn is one completion as it is stored, with the language model and the attempt that produced it."""

    model: str
    attempt: str
    summarises: int = 0
    """If the turn is a summary, this is the number of messages that it replaces."""
    passed_over: list[str] = []
    """These models come before `model` in the list to try, and had failed."""
    options: str = ""
    """This is a digest of the options and the tools that the model was asked with."""
    starved: bool = False
    """Thinking has cut the answer off, so it is asked for again with more room."""

    @property
    def author(self) -> str:
        return self.answered_by or self.model

    @property
    def is_last(self) -> bool:
        """Whether the turn is meant to end the conversation, even if it has failed to."""
        return not self.summarises and (not self.tool_calls or self.truncated or bool(self.refusal))


class ToolCall(BaseModel):
    """This records a tool call as the runtime made or refused it, which may differ from what the model claims."""

    tool: str
    arguments: Any
    result: str | None = None
    error: str | None = None


def request_for_summary(messages: Sequence[Message], context_budget: int, *, whole: bool = False) -> list[Message]:
    """With `whole`, the model is given all the text and the files, and otherwise as much text as fits the budget."""
    text = "\n".join(json.dumps(message, ensure_ascii=False) for message in without_media(messages))
    content: Any = text if whole else text[: context_budget * BYTES_IN_A_TOKEN]
    if whole and (files := media_in(messages)):
        content = [{"type": "text", "text": text}, *files]
    instruction = f"{_INSTRUCTION} Use at most {longest_summary(context_budget) // 2} words."
    return [{"role": "system", "content": instruction}, {"role": "user", "content": content}]


def longest_summary(context_budget: int, *, at_most: bool = False) -> int:
    """Return a summary's limit in tokens. One that is cut off is asked for again with the limit `at_most`."""
    return max(context_budget // 4 if at_most else min(context_budget // 4, 2000), 16)


def summary_message(summary: str) -> Message:
    return {"role": "user", "content": f"A summary of the conversation so far: {summary}"}


class History:
    """A history holds the messages for the next request, and replaces the oldest with a summary when asked to."""

    def __init__(self, messages: list[Message], earlier: Sequence[Message] = ()) -> None:
        """The `earlier` messages are a thread's. They are sent after the instructions, and not summarised here."""
        self.messages, self._earlier = list(messages), earlier
        self._earlier_size = size(without_media(earlier)) if earlier else 0
        self._repairs: list[Message] = []
        # Instructions, and the request that is being worked on, are never summarised.
        asked = [message for message in messages if message["role"] == "user"][-1:]
        self._kept = {id(message) for message in messages if message["role"] in INSTRUCTING} | set(map(id, asked))
        self._summary: Message | None = None

    def whole(self) -> list[Message]:
        """Return the messages for the next request."""
        start = sum(1 for _ in itertools.takewhile(lambda message: message["role"] in INSTRUCTING, self.messages))
        return [*self.messages[:start], *self._earlier, *self.messages[start:]]

    def exchange(self) -> list[Message]:
        """Return what a thread keeps of this conversation, which is all but the instructions and the repairs."""
        repairs = set(map(id, self._repairs))
        return [one for one in self.messages if one["role"] not in INSTRUCTING and id(one) not in repairs]

    def ask_for_a_repair(self, answer: str, advice: str) -> None:
        self._repairs += [{"role": "assistant", "content": answer or "(nothing)"}, {"role": "user", "content": advice}]
        self.messages += self._repairs[-2:]

    def overflow(self, budget: int) -> int:
        """Return how many of the oldest messages to summarise, or 0 if they fit or none can be summarised."""
        if self._earlier_size + size(without_media(self.messages)) <= budget * BYTES_IN_A_TOKEN:
            return 0
        older, count, taken = self._older(), 0, 0
        for position, message in enumerate(without_media(older)):
            is_boundary = message["role"] != "tool"  # A tool's result stays with the request for it.
            if (
                is_boundary
                and count > (older[0] is self._summary)
                and taken + size(message) > budget * BYTES_IN_A_TOKEN
            ):
                break
            count, taken = position + 1, taken + size(message)
        return 0 if older[:count] == [self._summary] else count

    def request_for_summary(self, count: int, budget: int) -> list[Message]:
        return request_for_summary(self._older()[:count], budget)

    def summarise(self, count: int, summary: str) -> None:
        if gone := [id(message) for message in self._older()[:count]]:
            self._summary = summary_message(summary)
            replaced = (self._summary if id(message) == gone[0] else message for message in self.messages)
            self.messages = [message for message in replaced if id(message) not in gone]

    def _older(self) -> list[Message]:
        """Return the messages that may be summarised. The latest exchange, which awaits an answer, is left out."""
        latest = max(position for position, message in enumerate(self.messages) if message["role"] != "tool")
        return [message for message in self.messages[:latest] if id(message) not in self._kept]
