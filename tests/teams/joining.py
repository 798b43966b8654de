"""A join whose inputs come at once, and whose handler goes on until the test lets it end."""

from handfast import Context, agent, join

from support.events import Answer, Ask, Left, Right
from teams import note, released
from teams.waiting import until


@agent(owner="a")
async def left(ask: Ask) -> Left:
    return Left(text="left")


def bidder(name):
    @agent(owner="b", name=name)
    async def bid(ask: Ask) -> Right:
        return Right(text=name)

    return bid


@join(owner="c", deadline=600)
async def pay(ask: Ask, one: Left, other: Right, ctx: Context) -> Answer:
    note("began", ctx, other=other.text)
    await until(released)
    return Answer(text=other.text)
