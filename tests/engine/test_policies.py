"""Retries, fallbacks, the breaker, the rate limit and `ctx.once`, through the testing plugin's mesh."""

import asyncio
import threading
import time
from datetime import timedelta
from itertools import pairwise

import pytest
from pydantic import BaseModel

from handfast import AgentError, Breaker, Context, Escalate, Event, Fallback, RateLimit, Retry, RunFailed, agent, join
from handfast.contracts.errors import CircuitOpen, DeadlineExceeded, InputFailed, Timeout
from handfast.contracts.exceptions import ContractRefused
from handfast.testing import context

from support import restart, settled, until
from support.events import Answer, Ask, Left

HOUR = timedelta(hours=1)


class Down(AgentError, code="DOWN"): ...


class Declined(AgentError, code="DECLINED"): ...


def flaky(ladder, name="flaky", **options):
    """An agent that raises whatever its `error` is set to."""

    @agent(owner="a", name=name, errors={Down: ladder, Declined: []} | options.pop("errors", {}), **options)
    async def handler(ask: Ask, ctx: Context) -> Answer:
        handler.calls.append(ctx)
        if handler.error:
            raise handler.error
        return Answer(text=name)

    handler.calls, handler.error = [], Down()
    return handler


async def only_step(run):
    [step] = (await run.show()).steps
    return step


async def test_a_retry_waits_its_time_counts_its_attempts_and_keeps_its_key(handfast_mesh):
    worker = flaky(Retry(attempts=3, delay=HOUR, jitter=0, max_delay=9 * HOUR))
    async with handfast_mesh(worker) as mesh:
        run = await mesh.publish(Ask())
        made = []
        for hours in (0.9, 0.2, 1.8, 0.2):
            await mesh.skip(hours * HOUR)
            made.append((len(worker.calls), (await only_step(run)).wait))
        assert made == [(1, "retry"), (2, "retry"), (2, "retry"), (3, None)]
        assert [ctx.attempt for ctx in worker.calls] == [1, 2, 3]
        assert len({ctx.idempotency_key for ctx in worker.calls}) == 1
        assert ((await only_step(run)).code, (await only_step(run)).attempts) == ("DOWN", 3)


async def test_a_waiting_retry_holds_no_slot_and_honours_retry_after(handfast_mesh):
    worker = flaky(Retry(delay=0), concurrency=1)
    worker.error = Down(retry_after=HOUR)
    async with handfast_mesh(worker) as mesh:
        waiting = await mesh.publish(Ask())
        await mesh.settle()
        worker.error = None
        assert await (await mesh.publish(Ask())).result(Answer, timeout=20)
        assert (await only_step(waiting)).wait == "retry"
        await mesh.skip(1.3 * HOUR)
        assert await waiting.result(Answer, timeout=0)


async def test_by_default_an_exception_is_retried_and_an_invalid_output_is_not(handfast_mesh):
    @agent(owner="a")
    async def plain(ask: Ask) -> Answer:
        return 1 / 0 if ask.text else None

    async with handfast_mesh(plain) as mesh:
        runs = [await mesh.publish(Ask(text=text)) for text in ("raise", "")]
        await mesh.skip(60)
        steps = [await only_step(run) for run in runs]
        assert [(step.code, step.attempts) for step in steps] == [("UNHANDLED_EXCEPTION", 3), ("INVALID_OUTPUT", 1)]


async def test_a_fallbacks_answer_is_adopted_and_subscribers_see_it_once(handfast_mesh):
    backup = flaky(Fallback("last"), "backup", subscribe=False)
    async with handfast_mesh(flaky([Retry(2, delay=0), Fallback("backup")]), backup) as mesh:
        last = await mesh.stand_in("last", Ask, Answer(text="saved"), subscribe=False)
        listener = await mesh.stand_in("listener", Answer, Left())
        run = await mesh.publish(Ask(text="x"))
        await mesh.skip(1)
        view = await run.show()
        assert (view.status, last.calls, listener.calls) == ("completed", [Ask(text="x")], [Answer(text="saved")])
        assert [(step.agent, step.answered_by) for step in view.steps] == [("flaky", "last"), ("listener", None)]
        assert [moment.what for moment in view.steps[0].history] == ["retry", "fallback"]


class LooseAnswer(Event, name="test.answer"):
    text: int


