"""A flow keeps the types and the digits of its values, and its http node sends what the content type names."""

import itertools
import json
from datetime import datetime
from decimal import Decimal
from typing import Any

import pytest
from aiohttp import web

from handfast import Event, Flow, HandfastError, agent

from support import on_loopback, until
from support.events import Answer, Ask
from support.openai_server import says


class Claim(Event, name="claim"):
    amount: Decimal = Decimal("10000.00")
    limit: Decimal = Decimal("500.00")
    count: int = 0
    price: float = 0
    due: datetime | None = None
    more: Any = None


class Out(Event, name="out"):
    value: Any


@agent(owner="a", subscribe=False)
def declares(claim: Claim) -> Out: ...


@agent(owner="a")
def writes(ask: Ask) -> Claim: ...


def load(folder, nodes, **more):
    """The nodes are YAML, and run in their order."""
    ids = [node.split(",")[0].partition("id: ")[2] for node in nodes]
    edges = [{"from": one, "to": other} for one, other in itertools.pairwise(ids)]
    head = {"version": 1, "id": "f", "owner": "b", "input": "claim", "output": "out", "edges": edges} | more
    lines = [f"{key}: {json.dumps(value)}" for key, value in head.items()]
    (folder / "f.yaml").write_text("\n".join([*lines, "nodes:", *(f"  - {node}" for node in nodes)]))
    return Flow.load(folder / "f.yaml")


async def test_a_computed_decimal_is_still_one_after_a_restart(stack, mesh, tmp_path):
    nodes = [
        '{id: net, type: transform, params: {value: "{{input.limit + 400}}"}, set: {total: "{{input.amount}}"}}',
        '{id: each, type: loop, params: {over: "{{[net.output, 1]}}", '
        'do: {type: transform, params: {value: "{{item * 2}}"}}}}',
        '{id: ask, type: approval, params: {to: people, question: "Pay {{net.output}}?"}}',
        "{id: end, type: output, params: {value: "
        '{value: "{{[state.total > net.output, each.output[0] + net.output]}}"}}}',
    ]
    flow = load(tmp_path, nodes, state={"total": {}})
    async with stack.service(declares, writes, flow):
        run = await mesh.publish(Claim())
        [case] = await until(mesh.inbox)
    assert case.question == "Pay 900.00?"
    await stack.serve(flow)
    await mesh.decide(case.id, result={"approved": True})
    assert (await run.result(Out, timeout=30)).value == [True, "2700.00"]


async def test_json_from_outside_keeps_its_digits_and_is_read_as_the_model_reads_it(stack, mesh, tmp_path):
    parts = ["amount", "count + 1", "price", "price / 4", "due < timestamp('2024-01-01T00:00:00Z')", "more"]
    values = ", ".join([*(f'"{{{{input.{part}}}}}"' for part in parts), "99999999999999.99"])
    await stack.serve(
        declares, writes, load(tmp_path, [f"{{id: end, type: output, params: {{value: {{value: [{values}]}}}}}}"])
    )
    data = b'{"amount": 99999999999999.99, "count": "3", "price": 10, '
    data += b'"due": 1700000000, "more": [12.50, 1.000000000000000001]}'
    run = await mesh.publish_json("claim", data)
    await run.result(Out, timeout=30)
    [stored] = await stack.facts(label="out")
    assert (
        stored.data == b'{"value":["99999999999999.99",4,10,2.5,true,[12.50,1.000000000000000001],99999999999999.99]}'
    )


@pytest.mark.parametrize("is_known_to_the_check", [True, False])
async def test_a_decimal_that_the_flows_schema_lacks_is_not_compared_as_text(stack, mesh, is_known_to_the_check):
    class Part(Event, name="part"):
        price: Decimal
        parts: list["Part"] = []

    if is_known_to_the_check:
        await mesh.publish(Part(price=0))
    flow = Flow("f", owner="b", input="part", output="out")
    flow.output("end", {"value": "{{input.parts[0].parts[0].price < input.parts[0].parts[1].price}}"})
    await stack.serve(declares, flow)
    run = await mesh.publish(Part(price=0, parts=[Part(price=0, parts=[Part(price=9), Part(price=10)])]))
    assert (await run.result(Out, timeout=30)).value is True


