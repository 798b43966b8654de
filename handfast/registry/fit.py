"""This module checks whether a reader can read a writer's events, after the declared changes between versions.

The compatibility gate and `Conversions` both use it. It does no I/O.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

# The prover in `compat` loads on first use, so commands that only read start without it.
from handfast.contracts import compat, expressions, jsontext
from handfast.contracts.contract import EventSpec
from handfast.contracts.converters import nearest
from handfast.contracts.schema.allowance import one_type, within_budget
from handfast.contracts.schema.budget import TooLarge, limit
from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.schema.stored import of_one_model
from handfast.contracts.versions import edits
from handfast.contracts.versions.changes import Hops, is_declared, route
from handfast.contracts.versions.edits import CannotConvert, Edit, parse_path
from handfast.contracts.versions.reshape import Reshaped, nodes_at, reshape
from handfast.contracts.versions.scaling import for_reader

__all__ = ["LOST", "NO_CONVERTER", "Misfit", "alike", "has_field", "misfits", "model_for", "one_type"]

NO_CONVERTER = "no-converter"
LOST = "lost"

_STEPS_TO_TRACE = 200_000
_UNFOLLOWED = "What the writer used to send was not checked, because its conversion is too large to follow."


class Misfit(NamedTuple):
    """A misfit describes one way in which a writer's events may not be valid for a reader."""

    verdict: str
    kind: str
    path: str
    message: str
    example: Any = None
    other: str | None = None
    """If a rename is suspected, this is the field that the writer sends instead."""

    @property
    def is_proven(self) -> bool:
        return self.verdict in ("breaking", "lossy")


def model_for(reader: EventSpec, sent: int) -> EventSpec:
    """Return the spec that the reader decodes version `sent` with: its own, or the input of a Python converter."""
    models = {spec.version: spec for spec in (*reader.converts, reader)}
    return models[nearest(sent, reader.version, models)]


def misfits(writer: EventSpec, reader: EventSpec, hops: Hops, earlier: Sequence[EventSpec] = ()) -> list[Misfit]:
    """Return the problems that `reader` may have with the events of `writer`.

    `earlier` holds the specs that the writer's team wrote before, whose fields the reader may rely on.
    """
    reader = model_for(reader, writer.version)
    if writer.type == reader.type and (writer.emits, writer.accepts) == (reader.emits, reader.accepts):
        return []
    suppliers = [spec for spec in earlier if spec.version == reader.version][-1:] + list(earlier[-1:])
    found = _Pair(writer, reader, hops).misfits(suppliers)
    declared = is_declared(hops, writer.version, reader.version)
    found = [one if one.other is None else _as_a_rename(one, declared) for one in found]
    proven = {one.path for one in found if one.is_proven and one.other is None and one.kind != LOST}
    lost = {one.path: one for one in found if one.kind == LOST and one.path not in proven}
    found = [one for one in found if one.kind != LOST and (one.other is None or one.path not in lost)]
    found += lost.values()
    if not declared and any(one.is_proven for one in found):
        message = f"Nothing converts v{writer.version} to v{reader.version}, so each step would fail with NO_CONVERTER."
        found.append(Misfit("breaking", NO_CONVERTER, "", message))
    return found


def _as_a_rename(misfit: Misfit, declared: bool) -> Misfit:
    if not declared:
        return misfit._replace(other=None)
    # A reader declares only some fields, so a field that it ignores may be unrelated to one that it misses.
    return misfit._replace(verdict="lossy" if alike(misfit.path, misfit.other or "") else "warning")


