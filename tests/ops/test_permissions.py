"""A team with its generated permissions."""

import asyncio
import contextlib
from collections import defaultdict

import pytest

from handfast import (
    AgentError,
    Blob,
    Breaker,
    Context,
    Escalate,
    Escalated,
    Event,
    Fallback,
    Flow,
    Mesh,
    RateLimit,
    Retry,
    Service,
    Undo,
    agent,
    join,
)
from handfast.bus.connection import NotPermitted
from handfast.bus.server.embedded import EmbeddedServer
from handfast.coordinator.usage import Tally
from handfast.core.encoding import draft
from handfast.core.entries import Cancelled, Output
from handfast.core.facts import STOP
from handfast.core.snapshot import Snapshot
from handfast.core.step import Step
from handfast.core.undo import is_at_rest
from handfast.flows.check.compiling import flow_agents
from handfast.ops import backup
from handfast.ops.doctor import examine
from handfast.ops.permissions import Permissions
from handfast.ops.prune import Pruner
from handfast.registry.store import Deployment

from support import ROOT, settled, step_when, until
from support.attachments import objects_by_run
from support.events import Answer, Ask, Left, Middle, Right
from support.openai_server import says


class Down(AgentError, code="DOWN"): ...


@agent(
    owner="a",
    emits=[Middle],
    breaker=Breaker(99),
    rate_limit=RateLimit(1000),
    errors={Down: [Retry(attempts=2, delay=0), Fallback("spare", within=1), Escalate("people")]},
)
async def first(ask: Ask, ctx: Context) -> Left:
    if ask.text in ("fall back", "escalate"):
        raise Down
    receipt = await ctx.once("pay", lambda: Blob(b"receipt"), returns=Blob)
    assert await receipt.read() == b"receipt"
    ctx.emit(Middle(text="x" * 200_000))
    return Left(text=(await ctx.call("helper", Right(text=await ctx.llm.ask("hi", thread="chat")), returns=Right)).text)


@agent(owner="b", subscribe=False, errors={Down: Escalate("others")})
async def spare(ask: Ask) -> Left:
    if ask.text == "escalate":
        raise Down
    return Left(text="spare")


@agent(owner="b", subscribe=False)
async def helper(right: Right) -> Right:
    return right


@join(owner="c", deadline=60)
def both(ask: Ask, left: Left) -> Answer:
    return Answer(text=left.text)


route = Flow("route", owner="c", input=Answer, output=Right)
route.chain(route.agent("help", "helper", {"text": "{{input.text}}"}), route.output("end", "{{help.output}}"))
scheduled = Flow("route", owner="c", input=Answer, output=Right, schedule={"cron": "0 0 1 1 *", "timezone": "UTC"})
scheduled.output("end", {"text": "a"})
TEAMS = {"a": [first], "b": [spare, helper], "c": [both, route]}


@pytest.fixture
def user(nats_program, tmp_path):
    with server_for(TEAMS, ["test.ask"], nats_program, tmp_path) as user:
        yield user


@contextlib.contextmanager
def server_for(teams, published, nats_program, tmp_path):
    """Gives each user's settings, on a server that has nothing but generated permissions."""
    served = [one for of_a_team in teams.values() for one in of_a_team]
    contracts = [one.contract for one in served if not isinstance(one, Flow)]
    flows = [one for one in served if isinstance(one, Flow)]
    contracts += [one.contract for one in flow_agents(flows, Snapshot(), contracts)]
    making = Permissions("handfast")
    blocks = {role: making.of_role(role) for role in ("gateway", "operator", "admin")}
    for team in (*teams, "shop"):
        own, others = ([one for one in contracts if (one.owner == team) == is_own] for is_own in (True, False))
        blocks[team] = making.of_team(own, others, team, published * (team == "shop"))
    blocks["deaf"] = {"subscribe": {"deny": [">"]}}
    users = [{"user": name, "password": "p", "permissions": block} for name, block in blocks.items()]
    with EmbeddedServer(nats_program, tmp_path / "nats", authorization={"users": users}) as server:
        yield lambda name: {"url": server.url, "nats_user": name, "nats_password": "p", "publisher": name}
        print(violations := [line for line in server.log.read_text().splitlines() if "Violation" in line])
        assert not [line for line in violations if "$JS.ACK" in line or "MSG.NEXT" in line]


