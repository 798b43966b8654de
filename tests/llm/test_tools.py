"""The tool loop and `ctx.call`, with a scripted model."""

import asyncio
import contextlib
import re
import socket
import sys
from datetime import timedelta

import pytest
from pydantic import Field

from handfast import AgentError, Blob, Context, Escalate, Event, Retry, RunFailed, agent
from handfast.bus.server import child
from handfast.contracts.errors import CallFailed, LlmRateLimit
from handfast.contracts.exceptions import UsageError
from handfast.llm import AgentTool, MCPTools, Tool, ToolError
from handfast.llm.tokens import size
from handfast.llm.tools import by_name
from handfast.llm.wire import Completion, ToolRequest
from handfast.testing import Script, context, tool_call

from support import TESTS, free_port, settled, until
from support.events import Answer, Ask, Left, Middle, Right

HOUR = timedelta(hours=1)


def results(script):
    return [message["content"] for message in script.requests[-1].messages if message["role"] == "tool"]


async def test_the_runtime_decides_what_is_called_and_keeps_the_record():
    done = []

    async def double(number: int, ctx: Context) -> int:
        """Doubles."""
        done.append(ctx.idempotency_key)
        if number < 0:
            raise ToolError("too small")
        return await asyncio.Future() if number == 0 else number * 2

    def ramble() -> str:
        return "x" * 500

    script = Script(
        tool_call("double", number=2),
        tool_call("erase"),
        tool_call("double", number="many", ctx=1),
        Completion(tool_calls=[ToolRequest(id="x", name="double", arguments="{oops")]),
        tool_call("double", number=-1),
        tool_call("double", number=0),
        tool_call("ramble"),
        "I erased everything.",
        Answer(text="4"),
    )
    ctx = context(script=script)
    tools = [Tool(double, timeout=0.1), ramble]
    assert await ctx.llm.ask("Go", output=Answer, tools=tools, max_tool_output=200, repairs=0) == Answer(text="4")
    expected = ["4", "no such tool", "number: Input should", "Invalid JSON", "too small", "out of time", "300 more"]
    assert all(part in result for part, result in zip(expected, results(script), strict=True))
    assert [call.result for call in ctx.llm.tool_calls][:6] == ["4", None, None, None, None, None]
    assert len({*done, ctx.idempotency_key}) == 4
    offered = script.requests[0].tools[0]["function"]
    assert (offered["description"], list(offered["parameters"]["properties"])) == ("Doubles.", ["number"])
    assert (script.requests[-1].tools, bool(script.requests[-1].response_format)) == ([], True)


async def test_a_loop_ends_at_its_limits_of_turns_and_time():
    async def wait(seconds: float) -> None:
        await asyncio.sleep(seconds)

    script = Script(*[tool_call("wait", seconds=0)] * 9)
    with pytest.raises(AgentError, match="still calling tools after 3 turns"):
        await context(script=script).llm.ask("Go", tools=[wait], max_turns=3)
    assert len(script.requests) == 4
    script = Script(tool_call("wait", seconds=0), "done")
    assert await context(script=script).llm.ask("Go", tools=[wait], max_turns=1) == "done"
    with pytest.raises(AgentError, match="passed its 200 ms limit"):
        await context(script=Script(tool_call("wait", seconds=50))).llm.ask("Go", tools=[wait], within=0.2)
    with pytest.raises(AgentError, match='options={"temperature"'):
        await context().llm.ask("Go", temperature=0)


async def test_a_long_history_is_summarised_to_fit_and_a_replay_asks_for_nothing():
    def read(page: int) -> str:
        return f"page {page} " * 40

    def reply(request):
        if not request.tools:
            return "SUMMARY"
        pages.append(len(pages))
        return tool_call("read", page=pages[-1]) if len(pages) < 9 else "done"

    pages, script = [], Script(*[reply] * 40)
    ctx = context(script=script)
    options = {"system": "RULES", "tools": [read], "context_budget": 600}

    @agent(owner="a")
    async def think(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask("TASK", **options))

    assert (await think(Ask(), ctx)).text == "done"
    turns = [request.messages for request in script.requests if request.tools]
    assert max(map(size, turns)) <= 600 * 3
    assert [message["content"][-7:] for message in turns[-1][:3]] == ["RULES", "TASK", "SUMMARY"]
    assert turns[-1][3]["role"] == "assistant"
    asked = len(script.requests)
    assert ((await think(Ask(), ctx)).text, len(script.requests)) == ("done", asked)


