"""`ctx.llm` against a mock of each provider's API. No real provider is reached."""

import asyncio
import contextlib
import json
import subprocess
import sys

import pytest
from pydantic import BaseModel, Field

from handfast import Blob, Context, agent
from handfast.llm import File

from support import ROOT, providers, settled, until
from support.events import Answer, Ask
from support.providers import breaks_off, calls, fails, runs_out, says
from teams.talking import End, Start, talker

# Each way to reach a mock: its name, the prefix of the model's name, and the variables for its URL and its key.
COMPATIBLE = ("OPENAI_BASE_URL", "OPENAI_API_KEY")
WAYS = {
    "openai with no prefix": ("openai-chat", "", *COMPATIBLE),
    "openai-chat": ("openai-chat", "openai-chat:", *COMPATIBLE),
    "openai": ("openai-responses", "openai:", *COMPATIBLE),
    "anthropic": ("anthropic", "anthropic:", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
    "google": ("gemini", "google:", "GOOGLE_GEMINI_BASE_URL", "GOOGLE_API_KEY"),
    "gemini with no prefix": ("gemini-compatible", "", *COMPATIBLE),
    "deepseek with no prefix": ("deepseek", "", *COMPATIBLE),
    "vllm with no prefix": ("vllm", "", *COMPATIBLE),
    "vllm": ("vllm", "vllm:", "VLLM_BASE_URL", "VLLM_API_KEY"),
}
# On Chat Completions, OpenAI's current models take tools only with reasoning off.
OPTIONS = {"openai-chat": {"reasoning_effort": "none"}}
PDF = b"%PDF-1.4 a claim"


@pytest.fixture
async def reach(monkeypatch):
    async with contextlib.AsyncExitStack() as mocks:

        async def reach(way):
            name, prefix, url, key = WAYS[way]
            mock = await mocks.enter_async_context(providers.serving(name))
            mock.name = prefix + mock.model
            for variable, value in {url: mock.url, key: mock.key, "HANDFAST_MODEL": mock.name}.items():
                monkeypatch.setenv(variable, value)
            return mock

        yield reach


class Verdict(BaseModel):
    urgency: int = Field(le=5, description="Five is the most urgent.")
    note: str = ""


class Scores(BaseModel):
    scores: dict[str, int]


class Part(BaseModel):
    name: str
    parts: list["Part"] = Field(description="What it is made of.")


def asking(prompt=None, **options):
    @agent(owner="a", errors=["LLM_UNAVAILABLE", "LLM_RATE_LIMIT"])
    async def asker(ask: Ask, ctx: Context) -> Answer:
        output = {"Verdict": Verdict, "Scores": Scores, "Part": Part}.get(ask.text, str)
        return Answer(text=str(await ctx.llm.ask(prompt or "How urgent is it?", output=output, **options)))

    return asker


async def outcome(mesh, text="", **options):
    view = await settled(await mesh.publish(Ask(text=text), **options))
    [step] = view.steps
    return f"{step.code}: {step.reason}" if step.code else view.events[-1].data["text"]


@pytest.mark.parametrize("way", WAYS)
async def test_typed_answers_and_their_usage(stack, mesh, reach, way):
    mock = await reach(way)
    await stack.serve(asking())
    mock.in_turn(
        says({"urgency": 9, "note": ""}),
        says({"urgency": 4, "note": "é"}),
        says({"scores": {"a": 1}}),
        says({"name": "car", "parts": [{"name": "wheel", "parts": []}]}),
    )
    assert await outcome(mesh, "Verdict", token_budget=50_000) == "urgency=4 note='é'"
    assert await outcome(mesh, "Scores") == "scores={'a': 1}"
    assert await outcome(mesh, "Part") == "name='car' parts=[Part(name='wheel', parts=[])]"
    assert "Five is the most urgent." in json.dumps(mock.requests[0])
    assert "What it is made of." in json.dumps(mock.requests[3])
    [used] = await mesh.usage()
    assert (used.model, used.requests) == (mock.model, 4)
    assert (used.input_tokens, used.output_tokens) == mock.tokens


@pytest.mark.parametrize("way", WAYS)
async def test_only_a_complete_answer_is_a_success_and_each_refusal_has_its_code(stack, mesh, reach, way):
    mock = await reach(way)
    await stack.serve(asking())
    cases = {
        "LLM_UNAVAILABLE": [breaks_off("We will refund you unless"), fails("overloaded")],
        "LLM_TRUNCATED": [runs_out("We will refund you unless")],
        "LLM_AUTH": [fails("key")],
        "LLM_RATE_LIMIT": [fails("rate")],
        "LLM_CONTEXT_TOO_LONG": [fails("context")],
        "LLM_BAD_REQUEST": [fails("model")],
    }
    for code, reply in ((code, reply) for code, replies in cases.items() for reply in replies):
        mock.answer = lambda _, reply=reply: reply
        got = await outcome(mesh)
        # Gemini's compatible endpoint reports every abnormal end as the work of a filter.
        is_filtered = reply.end == "broken" and way == "gemini with no prefix"
        assert got.startswith("LLM_REFUSED" if is_filtered else code), (reply, got)
        if reply.end in mock.failures:
            assert mock.failures[reply.end][1][:20] in got
    stored = b"".join(fact.data for fact in await stack.facts())
    assert mock.key.encode() not in stored


# Each process takes seconds to import its provider's package, so most of these are left to `make test-soak`.
@pytest.mark.parametrize("way", [pytest.param(way, marks=[pytest.mark.soak] * ("deepseek" not in way)) for way in WAYS])
async def test_a_conversation_with_tools_goes_on_after_a_crash_between_its_turns(stack, mesh, reach, way, monkeypatch):
    mock = await reach(way)
    monkeypatch.setenv("TEST_OPTIONS", json.dumps(OPTIONS.get(way, {})))
    mock.in_turn(calls(("act", {"step": 1}), ("act", {"step": 2})), says({"text": "finished"}))
    with monkeypatch.context() as doomed:
        doomed.setenv("TEST_DIES", "yes")
        first = await stack.spawn("teams.talking", ack_wait=1)
    run = await mesh.publish(Start())
    await until(lambda: first.poll() is not None)
    assert len(mock.requests) == 1
    monkeypatch.setenv("TEST_FOLDER", str(stack.folder))
    await stack.serve(talker, ack_wait=1)
    assert (await run.result(End, timeout=60)).text == "finished"
    assert [note["step"] for note in stack.notes("act")] == [1, 2]
    assert (len(mock.requests), mock.refused) == (2, [])
    if way not in ("openai-chat", "vllm", "vllm with no prefix"):
        assert mock.state[0] in json.dumps(mock.requests[1])


@pytest.mark.parametrize("second", ["anthropic", "google", "gemini with no prefix", "deepseek with no prefix"])
async def test_a_conversation_moves_to_the_next_model_without_the_first_ones_state(stack, mesh, reach, second):
    one = await reach("google" if second == "anthropic" else "anthropic")
    other, paid = await reach(second), []

    def pay(amount: int) -> str:
        paid.append(amount)
        return "receipt 77"

    one.in_turn(calls(("pay", {"amount": 5})), fails("overloaded"))
    other.in_turn(says("paid"))
    await stack.serve(asking(model=[one.name, other.name], tools=[pay]))
    assert (await outcome(mesh), paid) == ("paid", [5])
    assert "receipt 77" in json.dumps(other.requests)
    assert one.state[0] not in json.dumps([other.requests, other.refused])
    assert (await mesh.run((await mesh.runs())[0].run_id).show()).usage.models == [one.model, other.model]


@pytest.mark.parametrize("way", WAYS)
async def test_thinking_starves_no_answer_and_counts_in_the_budget(stack, mesh, reach, way):
    mock = await reach(way)
    mock.thinking_tokens = 6000
    await stack.serve(asking(max_tokens=50))
    assert await outcome(mesh, token_budget=30_000) == "hello"
    before, asked = sum(mock.tokens), len(mock.requests)
    assert await outcome(mesh, token_budget=7000) == "hello"
    assert len(mock.requests) == asked + 1
    assert (await outcome(mesh, token_budget=5000)).startswith("BUDGET_EXCEEDED")
    assert sum(mock.tokens) - before <= 12_000


@pytest.mark.parametrize("way", ["openai with no prefix", "openai", "anthropic", "google"])
async def test_files_reach_the_model(stack, mesh, reach, way):
    mock = await reach(way)
    files = {"claim.pdf": PDF, "dent.png": b"\x89PNG dent"} | ({"call.mp3": b"ID3 call"} if way == "google" else {})
    notes = File(Blob("Größe".encode("utf-8-sig"), name="notes.txt"))
    await stack.serve(asking(["Read these.", *(File(Blob(data, name)) for name, data in files.items()), notes]))
    assert await outcome(mesh, token_budget=50_000) == "hello"
    sent = [data for kind, data in mock.files if not kind.startswith("text/")]
    assert sent == list(files.values())
    assert "Größe" in json.dumps(mock.requests, ensure_ascii=False)


async def test_a_file_that_a_provider_does_not_take_is_refused_in_words(stack, mesh, reach):
    mock = await reach("anthropic")
    await stack.serve(asking(["Listen.", File(Blob(b"ID3", "call.mp3"))]))
    got = await outcome(mesh)
    assert got.startswith("LLM_BAD_REQUEST")
    assert "audio" in got
    assert mock.requests == []


async def test_a_price_comes_from_genai_prices_unless_it_is_overridden(stack, mesh, reach):
    import genai_prices

    mock = await reach("anthropic")
    async with stack.service(asking()):
        await outcome(mesh)
    usage = genai_prices.Usage(input_tokens=mock.tokens[0], output_tokens=mock.tokens[1])
    listed = float(genai_prices.calc_price(usage, mock.model).total_price)
    async with stack.service(asking(), prices={mock.model: (0, 1_000_000)}):
        await outcome(mesh)
    assert listed > 0
    assert (await mesh.usage())[0].cost == pytest.approx(listed + mock.tokens[1] / 2)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("anthropic:claude", "set ANTHROPIC_API_KEY"),
        ("groq:llama", "pydantic-ai-slim[groq]"),
        ("gpt", "OPENAI_API_KEY"),
    ],
)
async def test_a_provider_that_is_not_set_up_says_what_is_missing(stack, mesh, monkeypatch, model, words):
    for variable in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(variable, raising=False)
    await stack.serve(asking(model=model))
    got = await outcome(mesh)
    assert got.startswith("LLM_NOT_CONFIGURED")
    assert words in got


