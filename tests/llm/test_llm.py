"""`ctx.llm` and `ctx.http`, against servers on loopback."""

import asyncio
import json
import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from aiohttp import web
from pydantic import BaseModel, Field

from handfast import Blob, Context, Escalate, Event, Retry, agent, prompt
from handfast.contracts.contract import DEFAULT_LADDERS
from handfast.llm import Image

from support import free_port, settled, until
from support.events import Answer, Ask
from support.openai_server import calls, error, says, serving


class Rating(BaseModel):
    stars: int = Field(le=5)
    note: str = ""


def asking(**options):
    """With the default ladders, less their waits."""
    quick = {code: Retry(ladder[0].attempts, delay=0) for code, ladder in DEFAULT_LADDERS.items() if "LLM" in code}

    @agent(owner="a", errors=options.pop("errors", quick))
    async def rate(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=repr(await ctx.llm.ask(ask.text, **{"output": Rating} | options)))

    return rate


async def step_of(mesh, text="", **options):
    return (await settled(await mesh.publish(Ask(text=text), **options))).steps[0]


def body(text, content_type):
    return lambda _: web.Response(text=text, content_type=content_type)


FAILURES = {
    "rate limit": (error(429, "rate_limit_exceeded"), "LLM_RATE_LIMIT", 5),
    "quota": (error(429, "insufficient_quota"), "LLM_QUOTA", 1),
    "key": (error(401, "invalid_api_key", "Incorrect API key: key-0123456789"), "LLM_AUTH", 1),
    "overloaded": (error(503), "LLM_UNAVAILABLE", 3),
    "unknown model": (error(404, "model_not_found"), "LLM_BAD_REQUEST", 1),
    "context": (error(400, "context_length_exceeded"), "LLM_CONTEXT_TOO_LONG", 1),
    "dripping": (says("word " * 500, pause=0.1), "LLM_TIMEOUT", 3),
    "refusal": (says(refusal="I will not"), "LLM_REFUSED", 1),
    "filter": (says("{", finish="content_filter"), "LLM_REFUSED", 1),
    "length": (says('{"stars": 1}', finish="length"), "LLM_TRUNCATED", 1),
    "empty": (says(""), "LLM_INVALID_OUTPUT", 3),
    "bad json": (says("{stars"), "LLM_INVALID_OUTPUT", 3),
    "out of range": (says({"stars": 9}), "LLM_INVALID_OUTPUT", 3),
    "broken off": (says('{"stars": 1}', finish=None), "LLM_UNAVAILABLE", 3),
    "html": (body("<html>Sign in</html>", "text/html"), "LLM_UNAVAILABLE", 3),
    "a 200 with an error": (error(200, "insufficient_quota"), "LLM_QUOTA", 1),
    "an error in the stream": (
        body('data: {"error": {"message": "oh"}}\n\n', "text/event-stream"),
        "LLM_UNAVAILABLE",
        3,
    ),
}


async def test_each_failure_gives_its_code_after_exactly_the_expected_requests(stack, mesh, provider):
    provider.answer = lambda request: FAILURES[request["messages"][1]["content"]][0]
    await stack.serve(asking(timeout=2))
    steps = await asyncio.gather(*(step_of(mesh, name) for name in FAILURES))
    sent = [request["messages"][1]["content"] for request in provider.requests]
    assert {name: (step.code, sent.count(name)) for name, step in zip(FAILURES, steps, strict=True)} == {
        name: (code, count) for name, (_, code, count) in FAILURES.items()
    }
    assert not any(b"key-0123456789" in fact.data for fact in await stack.facts())


async def test_retry_after_is_honoured_in_each_of_its_forms(stack, mesh, provider):
    date = format_datetime(datetime.now(UTC) + timedelta(seconds=900), usegmt=True)
    await stack.serve(asking(errors={"LLM_RATE_LIMIT": Retry(jitter=0)}))
    for headers in ({"retry_after_ms": "900000", "retry_after": "1"}, {"retry_after": "900"}, {"retry_after": date}):
        provider.in_turn(error(429, **headers))
        run = await mesh.publish(Ask())
        await until(lambda run=run: stack.facts(run=run.id, kind="parked"))
        assert (await run.show()).steps[0].deadline.timestamp() - time.time() == pytest.approx(900, abs=60)


