"""This script runs the chain and the map on LangGraph, in one process, with checkpoints in PostgreSQL."""

import operator
from typing import Annotated, TypedDict

import harness
import uvloop
from langgraph.graph import START, StateGraph
from langgraph.types import Send
from langgraph_checkpoints import invoke_durably, open_checkpointer
from workload import CHAIN_LENGTH, ITEM_COUNT, NOTES, Request


class State(TypedDict, total=False):
    value: int
    notes: str
    counted: Annotated[list, operator.add]


async def add(state):
    return {"value": state["value"] + 1, "notes": NOTES}


async def add_item(state):
    return {"counted": [await add(state)]}


async def total(state):
    return {"value": len(state["counted"])}


def send_items(state):
    return [Send("add_item", {"value": value, "notes": state["notes"]}) for value in range(ITEM_COUNT)]


def build_chain() -> StateGraph:
    graph = StateGraph(State)
    graph.add_sequence([(f"n{number}", add) for number in range(CHAIN_LENGTH)])
    graph.add_edge(START, "n0")
    return graph


def build_map() -> StateGraph:
    graph = StateGraph(State)
    graph.add_node(add_item)
    graph.add_node(total)
    graph.add_edge("add_item", "total")
    graph.add_conditional_edges(START, send_items)
    return graph


async def drive(rig, arguments, url):
    builder = build_chain() if arguments.workload == "chain" else build_map()
    async with open_checkpointer(url) as checkpointer:
        graph = builder.compile(checkpointer=checkpointer)

        async def run_one(request: Request) -> int:
            state = await invoke_durably(graph, request.run_id, {"value": 0, "notes": request.notes})
            return state["value"]

        await harness.measure(rig, arguments, run_one)


def main():
    arguments = harness.argument_parser().parse_args()
    with harness.Rig() as rig:
        uvloop.run(drive(rig, arguments, rig.start_postgres()))


if __name__ == "__main__":
    main()
