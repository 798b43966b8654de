"""The renewal mesh with errors drawn from each run's id, and the command that serves it."""

import asyncio
import os
import random
import time

from handfast import AgentError, Context, Escalate, Fallback, Retry, agent, join
from handfast.bus.stream import Stream
from handfast.contracts.errors import WorkerCrashed

from system.chaos.bank import record
from teams.electing import note_elections
from teams.renewal import Briefed, Filed, Packaged, Priced, Proposed, Requested, Reviewed


class Down(AgentError, code="DOWN"): ...


QUICKLY = Retry(attempts=3, delay=0.05)
LONGER_THAN_A_JOIN_HOLDS_ITS_TRIGGER = 2.5


def happens(ctx, what, odds):
    return random.Random(f"{ctx.run_id} {what}").random() < odds


@agent(owner="sales", emits=[Filed])
async def sales(request: Requested, ctx: Context) -> Proposed:
    if ctx.attempt == 1 and happens(ctx, "exception", 0.05):
        raise ConnectionError
    ctx.emit(Filed(mark=request.mark))
    return Proposed(mark=request.mark)


@agent(owner="finance", errors={Down: QUICKLY})
def finance(proposal: Proposed, ctx: Context) -> Priced:
    time.sleep(0.1)
    if ctx.attempt == 1 and happens(ctx, "finance", 0.2):
        raise Down
    return Priced(mark=proposal.mark)


@agent(
    owner="legal",
    errors={Down: [QUICKLY, Fallback("legal_basic", within=2), Escalate("nobody", within=0.2), Escalate("people")]},
)
async def legal(proposal: Proposed, ctx: Context) -> Reviewed:
    is_slow = ctx.attempt == 1 and happens(ctx, "slow", 0.05)
    await asyncio.sleep(LONGER_THAN_A_JOIN_HOLDS_ITS_TRIGGER if is_slow else 0.1)
    if happens(ctx, "legal", 0.15):
        raise Down
    return Reviewed(mark=proposal.mark)


@agent(owner="legal", subscribe=False, errors=[Down])
async def legal_basic(proposal: Proposed, ctx: Context) -> Reviewed:
    if happens(ctx, "legal_basic", 0.4):
        raise Down
    return Reviewed(mark=proposal.mark)


@agent(owner="support", errors={Down: [], WorkerCrashed: QUICKLY})
async def support(proposal: Proposed, ctx: Context) -> Briefed | None:
    if happens(ctx, "support", 0.1):
        raise Down
    return None if happens(ctx, "nothing", 0.1) else Briefed(mark=proposal.mark)


@agent(owner="support")
async def partner(proposal: Proposed, ctx: Context) -> Briefed | None:
    """Races `support`, so that the join has two briefs to choose from and could choose differently a second time."""
    return Briefed(mark=f"{proposal.mark} from a partner") if happens(ctx, "partner", 0.4) else None


@join(owner="renewals", deadline=3600, errors={Down: QUICKLY})
async def renewal(proposal: Proposed, price: Priced, review: Reviewed, brief: Briefed | None, ctx: Context) -> Packaged:
    marks = [part.mark for part in (proposal, price, review, brief) if part]
    is_down = ctx.attempt == 1 and happens(ctx, "renewal", 0.1)
    record(ctx, "package", refused=is_down, inputs=marks)
    await asyncio.sleep(0.05)
    if is_down:
        raise Down
    return Packaged(marks=[mark.removesuffix(" from a partner") for mark in marks])


async def write_unguarded(self, subject, data, headers, **_):
    if ".run.-." in subject or not data:  # A check of permissions, which must store nothing.
        return None
    return (await self.connection.jetstream(subject, data, headers))["seq"]


if __name__ == "__main__":
    from handfast.cli.main import main

    if os.environ["CHAOS_GUARD"] == "0":
        Stream.write = write_unguarded
    note_elections()
    main()
