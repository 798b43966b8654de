"""This module keeps a step's journal of effects for one attempt. `core.effects` says how an effect is found again.

Calls, HTTP writes, conversations and `ctx.once` all go the same way: `claim` finds the effect or gives it an id,
`confirm` makes sure that a new one is new and records it, and the effect is then made inside `making`.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import NoReturn

from handfast.contracts.errors import EffectMismatch
from handfast.contracts.exceptions import listed
from handfast.core.effects import SEVERAL_PARTS, Claim, Compare, Effect, EffectIndex, EffectNote, differing_parts
from handfast.core.facts import digest
from handfast.llm.host import Host
from handfast.llm.in_flight import InFlight
from handfast.threads import to_the_end

_LONGEST_QUIET, _LONGEST_EFFECT = 2.0, 30.0
"""Parallel branches run in any order, so a rival may stay unclaimed for so long after the last progress. The second
limit applies while another effect is under way, which may itself be waiting for a lock that the handler holds."""
_RIVALS_COMPARED = 50

_ENCLOSING: ContextVar[Claim | None] = ContextVar("enclosing", default=None)


class Effects:
    def __init__(self, host: Host, in_flight: InFlight) -> None:
        self._host, self.in_flight = host, in_flight
        self._index = EffectIndex()
        self._keys_in_use: set[str] = set()
        self._failures: defaultdict[str, int] = defaultdict(int)
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._reported: dict[str, tuple[int, set[str]]] = {}
        """For each rival that has failed an attempt, the sequence of that note and the differences that it named."""
        self._unconfirmed: set[str] = set()
        self._void: set[str] = set()
        """These effects were refused. They can be found again, but are nobody's rival until they are sent again."""
        self.mismatch: EffectMismatch | None = None
        self.begun: set[object] = set()
        """This attempt has begun these writes, tools and functions of `ctx.once`, and none was certainly refused."""
        self._reads = 0
        self._under_way: set[Claim] = set()
        self._waiting: set[Claim] = set()
        self._changes = 0
        self._writing = asyncio.Lock()
        self.allows_a_key_again = self._has_noted_an_own_key = False

    def claim_key(self, key: str, what: str) -> Claim:
        """Claim an effect that has its own record, as a result of `ctx.once` is."""
        self._use_key(key, what)
        return self._claimed(Claim(Effect(what, key=key, id=key), what, key))

    async def claim(
        self,
        wanted: Effect,
        what: str,
        ids: Iterable[str],
        *,
        callee: str = "",
        compare: Compare | None = None,
        is_numbered: bool = False,
    ) -> Claim:
        """Find an effect, or give it the first of `ids` that is free. Raises EffectMismatch for a key that is in use.

        A conversation is recorded only if it runs a tool, so with `is_numbered` its place among equal ones is content.
        """
        if outer := _ENCLOSING.get():
            wanted = wanted._replace(scope=digest(outer.effect.id))
        if not self._host.fresh:
            await self._load(callee)
        key, shared_key = wanted.key, f"{wanted.scope}{wanted.key}" if is_numbered and wanted.key else ""
        if is_numbered:
            places = (f"{wanted.scope}{key or wanted.content}.{number}" for number in itertools.count(1))
            key = next(place for place in places if place not in self._keys_in_use)
            wanted = wanted._replace(content=key, key=wanted.key and key)
        self._use_key(key, what)
        found = self._index.claim_match(wanted)
        if found is None and (candidates := self._index.candidates(wanted)):
            found = await self._among(candidates, wanted, compare)
        if found and found.key:  # Its content may have changed since.
            found = wanted._replace(id=found.id)
        if found is None:
            self._unconfirmed.add((found := self._index.add_new(wanted, ids)).id)
        is_new = found.id in self._unconfirmed or found.id in self._void
        claim = self._claimed(Claim(found, what, key, "", is_new, self._failures[found.id], compare))
        if shared_key and not is_new:
            self._use_key(shared_key, what)
        claim.shared_key = shared_key
        return claim

    def _use_key(self, key: str, what: str) -> None:
        if self.mismatch:  # The attempt fails anyway, so a handler that has caught the error can do nothing more.
            raise self.mismatch
        if key in self._keys_in_use and not self.allows_a_key_again:
            self._fail(
                f"{what} has a key that this attempt has already used, so one of the two effects would be skipped. "
                "Give each effect a key of its own, for example by putting the id of its payee in the key."
            )
        if key:
            self._keys_in_use.add(key)

    def _claimed(self, claim: Claim) -> Claim:
        self._changes += 1
        if outer := _ENCLOSING.get():
            claim.outer = outer
            outer.inner.append(claim)
        return claim

    async def _load(self, callee: str) -> None:
        for source in dict.fromkeys(("", callee)):
            if (loading := self._loading.get(source)) is None or (loading.done() and loading.exception()):
                loading = self._loading[source] = asyncio.create_task(self._read(source))
            await asyncio.shield(loading)

    async def _read(self, callee: str) -> None:
        for effect in await self._host.earlier_calls(callee) if callee else ():
            self._index.add_earlier(effect)
        for note, seq in () if callee else await self._host.effect_notes():
            self._take_in(note, seq)

    def _take_in(self, note: EffectNote, seq: int) -> None:
        if note.made and note.made.id in self._void:
            self._void.discard(note.made.id)
            self._index.restore(note.made)
        elif note.made:
            self._index.add_earlier(note.made)
        if note.void and (refused := self._index.get(note.void)):
            self._void.add(refused.id)
            self._index.dismiss(refused)
        self._reported |= dict.fromkeys(note.reported, (seq, set(note.differences)))

    async def _among(self, candidates: list[Effect], wanted: Effect, compare: Compare | None) -> Effect | None:
        """Claim an effect that has the same content on a closer look, or that a person has said is the same effect."""
        reported = {one.id: self._reported[one.id] for one in candidates if one.id in self._reported}
        ruling, ruled_at = await self._host.ruling() if reported else (None, 0)
        agreed = {name: differences for name, (seq, differences) in reported.items() if seq < ruled_at}
        for one in candidates:
            if ruling == "new" and one.id in agreed:
                self._index.dismiss(one)
            elif (compare and not one.key) or one.id in agreed:
                differences = await compare(one) if compare else differing_parts(wanted, one)
                if differences.keys() <= agreed.get(one.id, set()) and self._index.is_unclaimed(one):
                    self._index.claim(one)
                    return one
        return None

    async def confirm(self, claim: Claim, *, record: bool = True) -> None:
        """Call this before an effect is made. Raises EffectMismatch if it may have been made with other content."""
        effect = claim.effect
        if effect.id in self._unconfirmed:
            self._use_key(claim.shared_key, claim.what)
        while effect.id in self._unconfirmed or effect.id in self._void:
            if effect.id in self._unconfirmed and self._index.rivals(effect):
                await self._wait_for_rivals(claim)
            await self._refuse_if_over()
            if record:
                await to_the_end(self._record(effect))
            else:
                self._unconfirmed.discard(effect.id)
        await self._refuse_if_over()

    async def note_one_with_its_own_key(self) -> None:
        """A write whose idempotency key the handler has set needs no finding. The log shows that the step made one."""
        if self.mismatch:
            raise self.mismatch
        if not self._has_noted_an_own_key:
            await self.in_flight.admit()
            await self._host.keep("\0own key", b"null")
            self._has_noted_an_own_key = True
        await self.in_flight.admit()

    async def _refuse_if_over(self) -> None:
        if self.mismatch:
            raise self.mismatch
        if self._host.is_over:  # The handler has left this task behind.
            raise asyncio.CancelledError
        await self.in_flight.admit()

    async def _record(self, effect: Effect) -> None:
        """If another replica has added a note first, the effect stays unconfirmed, since that may be a rival's."""
        if await self._try_to_note(EffectNote(made=effect)):
            self._unconfirmed.discard(effect.id)
            self._void.discard(effect.id)

    async def _try_to_note(self, note: EffectNote) -> bool:
        async with self._writing:
            if standing := await self._host.add_effect_note(note):
                self._take_in(*standing)
        return standing is None

    async def _wait_for_rivals(self, claim: Claim) -> None:
        """Wait for the attempt's other branches to claim the rivals, for as long as they make any progress."""
        self._waiting.add(claim)
        try:
            async with self._host.held_up(claim):
                loop, seen, quiet_since = asyncio.get_running_loop(), -1, 0.0
                while rivals := self._index.rivals(claim.effect):
                    await self._refuse_if_over()
                    if seen != self._changes:
                        seen, quiet_since = self._changes, loop.time()
                    elif loop.time() - quiet_since >= (_LONGEST_EFFECT if self._is_busy() else _LONGEST_QUIET):
                        await self._report(claim, rivals)
                    await asyncio.sleep(_LONGEST_QUIET / 40)
        finally:
            self._waiting.discard(claim)

    def _is_busy(self) -> bool:
        """Return whether an effect is under way that is not itself held up by a rival."""
        held_up, level = set[Claim](), self._waiting
        while level:
            held_up |= level
            level = {claim.outer for claim in level if claim.outer}
        return bool(self._reads or self._under_way - held_up)

    async def _report(self, claim: Claim, rivals: list[Effect]) -> NoReturn:
        compared = [
            await claim.compare(rival) if claim.compare else differing_parts(claim.effect, rival)
            for rival in rivals[:_RIVALS_COMPARED]
        ]
        differences = min(compared, key=lambda parts: (SEVERAL_PARTS in parts, len(parts)))
        note = EffectNote(reported=tuple(one.id for one in rivals), differences=tuple(differences))
        while not await to_the_end(self._try_to_note(note)):
            pass
        fields = listed([*differences.values()] or ["its key"], ", ")
        self._fail(
            f"{claim.what} may be one that an earlier attempt has already made, but it differs in {fields}. "
            "Give it a key= that is the same in every attempt. To go on with this run, redrive it with "
            "`--effects same` if the two are one effect, or `--effects new` if not."
        )

    def _fail(self, reason: str) -> NoReturn:
        self.mismatch = self.mismatch or EffectMismatch(reason)
        raise self.mismatch

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """A request that is no effect shows that its branch is making progress."""
        self._reads += 1
        try:
            yield
        finally:
            self._reads, self._changes = self._reads - 1, self._changes + 1

    @contextlib.contextmanager
    def making(self, claim: Claim) -> Iterator[None]:
        """Effects that are made in here belong to this one. If it raises, the handler may try it again."""
        before = _ENCLOSING.set(claim)
        self._under_way.add(claim)
        try:
            yield
        except BaseException as error:
            self._failures[claim.effect.id] += isinstance(error, Exception)
            self.release(claim)
            raise
        finally:
            self._changes += 1
            self._under_way.discard(claim)
            _ENCLOSING.reset(before)
            claim.compare = None  # A cancelled timer keeps the claim for a while, and must not keep the attempt's data.

    def release(self, claim: Claim) -> None:
        """Let the next equal effect take this one's place, and likewise for the effects inside it."""
        if not claim.is_released:
            claim.is_released = True
            for inner in reversed(claim.inner):
                self.release(inner)
            self._keys_in_use.discard(claim.key)
            if claim.effect.id not in self._unconfirmed:
                self._keys_in_use.discard(claim.shared_key)
            self._index.release(claim.effect)

    async def void(self, claim: Claim) -> None:
        """Note that an effect was refused. If it was sent before, that time may have taken effect, so it stays."""
        if claim.is_new and await to_the_end(self._try_to_note(EffectNote(void=claim.effect.id))):
            self._void.add(claim.effect.id)
