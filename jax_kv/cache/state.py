"""The arrays of a cache. `L` is the number of layers, 1 if they are not stacked."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_kv.cache import pages
from jax_kv.cache.formats import Encoded, storage_dtype
from jax_kv.cache.spec import Spec


class CacheMetadata(NamedTuple):
    """What each row holds. Every array has a leading axis `L`, which `attend` indexes away."""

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


Ledger = CacheMetadata  # Its name in older pickles.


class State(NamedTuple):
    # [P, 2 * L, K, slots, D], where an unpaged row is one page. Pages come first so that a write vmapped
    # over rows happens in place; heads before slots so that a block of keys is contiguous; keys and values
    # share the array so that one launch writes both.
    storage: Encoded
    metadata: CacheMetadata


def empty(spec: Spec, batch_size: int) -> State:
    shape = (spec.num_pages or batch_size, 2 * spec.layers, spec.num_kv_heads, spec.slots)
    data = jnp.zeros((*shape, spec.stored_dim), storage_dtype(spec.dtype, spec.quantize))
    scales = jnp.zeros((*shape, 1), jnp.float32) if spec.quantize else None
    rows = (spec.layers, batch_size)
    pool = None
    if num_pages := spec.num_pages:
        tables = jnp.full((*rows, spec.pages_a_row), pages.NO_PAGE, jnp.int32)
        pool = jax.vmap(lambda table: pages.pool_of(table, num_pages))(tables)
    oldest = jnp.zeros(rows, jnp.int32) if spec.ring else None
    return State(
        Encoded(data, scales), CacheMetadata(jnp.zeros(rows, jnp.int32), jnp.zeros(rows, bool), oldest, pool)
    )


def nbytes(state: State) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
