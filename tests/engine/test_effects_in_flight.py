"""An attempt lasts until the effects that it has begun have ended, so nothing repeats or overtakes them."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from handfast import AgentError, Context, Fallback, Retry, Undo, agent
from handfast.engine import invoke
from handfast.engine.worker import Worker
from handfast.llm import Tool, in_flight

from support import on_loopback, settled, until
from support.events import Ask, Left
from support.openai_server import calls, says


class Declined(AgentError, code="DECLINED"): ...


class SlowBank:
    """A payment takes until the gate opens."""

    def __init__(self, caplog):
        self.ledger, self.gate, self._caplog = [], asyncio.Event(), caplog

    async def pay(self) -> str:
        """Pay the bill."""
        self.ledger.append("sent")
        try:
            await self.gate.wait()
        except asyncio.CancelledError:
            self.ledger.append("cut off")
            raise
        self.ledger.append("paid")
        return "paid"

    async def handle(self, request):
        if "paid" not in self.ledger:  # This is what the idempotency key does.
            await self.pay()
        return web.Response()

    async def decline_once_sent(self):
        await until(lambda: "sent" in self.ledger)
        raise Declined

    async def answer_once_the_step_waits(self):
        await until(lambda: "its step still waits" in self._caplog.text)
        self.gate.set()


@pytest.fixture
async def bank(caplog, monkeypatch):
    monkeypatch.setattr(invoke, "_PATIENCE_WITH_AN_EFFECT", 0.2)
    bank = SlowBank(caplog)
    async with on_loopback(bank.handle) as bank.url:
        yield bank
        bank.gate.set()


@pytest.fixture(params=["once", "write", "write with its own key", "tool"])
def pay(request, bank, provider):
    provider.answer = lambda asked: says("done") if asked["messages"][-1]["role"] == "tool" else calls("pay", {})
    return {
        "once": lambda ctx: ctx.once("pay", bank.pay),
        "write": lambda ctx: ctx.http.post(bank.url),
        "write with its own key": lambda ctx: ctx.http.post(bank.url, headers={"Idempotency-Key": "mine"}),
        "tool": lambda ctx: ctx.llm.ask("Pay.", tools=[bank.pay]),
    }[request.param]


async def test_a_retry_on_any_replica_begins_after_the_effect_and_does_not_repeat_it(stack, mesh, bank, pay):
    @agent(owner="a", concurrency=1, errors={Declined: Retry(delay=0)})
    async def buy(ask: Ask, ctx: Context) -> None:
        bank.ledger.append(ctx.attempt)
        await asyncio.gather(pay(ctx), *([bank.decline_once_sent()] if ctx.attempt == 1 else []))

    await stack.serve(buy)
    await stack.serve(buy)
    run = await mesh.publish(Ask())
    await bank.answer_once_the_step_waits()
    assert (await settled(run)).status == "completed"
    assert bank.ledger == [1, "sent", "paid", 2]


async def test_an_undo_comes_after_an_effect_that_its_handler_did_not_wait_for(stack, mesh, bank, pay):
    async def refund(ask: Ask) -> None:
        bank.ledger.append("refunded")

    @agent(owner="a", undo=refund)
    async def buy(ask: Ask, ctx: Context) -> Left:
        with contextlib.suppress(Declined):
            await asyncio.gather(pay(ctx), bank.decline_once_sent())
        return Left()

    @agent(owner="b", errors={Declined: Undo()})
    async def ship(left: Left) -> None:
        raise Declined

    await stack.serve(buy, ship)
    await mesh.publish(Ask())
    await bank.answer_once_the_step_waits()
    await until(lambda: len(bank.ledger) == 3)
    assert bank.ledger == ["sent", "paid", "refunded"]


async def test_neither_a_fallback_nor_the_next_step_in_line_overtakes_an_effect(stack, mesh, bank):
    @agent(owner="a", subscribe=False)
    async def spare(ask: Ask) -> None:
        bank.ledger.append("fallback")

    @agent(owner="a", ordered_by="text", errors={Declined: Fallback("spare")})
    async def buy(ask: Ask, ctx: Context) -> None:
        if ctx.run_id == "first":
            await asyncio.gather(ctx.once("pay", bank.pay), bank.decline_once_sent())
        bank.ledger.append(ctx.run_id)

    await stack.serve(spare, buy)
    await mesh.publish(Ask(), run_id="first")
    second = await mesh.publish(Ask(), run_id="second")
    await bank.answer_once_the_step_waits()
    await settled(second)
    assert bank.ledger == ["sent", "paid", "fallback", "second"]


async def test_an_effect_in_flight_makes_the_effects_inside_it_and_its_branch_begins_no_other(stack, mesh, bank, pay):
    @agent(owner="a", concurrency=1, errors=[Declined])
    async def buy(ask: Ask, ctx: Context) -> None:
        if ask.text:  # This call needs the slot of the attempt that makes it.
            bank.ledger.append(ask.text)
            return

        async def in_parts():
            await bank.pay()
            await ctx.call(buy, Ask(text="inside"))

        async def branch():
            await ctx.once("parts", in_parts)
            bank.ledger.remove("paid")  # The bank takes another payment now.
            await pay(ctx)

        branches.append(asyncio.create_task(branch()))
        await bank.decline_once_sent()

    branches = []
    await stack.serve(buy)
    run = await mesh.publish(Ask())
    await bank.answer_once_the_step_waits()
    assert (await settled(run)).codes == ["DECLINED"]
    await until(branches[0].done)
    assert branches[0].cancelled()
    assert bank.ledger == ["sent", "inside"]


@pytest.mark.parametrize("made_by", ["a task outside it", "a thread of its own"])
async def test_an_effect_in_flight_gets_one_that_it_depends_on(stack, mesh, bank, monkeypatch, made_by):
    monkeypatch.setattr(in_flight, "_LONGEST_HOLD", 0.5)

    @agent(owner="a", errors={Declined: Retry(delay=0)})
    async def buy(ask: Ask, ctx: Context) -> None:
        async def report():
            await bank.gate.wait()
            await ctx.once("report", lambda: bank.ledger.append("reported"))

        async def in_parts():
            await bank.pay()
            await (outside or asyncio.get_running_loop().run_in_executor(None, ctx.wait, report()))

        outside = asyncio.create_task(report()) if made_by == "a task outside it" else None
        await asyncio.gather(ctx.once("parts", in_parts), *([bank.decline_once_sent()] if ctx.attempt == 1 else []))

    await stack.serve(buy)
    run = await mesh.publish(Ask())
    await bank.answer_once_the_step_waits()
    assert (await settled(run)).status == "completed"
    assert bank.ledger == ["sent", "paid", "reported"]


async def test_a_failure_stops_the_payments_that_wait_for_their_turn(stack, mesh, bank):
    @agent(owner="a", errors=[Declined])
    async def buy(ask: Ask, ctx: Context) -> None:
        async def pay(number):
            async with turns:
                await ctx.once(str(number), bank.pay if number == 0 else lambda: quickly(number))

        async def quickly(number):
            bank.ledger.append(number)
            await bank.decline_once_sent()

        turns = asyncio.Semaphore(2)
        await asyncio.gather(*map(pay, range(5)))

    await stack.serve(buy)
    run = await mesh.publish(Ask())
    await bank.answer_once_the_step_waits()
    assert (await settled(run)).codes == ["DECLINED"]
    assert set(bank.ledger) == {"sent", "paid", 1}


async def test_a_handlers_own_threads_make_calls_and_are_not_repeated_after_a_timeout(stack, mesh):
    ledger, gate = [], threading.Event()

    @agent(owner="b", subscribe=False)
    async def check(left: Left) -> None:
        ledger.append("checked")

    def pay() -> None:
        ledger.append("sent")
        gate.wait(30)

    @agent(owner="a", timeout=1, errors={"TIMEOUT": Retry(delay=0)})
    def buy(ask: Ask, ctx: Context) -> None:
        ledger.append(ctx.attempt)
        with ThreadPoolExecutor() as pool:
            pool.submit(ctx.wait, ctx.call(check, Left())).result()
            pool.submit(ctx.wait, ctx.once("pay", pay)).result()

    await stack.serve(check, buy)
    await stack.serve(buy)
    run = await mesh.publish(Ask())
    await until(lambda: stack.facts(kind="wait"))
    gate.set()
    assert (await settled(run)).status == "completed"
    assert ledger == [1, "checked", "sent", 2]


@pytest.mark.parametrize("then", ["an undo", "the next in line"])
async def test_nothing_overtakes_a_plain_tool_that_has_passed_its_timeout(stack, mesh, bank, provider, then):
    provider.answer = lambda asked: says("done") if asked["messages"][-1]["role"] == "tool" else calls("pay", {})

    def pay() -> str:
        """Pay the bill."""
        return asyncio.run_coroutine_threadsafe(bank.pay(), loop).result(30)

    async def refund(ask: Ask) -> None:
        bank.ledger.append(then)

    @agent(owner="a", **({"undo": refund} if then == "an undo" else {"ordered_by": "text"}))
    async def buy(ask: Ask, ctx: Context) -> Left:
        await (refund(ask) if ctx.run_id == "second" else ctx.llm.ask("Pay.", tools=[Tool(pay, timeout=0.1)]))
        return Left()

    @agent(owner="b", errors={Declined: Undo()})
    async def ship(left: Left) -> None:
        raise Declined

    loop = asyncio.get_running_loop()
    await stack.serve(buy, ship)
    for run_id in ["first"] if then == "an undo" else ["first", "second"]:
        await mesh.publish(Ask(), run_id=run_id)
    await bank.answer_once_the_step_waits()
    await until(lambda: len(bank.ledger) == 3)
    assert bank.ledger == ["sent", "paid", then]


@pytest.mark.parametrize("ends_by", ["timeout", "cancellation"])
async def test_an_effect_that_never_ends_is_cut_off_with_its_attempt(stack, mesh, bank, caplog, ends_by):
    @agent(owner="a", timeout=1 if ends_by == "timeout" else None, errors={Declined: [], "TIMEOUT": []})
    async def buy(ask: Ask, ctx: Context) -> None:
        await asyncio.gather(ctx.once("pay", bank.pay), bank.decline_once_sent())

    await stack.serve(buy)
    run = await mesh.publish(Ask())
    if ends_by == "cancellation":
        await until(lambda: "its step still waits" in caplog.text)
        await mesh.cancel(run.id)
    assert (await settled(run)).codes == ["TIMEOUT"] * (ends_by == "timeout")
    await until(lambda: bank.ledger == ["sent", "cut off"])


@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "mine"}])
async def test_a_handler_that_is_cut_off_can_send_a_write_to_clean_up(stack, mesh, bank, headers):
    @agent(owner="a", timeout=0.1, errors={"TIMEOUT": []})
    async def buy(ask: Ask, ctx: Context) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await ctx.http.post(bank.url, headers=headers)

    bank.gate.set()
    await stack.serve(buy)
    assert (await settled(await mesh.publish(Ask()))).codes == ["TIMEOUT"]
    await until(lambda: bank.ledger == ["sent", "paid"])


async def test_no_replica_retries_while_an_effect_ignores_its_cancellation(stack, mesh, bank):
    async def stubborn() -> str:
        with contextlib.suppress(asyncio.CancelledError):
            await bank.pay()
        return await bank.pay()

    @agent(owner="a", timeout=1, errors={Declined: [], "TIMEOUT": Retry(delay=0)})
    async def buy(ask: Ask, ctx: Context) -> None:
        bank.ledger.append(ctx.attempt)
        await asyncio.gather(ctx.once("pay", stubborn), *([bank.decline_once_sent()] if ctx.attempt == 1 else []))

    await stack.serve(buy)
    await stack.serve(buy)
    run = await mesh.publish(Ask())
    await until(lambda: stack.facts(kind="wait"))
    bank.gate.set()
    assert (await settled(run)).status == "completed"
    assert bank.ledger == [1, "sent", "cut off", "sent", "paid", 2]


async def test_a_delivery_that_comes_again_waits_for_an_effect_without_a_slot(stack, mesh, bank, monkeypatch):
    """A replica that has lost its connection for a while can be given a step that it is still working on."""
    begin, attempts = Worker.begin, []

    async def twice(worker, step, delivery):
        if step.call or step.agent != "buy":
            return await begin(worker, step, delivery)
        first = asyncio.create_task(begin(worker, step, delivery))
        await until(lambda: "sent" in bank.ledger)
        await begin(worker, type(step)(step.agent, step.cause), delivery._replace(again=True))
        return await first

    @agent(owner="b", subscribe=False)
    async def charge(left: Left) -> None:
        await bank.pay()

    @agent(owner="a", concurrency=1)
    async def buy(ask: Ask, ctx: Context) -> None:
        attempts.append(ctx)
        if len(attempts) == 2:
            bank.gate.set()
        await ctx.once("pay", lambda: ctx.call(charge, Left()))

    monkeypatch.setattr(Worker, "begin", twice)
    await stack.serve(charge, buy)
    assert (await settled(await mesh.publish(Ask()))).status == "completed"
    assert (len(attempts), bank.ledger) == (2, ["sent", "paid"])
