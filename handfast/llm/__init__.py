"""This package calls language models. It provides conversations, typed answers, tools and token budgets.

The names exported here are what goes into `ctx.llm.ask` besides text: pictures, files and tools.
"""

from typing import TYPE_CHECKING

from handfast.lazy import lazy_exports

if TYPE_CHECKING:
    from handfast.llm.history import ToolCall
    from handfast.llm.mcp import MCPTools
    from handfast.llm.prompts import File, Image
    from handfast.llm.tools import AgentTool, Tool, ToolError
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "handfast.llm.history": ["ToolCall"],
            "handfast.llm.mcp": ["MCPTools"],
            "handfast.llm.tools": ["AgentTool", "Tool", "ToolError"],
            "handfast.llm.prompts": ["File", "Image"],
        },
    )

__all__ = ["AgentTool", "File", "Image", "MCPTools", "Tool", "ToolCall", "ToolError"]
