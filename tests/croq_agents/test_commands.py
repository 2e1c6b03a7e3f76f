import json
import os
import re
import sqlite3
from pathlib import Path

import pytest
from agent_kit import coverage, learner, play, score, toolset, traffic
from langchain_core.load import dumpd
from langchain_core.messages import convert_to_openai_messages, messages_to_dict
from langchain_core.utils.function_calling import convert_to_openai_tool

from croq import Croq, Request
from croq_agents import ConformalToolMiddleware
from croq_agents.labels import plan_lessons, read_labels
from croq_agents.log import TurnLog
from croq_bench.scripted import Player

TOOLS = toolset()
DEFINITIONS = list(map(convert_to_openai_tool, TOOLS))
SCORER = ["--scorer", "py:agent_kit:score"]


def lines(path, values):
    path.write_text("\n".join(map(json.dumps, values)))
    return path


def labels(folder):
    records = TurnLog(folder).read("labels", "idle labels")[1]
    return [(own.wordings, own.called, own.needed) for own in records]


def stored(requests):
    return [convert_to_openai_messages(turn.messages) for turn in map(Player(TOOLS).play, requests)]


@pytest.fixture
def tools(tmp_path):
    return ["--tools", lines(tmp_path / "tools.json", [DEFINITIONS])]


@pytest.mark.parametrize(
    "write",
    [
        lambda own: [convert_to_openai_messages(own)],
        lambda own: convert_to_openai_messages(own),
        lambda own: [[messages_to_dict(own)]],
        lambda own: [{"messages": dumpd(own), "tools": DEFINITIONS}],
        lambda own: [{"conversations": [{"Messages": [m.model_dump() for m in own]}]}],
    ],
)
def test_an_import_gives_the_labels_that_the_live_agent_logs(cli, tmp_path, tools, write):
    (_, player), history = learner(tmp_path / "live", TOOLS), []
    for text, needs in (("do t1", "t1"), ("hello", []), ("yes", ["t1", "t2"])):
        history = player.play(Request(text, needs), history).messages
    file = lines(tmp_path / "chats.jsonl", write(history))
    assert "Imported 3 turns" in cli("agent", "import", tmp_path / "new", file, *tools).out
    assert labels(tmp_path / "new") == labels(tmp_path / "live")
    assert "Imported 0 turns" in cli("agent", "import", tmp_path / "new", file).out


def test_a_turn_that_is_told_twice_is_one_label(cli, tmp_path, tools):
    turns = play(*learner(tmp_path / "live", TOOLS), traffic(20, 0))
    calls = [convert_to_openai_messages(own.messages[:end]) for own in turns for end in (2, 9)]
    file = lines(tmp_path / "calls.jsonl", calls)
    assert "Imported 20 turns" in cli("agent", "import", tmp_path / "live", file, *tools).out
    lessons = plan_lessons([read_labels(TurnLog(tmp_path / "live"))[1]], 0.2)
    assert len(lessons.training) + len(lessons.calibration) == 20


def test_imported_calls_of_a_pinned_tool_do_not_dilute_alpha(cli, tmp_path, tools):
    easy = [Request(f"{number} t0", "t0") for number in range(100)]
    file = lines(tmp_path / "a.jsonl", stored([*easy, *traffic(60, 0)]))
    cli("agent", "import", tmp_path, file, *tools)
    learner(tmp_path, TOOLS, pinned=[TOOLS[0]])[0].wait()
    fit = TurnLog(tmp_path).state().fit
    assert fit.tools == 39 and fit.calibration < 45


def test_a_turn_that_was_shown_a_shortlist_is_no_label(cli, tmp_path):
    first, second, third = stored([Request(f"do t{n}", f"t{n}") for n in range(3)])
    records = [
        {"messages": first, "tools": {"t0": "Does a job"}},
        {"messages": second, "tools": [{"type": "custom", "name": "t1", "input_schema": {}}]},
        {"messages": third, "tools": [*DEFINITIONS, {"name": "request_more_tools"}]},
    ]
    run = cli("agent", "import", tmp_path, lines(tmp_path / "chats.jsonl", records + records[:1]))
    assert [called for _, called, _ in labels(tmp_path)] == [["t0"], ["t1"]]
    assert "1 turns that were pruned" in run.err and "1 turns that repeat" in run.err
    offered = [(t.name, t.description) for own in TurnLog(tmp_path).read()[2].values() for t in own]
    assert sorted(offered) == [("t0", "Does a job"), ("t1", "")]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_server_that_forks_waits_for_the_first_fit(cli, tmp_path, tools):
    cli("agent", "import", tmp_path, lines(tmp_path / "a.jsonl", stored(traffic(160, 0))), *tools)
    middleware, _ = learner(tmp_path, TOOLS)
    if not (child := os.fork()):
        os._exit(0)
    has_fit = TurnLog(tmp_path).state().fit is not None
    os.waitpid(child, 0)
    middleware.wait()
    assert has_fit


