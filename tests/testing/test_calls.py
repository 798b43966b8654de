"""`calls=` answers for other agents as a mesh would, and a stand-in has exactly the output type that it is given."""

import asyncio
import contextlib

import pytest
from pydantic import Field

from handfast import AgentError, Context, Event, Rename, agent
from handfast.contracts.errors import CallFailed
from handfast.contracts.exceptions import UsageError
from handfast.llm import AgentTool
from handfast.testing import NotSupplied, Script, StandIn, context, tool_call

from support.events import Answer, Ask, Left, Middle, Right


class Down(AgentError, code="DOWN"):
    since: int = 0


class OldRight(Event, name="test.priced", version=1):
    amount: int


class NewRight(Event, name="test.priced", version=2, changes={2: [Rename("amount", "cents")]}):
    cents: int


class StrictRight(Event, name="test.right", version=1):
    text: str = Field(min_length=2)


def calling(sent=None, **options):
    """Return an agent that reports what its call has come to."""

    @agent(owner="a")
    async def caller(ask: Ask, ctx: Context) -> Answer:
        try:
            return Answer(text=repr(await ctx.call("other", sent or Left(text="x"), **options)))
        except CallFailed as error:
            return Answer(text=f"{error.with_code} {error.with_detail} {error.args[0].partition(' (at ')[0]}")
        except AgentError as error:
            return Answer(text=error.code)

    return caller


def shout(left: Left) -> Right:
    return Right(text=left.text.upper())


async def never(left: Left) -> Right:
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("answer", "returns", "caller"),
    [
        (Right(text="a"), Right, calling(returns=Right)),
        (Right(text="a"), Right, calling()),
        (Right(text="a"), Right, calling(returns=Middle)),
        (Right(text="a"), Right, calling(returns=StrictRight)),
        (OldRight(amount=5), OldRight, calling(returns=NewRight)),
        (None, None, calling(returns=Right | None)),
        (None, None, calling(returns=Right)),
        (Down("it is down", since=3), Right, calling(returns=Right)),
        (Down, Right, calling(returns=Right)),
        (shout, Right, calling(returns=Right)),
        (shout, Right, calling(Middle(), returns=Right)),
        (shout, Right, calling(Left.model_construct(text=1), returns=Right)),
        (never, Right, calling(returns=Right, within=0.05)),
    ],
)
async def test_a_call_comes_to_the_same_in_a_unit_test_as_on_a_mesh(handfast_mesh, answer, returns, caller):
    async with handfast_mesh(caller) as mesh:
        await mesh.stand_in("other", Left, answer, returns=returns, subscribe=False)
        on_a_mesh = await (await mesh.publish(Ask())).result(Answer, timeout=20)

    assert await caller(Ask(), context(calls={"other": answer})) == on_a_mesh


async def test_a_call_that_the_test_does_not_answer_fails_it_though_the_handler_goes_on():
    @agent(owner="a")
    async def forgiving(ask: Ask, ctx: Context) -> None:
        with contextlib.suppress(Exception):
            await ctx.call("other", Left())

    with pytest.raises(NotSupplied, match=r"Did you mean 'others'\? Pass calls=\{'other': answer\}"):
        await forgiving(Ask(), context(calls={"others": None}))


async def test_the_callers_declaration_says_what_is_sent_and_read():
    @agent(owner="a", calls={"other": (Left, Right)})
    async def declares(ask: Ask, ctx: Context) -> Right:
        return await ctx.call("other", Middle() if ask.text else Left())

    assert await declares(Ask(), context(calls={"other": Right(text="a")})) == Right(text="a")
    with pytest.raises(CallFailed, match="it takes test.left, not test.middle"):
        await declares(Ask(text="wrong"), context(calls={"other": Right()}))


