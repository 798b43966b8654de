from datetime import timedelta

import pytest
from desk import (
    Completed,
    Documents,
    Filed,
    Invoice,
    Policy,
    PolicyQuery,
    Refused,
    Registered,
    Reserved,
    Unreadable,
    complete,
    read_invoice,
    register,
)

from handfast import Blob, RunFailed
from handfast.testing import SandboxFactory, context

pytestmark = pytest.mark.asyncio

FILED = Filed(policy="home-1", broker="acme", account="FR76", estimate_cents=90_000)


def documents(text: bytes) -> Documents:
    return Documents(invoice=Blob(text, name="invoice.txt"))


async def test_a_claim_on_a_policy_that_is_not_in_force_is_refused() -> None:
    ctx = context(calls={"find_policy": Policy(in_force=False)})

    assert await register(FILED, ctx) == Refused(reason="The policy home-1 is not in force.")
    assert ctx.calls["find_policy"] == [PolicyQuery(policy="home-1")]


async def test_a_total_is_read_to_the_cent() -> None:
    assert await read_invoice(documents(b"A tap\r\nTotal: 19.99\r\n")) == Invoice(cents=1999)


@pytest.mark.parametrize("text", [b"\xff\xd8", b"Total: 19.999", b"Total: 1.00\nTotal: 2.00"])
async def test_a_doubtful_total_is_not_guessed(text: bytes) -> None:
    assert await read_invoice(documents(text)) == Unreadable(name="invoice.txt")


async def test_a_claim_waits_for_an_invoice_that_can_be_read(handfast_mesh: SandboxFactory) -> None:
    async with handfast_mesh(register, read_invoice, complete) as mesh:
        await mesh.stand_in("find_policy", PolicyQuery, Policy(in_force=True), subscribe=False)
        await mesh.stand_in("reserve", Registered, Reserved())
        run = await mesh.publish(FILED, run_id="c-1")
        await run.publish(documents(b"A smudge"), key="first")
        await mesh.skip(timedelta(days=29))
        await run.publish(documents(b"Total: 840.50"), key="second")

        assert await run.result(Completed) == Completed(claim="c-1", policy="home-1", account="FR76", cents=84_050)


async def test_a_claim_with_no_invoice_lapses(handfast_mesh: SandboxFactory) -> None:
    async with handfast_mesh(register, read_invoice, complete) as mesh:
        await mesh.stand_in("find_policy", PolicyQuery, Policy(in_force=True), subscribe=False)
        await mesh.stand_in("reserve", Registered, Reserved())
        run = await mesh.publish(FILED)
        await mesh.skip(timedelta(days=31))

        with pytest.raises(RunFailed, match="DEADLINE_EXCEEDED") as failure:
            await run.result(Completed)
        assert failure.value.code == "CANCELLED"


async def test_a_broker_does_not_wait_for_the_backlog_of_another(handfast_mesh: SandboxFactory) -> None:
    async with handfast_mesh() as mesh:
        policies = await mesh.stand_in("find_policy", PolicyQuery, Policy(in_force=True), subscribe=False)
        await mesh.absent(register)
        for _ in range(200):
            await mesh.publish(FILED)
        await mesh.publish(Filed(policy="home-2", broker="quiet", account="FR14", estimate_cents=100))
        await mesh.serve(register)
        await mesh.settle()

        assert policies.calls.index(PolicyQuery(policy="home-2")) < 100
