"""Every way in gives a short refusal to a large invalid body, and no route ignores a query parameter."""

import json
import re
import sys
from pathlib import Path

import httpx
import pytest
from fastapi.routing import iter_route_contexts
from pydantic import BaseModel, create_model

from handfast import AgentError, Escalate, Event, agent
from handfast.contracts.events import type_of
from handfast.contracts.exceptions import InvalidEvent
from handfast.contracts.ids import LONGEST_ID
from handfast.engine.publisher import Start
from handfast.gateway.guard import OPEN_PATHS

from support import step_when, until
from support.events import Ask
from support.gateway import ADMIN, bearer

HEADERS = {"accept": "application/json, text/event-stream", "a2a-version": "1.0"}


class Line(BaseModel):
    sku: str
    cents: int


Address = create_model("Address", **{f"line_{number}": (str, ...) for number in range(30)})


class Order(Event, name="order"):
    lines: list[Line] | None = None
    address: Address | None = None


class Unsure(AgentError, code="UNSURE"): ...


@agent(owner="a", expose=True)
async def take(order: Order) -> None: ...


@agent(owner="a", errors={Unsure: Escalate("people")})
async def parks(ask: Ask) -> Order:
    raise Unsure


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def message(**fields):
    return rpc("SendMessage", message={"messageId": "m", "role": "ROLE_USER", "parts": [{"data": {}}]} | fields)


def peak_megabytes(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) // 1024


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak of memory from /proc")
async def test_each_route_refuses_a_large_body_in_few_words_and_little_memory(stack):
    await stack.serve(take, parks)
    await stack.mesh.publish(Ask(), run_id="r")
    decide = f"/api/inbox/{(await until(stack.mesh.inbox))[0].id}/decide"
    process = stack.start("gateway", "--port=0", token=ADMIN)
    url = (await until(lambda: re.search(r"is at (\S+)\n", process.log.read_text())))[1]
    empty, keys = [{}] * 200_000, dict.fromkeys(map(str, range(100_000)), 0)
    bad, first = {"lines": empty}, "lines.0.sku: is required"
    cloud = json.dumps({"specversion": "1.0", "id": "1", "source": "s", "type": "order", "data": bad})
    async with httpx.AsyncClient(base_url=url, headers=bearer(ADMIN) | HEADERS, timeout=60) as client:
        for path in ("/mcp", "/a2a/take"):  # These load their libraries.
            await client.post(path, json={})
        before = peak_megabytes(process)
        for path, request, says in [
            ("/api/events/order", {"json": bad}, first),
            ("/api/events/order", {"json": {"address": bad}}, "address.line_0: is required"),
            ("/api/events/order", {"files": {"_json": (None, json.dumps(bad))}}, first),
            ("/api/events", {"content": cloud, "headers": {"content-type": "application/cloudevents+json"}}, first),
            ("/api/runs/r/events/order", {"json": bad, "headers": {"idempotency-key": "k"}}, first),
            ("/api/agents/take/call", {"json": bad}, first),
            (decide, {"json": {"action": "result", "result": bad}}, first),
            (decide, {"json": keys}, "0: Extra inputs"),
            (decide, {"json": {"action": "result", "result": {}, "type": "x" * 100_000}}, "does not return"),
            ("/api/runs/r/cancel", {"json": keys}, "0: Extra inputs"),
            ("/mcp", {"json": rpc("tools/call", name="take", arguments=bad)}, first),
            ("/mcp", {"json": rpc("tools/call", name="handfast_list_runs", arguments=keys)}, "0: Extra inputs"),
            ("/a2a/take", {"json": message(parts=[{"data": bad, "metadata": keys}])}, first),
            ("/a2a/take", {"json": message(parts=[{"text": json.dumps(bad)}])}, first),
            ("/a2a/take", {"json": message(parts=empty)}, "may have 65,536 bytes"),
            ("/a2a/take", {"json": message() | keys}, "may have 65,536 bytes"),
            ("/a2a/take", {"json": empty}, "may have 65,536 bytes"),
            ("/a2a/take", {"json": message(messageId="m" * (LONGEST_ID + 1))}, "the limit is 1,024"),
        ]:
            answer = (await client.post(path, **request)).text
            assert says in answer, path
            assert len(answer) < 10_000, path
            assert peak_megabytes(process) - before < 150, path
    assert process.log.stat().st_size < 10_000


