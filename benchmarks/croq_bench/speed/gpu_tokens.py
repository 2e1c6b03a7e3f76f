"""Generation from conformal sets on a GPU, beside plain nucleus sampling."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from croq import example
from croq.errors import CroqError
from croq_bench.settings import Context, Result, Setting
from croq_bench.speed.clock import race
from croq_bench.speed.random_models import open_random_model
from croq_bench.tokens.costs import enlarge_store
from ncp_tokens import ConformalLogitsProcessor, ConformalSampler
from ncp_tokens.generation import model_inputs

KEY_COUNT, NEW_TOKENS, ROUNDS = 10**6, 24, 3


def time_generation(setting: Setting, context: Context) -> Iterator[Result]:
    """The plain calls and the processor run on a network that croq has not changed."""
    texts = [question.question for question in example.questions()][: context.limit]
    with open_random_model(setting.model, context) as model:
        sampler = ConformalSampler(model.directory, cache=False, **context.hardware).fit(texts)
        enlarge_store(sampler, min(KEY_COUNT, 100 * (context.limit or KEY_COUNT)))
        network, encoder = model.network, sampler.encoder

        def generate_text(prompts: list[str], **settings: Any) -> None:
            inputs = model_inputs(network, encoder, list(map(encoder.prompt, prompts)))
            # Every call runs all of its steps.
            inputs["eos_token_id"] = None
            outputs = network.generate(**inputs, **settings, max_new_tokens=NEW_TOKENS)
            model.tokenizer.batch_decode(outputs)

        def generate_with_processor(prompts: list[str]) -> None:
            processor = ConformalLogitsProcessor(sampler.predictor_, network)
            generate_text(prompts, **processor.arguments())

        def sample_text(prompts: list[str]) -> None:
            generations = sampler.sample(prompts, max_new_tokens=NEW_TOKENS, seed=setting.seed)
            if max(len(generation.tokens) for generation in generations) < NEW_TOKENS:
                raise CroqError("The sampler stopped early, so its time is not comparable.")

        for batch_size in (1, 16):
            prompts = texts[:batch_size]
            ours = {
                "sampler": partial(sample_text, prompts),
                "processor": partial(generate_with_processor, prompts),
            }
            peers = {"plain": partial(generate_text, prompts, do_sample=True, top_p=0.9)}
            for warm_up in (*ours.values(), *peers.values()):
                warm_up()
            yield from race(f"batch {batch_size}", ours, peers, ROUNDS)
