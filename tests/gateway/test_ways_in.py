"""Every way in keeps a number's digits, and takes each valid CloudEvent whose data is JSON or absent."""

import base64
import json
from decimal import Decimal
from typing import Any

import pytest

from handfast import Add, AgentError, Compute, Context, Escalate, Event, Rename, agent
from handfast.contracts.exceptions import InvalidEvent, UsageError

from support import until
from support.events import Answer

AMOUNT = "99999999999999.99"
DATA = f'{{"amount": {AMOUNT}, "fee": 0.10}}'


class Pay(Event, name="pay"):
    amount: Decimal
    fee: Decimal


class Unsure(AgentError, code="UNSURE"): ...


@agent(owner="a", expose=True)
def pay(given: Pay) -> Answer:
    return Answer(text=f"{given.amount} {given.fee}")


async def test_a_number_keeps_its_digits_on_every_way_in(stack, gateway):
    await stack.serve(pay)
    cloud = f'{{"specversion": "1.0", "id": "1", "source": "s", "type": "pay", "data": {DATA}}}'
    mcp = f'{{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {{"name": "pay", "arguments": {DATA}}}}}'
    message = f'{{"messageId": "m", "role": "ROLE_USER", "parts": [{{"data": {DATA}}}]}}'
    a2a = f'{{"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {{"message": {message}}}}}'
    for path, body, content_type in [
        ("/api/events/pay?wait=test.answer", DATA, "application/json"),
        ("/api/events?wait=test.answer", cloud, "application/cloudevents+json"),
        ("/api/agents/pay/call", DATA, "application/json"),
        ("/mcp", mcp, "application/json"),
        ("/a2a/pay", a2a, "application/json"),
    ]:
        headers = {"content-type": content_type, "accept": "application/json, text/event-stream", "a2a-version": "1.0"}
        assert f"{AMOUNT} 0.10" in (await gateway.post(path, content=body, headers=headers)).text, path
    assert (await stack.cli("publish", "pay", "-", "--wait", "test.answer", stdin=DATA.encode())).json == {
        "text": f"{AMOUNT} 0.10"
    }
    newest = (await gateway.get("/api/runs")).json()[0]["run_id"]
    assert AMOUNT in (await gateway.get(f"/api/runs/{newest}")).text


async def test_a_decision_and_metadata_keep_their_digits(stack, mesh, gateway):
    seen = []

    @agent(owner="a", errors={Unsure: Escalate("people")})
    def unsure(given: Answer, ctx: Context) -> Pay:
        seen.append(ctx.metadata["cap"])
        raise Unsure

    await stack.serve(unsure)
    started = await gateway.post(
        "/api/events/test.answer", json={}, headers={"handfast-metadata": f'{{"cap": {AMOUNT}}}'}
    )
    [case] = await until(mesh.inbox)
    body, headers = f'{{"action": "result", "result": {DATA}}}', {"content-type": "application/json"}
    (await gateway.post(f"/api/inbox/{case.id}/decide", content=body, headers=headers)).raise_for_status()
    result = await mesh.run(started.json()["run_id"]).result(Pay, timeout=30)
    assert (str(result.amount), str(result.fee), seen) == (AMOUNT, "0.10", [Decimal(AMOUNT)])
    with pytest.raises(UsageError, match="ids.1 would arrive as another"):
        await mesh.publish(Answer(), metadata={"ids": [1, (2,)]})


async def test_a_conversion_computes_with_the_types_of_the_version_that_was_sent(stack, mesh):
    changes = [Rename("amount", "net"), Add("tip", Decimal("1.00")), Add("tax", Decimal("2.00"))]

    class Later(
        Event, name="pay", version=2, changes={2: [*changes, Compute("gross", "tip + tax + net + fee + tip - tax + 1")]}
    ):
        net: Decimal
        tip: Decimal
        tax: Decimal
        gross: Decimal

    @agent(owner="b")
    def total(given: Later) -> Answer:
        return Answer(text=f"{given.net} {given.gross}")

    await stack.register(agent(owner="a", name="knows", subscribe=False)(pay.handler))
    await stack.serve(total)
    run = await mesh.publish_json("pay", DATA.encode(), version=1)
    assert (await run.result(Answer, timeout=30)).text == f"{AMOUNT} 100000000000003.09"
    with pytest.raises(InvalidEvent, match="amount"):
        await mesh.publish_json("pay", b'{"amount": "much", "fee": 0}', version=1)


class Anything(Event, name="com.example.some_event"):
    message: str = ""
    data: Any = None


async def test_every_cloudevent_with_json_data_or_none_is_taken(stack, gateway):
    @agent(owner="a")
    def take(event: Anything, ctx: Context) -> Answer:
        return Answer(text=json.dumps([event.message, event.data, ctx.metadata.get("cloudevent")], ensure_ascii=False))

    await stack.serve(take)
    required = {"specversion": "1.0", "source": "//example.com/a", "type": "com.example.some_event"}
    structured = [
        ({}, ["", None, None]),
        ({"data": None, "datacontenttype": None, "subject": None}, ["", None, None]),
        ({"datacontenttype": "application/xml"}, ["", None, None]),
        ({"data": "Hello, 🌎!", "datacontenttype": "Application/JSON; charset=utf-8"}, ["", "Hello, 🌎!", None]),
        (
            {"data": ["Hello", 0], "dataversion": "2027-01", "n": 5},
            ["", ["Hello", 0], {"dataversion": "2027-01", "n": 5}],
        ),
        ({"data_base64": base64.b64encode(b'{"message":"hi"}').decode(), "dataversion": 1}, ["hi", None, None]),
    ]
    binary = [
        ({}, b"", ["", None, None]),
        ({"content-type": "text/plain"}, b"", ["", None, None]),
        ({"ce-more": '{"a": 5}'}, b'{"message":"hi"}\n', ["hi", None, {"more": '{"a": 5}'}]),
        (
            {"content-type": "text/json", "ce-subject": '"%E2%82%AC \\"1\\""'},
            b"false",
            ["", False, {"subject": '€ "1"'}],
        ),
    ]
    requests = [
        ({"content-type": "application/cloudevents+json"}, json.dumps(required | more | {"id": f"s{number}"}), wanted)
        for number, (more, wanted) in enumerate(structured)
    ]
    for number, (headers, body, wanted) in enumerate(binary):
        requests.append(
            (headers | {f"ce-{name}": value for name, value in (required | {"id": f"b{number}"}).items()}, body, wanted)
        )
    for headers, body, wanted in requests:
        response = await gateway.post("/api/events?wait=test.answer", content=body, headers=headers)
        assert response.status_code == 200, response.text
        assert json.loads(response.json()["result"]["data"]["text"]) == wanted
    refused = await gateway.post(
        "/api/events", content="<a/>", headers=requests[-1][0] | {"content-type": "application/xml"}
    )
    assert "Send its data as JSON" in refused.text
