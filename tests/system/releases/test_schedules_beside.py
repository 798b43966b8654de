"""Release 0.2.0 knows nothing of scheduled agents or of `external=`, and goes on beside both."""

from support import settled

EVENTS = """
from handfast import *
class Report(Event, name="report"): pass
class Read(Event, name="read"): pass
class Signed(Event, name="signed"): pass
class Filed(Event, name="filed"): pass
"""
OLD = """
@agent(owner="readers")
def read(report: Report) -> Read: return Read()
"""
NEW = """
@agent(owner="reports", schedule=Schedule("@yearly", timezone="UTC", overlap="queue"))
def yearly(tick: Tick) -> Report: return Report()
@join(owner="reports", deadline=3600, external=[Signed])
def file(report: Report, read: Read, signed: Signed) -> Filed: return Filed()
"""


async def test_an_old_service_reads_the_registry_and_a_scheduled_agents_output(old, new):
    (new.folder / "before.py").write_text(EVENTS + OLD)
    (new.folder / "after.py").write_text(EVENTS + NEW)
    await new.spawn(str(new.folder / "after.py"))
    await old.spawn(str(new.folder / "before.py"))
    run = await new.mesh.tick("yearly")
    await (await run.publish_json("signed", b"{}", key="k")).result_json("filed", 30)
    assert (await settled(run)).status == "completed"
    assert [one["name"] for one in (await old.cli("agents", "--json")).json] == ["file", "read", "yearly"]
    shown = (await old.cli("show", run.id, "--json")).json
    assert (shown["status"], [step["agent"] for step in shown["steps"]]) == ("completed", ["yearly", "read", "file"])
    assert (await old.cli("check", "before.py", "--against", "live")).status == 0
