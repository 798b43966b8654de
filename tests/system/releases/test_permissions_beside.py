"""Services of release 0.2.0 keep the permissions that it generated, beside teams that have today's."""

import json

import pytest

from handfast import AgentError, Context, Undo, agent
from handfast.bus.server.embedded import EmbeddedServer
from handfast.contracts.errors import CallFailed
from handfast.ops.permissions import Permissions

from support import TESTS, EarlierStack, Stack, until
from teams import releases
from teams.releases import Done, ForApproval, ForCaller, Job, Worked


class Declined(AgentError, code="DECLINED"): ...


@agent(owner="new", calls={"worker": (Job, Worked)}, errors={Declined: Undo()})
async def impatient(asked: ForApproval, ctx: Context) -> Done:
    try:
        return Done(text=(await ctx.call("worker", Job(how=asked.how), returns=Worked, within=3)).text)
    except CallFailed as error:
        return Done(text=error.with_code)


@pytest.fixture
async def mixed(nats_program, tmp_path, checkout, monkeypatch):
    """Gives today's stack and the release's, on a server with users from both generators."""
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    old = EarlierStack(Stack(tmp_path), checkout)
    blocks = {}
    for team in "ab":
        made = await old.cli("admin", "permissions", team, "teams.releases:worker", "teams.releases:caller", cwd=TESTS)
        blocks[f"old-{team}"] = made.json
    making, worker = Permissions("handfast"), releases.worker.contract
    blocks["admin"], blocks["b"] = making.of_role("admin"), making.of_team([worker], [], "b", [])
    blocks["new"] = making.of_team([impatient.contract], [worker], "new", [], in_format_1=["worker"])
    blocks["unaware"] = making.of_team([impatient.contract], [], "new", [])
    users = [{"user": name, "password": "p", "permissions": block} for name, block in blocks.items()]
    with EmbeddedServer(nats_program, tmp_path / "nats", authorization={"users": users}) as server:
        async with Stack(tmp_path, url=server.url, nats_user="admin", nats_password="p") as new:
            yield new, EarlierStack(new, checkout)


async def ends_of_the_worker(stack):
    return [fact.address.kind for fact in await stack.facts(agent="worker") if fact.entry.ends_journal]


async def test_an_old_caller_and_an_old_client_work_with_an_agent_that_has_todays_permissions(mixed):
    new, old = mixed
    await new.serve(releases.worker, nats_user="b")
    await old.spawn("teams.releases:caller", nats_user="old-a")
    assert (await (await new.mesh.publish(ForCaller(how="retry"))).result(Done, 60)).text == "retry"
    listed = (await old.cli("agents", "--json")).json
    assert {one["name"]: one["replicas"] for one in listed} == {"worker": 1, "caller": 1}

    await new.serve(impatient, nats_user="unaware")
    run = await new.mesh.publish(ForApproval(how="hang"))
    assert (await run.result(Done, 60)).text == "TIMEOUT"
    assert (await ends_of_the_worker(new))[-1] == "stop"
    assert (await old.cli("show", run.id, "--json")).json["status"] == "completed"


async def test_an_old_clients_decision_counts(mixed):
    new, old = mixed
    await new.serve(releases.worker, nats_user="b")
    called = await new.mesh.call("worker", Job(how="ask"))
    [case] = await until(new.mesh.inbox)
    done = await old.cli("decide", case.id, "--result", "-", stdin=json.dumps({"text": "decided"}).encode())
    assert done.status == 0, done
    assert (await called.answer(60)).data == {"text": "decided"}


async def test_a_team_stops_its_call_of_an_old_agent(mixed):
    new, old = mixed
    await old.spawn("teams.releases:worker", nats_user="old-b")
    made = (await new.cli("admin", "permissions", "b")).json
    assert "handfast.run.*.*.worker.*.*" in made["publish"]["allow"]
    await new.serve(impatient, nats_user="new")
    made = (await new.cli("admin", "permissions", "new")).json
    assert "handfast.run.*.stop.worker.*.*" in made["publish"]["allow"]
    assert (await (await new.mesh.publish(ForApproval(how="hang"))).result(Done, 60)).text == "TIMEOUT"
    assert await ends_of_the_worker(new) == ["stop"]


async def test_a_team_that_may_not_stop_an_old_agent_says_so_and_does_not_start_it_again(mixed, caplog):
    new, old = mixed
    await old.spawn("teams.releases:worker", nats_user="old-b")
    await new.serve(impatient, nats_user="unaware")
    assert (await (await new.mesh.publish(ForApproval(how="ask"))).result(Done, 60)).text == "TIMEOUT"
    assert "may not stop the steps of worker" in caplog.text
    assert await new.facts(kind="answer", agent="worker")

    async def has_passed_over_the_wake_up():
        [soon] = [one for one in await new.mesh.bus.log.stream.consumers() if one["name"] == "worker~soon"]
        return not (soon["num_pending"] or soon["num_ack_pending"])

    await until(has_passed_over_the_wake_up)
    assert len(new.notes("began")) == 1
