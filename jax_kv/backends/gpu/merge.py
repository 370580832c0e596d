"""The launch after keys were split: each query's partials are merged, and decode's new tokens are stored.

Partials are merged by their log-sum-exp in a fixed order, with no atomics, so results repeat exactly.
"""

import functools
import math
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.attention.scoring import FLOOR
from jax_kv.backends.gpu import rotary, softmax
from jax_kv.backends.gpu.problem import (
    Partials,
    Problem,
    Results,
    StoreArrays,
    attach_arrays,
    declare_results,
    detach_arrays,
    find_real_token,
)
from jax_kv.backends.gpu.reader import KEYS, PLANES, Reader, locate_entry
from jax_kv.backends.gpu.softmax import LOG2_E, RunningSoftmax
from jax_kv.backends.gpu.warp.kernel import Kernel, Machine, Ref
from jax_kv.backends.gpu.warp.lanes import Lanes
from jax_kv.backends.gpu.warp.warp import Warp, fold_marked, pick
from jax_kv.cache.spec import round_up
from jax_kv.cache.storage import Store

Lengths = TypeVar("Lengths", bound=Array | None)
_WIDEST = 256  # More features would spill a warp's registers.


class _MergeShape(NamedTuple):
    """A warp merges some of one query's features. With few queries, many warps to each fill the card."""

    width: int  # The features of a warp.
    warps_a_query: int
    at_once: int  # The partials that are loaded together, so that their latencies overlap.
    tasks: int  # One for each of those warps.


class _Appended(NamedTuple, Generic[Lengths]):
    """What the append updates."""

    arrays: StoreArrays | None  # None if there are no new keys.
    lengths: Lengths  # int32 [B, L], or None if the caller keeps them


class _Query(NamedTuple):
    """One query, or one in each lane, and its partials."""

    row: Array
    kv_head: Array
    nth: Array  # In its group. It is negative for a packed token that is in no row.
    first: Array  # Its group's span.
    last: Array


