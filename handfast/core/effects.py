"""Decides which of a step's recorded effects an attempt is making again, and when that cannot be told.

An effect is a call, an HTTP write, a conversation that runs tools, or a function of `ctx.once`. It is found by its key,
or else by its content and by how many equal ones came before it. One that is not found is new, unless an earlier
attempt made an effect on the same target which this attempt has not claimed. The two may then be one effect whose
content varies, and they are called rivals.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import filterfalse
from operator import xor
from typing import NamedTuple

from pydantic import BaseModel

from handfast.contracts.exceptions import UsageError
from handfast.core.facts import digest


class Effect(NamedTuple):
    target: str
    """The agent, the HTTP endpoint or the kind of effect. Only effects with one target can be taken for each other."""
    content: str = ""
    """A digest of what the effect does."""
    key: str = ""
    """A digest of its `key=`, if it has one."""
    scope: str = ""
    """Names the effect inside which this one is made. A later attempt that skips that one skips this one too."""
    id: str = ""
    """The identity of a call, the idempotency key of a write, or what a conversation's turns are stored under."""
    parts: Mapping[str, str] = {}
    """For content that is not stored, what `summarise` made of it."""


class EffectNote(BaseModel, frozen=True):
    """The body of one fact in a step's journal of effects. A call needs none, since its request is its record."""

    made: Effect | None = None
    void: str | None = None
    """The id of an effect that certainly did not happen."""
    reported: tuple[str, ...] = ()
    """The ids of the rivals for which an attempt failed with EFFECT_MISMATCH."""
    differences: tuple[str, ...] = ()
    """The parts that the failure named. A person who takes the two effects for one has agreed to only these."""


Compare = Callable[[Effect], Awaitable[dict[str, str]]]
"""Gives a phrase for each part in which an earlier effect differs from the wanted one, by the part's name."""

SEVERAL_PARTS = "more than one part"
ANY_SCOPE, ENDED_SCOPE = "*", "?"
"""Release 0.2.0 stored no scope with a call. The second is for one that a finished effect may have enclosed."""


@dataclass(eq=False, slots=True)
class Claim:
    """A claim is one attempt's hold on one effect."""

    effect: Effect
    what: str
    """This names the effect in messages."""
    key: str = ""
    shared_key: str = ""
    """Conversations may have the same `key=` as long as only one of them runs tools."""
    is_new: bool = False
    failures: int = 0
    """This counts the times that the effect has already failed in this attempt."""
    compare: Compare | None = None
    outer: Claim | None = None
    inner: list[Claim] = field(default_factory=list)
    is_released: bool = False


class EffectIndex:
    """The effects of one step, as one attempt sees them."""

    def __init__(self) -> None:
        self._known: dict[str, Effect] = {}
        self._by_key: dict[str, Effect] = {}
        self._available: defaultdict[tuple[str, ...], deque[Effect]] = defaultdict(deque)
        self._unclaimed: defaultdict[tuple[str, str, bool], dict[str, Effect]] = defaultdict(dict)

    def add_earlier(self, effect: Effect) -> None:
        """Add an effect that another attempt has made."""
        if effect.id not in self._known:
            self._add(effect)
            self._unclaimed[_group(effect)][effect.id] = effect
            if not effect.key:
                self._available[_alike(effect)].append(effect)

    def add_new(self, wanted: Effect, ids: Iterable[str]) -> Effect:
        """Add an effect of this attempt, with the first of these ids that no other effect has."""
        self._add(effect := wanted._replace(id=next(filterfalse(self._known.__contains__, ids))))
        return effect

    def _add(self, effect: Effect) -> None:
        self._known[effect.id] = effect
        if effect.key:
            self._by_key[effect.key] = effect

    def claim_match(self, wanted: Effect) -> Effect | None:
        """Claim the effect with this key, or else the first with this content that has no key."""
        found = self._by_key.get(wanted.key) or next(iter(self._available.get(_alike(wanted), ())), None)
        if found:
            self.claim(found)
        return found

    def claim(self, effect: Effect) -> None:
        self.dismiss(effect)
        if (available := self._available.get(_alike(effect))) and effect in available:
            available.remove(effect)

    def is_unclaimed(self, effect: Effect) -> bool:
        return effect.id in self._unclaimed[_group(effect)]

    def release(self, effect: Effect) -> None:
        """Give back an effect that failed, so that the next equal one is a retry of it and not a second effect."""
        if not effect.key and effect.id in self._known:
            self._available[_alike(effect)].appendleft(effect)

    def dismiss(self, effect: Effect) -> None:
        """Take an effect for nobody's rival, though it can still be found."""
        self._unclaimed[_group(effect)].pop(effect.id, None)

    def restore(self, effect: Effect) -> None:
        """Undo `dismiss`."""
        self._unclaimed[_group(effect)][effect.id] = effect

    def get(self, effect_id: str) -> Effect | None:
        return self._known.get(effect_id)

    def rivals(self, wanted: Effect) -> list[Effect]:
        """Return the unclaimed effects that this one might be. Two effects with different keys are never one."""
        if not self._unclaimed:
            return []
        groups = [(wanted.scope, False), (ANY_SCOPE, False), *([] if wanted.key else [(wanted.scope, True)])]
        return [one for scope, is_keyed in groups for one in self._unclaimed_in(scope, wanted.target, is_keyed)]

    def candidates(self, wanted: Effect) -> list[Effect]:
        """Return the rivals, and the other effects that this one may prove to be on a closer look."""
        return [*self.rivals(wanted), *self._unclaimed_in(ENDED_SCOPE, wanted.target, False)]

    def _unclaimed_in(self, scope: str, target: str, is_keyed: bool) -> Iterable[Effect]:
        return self._unclaimed.get((scope, target, is_keyed), {}).values()


def _alike(effect: Effect) -> tuple[str, ...]:
    return effect.scope, effect.target, effect.content


def _group(effect: Effect) -> tuple[str, str, bool]:
    return effect.scope, effect.target, bool(effect.key)


def key_of(key: object, *place: str) -> str:
    """Return what stands for an author's `key=` in an `Effect`. Raises UsageError."""
    if key is not None and not (isinstance(key, str) and key):
        raise UsageError(f'key={key!r:.100} must be text that is not empty, like key="charge".')
    return "" if key is None else digest(*place, "key", key)


def summarise(parts: Mapping[str, str], salt: str) -> tuple[str, dict[str, str]]:
    """Return a digest of some content, and for each of its named parts a digest of all the others.

    Those show which part differs between two attempts. A digest of the part itself would give a short secret away.
    """
    digests = {name: int(digest(salt, name, text), 16) for name, text in parts.items()}
    whole = reduce(xor, digests.values(), 0)
    return digest(str(whole)), {name: digest(str(whole ^ one))[:8] for name, one in digests.items()}


def differing_parts(one: Effect, other: Effect) -> dict[str, str]:
    """Say where two effects differ, as far as their summaries show."""
    alone = [name for name, rest in one.parts.items() if other.parts.get(name) == rest]
    names = alone or sorted(one.parts.keys() ^ other.parts.keys()) or [SEVERAL_PARTS]
    return {name: name for name in names}
