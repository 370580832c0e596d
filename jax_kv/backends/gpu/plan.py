"""How prefill's work is cut into blocks: by query tile, and where those are too few for the card, by split.

Padded rows all have the same query tiles, so a block works out its task from its number. Packed rows differ,
so one warp lists their tasks beforehand, as the `SideJob` of the decode launch that serves the short rows.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.backends.gpu.decode import SideJob
from jax_kv.backends.gpu.problem import Problem
from jax_kv.backends.gpu.reader import Reader, RowView
from jax_kv.backends.gpu.support import Gpu
from jax_kv.backends.gpu.tiles import PrefillTiles, Tuning
from jax_kv.backends.gpu.warp.kernel import declare_output
from jax_kv.backends.gpu.warp.warp import Warp

# An estimate, not a measurement: a split of fewer keys gains too little to pay for its partial.
_SHORTEST_SPLIT = 512
# Consecutive blocks cycle through at most this many key/value heads, so that many share each load in L2.
_INTERLEAVED_HEADS = 8


class PrefillShape(NamedTuple):
    """Here a *line* is a group or, if the rows are packed, one key/value head of all the rows."""

    sizes: PrefillTiles
    lines: int
    query_tiles: int  # Of a line, at most.
    split_tasks: int  # The most tasks that a line's split query tiles have between them. 0 if none is split.
    tasks: int  # Of a line, at most.

    @property
    def partial_queries(self) -> int:
        return self.lines * self.split_tasks * self.sizes.queries


class Plan(NamedTuple):
    """The tasks of the long packed rows, which are the same for each key/value head."""

    total: Array  # int32 []: how many there are
    rows: Array  # int32 [tasks]
    ranks: Array  # int32 [tasks]: the row's tasks before this one
    splits: Array  # int32 [B]
    partials: Array  # int32 [B]: the queries in one head's partials of the rows before this one


class Task(NamedTuple):
    """What a block attends for."""

    exists: Array | bool  # False in a spare block. The rest is then arbitrary.
    row: Array
    head: Array
    query_tile: Array
    split: Array | int
    splits: Array | int  # Of the group.
    first_partial: Array | int  # Where the group's partials begin, among the `partial_queries`.


def choose_shape(gpu: Gpu, tuning: Tuning, problem: Problem) -> PrefillShape:
    store = problem.store
    sizes = tuning.choose_prefill(gpu, problem.query, store, problem.scoring.slopes is not None)
    lines = store.num_kv_heads if problem.is_packed else problem.groups
    at_once = gpu.multiprocessors * max(8 // sizes.warps, 1) // lines  # Tasks of a line that fill the card.
    most_splits = min(at_once, store.slots_a_row // _SHORTEST_SPLIT)
    if not problem.is_packed:
        tiles = -(-problem.queries_a_group // sizes.queries)
        splits = max(min(at_once // tiles, most_splits), 1)
        return PrefillShape(sizes, lines, tiles, tiles * splits if splits > 1 else 0, tiles * splits)
    total = problem.query.shape[1]
    long_rows = min(problem.rows, total // (problem.tokens + 1))
    tiles = total * problem.heads_a_group // sizes.queries + long_rows
    # A packed row's splits depend on the other rows, and so would its rounding.
    split_tasks = at_once if most_splits > 1 and not tuning.fixed_splits else 0
    return PrefillShape(sizes, lines, tiles, split_tasks, tiles + split_tasks)


def find_task(shape: PrefillShape, warp: Warp, reader: Reader, plan: Plan | None) -> Task:
    problem = reader.problem
    heads = problem.store.num_kv_heads
    interleaved = math.gcd(heads, _INTERLEAVED_HEADS)
    rest = lax.div(warp.block, interleaved)
    line = lax.div(rest, shape.tasks) * interleaved + lax.rem(warp.block, interleaved)
    nth = lax.rem(rest, shape.tasks)
    # Late queries see the most keys, so they start first, and the short blocks fill the gaps at the end.
    if plan is None:
        most = shape.tasks // shape.query_tiles
        tile = shape.query_tiles - 1 - lax.div(nth, most)
        task = Task(True, lax.div(line, heads), lax.rem(line, heads), tile, 0, 1, 0)
        if most == 1:
            return task
        split = lax.rem(nth, most)
        splits = jnp.clip(lax.div(_count_keys(reader.read_row(task.row)), _SHORTEST_SPLIT), 1, most)
        first_partial = line * most * problem.queries_a_group
        return task._replace(exists=split < splits, split=split, splits=splits, first_partial=first_partial)

    lanes = warp.lanes
    exists = nth < lanes.gather(plan.total, 0)
    row = jnp.where(exists, lanes.gather(plan.rows, nth), 0)
    rank = lanes.gather(plan.ranks, nth)
    count = lanes.gather(problem.visibility.query_counts, row)
    last_tile = _count_query_tiles(shape, problem, count) - 1
    if not shape.split_tasks:
        return Task(exists, row, line, last_tile - rank, 0, 1, 0)
    splits = lanes.gather(plan.splits, row)
    first_partial = line * (shape.partial_queries // heads) + lanes.gather(plan.partials, row)
    return Task(
        exists, row, line, last_tile - lax.div(rank, splits), lax.rem(rank, splits), splits, first_partial
    )


def make_job(shape: PrefillShape, problem: Problem) -> SideJob[Problem, None, Plan]:
    tasks = declare_output((shape.tasks,), jnp.int32)
    rows = declare_output((problem.rows,), jnp.int32)
    plan = Plan(declare_output((), jnp.int32), tasks, tasks, rows, rows)

    def job(warp: Warp, worker: Array, workers: int, problem: Problem, _: None, plan: Plan) -> None:
        pl.when(worker == 0)(functools.partial(_list_tasks, shape, warp, Reader(warp, problem), plan))

    return SideJob(job, problem, None, plan)


class _Rows(NamedTuple):
    """32 packed rows, one in each lane."""

    numbers: Array
    counts: Array
    query_tiles: Array  # 0 for a short row, and past the last row.
    keys: Array


def _list_tasks(shape: PrefillShape, warp: Warp, reader: Reader, plan: Plan) -> None:
    """A row is split if one of its query tiles is at least twice a block's fair share of all the work."""
    problem = reader.problem
    lanes = warp.lanes
    runs = -(-problem.rows // 32)

    def read_rows(run: Array) -> _Rows:
        numbers = lanes.range(32) + 32 * run
        row = reader.read_row(jnp.minimum(numbers, problem.rows - 1))
        long = (numbers < problem.rows) & (row.query_count > problem.tokens)
        tiles = jnp.where(long, _count_query_tiles(shape, problem, row.query_count), 0)
        return _Rows(numbers, row.query_count, tiles, _count_keys(row))

    def add_work(run: Array, work: Array) -> Array:
        rows = read_rows(run)
        return work + (rows.query_tiles.astype(jnp.float32) * rows.keys.astype(jnp.float32)).sum()

    share = None
    if shape.split_tasks:
        # Splits are rounded down, so the split tasks number at most `split_tasks`. The half absorbs rounding.
        work = lax.fori_loop(0, runs, add_work, jnp.float32(0))
        share = jnp.maximum(work / (shape.split_tasks + 0.5), _SHORTEST_SPLIT)

    def list_rows(run: Array, before: tuple[Array, Array]) -> tuple[Array, Array]:
        tasks_before, queries_before = before
        rows = read_rows(run)
        tasks = rows.query_tiles
        if share is not None:
            splits = jnp.maximum((rows.keys.astype(jnp.float32) / share).astype(jnp.int32), 1)
            tasks *= splits
            queries = jnp.where((tasks > 0) & (splits > 1), splits * problem.measure_partial(rows.counts), 0)
            exist = rows.numbers < problem.rows
            lanes.scatter(plan.splits, rows.numbers, splits, exist)
            lanes.scatter(
                plan.partials, rows.numbers, queries_before + lanes.cumsum(queries) - queries, exist
            )
            queries_before += queries.sum()
        first = tasks_before + lanes.cumsum(tasks) - tasks

        @pl.loop(0, tasks.max())
        def _(rank: Array) -> None:
            lanes.scatter(plan.rows, first + rank, rows.numbers, rank < tasks)
            lanes.scatter(plan.ranks, first + rank, rank, rank < tasks)

        return tasks_before + tasks.sum(), queries_before

    total, _ = lax.fori_loop(0, runs, list_rows, (jnp.int32(0), jnp.int32(0)))
    lanes.scatter(plan.total, 0, total)


def _count_query_tiles(shape: PrefillShape, problem: Problem, query_count: Array) -> Array:
    return lax.div(query_count * problem.heads_a_group + shape.sizes.queries - 1, shape.sizes.queries)


def _count_keys(row: RowView) -> Array:
    """Those that the row's last query sees. Under a window, no query tile sees many more."""
    low, high = row.visibility.key_range(0, jnp.maximum(row.query_count - 1, 0), row.query_count)
    return high - low
