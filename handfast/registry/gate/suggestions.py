"""Guesses the changes between two models of an event. The gate shows a guess only after checking that it works."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from difflib import SequenceMatcher
from typing import Any

from handfast.contracts.contract import EventSpec
from handfast.contracts.schema.allowance import within_budget
from handfast.contracts.schema.budget import TooLarge, limit, spend
from handfast.contracts.schema.json_schema import Schema
from handfast.contracts.schema.navigation import json_type
from handfast.contracts.schema.samples import values_of
from handfast.contracts.versions.changes import Change, MapValues, Move, Remove, Rename, Retype
from handfast.contracts.versions.edits import EACH, Path, path_text
from handfast.contracts.versions.reshape import members

_DEEPEST = 8
_MOST_FIELDS = 2000
_MOST_STEPS = 250_000
_PYTHON: dict[str, type] = {"integer": int, "number": float, "string": str, "boolean": bool, "array": list}


class _Field:
    def __init__(self, node: Schema, root: Schema) -> None:
        spend(3)
        self.node = node
        parts = [member for member in members(node, root) if member.get("type") != "null"]
        listed = [values_of(part) for part in parts]
        self.values = [value for values in listed for value in values or ()] if None not in listed else None
        kinds = {part.get("type") or json_type((values or [{}])[0]) for part, values in zip(parts, listed, strict=True)}
        self.kind: type | None = Decimal if any(part.get("format") == "decimal" for part in parts) else None
        self.kind = self.kind or (_PYTHON.get(kinds.pop(), dict) if len(kinds) == 1 else None)


def guess_changes(old: EventSpec, new: EventSpec) -> list[Change]:
    """Return the changes that may lead from one model to the other, or none if finding them takes too much work."""

    def guess() -> list[Change]:
        with contextlib.suppress(TooLarge), limit(_MOST_STEPS):
            return _guessed(old, new)
        return []

    return within_budget(("guess", old.emits, new.emits), guess)


def _guessed(old: EventSpec, new: EventSpec) -> list[Change]:
    before, after = _fields(old.emits), _fields(new.emits)
    changes: list[Change] = []
    while move := _likeliest_move(before, after):
        source, target = move
        changes.append((Rename if source[:-1] == target[:-1] else Move)(path_text(source), path_text(target)))
        before = {
            (target + path[len(source) :] if path[: len(source)] == source else path): field
            for path, field in before.items()
        }
        before |= {
            target[:depth]: after[target[:depth]] for depth in range(1, len(target)) if target[:depth] not in before
        }
        if len(source) > 1 and source[:-1] not in after and not any(path[:-1] == source[:-1] for path in before):
            del before[source[:-1]]
    for path, field in before.items():
        if path in after:
            changes += _value_changes(path_text(path), field, after[path])
        elif _is_field_of_both(path, before, after):
            changes.append(Remove(path_text(path)))
    return changes


def _fields(root: Schema) -> dict[Path, _Field]:
    found: dict[Path, _Field] = {}
    todo: list[tuple[Path, Any]] = [((), root)]
    for path, node in todo:
        for member in members(node, root) if len(path) < _DEEPEST and len(found) < _MOST_FIELDS else ():
            inner = member.get("properties", {}) | ({EACH: member["items"]} if "items" in member else {})
            for key, child in inner.items():
                if isinstance(child, dict) and (key == EACH or not set(key) & set(".[]")) and (*path, key) not in found:
                    found[*path, key] = _Field(child, root)
                    todo.append(((*path, key), child))
    return found


def _is_field_of_both(path: Path, before: dict[Path, _Field], after: dict[Path, _Field]) -> bool:
    return path[-1] != EACH and (len(path) == 1 or (path[:-1] in before and path[:-1] in after))


def _likeliest_move(before: dict[Path, _Field], after: dict[Path, _Field]) -> tuple[Path, Path] | None:
    """A field that is gone and one that is new, of one type and in the same list item."""
    gone = [path for path in before if path not in after and path[-1] != EACH]
    new = [path for path in after if path not in before and path[-1] != EACH]
    spend((len(before) + len(after) + len(gone) * len(new)) // 5)
    pairs = [
        (source, target)
        for source in gone
        for target in new
        if before[source].kind == after[target].kind
        and (source[:-1] == target[:-1] or (source[-1] == target[-1] and EACH not in source + target))
    ]
    sources, targets = Counter(source for source, _ in pairs), Counter(target for _, target in pairs)

    def likeness(pair: tuple[Path, Path]) -> tuple[bool, bool, float]:
        source, target = pair
        spend(6 + len(source[-1]) * len(target[-1]) // 40)
        same_values = before[source].values == after[target].values
        return source[:-1] == target[:-1], same_values, SequenceMatcher(None, source[-1], target[-1]).ratio()

    def plausible(pair: tuple[Path, Path]) -> bool:
        """Among several candidates, only a like name tells a rename from one field removed and another added."""
        return likeness(pair)[2] >= 0.4 or sources[pair[0]] == targets[pair[1]] == 1

    return max(filter(plausible, pairs), key=likeness, default=None)


def _value_changes(path: str, old: _Field, new: _Field) -> Iterator[Change]:
    if old.values and new.values and not any(isinstance(value, list | dict) for value in old.values + new.values):
        spend(len(old.values) * len(new.values) // 50)
        gone = [value for value in old.values if value not in new.values]
        came = [value for value in new.values if value not in old.values]
        spend(len(gone) * len(came))
        # Only spellings are guessed. Which of two new words means "approved" is for the owner to say.
        pairs = [(before, after) for before in gone for after in came if _same_word(str(before), str(after))]
        if gone and len(pairs) == len(gone) == len(dict(pairs)) == len({after for _, after in pairs}):
            yield MapValues(path, dict(pairs))
            return
    if old.kind and new.kind and old.kind != new.kind and dict not in (old.kind, new.kind):
        yield Retype(path, old.kind, new.kind)


def _same_word(one: str, other: str) -> bool:
    shorter, longer = sorted((re.sub(r"[\W_]", "", word.lower()) for word in (one, other)), key=len)
    return shorter == longer or (len(shorter) > 1 and longer.startswith(shorter) and not shorter.isdigit())
