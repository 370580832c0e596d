"""Prefill: a block takes a tile of a group's queries, over all the keys that they see or over one split.

This form, like FlashAttention-2, runs on every card. The weights stay in a warp's registers between the two
products. `prefill_hopper.py` shares `PrefillBlock` and `WarpQueries`.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.attention.visibility import UNBOUNDED
from jax_kv.backends.gpu import softmax
from jax_kv.backends.gpu.pipeline import HeldQueries, Pipeline, Sums
from jax_kv.backends.gpu.plan import PrefillShape, Task
from jax_kv.backends.gpu.problem import FINISHED, Partials, Results
from jax_kv.backends.gpu.reader import PLANES, QueryPlaces, Reader
from jax_kv.backends.gpu.softmax import RunningSoftmax, Scorer
from jax_kv.backends.gpu.team import Team
from jax_kv.backends.gpu.warp.kernel import PrefillMemory
from jax_kv.backends.gpu.warp.lanes import Grid, Lanes
from jax_kv.backends.gpu.warp.shared import Barriers, Matrices, Scales
from jax_kv.backends.gpu.warp.warp import Warp

Memory = PrefillMemory[Matrices, Scales, Barriers]


class Outputs(NamedTuple):
    """A group that is not split gets its results at once."""

    results: Results
    partials: Partials | None  # None if no merge follows. Prefill's are the last of them.


class PrefillBlock:
    """The queries of a block, and its tiles of keys. It has at least one, though none may be seen."""

    def __init__(self, shape: PrefillShape, warp: Warp, reader: Reader, task: Task, memory: Memory):
        sizes = shape.sizes
        self.shape = shape
        self.warp = warp
        self.reader = reader
        self.task = task
        self.memory = memory
        self.pipeline = Pipeline(
            Team(warp, sizes.warps, sizes.feature_parts), memory.stages, reader.problem.store
        )
        self.row = reader.read_row(task.row)
        own = lax.rem(warp.lanes.range(max(sizes.queries, 32)), sizes.queries)  # Each lane needs a query.
        queries = reader.locate_queries(
            warp.lanes, self.row, task.head, task.query_tile * sizes.queries + own
        )
        self._high = queries.high.max()
        self._low = jnp.minimum(jnp.where(queries.high > 0, queries.low, UNBOUNDED).min(), self._high)
        self._start = reader.piece_of(self.row, self._low)
        tiles = lax.div(self._high - self._start + sizes.keys - 1, sizes.keys)
        if shape.split_tasks:
            share = lax.div(tiles + task.splits - 1, task.splits)
            self._start += task.split * share * sizes.keys
            tiles = jnp.minimum(tiles - task.split * share, share)
        self.tiles = jnp.maximum(tiles, 1)

    def number_queries(self, lanes: Lanes, first: Array | int, count: int) -> Array:
        """The numbers in their group of some of the block's queries."""
        return lanes.range(count) + self.task.query_tile * self.shape.sizes.queries + first

    def locate_queries(self, lanes: Lanes, first: Array | int, count: int) -> QueryPlaces:
        return self.reader.locate_queries(
            lanes, self.row, self.task.head, self.number_queries(lanes, first, count)
        )

    def position_of(self, tile: Array | int) -> Array:
        return self._start + tile * self.shape.sizes.keys

    def fetch(self, pipeline: Pipeline, stage: Array, tile: Array, planes: Sequence[int] = PLANES) -> None:
        live = self._low, self._high
        pipeline.fetch(
            stage, self.reader.stored, self.row.number, self.task.head, self.position_of(tile), live, planes
        )

    def locate_partial(self, partials: Partials, split: Array | int) -> Array:
        """Where the group's partial for a split begins."""
        start = partials.lse.shape[0] - self.shape.partial_queries + self.task.first_partial
        return jnp.asarray(start + split * self.reader.problem.measure_partial(self.row.query_count))

    def record_span(self, partials: Partials) -> None:
        task = self.task
        group = task.row * self.reader.problem.store.num_kv_heads + task.head
        leads = task.query_tile + task.split + self.warp.index == 0
        for side, split in enumerate((0, task.splits - 1)):
            entry = jnp.where(task.splits > 1, self.locate_partial(partials, split), FINISHED[side])
            self.warp.lanes.scatter(partials.spans, 2 * group + side, entry, leads)


