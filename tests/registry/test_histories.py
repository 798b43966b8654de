"""Random histories of deploys, restarts, rollbacks and renames, with runs in flight.

Run n is about n euros. Each build knows the amount by some name and in some unit, and some builds change those without
saying so. Whatever the gate lets through, each reader must get n euros, once.
"""

import asyncio
import contextlib
import random
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest

from handfast import Compute, Context, Flow, Rename, RunFailed, agent, join
from handfast.contracts.exceptions import ContractRefused
from handfast.coordinator.live_gate import LiveGate
from handfast.flows.check.compiling import as_served, is_an_earlier_version
from handfast.flows.format.source import FlowInvalid

from support import settled
from support.models import event

IN_CENTS = {2: [Compute("amount", "amount * 100", back={"amount": "amount / 100"})]}
Go, Resume = event("go", n=int), event("resume")


class Form(NamedTuple):
    """One team's idea of an event. The amount has a default, so that losing it raises no error."""

    version: int
    changes: dict
    field: str
    scale: int

    def model(self, name):
        if (key := (name, repr(self))) not in _MODELS:
            _MODELS[key] = event(name, self.version, self.changes, n=int, **{self.field: (int, 0)})
        return _MODELS[key]

    def make(self, name, n, euros):
        return self.model(name)(n=n, **{self.field: euros * self.scale})

    def euros(self, given):
        return getattr(given, self.field) / self.scale


_MODELS = {}
FIRST = Form(1, {}, "amount", 1)
HONEST = [FIRST, Form(2, IN_CENTS, "amount", 100), Form(3, IN_CENTS | {3: [Rename("amount", "cents")]}, "cents", 100)]
HARMFUL = [
    Form(1, {}, "total", 1),
    Form(2, {2: [Rename("amount", "value")]}, "value", 1),
    Form(2, {2: []}, "amount", 1),
]


class Build(NamedTuple):
    role: str
    name: str
    owner: str
    formerly: tuple
    form: Form
    other: Form
    """A caller and a called agent have a second event."""
    declares: bool


def extract(build, _, options):
    async def handler(go):
        return build.form.make("claim", go.n, go.n)

    handler.__annotations__ = {"go": Go, "return": build.form.model("claim")}
    return agent(**options)(handler)


def pay(build, note, options):
    async def handler(claim, ctx):
        note(claim.n, build.form.euros(claim), ctx)

    handler.__annotations__ = {"claim": build.form.model("claim"), "ctx": Context, "return": None}
    return agent(**options)(handler)


def pack(build, note, options):
    async def handler(go, claim, ctx):
        note(go.n, build.form.euros(claim), ctx)

    handler.__annotations__ = {"go": Go, "claim": build.form.model("claim"), "ctx": Context, "return": None}
    return join(deadline=3600, **options)(handler)


def price(build, note, options):
    async def handler(asked, ctx):
        note(asked.n, euros := build.form.euros(asked), ctx)
        return build.other.make("priced", asked.n, int(euros))

    handler.__annotations__ = {
        "asked": build.form.model("asked"),
        "ctx": Context,
        "return": build.other.model("priced"),
    }
    return agent(subscribe=False, **options)(handler)


def quote(build, note, options):
    sends, returns = build.form.model("asked"), build.other.model("priced")

    async def handler(go: Go, ctx: Context) -> None:
        priced = await ctx.call("price", build.form.make("asked", go.n, go.n), returns=returns, key="price")
        note(go.n, build.other.euros(priced), ctx)

    return agent(calls={"price": (sends, returns)} if build.declares else {}, **options)(handler)


def file(build, note, options):
    model = build.form.model("claim")

    async def handler(resume: Resume, ctx: Context) -> None:
        if claim := await ctx.get(model):
            note(claim.n, build.form.euros(claim), ctx)

    return agent(reads=[model] if build.declares else [], **options)(handler)


def settle(build, _, options):
    """A build that names no versions is an edit of the first, and has to go on meaning what that one did."""
    form, other = (build.form, build.other) if build.declares else (FIRST, FIRST)
    named = (lambda name, one: f"{name}@{one.version}") if build.declares else (lambda name, _: name)
    name = options.pop("name")
    flow = Flow(name, input=named("claim", form), output="settled", description=repr(build.other), **options)
    euros = f"input.{form.field} / {form.scale}"
    asked = {"n": "{{input.n}}", other.field: f"{{{{{euros} * {other.scale}}}}}"}
    flow.chain(
        flow.wait("wait", event="resume"),
        flow.agent("call", "price", asked, sends=named("asked", other), returns=named("priced", other)),
        flow.output("out", {"euros": f"{{{{call.output.{other.field} / {other.scale}}}}}"}),
    )
    return flow


ROLES = {role.__name__: role for role in (extract, price, pay, pack, quote, file, settle)}


