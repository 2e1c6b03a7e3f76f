import random
import shutil
import sqlite3
import stat
import threading
from collections import Counter

import numpy as np
import pytest
from agent_kit import coverage, learner, play, score, toolset, traffic
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    SummarizationMiddleware,
    wrap_model_call,
)
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from croq import Croq, CroqError, Request, Tool
from croq.runner import Runner
from croq_agents import ConformalToolMiddleware
from croq_agents.labels import Label, plan_lessons, read_labels
from croq_agents.log import TurnLog
from croq_agents.records import Record
from croq_agents.refit import Trainer
from croq_agents.status import status_of
from croq_bench.scripted import ScriptedModel, asking

TOOLS = toolset()
THREAD = {"configurable": {"thread_id": "1"}}


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned") / "state"
    return folder, play(*learner(folder, TOOLS), traffic(1000, 0, idle=0.5))


@pytest.fixture
def folder(learned, tmp_path):
    return shutil.copytree(learned[0], tmp_path / "state")


def records(folder):
    return TurnLog(folder).read("labels", "idle labels", "others")[1]


def test_it_watches_then_prunes_and_audits(learned):
    folder, turns = learned
    start = next(n for n, turn in enumerate(turns) if turn.mode != "watching")
    assert sum(bool(turn.needs) for turn in turns[:start]) == 140
    modes = Counter(turn.mode for turn in turns[start:])
    assert modes.keys() == {"pruned", "audit"} and 0.06 < modes["audit"] / modes.total() < 0.15
    pruned = [turn for turn in turns if turn.mode == "pruned"]
    assert coverage(pruned) > 0.85 and np.mean([len(turn.shown[0]) for turn in pruned]) < 8
    assert all(len(turn.shown[0]) == 40 for turn in turns if turn.mode != "pruned")

    status = status_of(TurnLog(folder))
    audits = [turn for turn in turns if turn.mode == "audit" and turn.needs]
    hits = np.mean([set(turn.needs) <= set(turn.shortlist) for turn in audits])
    assert (status.phase, status.turns, status.audited_turns) == ("pruning", 1000, len(audits))
    assert status.coverage.low < status.coverage.value == pytest.approx(hits)
    shown = np.mean([len(tools) for turn in turns for tools in turn.shown])
    assert status.tools_shown == pytest.approx(shown) and 0.4 < status.share_saved < 0.7


def test_the_folder_is_private_and_only_labels_leave_text(learned):
    folder, turns = learned
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    stored = b"".join(path.read_bytes() for path in folder.iterdir())
    for turn in turns[-200:]:
        assert (f'"{turn.messages[0].text.strip()}"'.encode() in stored) == (turn.mode == "audit")


def test_a_restart_prunes_at_once_unless_the_settings_changed(folder):
    assert "watching" not in {own.mode for own in play(*learner(folder, TOOLS, 1), traffic(3, 1))}
    for settings in ({"alpha": 0.1}, {"scorer": lambda text, options: score(f"{text} ", options)}):
        before = TurnLog(folder).state().fit.number
        learner(folder, TOOLS, **settings)[0].wait()
        assert TurnLog(folder).state().fit.number == before + 1
    assert len(list(folder.glob("*.croq"))) == 2


def test_a_damaged_router_is_fitted_again(folder):
    for path in folder.glob("*.croq"):
        path.write_bytes(b"torn")
    middleware, player = learner(folder, TOOLS, 1)
    middleware.wait()
    assert "pruned" in {turn.mode for turn in play(middleware, player, traffic(5, 1))}


def test_turns_go_on_during_a_fit_and_after_a_failed_one(tmp_path, caplog):
    began, release, is_broken = threading.Event(), threading.Event(), [True]

    def scorer(text, options):
        began.set()
        assert release.wait(20) and not is_broken, "no scores today"
        return score(text, options)

    middleware, player = learner(tmp_path, TOOLS, scorer=scorer, alpha=0.2)
    turns = list(map(player.play, traffic(36, 0)))
    assert began.wait(20) and player.play(Request("t1", "t1")).is_served
    release.set()
    middleware.wait()
    assert (
        "no scores today" in caplog.text
        and "last fit failed" in status_of(TurnLog(tmp_path)).notes[0]
    )
    is_broken.clear()
    turns = play(middleware, player, traffic(15, 1))
    assert turns[0].mode == "watching" != turns[-1].mode and not status_of(TurnLog(tmp_path)).notes


def test_shadow_mode_reports_and_never_prunes(tmp_path):
    turns = play(*learner(tmp_path, TOOLS, shadow=True, alpha=0.2, ask_above=1), traffic(70, 0))
    status = status_of(TurnLog(tmp_path))
    assert all(len(shown) == 40 for turn in turns for shown in turn.shown)
    assert (status.phase, status.audited_turns, status.tokens_saved) == ("shadow", 35, 0)
    assert status.share_saved_in_shadow > 0.8


