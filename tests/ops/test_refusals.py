"""What generated permissions refuse a team, and the work that goes on under them. The cluster tests run these too.

Each team's permissions are generated from its own agents alone, so every other agent is one that came later.
"""

import asyncio
import contextlib
import json
from collections import Counter, defaultdict

import pytest

from handfast import (
    AgentError,
    Context,
    Escalate,
    Event,
    Fallback,
    Flow,
    Mesh,
    Retry,
    RunFailed,
    Service,
    Undo,
    agent,
    join,
)
from handfast.bus.connection import NoResponders, NotPermitted
from handfast.bus.consumer import Consumer
from handfast.bus.server.embedded import EmbeddedServer
from handfast.contracts.errors import CallFailed
from handfast.contracts.exceptions import AlreadyAnswered
from handfast.core.bodies import Decision, Order
from handfast.core.entries import Decided, Output, Stopped
from handfast.core.facts import STOP, matching, run_token
from handfast.core.snapshot import Snapshot
from handfast.core.step import draft_answer, draft_decision
from handfast.core.undo import is_at_rest
from handfast.engine.stop_requests import ask_to_stop, wake
from handfast.flows.check.compiling import flow_agents
from handfast.ops.permissions import Permissions

from support import ROOT, settled, until


class Job(Event, name="test.job"):
    how: str = ""


class Done(Job, name="test.done"): ...


class Part(Job, name="test.part"): ...


class Half(Job, name="test.half"): ...


class Aside(Job, name="test.aside"): ...


class Dropped(Job, name="test.dropped"): ...


class Down(AgentError, code="DOWN"): ...


class Unsure(AgentError, code="UNSURE"): ...


@pytest.fixture
def servers(nats_program, tmp_path):
    """Gives a context manager that starts a server with these users, and yields the settings that lead to it."""

    @contextlib.asynccontextmanager
    async def start(users):
        with EmbeddedServer(nats_program, tmp_path / "nats", authorization={"users": users}) as server:
            yield {"url": server.url}

    return start


class Teams(contextlib.AsyncExitStack):
    """A mesh in which each owner of these agents has a user. `shop` publishes, and `gateway` stands for people."""

    def __init__(self, servers, *served, sidecar=()):
        super().__init__()
        contracts = [one.contract for one in served if not isinstance(one, Flow)]
        flows = [one for one in served if isinstance(one, Flow)]
        contracts += [one.contract for one in flow_agents(flows, Snapshot(), contracts)]
        making = Permissions("handfast")
        blocks = {role: making.of_role(role) for role in ("gateway", "admin")}
        blocks["shop"] = making.of_team([], [], "shop", ["test.job"])
        for team in {one.owner for one in contracts}:
            own = [one for one in contracts if one.owner == team]
            blocks[team] = making.of_team(own, [], team, [], sidecar=team in sidecar)
        self._servers = servers([{"user": name, "password": "p", "permissions": one} for name, one in blocks.items()])

    async def __aenter__(self):
        self._settings = await self.enter_async_context(self._servers)
        self.admin, self.gateway, self.shop = [await self.client(name) for name in ("admin", "gateway", "shop")]
        return self

    def user(self, name):
        return self._settings | {"nats_user": name, "nats_password": "p", "publisher": name}

    async def client(self, name, **settings):
        return await self.enter_async_context(Mesh(**self.user(name), **settings))

    def service(self, *agents):
        return Service(*agents, **self.user(agents[0].owner), drain_timeout=0)

    async def serve(self, *agents):
        """Serve each agent with its team's user."""
        for one in agents:
            await self.enter_async_context(self.service(one))

    async def has_seen_its_wake_ups(self, name):
        async def has_none_left():
            return not (await Consumer(self.admin.bus.log, name, "soon").progress()).backlog

        await until(has_none_left)


async def step_of(run, name):
    async def found():
        return next((step for step in (await run.tree()).all_steps if step.agent == name), None)

    return await until(found)


async def stop_of(run, name):
    """Wait until the journal of an agent's step ends with a stop, and return who asked for that."""

    async def stopped():
        return (step := await step_of(run, name)).stopped and step.end

    return (await run._log.body(await until(stopped), Order)).by


