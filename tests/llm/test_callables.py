"""Every kind of callable is a tool, or is refused in words."""

import asyncio
import dataclasses
import functools
import itertools
import math
import operator
import re
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, NamedTuple

import pytest
from pydantic import BaseModel, Field

from handfast import AgentError, Context, Retry, agent
from handfast.contracts.exceptions import DeclarationError
from handfast.llm import Tool, ToolError
from handfast.llm.tools import Offer, by_name
from handfast.testing import Script, context, tool_call

from support import settled, until
from support.events import Answer, Ask


async def offer_of(function):
    async with Tool(function).offers(context()) as [offer]:
        return offer


async def called(function, arguments, **options):
    """The record of one call that a model makes."""
    ctx = context(script=Script(tool_call("it", **arguments), "done"))
    await ctx.llm.ask("Go", tools=[Tool(function, name="it", **options)])
    [call] = ctx.llm.tool_calls
    return call


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        return function(*args, **keywords)

    return wrapper


def by_position(function):
    return functools.wraps(function)(lambda *args: function(*args))


def blocking(function):
    return functools.wraps(function)(lambda **keywords: asyncio.run(function(**keywords)))


def with_a_store(function):
    return functools.wraps(function)(lambda order: function("db", order))


def unnamed(function):
    def wrapper(order: int):
        return function(order)

    return wrapper


async def pay(order: int) -> str:
    """Pays."""
    await asyncio.sleep(0)
    return f"paid {order}"


async def pay_from(store: "OnlyForTypeCheckers", order: "int", key: str = "") -> "OnlyForTypeCheckers":  # noqa: F821
    """Pays."""
    assert store == "db"
    return await pay(order)


class Payer:
    """Pays."""

    async def __call__(self, order: int) -> str:
        return await pay(order)

    @logged
    async def method(self, order: int) -> str:
        return await pay(order)

    @classmethod
    def of_the_class(cls, order: int) -> str:
        return f"paid {order}"

    async def _either(self, store: str, order: int) -> str:
        return await pay_from(store, order)

    partly = functools.partialmethod(_either, "db")


class Receipt:
    def __init__(self, order: "int"):
        self.order = order

    def __str__(self):
        return f"paid {self.order}"


async def forgets_to_await(order: int):
    return pay(order)


def in_a_pool(order: int):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit("paid {}".format, order)


def positional(ctx: Context, order: int, /):
    return f"paid {order}"


def yields(order: int):
    assert threading.current_thread() is not threading.main_thread()
    yield f"paid {order}"


async def streams(order: int):
    yield await pay(order)


def returns_a_cursor(order: int):
    database = sqlite3.connect(":memory:")  # It works only in the thread that opened it.

    def rows():
        yield from (text for (text,) in database.execute("select 'paid ' || ?", [order]))
        database.close()

    return rows()


RUNNABLE = {
    "decorated": logged(pay),
    "decorated twice": logged(logged(pay)),
    "decorated without wraps": unnamed(pay),
    "decorated to block": blocking(pay),
    "decorated to take positions": by_position(pay),
    "decorated to fill a parameter": with_a_store(functools.wraps(pay)(lambda store, order: pay(order))),
    "dispatched": functools.singledispatch(pay),
    "cached": functools.cache(Payer.of_the_class),
    "partial": functools.partial(pay_from, "db", key="k"),
    "partial by keyword": functools.partial(pay_from, store="db", key="k"),
    "partial with a name": functools.update_wrapper(functools.partial(pay_from, "db", key="k"), pay_from),
    "partial under a decorator": logged(functools.partial(pay_from, store="db", key="k")),
    "partial of an object": functools.partial(Payer()),
    "partial method": Payer().partly,
    "object": Payer(),
    "method": Payer().method,
    "class method": Payer.of_the_class,
    "class": Receipt,
    "coroutine from a coroutine": forgets_to_await,
    "future of a pool": in_a_pool,
    "positional only": positional,
    "generator": yields,
    "async generator": streams,
    "decorated async generator": logged(streams),
    "returned generator": returns_a_cursor,
}


@pytest.mark.parametrize("kind", RUNNABLE)
async def test_a_callable_runs_and_shows_the_model_only_what_is_left_to_give(kind):
    expected = '["paid 7"]' if "generator" in kind else '"paid 7"' if kind == "class" else "paid 7"
    call = await called(RUNNABLE[kind], {"order": 7})
    assert (call.result, call.arguments) == (expected, {"order": 7})
    for bound in ("store", "key", "self", "ctx"):
        assert f"{bound}: " in (await called(RUNNABLE[kind], {"order": 7, bound: "mine"})).error


