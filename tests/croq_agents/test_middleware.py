import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from agent_kit import NAMES, coverage, fit, score, toolset, traffic
from langchain.agents import create_agent
from langchain.agents.middleware import (
    ModelRetryMiddleware,
    SummarizationMiddleware,
    wrap_model_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tracers.context import collect_runs
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from cpopt.metrics import coverage_floor
from croq import Croq, CroqError, Question, Request, Tool
from croq_agents import ConformalToolMiddleware
from croq_agents.conversation import MORE_TOOLS
from croq_bench.scripted import Player, ScriptedModel, asking, tools_of

TOOLS, MANY = toolset(), toolset(199)
THREAD = {"configurable": {"thread_id": "1"}}
# Its text does not name its tool, and the router leaves that out.
MUTE = Request("something else t3", "t20")


@pytest.fixture(scope="module")
def router():
    return fit(TOOLS)


@pytest.fixture(scope="module")
def wide():
    return fit(MANY)


def switchable(behaviour):
    """Fit a router whose scorer then also does `behaviour`."""
    live = []

    def scorer(text, options):
        if live:
            behaviour()
        return score(text, options)

    fitted = fit(MANY, scorer)
    live.append(True)
    return fitted


class Replaying(GenericFakeChatModel):
    bound: list = []  # noqa: RUF012

    def bind_tools(self, tools, **settings):
        self.bound.append([getattr(tool, "name", tool) for tool in tools])
        return self


def replaying(*replies):
    def message(reply):
        calls = [{"name": name, "args": args, "id": name} for name, args in reply]
        return AIMessage("" if calls else "Done.", tool_calls=calls)

    return Replaying(messages=map(message, [*replies, []]), bound=[])


def changing(**changes):
    @wrap_model_call
    def other(request, handler):
        return handler(request.override(**{k: change(request) for k, change in changes.items()}))

    return other


def test_coverage_holds_with_few_tools_in_a_stable_order(router):
    player = Player(TOOLS, ConformalToolMiddleware(router))
    turns = list(map(player.play, traffic(400, 1)))
    assert coverage_floor(600, 400, 0.05) <= coverage(turns) < 1
    assert sum(len(turn.shown[0]) for turn in turns) / 400 < 5
    assert all(turn.is_served for turn in turns)
    for turn in filter(lambda own: own.is_covered, turns):
        assert (
            turn.shown[0] == turn.shown[1] == [MORE_TOOLS, *sorted(turn.shortlist, key=NAMES.index)]
        )


def test_pinned_and_called_tools_stay(router):
    middleware = ConformalToolMiddleware(router, pinned=["t30", TOOLS[31]])
    agent = create_agent(
        ScriptedModel(), TOOLS, middleware=[middleware], checkpointer=InMemorySaver()
    )
    for name in ("t1", "t2", "t3"):
        state = agent.invoke({"messages": [asking(Request(f"do {name}", name))]}, THREAD)
    told = state["tool_shortlist"]
    assert {"t1", "t2", "t3", "t30", "t31"} <= set(told["tools"]) and "t1" not in told["shortlist"]
    history = [own.values.get("tool_shortlist") for own in agent.get_state_history(THREAD)]
    shortlists = dict.fromkeys(tuple(own["shortlist"]) for own in history if own)
    assert all(name in own for name, own in zip(("t3", "t2", "t1"), shortlists, strict=True))


def test_called_tools_outlast_a_summary(router):
    summaries = GenericFakeChatModel(messages=iter(["A summary."] * 9))
    summarising = SummarizationMiddleware(summaries, trigger=("messages", 5), keep=("messages", 1))
    middleware = [summarising, ConformalToolMiddleware(router)]
    agent = create_agent(
        ScriptedModel(), TOOLS, middleware=middleware, checkpointer=InMemorySaver()
    )
    agent.invoke({"messages": [asking(Request("do t1", "t1"))]}, THREAD)
    state = agent.invoke({"messages": [asking(Request("thanks", []))]}, THREAD)
    assert len(state["messages"]) == 3 and "t1" in state["tool_shortlist"]["tools"]


def test_a_follow_up_is_read_with_the_turns_before(router):
    player = Player(TOOLS, ConformalToolMiddleware(router))
    pending = [HumanMessage("please t7"), AIMessage("Shall I?")]
    assert player.play(Request("yes, do it", "t7"), pending).is_covered
    proposed = [*player.play(Request("do t1", "t1")).messages[:-1], AIMessage("Next, t7 perhaps?")]
    assert player.play(Request("yes, do it", "t7"), proposed).is_covered
    assert not player.play(Request("yes, do it", "t7")).is_covered
    for request in traffic(30, 2):
        assert set(player.play(request).shown[0]) <= set(player.play(request, pending).shown[0])


def test_text_blocks_are_read_and_an_image_alone_is_not_pruned(router):
    image = {"type": "image", "base64": "t5 " * 9, "mime_type": "image/png"}
    for content, mode in (
        ([image, {"type": "text", "text": "t9"}], "pruned"),
        ([image], "unpruned"),
    ):
        agent = create_agent(replaying(), TOOLS, middleware=[ConformalToolMiddleware(router)])
        told = agent.invoke({"messages": [HumanMessage(content)]})["tool_shortlist"]
        assert told["mode"] == mode and "t9" in told["tools"]
        assert ("t5" in told["tools"]) == (mode == "unpruned") == (MORE_TOOLS not in told["tools"])


def test_asking_gives_the_best_hidden_tools_and_then_all(router):
    model = replaying([(MORE_TOOLS, {"need": "t20"})], [(MORE_TOOLS, {"need": "x"})], [("t20", {})])
    agent = create_agent(model, TOOLS, middleware=[ConformalToolMiddleware(router)])
    told = agent.invoke({"messages": MUTE.question})["tool_shortlist"]
    first, second, third, _ = model.bound
    assert "t20" not in first and "t20" in second and len(second) == len(first) + 20
    assert third == NAMES[:40] and (told["missed"], told["asks"]) == (["t20"], 2)


def test_the_extra_tool_can_be_left_out(router):
    turn = Player(TOOLS, ConformalToolMiddleware(router, more_tools=False)).play(MUTE)
    assert MORE_TOOLS not in turn.shown[0] and not turn.is_served


def test_a_hidden_tool_runs_as_a_miss_and_an_invented_one_is_an_error(router):
    model = replaying([("t20", {}), ("invented", {})])
    agent = create_agent(model, TOOLS, middleware=[ConformalToolMiddleware(router)])
    state = agent.invoke({"messages": MUTE.question})
    results = {own.name: own for own in state["messages"] if own.type == "tool"}
    assert results["t20"].text == "Done." and "not a valid tool" in results["invented"].text
    assert state["tool_shortlist"]["missed"] == ["t20"] and "t20" in model.bound[1]


@pytest.mark.parametrize("choice", ["t20", {"type": "function", "function": {"name": "t20"}}])
def test_dicts_a_forced_tool_and_structured_output_pass_within_the_limit(choice):
    class Answer(BaseModel):
        text: str

    model, search = replaying([("Answer", {"text": "yes"})]), {"type": "web_search"}
    failing = ConformalToolMiddleware(switchable(lambda: 1 / 0), max_tools=10)
    middleware = [changing(tool_choice=lambda _: choice), failing]
    agent = create_agent(
        model, [*MANY, search], middleware=middleware, response_format=ToolStrategy(Answer)
    )
    assert agent.invoke({"messages": "do t150"})["structured_response"].text == "yes"
    (shown,) = model.bound
    assert len(shown) == 10 and all(own in shown for own in ("t20", "t150", "Answer", search))


def test_what_other_middleware_removed_never_comes_back(router):
    allowed = changing(tools=lambda request: [t for t in request.tools if t.name != "t3"])
    model = replaying([(MORE_TOOLS, {"need": "t3"})], [(MORE_TOOLS, {})])
    middleware = [allowed, ConformalToolMiddleware(router, pinned="t3")]
    create_agent(model, TOOLS, middleware=middleware).invoke({"messages": "do t3"})
    assert len(model.bound[-1]) == 39 and not any("t3" in shown for shown in model.bound)


def test_a_tool_handed_over_midway_is_shown(router):
    def gate(request):
        return [tool for tool in request.tools if tool.name != "t2" or len(request.messages) > 1]

    player = Player(TOOLS, changing(tools=gate), ConformalToolMiddleware(router), searches=0)
    turn = player.play(Request("t1 t2", ["t1", "t2"]))
    assert "t2" not in turn.shown[0] and turn.is_served and len(turn.shown[1]) < 10


def test_new_and_reworded_tools_are_shown_with_one_warning(router, caplog):
    tools = [*TOOLS[1:], *tools_of([Tool("t0", "Another job"), Tool("fresh", "New")])]
    player = Player(tools, ConformalToolMiddleware(router))
    assert all({"t0", "fresh"} <= set(player.play(own).shown[0]) for own in traffic(5, 3))
    assert caplog.text.count("1 added (fresh); 1 reworded (t0)") == 1


def test_a_failing_scorer_shows_every_tool_that_fits(caplog):
    broken = switchable(lambda: 1 / 0)
    unlimited = Player(MANY, ConformalToolMiddleware(broken, max_tools=None))
    assert unlimited.play(MUTE).shown[0] == NAMES[:199] and "ZeroDivisionError" in caplog.text
    player = Player(MANY, ConformalToolMiddleware(broken), limit=128)
    assert player.play(Request("do t198", "t198")).is_covered
    paged = player.play(Request("something", "t198"))
    assert paged.is_served and not paged.is_covered


def test_a_shortlist_over_the_limit_is_cut_and_says_so(wide, caplog):
    added = tools_of(Tool(f"new{number}", "New") for number in range(150))
    agent = create_agent(replaying(), MANY + added, middleware=[ConformalToolMiddleware(wide)])
    told = agent.invoke({"messages": "do t198"})["tool_shortlist"]
    assert len(told["tools"]) == 128 and "t198" in told["tools"] and "cut" in told["reason"]
    assert "the promise does not cover them" in caplog.text


def test_a_long_conversation_stays_within_the_limit(wide):
    player, history = Player(MANY, ConformalToolMiddleware(wide, max_tools=8), limit=8), []
    for name in NAMES[:12]:
        turn = player.play(Request(f"do {name}", name), history)
        history = turn.messages
    assert turn.is_served and "t10" in turn.shown[0] and "t0" not in turn.shown[0]


def test_streaming_leaks_no_scorer_output_and_leaves_the_loop_free():
    scoring, ticked = threading.Event(), threading.Event()

    def behaviour():
        GenericFakeChatModel(messages=iter(["scorer secret"])).invoke("x")
        scoring.set()
        assert ticked.wait(10)

    middleware = ConformalToolMiddleware(switchable(behaviour))
    agent = create_agent(ScriptedModel(), MANY, middleware=[middleware])

    async def tick():
        while not scoring.is_set():
            await asyncio.sleep(0.001)
        ticked.set()

    async def stream():
        request = {"messages": [asking(Request("do t1", "t1"))]}
        return [own async for own, _ in agent.astream(request, stream_mode="messages")]

    async def both():
        return (await asyncio.gather(stream(), tick()))[0]

    streamed = asyncio.run(both())
    assert [own.text for own in streamed] == ["", "Done.", "Done."]
    assert len(streamed[0].response_metadata["shown"]) < 20


def test_threads_share_a_middleware_and_no_state(router):
    player, requests = Player(TOOLS, ConformalToolMiddleware(router)), list(traffic(64, 4))

    def shown(request):
        return player.agent.invoke({"messages": [asking(request)]})["tool_shortlist"]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(shown, requests)) == list(map(shown, requests))


