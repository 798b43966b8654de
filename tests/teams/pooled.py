"""Agents with resources, whose generators misbehave as TEST_FAULT says."""

import asyncio
import os
import threading
from pathlib import Path
from typing import Annotated

from handfast import Resource, agent

from support.events import Answer, Ask
from teams import released
from teams.waiting import until


def happen(what):
    with Path(os.environ["TEST_FOLDER"], "happened").open("a") as file:
        file.write(f"{what}\n")


def act(what):
    happen(what)
    fault, _, place = os.environ.get("TEST_FAULT", "").partition(" ")
    fault = fault if place == what else None
    if fault == "raise":
        raise ConnectionError(f"cannot reach postgres://ann:hunter2hunter2@db with {os.environ['DB_TOKEN']}")
    if fault == "block":
        threading.Event().wait()
    return fault


def first():
    act("open first")
    yield "first"
    act("close first")


def plain():
    act("open plain")
    yield "plain"
    act("close plain")


async def pool():
    if act("open pool") == "hang":
        await asyncio.Event().wait()
    yield "pool"
    if act("close pool") == "hang":
        await asyncio.Event().wait()


@agent(owner="test")
async def uses(
    ask: Ask,
    one: Annotated[str, Resource(first)],
    two: Annotated[str, Resource(plain)],
    three: Annotated[str, Resource(pool)],
) -> Answer:
    happen("begin")
    await until(released)
    happen("end")
    return Answer(text=f"{one} {two} {three}")
