"""The second launch of decode: the parts of each query are merged, and the new keys and values are stored.

Parts are merged by their log-sum-exp in a fixed order, with no atomics, so results repeat exactly.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.attention.scoring import FLOOR
from jax_kv.backends.gpu import softmax
from jax_kv.backends.gpu.decode import Partials
from jax_kv.backends.gpu.problem import Problem, Reader, Results, real_tokens, result_shapes
from jax_kv.backends.gpu.softmax import LOG2_E, Softmax
from jax_kv.backends.gpu.vectors import PLANES
from jax_kv.backends.gpu.warp.kernel import Kernel, Machine
from jax_kv.backends.gpu.warp.lanes import Ref
from jax_kv.backends.gpu.warp.warp import Warp
from jax_kv.cache.spec import round_up
from jax_kv.cache.storage import Store


class _MergeShape(NamedTuple):
    """A warp merges one *strip* of a query's features. With few queries, narrow strips fill the card."""

    width: int  # Of a strip.
    strips: int
    parts: int  # The parts that are loaded at once, so that their latencies overlap.


def _merge_shape(machine: Machine, problem: Problem) -> _MergeShape:
    dim = problem.out_dim
    queries = problem.segments * problem.packed
    for width in (16, 32, 64):
        if queries * -(-dim // width) <= 16 * machine.gpu.multiprocessors:
            return _MergeShape(width, -(-dim // width), 2048 // width)
    return _MergeShape(round_up(dim, 64), 1, 8)


def launch(
    machine: Machine, problem: Problem, partials: Partials, lengths: Ref = None
) -> tuple[Results, Store, Ref]:
    """The results, the store with the new keys of the rows that have `queries`, and the new `lengths`."""
    shape = _merge_shape(machine, problem)
    store = problem.store
    mergers = problem.segments * problem.packed * shape.strips
    blocks = -(-(mergers + problem.segments * (problem.new is not None)) // 4)
    written: dict[str, Any] = {}
    if problem.new is not None:
        written = {
            "keys": store.keys,
            "values": store.values if store.slot_major else None,
            "scales": store.scales,
        }
        absent: dict[str, Any] = dict.fromkeys(written)  # An input that is also updated would be copied.
        problem = problem._replace(store=dataclasses.replace(store, **absent))
    kernel = Kernel("merge", functools.partial(_merge_and_append, shape), blocks)
    (written, lengths), results = machine.launch(
        kernel, (problem, partials), (written, lengths), result_shapes(problem)
    )
    store = dataclasses.replace(store, **written)
    return results, store if store.slot_major else dataclasses.replace(store, values=store.keys), lengths


def _merge_and_append(
    shape: _MergeShape, warp: Warp, inputs: Any, updated: Any, results: Results, _: None
) -> None:
    problem, partials = inputs
    written, lengths = updated
    problem = problem._replace(store=dataclasses.replace(problem.store, **written))
    reader = Reader(warp, problem)
    task = 4 * warp.block + warp.index
    if problem.new is not None:
        pl.when(task < problem.segments)(functools.partial(_append, warp, reader, task, lengths))
        task -= problem.segments
    merges = (task >= 0) & (task < problem.segments * problem.packed * shape.strips)
    pl.when(merges)(functools.partial(_merge, shape, warp, reader, task, partials, results))


def _merge(
    shape: _MergeShape, warp: Warp, reader: Reader, task: Array, partials: Partials, results: Results
) -> None:
    problem = reader.problem
    heads = reader.problem.store.num_kv_heads
    query = lax.div(task, shape.strips)
    column = lax.rem(task, shape.strips) * shape.width
    segment = lax.div(query, problem.packed)
    packed = lax.rem(query, problem.packed)
    first, last = (warp.lanes.gather(partials.spans, 2 * segment + side) for side in (0, 1))
    row = reader.row(lax.div(segment, heads))
    queries = reader.queries(warp.lanes, row, lax.rem(segment, heads), packed)
    grid = warp.grid(max(128 // shape.width, 2), 4)

    def take_parts(step: Array, carry: tuple[Array, Softmax]) -> tuple[Array, Softmax]:
        acc, state = carry
        parts = first + step * shape.parts + grid.range(shape.parts)
        index = parts * problem.packed + packed
        written = parts <= last
        lse = jnp.where(written, grid.gather(partials.lse, index, written), -jnp.inf)
        out = grid.load(partials.out, index, written, shape.width, column)
        row_max = jnp.maximum(state.row_max, lse.max())
        decay, weights = (jnp.exp2((each - row_max) * LOG2_E) for each in (state.row_max, lse))
        acc = acc * decay + grid.per_column((out * grid.per_row(weights, shape.width)).sum(axis=0), grid.down)
        return acc, Softmax(row_max, state.row_sum * decay + weights.sum())

    empty = grid.zeros(grid.down, shape.width), Softmax(jnp.float32(FLOOR), jnp.float32(0))
    acc, state = lax.fori_loop(0, lax.div(last - first, shape.parts) + 1, take_parts, empty)
    out = acc * softmax.conclude(reader, warp.lanes, row, queries, state, results, first=column == 0)
    copy = grid.range(grid.down)  # Every row of `out` holds the same output, so only the first is stored.
    grid.store(results.out, copy + queries.vector, copy == 0, jnp.where(queries.real, out, 0), column)


def _append(warp: Warp, reader: Reader, segment: Array, lengths: Ref) -> None:
    """Stores a segment's new keys and values, unless its row was refused, and the row's new length."""
    stored = reader.stored
    new = reader.new
    heads = reader.problem.store.num_kv_heads
    assert new is not None
    row = reader.row(lax.div(segment, heads))
    head = lax.rem(segment, heads)
    count = jnp.where(row.queries > 0, row.visibility.end[0] - row.stored, 0)
    grid = warp.grid(4, 16 // stored.store.keys.dtype.itemsize)
    nth = grid.range(round_up(new.store.slots, 4))
    columns = round_up(stored.store.keys.shape[-1], grid.span)
    source = new.key_index(grid, row.number, head, real_tokens(row.marks, nth, new.store.slots))
    target = stored.key_index(grid, row.number, head, row.stored + nth)
    real = nth < count
    for plane in PLANES:
        if plane < stored.store.planes:
            vectors = grid.load(new.matrix(plane), source + new.plane_shift(plane), real, columns)
            grid.store(stored.matrix(plane), target + stored.plane_shift(plane), real, vectors)
        if stored.store.scales is not None:
            scales = grid.gather(new.store.scales, new.scale_index(source, plane), real)
            grid.scatter(stored.store.scales, stored.scale_index(target, plane), scales, real)
    if lengths is not None:
        warp.lanes.scatter(
            lengths, stored.entry_of(row.number, lengths.shape[1]), row.stored + count, head == 0
        )
