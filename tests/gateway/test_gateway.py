"""The HTTP API."""

import asyncio
import json
from decimal import Decimal
from typing import Literal

import jsonschema_rs
import pytest
from cloudevents.core.bindings import http as binding
from cloudevents.core.v1.event import CloudEvent
from pydantic import BaseModel, Field, model_validator

from handfast import (
    AgentError,
    Context,
    Escalate,
    Event,
    Fallback,
    Flow,
    Mesh,
    Rename,
    RunFailed,
    agent,
    converter,
    join,
)
from handfast.contracts.schema.outline import outline
from handfast.gateway.routing import run_path

from support import restart, settled, until
from support.events import Answer, Ask, Left, Right
from support.gateway import serving
from support.openai_server import says


class Line(BaseModel):
    count: int = Field(gt=0)


class Order(Event, name="order.placed"):
    customer: str
    lines: list[Line] = []
    price: Decimal = Decimal(0)


class Down(AgentError, code="DOWN"):
    where: str = "here"


class Unsure(AgentError, code="UNSURE"): ...


def echo(**options):
    @agent(owner="a", errors={Down: [], Unsure: Escalate("people")}, **options)
    async def echo(ask: Ask, ctx: Context) -> Answer | None:
        echo.heard.append((ask.text, dict(ctx.metadata)))
        await echo.gate.wait()
        if ask.text == "ask" or (ask.text == "fail" and echo.down):
            raise Unsure if ask.text == "ask" else Down
        return None if ask.text == "nothing" else Answer(text=ask.text)

    echo.heard, echo.down, echo.gate = [], True, asyncio.Event()
    echo.gate.set()
    return echo


@agent(owner="shop")
async def shop(order: Order) -> Answer:
    return Answer(text=order.customer)


def problem(response, status):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert response.json()["status"] == status
    return response.json()


async def test_publishing_once_and_waiting(stack, gateway):
    await stack.serve(one := echo())
    headers = {"Idempotency-Key": "k/1", "Handfast-Metadata": '{"tenant": "t"}'}
    first = await gateway.post("/api/events/test.ask", json={"text": "hi"}, headers=headers)
    assert (first.status_code, first.json()["run_id"], first.json()["status"]) == (202, "k/1", "accepted")
    again = await gateway.post("/api/events/test.ask?wait=test.answer", json={"text": "hi"}, headers=headers)
    assert (again.status_code, again.json()["result"]) == (200, {"type": "test.answer", "data": {"text": "hi"}})
    problem(await gateway.post("/api/events/test.ask", json={"text": "other"}, headers=headers), 409)
    assert one.heard == [("hi", {"tenant": "t"})]
    assert (await gateway.get(first.headers["location"])).json()["published_by"] == "administrator"
    assert (await gateway.post("/api/events/test.answer", json={})).json()["status"] == "unhandled"


async def test_a_wait_that_times_out_can_be_taken_up_and_one_that_fails_keeps_its_code(stack, gateway):
    await stack.serve(one := echo())
    one.gate.clear()
    slow = await gateway.post("/api/events/test.ask?wait=test.answer&timeout=0.05", json={"text": "fail"})
    assert (slow.status_code, slow.json()["status"]) == (202, "waiting")
    one.gate.set()
    failure = problem(await gateway.get(f"{slow.headers['location']}/result?type=test.answer"), 424)["failure"]
    assert (failure["code"], failure["agent"], failure["detail"]) == ("DOWN", "echo", {"where": "here"})


@pytest.mark.parametrize("encode", [binding.to_binary_event, binding.to_structured_event])
async def test_a_cloudevent_from_the_official_sdk_starts_one_run(stack, gateway, encode):
    await stack.serve(one := echo())
    attributes = {"type": "test.ask", "source": "/crm é", "id": "7", "datacontenttype": "application/json"}
    message = encode(CloudEvent(attributes | {"subject": "s", "tenant": "t"}, {"text": "hi"}))
    for path in ("/api/events", "/api/events/test.ask"):
        sent = await gateway.post(f"{path}?wait=test.answer", headers=message.headers, content=message.body)
        assert (sent.json()["run_id"], sent.json()["result"]["data"]) == ("/crm é#7", {"text": "hi"})
    problem(await gateway.post("/api/events/test.answer", headers=message.headers, content=message.body), 422)
    [(_, metadata)] = one.heard
    assert (metadata["cloudevent"]["subject"], metadata["cloudevent"]["tenant"]) == ("s", "t")


