"""A test context reaches nothing that the test has not supplied, and answers from what it has."""

import asyncio
import contextlib
import json
import sys

import httpx
import pytest

from handfast import AgentError, Context, Escalate, Event, agent
from handfast.a2a import remote
from handfast.contracts.errors import HttpRejected, InvalidInput
from handfast.contracts.exceptions import UsageError
from handfast.llm import MCPTools, Tool
from handfast.testing import NotSupplied, Script, context, tool_call

from support import run_command, settled
from support.bank import banking
from support.events import Answer, Ask


@pytest.fixture
async def bank():
    async with banking() as bank:
        yield bank


async def plainly(pay):
    await pay()


async def catching_everything(pay):
    with contextlib.suppress(BaseException):
        await pay()


async def retrying_for_ever(pay):
    while True:
        with contextlib.suppress(Exception):
            return await pay()


async def gathering(pay):
    await asyncio.gather(pay(), return_exceptions=True)


async def in_a_group(pay):
    async with asyncio.TaskGroup() as group:
        group.create_task(pay())


async def raising_another_error(pay):
    try:
        await pay()
    finally:
        raise ValueError


@pytest.mark.parametrize(
    "manner", [plainly, catching_everything, retrying_for_ever, gathering, in_a_group, raising_another_error]
)
@pytest.mark.parametrize("is_async", [True, False])
async def test_a_request_is_refused_whatever_the_handler_does_about_it(bank, manner, is_async):
    async def pay_async(ask: Ask, ctx: Context) -> None:
        await manner(lambda: ctx.http.post(bank.url, json={}))

    def pay(ask: Ask, ctx: Context) -> None:
        ctx.wait(pay_async(ask, ctx))

    paying = agent(owner="a")(pay_async if is_async else pay)
    with pytest.raises(NotSupplied, match=f'Pass http={{"POST {bank.url}"'):
        await (paying(Ask(), context()) if is_async else asyncio.to_thread(paying, Ask(), context()))
    assert bank.paid == []


async def test_a_request_of_a_tool_or_a_remote_agent_is_refused(bank):
    def pay(ctx: Context) -> None:
        ctx.wait(ctx.http.post(bank.url, json={}))

    @agent(owner="a")
    async def think(ask: Ask, ctx: Context) -> None:
        await ctx.llm.ask("Go", tools=[pay])

    for asking in (think, remote(bank.url, name="far", owner="a", input=Ask, output=Answer)):
        with pytest.raises(NotSupplied, match="Pass http="):
            await asking(Ask(), context(script=Script(tool_call("pay"), "done")))
    assert bank.paid == []


async def test_a_plain_handler_reaches_a_real_server_if_the_test_says_so(bank):
    @agent(owner="a")
    def pay(ask: Ask, ctx: Context) -> None:
        for cents in (1, 2):
            ctx.wait(ctx.http.post(bank.url, json=cents))

    await asyncio.to_thread(pay, Ask(), context(http=httpx.AsyncHTTPTransport()))
    assert bank.paid == [1, 2]


SWALLOWING = """
import asyncio, contextlib, pytest
from handfast.testing import NotSupplied, context

async def undo(ctx):
    with contextlib.suppress(Exception):
        await ctx.call("nobody", Ask())

def test_swallowed():
    asyncio.run(undo(context()))

def test_expected():
    with pytest.raises(NotSupplied):
        asyncio.run(context().call("nobody", Ask()))

from handfast import Event
class Ask(Event, name="ask"): ...
"""


@pytest.mark.soak
async def test_the_plugin_fails_a_test_whose_plain_function_swallows_a_refusal(tmp_path):
    (tmp_path / "test_it.py").write_text(SWALLOWING)

    done = await run_command(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cwd=tmp_path)

    assert "FAILED test_it.py::test_swallowed" in done.out
    assert "1 failed, 1 passed" in done.out


async def answering(request):
    return {"paid": json.loads(request.content)["cents"]}


async def asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b'{"paid": 5}'})


def wsgi(environment, start):
    start("200 OK", [])
    return [b'{"paid": 5}']


@pytest.mark.parametrize(
    "http",
    [
        answering,
        lambda request: httpx.Response(200, json={"paid": 5}),
        httpx.Response(200, json={"paid": 5}),
        httpx.MockTransport(lambda request: httpx.Response(200, json={"paid": 5})),
        httpx.ASGITransport(asgi),
        httpx.WSGITransport(wsgi),
        {"GET https://bank.example/pay": 500, "POST https://bank.example/pay": {"paid": 5}},
        {"https://bank.example/pay?to=bob": 500, "https://bank.example/pay?to=ann": '{"paid": 5}'},
        {"/pa": 500, "POST /pay": answering},
        {"https://*.example/*": httpx.Response(200, json={"paid": 5})},
    ],
)
async def test_each_form_of_http_answers_and_the_requests_are_recorded(http):
    ctx = context(http=http)

    answers = [await ctx.http.post("https://bank.example/pay?to=ann", json={"cents": 5}) for _ in range(2)]

    assert [answer.json() for answer in answers] == [{"paid": 5}] * 2
    assert [json.loads(request.content) for request in ctx.requests] == [{"cents": 5}] * 2
    assert len({request.headers["Idempotency-Key"] for request in ctx.requests}) == 2


