"""Sharing and taking pages."""

import jax
import numpy as np
import pytest

import jax_kv
from tests import internals
from tests.core.helpers import BF16, jitted, poisoned, ramp, stored, tokens
from tests.core.pair import Pair
from tests.marks import exhaustive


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


def test_only_the_first_layer_of_a_step_takes_pages():
    cache = poisoned(page_size=16, num_pages=6, num_layers=2)
    for counts, free in [([20, 0], 4), ([20, 1], 2)]:  # The second step also copies the forks' last page.
        _, first = ramp(cache, counts, 40, layer=0)
        _, second = ramp(first, counts, 40, layer=1)
        assert first.free_pages == second.free_pages == free
        assert internals.page_table(second) == internals.page_table(first)
        cache = second.take([0, 0])
    assert stored(second, 0) == stored(second, 1) == [list(range(40)), list(range(21))]


def test_a_lagging_layer_copies_each_shared_page_with_all_its_layers(implementation):
    _, cache = ramp(poisoned(page_size=16, num_pages=6, num_layers=2), [40, 0], 40, layer=0)
    outs, cache = ramp(cache.take([0, 0]), [20, 40], 40, layer=1, implementation=implementation)
    assert outs == [[p / 2 for p in range(count)] for count in (20, 40)]
    assert internals.page_table(cache) == [[3, 4, 2, -1, -1, -1, -1], [0, 1, 5, -1, -1, -1, -1]]
    np.testing.assert_array_equal(cache.read(0)[1][:, :40, 0, 0], [range(40)] * 2)


def test_free_pages_outlives_a_donation():
    cache = jax_kv.KVCache.create(batch_size=2, capacity=32, num_kv_heads=1, head_dim=32, page_size=16)
    free = cache.free_pages
    jax.jit(lambda cache: cache.rewind(1), donate_argnums=0, keep_unused=True)(cache)
    assert free == 4


# Few rows are compared in pairs, and many are sorted.
@pytest.mark.parametrize(
    ("rows", "width", "pages"), [(8, 17, 8), exhaustive(50, 1, 25), exhaustive(50, 40, 50)]
)
def test_pages_go_out_as_if_the_rows_took_turns(rows, width, pages):
    """Many rows that share pages, a layer that may lag, and a pool that is nearly empty."""
    rng = np.random.default_rng(width)
    pair = Pair("paged stacked", rows, capacity=96, num_kv_heads=1, num_pages=pages)
    refusals = 0
    for _ in range(40):
        _, key, value = tokens(rng, rows, width, 1, 1, 32)
        options = {"mask": np.arange(width) < rng.integers(0, width + 1, (rows, 1)), "layer": rng.integers(2)}
        pair.append(key, value, **options)
        pair.check()
        refusals += pair.cache.overflowed.sum()
        pair.apply("resume", np.ones(rows, bool))
        pair.apply("take", rng.integers(0, rows, rows))
        pair.apply("rewind", rng.choice([0, 0, 0, width], rows))
    assert 0 < refusals < 30 * rows
