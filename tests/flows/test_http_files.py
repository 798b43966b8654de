"""An http node sends a Blob as a file, and never sends its reference instead."""

import json
from typing import Any

import pytest
from aiohttp import web

from handfast import Blob, Event, Flow, RunFailed, agent
from handfast.contracts.exceptions import HandfastError
from handfast.core.encoding import draft
from handfast.core.entries import Output
from handfast.core.facts import OUT, ROOT, Address

from support import on_loopback
from support.attachments import PDF, stranger
from support.events import Answer

MULTIPART = {"Content-Type": "multipart/form-data"}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


class Claim(Event, name="claim"):
    document: Blob
    pages: list[Blob] = []
    spare: Blob | None = None
    payload: dict[str, Any] = {}


@agent(owner="b", subscribe=False)
def declares(claim: Claim) -> None: ...


async def test_a_blob_is_sent_as_the_body_or_as_a_part_and_the_same_again_on_a_retry(stack, mesh):
    received, tries, parts = {}, [], []

    async def handle(request):
        if request.path != "/form":
            received[request.path] = request.headers["content-type"], await request.read()
        elif not tries:
            tries.append((request.headers["content-type"], request.headers["idempotency-key"]))
            return web.Response(status=503)
        else:
            tries.append((request.headers["content-type"], request.headers["idempotency-key"]))
            async for part in await request.multipart():
                parts.append((part.name, part.filename, part.headers.get("content-type"), await part.read()))
        return web.json_response({"echo": stranger().reference()})

    async with on_loopback(handle) as url:
        flow, post = Flow("f", owner="a", input=Claim, output=Answer, state={"kept": {}}), {"method": "POST"}
        fields = {"n": 1.5, "file": "{{input.document}}", "page": "{{input.pages}}", "spare": "{{input.spare}}"}
        retrying = {"HTTP_UNAVAILABLE": [{"retry": {"attempts": 2, "delay": 0}}]}
        either = "{{input.spare != null ? input.spare : input.document}}"
        flow.chain(
            flow.http("own", f"{url}/own", **post, body="{{input.document}}", set={"kept": "{{input.document}}"}),
            flow.http("other", f"{url}/other", **post, body=either, headers={"Content-Type": "application/json"}),
            flow.http("untyped", f"{url}/untyped", **post, body="{{state.kept}}"),
            flow.http("echo", f"{url}/echo", **post, body="{{own.output.body.echo}}"),
            flow.http("data", f"{url}/data", **post, body="{{input.payload}}"),
            flow.http("form", f"{url}/form", **post, body=fields, headers=MULTIPART, errors=retrying),
            flow.output("end", {"text": "{{form.output.body.echo.name}}"}),
        )
        await stack.serve(declares, flow)
        run = await mesh.publish(Claim(document=PDF, pages=[Blob(b"1", "1.txt")], payload=PDF.reference()))
        assert (await run.result(Answer, 30)).text == "other.txt"

        # A publisher that speaks the wire protocol passes no check.
        data = json.dumps({"document": PDF.reference(), "pages": [], "spare": None, "payload": {}}).encode()
        address = Address("wire", OUT, ROOT, "0" * 24, "claim")
        await mesh.bus.log.append(draft(address, Output(type="claim", version=1), data, {}))
        with pytest.raises(RunFailed, match="the file 'claim.pdf' cannot be sent"):
            await mesh.run("wire").result(Answer, 30)
    content = await PDF.read()
    assert json.loads(received["/echo"][1]) == stranger().reference()
    assert received["/own"] == received["/untyped"] == ("application/pdf", content)
    assert received["/other"] == ("application/json", content)
    assert json.loads(received["/data"][1]) == PDF.reference()
    assert tries[0] == tries[1]
    assert parts == [
        ("n", None, None, b"1.5"),
        ("file", "claim.pdf", "application/pdf", content),
        ("page", "1.txt", "text/plain", b"1"),
    ]


async def test_a_blob_of_which_only_the_reference_would_be_sent_is_refused_at_the_start(stack):
    fix = "make it the whole body, or a field of a body with the header Content-Type: multipart/form-data"
    for request, problem in (
        ({"body": {"file": "{{input.document}}"}}, fix),
        ({"body": "{{input}}"}, fix),
        ({"body": "{{input.pages}}"}, fix),
        ({"body": "file: {{input.document}}"}, fix),
        ({"body": {"file": "{{input.spare}}"}, "headers": FORM}, fix),
        ({"query": {"file": "{{input.document}}"}}, fix),
        ({"headers": {"X-File": "{{input.document}}"}}, fix),
        ({"body": "{{input.document}}", "headers": MULTIPART}, "whose fields are its parts"),
        ({"body": {"a": {"b": "{{input.document}}"}}, "headers": MULTIPART}, "plain values"),
    ):
        flow = Flow("f", owner="a", input=Claim, output=Answer)
        flow.chain(flow.http("post", "http://127.0.0.1/", method="POST", **request), flow.output("end", {}))
        with pytest.raises(HandfastError, match=problem):
            await stack.serve(declares, flow)
