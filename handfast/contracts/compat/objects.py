"""Whether a reader takes every object of a shape."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from handfast.contracts.compat.meanings import moved_fields, omitted_value
from handfast.contracts.compat.mirrors import mirrors, same_siblings
from handfast.contracts.compat.nodes import NOTHING, TEXT, Node, Term, made
from handfast.contracts.compat.patterns import Pattern, matches
from handfast.contracts.compat.renames import Renames
from handfast.contracts.compat.results import ANY_KEY, ITEM, Doubt, gathered, refuses
from handfast.contracts.compat.rules import ProverLike
from handfast.contracts.compat.samples import as_key, text_matching
from handfast.contracts.compat.scalars import text_exists
from handfast.contracts.compat.shapes import Shape, shapes_of
from handfast.contracts.schema.budget import spend


def object_doubts(prover: ProverLike, shape: Shape, reader: Node) -> list[Doubt]:
    check = _Check(prover, shape, reader)
    return gathered(check.fields(), check.extras(), check.others(), check.names(), check.sizes(), check.dependents())


def always_gets(prover: ProverLike, shape: Shape, reader: Node, key: str) -> bool:
    """Whether every object of a shape has a value for one of the reader's fields."""
    return _Check(prover, shape, reader).always_gets(key)


class _Check:
    def __init__(self, prover: ProverLike, shape: Shape, reader: Node) -> None:
        self.prover, self.sampler, self.shape, self.reader = prover, prover.sampler, shape, reader
        self.read: set[str] = set()

    def may_send(self, key: str) -> bool:
        if not self.prover.shapes(self.shape.value(key)):
            return False
        return not self.shape.all("propertyNames") or bool(
            self.prover.shapes((made({"const": key}), *self.shape.names()))
        )

    def fields(self) -> Iterator[Doubt]:
        required = self.reader.keys.get("required", ())
        unsure, absent = [], []
        for key in dict.fromkeys([*self.reader.properties, *required]):
            field = self.reader.properties.get(key)
            paths, sent = self._paths(key), False
            for path in paths:
                present, always = self._presence(self.shape, path)
                if present and field:
                    self.read |= set() if sent else {path[0]}
                    yield from self._at(self.shape, path, field)
                sent |= present
                if always:
                    break
            else:
                unsure += [(key, paths[0])] * (key in required)
                absent += [key] * (not sent)
                if field and key not in required:
                    yield from omitted_value(self.shape, paths, field)
        renames = Renames(self.prover, self.shape, self.reader, self.read, absent)
        for key, path in unsure:
            problem = "is required by the reader, and the writer may not send it"
            where, other = (
                tuple(step if isinstance(step, str) else ITEM for step in path),
                renames.source(key) if key in absent else None,
            )
            yield Doubt("missing", problem, partial(self.sampler.of, self.shape), where, other)
        if any(part.document.closed for part in self.shape.parts):
            yield from renames.losses()
            yield from moved_fields(self.shape, self.reader)

    def _paths(self, key: str) -> list[list[Any]]:
        """Return the places where the reader looks for a field, in order."""
        field = self.reader.properties.get(key)
        return list(field.keys.get("x-reads", [[key]])) if field and self.reader.document.pydantic else [[key]]

    def always_gets(self, key: str) -> bool:
        return any(self._presence(self.shape, path)[1] for path in self._paths(key))

    def _presence(self, shape: Shape, path: list[Any]) -> tuple[bool, bool]:
        """Whether the writer may send something at this path, and whether it always does."""
        spend(3)
        step = path[0]
        if shape.kind != ("object" if isinstance(step, str) else "array"):
            return False, False
        if isinstance(step, str) and shape.is_undeclared(step):
            return False, False
        if isinstance(step, str):
            present = self.may_send(step) if shape is self.shape else True
            always = step in shape.required
        else:
            present, always = True, shape.size("Items")[0] > (step if step >= 0 else -step - 1)
        inner = self.prover.shapes(_under(shape, step))
        below = [self._presence(child, path[1:]) if path[1:] else (True, True) for child in inner]
        return present and any(may for may, _ in below), always and all(must for _, must in below)

    def _at(self, shape: Shape, path: list[Any], field: Node) -> Iterator[Doubt]:
        step, term = path[0], _under(shape, path[0])
        if path[1:]:
            kind = "object" if isinstance(path[1], str) else "array"
            found = [
                d for child in self.prover.shapes(term) if child.kind == kind for d in self._at(child, path[1:], field)
            ]
        else:
            found = [*self.prover.doubts(term, field), *self._stray_defaults(term, field)]
            if _looks_around(field) and not any(
                same_siblings(p, self.reader, field.keys.get("x-field", step)) for p in shape.parts
            ):
                problem = "has a validator that looks at other fields, which differ from the writer's"
                found.append(Doubt("validator", problem, partial(self.sampler.of_term, term)))
        for doubt in found:
            if isinstance(step, str):
                yield doubt.under(step, partial(self._holding, shape, step))
            else:
                yield doubt.under(ITEM, lambda item: self.sampler.array(shape, abs(step) + 1, {abs(step): item}))

    def _stray_defaults(self, term: Term, field: Node) -> Iterator[Doubt]:
        for node in term:
            if node.keys.get("x-stray-default") and node.keys["default"] != field.keys.get("default", ...):
                default = made({"const": node.keys["default"]})
                if refuses(self.prover.doubts((default,), field)):
                    problem = "has a default that is outside its own type, and the reader refuses it"
                    yield Doubt("default", problem, partial(list, [node.keys["default"]]))

    def _holding(self, shape: Shape, key: str, value: Any) -> Iterator[Any]:
        return self.sampler.object(shape, {key: value})

    def extras(self) -> Iterator[Doubt]:
        """The keys that the writer names, against the reader's rules for keys that it does not."""
        patterns, rest = self.reader.named("patternProperties"), self.reader.child("additionalProperties")
        if not patterns and not rest:
            return
        known = self.read if self.reader.document.pydantic else self.reader.properties.keys()
        for key in filter(
            self.may_send, dict.fromkeys([*self.shape.keys, *(self.reader.properties if patterns else ())])
        ):
            hits = {node: matches(source, key) for source, node in patterns.items()}
            rules = [node for node, hit in hits.items() if hit is not False]
            for rule in rules + ([rest] if rest and key not in known and not any(hits.values()) else []):
                if rule.raw is False:
                    problem = "is sent by the writer, and the reader forbids keys that it does not know"
                    yield Doubt("extra", problem, partial(self.sampler.varied, self.shape, key), (key,))
                else:
                    yield from self._at(self.shape, [key], rule)

    def others(self) -> Iterator[Doubt]:
        """The keys that neither side names."""
        if self.shape.is_closed:
            return
        theirs, rest = self.reader.named("patternProperties"), self.reader.child("additionalProperties")
        names = self.prover.shapes(self.shape.names())
        if all(name.only and name.only[0] in self.reader.properties for name in names) and not theirs:
            return
        for source, term in self._regions():
            rules = [(pattern, node) for pattern, node in theirs.items() if _may_meet(source, pattern)]
            covered = any(self._within(source, pattern) for pattern in theirs)
            for pattern, rule in [*rules, *([(None, rest)] if rest and not covered else [])]:
                if source is None and pattern and any(pattern in own for own in self.shape.all("patternProperties")):
                    continue
                for doubt in self.prover.doubts(term, rule):
                    if rule.raw is False:
                        doubt = replace(doubt, kind="extra", problem="may be a key that the reader forbids")
                    yield doubt.under(ANY_KEY, partial(self._under_spare_key, source, pattern))

    def _regions(self) -> list[tuple[str | None, Term]]:
        """Each of the writer's key patterns with its values, and then the keys that match none of them."""
        patterned = [(s, node) for part in self.shape.parts for s, node in part.named("patternProperties").items()]
        regions: list[tuple[str | None, Term]] = [(s, (node, *self.shape.others())) for s, node in patterned]
        return [*regions, (None, self.shape.term("additionalProperties"))]

    def _within(self, source: str | None, pattern: str) -> bool:
        names = self.shape.names() if source is None else (TEXT, made({"pattern": source}))
        return not self.prover.doubts(names, made({"pattern": pattern}))

    def _under_spare_key(self, source: str | None, pattern: str | None, value: Any) -> Iterator[Any]:
        wanted = tuple(Pattern(text) for text in (source, pattern) if text)
        keys = (key for least in (1, 4) for key in text_matching(wanted, None, least, math.inf)) if wanted else ()
        spare = (key for key in chain(keys, self.sampler.spare_keys(self.shape)) if key not in self.reader.properties)
        for key in islice(spare, 4):
            yield from self.sampler.object(self.shape, {key: value})

    def names(self) -> Iterator[Doubt]:
        typed = self.reader.child("x-keys") if self.reader.document.pydantic else None
        if not (rule := typed or self.reader.child("propertyNames")):
            return
        terms: list[Term] = [(made({"const": key}),) for key in self.shape.keys if self.may_send(key)]
        if not self.shape.is_closed:
            terms.append(self.shape.term("x-keys") if typed and self._keeps_its_type(typed) else self.shape.names())
        for doubt in (doubt for term in terms for doubt in self.prover.doubts(term, rule)):
            doubt = doubt.under(ANY_KEY, self._with_key)
            yield replace(doubt, kind="key", problem=f"has a key that {doubt.problem}", path=())

    def _keeps_its_type(self, theirs: Node) -> bool:
        """Every key travels as text, and only a reader of the same sort turns it back into what it was."""
        ours, target = self.shape.term("x-keys"), theirs.target or theirs
        is_literal = "x-enum" not in target.keys and ("enum" in target.keys or "const" in target.keys)
        numeric = target.keys.get("type") in ("integer", "number") and not is_literal
        if ours and numeric and all(key.kind == "number" for key in self.prover.shapes(ours)):
            return True
        return any(mirrors(node, theirs) for node in ours)

    def _with_key(self, key: Any) -> Iterator[Any]:
        return islice(self.sampler.varied(self.shape, as_key(key)), 1)

    def sizes(self) -> Iterator[Doubt]:
        keys, (least, most) = self.reader.keys, self.shape.size("Properties")
        if least < keys.get("minProperties", 0):
            problem = f"may have fewer keys than the {keys['minProperties']} that the reader needs"
            yield Doubt("length", problem, partial(self.sampler.object, self.shape))
        if most > keys.get("maxProperties", math.inf):
            problem = f"may have more keys than the {keys['maxProperties']} that the reader allows"
            yield Doubt(
                "length", problem, partial(self.sampler.object, self.shape, size=int(keys["maxProperties"]) + 1)
            )

    def dependents(self) -> Iterator[Doubt]:
        needs = [(key, made({"required": keys})) for key, keys in self.reader.keys.get("dependentRequired", {}).items()]
        for key, rule in [*needs, *self.reader.named("dependentSchemas").items()]:
            if self.may_send(key):
                for shape in self.prover.possible(shapes_of((made({"required": [key]}),), [self.shape])):
                    yield from self.prover.shape_doubts(shape, rule)


def _under(shape: Shape, step: str | int) -> Term:
    if isinstance(step, str):
        return shape.value(step)
    if step < 0:
        return () if shape.width else shape.item(0)
    return shape.item(step) if step < shape.size("Items")[1] else (NOTHING,)


def _may_meet(source: str | None, pattern: str) -> bool:
    return source is None or text_exists((Pattern(source), Pattern(pattern)), None, 0, math.inf)


def _looks_around(field: Node) -> bool:
    """Whether a validator of this field, at any depth short of another model, reads `info.data`."""
    inner = [
        *field.children("anyOf"),
        *field.children("prefixItems"),
        field.child("items"),
        field.child("additionalProperties"),
    ]
    return field.document.pydantic and (
        any("siblings" in entry for entry in field.validators) or any(_looks_around(node) for node in inner if node)
    )
