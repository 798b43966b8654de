"""Random meshes and the facts of a run through them, with a plain record of what happened to check the folds by."""

from dataclasses import dataclass, field

from hypothesis import strategies as st

from handfast.contracts.contract import Contract, EventSpec, JoinInput, JoinSpec
from handfast.core.catalog import Catalog
from handfast.core.encoding import stored
from handfast.core.facts import FAILED, NONE, OUT, ROOT, Address, step_id
from handfast.core.records import Deployed

TRIGGER = "t"
TYPES = [TRIGGER, "a", "b", "c", "d"]


def spec(name):
    return EventSpec(name=name, version=1, accepts={}, emits={})


def contract(name, reads, writes=(), join=None, **more):
    return Contract(name=name, owner="x", input=spec(reads), outputs=tuple(map(spec, writes)), join=join, **more)


@dataclass
class History:
    agents: dict
    """name: (input type, output types)"""
    join: JoinSpec
    catalog: Catalog
    facts: list = field(default_factory=list)
    nearest_trigger: dict = field(default_factory=dict)
    """For each fact, the trigger that it belongs to."""
    steps: list = field(default_factory=list)
    """[agent, its trigger, when it became owed, when it ended or None]"""

    def leads_to(self, agent, wanted, seen=()):
        return any(
            made == wanted
            or any(
                reads == made and other not in seen and self.leads_to(other, wanted, (*seen, other))
                for other, (reads, _) in self.agents.items()
            )
            for made in self.agents[agent][1]
            if made != TRIGGER
        )


@st.composite
def histories(draw):
    """Agents may loop, branch, emit, fail, return nothing, or never answer. A fact's time is its sequence."""
    reads = st.sampled_from([TRIGGER, TRIGGER, *TYPES])
    shapes = draw(
        st.lists(st.tuples(reads, st.sets(st.sampled_from(TYPES), min_size=1, max_size=3)), min_size=2, max_size=6)
    )
    agents = {f"agent{number}": (read, sorted(made)) for number, (read, made) in enumerate(shapes)}
    needs = st.sampled_from([("required", None), ("optional", None), ("list", None), ("list", 2)])
    wanted = draw(st.dictionaries(st.sampled_from(TYPES[1:]), needs, min_size=1, max_size=3))
    inputs = tuple(JoinInput(event=spec(name), need=need, quorum=quorum) for name, (need, quorum) in wanted.items())
    join = JoinSpec(inputs=inputs, deadline=draw(st.sampled_from([1.5, 3.5, 6.5, 1000])))
    contracts = [contract(name, *shape) for name, shape in agents.items()] + [contract("join", TRIGGER, ["z"], join)]
    history = History(agents, join, Catalog(Deployed(at=0, contracts=[each]) for each in contracts))
    todo = []

    def store(agent, step, label, trigger, **attributes):
        seq = len(history.facts) + 1
        fact = stored(
            Address("run", OUT, agent, step, label),
            {"specversion": "1.0", "format": "1", "dataversion": "1"} | attributes,
            b"{}",
            seq,
            float(seq),
        )
        history.facts.append(fact)
        history.nearest_trigger[fact] = trigger
        for name, (read, _) in agents.items():
            if read == label:
                history.steps.append([name, fact if label == TRIGGER else trigger, seq, None])
                todo.append((history.steps[-1], fact, None))
        return seq

    store(ROOT, "root", TRIGGER, None)
    for _ in range(draw(st.integers(0, 14))):
        if not todo:
            break
        record, cause, emit = todo.pop(draw(st.integers(0, len(todo) - 1)))
        agent, trigger = record[:2]
        step, made = step_id(cause.address.step, agent), agents[agent][1]
        if emit:
            record[3] = store(agent, f"{step}-e0", emit, trigger)
        elif (label := draw(st.sampled_from([*made, *made, NONE, FAILED]))) != FAILED and draw(st.integers(0, 3)) == 3:
            store(agent, step, label, trigger, emitcount="1")
            todo.append((record, cause, draw(st.sampled_from(made))))
        else:
            record[3] = store(agent, step, label, trigger, code="OOPS")
    return history
