"""MCP and A2A, with their official clients."""

import asyncio
import contextlib
import json
import sys
from types import SimpleNamespace

import httpx
import httpx2
import jsonschema_rs
import mcp
import pytest
from a2a.client import ClientConfig, create_client
from a2a.types import a2a_pb2 as a2a
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict, ParseDict
from mcp.client.streamable_http import streamable_http_client

from handfast import AgentError, Context, Event, Flow, Retry, RunFailed, agent
from handfast.a2a import RemoteFailed, _client, _result, remote
from handfast.contracts.errors import HttpRejected, InvalidOutput
from handfast.contracts.exceptions import DeclarationError
from handfast.demo.finance.agents import finance
from handfast.demo.legal.agents import legal, legal_basic
from handfast.demo.renewals.agents import renewal
from handfast.demo.sales.agents import sales
from handfast.demo.support.agents import support
from handfast.engine.effects import StepHost
from handfast.gateway import mcp_tools

from support import Stack, free_port, until
from support.events import Answer, Ask, Left, Right
from support.gateway import ADMIN, bearer, serving

DEMO = (sales, finance, legal, legal_basic, support, renewal)
REQUEST = {"customer": "Acme", "plan": "business", "seats": 250, "term_years": 2}
APPROVAL = {"tier": "gold", "percent": 12}


class Down(AgentError, code="DOWN"):
    tries: int = 0


class Count(Event, name="count"):
    number: int


def echo():
    @agent(owner="a", errors=[Down], expose=True)
    async def echo(ask: Ask, ctx: Context) -> Answer | None:
        """Says it back."""
        echo.heard.append(ask.text)
        await echo.gate.wait()
        if ask.text == "fail" or (ask.text == "fail once" and len(echo.heard) == 1):
            raise Down("it is down", tries=2)
        return None if ask.text == "nothing" else Answer(text=ask.text)

    echo.heard, echo.gate = [], asyncio.Event()
    echo.gate.set()
    return echo


@contextlib.asynccontextmanager
async def over_mcp(gateway, headers=None, **options):
    web = httpx2.AsyncClient(headers=headers or bearer(ADMIN), timeout=60, verify=False)
    async with web, mcp.Client(streamable_http_client(f"{gateway.url}/mcp", http_client=web), **options) as client:
        yield client


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_mcp_client_drives_the_demo(stack, gateway, mode):
    async def progress(_, __, message):
        if "a person in finance" in message and (cases := await stack.mesh.inbox()):
            await stack.mesh.decide(cases[0].id, result=APPROVAL)

    await stack.serve(*DEMO)
    async with over_mcp(gateway, mode=mode) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert {name for name in tools if not name.startswith("handfast_")} == {"sales", "renewal"}
        assert "term_years" in tools["renewal"].input_schema["required"]
        assert "price" in tools["renewal"].output_schema["properties"]
        fits = jsonschema_rs.validator_for(tools["renewal"].output_schema).is_valid
        assert fits((await client.call_tool("renewal", {})).structured_content), "some clients check errors too"
        assert not fits({"price": 1})
        proposal = (await client.call_tool("sales", REQUEST)).structured_content
        package = await client.call_tool("renewal", proposal, progress_callback=progress)
        assert package.structured_content["price"] == 158_400
        run = (
            await client.call_tool("handfast_show_run", {"run_id": package.meta[mcp_tools.RUN_ID]})
        ).structured_content
        assert (run["status"], len(run["steps"])) == ("completed", 4)
        assert len((await client.call_tool("handfast_list_contracts")).structured_content["agents"]) == 6
        for name, key in (("legal", "outputs"), ("legal.reviewed", "versions")):
            assert key in (await client.call_tool("handfast_get_contract", {"name": name})).structured_content
        with pytest.raises(mcp.MCPError, match="no tool 'legal'"):
            await client.call_tool("legal", proposal)


