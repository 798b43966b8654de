"""This script runs the chain and the map on bare nats-py, with a coordinator and a worker in two processes.

Each step is a stored call and a stored reply. State is kept in memory, and there are no contracts and no recovery.
With --unstored-calls, a call is a plain message and only replies are stored. That is the floor for a coordinator that
can work out its calls again from the replies.
"""

import asyncio
import collections
import json

import harness
import nats
import uvloop
from nats.js.api import RePublish
from workload import CHAIN_LENGTH, ITEM_COUNT, NOTES, Request

KINDS_READ_BY = {"math": ["call"], "lead": ["start", "reply"]}


def encode(value):
    return json.dumps({"value": value, "notes": NOTES}).encode()


def decode(data):
    return json.loads(data)["value"]


async def write_once(jetstream, subject, value):
    await jetstream.publish(subject, encode(value), headers={"Nats-Expected-Last-Subject-Sequence": "0"})


class Worker:
    """A worker plays one role: `math` answers calls, and `lead` coordinates the chain or the map."""

    def __init__(self, connection, arguments):
        self.connection = connection
        self.jetstream = connection.jetstream(timeout=30)
        self.role = arguments.worker
        self.workload = arguments.workload
        self.unstored_calls = arguments.unstored_calls
        self.reply_counts = collections.Counter()
        self.tasks = set()

    async def run(self):
        await self.connection.subscribe(f"to.{self.role}", cb=self.receive)
        if self.role == "math":
            await self.connection.subscribe("plain.>", cb=self.receive)
        await self.connection.flush()
        print(harness.READY)
        await asyncio.Event().wait()

    async def receive(self, message):
        task = asyncio.create_task(self.handle(message))
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def handle(self, message):
        _, run_id, kind, step = message.subject.split(".")
        value = decode(message.data)
        if self.role == "math":
            await write_once(self.jetstream, f"r.{run_id}.reply.{step}", value + 1)
        elif self.workload == "chain":
            await self.advance_chain(run_id, value)
        else:
            await self.advance_map(run_id, kind)
        if message.reply:  # An unstored call needs no acknowledgement.
            await message.ack()

    async def advance_chain(self, run_id, value):
        if value == CHAIN_LENGTH:
            await write_once(self.jetstream, f"r.{run_id}.end.0", value)
        else:
            await self.call(run_id, value)

    async def advance_map(self, run_id, kind):
        if kind == "start":
            await asyncio.gather(*(self.call(run_id, value) for value in range(ITEM_COUNT)))
            return
        self.reply_counts[run_id] += 1
        if self.reply_counts[run_id] == ITEM_COUNT:
            await write_once(self.jetstream, f"r.{run_id}.end.0", self.reply_counts.pop(run_id))

    async def call(self, run_id, value):
        """Ask `math` to add one to a value. The value is unique in its run, so it also names the step."""
        if self.unstored_calls:
            await self.connection.publish(f"plain.{run_id}.call.{value}", encode(value))
        else:
            await write_once(self.jetstream, f"r.{run_id}.call.{value}", value)


async def serve(arguments):
    await Worker(await nats.connect(arguments.url), arguments).run()


async def drive(rig, arguments, url):
    connection = await nats.connect(url)
    jetstream = connection.jetstream(timeout=30)
    announce_results = RePublish(src="r.*.end.0", dest="done.{{wildcard(1)}}")
    await jetstream.add_stream(name="RUNS", subjects=["r.>"], republish=announce_results)
    for role, kinds in KINDS_READ_BY.items():
        subjects = [f"r.*.{kind}.*" for kind in kinds]
        await jetstream.add_consumer(
            "RUNS", durable_name=role, deliver_subject=f"to.{role}", filter_subjects=subjects, max_ack_pending=10_000
        )
    rig.start_workers(KINDS_READ_BY, url)
    waiting = {}

    async def receive_result(message):
        _, run_id = message.subject.split(".")
        waiting.pop(run_id).set_result(decode(message.data))

    async def run_one(request: Request) -> int:
        result = asyncio.get_running_loop().create_future()
        waiting[request.run_id] = result
        await write_once(jetstream, f"r.{request.run_id}.start.0", 0)
        return await result

    await connection.subscribe("done.*", cb=receive_result)
    await harness.measure(rig, arguments, run_one)
    await connection.close()


def main():
    parser = harness.argument_parser()
    parser.add_argument("--unstored-calls", action="store_true", help="store only the replies")
    arguments = parser.parse_args()
    if arguments.worker:
        uvloop.run(serve(arguments))
        return
    with harness.Rig() as rig:
        uvloop.run(drive(rig, arguments, rig.start_nats()))


if __name__ == "__main__":
    main()
