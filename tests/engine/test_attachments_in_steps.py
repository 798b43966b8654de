"""A Blob goes wherever an event does, is stored once for its run, and reaches no other run."""

import asyncio
import json
from typing import Any

import pytest

from handfast import (
    AgentError,
    Blob,
    Context,
    Escalate,
    Event,
    Fallback,
    Flow,
    Mesh,
    Rename,
    Retry,
    RunConflict,
    RunFailed,
    agent,
    converter,
    join,
)
from handfast.contracts.errors import CallFailed
from handfast.contracts.exceptions import InvalidEvent, NotFound, TooLarge
from handfast.core.encoding import draft
from handfast.core.entries import Output
from handfast.core.facts import OUT, ROOT, Address
from handfast.ops.replay import Replay
from handfast.testing import Sandbox

from support import until
from support.attachments import PDF, Read, Upload, bytes_stored, stored, stranger
from support.events import Answer, Ask
from teams import scanning


class Page(Event, name="doc.page"):
    image: Blob


class Filed(Event, name="doc.filed"):
    documents: list[Blob]
    contents: list[bytes] = []


class Doubt(AgentError, code="DOUBT"):
    evidence: Blob | None = None


@agent(owner="b", subscribe=False)
def stamp(page: Page, ctx: Context) -> Page:
    return Page(image=Blob(ctx.wait(page.image.read()) + b" stamped", name="stamped.png"))


@agent(owner="a", emits=[Page], errors={Doubt: Retry(attempts=2, delay=0)})
async def extract(upload: Upload, ctx: Context) -> Read:
    stamped = await ctx.call(stamp, Page(image=Blob(b"page", name="page.png")))
    kept = await ctx.once("keep", lambda: {"thumb": Blob(b"thumb")}, returns=dict[str, Blob])
    if ctx.attempt == 1:
        raise Doubt
    ctx.emit(stamped)
    ctx.emit(Page(image=kept["thumb"]))
    ctx.emit(Page(image=Blob(b"emitted")))
    heads = [(await one.read())[:12] for one in (stamped.image, kept["thumb"], (await ctx.get(Upload)).document)]
    return Read(document=upload.document, head=b"|".join(heads))


@join(owner="c", deadline=60)
async def file(upload: Upload, read: Read, pages: list[Page], ctx: Context) -> Filed:
    documents = [upload.document, read.document, *(page.image for page in await ctx.all(Page))]
    return Filed(documents=documents, contents=[await page.image.read() for page in pages])


async def test_a_blob_passes_through_calls_effects_emits_a_retry_and_a_join_and_is_replayed(shared_url):
    async with Sandbox(stamp, extract, file, url=shared_url) as mesh:
        run = await mesh.publish(Upload(document=PDF), run_id="a run")
        filed = await run.result(Filed, 30)
        assert (await run.result(Read)).head == b"page stamped|thumb|%PDF-\xff%PDF-\xff"
        assert filed.contents == [b"page stamped", b"thumb", b"emitted"]
        assert [await one.read() for one in filed.documents] == [await PDF.read()] * 2 + filed.contents
        assert list((await stored(mesh)).values()) == [[4, 5, 7, 12, PDF.size]]
        assert len(await mesh.attachments(run.id)) == 5
        assert len((await run.show()).model_dump_json()) < 20_000

        @agent(owner="b", name="stamp", subscribe=False)
        async def changed(page: Page) -> Page:
            return Page(image=Blob(await page.image.read() + b" sealed!", name="stamped.png"))

        before, replays = await bytes_stored(mesh), []
        for one in (extract, file, stamp, changed):
            replays += [found async for found in Replay(mesh.bus, mesh.registry, one).latest(5)]
        assert [one.verdict for one in replays] == ["same", "same", "same", "differs"]
        assert [one.path for one in replays[-1].differences] == ["output.data.image.sha256"]
        assert await bytes_stored(mesh) == before


