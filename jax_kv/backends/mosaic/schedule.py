"""Stream-K scheduling: the batch's live tiles are shared evenly over the GPU's blocks.

An *item* is one query tile of one row, and a *segment* is an item for one key/value head. The segments are
laid end to end, head by head, on a *line*. Each takes `segment_overhead` units for starting it, then one unit
for each key tile that it sees. Every block takes an equal stretch of the line, so a long row is split over
many blocks, as in Flash-Decoding, and short rows share a block.

Everything here is scalar arithmetic and indexing, so it runs on arrays and, in a kernel, on references.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.mosaic.tiles import Gpu, Tiles, choose
from jax_kv.backends.operands import KeyRange, Store


class LaunchShape(NamedTuple):
    """The static shape of a launch."""

    batch: int
    kv_heads: int
    group: int
    query_tiles: int  # For each row and key/value head.
    tiles: Tiles
    blocks: int

    @property
    def items(self) -> int:
        return self.batch * self.query_tiles

    @property
    def segments(self) -> int:
        return self.kv_heads * self.items

    @property
    def scans_itself(self) -> bool:
        """Whether the items are so few that each block finds their ends itself, which saves a launch."""
        return self.query_tiles == 1 and self.batch <= 64

    def row(self, item: Array) -> Array:
        return lax.div(item, self.query_tiles)

    def first_query(self, item: Array) -> Array:
        """Queries are packed token by token, each token's whole group together."""
        return lax.rem(item, self.query_tiles) * self.tiles.block_q

    def visible(self, key_range: KeyRange, item: Array) -> tuple[Array, Array]:
        first = self.first_query(item)
        stop = lax.div(first + self.tiles.block_q + self.group - 1, self.group)
        return key_range.visible(self.row(item), lax.div(first, self.group), stop)

    def cost(self, key_range: KeyRange, item: Array) -> Array:
        """The units of each of the item's segments. An item that sees nothing is free."""
        (low, high), keys = self.visible(key_range, item), self.tiles.block_k
        return jnp.where(
            high > 0, self.tiles.segment_overhead + lax.div(high + keys - 1, keys) - lax.div(low, keys), 0
        )


def plan(gpu: Gpu, query: Any, store: Store, sizes: Tiles | None = None) -> LaunchShape:
    batch, tokens, heads, _ = query.shape
    sizes, group = sizes or choose(gpu, query, store), heads // store.num_kv_heads
    assert sizes is not None
    query_tiles = -(-tokens * group // sizes.block_q)
    return LaunchShape(
        batch, store.num_kv_heads, group, query_tiles, sizes, gpu.multiprocessors * sizes.resident
    )


def item_ends(launch: LaunchShape, key_range: KeyRange) -> Array:
    """int32 `[items]`: where each item ends in a head's part of the line."""
    return jnp.cumsum(launch.cost(key_range, jnp.arange(launch.items, dtype=jnp.int32)))


class Cursor(NamedTuple):
    """A key tile on the line."""

    unit: Array
    segment_end: Array
    head: Array
    item: Array
    tile: Array  # It holds positions from tile * keys on.


class StreamKSchedule:
    def __init__(self, launch: LaunchShape, key_range: KeyRange, ends: Any):
        self.launch, self._key_range, self._ends = launch, key_range, ends
        self._head_length = ends[launch.items - 1]
        self.length = self._head_length * launch.kv_heads
        self._share = jnp.maximum(lax.div(self.length, launch.blocks), launch.tiles.smallest_share)
        # This many blocks take one unit more.
        self._longer = jnp.maximum(self.length - self._share * launch.blocks, 0)

    def start_of(self, block: Any) -> Array:
        return jnp.minimum(block * self._share + jnp.minimum(block, self._longer), self.length)

    def block_at(self, unit: Array) -> Array:
        return jnp.maximum(lax.div(unit, self._share + 1), lax.div(unit - self._longer, self._share))

    def tiles_of(self, head: Array, item: Array) -> tuple[Array, Array]:
        """The units that a segment's key tiles take. The range is empty or reversed if it has none."""
        offset = head * self._head_length
        before = jnp.where(item > 0, self._ends[jnp.maximum(item - 1, 0)], 0)
        return offset + before + self.launch.tiles.segment_overhead, offset + self._ends[item]

    def seek(self, unit: Array) -> Cursor:
        """The first key tile at or after `unit`. Past the end of the line, `unit` is too."""
        head_length = jnp.maximum(self._head_length, 1)
        head, offset = lax.div(unit, head_length), lax.rem(unit, head_length)

        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = lax.div(low + high, 2)
            after = self._ends[middle] <= offset
            return jnp.where(after, jnp.minimum(middle + 1, high), low), jnp.where(after, high, middle)

        last = self.launch.items - 1
        item, _ = lax.fori_loop(0, last.bit_length(), halve, (jnp.int32(0), jnp.int32(last)))
        first, end = self.tiles_of(head, item)
        unit = jnp.maximum(unit, first)
        low, _ = self.launch.visible(self._key_range, item)
        return Cursor(unit, end, head, item, lax.div(low, self.launch.tiles.block_k) + unit - first)

    def next(self, cursor: Cursor) -> Cursor:
        unit = cursor.unit + 1
        return lax.cond(
            unit < cursor.segment_end,
            lambda: cursor._replace(unit=unit, tile=cursor.tile + 1),
            lambda: self.seek(unit),
        )

    def segment(self, head: Array, item: Array) -> Array:
        return head * self.launch.items + item