@pytest.mark.parametrize(
    ("answer", "returns", "why"),
    [
        (Declined("no"), Answer, "backup failed with DECLINED: no"),
        (Left(), Answer | Left, "flaky may not return test.left"),
        (None, Answer | None, "flaky may not return None"),
        (None, None, "the fallback backup is not registered"),
    ],
)
async def test_a_fallback_that_cannot_help_leads_to_the_next_rung(handfast_mesh, answer, returns, why):
    async with handfast_mesh(flaky([Fallback("backup"), Escalate("people")])) as mesh:
        if returns:
            await mesh.stand_in("backup", Ask, answer, returns=returns, subscribe=False)
        await mesh.publish(Ask())
        await mesh.skip(1)
        [escalation] = await mesh.inbox()
        assert (escalation.code, why in escalation.note) == ("DOWN", True), escalation.note


async def test_a_fallback_that_misses_its_limit_is_called_off(handfast_mesh):
    backup = flaky([], "backup", subscribe=False)
    async with handfast_mesh(flaky(Fallback("backup", within=HOUR))) as mesh:
        await mesh.absent(backup)
        run = await mesh.publish(Ask())
        await mesh.settle()
        assert (await only_step(run)).waits_for == ["backup"]
        await mesh.skip(HOUR)
        with pytest.raises(RunFailed, match="DOWN: .*then backup did not answer in time"):
            await run.result(Answer, timeout=0.5)
        await mesh.settle()
        await until(lambda: mesh.bus.log.stream.count(f"{mesh.bus.log.prefix}.*.stop.backup.>"))
        await mesh.serve(backup)

        async def caught_up():
            return not any(agent.backlog for agent in await mesh.agents())

        await until(caught_up)
        assert (backup.calls, (await run.show()).status) == ([], "failed")


async def test_fallbacks_that_form_a_cycle_or_do_not_fit_are_refused(handfast_mesh):
    @agent(owner="a", name="three")
    async def unfit(left: Left) -> Answer: ...

    async with handfast_mesh(flaky(Fallback("two"), "one"), flaky(Fallback("three"), "two")) as mesh:
        with pytest.raises(ContractRefused, match="three → one → two → three form a cycle"):
            await mesh.serve(flaky(Fallback("one"), "three"))
        with pytest.raises(ContractRefused, match="three cannot be the fallback of two: it takes test.left"):
            await mesh.serve(unfit)
        with pytest.raises(ContractRefused, match="from three .* by two"):
            await mesh.stand_in("three", Ask, LooseAnswer(text=1), subscribe=False)


@pytest.mark.parametrize("error", [InputFailed, DeadlineExceeded])
async def test_a_retry_closes_a_join_afresh(handfast_mesh, error):
    @join(owner="b", deadline=HOUR, errors={error: Retry(2, delay=HOUR)})
    def gather(ask: Ask, answer: Answer) -> Left:
        return Left(text=answer.text)

    worker = flaky([])
    async with handfast_mesh(gather) as mesh:
        await (mesh.serve if error is InputFailed else mesh.absent)(worker)
        run = await mesh.publish(Ask())
        await mesh.skip(0 if error is InputFailed else HOUR)
        assert (await run.show()).steps[1].history[0].code == error.code
        worker.error = None
        await (mesh.redrive(run.id) if error is InputFailed else mesh.serve(worker))
        await mesh.skip(1.3 * HOUR)
        assert (await run.result(Left, timeout=0)).text == "flaky"


async def publish_and_settle(mesh, count=1):
    runs = []
    for _ in range(count):
        runs.append(await mesh.publish(Ask()))
        await mesh.settle()
    return runs


async def test_replicas_share_a_breaker_behind_which_work_waits_until_one_trial_succeeds(handfast_mesh):
    worker = flaky(Retry(1), breaker=Breaker(failures=3, reset=HOUR))
    async with handfast_mesh(worker) as mesh:
        await mesh.serve(worker)
        await publish_and_settle(mesh, 3)
        waiting = [await mesh.publish(Ask()) for _ in range(40)]
        await mesh.skip(0.9 * HOUR)
        assert (len(worker.calls), (await mesh.agents())[0].breaker) == (3, "open")
        assert (await only_step(waiting[-1])).wait == "breaker"
        await mesh.skip(0.2 * HOUR)
        assert len(worker.calls) == 4
        worker.error = None
        await mesh.skip(HOUR)
        statuses = [(await run.show()).status for run in waiting]
        assert (statuses.count("completed"), statuses.count("failed"), len(worker.calls)) == (39, 1, 43)
        assert (await mesh.agents())[0].breaker == "closed"