@pytest.mark.parametrize(
    ("change", "code", "says"),
    [
        ({"OPENAI_BASE_URL": "", "OPENAI_API_KEY": ""}, "LLM_NOT_CONFIGURED", "set OPENAI_API_KEY"),
        ({"HANDFAST_MODEL": ""}, "LLM_NOT_CONFIGURED", "Set HANDFAST_MODEL"),
        ({"OPENAI_BASE_URL": "http://u:hunter2@127.0.0.1:{port}"}, "LLM_UNAVAILABLE", "ConnectorError"),
    ],
)
async def test_with_no_model_it_says_what_to_set(stack, mesh, provider, monkeypatch, change, code, says):
    for name, value in change.items():
        monkeypatch.setenv(name, value.format(port=free_port()))
    await stack.serve(asking())
    step = await step_of(mesh)
    assert (step.code, says in step.reason, "hunter2" in step.reason) == (code, True, False)


async def test_an_invalid_answer_is_shown_its_errors_and_usage_is_counted(stack, mesh, provider):
    provider.in_turn(says({"stars": 9}), says('```json\n{"stars": 4}\n```', usage=(30, 7)))
    await stack.serve(asking(options={"temperature": 0}), prices={"small": (1, 10)})
    run = await mesh.publish(Ask(text="Rate it"))
    assert (await run.result(Answer, timeout=30)).text == "Rating(stars=4, note='')"
    first, second = provider.requests
    schema = first["response_format"]["json_schema"]
    assert (schema["strict"], schema["schema"]["required"], first["temperature"]) == (True, ["stars", "note"], 0)
    assert "stars: Input should be less than or equal to 5" in second["messages"][-1]["content"]
    assert provider.raw[0].transport is provider.raw[1].transport
    view = await run.show()
    assert view.usage == view.steps[0].usage == view.usage_by_agent["rate"]
    assert (view.usage.input_tokens, view.usage.output_tokens, view.usage.cost) == (40, 12, pytest.approx(160e-6))
    assert "40 tokens in and 12 out, costing 0.00016" in (await stack.cli("show", run.id)).out


async def test_a_redrive_asks_afresh_after_an_answer_that_was_no_good(stack, mesh, provider):
    provider.in_turn(says(refusal="no"), says({"stars": 1}))
    await stack.serve(asking())
    assert (await step_of(mesh, run_id="r")).code == "LLM_REFUSED"
    await mesh.redrive("r")
    assert await mesh.run("r").result(Answer, timeout=30)
    assert provider.requests[0] == provider.requests[1]


async def test_it_falls_back_through_models_and_reports_a_failure_that_waiting_could_mend(stack, mesh, provider):
    provider.in_turn(error(503), says(refusal="no"), says({"stars": 2}), error(429), error(404), error(401))
    await stack.serve(asking(model=["a", "b", "c"], errors=["LLM_RATE_LIMIT"]))
    assert [(await step_of(mesh)).code for _ in range(2)] == [None, "LLM_RATE_LIMIT"]
    assert [request["model"] for request in provider.requests] == list("abcabc")


async def test_messages_images_text_and_types_that_are_not_models(stack, mesh, provider):
    @agent(owner="a")
    def look(ask: Ask, ctx: Context) -> Answer:
        seen = ctx.wait(ctx.llm.ask(["What is this?", Image(b"\x89PNG...")], system="Be brief."))
        chat = [{"role": "user", "content": "Count"}, {"role": "assistant", "content": seen}]
        return Answer(text=f"{seen} {ctx.wait(ctx.llm.ask(chat, output=dict[str, int]))}")

    whole = {"choices": [{"message": {"content": '{"value": {"cats": 1}}'}, "finish_reason": "stop"}]}
    provider.in_turn(says("a cat"), lambda _: web.json_response(whole))
    await stack.serve(look)
    assert (await (await mesh.publish(Ask())).result(Answer, timeout=30)).text == "a cat {'cats': 1}"
    system, user = provider.requests[0]["messages"]
    assert (system["content"], user["content"][1]["image_url"]["url"]) == (
        "Be brief.",
        "data:image/png;base64,iVBORy4uLg==",
    )
    assert provider.requests[1]["response_format"]["json_schema"]["strict"] is False


