"""What is on record of a model's work: who answered, what a change of model does, usage, and budgets."""

import asyncio
import base64
import random
import time
from datetime import UTC, datetime

import pytest

from handfast import AgentError, Blob, Context, Retry, agent
from handfast.coordinator.usage import Tally
from handfast.core.usage import DayOfUsage, Spent, Totals
from handfast.llm import File
from handfast.ops.prune import Pruner
from handfast.ops.replay import Replay

from support import settled, until
from support.events import Answer, Ask, Left
from support.openai_server import calls, says


class Poor(AgentError, code="POOR"): ...


def judging(paid=None, *, errors=(Poor,), **options):
    @agent(owner="a", errors=errors)
    async def judge(ask: Ask, ctx: Context) -> Answer:
        verdict = await ctx.llm.ask("Judge", **options)
        if paid is not None:
            await ctx.once("pay", lambda: paid.append(verdict))
        if ask.text not in str(options):
            raise Poor
        return Answer(text=verdict)

    return judge


def by_name(request):
    return says(f"{request['model']} {request.get('temperature', '')}".strip())


async def replayed(mesh, code):
    await mesh.registry.refresh()
    [one] = [one async for one in Replay(mesh.bus, mesh.registry, code).latest(1)]
    return one.refused or one.verdict


@pytest.mark.parametrize(
    ("change", "answer"),
    [({"model": "large"}, "large"), ({"model": "small", "options": {"temperature": 1}}, "small 1")],
)
async def test_replay_and_redrive_notice_a_change_of_model_or_options(stack, mesh, provider, change, answer):
    provider.answer, old, new = by_name, judging(model="small"), judging(**change)
    async with stack.service(old):
        run = await mesh.publish(Ask(text=str(change)[-12:]))
        assert (await settled(run)).codes == ["POOR"]
    assert await replayed(mesh, old) == await replayed(mesh, judging(model=["small", "spare"])) == "same"
    assert (await replayed(mesh, new)).startswith(f"an answer from {change['model']}")
    await stack.serve(new)
    await mesh.redrive(run.id)
    assert (await run.result(Answer, timeout=30)).text == answer
    assert (await replayed(mesh, new), len(provider.requests)) == ("same", 2)
    assert (await replayed(mesh, old)).startswith("an answer from small")
    assert [row.models for row in await run.audit() if row.agent] == [["small"], [change["model"]]]


async def test_an_answer_that_was_paid_on_stands_when_the_model_changes(stack, mesh, provider):
    provider.answer, paid = by_name, []
    async with stack.service(judging(paid, model="small")):
        await settled(run := await mesh.publish(Ask(text="large")))
    await stack.serve(judging(paid, model="large"))
    await mesh.redrive(run.id)
    assert ((await run.result(Answer, timeout=30)).text, paid, len(provider.requests)) == ("small", ["small"], 1)


async def test_a_retry_after_a_deploy_keeps_the_stored_answer(stack, mesh, provider):
    provider.answer, ladder = by_name, {Poor: Retry(attempts=100, delay=0.2, backoff=1)}
    async with stack.service(judging(errors=ladder, model="small")):
        run = await mesh.publish(Ask(text="large"))
        await until(lambda: stack.facts(kind="wait"))
    await stack.serve(judging(errors=ladder, model="large"))
    assert (await run.result(Answer, timeout=30)).text == "small"


async def test_a_redrive_with_a_new_model_keeps_the_tools_that_have_run(stack, mesh, provider):
    paid = []

    def pay() -> str:
        paid.append(1)
        return "receipt"

    provider.in_turn(calls("pay", {}), says("by small"), says("by large"))
    async with stack.service(judging(model="small", tools=[pay])):
        await settled(run := await mesh.publish(Ask(text="large")))
    await stack.serve(judging(model="large", tools=[pay]))
    await mesh.redrive(run.id)
    assert ((await run.result(Answer, timeout=30)).text, paid) == ("by large", [1])
    assert provider.requests[-1]["messages"][-1]["content"] == "receipt"


