"""The kill test, which any agent in any language is to pass."""

import asyncio
import random
from collections import Counter

from support import restart
from teams.renewal import Packaged, Requested

NAMES = ("sales", "finance", "legal", "support", "renewal", "renewal")


async def renew_while_killing(stack, server, spawn):
    """500 runs, while each service in turn is killed and started again by `spawn(name)`, and once the server."""
    mesh, chance = stack.mesh, random.Random(2)
    services = list(await asyncio.gather(*map(spawn, NAMES)))
    results = []

    async def publish(numbers):
        for number in numbers:
            run = await mesh.publish(Requested(mark=str(number)), run_id=str(number))
            results.append(asyncio.create_task(run.result(Packaged, timeout=300)))

    victims = chance.sample(range(6), 6) + chance.choices(range(6), k=14)
    for batch, victim in enumerate(victims):
        await publish(range(batch * 25, batch * 25 + chance.randrange(5, 25)))
        services[victim].kill()
        if batch == 10:
            restart(server)
        _, services[victim] = await asyncio.gather(publish(range(len(results), batch * 25 + 25)), spawn(NAMES[victim]))

    packages = await asyncio.gather(*results)
    assert [package.marks for package in packages] == [[str(number)] * 5 for number in range(500)]
    await stack.caught_up(*NAMES)
    stored = Counter(fact.address.label for fact in await stack.facts(kind="out"))
    assert len(stored) == 7
    assert set(stored.values()) == {500}
