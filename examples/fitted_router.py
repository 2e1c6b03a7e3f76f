"""Fit a router on labelled requests, and wrap an agent with it.

python examples/fitted_router.py openai:gpt-5-mini
"""

import sys

from langchain.agents import create_agent
from tallyhouse import REQUESTS, TOOLS

from croq import Croq
from croq_agents import ConformalToolMiddleware

Croq(tools=TOOLS, alpha=0.05).fit(REQUESTS).save("router.croq")

agent = create_agent(sys.argv[1], TOOLS, middleware=[ConformalToolMiddleware("router.croq")])
result = agent.invoke({"messages": "Dana paid twice, please send one of them back"})

print(f"Of {len(TOOLS)} tools, the model saw:", result["tool_shortlist"]["tools"])
print(result["messages"][-1].text)
