"""Flows on a real server."""

import asyncio
import json
from datetime import timedelta

import pytest
from aiohttp import web

from handfast import AgentError, Flow, RunFailed, agent
from handfast.contracts.exceptions import ContractRefused, InvalidEvent
from handfast.flows.format.source import FlowInvalid

from support import settled, until
from support.events import Answer, Ask, Left, Middle, Right
from support.openai_server import serving

HOUR = timedelta(hours=1)


class Down(AgentError, code="DOWN"): ...


def shouter(name="shout", **options):
    @agent(owner="b", name=name, subscribe=False, errors=[Down], **options)
    async def shout(left: Left) -> Right:
        shout.heard.append(left.text)
        if left.text in shout.down:
            raise Down
        await shout.gate.wait()
        return Right(text=left.text.upper())

    shout.heard, shout.down, shout.gate = [], set(), asyncio.Event()
    shout.gate.set()
    return shout


def flow(**options):
    return Flow("route", owner="a", input=Ask, output=Answer, **options)


def line(*texts, **options):
    """Shouts each text in turn, and answers with the last."""
    made = flow(**options)
    nodes = [made.agent(f"n{number}", "shout", {"text": text}) for number, text in enumerate(texts)]
    made.chain(*nodes, made.output("end", {"text": f"{{{{{nodes[-1]}.output.text}}}}"}))
    return made


async def test_a_redrive_resumes_at_the_node_that_failed(handfast_mesh):
    (shout := shouter()).down.add("b")
    async with handfast_mesh(shout, line("a", "b", "c")) as mesh:
        run = await mesh.publish(Ask())
        with pytest.raises(RunFailed, match="in the node n1") as raised:
            await run.result(Answer)
        shout.down.clear()
        await mesh.redrive(run.id)
        assert (await run.result(Answer)).text == "C"
    assert (raised.value.code, shout.heard) == ("DOWN", ["a", "b", "b", "c"])


async def test_a_node_climbs_its_own_ladder_and_then_takes_its_error_edge(handfast_mesh):
    shout, spare, made = shouter(), shouter("spare"), flow()
    ladder = [{"retry": {"attempts": 2, "delay": "1m"}}, {"fallback": "spare"}]
    first = made.agent("first", shout, {"text": "{{input.text}}"}, errors={"DOWN": ladder})
    made.edge(first, made.output("good", "{{first.output}}"))
    made.edge(first, made.output("bad", {"text": "{{first.error.code}}"}), error="*")
    shout.down, spare.down = {"a", "b"}, {"b"}
    async with handfast_mesh(shout, spare, made) as mesh:
        runs = [await mesh.publish(Ask(text=text)) for text in "ab"]
        await mesh.skip(HOUR)
        assert [(await run.result(Answer)).text for run in runs] == ["A", "DOWN"]
        [visit, _] = (await runs[1].show()).steps[0].path
    assert sorted(shout.heard) == list("aabb")
    assert [(edge.to, edge.taken, edge.why) for edge in visit.edges] == [
        ("good", False, "it failed with DOWN"),
        ("bad", True, "it failed with DOWN"),
    ]


async def test_a_loop_keeps_to_its_concurrency_and_its_order(stack, mesh):
    shout, made, words = shouter(), flow(), list("abcdefg")
    body = {"type": "agent", "params": {"agent": "shout", "input": {"text": "{{item}}"}}}
    made.chain(made.loop("each", words, body, concurrency=3), made.output("end", {"text": "={{each.output}}"}))
    shout.gate.clear()
    await stack.serve(shout, made)
    run = await mesh.publish(Ask())
    await until(lambda: len(shout.heard) >= 3)
    assert len([call for call in (await run.show()).steps[0].calls if call.node]) == 3
    shout.gate.set()
    assert json.loads((await run.result(Answer)).text[1:]) == [{"text": word.upper()} for word in words]


@pytest.mark.parametrize("when", ["early", "late", "never"])
async def test_a_wait_for_an_event_counts_one_that_came_early(handfast_mesh, when):
    made = flow()
    pause, paid = made.wait("pause", duration="1h"), made.wait("paid", event=Middle, timeout="2h")
    made.chain(pause, paid, made.output("good", {"text": "{{paid.output.text}}"}))
    made.edge(paid, made.output("bad", {"text": "unpaid"}), error="TIMEOUT")
    async with handfast_mesh(made) as mesh:
        run = await mesh.publish(Ask())
        if when == "early":
            await run.publish(Middle(text="paid"), key="1")
        await mesh.skip(2 * HOUR)
        if when == "late":
            assert (await run.show()).steps[0].waits_for == ["paid"]
            await run.publish(Middle(text="paid"), key="1")
        await mesh.skip(2 * HOUR)
        assert (await run.result(Answer, timeout=0)).text == ("unpaid" if when == "never" else "paid")


