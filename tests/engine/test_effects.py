"""An effect made through `ctx` happens once for a step: two are never taken for one, nor one for two."""

import asyncio
import contextlib
import itertools
import uuid
from decimal import Decimal

import httpx
import pytest
from pydantic import Field, SecretStr

from handfast import AgentError, Context, Escalate, Event, Flow, Retry, RunFailed, agent, join, prompt
from handfast.contracts.errors import CallFailed, HttpUnavailable
from handfast.llm import effects
from handfast.testing import context

from support import settled, until
from support.bank import banking
from support.events import Answer, Ask, Left, Right
from support.openai_server import calls, error, says


class Busy(AgentError, code="BUSY"): ...


class Charge(Event, name="test.charge"):
    cents: Decimal
    tags: set[str] = set()
    lines: list[str] = Field(default_factory=lambda: [])  # noqa: PIE807
    reference: str = Field(default_factory=lambda: uuid.uuid4().hex)


AGAIN = dict.fromkeys(
    (Busy, "HTTP_UNAVAILABLE", "HTTP_RATE_LIMIT", "CALL_FAILED", "LLM_UNAVAILABLE"), Retry(3, delay=0)
)


@pytest.fixture(autouse=True)
def _short_quiet(monkeypatch):
    monkeypatch.setattr(effects, "_LONGEST_QUIET", 0.3)
    monkeypatch.setattr(effects, "_LONGEST_EFFECT", 2)


@pytest.fixture
async def bank():
    async with banking() as bank:
        yield bank


@pytest.fixture
async def run_with(stack, mesh, bank):
    """Serve a handler's body, which fails after its first attempt, beside an agent that charges at the bank."""

    @agent(owner="bank", subscribe=False, errors=["HTTP_UNAVAILABLE"])
    async def charge(given: Charge, ctx: Context) -> Answer:
        await ctx.http.post(bank.url, json=given.model_dump(mode="json"))
        return Answer(text=given.reference)

    async def run_with(body, *, fails=1):
        @agent(owner="shop", errors=AGAIN)
        async def checkout(ask: Ask, ctx: Context) -> Answer:
            result = await body(ctx)
            if ctx.attempt <= fails:
                raise Busy
            return Answer(text=str(result))

        await stack.serve(checkout, charge)
        return await mesh.publish(Ask(), run_id="order")

    return run_with


async def mismatch_of(run):
    with pytest.raises(RunFailed, match="EFFECT_MISMATCH") as failure:
        await run.result(Answer, timeout=30)
    return failure.value.reason


async def test_a_generated_default_is_not_content_and_a_failed_call_is_made_again_with_its_first_event(run_with, bank):
    bank.statuses = [503]
    run = await run_with(lambda ctx: ctx.call("charge", Charge(cents=5, tags={"a", "b"}), returns=Answer), fails=2)
    answer = await run.result(Answer, timeout=30)
    [payment] = bank.paid
    assert payment["reference"] in answer.text


async def test_a_list_that_a_factory_made_is_content_once_it_is_filled(run_with, bank):
    async def body(ctx):
        (event := Charge(cents=5)).lines.append(f"item {ctx.attempt}")
        await ctx.call("charge", event)

    assert 'differs in lines.0 (it was "item 1", and is now "item 2")' in await mismatch_of(await run_with(body))
    assert len(bank.paid) == 1


@pytest.mark.parametrize(("ruling", "payments"), [("same", 1), ("new", 2)])
async def test_after_a_mismatch_a_person_says_whether_the_effect_is_new(run_with, stack, mesh, bank, ruling, payments):
    amounts = itertools.chain([5], itertools.repeat(6))

    async def body(ctx):
        with contextlib.suppress(Exception):  # Catching the error does not let the step succeed.
            await ctx.http.post(bank.url, json={"cents": next(amounts), "to": "a"})

    run = await run_with(body)
    assert "differs in the field 'cents'. Give it a key=" in await mismatch_of(run)
    await mesh.redrive(run.id)
    assert (await settled(run)).codes == ["EFFECT_MISMATCH"]
    assert (await stack.cli("redrive", run.id, "--effects", ruling)).status == 0
    await run.result(Answer, timeout=30)
    assert len(bank.paid) == payments


