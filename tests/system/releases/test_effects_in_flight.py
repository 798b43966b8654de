"""A step that release 0.2.0 began keeps the keys of its effects."""

from support import until
from support.bank import banking
from support.openai_server import calls, says
from teams.paying import Order, Paid, Split


async def test_a_step_that_the_old_release_began_repeats_no_effect(old, new, provider):
    provider.in_turn(calls("pay", {}), says("done"))
    before = await old.spawn("teams.paying", ack_wait=1)
    async with banking() as bank:
        run = await new.mesh.publish(Order(bank=bank.url))
        await until(lambda: new.notes("paid"))
        before.kill()
        (new.folder / "go").touch()
        await new.spawn("teams.paying", ack_wait=1)
        assert (await run.result(Paid, timeout=60)).document == b"abcd\xff"
    assert bank.paid == ["first", "once", "second", "call", "tool", "last"]
    assert len({note["key"] for note in new.notes("paid")}) == 1


async def test_calls_that_the_old_release_made_inside_stored_results_are_not_made_again(old, new):
    before = await old.spawn("teams.paying", ack_wait=1)
    async with banking() as bank:
        run = await new.mesh.publish(Split(bank=bank.url))
        await until(lambda: new.notes("paid"))
        before.kill()
        (new.folder / "go").touch()
        await new.spawn("teams.paying", ack_wait=1)
        await run.result(Paid, timeout=60)
    assert bank.paid == ["call"] * 3
