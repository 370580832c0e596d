"""Calls that could lose tokens or give wrong positions without a word are right, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from jax_kv import CacheOverflowError, KVCache
from tests import internals
from tests.core.helpers import BF16, counted, jitted, layer_lengths, poisoned, ramp, stored
from tests.core.test_keep import marks
from tests.marks import only

KINDS = {
    "plain": {},
    "stacked": {"num_layers": 2},
    "ring": {"ring": True, "capacity": 16, "num_layers": 2},
    "int8": {"quantize": "int8", "num_layers": 2},
    "paged": {"page_size": 16, "num_layers": 2},
}
keep = jax.jit(KVCache.keep)


def layers_of(cache):
    return range(cache.num_layers) if cache.num_layers else [None]


def step(cache, first, real, layers=None, **options):
    """A jitted step whose values count from `first`, column by column."""
    value = np.broadcast_to(first + np.arange(real.shape[1])[:, None, None], (*real.shape, 1, 32)).astype(
        BF16
    )
    for layer in layers or layers_of(cache):
        _, cache = jitted(value, value, value, cache, mask=real, layer=layer, **options)
    return cache


def held(cache):
    """The values that each row holds, which must be the same in every layer."""
    first, *others = ([np.round(row).tolist() for row in stored(cache, layer)] for layer in layers_of(cache))
    assert all(other == first for other in others)
    return first


def five_each(**kind):
    cache = poisoned(3, **kind)
    for layer in layers_of(cache):
        cache = counted(cache, [5, 5, 5], first=1, layer=layer)
    return cache


OLD = [1, 2, 3, 4, 5]


@pytest.mark.parametrize("kind", only(["plain", "paged"], KINDS))
def test_marks_line_up_with_a_padded_step(kind):
    real = marks("1111", "1100", "0000")
    cache = step(five_each(**KINDS[kind]), 10, real)
    assert held(cache.keep(marks("1010", "1000", "0000"), real=real)) == [[*OLD, 10, 12], [*OLD, 10], OLD]

    real = marks("0101", "1010", "0110")
    cache = keep(
        step(five_each(**KINDS[kind]), 10, real), marks("0011", "1101", "1111"), real=real.astype(int)
    )
    assert held(cache) == [[*OLD, 13], [*OLD, 10], [*OLD, 11, 12]]


def test_marks_that_reach_padding_need_real(implementation):
    cache = step(five_each(), 10, marks("1111", "1100", "0000"), implementation=implementation)
    for given in (marks("1010", "1000", "0000"), marks("1010", "1100", "1110")):
        with pytest.raises(ValueError, match=r"Row 1 had padding.*real="):
            cache.keep(given)
        refused = keep(cache, given)
        assert refused.overflowed.tolist() == [False, True, True]
        assert held(refused) == [[*OLD, 10, 12], [*OLD, 10, 11], OLD]

    cache = step(five_each(), 10, real := marks("1111", "0011", "0000"), implementation=implementation)
    assert held(cache.keep(marks("1010", "0001", "0000") | ~real)) == [[*OLD, 10, 12], [*OLD, 13], OLD]


def test_a_long_padded_step_and_an_idle_row_are_remembered_too(implementation):
    for width in (1, 40):
        real = np.arange(width) < np.array([[width], [width - 1], [width]])
        cache = step(five_each(), 10, real, implementation=implementation)
        with pytest.raises(ValueError, match="Row 1 had padding"):
            cache.take([0, 1]).keep(np.arange(width) < np.array([[0], [width - 1]]))


def test_marks_that_leave_out_or_add_a_root_need_real_too():
    cache = step(five_each(), 10, marks("1111", "1100", "0000"))
    for given in (marks("010", "000", "000"), marks("11010", "11000", "10000")):
        assert keep(cache, given).overflowed.tolist() == [False, True, True]


def test_a_padded_step_is_remembered_through_saving(tmp_path):
    jax_kv.save_cache(tmp_path / "cache", step(five_each(), 10, marks("1111", "1100", "0000")))
    with pytest.raises(ValueError, match="Row 1 had padding"):
        jax_kv.load_cache(tmp_path / "cache", page_size=16).keep(marks("1010", "1000", "0000"))


def test_a_padded_step_is_forgotten_once_other_tokens_follow():
    one = np.ones((3, 1, 1, 32), BF16)
    cache = step(five_each(), 10, marks("1111", "1100", "0000")).append(one, one)
    assert held(cache.keep(marks("0001", "0001", "0001"))) == [[*OLD, 10, 1], [1, 2, 3, 4, 1], [1, 2, 1]]


def test_real_is_checked_as_a_mask_is():
    cache, real = five_each(), np.array([[1, 1], [1, 2], [0, 1]])
    with pytest.raises(ValueError, match=r"real must be of shape \[3, 2\]"):
        cache.keep(real == 0, real=real[:, :1])
    with pytest.raises(ValueError, match="1 at real tokens and 0 at padding"):
        cache.keep(real == 0, real=real)
    cache = keep(cache, real == 0, real=real)
    assert (cache.lengths.tolist(), cache.overflowed.tolist()) == ([3, 5, 4], [False, True, False])


@pytest.mark.parametrize("width", [6, 40])
def test_resume_takes_back_only_the_refused_step(implementation, width):
    cache = poisoned(1, num_layers=4)
    for layer, length in enumerate([2, 30, 2, 1]):
        cache = counted(cache, [length], layer=layer)
    real = np.arange(width)[None] < 5
    refused = step(cache, 0, real, [0], window=0, implementation=implementation)
    assert layer_lengths(refused.resume()) == [[2], [30], [2], [1]]

    cache = step(cache, 0, real, [2], window=9, implementation=implementation)
    refused = step(cache, 0, real, [0], window=0, implementation=implementation)
    assert layer_lengths(refused) == [[2], [30], [7], [1]]
    assert layer_lengths(refused.resume()) == [[2], [30], [2], [1]]


def test_resume_after_an_overflow_of_one_layer_survives_saving(tmp_path):
    cache = counted(counted(poisoned(1, 32, num_layers=2), [2], layer=0), [30], layer=1)
    cache = step(cache, 0, np.arange(40)[None] < 31, [0])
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


def uneven(**kind):
    cache = poisoned(**kind)
    for layer in layers_of(cache):
        cache = counted(cache, [4, 1], first=1 + 10 * (layer or 0), layer=layer)
    return cache


@pytest.mark.parametrize("kind", ["plain", "stacked", "ring", "int8"])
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
            cache = step(cache, 0, real, [layer])
        before += counts


def test_the_options_are_members():
    options = {"num_layers": 3, "num_kv_heads": 2, "head_dim": 32, "value_dim": 16, "page_size": 16}
    options |= {"ring": False, "quantize": "int8"}
    cache = jax.eval_shape(lambda: KVCache.create(batch_size=1, capacity=16, **options))
    assert {name: getattr(cache, name) for name in options} == options
    plain = poisoned(ring=True)
    assert [getattr(plain, name) for name in options] == [None, 1, 32, 32, None, True, None]


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_keys_too_large_for_float16_load_as_infinity(quantize, tmp_path):
    x = np.zeros((1, 3, 1, 32), np.float32)
    x[0, :, 0, 0] = 1e5, -1e5, 3
    jax_kv.save_cache(tmp_path / "cache", poisoned(1, dtype=jnp.float32, quantize=quantize).append(x, x))
    for options in ({}, {"quantize": None}):
        for part in jax_kv.load_cache(tmp_path / "cache", dtype="float16", **options).read():
            assert part[0, :3, 0, 0].tolist() == [np.inf, -np.inf, 3]


@pytest.mark.parametrize("kind", [{"page_size": 16}, {"quantize": "int8"}], ids=str)
def test_put_needs_no_more_memory_in_a_larger_cache(kind):
    def temporaries(capacity):
        llama = {"capacity": capacity, "num_kv_heads": 8, "head_dim": 128, "num_layers": 32}
        target = jax.eval_shape(lambda: KVCache.create(batch_size=2, **llama, **kind))
        source = jax.eval_shape(lambda: KVCache.create(batch_size=1, **llama, page_size=16, num_pages=4))
        put = jax.jit(lambda target, source: target.put([1], source), donate_argnums=0)
        return put.lower(target, source).compile().memory_analysis().temp_size_in_bytes

    assert max(temporaries(4096), temporaries(131_072)) < 2**25


def test_put_copies_rows_that_span_several_blocks():
    shape = {"capacity": 300, "num_kv_heads": 16, "head_dim": 256, "dtype": jnp.float32, "num_layers": 2}
    x = np.random.default_rng(0).normal(size=(3, 300, 16, 256)).astype(np.float32)
    source = KVCache.create(batch_size=3, **shape)
    for layer, counts in enumerate([[300, 0, 130], [7, 0, 257]]):
        source = source.append(x + layer, -x, mask=np.arange(300) < np.array(counts)[:, None], layer=layer)
    result = KVCache.create(batch_size=3, **shape, page_size=16).put([2, 0, 1], source)
    for layer in (0, 1):
        np.testing.assert_array_equal(result.read(layer), source.take([1, 2, 0]).read(layer))


def test_put_in_blocks_works_under_vmap_and_shard_map():
    def create(capacity):
        return KVCache.create(batch_size=1, capacity=capacity, num_kv_heads=16, head_dim=256)

    def through_put(x, count, target=None):
        source = create(300).append(x, x, mask=jnp.arange(300)[None] < count)
        return (create(300) if target is None else target).put([0], source)

    def values(x, count):
        return through_put(x, count).read()[1]

    x, counts = np.ones((2, 1, 300, 16, 256), BF16), np.array([3, 290])
    mesh = jax.make_mesh((2,), ("members",), (jax.sharding.AxisType.Auto,))
    split = jax.P("members")
    on_shards = jax.shard_map(
        lambda x, n: values(x[0], n[0])[None], mesh=mesh, in_specs=split, out_specs=split
    )
    for mapped in (jax.vmap(values), on_shards):
        assert np.asarray(jax.jit(mapped)(x, counts), np.float32)[..., 0, 0].sum((1, 2)).tolist() == [3, 290]

    targets = jax.eval_shape(jax.vmap(lambda _: create(16_384)), counts)
    program = jax.jit(jax.vmap(through_put), donate_argnums=2).lower(x, counts, targets).compile()
    assert program.memory_analysis().temp_size_in_bytes < targets.nbytes / 8


def test_sizes_past_a_limit_name_that_limit():
    with pytest.raises(MemoryError, match="1048576 rows of 1,048,576 tokens"):
        KVCache.create(batch_size=2**20, capacity=2**20, num_kv_heads=1, head_dim=16, page_size=16)
    with pytest.raises(ValueError, match="count of tokens must be at most 536,870,912"):
        poisoned().positions(2**62)

    ring = internals.set_ring_length(poisoned(ring=True), 2**30 - 2)
    with pytest.raises(CacheOverflowError, match=r"Row 1, .* a ring counts at most 1,073,741,823 tokens"):
        ramp(ring, [1, 2], 6)