async def test_a_class_of_fields_keeps_its_defaults_and_descriptions():
    class Model(BaseModel):
        order: int = Field(description="Its number", gt=0)
        tags: list[str] = Field(default_factory=list)

    @dataclasses.dataclass
    class Data:
        order: "Annotated[int, Field(description='Its number')]"
        tags: list[str] = dataclasses.field(default_factory=list)

    class Pair(NamedTuple):
        order: Annotated[int, Field(description="Its number")]
        tags: tuple[str, ...] = ()

    for kind, result in ((Model, '{"order":7,"tags":[]}'), (Data, '{"order":7,"tags":[]}'), (Pair, "[7,[]]")):
        assert (await called(kind, {"order": 7})).result == result
        assert (await offer_of(kind)).schema["properties"]["order"]["description"] == "Its number"
    assert "order: " in (await called(Model, {"order": 0})).error


async def test_a_callable_without_a_name_of_its_own_is_named_and_described_by_what_it_calls():
    offers = [await offer_of(one) for one in (functools.partial(pay_from, "db"), Payer())]
    assert [(offer.name, offer.description) for offer in offers] == [("pay_from", "Pays."), ("Payer", "Pays.")]
    ctx = context(script=Script(tool_call("pay_from", order=7), "done"))
    await ctx.llm.ask("Go", tools=[functools.partial(pay_from, "db")])
    assert ctx.llm.tool_calls[0].result == "paid 7"
    assert (await called(lambda: pay(7), {})).result == "paid 7"
    assert (await called(functools.partial(math.sqrt, 4), {})).result == "2.0"


def needs_a_lock(order: int, lock: threading.Event): ...


def takes_anything(order: int, **more: str): ...


