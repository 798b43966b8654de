"""The chart's triggers, read from a real server's monitoring port as KEDA's nats-jetstream scaler reads them."""

import asyncio
import math

import httpx
import pytest

from handfast import Event, Flow, Schedule, Tick, agent, join
from handfast.bus.server.embedded import EmbeddedServer

from support import Stack, free_port, step_when, until
from support.events import Answer, Ask, Left, Right
from system.deploy.tools import rendered

TIMERS = ("soon", "parked", "deadline", "cancelled", "watch~_failed", "watch~_none")
"""No work queues in these for lack of replicas. The last two wake every join at any failure in the mesh."""


class Go(Event, name="test.go"):
    text: str = ""


@pytest.fixture
async def stack(nats_program, tmp_path):
    monitor = f"127.0.0.1:{free_port()}"
    with EmbeddedServer(nats_program, tmp_path / "nats", http=monitor) as server:
        async with Stack(tmp_path, url=server.url) as stack:
            stack.monitor = monitor
            yield stack


class Scaler:
    def __init__(self, stack, **agents):
        scaling = {"enabled": True, "monitor": stack.monitor, "agents": agents}
        made = rendered({"image": "a", "service": {"secret": "a", "scaling": scaling}})
        [scaled] = [one for one in made if one["kind"] == "ScaledObject"]
        self.triggers = [trigger["metadata"] for trigger in scaled["spec"]["triggers"]]

    async def lags(self):
        [(monitor, account, name)] = {
            (one["natsServerMonitoringEndpoint"], one["account"], one["stream"]) for one in self.triggers
        }
        async with httpx.AsyncClient(verify=False) as web:
            answer = await web.get(f"http://{monitor}/jsz", params={"acc": account, "consumers": "true"})
        [stream] = [one for one in answer.json()["account_details"][0]["stream_detail"] if one["name"] == name]
        return {one["name"]: one["num_pending"] + one["num_ack_pending"] for one in stream["consumer_detail"]}

    async def wanted(self):
        """Kubernetes takes the most replicas that any trigger asks for. A missing consumer is an error."""
        lags = await self.lags()
        return max(math.ceil(lags[one["consumer"]] / int(one["lagThreshold"])) for one in self.triggers)

    async def wants_over(self, replicas):
        async def reached():
            return await self.wanted() > replicas

        await until(reached)

    async def wants_none(self):
        async def reached():
            return await self.wanted() == 0

        await until(reached)


def flow_calling(name, *, sleeps=False, **options):
    flow = Flow("route", owner="a", input=Go, output=Answer, **options)
    nodes = [flow.agent("call", name, {"text": "{{input.text}}"})]
    nodes += [flow.wait("sleep", duration="1h"), flow.wait("late", event=Right)] if sleeps else []
    flow.chain(*nodes, flow.output("end", {"text": "done"}))
    return flow


async def publish(stack, model, count):
    return await asyncio.gather(*(stack.mesh.publish(model(text=str(number))) for number in range(count)))


async def test_the_triggers_name_each_consumer_that_work_queues_in_and_no_other(stack):
    async def echo(ask: Ask) -> None: ...
    async def nightly(tick: Tick) -> None: ...
    async def gather(go: Go, left: Left) -> None: ...
    async def take_back(go: Go) -> None: ...

    await stack.serve(
        agent(owner="a", name="plain")(echo),
        agent(owner="a", name="called", subscribe=False)(echo),
        agent(owner="a", name="ordered", ordered_by="text")(echo),
        agent(owner="a", name="fair", fair_by="text", subscribe=False)(echo),
        agent(owner="a", schedule=Schedule("0 2 * * *", timezone="UTC"))(nightly),
        join(owner="a", deadline=60, external=[Left])(gather),
        join(owner="a", name="saga", deadline=60, external=[Left], undo=take_back)(gather),
        flow_calling("called", sleeps=True, ordered_by="text"),
    )
    gathering = {"kind": "join", "input": "test.go", "waitsFor": ["test.left"]}
    scaler = Scaler(
        stack,
        plain="test.ask",
        called={},
        ordered={"input": "test.ask", "line": True},
        fair={"line": True},
        nightly=None,
        gather=gathering,
        saga=gathering | {"undo": True},
        route={"kind": "flow", "input": "test.go", "line": True, "waitsFor": ["test.right"]},
    )
    queues = [name for name in await scaler.lags() if not name.partition("~")[2].startswith(TIMERS)]
    assert sorted(one["consumer"] for one in scaler.triggers) == sorted(queues)


