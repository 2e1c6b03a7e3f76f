"""LangChain agents. A scripted model stands in for the agent's LLM; the graphs are real."""

from collections.abc import Iterator

from croq.errors import require_extra
from croq_bench.settings import Context, Result, Setting, run_part

TOOLS = 199
# Hundreds of runs take the quickest scorer. How often an alarm is false does not depend on it.
QUICK = "embed:sentence-transformers/all-MiniLM-L6-v2"
SELECTOR = "HuggingFaceTB/SmolLM2-360M-Instruct"
TRAFFIC = "metatool-mixed+clinc150"

# Each part's module, data, models, training rows and runs. Its function has its name.
_PARTS = {
    "fitted": ("agent_peers", "metatool", ["catalogue"], 1000, 3),
    "follow-ups": ("agent_peers", "metatool", ["catalogue"], 1000, 1),
    "peers": ("agent_peers", "metatool", [SELECTOR], 1000, 1),
    "learning": ("agent_learning", TRAFFIC, ["catalogue"], 0, 20),
    "new-tools": ("agent_learning", TRAFFIC, ["catalogue"], 0, 4),
    "shift": ("agent_learning", TRAFFIC, [QUICK], 0, 100),
    "no-shift": ("agent_learning", TRAFFIC, [QUICK], 0, 200),
}


def settings() -> Iterator[Setting]:
    for part, (_, dataset, models, training, runs) in _PARTS.items():
        for model in models:
            for seed in range(runs):
                yield Setting(part, dataset, model, TOOLS, training, seed, _run)


def _run(setting: Setting, context: Context) -> Iterator[Result]:
    require_extra("agents", "This suite", "langchain")
    return run_part(_PARTS[setting.part][0], setting.part, setting, context)
