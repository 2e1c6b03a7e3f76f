"""The sampler and the processor, against plain passes of transformers."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from scipy import stats
from token_models import lines
from tokenizers import Tokenizer, decoders, models

from croq import CroqError
from ncp_tokens.distributions import Distributions
from ncp_tokens.generation import Speller, model_inputs

PROMPTS = ["river", "stone cloud amber north piano lemon tiger", "salt wool salt"]


def plain_sets(sampler, prompt, tokens):
    """Return the set before each token, from one unpadded pass without a cache."""
    network, tokenizer = sampler.network, sampler.tokenizer
    if network.config.is_encoder_decoder:
        start = [network.config.decoder_start_token_id, tokenizer(text_target="a").input_ids[0]]
        output = network(
            **tokenizer(prompt, return_tensors="pt"),
            decoder_input_ids=torch.tensor([start + tokens[:-1]]),
            output_hidden_states=True,
        )
        hidden = output.decoder_hidden_states[-1]
    else:
        start = tokenizer(prompt).input_ids
        if sampler.encoder.is_chat:
            start = tokenizer.apply_chat_template([{"role": "user", "content": prompt}]).input_ids
        output = network(torch.tensor([start + tokens[:-1]]), output_hidden_states=True)
        hidden = output.hidden_states[-1]
    shown = Distributions(output.logits[0, -len(tokens) :])
    recent = np.convolve(shown.moments["entropy"], [1 / 8] * 8)[: len(tokens)]
    positions = sampler.store_.positions(hidden[0, -len(tokens) :].numpy(), shown, recent)
    return shown.sets(sampler.predictor_.cut(positions))


@pytest.mark.parametrize("name", ["opt", "m2m100", "gpt2", "bart", "llama3", "gemma2"])
@pytest.mark.parametrize("method", ["local", "knn"])
def test_each_row_of_a_batch_gets_the_sets_of_a_plain_pass(sampler_of, name, method):
    # Lines that begin alike tie as neighbours, which matters less among so many.
    sampler = sampler_of(name).using(method=method, alpha=0.7, neighbours=2048, knn_temperature=9)
    found = sampler.sample(PROMPTS, max_new_tokens=12, seed=3)
    for prompt, generation in zip(PROMPTS, found, strict=True):
        tokens = [token.id for token in generation.tokens]
        sets = plain_sets(sampler, prompt, tokens)
        assert sets[range(len(tokens)), tokens].all() and not sets.all()
        assert np.abs(sets.sum(1).numpy() - generation.set_sizes).max() <= 1
    alone = sampler.generate(PROMPTS, max_new_tokens=12, seed=3, batch_size=1)
    assert alone == [generation.text for generation in found]


def test_m2m100_is_given_its_languages_and_scored_after_them(sampler_of):
    sampler = sampler_of("m2m100")
    tokenizer, text, source = sampler.tokenizer, "river stone salt wool tiger", "amber north"
    inputs = tokenizer(source, text_target=text, return_tensors="pt")
    assert inputs.input_ids[0, 0] == tokenizer.get_lang_id("de")
    assert inputs.labels[0, 0] == tokenizer.get_lang_id("en")
    log_p = sampler.network(**inputs).logits[0, 1:].log_softmax(-1)
    result = sampler.evaluate([text], [source])
    assert result.tokens == inputs.labels.shape[1] - 1
    assert result.mean_entropy == pytest.approx(
        -(log_p.exp() * log_p).sum(1).mean().item(), rel=1e-4
    )

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(sampler.model.name)
    own = sampler.using(alpha=0.9)
    processor = own.processor(model)
    settings = {"forced_bos_token_id": tokenizer.get_lang_id("en"), "max_new_tokens": 6}
    output = model.generate(inputs.input_ids, **processor.arguments(**settings))[0].tolist()
    assert output[1] == tokenizer.get_lang_id("en")
    assert (
        processor.set_sizes[0, 1:].tolist() == plain_sets(own, source, output[2:]).sum(1).tolist()
    )


@pytest.mark.parametrize("through", ["sampler", "processor"])
@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_tokens_are_drawn_from_the_whole_set_in_the_models_proportions(
    sampler, through, temperature
):
    sampler, draws = sampler.using(method="nucleus", alpha=0.05), 6000
    kept, settings = sampler.next_tokens("river"), {"max_new_tokens": 1, "temperature": temperature}
    assert 60 < len(kept) < 250
    if through == "sampler":
        found = sampler.sample(["river"] * draws, seed=0, batch_size=2000, **settings)
        tokens = [own.tokens[0].id for own in found]
    else:
        torch.manual_seed(0)
        ids = sampler.tokenizer(["river"] * draws, return_tensors="pt").input_ids
        tokens = sampler.network.generate(ids, **sampler.processor().arguments(**settings))[:, -1]
    counts = np.bincount(tokens, minlength=max(kept.ids) + 1)[kept.ids]
    assert counts.sum() == draws
    expected = np.array(kept.probabilities) ** (1 / temperature)
    assert stats.chisquare(counts, draws * expected / expected.sum()).pvalue > 0.001


def test_seeds_repeat_and_leave_torchs_own_alone(sampler):
    state = torch.get_rng_state()
    texts = [sampler.generate("river", seed=seed, max_new_tokens=9) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    twin = sampler.using()
    unseeded = [sampler.generate("river", max_new_tokens=9) for _ in range(2)]
    assert twin.generate("river", max_new_tokens=9) == unseeded[0] != unseeded[1]
    assert torch.equal(state, torch.get_rng_state()) and sampler.generate([]) == []


def test_a_stream_gives_the_same_tokens_and_stops_when_closed(sampler):
    assert list(sampler.stream("river", seed=4)) == sampler.sample("river", seed=4).tokens
    threads, stream = threading.active_count(), sampler.stream("river", max_new_tokens=200)
    next(stream)
    stream.close()
    assert threading.active_count() == threads


def test_threads_share_a_sampler(sampler):
    def write(seed):
        return sampler.sample(PROMPTS[seed % 3], seed=seed, max_new_tokens=15)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write, range(8))) == list(map(write, range(8)))


def test_a_finished_row_ends_while_the_others_go_on(sampler):
    sampler = sampler.using(alpha=0.02)
    found = sampler.sample(["river"] * 200, temperature=100, seed=0, batch_size=200)
    ended = [own for own in found if len(own.tokens) < 50]
    assert 0 < len(ended) < 200
    assert all([token.id for token in own.tokens].index(2) == len(own.tokens) - 1 for own in ended)
    last = next(own for own in reversed(found) if len(own.tokens) == 50)
    sizes = plain_sets(sampler, "river", [token.id for token in last.tokens]).sum(1).numpy()
    assert np.abs(sizes - last.set_sizes).max() <= 1


def test_characters_of_several_tokens_are_spelled_whole(sampler):
    text, speller = "naïve 日本 🙂 river", Speller(sampler.tokenizer, [1])
    pieces = [speller.add(token) for token in sampler.encoder.plain(text)]
    assert "".join(pieces) == text and "" in pieces


def test_a_prompt_that_ends_in_bytes_does_not_garble_the_next_ones():
    core = Tokenizer(models.BPE({f"<0x{n:02X}>": n for n in range(256)}, [], byte_fallback=True))
    core.decoder = decoders.ByteFallback()
    speller = Speller(
        transformers.PreTrainedTokenizerFast(tokenizer_object=core), "日本語".encode()
    )
    assert "".join(map(speller.add, "です".encode())) == "です"


def test_chat_uses_the_template_once_and_keeps_text_as_text(sampler_of):
    sampler = sampler_of("llama3")
    tokenizer, encoder = sampler.tokenizer, sampler.encoder
    messages = [{"role": "system", "content": "salt"}, {"role": "user", "content": "river {x}"}]
    assert encoder.prompt(messages) == tokenizer.apply_chat_template(messages).input_ids
    assert sampler.generate("river", seed=0) == sampler.generate(
        [messages[1] | {"content": "river"}], seed=0
    )
    end = tokenizer.convert_tokens_to_ids("<|end|>")
    assert encoder.prompt("a <|end|> b </s>").count(end) == 1 and encoder.ending == [end]
    plain = sampler_of("gemma2")
    assert end in model_inputs(plain.network, plain.encoder, [[1]])["eos_token_id"]
    with pytest.raises(CroqError, match="refuses these messages"):
        plain.generate(messages)


@pytest.mark.parametrize("prefix", ["Story:\n", "ri", "salt "])
def test_a_prefix_is_read_alike_when_fitting_and_generating(sampler_of, prefix):
    encoder = sampler_of("opt", prefix=prefix).encoder
    window = encoder.opening("ver stone", None, "")
    assert window.ids == encoder.prompt("ver stone") and window.first < len(window.ids)


def test_the_processor_serves_streamers_beams_and_bans(sampler, capsys):
    own, ids = sampler.using(alpha=0.6), sampler.tokenizer("river", return_tensors="pt").input_ids
    processor, network = own.processor(), own.network
    streamer = transformers.TextStreamer(own.tokenizer)
    output = network.generate(ids, **processor.arguments(max_new_tokens=4, streamer=streamer))
    assert "river" in capsys.readouterr().out
    network.generate(output, **processor.arguments(max_new_tokens=3))
    assert processor.set_sizes.shape == (1, 3)
    beams = processor.arguments(max_new_tokens=5, num_beams=3, do_sample=False)
    tokens = network.generate(ids, **beams)[0, ids.shape[1] :].tolist()
    assert plain_sets(own, "river", tokens)[range(len(tokens)), tokens].all()
    banned = own.next_tokens("river").ids
    output = network.generate(ids, **processor.arguments(max_new_tokens=1, suppress_tokens=banned))
    assert output[0, -1] not in banned and processor.set_sizes.tolist() == [[len(banned)]]


def test_the_processor_refuses_steps_that_it_cannot_see_and_unhooks_itself(sampler):
    ids = sampler.tokenizer("river stone river stone river", return_tensors="pt").input_ids
    for settings in ({"guidance_scale": 1.5}, {"prompt_lookup_num_tokens": 2}):
        with pytest.raises(CroqError, match="one forward pass for each step"):
            arguments = sampler.processor().arguments(max_new_tokens=5, **settings)
            sampler.network.generate(ids, **arguments)
    del arguments
    gc.collect()
    assert not sampler.network._forward_hooks


def test_the_processor_takes_the_same_model_in_any_precision_and_no_other(sampler_of, writers):
    sampler, load = sampler_of("gpt2"), transformers.AutoModelForCausalLM.from_pretrained
    sampler.processor(load(writers["gpt2"], dtype=torch.bfloat16))
    changed = load(writers["gpt2"])
    changed.transformer.ln_f.weight.data *= -8
    for other in (changed, load(writers["opt"])):
        with pytest.raises(CroqError, match="this model predicts otherwise"):
            sampler.processor(other)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        (lines(1, words=(400, 400))[0], {}, "The prompt takes 4.. tokens"),
        ("river", {"max_new_tokens": 300}, "With max_new_tokens=300"),
        ("river", {"max_new_tokens": 0}, "max_new_tokens=0"),
        ("river", {"temperature": 0}, "temperature=0"),
        (None, {}, "neither text nor messages"),
        ([{"role": "user", "content": "a"}], {}, "no chat template"),
    ],
)
def test_bad_prompts_and_settings_are_named(sampler, prompt, settings, message):
    with pytest.raises(CroqError, match=message):
        sampler.generate(prompt, **settings)
