"""Slow, silent and departed clients do not use up the gateway."""

import asyncio
import contextlib
import json
import os
import re
import sys

import httpx
import psutil
import pytest

from handfast import AgentError, Escalate, agent
from handfast.bus.server import child
from handfast.gateway import connections

from support import HANDFAST, until
from support.events import Answer, Ask
from support.gateway import ADMIN, bearer

SIGNED_IN = f"Host: a\r\nAuthorization: Bearer {ADMIN}\r\n"
HALF_THE_HEADERS = "GET /healthz HTTP/1.1\r\nHo"
HALF_A_BODY = f"POST /api/events/test.ask HTTP/1.1\r\n{SIGNED_IN}Content-Length: 900000\r\n\r\n{{"
WAIT = f"GET /api/runs/r/result?type=test.answer&timeout=300 HTTP/1.1\r\n{SIGNED_IN}\r\n"


class Unsure(AgentError, code="UNSURE"): ...


@agent(owner="a", errors={Unsure: Escalate("people")}, expose=True)
async def parks(ask: Ask) -> Answer:
    raise Unsure


@pytest.fixture
async def send():
    """Return a function that opens a connection and sends text. The connections are closed after the test."""
    writers = []

    async def opened(url, text):
        reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(url).port)
        writers.append(writer)
        writer.write(text.encode())
        return reader, writer

    yield opened
    for writer in writers:
        writer.close()


@pytest.fixture
def fast_clock(monkeypatch):
    monkeypatch.setattr(connections, "_TICK", 0.02)


async def all_of(reader):
    """Return what the gateway has sent by the time that it closes the connection."""
    with contextlib.suppress(ConnectionError):
        return await reader.read()
    return b""


def post(path, body, headers=""):
    text = json.dumps(body)
    kinds = "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
    return f"POST {path} HTTP/1.1\r\n{SIGNED_IN}{kinds}{headers}Content-Length: {len(text)}\r\n\r\n{text}"


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


@pytest.mark.parametrize(
    ("text", "statuses"),
    [
        ("", []),
        (HALF_THE_HEADERS, [408]),
        (HALF_A_BODY, [408]),
        (HALF_A_BODY.replace(ADMIN, "wrong"), [401]),
        ("GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n" + HALF_THE_HEADERS, [200, 408]),
    ],
)
async def test_a_half_sent_request_times_out(fast_clock, gateway, send, text, statuses):
    reader, _ = await send(gateway.url, text)
    assert list(map(int, re.findall(rb"HTTP/1.1 (\d+)", await all_of(reader)))) == statuses


@pytest.mark.parametrize("text", [HALF_THE_HEADERS, HALF_A_BODY])
async def test_a_trickle_does_not_keep_a_request_alive(fast_clock, gateway, send, text):
    reader, writer = await send(gateway.url, text)
    closed = asyncio.create_task(all_of(reader))
    while not (await asyncio.wait([closed], timeout=connections._TICK))[0]:
        writer.write(b"x")
    assert closed.result()[:12] in (b"HTTP/1.1 408", b"")


async def test_a_steady_upload_and_a_long_wait_outlast_the_limits(fast_clock, stack, gateway, send):
    await stack.serve(parks)
    ticks = 3 * connections.BODY_SECONDS
    request = post("/api/events/test.ask?wait=test.answer&timeout=1", {"text": "x" * 4096 * ticks})
    reader, writer = await send(gateway.url, "")
    for start in range(0, len(request), 4096):
        writer.write(request[start : start + 4096].encode())
        await asyncio.sleep(connections._TICK)
    assert await reader.readline() == b"HTTP/1.1 202 Accepted\r\n"


async def test_a_response_that_is_not_read_times_out(fast_clock, stack, gateway, send):
    await stack.mesh.publish(Ask(text="x" * 20_000_000), run_id="r")
    _, writer = await send(gateway.url, f"GET /api/runs/r HTTP/1.1\r\n{SIGNED_IN}\r\n")
    writer.transport.pause_reading()
    stalled = gateway.app.state.connections._stalled
    await until(lambda: any(one.transport.get_write_buffer_size() for one in stalled))
    await until(lambda: not stalled)


