"""What a flow stores as it moves, and what that costs."""

import asyncio
import json
from collections import Counter

import pytest

from handfast import AgentError, Context, Event, Fallback, Flow, agent
from handfast.bus.connection import Connection
from handfast.bus.log import Log
from handfast.contracts.errors import WorkerCrashed
from handfast.flows import waits
from handfast.flows.format.source import FlowInvalid
from handfast.flows.versions import version_of
from handfast.ops.replay import Replay

from support import settled, until
from support.events import Answer, Ask, Left, Middle, Right

ACCOUNTS = dict.fromkeys("abcdefgh", 100)
PAYROLL = {"test.payroll": {"properties": {"amounts": {"type": "object"}}, "required": ["amounts"]}}


class Down(AgentError, code="DOWN"): ...


class Payroll(Event, name="test.payroll"):
    amounts: dict[str, int]


class Count(Event, name="test.count"):
    number: int


def payer():
    @agent(owner="b", subscribe=False, errors=[Down], concurrency=100)
    async def pay(left: Left, ctx: Context) -> Right:
        pay.calls.append((left.text, ctx.idempotency_key))
        if len(pay.calls) in pay.fails_at:
            raise Down
        if len(pay.calls) == pay.holds_at:
            await pay.gate.wait()
        return Right(text=left.text)

    pay.calls, pay.fails_at, pay.holds_at, pay.gate = [], (), 0, asyncio.Event()
    return pay


@agent(owner="b", subscribe=False, concurrency=100)
async def add(count: Count) -> Count:
    return Count(number=count.number + 1)


def calling(agent_name, given):
    return {"type": "agent", "params": {"agent": agent_name, "input": given}}


def payroll(concurrency=1, **options):
    """CEL gives an object's keys in a new order each time that it is asked."""
    made = Flow("payroll", owner="a", output=Answer, **(options or {"input": "test.payroll", "schemas": PAYROLL}))
    keys = made.transform("keys", "{{input.amounts.map(k, k)}}")
    each = made.loop("each", "{{keys.output}}", calling("pay", {"text": "{{item}}"}), concurrency=concurrency)
    made.chain(keys, each, made.output("end", {"text": "={{[keys.output, each.output.map(one, one.text)]}}"}))
    return made


async def start_payroll(mesh):
    return await mesh.publish_json("test.payroll", json.dumps({"amounts": ACCOUNTS}).encode())


async def assert_each_is_paid_under_one_key(run, pay):
    listed, paid = json.loads((await run.result(Answer, timeout=30)).text[1:])
    assert paid == listed
    assert sorted(account for account, _ in set(pay.calls)) == list(ACCOUNTS)
    assert len({key for _, key in pay.calls}) == len(ACCOUNTS)


async def test_a_list_that_was_computed_is_not_computed_again_by_another_replica(stack, mesh):
    (pay := payer()).holds_at = 4
    await stack.serve(pay)
    async with stack.service(payroll()):
        run = await start_payroll(mesh)
        await until(lambda: len(pay.calls) == 4)
    await stack.serve(payroll())
    pay.gate.set()
    await assert_each_is_paid_under_one_key(run, pay)
    assert len(pay.calls) == len(ACCOUNTS)


async def test_nor_is_it_after_a_redrive(stack, mesh):
    (pay := payer()).fails_at = (4,)
    await stack.serve(pay, payroll(concurrency=2))
    run = await start_payroll(mesh)
    assert (await settled(run)).codes == ["DOWN"]
    await mesh.redrive(run.id)
    await assert_each_is_paid_under_one_key(run, pay)
    assert len(pay.calls) == len(ACCOUNTS) + 1


async def test_replicas_that_race_for_one_run_agree_on_every_move(stack, mesh):
    await stack.serve(pay := payer())
    for _ in range(3):
        await stack.serve(payroll(concurrency=3))
    runs = [await start_payroll(mesh) for _ in range(20)]
    for run in runs:
        listed, paid = json.loads((await run.result(Answer, timeout=60)).text[1:])
        assert paid == listed
        assert sorted(paid) == list(ACCOUNTS)
    assert len(pay.calls) == len(set(pay.calls)) == 20 * len(ACCOUNTS)


async def test_an_agent_node_needs_two_facts_whatever_is_computed_around_it(stack, mesh):
    made, last = Flow("route", owner="a", input=Ask, output=Answer), None
    for number in range(5):
        value = made.transform(f"value{number}", f"{{{{{last}.output.number * 2}}}}" if last else 1)
        if last:
            made.edge(last, value, condition=f"{last}.output.number > 0")
        made.edge(value, last := made.agent(f"add{number}", add, {"number": f"{{{{{value}.output}}}}"}))
    made.edge(last, made.output("end", {"text": f"={{{{{last}.output.number}}}}"}))
    await stack.serve(add, made)
    assert (await (await mesh.publish(Ask())).result(Answer, timeout=30)).text == "=47"
    assert len(await stack.facts()) == 1 + 5 * 2 + 1


