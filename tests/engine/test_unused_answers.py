"""Work that a fallback or a person has done is not done again, however the step ended before it took the answer."""

import asyncio

import pytest

from handfast import AgentError, Context, Escalate, Fallback, agent, join
from handfast.core.step import draft_due

from support import settled, until
from support.events import Answer, Ask, Left, Right


class Busy(AgentError, code="BUSY"): ...


def payer(*ladder):
    @agent(owner="a", errors={Busy: list(ladder)})
    async def pay(ask: Ask) -> Answer:
        pay.attempts += 1
        if pay.attempts == 1:
            raise Busy
        return Answer(text="own")

    pay.attempts = 0
    return pay


@agent(owner="b", subscribe=False)
async def spare(ask: Ask) -> Answer:
    return Answer(text="theirs")


@agent(owner="b", subscribe=False, errors={Busy: Escalate("deputies")})
async def deputy(ask: Ask) -> Answer:
    raise Busy


@pytest.mark.parametrize("rung", [Fallback("spare"), Escalate("people")], ids=["a fallback", "a person"])
async def test_a_redrive_takes_the_answer_that_an_abandoned_step_had_been_given(stack, mesh, rung):
    await stack.register(spare)
    async with stack.service(pay := payer(rung)):
        run = await mesh.publish(Ask())
        [asked] = await until(mesh.inbox if isinstance(rung, Escalate) else lambda: stack.facts(agent="spare"))
    if isinstance(rung, Escalate):
        await mesh.decide(asked.id, result=Answer(text="theirs"))
    await stack.serve(spare)
    await until(lambda: stack.facts(kind="answer"))
    await mesh.retire("pay", abandon=True)
    await stack.serve(pay)
    await mesh.redrive(run.id)
    assert ((await run.result(Answer, timeout=30)).text, pay.attempts) == ("theirs", 1)


@pytest.mark.parametrize(
    ("decision", "expected"), [({"result": Answer(text="theirs")}, ("theirs", 1)), ({"reject": "no"}, ("own", 2))]
)
async def test_a_result_that_a_person_gave_to_a_stopped_fallback_is_taken_and_a_rejection_is_not(
    stack, mesh, decision, expected
):
    await stack.register(deputy)
    await stack.serve(pay := payer(Fallback("deputy", within=600), Escalate("people")))
    async with stack.service(deputy):
        run = await mesh.publish(Ask())
        [case] = await until(mesh.inbox)
    await mesh.decide(case.id, **decision)
    [wait] = await stack.facts(kind="parked", agent="pay")
    await mesh.bus.log.append(draft_due(wait), wait.seq)
    [case] = await until(lambda: mesh.inbox(to="people"))
    await mesh.decide(case.id, retry=True)
    assert ((await run.result(Answer, timeout=30)).text, pay.attempts) == expected


async def test_abandoning_a_step_stops_its_handler_and_its_calls(stack, mesh):
    began, stopped = [], []

    async def work(name):
        began.append(name)
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(name)

    @agent(owner="b", subscribe=False)
    async def bank(left: Left) -> Right:
        await work("call")

    @agent(owner="a")
    async def pay(ask: Ask, ctx: Context) -> None:
        await (ctx.call(bank, Left()) if ask.text else work("handler"))

    await stack.serve(bank, pay)
    runs = [await mesh.publish(Ask(text=text)) for text in ("", "call")]
    await until(lambda: len(began) == 2)
    assert await mesh.retire("pay", abandon=True) == (0, 2)
    await until(lambda: len(stopped) == 2)
    assert [(await run.show()).codes for run in runs] == [["RETIRED"]] * 2


@pytest.mark.parametrize(("charges", "expected"), [(True, "0 of 0"), (False, "1")])
async def test_a_redriven_join_keeps_the_inputs_for_which_it_has_made_an_effect(stack, mesh, charges, expected):
    @agent(owner="b")
    async def slow(ask: Ask) -> Right:
        return Right()

    @join(owner="a", deadline=0.3, errors=[Busy])
    async def total(ask: Ask, offers: list[Right], ctx: Context) -> Answer:
        charged = f" of {await ctx.once('charge', lambda: len(offers))}" if charges else ""
        if not failed:
            failed.append(ask)
            raise Busy
        return Answer(text=f"{len(offers)}{charged}")

    failed = []
    await stack.register(slow)
    await stack.serve(total)
    run = await mesh.publish(Ask())
    await until(lambda: failed)
    await stack.serve(slow)
    await settled(run)
    await mesh.redrive(run.id)
    assert (await run.result(Answer, timeout=30)).text == expected