async def test_mcp_keeps_codes_and_roles_and_a_long_run_is_picked_up(stack, gateway, monkeypatch):
    route = Flow("route", owner="a", input=Left, output=Right, expose=True)
    route.output("end", {"text": "{{input.text}}!"})
    await stack.serve(one := echo(), route)

    async def called(client, name, **arguments):
        return (await client.call_tool(name, arguments)).structured_content

    async with over_mcp(gateway, gateway.grant("assistant", "publisher")) as client:
        assert await called(client, "route", text="a") == {"text": "a!"}
        assert await called(client, "echo", text="nothing") == {"type": None, "data": None}
        failed = await client.call_tool("echo", {"text": "fail"})
        assert (failed.is_error, failed.structured_content["code"], failed.structured_content["detail"]) == (
            True,
            "DOWN",
            {"tries": 2},
        )
        assert (await called(client, "echo", text=1))["code"] == "INVALID_INPUT"
        assert "Did you mean 'text'" in (await called(client, "echo", txet="a"))["reason"]
        assert (await called(client, "handfast_list_runs"))["code"] == "FORBIDDEN"
        one.gate.clear()
        with monkeypatch.context() as patch:
            patch.setattr(mcp_tools, "USUAL_WAIT", 0.1)
            slow = await called(client, "echo", text="slow")
        assert slow["code"] == "STILL_RUNNING"
        one.gate.set()
        assert (await called(client, "handfast_get_result", run_id=slow["run_id"]))["data"] == {"text": "slow"}
        for _ in range(2):
            await client.call_tool("echo", {"text": "once"}, meta={mcp_tools.RUN_ID: "mine"})
    assert one.heard == ["nothing", "fail", "slow", "once"]
    async with over_mcp(gateway, gateway.grant("other", "publisher")) as client:
        assert (await called(client, "handfast_get_result", run_id="mine"))["code"] == "FORBIDDEN"
    async with over_mcp(gateway, gateway.grant("reader", "viewer")) as client:
        assert all(tool.annotations.read_only_hint for tool in (await client.list_tools()).tools)
        assert (await called(client, "echo", text="no"))["code"] == "FORBIDDEN"


async def test_mcp_over_standard_input(stack):
    await stack.serve(echo())
    command = mcp.StdioServerParameters(command=sys.executable, args=["-m", "handfast", "mcp"], env=stack.environment())
    async with mcp.Client(command) as client:
        assert (await client.call_tool("echo", {"text": "é"})).structured_content["data"] == {"text": "é"}


@contextlib.asynccontextmanager
async def over_a2a(gateway, name, headers=None, **config):
    async with httpx.AsyncClient(headers=headers or bearer(ADMIN), timeout=60, verify=False) as web:
        yield await create_client(f"{gateway.url}/a2a/{name}", ClientConfig(httpx_client=web, **config))


def message(*parts, id="1"):
    return ParseDict(
        {"message": {"messageId": id, "role": "ROLE_USER", "parts": list(parts)}}, a2a.SendMessageRequest()
    )


async def task_of(client, *parts, **options):
    [answer] = [one async for one in client.send_message(message(*parts, **options))]
    return answer.task


async def test_an_a2a_client_drives_the_demo_across_a_restart_of_the_gateway(stack):
    await stack.serve(*DEMO)
    async with serving(stack) as gateway:
        card = (await gateway.get("/a2a/renewal/.well-known/agent-card.json")).json()
        assert (await gateway.get(card["documentationUrl"])).json()["name"] == "renewal"
        assert (await gateway.get("/a2a/legal/.well-known/agent-card.json")).status_code == 404
        async with over_a2a(gateway, "sales") as client:
            updates = [one async for one in client.send_message(message({"data": REQUEST}))]
        assert [one.WhichOneof("payload") for one in updates][-2:] == ["artifact_update", "status_update"]
        proposal = MessageToDict(updates[-2].artifact_update.artifact.parts[0])
        async with over_a2a(gateway, "renewal", streaming=False, polling=True) as client:
            task = await task_of(client, proposal)
    async with serving(stack) as gateway, over_a2a(gateway, "renewal") as client:
        async for update in client.subscribe(a2a.SubscribeToTaskRequest(id=task.id)):
            if "a person in finance" in str(update.status_update) and (cases := await stack.mesh.inbox()):
                await stack.mesh.decide(cases[0].id, result=APPROVAL)
        assert update.status_update.status.state == a2a.TASK_STATE_COMPLETED
        task = await client.get_task(a2a.GetTaskRequest(id=task.id))
        assert task.artifacts[0].parts[0].data.struct_value["price"] == 158_400


