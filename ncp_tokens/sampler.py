"""`ConformalSampler`: wiring only."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import cache as once
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, overload

import numpy as np

from cpopt.devices import is_fast_gpu
from croq.cache import Cache
from croq.errors import CroqError
from croq.kernels import fuse_elementwise_layers
from croq.models import FOLDER_REVISION, Hardware, LocalModel, PinnedModel
from croq.progress import Bar
from croq.storage import StrPath
from ncp_tokens import saved
from ncp_tokens.building import build
from ncp_tokens.encoding import Encoder, Prompt, is_one_prompt
from ncp_tokens.evaluation import Evaluation, measure
from ncp_tokens.generation import (
    Generation,
    OnToken,
    Sampling,
    Token,
    sample,
    without_preferences,
)
from ncp_tokens.methods import Predictor
from ncp_tokens.network import Progress
from ncp_tokens.next_tokens import TokenSet, next_tokens
from ncp_tokens.probe import check_same, probe
from ncp_tokens.processor import ConformalLogitsProcessor
from ncp_tokens.settings import Distance, Framing, IndexKind, Layout, Method, Rule
from ncp_tokens.shards import Shards
from ncp_tokens.store import Store
from ncp_tokens.streaming import streamed
from ncp_tokens.texts import Corpus, Texts


class ConformalSampler:
    """Sample each token from a set that holds the real next token about 1 - alpha of the time.

    That is an average over the positions of text like the fitted text. Tokens of one document
    are not independent, so it is approximate, and it says nothing of a whole generated text.
    """

    def __init__(
        self,
        model: str,
        alpha: float = 0.1,
        *,
        method: Method = "local",
        neighbours: int = 100,
        locality: float = 1.0,
        knn_temperature: float | None = None,
        dimensions: int = 64,
        distance: Distance = "l2",
        index: IndexKind = "auto",
        chat: bool = True,
        prefix: str | None = None,
        source_lang: str | None = None,
        target_lang: str | None = None,
        revision: str | None = None,
        quantize: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        seed: int = 0,
        cache: bool = True,
        progress: bool = False,
    ) -> None:
        self.rule = Rule(method, alpha, neighbours, locality, knn_temperature)
        self.layout = Layout(dimensions, distance, index, seed)
        self.framing = Framing(chat, prefix, source_lang, target_lang)
        hardware = Hardware(device=device, dtype=dtype)
        local = LocalModel(str(model), revision=revision, quantize=quantize, hardware=hardware)
        self.model, self.encoder = local, Encoder(local, self.framing, False)
        self.cache, self.progress = cache, progress
        self._network = once(partial(_load_network, local))
        self._store: Store | None = None
        self._seeds = np.random.default_rng(seed)

    @property
    def network(self) -> Any:
        """The transformers model, which loads when it is first needed."""
        return self._network()

    @property
    def tokenizer(self) -> Any:
        return self.model.tokenizer

    @property
    def store_(self) -> Store:
        """The reference text's keys and scores, and the part of it that calibrates."""
        if self._store is None:
            raise CroqError("This sampler has no store yet. Call fit, or ConformalSampler.load.")
        return self._store

    @property
    def predictor_(self) -> Predictor:
        """The store with this sampler's rule, calibrated."""
        return Predictor.of(self.store_, self.rule)

    def fit(self, texts: Texts, sources: Texts | None = None) -> Self:
        """Store the reference text, and calibrate on a part that is held out of the store.

        `sources` are what each text answers: an encoder's inputs, or a causal model's prompts.
        """
        corpus, model = Corpus(texts, sources), self.model
        encoder = Encoder(model, self.framing, sources is not None)
        key = "/".join([model.revision, str(model.quantize), *model.arithmetic])
        with (
            nullcontext() if self.cache else TemporaryDirectory() as folder,
            _progress(corpus, self.progress) as done,
        ):
            shards = Shards(Cache(folder), self._network, key, self.layout.dimensions, done)
            store = build(encoder.windows(corpus), shards, self.layout, corpus.name)
        store.probe = probe(self.network, encoder)
        store.index.search_on(model.device)
        Predictor.of(store, self.rule)
        self._store, self.encoder = store, encoder
        return self

    def using(self, **rule: Any) -> Self:
        """Return a sampler on the same store and model, with another `method`, `alpha`,
        `neighbours`, `locality` or `knn_temperature`."""
        other = copy.copy(self)
        other.rule, other._seeds = replace(self.rule, **rule), copy.deepcopy(self._seeds)
        return other

    @overload
    def generate(self, prompt: Prompt, **settings: Any) -> str: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **settings: Any) -> list[str]: ...
    def generate(self, prompt: Any, **settings: Any) -> Any:
        """Return the new text for a prompt, or for each of a list. Settings are as for `sample`."""
        found = self.sample(prompt, **settings)
        return found.text if isinstance(found, Generation) else [own.text for own in found]

    @overload
    def sample(self, prompt: Prompt, **settings: Any) -> Generation: ...
    @overload
    def sample(self, prompt: Sequence[Prompt], **settings: Any) -> list[Generation]: ...
    def sample(self, prompt: Any, **settings: Any) -> Any:
        """Return the new tokens, each with the size of its set.

        The settings are `max_new_tokens`, `temperature`, which acts within the set, `batch_size`
        and `seed`. Without a seed, each call takes the next from the sampler's own.
        """
        prompts = [prompt] if is_one_prompt(prompt) else list(prompt)
        found = self._plan(prompts, **settings)(None)
        return found[0] if is_one_prompt(prompt) else found

    def stream(self, prompt: Prompt, **settings: Any) -> Iterator[Token]:
        """Yield the tokens that `sample` would return, as they are drawn."""
        return streamed(self._plan([prompt], **settings))

    def _plan(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int | None = None,
        temperature: float = 1.0,
        batch_size: int = 16,
        seed: int | None = None,
    ) -> Callable[[OnToken], list[Generation]]:
        seed = int(self._seeds.integers(2**63)) if seed is None else seed
        encoded = list(map(self.encoder.prompt, prompts))
        sampling = Sampling(max_new_tokens, temperature, batch_size, seed)
        is_reply = self.encoder.has_sources or not all(isinstance(own, str) for own in prompts)
        steps = sampling.steps(self.encoder, encoded, is_reply)
        job = self.predictor_, self.network, self.encoder, encoded
        return partial(sample, *job, sampling, steps)

    def next_tokens(self, text: str = "", source: Prompt | None = None) -> TokenSet:
        """Return the set of tokens that may follow `text`, which answers `source` if given."""
        return next_tokens(self.predictor_, self.network, self.encoder, text, source)

    def processor(self, model: Any = None) -> ConformalLogitsProcessor:
        """Return a processor for `model.generate`: your own copy of the model, or `network`."""
        predictor = self.predictor_
        if model is not None:
            check_same(model, self.encoder, predictor.store.probe)
        return ConformalLogitsProcessor(predictor, self.network if model is None else model)

    def evaluate(self, texts: Texts, sources: Texts | None = None) -> Evaluation:
        """Measure the sets on real text, leaving out what the fit read."""
        return compare({"": self}, texts, sources)[""]

    def save(self, path: StrPath) -> None:
        model, store = self.model, self.predictor_.store
        manifest = saved.Manifest(
            model.name,
            model.revision,
            model.quantize,
            self.framing,
            self.encoder.has_sources,
            self.layout,
            self.rule,
            [*store.calibrated.items()],
        )
        saved.write(path, manifest, store)

    @classmethod
    def load(
        cls,
        path: StrPath,
        model: str | None = None,
        *,
        device: str = "auto",
        dtype: str = "auto",
        progress: bool = False,
        **rule: Any,
    ) -> Self:
        """`model` says where the store's model is now. `rule` is as for `using`."""
        made, store = saved.read(path)
        name = made.model if model is None else str(model)
        if made.revision.startswith(FOLDER_REVISION) and not (model or Path(name).is_dir()):
            raise CroqError(f"{path} needs the model in {name}. Say where it is with --model.")
        revision = made.revision if name == made.model else None
        if PinnedModel(name, revision=revision).revision != made.revision:
            raise CroqError(
                f"{path} was made for another model: {made.model} at {made.revision[:16]}, which "
                f"{name} is not. Use that model, or fit a store for this one."
            )
        settings = vars(replace(made.rule, **rule)) | vars(made.layout) | vars(made.framing)
        settings |= {"revision": made.revision, "quantize": made.quantize}
        sampler = cls(name, **settings, device=device, dtype=dtype, progress=progress)
        sampler._store = store
        sampler.encoder = Encoder(sampler.model, made.framing, made.has_sources)
        store.index.search_on(sampler.model.device)
        return sampler