def counting(limit, *, pause=None):
    """A cycle that adds one in each round, and keeps every number. In each round it may wait for an event."""
    state = {"number": {"initial": 0}, "seen": {"reducer": "append"}}
    made = Flow("route", owner="a", input=Ask, output=Answer, state=state, max_steps=100_000)
    writes = {"number": "{{more.output.number}}", "seen": "{{more.output.number}}"}
    more = made.agent("more", add, {"number": "{{state.number}}"}, set=writes)
    enough = made.condition("enough", f"state.number >= {limit}")
    made.chain(more, *([made.wait("go", event=pause)] if pause else []), enough)
    made.edge(enough, made.output("end", {"text": "={{state.seen}}"}), condition="enough.output")
    made.edge(enough, more, default=True)
    return made


async def test_every_node_is_on_record_with_its_round_and_its_index_while_the_flow_runs(stack, mesh):
    made = Flow("route", owner="a", input=Ask, output=Answer, max_steps=50, state={"n": {"initial": 0}})
    step = made.transform("step", "{{state.n + 1}}", set={"n": "{{step.output}}"})
    each = made.loop("each", ["{{step.output}}", 10], calling("add", {"number": "{{item}}"}))
    doubled = made.loop("doubled", "{{each.output}}", {"type": "transform", "params": {"value": "{{item.number * 2}}"}})
    made.chain(step, each, doubled, enough := made.condition("enough", "state.n == 2"))
    made.edge(enough, step, default=True)
    made.edge(enough, ask := made.approval("ask", "finance"), condition="enough.output")
    made.edge(ask, made.output("end", {"text": "{{input.text}}"}))
    await stack.serve(add, made)
    run = await mesh.publish(Ask(text="hello"))
    [case] = await until(mesh.inbox)

    [flow] = (await run.show()).steps
    rounds = [(node, number, "completed") for number in (1, 2) for node in ("step", "each", "doubled", "enough")]
    assert [(visit.node, visit.round, visit.status) for visit in flow.path] == [*rounds, ("ask", 1, "waiting")]
    assert [(edge.to, edge.taken) for edge in flow.path[3].edges] == [("step", True), ("ask", False)]

    await mesh.decide(case.id, result={"approved": True})
    await run.result(Answer, timeout=30)
    parts = (await run.step(flow.id)).parts[1:]
    seen = {(part.node, part.round, part.index): (part.inputs[0].data, part.outputs[0].data) for part in parts}
    assert seen["step", 2, None] == ({"state.n": 1}, 2)
    assert seen["each", 2, 0] == ({"number": 2}, {"number": 3})
    assert seen["each", 2, None] == ({"step.output": 2, "over": [2, 10]}, [{"number": 3}, {"number": 11}])
    assert seen["doubled", 1, 1] == ({"item.number": 11}, 22)
    assert seen["enough", 1, None] == ({"state.n": 1}, False)
    assert seen["end", 1, None] == ({"input.text": "hello"}, {"text": "hello"})


@pytest.fixture
def requests(monkeypatch):
    """Counts the reads of single facts that this process sends to the server."""
    counted, request = Counter(), Connection.request

    def counting_request(self, subject, *given, **options):
        counted["gets"] += ".MSG.GET." in subject and subject.endswith("_log") and self.patient
        return request(self, subject, *given, **options)

    monkeypatch.setattr(Connection, "request", counting_request)
    return counted


async def test_a_replica_that_has_never_seen_a_run_wakes_it_from_a_checkpoint(stack, mesh, requests):
    made = counting(300)
    made.source.data["edges"][1]["to"] = made.approval("ask", "finance")
    made.edge("ask", "end")
    await stack.serve(add)
    async with stack.service(made):
        run = await mesh.publish(Ask())
        [case] = await until(mesh.inbox)
    await stack.serve(made)
    requests.clear()
    await mesh.decide(case.id, result={"approved": True})
    assert json.loads((await run.result(Answer, timeout=30)).text[1:]) == list(range(1, 301))
    assert 0 < requests["gets"] < 50


