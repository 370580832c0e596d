"""Every back end against the float64 oracle, with NaN in every unused slot and at padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from tests.core.helpers import ALL_OPTIONS, BF16, assert_close, poisoned, ramp, spoil_padding, tokens
from tests.core.oracle import ListCache
from tests.marks import exhaustive, only


def check(steps, *, heads=(4, 2), dim=32, dtype=BF16, capacity=200, kind=None, **options):
    """Runs `steps` of (tokens, back end) with padding anywhere, beside the oracle."""
    rng, kind = np.random.default_rng(0), kind or {}
    cache, oracle = poisoned(2, capacity, heads[1], dim, dtype, **kind), ListCache(2, capacity, **kind)
    for count, implementation in steps:
        mask = rng.random((2, count)) < [[1.0], [0.6 if count > 1 else 1.0]]
        inputs = spoil_padding(tokens(rng, 2, count, *heads, dim, dtype, kind.get("quantize")), mask)
        out, cache = jax_kv.attend(*inputs, cache, mask=mask, implementation=implementation, **options)
        assert (out.shape, out.dtype) == (inputs[0].shape, dtype)
        assert_close(out, oracle.attend(*inputs, mask, **options))
    for got, expected in zip(cache.read(), oracle.read((2, capacity, heads[1], dim)), strict=True):
        np.testing.assert_array_equal(np.asarray(got, np.float64), expected)


@pytest.mark.parametrize("options", [{}, ALL_OPTIONS], ids=["plain", "all options"])
def test_prefill_then_a_chunk_then_decode(implementation, options):
    check([(count, implementation) for count in (70, 70, 1, 1)], **options)


@pytest.mark.parametrize("name", only(["softcap"], ALL_OPTIONS))
def test_each_option_alone_in_float32(quick_implementation, name):
    check(
        [(70, quick_implementation), (1, quick_implementation)],
        dtype=jnp.float32,
        **{name: ALL_OPTIONS[name]},
    )


def test_the_highest_soft_cap_changes_nothing(implementation):
    check([(70, implementation), (1, implementation)], softcap=float(np.finfo(np.float32).max))


@pytest.mark.parametrize(
    ("heads", "dim", "dtype"),
    [
        exhaustive((14, 2), 64, jnp.float16),
        ((9, 3), 80, BF16),
        exhaustive((40, 8), 96, BF16),
        exhaustive((32, 1), 256, BF16),
        exhaustive((2, 2), 59, BF16),
    ],
)
def test_head_counts_and_widths(implementation, heads, dim, dtype):
    check([(70, "xla"), (2, implementation)], heads=heads, dim=dim, dtype=dtype)


@pytest.mark.parametrize(
    "kind",
    [{}, *map(exhaustive, [{"page_size": 16}, {"page_size": 2048}, {"ring": True}, {"quantize": "int8"}])],
    ids=str,
)
def test_long_rows_take_several_blocks_of_queries_and_keys(quick_implementation, kind):
    steps = [(count, quick_implementation) for count in (700, 700, 1)]
    check(steps, capacity=1100 if kind.get("ring") else 1500, kind=kind)


def test_chunk_longer_than_the_storage_fits_if_its_real_tokens_do(implementation):
    outs, _ = ramp(poisoned(), [100, 3], 200, implementation=implementation)
    assert [outs[0][-1], outs[1]] == [49.5, [0, 0.5, 1]]


def test_unused_slots_and_padding_may_hold_nan(implementation):
    _, cache = ramp(poisoned(), [0, 2], 6)
    assert ramp(cache, [1, 1], 1, implementation=implementation)[0] == [[0], [1]]


def test_row_that_took_nan_is_fresh_after_a_reset(implementation):
    nan = np.full((2, 6, 1, 32), np.nan, BF16)
    out, cache = jax_kv.attend(
        nan, nan, nan, poisoned(), mask=np.ones((2, 6), bool), implementation=implementation
    )
    assert np.isnan(out).all()
    assert ramp(cache.reset(), [3, 1], 6, implementation=implementation)[0] == [[0, 0.5, 1], [0]]


def test_empty_row_stays_empty_and_gives_zero(implementation):
    five, mask = np.full((2, 6, 1, 32), 5, BF16), np.arange(6) < np.array([[0], [3]])
    out, cache = jax_kv.attend(five, five, five, poisoned(), mask=mask, implementation=implementation)
    assert out[:, 2, 0, 0].tolist() == [0, 5]
    assert cache.lengths.tolist() == [0, 3]
    assert ramp(cache.reset(), [0, 0], 6, implementation=implementation)[1].lengths.tolist() == [0, 0]


def test_causal_mask_is_aligned_to_the_last_key(implementation):
    _, cache = ramp(poisoned(), [3, 0], 6)
    assert ramp(cache, [2, 2], 6, implementation=implementation)[0] == [[1.5, 2], [0, 0.5]]


def test_window_counts_the_token_itself(implementation):
    _, cache = ramp(poisoned(), [4, 6], 6)
    outs, cache = ramp(cache, [6, 3], 6, window=4, implementation=implementation)
    assert outs[0][-1] == 7.5
    assert ramp(cache, [0, 1], 1, window=4, implementation=implementation)[0] == [[], [7.5]]


def test_lengths_around_the_edges_of_tiles(implementation):
    _, full = ramp(poisoned(capacity=192), [191, 191], 200)
    for lengths in np.array([[1, 127], [128, 129], [192, 64]]):
        outs, _ = ramp(full.rewind(192 - lengths), [1, 1], 1, implementation=implementation)
        assert outs == [[(n - 1) / 2] for n in lengths]


def test_padding_takes_no_position_wherever_it_is(implementation):
    q, k, v = tokens(np.random.default_rng(0), 2, 6, 1, 1, 32)
    results = []
    for places in ([0, 1], [4, 5], [1, 3]):
        mask = np.array([np.isin(np.arange(6), places), np.arange(6) < 5])
        order = np.array([np.maximum(mask[0].cumsum() - 1, 0), np.arange(6)])[..., None, None]
        inputs = (np.take_along_axis(x, order, axis=1) for x in (q, k, v))
        assert poisoned().positions(mask)[0].tolist() == [int(t == places[1]) for t in range(6)]
        out, cache = jax_kv.attend(*inputs, poisoned(), mask=mask, implementation=implementation)
        assert cache.positions(1).tolist() == [[2], [5]]
        results.append(np.asarray(out)[mask].tolist())
    assert results[0] == results[1] == results[2]


def test_float16_scores_do_not_overflow(implementation):
    large = np.full((1, 2, 1, 128), 32, np.float16)
    value = large / 32 * np.array([1, 3], np.float16)[:, None, None]
    out, _ = jax_kv.attend(
        large, large, value, poisoned(1, 8, 1, 128, jnp.float16), implementation=implementation
    )
    assert out[0, :, 0, 0].tolist() == [1, 2]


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


def test_no_tokens_change_nothing():
    nothing = np.zeros((2, 0, 1, 32), BF16)
    out, cache = jax_kv.attend(nothing, nothing, nothing, poisoned())
    assert (out.shape, cache.lengths.tolist()) == (nothing.shape, [0, 0])
