"""Let an agent learn its own router, with no labels. This makes about 400 calls to the model.

python examples/learning.py openai:gpt-5-mini
croq agent status state
"""

import sys

from langchain.agents import create_agent
from tallyhouse import REQUESTS, TOOLS

from croq_agents import ConformalToolMiddleware

middleware = ConformalToolMiddleware.learning("state")
agent = create_agent(sys.argv[1], TOOLS, middleware=[middleware])

for number, (request, _) in enumerate(REQUESTS[:200], 1):
    shortlist = agent.invoke({"messages": request})["tool_shortlist"]
    print(f"Turn {number}: {shortlist['mode']}, {len(shortlist['tools'])} tools shown")
    # A server would not wait: its turns go on, unpruned, while a fit runs.
    middleware.wait()