async def test_an_id_in_the_path_does_not_make_a_write_new(run_with, bank):
    run = await run_with(lambda ctx: ctx.http.put(f"{bank.url}/payments/{uuid.uuid4()}", json={}))
    assert "differs in the URL" in await mismatch_of(run)
    assert len(bank.paid) == 1


async def test_equal_effects_are_each_made_once_and_keys_find_those_that_vary(run_with, bank):
    async def body(ctx):
        for _ in range(2):
            await ctx.http.post(bank.url, json={"cents": 1})
            await ctx.call("charge", Charge(cents=2))
        await ctx.http.post(bank.url, json={"cents": 3, "at": ctx.attempt}, key="fee")
        await ctx.call("charge", Charge(cents=4, reference=str(ctx.attempt)), key="fee")
        return ctx.idempotency_key

    key = (await (await run_with(body, fails=2)).result(Answer, timeout=30)).text
    assert [int(payment["cents"]) for payment in bank.paid] == [1, 2, 1, 2, 3, 4]
    assert next(iter(bank.payments)) == key


async def test_a_handlers_own_retry_is_the_same_effect(run_with, bank):
    async def body(ctx):
        for effect in (lambda: ctx.http.post(bank.url, json={"cents": 1}), lambda: ctx.call("charge", Charge(cents=2))):
            bank.statuses += [503, 503] * (ctx.attempt == 1)
            for _ in range(3):
                with contextlib.suppress(HttpUnavailable, CallFailed):
                    await effect()
                    break
            else:
                raise AssertionError

    await (await run_with(body)).result(Answer, timeout=30)
    assert ([int(payment["cents"]) for payment in bank.paid], bank.statuses) == ([1, 2], [])


async def test_a_write_that_was_refused_may_be_made_with_other_content(run_with, bank):
    bank.statuses = [429]
    await (await run_with(lambda ctx: ctx.http.post(bank.url, json={"at": ctx.attempt}))).result(Answer, timeout=30)
    assert bank.paid == [{"at": 2}]


async def test_a_refusal_does_not_clear_a_write_that_was_sent_before(run_with, bank):
    bank.statuses = [503, 429]
    await mismatch_of(await run_with(lambda ctx: ctx.http.post(bank.url, json={"last": ctx.attempt == 3})))
    assert bank.paid == [{"last": False}]


async def test_a_batch_with_one_refused_write_is_finished_by_the_retry(run_with, bank):
    bank.statuses = [429]

    async def body(ctx):
        for payee in ("alice", "bob"):
            with contextlib.suppress(AgentError):
                await ctx.http.post(bank.url, json=payee)

    await (await run_with(body, fails=2)).result(Answer, timeout=30)
    assert bank.paid == ["bob", "alice"]


async def test_a_refused_write_that_was_then_sent_again_is_a_rival(run_with, bank):
    bank.statuses = [429, 503]
    await mismatch_of(await run_with(lambda ctx: ctx.http.post(bank.url, json={"last": ctx.attempt == 3})))
    assert bank.paid == [{"last": False}]


async def test_a_refusal_after_a_redirect_does_not_clear_a_write(run_with, bank):
    bank.statuses = [307, 429]
    await mismatch_of(await run_with(lambda ctx: ctx.http.post(bank.url, json=ctx.attempt, follow_redirects=True)))
    assert bank.paid == [1]


async def test_a_person_who_takes_two_effects_for_one_agrees_to_no_other_difference(run_with, mesh, bank):
    payees, times = ["alice"], itertools.count()

    async def body(ctx):
        for payee in payees:
            await ctx.http.post(bank.url, json={"to": payee, "at": next(times)})

    run = await run_with(body)
    assert "differs in the field 'at'" in await mismatch_of(run)
    payees.insert(0, "bob")
    await mesh.redrive(run.id, effects="same")
    assert "differs in more than one part" in await mismatch_of(run)
    assert [payment["to"] for payment in bank.paid] == ["alice"]


