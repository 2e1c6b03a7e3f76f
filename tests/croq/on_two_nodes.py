"""Fit alone and then on two Ray nodes, killing one worker midway. test_ray.py runs this."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil
import ray
import torch
from ray.cluster_utils import Cluster
from tiny_models import deep_and_staged

from croq import Croq, CroqError, Question, read_questions
from croq.cache import Cache
from croq.scorers.llm.model_runner import ModelRunner

torch.set_num_threads(1)
folder = shutil.copytree(sys.argv[1], Path("model").resolve())
questions = read_questions(sys.argv[2])


def sets(model):
    with deep_and_staged():
        assert model.fit(questions[:100]).summary_.head.endswith("early exit")
    return [(own.shortlist.indices, own.shortlist.scores) for own in model.answer(questions[100:])]


def wait_for_workers(count, timeout):
    """On a busy machine, one worker may still be starting when another has run several batches."""
    deadline = time.monotonic() + timeout
    while True:
        processes = psutil.Process().children(recursive=True)
        workers = [process for process in processes if "_Worker" in "".join(process.cmdline())]
        if len(workers) >= count or time.monotonic() > deadline:
            return workers
        time.sleep(0.1)


found = {"alone": sets(Croq(folder, alpha=0.3, cache=False))}
passes = []
ModelRunner.start_batch = lambda *_, **__: passes.append(1)

cluster = Cluster()
try:
    for _ in range(2):
        cluster.add_node(num_cpus=1, object_store_memory=10**8, include_dashboard=False)
    model = Croq(folder, alpha=0.3, ray=cluster.address)
    put, batches = Cache.put, []

    def put_and_kill(*arguments):
        put(*arguments)
        batches.append(1)
        if len(batches) == 3:
            # The workers have their copies, and a new one must do without the folder.
            shutil.rmtree(folder)
            workers = wait_for_workers(count=2, timeout=60)
            found["nodes"] = len({own.ppid() for own in workers})
            os.kill(workers[0].pid, signal.SIGKILL)

    Cache.put = put_and_kill
    found |= {"on ray": sets(model), "passes here": len(passes)}
    try:
        model.prune([Question("river " * 600, ["a", "b"])])
    except CroqError as error:
        found["error"] = str(error)
    print(json.dumps(found))
finally:
    ray.shutdown()
    cluster.shutdown()
