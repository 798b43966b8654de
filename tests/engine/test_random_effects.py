"""Random handlers fail and die anywhere. The bank sees each intended effect once, or the step fails with a mismatch."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import signal
from collections import Counter, defaultdict

import pytest
from aiohttp import web

from support import on_loopback, until
from support.openai_server import calls, says
from teams.random_effects import Action, Program


def random_action(chance, keys, may_vary, depth=0):
    if depth == 0 or (depth < 3 and chance.random() < 0.3):
        parts = [random_action(chance, keys, may_vary, depth + 1) for _ in range(chance.randint(2, 3))]
        return Action(kind=chance.choice(["sequence", "parallel", "inside"]), key=next(keys), parts=parts)
    kind = chance.choice(["write", "call", "tool", "once"])
    key = next(keys) if kind == "once" or chance.random() < 0.3 else None
    varies = "content" if (key or may_vary) and chance.random() < 0.5 else ""
    return Action(kind=kind, payee=chance.choice("ab"), varies=varies, key=key)


def effects_in(action):
    return [one for part in action.parts for one in effects_in(part)] if action.parts else [action]


def model(request):
    last = request["messages"][-1]
    return says("done") if last["role"] == "tool" else calls("pay", {"payee": json.loads(last["content"])["payee"]})


class TroubledBank:
    """Before or after any request, it may fail the attempt or kill the process that has sent it."""

    def __init__(self, chance, kills):
        self.chance, self.kills_left, self.failures = chance, kills, Counter()
        self.payments, self.pids = defaultdict(dict), set()

    async def handle(self, request):
        run, pid, is_before = request.headers["run"], int(request.headers["pid"]), self.chance.random() < 0.3
        is_troubled = self.failures[run] < 3 and self.chance.random() < 0.15
        if request.method == "POST" and not (is_troubled and is_before):
            self.payments[run].setdefault(request.headers["Idempotency-Key"], (await request.json())["payee"])
        self.failures[run] += is_troubled
        if is_troubled and self.kills_left and pid in self.pids and self.chance.random() < 0.2:
            self.kills_left -= 1
            self.pids.remove(pid)
            os.kill(pid, signal.SIGKILL)
        return web.Response(status=503 if is_troubled else 200)


@pytest.mark.parametrize(
    ("seed", "count", "kills"), [(1, 24, 2), *(pytest.param(seed, 60, 8, marks=pytest.mark.soak) for seed in (2, 3))]
)
async def test_the_bank_sees_each_intended_effect_once_or_the_step_fails(stack, mesh, provider, seed, count, kills):
    chance, provider.answer, replicas = random.Random(seed), model, []
    programs = [random_action(chance, map(str, itertools.count()), may_vary=number % 3 == 0) for number in range(count)]
    bank = TroubledBank(chance, kills)

    async def keep_a_replica():
        while True:
            replicas.append(replica := stack.start("serve", "teams.random_effects", ack_wait=1.5))
            bank.pids.add(replica.pid)
            await until(lambda: replicas[-1].poll() is not None, timeout=600)

    async def all_over():
        return all(run.status != "waiting" for run in await mesh.runs(count))

    async with on_loopback(bank.handle) as url, contextlib.AsyncExitStack() as cleanup:
        cleanup.callback(asyncio.create_task(keep_a_replica()).cancel)
        await stack.serving((await until(lambda: replicas))[0])
        runs = [await mesh.publish(Program(bank=url, main=main)) for main in programs]
        await until(all_over, timeout=150)
    mismatches = 0
    for run, main in zip(runs, programs, strict=True):
        view, paid = await run.show(), Counter(bank.payments[run.id].values())
        intended = Counter(effect.payee for effect in effects_in(main))
        if view.status == "completed":
            assert paid == intended, main
        else:
            assert view.codes == ["EFFECT_MISMATCH"], view
            assert any(effect.varies and not effect.key for effect in effects_in(main)), view
            assert paid <= intended, main
            mismatches += 1
    assert 0 < mismatches < count / 3
    assert bank.kills_left < kills