def test_tracers_see_one_decision_a_turn(router):
    def runs(run):
        return [run, *(own for child in run.child_runs for own in runs(child))]

    with collect_runs() as traced:
        turn = Player(TOOLS, ConformalToolMiddleware(router)).play(Request("do t1", "t1"))
    (decision,) = [own for own in runs(traced.traced_runs[0]) if own.name == "tool_shortlist"]
    assert decision.outputs["shortlist"] == turn.shortlist


def test_an_interrupt_in_the_scorer_is_not_swallowed():
    middleware = ConformalToolMiddleware(switchable(lambda: interrupt("stop")))
    agent = create_agent(replaying(), MANY, middleware=[middleware], checkpointer=InMemorySaver())
    assert agent.invoke({"messages": "t1"}, THREAD)["__interrupt__"][0].value == "stop"


@pytest.mark.parametrize(
    ("replies", "shown", "said"),
    [
        (["t2"], {"t2"}, 1),
        ([" T2, t30"], {"t2", "t30"}, 1),
        ([["nothing"], 7, {"tools": ["t30"]}], {"t30"}, 1),
        ([True], {"t1", "t2", "t3", "t4"}, 1),
        (["I mean t30 really"], {"t30"}, 2),
    ],
)
def test_a_person_narrows_a_large_shortlist(router, replies, shown, said):
    model, middleware = replaying(), ConformalToolMiddleware(router, ask_above=3)
    agent = create_agent(model, TOOLS, middleware=[middleware], checkpointer=InMemorySaver())
    state = agent.invoke({"messages": "t1 t2 t3 t4"}, THREAD)
    for number, reply in enumerate(replies):
        (asked,) = state["__interrupt__"]
        assert len(asked.value["tools"]) > 3 and ("error" in asked.value) == bool(number)
        assert not model.bound
        state = asyncio.run(agent.ainvoke(Command(resume=reply), THREAD))
    assert shown <= set(model.bound[0]) and state["tool_shortlist"]["mode"] == "chosen"
    assert len(model.bound[0]) == len(shown) + 1 or reply is True or said == 2
    assert [own.type for own in state["messages"]] == ["human"] * said + ["ai"]


