"""Calls, reads and clients are readers like any other, whether or not they are declared."""

import pytest

from handfast import AgentError, Compute, Context, Escalate, Fallback, Mesh, Rename, RunFailed, agent
from handfast.contracts.errors import CallFailed, InvalidOutput
from handfast.contracts.exceptions import ContractRefused, DeclarationError, InvalidEvent, NotFound
from handfast.core import uses
from handfast.llm import AgentTool
from handfast.testing import Script, tool_call

from support import settled, until
from support.events import Answer, Ask
from support.models import End, Start, event, reader, writer

Screening, Verdict = event("screening", strict=(bool, False)), event("verdict", blocked=(bool, False))
Thorough, Hit = event("screening", thorough=(bool, False)), event("verdict", hit=(bool, False))
Verdict2 = event("verdict", 2, {2: [Rename("blocked", "hit")]}, hit=(bool, False))
Screening2 = event("screening", 2, {2: [Rename("strict", "thorough")]}, thorough=(bool, False))


def sanctions(takes=Screening, gives=Verdict, **options):
    """It blocks whoever asks to be screened strictly."""

    async def handler(screening):
        return gives(**dict.fromkeys(gives.model_fields, any(dict(screening).values())))

    handler.__annotations__ = {"screening": takes, "return": gives}
    return agent(owner="fraud", name=options.pop("name", "sanctions"), subscribe=False, **options)(handler)


def payer(sends=Screening, returns=Verdict, **options):
    @agent(owner="payouts", **options)
    async def pay(ask: Ask, ctx: Context) -> Answer:
        try:
            answer = await ctx.call("sanctions", sends(**dict.fromkeys(sends.model_fields, True)), returns=returns)
        except CallFailed as error:
            return Answer(text=f"{error.with_code}: {error}")
        return Answer(text=str(list(dict(answer).values())))

    return pay


async def asked(mesh):
    return (await (await mesh.publish(Ask())).result(Answer, timeout=20)).text


async def refused(stack, *agents):
    with pytest.raises(ContractRefused) as refusal:
        await stack.register(*agents)
    return [line.removeprefix("  id: ") for line in str(refusal.value).splitlines() if line.startswith("  id: ")]


@pytest.mark.parametrize("is_declared", [True, False])
async def test_a_called_agent_cannot_rename_a_field_unless_it_declares_the_change(stack, mesh, is_declared):
    await stack.register(sanctions())
    await stack.serve(payer(**({"calls": {"sanctions": (Screening, Verdict)}} if is_declared else {})))
    if not is_declared:
        async with stack.service(sanctions()):
            assert await asked(mesh) == "[True]"
    assert await refused(stack, sanctions(gives=Hit)) == ["lossy:verdict:blocked:pay"]
    assert await refused(stack, sanctions(takes=Thorough)) == ["lossy:screening:thorough:sanctions"]
    assert await refused(stack, sanctions(takes=Start)) == ["call:pay:sanctions"]
    assert await refused(stack, sanctions(gives=End)) == ["call:pay:sanctions"]
    await stack.serve(sanctions(Screening2, Verdict2))
    assert await asked(mesh) == "[True]"
    assert [one.kind for one in await mesh.readers() if not one.program] == ([] if is_declared else ["calls"])


async def test_a_declared_call_is_checked_when_its_caller_deploys_and_needs_no_returns(stack, mesh):
    await stack.serve(sanctions())
    wrong = event("verdict", reason=str)
    assert await refused(stack, payer(calls={"sanctions": (Screening, wrong)})) == ["breaking:verdict:reason:pay"]
    await stack.serve(payer(returns=None, calls={"sanctions": (Screening2, Verdict2)}, sends=Screening2))
    assert await asked(mesh) == "[True]"


async def test_the_changes_that_a_caller_declares_hold_for_the_calls_that_it_has_stored(stack, mesh):
    await stack.serve(sanctions())
    async with stack.service(payer(sends=Screening2)):
        assert "Declare the call with calls=" in await asked(mesh)
    await stack.register(payer(calls={"sanctions": (Screening2, Verdict)}))
    redefined = event("screening", 2, {2: []}, strict=(bool, False))
    assert "version:screening:2:pay" in await refused(stack, payer(calls={"sanctions": (redefined, Verdict)}))


@pytest.mark.parametrize("calls", [[Ask], {"sanctions": Ask}, {"sanctions": (Ask, int)}, {"a b": (Ask, Ask)}])
def test_a_mistake_in_calls_is_reported_at_the_declaration(calls):
    with pytest.raises(DeclarationError, match="calls="):
        payer(calls=calls)


