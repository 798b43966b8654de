"""Workload R on bare nats-py: six guarded writes a run, joined in one process's memory, with no contracts or recovery.

`python floor.py NAME` is one of its five services.
"""

import asyncio
import collections
import json
import os
import sys
import uuid

import nats
import uvloop
from nats.js.api import RePublish
from pydantic import BaseModel

SLOTS = 64
BRANCHES = ["finance", "legal", "support"]
INPUTS = {"sales": ["request"], "renewal": BRANCHES} | {name: ["sales"] for name in BRANCHES}


class Noted(BaseModel):
    notes: str


async def store(stream, run, step, event):
    guard = {"Nats-Expected-Last-Subject-Sequence": "0"}
    await stream.publish(f"floor.{run}.{step}", event.model_dump_json().encode(), headers=guard)


async def driver(client, notes):
    """Sets the stream up, and returns the function that makes one run."""
    stream, waiting = client.jetstream(timeout=30), {}
    echo = RePublish(src="floor.*.renewal", dest="packaged.{{wildcard(1)}}")
    await stream.add_stream(name="floor", subjects=["floor.>"], republish=echo)
    for name, steps in INPUTS.items():
        await stream.add_consumer("floor", durable_name=name, filter_subjects=[f"floor.*.{step}" for step in steps])

    async def packaged(message):
        waiting.pop(message.subject.partition(".")[2]).set_result(Noted.model_validate_json(message.data))

    async def one_run():
        result = waiting[run := uuid.uuid4().hex] = asyncio.Future()
        await store(stream, run, "request", Noted(notes=notes))
        await result

    await client.subscribe("packaged.*", cb=packaged)
    return one_run


async def serve(name):
    client = await nats.connect(os.environ["HANDFAST_URL"])
    stream, inbox, arrived, tasks = client.jetstream(), client.new_inbox(), collections.Counter(), set()
    owed = 0

    async def ask(count):
        await client.publish(f"$JS.API.CONSUMER.MSG.NEXT.floor.{name}", json.dumps({"batch": count}).encode(), inbox)

    async def handle(message):
        nonlocal owed
        run, event = message.subject.split(".")[1], Noted.model_validate_json(message.data)
        arrived[run] += 1
        if arrived[run] == len(INPUTS[name]):
            del arrived[run]
            await store(stream, run, name, event)
        await message.ack()
        if (owed := owed + 1) == SLOTS // 4:
            owed = 0
            await ask(SLOTS // 4)

    async def received(message):
        tasks.add(task := asyncio.create_task(handle(message)))
        task.add_done_callback(tasks.discard)

    await client.subscribe(inbox, cb=received)
    await ask(SLOTS)
    print("serving")
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1]))
