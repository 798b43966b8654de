"""A run as it happens."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable

from handfast.bus.client import Bus
from handfast.bus.log import Notice
from handfast.coordinator.views.description import event_view
from handfast.coordinator.views.models import EventView, Text
from handfast.core.facts import NOTE, matching
from handfast.core.run import Tree

_LONGEST_QUIET = 2.0
_MOST_UNREAD = 10_000


async def watch(
    bus: Bus, run: str, read_tree: Callable[[], Awaitable[Tree]], *, data: bool = True
) -> AsyncGenerator[EventView | Text | Tree]:
    """Also gives the tree each time that it is read, after its new events."""
    texts: list[Text] = []
    news, changed, given = asyncio.Event(), True, set[str]()

    def hear_text(agent: str, step: str, text: str) -> None:
        if len(texts) < _MOST_UNREAD:
            texts.append(Text(agent=agent, step=step, text=text))
        news.set()

    def hear_fact(notice: Notice) -> None:
        nonlocal changed
        changed = changed or notice.address.kind != NOTE
        news.set()

    listeners = [await bus.log.watch_text(run, hear_text), await bus.log.watch(matching(run), hear_fact)]
    try:
        while True:
            news.clear()
            must_read, changed = changed, False
            tree = await read_tree() if must_read else None
            heard, texts[:] = texts[:], []
            for text in heard:
                yield text
            for event_id, fact in tree.shown.items() if tree else ():
                if event_id not in given:
                    given.add(event_id)
                    yield await event_view(bus.log, fact, with_data=data)
            if tree:
                yield tree
                if tree.status != "waiting":
                    return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_QUIET):
                    await news.wait()
            changed = changed or not news.is_set()
    finally:
        for listener in listeners:
            await listener.stop()
