"""Threads, and the handle that gives each question of a chat its own reply."""

import asyncio
import json

import pytest

from handfast import Blob, Context, Escalate, Event, Flow, Mesh, Retry, RunFailed, agent, join, prompt, testing
from handfast.llm import File, Image, Tool
from handfast.llm.turns import Turns
from handfast.ops import backup
from handfast.ops.prune import Pruner
from handfast.ops.replay import Replay

from support import Stack, settled, until
from support.customers import CUSTOMER, files_with
from support.events import Answer, Ask, Left, Right
from support.openai_server import calls, error, says
from teams.thinking import chatting


def said(request):
    return [message["content"] for message in request["messages"] if message["role"] != "system"]


def echo(request):
    return says(f"re {said(request)[-1]}")


async def reply(mesh, text, **options):
    return (await (await mesh.publish(Ask(text=text), **options)).result(Answer, timeout=30)).text


async def test_a_chat_remembers_its_first_turn_in_a_later_run_after_a_restart(stack, mesh, provider):
    provider.answer = echo
    first = await stack.spawn("teams.thinking:chatting")
    assert await reply(mesh, "I am Ann") == "re I am Ann"
    first.kill()
    await stack.serve(chatting)
    assert await reply(mesh, "Who am I?") == "re Who am I?"
    assert said(provider.requests[1]) == ["I am Ann", "re I am Ann", "Who am I?"]


async def test_a_thread_is_shared_by_a_teams_agents_and_by_no_other_team(stack, mesh, provider):
    @agent(owner="a")
    async def colleague(left: Left, ctx: Context) -> None:
        await ctx.llm.ask("colleague", system="Other orders.", thread="chat")

    @agent(owner="b")
    async def stranger(right: Right, ctx: Context) -> None:
        await ctx.llm.ask("stranger", thread="chat")

    provider.answer = echo
    await stack.serve(chatting, colleague, stranger)
    for event in (Ask(text="one"), Left(), Right()):
        await settled(await mesh.publish(event))
    assert [said(request) for request in provider.requests[1:]] == [["one", "re one", "colleague"], ["stranger"]]
    assert provider.requests[1]["messages"][0] == {"role": "system", "content": "Other orders."}


async def test_turns_go_one_at_a_time_on_several_replicas(stack, mesh, provider):
    provider.answer = lambda request: says(f"re {said(request)[-1]}", pause=0.005)
    await stack.serve(chatting)
    await stack.serve(chatting)
    texts = [f"q{number}" for number in range(20)]
    assert await asyncio.gather(*(reply(mesh, text) for text in texts)) == [f"re {text}" for text in texts]
    for before, after in zip(provider.requests, provider.requests[1:], strict=False):
        assert said(after)[:-1] == [*said(before), f"re {said(before)[-1]}"]
    assert len(provider.requests) == 20


@pytest.mark.parametrize("varies", [False, True])
async def test_a_retry_adds_no_turn_twice(stack, mesh, provider, varies):
    @agent(owner="a", errors={"UNHANDLED_EXCEPTION": Retry(delay=0)})
    async def fickle(ask: Ask, ctx: Context) -> Answer:
        await ctx.llm.ask(f"{ask.text} first", thread="chat")
        await ctx.llm.ask(f"{ask.text} {ctx.attempt if varies else 3}", thread="chat")
        assert ctx.attempt == 3 or ask.text == "later"
        return Answer()

    provider.answer = echo
    await stack.serve(fickle)
    await reply(mesh, "q")
    assert len(provider.requests) == (4 if varies else 2)
    await reply(mesh, "later")
    assert said(provider.requests[-2]) == ["q first", "re q first", "q 3", "re q 3", "later first"]


@pytest.mark.soak
async def test_a_turn_keeps_its_place_through_a_crash_and_the_next_says_what_it_waits_for(stack, mesh, provider):
    provider.answer = lambda _: lambda _: asyncio.Future()
    first = await stack.spawn("teams.thinking:chatting", ack_wait=1)
    await mesh.publish(Ask(text="one"), run_id="first run")
    await until(lambda: provider.requests)
    second = await mesh.publish(Ask(text="two"))

    async def is_in_line():
        return (await second.show()).steps[0].wait == "thread"

    await until(is_in_line)
    assert "waits for its thread, which is with chatting in run first run" in (await stack.cli("show", second.id)).out
    first.kill()
    provider.answer = echo
    await stack.serve(chatting, ack_wait=1)
    assert (await second.result(Answer, timeout=60)).text == "re two"
    assert said(provider.requests[-1]) == ["one", "re one", "two"]


