"""A new run id or key has a limited length, and a stored one is good at any length."""

import pytest

from handfast import agent
from handfast.contracts.exceptions import InvalidEvent
from handfast.contracts.ids import LONGEST_ID

from support.events import Answer, Ask

LONGEST, TOO_LONG = "x" * LONGEST_ID, "x" * (LONGEST_ID + 1)
SAYS = "1,025 characters, and the limit is 1,024"


@agent(owner="a", expose=True)
async def echo(ask: Ask) -> Answer:
    return Answer(text=ask.text)


async def test_every_way_in_refuses_a_longer_id_and_stores_nothing(stack, gateway):
    await stack.register(echo)
    run = await stack.mesh.publish(Ask(), run_id=LONGEST)
    await run.publish(Ask(), key=LONGEST)
    stored = len(await stack.facts())
    for attempt in (stack.mesh.publish(Ask(), run_id=TOO_LONG), run.publish(Ask(), key=TOO_LONG)):
        with pytest.raises(InvalidEvent, match=SAYS):
            await attempt
    for path in ("/api/events/test.ask", "/api/agents/echo/call", f"/api/runs/{LONGEST}/events/test.ask"):
        refused = await gateway.post(path, json={}, headers={"Idempotency-Key": TOO_LONG})
        assert refused.status_code == 422
        assert SAYS in refused.text
    cloud = {"ce-specversion": "1.0", "ce-source": "s", "ce-id": TOO_LONG[2:], "ce-type": "test.ask"}
    assert SAYS in (await gateway.post("/api/events", json={}, headers=cloud)).text
    params = {"name": "echo", "arguments": {}, "_meta": {"handfast/run_id": TOO_LONG}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    assert (
        SAYS in (await gateway.post("/mcp", json=call, headers={"accept": "application/json, text/event-stream"})).text
    )
    assert SAYS in (await stack.cli("publish", "test.ask", "-", "--run-id", TOO_LONG, stdin=b"{}")).err
    assert len(await stack.facts()) == stored


async def test_a_stored_run_with_a_longer_id_can_be_read_and_published_again(stack, gateway, monkeypatch):
    await stack.serve(echo)
    old = "x" * 20_000
    with monkeypatch.context() as earlier:
        for module in ("engine.publisher", "coordinator.run"):
            earlier.setattr(f"handfast.{module}.LONGEST_ID", len(old))
        await (await stack.mesh.publish(Ask(text="first"), run_id=old)).publish(Ask(text="second"), key=old)
    run = await stack.mesh.publish(Ask(text="first"), run_id=old)
    assert (await (await run.publish(Ask(text="second"), key=old)).result(Answer)).text == "second"
    assert (await gateway.get(f"/api/runs/{old}")).json()["run_id"] == old
    assert [one["run_id"] for one in (await gateway.get("/api/runs")).json()] == [old]