@pytest.mark.parametrize("policy", [{}, {CircuitOpen: Fallback("backup")}])
async def test_work_takes_its_fallback_while_the_breaker_is_open_and_waits_if_that_fails(handfast_mesh, policy):
    ladder = [Retry(1)] if policy else [Retry(1), Fallback("backup")]
    worker = flaky(ladder, errors=policy, breaker=Breaker(failures=1, reset=HOUR))
    async with handfast_mesh(worker) as mesh:
        backup = await mesh.stand_in("backup", Ask, Answer(text="backup"), subscribe=False)
        _, diverted = await publish_and_settle(mesh, 2)
        assert ((await only_step(diverted)).answered_by, len(worker.calls)) == ("backup", 1)
        backup.answer, worker.error = None, None
        [waiting] = await publish_and_settle(mesh)
        assert (await only_step(waiting)).wait == "breaker"
        await mesh.skip(HOUR)
        assert (await waiting.result(Answer, timeout=0)).text == "flaky"


async def test_business_errors_do_not_open_the_breaker(handfast_mesh):
    worker = flaky([], breaker=Breaker(failures=1))
    worker.error = Declined()
    async with handfast_mesh(worker) as mesh:
        await publish_and_settle(mesh, 3)
        assert (len(worker.calls), (await mesh.agents())[0].breaker) == (3, "closed")


async def test_a_bus_outage_does_not_open_the_breaker(own_stack, server):
    began = asyncio.Event()

    @agent(owner="a", breaker=Breaker(failures=1), timeout=1)
    async def reads(ask: Ask, ctx: Context) -> Answer:
        if ctx.attempt == 1:
            server.process.kill()
            began.set()
        return Answer(text=(await ctx.get(Ask)).text)

    service = await own_stack.serve(reads)
    publishing = asyncio.create_task(own_stack.mesh.publish(Ask(text="x")))
    await began.wait()
    since = time.monotonic()
    await until(lambda: time.monotonic() > since + 1.5 and not service._bus.connection.client.is_connected)
    restart(server)
    assert (await (await publishing).result(Answer, timeout=60)).text == "x"
    assert (await own_stack.agent("reads")).breaker == "closed"


async def test_replicas_share_a_rate_limit(stack, mesh):
    starts = []

    @agent(owner="a", rate_limit=RateLimit(10), concurrency=8)
    async def limited(ask: Ask) -> Answer:
        starts.append(time.time())
        return Answer()

    await stack.serve(limited)
    await stack.serve(limited)
    first = time.time()
    for run in [await mesh.publish(Ask()) for _ in range(30)]:
        assert (await settled(run)).status == "completed"
    assert len(starts) == 30
    assert all(start >= first + number / 10 - 0.02 for number, start in enumerate(starts))
    assert sum(later - earlier > 0.02 for earlier, later in pairwise(starts)) > 15


async def test_a_slow_rate_limit_leaves_the_rest_queued(handfast_mesh):
    worker = flaky([], rate_limit=RateLimit(1, per=HOUR, burst=2))
    worker.error = None
    async with handfast_mesh(worker) as mesh:
        runs = await publish_and_settle(mesh, 4)
        assert (len(worker.calls), (await only_step(runs[-1])).wait) == (2, "rate_limit")
        await mesh.skip(1.1 * HOUR)
        assert len(worker.calls) == 3


class Receipt(BaseModel):
    number: int


@pytest.mark.parametrize("kind", ["async", "plain"])
async def test_once_repeats_no_effect_across_retries_and_redrives(handfast_mesh, kind):
    effects, seen = [], []

    def charge() -> Receipt:
        effects.append("charge")
        return Receipt(number=len(effects))

    async def ship():
        effects.append("ship")
        return {"parcels": [1]}

    async def awaited(ask: Ask, ctx: Context) -> Answer:
        seen.append(
            (*await asyncio.gather(ctx.once("a.b *", charge), ctx.once("a.b >", charge)), await ctx.once("", ship))
        )
        raise Down

    def plain(ask: Ask, ctx: Context) -> Answer:
        seen.append(tuple(ctx.wait(ctx.once(*call)) for call in [("a", charge), ("b", charge), ("c", ship)]))
        raise Down

    worker = agent(owner="a", errors={Down: Retry(2)})(awaited if kind == "async" else plain)
    async with handfast_mesh(worker) as mesh:
        run = await mesh.publish(Ask())
        await mesh.skip(60)
        await mesh.redrive(run.id)
        await mesh.skip(60)
        assert seen == [seen[0]] * 4
        assert ({receipt.number for receipt in seen[0][:2]}, seen[0][2]) == ({1, 2}, {"parcels": [1]})
        assert effects == ["charge", "charge", "ship"]
        await publish_and_settle(mesh)
        assert effects == ["charge", "charge", "ship"] * 2