class History:
    def __init__(self, stack, seed):
        self.stack, self.mesh, self.random = stack, stack.mesh, random.Random(seed)
        self.builds, self.alive = defaultdict(list), defaultdict(list)
        self.noted = defaultdict(list)
        self.runs, self.waiting = [], []
        self.log, self.verdicts = [], Counter()

    def make(self, build):
        def note(n, euros, ctx):
            self.noted[build.role, n].append((euros, ctx.idempotency_key))

        return ROLES[build.role](build, note, {"name": build.name, "owner": build.owner, "formerly": build.formerly})

    async def check(self, made):
        catalog = await self.mesh.registry.refresh()
        agents = as_served([made], catalog, []) if isinstance(made, Flow) else [made]
        deployed = [one for one in agents if not is_an_earlier_version(one.contract, catalog)]
        return (await LiveGate(self.mesh.bus, self.mesh.registry, deployed).check()).ok

    async def start(self, build):
        """Return whether the gate let the build start."""
        stop = contextlib.AsyncExitStack()
        try:
            await stop.enter_async_context(self.stack.service(self.make(build), drain_timeout=0.2))
        except (ContractRefused, FlowInvalid) as refusal:
            self.log.append(f"refused {build}: {str(refusal)[:300]}")
            self.verdicts["refused"] += 1
            return False
        self.log.append(f"started {build}")
        self.verdicts["started"] += 1
        self.alive[build.role].append(stop)
        self.builds[build.role].append(build)
        return True

    async def stop(self, role, keep=0):
        while len(self.alive[role]) > keep:
            self.log.append(f"stopped a replica of {role}")
            await self.alive[role].pop(0).aclose()

    def next_build(self, role):
        last, choose = self.builds[role][-1], self.random.choice
        match choose(["change", "change", "change", "restart", "rollback", "rename", "hand over", "replace"]):
            case "change":
                form, other = (choose(HONEST * 2 + HARMFUL) for _ in range(2))
                has_named = role == "settle" and any(one.declares for one in self.builds[role])
                if role == "settle":  # A flow cannot declare changes, so it can only name a version that exists.
                    form, other = choose(HONEST), choose(HONEST)
                return last._replace(form=form, other=other, declares=has_named or choose([True, False]))
            case "rollback":
                return choose(self.builds[role])
            case "rename" | "hand over" as kind:
                names = tuple(dict.fromkeys(one.name for one in self.builds[role]))
                owner = f"team{len(self.log)}" if kind == "hand over" else last.owner
                return last._replace(name=f"{role}{len(self.log)}", owner=owner, formerly=names)
            case "replace" if role in ("pay", "pack", "extract"):
                owner = self.mesh.registry.catalog.agent(role).contract.owner
                return last._replace(name=f"{role}{len(self.log)}", owner=owner, formerly=())
        return last

    async def publish(self):
        self.runs.append(await self.mesh.publish(Go(n=len(self.runs) + 1)))
        self.waiting.append(self.runs[-1])

    async def resume(self):
        while self.waiting:
            await self.waiting.pop().publish(Resume(), key="resume")

    async def play(self, moves):
        for role in ROLES:
            assert await self.start(Build(role, role, role, (), FIRST, FIRST, declares=False))
        for _ in range(moves):
            role = self.random.choice(list(ROLES))
            await self.publish()
            if self.random.random() < 0.25:
                await self.stop(role)
                await self.publish()
            await self.mesh.registry.refresh()
            if await self.start(self.next_build(role)):
                await self.publish()
                await self.stop(role, keep=self.random.choice([1, 1, 2]))
            if self.random.random() < 0.3:
                await self.resume()
        for role in ROLES:
            await self.stop(role, keep=1)
            for build in reversed(self.builds[role][:]):
                if self.alive[role] or await self.start(build):
                    break
            assert self.alive[role], f"no build of {role} can start"
        await self.resume()


async def play_and_check(stack, seed, moves):
    history = History(stack, seed)
    try:
        await history.play(moves)
        views = [await settled(run) for run in history.runs]
        for n, (run, view) in enumerate(zip(history.runs, views, strict=True), 1):
            await check_run(history, n, run, view)
        assert min(history.verdicts["refused"], history.verdicts["started"] - len(ROLES)) > 0
    finally:
        print(*history.log, sep="\n")
        await asyncio.gather(*map(history.stop, ROLES))


async def check_run(history, n, run, view):
    """Only a read that the gate had not yet seen may fail, and then it must say so."""
    failed = {step.agent.rstrip("0123456789"): step for step in view.steps if step.status == "failed"}
    for role, step in failed.items():
        assert role in ("quote", "file"), (n, step)
        assert step.code in ("INVALID_INPUT", "CALL_FAILED", "NO_CONVERTER"), (n, step)
    assert len(view.steps) == len(ROLES) - 1
    for role in ROLES:
        assert {euros for euros, _ in history.noted[role, n]} <= {n}, (role, n)
    for role in {"pay", "pack", "quote"} - failed.keys():
        assert len({key for _, key in history.noted[role, n]}) == 1, (role, n)
    assert len(history.noted["pay", n]) == 1
    assert len({key for _, key in history.noted["price", n]}) <= 2
    assert await run.result_json("settled") == {"euros": n}
    with contextlib.suppress(RunFailed):
        form = history.random.choice([FIRST, *(build.form for build in history.builds["extract"])])
        assert form.euros(await run.result(form.model("claim"))) == n


@pytest.mark.parametrize("seed", range(3))
async def test_whatever_the_gate_lets_through_every_reader_gets_the_value_that_was_meant_once(stack, seed):
    await play_and_check(stack, seed, 25)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(3, 9))
async def test_longer_histories(stack, seed):
    await play_and_check(stack, seed, 50)