async def test_a_turn_that_fails_or_is_cancelled_frees_the_thread_and_leaves_nothing(stack, mesh, provider):
    def refund() -> str:
        return "refunded"

    @agent(owner="a", concurrency=1)
    async def careful(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask(ask.text, thread="c", tools=[Tool(refund, approval=Escalate("people"))]))

    provider.answer = lambda request: (
        {"bad": error(401), "refund": calls("refund", {})}.get(said(request)[-1]) or echo(request)
    )
    await stack.serve(careful)
    assert (await settled(await mesh.publish(Ask(text="bad")))).codes == ["LLM_AUTH"]
    held = await mesh.publish(Ask(text="refund"))
    await until(mesh.inbox)
    waiting = await mesh.publish(Ask(text="hello"))
    await until(lambda: stack.facts(run=waiting.id, label="_queued"))
    await mesh.cancel(held.id)
    assert (await waiting.result(Answer, timeout=30)).text == "re hello"
    assert said(provider.requests[-1]) == ["hello"]


async def test_a_long_thread_is_summarised_once_and_stays_within_its_budget(stack, mesh, provider):
    @agent(owner="a")
    async def brief(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask(ask.text, thread="chat", context_budget=600))

    def answer(request):
        if request["messages"][0]["role"] != "system":
            return says("noted")
        return says(
            " ".join(sorted({word for word in request["messages"][1]["content"].split() if word[:4] == "fact"})) + " ."
        )

    provider.answer = answer
    await stack.serve(brief)
    for number in range(30):
        assert await reply(mesh, f"Keep fact{number:02} in mind, " + "please " * 10) == "noted"
    last = json.dumps(provider.requests[-1]["messages"])
    assert [last.count(f"fact{number:02}") for number in range(30)] == [1] * 30
    assert len(last) < 1800
    assert 30 < len(provider.requests) < 45


async def test_erasing_a_run_takes_its_words_out_of_the_summaries_that_later_runs_hold(own_stack, provider, tmp_path):
    @agent(owner="a")
    async def brief(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask(ask.text, thread="chat", context_budget=600))

    def answer(request):
        is_a_summary = request["messages"][0]["role"] == "system"
        return says(CUSTOMER if is_a_summary and CUSTOMER in request["messages"][1]["content"] else "noted")

    provider.answer, mesh = answer, own_stack.mesh
    await own_stack.serve(brief)
    await reply(mesh, f"I am {CUSTOMER}", run_id="first")
    for number in range(25):
        await reply(mesh, f"Keep fact{number:02} in mind, " + "please " * 10)
    assert CUSTOMER in json.dumps(provider.requests[-1])
    spent = await mesh.usage()
    done = await own_stack.cli("erase", "first", "--yes")
    assert (done.status, "1 model turn, 1 thread" in done.err) == (0, True)
    assert files_with(tmp_path / "nats", CUSTOMER) == []
    assert await mesh.usage() == spent
    await reply(mesh, "And now?")
    assert CUSTOMER not in (sent := json.dumps(provider.requests[-1]))
    assert "fact24" in sent
    assert {run.status for run in await mesh.runs()} == {"completed"}


async def test_a_summary_that_is_being_made_when_a_run_is_erased_is_not_stored(own_stack, provider, tmp_path):
    @agent(owner="a")
    async def brief(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask(ask.text, thread="chat", context_budget=600))

    async def after_an_erase(self, request, *given, **options):
        if request.messages[0]["role"] == "system" and not erased:
            erased.append(await own_stack.cli("erase", "first", "--yes"))
        return await complete(self, request, *given, **options)

    def answer(request):
        is_a_summary = request["messages"][0]["role"] == "system"
        return says(CUSTOMER if is_a_summary and CUSTOMER in request["messages"][1]["content"] else "noted")

    provider.answer, mesh, erased = answer, own_stack.mesh, []
    await own_stack.serve(brief)
    await reply(mesh, f"I am {CUSTOMER}", run_id="first")
    with pytest.MonkeyPatch.context() as patch:
        complete = Turns._traced
        patch.setattr(Turns, "_traced", after_an_erase)
        for number in range(15):
            await reply(mesh, f"Keep fact{number:02} in mind, " + "please " * 10)
    assert [done.status for done in erased] == [0]
    assert files_with(tmp_path / "nats", CUSTOMER) == []
    assert CUSTOMER not in json.dumps(provider.requests[-1])


