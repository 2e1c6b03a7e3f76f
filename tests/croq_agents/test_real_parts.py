"""Real embedders, a real server, a real MCP server, and the examples."""

import runpy
import sys
from pathlib import Path

import pytest
from agent_kit import coverage, learner, play
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from servers import KEY, Mock, llama_server
from tiny_models import SMALL_EMBEDDER

from croq import Croq, Request, example, read_catalogue, specs
from croq_agents import ConformalToolMiddleware
from croq_bench import llama
from croq_bench.scripted import tools_of

EXAMPLES = Path(__file__).parents[2] / "examples"
TOOLS = tools_of(read_catalogue(example.tools()))
REQUESTS = [Request(*row.values()) for row in example.files_to_try()["requests.csv"]]
SCORER = f"embed:{SMALL_EMBEDDER}"


def test_chat_openai_makes_a_real_tool_call_on_llama_server(tmp_path):
    ran = []

    def tool_of(name, description):
        def run() -> str:
            ran.append(name)
            return "Done."

        return StructuredTool.from_function(run, name=name, description=description)

    @wrap_model_call
    def call_one_tool(request, handler):
        """A model this small calls a tool only if it must."""
        return handler(request.override(tool_choice="none" if ran else "required"))

    tools = [tool_of(*pair) for pair in example.tools().items()]
    middleware = ConformalToolMiddleware(Croq(SCORER, tools=tools).fit(REQUESTS), more_tools=False)
    # SmolLM2's own chat template has no tools. With this one it calls them, if it is made to.
    template = str(Path(__file__).with_name("tool_template.jinja"))
    with llama_server(tmp_path, "--jinja", "--chat-template-file", template) as url:
        settings = {
            "temperature": 0,
            "max_tokens": 60,
            "model_kwargs": {"parallel_tool_calls": False},
        }
        model = ChatOpenAI(model=llama.ALIAS, base_url=url, api_key=KEY, **settings)
        agent = create_agent(model, tools, middleware=[call_one_tool, middleware])
        state = agent.invoke({"messages": "Refund Dana's second payment"})
    shown = state["tool_shortlist"]["tools"]
    assert [own.type for own in state["messages"]] == ["human", "ai", "tool", "ai"]
    assert "refund_payment" in shown and len(shown) < 6 and ran[0] in shown
    # All 60 definitions take over 2,000 tokens.
    assert state["messages"][1].usage_metadata["input_tokens"] < 400


def test_real_embedders_learn_under_a_limit_and_cache_no_request(tmp_path, empty_cache, cli):
    middleware, player = learner(tmp_path / "state", TOOLS, scorer=SCORER, max_tools=40, limit=40)
    turns = play(middleware, player, REQUESTS[:260])
    pruned = [turn for turn in turns if turn.mode == "pruned"]
    assert coverage(turns[:140]) > 0.95 and coverage(pruned) > 0.85 and len(pruned) > 80
    assert sum(len(turn.shown[0]) for turn in pruned) < 30 * len(pruned)
    assert not cli("agent", "export", tmp_path / "state", "--out", tmp_path / "r.croq").code
    assert not empty_cache.exists()
    asked = cli("prune", tmp_path / "r.croq", "--ask", "Refund Dana's second payment")
    assert "refund_payment" in asked.out


@pytest.mark.parametrize(
    ("script", "last"),
    [("fitted_router", "Done."), ("mcp_tools", "Done."), ("learning", "Turn 200")],
)
def test_the_examples_run(script, last, tmp_path, monkeypatch, capfd):
    needs = {own.question: own.tools[0] for own in REQUESTS}

    def reply(body):
        message, latest = {"role": "assistant", "content": "Done."}, body["messages"][-1]
        if latest["role"] == "user":
            function = {"name": needs.get(latest["content"], "refund_payment"), "arguments": "{}"}
            message["tool_calls"] = [{"id": "1", "type": "function", "function": function}]
        return 200, {"model": "mock", "choices": [{"message": message}]}

    server = Mock()
    server.reply = reply
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(specs, "DEFAULT_EMBEDDERS", SMALL_EMBEDDER)
    monkeypatch.setattr(sys, "argv", [script, "openai:mock"])
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / f"{script}.py"))
    server.shutdown()
    assert capfd.readouterr().out.splitlines()[-1].startswith(last)
    assert server.seen[-1]["messages"][-1]["role"] == "tool" and "Done." in str(
        server.seen[-1]["messages"][-1]
    )
    assert min(len(body["tools"]) for body in server.seen) < 15
