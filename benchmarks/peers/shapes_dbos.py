"""This script runs the chain and the map on DBOS with PostgreSQL.

The steps run in the workflow's own process with no queue, which is DBOS's best case.
"""

import asyncio

import harness
import uvloop
from dbos import DBOS, SetWorkflowID
from workload import CHAIN_LENGTH, ITEM_COUNT, NOTES, Request


@DBOS.step()
async def add(count):
    return {"value": count["value"] + 1, "notes": NOTES}


@DBOS.workflow()
async def chain(notes):
    count = {"value": 0, "notes": notes}
    for _ in range(CHAIN_LENGTH):
        count = await add(count)
    return count["value"]


@DBOS.workflow()
async def each(notes):
    counted = await asyncio.gather(*(add({"value": value, "notes": notes}) for value in range(ITEM_COUNT)))
    return len(counted)


def main():
    arguments = harness.argument_parser().parse_args()
    workflow = chain if arguments.workload == "chain" else each

    async def run_one(request: Request) -> int:
        with SetWorkflowID(request.run_id):
            return await workflow(request.notes)

    with harness.Rig() as rig:
        DBOS(config={"name": "shapes", "system_database_url": rig.start_postgres(), "log_level": "ERROR"})
        DBOS.launch()
        uvloop.run(harness.measure(rig, arguments, run_one))
        DBOS.destroy()


if __name__ == "__main__":
    main()