async def test_a_thread_keeps_files_and_tool_calls_but_no_repair_and_no_credential(stack, mesh, provider, monkeypatch):
    monkeypatch.setenv("HANDFAST_SECRETS", "PASSWORD")
    monkeypatch.setenv("PASSWORD", "correct-horse")

    class Upload(Event, name="test.upload"):
        document: Blob

    def look_up() -> str:
        return "policy 9"

    @agent(owner="a")
    async def reader(upload: Upload, ctx: Context) -> Left:
        given = ["Read correct-horse", File(upload.document), Image(b"\x89PNG dent")]
        return await ctx.llm.ask(given, output=Left, tools=[look_up], thread="chat")

    provider.in_turn(calls("look_up", {}), says("oops"), says({"text": "read"}), says("fine"))
    await stack.serve(reader, chatting)
    await settled(await mesh.publish(Upload(document=Blob(b"%PDF claim", "claim.pdf"))))
    await reply(mesh, "And?")
    first, *others = said(provider.requests[-1])
    assert [part["type"] for part in first] == ["text", "file", "image_url"]
    assert (first[0]["text"], first[1:]) == ("Read [secret]", said(provider.requests[0])[0][1:])
    assert others == [None, "policy 9", '{"text": "read"}', "And?"]
    assert not any(b"correct-horse" in fact.data or b"base64" in fact.data for fact in await stack.facts())


async def test_a_conversation_that_would_wait_for_itself_is_refused(stack, mesh, provider):
    @agent(owner="a", subscribe=False)
    async def helper(left: Left, ctx: Context) -> Right:
        return Right(text=await ctx.llm.ask("inner", thread="chat"))

    async def nested(ctx: Context) -> str:
        return await ctx.llm.ask("inner", thread="chat")

    @agent(owner="a")
    async def outer(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask("outer", thread="chat", tools=[helper, nested]))

    provider.in_turn(calls("helper", {}), calls("nested", {}))
    await stack.serve(helper, outer)
    [step] = (await settled(await mesh.publish(Ask()))).steps
    assert "waits for this agent as a tool" in step.tool_calls[0].error
    assert (step.code, "its own conversation" in step.reason) == ("LLM_BAD_REQUEST", True)


async def test_a_replay_leaves_the_thread_alone_and_a_prune_forgets_it_with_its_runs(stack, mesh, provider):
    provider.answer = echo
    await stack.serve(chatting)
    for text in ("one", "two"):
        await reply(mesh, text)
    await mesh.registry.refresh()
    assert [one.verdict async for one in Replay(mesh.bus, mesh.registry, chatting).latest(5)] == ["same", "same"]
    assert (await Pruner(mesh.bus, mesh.registry, 0, failed_too=False).prune(dry_run=False)).runs == 2
    assert [row async for row in mesh.bus.table.rows("thread.*.*")] == []
    await reply(mesh, "three")
    assert said(provider.requests[-1]) == ["three"]


