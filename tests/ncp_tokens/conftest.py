from functools import cache

import pytest
from token_models import lines

from ncp_tokens import ConformalSampler


@pytest.fixture(scope="session")
def sampler_of(writers):
    """Fits a tiny model once for each choice of settings."""

    @cache
    def fit(name, **settings):
        if name == "m2m100":
            settings |= {"source_lang": "de", "target_lang": "en"}
        has_sources = name in ("m2m100", "bart", "llama3")
        sampler = ConformalSampler(writers[name], dtype="float32", **settings)
        return sampler.fit(lines(260), lines(260, 1) if has_sources else None)

    return fit


@pytest.fixture
def sampler(sampler_of):
    return sampler_of("opt").using()
