"""The distribution of the tokens that are drawn, over many rows with the same logits."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import jax_kv
from tests.product.models import Table

ROWS = 4096
LOGITS = np.log([0.05, 0.4, 0.1, 0.25, 0.02, 0.18]).astype(np.float32) + 3


def draw(logits=LOGITS, temperature=1.0, seed=0, step=0, **settings):
    """Each row's token at this step, and its logprob."""
    model = Table(np.tile(np.float32(logits), (6, 1)))
    settings |= {"temperature": temperature, "key": jax.random.key(seed)}
    out = jax_kv.rollout(model, np.zeros((ROWS, 1), int), max_new_tokens=2, **settings)
    return np.asarray(out.tokens)[:, step], np.asarray(out.logprobs)[:, step]


def by_sorting(logits, temperature=1.0, top_k=None, top_p=None):
    """The distribution to expect, the plain way."""
    best = np.argsort(-logits, kind="stable")[:top_k]
    probabilities = special.softmax(logits[best].astype(float) / temperature)
    kept = np.cumsum(probabilities) - probabilities < (top_p or np.inf)
    expected = np.zeros(len(logits))
    expected[best[kept]] = probabilities[kept] / probabilities[kept].sum()
    return expected


@pytest.mark.parametrize(
    "logits",
    [LOGITS, np.float32([1, 2, 2, -np.inf, 2, 1]), np.zeros(6, np.float32)],
    ids=["plain", "ties", "flat"],
)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"temperature": 3},
        {"top_k": 2},
        {"top_k": 4},
        {"top_k": 10**12},
        {"top_p": 0.45},
        {"top_p": 0.9},
        {"top_p": 1},
        {"temperature": 2, "top_k": 4, "top_p": 0.7},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(logits, settings):
    tokens, _ = draw(logits, **settings)
    counts, expected = np.bincount(tokens, minlength=6), by_sorting(logits, **settings)
    np.testing.assert_array_equal(counts > 0, expected > 0)
    assert stats.chisquare(counts[expected > 0], ROWS * expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1e-37},
        {"temperature": 1e-60},
        {"top_k": 1},
        {"top_p": 1e-9},
        {"top_p": 1e-99},
    ],
    ids=str,
)
def test_settings_that_leave_the_best_token(settings):
    assert set(draw(**settings)[0]) == {1}


def test_a_tie_for_the_best_token_goes_as_in_greedy_decoding():
    for settings in ({"temperature": 0}, {"top_k": 1}, {"top_p": 1e-9}):
        assert set(draw([0, 0, 7, 0, 7, 7], **settings)[0]) == {2}


def test_logprobs_are_the_models_whatever_the_settings():
    tokens, logprobs = draw(temperature=0.5, top_k=3, top_p=0.9)
    np.testing.assert_allclose(logprobs, special.log_softmax(LOGITS)[tokens], atol=1e-6)


def test_draws_depend_on_the_key_and_step_but_not_on_other_rows():
    tokens = draw()[0]
    few = jax_kv.generate(
        Table(np.tile(LOGITS, (6, 1))), [[0]] * 8, max_new_tokens=1, temperature=1, key=jax.random.key(0)
    )
    assert few.tokens == tokens[:8, None].tolist()
    assert (draw(seed=1)[0] != tokens).any()
    assert (draw(step=1)[0] != tokens).any()


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[0, 0, np.nan, 0, 9, 0], [0, np.inf, 0, 0, 0, 0], [-np.inf] * 6], ids=str)
def test_logits_that_are_no_distribution_give_a_nan_logprob(logits, temperature):
    assert np.isnan(draw(logits, temperature, top_k=2, top_p=0.5)[1]).all()
