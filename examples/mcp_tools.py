"""Prune the tools of an MCP server. This also needs `pip install langchain-mcp-adapters`.

python examples/mcp_tools.py openai:gpt-5-mini
"""

import asyncio
import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain_mcp_adapters.client import MultiServerMCPClient
from tallyhouse import REQUESTS

from croq import Croq
from croq_agents import ConformalToolMiddleware

SERVER = {
    "transport": "stdio",
    "command": sys.executable,
    "args": [str(Path(__file__).with_name("mcp_server.py"))],
}


async def main() -> None:
    tools = await MultiServerMCPClient({"tallyhouse": SERVER}).get_tools()
    # With no labelled requests, use ConformalToolMiddleware.learning("state") in its place.
    middleware = ConformalToolMiddleware(Croq(tools=tools).fit(REQUESTS))
    agent = create_agent(sys.argv[1], tools, middleware=[middleware])
    result = await agent.ainvoke({"messages": "Dana paid twice, please send one of them back"})
    print(f"Of {len(tools)} tools, the model saw:", result["tool_shortlist"]["tools"])
    print(result["messages"][-1].text)


asyncio.run(main())
