"""What loosely compatible servers send and refuse, and how a typed answer is found in a text."""

import json
import random

import pytest
from aiohttp import web
from pydantic import BaseModel

from handfast.contracts.errors import AgentError
from handfast.llm.output import Output, without_thinking
from handfast.llm.providers.client import Providers
from handfast.llm.wire import Request

from support.openai_server import error, says


class Place(BaseModel):
    city: str = "nowhere"


OSLO, FENCE = '{"city": "Oslo"}', "`" * 3
HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "pay", "description": "", "parameters": {"type": "object"}}}


@pytest.fixture
async def ask(provider):
    client, heard = Providers(), []

    async def hear(text):
        heard.append(text)

    async def ask(messages=HI, model="small", **fields):
        return await client.complete(Request(model, messages, **fields), hear)

    ask.heard = heard
    yield ask
    await client.close()


def streams(*deltas, finish="stop", more=()):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas] + [{"choices": [{"finish_reason": finish}]}, *more]
    text = "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks)
    return lambda _: web.Response(text=f": keep-alive\n\n{text}data: [DONE]\n\n", content_type="text/event-stream")


@pytest.mark.parametrize(
    "text",
    [
        f"<think>\n\n</think>\n\n{OSLO}",
        f'<think>Is it {{"city": "Rome"}}?</think>{OSLO}',
        f'Is it {{"city": "Rome"}}?\n</think>\n\n{OSLO}',
        f"Here you are:\n{FENCE}JSON\n{OSLO}\n{FENCE}\nAnything else? [1] {{smile}}",
        f'<thought>{{"city": "Rome"}}</thought>{OSLO}',
        f"It is {OSLO}. Again: {OSLO}",
    ],
)
def test_a_typed_answer_is_found_beside_thinking_a_sentence_or_a_fence(text):
    assert Output.of(Place).parse(without_thinking(text)) == Place(city="Oslo")


@pytest.mark.parametrize(
    "text",
    [
        f'Not {{"city": "Rome"}} but {OSLO}',
        f'{{"first": {OSLO}, "second": oops}}',
        f'{OSLO} No, rather {{"city": "Ro',
        f"[{OSLO}]",
        f"{{'rejected': {OSLO}}}",
        "It is Oslo.",
        f'{{\n // a comment\n "city": "Rome", "near": {OSLO}}}',
        f'{{city: "Rome", near: {OSLO}}}',
        f'"city": "Rome", "near": {OSLO}}}',
        f"Hm. <think>Maybe {OSLO}</think> I cannot tell.",
        '{"city": "Rome", "city": "Oslo"}',
        '{"a":' * 100_000,
    ],
    ids=lambda text: text[:30],
)
def test_a_typed_answer_is_never_guessed(text):
    with pytest.raises(ValueError, match=r"\w"):
        Output.of(Place).parse(text)


@pytest.mark.parametrize("text", ["<reasoning>Asked for.</reasoning> Oslo", f"The tag:\n{FENCE}\n</think>\n{FENCE}"])
def test_a_text_answer_keeps_the_tags_that_are_no_thinking(text):
    assert without_thinking(text) == text


async def test_tags_and_fences_inside_an_answer_stay_in_it(provider, ask):
    city = f"a <think>b</think> {FENCE}json {OSLO} {FENCE}"
    provider.in_turn(says({"city": city}), says(f"<think>Rude. </think> {city}"))
    assert Output.of(Place).parse(without_thinking((await ask()).text)).city == city
    ask.heard.clear()
    assert (await ask()).text == "".join(ask.heard).lstrip() == city


@pytest.mark.parametrize("finish", ["abort", "error", "insufficient_system_resource", "something_new", None])
async def test_an_answer_with_an_unknown_end_keeps_its_usage_and_loses_its_text(provider, ask, finish):
    usage = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 4}}
    afterwards = [{"choices": [{"delta": {}, "finish_reason": "stop"}]}] * bool(finish)
    provider.in_turn(streams({"content": "We will refund you unless"}, finish=finish, more=[*afterwards, usage]))
    got = await ask()
    assert (got.text, got.broken_off, got.output_tokens) == ("", finish or "none", 4)


