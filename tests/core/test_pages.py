"""Sharing and taking pages."""

import jax
import numpy as np
import pytest

import jax_kv
from jax_kv.cache import pages
from tests import hlo
from tests.core.helpers import BF16, jitted, poisoned, ramp, stored
from tests.core.oracle import ListCache


def test_forks_share_their_prompt():
    cache = jax_kv.KVCache.create(
        batch_size=1, capacity=2112, num_kv_heads=1, head_dim=32, page_size=64, num_pages=528
    )
    prompt, more = np.ones((1, 2048, 1, 32), BF16), np.ones((16, 64, 1, 32), BF16)
    cache = jax_kv.attend(prompt, prompt, prompt, cache)[1].take([0] * 16)
    cache = jax_kv.attend(more, more, more, cache)[1]
    assert 528 - cache.free_pages == 32 + 16 < 0.15 * 528
    assert cache.reset().free_pages == 528


def test_last_sharer_writes_in_place(implementation):
    _, cache = ramp(poisoned(page_size=16, num_pages=2), [3, 0], 6)
    outs, cache = ramp(cache.take([0, 0]).rewind(np.array([0, 2])), [1, 1], 1, implementation=implementation)
    assert (outs, cache.free_pages) == ([[1.5], [0.5]], 0)
    assert stored(cache) == [[0, 1, 2, 3], [0, 1]]


def test_empty_pool_harms_no_row():
    _, cache = ramp(poisoned(page_size=16, num_pages=1), [3, 0], 6)
    cache = cache.take([0, 0])
    with pytest.raises(jax_kv.CacheOverflowError, match="0 free pages of 16 tokens"):
        ramp(cache, [1, 1], 1)
    outs, cache = ramp(cache, [1, 1], 1, attend=jitted)
    assert np.isnan(outs).all()
    assert stored(cache) == [[0, 1, 2]] * 2


@pytest.mark.parametrize("rows", [24, 50], ids=["compared in pairs", "sorted"])
@pytest.mark.parametrize("width", [1, 17, 40])
def test_pages_go_out_as_if_the_rows_took_turns(width, rows):
    """More rows than rounds of refusal, many of them sharing, and a pool that is nearly empty."""
    rng = np.random.default_rng(width)
    extend = jax.jit(pages.extend, static_argnums=(3, 4))
    pool_of = jax.jit(pages.pool_of, static_argnums=1)
    for _ in range(150):
        parents = rng.integers(0, 12, rows)
        lengths, counts = rng.choice([3, 15, 16], 12)[parents], rng.integers(0, width + 1, rows)
        table = np.full((rows, 4), -1, np.int32)
        table[:, 0] = parents
        spare = rng.integers(0, rows - 12)
        pool = pool_of(table, rows)._replace(free_count=np.int32(spare))
        oracle = ListCache(rows, 64, page_size=16, num_pages=len(set(parents)) + spare)
        for row, parent, length in zip(oracle.rows, parents, lengths, strict=True):
            row.pages, row.keys = [parent], [None] * length
        expected = [
            count == 0 or oracle._admit(row, count, None)
            for row, count in zip(oracle.rows, counts, strict=True)
        ]
        pool, served, _ = extend(pool, lengths, counts, width, 16)
        assert (served.tolist(), pool.free_count) == (expected, oracle.free_pages)


@pytest.mark.parametrize("operation", ["decode", "put one row", "put every row"])
def test_no_array_grows_faster_than_the_rows(operation):
    def largest(rows):
        def shaped(rows):
            shape = {"capacity": 32, "num_kv_heads": 1, "head_dim": 32}
            return jax.eval_shape(lambda: jax_kv.KVCache.create(batch_size=rows, page_size=16, **shape))

        if operation == "decode":
            program = jax.jit(jax_kv.attend).lower(*[np.zeros((rows, 1, 1, 32), BF16)] * 3, shaped(rows))
        else:
            count = 1 if operation == "put one row" else rows
            program = jax.jit(jax_kv.KVCache.put).lower(shaped(rows), np.arange(count), shaped(count))
        return max(size for _, size in hlo.operations(program.compile().as_text()))

    assert largest(16_384) <= 64 * largest(256)


def test_a_traced_put_passes_over_rows_that_do_not_exist():
    _, cache = ramp(poisoned(page_size=16, num_pages=2), [3, 2], 6)
    _, other = ramp(poisoned(3), [1, 4, 5], 6)
    cache = jax.jit(jax_kv.KVCache.put)(cache, np.array([-1, 1, 2]), other)
    assert (stored(cache), cache.free_pages) == ([[0, 1, 2], [0, 1, 2, 3]], 0)
    assert not cache.overflowed.any()


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_put_between_caches_that_pad_heads_differently(quantize):
    plain, paged = (poisoned(head_dim=80, quantize=quantize, page_size=size) for size in (None, 16))
    _, plain = ramp(plain, [3, 2], 6)
    paged = paged.put([1, 0], plain)
    assert stored(paged) == [[0, 1], [0, 1, 2]]
    assert stored(plain.put([0, 1], paged)) == stored(paged)
