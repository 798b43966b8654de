"""An agent that is renamed or handed over stays one agent, with one queue and the same keys."""

import asyncio

import pytest

from handfast import AgentError, Context, Escalate, Event, Fallback, Flow, Retry, RunFailed, agent, join
from handfast.cli.serve import retire_removed_agents
from handfast.contracts.exceptions import ContractRefused, DeclarationError
from handfast.coordinator.live_gate import LiveGate

from support import settled, until
from support.events import Answer, Ask, Left, Right


class Unsure(AgentError, code="UNSURE"): ...


@pytest.fixture
def paid():
    return []


@pytest.fixture
def payer(paid):
    def make(name, owner="payouts", fails=False, **options):
        @agent(owner=owner, name=name, **options)
        async def handler(ask: Ask, ctx: Context) -> Answer:
            paid.append((name, ask.text, ctx.idempotency_key))
            if fails:
                raise Unsure
            return Answer(text=name)

        return handler

    return make


async def current(mesh, name):
    async def is_current():
        return [one.name for one in await mesh.agents()] == [name]

    await until(is_current)


async def test_each_event_is_handled_once_through_a_rolling_deploy_and_a_rollback(stack, mesh, payer, paid):
    old, new, runs = payer("pay"), payer("disburse", formerly="pay"), []

    async def publish(count):
        runs.extend([await mesh.publish(Ask(text=str(len(runs) + n))) for n in range(count)])

    await stack.register(old)
    await publish(5)
    async with stack.service(old, drain_timeout=20), stack.service(new, drain_timeout=20):
        await publish(30)
        assert [(one.name, one.formerly, one.replicas) for one in await mesh.agents()] == [("disburse", ["pay"], 2)]
    await publish(5)
    async with stack.service(new, drain_timeout=20):
        assert (await runs[-1].result(Answer, timeout=20)).text == "disburse"
        await stack.serve(old)
        await publish(30)
    await current(mesh, "pay")
    await publish(5)
    views = [await settled(run) for run in runs]
    assert sorted(int(text) for _, text, _ in paid) == list(range(75))
    assert {text: name for name, text, _ in paid} == {str(n): view.steps[0].agent for n, view in enumerate(views)}


async def test_an_open_wait_goes_on_under_the_new_name_with_the_same_key(stack, mesh, payer, paid):
    errors = {Unsure: Escalate("finance")}
    async with stack.service(payer("pay", fails=True, errors=errors)):
        run = await mesh.publish(Ask())
        await until(mesh.inbox)
    await stack.serve(payer("disburse", "treasury", formerly="pay", errors=errors))
    [case] = await mesh.inbox(agent="disburse")
    assert (case.agent, (await run.show()).waiting_on) == ("disburse", ["disburse"])
    await mesh.decide(case.id, retry=True)
    assert (await run.result(Answer, timeout=20)).text == "disburse"
    assert len({key for _, _, key in paid}) == 1
    assert [row.agent for row in await run.audit() if row.agent] == ["disburse"]


async def test_a_step_that_failed_under_the_old_name_is_redriven_under_the_new(stack, mesh, payer):
    async with stack.service(payer("pay", fails=True, errors=[Unsure])):
        run = await mesh.publish(Ask())
        await settled(run)
    await stack.serve(payer("disburse", formerly="pay"))
    assert [one.agent for one in await mesh.redrive(agent="disburse")] == ["disburse"]
    assert (await run.result(Answer, timeout=20)).text == "disburse"


async def test_callers_of_either_name_reach_it_and_a_retry_by_the_new_name_calls_no_second_time(
    stack, mesh, payer, paid
):
    renamed = asyncio.Event()

    @agent(owner="b", errors={Unsure: Retry(delay=0.01)})
    async def caller(left: Left, ctx: Context) -> Right:
        answer = await ctx.call("pay" if ctx.attempt == 1 else "disburse", Ask(text="call"), returns=Answer)
        if ctx.attempt == 1:
            await renamed.wait()
            raise Unsure
        return Right(text=answer.text)

    @agent(owner="b", subscribe=False, errors={Unsure: Fallback("pay")})
    async def careless(ask: Ask) -> Answer:
        raise Unsure

    flow = Flow("route", owner="c", input="routed", output="arrived")
    flow.chain(flow.agent("go", "pay", {"text": "node"}), flow.output("out", {"by": "{{go.output.text}}"}))
    async with stack.service(payer("pay", subscribe=False), drain_timeout=20):
        await stack.serve(caller, careless, flow)
        run = await mesh.publish(Left())
        await until(lambda: paid)
    await stack.serve(payer("disburse", subscribe=False, formerly="pay"))
    renamed.set()
    assert (await run.result(Right, timeout=20)).text == "pay"
    assert await (await mesh.publish_json("routed", b"{}")).result_json("arrived", 20) == {"by": "disburse"}
    for name in ("pay", "disburse", "careless"):
        assert (await (await mesh.call(name, Ask(text=name))).result(Answer, timeout=20)).text == "disburse"
    assert [text for _, text, _ in paid] == ["call", "node", "pay", "disburse", "careless"]


