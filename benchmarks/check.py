"""How long `handfast check` takes, start to finish, as the mesh grows.

Each agent writes one event type and reads the one before. Half of the types have had two versions and half three, with
a rename in each, and every reader is on the first. The check is of all the agents at once, each with a changed model.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from handfast.cli.targets import load
from handfast.core.catalog import Catalog
from handfast.core.records import Deployed

AGENT = """
class In{n}(Event, name="type{before}", version=1):
    id: str
    field1: str = "none"
    lines: list[Line]

class Out{n}(Event, name="type{n}", version={version}, changes={changes}):
    id: str
    at: datetime
    field{version}: str = "none"
    lines: list[Line]
    {more}

@agent(owner="team{n}")
async def agent{n}(given: In{n}) -> Out{n}: ...
"""
PRELUDE = """
from datetime import datetime
from pydantic import BaseModel
from handfast import Event, Rename, agent

class Line(BaseModel):
    item: str
    count: int
"""


def source(agents, release, more=""):
    parts = []
    for n in agents:
        version = min(release, 2 + n % 2)
        changes = ", ".join(f'{v}: [Rename("field{v - 1}", "field{v}")]' for v in range(2, version + 1))
        parts.append(AGENT.format(n=n, before=n - 1, version=version, changes=f"{{{changes}}}", more=more))
    return PRELUDE + "".join(parts)


def seconds(folder, target):
    took = []
    for _ in range(5):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "handfast", "check", target], cwd=folder, check=True, capture_output=True)
        took.append(time.perf_counter() - began)
    return statistics.median(took)


def measure(count, folder):
    catalog = Catalog()
    for release in (1, 2, 3):
        (path := folder / f"release{release}_{count}.py").write_text(source(range(count), release))
        for agent in load([str(path)]):
            catalog.apply(Deployed(at=0, time=datetime.now(UTC), contracts=(agent.contract,)))
    (folder / "handfast.json").write_text(catalog.snapshot().text())
    (folder / "everybody.py").write_text(source(range(count), 3, "added: int"))
    (folder / "one.py").write_text(source([1], 3, "added: int"))
    versions = len({party.spec.type for party in catalog.history.values() if party.role == "writes"})
    everybody, one = seconds(folder, "everybody.py"), seconds(folder, "one.py")
    print(f"{count} agents, {versions} event versions: all changed {everybody:.2f} s, one changed {one:.2f} s")


if __name__ == "__main__":
    for agents in (50, 100, 200, 400, 800):
        with tempfile.TemporaryDirectory() as work:
            measure(agents, Path(work))
