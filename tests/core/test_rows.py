"""Moving rows with `take` and `put`, or by indexing a cache's leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from jax_kv import CacheOverflowError, KVCache
from tests.core.helpers import BF16, counted, layers_of, poisoned, ramp, stored
from tests.marks import exhaustive

KINDS = {
    "plain": {},
    "ring": {"ring": True, "capacity": 16, "num_layers": 2},
    "int8": {"quantize": "int8", "num_layers": 2},
    "paged": {"page_size": 16, "num_layers": 2},
}


def test_traced_row_operations_flag_what_they_cannot_do():
    _, cache = ramp(poisoned(), [3, 2], 6)
    other = cache.rewind(1)
    rewind, take, put = (jax.jit(getattr(jax_kv.KVCache, name)) for name in ("rewind", "take", "put"))
    for result, tokens, flags in [
        (rewind(cache, np.array([-1, 1])), [[0, 1, 2], [0]], [True, False]),
        (take(cache, np.array([1, 2, -1])), [[0, 1], [], []], [False, True, True]),
        (put(cache, np.array([1, 1]), other), [[0, 1, 2], [0, 1]], [False, True]),
        (put(cache, np.array([-1, 2]), other), [[0, 1, 2], [0, 1]], [False, False]),
    ]:
        assert (stored(result), result.overflowed.tolist()) == (tokens, flags)


def test_put_that_does_not_fit():
    _, small = ramp(poisoned(capacity=5), [4, 1], 6)
    _, large = ramp(poisoned(), [2, 6], 6)
    with pytest.raises(CacheOverflowError, match="Row 1 of other, at length 6, does not fit capacity 5"):
        small.put([1, 0], large)
    result = jax.jit(jax_kv.KVCache.put)(small, np.array([1, 0]), large)
    assert (stored(result), result.overflowed.tolist()) == ([[0, 1, 2, 3], [0, 1]], [True, False])


@pytest.mark.parametrize("counts", [(2, 6), (6, 2)])
def test_put_that_fits_only_one_layer_changes_no_layer(counts):
    small, large = poisoned(capacity=5, num_layers=2), poisoned(num_layers=2)
    for layer, count in enumerate(counts):
        small = counted(small, [3, 3], layer=layer)
        large = counted(large, [count, 1], first=10, layer=layer)
    result = jax.jit(jax_kv.KVCache.put)(small, np.array([0, 1]), large)
    assert result.overflowed.tolist() == [True, False]
    for layer in (0, 1):
        assert result.resume().read(layer)[1][..., 0, 0].tolist() == [[0, 1, 2, 0, 0], [10, 0, 0, 0, 0]]


def test_a_traced_put_passes_over_rows_that_do_not_exist():
    _, cache = ramp(poisoned(page_size=16, num_pages=2), [3, 2], 6)
    _, other = ramp(poisoned(3), [1, 4, 5], 6)
    cache = jax.jit(jax_kv.KVCache.put)(cache, np.array([-1, 1, 2]), other)
    assert (stored(cache), cache.free_pages) == ([[0, 1, 2], [0, 1, 2, 3]], 0)
    assert not cache.overflowed.any()


@pytest.mark.parametrize("quantize", [exhaustive(None), "int8"])
def test_put_between_caches_that_pad_heads_differently(quantize):
    plain, paged = (poisoned(head_dim=80, quantize=quantize, page_size=size) for size in (None, 16))
    _, plain = ramp(plain, [3, 2], 6)
    paged = paged.put([1, 0], plain)
    assert stored(paged) == [[0, 1], [0, 1, 2]]
    assert stored(plain.put([0, 1], paged)) == stored(paged)


def test_put_copies_rows_that_span_several_blocks():
    shape = {"capacity": 300, "num_kv_heads": 16, "head_dim": 256, "dtype": jnp.float32, "num_layers": 2}
    x = np.random.default_rng(0).normal(size=(3, 300, 16, 256)).astype(np.float32)
    source = KVCache.create(batch_size=3, **shape)
    for layer, counts in enumerate([[300, 0, 130], [7, 0, 257]]):
        source = source.append(x + layer, -x, mask=np.arange(300) < np.array(counts)[:, None], layer=layer)
    result = KVCache.create(batch_size=3, **shape, page_size=16).put([2, 0, 1], source)
    for layer in (0, 1):
        np.testing.assert_array_equal(result.read(layer), source.take([1, 2, 0]).read(layer))


def uneven(**kind):
    cache = poisoned(**kind)
    for layer in layers_of(cache):
        cache = counted(cache, [4, 1], first=1 + 10 * (layer or 0), layer=layer)
    return cache


@pytest.mark.parametrize("kind", ["plain", "ring", "int8"])
def test_indexing_every_leaf_selects_rows(kind):
    cache = uneven(**KINDS[kind])
    for indices in map(np.array, ([1, 0], [1, 1, 0])):
        selected = jax.tree.map(lambda leaf, indices=indices: leaf[indices], cache)
        assert selected.lengths.tolist() == np.array([4, 1])[indices].tolist()
        jax.tree.map(np.testing.assert_array_equal, selected, cache.take(indices))


def every_leaf(cache, indices):
    return jax.tree.map(lambda leaf: leaf[indices] if leaf.ndim else leaf, cache)


def leaves_with_rows(cache, indices):
    return jax.tree.map(lambda leaf: leaf[indices] if leaf.shape[:1] == (2,) else leaf, cache)


@pytest.mark.parametrize("select", [every_leaf, leaves_with_rows])
@pytest.mark.parametrize("num_pages", [2, 3])
@pytest.mark.parametrize("indices", [[1, 0], [0, 0], [1], [1, 0, 0]], ids=str)
def test_indexing_the_leaves_of_a_paged_cache_is_refused(select, num_pages, indices, tmp_path):
    cache = select(uneven(num_pages=num_pages, **KINDS["paged"]), np.array(indices))
    for use in (lambda: cache.read(0), cache.resume, lambda: jax_kv.save_cache(tmp_path / "cache", cache)):
        with pytest.raises(ValueError, match=r"share one pool.*take\(\)"):
            use()


def test_a_paged_cache_that_is_indexed_under_jit_is_frozen(implementation):
    @jax.jit
    def fork_and_step(cache, x):
        cache = leaves_with_rows(cache, np.array([0, 0])).resume().take([0, 1])
        out, cache = jax_kv.attend(x, x, x, cache, layer=0, implementation=implementation)
        return out, cache.read(0), cache.overflowed, poisoned(num_layers=2).put([0, 1], cache).overflowed

    out, tokens, *flags = fork_and_step(uneven(**KINDS["paged"]), np.ones((2, 1, 1, 32), BF16))
    assert np.isnan(out).all()
    assert np.isnan(tokens).all()
    assert np.all(flags)


@pytest.mark.parametrize(("num_pages", "first_row"), [(2, np.nan), (3, 2.5)])
def test_a_call_that_only_reads_such_a_cache_is_right_or_nan(num_pages, first_row):
    def fork_and_read(cache, x):
        return jax_kv.attend(x, None, None, leaves_with_rows(cache, np.array([0, 0])), layer=0)[0]

    out = jax.jit(fork_and_read)(uneven(num_pages=num_pages, **KINDS["paged"]), np.zeros((2, 1, 1, 32), BF16))
    np.testing.assert_array_equal(np.asarray(out, float)[:, 0, 0, 0], [first_row, np.nan])
