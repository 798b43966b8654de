"""Time for each node of a flow as the flow grows, and for each item as a loop does. Every node calls an agent."""

import statistics
import tempfile
import time
from pathlib import Path

import uvloop

from handfast import Event, Flow, Mesh, Service, agent
from handfast.bus.server.binary import find_server
from handfast.bus.server.embedded import EmbeddedServer


class Start(Event, name="start"): ...


class Number(Event, name="number"):
    value: int


class Done(Event, name="done"):
    value: int


@agent(owner="a", subscribe=False)
async def add(number: Number) -> Number:
    return Number(value=number.value + 1)


def chain(size):
    flow = Flow("chain", owner="a", input=Start, output=Done)
    nodes = [flow.agent(f"n{n}", add, f"{{{{n{n - 1}.output}}}}" if n else {"value": 0}) for n in range(size)]
    flow.chain(*nodes, flow.output("end", f"{{{{{nodes[-1]}.output}}}}"))
    return flow


def loop(size):
    flow = Flow("loop", owner="a", input=Start, output=Done)
    body = {"type": "agent", "params": {"agent": "add", "input": {"value": "{{item}}"}}}
    each = flow.loop("each", list(range(size)), body, concurrency=16)
    flow.chain(each, flow.output("end", {"value": "{{size(each.output)}}"}))
    return flow


async def main(url):
    for shape, size in ((chain, 20), (chain, 200), (loop, 100), (loop, 1000)):
        settings, took = {"url": url, "namespace": f"{shape.__name__}{size}"}, []
        async with Service(add, shape(size), **settings), Mesh(**settings) as mesh:
            for _ in range(4):
                began = time.perf_counter()
                assert (await (await mesh.publish(Start())).result(Done)).value == size
                took.append(time.perf_counter() - began)
        print(f"{shape.__name__} of {size}: {statistics.median(took[1:]) / size * 1000:.1f} ms each", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, EmbeddedServer(find_server(None, print), Path(folder)) as server:
        uvloop.run(main(server.url))