async def test_usage_is_counted_once_and_with_the_thinking_that_only_the_total_has(provider, ask):
    repeated = [
        {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": n, "total_tokens": 9010 + n}}
        for n in (5, 20)
    ]
    provider.in_turn(streams({"content": [{"type": "thinking"}, {"type": "text", "text": "ok"}]}, more=repeated))
    got = await ask()
    assert (got.text, got.input_tokens, got.output_tokens, got.thinking_tokens) == ("ok", 10, 9020, 9000)


def pieces_of(number, name, arguments, habits, chance):
    cuts = sorted(chance.sample(range(1, len(arguments)), chance.randrange(min(4, len(arguments)))))
    parts = [arguments[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    for position, part in enumerate([""] * chance.randrange(2) + parts):
        piece = {"function": {"arguments": part}} | {"own": {"index": number}, "zero": {"index": 0}}.get(habits[0], {})
        if position == 0 or habits[2] == "repeated":
            piece["function"]["name"] = name
            piece |= {"own": {"id": f"c{number}"}, "same": {"id": "c"}}.get(habits[1], {})
        yield piece


async def test_no_tool_call_is_lost_or_merged_however_its_pieces_are_labelled(provider, ask):
    chance = random.Random(7)
    for _ in range(150):
        habits = [
            chance.choice(one) for one in (["own", "zero", "none"], ["own", "same", "none"], ["once", "repeated"])
        ]
        values = [{"to": "A"}, {"to": {"x": "}{"}, "y": {}}]
        are_told_apart = "own" in habits  # Otherwise two equal calls cannot be told from one that is repeated.
        arguments = [
            chance.choice([*values, {}]) if are_told_apart else chance.choice(values) | {"n": number}
            for number in range(chance.randint(1, 4))
        ]
        wanted = [(chance.choice(["pay", "tell"]), json.dumps(one)) for one in arguments]
        queues = [list(pieces_of(number, *call, habits, chance)) for number, call in enumerate(wanted)]
        pieces = [queue.pop(0) for queue in queues] if habits[0] == "own" else []
        while queues := [queue for queue in queues if queue]:
            pieces.append((chance.choice(queues) if habits[0] == "own" else queues[0]).pop(0))
        provider.in_turn(streams(*({"tool_calls": [piece]} for piece in pieces), finish="tool_calls"))
        got = (await ask(tools=[TOOL])).tool_calls
        assert [(call.name, call.arguments) for call in got] == wanted, (habits, pieces)
        assert len({call.id for call in got}) == len(got)


def piece(arguments, name=None, call_id=None):
    return {"tool_calls": [{"index": 0, "id": call_id, "function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    "deltas",
    [
        [piece("", "pay", "c"), piece('{"a":'), piece("50}"), piece('{"a": 50}', "pay", "c")],
        [piece("", "pay"), piece('{"a":'), piece("50}"), piece('{"a": 50}', "pay")],
        [piece("{}", "pay", "c"), piece('{"a":'), piece(" 50}")],
        [piece("{}", "pay", "c"), piece('{"a": 50}', "pay", "c")],
        [{"function_call": {"name": "pay", "arguments": '{"a":'}}, {"function_call": {"arguments": " 50}"}}],
    ],
)
async def test_one_call_is_never_taken_for_two(provider, ask, deltas):
    provider.in_turn(streams(*deltas, finish="tool_calls"))
    assert [(call.name, call.arguments) for call in (await ask(tools=[TOOL])).tool_calls] == [("pay", '{"a": 50}')]


async def test_an_answer_that_ends_in_a_tool_call_which_never_came_is_broken_off(provider, ask):
    provider.in_turn(streams({"content": "I am paying it now."}, finish="tool_calls"))
    assert (await ask(tools=[TOOL])).broken_off


REFUSED = {
    "a schema": lambda request: "response_format" in request,
    "stream_options": lambda request: "stream_options" in request,
    "max_tokens": lambda request: "max_tokens" in request,
    "a system message": lambda request: request["messages"][0]["role"] == "system",
    "all of them": lambda request: any(refuses(request) for refuses in list(REFUSED.values())[:-1]),
}


@pytest.mark.parametrize("refused", REFUSED)
async def test_a_request_is_sent_without_what_its_server_refuses_and_that_is_remembered(provider, ask, refused):
    provider.answer = lambda request: error(422) if REFUSED[refused](request) else streams({"content": OSLO})
    request = {"messages": [{"role": "system", "content": "Be exact."}, *HI], "max_tokens": 77}
    assert (await ask(**request, response_format=Output.of(Place).format)).text == OSLO
    provider.requests.clear()
    await ask(**request, response_format=Output.of(Place).format)
    [sent] = provider.requests
    assert (sent.get("max_tokens") or sent["max_completion_tokens"]) == 77
    assert "Be exact." in json.dumps(sent["messages"])


@pytest.mark.parametrize(
    ("status", "body", "code"),
    [
        (400, [{"error": {"code": 400, "message": "Oslo is no model"}}], "LLM_BAD_REQUEST"),
        (404, {"error": "Oslo is no model"}, "LLM_BAD_REQUEST"),
        (422, {"detail": [{"msg": "Oslo is no model"}]}, "LLM_BAD_REQUEST"),
        (403, {"error": {"message": "Oslo is no model", "metadata": {"reasons": ["violence"]}}}, "LLM_REFUSED"),
        (403, {"error": {"message": "Oslo is no model", "code": "model_not_found"}}, "LLM_AUTH"),
        (401, {"error": {"message": "Oslo is no model, key-0123456789"}}, "LLM_AUTH"),
        (500, "Oslo is no model", "LLM_UNAVAILABLE"),
    ],
)
async def test_the_servers_own_words_reach_the_user(provider, ask, status, body, code):
    provider.answer = lambda _: lambda _: web.json_response(body, status=status)
    with pytest.raises(AgentError, match="Oslo is no model") as raised:
        await ask(tools=[TOOL])
    assert raised.value.code == code
    assert "key-0123456789" not in str(raised.value)


@pytest.mark.parametrize("model", ["gpt-5.6-terra", "an-alias"])
async def test_tools_work_behind_a_proxy_that_has_no_responses_api(provider, ask, model):
    def answer(request):
        if "messages" not in request:
            return error(404)
        return says("ok") if request.get("reasoning_effort") == "none" else error(400)

    provider.answer = answer
    assert (await ask(model=model, tools=[TOOL])).text == "ok"


@pytest.mark.parametrize("model", ["llama3:8b", "mistral:7b", "mistral:latest", "ft:gpt-4o:org:id", "org/name:free"])
async def test_a_name_with_a_colon_of_its_own_goes_to_the_compatible_server(provider, ask, model):
    await ask(model=model)
    assert provider.requests[0]["model"] == model


async def test_chat_messages_reach_a_compatible_server_with_all_their_fields(provider, ask):
    call = {"id": "c", "type": "function", "function": {"name": "pay", "arguments": "{}"}}
    messages = [
        {"role": "user", "name": "Ann", "content": "Pay"},
        {"role": "assistant", "content": "Paying", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "paid"},
        {"role": "user", "content": [{"type": "video_url", "video_url": {"url": "https://example.com/a.mp4"}}]},
        {"role": "user", "content": [{"type": "text", "text": "So?", "cache_control": {"type": "ephemeral"}}]},
    ]
    await ask(messages, options={"top_k": 3})
    assert (provider.requests[0]["messages"], provider.requests[0]["top_k"]) == (messages, 3)
