"""How the batch's live keys are shared among the GPU's warps.

A segment takes one *unit* for every tile of stored keys that its queries see, and one more for its new keys;
an empty segment takes a unit all the same. Each warp takes a *stretch* of consecutive units. The warp finds
its stretch from the lengths, so one compiled program serves any lengths, and no launch is spent on planning.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.gpu.loops import Carry
from jax_kv.backends.gpu.problem import Reader, Row
from jax_kv.backends.gpu.tiles import DecodeTiles
from jax_kv.backends.gpu.warp.warp import Warp

_ROWS_AT_ONCE = 256


class Segment(NamedTuple):
    number: Array
    head: Array
    row: Row
    low: Array  # Its queries see the stored positions low .. high - 1.
    high: Array
    origin: Array  # Its units are origin .. end - 1.
    end: Array


class Stretch(NamedTuple):
    first: Segment  # Holds the first unit. In an empty stretch it is arbitrary, but safe to read.
    start: Array  # Its units are start .. stop - 1.
    stop: Array


class Schedule(abc.ABC):
    def __init__(self, reader: Reader, tiles: DecodeTiles):
        self._reader = reader
        self._tiles = tiles
        self._batch = reader.problem.query.shape[0]
        self._heads = reader.problem.store.num_kv_heads

    @abc.abstractmethod
    def stretch(self, nth: Array) -> Stretch: ...

    def after(self, segment: Segment) -> Segment:
        return self._segment(segment.number + 1, segment.end)

    def position(self, segment: Segment, unit: Array) -> Array:
        """The position of the first key in a unit of stored keys."""
        return self._reader.piece_of(segment.row, segment.low) + (unit - segment.origin) * self._tiles.keys

    def _segment(self, index: Array, origin: Array) -> Segment:
        row = self._reader.row(jnp.minimum(lax.div(index, self._heads), self._batch - 1))
        low, high, cost = self._extent(row)
        return Segment(index, lax.rem(index, self._heads), row, low, high, origin, origin + cost)

    def _extent(self, row: Row) -> tuple[Array, Array, Array]:
        """The stored positions `low .. high - 1` that the row's queries see, and the units of one segment."""
        low, high = row.visibility.key_range(0, 0, row.queries)
        high = jnp.minimum(high, row.stored)
        keys = self._tiles.keys
        tiles = jnp.where(low < high, lax.div(high - self._reader.piece_of(row, low) + keys - 1, keys), 0)
        return low, high, jnp.maximum(tiles, 1) if self._reader.new is None else tiles + 1

    def _share(self, units: Array, warps: int) -> Array:
        return jnp.maximum(lax.div(units + warps - 1, warps), self._tiles.smallest_share)


class FixedSplitSchedule(Schedule):
    """Flash-Decoding: every segment is cut into the same number of stretches.

    The cuts depend only on the row's own length, which gives batch invariance. The longest row sets the time.
    """

    def __init__(self, reader: Reader, tiles: DecodeTiles, splits: int):
        super().__init__(reader, tiles)
        self._splits = splits

    def stretch(self, nth: Array) -> Stretch:
        segment = self._segment(lax.div(nth, self._splits), jnp.int32(0))
        units = jnp.where(segment.number < self._batch * self._heads, segment.end, 0)
        share = self._share(units, self._splits)
        start = jnp.minimum(lax.rem(nth, self._splits) * share, units)
        return Stretch(segment, start, jnp.minimum(start + share, units))


class StreamKSchedule(Schedule):
    """Stream-K: the segments are laid end to end, row by row, and their units cut into equal stretches.

    So a long row is split over many warps, and short rows share a warp.
    """

    def __init__(self, warp: Warp, reader: Reader, tiles: DecodeTiles, stretches: int):
        super().__init__(reader, tiles)
        self._lanes = warp.lanes
        self._stretches = stretches
        self._chunk = min(-(-self._batch // 32) * 32, _ROWS_AT_ONCE)
        self._first_costs = self._costs(0)

    def stretch(self, nth: Array) -> Stretch:
        length = self._fold(lambda total, costs: total + costs.sum(), jnp.int32(0))
        share = self._share(length, self._stretches)
        start = jnp.minimum(nth * share, length)
        stop = jnp.minimum((nth + 1) * share, length)
        return Stretch(self._seek(start), start, stop)

    def _seek(self, unit: Array) -> Segment:
        """The segment that holds `unit`."""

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

    def _costs(self, chunk: Array | int) -> Array:
        """The units of each row in a chunk of rows."""
        rows = self._lanes.range(self._chunk) + chunk * self._chunk
        _, _, cost = self._extent(self._reader.row(jnp.minimum(rows, self._batch - 1)))
        return jnp.where(rows < self._batch, cost * self._heads, 0)

    def _fold(self, step: Callable[[Carry, Array], Carry], value: Carry) -> Carry:
        """Folds `step` over the costs of each chunk of rows."""
        value = step(value, self._first_costs)
        chunks = -(-self._batch // self._chunk)
        if chunks == 1:
            return value
        return lax.fori_loop(1, chunks, lambda chunk, value: step(value, self._costs(chunk)), value)
