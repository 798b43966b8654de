"""A flow reads the event versions that it names, or else those that it was registered with."""

import json

import pytest

from handfast import Compute, Flow, Rename, agent
from handfast.contracts.exceptions import ContractRefused
from handfast.coordinator.live_gate import LiveGate
from handfast.core.snapshot import Snapshot
from handfast.flows.check.compiling import as_served, flow_agents
from handfast.flows.format.source import FlowInvalid

from support import run_command, settled, until
from support.models import End, Start, event, reader, writer

IN_CENTS = {2: [Compute("amount", "amount * 100", back={"amount": "amount / 100"})]}
Euros, Cents = event("claim", amount=int), event("claim", 2, IN_CENTS, amount=int)
Renamed = event("claim", 3, IN_CENTS | {3: [Rename("amount", "cents")]}, cents=int)
FIFTY = {Euros: Euros(amount=50), Cents: Cents(amount=5000), Renamed: Renamed(cents=5000)}


def extract(model):
    return writer(model, "extract", returns=FIFTY[model])


def paying(takes="claim", field="amount", **options):
    flow = Flow("pay", owner="payouts", input=takes, output="paid", **options)
    flow.output("out", {"got": f"{{{{input.{field}}}}}"})
    return flow


def doubling(model, name="double", **options):
    async def handler(claim):
        return model(**{key: 2 * value for key, value in claim})

    handler.__annotations__ = {"claim": model, "return": model}
    return agent(owner="risk", name=name, subscribe=False, **options)(handler)


async def got(stack, mesh, *agents):
    async with stack.service(*agents):
        return (await (await mesh.publish(Start())).result_json("paid", 20))["got"]


async def warnings_about(mesh, flow):
    agents = as_served([flow], await mesh.registry.refresh(), [])
    return [one.id for one in (await LiveGate(mesh.bus, mesh.registry, agents).check()).findings]


async def test_neither_a_restart_nor_an_edit_moves_a_flow_and_its_author_does(stack, mesh):
    await stack.register(extract(Euros))
    await stack.register(paying())
    for model in (Cents, Renamed):
        async with stack.service(extract(model)):
            assert await got(stack, mesh, paying()) == 50
    assert len(await mesh.flow_versions("pay")) == 1
    assert await warnings_about(mesh, paying()) == ["newer:claim:pay"]
    await stack.serve(extract(Renamed))
    assert await got(stack, mesh, paying(description="An edit.")) == 50
    with pytest.raises(FlowInvalid, match=r"(?s)no field 'cents'.*keeps claim v1.*claim@3"):
        await stack.register(paying(field="cents"))
    assert await got(stack, mesh, paying("claim@2")) == 5000
    assert await got(stack, mesh, paying(description="The version is left out again.")) == 5000
    assert await got(stack, mesh, paying("claim@3", "cents")) == 5000
    assert await warnings_about(mesh, paying("claim@3", "cents")) == []


@pytest.mark.parametrize("takes", ["claim@1", Euros])
async def test_a_flow_may_name_a_version_that_this_mesh_has_never_seen_written(stack, mesh, takes):
    await stack.serve(extract(Renamed))
    assert await got(stack, mesh, paying(takes)) == 50


@pytest.mark.parametrize(("takes", "message"), [("claim@7", "no model of claim v7"), ("claim@0", "claim.extracted@2")])
def test_a_version_that_cannot_be_is_refused(takes, message):
    with pytest.raises(FlowInvalid, match=message):
        flow_agents([paying(takes)], Snapshot(), [extract(Cents).contract])


async def test_a_flow_that_starts_before_its_writer_is_protected_by_the_fields_that_it_reads(stack, mesh):
    await stack.register(paying())
    await stack.register(extract(Euros))
    with pytest.raises(ContractRefused, match="lossy:claim:amount:pay"):
        await stack.register(writer(event("claim", total=int), "extract"))
    await stack.serve(extract(Renamed))
    assert await got(stack, mesh, paying()) == 50


def calling(value, takes="claim", errors=None, **versions):
    flow = Flow("pay", owner="payouts", input=takes, output="paid")
    node = flow.agent("twice", "double", value, **versions, **({"errors": errors} if errors else {}))
    flow.chain(node, flow.output("out", {"got": "{{twice.output.amount}}"}))
    return flow


