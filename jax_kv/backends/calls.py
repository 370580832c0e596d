"""The checked arguments of one call of `attend` or of `flash_attn_with_kvcache`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_kv import checks
from jax_kv.backends.operands import Attended, ChunkMask, KeyRange, Scoring, Store
from jax_kv.cache import append
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State


class Call(NamedTuple):
    """A call of `attend`."""

    query: Array  # [B, T, H, D], or [1, N, H, D] if the chunk is packed
    key: Array | None  # [B, T, K, D]. None only reads: the queries are then their row's last tokens.
    value: Array | None  # [B, T, K, value_dim]. None if there is no key, or if the keys hold the values.
    chunk: Chunk
    scoring: Scoring  # Before `normalised`.
    window: Array | None  # int32 []
    ahead: Array | None  # int32 [1]: as in `KeyRange`. None is causal.
    sinks: Array | None  # [H], or a scalar for all heads
    # A device with a copy of the whole pool has every row's keys, but queries only for this run of rows.
    rows: Array | None = None

    def own(self, array: Any) -> Any:
        """The rows of an array `[B, ...]` that there are queries for."""
        if array is None or self.rows is None:
            return array
        return lax.dynamic_slice_in_dim(array, self.rows[0], len(self.rows))

    def own_offsets(self, offsets: Array | None, layer: Array) -> Array | None:
        """`Store.key_offsets`: this layer's `own` rows of the cache's key offsets `[B, L, K, D]`."""
        return (
            None if offsets is None else self.own(lax.dynamic_index_in_dim(offsets, layer, 1, keepdims=False))
        )

    @property
    def own_chunk(self) -> Chunk:
        return self.chunk if self.rows is None else self.chunk.of_rows(self.rows)

    @property
    def valid(self) -> Array:
        """bool `[B]`: the rows whose arguments are valid. Traced arguments could not raise."""
        valid = self.chunk.valid
        for positive in (self.window, self.scoring.softcap):
            if positive is not None:
                valid &= positive > 0
        return valid

    @property
    def causal(self) -> bool:
        return self.ahead is None

    def admitted_queries(self, spec: Spec, state: State, layer: Array) -> tuple[State, Array]:
        """`append.admit_queries`, for a call with no key."""
        # Only a window, which every ring has, or a soft cap can refuse a read whose write was accepted.
        mid_step = self.causal and (self.window is not None or self.scoring.softcap is not None)
        metadata, counts = append.admit_queries(
            spec, state.metadata, layer, self.chunk, self.window, self.valid, mid_step
        )
        return state._replace(metadata=metadata), counts

    def key_range(self, end: Array, queries: Any) -> KeyRange:
        """What the queries see, when they are the last of their rows' `end` tokens."""
        chunk = self.own_chunk
        window_size = None if self.window is None else self.window[None]
        key_range = KeyRange(end, queries, window_size=window_size, ahead=self.ahead)
        if chunk.packing is not None:
            return key_range._replace(packed_at=chunk.packing.starts)
        if chunk.chunk_mask is None:
            return key_range
        sees = chunk.chunk_mask
        if chunk.scattered:
            sees = chunk.move_padding_last(chunk.move_padding_last(sees).swapaxes(1, 2)).swapaxes(1, 2)
        query, key = (lax.broadcasted_iota(jnp.int32, sees.shape, axis) for axis in (1, 2))
        sees = (sees | (query == key)) & (key < chunk.counts[:, None, None])
        if self.window is None and self.scoring.slopes is None:
            # Nothing measures distances, so a count serves as the depth, and spares the test for a tree.
            depths = jnp.tril(sees, -1).sum(2, dtype=jnp.int32)
        else:
            depths = chunk.move_padding_last(chunk.depths)
        sees &= depths[:, :, None] - depths[:, None] <= key_range.window().left
        return key_range._replace(chunk_mask=ChunkMask.of(sees, depths))

    def finished(self, attended: Attended, served: Array) -> Attended:
        """What the caller gets, from a back end's results for the rows that were `served`, bool `[B]`."""
        chunk = self.own_chunk
        out, lse = map(chunk.restore_token_order, attended)
        if self.sinks is not None:  # What a back end left at padding must not reach the sinks' gradient.
            known = (chunk.real & chunk.broadcast_to_tokens(served))[..., None]
            out = jnp.where(known[..., None], out, 0)
            lse = jnp.where(known, lse, 0)
        return self.blanked(Attended(out, lse).with_sinks(self.sinks), served)

    def blanked(self, attended: Attended, served: Array) -> Attended:
        """The results with 0 and -inf at padding, and NaN in the rows that were not `served`."""
        chunk = self.own_chunk
        out, lse = attended
        real = chunk.real[..., None]
        refused = chunk.broadcast_to_tokens(~served & (chunk.counts > 0))[..., None]
        out = jnp.where(real[..., None], checks.fill_nan(out, refused[..., None]), 0)
        return Attended(out, jnp.where(real, checks.fill_nan(lse, refused), -jnp.inf))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlashCall:
    """A call of `flash_attn_with_kvcache`."""

    query: Array  # [B, T, H, D]
    new: tuple[Array, Array] | None  # Keys and values [B, added, K, D]
    lengths: Array  # int32 [B], before the append, left padding included
    leftpad: Array | None  # int32 [B]
    rotary: tuple[Array, Array] | None  # Cosines and sines [positions, pairs]
    scoring: Scoring  # Before `normalised`.
    # The keys that a query sees before its own position, and after it.
    reach: tuple[int, int] = dataclasses.field(metadata={"static": True})
    # Whether each query is rotated by its own position, rather than by the first query's.
    queries_advance: bool = dataclasses.field(metadata={"static": True})
    interleaved: bool = dataclasses.field(metadata={"static": True})

    @property
    def added(self) -> int:
        """The new tokens of each row."""
        return 0 if self.new is None else self.new[0].shape[1]

    def longest(self, store: Store) -> int:
        """The most tokens that a row may have before the call, if all are to have slots and angles."""
        room = store.slots_a_row - self.added
        if self.rotary is None:
            return room
        rotated = max(self.added, self.query.shape[1] if self.queries_advance else 1)
        return min(room, self.rotary[0].shape[0] - rotated)

    def key_range(self, end: Array, queries: Any) -> KeyRange:
        window_size, ahead = (
            jnp.asarray(np.array([count], np.int32)) for count in (self.reach[0] + 1, self.reach[1])
        )
        return KeyRange(end, queries, self.leftpad, window_size=window_size, ahead=ahead)


class FlashResults(NamedTuple):
    out: Array
    lse: Array  # float32 [B, H, T]
    store: Store
    fits: Array  # bool [B]. The other rows were not written, and their results are NaN.