def test_a_retried_model_call_asks_no_second_time(router):
    failures = [OSError("busy")]

    @wrap_model_call
    def flaky(request, handler):
        if failures:
            raise failures.pop()
        return handler(request)

    retrying = ModelRetryMiddleware(initial_delay=0)
    middleware = [retrying, ConformalToolMiddleware(router, ask_above=3), flaky]
    agent = create_agent(replaying(), TOOLS, middleware=middleware, checkpointer=InMemorySaver())
    agent.invoke({"messages": "t1 t2 t3 t4"}, THREAD)
    assert agent.invoke(Command(resume="t2"), THREAD)["tool_shortlist"]["tools"][1:] == ["t2"]


def test_tools_with_awkward_names_are_always_shown(router):
    awkward = tools_of([Tool(MORE_TOOLS, "The user's own"), Tool(" padded ", "Odd")])
    shown = Player(TOOLS + awkward, ConformalToolMiddleware(router)).play(Request("t1", "t1")).shown
    assert {MORE_TOOLS, " padded "} <= set(shown[0]) and len(shown[0]) < 10


def test_a_short_shortlist_asks_no_one(router):
    turn = Player(TOOLS, ConformalToolMiddleware(router, ask_above=20)).play(Request("t1", "t1"))
    assert turn.mode == "pruned" and turn.is_served


def test_fits_and_settings_that_cannot_work_are_refused(router):
    questions = [Question(f"{n} t1", ["t1", "t2"], 0) for n in range(30)]
    strata = [Request(own.question, own.tools, stratum="a") for own in traffic(60, 5)]
    for message, unfit in {
        "not fitted": Croq(score, tools=TOOLS),
        "no catalogue": Croq(score, head="none").fit(questions),
        "has strata": Croq(score, tools=TOOLS, head="none").fit(strata),
        "no file": "absent.croq",
    }.items():
        with pytest.raises(CroqError, match=message):
            ConformalToolMiddleware(unfit)
    for setting in ("max_tools", "ask_above"):
        with pytest.raises(CroqError, match=f"{setting}=0"):
            ConformalToolMiddleware(router, **{setting: 0})
    with pytest.raises(CroqError, match="Pin fewer"):
        Player(TOOLS, ConformalToolMiddleware(router, pinned=NAMES[:4], max_tools=5)).play(MUTE)
