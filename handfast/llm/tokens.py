"""This module estimates how many tokens a request's prompt has, before the provider has counted them.

No tokenizer makes more than one token from a byte, which gives an upper bound that is about four times too high for
English. The fair estimate weighs each kind of character instead, and is corrected by what a model has counted for
prompts of the same make-up. Nothing here does I/O.
"""

from __future__ import annotations

import json
import math
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from handfast.llm.wire import Message, Request

_KINDS = {
    b"v": "aeiouy",
    b"c": "bcdfghlmnprst",
    b"r": "jkqvwxz",
    b"U": string.ascii_uppercase,
    b"d": string.digits,
    b" ": " ",
}
_KIND_OF_BYTE = bytes(
    next((kind[0] for kind, members in _KINDS.items() if chr(byte) in members), b"pn"[byte > 127])
    for byte in range(256)
)
_WEIGHTS = {b"v": 0.3, b"c": 0.3, b"r": 0.9, b"U": 0.8, b"d": 1.0, b" ": 0.1, b"p": 1.0, b"n": 1.0}
_BREAKS = {b"ccc": 1.2, b"dv": 0.7, b"dc": 0.7, b" d": 0.9, b"rc": 0.6, b"cr": 0.6, b"vU": 0.5, b"cU": 0.5}
"""A token usually ends within each of these runs of kinds, which are common in identifiers and rare in words."""
_COMMON_WORDS = re.compile(rb" (?:the|and|of|to|is|that|for|you|it|with|this|was|are|be|or|not|have)(?= )")
_FEWEST_FOR_A_BYTE, _MOST_SAVED_IN_ENGLISH, _BYTES_FOR_A_COMMON_WORD = 0.26, 0.09, 30
"""Every vocabulary holds most English words whole, so text is cheaper the more of the commonest ones it has."""
_FOR_A_MESSAGE, _FOR_A_REQUEST, _FOR_TOOLS = 8, 32, 256
"""These allow for what a chat template adds."""
_MARGIN = 1.08
_MOST_MAKE_UPS = 10_000
_MEDIA = ("image_url", "input_audio", "file", "attachment")


def size(value: Any) -> int:
    return len(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def without_media(messages: Sequence[Message]) -> list[Message]:
    """Return the messages without provider state, and with a few words in place of each picture or file."""
    plain = []
    for message in messages:
        if isinstance(parts := message.get("content"), list):
            message = message | {"content": [_named(part) if part.get("type") in _MEDIA else part for part in parts]}
        plain.append({name: value for name, value in message.items() if name != "provider_state"})
    return plain


def _named(part: Message) -> str:
    if part["type"] == "attachment":
        return f"(the file {part['attachment']['name']})"
    return "(a picture)" if part["type"] == "image_url" else "(a file)"


def media_in(messages: Sequence[Message]) -> list[Message]:
    lists = (content for message in messages if isinstance(content := message.get("content"), list))
    return [part for parts in lists for part in parts if part.get("type") in _MEDIA]


def likely_tokens(text: str) -> int:
    return _weighed(text.encode(errors="replace"))[0]


def _weighed(text: bytes) -> tuple[int, list[float]]:
    """Return the likely tokens of a text, and its make-up: how English it is, and each kind of character's share."""
    kinds, length = text.translate(_KIND_OF_BYTE), len(text) or 1
    counts = {run: kinds.count(run) for run in _WEIGHTS | _BREAKS}
    english = min(len(_COMMON_WORDS.findall(text)) * _BYTES_FOR_A_COMMON_WORD / length, 1)
    weight = sum(counts[run] * each for run, each in (_WEIGHTS | _BREAKS).items())
    weight -= english * _MOST_SAVED_IN_ENGLISH * (counts[b"v"] + counts[b"c"])
    tokens = math.ceil(max(weight, len(text) * _FEWEST_FOR_A_BYTE, len(text.split())))
    return min(tokens, len(text)), [english / 6, weight / length, *(counts[kind] / length for kind in _WEIGHTS)]


class PromptSize(NamedTuple):
    """These are the tokens of one request's prompt."""

    most: int
    likely: int


class Measure(NamedTuple):
    """A measure describes one request's prompt, before any correction."""

    make_up: tuple[object, ...]
    """Prompts with the same make-up are for one model, and have about the same length and kinds of characters."""
    text: PromptSize
    media: int


def measure(request: Request, media: int = 0, files: Sequence[str] = ()) -> Measure:
    """`files` are the request's text files, and `media` is the number of tokens to allow for its other files."""
    texts = [json.dumps(extra, ensure_ascii=False) for extra in (request.tools, request.response_format) if extra]
    texts += files
    for message in without_media(request.messages):
        texts += _texts({name: value for name, value in message.items() if name != "role"})
    for message in request.messages:  # Some providers count the thinking that is sent back.
        parts = message.get("provider_state", {}).get("parts", ())
        texts += [part.get("content") or part.get("signature", "") for part in parts if part["part_kind"] == "thinking"]
    likely, shares = _weighed(text := " ".join(texts).encode(errors="replace"))
    added = _FOR_A_REQUEST + _FOR_A_MESSAGE * len(request.messages) + _FOR_TOOLS * bool(request.tools)
    make_up = (request.model, bool(request.tools), len(text).bit_length(), *(round(12 * share) for share in shares))
    return Measure(make_up, PromptSize(len(text) + added + size(request.schema_in_words), likely + added), media)


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)]
    return [str(value)]


class Estimator:
    """An estimator remembers how far its estimates were from what the models counted."""

    def __init__(self) -> None:
        self._ratios: LRUCache[object, float] = LRUCache(_MOST_MAKE_UPS)

    def size_of(self, prompt: Measure) -> PromptSize:
        model, (most, likely) = prompt.make_up[0], prompt.text
        if (ratio := self._ratios.get(prompt.make_up)) is not None:
            most = max(most, math.ceil(likely * ratio))  # A server may add a prompt of its own.
            likely = math.ceil(likely * ratio * _MARGIN)
        elif (ratio := self._ratios.get(model, 0)) > 1:  # An estimate that was too low is a warning for any prompt.
            likely = math.ceil(likely * ratio * _MARGIN)
        return PromptSize(most + prompt.media, min(likely, most) + prompt.media)

    def learn(self, prompt: Measure, counted: int) -> None:
        if not prompt.media:
            for key in (prompt.make_up, prompt.make_up[0]):
                self._ratios[key] = max(self._ratios.get(key, 0), counted / prompt.text.likely)
