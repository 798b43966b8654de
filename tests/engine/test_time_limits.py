"""Only what was stored in time counts, whoever was up. These tests wait for the server's clock to pass real limits."""

import asyncio
import time

import pytest
from pydantic import field_validator

from handfast import AgentError, Context, Escalate, Fallback, Flow, Retry, agent
from handfast.contracts.errors import CallFailed
from handfast.contracts.exceptions import AlreadyAnswered
from handfast.core.bodies import Decision
from handfast.core.entries import Decided
from handfast.core.step import draft_answer

from support import settled, until
from support.events import Answer, Ask, Left, Middle, Right

LIMIT = 2


class Risky(AgentError, code="RISKY"): ...


def risky(*ladder):
    @agent(owner="a", errors={Risky: list(ladder)})
    async def check(ask: Ask) -> Answer:
        raise Risky

    return check


async def after_the_limit(mesh, fact):
    await until(lambda: mesh.bus.log.now() > fact.at + LIMIT + 0.2)


async def only(stack, **pattern):
    [fact] = await until(lambda: stack.facts(**pattern))
    return fact


async def test_a_late_decision_is_refused_while_the_team_is_down_and_ignored_if_it_is_stored(stack, mesh):
    check = risky(Escalate("first", within=LIMIT), Escalate("second"))
    async with stack.service(check):
        await mesh.publish(Ask())
        [case] = await until(mesh.inbox)
    await after_the_limit(mesh, wait := await only(stack, kind="wait"))
    assert [one.id for one in await mesh.inbox()] == [case.id]
    with pytest.raises(AlreadyAnswered, match="expired"):
        await mesh.decide(case.id, result=Answer(text="late"))
    late = Decision(action="result", by="an older client", type="test.answer", version=1, result="{}")
    assert (await mesh.bus.log.append(draft_answer(wait, "answer", Decided(), late), wait.seq)).ours
    await stack.serve(check)
    assert [case.to for case in await until(mesh.inbox)] == ["second"]


async def test_a_decision_in_time_counts_however_late_the_team_comes_back(stack, mesh):
    check = risky(Escalate("first", within=LIMIT * 2))
    async with stack.service(check):
        run = await mesh.publish(Ask())
        [case] = await until(mesh.inbox)
    await mesh.decide(case.id, result=Answer(text="in time"))
    await until(lambda: mesh.bus.log.now() > case.expires.timestamp())
    await stack.serve(check)
    assert (await run.result(Answer, timeout=30)).text == "in time"


@pytest.mark.parametrize("then", ["a redrive", "a retry", "a person's retry", "a fallback", "an invalid answer"])
async def test_a_fallbacks_late_answer_does_not_count_but_spares_the_next_attempt_its_work(stack, mesh, then):
    @agent(owner="b", subscribe=False)
    async def spare(ask: Ask) -> Answer:
        return Answer(text="late")

    class Picky(Answer, name="test.answer"):
        @field_validator("text")
        @classmethod
        def refuse(cls, text):
            assert then != "an invalid answer" or text != "late"
            return text

    rungs = {"a retry": [Retry(attempts=2, delay=0)], "a person's retry": [Escalate("people")]}.get(then, [])
    rungs = [Fallback("absent")] if then == "a fallback" else rungs
    attempts = []

    @agent(owner="a", errors={Risky: [Fallback("spare", within=LIMIT), *rungs]})
    async def check(ask: Ask) -> Picky:
        attempts.append(ask)
        if len(attempts) == 1:
            raise Risky
        return Picky(text="own")

    await stack.register(spare)
    async with stack.service(check, enforce=False):
        run = await mesh.publish(Ask())
        call = await only(stack, agent="spare")
    await after_the_limit(mesh, call)
    await stack.serve(spare)
    await only(stack, kind="answer")
    await stack.serve(check, enforce=False)
    if not rungs:
        assert (await settled(run)).codes == ["RISKY"]
        await mesh.redrive(run.id)
    elif then == "a person's retry":
        [case] = await until(mesh.inbox)
        await mesh.decide(case.id, retry=True)
    expected = ("own", 2) if then == "an invalid answer" else ("late", 1)
    assert ((await run.result(Answer, timeout=30)).text, len(attempts)) == expected


