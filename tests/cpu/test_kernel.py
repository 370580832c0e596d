"""The CPU kernel by itself, at the edges of its loops, against the float64 oracle."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_kv.attention.scoring import Scoring
from jax_kv.attention.visibility import ChunkMask, Visibility, Window
from jax_kv.backends.cpu.backend import Tiles
from jax_kv.cache.storage import Store
from tests.core.helpers import BF16, assert_close, tokens
from tests.core.oracle import attend_one

SPLIT_FINELY = Tiles(split_keys=1, thread_work=1)
BOTH_LOOPS = pytest.mark.parametrize("few_queries", [16, 0], ids=["decode", "prefill"])


@jax.jit(static_argnums=0)
def run(backend, query, store, visibility, scoring):
    return backend.attend(query, store, visibility, scoring)


def integers(*values):
    return np.array(values, np.int32)


def scaled(scale):
    return Scoring(np.array([scale], np.float32))


def our_layout(keys, values, scales=None):
    """A `KVCache`'s layout, from keys and values `[B, S, K, D]` and scales `[B, 2, K, S, 1]`."""
    data = np.stack([keys, values], axis=1).swapaxes(2, 3)
    return Store(data, data, scales, np.int32(0))


def check(backend, query, keys, values, lengths, layout=our_layout, scale=0.2, **options):
    """The queries are the last of each row, and the slots after them hold NaN."""
    unused = (np.arange(keys.shape[1]) >= np.c_[lengths])[..., None, None]
    store = layout(*(np.where(unused, np.asarray(np.nan, x.dtype), x) for x in (keys, values)))
    count, window, softcap = query.shape[1], options.get("window"), options.get("softcap")
    visibility = Visibility(
        integers(*lengths), integers(count).repeat(len(lengths)), window=Window(window and np.int32(window))
    )
    scoring = scaled(scale)._replace(softcap=softcap and np.array([softcap], np.float32))
    out = np.asarray(run(backend, query, store, visibility, scoring).out)
    for row, nth in np.ndindex(query.shape[:2]):
        seen = np.s_[row, : lengths[row] - count + nth + 1]
        assert_close(
            out[row, nth], attend_one(query[row, nth], keys[seen], values[seen], scale=scale, **options)
        )


@pytest.mark.parametrize("queries", [1, 2, 3, 5, 7, 12, 16, 17, 25, 33, 49, 97])
def test_every_remainder_of_queries(native, queries):
    query, keys, values = tokens(np.random.default_rng(0), 2, 150, 1, 1, 48, jnp.float32)
    check(native, query[:, :queries], keys, values, [149, 97])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, BF16])
@pytest.mark.parametrize("dim", [1, 7, 20, 80, 520])
def test_any_width_in_flash_attns_layout(native, dim, dtype):
    """That layout has no padding, so the last value ends where the array does."""
    query, keys, values = tokens(np.random.default_rng(0), 2, 70, 6, 2, dim, dtype)
    check(native, query[:, :1], keys, values, [33, 70], layout=Store, scale=dim**-0.5)


@BOTH_LOOPS
@pytest.mark.parametrize("options", [{}, {"window": 45, "softcap": 3.0}], ids=["plain", "window and cap"])
def test_rows_of_every_length_are_split_and_merged(native, few_queries, options):
    backend = dataclasses.replace(native, tiles=dataclasses.replace(SPLIT_FINELY, few_queries=few_queries))
    query, keys, values = tokens(np.random.default_rng(0), 140, 141, 2, 1, 16, jnp.float32)
    check(backend, query[:, :2], keys, values, [*range(2, 142)], **options)


def test_long_rows_whose_heads_are_interleaved(native):
    query, keys, values = tokens(np.random.default_rng(0), 3, 3000, 12, 6, 16, jnp.float32)
    check(native, query[:, :2], keys, values, [3000, 40, 1700], layout=Store)


@BOTH_LOOPS
@pytest.mark.parametrize("slope", [-3, 0.05, 0.4, 3])
def test_logits_that_keep_rising_or_falling(native, few_queries, slope):
    """The running maximum is raised at every key, now and then, or never."""
    _, keys, values = tokens(np.random.default_rng(0), 1, 256, 1, 1, 16, jnp.float32)
    query = np.zeros((1, 1, 1, 16), np.float32)
    query[..., 0], keys[0, :, 0, 0] = 1, slope * (np.arange(256) - 255 * (slope > 0))
    check(dataclasses.replace(native, tiles=Tiles(few_queries)), query, keys, values, [256], scale=1)


