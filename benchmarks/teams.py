"""Workload R: sales, then finance, legal and support, then a join. The handlers do nothing, and events are 1 KB."""

import random

from handfast import AgentError, Escalate, Event, agent, join

NOTES = random.Random(0).randbytes(475).hex()
NAMES = ["sales", "finance", "legal", "support", "renewal"]


class Noted(Event):
    notes: str = NOTES


class Requested(Noted, name="renewal.requested"):
    needs_a_person: bool = False


class Proposed(Noted, name="proposal.generated"): ...


class Priced(Noted, name="finance.reviewed"): ...


class Reviewed(Noted, name="legal.reviewed"): ...


class Briefed(Noted, name="support.reviewed"): ...


class Packaged(Noted, name="renewal.packaged"): ...


class Unsure(AgentError, code="UNSURE"): ...


@agent(owner="sales", concurrency=64, errors={Unsure: Escalate("people")})
async def sales(request: Requested) -> Proposed:
    if request.needs_a_person:
        raise Unsure
    return Proposed()


@agent(owner="finance", concurrency=64)
async def finance(proposal: Proposed) -> Priced:
    return Priced()


@agent(owner="legal", concurrency=64)
async def legal(proposal: Proposed) -> Reviewed:
    return Reviewed()


@agent(owner="support", concurrency=64)
async def support(proposal: Proposed) -> Briefed:
    return Briefed()


@join(owner="renewals", concurrency=64, deadline=600)
async def renewal(proposal: Proposed, price: Priced, review: Reviewed, brief: Briefed) -> Packaged:
    return Packaged()


async def one_run(mesh):
    await (await mesh.publish(Requested())).result(Packaged, timeout=120)
