"""This script runs workload R on LangGraph, in one process, with a checkpoint in PostgreSQL after every step."""

from typing import TypedDict

import harness
import uvloop
import workload
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph_checkpoints import invoke_durably, open_checkpointer
from workload import REVIEWERS, LegalReview, Package, Parts, Proposal, Request, Review


class State(TypedDict, total=False):
    request: Request
    proposal: Proposal
    finance: Review
    legal: LegalReview
    support: Review
    package: Package


def as_node(handler, reads, writes):
    """Wrap a handler as a node that reads one key of the state and writes another."""

    async def node(state: State):
        return {writes: await handler(state[reads])}

    return node


async def join(state: State):
    return {"package": await workload.join(Parts(**state))}


def build_graph() -> StateGraph:
    graph = StateGraph(State)
    graph.add_node("sales", as_node(workload.sales, reads="request", writes="proposal"))
    graph.add_edge(START, "sales")
    for team, handler in REVIEWERS.items():
        graph.add_node(team, as_node(handler, reads="proposal", writes=team))
        graph.add_edge("sales", team)
    graph.add_node("join", join)
    graph.add_edge(list(REVIEWERS), "join")
    return graph


async def drive(rig, arguments, url):
    serializer = JsonPlusSerializer(allowed_msgpack_modules=[Request, Proposal, Review, LegalReview, Package])
    async with open_checkpointer(url, serializer) as checkpointer:
        graph = build_graph().compile(checkpointer=checkpointer)

        async def run_one(request: Request) -> Package:
            state = await invoke_durably(graph, request.run_id, {"request": request})
            return state["package"]

        await harness.measure(rig, arguments, run_one)


def main():
    arguments = harness.argument_parser().parse_args()
    with harness.Rig() as rig:
        uvloop.run(drive(rig, arguments, rig.start_postgres()))


if __name__ == "__main__":
    main()
