"""Serves one run's worth of every kind of step, and dies once at each boundary that it comes to.

Run as a program. It forks its service afresh after each death, as a supervisor would.
"""

import asyncio
import os
import signal
from pathlib import Path

from handfast import AgentError, Context, Escalate, Escalated, Fallback, Retry, Service, agent, join
from handfast.bus.connection import Connection
from handfast.bus.pull import Puller
from handfast.bus.stream import Stream
from handfast.contracts.errors import WorkerCrashed
from handfast.engine import worker

from support.events import Answer, Ask, Left, Middle, Right
from teams import note


class Down(AgentError, code="DOWN"): ...


PATIENT = {WorkerCrashed: Retry(attempts=99, delay=0)}


@agent(owner="a", emits=[Middle], errors=PATIENT)
async def emitter(ask: Ask, ctx: Context) -> Left:
    await ctx.once("effect", lambda: note("effect", ctx))
    ctx.emit(Middle(text="emitted"))
    return Left(text="left")


@agent(owner="a", errors=PATIENT | {Down: [Retry(2, delay=0.1), Fallback("backup", within=600)]})
async def climber(middle: Middle) -> Right:
    raise Down


@agent(owner="b", subscribe=False, errors=PATIENT | {Down: [Escalate("nobody", within=0.1), Escalate("people")]})
async def backup(middle: Middle) -> Right:
    raise Down


@agent(owner="c", errors=PATIENT)
async def notifier(escalation: Escalated) -> None: ...


@join(owner="d", deadline=600, errors=PATIENT)
async def gather(ask: Ask, left: Left, middle: Middle, rights: list[Right]) -> Answer:
    return Answer(text=f"{left.text} {middle.text} {rights[0].text}")


@join(owner="d", deadline=600, errors=PATIENT)
async def pair(ask: Ask, left: Left, middle: Middle) -> None:
    """Its inputs are complete once they have come, so it can run with no `Closed`."""


def boundary(*names):
    marker = Path(os.environ["TEST_FOLDER"], "crashed", " ".join(names))
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def place(subject):
    """Who writes what, without the ids and positions that differ from one try to the next."""
    *_, kind, author, _, label = subject.split(".")
    return author, kind, label.partition("-")[0]


def inject():
    write, handle, invoke, acknowledge = Stream.write, Puller._handle, worker.invoke, Connection.acknowledge
    answers, in_hand, reaching = {}, set(), []

    # A crash at one boundary while a write is on its way would hide the boundary after that write.
    one_at_a_time = asyncio.Lock()

    async def reach(*names):
        async with one_at_a_time:
            boundary(*names)

    async def writing(self, subject, *given, **options):
        if ".run." not in subject or ".run.-." in subject:
            return await write(self, subject, *given, **options)
        async with one_at_a_time:
            boundary("before storing", *place(subject))
            seq = await write(self, subject, *given, **options)
            boundary("after storing", *place(subject))
        return seq

    async def handling(self, delivery, hold):
        await reach("received", self._consumer.name, delivery.fact.address.verb)
        in_hand.add(hold.reply)
        await handle(self, delivery, hold)
        if data := answers.pop(hold.reply, None):
            answer = "acknowledg" if data == b"+ACK" else "timer arm"
            async with one_at_a_time:
                boundary(f"{answer}ing", self._consumer.name)
                acknowledge(self._connection, hold.reply, data)
                await self._connection.client.flush()
                boundary(f"{answer}ed", self._consumer.name)

    async def invoking(agent, *given):
        ending = await invoke(agent, *given)
        await reach("handler done", agent.name)
        return ending

    async def writing_in_order(self, messages):
        for *message, guard in messages:
            await writing(self, *message, guard=guard, after=0)

    def acknowledging(connection, subject, data):
        if subject in in_hand:
            answers[subject] = data
        else:
            acknowledge(connection, subject, data)
            connection.client._send_queued()
            reaching.append(asyncio.create_task(reach("acknowledged by a shortcut")))

    Stream.write, Stream.write_in_order, Puller._handle, worker.invoke = writing, writing_in_order, handling, invoking
    Connection.acknowledge = acknowledging


async def serve():
    async with Service(emitter, climber, backup, notifier, gather, pair) as service:
        await service.forever()


if __name__ == "__main__":
    from handfast.bus.server.child import _die_with_us

    inject()
    while True:
        if os.fork() == 0:
            _die_with_us()()
            asyncio.run(serve())
        assert os.wait()[1] == signal.SIGKILL
