"""Every back end against the float64 oracle, with NaN in every unused slot and at padding."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from tests.core.forms import ROWS, SCORING, offsets, random_chunk
from tests.core.helpers import ALL_OPTIONS, BF16, assert_close, poisoned, ramp, spoil_padding, tokens
from tests.core.oracle import ListCache
from tests.core.pair import Pair
from tests.marks import exhaustive

# The kernels change at 16 and at 64 tokens, and a chunk mask takes a word for each 32.
PACKED_COUNTS = {
    3: [(1, 0, 1, 1), (0, 3, 0, 0), (0, 0, 0, 0)],
    13: [(1, 1, 1, 1), (0, 9, 1, 3), (13, 0, 0, 0)],
    101: [(1, 70, 0, 5), (17, 1, 16, 67), (0, 0, 1, 0)],
}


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


@pytest.mark.parametrize("names", ["softcap", exhaustive("scale alibi_slopes"), exhaustive("window sinks")])
def test_some_options_without_the_others_in_float32(quick_implementation, names):
    options = {name: ALL_OPTIONS[name] for name in names.split()}
    check([(70, quick_implementation), (1, quick_implementation)], dtype=jnp.float32, **options)


def test_the_highest_soft_cap_changes_nothing(implementation):
    check([(70, implementation), (1, implementation)], softcap=float(np.finfo(np.float32).max))


@pytest.mark.parametrize(
    ("heads", "dim", "dtype"),
    [
        exhaustive((40, 8), 96, jnp.float16),
        ((21, 3), 80, BF16),
        exhaustive((32, 1), 256, BF16),
        exhaustive((2, 2), 59, BF16),
    ],
)
def test_head_counts_and_widths(implementation, heads, dim, dtype):
    check([(70, "xla"), (2, implementation)], heads=heads, dim=dim, dtype=dtype)


@pytest.mark.parametrize(
    "kind",
    [{}, *map(exhaustive, [{"page_size": 16, "quantize": "int8"}, {"page_size": 2048}, {"ring": True}])],
    ids=str,
)
def test_long_rows_take_several_blocks_of_queries_and_keys(quick_implementation, kind):
    steps = [(count, quick_implementation) for count in (700, 700, 1)]
    check(steps, capacity=1100 if kind.get("ring") else 1500, kind=kind)


def case(form, kind, width, scored=False, param=pytest.param):
    name = f"{form}, {kind}, {width}{', scored' * scored}"
    return param(form, kind, width, scored, id=name)


def play(pair, form, width, implementation, **options):
    """Three calls on rows of unequal lengths, one of which starts empty."""
    rng, served = np.random.default_rng(width), 0
    pair.fill(rng, [37, 0, 70, 5])
    for nth in range(3):
        chunk = random_chunk(rng, form, width, densities=(0.6, 1))
        if "packed" in form:
            chunk["cu_seqlens"] = offsets(PACKED_COUNTS[width][nth])
        if "window" in options:
            options["window"] = (23, 3, 40)[nth]
        pair.check_positions(width, **chunk)
        out = pair.attend(
            rng, width, implementation, "reads" in form, layer=pair.layers[-1], **chunk, **options
        )
        served += np.count_nonzero(np.nan_to_num(out).any((2, 3)))
        pair.check()
        pair.apply("resume", np.ones(ROWS, bool))
        pair.apply("rewind", np.full(ROWS, 0 if "reads" in form or "ring" in pair.kind else width // 2))
    assert served >= min(width, 20)


@pytest.mark.parametrize(
    ("form", "kind", "width", "scored"),
    [
        case("reads", "ring", 1, scored=True),
        case("reads non-causal", "paged", 70, param=exhaustive),
        case("non-causal", "plain mla", 9),
        case("chunk_mask", "paged wide int8 stacked", 9, scored=True),
        case("chunk_mask", "ring", 70, scored=True, param=exhaustive),
        case("packed", "paged", 101, scored=True),
        case("packed", "ring narrow fp8", 101),
        case("causal", "plain mla", 70, param=exhaustive),
        case("reads non-causal", "paged mla fp8", 9, scored=True, param=exhaustive),
        case("reads chunk_mask", "plain wide stacked", 45, scored=True, param=exhaustive),
        case("reads packed", "ring", 13, scored=True, param=exhaustive),
        case("non-causal", "paged wide int8 stacked", 70, scored=True, param=exhaustive),
        case("chunk_mask", "plain wide stacked", 1, param=exhaustive),
        case("chunk_mask", "ring mla int8 stacked", 16, param=exhaustive),
        case("chunk_mask", "paged", 131, param=exhaustive),
        case("packed", "plain mla", 3, param=exhaustive),
        case("reads packed non-causal", "plain", 101, scored=True, param=exhaustive),
        case("packed non-causal", "paged mla fp8", 13, scored=True, param=exhaustive),
    ],
)
def test_form(implementation, form, kind, width, scored):
    options = {**SCORING, "window": None} if scored else {}
    if "non-causal" in form:
        options = {name: value for name, value in options.items() if name not in ("window", "alibi_slopes")}
    play(Pair(kind), form, width, implementation, **options)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("form", "width"), [("chunk_mask", 45), ("packed", 101)])
def test_form_in_float32(quick_implementation, form, width):
    play(Pair("plain", dtype=jnp.float32, value_dim=7), form, width, quick_implementation, window=None)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("form", "kind"), [("chunk_mask", "paged"), ("packed", "ring")])
def test_long_chunks_take_several_blocks_of_queries_and_keys(quick_implementation, form, kind):
    rng = np.random.default_rng(0)
    pair = Pair(kind, **({"capacity": 700, "num_pages": 170} if kind == "paged" else {"capacity": 300}))
    for counts in ((1, 290, 0, 9), (270, 1, 29, 0)):
        chunk = random_chunk(rng, form, 300, (0.9, 1)) | (
            {"cu_seqlens": offsets(counts)} if kind == "ring" else {}
        )
        assert np.isfinite(pair.attend(rng, 300, quick_implementation, window=280, **chunk, **SCORING)).all()
    pair.check()


def test_deepseek_head(implementation):
    """Keys of 576 features, whose first 512 are the values."""
    play(Pair("plain mla", head_dim=576, value_dim=512), "causal", 2, implementation)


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


def test_no_tokens_change_nothing():
    nothing = np.zeros((2, 0, 1, 32), BF16)
    out, cache = jax_kv.attend(nothing, nothing, nothing, poisoned())
    assert (out.shape, cache.lengths.tolist()) == (nothing.shape, [0, 0])


def test_results_that_are_merged_at_huge_logits_keep_their_scale():
    """A long chunk merges its result over a ring with that over itself. The logits are 72 million."""
    query, value = np.full((1, 100, 1, 64), 3000, np.float32), np.ones((1, 100, 1, 64), np.float32)
    shape = {"batch_size": 1, "capacity": 4, "num_kv_heads": 1, "head_dim": 64}
    ring = jax_kv.KVCache.create(**shape, dtype=np.float32, ring=True).append(query[:, :4], value[:, :4])
    for cache in (ring, None):
        assert_close(jax_kv.attend(query, query, value, cache, window=4)[0], value)