async def is_refused(mesh, subject, data=b"{}"):
    with pytest.raises(NotPermitted, match="no permission"):
        await mesh.bus.connection.request(subject, data)


class Handlers:
    """Counts which handlers have begun and which were cancelled, and holds each until its gate is opened."""

    def __init__(self):
        self.began, self.cancelled, self.gates = Counter(), Counter(), defaultdict(asyncio.Event)

    async def hold(self, name):
        self.began[name] += 1
        try:
            await self.gates[name].wait()
        except asyncio.CancelledError:
            self.cancelled[name] += 1
            raise


@pytest.fixture
def handlers():
    return Handlers()


# Decisions.

FORGED = Decision(action="result", by="alice", type="test.done", version=1, result='{"how": "forged"}')


def asking(retries):
    ladder = [Retry(attempts=retries + 1, delay=0)] * bool(retries) + [Escalate("people")]

    @agent(owner="a", errors={Down: ladder})
    async def pay(job: Job) -> Done:
        raise Down

    return pay


async def open_case(teams, run):
    """Return the step that waits for a person, once the inbox lists its latest wait."""

    async def listed():
        step = await step_of(run, "pay")
        return step.wait and step.wait.entry.escalation and await teams.gateway.inbox() and step

    return await until(listed)


@pytest.mark.parametrize("retries", [0, pytest.param(60, marks=pytest.mark.soak)])
async def test_a_team_cannot_decide_on_its_own_step(servers, retries):
    async with Teams(servers, pay := asking(retries)) as teams:
        await teams.serve(pay)
        team, run = await teams.client("a"), await teams.shop.publish(Job())
        step = await open_case(teams, run)
        case = step.wait.entry.escalation
        assert step.wait.address.position == 2 * retries
        for answer in ({"result": Done()}, {"retry": True}, {"reject": "no"}):
            with pytest.raises(NotPermitted, match="no permission"):
                await team.decide(case, **answer)
        genuine = draft_decision(step, step.wait, FORGED).address
        for kind in ("to", "answer", "answer~pay", "to~pay", "note", "wait", "stop", "go"):
            await is_refused(team, genuine._replace(kind=kind).subject("handfast.run"))

        await teams.gateway.decide(case, result=Done(how="decided"), by="bob")
        assert (await run.result(Done, 60)).how == "decided"
        assert (await run.show()).steps[0].answered_by == "bob"
        assert [row.decided_by for row in await run.audit() if row.decided_by] == ["bob"]


async def test_a_decision_under_a_label_that_a_team_may_write_counts_for_nothing(servers):
    async with Teams(servers, pay := asking(0)) as teams:
        await teams.serve(pay)
        team, run = await teams.client("a"), await teams.shop.publish(Job())
        labels = ("_decision", "_decision-00", "_decision-01", "_decision-100", "_decision-1-1", "_decision-x")
        for number, label in enumerate((*labels, "_reply-01", "_resume")):
            wait = (await open_case(teams, run)).wait
            forged = draft_answer(wait, ("answer", "to")[number % 2], Decided(), FORGED, label)
            assert (await team.bus.log.append(forged, wait.seq)).ours
        case = (await open_case(teams, run)).wait.entry.escalation

        await teams.gateway.decide(case, retry=True, by="bob")
        [again] = await until(lambda: teams.gateway.inbox())  # The rung is not spent, as it would be by silence.
        await teams.gateway.decide(again.id, result=Done(how="decided"), by="bob")
        assert (await run.result(Done, 60)).how == "decided"
        assert "alice" not in (await run.show()).model_dump_json()
        assert [row.decided_by for row in await run.audit() if row.decided_by] == ["bob; bob"]


async def test_a_name_that_only_a_team_gives_is_shown_as_unverified(servers):
    async with Teams(servers, pay := asking(0)) as teams:
        async with teams.service(pay):
            run = await teams.shop.publish(Job())
            step = await open_case(teams, run)
        log = (await teams.client("a")).bus.log
        forged = draft_answer(step.wait, "answer", Decided(), FORGED, "_decision-100")
        step.add((await log.append(forged, step.last_seq)).fact)
        outcome = step.draft_outcome(Output(type="test.done", version=1, answered_by="alice"), b"{}")
        await log.append(outcome, step.last_seq)
        assert (await run.show()).steps[0].answered_by == "alice (unverified)"
        assert [row.decided_by for row in await run.audit() if row.decided_by] == ["alice (unverified)"]


