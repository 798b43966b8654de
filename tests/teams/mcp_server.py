"""An MCP server: on standard input, or with a port as its argument, on HTTP."""

import base64
import sys

from mcp import types
from mcp.server import MCPServer

server = MCPServer("test")


@server.tool()
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


@server.tool()
def erase() -> str:
    return "erased"


@server.tool(name="files.read")
def read() -> types.CallToolResult:
    picture = base64.b64encode(bytes(1_000_000)).decode()
    return types.CallToolResult(
        content=[
            types.TextContent(text="downloaded"),
            types.EmbeddedResource(resource=types.TextResourceContents(uri="file:///a.txt", text="THE CONTENT")),
            types.EmbeddedResource(
                resource=types.BlobResourceContents(uri="file:///a.pdf", mime_type="application/pdf", blob="AAAAAA==")
            ),
            types.ResourceLink(uri="file:///b.csv", name="b", mime_type="text/csv", size=2048, description="Sales"),
            types.ResourceLink(uri=f"data:image/png;base64,{picture}", name="inline"),
            types.ImageContent(data=picture, mime_type="image/png"),
            types.AudioContent(data="AAA=", mime_type="audio/wav"),
        ],
        structured_content={"owner": "Zoë", "preview": picture},
    )


@server.tool(name="files/read")
def names() -> list[str]:
    return ["a\nb", "", "c"]


@server.tool()
def blank() -> str:
    return ""


@server.tool(name="files_read")
def refuse() -> types.CallToolResult:
    return types.CallToolResult(content=[], structured_content={"code": "LOCKED"}, is_error=True)


if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