def test_other_shapes_of_call_are_read_and_unusable_turns_are_counted(cli, tmp_path, tools):
    user, done = {"role": "User", "content": "go"}, {"role": "assistant", "content": "Done."}

    def calling(name):
        return {"role": "assistant", "content": [{"type": "tool_use", "name": name}]}

    result = {"role": "user", "content": [{"type": "tool_result", "content": "x"}]}
    conversations = [
        [user, calling("t1"), result, done],
        [user, {"role": "assistant", "content": None, "function_call": {"name": "t2"}}],
        {"input": [user, {"type": "function_call", "name": "t3", "arguments": "{broken"}, done]},
        [user, {"type": "ai", "additional_kwargs": {"tool_calls": [{"function": {"name": "t4"}}]}}],
        {"thread_id": "empty", "values": None},
        [user],
        [user, calling("gone")],
        [user, calling("request_more_tools"), calling("t4")],
    ]
    records = [{"thread_id": f"{n}", "values": own} for n, own in enumerate(conversations)]
    run = cli("agent", "import", tmp_path, lines(tmp_path / "chats.jsonl", records), *tools)
    assert [called for _, called, _ in labels(tmp_path)] == [["t1"], ["t2"], ["t3"], ["t4"]]
    assert all(own in run.err for own in ("have no reply", "were pruned", "such as 'gone'"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"role": "user", "content": "a"}]\n{"messages": [', "line 2: not valid JSON"),
        ('{"question": "a"}', "line 1: .* is no conversation"),
        ('{"messages": [{"role": "user", "content": "a"}, 7]}', "message 2: '7' is no message"),
        ('[{"role": "assistant", "tool_calls": [3]}]', "message 1: its tool calls"),
        ('[{"role": "asistant", "tool_calls": [{"name": "a"}]}]', "its role is 'asistant'"),
        ('[{"role": "assistant", "tool_calls": [{"id": "1"}]}]', "call has no name"),
        pytest.param("[" * 70 + "]" * 70, "64 levels of nesting", id="deep"),
        ("", "no message from a user"),
        ('[{"role": "user", "content": "a"}, {"role": "assistant"}]', "Give those .* with --tools"),
    ],
)
def test_a_bad_file_names_its_place_and_adds_nothing(cli, tmp_path, text, message):
    (tmp_path / "chats.json").write_text(text)
    run = cli("agent", "import", tmp_path / "state", tmp_path / "chats.json")
    assert run.code and re.search(message, run.err) and not (tmp_path / "state").exists()


def test_imported_labels_start_the_pruning(cli, tmp_path, tools):
    cli("agent", "import", tmp_path, lines(tmp_path / "a.jsonl", stored(traffic(150, 0))), *tools)
    assert "There are 150 tool-using turns" in cli("agent", "status", tmp_path).out
    middleware, player = learner(tmp_path, TOOLS, audit=0.5)
    middleware.wait()
    play(middleware, player, traffic(30, 1, mute=0.1))
    status = json.loads(cli("agent", "status", tmp_path, "--json").out)
    assert status["turns_by_mode"].keys() == {"pruned", "audit"} and status["imported_turns"] == 150
    shown = cli("agent", "status", tmp_path).out
    assert "95% interval" in shown and status["most_missed"][0]["name"] in shown


def test_export_merges_hosts_that_are_too_small_alone(cli, tmp_path):
    hosts, out = [tmp_path / name for name in "abcdef"], tmp_path / "router.croq"
    for host in hosts:
        play(*learner(host, TOOLS, host.name), traffic(25, host.name))
    assert "needs 19 conversations" in cli("agent", "export", hosts[0], "--out", out, *SCORER).err
    assert "Pass it again" in cli("agent", "export", *hosts, "--out", out).err
    summary = json.loads(
        cli("agent", "export", *hosts, hosts[0], "--out", out, *SCORER, "--json").out
    )
    assert summary["training"] + summary["calibration"] == 150
    player = Player(TOOLS, ConformalToolMiddleware(Croq.load(out, scorer=score)))
    turns = list(map(player.play, traffic(100, 9)))
    assert coverage(turns) > 0.85 and max(len(turn.shown[0]) for turn in turns) < 20
    learner(hosts[0], TOOLS, alpha=0.1)
    assert "differ in --alpha" in cli("agent", "export", *hosts, "--out", out, *SCORER).err
    overwriting = cli("agent", "export", *hosts, "--out", hosts[1] / "turns.sqlite", *SCORER)
    assert "would be lost" in overwriting.err


def test_status_refuses_a_wrong_folder_and_a_newer_log(cli, tmp_path):
    assert "has no turn log" in cli("agent", "status", tmp_path).err and not [*tmp_path.iterdir()]
    TurnLog(tmp_path, create=True)
    assert "Phase: watching" in cli("agent", "status", tmp_path).out
    sqlite3.connect(tmp_path / "turns.sqlite").execute("PRAGMA user_version = 99")
    assert "Upgrade croq" in cli("agent", "status", tmp_path).err


def test_a_log_of_format_1_opens_whole(cli, tmp_path):
    """It has 60 scripted turns at alpha 0.3. Its router is absent, and so is fitted again."""
    dump = Path(__file__).with_name("stored") / "turns-1.sql"
    sqlite3.connect(tmp_path / "turns.sqlite").executescript(dump.read_text())
    status = json.loads(cli("agent", "status", tmp_path, "--json").out)
    assert (status["phase"], status["turns"], status["alpha"]) == ("pruning", 60, 0.3)
    assert len(labels(tmp_path)) == 60 - status["turns_by_mode"]["pruned"]
    middleware, player = learner(tmp_path, toolset(6), alpha=0.3, audit=1e-9)
    middleware.wait()
    assert player.play(Request("do t1", "t1")).mode == "pruned"
