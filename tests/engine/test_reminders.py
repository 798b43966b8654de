"""`Escalate(remind=...)` announces a waiting case again, under the same id and with a link to it."""

from datetime import timedelta
from urllib.parse import quote

import pytest

from handfast import AgentError, Escalate, Escalated, agent
from handfast.bus.consumer import Consumer
from handfast.contracts.exceptions import DeclarationError
from handfast.engine.announcements import ConsoleAddress, console_address

from support import settled, until
from support.events import Answer, Ask


class Unsure(AgentError, code="UNSURE"): ...


def asker(rung):
    @agent(owner="a", errors={Unsure: rung})
    async def ask(ask: Ask) -> Answer:
        raise Unsure

    return ask


def notifier():
    @agent(owner="ops")
    async def notify(case: Escalated) -> None:
        notify.told.append(case)

    notify.told = []
    return notify


async def test_a_case_is_announced_again_until_it_is_answered(stack, mesh):
    ask, notify = asker(Escalate("legal", remind=0.2)), notifier()
    await console_address(mesh.bus).change(lambda _: ConsoleAddress(url="https://mesh.example.com"))
    await stack.serve(ask, notify)
    await stack.serve(ask)
    run = await mesh.publish(Ask())
    await until(lambda: len(notify.told) >= 3)
    [case] = await mesh.inbox()
    await mesh.decide(case.id, result=Answer())
    await settled(run)
    assert {(one.id, one.url) for one in notify.told} == {
        (case.id, f"https://mesh.example.com/#/inbox/{quote(case.id)}")
    }
    numbers = [one.reminder for one in notify.told]
    assert 0 in numbers
    assert len(set(numbers)) == len(numbers)

    async def holds_no_timer():
        return not (await Consumer(mesh.bus.log, "ask", "parked").progress()).backlog

    await until(holds_no_timer)


async def test_an_agent_that_was_down_makes_only_the_latest_reminder(stack, mesh):
    ask, notify = asker(Escalate("legal", remind=0.25)), notifier()
    await stack.serve(notify)
    async with stack.service(ask):
        await mesh.publish(Ask())
        await until(lambda: notify.told)
    stopped_at = mesh.bus.log.now()
    await until(lambda: mesh.bus.log.now() > stopped_at + 1)
    await stack.serve(ask)
    await until(lambda: any(one.reminder >= 4 for one in notify.told))
    assert len(notify.told) < max(one.reminder for one in notify.told)


async def test_skipping_time_brings_each_reminder_until_the_case_expires(handfast_mesh):
    ask, notify = asker(Escalate("legal", within=timedelta(hours=4), remind=timedelta(hours=1))), notifier()
    async with handfast_mesh(ask, notify) as mesh:
        run = await mesh.publish(Ask())
        await mesh.skip(timedelta(minutes=150))
        assert [one.reminder for one in notify.told] == [0, 1, 2]
        await mesh.skip(timedelta(days=1))
        assert [one.reminder for one in notify.told] == [0, 1, 2, 3]
        assert (await run.show()).status == "failed"


def test_a_reminder_that_could_never_come_is_refused():
    with pytest.raises(DeclarationError, match="less than within="):
        Escalate("legal", within=60, remind=60)
