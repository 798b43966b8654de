"""Resources in a service: who shares them, when they open and close, and how their failures show."""

import asyncio
import contextlib
import contextvars
import sqlite3
import sys
import threading
from typing import Annotated

import httpx
import pytest

from handfast import AgentError, Context, Flow, Resource, Retry, agent, join
from handfast.contracts.exceptions import ContractRefused, UsageError
from handfast.contracts.resources import ResourceFailed
from handfast.ops.replay import Replay
from handfast.resources.shared import SharedResources

from support import free_port, settled, until
from support.events import Answer, Ask, Left, Right


class Down(AgentError, code="DOWN"): ...


def noting(name, happened):
    async def opener():
        happened.append(f"open {name}")
        yield name
        happened.append(f"close {name}")

    return opener


def taking(*openers):
    """Return an agent that answers with the values of two resources."""

    @agent(owner="a")
    async def takes(
        ask: Ask, a: Annotated[str, Resource(openers[0])], b: Annotated[str, Resource(openers[-1])]
    ) -> Answer:
        return Answer(text=f"{a} {b}")

    return takes


async def answer_of(mesh):
    return (await (await mesh.publish(Ask())).result(Answer, timeout=20)).text


async def test_agents_joins_retries_and_undos_share_one_resource(handfast_mesh):
    opened, seen = [], []

    def open_pool():
        opened.append(pool := object())
        yield pool

    Db = Annotated[object, Resource(open_pool)]
    only_for_the_undo = noting("archive", happened := [])

    def release(db: Db, ask: Ask, left: Left, archive: Annotated[str, Resource(only_for_the_undo)]) -> None:
        seen.append((archive, db))

    @agent(owner="a", errors={Down: Retry(2, delay=0)}, undo=release)
    async def reserve(db: Db, ctx: Context, ask: Ask) -> Left:
        seen.append(("reserve", db))
        if ctx.attempt == 1:
            raise Down
        return Left()

    @join(owner="a", deadline=60)
    def gather(ask: Ask, db: Db, left: Left) -> Right:
        seen.append(("gather", db))
        return Right()

    @agent(owner="b")
    def absent(right: Right) -> None: ...

    async with handfast_mesh(reserve, gather) as mesh:
        assert happened == ["open archive"]
        await mesh.absent(absent)
        run = await mesh.publish(Ask())
        await run.result(Right, timeout=20)
        await mesh.cancel(run.id)
        await until(lambda: len(seen) == 4)

    [pool] = opened
    assert seen == [("reserve", pool), ("reserve", pool), ("gather", pool), ("archive", pool)]


async def test_a_flow_calls_an_agent_that_has_a_resource(handfast_mesh, tmp_path):
    (path := tmp_path / "flow.yaml").write_text(
        "{version: 1, id: f, owner: a, input: test.left, output: out, edges: [{from: t, to: o}], nodes: ["
        "{id: t, type: agent, params: {agent: takes, input: {}}}, "
        "{id: o, type: output, params: {value: {text: '{{t.output.text}}'}}}]}"
    )
    async with handfast_mesh(taking(noting("pool", []))) as mesh:
        await mesh.stand_in("declares", Left, None)
        await mesh.serve(Flow.load(path))
        run = await mesh.publish(Left())
        assert await run.result_json("out", timeout=20) == {"text": "pool pool"}


async def test_a_service_is_neither_ready_nor_registered_until_its_resources_are_open(stack, mesh):
    began, may_open, port = asyncio.Event(), asyncio.Event(), free_port()

    async def slow():
        began.set()
        await may_open.wait()
        yield "slow"

    starting = asyncio.create_task(stack.serve(taking(slow), health_port=port))
    await began.wait()
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as health:
        ready, alive = await health.get("/readyz"), await health.get("/healthz")
    assert (ready.status_code, ready.text, alive.status_code) == (503, "opening the resource slow\n", 200)
    assert await mesh.agents() == []
    may_open.set()
    await starting
    assert await answer_of(mesh) == "slow slow"


async def test_a_resource_opens_after_those_that_it_needs_and_closes_before_them(stack, mesh):
    settings = noting("settings", happened := [])

    @contextlib.contextmanager
    def engine(given: Annotated[str, Resource(settings)], size: int = 2):
        happened.append("open engine")
        yield f"engine({given},{size})"
        happened.append("close engine")

    @contextlib.asynccontextmanager
    async def cache(given: Annotated[str, Resource(engine)]):
        yield f"cache({given})"
        happened.append("close cache")

    async with stack.service(taking(cache, settings)):
        assert await answer_of(mesh) == "cache(engine(settings,2)) settings"
    assert happened == ["open settings", "open engine", "close cache", "close engine", "close settings"]


async def test_a_deploy_that_the_gate_refuses_closes_its_resources(stack):
    @agent(owner="another team", name="takes")
    def registered(left: Left) -> None: ...

    await stack.serve(registered)
    with pytest.raises(ContractRefused):
        await stack.serve(taking(noting("pool", happened := [])))
    assert happened == ["open pool", "close pool"]


def never():
    return
    yield


async def never_async():
    return
    yield


@contextlib.asynccontextmanager
async def never_managed():
    return
    yield


def exits():
    sys.exit("set DATABASE_URL")
    yield


async def exits_async():
    sys.exit("set DATABASE_URL")
    yield


