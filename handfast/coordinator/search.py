"""Checks the filters of a search for runs, and turns what the index finds into views."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import get_args

from handfast.bus.log import Log
from handfast.bus.paging import checked_in_batches, head
from handfast.contracts.exceptions import UsageError, suggestion
from handfast.coordinator.recovery import Recovery
from handfast.coordinator.views.description import summary_view
from handfast.coordinator.views.models import ListedRun
from handfast.core.catalog import Catalog
from handfast.core.labels import checked
from handfast.core.run import RunTree, Status
from handfast.core.summary import Search, Summary, summarise
from handfast.engine.index import RunIndex, with_text

_STATUSES: tuple[str, ...] = get_args(Status)


def search_for(
    catalog: Catalog,
    labels: Mapping[str, str] | None,
    status: str | None,
    event_type: str | None,
    waiting_on: str | None,
    code: str | None,
    since: datetime | float | None,
    until: datetime | float | None,
    id_prefix: str | None,
) -> Search:
    """Return the search that a user's filters stand for. Raises UsageError."""
    texts = {"status": status, "type": event_type, "waiting_on": waiting_on, "code": code, "id_prefix": id_prefix}
    for name, value in texts.items():
        if not isinstance(value, str | None):
            raise UsageError(f"{name}={value!r:.100} must be text.")
    if status is not None and status not in _STATUSES:
        hint = suggestion(status, _STATUSES) or f" A run's status is one of {', '.join(_STATUSES)}."
        raise UsageError(f"there is no status {status!r:.100}.{hint}")
    agent = None if waiting_on is None else catalog.log_name(waiting_on)
    times = _posix("since", since, -math.inf), _posix("until", until, math.inf)
    return Search(checked(labels), status, event_type, agent, code, *times, id_prefix or "")


def _posix(name: str, time: datetime | float | None, default: float) -> float:
    if time is None:
        return default
    if isinstance(time, int | float) and not math.isnan(time):
        return time
    with contextlib.suppress(OverflowError, OSError, ValueError):
        if isinstance(time, datetime):
            return time.timestamp()
    raise UsageError(f"{name}={time!r:.100} must be a datetime or a POSIX time.")


@dataclass
class Finder:
    log: Log
    index: RunIndex
    recovery: Recovery
    catalog: Catalog

    async def newest(self, search: Search, limit: int, before: int | None, alive: Counter[str]) -> list[ListedRun]:
        if limit < 1:
            raise UsageError(f"the limit is {limit}, and must be 1 or more.")
        return [self._listed(one, one.seq, alive) async for one in head(self.index.find(search, before), limit)]

    async def failed(self, search: Search, limit: int, past: int | None, alive: Counter[str]) -> list[ListedRun]:
        async def view(found: tuple[RunTree, int]) -> ListedRun | None:
            tree, position = found
            if not (tree.root and search.may_match(summary := await with_text(self.log, summarise(tree), tree.root))):
                return None
            return self._listed(summary, position, alive)

        return await checked_in_batches(self.recovery.failed_runs(code=search.code, past=past), view, limit)

    def _listed(self, summary: Summary, position: int, alive: Counter[str]) -> ListedRun:
        return ListedRun(**dict(summary_view(summary, self.catalog, alive, self.log.now())), position=position)
