"""Escalations, and the answers that people give."""

import asyncio
import http.server
import json
import threading
from datetime import timedelta

import pytest
from pydantic import field_validator

from handfast import AgentError, Context, Escalate, Escalated, Event, Fallback, RunFailed, agent, join
from handfast.contracts.exceptions import AlreadyAnswered, InvalidEvent, NotFound, UsageError
from handfast.core.facts import matching

from support import ROOT, settled, until
from support.events import Ask, Left, Right

HOUR = timedelta(hours=1)


class Unsure(AgentError, code="UNSURE"):
    score: float


class Verdict(Event, name="test.verdict"):
    amount: int
    comment: str = ""

    @field_validator("amount")
    @classmethod
    def even(cls, amount):
        assert amount % 2 == 0, "must be even"
        return amount


def asking(ladder, name="judge", returns=Verdict, **options):
    @agent(owner="a", name=name, errors={Unsure: ladder}, **options)
    async def handler(ask: Ask, ctx: Context) -> returns:
        if ctx.attempt < 3:
            raise Unsure(score=0.7)
        return Verdict(amount=ctx.attempt * 2)

    return handler


async def escalate(mesh, text="case"):
    run = await mesh.publish(Ask(text=text))
    return run, (await until(lambda: mesh.inbox(run_id=run.id)))[0]


async def test_an_escalation_shows_the_case_and_the_log_records_the_decision(handfast_mesh):
    async with handfast_mesh(asking(Escalate("legal team", within=4 * HOUR))) as mesh:
        run, case = await escalate(mesh)
        assert (case.run_id, case.agent, case.to, case.code) == (run.id, "judge", "legal team", "UNSURE")
        assert (case.input, case.detail) == ({"text": "case"}, {"score": 0.7})
        assert (case.expires - case.since).total_seconds() == pytest.approx(4 * 3600, abs=5)
        assert [len(await mesh.inbox(to=group)) for group in ("legal team", "sales", "*")] == [1, 0, 0]
        assert (await mesh.escalation(case.id)).outputs["test.verdict"]["required"] == ["amount"]
        assert await mesh.decide(case.id, result=Verdict(amount=2), by="reviewer", reason="seen before")
        assert await run.result(Verdict, timeout=20) == Verdict(amount=2)
        [step] = (await run.show()).steps
        decision = step.history[-1]
        assert (step.answered_by, decision.by, decision.action) == ("reviewer", "reviewer", "result")
        assert (decision.reason, decision.time > case.since, await mesh.inbox()) == ("seen before", True, [])


async def test_two_escalations_in_one_run_answered_in_reverse_each_get_their_own(handfast_mesh):
    async with handfast_mesh(asking(Escalate("a"), "one"), asking(Escalate("a"), "two")) as mesh:
        run = await mesh.publish(Ask())
        await mesh.settle()
        for case in reversed(await mesh.inbox()):
            await mesh.decide(case.id, result={"amount": 0, "comment": case.agent})
        verdicts = [event for event in (await settled(run)).events if event.type == "test.verdict"]
        assert sorted((event.agent, event.data["comment"]) for event in verdicts) == [("one", "one"), ("two", "two")]


@pytest.mark.parametrize(
    ("result", "complaint"),
    [
        ({"amount": "lots"}, 'amount: "lots" is not of type "integer"'),
        ({}, "amount: is required"),
        ({"amount": 2, "coment": ""}, "coment: is not a field. Did you mean 'comment'"),
        ({"amount": 3}, "amount: Assertion failed, must be even"),
        (None, "null is not of type"),
        (Left(), "does not return test.left"),
    ],
)
async def test_a_wrong_answer_is_refused_with_its_field_and_the_escalation_stays_open(handfast_mesh, result, complaint):
    async with handfast_mesh(asking(Escalate("a", within=HOUR))) as mesh:
        run, case = await escalate(mesh)
        with pytest.raises(InvalidEvent, match=complaint):
            await mesh.decide(case.id, result=result)
        assert [(one.id, one.expires) for one in await mesh.inbox()] == [(case.id, case.expires)]
        await mesh.decide(case.id, result={"amount": 4})
        assert (await run.result(Verdict, timeout=20)).amount == 4


async def test_an_answer_to_a_union_names_its_type_or_is_null(handfast_mesh):
    async with handfast_mesh(asking(Escalate("a"), returns=Left | Right | None)) as mesh:
        (typed, one), (empty, other) = await escalate(mesh), await escalate(mesh)
        with pytest.raises(UsageError, match="Say which this is"):
            await mesh.decide(one.id, result={})
        await mesh.decide(one.id, result={}, event_type="test.right")
        await mesh.decide(other.id, result=None)
        assert [(await settled(run)).steps[0].output for run in (typed, empty)] == ["test.right", None]


async def test_a_retry_that_fails_asks_again_and_a_rejection_ends_the_step(handfast_mesh):
    async with handfast_mesh(asking(Escalate("a"))) as mesh:
        run, case = await escalate(mesh)
        for _ in range(2):
            await mesh.decide((await until(mesh.inbox))[0].id, retry=True)
        assert (await run.result(Verdict, timeout=20)).amount == 6
        run, case = await escalate(mesh)
        await mesh.decide(case.id, reject="fraud", by="reviewer")
        with pytest.raises(RunFailed, match="REJECTED: reviewer rejected it after UNSURE: fraud"):
            await run.result(Verdict, timeout=20)
        assert await mesh.redrive(agent="judge") == []
        with pytest.raises(NotFound):
            await mesh.decide("nonsense@a.b >", retry=True)


