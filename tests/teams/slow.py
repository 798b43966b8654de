"""Handlers that take long."""

import asyncio
import ctypes
import os
import time
from collections.abc import Iterator
from typing import Annotated

from handfast import Context, Escalate, Resource, Retry, agent
from handfast.contracts.errors import Timeout, WorkerCrashed

from support.events import Answer, Ask, Left, Right
from teams import note, released


@agent(owner="test", concurrency=2)
async def awaits(ask: Ask, ctx: Context) -> Answer:
    note("began", ctx)
    await asyncio.sleep(float(ask.text))
    return Answer()


@agent(owner="test", concurrency=2)
def blocks_a_thread(ask: Ask, ctx: Context) -> Answer:
    note("began", ctx)
    time.sleep(float(ask.text))
    return Answer()


@agent(owner="test", concurrency=2)
async def blocks_the_loop(ask: Ask, ctx: Context) -> Answer:
    note("began", ctx)
    time.sleep(float(ask.text) / 2)
    return Answer()


@agent(owner="test", timeout=3600, concurrency=1)
def held(ask: Ask, ctx: Context) -> Answer:
    note("began", ctx)
    while not released():
        time.sleep(0.02)
    note("ended", ctx)
    return Answer(text=str(os.getpid()))


def slow_to_close() -> Iterator[None]:
    yield
    while not released():
        time.sleep(0.02)


@agent(owner="test")
def borrows(ask: Ask, ctx: Context, pool: Annotated[None, Resource(slow_to_close)]) -> Answer:
    return held.handler(ask, ctx)


@agent(owner="test", concurrency=4)
def holds_the_gil(ask: Ask, ctx: Context) -> Answer:
    note("began", ctx)
    ctypes.PyDLL(None).sleep(int(ask.text))
    return Answer()


@agent(owner="test", timeout=2)
async def bystander(left: Left, ctx: Context) -> Right:
    """It ends just after the GIL has been held in its process, which takes longer than its timeout."""
    note("stood by", ctx)
    while True:
        before = time.monotonic()
        await asyncio.sleep(0.02)
        if time.monotonic() - before > 2:
            return Right()


@agent(owner="test", timeout=0.3, concurrency=1, errors={Timeout: Retry(2, delay=0)})
def overruns(ask: Ask, ctx: Context) -> Answer:
    note("began", ctx)
    while ask.text and not released():
        time.sleep(0.02)
    note("ended", ctx)
    return Answer()


@agent(owner="test")
async def echo(ask: Ask) -> Answer:
    return Answer(text=ask.text)


held_or_escalated = agent(owner="test", name="careful", errors={WorkerCrashed: Escalate("people")})(held.handler)
