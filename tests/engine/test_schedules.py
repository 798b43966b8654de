"""Schedules of agents and flows on a real server."""

import asyncio
import json
import threading
from collections import Counter
from datetime import UTC, datetime, timedelta
from xml.etree import ElementTree

import pytest

from handfast import (
    AgentError,
    Context,
    Escalate,
    Fallback,
    Flow,
    Mesh,
    Retry,
    Schedule,
    Service,
    Tick,
    TickSkipped,
    agent,
    join,
)
from handfast.bus.connection import Connection
from handfast.bus.server.embedded import EmbeddedServer
from handfast.bus.table import Shared
from handfast.contracts.exceptions import ContractRefused, DeclarationError, Refusal, UsageError
from handfast.core.schedule import Due, Ticked, utc_text
from handfast.engine import schedule as schedule_module
from handfast.engine.overruns import TIME_TO_STOP
from handfast.engine.schedule import Ticker, keep_ticking
from handfast.flows.format.document import Document, parse
from handfast.flows.format.source import FlowInvalid
from handfast.ops.permissions import Permissions

from support import settled, until
from support.events import Answer, Ask, Left, Right

EACH_SECOND, LEAP_DAYS = "* * * * * *", "0 0 29 2 *"


class Broken(AgentError, code="BROKEN"): ...


def job(ran, cron=LEAP_DAYS, act=None, *, overlap="skip", missed="latest", timezone="UTC", **options):
    schedule = Schedule(cron, timezone=timezone, overlap=overlap, missed=missed)

    @agent(**{"owner": "a", "name": "job", "schedule": schedule} | options)
    async def run(tick: Tick) -> Answer:
        ran.append(tick.tick)
        if act:
            await act()
        return Answer(text=tick.tick.isoformat())

    return run


def flow(cron=LEAP_DAYS, **schedule):
    made = Flow("job", owner="a", input="job.due", output=Answer, schedule={"cron": cron, "timezone": "UTC"} | schedule)
    made.chain(made.approval("ask", "people"), made.output("end", {"text": "{{input.tick}}"}))
    return made


def row(mesh):
    return Shared(mesh.bus.table, "schedule.job", Ticked)


async def let_ticks_pass(mesh, count):
    """Have a schedule that ticks on leap days miss so many, as if no replica had been running."""

    async def is_kept():
        return (await row(mesh).read()).through

    await until(is_kept)
    through = datetime.now(UTC) - timedelta(days=1461 * count)
    await row(mesh).change(lambda old: old.but(through=through))
    await mesh.publish(type(f"Nudge{count}", (Ask,), {}, name=f"test.nudge{count}")())  # The registry changes.


async def skipped(stack):
    return [TickSkipped.model_validate_json(fact.data) for fact in await stack.facts(label="handfast.tick_skipped")]


def are_consecutive(ticks):
    return ticks == [ticks[0] + timedelta(seconds=number) for number in range(len(ticks))]


async def fail():
    raise Broken


async def test_each_team_gets_only_its_own_ticks_and_subscribers_get_the_outputs(stack, mesh):
    @agent(owner="c")
    async def reader(answer: Answer, ctx: Context) -> Left:
        return Left(text=f"{(await ctx.get(Tick)).tick:%d %H:%M %z}")

    ours, theirs = [], []
    await stack.serve(job(ours, timezone="Europe/Paris"), reader)
    await stack.serve(job(theirs, name="other", owner="b"))
    run = await mesh.tick("job", at=datetime.fromisoformat("2030-07-01T00:30"))
    assert (await run.result(Left, timeout=20)).text == "01 00:30 +0200"
    assert [(step.agent, step.status) for step in (await settled(run)).steps] == [
        ("job", "completed"),
        ("reader", "completed"),
    ]
    assert (len(ours), theirs) == (1, [])
    assert [one.agent for one in (await mesh.versions("test.answer"))[0].writers] == ["job", "other"]
    with pytest.raises(UsageError, match="handfast tick"):
        await mesh.publish(Tick(tick=ours[0]))
    with pytest.raises(UsageError, match="reader has no schedule"):
        await mesh.tick("reader")
    for at in (datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)):
        with pytest.raises(UsageError, match="year must be from 1970 to 9998"):
            await mesh.tick("job", at=at)


