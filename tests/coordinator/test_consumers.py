"""What agents hold on the server, and when they give it back."""

import pytest

from handfast import Context, Flow, agent
from handfast.bus.server.embedded import EmbeddedServer
from handfast.contracts.errors import CallFailed
from handfast.contracts.exceptions import BusError
from handfast.ops.doctor import examine

from support import Stack, settled, until
from support.events import Answer, Ask, Left, Right


def answerer(name):
    @agent(owner="a", name=name)
    async def answer(ask: Ask) -> Answer:
        answer.heard.append(ask.text)
        return Answer(text=ask.text)

    answer.heard = []
    return answer


async def consumers(mesh):
    return sorted(consumer["name"] for consumer in await mesh.bus.log.stream.consumers())


@pytest.mark.soak
async def test_a_mesh_has_more_consumers_than_the_servers_default_limit(own_stack):
    await own_stack.serve(*(answerer(f"agent{number}") for number in range(210)))
    assert len(await consumers(own_stack.mesh)) > 1000
    assert len((await settled(await own_stack.mesh.publish(Ask()))).steps) == 210


async def test_an_agent_that_has_no_room_is_not_registered_and_takes_none(stack, mesh):
    await mesh.bus.log.stream.change(max_consumers=7)
    await stack.register(answerer("first"))
    held = await consumers(mesh)
    with pytest.raises(BusError, match="no room for the consumers of second"):
        await stack.serve(answerer("second"), accept={"replaces:second": "it is another agent"})
    assert [one.name for one in await mesh.agents(retired=True)] == ["first"]
    assert await consumers(mesh) == held
    await mesh.bus.log.stream.change(max_consumers=5)
    assert [check.verdict for check in await examine(mesh, []) if check.check == "consumers"] == ["problem"]

    await mesh.retire("first")
    await stack.serve(answerer("second"))
    assert (await (await mesh.publish(Ask(text="room"))).result(Answer, timeout=30)).text == "room"


async def test_retiring_frees_the_consumers_only_once_nothing_is_owed_and_a_new_deploy_starts_afresh(stack, mesh):
    await stack.register(answer := answerer("answer"))
    owed = await mesh.publish(Ask(text="owed"))
    assert (await mesh.retire("answer")).owed == 1
    await stack.serve(answer)  # This deploys it again.
    await owed.result(Answer, timeout=30)
    await stack.caught_up("answer")
    assert (await mesh.retire("answer")).owed == 0
    assert await consumers(mesh) == []

    await mesh.publish(Ask(text="while retired"))
    await stack.serve(answer)
    await (await mesh.publish(Ask(text="again"))).result(Answer, timeout=30)
    assert answer.heard == ["owed", "again"]


@agent(owner="b", subscribe=False)
async def echo(left: Left) -> Right:
    return Right(text=left.text)


async def test_abandoning_an_agent_fails_the_calls_that_wait_for_it(stack, mesh):
    @agent(owner="a")
    async def caller(ask: Ask, ctx: Context) -> Right:
        try:
            return await ctx.call(echo, Left())
        except CallFailed as error:
            return Right(text=error.with_code)

    made = Flow("route", owner="a", input=Ask, output=Answer)
    made.chain(made.agent("first", echo, {}), made.output("end", {}))
    await stack.register(echo)
    await stack.serve(caller, made)
    run = await mesh.publish(Ask())

    async def both_have_called():
        return len(await stack.facts(kind="call~echo")) == 2

    await until(both_have_called)
    assert await mesh.retire("route") == (1, 0)
    assert await mesh.retire("echo", abandon=True) == (0, 2)
    assert (await run.result(Right, timeout=30)).text == "RETIRED"
    assert (await settled(run)).codes == ["RETIRED"]


async def test_the_log_keeps_within_an_accounts_lower_limit_of_consumers(nats_program, tmp_path):
    account = {"jetstream": {"max_consumers": 50}, "users": [{"user": "u", "password": "p"}]}
    with EmbeddedServer(nats_program, tmp_path / "nats", accounts={"A": account}, no_auth_user="u") as server:
        async with Stack(tmp_path, url=server.url) as stack:
            await stack.serve(answerer("first"))
            assert (await (await stack.mesh.publish(Ask(text="fits"))).result(Answer, timeout=30)).text == "fits"
            assert (await stack.cli("admin", "streams", "--max-size", "100MB")).status == 0
            assert (await stack.mesh.bus.log.stream.info())["config"]["max_consumers"] == 50
