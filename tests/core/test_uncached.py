"""`cache=None`: plain causal attention for training."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from tests.core.helpers import ALL_OPTIONS, assert_close, spoil_padding, tokens
from tests.core.oracle import ListCache


@pytest.mark.parametrize(("count", "options"), [(9, {}), (600, ALL_OPTIONS)])
def test_matches_the_oracle(count, options):
    rng = np.random.default_rng(0)
    mask = rng.random((2, count)) < 0.7
    inputs = spoil_padding(tokens(rng, 2, count, 4, 2, 8, jnp.float32), mask)
    out, cache = jax_kv.attend(*inputs, None, mask=mask, **options)
    assert cache is None
    assert_close(out, ListCache(2, count).attend(*inputs, mask, **options))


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
