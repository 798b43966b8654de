"""A flow's shape: which edges go back, which nodes form a cycle, and which come before which."""

from __future__ import annotations

from collections import Counter

from handfast.contracts.contract import undo_of
from handfast.flows.format.document import Document
from handfast.flows.nodes.base import Node
from handfast.flows.nodes.loop import Loop


class Graph:
    """The graph of one flow version. A set of nodes is a bit mask, and nodes that cannot be reached are left out."""

    def __init__(self, document: Document) -> None:
        self.document, self.edges = document, document.edges
        self.nodes = {node.id: node for node in document.nodes}
        bodies = ((name, self.body_of(name)) for name in self.nodes)
        self._undos = {undo_of(name): undo for name, body in bodies if (undo := body.undone_by())}
        self.bit = {name: 1 << number for number, name in enumerate(self.nodes)}
        self.leaving: dict[str, list[int]] = {name: [] for name in self.nodes}
        for number, edge in enumerate(self.edges):
            self.leaving[edge.source].append(number)
        self.back: set[int] = set()
        self.order = self._search()
        """Each node comes after all that have a forward edge to it."""
        self.rank = {name: position for position, name in enumerate(self.order)}
        self.entering: dict[str, list[int]] = {name: [] for name in self.order}
        for number, edge in enumerate(self.edges):
            if edge.source in self.rank:
                self.entering[edge.to].append(number)
        self.upstream = self._reaching(with_back_edges=True)
        forward = self._reaching(with_back_edges=False)
        self.cycle: dict[str, tuple[str, ...]] = {}
        """For each node, all those that it shares a cycle with, itself included, in order."""
        self.before: dict[str, int] = {}
        """The nodes that are over whenever this one starts: those outside its cycle, and earlier in the same round."""
        for name in self.order:
            if name not in self.cycle:
                on_a_cycle = self.upstream[name] & self.bit[name]
                members = tuple(other for other in self.order if self._mutual(name, other)) if on_a_cycle else (name,)
                self.cycle |= dict.fromkeys(members, members)
            own = sum(self.bit[member] for member in self.cycle[name])
            self.before[name] = (self.upstream[name] & ~own) | forward[name]

        reachable = [number for name in self.order for number in self.leaving[name]]
        self.inner = {n for n in reachable if self.cycle[self.edges[n].source] is self.cycle[self.edges[n].to]}
        """The edges that stay within a cycle."""
        self.entries = Counter(self.cycle[self.edges[n].to][0] for n in reachable if n not in self.inner)
        """For each cycle, by its first node, how many edges lead into it."""
        self.writers: dict[str, list[str]] = {}
        """For each shared field, the nodes that write it, in the order in which their writes are reduced."""
        for name in sorted(self.order, key=lambda name: self.rank[self.cycle[name][0]]):
            for shared in self.nodes[name].set:
                self.writers.setdefault(shared, []).append(name)

    def body_of(self, name: str) -> Node:
        """Return a node itself, the node that a loop runs for each item, or the undo that `undo_of` has named."""
        node = self.nodes.get(name) or self._undos[name]
        return node.params.do if isinstance(node, Loop) else node

    @property
    def has_undo(self) -> bool:
        return bool(self._undos)

    def handles(self, name: str, code: str) -> bool:
        """Return whether a node has an edge for a failure with this code."""
        return any(self.edges[number].error in (code, "*") for number in self.leaving[name])

    def precedes(self, earlier: str, later: str) -> bool:
        return bool(self.before[later] & self.bit[earlier])

    def _mutual(self, one: str, other: str) -> bool:
        return bool(self.upstream[one] & self.bit[other] and self.upstream[other] & self.bit[one])

    def _search(self) -> list[str]:
        start = self.document.nodes[0].id
        path, seen, on_path, finished = [(start, iter(self.leaving[start]))], {start}, {start}, []
        while path:
            if (number := next(path[-1][1], None)) is None:
                finished.append(path.pop()[0])
                on_path.remove(finished[-1])
            elif (target := self.edges[number].to) in on_path:
                self.back.add(number)
            elif target not in seen:
                seen.add(target)
                on_path.add(target)
                path.append((target, iter(self.leaving[target])))
        return finished[::-1]

    def _reaching(self, *, with_back_edges: bool) -> dict[str, int]:
        masks, previous = dict.fromkeys(self.order, 0), None
        while masks != previous:
            previous = dict(masks)
            for name in self.order:
                for number in self.entering[name]:
                    if with_back_edges or number not in self.back:
                        masks[name] |= masks[self.edges[number].source] | self.bit[self.edges[number].source]
        return masks
