"""A team with its generated permissions."""

import contextlib

import pytest

from handfast import (
    AgentError,
    Blob,
    Breaker,
    Context,
    Escalate,
    Fallback,
    Flow,
    Mesh,
    RateLimit,
    Retry,
    Service,
    agent,
    join,
)
from handfast.bus.connection import NotPermitted
from handfast.bus.server.embedded import EmbeddedServer
from handfast.coordinator.usage import Tally
from handfast.core.entries import Output
from handfast.core.snapshot import Snapshot
from handfast.core.step import Step
from handfast.flows.check.compiling import flow_agents
from handfast.ops import backup
from handfast.ops.doctor import examine
from handfast.ops.permissions import Permissions
from handfast.ops.prune import Pruner
from handfast.registry.store import Deployment

from support import settled, until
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
async def user(nats_program, tmp_path):
    """Gives each user's settings, on a server that has nothing but generated permissions."""
    contracts = [one.contract for one in (first, spare, helper, both)]
    contracts += [flow_agents([route], Snapshot(), contracts)[0].contract]
    making = Permissions("handfast")
    blocks = {role: making.of_role(role) for role in ("gateway", "operator", "admin")}
    for team in (*TEAMS, "shop"):
        own, others = ([one for one in contracts if (one.owner == team) == is_own] for is_own in (True, False))
        blocks[team] = making.of_team(own, others, team, ["test.ask"] * (team == "shop"))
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
        assert await admin.bus.blobs.older_than(2**40) == {}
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
