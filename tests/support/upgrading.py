"""A store with parked runs that an earlier release writes, and all that a rebuilt log must keep of it."""

from typing import NamedTuple

from stores.write import evaluate

from support.erasing import messages

KILLED_AFTER = """
import os, sys
from handfast.bus.connection import Connection
from handfast.cli.main import main

left, request = int(sys.argv.pop()), Connection.request

def request_and_die(self, subject, *arguments, **options):
    global left
    answer = request(self, subject, *arguments, **options)
    is_a_read = any(part in subject for part in (".INFO", ".GET.", ".LIST.", ".alive."))
    if not is_a_read and not (left := left - 1):
        answer.add_done_callback(lambda _: os.kill(os.getpid(), 9))
        return answer.get_loop().create_future()
    return answer

Connection.request = request_and_die
sys.argv += ["admin", "upgrade"]
main()
"""
"""This program runs `handfast admin upgrade`, and is killed once the server has made so many of its changes."""


class Everything(NamedTuple):
    config: dict
    bounds: tuple
    messages: list
    consumers: dict


async def park_runs(old):
    await evaluate(old, "parked.park(mesh, until)", "parked.check, parked.joined, parked.last")


async def everything_in(stream):
    consumers = {
        one["name"]: (
            one["config"],
            one["ack_floor"]["stream_seq"],
            one["delivered"]["stream_seq"],
            one["num_ack_pending"],
            one["num_pending"],
        )
        for one in await stream.consumers()
        if "durable_name" in one["config"]
    }
    return Everything((await stream.info())["config"], await stream.bounds(), await messages(stream), consumers)