class WarpQueries:
    """One warp's queries.

    Unless warps split the features, they pass through shared memory, so that each thread loads 16 bytes at a
    time. The output takes the same way back if it is as wide as the queries.
    """

    def __init__(self, block: PrefillBlock):
        self._warp = block.warp
        self._block = block
        self.count = block.shape.sizes.queries_a_warp
        self._first = block.pipeline.team.query_part * self.count
        grid = block.pipeline.scores_grid
        self.scorer = Scorer(
            block.reader, grid, block.row, block.locate_queries(grid, self._first, self.count)
        )
        self._common_range = self.scorer.find_common_range()

    def _load(self, grid: Grid, columns: int) -> Array:
        queries = self._block.locate_queries(grid, self._first, self.count)
        return self.scorer.apply_sign(self._block.reader.load_queries(grid, queries, columns))

    def hold(self) -> HeldQueries:
        pipeline = self._block.pipeline
        staging = self._block.memory.stages.queries
        if staging is None or pipeline.team.feature_parts > 1:
            return pipeline.hold_queries(lambda part: self._load(part, pipeline.key_width))
        self.stage(staging)
        self._warp.sync()
        fits_registers = self.count * max(pipeline.key_width, pipeline.value_width) <= 16 * 128
        return [staging.load(self._warp.index, pipeline.features_grid)] if fits_registers else staging

    def stage(self, staging: Matrices) -> None:
        wide = self._warp.grid(*staging.shape.lanes)
        staging.store(self._warp.index, self._load(wide, staging.shape.columns), wide)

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

    def finish(self, sums: Sums, state: RunningSoftmax, outputs: Outputs) -> None:
        block = self._block
        first = self._warp.lanes.hide(jnp.asarray(self._first))
        state = self.scorer.apply_scale(state)
        store_results = functools.partial(self._store_results, first, sums, state, outputs.results)
        if not block.shape.split_tasks:
            store_results()
            return
        assert outputs.partials is not None
        store_partial = functools.partial(self._store_partial, first, sums, state, outputs.partials)
        lax.cond(block.task.splits > 1, store_partial, store_results)

    def _to_output(self, sums: Sums, factor: Array) -> Array:
        block = self._block
        return block.pipeline.to_output(sums, factor, block.reader.stored, block.row.number, block.task.head)

    def _store_partial(self, first: Array, sums: Sums, state: RunningSoftmax, partials: Partials) -> None:
        block = self._block
        grid = block.pipeline.features_grid
        index = block.locate_partial(partials, block.task.split) + block.number_queries(
            grid, first, self.count
        )
        exist = block.locate_queries(grid, first, self.count).exist
        out = self._to_output(sums, softmax.to_normaliser(state.row_sum))
        softmax.store_partial(grid, partials, index, exist, state, out)

    def _store_results(self, first: Array, sums: Sums, state: RunningSoftmax, results: Results) -> None:
        warp = self._warp
        block = self._block
        staging = block.memory.stages.queries
        dim = sums.acc.shape[1]
        grid = block.pipeline.features_grid
        queries = block.locate_queries(grid, first, self.count)
        factor = softmax.conclude(
            block.reader, grid, block.row, queries, state, results, first=grid.part == 0
        )
        out = self._to_output(sums, factor)
        if block.reader.problem.ranks is not None:
            out = jnp.where(grid.per_row(queries.real, dim), out, 0)
        if staging is None or grid.parts > 1 or dim != staging.shape.columns:
            grid.store(results.out, queries.vector, queries.exist, out)
            return
        index = lax.div(first, self.count)
        warp.sync()
        staging.store(index, out, grid)
        warp.sync()
        wide = warp.grid(*staging.shape.lanes)
        queries = block.locate_queries(wide, first, self.count)
        wide.store(results.out, queries.vector, queries.exist, staging.load(index, wide))


def prefill(block: PrefillBlock, outputs: Outputs) -> None:
    warp = block.warp
    sizes = block.shape.sizes
    problem = block.reader.problem
    pipeline = block.pipeline

    def fetch(tile: Array) -> None:
        pl.when(tile < block.tiles)(lambda: block.fetch(pipeline, lax.rem(tile, sizes.stages), tile))
        warp.commit_copies()

    pl.loop(0, sizes.stages - 1)(fetch)
    own = WarpQueries(block)
    held = own.hold()
    offset_scores = own.scorer.score_offset(block.reader, pipeline.all_features_grid, block.task.head)

    def take_tile(tile: Array, carry: tuple[Sums, RunningSoftmax]) -> tuple[Sums, RunningSoftmax]:
        sums, state = carry
        stage = lax.rem(tile, sizes.stages)
        warp.wait_for_copies(later=sizes.stages - 2)
        warp.sync_block()  # Every warp's rows have landed, and every warp is done with the tile before.
        fetch(tile + sizes.stages - 1)
        state, weights, decay = own.weigh(state, pipeline.score(stage, held, offset_scores), tile)
        return pipeline.accumulate(stage, sums, decay, weights, problem.query.dtype), state

    sums = pipeline.start_sums(own.count, problem.query.dtype, problem.store.values_have_offsets)
    sums, state = lax.fori_loop(0, block.tiles, take_tile, (sums, own.scorer.start_softmax()))
    own.finish(sums, state, outputs)
