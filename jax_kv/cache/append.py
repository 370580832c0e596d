"""Appending to one layer: deciding which rows have room, then writing their tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache import addressing, pages, storage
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
    if oldest is None:
        fits = lengths + counts <= spec.capacity
    else:
        assert window is not None
        evicted = jnp.maximum(lengths - window + 1, 0) < oldest
        fits = ~evicted & (window <= spec.capacity) & (lengths + counts <= _LONGEST_RING)
    admitted = valid & fits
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


def evicts_own_window(spec: Spec, tokens: int) -> bool:
    """Whether writing this many tokens to a ring could overwrite keys that the first of them sees."""
    return spec.ring and spec.capacity + tokens - 1 > spec.slots


def write(spec: Spec, stored: Encoded, layer: Array, plan: Plan, new: Encoded) -> Encoded:
    """Carries out a plan: its page copies, then its tokens."""
    if plan.copies is not None:
        stored = storage.copy_pages(stored, plan.copies)
    return write_tokens(spec, stored, layer, plan, new)


def write_tokens(spec: Spec, stored: Encoded, layer: Array, plan: Plan, new: Encoded) -> Encoded:
    """Stores the admitted tokens of `new` `[B, 2, K, T, D]`, in which each row's real tokens come first."""
    batch, _, _, tokens, _ = new.data.shape
    lengths, pool = plan.after.lengths - plan.counts, plan.after.pool
    if pool is None and tokens <= (1 if spec.ring else spec.slots - spec.capacity):
        return storage.write_unused(stored, layer, new, lengths % spec.slots if spec.ring else lengths)
    if pool is None and not spec.ring:
        return storage.write_run(stored, layer, new, lengths, plan.counts)
    nth, counts = jnp.arange(tokens, dtype=jnp.int32), plan.counts[:, None]
    rows = jnp.arange(batch, dtype=jnp.int32)
    places = addressing.locate(plan.after.table, rows, lengths[:, None] + nth, spec.slots)
    kept = (nth < counts) & (nth >= counts - spec.slots * spec.pages_a_row)
    return storage.scatter(stored, layer, places, jax.tree.map(lambda x: jnp.moveaxis(x, 3, 1), new), kept)
