"""This module checks whether a reader can read a writer's events, after the declared changes between versions.

The compatibility gate and `Conversions` both use it. It does no I/O.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from handfast.contracts import compat  # The prover loads on first use, so commands that only read start without it.
from handfast.contracts.contract import EventSpec
from handfast.contracts.converters import nearest
from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.versions.changes import Hops, is_declared, route
from handfast.contracts.versions.edits import Drop, parse_path
from handfast.contracts.versions.reshape import Reshaped, reshape

NO_CONVERTER = "no-converter"
LOST = "lost"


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
    arriving, declared = _arriving(writer, reader, hops), is_declared(hops, writer.version, reader.version)
    found = [Misfit(gap.verdict, "conversion", gap.path, f"{gap.message}.") for gap in arriving.gaps]
    for finding in compat.compare_stored(arriving.schema, reader.accepts).findings:
        if any(_within(finding.path, gap.path) for gap in arriving.gaps):
            continue
        if finding.verdict == "breaking" and any(_within(finding.path, path) for path in arriving.guessed):
            message = f"After its conversion, {finding.path} is not known to fit. {finding.message}"
            found.append(Misfit("unproven", finding.kind, finding.path, message))
        elif finding.kind == "renamed" and declared:
            # A reader declares only some fields, so a field that it ignores may be unrelated to one that it misses.
            verdict = "lossy" if alike(finding.path, finding.other or "") else "warning"
            found.append(Misfit(verdict, finding.kind, finding.path, finding.message, other=finding.other or ""))
        else:
            found.append(Misfit(finding.verdict, finding.kind, finding.path, finding.message, finding.example))
    proven = {misfit.path for misfit in found if misfit.is_proven and misfit.other is None}
    lost = {misfit.path: misfit for misfit in _lost(arriving, reader, hops, earlier) if misfit.path not in proven}
    found = [misfit for misfit in found if misfit.other is None or misfit.path not in lost] + [*lost.values()]
    if not declared and any(misfit.is_proven for misfit in found):
        message = f"Nothing converts v{writer.version} to v{reader.version}, so each step would fail with NO_CONVERTER."
        found.append(Misfit("breaking", NO_CONVERTER, "", message))
    return found


def _arriving(writer: EventSpec, reader: EventSpec, hops: Hops) -> Reshaped:
    return reshape(writer.emits, route(hops, writer.version, reader.version))


def _lost(arriving: Reshaped, reader: EventSpec, hops: Hops, earlier: Sequence[EventSpec]) -> Iterator[Misfit]:
    """Yield a misfit for each field that used to be sent, and for which the reader would now silently use a default."""
    if not earlier or (strict := _all_required(reader.accepts)) == reader.accepts:
        return
    if missing := _missing(arriving.schema, strict):
        suppliers = [spec for spec in earlier if spec.version == reader.version][-1:] + list(earlier[-1:])
        never_sent = set.intersection(*(_missing(_arriving(spec, reader, hops).schema, strict) for spec in suppliers))
        for path in sorted(missing):
            if not any(_within(path, other) for other in never_sent):
                yield Misfit("lossy", LOST, path, f"{path} is no longer sent, so the reader would take its default.")


def _missing(emits: Schema, accepts: Schema) -> set[str]:
    return {finding.path for finding in compat.compare_stored(emits, accepts).findings if finding.kind == "missing"}


def _all_required(node: Any) -> Any:
    if isinstance(node, list):
        return [_all_required(item) for item in node]
    if not isinstance(node, dict):
        return node
    strict = {
        key: value if key in ("const", "enum", "default") else _all_required(value) for key, value in node.items()
    }
    if node.get("type") == "object" and isinstance(node.get("properties"), dict):
        strict["properties"] = {name: _all_required(value) for name, value in node["properties"].items()}
        if len(node.get("required", ())) < len(node["properties"]):
            strict["required"] = list(node["properties"])
    return strict


def has_field(spec: EventSpec, path: str) -> bool:
    return not reshape(spec.accepts, [Drop(parse_path(path))]).idle


def alike(one: str, other: str) -> bool:
    shorter, longer = sorted(
        (re.sub(r"[^a-z0-9]", "", path.rpartition(".")[2].lower()) for path in (one, other)), key=len
    )
    return (len(shorter) > 2 and shorter in longer) or SequenceMatcher(None, shorter, longer).ratio() >= 0.75


def _within(path: str, outer: str) -> bool:
    return path == outer or path.startswith((f"{outer}.", f"{outer}["))