@pytest.mark.soak
async def test_usage_is_added_up_by_team_agent_model_and_day_and_outlives_its_runs(stack, mesh, provider, gateway):
    @agent(owner="other")
    async def second(left: Left, ctx: Context) -> None:
        await ctx.llm.ask("Hi", model="large")
        await ctx.llm.ask("Hi", model="small")

    await stack.serve(judging(), second, prices={"small": (1000, 2000)})
    await settled(run := await mesh.publish(Ask()))
    assert "10 tokens in and 5 out, costing 0.02 (small)" in (await stack.cli("show", run.id)).out
    assert (await stack.cli("audit", run.id)).out.splitlines()[-1].endswith("\tsmall")
    assert [row.requests for row in await mesh.usage()] == [1]
    between = time.time()
    await asyncio.gather(*[settled(await mesh.publish(Left())) for _ in range(3)])
    assert [(row.team, row.requests) for row in await mesh.usage(since=between, by=["team"])] == [("other", 6)]
    await settled(await mesh.publish(Ask()))
    assert (await Pruner(mesh.bus, mesh.registry, 0, failed_too=False).prune(dry_run=False)).runs == 5
    table = await stack.cli("usage")
    assert [line.split("\t") for line in table.out.splitlines()[1:]] == [
        ["a", "judge", "small", "2", "20", "10", "0.040000"],
        ["other", "second", "large", "3", "30", "15", "-"],
        ["other", "second", "small", "3", "30", "15", "0.060000"],
    ]
    assert "3 requests with no price" in table.err
    rows = (await stack.cli("usage", "--by", "day", "--since", "2d", "--json")).json
    assert rows == (await gateway.get("/api/usage?by=day&since=2d")).json()
    assert (rows[-1]["day"], sum(row["requests"] for row in rows)) == (f"{datetime.now(UTC):%F}", 8)
    assert (await gateway.get("/api/usage?by=teams")).status_code == 422
    assert "Did you mean 'team'" in (await stack.cli("usage", "--by", "teams")).err


async def test_tallies_that_race_count_each_turn_once_and_then_read_no_run(stack, mesh, provider, monkeypatch):
    await stack.serve(judging())

    async def work():
        await settled(await mesh.publish(Ask()))
        await Tally(mesh.bus, mesh.registry).catch_up()

    await asyncio.gather(*(work() for _ in range(30)))
    await mesh.usage()
    monkeypatch.setattr(mesh.bus.log.stream, "get", None)
    assert [(row.requests, row.input_tokens) for row in await mesh.usage()] == [(30, 300)]


def test_overlapping_batches_of_turns_give_the_same_totals():
    chance = random.Random(3)
    turns = [(seq, Spent(seq * 500.0, "a", "t", chance.choice("mn"), Totals(1, seq, 2, 3, 0))) for seq in range(1, 60)]
    day = DayOfUsage()
    while day.through < 59:
        start = chance.randint(0, day.through)
        day = DayOfUsage.model_validate_json(
            day.with_turns(turns[start : start + chance.randrange(20)]).model_dump_json()
        )
    assert day == DayOfUsage().with_turns(turns)
    assert sum(hour.totals.input_tokens for hour in day.hours) == sum(range(60))


PROSE = "The customer says that the parcel was left in the rain, and asks for a refund of the order. "
TEXTS = {
    "English": (PROSE * 30, 0.23),
    "Chinese": ("客户说包裹被留在雨中并要求退还订单的款项" * 40, 0.25),
    "base64": (base64.b64encode(random.Random(1).randbytes(600)).decode(), 0.8),
    "a tokenizer of bytes": (PROSE * 7, 1),
}


@pytest.mark.parametrize("kind", TEXTS)
async def test_a_run_can_use_nine_tenths_of_its_budget_and_no_more_than_all(stack, mesh, provider, kind):
    (text, tokens_in_a_byte), used = TEXTS[kind], []

    @agent(owner="a")
    async def spend(ask: Ask, ctx: Context) -> None:
        async def for_ever():
            while True:
                await ctx.llm.ask(text)

        for failure in await asyncio.gather(for_ever(), for_ever(), return_exceptions=True):
            raise failure

    def answer(request):
        usage = (round(len(text.encode()) * tokens_in_a_byte) + 7, min(150, request["max_tokens"]))
        used.append(sum(usage))
        return says("ok", usage=usage, finish="stop" if usage[1] == 150 else "length")

    provider.answer = answer
    await stack.serve(spend)
    for budget in (10_000, 8700):
        used.clear()
        assert (await settled(await mesh.publish(Ask(), token_budget=budget))).codes == ["BUDGET_EXCEEDED"]
        assert 0.9 * budget <= sum(used) <= budget


@pytest.mark.parametrize("as_a_file", [False, True])
async def test_requests_that_waited_for_their_tokens_use_what_the_others_have_shown(stack, mesh, provider, as_a_file):
    text = PROSE * 100

    @agent(owner="a")
    async def spend(ask: Ask, ctx: Context) -> None:
        prompt = [File(Blob(text.encode(), "a.txt"))] if as_a_file else text
        await asyncio.gather(*(ctx.llm.ask(prompt, max_tokens=50) for _ in range(10)), return_exceptions=True)

    provider.answer = lambda _: says("ok", usage=(len(text) // 2, 1))
    await stack.serve(spend)
    usage = (await settled(await mesh.publish(Ask(), token_budget=31_000))).usage
    assert 27_000 < usage.input_tokens + usage.output_tokens <= 31_000
