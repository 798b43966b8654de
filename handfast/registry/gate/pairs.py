"""The gate's main part: every writer of an event type against every reader."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

from handfast.core.lineage import Lineage
from handfast.core.snapshot import Party
from handfast.registry.fit import Misfit, has_field
from handfast.registry.gate.advice import QUEUED, UNKNOWN, Meeting
from handfast.registry.gate.findings import Finding
from handfast.registry.gate.proposal import Proposal
from handfast.registry.losses import misfits_of_an_event


class Pairs:
    def __init__(self, proposal: Proposal) -> None:
        self._proposal = proposal
        self._fits: dict[tuple[object, ...], list[Misfit]] = {}
        self.first: list[tuple[str, str]] = []
        """Pairs of agents of which the first must be deployed before the second."""

    def of_type(self, event_type: str) -> Iterator[Finding]:
        proposal = self._proposal
        before, after = proposal.before[event_type], proposal.after[event_type]
        if not (mine := [party for party in after.current if party.name in proposal.checked]):
            return
        parties = [*after.current, *proposal.lingering.get(event_type, ())]
        replaced = [party for party in before.current if party.name in proposal.changed and party not in after.current]
        for party in replaced if not proposal.base.whole_mesh else ():
            # The baseline may show only this team. Then others may rely on all that its old models allowed.
            other: Literal["reads", "writes"] = "reads" if party.role == "writes" else "writes"
            if not any(known.role == other for known in before.current):
                spec = party.spec if other == "reads" else party.spec.as_writer()
                parties.append(Party(name=UNKNOWN[other], owner=None, spec=spec, role=other))
        # Stored events outlive their writers, and are read through whatever changes are declared now.
        if redefined := [number for number, changes in before.hops().items() if after.hops()[number] != changes]:
            parties += [old for old in before.history if old.role == "writes" and old.spec.version >= min(redefined)]
        writers, readers = ([party for party in parties if party.role == role] for role in ("writes", "reads"))
        rerouted = before.hops() != after.hops()
        for writer in writers:
            for reader in readers if writer in mine or rerouted else [party for party in mine if party.role == "reads"]:
                found = self._pair(writer, reader, mine)
                # What a queue holds is read through the new model itself. Only a silent loss would go unseen there.
                yield from (one for one in found if one.verdict == "lossy") if writer.name == QUEUED else found
        yield from self._in_between(mine, replaced)

    def _pair(self, writer: Party, reader: Party, mine: list[Party]) -> Iterator[Finding]:
        proposal, event_type = self._proposal, writer.spec.name
        if not (found := self._misfits(writer, reader, proposal.after[event_type])):
            return
        before = proposal.before[event_type]
        old_writer, old_reader = self._as_it_was(writer), self._as_it_was(reader)
        known = self._misfits(old_writer, old_reader, before) if old_writer and old_reader else []
        meeting = self._meeting(writer, reader, mine)
        for misfit in found:
            if misfit.other is not None:  # A suspected rename. What the reader used to read tells more than the names.
                reads = [old_reader and has_field(old_reader.spec, path) for path in (misfit.other, misfit.path)]
                if misfit.verdict == "warning" and not reads[0]:
                    continue
                misfit = misfit._replace(verdict="warning" if old_reader and not any(reads) else "lossy")
            finding = meeting.finding(misfit)
            # What a registry already holds was accepted by whoever deployed it.
            if any(old[:4] == misfit[:4] for old in known) and (
                proposal.base.whole_mesh or misfit.verdict == "unproven"
            ):
                finding.as_known()
            if writer in mine or reader in mine or finding.verdict != "warning":
                yield finding

    def _in_between(self, mine: list[Party], replaced: list[Party]) -> Iterator[Finding]:
        """Agents that change together may be deployed one by one, and meanwhile a new one meets an old one."""
        for old_writer in (party for party in replaced if party.role == "writes"):
            for old_reader in (party for party in replaced if party.role == "reads"):
                writer, reader = (_same(party, mine) for party in (old_writer, old_reader))
                if not (writer and reader):
                    continue
                writer_first = [one for one in self._pair(writer, old_reader, mine) if one.verdict != "warning"]
                reader_first = [one for one in self._pair(old_writer, reader, mine) if one.verdict != "warning"]
                if (writer_first and reader_first) or writer.name == reader.name:
                    yield from () if self._proposal.at_once else writer_first + reader_first
                elif writer_first or reader_first:
                    self.first.append((reader.name, writer.name) if writer_first else (writer.name, reader.name))

    def _as_it_was(self, party: Party) -> Party | None:
        is_current = party in self._proposal.after[party.spec.name].current
        if party.name in self._proposal.changed and is_current:
            return _same(party, self._proposal.before[party.spec.name].current)
        return party

    def _misfits(self, writer: Party, reader: Party, lineage: Lineage) -> list[Misfit]:
        proposal, event_type = self._proposal, reader.spec.name
        is_new = lineage is proposal.after[event_type] and reader.name in proposal.changed and reader in lineage.current
        was = proposal.models_before(reader.name, event_type) if is_new else []
        key = (id(lineage), writer.name, writer.program, *(spec.digest for spec in (writer.spec, reader.spec, *was)))
        if key not in self._fits:
            self._fits[key] = misfits_of_an_event(writer, reader.spec, lineage, was)
        return self._fits[key]

    def _meeting(self, writer: Party, reader: Party, mine: list[Party]) -> Meeting:
        proposal, event_type = self._proposal, writer.spec.name
        changed = [party for party in (writer, reader) if party in mine and party.name in proposal.changed]
        subject = (changed or [party for party in (writer, reader) if party in mine] or mine)[0]
        was = _same(subject, proposal.before[event_type].current)
        return Meeting(writer, reader, subject, was.spec if was else None, proposal.after[event_type])


def _same(party: Party, among: Sequence[Party]) -> Party | None:
    return next((one for one in among if (one.name, one.role, one.use) == (party.name, party.role, party.use)), None)
