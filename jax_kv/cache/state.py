"""The arrays of a cache. `L` is the number of layers, 1 if they are not stacked.

Without pages, every array has the rows as its first axis, so that indexing each one selects rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache import pages
from jax_kv.cache.last_step import LastStep
from jax_kv.cache.quantize import Encoded, storage_dtype
from jax_kv.cache.spec import Spec


class LayerMetadata(NamedTuple):
    """One layer's part of `CacheMetadata`, with no axis `L`, and the pool."""

    lengths: Array
    overflowed: Array
    oldest: Array | None
    pool: pages.Pool | None

    @property
    def table(self) -> Array | None:
        return None if self.pool is None else self.pool.table


class CacheMetadata(NamedTuple):
    """What each row holds. The layers have their own lengths and flags, and share the pool."""

    lengths: Array  # int32 [B, L]
    # bool [B, L]: set in the layer that refused the row, and in the layers that `resume` is to leave alone.
    overflowed: Array
    oldest: Array | None  # int32 [B, L]: in a ring, the first position that has not been evicted
    pool: pages.Pool | None
    last_step: Array  # int32 [B, fields]: see `LastStep`
    rotated: Array  # bool [B]: a layer's RoPE takes this row's positions from its length

    @property
    def table(self) -> Array | None:
        return None if self.pool is None else self.pool.table

    @property
    def frozen(self) -> Array:
        """bool `[B]`: a row that one layer refused is frozen in all. So is every row of a scrambled pool."""
        frozen = self.overflowed.any(-1)
        return frozen if self.pool is None else frozen | self.pool.scrambled[..., None]

    def of_layer(self, layer: Array | int) -> LayerMetadata:
        lengths, overflowed, oldest = jax.tree.map(
            lambda array: lax.dynamic_index_in_dim(array, layer, axis=1, keepdims=False),
            (self.lengths, self.overflowed, self.oldest),
        )
        return LayerMetadata(lengths, overflowed, oldest, self.pool)

    def with_layer(self, layer: Array, new: LayerMetadata) -> "CacheMetadata":
        """This metadata with one layer and the pool replaced."""
        lengths, overflowed, oldest = jax.tree.map(
            lambda array, part: lax.dynamic_update_index_in_dim(array, part, layer, axis=1),
            (self.lengths, self.overflowed, self.oldest),
            (new.lengths, new.overflowed, new.oldest),
        )
        return self._replace(lengths=lengths, overflowed=overflowed, oldest=oldest, pool=new.pool)


class State(NamedTuple):
    # [P, planes * L, K, slots, D], where an unpaged row is one page. Pages come first so that a write
    # vmapped over rows happens in place; heads before slots so that a block of keys is contiguous; keys and
    # values share the array so that one launch writes both.
    storage: Encoded
    metadata: CacheMetadata
    # float32 [B, L, K, D] if quantised: see `quantize.py`. A row's first token in a layer sets its offsets.
    key_offsets: Array | None = None


def offsets_shape(spec: Spec, batch_size: int) -> tuple[int, int, int, int]:
    return batch_size, spec.layers, spec.stored_heads, spec.padded(spec.head_dim)


def empty(spec: Spec, batch_size: int) -> State:
    shape = spec.storage_shape(batch_size)
    data = jnp.zeros((*shape, spec.stored_dim), storage_dtype(spec.dtype, spec.quantize))
    scales = jnp.zeros((*shape, len(spec.joined_dims)), jnp.float32) if spec.quantize else None
    rows = (batch_size, spec.layers)
    pool = None
    if spec.num_pages:
        table = jnp.full((batch_size, spec.pages_a_row), pages.NO_PAGE, jnp.int32)
        pool = pages.pool_of(table, spec.num_pages)
    oldest = jnp.zeros(rows, jnp.int32) if spec.ring else None
    metadata = CacheMetadata(
        lengths=jnp.zeros(rows, jnp.int32),
        overflowed=jnp.zeros(rows, bool),
        oldest=oldest,
        pool=pool,
        last_step=jnp.zeros((batch_size, len(LastStep._fields)), jnp.int32),
        rotated=jnp.zeros(batch_size, bool),
    )
    offsets = jnp.zeros(offsets_shape(spec, batch_size), jnp.float32) if spec.quantize else None
    return State(Encoded(data, scales), metadata, offsets)