def test_drift_stops_every_process_until_later_turns_calibrate(folder, caplog):
    (middleware, player), other = learner(folder, TOOLS, 1, audit=0.3), learner(folder, TOOLS, 2)
    shifted, audits = traffic(2000, 1, mute=0.3), 0
    while not TurnLog(folder).state().epoch:
        audits += play(middleware, player, [next(shifted)])[0].mode == "audit"
    assert audits <= 100 and "coverage has fallen" in caplog.text
    status = status_of(TurnLog(folder))
    assert status.phase == "paused" and status.most_missed and status.coverage.value < 0.95
    assert play(*other, [next(shifted)])[0].mode == "watching"
    after = play(middleware, player, (next(shifted) for _ in range(340)))
    assert coverage(after) >= 0.93 and "pruned" in {turn.mode for turn in after}
    lessons = plan_lessons([read_labels(TurnLog(folder))[1]], 0.05)
    assert {own.epoch for own in lessons.calibration} == {1}
    assert {own.epoch for own in lessons.training} == {0, 1}
    assert (len(lessons.calibration) + 1) % 20 == 0
    play(*other, [next(shifted)])
    assert play(*other, [next(shifted)])[0].mode != "watching"


def test_no_phase_is_over_the_providers_limit(tmp_path):
    tools = toolset(199)
    middleware, player = learner(tmp_path, tools, alpha=0.2, limit=128, searches=3)
    turns = play(middleware, player, traffic(100, 0, tools=199))
    turns += play(middleware, player, traffic(200, 1, tools=199, mute=1))
    assert {turn.mode for turn in turns} == {"watching", "pruned", "audit", "unpruned"}
    assert all(turn.is_served for turn in turns) and coverage(turns[:35]) == 1
    status = status_of(TurnLog(tmp_path))
    assert status.alarms and "likeliest that fit" in status.notes[0]


def test_new_tools_are_shown_until_calibration_turns_had_them(folder):
    middleware, player = learner(folder, toolset(55), 1, audit=0.7)
    new, turns, pinned = {f"t{number}" for number in range(40, 55)}, [], set()
    for request in traffic(400, 1, tools=55):
        turns += play(middleware, player, [request])
        pinned.add(len(TurnLog(folder).state().fit.pinned))
    pruned = [turn for turn in turns if turn.mode == "pruned"]
    assert pinned == {0, 15} and all(new <= set(turn.shown[0]) for turn in pruned[:20])
    assert coverage(turn for turn in pruned if new & set(turn.needs)) >= 0.9
    assert not new <= set(pruned[-1].shown[0])
    _, labels = read_labels(TurnLog(folder))
    sizes = {label.record.id: len(label.offer) for label in labels}
    assert {sizes[own.id] for own in plan_lessons([labels], 0.05).calibration} == {55}


def test_a_conversation_is_followed_and_its_earlier_tools_are_not_needs(tmp_path):
    _, player = learner(tmp_path, TOOLS)
    first = player.play(Request("do t1", "t1"))
    player.play(Request("do t2", "t2"))
    player.play(Request("and t3", ["t1", "t3"]), first.messages)
    player.play(Request("yes", "t4"), [HumanMessage("and t3"), AIMessage("More?")])
    one, other, two, three = records(tmp_path)
    assert one.conversation == two.conversation == three.conversation != other.conversation
    assert (two.called, two.needed) == (["t1", "t3"], ["t3"])
    assert three.wordings == ["yes", "and t3\nMore?\nyes"]


def test_an_interrupted_turn_is_logged_once(tmp_path):
    middleware = [HumanInTheLoopMiddleware({"t1": True}), learner(tmp_path, TOOLS)[0]]
    agent = create_agent(
        ScriptedModel(), TOOLS, middleware=middleware, checkpointer=InMemorySaver()
    )
    agent.invoke({"messages": [asking(Request("do t1", "t1"))]}, THREAD)
    agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    last_step = next(own for own in agent.get_state_history(THREAD) if own.next)
    agent.invoke(None, last_step.config)
    assert [own.called for own in records(tmp_path)] == [["t1"]]
    state = TurnLog(tmp_path).state()
    assert (state.labels, state.totals["watching turns"], state.totals["calls"]) == (1, 1, 2)


def test_a_turn_that_hands_over_to_another_agent_is_a_label(tmp_path):
    @tool
    def hand_over():
        """Pass the user on."""
        return Command(goto="other", graph=Command.PARENT)

    middleware = [learner(tmp_path, TOOLS)[0]]
    agent = create_agent(ScriptedModel(), [*TOOLS, hand_over], middleware=middleware)
    graph = StateGraph(MessagesState).add_node("agent", agent).add_node("other", lambda _: {})
    graph.add_edge(START, "agent").compile().invoke(
        {"messages": [asking(Request("bye", "hand_over"))]}
    )
    assert [own.needed for own in records(tmp_path)] == [["hand_over"]]


