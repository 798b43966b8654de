"""Finds out which process keeps an agent's line, so that a test can aim a fault at it."""

import os
from pathlib import Path

from handfast.bus.presence import Presence
from handfast.engine.journal import checkpoint_of

from teams.waiting import until


def note_elections():
    """A line's checkpoint names its dispatcher only by the token under which that answers pings."""
    answer_pings = Presence.answer_pings

    def note_and_answer(self, token, *arguments):
        Path(os.environ["TEST_FOLDER"], f"{token}.{os.getpid()}").touch()
        return answer_pings(self, token, *arguments)

    Presence.answer_pings = note_and_answer


async def dispatcher_of(stack, agent, processes):
    """Wait until one of these processes keeps an agent's line, and return it. Each has called `note_elections`."""

    async def elected():
        token = (await checkpoint_of(stack.mesh.bus.table, agent)).dispatcher
        return next((process for process in processes if (stack.folder / f"{token}.{process.pid}").exists()), None)

    return await until(elected, timeout=120)