async def test_each_visit_of_a_wait_takes_the_next_event(stack, mesh):
    await stack.serve(add, counting(3, pause=Middle))
    run = await mesh.publish(Ask())
    for key in "12":
        await run.publish(Middle(), key=key)

    async def waits_in_round_three():
        return [visit.round for visit in (await run.show()).steps[0].path if visit.node == "go"] == [1, 2, 3]

    await until(waits_in_round_three)
    assert (await run.show()).status == "waiting"
    await run.publish(Middle(), key="3")
    assert (await run.result(Answer, timeout=30)).text == "=[1, 2, 3]"


@pytest.mark.parametrize("replicas", [1, 2])
async def test_an_event_wakes_a_late_round_without_listing_the_earlier_ones(stack, mesh, monkeypatch, replicas):
    listed, addresses = [], Log.addresses

    async def counting_addresses(self, pattern):
        listed.append(len(found := await addresses(self, pattern)))
        return found

    async def is_parked(rounds):
        return (await mesh.bus.log.stream.count(f"{mesh.bus.log.prefix}.*.parked.route.>")).subjects >= rounds

    monkeypatch.setattr(waits, "_MANY_WAITS", 2)
    monkeypatch.setattr(Log, "addresses", counting_addresses)
    for _ in range(replicas):
        await stack.serve(add, counting(30, pause=Right))
    run = await mesh.publish(Ask())
    for number in range(1, 31):
        await until(lambda number=number: is_parked(number))
        await run.publish(Right(), key=str(number))
    assert (await run.result(Answer, timeout=30)).text == f"={list(range(1, 31))}"
    assert len([size for size in listed if size > 2]) <= 2 * replicas


async def test_a_flow_that_waits_for_an_event_that_no_agent_declares_can_be_started_again(stack, mesh):
    await stack.register(add, counting(1, pause=Right))
    await stack.serve(add, counting(1, pause=Right))
    run = await mesh.publish(Ask())
    await run.publish(Right(), key="1")
    assert (await run.result(Answer, timeout=30)).text == "=[1]"


async def test_a_flows_own_calls_are_not_taken_for_a_runaway_loop(stack, mesh):
    def relay(number):
        async def handler(event):
            return hops[number + 1]()

        handler.__annotations__ = {"event": hops[number], "return": hops[number + 1]}
        return agent(owner="b", name=f"relay{number}")(handler)

    hops = [type(f"Hop{number}", (Event,), {}, name=f"test.hop{number}") for number in range(8)] + [Left]
    made = Flow("route", owner="a", input=Left, output=Answer)
    body = calling("pay", {"text": "{{item}}"})
    ladder = {"errors": {"DOWN": [{"retry": {}}]}}
    made.chain(made.loop("plain", list("abcdefgh"), body), made.loop("laddered", list("abcdefgh"), body | ladder))
    made.edge("laddered", made.output("end", {}))
    await stack.serve(*map(relay, range(8)), payer(), made, max_loop_facts=5)
    assert (await settled(await mesh.publish(hops[0]()))).status == "completed"


async def test_a_flow_does_not_retry_an_agent_that_was_set_aside_for_crashing(stack, mesh):
    @agent(owner="b", name="pay", subscribe=False, errors={WorkerCrashed: []})
    async def crashing(left: Left) -> Right:
        raise WorkerCrashed

    await stack.serve(crashing, payroll())
    assert (await settled(await start_payroll(mesh))).codes == ["WORKER_CRASHED"]
    assert len(await stack.facts(kind="call~pay")) == 1


async def test_a_long_computation_is_stored_in_several_moves(stack, mesh):
    made = Flow("route", owner="a", input=Ask, output=Answer)
    each = made.loop("each", list(range(1500)), {"type": "transform", "params": {"value": "{{item * 2}}"}})
    made.chain(each, made.output("end", {"text": "={{each.output}}"}))
    await stack.serve(made)
    run = await mesh.publish(Ask())
    assert json.loads((await run.result(Answer, timeout=30)).text[1:]) == list(range(0, 3000, 2))
    assert 1 < len(await stack.facts(kind="note")) < 10


def callers_of_payroll():
    top = Flow("top", owner="a", input=Ask, output=Answer)
    inner = top.agent("inner", "payroll", {"amounts": ACCOUNTS})
    top.chain(inner, top.output("end", "{{inner.output}}"))

    retrying = Flow("retrying", owner="a", input=Ask, output=Answer)
    inner = retrying.agent(
        "inner", "payroll", {"amounts": ACCOUNTS}, errors={"DOWN": [{"retry": {"attempts": 3, "delay": 0}}]}
    )
    retrying.chain(inner, retrying.output("end", "{{inner.output}}"))

    @agent(owner="a")
    async def handler(ask: Ask, ctx: Context) -> Answer:
        return await ctx.call("payroll", Payroll(amounts=ACCOUNTS), returns=Answer)

    @agent(owner="a", errors={Down: Fallback("payroll")})
    async def falling_back(due: Payroll) -> Answer:
        raise Down

    return {"flow": top, "ladder": retrying, "handler": handler, "fallback": falling_back}