async def test_time_that_a_test_has_skipped_still_counts_when_a_sleeping_flow_is_called_again(handfast_mesh):
    inner = Flow("inner", owner="a", input=Left, output=Right, timeout="3h")
    inner.chain(inner.wait("pause", duration="4h"), inner.output("end", {"text": "rested"}))
    outer, again = flow(), {"TIMEOUT": [{"retry": {"attempts": 2, "delay": "1m"}}]}
    outer.chain(outer.agent("call", "inner", {}, errors=again), outer.output("end", "{{call.output}}"))
    async with handfast_mesh(inner, outer) as mesh:
        run = await mesh.publish(Ask())
        await mesh.skip(3.9 * HOUR)
        assert (await run.show()).status == "waiting"
        await mesh.skip(0.2 * HOUR)
        assert (await run.result(Answer, timeout=0)).text == "rested"


def asking(text, **options):
    made = flow(**options)
    form = {"properties": {"limit": {"type": "integer"}}, "required": ["limit"]}
    made.chain(made.approval("ask", "finance", form=form), made.output("end", {"text": text + " {{ask.output.limit}}"}))
    return made


async def test_a_run_keeps_its_version_and_a_rollback_outlasts_a_restart(stack, mesh):
    async def start():
        run = await mesh.publish(Ask())
        await until(lambda: mesh.inbox(run_id=run.id))
        return run

    async with stack.service(asking("one")):
        runs = [await start()]
    async with stack.service(asking("two")):
        runs.append(await start())
        await mesh.promote("route", 1)
        runs.append(await start())
    await stack.serve(asking("two"))
    runs.append(await start())
    await mesh.promote("route", 2)
    runs.append(await start())
    for case in await mesh.inbox():
        with pytest.raises(InvalidEvent, match="limit"):
            await mesh.decide(case.id, result=b'{"limit": "high"}')
        await mesh.decide(case.id, result=b'{"limit": 5}')
    assert [(await run.result(Answer)).text for run in runs] == ["one 5", "two 5", "one 5", "one 5", "two 5"]


@pytest.mark.parametrize("end", ["timeout", "cancel"])
async def test_a_flow_that_ends_early_takes_its_question_back(handfast_mesh, end):
    async with handfast_mesh(asking("", timeout="1h")) as mesh:
        run = await mesh.publish(Ask())
        await mesh.settle()
        assert len(await mesh.inbox()) == 1
        await (mesh.skip(2 * HOUR) if end == "timeout" else mesh.cancel(run.id))
        assert ((await settled(run)).codes, await mesh.inbox()) == (["TIMEOUT"] * (end == "timeout"), [])


async def test_a_failure_stops_the_other_branches(stack, mesh):
    shout, made = shouter(), flow()
    start, end = made.transform("start", 1), made.output("end", {})
    made.chain(start, made.approval("ask", "finance"), end)
    made.chain(start, made.wait("go", event=Middle), made.agent("fail", shout, {"text": "x"}), end)
    shout.down.add("x")
    await stack.serve(shout, made)
    run = await mesh.publish(Ask())
    await until(mesh.inbox)
    await run.publish(Middle(), key="1")
    assert (await settled(run)).codes == ["DOWN"]

    async def nothing_is_open():
        return not await mesh.inbox()

    await until(nothing_is_open)


async def test_a_cycle_ends_at_its_step_limit(handfast_mesh):
    made = flow(max_steps=5)
    made.edge(again := made.agent("again", "shout", {"text": "a"}), again, condition="again.output.text == 'A'")
    made.edge(again, made.output("end", {}), default=True)
    async with handfast_mesh(shout := shouter(), made) as mesh:
        assert ((await settled(await mesh.publish(Ask()))).codes, len(shout.heard)) == (["STEP_LIMIT"], 5)


