"""Stream-K scheduling: the batch's live keys are shared evenly among the GPU's warps.

The segments are laid end to end on a *line*, row by row. Each takes one *unit* for every tile of stored keys
that its queries see, and one more for its new keys; an empty segment takes a unit all the same. Every warp
takes an equal *stretch* of the line. So a long row is split over many warps, as in Flash-Decoding, and short
rows share a warp. Each warp works this out from the lengths, so one program serves all, and no launch plans.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.mosaic.machine.buffers import PIECE
from jax_kv.backends.mosaic.machine.warp import Warp
from jax_kv.backends.mosaic.problem import Reader, Row
from jax_kv.backends.mosaic.tiles import DecodeTiles

_ROWS_AT_ONCE = 256


class Segment(NamedTuple):
    number: Array
    head: Array
    row: Row
    low: Array  # Its queries see the stored positions low .. high - 1.
    high: Array
    origin: Array  # Its units are origin .. end - 1.
    end: Array


class StreamKSchedule:
    def __init__(self, warp: Warp, reader: Reader, tiles: DecodeTiles, stretches: int):
        self._lanes, self._reader, self._keys = warp.lanes, reader, tiles.keys
        self._batch, self._heads = reader.problem.query.shape[0], reader.problem.store.num_kv_heads
        self._chunk = min(-(-self._batch // 32) * 32, _ROWS_AT_ONCE)
        self._first_costs = self._costs(0)
        self._length = self._fold(lambda total, costs: total + costs.sum(), jnp.int32(0))
        self.share = jnp.maximum(lax.div(self._length + stretches - 1, stretches), tiles.smallest_share)

    def stretch(self, nth: Array) -> tuple[Array, Array]:
        return jnp.minimum(nth * self.share, self._length), jnp.minimum((nth + 1) * self.share, self._length)

    def seek(self, unit: Array) -> Segment:
        """The segment that holds `unit`. Past the end of the line, it is of no use but safe."""

        def count(found: tuple[Array, Array, Array], costs: Array) -> tuple[Array, Array, Array]:
            rows, origin, total = found
            before = total + self._lanes.cumsum(costs) <= unit
            rows += before.astype(jnp.int32).sum()
            return rows, origin + jnp.where(before, costs, 0).sum(), total + costs.sum()

        row, origin, _ = self._fold(count, (jnp.int32(0),) * 3)
        first = self._segment(row * self._heads, origin)
        cost = first.end - origin
        head = lax.div(unit - origin, cost)
        origin += head * cost
        return first._replace(number=first.number + head, head=head, origin=origin, end=origin + cost)

    def after(self, segment: Segment) -> Segment:
        return self._segment(segment.number + 1, segment.end)

    def position(self, segment: Segment, unit: Array) -> Array:
        """Of the first key in a unit of stored keys."""
        return (segment.low & -PIECE) + (unit - segment.origin) * self._keys

    def _segment(self, index: Array, origin: Array) -> Segment:
        row = self._reader.row(jnp.minimum(lax.div(index, self._heads), self._batch - 1))
        low, high, cost = self._extent(row)
        return Segment(index, lax.rem(index, self._heads), row, low, high, origin, origin + cost)

    def _extent(self, row: Row) -> tuple[Array, Array, Array]:
        low, high = row.key_range.visible(0, 0, row.queries)
        high = jnp.minimum(high, row.stored)
        tiles = jnp.where(low < high, lax.div(high - (low & -PIECE) + self._keys - 1, self._keys), 0)
        return low, high, jnp.maximum(tiles, 1) if self._reader.new is None else tiles + 1

    def _costs(self, chunk: Any) -> Array:
        """The units of each row in a chunk of rows."""
        rows = self._lanes.range(self._chunk) + chunk * self._chunk
        _, _, cost = self._extent(self._reader.row(jnp.minimum(rows, self._batch - 1)))
        return jnp.where(rows < self._batch, cost * self._heads, 0)

    def _fold(self, step: Any, value: Any) -> Any:
        value, chunks = step(value, self._first_costs), -(-self._batch // self._chunk)
        if chunks == 1:
            return value
        return lax.fori_loop(1, chunks, lambda chunk, value: step(value, self._costs(chunk)), value)
