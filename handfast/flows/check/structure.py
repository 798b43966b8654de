"""This module holds the checks of a flow that need no registry: its names, edges, cycles and shared state fields."""

from __future__ import annotations

from collections.abc import Iterator

from handfast.contracts.exceptions import suggestion
from handfast.flows.format.document import Document
from handfast.flows.format.graph import Graph
from handfast.flows.templates import Place

Problem = tuple[Place, str]

_TAKEN = {"input", "metadata", "state", "ran", "item", "index", "secrets", "settings", "true", "false", "null", "in"}
_TAKEN |= {"as", "break", "const", "continue", "else", "for", "function", "if", "import", "let", "loop", "package"}
_TAKEN |= {"namespace", "return", "var", "void", "while"}


def naming_problems(document: Document) -> Iterator[Problem]:
    names: set[str] = set()
    for position, node in enumerate(document.nodes):
        if "id" not in node.model_fields_set or node.id in names or node.id in _TAKEN:
            yield ("nodes", position), "it needs a unique id that is not a reserved word, such as input"
        names.add(node.id)
    for position, edge in enumerate(document.edges):
        for key, name in (("from", edge.source), ("to", edge.to)):
            if name not in names:
                yield ("edges", position, key), f"there is no node {name!r}.{suggestion(name, names)}"


def shape_problems(graph: Graph) -> Iterator[Problem]:
    document = graph.document
    outputs = [name for name in graph.order if graph.nodes[name].type == "output"]
    useful = 0
    for name in outputs:
        useful |= graph.upstream[name] | graph.bit[name]
    writers: dict[str, str] = {}
    for position, node in enumerate(document.nodes):
        place: Place = ("nodes", position)
        if node.id not in graph.rank:
            yield place, f"it is unreachable: no edge leads here from {graph.order[0]}, where the flow starts"
        elif not useful & graph.bit[node.id]:
            yield place, "this path has no output. Add an edge towards an output node"
        elif node.type == "output" and graph.leaving[node.id]:
            yield place, "an output node ends the flow. Remove its edges"
        elif node.type != "output" and all(graph.edges[number].error for number in graph.leaving[node.id]):
            yield place, "this path has no output if the node succeeds. Add an edge for that"
        if not node.is_step and (node.errors or node.timeout):
            yield place, f"a {node.type} node has no timeout or ladder of its own. Use an error edge, or its body's"
        for name in node.set:
            if name not in document.state:
                yield (*place, "set", name), f"the field {name!r} is not declared under state:"
            elif writers.setdefault(name, node.id) != node.id and not document.state[name].reducer:
                yield (*place, "set", name), f"{writers[name]} also writes {name}. Give it a reducer, append or merge"
    ladders = [(("nodes", position), graph.body_of(node.id).errors) for position, node in enumerate(document.nodes)]
    for place, errors in [*ladders, (("errors",), document.errors)]:
        if any(rung.undo for rung in errors.get("*", ())):
            yield place, 'a ladder is for one code, so "*" would never undo the run. Name each code'
    for number in sorted(graph.back):
        if not document.max_steps:
            yield ("edges", number), "this edge makes an unbounded cycle. Give the flow a max_steps"


def certain(graph: Graph) -> dict[str, int]:
    """Return, for each node, a bit mask of the nodes that are certain to have succeeded whenever it runs."""
    may_fail = {edge.source for edge in graph.edges if edge.error}
    sure: dict[str, int] = {}
    for name in graph.order:
        # A back edge can start a node before its predecessors have run only if the cycle has several entries.
        entries = sum(
            graph.edges[n].source not in graph.cycle[name] for one in graph.cycle[name] for n in graph.entering[one]
        )
        ways = [n for n in graph.entering[name] if n not in graph.back or entries > (name != graph.order[0])]
        mask = -1 if ways and name != graph.order[0] else 0
        for edge in (graph.edges[number] for number in ways):
            mask &= sure.get(edge.source, 0) | (0 if edge.error else graph.bit[edge.source])
        # A node on an unconditional branch that must finish before this node has also succeeded.
        for earlier in graph.order[: graph.rank[name]] if len(ways) > 1 else ():
            plain = (graph.edges[number] for number in graph.entering[earlier] if not graph.edges[number].label)
            if (
                earlier not in may_fail
                and graph.precedes(earlier, name)
                and any(mask & graph.bit[edge.source] for edge in plain)
            ):
                mask |= graph.bit[earlier]
        sure[name] = mask & graph.before[name]
    return sure