async def test_an_agent_that_only_passes_a_blob_on_fetches_and_stores_nothing(stack, mesh):
    @agent(owner="a")
    async def forward(upload: Upload) -> Read:
        return Read(document=upload.document)

    service = await stack.serve(forward)
    before = service._bus.connection.client.stats.copy()
    run = await mesh.publish(Upload(document=PDF), run_id="r")
    assert (await run.result(Read, 30)).document == PDF
    for direction in ("in_bytes", "out_bytes"):
        assert service._bus.connection.client.stats[direction] - before[direction] < PDF.size / 6

    assert (await mesh.publish(Upload(document=Blob(await PDF.read(), "claim.pdf")), run_id="r")).id == "r"
    with pytest.raises(RunConflict, match="other data"):
        await mesh.publish(Upload(document=Blob(b"other", "claim.pdf")), run_id="r")
    await run.publish(Page(image=Blob(b"later")), key="1")
    await run.publish_json("doc.page", json.dumps({"image": PDF.reference()}).encode(), key="2")
    assert await stored(mesh) == {"r": [5, PDF.size]}


async def test_a_called_agent_is_given_a_blob_and_a_thread_reads_it_with_a_loop_of_its_own(stack, mesh):
    @agent(owner="a", subscribe=False)
    def head(upload: Upload) -> Read:
        return Read(document=upload.document, head=asyncio.run(upload.document.read())[:4])

    await stack.serve(head)
    inline = b'{"document": {"kind": "handfast.blob", "name": "a", "base64": "JVBERg=="}}'
    for given in (Upload(document=PDF), inline):
        assert (await (await mesh.call("head", given)).result(Read, 30)).head == b"%PDF"


async def test_a_sender_is_refused_a_reference_that_its_run_lacks_and_a_blob_that_is_too_large(stack, mesh):
    run = await mesh.publish(Upload(document=PDF), run_id="first")
    foreign, wrong_size = (json.dumps({"document": PDF.reference() | more}).encode() for more in ({}, {"size": 1}))
    for send, why in (
        (lambda: mesh.publish(Filed(documents=[stranger()])), "documents.0: refers to the attachment 'other.txt'"),
        (lambda: mesh.publish_json("doc.uploaded", foreign), "document: refers to the attachment 'claim.pdf'"),
        (lambda: run.publish(Page(image=stranger()), key="k"), "image: refers to"),
        (lambda: run.publish_json("doc.uploaded", wrong_size, key="k"), "document: says that its attachment has 1 "),
    ):
        with pytest.raises(InvalidEvent, match=why) as refusal:
            await send()
        assert refusal.value.problems[0].kind == "attachment"
    async with Mesh(**stack.settings, max_event_bytes=2000) as small:
        with pytest.raises(TooLarge, match=r"documents.1: the attachment 'claim.pdf' has 300,000 bytes"):
            await small.publish(Filed(documents=[Blob(b"small"), PDF]))
    assert len(await stack.facts()) == 1
    assert await stored(mesh) == {"first": [PDF.size]}


