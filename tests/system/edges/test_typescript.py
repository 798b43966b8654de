"""An agent in TypeScript, which knows only the wire protocol."""

import json

import pytest

from handfast import AgentError, Event, Fallback, Rename, RunFailed, agent
from handfast.contracts.exceptions import ContractRefused
from handfast.demo.finance.agents import finance
from handfast.demo.legal.agents import legal, legal_basic
from handfast.demo.renewals.agents import renewal
from handfast.demo.sales.agents import RenewalRequested, sales

from support import ROOT, TESTS, settled, until
from support.killing import renew_while_killing
from teams import renewal as marked

EXAMPLE = ROOT / "examples/typescript"


def marking(stack, name="support", *more):
    arguments = more or ("proposal.generated", "support.reviewed")
    return stack.serving(stack.start(TESTS / "system/edges/marking.js", name, *arguments, program=["node"]))


@pytest.mark.timeout(400)
async def test_it_passes_the_kill_test(own_stack, server):
    def spawn(name):
        if name == "sales":
            return marking(own_stack, name, "renewal.requested", "proposal.generated")
        return marking(own_stack) if name == "support" else own_stack.spawn(f"teams.renewal:{name}")

    await renew_while_killing(own_stack, server, spawn)


async def test_a_killed_replicas_step_moves_on_with_the_same_key(stack, mesh):
    await stack.serve(marked.sales)
    replicas = {process.pid: process for process in [await marking(stack) for _ in range(2)]}
    run = await mesh.publish(marked.Requested(mark="held"))
    [first] = await until(stack.notes)
    replicas.pop(first["pid"]).kill()
    [second] = await until(lambda: stack.notes()[1:], timeout=10)
    assert (second["pid"], second["key"]) == (*replicas, first["key"])
    (stack.folder / "go").touch()
    assert (await run.result(marked.Briefed)).mark == "held"
    assert (await stack.agent("support")).replicas == 1


async def test_the_example_takes_part_in_the_demos_join_and_the_gate_works_both_ways(stack, mesh):
    class Renamed(Event, name="proposal.generated", version=1):
        client: str
        amount: int
        term_years: int
        clauses: list[str]

    @agent(owner="sales", name="sales")
    async def breaking(request: RenewalRequested) -> Renamed: ...

    await stack.serve(sales, finance, legal, legal_basic, renewal)
    await stack.serving(stack.start(EXAMPLE / "dist/support.js", program=["node"]))
    run = await mesh.publish(RenewalRequested(customer="Acme", plan="team", seats=1))
    assert (await run.result_json("renewal.packaged"))["talking_points"] == ["Mention: single sign-on drops sessions"]
    assert all(row.verified for row in await run.audit(verify=True))
    with pytest.raises(ContractRefused, match=r"support \(team support\)"):
        await stack.serve(breaking)

    refused = stack.start(
        TESTS / "system/edges/marking.js", "other", "proposal.generated", "other.done", program=["node"]
    )
    await until(lambda: refused.poll() is not None)
    assert (refused.returncode, "would break the mesh" in refused.log.read_text()) == (1, True)
    contract = json.loads((EXAMPLE / "support.contract.json").read_text())
    assert (await stack.cli("check", EXAMPLE / "support.contract.json", "--against", "live")).status == 0
    contract["outputs"][0]["schema"]["properties"]["points"] = {"type": "string"}
    (stack.folder / "support.contract.json").write_text(json.dumps(contract))
    done = await stack.cli("check", "support.contract.json", "--against", "live")
    assert (done.status, "renewal" in done.out) == (1, True)


async def test_it_reads_a_later_version_and_large_events_and_can_be_redriven(stack, mesh):
    class Later(Event, name="proposal.generated", version=2, changes={2: [Rename("mark", "label")]}):
        label: str

    @agent(owner="sales", name="sales")
    async def newer(request: marked.Requested) -> Later:
        return Later(label=request.mark)

    await stack.serve(newer)
    await marking(stack)
    for event in (marked.Requested(mark="converted"), marked.Proposed(mark="é" * 300_000)):
        assert (await (await mesh.publish(event)).result(marked.Briefed)).mark == event.mark
    run = await mesh.publish(marked.Requested(mark="down"), run_id="a run, é")
    with pytest.raises(RunFailed, match="DOWN"):
        await run.result(marked.Briefed)
    (stack.folder / "go").touch()
    assert [one.run_id for one in await mesh.redrive(code="DOWN")] == [run.id]
    assert ((await settled(run)).status, len({note["key"] for note in stack.notes("down")})) == ("completed", 1)


async def test_it_can_be_a_fallback_and_be_called(stack, mesh):
    class Busy(AgentError, code="BUSY"): ...

    @agent(owner="a", errors={Busy: Fallback("spare")})
    async def first(proposal: marked.Proposed) -> marked.Briefed:
        raise Busy

    await stack.serve(first)
    await marking(stack, "spare", "proposal.generated", "support.reviewed", "called")
    assert (await (await mesh.publish(marked.Proposed(mark="a"))).result(marked.Briefed)).mark == "a"
    assert (await (await mesh.call("spare", marked.Proposed(mark="b"))).answer()).data == {"mark": "b"}