@contextlib.asynccontextmanager
async def everybody(user):
    async with contextlib.AsyncExitStack() as stack:
        meshes = {
            name: await stack.enter_async_context(Mesh(**user(name)))
            for name in ("admin", "operator", "gateway", "shop", "a")
        }
        for team in "bac":
            await stack.enter_async_context(Service(*TEAMS[team], **user(team), drain_timeout=0))
        yield meshes


async def test_each_user_can_do_all_of_its_own_work(user, provider, tmp_path, caplog):
    provider.answer = lambda _: says("said")
    async with everybody(user) as meshes:
        shop, gateway, admin = meshes["shop"], meshes["gateway"], meshes["admin"]
        for text, result in (("go", "said"), ("fall back", "spare")):
            assert (await (await shop.publish(Ask(text=text), token_budget=10**6)).result(Right, 30)).text == result
        run = await shop.publish(Ask(text="escalate"))
        [case] = await until(lambda: gateway.inbox(to="people"))
        await gateway.decide(case.id, reject="no")
        assert (await settled(run)).status == "failed"
        assert await gateway.redrive(run.id)
        await gateway.run(run.id).publish_json("test.middle", b"{}", key="later")
        for mesh in (shop, gateway):
            assert await mesh.bus.attachments.get(run.id, await mesh.bus.attachments.put(run.id, b"file")) == b"file"
        await gateway.cancel(run.id)
        assert (await (await gateway.call("helper", Right(text="a"))).answer(30)).data == {"text": "a"}
        assert {one.name for one in await gateway.readers()} == {"first", "shop", "gateway"}
        assert (await gateway.inbox(), {one.replicas for one in await gateway.agents()}) == ([], {1})
        await meshes["operator"].retire("route", abandon=True)
        for name in ("a", "gateway", "operator"):
            assert await Tally(meshes[name].bus, meshes[name].registry).catch_up() == []
        assert [row.requests for row in await shop.usage()] == [1]
        assert await examine(meshes["operator"], [])
        await backup.back_up(admin.bus, tmp_path / "backup")
        assert (await Pruner(admin.bus, admin.registry, 0, failed_too=False).prune(dry_run=False)).runs == 4
        assert await objects_by_run(admin.bus.blobs) == {}
    assert "no permission" not in caplog.text


async def test_a_team_that_takes_an_agent_over_is_given_its_first_name(stack):
    (stack.folder / "app.py").write_text(
        'from handfast import *\nclass Go(Event, name="test.ask"): pass\n'
        '@agent(owner="new", formerly="spare", subscribe=False)\ndef reserve(go: Go) -> None: ...\n'
    )
    from_files = await stack.cli("admin", "permissions", "new", "app.py")
    await stack.register(spare)
    await stack.spawn(str(stack.folder / "app.py"))
    for done in (from_files, await stack.cli("admin", "permissions", "new")):
        assert f"{stack.settings['namespace']}.run.*.*.spare.*.*" in done.json["publish"]["allow"]


async def test_the_command_allows_the_sidecar_api_only_if_asked_and_stops_only_of_agents_that_read_no_request(stack):
    (stack.folder / "app.py").write_text(
        'from handfast import *\nclass Go(Event, name="test.ask"): pass\nclass No(AgentError, code="NO"): pass\n'
        '@agent(owner="a", errors={No: Fallback("between")})\ndef start(go: Go) -> None: ...\n'
        '@agent(owner="b", subscribe=False, errors={No: Fallback("support")})\ndef between(go: Go) -> None: ...\n'
        '@agent(owner="c")\ndef apart(go: Go) -> None: ...\n'
    )
    namespace, files = stack.settings["namespace"], ("app.py", ROOT / "examples/typescript/support.contract.json")
    calling, apart, *refused = await asyncio.gather(
        stack.cli("admin", "permissions", "a", *files),
        stack.cli("admin", "permissions", "c", *files, "--sidecar"),
        stack.cli("admin", "permissions", "--role", "gateway", "--sidecar"),
        stack.cli("admin", "permissions", "shop", *files, "--publishes", "test.ask", "--sidecar"),
    )
    stops = [[one for one in done.json["publish"]["allow"] if ".stop." in one] for done in (calling, apart)]
    assert stops == [[f"{namespace}.run.*.stop.support.*.*"], []]
    assert [f"{namespace}.desk.*" in done.json["subscribe"]["allow"] for done in (calling, apart)] == [False, True]
    assert [done.status for done in refused] == [2, 2]