@pytest.mark.parametrize("knew_the_old_one", [True, False])
async def test_a_first_call_after_a_rename_fails_and_takes_no_default(stack, mesh, knew_the_old_one):
    """Where the registry has never had the old names, only their likeness shows the rename."""
    takes, gives = Thorough, Hit
    if knew_the_old_one:
        await stack.register(sanctions())
        await stack.register(sanctions(gives=event("verdict", hit=(bool, False), more=(bool, False))))
    else:
        takes, gives = event("screening", is_strict=(bool, False)), event("verdict", is_blocked=(bool, False))
    await stack.serve(sanctions(takes, gives))
    async with stack.service(payer()):
        assert (await asked(mesh)).startswith("INVALID_INPUT: sanctions would lose data")
    assert await stack.facts(agent="sanctions") == []
    await stack.serve(payer(sends=takes))
    with pytest.raises(RunFailed, match="INVALID_INPUT.*blocked"):
        await asked(mesh)
    with pytest.raises(InvalidEvent, match="would lose data"):
        await mesh.call("sanctions", Screening(strict=True))
    with pytest.raises(RunFailed, match="would lose data"):
        await (await mesh.call("sanctions", takes())).result(Verdict, timeout=20)
    async with Mesh(**stack.settings, accept={"lossy:verdict:blocked:publisher": "it is not needed"}) as lenient:
        assert await (await lenient.call("sanctions", takes())).result(Verdict, timeout=20) == Verdict()


async def test_a_first_call_is_checked_against_an_older_replica_that_could_answer_it(stack, mesh):
    await stack.serve(payer(sends=Thorough))
    async with stack.service(sanctions()):
        await stack.serve(sanctions(takes=Thorough))
        assert (await asked(mesh)).startswith("INVALID_INPUT")
    assert await asked(mesh) == "[True]"


async def test_a_queued_call_is_protected_after_its_caller_has_moved_on(stack, mesh):
    await stack.register(sanctions())
    await mesh.call("sanctions", b'{"strict": true}')
    assert await refused(stack, sanctions(takes=Thorough)) == ["lossy:screening:thorough:sanctions"]


async def test_what_a_caller_sends_must_fit_the_fallback_of_the_agent_that_it_calls(stack):
    errors = {"TIMEOUT": Fallback("basic")}
    await stack.register(
        sanctions(errors=errors), sanctions(name="basic"), payer(calls={"sanctions": (Screening, Verdict)})
    )
    assert await refused(stack, sanctions(Thorough, name="basic")) == ["lossy:screening:thorough:basic"]


async def test_a_call_that_takes_plain_json_holds_back_even_a_declared_change(stack, mesh):
    await stack.serve(sanctions(), payer(returns=None))
    assert await asked(mesh) == "[True]"
    assert await refused(stack, sanctions(gives=Verdict2)) == ["lossy:verdict:pay"]
    await stack.register(sanctions(gives=event("verdict", blocked=(bool, False), more=(bool, False))))


async def test_an_error_code_that_a_caller_may_handle_cannot_be_renamed(stack):
    class Down(AgentError, code="DOWN"): ...

    class Away(AgentError, code="AWAY"): ...

    await stack.register(sanctions(errors=[Down]), payer(calls={"sanctions": (Screening, Verdict)}))
    assert await refused(stack, sanctions(errors=[Away])) == ["error:sanctions:DOWN"]
    await stack.register(sanctions())


@pytest.mark.parametrize("method", ["get", "all"])
async def test_a_read_of_the_context_is_protected_from_its_first_use(stack, mesh, method):
    @agent(owner="payouts")
    async def pay(end: End, ctx: Context) -> Answer:
        return Answer(text=repr(await getattr(ctx, method)(Verdict)))

    async def read():
        run = await mesh.publish(Start())
        await run.result_json("verdict", 20)
        await run.publish(End(), key="end")
        return (await run.result(Answer, timeout=20)).text

    await stack.serve(pay)
    async with stack.service(writer(Verdict, returns=Verdict(blocked=True))):
        assert "blocked=True" in await read()
    renaming = writer(Hit, returns=Hit(hit=True))
    assert await refused(stack, renaming) == ["lossy:verdict:blocked:pay"]
    assert await refused(stack, writer(End)) == ["no-producer:verdict"]
    [use] = [one for one in await mesh.readers() if one.name == "pay"]
    assert (use.kind, use.types, use.protected_until) == ("reads", ["verdict@1"], None)
    await mesh.retire(use.id)
    await stack.serve(renaming)
    with pytest.raises(RunFailed, match="blocked is no longer sent"):
        await read()