async def test_a2a_tasks_fail_with_codes_are_cancelled_and_belong_to_who_began_them(stack, gateway):
    await stack.serve(one := echo())
    ours, theirs = gateway.grant("ours", "publisher"), gateway.grant("theirs", "publisher")
    async with over_a2a(gateway, "echo", ours, streaming=False) as client:
        failed, again = [await task_of(client, {"text": "fail"}) for _ in range(2)]
        assert (failed.status.state, again.id, one.heard) == (a2a.TASK_STATE_FAILED, failed.id, ["fail"])
        assert MessageToDict(failed.status.message.parts[1].data) == {"code": "DOWN", "detail": {"tries": 2}}
        for part, error in (
            ({"data": {"text": 1}}, errors.InvalidParamsError),
            ({"text": '\ufeff{"text": "a",}'}, errors.InvalidParamsError),
            ({"raw": ""}, errors.ContentTypeNotSupportedError),
        ):
            with pytest.raises(error):
                await task_of(client, part)
    one.gate.clear()
    async with over_a2a(gateway, "echo", ours, streaming=False, polling=True) as client:
        task = await task_of(client, {"text": "slow"})
        async with over_a2a(gateway, "echo", theirs) as other:
            assert (await other.list_tasks(a2a.ListTasksRequest())).total_size == 0
            for asking in (
                other.get_task(a2a.GetTaskRequest(id=task.id)),
                other.cancel_task(a2a.CancelTaskRequest(id=task.id)),
            ):
                with pytest.raises(errors.TaskNotFoundError):
                    await asking
        assert (await client.cancel_task(a2a.CancelTaskRequest(id=task.id))).status.state == a2a.TASK_STATE_CANCELED
        with pytest.raises(errors.TaskNotCancelableError):
            await client.cancel_task(a2a.CancelTaskRequest(id=failed.id))
        assert [found.id for found in (await client.list_tasks(a2a.ListTasksRequest())).tasks] == [task.id, failed.id]


@pytest.fixture
async def elsewhere(stack, tmp_path):
    async with Stack(tmp_path, **stack.settings | {"namespace": stack.settings["namespace"] + "b"}) as other:
        yield other


async def test_no_integer_is_rounded_on_its_way(stack, gateway, elsewhere):
    class Counted(Event, name="counted"):
        number: int

    @agent(owner="a", expose=True)
    async def plus_one(count: Count) -> Counted:
        return Counted(number=count.number + 1)

    await stack.serve(plus_one)
    async with over_a2a(gateway, "plus_one", streaming=False) as client:
        with pytest.raises(errors.InvalidParamsError, match="lost digits"):
            await task_of(client, {"data": {"number": 2**53 + 1}})
    options = {"name": "far", "owner": "b", "input": Count, "output": Counted, "headers": bearer(ADMIN)}
    await elsewhere.serve(remote(f"{gateway.url}/a2a/plus_one", **options))
    for number in (1, 2**60, 10**400):
        assert (await (await elsewhere.mesh.publish(Count(number=number))).result(Counted)).number == number + 1
    assert json.loads((await stack.facts(kind="ask"))[0].data) == {"number": 1}


async def test_a_remote_agent_has_a_ladder_and_its_task_outlives_our_replica(stack, elsewhere):
    def far(name="far", **options):
        url = f"http://127.0.0.1:{port}/a2a/echo"
        return remote(
            url, name=name, owner="b", input=Ask, output=Answer, subscribe=False, **{"headers": bearer(ADMIN)} | options
        )

    async def result(name, text):
        return await (await elsewhere.mesh.call(name, Ask(text=text))).result(Answer)

    port = free_port()
    await stack.serve(one := echo())
    async with serving(stack, port=port):
        await elsewhere.serve(
            far("retrying", errors={Down: Retry(attempts=2, delay=0)}), far("plain"), far("stranger", headers={})
        )
        assert (await result("retrying", "fail once")).text == "fail once"
        for name, code in (("retrying", "DOWN"), ("plain", RemoteFailed.code), ("stranger", "HTTP_AUTH")):
            with pytest.raises(RunFailed) as raised:
                await result(name, "fail")
            assert raised.value.code == code
            assert code != "DOWN" or raised.value.reason == "it is down (tries=2)"
        one.heard.clear()
        one.gate.clear()
        async with elsewhere.service(far()):
            run = await elsewhere.mesh.call("far", Ask(text="slow"))
            await until(lambda: one.heard)
        await elsewhere.serve(far())
        one.gate.set()
        assert ((await run.result(Answer)).text, one.heard) == ("slow", ["slow"])


@pytest.mark.parametrize("is_starting", [False, True], ids=["while it is polled", "while it is started"])
async def test_cancelling_a_run_cancels_its_remote_task(stack, gateway, elsewhere, monkeypatch, is_starting):
    keep = StepHost.keep

    async def slowly(host, key, *arguments):
        stored = await keep(host, key, *arguments)
        if is_starting and key.startswith("a2a"):
            await until(host.is_stopped)
        return stored

    monkeypatch.setattr(StepHost, "keep", slowly)

    async def theirs():
        return [run.status for run in await stack.mesh.runs()]

    await stack.serve(one := echo())
    one.gate.clear()
    options = {"name": "far", "owner": "b", "input": Ask, "output": Answer, "headers": bearer(ADMIN)}
    await elsewhere.serve(remote(f"{gateway.url}/a2a/echo", **options))
    run = await elsewhere.mesh.publish(Ask(text="slow"))

    async def is_polling():
        return any(fact.address.label == "_once" and b"task" in fact.data for fact in await elsewhere.facts())

    async def is_cancelled():
        return await theirs() == ["cancelled"]

    await until(is_polling)
    assert await theirs() == ["waiting"]
    await elsewhere.mesh.cancel(run.id)
    await until(is_cancelled)


