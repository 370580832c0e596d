"""The kernel's own scheduling functions and tile sizes, run on arrays."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_kv import KVCache
from jax_kv.backends.mosaic import schedule, tiles
from jax_kv.backends.operands import KeyRange, Store
from tests.kernel.absent_gpu import GPUS


def operands(batch=1, tokens=1, heads=32, kv_heads=8, dim=128, **options):
    shape = {"batch_size": batch, "capacity": 65_536, "num_kv_heads": kv_heads, "head_dim": dim}
    stored, metadata = jax.eval_shape(lambda: KVCache.create(**shape, **options))._state
    table = metadata.pool and metadata.pool.table
    return jax.ShapeDtypeStruct((batch, tokens, heads, dim), jnp.bfloat16), Store.of(stored, 0, table)


def walk(launch, key_range):
    """For every key tile on the line: its block, head, item and tile, as each block finds them."""

    @jax.jit
    def stream_k():
        stream_k = schedule.StreamKSchedule(launch, key_range, schedule.item_ends(launch, key_range))
        return stream_k.length, stream_k.start_of(jnp.arange(launch.blocks + 1))

    @jax.jit
    def locate(units):
        stream_k = schedule.StreamKSchedule(launch, key_range, schedule.item_ends(launch, key_range))
        return jax.vmap(stream_k.seek)(units), stream_k.block_at(units)

    length, starts = stream_k()
    units = np.arange(length, dtype=np.int32)
    cursor, merged_from = jax.tree.map(np.asarray, locate(units))
    blocks = np.searchsorted(starts, units, side="right") - 1
    np.testing.assert_array_equal(merged_from, blocks)
    return [x[cursor.unit == units] for x in (blocks, cursor.head, cursor.item, cursor.tile)]


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("kv_heads", [1, 8])
@pytest.mark.parametrize("lengths", [[65_536], [65_536] + [128] * 63], ids=["alone", "with 63 short rows"])
def test_multiprocessors_get_equal_work(gpu, kv_heads, lengths):
    gpu = GPUS[gpu]
    launch = schedule.plan(gpu, *operands(len(lengths), kv_heads=kv_heads))
    blocks, heads, items, _ = walk(launch, KeyRange(jnp.array(lengths), jnp.ones(len(lengths), jnp.int32)))
    assert len(blocks) == kv_heads * sum(lengths) // tiles.KEYS
    parts = np.unique(np.stack([blocks, heads, items]), axis=1)[0]
    costs = np.bincount(blocks, minlength=launch.blocks) + launch.tiles.segment_overhead * np.bincount(
        parts, minlength=launch.blocks
    )
    mean = costs.sum() / gpu.multiprocessors
    busiest = np.sort(costs)[-launch.tiles.resident :].sum()  # Wherever the GPU places the blocks.
    assert busiest <= max(1.15 * mean, mean + launch.tiles.smallest_share + launch.tiles.segment_overhead)


@pytest.mark.parametrize(("tokens", "window"), [(1, 200), (100, 70), (100, 10**6)])
def test_every_visible_tile_is_on_the_line_once(tokens, window):
    rng = np.random.default_rng(tokens)
    counts = np.array([tokens, 0, 1, tokens // 2, tokens])
    ends = counts + rng.integers(0, 900, 5)
    launch = schedule.plan(GPUS["h100"], *operands(5, tokens, heads=6, kv_heads=2))
    blocks, heads, items, keys = walk(
        launch, KeyRange(jnp.array(ends), jnp.array(counts), left=jnp.array([window - 1]))
    )
    expected = {
        (head, row * launch.query_tiles + (token * 3 + member) // launch.tiles.block_q, key // tiles.KEYS)
        for row in range(5)
        for token, position in enumerate(range(ends[row] - counts[row], ends[row]))
        for key in range(max(position - window + 1, 0), position + 1)
        for head, member in itertools.product(range(2), range(3))
    }
    assert list(zip(heads, items, keys, strict=True)) == sorted(expected)
    parts = np.unique(np.stack([blocks, heads * launch.items + items]), axis=1)
    assert len(set(parts.sum(0))) == parts.shape[1]  # Each part has a place of its own for its result.


@pytest.mark.parametrize(("tokens", "heads", "kv_heads"), [(16, 32, 8), (2, 32, 1), (9, 14, 2)])
def test_group_times_tokens_shares_one_pass_over_the_cache(tokens, heads, kv_heads):
    for gpu in GPUS.values():
        assert schedule.plan(gpu, *operands(1, tokens, heads, kv_heads)).query_tiles == 1


@pytest.mark.parametrize("dim", [64, 80, 96, 128, 256])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_tiles_fit_every_card_and_keep_an_h100_busy(dim, quantize):
    for (name, gpu), tokens in itertools.product(GPUS.items(), (1, 16)):
        query, store = operands(tokens=tokens, dim=dim, quantize=quantize)
        assert tiles.obstacle(gpu, query, store) is None
        sizes = tiles.choose(gpu, query, store)
        assert sizes.resident * (tiles.shared_bytes(sizes, store) + 1024) <= gpu.shared_memory + 1024
        if name == "h100":
            assert (sizes.stages - 1) * tiles.stage_bytes(sizes, store) * sizes.resident >= 32 * 1024


def test_launch_too_large_to_index_is_refused():
    assert "pass them in chunks" in tiles.obstacle(GPUS["h100"], *operands(batch=8, tokens=65_536))
