"""Scores of generated text against references."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from cpopt.arrays import Floats
from croq.models import Hardware, LocalModel
from ncp_tokens.encoding import Window
from ncp_tokens.network import Columns, read


def translation_scores(outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    import sacrebleu

    return {
        "BLEU": sacrebleu.corpus_bleu(outputs, [references]).score,
        "chrF": sacrebleu.corpus_chrf(outputs, [references]).score,
    }


class ContinuationJudge:
    """MAUVE sees each text with its prompt, and BERTScore the continuations alone."""

    def __init__(
        self,
        prompts: Sequence[str],
        references: Sequence[str],
        models: tuple[str, str, int],
        hardware: Hardware,
    ) -> None:
        self._prompts, self._references, self._models = prompts, references, models
        self._featuriser = LocalModel(models[0], hardware=hardware)

    @cached_property
    def _network(self) -> Any:
        return self._featuriser.load()

    @cached_property
    def _matcher(self) -> Any:
        from bert_score import BERTScorer

        _, name, layer = self._models
        return BERTScorer(name, layer, device=str(self._featuriser.device), batch_size=16)

    @cached_property
    def _reference_features(self) -> Floats:
        return self._features(self._references)

    def _features(self, continuations: Sequence[str]) -> Floats:
        """Return each text's last hidden state, as MAUVE does, but batched."""
        texts = [prompt + own for prompt, own in zip(self._prompts, continuations, strict=True)]
        limit = self._featuriser.window - 1
        encoded = self._featuriser.tokenizer(texts, truncation=True, max_length=limit).input_ids
        windows = [Window([*ids, 0], len(ids)) for ids in encoded]
        columns = Columns(windows)
        for chunk in read(self._network, windows):
            columns.fill(chunk, {"hidden": chunk.hidden})
        return np.asarray(columns["hidden"])

    def __call__(self, outputs: Sequence[str]) -> dict[str, float]:
        import mauve

        spread = mauve.compute_mauve(self._reference_features, self._features(outputs))
        device, dtype = self._featuriser.device, self._featuriser.dtype
        # An empty output scores 0, as in BERTScore, whose own handling of one fails.
        said = [number for number, text in enumerate(outputs) if text.strip()]
        matched = 0.0
        if said:
            pairs = ([own[number] for number in said] for own in (outputs, self._references))
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                matched = float(self._matcher.score(*pairs)[2].float().sum())
        return {"MAUVE": float(spread.mauve), "BERTScore": matched / len(outputs)}