async def test_a_publisher_adds_a_later_event_to_its_own_run_once(stack, gateway):
    await stack.serve(one := echo())
    own, other = (gateway.grant(name, "publisher") | {"Idempotency-Key": "k"} for name in ("own", "other"))
    await gateway.post("/api/events/test.ask", json={"text": "first"}, headers=own)
    path = "/api/runs/k/events/test.ask"
    for _ in range(2):
        assert (await gateway.post(path, json={"text": "later"}, headers=own)).status_code == 202
    problem(await gateway.post(path, json={"text": "changed"}, headers=own), 409)
    problem(await gateway.post(path, json={"text": "later"}, headers=other), 403)
    problem(await gateway.post(path, json={"text": "no key"}), 422)
    problem(await gateway.post("/api/runs/k/events/test.answer", json={}, headers=own), 403)
    other_type = {"ce-specversion": "1.0", "ce-id": "1", "ce-source": "s", "ce-type": "test.left"}
    problem(await gateway.post(path, json={}, headers=own | other_type), 422)
    await settled(run := stack.mesh.run("k"))
    assert sorted(text for text, _ in one.heard) == ["first", "later"]
    assert [row.published_by for row in await run.audit() if row.kind == "event"] == ["own", "own"]


@pytest.mark.soak
async def test_only_a_viewer_is_told_the_text_of_an_unhandled_exception(stack, gateway):
    @agent(owner="a")
    async def broken(ask: Ask) -> Left:
        raise ValueError("internals")

    @join(owner="b", deadline=60)
    def both(ask: Ask, left: Left) -> Answer: ...

    @agent(owner="b", subscribe=False)
    async def caller(ask: Ask, ctx: Context) -> Left:
        return await ctx.call(broken, ask)

    class Checked(Event, name="checked"):
        @model_validator(mode="after")
        def look_up(self):
            raise ConnectionError("internals at postgres://admin:hunter2@db")

    @agent(owner="b")
    async def picky(checked: Checked) -> None: ...

    await stack.serve(broken, both, caller, picky)
    told = problem(await gateway.post("/api/agents/picky/call", json={}), 424)["detail"]
    assert ("internals" in told, "hunter2" in told) == (True, False)
    for path in ("agents/broken/call", "agents/caller/call", "agents/picky/call", "events/test.ask?wait=test.answer"):
        refused = await gateway.post(f"/api/{path}", json={}, headers=gateway.grant("shop", "publisher"))
        assert "internals" not in str(problem(refused, 424))
    assert "internals" in problem(await gateway.post("/api/agents/broken/call", json={}), 424)["detail"]


async def test_bad_input_is_named_and_starts_nothing(stack, gateway):
    await stack.register(shop)
    found = problem(await gateway.post("/api/events/order.placed", json={"lines": [{"count": 0}], "price": "1,5"}), 422)
    assert {error["field"] for error in found["errors"]} == {"customer", "lines.0.count", "price"}
    assert (
        "Did you mean 'order.placed'" in problem(await gateway.post("/api/events/order.plced", json={}), 404)["detail"]
    )
    for body in (b"", b"{", b"\xff\xfe\x00", b"[" * 100_000, b'{"customer": "a", "customer": "b"}'):
        problem(await gateway.post("/api/events/order.placed", content=body), 422)
    problem(await gateway.post("/api/events", json={"customer": "a"}), 422)
    problem(await gateway.post("/api/events/order.placed?wait=nothing", json={"customer": "a"}), 404)
    problem(await gateway.get("/api/runs?limit=0"), 422)
    problem(await gateway.get("/api/nothing"), 404)
    problem(await gateway.delete("/api/runs"), 405)
    assert await stack.facts() == []
    saved = '{"customer": "a", "prise": "1.5"}\r\n'.encode("utf-8-sig")
    taken = await gateway.post("/api/events/order.placed", content=saved)
    assert (taken.status_code, "Did you mean 'price'" in taken.json()["warnings"][0]) == (202, True)


