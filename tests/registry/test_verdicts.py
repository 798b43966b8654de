"""A version keeps the meaning that it was given, and a live check says what `serve` will do."""

import datetime
from decimal import Decimal

import pytest

from handfast import Add, AgentError, Compute, Escalate, Flow, Rename, RunFailed, Scale
from handfast.contracts.exceptions import ContractRefused
from handfast.coordinator.live_gate import LiveGate

from support.models import End, Start, event, joiner, reader, writer

IN_CENTS = {2: [Compute("amount", "amount * 100", back={"amount": "amount / 100"})]}
Euros, Cents = event("claim", amount=int), event("claim", 2, IN_CENTS, amount=int)
Noted = event("claim", 2, {2: [Add("note", default="")]}, amount=int, note=str)
Undeclared = event("claim", 2, amount=int)


async def verdict(stack, mesh, *agents):
    """Return the ids of the findings that stop a deploy, once `serve` has agreed with the live check."""
    report = await LiveGate(mesh.bus, mesh.registry, agents).check()
    if report.ok:
        await stack.register(*agents)
    else:
        with pytest.raises(ContractRefused) as refusal:
            await stack.register(*agents)
        assert str(report) in str(refusal.value)
    return [finding.id for finding in report.findings if finding.blocks]


Mills = event("claim", 2, {2: [Scale("amount", 1000)]}, amount=int)
Misspelt = event("claim", 2, {2: [Scale("amuont", 100)]}, amount=int)
TooLate = event("claim", 2, {2: [Rename("amount", "cents"), Scale("amount", 100)]}, cents=int)


def bank(model):
    return reader(model, "bank", subscribe=False)


def calling(model):
    return reader(Start, "caller", calls={"bank": (model, None)})


def paying():
    flow = Flow("pay", owner="payouts", input=Start, output="claim@2")
    flow.output("out", {"amount": 5000})
    return flow


@pytest.mark.parametrize(
    ("deployed", "then", "expected"),
    [
        ([writer(Euros), reader(Cents)], writer(Noted), ["version:claim:2:legal"]),
        ([writer(Euros), reader(Cents)], writer(Undeclared), ["version:claim:2:legal"]),
        ([writer(Euros), reader(Cents)], writer(event("claim", 3, {3: []}, amount=int)), ["version:claim:2:legal"]),
        ([writer(Euros), reader(Cents)], writer(Cents), []),
        ([writer(Euros), reader(Cents), reader(Euros)], writer(Noted), []),
        ([writer(Cents), reader(Euros)], writer(Noted), ["version:claim:2:legal"]),
        ([writer(Cents), writer(Euros)], writer(Noted), ["version:claim:2:legal"]),
        ([writer(Cents), reader(Euros)], writer(Undeclared), []),
        ([writer(Undeclared), reader(Euros)], writer(Cents), ["version:claim:2:legal"]),
        ([writer(Noted)], reader(Cents), ["version:claim:2:archive"]),
        ([writer(Noted)], reader(event("claim", 2, {2: []}, amount=int)), []),
        ([writer(Undeclared), reader(Euros, "other")], reader(Cents), ["version:claim:2:archive"]),
        ([writer(Undeclared)], reader(Cents), ["version:claim:2:archive"]),
        ([writer(Euros), reader(Undeclared)], writer(Cents), ["version:claim:2:legal"]),
        ([writer(Cents), writer(Euros)], writer(Undeclared), ["version:claim:2:legal"]),
        ([writer(Cents), writer(Euros)], writer(event("claim", 3, {3: []}, amount=int)), ["version:claim:2:legal"]),
        ([writer(Cents)], writer(event("claim", 3, {3: []}, amount=int)), []),
        ([writer(Cents)], writer(Undeclared, "sales"), []),
        ([writer(Euros), reader(Cents), reader(Euros)], writer(Undeclared), ["version:claim:2:legal"]),
        ([bank(Cents), calling(Undeclared)], bank(Mills), ["version:claim:2:bank"]),
        ([bank(Euros), calling(Undeclared)], bank(Cents), ["version:claim:2:bank"]),
        ([bank(Euros)], bank(Misspelt), ["changes:claim:amuont"]),
        ([writer(Euros)], reader(TooLate), ["changes:claim:amount"]),
        (
            [writer(Euros)],
            writer(event("claim", 3, {2: [], 3: [Scale("amuont", 9)]}, amount=int)),
            ["changes:claim:amuont"],
        ),
        ([writer(Euros)], reader(event("claim", 2, {2: [Scale("amount", 100)]}, note=(str, ""))), []),
        ([writer(Cents, subscribe=False)], writer(Noted, subscribe=False), ["version:claim:2:legal"]),
        ([reader(Cents), paying()], reader(event("claim", 2, {2: []}, amount=int)), ["version:claim:2:archive"]),
    ],
)
async def test_nobody_gives_a_version_a_second_meaning(stack, mesh, deployed, then, expected):
    for one in deployed:
        await stack.register(one)
    assert await verdict(stack, mesh, then) == expected