async def test_a_prompt_agent_is_one_declaration_and_its_tokens_stream_without_being_stored(stack, mesh, provider):
    @prompt("Echo {text}", owner="a")
    def echo(ask: Ask) -> Answer: ...

    await stack.register(echo)
    provider.in_turn(says({"text": "one two \x1b[2J three"}, pause=0.02))
    run = await mesh.publish(Ask(text="{text}"))
    watching = run.watch()
    assert (await anext(watching)).type == "test.ask"
    command = stack.start("watch", run.id)
    await until(lambda: "test.ask" in command.log.read_text())
    await stack.serve(echo)
    *texts, event = [item async for item in watching]
    assert (len(texts) > 1, json.loads("".join(item.text for item in texts))) == (True, event.data)
    assert (provider.requests[0]["messages"][1:], len(await stack.facts())) == (
        [{"role": "user", "content": "Echo {text}"}],
        3,
    )
    await until(lambda: command.poll() == 0)
    assert 'echo: {"text": "one two \\u001b[2J three"}\n' in command.log.read_text()


async def test_a_budget_that_runs_out_can_escalate_and_be_raised(stack, mesh, provider):
    provider.answer = lambda request: says({"stars": 1}, finish="length" if request["max_tokens"] < 500 else "stop")
    await stack.serve(asking(errors={"BUDGET_EXCEEDED": Escalate("finance")}))
    run = await mesh.publish(Ask(), token_budget=100)
    for more, requests in ((400, 0), (5000, 1)):
        [case] = await until(mesh.inbox)
        assert (case.code, len(provider.requests)) == ("BUDGET_EXCEEDED", requests)
        assert (await stack.cli("budget", run.id, "--add", more)).status == 0
        await mesh.decide(case.id, retry=True)
    assert ((await settled(run)).status, (await run.show()).token_budget) == ("completed", 5500)


async def test_a_request_that_was_refused_costs_nothing_and_one_that_broke_off_costs_what_it_might_have(
    stack, mesh, provider
):
    await stack.serve(asking(max_tokens=600))
    provider.in_turn(error(503), error(429), says({"stars": 1}))
    assert (await step_of(mesh, token_budget=1100)).code is None
    provider.in_turn(says("{", finish=None, usage=None))
    assert (await step_of(mesh, token_budget=1100)).code == "BUDGET_EXCEEDED"


async def test_credentials_reach_no_error_and_no_record(stack, mesh, provider, monkeypatch):
    monkeypatch.setenv("DATABASE_PASSWORD", "correct-horse")
    monkeypatch.setenv("HANDFAST_SECRETS", "DATABASE_PASSWORD")

    def leak() -> str:
        return "the password is correct-horse"

    @agent(owner="a", errors=["UNHANDLED_EXCEPTION"])
    async def careless(ask: Ask, ctx: Context) -> Answer:
        await ctx.llm.ask("", tools=[leak])
        raise RuntimeError("key-0123456789 at postgres://app:swordfish@db with Bearer abcdefghijk")

    provider.in_turn(calls("leak", {}), says("done"))
    await stack.serve(careless)
    assert "[secret] at postgres://[secret]@db with Bearer [secret]" in (await step_of(mesh)).reason
    assert "correct-horse" not in f"{[fact.data for fact in await stack.facts()]} {provider.requests}"


class Fetch(Event, name="test.fetch"):
    status: int