@pytest.mark.parametrize("is_released", [True, False])
async def test_the_events_since_a_retirement_go_to_the_agent_that_takes_over(stack, mesh, payer, paid, is_released):
    async with stack.service(payer("pay")):
        first = await mesh.publish(Ask(text="1"))
        await settled(first)
        await stack.caught_up("pay")
    second = await mesh.publish(Ask(text="2")) if not is_released else first
    await mesh.retire("pay")
    gap = await mesh.publish(Ask(text="3"))
    for backfill in (False, True):
        with pytest.raises(ContractRefused, match='formerly="pay"'):
            await stack.serve(payer("disburse"), backfill=backfill)
    await stack.serve(payer("disburse", formerly="pay"), backfill=True)
    await asyncio.gather(gap.result(Answer, timeout=20), second.result(Answer, timeout=20))
    assert sorted(text for _, text, _ in paid) == (["1", "3"] if is_released else ["1", "2", "3"])


async def test_an_agent_that_is_retired_under_its_new_name_begins_afresh(stack, mesh, payer):
    await stack.register(payer("pay"))
    await stack.register(new := payer("disburse", formerly="pay"))
    assert "has become disburse" in (await stack.cli("retire", "pay")).out
    assert not (await mesh.publish(Ask())).unhandled
    await mesh.retire("disburse", abandon=True)
    missed = await mesh.publish(Ask())
    await stack.serve(new)
    assert (await (await mesh.publish(Ask())).result(Answer, timeout=20)).text == "disburse"
    assert (await missed.show()).status == "unhandled"


async def test_a_join_keeps_its_open_triggers(stack, mesh, payer):
    def gathering(name, **options):
        @join(owner="b", name=name, deadline=3600, **options)
        def handler(ask: Ask, answer: Answer) -> Left:
            return Left(text=name)

        return handler

    await stack.register(payer("pay"))
    async with stack.service(gathering("gather")):
        run = await mesh.publish(Ask())
        await stack.caught_up("gather")
    await stack.serve(gathering("collect", formerly="gather"), payer("disburse", formerly="pay"))
    assert (await run.result(Left, timeout=20)).text == "collect"
    assert [step.agent for step in (await settled(run)).steps] == ["disburse", "collect"]


async def test_a_flow_keeps_its_runs_and_their_versions(stack, mesh):
    def flow(name, **options):
        made = Flow(name, owner="a", input=Ask, output=Answer, **options)
        made.chain(made.wait("wait", event=Left), made.output("out", {"text": name}))
        return made

    async with stack.service(flow("route")):
        early = await mesh.publish(Ask())
        await until(lambda: stack.facts(kind="parked"))
    with pytest.raises(ContractRefused, match=r"formerly: \[route\]"):
        await stack.serve(flow("triage"))
    await stack.serve(flow("triage", formerly="route"))
    await stack.serve(flow("route"))  # A replica that restarts with the old file changes nothing.
    late = await mesh.publish(Ask())
    for run in (early, late):
        await run.publish(Left(), key="go")
    assert [(await run.result(Answer, timeout=20)).text for run in (early, late)] == ["route", "triage"]
    await mesh.promote("triage", 1)
    assert [one.name for one in await mesh.agents()] == ["route"]