@pytest.mark.parametrize("how", ["redrive", "backfill", "context"])
async def test_an_old_event_that_the_gate_has_forgotten_is_not_read_with_a_default(stack, mesh, how):
    def reading(model):
        takes = End if how == "context" else model

        @agent(owner="payouts", reads=[model] if how == "context" else [])
        async def pay(given: takes, ctx: Context) -> Answer:
            if model is Verdict:
                raise InvalidOutput("it is not ready")
            return Answer(text=repr(await ctx.get(model) if how == "context" else given))

        return pay

    async with stack.service(writer(Verdict, returns=Verdict(blocked=True)), *[reading(Verdict)] * (how != "backfill")):
        await settled(run := await mesh.publish(Start()))
    await stack.serve(writer(Hit), reading(Hit), backfill=True)
    await (run.publish(End(), key="end") if how == "context" else mesh.redrive(run.id))
    with pytest.raises(RunFailed, match="would lose data"):
        await run.result(Answer, timeout=20)


BRANCHES = """
from handfast import *
class Go(Event, name="go"): branch: str
class Asked(Event, name="screening"): pass
%s
@agent(owner="payouts")
async def pay(go: Go, ctx: Context) -> None: await ctx.call("sanctions", Asked(), returns=globals()[go.branch])
"""
MODELS = {name: f'class {name}(Event, name="verdict"): {name}: bool = False\n' for name in ("blocked", "hit")}


@pytest.mark.soak
async def test_a_use_outlasts_a_restart_and_ends_when_its_model_has_left_the_code(stack, mesh):
    async def run(branch, *models):
        (stack.folder / "app.py").write_text(BRANCHES % "".join(MODELS[name] for name in models))
        process = await stack.spawn(str(stack.folder / "app.py"))
        await settled(await mesh.publish_json("go", b'{"branch": "%s"}' % branch.encode()))
        process.terminate()
        await until(lambda: process.poll() is not None)

    async with stack.service(sanctions(gives=event("verdict", blocked=(bool, False), hit=(bool, False)))):
        await run("blocked", "blocked", "hit")
        await run("hit", "blocked", "hit")
        assert await refused(stack, sanctions(gives=Hit)) == ["lossy:verdict:blocked:pay"]
        await run("hit", "hit")
    await stack.register(sanctions(gives=Hit))


async def test_a_first_call_is_checked_against_the_fallback_too(stack, mesh):
    await stack.register(sanctions(errors={"TIMEOUT": Fallback("basic")}), sanctions(name="basic"))
    await stack.serve(sanctions(Thorough, name="basic"), payer())
    assert (await asked(mesh)).startswith("INVALID_INPUT: basic would lose data")


async def test_plain_json_that_has_changed_since_the_caller_was_deployed_is_not_handed_over(stack, mesh):
    await stack.register(sanctions())
    await stack.serve(payer(returns=None))
    await stack.serve(sanctions(gives=Verdict2))
    assert "sanctions has moved to verdict v2" in await asked(mesh)


async def test_an_optional_field_that_only_resembles_another_is_no_reason_to_fail(stack, mesh):
    run = await mesh.publish(event("order", customer_name=str)(customer_name="Acme"))
    assert (await run.result(event("order", name=(str, "")))).name == ""


async def test_a_version_that_needs_no_changes_or_has_no_model_here_can_be_called_with(stack, mesh):
    wider = event("screening", 2, strict=(bool, False), note=(bool, False))
    async with stack.service(sanctions(), payer(sends=wider, calls={"sanctions": (wider, Verdict)})):
        assert await asked(mesh) == "[True]"
    other = event("other", 2, {2: [Rename("a", "b")]}, b=bool)
    await stack.serve(sanctions(other, name="second"))
    assert (await (await mesh.call("second", event("other", a=bool)(a=True))).result(Verdict, timeout=20)).blocked


SERVICE = """
from handfast import *
class Go(Event, name="go"): pass
class Verdict(Event, name="verdict"): %s: bool = False
class Read(Event, name="verdict"): %s: bool = False
class Asked(Event, name="asked"): pass
@agent(owner="a", subscribe=False)
def sanctions(asked: Asked) -> Verdict: return Verdict()
@agent(owner="a")
async def pay(go: Go, ctx: Context) -> None: await ctx.call("sanctions", Asked(), returns=Read)
"""


@pytest.mark.soak
async def test_a_caller_and_its_callee_may_change_together_if_the_callers_old_model_is_gone(stack, mesh):
    (file := stack.folder / "app.py").write_text(SERVICE % ("blocked", "blocked"))
    process = await stack.spawn(str(file))
    await settled(await mesh.publish_json("go", b"{}"))
    file.write_text(SERVICE % ("hit", "hit"))
    assert (await stack.cli("check", "app.py", "--against", "live")).status == 1
    process.terminate()
    await until(lambda: process.poll() is not None)
    await stack.cli("export")
    for read, status in (("blocked", 1), ("hit", 0)):
        file.write_text(SERVICE % ("hit", read))
        assert [(await stack.cli("check", "app.py", *live)).status for live in ([], ["--against", "live"])] == [
            status
        ] * 2


