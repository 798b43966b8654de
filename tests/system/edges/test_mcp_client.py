"""Our MCP server, as both generations of the official TypeScript client see it."""

import asyncio
import json
import math
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Annotated

import httpx
import pytest
from aiohttp import web
from pydantic import AnyUrl, Field

from handfast import AgentError, Event, agent
from handfast.contracts.events import encode
from handfast.contracts.exceptions import BusUnavailable
from handfast.gateway import mcp_tools

from support import TESTS, identity, on_loopback, run_command
from support.events import Answer, Ask
from support.gateway import ADMIN, bearer, serving

pytestmark = pytest.mark.parametrize("package", ["sdk", "client"])


class Down(AgentError, code="DOWN"):
    owed: Decimal


class Voucher(Event, name="voucher", extra="forbid"):
    """It has fields that are named as an error's are, and it contains itself."""

    code: int
    detail: str = ""
    parts: list["Voucher"] = []


class Odd(Event, name="odd"):
    """Pydantic writes these in ways that JSON Schema's formats and JavaScript's patterns do not allow."""

    at: datetime = datetime.fromisoformat("2030-01-02T03:04")
    opens: time = time(9)
    took: list[timedelta] = [timedelta(seconds=-1.5)]
    link: AnyUrl = AnyUrl("https://example.com/a|b")
    price: Decimal = Decimal("1E+3")
    ceiling: float = math.inf
    step: float = Field(default=0.3, multiple_of=0.1)
    data: bytes = b"\xff"
    counts: dict[Annotated[str, Field(pattern=r"^\-")], int] = {"-a": 1}
    format: str = Field(default="a-1", pattern=r"^(?P<letter>[a-z])\-\d$")


def exposed(name, output, answer, gate):
    async def handle(ask):
        if ask.text == "down":
            raise Down("it is down", owed=Decimal("1.10"))
        if ask.text == "bug":
            raise KeyError("oops")
        if ask.text == "slow":
            await gate.wait()
        return answer

    handle.__annotations__ = {"ask": Ask, "return": output}
    never_retried = [Down, "UNHANDLED_EXCEPTION"]
    return agent(owner="a", name=name, errors=never_retried, expose=True, subscribe=False)(handle)


def call(tool, run_id=None, /, **arguments):
    return {"name": tool, "arguments": arguments, "_meta": {mcp_tools.RUN_ID: run_id} if run_id else {}}


async def drive(package, url, headers, *calls):
    job = {"package": package, "url": f"{url}/mcp", "headers": headers, "calls": calls}
    done = await run_command("node", TESTS / "system/edges/mcp_client.js", stdin=json.dumps(job).encode())
    assert done.status == 0, done.err
    return done.json


def codes(driven):
    """The code of each error result, or else the whole of what came instead."""
    return [one["structuredContent"]["code"] if one.get("isError") else one for one in driven["results"]]


