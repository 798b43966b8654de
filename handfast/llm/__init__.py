"""This package calls language models. It provides conversations, typed answers, tools and token budgets.

The names exported here are what goes into `ctx.llm.ask` besides text: pictures and tools.
"""

from handfast.llm.history import ToolCall
from handfast.llm.mcp import MCPTools
from handfast.llm.tools import AgentTool, Tool, ToolError
from handfast.llm.wire import Image

__all__ = ["AgentTool", "Image", "MCPTools", "Tool", "ToolCall", "ToolError"]
