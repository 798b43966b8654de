"""Files go in through the gateway and the command line, and come out again for those who may read them."""

import base64
import json

import pytest

from handfast import AgentError, Blob, Escalate, Event, Flow, agent
from handfast.cli.download import download
from handfast.cli.publish import publish
from handfast.contracts.exceptions import NotFound, TooLarge, UsageError

from support import until
from support.attachments import PDF, Read, Upload, stored

CONTENT = b"%PDF-\xff" * 50_000
INLINE = {"kind": "handfast.blob", "name": "claim.pdf", "base64": base64.b64encode(CONTENT).decode()}


class Bundle(Event, name="doc.bundle"):
    pages: list[Blob]
    count: int
    tags: list[str] = []


class Illegible(AgentError, code="ILLEGIBLE"): ...


@agent(owner="a", expose=True, errors={Illegible: Escalate("clerks")})
async def reader(upload: Upload) -> Read:
    if upload.note == "smudged":
        raise Illegible
    return Read(document=upload.document, head=(await upload.document.read())[:4])


@agent(owner="a")
async def binder(bundle: Bundle) -> None: ...


async def test_each_way_in_takes_a_file_and_stores_it_once(stack, mesh, gateway):
    await stack.serve(reader, binder)
    form, wait = {"files": {"document": ("claim.pdf", CONTENT)}}, "/api/events/doc.uploaded?wait=doc.read"
    cloud = {"specversion": "1.0", "id": "1", "source": "s", "type": "doc.uploaded", "data": {"document": INLINE}}
    for path, options in (
        (wait, form | {"headers": {"idempotency-key": "r"}}),
        (wait, {"json": {"document": INLINE}, "headers": {"idempotency-key": "r"}}),
        ("/api/agents/reader/call", form),
        ("/api/events?wait=doc.read", {"json": cloud, "headers": {"content-type": "application/cloudevents+json"}}),
    ):
        answer = (await gateway.post(path, **options)).json()
        assert answer["result"]["data"] == {"document": PDF.reference(), "head": "%PDF"}, answer

    async def over_mcp(document):
        call = {"name": "reader", "arguments": {"document": document}}
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
        return (await gateway.post("/mcp", json=body, headers={"accept": "application/json, text/event-stream"})).text

    assert PDF.sha256 in await over_mcp(INLINE)
    assert "document: refers to the attachment" in await over_mcp(PDF.reference())
    assert list((await stored(mesh)).values()) == [[PDF.size]] * 4

    files = [("pages", ("é.txt", b"1", "text/csv")), ("pages", ("claim.pdf", CONTENT, "application/octet-stream"))]
    fields, key = {"count": "2", "_json": '{"tags": ["a"]}'}, {"idempotency-key": "k"}
    (await gateway.post("/api/runs/r/events/doc.bundle", files=files, data=fields, headers=key)).raise_for_status()
    assert await mesh.run("r").result(Bundle) == Bundle(
        pages=[Blob(b"1", "é.txt", "text/csv"), PDF], count=2, tags=["a"]
    )
    assert (await stored(mesh))["r"] == [1, PDF.size]

    paths = (await gateway.get("/openapi.json")).json()["paths"]
    parts = paths["/api/events/doc.bundle"]["post"]["requestBody"]["content"]["multipart/form-data"]["schema"]
    assert parts["properties"]["pages"] == {"type": "array", "items": {"type": "string", "format": "binary"}}
    assert paths["/api/runs/{run_id}/attachments/{sha256}"]["get"]["x-roles"] == ["viewer", "publisher"]


async def test_a_form_for_a_flows_own_event_is_typed_by_its_schema(stack, mesh, gateway):
    fields = {"amount": {"type": "integer"}, "rate": {"type": "number"}, "hold": {"type": "boolean"}, "meta": {}}
    fields |= {"scan": {"type": "object", "x-blob": True}}
    flow = Flow("pay", owner="a", input="pay.asked", output="paid", schemas={"pay.asked": {"properties": fields}})
    flow.output("end", "{{input}}")
    await stack.serve(flow)
    inline = INLINE | {"base64": "aGVsbG8="}
    form = {"amount": "5", "rate": "0.12345678901234567890", "hold": "true", "_json": json.dumps({"meta": inline})}
    response = await gateway.post("/api/events/pay.asked?wait=paid", data=form, files={"scan": ("claim.pdf", CONTENT)})
    assert "0.12345678901234567890" in response.text
    data = response.json()["result"]["data"]
    assert data == {"amount": 5, "rate": data["rate"], "hold": True, "meta": inline, "scan": PDF.reference()}

    path, key = f"/api/runs/{response.json()['run_id']}/events/pay.asked", {"idempotency-key": "k"}
    later = {"scan": INLINE | {"base64": "aGk="}, "meta": inline}
    (await gateway.post(path, json=later, headers=key)).raise_for_status()
    assert list((await stored(mesh)).values()) == [[2, PDF.size]]