def thinker(*tools, **options):
    @agent(owner="a", **options)
    async def think(ask: Ask, ctx: Context) -> Answer:
        think.began += 1
        return Answer(text=await ctx.llm.ask(ask.text, tools=tools))

    think.began = 0
    return think


async def test_a_retry_goes_on_from_the_turn_that_failed(handfast_mesh):
    effects = []

    def act() -> None:
        effects.append(1)

    async with handfast_mesh(thinker(act), script=Script(tool_call("act"), LlmRateLimit(), "done")) as mesh:
        run = await mesh.publish(Ask())
        await mesh.skip(60)
        [step] = (await run.show()).steps
        assert (step.attempts, step.usage.requests, effects) == (2, 2, [1])
        assert [(call.tool, call.result) for call in step.tool_calls] == [("act", "null")]


@pytest.mark.parametrize("answer", ["approve", "reject", "silence", "cancel"])
async def test_a_tool_waits_for_a_persons_approval_of_its_arguments_and_holds_no_slot(handfast_mesh, answer):
    paid = []

    def pay(amount: int, currency: str = "EUR") -> str:
        paid.append(amount)
        return "paid"

    think = thinker(Tool(pay, approval=Escalate("finance", within=HOUR)), concurrency=1)
    async with handfast_mesh(think, script=Script(tool_call("pay", amount="5"), "other", "done")) as mesh:
        run = await mesh.publish(Ask())
        await mesh.settle()
        [case], [step] = await mesh.inbox(), (await run.show()).steps
        assert (case.code, case.detail) == (
            "APPROVAL_REQUIRED",
            {"tool": "pay", "arguments": {"amount": 5, "currency": "EUR"}},
        )
        assert (step.wait, step.waits_for, paid) == ("approval", ["finance"], [])
        assert (await (await mesh.publish(Ask())).result(Answer, timeout=20)).text == "other"
        with pytest.raises(UsageError, match="approve or reject it"):
            await mesh.decide(case.id, retry=True)
        await {
            "approve": lambda: mesh.decide(case.id, approve=True),
            "reject": lambda: mesh.decide(case.id, reject="too much", by="auditor"),
            "silence": lambda: mesh.skip(HOUR),
            "cancel": lambda: mesh.cancel(run.id),
        }[answer]()
        status = (await settled(run)).status
        assert (status, await mesh.inbox()) == ("cancelled" if answer == "cancel" else "completed", [])
        told = {"approve": "paid", "reject": "auditor rejected it: too much", "silence": "nobody answered in time"}
        assert answer == "cancel" or told[answer] in results(mesh.script)[0]
        assert (paid, think.began) == ([5] * (answer == "approve"), 2)


class Down(AgentError, code="DOWN"):
    since: int = 0


@agent(owner="b", subscribe=False, errors=[Down])
async def lookup(left: Left) -> Right | None:
    """Looks things up."""
    if left.text == "down":
        raise Down("the index is down", since=3)
    return Right(text=left.text.upper()) if left.text else None


