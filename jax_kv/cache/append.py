"""Appending to one layer: deciding which rows have room, then writing their tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache import addressing, padding, pages, storage
from jax_kv.cache.formats import Encoded
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import CacheMetadata

_LONGEST_RING = 2**30 - 1  # Positions stay clear of the ends of int32.


class Plan(NamedTuple):
    """One layer's metadata after an append, and what has to be written."""

    after: CacheMetadata
    counts: Array  # int32 [B]: the tokens taken, 0 for a row that was refused
    copies: pages.PageCopies | None


def plan(
    spec: Spec, metadata: CacheMetadata, counts: Array, tokens: int, window: Array | None, valid: Array
) -> Plan:
    """Admits `counts` (at most `tokens`) to each `valid` row that has room, and flags the others.

    `metadata` is one layer's, from `CacheMetadata.of_layer`.
    """
    lengths, oldest, pool, copies = metadata.lengths, metadata.oldest, metadata.pool, None
    admitted = valid & fits(spec, lengths, oldest, counts, window)
    if pool is not None:
        pool, served, copies = pages.extend(pool, lengths, jnp.where(admitted, counts, 0), tokens, spec.slots)
        admitted &= served
    # Each result follows from the one before, which XLA makes one GPU launch even for a single row.
    taken = jnp.where(admitted, counts, 0)
    ends = lengths + taken
    overflowed = metadata.overflowed | (ends != lengths + counts)
    if oldest is not None:
        oldest = jnp.maximum(oldest, ends - spec.capacity)
    # The barrier keeps later steps from reading the old metadata, so that XLA can update it without a copy.
    return lax.optimization_barrier(Plan(CacheMetadata(ends, overflowed, oldest, pool), taken, copies))


def fits(spec: Spec, lengths: Array, oldest: Array | None, counts: Array, window: Array | None) -> Array:
    """Whether rows have room, leaving pages aside. It is elementwise, since a GPU kernel calls it too."""
    if oldest is None:
        return lengths + counts <= spec.capacity
    assert window is not None
    kept = jnp.maximum(lengths - window + 1, 0) >= oldest
    return kept & (window <= spec.capacity) & (lengths + counts <= _LONGEST_RING)


def evicts_own_window(spec: Spec, tokens: int) -> bool:
    """Whether writing this many tokens to a ring could overwrite keys that the first of them sees."""
    return spec.ring and spec.capacity + tokens - 1 > spec.slots


def packed(spec: Spec, key: Array, value: Array, real: Array | None) -> Encoded:
    """`[B, T, K, D]` twice, as `[B, 2, K, T, D]` in the cache's format, with the `real` tokens first."""
    if real is not None:
        order = padding.real_first(real)
        key, value = padding.reorder(key, order), padding.reorder(value, order)
    return storage.pack(spec, jnp.stack([key, value], axis=1).swapaxes(2, 3))


def write(spec: Spec, stored: Encoded, layer: Array, plan: Plan, new: Encoded) -> Encoded:
    """Carries out a plan: its page copies, then its tokens."""
    if plan.copies is not None:
        stored = storage.copy_pages(stored, plan.copies)
    return write_tokens(
        spec, stored, layer, plan.after.table, plan.after.lengths - plan.counts, plan.counts, new
    )


def write_tokens(
    spec: Spec,
    stored: Encoded,
    layer: Array,
    table: Array | None,
    lengths: Array,
    counts: Array,
    new: Encoded,
) -> Encoded:
    """Stores the first `counts` of the `packed` tokens after each row's `lengths`."""
    batch, _, _, tokens, _ = new.data.shape
    if table is None and tokens <= (1 if spec.ring else spec.slots - spec.capacity):
        return storage.write_unused(stored, layer, new, lengths % spec.slots if spec.ring else lengths)
    if table is None and not spec.ring:
        return storage.write_run(stored, layer, new, lengths, counts)
    rows, nth = jnp.arange(batch, dtype=jnp.int32), jnp.arange(tokens, dtype=jnp.int32)
    places = addressing.locate(table, rows, lengths[:, None] + nth, spec.slots)
    kept = (nth < counts[:, None]) & (nth >= counts[:, None] - spec.slots * spec.pages_a_row)
    return storage.scatter(stored, layer, places, jax.tree.map(lambda x: jnp.moveaxis(x, 3, 1), new), kept)