async def test_a_bad_upload_is_refused_with_its_reason_and_stores_nothing(stack, mesh, gateway):
    await stack.register(reader)
    part = b'--b\r\nContent-Disposition: form-data; name="document"; filename="a"\r\n\r\nabc'
    form = {"content-type": "multipart/form-data; boundary=b"}
    for options, why in (
        ({"json": {"document": PDF.reference()}}, "document: refers to the attachment 'claim.pdf'"),
        ({"json": {"document": "claim.pdf"}}, "document: must be an attachment"),
        ({"json": {"document": INLINE, "note": 1}}, "note: 1 is not of type"),
        ({"files": {"documnet": ("a", b"")}}, "documnet: is not a Blob field, so it takes no file. Did you mean"),
        ({"files": [("document", ("a", b""))] * 2}, "document: is given twice"),
        ({"files": {"document": ("a", b"", "pdf")}}, "document: 'pdf' is not a content type"),
        ({"files": {"document": (None, b"\xff")}}, "give the part a filename"),
        ({"files": {"_json": (None, b"[")}}, "not valid JSON"),
        ({"content": part, "headers": form}, "cut short"),
        ({"content": b"--b\r\nno header\r\n", "headers": form}, "not a multipart form"),
        ({"content": part, "headers": {"content-type": "multipart/form-data"}}, "no boundary"),
    ):
        response = await gateway.post("/api/events/doc.uploaded", **options)
        assert response.status_code == 422, response.text
        assert why in response.json()["detail"]
    assert await stored(mesh) == {}


async def test_a_download_is_never_a_page_and_is_only_for_those_who_may_read_it(stack, mesh, gateway):
    await stack.serve(reader)
    page = Blob(b"<script>alert(1)</script>", name='../é"\r\nX: y.html')
    shop, rival, clerk, other, viewer = (
        gateway.grant(f"user{number}", role)
        for number, role in enumerate(("publisher", "publisher", "approver:clerks", "approver:b", "viewer"))
    )
    upload = {"kind": "handfast.blob", "name": page.name, "base64": base64.b64encode(await page.read()).decode()}
    body = {"document": upload, "note": "smudged"}
    await gateway.post("/api/events/doc.uploaded", json=body, headers=shop | {"idempotency-key": "a/b"})
    await mesh.run("a/b").publish(Bundle(pages=[PDF], count=1), key="k")
    await mesh.publish(Bundle(pages=[], count=0), run_id="empty")
    [case] = await until(mesh.inbox)
    in_run, in_case = "/api/runs/a%2Fb/attachments", f"/api/inbox/{case.id}/attachments"
    for path, caller, status in (
        (f"{in_run}/{page.sha256}", rival, 403),
        (f"{in_run}/{page.sha256}", clerk, 403),
        (f"{in_case}/{page.sha256}", other, 403),
        (f"{in_case}/{PDF.sha256}", clerk, 404),
        (f"/api/runs/empty/attachments/{page.sha256}", viewer, 404),
        (f"{in_run}/nonsense", viewer, 404),
        (f"{in_run}/{page.sha256}", viewer, 200),
        (f"{in_run}/{page.sha256}", shop, 200),
        (f"{in_case}/{page.sha256}", clerk, 200),
    ):
        response = await gateway.get(path, headers=caller)
        assert response.status_code == status, path
    assert response.content == await page.read()
    assert response.headers["content-type"] == "text/html"
    assert response.headers["x-content-type-options"] == "nosniff"
    assert response.headers["content-disposition"] == (
        "attachment; filename=\"____X_ y.html\"; filename*=UTF-8''%C3%A9___X_%20y.html"
    )

    answer = {"action": "result", "result": {"document": INLINE | {"name": "typed.pdf"}}}
    (await gateway.post(f"/api/inbox/{case.id}/decide", json=answer, headers=clerk)).raise_for_status()
    assert await (await mesh.run("a/b").result(Read, 30)).document.read() == CONTENT


async def test_the_command_line_takes_files_and_saves_them_safely(stack, mesh, monkeypatch, capsys):
    await stack.serve(reader)
    (stack.folder / "typed.txt").write_bytes(b"typed")
    run = await mesh.publish(Upload(document=Blob(b"smudge", name="../\x1b[2Jscan.png"), note="smudged"), run_id="r")
    [case] = await until(mesh.inbox)
    done = await stack.cli("decide", case.id, "--result", "-", "--attach", "document=typed.txt", stdin=b"{}")
    assert done.status == 0, done.err
    assert await (await run.result(Read, 30)).document.read() == b"typed"

    monkeypatch.chdir(stack.folder)
    for name, value in stack.settings.items():
        monkeypatch.setenv(f"HANDFAST_{name.upper()}", value)
    await download("r", json=True)
    scan, typed = json.loads(capsys.readouterr().out)
    assert typed["name"] == "typed.txt"
    await download("r", scan["sha256"][:8])
    assert capsys.readouterr().out == "_[2Jscan.png\n"
    assert (stack.folder / "_[2Jscan.png").read_bytes() == b"smudge"
    with pytest.raises(UsageError, match="typed.txt exists"):
        await download("r", "typed.txt")
    with pytest.raises(NotFound, match="Did you mean 'typed.txt'"):
        await download("r", "typed.text")
    with pytest.raises(UsageError, match="like --attach document=claim.pdf"):
        await publish("doc.uploaded", attach=["typed.txt"])
    (stack.folder / "big").write_bytes(bytes(2000))
    monkeypatch.setenv("HANDFAST_MAX_EVENT_BYTES", "1024")
    with pytest.raises(TooLarge, match="'big' has 2,000 bytes, which is over the limit of 1,024"):
        await publish("doc.uploaded", attach=["document=big"])
