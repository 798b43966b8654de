"""The short form of `make chaos`, and proof that its checker can fail."""

import json
import signal

import pytest

from support import until
from system.chaos import Chaos, checker
from system.chaos.checker import Effect, Fault, FlowRun, Message


@pytest.mark.timeout(400)
@pytest.mark.soak
async def test_a_short_storm_loses_and_repeats_nothing(own_stack, server):
    chaos = Chaos(own_stack, server, seed=3)
    assert await chaos.run(112, runs_between_faults=16) == []
    assert {fault.kind for fault in chaos.faults} == {"kill", "freeze", "drain", "restart"}
    assert chaos.hits.keys() >= {(fault, name) for fault in ("kill", "freeze") for name in ("flows", "bank")}
    messages, run = await checker.read_log(server.url), chaos.accepted[0]
    labels = {message.subject.rpartition(".")[2].partition("-")[0] for message in messages}
    assert labels >= {"_retry", "_fallback", "_reply", "_escalation", "_due", "_decision", "_failed", "_none"}
    assert labels >= {"payout~made", "revision~made", "loan~made", "_sleep", "_event", "_cancelled"}
    assert labels >= {"settlement~made", "sweep~made", "transfer~made", "_redrive"}
    assert checker.join_paths(messages).keys() >= {"direct", "gathered"}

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


def fact(place, at, data=None, headers=None):
    return Message(f"handfast.run.r.{place}", json.dumps(data).encode(), at, headers)


BEGIN, DEBIT, CREDIT, BOOK, SEAL, WATCH, END = SETTLING = [
    Effect("r", f"key of {what}", what, at=10, pid=1)
    for what in ("begin", "debit rest", "credit rest", "book rest by hand", "seal", "watch", "end 0 by hand")
]
REFUSED, BOOKED_AGAIN = CREDIT._replace(at=9, refused=True), BOOK._replace(at=14)
SETTLED = {
    "transfers": [],
    "moved": ["r: debit rest", "r: credit rest", "r: book rest by hand"],
    "others": ["r: seal", "r: watch", "r: end 0 by hand"],
}
RECEIPT = {"text": "r: book rest by hand"}
REDRIVEN_LOG = {
    "request": fact("call~clerk.transfer.t-ob._request-0", 9, {"what": "book rest"}, {"ce-step": "b"}),
    "stop": fact("stop.clerk.b._stopped-0", 11),
    "failure": fact("out.settlement.s._failed", 12, {"code": "DOWN"}),
    "redrive": fact("to.settlement.s-g1._redrive-0", 13),
    "receipt": fact("reply~transfer.clerk.c.bank~receipt", 15, RECEIPT),
    "output": fact("out.settlement.s-g1.settlement~made", 16, SETTLED),
}


def complaints_about_a_redrive(effects=(REFUSED, *SETTLING), more=(), faults=(), **changes):
    """The run has `more` effects than usual, and `changes` replace facts of its log, add some or take some out."""
    messages = sorted(filter(None, (REDRIVEN_LOG | changes).values()), key=lambda message: message.at)
    runs = {"r": FlowRun("settlement", {"transfers": [], "move": "once", "seal": "never", "seconds": 0}, True)}
    found = checker.complaints(messages, []) + checker.flow_complaints(messages, runs, [*effects, *more], faults)
    return [complaint.partition(":")[0] for complaint in found]


@pytest.mark.parametrize(
    ("doctored", "complaint"),
    [
        ({"effects": [REFUSED._replace(key="old"), *SETTLING]}, "second key"),
        ({"more": [BOOKED_AGAIN._replace(key="new")]}, "second key"),
        ({"effects": [REFUSED, BEGIN, DEBIT, BOOK, SEAL, WATCH, END]}, "missing effect"),
        ({"more": [DEBIT._replace(at=14)]}, "repeat without a fault"),
        ({"more": [BOOKED_AGAIN], "stop": None}, "repeat without a fault"),
        ({"more": [BOOKED_AGAIN], "stop": fact("stop.clerk.b._stopped-0", 14.5)}, "repeat without a fault"),
        ({"more": [BOOKED_AGAIN, BOOK._replace(at=14.5)]}, "repeat without a fault"),
        ({"more": [BOOK._replace(at=12.5)]}, "repeat without a fault"),
        ({"more": [BOOK._replace(at=15.5)]}, "repeat without a fault"),
        (
            {"stop": fact("reply~transfer.clerk.b.bank~receipt", 11, RECEIPT), "faults": [Fault("kill", 1, 11, 11)]},
            "second receipt",
        ),
        ({"failure": fact("out.settlement.s._failed", 12, {"code": "FLOW_ERROR"})}, "stray failure"),
        ({"effects": SETTLING}, "stray failure"),
        (
            {"again": fact("call~clerk.transfer.t-oc._request-0", 14, {"name": "rest"}, {"ce-step": "c"})},
            "wrong request",
        ),
        ({"failure": None}, "stray generation"),
        ({"failure": fact("out.settlement.s.settlement~made", 12, SETTLED)}, "stray generation"),
        ({"redrive": None}, "stray generation"),
        ({"again": fact("out.settlement.s-g1._failed", 17, {"code": "DOWN"}), "more": [REFUSED]}, "second outcome"),
        ({"redrive": None, "output": None}, "wrong output"),
        ({"output": fact("out.settlement.s-g1.settlement~made", 16, SETTLED | {"moved": []})}, "wrong output"),
    ],
)
def test_each_check_of_a_redrive_fails_on_doctored_input(doctored, complaint):
    assert complaints_about_a_redrive(**doctored) == [complaint]


