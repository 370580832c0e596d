"""A decode step on flash-attn's arrays.

It takes the same decode and merge launches as a `KVCache`. Keys that are appended with rotation or through a
table are stored by an earlier launch: rows may share pages, so one row may read a slot that another writes.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.attention.flash_cache import FlashCache
from jax_kv.attention.scoring import Attended
from jax_kv.attention.step import Call
from jax_kv.backends.gpu import decode, launch, merge, rotary
from jax_kv.backends.gpu.problem import Problem, Results, StoreArrays, attach_arrays, detach_arrays
from jax_kv.backends.gpu.reader import StoreView, TableView
from jax_kv.backends.gpu.tiles import Tuning
from jax_kv.backends.gpu.warp.kernel import Kernel, Machine, Ref, declare_output
from jax_kv.backends.gpu.warp.lanes import Lanes
from jax_kv.backends.gpu.warp.warp import Warp, fold_marked, pick, share_tasks
from jax_kv.cache.admission import Room
from jax_kv.cache.pages import page_in_range
from jax_kv.cache.spec import round_up
from jax_kv.cache.storage import Store
from jax_kv.rope import Rotation


class _AppendOutputs(NamedTuple):
    query: Array | None  # [B, T, H, D]: rotated, if the call has angles
    ends: Array  # int32 [B]: the position after each row's new keys
    queries: Array  # int32 [B]: 0 for a row that does not fit


def step(machine: Machine, tuning: Tuning, cache: FlashCache, call: Call) -> tuple[Attended, FlashCache]:
    if call.key is not None and (call.rotary is not None or cache.arrays.table is not None):
        results, store, queries = _append_then_attend(machine, tuning, cache, call)
    else:
        results, store, queries = _attend_then_append(machine, tuning, cache, call)
    return Attended(results.out, results.lse.swapaxes(1, 2)), cache._replace(arrays=store, fits=queries > 0)


def _append_then_attend(
    machine: Machine, tuning: Tuning, cache: FlashCache, call: Call
) -> tuple[Results, Store, Array]:
    """The results, the arrays after the append, and each row's admitted queries."""
    store = cache.arrays
    batch, tokens, heads, _ = call.query.shape
    rows = declare_output((batch,), jnp.int32)
    rotated = None if call.rotary is None else declare_output(call.query.shape, call.query.dtype)
    vectors = batch * max(call.new_tokens * store.num_kv_heads, tokens * heads if call.rotary else 0)
    kernel = Kernel("append", _rotate_and_append, -(-vectors // 4))
    store, arrays = detach_arrays(store)
    inputs = cache._replace(arrays=store), call
    arrays, outputs = machine.launch(kernel, inputs, arrays, _AppendOutputs(rotated, rows, rows))
    query, ends, queries = outputs
    store = attach_arrays(store, arrays)
    visibility = call.visibility(ends, queries, cache.starts)
    problem = Problem(call.query if query is None else query, store, visibility, call.scoring)
    return launch.run_kernels(machine, tuning, problem), store, queries


def _attend_then_append(
    machine: Machine, tuning: Tuning, cache: FlashCache, call: Call
) -> tuple[Results, Store, Array]:
    new = None if call.key is None or call.value is None else Store(call.key, call.value)
    visibility = call.visibility(cache.lengths, None, cache.starts)
    problem = Problem(call.query, cache.arrays, visibility, call.scoring, new)
    job = decode.SideJob(_admit, (cache, call), None, declare_output(cache.lengths.shape, jnp.int32))
    partials, _, queries = decode.launch(machine, tuning, problem, job)
    problem = problem._replace(visibility=visibility._replace(query_counts=queries))
    results, store, _ = merge.launch(machine, problem, partials, lengths=None)
    # XLA must not read `queries` between the two launches. See `Kernel.launches_dependents`.
    out, queries = lax.optimization_barrier((results.out, queries))
    return results._replace(out=out), store, queries


def _admit(
    warp: Warp, worker: Array, workers: int, inputs: tuple[FlashCache, Call], _: None, queries: Array
) -> None:
    """A `SideJob` that gives each row to a warp. A row that does not fit is left with no queries."""
    cache, call = inputs

    def admit(row: Array) -> None:
        fits = _has_room(warp.lanes, cache, call, row)
        warp.lanes.scatter(queries, row, jnp.where(fits, call.query.shape[1], 0))

    share_tasks(worker, workers, queries.shape[0], admit)


def _rotate_and_append(
    warp: Warp, inputs: tuple[FlashCache, Call], arrays: StoreArrays, outputs: _AppendOutputs, _: None
) -> None:
    """A warp rotates one query, and stores one key and its value."""
    cache, call = inputs
    query, ends, queries = outputs
    lanes = warp.lanes
    vector = 4 * warp.block + warp.index
    store = attach_arrays(cache.arrays, arrays)
    cache = cache._replace(arrays=store)
    batch, tokens, heads, dim = call.query.shape
    grid = warp.grid(2, 2)
    own = grid.range(2) == 0  # No grid has fewer rows, so the second stands idle.
    columns = round_up(dim, grid.span)
    vectors = grid.full(2, vector)

    def load_rotated(array: Ref, position: Array) -> Array:
        if (tables := call.rotary) is None:
            return grid.load(array, vectors, own, columns)
        rotation = Rotation(tables.cos, tables.sin, tables.interleaved)
        angles = grid.full(2, jnp.clip(position, 0, tables.cos.shape[0] - 1))
        return rotary.load(grid, array, vectors, own, columns, rotation, angles=angles)

    def rotate_query() -> None:
        assert call.rotary is not None
        assert query is not None
        row = lax.div(vector, tokens * heads)
        token = lax.rem(lax.div(vector, heads), tokens)
        position = lanes.gather(cache.lengths, row) + token * int(call.rotary.queries_advance)
        grid.store(query, vectors, own, load_rotated(call.query, position))

    def append() -> None:
        assert call.key is not None
        assert call.value is not None
        row = lax.div(vector, call.new_tokens * store.num_kv_heads)
        within = lax.rem(vector, call.new_tokens * store.num_kv_heads)
        token = lax.div(within, store.num_kv_heads)
        head = lax.rem(within, store.num_kv_heads)
        length = jnp.clip(lanes.gather(cache.lengths, row), 0, store.slots_a_row)
        new = load_rotated(call.key, length + token), grid.load(call.value, vectors, own, columns)
        target = StoreView(warp, store).locate_key(lanes, row, head, length + token)
        fits = _has_room(lanes, cache, call, row)
        for array, numbers in zip((store.keys, store.values), new, strict=True):
            grid.store(array, grid.full(2, target), own & fits, numbers)
        lanes.scatter(ends, row, length + call.new_tokens, within == 0)
        lanes.scatter(queries, row, jnp.where(fits, tokens, 0), within == 0)

    if query is not None:
        pl.when(vector < batch * tokens * heads)(rotate_query)
    pl.when(vector < batch * call.new_tokens * store.num_kv_heads)(append)


def _has_room(lanes: Lanes, cache: FlashCache, call: Call, row: Array) -> Array:
    """`FlashCache.admit`, as one warp works it out for one row."""
    fits = _fits(lanes, cache, call, row)
    if cache.arrays.table is None or not call.new_tokens:
        return fits
    return fits & ~_collides(lanes, cache, call, row)


def _fits(lanes: Lanes, cache: FlashCache, call: Call, row: Array) -> Array:
    """Whether all of the row's tokens have a rotary angle, if needed, and a slot on a page that exists."""
    length = lanes.gather(cache.lengths, row)
    start = 0 if cache.starts is None else lanes.gather(cache.starts, row)
    inside = Room(length, cache.limit(call), start).fits(call.new_tokens)
    store = cache.arrays
    table = store.table
    if table is None:
        return inside
    total = jnp.where(inside, length + call.new_tokens, 0)
    used = lax.div(total + store.slots - 1, store.slots)
    at_once = min(round_up(store.pages_a_row, 32), 256)

    def count_missing(run: Array, missing: Array) -> Array:
        columns = lanes.range(at_once) + run * at_once
        pages = lanes.gather(table, row * store.pages_a_row + columns, columns < used)
        return missing + ((pages < 0) | (pages >= store.keys.shape[0])).astype(jnp.int32).sum()

    return inside & (lax.fori_loop(0, lax.div(used + at_once - 1, at_once), count_missing, jnp.int32(0)) == 0)


def _collides(lanes: Lanes, cache: FlashCache, call: Call, row: Array) -> Array:
    """Whether another row that fits writes to one of this row's new slots."""
    batch = cache.lengths.shape[0]
    own = _find_new_slots(lanes, cache, call, row)
    at_once = min(round_up(batch, 32), 128)

    def count_rivals(run: Array, rivals: Array) -> Array:
        rows = lanes.range(at_once) + run * at_once
        theirs = _find_new_slots(lanes, cache, call, jnp.minimum(rows, batch - 1))
        overlaps = [jnp.maximum(a, c) < jnp.minimum(b, d) for a, b in own for c, d in theirs]
        marks = functools.reduce(jnp.bitwise_or, overlaps) & (rows < batch) & (rows != row)

        def count(this: Array, rivals: Array) -> Array:
            return rivals + _fits(lanes, cache, call, pick(rows, this)).astype(jnp.int32)

        return fold_marked(lanes, marks, count, rivals)

    return lax.fori_loop(0, -(-batch // at_once), count_rivals, jnp.int32(0)) > 0


def _find_new_slots(lanes: Lanes, cache: FlashCache, call: Call, rows: Array) -> list[tuple[Array, Array]]:
    """What the rows write to in their first page and in the next, as ranges over the slots of all pages."""
    store = cache.arrays
    length = jnp.clip(lanes.gather(cache.lengths, rows), 0, store.slots_a_row)
    size = store.slots
    assert store.table is not None
    table = TableView(lanes, store.table)
    slot = lax.rem(length, size)
    ranges = []
    for nth in range(min(2, call.new_tokens)):
        start = page_in_range(table, rows, lax.div(length, size) + nth, store.keys.shape[0]) * size
        stop = slot + call.new_tokens
        low = jnp.clip(slot - nth * size, 0, size)
        high = jnp.clip(stop - nth * size, 0, size)
        ranges.append((start + low, start + high))
    return ranges
