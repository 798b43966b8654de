"""This module knows which versions of nats-server can be used, and the faults of those that can."""

from __future__ import annotations

import re
from typing import NamedTuple

from handfast.contracts.exceptions import BusError


class Version(NamedTuple):
    major: int
    minor: int
    patch: int

    @classmethod
    def parse(cls, text: str) -> Version:
        """A pre-release counts as the version that it leads to."""
        found = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
        return cls(*map(int, found.groups())) if found else cls(0, 0, 0)

    def __str__(self) -> str:
        return ".".join(map(str, self))


OLDEST_SERVER = Version(2, 12, 2)
NEW_SNAPSHOTS = Version(2, 15, 0)
"""From this version on, a snapshot has a format that earlier ones cannot restore."""
QUICK_BATCHES = Version(2, 15, 0)
"""From this version on, an atomic batch is synced once, and not after each of its messages."""
_FIRST_WITH_THE_GUARD = Version(2, 12, 0)


class Fault(NamedTuple):
    """A fault of nats-server that can harm a mesh. nats-server's own history is the source of each."""

    effect: str
    last: dict[int, int]
    """For each minor version of 2 that has the fault, this is the last patch that is known to have it."""
    first_patch: int = 0
    needs_a_cluster: bool = False


_FAULTS = (
    Fault("it compacts a file without syncing it, so a power failure can lose acknowledged writes", {12: 15, 14: 5}),
    Fault("a node can fall out of step with the others while a backup is taken", {12: 2}, needs_a_cluster=True),
    Fault(
        "a stream's consumers can be lost at a restart after the stream was changed",
        {12: 5},
        first_patch=5,
        needs_a_cluster=True,
    ),
    Fault("a consumer can stall on messages that were removed while it held them", {12: 6}, needs_a_cluster=True),
    Fault("a node whose store is full skips catching up, and stays out of step", {12: 11, 14: 2}, needs_a_cluster=True),
    Fault("it can damage a file of an encrypted or compressed store when it compacts it", {12: 11, 14: 2}),
)


def faults_of(version: Version, *, is_clustered: bool) -> list[str]:
    """Return what is known to go wrong in a version that can be used."""
    return [
        fault.effect
        for fault in _FAULTS
        if version.major == 2
        and fault.first_patch <= version.patch <= fault.last.get(version.minor, -1)
        and (is_clustered or not fault.needs_a_cluster)
    ]


def check_version(version: Version, address: str) -> None:
    """Raises BusError if a step could have two outcomes on this version."""
    if version < OLDEST_SERVER:
        fault = "ignore" if version < _FIRST_WITH_THE_GUARD else "can overlook"
        raise BusError(
            f"the server at {address} is nats-server {version}. Upgrade it to {OLDEST_SERVER} or newer: older ones "
            f"{fault} the guard that gives a step one outcome, and would store two."
        )