@pytest.mark.parametrize(
    "allowed",
    [
        {},
        {"more": [BOOKED_AGAIN]},
        {"more": [DEBIT._replace(at=14)], "faults": [Fault("kill", 1, 11, 11)]},
        {"redrive": None, "output": None, "cancel": fact("stop._root.2._cancelled", 13)},
        {
            "more": [REFUSED],
            "failed_again": fact("out.settlement.s-g1._failed", 14, {"code": "DOWN"}),
            "redriven_again": fact("to.settlement.s-g2._redrive-0", 15),
            "output": fact("out.settlement.s-g2.settlement~made", 16, SETTLED),
        },
    ],
)
def test_the_checker_allows_what_a_failure_and_a_redrive_explain(allowed):
    assert complaints_about_a_redrive(**allowed) == []


PACKAGE = Effect("r", "key of the join", "package", at=10, pid=1, inputs=["r", "r", "r", "r"])
NO_PACKAGE, PACKAGE_AGAIN = PACKAGE._replace(refused=True), PACKAGE._replace(at=12, pid=2)
RETRY, KILL = fact("wait.renewal.j._retry-0", 11), Fault("kill", 1, 11, 11)
OTHER_BRIEF = PACKAGE_AGAIN._replace(inputs=["r", "r", "r", "r from a partner"])


def complaints_about_a_join(starts, messages=(), faults=()):
    return [complaint.partition(":")[0] for complaint in checker.join_complaints(messages, ["r"], starts, faults)]


@pytest.mark.parametrize(
    ("starts", "messages", "faults", "complaint"),
    [
        ([], [], [], "missing effect"),
        ([NO_PACKAGE], [RETRY], [], "missing effect"),
        ([PACKAGE, PACKAGE_AGAIN], [], [], "repeat without a fault"),
        ([PACKAGE, PACKAGE_AGAIN], [], [KILL._replace(pid=3)], "repeat without a fault"),
        ([PACKAGE, PACKAGE_AGAIN], [RETRY], [], "repeat without a fault"),
        ([NO_PACKAGE, PACKAGE_AGAIN], [], [], "repeat without a fault"),
        ([NO_PACKAGE, PACKAGE_AGAIN], [fact("wait.finance.f._retry-0", 11)], [], "repeat without a fault"),
        ([NO_PACKAGE, NO_PACKAGE._replace(at=10.5), PACKAGE_AGAIN], [RETRY], [], "repeat without a fault"),
        ([NO_PACKAGE, NO_PACKAGE._replace(at=11.5), PACKAGE_AGAIN], [RETRY], [], "repeat without a fault"),
        ([PACKAGE, PACKAGE_AGAIN._replace(key="new")], [], [KILL], "second key"),
        ([PACKAGE, OTHER_BRIEF], [], [KILL], "changed inputs"),
        ([NO_PACKAGE, OTHER_BRIEF], [RETRY], [], "changed inputs"),
        ([PACKAGE._replace(inputs=["r", "r", "r"]), PACKAGE_AGAIN], [], [KILL], "changed inputs"),
    ],
)
def test_each_check_of_a_join_fails_on_doctored_input(starts, messages, faults, complaint):
    assert complaints_about_a_join(starts, messages, faults) == [complaint]


def test_the_checker_allows_a_join_to_start_again_after_a_retry_or_a_fault():
    assert complaints_about_a_join([PACKAGE]) == []
    assert complaints_about_a_join([NO_PACKAGE, PACKAGE_AGAIN], [RETRY]) == []
    assert complaints_about_a_join([PACKAGE, PACKAGE_AGAIN], faults=[KILL]) == []


@pytest.mark.parametrize(
    ("before", "path"),
    [
        (["note.renewal.j._chosen-0"], "direct"),
        (["to.renewal.j._closed-0"], "closed at once"),
        (["note.renewal.j-o1._gathering", "to.renewal.j._closed-0"], "gathered"),
    ],
)
def test_the_checker_tells_the_paths_of_a_join_apart(before, path):
    messages = [fact(place, 10) for place in (*before, "out.renewal.j.renewal~packaged")]
    assert checker.join_paths(messages) == {path: 1}
