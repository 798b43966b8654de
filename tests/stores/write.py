"""Writes stores for later releases to open. Run it from tests/.

`python -m stores.write VERSION [CHECKOUT]` writes VERSION.zip. With a checkout of that release, its own code runs.

`python -m stores.write flows CHECKOUT` needs a checkout of 0.2.0. It writes flows/0.2.0.zip, whose runs are those of
teams/upgrading.py, and flows/0.2.0.json, which says what they had done by then and how that release ends them.
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

from handfast.bus.server.binary import find_server
from handfast.bus.server.embedded import EmbeddedServer

from support import TESTS, EarlierStack, Stack, run_command

CLIENT = """
import asyncio, contextlib, json, os, pathlib, handfast
from teams import parked, upgrading
from teams.waiting import until

folder = pathlib.Path(os.environ["TEST_FOLDER"])

def notes(what):
    lines = (folder / "notes.jsonl").read_text().split("\\n")[:-1]
    return [note for note in map(json.loads, lines) if note["what"] == what]

async def main():
    async with handfast.Service({agents}) if {serves} else contextlib.nullcontext(), handfast.Mesh() as mesh:
        print(json.dumps([handfast.__file__, await {expression}]))

asyncio.run(main())
"""


async def evaluate(old, expression, agents=""):
    """Await an expression in a process of the old release, which serves these agents meanwhile."""
    program = CLIENT.format(expression=expression, agents=agents, serves=bool(agents))
    done = await run_command(sys.executable, "-c", program, env=old.environment(), cwd=old.folder)
    assert done.status == 0, done
    source, value = done.json
    assert source.startswith(str(old.checkout))
    return value


async def back_up(old, path):
    path.unlink(missing_ok=True)
    done = await old.cli("admin", "backup", path)
    assert done.status == 0, done
    path.chmod(0o644)


def effects(old):
    return [{name: note[name] for name in ("what", "run", "account", "key")} for note in old.notes()]


async def write_flows(old):
    from teams import upgrading

    await evaluate(old, "asyncio.sleep(0)", "upgrading.courier")
    flows = [f"teams.upgrading:{name}_flow" for name in upgrading.FLOWS]
    service = await old.spawn("teams.upgrading:pay", "teams.upgrading:ship", *flows)
    await evaluate(old, "upgrading.park(mesh, folder, notes)")
    service.kill()
    service.wait()
    await evaluate(old, "upgrading.act_while_down(mesh)")
    await back_up(old, TESTS / "stores/flows/0.2.0.zip")
    before = effects(old)

    (old.folder / "go").touch()
    await old.spawn("teams.upgrading")
    results = await evaluate(old, "upgrading.finish(mesh)")
    lists = {"before_the_backup": before, "in_the_end": [one for one in effects(old) if one["what"] == "paid"]}
    parts = [f'"results": {json.dumps(results, indent=1)}']
    parts += [f'"{name}": [\n ' + ",\n ".join(map(json.dumps, rows)) + "\n]" for name, rows in lists.items()]
    (TESTS / "stores/flows/0.2.0.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


async def main(version, checkout=TESTS.parent):
    with tempfile.TemporaryDirectory() as folder, EmbeddedServer(find_server(None, print), Path(folder)) as server:
        old = EarlierStack(Stack(Path(folder), url=server.url), Path(checkout).resolve())
        try:
            if version == "flows":
                await write_flows(old)
            else:
                await evaluate(old, "parked.park(mesh, until)", "parked.check, parked.joined, parked.last")
                await back_up(old, TESTS / f"stores/{version}.zip")
        finally:
            for process in old.processes:
                process.kill()
                process.wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
