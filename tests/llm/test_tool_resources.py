"""The resources of tools: hidden from the model, and open before the service is ready wherever that can be known."""

import asyncio
import functools
import types
from dataclasses import dataclass
from typing import Annotated

import pytest

from handfast import Context, Resource, Retry, agent, prompt
from handfast.contracts.errors import LlmBadRequest, UnhandledException
from handfast.contracts.resources import ResourceFailed
from handfast.llm import Tool
from handfast.llm.discovery import resources_of_tools
from handfast.resources.shared import SharedResources
from handfast.testing import NotSupplied, Script, context, tool_call

from support import settled
from support.events import Answer, Ask


def open_pool():
    yield "pool"


Db = Annotated[str, Resource(open_pool)]


def look_up(db: Db, name: str) -> str:
    return f"{name} in {db}"


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@dataclass(slots=True)
class Desk:
    tools: list

    def find(self, name: str, db: Db) -> str: ...

    async def ask(self, ctx):
        return await ctx.llm.ask("Go", tools=self.tools)


async def helper(ctx):
    return await ctx.llm.ask("Go", tools=[look_up])


@functools.cache
def cached_tools():
    return [look_up]


def defines_a_tool(ctx):
    def inner(db: Annotated[str, Resource(open_pool)]) -> str: ...

    return ctx.llm.ask("Go", tools=[inner])


def defines_a_tool_as_text(ctx):
    def inner(db: "Annotated[str, Resource(open_pool)]") -> str: ...

    return ctx.llm.ask("Go", tools=[inner])


def defines_a_tool_with_an_alias(ctx):
    def inner(db: "Db") -> str: ...

    return ctx.llm.ask("Go", tools=[inner])


def enclosing(tools):
    return lambda ctx: ctx.llm.ask("Go", tools=tools)


@agent(owner="b")
async def other_team(ask: Ask, ctx: Context, db: Db) -> Answer:
    return Answer(text=await helper(ctx))


BY_TOPIC, SPACE, DESK, BARE = {"a": (Tool(look_up),)}, types.SimpleNamespace(tools=[look_up]), Desk([look_up]), Desk([])


@pytest.mark.parametrize(
    "handler",
    [
        lambda ctx: ctx.llm.ask("Go", tools=[look_up]),
        lambda ctx: ctx.llm.ask("Go", tools=BY_TOPIC["a"]),
        lambda ctx: ctx.llm.ask("Go", tools=SPACE.tools),
        lambda ctx: ctx.llm.ask("Go", tools=[BARE.find]),
        lambda ctx: ctx.llm.ask("Go", tools=[Desk([]).find]),
        lambda ctx: ctx.llm.ask("Go", tools=cached_tools()),
        lambda ctx: DESK.ask(ctx),
        lambda ctx: helper(ctx),
        DESK.ask,
        logged(helper),
        enclosing([logged(look_up)]),
        enclosing([functools.partial(look_up, name="ann")]),
        defines_a_tool,
        defines_a_tool_as_text,
        defines_a_tool_with_an_alias,
    ],
)
def test_the_resource_of_a_tool_is_found_in_the_handlers_code(handler):
    assert [spec.name for spec in resources_of_tools(handler)] == ["open_pool"]


@pytest.mark.parametrize(
    "handler",
    [
        lambda ctx: look_up("a database of its own", "ann"),
        lambda ctx: ctx.llm.ask("Go", tools=[other_team]),
        enclosing([functools.partial(look_up, db="bound")]),
        enclosing([Tool(functools.partial(look_up, db="bound"))]),
    ],
)
def test_a_resource_that_no_tool_of_the_handler_takes_is_not_found(handler):
    assert resources_of_tools(handler) == []


def test_the_search_gets_past_a_large_table_of_data():
    table = {number: [Desk([number]) for _ in range(300)] for number in range(300)}

    assert [spec.name for spec in resources_of_tools(enclosing([table, look_up]))] == ["open_pool"]


