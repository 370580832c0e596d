"""`flash_attn_with_kvcache`: known answers, its guards, and seeded random calls beside float64 NumPy.

The parity suite has flash-attn's grid.
"""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_kv import CacheOverflowError, UnsupportedError, flash_attn_with_kvcache
from tests import internals
from tests.core.helpers import BF16, assert_close, tokens


def ramps(rows, slots):
    """A cache whose values count up through it, so that an output is the mean of the places seen."""
    return np.broadcast_to(np.arange(rows * slots).reshape(rows, slots, 1, 1), (rows, slots, 1, 32)).astype(
        BF16
    )


QUERY, NEW = np.zeros((2, 2, 1, 32), BF16), np.full((2, 2, 1, 32), -1, BF16)


def test_row_of_left_padding_alone_in_a_tiny_cache(implementation):
    """The emulator would see a read before the table of rows."""
    query, cache = QUERY[:1, :1], ramps(2, 8)
    rows = {"cache_seqlens": [1], "cache_leftpad": [1], "cache_batch_idx": [1]}
    assert not flash_attn_with_kvcache(query, cache, cache, implementation=implementation, **rows)[0].any()


def test_windows_left_padding_and_rows_that_see_nothing(implementation):
    def run(**options):
        cache = ramps(2, 72)  # Not a multiple of a tile.
        options = {"cache_seqlens": np.array([70, 1]), "cache_leftpad": np.array([9, 0]), **options}
        out, _, _, lse = flash_attn_with_kvcache(
            QUERY, cache, cache, **options, return_softmax_lse=True, implementation=implementation
        )
        return out[..., 0, 0].tolist(), np.exp(lse[:, 0]).round(3).tolist()

    assert run() == ([[39, 39], [72, 72]], [[61, 61], [1, 1]])
    assert run(causal=True) == ([[38.5, 39], [0, 72]], [[60, 61], [0, 1]])
    assert run(window_size=(2, 1)) == ([[67.5, 68], [72, 72]], [[4, 3], [1, 1]])
    assert run(window_size=(-2, -(2**40))) == run()
    assert run(window_size=(-7, 0)) == run(causal=True)


@pytest.mark.parametrize(
    "bad",
    [
        {"cache_seqlens": np.array([7, 3])},
        {"cache_leftpad": np.array([4, 0])},
        {"block_table": np.array([[2], [1]])},
        {"block_table": np.array([[-1], [1]])},
        {"cache_seqlens": np.array([4, 3]), "rotary_cos": np.ones((5, 16)), "rotary_sin": np.zeros((5, 16))},
    ],
    ids=["full", "leftpad", "page past the pool", "negative page", "rotary tables"],
)
def test_append_that_does_not_fit_writes_nothing(bad):
    cache, options = ramps(2, 8), {"cache_seqlens": np.array([3, 3]), **bad}
    with pytest.raises(CacheOverflowError, match="Row 0"):
        flash_attn_with_kvcache(QUERY, cache, cache, NEW, NEW, **options)
    out, keys, values = jax.jit(flash_attn_with_kvcache)(QUERY, cache, cache, NEW, NEW, **options)
    assert np.isnan(out[0]).all()
    assert (out[1] == 5).all()
    assert (
        keys[..., 0, 0].tolist()
        == values[..., 0, 0].tolist()
        == [list(range(8)), [8, 9, 10, -1, -1, 13, 14, 15]]
    )


def test_rows_may_read_one_cache_row_but_not_write_the_same_slot():
    cache, shared = ramps(2, 8), {"cache_seqlens": np.array([3, 4]), "cache_batch_idx": np.array([1, 1])}
    assert flash_attn_with_kvcache(QUERY, cache, cache, **shared)[0][:, 0, 0, 0].tolist() == [9, 9.5]
    out, keys, _ = jax.jit(flash_attn_with_kvcache)(QUERY, cache, cache, NEW, NEW, **shared)
    assert np.isnan(out).all()
    np.testing.assert_array_equal(keys, cache)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32, pytest.param(BF16, marks=pytest.mark.kernel)])