class _Pair:
    """This class compares one writer with one reader. Only their schemas and the edits between them matter to it."""

    def __init__(self, writer: EventSpec, reader: EventSpec, hops: Hops) -> None:
        self._writer, self._reader, self._hops = writer, reader, hops
        self._route, self._way_back = self._route_from(writer), route(hops, reader.version, writer.version)

    def misfits(self, suppliers: list[EventSpec]) -> list[Misfit]:
        writers = [(spec.emits, self._route_from(spec)) for spec in (self._writer, *suppliers)]
        earlier = [one for position, one in enumerate(writers) if one not in writers[:position]][1:]
        question = (self._reader.accepts, self._writer.accepts, writers[0], earlier, self._way_back)
        return within_budget(question, lambda: self._misfits(earlier))

    def _misfits(self, earlier: list[tuple[Schema, list[Edit]]]) -> list[Misfit]:
        arriving = reshape(self._writer.emits, self._route)
        found = [Misfit(gap.verdict, "conversion", gap.path, f"{gap.message}.") for gap in arriving.gaps]
        if not arriving.is_complete:
            return found
        before = [reshape(emits, todo) for emits, todo in earlier]
        found += [
            Misfit("unproven", "gave-up", one.gaps[-1].path, _UNFOLLOWED) for one in before if not one.is_complete
        ]
        return found + self._compared(arriving, [one.schema for one in before if one.is_complete])

    def _route_from(self, spec: EventSpec) -> list[Edit]:
        return for_reader(route(self._hops, spec.version, self._reader.version), self._reader.accepts)

    def _compared(self, arriving: Reshaped, earlier: list[Schema]) -> list[Misfit]:
        comparison = compat.compare_stored(arriving.schema, self._reader.accepts, ignore_extras=True, earlier=earlier)
        findings = [
            finding
            for finding in comparison.findings
            if (finding.kind == LOST or not any(_within(finding.path, gap.path) for gap in arriving.gaps))
            and not (finding.kind == "omitted" and self._is_a_stand_in)
        ]
        with limit(_STEPS_TO_TRACE):
            return [self._misfit(finding) for finding in findings]

    @functools.cached_property
    def _is_a_stand_in(self) -> bool:
        """Whether the writer is anyone who writes JSON for a model. What they leave out is the reader's to fill in."""
        emits = self._writer.emits
        return "x-model" in emits and not of_one_model(emits, self._writer.accepts)

    def _misfit(self, finding: compat.Finding) -> Misfit:
        misfit = Misfit(finding.verdict, finding.kind, finding.path, finding.message)
        if finding.kind == "renamed":
            return misfit._replace(other=finding.other or "")
        if finding.verdict != "breaking":
            return misfit
        with contextlib.suppress(TooLarge, RecursionError):
            for sent in self._causes(finding) if self._route else [finding.example]:
                # The break is certain, but the writer's validators might refuse another part of this message.
                return misfit if self._probe.is_up_to_code(sent) else misfit._replace(example=sent)
        if not self._route:
            return misfit
        message = f"After its conversion, {finding.path or 'the message'} is not known to fit. {finding.message}"
        return misfit._replace(verdict="unproven", message=message)

    @functools.cached_property
    def _probe(self) -> compat.Probe:
        return compat.Probe(self._writer.emits, self._reader.accepts)

    def _causes(self, finding: compat.Finding) -> Iterator[Any]:
        """Yield messages that the writer can send, and that the reader refuses at this path once they are converted."""
        typed = expressions.typing_for(self._writer.emits, lax=True)
        for sent in self._candidates(finding.example):
            with contextlib.suppress(CannotConvert):
                arrived = json.loads(edits.convert(json.dumps(sent).encode(), self._route, typed))
                if self._probe.may_send(sent) and self._probe.is_refused(arrived, parse_path(finding.path)):
                    yield sent

    def _candidates(self, arrived: Any) -> Iterator[Any]:
        """Yield the example of a converted event as it may have been sent, and then plain messages of the writer's."""
        value = expressions.typing_for(self._reader.accepts, lax=True)(copy.deepcopy(arrived))
        for edit in for_reader(self._way_back, self._writer.emits):
            with contextlib.suppress(CannotConvert):
                edits.apply(edit, value)
        yield json.loads(json.dumps(self._probe.repaired(json.loads(jsontext.dumps(value)))))
        yield from self._plain_messages

    @functools.cached_property
    def _plain_messages(self) -> list[Any]:
        return self._probe.values()


def has_field(spec: EventSpec, path: str) -> bool:
    return bool(nodes_at(spec.accepts, parse_path(path)))


def alike(one: str, other: str) -> bool:
    shorter, longer = sorted(
        (re.sub(r"[^a-z0-9]", "", path.rpartition(".")[2].lower()) for path in (one, other)), key=len
    )
    return (len(shorter) > 2 and shorter in longer) or SequenceMatcher(None, shorter, longer).ratio() >= 0.75


def _within(path: str, outer: str) -> bool:
    return path == outer or path.startswith((f"{outer}.", f"{outer}["))