async def test_a_client_and_a_worker_name_only_the_first_problems(stack):
    await stack.serve(take)
    data = json.dumps({"lines": [{}] * 100_000}).encode()
    with pytest.raises(InvalidEvent) as refused:
        await stack.mesh.publish_json("order", data)
    assert [problem.path for problem in refused.value.problems] == [("lines", 0, "sku"), ("lines", 0, "cents")]
    done = await stack.cli("publish", "order", "-", stdin=data)
    assert done.status == 2
    assert done.err.count("is required") == 2
    await stack.mesh.publisher.start_run(Start("unchecked"), type_of(Order), data)
    step = await step_when(stack.mesh.run("unchecked"), "take", "failed")
    assert "lines.0.sku" in step.model_dump_json()
    assert "lines.1." not in step.model_dump_json()


async def test_text_that_is_not_utf_8_is_refused_and_never_taken_for_other_text(gateway, stack):
    await stack.register(take)
    cloud_event = {"ce-specversion": "1.0", "ce-source": "shop", "ce-type": type_of(Order).name}
    path, order = f"/api/events/{type_of(Order).name}", {"lines": []}
    form = b'--b\r\nContent-Disposition: form-data; name="%b"; filename="%b"\r\n\r\nx\r\n--b--\r\n'
    as_a_form = {"content-type": "multipart/form-data; boundary=b"}
    for refused in (
        await gateway.post(f"{path}?label=customer%3DM%FCller", json=order),
        await gateway.get("/api/runs?label=customer%3DM%FCller"),
        await gateway.post(path, json=order, headers=cloud_event | {"ce-id": "M%FCller"}),
        await gateway.post(path, json=order, headers=cloud_event | {"ce-id": b"M\xfcller"}),
        await gateway.post(path, content=form % (b"M\xfcller", b"a"), headers=as_a_form),
        await gateway.post(path, content=form % (b"a", b"M\xfcller"), headers=as_a_form),
    ):
        assert (refused.status_code, "UTF-8" in refused.json()["detail"]) == (422, True), refused.text
    await gateway.post(f"{path}?label=customer%3DM%C3%BCller", json=order, headers=cloud_event | {"ce-id": "%C3%BC"})
    assert [(run.run_id, run.labels) for run in await stack.mesh.runs()] == [("shop#ü", {"customer": "Müller"})]


async def test_every_route_refuses_an_unknown_query_parameter_and_names_its_own(gateway):
    described = gateway.app.openapi()["paths"]
    routes = [route for route in iter_route_contexts(gateway.app.routes) if route.path not in (*OPEN_PATHS, "/assets")]
    for route in routes:
        for method in route.methods:
            refused = await gateway.request(method, re.sub("{.*?}", "x", route.path) + "?statsu=failed")
            assert refused.status_code == 422, route.path
            assert [(one["field"], one["kind"]) for one in refused.json()["errors"]] == [("statsu", "unknown")]
            for parameter in described.get(route.path_format, {}).get(method.lower(), {}).get("parameters", ()):
                assert parameter["in"] != "query" or parameter["name"] in refused.json()["detail"]
    detail = (await gateway.post("/api/events/x?timout=1")).json()["detail"]
    assert "Did you mean 'timeout'? It takes: wait, timeout, version, label, token_budget." in detail
    assert (await gateway.get("/?code=a&state=b")).status_code == 200, "a provider sends the browser back with these"
