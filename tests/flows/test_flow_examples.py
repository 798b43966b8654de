"""The example flows finish, and run no node twice, though their service is killed as each node begins and ends."""

import asyncio
import contextlib
import runpy

import pytest
from aiohttp import web

from handfast import Agent, Flow, RunFailed
from handfast.testing import Script

from support import ROOT, TESTS, settled, until
from support.openai_server import says, serving

EXAMPLES = ROOT / "examples"


def declared(name):
    return runpy.run_path(str(EXAMPLES / name / "agents.py"))


def agents_of(name):
    return [value for value in declared(name).values() if isinstance(value, Agent)]


@contextlib.asynccontextmanager
async def dying(stack, target):
    """Gives the list of the deaths so far."""

    async def keep_starting():
        while True:
            process = stack.start("serve", target, TESTS / "teams/dying_flow.py", ack_wait=1)
            await until(lambda process=process: process.poll() is not None, timeout=120)
            assert process.returncode == -9, process.log.read_text()
            deaths.append(process)

    async def registered():
        return any(agent.kind == "flow" for agent in await stack.mesh.agents())

    deaths = []
    async with asyncio.TaskGroup() as group:
        starting = group.create_task(keep_starting())
        await until(registered)
        yield deaths
        starting.cancel()


async def publish(mesh, event_type, data, **options):
    return await mesh.publish_json(event_type, data.encode(), **options)


@pytest.mark.soak
async def test_a_claim_goes_from_a_person_to_the_model(stack, mesh, provider):
    provider.in_turn(says({"covered": True}))
    await stack.serve(*agents_of("claim"))
    async with dying(stack, EXAMPLES / "claim/flow.yaml") as deaths:
        run = await publish(mesh, "claim.submitted", '{"claim_id": "7", "invoice": "smudge"}')
        [case] = await until(mesh.inbox)
        assert (case.to, case.code) == ("clerks", "UNREADABLE")
        await mesh.decide(case.id, result=b'{"code": "C300", "amount": 90}')
        assert await run.result_json("claim.settled") == {"claim_id": "7", "paid": True, "by": "model"}
    [step] = (await run.show()).steps
    assert [call.agent for call in step.calls if call.agent != step.agent] == [
        "read_invoice",
        "validate_code",
        "match_rule",
    ]
    assert [call.node for call in step.calls if call.node] == ["read", "code", "rule", "judge"]
    assert len(deaths) >= 5
    assert len(await stack.facts(agent="read_invoice")) == 1  # A call that has failed is not made again for a crash.
    assert len(provider.requests) == 1


@pytest.mark.soak
async def test_a_copied_essay_is_reported_once(stack, mesh, provider, monkeypatch):
    provider.answer = lambda _: says("Well put.")
    await stack.serve(*agents_of("essay"))
    async with serving() as hook:
        hook.answer = lambda _: lambda _: web.Response()
        monkeypatch.setenv("NOTIFY_URL", f"{hook.url}/s3cret")
        async with dying(stack, f"{EXAMPLES}/essay/agents.py:feedback") as deaths:
            text = '{"text": "It was the best of times, it was the worst of times."}'
            run = await publish(mesh, "essay.submitted", text, metadata={"class": "7b"})
            result = await run.result_json("essay.marked")
    assert result == {"class": "7b", "feedback": "Well put.", "flags": ["teacher notified"]}
    # One node's end may kill its neighbour in mid-request. That request is made again, under the same key.
    assert (hook.requests[0], len({one.headers["Idempotency-Key"] for one in hook.raw})) == (
        {"class": "7b", "risk": 1},
        1,
    )
    [step] = (await run.show()).steps
    assert (sorted(call.node for call in step.calls if call.node), len(deaths) > 1) == (
        ["comment", "notify", "score"],
        True,
    )
    assert "s3cret" not in str([fact.data for fact in await stack.facts()])


@contextlib.asynccontextmanager
async def ticket_system(monkeypatch, pages):
    def page(request):
        if request.method == "POST":
            return web.Response()
        number = int(request.query["page"])
        return web.json_response(
            {"tickets": [{"topic": one} for one in pages[number - 1]], "more": number < len(pages)}
        )

    async with serving() as api:
        api.answer = lambda _: page
        for name, value in {"TICKETS_URL": api.url, "TICKETS_TOKEN": "t0ken", "REPORT_URL": f"{api.url}/out"}.items():
            monkeypatch.setenv(name, value)
        yield api


TICK = '{"tick": "2030-01-07T08:00:00Z"}'


@pytest.mark.soak
async def test_a_report_is_fetched_by_page_approved_and_sent(stack, mesh, monkeypatch):
    await stack.serve(*agents_of("report"))
    async with (
        ticket_system(monkeypatch, [["login", "bills"], ["login"]]) as api,
        dying(stack, EXAMPLES / "report/flow.yaml") as deaths,
    ):
        run = await publish(mesh, "report.due", TICK)
        [case] = await until(mesh.inbox)
        assert (case.reason, case.detail) == ("Send this report?", {"report": "login: 2, bills: 1"})
        await mesh.decide(case.id, result=b'{"approved": true}')
        assert await run.result_json("report.finished") == {"sent": True}
    assert [request.path_qs for request in api.raw] == ["/tickets?page=1", "/tickets?page=2", "/out"]
    assert api.raw[0].headers["Authorization"] == "Bearer t0ken"
    assert len(deaths) >= 9


async def test_a_report_of_nothing_is_an_error(stack, mesh, monkeypatch):
    async with ticket_system(monkeypatch, [[]]):
        await stack.serve(*agents_of("report"), Flow.load(EXAMPLES / "report/flow.yaml"))
        with pytest.raises(RunFailed, match="NO_TICKETS"):
            await (await publish(mesh, "report.due", TICK)).result_json("report.finished")


async def test_the_other_ways_through_the_claim_and_the_essay(handfast_mesh):
    essay, claim = declared("essay"), Flow.load(EXAMPLES / "claim/flow.yaml")
    agents = [*agents_of("claim"), claim, essay["plagiarism"], essay["feedback"]]
    async with handfast_mesh(*agents, script=Script("Fine.", "Fine.")) as mesh:
        for invoice, outcome in {
            "A100 for 99": (True, "rule"),
            "A100 at 999": (False, "rule"),
            "Z999 1": (False, "code"),
        }.items():
            run = await publish(mesh, "claim.submitted", f'{{"claim_id": "1", "invoice": "{invoice}"}}')
            assert tuple((await run.result_json("claim.settled")).values())[1:] == outcome
        for text, flags in {"It was the best of days, it was the worst.": ["to review"], "Cats.": []}.items():
            run = await mesh.publish(essay["Essay"](text=text), metadata={"class": "7b"})
            assert (await run.result_json("essay.marked"))["flags"] == flags
            assert (await settled(run)).status == "completed"
