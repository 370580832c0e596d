"""Layers that share one cache: their lengths during a step, and resuming after one of them refuses a row."""

import jax
import numpy as np
import pytest

import jax_kv
from jax_kv import KVCache
from tests.core.helpers import (
    BF16,
    assert_close,
    counted,
    jitted,
    layer_lengths,
    poisoned,
    ramp,
    step_layers,
    stored,
    tokens,
)
from tests.core.oracle import ListCache


def test_scanned_layers_with_traced_windows(implementation):
    rng, windows = np.random.default_rng(0), [2, 100, 3]
    inputs = [np.stack(x) for x in zip(*(tokens(rng, 2, 6, 2, 1, 32) for _ in windows), strict=True)]

    def layer(cache, xs):
        index, window, *qkv = xs
        out, new = jax_kv.attend(*qkv, cache, layer=index, window=window, implementation=implementation)
        return new, (out, cache.lengths)

    cache, (outs, lengths) = jax.lax.scan(
        layer, poisoned(num_layers=3), (np.arange(3), np.array(windows), *inputs)
    )
    assert not lengths.any()
    assert cache.lengths.tolist() == [6, 6]
    for index, window in enumerate(windows):
        assert_close(outs[index], ListCache(2, 100).attend(*(x[index] for x in inputs), window=window))
        np.testing.assert_array_equal(cache.read(index)[0][:, :6], inputs[1][index])


def test_a_last_layer_that_stores_nothing_does_not_hold_the_count_at_0():
    cache = counted(poisoned(num_layers=4), [4, 2], layer=1)
    assert cache.positions(1, layer=1).tolist() == [[4], [2]]
    assert jax.jit(lambda layer: cache.positions(1, layer=layer))(3).tolist() == [[0], [0]]
    one = np.ones((2, 1, 1, 32), BF16)
    for steps in range(3):
        assert cache.positions(1).tolist() == [[4 + steps], [2 + steps]]
        cache = cache.append(one, one, layer=1)
        assert cache.lengths.tolist() == [5 + steps, 3 + steps]
    assert cache.positions(7)[:, 0].tolist() == [7, 5]
    assert cache.rewind(3).lengths.tolist() == [4, 2]
    assert jax.jit(KVCache.rewind)(cache, -1).lengths.tolist() == [7, 5]


@pytest.mark.parametrize("storing", [(0, 1, 2), (0, 1)], ids=["all", "not the last"])
def test_lengths_and_positions_hold_still_during_a_step(storing):
    cache, before = poisoned(num_layers=3), np.zeros(2, int)
    for nth, counts in enumerate([[4, 1], [2, 3], [1, 1]]):
        real = np.arange(6) < np.array(counts)[:, None]
        for layer in storing:
            assert cache.positions(real)[:, 0].tolist() == before.tolist()
            # After one step, nothing but the tokens to come tells an idle last layer from one that is behind.
            if nth != 1 or 2 in storing:
                assert cache.lengths.tolist() == before.tolist()
            cache = step_layers(cache, 0, real, [layer])
        before += counts


@pytest.mark.parametrize("width", [6, 40])
def test_resume_takes_back_only_the_refused_step(implementation, width):
    cache = poisoned(1, num_layers=4)
    for layer, length in enumerate([2, 30, 2, 1]):
        cache = counted(cache, [length], layer=layer)
    real = np.arange(width)[None] < 5
    refused = step_layers(cache, 0, real, [0], window=0, implementation=implementation)
    assert layer_lengths(refused.resume()) == [[2], [30], [2], [1]]

    cache = step_layers(cache, 0, real, [2], window=9, implementation=implementation)
    refused = step_layers(cache, 0, real, [0], window=0, implementation=implementation)
    assert layer_lengths(refused) == [[2], [30], [7], [1]]
    assert layer_lengths(refused.resume()) == [[2], [30], [2], [1]]


def test_resume_after_an_overflow_of_one_layer_survives_saving(tmp_path):
    cache = counted(counted(poisoned(1, 32, num_layers=2), [2], layer=0), [30], layer=1)
    cache = step_layers(cache, 0, np.arange(40)[None] < 31, [0])
    assert cache.overflowed.tolist() == [True]
    jax_kv.save_cache(tmp_path / "cache", cache)
    for each in (cache, jax_kv.load_cache(tmp_path / "cache")):
        assert each.resume().lengths.tolist() == [30]
        assert layer_lengths(each.resume()) == [[2], [30]]


def test_a_refused_read_takes_nothing_from_a_longer_layer():
    cache = counted(counted(poisoned(1, num_layers=2), [2], layer=0), [30], layer=1)
    _, cache = jitted(np.ones((1, 1, 1, 32), BF16), None, None, cache, layer=0, window=0)
    assert cache.overflowed.tolist() == [True]
    assert cache.resume().lengths.tolist() == [30]


def test_resume_after_a_refused_read_puts_the_layers_back_in_step(implementation):
    cache = poisoned(capacity=8, ring=True, num_layers=2)
    zero = np.zeros((2, 3, 1, 32), BF16)
    for layer in (0, 1, 0, 1, 0):  # The third step has reached only the first layer.
        cache = cache.append(zero, zero, layer=layer)
    options = {"window": 8, "mask": np.array([[1, 1, 1], [0, 0, 0]], bool), "implementation": implementation}
    _, cache, _ = jitted(zero, None, None, cache, layer=0, return_lse=True, **options)
    assert cache.overflowed.tolist() == [True, False]
    assert layer_lengths(cache.resume()) == [[6, 9], [6, 6]]


@pytest.mark.parametrize("windows", [(4, 2), (2, 4)])
def test_row_that_one_layer_refuses_is_frozen_in_all_and_resumes_level(windows):
    def step(cache, count):
        for layer, window in enumerate(windows):
            _, cache = ramp(cache, [count, 0], 9, attend=jitted, layer=layer, window=window)
        return cache

    cache = step(poisoned(capacity=4, ring=True, num_layers=2), 9).rewind(2)
    cache = step(step(cache, 1), 1).rewind(1)
    assert (cache.lengths.tolist(), cache.overflowed.tolist()) == ([7, 0], [True, False])
    assert [stored(cache.resume(), layer)[0] for layer in (0, 1)] == [[5, 6, 0, 0]] * 2
