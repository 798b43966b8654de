"""Agents and a flow that use what release 0.2.0 lacks. They take and call the events and agents of `teams.releases`."""

from handfast import AgentError, Context, Escalate, Flow, Retry, Undo, agent

from teams import note, released
from teams.releases import Done, ForTrip, Order, Paid
from teams.waiting import until


class Reserved(Order, name="release.reserved"): ...


class Booked(Order, name="release.booked"): ...


class Declined(AgentError, code="DECLINED"): ...


class Unsure(AgentError, code="UNSURE"): ...


async def release(order: Order, ctx: Context) -> None:
    note("undone", ctx, by="reserve")


async def unbook(order: Reserved, ctx: Context) -> None:
    note("unbooking", ctx)
    if order.how == "stubborn":
        raise Unsure
    await until(lambda: order.how != "slow undo" or released())
    note("undone", ctx, by="book")


@agent(owner="stock", ordered_by="how", undo=release)
async def reserve(order: Order) -> Reserved:
    return Reserved(how=order.how)


@agent(owner="travel", fair_by="how", undo=unbook, errors={Unsure: Retry(2, delay=0)})
async def book(order: Reserved, ctx: Context) -> Booked:
    note("booking", ctx)
    await until(lambda: order.how != "slow" or released())
    return Booked(how=order.how)


@agent(owner="payments", errors={Declined: Undo(), Unsure: Escalate("people", remind=0.5)})
async def pay(order: Booked) -> Paid:
    if order.how == "plain":
        return Paid(how=order.how)
    raise Declined if order.how in ("declined", "stubborn") else Unsure


trip = Flow("trip", owner="trips", input=ForTrip, output=Done, ordered_by="how")
_back = {"type": "agent", "params": {"agent": "worker", "input": {"how": "back from {{there.output.text}}"}}}
trip.chain(
    trip.agent("there", "worker", {"how": "there"}, undo=_back),
    trip.agent("last", "worker", {"how": "{{input.how}}"}, errors={"BROKEN": [{"undo": True}]}),
    trip.output("end", "{{last.output}}"),
)