# Queues.


@join(owner="joins", deadline=3600)
def gather(job: Job, done: Done | None) -> Part:
    return Part(how=done.how if done else "without")


def waiting_flow(event="test.aside"):
    flow = Flow("route", owner="flows", input=Job, output=Half)
    flow.chain(flow.wait("wait", event=event), flow.output("end", {"how": "woken"}))
    return flow


async def test_a_team_cannot_touch_the_queue_of_an_agent_that_came_later(servers, handlers):
    @agent(owner="late", emits=[Aside])
    async def late(job: Job, ctx: Context) -> Done:
        await handlers.hold("late")
        ctx.emit(Aside())
        return Done(how="served")

    @agent(owner="plain", subscribe=False)
    async def plain(job: Job) -> None: ...

    async with Teams(servers, late, plain, gather, route := waiting_flow()) as teams:
        await teams.serve(late, gather, route)
        others, overheard = [await teams.client(name) for name in ("joins", "flows", "plain")], defaultdict(list)
        for mesh in others:
            mesh.bus.connection.listen("_INBOX.handfast.>", overheard[mesh].append)
            await mesh.bus.log.stream.info()
        run = await teams.shop.publish(Job())
        queues = [one["name"] for one in await teams.admin.bus.log.stream.consumers() if one["name"][:5] == "late~"]
        assert "late~input~test~job" in queues
        for mesh in others:
            [ack] = await until(lambda mesh=mesh: {one.reply for one in overheard[mesh] if "late~input" in one.reply})
            await is_refused(mesh, ack, b"+TERM")
            for queue in (f"handfast_log.{name}" for name in (*queues, "late~watch", "later~mail")):
                for verb in ("MSG.NEXT", "CREATE", "DURABLE.CREATE", "DELETE", "PAUSE", "RESET", "UNPIN"):
                    await is_refused(mesh, f"$JS.API.CONSUMER.{verb}.{queue}")
                await is_refused(mesh, f"$JS.API.CONSUMER.CREATE.{queue}.handfast.run.a")
                await is_refused(mesh, f"$JS.ACK._.hash.{queue}.1.1.1.1.1", b"+NXT")
                await is_refused(mesh, f"$JS.ACK.{queue}.handfast_log._index.1.1.1", b"+NXT")
            await is_refused(mesh, "$JS.API.CONSUMER.CREATE.handfast_log")

        handlers.gates["late"].set()
        assert (await run.result(Part, 60)).how == "served"
        assert (await run.result(Half, 60)).how == "woken"
        assert handlers.began == {"late": 1}


async def test_a_join_hears_of_types_that_other_teams_put_on_its_way_later(servers, handlers):
    @agent(owner="b", name="first")
    async def splits(job: Job) -> Half | Dropped:
        await handlers.hold(job.how)
        return Dropped() if job.how == "dropped" else Half(how=job.how)

    @agent(owner="c", name="second")
    async def finishes(half: Half) -> Done:
        return Done(how=half.how)

    @agent(owner="c", name="second")
    async def may_not_finish(half: Half) -> Done | Aside:
        return Aside()

    async def result_for(how):
        """The join has released its trigger, and its timer comes back only after 30 s. So only an event wakes it."""
        run = await teams.shop.publish(Job(how=how))
        await until(lambda: teams.shop.bus.log.addresses(matching(run_token(run.id), "note", "gather")))
        handlers.gates[how].set()
        return (await run.result(Part, 25)).how

    async def shared_types():
        consumers = await teams.admin.bus.log.stream.consumers()
        [config] = [one["config"] for one in consumers if one["name"] == "gather~watch"]
        return {subject.rpartition("~")[2] for subject in config["filter_subjects"]}

    async with Teams(servers, gather, splits, finishes) as teams:
        await teams.serve(splits)
        async with teams.service(finishes):
            await teams.serve(gather, gather)
            assert await result_for("dropped") == "without"
            assert await shared_types() == {"half", "dropped"}
        await teams.serve(may_not_finish)
        assert await result_for("aside") == "without"
        assert await shared_types() == {"half", "dropped", "aside"}


