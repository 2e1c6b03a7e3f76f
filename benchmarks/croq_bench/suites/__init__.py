"""A suite is a TOML file or a module with a `settings()` function. Ours have a line here."""

import importlib
from pathlib import Path

from croq.errors import CroqError
from croq_bench.settings import Setting

SUITES = {
    "paper": 'The 27 settings of "Prune \'n Predict", with Phi-3, Llama-3 and Gemma-2.',
    "small": "The same with flan-t5-small, flan-t5-base and SmolLM2-360M, on a laptop.",
    "routing": "Shortlists from a catalogue of tools, beside top-k, BM25 and scikit-learn.",
    "agents": "LangChain agents: fitted and learning routers, drift, and other middleware.",
    "multiple-choice": "Small local LLMs and their heads, on tool choice and on exams.",
    "speed": "The time of each feature, beside the fastest peer's.",
    "gpu": "The paper's architectures on a CUDA GPU, with random weights, beside a plain loop.",
    "tokens-small": "Conformal token sets with gpt2 and t5-small, on a laptop.",
    "tokens-paper": "The same with OPT and M2M100, as in Ulmer, Zerva and Martins.",
}


def name_of(suite: str) -> str:
    """Return the name of the suite's folder of results."""
    if suite in SUITES:
        return suite
    if Path(suite).suffix.lower() == ".toml":
        return Path(suite).stem
    raise CroqError(f"There is no suite {suite!r}. Give a .toml file, or {', '.join(SUITES)}.")


def settings_of(suite: str) -> list[Setting]:
    from croq_bench.study import settings_for
    from croq_bench.study.plan import read_plan

    name = name_of(suite)
    path = Path(__file__).with_name(f"{name}.toml") if suite in SUITES else Path(suite)
    if path.exists() or suite not in SUITES:
        return list(settings_for(read_plan(path)))
    return list(importlib.import_module(f"{__name__}.{name.replace('-', '_')}").settings())