async def test_a_handover_under_the_same_name_moves_the_agent_and_its_event_type(stack, mesh, payer):
    class Newer(Event, name="test.answer", version=2, changes={2: []}):
        text: str

    @agent(owner="treasury", name="pay")
    async def newer(ask: Ask) -> Newer: ...

    await stack.register(old := payer("pay"))
    waiting = await mesh.publish(Ask())
    async with stack.service(payer("pay", "treasury", formerly="pay")):
        await waiting.result(Answer, timeout=20)
        await stack.register(old)
        with pytest.raises(ContractRefused, match="belongs to an agent of treasury"):
            await stack.register(payer("pay", timeout=5))
    await stack.register(newer)
    assert {view.owner for view in await mesh.versions("test.answer")} == {"treasury"}


async def test_on_a_new_mesh_the_old_code_is_still_the_same_agent(stack, mesh, payer, paid):
    await stack.serve(payer("disburse", formerly="pay"))
    await stack.serve(payer("pay"))
    assert len((await settled(await mesh.publish(Ask()))).steps) == len(paid) == 1


def other_job(name, owner="payouts", **options):
    @agent(owner=owner, name=name, **options)
    async def handler(left: Left) -> Right: ...

    return handler


async def test_whatever_would_put_two_agents_on_one_queue_is_refused_by_check_and_serve_alike(stack, mesh, payer):
    await stack.register(payer("pay"), payer("refund"))
    await stack.register(payer("disburse", formerly="pay"), payer("refund"))
    cases = {
        "a former name of disburse": [other_job("pay")],
        "pay is a former name": [payer("settle", formerly="pay")],
        "can take over only one": [payer("settle", formerly=["disburse", "refund"])],
        "would both be the agent disburse": [payer("one", formerly="disburse"), payer("two", formerly="disburse")],
        "belongs to an agent of payouts": [payer("refund", "fraud")],
    }
    for message, agents in cases.items():
        accept = {f"name:{one.name}": "no reason will do" for one in agents}
        report = (await LiveGate(mesh.bus, mesh.registry, agents).check()).accepting(accept)
        assert message in str(report)
        with pytest.raises(ContractRefused, match=message):
            await stack.serve(*agents, accept=accept, enforce=False)
    with pytest.raises(ContractRefused, match="handover:audit:refund"):
        await stack.serve(other_job("audit", "fraud", formerly="refund"))
    assert [one.name for one in await mesh.agents()] == ["disburse", "refund"]


async def test_a_second_agent_with_the_same_job_needs_a_reason_only_once(stack, mesh, payer):
    await stack.register(payer("pay"))
    with pytest.raises(ContractRefused, match="both would handle each test.ask"):
        await stack.serve(payer("mirror"))
    async with stack.service(payer("mirror"), accept={"replaces:mirror": "both are meant to run"}):
        pass
    await stack.register(payer("mirror", timeout=5))
    await stack.register(payer("theirs", "fraud"))


async def test_a_called_agent_that_is_renamed_without_formerly_is_refused(stack, mesh, payer):
    @agent(owner="b", calls={"pay": (Ask, Answer)})
    async def caller(left: Left) -> None: ...

    await stack.register(payer("pay", subscribe=False), caller)
    with pytest.raises(ContractRefused, match='(?s)the callers would wait.*formerly="pay"'):
        await stack.serve(payer("disburse", subscribe=False))
    with pytest.raises(ContractRefused, match='(?s)the callers would wait.*formerly="pay"'):
        await stack.serve(payer("disburse", subscribe=False), caller)


async def test_a_second_provider_may_start_beside_a_caller_of_the_first(stack, mesh, payer):
    @agent(owner="b", calls={"card": (Ask, Answer)})
    async def caller(left: Left) -> None: ...

    await stack.register(payer("card", subscribe=False))
    await stack.serve(payer("bank", subscribe=False), caller)
    assert (await (await mesh.call("bank", Ask())).result(Answer, timeout=20)).text == "bank"


async def test_the_fix_names_no_agent_if_several_could_be_meant(stack, payer):
    await stack.register(payer("bank"))
    async with stack.service(payer("card"), accept={"replaces:card": "it is another agent"}):
        pass
    with pytest.raises(ContractRefused, match="(?s)replace bank or card.*name the one that it replaces"):
        await stack.serve(payer("card2"))


