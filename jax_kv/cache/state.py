"""The arrays of a cache. `L` is the number of layers, 1 if they are not stacked."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache import pages
from jax_kv.cache.formats import Encoded, storage_dtype
from jax_kv.cache.spec import Spec


class CacheMetadata(NamedTuple):
    """What each row holds. The layers have their own lengths and flags, and share the pool."""

    lengths: Array  # int32 [L, B]
    overflowed: Array  # bool [L, B]: set in the layer that refused the row
    oldest: Array | None  # int32 [L, B]: in a ring, the first position that has not been evicted
    pool: pages.Pool | None

    @property
    def table(self) -> Array | None:
        return None if self.pool is None else self.pool.table

    @property
    def frozen(self) -> Array:
        """bool `[B]`: a row that one layer refused is frozen in all."""
        return self.overflowed.any(-2)

    def of_layer(self, layer: Array | int) -> "CacheMetadata":
        """One layer's metadata, without the axis `L`, and the pool."""
        own = jax.tree.map(
            lambda array: lax.dynamic_index_in_dim(array, layer, keepdims=False), self._replace(pool=None)
        )
        return own._replace(pool=self.pool)

    def with_layer(self, layer: Array, new: "CacheMetadata") -> "CacheMetadata":
        """This metadata with one layer and the pool replaced. `new` has the form that `of_layer` gives."""
        layers = jax.tree.map(
            lambda array, part: lax.dynamic_update_index_in_dim(array, part, layer, 0),
            self._replace(pool=None),
            new._replace(pool=None),
        )
        return layers._replace(pool=new.pool)


class State(NamedTuple):
    # [P, planes * L, K, slots, D], where an unpaged row is one page. Pages come first so that a write
    # vmapped over rows happens in place; heads before slots so that a block of keys is contiguous; keys and
    # values share the array so that one launch writes both.
    storage: Encoded
    metadata: CacheMetadata
    # float32 [L, B, K, D] if quantised: see `formats.py`. A row's first token in a layer sets its offsets.
    key_offsets: Array | None = None


def offsets_shape(spec: Spec, batch_size: int) -> tuple[int, int, int, int]:
    return spec.layers, batch_size, spec.stored_heads, spec.padded(spec.head_dim)


def empty(spec: Spec, batch_size: int) -> State:
    shape = spec.storage_shape(batch_size)
    data = jnp.zeros((*shape, spec.stored_dim), storage_dtype(spec.dtype, spec.quantize))
    scales = jnp.zeros((*shape, len(spec.joined_dims)), jnp.float32) if spec.quantize else None
    rows = (spec.layers, batch_size)
    pool = None
    if spec.num_pages:
        table = jnp.full((batch_size, spec.pages_a_row), pages.NO_PAGE, jnp.int32)
        pool = pages.pool_of(table, spec.num_pages)
    oldest = jnp.zeros(rows, jnp.int32) if spec.ring else None
    metadata = CacheMetadata(jnp.zeros(rows, jnp.int32), jnp.zeros(rows, bool), oldest, pool)
    offsets = jnp.zeros(offsets_shape(spec, batch_size), jnp.float32) if spec.quantize else None
    return State(Encoded(data, scales), metadata, offsets)
