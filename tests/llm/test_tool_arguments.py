"""A tool runs with the arguments that the approver saw and the log records, or is refused where it is declared."""

import asyncio
import contextlib
import functools
import itertools
import json
import sys
from collections.abc import Generator, Iterable, Iterator
from typing import Annotated

import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, Field, RootModel, field_validator, validate_call

from handfast import AgentError, Blob, Context, Escalate, Event, Retry, RunFailed, agent
from handfast.contracts.exceptions import DeclarationError
from handfast.llm import AgentTool, Tool
from handfast.testing import Script, context, tool_call

from support import settled, until
from support.events import Answer, Ask

Cents = Annotated[int, AfterValidator(lambda euros: euros * 100)]
UNSET = object()


async def called(function, arguments):
    ctx = context(script=Script(tool_call("it", **arguments), "done"))
    await ctx.llm.ask("Go", tools=[Tool(function, name="it")])
    return ctx.llm.tool_calls[0]


class Fields:
    amount: Cents
    from_: str = Field("house", alias="from")

    @field_validator("amount")
    @classmethod
    def positive(cls, amount):
        if amount < 0:
            raise ValueError("must be positive")
        return amount


class Transfer(BaseModel, Fields):
    _note: str = ""


@pydantic.dataclasses.dataclass
class TransferData(Fields):
    amount: Cents
    from_: str = Field("house", alias="from")


@pytest.mark.parametrize("kind", [Transfer, TransferData])
async def test_a_pydantic_class_checks_its_own_arguments_once(kind):
    call = await called(kind, {"amount": 5, "from": "customer"})
    assert call.arguments == json.loads(call.result) == {"amount": 500, "from": "customer"}
    assert "must be positive" in (await called(kind, {"amount": -5})).error
    assert "from_: is not a parameter" in (await called(kind, {"amount": 5, "from_": "customer"})).error


def pay(amount: Cents, fee: int, account: str):
    return [amount, fee, account]


def taking(hint):
    def tool(given: hint): ...

    return tool


def by_position(function):
    return functools.wraps(function)(lambda *args: function(*args))


class Order(BaseModel):
    amounts: dict[str, Iterable[int]] | None


class Hidden(BaseModel):
    account: str = Field(exclude=True)


class Unset(BaseModel):
    note: str = UNSET


class Eager(BaseModel):
    def model_post_init(self, _): ...


class Till:
    @functools.singledispatchmethod
    def dispatched(self, amount: int): ...

    @validate_call
    def validated(self, amount: Cents): ...

    @staticmethod
    def __call__(amount: int):
        return amount


def opens(amount: int):
    yield


async def opens_later(amount: int):
    yield


@pytest.mark.filterwarnings("ignore::pydantic.json_schema.PydanticJsonSchemaWarning")
@pytest.mark.parametrize(
    ("function", "says"),
    [
        (taking(Iterable[int]), "'given' as an iterator.*Declare it as a list"),
        (taking(list[Generator[int, None, None]]), "'given' as an iterator"),
        (taking(Iterator[int]), "'given'"),
        (taking(Order), "'amounts' as an iterator"),
        (Order, "'amounts' as an iterator"),
        (taking(Hidden), "'account', which would be hidden from the approver"),
        (Unset, "'note' with a default that JSON cannot carry"),
        (Eager, "its own model_post_init"),
        (RootModel[int], "no named fields"),
        (functools.partial(Transfer, amount=1), "wraps a Pydantic class"),
        (validate_call(pay), "has @validate_call.*raw_function"),
        (by_position(validate_call(pay)), "has @validate_call"),
        (Till().validated, "has @validate_call"),
        (functools.partial(by_position(pay), fee=2), "unexpected keyword argument 'fee'. Call it from a typed def"),
        (by_position(functools.partial(pay, fee=2)), "multiple values for argument 'fee'. Call it from a typed def"),
        (contextlib.contextmanager(opens), "is a context manager"),
        (contextlib.asynccontextmanager(opens_later), "is a context manager"),
        (Till().dispatched, "call it from a typed def"),
    ],
)
def test_a_tool_that_would_not_run_as_approved_is_refused(function, says):
    with pytest.raises(DeclarationError, match=says):
        Tool(function, name="it")


async def test_a_sentinel_default_a_static_call_and_a_raw_function_run():
    def note(text: str | None = UNSET):
        return text is UNSET

    for given, result in (({}, "true"), ({"text": None}, "false")):
        call = await called(note, given)
        assert (call.arguments, call.result) == (given, result)
    assert (await called(Till(), {"amount": 3})).result == "3"
    assert (
        await called(validate_call(pay).raw_function, {"amount": 5, "fee": 1, "account": "a"})
    ).result == '[500,1,"a"]'


async def test_validate_call_is_allowed_where_validating_twice_changes_nothing():
    @validate_call
    def order(count: Annotated[int, Field(gt=0)], notes: list[str] | None = None) -> int:
        return count

    assert (await called(order, {"count": 2})).result == "2"


async def test_the_error_of_a_decorator_that_supplies_an_argument_names_the_fix():
    supplied = functools.wraps(pay)(lambda *args, **keywords: pay(1, *args, **keywords))
    with pytest.raises(TypeError, match="call the tool from a typed def"):
        await called(supplied, {"amount": 5, "fee": 1, "account": "a"})


