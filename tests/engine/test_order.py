"""With `ordered_by`, the steps for one value run one at a time in the log's order, and the other values go on."""

import asyncio
import random
import threading
from collections import defaultdict
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, Field

from handfast import AgentError, Context, Escalate, Event, Fallback, Flow, Retry, agent, join
from handfast.contracts.exceptions import DeclarationError
from handfast.core.step import draft_second_dispatch
from handfast.engine.journal import checkpoint_of, line_key
from handfast.engine.publisher import Start
from handfast.flows.format.source import FlowInvalid

from support import settled, step_when, until
from support.events import Answer, Ask, Left


class Entry(Event, name="test.entry"):
    account: str
    number: int = 0


class Busy(AgentError, code="BUSY"): ...


def ledger(fails=lambda entry, ctx: False, policy=(), name="post", **options):
    """An ordered agent that notes what it has posted, and whether two steps for one account ever overlapped."""
    posted, running = defaultdict(list), set()

    @agent(owner="a", name=name, errors={Busy: policy}, **{"ordered_by": "account"} | options)
    async def post(entry: Entry, ctx: Context) -> Left:
        post.overlaps += entry.account in running
        running.add(entry.account)
        try:
            await asyncio.sleep(random.random() / 200)
            if fails(entry, ctx):
                raise Busy
            posted[entry.account].append(entry.number)
        finally:
            running.discard(entry.account)
        return Left(text=str(entry.number))

    post.posted, post.overlaps = posted, 0
    return post


async def publish(mesh, account, numbers):
    return [await mesh.publish(Entry(account=account, number=number)) for number in numbers]


async def waiting_in_line(run):
    async def says_so():
        return next((step for step in (await run.show()).steps if step.wait == "order"), None)

    return await until(says_so)


async def test_retries_on_two_replicas_keep_the_order_of_each_value(stack, mesh):
    post = ledger(lambda entry, ctx: entry.number % 4 == 0 and ctx.attempt == 1, Retry(delay=0.02))
    await stack.serve(post)
    await stack.serve(post)
    await asyncio.gather(*(publish(mesh, account, range(12)) for account in "abcdef"))
    await until(lambda: sum(map(len, post.posted.values())) == 72)
    assert post.posted == {account: list(range(12)) for account in "abcdef"}
    assert post.overlaps == 0

    async def holds_nothing():
        checkpoint = await checkpoint_of(mesh.bus.table, "post")
        return not (checkpoint.queues or checkpoint.others)

    await until(holds_nothing)
    await stack.caught_up("post")


@pytest.mark.parametrize("remedy", ["redrive", "cancel", "decide"])
async def test_a_step_that_is_stuck_holds_its_value_and_those_behind_it_say_so(stack, mesh, remedy):
    broken = {("a", 0)}
    post = ledger(lambda entry, _: (entry.account, entry.number) in broken, Escalate("x") if remedy == "decide" else ())
    await stack.serve(post)
    first, second, third = await publish(mesh, "a", range(3))
    await settled((await publish(mesh, "b", range(2)))[-1])
    await (until(mesh.inbox) if remedy == "decide" else step_when(first, "post", "failed"))
    step = await waiting_in_line(third)
    assert step.behind == first.id
    assert step.waits_for == [f"post in run {first.id}" + ("" if remedy == "decide" else ", which failed with BUSY")]
    assert post.posted == {"b": [0, 1]}
    assert (await stack.agent("post")).backlog >= 2

    broken.clear()
    await mesh.cancel(second.id)
    if remedy == "decide":
        await mesh.decide((await mesh.inbox())[0].id, retry=True)
    else:
        await getattr(mesh, remedy)(first.id)
    await third.result(Left, timeout=20)
    assert post.posted["a"] == ([2] if remedy == "cancel" else [0, 2])


async def test_a_new_replica_goes_on_with_the_line_of_one_that_has_stopped(stack, mesh):
    broken = {0}
    post = ledger(lambda entry, _: entry.number in broken)
    async with stack.service(post):
        first, *_ = await publish(mesh, "a", range(3))
        await step_when(first, "post", "failed")
    runs = await publish(mesh, "a", range(3, 6))
    await stack.serve(post)
    await settled((await publish(mesh, "b", [9]))[0])
    assert post.posted == {"b": [9]}
    broken.clear()
    await mesh.redrive(first.id)
    await settled(runs[-1])
    assert post.posted["a"] == list(range(6))