@pytest.mark.parametrize("params", [{"files": "{{ input.photos }}"}, {"prompt": "Compare. {{ input.photos }}"}])
async def test_a_prompt_agent_and_a_flow_take_their_thread_and_files_from_the_event(stack, mesh, provider, params):
    class Upload(Event, name="test.upload"):
        claim: str
        document: Blob

    class Query(Event, name="test.query"):
        claim: str
        photos: list[Blob]

    @prompt("Read {document} for {claim}.", owner="a", ask={"thread": "claim {claim}"})
    def reader(upload: Upload) -> Left: ...

    @agent(owner="a", subscribe=False)
    def declares(query: Query) -> Answer: ...

    node = {"prompt": "Compare.", "thread": "claim {{ input.claim }}"} | params
    nodes = [
        {"id": "ask", "type": "llm", "params": node},
        {"id": "end", "type": "output", "params": {"value": {"text": "{{ ask.output.text }}"}}},
    ]
    flow = {"version": 1, "id": "f", "owner": "a", "input": "test.query", "output": "test.answer", "nodes": nodes}
    (path := stack.folder / "f.json").write_text(json.dumps(flow | {"edges": [{"from": "ask", "to": "end"}]}))
    provider.answer = lambda _: says({"text": "read"})
    await stack.serve(reader, declares, Flow.load(path))
    for claim in "12":
        await settled(await mesh.publish(Upload(claim=claim, document=Blob(b"%PDF", f"{claim}.pdf"))))
    await (await mesh.publish(Query(claim="1", photos=[Blob(b"\x89PNG", "a.png")]))).result(Answer, timeout=30)
    first, _, second = said(provider.requests[-1])
    assert [part.get("text", part["type"]) for part in first] == ["Read 1.pdf for 1.", "file"]
    assert [part.get("text", part["type"]).split()[0] for part in second] == ["Compare.", "image_url"]


async def test_contexts_that_share_a_script_share_their_threads():
    script = testing.Script("Hello Ann", "You are Ann")
    await chatting(Ask(text="I am Ann"), testing.context(script=script))
    await chatting(Ask(text="Who am I?"), testing.context(script=script))
    assert [message["content"] for message in script.requests[1].messages] == ["I am Ann", "Hello Ann", "Who am I?"]


async def test_each_event_of_a_run_gets_its_own_answer_whichever_comes_first(stack, mesh, gateway):
    slow = asyncio.Event()

    @agent(owner="a", errors=["UNHANDLED_EXCEPTION"])
    async def first(ask: Ask) -> Left:
        assert ask.text != "bad"
        await (slow.wait() if ask.text == "one" else asyncio.sleep(0))
        return Left(text=ask.text)

    @agent(owner="a")
    async def second(left: Left) -> Answer:
        return Answer(text=f"re {left.text}")

    await stack.serve(first, second)
    run = await mesh.publish(Ask(text="one"), run_id="chat")
    waiting = asyncio.create_task(run.result(Answer, timeout=30))
    for text in ("two", "three", "two"):
        assert (await (await run.publish(Ask(text=text), key=text)).result(Answer, timeout=30)).text == f"re {text}"
    with pytest.raises(RunFailed, match="UNHANDLED_EXCEPTION"):
        await (await run.publish(Ask(text="bad"), key="bad")).result(Answer, timeout=30)
    with pytest.raises(RunFailed, match="no agent was subscribed"):
        await (await run.publish(Right(), key="other")).result(Answer, timeout=30)
    path, key = "/api/runs/chat/events/test.ask?wait=test.answer", {"Idempotency-Key": "four"}
    assert (await gateway.post(path, json={"text": "four"}, headers=key)).json()["result"]["data"]["text"] == "re four"
    slow.set()
    assert (await waiting).text == (await mesh.run("chat").result(Answer)).text == "re one"


async def test_an_event_that_a_join_takes_is_answered_by_the_join(stack, mesh):
    slow = asyncio.Event()

    @agent(owner="a")
    async def lefty(ask: Ask) -> Left:
        await slow.wait()
        return Left()

    @join(owner="a", deadline=60)
    def both(ask: Ask, left: Left, right: Right | None) -> Answer:
        return Answer(text=right.text)

    await stack.serve(lefty, both)
    added = await (await mesh.publish(Ask())).publish(Right(text="late"), key="r")
    with pytest.raises(TimeoutError):
        await added.result(Answer, timeout=0)
    slow.set()
    assert (await added.result(Answer, timeout=30)).text == "late"


async def test_events_that_lack_a_chats_id_share_no_thread(stack, mesh, provider):
    class Said(Event, name="test.said"):
        chat: str | None
        text: str

    @prompt("{text}", owner="a", ask={"thread": "chat {chat}"})
    def listener(said: Said) -> Answer: ...

    provider.answer = lambda _: says({})
    await stack.serve(listener)
    for chat in (None, None, "", ""):
        await (await mesh.publish(Said(chat=chat, text="my card"))).result(Answer, timeout=30)
    assert [said(request) for request in provider.requests] == [["my card"]] * 4


