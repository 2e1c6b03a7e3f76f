import multiprocessing
import os
import signal
import sqlite3
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from agent_kit import learner, play, toolset, traffic
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

from croq_agents.log import TurnLog
from croq_bench.scripted import ScriptedModel, asking

CONVERSATIONS, TURNS = 16, 8


def serve(folder, worker):
    """Write down each turn's id once the agent has returned it."""
    middleware, saver = learner(folder / "state", [], alpha=0.1)[0], InMemorySaver()
    agent = create_agent(ScriptedModel(), toolset(), middleware=[middleware], checkpointer=saver)
    finished = os.open(folder / f"{worker}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def converse(number):
        config = {"configurable": {"thread_id": f"{worker}-{number}"}}
        # The first worker goes on until it is killed.
        for request in traffic(TURNS if worker else 1000, f"{worker}-{number}"):
            agent.invoke({"messages": [asking(request)]}, config)
            os.write(finished, f"{agent.get_state(config).values['croq_turn']['id']}\n".encode())

    with ThreadPoolExecutor(CONVERSATIONS) as pool:
        list(pool.map(converse, range(CONVERSATIONS)))


def test_four_processes_share_a_log_and_one_is_killed(tmp_path, capfd):
    # Each worker is forked from one clean process, which imports the libraries once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["croq_agents.middleware"])
    workers = [context.Process(target=exec, args=[_call(tmp_path, n), {}]) for n in range(4)]
    for worker in workers:
        worker.start()
    try:
        victim, deadline = tmp_path / "0.txt", time.monotonic() + 120
        while not (victim.exists() and len(victim.read_text().split()) >= 40):
            assert time.monotonic() < deadline and workers[0].is_alive()
            time.sleep(0.01)
    finally:
        workers[0].kill()
        for worker in workers:
            worker.join()
    assert [worker.exitcode for worker in workers] == [-signal.SIGKILL, 0, 0, 0]
    assert not capfd.readouterr().err

    finished = [own for n in range(4) for own in (tmp_path / f"{n}.txt").read_text().split()]
    state, records, _ = TurnLog(tmp_path / "state").read("labels", "idle labels", "others")
    logged = Counter(record.id for record in records)
    assert len(finished) >= 3 * CONVERSATIONS * TURNS + 40 and all(
        logged[own] == 1 for own in finished
    )
    # The killed worker leaves up to one unfinished turn a conversation.
    assert len(finished) <= len(records) == state.totals["logged"] <= len(finished) + CONVERSATIONS
    assert len({record.conversation for record in records}) <= 4 * CONVERSATIONS
    with sqlite3.connect(tmp_path / "state/turns.sqlite") as database:
        assert database.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    after = play(*learner(tmp_path / "state", toolset(), alpha=0.1), traffic(5, 0))
    assert "pruned" in {turn.mode for turn in after}


def _call(folder, worker):
    """A test module cannot be imported by name, so a worker runs this file."""
    path = f"__import__('pathlib').Path({str(folder)!r})"
    return f"__import__('runpy').run_path({__file__!r})['serve']({path}, {worker})"