@pytest.mark.soak
async def test_three_replicas_run_each_tick_once(stack, mesh):
    ran = []
    for _ in range(3):
        await stack.serve(job(ran, EACH_SECOND, overlap="allow"))
    await until(lambda: len(ran) >= 4)
    assert are_consecutive(sorted(ran))
    assert (await settled(mesh.run(f"job@{ran[0]:%Y-%m-%dT%H:%M:%SZ}"))).status == "completed"


@pytest.mark.parametrize(("missed", "count"), [("all", 3), ("latest", 1)])
async def test_missed_ticks_run_one_after_another_and_do_not_skip_each_other(stack, mesh, missed, count):
    ran, at_work = [], []

    async def act():
        at_work.append([step.status for run in await mesh.runs() for step in (await mesh.run(run.run_id).show()).steps])

    await stack.serve(job(ran, act=act, missed=missed))
    await let_ticks_pass(mesh, 3)
    await until(lambda: len(at_work) == count)
    assert ran == sorted(set(ran))
    assert [statuses.count("waiting") for statuses in at_work] == [1] * count
    assert await skipped(stack) == []


@pytest.mark.soak
@pytest.mark.parametrize("rung", [Retry(delay=600), Escalate("people")], ids=["retry", "person"])
async def test_a_tick_is_skipped_visibly_while_the_last_one_waits(stack, mesh, rung):
    told = []

    @agent(owner="ops")
    async def notify(skip: TickSkipped) -> None:
        told.append(skip)

    await stack.serve(notify, job(ran := [], EACH_SECOND, fail, errors={Broken: rung}))
    await until(lambda: len(told) >= 2)
    [first], [view] = ran, await mesh.schedules()
    assert {(skip.agent, skip.behind) for skip in told} == {("job", f"job@{first:%Y-%m-%dT%H:%M:%SZ}")}
    assert view.running == [told[0].behind]
    assert (await mesh.run(f"job@{told[0].tick:%Y-%m-%dT%H:%M:%SZ}").show()).type == "handfast.tick_skipped"
    await mesh.cancel(told[0].behind)
    await until(lambda: len(ran) == 2)


async def test_a_tick_that_was_redriven_long_after_it_failed_counts_as_unfinished(stack, mesh):
    acts = [fail, lambda: asyncio.sleep(0), asyncio.Event().wait, lambda: asyncio.sleep(0)]
    await stack.serve(job(ran := [], act=lambda: acts.pop(0)(), errors=[Broken], overlap="queue"))
    await settled(failed := await mesh.tick("job"))
    await let_ticks_pass(mesh, 1)
    await until(lambda: stack.facts(label="test.answer"))
    await mesh.redrive(failed.id)
    await until(lambda: len(ran) == 3)
    with pytest.raises(Refusal, match=f"has not finished run {failed.id}"):
        await mesh.tick("job")
    await (await mesh.tick("job", force=True)).result(Answer, timeout=20)


async def test_of_two_operators_one_starts_the_job_and_the_other_may_once_it_has_ended(stack, mesh):
    go = asyncio.Event()
    await stack.serve(job([], act=go.wait))
    tries = await asyncio.gather(mesh.tick("job"), mesh.tick("job"), return_exceptions=True)
    [run] = [one for one in tries if not isinstance(one, Refusal)]
    go.set()
    await run.result(Answer, timeout=20)
    await (await mesh.tick("job")).result(Answer, timeout=20)


async def queued(mesh, count):
    async def reached():
        return next((view for view in await mesh.schedules() if len(view.queued) == count and view.running), None)

    return await until(reached)


