"""A large event or an attachment that does not fit is refused, and leaves nothing behind, whoever sent it."""

import asyncio
import contextlib

import pytest

from handfast import Blob, Mesh, agent
from handfast.bus.server.embedded import EmbeddedServer
from handfast.bus.stream import has_been_used
from handfast.contracts.exceptions import StoreFull
from handfast.core.encoding import draft
from handfast.core.entries import Output
from handfast.core.facts import OUT, ROOT, Address
from handfast.ops.permissions import Permissions

from support import Stack, until
from support.attachments import Upload, bytes_stored
from support.events import Answer, Ask

LIMIT = 2_000_000


@contextlib.asynccontextmanager
async def limited(program, folder, by):
    """Yield an administrator's stack, and the mesh of a team with generated permissions."""
    permissions = Permissions("handfast").of_team([], [], "publisher", ["test.ask", "doc.uploaded"])
    users = [{"user": "admin", "password": "p"}, {"user": "team", "password": "p", "permissions": permissions}]
    accounts = {"A": {"jetstream": {"max_file": LIMIT} if by == "account" else {}, "users": users}}
    jetstream = {"max_file_store": LIMIT} if by == "server" else {}
    with EmbeddedServer(program, folder / "nats", accounts=accounts, jetstream=jetstream) as server:
        async with (
            Stack(folder, url=server.url, nats_user="admin", nats_password="p") as stack,
            Mesh(server.url, nats_user="team", nats_password="p") as team,
        ):
            if by == "stream":
                await stack.mesh.bus.blobs.stream.change(max_bytes=LIMIT)
            yield stack, team


async def until_empty(mesh):
    async def is_empty():
        return not await bytes_stored(mesh)

    await until(is_empty)


def large_event(size):
    return Ask(text="x" * size)


def attachments(size):
    return Upload(document=Blob(b"x" * size))


@pytest.mark.usefixtures("unseen_limit")
@pytest.mark.parametrize("event", [large_event, attachments])
@pytest.mark.parametrize("by", ["stream", "account", "server"])
async def test_a_team_that_may_not_purge_leaves_nothing(nats_program, tmp_path, by, event):
    async with limited(nats_program, tmp_path, by) as (stack, team):
        with pytest.raises(StoreFull, match="full"):
            await team.publish(event(3_000_000))
        if by == "stream":
            assert not has_been_used((await team.bus.blobs.stream.info())["state"])
        await until_empty(team)
        assert await stack.facts() == []
        await team.publish(event(1_500_000))


@pytest.mark.parametrize("by", ["stream", "account"])
async def test_data_that_no_new_run_has_asked_room_for_leaves_nothing(nats_program, tmp_path, by):
    async with limited(nats_program, tmp_path, by) as (_, team):
        with pytest.raises(StoreFull, match="store is full"):
            await team.bus.blobs.put("r", bytes(3_000_000))
        await until_empty(team)


async def test_large_events_that_race_for_the_room_leave_only_those_that_were_stored(nats_program, tmp_path):
    async with limited(nats_program, tmp_path, "stream") as (_, team):
        endings = await asyncio.gather(
            *(team.bus.blobs.put("r", bytes(900_000)) for _ in range(5)), return_exceptions=True
        )
        refused = [ending for ending in endings if isinstance(ending, Exception)]
        assert {type(error) for error in refused} == {StoreFull}

        async def has_only_those():
            return (await team.bus.blobs.stream.info())["state"].get("num_subjects", 0) == 2 * (5 - len(refused))

        await until(has_only_those)


async def test_a_result_that_does_not_fit_waits_for_room_and_takes_none_meanwhile(stack, mesh, caplog):
    @agent(owner="a")
    async def wordy(ask: Ask) -> Answer:
        return Answer(text="x" * 3_000_000)

    await mesh.bus.blobs.stream.change(max_bytes=LIMIT)
    await stack.serve(wordy)
    run = await mesh.publish(Ask())
    await until(lambda: "waiting: the NATS store is full" in caplog.text)
    assert await bytes_stored(mesh) == 0
    await mesh.bus.blobs.stream.change(max_bytes=-1)
    assert len((await run.result(Answer, 60)).text) == 3_000_000


async def test_a_team_can_discard_what_no_fact_refers_to(nats_program, tmp_path):
    async with limited(nats_program, tmp_path, "stream") as (_, team):
        await team.bus.blobs.discard(await team.bus.blobs.put("r", bytes(300_000)))
        await until_empty(team)


async def test_a_large_event_that_the_log_refuses_leaves_no_data(nats_program, tmp_path):
    async with limited(nats_program, tmp_path, "stream") as (stack, team):
        await stack.mesh.bus.log.stream.change(max_bytes=100)
        fact = draft(Address("r", OUT, ROOT, "s", "test.ask"), Output(), data := b"x" * 300_000, {})
        with pytest.raises(StoreFull):
            await team.bus.log.append(fact)
        await until_empty(team)
        await stack.mesh.bus.log.stream.change(max_bytes=-1)
        assert await team.bus.log.data((await team.bus.log.append(fact)).fact) == data
