"""The short form of `make chaos`, and proof that its checker can fail."""

import json
import signal

import pytest

from support import until
from system.chaos import Chaos, checker
from system.chaos.checker import Effect, Fault, FlowRun, Message


@pytest.mark.timeout(400)
async def test_a_short_storm_loses_and_repeats_nothing(own_stack, server):
    chaos = Chaos(own_stack, server, seed=3)
    assert await chaos.run(112, runs_between_faults=16) == []
    assert {fault.kind for fault in chaos.faults} == {"kill", "freeze", "drain", "restart"}
    assert chaos.hits.keys() >= {(fault, name) for fault in ("kill", "freeze") for name in ("flows", "bank")}
    messages, run = await checker.read_log(server.url), chaos.accepted[0]
    labels = {message.subject.rpartition(".")[2].partition("-")[0] for message in messages}
    assert labels >= {"_retry", "_fallback", "_reply", "_escalation", "_due", "_decision", "_failed", "_none"}
    assert labels >= {"payout~made", "revision~made", "loan~made", "_sleep", "_event", "_cancelled"}

    def without(part):
        return checker.complaints([m for m in messages if f".{run}.{part}" not in m.subject], chaos.accepted)[0]

    assert without("").startswith("lost run")
    retried = next(
        m.subject.split(".") for m in messages if m.subject.endswith("._retry-0") and ".finance." in m.subject
    )
    without_its_end = [m for m in messages if f".{retried[2]}.out.finance." not in m.subject]
    assert any(one.startswith("stuck step") for one in checker.complaints(without_its_end, chaos.accepted))


async def test_the_checker_finds_second_outcomes_once_the_write_guard_is_removed(own_stack, server):
    chaos = Chaos(own_stack, server, seed=4, guard=False)
    for name in ("sales", "finance", "finance"):
        chaos.services.append(chaos.start(name))
        await chaos.serving()
    frozen = chaos.services[1]

    async def caught():
        for _ in range(10):
            await chaos.publish_renewal()
        frozen.send_signal(signal.SIGSTOP)
        await until(all_priced)
        frozen.send_signal(signal.SIGCONT)
        return any(complaint.startswith("second outcome: finance") for complaint in await chaos.check())

    async def all_priced():
        priced = await own_stack.facts(agent="finance", label="finance.reviewed")
        return len({fact.address.run for fact in priced}) == len(chaos.accepted)

    assert await until(caught, timeout=120)


OPEN, PAY, AUDIT, NOTIFY, CLOSE = EFFECTS = [
    Effect("r", f"key of {what}", what, at=10, pid=1)
    for what in ("open", "pay a 5", "audit", "notify", "close 1 by hand")
]
PAID = {"paid": ["r: pay a 5"], "confirmed": [], "others": ["r: audit", "r: notify", "r: close 1 by hand"]}
PAID_AGAIN = [*EFFECTS, PAY._replace(at=12, pid=2)]
PAID_LATE = [OPEN, PAY._replace(at=13)]
CANCELLED = {"output": None, "cancelled_at": 10}


def complaints_about_a_payout(effects=EFFECTS, output=PAID, faults=(), cancelled_at=None, may_be_cancelled=True):
    messages = [Message("handfast.run.r.out.payout.1.payout~made", json.dumps(output).encode(), 11)] if output else []
    if cancelled_at:
        messages.append(Message("handfast.run.r.stop._root.2._cancelled", b"{}", cancelled_at))
    runs = {"r": FlowRun("payout", {"amounts": {"a": 5}, "seconds": 0, "trouble": "never"}, may_be_cancelled)}
    return [complaint.partition(":")[0] for complaint in checker.flow_complaints(messages, runs, effects, faults)]


@pytest.mark.parametrize(
    ("doctored", "complaint"),
    [
        ({"effects": [*EFFECTS, PAY._replace(key="new")], "faults": [Fault("kill", 1, 10, 10)]}, "second key"),
        ({"effects": [*EFFECTS, PAY._replace(key="new", refused=True)]}, "second key"),
        ({"effects": [OPEN, PAY._replace(key=OPEN.key), AUDIT, NOTIFY, CLOSE]}, "shared key"),
        ({"effects": [*EFFECTS, PAY._replace(run="another")]}, "shared key"),
        ({"effects": [OPEN, AUDIT, NOTIFY, CLOSE]}, "missing effect"),
        ({"effects": [OPEN, PAY._replace(refused=True), AUDIT, NOTIFY, CLOSE]}, "missing effect"),
        ({"effects": [OPEN], "cancelled_at": 12}, "missing effect"),
        ({"effects": [*EFFECTS, PAY._replace(key="new", what="pay b 5")]}, "unexpected effect"),
        ({"effects": PAID_AGAIN}, "repeat without a fault"),
        ({"effects": PAID_AGAIN, "faults": [Fault("kill", 3, 11, 11)]}, "repeat without a fault"),
        ({"effects": PAID_AGAIN, "faults": [Fault("restart", None, 1, 2)]}, "repeat without a fault"),
        ({"effects": PAID_AGAIN, "faults": [Fault("kill", 1, 13, 13)]}, "repeat without a fault"),
        ({"effects": PAID_LATE, **CANCELLED}, "late start"),
        ({"effects": PAID_LATE, "faults": [Fault("freeze", 2, 10, 12.5)], **CANCELLED}, "late start"),
        ({"effects": PAID_LATE, "faults": [Fault("freeze", 1, 11.5, 12.5)], **CANCELLED}, "late start"),
        ({"effects": PAID_LATE, "faults": [Fault("freeze", 1, 10, 11.5)], **CANCELLED}, "late start"),
        ({"output": PAID | {"paid": ["r: pay a 5", "r: pay a 5"]}}, "wrong output"),
        ({"output": PAID | {"others": PAID["others"][::-1]}}, "wrong output"),
        ({"output": None}, "wrong output"),
        ({"may_be_cancelled": False, **CANCELLED}, "stray cancellation"),
    ],
)
def test_each_check_of_a_flow_fails_on_doctored_input(doctored, complaint):
    assert complaints_about_a_payout(**doctored) == [complaint]


@pytest.mark.parametrize(
    "allowed",
    [
        {},
        {"effects": [PAY._replace(at=9, refused=True), *EFFECTS]},
        {"effects": PAID_AGAIN, "faults": [Fault("kill", 1, 11, 11)]},
        {"effects": PAID_AGAIN, "faults": [Fault("restart", None, 10, 11)]},
        {"effects": [OPEN, PAY._replace(at=10.9)], **CANCELLED},
        {"effects": PAID_LATE, "faults": [Fault("freeze", 1, 10, 12.5)], **CANCELLED},
    ],
)
def test_the_checker_allows_what_a_retry_a_fault_or_a_cancellation_explains(allowed):
    assert complaints_about_a_payout(**allowed) == []
