"""With `fair_by`, the values take turns, so one value's backlog does not delay the others."""

import asyncio

import pytest

from handfast import Context, Event, RateLimit, agent

from support import settled, until
from support.events import Ask


class Job(Event, name="test.job"):
    tenant: str
    item: int = 0


def worker(seconds=0.01, **options):
    @agent(owner="a", fair_by="tenant", **{"concurrency": 4} | options)
    async def work(job: Job) -> None:
        work.seen.append(job)
        await asyncio.sleep(seconds)

    work.seen = []
    return work


async def burst(mesh, tenant, count):
    for start in range(0, count, 100):
        await asyncio.gather(*(mesh.publish(Job(tenant=tenant, item=item)) for item in range(start, start + 100)))


def place_of(tenant, seen):
    return [job.tenant for job in seen].index(tenant)


@pytest.mark.parametrize("options", [{}, {"ordered_by": "item"}, {"rate_limit": RateLimit(10)}], ids=str)
async def test_a_quiet_tenant_waits_for_only_a_few_of_anothers_steps(stack, mesh, options):
    work = worker(0.1, **options)
    await stack.serve(work)
    await burst(mesh, "noisy", 300)
    await until(lambda: len(work.seen) >= 4)
    quiet = await mesh.publish(Job(tenant="quiet", item=-1))
    before = len(work.seen)
    await settled(quiet)
    assert place_of("quiet", work.seen) - before <= 16


async def test_a_backlog_from_before_the_start_is_served_by_turns_and_each_step_once(stack, mesh):
    work = worker()
    await stack.register(work)
    for tenant in "abc":
        await burst(mesh, tenant, 100)
    async with stack.service(work, drain_timeout=5):
        await until(lambda: len(work.seen) >= 90)
    assert {job.tenant for job in work.seen[60:75]} == set("abc")
    await stack.serve(work)
    await stack.caught_up("work")
    assert sorted((job.tenant, job.item) for job in work.seen) == [(one, item) for one in "abc" for item in range(100)]


async def test_calls_take_turns_with_events(stack, mesh):
    work = worker(0.1)

    @agent(owner="b")
    async def caller(ask: Ask, ctx: Context) -> None:
        await ctx.call(work, Job(tenant="quiet"))

    await stack.serve(work, caller)
    await burst(mesh, "noisy", 300)
    last = await mesh.publish(Job(tenant="noisy"))
    assert (await last.show()).steps[0].wait == "turn"
    await settled(await mesh.publish(Ask()))
    assert len(work.seen) < 200