async def test_a_service_that_calls_no_model_imports_no_client(stack):
    program = """
import asyncio, sys
from handfast import Context, Mesh, Service, agent
from handfast.llm import File, Tool
from support.events import Answer, Ask

@agent(owner="a")
async def plain(ask: Ask, ctx: Context) -> Answer:
    return Answer(text="")

async def main():
    async with Service(plain), Mesh() as mesh:
        await (await mesh.publish(Ask())).result(Answer, timeout=30)
        await mesh.usage()

asyncio.run(main())
print(*{"pydantic_ai", "openai", "anthropic", "genai_prices", "pypdf", "httpx2"} & sys.modules.keys())
"""
    command, environment = [sys.executable, "-c", program], stack.environment()
    done = await asyncio.to_thread(subprocess.run, command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, ""), done.stderr


@pytest.mark.soak
async def test_the_invoice_example_reads_a_pdf_and_remembers_it_after_a_restart(stack, reach):
    mock, folder = await reach("openai with no prefix"), ROOT / "examples/invoice"
    invoice = {
        "supplier": "Example Roofing",
        "number": "R-2041",
        "due": "2030-03-15",
        "total": "1237.60",
        "currency": "EUR",
    }
    mock.in_turn(says(invoice), says("A roof repair."))
    service = await stack.spawn(folder / "agents.py")
    upload = ["invoice.received", "-", "--attach", f"document={folder / 'invoice.pdf'}", "--token-budget", "9000"]
    assert (await stack.cli("publish", *upload, "--wait", "invoice.read", stdin=b'{"case": "7"}')).json == invoice
    service.kill()
    await stack.spawn(folder / "agents.py")
    question = b'{"case": "7", "text": "What is it for?"}'
    done = await stack.cli("publish", "invoice.questioned", "-", "--wait", "invoice.explained", stdin=question)
    assert done.json == {"text": "A roof repair."}
    assert mock.files == [("application/pdf", (folder / "invoice.pdf").read_bytes())] * 2
    assert "R-2041" in json.dumps(mock.requests[1])
