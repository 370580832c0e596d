"""Prefill in one launch: a block takes a tile of a group's queries over all the keys that they see.

This form, like FlashAttention-2, runs on every card. Each warp owns whole queries, so the weights stay in its
registers between the two products. `prefill_hopper.py` shares `PrefillBlock` and `WarpQueries`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.attention.visibility import UNBOUNDED
from jax_kv.backends.gpu import softmax
from jax_kv.backends.gpu.pipeline import Pipeline, Sums
from jax_kv.backends.gpu.problem import Problem, Results
from jax_kv.backends.gpu.reader import PLANES, QueryPlaces, Reader
from jax_kv.backends.gpu.softmax import RunningSoftmax, Scorer
from jax_kv.backends.gpu.tiles import PrefillTiles
from jax_kv.backends.gpu.warp.kernel import PIECE, PrefillMemory
from jax_kv.backends.gpu.warp.lanes import Lanes
from jax_kv.backends.gpu.warp.shared import Barriers, Matrices, Scales
from jax_kv.backends.gpu.warp.warp import Warp

# Consecutive blocks cycle through at most this many key/value heads, so that many share each load in L2.
_INTERLEAVED_HEADS = 8

Memory = PrefillMemory[Matrices, Scales, Barriers]


class _Task(NamedTuple):
    """What a block attends for."""

    row: Array
    head: Array
    query_tile: Array  # -1 if packed rows need fewer blocks than were launched.


def count_query_tiles(problem: Problem, sizes: PrefillTiles) -> int:
    """The number of query tiles in one group or, if rows are packed, in one head of all the rows."""
    if problem.query_tiles is None:
        return -(-problem.queries_a_group // sizes.queries)
    return problem.query_tiles.rows.shape[0]


def _find_task(warp: Warp, problem: Problem, sizes: PrefillTiles) -> _Task:
    heads = problem.store.num_kv_heads
    tiles = count_query_tiles(problem, sizes)
    interleaved = math.gcd(heads, _INTERLEAVED_HEADS)
    rest = lax.div(warp.block, interleaved)
    group = lax.div(rest, tiles) * interleaved + lax.rem(warp.block, interleaved)
    # Late queries see the most keys, so they start first, and the short blocks fill the gaps at the end.
    tile = tiles - 1 - lax.rem(rest, tiles)
    if problem.query_tiles is None:
        return _Task(lax.div(group, heads), lax.rem(group, heads), tile)
    row = warp.lanes.gather(problem.query_tiles.rows, tile)
    return _Task(row, group, warp.lanes.gather(problem.query_tiles.ranks, tile))


def run_unless_idle(
    body: Callable[[PrefillTiles, Warp, Problem, Results, Memory], None],
    sizes: PrefillTiles,
    warp: Warp,
    problem: Problem,
    _: None,
    results: Results,
    memory: Memory,
) -> None:
    """The kernel: it runs `body`, except in the spare blocks of a packed call."""
    needed = problem.query_tiles is None or _find_task(warp, problem, sizes).query_tile >= 0
    pl.when(needed)(functools.partial(body, sizes, warp, problem, results, memory))


class PrefillBlock:
    """The queries of a block, and the tiles of keys that any of them sees. There is at least one tile."""

    def __init__(self, warp: Warp, problem: Problem, sizes: PrefillTiles, pipeline: Pipeline):
        self.reader = Reader(warp, problem)
        self.pipeline = pipeline
        self.sizes = sizes
        row, self.head, tile = _find_task(warp, problem, sizes)
        self.row = self.reader.read_row(row)
        self._first_query = tile * sizes.queries
        queries = self.locate_queries(warp.lanes, 0, sizes.queries)
        self._high = queries.high.max()
        self._low = jnp.minimum(jnp.where(queries.high > 0, queries.low, UNBOUNDED).min(), self._high)
        self.tiles = jnp.maximum(lax.div(self._high - self.position_of(0) + sizes.keys - 1, sizes.keys), 1)

    def locate_queries(self, lanes: Lanes, first: Array | int, count: int) -> QueryPlaces:
        nth = lanes.range(count) + self._first_query + first
        return self.reader.locate_queries(lanes, self.row, self.head, nth)

    def position_of(self, tile: Array | int) -> Array:
        return self.reader.piece_of(self.row, self._low) + tile * self.sizes.keys

    def fetch(self, stage: Array, tile: Array, piece: Array, planes: Sequence[int] = PLANES) -> None:
        position = self.position_of(tile) + piece * PIECE
        live = self._low, self._high
        stored = self.reader.stored
        self.pipeline.fetch(stage, piece, stored, self.row.number, self.head, position, live, planes)


class WarpQueries:
    """One warp's queries.

    They pass through `staging` in shared memory, so that each thread loads 16 bytes at a time. The output
    takes the same way back if it is as wide as the queries.
    """

    def __init__(self, warp: Warp, block: PrefillBlock, staging: Matrices):
        self._warp = warp
        self._block = block
        self._staging = staging
        self.count = staging.shape.rows
        self._wide = warp.grid(*staging.shape.lanes)
        grid = block.pipeline.scores_grid
        queries = block.locate_queries(grid, warp.index * self.count, self.count)
        self.scorer = Scorer(block.reader, grid, block.row, queries)
        self._common_range = self.scorer.find_common_range()

    def stage(self) -> None:
        queries = self._block.locate_queries(self._wide, self._warp.index * self.count, self.count)
        source = self._block.reader.problem.query
        loaded = self._wide.load(source, queries.vector, queries.real, self._staging.shape.columns)
        self._staging.store(self._warp.index, self.scorer.apply_sign(loaded), self._wide)

    def weigh(
        self, state: RunningSoftmax, products: Array, tile: Array | int
    ) -> tuple[RunningSoftmax, Array, Array]:
        """As `Scorer.weigh`. Only a tile that some query does not see whole is masked."""
        first = self._block.position_of(tile)
        low, high = self._common_range
        whole = (first >= low) & (first + products.shape[1] <= high)
        mask = functools.partial(self.scorer.mask, first=first)
        logits = self.scorer.to_logits(products, first)
        return self.scorer.weigh(state, lax.cond(whole, lambda x: x, mask, logits))

    def finish(self, sums: Sums, state: RunningSoftmax, results: Results) -> None:
        warp = self._warp
        block = self._block
        dim = sums.acc.shape[1]
        grid = block.pipeline.features_grid
        index = warp.hide(warp.index)
        queries = block.locate_queries(grid, index * self.count, self.count)
        state = self.scorer.apply_scale(state)
        factor = softmax.conclude(block.reader, grid, block.row, queries, state, results)
        out = block.pipeline.to_output(sums, factor, block.reader.stored, block.row.number, block.head)
        if block.reader.problem.ranks is not None:
            out = jnp.where(grid.per_row(queries.real, dim), out, 0)
        if dim != self._staging.shape.columns:
            grid.store(results.out, queries.vector, queries.exist, out)
            return
        warp.sync()
        self._staging.store(index, out, grid)
        warp.sync()
        queries = block.locate_queries(self._wide, index * self.count, self.count)
        self._wide.store(results.out, queries.vector, queries.exist, self._staging.load(index, self._wide))


def prefill(sizes: PrefillTiles, warp: Warp, problem: Problem, results: Results, memory: Memory) -> None:
    staging = memory.staging
    stages = memory.stages
    pipeline = Pipeline(warp, stages)
    block = PrefillBlock(warp, problem, sizes, pipeline)
    features = pipeline.features_grid
    dim = staging.shape.columns

    def fetch(tile: Array) -> None:
        fetch_piece = functools.partial(block.fetch, lax.rem(tile, sizes.stages), tile)
        pl.when(tile < block.tiles)(lambda: warp.share(sizes.keys // PIECE, fetch_piece))
        warp.commit_copies()

    pl.loop(0, sizes.stages - 1)(fetch)
    own = WarpQueries(warp, block, staging)
    own.stage()
    warp.sync()
    offset_scores = own.scorer.score_offset(block.reader, features, block.head)
    fits_registers = own.count * max(dim, stages.values.shape.columns) <= 16 * 128
    resident = staging.load(warp.index, features) if fits_registers else None

    def take_tile(tile: Array, carry: tuple[Sums, RunningSoftmax]) -> tuple[Sums, RunningSoftmax]:
        sums, state = carry
        stage = lax.rem(tile, sizes.stages)
        warp.wait_for_copies(later=sizes.stages - 2)
        warp.sync_block()  # Every warp's piece has landed, and every warp is done with the tile before.
        fetch(tile + sizes.stages - 1)
        if resident is None:
            products = pipeline.score_staged(stage, staging, offset_scores)
        else:
            products = pipeline.score(stage, resident, offset_scores)
        state, weights, decay = own.weigh(state, products, tile)
        return pipeline.accumulate(stage, sums, decay, weights, problem.query.dtype), state

    sums = pipeline.start_sums(own.count, problem.query.dtype, problem.store.values_have_offsets)
    sums, state = lax.fori_loop(0, block.tiles, take_tile, (sums, own.scorer.start_softmax()))
    own.finish(sums, state, results)