@pytest.mark.parametrize("errors", [None, {"TIMEOUT": [{"retry": {}}]}])
async def test_an_agent_node_keeps_its_versions_and_may_name_them(stack, mesh, errors):
    await stack.serve(extract(Euros))
    assert await got(stack, mesh, doubling(Euros), calling({"amount": 7}, errors=errors)) == 14
    await stack.serve(doubling(Cents))
    assert await got(stack, mesh, calling({"amount": 8}, errors=errors)) == 16
    assert await got(stack, mesh, calling("{{input}}", "claim@1", errors, returns="claim@2")) == 10_000
    assert await got(stack, mesh, calling({"amount": 900}, "claim@1", errors, sends="claim@2", returns="claim@1")) == 18


@pytest.mark.parametrize(
    ("flow", "message"),
    [
        (calling({"amount": "{{input.amount}}"}, "claim@1"), "another place uses v1.*claim@2 or claim@1"),
        (calling("{{input}}", "claim@1", sends="claim@2", returns="claim@1"), "cannot be sent as v2"),
        (calling("{{input}}", sends="other@1"), "double takes claim, not other"),
    ],
)
def test_a_flow_cannot_mix_up_two_versions_whose_values_differ(flow, message):
    with pytest.raises(FlowInvalid, match=message):
        flow_agents([flow], Snapshot(), [extract(Cents).contract, doubling(Cents).contract])


async def test_a_node_that_is_put_back_has_the_versions_that_it_had(stack, mesh):
    assert await got(stack, mesh, doubling(Euros), calling({"amount": 7}, Start)) == 14
    await stack.register(finishing())
    await stack.serve(doubling(Cents))
    await stack.register(calling({"amount": 8}, Start))
    [call] = (await mesh.contract("pay")).flow.calls.values()
    assert (call.sends.version, call.reads[0].version) == (1, 1)


async def test_a_flow_must_name_a_version_where_it_could_mean_either_unit(stack):
    await stack.register(extract(Euros), paying())
    await stack.register(extract(Cents), paying("claim@2", "amount / 100"))
    with pytest.raises(FlowInvalid, match="the flow once used v1"):
        await stack.register(paying(description="This is the first file again."))
    flow = Flow("make", owner="intake", input=Start, output="claim")
    flow.output("out", {"amount": 60})
    with pytest.raises(FlowInvalid, match="archive .* reads v1"):
        flow_agents([flow], Snapshot(), [reader(Euros).contract, reader(Cents, "other").contract])


WRITER = """
from handfast import *
class Go(Event, name="go"): pass
class Claim(Event, name="claim"%s): %s: int
@agent(owner="intake")
def extract(go: Go) -> Claim: ...
"""


@pytest.mark.soak
async def test_a_check_against_git_goes_on_working_after_the_writer_beside_a_flow_has_moved(stack):
    (stack.folder / "pay.json").write_text(json.dumps(paying().document()))
    (stack.folder / "w.py").write_text(WRITER % ("", "amount"))
    await stack.cli("export", "w.py", "pay.json")
    (stack.folder / "w.py").write_text(WRITER % (', version=2, changes={2: [Rename("amount", "total")]}', "total"))
    for command in (
        ["init"],
        ["add", "w.py", "pay.json"],
        ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "Move"],
    ):
        await run_command("git", *command, cwd=stack.folder)
    assert (await stack.cli("export", "w.py", "pay.json")).status == 0
    assert (await stack.cli("check", "w.py", "pay.json", "--against", "git:HEAD")).status == 0
    (stack.folder / "handfast.json").unlink()
    assert "claim@1" in (await stack.cli("check", "w.py", "pay.json", "--against", "git:HEAD")).err


async def test_an_output_keeps_its_version_when_a_reader_moves_on(stack, mesh):
    def making(**options):
        flow = Flow("make", owner="intake", input=Start, output="claim", **options)
        flow.output("out", {"amount": 50})
        return flow

    await stack.register(reader(Euros), making())
    await stack.register(reader(Cents))
    await stack.serve(making(description="An edit."))
    assert (await (await mesh.publish(Start())).result(Cents, timeout=20)).amount == 5000