def _choose_shape(machine: Machine, problem: Problem) -> _MergeShape:
    dim = problem.out_dim
    queries = math.prod(problem.query.shape[:3])
    for width in (16, 32, 64):
        if queries * -(-dim // width) <= 16 * machine.gpu.multiprocessors:
            return _MergeShape(width, -(-dim // width), 2048 // width, queries * -(-dim // width))
    warps = -(-dim // _WIDEST)
    return _MergeShape(round_up(-(-dim // warps), 64), warps, 8, queries * warps)


def launch(
    machine: Machine, problem: Problem, partials: Partials, lengths: Lengths
) -> tuple[Results, Store, Lengths]:
    """The results, the store with the new keys of the rows that have `queries`, and the new `lengths`."""
    shape = _choose_shape(machine, problem)
    warps = shape.tasks
    store = problem.store
    arrays = None
    if problem.new is not None:
        warps += problem.groups
        store, arrays = detach_arrays(store)
    kernel = Kernel("merge", functools.partial(_merge_and_append, shape), -(-warps // 4))
    inputs = problem._replace(store=store), partials
    appended, results = machine.launch(kernel, inputs, _Appended(arrays, lengths), declare_results(problem))
    if appended.arrays is not None:
        store = attach_arrays(store, appended.arrays)
    return results, store, appended.lengths


def complete(machine: Machine, problem: Problem, partials: Partials, results: Results) -> Results:
    """Adds to prefill's `results` those of the groups that are not `FINISHED`, and of packed padding."""
    shape = _choose_shape(machine, problem)
    blocks = -(-min(shape.tasks, max(32 * machine.gpu.multiprocessors, -(-shape.tasks // 32))) // 4)
    kernel = Kernel("merge", functools.partial(_merge_the_rest, shape, 4 * blocks), blocks)
    return machine.launch(kernel, (problem, partials), results, None)[0]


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
    merges = (task >= 0) & (task < shape.tasks)
    pl.when(merges)(functools.partial(_merge, shape, warp, reader, task, partials, results))


def _merge_the_rest(
    shape: _MergeShape,
    workers: int,
    warp: Warp,
    inputs: tuple[Problem, Partials],
    results: Results,
    _: None,
    shared: None,
) -> None:
    """Most tasks may be finished, so a warp looks at 32 at once. Neighbouring tasks go to different warps."""
    problem, partials = inputs
    reader = Reader(warp, problem)
    lanes = warp.lanes
    tasks = lanes.range(32) * workers + 4 * warp.block + warp.index
    query = _find_query(
        lanes, problem, partials, lax.div(jnp.minimum(tasks, shape.tasks - 1), shape.warps_a_query)
    )
    unfinished = (tasks < shape.tasks) & ((query.first <= query.last) | (query.nth < 0))

    def merge(this: Array, _: None) -> None:
        _merge(shape, warp, reader, pick(tasks, this), partials, results)

    fold_marked(lanes, unfinished, merge, None)


def _find_query(lanes: Lanes, problem: Problem, partials: Partials, vector: Array) -> _Query:
    """`vector` is an index among the vectors of `Problem.query`."""
    _, tokens, heads, _ = problem.query.shape
    token = lax.div(vector, heads)
    head = lax.rem(vector, heads)
    if problem.owners is None:
        row = lax.div(token, tokens)
        token = lax.rem(token, tokens)
    else:
        row = lanes.gather(problem.owners.rows, token)
        token = lanes.gather(problem.owners.ranks, token)
    kv_head = lax.div(head, problem.heads_a_group)
    nth = token * problem.heads_a_group + lax.rem(head, problem.heads_a_group)
    group = row * problem.store.num_kv_heads + kv_head
    return _Query(row, kv_head, nth, *(lanes.gather(partials.spans, 2 * group + side) for side in (0, 1)))


def _merge(
    shape: _MergeShape, warp: Warp, reader: Reader, task: Array, partials: Partials, results: Results
) -> None:
    problem = reader.problem
    vector = lax.div(task, shape.warps_a_query)
    column = lax.rem(task, shape.warps_a_query) * shape.width
    number, kv_head, nth, first, last = _find_query(warp.lanes, problem, partials, vector)
    row = reader.read_row(number)
    queries = reader.locate_queries(warp.lanes, row, kv_head, jnp.maximum(nth, 0))
    if problem.is_packed:  # Padding and a refused row's tokens have results too, but no partials.
        _, tokens, heads, _ = problem.query.shape
        last = jnp.where(queries.exist & (nth >= 0), last, first - 1)
        lse_index = lax.rem(vector, heads) * tokens + lax.div(vector, heads)
        queries = queries._replace(exist=vector >= 0, real=nth >= 0, vector=vector, lse_index=lse_index)
    stride = problem.measure_partial(row.query_count)
    count = lax.div(last - first + stride, stride)
    grid = warp.grid(max(128 // shape.width, 2), 4)

    def add_partials(run: Array, carry: tuple[Array, RunningSoftmax]) -> tuple[Array, RunningSoftmax]:
        acc, state = carry
        numbers = run * shape.at_once + grid.range(shape.at_once)
        index = first + numbers * stride + nth
        written = numbers < count
        lse = jnp.where(written, grid.gather(partials.lse, index, written), -jnp.inf)
        out = grid.load(partials.out, index, written, shape.width, column)
        row_max = jnp.maximum(state.row_max, lse.max())
        decay = jnp.exp2((state.row_max - row_max) * LOG2_E)
        weights = jnp.exp2((lse - row_max) * LOG2_E)
        acc = acc * decay + grid.per_column((out * grid.per_row(weights, shape.width)).sum(axis=0), grid.down)
        return acc, RunningSoftmax(row_max, state.row_sum * decay + weights.sum())

    empty = grid.zeros(grid.down, shape.width), RunningSoftmax(jnp.float32(FLOOR), jnp.float32(0))
    acc, state = lax.fori_loop(0, lax.div(count + shape.at_once - 1, shape.at_once), add_partials, empty)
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
    columns = round_up(stored.store.keys.shape[-1], grid.span)

    @pl.loop(0, -(-new.store.slots // grid.down))
    def _(run: Array) -> None:
        nth = grid.range(grid.down) + run * grid.down
        source = new.locate_key(grid, row.number, head, find_real_token(row.marks, nth, new.store.slots))
        target = stored.locate_key(grid, row.number, head, row.stored + nth)
        real = nth < count
        for plane in PLANES:
            if plane < stored.store.planes:
                rotation = reader.key_rotation if plane == KEYS else None
                vectors = rotary.load(
                    grid, new.matrix_of(plane), source + new.shift_of(plane), real, columns, rotation
                )
                grid.store(stored.matrix_of(plane), target + stored.shift_of(plane), real, vectors)
            if stored.store.scales is not None:
                assert new.store.scales is not None
                scales = grid.gather(new.store.scales, new.locate_scale(source, plane), real)
                grid.scatter(stored.store.scales, stored.locate_scale(target, plane), scales, real)

    if lengths is not None:
        entry = locate_entry(row.number, stored.layer, lengths.shape[1])
        warp.lanes.scatter(lengths, entry, row.stored + count, head == 0)
