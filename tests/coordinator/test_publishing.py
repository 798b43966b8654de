"""Publishing, run ids, sizes, and waiting for a result."""

import asyncio

import nats
import pytest
from cloudevents.core.bindings.http import HTTPMessage, from_binary_event

from handfast import Context, Event, Mesh, RunConflict, RunFailed, agent
from handfast.contracts.exceptions import InvalidEvent, NotFound, UsageError

from support import settled, until
from support.events import Answer, Ask, Left, Right


@agent(owner="a")
async def echo(ask: Ask) -> Answer:
    return Answer(text=ask.text)


async def test_any_text_is_a_run_id(stack, mesh):
    @agent(owner="a")
    async def identify(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=ascii(ctx.run_id))

    await stack.serve(identify)
    header = "x\r\nNats-Expected-Last-Subject-Sequence: 9"
    ids = ["", " ", "a.b", "a_b", "*", ">", "a b", "%41", "A", "заказ №7 🙂", "\0\ud800", header, "é" * 1024]
    for run_id in ids:
        run = await mesh.publish(Ask(), run_id=run_id)
        assert (await run.result(Answer, timeout=30)).text == ascii(run_id)
    assert [run.run_id for run in await mesh.runs()] == ids[::-1]


async def test_a_run_id_gives_the_same_run_for_the_same_event_and_refuses_another(stack, mesh):
    await stack.serve(echo)
    runs = await asyncio.gather(*(mesh.publish(Ask(text="one"), run_id="r") for _ in range(10)))
    await mesh.publish_json("test.ask", b'{ "text" :\n"one" }', run_id="r")
    assert len((await settled(runs[0])).events) == 2
    with pytest.raises(RunConflict, match="with other data"):
        await mesh.publish(Ask(text="two"), run_id="r")
    with pytest.raises(RunConflict, match="already used for a test.ask v1"):
        await mesh.publish(Left(text="one"), run_id="r")


async def test_a_set_written_in_another_order_is_the_same_event(mesh):
    class Tags(Event, name="tags"):
        tags: set[int]

    await mesh.publish(Tags(tags={1, 2}))
    await mesh.publish_json("tags", b'{"tags": [2, 1]}', run_id="r")
    assert (await mesh.publish(Tags(tags={1, 2}), run_id="r")).id == "r"


async def test_a_later_event_joins_the_run_once_for_each_key(stack, mesh):
    await stack.serve(echo)
    run = await mesh.publish(Left(), run_id="r")
    for text, key in [("one", "a"), ("one", "a"), ("two", "a.b *")]:
        await mesh.run("r").publish(Ask(text=text), key=key)
    with pytest.raises(RunConflict, match="the key 'a'"):
        await run.publish(Ask(text="other"), key="a")
    view = await settled(run)
    assert sorted(event.data["text"] for event in view.events if event.type == "test.answer") == ["one", "two"]
    with pytest.raises(NotFound):
        await mesh.run("nobody").publish(Ask(), key="a")


async def test_an_event_that_nobody_owes_is_stored_and_said_to_be_unhandled(stack, mesh, caplog):
    run = await mesh.publish(Ask())
    assert run.unhandled
    assert "no agent is subscribed to test.ask" in caplog.text
    await stack.serve(echo)
    assert not (await mesh.publish(Ask())).unhandled
    assert (await run.show()).status == "unhandled"
    with pytest.raises(RunFailed, match="UNHANDLED"):
        await run.result(Answer)


@pytest.mark.parametrize("timeout", [0, 0.001])
async def test_the_shortest_timeout_still_reports_a_result_that_cannot_come(stack, mesh, timeout):
    await stack.register(echo)
    run = await mesh.publish(Ask())
    await mesh.cancel(run.id)
    with pytest.raises(RunFailed, match="CANCELLED"):
        await run.result(Answer, timeout=timeout)
    with pytest.raises(NotFound):
        await mesh.run("never published").result(Answer, timeout=timeout)


async def test_an_agent_that_is_down_handles_the_event_when_it_is_back(stack, mesh):
    await stack.register(echo)
    run = await mesh.publish(Ask(text="kept"))
    with pytest.raises(TimeoutError, match="has no test.answer after 100 ms"):
        await run.result(Answer, timeout=0.1)
    view = await run.show()
    assert (view.status, view.waiting_on, view.steps[0].replicas) == ("waiting", ["echo"], 0)
    await stack.serve(echo)
    assert (await run.result(Answer, timeout=30)).text == "kept"
    assert (await mesh.run(run.id).result(Answer, timeout=0)).text == "kept"


