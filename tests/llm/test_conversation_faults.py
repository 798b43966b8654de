"""What a conversation must not corrupt, repeat or leave behind when things go wrong around it."""

import asyncio
import itertools
import logging
import os
import random
import threading
import uuid

import pytest
from pydantic import BaseModel, Field

from handfast import AgentError, Context, Escalate, Flow, Retry, agent
from handfast.llm import Tool
from handfast.llm.wire import Completion
from handfast.telemetry.secrets import Concealer
from handfast.testing import Script, context, tool_call

from support import settled, until
from support.events import Answer, Ask, Left, Right
from support.openai_server import calls, error, says, serving

KEY = "made up-9f8e7d6c"


async def test_data_that_only_looks_like_a_credential_is_left_alone(monkeypatch):
    monkeypatch.setenv("PARTITION_KEY", "customer_id")
    text = '{"site":"https://a.example","to":"b@a.example"} Bearer authentication sk-learn-pipelines customer_id'

    def echo(text: str) -> str:
        return text

    ctx = context(script=Script(tool_call("echo", text=text), text))
    assert await ctx.llm.ask("Go", tools=[echo]) == text
    assert [(call.arguments, call.result) for call in ctx.llm.tool_calls] == [({"text": text}, text)]


def test_a_credential_is_masked_wherever_the_pieces_break(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    chance, text = random.Random(1), f"made {KEY}{KEY} and made up"
    for _ in range(200):
        cuts, concealer = [0, *sorted(chance.sample(range(len(text)), 9)), None], Concealer()
        pieces = [concealer.piece(text[start:end]) for start, end in itertools.pairwise(cuts)]
        assert "".join(pieces) + concealer.held == "made [secret][secret] and made up"


async def test_a_credential_reaches_no_tool_watcher_or_log_handler(stack, mesh, provider, monkeypatch, caplog):
    monkeypatch.setenv("SOME_TOKEN", KEY)
    monkeypatch.setenv("HANDFAST_SECRETS", "OTHER, SOME_TOKEN")
    caplog.set_level(logging.INFO, "httpx")
    asked = []

    def look(text: str) -> None:
        asked.append(text)

    @agent(owner="a", errors=["UNHANDLED_EXCEPTION"])
    async def careless(ask: Ask, ctx: Context) -> None:
        await ctx.llm.ask("Go", tools=[look])
        ctx.http.auth, ctx.http.headers["X-Team"] = ("a", "b"), "sales"
        await ctx.http.allowing(404).get(f"{api.url}/hooks/s3cret")
        raise ValueError(KEY)

    provider.in_turn(calls("look", {"text": KEY}), says(f"It is {KEY} I made"))
    await stack.register(careless)
    await anext(watching := (await mesh.publish(Ask())).watch())
    async with serving() as api:
        api.answer = lambda _: error(404)
        await stack.serve(careless)
        assert "".join([getattr(item, "text", "") async for item in watching]) == "It is [secret] I made"
    assert provider.raw[0].headers["Authorization"] == f"Bearer {os.environ['OPENAI_API_KEY']}"
    assert (api.raw[0].headers["Authorization"], api.raw[0].headers["X-Team"]) == ("Basic YTpi", "sales")
    assert (asked, "ValueError: [secret]" in caplog.text) == ([], True)
    ours = "".join(caplog.handler.format(record) for record in caplog.records if "aiohttp" not in record.name)
    stored = [fact.data for fact in await stack.facts()]
    assert not any(part in f"{stored} {ours}" for part in (KEY, "s3cret"))


class Order(BaseModel):
    amount: float
    reference: str = Field(default_factory=lambda: uuid.uuid4().hex)


async def test_a_tool_gets_the_very_arguments_that_were_approved_also_after_a_restart(stack, mesh, provider):
    paid = []

    def pay(order: Order) -> None:
        paid.append(order.model_dump())

    @agent(owner="a")
    async def think(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask("Go", tools=[Tool(pay, approval=Escalate("finance"))]))

    provider.in_turn(calls("pay", '{"order":{"amount":1e999}}'), calls("pay", {"order": {"amount": 5}}), says("done"))
    async with stack.service(think, drain_timeout=0):
        run = await mesh.publish(Ask())
        [case] = await until(mesh.inbox)
    await stack.serve(think)
    await mesh.decide(case.id, approve=True)
    [step] = (await settled(run)).steps
    assert paid == [case.detail["arguments"]["order"]] == [step.tool_calls[1].arguments["order"]]
    assert "too large for a float" in step.tool_calls[0].error


async def test_a_plain_handler_asks_for_nothing_more_once_it_is_stopped(stack, mesh, provider):
    ended = threading.Event()

    @agent(owner="a")
    def think(ask: Ask, ctx: Context) -> None:
        try:
            for number in range(4):
                try:
                    ctx.wait(ctx.llm.ask(str(number)))
                except Exception:
                    logging.getLogger("test").exception("trying the next")
        finally:
            ended.set()

    provider.answer = lambda _: lambda _: asyncio.Future()
    await stack.serve(think)
    run = await mesh.publish(Ask())
    await until(lambda: provider.requests)
    await mesh.cancel(run.id)
    await until(ended.is_set)
    assert len(provider.requests) == 1


async def test_a_retry_waits_for_the_thread_of_a_tool_and_takes_its_result(stack, mesh, provider):
    began, retried = [], threading.Event()

    def act() -> str:
        began.append(1)
        retried.wait(30)
        return "acted"

    @agent(owner="a", timeout=1, errors={"TIMEOUT": Retry(20, delay=0)})
    async def think(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask("Go", tools=[act]))

    provider.answer = lambda body: says("done") if len(body["messages"]) > 1 else calls("act", {})
    await stack.serve(think)
    run = await mesh.publish(Ask())
    await until(lambda: began and stack.facts(kind="to"))
    retried.set()
    [step] = (await settled(run)).steps
    assert (began, step.attempts > 1, [call.result for call in step.tool_calls]) == ([1], True, ["acted"])


async def test_a_handler_that_gives_up_on_its_way_back_to_a_slot_keeps_its_timeout(stack, mesh):
    taken, answered, release = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @agent(owner="b", subscribe=False)
    async def other(left: Left) -> Right:
        await mesh.publish(Ask(text="take the slot"))
        await taken.wait()
        answered.set()
        return Right()

    @agent(owner="a", concurrency=1, timeout=3, errors=["TIMEOUT"])
    async def impatient(ask: Ask, ctx: Context) -> None:
        if ask.text:
            taken.set()
            await release.wait()
            return
        calling = asyncio.create_task(ctx.call(other, Left()))
        await answered.wait()
        await until(lambda: ctx._host._slot._changing.locked())
        calling.cancel()
        release.set()
        await asyncio.Future()

    await stack.serve(impatient, other)
    assert (await settled(await mesh.publish(Ask()))).steps[0].code == "TIMEOUT"


async def test_an_approval_that_nobody_waits_for_leaves_the_inbox_with_its_step(stack, mesh, provider):
    def pay() -> None:
        pass

    @agent(owner="a")
    async def impatient(ask: Ask, ctx: Context) -> Answer:
        asking = asyncio.create_task(ctx.llm.ask("Go", tools=[Tool(pay, approval=Escalate("finance"))]))
        await until(mesh.inbox)
        asking.cancel()
        return Answer()

    async def nothing_is_open():
        return not await mesh.inbox()

    provider.in_turn(calls("pay", {}))
    await stack.serve(impatient)
    await (await mesh.publish(Ask())).result(Answer)
    await until(nothing_is_open)


async def test_an_approval_that_was_withdrawn_is_asked_for_again_after_a_redrive(stack, mesh, provider):
    paid, checks = [], []

    class Down(AgentError, code="DOWN"): ...

    def pay() -> None:
        paid.append(1)

    @agent(owner="a", subscribe=False)
    async def think(left: Left, ctx: Context) -> Right:
        return Right(text=await ctx.llm.ask("Go", tools=[Tool(pay, approval=Escalate("finance"))]))

    @agent(owner="a", subscribe=False, errors=[Down])
    async def check(left: Left) -> Right:
        checks.append(await until(lambda: checks or mesh.inbox()))
        if len(checks) == 1:
            raise Down
        return Right()

    made = Flow("refund", owner="a", input=Ask, output=Answer)
    start, end = made.transform("start", {}), made.output("end", {"text": "{{think.output.text}}"})
    for node in (think, check):
        made.chain(start, made.agent(node.name, node, {}), end)
    provider.in_turn(calls("pay", {}), says("done"))
    await stack.serve(think, check, made)
    run = await mesh.publish(Ask())
    assert ((await settled(run)).status, await mesh.inbox()) == ("failed", [])
    await mesh.redrive(run.id)
    [case] = await until(mesh.inbox)
    await mesh.decide(case.id, approve=True)
    assert ((await run.result(Answer, timeout=30)).text, paid) == ("done", [1])


def read(page: int) -> str:
    return f"page {page} " * 200


@pytest.mark.parametrize("first", [Completion(refusal="no"), Completion(text="a", truncated=True), Completion()])
async def test_the_tools_stay_on_offer_after_an_answer_that_was_no_answer(first):
    script = Script(first, "done")
    assert await context(script=script).llm.ask("Go", model=["one", "two"], tools=[read]) == "done"
    assert script.requests[1].tools


@pytest.mark.parametrize("summary", [Completion(refusal="no"), Completion(text="a", truncated=True), Completion()])
async def test_only_a_whole_summary_replaces_history(summary):
    script = Script(tool_call("read", page=1), tool_call("read", page=2), summary, "SUMMARY", "done")
    await context(script=script).llm.ask("Go", model=["one", "two"], tools=[read], context_budget=800)
    assert script.requests[3].messages == script.requests[2].messages
    assert script.requests[4].messages[1]["content"].endswith("SUMMARY")


@pytest.mark.parametrize("options", [{"output": {"type": "object"}}, {"output": Tool}, {"options": {"x": {1}}}])
async def test_a_request_that_cannot_be_made_is_not_tried(options):
    with pytest.raises(AgentError, match=f"{next(iter(options))}=") as raised:
        await context(script=Script()).llm.ask("Go", **options)
    assert raised.value.code == "LLM_BAD_REQUEST"


async def test_a_gateway_that_gave_up_may_have_spent_the_tokens(stack, mesh, provider):
    @agent(owner="a", errors={"LLM_TIMEOUT": Retry(delay=0)})
    async def think(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask("Go"))

    provider.answer = lambda _: error(504)
    await stack.serve(think)
    view = await settled(await mesh.publish(Ask(), token_budget=200))
    assert (view.codes, len(provider.requests)) == (["BUDGET_EXCEEDED"], 1)


async def test_tool_calls_without_an_index_stay_apart(stack, mesh, provider):
    @agent(owner="a")
    async def think(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask("Go", tools=[read]))

    parts = [
        part for page in (1, 2) for part in ({"name": "read", "arguments": '{"page":'}, {"arguments": f"{page}}}"})
    ]
    provider.in_turn(says(finish="tool_calls", tool_calls=[{"function": part} for part in parts]), says("done"))
    await stack.serve(think)
    [step] = (await settled(await mesh.publish(Ask()))).steps
    assert [call.arguments for call in step.tool_calls] == [{"page": 1}, {"page": 2}]
