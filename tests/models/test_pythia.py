"""Precision in pythia-70m, which was trained in float16, and whose keys share a large offset."""

import jax
import numpy as np
import pytest

import jax_kv
from benchmarks.pretrained import PYTHIA, prose

pytestmark = [pytest.mark.download, pytest.mark.exhaustive]

COUNT, CHUNK = 512, 128


@pytest.fixture(scope="module")
def perplexity():
    """Over a chapter of the Python language reference, read into the cache in chunks."""
    ids = np.array(prose(PYTHIA)[: COUNT + 1])

    def perplexity(model, quantize=None):
        cache, logprobs = model.init_cache(1, COUNT, quantize=quantize), []
        for tokens, following in zip(ids[:-1].reshape(-1, CHUNK), ids[1:].reshape(-1, CHUNK), strict=True):
            logits, cache = model(tokens[None], cache)
            logprobs.append(np.asarray(jax.nn.log_softmax(logits[0]))[np.arange(CHUNK), following])
        return np.exp(-np.mean(logprobs))

    return perplexity


@pytest.fixture(scope="module")
def model():
    return jax_kv.load_model(PYTHIA, dtype="float32")


@pytest.fixture(scope="module")
def exact(perplexity, model):
    return perplexity(model)


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_an_8_bit_cache_raises_perplexity_by_under_3_percent(perplexity, model, exact, quantize):
    """Keys stored with their offset would raise it by a third in int8, and double it in fp8."""
    assert exact != perplexity(model, quantize) < 1.03 * exact


def test_the_checkpoints_own_dtype_raises_perplexity_by_under_3_percent(perplexity, exact):
    model = jax_kv.load_model(PYTHIA, dtype="auto")
    assert model.dtype == np.float16
    assert perplexity(model) < 1.03 * exact