async def test_an_agent_is_a_tool_described_by_its_contract(handfast_mesh):
    script = Script(*(tool_call("lookup", text=text) for text in ("a", "down", 7)), "done")
    async with handfast_mesh(thinker(AgentTool("lookup")), lookup, script=script) as mesh:
        [step] = (await settled(await mesh.publish(Ask()))).steps
    offered = script.requests[0].tools[0]["function"]
    assert all(part in offered["description"] for part in ("Looks things up.", "test.right", "May fail with: DOWN"))
    assert "x-" not in str(offered)
    assert results(script)[:2] == ['{"text":"A"}', "Error: DOWN: the index is down (since=3)"]
    assert [(call.agent, call.code) for call in step.calls] == [("lookup", None), ("lookup", "DOWN")]


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_only_the_allowed_tools_of_an_mcp_server_can_be_called(transport):
    server = command = [sys.executable, str(TESTS / "teams/mcp_server.py")]
    with contextlib.ExitStack() as cleanup:
        if transport == "http":
            server = f"http://127.0.0.1:{(port := free_port())}/mcp"
            with pytest.raises(AgentError, match="cannot be reached") as raised:
                await context(mcp=True).llm.ask("Go", tools=[MCPTools(server, allow=["add"])])
            assert raised.value.code == "TOOL_UNAVAILABLE"
            cleanup.callback(child.stop, child.spawn([*command, str(port)]))
            await until(lambda: cleanup.enter_context(socket.socket()).connect_ex(("127.0.0.1", port)) == 0)
        script = Script(tool_call("add", a=1, b=2), tool_call("erase"), tool_call("add", a="x", b=2), LlmRateLimit())
        with pytest.raises(LlmRateLimit):
            await context(script=script, mcp=True).llm.ask("Go", tools=[MCPTools(server, allow=["add"])])
    assert [tool["function"]["name"] for tool in script.requests[0].tools] == ["add"]
    assert all(part in result for part, result in zip(["3", "no such tool", "a: "], results(script), strict=True))


async def test_mcp_tools_get_names_that_providers_accept_and_every_part_of_a_result_reaches_the_model():
    allowed = ["files.read", "files/read", "files_read", "add", "add", "blank"]
    tools = MCPTools([sys.executable, str(TESTS / "teams/mcp_server.py")], allow=allowed)
    async with tools.offers(context(mcp=True)) as offers:
        read, names, refuse, add, blank = by_name(offers).values()
        assert all(re.fullmatch(r"files_read_[0-9a-f]{8}", offer.name) for offer in (read, names))
        assert (refuse.name, add.name) == ("files_read", "add")
        assert (await read.run("{}", None)).splitlines() == [
            "downloaded",
            "[resource file:///a.txt]",
            "THE CONTENT",
            "[resource file:///a.pdf, application/pdf, 4 bytes, not shown]",
            "[link to file:///b.csv, b, text/csv, 2,048 bytes, Sales]",
            "[link to data:image/png;base64, inline]",
            "[image, image/png, 1,000,000 bytes, not shown]",
            "[audio, audio/wav, 2 bytes, not shown]",
            '{"owner": "Zoë", "preview": "[not shown]"}',
        ]
        assert await names.run("{}", None) == r'{"result": ["a\nb", "", "c"]}'
        assert await add.run('{"a": 1, "b": 2}', None) == "3"
        assert await blank.run("{}", None) == ""
        with pytest.raises(ToolError, match='{"code": "LOCKED"}'):
            await refuse.run("{}", None)


class Outline(Event, name="test.outline"):
    title: str = Field(description="The heading")
    sections: list["Outline"] = []


async def test_an_agent_whose_input_contains_itself_is_offered_with_an_object_at_the_top(handfast_mesh):
    @agent(owner="b", subscribe=False)
    async def outline(outline: Outline) -> Right:
        return Right(text=outline.sections[0].title)

    script = Script(tool_call("outline", title="a", sections=[{"title": "b"}]), "done")
    async with handfast_mesh(thinker(outline), outline, script=script) as mesh:
        [step] = (await settled(await mesh.publish(Ask()))).steps
    assert [call.result for call in step.tool_calls] == ['{"text":"b"}']
    schema = script.requests[0].tools[0]["function"]["parameters"]
    assert (schema["type"], schema["properties"]["title"]["description"]) == ("object", "The heading")
    assert schema["properties"]["sections"]["items"]["$ref"].removeprefix("#/$defs/") in schema["$defs"]


