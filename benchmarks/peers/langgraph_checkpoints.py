"""This module holds the checkpoint settings that both LangGraph scripts use."""

import contextlib

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

POOL_SIZE = 8


@contextlib.asynccontextmanager
async def open_checkpointer(url, serializer=None):
    """Open a PostgreSQL checkpointer on a pool of connections, and create its tables."""
    connection_options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(url, min_size=POOL_SIZE, open=False, kwargs=connection_options) as pool:
        checkpointer = AsyncPostgresSaver(pool, serde=serializer)
        await checkpointer.setup()
        yield checkpointer


async def invoke_durably(graph, run_id, state):
    """Run a graph so that each step's checkpoint is stored before the next step starts."""
    return await graph.ainvoke(state, {"configurable": {"thread_id": run_id}}, durability="sync")