async def test_a_retry_repeats_only_the_call_that_failed():
    @agent(owner="a")
    async def twice(ask: Ask, ctx: Context) -> None:
        await ctx.call("steady", Left(text="1"))
        await ctx.call("shaky", Left(text="2"))

    ctx = context(calls={"steady": None, "shaky": (shaky := StandIn(ValueError("oops"))), "unused": None})
    with pytest.raises(CallFailed, match="ValueError: oops") as raised:
        await twice(Ask(), ctx)
    shaky.answer = None
    await twice(Ask(), ctx)

    assert raised.value.with_code == "UNHANDLED_EXCEPTION"
    assert ctx.calls == {"steady": [Left(text="1")], "shaky": [Left(text="2")] * 2, "unused": []}


@pytest.mark.soak
async def test_a_retry_that_changes_its_call_is_a_mismatch():
    @agent(owner="a")
    async def varying(ask: Ask, ctx: Context) -> None:
        await ctx.call("other", Left(text=ask.text))

    await varying(Ask(text="1"), ctx := context(calls={"other": None}))
    with pytest.raises(AgentError, match='text .it was "1", and is now "2"'):
        await varying(Ask(text="2"), ctx)


@agent(owner="b", subscribe=False)
def fetch(ctx: Context, left: Left) -> Right:
    """Fetches a page."""
    return Right(text=ctx.wait(ctx.http.get(f"https://pages.example/{left.text}")).text)


@agent(owner="a")
async def typed(ask: Ask, ctx: Context) -> Right:
    return await ctx.call(fetch, Left(text="a"))


async def test_an_answer_must_fit_the_agent_that_the_handler_names():
    with pytest.raises(CallFailed, match="returned None, but its signature declares test.right"):
        await typed(Ask(), context(calls={fetch: None}))


async def test_the_real_agent_answers_in_the_same_surroundings():
    ctx = context(calls={"fetch": fetch}, http={"/a": "page"})

    assert await typed(Ask(), ctx) == Right(text="page")
    assert ctx.calls == {"fetch": [Left(text="a")]}
    with pytest.raises(NotSupplied, match="Pass http="):
        await typed(Ask(), context(calls={"fetch": fetch}))


@pytest.mark.parametrize(("tool", "answer"), [(fetch, lambda left: shout(left)), (AgentTool("fetch"), shout)])
async def test_an_agent_that_is_a_tool_is_answered(tool, answer):
    ctx = context(script=Script(tool_call("fetch", text="a"), "done"), calls={"fetch": answer})

    await ctx.llm.ask("Go", tools=[tool])

    assert [call.result for call in ctx.llm.tool_calls] == ['{"text":"A"}']
    assert ctx.calls == {"fetch": [Left(text="a")]}


async def test_a_tool_whose_input_nothing_shows_is_refused():
    with pytest.raises(NotSupplied, match="whose parameter is annotated"):
        await context(calls={"fetch": Right()}).llm.ask("Go", tools=[AgentTool("fetch")])


@pytest.mark.parametrize(
    ("answer", "options", "outputs", "may_return_none"),
    [
        (Right(), {}, ["test.right"], False),
        (None, {}, [], True),
        (shout, {}, ["test.right"], False),
        (Down(), {"returns": None}, [], True),
        (None, {"returns": Right | None}, ["test.right"], True),
        (Right(), {"returns": Right | Middle}, ["test.right", "test.middle"], False),
    ],
)
async def test_a_stand_in_has_exactly_the_output_that_it_is_given(
    handfast_mesh, answer, options, outputs, may_return_none
):
    async with handfast_mesh() as mesh:
        await mesh.stand_in("other", Left, answer, **options)
        contract = await mesh.contract("other")

    assert [spec.name for spec in contract.outputs] == outputs
    assert contract.may_return_none == may_return_none


async def test_a_stand_in_whose_answer_implies_no_type_asks_for_one(handfast_mesh):
    async with handfast_mesh() as mesh:
        with pytest.raises(UsageError, match="with returns="):
            await mesh.stand_in("other", Left, Down())
