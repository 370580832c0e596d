"""`attend` with `cache=None`: its results against the oracle, and its gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from tests.core.forms import random_chunk_mask
from tests.core.helpers import ALL_OPTIONS, assert_close, jitted, spoil_padding, tokens
from tests.core.oracle import ListCache, visibility
from tests.marks import exhaustive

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
        ("causal", 9),
        ("non-causal", 9),
        exhaustive("scored window", 600),
        exhaustive("segment_ids", 1),
        ("segment_ids scored window", 300),
        exhaustive("chunk_mask scored", 300),
        exhaustive("segment_ids non-causal scored", 300),
        exhaustive("segment_ids", 1100),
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


def test_gradients_match_finite_differences_of_the_oracle():
    rng = np.random.default_rng(0)
    mask = np.array([[0, 1, 1, 0, 1], [0, 0, 0, 0, 0]], bool)
    point = [*spoil_padding(tokens(rng, 2, 5, 4, 2, 8, jnp.float32), mask), ALL_OPTIONS["sinks"]]
    weights, options = rng.normal(size=point[0].shape).astype(np.float32), {"window": 2, "softcap": 5.0}

    def ours(q, k, v, sinks):
        return (jax_kv.attend(q, k, v, None, mask=mask, sinks=sinks, **options)[0] * weights).sum()

    def oracle(index, step):
        q, k, v, sinks = (x + step if i == index else x for i, x in enumerate(point))
        return (ListCache(2, 5).attend(q, k, v, mask, sinks=sinks, **options) * weights).sum()

    for index, gradient in enumerate(jax.jit(jax.grad(ours, argnums=(0, 1, 2, 3)))(*point)):
        step = 1e-6 * rng.normal(size=gradient.shape)
        expected = (oracle(index, step) - oracle(index, -step)) / 2
        np.testing.assert_allclose((np.asarray(gradient) * step).sum(), expected, rtol=1e-4)


def test_traced_additive_mask_gives_nan_instead_of_its_inverse():
    x, mask = np.ones((2, 2, 1, 8), np.float32), np.array([[0, -1e9], [1, 0]])
    out, _ = jax.jit(jax_kv.attend)(x, x, x, None, mask=mask)
    np.testing.assert_array_equal(out[..., 0, 0], [[0, np.nan], [1, 0]])