@agent(owner="b", subscribe=False)
async def echo(left: Left) -> Right:
    return Right(text=left.text)


async def test_a_calls_late_answer_is_a_timeout(stack, mesh):
    @agent(owner="a")
    async def caller(ask: Ask, ctx: Context) -> Answer:
        try:
            return Answer(text=(await ctx.call(echo, Left(text="late"), within=LIMIT)).text)
        except CallFailed as error:
            return Answer(text=error.with_code)

    await stack.register(echo)
    async with stack.service(caller):
        run = await mesh.publish(Ask())
        request = await only(stack, kind="call~echo")
    await after_the_limit(mesh, request)
    await stack.serve(echo)
    await only(stack, kind="reply~caller")
    await stack.serve(caller)
    assert (await run.result(Answer, timeout=30)).text == "TIMEOUT"


def offer(wait_timeout=None, **options):
    made = Flow("offer", owner="a", input=Ask, output=Answer, **options)
    paid = made.wait("paid", event=Middle, **({"timeout": wait_timeout} if wait_timeout else {}))
    made.edge(paid, made.output("good", {"text": "paid"}))
    made.edge(paid, made.output("bad", {"text": "unpaid"}), error="TIMEOUT")
    return made


@pytest.mark.soak
@pytest.mark.parametrize("down_from", ["the start", "the wait"])
@pytest.mark.parametrize("limit_of", ["wait_timeout", "timeout"])
async def test_a_flow_that_was_down_counts_the_events_that_came_in_time_and_no_others(stack, mesh, down_from, limit_of):
    made = offer(**{limit_of: LIMIT * 2})

    async def publish():
        return [await mesh.publish(Ask()) for _ in range(2)]

    async def both_wait():
        return len(await stack.facts(kind="parked", label="_event-0")) == 2

    async with stack.service(made):
        runs = await publish() if down_from == "the wait" else None
        await until(lambda: runs is None or both_wait())
    early, late = runs or await publish()
    await early.publish(Middle(), key="1")
    began = (await late.root()).at
    await until(lambda: mesh.bus.log.now() > began + LIMIT * 2 + 0.2)
    await late.publish(Middle(), key="1")
    await stack.serve(made)
    assert (await early.result(Answer, timeout=30)).text == "paid"
    if limit_of == "timeout":
        assert (await settled(late)).codes == ["TIMEOUT"]
    else:
        assert (await late.result(Answer, timeout=30)).text == "unpaid"


@pytest.mark.parametrize("until_when", ["9999-12-31T23:59:59+00:00", "2400-01-01T00:00:00+00:00"])
async def test_a_due_time_of_any_size_only_waits(stack, mesh, until_when):
    made = Flow("route", owner="a", input=Ask, output=Answer)
    made.chain(made.wait("pause", until=until_when), made.output("end", {}))
    await stack.serve(made)
    run = await mesh.publish(Ask())
    await only(stack, kind="parked")

    async def deliveries():
        [consumer] = [one for one in await mesh.bus.log.stream.consumers() if one["name"] == "route~parked"]
        return consumer["delivered"]["consumer_seq"]

    await until(deliveries)
    for _ in range(20):
        assert (await run.show()).steps[0].waits_for == ["pause"]
    assert await deliveries() == 1


async def test_a_step_of_this_machines_clock_changes_no_limit(stack, mesh, monkeypatch):
    await stack.serve(risky(Escalate("people", within=3600)))
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() - 7200)
    await mesh.publish(Ask())
    wait = await only(stack, kind="parked")
    assert wait.entry.due - wait.at == pytest.approx(3600, abs=5)
    assert len(await asyncio.wait_for(mesh.inbox(), 10)) == 1
