"""The gate's main part: every writer of an event type against every reader."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

from handfast.contracts.contract import Contract, EventSpec
from handfast.contracts.versions.changes import Change, Hops, as_code, route
from handfast.contracts.versions.reshape import reshape
from handfast.core.lineage import Lineage
from handfast.core.snapshot import Party
from handfast.registry.fit import NO_CONVERTER, Misfit, has_field, misfits
from handfast.registry.gate.findings import Affected, Finding
from handfast.registry.gate.proposal import Proposal
from handfast.registry.gate.suggestions import guess_changes

_UNKNOWN = {"reads": "any reader of the old model", "writes": "any writer of the old model"}


class Pairs:
    def __init__(self, proposal: Proposal) -> None:
        self._proposal = proposal
        self._fits: dict[tuple[int, str, str, tuple[str, ...]], list[Misfit]] = {}
        self._lingering: dict[str, list[Party]] = {}
        for party in proposal.lingering:
            self._lingering.setdefault(party.spec.name, []).append(party)
        self.first: list[tuple[str, str]] = []
        """Pairs of agents of which the first must be deployed before the second."""

    def findings(self) -> Iterator[Finding]:
        proposal = self._proposal
        specs = [spec for contract in proposal.contracts for spec in contract.reads + contract.writes]
        for event_type in sorted({spec.name for spec in specs} | {party.spec.name for party in proposal.publishers}):
            yield from self._of_type(event_type)
        yield from self._of_fallbacks()
        yield from self._of_flows()

    def _of_type(self, event_type: str) -> Iterator[Finding]:
        proposal = self._proposal
        before, after = proposal.before[event_type], proposal.after[event_type]
        parties = [*after.current, *self._lingering.get(event_type, ())]
        replaced = [party for party in before.current if party.name in proposal.changed and party not in after.current]
        for party in replaced if not proposal.base.whole_mesh else ():
            # The baseline may show only this team. Then others may rely on all that its old models allowed.
            other: Literal["reads", "writes"] = "reads" if party.role == "writes" else "writes"
            if not any(known.role == other for known in before.current):
                spec = party.spec if other == "reads" else party.spec.as_writer()
                parties.append(Party(name=_UNKNOWN[other], owner=None, spec=spec, role=other))
        # Stored events outlive their writers, and are read through whatever changes are declared now.
        if redefined := [number for number, changes in before.hops().items() if after.hops()[number] != changes]:
            parties += [old for old in before.history if old.role == "writes" and old.spec.version >= min(redefined)]
        writers, readers = ([party for party in parties if party.role == role] for role in ("writes", "reads"))
        mine = [party for party in after.current if party.name in proposal.checked]
        rerouted = before.hops() != after.hops()
        for writer in writers:
            for reader in readers if writer in mine or rerouted else [party for party in mine if party.role == "reads"]:
                yield from self._pair(writer, reader, mine)
        if not proposal.at_once:
            yield from self._in_between(mine, replaced)

    def _pair(self, writer: Party, reader: Party, mine: list[Party]) -> Iterator[Finding]:
        proposal, event_type = self._proposal, writer.spec.name
        if not (found := self._misfits(writer, reader, proposal.after[event_type])):
            return
        before = proposal.before[event_type]
        old_writer, old_reader = self._as_it_was(writer), self._as_it_was(reader)
        known = self._misfits(old_writer, old_reader, before) if old_writer and old_reader else []
        for misfit in found:
            if misfit.other is not None:  # A suspected rename. What the reader used to read tells more than the names.
                reads = [old_reader and has_field(old_reader.spec, path) for path in (misfit.other, misfit.path)]
                if misfit.verdict == "warning" and not reads[0]:
                    continue
                misfit = misfit._replace(verdict="warning" if old_reader and not any(reads) else "lossy")
            finding = self._finding(writer, reader, misfit, mine)
            # What a registry already holds was accepted by whoever deployed it.
            if any(old[:4] == misfit[:4] for old in known) and (
                proposal.base.whole_mesh or misfit.verdict == "unproven"
            ):
                finding.verdict, finding.message = "warning", f"{finding.message} This is so already."
            if writer in mine or reader in mine or finding.verdict != "warning":
                yield finding

    def _in_between(self, mine: list[Party], replaced: list[Party]) -> Iterator[Finding]:
        """Agents that change together are still deployed one by one, and meanwhile a new one meets an old one."""
        for old_writer in (party for party in replaced if party.role == "writes"):
            for old_reader in (party for party in replaced if party.role == "reads"):
                writer, reader = (_same(party, mine) for party in (old_writer, old_reader))
                if not (writer and reader):
                    continue
                writer_first = [one for one in self._pair(writer, old_reader, mine) if one.verdict != "warning"]
                reader_first = [one for one in self._pair(old_writer, reader, mine) if one.verdict != "warning"]
                if (writer_first and reader_first) or writer.name == reader.name:
                    yield from writer_first + reader_first
                elif writer_first or reader_first:
                    self.first.append((reader.name, writer.name) if writer_first else (writer.name, reader.name))

    def _of_fallbacks(self) -> Iterator[Finding]:
        """A caller reads its fallback's answer with its own output model."""
        proposal = self._proposal
        for caller in proposal.new.values():
            for fallback in (proposal.new[name] for name in caller.fallbacks if name in proposal.new):
                if not {caller.name, fallback.name} & proposal.changed:
                    continue
                for sent, wanted in ((a, b) for a in fallback.outputs for b in caller.outputs if a.name == b.name):
                    yield from self._direct(fallback, sent, caller, wanted)

    def _of_flows(self) -> Iterator[Finding]:
        """A flow writes the input of each agent that it calls, and reads its answers."""
        proposal = self._proposal
        for flow in proposal.new.values():
            for node, call in flow.flow.calls.items() if flow.flow else ():
                callee = proposal.new.get(call.agent)
                if callee is None or not {flow.name, callee.name} & proposal.changed:
                    continue
                reads = {spec.name: spec for spec in call.reads}
                unknown = [spec.name for spec in callee.outputs if spec.name not in reads]
                unknown += ["nothing"] * (callee.may_return_none and not call.may_return_none)
                if callee.input.name != call.sends.name or unknown or callee.join:
                    change = f"may return {unknown[0]}" if unknown else f"cannot be called with {call.sends.name}"
                    yield Finding(
                        id=f"flow:{flow.name}:{node}",
                        verdict="breaking",
                        agent=callee.name if callee.name in proposal.changed else flow.name,
                        message=f"{callee.name} {change}, which breaks the node {node} of the flow {flow.name}.",
                        fix="give the new behaviour to an agent with another name, and have the flow move to it.",
                        affects=[Affected.of(flow)],
                    )
                    continue
                yield from self._direct(flow, call.sends, callee, callee.input)
                for sent in callee.outputs:
                    yield from self._direct(callee, sent, flow, reads[sent.name])

    def _direct(self, author: Contract, sent: EventSpec, taker: Contract, wanted: EventSpec) -> Iterator[Finding]:
        writer = Party(name=author.name, owner=author.owner, spec=sent)
        reader = Party(name=taker.name, owner=taker.owner, spec=wanted, role="reads")
        mine = [party for party in (writer, reader) if party.name in self._proposal.changed]
        for misfit in misfits(sent, wanted, self._proposal.after[sent.name].hops(wanted) | sent.changes):
            # A flow's values are validated when it runs, so only what is sure to fail stops it.
            if misfit.verdict != "warning" and (misfit.is_proven or not author.flow):
                yield self._finding(writer, reader, misfit, mine)

    def _as_it_was(self, party: Party) -> Party | None:
        is_current = party in self._proposal.after[party.spec.name].current
        if party.name in self._proposal.changed and is_current:
            return _same(party, self._proposal.before[party.spec.name].current)
        return party

    def _misfits(self, writer: Party, reader: Party, lineage: Lineage) -> list[Misfit]:
        earlier = lineage.before(writer)
        key = (id(lineage), writer.spec.digest, reader.spec.digest, tuple(spec.digest for spec in earlier))
        if key not in self._fits:
            self._fits[key] = misfits(writer.spec, reader.spec, lineage.hops(reader.spec), earlier)
        return self._fits[key]

    def _finding(self, writer: Party, reader: Party, misfit: Misfit, mine: list[Party]) -> Finding:
        changed = [party for party in (writer, reader) if party in mine and party.name in self._proposal.changed]
        subject = (changed or [party for party in (writer, reader) if party in mine] or mine)[0]
        changes = self._working_changes(writer, reader, subject) if misfit.is_proven else None
        word = NO_CONVERTER if misfit.kind == NO_CONVERTER else misfit.verdict
        whom = "others" if reader.name in _UNKNOWN.values() else reader.name
        return Finding(
            id=":".join(filter(None, [word, writer.spec.name, misfit.path, whom])),
            verdict=misfit.verdict,
            agent=subject.name,
            message=f"{writer.spec.type} from {writer}, read as v{reader.spec.version} by {reader}: {misfit.message}",
            fix=f"if the meanings are unchanged, declare the event with {changes}"
            if changes
            else _advice(misfit, subject is writer, writer, reader),
            affects=[Affected.of(reader)],
            event=writer.spec.name,
            path=misfit.path,
            example=misfit.example,
            changes=changes,
        )

    def _working_changes(self, writer: Party, reader: Party, subject: Party) -> str | None:
        """Keywords for the subject's model, if it has changed in a way that declared changes can bridge."""
        lineage, new = self._proposal.after[subject.spec.name], subject.spec
        other = reader if subject is writer else writer
        was = _same(subject, self._proposal.before[new.name].current)
        old = was.spec if was and was.spec.digest != new.digest else other.spec
        if subject not in (writer, reader) or old.version > new.version:
            return None
        if old.version == new.version and (subject is reader or not was):
            return None  # Only whoever writes an event can give it a new version.
        version = max(new.version, old.version + 1)
        guess: dict[int, tuple[Change, ...]] = dict.fromkeys(range(old.version + 1, version), ())
        guess |= {number: changes for number, changes in new.changes.items() if number > old.version}
        so_far = old.but(emits=reshape(old.emits, route(guess, old.version, version)).schema)
        guess[version] = (*guess.get(version, ()), *guess_changes(so_far, new))
        bumped = new.but(version=version)
        hops: Hops = lineage.hops(reader.spec) | guess
        pair = (bumped, reader.spec) if subject is writer else (writer.spec, bumped)
        if any(one.is_proven for one in misfits(*pair, hops, lineage.before(writer))):
            return None
        return f"version={version}, {as_code(new.changes | guess)}"


def _same(party: Party, among: Sequence[Party]) -> Party | None:
    return next((other for other in among if (other.name, other.role) == (party.name, party.role)), None)


def _advice(misfit: Misfit, writer_changed: bool, writer: Party, reader: Party) -> str:
    if misfit.kind == NO_CONVERTER:
        return "declare changes= for each version between the two, or give the reader a @converter."
    if misfit.verdict == "unproven":
        return "give both sides the same rule, or accept this finding if you know that they agree."
    if writer_changed:
        return (
            f"keep what was sent, bridge it with changes= in a new version, or have {reader} stop relying on it first."
        )
    return f"go on accepting what is sent, or have {writer} change first, and deploy once its older events are handled."
