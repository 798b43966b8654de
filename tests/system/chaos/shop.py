"""The agents of the storm of lines and undos. Each records when its handler starts, and when it ends."""

import asyncio
import contextlib
import time

from handfast import AgentError, Context, Escalate, Event, Fallback, Retry, Undo, agent
from handfast.contracts.errors import CallFailed

from system.chaos.bank import is_among_the_first_tries, record


class Busy(AgentError, code="BUSY"): ...


class Unsure(AgentError, code="UNSURE"): ...


class Broken(AgentError, code="BROKEN"): ...


class Declined(AgentError, code="DECLINED"): ...


TROUBLES = {
    "none": (0, Busy),
    "busy": (1, Busy),
    "stubborn": (3, Busy),
    "unsure": (1, Unsure),
    "broken": (1, Broken),
    "declined": (None, Declined),
}
"""Each trouble says how many of a handler's first tries are refused, and with which error. None means all of them."""
LADDERS = {Busy: [Retry(attempts=3, delay=0.05), Escalate("shop")], Unsure: Escalate("shop"), Broken: []}


@contextlib.contextmanager
def doing(ctx, what, trouble):
    count, error = TROUBLES[trouble]
    is_refused = count is None or is_among_the_first_tries(ctx, count)
    record(ctx, what, refused=is_refused)
    try:
        if is_refused:
            raise error
        yield
    finally:
        record(ctx, what, refused=is_refused, file="ends.jsonl")


class Entry(Event, name="shop.entry"):
    account: str
    trouble: str
    seconds: float


class Deposit(Entry, name="shop.deposit"): ...


class Parcel(Entry, name="shop.parcel"): ...


class Done(Event, name="shop.done"):
    what: str


@agent(owner="ledger", ordered_by="account", errors=LADDERS)
async def post(entry: Entry, ctx: Context) -> Done:
    with doing(ctx, "post", entry.trouble):
        await asyncio.sleep(entry.seconds)
    return Done(what="post")


@agent(owner="ledger")
async def cashier(deposit: Deposit, ctx: Context) -> None:
    """Takes a failure for an answer, so that nobody ever redrives or cancels that call."""
    with contextlib.suppress(CallFailed):
        await ctx.call(post, Entry(**deposit.model_dump()))


@agent(owner="ledger", subscribe=False, errors={Busy: Fallback("post", within=3600)})
async def deputy(entry: Entry) -> Done:
    raise Busy


@agent(owner="ledger", fair_by="account", concurrency=2, errors=LADDERS)
async def sort(parcel: Parcel, ctx: Context) -> Done:
    with doing(ctx, "sort", parcel.trouble):
        await asyncio.sleep(parcel.seconds)
    return Done(what="sort")


class Order(Event, name="shop.order"):
    account: str
    troubles: dict[str, str]
    """The trouble of each step and of each undo, by what it does."""
    seconds: float


class Reserved(Order, name="shop.reserved"):
    what: str


class Booked(Reserved, name="shop.booked"): ...


def passed_on(order, model, what):
    return model(**order.model_dump() | {"what": what})


async def take_back(order, result, ctx):
    with doing(ctx, what := f"undo {result.what}", order.troubles[what]):
        await asyncio.sleep(order.seconds)


async def release(order: Order, result: Reserved, ctx: Context) -> None:
    await take_back(order, result, ctx)


def unbook(order: Reserved, result: Booked, ctx: Context) -> None:
    with doing(ctx, what := f"undo {result.what}", order.troubles[what]):
        time.sleep(order.seconds)


async def unpack(order: Reserved, result: Done, ctx: Context) -> None:
    await take_back(order, result, ctx)


@agent(owner="ledger", ordered_by="account", undo=release, errors=LADDERS)
async def reserve(order: Order, ctx: Context) -> Reserved:
    with doing(ctx, "reserve", order.troubles["reserve"]):
        await asyncio.sleep(order.seconds)
    return passed_on(order, Reserved, "reserve")


@agent(owner="depot", undo=unbook, errors=LADDERS)
def book(order: Reserved, ctx: Context) -> Booked:
    with doing(ctx, "book", order.troubles["book"]):
        time.sleep(order.seconds)
    return passed_on(order, Booked, "book")


@agent(owner="trips", undo=unpack, errors=LADDERS)
async def pack(order: Reserved, ctx: Context) -> Done:
    """Runs beside `book` and `pay`, and is slow, so it is often under way when `pay` cancels the run."""
    with doing(ctx, "pack", order.troubles["pack"]):
        await asyncio.sleep(order.seconds * 3)
    return Done(what="pack")


@agent(owner="depot", errors=LADDERS | {Declined: [Retry(attempts=2, delay=0.05), Undo()]})
async def pay(order: Booked, ctx: Context) -> Done:
    with doing(ctx, "pay", order.troubles["pay"]):
        await asyncio.sleep(order.seconds)
    return Done(what="pay")


class Task(Event, name="shop.task"):
    what: str
    trouble: str = "none"
    seconds: float = 0.03


@agent(owner="depot", subscribe=False, errors=[Busy, Broken, Declined], concurrency=64)
async def work(task: Task, ctx: Context) -> Done:
    """Does the work of the flows' nodes, and of their undos."""
    with doing(ctx, task.what, task.trouble):
        await asyncio.sleep(task.seconds)
    return Done(what=task.what)
