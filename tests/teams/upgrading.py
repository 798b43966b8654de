"""Flows whose runs stop in every state. They must not change, since the backup in tests/stores/flows holds them.

Each flow has one run, which has the flow's name. This module uses only what release 0.2.0 has.
"""

import asyncio
import types

from handfast import AgentError, Context, Event, Flow, RunFailed, agent

from teams import note, released
from teams.waiting import until

SHORT = 30
"""These seconds pass after the old service has been killed, and before any test restores its store."""
LONG = 10 * 365 * 86_400
ACCOUNTS = "abcdefgh"


class Payment(Event, name="upgrade.payment"):
    account: str


class Parcel(Event, name="upgrade.parcel"):
    account: str
    weight: float
    tags: set[str]
    sizes: dict[str, int] = {}


class Paid(Event, name="upgrade.paid"):
    account: str


class Signed(Event, name="upgrade.signed"):
    by: str


class Done(Event, name="upgrade.done"):
    text: str


class Declined(AgentError, code="DECLINED"): ...


_seen: dict[str, int] = {}


@agent(owner="bank", subscribe=False, errors=[Declined], timeout=3600, concurrency=100)
async def pay(payment: Payment, ctx: Context) -> Paid:
    """Until it is released, this hangs on `slow` and from a loop's fourth item on, and declines `bad`."""
    account, _seen[ctx.run_id] = payment.account, _seen.get(ctx.run_id, 0) + 1
    note("began", ctx, account=account)
    if account == "never" or (account == "bad" and not released()) or (account == "once" and not released("mended")):
        raise Declined
    if account == "slow" or (len(account) == 1 and ctx.run_id.startswith("loop") and _seen[ctx.run_id] > 3):
        await until(released, LONG)
    note("paid", ctx, account=account)
    return Paid(account=account)


@agent(owner="post", subscribe=False)
async def courier(payment: Payment, ctx: Context) -> Paid:
    """No replica of this agent is alive until the upgrade."""
    note("paid", ctx, account=payment.account)
    return Paid(account=payment.account)


@agent(owner="post", subscribe=False)
async def ship(parcel: Parcel, ctx: Context) -> Paid:
    note("paid", ctx, account=parcel.account)
    return Paid(account=parcel.account)


FLOWS: dict[str, Flow] = {}
INPUTS: dict[str, type[Event]] = {}


def _flow(name, **options):
    def fields(namespace):
        namespace.update(__annotations__={"amounts": dict[str, int], "tags": set[str]}, __module__=__name__)

    INPUTS[name] = types.new_class(name.title(), (Event,), {"name": f"upgrade.{name}"}, fields)
    FLOWS[name] = made = Flow(name, owner="shop", input=INPUTS[name], output=Done, **options)
    made.agent("first", pay, {"account": "first"})
    return made


def _between_payments(made, *nodes, text):
    last = made.agent("last", pay, {"account": "last"})
    made.chain("first", *nodes, last, made.output("end", {"text": f"{{{{first.output.account}}}} {text}"}))


def _each(account="{{item}}"):
    return {"type": "agent", "params": {"agent": "pay", "input": {"account": account}}}


def _paying(name, account, by=pay, **options):
    made = _flow(name)
    _between_payments(made, made.agent("middle", by, {"account": account}, **options), text="{{middle.output.account}}")


def _asking(name, **options):
    made = _flow(name, **options)
    _between_payments(made, made.approval("ask", "people"), text="{{ask.output.approved}}")


_paying("finished", "good")
_paying("queued", "good")
_paying("down", "parcel", courier)
_paying("slow", "slow")
_paying("killed", "slow")
_paying("failed", "bad")
_paying("retrying", "bad", errors={"DECLINED": [{"retry": {"attempts": 2, "delay": SHORT}}]})
_paying("escalated", "bad", errors={"DECLINED": [{"escalate": "people"}]})
_paying("fallen_back", "never", errors={"DECLINED": [{"fallback": "courier", "within": LONG}]})
_asking("approval", schemas={"upgrade.approval": {"type": "object"}})
_asking("decided")
_asking("in_time", timeout=LONG)
_asking("overdue", timeout=SHORT)

_KEYS = "{{input.amounts.map(k, k)}}"
_made = _flow("loop")
_between_payments(_made, _made.loop("each", list(ACCOUNTS), _each(), concurrency=2), text="{{each.output[7].account}}")
_made = _flow("loop_of_keys")
_between_payments(_made, _made.loop("each", _KEYS, _each(), concurrency=2), text="{{size(each.output)}}")
_made = _flow("failed_item")
_between_payments(_made, _made.loop("each", ["a", "bad", "c"], _each(), concurrency=1), text="{{size(each.output)}}")

