"""This script runs workload R on Temporal's development server, which is not Temporal's production set-up.

The driver hosts the coordinating workflow and the join. Each of the four teams has a process and a task queue.
Temporal is tuned for speed: it starts work eagerly, has one partition for each queue, and runs without its sandbox.
"""

import asyncio
from datetime import timedelta

import harness
import uvloop
import workload
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import UnsandboxedWorkflowRunner, Worker
from workload import REVIEWERS, LegalReview, Package, Parts, Proposal, Request, Review

TEAMS = {"sales": workload.sales, **REVIEWERS}
ACTIVITY_TIMEOUT = timedelta(seconds=10)  # Temporal requires a timeout and has no default.

# The server's rate of polling for tasks to dispatch is tuned for each load. The rate under load is its default.
POLLS_PER_SECOND_ALONE = 1000
POLLS_PER_SECOND_UNDER_LOAD = 20


def call(role, argument, result_type):
    """Start a role's activity. The activity and its task queue are both named after the role."""
    return workflow.execute_activity(
        role, argument, task_queue=role, result_type=result_type, start_to_close_timeout=ACTIVITY_TIMEOUT
    )


@workflow.defn
class Renewal:
    @workflow.run
    async def run(self, request: Request) -> Package:
        proposal = await call("sales", request, Proposal)
        finance, legal, support = await asyncio.gather(
            call("finance", proposal, Review), call("legal", proposal, LegalReview), call("support", proposal, Review)
        )
        parts = Parts(proposal=proposal, finance=finance, legal=legal, support=support)
        return await call("coordinator", parts, Package)


async def connect(address) -> Client:
    return await Client.connect(address, data_converter=pydantic_data_converter)


def build_worker(client, role, handler, **options) -> Worker:
    return Worker(client, task_queue=role, activities=[activity.defn(name=role)(handler)], **options)


async def serve(team, address):
    async with build_worker(await connect(address), team, TEAMS[team]):
        print(harness.READY)
        await asyncio.Event().wait()


async def drive(rig, arguments, address):
    client = await connect(address)

    async def run_one(request: Request) -> Package:
        handle = await client.start_workflow(
            Renewal.run, request, id=request.run_id, task_queue="coordinator", request_eager_start=True
        )
        return await handle.result()

    runner = UnsandboxedWorkflowRunner()
    async with build_worker(client, "coordinator", workload.join, workflows=[Renewal], workflow_runner=runner):
        await harness.measure(rig, arguments, run_one)


def main():
    arguments = harness.argument_parser().parse_args()
    if arguments.worker:
        uvloop.run(serve(arguments.worker, arguments.url))
        return
    polls_per_second = POLLS_PER_SECOND_ALONE if arguments.concurrency == 1 else POLLS_PER_SECOND_UNDER_LOAD
    tuning = {
        "system.enableActivityEagerExecution": True,
        "system.enableEagerWorkflowStart": True,
        "history.transferProcessorMaxPollRPS": polls_per_second,
        "matching.numTaskqueueReadPartitions": 1,
        "matching.numTaskqueueWritePartitions": 1,
    }
    with harness.Rig() as rig:
        address = rig.start_temporal(tuning)
        rig.start_workers(TEAMS, address)
        uvloop.run(drive(rig, arguments, address))


if __name__ == "__main__":
    main()
