"""Which keys each query sees. Every interface puts its options in these terms for the back ends."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache.chunk import Chunk

UNBOUNDED = 2**30  # A window at least this wide hides nothing.

Index = Array | int | tuple[slice, None]  # One row, several, or `[:, None]` for all.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """A query sees the keys that are fewer than `left` positions before it, or fewer than `right` after it.

    Each side is an int32 scalar, which may be traced, or None for no limit. `causal` hides the right side.
    """

    left: Array | None = None
    right: Array | None = None
    causal: bool = dataclasses.field(default=True, metadata={"static": True})

    @property
    def keys_before(self) -> Array | int:
        return _keys_within(self.left)

    @property
    def keys_after(self) -> Array | int:
        return 0 if self.causal else _keys_within(self.right)

    def covers(self, distance: Array) -> Array:
        """`distance` is the query's position less the key's."""
        return (distance <= self.keys_before) & (distance >= -self.keys_after)


def _keys_within(side: Array | None) -> Array | int:
    return UNBOUNDED if side is None else jnp.clip(side, 1, UNBOUNDED + 1) - 1


class ChunkMask(NamedTuple):
    """Which of its own chunk's keys each query sees, in place of the causal rule. Real tokens come first.

    The chunk's keys are stored in order from the row's `origin` on. But key `j`, like query `j`, has the
    position `origin + depths[j]`, and ALiBi and the window measure from there.
    """

    depths: Array  # int32 [B, T]
    stops: Array  # int32 [B, T]: a query sees none of the chunk's keys from this index on
    words: Array  # int32 [B, T, ceil(T / 32)]: a query sees key `j` if bit `j % 32` of word `j // 32` is set

    @classmethod
    def of(cls, chunk: Chunk, window: Window, scores_use_distance: bool) -> "ChunkMask | None":
        """The caller's `chunk_mask`, if any, with the padding and the window applied."""
        if (sees := chunk.chunk_mask) is None:
            return None
        if chunk.scattered:
            sees = chunk.move_padding_last(sees)
            sees = chunk.move_padding_last(sees.swapaxes(1, 2)).swapaxes(1, 2)
        query = lax.broadcasted_iota(jnp.int32, sees.shape, 1)
        key = lax.broadcasted_iota(jnp.int32, sees.shape, 2)
        sees = (sees | (query == key)) & (key < chunk.counts[:, None, None])
        if window.left is None and not scores_use_distance:
            # Nothing measures distances, so a count serves as the depth, and spares the test for a tree.
            depths = jnp.tril(sees, -1).sum(2, dtype=jnp.int32)
        else:
            depths = chunk.move_padding_last(chunk.depths)
        sees &= depths[:, :, None] - depths[:, None] <= window.keys_before
        return cls.pack(sees, depths)

    @classmethod
    def pack(cls, sees: Array, depths: Array) -> "ChunkMask":
        """From bool `[B, T, T]`."""
        batch, tokens, _ = sees.shape
        stops = jnp.where(sees, lax.broadcasted_iota(jnp.int32, sees.shape, 2) + 1, 0).max(2)
        bits = jnp.pad(sees, ((0, 0), (0, 0), (0, -tokens % 32))).reshape(batch, tokens, -1, 32)
        shifted = bits.astype(jnp.int32) << lax.broadcasted_iota(jnp.int32, bits.shape, 3)
        return cls(depths, stops, shifted.sum(3, dtype=jnp.int32))


class Visibility(NamedTuple):
    """Which stored keys each query sees. The real queries of a row come first, at consecutive positions.

    The methods only index the arrays of rows, so they serve inside a kernel too.
    """

    end: Array  # int32 [B]: the row's keys are positions start .. end - 1
    query_counts: Array  # int32 [B]: its number of real queries
    start: Array | None = None  # int32 [B]; None is 0
    origin: Array | None = None  # int32 [B]: the position of its first query; None is end - query_counts
    window: Window = Window()
    chunk_mask: ChunkMask | None = None  # Its `depths` replace the consecutive positions.
    # int32 [B]: the queries are packed as [1, N, H, D], and each row starts here. The rows do not overlap.
    packed_at: Array | None = None

    def first_position(self, row: Index) -> Array:
        """The position of the row's first query."""
        return self.end[row] - self.query_counts[row] if self.origin is None else self.origin[row]

    def key_range(self, row: Index, first: Array | int, stop: Array | int) -> tuple[Array, Array]:
        """The positions seen by the row's real queries among `first .. stop - 1`; (0, 0) if none.

        Under a `chunk_mask`, pass the least of the queries' depths and the greatest of their stops.
        """
        position = self.first_position(row)
        stop = jnp.minimum(stop, self.query_counts[row])
        before = self.window.keys_before
        after = self.window.keys_after
        low = jnp.maximum(0 if self.start is None else self.start[row], position + first - before)
        high = jnp.minimum(self.end[row], position + stop + after)
        some = (first < stop) & (low < high)
        return jnp.where(some, low, 0), jnp.where(some, high, 0)


class TokenVisibility(NamedTuple):
    """The same rule without a cache, where tokens see only each other and stay where the caller put them."""

    positions: Array  # int32 [B, T]
    real: Array  # bool [B, T]
    segment_ids: Array | None  # int [B, T]
    chunk_mask: Array | None  # bool [B, T, T]

    @classmethod
    def of(cls, chunk: Chunk) -> "TokenVisibility":
        sees = chunk.chunk_mask
        if sees is not None:
            sees |= jnp.eye(chunk.tokens, dtype=bool)[None]
        return cls(chunk.positions(None), chunk.real, chunk.segment_ids, sees)

    def seen_by(self, query: "TokenVisibility", window: Window) -> tuple[Array, Array]:
        """For one query in each row: how far behind it each token is, and whether it sees that token."""
        if query.chunk_mask is not None:
            window = dataclasses.replace(window, causal=False)
        distance = query.positions[:, None] - self.positions
        seen = self.real & window.covers(distance)
        if self.segment_ids is not None and query.segment_ids is not None:
            seen &= self.segment_ids == query.segment_ids[:, None]
        if query.chunk_mask is not None:
            seen &= query.chunk_mask
        return distance, seen