async def test_no_effect_follows_a_mismatch_or_the_end_of_the_attempt(run_with, bank):
    left_behind, may_go_on = [], asyncio.Event()

    async def body(ctx):
        async def late():
            await may_go_on.wait()
            await ctx.http.post(f"{bank.url}/late", json="late")

        left_behind.append(asyncio.create_task(late()))
        try:
            await ctx.http.post(bank.url, json=ctx.attempt)
        except AgentError:
            await ctx.http.post(f"{bank.url}/other", json="elsewhere")

    await mismatch_of(await run_with(body))
    may_go_on.set()
    await asyncio.gather(*left_behind, return_exceptions=True)
    assert bank.paid == [1]


async def test_a_wait_for_rivals_ends_though_another_effect_waits_for_the_handlers_lock(run_with, bank):
    async def body(ctx):
        async def locked():
            async with lock:
                return

        async with (lock := asyncio.Lock()):
            other = asyncio.create_task(ctx.once(f"other {ctx.attempt}", locked))
            await ctx.http.post(bank.url, json=ctx.attempt)
        await other

    await mismatch_of(await run_with(body))


async def test_one_request_object_that_is_sent_twice_is_two_writes(run_with, bank):
    async def body(ctx):
        request = ctx.http.build_request("POST", bank.url, json=1)
        for _ in range(2):
            await ctx.http.send(request)

    await (await run_with(body)).result(Answer, timeout=30)
    assert bank.paid == [1, 1]


@pytest.mark.parametrize("kind", ["once", "write", "call"])
async def test_a_key_that_is_used_twice_fails_the_step(run_with, bank, kind):
    async def body(ctx):
        for cents in (1, 2):
            if kind == "call":
                await ctx.call("charge", Charge(cents=cents), key="pay")
            elif kind == "write":
                await ctx.http.post(bank.url, json=cents, key="pay")
            else:
                await ctx.once("pay", lambda cents=cents: bank.payments.setdefault(cents, cents))

    assert "has a key that this attempt has already used" in await mismatch_of(await run_with(body))
    assert len(bank.paid) == 1


async def test_effects_inside_a_stored_result_are_not_taken_for_those_outside(run_with, bank):
    async def body(ctx):
        async def pay():
            await ctx.http.post(bank.url, json=1)
            await ctx.call("charge", Charge(cents=2))

        await ctx.once("first", pay)
        if ctx.attempt > 1:
            await pay()

    await (await run_with(body)).result(Answer, timeout=30)
    assert len(bank.paid) == 4


async def test_a_new_effect_waits_for_a_parallel_branch_to_claim_its_own(run_with, bank):
    async def body(ctx):
        is_reached = asyncio.Event()

        async def early():
            if ctx.attempt > 1:
                asyncio.get_running_loop().call_later(0.1, is_reached.set)
                await ctx.call("charge", Charge(cents=1))

        async def late():
            if ctx.attempt > 1:
                await is_reached.wait()
            await ctx.call("charge", Charge(cents=2))

        await asyncio.gather(early(), late())

    await (await run_with(body)).result(Answer, timeout=30)
    assert [payment["cents"] for payment in bank.paid] == ["2", "1"]


def paying_model(provider):
    provider.answer = lambda body: says("done") if body["messages"][-1]["role"] == "tool" else calls("pay", {})
    paid = []

    def pay() -> str:
        paid.append(1)
        return "paid"

    return paid, pay


async def test_a_prompt_that_varies_does_not_run_its_tools_again(run_with, provider):
    paid, pay = paying_model(provider)
    run = await run_with(lambda ctx: ctx.llm.ask(f"Pay. It is {ctx.attempt} o'clock.", system="Be kind.", tools=[pay]))
    assert "differs in message 2" in await mismatch_of(run)
    assert paid == [1]


async def test_a_conversation_without_a_tool_begins_again_and_one_with_a_key_goes_on(run_with, provider):
    paid, pay = paying_model(provider)
    with_tools = provider.answer
    provider.answer = lambda body: with_tools(body) if "Pay" in body["messages"][0]["content"] else says("no need")

    async def body(ctx):
        first = await ctx.llm.ask(f"Think at {ctx.attempt}.", tools=[pay])
        return first, await ctx.llm.ask(f"Pay at {ctx.attempt}.", tools=[pay], key="pay")

    assert (await (await run_with(body)).result(Answer, timeout=30)).text == "('no need', 'done')"
    assert (paid, len(provider.requests)) == ([1], 4)