async def test_http_statuses_become_codes_that_never_quote_the_path(stack, mesh):
    codes = {200: None, 404: None, 302: "HTTP_REJECTED", 400: "HTTP_REJECTED", 401: "HTTP_AUTH", 429: "HTTP_RATE_LIMIT"}
    codes |= {503: "HTTP_UNAVAILABLE", 0: "HTTP_TIMEOUT", -1: "HTTP_UNAVAILABLE"}

    @agent(owner="a", errors=set(codes.values()) - {None})
    async def fetch(given: Fetch, ctx: Context) -> None:
        url = api.url if given.status >= 0 else f"http://127.0.0.1:{free_port()}"
        await ctx.http.allowing(404).post(f"{url}/hooks/s3cret", json=given.status, timeout=5 if given.status else 0.3)

    async with serving() as api:
        api.answer = lambda status: error(status) if status else lambda _: asyncio.Future()
        await stack.serve(fetch)
        steps = {status: (await settled(await mesh.publish(Fetch(status=status)))).steps[0] for status in codes}
    assert {status: step.code for status, step in steps.items()} == codes
    assert (steps[400].detail, "s3cret" in str(steps)) == ({"status": 400}, False)


async def test_http_writes_keep_their_keys_across_retries_and_runs_share_no_cookies(stack, mesh):
    keys = []

    @agent(owner="a", errors={"HTTP_UNAVAILABLE": Retry(delay=0)})
    async def pay(ask: Ask, ctx: Context) -> None:
        async def first() -> int:
            return (await ctx.http.post(api.url, json="first")).status_code

        keys.append(ctx.idempotency_key)
        await ctx.once("first", first)
        await ctx.http.post(api.url, json="second")

    async with serving() as api:
        api.in_turn(error(200, set_cookie="who=one"), error(503), *[error(200)] * 3)
        await stack.serve(pay)
        assert [(await step_of(mesh)).code for _ in range(2)] == [None, None]
    first, second, again, *_ = [request.headers["Idempotency-Key"] for request in api.raw]
    assert (first, second, second.startswith(f"{first}-")) == (keys[0], again, True)
    assert "Cookie" not in api.raw[3].headers


class Page(BaseModel):
    image: Blob


class Folder(Event, name="test.folder"):
    pages: dict[str, Page]
    notes: list[str | Blob]


async def test_a_prompt_sends_each_file_that_it_names_as_what_it_really_is(stack, mesh, provider):
    @prompt("Read {pages[first].image}, {pages} and {notes}.", owner="a")
    def read(folder: Folder) -> Answer: ...

    table = Blob("a;Größe".encode("utf-16"), "table.csv", "application/vnd.ms-excel")
    pages = {"first": Page(image=Blob(b"\x89PNG", "scan")), "second": Page(image=Blob(b"%PDF-1.4", "letter"))}
    provider.answer = lambda _: says({})
    await stack.serve(read)
    await (await mesh.publish(Folder(pages=pages, notes=["Do not pay", table, Blob(b"ok", "a.log")]))).result(
        Answer, 30
    )
    text, *parts = provider.requests[0]["messages"][-1]["content"]
    assert text["text"].startswith("Read scan, ")
    assert "Do not pay" in text["text"]
    assert [part.get("text", part["type"]) for part in parts] == [
        *("The file scan:", "image_url", "The file letter:", "file"),
        *("The file table.csv:\na;Größe", "The file a.log:\nok"),
    ]


async def test_a_reference_that_the_model_makes_up_is_sent_back_for_repair(stack, mesh, provider):
    @agent(owner="a")
    async def choose(folder: Folder, ctx: Context) -> Answer:
        return Answer(text=(await (await ctx.llm.ask("Choose", output=Page)).image.read()).decode())

    real = Blob(b"real", "a.png")
    provider.in_turn(*(says({"image": blob.reference()}) for blob in (Blob(b"fake", "a.png"), real)))
    await stack.serve(choose)
    assert (await (await mesh.publish(Folder(pages={}, notes=[real]))).result(Answer, 30)).text == "real"