async def cancels():
    raise asyncio.CancelledError
    yield


def one_connection():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        yield connection


@pytest.mark.parametrize(
    ("opener", "why"),
    [
        (never, "ended without yielding"),
        (never_async, "ended without yielding"),
        (never_managed, "ended without yielding"),
        (exits, "could not be opened: SystemExit: set DATABASE_URL"),
        (exits_async, "could not be opened: SystemExit: set DATABASE_URL"),
        (cancels, "could not be opened: .*CancelledError"),
        (one_connection, "yields a SQLite connection .* check_same_thread=False"),
    ],
)
async def test_a_resource_that_does_not_open_stops_the_start(stack, mesh, opener, why):
    with pytest.raises(ResourceFailed, match=rf"^{__file__}:\d+: the resource {opener.__name__} {why}"):
        await stack.serve(taking(noting("first", happened := []), opener))
    assert happened == ["open first", "close first"]
    assert await mesh.agents() == []


def twice():
    yield 1
    yield 2


async def twice_async():
    yield 1
    yield 2


def leaky():
    yield
    raise OSError("cannot flush to redis://ann:hunter2hunter2@cache")


@pytest.mark.parametrize(
    ("opener", "why"),
    [
        (twice, "yields a second time"),
        (twice_async, "yields a second time"),
        (leaky, "failed while closing: OSError: cannot flush to redis://[secret]@cache"),
    ],
)
async def test_a_failure_to_close_is_logged_and_the_others_still_close(stack, caplog, opener, why):
    await stack.register(taking(noting("first", happened := []), opener))

    [logged] = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert logged.startswith(f"{__file__}:{opener.__code__.co_firstlineno + 2}: the resource {opener.__name__} {why}")
    assert happened == ["open first", "close first"]


async def test_a_generator_opens_and_closes_in_one_thread_or_task(stack):
    places, variable = [], contextvars.ContextVar("variable")

    def plain():
        places.append(threading.current_thread())
        yield
        places.append(threading.current_thread())

    async def in_a_task():
        token = variable.set(1)
        places.append(asyncio.current_task())
        yield
        variable.reset(token)
        places.append(asyncio.current_task())

    service = stack.service(taking(plain, in_a_task))
    await asyncio.create_task(service.__aenter__())
    await asyncio.create_task(service.__aexit__())

    assert places == [places[0], places[1], places[1], places[0]]
    assert places[0] is not threading.current_thread()


async def test_a_resource_that_fails_while_it_is_open_ends_the_service(stack):
    breaks = asyncio.Event()

    async def listener():
        async def listen():
            await breaks.wait()
            raise ConnectionError("the socket has closed")

        async with asyncio.TaskGroup() as group:
            group.create_task(listen())
            yield

    service = await stack.serve(taking(listener))
    breaks.set()

    with pytest.raises(ResourceFailed, match="listener has failed while it was in use: ConnectionError: the socket"):
        await service.forever()
    assert service.why_not_ready() == "a resource has failed"


async def test_a_replacement_is_a_value_or_a_generator_which_may_wrap_the_real_one(stack, mesh):
    happened = []
    real, unwanted = noting("real", happened), noting("unwanted", happened)

    def spy(inner: Annotated[str, Resource(real)]):
        yield f"spy({inner})"
        happened.append("close spy")

    async with stack.service(taking(real, unwanted), resources={real: spy, Annotated[str, Resource(unwanted)]: None}):
        assert await answer_of(mesh) == "spy(real) None"
    assert happened == ["open real", "close spy", "close real"]


async def test_a_test_mesh_replaces_what_a_resource_needs_and_opens_nothing_for_an_absent_agent(handfast_mesh):
    settings = noting("settings", happened := [])

    def engine(given: Annotated[str, Resource(settings)]):
        happened.append("open engine")
        yield given

    async with handfast_mesh(resources={settings: "fake"}) as mesh:
        await mesh.absent(takes := taking(engine))
        assert happened == []
        await mesh.serve(takes)
        assert await answer_of(mesh) == "fake fake"
    assert happened == ["open engine"]


async def test_a_key_that_names_no_resource_is_refused(stack):
    with pytest.raises(UsageError, match="key 'db', which names no resource"):
        stack.service(resources={"db": 1})


async def test_a_replay_opens_no_resource_and_refuses_a_step_that_uses_one_outside_once(stack, mesh):
    Db = Annotated[str, Resource(noting("pool", happened := []))]

    @agent(owner="a")
    async def careful(ask: Ask, ctx: Context, db: Db) -> Left:
        return Left(text=await ctx.once("read", lambda: db.upper()))

    @agent(owner="a")
    async def direct(ask: Ask, db: Db) -> Right:
        with contextlib.suppress(Exception):
            return Right(text=db.upper())
        return Right(text="POOL")

    async def replayed(code, resources=None):
        [one] = [one async for one in Replay(mesh.bus, mesh.registry, code, resources).latest(1)]
        return one

    await stack.serve(careful, direct)
    await settled(await mesh.publish(Ask()))

    assert (await replayed(careful)).verdict == "same"
    assert "a use of the resource opener" in (await replayed(direct)).refused
    assert happened == ["open pool"]
    resources = SharedResources()
    assert (await replayed(direct, resources)).verdict == "same"
    await resources.close()