async def test_a_steps_second_conversation_keeps_the_thread_through_a_deploy(stack, mesh, provider):
    def refund() -> str:
        return "refunded"

    @agent(owner="a")
    async def twice(left: Left, ctx: Context) -> None:
        await ctx.llm.ask("first", thread="chat")
        await ctx.llm.ask("refund", thread="chat", tools=[Tool(refund, approval=Escalate("people"))])

    provider.answer = lambda request: calls("refund", {}) if said(request)[-1] == "refund" else echo(request)
    await stack.serve(chatting)
    async with stack.service(twice):
        await mesh.publish(Left())
        [case] = await until(mesh.inbox)
        later = await mesh.publish(Ask(text="later"))
        await until(lambda: stack.facts(run=later.id, label="_queued"))
    await stack.serve(twice)
    await mesh.decide(case.id, approve=True)
    await later.result(Answer, timeout=30)
    assert said(provider.requests[-1]) == ["first", "re first", "refund", None, "refunded", "re refunded", "later"]


async def test_two_conversations_whose_tools_want_each_others_threads_do_not_wait_for_ever(stack, mesh, provider):
    both = asyncio.Barrier(2)

    @agent(owner="a", subscribe=False)
    async def helper(left: Left, ctx: Context) -> Right:
        await both.wait()
        return Right(text=await ctx.llm.ask("inner", thread=left.text, within=0.3))

    @agent(owner="a")
    async def outer(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask(ask.text[1], thread=ask.text[0], tools=[helper]))

    provider.answer = lambda r: calls("helper", {"text": last}) if (last := said(r)[-1]) in ("a", "b") else echo(r)
    await stack.serve(helper, outer)
    assert "LLM_LIMIT" in "".join(await asyncio.gather(reply(mesh, "ab"), reply(mesh, "ba")))


async def test_a_large_text_file_is_summarised_with_its_content_even_if_the_summary_is_long(stack, mesh, provider):
    @agent(owner="a")
    async def reader(ask: Ask, ctx: Context) -> Answer:
        files = [File(Blob(b"clause 7 " * 12_000, "terms.txt"))] * (ask.text == "read")
        return Answer(text=await ctx.llm.ask([ask.text, *files], thread="chat"))

    provider.in_turn(says("ok"), says("The terms", finish="length"), says("The terms have 7 clauses."), says("seven"))
    await stack.serve(reader)
    assert [await reply(mesh, text) for text in ("read", "How many?")] == ["ok", "seven"]
    assert [request.get("max_tokens") for request in provider.requests] == [None, 2000, 15_000, None]
    assert ["clause 7 clause" in json.dumps(request) for request in provider.requests] == [True, True, True, False]


async def test_a_node_that_is_behind_makes_no_thread_forget(stack, mesh, provider, monkeypatch):
    provider.answer = echo
    log = (await stack.serve(chatting))._bus.log
    await reply(mesh, "one")
    get, misses = log.get, [None]

    async def stale(address, seq=0):
        return misses.pop() if misses and address.verb == "exchange" and seq else await get(address, seq)

    monkeypatch.setattr(log, "get", stale)
    await reply(mesh, "two")
    assert (said(provider.requests[-1]), misses) == (["one", "re one", "two"], [])


async def test_a_thread_and_the_totals_of_usage_come_back_from_a_backup(stack, mesh, provider, server, tmp_path):
    provider.answer = echo
    async with stack.service(chatting):
        await reply(mesh, "one")
    await mesh.usage()
    await backup.back_up(mesh.bus, tmp_path / "mesh.zip")
    async with Mesh(**(settings := stack.settings | {"url": server.url})) as empty:
        await backup.restore(empty.bus, tmp_path / "mesh.zip")
    async with Stack(tmp_path, **settings) as fresh:
        await fresh.serve(chatting)
        await reply(fresh.mesh, "two")
        assert [row.requests for row in await fresh.mesh.usage()] == [2]
    assert said(provider.requests[-1]) == ["one", "re one", "two"]