async def test_a_team_is_refused_anothers_outcome_contract_and_decision(user):
    with pytest.raises(NotPermitted, match="handfast admin streams"):
        await Mesh(**user("a")).__aenter__()
    async with everybody(user) as meshes:
        run = await meshes["shop"].publish(Ask(text="escalate"))
        [case] = await until(lambda: meshes["a"].inbox(to="others"))
        ours, root = meshes["a"], (await run.tree()).root
        for trespass in (
            lambda: ours.bus.log.append(Step("both", root).draft_outcome(Output(type="test.answer", version=1), b"{}")),
            lambda: ours.registry.deploy(
                Deployment([helper.contract.but(description="x")], {helper.name: helper.name})
            ),
            lambda: ours.retire("spare"),
            lambda: ours.decide(case.id, result=Left()),
            lambda: ours.decide(case.id, retry=True),
            lambda: ours.cancel(run.id),
            lambda: ours.publish(Ask()),
            lambda: Service(first, helper, **user("a")).__aenter__(),
            lambda: meshes["gateway"].bus.log.append(
                Step("both", root).draft_outcome(Output(type="test.answer", version=1), b"{}")
            ),
            lambda: Service(scheduled, **user("c")).__aenter__(),
            lambda: Pruner(meshes["operator"].bus, ours.registry, 0, failed_too=False).prune(dry_run=False),
            lambda: meshes["operator"].bus.log.stream.purge(seq=2),
            lambda: Mesh(**user("deaf")).__aenter__(),
        ):
            with pytest.raises(NotPermitted, match="no permission"):
                await trespass()


class Entry(Event, name="test.entry"):
    account: str
    number: int = 0


class Job(Entry, name="test.job"): ...


class Order(Event, name="test.order"):
    how: str


class Reserved(Order, name="test.reserved"): ...


class Booked(Order, name="test.booked"): ...


class Trip(Order, name="test.trip"): ...


class Refused(AgentError, code="REFUSED"): ...


class Company:
    """Teams that use order, fairness, undos and reminders. Only `payments` and `trips` have the rung `Undo`."""

    def __init__(self):
        self.posted, self.served, self.undone, self.told = defaultdict(list), [], [], []
        self.broken, self.gate = set(), asyncio.Event()

        @agent(owner="ledger", ordered_by="account", errors={Down: Retry(delay=0.01), Refused: []})
        async def post(entry: Entry, ctx: Context) -> None:
            if (entry.account, entry.number) in self.broken:
                raise Refused
            if entry.number % 2 and ctx.attempt == 1:
                raise Down
            self.posted[entry.account].append(entry.number)

        @agent(owner="ledger", fair_by="account", concurrency=1)
        async def serve(job: Job) -> None:
            await self.gate.wait()
            self.served.append(job.account)

        async def release(order: Order, ctx: Context) -> None:
            await ctx.call("post", Entry(account="released"))
            self.undone.append("reserve")

        async def unbook(order: Reserved) -> None:
            if order.how == "stubborn":
                raise Down
            self.undone.append("book")

        @agent(owner="stock", ordered_by="how", undo=release)
        async def reserve(order: Order) -> Reserved:
            return Reserved(how=order.how)

        @agent(owner="travel", undo=unbook, errors={Down: Retry(2, delay=0)})
        async def book(order: Reserved) -> Booked:
            return Booked(how=order.how)

        @agent(owner="payments", errors={Refused: Undo(), Down: Escalate("people", remind=0.1)})
        async def pay(order: Booked) -> None:
            raise Down if order.how == "ask" else Refused

        @agent(owner="ops")
        async def notify(case: Escalated) -> None:
            self.told.append(case)

        trip = Flow("trip", owner="trips", input=Trip, output=Answer, ordered_by="how")
        back = {"type": "agent", "params": {"agent": "post", "input": {"account": "trip", "number": 2}}}
        trip.chain(
            trip.agent("there", "post", {"account": "trip", "number": 1}, undo=back),
            trip.agent("pay", "post", {"account": "card"}, errors={"REFUSED": [{"undo": True}]}),
            trip.output("end", {}),
        )
        self.teams = {"ledger": [post, serve], "stock": [reserve], "travel": [book], "payments": [pay]}
        self.teams |= {"ops": [notify], "trips": [trip]}


