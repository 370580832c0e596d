"""The forms of `attend` with `cache=None`: their results against the oracle, and their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from tests.core.forms import random_chunk_mask
from tests.core.helpers import assert_close, jitted, spoil_padding, tokens
from tests.core.oracle import ListCache, visibility
from tests.marks import exhaustive, extra

SCORING = {
    "scale": np.float32(0.3),
    "softcap": np.float32(5),
    "alibi_slopes": np.linspace(0.01, 0.2, 12, dtype=np.float32).reshape(3, 4),
    "sinks": np.linspace(-1, 4, 4, dtype=np.float32),
}


def problem(form, count):
    """Three rows, the last all padding, with values of another width. No segment is contiguous."""
    rng = np.random.default_rng(0)
    mask = rng.random((3, count)) < [[1], [0.7], [0]]
    inputs = spoil_padding(tokens(rng, 3, count, 4, 2, 8, jnp.float32, value_dim=5), mask)
    rule, scoring = {}, dict(SCORING) if "scored" in form else {}
    if "segment_ids" in form:
        rule["segment_ids"] = rng.choice([-1, 0, 7, 2**31 - 1], (3, count)).astype(np.int32)
    if "chunk_mask" in form:
        rule["chunk_mask"] = random_chunk_mask(rng, 3, count)
    if "non-causal" in form:
        rule["causal"] = False
        scoring.pop("alibi_slopes", None)
    return inputs, mask, rule, scoring, {"window": 4} if "window" in form else {}


@pytest.mark.parametrize(
    ("form", "count"),
    [
        ("non-causal", 9),
        exhaustive("segment_ids", 1),
        ("segment_ids scored window", 300),
        ("chunk_mask scored", 300),
        exhaustive("segment_ids non-causal scored", 300),
        extra("segment_ids", 1100),
    ],
)
def test_matches_the_oracle(form, count):
    inputs, mask, rule, scoring, window = problem(form, count)
    options = {"mask": mask, "return_lse": True, **rule, **scoring, **window}
    out, cache, lse = jitted(*inputs, None, **options)
    expected = ListCache(3, count).attend(*inputs, **options)
    assert cache is None
    assert_close(out, expected[0])
    np.testing.assert_allclose(lse, expected[1], rtol=0, atol=2e-5)


def dense(query, key, value, seen, distance, scale=8**-0.5, softcap=None, alibi_slopes=None, sinks=None):
    key, value = (jnp.repeat(x, 2, axis=2) for x in (key, value))
    logits = jnp.einsum("bihd,bjhd->bihj", query, key) * scale
    if softcap is not None:
        logits = softcap * jnp.tanh(logits / softcap)
    if alibi_slopes is not None:
        logits -= alibi_slopes[:, None, :, None] * np.abs(distance)[:, :, None]
    lse = jax.nn.logsumexp(jnp.where(seen[:, :, None], logits, -jnp.inf), -1)
    lse = lse if sinks is None else jnp.logaddexp(lse, sinks)
    weights = jnp.exp(jnp.where(seen[:, :, None], logits - lse[..., None], -jnp.inf))
    return jnp.einsum("bihj,bjhd->bihd", weights, value), lse


@pytest.mark.parametrize(
    "form",
    [exhaustive("segment_ids"), "segment_ids chunk_mask scored window", exhaustive("non-causal scored")],
)
def test_gradients_match_a_dense_formula(form):
    inputs, mask, rule, scoring, window = problem(form, 21)
    seen, distance = np.tile(np.eye(21, dtype=bool), (3, 1, 1)), np.zeros((3, 21, 21), np.float32)
    for b, real in enumerate(map(np.flatnonzero, mask)):
        sees, depths = visibility(b, real, **rule)
        distance[b][np.ix_(real, real)] = depths[:, None] - depths
        seen[b][np.ix_(real, real)] = sees & (depths[:, None] - depths < window.get("window", 21))
    rng = np.random.default_rng(1)
    weights = rng.normal(size=(3, 21, 4, 5)), rng.normal(size=(3, 21, 4))

    def loss(*results):
        return sum((x[mask] * weight[mask]).sum() for x, weight in zip(results, weights, strict=True))

    def ours(inputs, scoring):
        return loss(
            *jax_kv.attend(*inputs, None, mask=mask, return_lse=True, **rule, **window, **scoring)[::2]
        )

    def theirs(inputs, scoring):
        inputs = (jnp.where(mask[..., None, None], x, 0) for x in inputs)
        return loss(*dense(*inputs, seen, distance, **scoring))

    got, expected = (jax.jit(jax.grad(each, (0, 1)))(inputs, scoring) for each in (ours, theirs))
    for gradient, reference in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert np.abs(reference).max() > 1e-2
        np.testing.assert_allclose(gradient, reference, rtol=0, atol=2e-5 * np.abs(reference).max() + 2e-5)


def test_ids_that_differ_only_past_32_bits_are_apart():
    value = np.array([1, 3, 5], np.float32).reshape(1, 3, 1, 1)
    out, _ = jax_kv.attend(0 * value, value, value, None, segment_ids=np.array([[0, 2**32, 0]]))
    assert out.ravel().tolist() == [1, 3, 3]


def test_results_that_are_merged_at_huge_logits_keep_their_scale():
    """A long chunk merges its result over a ring with that over itself. The logits are 72 million."""
    query, value = np.full((1, 100, 1, 64), 3000, np.float32), np.ones((1, 100, 1, 64), np.float32)
    shape = {"batch_size": 1, "capacity": 4, "num_kv_heads": 1, "head_dim": 64}
    ring = jax_kv.KVCache.create(**shape, dtype=np.float32, ring=True).append(query[:, :4], value[:, :4])
    for cache in (ring, None):
        assert_close(jax_kv.attend(query, query, value, cache, window=4)[0], value)
