"""How the batch's live keys are shared among the GPU's teams in decode.

A group has a tile for every `DecodeTiles.keys` stored keys that its queries see, and one more for its new
keys. An empty group has a tile all the same. Each team takes a split of consecutive tiles. It finds its split
from the lengths, so one compiled program serves any lengths, and no launch is spent on planning.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.gpu.reader import Reader, RowView
from jax_kv.backends.gpu.tiles import DecodeTiles
from jax_kv.backends.gpu.warp.warp import Carried, Warp

_ROWS_AT_ONCE = 256


class Group(NamedTuple):
    """A group, and where its tiles come in the schedule's numbering."""

    number: Array
    head: Array
    row: RowView
    low: Array  # Its queries see the stored positions low .. high - 1.
    high: Array
    start: Array  # Its tiles are start .. stop - 1.
    stop: Array


class Split(NamedTuple):
    first: Group  # Holds the first tile. In an empty split it is arbitrary, but safe to read.
    start: Array  # Its tiles are start .. stop - 1.
    stop: Array


class _Passed(NamedTuple):
    """How far a search for a tile has come."""

    rows: Array  # The rows that end before the tile.
    tiles: Array  # Of those rows.
    total: Array  # The tiles of all the rows that have been looked at.


class Schedule(abc.ABC):
    """Numbers the tiles, and cuts them into splits."""

    def __init__(self, reader: Reader, sizes: DecodeTiles):
        self._reader = reader
        self._sizes = sizes
        self._batch = reader.problem.rows
        self._heads = reader.problem.store.num_kv_heads

    @abc.abstractmethod
    def find_split(self, nth: Array) -> Split:
        """The `nth` split of the whole launch."""

    def find_next(self, group: Group) -> Group:
        return self._read_group(group.number + 1, group.stop)

    def position_of(self, group: Group, tile: Array) -> Array:
        """The position of the first key in a tile of stored keys."""
        return self._reader.piece_of(group.row, group.low) + (tile - group.start) * self._sizes.keys

    def _read_group(self, index: Array, start: Array) -> Group:
        row = self._reader.read_row(jnp.minimum(lax.div(index, self._heads), self._batch - 1))
        low, high, group_tiles = self._measure_row(row)
        return Group(index, lax.rem(index, self._heads), row, low, high, start, start + group_tiles)

    def _measure_row(self, row: RowView) -> tuple[Array, Array, Array]:
        """The stored positions `low .. high - 1` that the row's queries see, and the tiles of one group."""
        low, high = row.visibility.key_range(0, 0, row.query_count)
        high = jnp.minimum(high, row.stored)
        keys = self._sizes.keys
        tiles = jnp.where(low < high, lax.div(high - self._reader.piece_of(row, low) + keys - 1, keys), 0)
        return low, high, jnp.maximum(tiles, 1) if self._reader.new is None else tiles + 1

    def _divide(self, tiles: Array, splits: int) -> Array:
        """The tiles of one split."""
        return jnp.maximum(lax.div(tiles + splits - 1, splits), self._sizes.smallest_share)


class FixedSplitSchedule(Schedule):
    """Flash-Decoding: every group is cut into the same number of splits.

    The cuts depend only on the row's own length, which gives batch invariance. The longest row sets the time.
    """

    def __init__(self, reader: Reader, sizes: DecodeTiles, splits: int):
        super().__init__(reader, sizes)
        self._splits = splits  # Of each group.

    def find_split(self, nth: Array) -> Split:
        group = self._read_group(lax.div(nth, self._splits), jnp.int32(0))
        tiles = jnp.where(group.number < self._batch * self._heads, group.stop, 0)
        share = self._divide(tiles, self._splits)
        start = jnp.minimum(lax.rem(nth, self._splits) * share, tiles)
        return Split(group, start, jnp.minimum(start + share, tiles))


class StreamKSchedule(Schedule):
    """Stream-K: the groups are laid end to end, row by row, and their tiles cut into equal splits.

    So a long row is split over many teams, and short rows share a team.
    """

    def __init__(self, warp: Warp, reader: Reader, sizes: DecodeTiles, splits: int):
        super().__init__(reader, sizes)
        self._lanes = warp.lanes
        self._splits = splits
        self._at_once = min(-(-self._batch // 32) * 32, _ROWS_AT_ONCE)
        self._first_counts = self._count_tiles(0)

    def find_split(self, nth: Array) -> Split:
        length = self._fold(lambda total, counts: total + counts.sum(), jnp.int32(0))
        share = self._divide(length, self._splits)
        start = jnp.minimum(nth * share, length)
        stop = jnp.minimum((nth + 1) * share, length)
        return Split(self._seek(start), start, stop)

    def _seek(self, tile: Array) -> Group:
        """The group that holds `tile`."""

        def count(found: _Passed, counts: Array) -> _Passed:
            rows, start, total = found
            before = total + self._lanes.cumsum(counts) <= tile
            rows += before.astype(jnp.int32).sum()
            return _Passed(rows, start + jnp.where(before, counts, 0).sum(), total + counts.sum())

        zero = jnp.int32(0)
        row, start, _ = self._fold(count, _Passed(zero, zero, zero))
        first = self._read_group(row * self._heads, start)
        group_tiles = first.stop - start
        head = lax.div(tile - start, group_tiles)
        start += head * group_tiles
        return first._replace(number=first.number + head, head=head, start=start, stop=start + group_tiles)

    def _count_tiles(self, nth: Array | int) -> Array:
        """The tiles of each row in the `nth` run of rows."""
        rows = self._lanes.range(self._at_once) + nth * self._at_once
        _, _, group_tiles = self._measure_row(self._reader.read_row(jnp.minimum(rows, self._batch - 1)))
        return jnp.where(rows < self._batch, group_tiles * self._heads, 0)

    def _fold(self, fold: Callable[[Carried, Array], Carried], value: Carried) -> Carried:
        """Calls `fold` with the rows' numbers of tiles, for one run of rows after another."""
        value = fold(value, self._first_counts)
        runs = -(-self._batch // self._at_once)
        if runs == 1:
            return value
        return lax.fori_loop(1, runs, lambda nth, value: fold(value, self._count_tiles(nth)), value)
