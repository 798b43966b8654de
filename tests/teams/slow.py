"""Handlers that take long."""

import asyncio
import os
import time

from handfast import Context, Escalate, agent
from handfast.contracts.errors import WorkerCrashed

from support.events import Answer, Ask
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


@agent(owner="test")
async def echo(ask: Ask) -> Answer:
    return Answer(text=ask.text)


held_or_escalated = agent(owner="test", name="careful", errors={WorkerCrashed: Escalate("people")})(held.handler)