async def test_a_flows_queue_goes_on_in_order_through_a_restart_and_a_rename(stack, mesh):
    async with stack.service(flow(overlap="queue", missed="all")):
        await let_ticks_pass(mesh, 3)
        await queued(mesh, 2)
    renamed = flow("0 1 29 2 *", overlap="queue")
    renamed.source.data |= {"id": "task", "formerly": "job"}
    await stack.serve(renamed)
    answers = []
    for _ in range(3):
        [case] = await until(mesh.inbox)
        await mesh.decide(case.id, result={"approved": True})
        answers.append((await mesh.run(case.run_id).result(Answer, timeout=20)).text)
    assert answers == sorted(set(answers))
    assert [view.agent for view in await mesh.schedules()] == ["task"]


@pytest.mark.soak
@pytest.mark.parametrize(("schedule", "overlaps"), [({}, True), ({"overlap": "skip"}, False)])
async def test_a_flows_ticks_overlap_unless_its_file_says_otherwise(stack, mesh, schedule, overlaps):
    await stack.serve(flow(EACH_SECOND, **schedule))

    async def three_runs():
        return len(runs := await mesh.runs()) >= 3 and runs

    types = Counter(run.type for run in await until(three_runs))
    assert types["job.due"] == (types.total() if overlaps else 1)


def test_a_flows_stored_schedule_is_what_its_file_says():
    assert parse(flow("0 9 * * mon").source).data()["schedule"] == {"cron": "0 9 * * mon", "timezone": "UTC"}
    with pytest.raises(FlowInvalid, match="schedule: cron has '25' for the hour"):
        parse(flow("0 25 * * *").source)


def test_a_step_that_is_too_long_is_refused_in_a_file_and_still_opens_from_the_registry():
    with pytest.raises(FlowInvalid, match="the step /90 for the minute"):
        parse(flow("*/90 * * * *").source)
    assert Document.model_validate(flow("*/90 * * * *").source.data).schedule.cron == "*/90 * * * *"


@pytest.mark.parametrize("ending", ["removed", "retired"])
async def test_the_queued_ticks_of_a_schedule_that_ends_are_recorded_as_skipped(stack, mesh, ending):
    @agent(owner="a", name="job", subscribe=False)
    async def only_called(tick: Tick) -> Answer:
        return Answer()

    await stack.serve(job(ran := [], act=asyncio.Event().wait, overlap="queue", missed="all"))
    await let_ticks_pass(mesh, 3)
    view = await queued(mesh, 2)
    await (mesh.retire("job") if ending == "retired" else stack.serve(only_called))

    async def are_recorded():
        return not (await row(mesh).read()).skipping and len(skips := await skipped(stack)) == 2 and skips

    skips = await until(are_recorded)
    assert [(skip.tick, ending in skip.reason) for skip in skips] == [(tick, True) for tick in view.queued]
    assert (await mesh.schedules(), len(ran)) == ([], 1)


async def test_a_running_replica_takes_up_a_schedule_that_a_deploy_adds(stack, mesh):
    @agent(owner="a", name="job", subscribe=False)
    async def only_called(tick: Tick) -> Answer:
        return Answer()

    await stack.serve(only_called)
    await stack.register(job([], EACH_SECOND))
    assert await until(lambda: stack.facts(label="test.answer"))


async def test_a_renamed_agent_keeps_its_unfinished_tick(stack, mesh):
    async with stack.service(job([], act=fail, errors={Broken: Escalate("people")})):
        run = await mesh.tick("job")
        [case] = await until(mesh.inbox)
    with pytest.raises(ContractRefused, match="task seems to replace job, and both would run at each tick"):
        await stack.register(job([], name="task"))
    await stack.register(job([], "0 5 29 2 *", name="another"))
    await stack.serve(job([], name="task", formerly="job", errors={Broken: Escalate("people")}))
    with pytest.raises(Refusal, match="task has not finished"):
        await mesh.tick("task")
    await mesh.decide(case.id, retry=True)
    await run.result(Answer, timeout=20)


async def test_an_agent_cannot_give_up_its_ticks_while_it_owes_one(stack, mesh):
    @agent(owner="a", name="job")
    async def other(ask: Ask) -> Answer:
        return Answer()

    await stack.register(job([]))
    assert (await (await mesh.tick("job")).show()).waiting_on == ["job"]
    with pytest.raises(ContractRefused, match=r"still owes steps for handfast\.tick"):
        await stack.register(other)
    assert await mesh.retire("job", abandon=True) == (0, 1)


