"""This module answers questions about single values, for the code that checks a conversion between two versions."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from handfast.contracts.compat.emission import Emission, emission
from handfast.contracts.compat.nodes import Document, Term
from handfast.contracts.compat.prover import Prover
from handfast.contracts.compat.results import ANY_KEY, ITEM, Doubt, refuses
from handfast.contracts.compat.samples import Sampler
from handfast.contracts.compat.shapes import Shape, kind_of, shapes_of
from handfast.contracts.compat.witnesses import Judge, weigh
from handfast.contracts.schema.budget import spend
from handfast.contracts.schema.leaves import Json

_MOST_VALUES = 80


class Probe:
    """A probe examines what a writer's stored schema allows and, if it is given one, what a reader's refuses."""

    def __init__(self, emits: Json, accepts: Json | bool = True) -> None:
        self._writer = Document(emits, stored=True, writer=True)
        self._judge = Judge(self._writer, Document(accepts, stored=True))
        self._sampler = Sampler(as_input=False)

    @classmethod
    def of_part(cls, node: Json, root: Json) -> Probe:
        """Return a probe of one field of a writer's schema."""
        shared = ("$defs", "x-pydantic") if "$ref" in str(node) else ("x-pydantic",)
        spend(50 + 10 * len(root.get("$defs", ())) * ("$defs" in shared))
        return cls({**node, **{key: root[key] for key in shared if key in root}})

    def may_send(self, value: Any) -> bool:
        """Whether the schema allows a value. The writer's own code may still refuse it."""
        weigh(value)
        return self._judge.may_send(value)

    def is_up_to_code(self, value: Any) -> bool:
        """Whether a value passes through a validator or a serializer of the writer's, which might refuse it."""
        return self._writer.pydantic and emission(value, self._writer.root) is not Emission.POSSIBLE

    def is_refused(self, message: Any, path: tuple[str, ...]) -> bool:
        """Whether the reader rejects a message because of what it has at this path."""
        weigh(message)
        steps = tuple(step for step in path if step not in (ITEM, ANY_KEY))
        return self._judge.rejects(json.dumps(message), Doubt("", "", path=steps))

    def always_fits(self, schema: Json) -> bool:
        """Whether every value is proved to be valid under a schema, whose patterns mean what Pydantic's do."""
        return not refuses(self._doubts(schema))

    def values(self, first: Iterable[Any] = (), outside: Json | None = None, most: int = _MOST_VALUES) -> list[Any]:
        """Return values that the schema allows: those of `first`, some that do not fit `outside`, and plain ones."""
        doubts = self._doubts(outside) if outside else []
        suspects = (suspect for doubt in doubts for suspect in islice(doubt.suspects(), 4))
        found: dict[str, Any] = {}
        for value in chain(first, suspects, islice(self._sampler.of_term((self._writer.root,)), most)):
            weigh(value)
            if (text := json.dumps(value)) not in found and self._judge.may_send(plain := json.loads(text)):
                found[text] = plain
        return list(found.values())

    def repaired(self, value: Any) -> Any:
        """Return a message that is like `value`, with a plain value wherever the schema misses or refuses one."""
        return self._repaired(value, (self._writer.root,))

    def _repaired(self, value: Any, term: Term) -> Any:
        for shape in self._likely_shapes(value, term):
            if isinstance(value, list):
                return [self._repaired(item, shape.item(index)) for index, item in enumerate(value)]
            kept = [key for key in value if key in shape.keys or not shape.is_closed]
            fixed = {key: self._repaired(value[key], shape.value(key)) for key in kept}
            with contextlib.suppress(StopIteration):
                return next(self._sampler.object(shape, fixed))
        if isinstance(value, dict | list) or not all(emission(value, node) for node in term):
            return next(self._sampler.of_term(term), value)
        return value

    def _likely_shapes(self, value: Any, term: Term) -> Iterator[Shape]:
        if not isinstance(value, dict | list):
            return iter(())

        def distance(shape: Shape) -> tuple[int, int]:
            spend(1 + len(shape.keys) // 10)
            if isinstance(value, list):
                return 0, 0
            tags = [(key, values) for part in shape.parts for key, values in part.tags.items() if key in value]
            return sum(value[key] not in values for key, values in tags), len(value.keys() ^ set(shape.keys))

        return iter(sorted((shape for shape in shapes_of(term) if shape.kind == kind_of(value)), key=distance))

    def _doubts(self, schema: Json) -> list[Doubt]:
        return Prover(self._sampler).doubts(
            (self._writer.root,), Document({**schema, "x-pydantic": 1}, stored=True).root
        )