@pytest.mark.parametrize(
    ("function", "name", "says"),
    [
        ("pay", None, "Pass a function"),
        (lambda: 1, None, "a lambda has no name"),
        (lambda order: 1, "it", "'order' of the tool it has no annotation"),
        (lambda *args, **keywords: pay(*args), "it", r"takes \*args and \*\*keywords.*functools.wraps"),
        (takes_anything, None, r"takes \*\*more: str"),
        (len, None, "'obj' of the tool len has no annotation"),
        (max, None, "Call it from a typed def"),
        (operator.itemgetter(1), None, "the tool itemgetter"),
        (functools.partial(pay, ordr=1), None, "unexpected keyword argument 'ordr'"),
        (pay_from, None, "'store' of the tool pay_from cannot be read: name 'OnlyForTypeCheckers'"),
        (needs_a_lock, None, "'lock' of the tool needs_a_lock needs a type that JSON can carry.*functools.partial"),
        (pay, "pay now", "Use up to 64 ASCII letters"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_where_it_is_declared(function, name, says):
    with pytest.raises(DeclarationError, match=says) as raised:
        Tool(function, name=name)
    assert __file__ in str(raised.value)


async def test_a_parameter_may_have_any_name():
    def odd(schema: int, json: int, model_config: int, model_dump: int, _id: int, copy: int, __base__: int = 7):
        return [schema, json, model_config, model_dump, _id, copy, __base__]

    given = {"schema": 1, "json": 2, "model_config": 3, "model_dump": 4, "_id": 5, "copy": 6}
    call = await called(odd, given)
    assert (call.result, call.arguments) == ("[1,2,3,4,5,6,7]", given | {"__base__": 7})
    assert list((await offer_of(odd)).schema["properties"]) == [*given, "__base__"]
    assert "wrong: _id: " in (await called(odd, given | {"_id": "x"})).error


async def test_a_context_is_known_by_its_type_however_that_is_written():
    theirs = type("Context", (BaseModel,), {"__annotations__": {"topic": str}})

    def tool(a: Annotated[Context, "ours"], b: "Annotated[Context, 1] | None", c: theirs, d: Context | None = None):
        return [a is b is d, isinstance(a, Context), c.topic]

    assert (await called(tool, {"c": {"topic": "tea"}})).result == '[true,true,"tea"]'


class Tree(BaseModel):
    label: str = Field(description="What it is called")
    children: list["Tree"] = []


async def test_descriptions_and_recursive_models_reach_the_schema():
    def plant(
        tree: Annotated[Tree, Field(description="The tree")],
        _depth: Annotated[int, Field(description="How deep")],
        json: bool = Field(default=True, description="As JSON"),
        soil: str = Field(description="The soil"),
    ):
        return [tree.children[0].label, json]

    schema = (await offer_of(logged(plant))).schema
    described = [field["description"] for field in schema["properties"].values()]
    assert described == ["The tree", "How deep", "As JSON", "The soil"]
    assert schema["required"] == ["tree", "_depth", "soil"]
    assert schema["$defs"]["Tree"]["properties"]["children"]["items"] == {"$ref": "#/$defs/Tree"}
    arguments = {"tree": {"label": "a", "children": [{"label": "b"}]}, "_depth": 1, "soil": "clay"}
    assert (await called(plant, arguments)).result == '["b",true]'


def test_every_name_suits_every_provider_and_none_collides_or_depends_on_the_others():
    def offer(name):
        return Offer(name, "", {}, None, None, None, None)

    kept = ["files_read", "_private", "a-b", "x" * 64]
    changed = ["files.read", "files/read", "2fa", "-v", "größe", "検索", "取得", "x" * 65, "x" * 66, "", "a\n"]
    names = list(by_name([offer(name) for name in kept + changed]))
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in names)
    assert names[:5] == [*kept, "files_read_4fb25f33"]  # Stored conversations hold this name.
    with pytest.raises(AgentError, match="the same name, 'a-b'"):
        by_name([offer("a-b"), offer("a-b")])


@pytest.mark.parametrize("decorate", [logged, unnamed])
async def test_an_awaitable_is_cancelled_at_the_tools_timeout_and_can_raise_a_tool_error(decorate):
    ended = []

    async def hang(order: int):
        try:
            await asyncio.Future()
        finally:
            ended.append(order)

    async def refuse(order: int):
        raise ToolError("no such order")

    assert "ran out of time" in (await called(decorate(hang), {"order": 7}, timeout=0.3)).error
    assert ended == [7]
    assert (await called(decorate(refuse), {"order": 7})).error == "no such order"


async def test_a_generator_without_an_end_is_stopped():
    closed = threading.Event()

    def drips():
        try:
            while not closed.wait(0.01):
                yield 1
        finally:
            closed.set()

    async def floods():
        while True:
            yield 1

    assert "ran out of time" in (await called(drips, {}, timeout=0.05)).error
    await until(closed.is_set)
    for endless in (floods, lambda: itertools.count()):
        with pytest.raises(AgentError, match="yields over 100,000 items"):
            await called(endless, {})


async def test_work_that_was_never_done_is_not_passed_off_as_a_result():
    work = pay(7)
    with pytest.raises(AgentError, match="holds a coroutine"):
        await called(lambda: {"receipt": work}, {})
    work.close()


async def test_what_a_thread_returns_is_awaited_with_a_context_for_the_event_loop(handfast_mesh):
    async def later(ctx):
        return await ctx.once("where", lambda: asyncio.get_running_loop() is loop)

    def act(ctx: Context):
        assert ctx.wait(ctx.once("first", lambda: threading.current_thread() is not threading.main_thread()))
        return later(ctx)

    @agent(owner="a")
    async def think(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask("Go", tools=[act]))

    loop = asyncio.get_running_loop()
    async with handfast_mesh(think, script=Script(tool_call("act"), "done")) as mesh:
        [step] = (await settled(await mesh.publish(Ask()))).steps
    assert [call.result for call in step.tool_calls] == ["true"]


@pytest.mark.parametrize(("kind", "expected"), [("plain", ["began"]), ("decorated", ["began", "cancelled", "began"])])
async def test_a_plain_function_outlives_the_handlers_timeout_and_a_decorated_async_one_is_cancelled(
    handfast_mesh, kind, expected
):
    seen, keys = [], set()

    async def slow(ctx: Context) -> str:
        seen.append("began")
        keys.add(ctx.idempotency_key)
        try:
            if len(seen) == 1:
                await (until(lambda: ctx.stopped) if kind == "plain" else asyncio.Future())
        except asyncio.CancelledError:
            seen.append("cancelled")
            raise
        return "paid"

    def plain(ctx: Context):
        return slow(ctx)

    @agent(owner="a", timeout=0.5, errors={"TIMEOUT": Retry(attempts=3, delay=0)})
    async def think(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask("Go", tools=[tool]))

    tool = Tool(plain if kind == "plain" else logged(slow), name="act")
    async with handfast_mesh(think, script=Script(tool_call("act"), "done")) as mesh:
        assert (await (await mesh.publish(Ask())).result(Answer, timeout=20)).text == "done"
    assert (seen, len(keys)) == (expected, 1)