def waiting(awaited="claim", *, then_calls=False):
    flow = Flow("pay", owner="payouts", input=Start, output="paid")
    nodes = [flow.wait("wait", event=awaited)]
    nodes += [flow.agent("twice", "double", {"amount": 1})] if then_calls else []
    flow.chain(
        *nodes, flow.output("out", {"got": "{{twice.output.amount}}" if then_calls else "{{wait.output.amount}}"})
    )
    return flow


def finishing():
    flow = Flow("pay", owner="payouts", input=Start, output="paid")
    flow.output("out", {"got": 0})
    return flow


async def test_a_wait_keeps_its_version_and_an_earlier_flow_version_is_protected_from_a_publisher(stack, mesh):
    await mesh.publish(Euros(amount=1))
    async with stack.service(waiting()):
        run = await mesh.publish(Start())
        await until(lambda: stack.facts(kind="parked"))
    await stack.serve(finishing())
    with pytest.raises(ContractRefused, match="earlier version of the flow pay"):
        await run.publish(event("claim", total=int)(total=50), key="late")
    await run.publish(Cents(amount=5000), key="late")
    assert await run.result_json("paid", 20) == {"got": 50}


@pytest.mark.parametrize("ending", ["completed", "failed"])
async def test_a_flow_version_is_protected_for_as_long_as_it_has_runs(stack, mesh, ending):
    unrelated = doubling(event("claim", total=(int, 0)))
    await stack.register(doubling(Euros))
    async with stack.service(waiting(End, then_calls=True)):
        run = await mesh.publish(Start())
        await until(lambda: stack.facts(kind="parked"))
    await stack.serve(finishing())
    if ending == "failed":
        await run.publish(End(), key="go")
        await until(lambda: stack.facts(kind="call~double"))
        await mesh.retire("double", abandon=True)
        assert (await settled(run)).status == "failed"
        await stack.register(doubling(Euros))
    with pytest.raises(ContractRefused, match="earlier version of the flow pay"):
        await stack.register(unrelated)
    assert len(Snapshot.model_validate_json((await stack.cli("export", "--output", "-")).out).flows_with_runs) == 1
    async with stack.service(doubling(Euros)):
        await (mesh.redrive(run.id) if ending == "failed" else run.publish(End(), key="go"))
        assert await run.result_json("paid", 20) == {"got": 2}
    await stack.register(unrelated)


@pytest.mark.parametrize("state", ["waiting", "failed", "cancelled"])
async def test_a_flow_version_that_has_finished_is_protected_while_it_may_be_undone(stack, mesh, state):
    @agent(owner="mail")
    async def send(end: End) -> None:
        raise RuntimeError

    def version(**undo):
        flow = Flow("pay", owner="payouts", input=Start, output=End)
        flow.chain(flow.agent("first", "plain", {"amount": 1}, **undo), flow.output("out", {}))
        return flow

    Other = event("other", amount=int)
    plain, unrelated = doubling(Other, "plain"), doubling(event("claim", total=(int, 0)))
    await stack.register(doubling(Euros), send)
    async with stack.service(
        plain, version(undo={"type": "agent", "params": {"agent": "double", "input": {"amount": 1}}})
    ):
        run = await mesh.publish(Start())
        await run.result(End, 20)
    await stack.register(plain, version())
    if state == "failed":
        await stack.serve(send)
        assert (await settled(run)).status == "failed"
    if state == "cancelled":
        await mesh.cancel(run.id)
        await stack.serve(send)
        await stack.caught_up("send")
    with pytest.raises(ContractRefused, match="earlier version of the flow pay"):
        await stack.register(unrelated)
    async with stack.service(doubling(Euros), plain, version()):
        await mesh.cancel(run.id)

        async def is_undone():
            return any(step.undoes and step.status == "completed" for step in (await run.show()).steps)

        await until(is_undone)
    await stack.register(unrelated)


async def test_the_fallback_of_a_node_is_protected_too(stack):
    flow = calling({"amount": 1}, Start, {"TIMEOUT": [{"fallback": "spare"}]})
    await stack.register(doubling(Euros), doubling(Euros, "spare"), flow)
    with pytest.raises(ContractRefused, match="breaking:claim:total:spare"):
        await stack.register(doubling(event("claim", total=int), "spare"))
