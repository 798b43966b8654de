"""What a comparison returns, and the doubts that it is made from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from handfast.contracts.schema.budget import Exhausted, TooLarge, count

Path = tuple[str, ...]
ITEM, ANY_KEY = "[]", "*"
GAVE_UP = "gave-up"
"""This is the kind of a finding that marks a place which the check did not finish."""
OMITTED = "omitted"
"""This is the kind of a finding about a value that the writer leaves out, and the reader fills in differently."""
MOVED = "moved"
"""This is the kind of a finding about a name that stands for one value in the writer and another in the reader."""


@dataclass(frozen=True)
class Finding:
    """A finding is one place where a reader may not get what a writer sends."""

    path: str
    """Dotted keys as they are sent, such as `lines[].count`. Empty for the whole message."""
    message: str
    verdict: str
    kind: str
    other: str | None = None
    """For `missing` and `renamed`, the writer's path that seems to hold the same value."""
    example: Any = None
    """For a break, a whole message that the writer can emit and the reader rejects."""

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Comparison:
    """A comparison holds the findings about one writer and one reader, and their verdict."""

    findings: tuple[Finding, ...] = ()

    @property
    def verdict(self) -> str:
        """The worst of the findings: `breaking`, then `lossy`, then `unproven`. With none, `compatible`."""
        found = {finding.verdict for finding in self.findings}
        return next((verdict for verdict in ("breaking", "lossy", "unproven") if verdict in found), "compatible")


@dataclass(frozen=True)
class Doubt:
    """Something that could not be proved. It is a break only once one of its suspects is verified."""

    kind: str
    problem: str
    """The rest of a sentence whose subject is the path."""
    suspects: Callable[[], Iterable[Any]] = tuple
    path: Path = ()
    other: Path | None = None
    lossy: bool = False
    guarded: bool = False
    """The writer's own code may keep the suspects from being sent."""

    @property
    def is_about_meaning(self) -> bool:
        """Whether the doubt stands even if the reader is known to accept every message."""
        return self.lossy or self.kind in (OMITTED, GAVE_UP)

    def under(self, step: str, embed: Callable[[Any], Iterable[Any]]) -> Doubt:
        """The same doubt, as seen from the array or object around it."""
        count(2)

        def suspects() -> Iterator[Any]:
            for suspect in self.suspects():
                yield from embed(suspect)

        return replace(self, suspects=suspects, path=(step, *self.path), other=self.other and (step, *self.other))

    def or_else(self, other: Doubt) -> Doubt:
        """The same doubt, with the other's suspects after its own."""

        def suspects() -> Iterator[Any]:
            yield from islice(self.suspects(), 100)
            yield from other.suspects()

        return replace(self, suspects=suspects)


OUT_OF_STEPS = Doubt(GAVE_UP, "was not checked to the end, because the comparison reached its limit of work")
TOO_LARGE = Doubt(GAVE_UP, "has too many alternatives, or is nested too deeply, to be compared")


def gathered(*streams: Iterable[Doubt]) -> list[Doubt]:
    """Return the doubts of these streams. If one is too large, keep what was found and add a doubt that says so."""
    found: list[Doubt] = []
    try:
        for stream in streams:
            for doubt in stream:
                found.append(doubt)
    except TooLarge as error:
        found.append(OUT_OF_STEPS if isinstance(error, Exhausted) else TOO_LARGE)
    return found


def refuses(doubts: Iterable[Doubt]) -> bool:
    return any(not doubt.lossy and doubt.kind != OMITTED for doubt in doubts)


def dotted(path: Path) -> str:
    return "".join(step if step == ITEM or not index else f".{step}" for index, step in enumerate(path))