@pytest.mark.parametrize("name", ["xla", None])
def test_donated_caches_are_not_copied(name, dtype, paged):
    """bf16 needs the JAX that the kernel needs: before it, XLA's CPU compiler widens such an array whole."""
    cache = jax.ShapeDtypeStruct((512, 256, 2, 64) if paged else (2, 65_536, 2, 64), dtype)
    new, table = jax.ShapeDtypeStruct((2, 1, 2, 64), dtype), np.arange(512).reshape(2, 256) if paged else None
    step = jax.jit(functools.partial(flash_attn_with_kvcache, implementation=name), donate_argnums=(1, 2))
    compiled = step.lower(
        new, cache, cache, new, new, cache_seqlens=np.array([1, 2]), block_table=table
    ).compile()
    memory, size = compiled.memory_analysis(), cache.size * cache.dtype.itemsize
    assert memory.alias_size_in_bytes == 2 * size
    assert memory.temp_size_in_bytes < size / 10


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": NEW}, ValueError, "k and v must be given together"),
        ({"k": NEW, "v": NEW}, ValueError, "cache_seqlens"),
        ({"k": NEW.astype("f"), "v": NEW, "cache_seqlens": 0}, TypeError, "k is float32"),
        ({"rotary_cos": np.ones((8, 4)), "rotary_sin": np.ones((8, 4))}, ValueError, "pass k and v"),
        ({"cache_seqlens": -1}, ValueError, "cache_seqlens must be at least 0"),
        ({"cache_seqlens": [1, 2, 3]}, ValueError, r"cache_seqlens must be a scalar or of shape \[2\]"),
        ({"cache_batch_idx": [0, 2]}, ValueError, "cache_batch_idx must be below 2"),
        ({"block_table": [[0], [1]], "cache_leftpad": [0, 0]}, ValueError, "block_table cannot be combined"),
        ({"window_size": 4}, ValueError, "window_size must be a pair"),
        ({"softcap": -1.0}, ValueError, "softcap must be a finite positive"),
        ({"implementation": "pallas_interpret", "block_table": [[0, 1]] * 2}, UnsupportedError, "cannot run"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(QUERY, ramps(2, 8), ramps(2, 8), **options)


@pytest.mark.parametrize("flag", ["causal", "rotary_interleaved", "return_softmax_lse"])
def test_flags_cannot_be_traced(flag):
    with pytest.raises(TypeError, match=f"{flag}.*static"):
        jax.jit(flash_attn_with_kvcache)(QUERY, ramps(2, 8), ramps(2, 8), **{flag: True})


def test_traced_softcap_of_zero_is_no_cap():
    q, keys, values = tokens(np.random.default_rng(0), 2, 8, 1, 1, 32, jnp.float32)
    out = jax.jit(flash_attn_with_kvcache)(q, keys, values, softcap=0.0)[0]
    np.testing.assert_allclose(out, flash_attn_with_kvcache(q, keys, values)[0], atol=1e-5)
    assert np.isnan(jax.jit(flash_attn_with_kvcache)(q, keys, values, softcap=-1.0)[0]).all()


@pytest.mark.parametrize(("num_splits", "asked"), [(0, False), (1, True), (2, False)])
def test_one_split_asks_the_back_end_for_batch_invariance(num_splits, asked):
    def call(implementation):
        options = {"num_splits": num_splits, "implementation": implementation}
        jax.eval_shape(functools.partial(flash_attn_with_kvcache, **options), QUERY, ramps(2, 8), ramps(2, 8))

    assert internals.asks_for_batch_invariance(call) == asked


ROWS, HEADS, KV_HEADS, DIM, PAIRS = 5, 4, 2, 40, 16
# The queries and the new keys of a row, the layout of the caches, and the options.
CALLS = {
    "one token": (1, 1, "leftpad", {}),
    "pages, rotary": (3, 3, "block_table", {"causal": True, "rotary_interleaved": False, "softcap": 9.0}),
    "shared rows": (2, 5, "cache_batch_idx", {"window_size": (30, 1), "rotary_interleaved": True}),
    "still queries": (2, 16, "block_table", {"rotary_interleaved": True, "alibi_slopes": np.arange(4) / 50}),
    "no new keys": (4, 0, "block_table", {"causal": True}),
    "a chunk": (40, 20, "leftpad", {"causal": True, "window_size": (25, 0)}),
}


def draw(rng, layout, rotates):
    """Caches, and the arrays that go with them. Some rows are too long, or name a wrong or a shared page."""
    pages, slots = (30, 16) if layout == "block_table" else (ROWS + 1, 75)
    arrays = {"cache_seqlens": rng.choice([-1, 0, 15, 30, 31, 45, 58, 74, 2**31 - 1], ROWS).astype(np.int32)}
    if layout == "block_table":
        table = rng.permutation(pages).reshape(-1, 5)[:ROWS]
        table[1], arrays["cache_seqlens"][1] = (
            (table[0], arrays["cache_seqlens"][0]) if rng.random() < 0.5 else (table[1], 20)
        )
        table[rng.integers(ROWS), rng.integers(5)] = rng.choice([-1, pages])
        arrays["block_table"] = table
    elif layout == "cache_batch_idx":
        arrays["cache_batch_idx"] = rng.integers(0, 3, ROWS)
    else:
        arrays["cache_leftpad"] = rng.choice([0, 0, 7, 21], ROWS)
    if rotates:  # Quarter turns are exact.
        turns = rng.integers(0, 4, (60, PAIRS)) * np.pi / 2
        arrays |= {"rotary_cos": np.cos(turns).round(), "rotary_sin": np.sin(turns).round()}
    return tokens(rng, pages, slots, 1, KV_HEADS, DIM)[1:], arrays


def rotated(x, positions, arrays, interleaved):
    cos, sin = (arrays[name][positions, None] for name in ("rotary_cos", "rotary_sin"))
    halves = (
        (np.s_[0 : 2 * PAIRS : 2], np.s_[1 : 2 * PAIRS : 2])
        if interleaved
        else (np.s_[:PAIRS], np.s_[PAIRS : 2 * PAIRS])
    )
    (a, b), turned = (x[..., half] for half in halves), x.copy()
    turned[..., halves[0]], turned[..., halves[1]] = a * cos - b * sin, b * cos + a * sin
    return turned


def expected(query, caches, new, arrays, causal=False, window_size=(-1, -1), **options):
    query, caches, new = (np.array(x, np.float64) for x in (query, caches, new))
    (_, pages, slots, _, _), count, added = caches.shape, query.shape[1], new.shape[2]
    table = arrays.get("block_table", np.c_[arrays.get("cache_batch_idx", range(ROWS))])
    lengths, starts = arrays["cache_seqlens"].tolist(), arrays.get("cache_leftpad", [0] * ROWS)
    steps = np.arange(count) * (causal or window_size != (-1, -1))

    places = {}  # Of each row that fits: the page and slot of each of its positions.
    for row, (length, start) in enumerate(zip(lengths, starts, strict=True)):
        angles = "rotary_cos" not in arrays or length + max(added, steps[-1] + 1) <= len(arrays["rotary_cos"])
        if start <= length <= slots * table.shape[1] - added and angles:
            found = [(table[row, position // slots], position % slots) for position in range(length + added)]
            places |= {row: found} if all(0 <= page < pages for page, _ in found) else {}
    writers = collections.Counter(place for row, found in places.items() for place in found[lengths[row] :])
    places = {
        row: found for row, found in places.items() if all(writers[at] == 1 for at in found[lengths[row] :])
    }

    for row, found in places.items():
        if "rotary_cos" in arrays:
            query[row] = rotated(query[row], lengths[row] + steps, arrays, options["rotary_interleaved"])
            new[0, row] = rotated(
                new[0, row], lengths[row] + np.arange(added), arrays, options["rotary_interleaved"]
            )
        for nth, (page, slot) in enumerate(found[lengths[row] :]):
            caches[:, page, slot] = new[:, row, nth]

    out, lse = np.full(query.shape, np.nan), np.full((ROWS, HEADS, count), np.nan)
    left, right = (np.inf if side < 0 else side for side in (window_size[0], 0 if causal else window_size[1]))
    for row, found in places.items():
        keys, values = caches[:, *np.array(found, int).reshape(-1, 2).T].repeat(HEADS // KV_HEADS, axis=2)
        logits = np.einsum("thd,shd->hts", query[row], keys) / DIM**0.5
        if cap := options.get("softcap"):
            logits = cap * np.tanh(logits / cap)
        distance = np.arange(count)[:, None] + len(found) - count - np.arange(len(found))
        logits -= options.get("alibi_slopes", np.zeros(HEADS))[:, None, None] * np.abs(distance)
        weights = np.exp(logits) * (
            (distance <= left) & (distance >= -right) & (np.arange(len(found)) >= starts[row])
        )
        out[row] = np.einsum(
            "hts,shd->thd", weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300), values
        )
        lse[row] = weights.sum(-1)
    return out, caches, lse


@pytest.mark.parametrize("name", CALLS)
def test_random_calls(implementation, name):
    count, added, layout, options = CALLS[name]
    function = functools.partial(
        flash_attn_with_kvcache, return_softmax_lse=True, implementation=implementation
    )
    function, rng, refused = jax.jit(functools.partial(function, **options)), np.random.default_rng(0), []
    for _ in range(6):
        caches, arrays = draw(rng, layout, "rotary_interleaved" in options)
        query, new = (
            tokens(rng, ROWS, count, HEADS, 1, DIM)[0],
            tokens(rng, ROWS, added, 1, KV_HEADS, DIM)[1:],
        )
        out, *stored, lse = function(query, *caches, *new * (added > 0), **arrays)
        want, want_stored, want_sums = expected(query, caches, new, arrays, **options)
        np.testing.assert_array_equal(np.array(stored, np.float64), want_stored)
        assert_close(out, want)
        np.testing.assert_allclose(np.exp(lse), want_sums, rtol=0.01)
        refused += np.isnan(want[:, 0, 0, 0]).tolist()
    assert set(refused) == {False, True}