def _load_network(model: LocalModel) -> Any:
    network = without_preferences(model.load())
    if is_fast_gpu(model.device):
        # A step's time on a GPU is that of launching its kernels.
        fuse_elementwise_layers(network)
    return network


@contextmanager
def _progress(corpus: Corpus, is_shown: bool) -> Iterator[Progress]:
    with closing(Bar("Reading documents", corpus.count, is_shown)) as bar:
        bar.appear()
        yield lambda windows: bar.advance(sum(window.is_last for window in windows))
        bar.finish()


def compare(
    samplers: Mapping[str, ConformalSampler], texts: Texts, sources: Texts | None = None
) -> dict[str, Evaluation]:
    """Evaluate several samplers of one model, in one pass of the first one's network."""
    if not samplers:
        raise CroqError("samplers is empty. Pass a name and a sampler for each to evaluate.")
    first, corpus = next(iter(samplers.values())), Corpus(texts, sources)
    kinds = {
        (own.model.revision, own.model.quantize, own.framing, own.encoder.has_sources)
        for own in samplers.values()
    }
    if len(kinds) > 1:
        raise CroqError("These samplers differ in their model or framing. Evaluate each alone.")
    if first.encoder.has_sources and sources is None:
        raise CroqError("The store was fitted with sources. Give this text's too, with --source.")
    predictors = {name: sampler.predictor_ for name, sampler in samplers.items()}
    with _progress(corpus, first.progress) as done:
        if found := measure(first.network, predictors, first.encoder.windows(corpus), done):
            return found
    raise CroqError(
        f"{corpus.name} has no token to predict that the fit did not read. Give other text."
    )