async def test_two_conversations_that_run_tools_cannot_share_a_key(run_with, provider):
    paid, pay = paying_model(provider)

    async def body(ctx):
        for payee in ["bob", "alice"][-ctx.attempt :]:
            await ctx.llm.ask(f"Pay {payee}.", tools=[pay], key="pay")

    assert "already used" in await mismatch_of(await run_with(body))
    assert paid == [1]


async def test_a_prompt_agents_conversation_is_found_by_its_position(stack, mesh, provider):
    paid, pay = paying_model(provider)

    class Stamped(Event, name="test.ask"):
        at: str = Field(default_factory=lambda: uuid.uuid4().hex)

    @prompt("Pay at {at}.", owner="a", ask={"tools": [pay]}, errors=AGAIN)
    def payer(stamped: Stamped) -> Answer: ...

    provider.in_turn(calls("pay", {}), error(503), says({"text": "done"}))
    await stack.serve(payer)
    assert (await (await mesh.publish_json("test.ask", b"{}")).result(Answer, timeout=30)).text == "done"
    assert paid == [1]


async def test_a_tool_whose_result_would_be_lost_fails_the_step_and_is_not_run_again(run_with, mesh, provider):
    paid, _ = paying_model(provider)

    def pay() -> dict:
        paid.append(1)
        return {"iban": SecretStr("DE89")}

    run = await run_with(lambda ctx: ctx.llm.ask("Pay.", tools=[pay]), fails=0)
    with pytest.raises(RunFailed, match="INVALID_OUTPUT: the tool pay has run, .* iban: is a secret"):
        await run.result(Answer, timeout=30)
    await mesh.redrive(run.id)
    assert ((await run.result(Answer, timeout=30)).text, paid) == ("done", [1])


async def test_a_run_id_that_is_used_again_after_pruning_has_new_keys_for_other_data(stack, mesh):
    keys = []

    @agent(owner="a", errors={Busy: Escalate("people")})
    async def pay(ask: Ask, ctx: Context) -> Answer:
        keys.append(ctx.idempotency_key)
        raise Busy

    async def is_pruned():
        return "Removed 1 run" in (await stack.cli("prune", "--older-than", "1s")).out

    await stack.serve(pay)
    escalations = []
    for text in ("100", "999", "100"):
        if escalations:
            await until(is_pruned)
        run = await mesh.publish(Ask(text=text), run_id="customer-7")
        [case] = await until(mesh.inbox)
        escalations.append(case.id)
        await mesh.decide(case.id, result={})
        await settled(run)
    assert keys[0] == keys[2] != keys[1]
    assert escalations[0] == escalations[2] != escalations[1]


async def test_a_test_context_acts_as_a_retry_and_still_finds_a_key_that_is_used_twice():
    made = []

    @agent(owner="a")
    async def pay(ask: Ask, ctx: Context) -> None:
        for key in ask.text:
            await ctx.once(key, lambda key=key: made.append(key))

    ctx = context()
    await pay(Ask(text="ab"), ctx)
    await pay(Ask(text="abc"), ctx)
    with pytest.raises(AgentError, match="already used"):
        await pay(Ask(text="dd"), ctx)
    assert made == list("abcd")


async def test_a_test_context_retries_a_write_under_its_key_and_takes_a_nested_agent_for_the_same_attempt(bank):
    @agent(owner="a")
    async def pay(ask: Ask, ctx: Context) -> None:
        await ctx.http.post(bank.url, json={"cents": 5})
        await ctx.once("charge", lambda: None)

    @agent(owner="a")
    async def pay_twice(ask: Ask, ctx: Context) -> None:
        await pay(ask, ctx)
        await pay(ask, ctx)

    ctx = context(http=httpx.AsyncHTTPTransport())
    await pay(Ask(), ctx)
    await pay(Ask(), ctx)
    assert len(bank.paid) == 1
    with pytest.raises(AgentError, match="already used"):
        await pay_twice(Ask(), context(http={"*": 200}))


