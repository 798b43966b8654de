"""Contracts, subscriptions, live replicas and retirement."""

import asyncio

import pytest

from handfast import Event, RunFailed, agent, join
from handfast.contracts.exceptions import ContractRefused, DeclarationError, NotFound

from support import settled, until
from support.events import Answer, Ask, Left, Right


def echo(owner="a", name="echo", **options):
    @agent(owner=owner, name=name, **options)
    async def handler(ask: Ask) -> Answer:
        return Answer(text=ask.text)

    return handler


async def test_agents_shows_owners_live_replicas_and_backlogs(stack, mesh):
    async with stack.service(echo()), stack.service(echo()):
        [listed] = await mesh.agents()
        assert (listed.name, listed.owner, listed.replicas, listed.backlog) == ("echo", "a", 2, 0)
    for _ in range(3):
        await mesh.publish(Ask())
    [listed] = await mesh.agents()
    assert (listed.replicas, listed.backlog) == (0, 3)


async def test_services_that_start_at_once_all_register_and_each_contract_is_stored_once(stack, mesh):
    await asyncio.gather(*(stack.serve(echo(f"team{number % 4}", f"echo{number % 4}")) for number in range(8)))
    assert [(one.name, one.replicas) for one in await mesh.agents()] == [(f"echo{n}", 2) for n in range(4)]
    assert mesh.registry.revision == 4


async def test_a_new_agent_gets_new_events_only_unless_it_asks_for_a_backfill(stack, mesh):
    old = await mesh.publish(Ask())
    await stack.serve(echo(name="plain"))
    await stack.serve(echo("b", "eager"), backfill=True)
    await stack.serve(echo(name="aloof", subscribe=False))
    assert [step.agent for step in (await settled(await mesh.publish(Ask()))).steps] == ["eager", "plain"]
    assert [step.agent for step in (await settled(old)).steps] == ["eager"]


async def test_a_name_belongs_to_its_owner_until_it_is_retired(stack, mesh):
    await stack.register(echo("sales"))
    with pytest.raises(ContractRefused, match="belongs to an agent of sales"):
        await stack.serve(echo("legal"))
    await mesh.retire("echo")
    await stack.serve(echo("legal"))
    assert (await stack.agent("echo")).owner == "legal"


async def test_one_service_cannot_hold_two_agents_of_one_name(stack):
    with pytest.raises(DeclarationError, match="duplicate name 'echo'"):
        stack.service(echo(), echo())


async def test_an_old_replica_overwrites_nothing_but_a_rollback_takes_over(stack, mesh):
    old, new = echo(timeout=1), echo(timeout=2)
    await stack.register(old)
    async with stack.service(new):
        await stack.serve(old)
        assert (await stack.agent("echo")).contract == new.contract.digest

    async def rolled_back():
        return (await stack.agent("echo")).contract == old.contract.digest

    assert await until(rolled_back)


async def test_a_retired_agent_finishes_what_it_owes_and_gets_nothing_new(stack, mesh):
    release = asyncio.Event()

    @agent(owner="a", concurrency=1)
    async def slow(ask: Ask) -> Answer:
        await release.wait()
        return Answer()

    await stack.serve(slow)
    owed = [await mesh.publish(Ask()) for _ in range(3)]
    assert await mesh.retire("slow") == (3, 0)
    after = await mesh.publish(Ask())
    assert after.unhandled
    assert [(one.retired, one.backlog) for one in await mesh.agents()] == [(True, 3)]
    release.set()
    await asyncio.gather(*(run.result(Answer, timeout=20) for run in owed))
    assert await mesh.agents() == []
    await stack.serve(slow)
    assert await (await mesh.publish(Ask())).result(Answer, timeout=20) == Answer()
    assert (await after.show()).status == "unhandled"


async def test_abandoning_a_backlog_fails_its_steps_and_wakes_joins(stack, mesh):
    @join(owner="b", deadline=3600)
    def gather(ask: Ask, answer: Answer | None) -> Left:
        return Left(text=str(answer))

    await stack.register(echo())
    await stack.serve(gather)
    run = await mesh.publish(Ask())
    assert await mesh.retire("echo", abandon=True) == (0, 1)
    assert (await run.result(Left, timeout=20)).text == "None"
    with pytest.raises(RunFailed, match="RETIRED"):
        await run.result(Answer)


async def test_a_retired_joins_open_triggers_are_counted_and_can_be_abandoned(stack, mesh):
    @join(owner="b", deadline=3600)
    def gather(ask: Ask, answer: Answer) -> None: ...

    await stack.register(echo())
    async with stack.service(gather):
        run = await mesh.publish(Ask())
        await stack.caught_up("gather")
    assert await mesh.retire("gather") == (1, 0)
    assert await mesh.retire("gather", abandon=True) == (0, 1)
    assert (await run.show()).waiting_on == ["echo"]


async def test_retiring_a_misspelt_agent_suggests_the_name(stack, mesh):
    await stack.register(echo())
    with pytest.raises(NotFound, match="Did you mean 'echo'"):
        await mesh.retire("ecko")


async def test_when_an_agent_changes_its_input_the_old_backlog_fails_with_a_code(stack, mesh):
    @agent(owner="a", name="echo")
    async def changed(left: Left) -> Right:
        return Right()

    await stack.register(echo())
    before = await mesh.publish(Ask())
    with pytest.raises(ContractRefused, match="echo still owes steps for test.ask"):
        await stack.serve(changed)
    await stack.serve(changed, accept={"owed:test.ask:echo": "nobody waits for those"})
    assert await (await mesh.publish(Left())).result(Right, timeout=20) == Right()
    assert (await mesh.publish(Ask())).unhandled
    with pytest.raises(RunFailed, match="RETIRED: echo now takes test.left"):
        await before.result(Answer, timeout=30)


async def test_a_join_that_becomes_an_agent_takes_its_open_triggers(stack, mesh):
    @join(owner="a", name="echo", deadline=3600)
    def gather(ask: Ask, left: Left) -> Answer: ...

    @agent(owner="b")
    def gone(ask: Ask) -> Left: ...

    await stack.register(gone)
    async with stack.service(gather):
        run = await mesh.publish(Ask(text="kept"))
        await stack.caught_up("echo")
    await stack.serve(echo())
    assert (await run.result(Answer, timeout=30)).text == "kept"


async def test_a_service_whose_store_was_replaced_says_so_and_stops(stack, mesh):
    service = await stack.spawn("teams.slow:echo")
    await mesh.bus.delete_streams()
    assert (await stack.cli("agents", "--json")).json == []
    await until(lambda: service.poll() is not None)
    assert (service.returncode, "was deleted and made anew" in service.log.read_text()) == (2, True)


async def test_a_contract_too_big_for_one_message_is_stored_whole(stack, mesh):
    class Wordy(Event, name="wordy"):
        __doc__ = "word " * 250_000

    @agent(owner="a")
    async def reader(wordy: Wordy) -> None: ...

    await stack.register(reader)
    assert (await mesh.registry.refresh()).agent("reader").contract == reader.contract
