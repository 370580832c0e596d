"""The stages of shared memory through which keys and values stream to the tensor cores."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_kv.backends.gpu.reader import KEYS, PLANES, VALUES, StoreView
from jax_kv.backends.gpu.warp.kernel import PIECE, WIDENED_OVER, Stages
from jax_kv.backends.gpu.warp.lanes import Grid
from jax_kv.backends.gpu.warp.shared import Matrices, Scales
from jax_kv.backends.gpu.warp.warp import Warp

_SMALLEST_ACC_SCALE = 1e-30


class Sums(NamedTuple):
    """Each query's weighted sum of values, which is `acc * acc_scale + offset_weight * key offset`."""

    acc: Array
    # For a quantised cache in float16, where a softmax weight times a small value's scale would underflow.
    # Those products are divided by `acc_scale`, the largest of them so far.
    acc_scale: Array | None = None
    # For a quantised MLA cache: the total weight of the values that are stored less the key offset.
    offset_weight: Array | None = None


class Pipeline:
    """One warp's copies into the stages, and its two matmuls on them."""

    def __init__(self, warp: Warp, stages: Stages[Matrices, Scales]):
        self._warp = warp
        self._stages = stages
        self.scores_grid: Grid = warp.grid(8, 2)
        self.features_grid: Grid = warp.grid(8, 4 // stages.keys.shape.dtype.itemsize)

    def fetch(
        self,
        stage: Array,
        piece: Array | int,
        source: StoreView,
        row: Array,
        head: Array,
        position: Array,
        live: tuple[Array | int, Array],
        planes: Sequence[int] = PLANES,
        slots: Callable[[Array], Array] = lambda nth: nth,
    ) -> None:
        """Starts to copy 16 keys and values from `position` on, which is a multiple of 16.

        Keys outside the `live` positions are not read, and become zeros: a zero weight would not cancel a NaN
        in an unused slot. `slots` maps each key's number in the piece to its source slot, to skip padding.
        """
        first = source.locate_key(self._warp.lanes, row, head, position)
        low = live[0] - position
        high = live[1] - position
        for plane in planes:
            target = self._stages.keys if plane == KEYS else self._stages.values
            nth = self._warp.grid(*target.shape.lanes).range(PIECE)
            index = first + slots(nth) * source.stride + source.shift_of(plane)
            wanted = (nth >= low) & (nth < high)
            target.copy(stage, piece * PIECE, source.matrix_of(plane), index, wanted, source.column_of(plane))
        if self._stages.scales is not None:
            assert source.store.scales is not None
            lane = self._warp.lanes.range(2 * PIECE)
            nth = lax.rem(lane, PIECE)
            index = source.locate_scale(first + slots(nth), lax.div(lane, PIECE))
            first_key = piece * PIECE
            wanted = (nth >= low) & (nth < high)
            self._stages.scales.copy(stage, first_key, source.store.scales, index, wanted)

    def score(self, stage: Array, queries: Array, offset_scores: Array | None) -> Array:
        """`queries @ keys.T`. `offset_scores` are the queries' products with the key offset, if any."""
        return self._scale_scores(stage, self._warp.score(queries, self._stages.keys, stage), offset_scores)

    def score_staged(self, stage: Array, staging: Matrices, offset_scores: Array | None) -> Array:
        """`score`, for queries that wait in this warp's stage of `staging`."""
        products = self._warp.score_staged(staging, self._warp.index, self._stages.keys, stage)
        return self._scale_scores(stage, products, offset_scores)

    def start_sums(self, rows: int, dtype: np.dtype, values_have_offsets: bool) -> Sums:
        needs_acc_scale = self._stages.scales is not None and dtype == jnp.float16
        acc_scale = self.scores_grid.full(rows, jnp.float32(0)) if needs_acc_scale else None
        offset_weight = self.scores_grid.full(rows, jnp.float32(0)) if values_have_offsets else None
        acc = self.features_grid.zeros(rows, self._stages.values.shape.columns)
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
        acc = self._warp.accumulate(acc, weights.astype(dtype), self._stages.values, stage)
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