async def test_events_calls_and_fallbacks_share_one_line(stack, mesh):
    post = ledger()

    @agent(owner="b")
    async def caller(ask: Ask, ctx: Context) -> Left:
        return await ctx.call(post, Entry(account="a", number=int(ask.text)))

    @agent(owner="b", subscribe=False, errors={Busy: Fallback("post")})
    async def first_choice(entry: Entry) -> Left:
        raise Busy

    await stack.register(post)
    await stack.serve(caller, first_choice)
    runs = []
    for number in range(12):
        entry = Entry(account="a", number=number)
        if number % 4 == 3:
            runs.append(await mesh.publish(Ask(text=str(number))))
        else:
            runs.append(
                await mesh.call(["post", "first_choice"][number % 2], entry)
                if number % 4 < 2
                else await mesh.publish(entry)
            )

        async def has_reached_post():
            return any(
                step.agent == "post" and (step.call_fact or step.cause.is_event)
                for step in (await runs[-1].tree()).all_steps
            )

        await until(has_reached_post)
    await stack.serve(post)
    await stack.serve(post)
    for run in runs:
        assert (await settled(run)).status == "completed"
    assert post.posted == {"a": list(range(12))}
    assert post.overlaps == 0


async def test_a_call_that_fails_has_answered_its_caller_and_its_redrive_joins_the_line(stack, mesh):
    broken = {0, 2}
    post = ledger(lambda entry, _: entry.number in broken)
    await stack.serve(post)
    called = await mesh.call("post", Entry(account="a", number=0))
    _, held = await publish(mesh, "a", [1, 2])
    await step_when(held, "post", "failed")
    broken.clear()
    await mesh.redrive(called.id)
    assert (await waiting_in_line(called)).behind == held.id
    await mesh.redrive(held.id)
    await called.answer(timeout=20)
    assert post.posted["a"] == [1, 2, 0]


async def test_a_step_may_call_its_own_agent_for_the_same_value(stack, mesh):
    seen = []

    @agent(owner="a", ordered_by="account", concurrency=1)
    async def nest(entry: Entry, ctx: Context) -> None:
        if entry.number % 10 < 2:
            await ctx.call(nest, Entry(account="a", number=entry.number + 1))
        seen.append(entry.number)

    await stack.serve(nest)
    await settled((await publish(mesh, "a", [0, 10]))[-1])
    assert seen == [2, 1, 0, 12, 11, 10]


async def test_the_events_that_ordered_steps_emit_are_in_order_too(stack, mesh):
    @agent(owner="a", ordered_by="text", emits=[Entry])
    async def split(ask: Ask, ctx: Context) -> None:
        for _ in range(40):
            ctx.emit(Entry(account="a", number=next(numbers)))

    numbers, post = iter(range(1000)), ledger()
    await stack.register(split, post)
    for _ in range(3):
        await mesh.publish(Ask())
    await stack.serve(split, post)
    await until(lambda: len(post.posted["a"]) == 120)
    assert post.posted["a"] == list(range(120))


async def test_a_failure_that_a_join_does_without_holds_nothing(stack, mesh):
    @join(owner="b", deadline=60)
    def gather(entry: Entry, left: Left | None) -> Answer:
        return Answer()

    post = ledger(lambda entry, _: entry.number == 0)
    await stack.serve(post, gather)
    await settled((await publish(mesh, "a", range(2)))[-1])
    assert post.posted["a"] == [1]


@pytest.mark.parametrize("path", ["account", "amount", "branch"])
async def test_an_event_that_is_not_valid_holds_the_value_that_it_names(stack, mesh, path):
    class Transfer(Event, name="test.transfer"):
        account: Annotated[str, AfterValidator(str.lower)] = Field(alias="accountId")
        amount: Decimal
        count: int

        @property
        def branch(self):
            return self.account[0]

    @agent(owner="a", ordered_by=path)
    async def send(transfer: Transfer) -> None: ...

    await stack.serve(send)
    data = b'{"accountId": "AB", "amount": "1.50", "count": "many"}'
    bad = await mesh._start(Start("bad"), Transfer.__event__, data)
    good = await mesh.publish(Transfer(accountId="ab", amount=Decimal("1.5"), count=1))
    assert (await step_when(bad, "send", "failed")).code == "INVALID_INPUT"
    assert (await waiting_in_line(good)).behind == "bad"


async def test_a_step_whose_value_cannot_be_worked_out_fails(stack, mesh):
    class Odd(Event, name="test.odd"):
        @property
        def key(self):
            return 1 / 0

    @agent(owner="a", ordered_by="key")
    async def take(odd: Odd) -> None: ...

    await stack.serve(take)
    step = await step_when(await mesh.publish(Odd()), "take", "failed")
    assert (step.code, "ordered_by='key' has no value" in step.reason) == ("INVALID_INPUT", True)