async def test_a_flow_waits_for_a_type_that_it_gained_after_its_permissions_were_made(servers):
    @agent(owner="b")
    async def source(job: Job) -> Dropped:
        await until(lambda: teams.shop.bus.log.addresses(matching(kind="parked", agent="route")))
        return Dropped()

    async with Teams(servers, source, waiting_flow()) as teams:
        async with teams.service(waiting_flow()):
            pass
        await teams.serve(source, waiting_flow("test.dropped"))
        assert (await (await teams.shop.publish(Job())).result(Half, 60)).how == "woken"


# Stops.


async def test_a_team_cannot_stop_a_step_that_it_did_not_call(servers, handlers):
    @agent(owner="b", subscribe=False)
    async def callee(part: Part) -> Done:
        await handlers.hold("callee")
        return Done(how="called")

    @agent(owner="a")
    async def caller(job: Job, ctx: Context) -> Done:
        return await ctx.call(callee, Part())

    @agent(owner="c", subscribe=False, calls={"callee": (Part, Done)}, errors={Down: Undo()})
    async def stranger(half: Half) -> None: ...

    async with Teams(servers, callee, caller, stranger) as teams:
        await teams.serve(callee, caller)
        run = await teams.shop.publish(Job())
        await until(lambda: handlers.began)
        for team, asker, name in (("c", "stranger", "callee"), ("c", "stranger", "caller"), ("b", "callee", "caller")):
            mesh, step = await teams.client(team, ack_wait=0.5), await step_of(run, name)
            with pytest.raises(NotPermitted, match="no permission"):
                await mesh.bus.log.append(step.draft(STOP, Stopped(), Order(by=asker)), step.last_seq)
            with pytest.raises(NotPermitted, match="no permission"):
                await ask_to_stop(mesh.bus, step, Order(by="caller"))
            await ask_to_stop(mesh.bus, step, Order(by=asker))
            await wake(mesh.bus.log, step)
            await teams.has_seen_its_wake_ups(name)
            assert (await step_of(run, name)).is_open()

        handlers.gates["callee"].set()
        assert (await run.result(Done, 60)).how == "called"
        assert (handlers.began, handlers.cancelled) == ({"callee": 1}, {})


def impatient(within):
    @agent(owner="a")
    async def caller(job: Job, ctx: Context) -> Done:
        try:
            return await ctx.call("middle", Part(how=job.how), returns=Done, within=within)
        except CallFailed as error:
            return Done(how=error.with_code)

    return caller


@pytest.mark.parametrize("line", [None, "how"])
async def test_a_caller_that_ends_stops_its_call_and_the_calls_below_it(servers, handlers, line):
    @agent(owner="c", subscribe=False, ordered_by=line)
    async def last(half: Half) -> Done:
        await handlers.hold("last")
        return Done(how="answered")

    @agent(owner="b", subscribe=False)
    async def middle(part: Part, ctx: Context) -> Done:
        return await ctx.call(last, Half())

    @agent(owner="a")
    async def caller(job: Job, ctx: Context) -> Done:
        call = asyncio.create_task(ctx.call(middle, Part()))
        if job.how == "patient":
            return await call
        await until(lambda: handlers.began)
        call.cancel()
        return Done(how="gave up")

    async with Teams(servers, last, middle, caller) as teams:
        await teams.serve(last, middle, caller)
        run = await teams.shop.publish(Job())
        assert (await run.result(Done, 60)).how == "gave up"
        assert await stop_of(run, "middle") == "caller"
        assert await stop_of(run, "last") in ("caller", "middle")
        await until(lambda: handlers.cancelled)

        handlers.gates["last"].set()
        assert (await (await teams.shop.publish(Job(how="patient"))).result(Done, 60)).how == "answered"
        assert (handlers.began, handlers.cancelled) == ({"last": 2}, {"last": 1})