async def test_the_size_limit_holds_with_and_without_a_length(stack):
    async def chunks():
        for _ in range(10):
            yield b" " * 1000

    await stack.register(shop)
    async with Mesh(**stack.settings, max_event_bytes=5000) as small, serving(stack, small) as gateway:
        for path in ("/api/events/order.placed", "/api/inbox/x/decide"):
            for content in (b" " * 5001, chunks()):
                problem(await gateway.post(path, content=content, headers={"Content-Type": "application/json"}), 413)


@pytest.mark.parametrize("run_id", ["a/b?c#d", "100% é", "", "..", "=..", "x/cancel", "\udc80"])
async def test_any_run_id_has_a_path(stack, gateway, run_id):
    await stack.mesh.publish(Ask(), run_id=run_id)
    assert (await gateway.get(run_path(run_id))).json()["run_id"] == run_id
    assert [run["run_id"] for run in (await gateway.get("/api/runs")).json()] == [run_id]


async def test_a_call_reaches_one_agent_and_no_subscriber(stack, gateway):
    @agent(owner="b")
    async def bystander(ask: Ask) -> None: ...

    @agent(owner="b")
    async def follower(answer: Answer) -> None: ...

    await stack.serve(one := echo(), bystander, follower)
    headers = {"Idempotency-Key": "c"}
    for _ in range(2):
        called = await gateway.post("/api/agents/echo/call", json={"text": "hi"}, headers=headers)
        assert called.json()["result"] == {"type": "test.answer", "data": {"text": "hi"}}
    problem(await gateway.post("/api/events/test.ask", json={"text": "hi"}, headers=headers), 409)
    problem(await gateway.post("/api/agents/bystander/call", json={"text": "hi"}, headers=headers), 409)
    problem(await gateway.post("/api/agents/echo/call", json={"text": 1}), 422)
    run = (await gateway.get("/api/runs/c")).json()
    assert (run["status"], run["called"], [step["agent"] for step in run["steps"]]) == ("completed", "echo", ["echo"])
    assert [event["type"] for event in run["events"]] == ["test.ask", "test.answer"]
    assert (len(one.heard), await stack.facts(kind="out"), len(await stack.mesh.runs())) == (1, [], 1)
    nothing = await gateway.post("/api/agents/echo/call", json={"text": "nothing"})
    assert nothing.json()["result"] == {"type": None, "data": None}


async def test_a_call_that_fails_can_be_redriven_and_still_reaches_no_subscriber(stack, mesh):
    await stack.serve(one := echo(subscribe=False))
    run = await mesh.call("echo", Ask(text="fail"))
    for wait in (run.answer(), run.result(Answer)):
        with pytest.raises(RunFailed, match="DOWN"):
            await wait
    assert [found.run_id for found in await mesh.runs(failed=True)] == [run.id]
    one.down = False
    await mesh.redrive(run.id)
    assert await mesh.run(run.id).result(Answer) == Answer(text="fail")
    assert ((await run.answer()).data, await stack.facts(kind="out")) == ({"text": "fail"}, [])


async def test_a_call_climbs_its_ladder_and_can_be_cancelled(stack, mesh):
    @agent(owner="a", errors={Down: Fallback("echo")})
    async def first(ask: Ask) -> Answer | None:
        raise Down

    await stack.serve(first, echo(subscribe=False))
    assert (await (await mesh.call("first", Ask(text="hi"))).answer()).data == {"text": "hi"}
    run = await mesh.call("first", Ask(text="ask"))
    await until(mesh.inbox)
    await mesh.cancel(run.id)
    with pytest.raises(RunFailed, match="CANCELLED"):
        await run.answer()
    assert (await mesh.inbox(), [one.status for one in await mesh.runs()]) == ([], ["cancelled", "completed"])


async def test_a_join_and_a_flow_can_be_called(stack, mesh):
    @join(owner="a", deadline=60)
    def both(ask: Ask, answer: Answer) -> Right:
        return Right(text=ask.text + answer.text)

    route = Flow("route", owner="a", input=Left, output=Right)
    route.output("end", {"text": "{{input.text}}!"})
    await stack.serve(echo(), both, route)
    assert (await (await mesh.call("both", Ask(text="a"))).answer()).data == {"text": "aa"}
    assert await (await mesh.call("route", Left(text="b"))).result(Right) == Right(text="b!")