@pytest.mark.soak
@pytest.mark.parametrize("who", ["its handler", "its fallback"])
async def test_a_cancelled_step_holds_its_value_while_work_for_it_goes_on(stack, mesh, who):
    gate, seen = threading.Event(), []

    @agent(owner="a", ordered_by="account", errors={Busy: Fallback("spare")})
    async def post(entry: Entry) -> None:
        if entry.number:
            return seen.append("next")
        if who == "its fallback":
            raise Busy
        try:
            seen.append("began")
            await asyncio.Event().wait()
        finally:
            await until(gate.is_set)
            seen.append("ended")

    @agent(owner="a", subscribe=False)
    def spare(entry: Entry) -> None:
        seen.append("began")
        assert gate.wait(30)
        seen.append("ended")

    await stack.serve(post, spare)
    first, second = await publish(mesh, "a", range(2))
    await until(lambda: seen)
    await mesh.cancel(first.id)
    cancelled_at = mesh.bus.log.now()
    await until(lambda: mesh.bus.log.now() > cancelled_at + 3)
    gate.set()
    await settled(second)
    assert seen == ["began", "ended", "next"]


async def test_equal_values_are_one_value_however_they_are_written(stack, mesh):
    class Payment(Event, name="test.payment"):
        amount: Decimal

    @agent(owner="a", ordered_by="amount", errors=[Busy])
    async def pay(payment: Payment) -> None:
        raise Busy

    await stack.serve(pay)
    first, second = [await mesh.publish(Payment(amount=Decimal(text))) for text in ("10.0", "10.00")]
    assert (await waiting_in_line(second)).behind == first.id


async def test_the_thread_of_a_cancelled_step_holds_its_value_until_it_returns(stack, mesh):
    gate, seen = threading.Event(), []

    @agent(owner="a", ordered_by="account")
    def post(entry: Entry) -> None:
        seen.append(f"began {entry.number}")
        assert entry.number or gate.wait(30)
        seen.append(f"ended {entry.number}")

    await stack.serve(post)
    first, second = await publish(mesh, "a", range(2))
    await until(lambda: seen)
    await mesh.cancel(first.id)
    cancelled_at = mesh.bus.log.now()
    await until(lambda: mesh.bus.log.now() > cancelled_at + 2.5)
    gate.set()
    await settled(second)
    assert seen == ["began 0", "ended 0", "began 1", "ended 1"]


def posting(**options):
    flow = Flow("posting", owner="f", input=Entry, output=Answer, **options)
    flow.chain(
        flow.agent("post", "post", "{{input}}"), flow.wait("nap", duration=0.01), flow.output("out", {"text": ""})
    )
    return flow


async def test_a_flow_runs_for_one_value_at_a_time_and_its_timeout_counts_from_its_turn(stack, mesh):
    broken = {0}
    post = ledger(lambda entry, _: entry.number in broken and entry.account == "a", subscribe=False, ordered_by=None)
    await stack.serve(post, posting(ordered_by="account", timeout=1.5))
    first, *_, last = await publish(mesh, "a", range(3))
    await settled((await publish(mesh, "b", range(2)))[-1])
    await step_when(first, "posting", "failed")
    assert (await waiting_in_line(last)).behind == first.id
    published_at = (await last.root()).at
    await until(lambda: mesh.bus.log.now() > published_at + 1.5)
    broken.clear()
    await mesh.redrive(first.id)
    assert (await settled(last)).status == "completed"
    assert post.posted == {"a": [0, 1, 2], "b": [0, 1]}


async def test_a_flow_that_waits_for_an_ordered_agent_says_behind_whom(stack, mesh):
    post = ledger(lambda entry, _: True, Escalate("x"), subscribe=False)
    await stack.serve(post, posting())
    [first] = await publish(mesh, "a", [0])
    await until(mesh.inbox)
    [second] = await publish(mesh, "a", [1])
    assert (await waiting_in_line(second)).behind == first.id


async def test_a_deploy_can_add_the_order_under_traffic_and_take_it_away(stack, mesh):
    broken = {100}
    plain, ordered = ledger(ordered_by=None), ledger(lambda entry, _: entry.number in broken)
    async with stack.service(plain, drain_timeout=5):
        await publish(mesh, "a", range(10))
        await (service := stack.service(ordered, drain_timeout=5)).__aenter__()
        runs = await publish(mesh, "a", range(10, 40))
    await settled(runs[-1])
    await until(lambda: len(plain.posted["a"] + ordered.posted["a"]) >= 40)
    assert sorted(plain.posted["a"] + ordered.posted["a"]) == list(range(40))

    holder, behind = await publish(mesh, "b", [100, 101])
    await step_when(holder, "post", "failed")
    await waiting_in_line(behind)
    await service.__aexit__()
    await stack.serve(plain)
    await settled(behind)
    assert plain.posted["b"] == [101]
    [later] = await publish(mesh, "b", [102])
    await settled(later)
    assert len((await later.tree()).facts) == 2