@pytest.fixture
async def company(nats_program, tmp_path, caplog):
    """Every team has two replicas. A service may not so much as try what its permissions refuse."""
    company, published = Company(), ["test.entry", "test.job", "test.order", "test.trip"]
    with server_for(company.teams, published, nats_program, tmp_path) as company.user:
        async with contextlib.AsyncExitStack() as stack:
            _, company.shop, company.gateway = [
                await stack.enter_async_context(Mesh(**company.user(name))) for name in ("admin", "shop", "gateway")
            ]
            for team, served in [*company.teams.items()] * 2:
                await stack.enter_async_context(Service(*served, **company.user(team), drain_timeout=0))
            yield company
    assert not [record for record in caplog.get_records("call") if "no permission" in record.getMessage()]


async def at_rest(run):
    async def is_over():
        tree = await run.tree()
        return tree.cancellation and is_at_rest(tree)

    await until(is_over)


@pytest.mark.soak
async def test_a_team_keeps_its_lines(company):
    shop, gateway = company.shop, company.gateway
    company.broken = {("a", 0)}
    first, *_ = [await shop.publish(Entry(account="a", number=number)) for number in range(4)]
    called = await gateway.call("post", Entry(account="a", number=4))
    await settled(await shop.publish(Entry(account="b")))
    await step_when(first, "post", "failed")

    async def says_behind_whom():
        return (await called.show()).steps[0].behind == first.id

    await until(says_behind_whom)
    company.broken.clear()
    await gateway.redrive(first.id)
    await called.answer(30)
    assert company.posted == {"a": [0, 1, 2, 3, 4], "b": [0]}

    for account in ["noisy"] * 30 + ["quiet"]:
        await shop.publish(Job(account=account))
    company.gate.set()
    await until(lambda: len(company.served) == 31)
    assert company.served.index("quiet") < 20


@pytest.mark.soak
async def test_the_rung_of_one_team_has_other_teams_undo_their_steps(company):
    await at_rest(await company.shop.publish(Order(how="plain")))
    assert (company.undone, company.posted) == (["book", "reserve"], {"released": [0]})

    run = await company.shop.publish(Order(how="stubborn"))
    [case] = await until(lambda: company.gateway.inbox(to="travel"))
    await until(lambda: [one.id for one in company.told] == [case.id])
    await company.gateway.decide(case.id, result=None)
    await at_rest(run)
    assert company.undone[2:] == ["reserve"]

    company.broken = {("card", 0)}
    for run in [await company.shop.publish(Trip(how="plain")) for _ in range(2)]:
        await at_rest(run)
    assert company.posted["trip"] == [1, 2, 1, 2]


@pytest.mark.soak
async def test_a_team_reminds_of_a_case_and_cannot_cancel_a_run_unless_it_has_the_rung(company, caplog):
    run = await company.shop.publish(Order(how="ask"))
    [case] = await until(company.gateway.inbox)
    await until(lambda: len({one.reminder for one in company.told}) >= 3)
    assert {one.id for one in company.told} == {case.id}
    assert "no permission" not in caplog.text

    tree = await run.tree()
    cancellation = draft(tree.root.address._replace(kind=STOP, label="_cancelled"), Cancelled(), b"{}", {})
    for team in ("ledger", "stock", "travel", "shop"):
        async with Mesh(**company.user(team)) as mesh:
            with pytest.raises(NotPermitted, match="no permission"):
                await mesh.cancel(run.id)
            with pytest.raises(NotPermitted, match="no permission"):
                await mesh.bus.log.append(cancellation)
    assert ((await run.show()).status, company.undone) == ("waiting", [])

    caplog.clear()
    await company.gateway.cancel(run.id)
    await at_rest(run)
    assert company.undone == ["book", "reserve"]
