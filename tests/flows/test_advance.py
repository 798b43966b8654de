"""A flow's fold against a plain interpreter that runs one node at a time, on random graphs."""

import json
import random

import pytest

from handfast.contracts.errors import Failure
from handfast.flows.advance import Advance, Ending
from handfast.flows.format.document import Document
from handfast.flows.format.graph import Graph
from handfast.flows.state import Began, FlowState, Record, apply


def random_flow(chance):
    """Forward edges of every kind, and perhaps a stretch of nodes that is gone round again."""
    size = chance.randint(2, 9)
    pairs = {(chance.randrange(to), to) for to in range(1, size) for _ in range(chance.randint(1, 3))}
    first, last = sorted(chance.choices(range(size), k=2))
    cycle = range(first, last + 1) if chance.random() < 0.6 else range(0)
    if cycle:  # It has one way in, and is a chain with short cuts.
        pairs = {(a, first if a < first < b <= last else b) for a, b in pairs} | {(n, n + 1) for n in cycle[:-1]}
    edges = []
    for a, b in sorted(pairs):
        kinds = [{}, {}, {"default": True}, {"error": "X"}, {"condition": f"n{a}.output < {chance.randint(1, 9)}"}]
        edges.append({"from": f"n{a}", "to": f"n{b}", **chance.choice(kinds)})
    if cycle:
        edges.append({"from": f"n{last}", "to": f"n{first}", "condition": f"n{last}.output < 5"})
    params = {"agent": "a", "input": "{{state.seen}}"}
    nodes = [{"id": f"n{n}", "type": "agent", "params": params, "set": {"seen": n}} for n in range(size)]
    head = {
        "version": 1,
        "id": "f",
        "owner": "a",
        "input": "a",
        "output": "b",
        "state": {"seen": {"reducer": "append"}},
    }
    return head | {"nodes": nodes, "edges": edges}, [f"n{n}" for n in cycle]


def ending_of(seed, flow, node, visit):
    """A number, or a failure if the node has an edge for one."""
    chance = random.Random(f"{seed} {node} {visit}")
    may_fail = any(edge["from"] == node and "error" in edge for edge in flow["edges"])
    return None if may_fail and chance.random() < 0.4 else chance.randrange(10)


def reference(seed, flow, cycle):
    visits = []

    def run(node):
        visits.append((node, number := 1 + sum(name == node for name, _ in visits)))
        value, own = ending_of(seed, flow, node, number), [edge for edge in flow["edges"] if edge["from"] == node]
        if value is None:
            return [edge for edge in own if "error" in edge]
        held = [edge for edge in own if "condition" in edge and value < int(edge["condition"][-1])]
        return held + [edge for edge in own if len(edge) == 2 or ("default" in edge and not held)]

    def one_pass(nodes, active):
        for node in nodes:
            if node in active:
                latest[node] = [edge["to"] for edge in run(node)]
                ever.update(to for to in latest[node] if to > node)
                active |= {to for to in latest[node] if to > node}

    names, latest, ever = [node["id"] for node in flow["nodes"]], {}, {"n0"}
    one_pass([node for node in names if not cycle or node < cycle[0]], {"n0"})
    again = bool(cycle) and cycle[0] in set(ever)
    while again:
        before = len(visits)
        one_pass(cycle, {cycle[0]})
        again = cycle[-1] in dict(visits[before:]) and cycle[0] in latest[cycle[-1]]
    one_pass([node for node in names if cycle and node > cycle[-1]], set(ever))
    return visits


def through_json(state):
    return Record.parse(Record([], checkpoint=state).to_bytes()).checkpoint


def folded(seed, flow, chance):
    """Return what each visit saw. Calls end in a random order, some twice, and the state is often reloaded."""
    graph = Graph(Document.model_validate(flow))
    advance, ended, endings, views, changes = Advance(graph, FlowState("f"), {}, str), [], [], {}, []
    advance.change(Began("v", 0))
    while True:
        move = advance.move(endings)
        changes += Record.parse(Record(move.changes).to_bytes()).changes
        for call, data in move.starts:
            views[call.node, move.state.visits[call.node]] = json.loads(data)
        if not move.state.calls:
            break
        call = chance.choice(list(move.state.calls.values()))
        value = ending_of(seed, flow, call.node, move.state.visits[call.node])
        ended.append((call, Ending(failure=Failure(code="X", reason="")) if value is None else Ending(value)))
        endings = [ended[-1], *chance.sample(ended, min(2, len(ended)))]
        advance = Advance(graph, through_json(move.state) if chance.random() < 0.3 else move.state, {}, str)
    assert move.state.nodes_run == len(ended)
    rebuilt = FlowState("f")
    for change in changes:
        apply(graph, rebuilt, change, {})
    assert rebuilt == move.state
    return views


@pytest.mark.parametrize("batch", range(4))
def test_any_order_and_any_repeats_give_what_the_reference_does(batch):
    rounds = 0
    for seed in range(batch * 150, batch * 150 + 150):
        flow, cycle = random_flow(chance := random.Random(seed))
        views = folded(seed, flow, chance)
        assert sorted(views) == sorted(reference(seed, flow, cycle)), (seed, flow["edges"])
        assert all(folded(seed, flow, chance) == views for _ in range(3)), seed
        rounds += any(number > 1 for _, number in views)
    assert rounds > 5