@pytest.mark.parametrize("stored_the_event", [False, True])
async def test_a_tick_that_a_dead_replica_decided_on_is_started(stack, mesh, monkeypatch, stored_the_event):
    await stack.register(made := job(ran := [], missed="none"))
    due = Due(run_id="job@then", tick=datetime(2020, 2, 29, tzinfo=UTC))
    await row(mesh).change(lambda old: old.but(starting=(due,)))
    if stored_the_event:
        append, catalog = mesh.bus.log.append, await mesh.registry.refresh()
        with monkeypatch.context() as patch, pytest.raises(Broken):  # noqa: PT012
            patch.setattr(mesh.bus.log, "append", lambda fact: append(fact) if fact.address.is_root else fail())
            await Ticker(mesh.bus, mesh.registry, catalog.agent("job"))._start(due)
        assert (await mesh.run(due.run_id).show()).status == "waiting"
    await stack.serve(made)
    await until(lambda: stack.facts(label="test.answer"))
    assert ran == [due.tick]


async def test_a_ticks_step_is_undone_when_its_run_is_cancelled(stack, mesh):
    undone = []

    async def take_back(tick: Tick, answer: Answer) -> None:
        undone.append(tick.tick)

    @agent(owner="c")
    async def reader(answer: Answer) -> None: ...

    await stack.register(reader)
    await stack.serve(job(ran := [], undo=take_back))
    await (run := await mesh.tick("job")).result(Answer, timeout=20)
    await mesh.cancel(run.id)
    assert await until(lambda: undone) == ran


@pytest.mark.parametrize("undo_of", ["a node", "the called agent"])
async def test_a_cancelled_tick_is_unfinished_until_what_was_done_for_it_is_undone(stack, mesh, undo_of):
    gate, began = asyncio.Event(), asyncio.Event()

    @agent(owner="b", subscribe=False)
    async def take_back(ask: Ask) -> None:
        began.set()
        await gate.wait()

    @agent(owner="b", subscribe=False, undo=None if undo_of == "a node" else take_back.handler)
    async def work(ask: Ask) -> None: ...

    made = Flow("job", owner="a", input="job.due", output=Answer, schedule=flow(overlap="skip").source.data["schedule"])
    undo = {"undo": {"type": "agent", "params": {"agent": "take_back", "input": {}}}} if undo_of == "a node" else {}
    made.chain(made.agent("work", "work", {}, **undo), made.approval("ask", "people"), made.output("end", {}))
    await stack.serve(take_back, work, made)
    run = await mesh.tick("job")
    await until(mesh.inbox)
    await mesh.cancel(run.id)
    await until(began.is_set)
    stopped_by = mesh.bus.log.now() + TIME_TO_STOP
    await until(lambda: mesh.bus.log.now() > stopped_by)
    with pytest.raises(Refusal, match=f"has not finished run {run.id}"):
        await mesh.tick("job")
    gate.set()

    async def is_finished():
        return not (await mesh.schedules())[0].running

    await until(is_finished)


@pytest.mark.parametrize(("overlap", "most_unread"), [("skip", 10_000), ("queue", 0)])
async def test_the_undo_of_an_old_tick_holds_back_new_ones(stack, mesh, monkeypatch, overlap, most_unread):
    monkeypatch.setattr(schedule_module, "_MOST_UNREAD", most_unread)
    gate, seen = asyncio.Event(), []

    async def take_back(tick: Tick, answer: Answer) -> None:
        seen.append("the undo began")
        await gate.wait()
        seen.append("the undo ended")

    @agent(owner="c")
    async def reader(answer: Answer) -> None: ...

    await stack.register(reader)
    await stack.serve(job(seen, EACH_SECOND, overlap=overlap, undo=take_back))
    await until(lambda: len(seen) >= 3)
    await mesh.cancel(old := f"job@{utc_text(seen[0])}")
    cancelled_at = datetime.now(UTC)
    await until(lambda: "the undo began" in seen)

    async def has_decided_later_ticks():
        return (await row(mesh).read()).through > cancelled_at + timedelta(seconds=2)

    await until(has_decided_later_ticks)
    assert not [tick for tick in seen if isinstance(tick, datetime) and tick > cancelled_at]
    assert (await mesh.schedules())[0].running == [old]
    with pytest.raises(Refusal, match=f"has not finished run {old}"):
        await mesh.tick("job")
    gate.set()
    await until(lambda: "the undo ended" in seen[:-1])


