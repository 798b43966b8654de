"""An agent with a tool and a typed answer, which release 0.2.0 can serve too."""

import json
import os
import signal

from handfast import Context, Event, agent

from teams import note


class Start(Event, name="talk.start"): ...


class End(Event, name="talk.end"):
    text: str


def act(step: int, ctx: Context) -> str:
    note("act", ctx, step=step)
    return "done"


class DyingAtTheSecond(list):
    """Kills the process once the results of two tool calls are stored."""

    def append(self, call):
        super().append(call)
        if len(self) == 2:
            os.kill(os.getpid(), signal.SIGKILL)


@agent(owner="a")
async def talker(start: Start, ctx: Context) -> End:
    if os.environ.get("TEST_DIES"):
        ctx.llm.tool_calls = DyingAtTheSecond()
    return await ctx.llm.ask("Go", output=End, tools=[act], options=json.loads(os.environ["TEST_OPTIONS"]))