@pytest.mark.parametrize("caller", ["flow", "client"])
async def test_an_agent_that_is_only_called_scales_on_its_calls(stack, caller):
    may_end = asyncio.Event()

    @agent(owner="a", subscribe=False)
    async def slow(ask: Ask) -> Answer:
        await may_end.wait()
        return Answer()

    await stack.serve(slow, flow_calling("slow"))
    scaler = Scaler(stack, slow={})
    assert await scaler.wanted() == 0
    if caller == "flow":
        await publish(stack, Go, 80)
    else:
        await asyncio.gather(*(stack.mesh.call("slow", Ask()) for _ in range(80)))
    await scaler.wants_over(4)
    may_end.set()
    await scaler.wants_none()


@pytest.mark.parametrize("option", ["ordered_by", "fair_by"])
async def test_a_line_asks_for_replicas_for_as_long_as_its_slots_are_full(stack, option):
    may_end, running = asyncio.Event(), []

    @agent(owner="a", concurrency=4, **{option: "text"})
    async def slow(ask: Ask) -> None:
        running.append(ask)
        await may_end.wait()

    await stack.serve(slow)
    scaler = Scaler(stack, slow={"input": "test.ask", "line": True, "concurrency": 4})
    await publish(stack, Ask, 120)

    async def the_line_has_them():
        return (await scaler.lags())["slow~input~test~ask"] <= 4

    await until(the_line_has_them)
    for replicas in (1, 2, 3):
        await until(lambda replicas=replicas: len(running) == 4 * replicas)
        await scaler.wants_over(replicas)
        await stack.serve(slow)
    may_end.set()
    await until(lambda: len(running) == 120)
    await scaler.wants_none()


async def test_steps_that_wait_for_one_key_ask_for_no_more_replicas(stack):
    @agent(owner="a", ordered_by="text")
    async def slow(ask: Ask) -> None:
        await asyncio.Future()

    await stack.serve(slow)
    scaler = Scaler(stack, slow={"input": "test.ask", "line": True})
    await asyncio.gather(*(stack.mesh.publish(Ask(text="one key")) for _ in range(80)))

    async def one_is_enough():
        return await scaler.wanted() == 1

    await until(one_is_enough)
    assert (await stack.agent("slow")).backlog > 70


async def test_a_join_scales_on_its_work_and_not_on_the_runs_that_it_waits_for(stack):
    may_end = asyncio.Event()

    @join(owner="a", deadline=3600, external=[Left])
    async def gather(go: Go, left: Left) -> None:
        await may_end.wait()

    await stack.serve(gather)
    scaler = Scaler(stack, gather={"kind": "join", "input": "test.go", "waitsFor": ["test.left"]})
    runs = await publish(stack, Go, 80)
    await scaler.wants_none()
    await asyncio.gather(*(run.publish(Left(), key="late") for run in runs))
    await scaler.wants_over(4)
    may_end.set()
    await scaler.wants_none()


async def test_a_flow_scales_on_its_inputs_and_replies_and_not_on_the_runs_that_sleep(stack):
    @agent(owner="a", subscribe=False)
    async def echo(ask: Ask) -> Answer:
        return Answer()

    flow = flow_calling("echo", sleeps=True)
    await stack.register(echo, flow)
    scaler = Scaler(stack, route={"kind": "flow", "input": "test.go", "waitsFor": ["test.right"]})
    runs = await publish(stack, Go, 80)
    assert await scaler.wanted() == 5
    async with stack.service(flow):
        await scaler.wants_none()
    await stack.serve(echo)
    await scaler.wants_over(4)
    await stack.serve(flow)
    await scaler.wants_none()
    await step_when(runs[0], "route", "waiting")