async def test_a_schedule_reads_a_growing_log_before_its_tick_is_due(stack, mesh, monkeypatch):
    monkeypatch.setattr(schedule_module, "_MOST_UNREAD", 3)
    await stack.serve(job([]))

    async def has_read(facts):
        state = await row(mesh).read()
        return state.redrives_through >= facts

    await mesh.publish(Ask())
    await until(lambda: has_read(1))
    for _ in range(10):
        await mesh.publish(Ask())
    await until(lambda: has_read(8))


async def test_a_scheduled_agent_has_fallbacks_and_can_be_called(stack, mesh):
    @agent(owner="b", subscribe=False)
    async def spare(tick: Tick) -> Answer:
        return Answer(text="spare")

    await stack.serve(spare, job([], act=fail, errors={Broken: Fallback("spare")}))
    assert (await (await mesh.tick("job")).result(Answer, timeout=20)).text == "spare"
    assert (await (await mesh.call("job", Tick(tick=datetime.now(UTC)))).answer(20)).data == {"text": "spare"}


async def test_an_agent_with_no_schedule_costs_no_request_and_no_timer(stack, mesh, monkeypatch):
    @agent(owner="a")
    async def plain(ask: Ask) -> None: ...

    await stack.register(plain)
    await mesh.registry.refresh()
    loop, made = asyncio.get_running_loop(), []
    with monkeypatch.context() as patch:
        for owner, name in ((Connection, "api"), (Connection, "jetstream"), (loop, "call_later")):
            patch.setattr(owner, name, lambda *given, **_: made.append(given))
        task = asyncio.create_task(keep_ticking(mesh.bus, mesh.registry, "plain"))
        await asyncio.sleep(0)
    assert (made, task.done()) == ([], False)
    task.cancel()


def test_mistakes_in_a_declaration():
    daily = Schedule("@daily", timezone="UTC")

    def of_a_tick(tick: Tick) -> None: ...
    def of_an_ask(ask: Ask) -> None: ...
    def of_both(tick: Tick, left: Left) -> None: ...

    for declare, handler, message in (
        (lambda: agent(owner="a"), of_a_tick, "every team's schedules. Add schedule="),
        (lambda: agent(owner="a", schedule=daily), of_an_ask, "its input is a Tick and not"),
        (lambda: agent(owner="a", schedule="@daily"), of_a_tick, "is not a Schedule"),
        (lambda: agent(owner="a", schedule=daily, subscribe=True), of_a_tick, "Drop subscribe="),
        (lambda: agent(owner="a", schedule=daily, ordered_by="tick"), of_a_tick, 'overlap="queue"'),
        (lambda: join(owner="a", deadline=1, schedule=daily), of_both, "takes no schedule"),
        (lambda: join(owner="a", deadline=1), of_both, "that the scheduled agent returns be its trigger"),
    ):
        with pytest.raises(DeclarationError, match=message):
            declare()(handler)


async def test_the_gate_keeps_a_flow_from_every_teams_ticks_and_guards_a_jobs_readers(stack):
    @agent(owner="c")
    async def reader(answer: Answer) -> None: ...

    @agent(owner="a", name="job", schedule=Schedule(LEAP_DAYS, timezone="UTC"))
    async def changed(tick: Tick) -> Right:
        return Right()

    await stack.register(job([]), reader)
    with pytest.raises(ContractRefused, match=r"job no longer produces test\.answer"):
        await stack.register(changed)
    greedy = Flow("greedy", owner="b", input=Tick, output=Left)
    greedy.output("end", {})
    with pytest.raises(ContractRefused, match="each tick of every team's schedules"):
        await stack.register(greedy)


