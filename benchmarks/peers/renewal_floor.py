"""This script runs workload R on bare nats-py, with a process for each team and one for the join.

A run is six write-once messages, which are joined in memory. There are no contracts, deadlines or recovery, so this
is the floor: nothing that is built on JetStream in Python can cost much less.
"""

import asyncio
import collections
import contextlib
import json

import harness
import nats
import uvloop
import workload
from nats.js.api import RePublish
from workload import REVIEWERS, LegalReview, Package, Parts, Proposal, Request, Review

SLOTS = 64
PULL_SECONDS = 2
REVIEW_TYPES = {"finance": Review, "legal": LegalReview, "support": Review}
STEPS_READ_BY = {
    "sales": ["start"],
    "finance": ["sales"],
    "legal": ["sales"],
    "support": ["sales"],
    "join": ["finance", "legal", "support"],
}


async def write_once(jetstream, run_id, step, payload):
    headers = {"Nats-Expected-Last-Subject-Sequence": "0"}
    await jetstream.publish(f"r.{run_id}.{step}", payload.model_dump_json().encode(), headers=headers)


class Worker:
    """A worker pulls one role's messages, and asks only for as many as it has free slots."""

    def __init__(self, connection, role):
        self.connection = connection
        self.jetstream = connection.jetstream()
        self.role = role
        self.reviews = collections.defaultdict(dict)
        self.tasks = set()
        self.slot_freed = asyncio.Event()
        self.pull_ended = asyncio.Event()
        self.messages_due = 0

    async def run(self):
        inbox = self.connection.new_inbox()
        await self.connection.subscribe(inbox, cb=self.receive)
        print(harness.READY)
        while True:
            while len(self.tasks) >= SLOTS:
                self.slot_freed.clear()
                await self.slot_freed.wait()
            self.messages_due = SLOTS - len(self.tasks)
            self.pull_ended.clear()
            pull = json.dumps({"batch": self.messages_due, "expires": PULL_SECONDS * 10**9}).encode()
            await self.connection.publish(f"$JS.API.CONSUMER.MSG.NEXT.RUNS.{self.role}", pull, reply=inbox)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.pull_ended.wait(), PULL_SECONDS + 0.5)

    async def receive(self, message):
        if message.reply:
            self.tasks.add(asyncio.create_task(self.handle(message)))
            self.messages_due -= 1
        else:  # A message with no reply subject is a status, which ends the pull request.
            self.messages_due = 0
        if self.messages_due <= 0:
            self.pull_ended.set()

    async def handle(self, message):
        _, run_id, step = message.subject.split(".")
        result = await self.compute(run_id, step, message.data)
        if result is not None:
            await write_once(self.jetstream, run_id, self.role, result)
        await message.ack()
        self.tasks.discard(asyncio.current_task())
        self.slot_freed.set()

    async def compute(self, run_id, step, data):
        """Return this role's result, or None if the join still waits for another review."""
        if self.role == "sales":
            return await workload.sales(Request.model_validate_json(data))
        if self.role in REVIEWERS:
            return await REVIEWERS[self.role](Proposal.model_validate_json(data))
        self.reviews[run_id][step] = REVIEW_TYPES[step].model_validate_json(data)
        if len(self.reviews[run_id]) < len(REVIEW_TYPES):
            return None
        proposal = Proposal(run_id=run_id, amount=0, notes="")
        return await workload.join(Parts(proposal=proposal, **self.reviews.pop(run_id)))


async def serve(role, url):
    await Worker(await nats.connect(url), role).run()


async def drive(rig, arguments, url):
    connection = await nats.connect(url)
    jetstream = connection.jetstream(timeout=30)
    announce_results = RePublish(src="r.*.join", dest="done.{{wildcard(1)}}")
    await jetstream.add_stream(name="RUNS", subjects=["r.>"], republish=announce_results)
    for role, steps in STEPS_READ_BY.items():
        subjects = [f"r.*.{step}" for step in steps]
        await jetstream.add_consumer("RUNS", durable_name=role, filter_subjects=subjects, max_ack_pending=10_000)
    rig.start_workers(STEPS_READ_BY, url)
    waiting = {}

    async def receive_result(message):
        _, run_id = message.subject.split(".")
        waiting.pop(run_id).set_result(Package.model_validate_json(message.data))

    async def run_one(request: Request) -> Package:
        result = asyncio.get_running_loop().create_future()
        waiting[request.run_id] = result
        await write_once(jetstream, request.run_id, "start", request)
        return await result

    await connection.subscribe("done.*", cb=receive_result)
    await harness.measure(rig, arguments, run_one)
    await connection.close()


def main():
    arguments = harness.argument_parser().parse_args()
    if arguments.worker:
        uvloop.run(serve(arguments.worker, arguments.url))
        return
    with harness.Rig() as rig:
        uvloop.run(drive(rig, arguments, rig.start_nats()))


if __name__ == "__main__":
    main()