@BOTH_LOOPS
@pytest.mark.parametrize("dtype", [jnp.float16, BF16, jnp.int8, jnp.float8_e4m3fn])
def test_every_stored_number_is_read_exactly(native, few_queries, dtype):
    """Each row has one key, so its value is the result. XLA's threads flush float32's subnormals to 0."""
    size = np.dtype(dtype).itemsize
    numbers = np.arange(256**size).astype(f"u{size}").view(dtype).reshape(-1, 1, 1, 32)
    with np.errstate(invalid="ignore"):  # Some are signalling NaNs.
        expected = numbers.astype(np.float32)
    ordinary = ~(np.abs(expected) < np.finfo(np.float32).tiny) | (expected == 0)
    if dtype == jnp.float8_e4m3fn:  # A NaN is kept in the scale, never in these bits.
        ordinary, numbers = ~np.isnan(expected), numbers.view(np.uint8)
    rows = len(numbers)
    scales = np.ones((rows, 2, 1, 1, 1), np.float32) if size == 1 else None
    store, ones = our_layout(np.zeros_like(numbers), numbers, scales), np.ones(rows, np.int32)
    backend = dataclasses.replace(native, tiles=Tiles(few_queries))
    out = run(backend, np.zeros(numbers.shape, np.float32), store, Visibility(ones, ones), scaled(1)).out
    np.testing.assert_array_equal(np.asarray(out)[ordinary], expected[ordinary])


@BOTH_LOOPS
@pytest.mark.parametrize("spoiled", ["query", "key", "value"])
def test_nan_in_a_real_token_reaches_its_row_alone(native, few_queries, spoiled):
    query, keys, values = tokens(np.random.default_rng(0), 2, 100, 1, 1, 16, jnp.float32)
    {"query": query, "key": keys, "value": values}[spoiled][0, 0] = np.nan
    backend = dataclasses.replace(native, tiles=dataclasses.replace(SPLIT_FINELY, few_queries=few_queries))
    check(backend, query[:, :1], keys, values, [100, 100])


def test_a_rows_bits_depend_on_that_row_alone(native):
    query, keys, values = tokens(np.random.default_rng(0), 2, 3000, 4, 1, 32, jnp.float32)
    rest = our_layout(keys, values)
    outs = {
        np.asarray(
            run(
                native, query[:, :1], rest, Visibility(integers(2900, other), integers(1, 1)), scaled(0.2)
            ).out
        )[0].tobytes()
        for other in (1, 40, 700, 3000) * 3
    }
    assert len(outs) == 1


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize("kind", ["plain", "paged", "paged int8", "flash-attn's"])
def test_wild_lengths_pages_and_layers_stay_inside_the_cache(native, kind, count):
    """Every value is 3, so any mean of stored values is 3. The sanitizers see a stray read that hits a 3."""
    rng, rows = np.random.default_rng(0), 16
    near_edges = [-17, -1, 0, 1, 2, 15, 16, 17, 63, 64, 65]
    extremes = [-(2**31), 1 - 2**31, -(2**30), *near_edges, 2**30, 2**31 - 2, 2**31 - 1]

    def wild(*shape):
        return rng.choice(integers(*extremes), shape)

    data = np.full(
        (rows if kind == "plain" else 5, 4, 2, 16, 32), 3, np.int8 if "int8" in kind else np.float32
    )
    scales = np.ones((*data.shape[:-1], 1), np.float32) if "int8" in kind else None
    backend, seen = dataclasses.replace(native, tiles=SPLIT_FINELY), set()
    for turn in range(60):
        query = np.zeros((rows, count, 2, 32), np.float32)
        store = Store(data, data, scales, wild(1)[0], None if kind == "plain" else wild(rows, 4))
        if kind == "flash-attn's":
            store = Store(*data[:, :2].transpose(1, 0, 3, 2, 4), table=store.table)
        visibility = Visibility(
            wild(rows), wild(rows), wild(rows), wild(rows), Window(*wild(2), causal=False)
        )
        if turn % 4 == 1:
            visibility = visibility._replace(
                chunk_mask=ChunkMask(wild(rows, count), wild(rows, count), wild(rows, count, -(-count // 32)))
            )
        if turn % 4 == 3:
            query, visibility = query[:1], visibility._replace(packed_at=wild(rows))
        out = np.asarray(run(backend, query, store, visibility, scaled(1)).out)
        if visibility.packed_at is None:  # Packed tokens that are in no row are left unwritten.
            seen.update(np.unique(out.round(4)).tolist())
    assert seen == {0, 3}


def test_calls_from_several_threads_at_once(native):
    backend = dataclasses.replace(native, tiles=SPLIT_FINELY)

    def calls(seed):
        rng = np.random.default_rng(seed)
        for count in (1, 9) * 5:
            query, keys, values = tokens(rng, 2, 400, 4, 2, 32, jnp.float32)
            check(backend, query[:, :count], keys, values, rng.integers(9, 401, 2).tolist())

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(calls, range(8)))
