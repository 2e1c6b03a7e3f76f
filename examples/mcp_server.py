"""The demo's tools as an MCP server, over standard input and output."""

from mcp.server.fastmcp import FastMCP

from croq import example


def run(details: str = "") -> str:
    return "Done."


server = FastMCP("tallyhouse", log_level="WARNING")
for name, description in example.tools().items():
    server.add_tool(run, name=name, description=description)
server.run()