def test_the_search_runs_none_of_the_code_that_it_meets():
    class Lazy:
        def __getattribute__(self, name):
            raise AssertionError(f"{name} was looked up")

    assert [spec.name for spec in resources_of_tools(enclosing([Lazy(), look_up]))] == ["open_pool"]


async def test_a_model_neither_sees_nor_supplies_a_resource():
    script = Script(tool_call("look_up", name="ann", db="mine"), tool_call("look_up", name="ann"), "done")
    ctx = context(script=script, resources={open_pool: "fake"})

    await ctx.llm.ask("Go", tools=[look_up])

    refused, made = ctx.llm.tool_calls
    assert list(script.requests[0].tools[0]["function"]["parameters"]["properties"]) == ["name"]
    assert "db: " in refused.error
    assert (made.arguments, made.result) == ({"name": "ann"}, "ann in fake")


async def test_a_resource_inside_an_argument_is_refused():
    def nested(pools: list[Db]) -> str: ...

    with pytest.raises(LlmBadRequest, match="'pools' of the tool nested"):
        await context().llm.ask("Go", tools=[nested])


async def test_a_unit_tests_tools_share_the_agents_resource_and_none_is_opened():
    @agent(owner="a")
    async def without(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await helper(ctx))

    await other_team(Ask(), ctx := context(script=Script(tool_call("look_up", name="ann"), "done")), "passed")
    assert ctx.llm.tool_calls[0].result == "ann in passed"
    with pytest.raises(NotSupplied, match=r"resources=\{open_pool: replacement\}"):
        await without(Ask(), context(script=Script(tool_call("look_up", name="ann"))))


async def test_a_prompts_tool_has_its_resource_before_the_service_is_ready(handfast_mesh):
    opened = []

    async def counted():
        opened.append("pool")
        yield "pool"

    async def find(db: Annotated[str, Resource(counted)]) -> str:
        return db

    @prompt("{text}", owner="a", ask={"tools": [find]})
    def think(ask: Ask) -> Answer: ...

    async with handfast_mesh(think, script=Script(tool_call("find"), Answer(text="done"))) as mesh:
        assert opened == ["pool"]
        await (await mesh.publish(Ask())).result(Answer, timeout=20)
        assert mesh.script.requests[-1].messages[-1]["content"] == "pool"
    assert opened == ["pool"]


async def test_a_tool_that_comes_to_light_later_opens_its_resource_once_and_a_retry_mends_a_failure(handfast_mesh):
    happened, tools, steps, arrived = [], [], 4, asyncio.Barrier(4)

    async def flaky():
        happened.append("open")
        if len(happened) == 1:
            raise ConnectionError("not yet")
        await asyncio.sleep(0)
        yield "pool"
        happened.append("close")

    async def find(db: Annotated[str, Resource(flaky)]) -> str:
        return db

    @agent(owner="a", errors={UnhandledException: Retry(2, delay=0)})
    async def think(ask: Ask, ctx: Context) -> Answer:
        if ctx.attempt == 1:
            await arrived.wait()
        return Answer(text=await ctx.llm.ask("Go", tools=tools))

    def reply(request):
        return request.messages[-1]["content"] if request.messages[-1]["role"] == "tool" else tool_call("find")

    async with handfast_mesh(think, script=Script(*[reply] * 20)) as mesh:
        tools.append(find)
        runs = [await mesh.publish(Ask()) for _ in range(steps)]
        assert [await run.result(Answer, timeout=20) for run in runs] == [Answer(text="pool")] * steps
        assert max([(await settled(run)).steps[0].attempts for run in runs]) == 2
    assert happened == ["open", "open", "close"]


async def test_a_generator_that_each_step_makes_anew_is_not_opened_without_end():
    resources = SharedResources()

    async def use():
        async def fresh():
            yield

        def find(db: Annotated[None, Resource(fresh)]) -> str: ...

        await resources.values_of(Tool(find)._function.resources)

    for _ in range(100):
        await use()
    with pytest.raises(ResourceFailed, match="Define it once"):
        await use()
    await resources.close()