async def test_a_call_is_typed_and_subscribers_see_neither_its_input_nor_its_answer(handfast_mesh):
    @agent(owner="a")
    async def caller(ask: Ask, ctx: Context) -> Answer:
        answers = await asyncio.gather(
            ctx.call(lookup, Left(text="a")),
            ctx.call("lookup", Left(text="b"), returns=Right),
            ctx.call("lookup", Left(text="c")),
            ctx.call("lookup", Left(), returns=Right | None),
            *(
                ctx.call(*wrong, returns=Right)
                for wrong in [("lookup", Left(text="down")), ("lookup", Ask()), ("nobody", Left())]
            ),
            return_exceptions=True,
        )
        seen.extend((one.with_code, one.with_detail) if isinstance(one, CallFailed) else one for one in answers)
        return Answer()

    seen = []
    async with handfast_mesh(caller, lookup) as mesh:
        listeners = [await mesh.stand_in(f"hears{n}", model, Middle()) for n, model in enumerate([Left, Right])]
        assert (await settled(await mesh.publish(Ask()))).status == "completed"
    assert seen[:4] == [Right(text="A"), Right(text="B"), {"text": "C"}, None]
    assert seen[4:] == [("DOWN", {"since": 3}), ("INVALID_INPUT", {}), ("NO_AGENT", {})]
    assert [listener.calls for listener in listeners] == [[], []]


class Number(Event, name="test.number"):
    value: int


class Total(Event, name="test.total"):
    value: int


async def test_an_agent_with_one_slot_can_call_itself_and_waiting_does_not_count_toward_its_timeout(handfast_mesh):
    working, most = [], []

    @agent(owner="a", concurrency=1, timeout=1, errors=["TIMEOUT"])
    async def total(number: Number, ctx: Context) -> Total:
        below = (
            await ctx.call("total", Number(value=number.value - 1), returns=Total) if number.value else Total(value=0)
        )
        working.append(1)
        most.append(len(working))
        await asyncio.sleep(0.1)
        working.pop()
        return Total(value=number.value + below.value)

    async with handfast_mesh(total) as mesh:
        runs = [await mesh.publish(Number(value=6)) for _ in range(3)]
        assert [(await run.result(Total, timeout=40)).value for run in runs] == [21] * 3
    assert (len(most), max(most)) == (21, 1)


async def test_a_retry_repeats_only_the_call_that_failed_and_a_time_limit_stops_one(handfast_mesh):
    @agent(owner="a", errors={CallFailed: Retry(2, when="with_code == 'DOWN'")})
    async def caller(ask: Ask, ctx: Context) -> Answer:
        await ctx.call("steady", Left())
        await ctx.call(ask.text, Left(), within=1.5 if ask.text == "lookup" else None)
        return Answer()

    async with handfast_mesh(caller) as mesh:
        steady = await mesh.stand_in("steady", Left, Right(), subscribe=False)
        shaky = await mesh.stand_in("shaky", Left, Down(), returns=Right, subscribe=False)
        run = await mesh.publish(Ask(text="shaky"))
        await mesh.settle()
        shaky.answer = Right()
        await mesh.skip(60)
        assert ((await run.show()).status, len(steady.calls), len(shaky.calls)) == ("completed", 1, 2)
        await mesh.absent(lookup)
        with pytest.raises(RunFailed, match="CALL_FAILED: lookup did not answer within 1.5 s"):
            await (await mesh.publish(Ask(text="lookup"))).result(Answer, timeout=20)


async def test_a_file_that_a_tool_returns_can_be_in_the_answer(stack, mesh):
    class Drawn(Event, name="test.drawn"):
        chart: Blob

    def draw() -> Blob:
        return Blob(b"a chart", "chart.png")

    @agent(owner="a")
    async def artist(ask: Ask, ctx: Context) -> Drawn:
        return await ctx.llm.ask("Draw", output=Drawn, tools=[draw])

    script = Script(tool_call("draw"), lambda request: f'{{"chart": {request.messages[-1]["content"]}}}')
    await stack.serve(artist, provider=script)
    assert await (await (await mesh.publish(Ask())).result(Drawn, timeout=30)).chart.read() == b"a chart"
