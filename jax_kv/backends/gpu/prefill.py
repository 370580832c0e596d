"""Prefill in one launch: a block takes a tile of a segment's packed queries over all the keys that they see.

This form, like FlashAttention-2, runs on every card. Each warp owns whole queries, so the weights stay in its
registers between the two products. `prefill_hopper.py` shares `Block` and `OwnQueries`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.attention.visibility import UNBOUNDED
from jax_kv.backends.gpu import softmax
from jax_kv.backends.gpu.pipeline import Pipeline, Sums
from jax_kv.backends.gpu.problem import Problem, Queries, Reader, Results
from jax_kv.backends.gpu.softmax import Scorer, Softmax
from jax_kv.backends.gpu.tiles import PrefillTiles
from jax_kv.backends.gpu.vectors import PLANES
from jax_kv.backends.gpu.warp.buffers import PIECE
from jax_kv.backends.gpu.warp.lanes import Lanes
from jax_kv.backends.gpu.warp.warp import Warp

# Consecutive blocks cycle through at most this many key/value heads, so that many share each load in L2.
_INTERLEAVED_HEADS = 8


def query_tiles(problem: Problem, sizes: PrefillTiles) -> int:
    """The number of query tiles in one segment or, if rows are packed, in one head of all the rows."""
    return -(-problem.packed // sizes.queries) if problem.tiles is None else problem.tiles.rows.shape[0]


def _task(warp: Warp, problem: Problem, sizes: PrefillTiles) -> tuple[Array, Array, Array]:
    """A block's row, key/value head and tile of queries. The tile is -1 if packed rows need fewer blocks."""
    heads = problem.store.num_kv_heads
    tiles = query_tiles(problem, sizes)
    interleaved = math.gcd(heads, _INTERLEAVED_HEADS)
    rest = lax.div(warp.block, interleaved)
    segment = lax.div(rest, tiles) * interleaved + lax.rem(warp.block, interleaved)
    # Late queries see the most keys, so they start first, and the short blocks fill the gaps at the end.
    tile = tiles - 1 - lax.rem(rest, tiles)
    if problem.tiles is None:
        return lax.div(segment, heads), lax.rem(segment, heads), tile
    return warp.lanes.gather(problem.tiles.rows, tile), segment, warp.lanes.gather(problem.tiles.ranks, tile)


def unless_idle(
    body: Callable[..., None], sizes: PrefillTiles, warp: Warp, problem: Problem, *refs: Any
) -> None:
    """Runs a kernel's `body`, except in the spare blocks of a packed call."""
    needed = problem.tiles is None or _task(warp, problem, sizes)[2] >= 0
    pl.when(needed)(functools.partial(body, sizes, warp, problem, *refs))


class Block:
    """The queries of a block, and the tiles of keys that any of them sees. There is at least one tile."""

    def __init__(self, warp: Warp, problem: Problem, sizes: PrefillTiles, pipeline: Pipeline):
        self.reader = Reader(warp, problem)
        self.pipeline = pipeline
        self.sizes = sizes
        row, self.head, tile = _task(warp, problem, sizes)
        self.row = self.reader.row(row)
        self._first_query = tile * sizes.queries
        queries = self.queries(warp.lanes, 0, sizes.queries)
        self._high = queries.high.max()
        self._low = jnp.minimum(jnp.where(queries.high > 0, queries.low, UNBOUNDED).min(), self._high)
        self.tiles = jnp.maximum(lax.div(self._high - self.position(0) + sizes.keys - 1, sizes.keys), 1)

    def queries(self, lanes: Lanes, first: Array | int, count: int) -> Queries:
        return self.reader.queries(lanes, self.row, self.head, lanes.range(count) + self._first_query + first)

    def position(self, tile: Array | int) -> Array:
        return self.reader.piece_of(self.row, self._low) + tile * self.sizes.keys

    def fetch(self, stage: Array, tile: Array, piece: Array, planes: Sequence[int] = PLANES) -> None:
        segment = (self.row.number, self.head)
        position = self.position(tile) + piece * PIECE
        self.pipeline.fetch(
            stage, piece, self.reader.stored, segment, position, (self._low, self._high), planes
        )


