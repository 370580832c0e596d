"""Pickles and copies of a cache."""

import copy
import pickle

import jax
import numpy as np
import pytest

import jax_kv


def reopened(cache):
    return pickle.loads(pickle.dumps(cache))


SECRET = np.float32(1234.5678)
KINDS = [{}, {"ring": True}, {"page_size": 16, "num_layers": 2}]


def filled(value, rows=(True, True), **kind):
    cache = jax_kv.KVCache.create(
        batch_size=2, capacity=64, num_kv_heads=1, head_dim=32, dtype="float32", **kind
    )
    x = np.where(np.array(rows)[:, None, None, None], value, np.ones((2, 20, 1, 32), np.float32))
    for layer in range(cache.num_layers) if cache.num_layers else [None]:
        cache = cache.append(x, x, layer=layer)
    return cache


def contents(cache):
    return cache.lengths, cache.overflowed, cache.read(cache.num_layers and 0)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_pickle_holds_only_live_tokens(kind):
    cache = filled(SECRET, (True, False), **kind)
    assert SECRET.tobytes() in pickle.dumps(cache)
    shorter = filled(2, **kind).rewind(19)
    for forgetful in (
        cache.reset(np.array([True, False])),
        cache.rewind(np.array([20, 0])),
        cache.put([1, 0], shorter),
        cache.take([1]),
    ):
        for each in (forgetful, jax.device_get(forgetful)):
            assert SECRET.tobytes() not in pickle.dumps(each)
            jax.tree.map(np.testing.assert_array_equal, contents(reopened(each)), contents(forgetful))


def test_a_stack_of_caches_is_pickled_member_by_member():
    members = filled(2), filled(SECRET).reset()
    stack = jax.tree.map(lambda *arrays: np.stack(arrays), *members)
    assert SECRET.tobytes() not in pickle.dumps(stack)
    jax.tree.map(np.testing.assert_array_equal, *map(jax.vmap(contents), (reopened(stack), stack)))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_cache_is_copied_as_it_is(duplicate, kind):
    cache = filled(2, **kind).rewind(3)
    jax.tree.map(np.testing.assert_array_equal, duplicate(cache), cache)


@pytest.mark.parametrize("duplicate", [reopened, copy.copy, copy.deepcopy])
def test_a_tree_of_other_leaves_is_duplicated(duplicate):
    cache = filled(2, **KINDS[-1])
    for other in (jax.eval_shape(lambda: cache), jax.tree.map(lambda _: None, cache)):
        assert jax.tree.flatten(duplicate(other)) == jax.tree.flatten(other)
