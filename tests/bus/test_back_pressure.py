"""A server that is too busy drops writes with status 429, and one with limits refuses large pulls."""

import asyncio
import signal

import pytest

from handfast import AgentError, Blob, Context, Mesh, Retry, agent, join
from handfast.bus import connection
from handfast.bus.consumer import Consumer
from handfast.bus.server.embedded import EmbeddedServer
from handfast.bus.window import Window
from handfast.contracts.exceptions import BusUnavailable

from support import Stack, until
from support.attachments import Upload
from support.events import Answer, Ask, Left, Right


@pytest.fixture
async def busy(nats_program, tmp_path):
    """A mesh on a server whose streams queue only two messages. Each test must have made it drop some."""
    with EmbeddedServer(nats_program, tmp_path / "nats", jetstream={"max_buffered_msgs": 2}) as server:
        async with Stack(tmp_path, url=server.url) as stack:
            yield stack
        assert "Dropping messages" in server.log.read_text()


async def test_every_event_of_a_burst_is_stored_and_few_are_sent_twice(busy):
    client = busy.mesh.bus.connection.client
    await busy.mesh.publish(Ask())
    sent, post = [], client.post
    client.post = lambda subject, *rest: (sent.append(subject), post(subject, *rest))
    await asyncio.gather(*(busy.mesh.publish(Ask()) for _ in range(1500)))
    assert len(await busy.facts()) == 1501
    assert len([subject for subject in sent if subject.startswith("handfast.run.")]) < 1500 * 1.6


async def test_large_events_attachments_and_rows_are_stored(busy):
    mesh, texts = busy.mesh, [str(number) * 300_000 for number in range(10)]
    large = await asyncio.gather(*(mesh.publish(Ask(text=text)) for text in texts))
    assert [(await run.result(Ask)).text for run in large] == texts
    async with Mesh(**busy.settings) as mesh:
        uploads = await asyncio.gather(*(mesh.publish(Upload(document=Blob(text.encode()))) for text in texts))
        assert [(await (await run.result(Upload)).document.read()).decode() for run in uploads] == texts
    async with Mesh(**busy.settings) as mesh:
        await asyncio.gather(*(mesh.bus.table.put(f"row.{number}", b"x") for number in range(200)))
        assert await mesh.bus.table.count("row.*") == 200


async def test_a_batch_of_writes_is_stored_whole(busy):
    stream = busy.mesh.bus.table.stream
    subjects = [f"handfast.table.row.{number}" for number in range(600)]
    await stream.write_all([(subject, b"x", "", subject) for subject in subjects])
    assert sorted((await stream.list("handfast.table.row.*")).subjects) == sorted(subjects)


async def test_a_burst_of_bytes_stays_within_what_the_server_queues(nats_program, tmp_path):
    with EmbeddedServer(nats_program, tmp_path / "nats", jetstream={"max_buffered_size": 10_000_000}) as server:
        async with Mesh(server.url) as mesh:
            await asyncio.gather(*(mesh.publish(Ask(text="x" * 120_000)) for _ in range(400)))
        assert "Dropping messages" not in server.log.read_text()


async def test_writes_that_wait_for_a_frozen_server_give_up_together(server, monkeypatch):
    monkeypatch.setattr(connection, "REQUEST_TIMEOUT", 0.3)
    async with Mesh(server.url, bus_timeout=0.1) as mesh:
        server.process.send_signal(signal.SIGSTOP)
        try:
            puts = (mesh.bus.table.put(f"row.{number}", b"") for number in range(1000))
            endings = await asyncio.gather(*puts, return_exceptions=True)
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert {type(ending) for ending in endings} == {BusUnavailable}
        await until(lambda: mesh.bus.connection.client.is_connected)
        monkeypatch.undo()
        await mesh.bus.table.put("row.later", b"x")


async def test_a_writer_that_is_cancelled_gives_its_place_in_the_window_back():
    window, huge = Window(), 2**30
    assert window.try_enter(huge)
    waiting, admitted, last = (asyncio.create_task(window.enter(huge)) for _ in range(3))
    await asyncio.sleep(0)
    waiting.cancel()
    window.leave(huge)
    assert not window.try_enter(0)
    admitted.cancel()
    await last
    window.leave(huge)
    assert window.try_enter(huge)


class Flaky(AgentError, code="FLAKY"): ...


@agent(owner="a", errors={Flaky: Retry(attempts=3, delay=0.01)})
async def retried(ask: Ask, ctx: Context) -> Left:
    if ctx.attempt == 1:
        raise Flaky
    return Left(text=ask.text)


@agent(owner="a", ordered_by="text")
async def ordered(ask: Ask) -> Right:
    return Right(text=ask.text)


@join(owner="b", deadline=600)
def both(ask: Ask, left: Left, right: Right) -> Answer:
    return Answer(text=left.text + right.text)


async def answers(mesh, count):
    runs = await asyncio.gather(*(mesh.publish(Ask(text=str(number % 3))) for number in range(count)))
    return [(await run.result(Answer, 60)).text for run in runs]


@pytest.mark.parametrize("is_shown", [True, False])
async def test_workers_timers_lines_and_joins_keep_to_a_limit_on_pulls(nats_program, tmp_path, monkeypatch, is_shown):
    if not is_shown:
        monkeypatch.setattr(Consumer, "_note_limits", lambda *_: None)
    limits = {"max_request_batch": 2, "max_ack_pending": 50}
    with EmbeddedServer(nats_program, tmp_path / "nats", jetstream={"limits": limits}) as server:
        async with Stack(tmp_path, url=server.url) as stack:
            await stack.serve(retried, ordered, both)
            assert await answers(stack.mesh, 12) == ["00", "11", "22"] * 4


async def test_limits_that_an_operator_puts_on_running_consumers_are_kept_to(stack, mesh):
    await stack.serve(retried, ordered, both)
    log = mesh.bus.log.stream
    for info in await log.consumers():
        request = {"stream_name": log.name, "config": info["config"] | {"max_batch": 1, "max_expires": 10**8}}
        await mesh.bus.connection.api(f"CONSUMER.CREATE.{log.name}.{info['name']}", request)
    assert await answers(mesh, 60) == ["00", "11", "22"] * 20


@pytest.mark.soak
async def test_retries_lines_and_joins_work_on_a_busy_server(busy):
    handled = []

    @agent(owner="a", ordered_by="text")
    async def noted(ask: Ask, ctx: Context) -> None:
        handled.append((ask.text, ctx.run_id))

    await busy.serve(retried, ordered, both, noted)
    assert await answers(busy.mesh, 90) == ["00", "11", "22"] * 30
    await until(lambda: len(handled) == 90)
    place = {fact.address.run: fact.seq for fact in await busy.facts(label="test.ask")}
    for key in "012":
        places = [place[run] for text, run in handled if text == key]
        assert places == sorted(places)
