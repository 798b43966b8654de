"""This module finds what a reader would silently lose, where the two models alone do not show it.

A field that the reader misses looks like one that was never sent, until the registry's other models of the type are
taken into account. The gate asks this of every pair, and so does each read that the gate has not seen. There is no I/O.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from handfast.contracts.contract import EventSpec
from handfast.contracts.versions.changes import Add, Change, Hops, Move, Remove, Retype, route
from handfast.contracts.versions.edits import EACH, Evaluate, Relocate, path_text
from handfast.contracts.versions.reshape import reshape
from handfast.core.lineage import Lineage
from handfast.core.snapshot import Party
from handfast.registry.fit import LOST, Misfit, has_field, misfits

REDEFINED = "redefined"
_NOT_A_LOST_FIELD = ("duplicates", "secret")
_MOST_EARLIER_MODELS = 20
_LIKELY_A_RENAME = 0.6


def misfits_of_an_event(
    writer: Party, reader: EventSpec, lineage: Lineage, was: Sequence[EventSpec] = ()
) -> list[Misfit]:
    """Return the problems that a reader may have with a registered writer's events. `was` has its old models."""
    found = misfits(writer.spec, reader, hops := lineage.hops(reader), lineage.before(writer))
    return _with_renames_settled(found, reader.version, hops, like_the_reader=lineage.kin(writer), like_the_writer=was)


def misfits_of_a_request(
    sent: EventSpec, taken: EventSpec, hops: Hops, others: Sequence[EventSpec], was: Sequence[EventSpec] = ()
) -> list[Misfit]:
    """Return the problems that an agent may have with what a caller sends.

    `others` has the agent's other input models, and `was` has the caller's old ones.
    """
    found = misfits(sent, taken, hops)
    return _with_renames_settled(found, taken.version, hops, like_the_reader=was, like_the_writer=others)


def _with_renames_settled(
    found: list[Misfit],
    version: int,
    hops: Hops,
    *,
    like_the_reader: Sequence[EventSpec],
    like_the_writer: Sequence[EventSpec],
) -> list[Misfit]:
    """A suspected rename is a real one if either side has had a model with the other's name in place of its own."""

    def any_has(specs: Sequence[EventSpec], wanted: str, instead: str) -> bool:
        models = (
            one.but(accepts=reshape(one.accepts, route({**hops, **one.changes}, one.version, version)).schema)
            for one in specs
        )
        return any(has_field(model, wanted) and not has_field(model, instead) for model in models)

    def is_real(path: str, other: str) -> bool:
        return any_has(like_the_reader, path, other) or any_has(like_the_writer, other, path)

    return [
        _confirmed(one) if one.kind == "renamed" and one.other and is_real(one.path, one.other) else one
        for one in found
    ]


def _confirmed(misfit: Misfit) -> Misfit:
    return misfit._replace(verdict="lossy", other=None)


def losses_of_a_read(writer: Party, reader: EventSpec, lineage: Lineage, was: Sequence[EventSpec]) -> list[Misfit]:
    """The gate compares each model with the one before it. A read that it never saw may have missed several."""
    # Where nobody else has declared changes for the writer's version, its values mean what they did before.
    unsaid = {n: () for n, made in reader.changes.items() if n <= writer.spec.version and alters_values(made)}
    standing = unsaid | lineage.hops_up_to(writer.spec.version) | lineage.written_hops
    found = [*misfits_of_an_event(writer, reader, lineage, was), *redefinitions(reader, standing)]
    for earlier in list({spec.digest: spec for spec in lineage.before(writer)}.values())[-_MOST_EARLIER_MODELS:]:
        found += [one for one in misfits(writer.spec, reader, lineage.hops(reader), [earlier]) if one.kind == LOST]
    return silent(found)


def silent(found: Sequence[Misfit]) -> list[Misfit]:
    """Return one misfit for each field that would be lost with no error.

    A read that fails costs more than a finding does, so a rename that only the names suggest must be a likely one.
    """
    lossy = (one for one in reversed(found) if one.verdict == "lossy" and one.kind not in _NOT_A_LOST_FIELD)
    lossy = (one for one in lossy if not one.other or _likeness(one.path, one.other) >= _LIKELY_A_RENAME)
    return sorted({one.path: one for one in lossy}.values(), key=lambda one: one.path)


def _likeness(one: str, other: str) -> float:
    first, second = (path.rpartition(".")[2].replace("_", "").lower() for path in (one, other))
    return SequenceMatcher(None, first, second).ratio()


def misfits_of_plain_json(hops: Hops, sent: int, expected: int) -> list[Misfit]:
    """A reader that takes an event's JSON as it is written gets no conversion."""
    changes = [change for change in between(hops, sent, expected) if not isinstance(change, Add)]
    message = "The caller takes the JSON as it is written, so nothing would undo {!r} for it."
    return [Misfit("lossy", "untyped", "", message.format(change)) for change in changes[:1]]


def redefinitions(reader: EventSpec, standing: Hops) -> Iterator[Misfit]:
    for version in disagreements(reader, standing):
        message = (
            f"version {version} is registered with the changes {list(standing[version])!r}, "
            f"and this model declares {list(reader.changes[version])!r}."
        )
        yield Misfit("lossy", REDEFINED, f"v{version}", message)


def disagreements(partial: EventSpec, standing: Hops) -> list[int]:
    """Return the versions for which a model declares other changes than these.

    The model may have only some of the event's fields, and need not declare the changes of the others.
    """
    return [
        version
        for version, own in partial.changes.items()
        if version in standing and not _agree(own, standing[version], partial, version)
    ]


def are_the_same(one: Sequence[Change], other: Sequence[Change]) -> bool:
    """The order counts only among changes of the same field, and a Rename is the same as a Move."""
    return all(_of_field(one, field) == _of_field(other, field) for field in _fields(one) | _fields(other))


def _agree(own: Sequence[Change], standing: Sequence[Change], partial: EventSpec, version: int) -> bool:
    fields = _fields(own) | _fields(standing)
    if version == partial.version:  # In a later version, the model may know a field by another name.
        fields = _fields(own) | {field for field in fields if has_field(partial, field)}
    return all(_of_field(own, field) == _of_field(standing, field) for field in fields)


def _fields(changes: Sequence[Change]) -> set[str]:
    """Return the paths of the fields that these changes set or take away."""
    fields = set[str]()
    for edit in (*route({2: changes}, 1, 2), *route({2: changes}, 2, 1)):
        paths = [(*edit.path, name) for name, _ in edit.fields] if isinstance(edit, Evaluate) else [edit.path]
        paths += [edit.source] if isinstance(edit, Relocate) else []
        fields |= {path_text(path[:-1] if path[-1] == EACH else path) for path in paths}
    return fields


def _of_field(changes: Sequence[Change], field: str) -> list[object]:
    touching = [change for change in changes if any(_overlap(field, other) for other in _fields([change]))]
    return [route({2: touching}, 1, 2), route({2: touching}, 2, 1)]


def _overlap(one: str, other: str) -> bool:
    shorter, longer = sorted((one, other), key=len)
    return longer == shorter or longer.startswith((f"{shorter}.", f"{shorter}["))


def alters_values(changes: Sequence[Change]) -> bool:
    """Return whether a value means something else after these changes, which no comparison of shapes can notice."""
    return not all(isinstance(change, Move | Add | Remove | Retype) for change in changes)


def between(hops: Hops, one: int, other: int) -> list[Change]:
    """Return the changes that lie between two versions."""
    return [change for number in sorted(hops) if min(one, other) < number <= max(one, other) for change in hops[number]]
