"""An ordered agent and a saga, which tests serve in processes that they kill, freeze and block."""

import asyncio

from handfast import AgentError, Context, Event, Flow, Retry, Undo, agent

from teams import note, released
from teams.waiting import until


class Entry(Event, name="line.entry"):
    account: str
    number: int
    is_broken: bool = False
    """The entry fails until the test releases "mended"."""


class Broken(AgentError, code="BROKEN"): ...


class Busy(AgentError, code="BUSY"): ...


@agent(owner="ledger", ordered_by="account", errors={Broken: [], Busy: Retry(delay=0.02)})
async def post(entry: Entry, ctx: Context) -> None:
    if entry.is_broken and not released("mended"):
        raise Broken
    if entry.number % 5 == 4 and ctx.attempt == 1:
        raise Busy
    await asyncio.sleep(0.02)
    note("posted", ctx, account=entry.account, number=entry.number)


class Order(Event, name="line.order"):
    hangs: bool = False
    """The undo of `book` does not end until the test releases "go"."""


class Reserved(Order, name="line.reserved"): ...


class Booked(Event, name="line.booked"): ...


class Declined(AgentError, code="DECLINED"): ...


async def release(order: Order, ctx: Context) -> None:
    note("release", ctx)


async def unbook(reserved: Reserved, ctx: Context) -> None:
    note("unbooking", ctx)
    await until(lambda: released() or not reserved.hangs)
    note("unbook", ctx)


@agent(owner="stock", undo=release)
async def reserve(order: Order, ctx: Context) -> Reserved:
    note("reserve", ctx)
    return Reserved(hangs=order.hangs)


@agent(owner="travel", undo=unbook)
async def book(reserved: Reserved, ctx: Context) -> Booked:
    note("book", ctx)
    return Booked()


@agent(owner="payments", errors={Declined: Undo()})
async def pay(booked: Booked, ctx: Context) -> None:
    note("declined", ctx)
    raise Declined


@agent(owner="payments", subscribe=False, errors=[Declined])
async def card(booked: Booked, ctx: Context) -> None:
    note("declined", ctx)
    raise Declined


class Paid(Event, name="line.paid"): ...


def _checkout(name, of_the_node, of_the_flow):
    flow = Flow(name, owner="payments", input=Booked, output=Paid, errors=of_the_flow)
    flow.chain(flow.agent("charge", "card", {}, errors=of_the_node), flow.output("end", {}))
    return flow


_UNDO = {"DECLINED": [{"undo": True}]}
pay_by_node, pay_by_flow = _checkout("pay_by_node", _UNDO, {}), _checkout("pay_by_flow", {}, _UNDO)
"""Each of these flows takes the place of `pay`."""
