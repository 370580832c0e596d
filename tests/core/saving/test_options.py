"""`load_cache` with other options than the cache was saved with."""

import jax.numpy as jnp
import pytest

from jax_kv import CacheOverflowError, load_cache, save_cache
from jax_kv.cache import spec_of
from tests.core.helpers import poisoned
from tests.core.saving.helpers import assert_holds, filled, released, visible


@pytest.mark.parametrize(
    ("name", "options", "outcome"),
    [
        ("plain", {"capacity": 5, "dtype": jnp.float32, "batch_size": 2, "num_kv_heads": 2}, {"capacity": 5}),
        ("plain", {"page_size": 16}, {"num_pages": 2}),
        ("paged", {"capacity": 64}, {"page_size": 16, "num_pages": 4}),
        ("paged", {"num_pages": 3}, {"num_pages": 3}),
        ("paged", {"num_pages": None}, {"num_pages": 6}),
        ("paged", {"ring": True}, {"ring": True, "page_size": None, "num_pages": None}),
        ("ring", {"capacity": 100}, {"ring": True, "capacity": 100}),
        ("int8", {"quantize": None}, {"quantize": None}),
        ("fp8", {"dtype": jnp.float16}, {"quantize": "fp8", "dtype": jnp.float16}),
        ("sharded", {"sharding": None}, {"sharding": None}),
    ],
    ids=str,
)
def test_other_options(name, options, outcome):
    cache = load_cache(released(name), **options)
    assert {key: getattr(spec_of(cache), key) for key in outcome} == outcome
    assert_holds(cache, name)


def test_a_default_pool_follows_the_capacity(path):
    save_cache(path, load_cache(released("paged"), num_pages=None))
    assert spec_of(load_cache(path, capacity=64)).num_pages == 12


def test_a_smaller_ring_keeps_the_last_tokens():
    rows = [(1, range(3)), (0, range(12, 18)), (0, range(14, 20))]
    assert_holds(load_cache(released("paged"), ring=True, capacity=6), "paged", [rows])


@pytest.mark.parametrize("options", [{"ring": None}, {"page_size": 16}], ids=str)
def test_a_ring_that_evicted_nothing_becomes_another_kind(path, options):
    save_cache(path, load_cache(released("plain"), ring=True))
    cache = load_cache(path, **options)
    assert not spec_of(cache).ring
    assert_holds(cache, "plain")


def test_quantising_equals_appending_to_a_quantised_cache(path):
    save_cache(path, filled(poisoned(), [30, 4]))
    expected = filled(poisoned(quantize="int8"), [30, 4])
    assert visible(load_cache(path, quantize="int8")) == visible(expected)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("plain", {"capacity": 4}, CacheOverflowError, "Row 0 .* length 5, does not fit capacity 4"),
        ("stacked", {"capacity": 4}, CacheOverflowError, "capacity=5 or more"),
        ("paged", {"num_pages": 2}, CacheOverflowError, "num_pages=3 or more"),
        ("ring", {"ring": False, "capacity": 100}, CacheOverflowError, "evicted its first 64"),
        ("plain", {"num_kv_heads": 4}, ValueError, "has num_kv_heads=2, so .* num_kv_heads=4"),
        ("plain", {"head_dim": 8}, ValueError, "has head_dim=4"),
        ("plain", {"batch_size": 1}, ValueError, "has batch_size=2.*take"),
        ("stacked", {"num_layers": None}, ValueError, "has num_layers=2"),
        ("int8", {"value_dim": None}, ValueError, "has value_dim=6"),
        ("mla", {"values_in_keys": False}, ValueError, "has values_in_keys=True"),
        ("plain", {"pagesize": 16}, TypeError, "no option 'pagesize'.*page_size"),
        ("plain", {"num_pages": 4}, ValueError, "pass page_size too"),
        ("plain", {"ring": True, "page_size": 16}, ValueError, "do not combine"),
        ("paged", {"num_pages": 2**29}, ValueError, "too large"),
        ("paged", {"num_pages": 10**30}, ValueError, "num_pages must be at most"),
    ],
    ids=str,
)
def test_refused_options(name, options, error, message):
    with pytest.raises(error, match=message):
        load_cache(released(name), **options)