MESSAGE = {"messageId": "m", "role": "ROLE_USER", "parts": [{"data": {}}]}
MCP_META = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
MCP_HEADERS = "Mcp-Protocol-Version: 2026-07-28\r\nMcp-Method: tools/call\r\nMcp-Name: parks\r\n"
WAITS = {
    "result": WAIT,
    "stream": f"GET /api/runs/r/events HTTP/1.1\r\n{SIGNED_IN}\r\n",
    "publish": post("/api/events/test.ask?wait=test.answer&timeout=300", {}),
    "add": post("/api/runs/r/events/test.ask?wait=test.answer&timeout=300", {}, "Idempotency-Key: k\r\n"),
    "call": post("/api/agents/parks/call?timeout=300", {}),
    "mcp": post("/mcp", rpc("tools/call", name="parks", arguments={}, _meta=MCP_META), MCP_HEADERS),
    "older mcp": post("/mcp", rpc("tools/call", name="parks", arguments={})),
    "a2a": post("/a2a/parks?A2A-Version=1.0", rpc("SendMessage", message=MESSAGE)),
    "a2a stream": post("/a2a/parks?A2A-Version=1.0", rpc("SendStreamingMessage", message=MESSAGE)),
}


@pytest.mark.parametrize("kind", WAITS)
async def test_a_wait_ends_when_its_client_leaves(stack, gateway, send, monkeypatch, caplog, kind):
    monkeypatch.setattr("handfast.gateway.mcp_tools.USUAL_WAIT", 300)
    await stack.serve(parks)
    await stack.mesh.publish(Ask(), run_id="r")
    _, writer = await send(gateway.url, WAITS[kind])
    cases = 1 if kind in ("result", "stream") else 2

    async def is_parked():
        return await stack.mesh.inbox_size() == cases and gateway.server.server_state.tasks

    await until(is_parked)
    writer.close()
    await until(lambda: not gateway.server.server_state.tasks)
    assert await stack.mesh.inbox_size() == cases, "the run goes on"
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_waits_cannot_take_the_last_connections(stack, gateway, send, monkeypatch):
    async def is_refused():
        return (await gateway.get("/api/me")).status_code == 503

    monkeypatch.setattr(connections, "_MOST_CONNECTIONS", 20)
    await stack.serve(parks)
    await stack.mesh.publish(Ask(), run_id="r")
    readers = [(await send(gateway.url, WAIT))[0] for _ in range(18)]
    await until(is_refused)
    for _ in range(30):
        await send(gateway.url, HALF_THE_HEADERS)
    async with httpx.AsyncClient(base_url=gateway.url) as probe:
        assert (await probe.get("/healthz")).status_code == 200
    await stack.mesh.decide((await until(stack.mesh.inbox))[0].id, result={})
    assert {await reader.readline() for reader in readers} == {b"HTTP/1.1 200 OK\r\n"}


@pytest.mark.skipif(sys.platform != "linux", reason="it lowers another process's limit")
async def test_a_flood_neither_shuts_the_gateway_nor_fills_its_log(stack, send):
    process = stack.start("gateway", "--port=0", token=ADMIN)
    url = (await until(lambda: re.search(r"is at (\S+)\n", process.log.read_text())))[1]
    psutil.Process(process.pid).rlimit(psutil.RLIMIT_NOFILE, (256, 256))
    for text in (HALF_THE_HEADERS, HALF_A_BODY, "", "not HTTP\r\n\r\n") * 150:
        await send(url, text)
    async with httpx.AsyncClient(base_url=url, headers=bearer(ADMIN), timeout=60) as client:
        assert (await client.get("/healthz")).status_code == 200
        assert (await client.get("/api/runs")).json() == []
    said = process.log.read_text()
    assert said.count("limit of 128 connections") == 1
    assert len(said.splitlines()) < 10, said


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
async def test_the_administrators_token_is_shown_only_at_a_terminal(stack):
    async def signs_in(url, token):
        async with httpx.AsyncClient(headers=bearer(token), timeout=60) as client:
            return (await client.get(f"{url}/api/me")).json()["roles"] == ["admin"]

    logged = stack.start("gateway", "--port=0", cwd=stack.folder)
    url = (await until(lambda: re.search(r"is at (\S+)\. .*--role admin", logged.log.read_text())))[1]
    assert await signs_in(url, (await stack.cli("token", "me", "--role", "admin")).out.strip())
    assert "hf_" not in logged.log.read_text()

    ours, theirs = os.openpty()
    process = child.spawn([*HANDFAST, "gateway", "--port=0"], env=stack.environment(), stderr=theirs)
    os.close(theirs)
    try:
        shown = ""
        while not (link := re.search(r"(http\S+)/#token=(\S+)\s", shown)):
            shown += (await asyncio.to_thread(os.read, ours, 4096)).decode()
        assert await signs_in(*link.groups())
    finally:
        child.stop(process)
        os.close(ours)
