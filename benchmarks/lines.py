"""What `ordered_by` and `fair_by` cost, and how long a quiet tenant waits behind another's backlog.

throughput: an agent with and without `ordered_by` is measured in turn, each in a process and on a server of its own.
Events go round 1,000 keys. "live" publishes with 64 runs in flight, and "backlog" drains events that were stored first.
idle: the same live load after 100,000 other keys have each had a step, with the service's memory and the line's size.
fair: one tenant stores a backlog of steps of 50 ms, and another then publishes 20 events, one after the other.
"""

import argparse
import asyncio
import itertools
import signal
import statistics
import time

import psutil
from rig import Rig, in_lanes, measure

from handfast import Event, agent
from handfast.engine.journal import line_key

KEYS, STEP = 1000, 0.05


class Entry(Event, name="entry"):
    key: str


class Posted(Event, name="posted"): ...


@agent(owner="a")
async def plain(entry: Entry) -> Posted:
    return Posted()


@agent(owner="a", ordered_by="key")
async def ordered(entry: Entry) -> Posted:
    return Posted()


@agent(owner="a", fair_by="key", concurrency=4)
async def fair(entry: Entry) -> Posted:
    await asyncio.sleep(STEP)
    return Posted()


async def live(rig):
    numbers = itertools.count()

    async def one_run():
        await (await rig.mesh.publish(Entry(key=str(next(numbers) % KEYS)))).result(Posted)

    return (await measure(one_run, 4))[0], (await measure(one_run, 1, lanes=1))[1]


async def until_done(rig, count):
    log = rig.mesh.bus.log
    while (await log.stream.count(f"{log.prefix}.*.out.*.*.posted")).subjects < count:
        await asyncio.sleep(0.1)


async def backlog(name, count=10_000):
    async with Rig() as rig:
        await asyncio.to_thread(stop, await rig.serve(f"lines.py:{name}"))
        await in_lanes(lambda number: rig.mesh.publish(Entry(key=str(number % KEYS))), range(count))
        await rig.serve(f"lines.py:{name}")
        await until_done(rig, count)
        _, last = await rig.mesh.bus.log.stream.bounds()
        first, final = [await rig.mesh.bus.log.by_seq(seq) for seq in (count + 1, last)]
        return count / (final.at - first.at)


def stop(service):
    service.terminate()
    service.wait()


def report(what, pairs, unit):
    without, within = (statistics.median(figures) for figures in zip(*pairs, strict=True))
    print(f"{what}: {within:.1f} {unit} against {without:.1f}, ratio {statistics.median(b / a for a, b in pairs):.2f}")


async def throughput(rounds):
    async with Rig() as without, Rig() as within:
        await asyncio.gather(without.serve("lines.py:plain"), within.serve("lines.py:ordered"))
        figures = [(await live(without), await live(within)) for _ in range(rounds)]
    report("live", [(a[0], b[0]) for a, b in figures], "runs/s")
    report("one run alone", [(a[1], b[1]) for a, b in figures], "ms")
    report("backlog", [(await backlog("plain"), await backlog("ordered")) for _ in range(rounds)], "steps/s")


async def idle(rounds, count=100_000):
    """Both meshes store as many runs, so they differ only in how many keys the line has seen."""
    async with Rig() as few, Rig() as many:
        for rig, keys in ((few, KEYS), (many, count)):
            service = psutil.Process((await rig.serve("lines.py:ordered")).pid)

            async def one_run(number, rig=rig, keys=keys):
                await (await rig.mesh.publish(Entry(key=f"idle {number % keys}"))).result(Posted)

            await in_lanes(one_run, range(count))
            await asyncio.sleep(1)
            busy = service.cpu_percent() or await asyncio.to_thread(service.cpu_percent, 10)
            stored = len((await rig.mesh.bus.table.get(line_key("ordered"))).value)
            print(
                f"{keys:,} keys: {service.memory_info().rss / 1e6:.0f} MB, {busy:.1f}% of a core, {stored} bytes stored"
            )
        report(
            "live beside idle keys", [((await live(few))[0], (await live(many))[0]) for _ in range(rounds)], "runs/s"
        )


async def fairness(count):
    async def waits(rig):
        took = []
        for _ in range(20):
            began = time.perf_counter()
            await (await rig.mesh.publish(Entry(key="quiet"))).result(Posted)
            took.append(time.perf_counter() - began)
        return f"{statistics.median(took) * 1000:.0f} ms, and {max(took) * 1000:.0f} at most"

    async with Rig() as rig:
        service = await rig.serve("lines.py:fair")
        await in_lanes(lambda _: rig.mesh.publish(Entry(key="noisy")), range(count))
        print(f"behind {count:,} steps of {STEP * 1000:.0f} ms, a run takes {await waits(rig)}")
        print(f"  the service has {psutil.Process(service.pid).memory_info().rss / 1e6:.0f} MB")
        await rig.serve("lines.py:fair")
        service.send_signal(signal.SIGKILL)
        print(f"  from when the dispatcher is killed: {await waits(rig)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["throughput", "idle", "fair"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--backlog", type=int, default=10_000)
    options = parser.parse_args()
    measurements = {"throughput": throughput, "idle": idle}
    asyncio.run(fairness(options.backlog) if options.what == "fair" else measurements[options.what](options.rounds))