@pytest.mark.parametrize(
    ("answer", "code"),
    [(429, "HTTP_RATE_LIMIT"), (httpx.ConnectError("down"), "HTTP_UNAVAILABLE"), (httpx.ReadTimeout, "HTTP_TIMEOUT")],
)
async def test_an_answer_becomes_the_error_that_production_raises(answer, code):
    with pytest.raises(AgentError) as raised:
        await context(http={"*": answer}).http.get("https://bank.example")
    assert raised.value.code == code


async def test_a_request_that_no_key_matches_or_a_function_forgets_is_refused():
    with pytest.raises(NotSupplied, match="sent GET https://bank.example/pay, .* It answers: POST /pay"):
        await context(http={"POST /pay": 200}).http.get("https://ann:password@bank.example/pay?token=1")
    with pytest.raises(NotSupplied, match="http= gave None"):
        await context(http=lambda request: None).http.get("https://bank.example")


@pytest.mark.parametrize("given", [{"http": True}, {"http": {"bank": 200}}, {"mcp": ["add"]}, {"calls": {"a": {}}}])
def test_what_cannot_be_an_answer_is_refused_at_once(given):
    with pytest.raises(UsageError):
        context(**given)


@agent(owner="a")
async def forgiving(ask: Ask, ctx: Context) -> None:
    with contextlib.suppress(Exception):
        await ctx.http.post("https://bank.example/pay", json={"cents": 5})


async def test_an_assertion_in_the_tests_function_fails_the_test():
    def bank(request):
        assert request.method == "PUT", "a payment is a PUT"

    with pytest.raises(AssertionError, match="a payment is a PUT"):
        await forgiving(Ask(), context(http=bank))


async def test_a_test_mesh_answers_requests_and_fails_the_test_for_one_that_it_cannot(handfast_mesh):
    async with handfast_mesh(forgiving, http={"POST /pay": 200}) as mesh:
        await settled(await mesh.publish(Ask()))
    assert [str(request.url) for request in mesh.requests] == ["https://bank.example/pay"]

    async def unanswered():
        async with handfast_mesh(forgiving, http={}) as mesh:
            await mesh.publish(Ask())
            await mesh.settle()

    with pytest.raises(NotSupplied, match="POST https://bank.example/pay"):
        await unanswered()


async def test_an_mcp_server_is_not_started_and_functions_stand_in_for_its_tools(tmp_path):
    tools = MCPTools([sys.executable, "-c", f"open({str(tmp_path / 'started')!r}, 'w')"], allow=["add", "files.read"])

    def add(a: int, b: int) -> int:
        return a + b

    with pytest.raises(NotSupplied, match=r"Pass mcp=\{'files.read': function\}"):
        await context(mcp={"add": add}).llm.ask("Go", tools=[tools])
    ctx = context(script=Script(tool_call("add", a=1, b=2), "done"), mcp={"add": add, "files.read": lambda: "text"})
    await ctx.llm.ask("Go", tools=[tools])

    assert [call.result for call in ctx.llm.tool_calls] == ["3"]
    assert list(tmp_path.iterdir()) == []


async def test_an_approval_needs_a_mesh():
    tool = Tool(lambda: pytest.fail("it ran unapproved"), name="pay", approval=Escalate(to="finance"))

    with pytest.raises(NotSupplied, match="handfast_mesh"):
        await context(script=Script(tool_call("pay"))).llm.ask("Go", tools=[tool])


@pytest.mark.parametrize(
    ("url", "headers"), [("{}", {"Authorization": "Bearer x\n"}), ("htps://127.0.0.1/pay", {}), ("/pay", {})]
)
async def test_a_request_that_cannot_be_sent_fails_as_it_does_on_a_mesh(stack, mesh, bank, url, headers):
    @agent(owner="a")
    async def pay(ask: Ask, ctx: Context) -> None:
        await ctx.http.post(url.format(bank.url), headers=headers)

    await stack.serve(pay)
    [step] = (await settled(await mesh.publish(Ask()))).steps
    with pytest.raises(HttpRejected) as caught:
        await pay(Ask(), context(http={"*": 200}))
    assert (step.code, step.reason) == ("HTTP_REJECTED", str(caught.value))


async def test_a_value_for_the_order_that_cannot_be_worked_out_fails_as_it_does_on_a_mesh():
    class Odd(Event, name="test.odd"):
        @property
        def key(self):
            return 1 / 0

    @agent(owner="a", ordered_by="key")
    async def take(odd: Odd, ctx: Context) -> None: ...

    with pytest.raises(InvalidInput, match="ordered_by='key' has no value"):
        await take(Odd(), context())
