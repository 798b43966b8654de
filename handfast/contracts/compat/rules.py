"""What the rules for arrays, objects and unions may ask of the prover.

The prover calls those rules, and they call it back for the values inside a list, an object or a union.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from handfast.contracts.compat.nodes import Node, Term
from handfast.contracts.compat.results import Doubt
from handfast.contracts.compat.samples import Sampler
from handfast.contracts.compat.shapes import Shape


class ProverLike(Protocol):
    sampler: Sampler

    def doubts(self, term: Term, reader: Node) -> list[Doubt]: ...

    def shape_doubts(self, shape: Shape, reader: Node) -> list[Doubt]: ...

    def shapes(self, term: Term) -> list[Shape]: ...

    def possible(self, shapes: list[Shape]) -> list[Shape]: ...

    def apart(self, shape: Shape, node: Node) -> bool: ...

    def overlap(self, shape: Shape, *nodes: Node) -> Iterator[object]: ...