class OwnQueries:
    """One warp's queries.

    They pass through `staging` in shared memory, so that each thread loads 16 bytes at a time. The output
    takes the same way back if it is as wide as the queries.
    """

    def __init__(self, warp: Warp, block: Block, staging: Any):
        self._warp = warp
        self._block = block
        self._staging = staging
        self.count = staging.shape.rows
        self._wide = warp.grid(*staging.shape.lanes)
        grid = block.pipeline.scores_grid
        queries = block.queries(grid, warp.index * self.count, self.count)
        self.scorer = Scorer(block.reader, grid, block.row, queries)
        self._seen_by_all = self.scorer.seen_by_all()

    def stage(self) -> None:
        queries = self._block.queries(self._wide, self._warp.index * self.count, self.count)
        source = self._block.reader.problem.query
        loaded = self._wide.load(source, queries.vector, queries.real, self._staging.shape.columns)
        self._staging.store(self._warp.index, self.scorer.signed(loaded), self._wide)

    def weigh(self, state: Softmax, products: Array, tile: Array | int) -> tuple[Softmax, Array, Array]:
        """As `Scorer.weigh`. Only a tile that some query does not see whole is masked."""
        first = self._block.position(tile)
        low, high = self._seen_by_all
        whole = (first >= low) & (first + products.shape[1] <= high)
        mask = functools.partial(self.scorer.masked, first=first)
        return self.scorer.weigh(
            state, lax.cond(whole, lambda x: x, mask, self.scorer.logits(products, first))
        )

    def finish(self, sums: Sums, state: Softmax, results: Results) -> None:
        warp = self._warp
        block = self._block
        dim = sums.acc.shape[1]
        grid = block.pipeline.features_grid
        index = warp.opaque(warp.index)
        queries = block.queries(grid, index * self.count, self.count)
        factor = softmax.conclude(
            block.reader, grid, block.row, queries, self.scorer.finished(state), results
        )
        out = block.pipeline.output(sums, factor, block.reader.stored, (block.row.number, block.head))
        if block.reader.problem.ranks is not None:
            out = jnp.where(grid.per_row(queries.real, dim), out, 0)
        if dim != self._staging.shape.columns:
            grid.store(results.out, queries.vector, queries.exist, out)
            return
        warp.sync()
        self._staging.store(index, out, grid)
        warp.sync()
        queries = block.queries(self._wide, index * self.count, self.count)
        self._wide.store(results.out, queries.vector, queries.exist, self._staging.load(index, self._wide))


def prefill(
    sizes: PrefillTiles, warp: Warp, problem: Problem, _: None, results: Results, shared: Any
) -> None:
    staging, stages = shared
    pipeline = Pipeline(warp, stages)
    block = Block(warp, problem, sizes, pipeline)
    features = pipeline.features_grid
    dim = staging.shape.columns

    def fetch(tile: Array) -> None:
        fetch_piece = functools.partial(block.fetch, lax.rem(tile, sizes.stages), tile)
        pl.when(tile < block.tiles)(lambda: warp.share(sizes.keys // PIECE, fetch_piece))
        warp.commit_copies()

    pl.loop(0, sizes.stages - 1)(fetch)
    own = OwnQueries(warp, block, staging)
    own.stage()
    warp.sync()
    offset_scores = own.scorer.offset_scores(block.reader, features, block.head)
    fits_registers = own.count * max(dim, stages.values.shape.columns) <= 16 * 128
    resident = staging.load(warp.index, features) if fits_registers else None

    def take_tile(tile: Array, carry: tuple[Sums, Softmax]) -> tuple[Sums, Softmax]:
        sums, state = carry
        stage = lax.rem(tile, sizes.stages)
        warp.wait_for_copies(later=sizes.stages - 2)
        warp.sync_block()  # Every warp's piece has landed, and every warp is done with the tile before.
        fetch(tile + sizes.stages - 1)
        if resident is None:
            products = pipeline.staged_scores(stage, staging, offset_scores)
        else:
            products = pipeline.scores(stage, resident, offset_scores)
        state, weights, decay = own.weigh(state, products, tile)
        return pipeline.accumulate(stage, sums, decay, weights, problem.query.dtype), state

    sums = pipeline.empty_sums(own.count, problem.query.dtype, problem.store.values_have_offsets)
    sums, state = lax.fori_loop(0, block.tiles, take_tile, (sums, own.scorer.empty()))
    own.finish(sums, state, results)
