"""This module keeps a conversation across runs.

What each `ask` adds to a thread is an exchange, which is a fact of the run that asked. The thread itself is one row of
the table, which lists its exchanges and the steps that are in line for it. `engine.threads` keeps the line.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from handfast.contracts.blobs import Blob
from handfast.core.facts import digest
from handfast.llm.history import BYTES_IN_A_TOKEN, summary_message
from handfast.llm.prompts import UNNAMED, File, is_text
from handfast.llm.tokens import media_in, size, without_media
from handfast.llm.wire import Message
from handfast.telemetry.secrets import Concealer

_MOST_EXCHANGES = 200
_TOKENS_FOR_A_FILE = 4000


class Exchange(NamedTuple):
    seq: int
    run: str
    messages: list[Message]


class Forgotten(Exception):
    """One of the exchanges that a model has summarised was erased meanwhile, so the summary is not stored."""


class HeldThread(Protocol):
    """This is a thread for as long as one conversation has it to itself."""

    async def read(self) -> list[Exchange]:
        """Return the exchanges, oldest first, without those of earlier attempts that this attempt replaces."""

    async def add(self, key: str, messages: bytes, *, in_place_of: Sequence[Exchange] = ()) -> None:
        """Add an exchange, unless the one with this key was added before."""

    async def attach(self, data: bytes) -> None:
        """Store a file in the step's run."""

    async def attachment(self, run: str, sha256: str) -> bytes:
        """Return a file that an exchange of that run refers to."""


class Earlier(NamedTuple):
    """This is what a model is sent of a thread: its messages, and the bytes of its files by SHA-256."""

    messages: list[Message]
    files: dict[str, Blob]


Summarise = Callable[[str, Earlier], Awaitable[str]]


async def recall(thread: HeldThread, own_key: str, context_budget: int, summarise: Summarise) -> Earlier:
    """Return a thread's messages. If they take more than half of the context, the oldest are summarised first."""
    exchanges = await thread.read()
    while count := _overflow(exchanges, context_budget * BYTES_IN_A_TOKEN):
        oldest = exchanges[:count]
        key = f"{own_key}.summary.{digest(*(str(exchange.seq) for exchange in oldest))}"
        try:
            summary = await summarise(key, await _fetched(thread, oldest))
        except Forgotten:
            exchanges = await thread.read()
            continue
        # Some chat templates want the roles to alternate.
        said = [summary_message(summary), {"role": "assistant", "content": "Understood."}]
        await thread.add(key, json.dumps(said).encode(), in_place_of=oldest)
        exchanges = await thread.read()
        if count == 1:
            break
    return await _fetched(thread, exchanges)


async def _fetched(thread: HeldThread, exchanges: list[Exchange]) -> Earlier:
    files = {}
    for exchange in exchanges:
        for file in (part["attachment"] for part in media_in(exchange.messages) if part["type"] == "attachment"):
            if file["sha256"] not in files:
                files[file["sha256"]] = Blob(await thread.attachment(exchange.run, file["sha256"]), name=file["name"])
    return Earlier([message for exchange in exchanges for message in exchange.messages], files)


def _overflow(exchanges: list[Exchange], context: int) -> int:
    """Return how many of the oldest exchanges to summarise, so that the rest take a quarter of the context."""
    sizes = [size(without_media(one.messages)) + sum(map(_size_of_a_file, media_in(one.messages))) for one in exchanges]
    left, count = sum(sizes), 0
    if left <= context // 2 and len(sizes) <= _MOST_EXCHANGES:
        return 0
    while count < len(sizes) and (left > context // 4 or len(sizes) - count > _MOST_EXCHANGES // 2):
        if count > 1 and sum(sizes[: count + 1]) > context:  # The rest are for another summary.
            break
        left, count = left - sizes[count], count + 1
    return count


def _size_of_a_file(part: Message) -> int:
    file = part.get("attachment")
    return int(file["size"]) if file and is_text(file["content_type"]) else _TOKENS_FOR_A_FILE * BYTES_IN_A_TOKEN


async def remember(thread: HeldThread, key: str, messages: list[Message], files: Mapping[str, Blob]) -> None:
    """Add a conversation to a thread. Its pictures and files are stored once, as attachments of the run."""
    files, concealer = dict(files), Concealer()
    kept = [_with_attachments(message, files) for message in messages]
    for part in media_in(kept):
        if part["type"] == "attachment":
            await thread.attach(await files[part["attachment"]["sha256"]].read())
    # The model's own turns are masked already, and their signatures must not change.
    kept = [message if "provider_state" in message else concealer.data(message) for message in kept]
    await thread.add(key, json.dumps(kept, default=str).encode())


def _with_attachments(message: Message, files: dict[str, Blob]) -> Message:
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": [_as_attachment(part, files) for part in parts]}


def _as_attachment(part: Message, files: dict[str, Blob]) -> Message:
    kind, separator, data = part.get("image_url", {}).get("url", "").partition(";base64,")
    if not (separator and kind.startswith("data:")):
        return part
    blob = Blob(base64.b64decode(data), name=UNNAMED, content_type=kind.removeprefix("data:"))
    files[blob.sha256] = blob
    return File(blob).part()