async def test_an_agent_as_a_tool_is_protected_and_an_approved_call_keeps_its_units(stack, mesh):
    in_cents = {2: [Compute("amount", "amount * 100", back={"amount": "amount / 100"})]}
    euros, cents, taken = event("refund", amount=int), event("refund", 2, in_cents, amount=int), []

    def refunding(model):
        async def handler(refund):
            taken.append(refund.amount)
            return Verdict(blocked=True)

        handler.__annotations__ = {"refund": model, "return": Verdict}
        return agent(owner="fraud", name="refund", subscribe=False)(handler)

    @agent(owner="support")
    async def helper(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask("Refund.", tools=[AgentTool("refund", approval=Escalate("finance"))]))

    script = Script(tool_call("refund", amount=50), "done")
    await stack.register(refunding(euros))
    async with stack.service(helper, provider=script):
        run = await mesh.publish(Ask())
        await until(mesh.inbox)
    assert await refused(stack, refunding(event("refund", total=(int, 0)))) == ["lossy:refund:total:refund"]
    await stack.serve(refunding(cents))
    await stack.serve(helper, provider=script)
    await mesh.decide((await until(mesh.inbox))[0].id, approve=True)
    await run.result(Answer, timeout=30)
    script.replies += [tool_call("refund", amount=7), "done"]
    run = await mesh.publish(Ask())
    await mesh.decide((await until(mesh.inbox))[0].id, approve=True)
    await run.result(Answer, timeout=30)
    assert taken == [5000, 700]


async def test_a_clients_result_is_protected_while_the_run_is_on_its_way_and_can_be_retired(stack, mesh):
    await stack.register(writer(Verdict))
    with pytest.raises(TimeoutError):
        await (await mesh.publish(Start())).result(Verdict, timeout=0.05)
    await mesh.registry.uses.settle()
    done = await stack.cli("readers", "--json")
    [use] = [one for one in done.json if one["kind"] == "reads"]
    with pytest.raises(ContractRefused, match=f"handfast retire {use['id']}"):
        await stack.register(writer(Hit))
    assert "publisher" in [one.agent for one in (await mesh.versions("verdict"))[0].readers]
    assert (await stack.cli("retire", use["id"])).status == 0
    await stack.register(writer(Hit))
    with pytest.raises(NotFound, match="handfast readers"):
        await mesh.retire(use["id"])


async def test_a_one_off_script_stops_counting_and_a_job_that_comes_back_counts_for_longer(stack, mesh, monkeypatch):
    async def run_the_script(model, days_ago):
        async with Mesh(**stack.settings) as script:
            now = script.bus.log.now()
            monkeypatch.setattr(script.bus.log, "now", lambda: now - days_ago * uses.DAY)
            await script.publish(model(a=1))

    once, weekly = event("once", a=int), event("weekly", a=int)
    for model, days_ago in ((once, 3), (weekly, 37), (weekly, 30)):
        await run_the_script(model, days_ago)
    assert [one.types for one in await mesh.readers()] == [["weekly@1"]]
    await stack.register(reader(event("once", b=int)))
    assert await refused(stack, reader(event("weekly", b=int), "other")) == ["breaking:weekly:b:other"]
    with pytest.raises(ContractRefused):
        await run_the_script(once, 0)


@pytest.mark.parametrize(("name", "is_replaced"), [("publisher", False), ("shop", True)])
async def test_two_programs_with_the_default_name_do_not_replace_each_others_model(stack, name, is_replaced):
    narrow, wide = event("order", a=int), event("order", a=int, b=int)
    for order in (narrow(a=1), wide(a=1, b=2)):
        async with Mesh(**stack.settings, publisher=name) as program:
            await program.publish(order)
    if is_replaced:
        await stack.register(reader(wide))
    else:
        assert await refused(stack, reader(wide)) == ["breaking:order:b:archive"]


async def test_a_model_too_big_for_one_message_is_protected_too(stack, mesh):
    wordy = event("verdict", blocked=(bool, False))
    wordy = type(wordy)("Wordy", (wordy,), {"__doc__": "word " * 100_000, "__module__": __name__}, name="verdict")
    async with stack.service(writer(Verdict, returns=Verdict())):
        await (await mesh.publish(Start())).result(wordy, timeout=20)
    assert await refused(stack, writer(Hit)) == ["lossy:verdict:blocked:publisher"]
