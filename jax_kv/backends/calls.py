"""The checked arguments of one call of `attend` or of flash-attn's function."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_kv.backends.operands import KeyRange, Scoring, Store


class Call(NamedTuple):
    query: Array  # [B, T, H, D]
    key: Array  # [B, T, K, D]
    value: Array  # [B, T, K, D]
    mask: Array | None  # [B, T], in the dtype that it came in
    scoring: Scoring  # Not yet `normalised`.
    window: Array | None  # int32 []
    sinks: Array | None  # [H], or a scalar for all heads
    # A device with a copy of the whole pool has every row's keys and mask, but queries only from this row on.
    first_row: Array | None = None

    def own(self, array: Any) -> Any:
        """The rows of an array `[B, ...]` that there are queries for."""
        if array is None or self.first_row is None:
            return array
        return lax.dynamic_slice_in_dim(array, self.first_row, len(self.query))

    @property
    def real(self) -> Array:
        """bool `[B, T]`: the tokens that are not padding."""
        return jnp.ones(self.key.shape[:2], bool) if self.mask is None else self.mask.astype(bool)

    @property
    def valid(self) -> Array:
        """bool `[B]`: the rows whose arguments make sense. Traced ones could not raise when checked."""
        valid = jnp.ones(len(self.key), bool)
        for positive in (self.window, self.scoring.softcap):
            if positive is not None:
                valid &= positive > 0
        if self.mask is not None and self.mask.dtype != bool:
            valid &= ((self.mask == 0) | (self.mask == 1)).all(1)
        return valid


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlashCall:
    query: Array  # [B, T, H, D]
    new: tuple[Array, Array] | None  # Keys and values [B, added, K, D]
    lengths: Array  # int32 [B], before the append, left padding included
    leftpad: Array | None  # int32 [B]
    rotary: tuple[Array, Array] | None  # Cosines and sines [positions, pairs]
    scoring: Scoring  # Not yet `normalised`.
    # The keys that a query sees before its own position, and after it.
    reach: tuple[int, int] = dataclasses.field(metadata={"static": True})
    # Whether each query is rotated by its own position, rather than by the first query's.
    queries_advance: bool = dataclasses.field(metadata={"static": True})
    interleaved: bool = dataclasses.field(metadata={"static": True})

    @property
    def added(self) -> int:
        return 0 if self.new is None else self.new[0].shape[1]

    def longest(self, store: Store) -> int:
        """The most tokens that a row may have before the call, if all are to have slots and angles."""
        room = store.slots_a_row - self.added
        if self.rotary is None:
            return room
        return min(
            room,
            self.rotary[0].shape[0] - max(self.added, self.query.shape[1] if self.queries_advance else 1),
        )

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
