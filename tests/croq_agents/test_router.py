import asyncio
import subprocess
import sys

import pytest
from agent_kit import fit, toolset
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import HumanMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import croq_agents
from croq import CroqError, Request, read_catalogue
from croq_agents import ToolRouter
from croq_agents.conversation import MAX_CHARACTERS, Message, latest_turn, message_of
from croq_agents.toolbox import Describer, Offer
from croq_bench.scripted import ScriptedModel, asking

TOOLS = toolset()
TOOLBOX = Describer().toolbox(TOOLS)


@pytest.fixture(scope="module")
def fitted():
    return fit(TOOLS)


def test_every_form_of_input_gives_the_users_own_tools(fitted):
    router, text = ToolRouter(fitted, TOOLS), "do t5"
    expected = [TOOLS[index] for index in fitted.prune(text).indices]
    forms = [
        text,
        HumanMessage(text),
        [("user", text)],
        {"messages": [{"role": "user", "content": text}]},
    ]
    assert router.batch(forms) == [expected] * 4 and TOOLS[5] in expected
    assert asyncio.run(router.ainvoke(text)) == expected
    assert (ChatPromptTemplate([("user", "do {x}")]) | router).invoke({"x": "t5"}) == expected


def test_functions_as_dicts_are_pruned_and_provider_tools_are_not(fitted):
    search = {"type": "web_search_20250305", "name": "web_search"}
    definitions = list(map(convert_to_openai_tool, TOOLS))
    chosen = ToolRouter(fitted, [*definitions, search], pinned="t9").invoke("do t5")
    assert len(chosen) < 8 and all(
        own in chosen for own in (definitions[5], definitions[9], search)
    )
    with pytest.raises(CroqError, match="'t99', which is not among the tools"):
        ToolRouter(fitted, TOOLS, pinned="t99")


def test_a_hand_built_graph_recovers_from_a_miss(fitted):
    router = ToolRouter(fitted, TOOLS, more_tools=True)

    def model(state):
        return {
            "messages": ScriptedModel().bind_tools(router.invoke(state)).invoke(state["messages"])
        }

    graph = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode(router.tools))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition)
    request = asking(Request("something else t3", "t20"))
    state = graph.add_edge("tools", "model").compile().invoke({"messages": [request]})
    results = [own for own in state["messages"] if own.type == "tool"]
    assert (results[0].name, results[-1].name) == ("request_more_tools", "t20")
    assert all(own.status == "success" for own in results)


def test_a_function_its_tool_and_its_definition_are_one_tool():
    def send(to: str, copies: list[int] | None = None) -> str:
        """Send a letter.

        Args:
            to: The address.
        """

    (read,) = read_catalogue([send])
    assert read.parameters == "copies; to"
    assert read_catalogue([tool(send)]) == read_catalogue([convert_to_openai_tool(tool(send))])
    assert read_catalogue([tool(send)]).tools == (read,)


@given(
    st.integers(2, 45), st.booleans(), *[st.lists(st.sampled_from([*TOOLBOX.tokens, "gone"]))] * 2
)
def test_a_request_is_never_over_the_limit_nor_needlessly_cut(places, can_ask, earlier, wanted):
    shown = Offer(TOOLBOX, places, can_ask, ["t0"], earlier).fill(wanted)
    everything = {"t0", *earlier, *wanted} - {"gone"}
    assert len(shown) + (can_ask and len(shown) < 40) <= places and "t0" in shown
    assert set(shown) == everything or (set(shown) < everything and len(shown) == places - can_ask)


def test_a_huge_message_is_read_by_both_ends():
    huge = message_of({"role": "user", "content": f"start {'x' * 10**6} end \ud83d"})
    (text,) = latest_turn([Message("user", "before"), Message("model", "reply"), huge]).wordings
    assert len(text) <= MAX_CHARACTERS + 1 and text.startswith("start") and "end" in text[-9:]


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "langchain", None)
    with pytest.raises(CroqError, match=r"pip install .*\[agents\]"):
        croq_agents.__getattr__("ConformalToolMiddleware")


def test_the_commands_need_no_langchain_and_status_no_torch():
    code = (
        "import sys, croq.cli, croq_agents.status, croq_agents.importing;"
        "assert not {'torch', 'langchain_core'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