async def test_a_generated_default_is_restored_without_validating_the_other_arguments_twice(handfast_mesh):
    numbers, paid = [], []

    def next_number():
        numbers.append(len(numbers))
        return numbers[-1]

    class Line(BaseModel):
        amount: Cents
        number: int = Field(default_factory=next_number)

    def pay_all(lines: list[Line]):
        paid.extend(line.model_dump() for line in lines)

    @agent(owner="a", errors={"UNHANDLED_EXCEPTION": Retry(2, delay=0)})
    async def think(ask: Ask, ctx: Context) -> Answer:
        tools = [Tool(pay_all, approval=Escalate("finance"))]
        asking = asyncio.ensure_future(ctx.llm.ask("Go", tools=tools))
        if ctx.attempt == 1:
            await until(mesh.inbox)
            asking.cancel()
            raise RuntimeError("The attempt ends while the approver is thinking.")
        return Answer(text=await asking)

    async with handfast_mesh(think, script=Script(tool_call("pay_all", lines=[{"amount": 5}]), "done")) as mesh:
        run = await mesh.publish(Ask())
        await until(lambda: len(numbers) > 1)
        await mesh.settle()
        [case] = await mesh.inbox()
        await mesh.decide(case.id, approve=True)
        await run.result(Answer, timeout=20)
    assert paid == case.detail["arguments"]["lines"] == [{"amount": 500, "number": 0}]


async def test_an_exit_in_a_tool_or_in_once_fails_only_the_attempt(handfast_mesh):
    def plain():
        sys.exit(3)

    async def later():
        sys.exit(3)

    def interrupted():
        raise KeyboardInterrupt(3)

    def closed():
        raise GeneratorExit(3)

    functions = {one.__name__: one for one in (plain, later, interrupted, closed)}

    @agent(owner="a", errors={"UNHANDLED_EXCEPTION": Retry(1)})
    def think(ask: Ask, ctx: Context) -> Answer:
        how, name = ask.text.split()
        tools = [Tool(functions[name], name="it")]
        return ctx.wait(ctx.once("it", functions[name]) if how == "once" else ctx.llm.ask("Go", tools=tools))

    async with handfast_mesh(think, script=Script(*[tool_call("it")] * 4)) as mesh:
        for how, name in itertools.product(("tool", "once"), functions):
            with pytest.raises(
                RunFailed, match=r"UNHANDLED_EXCEPTION: (SystemExit|KeyboardInterrupt|GeneratorExit): 3"
            ):
                await (await mesh.publish(Ask(text=f"{how} {name}"))).result(Answer, timeout=20)


class Upload(Event, name="test.tool_upload"):
    file: Blob


class Scan(Event, name="test.tool_scan"):
    file: Blob


async def test_a_file_that_the_run_lacks_is_refused_before_any_approval(handfast_mesh):
    async def read(file: Blob) -> bytes:
        return await file.read()

    @agent(owner="b", subscribe=False)
    async def scan(scan: Scan) -> Answer: ...

    @agent(owner="a")
    async def think(upload: Upload, ctx: Context) -> Answer:
        approval = Escalate("finance")
        tools = [read, Tool(read, name="guarded", approval=approval), AgentTool("scan", approval=approval)]
        return Answer(text=await ctx.llm.ask("Go", tools=tools))

    ours, other = Blob(b"ours"), Blob(b"other").reference()
    script = Script(
        tool_call("read", file=ours.reference()),
        tool_call("guarded", file=other),
        tool_call("guarded", file=ours.reference() | {"size": 1}),
        tool_call("scan", file=other),
        tool_call("scan", file={"kind": "handfast.blob", "base64": "aGk="}),
        tool_call("scan", file="a.pdf"),
        "done",
    )
    async with handfast_mesh(think, scan, script=script) as mesh:
        [step] = (await settled(await mesh.publish(Upload(file=ours)))).steps
    assert [call.result for call in step.tool_calls] == ['"ours"', None, None, None, None, None]
    assert all("copy the whole reference" in call.error for call in step.tool_calls[1:])


async def test_an_iterator_inside_a_result_keeps_its_files_and_is_bounded(handfast_mesh):
    def draw():
        return {"files": (Blob(data) for data in (b"a", b"b"))}

    def stray():
        return {"file": Blob.from_reference(Blob(b"elsewhere").reference())}

    @agent(owner="a")
    async def think(ask: Ask, ctx: Context) -> Answer:
        await ctx.llm.ask("Go", tools=[draw, stray])
        files = json.loads(ctx.llm.tool_calls[0].result)["files"]
        return Answer(text=b"".join([await Blob.from_reference(one).read() for one in files]).decode())

    async with handfast_mesh(think, script=Script(tool_call("draw"), "done", tool_call("stray"))) as mesh:
        assert (await (await mesh.publish(Ask())).result(Answer, timeout=20)).text == "ab"
        with pytest.raises(RunFailed, match="cannot be passed on: file: refers to the attachment"):
            await (await mesh.publish(Ask())).result(Answer, timeout=20)
    with pytest.raises(AgentError, match="yields over 100,000 items"):
        await called(lambda: {"rows": itertools.count()}, {})