@pytest.mark.parametrize("why", ["it failed before there was an order", "its agent was retired"])
async def test_a_redriven_step_that_has_no_place_joins_the_line(stack, mesh, why):
    is_retired = why == "its agent was retired"
    async with stack.service(ledger(lambda *_: True, **({} if is_retired else {"ordered_by": None}))):
        [old] = await publish(mesh, "a", [0])
        await step_when(old, "post", "failed")
        await stack.caught_up("post")
    if is_retired:
        await mesh.retire("post")
    broken = {0, 1}
    await stack.serve(post := ledger(lambda entry, _: entry.number in broken))
    [holder] = await publish(mesh, "a", [1])
    await step_when(holder, "post", "failed")
    await mesh.redrive(old.id)
    assert (await waiting_in_line(old)).behind == holder.id

    broken.remove(1)
    await mesh.redrive(holder.id)
    await step_when(old, "post", "failed")
    [last] = await publish(mesh, "a", [2])
    assert (await waiting_in_line(last)).behind == old.id
    broken.clear()
    await mesh.redrive(old.id)
    await settled(last)
    assert post.posted == {"a": [1, 0, 2]}


async def test_a_step_that_is_redriven_and_fails_again_keeps_its_one_place(handfast_mesh):
    async with handfast_mesh(ledger(lambda *_: True)) as mesh:
        first, second = await publish(mesh, "a", range(2))
        for _ in range(3):
            await mesh.settle()
            await mesh.redrive(first.id)
        await mesh.settle()
        assert (await waiting_in_line(second)).behind == first.id
        assert [len(queue) for queue in (await checkpoint_of(mesh.bus.table, "post")).queues] == [2]


async def test_retiring_an_agent_counts_and_abandons_its_line(stack, mesh):
    async with stack.service(ledger(lambda entry, _: True)):
        first, _, last = await publish(mesh, "a", range(3))
        await step_when(first, "post", "failed")
        await waiting_in_line(last)
    assert (await mesh.retire("post")).owed == 2
    await mesh.retire("post", abandon=True)
    assert (await last.show()).codes == ["RETIRED"]
    assert not (await checkpoint_of(mesh.bus.table, "post")).queues


@pytest.mark.parametrize(
    ("path", "message"),
    [("acount", "Did you mean 'account'"), ("account.id", "not a field"), (("account", "number"), "a property")],
)
def test_a_wrong_field_is_refused_where_it_is_declared(path, message):
    with pytest.raises(DeclarationError, match=message):
        ledger(ordered_by=path)


async def test_a_flow_with_a_wrong_field_is_refused(stack):
    with pytest.raises(FlowInvalid, match="input has no field 'acount'"):
        await stack.serve(ledger(subscribe=False), posting(ordered_by="acount"))


async def test_a_fallback_may_call_its_callers_agent_for_the_same_value(stack, mesh):
    post = ledger(lambda entry, _: entry.number == 0, Fallback("split"))

    @agent(owner="b", subscribe=False)
    async def split(entry: Entry, ctx: Context) -> Left:
        return await ctx.call(post, Entry(account=entry.account, number=7))

    await stack.serve(post, split)
    await (await publish(mesh, "a", range(2)))[-1].result(Left, timeout=20)
    assert post.posted == {"a": [7, 1]}


async def test_a_flow_takes_a_missing_field_for_its_default(stack, mesh):
    @agent(owner="a", subscribe=False, errors=[Busy])
    async def refuse(ask: Ask) -> None:
        raise Busy

    flow = Flow("asking", owner="f", input=Ask, output=Answer, ordered_by="text")
    flow.chain(flow.agent("refuse", "refuse", "{{input}}"), flow.output("out", {}))
    await stack.serve(refuse, flow)
    first = await mesh.publish_json("test.ask", b"{}")
    assert (await waiting_in_line(await mesh.publish(Ask(text="")))).behind == first.id


async def test_a_second_dispatch_of_a_finished_step_runs_nothing_and_holds_up_nothing(stack, mesh):
    """A dispatcher stores that fact when a step's acknowledgement was lost, and later steps may have run by then."""
    await stack.serve(post := ledger())
    first, second = await publish(mesh, "a", range(2))
    await settled(second)
    [step] = (await first.tree()).steps
    await mesh.bus.log.append(draft_second_dispatch(step))
    await settled(*await publish(mesh, "a", [2]))
    await stack.caught_up("post")
    assert post.posted == {"a": [0, 1, 2]}
    assert [step.status for step in (await first.show()).steps] == ["completed"]


async def test_an_agent_without_an_order_stores_only_its_outcome_although_its_steps_wait_for_a_slot(stack, mesh):
    await stack.serve(ledger(ordered_by=None, name="plain", concurrency=1), ledger(concurrency=1))
    await asyncio.gather(*map(settled, await publish(mesh, "a", range(20))))
    await stack.caught_up("plain", "post")
    assert [fact.address.label for fact in await stack.facts(agent="plain")] == ["test.left"] * 20
    assert (await mesh.bus.table.get(line_key("plain"))).revision == 0
