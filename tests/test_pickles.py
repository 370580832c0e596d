"""Pickles and copies of a cache."""

import copy
import pickle

import jax
import numpy as np
import pytest

import jax_kv


def reopened(cache):
    return pickle.loads(pickle.dumps(cache))


@pytest.mark.parametrize("duplicate", [reopened, copy.copy, copy.deepcopy])
@pytest.mark.parametrize("options", [{}, {"page_size": 16}, {"page_size": 16, "num_layers": 2}], ids=str)
def test_a_cache_is_duplicated_as_it_is(duplicate, options):
    cache = jax_kv.KVCache.create(batch_size=2, capacity=100, num_kv_heads=1, head_dim=32, **options)
    jax.tree.map(np.testing.assert_array_equal, duplicate(cache), cache)
    stack = jax.tree.map(lambda array: np.stack([array] * 2), cache)
    jax.tree.map(np.testing.assert_array_equal, duplicate(stack), stack)
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), cache)
    for other in (shapes, jax.tree.map(lambda _: None, cache)):
        assert duplicate(other)._state == other._state