async def test_a_ruling_holds_only_for_the_redriven_step_and_the_agents_that_it_calls(stack, mesh, bank):
    def varying(name, **options):
        amounts = itertools.chain([5], itertools.repeat(6))

        @agent(owner="a", name=name, errors=AGAIN, **options)
        async def pay(ask: Ask, ctx: Context) -> None:
            await ctx.http.post(bank.url, json={"by": name, "cents": (cents := next(amounts))})
            if cents == 5:
                raise Busy

        return pay

    @agent(owner="a")
    async def caller(ask: Ask, ctx: Context) -> None:
        await ctx.call("callee", ask)

    await stack.serve(varying("callee", subscribe=False), varying("other"), caller)
    await settled(run := await mesh.publish(Ask()))
    await mesh.redrive(run.id, agent="caller", effects="new")
    await settled(run)
    await mesh.redrive(run.id, agent="other")
    assert (await settled(run)).codes == ["EFFECT_MISMATCH"]
    assert sorted((one["by"], one["cents"]) for one in bank.paid) == [("callee", 5), ("callee", 6), ("other", 5)]


@pytest.mark.parametrize(("kind", "amounts"), [("agent", ["5", "5"]), ("flow", ["5", "5"]), ("refusing", ["6", "6"])])
async def test_a_callee_that_is_called_again_by_key_never_mixes_two_events(stack, mesh, bank, kind, amounts):
    @agent(owner="bank", subscribe=False, errors=[Busy])
    async def move(given: Charge, ctx: Context) -> Answer:
        if kind == "refusing" and given.cents == 5:
            raise Busy
        for side in ("debit", "credit"):
            await ctx.http.post(bank.url, json={side: str(given.cents)}, key=side)
        return Answer(text="moved")

    flow = Flow("move", owner="bank", input=Charge, output=Answer)
    debit, credit = (
        flow.http(side, bank.url, method="POST", body={side: "{{string(input.cents)}}"}) for side in ("debit", "credit")
    )
    flow.chain(debit, credit, flow.output("end", {"text": "moved"}))

    @agent(owner="shop", errors=AGAIN)
    async def checkout(ask: Ask, ctx: Context) -> Answer:
        return await ctx.call("move", Charge(cents=4 + ctx.attempt), returns=Answer, key="move")

    bank.statuses = [] if kind == "refusing" else [200, 400]
    await stack.serve(checkout, flow if kind == "flow" else move)
    await (await mesh.publish(Ask())).result(Answer, timeout=30)
    assert bank.paid == [{"debit": amounts[0]}, {"credit": amounts[1]}]


@pytest.mark.parametrize(("case", "payees"), [("own key", ["rail"]), ("same", ["rail"]), ("new", ["rail", "road"])])
async def test_a_redriven_join_keeps_the_inputs_that_it_has_paid_for(stack, mesh, bank, case, payees):
    async def pay(offers, ctx):
        who = offers[-1].text
        own = {"Idempotency-Key": ctx.idempotency_key} if case == "own key" else {}
        await ctx.http.post(bank.url, json={"to": who}, key=who, headers=own)
        return Answer(text=who)

    @agent(owner="a")
    async def offer(ask: Ask) -> Left:
        return Left(text="rail")

    @join(owner="b", name="choose", deadline=30, errors=[Busy])
    async def faulty(ask: Ask, offers: list[Left], ctx: Context) -> Answer:
        await pay(offers, ctx)
        raise Busy

    @join(owner="b", name="choose", deadline=30)
    async def mended(ask: Ask, offers: list[Left], ctx: Context) -> Answer:
        return await pay(offers, ctx)

    @join(owner="b", name="choose", deadline=30)
    async def widened(ask: Ask, offers: list[Left], note: Right | None, ctx: Context) -> Answer:
        return await pay(offers, ctx)

    @agent(owner="a")
    async def never(charge: Charge) -> Right: ...

    await stack.serve(offer, never)
    async with stack.service(faulty):
        await settled(run := await mesh.publish(Ask()))
    await run.publish(Left(text="road"), key="late")
    await stack.serve(mended if case == "own key" else widened)
    await mesh.redrive(run.id)
    if case != "own key":
        assert "asks for other inputs" in await mismatch_of(run)
        await mesh.redrive(run.id, effects=case)
    assert (await run.result(Answer, timeout=30)).text == payees[-1]
    assert [one["to"] for one in bank.paid] == payees
