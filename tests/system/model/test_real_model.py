"""Against a real model server: `make test-model`. The model is tiny, so these look at shapes and never at content."""

import os
import shlex
import subprocess
import urllib.request
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from handfast import Context, agent
from handfast.bus.server import child

from support import free_port, settled, until
from support.events import Answer, Ask

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def model_server():
    """MODEL_SERVER is a command that takes a port, serves an OpenAI-compatible API there, and answers /health."""
    port = free_port()
    process = child.spawn([*shlex.split(os.environ["MODEL_SERVER"]), str(port)], stdout=subprocess.DEVNULL)
    yield process, f"http://127.0.0.1:{port}"
    child.stop(process)


@pytest.fixture(autouse=True)
async def _use_the_model(model_server, monkeypatch):
    process, url = model_server

    def healthy():
        assert process.poll() is None, "the model's server has stopped"
        try:
            return urllib.request.urlopen(f"{url}/health", timeout=5).status == 200
        except OSError:
            return False

    await until(healthy, timeout=800)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
    monkeypatch.setenv("HANDFAST_MODEL", "local")


class Review(BaseModel):
    mood: Literal["good", "bad"]
    summary: str = Field(max_length=60)


async def test_structured_output_streaming_usage_and_a_budget(stack, mesh):
    @agent(owner="a")
    async def review(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=(await ctx.llm.ask(ask.text, output=Review, options={"temperature": 0})).model_dump_json())

    await stack.register(review)
    run = await mesh.publish(Ask(text="Review this: the kettle is excellent."), token_budget=900)
    watching = run.watch()
    await anext(watching)
    await stack.serve(review)
    *texts, event = [item async for item in watching]
    assert len(texts) > 5
    assert Review.model_validate_json("".join(item.text for item in texts)) == Review.model_validate_json(
        event.data["text"]
    )
    usage = (await run.show()).usage
    assert (usage.input_tokens > 10, usage.output_tokens >= len(texts)) == (True, True)
    assert usage.input_tokens + usage.output_tokens <= 900


async def test_a_tool_call(stack, mesh):
    asked = []

    def weather(city: Literal["Paris", "Rome"]) -> str:
        """Gives the weather in a city."""
        asked.append(city)
        return "sunny"

    @agent(owner="a")
    async def forecast(ask: Ask, ctx: Context) -> Answer:
        options = {"temperature": 0, "tool_choice": "required", "parallel_tool_calls": False}
        return Answer(text=await ctx.llm.ask(ask.text, tools=[weather], max_tokens=60, max_turns=1, options=options))

    await stack.serve(forecast)
    [step] = (await settled(await mesh.publish(Ask(text="Call weather for Paris.")))).steps
    assert (step.tool_calls[0].arguments, step.tool_calls[0].result) == ({"city": asked[0]}, "sunny")
    # The server took the tool's result. Whether so small a model then stops talking is up to it.
    assert (step.usage.requests, step.code in (None, "LLM_TRUNCATED", "LLM_LIMIT")) == (2, True)


async def test_a_prompt_that_is_too_long_and_an_answer_that_is_cut_off_get_their_codes(stack, mesh):
    @agent(owner="a")
    async def brief(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=(await ctx.llm.ask(ask.text, output=Review, max_tokens=3)).mood)

    await stack.serve(brief)
    codes = [(await settled(await mesh.publish(Ask(text=text)))).codes for text in ("Review a kettle.", "word " * 9000)]
    assert codes == [["LLM_TRUNCATED"], ["LLM_CONTEXT_TOO_LONG"]]