FORM = "application/x-www-form-urlencoded"
TEXT = "a&b=<c> é"
BODIES = [
    (None, {"a": "{{input.text}}"}, '{"a":"a&b=<c> é"}'.encode()),
    ("application/merge-patch+json", "{{input.text}}", '"a&b=<c> é"'.encode()),
    (FORM, {"a": "{{input.text}}", "b": [1, True], "c": None}, b"a=a%26b%3D%3Cc%3E+%C3%A9&b=1&b=true"),
    (FORM, "grant=code&a={{input.text}}", b"grant=code&a=a%26b%3D%3Cc%3E+%C3%A9"),
    ("text/plain; charset=latin-1", "Say {{input.text}}", "Say a&b=<c> é".encode("latin-1")),
    ("application/xml", "<a>{{input.text}}</a>", "<a>a&amp;b=&lt;c&gt; é</a>".encode()),
]


async def test_an_http_node_sends_what_its_content_type_names_and_reads_a_byte_order_mark(stack, mesh):
    received = {}

    async def handle(request):
        number = int(request.query["n"])
        received[number] = request.headers["content-type"], await request.read(), list(request.query.items())
        answer = '{"sum": 99999999999999.99}'.encode(["utf-8-sig", "utf-16", "utf-8"][number % 3])
        return web.Response(body=answer, content_type="application/json")

    async with on_loopback(handle) as url:
        flow, last = Flow("f", owner="a", input=Ask, output=Answer), None
        for number, (content_type, body, _) in enumerate(BODIES):
            headers, query = {"Content-Type": content_type} if content_type else {}, {"q": "{{input.text}}", "x": None}
            node = flow.http(f"n{number}", f"{url}/?n={number}", method="POST", headers=headers, query=query, body=body)
            if last:
                flow.edge(last, node)
            last = node
        flow.edge(last, flow.output("end", {"text": "{{n0.output.body.sum}} {{n1.output.body.sum}}"}))
        await stack.serve(flow)
        answer = await (await mesh.publish(Ask(text=TEXT))).result(Answer, timeout=30)
    assert answer.text == "99999999999999.99 99999999999999.99"
    for number, (content_type, _, sent) in enumerate(BODIES):
        assert received[number] == (content_type or "application/json", sent, [("n", str(number)), ("q", TEXT)])


@pytest.mark.parametrize(
    ("content_type", "body", "problem"),
    [("text/csv", {"a": 1}, "must be text"), (FORM, {"a": {"b": 1}}, "plain values")],
)
async def test_a_body_that_its_content_type_cannot_hold_is_refused_at_the_start(stack, content_type, body, problem):
    flow = Flow("f", owner="a", input=Ask, output=Answer)
    flow.edge(
        flow.http("post", "http://127.0.0.1/", headers={"content-type": content_type}, body=body),
        flow.output("end", {}),
    )
    with pytest.raises(HandfastError, match=problem):
        await stack.serve(flow)


async def test_an_http_node_keeps_binary_data_and_the_digits_of_a_files_numbers(stack, mesh, tmp_path):
    class Scan(Event, name="scan"):
        value: bytes

    async def echo(request):
        assert request.query_string == "amount=10.50&rate=0.00005"
        return web.Response(body=await request.read() + b"\x80", content_type="application/pdf")

    await mesh.publish(Scan(value=b""))
    async with on_loopback(echo) as url:
        request = f"url: '{url}', method: PUT, headers: {{content-type: application/pdf}}, body: '{{{{input.value}}}}'"
        nodes = [
            f"{{id: put, type: http, params: {{{request}, query: {{amount: 10.50, rate: 0.00005}}}}}}",
            '{id: end, type: output, params: {value: {value: "{{put.output.body}}"}}}',
        ]
        await stack.serve(load(tmp_path, nodes, input="scan"))
        run = await mesh.publish(Scan(value=b"\xff"))
        assert await run.result_json("out", timeout=30) == {"value": {"base64": "/4A="}}


async def test_a_variable_that_is_only_named_like_a_key_masks_no_business_data(stack, mesh, provider, monkeypatch):
    monkeypatch.setenv("SORT_KEY", "createdAt")
    monkeypatch.setenv("PAGE_TOKEN", "page-0002")
    provider.answer = lambda _: says("Sort by createdAt from page-0002 with key-0123456789")
    flow = Flow("f", owner="a", input=Ask, output=Answer)
    say = flow.llm("say", "How?")
    ask = flow.approval("ask", to="people", question="{{say.output.text}}", show={"said": "{{say.output.text}}"})
    flow.edge(say, ask)
    flow.edge(ask, flow.output("end", {}))
    await stack.serve(flow)
    await mesh.publish(Ask())
    [case] = await until(mesh.inbox)
    assert case.question == case.detail["said"] == "Sort by createdAt from page-0002 with [secret]"
