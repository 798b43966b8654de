"""A handler called as a plain function, with a context that needs no mesh."""

import contextlib
import inspect
from typing import Annotated

import pytest
from pydantic import Field

from handfast import AgentError, Context, Event, Rename, Resource, RunFailed, agent
from handfast.contracts.exceptions import UsageError
from handfast.testing import NotSupplied, context

from support.events import Answer, Ask, Left, Right


def test_an_agent_can_be_called_with_a_test_context():
    @agent(owner="a", emits=[Right])
    def relay(ask: Ask, ctx: Context) -> Answer:
        ctx.emit(Right(text=ctx.metadata["user"]))
        return Answer(text=ctx.wait(ctx.get(Left)).text + ctx.run_id)

    ctx = context(Left(text="old"), Left(text="new"), run_id="!", metadata={"user": "u"})
    assert (relay(Ask(), ctx), ctx.emitted) == (Answer(text="new!"), [Right(text="u")])


class Down(AgentError, code="DOWN"): ...


class Price(Event, name="test.price", version=1):
    amount: int = Field(ge=0)


class NewPrice(Event, name="test.price", version=2, changes={2: [Rename("amount", "cents")]}):
    cents: int


def doing(work, **options):
    @agent(owner="a", **options)
    async def does(ask: Ask, ctx: Context) -> Answer:
        result = work(ctx)
        return await result if inspect.isawaitable(result) else result

    return does


def raising(error):
    raise error


async def catching_a_mismatch(ctx):
    for _ in range(2):
        with contextlib.suppress(AgentError):
            await ctx.once("key", lambda: None)
    return Answer()


@pytest.mark.parametrize(
    "work",
    [
        lambda ctx: ctx.emit(Left()),
        lambda ctx: ctx.emit("text"),
        lambda ctx: ctx.emit(Price.model_construct(amount=-1)),
        lambda ctx: [ctx.emit(Price(amount=1)) for _ in range(10_001)],
        lambda ctx: Left(),
        lambda ctx: None,
        lambda ctx: raising(Down("it is down")),
        catching_a_mismatch,
    ],
)
async def test_a_mistake_fails_a_unit_test_as_it_fails_a_step(stack, mesh, work):
    await stack.serve(does := doing(work, emits=[Price]))
    with pytest.raises(RunFailed) as on_a_mesh:
        await (await mesh.publish(Ask())).result(Answer, timeout=20)

    with pytest.raises(AgentError) as in_a_test:
        await does(Ask(), context())

    assert (in_a_test.value.code, str(in_a_test.value)) == (on_a_mesh.value.code, on_a_mesh.value.reason)


async def test_each_call_is_an_attempt_and_only_one_that_succeeds_emits():
    def work(ctx):
        ctx.emit(event := Right(text=str(ctx.attempt)))
        event.text = "changed afterwards"
        return Answer() if ctx.attempt > 1 else raising(Down())

    does, ctx = doing(work, emits=[Right], errors=[Down]), context()
    with pytest.raises(Down):
        await does(Ask(), ctx)
    assert ctx.emitted == []
    for _ in range(2):
        await does(Ask(), ctx)
        assert ctx.emitted == [Right(text="2")]


async def test_an_agent_that_a_handler_calls_directly_emits_under_the_callers_contract():
    inner = doing(lambda ctx: ctx.emit(Right()) or Answer(), emits=[Right])

    with pytest.raises(AgentError, match="emits= declares no event"):
        await doing(lambda ctx: inner(Ask(), ctx))(Ask(), context())


async def test_an_undo_is_checked_as_an_agent():
    async def release(ask: Ask, ctx: Context) -> None:
        ctx.emit(Right())

    await doing(lambda ctx: Answer(), emits=[Right], undo=release).undo(Ask(), ctx := context())
    assert ctx.emitted == [Right()]
    with pytest.raises(AgentError, match="emits= declares no event"):
        await doing(lambda ctx: Answer(), undo=release).undo(Ask(), context())


async def test_an_undo_cannot_share_the_context_of_its_step():
    async def release(ask: Ask, ctx: Context) -> None: ...

    await (book := doing(lambda ctx: Answer(), undo=release))(Ask(), ctx := context())
    with pytest.raises(UsageError, match="Give each a context"):
        await book.undo(Ask(), ctx)


async def test_the_run_holds_the_input_and_converts_other_versions():
    seen = []

    async def work(ctx):
        seen.extend([await ctx.get(Ask), await ctx.all(Ask), await ctx.get(NewPrice), await ctx.get(Left)])
        return Answer()

    await doing(work)(Ask(text="input"), context(Ask(text="earlier"), Price(amount=5)))

    assert seen == [Ask(text="input"), [Ask(text="earlier"), Ask(text="input")], NewPrice(cents=5), None]


def test_metadata_is_plain_json_that_cannot_be_changed():
    with pytest.raises(UsageError, match="metadata must be a mapping that JSON can carry"):
        context(metadata={"when": object()})
    with pytest.raises(TypeError):
        context(metadata={"user": "u"}).metadata["user"] = "v"


async def test_wait_is_refused_in_an_async_handler():
    with pytest.raises(UsageError, match="use await"):
        await doing(lambda ctx: ctx.wait(ctx.get(Left)))(Ask(), context())


def open_pool():
    raise AssertionError("a test context opens nothing")
    yield


@agent(owner="a")
def pooled(ask: Ask, db: Annotated[str, Resource(open_pool)], ctx: Context) -> Answer:
    return Answer(text=db)


def test_a_resource_is_an_argument_or_comes_from_the_context():
    assert pooled(Ask(), "passed", context(resources={open_pool: "fake"})).text == "passed"
    assert pooled(Ask(), context(resources={open_pool: "fake"})).text == "fake"
    assert pooled(ask=Ask(), ctx=context(resources={open_pool: "fake"})).text == "fake"
    with pytest.raises(NotSupplied, match=r"resources=\{open_pool: replacement\}"):
        pooled(Ask(), context())
    with pytest.raises(UsageError, match="pass what it yields"):
        context(resources={open_pool: open_pool})