async def test_json_that_was_published_in_a_readers_version_holds_it_to_its_meaning(stack, mesh):
    await stack.register(reader(Cents), reader(Euros, "other"))
    await mesh.publish_json("claim", b'{"amount": 5000}', version=2)
    await mesh.retire("archive", abandon=True)
    assert await verdict(stack, mesh, writer(Noted)) == ["version:claim:2:legal"]


async def test_a_client_cannot_read_a_written_version_in_a_unit_of_its_own(stack, mesh):
    with pytest.raises(RunFailed, match="version 2 is registered with the changes"):
        await (await mesh.publish(Undeclared(amount=50))).result(Cents)


async def test_a_pulled_model_has_the_changes_that_give_its_values_their_meaning(stack, mesh):
    await stack.register(reader(event("claim", 2, {2: [Scale("amount", Decimal("0.5"))]}, amount=Decimal)))
    with pytest.raises(ContractRefused, match="This model declares none"):
        await mesh.publish(Undeclared(amount=50))
    pulled = {}
    exec((await stack.cli("pull", "claim")).out, pulled)
    assert list(map(repr, pulled["Model"].__changes__[2])) == ['Scale("amount", Decimal("0.5"))']


async def test_a_publisher_cannot_redefine_a_version_and_an_owner_can_with_a_reason(stack, mesh):
    await mesh.publish(Cents(amount=5000))
    with pytest.raises(ContractRefused, match="version 2 is taken"):
        await mesh.publish(Noted(amount=50, note=""))
    async with stack.service(writer(Noted), accept={"version:claim:2:legal": "nothing relies on it"}):
        pass
    assert await verdict(stack, mesh, writer(Noted, timeout=5)) == []


async def test_after_a_rollback_the_advice_is_the_next_free_version_and_it_works(stack, mesh):
    first = event("claim", z=str)
    tried, again = (event("claim", 2, {2: [Rename("z", name)]}, **{name: str}) for name in ("zip", "postcode"))
    for one in (reader(first), writer(first), writer(tried), writer(first)):
        await stack.register(one)
    report = await LiveGate(mesh.bus, mesh.registry, [writer(again)]).check()
    line = 'version=3, changes={2: [Rename("z", "zip")], 3: [Rename("zip", "postcode")]}'
    assert "version 2 is taken" in report.findings[0].message
    assert all(finding.fix.startswith("use version 3") and finding.fix.endswith(line) for finding in report.findings)
    hops = {2: [Rename("z", "zip")], 3: [Rename("zip", "postcode")]}
    assert await verdict(stack, mesh, writer(event("claim", 3, hops, postcode=str))) == []


class Down(AgentError, code="DOWN"): ...


Ended = event("claim", 2, {2: []}, {1: datetime.date(2020, 1, 1)}, amount=int)


@pytest.mark.parametrize(
    ("deployed", "then", "expected"),
    [
        ([writer(Euros), reader(Euros)], writer(End), ["no-producer:claim"]),
        ([writer(End), writer(Euros), reader(Euros)], writer(End), []),
        ([writer(Euros, errors=[Down])], writer(Euros), []),
        ([writer(Euros), joiner(Euros)], writer(Euros, errors={Down: Escalate("a")}), ["deadline:claim:renewal"]),
        ([joiner(Euros)], writer(Euros, errors={Down: Escalate("a")}), []),
        ([writer(Ended), reader(Euros)], reader(Euros), []),
        ([writer(Ended), reader(Euros)], reader(Euros, timeout=5), ["sunset:claim:archive"]),
        ([writer(Euros), writer(Euros, "sales")], writer(Undeclared, "sales"), ["owner:claim:sales"]),
        ([writer(Euros), joiner(Euros)], writer(Euros, "sales"), ["two-producers:claim:renewal"]),
        ([writer(Euros)], writer(Euros, owner="fraud"), ["name:legal"]),
    ],
)
async def test_a_live_check_and_a_start_agree(stack, mesh, deployed, then, expected):
    for one in deployed:
        await stack.register(one)
    assert await verdict(stack, mesh, then) == expected
