"""The stages of shared memory through which keys and values stream to the tensor cores."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.backends.gpu.reader import KEYS, PLANES, VALUES, StoreView
from jax_kv.backends.gpu.team import Team
from jax_kv.backends.gpu.tiles import widths_of
from jax_kv.backends.gpu.warp.kernel import PIECE, WIDENED_OVER, Stages
from jax_kv.backends.gpu.warp.lanes import Grid
from jax_kv.backends.gpu.warp.shared import Matrices, Scales
from jax_kv.cache.storage import Store

_SMALLEST_ACC_SCALE = 1e-30

HeldQueries = list[Array] | Matrices  # In registers, or waiting in `Stages.queries`.


class Sums(NamedTuple):
    """Each query's weighted sum of values, which is `acc * acc_scale + offset_weight * key offset`."""

    acc: Array
    # For a quantised cache in float16, where a softmax weight times a small value's scale would underflow.
    # Those products are divided by `acc_scale`, the largest of them so far.
    acc_scale: Array | None = None
    # For a quantised MLA cache: the total weight of the values that are stored less the key offset.
    offset_weight: Array | None = None


class Pipeline:
    """One warp's share of its team's copies into the stages, and its two matmuls on them."""

    def __init__(self, team: Team, stages: Stages[Matrices, Scales], store: Store):
        self.team = team
        self._warp = team.warp
        self._stages = stages
        self._first_peer = team.warp.index - team.feature_part  # Of the warps that hold the same queries.
        self._values = stages.keys if stages.values is None else stages.values
        # The features of a key and of a value that fall to this warp.
        self.key_width, self.value_width = (
            width // team.feature_parts for width in widths_of(store, team.feature_parts)
        )
        self.scores_grid: Grid = self._warp.grid(8, 2)
        self.all_features_grid: Grid = self._warp.grid(8, 4 // stages.keys.shape.dtype.itemsize)
        self.features_grid = self._grid_of_part(team.feature_part)

    def _grid_of_part(self, part: Array | int) -> Grid:
        return dataclasses.replace(self.all_features_grid, parts=self.team.feature_parts, part=part)

    def fetch(
        self,
        stage: Array,
        source: StoreView,
        row: Array,
        head: Array,
        position: Array,
        live: tuple[Array | int, Array],
        planes: Sequence[int] = PLANES,
        slots: Callable[[Array], Array] = lambda nth: nth,
    ) -> None:
        """Starts to copy a tile of keys and values from `position` on, which is the start of a piece.

        Keys outside the `live` positions are not read, and become zeros: a zero weight would not cancel a NaN
        in an unused slot. `slots` maps each key's number in a piece to its source slot, to skip padding.
        """
        buffers = self._stages.keys, self._stages.values
        targets = {plane: target for plane in planes if (target := buffers[plane]) is not None}
        keys = self._stages.keys.shape.rows
        # Where there are fewer pieces than warps, each warp copies some rows of a piece.
        fewest = max(target.shape.lanes[0] for target in targets.values())
        rows = max(fewest, math.gcd(keys // math.gcd(keys, self.team.size), PIECE))

        def fetch_rows(task: Array | int) -> None:
            first_key = task * rows
            piece = first_key if rows == PIECE else first_key & -PIECE
            first = source.locate_key(self._warp.lanes, row, head, position + piece)
            low = live[0] - position - piece
            high = live[1] - position - piece
            for plane, target in targets.items():
                nth = self._warp.grid(*target.shape.lanes).range(rows)
                if rows < PIECE:
                    nth += first_key - piece
                index = first + slots(nth) * source.stride + source.shift_of(plane)
                wanted = (nth >= low) & (nth < high)
                target.copy(
                    stage, first_key, source.matrix_of(plane), index, wanted, source.columns_of(plane)
                )

            @pl.when(self._stages.scales is not None and (rows == PIECE or first_key == piece))
            def _() -> None:
                assert self._stages.scales is not None
                assert source.store.scales is not None
                lane = self._warp.lanes.range(2 * PIECE)
                nth = lax.rem(lane, PIECE)
                index = source.locate_scale(first + slots(nth), lax.div(lane, PIECE))
                self._stages.scales.copy(
                    stage, piece, source.store.scales, index, (nth >= low) & (nth < high)
                )

        self.team.share(keys // rows, fetch_rows)

    def hold_queries(self, load: Callable[[Grid], Array]) -> HeldQueries:
        """`load` gives the queries' features that fall to a grid."""
        loaded = [load(grid) for grid in self._list_grids()]
        staging = self._stages.queries
        if staging is None:
            return loaded
        for grid, queries in zip(self._list_grids(), loaded, strict=True):
            staging.store(self._first_peer + grid.part, queries, grid)
        self._warp.sync()
        return staging

    def score(self, stage: Array, queries: HeldQueries, offset_scores: Array | None) -> Array:
        """`queries @ keys.T`. `offset_scores` are the queries' products with the key offset, if any."""
        warp = self._warp
        keys = self._stages.keys
        products = [
            warp.score(queries[nth], keys, stage, grid)
            if isinstance(queries, list)
            else warp.score_staged(queries, self._first_peer + grid.part, keys, stage, grid)
            for nth, grid in enumerate(self._list_grids())
        ]
        return self._scale_scores(stage, self._add_parts(products), offset_scores)

    def _list_grids(self) -> list[Grid]:
        """The parts of the features over which this warp scores. On a card, that is only its own."""
        team = self.team
        return [self._grid_of_part(part) for part in self._warp.cover(team.feature_part, team.feature_parts)]

    def _add_parts(self, products: list[Array]) -> Array:
        """The sum over the warps that split the features. They add in one order, so all get the same bits.

        The team must synchronise again before the next tile's parts take the place of these.
        """
        exchange = self._stages.products
        if exchange is None:
            return products[0]
        for grid, own in zip(self._list_grids(), products, strict=True):
            exchange.store(self._first_peer + grid.part, own, self.scores_grid)
        self.team.sync()
        peers = [self._first_peer + part for part in range(self.team.feature_parts)]
        return functools.reduce(operator.add, [exchange.load(peer, self.scores_grid) for peer in peers])

    def start_sums(self, rows: int, dtype: np.dtype, values_have_offsets: bool) -> Sums:
        needs_acc_scale = self._stages.scales is not None and dtype == jnp.float16
        acc_scale = self.scores_grid.full(rows, jnp.float32(0)) if needs_acc_scale else None
        offset_weight = self.scores_grid.full(rows, jnp.float32(0)) if values_have_offsets else None
        acc = self.features_grid.zeros(rows, self.value_width)
        return Sums(acc, acc_scale, offset_weight)

    def accumulate(self, stage: Array, sums: Sums, decay: Array, weights: Array, dtype: np.dtype) -> Sums:
        """`sums * decay + weights @ values`, with the weights rounded to `dtype`."""
        acc, acc_scale, offset_weight = sums
        if self._stages.scales is not None:
            scales = self._load_scales(stage, VALUES, len(weights))
            if offset_weight is not None:
                offset_weight = offset_weight * decay + jnp.where(scales < 0, weights, 0).sum(axis=1)
            weights *= scales
        if acc_scale is not None:
            decay *= acc_scale
            acc_scale = jnp.maximum(jnp.maximum(decay, jnp.abs(weights).max(axis=1)), _SMALLEST_ACC_SCALE)
            decay /= acc_scale
            weights *= self.scores_grid.per_row(1 / acc_scale, weights.shape[1])
        acc *= self.features_grid.per_row(decay, acc.shape[1])
        acc = self._warp.accumulate(acc, weights.astype(dtype), self._values, stage, self.features_grid)
        return Sums(acc, acc_scale, offset_weight)

    def to_output(self, sums: Sums, factor: Array, source: StoreView, row: Array, head: Array) -> Array:
        """The weighted sums of the group's values, times a `factor` for each query."""
        grid = self.features_grid
        columns = sums.acc.shape[1]
        out = sums.acc * grid.per_row(factor if sums.acc_scale is None else factor * sums.acc_scale, columns)
        if sums.offset_weight is None:
            return out
        offset = source.load_key_offset(grid, row, head, (len(out), columns))
        return out + grid.per_row(sums.offset_weight * factor, columns) * offset

    def _scale_scores(self, stage: Array, products: Array, offset_scores: Array | None) -> Array:
        if self._stages.scales is None:
            return products
        scales = self._load_scales(stage, KEYS, len(products))
        if offset_scores is None:
            return products * scales
        offset_scores = self.scores_grid.per_row(offset_scores, products.shape[1])
        return products * scales + jnp.where(scales < 0, offset_scores, 0)

    def _load_scales(self, stage: Array, plane: int, rows: int) -> Array:
        """A scale for each score or weight. Scaling those is far cheaper than scaling keys and values."""
        assert self._stages.scales is not None
        scales = self._stages.scales.load(stage, plane, self.scores_grid)
        scales *= WIDENED_OVER[self._stages.keys.shape.dtype.name]
        return self.scores_grid.per_column(scales, rows)
