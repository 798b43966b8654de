"""Release 0.2.0 knows nothing of renaming or of uses, and goes on beside both."""

from support import settled

CODE = """
from handfast import *
from teams import note
class Reserved(Event, name="reserved"): pass
class Paid(Event, name="paid"): by: str
class Packed(Event, name="packed"): by: str
@agent(owner="payouts"%s)
async def %s(reserved: Reserved, ctx: Context) -> Paid:
    note("paid", ctx)
    await ctx.get(Packed)
    return Paid(by=%r)
@join(owner="claims", deadline=3600)
def pack(reserved: Reserved, paid: Paid) -> Packed:
    return Packed(by=paid.by)
"""


async def test_an_old_replica_and_an_old_join_take_a_renamed_agent_for_the_same_one(old, new):
    (new.folder / "before.py").write_text(CODE % ("", "pay", "pay"))
    (new.folder / "after.py").write_text(CODE % (', formerly="pay"', "disburse", "disburse"))
    await old.spawn(str(new.folder / "before.py"))
    await new.spawn(f"{new.folder / 'after.py'}:disburse")
    runs = [await new.mesh.publish_json("reserved", b"{}") for _ in range(60)]
    assert {(await run.result_json("packed", 30))["by"] for run in runs} == {"pay", "disburse"}
    assert {(await settled(run)).status for run in runs} == {"completed"}
    assert len(new.notes("paid")) == len(runs)
    assert [one.name for one in await new.mesh.readers()] == ["disburse"]
    assert [one["name"] for one in (await old.cli("agents", "--json")).json] == ["pack", "pay"]
    assert (await old.cli("check", "before.py", "--against", "live")).status == 0
