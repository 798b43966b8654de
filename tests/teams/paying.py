"""An agent that makes each kind of effect and then hangs until it is released. Release 0.2.0 can serve it too."""

import uuid

from pydantic import Field

from handfast import Context, Event, agent

from teams import note, released
from teams.waiting import until


class Order(Event, name="paying.order"):
    bank: str


class Charge(Event, name="paying.charge"):
    bank: str
    reference: str = Field(default_factory=lambda: uuid.uuid4().hex)


class Paid(Event, name="paying.paid"):
    document: bytes = b"abcd"


@agent(owner="bank", subscribe=False)
async def charge(given: Charge, ctx: Context) -> Paid:
    await ctx.http.post(given.bank, json="call")
    return Paid()


class Split(Event, name="paying.split"):
    bank: str


@agent(owner="shop")
async def split(order: Split, ctx: Context) -> Paid:
    """It hangs inside a stored result, after a call that is itself inside another."""

    async def call(path: str) -> None:
        await ctx.call(charge, Charge(bank=f"{order.bank}/{path}"))

    async def call_and_hang() -> None:
        await call("open")
        note("paid", ctx)
        await until(released)

    await ctx.once("finished", lambda: call("finished"))
    await ctx.once("open", call_and_hang)
    await call("last")
    return Paid()


@agent(owner="shop")
async def checkout(order: Order, ctx: Context) -> Paid:
    async def pay(own: Context) -> str:
        await own.http.post(order.bank, json="tool")
        return "paid"

    async def inside() -> bytes:
        await ctx.http.post(order.bank, json="once")
        return b"\xff"

    await ctx.http.post(order.bank, json="first")
    stored = await ctx.once("inside", inside)
    await ctx.http.post(order.bank, json="second")
    paid = await ctx.call(charge, Charge(bank=order.bank))
    await ctx.llm.ask("Pay.", tools=[pay])
    note("paid", ctx)
    await until(released)
    await ctx.http.post(order.bank, json="last")
    return Paid(document=paid.document + stored)
