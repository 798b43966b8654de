"""This module turns a misfit between a writer and a reader into a finding, with the fix that suits the case."""

from __future__ import annotations

import functools

from handfast.contracts.contract import EventSpec
from handfast.contracts.versions.changes import Change, Hops, as_code, route
from handfast.contracts.versions.reshape import reshape
from handfast.core.lineage import Lineage
from handfast.core.snapshot import Party
from handfast.registry.fit import NO_CONVERTER, Misfit, misfits
from handfast.registry.gate.findings import Affected, Finding, misfit_id
from handfast.registry.gate.suggestions import guess_changes

UNKNOWN = {"reads": "any reader of the old model", "writes": "any writer of the old model"}
QUEUED = "whoever sent the events in its queue"


class Meeting:
    """A writer meets a reader. `subject` is the checked party that findings are about, and `was` its former model."""

    def __init__(self, writer: Party, reader: Party, subject: Party, was: EventSpec | None, lineage: Lineage) -> None:
        self._writer, self._reader, self._subject, self._was, self._lineage = writer, reader, subject, was, lineage

    def finding(self, misfit: Misfit) -> Finding:
        writer, reader, subject = self._writer, self._reader, self._subject
        changes = self._changes if misfit.is_proven else None
        free = max(self._lineage.highest_version, writer.spec.version) + 1
        return Finding(
            id=misfit_id(misfit, writer.spec.name, "others" if reader.name in UNKNOWN.values() else reader.name),
            verdict=misfit.verdict,
            agent=subject.name,
            message=f"{writer.spec.type} from {writer}, read as v{reader.spec.version} by {reader}: {misfit.message}",
            fix=f"if the meanings are unchanged, declare the event with {changes}"
            if changes
            else _advice(misfit, subject is writer, writer, reader, free),
            note=note_on(writer if subject is reader else reader),
            affects=[Affected.of(reader)],
            event=writer.spec.name,
            path=misfit.path,
            example=misfit.example,
            changes=changes,
        )

    @functools.cached_property
    def _changes(self) -> str | None:
        return _working_changes(self._writer, self._reader, self._subject, self._was, self._lineage)


def note_on(other: Party) -> str | None:
    """Return why a party that no current contract has still counts, and how that ends."""
    if other.has_runs:
        until = "its runs have completed, or have been cancelled and undone"
        return f"this is an earlier version of the flow {other.name}. It counts until {until}."
    if other.use:
        who = f"the program {other.program}" if other.program else other.name
        return f"{who} was seen to use this model. If it no longer does, run `handfast retire {other.use}`."
    if other.owner is None and other.name not in (*UNKNOWN.values(), QUEUED):
        return f"if the publisher {other.name} is gone, run `handfast retire {other.name}`."
    return None


def _working_changes(
    writer: Party, reader: Party, subject: Party, was: EventSpec | None, lineage: Lineage
) -> str | None:
    """Return keywords for the subject's model, if it has changed in a way that declared changes can bridge."""
    new, other = subject.spec, reader if subject is writer else writer
    old = was if was and was.digest != new.digest else other.spec
    if subject not in (writer, reader) or old.version > new.version:
        return None
    if old.version == new.version and (not was or (subject is reader and not lineage.is_only_called(new.version))):
        return None  # Only whoever writes an event can give it a new version, unless nobody but callers does.
    version = max(new.version, old.version + 1)
    if version > new.version and version <= lineage.highest_version:
        return None  # That version is taken, and only the author knows how this model relates to it.
    guess: dict[int, tuple[Change, ...]] = dict.fromkeys(range(old.version + 1, version), ())
    guess |= {number: changes for number, changes in new.changes.items() if number > old.version}
    so_far = old.but(emits=reshape(old.emits, route(guess, old.version, version)).schema)
    guess[version] = (*guess.get(version, ()), *guess_changes(so_far, new))
    bumped = new.but(version=version)
    hops: Hops = lineage.hops(reader.spec) | guess
    pair = (bumped, reader.spec) if subject is writer else (writer.spec, bumped)
    if any(one.is_proven or one.kind == "gave-up" for one in misfits(*pair, hops, lineage.before(writer))):
        return None
    return f"version={version}, {as_code(new.changes | guess)}"


def _advice(misfit: Misfit, writer_changed: bool, writer: Party, reader: Party, free: int) -> str:
    if misfit.kind == NO_CONVERTER:
        return "declare changes= for each version between the two, or give the reader a @converter."
    if misfit.kind == "gave-up":
        return "let the reader declare only the fields that it uses, or accept this finding if the two agree."
    if misfit.verdict == "unproven":
        return "give both sides the same rule, or accept this finding if you know that they agree."
    if writer_changed:
        return (
            f"keep what was sent, bridge it with changes= in version {free}, or have {reader} stop relying on it first."
        )
    return f"go on accepting what is sent, or have {writer} change first, and deploy once its older events are handled."
