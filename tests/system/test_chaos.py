"""The short form of `make chaos`, and proof that its checker can fail."""

import signal

import pytest

from support import until
from system.chaos import Chaos, checker


@pytest.mark.timeout(400)
async def test_a_short_storm_loses_and_repeats_nothing(own_stack, server):
    chaos = Chaos(own_stack, server, seed=3)
    assert await chaos.run(280) == []
    assert all(chaos.faults.values())
    messages, run = await checker.read_log(server.url), chaos.accepted[0]
    labels = {subject.rpartition(".")[2].partition("-")[0] for subject, _ in messages}
    assert labels >= {"_retry", "_fallback", "_reply", "_escalation", "_due", "_decision", "_failed", "_none"}

    def without(part):
        return checker.complaints([m for m in messages if f".{run}.{part}" not in m[0]], chaos.accepted)[0]

    assert without("").startswith("lost run")
    assert without("out.renewal").startswith("stuck step")


async def test_the_checker_finds_second_outcomes_once_the_write_guard_is_removed(own_stack, server):
    chaos = Chaos(own_stack, server, seed=4, guard=False)
    for name in ("sales", "finance", "finance"):
        chaos.services.append(chaos.start(name))
        await chaos.serving()
    frozen = chaos.services[1]

    async def caught():
        await chaos.publish(10)
        frozen.send_signal(signal.SIGSTOP)
        await until(all_priced)
        frozen.send_signal(signal.SIGCONT)
        return any(complaint.startswith("second outcome: finance") for complaint in await chaos.check())

    async def all_priced():
        priced = await own_stack.facts(agent="finance", label="finance.reviewed")
        return len({fact.address.run for fact in priced}) == len(chaos.accepted)

    assert await until(caught, timeout=120)
