"""Agents that call a model."""

import asyncio

from handfast import Context, Escalate, agent
from handfast.llm import Tool

from support.events import Answer, Ask, Left
from teams import note


def act(step: int, ctx: Context) -> str:
    note("act", ctx, step=step)
    return "done"


@agent(owner="a")
async def looping(ask: Ask, ctx: Context) -> Answer:
    return Answer(text=await ctx.llm.ask("Go", tools=[act, Tool(act, name="risky", approval=Escalate("people"))]))


async def spend(left: Left, ctx: Context) -> None:
    async def for_ever(lane):
        while True:
            await ctx.llm.ask(f"{ctx.idempotency_key} {lane}", max_tokens=200)

    for failure in await asyncio.gather(*map(for_ever, range(3)), return_exceptions=True):
        raise failure


first, second, third = (agent(owner="a", name=name)(spend) for name in ("first", "second", "third"))


@agent(owner="a")
async def chatting(ask: Ask, ctx: Context) -> Answer:
    return Answer(text=await ctx.llm.ask(ask.text, thread="chat"))
