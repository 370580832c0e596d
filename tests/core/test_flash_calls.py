"""Seeded random calls of `flash_attn_with_kvcache`, sound and unsound, beside float64 NumPy."""

import collections
import functools

import jax
import numpy as np
import pytest

from jax_kv import flash_attn_with_kvcache
from tests.core.helpers import assert_close, tokens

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
