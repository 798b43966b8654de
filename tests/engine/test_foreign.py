"""Messages on the mesh's subjects that handfast did not write."""

import asyncio
import random

import nats
import pytest

from handfast import AgentError, Escalate, agent, join
from handfast.core.facts import step_id

from support import settled, until
from support.events import Answer, Ask, Left

KINDS = ["out", "reply", "ask", "wait", "parked", "to", "answer", "note", "stop", "junk"]
LABELS = [
    "test~left",
    "test~ask",
    "_failed",
    "_none",
    "_retry-0",
    "_escalation-0",
    "_call-0",
    "_decision-1",
    "_closed-0",
]


class Unsure(AgentError, code="UNSURE"): ...


def agents():
    heard, gate = [], asyncio.Event()

    @agent(owner="a", errors={Unsure: Escalate("people")}, concurrency=100)
    async def left(ask: Ask) -> Left:
        heard.append(ask.text)
        if ask.text == "parked" and not gate.is_set():
            raise Unsure
        await gate.wait()
        return Left(text=ask.text)

    @join(owner="b", deadline=3600)
    def both(ask: Ask, left: Left) -> Answer:
        heard.append(left.text)
        return Answer(text=left.text)

    return heard, gate, (left, both)


@pytest.fixture
async def stranger(stack):
    async with await nats.connect(stack.settings["url"]) as client:
        yield lambda subject, data=b'{"text": "foreign"}', **options: client.request(
            f"{stack.settings['namespace']}.{subject}", data, **options
        )


@pytest.mark.parametrize("victim", ["left", "both"])
@pytest.mark.parametrize("text", ["running", "parked"])
async def test_one_in_an_open_steps_journal_fails_it_for_a_redrive(stack, mesh, stranger, victim, text, monkeypatch):
    monkeypatch.setattr("handfast.engine.joins._LONGEST_SLEEP", 0.2)
    heard, gate, served = agents()
    await stack.serve(*served)
    runs = [await mesh.publish(Ask(text=text)) for _ in KINDS]
    await until(lambda: len(heard) == len(runs))
    if text == "parked":
        await stack.caught_up("left")
    for number, (run, kind) in enumerate(zip(runs, KINDS, strict=True)):
        step = step_id((await run.tree()).root.address.step, victim)
        await stranger(f"run.{run.id}.{kind}.{victim}.{step}.{LABELS[number % len(LABELS)]}")
    gate.set()
    for case in await mesh.inbox():
        await mesh.decide(case.id, retry=True)
    for run in runs:
        assert "FOREIGN_MESSAGE" in (await settled(run)).codes

    async def are_listed():
        return {one.run_id for one in await mesh.runs(failed=True)} == {run.id for run in runs}

    await until(are_listed)
    assert await mesh.redrive(runs[0].id)
    reopened = await mesh.redrive(code="FOREIGN_MESSAGE")
    assert {step.run_id for step in reopened} == {run.id for run in runs[1:]}
    for run in runs:
        assert ((await run.result(Answer, timeout=30)).text, (await settled(run)).status) == (text, "completed")
    assert "foreign" not in heard


async def test_so_does_one_that_lacks_what_its_kind_needs(stack, mesh, stranger):
    _, gate, served = agents()
    await stack.serve(*served)
    places = {"to": "_decision-1", "parked": "_escalation-1", "out": "test~left", "junk": "_none"}
    runs = [await mesh.publish(Ask(text="parked")) for _ in places]
    await until(lambda: mesh.inbox(run_id=runs[-1].id))
    await stack.caught_up("left")
    for run, (kind, label) in zip(runs, places.items(), strict=True):
        step = step_id((await run.tree()).root.address.step, "left")
        await stranger(f"run.{run.id}.{kind}.left.{step}.{label}", headers={"ce-specversion": "1.0", "ce-format": "1"})
    await stranger(f"run.{runs[0].id}.out._root.other.test~right")
    gate.set()
    for run in runs:
        assert await mesh.redrive(run.id)
    for run in runs:
        assert (await run.result(Left, timeout=30)).text == "parked"
    assert [run.run_id for run in await mesh.runs()] == [run.id for run in reversed(runs)]


async def test_none_changes_a_run_that_has_ended_or_stops_a_service(stack, mesh, stranger, gateway):
    heard, gate, served = agents()
    gate.set()
    await stack.serve(*served)
    before = await settled(run := await mesh.publish(Ask(text="ours")))
    steps, chance = (
        [(step.agent, step.id) for step in before.steps] + [("_root", "x"), ("_later", "y")],
        random.Random(1),
    )
    for fact in await stack.facts():
        await stranger(fact.address.subject("run"))
    looks_ours = {"ce-specversion": "1.0", "ce-format": "1", "ce-due": "nan", "ce-causationseq": "1", "ce-hops": "-"}
    for number in range(150):
        author, step = chance.choice(steps)
        own, suffix = number % 2, chance.choice(["", "", "-g1", "-e0", "-ox", "-n1"])
        subject = (
            f"run.{run.id if own else 'other'}.{chance.choice(KINDS)}.{author}.{step}{suffix}.{chance.choice(LABELS)}"
        )
        await stranger(subject, chance.choice([b"", b"\xff", b"[]", b"{}"]), headers=None if own else looks_ours)
    for subject in (
        "registry.agent.left",
        "table.breaker.left",
        f"table.inbox.people.{run.id}.parked.left.x._escalation-0",
        f"table.failed.X.{run.id}.out.left.x._failed",
        "alive.left.x.y",
        "desk.register",
    ):
        for data in (b"\xff", b'{"format": 99}', b'{"kind": "deployed", "at": 0, "contracts": []}'):
            await stranger(subject, data)
    assert (await (await mesh.publish(Ask(text="ours"))).result(Answer, timeout=30)).text == "ours"
    await stack.caught_up("left", "both")
    mesh.bus.log._seen.clear()
    assert ((await settled(run)).status, (await mesh.run(run.id).result(Answer)).text) == ("completed", "ours")
    assert set(heard) <= {"ours", ""}
    for path in ("runs", "runs?failed=true", "inbox", "agents", f"runs/{run.id}", f"runs/{run.id}/audit", "runs/other"):
        assert (await gateway.get(f"/api/{path}")).status_code in (200, 404), path
