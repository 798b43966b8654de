"""One fact ends a cancelled run, and no handler of it starts after that."""

import asyncio

import pytest

from handfast import Context, Flow, RunFailed, agent
from handfast.core.entries import Decided, Due, Failed, Output, Wait
from handfast.engine import cancellation

from support import until
from support.events import Answer, Ask, Left, Middle, Right


def mailer():
    @agent(owner="a", emits=[Middle])
    async def split(ask: Ask, ctx: Context) -> None:
        for number in range(300):
            ctx.emit(Middle(text=str(number)))

    @agent(owner="a", concurrency=4)
    async def mail(middle: Middle) -> None:
        mail.began += 1
        await mail.gate.wait()

    mail.began, mail.gate = 0, asyncio.Event()
    return split, mail


@pytest.fixture
def without_stops(monkeypatch):
    """`cancel` dies after its first fact, before it has stopped any step."""
    monkeypatch.setattr(cancellation, "_PASSES", 0)


@pytest.mark.usefixtures("without_stops")
@pytest.mark.parametrize("replica", ["running", "started later"])
async def test_the_backlog_of_a_cancelled_run_starts_no_handler(stack, mesh, replica):
    split, mail = mailer()
    await (stack.serve(mail) if replica == "running" else stack.register(mail))
    await stack.serve(split)
    run = await mesh.publish(Ask())

    async def all_are_relayed():
        return (
            len(await mesh.bus.log.addresses((await run.root()).address.journal._replace(agent="split", step="*")))
            > 300
        )

    await until(all_are_relayed)
    await until(lambda: replica != "running" or mail.began == 4)
    await mesh.cancel(run.id)
    assert (await run.show(data=False)).status == "cancelled"
    if replica != "running":
        await stack.serve(mail)
    await stack.caught_up("mail")
    assert mail.began == (4 if replica == "running" else 0)


async def test_cancel_counts_the_steps_that_it_stopped(stack, mesh):
    split, mail = mailer()
    await stack.register(mail)
    await stack.serve(split)
    run = await mesh.publish(Ask())
    await stack.caught_up("split")
    assert await mesh.cancel(run.id) == 300
    with pytest.raises(RunFailed, match="CANCELLED"):
        await run.result(Answer, timeout=30)


async def test_a_cancelled_flow_starts_no_further_item(stack, mesh):
    heard, gate = [], asyncio.Event()

    @agent(owner="b", subscribe=False)
    async def slow(left: Left) -> Right:
        heard.append(left.text)
        await gate.wait()
        return Right()

    made = Flow("route", owner="a", input=Ask, output=Answer)
    body = {"type": "agent", "params": {"agent": "slow", "input": {"text": "{{item}}"}}}
    made.chain(made.loop("each", list("abcdefgh"), body, concurrency=2), made.output("end", {}))
    await stack.serve(slow, made)
    run = await mesh.publish(Ask())
    await until(lambda: len(heard) == 2)
    await mesh.cancel(run.id)
    gate.set()
    await stack.caught_up("slow", "route")
    assert sorted(heard) == ["a", "b"]
    assert [visit.status for visit in (await run.show()).steps[0].path] == ["cancelled"]


@pytest.mark.parametrize(
    ("kind", "entry", "data", "attributes"),
    [
        ("out", Output(), b"null", {"emitcount": "1000000000"}),
        ("out", Output(emit_count=2), b"null", {"emits": "[1"}),
        ("out", Output(type="test.left", version=1), b"", {"dataref": "missing/x"}),
        ("out", Failed(), b"[", {}),
        ("parked", Wait(reason="escalation"), b"[", {"due": "nan"}),
        ("parked", Wait(reason="escalation"), b"[", {}),
        ("to", Due(), b"[", {}),
        ("answer", Decided(), b"{}", {}),
    ],
)
async def test_cancel_ends_a_run_whatever_is_in_its_journal(stack, mesh, kind, entry, data, attributes):
    @agent(owner="a")
    async def work(ask: Ask) -> Left:
        return Left()

    @agent(owner="a")
    async def other(ask: Ask) -> None: ...

    await stack.register(work, other)
    run = await mesh.publish(Ask())
    junk = next(step for step in (await run.tree()).steps if step.agent == "work").draft(kind, entry, data)
    junk.attributes |= attributes
    await mesh.bus.log.append(junk)
    await run.show()
    await run.audit()
    await mesh.cancel(run.id)
    assert (await run.show()).status == "cancelled"
    assert len(await stack.facts()) < 10
