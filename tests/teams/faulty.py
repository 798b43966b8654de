"""The `handfast` command, with faults that a test can bring about in it.

SIGUSR1 blocks its event loop until the test releases "unblocked". If it is given a label in DIE_AFTER, it kills
itself as soon as it has stored a fact with that label. Once the test releases "stall-PID", the process with that id
stores no more checkpoints of a line.
"""

import asyncio
import os
import signal
import time

from handfast.bus.log import Log
from handfast.bus.table import Table
from handfast.cli.main import main

from teams import released
from teams.electing import note_elections

append, replace = Log.append, Table.replace


async def append_and_die(self, fact, after=0):
    written = await append(self, fact, after)
    if written.ours and fact.address.label.startswith(os.environ["DIE_AFTER"]):
        os.kill(os.getpid(), signal.SIGKILL)
    return written


async def replace_unless_stalled(self, row, value):
    if row.key.startswith("line.") and released(f"stall-{os.getpid()}"):
        await asyncio.Event().wait()
    return await replace(self, row, value)


def block(*_):
    """A signal's handler runs in the event loop's thread, so this stands for a coroutine that never yields."""
    while not released("unblocked"):
        time.sleep(0.02)


if __name__ == "__main__":
    if "DIE_AFTER" in os.environ:
        Log.append = append_and_die
    Table.replace = replace_unless_stalled
    signal.signal(signal.SIGUSR1, block)
    note_elections()
    main()
