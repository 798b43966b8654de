"""The renewal mesh, with every answer marked by its run."""

import asyncio
import random
import time

from handfast import Context, Event, agent, join


class Requested(Event, name="renewal.requested", version=1):
    mark: str


class Proposed(Event, name="proposal.generated", version=1):
    mark: str


class Priced(Event, name="finance.reviewed", version=1):
    mark: str


class Reviewed(Event, name="legal.reviewed", version=1):
    mark: str


class Briefed(Event, name="support.reviewed", version=1):
    mark: str


class Filed(Event, name="legal.filed", version=1):
    mark: str


class Packaged(Event, name="renewal.packaged", version=1):
    marks: list[str]


@agent(owner="sales")
async def sales(request: Requested) -> Proposed:
    await asyncio.sleep(random.random() / 20)
    return Proposed(mark=request.mark)


@agent(owner="finance")
def finance(proposal: Proposed) -> Priced:
    time.sleep(random.random() / 20)
    return Priced(mark=proposal.mark)


@agent(owner="legal", emits=[Filed])
async def legal(proposal: Proposed, ctx: Context) -> Reviewed:
    ctx.emit(Filed(mark=ctx.run_id))
    await asyncio.sleep(random.random() / 20)
    return Reviewed(mark=proposal.mark)


@agent(owner="support")
async def support(proposal: Proposed) -> Briefed:
    return Briefed(mark=proposal.mark)


@join(owner="renewals", deadline=3600)
async def renewal(proposal: Proposed, price: Priced, review: Reviewed, filed: Filed, brief: Briefed | None) -> Packaged:
    await asyncio.sleep(random.random() / 20)
    return Packaged(marks=[part.mark for part in (proposal, price, review, filed, brief)])
