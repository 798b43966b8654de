"""What goes into `ctx.llm.ask` besides text: pictures and tools."""

from handfast.agents.llm.mcp import MCPTools
from handfast.agents.llm.record import ToolCall
from handfast.agents.llm.tools import AgentTool, Tool, ToolError
from handfast.agents.llm.wire import Image

__all__ = ["AgentTool", "Image", "MCPTools", "Tool", "ToolCall", "ToolError"]
