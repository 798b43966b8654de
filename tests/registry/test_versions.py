"""Versions on a real mesh: conversion on read, and the gate at start-up and at first publish."""

import asyncio

import pytest
from pydantic import field_validator

from handfast import (
    Add,
    AgentError,
    Context,
    Escalate,
    Event,
    Mesh,
    Move,
    Rename,
    RunFailed,
    agent,
    converter,
    join,
)
from handfast.contracts.exceptions import BusError, ContractRefused, InvalidEvent
from handfast.coordinator import stored_events
from handfast.coordinator.live_gate import LiveGate

from support import settled, until
from support.events import Answer, Ask
from support.models import Start, event, reader, writer

V1 = event("case", risk=str)
V2 = event("case", 2, {2: [Rename("risk", "level")]}, level=str)
V3 = event(
    "case", 3, {3: [Move("level", "review.level"), Add("tags", default=["old"])]}, review=dict[str, str], tags=list[str]
)


def describing(model, name="describe", **options):
    @agent(owner="b", name=name, **options)
    async def handler(case: model, ctx: Context) -> Answer:
        assert await ctx.get(model) == case
        return Answer(text=case.model_dump_json())

    return handler


async def test_events_queued_at_v1_reach_a_v3_reader(stack, mesh):
    await stack.register(describing(V1))
    queued = await mesh.publish(V1(risk="high"))
    newer = await mesh.publish(V2(level="low"))
    await stack.serve(describing(V3))
    assert (await queued.result(Answer, timeout=20)).text == '{"review":{"level":"high"},"tags":["old"]}'
    assert (await newer.result(V1), await queued.result(V2)) == (V1(risk="low"), V2(level="high"))


async def test_a_reader_deployed_earlier_reads_a_later_version_with_nobodys_code(stack, mesh):
    await stack.serve(describing(V1))
    await mesh.publish(V2(level="low"))
    run = await mesh.publish_json("case", b'{"level": "high"}')
    assert (await run.result(Answer, timeout=20)).text == '{"risk":"high"}'
    with pytest.raises(InvalidEvent, match="level: is required"):
        await mesh.publish_json("case", b'{"risk": "high"}')


async def test_a_new_version_that_needs_no_changes_need_declare_none(stack, mesh):
    await stack.serve(describing(V1))
    run = await mesh.publish(event("case", 2, risk=str, more=int)(risk="high", more=1))
    assert (await run.result(Answer, timeout=20)).text == '{"risk":"high"}'


async def test_with_no_converter_the_step_fails_and_a_python_one_lets_it_be_redriven(stack, mesh):
    old, new = event("case", words=(list[str], [])), event("case", 2, text=str)
    accepted = dict.fromkeys(["lossy:case:words:describe", "no-converter:case:describe"], "a converter follows")
    async with stack.service(describing(old)), Mesh(**stack.settings, accept=accepted) as publisher:
        await publisher.publish(old())
        run = mesh.run((await publisher.publish(new(text="a b"))).id)
        with pytest.raises(RunFailed, match="NO_CONVERTER"):
            await run.result(Answer, timeout=20)
    fixed = describing(old)

    @converter
    def split(case: new) -> old:
        return old(words=case.text.split() if case.text else 7)

    await stack.serve(fixed)
    await mesh.redrive(run.id)
    assert (await run.result(Answer, timeout=20)).text == '{"words":["a","b"]}'
    assert (await settled(await mesh.publish(new(text="")))).codes == ["INVALID_INPUT"]


class Unsure(AgentError, code="UNSURE"): ...


async def test_a_run_parked_at_v1_completes_after_everybody_has_moved_to_v2(stack, mesh):
    def team(case, verdict, field):
        @agent(owner="legal", errors={Unsure: Escalate("legal")})
        async def legal(given: case, ctx: Context) -> verdict:
            if ctx.attempt == 1:
                raise Unsure
            return verdict(**{field: getattr(given, field)})

        @join(owner="renewals", deadline=3600)
        def renewal(given: case, review: verdict) -> Answer:
            return Answer(text=f"{getattr(given, field)} {getattr(review, field)}")

        return legal, renewal

    old = event("verdict", risk=(str, "none"))
    async with stack.service(*team(V1, old, "risk")):
        runs = [await mesh.publish(V1(risk="high")) for _ in range(3)]
        cases = [(await until(lambda run=run: mesh.inbox(run_id=run.id)))[0] for run in runs]
    await mesh.decide(cases[0].id, result={"risk": "before"})
    await stack.serve(*team(V2, event("verdict", 2, {2: [Rename("risk", "level")]}, level=(str, "none")), "level"))
    await mesh.decide(cases[1].id, result={"level": "after"})
    await mesh.decide(cases[2].id, retry=True)
    assert [(await run.result(Answer, timeout=20)).text for run in runs] == ["high before", "high after", "high high"]


