"""A job that ticks each second, and goes on until the test lets it end."""

from handfast import Context, Schedule, Tick, agent

from support.events import Answer
from teams import note, released
from teams.waiting import until


@agent(owner="a", schedule=Schedule("* * * * * *", timezone="UTC", overlap="queue", missed="all"))
async def job(tick: Tick, ctx: Context) -> Answer:
    note("began", ctx, tick=tick.tick.timestamp())
    await until(released)
    return Answer()