@pytest.mark.soak
async def test_a_queue_keeps_its_order_when_replicas_are_killed(stack, mesh):
    replicas = [await stack.spawn("teams.ticking:job", ack_wait=1) for _ in range(2)]
    await until(lambda: stack.notes())

    async def has_a_queue():
        return len((await mesh.schedules())[0].queued) >= 3

    await until(has_a_queue)
    for replica in replicas:
        replica.kill()
    (stack.folder / "go").touch()
    for _ in range(2):
        await stack.spawn("teams.ticking:job", ack_wait=1)
    await until(lambda: len(stack.notes()) >= 9)
    first, *ticks = [datetime.fromtimestamp(note["tick"], UTC) for note in stack.notes()]
    assert first == ticks[0]
    assert are_consecutive(ticks)


@pytest.mark.soak
async def test_generated_permissions_cover_ticks_and_skips(nats_program, tmp_path):
    made, making = job(ran := [], EACH_SECOND, asyncio.Event().wait), Permissions("handfast")
    blocks = {role: making.of_role(role) for role in ("operator", "admin")}
    blocks["a"] = making.of_team([made.contract], [], "a", [])
    users = [{"user": name, "password": "p", "permissions": block} for name, block in blocks.items()]
    with EmbeddedServer(nats_program, tmp_path / "nats", authorization={"users": users}) as server:

        def user(name):
            return {"url": server.url, "nats_user": name, "nats_password": "p"}

        async with Mesh(**user("admin")), Mesh(**user("operator")) as mesh, Service(made, **user("a"), drain_timeout=0):

            async def has_skipped():
                return "handfast.tick_skipped" in [run.type for run in await mesh.runs()]

            await until(has_skipped)
            await mesh.tick("job", force=True)
            await until(lambda: len(ran) == 2)


@pytest.mark.soak
async def test_the_commands(stack):
    (stack.folder / "app.py").write_text(
        "from handfast import *\nclass Report(Event, name='report'): day: str\n"
        "@agent(owner='a', schedule=Schedule('0 2 29 feb ?', timezone='Europe/Paris'))\n"
        "def job(tick: Tick) -> Report: return Report(day=f'{tick.tick:%d %H %z}')\n"
    )
    [schedule] = (await stack.cli("check", "app.py", "--json")).json["schedules"]
    assert [time[4:] for time in schedule["next"]] == ["-02-29T02:00:00+01:00"] * 3
    assert (await stack.cli("check", "app.py")).out.count("-02-29 02:00") == 3
    assert "::notice::job runs next at" in (await stack.cli("check", "app.py", "--format", "github")).out
    suite = ElementTree.fromstring((await stack.cli("check", "app.py", "--format", "junit")).out)[0]
    assert int(suite.get("tests")) == len(suite)
    assert "runs next at" in suite.find("testcase[@name='schedule']/system-out").text
    await stack.spawn(str(stack.folder / "app.py"))
    done = await stack.cli("tick", "job", "--at", "2030-01-07T02:00", "--wait", "report")
    assert json.loads(done.out) == {"day": "07 02 +0100"}
    assert (await stack.cli("tick", "job", "--json")).json["run_id"].startswith("job@")
    assert (await stack.cli("tick", "job", "--at", "noon")).status == 2
    assert (await stack.cli("schedules", "--json")).json[0]["schedule"] == schedule
    assert "Europe/Paris" in (await stack.cli("schedules")).out


async def test_a_tick_is_unfinished_while_its_handler_runs_on_after_a_timeout(stack, mesh):
    gate = threading.Event()

    @agent(owner="a", schedule=Schedule(LEAP_DAYS, timezone="UTC"), timeout=0.05, errors={"TIMEOUT": []})
    def slow(tick: Tick) -> None:
        gate.wait(30)

    await stack.serve(slow)
    assert (await settled(await mesh.tick("slow"))).codes == ["TIMEOUT"]
    with pytest.raises(Refusal, match="has not finished"):
        await mesh.tick("slow")
    gate.set()

    async def has_finished():
        return not (await mesh.schedules())[0].running

    await until(has_finished)
    assert (await settled(await mesh.tick("slow"))).status == "completed"