_made = _flow("sleep")
_between_payments(_made, _made.wait("pause", duration=SHORT), text="slept")

_made = _flow("redriven")
_between_payments(_made, _made.agent("once", pay, {"account": "once"}), _made.approval("ask", "people"), text="again")

_made = _flow("error_edge")
_made.chain("first", _made.agent("risky", pay, {"account": "bad"}), _made.output("good", {"text": "no error"}))
_made.edge("risky", _made.approval("ask", "people"), error="DECLINED")
_made.chain("ask", _made.agent("last", pay, {"account": "last"}), _made.output("end", {"text": "{{risky.error.code}}"}))

_made = _flow("branches")
_made.chain("first", _made.agent("left", pay, {"account": "left"}), _made.approval("ask", "people"), "last")
_between_payments(_made, _made.agent("right", pay, {"account": "slow"}), text="{{left.output.account}}")

_made = _flow("rich_input")
_parcel = {"weight": 2, "tags": "{{input.tags}}", "sizes": "{{input.amounts}}", "account": "Zoë\u2028"}
_between_payments(_made, _made.approval("ask", "people"), _made.agent("send", ship, _parcel), text="shipped")

_made = _flow("nested")
_between_payments(
    _made,
    _made.agent("inner", "approval", {"tags": "{{input.tags}}", "amounts": "{{input.amounts}}"}),
    text="{{inner.output.text}}",
)

_made = _flow("cycle", max_steps=20, state={"signers": {"reducer": "append", "initial": []}})
_made.chain(
    "first",
    _made.wait("sign", event=Signed, set={"signers": "{{sign.output.by}}"}),
    _made.agent("fee", pay, {"account": "{{sign.output.by}}"}),
)
_made.edge("fee", "sign", condition="size(state.signers) < 3")
_made.edge("fee", _made.output("end", {"text": "by {{state.signers}}"}), default=True)


async def _publish(mesh, name):
    await mesh.publish(INPUTS[name](amounts=dict.fromkeys(ACCOUNTS, 1), tags=set(ACCOUNTS)), run_id=name)


async def _approve(mesh, name):
    [case] = await until(lambda: mesh.inbox(run_id=name))
    await mesh.decide(case.id, result={"approved": True})


async def _has_status(mesh, name, status):
    return (await mesh.run(name).show(data=False)).status == status


async def _is_parked(mesh, name):
    """Return whether release 0.2.0 has stepped out of a flow, which it does after 10 quiet seconds."""
    [step] = (await mesh.run(name).tree()).steps
    return bool(step.journal) and step.journal[-1].address.verb == "nodes"


async def park(mesh, folder, notes):
    """Bring each run to the state in which the old service is killed. Only release 0.2.0 can run this."""
    late = {"queued", "killed"}
    for name in sorted(FLOWS.keys() - late):
        await _publish(mesh, name)
    await mesh.run("cycle").publish(Signed(by="ann"), key="1")
    await until(lambda: _has_status(mesh, "redriven", "failed"))
    (folder / "mended").touch()
    await mesh.redrive("redriven")
    ended = {"finished": "completed", "failed": "failed", "failed_item": "failed"}
    for name in sorted(FLOWS.keys() - late):
        await until(lambda name=name: _has_status(mesh, name, ended[name]) if name in ended else _is_parked(mesh, name))
    await _publish(mesh, "killed")
    await until(lambda: ("killed", "slow") in [(one["run"], one["account"]) for one in notes("began")])
    assert not await _is_parked(mesh, "killed")


async def act_while_down(mesh):
    await _publish(mesh, "queued")
    await _approve(mesh, "decided")


async def finish(mesh):
    """Do what each run waits for, and return its result or its failure's code. Release `pay` first."""
    [case] = await mesh.inbox(run_id="escalated")
    await mesh.decide(case.id, retry=True)
    asking = ("approval", "in_time", "redriven", "error_edge", "branches", "nested", "rich_input")
    await asyncio.gather(*(_approve(mesh, name) for name in asking))
    await mesh.redrive("failed")
    await mesh.redrive("failed_item")
    await mesh.run("cycle").publish(Signed(by="bob"), key="2")
    await mesh.run("cycle").publish(Signed(by="cyd"), key="3")

    async def end_of(name):
        try:
            return name, (await mesh.run(name).result(Done, timeout=2 * SHORT)).text
        except RunFailed as error:
            return name, error.code
        except TimeoutError:
            return name, "The run did not end."

    return dict(await asyncio.gather(*map(end_of, sorted(FLOWS))))


globals().update({f"{name}_flow": made for name, made in FLOWS.items()})  # `handfast serve` finds them here.
del _made
