"""Loaded beside a flow, this kills its service each time that it has called a node, or a node has ended."""

import os
import signal

from handfast import Event, agent
from handfast.bus.log import Log
from handfast.core.entries import Request

append = Log.append


async def append_and_die(self, fact, after=0):
    written = await append(self, fact, after)
    if written.ours and (fact.address.is_outcome or isinstance(fact.entry, Request)):
        os.kill(os.getpid(), signal.SIGKILL)
    return written


async def append_one_by_one(self, facts):
    for fact in facts:
        await self.append(fact)


Log.append, Log.append_all = append_and_die, append_one_by_one


class Never(Event, name="test.never"): ...


@agent(owner="a")
def bystander(never: Never) -> None:
    pass
