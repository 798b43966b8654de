"""This script runs the four shapes on handfast. The coordinators are one service, and the agents they use another.

`chain` and `map` are flows. `calls` does the chain's work with `ctx.call`, and `scatter` does the map's work with
`ctx.emit` and a join.
"""

import asyncio

import harness
from workload import CHAIN_LENGTH, ITEM_COUNT, NOTES, Request

from handfast import Context, Event, Flow, Mesh, agent, join


class ChainStarted(Event, name="chain.started"):
    notes: str


class CallsStarted(Event, name="calls.started"):
    notes: str


class MapStarted(Event, name="map.started"):
    notes: str


class ScatterStarted(Event, name="scatter.started"):
    notes: str


class Count(Event, name="count"):
    value: int
    notes: str


class Item(Event, name="item"):
    value: int
    notes: str


class Counted(Event, name="counted"):
    value: int
    notes: str


class Total(Event, name="total"):
    value: int


START_EVENTS = {"chain": ChainStarted, "calls": CallsStarted, "map": MapStarted, "scatter": ScatterStarted}


@agent(owner="math", subscribe=False, concurrency=64)
async def add(count: Count) -> Count:
    return Count(value=count.value + 1, notes=NOTES)


@agent(owner="math", concurrency=64)
async def add_item(item: Item) -> Counted:
    return Counted(value=item.value + 1, notes=NOTES)


def build_chain() -> Flow:
    """Build a flow in which each node passes the previous node's output to `add`."""
    flow = Flow("chain", owner="lead", input=ChainStarted, output=Total)
    nodes = [flow.agent("n0", "add", {"value": 0, "notes": "{{input.notes}}"})]
    for number in range(1, CHAIN_LENGTH):
        nodes.append(flow.agent(f"n{number}", "add", "{{" + nodes[-1] + ".output}}"))
    end = flow.output("end", {"value": "{{" + nodes[-1] + ".output.value}}"})
    flow.chain(*nodes, end)
    return flow


def build_map() -> Flow:
    """Build a flow whose loop passes each item to `add`."""
    flow = Flow("map", owner="lead", input=MapStarted, output=Total)
    body = {"type": "agent", "params": {"agent": "add", "input": {"value": "{{item}}", "notes": "{{input.notes}}"}}}
    loop = flow.loop("each", list(range(ITEM_COUNT)), body, concurrency=64)
    end = flow.output("end", {"value": "{{size(each.output)}}"})
    flow.chain(loop, end)
    return flow


chain_flow = build_chain()
map_flow = build_map()


@agent(owner="lead", concurrency=64)
async def calls(start: CallsStarted, ctx: Context) -> Total:
    count = Count(value=0, notes=start.notes)
    for _ in range(CHAIN_LENGTH):
        count = await ctx.call("add", count, returns=Count)
    return Total(value=count.value)


@agent(owner="lead", emits=[Item])
async def scatter(start: ScatterStarted, ctx: Context) -> None:
    for value in range(ITEM_COUNT):
        ctx.emit(Item(value=value, notes=start.notes))


@join(owner="lead", deadline=600)
async def gather(start: ScatterStarted, counted: list[Counted]) -> Total:
    return Total(value=len(counted))


async def drive(rig, arguments, url):
    start_event = START_EVENTS[arguments.workload]
    async with Mesh(url) as mesh:

        async def run_one(request: Request) -> int:
            run = await mesh.publish(start_event(notes=request.notes), run_id=request.run_id)
            total = await run.result(Total, timeout=100)
            return total.value

        await harness.measure(rig, arguments, run_one)


def main():
    arguments = harness.argument_parser().parse_args()
    with harness.Rig() as rig:
        url = rig.start_nats()
        # The agents start first, because a flow is checked against the agents that it names.
        rig.start_handfast_services(__file__, {"math": ["add", "add_item"]}, url)
        rig.start_handfast_services(__file__, {"lead": ["chain_flow", "map_flow", "calls", "scatter", "gather"]}, url)
        asyncio.run(drive(rig, arguments, url))


if __name__ == "__main__":
    main()
