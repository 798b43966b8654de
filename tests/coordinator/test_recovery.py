"""Failed work: listing it, redriving it, cancelling it, and a store that is full."""

import asyncio
import json

import pytest

from handfast import AgentError, Context, Escalate, Fallback, Retry, RunFailed, agent, join
from handfast.bus.server.embedded import EmbeddedServer
from handfast.contracts.exceptions import Refusal, StoreFull

from support import Stack, restart, settled, until
from support.events import Answer, Ask, Left, Middle, Right
from teams.slow import echo


class Down(AgentError, code="DOWN"): ...


class Declined(AgentError, code="DECLINED"): ...


def branch(name, output, ladder=(), **options):
    """Fails in the runs whose text names it, until it is mended."""

    @agent(owner="a", name=name, errors={Down: list(ladder), Declined: []}, **options)
    async def handler(ask: Ask) -> output:
        handler.calls += 1
        if name in ask.text and not handler.mended:
            raise Declined if "declined" in ask.text else Down
        return output(text=name)

    handler.calls, handler.mended = 0, False
    return handler


@join(owner="b", deadline=3600)
def inner(ask: Ask, left: Left, right: Right | None) -> Middle:
    return Middle(text=f"{left.text} {right and right.text}")


@join(owner="b", deadline=3600)
def all_together(ask: Ask, middle: Middle) -> Answer:
    return Answer(text=middle.text)


async def failed_ids(mesh):
    return [run.run_id for run in await mesh.runs(failed=True)]


async def test_a_redrive_reopens_the_failed_steps_and_repeats_no_other(handfast_mesh):
    left, right = branch("left", Left), branch("right", Right)
    async with handfast_mesh(left, right, inner, all_together) as mesh:
        run = await mesh.publish(Ask(text="left"))
        await mesh.settle()
        for _ in range(2):
            assert [step.agent for step in await mesh.redrive(run.id)] == ["left", "inner", "all_together"]
            await mesh.settle()
            assert await failed_ids(mesh) == [run.id]
        left.mended = True
        racing = await asyncio.gather(*(mesh.redrive(run.id, by="operator", reason="mended") for _ in range(3)))
        assert sum(map(len, racing)) == 3
        assert (await run.result(Answer, timeout=20)).text == "left right"
        view = await settled(run)
        assert (view.status, left.calls, right.calls, await failed_ids(mesh)) == ("completed", 4, 1, [])
        assert [(moment.what, moment.by) for moment in view.steps[0].history[-2:]] == [
            ("failed", None),
            ("redrive", "operator"),
        ]


async def test_all_of_an_agents_or_a_codes_failures_can_be_redriven(handfast_mesh):
    left, right = branch("left", Left), branch("right", Right)
    async with handfast_mesh(left, right, inner) as mesh:
        for text in ("left 1", "left declined", "right, which is absorbed", "fine", "left 2"):
            await mesh.publish(Ask(text=text), run_id=text)
            await mesh.settle()
        assert await failed_ids(mesh) == ["left 2", "left declined", "left 1"]
        left.mended = right.mended = True
        assert await mesh.redrive(agent="right") == []
        assert {step.run_id for step in await mesh.redrive(code="DOWN")} == {"left 1", "left 2"}
        await mesh.settle()
        assert await failed_ids(mesh) == ["left declined"]
        assert [step.code for step in await mesh.redrive(agent="left")] == ["DECLINED", "INPUT_FAILED"]
        await mesh.settle()
        assert {run.status for run in await mesh.runs()} == {"completed"}


async def test_cancel_stops_running_queued_and_waiting_steps_and_clears_the_inbox(handfast_mesh):
    contexts, cancelled = [], asyncio.Event()

    @agent(owner="a", concurrency=1)
    async def running(ask: Ask, ctx: Context) -> Right:
        contexts.append(ctx)
        try:
            return await asyncio.Future() if ask.text else Right()
        finally:
            cancelled.set()

    @join(owner="b", deadline=3600)
    def lenient(ask: Ask, right: Right | None) -> Answer:
        return Answer()

    retrying, calling = branch("retrying", Left, [Retry(delay=3600)]), branch("calling", Left, [Fallback("called")])
    called = branch("called", Left, [Escalate("people")], subscribe=False)
    async with handfast_mesh(running, lenient, retrying, calling, called) as mesh:
        first = await mesh.publish(Ask(text="retrying calling called"), run_id="first")
        [case] = await until(mesh.inbox)
        queued = await mesh.publish(Ask(text="queued"))
        waiter = asyncio.create_task(first.result(Answer))
        await mesh.cancel(queued.id)
        assert await mesh.cancel(first.id, by="operator", reason="a duplicate") == 4
        with pytest.raises(RunFailed, match="CANCELLED: operator cancelled it: a duplicate"):
            await waiter
        await cancelled.wait()
        assert await mesh.inbox() == []
        with pytest.raises(Refusal, match="withdrawn"):
            await mesh.decide(case.id, retry=True)
        with pytest.raises(Refusal, match="takes no more events"):
            await first.publish(Ask(), key="later")
        after = await mesh.publish(Ask(), run_id="after")
        await after.result(Answer, timeout=20)
        await mesh.skip(7200)
        assert ([ctx.run_id for ctx in contexts], contexts[0].stopped, retrying.calls) == (["first", "after"], True, 3)
        view = await first.show()
        assert (view.status, {step.status for step in view.steps}) == ("cancelled", {"cancelled"})
        assert (await mesh.cancel(first.id), await mesh.redrive(first.id)) == (0, [])
        with pytest.raises(Refusal, match="already over"):
            await mesh.cancel(after.id)


async def test_an_agent_that_was_down_or_is_backfilled_does_not_run_a_cancelled_run(stack, mesh):
    down, late = branch("down", Left), branch("late", Right)
    await mesh.publish(Left())
    await stack.register(down)
    run = await mesh.publish(Ask())
    await mesh.cancel(run.id)
    await stack.serve(down)
    await stack.serve(late, backfill=True)
    await stack.caught_up("down", "late")
    assert (down.calls, late.calls, (await run.show()).status) == (0, 0, "cancelled")


async def test_cancelling_a_failed_run_takes_it_off_the_list(handfast_mesh):
    async with handfast_mesh(branch("left", Left)) as mesh:
        run = await mesh.publish(Ask(text="left"))
        await mesh.settle()
        await mesh.cancel(run.id)
        assert await failed_ids(mesh) == []


@pytest.mark.usefixtures("unseen_limit")
async def test_a_server_that_is_full_refuses_new_runs_and_loses_no_accepted_one(nats_program, tmp_path):
    with EmbeddedServer(nats_program, tmp_path / "nats", jetstream={"max_file_store": 1_000_000}) as server:
        async with Stack(tmp_path, url=server.url) as stack:
            mesh, accepted = stack.mesh, []
            await stack.register(echo)
            with pytest.raises(StoreFull, match="the NATS store is full"):  # noqa: PT012
                for number in range(100):
                    accepted.append(await mesh.publish(Ask(text=f"{number:<50000}")))
            service = await stack.spawn("teams.slow:echo")
            await until(lambda: "waiting: the NATS store is full" in service.log.read_text())
            done = await stack.cli("publish", "test.ask", "-", stdin=json.dumps({"text": "x" * 60_000}).encode())
            assert (done.status, "store is full" in done.err) == (1, True)
            assert len(await mesh.runs(100)) == len(accepted) > 10
            server.config = {}
            restart(server)
            for number, run in enumerate(accepted):
                assert int((await run.result(Answer, timeout=60)).text) == number