def test_a_label_has_the_users_words_and_its_first_offer_whatever_others_do(tmp_path):
    @wrap_model_call
    def meddle(request, handler):
        tools = request.tools if request.messages[-1].type == "human" else []
        messages = [*request.messages, HumanMessage("injected")]
        return handler(request.override(tools=tools, messages=messages))

    summaries = GenericFakeChatModel(messages=iter(["A secret."] * 9))
    summarising = SummarizationMiddleware(summaries, trigger=("messages", 5), keep=("messages", 1))
    middleware = [summarising, meddle, learner(tmp_path, TOOLS)[0]]
    agent = create_agent(
        ScriptedModel(), TOOLS, middleware=middleware, checkpointer=InMemorySaver()
    )
    for name in ("t1", "t2"):
        agent.invoke({"messages": [asking(Request(f"do {name}", name))]}, THREAD)
    first, second = read_labels(TurnLog(tmp_path))[1]
    assert (second.record.wordings, len(second.offer)) == (["do t2"], 40)
    assert first.record.conversation == second.record.conversation


def test_a_persons_reply_counts_although_the_router_changed(folder):
    middleware = learner(folder, TOOLS, ask_above=1, audit=1e-9)[0]
    agent = create_agent(
        ScriptedModel(), TOOLS, middleware=[middleware], checkpointer=InMemorySaver()
    )
    assert "__interrupt__" in agent.invoke(
        {"messages": [asking(Request("t1 t2 t3 t4", "t2"))]}, THREAD
    )
    with TurnLog(folder).changing() as state:
        state.epoch, state.labels = 1, 0
    assert agent.invoke(Command(resume="t2"), THREAD)["tool_shortlist"]["tools"][1:] == ["t2"]
    assert not records(folder)[-1].is_label


def test_the_log_is_bounded_and_keeps_its_labels_and_totals(folder):
    play(*learner(folder, TOOLS, 1, keep=140), traffic(50, 1, idle=1))
    kept = Counter(own.shelf for own in records(folder))
    assert kept == dict.fromkeys(("labels", "idle labels", "others"), 140)
    assert status_of(TurnLog(folder)).turns == 1050


def test_a_log_that_cannot_be_used_fails_no_request(folder, caplog):
    middleware, player = learner(folder, TOOLS, 1)
    with sqlite3.connect(folder / "turns.sqlite") as database:
        database.execute("DROP TABLE state")
    (turn,) = play(middleware, player, traffic(1, 1))
    assert len(turn.shown[0]) == 40 and "A turn is not logged" in caplog.text


def test_bad_settings_and_folders_are_refused(tmp_path):
    for setting, value in (("audit", 0), ("alpha", 5), ("keep", 10)):
        with pytest.raises(ValueError, match=f"{setting}={value}"):
            ConformalToolMiddleware.learning(tmp_path / "state", **{setting: value})
    assert not (tmp_path / "state").exists()
    (tmp_path / "turns.sqlite").write_text("not a database " * 50)
    with pytest.raises(CroqError, match="move the folder away"):
        ConformalToolMiddleware.learning(tmp_path)


def conversations(count, seed):
    """Most are one easy turn. A few are long and hard, and have nearly half of the turns."""
    rng = random.Random(seed)
    for number in range(count):
        length, mute = (8, 0.6) if rng.random() < 0.1 else (1, 0)
        for request in traffic(length, f"{seed}-{number}", tools=8, idle=0.4, mute=mute):
            yield f"{seed}-{number}", request


def test_the_promise_is_over_tool_using_turns_however_long_their_conversations(tmp_path):
    offer = tuple(Tool(f"t{number}") for number in range(8))
    trainer, hits = Trainer(score, 0.1, Runner()), []
    trainer._settings.head = "none"
    for trial in range(60):
        labels = []
        for name, request in conversations(250, trial):
            text, tools = request.question, list(request.tools)
            fields = {"conversation": name, "wordings": [text], "called": tools, "needed": tools}
            labels.append(Label(Record(id=text, mode="audit", **fields), offer, True))
        lessons = plan_lessons([labels], 0.1)
        names = {own.conversation for own in lessons.calibration}
        assert names.isdisjoint(own.conversation for own in lessons.training)
        trainer.fit(lessons, tmp_path / "router.croq")
        tests = [own for _, own in conversations(100, f"test{trial}") if own.tools]
        sets = Croq.load(tmp_path / "router.croq", scorer=score).prune(tests)
        hits += [set(own.tools) <= set(kept.options) for own, kept in zip(tests, sets, strict=True)]
    assert 0.885 <= np.mean(hits) <= 0.94
