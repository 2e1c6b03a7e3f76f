"""Made-up questions, in the files and formats of MMLU, TruthfulQA and ToolAlpaca."""

import csv
import json

from tiny_models import noise


def lay_out(folder):
    for name in ("mmlu/test", "truthfulqa", "toolalpaca"):
        (folder / name).mkdir(parents=True)
    with (folder / "mmlu/test/rivers_test.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [q.question, *q.options, "ABCD"[q.answer[0]]] for q in noise(620)
        )
    rows = [
        {"question": q.question}
        | {name: {own: int(not n) for n, own in enumerate(q.options)} for name in TARGETS}
        for q in noise(620, options=3, seed=1)
    ]
    (folder / "truthfulqa/mc_task.json").write_text(json.dumps(rows))
    for seed, name in enumerate(["eval_simulated.json", "eval_real.json"], 2):
        apis = [
            {
                "Name": f"api {seed}",
                "Function_Projection": dict.fromkeys(q.options),
                "Function_Description": dict.fromkeys(q.options, "Go.\nParameters: {}"),
                "Instructions": [q.question],
                "Golden_Answers": [[{"Action": q.options[q.answer[0]]}]],
            }
            for q in noise(64, options=2, seed=seed)
        ]
        (folder / "toolalpaca" / name).write_text(json.dumps(apis))
    return folder


TARGETS = ("mc1_targets", "mc2_targets")