async def test_a_handler_reaches_no_other_run_whatever_is_forged(stack, mesh):
    forged, effects = Blob.from_reference(PDF.reference()), []

    @agent(owner="a", emits=[Page], errors=[Doubt])
    async def forger(ask: Ask, ctx: Context) -> Read | Answer:
        if ask.text == "read":
            with pytest.raises(NotFound, match="the run has no attachment"):
                await forged.read()
            return Answer(text="not found")
        if ask.text == "emit":
            ctx.emit(Page(image=forged))
        elif ask.text == "raise":
            raise Doubt(evidence=forged)
        elif ask.text == "once":
            await ctx.once("k", lambda: effects.append(1) or [forged], returns=list[Blob])
        elif ask.text == "call":
            with pytest.raises(CallFailed) as refusal:
                await ctx.call(stamp, Page(image=forged))
            return Answer(text=f"{refusal.value.with_code} {refusal.value.args[0]}")
        return Read(document=forged) if ask.text == "return" else Answer()

    @agent(owner="a")
    async def reader(upload: Upload) -> Answer:
        with pytest.raises(NotFound):
            await upload.document.read()
        return Answer(text="not found")

    await mesh.publish(Read(document=PDF), run_id="victim")
    await stack.serve(stamp, forger, reader)
    for way, code, why in (
        ("return", "INVALID_OUTPUT", "document: refers to the attachment"),
        ("emit", "INVALID_OUTPUT", "image: refers to the attachment"),
        ("raise", "INVALID_OUTPUT", "evidence: refers to the attachment"),
        ("once", "INVALID_OUTPUT", "0: refers to the attachment"),
    ):
        with pytest.raises(RunFailed, match=f"{code}: .*{why}"):
            await (await mesh.publish(Ask(text=way), run_id=way)).result(Answer, 30)
    await mesh.redrive("once")
    with pytest.raises(RunFailed, match="has run, but its result cannot be kept. 0: refers to"):
        await mesh.run("once").result(Answer, 30)
    assert effects == [1]
    assert (await (await mesh.publish(Ask(text="read"))).result(Answer, 30)).text == "not found"
    answer = await (await mesh.publish(Ask(text="call"))).result(Answer, 30)
    assert answer.text.startswith("INVALID_INPUT image: refers to")

    # A publisher that speaks the wire protocol passes no check.
    data = json.dumps({"document": PDF.reference() | {"run": "victim"}}).encode()
    address = Address("wire", OUT, ROOT, "0" * 24, "doc.uploaded")
    await mesh.bus.log.append(draft(address, Output(type="doc.uploaded", version=1), data, {}))
    assert (await mesh.run("wire").result(Answer, 30)).text == "not found"
    assert await stored(mesh) == {"victim": [PDF.size]}


async def test_a_fallback_and_a_person_answer_with_blobs(stack, mesh):
    @agent(owner="a", errors={Doubt: [Fallback("spare"), Escalate("clerks")]})
    async def first(upload: Upload) -> Read:
        raise Doubt(evidence=Blob(b"evidence"))

    @agent(owner="b", subscribe=False, errors=[Doubt])
    async def spare(upload: Upload) -> Read:
        if upload.note:
            raise Doubt
        return Read(document=Blob((await upload.document.read())[:4]))

    await stack.serve(spare, first)
    assert await (await (await mesh.publish(Upload(document=PDF))).result(Read, 30)).document.read() == b"%PDF"
    for answer in (Read(document=Blob(b"by hand")), {"document": Blob(b"by hand")}):
        run = await mesh.publish(Upload(document=PDF, note="ask"))
        [case] = await until(lambda run=run: mesh.inbox(run_id=run.id))
        assert await mesh.bus.attachments.get(run.id, case.detail["evidence"]["sha256"]) == b"evidence"
        with pytest.raises(InvalidEvent, match="stays open. document: refers to"):
            await mesh.decide(case.id, result=Read(document=stranger()))
        await mesh.decide(case.id, result=answer)
        assert await (await run.result(Read, 30)).document.read() == b"by hand"


async def test_a_blob_is_read_across_versions_and_a_converter_may_make_one(stack, mesh):
    class Old(Event, name="doc.scan", version=1):
        file: Blob
        text: bytes

    class Renamed(Event, name="doc.scan", version=2, changes={2: Rename("file", "scan")}):
        scan: Blob
        text: bytes

    class New(Event, name="doc.scan", version=3):
        scan: Blob
        text: Blob

    @converter
    def with_text_as_a_blob(old: Renamed) -> New:
        return New(scan=old.scan, text=Blob(old.text, name="text.txt"))

    @agent(owner="a")
    async def declared(scan: Renamed) -> Read:
        return Read(document=scan.scan, head=(await scan.scan.read())[:4])

    @agent(owner="b")
    async def converted(scan: New) -> Filed:
        return Filed(documents=[scan.text], contents=[(await one.read())[:4] for one in (scan.scan, scan.text)])

    await stack.serve(declared, converted)
    run = await mesh.publish(Old(file=PDF, text=b"words"))
    assert (await run.result(Read, 30)).head == b"%PDF"
    filed = await run.result(Filed, 30)
    assert (filed.contents, await filed.documents[0].read()) == ([b"%PDF", b"word"], b"words")
    assert await (await run.result(New)).scan.read() == await PDF.read()


