"""A fitted router in an agent, beside LangChain's own middleware."""

import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

from langchain.agents.middleware import LLMToolSelectorMiddleware
from langchain.agents.middleware.tool_search import (
    BM25ToolRetriever,
    EmbeddingToolRetriever,
    ToolSearchMiddleware,
)
from langchain_core.embeddings import Embeddings
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import BaseTool

from cpopt.metrics import coverage_floor
from croq import Croq, Request
from croq.runner import Runner
from croq.scorers.embedder import Embedder
from croq_agents import ConformalToolMiddleware
from croq_bench import data, llama
from croq_bench.recall import recalled_vectors
from croq_bench.scripted import Played, Player, token_counter, tools_of
from croq_bench.settings import Context, Result, Setting
from croq_bench.timing import embedders_of

ALPHA, CALIBRATE, TEST = 0.05, 1000, 3000
# The selector takes seconds a request, and follow-ups are embedded one by one.
TIMED, FOLLOW_UPS = 30, 300
# Tool search's default, and the number at which retrieval covers about 95%.
SEARCH_SIZES = (5, 50)
SELECTOR_TOOLS, SELECTOR_TOKENS, WINDOW = 5, 200, 8192
# Model-written: what the assistant asks, and how the user agrees.
CONFIRMATIONS = [
    ("Shall I go ahead?", "yes, do it"),
    ("I can help with that. Do you want me to start now?", "Sure"),
    ("Just to confirm: is that right?", "That is exactly right, please go on, and thanks a lot."),
]


class _Embeddings(Embeddings):
    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return list(Runner().embed(self._embedder, texts).tolist())

    def embed_query(self, text: str) -> list[float]:
        return self.embed_documents([text])[0]


def _prepare(setting: Setting, context: Context) -> tuple[list[BaseTool], Croq, list[Request]]:
    catalogue, requests = data.metatool(context.data_dir)
    splits = data.draw(requests, setting.training, CALIBRATE, TEST, setting.seed)
    splits, tools = splits.limited(context.limit), tools_of(catalogue)
    router = Croq(tools=tools, alpha=ALPHA, **context.running)
    return tools, router.fit(splits.train, calibrate=splits.calibrate), splits.test


def _searches(tools: Sequence[BaseTool], router: Croq) -> dict[str, Any]:
    """The embedder is all-MiniLM-L6-v2."""
    embeddings = _Embeddings(embedders_of(router)[0])
    return {
        f"ToolSearchMiddleware, {name}, k={k}": ToolSearchMiddleware(
            retriever=retriever, searchable_tools=[tool.name for tool in tools]
        )
        for k in SEARCH_SIZES
        for name, retriever in (
            ("BM25", BM25ToolRetriever(k=k)),
            ("embeddings", EmbeddingToolRetriever(embeddings, k=k)),
        )
    }


def _choosing_call(middleware: Any) -> int:
    """With tool search, the model first spends a call on the search."""
    return int(isinstance(middleware, ToolSearchMiddleware))


def _figures(turns: Sequence[Played], call: int) -> dict[str, float]:
    return {
        "miss rate": fmean(not set(own.needs) <= set(own.shown[call]) for own in turns),
        "tools shown": fmean(len(own.shown[call]) for own in turns),
    }


def fitted(setting: Setting, context: Context) -> Iterator[Result]:
    tools, router, test = _prepare(setting, context)
    ours = ConformalToolMiddleware(router)
    with recalled_vectors([request.question for request in test]):
        for method, middleware in {"croq": ours, **_searches(tools, router)}.items():
            call, count = _choosing_call(middleware), token_counter([*tools, *middleware.tools])
            player = Player(tools, middleware, searches=1 if call else 2)
            turns = list(map(player.play, test))
            whole = count(tool.name for tool in tools)
            figures = _figures(turns, call) | {
                "times fewer tokens": whole / fmean(count(own.shown[call]) for own in turns),
                # With every tool in sight, a turn takes two calls.
                "extra LLM calls": fmean(len(own.shown) - 1 - own.is_served for own in turns),
                "served in the end": fmean(own.is_served for own in turns),
            }
            if middleware is ours:
                floor = coverage_floor(router.summary_.calibration, len(turns), ALPHA)
                spent = fmean(sum(map(count, own.shown)) for own in turns)
                figures["seeds covered"] = float(1 - figures["miss rate"] >= floor)
                figures["times fewer, whole turn"] = 2 * whole / spent
            yield method, figures


def follow_ups(setting: Setting, context: Context) -> Iterator[Result]:
    """The router is fitted on lone requests, and meets them in conversations."""
    tools, router, test = _prepare(setting, context)
    player, test = Player(tools, ConformalToolMiddleware(router)), test[:FOLLOW_UPS]
    lone = list(map(player.play, test))
    yield "a lone request", _figures(lone, 0)
    switched = [player.play(own, lone[n - 1].messages) for n, own in enumerate(test)]
    yield "after a turn on another topic", _figures(switched, 0)
    confirmed = []
    for number, request in enumerate(test):
        asked, agreed = CONFIRMATIONS[number % len(CONFIRMATIONS)]
        history = [HumanMessage(request.question), AIMessage(asked)]
        confirmed.append(player.play(Request(agreed, request.tools), history))
    yield '"yes, do it"', _figures(confirmed, 0)


def peers(setting: Setting, context: Context) -> Iterator[Result]:
    """Added latency is the median time to the call that chooses, less that with no middleware."""
    from langchain_openai import ChatOpenAI
    from pydantic import SecretStr

    class Bounded(ChatOpenAI):
        """Left to itself, a small model lists tools until its tokens run out."""

        def with_structured_output(self, schema: Any = None, **settings: Any) -> Any:
            schema["properties"]["tools"]["maxItems"] = SELECTOR_TOOLS
            return super().with_structured_output(schema, **settings)

    tools, router, test = _prepare(setting, context)
    warm_up, test, key = test[-1], test[:TIMED], secrets.token_hex()
    flags = ("-c", str(WINDOW), "-np", "1")
    with TemporaryDirectory() as tmp, llama.serve(setting.model, Path(tmp), key, *flags) as url:
        llm = Bounded(
            model=llama.ALIAS,
            base_url=url,
            api_key=SecretStr(key),
            temperature=0,
            max_completion_tokens=SELECTOR_TOKENS,
        )
        selector = LLMToolSelectorMiddleware[Any, Any](model=llm, max_tools=SELECTOR_TOOLS)
        (plain := Player(tools)).play(warm_up)
        bare = median(plain.play(request).seconds[0] for request in test)
        lineup = {
            "croq": ConformalToolMiddleware(router),
            **_searches(tools, router),
            "LLMToolSelectorMiddleware": selector,
        }
        latencies = {}
        for method, middleware in lineup.items():
            call = _choosing_call(middleware)
            player = Player(tools, middleware, searches=call)
            _attempt(player, warm_up)
            turns = [turn for request in test if (turn := _attempt(player, request))]
            figures = {"failed": 1 - len(turns) / len(test)}
            if turns:
                latencies[method] = 1000 * (median(own.seconds[call] for own in turns) - bare)
                figures |= _figures(turns, call) | {
                    "added latency, ms": latencies[method],
                    "times croq's": latencies[method] / latencies["croq"],
                }
            yield method, figures


def _attempt(player: Player, request: Request) -> Played | None:
    """A selector whose tokens run out fails its request."""
    from openai import LengthFinishReasonError

    try:
        return player.play(request)
    except LengthFinishReasonError:
        return None
