"""An agent for each rung and each built-in code, every one of which ends at a person."""

import asyncio
import os
import signal

from handfast import AgentError, Breaker, Context, Escalate, Event, Fallback, Retry, agent, join
from handfast.contracts import errors

from support.events import Answer, Ask, Left, Middle, Right
from teams import note, released


class Down(AgentError, code="DOWN"): ...


class Surprise(AgentError, code="SURPRISE"): ...


class Count(Event, name="test.count"):
    count: int


LADDER = [Retry(attempts=2, delay=1.5), Escalate("people")]
CODES = [errors.Timeout, errors.UnhandledException, errors.UndeclaredError, errors.InvalidOutput]


@agent(owner="a", timeout=0.3, errors=dict.fromkeys(CODES, LADDER))
async def faulty(ask: Ask, ctx: Context) -> Answer:
    note("attempt", ctx, attempt=ctx.attempt)
    if ask.text == "TIMEOUT":
        await asyncio.Future()
    if ask.text == "INVALID_OUTPUT":
        return None
    raise Surprise if ask.text == "UNDECLARED_ERROR" else KeyError


@agent(owner="a", errors=dict.fromkeys([errors.InvalidInput, errors.NoConverter], LADDER))
async def picky(count: Count) -> Answer: ...


@agent(owner="a")
async def absent(left: Left) -> Middle: ...


@join(owner="a", deadline=0.3, errors={errors.DeadlineExceeded: LADDER})
async def late(left: Left, middle: Middle) -> Answer: ...


@join(owner="a", deadline=600, errors={errors.InputFailed: LADDER})
async def starved(right: Right, middle: Middle) -> Answer: ...


@agent(owner="a", breaker=Breaker(1, reset=600, on=[Down]), errors={Down: Fallback("backup", within=600)})
async def primary(ask: Ask, ctx: Context) -> Answer:
    note("primary", ctx)
    raise Down


@agent(owner="b", subscribe=False)
async def backup(ask: Ask, ctx: Context) -> Answer:
    note("backup", ctx)
    while not released():
        await asyncio.sleep(0.02)
    return Answer(text="backup")


async def deadly(ask: Ask, ctx: Context) -> Answer:
    note("attempt", ctx)
    await asyncio.sleep(0.05)
    if ask.text == "poison":
        os.kill(os.getpid(), signal.SIGKILL)
    await asyncio.sleep(0.1)
    return Answer()


by_default = agent(owner="a", name="by_default")(deadly)
at_most_once = agent(owner="a", name="at_most_once", errors={errors.WorkerCrashed: Escalate("people")})(deadly)


@agent(owner="a")
async def neighbour(ask: Ask) -> Left:
    await asyncio.sleep(1.5 if ask.text == "poison" else 0)
    return Left()


@agent(owner="a")
async def patient(left: Left, ctx: Context) -> None:
    note("patient", ctx)
    while not released():
        await asyncio.sleep(0.05)