async def test_it_reads_every_error_and_picks_up_a_call_that_is_still_running(stack, gateway, package, monkeypatch):
    async def unavailable(*_, **__):
        raise BusUnavailable("NATS does not answer.")

    gate, ours = asyncio.Event(), gateway.grant("assistant", "publisher")
    shapes = {
        "one": (Answer, Answer(text="a"), {"text": "a"}),
        "several": (Answer | None, None, {"type": None, "data": None}),
        "alike": (Voucher, Voucher(code=7), {"code": 7, "detail": "", "parts": []}),
    }
    await stack.serve(*(exposed(name, output, answer, gate) for name, (output, answer, _) in shapes.items()))
    await stack.mesh.call("one", Ask(), run_id="theirs")
    failing = [
        *((call(name, text="down"), "DOWN") for name in shapes),
        *((call(name, text="bug"), "UNHANDLED_EXCEPTION") for name in shapes),
        *((call(name, text=1), "INVALID_INPUT") for name in shapes),
        *((call(name, txet="a"), "INVALID_INPUT") for name in shapes),
        (call("one", "theirs", text="another"), "CONFLICT"),
        (call("handfast_get_result", run_id="theirs"), "FORBIDDEN"),
        (call("handfast_get_result", run_id="none"), "NOT_FOUND"),
        (call("handfast_get_result"), "INVALID_INPUT"),
    ]
    driven = await drive(package, gateway.url, ours, *(one for one, _ in failing), call("nobody"))
    assert codes(driven)[:-1] == [code for _, code in failing]
    down, unknown = driven["results"][0], driven["results"][-1]
    assert down["structuredContent"]["detail"] == {"owed": "1.10"}
    assert down["content"][0]["text"].startswith("DOWN: it is down")
    assert unknown["code"] == -32602  # The protocol itself reports a tool that does not exist.

    with monkeypatch.context() as patch:
        patch.setattr(mcp_tools, "USUAL_WAIT", 0.1)
        slow = await drive(package, gateway.url, ours, *(call(name, f"slow {name}", text="slow") for name in shapes))
        assert codes(slow) == ["STILL_RUNNING"] * 3
        patch.setattr(stack.mesh, "call", unavailable)
        assert codes(await drive(package, gateway.url, ours, call("one"))) == ["UNAVAILABLE"]
    gate.set()
    again = [call("handfast_get_result", run_id=one["structuredContent"]["run_id"]) for one in slow["results"]]
    driven = await drive(package, gateway.url, ours, *again, *map(call, shapes))
    assert [one.get("structuredContent", one) for one in driven["results"]] == [one[2] for one in shapes.values()] * 2


async def test_it_reads_any_answer_that_an_agent_may_give(stack, gateway, package):
    await stack.serve(exposed("odd", Odd, Odd(), None), exposed("maybe", Odd | None, Odd(), None))
    driven = await drive(package, gateway.url, bearer(ADMIN), call("odd"), call("maybe"))
    sent = json.loads(encode(Odd()))
    assert [one.get("structuredContent", one) for one in driven["results"]] == [sent, {"type": "odd", "data": sent}]


class AuthorizationServer(identity.Identity):
    """This provider also issues access tokens, for the resource that the client names."""

    async def answer(self, request):
        if request.path == "/.well-known/oauth-authorization-server":
            raise web.HTTPNotFound
        said = json.loads((await super().answer(request)).body)
        if "id_token" in said:
            claims = {"aud": (await request.post())["resource"]} | self.granted
            return web.json_response({"access_token": self.token(**claims), "token_type": "Bearer"})
        supported = {
            "response_types_supported": ["code"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["ES256"],
            "code_challenge_methods_supported": ["S256"],
        }
        return web.json_response(said | supported if "issuer" in said else said)


@pytest.mark.parametrize("prefix", [None, "", "/mesh"], ids=["directly", "behind a proxy", "under a path"])
async def test_it_finds_the_identity_provider_and_signs_in(stack, package, prefix):
    async def forward(request):
        if not request.path.startswith(prefix):
            raise web.HTTPNotFound
        headers = {name: value for name, value in request.headers.items() if name.lower() != "host"}
        async with httpx.AsyncClient(base_url=gateway.url) as client:
            path = request.path.removeprefix(prefix)
            answer = await client.request(request.method, path, headers=headers, content=await request.read())
        kept = {name: value for name, value in answer.headers.items() if name in ("content-type", "www-authenticate")}
        return web.Response(status=answer.status_code, body=answer.content, headers=kept)

    await stack.serve(exposed("one", Answer, Answer(text="a"), None))
    async with on_loopback((idp := AuthorizationServer()).answer) as idp.url, on_loopback(forward) as proxy:
        # A provider either names the resource that the client asks for as the audience, or has one configured.
        idp.granted = {"roles": ["handfast:publisher"]} | ({"aud": "mesh"} if prefix is None else {})
        public = {} if prefix is None else {"public_url": proxy + prefix}
        async with serving(stack, oidc_issuer=idp.url, oidc_audience="mesh", **public) as gateway:
            url = public.get("public_url", gateway.url)
            driven = await drive(package, url, None, call("one"))
    assert (driven["asked"]["resource"], driven["asked"]["scope"]) == (f"{url}/mcp", "openid email profile")
    assert driven["results"][0]["structuredContent"] == {"text": "a"}
