"""`attend` with no key or value, and the log-sum-exp that merges its results."""

import jax
import numpy as np
import pytest

from jax_kv import CacheOverflowError, attend
from tests.core.forms import KINDS, ROWS, SCORING, assert_results, assert_same_bits, inputs_for
from tests.core.helpers import BF16, counted, jitted, poisoned
from tests.core.oracle import ListCache
from tests.core.pair import Pair

ZERO = np.zeros((2, 3, 1, 32), BF16)


def read(cache, call=attend, **options):
    """With a query of 0, each output is the mean of the values seen, and `exp(lse)` is their number."""
    out, cache, lse = call(ZERO, None, None, cache, return_lse=True, **options)
    return np.asarray(out, float)[..., 0, 0], np.exp(np.asarray(lse, float))[..., 0].round(2), cache


def test_queries_stand_last_and_those_before_the_first_key_give_zero(implementation):
    cache = counted(poisoned(), [6, 2], first=1)
    out, seen, after = read(cache, mask=np.array([[1, 0, 1], [1, 1, 1]], bool), implementation=implementation)
    assert (out.tolist(), seen.tolist()) == ([[3, 0, 3.5], [0, 1, 1.5]], [[5, 0, 6], [0, 1, 2]])
    assert_same_bits(after, cache)


def test_cross_attention_has_more_queries_than_keys_and_an_empty_row(quick_implementation):
    options = {"causal": False, "implementation": quick_implementation}
    out, seen, _ = read(counted(poisoned(), [2, 0], first=1), **options)
    assert (out.tolist(), seen.tolist()) == ([[1.5] * 3, [0] * 3], [[2] * 3, [0] * 3])


def test_query_that_sees_no_key_has_the_sink_as_its_lse():
    out, seen, _ = read(counted(poisoned(), [0, 1], first=4), sinks=np.log([3.0]))
    assert (out.tolist(), seen.tolist()) == ([[0, 0, 0], [0, 0, 1]], [[3, 3, 3], [3, 3, 4]])


def test_window_that_reaches_an_evicted_key_is_an_overflow():
    cache = counted(poisoned(capacity=5, ring=True), [10, 5])
    assert read(cache, window=3)[0].tolist() == [[6, 7, 8], [1, 2, 3]]
    with pytest.raises(CacheOverflowError, match=r"Row 0.*cannot serve 3 queries.*evicted"):
        read(cache, window=4)
    out, seen, frozen = read(cache, jitted, window=4)
    np.testing.assert_array_equal([out, seen], [[[np.nan] * 3, [1, 1.5, 2.5]], [[np.nan] * 3, [3, 4, 4]]])
    assert frozen.overflowed.tolist() == [True, False]
    assert np.isnan(read(frozen, jitted, window=3)[0][0]).all()
    assert read(frozen.resume(), window=3)[0][0].tolist() == [6, 7, 8]


def test_results_over_two_caches_merge_by_their_lse(quick_implementation):
    """A shared prefix in one cache, and each row's own tokens in another. Only one counts the sinks."""
    rng, shared = np.random.default_rng(0), {"softcap": 5.0, "return_lse": True}
    prefix = Pair("paged").fill(rng, [70, 0, 1, 33])
    mask = rng.random((ROWS, 9)) < 0.7
    inputs = inputs_for(rng, KINDS["plain"], 9, {"mask": mask})
    options = {"mask": mask, "implementation": quick_implementation, **shared}
    first, _, first_lse = attend(inputs[0], None, None, prefix.cache, causal=False, **options)
    second, _, second_lse = attend(*inputs, Pair("plain").cache, sinks=SCORING["sinks"], **options)
    lse = np.logaddexp(first_lse, second_lse)
    assert (lse[~mask] == -np.inf).all()
    out = sum(
        np.asarray(part, np.float32)[mask] * np.exp(np.asarray(part_lse)[mask] - lse[mask])[..., None]
        for part, part_lse in ((first, first_lse), (second, second_lse))
    )
    expected = prefix.oracle.attend(*inputs, mask, sinks=SCORING["sinks"], **shared)
    assert_results((out.astype(BF16), lse[mask]), [each[mask] for each in expected])


def test_append_and_then_reading_equals_one_attend():
    rng, kind = np.random.default_rng(0), KINDS["ring narrow fp8"]
    cache = Pair("ring narrow fp8").fill(rng, [70, 0, 1, 33]).cache
    options = {"mask": rng.random((ROWS, 9)) < 0.7}
    query, key, value = inputs_for(rng, kind, 9, options)
    apart = attend(query, None, None, cache.append(key, value, **options), window=32, **options)
    together = attend(query, key, value, cache, window=32, **options)
    assert_same_bits(*((out, after.read(), after.lengths) for out, after in (apart, together)))


@pytest.mark.parametrize("cached", [True, False])
def test_no_queries_give_empty_results_of_the_values_width(cached):
    query, value = np.zeros((2, 0, 1, 32), BF16), np.zeros((2, 0, 1, 8), BF16)
    out, _, lse = attend(query, query, value, poisoned(value_dim=8) if cached else None, return_lse=True)
    expected = ListCache(2, 1).attend(query, query, value, return_lse=True)
    assert jax.tree.map(np.shape, (out, lse)) == jax.tree.map(np.shape, expected)