@pytest.mark.parametrize(
    ("artifacts", "text"),
    [
        ([[{"text": "bonjour"}, {"data": {"tokens": 5}}]], "bonjour"),
        ([[{"text": piece, "mediaType": "application/json"} for piece in ('{"text"', ': "a"}')]], "a"),
        ([[{"text": "{name}, bonjour"}], [{"raw": "AA=="}]], "{name}, bonjour"),
        ([[{"data": {"tokens": 5}}]], None),
        ([], None),
    ],
)
def test_how_a_remote_answer_is_read(artifacts, text):
    done = {"status": {"state": "TASK_STATE_COMPLETED"}, "artifacts": [{"parts": parts} for parts in artifacts]}
    with contextlib.nullcontext() if text else pytest.raises(InvalidOutput):
        assert _result(ParseDict(done, a2a.Task()), Answer, {}, None).text == text


@pytest.mark.parametrize(
    ("given", "in_the_card", "is_used"),
    [
        ("https://far.example/a", "https://far.example:443/rpc", True),
        ("https://far.example:443/a", "https://far.example/rpc", True),
        ("http://far.example/a", "HTTP://FAR.example:80/rpc", True),
        ("https://bücher.example/a", "https://xn--bcher-kva.example/rpc", True),
        ("https://far.example/a", "https://far.example:80/rpc", False),
        ("https://far.example/a", "https://far.example:0/rpc", False),
        ("https://far.example/a", "http://far.example:443/rpc", False),
        ("https://far.example/a", "https://far.example.other.example/rpc", False),
        ("https://far.example/a", "https://far.example@other.example/rpc", False),
        ("https://far.example/a", "https://user:word@far.example/rpc", False),
        ("https://far.example/a", "https://far.example:port/rpc", False),
        ("https://far.example/a", "https://[far/rpc", False),
        ("https://far.example/a", "/rpc", False),
    ],
)
async def test_a_remote_card_is_followed_only_to_its_own_origin_however_that_is_spelled(given, in_the_card, is_used):
    def answer(request):  # A test cannot listen at the default ports, so this stands in for the network.
        if request.method == "POST":
            return httpx.Response(200, json={"jsonrpc": "2.0", "id": 1, "result": {"id": request.url.path}})
        interface = {"url": in_the_card, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        return httpx.Response(200, json={"name": "far", "supportedInterfaces": [interface]})

    async with httpx.AsyncClient(transport=httpx.MockTransport(answer)) as web:
        with contextlib.nullcontext() if is_used else pytest.raises(HttpRejected, match="own scheme, host and port"):
            client = await _client(given, SimpleNamespace(http=web))
            assert (await client.get_task(a2a.GetTaskRequest(id="1"))).id == "/rpc"


@pytest.mark.parametrize("url", ["far.example", "https://", "https://far.example:port"])
def test_a_remote_agent_needs_a_whole_url(url):
    with pytest.raises(DeclarationError, match="write remote"):
        remote(url, name="far", owner="b", input=Ask, output=Answer)


async def test_a_missing_extra_is_named(gateway, monkeypatch):
    monkeypatch.setitem(sys.modules, "a2a", None)
    monkeypatch.delitem(sys.modules, "handfast.gateway.a2a_tasks", raising=False)
    refused = await gateway.post("/a2a/echo", json={})
    assert (refused.status_code, "pip install 'handfast[a2a]'" in refused.text) == (501, True)


async def test_runs_are_labelled_and_found_over_mcp(stack, gateway):
    @agent(owner="a", expose=True)
    async def echo(ask: Ask) -> Answer:
        return Answer()

    await stack.serve(echo)
    async with over_mcp(gateway) as client:
        for name in "ab":
            await client.call_tool("echo", {}, meta={mcp_tools.RUN_ID: name, mcp_tools.LABELS: {"customer": name}})
        filters = {"labels": {"customer": "a"}, "status": "completed", "since": "1h"}
        found = await client.call_tool("handfast_list_runs", filters)
        assert [run["run_id"] for run in found.structured_content["runs"]] == ["a"]
        assert (await client.call_tool("handfast_list_runs", {"label": "a"})).is_error
