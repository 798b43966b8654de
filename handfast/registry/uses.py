"""This module stores the uses that no contract declares, as rows of the table.

They are not records of the registry, because they are renewed, and they lapse. A use that is stored just after the gate
has looked is the same as one that begins just after the deploy, and its read then refuses to lose a field.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import sys
import time
import uuid
from collections.abc import Callable, Hashable
from contextvars import Context
from pathlib import Path

from cachetools import LRUCache
from pydantic import BaseModel

from handfast.bus.client import Bus
from handfast.bus.ledger import BLOB_FOLDER
from handfast.contracts.exceptions import BusError
from handfast.core.catalog import Catalog
from handfast.core.facts import run_token
from handfast.core.uses import DAY, Sighting, Use, loaded_models, replaced
from handfast.settings import UNNAMED

logger = logging.getLogger("handfast")

_SECTION = "uses"
_BETWEEN_RENEWALS = 600.0
_CLIENT_ROWS_KEPT_FOR = int(400 * DAY)
"""A row outlasts its use, so that a job which comes back is known to be no one-off."""
_USES_REMEMBERED = 4096


class _Row(BaseModel):
    format: int = 1
    use: Use | None = None
    blob: str = ""
    """A use that is too large for one message is in the object store under this name."""
    first: float
    last: float = 0
    process: str = ""
    contract: str = ""
    loaded: dict[str, list[str]] = {}


class Renewals:
    """This class remembers when this process last stored each of its uses."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._stored: LRUCache[Hashable, tuple[float, int]] = LRUCache(_USES_REMEMBERED)

    def take_if_due(self, key: Hashable) -> bool:
        """Return whether a use is to be stored now, because it is new, is getting old, or may have been retired."""
        renew_at, retirements = self._stored.get(key) or (-math.inf, 0)
        if time.monotonic() < renew_at and retirements == self._catalog.retirements:
            return False
        self._stored[key] = time.monotonic() + _BETWEEN_RENEWALS, self._catalog.retirements
        return True


class Uses:
    def __init__(self, bus: Bus, catalog: Catalog) -> None:
        self._bus, self._catalog = bus, catalog
        self.process = uuid.uuid4().hex
        """A service sets this to the id by which its process answers pings."""
        self._renewals, self._storing = Renewals(catalog), set[asyncio.Task[bool]]()
        self._has_complained = False

    def note(self, key: Hashable, make: Callable[[], Use], contract: str = "") -> None:
        """Store a use in the background, unless this process has lately stored the one with this key."""
        if self._renewals.take_if_due(key):
            self._storing.add(task := asyncio.create_task(self.store(make(), contract), context=Context()))
            task.add_done_callback(self._storing.discard)

    async def settle(self) -> None:
        """Give the uses that are being stored a moment to arrive. A full store must not hold up a read."""
        if self._storing:
            await asyncio.wait(self._storing, timeout=1)

    def close(self) -> None:
        for task in self._storing:
            task.cancel()

    async def store(self, use: Use, contract: str = "") -> bool:
        """Return whether it was stored. The work that makes the use goes on either way."""
        bus = self._bus
        try:
            now = bus.log.now()
            row = _parse((await bus.table.get(_key(use))).value) or _Row(first=now, use=use)
            if row.use and len(data := use.model_dump_json().encode()) > bus.blobs.largest_body:
                row.use, row.blob = None, await bus.blobs.put(BLOB_FOLDER, data, is_urgent=True)
            row.last, row.process, row.contract = now, self.process, contract
            row.loaded = loaded_models({spec.name for spec in use.own_models}) if use.user != UNNAMED else {}
            kept_for = _CLIENT_ROWS_KEPT_FOR if use.program else None
            await bus.table.put(_key(use), row.model_dump_json().encode(), kept_for=kept_for)
        except BusError as error:
            if not self._has_complained:
                logger.warning("the gate cannot protect what %s reads until that is registered: %s", use.user, error)
            self._has_complained = True
            return False
        return True

    async def counts(self, use: Use) -> bool:
        sighting = await self._sighting((await self._bus.table.get(_key(use))).value)
        return sighting is not None and sighting.lapses_at > self._bus.log.now()

    async def remove(self, use: Use) -> None:
        await self._bus.table.put(_key(use), b"", kept_for=1)

    async def stored(self, user: str | None = None) -> list[Sighting]:
        """Return every use that has a row, or those of one user, by id."""
        rows = [row async for row in self._bus.table.rows(f"{_SECTION}.*.*.*.{run_token(user) if user else '*'}.*.*")]
        found = [sighting for row in rows if (sighting := await self._sighting(row.value))]
        return sorted(found, key=lambda one: one.use.id)

    async def counting(self) -> list[Sighting]:
        """Return the uses that the gate protects."""
        now = self._bus.log.now()
        found = [one for one in await self.stored() if one.lapses_at > now and self._has_its_user(one.use)]
        outdated = {one.use.id: one for one in (*replaced(found, UNNAMED), *filter(self._is_declared_now, found))}
        alive = await asyncio.gather(*map(self.is_at_work, outdated.values()))
        gone = {name for name, is_alive in zip(outdated, alive, strict=True) if not is_alive}
        return [one for one in found if one.use.id not in gone]

    async def is_at_work(self, sighting: Sighting) -> bool:
        """Return whether the replica that last made an agent's use is alive."""
        is_a_replica = not sighting.use.program and sighting.process.replace("-", "").isalnum()
        return is_a_replica and await self._bus.presence.answers(sighting.process)

    def _has_its_user(self, use: Use) -> bool:
        agent = self._catalog.agents.get(use.user)
        return bool(use.program) or (agent is not None and not agent.is_released)

    def _is_declared_now(self, sighting: Sighting) -> bool:
        if (
            sighting.use.program
            or (contract := self._catalog.agents[sighting.use.user].contract).digest == sighting.contract
        ):
            return False
        return sighting.use.is_declared_in(contract, [self._catalog.log_name(name) for name in contract.called])

    async def _sighting(self, value: bytes) -> Sighting | None:
        with contextlib.suppress(ValueError):  # A row that handfast did not write is ignored.
            row = _Row.model_validate_json(value)
            use = row.use or Use.model_validate_json(await self._bus.blobs.get(row.blob))
            if use.models:
                return Sighting(use=use, **row.model_dump(include={"first", "last", "process", "contract", "loaded"}))
        return None


def _key(use: Use) -> str:
    """The user stands where an agent does in the table's other keys, so that an agent's permissions cover this one."""
    return f"{_SECTION}.{use.digest}.-.-.{run_token(use.user)}.-.-"


def _parse(value: bytes) -> _Row | None:
    with contextlib.suppress(ValueError):
        return _Row.model_validate_json(value)
    return None


def program_name() -> str:
    """Return what a person would call this program: its module if it was run with -m, and otherwise its script."""
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", "").removesuffix("__main__").rstrip(".")
    name = module or Path(getattr(main, "__file__", "")).name or "python"
    return "".join(filter(str.isprintable, name))[:100] or "python"
