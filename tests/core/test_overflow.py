"""Tokens that do not fit, and traced arguments that make no sense, never damage what is stored."""

import numpy as np
import pytest

from jax_kv import CacheOverflowError
from tests.core.helpers import BF16, jitted, poisoned, ramp, stored
from tests.marks import only


def refused(outputs):
    return bool(outputs) and np.isnan(outputs).all()


def test_full_row_is_refused_alone(implementation):
    _, cache = ramp(poisoned(capacity=5), [4, 1], 6)
    with pytest.raises(
        CacheOverflowError, match=r"Row 0, at length 4, cannot take 2 more tokens.*capacity 5"
    ):
        ramp(cache, [2, 2], 6, implementation=implementation)
    outs, cache = ramp(cache, [2, 2], 6, attend=jitted, implementation=implementation)
    assert refused(outs[0])
    assert outs[1] == [0.5, 1]
    assert cache.overflowed.tolist() == [True, False]
    assert stored(cache) == [[0, 1, 2, 3], [0, 1, 2]]


@pytest.mark.parametrize("width", [6, 200])
def test_padding_needs_no_room(implementation, width):
    _, cache = ramp(poisoned(), [97, 0], 200)
    outs, cache = ramp(cache, [2, 0], width, implementation=implementation)
    assert outs == [[48.5, 49], []]
    assert stored(cache) == [list(range(99)), []]


def test_refused_row_stays_frozen_until_resumed(implementation):
    options = {"attend": jitted, "implementation": implementation}
    _, cache = ramp(poisoned(capacity=5), [4, 1], 6)
    _, cache = ramp(cache, [2, 0], 6, **options)
    outs, cache = ramp(cache.rewind(1), [1, 0], 6, **options)
    assert refused(outs[0])
    assert cache.lengths.tolist() == [4, 0]
    with pytest.raises(CacheOverflowError, match="frozen"):
        ramp(cache, [1, 0], 6)
    assert ramp(cache, [0, 1], 6)[0] == [[], [0]]
    assert ramp(cache.resume(), [1, 0], 6, **options)[0] == [[2], []]


@pytest.mark.parametrize(
    "bad",
    [{"layer": 2}, {"layer": -1}, {"window": 0}, {"softcap": 0.0}, {"mask": np.full((2, 1), -np.inf)}],
    ids=str,
)
def test_traced_nonsense_is_refused(bad):
    cache, one = poisoned(num_layers=2), np.ones((2, 1, 1, 32), BF16)
    for layer in (0, 1):
        _, cache = ramp(cache, [2, 1], 6, layer=layer)
    out, cache = jitted(one, one, one, cache, **{"layer": 0, "window": 9, "mask": np.ones((2, 1)), **bad})
    assert np.isnan(out).all()
    assert cache.overflowed.all()
    assert stored(cache, 0) == stored(cache, 1) == [[0, 1], [0]]


def test_ring_equals_a_windowed_cache(implementation):
    _, cache = ramp(poisoned(capacity=4, ring=True), [6, 1], 6, implementation=implementation)
    outs, cache = ramp(cache, [3, 0], 6, implementation=implementation)
    assert outs[0] == [4.5, 5.5, 6.5]
    assert cache.positions(1).tolist() == [[9], [1]]
    assert stored(cache) == [[5, 6, 7, 8], [0]]


@pytest.mark.parametrize("count", only([62], [40, 61, 62, 120]))
def test_ring_takes_chunks_longer_than_itself(count):
    _, cache = ramp(poisoned(capacity=4, ring=True), [6, 0], 6)
    outs, cache = ramp(cache, [count, count], count)
    assert outs == [[p - min(p, 3) / 2 for p in range(first, first + count)] for first in (6, 0)]
    assert stored(cache)[1] == list(range(count - 4, count))


def test_rewound_ring_overflows_only_if_it_needs_an_evicted_key(implementation):
    def after_rewind(capacity):
        _, cache = ramp(poisoned(capacity=capacity, ring=True), [6, 6], 6)
        return ramp(cache, [3, 3], 6)[1].rewind(np.array([3, 9]))

    options = {"window": 4, "implementation": implementation}
    with pytest.raises(CacheOverflowError, match="evicted"):
        ramp(after_rewind(4), [1, 1], 6, **options)
    outs, _ = ramp(after_rewind(4), [1, 1], 6, attend=jitted, **options)
    assert refused(outs[0])
    assert outs[1] == [0]
    assert ramp(after_rewind(8), [1, 1], 6, **options)[0] == [[4.5], [0]]