async def test_on_an_empty_mesh_either_side_can_deploy_first_and_of_two_that_race_one_passes(stack, mesh):
    outcomes = await asyncio.gather(
        stack.serve(writer(V1)), stack.serve(reader(event("case", other=int))), return_exceptions=True
    )
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["ContractRefused", "Service"]
    assert len(await mesh.agents()) == 1


async def test_a_publisher_passes_the_same_gate_and_can_be_retired(stack, mesh):
    await stack.serve(describing(V1))
    with pytest.raises(ContractRefused, match="from publisher, read as v1 by describe"):
        await mesh.publish(event("case", risk=int)(risk=1))
    assert await mesh.runs() == []
    await mesh.publish(Ask())
    needy = reader(event("test.ask", more=int))
    with pytest.raises(ContractRefused):
        await stack.serve(needy)
    await mesh.retire("publisher")
    await stack.serve(needy)


async def test_an_older_replica_counts_for_as_long_as_it_runs(stack):
    wide, narrow = event("case", a=int, b=int), event("case", a=int)
    await stack.register(writer(wide))
    async with stack.service(reader(wide)):
        await stack.serve(reader(narrow))
        with pytest.raises(ContractRefused, match="breaking:case:b:archive"):
            await stack.serve(writer(narrow))
    await stack.serve(writer(narrow))
    with pytest.raises(ContractRefused, match="breaking:case:b:archive"):
        await stack.serve(reader(wide))


@pytest.mark.parametrize("most", [500, 0])
async def test_a_backlog_of_an_older_model_holds_a_deploy_back_until_it_is_handled(stack, mesh, monkeypatch, most):
    monkeypatch.setattr(stored_events, "MOST_OPEN_RUNS", most)
    narrow, wide = event("case", a=int), event("case", a=int, b=int)
    await stack.register(reader(narrow))
    async with stack.service(writer(narrow, returns=narrow(a=1))):
        run = await mesh.publish(Start())
        await run.result(narrow, timeout=20)
    await stack.register(writer(wide))
    with pytest.raises(ContractRefused, match="breaking:case:b:archive"):
        await stack.serve(reader(wide))
    async with stack.service(reader(narrow)):
        await stack.caught_up("archive")
    await stack.serve(reader(wide))


async def test_a_live_check_reads_stored_events_through_the_new_models_validators(stack, mesh):
    class Picky(Event, name="case"):
        risk: str

        @field_validator("risk")
        @classmethod
        def known(cls, risk):
            assert risk != "odd"
            return risk

    async def ids():
        return [
            one.id for one in (await LiveGate(mesh.bus, mesh.registry, [describing(Picky)]).check(frozenset())).findings
        ]

    async with stack.service(describing(V1)):
        await settled(await mesh.publish_json("case", b'{"risk": "high"}'))
        assert await ids() == []
        await settled(await mesh.publish_json("case", b'{"risk": "odd"}'))
        assert await ids() == ["stored:case:describe"]
    await mesh.publish_json("case", b'{"risk": "odd"}')
    assert await ids() == ["owed:case:describe", "stored:case:describe"]
    await mesh.bus.connection.jetstream(f"{mesh.settings.namespace}.registry.agent.x", b'{"format": 1, "kind": "new"}')
    with pytest.raises(BusError, match="could miss a reader"):
        await ids()


async def test_reads_through_the_context_are_protected_once_declared(stack):
    await stack.register(writer(V1), reader(Ask, reads=[V1]))
    with pytest.raises(ContractRefused, match="breaking:case:risk:archive"):
        await stack.serve(writer(event("case", other=int)))


async def test_what_an_open_step_will_read_through_its_context_is_checked_too(stack, mesh):
    narrow, wide = event("case", a=int), event("case", a=int, b=int)
    await stack.register(reader(Start, reads=[narrow]))
    async with stack.service(writer(narrow, returns=narrow(a=1))):
        await (await mesh.publish(Start())).result(narrow, timeout=20)
    await stack.register(writer(wide))
    with pytest.raises(ContractRefused, match="owed:case:archive"):
        await stack.serve(reader(Start, reads=[wide]))


async def test_a_converter_from_an_older_version_does_not_take_a_newer_event_backwards(stack, mesh):
    old, middle = event("case", a=int), event("case", 2, {2: [Add("risk", default="none")]}, a=int, risk=str)
    new = event("case", 5, dict.fromkeys([3, 4, 5], ()), a=int, risk=(str, "none"))

    @converter
    def up(case: old) -> new:
        return new(a=case.a)

    assert (await (await mesh.publish(middle(a=1, risk="high"))).result(new)).risk == "high"