@pytest.mark.parametrize("name", ["transfer", "pay"])
async def test_only_the_agent_that_was_retired_last_is_taken_over(stack, mesh, payer, paid, name):
    for retiring in ("pay", "disburse"):
        async with stack.service(payer(retiring)):
            await settled(await mesh.publish(Ask(text=retiring)))
            if retiring == "disburse":
                await stack.caught_up(retiring)
        await mesh.retire(retiring)
    gap = await mesh.publish(Ask(text="gap"))
    for formerly in ([], ["pay"]):
        with pytest.raises(ContractRefused, match="seems to replace disburse"):
            await stack.serve(payer(name, formerly=formerly))
    await stack.serve(payer(name, formerly=["pay", "disburse"]))
    await gap.result(Answer, timeout=20)
    assert [text for _, text, _ in paid] == ["pay", "disburse", "gap"]


async def test_a_retired_agent_cannot_come_back_beside_its_replacement(stack, mesh, payer):
    await stack.register(payer("pay"))
    await mesh.retire("pay")
    await stack.register(payer("disburse"))
    with pytest.raises(ContractRefused, match="pay seems to replace disburse"):
        await stack.serve(payer("pay"))


async def test_a_split_that_keeps_the_old_name_and_a_takeover_of_another_job_are_refused(stack, payer):
    @agent(owner="payouts")
    async def pay(ask: Ask) -> Left: ...

    await stack.register(payer("pay"))
    with pytest.raises(ContractRefused, match="transfer takes over a part of the work of pay"):
        await stack.serve(pay, payer("transfer"))
    with pytest.raises(ContractRefused, match="That agent takes test.ask, and this one test.left"):
        await stack.serve(other_job("audit", formerly="pay"))


async def test_a_scheduled_flow_is_known_by_its_schedule(stack):
    def nightly(name, **options):
        flow = Flow(
            name,
            owner="a",
            input=f"{name}.due",
            output="paid",
            schedule={"cron": "0 0 1 1 *", "timezone": "UTC"},
            **options,
        )
        flow.output("out", {})
        return flow

    await stack.register(nightly("payroll"))
    with pytest.raises(ContractRefused, match="salaries seems to replace payroll"):
        await stack.register(nightly("salaries"))
    await stack.register(nightly("salaries", formerly="payroll"))


@pytest.mark.parametrize("begins_as_a_flow", [True, False])
async def test_a_flow_and_a_handler_do_not_take_over_each_others_begun_work(stack, mesh, payer, begins_as_a_flow):
    flow = Flow("pay", owner="payouts", input=Ask, output=Answer)
    flow.chain(flow.approval("ask", "finance"), flow.output("out", {"text": "flow"}))
    handler = payer("pay", fails=True, errors={Unsure: Escalate("finance")})
    first, second = (flow, handler) if begins_as_a_flow else (handler, flow)
    async with stack.service(first):
        run = await mesh.publish(Ask())
        await until(mesh.inbox)
        with pytest.raises(ContractRefused, match="a replica of the .* is running"):
            await stack.serve(second)
    with pytest.raises(ContractRefused, match=f"has begun its work in run '{run.id}'"):
        await stack.serve(second)
    await mesh.cancel(run.id)
    queued = await mesh.publish(Ask())
    await stack.serve(second)
    await until(lambda: mesh.inbox(run_id=queued.id))


async def test_undoing_a_rename_in_dev_retires_nothing(stack, mesh, payer, monkeypatch):
    for name, value in stack.settings.items():
        monkeypatch.setenv(f"HANDFAST_{name.upper()}", value)
    for one in (payer("pay"), payer("disburse", formerly="pay"), payer("pay")):
        await retire_removed_agents(stack.folder, "app", {one.name: one.owner}, one.contract.names)
        assert not any(known.retired for known in await mesh.agents(retired=True))
        await stack.register(one)


async def test_a_failure_names_the_agent_as_it_is_called_now(stack, mesh, payer):
    await stack.register(payer("pay"))
    await stack.serve(payer("disburse", formerly="pay", fails=True, errors=[Unsure]))
    with pytest.raises(RunFailed) as failed:
        await (await mesh.publish(Ask())).result(Answer, timeout=20)
    assert failed.value.agent == "disburse"


@pytest.mark.parametrize("formerly", [7, "a b", ["pay", None]])
def test_a_former_name_must_be_a_name(payer, formerly):
    with pytest.raises(DeclarationError, match="must be an agent's name"):
        payer("disburse", formerly=formerly)