async def test_once_asks_for_the_type_of_what_is_not_plain_json_without_repeating_it():
    ctx, effects = context(), []

    def charge():
        effects.append(1)
        return Receipt(number=7)

    with pytest.raises(AgentError, match="Name its type with returns="):
        await ctx.once("charge", charge)
    assert (await ctx.once("charge", charge, returns=Receipt), effects) == (Receipt(number=7), [1])


async def test_a_trial_that_outlasts_the_pause_still_closes_the_breaker(handfast_mesh):
    releases = []

    @agent(owner="a", breaker=Breaker(1, reset=0.2, on=[Down]), errors=[Down])
    async def slow(ask: Ask) -> Answer:
        if ask.text:
            raise Down
        releases.append(asyncio.Event())
        await releases[-1].wait()
        return Answer()

    async with handfast_mesh(slow) as mesh:
        await settled(await mesh.publish(Ask(text="fail")))
        runs = [await mesh.publish(Ask()) for _ in range(2)]
        await until(lambda: len(releases) == 2)
        releases[0].set()
        await asyncio.wait([asyncio.create_task(settled(run)) for run in runs], return_when=asyncio.FIRST_COMPLETED)
        assert (await mesh.agents())[0].breaker == "closed"
        releases[1].set()
        await mesh.settle()


async def test_a_fallback_that_runs_out_of_time_behind_an_open_breaker_is_called_off(handfast_mesh):
    worker = flaky([], errors={CircuitOpen: Fallback("backup", within=60)}, breaker=Breaker(1, reset=HOUR, on=[Down]))
    async with handfast_mesh(worker, flaky(Escalate("people"), "backup", subscribe=False)) as mesh:
        failed, waiting = await publish_and_settle(mesh, 2)
        assert len(await mesh.inbox()) == 1
        await mesh.skip(61)
        assert (await mesh.inbox(), (await only_step(waiting)).wait) == ([], "breaker")
        worker.error = None
        await mesh.redrive(failed.id)
        assert all([await run.result(Answer, timeout=40) for run in (failed, waiting)])


async def test_a_fallback_keeps_its_key_and_its_effects_across_a_redrive(handfast_mesh):
    effects = []

    @agent(owner="b", subscribe=False, errors=[Down])
    async def backup(ask: Ask, ctx: Context) -> Answer:
        effects.append((ctx.idempotency_key, await ctx.once("charge", lambda: len(effects))))
        raise Down

    async with handfast_mesh(flaky(Fallback("backup")), backup) as mesh:
        [run] = await publish_and_settle(mesh)
        await mesh.redrive(run.id)
        await mesh.settle()
    assert effects == [effects[0]] * 2


async def test_a_retry_waits_for_the_effect_that_a_timed_out_thread_is_still_making(handfast_mesh):
    effects, timed_out = [], threading.Event()

    def charge() -> bytes:
        effects.append(1)
        assert timed_out.wait(60)
        return b"\xff"

    @agent(owner="a", timeout=1, errors={Timeout: Retry(delay=0)})
    def slow(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=ctx.wait(ctx.once("charge", charge)).hex())

    async with handfast_mesh(slow) as mesh:
        run = await mesh.publish(Ask())

        async def retry_is_due():
            return any(fact.address.verb == "due" for fact in (await run.tree()).facts)

        await until(retry_is_due)
        timed_out.set()
        assert ((await run.result(Answer, timeout=30)).text, effects) == ("ff", [1])


@pytest.mark.parametrize("result", [object(), "x" * 5000])
async def test_a_result_that_cannot_be_stored_fails_the_step_and_repeats_nothing(handfast_mesh, result):
    effects = []

    @agent(owner="a")
    async def careless(ask: Ask, ctx: Context) -> None:
        await ctx.once("charge", lambda: effects.append(1) or result, returns=str | None)

    async with handfast_mesh(careless, max_event_bytes=2000) as mesh:
        [run] = await publish_and_settle(mesh)
        await mesh.redrive(run.id)
        await mesh.settle()
        assert ((await only_step(run)).code, effects) == ("INVALID_OUTPUT", [1])
