"""The stages of shared memory through which keys and values stream to the tensor cores."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.mosaic.machine.buffers import PIECE, WIDENED_OVER, Stages
from jax_kv.backends.mosaic.machine.lanes import Grid
from jax_kv.backends.mosaic.machine.warp import Warp
from jax_kv.backends.mosaic.vectors import KEYS, PLANES, VALUES, Vectors

_SMALLEST_UNIT = 1e-30


class Sums(NamedTuple):
    """Each query's weighted sum of values, in multiples of its `unit` if it has one.

    In float16, a weight times a small value's scale would underflow. So it is taken over the largest so far.
    """

    acc: Array
    unit: Array | None


class Pipeline:
    def __init__(self, warp: Warp, stages: Stages):
        self._warp, self._stages = warp, stages
        self.scores_grid = warp.grid(8, 2)
        self.features_grid: Grid = warp.grid(8, 4 // stages.keys.shape.dtype.itemsize)

    def fetch(
        self,
        stage: Array,
        piece: Any,
        source: Vectors,
        segment: tuple[Array, Array],
        position: Array,
        live: tuple[Any, Array],
        planes: Sequence[int] = PLANES,
        slots: Callable[[Array], Array] = lambda nth: nth,
    ) -> None:
        """Starts to copy 16 keys and values from `position` on, which is a multiple of 16.

        Those outside the `live` positions are not read, and become zeros: a zero weight would not cancel a
        NaN in an unused slot. `slots` may skip some of the source's.
        """
        first = source.key_index(self._warp.lanes, *segment, position)
        low, high = (bound - position for bound in live)
        for plane in planes:
            target = self._stages[plane]
            nth = self._warp.grid(*target.shape.lanes).range(PIECE)
            index, wanted = (
                first + slots(nth) * source.stride + source.offset(plane),
                (nth >= low) & (nth < high),
            )
            target.copy(stage, piece * PIECE, source.matrix(plane), index, wanted, source.column(plane))
        if self._stages.scales is not None:
            lane = self._warp.lanes.range(2 * PIECE)
            nth = lax.rem(lane, PIECE)
            index = source.scale_index(first + slots(nth), lax.div(lane, PIECE))
            self._stages.scales.copy(
                stage, piece * PIECE, source.store.scales, index, (nth >= low) & (nth < high)
            )

    def scores(self, stage: Array, queries: Array) -> Array:
        return self._scaled(stage, KEYS, self._warp.scores(queries, self._stages.keys, stage))

    def staged_scores(self, stage: Array, staging: Any) -> Array:
        """For queries that wait in this warp's stage of `staging`."""
        products = self._warp.staged_scores(staging, self._warp.index, self._stages.keys, stage)
        return self._scaled(stage, KEYS, products)

    def no_sums(self, rows: int, dtype: Any) -> Sums:
        needs_unit = self._stages.scales is not None and dtype == jnp.float16
        unit = self.scores_grid.full(rows, jnp.float32(0)) if needs_unit else None
        return Sums(self.features_grid.zeros(rows, self._stages.values.shape.columns), unit)

    def accumulate(self, stage: Array, sums: Sums, decay: Array, weights: Array, dtype: Any) -> Sums:
        """`sums * decay + weights @ values`, with the weights rounded to `dtype`."""
        (acc, unit), weights = sums, self._scaled(stage, VALUES, weights)
        if unit is not None:
            decay *= unit
            unit = jnp.maximum(jnp.maximum(decay, weights.max(axis=1)), _SMALLEST_UNIT)
            decay, weights = decay / unit, weights * self.scores_grid.per_row(1 / unit, weights.shape[1])
        acc *= self.features_grid.per_row(decay, acc.shape[1])
        return Sums(self._warp.accumulate(acc, weights.astype(dtype), self._stages.values, stage), unit)

    def times(self, sums: Sums, factor: Array) -> Array:
        factor = factor if sums.unit is None else factor * sums.unit
        return sums.acc * self.features_grid.per_row(factor, sums.acc.shape[1])

    def _scaled(self, stage: Array, plane: int, matrix: Array) -> Array:
        """A quantised vector's scale multiplies its score or its weight, which are far fewer numbers."""
        if self._stages.scales is None:
            return matrix
        scales = self._stages.scales.load(stage, plane, self.scores_grid)
        scales *= WIDENED_OVER[self._stages.keys.shape.dtype.name]
        return matrix * self.scores_grid.per_column(scales, len(matrix))
