"""This module decides which trials make up one round of the comparison.

A trial measures one system on one workload at one concurrency. Each workload is tried twice: under load for its
throughput, and one run at a time for its latency.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """A workload's settings say how hard and for how long it is driven."""

    peer_workload: str
    """The peers run this workload in its place, because `calls` and `scatter` exist only in handfast."""
    concurrency: int
    warmup_runs: int = 4
    seconds_under_load: float = 6
    seconds_alone: float = 6


WORKLOADS = {
    "R": Workload("R", concurrency=64, warmup_runs=20, seconds_under_load=10, seconds_alone=5),
    "chain": Workload("chain", concurrency=64),
    "calls": Workload("chain", concurrency=64),
    "map": Workload("map", concurrency=8),
    "scatter": Workload("map", concurrency=8),
}


@dataclass(frozen=True)
class System:
    """A system has a server, a script for workload R, and a script for the other shapes. It may lack either script."""

    server: str
    renewal_script: str | None
    shapes_script: str | None
    options: tuple[str, ...] = ()


SYSTEMS = {
    "handfast": System("nats", "renewal_handfast.py", "shapes_handfast.py"),
    "floor": System("nats", "renewal_floor.py", "shapes_floor.py"),
    "floor-replies": System("nats", None, "shapes_floor.py", options=("--unstored-calls",)),
    "langgraph": System("postgres", "renewal_langgraph.py", "shapes_langgraph.py"),
    "dbos": System("postgres", "renewal_dbos.py", "shapes_dbos.py"),
    "temporal": System("temporal", "renewal_temporal.py", None),
}
DEFAULT_SYSTEMS = [name for name in SYSTEMS if name != "floor-replies"]


@dataclass(frozen=True)
class Trial:
    """A trial is one execution of a system's script, on a fresh server."""

    system: str
    workload: str
    script: str
    concurrency: int
    seconds: float

    @property
    def arguments(self) -> list[str]:
        """Return the command-line arguments of the trial's script."""
        return [
            f"--workload={self.workload}",
            f"--concurrency={self.concurrency}",
            f"--seconds={self.seconds}",
            f"--warmup={WORKLOADS[self.workload].warmup_runs}",
            *SYSTEMS[self.system].options,
        ]


def equivalent_workload(system: str, workload: str) -> str:
    """Return the workload that this system runs when the given one is compared."""
    return workload if system == "handfast" else WORKLOADS[workload].peer_workload


def plan_round(systems: list[str], workloads: list[str], seconds: float | None) -> list[Trial]:
    """List one round's trials. A peer's trial that two workloads share is listed once."""
    trials = []
    for workload in workloads:
        for system in systems:
            trials += _trials_of(system, equivalent_workload(system, workload), seconds)
    return list(dict.fromkeys(trials))


def _trials_of(system: str, workload: str, seconds: float | None) -> list[Trial]:
    script = SYSTEMS[system].renewal_script if workload == "R" else SYSTEMS[system].shapes_script
    if script is None:
        return []
    settings = WORKLOADS[workload]
    return [
        Trial(system, workload, script, settings.concurrency, seconds or settings.seconds_under_load),
        Trial(system, workload, script, 1, seconds or settings.seconds_alone),
    ]
