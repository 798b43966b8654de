"""A handler that makes the effects that its event lists, in sequence and at once, and that may fail or die anywhere."""

import asyncio
import json
import os
import random
import uuid

import httpx
from pydantic import BaseModel, Field

from handfast import Context, Event, Retry, agent

ALWAYS = Retry(60, delay=0.05, backoff=1)
LADDERS = dict.fromkeys(("UNHANDLED_EXCEPTION", "WORKER_CRASHED", "HTTP_UNAVAILABLE", "LLM_UNAVAILABLE"), ALWAYS)


class Action(BaseModel):
    kind: str
    """This is write, call, tool or once for an effect, or sequence, parallel or inside for a group of them."""
    payee: str = ""
    varies: str = ""
    """This is "default" for a field with a default factory, and "content" for one that the handler fills."""
    key: str | None = None
    parts: list["Action"] = []


class Program(Event, name="effects.program"):
    bank: str
    main: Action


class Finished(Event, name="effects.finished"): ...


class Charge(Event, name="effects.charge"):
    bank: str
    payee: str
    reference: str = Field(default_factory=lambda: uuid.uuid4().hex)


class Charged(Event, name="effects.charged"): ...


@agent(owner="test", subscribe=False, errors=LADDERS)
async def charge(given: Charge, ctx: Context) -> Charged:
    await ctx.http.post(f"{given.bank}/pay", json=dict(given), headers=_who(ctx))
    return Charged()


def _who(ctx):
    return {"run": ctx.run_id, "pid": str(os.getpid())}


async def _crash_point(program, ctx):
    """The bank decides whether the attempt fails here, or its process is killed."""
    await ctx.http.get(f"{program.bank}/point", headers=_who(ctx))


async def _perform(action, program, ctx):
    reference = {"reference": uuid.uuid4().hex} if action.varies == "content" else {}
    url, body = f"{program.bank}/pay", {"payee": action.payee, **reference}

    async def in_sequence():
        for part in action.parts:
            await _perform(part, program, ctx)

    async def pay(payee: str) -> str:
        await ctx.http.post(url, json={"payee": payee}, headers=_who(ctx))
        return "paid"

    async def by_hand():
        async with httpx.AsyncClient(verify=False) as client:
            key = {"Idempotency-Key": f"{ctx.idempotency_key}-{action.key}"}
            (await client.post(url, json=body, headers=_who(ctx) | key)).raise_for_status()

    await asyncio.sleep(random.random() / 100)  # Parallel branches take another order in each attempt.
    match action.kind:
        case "write":
            await ctx.http.post(url, json=body, headers=_who(ctx), key=action.key)
        case "call":
            await ctx.call(charge, Charge(bank=program.bank, **body), key=action.key)
        case "tool":
            await ctx.llm.ask(json.dumps(body), tools=[pay], **({"key": action.key} if action.key else {}))
        case "once":
            await ctx.once(action.key, by_hand)
        case "inside":
            await ctx.once(action.key, in_sequence)
        case "sequence":
            await in_sequence()
        case "parallel":
            await asyncio.gather(*(_perform(part, program, ctx) for part in action.parts))
    await _crash_point(program, ctx)


@agent(owner="test", errors=LADDERS, concurrency=64)
async def perform(program: Program, ctx: Context) -> Finished:
    await _perform(program.main, program, ctx)
    return Finished()