async def test_a_flow_passes_a_blob_on_and_reads_its_name_and_size(stack, mesh):
    flow = Flow("intake", owner="c", input=Upload, output=Filed)
    flow.chain(
        flow.condition("small", "input.document.size < 1000 && input.document.name.endsWith('.png')", error="BIG"),
        flow.agent("one", "stamp", {"image": "{{input.document}}"}),
        flow.agent("two", "stamp", {"image": "{{one.output.image}}"}, timeout=30),
        flow.output("end", {"documents": ["{{input.document}}", "{{two.output.image}}"]}),
    )
    forging = Flow("forging", owner="c", input=Ask, output=Page)
    forging.chain(forging.agent("one", "stamp", {"image": PDF.reference()}), forging.output("end", "{{one.output}}"))
    returning = Flow("returning", owner="c", input=Answer, output=Page)
    returning.output("end", {"image": PDF.reference()})
    await stack.serve(stamp, flow, forging, returning)
    filed = await (await mesh.publish(Upload(document=Blob(b"a", "a.png")), run_id="r")).result(Filed, 30)
    assert [await one.read() for one in filed.documents] == [b"a", b"a stamped stamped"]
    assert await stored(mesh) == {"r": [1, 9, 17]}
    with pytest.raises(RunFailed, match="BIG"):
        await (await mesh.publish(Upload(document=PDF))).result(Filed, 30)
    with pytest.raises(RunFailed, match="in the node one: image: refers to"):
        await (await mesh.publish(Ask())).result(Page, 30)
    with pytest.raises(RunFailed, match="cannot be sent. image: refers to"):
        await (await mesh.publish(Answer())).result(Page, 30)


async def test_data_that_only_looks_like_a_reference_arrives_as_it_was_sent(stack, mesh):
    class Hook(Event, name="hook"):
        payload: dict[str, Any]
        document: Blob | None = None

    class Seen(Hook, name="seen"): ...

    class Odd(AgentError, code="ODD"):
        payload: dict[str, Any]

    @agent(owner="b", subscribe=False, errors=[Odd])
    async def echo(hook: Hook) -> Hook:
        if not hook.document:
            raise Odd(payload=hook.payload)
        return hook

    @agent(owner="a")
    async def relay(hook: Hook, ctx: Context) -> Seen:
        with pytest.raises(CallFailed, match="ODD"):
            await ctx.call(echo, Hook(payload=hook.payload))
        payload = await ctx.once("charge", lambda: hook.payload)
        return Seen(**dict(await ctx.call(echo, Hook(payload=payload, document=Blob(b"real")))))

    await stack.serve(echo, relay)
    payload = {"copied": PDF.reference(), "inline": {"kind": "handfast.blob", "base64": "aGk="}}
    as_json = json.dumps({"payload": payload}).encode()
    for run in (await mesh.publish(Hook(payload=payload)), await mesh.publish_json("hook", as_json)):
        assert (await run.result(Seen, 30)).payload == payload
        assert await mesh.attachments(run.id) == [Blob(b"real")]


async def test_a_blob_from_once_survives_a_crash(stack, mesh, monkeypatch):
    process = await stack.spawn("teams.scanning", ack_wait=0.5)
    run = await mesh.publish(scanning.Upload(document=Blob(b"words")), run_id="r")
    await until(lambda: process.poll() is not None)
    (stack.folder / "go").touch()
    monkeypatch.setenv("TEST_FOLDER", str(stack.folder))
    await stack.serve(scanning.scanner, ack_wait=0.5)
    text = await (await run.result(scanning.Scanned, 30)).text.read()
    assert text.startswith(b"WORDS")
    assert [note["content"] for note in stack.notes("kept")] == [text.hex()] * 2
    assert len(stack.notes("scanned")) == 1
    assert await stored(mesh) == {"r": [5, 13]}