async def test_data_stays_data_in_a_request_and_chooses_only_a_listed_host(stack, mesh, monkeypatch):
    async with serving() as api, serving() as other:
        api.answer = lambda _: lambda request: web.json_response(request.headers["X-Key"])
        monkeypatch.setenv("FLOW_KEY", "s3cret")
        made = flow(hosts=[api.url.removeprefix("http://")])
        headers = {"X-Name": "{{metadata.name}}", "X-Key": "{{secrets.FLOW_KEY}}"}
        made.chain(
            made.http("one", api.url + "/a/{{metadata.name}}?q={{metadata.name}}", headers=headers),
            made.http("two", "{{input.text}}", headers=headers),
            made.output("end", {"text": "{{two.output.body}}"}),
        )
        await stack.serve(made)
        name = "../b?c=d#e\r\nX-More: 1"
        runs = [await mesh.publish(Ask(text=url), metadata={"name": name}) for url in (api.url, other.url)]
        views = [await settled(run) for run in runs]
    assert [view.codes for view in views] == [[], ["FLOW_ERROR"]], views[0].steps[0].reason
    first = api.raw[0]
    assert (first.rel_url.parts, dict(first.query), "X-More" in first.headers) == (("/", "a", name), {"q": name}, False)
    assert (other.raw, (await runs[0].result(Answer)).text) == ([], "[secret]")
    stored = [(fact.data, fact.attributes) for fact in await stack.facts()]
    assert "s3cret" not in f"{stored} {mesh.registry.catalog.snapshot().text()}"


async def test_an_agent_cannot_be_changed_so_that_a_flow_breaks(stack, mesh):
    @agent(owner="b", name="shout", subscribe=False)
    def changed(left: Left) -> Middle:
        return Middle()

    await stack.register(shouter(), line("a"))
    with pytest.raises(ContractRefused, match="the node n0 of the flow route"):
        await stack.register(changed)
    made = flow()
    made.chain(made.agent("first", "shout", {"text": 1}), made.output("end", {}))
    with pytest.raises(FlowInvalid, match=r"test_flows.py:\d+: node first: this does not fit the input of shout"):
        await stack.register(made)


async def test_replicas_publish_each_tick_once(stack, mesh):
    made = Flow(
        "ticker", owner="a", input="test.tick", output=Answer, schedule={"cron": "* * * * * *", "timezone": "UTC"}
    )
    made.output("end", {"text": "{{input.tick}}"})

    async def three_answers():
        return len(await stack.facts(kind="out", agent="ticker")) >= 3

    async with stack.service(made), stack.service(made):
        await until(three_answers)
    ticks = [json.loads(fact.data)["tick"] for fact in await stack.facts(kind="out", agent="_root")]
    seconds = sorted(int(tick[-3:-1]) + 60 * (tick[:-3] > min(ticks)[:-3]) for tick in ticks)
    assert seconds == list(range(seconds[0], seconds[0] + len(ticks)))


async def test_schemas_numbers_and_braces_as_people_write_them(handfast_mesh):
    price = {"allOf": [{"properties": {"price": {"$ref": "#/$defs/money"}}}], "$defs": {"money": {"type": "number"}}}
    odd = {"properties": {"any": {"anyOf": [True], "examples": [{"properties": 3}]}}}
    made = Flow("route", owner="a", input="test.priced", output=Answer, schemas={"test.priced": price | odd})
    text = """{"each": {{input.price / 4.0}}} {{ {'a': {'b': '}}'}}.a.b }} {{input.any.b}} {{ran['first']}}"""
    made.chain(made.transform("first", 1), made.output("end", {"text": text}))
    async with handfast_mesh(made) as mesh:
        for written in (b"10", b"10.0"):
            run = await mesh.publish_json("test.priced", b'{"price": %s, "any": {"b": 1}}' % written)
            assert (await run.result(Answer)).text == '{"each": 2.5} }} 1 true'


async def test_timeouts_hold_for_a_timed_wait_and_for_a_cycle_that_only_computes(handfast_mesh):
    slow, endless = flow(), flow(timeout="200ms", max_steps=100_000)
    slow.chain(slow.wait("pause", duration="5h", timeout="1h"), slow.output("end", {}))
    endless.edge(endless.transform("again", 1), "again", condition="again.output == 1")
    endless.edge("again", endless.output("end", {}), default=True)
    for made in (slow, endless):
        async with handfast_mesh(made) as mesh:
            run = await mesh.publish(Ask())
            await mesh.skip(2 * HOUR)
            assert (await run.show()).codes == ["TIMEOUT"]


@pytest.mark.parametrize(("path", "codes"), [("/?key=", []), ("", ["FLOW_ERROR"])])
async def test_a_secret_is_not_stored_in_any_form(stack, mesh, monkeypatch, path, codes):
    monkeypatch.setenv("FLOW_KEY", 'S3C "RET')
    echoed = {"$defs": {"text": {"type": "string"}}, "additionalProperties": {"$ref": "#/$defs/text"}}
    async with serving() as api:
        api.answer = lambda _: lambda request: web.json_response({request.query["key"]: request.raw_path})
        made = flow()
        made.chain(made.http("get", api.url + path + "{{secrets.FLOW_KEY}}", response=echoed), made.output("end", {}))
        await stack.serve(made)
        assert (await settled(await mesh.publish(Ask()))).codes == codes
    assert "S3C" not in str([fact.data for fact in await stack.facts()])