async def test_a_result_that_cannot_come_fails_while_other_branches_still_wait(stack, mesh):
    @agent(owner="a")
    async def broken(ask: Ask) -> Left:
        raise ValueError

    await stack.register(echo)
    await stack.serve(broken)
    run = await mesh.publish(Ask())
    with pytest.raises(RunFailed, match="UNHANDLED_EXCEPTION"):
        await run.result(Left)
    assert (await run.show()).status == "waiting"


@pytest.mark.soak
@pytest.mark.parametrize("size", [128 * 1024 - 11, 128 * 1024, 1024 * 1024 - 50, 64 * 1024 * 1024 - 11])
async def test_a_big_event_goes_through_unseen(stack, mesh, size):
    await stack.serve(echo)
    text = ("0123456789abcdef." * (size // 17 + 1))[:size]
    run = await mesh.publish(Ask(text=text), run_id="big")
    same = (await run.result(Answer, timeout=120)).text == text
    assert same


async def test_publishing_a_big_event_again_stores_it_once(stack, mesh):
    for _ in range(3):
        await mesh.publish(Ask(text="x" * 1_000_000), run_id="big")
    info = await mesh.bus.connection.api(f"STREAM.INFO.OBJ_{mesh.settings.namespace}_blobs")
    assert info["state"]["bytes"] < 1_100_000


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"event": {"text": ""}}, InvalidEvent, "this is a dict"),
        ({"event": Ask.model_construct(text=1)}, InvalidEvent, "text: Input should be a valid string"),
        ({"event": Ask(text="x" * 64 * 1024 * 1024)}, InvalidEvent, "over the limit of 67,108,864 bytes"),
        ({"event": Ask(), "run_id": 7}, UsageError, "must be text"),
        ({"event": Ask(), "metadata": {"a": object()}}, UsageError, "JSON can carry"),
        ({"event": Ask(), "metadata": {"a": "x" * 70_000}}, UsageError, "over the limit"),
    ],
)
async def test_what_cannot_be_published_is_refused_and_nothing_is_stored(mesh, arguments, error, message):
    with pytest.raises(error, match=message):
        await mesh.publish(**arguments)
    assert await mesh.runs() == []


async def test_runs_are_paged_newest_first_however_they_are_spread_over_the_log(stack, mesh):
    for number in range(40):
        last = await mesh.publish(Right(), run_id=str(number))
    for key in range(300):
        await last.publish(Left(), key=str(key))
    listed = await mesh.runs(2)
    while page := await mesh.runs(7, before=listed[-1].run_id):
        listed += page
    assert [run.run_id for run in listed] == [str(number) for number in range(39, -1, -1)]


async def test_namespaces_share_nothing(stack, mesh):
    await mesh.publish(Ask(text="one"), run_id="r")
    async with Mesh(stack.settings["url"], namespace=f"{mesh.settings.namespace}-2") as other:
        assert await other.runs() == []
        assert (await other.publish(Ask(text="two"), run_id="r")).id == "r"


async def test_the_cloudevents_sdk_reads_what_is_on_the_wire(stack, mesh):
    await stack.serve(echo)
    async with await nats.connect(stack.settings["url"]) as client:
        tap = await client.subscribe(f"{mesh.settings.namespace}.run.*.out.echo.>")
        await client.flush()
        await mesh.publish(Ask(text="é"), run_id='a "b" é')
        message = await tap.next_msg(30)
    headers = {name.replace("ce-datacontenttype", "content-type"): value for name, value in message.headers.items()}
    event = from_binary_event(HTTPMessage(headers, message.data))
    assert (event.get_type(), event.get_source(), event.get_data()) == ("test.answer", "/agents/echo", {"text": "é"})
    assert event.get_extension("correlationid") == 'a "b" é'
    assert "Nats-Msg-Id" not in headers


async def test_a_foreign_message_never_reaches_a_handler(stack, mesh):
    await stack.serve(echo)
    prefix = mesh.bus.log.prefix
    good = await mesh.publish(Ask())
    copied = {f"ce-{name}": value for name, value in (await stack.facts(agent="_root"))[0].attributes.items()}
    async with await nats.connect(stack.settings["url"]) as client:
        await client.request(f"{prefix}.junk", b"\xff")
        await client.request(f"{prefix}.raw.out._root.1.test~ask", b"{}")
        await client.request(f"{prefix}.forged.out.stranger.1.test~ask", b"{}", headers=copied)
        await client.request(f"{mesh.settings.namespace}.registry.agent.junk", b"junk")

    async def failures():
        return found if len(found := await stack.facts(label="_failed")) == 2 else None

    reasons = sorted(fact.data.decode() for fact in await until(failures))
    assert "it is not a handfast CloudEvent" in reasons[0]
    assert "no contract of stranger has that output" in reasons[1]
    assert (await settled(good)).status == "completed"
    assert [(run.run_id, run.status) for run in await mesh.runs(1)] == [("raw", "failed")]
