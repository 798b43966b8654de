"""This script runs workload R on handfast, with a service for each team and one for the join.

Every setting is at its default except for concurrency.
"""

import asyncio

import harness
from workload import NOTES, Request

from handfast import Event, Mesh, agent, join


class Requested(Event, name="renewal.requested"):
    run_id: str
    notes: str


class Proposed(Event, name="proposal.generated"):
    run_id: str
    amount: int
    notes: str


class Priced(Event, name="finance.reviewed"):
    ok: bool
    notes: str


class Reviewed(Event, name="legal.reviewed"):
    risk: str
    notes: str


class Briefed(Event, name="support.reviewed"):
    ok: bool
    notes: str


class Packaged(Event, name="renewal.packaged"):
    run_id: str
    risk: str
    notes: str


@agent(owner="sales", concurrency=64)
async def sales(request: Requested) -> Proposed:
    return Proposed(run_id=request.run_id, amount=1000, notes=NOTES)


@agent(owner="finance", concurrency=64)
async def finance(proposal: Proposed) -> Priced:
    return Priced(ok=True, notes=NOTES)


@agent(owner="legal", concurrency=64)
async def legal(proposal: Proposed) -> Reviewed:
    return Reviewed(risk="high", notes=NOTES)


@agent(owner="support", concurrency=64)
async def support(proposal: Proposed) -> Briefed:
    return Briefed(ok=True, notes=NOTES)


@join(owner="renewals", concurrency=64, deadline=600)
async def renewal(proposal: Proposed, price: Priced, review: Reviewed, brief: Briefed) -> Packaged:
    return Packaged(run_id=proposal.run_id, risk=review.risk, notes=NOTES)


async def drive(rig, arguments, url):
    async with Mesh(url) as mesh:

        async def run_one(request: Request) -> Packaged:
            run = await mesh.publish(Requested(run_id=request.run_id, notes=request.notes), run_id=request.run_id)
            return await run.result(Packaged, timeout=60)

        await harness.measure(rig, arguments, run_one)


def main():
    arguments = harness.argument_parser().parse_args()
    with harness.Rig() as rig:
        url = rig.start_nats()
        services = {name: [name] for name in ("sales", "finance", "legal", "support", "renewal")}
        rig.start_handfast_services(__file__, services, url)
        asyncio.run(drive(rig, arguments, url))


if __name__ == "__main__":
    main()