async def test_one_of_several_racing_answers_wins_and_the_others_are_told_who_did(handfast_mesh):
    async with handfast_mesh(asking(Escalate("a"))) as mesh:
        run, case = await escalate(mesh)
        answers = [mesh.decide(case.id, result={"amount": n * 2}, by=f"user{n}") for n in range(6)]
        told = await asyncio.gather(*answers, return_exceptions=True)
        winner = (await run.result(Verdict, timeout=20)).amount // 2
        assert told.pop(winner) is True
        assert all(isinstance(one, AlreadyAnswered) and f"decided by user{winner}" in str(one) for one in told)


async def test_an_answer_that_races_the_time_limit_either_counts_or_is_told_that_it_expired(handfast_mesh):
    async def race(number):
        run = await mesh.publish(Ask())
        await until(lambda: mesh.bus.log.addresses(matching(run.id, "wait")))
        moment = (await run.show()).steps[0].history[0]
        await asyncio.sleep(moment.until.timestamp() - mesh.bus.log.stream.now() + (number - 20) / 200)
        try:
            await mesh.decide(moment.escalation, result={"amount": 2})
        except AlreadyAnswered as error:
            return "expired" in str(error) and (await settled(run)).status == "failed"
        return (await settled(run)).status == "completed"

    async with handfast_mesh(asking(Escalate("a", within=1.5))) as mesh:
        assert all(await asyncio.gather(*map(race, range(30))))
        assert await mesh.inbox() == []


async def test_after_its_time_limit_the_next_rung_applies(handfast_mesh):
    ladder = [Escalate("team", within=4 * HOUR), Escalate("boss", within=HOUR), Fallback("default")]
    async with handfast_mesh(asking(ladder)) as mesh:
        await mesh.stand_in("default", Ask, Verdict(amount=0), subscribe=False)
        run, first = await escalate(mesh)
        asked = []
        for hours in (3.9, 0.2, 1):
            await mesh.skip(hours * HOUR)
            asked.append([case.to for case in await mesh.inbox()])
        assert asked == [["team"], ["boss"], []]
        assert await run.result(Verdict, timeout=0) == Verdict(amount=0)
        with pytest.raises(AlreadyAnswered, match="expired"):
            await mesh.decide(first.id, retry=True)


async def test_a_decision_is_kept_while_the_agent_is_down_and_needs_no_free_slot(stack, mesh):
    busy = asyncio.Event()

    @agent(owner="a", concurrency=1, errors={Unsure: Escalate("a")})
    async def judge(ask: Ask) -> Verdict:
        if ask.text == "hang":
            busy.set()
            await asyncio.Future()
        raise Unsure(score=0)

    async with stack.service(judge):
        (early, one), (late, other) = await escalate(mesh), await escalate(mesh)
    assert not await mesh.decide(one.id, result={"amount": 2})
    await stack.serve(judge)
    await mesh.publish(Ask(text="hang"))
    await busy.wait()
    await mesh.decide(other.id, result={"amount": 4})
    assert [(await run.result(Verdict, timeout=20)).amount for run in (early, late)] == [2, 4]


async def test_an_escalation_is_an_event_and_a_notifier_that_escalates_does_not_loop(handfast_mesh):
    @agent(owner="b", errors={Unsure: Escalate("platform")})
    async def notifier(escalation: Escalated, ctx: Context) -> None:
        heard.append((escalation.id, escalation.to, escalation.detail, await ctx.get(Ask)))
        raise Unsure(score=0)

    heard = []
    async with handfast_mesh(asking(Escalate("a")), notifier) as mesh:
        _, case = await escalate(mesh)
        await mesh.settle()
        assert heard == [(case.id, "a", {"score": 0.7}, Ask(text="case"))]
        assert [one.to for one in await mesh.inbox()] == ["a", "platform"]


async def test_abandoning_a_retired_agent_clears_its_inbox(stack, mesh):
    async with stack.service(asking(Escalate("a"))):
        run, _ = await escalate(mesh)
    assert await mesh.retire("judge") == (1, 0)
    assert await mesh.retire("judge", abandon=True) == (0, 1)
    assert (await mesh.inbox(), (await run.show()).codes) == ([], ["RETIRED"])


async def test_the_webhook_example_posts_each_escalation(stack, mesh, monkeypatch):
    posts = []

    class Chat(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(429 if len(posts) == 1 else 200)
            self.send_header("Retry-After", "0")
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Chat) as chat:
        threading.Thread(target=chat.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("WEBHOOK_URL", f"http://127.0.0.1:{chat.server_port}")
        await stack.spawn(ROOT / "examples/webhook.py")
        await stack.serve(asking(Escalate("<legal>")))
        _, case = await escalate(mesh)
        await until(lambda: len(posts) == 2)
        chat.shutdown()
    assert posts[1]["text"].splitlines() == [
        "judge needs somebody from &lt;legal&gt;: UNSURE, score=0.7",
        f"http://127.0.0.1:8080/#/inbox/{case.id.replace('@', '%40')}",
        f"handfast inbox {case.id}",
    ]


async def test_a_joins_escalation_shows_what_it_gathered(handfast_mesh):
    @join(owner="a", deadline=60, errors={Unsure: Escalate("a")})
    def gather(ask: Ask, left: Left) -> Verdict:
        raise Unsure(score=0)

    async with handfast_mesh(gather) as mesh:
        await mesh.stand_in("left", Ask, Left(text="seen"))
        _, case = await escalate(mesh)
        assert (await mesh.escalation(case.id)).gathered == {"test.left": [{"text": "seen"}]}