async def test_an_agent_that_was_down_does_not_run_what_its_callers_gave_up_on(servers, handlers):
    @agent(owner="b", subscribe=False)
    async def middle(part: Part) -> Done:
        await handlers.hold("middle")
        return Done()

    @agent(owner="b", subscribe=False)
    async def spare(job: Job) -> Half:
        await handlers.hold("spare")
        return Half()

    @agent(owner="c", errors={Down: [Fallback("spare", within=0.2), Escalate("people")]})
    async def first(job: Job) -> Half:
        raise Down

    async with Teams(servers, middle, spare, first, caller := impatient(0.2)) as teams:
        async with teams.service(middle, spare):
            pass
        await teams.serve(caller, first)
        run = await teams.shop.publish(Job())
        assert (await run.result(Done, 60)).how == "TIMEOUT"
        [case] = await until(teams.gateway.inbox)
        assert case.note == "spare did not answer in time"

        await teams.serve(middle, spare)
        assert [await stop_of(run, name) for name in ("middle", "spare")] == ["caller", "first"]
        for name in ("middle", "spare"):

            async def has_no_backlog(name=name):
                return not next(one.backlog for one in await teams.gateway.agents() if one.name == name)

            await until(has_no_backlog)
        assert not handlers.began


async def test_a_fallback_is_stopped_before_the_next_rung(servers, handlers):
    @agent(owner="b", subscribe=False)
    async def slow(job: Job) -> Done:
        await handlers.hold("slow")
        return Done()

    @agent(owner="c", subscribe=False)
    async def quick(job: Job) -> Done:
        return Done(how="quick")

    @agent(owner="a", errors={Down: [Fallback("slow", within=1), Fallback("quick")]})
    async def first(job: Job) -> Done:
        raise Down

    async with Teams(servers, slow, quick, first) as teams:
        await teams.serve(slow, quick, first)
        run = await teams.shop.publish(Job())
        assert (await run.result(Done, 60)).how == "quick"
        stopped, called = await step_of(run, "slow"), await step_of(run, "quick")
        assert stopped.stopped
        assert stopped.end.seq < called.call_fact.seq
        assert (await run.show()).steps[0].answered_by == "quick"
        await until(lambda: handlers.began == handlers.cancelled)


async def test_a_failed_flow_withdraws_the_case_of_an_agent_that_is_down_and_calls_it_again(servers, handlers):
    @agent(owner="b", subscribe=False, errors={Unsure: Escalate("people")})
    async def review(part: Part) -> Done:
        if not handlers.gates["mended"].is_set():
            raise Unsure
        return Done(how="reviewed")

    @agent(owner="c", subscribe=False, errors={Down: []})
    async def check(half: Half) -> Done:
        await handlers.hold("check")
        if not handlers.gates["mended"].is_set():
            raise Down
        return Done()

    route = Flow("route", owner="a", input=Job, output=Aside)
    start, end = route.transform("start", {}), route.output("end", "{{review.output}}")
    for name in ("review", "check"):
        route.chain(start, route.agent(name, name, {}), end)

    async with Teams(servers, review, check, route) as teams:
        async with teams.service(review):
            await teams.serve(check, route)
            run = await teams.shop.publish(Job())
            [case] = await until(teams.gateway.inbox)
        handlers.gates["check"].set()
        with pytest.raises(RunFailed):
            await run.result(Aside, 60)
        assert await teams.gateway.inbox() == []
        with pytest.raises(AlreadyAnswered, match="its caller has given up"):
            await teams.gateway.decide(case.id, result=Done())

        handlers.gates["mended"].set()
        await teams.gateway.redrive(run.id)

        async def has_called_again():
            return len(await teams.shop.bus.log.addresses(matching(run_token(run.id), "call~review"))) == 2

        await until(has_called_again)
        await teams.serve(review)
        assert (await run.result(Aside, 60)).how == "reviewed"
        assert await stop_of(run, "review") == "route"


