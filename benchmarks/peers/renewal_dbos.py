"""This script runs workload R on DBOS with PostgreSQL.

The driver hosts the coordinating workflow, whose own steps are sales and the join. Finance, legal and support are
separate applications, each with a process and a queue.
"""

import threading

import harness
import uvloop
import workload
from dbos import DBOS, SetWorkflowID
from workload import REVIEWERS, Package, Parts, Request

# DBOS polls its queues and results once a second by default. These intervals are tuned for each load.
POLL_SECONDS_ALONE = 0.01
POLL_SECONDS_UNDER_LOAD = 0.3

sales = DBOS.step()(workload.sales)
join = DBOS.step()(workload.join)


def launch(role, workflow, url, poll_seconds, **config):
    """Start a DBOS application that has one workflow and one queue, all named after the role."""
    DBOS(config={"name": role, "system_database_url": url, **config})
    DBOS.workflow(name=role)(workflow)
    DBOS.launch()
    DBOS.register_queue(role, polling_interval_sec=poll_seconds)


def serve(team, url, poll_seconds):
    """Serve a team's handler as a workflow with no steps, so that its result is its only checkpoint."""
    launch(team, REVIEWERS[team], url, poll_seconds)
    print(harness.READY)
    threading.Event().wait()


def drive(rig, arguments, url, poll_seconds):
    async def renewal(request: Request) -> Package:
        proposal = await sales(request)
        handles = []
        for team in REVIEWERS:
            options = {"application_name": team, "queue_name": team, "workflow_name": team}
            handles.append(await DBOS.enqueue_workflow_with_options_async(options, proposal))
        finance, legal, support = [await handle.get_result(polling_interval_sec=poll_seconds) for handle in handles]
        return await join(Parts(proposal=proposal, finance=finance, legal=legal, support=support))

    async def run_one(request: Request) -> Package:
        with SetWorkflowID(request.run_id):
            handle = await DBOS.start_workflow_async(renewal, request)
        return await handle.get_result()

    launch("coordinator", renewal, url, poll_seconds, log_level="ERROR")
    rig.start_workers(REVIEWERS, url)
    uvloop.run(harness.measure(rig, arguments, run_one))
    DBOS.destroy()


def main():
    arguments = harness.argument_parser().parse_args()
    poll_seconds = POLL_SECONDS_ALONE if arguments.concurrency == 1 else POLL_SECONDS_UNDER_LOAD
    if arguments.worker:
        serve(arguments.worker, arguments.url, poll_seconds)
        return
    with harness.Rig() as rig:
        drive(rig, arguments, rig.start_postgres(), poll_seconds)


if __name__ == "__main__":
    main()