async def test_lists_are_paged(stack, gateway):
    await stack.serve(echo(), echo(name="other"), shop)
    texts = ["fail", "ask", "fail", "ok", "fail", "ask"]
    for number, text in enumerate(texts):
        run = await stack.mesh.publish(Ask(text=text), run_id=f"r {number}&")
        await (until(lambda run=run: stack.mesh.inbox(run_id=run.id)) if text == "ask" else settled(run))
    await stack.caught_up("echo", "other")

    async def paged(path, key):
        return [[item[key] for item in page] for page in await gateway.pages(path)]

    assert await paged("/api/runs?limit=4", "run_id") == [["r 5&", "r 4&", "r 3&", "r 2&"], ["r 1&", "r 0&"]]
    assert await paged("/api/runs?limit=1&failed=true", "run_id") == [["r 4&"], ["r 2&"], ["r 0&"]]
    assert await paged("/api/inbox?limit=3", "run_id") == [["r 1&", "r 1&", "r 5&"], ["r 5&"]]
    assert await paged("/api/agents?limit=2", "name") == [["echo", "other"], ["shop"]]
    assert await paged("/api/contracts?limit=2", "type") == [["order.placed", "test.answer"], ["test.ask"]]
    first = await gateway.get("/api/runs?limit=1&failed=true")
    await stack.mesh.redrive("r 4&")
    await settled(stack.mesh.run("r 4&"))
    assert await paged(first.links["next"]["url"], "run_id") == [["r 2&"], ["r 0&"]]


async def test_the_next_page_of_runs_follows_one_that_has_any_id_or_has_been_removed(stack, gateway):
    for run_id in ("oldest", "half \ud800 a pair", "removed", "newest"):
        await stack.mesh.publish(Ask(), run_id=run_id)
    first = await gateway.get("/api/runs?limit=2")
    assert (await stack.cli("erase", "removed", "--yes")).status == 0
    second = await gateway.get(first.links["next"]["url"].replace("limit=2", "limit=1"))
    third = await gateway.get(second.links["next"]["url"])
    assert [run["run_id"] for run in second.json() + third.json()] == ["half \ud800 a pair", "oldest"]


async def test_deciding_redriving_and_cancelling_record_who_did(stack, gateway):
    await stack.serve(one := echo())
    asking, failing, cancelled = [await stack.mesh.publish(Ask(text=text)) for text in ("ask", "fail", "ask")]
    [case] = await until(lambda: stack.mesh.inbox(run_id=asking.id))
    path, person = f"/api/inbox/{case.id}/decide", gateway.grant("person", "approver:people", "operator")
    wrong = await gateway.post(path, json={"action": "result", "result": {"text": 1}}, headers=person)
    assert [error["field"] for error in problem(wrong, 422)["errors"]] == ["text"]
    for unclear in ({"action": "result"}, {"action": "reject"}, {"action": "retry", "by": "somebody else"}):
        problem(await gateway.post(path, json=unclear, headers=person), 422)
    answer = {"action": "result", "result": {"text": "yes"}}
    assert (await gateway.post(path, json=answer, headers=person)).json() == {"by": "person", "taken_up": True}
    assert "already decided by person" in problem(await gateway.post(path, json=answer), 409)["detail"]
    await settled(failing)
    one.down = False
    assert len((await gateway.post(f"/api/runs/{failing.id}/redrive", headers=person)).json()) == 1
    assert (await gateway.post(f"/api/runs/{cancelled.id}/cancel", headers=person)).json() == {"stopped": 1}
    for run in (asking, failing, cancelled):
        assert (await settled(run)).steps[0].history[-1].by == "person"
    problem(await gateway.post(f"/api/runs/{failing.id}/redrive"), 409)
    problem(await gateway.post(path, data={"action": "retry"}), 415)
    rows = (await gateway.get(f"/api/runs/{cancelled.id}/audit")).json()
    assert [row["decided_by"] for row in rows if row["kind"] == "run"] == [(await cancelled.show()).cancellation.by]


async def events(gateway, path, **options):
    async with gateway.stream("GET", path, **options) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        message = {}
        async for line in response.aiter_lines():
            if line:
                message.update([line.split(": ", 1)])
            else:
                yield message["event"], message.get("id"), json.loads(message["data"])
                message = {}


