"""The second launch of decode: the partials of each query are merged, and the new keys and values are stored.

Partials are merged by their log-sum-exp in a fixed order, with no atomics, so results repeat exactly.
"""

import functools
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.attention.scoring import FLOOR
from jax_kv.backends.gpu import softmax
from jax_kv.backends.gpu.decode import Partials
from jax_kv.backends.gpu.problem import (
    Problem,
    Results,
    StoreArrays,
    attach_arrays,
    declare_results,
    detach_arrays,
    find_real_token,
)
from jax_kv.backends.gpu.reader import PLANES, Reader, locate_entry
from jax_kv.backends.gpu.softmax import LOG2_E, RunningSoftmax
from jax_kv.backends.gpu.warp.kernel import Kernel, Machine, Ref
from jax_kv.backends.gpu.warp.warp import Warp
from jax_kv.cache.spec import round_up
from jax_kv.cache.storage import Store

Lengths = TypeVar("Lengths", bound=Array | None)


class _MergeShape(NamedTuple):
    """A warp merges some of one query's features. With few queries, many warps to each fill the card."""

    width: int  # The features of a warp.
    warps_a_query: int
    at_once: int  # The partials that are loaded together, so that their latencies overlap.


class _Appended(NamedTuple, Generic[Lengths]):
    """What the append updates."""

    arrays: StoreArrays | None  # None if there are no new keys.
    lengths: Lengths  # int32 [B, L], or None if the caller keeps them


def _choose_shape(machine: Machine, problem: Problem) -> _MergeShape:
    dim = problem.out_dim
    queries = problem.groups * problem.queries_a_group
    for width in (16, 32, 64):
        if queries * -(-dim // width) <= 16 * machine.gpu.multiprocessors:
            return _MergeShape(width, -(-dim // width), 2048 // width)
    return _MergeShape(round_up(dim, 64), 1, 8)


def launch(
    machine: Machine, problem: Problem, partials: Partials, lengths: Lengths
) -> tuple[Results, Store, Lengths]:
    """The results, the store with the new keys of the rows that have `queries`, and the new `lengths`."""
    shape = _choose_shape(machine, problem)
    results = declare_results(problem)
    warps = problem.groups * problem.queries_a_group * shape.warps_a_query
    store = problem.store
    arrays = None
    if problem.new is not None:
        warps += problem.groups
        store, arrays = detach_arrays(store)
    kernel = Kernel("merge", functools.partial(_merge_and_append, shape), -(-warps // 4))
    inputs = problem._replace(store=store), partials
    appended, results = machine.launch(kernel, inputs, _Appended(arrays, lengths), results)
    if appended.arrays is not None:
        store = attach_arrays(store, appended.arrays)
    return results, store, appended.lengths


def _merge_and_append(
    shape: _MergeShape,
    warp: Warp,
    inputs: tuple[Problem, Partials],
    appended: _Appended[Lengths],
    results: Results,
    _: None,
) -> None:
    """The first warps each append to a group, if there are new keys. The others merge."""
    problem, partials = inputs
    if appended.arrays is not None:
        problem = problem._replace(store=attach_arrays(problem.store, appended.arrays))
    reader = Reader(warp, problem)
    task = 4 * warp.block + warp.index
    if problem.new is not None:
        pl.when(task < problem.groups)(functools.partial(_append, warp, reader, task, appended.lengths))
        task -= problem.groups
    merges = (task >= 0) & (task < problem.groups * problem.queries_a_group * shape.warps_a_query)
    pl.when(merges)(functools.partial(_merge, shape, warp, reader, task, partials, results))


def _merge(
    shape: _MergeShape, warp: Warp, reader: Reader, task: Array, partials: Partials, results: Results
) -> None:
    problem = reader.problem
    heads = reader.problem.store.num_kv_heads
    query = lax.div(task, shape.warps_a_query)
    column = lax.rem(task, shape.warps_a_query) * shape.width
    group = lax.div(query, problem.queries_a_group)
    nth = lax.rem(query, problem.queries_a_group)
    first, last = (warp.lanes.gather(partials.spans, 2 * group + side) for side in (0, 1))
    row = reader.read_row(lax.div(group, heads))
    queries = reader.locate_queries(warp.lanes, row, lax.rem(group, heads), nth)
    grid = warp.grid(max(128 // shape.width, 2), 4)

    def add_partials(run: Array, carry: tuple[Array, RunningSoftmax]) -> tuple[Array, RunningSoftmax]:
        acc, state = carry
        numbers = first + run * shape.at_once + grid.range(shape.at_once)
        index = numbers * problem.queries_a_group + nth
        written = numbers <= last
        lse = jnp.where(written, grid.gather(partials.lse, index, written), -jnp.inf)
        out = grid.load(partials.out, index, written, shape.width, column)
        row_max = jnp.maximum(state.row_max, lse.max())
        decay = jnp.exp2((state.row_max - row_max) * LOG2_E)
        weights = jnp.exp2((lse - row_max) * LOG2_E)
        acc = acc * decay + grid.per_column((out * grid.per_row(weights, shape.width)).sum(axis=0), grid.down)
        return acc, RunningSoftmax(row_max, state.row_sum * decay + weights.sum())

    empty = grid.zeros(grid.down, shape.width), RunningSoftmax(jnp.float32(FLOOR), jnp.float32(0))
    acc, state = lax.fori_loop(0, lax.div(last - first, shape.at_once) + 1, add_partials, empty)
    out = acc * softmax.conclude(reader, warp.lanes, row, queries, state, results, first=column == 0)
    copy = grid.range(grid.down)  # Every row of `out` holds the same output, so only the first is stored.
    grid.store(results.out, copy + queries.vector, copy == 0, jnp.where(queries.real, out, 0), column)


def _append(warp: Warp, reader: Reader, group: Array, lengths: Ref | None) -> None:
    """Stores a group's new keys and values, unless its row was refused, and the row's new length."""
    stored = reader.stored
    new = reader.new
    heads = reader.problem.store.num_kv_heads
    assert new is not None
    row = reader.read_row(lax.div(group, heads))
    head = lax.rem(group, heads)
    count = jnp.where(row.query_count > 0, row.visibility.end[0] - row.stored, 0)
    grid = warp.grid(4, 16 // stored.store.keys.dtype.itemsize)
    nth = grid.range(round_up(new.store.slots, 4))
    columns = round_up(stored.store.keys.shape[-1], grid.span)
    source = new.locate_key(grid, row.number, head, find_real_token(row.marks, nth, new.store.slots))
    target = stored.locate_key(grid, row.number, head, row.stored + nth)
    real = nth < count
    for plane in PLANES:
        if plane < stored.store.planes:
            vectors = grid.load(new.matrix_of(plane), source + new.shift_of(plane), real, columns)
            grid.store(stored.matrix_of(plane), target + stored.shift_of(plane), real, vectors)
        if stored.store.scales is not None:
            assert new.store.scales is not None
            scales = grid.gather(new.store.scales, new.locate_scale(source, plane), real)
            grid.scatter(stored.store.scales, stored.locate_scale(target, plane), scales, real)
    if lengths is not None:
        entry = locate_entry(row.number, stored.layer, lengths.shape[1])
        warp.lanes.scatter(lengths, entry, row.stored + count, head == 0)