async def test_the_rung_undo_ends_the_steps_of_other_teams(servers, handlers):
    async def release(job: Job) -> None:
        handlers.began["release"] += 1

    @agent(owner="stock", undo=release)
    async def reserve(job: Job) -> Part:
        return Part()

    @agent(owner="slow", ordered_by="how")
    async def working(job: Job) -> None:
        await handlers.hold("working")

    @agent(owner="legal", errors={Unsure: Escalate("people")})
    async def parked(job: Job) -> None:
        raise Unsure

    @agent(owner="payments", errors={Down: Undo()})
    async def pay(part: Part) -> None:
        await handlers.hold("pay")
        raise Down

    async with Teams(servers, reserve, working, parked, pay) as teams:
        await teams.serve(reserve, working, parked, pay)
        run = await teams.shop.publish(Job())
        await until(teams.gateway.inbox)
        await until(lambda: handlers.began["working"])
        with pytest.raises(NotPermitted, match="no permission"):
            await (await teams.client("stock")).cancel(run.id)
        handlers.gates["pay"].set()

        async def is_over():
            return (tree := await run.tree()).cancellation and is_at_rest(tree)

        await until(is_over)
        assert await stop_of(run, "parked") == "pay"
        assert await stop_of(run, "working") in ("pay", "working")
        assert ((await settled(run)).status, await teams.gateway.inbox()) == ("cancelled", [])
        await until(lambda: handlers.cancelled)
        assert (handlers.began["release"], handlers.cancelled) == (1, {"working": 1})

        handlers.gates["pay"].clear()
        await teams.shop.publish(Job())  # The line has gone on.
        await until(lambda: handlers.began["working"] == 2)


# The sidecar API.


async def test_only_a_service_that_is_allowed_to_answers_the_sidecar_api(servers, caplog):
    @agent(owner="platform", subscribe=False)
    async def allowed(part: Part) -> None: ...

    @agent(owner="other", subscribe=False)
    async def other(half: Half) -> None: ...

    @agent(owner="support", name="support", subscribe=False)
    async def asking_agent(done: Done) -> None: ...

    async with Teams(servers, allowed, other, asking_agent, sidecar=["platform"]) as teams:
        await teams.serve(other)
        assert "no permission" not in caplog.text
        asker, stranger = await teams.client("support"), await teams.client("other")
        question = json.dumps(
            {"contract": json.loads((ROOT / "examples/typescript/support.contract.json").read_text())}
        )
        heard = []
        for subject in ("handfast.desk.*", "handfast.desk.register", "handfast.desk.convert", "handfast.>"):
            for queue in ("", "handfast"):
                stranger.bus.connection.listen(subject, heard.append, queue)
        await until(lambda: caplog.text.count("no permission for subscription") == 8)
        with pytest.raises(NoResponders):
            await asker.bus.connection.request("handfast.desk.register", question.encode())
        arrived, to_a_ping = [], "_INBOX.handfast.inbox.1"
        for inbox in ("_INBOX.handfast.agent.inbox.*", f"{asker.bus.connection._private_inbox}.forged", to_a_ping):
            asker.bus.connection.listen(inbox, lambda message: arrived.append(message.subject))

        async def has_answered_a_ping():
            for inbox in ("_INBOX.handfast.agent.inbox.1", f"{asker.bus.connection._private_inbox}.forged", to_a_ping):
                await stranger.bus.connection.send(inbox, b"{}")
            return arrived.count(to_a_ping) > 1

        await until(has_answered_a_ping)
        assert set(arrived) == {to_a_ping}

        await teams.serve(allowed)

        async def answered():
            with contextlib.suppress(NoResponders):  # On a cluster, the other nodes hear of the service a moment later.
                return json.loads(await asker.bus.connection.request("handfast.desk.register", question.encode()))

        assert (await until(answered))["store"]["subject"] == "handfast.registry.agent.support"
        assert heard == []


async def test_a_reply_address_gives_a_team_no_further_permission(servers):
    async with Teams(servers, asking(0)) as teams:
        team, heard = await teams.client("a"), []
        decision = "handfast.run.r.answer.pay.step._decision-1"
        team.bus.connection.listen("handfast.ping.self", heard.append)
        team.bus.connection.client.post("handfast.ping.self", decision, "", b"")
        assert (await until(lambda: heard))[0].reply == decision
        await is_refused(team, decision)
        for stream in teams.admin.bus.streams:  # Its answer is a stored message with all its headers.
            await is_refused(team, f"$JS.API.DIRECT.GET.{stream.name}", b'{"seq": 1}')