async def test_a_run_is_streamed_as_it_happens(stack, gateway, provider):
    gate = asyncio.Event()

    @agent(owner="a")
    async def talker(ask: Ask, ctx: Context) -> Answer:
        await gate.wait()
        return Answer(text=await ctx.llm.ask(ask.text))

    provider.answer = lambda _: says("one\n\ntwo three")
    await stack.serve(talker)
    run, seen = await stack.mesh.publish(Ask(text="go")), []
    async for item in events(gateway, f"/api/runs/{run.id}/events"):
        seen.append(item)
        if item[0] == "run":
            gate.set()
    assert [data["status"] for kind, _, data in seen if kind == "run"][-1] == "completed"
    assert "".join(data["text"] for kind, _, data in seen if kind == "text") == "one\n\ntwo three"
    (first, ask), (_, answer) = [(id, data) for kind, id, data in seen if kind == "event"]
    assert (ask["type"], answer["data"], seen[-1][0]) == ("test.ask", {"text": "one\n\ntwo three"}, "end")
    resumed = events(gateway, f"/api/runs/{run.id}/events", headers={"Last-Event-ID": first})
    assert [data["type"] async for kind, _, data in resumed if kind == "event"] == ["test.answer"]
    detail = (await gateway.get(f"/api/runs/{run.id}/steps/{answer['id']}")).json()
    assert (detail["parts"][0]["inputs"][0]["data"], detail["said"][0]["text"]) == ({"text": "go"}, "one\n\ntwo three")
    problem(await gateway.get("/api/runs/none/events"), 404)


async def test_openapi_has_each_events_schema(stack, gateway):
    await stack.register(shop)
    document = (await gateway.get("/openapi.json")).json()
    body = document["paths"]["/api/events/order.placed"]["post"]["requestBody"]["content"]["application/json"]
    validator = jsonschema_rs.Draft202012Validator(body["schema"] | {"components": document["components"]})
    assert validator.is_valid({"customer": "a", "lines": [{"count": 1}]})
    assert not validator.is_valid({"customer": "a", "lines": [{"count": 0}]})


async def test_an_event_types_versions_with_differences_and_converters(stack, gateway):
    class Old(Event, name="review", version=1):
        risk: Literal["low", "high"]

    class New(Event, name="review", version=2, changes={2: [Rename("risk", "level")]}):
        level: Literal["low", "high"]
        notes: list[Line] = []

    @converter
    def upgrade(old: Old) -> New:
        return New(level=old.risk)

    @agent(owner="legal")
    async def writer(ask: Ask) -> Old: ...

    @agent(owner="sales")
    async def reader(review: New) -> None: ...

    await stack.register(writer, reader)
    old, new = (await gateway.get("/api/contracts/review")).json()["versions"]
    assert (old["writers"], new["readers"][0]["team"]) == ([{"agent": "writer", "team": "legal"}], "sales")
    assert new["converters"] == [{"agent": "reader", "from_version": 1}]
    assert [tuple(one.values()) for one in new["differences"]] == [
        ("risk", '"low" or "high"', None),
        ("level", None, '"low" or "high"'),
        ("notes", None, "list of object, by default []"),
        ("notes[].count", None, "integer (over 0)"),
    ]
    assert (await gateway.get("/api/agents/writer")).json()["outputs"][0]["name"] == "review"


def test_each_member_of_a_union_has_lines_of_its_own():
    class Card(BaseModel):
        kind: Literal["card"]
        number: int

    class Bank(BaseModel):
        kind: Literal["bank"]
        number: str

    class Payout(BaseModel):
        pay: Card | Bank | None

    fields = outline(Payout.model_json_schema())
    assert (fields["pay(card).number"], fields["pay(bank).number"]) == ("integer", "string")


async def test_it_is_ready_only_while_the_server_answers(own_stack, server):
    async def readiness(status):
        return (await gateway.get("/readyz", headers={"Authorization": ""})).status_code == status

    async with serving(own_stack) as gateway:
        assert await readiness(200)
        server.process.kill()
        await until(lambda: readiness(503))
        assert "does not answer" in problem(await gateway.get("/api/runs"), 503)["detail"]
        assert (await gateway.get("/healthz")).status_code == 200
        restart(server)
        await until(lambda: readiness(200))
