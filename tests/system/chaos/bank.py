"""The agents that the chaos flows call. Each time that one starts, it appends a line to the file of effects."""

import asyncio
import contextlib
import json
import os
import time
from pathlib import Path

from handfast import AgentError, Context, Event, agent

REFUSALS = {"never": 0, "once": 1, "twice": 2}


class Job(Event, name="bank.job"):
    what: str
    seconds: float = 0.03
    trouble: str = "never"
    """When `teller` is down for this job: "never", "once", "twice" or "always"."""


class Receipt(Event, name="bank.receipt"):
    text: str


class Down(AgentError, code="DOWN"): ...


def record(ctx, what, *, refused=False, inputs=None, file="effects.jsonl"):
    """One write to a file that is open for appending is whole, however many processes share the file."""
    line = {"run": ctx.run_id, "key": ctx.idempotency_key, "what": what, "at": time.time(), "pid": os.getpid()}
    with Path(os.environ["TEST_FOLDER"], file).open("ab", buffering=0) as records:
        records.write(f"{json.dumps(line | {'refused': refused, 'inputs': inputs})}\n".encode())


def is_among_the_first_tries(ctx, count):
    for number in range(count):
        with contextlib.suppress(FileExistsError):
            Path(os.environ["TEST_FOLDER"], f"tried-{ctx.idempotency_key}-{number}").touch(exist_ok=False)
            return True
    return False


@agent(owner="bank", subscribe=False, errors=[Down], concurrency=64)
async def teller(job: Job, ctx: Context) -> Receipt:
    is_down = job.trouble == "always" or is_among_the_first_tries(ctx, REFUSALS[job.trouble])
    record(ctx, job.what, refused=is_down)
    if is_down:
        raise Down
    await asyncio.sleep(job.seconds)
    return Receipt(text=f"{ctx.run_id}: {job.what}")


@agent(owner="bank", subscribe=False)
def clerk(job: Job, ctx: Context) -> Receipt:
    record(ctx, f"{job.what} by hand")
    time.sleep(job.seconds)
    return Receipt(text=f"{ctx.run_id}: {job.what} by hand")