@pytest.mark.parametrize("caller", ["flow", "ladder", "handler", "fallback"])
async def test_a_flow_that_is_called_again_goes_on_from_where_it_failed(stack, mesh, caller):
    pay = payer()
    pay.fails_at = (3, 6)
    await stack.serve(pay, payroll(input=Payroll))
    await stack.serve(callers_of_payroll()[caller])
    run = await (mesh.call("falling_back", Payroll(amounts=ACCOUNTS)) if caller == "fallback" else mesh.publish(Ask()))
    for _ in range(0 if caller == "ladder" else 2):
        assert (await settled(run)).status == "failed"
        await mesh.redrive(run.id)
    keys, paid = json.loads((await run.result(Answer, timeout=30)).text[1:])
    assert keys == paid
    assert [account for account, _ in pay.calls] == [*keys[:3], *keys[2:5], *keys[4:]]
    assert len(set(pay.calls)) == len(ACCOUNTS)
    [step] = (await settled(run)).steps
    assert (await run.step(step.id)).parts
    replay = Replay(mesh.bus, mesh.registry, version_of(await mesh.contract("payroll")).agent)
    assert [step.failed for step in replay.steps_in(await run.tree())] == [False]
    assert sum(row.agent == "pay" for row in await run.audit(verify=True)) == len(pay.calls)


async def test_a_call_that_was_stopped_before_it_was_stored_gets_its_own_input_after_a_redrive(
    stack, mesh, monkeypatch
):
    inner = Flow("inner", owner="a", input=Left, output=Right)
    first, end = inner.transform("first", "{{input.text}}"), inner.output("end", "{{second.output}}")
    for name in ("held", "second"):
        inner.chain(first, inner.agent(name, "pay", {"text": name}), end)
    outer = Flow("outer", owner="a", input=Ask, output=Answer)
    first, end = outer.transform("first", 1), outer.output("end", "{{nested.output}}")
    outer.chain(first, outer.agent("nested", "inner", {"text": "the flow's own"}), end)
    outer.chain(first, outer.agent("beside", "sibling", {}), end)
    pay, append_all, lost = payer(), Log.append_all, []

    async def lose_the_second_request(self, facts):
        """This stands for a replica that dies after it has stored a move, and before that move's second request."""
        if not lost and any(fact.address.kind == "call~pay" for fact in facts):
            return lost.extend(facts)
        return await append_all(self, facts)

    @agent(owner="b", subscribe=False, errors=[Down])
    async def sibling(middle: Middle) -> None:
        if not pay.gate.is_set():
            await until(lambda: lost)
            raise Down

    monkeypatch.setattr(Log, "append_all", lose_the_second_request)
    await stack.serve(pay, sibling, inner, outer)
    run = await mesh.publish(Ask())
    assert (await settled(run)).status == "failed"
    pay.gate.set()
    await mesh.redrive(run.id)
    assert (await run.result(Answer, timeout=30)).text == "second"


async def test_a_flow_may_be_given_a_field_of_its_input_type_that_it_never_reads(stack, mesh):
    def calling_with(field):
        outer = Flow("outer", owner="a", input=Ask, output=Answer)
        outer.chain(outer.agent("nested", "inner", {field: "unread"}), outer.output("end", {}))
        return outer

    inner = Flow("inner", owner="a", input="test.left", output=Right)
    inner.output("end", {})
    await stack.serve(payer(), inner)
    with pytest.raises(FlowInvalid, match="the input of inner has no field 'txet'"):
        await stack.serve(calling_with("txet"))
    await stack.serve(calling_with("text"))
    await (await mesh.publish(Ask())).result(Answer, timeout=30)


async def test_a_redrive_does_not_begin_a_sleep_again(stack, mesh):
    pay = payer()
    pay.fails_at = (1,)
    made = Flow("nap", owner="a", input=Ask, output=Answer)
    start, end = made.transform("start", {}), made.output("end", {})
    made.chain(start, made.wait("sleep", duration=3600), end)
    made.chain(start, made.agent("pay", "pay", {}), end)
    await stack.serve(pay, made)
    run = await mesh.publish(Ask())
    assert (await settled(run)).status == "failed"
    await mesh.redrive(run.id)

    async def both_requests():
        return len(requests := await stack.facts(kind="call~nap")) == 2 and requests

    first, second = await until(both_requests)
    assert second.entry.since == first.entry.since
